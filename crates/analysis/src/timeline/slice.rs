//! A slice of a timeline: some time with one cause, and the edge to whoever else had a part in it.

use serde::Serialize;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{StackFrame, TaskId, ThreadId, WaitObject};

use super::thread_state::StateSegment;
use crate::index::exchanges::TimedExchange;
use crate::index::recording::RecordingIndex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Running the program's own code.
    Cpu,
    /// Running in the kernel, other than for page faults.
    Kernel,
    PageFaults,
    /// Ready to run, while other threads had the CPU.
    Preempted,
    /// Out of its cgroup's CPU quota.
    Throttled,
    Lock,
    Disk,
    Network,
    /// Waiting for a timer.
    Sleep,
    /// Freeing or compacting memory, or waiting for that.
    Reclaim,
    /// Stopped by the cgroup freezer.
    Frozen,
    /// Waiting for a thread that was busy with other work.
    Queued,
    /// Stopped for a garbage collection or a safepoint, or doing one.
    Gc,
    /// Asleep for any other reason.
    Blocked,
    Unknown,
    /// Paused or preempted by slowcall.
    Tracer,
}

impl Cause {
    /// Whether the cause holds a thread up wherever that happens to be, so that its path says nothing.
    pub fn strikes_anywhere(self) -> bool {
        matches!(self, Self::Preempted | Self::Throttled | Self::Frozen | Self::Gc | Self::Tracer)
    }

    pub fn is_running(self) -> bool {
        matches!(self, Self::Cpu | Self::Kernel | Self::PageFaults | Self::Reclaim)
    }
}

/// Whose timeline it is: a thread's, or that of a task, which last ran on the thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Actor {
    pub thread: ThreadId,
    pub task: Option<TaskId>,
}

impl From<ThreadId> for Actor {
    fn from(thread: ThreadId) -> Self {
        Self { thread, task: None }
    }
}

/// What another actor did to the one that waited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Relation {
    /// It held the lock.
    Held,
    /// It ended the wait.
    Woke,
    /// It had the CPU.
    Preempted,
    /// It had other work to do first.
    Ahead,
    /// It had the request, or the job, whose result was awaited.
    Served,
}

/// Leads from a wait to the timeline in which its cause lies.
#[derive(Clone, Copy)]
pub struct Edge<'a> {
    pub actor: Actor,
    /// The thread's name if the kernel reported one, and otherwise empty.
    pub name: &'a str,
    pub relation: Relation,
    /// Whether it is only concluded that this actor is the one, for all of the slice's time.
    pub is_inferred: bool,
}

impl<'a> Edge<'a> {
    pub fn new(actor: impl Into<Actor>, relation: Relation, is_inferred: bool) -> Self {
        Self { actor: actor.into(), name: "", relation, is_inferred }
    }

    /// The name that the kernel reported, or else the recording's name for the thread. It is empty if neither is known.
    pub fn name_in(&self, index: &RecordingIndex<'a>) -> &'a str {
        if self.name.is_empty() { index.thread_name(self.actor.thread) } else { self.name }
    }
}

/// Some of an actor's time, with one cause, one innermost call and one stack.
#[derive(Clone, Copy)]
pub struct TimeSlice<'a> {
    pub cause: Cause,
    pub thread: ThreadId,
    /// The slice's time lies within these bounds. It fills them, unless it is a share that samples or counters give.
    pub bounds: Interval,
    pub time: Nanos,
    /// The innermost call, as an index into the thread's [`ThreadTrack::calls`](super::window::ThreadTrack::calls).
    pub call: Option<usize>,
    /// The stack of a sample, the innermost frame first. It is empty if there was no sample.
    pub stack: &'a [StackFrame],
    /// The kernel's stack at which the thread slept.
    pub sleep_stack: &'a [StackFrame],
    /// What the sleep's system call was on.
    pub object: Option<&'a WaitObject>,
    /// The file, the peer, the device or the cgroup that the thread waited for.
    pub resource: Option<&'a str>,
    pub detail: Option<&'a str>,
    pub edge: Option<Edge<'a>>,
    /// The dependency whose reply the thread waited for.
    pub dependency: Option<&'a TimedExchange>,
    pub is_inferred: bool,
    /// Whether the thread was asleep, waiting for work.
    pub is_idle: bool,
}

impl TimeSlice<'_> {
    /// Time that is not that of any call of the thread.
    pub fn new(cause: Cause, thread: ThreadId, bounds: Interval) -> Self {
        Self {
            cause,
            thread,
            bounds,
            time: bounds.duration(),
            call: None,
            stack: &[],
            sleep_stack: &[],
            object: None,
            resource: None,
            detail: None,
            edge: None,
            dependency: None,
            is_inferred: false,
            is_idle: false,
        }
    }

    pub(super) fn of_segment(cause: Cause, thread: ThreadId, segment: &StateSegment<'_>) -> Self {
        Self {
            time: segment.time,
            call: segment.call,
            is_inferred: segment.is_inferred,
            ..Self::new(cause, thread, segment.bounds)
        }
    }

    pub fn inferred(self) -> Self {
        Self { is_inferred: true, ..self }
    }
}

pub fn total_time<'a>(slices: impl IntoIterator<Item = &'a TimeSlice<'a>>) -> Nanos {
    slices.into_iter().map(|slice| slice.time).sum()
}
