//! Patches modules. The stubs are written while the process runs; it is paused only for the jumps.

use std::ops::Range;

use anyhow::{Context, Result};

use super::Resident;
use super::memory::{self, advise, map_code};
use super::pages::{self, Pages};
use super::tables::{HEADER_SIZE, Module, UNDO_SIZE, Undo};
use crate::base::address::{Bias, FileAddress, LiveAddress, PAGE};
use crate::patch::{Plan, Skip};
use crate::process::{Control, Paused, place_near};
use crate::shm::layout::ProbeId;
use crate::x86_64::injector::{Argument, Syscall};
use crate::x86_64::probe::{self, Custom, Home, Probes, Settings};
use crate::x86_64::stub::{self, Patch, Purpose};

/// How many modules get their mappings from one stop of a thread.
const MAPPED_AT_ONCE: usize = 6;

/// The functions to patch, by address.
pub type Purposes<'a> = Vec<(&'a Plan, Purpose)>;

/// A module to patch.
pub struct Load<'a> {
    pub extent: Range<FileAddress>,
    pub code: Range<FileAddress>,
    pub functions: Purposes<'a>,
    /// Beside the functions themselves, the places where a jump leads on to traced code.
    pub relays: Vec<FileAddress>,
    pub custom: Custom<'a>,
    /// The room that its probes and routines need.
    pub probes_size: u64,
    /// Those of its tracepoints that are traced.
    pub semaphores: &'a [FileAddress],
}

/// The offsets within a module's mapping of stubs.
struct Offsets {
    semaphores: u64,
    bitmap: u64,
    probes: u64,
    stubs: u64,
    size: u64,
}

impl Load<'_> {
    fn offsets(&self) -> Offsets {
        let plans = || self.functions.iter().map(|(plan, _)| plan);
        let patches: usize =
            plans().flat_map(|plan| &plan.windows).map(|window| 1 + usize::from(window.hole().is_some())).sum();
        let semaphores = HEADER_SIZE + (patches * UNDO_SIZE) as u64;
        let bitmap = semaphores + 8 * self.semaphores.len() as u64;
        let probes = (bitmap + (self.code.end - self.code.start) / 8 + 8).next_multiple_of(PAGE);
        let stubs = probes + self.probes_size;
        let bound = |(plan, purpose): &(&Plan, Purpose)| {
            stub::size_bound(plan, self.custom.orders_of(purpose.id.0 - self.custom.first.0).len())
        };
        Offsets {
            semaphores,
            bitmap,
            probes,
            stubs,
            size: (stubs + self.functions.iter().map(bound).sum::<u64>()).next_multiple_of(PAGE),
        }
    }

    fn live(&self, range: &Range<FileAddress>) -> Range<LiveAddress> {
        self.custom.bias.live(range.start)..self.custom.bias.live(range.end)
    }
}

/// A function whose stubs are in place.
struct Ready<'a> {
    plan: &'a Plan,
    purpose: Purpose,
    bias: Bias,
    probes: &'a Probes,
    stubs: LiveAddress,
    patches: Vec<Patch>,
}

