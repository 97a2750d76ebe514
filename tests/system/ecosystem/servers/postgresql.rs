//! Debian's PostgreSQL: its row locks and its tracepoints.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

test_sources!(waiting_for_a_row_lock_names_the_process_that_holds_it: Bpf, Perf);
fn waiting_for_a_row_lock_names_the_process_that_holds_it(sched: SchedSource) {
    let (work, port) = (Work::alone(), free_port());
    let (bin, user) = postgresql();
    work.ok(&format!("{user} {bin}/initdb --no-sync -A trust -U test data"));
    let server = work.start(&format!("{user} {bin}/postgres -D data -p {port} -h 127.0.0.1 -k '' -c fsync=off 2>log"));
    let psql = format!("{bin}/psql -h 127.0.0.1 -p {port} -U test -qAt postgres");
    eventually("PostgreSQL answers", || {
        work.run(&format!("{psql} -c 'create table stock as select 0 as count'")).status.success()
    });
    // With few queries no function has a typical time, and with many it has.
    let queries = if sched == SchedSource::Bpf { 200 } else { 0 };
    let mut recorder = work.start(&format!("{} slowcall record -p {} 2>&1", sched.prefix(), server.pid()));
    assert!(recorder.line().starts_with("slowcall: tracing"));
    work.ok(&format!("seq {queries} | sed 's/.*/update stock set count = &;/' | {psql}"));
    let mut holder = work.start(&psql);
    holder.send_line("begin; update stock set count = 1; select pg_backend_pid();");
    let pid: u64 = holder.line().parse().unwrap();
    let mut waiter = work.start(&format!("{psql} -c 'update stock set count = 2'"));
    let mut watcher = work.start(&psql);
    eventually("the second client waits", || {
        watcher.send_line("select count(*) from pg_locks where not granted;");
        watcher.line() == "1"
    });
    work.threads_when(server.pid(), |all| all[0]["cause"] == "lock" && path_of(&all[0]).contains(&"XactLockTableWait"));
    std::thread::sleep(std::time::Duration::from_millis(700));
    holder.send_line("commit;");
    assert_eq!(waiter.finish().0, 0);
    recorder.interrupt();

    // The holder's wait for its client lasts as long, and can rank first if earlier queries happened not to wait.
    let names_holder = |part: &Value| {
        part["cause"] == "lock" && path_of(part).contains(&"XactLockTableWait") && part["other"]["pid"] == pid
    };
    let (stalls, shown) = (work.json("explain")["stalls"].clone(), work.ok("slowcall explain"));
    assert!(stalls.as_array().unwrap().iter().map(chief_part).any(names_holder), "{sched:?}: {shown}");
}

#[test]
fn its_probe_gives_the_text_of_the_slow_query() {
    let (work, (bin, as_user)) = (Work::new(), postgresql());
    work.ok(&format!("{as_user} {bin}/initdb --no-sync -A trust -U tester -D data"));
    let server = work.start(&format!("{as_user} {bin}/postgres -D data -k $PWD -c listen_addresses= 2>log"));
    let psql = format!("{bin}/psql -h $PWD -U tester -d postgres -qAt");
    eventually("PostgreSQL answers", || work.run(&format!("{psql} -c 'select 1'")).status.success());
    let mut client = work.start(&psql);
    client.send_line("select pg_backend_pid();");
    let mut recorder = work.attach(client.line().parse().unwrap(), "--usdt postgresql:query__start");
    let slow = "select count(*) from generate_series(1, 3000000);";
    for query in ["select 1;"; 60].into_iter().chain([slow, "select 2;"]) {
        client.send_line(query);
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
