//! Counts a function's kept calls, or the listed requests, in a grid of time and latency.

use std::cmp::Reverse;
use std::collections::HashMap;

use rayon::prelude::*;
use slowcall_format::base::histogram::bucket_of;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, EventTag, FunctionId};

use crate::index::functions::FunctionKey;
use crate::index::recording::RecordingIndex;

pub const COLUMNS: u64 = 120;
/// How many of a histogram's buckets make a row.
pub const BUCKETS_PER_ROW: u16 = 2;
const MAX_SLOWEST: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CellPosition {
    /// By the time at which a call began.
    pub column: u16,
    /// By its duration.
    pub row: u16,
}

#[derive(Clone)]
pub struct HeatmapCell {
    pub calls: u64,
    pub slowest: Call,
}

#[derive(Clone, Default)]
pub struct Heatmap {
    pub cells: HashMap<CellPosition, HeatmapCell>,
    /// The function's slowest calls, the slowest first.
    pub slowest: Vec<Call>,
}

impl Heatmap {
    /// `time` is that of the whole map.
    fn add(&mut self, call: &Call, time: Interval) {
        let column = ((call.start - time.start).0 as f64 / time.duration().0 as f64 * COLUMNS as f64) as u64;
        let (column, row) = (column.min(COLUMNS - 1) as u16, bucket_of(call.duration) / BUCKETS_PER_ROW);
        self.count(CellPosition { column, row }, 1, call);
        self.keep_if_slowest(call);
    }

    fn merge(&mut self, more: &Self) {
        more.cells.iter().for_each(|(&position, cell)| self.count(position, cell.calls, &cell.slowest));
        more.slowest.iter().for_each(|call| self.keep_if_slowest(call));
    }

    fn count(&mut self, position: CellPosition, calls: u64, slowest: &Call) {
        let cell = self.cells.entry(position).or_insert(HeatmapCell { calls: 0, slowest: *slowest });
        cell.calls += calls;
        if rank(slowest) < rank(&cell.slowest) {
            cell.slowest = *slowest;
        }
    }

    fn keep_if_slowest(&mut self, call: &Call) {
        if self.slowest.get(MAX_SLOWEST - 1).is_none_or(|last| rank(call) < rank(last)) {
            self.slowest.insert(self.slowest.partition_point(|other| rank(other) < rank(call)), *call);
            self.slowest.truncate(MAX_SLOWEST);
        }
    }
}

fn rank(call: &Call) -> (Reverse<Nanos>, Nanos) {
    (Reverse(call.duration), call.start)
}

/// Makes a heat map for each of these functions, over the whole recording.
pub fn build(index: &RecordingIndex<'_>, functions: &[FunctionKey]) -> Vec<Heatmap> {
    let time = index.recorded_time();
    let mut positions = vec![None; index.functions.iter().count()];
    functions.iter().zip(0..).for_each(|(function, position)| positions[function.0 as usize] = Some(position));
    let add = |all: &mut Vec<Heatmap>, call: &Call| {
        if let Some(heatmap) =
            positions[index.functions.key(call.function).0 as usize].map(|position: usize| &mut all[position])
        {
            heatmap.add(call, time);
        }
    };
    let none = || vec![Heatmap::default(); functions.len()];
    let scan = |mut all, chunk| {
        index.call_index.scan(chunk, |call| add(&mut all, call));
        all
    };
    let merge = |mut all: Vec<Heatmap>, more: Vec<Heatmap>| {
        all.iter_mut().zip(more).for_each(|(heatmap, more)| heatmap.merge(&more));
        all
    };
    let mut all = index.call_index.chunks_in(Interval::ALL).into_par_iter().fold(none, scan).reduce(none, merge);
    index.call_index.late_in(Interval::ALL).for_each(|call| add(&mut all, call));
    all
}

/// Makes a heat map of the requests that have events. Each stands in it as a call of [`FunctionId::REQUEST`].
pub fn of_requests(index: &RecordingIndex<'_>) -> Heatmap {
    let time = index.recorded_time();
    let scan = |mut heatmap: Heatmap, chunk| {
        index.recording.read_events(index.timeline, chunk, |event| {
            if let Some(exchange) = (event.tag == EventTag::Request).then(|| event.exchange()).flatten() {
                let end = if exchange.ended_by.is_some() { CallEnd::Return } else { CallEnd::Open };
                let (thread, start, duration) = (event.thread, event.start, event.end - event.start);
                heatmap.add(&Call { thread, function: FunctionId::REQUEST, start, duration, depth: 0, end }, time);
            }
            false
        });
        heatmap
    };
    let merge = |mut heatmap: Heatmap, more: Heatmap| {
        heatmap.merge(&more);
        heatmap
    };
    (0..index.timeline.event_chunks()).into_par_iter().fold(Heatmap::default, scan).reduce(Heatmap::default, merge)
}
