//! Cuts an interval of one thread's time into segments, each of which lies in one call and has one scheduler state.
//!
//! A segment ends wherever the innermost call changes, an off-CPU event begins or ends, the thread is woken, or
//! slowcall pauses it. Time without an off-CPU event counts as running only if context switches were being recorded and
//! none was lost, and the thread had been seen by then. Any other time is unknown.
//!
//! ```text
//! calls      [ handle    [ read                     ]                     ]
//! off-CPU                     [ asleep | ready ]
//! samples                                                     *
//! covered    [=====================================================]   events were lost
//! segments   | running   | r. | asleep | ready | r. | running | unknown   |
//! ```
//!
//! Some time is known only as a total: that of the waits that were too brief to list, and that of the counters in
//! `/proc` where no switches were recorded. `distribute_totals` shares it out among the segments, as inferred time.

use std::cmp::Reverse;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Coverage, Event, EventKind, OffCpu, ThreadId};

use super::window::{ThreadTrack, TraceWindow};
use crate::index::functions::FunctionTable;
use crate::index::intervals::HasInterval;
use crate::index::wait_sites::is_wait_helper;

/// The scheduler updates a running thread's counter only at its ticks, so less sleep than this can be a rounding error.
const COUNTER_RESOLUTION: Nanos = Nanos(10_000_000);
/// Without recorded switches, a call that waits and takes this long is inferred to have slept.
const MIN_INFERRED_SLEEP: Nanos = Nanos(500_000);
/// At most this many functions lie between one that waits and its system call.
const MAX_WAIT_HELPERS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadState {
    Running,
    /// Runnable, and waiting for a CPU.
    Ready,
    Asleep,
    /// Paused by slowcall.
    Paused,
    Unknown,
}

/// An off-CPU event, together with the details from its `EventKind::OffCpu`.
#[derive(Clone, Copy)]
pub struct OffCpuEvent<'a> {
    pub event: &'a Event,
    pub details: &'a OffCpu,
}

impl<'a> OffCpuEvent<'a> {
    pub fn of(event: &'a Event) -> Option<Self> {
        match &event.kind {
            EventKind::OffCpu(details) => Some(Self { event, details }),
            _ => None,
        }
    }

    /// When the thread's sleep ended and its wait for a CPU began.
    pub fn woken(self) -> Nanos {
        self.event.ended() - self.details.ready
    }
}

#[derive(Clone, Copy)]
pub struct StateSegment<'a> {
    pub bounds: Interval,
    /// How much of `bounds` the thread spent in this state. It is all of it, unless a total was distributed to it.
    pub time: Nanos,
    /// The innermost call, as an index into the thread's [`ThreadTrack::calls`].
    pub call: Option<usize>,
    pub state: ThreadState,
    /// The off-CPU event that the segment is a part of.
    pub off_cpu: Option<OffCpuEvent<'a>>,
    pub is_inferred: bool,
    /// What was being recorded at the time. None if events may have been lost, and in a pause.
    pub coverage: Option<Coverage>,
}

impl StateSegment<'_> {
    /// The whole sleep, or the whole wait for a CPU, that this segment is a part of.
    pub fn whole(&self) -> Self {
        let Some(off_cpu) = self.off_cpu else { return *self };
        let Interval { start, end } = off_cpu.event.interval();
        let woken = off_cpu.woken().max(start);
        let bounds =
            if self.state == ThreadState::Asleep { Interval::new(start, woken) } else { Interval::new(woken, end) };
        Self { bounds, time: bounds.duration(), ..*self }
    }

    /// Whether only the counters in `/proc` say anything about this time.
    fn is_polled(&self) -> bool {
        self.state == ThreadState::Unknown && self.coverage.is_some_and(|coverage| !coverage.switches)
    }
}

/// The thread's segments within `time`. Their times add up to its duration. They need not be in order.
pub fn segments<'a>(
    window: &'a TraceWindow<'_>,
    functions: &FunctionTable,
    thread: ThreadId,
    time: Interval,
) -> Vec<StateSegment<'a>> {
    distribute_totals(window.track(thread), functions, time, cut(window, functions, thread, time))
}

