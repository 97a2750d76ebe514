//! What a language's runtime reports: the waits of its tasks, and its own work.
//!
//! A *task* is a goroutine, a future or a coroutine. It runs on one thread for a while, and may go on on another.

use serde::{Deserialize, Serialize};

use crate::base::units::Nanos;
use crate::{StackFrame, TaskId, ThreadId};

/// The time from when a task left a thread until it got one again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskWait {
    pub task: TaskId,
    /// The number of its [lane](ThreadId::lane), if it has one.
    pub lane: Option<u32>,
    /// For how long, at the end of the interval, the task was runnable and had no thread.
    pub ready: Nanos,
    /// What the task waited for until then.
    pub activity: RuntimeActivity,
    pub waker: Option<TaskWaker>,
    /// The task's own stack, the innermost frame first.
    pub stack: Vec<StackFrame>,
}

/// What made a task runnable.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskWaker {
    pub thread: ThreadId,
    /// The task that the thread was running, if any.
    pub task: Option<TaskId>,
}

/// A runtime's own account of some time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuntimeActivity {
    pub cause: RuntimeCause,
    /// A few plain words, such as "the GIL", or an empty string.
    pub detail: String,
    /// The thread that was seen to hold the lock, at some moment or by releasing it.
    pub holder: Option<ThreadId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RuntimeCause {
    /// A garbage collection, or a safepoint.
    Gc,
    Lock,
    Timer,
    Network,
    /// Any other wait, such as one for a channel.
    Other,
}
