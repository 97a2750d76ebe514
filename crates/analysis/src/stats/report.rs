//! Merges the summaries of recordings into one row for each function.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Add;

use foldhash::HashMap;
use serde::Serialize;
use slowcall_format::base::histogram::{Histogram, bounds};
use slowcall_format::base::units::Nanos;
use slowcall_format::{BpfMaps, CallStats, ExchangeStats, LightCalls, MapEntry, Recording, Summary, Value};

use super::change::Change;
use super::cpu_profile::SampledFunction;
use super::host_outliers::{HostOutlier, HostPercentiles, MIN_HOSTS};
use crate::index::frames::QualifiedName;
use crate::index::functions::FunctionTable;
use crate::index::probe_events::{self, Hit};

/// What stands in place of a module where requests and dependencies are listed like functions.
pub const REQUESTS_MODULE: &str = "[requests]";
pub const DEPENDENCIES_MODULE: &str = "[dependencies]";

const MAX_LOCKS: usize = 100;
/// How many records of each eBPF ring buffer are listed.
const MAX_RECORDS: usize = 1000;

/// The running sum of some recordings' summaries, so that only one recording need be in memory at a time.
#[derive(Default)]
pub struct ReportMerger {
    functions: HashMap<QualifiedName, MergedFunction>,
    /// The hosts that are compared, by the numbers that [`HostPercentiles`] has for them.
    hosts: Vec<String>,
    skipped: BTreeSet<SkippedFunction>,
    modules: BTreeSet<ModuleReport>,
    latencies: BTreeMap<String, CallStats>,
    /// By listener, and by peer.
    requests: BTreeMap<String, CallStats>,
    dependencies: BTreeMap<String, CallStats>,
    locks: Vec<LockReport>,
    lost_calls: u64,
    lost_events: u64,
    /// Has only the times that the overhead is made of.
    cost: Summary,
    shortfalls: BTreeSet<String>,
    pauses: u64,
    longest_pause: Nanos,
    lost_hits: u64,
    /// The eBPF programs' maps, and how many of their runs were stopped.
    bpf: Option<(BpfMaps, u64)>,
    /// The records of eBPF ring buffers. They are concatenated, while the values of maps are added up.
    ring_records: BpfMaps,
    is_incomplete: bool,
    has_summary: bool,
    has_partial_figures: bool,
}

#[derive(Default)]
struct MergedFunction {
    stats: CallStats,
    by_host: HostPercentiles,
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// The function with the most total time is first.
    pub functions: Vec<FunctionReport>,
    /// The hosts on which a function is far slower than on most, the costliest first. None if there are too few hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub odd_hosts: Option<Vec<HostOutlier>>,
    pub skipped: Vec<SkippedFunction>,
    pub modules: Vec<ModuleReport>,
    /// The kernel's latencies, as if they were functions of the module `[kernel]`.
    pub latencies: Vec<FunctionReport>,
    /// The requests that the program served, for each listener, and those that it sent, for each peer. The row with the
    /// most total time is first.
    pub requests: Vec<ExchangeReport>,
    pub dependencies: Vec<ExchangeReport>,
    /// The lock with the most time waited is first.
    pub locks: Vec<LockReport>,
    /// The CPU profile, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<Vec<SampledFunction>>,
    /// The changes from a baseline, if one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    /// None if no recording has a summary, and so are `lost_events` and `lost_hits`.
    pub lost_calls: Option<u64>,
    pub lost_events: Option<u64>,
    pub lost_hits: Option<u64>,
    /// None unless eBPF programs ran, and so is `bpf_faults`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maps: Option<BpfMaps>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bpf_faults: Option<u64>,
    /// Whether every recording could be read whole.
    pub complete: bool,
    /// The estimated share of the traced processes' CPU time that went to probes, kernel events and the recorder,
    /// plus the share of their time that went to pauses. None if neither was measured.
    pub overhead: Option<f64>,
    /// Whether a recording lacks its last summary, so that from some time on only its kept calls are counted.
    pub partial_figures: bool,
    pub pauses: u64,
    pub longest_pause_ns: Nanos,
    /// How long the processes were paused, and how long they were traced, each summed over them. None if no
    /// recording has these figures.
    pub paused_ns: Option<Nanos>,
    pub traced_ns: Option<Nanos>,
    /// What was not traced, or only in part, and why.
    pub shortfalls: Vec<String>,
    /// The times that `overhead` is made of.
    #[serde(skip)]
    pub cost: Summary,
    /// The calls that were counted and not timed, because the probes had run out of room.
    #[serde(skip)]
    pub untimed_calls: u64,
}

