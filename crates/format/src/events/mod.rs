//! Events: what the kernel, the probes and a language's runtime report about a thread apart from its calls.
//!
//! `encoding` gives each kind its tag. The order of a kind's fields is part of the format, and so is the order of the
//! variants of the enums within it: a later release only adds to their ends.

pub(crate) mod encoding;
mod exchange;
mod task;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::base::units::Nanos;
use crate::model::StackFrame;
use crate::{FunctionId, ModuleId, TaskId, ThreadId, Value};

pub use encoding::{EventHeader, EventTag};
pub use exchange::{BorrowedExchange, Exchange, Interleaving, Socket, TraceParent, TransportState};
pub use task::{RuntimeActivity, RuntimeCause, TaskWait, TaskWaker};

/// Something that happened to a thread in an interval of time.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// With `tid` zero, the event is about all threads of the process. With `pid` zero too, it is about every thread.
    pub thread: ThreadId,
    pub start: Nanos,
    pub duration: Nanos,
    pub kind: EventKind,
}

impl Event {
    pub fn ended(&self) -> Nanos {
        self.start + self.duration
    }

    /// For captured values, the [`Call::key`](crate::Call::key) of their call.
    pub fn captured_call(&self) -> Option<(ThreadId, Nanos, u32)> {
        let EventKind::Captured { depth, .. } = self.kind else { return None };
        Some((self.thread, self.start, depth))
    }

    /// The request and the reply that the event is about, if it is about one.
    pub fn exchange(&self) -> Option<&Exchange> {
        match &self.kind {
            EventKind::Request(exchange) | EventKind::Dependency(exchange) | EventKind::LastServed(exchange) => {
                Some(exchange)
            }
            _ => None,
        }
    }

    /// The task that the event is about, if any, with the id of its process.
    pub fn task(&self) -> Option<(u32, TaskId)> {
        let task = match &self.kind {
            EventKind::TaskRan { task, .. } => *task,
            EventKind::TaskWait(wait) => wait.task,
            _ => self.exchange()?.task?,
        };
        Some((self.thread.pid, task))
    }

    /// The lane that has the calls of the event's task, if that has one.
    pub fn lane(&self) -> Option<ThreadId> {
        let number = match &self.kind {
            EventKind::TaskRan { lane, .. } => *lane,
            EventKind::TaskWait(wait) => wait.lane,
            _ => None,
        };
        number.map(|number| ThreadId::lane(self.thread.pid, number))
    }

    /// The event's stack, the innermost frame first. Most kinds have none.
    pub fn stack(&self) -> &[StackFrame] {
        match &self.kind {
            EventKind::Sample { stack, .. } | EventKind::InheritedWait { stack, .. } => stack,
            EventKind::OffCpu(off) => &off.stack,
            EventKind::TaskWait(wait) => &wait.stack,
            _ => &[],
        }
    }

