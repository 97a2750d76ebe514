//! One pass over a recording's events. It finds which time each chunk spans and which time was covered, and lists the
//! long waits for a CPU, the waits for files, and the long spans, requests and dependencies.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Coverage, Event, EventHeader, EventKind, EventTag, Recording, ThreadId, Timeline, WaitObject};

use super::exchanges::{ExchangeIndex, LongExchanges, TimedExchange};
use super::intervals::{EMPTY_HULL, HasInterval, IntervalIndex, IntervalSet, ThreadLifetimes};
use super::limits::{MAX_LISTED, MAX_SHORT_EVENT, MIN_DECODED_EVENT, MIN_LISTED_READY};

/// The intervals in which no event was lost, in order, each with the kinds of event that were being recorded.
#[derive(Default)]
pub struct CoveredTime(Vec<(Interval, Coverage)>);

impl CoveredTime {
    /// Joins an interval to the one before if they touch and have the same coverage, or if it lies within that one.
    fn new(mut intervals: Vec<(Interval, Coverage)>) -> Self {
        intervals.sort_by_key(|(time, _)| time.start);
        intervals.dedup_by(|(next, next_coverage), (last, last_coverage)| {
            let joins = next.start <= last.end && (next_coverage == last_coverage || next.end <= last.end);
            if joins {
                last.end = last.end.max(next.end);
            }
            joins
        });
        Self(intervals)
    }

    /// The coverage that holds throughout `time`. None if some of `time` was not covered.
    pub fn of(&self, time: Interval) -> Option<Coverage> {
        let mut parts = self.0[self.0.partition_point(|(part, _)| part.end <= time.start)..].iter();
        let &(first, mut all) = parts.next().filter(|(part, _)| part.start <= time.start)?;
        let mut reached = first.end;
        while reached < time.end {
            let &(part, coverage) = parts.next().filter(|(part, _)| part.start <= reached)?;
            all = Coverage {
                switches: all.switches && coverage.switches,
                period: all.period.min(coverage.period),
                ..all
            };
            reached = part.end;
        }
        Some(all)
    }
}

/// A time for which a traced thread was ready to run and had no CPU.
#[derive(Clone, Copy)]
pub struct ReadyWait {
    pub thread: ThreadId,
    pub time: Interval,
    pub is_throttled: bool,
}

/// Finds the events of one class by their time.
pub struct EventLocator {
    /// The number of each chunk, with the time that its events of up to [`MAX_SHORT_EVENT`] span.
    pub chunks: IntervalIndex<usize>,
    /// The events that are longer than that.
    pub long: IntervalIndex<Event>,
}

pub struct EventIndex {
    pub coverage: CoveredTime,
    /// The long waits for a CPU, by thread and start.
    pub ready: Vec<ReadyWait>,
    /// When each thread waited long for a file.
    pub file_waits: HashMap<ThreadId, IntervalSet>,
    /// The events that describe a thread's or a task's state: switches, waits, wake-ups and samples.
    pub state_events: EventLocator,
    /// The events of the user's own probes: hits, spans and captured values.
    pub probe_events: EventLocator,
    /// The `Span` events of at least [`MIN_DECODED_EVENT`].
    pub long_spans: Vec<Event>,
    pub requests: ExchangeIndex,
    pub dependencies: ExchangeIndex,
    /// The `LastServed` events.
    pub last_served: IntervalIndex<TimedExchange>,
    /// The waits for locks that began before the attach, each until it was last seen to go on.
    pub inherited_lock_waits: Vec<(ThreadId, Interval)>,
}

impl EventIndex {
    /// Also returns the lifetime of each thread that has an event.
    pub fn build(recording: &Recording, timeline: &Timeline) -> (Self, ThreadLifetimes) {
        let mut scan = EventScan {
            long_requests: LongExchanges::new(&recording.summary.requests),
            long_dependencies: LongExchanges::new(&recording.summary.dependencies),
            ..EventScan::default()
        };
        for chunk in 0..timeline.event_chunks() {
            scan.add_chunk(recording, timeline, chunk);
        }
        scan.finish(recording)
    }
}

/// The parts of an [`EventIndex`], unsorted, while it is being built.
#[derive(Default)]
struct EventScan {
    covered: Vec<(Interval, Coverage)>,
    ready: Vec<ReadyWait>,
    file_waits: Vec<(Interval, ThreadId)>,
    state_chunks: Vec<(Interval, usize)>,
    long_state_events: Vec<(Interval, Event)>,
    probe_chunks: Vec<(Interval, usize)>,
    long_probe_events: Vec<(Interval, Event)>,
    long_spans: Vec<Event>,
    long_requests: LongExchanges,
    long_dependencies: LongExchanges,
    last_served: Vec<TimedExchange>,
    serving: BTreeSet<ThreadId>,
    calling: BTreeSet<ThreadId>,
    inherited_lock_waits: Vec<(ThreadId, Interval)>,
    lifetimes: ThreadLifetimes,
}

