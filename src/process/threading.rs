//! Where a process's C library keeps each thread's id and rseq area, which the probes read. The
//! probes use one offset from the thread pointer for all threads, also for those that start later.

use anyhow::{Result, bail};
use object::LittleEndian;
use object::elf::{FileHeader64, PT_TLS};
use object::read::elf::FileHeader;

use super::procfs::{self, Status};
use super::{Process, Tracee};
use crate::base::address::PAGE;
use crate::x86_64::probe::Rseq;

pub(super) const GLIBC_TID: i32 = 0x2d0;
pub(super) const MUSL_TID: i32 = 0x30;
/// No thread control block is larger.
pub(super) const CONTROL_BLOCK: u64 = 4096;
/// How much of the control block is searched for the id.
const SEARCHED: usize = 1024;
/// glibc's `struct pthread` ends before this, and the first block that `malloc` hands out lies behind it.
const GLIBC_BLOCK: i32 = 0xa00;
/// Since 2.41, glibc puts the rseq area just below the thread-local variables.
const GLIBC_EXTRA_TLS: u64 = 128;

#[derive(Clone, Copy, Debug)]
pub struct Threading {
    pub tid_offset: i32,
    pub rseq: Option<Rseq>,
}

/// What one stopped thread shows.
pub(super) struct Sighting {
    tid: u32,
    /// The start of its control block. Empty if its thread pointer leads to none.
    block: Vec<u8>,
    /// Its id in its own PID namespace.
    id: u32,
    /// The offset and the signature of the rseq area that it has registered.
    rseq: Option<(i64, u32)>,
}

impl Sighting {
    pub fn of(process: &Process, tracee: &Tracee) -> Option<Self> {
        let pointer = tracee.registers().ok()?.fs_base;
        let id = Status::read(&procfs::task_dir(process.pid, tracee.tid)).ok()?.inner_id();
        let block = Process::read_stack(tracee.tid, pointer, SEARCHED);
        let block = if block.starts_with(&pointer.to_le_bytes()) { block } else { Vec::new() };
        Some(Self { tid: tracee.tid, block, id, rseq: registered_rseq(tracee, pointer) })
    }

    fn has_id_at(&self, offset: i32) -> bool {
        self.block.get(offset as usize..).is_some_and(|rest| rest.starts_with(&self.id.to_le_bytes()))
    }

    pub fn tid_offset(&self) -> Option<i32> {
        // A small id, as in a container, could be any other field.
        let anywhere = (0..self.block.len() as i32).step_by(4).filter(|_| self.id > 255);
        [GLIBC_TID, MUSL_TID].into_iter().chain(anywhere).find(|&offset| self.has_id_at(offset))
    }
}

fn registered_rseq(tracee: &Tracee, thread_pointer: u64) -> Option<(i64, u32)> {
    tracee.rseq().map(|(area, signature)| (area.wrapping_sub(thread_pointer) as i64, signature))
}

impl Threading {
    /// None if no thread has its id in its control block.
    ///
    /// The offset that fits most threads is taken, not one that fits all: a thread that is exiting has
    /// cleared its id, and one made by a bare `clone` has its parent's block.
    pub(super) fn agreed(process: &Process, threads: &[Sighting]) -> Result<Option<Self>> {
        let mut offsets: Vec<i32> = threads.iter().filter_map(Sighting::tid_offset).collect();
        offsets.sort_unstable();
        offsets.dedup();
        let fitting = |&offset: &i32| threads.iter().filter(|thread| thread.has_id_at(offset)).count();
        let Some(tid_offset) = offsets.into_iter().max_by_key(fitting) else { return Ok(None) };
        if let Some(thread) = threads.iter().find(|thread| thread.block.len() < tid_offset as usize + 4) {
            bail!(
                "its thread {} has no thread control block as glibc and musl keep it, which the probes read",
                thread.tid
            );
        }
        let mut areas = threads.iter().filter_map(|thread| thread.rseq);
        let area = areas.next().filter(|&first| areas.all(|other| other == first));
        Ok(Some(Self::with(process, tid_offset, area)))
    }

    /// For a process that has only this thread.
    pub(super) fn with_tid_at(tid_offset: i32, tracee: &Tracee, thread_pointer: u64) -> Self {
        let area = registered_rseq(tracee, thread_pointer);
        Process::open(tracee.tid)
            .map_or(Self { tid_offset, rseq: None }, |process| Self::with(&process, tid_offset, area))
    }

    /// An rseq area has the same offset in every thread only if it is in the control block or in static TLS.
    fn with(process: &Process, tid_offset: i32, area: Option<(i64, u32)>) -> Self {
        let is_glibc = tid_offset == GLIBC_TID;
        let rseq = area.and_then(|(offset, signature)| Some(Rseq { offset: offset.try_into().ok()?, signature }));
        let is_static = |rseq: &Rseq| match rseq.offset {
            0.. => is_glibc && rseq.offset < GLIBC_BLOCK,
            _ => {
                u64::from(rseq.offset.unsigned_abs()) <= tls_size(process) + if is_glibc { GLIBC_EXTRA_TLS } else { 0 }
            }
        };
        Self { tid_offset, rseq: rseq.filter(is_static) }
    }
}

/// The size of all modules' thread-local variables, by the program headers in the process's memory.
fn tls_size(process: &Process) -> u64 {
    let maps = process.maps().unwrap_or_default();
    let has_code = |inode| maps.iter().any(|mapping| mapping.inode == inode && mapping.executable);
    let starts = maps.iter().filter(|mapping| mapping.offset == 0 && mapping.inode != 0 && has_code(mapping.inode));
    let sizes = starts.filter_map(|mapping| {
        let page = process.read(mapping.range.start, PAGE as usize).ok()?;
        let headers = FileHeader64::<LittleEndian>::parse(&*page).ok()?.program_headers(LittleEndian, &*page).ok()?;
        let tls = headers.iter().find(|header| header.p_type.get(LittleEndian) == PT_TLS)?;
        let size = tls.p_memsz.get(LittleEndian).checked_next_multiple_of(tls.p_align.get(LittleEndian).max(1))?;
        u32::try_from(size).ok().map(u64::from)
    });
    sizes.sum()
}
