//! Compares a slow call with a typical call of the same function, path by path.

use std::cmp::Reverse;
use std::collections::HashMap;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd};

use crate::index::functions::FunctionKey;
use crate::index::intervals::{self, HasInterval};
use crate::index::recording::RecordingIndex;
use crate::stats::call_paths::CallPaths;

/// A typical call is looked for in this many chunks, the nearest in time first.
const CHUNKS_SEARCHED: usize = 32;
/// A call is typical if it differs from the median by less than this factor.
const TOLERANCE: f64 = 1.25;
const MAX_LINES: usize = 60;
/// A path is marked if its self time differs by more than the whole difference divided by this.
const MARK_DIVISOR: u64 = 10;

pub struct CallDiff {
    /// None if no typical call was kept, as when typical calls are shorter than `--min-duration`.
    pub typical: Option<Call>,
    /// In preorder. Among the callees of one path, the one that differs most is first.
    pub lines: Vec<DiffLine>,
    /// How many paths are not among `lines`.
    pub left_out: usize,
    /// For how long slowcall had the thread paused during the slow call. That is within the lines' times.
    pub paused: Nanos,
}

/// The totals of one path within one of the two calls.
#[derive(Clone, Copy, Default)]
pub struct PathTimes {
    pub calls: u64,
    pub total: Nanos,
    pub self_time: Nanos,
}

#[derive(Clone, Copy)]
pub struct DiffLine {
    pub function: FunctionKey,
    pub depth: usize,
    pub slow: PathTimes,
    pub typical: PathTimes,
    /// Whether much of the difference is in this function itself, and is not a pause by slowcall.
    pub is_marked: bool,
}

impl DiffLine {
    fn weight(&self) -> (u64, Nanos) {
        (self.slow.total.0.abs_diff(self.typical.total.0), self.slow.total)
    }
}

/// A kept call of the same function that took about the median time, from as near to `slow` as possible.
fn find_typical(index: &RecordingIndex<'_>, slow: &Call) -> Option<Call> {
    let (function, median) = (index.functions.key(slow.function), index.functions.of(slow).typical()?);
    let distance_from_median = |call: &Call| (call.duration.0.max(1) as f64 / median.0.max(1) as f64).ln().abs();
    // A call at the same depth is likely to have the same callers, and so the same job.
    let penalty =
        |call: &Call| distance_from_median(call) + if call.depth == slow.depth { 0.0 } else { TOLERANCE.ln() };
    let mut best: Option<Call> = None;
    let consider = |best: &mut Option<Call>, call: &Call| {
        let is_candidate = index.functions.key(call.function) == function && call.end != CallEnd::Open && call != slow;
        if is_candidate
            && distance_from_median(call) < TOLERANCE.ln()
            && best.is_none_or(|best| penalty(call) < penalty(&best))
        {
            *best = Some(*call);
        }
    };
    index.call_index.late_in(Interval::ALL).for_each(|call| consider(&mut best, call));
    let mut chunks = index.call_index.chunks_in(Interval::ALL);
    chunks.sort_by_key(|chunk| intervals::distance(chunk.time, slow.start));
    for &chunk in chunks.iter().take(CHUNKS_SEARCHED) {
        index.call_index.scan(chunk, |call| consider(&mut best, call));
        if best.is_some_and(|best| best.depth == slow.depth) {
            break;
        }
    }
    best
}

pub fn compare_with_typical(index: &RecordingIndex<'_>, slow: &Call) -> CallDiff {
    let typical = find_typical(index, slow);
    let mut paths = CallPaths::default();
    // Both calls go into one tree of paths, so that a path has the same index for both. Its totals are taken out after
    // each.
    let mut add = |call: Option<&Call>| -> Vec<PathTimes> {
        if let Some(call) = call {
            index.call_index.walk_under(call, &mut paths.adder(Nanos(0), |call| index.functions.key(call.function).0));
        }
        let sides = paths.all.iter_mut().map(|path| PathTimes {
            calls: std::mem::take(&mut path.calls),
            total: std::mem::take(&mut path.total),
            self_time: std::mem::take(&mut path.self_time),
        });
        sides.collect()
    };
    let (slow_sides, typical_sides) = (add(Some(slow)), add(typical.as_ref()));
    let whole = slow.duration.0.abs_diff(typical.map_or(0, |typical| typical.duration.0));
    let pauses = index.pauses.touching(slow.interval()).filter(|(_, pause)| pause.applies_to(slow.thread));
    let paused: Nanos = pauses.map(|(time, _)| time.intersection(slow.interval()).duration()).sum();
    let mut lines: Vec<DiffLine> = Vec::new();
    for (index, (path, typical)) in paths.all.iter().zip(typical_sides).enumerate() {
        let slow = slow_sides.get(index).copied().unwrap_or_default();
        let depth = path.caller.map_or(0, |caller| lines[caller as usize].depth + 1);
        let difference = slow.self_time.0.abs_diff(typical.self_time.0);
        let is_marked =
            difference > whole / MARK_DIVISOR && !(paused.0 / 2..paused.0.saturating_mul(2)).contains(&difference);
        lines.push(DiffLine { function: FunctionKey(path.function), depth, slow, typical, is_marked });
    }

    // Pick the paths that differ most, each only once its caller has been picked.
    let mut callees: HashMap<Option<usize>, Vec<usize>> = HashMap::new();
    paths
        .all
        .iter()
        .zip(0..)
        .for_each(|(path, index)| callees.entry(path.caller.map(|caller| caller as usize)).or_default().push(index));
    let callees_of = |index| callees.get(&index).into_iter().flatten().copied();
    let mut frontier: std::collections::BinaryHeap<_> =
        callees_of(None).map(|index| (lines[index].weight(), index)).collect();
    let mut shown = Vec::new();
    while let Some((_, index)) = frontier.pop().filter(|_| shown.len() < MAX_LINES) {
        shown.push(index);
        frontier.extend(callees_of(Some(index)).map(|index| (lines[index].weight(), index)));
    }
    let preorder_key = |&index: &usize| {
        let up = std::iter::successors(Some(index), |&index| Some(paths.all[index].caller? as usize));
        Vec::from_iter(up.map(|index| (Reverse(lines[index].weight()), index))).into_iter().rev().collect::<Vec<_>>()
    };
    shown.sort_by_cached_key(preorder_key);
    CallDiff {
        typical,
        paused,
        left_out: lines.len() - shown.len(),
        lines: shown.into_iter().map(|index| lines[index]).collect(),
    }
}
