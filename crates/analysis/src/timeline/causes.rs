//! Gives each segment of a thread's time its cause.
//!
//! | State | Cause | Decided in |
//! |---|---|---|
//! | running | the CPU, the kernel, page faults or a spin lock, by the timer samples | `running` |
//! | ready | throttled, preempted, or slowcall if the recorder had the CPU | `Timelines::ready` |
//! | asleep | a lock, the disk, the network, a sleep, blocked, or throttled | `sleep` |
//! | paused | slowcall | |
//! | unknown | unknown | |
//!
//! `detail` then refines the cause by the kernel's stack, and `runtime` by what the language's runtime has reported.

use std::collections::BTreeMap;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Call, ThreadId};

use super::running::RunningTime;
use super::slice::{Actor, Cause, Edge, Relation, TimeSlice, total_time};
use super::thread_state::{self, StateSegment, ThreadState};
use super::{Timelines, detail, throttling};
use crate::index::intervals::{HasInterval, IntervalSet};
use crate::index::wait_sites::{CallRole, Nesting};

/// A pause is followed through at most this many threads that wait for one another.
const MAX_PAUSE_CHAIN: usize = 4;

impl<'a> Timelines<'a> {
    /// The actor's slices within `time`. They add up to its duration, and need not be in order.
    pub fn slices(&self, actor: impl Into<Actor>, time: Interval) -> Vec<TimeSlice<'a>> {
        match actor.into() {
            Actor { thread, task: Some(task) } => self.task_slices(thread, self.window.task(thread.pid, task), time),
            Actor { thread, .. } if thread.is_lane() => {
                self.task_slices(thread, &self.window.track(thread).tasks_ran, time)
            }
            Actor { thread, task: None } => {
                self.with_runtime_causes(thread, time, |part| self.thread_slices(&[], thread, part))
            }
        }
    }

    /// `waiters` are the threads that led here: each waits for the next, and the last waits for `thread`.
    fn thread_slices(&self, waiters: &[ThreadId], thread: ThreadId, time: Interval) -> Vec<TimeSlice<'a>> {
        let (track, mut slices) = (self.window.track(thread), Vec::new());
        let mut running: BTreeMap<Option<usize>, RunningTime<'a>> = BTreeMap::new();
        for segment in thread_state::segments(self.window, self.index.functions, thread, time) {
            let waits = match segment.state {
                ThreadState::Paused => vec![TimeSlice::of_segment(Cause::Tracer, thread, &segment)],
                ThreadState::Unknown => vec![TimeSlice {
                    is_idle: self.idle_call(thread, segment.call).is_some(),
                    ..TimeSlice::of_segment(Cause::Unknown, thread, &segment)
                }],
                ThreadState::Ready | ThreadState::Asleep => self.slices_of_wait(thread, &segment),
                ThreadState::Running => {
                    running.entry(self.sampled_in(track, segment.call)).or_default().add(track, &segment);
                    continue;
                }
            };
            for wait in waits {
                let paused = if matches!(segment.state, ThreadState::Unknown | ThreadState::Asleep) {
                    self.paused_part(waiters, &wait)
                } else {
                    None
                };
                slices.extend(paused.into_iter().chain([TimeSlice { time: wait.time - total_time(&paused), ..wait }]));
            }
        }
        slices.retain(|slice| slice.time.0 > 0);
        self.join_retries(thread, &mut slices);
        let waits = slices.len();
        running.into_iter().for_each(|(call, running)| self.add_running(thread, call, running, &mut slices));
        slices[waits..].iter_mut().for_each(|slice| detail::refine(slice, &self.index.frame_table));
        slices.retain(|slice| slice.time.0 > 0);
        slices
    }

    /// The slices of a segment in which the thread was asleep or ready, in order.
    pub fn slices_of_wait(&self, thread: ThreadId, segment: &StateSegment<'a>) -> Vec<TimeSlice<'a>> {
        let mut slices = if segment.state == ThreadState::Ready {
            vec![self.ready(thread, segment)]
        } else {
            self.asleep(thread, segment)
        };
        slices.iter_mut().for_each(|slice| detail::refine(slice, &self.index.frame_table));
        slices
    }

    /// The part of a wait for which slowcall had paused the thread or the child that was awaited.
    fn paused_part(&self, waiters: &[ThreadId], wait: &TimeSlice<'a>) -> Option<TimeSlice<'a>> {
        self.window.pauses_in(wait.bounds).next()?;
        let (paused, is_inferred) = match wait.edge.map(|edge| edge.actor.thread) {
            Some(other) if waiters.len() >= MAX_PAUSE_CHAIN || waiters.contains(&other) => return None,
            Some(other) => {
                let mut slices = self.thread_slices(&[waiters, &[wait.thread]].concat(), other, wait.bounds);
                slices.retain(|slice| slice.cause == Cause::Tracer);
                (total_time(&slices), wait.is_inferred || slices.iter().any(|slice| slice.is_inferred))
            }
            None => (self.children_paused(wait)?, true),
        };
        let paused = TimeSlice {
            time: paused.min(wait.time),
            call: wait.call,
            edge: wait.edge,
            is_inferred,
            ..TimeSlice::new(Cause::Tracer, wait.thread, wait.bounds)
        };
        Some(paused)
    }

    /// For how long child processes were paused within a wait that nothing else explains. A recording doesn't name a
    /// process's parent, so any process that began or ended during the wait's call is taken for a child.
    fn children_paused(&self, wait: &TimeSlice<'a>) -> Option<Nanos> {
        let (_, call) = self.window.track(wait.thread).call_stack(wait.call).next()?;
        // `vfork` and `posix_spawn` are no functions that wait, but they sleep until the child has started its program.
        let may_await_child =
            self.index.functions.of(call).wait.map_or(wait.cause == Cause::Blocked, |kind| kind == WaitKind::Event);
        let is_child = |pid: u32| {
            let lifetime = self.index.threads_of(pid).map(|(_, lifetime)| lifetime).reduce(Interval::hull);
            pid != wait.thread.pid
                && lifetime.is_none_or(|lifetime| lifetime.start >= call.start || lifetime.end <= call.ended())
        };
        let pauses = self.window.pauses_in(wait.bounds).filter(|(_, pause)| is_child(pause.pid));
        (may_await_child && wait.object.is_none())
            .then(|| IntervalSet::of(pauses.map(|&(time, _)| time)).time_within(wait.bounds))
    }

    pub(super) fn is_recorder(&self, thread: ThreadId) -> bool {
        let recorder = self.index.recording.start.pid;
        thread.pid == recorder && recorder != 0
    }

    /// The cause of a wait for a CPU.
    fn ready(&self, thread: ThreadId, segment: &StateSegment<'a>) -> TimeSlice<'a> {
        let (throttle, off) =
            (throttling::find(self.window, thread, segment), segment.off_cpu.map(|off_cpu| off_cpu.details));
        let slice = |cause| TimeSlice::of_segment(cause, thread, segment);
        let is_measured = off.is_some_and(|off| off.is_throttled);
        let is_suspected = segment.coverage.is_some_and(|coverage| !coverage.sees_kernel)
            && throttle.as_ref().is_some_and(|throttle| throttle.longest.0 >= segment.time.0 / 2);
        if is_measured || is_suspected {
            return TimeSlice {
                resource: throttle.map(|throttle| throttle.group),
                is_inferred: !is_measured,
                ..slice(Cause::Throttled)
            };
        }
        match off.and_then(|off| off.preempted_by.as_ref()) {
            Some(task) if self.is_recorder(task.id) => TimeSlice { is_inferred: false, ..slice(Cause::Tracer) },
            task => {
                let edge = task.map(|task| Edge { name: &task.name, ..Edge::new(task.id, Relation::Preempted, false) });
                TimeSlice { edge, ..slice(Cause::Preempted) }
            }
        }
    }

    /// The wait for work that the thread is in while this call is its innermost, if it is in one.
    pub(super) fn idle_call(&self, thread: ThreadId, call: Option<usize>) -> Option<&'a Call> {
        let (track, functions) = (self.window.track(thread), self.index.functions);
        let chain = track.call_stack(call).map(|(_, call)| call);
        if track.call_stack(call).take(2).all(|(_, call)| functions.of(call).wait.is_none()) {
            return None;
        }
        let (mut outer, mut wait) = (None, None);
        for call in Vec::from_iter(chain).into_iter().rev() {
            let nesting = Nesting::of(functions, call, outer);
            wait = match nesting.role {
                CallRole::Work => None,
                CallRole::EventWait => Some((call, nesting.site)),
                CallRole::Helper => wait,
            };
            outer = Some((call, nesting));
        }
        let is_idle = |&(wait, site): &(&Call, _)| {
            self.index.idle_waits().is_idle(wait, site, functions, &self.index.event_index)
        };
        wait.filter(is_idle).map(|(wait, _)| wait)
    }

    /// When the thread waited for work, within `time`.
    pub fn idle_times(&self, thread: ThreadId, time: Interval) -> IntervalSet {
        let calls = self.window.track(thread).innermost_in(time).filter_map(|call| self.idle_call(thread, Some(call)));
        IntervalSet::of(calls.map(|call| call.interval().intersection(time)))
    }
}
