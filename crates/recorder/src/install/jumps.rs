//! Brings a process's code in line with the stubs that have been written for it. It maps the stubs and writes the jumps
//! that the process lacks, and unmaps the stubs of modules that the process has unloaded.
//!
//! The process is paused only if there is such work. The kernel has to copy each page that is patched, so the jumps go
//! in over several short pauses. All the jumps of one function go in in the same pause.
//!
//! ```text
//! | map memory and stubs, write the directory, patch a batch |  runs  | patch a batch |  runs  | patch a batch |
//! ```

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::log::LogError;
use slowcall_format::base::text::counted;
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::arch::x86_64::stub::{self, Patch};
use slowcall_instrument::plan::PlannedFunction;
use slowcall_instrument::plan::{Plan, Skip};
use slowcall_instrument::probe::ProbeSettings;

use super::confinement::Confinement;
use super::pages::{self, CodePages, PageBatch};
use super::private_memory::PrivateMemory;
use super::stubs::{BuiltFunction, ModuleStubs};
use super::syscalls::{self, failure, map_code};
use super::tables::MappedStubs;
use super::{memfd, restore, stub_file};
use crate::process::{PausedProcess, Process, ProcessControl};
use crate::sys::maps::Mapping;

/// About how many pages one pause patches.
const PAGES_PER_PAUSE: usize = 128;
/// How long the process runs between two such pauses.
const GAP_BETWEEN_PAUSES: Duration = Duration::from_millis(2);

/// A module that a process has loaded, and its stubs.
pub struct ModuleToPatch<'a> {
    pub stubs: &'a mut ModuleStubs,
    pub functions: &'a [PlannedFunction],
    /// The probe id of `functions[0]`. The others follow in order.
    pub first_probe: ProbeId,
}

/// Maps the probes' memory in a paused process.
pub type MapProbeMemory<'a> = &'a (dyn Fn(&mut ProcessControl<'_>) -> Result<()> + Sync);

/// The error when the process has mapped something else where stubs were to go. Stubs for another address may succeed.
#[derive(Debug, thiserror::Error)]
#[error("the place for the stubs has been taken")]
pub struct StubAddressTaken;

/// A function whose jumps the process lacks.
#[derive(Clone, Copy)]
struct UnpatchedFunction {
    /// The index of its module in `Installer::loaded`.
    module: usize,
    /// Its index among that module's built functions.
    number: usize,
}

impl ModuleToPatch<'_> {
    fn plan(&self, built: &BuiltFunction) -> Option<&Plan> {
        self.functions[(built.spec.id.0 - self.first_probe.0) as usize].plan_or_guard()
    }

    /// The bytes of the module's code that patching this function checks and replaces.
    fn touched(&self, built: &BuiltFunction) -> Vec<Range<LiveAddress>> {
        let originals = self.plan(built).into_iter().flat_map(Plan::originals);
        originals
            .map(|(start, bytes)| self.stubs.bias.live(start)..self.stubs.bias.live(start + bytes.len() as u64))
            .collect()
    }

    /// The numbers of the wanted functions whose jumps the process lacks. Functions are patched in the order in which
    /// they were built, so the search goes backwards and ends at the first one that has its jumps.
    fn unpatched(&self, process: &Process, is_mapped: bool) -> Vec<usize> {
        let built = &self.stubs.built;
        let wanted: Vec<usize> = (0..built.len()).filter(|&number| built[number].is_wanted).collect();
        let has_jumps = |&number: &usize| {
            let mut patches = built[number].patches.iter();
            let read = |patch: &Patch| process.read(patch.at, patch.jump().len()).or_trace("read a patched function");
            is_mapped && patches.any(|patch| read(patch).is_some_and(|now| now == patch.jump()))
        };
        let unpatched = wanted.iter().rev().take_while(|number| !has_jumps(number)).count();
        wanted[wanted.len() - unpatched..].to_vec()
    }

    /// Patches one function in `pages`. A thread that is in the middle of a window is first moved to the same
    /// instruction in the stub. The inner error says why the function is skipped.
    fn apply(&mut self, number: usize, pages: &mut CodePages, paused: &PausedProcess<'_>) -> Result<Result<(), Skip>> {
        let (built, bias) = (&self.stubs.built[number], self.stubs.bias);
        let Some(plan) = self.plan(built) else { return Ok(Ok(())) };
        if !plan.originals().all(|(start, bytes)| pages.holds(bias.live(start), bytes)) {
            return Ok(Err(Skip::Changed));
        }
        let middles = plan
            .windows
            .iter()
            .map(|window| bias.live(window.start + 1)..bias.live(window.start + window.instruction_bytes.into()));
        let inside: Vec<_> = middles.flat_map(|middle| paused.within(middle)).collect();
        if !inside.is_empty() {
            let moves = stub::build(plan, built.spec, bias, &self.stubs.probes, built.stubs)
                .inspect_err(|skip| tracing::debug!("can't build a function's stubs a second time: {skip:?}"))
                .map(|built| built.moves)
                .unwrap_or_default();
            let destination = |ip| moves.iter().find(|&&(from, _)| from == ip).map(|&(_, to)| to);
            let moving: Option<Vec<_>> = inside
                .iter()
                .map(|point| Some((point, destination(point.ip).filter(|_| point.is_movable())?)))
                .collect();
            let Some(moving) = moving else { return Ok(Err(Skip::Interrupted)) };
            moving.into_iter().try_for_each(|(point, to)| paused.redirect(point, to))?;
        }
        built.patches.iter().for_each(|patch| pages.set(patch.at, patch.jump()));
        self.stubs.add_to_undo_table(number);
        Ok(Ok(()))
    }
}

/// Carries out one installation in one process.
pub(super) struct Installer<'a, 'm> {
    /// The base address of the probes' memory. Stubs in the process that use another memory are left alone.
    base: LiveAddress,
    /// All the process's modules that have stubs.
    loaded: &'a mut [ModuleToPatch<'m>],
    /// The functions that turned out not to be patchable.
    skipped: Vec<(ProbeId, Skip)>,
}

