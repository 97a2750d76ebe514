//! Pauses are blamed on slowcall, and what is inferred is marked so and doesn't depend on the number of threads.

use serde_json::Value;
use slowcall_format::base::units::Nanos;
use slowcall_format::*;

use super::sketch::*;
use crate::support::{int, list};

/// The whole milliseconds that a stall has of a cause.
fn milliseconds(stall: &Value, cause: &str) -> i64 {
    let parts = list(&stall["causes"]).iter().filter(|part| part["cause"] == cause);
    (parts.map(|part| int(&part["ns"])).sum::<i64>() + 500_000) / 1_000_000
}

#[track_caller]
fn stall_of(stalls: &[Value], function: &str) -> Value {
    stalls.iter().find(|stall| stall["function"] == function).unwrap_or_else(|| panic!("{stalls:?}")).clone()
}

fn woken_by(id: ThreadId) -> EventKind {
    EventKind::OffCpu(OffCpu { waker: Some(NamedThread { id, name: String::new() }), ..OffCpu::default() })
}

#[test]
fn a_thread_that_spins_at_a_gate_is_paused_by_slowcall() {
    let sampled = Coverage { period: micros(MS), ..BPF };
    for (coverage, tid) in [(Some(sampled), Some(MAIN.tid)), (Some(sampled), None), (None, Some(MAIN.tid))] {
        let mut sketch = Sketch::new(coverage);
        sketch.usual(MAIN, "handle");
        sketch.call(MAIN, &["handle", "dlopen"], 10 * MS, 100 * MS);
        sketch.pause(MAIN.pid, tid, 20 * MS, 80 * MS);
        for time in (20..100).filter(|_| coverage.is_some()) {
            let stack = vec![StackFrame { module: ModuleId::PROBES, address: 0 }];
            sketch.event(
                MAIN,
                time * MS + 1,
                0,
                EventKind::Sample { mode: SampleMode::User, weight: micros(MS), stack },
            );
        }
        let stalls = sketch.stalls();
        assert_eq!((stalls.len(), milliseconds(&stalls[0], "tracer")), (1, 80), "{stalls:?}");
    }
}

#[test]
fn a_hold_in_a_call_that_has_no_typical_time_is_listed() {
    for name in ["load", "execve"] {
        let mut sketch = Sketch::new(Some(BPF));
        sketch.call(MAIN, &[name], 10 * MS, 2000 * MS);
        sketch.pause(MAIN.pid, Some(MAIN.tid), 20 * MS, 1900 * MS);
        sketch.call(worker(0), &["compute"], 10 * MS, 2000 * MS);
        let stalls = sketch.stalls();
        assert_eq!((stalls.len(), milliseconds(&stall_of(&stalls, name), "tracer")), (1, 1900));
    }
}

#[test]
fn a_pause_outside_any_slow_call_is_listed_only_if_one_thread_was_held() {
    let mut sketch = Sketch::new(Some(BPF));
    for thread in [MAIN, worker(0), worker(1)] {
        sketch.call(thread, &["serve"], 100 * MS, 1000 * MS);
    }
    [0, 500, 1100].into_iter().for_each(|start| sketch.pause(MAIN.pid, None, start * MS, 50 * MS));
    assert!(sketch.stalls().is_empty());
    sketch.pause(MAIN.pid, Some(MAIN.tid), 700 * MS, 50 * MS);
    let stalls = sketch.stalls();
    assert_eq!((stalls.len(), int(&stalls[0]["count"]), milliseconds(&stalls[0], "tracer")), (1, 1, 50), "{stalls:?}");
}

#[test]
fn a_parent_that_waits_for_a_held_child_is_held_by_slowcall_too() {
    let bystander = ThreadId { pid: 60, tid: 60 };
    for (coverage, is_waker_known) in [(Some(BPF), true), (Some(PERF), false), (None, false)] {
        let mut sketch = Sketch::new(coverage);
        sketch.usual(MAIN, "handle");
        sketch.call(MAIN, &["handle", "wait4"], 10 * MS, 100 * MS);
        if coverage.is_some() {
            let sleep = if is_waker_known { woken_by(CHILD) } else { EventKind::OffCpu(OffCpu::default()) };
            sketch.event(MAIN, 10 * MS + 1, 100 * MS - 2, sleep);
        }
        sketch.call(CHILD, &["run"], 11 * MS, 98 * MS);
        sketch.pause(CHILD.pid, Some(CHILD.tid), 20 * MS, 70 * MS);
        sketch.call(bystander, &["serve"], 0, 1000 * MS);
        sketch.pause(bystander.pid, None, 95 * MS, 10 * MS);
        let stall = stall_of(&sketch.stalls(), "handle");
        assert_eq!(milliseconds(&stall, "tracer"), 70, "{stall}");
        assert_eq!(stall["causes"][0]["inferred"], !is_waker_known, "{stall}");
        assert_eq!(list(&stall["causes"]).iter().map(|part| int(&part["ns"])).sum::<i64>(), stall["duration_ns"]);
    }
}

