//! Loads the calls and events around stalls, for a batch of stalls at a time. The longer a stall, the more of its short
//! calls are left out, so that the memory stays bounded.

use std::collections::{BTreeMap, HashMap};

use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, ThreadId};

use crate::index::intervals::{HasInterval, IntervalSet};
use crate::index::recording::RecordingIndex;
use crate::timeline::Timelines;
use crate::timeline::window::TraceWindow;
use crate::units::Unit;

/// On the stalled thread, a call is left out if the stall is more than about this many times as long.
const DETAIL_ON_STALLED_THREAD: u64 = 2048;
/// The same, for a call on any other thread.
const DETAIL_ON_OTHER_THREADS: u64 = 256;
/// A batch ends when its stalls have room for about this many calls side by side on their own threads.
const MAX_BATCH_CALLS: u64 = 1 << 17;

/// Tells which calls are long enough to matter to a stall that they touch. It has the intervals of the stalls, classed
/// by the binary logarithm of their duration.
#[derive(Default)]
struct DetailFilter(BTreeMap<u32, IntervalSet>);

impl DetailFilter {
    /// Stalls must be added in the order of their starts.
    fn add(&mut self, stall: &Unit) {
        self.0.entry((stall.time.duration().0 | 1).ilog2()).or_default().push(stall.time);
    }

    /// Whether the call touches a stall that is at most about `detail` times as long.
    fn keeps(&self, call: &Call, detail: u64) -> bool {
        let longest = (call.duration.0.saturating_mul(detail) | 1).ilog2();
        self.0.range(..=longest).any(|(_, stalls)| stalls.touches(call.interval()))
    }
}

/// Visits each item, with the timelines around its unit.
pub(super) fn for_each<T>(
    index: &RecordingIndex<'_>,
    mut items: Vec<T>,
    unit_of: impl Fn(&T) -> &Unit,
    mut visit: impl FnMut(Timelines<'_>, &T),
) {
    let shortest_call = index.recording.start.min_duration_ns.0.max(50);
    items.sort_by_key(|item| unit_of(item).time.start);
    let mut rest = items.as_slice();
    while !rest.is_empty() {
        let (mut calls, mut reached) = (0, Nanos(0));
        // The victims of one event need the same calls.
        let fits = |item: &&T| {
            let time = unit_of(item).time;
            let new_time = time.end - time.start.max(reached);
            reached = reached.max(time.end);
            calls += (new_time.0 / shortest_call).clamp(16, DETAIL_ON_STALLED_THREAD);
            calls <= MAX_BATCH_CALLS
        };
        let batch;
        (batch, rest) = rest.split_at(rest.iter().take_while(fits).count());
        let window = load(index, batch.iter().map(&unit_of));
        batch.iter().for_each(|item| visit(Timelines { index, window: &window }, item));
    }
}

/// Loads the window for some units, which come in the order of their starts.
pub(super) fn load<'a, 'b>(index: &'a RecordingIndex<'_>, batch: impl Iterator<Item = &'b Unit>) -> TraceWindow<'a> {
    let (mut times, mut of_all, mut by_thread) =
        (IntervalSet::default(), DetailFilter::default(), HashMap::<ThreadId, DetailFilter>::new());
    for stall in batch {
        times.push(stall.time);
        of_all.add(stall);
        by_thread.entry(stall.thread).or_default().add(stall);
    }
    let is_kept = |call: &Call| {
        of_all.keeps(call, DETAIL_ON_STALLED_THREAD)
            && (of_all.keeps(call, DETAIL_ON_OTHER_THREADS)
                || by_thread.get(&call.thread).is_some_and(|own| own.keeps(call, DETAIL_ON_STALLED_THREAD)))
    };
    let mut calls: Vec<Call> = index.call_index.late_in(times.bounds()).copied().filter(is_kept).collect();
    let chunks = index.call_index.chunks_in(times.bounds()).into_iter().filter(|chunk| times.touches(chunk.time));
    let make_filter = || {
        let mut cursor = times.cursor();
        move |call: &Call| cursor.touches(call.interval()) && is_kept(call)
    };
    index.call_index.collect(chunks, make_filter, &mut calls);
    TraceWindow::new(index, calls, &times)
}
