//! The metrics, by name. Users' dashboards depend on these names and labels.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::ops::Range;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use slowcall_format::base::histogram::bounds;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallStats, ExchangeStats, Summary};
use slowcall_recorder::LiveStats;

/// The recorder's own buckets from 64 ns to 69 s are exported, so that a quantile comes out as in `report`.
const BUCKETS: Range<u16> = 31..272;
const MAX_FUNCTIONS: usize = 200;

/// The name and the module of each function that has had a histogram. It keeps that in all later scrapes.
pub type ExportedFunctions = HashSet<(String, String)>;

#[derive(Debug)]
pub struct Families {
    /// Each function's labels, which are its name and module, and its calls.
    functions: Vec<([(&'static str, String); 2], CallStats)>,
    /// How many functions have no histogram because there are too many.
    left_out: usize,
    summary: Summary,
    retired: u64,
    snapshots: u64,
    failed_snapshots: u64,
}

fn seconds(time: Nanos) -> f64 {
    time.0 as f64 / 1e9
}

fn encode_histogram(mut encoder: MetricEncoder<'_>, stats: &CallStats) -> fmt::Result {
    let edges = BUCKETS.map(|bucket| seconds(bounds(bucket).1 + Nanos(1))).chain([f64::INFINITY]);
    let mut buckets: Vec<(f64, u64)> = edges.map(|edge| (edge, 0)).collect();
    for &(bucket, count) in stats.histogram.buckets() {
        let sum = &mut buckets[usize::from(bucket.clamp(BUCKETS.start, BUCKETS.end) - BUCKETS.start)].1;
        *sum = sum.saturating_add(count);
    }
    encoder.encode_histogram::<NoLabelSet>(seconds(stats.total_ns), stats.histogram.count(), &buckets, None)
}

impl Families {
    pub fn new(stats: LiveStats, exported: &mut ExportedFunctions) -> Self {
        let LiveStats { mut functions, summary, retired, snapshots, failed_snapshots, .. } = stats;
        let named = functions.len();
        // If there are too many functions, those that were never called must not take up the room.
        functions.retain(|figure| {
            let key = (figure.name.clone(), figure.module.clone());
            let is_wanted = named <= MAX_FUNCTIONS || figure.stats.calls() > 0;
            exported.contains(&key) || (is_wanted && exported.len() < MAX_FUNCTIONS && exported.insert(key))
        });
        let left_out = named - functions.len();
        let labelled =
            functions.into_iter().map(|figure| ([("function", figure.name), ("module", figure.module)], figure.stats));
        Self { functions: labelled.collect(), left_out, summary, retired, snapshots, failed_snapshots }
    }
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (summary, help) = (&self.summary, "How long the calls of a function took.");
        let mut family =
            encoder.encode_descriptor("slowcall_call_duration_seconds", help, None, MetricType::Histogram)?;
        for (labels, stats) in &self.functions {
            encode_histogram(family.encode_family(labels)?, stats)?;
        }
        for (name, help, label, exchanges) in [
            ("slowcall_request_duration_seconds", "How long the program took to reply.", "listener", &summary.requests),
            ("slowcall_dependency_duration_seconds", "How long a peer took to reply.", "peer", &summary.dependencies),
        ] {
            let (mut family, mut sums) =
                (encoder.encode_descriptor(name, help, None, MetricType::Histogram)?, BTreeMap::new());
            ExchangeStats::add_by_server(exchanges, &mut sums);
            for (address, stats) in sums {
                encode_histogram(family.encode_family(&[(label, address)])?, &stats)?;
            }
        }

        for (name, help, value) in [
            ("slowcall_target_cpu_seconds", "CPU time of the traced processes.", seconds(summary.cpu_ns)),
            (
                "slowcall_overhead_seconds",
                "The estimated part of that CPU time that went to tracing.",
                seconds(summary.probes_ns),
            ),
            (
                "slowcall_recorder_cpu_seconds",
                "CPU time of the recorder, since it began to trace.",
                seconds(summary.recorder_ns),
            ),
            (
                "slowcall_lost_calls",
                "Calls that should have been kept one by one and were not.",
                summary.lost_calls as f64,
            ),
            ("slowcall_pauses", "Times that slowcall held a process still.", summary.pauses as f64),
            (
                "slowcall_paused_seconds",
                "Time that processes were held still, summed over them.",
                seconds(summary.paused_ns),
            ),
            (
                "slowcall_traced_seconds",
                "Time that processes were traced, summed over them.",
                seconds(summary.traced_ns),
            ),
            ("slowcall_snapshots", "Snapshots that were written.", self.snapshots as f64),
            ("slowcall_failed_snapshots", "Snapshots that could not be written.", self.failed_snapshots as f64),
        ] {
            encoder
                .encode_descriptor(name, help, None, MetricType::Counter)?
                .encode_counter::<NoLabelSet, _, f64>(&value, None)?;
        }
        for (name, help, value) in [
            (
                "slowcall_overhead_ratio",
                "The estimated share of time that went to probes, the recorder and pauses, since it began.",
                summary.known_overhead().unwrap_or(f64::NAN),
            ),
            (
                "slowcall_retired_functions",
                "Functions that are no longer timed, to hold the budget.",
                self.retired as f64,
            ),
            (
                "slowcall_omitted_functions",
                "Named functions that have no histogram here, because there are too many.",
                self.left_out as f64,
            ),
        ] {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        Ok(())
    }
}
