//! An image's stubs. A module has one *instance* of them for each address at which some process has loaded it, and that
//! must lie near the module in every process that uses it.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use slowcall_format::base::address::{LiveAddress, PAGE};
use slowcall_format::{FunctionId, ModuleId};
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::arch::x86_64::probe;
use slowcall_instrument::plan::Skip;
use slowcall_instrument::probe::{BpfEnv, ModuleActions, ProbeSettings};

use super::module::ImageModule;
use crate::binaries::registry::{Binary, ProcessModule};
use crate::install::{ModuleStubs, ModuleToPatch, StubCapacity, StubSwitches, StubsSpec};
use crate::patcher::group::{PatchGroup, STUB_MARGIN};
use crate::patcher::memory_budget::AddressBudget;
use crate::sys::maps::{Mapping, mapping_at, place_near};

/// The room in an instance for the functions that widening adds. It is more than any budget's pages of code need.
const WIDENING_CAPACITY: StubCapacity = StubCapacity { code: 8 << 20, patches: 1 << 17 };

type ModulesById = HashMap<ModuleId, ImageModule>;

struct StubInstance {
    module: ModuleId,
    stubs: ModuleStubs,
    /// How many of the module's chosen functions have been added to `stubs`.
    added: usize,
}

fn is_free(maps: &[Mapping], range: &Range<LiveAddress>) -> bool {
    let next = maps.get(maps.partition_point(|mapping| mapping.range.end <= range.start));
    next.is_none_or(|next| next.range.start >= range.end)
}

pub struct StubSet {
    instances: Vec<StubInstance>,
    settings: ProbeSettings,
    bpf_env: BpfEnv,
    program: ModuleId,
    /// What all the stubs in one process may take.
    address_space: AddressBudget,
    /// Whether no page may be left to be allocated at its first touch.
    is_commit_strict: bool,
}

impl StubSet {
    pub fn new(
        settings: ProbeSettings,
        bpf_env: BpfEnv,
        program: ModuleId,
        address_space: AddressBudget,
        is_commit_strict: bool,
    ) -> Self {
        Self { instances: Vec::new(), settings, bpf_env, program, address_space, is_commit_strict }
    }

    pub fn count(&self) -> usize {
        self.instances.len()
    }