impl<'a, 'm> Installer<'a, 'm> {
    pub fn new(base: LiveAddress, loaded: &'a mut [ModuleToPatch<'m>]) -> Self {
        Self { base, loaded, skipped: Vec::new() }
    }

    /// If the process lacks the probes' memory, `map_memory` maps it. Returns the functions that were skipped.
    pub fn run(
        mut self,
        control: &mut ProcessControl<'_>,
        settings: &ProbeSettings,
        map_memory: Option<MapProbeMemory<'_>>,
    ) -> Result<Vec<(ProbeId, Skip)>> {
        let (process, began) = (control.process, Instant::now());
        let maps = process.maps()?;
        let unpatched = self.unpatched_functions(process, &maps);
        if unpatched.is_empty() && map_memory.is_none() && self.orphaned_stubs(process, &maps).is_empty() {
            return Ok(Vec::new());
        }
        syscalls::check_required_calls(control)?;
        let touched = |&UnpatchedFunction { module, number }: &UnpatchedFunction| {
            self.loaded[module].touched(&self.loaded[module].stubs.built[number]).into_iter()
        };
        let mut batches = pages::batches(&unpatched, PAGES_PER_PAUSE, touched).into_iter();
        tracing::debug!("patching {} in process {}", counted(unpatched.len() as u64, "function"), process.pid);
        control.in_one_pause(|control| {
            map_memory.map_or(Ok(()), |map_memory| map_memory(control))?;
            let maps = process.maps()?;
            let is_first = MappedStubs::find(process, &maps).iter().all(|module| module.header.base != self.base);
            if is_first && !settings.layout.has_goroutines() {
                PrivateMemory::new(process, self.base).describe_threads(control, settings.tid_offset)?;
            }
            self.update_mappings(control, &maps)?;
            batches.next().map_or(Ok(()), |batch| self.patch(control, &batch, &maps))
        })?;
        for batch in batches {
            if !control.is_starting() {
                std::thread::sleep(GAP_BETWEEN_PAUSES);
            }
            control.in_one_pause(|control| self.patch(control, &batch, &process.maps()?))?;
        }
        let (took, skipped) = (began.elapsed(), self.skipped.len());
        tracing::debug!("patched process {} in {took:.1?}, and skipped {skipped} of those functions", process.pid);
        Ok(self.skipped)
    }

    fn unpatched_functions(&self, process: &Process, maps: &[Mapping]) -> Vec<UnpatchedFunction> {
        let mut functions = Vec::new();
        for (module, load) in self.loaded.iter().enumerate() {
            let numbers = load.unpatched(process, load.stubs.is_mapped(maps));
            functions.extend(numbers.into_iter().map(|number| UnpatchedFunction { module, number }));
        }
        functions
    }

    /// The stubs in the process that use this memory, and whose modules the process has unloaded.
    fn orphaned_stubs(&self, process: &Process, maps: &[Mapping]) -> Vec<MappedStubs> {
        let mut modules = MappedStubs::find(process, maps);
        modules.retain(|module| {
            let is_replaced =
                || self.loaded.iter().any(|load| load.stubs.header.code.start == module.header.code.start);
            module.header.base == self.base
                && self.loaded.iter().all(|load| load.stubs.range != module.stubs)
                && (!module.header.has_file(maps) || is_replaced())
                && !module.has_jumps(process)
        });
        modules
    }

    /// Maps the stubs that the process lacks, writes the directory of modules, and unmaps the orphaned stubs. The
    /// process must be paused.
    fn update_mappings(&self, control: &mut ProcessControl<'_>, maps: &[Mapping]) -> Result<()> {
        let process = control.process;
        let orphaned: Vec<_> = self.orphaned_stubs(process, maps).into_iter().map(|module| module.stubs).collect();
        let mut unmapped: Vec<&ModuleStubs> = self.loaded.iter().map(|load| &*load.stubs).collect();
        unmapped.retain(|stubs| !stubs.is_mapped(maps));
        unmapped.sort_by_key(|stubs| Arc::as_ptr(&stubs.file));
        unmapped.chunk_by(|a, b| Arc::ptr_eq(&a.file, &b.file)).try_for_each(|group| map_stubs(control, group))?;

        let mut modules = MappedStubs::find(process, maps);
        modules.retain(|module| module.header.base == self.base);
        modules.extend(unmapped.iter().map(|stubs| stubs.as_mapped()));
        let kept = modules.iter().filter(|module| !orphaned.contains(&module.stubs)).map(|module| &module.header);
        PrivateMemory::new(process, self.base).write_directory(&kept.collect::<Vec<_>>())?;
        // A probe of any module may just have looked up an orphan's bitmap, so no thread may be in any stubs.
        let all: Vec<_> = modules.into_iter().map(|module| module.stubs).collect();
        if !orphaned.is_empty() && restore::is_unreachable(control, &all)? {
            syscalls::unmap_all(control, &orphaned)?;
            let modules = orphaned.len() as u64;
            tracing::debug!(
                "unmapped the stubs of {} from process {}",
                counted(modules, "unloaded module"),
                process.pid
            );
        }
        Ok(())
    }

    /// Writes one batch of jumps. The process must have been paused since `maps` were read.
    fn patch(
        &mut self,
        control: &mut ProcessControl<'_>,
        batch: &PageBatch<'_, UnpatchedFunction>,
        maps: &[Mapping],
    ) -> Result<()> {
        let process = control.process;
        control.pause(|paused| {
            let (mut pages, mut patched) = (CodePages::read(process, &batch.pages), Vec::new());
            for run in batch.items.chunk_by(|a, b| a.module == b.module) {
                let load = &mut self.loaded[run[0].module];
                // The module may have been unloaded since it was planned, and its addresses may be anything by now.
                if !load.stubs.header.has_file(maps) {
                    continue;
                }
                let skips_before = self.skipped.len();
                for &UnpatchedFunction { number, .. } in run {
                    if let Err(skip) = load.apply(number, &mut pages, paused)? {
                        let built = &load.stubs.built[number];
                        load.plan(built).into_iter().for_each(|plan| load.stubs.unmark_traced(plan.start));
                        self.skipped.push((built.spec.id, skip));
                        load.stubs.built[number].is_wanted = false;
                    }
                }
                patched.extend((self.skipped.len() - skips_before < run.len()).then(|| load.stubs.as_mapped()));
            }
            pages.write(process)?;
            patched.iter().try_for_each(|module| module.set_semaphores(process, true))
        })
    }
}

