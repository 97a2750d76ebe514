//! Plans a binary on a thread of its own, in bounded memory. Whoever waits for that can give up at any time.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rayon::prelude::*;
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::{Bytes, Nanos};
use slowcall_instrument::elf::debug::{DebugSearch, DwarfLocator};
use slowcall_instrument::elf::usdt::{self, Tracepoint};
use slowcall_instrument::elf::{ElfFile, Unsupported};
use slowcall_instrument::plan::PlanScope;
use tracing::debug;

use super::planning::{self, MAX_PLANNING_MEMORY, ModulePlan, PlanRequest};
use super::probe_actions::ProbeActions;
use crate::options::selection::{Selection, TraceChoice};
use crate::runtimes::{Candidate, RuntimeProfile, python};
use crate::sys::headroom::Headroom;
use crate::sys::procfs::TaskStatus;

/// How often a thread that waits for a plan checks whether the recorder is stopping.
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// A file to plan, which lies at `path` below `root`.
pub struct PlanJob {
    pub identity: FileIdentity,
    pub file: File,
    pub root: PathBuf,
    pub path: PathBuf,
    pub selection: Selection,
    pub search: DebugSearch,
}

/// A binary that is planned, and whose functions have no ids yet.
pub struct PlannedBinary {
    pub name: String,
    pub path: PathBuf,
    pub elf: ElfFile,
    pub debug: Option<ElfFile>,
    pub locator: Option<DwarfLocator>,
    pub planned: ModulePlan,
    pub tracepoints: Vec<Tracepoint>,
    pub choices: Vec<TraceChoice>,
    pub runtimes: RuntimeProfile,
    /// The names by which other modules can call its traced functions.
    pub exports: HashSet<Box<str>>,
    pub can_load_code: bool,
    pub may_lock_memory: bool,
}

pub struct PlanOutcome {
    pub identity: FileIdentity,
    pub result: Result<PlannedBinary, Unsupported>,
}

/// The recorder is stopping, and has not waited for a plan.
#[derive(Debug, thiserror::Error)]
#[error("slowcall was stopped while it planned {0}")]
pub struct Abandoned(String);

/// How much more memory planning may take. A launched command shares the recorder's cgroup, so half of the room there
/// is left to it.
fn available_memory() -> Bytes {
    let own = Path::new("/proc/self");
    let used = TaskStatus::read(own)
        .or_log("read the recorder's own status")
        .map_or(0, |status| status.kilobytes("RssAnon") << 10);
    Bytes(MAX_PLANNING_MEMORY.0.saturating_sub(used).min(Headroom::of(own).memory / 2))
}

/// Planning takes several times the memory that its results keep, and glibc would hold on to it.
fn release_memory() {
    // SAFETY: this only gives free pages back to the kernel.
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    unsafe {
        libc::malloc_trim(0);
    }
}

impl PlanJob {
    /// Fails with [`Abandoned`] as soon as `is_stopping` says so.
    pub fn plan(self, mut is_stopping: impl FnMut() -> bool) -> Result<PlanOutcome> {
        let ((sender, receiver), shown) = (channel::<PlanOutcome>(), self.path.display().to_string());
        let began = Nanos::now();
        debug!("planning {shown}");
        let work = move || {
            let outcome = PlanOutcome { identity: self.identity, result: self.run() };
            sender.send(outcome).or_log("deliver a plan, which nobody awaits any more");
            release_memory();
        };
        std::thread::Builder::new().name("planner".into()).spawn(work).context("can't start a thread")?;
        loop {
            match receiver.recv_timeout(POLL_PERIOD) {
                Ok(outcome) => {
                    match &outcome.result {
                        Ok(_) => debug!("planning {shown} took {}", Nanos::now() - began),
                        Err(why) => debug!("skipping {shown}: it {why}"),
                    }
                    return Ok(outcome);
                }
                Err(RecvTimeoutError::Disconnected) => bail!("planning {shown} failed"),
                Err(RecvTimeoutError::Timeout) if is_stopping() => bail!(Abandoned(shown)),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    fn run(self) -> Result<PlannedBinary, Unsupported> {
        let Self { file, root, path, selection, search, .. } = self;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let elf = ElfFile::new(file)?;
        let (debug, locator) = search.find_with_locator(&elf, &root, &path);
        let tracepoints = usdt::read(&elf);
        let wanted = tracepoints.iter().filter(|tracepoint| {
            ProbeActions::wants(&selection, &name, tracepoint) || python::needs_window(tracepoint)
        });
        let wanted: Vec<FileAddress> = wanted.map(|tracepoint| tracepoint.address).collect();
        let scope = if wanted.is_empty() { selection.scope(&name) } else { Some(PlanScope::All) };
        let request =
            PlanRequest { elf: &elf, debug: debug.as_ref(), scope, tracepoints: &wanted, room: available_memory() };
        let mut planned = if selection.is_read_only { ModulePlan::names_only(&elf) } else { planning::plan(request) }?;

        let (functions, segments) = (&mut planned.functions, &planned.segments);
        let mut choices: Vec<TraceChoice> =
            functions.par_iter().map(|function| selection.choose(&name, function)).collect();
        let runtimes = RuntimeProfile::of(Candidate {
            elf: &elf,
            segments,
            tracepoints: &tracepoints,
            functions,
            choices: &mut choices,
        });
        let is_traced = |&(address, _): &(FileAddress, Box<str>)| {
            let index = functions.binary_search_by_key(&address, |function| function.address);
            index.is_ok_and(|index| functions[index].plan.is_ok() && choices[index] != TraceChoice::No)
        };
        let exports =
            std::mem::take(&mut planned.exports).into_iter().filter(is_traced).map(|(_, name)| name).collect();
        let is_program_code = !selection.is_runtime(&name);
        let can_load_code = is_program_code && elf.can_load_code();
        let may_lock_memory = is_program_code && elf.uses_symbol(|name| name == "mlockall");
        Ok(PlannedBinary {
            name,
            path,
            elf,
            debug,
            locator,
            planned,
            tracepoints,
            choices,
            runtimes,
            exports,
            can_load_code,
            may_lock_memory,
        })
    }
}

/// Identifies a file and its contents: a file that is rewritten gets a new identity.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    device: u64,
    inode: u64,
    size: u64,
    modified_seconds: i64,
    modified_nanos: i64,
}

impl FileIdentity {
    /// Whether the other file may be a copy of this one, as when a container is started anew from the same image.
    pub fn resembles(&self, other: &Self) -> bool {
        Self { device: other.device, inode: other.inode, ..*self } == *other
    }

    pub fn of(file: &File) -> std::io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            modified_seconds: metadata.mtime(),
            modified_nanos: metadata.mtime_nsec(),
        })
    }
}
