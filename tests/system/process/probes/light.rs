//! The light probe counts every call, catches the long ones, and never says that one was longer than it was.

use nix::sys::signal::Signal;
use serde_json::Value;
use slowcall_format::Recording;

use crate::support::*;

const LIGHT: &str = "--kernel off --budget off --timing light";
const VARIANTS: [(&str, &str); 3] = [("", ""), ("GLIBC_TUNABLES=glibc.pthread.rseq=0", ""), ("", "--clock monotonic")];
const MS: i64 = 1_000_000;

fn longest<'a>(calls: &'a Calls, name: &str) -> &'a Value {
    calls.of(name).into_iter().max_by_key(|call| int(&call["duration_ns"])).unwrap()
}

#[test]
fn every_call_is_counted_and_the_long_ones_are_kept_around_their_callees() {
    let work = Work::alone();
    work.workload("light");
    for (environment, options) in VARIANTS {
        let said = work.ok(&format!("{environment} slowcall record {LIGHT} {options} -- ./light long"));
        let (report, calls, own_time) = (work.report(), work.calls(), 1000 * said.trim().parse::<i64>().unwrap());
        for (name, count) in [("step", 5_000_002), ("outer", 1000), ("inner", 1000), ("forward", 1000), ("leaf", 1000)]
        {
            assert_eq!((report.count(name), &report.row(name)["timing"]), (count, &"light".into()), "{name}");
        }
        let step = report.row("step");
        assert!((18_000..21_000).contains(&int(&step["light"]["samples"])) && int(&step["p50_ns"]) < 2000, "{step}");
        assert!((own_time / 2..=own_time + 1000).contains(&int(&step["max_ns"])), "{step} for {own_time}");
        assert_eq!(longest(&calls, "step")["duration_ns"], step["max_ns"]);

        // The sleep is timed exactly, which gives its light callers their starts.
        let [sleep, inner, outer] = ["clock_nanosleep", "inner", "outer"].map(|name| longest(&calls, name));
        let parent = |call: &Value| &calls.0[int(&call["parent"]) as usize];
        assert!(int(&inner["duration_ns"]) >= int(&sleep["duration_ns"]) && int(&sleep["duration_ns"]) >= 300 * MS);
        assert_eq!(parent(inner), outer);
        let forward = longest(&calls, "forward");
        assert!(forward["end"] == "tail" && int(&forward["duration_ns"]) > 150 * MS, "{forward}");
    }
    let stalls = work.json("explain");
    assert!(stalls["stalls"][0]["function"] == "step" && stalls["stalls"][0]["tick_ns"] == MS, "{stalls}");
    assert!(work.ok("slowcall explain").contains("step was timed lightly"));
    assert!(work.ok("slowcall report").contains("step (light) [light]"));
}

#[test]
fn the_samples_give_the_percentiles_though_the_slow_calls_have_a_period() {
    let work = Work::alone();
    work.workload("light").ok(&format!("slowcall record {LIGHT} -- ./light mixed"));
    let report = Report(work.json("report --function step"));
    let step = report.row("step");
    let is_slow = |bucket: &&Value| int(&bucket["max_ns"]) >= 15_000;
    let slow: i64 = list(&step["histogram"]).iter().filter(is_slow).map(|bucket| int(&bucket["calls"])).sum();
    assert!((12_000..20_000).contains(&slow) && step["timed_calls"] == 256_000, "{step}");
    assert!(int(&step["p50_ns"]) < 2000 && int(&step["p99_ns"]) > 15_000, "{step}");
}

#[test]
fn a_signal_may_come_at_each_instruction() {
    let work = Work::new();
    work.workload("stepped");
    for (environment, options) in VARIANTS {
        let traps =
            work.ok(&format!("{environment} slowcall record {LIGHT} {options} -- ./stepped")).trim().parse().unwrap();
        let report = work.report();
        for (name, count) in [("on_trap", traps), ("in_handler", traps), ("leaf", 2), ("doomed", 2), ("descend", 280)] {
            assert_eq!(report.count(name), count, "{name}");
        }
        assert_eq!(report.row("on_trap")["timing"], "light");
    }
}

#[test]
fn threads_that_share_their_tls_or_may_not_read_the_clock_are_counted() {
    let work = Work::new();
    work.workload("bare_clone").workload("confined");
    for way in ["thread", "process", "vfork", "fork", "filtered"] {
        work.ok(&format!("slowcall record {LIGHT} -- ./bare_clone {way}"));
        assert_eq!(["parent_leaf", "child_leaf"].map(|name| work.report().count(name)), [5000, 10_000], "{way}");
    }
    assert_eq!(work.ok(&format!("slowcall record {LIGHT} -- ./confined tsc")), "survived\n");
    assert_eq!(work.report().count("leaf"), 300);
}

#[test]
fn a_stopped_recorder_makes_no_call_look_long_and_a_dead_one_does_no_harm() {
    let work = Work::alone();
    let mut program = work.workload("light").serve("./light serve");
    let mut recorder = work.attach(program.pid(), LIGHT);
    eventually("it is light", || work.report().rows().iter().any(|row| row["timing"] == "light"));
    for _ in 0..5 {
        recorder.signal(Signal::SIGSTOP);
        work.ok("sleep 0.2");
        recorder.signal(Signal::SIGCONT);
        work.ok("sleep 0.02");
    }
    recorder.interrupt();
    let stated = int(&work.report().row("step")["max_ns"]);

    let mut recorder = work.attach(program.pid(), &format!("{LIGHT} -o other"));
    recorder.signal(Signal::SIGKILL);
    recorder.finish();
    work.ok(&format!("sleep 0.1; slowcall detach {}", program.pid()));
    assert!(!work.read(&format!("/proc/{}/maps", program.pid())).contains("slowcall-4"));
    let (status, longest_batch) = program.finish();
    assert!(
        status == 0 && stated <= 1000 * (longest_batch.parse::<i64>().unwrap() + 1),
        "{stated} for {longest_batch} µs"
    );
}

#[test]
fn the_governor_makes_a_function_light_and_it_still_heads_its_stall() {
    let work = Work::alone();
    let mut program = work.workload("light").serve("./light serve");
    work.ok(&format!("slowcall record --budget off --kernel off --duration 1s -p {}", program.pid()));
    let exact = Recording::open(&work.path("slowcall.data")).unwrap().summary;
    let budget = 100.0 * exact.probes_ns.0 as f64 / exact.cpu_ns.0 as f64 * 0.9;
    let mut recorder = work.attach(program.pid(), &format!("--budget {budget:.3}% --kernel off"));
    eventually("it is light", || work.report().rows().iter().any(|row| row["timing"] == "light"));
    program.ask();
    recorder.interrupt();
    let (report, stalls) = (work.report(), work.json("explain"));
    assert_eq!((&report.row("step")["retired"], &stalls["stalls"][0]["function"]), (&false.into(), &"step".into()));
    assert!(int(&stalls["stalls"][0]["duration_ns"]) > 150 * MS);
}
