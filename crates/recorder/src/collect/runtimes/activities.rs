//! Makes the events for a runtime's collections, for the times in which it stops all threads, and for the waits for its
//! locks.
//!
//! A lock's holder is known by its release: whoever releases it next has held it since the release before.
//!
//! ```text
//! waiter     |---------------- waits ----------------|
//! releases                       ^ by A          ^ by B
//! events     |---- held by A ----|---- held by B ----|
//! ```

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, EventKind, RuntimeActivity, RuntimeCause, ThreadId};

/// Anything shorter gets no event.
pub(super) const MIN_LISTED: Nanos = Nanos(200_000);
/// The most locks whose releases are remembered, how many of each, and for how long after the last.
const MAX_LOCKS: usize = 1 << 14;
const MAX_RELEASES: usize = 64;
const MAX_AGE: Nanos = Nanos(10_000_000_000);

pub(super) fn activity(
    thread: ThreadId,
    time: Interval,
    cause: RuntimeCause,
    detail: &str,
    holder: Option<ThreadId>,
) -> Option<Event> {
    (time.duration() >= MIN_LISTED).then(|| {
        let kind = EventKind::Runtime(RuntimeActivity { cause, detail: detail.into(), holder });
        Event { thread, start: time.start, duration: time.duration(), kind }
    })
}

/// With a `tid` of zero, the event is for all the process's threads.
pub(super) fn collection(thread: ThreadId, time: Interval, detail: &str) -> Option<Event> {
    activity(thread, time, RuntimeCause::Gc, detail, None)
}

/// A time for which one thread is taken to have held a lock.
struct Hold {
    time: Interval,
    holder: ThreadId,
}

#[derive(Default)]
pub(super) struct Activities {
    /// Since when each process's threads have been stopped.
    stopped: HashMap<u32, Nanos>,
    /// By process and address: the latest holds that are long enough to list, and the time of the last release.
    locks: HashMap<(u32, u64), (VecDeque<Hold>, Nanos)>,
}

impl Activities {
    pub fn stop_threads(&mut self, pid: u32, time: Interval, detail: &str, events: &mut Vec<Event>) {
        events.extend(collection(ThreadId { pid, tid: 0 }, time, detail));
        self.stopped.insert(pid, time.end);
    }

    pub fn resume_threads(&mut self, pid: u32, time: Nanos, detail: &str, events: &mut Vec<Event>) {
        let stopped = self.stopped.remove(&pid);
        events
            .extend(stopped.and_then(|since| collection(ThreadId { pid, tid: 0 }, Interval::new(since, time), detail)));
    }

    pub fn release_lock(&mut self, holder: ThreadId, lock: u64, time: Nanos) {
        if self.locks.len() >= MAX_LOCKS {
            self.locks.clear();
        }
        let (holds, last_release) = self.locks.entry((holder.pid, lock)).or_default();
        let time = Interval::new(std::mem::replace(last_release, time), time);
        if time.duration() >= MIN_LISTED {
            holds.drain(..holds.len().saturating_sub(MAX_RELEASES - 1));
            holds.push_back(Hold { time, holder });
        }
    }

    pub fn wait_for_lock(
        &mut self,
        thread: ThreadId,
        lock: u64,
        time: Interval,
        detail: &str,
        events: &mut Vec<Event>,
    ) {
        let holds = self.locks.get(&(thread.pid, lock)).into_iter().flat_map(|(holds, _)| holds);
        let mut wait = |time, holder| events.extend(activity(thread, time, RuntimeCause::Lock, detail, holder));
        let mut now = time.start;
        for hold in holds.filter(|hold| hold.holder != thread) {
            let part = hold.time.intersection(Interval::new(now, time.end));
            if part.duration() >= MIN_LISTED {
                wait(Interval::new(now, part.start), None);
                wait(part, Some(hold.holder));
                now = part.end;
            }
        }
        wait(Interval::new(now, time.end), None);
    }

    pub fn retain(&mut self, pids: &HashSet<u32>, now: Nanos) {
        self.stopped.retain(|pid, _| pids.contains(pid));
        self.locks.retain(|(pid, _), (_, last_release)| pids.contains(pid) && now - *last_release < MAX_AGE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn thread(tid: u32) -> ThreadId {
        ThreadId { pid: 1, tid }
    }

    fn millis(start: u64, end: u64) -> Interval {
        Interval::new(Nanos(start * 1_000_000), Nanos(end * 1_000_000))
    }

    fn shown(events: &[Event]) -> Vec<(Interval, &str, Option<u32>)> {
        let all = events.iter().filter_map(|event| {
            let EventKind::Runtime(activity) = &event.kind else { return None };
            Some((
                Interval::new(event.start, event.ended()),
                &*activity.detail,
                activity.holder.map(|holder| holder.tid),
            ))
        });
        all.collect()
    }

    #[test]
    fn a_wait_is_cut_where_the_lock_changed_hands() {
        let (mut activities, mut events) = (Activities::default(), Vec::new());
        for (holder, lock, time) in [(2, 8, 5), (3, 8, 40), (5, 16, 50), (4, 8, 70)] {
            activities.release_lock(thread(holder), lock, millis(0, time).end);
        }
        activities.wait_for_lock(thread(1), 8, millis(10, 75), "", &mut events);
        assert_eq!(
            shown(&events),
            [(millis(10, 40), "", Some(3)), (millis(40, 70), "", Some(4)), (millis(70, 75), "", None)]
        );
    }

    #[test]
    fn a_stop_has_the_time_until_all_threads_had_stopped_and_the_rest() {
        let (mut activities, mut events) = (Activities::default(), Vec::new());
        activities.resume_threads(1, millis(0, 5).end, "began before the attach", &mut events);
        activities.stop_threads(1, millis(10, 30), "stopping", &mut events);
        activities.resume_threads(1, millis(0, 90).end, "stopped", &mut events);
        assert_eq!(shown(&events), [(millis(10, 30), "stopping", None), (millis(30, 90), "stopped", None)]);
    }
}