#[derive(Debug, Serialize)]
pub struct FunctionReport {
    pub name: String,
    pub module: String,
    pub calls: u64,
    /// The calls that ended. The times below are those of these calls, and are zero if there are none.
    pub timed_calls: u64,
    pub total_ns: Nanos,
    pub p50_ns: Nanos,
    pub p99_ns: Nanos,
    pub p999_ns: Nanos,
    pub max_ns: Nanos,
    pub retired: bool,
    /// Whether it was switched off for a while, so that the calls of that time are missing.
    pub has_gaps: bool,
    /// `light` if a light probe counted some of the calls, and else `exact`.
    pub timing: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub light: Option<LightCalls>,
    /// For a function: from how long after the recording's start its calls were counted, and until when if it was retired.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_ns: Option<Nanos>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until_ns: Option<Nanos>,
    /// The buckets that aren't empty, if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub histogram: Option<Vec<Bucket>>,
    #[serde(skip)]
    pub buckets: Histogram,
}

#[derive(Debug, Serialize)]
pub struct Bucket {
    pub min_ns: Nanos,
    pub max_ns: Nanos,
    pub calls: u64,
}

impl FunctionReport {
    pub fn new(name: String, module: String, stats: CallStats) -> Self {
        Self {
            name,
            module,
            calls: stats.calls(),
            timed_calls: stats.histogram.count(),
            total_ns: stats.total_ns,
            p50_ns: stats.quantile(0.5).unwrap_or_default(),
            p99_ns: stats.quantile(0.99).unwrap_or_default(),
            p999_ns: stats.quantile(0.999).unwrap_or_default(),
            max_ns: stats.max().unwrap_or_default(),
            retired: stats.retired,
            has_gaps: stats.has_gaps,
            timing: stats.timing(),
            light: stats.light,
            from_ns: stats.from_ns,
            until_ns: stats.until_ns,
            histogram: None,
            buckets: stats.histogram,
        }
    }

    /// How many exactly timed calls would say as much of the percentiles as this row's calls do.
    pub fn effective_calls(&self) -> f64 {
        let all = self.timed_calls as f64;
        let Some(LightCalls { estimated, samples, .. }) = self.light else { return all };
        // Kish's effective sample size, where each sample weighs as much as the calls that it stands for.
        let (estimated, exact) = (estimated as f64, (all - estimated as f64).max(0.0));
        all * all / (exact + estimated * estimated / samples.max(1) as f64).max(all).max(1.0)
    }

    pub fn list_buckets(&self) -> Vec<Bucket> {
        let buckets = self.buckets.buckets().iter().map(|&(bucket, calls)| (bounds(bucket), calls));
        buckets.map(|((min_ns, max_ns), calls)| Bucket { min_ns, max_ns, calls }).collect()
    }
}