impl Resident {
    /// Returns the functions that turned out not to be patchable in this process.
    pub fn install(
        &self,
        control: &mut Control<'_>,
        settings: &Settings,
        loads: &[Load<'_>],
    ) -> Result<Vec<(ProbeId, Skip)>> {
        let process = control.process;
        let known = self.modules(process)?;
        let mut is_reachable = false;
        let result = self
            .map_stubs(control, loads, known.len())
            .and_then(|mut added| self.patch(control, settings, loads, (&known, &mut added), &mut is_reachable));
        if result.is_err() && !is_reachable {
            let mapped = Vec::from_iter(self.strays(process)?.into_iter().map(|module| module.stubs));
            self.expect_stubs(process, known.len(), &[])?;
            memory::unmap_all(control, &mapped)?;
        }
        result
    }

    /// Sets `is_reachable` before anything leads to the new stubs.
    fn patch(
        &self,
        control: &mut Control<'_>,
        settings: &Settings,
        loads: &[Load<'_>],
        (known, added): (&[Module], &mut [Module]),
        is_reachable: &mut bool,
    ) -> Result<Vec<(ProbeId, Skip)>> {
        let process = control.process;
        let mut probes = Vec::new();
        for (load, module) in loads.iter().zip(&*added) {
            let home =
                Home { start: module.code.start, length: module.code.end - module.code.start, bitmap: module.bitmap };
            probes.push(probe::generate(settings, home, load.custom, module.stubs.start + load.offsets().probes)?);
        }
        let (mut ready, mut skipped) = (Vec::new(), Vec::new());
        for ((load, module), probes) in loads.iter().zip(added.iter_mut()).zip(&probes) {
            ready.extend(write_stubs(control, load, module, probes, &mut skipped)?);
        }

        let directory = [known, added].concat();
        for (batch, pages) in pages::batches(&ready, Ready::touched) {
            if !control.is_starting() {
                // The first write to a page copies it, which needn't be part of the pause.
                Pages::read(process, &pages).write(process)?;
            }
            control.pause(|paused| {
                if !*is_reachable {
                    if known.is_empty() {
                        self.mark_shared_tls(process, paused, settings.tid_offset)?;
                    }
                    self.write_directory(process, &directory)?;
                    *is_reachable = true;
                }
                let mut pages = Pages::read(process, &pages);
                for function in batch {
                    if let Err(skip) = function.apply(&mut pages, paused)? {
                        skipped.push((function.purpose.id, skip, function.bias.live(function.plan.start)));
                    }
                }
                pages.write(process)
            })?;
        }
        if !std::mem::replace(is_reachable, true) {
            control.pause(|_| self.write_directory(process, &directory))?;
        }
        for (load, module) in loads.iter().zip(added) {
            let semaphores: Vec<_> =
                load.semaphores.iter().map(|&semaphore| load.custom.bias.live(semaphore)).collect();
            module.raise_semaphores(process, load.offsets().semaphores, &semaphores)?;
            let own = skipped.iter().map(|&(.., start)| start).filter(|start| module.code.contains(start));
            module.mark_untraced(process, &own.collect::<Vec<_>>())?;
        }
        Ok(skipped.into_iter().map(|(id, skip, _)| (id, skip)).collect())
    }

    /// Maps room for each module's stubs, after `known` others. The address is a hint, so nothing is ever mapped over.
    fn map_stubs(&self, control: &mut Control<'_>, loads: &[Load<'_>], known: usize) -> Result<Vec<Module>> {
        memory::vet(control)?;
        let mut modules = Vec::new();
        let sizes = Vec::from_iter(loads.iter().map(|load| load.offsets().size));
        let mut places = self.expect_stubs(control.process, known, &sizes)?.into_iter();
        let mut taken: Vec<_> = control.process.maps()?.into_iter().map(|mapping| mapping.range).collect();
        for group in loads.chunks(MAPPED_AT_ONCE) {
            let mut calls = Vec::new();
            for load in group {
                let size = load.offsets().size;
                let near = place_near(&taken, &load.live(&load.extent), size).unwrap_or_default();
                taken.push(near..near + size);
                calls.extend([
                    Syscall { kept_at: places.next(), ..map_code(near, size) },
                    advise(0, size, libc::MADV_DONTDUMP).with(0, Argument::ResultOf(calls.len(), 0)),
                ]);
            }
            let outcomes = control.syscalls(&calls, &[], |_, _, _| {})?;
            for (load, outcome) in group.iter().zip(outcomes.into_iter().step_by(2)) {
                let start = LiveAddress(outcome.map_err(|error| memory::failure("mapping the stubs", &error))?);
                let offsets = load.offsets();
                modules.push(Module {
                    code: load.live(&load.code),
                    bitmap: start + offsets.bitmap,
                    stubs: start..start + offsets.size,
                    patches: 0,
                    first: load.custom.first,
                });
            }
        }
        Ok(modules)
    }
}

/// Fills a module's mapping. Nothing leads there yet.
fn write_stubs<'a>(
    control: &Control<'_>,
    load: &Load<'a>,
    module: &mut Module,
    probes: &'a Probes,
    skipped: &mut Vec<(ProbeId, Skip, LiveAddress)>,
) -> Result<Vec<Ready<'a>>> {
    let (offsets, bias) = (load.offsets(), load.custom.bias);
    let (mut code, mut undo, mut ready) = (Vec::new(), Vec::new(), Vec::new());
    let mut bitmap = vec![0u8; (load.code.end - load.code.start) as usize / 8 + 1];
    let mut mark = |address: FileAddress| {
        let offset = address - load.code.start;
        if let Some(byte) = bitmap.get_mut(offset as usize / 8) {
            *byte |= 1 << (offset % 8);
        }
    };
    load.relays.iter().copied().for_each(&mut mark);
    for &(plan, purpose) in &load.functions {
        let (function, stubs) = (bias.live(plan.start), module.stubs.start + offsets.stubs + code.len() as u64);
        match stub::build(plan, purpose, bias, probes, stubs) {
            Ok(built) => {
                code.extend(built.code);
                undo.extend(
                    built.patches.iter().flat_map(|&patch| Undo { probe: purpose.id, function, patch }.encode()),
                );
                plan.labels.iter().copied().chain(purpose.timed.then_some(plan.start)).for_each(&mut mark);
                ready.push(Ready { plan, purpose, bias, probes, stubs, patches: built.patches });
            }
            Err(skip) => skipped.push((purpose.id, skip, function)),
        }
    }
    module.patches = (undo.len() / UNDO_SIZE) as u64;
    let start = module.stubs.start;
    for (offset, bytes) in
        [(HEADER_SIZE, &undo), (offsets.bitmap, &bitmap), (offsets.probes, &probes.code), (offsets.stubs, &code)]
    {
        control.process.write(start + offset, bytes).context("can't write the stubs")?;
    }
    control.process.write_words(start, &module.header())?;
    Ok(ready)
}

