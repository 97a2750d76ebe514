//! The figures of a running recorder, as Prometheus and a terminal show them.

use serde_json::Value;
use slowcall_recorder::sys::procfs;

use crate::support::{Report, Work, code, eventually, free_port, source, text};

const CURL: &str = "curl -s --noproxy '*'";

#[test]
fn prometheus_scrapes_the_histograms_and_agrees_with_report() {
    let (work, port, own_port) = (Work::new(), free_port(), free_port());
    let options = format!("--when 'request > 60s' --only doze --only never_called --metrics {port}");
    let mut recorder = work.workload("outliers").serve(&format!("slowcall record {options} -- outliers 2>log"));
    (1..=40).for_each(|milliseconds| recorder.order(&format!("slow {milliseconds}")));
    let report = Report(work.json(&format!("report $(slowcall snapshot {})", recorder.pid())));

    // A client that says nothing holds nobody up.
    let _idle = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    let url = format!("http://127.0.0.1:{port}");
    assert_eq!(work.ok(&format!("{CURL} -D head {url}/metrics | tee body | promtool check metrics 2>&1")), "");
    assert!(work.read("head").contains("text/plain; version=0.0.4"));
    for line in [
        "seconds_count{function=\"never_called\",module=\"outliers\"} 0\n",
        "\nslowcall_snapshots_total 1",
        "\nslowcall_lost_calls_total 0",
    ] {
        assert!(work.read("body").contains(line), "{line}");
    }
    assert!(work.ok(&format!("{CURL} -H 'Accept: application/openmetrics-text' {url}/metrics")).ends_with("# EOF\n"));
    assert_eq!(work.ok(&format!("{CURL} -o /dev/null -w '%{{http_code}}' {url}/../etc/passwd")), "404");
    assert!(work.read("/proc/net/tcp").contains(&format!("0100007F:{port:04X} 00000000:0000 0A")));

    let job = format!("{{job_name: test, scrape_interval: 1s, static_configs: [{{targets: ['127.0.0.1:{port}']}}]}}");
    work.write("prometheus.yml", format!("scrape_configs: [{job}]"));
    let flags =
        format!("--config.file prometheus.yml --storage.tsdb.path data --web.listen-address 127.0.0.1:{own_port}");
    let _prometheus = work.start(&format!("prometheus {flags} 2>prometheus.log"));
    let query = |query: &str| {
        let answer =
            work.run(&format!("{CURL} http://127.0.0.1:{own_port}/api/v1/query --data-urlencode 'query={query}'"));
        serde_json::from_slice::<Value>(&answer.stdout).ok()?["data"]["result"][0]["value"][1]
            .as_str()?
            .parse::<f64>()
            .ok()
    };
    eventually("Prometheus has scraped", || {
        query("slowcall_call_duration_seconds_count{function=\"request\"}") == Some(1240.0)
    });
    for (function, share, field) in [("request", 0.5, "p50_ns"), ("request", 0.99, "p99_ns"), ("doze", 0.5, "p50_ns")] {
        let theirs = query(&format!(
            "histogram_quantile({share}, slowcall_call_duration_seconds_bucket{{function=\"{function}\"}})"
        ));
        let ratio = theirs.unwrap() * 1e9 / report.row(function)[field].as_f64().unwrap();
        assert!((0.93..1.07).contains(&ratio), "{function} {field}: {ratio}");
    }
}

