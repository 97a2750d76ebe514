//! A process from one `exec` to the next: access to its memory, and the record of its pauses and seccomp filters.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use parking_lot::Mutex;
use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_instrument::elf::ElfFile;

use crate::sys::maps::{self, Mapping};
use crate::sys::procfs::{self, Stat, TaskStatus};
use crate::sys::ptrace;
use crate::sys::seccomp::SeccompFilters;

/// A time for which a process, or one thread of it, was paused.
#[derive(Clone, Copy, Debug)]
pub struct PauseInterval {
    /// None if the whole process was paused.
    pub tid: Option<u32>,
    pub start: Nanos,
    pub duration: Nanos,
}

pub struct Process {
    pub pid: u32,
    /// The start time from `stat`, which tells this process from a later one with the same pid.
    started: u64,
    /// The open `mem` file. It stays tied to this address space, whichever process has the pid later.
    memory: File,
    borrows_memory: bool,
    is_go: OnceLock<bool>,
    pauses: Mutex<Vec<PauseInterval>>,
    known_filters: Mutex<KnownFilters>,
}

/// The seccomp filters of a process's threads, as they were last read.
#[derive(Clone, Debug, Default)]
pub(super) struct KnownFilters {
    /// The distinct numbers of filters among the threads. Filters can only be added, so a new number shows a change.
    pub counts: BTreeSet<u32>,
    /// The distinct sets of filters among the threads.
    pub filters: Vec<SeccompFilters>,
}

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        let stat = (!procfs::is_gone(pid)).then(|| Stat::read(&procfs::process_dir(pid))).flatten();
        let Stat { state, parent, started, .. } = stat.ok_or(io::ErrorKind::NotFound)?;
        let borrows_memory = ptrace::share_memory(pid, parent);
        let dir = if matches!(state, 'Z' | 'X') { live_dir(pid) } else { procfs::process_dir(pid) };
        let memory = File::options().read(true).write(true).open(dir.join("mem"))?;
        Ok(Self {
            pid,
            started,
            memory,
            borrows_memory,
            is_go: OnceLock::new(),
            pauses: Mutex::default(),
            known_filters: Mutex::default(),
        })
    }

    /// The process's folder in `/proc`. See [`live_dir`].
    pub fn dir(&self) -> PathBuf {
        live_dir(self.pid)
    }

    /// Whether the process still lives, even if it has become another program.
    pub fn is_running(&self) -> bool {
        let started = procfs::state_and_start(&procfs::process_dir(self.pid)).map(|(_, started)| started);
        started == Some(self.started) && procfs::live_state(&self.dir()).is_some()
    }

    /// Whether the process has neither ended nor become another program.
    pub fn is_intact(&self) -> bool {
        // Reading at address zero returns no bytes if the address space is gone, and an error if it exists.
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// Whether the process ran in its parent's memory when it was opened, as a `vfork` child does.
    /// [`Process::is_intact`] then stays true after the child's `exec`.
    pub(super) fn borrows_memory(&self) -> bool {
        self.borrows_memory
    }

    /// Whether the process's program is written in Go.
    pub(super) fn is_go(&self) -> bool {
        *self.is_go.get_or_init(|| ElfFile::open(&self.dir().join("exe")).is_ok_and(|program| program.is_go()))
    }

    pub fn maps(&self) -> Result<Vec<Mapping>> {
        Ok(maps::parse(&fs::read(self.dir().join("maps")).context("can't read its memory map")?))
    }

    pub fn read(&self, address: LiveAddress, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.memory
            .read_exact_at(&mut bytes, address.0)
            .with_context(|| format!("can't read its memory at {address:?}"))?;
        Ok(bytes)
    }

    pub fn read_words<const N: usize>(&self, address: LiveAddress) -> Result<[u64; N]> {
        let bytes = self.read(address, 8 * N)?;
        Ok(std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index])))
    }

    /// Writes to the process's memory, even to its code. Since Linux 7.1, code can be written only while the calling
    /// thread traces one of the process's threads. The kernel copies a page at a time, so killing the recorder never
    /// leaves the write to one page half done.
    pub fn write(&self, address: LiveAddress, bytes: &[u8]) -> Result<()> {
        let written = self.memory.write_all_at(bytes, address.0).or_else(|error| {
            // The kernel may demand the `mem` file of the very thread that is traced.
            let tracer = nix::unistd::gettid().as_raw() as u32;
            let is_traced =
                |dir: &PathBuf| TaskStatus::try_read(dir).is_some_and(|status| status.number("TracerPid") == tracer);
            let mut dirs = procfs::threads(self.pid).into_iter().map(|tid| procfs::task_dir(self.pid, tid));
            let dir = dirs.find(|dir| is_traced(dir) && procfs::live_state(dir).is_some()).filter(|_| self.is_intact());
            File::options().write(true).open(dir.ok_or(error)?.join("mem"))?.write_all_at(bytes, address.0)
        });
        written.with_context(|| format!("can't write its memory at {address:?}"))
    }

    pub fn write_words(&self, address: LiveAddress, words: &[u64]) -> Result<()> {
        self.write(address, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>())
    }

    /// Reads up to `length` bytes, as far as the thread itself could. Unlike [`Process::read`], this stops at a guard
    /// page.
    pub fn read_stack(tid: u32, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let remote = [RemoteIoVec { base: address as usize, len: length }];
        let read = process_vm_readv(Pid::from_raw(tid as i32), &mut [IoSliceMut::new(&mut bytes)], &remote);
        bytes.truncate(read.or_trace(format_args!("read the memory of thread {tid}")).unwrap_or(0));
        bytes
    }

    /// Writes only where the thread itself could. Returns whether all the bytes were written.
    pub(super) fn write_stack(tid: u32, address: u64, bytes: &[u8]) -> bool {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let written = process_vm_writev(Pid::from_raw(tid as i32), &[IoSlice::new(bytes)], &remote);
        written.or_log(format_args!("write to the memory of thread {tid}")) == Some(bytes.len())
    }

    /// The CPU time that all of the process's threads have used since it began.
    pub fn cpu_time(&self) -> Option<Nanos> {
        procfs::cpu_time(self.pid)
    }

    pub(super) fn known_filters(&self) -> KnownFilters {
        self.known_filters.lock().clone()
    }

    pub(super) fn set_known_filters(&self, found: KnownFilters) {
        *self.known_filters.lock() = found;
    }

    /// Records that one thread, or with None the whole process, was paused from `start` until now. Returns that
    /// duration.
    pub(super) fn record_pause(&self, tid: Option<u32>, start: Nanos) -> Nanos {
        let duration = Nanos::now() - start;
        self.pauses.lock().push(PauseInterval { tid, start, duration });
        duration
    }

    /// The pauses that were recorded since the last call.
    pub fn take_pauses(&self) -> Vec<PauseInterval> {
        std::mem::take(&mut *self.pauses.lock())
    }
}

/// A folder in `/proc` that describes the process. Once the main thread has ended, the files in the process's own
/// folder are empty, so a live thread's folder is used.
pub(super) fn live_dir(pid: u32) -> PathBuf {
    let own = procfs::process_dir(pid);
    let mut others =
        procfs::live_state(&own).is_none().then(|| procfs::threads(pid)).into_iter().flatten().map(procfs::process_dir);
    others.find(|dir| procfs::live_state(dir).is_some()).unwrap_or(own)
}
