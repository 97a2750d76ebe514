//! Stalls planted in Debian's Redis under load, which is attached to with the default options.

use std::collections::BTreeMap;
use std::time::Duration;

use nix::sys::signal::Signal;
use slowcall_format::{EventKind, Recording};
use slowcall_recorder::sys::procfs;

use crate::process::recording::flight::snapshots;
use crate::support::*;

struct Redis<'a> {
    work: &'a Work,
    server: Running,
    cli: String,
    port: u16,
}

impl<'a> Redis<'a> {
    fn start(work: &'a Work, options: &str) -> Self {
        let port = free_port();
        let (server, cli) = work.redis(port, &format!("--enable-debug-command local {options}"));
        Self { work, server, cli, port }
    }

    fn run(&self, command: &str) -> String {
        self.work.ok(&format!("{} {command}", self.cli))
    }

    /// Attaches while Redis is under load, and records what `plant` does to it.
    fn record(&self, plant: impl FnOnce()) {
        let _load =
            self.work.start(&format!("redis-benchmark -h 127.0.0.1 -p {} -q -l -t set,get >/dev/null", self.port));
        let mut recorder = self.work.attach(self.server.pid(), "");
        // For the governor to retire what it would in production.
        std::thread::sleep(Duration::from_secs(2));
        plant();
        // The recorder may warn that a child which is busy saving could not unmap slowcall's memory yet.
        recorder.signal(Signal::SIGINT);
        assert_eq!(recorder.finish().0, 0);
    }
}

#[test]
fn deleting_a_big_set() {
    let work = Work::alone();
    let redis = Redis::start(&work, "");
    work.ok(&format!("seq 500000 | sed 's/^/SADD big member:/' | {} --pipe", redis.cli));
    redis.record(|| assert_eq!(redis.run("del big"), "1\n"));
    work.planted(|part| {
        let path = path_of(part);
        part["cause"] == "cpu" && path.contains(&"delGenericCommand") && path.contains(&"dictRelease")
    });
}

/// A writer can't hold up every disk, so the wait for it need not be the longest part of any stall.
#[test]
fn syncing_every_write_beside_a_heavy_writer() {
    let work = Work::alone();
    let redis = Redis::start(&work, "--appendonly yes --appendfsync always");
    redis.record(|| drop(work.ok("dd if=/dev/zero of=ballast bs=1M count=1000 conv=fsync && rm ballast")));
    // The syncs have one root cause, so `explain` shows only the worst. An export has each.
    let stalls = work.ok("slowcall export --format otlp -o -");
    let is_sync_of_the_log = |part: &str| {
        ["waiting for the disk on", "/appendonly.aof", "flushAppendOnlyFile"].iter().all(|it| part.contains(it))
    };
    assert!(stalls.split('"').any(is_sync_of_the_log), "{}", work.ok("slowcall explain"));
}

#[test]
#[ignore = "needs root"]
fn forking_with_gigabytes_of_keys() {
    let work = Work::alone();
    let redis = Redis::start(&work, "");
    redis.run("debug populate 2500000 key 1000");
    redis.record(|| drop(redis.run("bgsave && sleep 1.5")));
    work.planted(|part| {
        part["cause"] == "kernel"
            && path_of(part).contains(&"redisFork")
            && part["kernel_path"].to_string().contains("copy_")
    });
}

#[test]
#[ignore = "needs root"]
fn busy_processes_on_its_cpu() {
    let work = Work::alone();
    let redis = Redis::start(&work, "--server_cpulist 0");
    redis.record(|| {
        drop(work.run("for hog in 1 2 3 4 5 6; do timeout 1 taskset -c 0 sha256sum /dev/zero & done; wait"))
    });
    work.planted(|part| part["cause"] == "preempted");
    // `explain` has only the worst few of these many waits, and the machine's own threads may have had a part in those.
    let mut taken = BTreeMap::<String, u64>::new();
    for event in events(&Recording::open(&work.path("slowcall.data")).unwrap()) {
        if let EventKind::OffCpu(wait) = event.kind
            && let Some(taker) = wait.preempted_by
        {
            *taken.entry(taker.name).or_default() += wait.ready.0;
        }
    }
    taken.remove("redis-benchmark");
    assert_eq!(taken.iter().max_by_key(|&(_, time)| time).unwrap().0, "sha256sum", "{taken:?}");
}

#[test]
#[ignore = "needs root"]
fn a_cpu_quota() {
    let work = Work::alone();
    let redis = Redis::start(&work, "");
    redis.record(|| {
        let quota = Quota::new();
        work.ok(&format!("echo {} >{}/cgroup.procs && sleep 1", redis.server.pid(), quota.0.display()));
    });
    work.planted(|part| {
        part["cause"] == "throttled" && part["resource"].as_str().is_some_and(|group| group.contains("slowcall-test"))
    });
}

/// The machine may deny Redis a CPU for a while, and the recording then shows that.
#[test]
fn an_idle_server_has_no_stall_of_its_own() {
    let work = Work::alone();
    let redis = Redis::start(&work, "");
    work.ok(&format!("slowcall record -p {} --duration 3s 2>&1", redis.server.pid()));
    let (explained, shown) = (work.json("explain"), work.ok("slowcall explain"));
    let stalls = list(&explained["stalls"]);
    // Redis wakes ten times a second, and none of those waits for work may count.
    assert!(stalls.iter().all(may_be_the_machine), "{shown}");
    assert!(!stalls.is_empty() || shown.contains("serverCron"), "{shown}");
}

#[test]
fn redis_under_load_yields_a_snapshot_of_the_one_big_del() {
    let (work, port) = (Work::new(), free_port());
    let (server, cli) = work.redis(port, "");
    work.ok(&format!("seq 500000 | sed 's/^/SADD big member:/' | {cli} --pipe"));
    let _load = work.start(&format!("redis-benchmark -h 127.0.0.1 -p {port} -q -l -t set,get >/dev/null"));
    let mut recorder = work.attach(server.pid(), "--when 'processCommand > 20ms' --keep 1000");
    eventually("the load is traced", || {
        work.ok(&format!("slowcall snapshot {}", server.pid()));
        work.report().count("processCommand") > 50_000
    });
    assert_eq!(work.ok(&format!("{cli} del big")), "1\n");
    recorder.signal(Signal::SIGINT);
    recorder.finish();
    assert!(procfs::live_state(&procfs::process_dir(server.pid())).is_some());

    // On a busy machine other commands can take 20 ms too.
    let is_del = |path: &&String| {
        let stalls = work.json(&format!("explain --function processCommand {path}"))["stalls"].clone();
        // The DEL makes new code hot, so slowcall may pause Redis within it to change patches. A pause has no path
        // below the stall's function, and on a busy machine it can be the longest part.
        let mut longest_parts = list(&stalls)
            .iter()
            .filter_map(|stall| list(&stall["causes"]).iter().find(|part| part["cause"] != "tracer"));
        longest_parts.any(|part| path_of(part).contains(&"delGenericCommand"))
    };
    let all = snapshots(&work);
    let found = all.iter().rev().find(is_del).expect("no snapshot has the DEL");
    assert_eq!(
        Recording::read_start(found.as_ref()).unwrap().flight.unwrap().outlier.unwrap().rule,
        "processCommand > 20ms"
    );
}
