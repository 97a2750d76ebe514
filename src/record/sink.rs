//! Where the tracer puts what it learns: into a recording at once, or into a flight recorder's memory.

use std::collections::{HashMap, VecDeque};
use std::fs::File;

use super::library::Library;
use super::scribe::Scribe;
use crate::base::units::Nanos;
use crate::format::{self, Call, ClockPoint, Context, Event, FunctionId, Pause, ThreadId, What};
use crate::patch::Skip;

/// How many of each a flight recorder remembers.
const CALLS: usize = 1 << 17;
const EVENTS: usize = 1 << 17;
pub const THREADS: usize = 1 << 14;
const PAUSES: usize = 1 << 12;
const CLOCK_POINTS: usize = 1 << 10;

pub enum Sink {
    Stream(Box<Scribe<File>>),
    Memory(Box<History>),
}

/// What a snapshot needs and the live rings don't have. Its size is bounded.
#[derive(Default)]
pub struct History {
    fresh: Context,
    /// Those of threads and images that have ended.
    calls: VecDeque<Call>,
    /// Some calls that ended up to this time are gone.
    pub forgotten: Nanos,
    events: VecDeque<Event>,
    /// No snapshot will need the events that ended before this.
    pub needed_from: Nanos,
    names: VecDeque<format::Thread>,
    pauses: VecDeque<Pause>,
    clock: VecDeque<ClockPoint>,
    pub skips: HashMap<FunctionId, Skip>,
}

impl Sink {
    #[inline]
    pub fn push(&mut self, library: &Library, call: &Call) {
        match self {
            Self::Stream(scribe) => scribe.push(library, call),
            Self::Memory(history) => history.push(*call),
        }
    }

    pub fn tell(&mut self, library: &Library, event: Event) {
        match self {
            Self::Stream(scribe) => scribe.tell(library, &event),
            Self::Memory(history) => history.tell(event),
        }
    }

    /// Notes a function that could not be patched in some process.
    pub fn skip(&mut self, library: &Library, function: FunctionId, skip: Skip) {
        match self {
            Self::Stream(scribe) => scribe.skip(library, function, skip),
            Self::Memory(history) => drop(history.skips.insert(function, skip)),
        }
    }

    pub fn context(&mut self) -> &mut Context {
        match self {
            Self::Stream(scribe) => &mut scribe.context,
            Self::Memory(history) => &mut history.fresh,
        }
    }

    pub fn flush(&mut self, library: &Library) {
        match self {
            Self::Stream(scribe) => scribe.flush(library),
            Self::Memory(history) => history.settle(),
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self, Self::Stream(scribe) if scribe.has_failed())
    }
}

fn append<T>(queue: &mut VecDeque<T>, items: Vec<T>, limit: usize) {
    queue.extend(items);
    queue.drain(..queue.len().saturating_sub(limit));
}

impl History {
    pub fn push(&mut self, call: Call) {
        if self.calls.len() == CALLS {
            self.forgotten = self.calls.pop_front().map_or(self.forgotten, |old| self.forgotten.max(old.ended()));
        }
        self.calls.push_back(call);
    }

    /// What vouches for an event comes after it, so that goes too, and the time is then unknown.
    pub fn tell(&mut self, event: Event) {
        if self.events.len() >= EVENTS || self.events.front().is_some_and(|oldest| oldest.ended() < self.needed_from) {
            while self.events.pop_front().is_some_and(|old| !matches!(old.what, What::Covered(_))) {}
        }
        self.events.push_back(event);
    }

    pub fn events_since(&self, since: Nanos) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(move |event| event.ended() >= since)
    }

    fn settle(&mut self) {
        let Context { threads, clock, pauses } = std::mem::take(&mut self.fresh);
        append(&mut self.names, threads, THREADS);
        append(&mut self.pauses, pauses, PAUSES);
        append(&mut self.clock, clock, CLOCK_POINTS);
    }

    pub fn calls_since(&self, since: Nanos) -> impl Iterator<Item = Call> {
        self.calls.iter().copied().filter(move |call| call.ended() >= since)
    }

    /// The context from `since` on, with the names of the threads that are wanted.
    pub fn context_since(&mut self, since: Nanos, is_wanted: impl Fn(ThreadId) -> bool) -> Context {
        self.settle();
        let first_point = self.clock.partition_point(|point| point.time_ns <= since).saturating_sub(1);
        Context {
            threads: self.names.iter().filter(|thread| is_wanted(thread.id)).cloned().collect(),
            clock: self.clock.range(first_point..).copied().collect(),
            pauses: self.pauses.iter().copied().filter(|pause| pause.start_ns + pause.duration_ns >= since).collect(),
        }
    }
}