impl Ready<'_> {
    fn originals(&self) -> impl Iterator<Item = (LiveAddress, &[u8])> {
        self.plan.originals().map(|(start, bytes)| (self.bias.live(start), bytes))
    }

    fn touched(&self) -> std::vec::IntoIter<Range<LiveAddress>> {
        self.originals().map(|(start, bytes)| start..start + bytes.len() as u64).collect::<Vec<_>>().into_iter()
    }

    /// Moves the threads that are in the middle of a window to its stub, then puts in the jumps.
    fn apply(&self, pages: &mut Pages, paused: &Paused<'_>) -> Result<Result<(), Skip>> {
        if !self.originals().all(|(start, bytes)| pages.holds(start, bytes)) {
            return Ok(Err(Skip::Changed));
        }
        let middles = self
            .plan
            .windows
            .iter()
            .map(|window| self.bias.live(window.start + 1)..self.bias.live(window.start + window.live.into()));
        let inside: Vec<_> = middles.flat_map(|middle| paused.within(middle)).collect();
        if !inside.is_empty() {
            let moves = stub::build(self.plan, self.purpose, self.bias, self.probes, self.stubs)
                .map(|built| built.moves)
                .unwrap_or_default();
            let destination = |ip| moves.iter().find(|&&(from, _)| from == ip).map(|&(_, to)| to);
            let moving: Option<Vec<_>> = inside
                .iter()
                .map(|place| Some((place, destination(place.ip).filter(|_| place.is_movable())?)))
                .collect();
            let Some(moving) = moving else { return Ok(Err(Skip::Interrupted)) };
            moving.into_iter().try_for_each(|(place, to)| paused.redirect(place, to))?;
        }
        self.patches.iter().for_each(|patch| pages.set(patch.at, patch.jump()));
        Ok(Ok(()))
    }
}
