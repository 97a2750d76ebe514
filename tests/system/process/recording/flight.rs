//! The flight recorder: what fires it, what a snapshot holds, and which snapshots stay.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use serde_json::Value;
use slowcall_format::{Recording, SnapshotReason, folder};

use crate::support::{AS_NOBODY, Calls, Running, Work, eventually, path_of, source, text};

fn launch(work: &Work, options: &str, threads: u32) -> Running {
    work.workload("outliers").serve(&format!("slowcall record {options} -- outliers {threads} 2>log"))
}

pub fn snapshots(work: &Work) -> Vec<String> {
    let found = folder::snapshots(&work.path("slowcall.data")).unwrap_or_default();
    found.into_iter().map(|path| path.to_str().unwrap().into()).collect()
}

fn flights(work: &Work) -> Vec<slowcall_format::SnapshotInfo> {
    snapshots(work).iter().filter_map(|path| Recording::read_start(path.as_ref())?.flight).collect()
}

fn await_log(work: &Work, words: &str) {
    eventually(&format!("the recorder says {words}"), || work.read("log").contains(words));
}

fn slowest<'a>(calls: &'a Calls, function: &str) -> &'a Value {
    calls.of(function).into_iter().max_by_key(|call| call["duration_ns"].as_u64()).unwrap()
}

#[test]
fn a_quiet_run_writes_only_its_summary_and_only_at_the_end() {
    let work = Work::new();
    let mut recorder = launch(&work, "--when 'request > 60s'", 0);
    recorder.order("slow 1");
    assert_eq!(work.ok("ls -A slowcall.data"), "");
    work.refuses("slowcall report", 1, &["no snapshot and no summary", "slowcall snapshot"]);
    assert_eq!(recorder.finish().0, 0);
    assert_eq!(
        work.ok("stat -c '%a %n' slowcall.data slowcall.data/*"),
        "700 slowcall.data\n600 slowcall.data/summary.data\n"
    );
    assert_eq!((work.report().count("request"), work.calls().0.len()), (31, 0));
    assert!(work.ok("slowcall explain").contains("a summary has no single calls"));
}

