//! Gives a thread's slices the causes that its language's runtime has reported. Nothing here knows any one runtime.
//!
//! | The runtime says | It changes |
//! |---|---|
//! | the thread collected garbage | all the thread's time, unless something outside the program held it up |
//! | the thread waited for a lock | its sleeps |
//! | all threads were stopped | the sleeps on a futex, unless the thread would have waited for work anyway |

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, EventKind, RuntimeActivity, RuntimeCause, ThreadId, WaitObject};

use super::Timelines;
use super::slice::{Cause, Edge, Relation, TimeSlice};
use super::thread_state::OffCpuEvent;
use super::window::overlapping;
use crate::index::intervals::{HasInterval, has_half_of};

/// A runtime has woken the threads that it had stopped within this time.
const MAX_RESUME_DELAY: Nanos = Nanos(1_000_000);

/// The slice, as the runtime accounts for it.
pub(super) fn as_reported<'a>(slice: TimeSlice<'a>, activity: &'a RuntimeActivity) -> TimeSlice<'a> {
    let cause = match activity.cause {
        RuntimeCause::Gc => Cause::Gc,
        RuntimeCause::Lock => Cause::Lock,
        RuntimeCause::Timer => Cause::Sleep,
        RuntimeCause::Network => Cause::Network,
        RuntimeCause::Other => Cause::Blocked,
    };
    let edge = match cause {
        Cause::Gc => None,
        Cause::Lock => slice.edge.map(|waker| Edge { relation: Relation::Held, is_inferred: true, ..waker }),
        _ => slice.edge,
    };
    let edge = activity.holder.map(|holder| Edge::new(holder, Relation::Held, true)).or(edge);
    let detail = Some(activity.detail.as_str()).filter(|detail| !detail.is_empty());
    TimeSlice { cause, detail, edge, is_inferred: false, is_idle: false, ..slice }
}

impl<'a> Timelines<'a> {
    pub fn runtime_events(&self, thread: ThreadId, time: Interval) -> impl Iterator<Item = &'a Event> {
        let tracks = [self.window.track(thread), self.window.process(thread)];
        tracks.into_iter().flat_map(move |track| overlapping(&track.runtime, time))
    }

    /// The thread's slices, which `slices_of` gives for any part of `time`, with the causes that its runtime has reported.
    pub(super) fn with_runtime_causes(
        &self,
        thread: ThreadId,
        time: Interval,
        slices_of: impl Fn(Interval) -> Vec<TimeSlice<'a>>,
    ) -> Vec<TimeSlice<'a>> {
        let mut events = Vec::from_iter(self.runtime_events(thread, time));
        events.sort_by_key(|event| event.start);
        let (mut slices, mut now) = (Vec::new(), time.start);
        for event in events {
            let part = event.interval().intersection(Interval::new(now, time.end));
            if !part.is_empty() {
                slices.extend(slices_of(Interval::new(now, part.start)));
                slices.extend(slices_of(part).into_iter().map(|slice| self.within(event, slice)));
                now = part.end;
            }
        }
        slices.extend(slices_of(Interval::new(now, time.end)));
        slices
    }

    /// The slice with the cause that the runtime has reported for most of its time, if it has.
    pub fn with_runtime_cause(&self, slice: TimeSlice<'a>) -> TimeSlice<'a> {
        let event =
            self.runtime_events(slice.thread, slice.bounds).find(|event| has_half_of(event.interval(), slice.bounds));
        event.map_or(slice, |event| self.within(event, slice))
    }

    /// What a slice becomes that lies within a `Runtime` event.
    fn within(&self, event: &'a Event, slice: TimeSlice<'a>) -> TimeSlice<'a> {
        let EventKind::Runtime(activity) = &event.kind else { return slice };
        let may_be_on_futex = matches!(slice.cause, Cause::Blocked | Cause::Lock | Cause::Unknown)
            && matches!(slice.object, None | Some(WaitObject::Futex(_)));
        let applies = match activity.cause {
            _ if event.thread.tid == 0 => may_be_on_futex && (!slice.is_idle || self.is_woken_by_end_of(event, &slice)),
            // A collector's helpers may be more than there are CPUs.
            RuntimeCause::Gc if slice.cause == Cause::Preempted => {
                slice.edge.is_some_and(|taker| taker.actor.thread.pid == slice.thread.pid)
            }
            RuntimeCause::Gc => !slice.cause.strikes_anywhere(),
            _ => may_be_on_futex,
        };
        if applies { as_reported(slice, activity) } else { slice }
    }

    fn is_woken_by_end_of(&self, event: &Event, slice: &TimeSlice<'a>) -> bool {
        let sleep =
            overlapping(&self.window.track(slice.thread).off_cpu, slice.bounds).last().and_then(OffCpuEvent::of);
        sleep.is_some_and(|sleep| sleep.woken().0.abs_diff(event.ended().0) <= MAX_RESUME_DELAY.0)
    }
}
