//! A program is held seldom, and whatever tracing costs it is owned up to.

use std::collections::HashSet;

use nix::sys::signal::Signal;
use slowcall_format::{Pause, Recording};
use slowcall_recorder::sys::procfs;

use crate::support::{AS_NOBODY, Work, eventually, text};

fn recording(work: &Work) -> Recording {
    Recording::open(&work.path("slowcall.data")).unwrap()
}

fn pauses(work: &Work) -> Vec<Pause> {
    recording(work).timeline().pauses
}

fn is_retired(work: &Work) -> bool {
    work.report().rows().iter().any(|row| row["name"] == "tiny" && row["retired"] == true)
}

#[test]
fn a_function_is_retired_and_timed_again_without_a_pause() {
    let work = Work::new();
    let mut server = work.workload("habits").serve("./habits burst");
    // The function is to be over the budget, and yet not so far that its jumps are taken out.
    work.ok(&format!("slowcall record --budget off --kernel off --duration 1s -p {}", server.pid()));
    let unlimited = recording(&work).summary;
    let budget = 100.0 * unlimited.probes_ns.0 as f64 / unlimited.cpu_ns.0 as f64 / 1.7;
    let mut recorder = work.attach(server.pid(), &format!("--budget {budget:.3}% --kernel off --timing exact"));
    let began = slowcall_format::base::units::Nanos::now();
    eventually("it is retired", || is_retired(&work));
    let calls = work.report().count("tiny");
    server.ask();
    eventually("it is timed again", || !is_retired(&work) && work.report().count("tiny") > calls);
    let pauses = pauses(&work);
    assert!(pauses.iter().all(|pause| pause.start_ns < began), "{pauses:?}");
    recorder.interrupt();
    assert_eq!(recording(&work).summary.functions.iter().filter(|(_, tally)| tally.has_gaps).count(), 1);
}

#[test]
#[ignore = "needs root"]
fn a_function_is_retired_in_a_process_that_can_no_longer_be_paused() {
    let work = Work::new();
    let mut recorder =
        work.workload("habits").serve(&format!("{AS_NOBODY} slowcall record -- ./habits hide 2>/dev/null"));
    eventually("it is retired", || is_retired(&work));
    let process = slowcall_recorder::process::Process::open(procfs::descendants(recorder.pid())[0]).unwrap();
    let tiny = work.function_in(process.pid, "habits", "tiny");
    let [0xe9, a, b, c, d] = process.read(tiny, 5).unwrap()[..] else { panic!("it has no jump") };
    let stub = tiny + (5 + i64::from(i32::from_le_bytes([a, b, c, d]))) as u64;
    // Its first instruction, perhaps behind a `nop`, is a short jump over the probe.
    eventually("its probe is off", || matches!(process.read(stub, 2).unwrap()[..], [0xeb, _] | [0x90, 0xeb]));
    assert_eq!(recorder.finish().0, 0);
}

#[test]
#[ignore = "needs root"]
fn a_function_is_retired_in_a_fork_that_was_never_within_reach() {
    let work = Work::new();
    let _recorder =
        work.workload("habits").serve(&format!("{AS_NOBODY} slowcall record -- ./habits hide child 2>/dev/null"));
    eventually("it is retired", || is_retired(&work));
}

#[test]
fn with_a_budget_no_exec_waits_and_a_child_that_lives_on_is_traced() {
    let work = Work::new();
    let script = "kill -STOP $PPID; for i in $(seq 20); do /bin/true; done; kill -CONT $PPID; ./server; true";
    let mut recorder = work.workload("server").serve(&format!("slowcall record -- sh -c '{script}' 2>/dev/null"));
    eventually("the server is traced", || work.report().count("work") > 0);
    assert_eq!(recorder.finish(), (0, "wrong 0".into()));
    let recording = recording(&work);
    assert!(recording.modules.values().all(|module| module.name != "true"));
    assert_eq!(pauses(&work).iter().map(|pause| pause.pid).collect::<HashSet<_>>().len(), 2);
}