#[test]
fn a_pause_is_followed_through_a_chain_of_waits_and_a_deadlock_ends_the_chain() {
    let mut sketch = Sketch::new(Some(BPF));
    sketch.usual(MAIN, "handle");
    sketch.call(MAIN, &["handle", "futex"], 10 * MS, 100 * MS);
    sketch.event(MAIN, 10 * MS + 1, 100 * MS - 2, woken_by(worker(0)));
    sketch.event(worker(0), 10 * MS, 99 * MS, woken_by(worker(1)));
    sketch.event(worker(1), 10 * MS, 10 * MS, woken_by(worker(0)));
    sketch.pause(MAIN.pid, Some(worker(1).tid), 20 * MS, 60 * MS);
    let stall = stall_of(&sketch.stalls(), "handle");
    assert_eq!((milliseconds(&stall, "tracer"), milliseconds(&stall, "lock")), (60, 40), "{stall}");
}

#[test]
fn a_circle_of_holders_is_a_deadlock_only_if_a_link_was_measured() {
    let seen_with_lock = |holder| {
        EventKind::Runtime(RuntimeActivity { cause: RuntimeCause::Lock, detail: "a lock".into(), holder: Some(holder) })
    };
    let owner = |holder| {
        EventKind::Wait(WaitDetails { object: WaitObject::Futex(8), is_inferred: false, holder: Some(holder) })
    };
    for (first_wait, is_deadlock) in [(seen_with_lock(worker(0)), false), (owner(worker(0)), true)] {
        let mut sketch = Sketch::new(Some(BPF));
        sketch.usual(MAIN, "handle");
        for (thread, outer, wait) in [(MAIN, "handle", first_wait), (worker(0), "run", seen_with_lock(MAIN))] {
            sketch.call(thread, &[outer, "futex"], 10 * MS, 100 * MS);
            sketch.event(thread, 10 * MS, 100 * MS, wait);
            sketch.event(thread, 10 * MS + 1, 100 * MS - 2, EventKind::OffCpu(OffCpu::default()));
        }
        let text = sketch.saved().ok("slowcall explain --function handle");
        assert!(text.contains("held by") && text.contains("wait for each other") == is_deadlock, "{text}");
        assert_eq!(text.contains("in a deadlock"), is_deadlock, "{text}");
    }
}

#[test]
fn a_cause_that_rests_on_a_name_is_marked_as_inferred() {
    let cases: [(&[&str], _, _); 5] = [
        (&["handle", "fsync"], None, ("disk", true)),
        (&["handle", "recv"], None, ("network", true)),
        (&["handle", "take_lock", "syscall"], Some(WaitObject::Futex(8)), ("lock", true)),
        (&["handle", "clock_nanosleep"], Some(WaitObject::Timer), ("sleep", false)),
        (&["handle", "futex"], Some(WaitObject::Futex(8)), ("lock", false)),
    ];
    for (path, object, (cause, is_inferred)) in cases {
        let mut sketch = Sketch::new(Some(BPF));
        sketch.usual(MAIN, "handle");
        sketch.call(MAIN, path, 10 * MS, 100 * MS);
        sketch.event(MAIN, 10 * MS + 1, 100 * MS - 2, EventKind::OffCpu(OffCpu::default()));
        if let Some(object) = object {
            sketch.event(
                MAIN,
                10 * MS,
                100 * MS,
                EventKind::Wait(WaitDetails { object, is_inferred: false, holder: None }),
            );
        }
        let part = &sketch.stalls()[0]["causes"][0];
        assert_eq!((&part["cause"], &part["inferred"]), (&cause.into(), &is_inferred.into()), "{path:?}");
    }
}

#[test]
fn a_wait_that_few_requests_make_is_a_stall_however_many_workers_there_are() {
    for workers in [1, 64] {
        let mut sketch = Sketch::new(None);
        for (number, turn) in (0..workers).flat_map(|number| (0..40).map(move |turn| (number, turn))) {
            match turn % 6 {
                0 => sketch.call(worker(number), &["handle", "recv"], turn * 50 * MS, 20 * MS),
                _ => sketch.call(worker(number), &["handle"], turn * 50 * MS, 10),
            }
        }
        assert_eq!(stall_of(&sketch.stalls(), "handle")["count"], 7 * workers);
    }
}