/// The same in order, for a picture. A moment gets one state, whatever `time` is, so no total is shared out: a brief wait is
/// left out, and polled time has the state that its counters give most.
pub fn placed_segments<'a>(
    window: &'a TraceWindow<'_>,
    functions: &FunctionTable,
    thread: ThreadId,
    time: Interval,
) -> Vec<StateSegment<'a>> {
    let (track, mut placed) = (window.track(thread), Vec::new());
    for segment in cut(window, functions, thread, time) {
        let part = |bounds: Interval, state| StateSegment {
            bounds,
            time: bounds.duration(),
            state,
            is_inferred: state != ThreadState::Unknown,
            ..segment
        };
        let is_in_long_wait = track.wait_kind(segment.call, functions).is_some_and(|kind| kind != WaitKind::Io)
            && segment.call.is_some_and(|call| track.calls[call].call.duration >= MIN_INFERRED_SLEEP);
        if !segment.is_polled() || is_in_long_wait {
            placed.push(if segment.is_polled() { part(segment.bounds, ThreadState::Asleep) } else { segment });
            continue;
        }
        let Interval { start: mut now, end } = segment.bounds;
        let later = &track.totals[track.totals.partition_point(|event| event.ended() <= now)..];
        for event in later.iter().take_while(|event| event.start < end) {
            let EventKind::SchedStat { running, ready } = event.kind else { continue };
            let asleep = event.duration - running - ready;
            let times = [(asleep, ThreadState::Asleep), (ready, ThreadState::Ready), (running, ThreadState::Running)];
            let (start, until) = (event.start.max(now), event.ended().clamp(now, end));
            placed.push(part(Interval::new(now, start), ThreadState::Unknown));
            placed.extend(times.into_iter().max_by_key(|it| it.0).map(|(_, it)| part(Interval::new(start, until), it)));
            now = until;
        }
        placed.push(part(Interval::new(now, end), ThreadState::Unknown));
    }
    placed.retain(|segment| segment.time.0 > 0);
    placed
}

/// The segments in order, as the calls and the events give them.
fn cut<'a>(
    window: &'a TraceWindow<'_>,
    functions: &FunctionTable,
    thread: ThreadId,
    time: Interval,
) -> Vec<StateSegment<'a>> {
    let (track, mut segments, mut now) = (window.track(thread), Vec::new(), time.start);
    let pauses = window.pauses_of(thread, time).filter(|pause| pause.start < time.end && pause.end > time.start);
    let pauses = Vec::from_iter(pauses);
    while now < time.end {
        let (in_call, call) = track.innermost_at(now);
        let mut calls = track.call_stack(call).take(1 + MAX_WAIT_HELPERS);
        // Only the function that waits tells what kind of wait it is.
        let helped =
            calls.next().and_then(|(_, inner)| calls.find(|(_, outer)| is_wait_helper(functions, inner, outer)));
        let call = helped.map(|(wait, _)| wait).or(call);
        let next_off = track.off_cpu.partition_point(|event| event.ended() <= now);
        let pause = pauses.iter().filter(|pause| pause.end > now).min();
        let pause_edge = pause.map_or(time.end, |pause| if pause.start <= now { pause.end } else { pause.start });
        let end = in_call.end.min(time.end).min(pause_edge);
        let segment = |end: Nanos, state| StateSegment {
            bounds: Interval::new(now, end),
            time: end - now,
            call,
            state,
            off_cpu: None,
            is_inferred: false,
            coverage: None,
        };
        match track.off_cpu.get(next_off).and_then(OffCpuEvent::of) {
            _ if pause.is_some_and(|pause| pause.start <= now) => segments.push(segment(end, ThreadState::Paused)),
            Some(off_cpu) if off_cpu.event.start <= now => {
                let (state, state_end) = if now < off_cpu.woken() {
                    (ThreadState::Asleep, off_cpu.woken())
                } else {
                    (ThreadState::Ready, off_cpu.event.ended())
                };
                segments.push(StateSegment {
                    off_cpu: Some(off_cpu),
                    is_inferred: off_cpu.details.is_inferred && state == ThreadState::Ready,
                    coverage: window.coverage.of(Interval::starting_at(now, Nanos(1))),
                    ..segment(end.min(state_end), state)
                });
            }
            next => {
                let end = next.map_or(end, |off_cpu| off_cpu.event.start.min(end));
                let inherited = track.inherited.as_ref().map(Event::interval).filter(|wait| wait.end > now);
                let end = inherited.map_or(end, |wait| end.min(if wait.start > now { wait.start } else { wait.end }));
                let switched_in = next_off.checked_sub(1).map(|index| track.off_cpu[index].ended());
                let last_seen_running = switched_in.max(call.map(|_| in_call.start)).unwrap_or(now);
                if inherited.is_some_and(|wait| wait.start <= now) {
                    segments.push(StateSegment { is_inferred: true, ..segment(end, ThreadState::Asleep) });
                } else if now < track.first_seen {
                    segments.push(segment(end.min(track.first_seen), ThreadState::Unknown));
                } else {
                    add_on_cpu(window, track, last_seen_running, segment(end, ThreadState::Running), &mut segments);
                }
            }
        }
        now = segments.last().map_or(time.end, |segment| segment.bounds.end);
    }
    segments
}