impl EventScan {
    fn add_chunk(&mut self, recording: &Recording, timeline: &Timeline, chunk: usize) {
        let (mut state_time, mut probe_time) = (EMPTY_HULL, EMPTY_HULL);
        let needs_decoding = |event: EventHeader| {
            let (time, duration) = (event.interval(), event.interval().duration());
            if event.is_exchange() {
                let threads = if event.tag == EventTag::Dependency { &mut self.calling } else { &mut self.serving };
                threads.insert(event.thread);
                return match event.tag {
                    EventTag::Request => duration >= self.long_requests.floor,
                    EventTag::Dependency => duration >= self.long_dependencies.floor,
                    _ => true,
                };
            }
            if event.is_custom() {
                // A span may have begun on another thread, so only its end shows that this thread lived.
                self.lifetimes.widen(event.thread, Interval::new(time.end, time.end));
                if duration <= MAX_SHORT_EVENT {
                    probe_time = probe_time.hull(time);
                }
                return duration > MAX_SHORT_EVENT || (event.tag == EventTag::Span && duration >= MIN_DECODED_EVENT);
            }
            // An inherited wait can reach back for days before the recording.
            let known_from = if event.tag == EventTag::InheritedWait { time.end } else { time.start };
            self.lifetimes.widen(event.thread, Interval::new(known_from, time.end));
            if event.tag != EventTag::Covered && duration <= MAX_SHORT_EVENT {
                state_time = state_time.hull(time);
            }
            match event.tag {
                EventTag::Covered | EventTag::InheritedWait => true,
                // The watchdog records a wait's object with no duration.
                EventTag::Wait => duration >= MIN_DECODED_EVENT || duration.0 == 0,
                EventTag::OffCpu | EventTag::SchedStat => duration >= MIN_LISTED_READY,
                _ => duration > MAX_SHORT_EVENT,
            }
        };
        for event in recording.read_events(timeline, chunk, needs_decoding) {
            self.add_event(event, timeline);
        }
        self.state_chunks.push((state_time, chunk));
        self.probe_chunks.push((probe_time, chunk));
        keep_longest(&mut self.last_served, |exchange| exchange.time.duration());
        keep_longest(&mut self.long_spans, |span| span.duration);
        keep_longest(&mut self.file_waits, |(time, _)| time.duration());
        keep_longest(&mut self.ready, |wait| wait.time.duration());
    }

    fn add_event(&mut self, event: Event, timeline: &Timeline) {
        let (thread, time, is_long) = (event.thread, event.interval(), event.duration > MAX_SHORT_EVENT);
        if let Some((start, duration)) = event.time_ready()
            && duration >= MIN_LISTED_READY
            && timeline.threads.contains_key(&thread)
        {
            let is_throttled = matches!(&event.kind, EventKind::OffCpu(off) if off.is_throttled);
            self.ready.push(ReadyWait { thread, time: Interval::starting_at(start, duration), is_throttled });
        }
        match &event.kind {
            EventKind::Covered(coverage) => self.covered.push((time, *coverage)),
            EventKind::Resumed { .. } => {}
            EventKind::Request(exchange) => self.long_requests.push(TimedExchange::new(&event, exchange)),
            EventKind::Dependency(exchange) => self.long_dependencies.push(TimedExchange::new(&event, exchange)),
            EventKind::LastServed(exchange) => self.last_served.push(TimedExchange::new(&event, exchange)),
            EventKind::Span { .. } | EventKind::Captured { .. } | EventKind::Hit { .. } => {
                self.long_spans.extend(matches!(event.kind, EventKind::Span { .. }).then(|| event.clone()));
                self.long_probe_events.extend(is_long.then_some((time, event)));
            }
            kind => {
                match kind {
                    EventKind::Wait(wait) if matches!(wait.object, WaitObject::File(_)) => {
                        self.file_waits.push((time, thread))
                    }
                    EventKind::InheritedWait { wait: Some(wait), .. }
                        if wait.holder.is_some() || matches!(wait.object, WaitObject::FileLock(_)) =>
                    {
                        self.inherited_lock_waits.push((thread, time));
                    }
                    // The sleep that goes on after the attach.
                    EventKind::OffCpu(_) => {
                        let inherited = self.inherited_lock_waits.iter_mut().filter(|(waiter, _)| *waiter == thread);
                        inherited.filter(|(_, wait)| wait.touches(time)).for_each(|(_, wait)| *wait = wait.hull(time));
                    }
                    _ => {}
                }
                self.long_state_events.extend(is_long.then_some((time, event)));
            }
        }
    }

    fn finish(mut self, recording: &Recording) -> (EventIndex, ThreadLifetimes) {
        // A snapshot can have a wait twice, unfinished and then whole. The longer one stays.
        self.ready.sort_by_key(|wait| (wait.thread, wait.time.start, Reverse(wait.time.end)));
        self.ready.dedup_by_key(|wait| (wait.thread, wait.time.start));
        let mut file_waits: HashMap<ThreadId, IntervalSet> = HashMap::new();
        self.file_waits.sort_unstable();
        self.file_waits.into_iter().for_each(|(time, thread)| file_waits.entry(thread).or_default().push(time));
        let locator =
            |chunks, long| EventLocator { chunks: IntervalIndex::new(chunks), long: IntervalIndex::new(long) };
        let index = EventIndex {
            coverage: CoveredTime::new(self.covered),
            ready: self.ready,
            file_waits,
            state_events: locator(self.state_chunks, self.long_state_events),
            probe_events: locator(self.probe_chunks, self.long_probe_events),
            long_spans: self.long_spans,
            requests: ExchangeIndex::new(self.long_requests.list, self.serving, &recording.summary.requests),
            dependencies: ExchangeIndex::new(
                self.long_dependencies.list,
                self.calling,
                &recording.summary.dependencies,
            ),
            last_served: IntervalIndex::new(self.last_served.into_iter().map(|one| (one.time, one))),
            inherited_lock_waits: self.inherited_lock_waits,
        };
        (index, self.lifetimes)
    }
}

/// Bounds the length of a list, by [`MAX_LISTED`].
fn keep_longest<T>(items: &mut Vec<T>, duration: impl Fn(&T) -> Nanos) {
    if items.len() > 2 * MAX_LISTED {
        items.sort_by_key(|item| Reverse(duration(item)));
        items.truncate(MAX_LISTED);
    }
}