/// The cause of a wait of 80 ms in `path`. It ends as a cgroup's counter rises by `lost` milliseconds. Fifteen other
/// threads resume `spacing` apart, after waits of `wait` milliseconds, and run for `run`.
fn cause_beside_a_throttle(path: &[&'static str], lost: u64, wait: u64, spacing: u64, run: u64) -> Value {
    let (mut sketch, end) = (Sketch::new(Some(PERF)), 200 * MS);
    let ready = |time| EventKind::OffCpu(OffCpu { ready: micros(time), ..OffCpu::default() });
    sketch.usual(MAIN, "handle");
    sketch.call(MAIN, path, end - 81 * MS, 81 * MS + 1);
    sketch.event(MAIN, end - 80 * MS, 80 * MS, ready(if path.len() == 1 { 80 * MS } else { 0 }));
    for number in 0..15 {
        let resumed = end - u64::from(number + 1) * spacing;
        sketch.event(worker(number), resumed - wait * MS, wait * MS, ready(wait * MS));
        sketch.event(worker(number), resumed + run, 50 * MS, EventKind::OffCpu(OffCpu::default()));
    }
    let throttle = EventKind::Throttle { lost: Nanos(lost * 1_000_000), group: "/shop".into() };
    sketch.event(ThreadId { tid: 0, ..MAIN }, end - 5 * MS, 10 * MS, throttle);
    stall_of(&sketch.stalls(), "handle")["causes"][0]["cause"].clone()
}

#[test]
fn a_cgroups_throttled_time_is_shared_among_the_cpus_that_it_sums() {
    let (running, waiting): (&[&str], &[&str]) = (&["handle"], &["handle", "recv"]);
    assert_eq!(cause_beside_a_throttle(running, 16 * 5, 5, 10, 5 * MS), "preempted");
    assert_eq!(cause_beside_a_throttle(running, 16 * 80, 80, 10, 5 * MS), "throttled");
    assert_eq!(cause_beside_a_throttle(waiting, 16 * 5, 5, 10, 5 * MS), "network");
    assert_eq!(cause_beside_a_throttle(waiting, 16 * 80, 80, 10, 5 * MS), "throttled");
    // The threads take turns on one CPU.
    assert_eq!(cause_beside_a_throttle(running, 80, 80, 50, 40), "throttled");
}

#[test]
fn the_kernels_stack_tells_in_plain_words_what_a_sleep_was_for() {
    for (names, duration, cause, detail) in [
        (&["do_freezer_trap", "get_signal"][..], 90, "frozen", Some("frozen")),
        (&["reclaim_throttle", "try_to_free_mem_cgroup_pages", "do_wp_page"], 90, "reclaim", Some("memory limit")),
        (&["rwsem_down_read_slowpath", "down_read_killable", "lock_mm_and_find_vma"], 90, "lock", Some("mmap_lock")),
        (&["io_schedule_timeout", "balance_dirty_pages"], 90, "disk", Some("dirtying pages")),
        (&["wait_woken", "__inet_stream_connect"], 1020, "network", Some("SYN resent")),
        (&["wait_woken", "__inet_stream_connect"], 90, "network", None),
    ] {
        let mut sketch = Sketch::new(Some(BPF));
        sketch.usual(MAIN, "handle");
        sketch.call(MAIN, &["handle"], 10 * MS, duration * MS);
        let stack = sketch.kernel_stack(names);
        sketch.event(MAIN, 10 * MS + 1, duration * MS - 2, EventKind::OffCpu(OffCpu { stack, ..OffCpu::default() }));
        let object = WaitObject::Socket("10.0.0.7:80".into());
        if cause == "network" {
            let wait = WaitDetails { object, is_inferred: false, holder: None };
            sketch.event(MAIN, 10 * MS + 1, duration * MS - 2, EventKind::Wait(wait));
        }
        let part = &stall_of(&sketch.stalls(), "handle")["causes"][0];
        let has_detail = detail.map_or(part["detail"].is_null(), |words| part["detail"].to_string().contains(words));
        assert!(part["cause"] == cause && has_detail, "{names:?}: {part}");
    }
}

#[test]
fn a_rare_callers_long_system_call_is_a_stall_unless_its_event_loop_has_ended() {
    for turns in [20, 30] {
        let mut sketch = Sketch::new(Some(Coverage { period: micros(MS), ..BPF }));
        sketch.usual(MAIN, "fsync");
        (0..turns).for_each(|turn| sketch.call(MAIN, &["epoll_wait"], MS + 200 * turn + turn / 20 * 110 * MS, 100));
        sketch.call(MAIN, &["rotate_log", "fsync"], 10 * MS, 100 * MS);
        let stack = sketch.kernel_stack(&["truncate_inode_pages_range"]);
        let sample = EventKind::Sample { mode: SampleMode::Kernel, weight: micros(MS), stack };
        (11..110).for_each(|time| sketch.event(MAIN, time * MS, 0, sample.clone()));
        assert_eq!(sketch.stalls().len(), usize::from(turns > 20));
    }
}

#[test]
fn a_long_call_of_a_rare_function_is_a_stall_unless_its_loop_has_ended_or_has_room_for_it() {
    for (wait, period, later_turns, stalls) in [
        ("epoll_wait", MS, 10, 1),
        ("epoll_wait", MS, 0, 0),
        ("clock_nanosleep", MS, 10, 1),
        ("clock_nanosleep", 60 * MS, 10, 0),
    ] {
        let mut sketch = Sketch::new(Some(BPF));
        sketch.call(MAIN, &["run"], 0, 50 * period + 200 * MS);
        for turn in 1..=30 + later_turns {
            sketch.call_at_depth(MAIN, 2, wait, turn * period + turn / 31 * 100 * MS, period - 20);
        }
        sketch.call_at_depth(MAIN, 2, "on_timer", 31 * period, 100 * MS - 10);
        assert_eq!(sketch.stalls().len(), stalls, "{wait} {period} {later_turns}");
    }
}
