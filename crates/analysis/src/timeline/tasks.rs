//! Adds what a language's runtime has reported: the timelines of its tasks, and the times in which it had threads do its
//! own work. Nothing here knows any one runtime.
//!
//! ```text
//! task     | ran on thread 1 |   waited for a lock   |  ready  | ran on thread 2 |
//! slices   | thread 1's own  | lock, edge to a task  | queued  | thread 2's own  |
//!                                                         `- edge to thread 2, which had other work
//! ```

use slowcall_format::base::interval::Interval;
use slowcall_format::{Event, EventKind, RuntimeActivity, RuntimeCause, TaskId, ThreadId};

use super::Timelines;
use super::slice::{Actor, Cause, Edge, Relation, TimeSlice};
use super::window::overlapping;
use crate::index::intervals::{HasInterval, has_half_of};

/// The slice, as the runtime accounts for it.
fn as_reported<'a>(slice: TimeSlice<'a>, activity: &'a RuntimeActivity) -> TimeSlice<'a> {
    let cause = match activity.cause {
        RuntimeCause::Gc => Cause::Gc,
        RuntimeCause::Lock => Cause::Lock,
        RuntimeCause::Timer => Cause::Sleep,
        RuntimeCause::Network => Cause::Network,
        RuntimeCause::Other => Cause::Blocked,
    };
    let edge = activity.holder.map(|holder| Edge::new(holder, Relation::Held, false));
    let detail = Some(activity.detail.as_str()).filter(|detail| !detail.is_empty());
    TimeSlice { cause, detail, edge: edge.or(slice.edge.filter(|_| cause != Cause::Gc)), is_inferred: false, ..slice }
}

impl<'a> Timelines<'a> {
    /// The thread's slices, which `slices_of` gives for any part of `time`, with the causes that its runtime has reported.
    pub(super) fn with_runtime_causes(
        &self,
        thread: ThreadId,
        time: Interval,
        slices_of: impl Fn(Interval) -> Vec<TimeSlice<'a>>,
    ) -> Vec<TimeSlice<'a>> {
        let tracks = [self.window.track(thread), self.window.process(thread)];
        let mut events = Vec::from_iter(tracks.into_iter().flat_map(|track| overlapping(&track.runtime, time)));
        events.sort_by_key(|event| event.start);
        let (mut slices, mut now) = (Vec::new(), time.start);
        for event in events {
            let EventKind::Runtime(activity) = &event.kind else { continue };
            let part = event.interval().intersection(Interval::new(now, time.end));
            if !part.is_empty() {
                slices.extend(slices_of(Interval::new(now, part.start)));
                let is_left_alone = |slice: &TimeSlice<'_>| slice.is_idle || slice.cause == Cause::Tracer;
                slices.extend(
                    slices_of(part)
                        .into_iter()
                        .map(|slice| if is_left_alone(&slice) { slice } else { as_reported(slice, activity) }),
                );
                now = part.end;
            }
        }
        slices.extend(slices_of(Interval::new(now, time.end)));
        slices
    }

    /// The slices of a task of this thread's process.
    pub(super) fn task_slices(&self, thread: ThreadId, task: TaskId, time: Interval) -> Vec<TimeSlice<'a>> {
        let (all, mut slices, mut now) = (self.window.task(thread.pid, task), Vec::new(), time.start);
        for event in overlapping(all, time) {
            let part = event.interval().intersection(time);
            slices.push(TimeSlice::new(Cause::Unknown, thread, Interval::new(now, part.start)));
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
            let next = all[all.partition_point(|other| other.start < event.ended())..].first();
            let worker = next.filter(|next| matches!(next.kind, EventKind::TaskRan { .. })).map(|next| next.thread);
            let edge = worker.map(|worker| Edge::new(worker, Relation::Ahead, true));
            slices.push(TimeSlice { edge, ..TimeSlice::new(Cause::Queued, thread, Interval::new(woken, part.end)) });
        }
        slices.push(TimeSlice::new(Cause::Unknown, thread, Interval::new(now, time.end)));
        slices.retain(|slice| slice.time.0 > 0);
        slices
    }

    /// The task that the thread ran for most of this time, if one run of it was as long.
    pub fn task_on(&self, thread: ThreadId, time: Interval) -> Option<TaskId> {
        let longest = overlapping(&self.window.track(thread).tasks_ran, time)
            .iter()
            .find(|run| has_half_of(run.interval(), time));
        if let Some(&Event { kind: EventKind::TaskRan { task }, .. }) = longest { Some(task) } else { None }
    }
}
