//! What each thread was doing when: the track of states that a timeline draws beneath the calls.

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, EventKind, SampleMode, ThreadId};

use crate::index::intervals::{HasInterval, IntervalSet};
use crate::index::recording::RecordingIndex;
use crate::timeline::Timelines;
use crate::timeline::slice::{Cause, TimeSlice};
use crate::timeline::thread_state::{self, StateSegment, ThreadState};
use crate::timeline::window::TraceWindow;

/// A window of [`windows`] ends after this many chunks of calls or events have.
const WINDOW_CHUNKS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateKind {
    /// [`Cause::Cpu`] stands for running of any kind.
    Known(Cause),
    /// A wait for work.
    Idle,
    /// A wait for a CPU that is too short for its cause to be worked out.
    Ready,
    /// A sleep that is too short for its cause to be worked out.
    Asleep,
}

impl StateKind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Known(Cause::Unknown) => "not recorded",
            Self::Known(cause) => cause.label(),
            Self::Idle => "waiting for work",
            Self::Ready => "ready to run",
            Self::Asleep => "asleep",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct StateInterval {
    pub time: Interval,
    pub kind: StateKind,
    /// Whether the state was inferred, or holds for only most of the time.
    pub is_approximate: bool,
    pub resource: Option<String>,
    pub other: Option<RelatedThread>,
}

/// The thread that held the lock, ended the wait or took the CPU.
#[derive(Clone, Debug, PartialEq)]
pub struct RelatedThread {
    pub thread: ThreadId,
    pub name: String,
    /// When the wait ended.
    pub time: Nanos,
}

impl StateInterval {
    /// Extends this interval by the next one, if that follows directly and is the same in all else. Returns whether it
    /// did.
    pub fn try_extend(&mut self, next: &Self) -> bool {
        let is_same = (self.time.end, self.kind, self.is_approximate, &self.resource, &self.other)
            == (next.time.start, next.kind, next.is_approximate, &next.resource, &next.other);
        if is_same {
            self.time.end = next.time.end;
        }
        is_same
    }
}

/// A sample of the timer or of a page fault.
pub struct StackSample<'a> {
    pub time: Nanos,
    pub mode: SampleMode,
    /// The functions on the stack, the innermost first.
    pub names: Vec<&'a str>,
}

/// The states of all threads within one interval.
pub struct StateWindow<'a> {
    index: &'a RecordingIndex<'a>,
    window: TraceWindow<'a>,
    time: Interval,
    /// States that are shorter than this are merged with their neighbours.
    resolution: Nanos,
}

/// Cuts a whole recording into windows of a bounded size.
pub fn windows<'a>(index: &'a RecordingIndex<'a>, resolution: Nanos) -> impl Iterator<Item = StateWindow<'a>> {
    let all = index.recorded_time();
    let event_chunks = index.event_index.state_events.chunks.touching(all).map(|&(time, _)| time);
    let call_chunks = index.call_index.chunks_in(all).into_iter().map(|chunk| chunk.time);
    let mut ends: Vec<Nanos> = event_chunks.chain(call_chunks).map(|time| time.end.min(all.end)).collect();
    ends.sort_unstable();
    let ends = ends.into_iter().skip(WINDOW_CHUNKS).step_by(WINDOW_CHUNKS).chain([all.end]);
    ends.scan(all.start, |start, end| Some(Interval::new(std::mem::replace(start, end), end))).map(move |time| {
        let calls =
            index.call_index.calls_near(time, |call| call.duration >= resolution && call.interval().touches(time));
        StateWindow::new(index, calls, time, resolution)
    })
}

impl<'a> StateWindow<'a> {
    /// How many chunks of events a window of this time would have to read.
    pub fn event_chunks(index: &RecordingIndex<'_>, time: Interval) -> usize {
        let events = &index.event_index;
        events.state_events.chunks.touching(time).count().max(events.probe_events.chunks.touching(time).count())
    }

    /// `calls` are the calls within `time` that last at least `resolution`.
    pub fn new(index: &'a RecordingIndex<'a>, calls: Vec<Call>, time: Interval, resolution: Nanos) -> Self {
        let mut window = TraceWindow::new(index, calls, &IntervalSet::of([time]));
        window.load_later_wakeups(index, time.end);
        Self { index, window, time, resolution }
    }

