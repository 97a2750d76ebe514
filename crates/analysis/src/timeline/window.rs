//! Holds the calls and events of all threads in memory, for some intervals of a recording.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use rayon::prelude::*;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Call, Event, EventHeader, EventKind, EventTag, Pause, TaskId, ThreadId};

use crate::index::event_index::CoveredTime;
use crate::index::functions::FunctionTable;
use crate::index::intervals::{HasInterval, IntervalIndex, IntervalSet};
use crate::index::limits::MAX_SHORT_EVENT;
use crate::index::recording::RecordingIndex;
use crate::index::{call_index, call_sort};

/// A signal is inferred to have ended a sleep if it was sent in the last tenth of the sleep, and at most this long
/// before its end.
pub const MAX_SIGNAL_DELIVERY: Nanos = Nanos(100_000_000);

/// The refill of a cgroup's quota resumes the threads of all CPUs within this time.
pub const REFILL_SPREAD: Nanos = Nanos(1_000_000);

/// The recorder may read a cgroup's counter this long after a throttled thread has run again.
const THROTTLE_LAG: Nanos = Nanos(200_000_000);

#[derive(Clone, Copy)]
pub struct NestedCall {
    pub call: Call,
    /// The index of its caller in [`ThreadTrack::calls`].
    caller: Option<usize>,
}

/// One thread's calls and events in a [`TraceWindow`].
#[derive(Default)]
pub struct ThreadTrack {
    /// In the order in which they began.
    pub calls: Vec<NestedCall>,
    /// Each moment at which the innermost call changed, with the new one's index in `calls`.
    innermost: Vec<(Nanos, Option<usize>)>,
    /// The `OffCpu` events, in order. They don't overlap.
    pub off_cpu: Vec<Event>,
    /// The `ShortWaits`, `SchedStat` and `Throttle` events, which give totals for an interval, in the order of their ends.
    pub totals: Vec<Event>,
    /// The waits, wake-ups and samples, in the order of their ends.
    pub events: Vec<Event>,
    /// The `ServiceGap`, `TaskRan` and `Runtime` events. Those of one kind are in order, and don't overlap. A lane has its
    /// tasks' `TaskWait` events too, among the `TaskRan` ones.
    pub service_gaps: Vec<Event>,
    pub tasks_ran: Vec<Event>,
    pub runtime: Vec<Event>,
    /// The `InheritedWait` event.
    pub inherited: Option<Event>,
    /// When the thread was first seen. What it did before is unknown.
    pub first_seen: Nanos,
}

/// Those of some events that have a part of `time`. They must be in order, and not overlap.
pub fn overlapping(events: &[Event], time: Interval) -> &[Event] {
    let later = &events[events.partition_point(|event| event.ended() <= time.start)..];
    &later[..later.partition_point(|event| event.start < time.end)]
}

/// Puts events in order. Of those that overlap, as one does that a snapshot has unfinished and whole, the longer stays.
fn make_disjoint(events: &mut Vec<Event>) {
    events.sort_by_key(|event| (event.start, Reverse(event.duration)));
    events.dedup_by(|next, last| next.start < last.ended());
}

impl ThreadTrack {
    /// Fills `calls` and `innermost` from calls that come in the order in which they began.
    fn nest(&mut self, calls: &[Call]) {
        let mut open: Option<usize> = None;
        self.innermost.push((Nanos(0), None));
        // The None at the end closes the calls that are still open.
        for next in calls.iter().copied().map(Some).chain([None]) {
            while let Some(NestedCall { call, caller }) = open.map(|index| self.calls[index])
                && next.is_none_or(|next| !call_index::contains(&call, &next))
            {
                open = caller;
                self.innermost.push((call.ended().min(next.map_or(Nanos(u64::MAX), |next| next.start)), open));
            }
            if let Some(call) = next {
                self.calls.push(NestedCall { call, caller: open });
                open = Some(self.calls.len() - 1);
                self.innermost.push((call.start, open));
            }
        }
    }

    /// The interval around `moment` in which the innermost call stays the same, and that call's index.
    pub fn innermost_at(&self, moment: Nanos) -> (Interval, Option<usize>) {
        let next = self.innermost.partition_point(|&(since, _)| since <= moment);
        let (since, call) = next.checked_sub(1).map_or((Nanos(0), None), |index| self.innermost[index]);
        (Interval::new(since, self.innermost.get(next).map_or(Nanos(u64::MAX), |&(until, _)| until)), call)
    }

