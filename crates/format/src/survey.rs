//! What the threads of some processes are doing at one moment. The recorder fills it in, and it is never stored.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use crate::base::units::Nanos;
use crate::{FrameSymbol, Module, ModuleId, StackFrame, TaskId, ThreadId, TransportState, WaitObject};

#[derive(Default)]
pub struct Survey {
    pub threads: Vec<SurveyedThread>,
    /// How long it took to read the waiting ones.
    pub took: Nanos,
    pub modules: BTreeMap<ModuleId, Module>,
    pub frame_symbols: HashMap<StackFrame, FrameSymbol>,
    /// A sentence on each thing that could not be seen.
    pub notes: Vec<String>,
}

/// What a thread does, as far as its state, its system call and its runtime tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SurveyedState {
    /// It runs, or waits for a CPU.
    #[default]
    Running,
    /// By a signal, or by a debugger.
    Stopped,
    /// In a sleep that no signal ends.
    Uninterruptible,
    WaitingForLock,
    /// It awaits a reply, a connection, or room for what it writes.
    WaitingForOther,
    /// It waits for input, a timer or a condition, as a thread with nothing to do does too.
    WaitingForEvent,
}

/// A request that a thread has read, and has not answered.
#[derive(Clone, Copy, Debug)]
pub struct OwedReply {
    pub listener: SocketAddr,
    pub client: SocketAddr,
}

/// A thread, or a parked task.
#[derive(Clone, Debug, Default)]
pub struct SurveyedThread {
    /// A task has the id of its process.
    pub id: ThreadId,
    pub name: String,
    pub task: Option<TaskId>,
    pub state: SurveyedState,
    /// For at least how long it has been in that state. Zero if that isn't known.
    pub lasted: Nanos,
    pub object: Option<WaitObject>,
    pub holder: Option<ThreadId>,
    /// A runtime's own words for the wait.
    pub detail: Option<&'static str>,
    pub transport: Option<TransportState>,
    pub owed: Option<OwedReply>,
    /// In both, the innermost frame is first.
    pub stack: Vec<StackFrame>,
    pub kernel_stack: Vec<String>,
}
