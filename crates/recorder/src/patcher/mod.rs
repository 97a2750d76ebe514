//! The patcher: the thread that puts probes into processes, and keeps them there as the processes change.
//!
//! **Goal.** Planning a binary can take seconds, and a pause lasts until the slowest thread has stopped. Neither may
//! keep the event loop from draining the rings, nor Ctrl-C from taking effect.
//!
//! **Method.** All such work is done here, one job at a time, from the tracer's
//! [`Backlog`](crate::tracer::backlog::Backlog). The patcher and the event loop share the [`Tracer`] under a lock,
//! which the patcher never holds while it plans or waits for a process. Each binary is planned on a further thread, so
//! the patcher can stop waiting for it.
//!
//! ```text
//! job from the event loop   goes to
//! a new process ----------> attach --> new_process: creates an image, or joins one --+
//!                             ^ an exec                                              |
//! a thread at a gate -----> gates ----- a library -----------------------------------+
//! a library, or samples --> update --------------------------------------------------+
//!                                                                                    v
//!            instrument: chooses the functions, writes their stubs, and has the jumps installed
//! ```

mod attach;
mod context;
mod failures;
mod gates;
mod group;
mod instrument;
mod lineage;
mod memory_budget;
mod modules;
mod new_process;
mod patches;
mod restarts;
mod update;

use std::io::PipeWriter;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use attach::Attacher;
use context::PatcherContext;
use instrument::Instrumenter;
use restarts::RestartWatcher;

use crate::options::Options;
use crate::tracer::Tracer;
use crate::tracer::backlog::{NextJob, PatchJob};
use crate::workload::Workload;

/// How often an idle patcher checks for images that have ended.
const IDLE_PERIOD: Duration = Duration::from_secs(1);

/// The process that the user asked to trace.
pub enum FirstProcess {
    /// A child that goes on to its `exec` once the barrier is dropped.
    Launched {
        pid: u32,
        barrier: Option<PipeWriter>,
    },
    Running {
        pid: u32,
    },
    /// Whichever are in the workload.
    AnyMember,
}

impl FirstProcess {
    pub fn pid(&self) -> Option<u32> {
        match *self {
            Self::Launched { pid, .. } | Self::Running { pid } => Some(pid),
            Self::AnyMember => None,
        }
    }
}

/// A program that is starting can't be traced, and runs all the same.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Untraced(pub anyhow::Error);

pub struct Patcher<'a> {
    context: PatcherContext<'a>,
    attacher: Attacher<'a>,
    instrumenter: Instrumenter<'a>,
    /// None unless a workload is traced.
    restarts: Option<RestartWatcher<'a>>,
}

impl<'a> Patcher<'a> {
    pub fn new(
        tracer: &'a Mutex<Tracer>,
        options: &'a Options,
        is_stopping: &'a AtomicBool,
        first: &FirstProcess,
        workload: Option<&'a Workload>,
    ) -> Self {
        let context = PatcherContext::new(tracer, options, is_stopping, matches!(first, FirstProcess::Launched { .. }));
        Self {
            context,
            attacher: Attacher::new(context, first.pid(), workload),
            instrumenter: Instrumenter::new(context),
            restarts: workload.map(RestartWatcher::new),
        }
    }

    /// Patches the first process, and those that it has started. A launched command that can't be traced is killed
    /// before it has run, unless the error is an [`Untraced`].
    pub fn begin(&mut self, first: FirstProcess) -> Result<()> {
        match first {
            FirstProcess::Launched { pid, barrier } => self.attacher.launch(&mut self.instrumenter, pid, barrier),
            FirstProcess::Running { pid } => self.attacher.attach_first(&mut self.instrumenter, pid),
            FirstProcess::AnyMember => {
                self.attach_new_members(true);
                Ok(())
            }
        }
    }

    /// `are_first` says that they may have been waiting since long before the recording.
    fn attach_new_members(&mut self, are_first: bool) {
        let fresh = self.restarts.as_mut().map(|restarts| restarts.poll(self.context)).unwrap_or_default();
        if are_first {
            fresh.iter().for_each(|&pid| self.context.lock().collectors.note_sleeping_threads(pid));
        }
        if !fresh.is_empty() {
            self.attacher.follow(&mut self.instrumenter, fresh);
        }
    }

    /// Works until the recorder stops. Whoever sets `is_stopping` must unpark this thread.
    pub fn run(mut self) {
        self.context.lock().backlog.set_worker(std::thread::current());
        let longest_sleep = if self.restarts.is_some() { restarts::POLL_PERIOD } else { IDLE_PERIOD };
        while !self.context.is_stopping() {
            self.attach_new_members(false);
            let next = {
                let mut tracer = self.context.lock();
                self.instrumenter.retain_images(|id| tracer.targets.image(id).is_some());
                tracer.backlog.take(Instant::now())
            };
            match next {
                NextJob::Ready(job) => self.work_on(job),
                NextJob::DueIn(time) => std::thread::park_timeout(time.min(longest_sleep)),
                NextJob::None => std::thread::park_timeout(longest_sleep),
            }
        }
    }

    fn work_on(&mut self, job: PatchJob) {
        let Self { attacher, instrumenter, .. } = self;
        match job {
            PatchJob::Gate(wait) => gates::serve(attacher, instrumenter, wait),
            PatchJob::Libraries(image, process) => update::libraries(instrumenter, image, &process),
            PatchJob::Follow(pids) => attacher.follow(instrumenter, pids),
            PatchJob::Widen(image) => update::widen(instrumenter, image),
            PatchJob::RemoveJumps(functions) => update::remove_jumps(instrumenter, &functions),
        }
    }
}
