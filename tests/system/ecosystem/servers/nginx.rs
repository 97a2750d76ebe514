//! The requests of Debian's nginx, as a proxy that ends TLS.

use nix::sys::signal::Signal;

use crate::support::*;

const BACKEND: &str = "require('http').createServer((request, reply) => request.url == '/slow' \
                       ? setTimeout(() => reply.end('ok'), 1000) : reply.end('ok')).listen(process.argv[1], '127.0.0.1')";

#[test]
fn requests_are_counted_with_and_without_tls_and_a_late_upstream_is_named() {
    let (work, [plain, secure, upstream]) = (Work::alone(), [(); 3].map(|()| free_port()));
    work.ok(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=own -keyout key -out cert",
    );
    let folders = String::from_iter(
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path .;")),
    );
    work.write(
        "nginx.conf",
        format!(
            "daemon off; pid pid; events {{}} http {{ access_log off; {folders}
             upstream app {{ server 127.0.0.1:{upstream}; keepalive 2; }}
             server {{ listen 127.0.0.1:{plain}; listen 127.0.0.1:{secure} ssl; ssl_certificate cert; ssl_certificate_key key;
             ssl_protocols TLSv1.2 TLSv1.3;
             location / {{ proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ''; }} }} }}"
        ),
    );
    let _backend = work.start(&format!("node -e \"{BACKEND}\" {upstream}"));
    let server = work.start("nginx -p $PWD -e errors -c nginx.conf");
    let curl = "curl -sfk --noproxy '*' --http1.1";
    eventually("nginx answers", || work.run(&format!("{curl} http://127.0.0.1:{plain}/")).status.success());

    let mut recorder = work.attach(server.pid(), "");
    work.ok(&format!("{curl} -H 'Connection: close' 'http://127.0.0.1:{plain}/[1-40]' http://127.0.0.1:{plain}/slow"));
    for version in ["1.2", "1.3"] {
        work.ok(&format!("{curl} --tls-max {version} 'https://127.0.0.1:{secure}/[1-20]'"));
        work.ok(&format!("{curl} --tls-max {version} -H 'Connection: close' 'https://127.0.0.1:{secure}/[1-5]'"));
    }
    recorder.signal(Signal::SIGINT);
    assert_eq!(recorder.finish().0, 0);

    let report = work.json("report");
    let calls = |table: &str, column: &str, port: u16| {
        list(&report[table])
            .iter()
            .find(|row| row[column] == *format!("127.0.0.1:{port}"))
            .map(|row| int(&row["calls"]))
    };
    let counts = [
        calls("requests", "listener", plain),
        calls("requests", "listener", secure),
        calls("dependencies", "peer", upstream),
    ];
    assert_eq!(counts, [41, 50, 91].map(Some), "{}", work.ok("slowcall report | head"));
    work.ok("slowcall export --format parquet -o tables");
    let query = "select count(listener) > 0, sum(calls) from 'tables/requests/*.parquet' group by peer order by 1;";
    assert_eq!(work.sql("duckdb", &[query.into()]), [[["false", "91"], ["true", "91"]]]);
    work.planted(|part| part["cause"] == "network" && part["resource"] == *format!("127.0.0.1:{upstream}"));
}
