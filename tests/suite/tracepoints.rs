//! `--usdt`, and the marks.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn arguments(work: &Work, name: &str) -> Vec<Value> {
    work.events(name).into_iter().map(|hit| hit["args"].clone()).collect()
}

#[test]
fn hits_have_their_arguments_from_wherever_the_compiler_left_them() {
    let work = Work::new();
    for compiler in
        ["gcc -O0", "gcc -O2", "clang-19 -O2 -w -fxray-instrument -fxray-instruction-threshold=1 -fno-xray-link-deps"]
    {
        work.ok(&format!("{compiler} -pthread '{}' -o orders", source("tests/workloads/orders.c").display()));
        // No call is traced in the other threads, so their first hit finds them without a stack.
        work.ok("slowcall record --kernel off --only main --usdt 'shop:order(arg2:str)' --usdt shapes -- orders 3");
        let mut found = arguments(&work, "shop:order");
        assert_eq!(found.pop(), Some(json!([0, 0, "forwarded"])));
        found.sort_by_key(|hit| hit[0].as_u64());
        let expected = |id: i64| json!([id, -id, (id != 500).then(|| format!("key-{id}"))]);
        assert_eq!(found, Vec::from_iter((0..3000).map(|hit| expected(hit / 3))), "{compiler}");
        assert_eq!(arguments(&work, "shop:shapes"), [json!([-5, -3, 77, null])]);
        let listed = &work.json("functions orders")["tracepoints"];
        assert!(
            listed
                .as_array()
                .unwrap()
                .contains(&json!({"name": "shop:order", "arguments": 3, "function": "place_order", "reason": null}))
        );
    }
    work.refuses("slowcall record --usdt shop:ordr -- orders", 1, &["no tracepoint matches", "shop:order"]);
    work.ok("slowcall record --kernel off -- orders");
    assert_eq!(work.ok("slowcall calls --events"), "");
}

#[test]
fn a_semaphore_is_up_only_while_it_is_traced_even_if_the_recorder_is_killed() {
    let work = Work::new();
    let mut server = work.workload("orders").serve("orders serve");
    let (pid, before) = (server.pid(), code(server.pid()));
    let mut state = || {
        server.tell("0");
        server.line()
    };
    let mut recorder = work.attach(pid, "--kernel off --usdt 'shop:*'");
    assert_eq!(state(), "on");
    recorder.interrupt();
    assert_eq!((state().as_str(), work.events("shop:order").len()), ("off", 1000));
    let mut recorder = work.attach(pid, "--kernel off --usdt 'shop:*' --buffer-size 4KiB");
    recorder.signal(Signal::SIGSTOP);
    assert_eq!(state(), "on");
    recorder.signal(Signal::SIGCONT);
    recorder.interrupt();
    assert_eq!(work.json("report")["lost_hits"], 1000 - work.events("shop:order").len());
    drop(work.attach(pid, "--kernel off --usdt 'shop:*'"));
    assert_eq!(state(), "on");
    work.ok(&format!("slowcall detach {pid}"));
    assert_eq!((state().as_str(), code(pid)), ("off", before));
}

#[test]
fn pythons_probes_name_its_functions() {
    let work = Work::new();
    work.write("job.py", "def step(n):\n    return n\nfor n in range(50):\n    step(n)\n");
    work.ok("slowcall record --kernel off --only Py_RunMain --usdt 'python:function-*' --usdt python:gc__start --buffer-size 32MiB -- /usr/bin/python3 -S job.py");
    let steps = arguments(&work, "python:function__return").into_iter().filter(|hit| hit[1] == "step");
    assert_eq!(
        Vec::from_iter(steps.map(|hit| (hit[0].as_str().unwrap().ends_with("job.py"), hit[2].clone()))),
        vec![(true, json!(2)); 50]
    );
}

