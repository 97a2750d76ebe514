//! Says which threads of a survey are stuck, on what, and because of whom.
//!
//! One moment doesn't show a thread's loop, so a thread that waits for an event is idle unless something speaks against that:
//! it owes a reply, another thread waits for its lock, or the functions around its wait are named for a lock.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use serde::Serialize;
use slowcall_format::base::units::Nanos;
use slowcall_format::survey::{Survey, SurveyedState, SurveyedThread};
use slowcall_format::{Origin, ThreadId, WaitObject};

use crate::explain::{Cause, RequestIdentity, SourceFrame, Task};
use crate::index::frames::FrameTable;
use crate::timeline::{detail, name_hints, resource_name, transport_words};

/// A chain of holders is followed through at most this many.
const MAX_CHAIN: usize = 16;

#[derive(Clone, Debug, Serialize)]
pub struct ThreadNow {
    #[serde(flatten)]
    pub thread_id: ThreadId,
    pub thread: String,
    pub task: Option<Task>,
    pub cause: Cause,
    pub detail: Option<String>,
    /// Whether the cause is only concluded from the names of its functions.
    pub inferred: bool,
    pub idle: bool,
    /// For at least how long it has been so. Zero if that isn't known.
    pub for_ns: Nanos,
    pub resource: Option<String>,
    /// The request that it has read and not answered.
    pub request: Option<RequestIdentity>,
    /// Whether it is in a circle of threads that wait for each other's locks.
    pub deadlock: bool,
    pub path: Vec<SourceFrame>,
    /// The holder of its lock. In a deadlock, the chain ends before it comes round.
    pub other: Option<Box<ThreadNow>>,
}

impl ThreadNow {
    /// The holder of its lock, the holder of that one's, and so on.
    pub fn wait_chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(self.other.as_deref(), |waiter| waiter.other.as_deref())
    }

    fn unknown(thread_id: ThreadId) -> Self {
        let (thread, task, detail, inferred, idle, for_ns, resource, request, deadlock, path, other) =
            Default::default();
        let cause = Cause::Unknown;
        Self {
            thread_id,
            thread,
            task,
            cause,
            detail,
            inferred,
            idle,
            for_ns,
            resource,
            request,
            deadlock,
            path,
            other,
        }
    }

    fn of(surveyed: &SurveyedThread, frames: &FrameTable) -> Self {
        let SurveyedThread { state, object, stack, owed, lasted, .. } = surveyed;
        let path = frames.source_path(stack).unwrap_or_else(|| frames.merge_stack(&[], None, stack));
        let path = Vec::from_iter(path.iter().map(|frame| SourceFrame::of(frame, frames)));
        let may_be_lock = *state == SurveyedState::WaitingForEvent
            && matches!(object, None | Some(WaitObject::Futex(_)))
            && surveyed.task.is_none();
        // An interpreter builds its queues and conditions of locks, so there only the user's own wait for one counts.
        let inferred = may_be_lock
            && match path.iter().rfind(|frame| frame.origin == Origin::Interpreted) {
                Some(innermost) => !innermost.is_library && object.is_some(),
                None => name_hints::suggests_lock(frames.names(stack)),
            };
        let (words, in_kernel) = detail::of_kernel_stack(&surveyed.kernel_stack).unzip();
        let is_for_disk = surveyed.kernel_stack.iter().any(|name| name_hints::has_word(name, &["io", "folio", "bio"]));
        let cause = in_kernel.flatten().unwrap_or(match (state, object) {
            (SurveyedState::Running, _) => Cause::Cpu,
            (SurveyedState::Stopped, _) => Cause::Frozen,
            (SurveyedState::WaitingForLock, _) => Cause::Lock,
            (_, Some(WaitObject::Socket(_))) => Cause::Network,
            (SurveyedState::Uninterruptible, Some(WaitObject::File(_))) => Cause::Disk,
            (SurveyedState::Uninterruptible, _) if is_for_disk => Cause::Disk,
            (_, Some(WaitObject::Timer)) => Cause::Sleep,
            _ if inferred => Cause::Lock,
            _ => Cause::Blocked,
        });
        let of_transport = surveyed.transport.map(|state| transport_words(state, *lasted));
        Self {
            thread: surveyed.name.clone(),
            task: surveyed.task.map(|id| Task { id, name: surveyed.name.clone() }),
            cause,
            detail: surveyed.detail.or(of_transport).or(words).map(Into::into),
            inferred,
            idle: *state == SurveyedState::WaitingForEvent
                && owed.is_none()
                && ![Cause::Lock, Cause::Frozen].contains(&cause),
            for_ns: *lasted,
            resource: object.as_ref().and_then(resource_name).map(Into::into),
            request: owed.map(|owed| RequestIdentity {
                listener: owed.listener.to_string(),
                peer: Some(owed.client.to_string()),
                label: None,
                text: None,
            }),
            path,
            ..Self::unknown(surveyed.id)
        }
    }
}

