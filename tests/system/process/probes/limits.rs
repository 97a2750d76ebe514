//! The probes at their limits: interrupted everywhere, out of room, and on spoilt memory.

use crate::support::{AS_NOBODY, EVERYTHING, Work, is_root};

#[test]
fn a_signal_at_every_instruction_changes_no_count_and_no_parent() {
    let work = Work::new();
    work.workload("stepped");
    for (environment, options) in [("", ""), ("GLIBC_TUNABLES=glibc.pthread.rseq=0", ""), ("", "--clock monotonic")] {
        let traps: u64 = work
            .ok(&format!("{environment} slowcall record {EVERYTHING} {options} -- ./stepped"))
            .trim()
            .parse()
            .unwrap();
        let (report, calls) = (work.report(), work.calls());
        assert!(traps > 20_000, "the probes were not stepped through");
        let expected =
            [("on_trap", traps), ("in_handler", traps), ("leaf", 2), ("forward", 2), ("doomed", 2), ("descend", 280)];
        for (name, count) in expected {
            assert_eq!((report.count(name), calls.of(name).len() as u64), (count, count), "{name}");
        }
        assert_eq!(calls.parents("in_handler"), ["on_trap"]);
        assert_eq!(calls.parents("leaf"), ["forward"]);
        assert_eq!(calls.parents("descend"), ["descend", "round_of_calls"]);
        assert_eq!(calls.distinct("bail_out", "end"), ["unwound"]);
        assert_eq!(calls.distinct("descend", "end"), ["return"]);
    }
}

#[test]
fn a_signal_at_every_instruction_changes_no_count_and_no_parent_in_a_coroutine() {
    let work = Work::new();
    let said = work.workload("stepped_switch").ok(&format!("slowcall record {EVERYTHING} -- ./stepped_switch"));
    let (report, calls, traps) = (work.report(), work.calls(), said.trim().parse().unwrap());
    assert!(traps > 5_000, "the probes were not stepped through");
    for (name, count) in [("on_trap", traps), ("resume", 10), ("body", 2), ("step", 4), ("suspend", 4), ("leaf", 8)] {
        assert_eq!((report.count(name), calls.of(name).len() as u64), (count, count), "{name}");
    }
    for (name, parent) in [("in_handler", "on_trap"), ("resume", "main"), ("step", "body"), ("leaf", "step")] {
        assert_eq!(calls.parents(name), [parent], "{name}");
    }
}

#[test]
fn calls_deeper_than_the_shadow_stack_are_counted_and_said_to_be_untimed() {
    let work = Work::new();
    work.workload("extremes").ok("ulimit -s 65536; slowcall record --budget off --min-duration 1s -- ./extremes deep");
    let report = work.report();
    assert_eq!((report.count("descend"), report.count("leaf")), (300_000, 1));
    assert!((250_000..251_000).contains(&report.row("descend")["timed_calls"].as_u64().unwrap()));
    assert!(work.ok("slowcall report 2>&1").contains("counted and not timed"));
}

#[test]
fn an_endless_chain_of_tail_calls_leaves_room_for_other_calls() {
    let work = Work::new();
    work.workload("extremes").ok("slowcall record --budget off --min-duration 1s -- ./extremes chain");
    let report = work.report();
    for (name, count) in [("ping", 1_000_001), ("pong", 1_000_000), ("leaf", 1_000_001)] {
        assert_eq!(report.row(name)["timed_calls"], count, "{name}");
    }
}

#[test]
fn the_stacks_of_ended_threads_are_used_again() {
    let work = Work::new();
    work.workload("extremes").ok("slowcall record --budget off -- ./extremes threads");
    let report = work.report();
    assert_eq!(report.count("thread_main"), 40_000);
    assert!(report.row("thread_main")["timed_calls"].as_u64().unwrap() > 20_000, "there are 16,384 pages of stack");
}

#[test]
fn a_full_ring_drops_calls_and_counts_them() {
    let work = Work::new();
    work.workload("calls");
    for buffers in ["per-cpu", "per-thread"] {
        work.ok(&format!(
            "slowcall record --only leaf --min-duration 0 --buffer-size 4KiB --buffers {buffers} -- ./calls"
        ));
        let report = work.report();
        let kept: u64 = work.ok("slowcall calls --json | wc -l").trim().parse().unwrap();
        let lost = report.0["lost_calls"].as_u64().unwrap();
        assert!(lost > 0 && kept > 0);
        assert_eq!((report.count("leaf"), kept + lost), (4_000_000, 4_000_000));
    }
}

#[test]
fn a_call_ends_in_one_of_four_ways() {
    let work = Work::new();
    work.write(
        "ends.c",
        "#include <setjmp.h>\n#include <stdlib.h>\n#define KEEP __attribute__((noipa))\njmp_buf top;
        KEEP int returns(void) { return 1; }
        KEEP int tails(const char *text) { return atoi(text), rand(); }
        KEEP void jumps(void) { longjmp(top, 1); }
        KEEP void exits(void) { exit(0); }
        int main(void) { returns(); tails(\"1\"); if (!setjmp(top)) jumps(); exits(); }",
    );
    work.ok(&format!("gcc -O2 ends.c -o ends && slowcall record {EVERYTHING} -- ./ends"));
    let calls = work.calls();
    for (name, end) in [("returns", "return"), ("tails", "tail"), ("jumps", "unwound"), ("exits", "open")] {
        assert_eq!((calls.distinct(name, "end"), calls.parents(name)), (vec![end.into()], vec!["main"]));
    }
}

#[test]
fn the_histograms_agree_with_the_calls_and_with_the_programs_own_clock() {
    let work = Work::new();
    work.workload("stalls");
    for clock in ["tsc", "monotonic"] {
        let own = work.ok(&format!("slowcall record {EVERYTHING} --clock {clock} -- ./stalls sleep 400"));
        let slowest = serde_json::from_str::<serde_json::Value>(&own).unwrap()["slowest_ns"].as_u64().unwrap();
        let (report, calls) = (work.report(), work.calls());
        let mut durations: Vec<u64> =
            calls.of("handle_request").iter().map(|call| call["duration_ns"].as_u64().unwrap()).collect();
        durations.sort_unstable();
        let figure = |field: &str| report.row("handle_request")[field].as_u64().unwrap();
        assert_eq!(figure("max_ns"), durations[399]);
        // The call sleeps 60 ms, and the program's own timing encloses it.
        assert!((60_000_000..=slowest + slowest / 1000).contains(&durations[399]), "{} of {slowest}", durations[399]);
        for (field, exact) in
            [("p50_ns", durations[199]), ("p99_ns", durations[395]), ("total_ns", durations.iter().sum())]
        {
            assert!(figure(field).abs_diff(exact) <= exact / if field == "total_ns" { 1000 } else { 10 }, "{field}");
        }
    }
}

#[test]
fn a_child_that_scribbles_over_the_shared_memory_harms_neither_its_parent_nor_the_recorder() {
    let work = Work::new();
    work.workload("scribbler");
    // The junk names processes that an ordinary user may not open, and the recorder must not wait for those.
    let users = ["", if is_root() { AS_NOBODY } else { "" }];
    let options = ["", "--min-duration 0 --budget off", "--buffers per-thread --buffer-size 64KiB"];
    for (seed, (user, options)) in users.iter().flat_map(|user| options.map(|options| (user, options))).enumerate() {
        let line = format!("rm -f slowcall.data*; {user} slowcall record {options} -- ./scribbler {seed}");
        assert_eq!(work.ok(&line), "wrong 0 child 0\n");
        assert_eq!(work.report().0["complete"], true);
        work.ok("slowcall explain");
    }
}
