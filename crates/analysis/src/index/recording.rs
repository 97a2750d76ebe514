//! The whole index of a recording. Once it is built, any interval can be loaded without reading the rest.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Instant;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, EventHeader, EventTag, Pause, Recording, ThreadId, Timeline};
use tracing::debug;

use super::call_index::CallIndex;
use super::event_index::EventIndex;
use super::exchanges::TimedExchange;
use super::frames::FrameTable;
use super::functions::FunctionTable;
use super::idle::IdleWaits;
use super::intervals::{HasInterval, IntervalIndex, IntervalSet};
use super::limits::MIN_LONG_CALL;

pub struct RecordingIndex<'a> {
    pub recording: &'a Recording,
    pub functions: &'a FunctionTable,
    pub timeline: &'a Timeline,
    /// Its marked chunks are those that have a long call. In a snapshot, all are marked.
    pub call_index: CallIndex<'a>,
    /// The traced threads, each with the time from its first call or event to its last.
    pub lifetimes: BTreeMap<ThreadId, Interval>,
    pub(crate) frame_table: FrameTable,
    idle_waits: OnceLock<IdleWaits>,
    pub(crate) event_index: EventIndex,
    pub(crate) pauses: IntervalIndex<Pause>,
}

impl<'a> RecordingIndex<'a> {
    pub fn new(recording: &'a Recording, functions: &'a FunctionTable, timeline: &'a Timeline) -> Self {
        let began = Instant::now();
        let inspect = |calls: &[Call]| {
            recording.start.flight.is_some() || calls.iter().any(|call| call.duration >= MIN_LONG_CALL)
        };
        let ((call_index, mut lifetimes), (event_index, event_lifetimes)) =
            rayon::join(|| CallIndex::build(recording, timeline, inspect), || EventIndex::build(recording, timeline));
        // Events can also name threads that were not traced.
        for (thread, time) in event_lifetimes.iter() {
            if lifetimes.contains(thread) || timeline.threads.contains_key(&thread) {
                lifetimes.widen(thread, time);
            }
        }
        let (call_chunks, event_chunks) = (timeline.call_chunks(), timeline.event_chunks());
        debug!(
            "indexed {call_chunks} chunks of calls and {event_chunks} of events in {}",
            Nanos::from(began.elapsed())
        );
        Self {
            recording,
            functions,
            timeline,
            call_index,
            lifetimes: lifetimes.iter().collect(),
            frame_table: FrameTable::new(recording, functions),
            idle_waits: OnceLock::new(),
            event_index,
            pauses: IntervalIndex::new(timeline.pauses.iter().map(|pause| (pause.interval(), *pause))),
        }
    }

    /// Which waits are for work. The first call reads all the long calls.
    pub(crate) fn idle_waits(&self) -> &IdleWaits {
        self.idle_waits.get_or_init(|| IdleWaits::find(self.functions, &self.call_index, &self.event_index))
    }

    /// Whether the thread is known to take work: it serves requests, or keeps coming back to one wait.
    pub(crate) fn takes_work(&self, thread: ThreadId) -> bool {
        self.event_index.requests.threads.contains(&thread) || self.idle_waits().loop_of(thread).is_some()
    }

    /// The time for which the recording has all the calls that were kept. A snapshot can have calls that began earlier,
    /// but they lack their callees.
    pub fn recorded_time(&self) -> Interval {
        let start = self.lifetimes.values().map(|time| time.start).min().unwrap_or(self.recording.start.time_ns);
        let start = start.max(self.recording.start.flight.as_ref().map_or(start, |flight| flight.complete_from_ns));
        Interval::new(start, self.lifetimes.values().map(|time| time.end).fold(start, Nanos::max))
    }

    /// How many chunks of calls touch this time.
    pub fn call_chunks_in(&self, time: Interval) -> usize {
        self.call_index.chunks_in(time).len()
    }

    /// The traced threads of a process, each with its lifetime.
    pub(crate) fn threads_of(&self, pid: u32) -> impl Iterator<Item = (ThreadId, Interval)> {
        let threads = self.lifetimes.range(ThreadId { pid, tid: 0 }..=ThreadId { pid, tid: u32::MAX });
        threads.map(|(&thread, &lifetime)| (thread, lifetime))
    }

    /// The thread's name, or an empty string if it isn't known.
    pub fn thread_name(&self, thread: ThreadId) -> &'a str {
        self.timeline.threads.get(&thread).map_or("", String::as_str)
    }

    /// The name of the thread's process, or else its own.
    pub fn process_name(&self, thread: ThreadId) -> &'a str {
        let first = self.timeline.threads.get(&ThreadId { tid: thread.pid, ..thread });
        first.map_or_else(|| self.thread_name(thread), String::as_str)
    }

    /// Whether the recording is a flight recorder's summary.
    pub fn is_summary(&self) -> bool {
        self.recording.start.is_summary()
    }

    /// The longest of the requests that this thread has read, and that began at this time.
    pub fn request(&self, thread: ThreadId, start: Nanos) -> Option<TimedExchange> {
        let is_it = |request: &&TimedExchange| (request.thread, request.time.start) == (thread, start);
        let listed = self.event_index.requests.touching(Interval::new(start, start)).filter(is_it);
        listed.max_by_key(|request| request.time).cloned().or_else(|| {
            let is_it =
                |event: EventHeader<'_>| (event.tag, event.thread, event.start) == (EventTag::Request, thread, start);
            let event = (0..self.timeline.event_chunks())
                .find_map(|it| self.recording.read_events(self.timeline, it, is_it).pop())?;
            Some(TimedExchange::new(&event, event.exchange()?))
        })
    }

    /// The calls that had not ended when their threads were last seen.
    pub fn open_calls(&self) -> Vec<Call> {
        let ends = IntervalSet::of(self.lifetimes.values().map(|lifetime| Interval::new(lifetime.end, lifetime.end)));
        let (mut open, chunks) = (Vec::new(), ends.iter().flat_map(|end| self.call_index.chunks_in(end)));
        let mut add = |call: &Call| open.extend((call.end == CallEnd::Open).then_some(*call));
        let mut chunks = Vec::from_iter(chunks);
        chunks.sort_by_key(|chunk| chunk.time);
        chunks.dedup_by_key(|chunk| chunk.time);
        chunks.into_iter().for_each(|chunk| self.call_index.scan(chunk, &mut add));
        self.call_index.late_in(Interval::ALL).for_each(add);
        open
    }

    /// The longest wanted call among the kept calls that began on this thread at this time.
    pub fn call(&self, thread: ThreadId, start: Nanos, is_wanted: impl Fn(&Call) -> bool + Sync) -> Option<Call> {
        let matches = |call: &Call| (call.thread, call.start) == (thread, start) && is_wanted(call);
        self.call_index.calls_near(Interval::new(start, start), matches).into_iter().max_by_key(|call| call.duration)
    }
}