    /// The innermost calls during `time`, in order. A call is there once for each time that it became the innermost.
    pub fn innermost_in(&self, time: Interval) -> impl Iterator<Item = usize> {
        let later =
            &self.innermost[self.innermost.partition_point(|&(since, _)| since <= time.start).saturating_sub(1)..];
        later.iter().take_while(move |&&(since, _)| since < time.end).filter_map(|&(_, call)| call)
    }

    /// The call with this index and its callers, the innermost first, each with its index.
    pub fn call_stack(&self, call: Option<usize>) -> impl Iterator<Item = (usize, &Call)> {
        std::iter::successors(call, |&index| self.calls[index].caller).map(|index| (index, &self.calls[index].call))
    }

    /// The kind of wait that the call with this index makes.
    pub fn wait_kind(&self, call: Option<usize>, functions: &FunctionTable) -> Option<WaitKind> {
        functions.of(&self.calls[call?].call).wait
    }

    /// Those of `events` that touch `time`. Few events begin long before they end, so only the first few that end after
    /// `time` are checked.
    pub fn events_in(&self, time: Interval) -> impl Iterator<Item = &Event> {
        const OVERHANG: usize = 8;
        let [first, beyond] =
            [time.start, time.end + Nanos(1)].map(|moment| self.events.partition_point(|event| event.ended() < moment));
        self.events[first..(beyond.max(first) + OVERHANG).min(self.events.len())]
            .iter()
            .filter(move |event| event.start <= time.end)
    }
}

pub struct TraceWindow<'a> {
    tracks: HashMap<ThreadId, ThreadTrack>,
    /// The `TaskRan` and `TaskWait` events of each task, by its process and its id. They are in order, and don't overlap.
    tasks: HashMap<(u32, TaskId), Vec<Event>>,
    /// The track of any thread that has nothing in the window.
    empty: ThreadTrack,
    pub coverage: &'a CoveredTime,
    pauses: &'a IntervalIndex<Pause>,
}

impl<'a> TraceWindow<'a> {
    /// Nests `calls`, and loads the events that touch `times`.
    pub fn new(index: &'a RecordingIndex<'_>, mut calls: Vec<Call>, times: &IntervalSet) -> Self {
        let mut tracks: HashMap<ThreadId, ThreadTrack> = HashMap::new();
        calls.sort_by_key(|call| (call.thread, call_sort::order(call)));
        calls.chunk_by(|a, b| a.thread == b.thread).for_each(|run| tracks.entry(run[0].thread).or_default().nest(run));
        let mut window = Self {
            tracks,
            tasks: HashMap::new(),
            empty: ThreadTrack { first_seen: Nanos(u64::MAX), ..ThreadTrack::default() },
            coverage: &index.event_index.coverage,
            pauses: &index.pauses,
        };
        let long = index.event_index.state_events.long.touching(times.bounds()).map(|(_, event)| event.clone());
        window.add(long.chain(read_short_events(index, times, |_| true)));
        // A thread that ran all the time, outside any long call, has nothing in the window.
        for (&thread, lifetime) in index.lifetimes.iter().filter(|(_, lifetime)| lifetime.touches(times.bounds())) {
            window.tracks.entry(thread).or_default().first_seen = lifetime.start;
        }
        window
    }

