//! What each thread was doing when: the track of states that a timeline draws beneath the calls.

use std::cmp::Reverse;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Call, Event, EventKind, SampleMode, ThreadId};

use crate::index::intervals::{HasInterval, IntervalSet};
use crate::index::recording::RecordingIndex;
use crate::timeline::Timelines;
use crate::timeline::slice::{Cause, TimeSlice};
use crate::timeline::thread_state::{self, StateSegment, ThreadState};
use crate::timeline::window::{TraceWindow, overlapping};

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
    /// Whether it stands for several states that are too short to tell apart, of which this one has the most time.
    pub is_mixed: bool,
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
    fn plain(time: Interval, kind: StateKind) -> Self {
        Self { time, kind, is_approximate: false, is_mixed: false, resource: None, other: None }
    }

    /// Extends this interval by the next one, if that follows directly and is the same in all else. Returns whether it
    /// did.
    pub fn try_extend(&mut self, next: &Self) -> bool {
        let is_same = (self.time.end, self.kind, self.is_approximate, self.is_mixed, &self.resource, &self.other)
            == (next.time.start, next.kind, next.is_approximate, next.is_mixed, &next.resource, &next.other);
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
        window.load_whole_waits(index, time);
        Self { index, window, time, resolution }
    }

    /// The thread's states, in order for the part of the window in which it is known to have lived. Only a lane has gaps.
    pub fn states(&self, thread: ThreadId) -> Vec<StateInterval> {
        let Some(&lifetime) = self.index.lifetimes.get(&thread) else { return Vec::new() };
        let (time, mut states) = (self.time.intersection(lifetime), Vec::<StateInterval>::new());
        let segments = match thread.is_lane() {
            true => self.lane_segments(thread, time),
            false => thread_state::placed_segments(&self.window, self.index.functions, thread, time),
        };
        let mut rest = segments.as_slice();
        while let Some(first) = rest.first() {
            let is_with_first = |segment: &&StateSegment<'_>| {
                segment.bounds.end - first.bounds.start < self.resolution && self.is_short(thread, segment)
            };
            let group;
            (group, rest) = rest.split_at(rest.iter().take_while(is_with_first).count().max(1));
            for state in self.of_group(thread, group) {
                if !states.last_mut().is_some_and(|last| last.try_extend(&state)) {
                    states.push(state);
                }
            }
        }
        states
    }

    /// A lane has no scheduler's events, but those of its tasks.
    fn lane_segments(&self, lane: ThreadId, time: Interval) -> Vec<StateSegment<'_>> {
        let segment = |event: &Event| {
            let bounds = event.interval().intersection(time);
            let state = if matches!(event.kind, EventKind::TaskRan { .. }) {
                ThreadState::Running
            } else {
                ThreadState::Asleep
            };
            StateSegment {
                bounds,
                time: bounds.duration(),
                call: None,
                state,
                off_cpu: None,
                is_inferred: false,
                coverage: None,
            }
        };
        overlapping(&self.window.track(lane).tasks_ran, time).iter().map(segment).collect()
    }

    /// All of the wait that a segment is a part of, even beyond the window.
    fn whole<'b>(&self, thread: ThreadId, segment: &StateSegment<'b>) -> StateSegment<'b> {
        let (track, is_asleep) = (self.window.track(thread), segment.state == ThreadState::Asleep);
        let in_call = || {
            track.wait_kind(segment.call, self.index.functions).filter(|&kind| kind != WaitKind::Io)?;
            Some(track.calls[segment.call?].call.interval())
        };
        let bounds = match segment.off_cpu {
            Some(_) => return segment.whole(),
            None if thread.is_lane() => overlapping(&track.tasks_ran, segment.bounds).first().map(Event::interval),
            None => in_call().filter(|_| is_asleep),
        };
        let bounds = bounds.unwrap_or(segment.bounds);
        StateSegment { bounds, time: bounds.duration(), ..*segment }
    }

    fn is_short(&self, thread: ThreadId, segment: &StateSegment<'_>) -> bool {
        self.whole(thread, segment).time < self.resolution
    }

    /// The states of one segment, or one state for a group of short ones: that which has the most time among them.
    fn of_group(&self, thread: ThreadId, group: &[StateSegment<'_>]) -> Vec<StateInterval> {
        let mut times = [Nanos(0); 5];
        group.iter().for_each(|segment| times[segment.state as usize] += segment.time);
        let dominant =
            group.iter().max_by_key(|segment| (times[segment.state as usize], segment.time)).unwrap_or(&group[0]);
        let time = Interval::new(group[0].bounds.start, group[group.len() - 1].bounds.end);
        let is_mixed = times[dominant.state as usize] < time.duration();
        let plain = |kind| vec![StateInterval::plain(time, kind)];
        let states = match dominant.state {
            ThreadState::Running => self.running(thread, time),
            ThreadState::Paused => plain(StateKind::Known(Cause::Tracer)),
            ThreadState::Unknown => plain(StateKind::Known(Cause::Unknown)),
            ThreadState::Ready if self.is_short(thread, dominant) => plain(StateKind::Ready),
            ThreadState::Asleep if self.is_short(thread, dominant) => plain(StateKind::Asleep),
            ThreadState::Ready | ThreadState::Asleep => self.waiting(thread, dominant),
        };
        let is_approximate = |state: &StateInterval| state.is_approximate || dominant.is_inferred || is_mixed;
        states.into_iter().map(|it| StateInterval { is_approximate: is_approximate(&it), is_mixed, ..it }).collect()
    }

    fn timelines(&self) -> Timelines<'_> {
        Timelines { index: self.index, window: &self.window }
    }

    /// A runtime may have reported a part of the time as a collection.
    fn running(&self, thread: ThreadId, time: Interval) -> Vec<StateInterval> {
        let timelines = self.timelines();
        let edges = timelines.runtime_events(thread, time).flat_map(|event| [event.start, event.ended()]);
        let mut edges =
            Vec::from_iter(edges.map(|edge| edge.clamp(time.start, time.end)).chain([time.start, time.end]));
        edges.sort_unstable();
        edges.dedup();
        let state = |part: Interval| {
            let cause = timelines.with_runtime_cause(TimeSlice::new(Cause::Cpu, thread, part)).cause;
            StateInterval::plain(part, StateKind::Known(cause))
        };
        edges.windows(2).map(|pair| state(Interval::new(pair[0], pair[1]))).collect()
    }

    /// The states of a segment of a wait. They are cut from the slices that an explanation gets for all of that wait.
    fn waiting(&self, thread: ThreadId, segment: &StateSegment<'_>) -> Vec<StateInterval> {
        let (timelines, whole) = (self.timelines(), self.whole(thread, segment));
        let mut slices = match whole.off_cpu.is_some() || thread.is_lane() {
            true => timelines.slices(thread, whole.bounds),
            false => Vec::from_iter(
                timelines.slices_of_wait(thread, &whole).into_iter().map(|it| timelines.with_runtime_cause(it)),
            ),
        };
        slices.sort_by_key(|slice| (slice.bounds.start, Reverse(slice.time)));
        let (mut states, mut rest) = (Vec::new(), segment.bounds);
        for slice in slices.into_iter().map(|slice| timelines.labelled(slice)) {
            let time = Interval::new(rest.start, slice.bounds.end.clamp(rest.start, rest.end));
            let other = slice.edge.map(|edge| RelatedThread {
                thread: edge.actor.thread,
                name: edge.name_in(self.index).into(),
                time: slice.bounds.end,
            });
            let kind = if slice.is_idle { StateKind::Idle } else { StateKind::Known(slice.cause) };
            states.extend((!time.is_empty()).then(|| StateInterval {
                is_approximate: slice.is_inferred,
                resource: slice.resource.map(Into::into),
                other,
                ..StateInterval::plain(time, kind)
            }));
            rest.start = time.end;
        }
        states.extend((!rest.is_empty()).then(|| StateInterval::plain(rest, StateKind::Known(Cause::Unknown))));
        states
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
