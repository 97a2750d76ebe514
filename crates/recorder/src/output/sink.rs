//! Where the tracer sends its calls and events: straight into a recording, or into a flight recorder's memory.

use std::collections::{HashMap, HashSet, VecDeque};

use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, ClockPoint, Context, Event, EventKind, FunctionId, Pause, TaskName, ThreadId, Value};
use slowcall_instrument::plan::Skip;

use super::limited_file::LimitedFile;
use super::slow_exchanges::SlowExchanges;
use super::writer::RecordingWriter;
use crate::binaries::registry::BinaryRegistry;

// The bounds on what a flight recorder's `History` holds.
const MAX_CALLS: usize = 1 << 17;
const MAX_EVENTS: usize = 1 << 17;
/// The bound on the events' stacks and values, which can be far larger than the events themselves.
const MAX_EVENT_BYTES: usize = 32 << 20;
pub const MAX_THREAD_NAMES: usize = 1 << 14;
const MAX_PAUSES: usize = 1 << 12;
const MAX_CLOCK_POINTS: usize = 1 << 10;

pub enum RecordingSink {
    Stream(Box<RecordingWriter<LimitedFile>>),
    Memory(Box<History>),
}

/// The data that a snapshot needs beyond the calls in the live rings. Its size is bounded.
#[derive(Default)]
pub struct History {
    /// The thread names, pauses and clock points that haven't been moved to their bounded queues yet.
    new_context: Context,
    /// The calls of the threads and images that have ended.
    calls: VecDeque<Call>,
    /// Some of the calls that ended up to this time have been evicted.
    pub evicted_until: Nanos,
    events: VecDeque<Event>,
    /// The end of each `Covered` event among `events`.
    covered_until: VecDeque<Nanos>,
    /// The sum of `heap_size` over `events`.
    event_bytes: usize,
    /// No snapshot will need the events that ended before this.
    pub needed_from: Nanos,
    slow_exchanges: SlowExchanges,
    names: VecDeque<slowcall_format::ThreadName>,
    task_names: VecDeque<TaskName>,
    pauses: VecDeque<Pause>,
    clock: VecDeque<ClockPoint>,
    /// The functions that could not be patched in some process, with the reasons.
    pub skips: HashMap<FunctionId, Skip>,
}

impl RecordingSink {
    #[inline]
    pub fn push(&mut self, binaries: &BinaryRegistry, call: &Call) {
        match self {
            Self::Stream(writer) => writer.push(binaries, call),
            Self::Memory(history) => history.push(*call),
        }
    }

    pub fn push_event(&mut self, binaries: &BinaryRegistry, event: Event) {
        match self {
            Self::Stream(writer) => writer.push_event(binaries, &event),
            Self::Memory(history) => history.push_event(event),
        }
    }

    /// Records a function that could not be patched in some process.
    pub fn skip(&mut self, binaries: &BinaryRegistry, function: FunctionId, skip: Skip) {
        match self {
            Self::Stream(writer) => writer.skip(binaries, function, skip),
            Self::Memory(history) => drop(history.skips.insert(function, skip)),
        }
    }

    /// The place to add thread names, pauses and clock points to.
    pub fn context(&mut self) -> &mut Context {
        match self {
            Self::Stream(writer) => &mut writer.context,
            Self::Memory(history) => &mut history.new_context,
        }
    }

    pub fn flush(&mut self, binaries: &BinaryRegistry) {
        match self {
            Self::Stream(writer) => writer.flush(binaries),
            Self::Memory(history) => history.absorb_new_context(),
        }
    }

    /// Whether the recording can take no more: it has reached its size limit, or a write has failed.
    pub fn has_failed(&self) -> bool {
        matches!(self, Self::Stream(writer) if writer.has_failed())
    }
}

fn append_bounded<T>(queue: &mut VecDeque<T>, items: Vec<T>, limit: usize) {
    queue.extend(items);
    queue.drain(..queue.len().saturating_sub(limit));
}

fn heap_size(event: &Event) -> usize {
    let of_value = |value: &Value| size_of::<Value>() + if let Value::Text(text) = value { text.len() } else { 0 };
    match &event.kind {
        EventKind::Hit { arguments, .. } => arguments.iter().map(of_value).sum(),
        EventKind::Captured { values, .. } => values.iter().map(|(_, value)| of_value(value)).sum(),
        _ => size_of_val(event.stack()) + event.exchange().map_or(0, size_of_val),
    }
}

