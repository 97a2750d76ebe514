//! The timelines of a runtime's tasks. Nothing here knows any one runtime.
//!
//! ```text
//! task     | ran on thread 1 |   waited for a lock   |  ready  | ran on thread 2 |
//! slices   | thread 1's own  | lock, edge to a task  | queued  | thread 2's own  |
//!                                                         `- edge to thread 2, which had other work
//! ```

use slowcall_format::base::interval::Interval;
use slowcall_format::{Event, EventKind, RuntimeCause, TaskId, ThreadId};

use super::Timelines;
use super::runtime::as_reported;
use super::slice::{Actor, Cause, Edge, Relation, TimeSlice};
use super::window::overlapping;
use crate::index::intervals::{HasInterval, has_half_of};

const UNLISTED: &str = "in runs and waits of its task that were too short to list";

impl<'a> Timelines<'a> {
    /// The slices of a task of this thread's process.
    pub(super) fn task_slices(&self, thread: ThreadId, task: TaskId, time: Interval) -> Vec<TimeSlice<'a>> {
        let (all, mut slices, mut now) = (self.window.task(thread.pid, task), Vec::new(), time.start);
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
            slices.push(as_reported(blocked, &wait.activity));
            // The event is of the thread that the task got next. Its words are for the queue, if that was all of the wait.
            let edge = Some(Edge::new(event.thread, Relation::Ahead, true));
            let detail = Some(wait.activity.detail.as_str())
                .filter(|detail| !detail.is_empty() && wait.activity.cause == RuntimeCause::Other);
            slices.push(TimeSlice {
                edge,
                detail,
                stack: &wait.stack,
                ..TimeSlice::new(Cause::Queued, thread, Interval::new(woken, part.end))
            });
        }
        slices.push(unlisted(Interval::new(now, time.end)));
        slices.retain(|slice| slice.time.0 > 0);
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
        if let Some(&Event { kind: EventKind::TaskRan { task }, .. }) = longest { Some(task) } else { None }
    }
}
