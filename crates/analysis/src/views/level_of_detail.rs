//! Reduces the calls of an interval to the detail that a screen can show, by merging those that are too short to tell
//! apart into one bar. Each chunk's coarse bars are made only once and kept, so a wide view decodes no calls.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use rayon::prelude::*;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, FunctionId, ThreadId};

use crate::index::call_index::CallChunk;
use crate::index::intervals::HasInterval;
use crate::index::recording::RecordingIndex;

/// Deeper calls are left out.
pub const MAX_DEPTH: u32 = 200;
/// A chunk's coarse bars have at least this many columns.
const COLUMNS: u64 = 64;

/// One call, or several short calls at one depth.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bar {
    pub time: Interval,
    pub count: u64,
    /// The function of the longest call.
    pub function: FunctionId,
    /// The duration of the longest call.
    pub longest: Nanos,
    /// How the longest call ended.
    pub ending: CallEnd,
    /// The depth of the longest call. That is also the bar's lane, unless it lies within a light function's call.
    pub depth: u32,
}

impl Bar {
    fn absorb(&mut self, other: &Self) {
        let longest = if other.longest > self.longest { *other } else { *self };
        *self = Self { time: self.time.hull(other.time), count: self.count + other.count, ..longest };
    }
}

/// For each thread, the bars at each depth.
pub struct Bars {
    pub lanes: BTreeMap<ThreadId, Vec<Vec<Bar>>>,
    /// Whether calls deeper than [`MAX_DEPTH`] were left out.
    pub has_deeper: bool,
    /// The binary logarithm of the resolution.
    power: u32,
}

impl Bars {
    fn new(power: u32) -> Self {
        Self { lanes: BTreeMap::new(), has_deeper: false, power }
    }

    /// Calls that are shorter than this may be merged.
    pub fn resolution(&self) -> Nanos {
        Nanos(1 << self.power)
    }

    /// The calls that last at least the resolution, and so have a bar of their own.
    pub fn long_calls(&self) -> impl Iterator<Item = Call> {
        self.iter().filter(|(.., bar)| bar.longest >= self.resolution()).map(|(thread, bar)| Call {
            thread,
            function: bar.function,
            start: bar.time.start,
            duration: bar.longest,
            depth: bar.depth,
            end: bar.ending,
        })
    }

    fn iter(&self) -> impl Iterator<Item = (ThreadId, &Bar)> {
        self.lanes.iter().flat_map(|(&thread, lanes)| lanes.iter().flatten().map(move |bar| (thread, bar)))
    }

    fn add_call(&mut self, call: &Call) {
        let Call { function, duration: longest, end: ending, depth, .. } = *call;
        self.add(call.thread, &Bar { time: call.interval(), count: 1, function, longest, ending, depth });
    }

    #[inline]
    fn add(&mut self, thread: ThreadId, bar: &Bar) {
        let depth = bar.depth;
        if depth > MAX_DEPTH {
            return self.has_deeper = true;
        }
        let (power, lanes) = (self.power, self.lanes.entry(thread).or_default());
        if lanes.len() <= depth as usize {
            lanes.resize(depth as usize + 1, Vec::new());
        }
        // Merge the two if both are shorter than the resolution, and they start in the same column.
        match lanes[depth as usize].last_mut() {
            Some(last) if (last.longest.0 | bar.longest.0 | (last.time.start.0 ^ bar.time.start.0)) >> power == 0 => {
                last.absorb(bar)
            }
            _ => lanes[depth as usize].push(*bar),
        }
    }

    /// Puts each lane in order, and joins the short bars that touch and look alike.
    fn join_neighbours(&mut self) {
        let resolution = self.resolution();
        for lane in self.lanes.values_mut().flatten() {
            lane.sort_by_key(|bar| (bar.time.start, Reverse(bar.time.end)));
            lane.dedup_by(|next, last| {
                let is_alike = next.function == last.function || next.time.start - last.time.start < resolution;
                let joins = is_alike
                    && next.longest.max(last.longest) < resolution
                    && next.time.start - last.time.end < resolution;
                if joins {
                    last.absorb(next);
                }
                joins
            });
        }
    }
}

