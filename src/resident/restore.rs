//! Takes patches out again, and frees the memory once no thread can come back to it.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail};

use super::Resident;
use super::memory;
use super::pages::{self, Pages};
use super::tables::{Module, Undo};
use crate::base::address::LiveAddress;
use crate::process::{Control, Paused, Process};
use crate::shm::layout::ProbeId;

/// A busy thread is in a probe much of the time, and leaves as soon as it runs again.
const TRIES: u32 = 6;
const FIRST_WAIT: Duration = Duration::from_micros(500);
/// How many words of stack the vDSO's clock uses.
const CLOCK_STACK: usize = 32;
/// How many patches are looked for at a time. The first is nearly always there.
const SAMPLE: usize = 64;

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
        resident.list_strays(control)?;
        resident.modules(process)?.iter().try_for_each(|module| module.lower_semaphores(process))?;
        resident.undo(control, |_| true)?;
        let mut ranges: Vec<_> = resident.modules(process)?.into_iter().map(|module| module.stubs).collect();
        let has_probes = !ranges.is_empty();
        // Last, because a later slowcall finds the rest through it.
        ranges.push(resident.range());
        resident.disclaim(process)?;
        let is_freed = memory::vet(control).is_ok()
            && (!has_probes || when_unused(control, &ranges, || Ok(())).unwrap_or(false))
            && memory::unmap_all(control, &ranges).is_ok();
        cleared = cleared.max(if is_freed { Cleared::Freed } else { Cleared::Restored });
    }
    Ok(cleared)
}

impl Resident {
    /// Makes them known by their headers before they are freed, since the program may then reuse their addresses.
    fn list_strays(&self, control: &mut Control<'_>) -> Result<()> {
        let process = control.process;
        let strays = self.strays(process)?;
        if strays.is_empty() {
            return Ok(());
        }
        strays.iter().try_for_each(|stray| process.write_words(stray.stubs.start, &stray.header()))?;
        let modules = [self.modules(process)?, strays].concat();
        control.pause(|_| self.write_directory(process, &modules))
    }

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

    /// Takes the modules that have been unloaded out of the probes' sight, and frees the stubs of
    /// those that were taken out the last time: a probe may just have looked one up.
    pub fn forget(&self, control: &mut Control<'_>, is_unloaded: impl Fn(&Module) -> bool) -> Result<()> {
        let process = control.process;
        let (gone, mut kept): (Vec<Module>, Vec<Module>) =
            self.modules(process)?.into_iter().partition(|module| module.code.is_empty());
        let unloaded = kept.iter_mut().filter(|module| is_unloaded(module));
        if unloaded.map(|module| module.code.end = module.code.start).count() == 0 {
            return Ok(());
        }
        let ranges: Vec<_> = gone.iter().map(|module| module.stubs.clone()).collect();
        if memory::vet(control).is_ok() && when_unused(control, &ranges, || self.write_directory(process, &kept))? {
            return memory::unmap_all(control, &ranges);
        }
        control.pause(|_| self.write_directory(process, &[kept, gone].concat()))
    }
}

impl Undo {
    fn is_in(&self, pages: &Pages) -> bool {
        pages.holds(self.patch.at, self.patch.jump())
    }
}

impl Module {
    /// Whether none of its jumps is left. A module whose functions have all been retired has none
    /// anyway, so for that the answer is `if_retired`. `is_retired` tells which functions are.
    pub fn has_vanished(&self, process: &Process, is_retired: impl Fn(ProbeId) -> bool, if_retired: bool) -> bool {
        let Ok(table) = self.undo_table(process) else { return false };
        let is_any_left = |undos: &[Undo]| {
            let pages = Pages::read(process, &undos.iter().map(|undo| undo.patch.at.page()).collect());
            undos.iter().any(|undo| undo.is_in(&pages))
        };
        !table.chunks(SAMPLE).any(is_any_left) && (if_retired || !table.iter().all(|undo| is_retired(undo.probe)))
    }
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