/// The threads of a deadlock come first, then the others that are not idle, and the longest of each first.
pub fn threads_now(survey: &Survey) -> Vec<ThreadNow> {
    let frames = FrameTable::of(&survey.modules, &survey.frame_symbols, &[]);
    let mut all = Vec::from_iter(survey.threads.iter().map(|thread| ThreadNow::of(thread, &frames)));
    let of_threads = survey.threads.iter().enumerate().filter(|(_, thread)| thread.task.is_none());
    let positions: HashMap<ThreadId, usize> = of_threads.map(|(position, thread)| (thread.id, position)).collect();
    let holder_of = |thread: &ThreadId| survey.threads[*positions.get(thread)?].holder;
    let holders = |thread: &SurveyedThread| std::iter::successors(thread.holder, holder_of).take(MAX_CHAIN);
    let holding: HashSet<ThreadId> = survey.threads.iter().filter_map(|thread| thread.holder).collect();
    for (now, thread) in all.iter_mut().zip(&survey.threads).filter(|(_, thread)| thread.task.is_none()) {
        now.idle &= !holding.contains(&thread.id);
        // The threads are read one after another, so a circle of brief waits need never have existed.
        let has_lasted = |id: ThreadId| positions.get(&id).is_some_and(|&at| survey.threads[at].lasted > survey.took);
        now.deadlock = holders(thread).take_while(|&holder| has_lasted(holder)).any(|holder| holder == thread.id);
    }
    let with_chain = |(now, thread): (&ThreadNow, &SurveyedThread)| {
        let mut seen = HashSet::from([thread.id]);
        let chain = Vec::from_iter(holders(thread).take_while(|&holder| seen.insert(holder)));
        let other = chain.into_iter().rev().fold(None, |other, holder| {
            let alone = positions.get(&holder).map_or_else(|| ThreadNow::unknown(holder), |&at| all[at].clone());
            Some(Box::new(ThreadNow { other, ..alone }))
        });
        ThreadNow { other, ..now.clone() }
    };
    let mut threads = Vec::from_iter(all.iter().zip(&survey.threads).map(with_chain));
    // A holder has been busy for longer than its waiters have waited, but it is they that are stuck.
    let is_only_holding =
        |it: &ThreadNow| holding.contains(&it.thread_id) && it.other.is_none() && it.task.is_none() && !it.deadlock;
    threads.sort_by_key(|it| (it.idle, !it.deadlock, is_only_holding(it), Reverse(it.for_ns)));
    threads
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Thread N waits for the thread at position N, or is idle. The result has "!" for a deadlock, and each one's chain.
    fn chains(holders: &[Option<u32>], lasted: u64) -> Vec<String> {
        let id = |tid| ThreadId { pid: 0, tid };
        let thread = |(tid, holder): (u32, &Option<u32>)| SurveyedThread {
            id: id(tid),
            state: if holder.is_some() { SurveyedState::WaitingForLock } else { SurveyedState::WaitingForEvent },
            holder: holder.map(id),
            lasted: Nanos(lasted + u64::from(tid)),
            ..SurveyedThread::default()
        };
        let survey =
            Survey { threads: (0..).zip(holders).map(thread).collect(), took: Nanos(100), ..Survey::default() };
        let tell = |now: &ThreadNow| {
            let chain =
                String::from_iter([now].into_iter().chain(now.wait_chain()).map(|it| it.thread_id.tid.to_string()));
            format!(
                "{}{chain}",
                if now.deadlock {
                    "!"
                } else if now.idle {
                    "z"
                } else {
                    ""
                }
            )
        };
        threads_now(&survey).iter().map(tell).collect()
    }

    #[test]
    fn a_lasting_circle_is_a_deadlock_and_a_holder_is_never_idle() {
        let holders = [Some(1), Some(0), Some(0), Some(4), None, None, Some(6), Some(9)];
        assert_eq!(chains(&holders, 1000), ["!6", "!10", "!01", "79", "34", "201", "4", "z5"]);
        assert_eq!(chains(&holders[..2], 10), ["10", "01"]);
    }
}