    /// The start and the duration of the time for which the event shows the thread runnable and waiting for a CPU.
    pub fn time_ready(&self) -> Option<(Nanos, Nanos)> {
        let length = match &self.kind {
            EventKind::OffCpu(off) => off.ready,
            EventKind::SchedStat { running, ready } if ready >= running => *running + *ready,
            _ => return None,
        };
        let length = length.min(self.duration);
        (length.0 > 0).then(|| (self.ended() - length, length))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum EventKind {
    /// No event of this interval was lost. In time that no such event covers, a thread's state is unknown.
    Covered(Coverage),
    /// The thread was off its CPU for the whole interval.
    OffCpu(OffCpu),
    /// The sums of the times in this interval for which the thread was off its CPU too briefly to get an event each.
    ShortWaits { asleep: Nanos, ready: Nanos },
    /// How much the counters in `schedstat` rose in this interval, where context switches were not recorded.
    SchedStat { running: Nanos, ready: Nanos },
    /// The thread was in a system call on this file, socket, futex or other object.
    Wait(WaitDetails),
    /// The thread `by` made a futex wake, or sent a signal, that was meant for the event's thread.
    Woken { by: ThreadId },
    /// The stack at one moment, the innermost frame first. The sample stands for `weight` of running time.
    Sample { mode: SampleMode, weight: Nanos, stack: Vec<StackFrame> },
    /// The process's cgroup got its CPU quota back within this interval, after being throttled for `lost`.
    Throttle { lost: Nanos, group: String },
    /// The thread passed a tracepoint or a mark, or an eBPF program sent output.
    Hit { name: Arc<str>, arguments: Vec<Value> },
    /// The captured values of the call that has the same thread, start and depth.
    Captured { function: FunctionId, depth: u32, values: Vec<(Arc<str>, Value)> },
    /// A marked span ended on this thread. It may have begun on another. `function` has its name and its histogram.
    Span { function: FunctionId },
    /// A coroutine's call ran again, at this depth of the thread's stack. The call's own record, which started at
    /// `began`, ended when the coroutine was suspended.
    Resumed { function: FunctionId, began: Nanos, depth: u32 },
    /// The thread read a request from a connection that the program had accepted. The event starts when the request
    /// arrived, as far as that is known, and ends with the reply.
    Request(Box<Exchange>),
    /// The thread sent a request on a connection that the program had opened. The event ends when the reply arrived.
    Dependency(Box<Exchange>),
    /// The thread answered this request, and then read and wrote nothing for long. The event starts with the request,
    /// and ends with the thread's next read or write.
    LastServed(Box<Exchange>),
    /// A thread that serves several connections read and wrote on none of them. `follows_read` says that it had last
    /// read a request, and not written a reply.
    ServiceGap { follows_read: bool },
    /// What TCP was waiting for at this moment, on the socket that the thread was blocked on or on this
    /// [`Socket::connection`].
    Transport { connection: Option<u64>, state: TransportState },
    /// The thread was in one blocking system call all the time, which began before slowcall attached.
    InheritedWait { wait: Option<WaitDetails>, stack: Vec<StackFrame> },
    /// The thread ran this task.
    TaskRan { task: TaskId, lane: Option<u32> },
    /// A task ran on no thread, and then got the event's.
    TaskWait(Box<TaskWait>),
    /// The language's runtime had the thread, or all the process's threads, do something other than their own work.
    Runtime(RuntimeActivity),
}

/// Which kinds of event were recorded in a covered interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// Whether context switches were recorded, so that events account for all the time that was not spent running.
    pub switches: bool,
    /// The time between two timer samples, or zero if none were taken.
    pub period: Nanos,
    /// Whether the timer also sampled the kernel.
    pub sees_kernel: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OffCpu {
    /// For how long, at the end of the interval, the thread was runnable.
    pub ready: Nanos,
    /// Whether `ready` was inferred from a counter.
    pub is_inferred: bool,
    /// Whether the kernel counted the sleep as waiting for I/O.
    pub is_io: bool,
    pub is_throttled: bool,
    pub waker: Option<NamedThread>,
    /// The thread that had the CPU while this one was runnable.
    pub preempted_by: Option<NamedThread>,
    /// The kernel stack in which the thread slept.
    pub stack: Vec<StackFrame>,
}

/// Another thread, which need not be a traced one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedThread {
    pub id: ThreadId,
    /// Empty for a traced thread, whose name the recording has elsewhere.
    pub name: String,
}

/// What a system call waited for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitDetails {
    pub object: WaitObject,
    /// Whether the object was looked up afterwards, when the descriptor may have been reused for another.
    pub is_inferred: bool,
    /// The thread that the mutex or the read-write lock named as its owner during the wait.
    pub holder: Option<ThreadId>,
}

/// The object of a system call. A name is empty if it isn't known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WaitObject {
    File(String),
    /// A socket, named by its peer's address.
    Socket(String),
    /// A pipe, a terminal or the like.
    Device(String),
    FileLock(String),
    /// A futex, by its address.
    Futex(u64),
    Timer,
}

/// What a thread was doing when it was sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SampleMode {
    /// The timer found the thread in user space.
    User,
    /// The timer found the thread in the kernel.
    Kernel,
    /// The timer found the thread in the kernel, handling a page fault.
    Faulting,
    /// The sample was taken at a page fault, as one is at every so many.
    Fault,
    /// The thread was asleep.
    Asleep,
}

impl ModuleId {
    pub const KERNEL: Self = Self(u32::MAX);
    pub const VDSO: Self = Self(u32::MAX - 1);
    /// slowcall's own stubs and probes.
    pub const PROBES: Self = Self(u32::MAX - 2);
    /// Code that no known file holds, such as a JIT compiler's output.
    pub const UNKNOWN: Self = Self(u32::MAX - 3);
}
