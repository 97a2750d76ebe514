//! Merges the summaries of recordings into one row for each function.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::Serialize;

use super::changes::Change;
use super::custom;
use super::profile::Sampled;
use super::rows::Rows;
use crate::base::histogram::{Histogram, bounds};
use crate::base::units::Nanos;
use crate::format::{Entry, Maps, Recording, Summary, Tally, Value};

const MAX_LOCKS: usize = 100;
const MAX_RECORDS: usize = 1000;

/// Takes recordings one at a time, so that only one need be in memory.
#[derive(Default)]
pub struct Merger {
    /// By module and name.
    functions: BTreeMap<(String, String), Tally>,
    skipped: BTreeSet<Skipped>,
    modules: BTreeSet<Module>,
    latencies: BTreeMap<String, Tally>,
    locks: Vec<Lock>,
    lost_calls: u64,
    lost_events: u64,
    cpu: Nanos,
    probes: Nanos,
    pauses: u64,
    longest_pause: Nanos,
    lost_hits: u64,
    bpf: Option<(Maps, u64)>,
    incomplete: bool,
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// The most time first.
    pub functions: Vec<Function>,
    pub skipped: Vec<Skipped>,
    pub modules: Vec<Module>,
    /// The kernel's, as if they were functions of the module `[kernel]`.
    pub latencies: Vec<Function>,
    /// The most time waited first.
    pub locks: Vec<Lock>,
    /// The CPU profile, if it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<Vec<Sampled>>,
    /// Against a baseline, if one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    pub lost_calls: u64,
    pub lost_events: u64,
    pub lost_hits: u64,
    /// These two come with eBPF programs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maps: Option<Maps>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bpf_faults: Option<u64>,
    pub complete: bool,
    /// The estimated share of the traced processes' CPU time that went to probes and kernel events.
    pub overhead: f64,
    pub pauses: u64,
    pub longest_pause_ns: Nanos,
    /// The calls that were counted and not timed, because the probes had run out of room.
    #[serde(skip)]
    pub untimed_calls: u64,
}

#[derive(Debug, Serialize)]
pub struct Function {
    pub name: String,
    pub module: String,
    pub calls: u64,
    /// Those that ended. The times are theirs, and are zero if there are none.
    pub timed_calls: u64,
    pub total_ns: Nanos,
    pub p50_ns: Nanos,
    pub p99_ns: Nanos,
    pub p999_ns: Nanos,
    pub max_ns: Nanos,
    pub retired: bool,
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

impl Function {
    pub fn new(name: String, module: String, tally: Tally) -> Self {
        Self {
            name,
            module,
            calls: tally.calls(),
            timed_calls: tally.histogram.count(),
            total_ns: tally.total_ns,
            p50_ns: tally.quantile(0.5).unwrap_or_default(),
            p99_ns: tally.quantile(0.99).unwrap_or_default(),
            p999_ns: tally.quantile(0.999).unwrap_or_default(),
            max_ns: tally.max().unwrap_or_default(),
            retired: tally.retired,
            histogram: None,
            buckets: tally.histogram,
        }
    }