/// Adds a segment that has no off-CPU event. The thread is known to have run only if no event was lost since it was
/// last seen running. If events were lost, the segment is split at its timer samples, each of which shows it running
/// again.
fn add_on_cpu<'a>(
    window: &TraceWindow<'_>,
    track: &ThreadTrack,
    mut last_seen_running: Nanos,
    whole: StateSegment<'a>,
    segments: &mut Vec<StateSegment<'a>>,
) {
    let part = |last_seen_running: Nanos, bounds: Interval| {
        let since = window.coverage.of(Interval::new(last_seen_running, bounds.end));
        let state =
            if since.is_some_and(|coverage| coverage.switches) { ThreadState::Running } else { ThreadState::Unknown };
        StateSegment { bounds, time: bounds.duration(), state, coverage: window.coverage.of(bounds), ..whole }
    };
    let all = part(last_seen_running, whole.bounds);
    if all.state == ThreadState::Running || all.is_polled() {
        return segments.push(all);
    }
    let samples = track
        .events_in(whole.bounds)
        .filter(|event| matches!(event.kind, EventKind::Sample { weight: Nanos(1..), .. }));
    let mut start = whole.bounds.start;
    for end in samples.map(|sample| sample.start).chain([whole.bounds.end]) {
        segments.push(part(last_seen_running, Interval::new(start, end)));
        (last_seen_running, start) = (end, end);
    }
}

/// The total time in each scheduler state.
#[derive(Clone, Copy, Default, PartialEq)]
struct StateTotals {
    asleep: Nanos,
    ready: Nanos,
    running: Nanos,
}

impl StateTotals {
    /// Takes up to `most` from a state's total, and returns how much that was.
    fn take(&mut self, state: ThreadState, most: Nanos) -> Nanos {
        let total = match state {
            ThreadState::Asleep => &mut self.asleep,
            ThreadState::Ready => &mut self.ready,
            ThreadState::Running => &mut self.running,
            ThreadState::Paused | ThreadState::Unknown => return Nanos(0),
        };
        let taken = most.min(*total);
        *total = *total - taken;
        taken
    }
}

/// The totals that a thread's `ShortWaits` and `SchedStat` events give for some interval.
#[derive(Default)]
struct KnownTotals {
    /// From `ShortWaits` events, in proportion to the part of each event that lies in the interval.
    brief: StateTotals,
    /// From whole `SchedStat` events. The time that was neither running nor ready was asleep.
    counted: StateTotals,
    /// The total duration of those `SchedStat` events. None if there are none.
    counted_time: Option<Nanos>,
}

