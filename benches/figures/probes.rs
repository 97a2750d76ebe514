//! What the probes cost a call, and a whole program.

use serde_json::Value;

use crate::support::{Work, source};

fn best(work: &Work, line: &str, field: &str) -> Value {
    let runs = (0..3).map(|_| serde_json::from_str::<Value>(&work.ok(line)).unwrap());
    runs.min_by(|a, b| a[field].as_f64().partial_cmp(&b[field].as_f64()).unwrap()).unwrap()
}

pub fn cycles() {
    let work = Work::new();
    let plain = best(work.workload("calls"), "./calls", "call_cycles")["call_cycles"].as_f64().unwrap();
    let ways = [
        ("histograms only", "slowcall record"),
        ("every call kept", "slowcall record --min-duration 0 --buffer-size 256MiB"),
        ("without rseq", "GLIBC_TUNABLES=glibc.pthread.rseq=0 slowcall record"),
        ("monotonic clock", "slowcall record --clock monotonic"),
    ];
    for (way, record) in ways {
        let run = best(&work, &format!("{record} --budget off -- ./calls"), "call_cycles");
        assert_eq!((work.report().count("leaf"), &work.report().0["lost_calls"]), (4_000_000, &0.into()));
        let (cost, floor) = (run["call_cycles"].as_f64().unwrap() - plain, run["floor_cycles"].as_f64().unwrap());
        println!(
            "  {way}: {cost:.0} cycles a call, {:.2} times two TSC reads, or {:.0} more",
            cost / floor,
            cost - floor
        );
    }
}

pub fn perl() {
    let work = Work::new();
    let perl = format!("/usr/bin/perl '{}'", source("tests/workloads/words.pl").display());
    let round = |recorder: &str| {
        serde_json::from_str::<Value>(&work.ok(&format!("{recorder} {perl}"))).unwrap()["round_ms"].as_f64().unwrap()
    };
    for options in ["--budget off", "--budget 2%"] {
        // The two take turns, because a machine's speed drifts.
        let pairs: Vec<_> = (0..4).map(|_| [round(""), round(&format!("slowcall record {options} --"))]).collect();
        let [plain, traced] = [0, 1].map(|side| pairs.iter().map(|pair| pair[side]).fold(f64::MAX, f64::min));
        let slowdown = traced / plain;
        let report = work.report();
        let live = report.rows().iter().filter(|row| row["retired"] == false).count();
        println!(
            "  {options}: {slowdown:.3} times untraced, with {live} of {} called functions traced",
            report.rows().len()
        );
    }
}
