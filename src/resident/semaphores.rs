//! Tells a program that its tracepoints are traced, so that it prepares their arguments.
//!
//! Other tracers count in a semaphore. slowcall sets one high bit instead, which can be done twice and undone
//! twice, so a recorder may be killed at any time.

use anyhow::Result;

use super::tables::Module;
use crate::base::address::LiveAddress;
use crate::process::Process;

/// In the upper byte. The kernel takes the highest bit for a sign.
const RAISED: u8 = 0x40;
/// Where a module's header has the offset of their list, and its length.
const LIST: u64 = 32;
const MAX_SEMAPHORES: u64 = 1 << 16;

fn change(process: &Process, semaphore: LiveAddress, change: impl Fn(u8) -> u8) -> Result<()> {
    process.write(semaphore + 1, &[change(process.read(semaphore + 1, 1)?[0])])
}

impl Module {
    /// Lists them at this offset in the stubs first.
    pub(super) fn raise_semaphores(&self, process: &Process, offset: u64, semaphores: &[LiveAddress]) -> Result<()> {
        if !semaphores.is_empty() {
            process.write_words(
                self.stubs.start + offset,
                &Vec::from_iter(semaphores.iter().map(|semaphore| semaphore.0)),
            )?;
            process.write_words(self.stubs.start + LIST, &[offset, semaphores.len() as u64])?;
        }
        semaphores.iter().try_for_each(|&semaphore| change(process, semaphore, |byte| byte | RAISED))
    }

    /// Must come while its jumps still show that the module is loaded.
    pub(super) fn lower_semaphores(&self, process: &Process) -> Result<()> {
        let [offset, count] = process.read_words(self.stubs.start + LIST)?;
        if !(1..=MAX_SEMAPHORES).contains(&count) || self.has_vanished(process, |_| false, true) {
            return Ok(());
        }
        let list = process.read(self.stubs.start + offset, 8 * count as usize)?;
        list.as_chunks()
            .0
            .iter()
            .try_for_each(|&bytes| change(process, LiveAddress(u64::from_le_bytes(bytes)), |byte| byte & !RAISED))
    }
}
