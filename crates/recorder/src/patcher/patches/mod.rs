//! The patcher's side of an image: its modules, which of their functions are patched, the stubs of those, and the
//! memory that this takes. Nothing here takes the tracer's lock.

mod account;
mod choose;
mod coverage;
mod module;
mod stub_set;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use slowcall_format::base::address::{Bias, LiveAddress, PAGE};
use slowcall_format::{FunctionId, ModuleId};
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::plan::Skip;
use slowcall_instrument::probe::{BpfEnv, ProbeSettings};

use account::MemoryAccount;
use choose::Chooser;
use stub_set::StubSet;

use super::group::PatchGroup;
use super::lineage::ExecLineage;
use super::memory_budget::{self, AddressBudget, NoRoom};
use crate::binaries::registry::{Binary, ProcessModule};
use crate::image::Widening;
use crate::install::{MapProbeMemory, ProbeMemory, StubSwitches};
use crate::options::Options;
use crate::process::ProcessControl;
use crate::shm::SharedMemory;
use crate::sys::maps::Mapping;

pub use account::PageBudget;
pub use module::{ImageModule, RecordedArguments, StubPolicy};

/// How many sets of stubs each process may add to the one for each module, before the idle ones are dropped.
const MAX_IDLE_STUBS: usize = 32;

/// The memory that each process of an image has, and the settings that its probes were generated with.
#[derive(Clone)]
pub struct ImageMemory {
    pub probe_memory: ProbeMemory,
    pub shared: Arc<SharedMemory>,
    pub settings: ProbeSettings,
}

/// What [`ImagePatches::write_stubs`] has made for one process.
pub struct NewStubs {
    /// The modules for whose stubs there is no address space.
    pub unplaced: Vec<Arc<Binary>>,
    /// Which of the image's sets of stubs the process is to have, for [`ImagePatches::install`].
    pub in_use: HashSet<usize>,
    /// For each function that was due to get stubs, their switches or why it was skipped.
    pub functions: Vec<(ProbeId, Result<StubSwitches, Skip>)>,
}

pub struct ImagePatches {
    memory: ImageMemory,
    /// A running process of this lineage can join the image. None if no process can.
    lineage: Option<ExecLineage>,
    program: ModuleId,
    modules: HashMap<ModuleId, ImageModule>,
    stubs: StubSet,
    account: MemoryAccount,
    /// During a widening, the functions that it has added. Until every process has a function's jumps, a tail call of
    /// it must end its caller.
    unannounced: Option<Vec<ProbeId>>,
    /// The modules of the first process, whose address space stands for each process that has the same.
    common_modules: Vec<(ModuleId, Bias)>,
}

fn placements(loaded: &[ProcessModule]) -> Vec<(ModuleId, Bias)> {
    loaded.iter().map(|module| (module.binary.id, module.bias)).collect()
}

impl ImagePatches {
    /// `address_space` is what the stubs may take. With `is_commit_strict`, their pages are allocated in advance.
    pub fn new(
        memory: ImageMemory,
        lineage: Option<ExecLineage>,
        program: ModuleId,
        group: &PatchGroup,
        bpf_env: BpfEnv,
        address_space: AddressBudget,
        is_commit_strict: bool,
    ) -> Self {
        Self {
            stubs: StubSet::new(memory.settings, bpf_env, program, address_space, is_commit_strict),
            memory,
            lineage,
            program,
            modules: HashMap::new(),
            account: MemoryAccount::new(group),
            unannounced: None,
            common_modules: Vec::new(),
        }
    }

    pub fn memory(&self) -> &ImageMemory {
        &self.memory
    }

    pub fn is_open_to(&self, lineage: &ExecLineage) -> bool {
        self.lineage.as_ref() == Some(lineage)
    }

    /// To be called once every process of a group has had its turn to join. Unless the image `stays_open`, no further
    /// process joins it.
    pub fn complete_group(&mut self, stays_open: bool) {
        self.account.cancel_reservations();
        self.lineage.take_if(|_| !stays_open);
    }

    /// Returns whether memory was reserved for one more process of the image's group, and uses that up.
    pub fn take_reservation(&mut self) -> bool {
        self.account.take_reservation()
    }

    /// Charges the image for a process that had no reservation, if that takes no more than `spare` bytes.
    pub fn add_unexpected_process(&mut self, spare: u64) -> Result<(), NoRoom> {
        self.account.add_process(self.pages(), spare)
    }

    pub fn set_member_count(&mut self, members: usize) {
        self.account.set_member_count(members, self.pages());
    }

    /// The pages of code that each process copies.
    fn pages(&self) -> u64 {
        self.modules.values().map(ImageModule::pages).sum()
    }

    /// The bytes that the image has taken so far: in its processes, in stubs and in shared memory.
    pub fn memory_taken(&self) -> u64 {
        self.account.charged() + self.pages() * PAGE + self.memory.shared.allocated()
    }

    /// `spare` is how many more bytes slowcall may take. The shared memory's untouched pages come out of it first.
    pub fn page_budget(&self, options: &Options, spare: u64) -> PageBudget {
        let untouched = self.memory.settings.layout.resident_bound().saturating_sub(self.memory.shared.allocated());
        self.account.page_budget(options, spare.saturating_sub(untouched))
    }

    /// Whether the module is yet to be added. The libraries of a Go program never are, since its probes need a goroutine.
    pub fn lacks_module(&self, id: ModuleId) -> bool {
        !self.modules.contains_key(&id) && (id == self.program || !self.memory.settings.layout.has_goroutines())
    }

