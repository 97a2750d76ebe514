//! Finds the gaps in a recording in which a stall could hide. "No stall" is said only of a recording that has none.

use slowcall_format::base::histogram::bounds;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Recording, SnapshotReason};

use crate::index::functions::FunctionInfo;
use crate::thresholds::{MIN_CALLS, Usual};

/// Whether the histogram has a call that is long enough to be a stall, and shorter than `limit`.
fn has_outlier(info: &FunctionInfo, limit: Nanos) -> bool {
    Usual::of(&info.stats).is_some_and(|Usual { limit: threshold, .. }| {
        let mut buckets = info.stats.histogram.buckets().iter().map(|&(bucket, _)| bounds(bucket));
        threshold < limit && buckets.any(|(low, high)| high >= threshold && low < limit)
    })
}

/// Returns the reasons why a stall may have been missed, each as a clause about the recording. `functions` are the
/// functions that were searched.
pub fn find(recording: &Recording, functions: &[&FunctionInfo]) -> Vec<String> {
    let (summary, unwritten) = (&recording.summary, recording.summary.unwritten.unwrap_or_default());
    let mut reasons = Vec::new();
    let mut add = |holds: bool, reason: &str| reasons.extend(holds.then(|| reason.to_owned()));
    add(recording.why_incomplete().is_some(), "a part of the recording is missing");
    if summary.functions.is_empty() {
        add(true, "it has no call of any function");
    } else if functions.iter().any(|info| info.stats.calls() > 0) && functions.iter().all(|info| info.is_rare()) {
        add(true, &format!("no function has the {MIN_CALLS} calls that a typical time takes"));
    }
    add(!summary.shortfalls.is_empty(), "not everything was traced, as `slowcall report` tells");
    add(unwritten.functions > 0, "it had no room for every function's histogram");
    add(functions.iter().any(|info| info.stats.untimed > 0), "some calls were counted and not timed");

    // The histograms count every call, so missing calls matter only if a histogram has a slow one.
    let min_duration = recording.start.min_duration_ns;
    let lack = match &recording.start.flight {
        Some(flight) if flight.reason == SnapshotReason::Summary => Some("a summary has no single calls"),
        Some(flight) if flight.complete_from_ns > recording.start.time_ns => {
            Some("a snapshot has only the latest calls")
        }
        _ if summary.lost_calls > 0 => Some("some calls found no room in the rings"),
        _ if unwritten.calls > 0 => Some("the last calls found no room in the file"),
        _ => None,
    };
    if let Some(lack) = lack.filter(|_| functions.iter().any(|info| has_outlier(info, Nanos(u64::MAX)))) {
        add(true, &format!("the histograms have slow calls, but {lack}"));
    } else if functions.iter().any(|info| has_outlier(info, min_duration)) {
        add(true, &format!("the histograms have slow calls under the --min-duration of {min_duration}"));
    }
    reasons
}
