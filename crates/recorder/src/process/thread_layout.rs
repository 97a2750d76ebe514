//! Finds where a process's C library keeps each thread's id and rseq area, which the probes read. The probes use the
//! same offsets from the thread pointer for all threads, also for those that start later.

use anyhow::{Result, bail};
use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::log::LogError;
use slowcall_instrument::arch::x86_64::result_store;
use slowcall_instrument::probe::Rseq;

use super::tls::tls_size;
use super::{PausedProcess, Process};
use crate::arch::x86_64::Registers;
use crate::arch::x86_64::tls::{self, ControlBlock, GLIBC_TID_OFFSET, MAX_CONTROL_BLOCK_SIZE};
use crate::sys::procfs::{self, TaskStatus};
use crate::sys::ptrace::Tracee;

/// How many bytes of code after `set_tid_address` are searched for the instruction that stores its result.
const MAX_STORE_DISTANCE: usize = 96;

#[derive(Clone, Copy, Debug)]
pub struct ThreadLayout {
    /// The offset of a thread's id from its thread pointer.
    pub tid_offset: i32,
    /// None unless the threads' rseq areas lie at one fixed offset.
    pub rseq: Option<Rseq>,
}

pub(crate) fn read_control_block(tid: u32, thread_pointer: u64) -> ControlBlock {
    ControlBlock::new(thread_pointer, Process::read_stack(tid, thread_pointer, ControlBlock::READ_SIZE))
}

/// Stores the main thread's id in its control block, if an old glibc without libpthread has not. That is harmless,
/// since `fork` does the same in its child with or without libpthread.
pub fn store_missing_id(process: &Process, paused: &PausedProcess<'_>) -> Result<()> {
    for pointer in paused.thread_pointers().filter(|&pointer| read_control_block(process.pid, pointer).lacks_id()) {
        let id = TaskStatus::read(&procfs::process_dir(process.pid))?.inner_id();
        process.write(LiveAddress(pointer) + GLIBC_TID_OFFSET as u64, &id.to_le_bytes())?;
        tracing::debug!("stored the main thread's id in process {}, whose glibc had not", process.pid);
    }
    Ok(())
}

/// What one stopped thread shows of the layout.
pub(crate) struct ThreadObservation {
    tid: u32,
    block: ControlBlock,
    /// The thread's id in its own PID namespace.
    id: u32,
    rseq: Option<RseqArea>,
}

/// The rseq area that a thread has registered, relative to its thread pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
struct RseqArea {
    offset: i64,
    signature: u32,
}

impl RseqArea {
    fn of(tracee: &Tracee, thread_pointer: u64) -> Option<Self> {
        let area = tracee.try_rseq()?;
        Some(Self { offset: area.address.wrapping_sub(thread_pointer) as i64, signature: area.signature })
    }
}

impl ThreadObservation {
    pub fn of(process: &Process, tracee: &Tracee) -> Option<Self> {
        let pointer = tracee.try_registers()?.thread_pointer();
        let id = TaskStatus::try_read(&procfs::task_dir(process.pid, tracee.tid))?.inner_id();
        let block = read_control_block(tracee.tid, pointer);
        Some(Self { tid: tracee.tid, block, id, rseq: RseqArea::of(tracee, pointer) })
    }

    pub fn tid_offset(&self) -> Option<i32> {
        self.block.tid_offset(self.id)
    }
}

impl ThreadLayout {
    /// For a Go program, whose probes read nothing of a thread's own.
    pub const UNUSED: Self = Self { tid_offset: 0, rseq: None };

    /// The layout that these threads show. None if no thread has its id in its control block.
    ///
    /// The offset that fits most threads is taken, since it need not fit all: a thread that is exiting has cleared its
    /// id, and one made by a raw `clone` uses its parent's block.
    pub(crate) fn from_observations(process: &Process, threads: &[ThreadObservation]) -> Result<Option<Self>> {
        let mut offsets: Vec<i32> = threads.iter().filter_map(ThreadObservation::tid_offset).collect();
        offsets.sort_unstable();
        offsets.dedup();
        let fitting = |&offset: &i32| threads.iter().filter(|thread| thread.block.has_id_at(offset, thread.id)).count();
        let Some(tid_offset) = offsets.into_iter().max_by_key(fitting) else { return Ok(None) };
        if let Some(thread) = threads.iter().find(|thread| !thread.block.has_room_for_id_at(tid_offset)) {
            bail!(
                "its thread {} has no thread control block as glibc and musl keep it, which the probes read",
                thread.tid
            );
        }
        let mut areas = threads.iter().filter_map(|thread| thread.rseq);
        let area = areas.next().filter(|&first| areas.all(|other| other == first));
        Ok(Some(Self::new(process, tid_offset, area)))
    }

    /// The layout for a process's only thread, which is returning from `set_tid_address`. That call doesn't show where
    /// the C library keeps the id, but the instructions after it store the id there.
    pub(crate) fn from_pending_id_store(process: &Process, tracee: &Tracee, registers: &Registers) -> Option<Self> {
        let code = process.read(LiveAddress(registers.ip()), MAX_STORE_DISTANCE);
        let (code, pointer) = (code.or_log("read the code after set_tid_address")?, registers.thread_pointer());
        let offset = result_store::find_result_store(&code, registers.as_raw())?.wrapping_sub(pointer);
        (offset < MAX_CONTROL_BLOCK_SIZE).then(|| Self::new(process, offset as i32, RseqArea::of(tracee, pointer)))
    }

    /// Leaves out an rseq area that might lie at another offset in another thread.
    fn new(process: &Process, tid_offset: i32, area: Option<RseqArea>) -> Self {
        let is_glibc = tid_offset == GLIBC_TID_OFFSET;
        let rseq = area.and_then(|area| Some(Rseq { offset: area.offset.try_into().ok()?, signature: area.signature }));
        let rseq = rseq.filter(|rseq| tls::is_static_offset(rseq.offset, is_glibc, || tls_size(process)));
        let usable = if rseq.is_some() { "can" } else { "can't" };
        tracing::debug!(
            "process {} has its threads' ids at offset {tid_offset:#x}, and probes {usable} use rseq",
            process.pid
        );
        Self { tid_offset, rseq }
    }
}