#[test]
fn postgresqls_probe_gives_the_text_of_the_slow_query() {
    let (work, (bin, as_user)) = (Work::new(), postgresql());
    work.ok(&format!("{as_user} {bin}/initdb --no-sync -A trust -U tester -D data"));
    let server = work.start(&format!("{as_user} {bin}/postgres -D data -k $PWD -c listen_addresses= 2>log"));
    let psql = format!("{bin}/psql -h $PWD -U tester -d postgres -qAt");
    eventually("PostgreSQL answers", || work.run(&format!("{psql} -c 'select 1'")).status.success());
    let mut client = work.start(&psql);
    client.tell("select pg_backend_pid();");
    let mut recorder = work.attach(client.line().parse().unwrap(), "--usdt postgresql:query__start");
    let slow = "select count(*) from generate_series(1, 3000000);";
    for query in ["select 1;"; 60].into_iter().chain([slow, "select 2;"]) {
        client.tell(query);
        client.line();
    }
    recorder.interrupt();
    let stall = &work.json("explain")["stalls"][0];
    assert!(stall["events"].as_array().unwrap().iter().any(|hit| hit["args"] == json!([slow])), "{stall}");
    assert!(work.ok("slowcall explain").contains(&format!("postgresql:query__start(\"{slow}\")")));
    drop(client);
    server.signal(Signal::SIGINT);
    eventually("PostgreSQL has stopped", || !work.path("data/postmaster.pid").exists());
}

#[test]
fn marks_give_events_requests_and_spans_that_cross_threads() {
    let work = Work::new();
    let [c, library, rust] = ["tests/workloads/marked.c", "marks/src/lib.rs", "marks/examples/checkout.rs"]
        .map(|path| format!("'{}'", source(path).display()));
    let builds = [
        format!("gcc -O2 -Wall -Wextra -Werror -pthread {c} -o marked"),
        format!("clang++-19 -O0 -x c++ -pthread {c} -o marked"),
        format!(
            "rustc --edition 2021 -O --crate-type lib --crate-name slowcall_marks {library} && rustc --edition 2021 -O -L . --extern slowcall_marks {rust} -o marked"
        ),
    ];
    for build in builds {
        work.ok(&format!("{build} && marked && rm -rf flight && slowcall record --kernel off -- marked"));
        let ids = Vec::from_iter((0..100).map(|number| json!([format!("request-{number}")])));
        assert_eq!(
            [arguments(&work, "slowcall:request__begin"), arguments(&work, "slowcall:request__end")],
            [ids.clone(), ids],
            "{build}"
        );
        assert_eq!(arguments(&work, "slowcall:cache_miss"), Vec::from_iter((0..100).map(|number| json!([-number]))));
        let (report, spans) = (work.report(), work.events("checkout"));
        let slowest = spans.iter().max_by_key(|span| span["duration_ns"].as_u64()).unwrap();
        assert_eq!((report.count("checkout"), &report.row("checkout")["max_ns"]), (100, &slowest["duration_ns"]));
        assert!(slowest["duration_ns"].as_u64() >= Some(300_000_000) && slowest["tid"] != slowest["pid"]);
    }
    work.ok("slowcall export --format perfetto -o out");
    let [counts] = work.perfetto(
        "out",
        ["select printf('%d', count(*)) from slice where name in ('checkout', 'slowcall:cache_miss') group by name"],
    );
    assert_eq!(counts, [work.events("checkout").len().to_string(), "100".into()]);
    assert_eq!(work.ok("slowcall export --format ctf -o ctf && babeltrace2 ctf | grep -c cache_miss"), "100\n");

    assert!(work.ok("slowcall record -o flight --when 'checkout > 250ms' -- marked 2>&1").contains("checkout took"));
    let stalls = work.json("explain flight")["stalls"].as_array().unwrap().clone();
    let span = stalls.iter().find(|stall| stall["function"] == "checkout").unwrap();
    assert_eq!(chief_part(span)["cause"], "sleep");
    assert!(work.ok("slowcall calls --events flight").contains("request__begin(\"request-70\")"));
    work.ok("slowcall record --kernel off --skip checkout --skip 'slowcall:*' -- marked");
    assert_eq!((work.ok("slowcall calls --events").as_str(), work.report().count("checkout")), ("", 0));
}
