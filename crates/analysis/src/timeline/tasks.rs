//! The timelines of a runtime's tasks. Nothing here knows any one runtime.
//!
//! ```text
//! task     | ran on thread 1 |   waited for a lock   |  ready  | ran on thread 2 |
//! slices   | thread 1's own  | lock, edge to a task  | queued  | thread 2's own  |
//!                                                         `- edge to thread 2, which had other work
//! ```

use slowcall_format::base::interval::Interval;
use slowcall_format::{Event, EventKind, RuntimeCause, TaskId, TaskWait, ThreadId};

use super::runtime::as_reported;
use super::slice::{Actor, Cause, Edge, Relation, TimeSlice};
use super::window::overlapping;
use super::{Timelines, transport_words};
use crate::index::exchanges::TimedExchange;
use crate::index::intervals::{HasInterval, has_half_of};

const UNLISTED: &str = "in runs and waits of its task that were too short to list";

impl<'a> Timelines<'a> {
    /// The slices of a task of this thread's process, or of a lane. `all` are its runs and its waits.
    pub(super) fn task_slices(&self, thread: ThreadId, all: &'a [Event], time: Interval) -> Vec<TimeSlice<'a>> {
        let (mut slices, mut now) = (Vec::new(), time.start);
        let unlisted = |time| TimeSlice { detail: Some(UNLISTED), ..TimeSlice::new(Cause::Unknown, thread, time) };
        for event in overlapping(all, time) {
            let part = event.interval().intersection(time);
            slices.push(unlisted(Interval::new(now, part.start)));
            now = part.end;
            let EventKind::TaskWait(wait) = &event.kind else {
                slices.extend(self.slices(event.thread, part));
                continue;
            };
            let woken = (event.ended() - wait.ready).clamp(part.start, part.end);
            let relation = if wait.activity.cause == RuntimeCause::Lock { Relation::Held } else { Relation::Woke };
            let waker =
                wait.waker.filter(|_| !matches!(wait.activity.cause, RuntimeCause::Timer | RuntimeCause::Network));
            let edge = waker.map(|waker| {
                Edge::new(Actor { thread: waker.thread, task: waker.task }, relation, relation == Relation::Held)
            });
            let blocked = TimeSlice {
                stack: &wait.stack,
                edge,
                ..TimeSlice::new(Cause::Blocked, thread, Interval::new(part.start, woken))
            };
            slices.push(self.with_peer(as_reported(blocked, &wait.activity), wait.task));
            slices.extend(self.queued_slices(thread, event, wait, Interval::new(woken, part.end)));
        }
        slices.push(unlisted(Interval::new(now, time.end)));
        slices.retain(|slice| slice.time.0 > 0);
        slices
    }

    /// Gives a task's wait for the network the peer whose reply the task read next.
    fn with_peer(&self, slice: TimeSlice<'a>, task: TaskId) -> TimeSlice<'a> {
        let mut dependencies = self.index.event_index.dependencies.touching(slice.bounds);
        let is_awaited = |one: &&TimedExchange| {
            (one.thread.pid, one.exchange.task) == (slice.thread.pid, Some(task)) && has_half_of(one.time, slice.bounds)
        };
        match (slice.cause == Cause::Network).then(|| dependencies.find(is_awaited)).flatten() {
            Some(dependency) => self.awaiting(dependency, slice),
            None => slice,
        }
    }

    /// The slice as a wait for the dependency's peer.
    pub fn awaiting(&self, dependency: &'a TimedExchange, slice: TimeSlice<'a>) -> TimeSlice<'a> {
        let peer = &*dependency.exchange.server;
        TimeSlice {
            resource: Some(peer),
            dependency: Some(dependency),
            detail: self.transport_state(dependency).map(|state| transport_words(state, dependency.time.duration())),
            edge: self.server_of(dependency.thread, Some(dependency), peer, dependency.time),
            ..slice
        }
    }

    /// The slices of a time in which a task was runnable. It was behind the other work of the thread that it got next, which is the
    /// event's, unless the runtime had stopped all tasks.
    fn queued_slices(&self, thread: ThreadId, event: &Event, wait: &'a TaskWait, time: Interval) -> Vec<TimeSlice<'a>> {
        let slice = |time| TimeSlice { stack: &wait.stack, ..TimeSlice::new(Cause::Queued, thread, time) };
        // The wait's words are for the queue, if that was all of it.
        let detail =
            Some(wait.activity.detail.as_str()).filter(|detail| !detail.is_empty() && wait.ready >= event.duration);
        let queued =
            |time| TimeSlice { edge: Some(Edge::new(event.thread, Relation::Ahead, true)), detail, ..slice(time) };
        let (mut slices, mut now) = (Vec::new(), time.start);
        for stop in overlapping(&self.window.process(thread).runtime, time) {
            let (EventKind::Runtime(activity), part) = (&stop.kind, stop.interval().intersection(time)) else {
                continue;
            };
            slices.extend([queued(Interval::new(now, part.start)), as_reported(slice(part), activity)]);
            now = part.end;
        }
        slices.push(queued(Interval::new(now, time.end)));
        slices
    }

    /// Whether the task's own events account for at least half of this time.
    pub fn knows_task(&self, pid: u32, task: TaskId, time: Interval) -> bool {
        let events = overlapping(self.window.task(pid, task), time).iter();
        events.map(|event| event.interval().intersection(time).duration().0).sum::<u64>() >= time.duration().0 / 2
    }

    /// The task that the thread ran for most of this time, if one run of it was as long.
    pub fn task_on(&self, thread: ThreadId, time: Interval) -> Option<TaskId> {
        let longest = overlapping(&self.window.track(thread).tasks_ran, time)
            .iter()
            .find(|run| has_half_of(run.interval(), time));
        longest?.task().map(|(_, task)| task)
    }
}
