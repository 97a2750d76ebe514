//! Programs whose stalls look like idleness or like usual work, and the other way round.

use serde_json::Value;
use slowcall_format::*;

use crate::sketch::*;
use crate::support::{chief_part, int, path_of};

/// A thread that waits for work for a millisecond, and then makes the calls that `turn` gives for each of 400 turns: their
/// path, and their duration.
fn run_loop(sketch: &mut Sketch, thread: ThreadId, turn: impl Fn(u64) -> (&'static [&'static str], u64)) {
    let mut now = 0;
    for number in 0..400 {
        sketch.call(thread, &["next_job", "syscall"], now, MS);
        sketch.event(thread, now + 1, MS - 2, EventKind::OffCpu(OffCpu::default()));
        let (path, duration) = turn(number);
        // The outermost call does some work of its own.
        sketch.call_at_depth(thread, 1, path[0], now + MS, duration);
        for (&name, depth) in path[1..].iter().zip(2..) {
            sketch.call_at_depth(thread, depth, name, now + MS + 4, duration - 4);
        }
        if ["syscall", "poll", "recv", "futex"].contains(&path[path.len() - 1]) && duration >= 50 {
            sketch.event(thread, now + MS + 5, duration - 6, EventKind::OffCpu(OffCpu::default()));
        }
        now += MS + duration;
    }
}

fn stalls_of(turn: impl Fn(u64) -> (&'static [&'static str], u64)) -> Vec<Value> {
    let mut sketch = Sketch::new(Some(BPF));
    run_loop(&mut sketch, MAIN, turn);
    sketch.stalls()
}

#[test]
fn one_slow_turn_is_a_stall_whatever_its_calls_are_named_and_however_usual_their_waits() {
    let cases: [(&[&str], u64, u64); 6] = [
        (&["handle", "LockSlow", "syscall"], 100, 80 * MS),
        (&["handle", "read_reply", "poll"], 300, 2000 * MS),
        (&["handle", "query", "recv"], 300, 2000 * MS),
        (&["handle", "recv"], 8, 300 * MS),
        (&["match_order"], 5, 400),
        (&["render_report"], 100 * MS, 900 * MS),
    ];
    for (path, usual, slow) in cases {
        let stalls = stalls_of(|turn| (path, if turn == 250 { slow } else { usual }));
        assert!(stalls.len() == 1 && stalls[0]["function"] == path[0], "{path:?}: {stalls:?}");
        assert_eq!((int(&stalls[0]["duration_ns"]) + 2) / 1000, slow as i64);
    }
}

#[test]
fn a_common_slow_command_is_no_stall() {
    let stalls =
        stalls_of(|turn| if turn % 8 == 0 { (&["dispatch", "scan"], 20 * MS) } else { (&["dispatch", "get"], 10) });
    assert!(stalls.is_empty(), "{stalls:?}");
}

#[test]
fn a_rare_call_that_holds_up_the_loop_is_a_stall() {
    let cases: [(&[&str], u64); 2] = [(&["reload_config", "unmap"], 300 * MS), (&["rotate", "futex"], 8 * MS)];
    for (path, slow) in cases {
        let stalls = stalls_of(|turn| if turn == 250 { (path, slow) } else { (&["handle"], 10) });
        assert!(stalls.len() == 1 && path_of(chief_part(&stalls[0])) == path, "{stalls:?}");
    }
}

#[test]
fn a_worker_that_is_seldom_needed_is_idle_whatever_its_queue_is_named() {
    let mut sketch = Sketch::new(Some(BPF));
    run_loop(&mut sketch, MAIN, |_| (&["handle"], 10));
    for turn in 0..3 {
        sketch.call(worker(1), &["LockFreeQueue::wait", "syscall"], turn * 130 * MS, 129 * MS);
        sketch.event(worker(1), turn * 130 * MS + 1, 129 * MS - 2, EventKind::OffCpu(OffCpu::default()));
    }
    assert!(sketch.stalls().is_empty());
}

#[test]
fn a_wait_keeps_its_kind_through_the_functions_that_make_its_system_call() {
    let mut sketch = Sketch::new(Some(BPF));
    let mut now = 0;
    for turn in 0..50 {
        let (idle, slept) = (if turn == 20 { 900 * MS } else { MS }, if turn == 30 { 80 * MS } else { 0 });
        sketch.call(MAIN, &["epoll_wait", "cancellable", "raw_call"], now, idle);
        sketch.call(
            MAIN,
            &["handle", "clock_nanosleep", "cancellable", "raw_call"][..if slept > 0 { 4 } else { 1 }],
            now + idle,
            slept + 10,
        );
        sketch.event(MAIN, now + idle + 1, slept, EventKind::OffCpu(OffCpu::default()));
        now += idle + slept + 10;
    }
    let stalls = sketch.stalls();
    assert!(stalls.len() == 1 && chief_part(&stalls[0])["cause"] == "sleep", "{stalls:?}");
}

#[test]
fn a_background_thread_that_always_waits_for_a_cpu_is_no_stall() {
    let mut sketch = Sketch::new(Some(BPF));
    run_loop(&mut sketch, MAIN, |turn| (&["handle"], if turn == 250 { 6 * MS } else { 10 }));
    for turn in 0..20 {
        let off_cpu = OffCpu { ready: micros(19 * MS), ..OffCpu::default() };
        sketch.event(worker(1), turn * 20 * MS, 19 * MS, EventKind::OffCpu(off_cpu));
    }
    assert_eq!(Vec::from_iter(sketch.stalls().iter().map(|stall| stall["function"].clone())), ["handle"]);
}

/// A call of `handle` sleeps on one futex for 50 ms, once for each of these wakers.
fn timed_waits(wakers: &[Option<ThreadId>]) -> Value {
    let mut sketch = Sketch::new(Some(BPF));
    sketch.usual(MAIN, "handle");
    sketch.call(MAIN, &["handle"], 10 * MS, 50 * MS * wakers.len() as u64);
    for (waker, start) in wakers.iter().zip((10 * MS..).step_by(50 * MS as usize)) {
        sketch.call_at_depth(MAIN, 2, "syscall", start, 50 * MS - 10);
        let (waker, stack) =
            (waker.map(|id| NamedThread { id, name: "flusher".into() }), sketch.kernel_stack(&["futex_wait"]));
        let details = WaitDetails { object: WaitObject::Futex(0x40), is_inferred: false, holder: None };
        for kind in [EventKind::Wait(details), EventKind::OffCpu(OffCpu { waker, stack, ..OffCpu::default() })] {
            sketch.event(MAIN, start + 1, 50 * MS - 20, kind);
        }
    }
    chief_part(&sketch.stalls()[0]).clone()
}

#[test]
fn a_wait_that_times_out_says_so_unless_it_is_made_again_until_a_thread_ends_it() {
    let timed_out = timed_waits(&[None]);
    assert!(timed_out["detail"].as_str().unwrap().contains("timed out") && timed_out["other"].is_null(), "{timed_out}");
    let retried = timed_waits(&[None, None, None, None, Some(worker(1))]);
    assert!(retried["detail"].is_null() && retried["other"]["inferred"] == true, "{retried}");
    assert!(retried["other"]["tid"] == worker(1).tid && retried["other"]["ns"] == retried["ns"], "{retried}");
}
