//! Gives a process the jumps that it lacks: takes its new modules into its image, chooses their functions, has the
//! stubs written and installed, and tells the tracer of all that.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use slowcall_format::base::address::PAGE;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::Bytes;
use slowcall_format::{FunctionId, ModuleId};
use slowcall_instrument::abi::layout::ProbeId;
use tracing::debug;

use super::context::PatcherContext;
use super::group::{PatchGroup, STUB_MARGIN};
use super::lineage::ExecLineage;
use super::memory_budget::{self, MEMORY_LIMIT};
use super::modules::read_maps;
use super::patches::{ImageMemory, ImageModule, ImagePatches, NewStubs, PageBudget, RecordedArguments, StubPolicy};
use crate::binaries::registry::{Binary, ProcessModule};
use crate::binaries::unwinder::AddressSpace;
use crate::image::{Image, ImageId, Widening};
use crate::install::{MapProbeMemory, StubAddressTaken};
use crate::process::{Process, ProcessControl};
use crate::sys::headroom::Headroom;

/// How often stubs are placed anew when the process has mapped something in their place.
const MAX_PLACEMENTS: u32 = 3;

/// Has the patcher's side of every image.
pub struct Instrumenter<'a> {
    context: PatcherContext<'a>,
    policy: StubPolicy,
    /// Whether the kernel takes timer samples, without which no module can be widened.
    has_samples: bool,
    images: HashMap<ImageId, ImagePatches>,
    /// The functions whose jumps have been taken out for good.
    excluded: HashSet<FunctionId>,
}

impl<'a> Instrumenter<'a> {
    pub fn new(context: PatcherContext<'a>) -> Self {
        let (tracer, options) = (context.lock(), context.options());
        let kernel = tracer.collectors.kernel();
        let recorded_arguments = match kernel {
            None => RecordedArguments::None,
            Some(kernel) if kernel.has_bpf() => RecordedArguments::Futexes,
            Some(_) => RecordedArguments::All,
        };
        Self {
            context,
            policy: StubPolicy {
                is_flight: options.is_flight(),
                follows_children: options.children,
                recorded_arguments,
            },
            has_samples: kernel.is_some_and(|kernel| kernel.has_samples()),
            images: HashMap::new(),
            excluded: HashSet::new(),
        }
    }