#[test]
fn odd_names_stay_label_values() {
    let (work, port) = (Work::new(), free_port());
    work.ok(&format!("gcc -O2 -pthread '{}' -o plain", source("tests/workloads/outliers.c").display()));
    work.ok(r#"objcopy --redefine-sym doze=$'a"} 1\n\\b\xff' plain outliers"#);
    let mut recorder =
        work.serve(&format!("slowcall record --only 'a*@outliers' --metrics 127.0.0.1:{port} -- outliers 2>log"));
    recorder.order("slow 1");
    assert_eq!(
        work.ok(&format!("{CURL} http://127.0.0.1:{port}/metrics | tee body | promtool check metrics 2>&1")),
        ""
    );
    assert!(work.read("body").contains(r#"_count{function="a\"} 1\n\\b�",module="outliers"} 1"#));
}

#[test]
fn top_sorts_filters_and_explains_in_a_real_terminal() {
    let work = Work::new();
    let mut server = work.workload("outliers").serve("outliers");
    let before = code(server.pid());
    work.refuses(&format!("slowcall top -p {}", server.pid()), 1, &["needs a terminal"]);

    let tmux = "LANG=C.UTF-8 tmux -f /dev/null -S socket";
    let _tmux = work.start(&format!("env {tmux} -D"));
    eventually("tmux listens", || work.path("socket").exists());
    let top = format!("mkdir tmp; TMPDIR=tmp ./slowcall top -p {}; echo status $?; cat", server.pid());
    work.ok(&format!("{tmux} new-session -d -x 100 -y 20 '{top}'"));
    let press = |keys: &str| work.ok(&format!("{tmux} send-keys {keys}"));
    let shows = |what: &str, holds: &dyn Fn(&[&str]) -> bool| {
        let screen = || text(&work.run(&format!("{tmux} capture-pane -p")).stdout);
        eventually(what, || holds(&screen().lines().chain([""; 20]).collect::<Vec<_>>()));
    };
    shows("the heading", &|lines| lines[0].starts_with("outliers (process") && lines[2].contains("▾max"));
    server.order("slow 300");
    shows("the slow call", &|lines| {
        lines.iter().any(|line| line.ends_with("request (outliers)") && line.contains('█'))
    });

    press("Right");
    shows("the rows by name", &|lines| lines[2].contains("▾function") && lines[3].contains("clock_nanosleep"));
    press("/ R E Q Enter");
    shows("one row", &|lines| lines[3].ends_with("request (outliers)") && lines[4].is_empty());
    eventually("the call is explained", || {
        press("Enter");
        shows("an answer", &|lines| lines[19].contains("Esc back"));
        let screen = work.ok(&format!("{tmux} capture-pane -p"));
        press("Enter");
        shows("the table again", &|lines| lines[19].contains("choose"));
        screen.contains("request took") && screen.contains("request > doze >")
    });
    press("q");
    shows("the end", &|lines| lines.contains(&"status 0"));
    assert_eq!(
        (code(server.pid()), work.ok("ls -A tmp; ls")),
        (before.clone(), "outliers\nslowcall\nsocket\ntmp\n".into())
    );

    // It also ends when its terminal goes, even without a signal.
    let top = format!("trap \"\" HUP; echo $$ >pid; exec ./slowcall top -p {}", server.pid());
    work.ok(&format!("{tmux} new-session -d -s again '{top}'"));
    eventually("it traces again", || work.ok(&format!("{tmux} capture-pane -p -t again")).contains("▾max"));
    work.ok(&format!("{tmux} kill-session -t again"));
    let top = procfs::process_dir(work.read("pid").trim().parse().unwrap());
    eventually("it has ended", || procfs::live_state(&top).is_none());
    assert_eq!(code(server.pid()), before);
}

#[test]
fn on_a_terminal_record_shows_its_figures_as_it_goes_and_in_a_pipe_it_is_plain() {
    let work = Work::new();
    let (server, cli) = work.redis(free_port(), "--enable-debug-command yes");
    let tmux = "LANG=C.UTF-8 tmux -f /dev/null -S socket";
    let _tmux = work.start(&format!("env {tmux} -D"));
    eventually("tmux listens", || work.path("socket").exists());
    let record = format!("./slowcall record -p {} --when \"debugComm* > 100ms\" -o flight", server.pid());
    work.ok(&format!("{tmux} new-session -d -x 200 -y 30 'trap : INT; {record}; echo status $?; cat'"));
    let screen = || work.ok(&format!("{tmux} capture-pane -pJ"));
    eventually("it traces", || screen().contains("0 snapshots"));
    assert!(screen().contains("matches 1 function: debugCommand"), "{}", screen());
    work.ok(&format!("{cli} -r 100 ping; {cli} debug sleep 0.2"));
    eventually("the line has changed", || {
        screen().contains("101 requests, the slowest") && screen().contains("; 1 snapshot")
    });
    assert_eq!(screen().matches("requests, the slowest").count(), 1, "{}", screen());
    work.ok(&format!("{tmux} send-keys C-c"));
    eventually("it has ended", || screen().contains("status 0"));
    assert!(screen().contains("next: slowcall explain flight") && !screen().contains("; 1 snapshot"), "{}", screen());

    let piped = work.ok(&format!("slowcall record -p {} --duration 1.2s 2>&1", server.pid()));
    assert!(piped.ends_with("next: slowcall explain\n") && !piped.contains(['\r', '\x1b']), "{piped}");
}
