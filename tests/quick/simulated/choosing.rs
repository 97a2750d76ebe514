//! The options that choose among the stalls: `--over`, `--thread` and `--at`.

use slowcall_format::ClockPoint;

use crate::sketch::*;
use crate::support::{Work, int, list};

/// Each of three threads has one slow call, of a function of its own.
fn three_stalls() -> Work {
    let mut sketch = Sketch::new(Some(BPF));
    // 2026-12-25 16:04:00 UTC.
    sketch.clock.push(ClockPoint { ticks: 0, time_ns: micros(0), unix_ns: 1_798_214_640_000_000_000 });
    for (number, name, start, duration) in
        [(1, "a", 1000 * MS, 300 * MS), (2, "b", 12_400 * MS, 20 * MS), (3, "c", 70_000 * MS, 200)]
    {
        sketch.usual(worker(number), name);
        sketch.call(worker(number), &[name], start, duration);
    }
    sketch.saved()
}

#[test]
fn these_options_choose_these_stalls() {
    let work = three_stalls();
    for (options, expected) in [
        ("", &[141, 142][..]),
        ("--over 100us", &[141, 142, 143]),
        ("--over 50ms", &[141]),
        ("--thread 142", &[142]),
        ("--at 12s", &[142]),
        ("--at 16:04:12", &[142]),
        ("--at '16:04:12.411 UTC'", &[142]),
        ("--at 16:04:12.5", &[]),
        ("--at 16:04", &[141, 142]),
        ("--at '2026-12-25 16:04:01'", &[141]),
        ("--at 2026-12-25T18:04:12+02:00", &[142]),
        ("--at 2026-12-25T16:04:12Z", &[142]),
        ("--at ' 2026-12-25  16:04:12,411 '", &[142]),
    ] {
        let found: serde_json::Value =
            serde_json::from_str(&work.ok(&format!("TZ=UTC slowcall explain --json {options}"))).unwrap();
        assert_eq!(
            Vec::from_iter(list(&found["stalls"]).iter().map(|stall| int(&stall["tid"]))),
            expected,
            "{options}"
        );
    }
}

#[test]
fn a_moment_that_is_none_or_could_be_several_is_refused() {
    let work = three_stalls();
    for (moment, reason) in
        [("noon", "such as 16:04:12"), ("25:00", "such as 16:04:12"), ("16:04:12 CST", "write an offset")]
    {
        let output = work.run(&format!("TZ=UTC slowcall explain --at '{moment}'"));
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(reason),
            "{moment}: {output:?}"
        );
    }
}