    /// Loads the rest of each wait that reaches beyond `time`, the time of the window, so that it gets the same cause as in any other
    /// window. Of a very long wait it loads the two ends, which have its object and its waker.
    pub fn load_whole_waits(&mut self, index: &RecordingIndex<'_>, time: Interval) {
        let wait_at = |track: &ThreadTrack, moment: Nanos| {
            let call = track.innermost_at(moment).1;
            // The C library's function that waits may do so through a helper.
            let calls = track.call_stack(call).take(2).filter(|(_, call)| index.functions.of(call).wait.is_some());
            let sleeps =
                overlapping(&track.off_cpu, Interval::starting_at(moment, Nanos(1))).iter().map(Event::interval);
            calls.map(|(_, call)| call.interval()).chain(sleeps).reduce(Interval::hull)
        };
        let ends = |wait: Interval| {
            [Interval::starting_at(wait.start, MAX_SHORT_EVENT), Interval::new(wait.end - MAX_SHORT_EVENT, wait.end)]
                .map(|end| end.intersection(wait))
        };
        let of_track =
            |track| [time.start, time.end].into_iter().filter_map(move |at| wait_at(track, at)).flat_map(ends);
        let waits: HashMap<_, _> =
            self.tracks().map(|(thread, track)| (thread, IntervalSet::of(of_track(track)))).collect();
        let all = IntervalSet::of(waits.values().flat_map(IntervalSet::iter));
        let is_wanted = |thread: ThreadId, own: Interval| {
            !own.touches(time)
                && if thread.tid == 0 { all.touches(own) } else { waits.get(&thread).is_some_and(|it| it.touches(own)) }
        };
        let long = index.event_index.state_events.long.touching(all.bounds()).map(|(_, event)| event);
        let long = long.filter(|event| is_wanted(event.thread, event.interval())).cloned();
        let is_new = |event: EventHeader<'_>| {
            event.tag != EventTag::Throttle && is_wanted(event.thread, Interval::new(event.start, event.end))
        };
        self.add(long.chain(read_short_events(index, &all, is_new)));
    }

    fn add(&mut self, events: impl Iterator<Item = Event>) {
        for event in events {
            if let Some(lane) = event.lane() {
                self.tracks.entry(lane).or_default().tasks_ran.push(event.clone());
            }
            let track = self.tracks.entry(event.thread).or_default();
            match event.kind {
                EventKind::Covered(_) => {}
                EventKind::OffCpu(_) => track.off_cpu.push(event),
                EventKind::ShortWaits { .. } | EventKind::SchedStat { .. } | EventKind::Throttle { .. } => {
                    track.totals.push(event)
                }
                EventKind::ServiceGap { .. } => track.service_gaps.push(event),
                EventKind::Runtime(_) => track.runtime.push(event),
                EventKind::InheritedWait { .. } => track.inherited = Some(event),
                EventKind::TaskRan { task, .. } => {
                    self.tasks.entry((event.thread.pid, task)).or_default().push(event.clone());
                    track.tasks_ran.push(event);
                }
                EventKind::TaskWait(ref wait) => {
                    self.tasks.entry((event.thread.pid, wait.task)).or_default().push(event)
                }
                _ => track.events.push(event),
            }
        }
        for track in self.tracks.values_mut() {
            [&mut track.off_cpu, &mut track.service_gaps, &mut track.tasks_ran, &mut track.runtime]
                .into_iter()
                .for_each(make_disjoint);
            track.events.sort_by_key(Event::ended);
            track.totals.sort_by_key(Event::ended);
        }
        self.tasks.values_mut().for_each(make_disjoint);
    }

    /// The task's `TaskRan` and `TaskWait` events.
    pub fn task(&self, pid: u32, task: TaskId) -> &[Event] {
        self.tasks.get(&(pid, task)).map_or(&[], Vec::as_slice)
    }

    pub fn track(&self, thread: ThreadId) -> &ThreadTrack {
        self.tracks.get(&thread).unwrap_or(&self.empty)
    }

    pub fn tracks(&self) -> impl Iterator<Item = (ThreadId, &ThreadTrack)> {
        self.tracks.iter().map(|(&thread, track)| (thread, track))
    }

    /// The pauses of all processes that touch `time`.
    pub fn pauses_in(&self, time: Interval) -> impl Iterator<Item = &(Interval, Pause)> {
        self.pauses.touching(time)
    }

    /// The pauses of this thread that touch `time`.
    pub fn pauses_of(&self, thread: ThreadId, time: Interval) -> impl Iterator<Item = Interval> {
        self.pauses_in(time).filter(move |(_, pause)| pause.applies_to(thread)).map(|&(time, _)| time)
    }

    /// The track with the events that concern the thread's whole process, such as signals and throttling.
    pub fn process(&self, thread: ThreadId) -> &ThreadTrack {
        self.track(ThreadId { tid: 0, ..thread })
    }
}

/// Reads the state events that touch `times` from their chunks.
///
/// Two kinds are also taken from just after `times`, for the sake of throttling. A `Throttle` event is recorded some
/// time after the wait that it describes. Its time is then shared out by the `OffCpu` events that follow that wait.
fn read_short_events(
    index: &RecordingIndex<'_>,
    times: &IntervalSet,
    is_wanted: impl Fn(EventHeader) -> bool + Sync,
) -> impl Iterator<Item = Event> {
    let all_chunks = &index.event_index.state_events.chunks;
    let chunks = times.iter().flat_map(|time| all_chunks.touching(Interval::new(time.start, time.end + THROTTLE_LAG)));
    let chunks: BTreeSet<usize> = chunks.map(|&(_, chunk)| chunk).collect();
    let read = |chunk: usize| {
        let mut cursor = times.cursor();
        index.recording.read_events(index.timeline, chunk, |event| {
            let margin = if event.tag == EventTag::OffCpu { REFILL_SPREAD } else { Nanos(0) };
            event.end - event.start <= MAX_SHORT_EVENT
                && (event.tag == EventTag::Throttle || cursor.touches(Interval::new(event.start - margin, event.end)))
                && !event.is_custom()
                && !event.is_exchange()
                && is_wanted(event)
        })
    };
    chunks.into_par_iter().map(read).collect::<Vec<_>>().into_iter().flatten()
}
