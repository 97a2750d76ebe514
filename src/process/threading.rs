//! Where a process's C library keeps each thread's id and rseq area, which the probes read.

use super::procfs::{self, Status};
use super::{Process, Tracee};
use crate::base::address::LiveAddress;
use crate::x86_64::probe::Rseq;

pub(super) const GLIBC_TID: i32 = 0x2d0;
pub(super) const MUSL_TID: i32 = 0x30;
/// No thread control block is larger.
pub(super) const CONTROL_BLOCK: u64 = 4096;
/// glibc puts the rseq area in the control block, or behind the program's thread-local variables.
const MAX_RSEQ_DISTANCE: u32 = 1 << 28;

#[derive(Clone, Copy, Debug)]
pub struct Threading {
    pub tid_offset: i32,
    pub rseq: Option<Rseq>,
}

impl Threading {
    /// Looks for the thread's own id in its control block.
    pub(super) fn discover(process: &Process, tracee: &Tracee) -> Option<Self> {
        let pointer = tracee.registers().ok()?.fs_base;
        let tid = Status::read(&procfs::task_dir(process.pid, tracee.tid)).ok()?.inner_id();
        let block = Process::read_stack(tracee.tid, pointer, CONTROL_BLOCK as usize / 4);
        let holds_id =
            |&offset: &i32| block.get(offset as usize..).is_some_and(|rest| rest.starts_with(&tid.to_le_bytes()));
        // A small id, as in a container, could be any other field.
        let anywhere = (0..block.len() as i32).step_by(4).filter(|_| tid > 255);
        let tid_offset = [GLIBC_TID, MUSL_TID].into_iter().chain(anywhere).find(holds_id)?;
        (process.read_words(LiveAddress(pointer)).ok()? == [pointer])
            .then(|| Self::with_tid_at(tid_offset, tracee, pointer))
    }

    pub(super) fn with_tid_at(tid_offset: i32, tracee: &Tracee, thread_pointer: u64) -> Self {
        let rseq = tracee.rseq().and_then(|(area, signature)| {
            let offset = i32::try_from(area.wrapping_sub(thread_pointer) as i64).ok()?;
            (offset.unsigned_abs() < MAX_RSEQ_DISTANCE).then_some(Rseq { offset, signature })
        });
        Self { tid_offset, rseq }
    }
}
