//! What the probes cost a call, and a whole program.

use serde_json::Value;

use crate::support::{AS_NOBODY, Work, source};

/// What a call and the floor cost in each of nine runs, in order. On a shared host the runs differ by a quarter.
fn runs(work: &Work, line: &str) -> [[f64; 2]; 9] {
    let run = |_| serde_json::from_str::<Value>(&work.ok(line)).unwrap();
    let mut runs =
        std::array::from_fn(run).map(|run| ["call_cycles", "floor_cycles"].map(|key| run[key].as_f64().unwrap()));
    runs.sort_by(|a, b| a[0].total_cmp(&b[0]));
    runs
}

pub fn cycles() {
    let work = Work::new();
    let plain = runs(work.workload("calls"), "./calls")[4][0];
    let ways = [
        ("histograms only", "slowcall record"),
        ("every call kept", "slowcall record --min-duration 0 --buffer-size 256MiB"),
        ("light", "slowcall record --timing light"),
        ("light, without rseq", "GLIBC_TUNABLES=glibc.pthread.rseq=0 slowcall record --timing light"),
        ("without rseq", "GLIBC_TUNABLES=glibc.pthread.rseq=0 slowcall record"),
        ("monotonic clock", "slowcall record --clock monotonic"),
    ];
    for (way, record) in ways {
        let runs = runs(&work, &format!("{record} --budget off -- ./calls"));
        assert_eq!((work.report().count("leaf"), &work.report().0["lost_calls"]), (4_000_000, &0.into()));
        let ([least, cost, most], floor) = ([0, 4, 8].map(|rank| runs[rank][0] - plain), runs[4][1]);
        println!(
            "  {way}: {cost:.0} cycles a call ({least:.0} to {most:.0}), {:.2} times two TSC reads, or {:.0} more",
            cost / floor,
            cost - floor
        );
    }
}

/// What a call costs whose probe's memory has left the nearer caches.
pub fn cold() {
    let work = Work::new();
    work.workload("cold");
    let time =
        |recorder: &str| crate::median((0..3).map(|_| work.ok(&format!("{recorder} ./cold")).trim().parse().unwrap()));
    let plain = time("");
    for timing in ["exact", "light"] {
        let traced = time(&format!("slowcall record --budget off --kernel off --timing {timing} --"));
        assert_eq!(work.report().count("step_07777"), 1000);
        println!("  {timing}: {:.1} ns more for a call, {:.1} times untraced", traced - plain, traced / plain);
    }
}

/// How much longer a stall gets that is made of calls which were rare until then.
pub fn burst() {
    let work = Work::new();
    work.workload("burst");
    let time = |recorder: &str| work.ok(&format!("{recorder} ./burst")).trim().parse::<f64>().unwrap();
    let (plain, traced): (Vec<_>, Vec<_>) = (0..5).map(|_| (time(""), time("slowcall record --"))).unzip();
    let (plain, traced) = (crate::median(plain), crate::median(traced));
    println!("  {:.2} times the {plain:.0} ms untraced", traced / plain);
}

pub fn perl() {
    let work = Work::new();
    let perl = format!("/usr/bin/perl '{}'", source("tests/workloads/words.pl").display());
    let round = |recorder: &str| {
        serde_json::from_str::<Value>(&work.ok(&format!("{recorder} {perl}"))).unwrap()["round_ms"].as_f64().unwrap()
    };
    for options in ["--budget off", "--budget off --timing light", "--budget 2%"] {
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

/// Two threads on one CPU wake each other, and only the kernel's events are recorded.
pub fn sleeps() {
    let work = Work::new();
    work.workload("waits");
    let record = "slowcall record --budget off --only main";
    let ways = [
        ("untraced", String::new()),
        ("BPF and samples", format!("{record} -o 1 --")),
        ("perf's switch records", format!("{AS_NOBODY} {record} -o 2 --sample-rate off --")),
        ("perf's switch records and samples", format!("{AS_NOBODY} {record} -o 3 --")),
        ("perf, turned off by the budget", format!("{AS_NOBODY} slowcall record --only main -o 4 --")),
    ];
    let turn = |prefix: &str| {
        let mut program = work.serve(&format!("{prefix} taskset -c 0 waits pingpong 2>/dev/null"));
        let times = (0..15).map(|_| {
            program.send_line("");
            program.line().parse::<f64>().unwrap()
        });
        let best = times.skip(5).fold(f64::INFINITY, f64::min);
        program.finish();
        best
    };
    let rounds: Vec<_> = (0..5).map(|_| ways.each_ref().map(|(_, prefix)| turn(prefix))).collect();
    let plain = crate::median(rounds.iter().map(|round| round[0]));
    for (index, (name, _)) in ways.iter().enumerate().skip(1) {
        let ratio = crate::median(rounds.iter().map(|round| round[index] / round[0]));
        println!(
            "  {name}: {:.0} ns more for a sleep, {ratio:.2} times the {plain:.0} ns untraced",
            (ratio - 1.0) * plain
        );
    }
}
