//! The memory budget: how much of the shared memory, of copied code pages and of address space an image may have.
//!
//! All images together take no more than an eighth of the room that their processes have left. Within that, `--memory`
//! is the most that one process is charged, and each further process of an image adds an eighth of it. Half is for the
//! code, since patching a page gives each process a private copy of it. The rings take as much, charged to the
//! recorder.

use slowcall_format::base::address::PAGE;
use slowcall_format::base::units::Bytes;
use slowcall_instrument::abi::geometry::{RingMode, ShmLayout};
use slowcall_instrument::abi::layout::PRIVATE_SIZE;
use slowcall_instrument::abi::light;

use crate::options::{Buffers, Options};
use crate::sys::headroom::Headroom;

const DEFAULT_MEMORY: u64 = 8 << 20;
const SHARE_OF_ROOM: u64 = 8;
/// The bytes that a traced process takes beside its pages of code: page tables, and the private memory that gets
/// touched.
pub const PER_PROCESS: u64 = 24 * PAGE;
/// About the code that is copied to patch the C library's functions that can block. No process is traced with less.
const MIN_CODE: u64 = 48 * PAGE;
/// With fewer chunks than this, most light calls would have to be timed exactly.
const MIN_CHUNKS: u32 = 4;
/// With more CPUs than this, a ring for each would be too small for a busy thread, so threads share this many rings.
const FEW_RINGS: u32 = 4;
/// The number of rings for threads if the user asks for those, and the most if the user sets the rings' size.
const THREAD_RINGS: u32 = 64;
/// A program that locks its memory locks slowcall's too. That may add half of its size, or else this many bytes.
const MIN_LOCKED: u64 = 7 << 20;

/// There is too little memory or address space to trace a process at all. The text names the limit.
#[derive(Debug, thiserror::Error)]
#[error("there is too little room below {0}")]
pub struct NoRoom(pub &'static str);

pub const MEMORY_LIMIT: &str = "its limit of memory, or the machine's";

/// What decides the size of an image's shared memory, beside the options.
#[derive(Clone, Copy)]
pub struct ProgramNeeds {
    pub cpus: u32,
    pub functions: u32,
    pub has_rseq: bool,
    pub is_go: bool,
    pub is_flight: bool,
    /// Whether one of the modules has `mlockall` among its symbols.
    pub may_lock: bool,
}

/// An amount of address space that slowcall may take. The smaller of two compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AddressBudget {
    pub bytes: u64,
    /// Names the limit that the amount comes from, for messages.
    pub limit: &'static str,
}

/// What a new image may have.
#[derive(Debug)]
pub struct Allowance {
    pub layout: ShmLayout,
    /// The address space that is left for stubs.
    pub address_space: AddressBudget,
    /// Names the limit that has made the rings or the histograms smaller than they would be, if one has.
    pub cut_by: Option<&'static str>,
}

/// How many more bytes slowcall may take from a process with this headroom, when it has `taken` so many already.
pub fn spare_memory(headroom: &Headroom, taken: u64) -> u64 {
    (headroom.memory.saturating_add(taken) / SHARE_OF_ROOM).saturating_sub(taken)
}

/// How many processes can be traced with `spare` bytes, of which the shared memory takes a quarter.
pub fn max_processes(spare: u64) -> usize {
    (spare / 4 * 3 / (MIN_CODE + PER_PROCESS)) as usize
}

/// How many bytes of code pages an image's processes may copy in all, however much room there is.
pub fn code_ceiling(options: &Options, processes: usize) -> u64 {
    match options.memory {
        None if options.is_exact() => u64::MAX,
        memory => {
            let first = memory.map_or(DEFAULT_MEMORY, |Bytes(memory)| memory);
            // The other three eighths of a further process's part are for its page tables and its threads' stacks.
            (first / 2).saturating_add((first / 64 * 5).saturating_mul(processes.saturating_sub(1) as u64))
        }
    }
}

/// How many bytes of code a program may have to be patched whole in one process. That is worth a larger part of
/// `--memory`, because a stall's path is seldom where samples were.
pub fn whole_program_ceiling(options: &Options) -> u64 {
    code_ceiling(options, 1).saturating_mul(3) / 2
}

fn address_space(headroom: &Headroom, may_lock: bool) -> AddressBudget {
    let &Headroom { mapped, locked, address_limit, lock_limit, .. } = headroom;
    // `mlockall` fails if the whole address space is over the limit, so for a larger process the limit means nothing.
    let below_lock_limit = lock_limit.and_then(|limit| limit.checked_sub(if locked > 0 { locked } else { mapped }));
    let locks = (may_lock && (lock_limit.is_none() || below_lock_limit.is_some())) || locked > mapped / 2;
    let limits = [
        address_limit.map(|limit| (limit.saturating_sub(mapped) / 4, "its limit of address space (ulimit -v)")),
        below_lock_limit.filter(|_| locks).map(|room| (room / 2, "its limit of locked memory (ulimit -l)")),
        locks.then(|| ((mapped / 2).max(MIN_LOCKED), "what a program that locks its memory can spare")),
    ];
    let (bytes, limit) = limits.into_iter().flatten().min().unwrap_or((u64::MAX, MEMORY_LIMIT));
    AddressBudget { bytes, limit }
}