impl KnownTotals {
    fn of(track: &ThreadTrack, time: Interval) -> Self {
        let mut totals = Self::default();
        let events = &track.totals[track.totals.partition_point(|event| event.ended() <= time.start)..];
        for event in events.iter().take_while(|event| event.start < time.end) {
            let overlap = event.interval().intersection(time).duration();
            let prorated = |total: Nanos| Nanos((total.0 as f64 * overlap.0 as f64 / event.duration.0 as f64) as u64);
            match event.kind {
                EventKind::ShortWaits { asleep, ready } => {
                    totals.brief.asleep += prorated(asleep);
                    totals.brief.ready += prorated(ready);
                }
                EventKind::SchedStat { running, ready } => {
                    *totals.counted_time.get_or_insert_default() += event.duration;
                    totals.counted.ready += ready;
                    totals.counted.running += running;
                }
                _ => {}
            }
        }
        totals.counted.asleep = totals.counted_time.unwrap_or_default() - totals.counted.ready - totals.counted.running;
        totals
    }
}

/// Shares out the time that is known only as a total. Running segments draw on the totals of brief waits, and polled
/// segments on the counters. The segments in calls that can wait draw first, and the longest first. Each segment takes
/// from the states in the order in which they are likely for its call.
///
/// Say that 30 ms were polled, and the counters give 10 ms of running and so 20 ms of sleep. A call of `epoll_wait` of
/// 18 ms takes 18 ms of the sleep. The 12 ms in its caller take the 10 ms of running, and then the last 2 ms of sleep.
fn distribute_totals<'a>(
    track: &ThreadTrack,
    functions: &FunctionTable,
    time: Interval,
    mut segments: Vec<StateSegment<'a>>,
) -> Vec<StateSegment<'a>> {
    use ThreadState::{Asleep, Ready, Running};

    let KnownTotals { mut brief, mut counted, counted_time } = KnownTotals::of(track, time);
    if brief == StateTotals::default() && !segments.iter().any(StateSegment::is_polled) {
        return segments;
    }
    let are_counters_coarse = counted_time.is_some_and(|counted_time| counted_time.0 / 2 > time.duration().0);
    let wait_of = |segment: &StateSegment<'_>| track.wait_kind(segment.call, functions);
    // The polled time outside calls that can wait, less all the running, is taken to have been spent ready.
    let outside_waits = segments.iter().filter(|segment| segment.is_polled() && wait_of(segment).is_none());
    let ready_outside_waits = outside_waits.map(|segment| segment.time).sum::<Nanos>() - counted.running;

    segments.sort_by_key(|segment| (wait_of(segment).is_none(), Reverse(segment.time)));
    let mut distributed = Vec::new();
    for mut segment in segments {
        let (wait, is_polled) = (wait_of(&segment), segment.is_polled());
        let totals = if is_polled { &mut counted } else { &mut brief };
        let likeliest_first: &[ThreadState] = match wait {
            _ if segment.state != Running && !is_polled => &[],
            // The counters mostly describe other times, and leave it open whether this call ran or slept.
            Some(WaitKind::Io)
                if is_polled && are_counters_coarse && totals.asleep.min(totals.running) >= segment.time =>
            {
                &[]
            }
            Some(WaitKind::Io) if is_polled => &[Ready, Running, Asleep],
            Some(_) if is_polled && (totals.ready - ready_outside_waits).0 >= segment.time.0 / 2 => {
                &[Ready, Asleep, Running]
            }
            Some(_) => &[Asleep, Ready, Running],
            None if is_polled && totals.asleep < COUNTER_RESOLUTION => &[Ready, Running],
            None => &[Ready, Running, Asleep],
        };
        for &state in likeliest_first {
            let time = totals.take(state, segment.time);
            segment.time = segment.time - time;
            distributed.push(StateSegment { time, state, is_inferred: true, ..segment });
        }
        // The counters of a thread that goes on sleeping don't change, so no event accounts for the rest of a long
        // wait.
        let is_wait = wait.is_some_and(|wait| wait != WaitKind::Io || counted_time.is_none());
        if is_polled && is_wait && segment.time >= MIN_INFERRED_SLEEP {
            (segment.state, segment.is_inferred) = (Asleep, true);
        }
        distributed.push(segment);
    }
    distributed.retain(|segment| segment.time.0 > 0);
    distributed
}
