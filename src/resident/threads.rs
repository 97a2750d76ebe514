//! Tells the probes what their hooks came too late to see of a process's threads.

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::Resident;
use crate::base::address::LiveAddress;
use crate::process::{Control, Paused, Process};
use crate::shm::layout::{HAS_CLONED, MAY_ASK, SHARERS, TID_MASK, TOPS, slot};
use crate::x86_64::injector::Syscall;

impl Resident {
    /// Lets the probes call `gettid` and `getpid` after a raw `clone`, unless a seccomp filter might forbid that.
    pub(super) fn allow_asking(&self, control: &mut Control<'_>) -> Result<()> {
        let is_allowed = control.vet_optional(&[libc::SYS_gettid, libc::SYS_getpid].map(|call| Syscall::new(call, [])));
        control.process.write_words(self.at(MAY_ASK), &[is_allowed.into()])
    }

    /// Flags the threads that have one thread pointer between them, as a hook on `clone` would have. This is for the
    /// pause in which the first jumps are written, when no probe has run yet.
    pub(super) fn mark_shared_tls(&self, process: &Process, paused: &Paused<'_>, tid_offset: i32) -> Result<()> {
        let mut seen = HashSet::new();
        let shared: HashSet<u64> = paused.thread_pointers().filter(|&pointer| !seen.insert(pointer)).collect();
        for pointer in shared {
            let Ok([word]) = process.read_words(LiveAddress(pointer) + tid_offset as u64) else { continue };
            let tid @ 1.. = word as u32 & TID_MASK else { continue };
            let mut slots = slot::ways(tid).map(|offset| self.at(TOPS + offset as i32));
            let free =
                slots.find(|&at| matches!(process.read_words(at), Ok([0]))).context("its threads have no slot")?;
            process.write_words(free, &[u64::from(tid | slot::SHARED) << (8 * slot::KEY)])?;
            [HAS_CLONED, SHARERS].into_iter().try_for_each(|flag| process.write_words(self.at(flag), &[1]))?;
        }
        Ok(())
    }
}