    pub fn context(&self) -> PatcherContext<'a> {
        self.context
    }

    pub fn image_ids(&self) -> Vec<ImageId> {
        self.images.keys().copied().collect()
    }

    pub fn patches(&self, image: ImageId) -> Option<&ImagePatches> {
        self.images.get(&image)
    }

    pub fn patches_mut(&mut self, image: ImageId) -> Option<&mut ImagePatches> {
        self.images.get_mut(&image)
    }

    /// The oldest image that a process of this lineage can join.
    pub fn image_with(&self, lineage: &ExecLineage) -> Option<ImageId> {
        self.images.iter().filter(|(_, patches)| patches.is_open_to(lineage)).map(|(&id, _)| id).min()
    }

    /// Hands a new image to the tracer, and keeps its patches.
    pub fn add_image(&mut self, image: Image, patches: ImagePatches) {
        self.images.insert(image.id, patches);
        self.context.lock().add_image(image);
    }

    /// Undoes [`Self::add_image`].
    pub fn discard_image(&mut self, id: ImageId) {
        self.images.remove(&id);
        self.context.lock().targets.discard(id);
    }

    pub fn retain_images(&mut self, mut is_alive: impl FnMut(ImageId) -> bool) {
        self.images.retain(|&id, _| is_alive(id));
    }

    /// Keeps these functions from getting stubs from now on.
    pub fn exclude(&mut self, functions: &HashSet<FunctionId>) {
        self.excluded.extend(functions);
    }

    /// How many more bytes slowcall may take from processes with this headroom.
    pub fn spare_memory(&self, headroom: &Headroom) -> u64 {
        memory_budget::spare_memory(headroom, self.images.values().map(ImagePatches::memory_taken).sum())
    }

    /// The same for this process. Its headroom is read anew each time, since planning and patching use it up.
    pub fn spare_memory_of(&self, process: &Process) -> u64 {
        self.spare_memory(&Headroom::of(&process.dir()))
    }

    /// Charges an image for a process that is about to join it, and returns the memory to give that process.
    pub fn add_process(&mut self, image: ImageId, process: &Process) -> Result<ImageMemory> {
        let is_expected = self.images.get_mut(&image).context("its image has ended")?.take_reservation();
        let spare = (!is_expected).then(|| self.spare_memory_of(process));
        let patches = self.images.get_mut(&image).context("its image has ended")?;
        if let Some(spare) = spare {
            patches.add_unexpected_process(spare)?;
        }
        Ok(patches.memory().clone())
    }

    /// Gives a process the jumps that it lacks. `loaded` are all its modules. See
    /// [`ProbeMemory::install`](crate::install::Resident::install) for `map_probe_memory`.
    pub fn instrument(
        &mut self,
        image: ImageId,
        control: &mut ProcessControl<'_>,
        loaded: &[ProcessModule],
        group: &PatchGroup,
        mut map_probe_memory: Option<MapProbeMemory<'_>>,
    ) -> Result<()> {
        let fresh = self.register_modules(image, loaded);
        if !fresh.is_empty() {
            self.register_actions(image, control, &fresh)?;
            self.choose_functions(image, control.process, fresh);
            self.context.lock().publish_limits();
        }
        let mut result = Ok(());
        for _ in 0..MAX_PLACEMENTS {
            result = self.install_stubs(image, control, loaded, group, map_probe_memory.take());
            if !result.as_ref().is_err_and(anyhow::Error::is::<StubAddressTaken>) {
                break;
            }
            debug!("process {} has mapped something where its stubs were to lie", control.process.pid);
        }
        result?;
        self.update_address_space(image, control, loaded);
        Ok(())
    }

    /// Gives probe ids to the modules that are new to the image, and returns those with no function chosen yet.
    fn register_modules(&self, image: ImageId, loaded: &[ProcessModule]) -> Vec<ImageModule> {
        let Some(patches) = self.images.get(&image) else { return Vec::new() };
        let binaries = loaded.iter().map(|module| (module.binary.id, &module.binary));
        let fresh: BTreeMap<ModuleId, &Arc<Binary>> = binaries.filter(|&(id, _)| patches.lacks_module(id)).collect();
        let register = |binary: &Arc<Binary>| {
            let first_probe = self.register_probes(image, binary)?;
            let others = loaded.iter().filter(|other| other.binary.id != binary.id);
            let mut imports = others.flat_map(|other| &other.binary.cancellable_imports);
            let cancellable = imports.find(|&name| binary.exports.contains(name));
            if let Some(name) = cancellable {
                let why = format!("a thread can be cancelled asynchronously while it runs {name}");
                self.context.report_shortfall(format!("{} is not traced: {why}", binary.name));
            }
            Some(ImageModule::new(binary.clone(), first_probe, cancellable.is_some(), self.policy, &self.excluded))
        };
        fresh.into_values().filter_map(register).collect()
    }

    /// Returns the binary's first probe id in the image. None if there are too few ids left.
    fn register_probes(&self, image: ImageId, binary: &Binary) -> Option<ProbeId> {
        let mut tracer = self.context.lock();
        for outcome in &binary.actions.outcomes {
            if let Some(why) = &outcome.failure {
                tracer.warnings.warn_once(format!("{}: {why}", outcome.spec));
            }
        }
        let first_probe = tracer.targets.image(image).and_then(|image| image.probes.register(binary));
        if first_probe.is_none() {
            let why = "its process has more functions than there is room for";
            tracer.warnings.report_shortfall(format!("{} is not traced: {why}", binary.path.display()));
        }
        first_probe
    }

    /// Tells the image of the new modules' custom probes, and warns if they can't read the process's memory.
    fn register_actions(&self, image: ImageId, control: &ProcessControl<'_>, fresh: &[ImageModule]) -> Result<()> {
        let mut tracer = self.context.lock();
        let image = tracer.targets.image(image).context("its image has ended")?;
        fresh.iter().for_each(|module| image.custom.register(&module.binary().actions.all));
        if !control.allows_reading() && fresh.iter().any(|module| module.binary().actions.reads_memory) {
            let why = "its seccomp filter forbids process_vm_readv";
            tracer.warnings.warn_once(format!("strings in process {} will be missing: {why}", control.process.pid));
        }
        Ok(())
    }

    /// How many more pages of code each of the image's processes may copy. None if the image has ended.
    fn page_budget(&mut self, image: ImageId, process: &Process) -> Option<PageBudget> {
        let members = self.context.with_image(image, |image| image.fork_group.processes().len())?;
        self.images.get_mut(&image)?.set_member_count(members);
        let spare = self.spare_memory_of(process);
        Some(self.images.get(&image)?.page_budget(self.context.options(), spare))
    }

    /// Adds the new modules to the image with the functions that fit, and reports those that are traced only in part.
    fn choose_functions(&mut self, image: ImageId, process: &Process, fresh: Vec<ImageModule>) {
        let Some(budget) = self.page_budget(image, process) else { return };
        let Some(patches) = self.images.get_mut(&image) else { return };
        let ids: Vec<ModuleId> = fresh.iter().map(|module| module.binary().id).collect();
        let missing_pages = patches.add_modules(fresh, budget, self.context.options(), self.has_samples);
        let partial = patches.partial_modules(&ids);

        let mut tracer = self.context.lock();
        if let Some((first, others)) = partial.split_first() {
            let subject = match others.len() {
                0 => format!("{} is", first.binary().name),
                count => format!("{} and {} are", first.binary().name, counted(count as u64, "other module")),
            };
            let which =
                if self.has_samples { "where samples show that code runs" } else { "from the lowest address up" };
            let limit = if budget.is_limited_by_room() { MEMORY_LIMIT } else { "--memory" };
            let more = Bytes(missing_pages * PAGE);
            tracer.warnings.report_shortfall(format!(
                "{subject} traced in part, {which}: all would take {more} more in each process, past {limit}"
            ));
        }
        if let Some(image) = tracer.targets.image(image) {
            partial.iter().for_each(|module| image.unpatched.set(module.binary(), module.unpatched()));
        }
    }

    /// Writes the stubs that the process lacks, and has them mapped and its jumps written.
    fn install_stubs(
        &mut self,
        image: ImageId,
        control: &mut ProcessControl<'_>,
        loaded: &[ProcessModule],
        group: &PatchGroup,
        map_probe_memory: Option<MapProbeMemory<'_>>,
    ) -> Result<()> {
        let maps = control.process.maps()?;
        let patches = self.images.get_mut(&image).context("its image has ended")?;
        let margin = if control.is_starting() { 0 } else { STUB_MARGIN };
        let NewStubs { unplaced, in_use, functions } =
            patches.write_stubs(loaded, &maps, group, margin, &self.excluded)?;
        let mut skips = Vec::new();
        {
            let mut tracer = self.context.lock();
            for binary in unplaced {
                let (path, limit) = (binary.path.display(), patches.address_limit());
                let why = format!("its stubs find no place near it, or none within {limit}");
                tracer.warnings.report_shortfall(format!("{path} is not traced: {why}"));
            }
            let probes: Vec<ProbeId> = functions.iter().map(|&(probe, _)| probe).collect();
            for (probe, switches) in functions {
                match switches {
                    Ok(switches) => tracer.connect_switches(image, probe, switches),
                    Err(skip) => skips.push((probe, skip)),
                }
            }
            if !patches.defer_announcement(&probes)
                && let Some(image) = tracer.targets.image(image)
            {
                image.switchboard.announce(&probes);
            }
        }
        let result = patches.install(control, &in_use, map_probe_memory).map(|skipped| skips.extend(skipped));
        let mut tracer = self.context.lock();
        skips.into_iter().for_each(|(probe, skip)| tracer.record_skip(image, probe, skip));
        result
    }

    /// Tells the image where the code lies in this process, so that its stacks can be unwound.
    fn update_address_space(&mut self, image: ImageId, control: &ProcessControl<'_>, loaded: &[ProcessModule]) {
        let (Some(patches), pid) = (self.images.get_mut(&image), control.process.pid) else { return };
        let tracer = &mut *self.context.lock();
        if !tracer.collectors.is_enabled() {
            return;
        }
        tracer.collectors.expect_new_cgroups();
        let Some(image) = tracer.targets.image(image) else { return };
        let is_first = image.fork_group.processes().first().is_none_or(|first| first.pid == pid);
        if !is_first && patches.are_common_modules(loaded) {
            return image.address_spaces.use_common(pid);
        }
        let maps = read_maps(control.process).unwrap_or_default();
        let stubs = patches.stub_ranges(&maps).map(|range| (range, ModuleId::PROBES));
        let space = AddressSpace::new(loaded, stubs.chain([(control.vdso.range.clone(), ModuleId::VDSO)]));
        if is_first {
            image.address_spaces.set_common(space);
            patches.set_common_modules(loaded);
        } else {
            image.address_spaces.set_own(pid, space);
        }
    }

    /// Chooses the sampled functions that fit. If that takes more pages, it returns true, and the caller must update
    /// every process and then call [`Self::end_widening`].
    pub fn begin_widening(&mut self, image: ImageId, process: &Process, widening: Widening) -> bool {
        let Some(budget) = self.page_budget(image, process) else { return false };
        let Some(patches) = self.images.get_mut(&image) else { return false };
        let sampled = counted(widening.functions.len() as u64, "sampled function");
        let pages = patches.begin_widening(widening, budget);
        debug!("widening {image} to {sampled} takes {} more in each process", Bytes(pages * PAGE));
        self.context.with_image(image, |image| {
            patches.modules().for_each(|module| image.unpatched.set(module.binary(), module.unpatched()));
        });
        pages > 0
    }

    /// Announces the functions that a widening has added, now that every process has their jumps.
    pub fn end_widening(&mut self, image: ImageId) {
        let added = self.images.get_mut(&image).map(ImagePatches::end_widening).unwrap_or_default();
        self.context.with_image(image, |image| image.switchboard.announce(&added));
    }

    /// Drops the stubs that no process has, once there are many: a library may come back at ever new addresses.
    pub fn drop_idle_stubs(&mut self, image: ImageId) {
        let Some(patches) = self.images.get_mut(&image).filter(|patches| patches.has_many_stubs()) else { return };
        debug!("dropping the stubs of unloaded libraries in {image}");
        let processes = self.context.lock().targets.members(image);
        patches.retain_mapped_stubs(&Vec::from_iter(processes.iter().filter_map(|process| read_maps(process))));
        self.context.with_image(image, |image| image.switchboard.prune());
    }
}