impl History {
    pub fn push(&mut self, call: Call) {
        if self.calls.len() == MAX_CALLS {
            self.evicted_until =
                self.calls.pop_front().map_or(self.evicted_until, |old| self.evicted_until.max(old.ended()));
        }
        self.calls.push_back(call);
    }

    /// Adds an event. To make room, it evicts old events up to and including the next `Covered` marker, so that their
    /// interval reads as unknown and not as running.
    pub fn push_event(&mut self, event: Event) {
        let is_full = self.events.len() >= MAX_EVENTS || self.event_bytes >= MAX_EVENT_BYTES;
        // An exchange can come long after it ended, so the age of the events is that of their marker.
        let oldest = self.covered_until.front().copied().or(self.events.front().map(Event::ended));
        if is_full || oldest.is_some_and(|oldest| oldest < self.needed_from) {
            while let Some(old) = self.events.pop_front() {
                self.event_bytes -= heap_size(&old);
                if matches!(old.kind, EventKind::Covered(_)) {
                    self.covered_until.pop_front();
                    break;
                }
            }
        }
        self.covered_until.extend(matches!(event.kind, EventKind::Covered(_)).then(|| event.ended()));
        self.event_bytes += heap_size(&event);
        self.slow_exchanges.add(&event);
        self.events.push_back(event);
    }

    pub fn events_since(&self, since: Nanos) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(move |event| event.ended() >= since)
    }

    /// The slowest requests and dependencies of the whole run.
    pub fn slow_exchanges(&self) -> impl Iterator<Item = &Event> {
        self.slow_exchanges.events()
    }

    fn absorb_new_context(&mut self) {
        let Context { threads, tasks, clock, pauses } = std::mem::take(&mut self.new_context);
        append_bounded(&mut self.names, threads, MAX_THREAD_NAMES);
        append_bounded(&mut self.task_names, tasks, MAX_THREAD_NAMES);
        append_bounded(&mut self.pauses, pauses, MAX_PAUSES);
        append_bounded(&mut self.clock, clock, MAX_CLOCK_POINTS);
    }

    pub fn calls_since(&self, since: Nanos) -> impl Iterator<Item = Call> {
        self.calls.iter().copied().filter(move |call| call.ended() >= since)
    }

    /// The context from `since` on, with the names of the threads that are wanted. It names the tasks of its own events,
    /// and of the `latest`.
    pub fn context_since(&mut self, since: Nanos, latest: &[Event], is_wanted: impl Fn(ThreadId) -> bool) -> Context {
        self.absorb_new_context();
        let tasks = HashSet::<_>::from_iter(self.events_since(since).chain(latest).filter_map(Event::task));
        let first_point = self.clock.partition_point(|point| point.time_ns <= since).saturating_sub(1);
        Context {
            threads: self.names.iter().filter(|thread| is_wanted(thread.id)).cloned().collect(),
            clock: self.clock.range(first_point..).copied().collect(),
            pauses: self.pauses.iter().copied().filter(|pause| pause.start_ns + pause.duration_ns >= since).collect(),
            tasks: self.task_names.iter().filter(|task| tasks.contains(&(task.pid, task.id))).cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use slowcall_format::{Coverage, ModuleId, SampleMode, StackFrame};

    #[test]
    fn deep_stacks_are_evicted_by_their_size() {
        let stack = vec![StackFrame { module: ModuleId(0), address: 0 }; 128];
        let covered = EventKind::Covered(Coverage { switches: true, period: Nanos(1), sees_kernel: true });
        let mut history = History::default();
        for time in 0..40_000 {
            let sample = EventKind::Sample { mode: SampleMode::User, weight: Nanos(1), stack: stack.clone() };
            let what = if time % 100 == 0 { covered.clone() } else { sample };
            history.push_event(Event {
                thread: ThreadId::default(),
                start: Nanos(time),
                duration: Nanos(0),
                kind: what,
            });
        }
        let held: usize = history.events_since(Nanos(0)).map(heap_size).sum();
        assert!((MAX_EVENT_BYTES / 2..=MAX_EVENT_BYTES).contains(&held), "{held}");
    }
}