    /// The thread's states, in order and without a gap, for the part of the window in which it is known to have lived.
    pub fn states(&self, thread: ThreadId) -> Vec<StateInterval> {
        let Some(&lifetime) = self.index.lifetimes.get(&thread) else { return Vec::new() };
        let mut segments =
            thread_state::segments(&self.window, self.index.functions, thread, self.time.intersection(lifetime));
        segments.retain(|segment| segment.time.0 > 0);
        segments.sort_by_key(|segment| segment.bounds.start);
        let (mut states, mut rest): (Vec<StateInterval>, _) = (Vec::new(), segments.as_slice());
        while let Some(first) = rest.first() {
            let is_with_first = |segment: &&StateSegment<'_>| {
                segment.bounds.start == first.bounds.start
                    || (segment.bounds.end - first.bounds.start < self.resolution
                        && self.is_short(segment)
                        && self.is_short(first))
            };
            let group;
            (group, rest) = rest.split_at(rest.iter().take_while(is_with_first).count());
            let state = self.state(thread, group);
            if !states.last_mut().is_some_and(|last| last.try_extend(&state)) {
                states.push(state);
            }
        }
        states
    }

    fn is_short(&self, segment: &StateSegment<'_>) -> bool {
        segment.off_cpu.map_or(segment.bounds.duration(), |off_cpu| off_cpu.event.duration) < self.resolution
    }

    /// One interval for a group of neighbouring segments, with the state that has the most time among them.
    fn state(&self, thread: ThreadId, group: &[StateSegment<'_>]) -> StateInterval {
        let mut times = [Nanos(0); 5];
        group.iter().for_each(|segment| times[segment.state as usize] += segment.time);
        let dominant =
            *group.iter().max_by_key(|segment| (times[segment.state as usize], segment.time)).unwrap_or(&group[0]);
        let time = Interval::new(group[0].bounds.start, group[group.len() - 1].bounds.end);
        let is_approximate = dominant.is_inferred || times[dominant.state as usize] < time.duration();
        let plain = |kind| StateInterval { time, kind, is_approximate, resource: None, other: None };
        let timelines = Timelines { index: self.index, window: &self.window };
        match dominant.state {
            ThreadState::Running => {
                return plain(StateKind::Known(
                    timelines.with_runtime_cause(TimeSlice::new(Cause::Cpu, thread, time)).cause,
                ));
            }
            ThreadState::Paused => return plain(StateKind::Known(Cause::Tracer)),
            ThreadState::Unknown => return plain(StateKind::Known(Cause::Unknown)),
            ThreadState::Ready if self.is_short(&dominant) => return plain(StateKind::Ready),
            ThreadState::Asleep if self.is_short(&dominant) => return plain(StateKind::Asleep),
            ThreadState::Ready | ThreadState::Asleep => {}
        }
        let whole = dominant.whole();
        let Some(slice) = timelines.slices_of_wait(thread, &whole).into_iter().max_by_key(|slice| slice.time) else {
            return plain(StateKind::Known(Cause::Unknown));
        };
        let slice = timelines.labelled(timelines.with_runtime_cause(slice));
        let other = slice.edge.map(|edge| RelatedThread {
            thread: edge.actor.thread,
            name: edge.name_in(self.index).into(),
            time: slice.bounds.end,
        });
        StateInterval {
            is_approximate: is_approximate || slice.is_inferred,
            resource: slice.resource.map(Into::into),
            other,
            ..plain(if slice.is_idle { StateKind::Idle } else { StateKind::Known(slice.cause) })
        }
    }

    /// The thread's samples, thinned out so that no two are closer than `spacing`.
    pub fn samples(&self, thread: ThreadId, spacing: Nanos) -> Vec<StackSample<'_>> {
        let mut samples: Vec<StackSample<'_>> = Vec::new();
        for event in &self.window.track(thread).events {
            if let EventKind::Sample { mode, stack, .. } = &event.kind
                && samples.last().is_none_or(|last| event.start - last.time >= spacing)
            {
                samples.push(StackSample {
                    time: event.start,
                    mode: *mode,
                    names: self.index.frame_table.names(stack).collect(),
                });
            }
        }
        samples
    }
}
