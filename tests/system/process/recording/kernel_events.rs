//! The kernel's events are right whatever the host's CPUs, limits, namespaces and block devices, or say what they lack.

use serde_json::Value;

use crate::support::*;

pub const RECORD: &str = "slowcall record --budget off";
/// The rights of a container that has been given BPF and PERFMON.
pub const IN_CONTAINER: &str = "setpriv --bounding-set -sys_admin,-ipc_lock,-syslog";

pub fn prepare(work: Work) -> Work {
    work.workload("kernel_events");
    work.ok(&format!("cp '{}' .", source("tests/workloads/sidecar.sh").display()));
    work
}

/// The parts of all of `handle_request`'s stalls that have this cause.
pub fn parts(work: &Work, file: &str, cause: &str) -> Vec<Value> {
    let explained = work.json(&format!("explain --function handle_request {file}"));
    let all = list(&explained["stalls"]).iter().flat_map(|stall| list(&stall["causes"]));
    all.filter(|part| part["cause"] == cause).cloned().collect()
}

fn has_samples(work: &Work, file: &str) -> bool {
    work.ok(&format!("slowcall report --samples {file}")).contains("compute")
}

/// Zero if it isn't measured.
pub fn latency(work: &Work, file: &str, name: &str, field: &str) -> i64 {
    let report = work.json(&format!("report {file}"));
    list(&report["latencies"]).iter().find(|row| row["name"] == name).map_or(0, |row| int(&row[field]))
}

/// The workload's sleep was measured by the scheduler's events, and explained as one.
#[track_caller]
fn assert_sleep_is_seen(work: &Work, file: &str) {
    let slept = parts(work, file, "sleep").iter().map(|part| int(&part["ns"])).max();
    assert!(slept > Some(150_000_000), "{file}: {}", work.ok(&format!("slowcall explain {file}")));
    assert!(latency(work, file, "offcpu", "max_ns") >= 300_000_000, "{file}");
}

#[track_caller]
pub fn assert_is_whole(work: &Work, file: &str) {
    assert_sleep_is_seen(work, file);
    assert!(has_samples(work, file), "{file}");
}

#[test]
#[ignore = "needs root"]
fn of_two_threads_that_took_the_cpu_the_one_that_had_it_longer_is_named() {
    let work = prepare(Work::alone());
    for (first_ms, expected) in [(160, "first"), (40, "last")] {
        work.ok(&format!("{RECORD} -- kernel_events turns {first_ms} 2>&1"));
        let longest = parts(&work, "slowcall.data", "preempted").into_iter().max_by_key(|part| int(&part["ns"]));
        assert_eq!(longest.unwrap_or_default()["other"]["thread"], expected, "{}", work.ok("slowcall explain"));
    }
}

#[test]
#[ignore = "needs root"]
fn events_go_by_the_kernels_cpus_whatever_a_container_lists() {
    let work = prepare(Work::new());
    let last_cpu = slowcall_recorder::sys::procfs::cpu_count() - 1;
    for (list, user) in [("0", AS_NOBODY), ("0", ""), ("0-191", AS_NOBODY)] {
        work.ok(&format!(
            r#"rm -f slowcall.data ready; touch go; echo {list} >cpus; unshare --mount sh -ec '
               for list in online present possible; do mount --bind cpus /sys/devices/system/cpu/$list; done
               exec taskset -c 0 {user} {RECORD} -- kernel_events move {last_cpu}' 2>&1"#
        ));
        assert_is_whole(&work, "slowcall.data");
    }
}

/// The allowance for perf's rings is shared by all of a user's processes, so this has a user of its own.
#[test]
#[ignore = "needs root"]
fn perf_rings_shrink_together_to_the_memory_that_may_be_locked() {
    let work = prepare(Work::new());
    work.workload("outliers");
    let user =
        format!("prlimit --memlock=0 setpriv --reuid={} --regid=65534 --clear-groups", 100_000 + std::process::id());
    // Of 516 KiB for each CPU, the first recorder takes 392, the second 104 and the third 20.
    let mut holders = Vec::new();
    for (number, lack) in
        ["", "only the innermost 2", "there are no samples;", "inferred from /proc"].into_iter().enumerate()
    {
        let (file, record) = (format!("{number}.data"), format!("XDG_CACHE_HOME= {user} {RECORD}"));
        let said = work.ok(&format!("{record} -o {file} -- kernel_events 2>&1"));
        assert!(said.contains(lack) && said.contains("ulimit -l") == (number > 0), "{number}: {said}");
        assert_eq!(has_samples(&work, &file), number < 2, "{number}: {said}");
        if number < 3 {
            assert_sleep_is_seen(&work, &file);
            holders.push(work.serve(&format!("{user} slowcall record -o holder{number} -- outliers 2>/dev/null")));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn bpf_forgets_the_processes_that_have_ended_in_a_pid_namespace() {
    let work = prepare(Work::new());
    work.ok(&format!("unshare --pid --fork --mount-proc {RECORD} -- kernel_events forks 8500 2>&1"));
    assert_is_whole(&work, "slowcall.data");
}

#[test]
#[ignore = "needs root"]
fn page_faults_are_told_from_other_time_in_the_kernel_without_its_symbols() {
    let work = Work::alone();
    work.workload("stalls");
    for (kind, cause, other) in [("page-faults", "page_faults", "kernel"), ("kernel", "kernel", "page_faults")] {
        // Without this mount, a low perf_event_paranoid would show the addresses even without CAP_SYSLOG.
        let said = work.ok(&format!(
            "head -n 1000 /proc/kallsyms | sed 's/^[0-9a-f]*/0000000000000000/' >hidden; unshare --mount sh -c '
             mount --bind hidden /proc/kallsyms && {IN_CONTAINER} slowcall record -o {kind} -- stalls {kind} 400' 2>&1"
        ));
        assert!(said.contains("stacks lack the kernel's functions"), "{said}");
        let time = |cause| parts(&work, kind, cause).iter().map(|part| int(&part["ns"])).max().unwrap_or(0);
        assert!(time(cause) > time(other), "{}", work.ok(&format!("slowcall explain {kind}")));
    }
}

pub const SIDECARS: &str = "./sidecar.sh own pod/app own own; ./sidecar.sh pod pod own own
                        ./sidecar.sh blind pod/app none own; ./sidecar.sh host pod none host";

/// `has_local_stat` says whether the kernel counts a cgroup's losses to the quotas above it.
pub fn check_sidecars(work: &Work, has_local_stat: bool) {
    let groups = |name: &str| {
        let throttled = parts(work, &format!("{name}.data"), "throttled");
        let mut groups: Vec<String> = throttled.iter().map(|part| part["resource"].as_str().unwrap().into()).collect();
        groups.dedup();
        groups
    };
    let warns = |name: &str| work.read(&format!("{name}.log")).contains("out of sight");
    assert_eq!(groups("own"), ["/../pod/app"]);
    assert_eq!(groups("pod"), ["above /../pod/app"][..usize::from(has_local_stat)]);
    assert!(matches!(&groups("host")[..], [group] if group.ends_with("/pod")), "{:?}", groups("host"));
    assert_eq!(["own", "pod", "blind", "host"].map(warns), [!has_local_stat, !has_local_stat, true, false]);
}

#[test]
#[ignore = "needs root"]
fn a_sidecar_sees_a_cpu_quota_or_says_that_it_cannot() {
    let work = prepare(Work::alone());
    work.ok(&format!("set -e; {SIDECARS}"));
    check_sidecars(&work, Quota::new().0.join("cpu.stat.local").exists());
}
