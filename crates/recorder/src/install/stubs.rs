//! The stubs of one module at one address. They are written before any process is touched, and more can be added while
//! processes run the existing ones.
//!
//! ```text
//! header | semaphores | undo table | bitmap | probes | stubs
//! ```
//!
//! The bitmap has a bit for each byte of the module's code. A set bit tells the probes that a jump to that address
//! leads to traced code.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use slowcall_format::base::address::{Bias, FileAddress, LiveAddress, PAGE};
use slowcall_instrument::arch::x86_64::probe::{self, Probes};
use slowcall_instrument::arch::x86_64::stub::{self, Patch, go};
use slowcall_instrument::plan::{Plan, Skip};
use slowcall_instrument::probe::ModuleActions;
use slowcall_instrument::probe::ModuleCode;
use slowcall_instrument::probe::ProbeSettings;
use slowcall_instrument::probe::StubSpec;

use super::stub_file::StubFile;
use super::stub_file::switches::StubSwitches;
use super::syscalls::{MAX_CALLS_PER_TABLE, failure};
use super::tables::{HEADER_SIZE, MappedStubs, StubsHeader, UNDO_COUNT_OFFSET, UNDO_RECORD_SIZE, UndoRecord};
use crate::sys::maps::Mapping;

/// An upper bound on the room that some functions take in a module's stubs.
#[derive(Clone, Copy, Debug, Default)]
pub struct StubCapacity {
    /// In bytes.
    pub code: u64,
    /// The number of records in the undo table.
    pub patches: u64,
}

impl StubCapacity {
    pub fn add(&mut self, plan: &Plan, actions: usize) {
        self.code += stub::size_bound(plan, actions);
        self.patches += plan.originals().count() as u64;
    }
}

/// Describes a module that is to get stubs.
pub struct StubsSpec<'a> {
    pub code: Range<FileAddress>,
    /// The inode of the mapping in which the module's code starts.
    pub inode: u64,
    pub capacity: StubCapacity,
    /// The addresses, other than the functions themselves, from which a jump leads on to traced code.
    pub relays: Vec<FileAddress>,
    pub actions: ModuleActions<'a>,
    /// How many bytes the module's probes and custom routines need.
    pub probes_size: u64,
    /// The addresses of the semaphores of the module's traced USDT probes.
    pub semaphores: &'a [FileAddress],
    /// Whether the stubs must lie in [zones](go), as those of Go do.
    pub has_zones: bool,
}

/// Where each part of a module's stubs starts, counted from the header, and the size of the whole.
#[derive(Clone, Copy)]
struct Offsets {
    undo: u64,
    bitmap: u64,
    probes: u64,
    stubs: u64,
    size: u64,
}

impl StubsSpec<'_> {
    fn offsets(&self) -> Offsets {
        let undo = HEADER_SIZE + 8 * self.semaphores.len() as u64;
        let bitmap = undo + self.capacity.patches * UNDO_RECORD_SIZE as u64;
        let probes = (bitmap + (self.code.end - self.code.start) / 8 + 8).next_multiple_of(PAGE);
        let stubs = probes + self.probes_size;
        let code = if self.has_zones {
            (self.code.end - self.code.start).next_multiple_of(go::ZONE)
        } else {
            self.capacity.code
        };
        Offsets { undo, bitmap, probes, stubs, size: (stubs + code).next_multiple_of(PAGE) }
    }

    /// The only address at which the stubs can be mapped. None if any will do that is near the module.
    pub fn fixed_place(&self) -> Option<LiveAddress> {
        let first_zone = self.has_zones.then(|| go::first_zone(self.actions.bias.live(self.code.start)));
        first_zone.map(|at| LiveAddress(at.0 - self.offsets().stubs).page())
    }

    /// How much address space the module's stubs take.
    pub fn size(&self) -> u64 {
        self.offsets().size
    }
}

/// A function whose stubs have been written.
pub(super) struct BuiltFunction {
    pub spec: StubSpec,
    /// The address of the function's first stub.
    pub stubs: LiveAddress,
    pub patches: Box<[Patch]>,
    /// False once the function has been withdrawn or skipped, so that no further process gets its jumps.
    pub is_wanted: bool,
    pub is_in_undo_table: bool,
}

pub struct ModuleStubs {
    pub(super) file: Arc<StubFile>,
    /// Where in `file` this module's part starts.
    pub(super) file_offset: u64,
    pub range: Range<LiveAddress>,
    pub bias: Bias,
    pub(super) header: StubsHeader,
    offsets: Offsets,
    pub(super) probes: Probes,
    pub(super) built: Vec<BuiltFunction>,
    /// The bytes of code that the functions in `built` have taken in each zone, and their number of patches. Without zones, all the
    /// room for code is one.
    used_code: Vec<u64>,
    used_patches: u64,
    zone_size: u64,
    undo_count: u64,
}