/// A light function has no frame, so its callees have the same depth as its own call. This moves them, and all below them,
/// down a lane. Each lane is in the order of the starts.
fn lower_callees_of_light_calls(lanes: &mut Vec<Vec<Bar>>, resolution: Nanos) {
    let mut lane = 0;
    while lane < lanes.len().min(MAX_DEPTH as usize) {
        let mut callers: Vec<Interval> = Vec::new();
        for pair in lanes[lane].windows(2).filter(|pair| pair[0].longest >= resolution) {
            if is_within(pair[0].time, &pair[1]) && callers.last().is_none_or(|&outer| !is_within(outer, &pair[0])) {
                callers.push(pair[0].time);
            }
        }
        if !callers.is_empty() {
            let is_callee = |bar: &mut Bar| {
                let before = callers.partition_point(|caller| caller.start <= bar.time.start);
                callers[..before].last().is_some_and(|&caller| is_within(caller, bar))
            };
            let mut lowered = Vec::new();
            for bars in &mut lanes[lane..] {
                let next = bars.extract_if(.., is_callee).collect();
                bars.append(&mut std::mem::replace(&mut lowered, next));
                bars.sort_by_key(|bar| (bar.time.start, Reverse(bar.time.end)));
            }
            lanes.extend(Some(lowered).filter(|bars| !bars.is_empty()));
        }
        lane += 1;
    }
}

fn is_within(caller: Interval, bar: &Bar) -> bool {
    caller.start <= bar.time.start && bar.time.end < caller.end
}

/// The coarse bars of each of a recording's chunks, which are made when they are first needed.
pub struct Overview(Vec<OnceLock<Bars>>);

impl Overview {
    pub fn new(index: &RecordingIndex<'_>) -> Self {
        Self((0..index.timeline.call_chunks()).map(|_| OnceLock::new()).collect())
    }

    /// Makes all the coarse bars ahead of time, on this thread alone.
    pub fn prepare(&self, index: &RecordingIndex<'_>) {
        index.call_index.chunks_in(Interval::ALL).into_iter().for_each(|chunk| _ = self.coarse(index, chunk));
    }

    fn coarse(&self, index: &RecordingIndex<'_>, chunk: CallChunk) -> &Bars {
        self.0[chunk.number].get_or_init(|| {
            let mut bars = Bars::new(coarse_power(chunk));
            index.call_index.scan(chunk, |call| bars.add_call(call));
            bars.lanes.values_mut().flatten().for_each(Vec::shrink_to_fit);
            bars
        })
    }

    /// The bars of the calls that touch `time`, for a picture that is `columns` wide.
    pub fn bars(&self, index: &RecordingIndex<'_>, time: Interval, columns: u64) -> Bars {
        let power = (time.duration().0 / columns.max(1)).checked_next_power_of_two().map_or(63, u64::ilog2);
        let of_chunk = |chunk: CallChunk| {
            let mut bars = Bars::new(power);
            if coarse_power(chunk) <= power {
                let coarse = self.coarse(index, chunk);
                bars.has_deeper = coarse.has_deeper;
                let seen = coarse.iter().filter(|(.., bar)| bar.time.touches(time));
                seen.for_each(|(thread, bar)| bars.add(thread, bar));
            } else {
                index.call_index.scan(chunk, |call| {
                    if call.interval().touches(time) {
                        bars.add_call(call);
                    }
                });
            }
            bars
        };
        let mut all = Bars::new(power);
        for part in index.call_index.chunks_in(time).into_par_iter().map(of_chunk).collect::<Vec<_>>() {
            all.has_deeper |= part.has_deeper;
            part.iter().for_each(|(thread, bar)| all.add(thread, bar));
        }
        index.call_index.late_in(time).for_each(|call| all.add_call(call));
        all.join_neighbours();
        all.lanes.values_mut().for_each(|lanes| lower_callees_of_light_calls(lanes, Nanos(1 << power)));
        all
    }
}

/// The binary logarithm of the resolution of a chunk's coarse bars.
fn coarse_power(chunk: CallChunk) -> u32 {
    ((chunk.time.duration().0 / COLUMNS) | 1).ilog2()
}
