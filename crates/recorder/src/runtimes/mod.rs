//! What slowcall knows of each language's runtime. One module for each has all its names and offsets.
//!
//! **Goal.** Explain a stall in the terms of the program's own language, with no flag and with nothing of ours in the process
//! but the usual stubs.
//!
//! **Method.** When a binary is planned, each module looks for its runtime in it, and fills in a [`RuntimeProfile`]. That
//! speaks of no runtime in particular, so neither do the collectors that act on it, nor the analysis.
//!
//! ```text
//!                 profile                                         in the recording
//! tokio, C++      hooks on functions that run and wake tasks  --> `TaskRan` and `TaskWait` events
//! all but those   hooks on collectors, safepoints and locks   --> `Runtime` events
//! Python          an interpreter, whose memory is read        --> frames in the samples' stacks, and `Runtime` events
//! Node, the JVM   how to read the names in a perf map         --> frames in the samples' stacks
//! Go              nothing: it has probes and hooks of its own --> `TaskRan`, `TaskWait` and `Runtime` events
//! ```

mod coroutines;
pub mod frames;
pub mod go;
pub mod jit;
pub mod jvm;
pub mod memory;
mod node;
pub mod python;
mod tokio;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use slowcall_format::RuntimeCause;
use slowcall_format::base::units::Nanos;
use slowcall_instrument::elf::usdt::Tracepoint;
use slowcall_instrument::elf::{ElfFile, Segment};
use slowcall_instrument::plan::{Plan, PlannedFunction, Skip};
use slowcall_instrument::probe::CallRecords;

use crate::options::selection::TraceChoice;