impl ModuleStubs {
    /// Creates the stubs of these modules, each for the address at which it will be mapped. Everything but the
    /// functions' own stubs is written. With `is_allocated`, no page is left to be allocated when it is first touched.
    pub fn create(
        settings: &ProbeSettings,
        modules: &[(StubsSpec<'_>, LiveAddress)],
        is_allocated: bool,
    ) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for group in modules.chunks(MAX_CALLS_PER_TABLE) {
            // The page between two modules keeps the kernel from merging their mappings.
            let size = group.iter().map(|(module, _)| module.size() + PAGE).sum();
            let file = StubFile::new(size, is_allocated).map_err(|error| failure("making room for stubs", &error))?;
            let (file, mut file_offset) = (Arc::new(file), 0);
            for (module, at) in group {
                all.push(Self::new(settings, module, *at, file.clone(), file_offset)?);
                file_offset += module.size() + PAGE;
            }
        }
        Ok(all)
    }

    fn new(
        settings: &ProbeSettings,
        module: &StubsSpec<'_>,
        at: LiveAddress,
        file: Arc<StubFile>,
        file_offset: u64,
    ) -> Result<Self> {
        let (offsets, bias) = (module.offsets(), module.actions.bias);
        let header = StubsHeader {
            code: bias.live(module.code.start)..bias.live(module.code.end),
            inode: module.inode,
            base: settings.base,
            bitmap: at + offsets.bitmap,
            semaphores: module.semaphores.len() as u64,
            undo_count: 0,
        };
        let module_code =
            ModuleCode { start: header.code.start, length: module.code.end - module.code.start, bitmap: header.bitmap };
        let probes = probe::generate(settings, module_code, module.actions, at + offsets.probes)?;
        ensure!(probes.code.len() as u64 <= module.probes_size, "the probes have outgrown their room");
        let words = header.encode().into_iter().chain(module.semaphores.iter().map(|&at| bias.live(at).0));
        file.write(file_offset, &Vec::from_iter(words.flat_map(u64::to_le_bytes)));
        file.write(file_offset + offsets.probes, &probes.code);
        let zone_size = if module.has_zones { go::ZONE } else { offsets.size - offsets.stubs };
        let (range, built, used_code) = (
            at..at + offsets.size,
            Vec::new(),
            vec![0; ((offsets.size - offsets.stubs) / zone_size.max(1)).max(1) as usize],
        );
        let stubs = Self {
            file,
            file_offset,
            range,
            bias,
            header,
            offsets,
            probes,
            built,
            used_code,
            used_patches: 0,
            zone_size,
            undo_count: 0,
        };
        module.relays.iter().for_each(|&relay| stubs.mark_traced(relay));
        Ok(stubs)
    }

    /// Writes one more function's stubs. Nothing leads to them until a process is patched.
    pub fn add(&mut self, plan: &Plan, spec: StubSpec) -> Result<StubSwitches, Skip> {
        let in_code = self.bias.live(plan.start) - self.header.code.start;
        let zone = (in_code / self.zone_size.max(1)).min(self.used_code.len() as u64 - 1);
        let used = &mut self.used_code[zone as usize];
        let offset = self.offsets.stubs + zone * self.zone_size + *used;
        let stubs = self.range.start + offset;
        let built = stub::build(plan, spec, self.bias, &self.probes, stubs)?;
        let (code, patches) = (*used + built.code.len() as u64, self.used_patches + built.patches.len() as u64);
        if code > self.zone_size || self.offsets.undo + patches * UNDO_RECORD_SIZE as u64 > self.offsets.bitmap {
            return Err(Skip::NoMemory);
        }
        (*used, self.used_patches) = (code, patches);
        self.file.write(self.file_offset + offset, &built.code);
        plan.labels.iter().for_each(|&label| self.mark_traced(label));
        let patches = built.patches.into();
        self.built.push(BuiltFunction { spec, stubs, patches, is_wanted: true, is_in_undo_table: false });
        let (start, bit) = ((self.range.start, self.file_offset), self.bit(plan.start).filter(|_| spec.timed));
        Ok(StubSwitches::new(&self.file, start, built.switches, bit))
    }

    /// Keeps processes that are patched from now on from getting the jumps of the chosen functions.
    pub fn withdraw(&mut self, is_chosen: impl Fn(StubSpec) -> bool) {
        self.built.iter_mut().filter(|built| is_chosen(built.spec)).for_each(|built| built.is_wanted = false);
    }

    /// Whether the process with this memory map has these very stubs, at their address.
    pub fn is_mapped(&self, maps: &[Mapping]) -> bool {
        let is_it = |mapping: &Mapping| mapping.offset == self.file_offset && self.file.has_inode(mapping.inode);
        maps.binary_search_by_key(&self.range.start, |mapping| mapping.range.start).is_ok_and(|at| is_it(&maps[at]))
    }

    /// These stubs as [`MappedStubs::find`] describes them in a process that has mapped them, but for the undo count.
    pub(super) fn as_mapped(&self) -> MappedStubs {
        MappedStubs { stubs: self.range.clone(), header: self.header.clone() }
    }

    /// The index in the file of the bitmap's bit for `address`. None if the address is outside the module's code.
    fn bit(&self, address: FileAddress) -> Option<u64> {
        let (address, code) = (self.bias.live(address), &self.header.code);
        code.contains(&address).then(|| 8 * (self.file_offset + self.offsets.bitmap) + (address - code.start))
    }

    fn mark_traced(&self, address: FileAddress) {
        self.bit(address).into_iter().for_each(|bit| self.file.set_bit(bit, true));
    }

    pub(super) fn unmark_traced(&self, address: FileAddress) {
        self.bit(address).into_iter().for_each(|bit| self.file.set_bit(bit, false));
    }

    /// Adds the patches of `built[number]` to the undo table, unless they are there. This must come before any process
    /// gets that function's jumps.
    pub(super) fn add_to_undo_table(&mut self, number: usize) {
        let built = &mut self.built[number];
        if !std::mem::replace(&mut built.is_in_undo_table, true) {
            let undos = built.patches.iter().flat_map(|&patch| UndoRecord { probe: built.spec.id, patch }.encode());
            let offset = self.offsets.undo + self.undo_count * UNDO_RECORD_SIZE as u64;
            self.file.write(self.file_offset + offset, &undos.collect::<Vec<u8>>());
            self.undo_count += built.patches.len() as u64;
            self.file.write(self.file_offset + UNDO_COUNT_OFFSET, &self.undo_count.to_le_bytes());
        }
    }
}
