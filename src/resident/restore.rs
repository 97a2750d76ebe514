//! Takes patches out again, and frees the memory once no thread can come back to it.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail};

use super::Resident;
use super::memory::{self, unmap};
use super::pages::{self, Pages};
use super::tables::{Module, Undo};
use crate::base::address::LiveAddress;
use crate::process::{Control, Paused, Process};
use crate::shm::layout::ProbeId;

/// A busy thread is in a probe much of the time, and leaves as soon as it runs again.
const TRIES: u32 = 6;
const FIRST_WAIT: Duration = Duration::from_micros(500);
const UNMAPPED_AT_ONCE: usize = 12;
/// How many words of stack the vDSO's clock uses.
const CLOCK_STACK: usize = 32;
/// How many patches are looked for to tell whether a module is still the one that was patched.
const SAMPLE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cleared {
    NothingFound,
    Freed,
    /// The code is as it was, but a thread may still be in a stub, so those stay mapped until the
    /// next attach or detach.
    Restored,
}

/// Takes out whatever this or a dead recorder has put in the process.
pub fn clear(control: &mut Control<'_>) -> Result<Cleared> {
    let process = control.process;
    let mut residents = Resident::find(process)?;
    if let Some(recorder) = residents.iter().find_map(|resident| resident.other_recorder(process)) {
        bail!("another slowcall (process {recorder}) is recording it; stop that one first");
    }
    // A recorder was killed while a thread ran the injector, which may yet map something.
    let injector_was_left = control.vdso.holds_injector(process)?;
    if injector_was_left {
        let (spare, vdso) = (control.vdso.spare(), control.vdso.clone());
        if !when_unused(control, &[spare], || vdso.clean(process))? {
            bail!("one of its threads is still finishing a killed recorder's work; try again");
        }
        residents = Resident::find(process)?;
    }
    let mut cleared = Cleared::NothingFound;
    for resident in residents {
        resident.undo(control, |_| true)?;
        let mut ranges: Vec<_> = resident.modules(process)?.into_iter().map(|module| module.stubs).collect();
        // Last, because a later slowcall finds the rest through it.
        ranges.push(resident.range());
        resident.disclaim(process)?;
        let is_freed = free(control, &ranges, || Ok(())).unwrap_or(false);
        cleared = cleared.max(if is_freed { Cleared::Freed } else { Cleared::Restored });
    }
    Ok(cleared)
}

impl Resident {
    /// Restores the code of the chosen functions. Pauses the process only if some are patched.
    pub fn undo(&self, control: &mut Control<'_>, is_chosen: impl Fn(ProbeId) -> bool) -> Result<()> {
        let process = control.process;
        let modules = self.modules(process)?;
        let mut chosen = Vec::new();
        for module in &modules {
            let table: Vec<Undo> =
                module.undo_table(process)?.into_iter().filter(|undo| is_chosen(undo.probe)).collect();
            module.mark_untraced(process, &table.iter().map(|undo| undo.function).collect::<Vec<_>>())?;
            chosen.extend(table);
        }
        let functions: Vec<&[Undo]> = chosen.chunk_by(|a, b| a.function == b.function).collect();
        for (batch, pages) in pages::batches(&functions, |function| function.iter().map(|undo| undo.patch.range())) {
            let undos = || batch.iter().copied().flatten();
            let before = Pages::read(process, &pages);
            if !undos().any(|undo| undo.is_in(&before)) {
                continue;
            }
            control.pause(|paused| {
                let mut pages = Pages::read(process, &pages);
                for &Undo { patch, .. } in undos().filter(|undo| undo.is_in(&pages)).collect::<Vec<_>>() {
                    if let Some(short_jump) = patch.reached_from {
                        paused.within(patch.range()).iter().try_for_each(|place| paused.redirect(place, short_jump))?;
                    }
                    pages.set(patch.at, patch.original());
                }
                pages.write(process)
            })?;
        }
        Ok(())
    }

    /// Frees the stubs of the modules that have been unloaded, or else leaves them for the next time.
    pub fn forget(&self, control: &mut Control<'_>, is_unloaded: impl Fn(&Module) -> bool) -> Result<()> {
        let process = control.process;
        let (mut gone, mut kept): (Vec<Module>, Vec<Module>) =
            self.modules(process)?.into_iter().partition(|module| module.code.is_empty() || is_unloaded(module));
        if gone.is_empty() {
            return Ok(());
        }
        let ranges: Vec<_> = gone.iter().map(|module| module.stubs.clone()).collect();
        if free(control, &ranges, || self.write_directory(process, &kept)).unwrap_or(false) {
            return Ok(());
        }
        gone.iter_mut().for_each(|module| module.code.end = module.code.start);
        kept.extend(gone);
        control.pause(|_| self.write_directory(process, &kept))
    }
}

impl Undo {
    fn is_in(&self, pages: &Pages) -> bool {
        pages.holds(self.patch.at, self.patch.jump())
    }
}

impl Module {
    /// False if a fresh copy has been loaded at the same address. `is_expected` tells which functions
    /// should still be patched.
    pub fn is_patched(&self, process: &Process, is_expected: impl Fn(ProbeId) -> bool) -> bool {
        let table = self.undo_table(process).unwrap_or_default();
        let mut sample =
            table.iter().filter(|undo| is_expected(undo.probe)).take(SAMPLE).map(|undo| undo.patch).peekable();
        sample.peek().is_none()
            || sample.any(|patch| process.read(patch.at, patch.jump().len()).is_ok_and(|bytes| bytes == patch.jump()))
    }
}

/// Unmaps `ranges`, which no jump leads to any more, after `unlist`. Returns whether it could.
fn free(
    control: &mut Control<'_>,
    ranges: &[Range<LiveAddress>],
    unlist: impl Fn() -> Result<()> + Sync,
) -> Result<bool> {
    memory::vet(control)?;
    if !when_unused(control, ranges, unlist)? {
        return Ok(false);
    }
    for group in ranges.chunks(UNMAPPED_AT_ONCE) {
        let calls: Vec<_> = group.iter().map(|range| unmap(range.start, range.end - range.start)).collect();
        control.syscalls(&calls, &[], |_, _, _| {})?;
    }
    Ok(true)
}

/// Runs `work` in a pause in which no thread is in `ranges`, if there comes one.
fn when_unused(
    control: &mut Control<'_>,
    ranges: &[Range<LiveAddress>],
    work: impl Fn() -> Result<()> + Sync,
) -> Result<bool> {
    let (process, vdso) = (control.process, control.vdso.range.clone());
    let is_used = |paused: &Paused<'_>| {
        let is_ours = |word: &u64| ranges.iter().any(|range| range.contains(&LiveAddress(*word)));
        // A probe may have called the clock in the vDSO.
        let stack_of = |sp| process.read_words::<CLOCK_STACK>(sp).ok();
        let may_return =
            |place: &crate::process::Place| place.sp.and_then(stack_of).is_none_or(|words| words.iter().any(is_ours));
        ranges.iter().any(|range| !paused.within(range.clone()).is_empty())
            || paused.within(vdso.clone()).iter().any(may_return)
    };
    for attempt in 0..TRIES {
        std::thread::sleep(FIRST_WAIT * (1 << attempt));
        if control
            .pause(|paused| Ok(!is_used(paused) && paused.forget_sequences(ranges)? && work().map(|()| true)?))?
        {
            return Ok(true);
        }
    }
    Ok(false)
}