    pub fn address_limit(&self) -> &'static str {
        self.address_space.limit
    }

    /// The index of the instance that a process has mapped for a module, or else of one that it has room for.
    pub fn find(&self, module: &ProcessModule, maps: &[Mapping]) -> Option<usize> {
        let is_for_module =
            |instance: &StubInstance| (instance.module, instance.stubs.bias) == (module.binary.id, module.bias);
        let mut candidates = self.instances.iter().enumerate().filter(|(_, instance)| is_for_module(instance));
        let mapped = candidates.clone().find(|(_, instance)| instance.stubs.is_mapped(maps));
        mapped.or_else(|| candidates.find(|(_, instance)| is_free(maps, &instance.stubs.range))).map(|(index, _)| index)
    }

    /// Makes empty instances for the loaded modules that have chosen functions and no instance that fits the process.
    /// Returns the modules for which there is no address space.
    pub fn add_instances(
        &mut self,
        modules: &ModulesById,
        loaded: &[ProcessModule],
        maps: &[Mapping],
        group: &PatchGroup,
        margin: u64,
    ) -> Result<Vec<Arc<Binary>>> {
        let has_chosen = |id| modules.get(&id).is_some_and(|module| !module.chosen().is_empty());
        let mut lacking: Vec<&ProcessModule> = loaded.iter().filter(|module| has_chosen(module.binary.id)).collect();
        let found = lacking.iter().filter_map(|module| self.find(module, maps));
        let in_use: Vec<_> = found.map(|index| self.instances[index].stubs.range.clone()).collect();
        lacking.retain(|module| self.find(module, maps).is_none());
        if lacking.is_empty() {
            return Ok(Vec::new());
        }
        // The C runtime comes first, since the probes of all others rely on its hooks.
        lacking.sort_by_key(|module| (!module.binary.is_runtime, module.binary.id != self.program));
        let mut space =
            self.address_space.bytes.saturating_sub(in_use.iter().map(|range| range.end - range.start).sum());
        let mut taken =
            [in_use, group.taken.clone(), maps.iter().map(|mapping| mapping.range.clone()).collect()].concat();
        let (mut stubs_specs, mut ids, mut unplaced) = (Vec::new(), Vec::new(), Vec::new());
        for module in lacking {
            let stubs_spec = self.stubs_spec(modules, module, loaded, maps, space)?;
            let (size, previous) = (stubs_spec.size(), stubs_specs.last().map(|&(_, at)| at));
            let place = match stubs_spec.fixed_place() {
                // `group.taken` doesn't count here, since it has the stubs that a killed recorder had left in this place.
                Some(at) => Some(at).filter(|&at| is_free(maps, &(at..at + size))),
                None => self.place(module, size, &taken, previous, margin),
            };
            let Some(at) = place.filter(|_| size <= space) else {
                unplaced.push(module.binary.clone());
                continue;
            };
            space -= size;
            taken.push(at..at + size);
            stubs_specs.push((stubs_spec, at));
            ids.push(module.binary.id);
        }
        let created = ModuleStubs::create(&self.settings, &stubs_specs, self.is_commit_strict)?;
        self.instances.extend(ids.into_iter().zip(created).map(|(module, stubs)| StubInstance {
            module,
            stubs,
            added: 0,
        }));
        Ok(unplaced)
    }

    /// A free address for a module's stubs. Nothing else gets mapped below a program, so its stubs need no margin.
    /// Below the libraries, the first stubs keep the margin for all, and the next go beside the `previous` ones.
    fn place(
        &self,
        module: &ProcessModule,
        size: u64,
        taken: &[Range<LiveAddress>],
        previous: Option<LiveAddress>,
        margin: u64,
    ) -> Option<LiveAddress> {
        let extent = module.extent();
        let below = |limit: LiveAddress, margin| place_near(taken, &(limit..extent.end), size, margin);
        if module.binary.id == self.program {
            return below(extent.start, 0);
        }
        let previous = previous.filter(|&at| at < extent.start && extent.start - at < 4 * STUB_MARGIN);
        previous.and_then(|at| below(at, 0)).or_else(|| below(extent.start, margin))
    }

    /// Describes a new instance for `target`, with as much capacity as fits in `space` bytes of address space.
    fn stubs_spec<'a>(
        &'a self,
        modules: &'a ModulesById,
        target: &ProcessModule,
        loaded: &[ProcessModule],
        maps: &[Mapping],
        space: u64,
    ) -> Result<StubsSpec<'a>> {
        let (module, bias) = (&modules[&target.binary.id], target.bias);
        let binary = module.binary();
        let actions = ModuleActions {
            actions: &binary.actions.all,
            first_probe: module.first_probe(),
            bias,
            bpf_env: &self.bpf_env,
        };
        // The first call of a lazily bound function goes through the loader.
        let is_whole = |id| modules.get(&id).is_some_and(|other| other.unpatched().is_empty());
        let is_traced =
            |name| loaded.iter().any(|other| other.binary.exports.contains(name) && is_whole(other.binary.id));
        let (needed, rest) = (module.capacity(module.chosen()), module.capacity(module.unpatched()));
        let mut stubs_spec = StubsSpec {
            code: binary.code.clone(),
            inode: mapping_at(maps, bias.live(binary.code.start)).map_or(0, |mapping| mapping.inode),
            capacity: StubCapacity {
                code: needed.code + rest.code.min(WIDENING_CAPACITY.code),
                patches: needed.patches + rest.patches.min(WIDENING_CAPACITY.patches),
            },
            relays: binary
                .imports
                .iter()
                .filter(|import| is_traced(&import.name))
                .map(|import| import.unbound)
                .collect(),
            actions,
            probes_size: probe::size_bound(&self.settings, actions)?,
            semaphores: &binary.actions.semaphores,
            has_zones: binary.is_go,
        };
        while stubs_spec.size() > space && stubs_spec.capacity.code > PAGE {
            let StubCapacity { code, patches } = stubs_spec.capacity;
            stubs_spec.capacity = StubCapacity { code: code / 2, patches: patches / 2 };
        }
        Ok(stubs_spec)
    }

    /// Adds to an instance the stubs of the functions that have been chosen since the last time.
    pub fn add_chosen(
        &mut self,
        index: usize,
        modules: &ModulesById,
        excluded: &HashSet<FunctionId>,
    ) -> Vec<(ProbeId, Result<StubSwitches, Skip>)> {
        let StubInstance { module, stubs, added } = &mut self.instances[index];
        let module = &modules[module];
        let fresh = &module.chosen()[std::mem::replace(added, module.chosen().len())..];
        let specs = fresh.iter().filter_map(|&function| module.stub_spec(function, excluded));
        specs.map(|(plan, spec)| (spec.id, stubs.add(plan, spec))).collect()
    }

    /// The instances with these indexes, ready to be installed.
    pub fn loads<'a>(&'a mut self, indexes: &HashSet<usize>, modules: &'a ModulesById) -> Vec<ModuleToPatch<'a>> {
        let instances = self.instances.iter_mut().enumerate().filter(|(index, _)| indexes.contains(index));
        Vec::from_iter(instances.map(|(_, StubInstance { module, stubs, .. })| {
            let module = &modules[module];
            ModuleToPatch { stubs, functions: &module.binary().functions, first_probe: module.first_probe() }
        }))
    }

    pub fn withdraw(&mut self, probes: &HashSet<ProbeId>) {
        self.instances.iter_mut().for_each(|instance| instance.stubs.withdraw(|spec| probes.contains(&spec.id)));
    }

    pub fn mapped_ranges(&self, maps: &[Mapping]) -> impl Iterator<Item = Range<LiveAddress>> {
        let mapped = self.instances.iter().filter(|instance| instance.stubs.is_mapped(maps));
        mapped.map(|instance| instance.stubs.range.clone())
    }

    pub fn retain_mapped(&mut self, all_maps: &[Vec<Mapping>]) {
        self.instances.retain(|instance| all_maps.iter().any(|maps| instance.stubs.is_mapped(maps)));
    }
}