#[test]
fn a_snapshot_has_the_slow_call_its_history_and_the_open_calls() {
    for options in ["", "--clock monotonic --buffers per-thread", "--only main"] {
        let work = Work::new();
        work.ok(&format!("gcc -g -O2 -pthread '{}' -o outliers", source("tests/workloads/outliers.c").display()));
        let rules = "--when 'never_* > 1ms' --when 'req* > 1s' --before 60s";
        let mut recorder = work.serve(&format!("slowcall record {options} {rules} -- outliers 2>log"));
        recorder.order("slow 1100");
        await_log(&work, "request took 1.");
        let [path] = &snapshots(&work)[..] else { panic!("{}", work.read("log")) };
        assert_eq!(std::fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(work.read("log").trim_end().ends_with(path.rsplit('/').next().unwrap()), "{}", work.read("log"));

        let calls = work.calls();
        assert_eq!((calls.of("request").len(), calls.parents("request")), (31, vec!["main"]));
        assert_eq!(
            (calls.distinct("main", "end"), calls.distinct("request", "end")),
            (vec!["open".into()], vec!["return".into()])
        );
        let stall = &work.json("explain")["stalls"][0];
        assert_eq!(
            (&stall["duration_ns"], &stall["thread"]),
            (&slowest(&calls, "request")["duration_ns"], &"outliers".into())
        );
        assert_eq!(work.report().row("request")["max_ns"], stall["duration_ns"]);
        assert_eq!(recorder.finish().0, 0);
        // Each file counts the whole run so far, so they must not be added up.
        assert_eq!(crate::support::Report(work.json("report slowcall.data/* slowcall.data")).count("request"), 31);
    }
}

#[test]
fn a_percentile_fires_only_once_it_is_armed() {
    let work = Work::new();
    let mut recorder = launch(&work, "--when 'request > p99'", 0);
    recorder.order("slow 30");
    recorder.order("slow 30");
    work.ok(&format!("slowcall snapshot {}", recorder.pid()));
    assert_eq!(flights(&work).iter().map(|flight| flight.reason).collect::<Vec<_>>(), [SnapshotReason::Request]);
    eventually("the rule fires", || {
        (0..10).for_each(|_| recorder.order("none 0"));
        recorder.order("slow 50");
        flights(&work).iter().any(|flight| flight.outlier.as_ref().is_some_and(|call| call.duration_ns.0 >= 50_000_000))
    });
}

#[test]
fn a_hang_fires_while_it_runs_and_its_end_completes_that_snapshot() {
    let work = Work::new();
    let mut recorder = launch(&work, "--when 'request > 1s'", 0);
    recorder.send_line("hang 0");
    await_log(&work, "request is still running after");
    let stall = &work.json("explain")["stalls"][0];
    assert_eq!((&stall["end"], &path_of(&stall["causes"][0])[..2]), (&"open".into(), &["request", "await_line"][..]));
    let first = snapshots(&work);
    recorder.order("");
    await_log(&work, "request took");
    assert_eq!((snapshots(&work), &work.json("explain")["stalls"][0]["end"]), (first, &"return".into()));
}

#[test]
fn a_crash_or_a_kill_leaves_the_last_moments_and_an_exit_leaves_none() {
    let work = Work::new();
    let mut recorder = launch(&work, "--when 'request > 60s' --before 60s", 0);
    recorder.order("fork 0");
    recorder.order("fork 6");
    await_log(&work, "crashed or was killed");
    recorder.send_line("crash 0");
    assert_eq!(recorder.finish().0, 128 + 11);
    assert_eq!(flights(&work).iter().map(|flight| flight.reason).collect::<Vec<_>>(), [SnapshotReason::Crash; 2]);
    assert_eq!(
        (work.calls().parents("fault"), work.calls().distinct("fault", "end")),
        (vec!["request"], vec!["open".into()])
    );

    for (signal, expected) in [(None, 0), (Some(Signal::SIGKILL), 1)] {
        work.ok("rm -r slowcall.data");
        let mut server = work.serve("outliers");
        let mut recorder = work.attach(server.pid(), "--when 'request > 60s' --before 60s");
        server.order("slow 1");
        signal.into_iter().for_each(|signal| server.signal(signal));
        server.finish();
        assert_eq!((recorder.finish().0, snapshots(&work).len()), (0, expected));
        assert_eq!(work.calls().of("request").len(), 31 * expected);
    }
}

#[test]
fn the_slowest_snapshots_stay_and_so_do_those_of_an_earlier_run() {
    // Snapshots that are slow to make use up their share of the time, and outliers then have to share one.
    let work = Work::alone();
    for run in 1..=2 {
        let mut recorder = launch(&work, "--when 'doze > 20ms' --keep 2 --kernel off", 0);
        for milliseconds in [100, 600, 30, 200, 1000, 50] {
            recorder.order(&format!("slow {milliseconds}"));
            // An answer comes after the alarms that were raised before it have been seen to.
            std::fs::remove_file(work.ok(&format!("slowcall snapshot {}", recorder.pid())).trim_end()).unwrap();
        }
        assert_eq!(recorder.finish().0, 0);
        let durations: Vec<u64> =
            flights(&work).into_iter().map(|flight| flight.outlier.unwrap().duration_ns.0).collect();
        assert!(durations.len() == 2 * run && durations.iter().all(|&time| time >= 600_000_000), "{durations:?}");
    }
    assert_eq!(work.ok("ls slowcall.data | grep -v snapshot"), "summary.data\nsummary.data.old\n");
    assert_eq!(work.report().count("doze"), 6);
}

#[test]
fn rings_that_are_too_short_say_what_size_would_do() {
    let work = Work::new();
    let mut recorder = launch(
        &work,
        "--when 'doze > 20ms' --when 'right > 60s' --min-duration 0 --buffer-size 64KiB --buffers per-thread",
        1,
    );
    recorder.order("slow 200");
    await_log(&work, "doze took");
    let flight = flights(&work).pop().unwrap();
    assert!(
        flight.complete_from_ns > flight.wanted_from_ns && flight.needed_ring_bytes.unwrap() > 64 << 10,
        "{flight:?}"
    );
    assert!(work.read("log").contains("the rings held only the last"), "{}", work.read("log"));
    assert!(text(&work.run("slowcall explain").stderr).contains("the rings held only the last"));
    assert_eq!(work.calls().parents("clock_nanosleep"), ["doze"]);
}

/// Each thread calls only its own function, one call after another, so a mixed record would show.
#[test]
fn rings_that_are_overwritten_while_they_are_read_yield_only_true_calls() {
    let (work, no_rseq) = (Work::new(), "env GLIBC_TUNABLES=glibc.pthread.rseq=0");
    work.workload("outliers");
    for (prefix, options) in [("", ""), ("", "--buffers per-thread"), (no_rseq, "")] {
        let options = format!("{options} --when 'request > 60s' --min-duration 0 --budget off --buffer-size 4KiB");
        let recorder = work.serve(&format!("{prefix} slowcall record {options} -- outliers 6 2>log"));
        let (mut functions, mut checked) = (HashMap::new(), 0);
        eventually("enough calls are checked", || {
            let path = work.ok(&format!("slowcall snapshot {}", recorder.pid()));
            let calls = work.calls_in(path.trim_end());
            for call in calls.of("left").into_iter().chain(calls.of("right")) {
                assert_eq!(
                    *functions.entry(call["tid"].to_string()).or_insert(call["function"].clone()),
                    call["function"]
                );
                let parent = call["parent"].as_u64().map(|id| &calls.0[id as usize]["function"]);
                assert_eq!(parent, Some(&"spin".into()), "{call}");
                checked += 1;
            }
            checked > 5000
        });
        assert!(functions.len() <= 6);
    }
}

#[test]
fn a_snapshot_can_be_asked_of_any_traced_process() {
    let work = Work::new();
    let mut server = work.workload("outliers").serve("outliers");
    let ask = format!("slowcall snapshot {}", server.pid());
    work.refuses(&ask, 1, &["no slowcall is recording"]);
    work.refuses("slowcall snapshot 4194304", 1, &["there is no process"]);
    let mut recorder = work.attach(server.pid(), "");
    work.refuses(&ask, 1, &["not a flight recorder"]);
    recorder.interrupt();

    let _recorder = work.attach(server.pid(), "--when 'request > 60s' --before 60s");
    server.order("slow 1");
    let pauses = || work.json("report slowcall.data/summary.data")["pauses"].clone();
    let (path, before) = (work.ok(&format!("cd / && {ask}")), pauses());
    assert_eq!(work.calls_in(path.trim_end()).of("request").len(), 31);
    assert!(work.path("slowcall.data.old").is_file());
    assert_ne!(work.ok(&ask), path);
    assert_eq!((pauses(), work.calls().of("request").len()), (before, 31));
}

#[test]
#[ignore = "needs root"]
fn another_user_cannot_ask_for_a_snapshot() {
    let work = Work::new();
    let server = work.workload("outliers").serve("outliers");
    let recorder = work.attach(server.pid(), "--when 'request > 60s'");
    work.refuses(&format!("{AS_NOBODY} slowcall snapshot {}", recorder.pid()), 1, &["another user"]);
}

#[test]
fn a_rule_that_cannot_fire_is_refused_before_the_program_runs() {
    let work = Work::new();
    work.workload("outliers");
    work.refuses(
        "slowcall record --when 'request > 40' -- outliers",
        2,
        &["add a unit", "request > 40\n              ^"],
    );
    work.refuses("slowcall record --when 'reqeust > 4ms' -- outliers", 1, &["the nearest: request"]);
    work.refuses("slowcall record --when 'doze > 4ms' --skip 'doz*' -- outliers", 1, &["is not traced"]);
    work.refuses("slowcall record --keep 3 -- outliers", 2, &["--when"]);
    work.refuses("slowcall record --when 'request > 4ms' -o /proc/none -- outliers", 1, &["/proc/none"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    work.refuses(&format!("slowcall record --metrics {port} -- outliers"), 1, &[&port.to_string(), "in use"]);
    let server = work.serve("outliers");
    work.refuses(&format!("slowcall record --when 'reqeust > 4ms' -p {}", server.pid()), 1, &["the nearest: request"]);
    assert!(!work.path("slowcall.data").exists());

    // A shell can start other programs, and a function of the C library is found by its exact name.
    let log = work.ok(
        "echo slow 30 | slowcall record --budget off --when 'doze > 9ms' --when 'malloc > 60s' -- sh -c outliers 2>&1",
    );
    assert!(log.contains("loaded later still counts") && log.contains("doze took"), "{log}");
    assert!(log.contains("matches 1 function: malloc") && !log.contains("matches 'malloc'"), "{log}");
}

#[test]
fn a_rule_that_stays_silent_or_names_an_async_fn_gets_a_warning() {
    let work = Work::new();
    let _recorder = launch(&work, "--when 'never_called > 1ms' --when 'main > 1h'", 0);
    work.write(
        "poll.rs",
        "#[inline(never)] async fn fetch(n: u64) { for i in 0..n { println!(\"{i}\"); std::future::pending::<()>().await } }
         fn main() { let mut task: std::pin::Pin<Box<dyn std::future::Future<Output = ()>>> = Box::pin(fetch(2));
         let _ = std::hint::black_box(&mut task).as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop())); }",
    );
    let said =
        work.run("rustc -O --edition 2021 poll.rs && slowcall record -o other --when 'poll::fetch > 1s' -- ./poll");
    assert!(text(&said.stderr).contains("poll::fetch looks like an async fn"), "{}", text(&said.stderr));
    await_log(&work, "'never_called > 1ms': no call in 10.0 s");
    assert!(!work.read("log").contains("'main > 1h': no call"));
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_is_reported_and_costs_no_earlier_snapshot() {
    let work = Work::new();
    let script = "mkdir slowcall.data && mount -t tmpfs -o size=256k none slowcall.data && exec slowcall record --when 'doze > 20ms' --keep 1 -- outliers";
    let mut recorder = work.workload("outliers").serve(&format!("unshare -m sh -c \"{script}\" 2>log"));
    let inside = format!("/proc/{}/cwd/slowcall.data", recorder.pid());
    recorder.order("slow 30");
    await_log(&work, "doze took");
    let before = work.ok(&format!("cksum {inside}/*"));
    work.run(&format!("cat /dev/zero >{inside}/.ballast"));
    recorder.order("slow 1000");
    await_log(&work, "No space left on device");
    work.refuses(&format!("slowcall snapshot {}", recorder.pid()), 1, &["No space left on device"]);
    assert_eq!(work.ok(&format!("rm {inside}/.ballast; cksum $(find {inside}/ -type f)")), before);
    work.ok(&format!("slowcall snapshot {}", recorder.pid()));
    assert_eq!(recorder.finish().0, 0);
}