/// Maps the stubs of some modules, which all lie in one file. On failure none of them is left mapped.
pub(super) fn map_stubs(control: &mut ProcessControl<'_>, group: &[&ModuleStubs]) -> Result<()> {
    let file = &group[0].file;
    let uses = |file, _| group.iter().map(|stubs| map_code(&stubs.range, stubs.file_offset).with(4, file)).collect();
    let label = Confinement::of(control.process).map(|confinement| confinement.label);
    let sent = if label.is_none() { memfd::send_to(control, &file.descriptor()?, &uses)? } else { None };
    let (filled, results) = match sent {
        Some(results) if results.iter().any(Result::is_ok) => (Ok(()), results),
        _ => {
            let (own, results) = memfd::create_in(control, stub_file::NAME, label.as_ref(), &uses)?;
            (own.and_then(|own| file.replicate(own).map_err(|error| failure("copying the stubs", &error))), results)
        }
    };
    let result = filled.and_then(|()| {
        group.iter().zip(&results).try_for_each(|(stubs, result)| match result {
            Ok(address) if *address == stubs.range.start.0 => Ok(()),
            Ok(_) => bail!(StubAddressTaken),
            Err(error) => Err(failure("mapping the stubs", error)),
        })
    });
    if result.is_err() {
        let mapped = group.iter().zip(results).filter_map(|(stubs, result)| {
            let start = LiveAddress(result.ok()?);
            Some(start..start + (stubs.range.end - stubs.range.start))
        });
        syscalls::unmap_all(control, &mapped.collect::<Vec<_>>())?;
    } else {
        let modules = group.len() as u64;
        tracing::debug!("mapped the stubs of {} in process {}", counted(modules, "module"), control.process.pid);
    }
    result
}