/// What a call of one of a runtime's functions means. A task or a lock is given by its address, in the first argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeHook {
    /// The thread collects garbage for as long as the call lasts. The words are the cause's detail.
    Collects(&'static str),
    /// The call asks all threads to stop, and returns when they have.
    StopsThreads(&'static str),
    /// The call lets them go on. The words are for the time since they stopped.
    ResumesThreads(&'static str),
    WaitsForLock(&'static str),
    ReleasesLock,
    /// The thread runs the task for as long as the call lasts.
    RunsTask,
    /// The call makes the task runnable.
    WakesTask,
    /// A task that is woken within the call has waited for this.
    WakesFor(RuntimeCause, &'static str),
    /// The running task hands a new one to a pool of threads. The words are for the time for which that one is queued.
    HandsToPool(&'static str),
    /// The task is over, and its address may be used again.
    FreesTask,
}

impl RuntimeHook {
    /// None if the function only has to be on the shadow stack.
    pub fn records(self) -> Option<CallRecords> {
        Some(match self {
            Self::Collects(_) | Self::WaitsForLock(_) => CallRecords::LongCall,
            Self::StopsThreads(_) | Self::ResumesThreads(_) => CallRecords::Return,
            Self::RunsTask => CallRecords::EntryAndReturn,
            Self::ReleasesLock | Self::WakesTask | Self::HandsToPool(_) | Self::FreesTask => CallRecords::Entry,
            Self::WakesFor(..) => return None,
        })
    }

    pub fn is_for_tasks(self) -> bool {
        matches!(self, Self::RunsTask | Self::WakesTask | Self::WakesFor(..) | Self::HandsToPool(_) | Self::FreesTask)
    }

    fn needs_argument(self) -> bool {
        matches!(self, Self::WaitsForLock(_) | Self::ReleasesLock | Self::RunsTask | Self::WakesTask | Self::FreesTask)
    }
}

/// How the tasks that one function runs behave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskKind {
    /// The index of the function that is the task's own code, if that was found.
    pub body: Option<u32>,
    /// Whether an executor runs them, all of whose wake-ups are seen. A task that runs again without one has then been
    /// runnable all along, and a task that runs others is a part of the executor.
    pub has_executor: bool,
}

/// What one binary has of the runtimes. Functions are given by their indexes in it.
#[derive(Default)]
pub struct RuntimeProfile {
    hooks: HashMap<u32, RuntimeHook>,
    /// For each function that has [`RuntimeHook::RunsTask`].
    pub task_kinds: HashMap<u32, TaskKind>,
    /// Tasks are followed while the program spends this much CPU time for each call of their hooks.
    pub time_per_task_hook: Nanos,
    has_given_up_tasks: AtomicBool,
    pub interpreter: Option<python::Interpreter>,
    pub jit: Option<jit::JitCompiler>,
    /// What can't be shown of a runtime, each as the rest of a sentence that starts with the binary's name.
    pub notes: Vec<String>,
}

/// A binary that has just been planned.
pub struct Candidate<'a> {
    pub elf: &'a ElfFile,
    pub segments: &'a [Segment],
    pub tracepoints: &'a [Tracepoint],
    pub functions: &'a mut [PlannedFunction],
    pub choices: &'a mut [TraceChoice],
}

impl Candidate<'_> {
    /// Each function that has a symbol, with its index.
    fn symbols(&self) -> impl Iterator<Item = (u32, &str)> {
        (0..).zip(&*self.functions).filter_map(|(index, function)| Some((index, function.symbol.as_deref()?)))
    }

    /// The functions whose symbols start with one of these prefixes, each with the hook that goes with its prefix.
    fn hooks_by_prefix(&self, table: &[(&str, RuntimeHook)]) -> Vec<(u32, RuntimeHook)> {
        let hook = |symbol: &str| table.iter().find(|(prefix, _)| symbol.starts_with(prefix)).map(|&(_, hook)| hook);
        self.symbols().filter_map(|(index, symbol)| Some((index, hook(symbol)?))).collect()
    }

    /// Whether the user's options leave the function untraced.
    fn is_left_out(&self, index: u32) -> bool {
        self.choices[index as usize] == TraceChoice::No
    }

    /// Whether the function will be timed, and its probes see what the hook needs.
    fn can_have(&self, index: u32, hook: RuntimeHook) -> bool {
        let function = &self.functions[index as usize];
        let is_plain = function.role.is_none() && function.argument.is_none() && function.socket_op.is_none();
        let shows_argument = |plan: &Plan| !hook.needs_argument() || !plan.changed_before_entry().has_argument(1);
        is_plain && !self.is_left_out(index) && function.plan.as_ref().is_ok_and(shows_argument)
    }

    /// Skips every function that has neither a hook nor a role. The user hears of it only for those that they have named.
    fn skip_unhooked(&mut self, profile: &RuntimeProfile) {
        for ((index, function), choice) in (0..).zip(&mut *self.functions).zip(&mut *self.choices) {
            if function.role.is_none() && !profile.hooks.contains_key(&index) {
                function.plan = Err(Skip::Unlisted);
                *choice = if *choice == TraceChoice::Named { *choice } else { TraceChoice::No };
            }
        }
    }
}

impl RuntimeProfile {
    pub fn of(mut binary: Candidate<'_>) -> Self {
        let mut profile = Self::default();
        coroutines::recognize(&binary, &mut profile);
        tokio::recognize(&binary, &mut profile);
        python::recognize(&binary, &mut profile);
        node::recognize(&binary, &mut profile);
        jvm::recognize(&mut binary, &mut profile);
        go::recognize(&mut binary);
        profile
    }

    /// Adds those of the hooks that their functions can have. Returns whether all can.
    fn add_hooks(&mut self, binary: &Candidate<'_>, hooks: &[(u32, RuntimeHook)]) -> bool {
        let before = self.hooks.len();
        self.hooks.extend(hooks.iter().copied().filter(|&(index, hook)| binary.can_have(index, hook)));
        self.hooks.len() - before == hooks.len()
    }

    #[inline]
    pub fn hook(&self, index: usize) -> Option<RuntimeHook> {
        let hook = self.hooks.get(&(index as u32)).copied();
        hook.filter(|hook| !hook.is_for_tasks() || !self.has_given_up_tasks.load(Relaxed))
    }

    /// Makes the functions of the tasks' hooks ordinary ones for good, which the governor may retire.
    pub fn give_up_tasks(&self) {
        self.has_given_up_tasks.store(true, Relaxed);
    }
}
