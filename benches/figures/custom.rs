//! What a user's own probes cost, beside bpftrace's and LTTng's. The peers need root.

use serde_json::Value;

use crate::support::{Work, source};

const CALLS: u64 = 4_000_000;
const RECORD: &str = "slowcall record --budget off --buffer-size 256MiB";

/// The best of this many runs.
fn cycles(work: &Work, line: &str, runs: usize) -> f64 {
    let of_run = |printed: String| {
        let result = printed.lines().find(|line| line.contains("call_cycles")).unwrap_or_else(|| panic!("{printed}"));
        serde_json::from_str::<Value>(result).unwrap()["call_cycles"].as_f64().unwrap()
    };
    (0..runs).map(|_| of_run(work.ok(line))).fold(f64::MAX, f64::min)
}

fn prepare(packages: &str) -> Work {
    let work = Work::new();
    work.ok(&format!("'{}' {packages}", source("scripts/install-packages").display()));
    work
}

pub fn bpf() {
    let work = prepare("bpftrace");
    let (object, plain) = (work.workload("calls").bpf("COUNT"), cycles(&work, "calls", 3));
    let timed = cycles(&work, &format!("{RECORD} -- calls"), 3);
    let ours = cycles(&work, &format!("{RECORD} --bpf {object} -- calls"), 3) - timed;
    assert_eq!(work.json("report")["maps"]["counts"][0]["value"], CALLS);
    let theirs =
        cycles(&work, "bpftrace -e 'uprobe:./calls:leaf { @calls = count(); }' -c ./calls | tee said", 1) - plain;
    assert!(work.read("said").contains(&format!("@calls: {CALLS}")));
    println!(
        "  counting: {ours:.0} cycles a call, and {:.0} with the call's timing; bpftrace's uprobe takes {theirs:.0}, {:.0} times as many",
        ours + timed - plain,
        theirs / ours
    );
    for wish in ["leaf(arg0) -> ret", "leaf(arg0:str)"] {
        println!(
            "  --capture '{wish}': {:.0} cycles more",
            cycles(&work, &format!("{RECORD} --capture '{wish}' -- calls"), 1) - timed
        );
    }
}

pub fn tracepoint() {
    let work = prepare("liblttng-ust-dev lttng-tools");
    let (program, headers) = (source("tests/workloads/calls.c"), source("benches"));
    work.ok(&format!(
        "gcc -O2 -DUSDT '{0}' -o usdt && gcc -O2 -DLTTNG -I '{1}' '{0}' -o ust -llttng-ust",
        program.display(),
        headers.display()
    ));
    let ours = cycles(&work, &format!("{RECORD} --skip leaf --usdt bench:leaf -- usdt"), 3) - cycles(&work, "usdt", 3);
    assert_eq!(work.ok("slowcall calls --events --json | wc -l").trim(), CALLS.to_string());

    // A daemon of its own, which ends with the namespace, and rings that overwrite.
    work.write(
        "peer",
        "set -e; mount -t tmpfs none /run; mount -t tmpfs none /dev/shm; export LTTNG_HOME=$PWD
        lttng-sessiond --no-kernel --daemonize; lttng create --snapshot -o $PWD/trace; lttng enable-event -u bench:leaf
        lttng start; ust; lttng snapshot record",
    );
    let theirs =
        cycles(&work, "unshare --mount --net --pid --fork --mount-proc bash peer", 3) - cycles(&work, "ust", 3);
    assert!(work.ok("babeltrace2 trace | grep -c bench:leaf").trim().parse::<u64>().unwrap() > 10_000);
    println!(
        "  a hit with one number: {ours:.0} cycles; LTTng-UST's takes {theirs:.0}, {:.1} times as many",
        theirs / ours
    );
}
