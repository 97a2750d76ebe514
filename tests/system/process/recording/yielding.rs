//! The recorder yields its CPU to the program, and yet does its work on a machine that has no CPU to spare.

use slowcall_format::Recording;
use slowcall_recorder::sys::procfs;

use crate::process::recording::flight::snapshots;
use crate::support::*;

fn policy(work: &Work, tid: u32) -> String {
    work.ok(&format!("LC_ALL=C chrt -p {tid} | grep -o 'SCHED_[A-Z]*'")).trim().into()
}

#[test]
fn the_event_loop_yields_as_far_as_it_can_take_that_back_and_the_program_keeps_its_policy() {
    let work = Work::alone();
    let may_return = work.workload("outliers").ok("nice -n -1 nice 2>/dev/null") != work.ok("nice");
    let cases = [("", if may_return { "SCHED_IDLE" } else { "SCHED_BATCH" }), (AS_NOBODY, "SCHED_BATCH")];
    for (user, expected) in cases.into_iter().take(if is_root() { 2 } else { 1 }) {
        work.ok("rm -f slowcall.data");
        let mut recorder = work.serve(&format!("{user} slowcall record -- outliers 2>/dev/null"));
        eventually("the loop yields", || policy(&work, recorder.pid()) == expected);
        assert_eq!(policy(&work, procfs::descendants(recorder.pid())[0]), "SCHED_OTHER");
        assert_eq!(recorder.finish().0, 0);
    }
}

/// Starts four programs that want all of the CPU on which this one's next commands run. Returns what goes before those.
fn saturate(work: &Work) -> (String, [Running; 4]) {
    let cpu = work.ok("grep Cpus_allowed_list /proc/self/status | grep -o '[0-9]*' | sed -n 1p");
    let pinned = format!("taskset -c {}", cpu.trim());
    let spinners = [(); 4].map(|()| work.start(&format!("{pinned} sh -c 'while :; do :; done'")));
    (pinned, spinners)
}

#[test]
fn on_a_saturated_cpu_no_trigger_is_lost() {
    let work = Work::alone();
    let (pinned, _spinners) = saturate(work.workload("outliers"));
    let mut recorder = work.serve(&format!("{pinned} slowcall record --when 'doze > 250ms' -- outliers 2>log"));
    for count in 1..=3 {
        recorder.order("slow 300");
        eventually("the rule has fired", || work.read("log").matches("doze took").count() >= count);
    }
    assert_eq!((recorder.finish().0, snapshots(&work).len()), (0, 3));
}

#[test]
fn on_a_saturated_cpu_the_rings_do_not_overflow() {
    let work = Work::alone();
    let (pinned, _spinners) = saturate(work.workload("outliers"));
    let mut recorder = work.serve(&format!("{pinned} slowcall record --buffer-size 64KiB -- outliers 2>log"));
    recorder.send_line("storm 6000");
    while recorder.line() != "done" {}
    assert_eq!(recorder.finish().0, 0);
    assert_eq!(Recording::open(&work.path("slowcall.data")).unwrap().summary.lost_calls, 0);
}