    pub fn list_buckets(&self) -> Vec<Bucket> {
        let buckets = self.buckets.buckets().iter().map(|&(bucket, calls)| (bounds(bucket), calls));
        buckets.map(|((min_ns, max_ns), calls)| Bucket { min_ns, max_ns, calls }).collect()
    }
}

#[derive(Debug, Serialize)]
pub struct Lock {
    pub pid: u32,
    /// Of its futex, in hexadecimal.
    pub address: String,
    /// The one that waited longest.
    pub function: Option<String>,
    pub waits: u64,
    pub total_ns: Nanos,
    pub max_ns: Nanos,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Skipped {
    pub name: String,
    pub module: String,
    pub reason: String,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Module {
    pub name: String,
    pub path: String,
    pub build_id: String,
}

/// Lists each ring buffer's latest records, by their times.
fn add_records(maps: &mut Maps, rings: &[String], recording: &Recording, rows: &Rows) {
    if rings.is_empty() {
        return;
    }
    let (timeline, mut latest) = (recording.timeline(), vec![VecDeque::new(); rings.len()]);
    for hit in custom::hits(recording, &timeline, rows) {
        if let Some(records) = rings.iter().position(|name| **name == *hit.event).map(|ring| &mut latest[ring]) {
            records.drain(..records.len().saturating_sub(MAX_RECORDS - 1));
            records.push_back(hit);
        }
    }
    for (name, records) in rings.iter().zip(latest) {
        let entries = records
            .into_iter()
            .map(|hit| Entry { key: hit.time_ns.0.into(), value: hit.args.iter().map(Value::json).collect() });
        maps.0.entry(name.clone()).or_default().extend(entries);
    }
}

impl Merger {
    pub fn add(&mut self, recording: &Recording) {
        let rows = Rows::new(recording);
        self.locks.extend(recording.summary.locks.iter().map(|lock| Lock {
            pid: lock.pid,
            address: format!("{:#x}", lock.address),
            function: lock.function.map(|function| rows[rows.id(function)].name.clone()),
            waits: lock.waits,
            total_ns: lock.total_ns,
            max_ns: lock.max_ns,
        }));
        if let Some(bpf) = &recording.summary.bpf {
            let (maps, faults) = self.bpf.get_or_insert_default();
            *faults = faults.saturating_add(bpf.faults);
            bpf.maps.0.iter().for_each(|(name, entries)| maps.add(name, entries.iter().cloned()));
            add_records(maps, &bpf.rings, recording, &rows);
        }
        self.lost_hits = self.lost_hits.saturating_add(recording.summary.lost_hits);
        self.locks.sort_by_key(|lock| Reverse(lock.total_ns));
        self.locks.truncate(MAX_LOCKS);
        for row in rows.into_vec() {
            if let Some(reason) = row.skipped {
                self.skipped.insert(Skipped { name: row.name.clone(), module: row.module.clone(), reason });
            }
            if row.tally.calls() > 0 {
                self.functions.entry((row.module, row.name)).or_default().merge(&row.tally);
            }
        }
        let modules = recording.modules.values().cloned();
        self.modules.extend(modules.map(|module| Module {
            name: module.name,
            path: module.path,
            build_id: module.build_id,
        }));
        let summary = &recording.summary;
        self.lost_calls = self.lost_calls.saturating_add(summary.lost_calls);
        self.lost_events = self.lost_events.saturating_add(summary.lost_events);
        summary.latencies.iter().for_each(|(name, tally)| self.latencies.entry(name.clone()).or_default().merge(tally));
        self.cpu += summary.cpu_ns;
        self.probes += summary.probes_ns;
        self.pauses = self.pauses.saturating_add(summary.pauses);
        self.longest_pause = self.longest_pause.max(summary.longest_pause_ns);
        self.incomplete |= recording.flaw().is_some();
    }

    /// Notes a recording that could not be read.
    pub fn miss(&mut self) {
        self.incomplete = true;
    }

    pub fn finish(self) -> Report {
        let untimed_calls = self.functions.values().map(|tally| tally.untimed).fold(0, u64::saturating_add);
        let row = |((module, name), tally): ((String, String), Tally)| Function::new(name, module, tally);
        let mut functions: Vec<Function> = self.functions.into_iter().map(row).collect();
        functions.sort_by_key(|function| Reverse(function.total_ns));
        Report {
            functions,
            skipped: self.skipped.into_iter().collect(),
            modules: self.modules.into_iter().collect(),
            latencies: self
                .latencies
                .into_iter()
                .rev()
                .map(|(name, tally)| row((("[kernel]".into(), name), tally)))
                .collect(),
            locks: self.locks,
            samples: None,
            changes: None,
            lost_calls: self.lost_calls,
            lost_events: self.lost_events,
            lost_hits: self.lost_hits,
            bpf_faults: self.bpf.as_ref().map(|&(_, faults)| faults),
            maps: self.bpf.map(|(maps, _)| maps),
            complete: !self.incomplete,
            overhead: Summary { cpu_ns: self.cpu, probes_ns: self.probes, ..Summary::default() }.overhead(),
            pauses: self.pauses,
            longest_pause_ns: self.longest_pause,
            untimed_calls,
        }
    }
}
