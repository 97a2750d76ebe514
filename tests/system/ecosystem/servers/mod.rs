//! Real servers, started under the recorder and loaded over loopback.

mod mariadb;
mod nginx;
mod postgresql;
mod redis;

use nix::sys::signal::Signal;
use slowcall_recorder::sys::procfs;

use crate::support::{Work, eventually, free_port, postgresql};

#[test]
fn postgresql_keeps_its_books_under_pgbench() {
    let (work, port) = (Work::new(), free_port());
    let (bin, user) = postgresql();
    work.ok(&format!("{user} {bin}/initdb --no-sync -A trust -U test data"));
    let server = format!("{user} {bin}/postgres -D data -p {port} -h 127.0.0.1 -k '' -c fsync=off");
    let mut recorder = work.start(&format!("slowcall record --budget off -- {server} 2>log"));
    let to = format!("-h 127.0.0.1 -p {port} -U test");
    eventually("PostgreSQL answers", || work.run(&format!("{bin}/pg_isready {to}")).status.success());
    let result = work.ok(&format!("{bin}/pgbench {to} -i -q postgres && {bin}/pgbench {to} -c 4 -t 250 postgres"));
    assert!(result.contains("processed: 1000/1000"), "{result}");
    let sums = "select (select sum(abalance) from pgbench_accounts) = sum(delta), count(*) from pgbench_history";
    assert_eq!(work.ok(&format!("{bin}/psql {to} -Atc '{sums}' postgres")), "t|1000\n");
    recorder.signal(Signal::SIGINT);
    assert_eq!(recorder.finish().0, 0, "{}", work.read("log"));
    assert!(work.report().count("heap_update") >= 3000);
}

#[test]
fn nginx_serves_through_a_reload() {
    let (work, port) = (Work::new(), free_port());
    let configure = |answer: &str| {
        let folders: String =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path tmp;")).concat();
        let server = format!("server {{ listen 127.0.0.1:{port}; return 200 '{answer}\\n'; }}");
        work.write(
            "nginx.conf",
            format!(
                "daemon off; worker_processes 2; pid pid; events {{}} http {{ access_log off; {folders} {server} }}"
            ),
        );
    };
    configure("first");
    let mut recorder = work.start("slowcall record --budget off --min-duration 0 -- nginx -p . -c nginx.conf -e log");
    let fetch = |times: u32| {
        work.run(&format!("curl -s --noproxy '*' -H 'Connection: close' 'http://127.0.0.1:{port}/[1-{times}]'")).stdout
    };
    eventually("nginx answers", || fetch(1) == b"first\n");
    assert_eq!(fetch(100), b"first\n".repeat(100));

    let workers = procfs::descendants(recorder.pid()).split_off(1);
    configure("second");
    work.ok("kill -HUP $(cat pid)");
    eventually("the old workers have gone", || workers.iter().all(|&pid| !procfs::process_dir(pid).exists()));
    assert_eq!(fetch(100), b"second\n".repeat(100));
    recorder.signal(Signal::SIGQUIT);
    assert_eq!(recorder.finish().0, 0);

    let pids = work.calls().distinct("ngx_http_process_request", "pid");
    assert!(
        pids.iter().any(|pid| workers.contains(&pid.parse().unwrap()))
            && pids.iter().any(|pid| !workers.contains(&pid.parse().unwrap()))
    );
    assert_eq!(work.report().count("ngx_http_process_request"), 201);
}