/// The layout that the options ask for.
fn wanted_layout(options: &Options, needs: ProgramNeeds) -> ShmLayout {
    let (shards, memory) = (needs.cpus.next_power_of_two(), options.memory.map_or(DEFAULT_MEMORY, |memory| memory.0));
    let most_rings = if options.buffer_size.is_some() { THREAD_RINGS } else { FEW_RINGS };
    let rings = match options.buffers {
        Some(Buffers::PerThread) => RingMode::PerThread(THREAD_RINGS),
        Some(Buffers::PerCpu) if needs.has_rseq => RingMode::PerCpu,
        None if needs.has_rseq && (options.buffer_size.is_some() || shards <= FEW_RINGS) => RingMode::PerCpu,
        _ => RingMode::PerThread(shards.min(most_rings)),
    };
    let even_part = (memory / 2 / u64::from(shards.min(FEW_RINGS))).max(1);
    let ring_bytes = options.buffer_size.map_or(1 << even_part.ilog2(), |size| size.0);
    let mut layout = ShmLayout::new(needs.cpus, needs.functions, ring_bytes, rings, needs.is_flight);
    if code_ceiling(options, 1) != u64::MAX {
        // The functions that fit under the ceiling for code need no more room for histograms than this.
        let enough = memory.saturating_mul(2).clamp(1 << 20, layout.block_bytes.into());
        layout.block_bytes = 1 << enough.ilog2();
    }
    if needs.is_go {
        return layout.for_goroutines();
    }
    let probe_specs = &options.selection.probe_specs;
    layout.with_custom(probe_specs.captured_words(), probe_specs.bpf.as_ref().map_or(0, |object| object.maps_size()))
}

/// The layout with room for the light probes, if the options use them and they fit in a part of `spare` bytes of memory and
/// of `space` bytes of address space. Nothing else shrinks for them. Of their chunks, a process touches only as much as it
/// does of its stacks.
fn with_light(options: &Options, mut layout: ShmLayout, spare: u64, space: u64) -> Option<ShmLayout> {
    options.tick_period()?;
    let chunks = spare.min(space) / 8 / u64::from(light::GRANULE);
    layout.light_chunks = chunks.min(light::MAX_CHUNKS.into()) as u32;
    (layout.light_chunks >= MIN_CHUNKS && PRIVATE_SIZE + layout.shared_size() <= space / 2).then_some(layout)
}

impl Allowance {
    /// Shrinks the layout that the options ask for until it fits in a quarter of `spare` bytes, and in the address
    /// space.
    pub fn new(options: &Options, needs: ProgramNeeds, headroom: &Headroom, spare: u64) -> Result<Self, NoRoom> {
        let (mut space, wanted) = (address_space(headroom, needs.may_lock), wanted_layout(options, needs));
        if headroom.is_commit_strict {
            // All that is mapped has to be allocated at once.
            let bytes = spare.min(wanted.resident_bound().saturating_mul(2));
            space = space.min(AddressBudget { bytes, limit: "the kernel's commit limit" });
        }
        let AddressBudget { bytes, limit } = space;
        let in_memory = wanted.fitted(needs.functions, spare / 4, u64::MAX).ok_or(NoRoom(MEMORY_LIMIT))?;
        let fitting = |part: u64| in_memory.fitted(needs.functions, u64::MAX, part.saturating_sub(PRIVATE_SIZE));
        // The stubs of a program take less than half of its own size.
        let layout =
            fitting(bytes - bytes.min(headroom.mapped) / 2).or_else(|| fitting(bytes / 4 * 3)).ok_or(NoRoom(limit))?;
        let cut_by = if layout.resident_bound() < in_memory.resident_bound() {
            Some(limit)
        } else {
            (layout.resident_bound() < wanted.resident_bound()).then_some(MEMORY_LIMIT)
        };
        let layout = with_light(options, layout, spare, bytes).unwrap_or(layout);
        Ok(Self {
            layout,
            address_space: AddressBudget { bytes: bytes - PRIVATE_SIZE - layout.shared_size(), limit },
            cut_by,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOMY: Headroom = Headroom {
        memory: 16 << 30,
        is_commit_strict: false,
        mapped: 3 << 20,
        locked: 0,
        address_limit: None,
        lock_limit: Some(8 << 20),
    };

    #[test]
    fn all_images_together_stay_within_an_eighth_of_the_room() {
        let (room, mut taken) = (400 << 20, 0);
        for _ in 0..100 {
            taken += spare_memory(&Headroom { memory: room - taken, ..ROOMY }, taken) / 2;
        }
        assert!(taken <= room / 8 && taken > room / 9);
    }

    #[test]
    fn the_limit_of_locked_memory_counts_only_for_a_program_that_can_lock_all_of_its_own() {
        let space = |headroom, may_lock| address_space(&headroom, may_lock).bytes;
        assert_eq!(space(ROOMY, false), u64::MAX);
        assert_eq!(space(ROOMY, true), 5 << 19);
        assert_eq!(space(Headroom { mapped: 100 << 20, ..ROOMY }, true), u64::MAX);
        assert_eq!(space(Headroom { mapped: 100 << 20, lock_limit: None, ..ROOMY }, true), 50 << 20);
        assert_eq!(space(Headroom { address_limit: Some(43 << 20), ..ROOMY }, false), 10 << 20);
    }
}