    pub fn modules(&self) -> impl Iterator<Item = &ImageModule> {
        self.modules.values()
    }

    /// Those of these modules that have unpatched functions: the program first, and then those with the most.
    pub fn partial_modules(&self, ids: &[ModuleId]) -> Vec<&ImageModule> {
        let modules = ids.iter().map(|id| &self.modules[id]);
        let mut partial = Vec::from_iter(modules.filter(|module| !module.unpatched().is_empty()));
        partial.sort_by_key(|module| (module.binary().id != self.program, Reverse(module.unpatched().len())));
        partial
    }

    /// Adds modules, with the functions that fit the budget. Returns how many more pages the other functions would
    /// take.
    pub fn add_modules(
        &mut self,
        mut fresh: Vec<ImageModule>,
        budget: PageBudget,
        options: &Options,
        has_samples: bool,
    ) -> u64 {
        let whole_program_pages = memory_budget::whole_program_ceiling(options) / PAGE;
        let whole_program_pages = self.account.is_single_process().then_some(whole_program_pages);
        let missing_pages = Chooser::new(budget, self.program, whole_program_pages, has_samples).choose(&mut fresh);
        self.charge_for(|modules| modules.extend(fresh.into_iter().map(|module| (module.binary().id, module))));
        missing_pages
    }

    /// Chooses the sampled functions that fit, and returns how many pages they add. If they add any, announcements are
    /// deferred until [`Self::end_widening`]. Each widening but the last leaves half of the budget to later ones.
    pub fn begin_widening(&mut self, widening: Widening, budget: PageBudget) -> u64 {
        let mut left = if widening.is_last { budget.left } else { budget.left.div_ceil(2) };
        let pages = self.charge_for(|modules| {
            for (id, index) in widening.functions {
                modules.get_mut(&id).into_iter().for_each(|module| module.reserve(index, &mut left));
            }
        });
        if pages > 0 {
            self.unannounced = Some(Vec::new());
        }
        pages
    }

    /// During a widening, keeps these probes for [`Self::end_widening`] and returns true.
    pub fn defer_announcement(&mut self, probes: &[ProbeId]) -> bool {
        self.unannounced.as_mut().map(|unannounced| unannounced.extend(probes)).is_some()
    }

    /// Returns the probes that are to be announced now.
    pub fn end_widening(&mut self) -> Vec<ProbeId> {
        self.unannounced.take().unwrap_or_default()
    }

    /// Runs `reserve`, chooses every function whose pages are then reserved, and charges each process for the new
    /// pages. Returns how many those are.
    fn charge_for(&mut self, reserve: impl FnOnce(&mut HashMap<ModuleId, ImageModule>)) -> u64 {
        let before = self.pages();
        reserve(&mut self.modules);
        self.modules.values_mut().for_each(ImageModule::choose_reserved);
        let added = self.pages() - before;
        self.account.charge(added);
        added
    }

    /// Writes the stubs that a process with these modules and mappings lacks, without touching the process. `margin` is
    /// the gap to leave below its libraries.
    pub fn write_stubs(
        &mut self,
        loaded: &[ProcessModule],
        maps: &[Mapping],
        group: &PatchGroup,
        margin: u64,
        excluded: &HashSet<FunctionId>,
    ) -> Result<NewStubs> {
        let unplaced = self.stubs.add_instances(&self.modules, loaded, maps, group, margin)?;
        let in_use: HashSet<usize> = loaded.iter().filter_map(|module| self.stubs.find(module, maps)).collect();
        let functions =
            in_use.iter().flat_map(|&index| self.stubs.add_chosen(index, &self.modules, excluded)).collect();
        Ok(NewStubs { unplaced, in_use, functions })
    }

    /// Maps these stubs in the process, and writes its jumps. Returns the functions that turned out not to be
    /// patchable.
    pub fn install(
        &mut self,
        control: &mut ProcessControl<'_>,
        in_use: &HashSet<usize>,
        map_probe_memory: Option<MapProbeMemory<'_>>,
    ) -> Result<Vec<(ProbeId, Skip)>> {
        let mut loads = self.stubs.loads(in_use, &self.modules);
        self.memory.probe_memory.install(control, &self.memory.settings, &mut loads, map_probe_memory)
    }

    /// Names the limit that the stubs' address space comes from.
    pub fn address_limit(&self) -> &'static str {
        self.stubs.address_limit()
    }

    /// Keeps processes from getting the jumps of these probes from now on.
    pub fn withdraw(&mut self, probes: &HashSet<ProbeId>) {
        self.stubs.withdraw(probes);
    }

    /// Where a process with these mappings has stubs.
    pub fn stub_ranges(&self, maps: &[Mapping]) -> impl Iterator<Item = Range<LiveAddress>> {
        self.stubs.mapped_ranges(maps)
    }

    pub fn has_many_stubs(&self) -> bool {
        self.stubs.count() > self.modules.len() + MAX_IDLE_STUBS * self.account.processes()
    }

    /// Takes the mappings of every process, and drops the stubs that none of them has.
    pub fn retain_mapped_stubs(&mut self, all_maps: &[Vec<Mapping>]) {
        self.stubs.retain_mapped(all_maps);
    }

    pub fn are_common_modules(&self, loaded: &[ProcessModule]) -> bool {
        placements(loaded) == self.common_modules
    }

    pub fn set_common_modules(&mut self, loaded: &[ProcessModule]) {
        self.common_modules = placements(loaded);
    }
}