/// The fields of a function's row, whose name is the address, and the address again as `listener` or `peer`.
#[derive(Debug, Serialize)]
pub struct ExchangeReport {
    #[serde(flatten)]
    pub address: ServerAddress,
    #[serde(flatten)]
    pub row: FunctionReport,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ServerAddress {
    Listener(String),
    Peer(String),
}

fn exchange_rows(
    sums: BTreeMap<String, CallStats>,
    module: &str,
    address: fn(String) -> ServerAddress,
) -> Vec<ExchangeReport> {
    let row = |(name, stats): (String, _)| ExchangeReport {
        address: address(name.clone()),
        row: FunctionReport::new(name, module.into(), stats),
    };
    let mut rows = Vec::from_iter(sums.into_iter().map(row));
    rows.sort_by_key(|exchanges| Reverse(exchanges.row.total_ns));
    rows
}

#[derive(Debug, Serialize)]
pub struct LockReport {
    pub pid: u32,
    /// The address of the lock's futex, in hexadecimal.
    pub address: String,
    /// The function that waited longest.
    pub function: Option<String>,
    pub waits: u64,
    pub total_ns: Nanos,
    pub max_ns: Nanos,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct SkippedFunction {
    pub name: String,
    pub module: String,
    pub reason: String,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ModuleReport {
    pub name: String,
    pub path: String,
    pub build_id: String,
}

/// Lists each ring buffer's latest records, by their times.
fn ring_records(rings: &[String], recording: &Recording, functions: &FunctionTable) -> BpfMaps {
    if rings.is_empty() {
        return BpfMaps::default();
    }
    let (timeline, mut latest) = (recording.timeline(), vec![VecDeque::new(); rings.len()]);
    for hit in probe_events::hits(recording, &timeline, functions) {
        if let Some(records) = rings.iter().position(|name| **name == *hit.event).map(|ring| &mut latest[ring]) {
            records.drain(..records.len().saturating_sub(MAX_RECORDS - 1));
            records.push_back(hit);
        }
    }
    let entry = |hit: Hit| MapEntry { key: hit.time_ns.0.into(), value: hit.args.iter().map(Value::json).collect() };
    BpfMaps(rings.iter().cloned().zip(latest.into_iter().map(|hits| hits.into_iter().map(entry).collect())).collect())
}

impl ReportMerger {
    pub fn of(recording: &Recording) -> Self {
        let (functions, summary) = (FunctionTable::new(recording), &recording.summary);
        let lock = |lock: &slowcall_format::LockStats| LockReport {
            pid: lock.pid,
            address: format!("{:#x}", lock.address),
            function: lock.function.map(|function| functions[functions.key(function)].name.clone()),
            waits: lock.waits,
            total_ns: lock.total_ns,
            max_ns: lock.max_ns,
        };
        let modules = recording.modules.values().cloned();
        let mut merger = Self {
            modules: modules.map(|it| ModuleReport { name: it.name, path: it.path, build_id: it.build_id }).collect(),
            latencies: summary.latencies.clone(),
            locks: summary.locks.iter().map(lock).collect(),
            lost_calls: summary.lost_calls,
            lost_events: summary.lost_events,
            cost: summary.combine_costs(&Summary::default(), Nanos::add),
            shortfalls: summary.shortfalls.iter().cloned().collect(),
            pauses: summary.pauses,
            longest_pause: summary.longest_pause_ns,
            lost_hits: summary.lost_hits,
            bpf: summary.bpf.as_ref().map(|bpf| (bpf.maps.clone(), bpf.faults)),
            ring_records: summary
                .bpf
                .as_ref()
                .map(|bpf| ring_records(&bpf.rings, recording, &functions))
                .unwrap_or_default(),
            is_incomplete: recording.why_incomplete().is_some(),
            has_summary: recording.has_summary,
            has_partial_figures: recording.has_partial_figures(),
            ..Self::default()
        };
        ExchangeStats::add_by_server(&summary.requests, &mut merger.requests);
        ExchangeStats::add_by_server(&summary.dependencies, &mut merger.dependencies);
        for info in functions.into_vec() {
            if let Some(reason) = info.skipped {
                merger.skipped.insert(SkippedFunction { name: info.name.clone(), module: info.module.clone(), reason });
            }
            if info.stats.calls() > 0 {
                let name = QualifiedName { function: info.name, module: info.module, origin: info.origin };
                merger
                    .functions
                    .insert(name, MergedFunction { stats: info.stats, by_host: HostPercentiles::default() });
            }
        }
        merger
    }

    /// Adds another sum to this one. `host` is given if `other` is all of one host, which is then compared with the
    /// other hosts.
    pub fn absorb(&mut self, other: Self, host: Option<String>) {
        for (name, MergedFunction { stats, .. }) in other.functions {
            let sum = self.functions.entry(name).or_default();
            if host.is_some() {
                sum.by_host.add(self.hosts.len() as u32, &stats.histogram);
            }
            sum.stats.merge(&stats);
        }
        self.hosts.extend(host);
        self.skipped.extend(other.skipped);
        self.modules.extend(other.modules);
        for (sums, more) in [
            (&mut self.latencies, other.latencies),
            (&mut self.requests, other.requests),
            (&mut self.dependencies, other.dependencies),
        ] {
            more.into_iter().for_each(|(name, stats)| sums.entry(name).or_default().merge(&stats));
        }
        self.locks.extend(other.locks);
        self.locks.sort_by_key(|lock| Reverse(lock.total_ns));
        self.locks.truncate(MAX_LOCKS);
        if let Some((more, more_faults)) = other.bpf {
            let (maps, faults) = self.bpf.get_or_insert_default();
            *faults = faults.saturating_add(more_faults);
            more.0.into_iter().for_each(|(name, entries)| maps.add(&name, entries));
        }
        other
            .ring_records
            .0
            .into_iter()
            .for_each(|(name, more)| self.ring_records.0.entry(name).or_default().extend(more));
        self.lost_calls = self.lost_calls.saturating_add(other.lost_calls);
        self.lost_events = self.lost_events.saturating_add(other.lost_events);
        self.lost_hits = self.lost_hits.saturating_add(other.lost_hits);
        self.cost = self.cost.combine_costs(&other.cost, Nanos::add);
        self.shortfalls.extend(other.shortfalls);
        self.pauses = self.pauses.saturating_add(other.pauses);
        self.longest_pause = self.longest_pause.max(other.longest_pause);
        self.is_incomplete |= other.is_incomplete;
        self.has_summary |= other.has_summary;
        self.has_partial_figures |= other.has_partial_figures;
    }

    /// Records that a recording could not be read.
    pub fn mark_incomplete(&mut self) {
        self.is_incomplete = true;
    }

    pub fn finish(self) -> Report {
        let untimed_calls = self.functions.values().map(|sum| sum.stats.untimed).fold(0, u64::saturating_add);
        let mut sums = Vec::from_iter(self.functions);
        sums.sort_by(|(a_name, a), (b_name, b)| {
            let by_name = || (&a_name.module, &a_name.function).cmp(&(&b_name.module, &b_name.function));
            b.stats.total_ns.cmp(&a.stats.total_ns).then_with(by_name)
        });
        let mut outliers = Vec::from_iter(sums.iter().flat_map(|(name, sum)| sum.by_host.outliers(name, &self.hosts)));
        outliers.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        let cost @ Summary { paused_ns, traced_ns, .. } = self.cost;
        Report {
            functions: sums
                .into_iter()
                .map(|(name, sum)| FunctionReport::new(name.function, name.module, sum.stats))
                .collect(),
            odd_hosts: (self.hosts.len() >= MIN_HOSTS).then_some(outliers),
            skipped: self.skipped.into_iter().collect(),
            modules: self.modules.into_iter().collect(),
            latencies: self
                .latencies
                .into_iter()
                .rev()
                .map(|(name, stats)| FunctionReport::new(name, "[kernel]".into(), stats))
                .collect(),
            requests: exchange_rows(self.requests, REQUESTS_MODULE, ServerAddress::Listener),
            dependencies: exchange_rows(self.dependencies, DEPENDENCIES_MODULE, ServerAddress::Peer),
            locks: self.locks,
            samples: None,
            changes: None,
            lost_calls: self.has_summary.then_some(self.lost_calls),
            lost_events: self.has_summary.then_some(self.lost_events),
            lost_hits: self.has_summary.then_some(self.lost_hits),
            bpf_faults: self.bpf.as_ref().map(|&(_, faults)| faults),
            maps: self.bpf.map(|(maps, _)| BpfMaps(maps.0.into_iter().chain(self.ring_records.0).collect())),
            complete: !self.is_incomplete,
            overhead: cost.known_overhead(),
            partial_figures: self.has_partial_figures,
            pauses: self.pauses,
            longest_pause_ns: self.longest_pause,
            paused_ns: (traced_ns.0 > 0).then_some(paused_ns),
            traced_ns: (traced_ns.0 > 0).then_some(traced_ns),
            shortfalls: self.shortfalls.into_iter().collect(),
            cost,
            untimed_calls,
        }
    }
}