#[test]
fn with_a_budget_no_dlopen_waits_and_the_library_is_traced_later() {
    let work = Work::new();
    work.write("plugin.c", "int twice(int n) { return n * n / 2; }");
    work.workload("habits").ok("gcc -O2 -shared -fPIC plugin.c -o plugin.so");
    for (options, is_held) in [("", false), ("--budget off", true)] {
        let mut recorder = work.serve(&format!("slowcall record {options} -- ./habits load ./plugin.so 2>/dev/null"));
        eventually("the library is traced", || work.report().count("twice") > 0);
        assert_eq!(recorder.finish().0, 0);
        let is_gate = |pause: &Pause| pause.tid.is_some();
        assert_eq!(pauses(&work).iter().any(is_gate), is_held, "{options}");
    }
}

#[test]
fn every_held_exec_is_a_pause_and_is_in_the_overhead() {
    let work = Work::new();
    // The CPU time of such short processes is known only in part, so a share for kernel events could outweigh the pauses.
    let said = work
        .run("slowcall record --kernel off --only main --only read -- sh -c 'for i in $(seq 40); do /bin/true; done'");
    let recording = recording(&work);
    let held: HashSet<_> = pauses(&work).iter().map(|pause| pause.pid).collect();
    assert_eq!(held.len(), 42);
    let summary = &recording.summary;
    assert!(summary.overhead() >= summary.paused_ns.0 as f64 / summary.traced_ns.0 as f64 && summary.overhead() > 0.1);
    assert!(text(&said.stderr).contains("pauses for patching"), "{}", text(&said.stderr));
}

#[test]
#[ignore = "needs root"]
fn a_function_that_keeps_the_recorder_over_its_budget_is_named() {
    let work = Work::new();
    let server = work.workload("habits").serve("./habits hide");
    let said = text(&work.run(&format!("slowcall record --only tiny --duration 2s -p {}", server.pid())).stderr);
    assert!(
        said.contains("over the budget of 2%; most comes from the probes of tiny, which is never retired"),
        "{said}"
    );
}

#[test]
fn an_orphan_gets_the_parent_that_it_would_have_got_and_is_traced() {
    let work = Work::new();
    let plain = work.workload("habits").ok("./habits orphan");
    assert_eq!(work.ok("slowcall record -- ./habits orphan"), plain);
    assert_eq!(work.report().count("request"), 100);
}

#[test]
fn a_daemon_that_starts_another_program_is_followed_though_its_parents_are_gone() {
    let work = Work::new();
    work.workload("server").ok("mkfifo input");
    let mut recorder =
        work.serve("slowcall record --kernel off -- bash -c '(./server <>input & echo $! >pid) &' 2>/dev/null");
    eventually("the daemon is traced", || work.report().count("work") > 0);
    work.ok("kill $(cat pid)");
    assert_eq!(recorder.finish().0, 0);
}

#[test]
fn ctrl_z_suspends_the_recorder_only_between_pauses() {
    let work = Work::new();
    // Without a budget, each of these programs is paused at its start.
    let shell = work.serve("sh -c 'echo ready; while :; do /bin/true; done'");
    let mut recorder = work.attach(shell.pid(), "--budget off --kernel off");
    let paused = format!(
        "grep -l -x 'TracerPid:.[1-9].*' $(sed 's|\\([0-9]\\+\\)|/proc/\\1/status|g' /proc/{0}/task/{0}/children) /proc/{0}/status",
        shell.pid()
    );
    let is_suspended = |pid: u32| {
        procfs::threads(pid).into_iter().all(|tid| procfs::live_state(&procfs::task_dir(pid, tid)) == Some('T'))
    };
    for _ in 0..30 {
        eventually("a program is paused", || !work.run(&paused).stdout.is_empty());
        recorder.signal(Signal::SIGTSTP);
        eventually("the recorder is suspended", || is_suspended(recorder.pid()));
        assert_eq!(text(&work.run(&paused).stdout), "");
        recorder.signal(Signal::SIGCONT);
    }
    recorder.signal(Signal::SIGINT);
    assert_eq!(recorder.finish().0, 0);
}
