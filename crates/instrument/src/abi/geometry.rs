//! The sizes of one image's shared memory, and the offsets of the parts that follow from them.

use slowcall_format::base::address::PAGE;

use super::goroutines::{self, chunk, slot};
use super::layout::{PAGE_OWNERS, PROBE_MASK, block, capture, frame, record, ring, wait_record};
use super::light::{self, tick_log};

/// Where one ring lies, and how it is written.
#[derive(Clone, Copy, Debug)]
pub struct RingLayout {
    pub offset: u64,
    /// How many records the ring holds, a power of two.
    pub records: u64,
    /// Whether the ring has several writers, so that its records carry their lap.
    pub is_contended: bool,
    /// Whether a new record takes the oldest one's place, rather than being dropped.
    pub overwrites: bool,
}

/// How threads are assigned to the call rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingMode {
    /// One ring for each CPU, written with rseq, and a last one for the appends whose sequence was aborted.
    PerCpu,
    /// Threads are spread over this many rings, a power of two, and write with atomic instructions.
    PerThread(u32),
}

/// The sizes that are chosen for each program image, and the offsets that follow from them.
#[derive(Clone, Copy, Debug)]
pub struct ShmLayout {
    /// How many CPUs have histogram blocks of their own. This and the next four fields are powers of two.
    pub shards: u32,
    /// How many probe ids there are.
    pub probes: u32,
    pub stack_pages: u32,
    /// The room for all histogram blocks.
    pub block_bytes: u32,
    /// How many records each call ring holds.
    pub ring_records: u64,
    pub ring_mode: RingMode,
    /// Whether the rings overwrite, and calls over their limit raise alarms.
    pub is_flight: bool,
    /// The size of a capture slot, or zero if nothing is captured.
    pub capture_size: u32,
    /// The room for eBPF maps.
    pub map_bytes: u64,
    /// How many chunks of slots each process has for the light probes. With none, no function can be light.
    pub light_chunks: u32,
    /// How many goroutines can be followed, a power of two. It is zero unless the program is written in Go.
    pub goroutine_slots: u32,
    /// How many records the alarm ring holds. The wait ring holds four times as many.
    alarm_records: u64,
}

/// The fewest probe ids to leave free for libraries that are loaded later.
const MIN_SPARE_PROBES: u32 = 1 << 17;
const MAX_SHARDS: u32 = 256;
const MIN_STACK_PAGES: u32 = 64;
const ALARM_RECORDS: u64 = 4096;
pub const MIN_RING_BYTES: u64 = PAGE;
pub const MAX_RING_BYTES: u64 = 1 << 30;

impl ShmLayout {
    /// The default sizes. They only reserve address space: memory is used as it is touched.
    pub fn new(cpus: u32, functions: u32, ring_bytes: u64, rings: RingMode, is_flight: bool) -> Self {
        let probes = functions.saturating_add(MIN_SPARE_PROBES).min(PROBE_MASK.div_ceil(2)).next_power_of_two();
        // The block index has up to two entries for each shard and probe, and must stay within a 32-bit offset.
        let shards = cpus.next_power_of_two().min(MAX_SHARDS).min((1 << 26) / probes);
        let blocks = u64::from(functions / 2 + 4096) * u64::from(shards + 2);
        Self {
            shards,
            probes,
            stack_pages: 1 << 14,
            block_bytes: (blocks * u64::from(block::SIZE)).next_power_of_two().clamp(32 << 20, 512 << 20) as u32,
            ring_records: ring_bytes.clamp(MIN_RING_BYTES, MAX_RING_BYTES).next_power_of_two() / record::SIZE,
            ring_mode: rings,
            is_flight,
            capture_size: 0,
            map_bytes: 0,
            light_chunks: 0,
            goroutine_slots: 0,
            alarm_records: ALARM_RECORDS,
        }
    }

    /// Adds room for this many captured words for each call, and for eBPF maps. Every frame needs a capture slot, so
    /// with captures there are a quarter as many stack pages.
    pub fn with_custom(self, captured_words: Option<u32>, map_bytes: u64) -> Self {
        let size = |words: u32| (capture::WORDS as u32 + 8 * words).next_multiple_of(frame::SIZE as u32);
        let stack_pages = self.stack_pages / if captured_words.is_some() { 4 } else { 1 };
        Self {
            capture_size: captured_words.map_or(0, size),
            stack_pages,
            map_bytes: if map_bytes > 0 { (map_bytes + 8).next_multiple_of(PAGE) } else { 0 },
            ..self
        }
    }

    /// The layout for a Go program, whose calls lie on the goroutines' stacks and not on the threads'.
    pub fn for_goroutines(self) -> Self {
        Self { goroutine_slots: goroutines::MAX_SLOTS, stack_pages: MIN_STACK_PAGES, ..self }
    }

    pub fn has_goroutines(&self) -> bool {
        self.goroutine_slots > 0
    }

    pub fn has_light(&self) -> bool {
        self.light_chunks > 0
    }

    /// How many histograms there can be: one for each probe id and, with light probes, one for its samples.
    pub fn histogram_ids(&self) -> u32 {
        self.probes << u32::from(self.has_light())
    }

    /// The most memory that becomes resident, apart from a stack page for each thread and the table entries of the
    /// functions that are called.
    pub fn resident_bound(&self) -> u64 {
        u64::from(self.block_bytes)
            + (self.maps() - self.alarm_ring().offset)
            + self.map_bytes
            + (self.stacks() - self.goroutines()) as u64
            + u64::from(self.light_chunks * light::GRANULE)
    }

    /// Halves the largest parts until `resident_bound` is within `memory` and the whole size is within `space`, while
    /// leaving probe ids for this many functions. None if that can't be done.
    pub fn fitted(mut self, functions: u32, memory: u64, space: u64) -> Option<Self> {
        while self.resident_bound() > memory || self.shared_size() > space {
            let is_over_memory = self.resident_bound() > memory;
            let size = |layout: &Self| if is_over_memory { layout.resident_bound() } else { layout.shared_size() };
            // The rings are used all the time and most of the other parts never, so shrinking the rings counts for
            // less.
            let gain = |smaller: &Self| {
                (size(&self) - size(smaller)) / if smaller.ring_records < self.ring_records { 4 } else { 1 }
            };
            self = self.halvings(functions).filter(|smaller| size(smaller) < size(&self)).max_by_key(gain)?;
        }
        Some(self)
    }

    /// The layouts that result from halving one part that is above its minimum size.
    fn halvings(self, functions: u32) -> impl Iterator<Item = Self> {
        let fewer_rings = if let RingMode::PerThread(count @ 2..) = self.ring_mode { Some(count / 2) } else { None };
        [
            (self.ring_records * record::SIZE > 16 * PAGE)
                .then_some(Self { ring_records: self.ring_records / 2, ..self }),
            fewer_rings.map(|count| Self { ring_mode: RingMode::PerThread(count), ..self }),
            (self.block_bytes > 256 << 10).then_some(Self { block_bytes: self.block_bytes / 2, ..self }),
            (self.alarm_records > 512).then_some(Self { alarm_records: self.alarm_records / 2, ..self }),
            (self.stack_pages > MIN_STACK_PAGES).then_some(Self { stack_pages: self.stack_pages / 2, ..self }),
            (self.probes / 2 >= functions.saturating_add(1024)).then_some(Self { probes: self.probes / 2, ..self }),
            (self.goroutine_slots > goroutines::MIN_SLOTS)
                .then_some(Self { goroutine_slots: self.goroutine_slots / 2, ..self }),
            (self.shards > 2).then_some(Self { shards: self.shards / 2, ..self }),
        ]
        .into_iter()
        .flatten()
    }

    /// The offset of a `u64` for each probe: its longest call among those long enough to keep, in ticks.
    pub fn longest(&self) -> i32 {
        PAGE_OWNERS + (8 * u64::from(self.stack_pages)).next_multiple_of(PAGE) as i32
    }

    /// The offset of a `u64` for each probe: the bitwise complement of the duration in ticks above which a call raises
    /// an alarm. Zero thus means never.
    pub fn limits(&self) -> i32 {
        self.longest() + 8 * self.probes as i32
    }

    /// The offset of a `u64` for each histogram: how many calls got no frame or no histogram block, and were only counted.
    pub fn untimed(&self) -> i32 {
        self.limits() + 8 * self.probes as i32
    }

    pub fn tick_log(&self) -> i32 {
        self.untimed() + 8 * self.histogram_ids() as i32
    }

    /// The offset of the table that says which tick is the current one.
    pub fn current_ticks(&self) -> i32 {
        self.tick_log() + tick_log::SIZE as i32
    }

    /// The offset of a [`light::state`] for each probe.
    pub fn light_states(&self) -> i32 {
        self.current_ticks() + light::CURRENT_SIZE as i32
    }

    /// The offset of the light probes' private memory, which each process maps over this part of the shared memory.
    pub fn light_slots(&self) -> i32 {
        self.light_states() + (light::state::SIZE * self.probes) as i32
    }

    /// The offset of the part for [`goroutines`], which begins with its header.
    pub fn goroutines(&self) -> i32 {
        if self.has_light() {
            self.light_slots() + light::private_size(self.light_chunks) as i32
        } else {
            self.tick_log()
        }
    }

    /// The offset of the goroutines' index, which has two `u32` for each slot.
    pub fn goroutine_index(&self) -> i32 {
        self.goroutines() + if self.has_goroutines() { PAGE as i32 } else { 0 }
    }

    pub fn first_goroutine_slot(&self) -> i32 {
        self.goroutine_index() + 8 * self.goroutine_slots as i32
    }

    pub fn goroutine_chunks(&self) -> i32 {
        self.first_goroutine_slot() + (slot::SIZE * self.goroutine_slots) as i32
    }

    pub fn goroutine_chunk_bytes(&self) -> u32 {
        self.goroutine_slots / 2 * chunk::SIZE
    }

    /// The offset of the stack pages. The first is never handed out, so that offset zero can mean none.
    pub fn stacks(&self) -> i32 {
        self.goroutine_chunks() + self.goroutine_chunk_bytes() as i32
    }

    pub fn stack_bytes(&self) -> u32 {
        self.stack_pages * PAGE as u32
    }

    /// The offset of the histogram blocks. The first is never handed out, so that offset zero can mean none. A spare
    /// page follows, so that any masked offset has room for a block, even one with 256 counts.
    pub fn blocks(&self) -> i32 {
        self.stacks() + self.stack_bytes() as i32
    }

    /// The offset of the block index, which has a `u32` for each row and histogram: its block's offset. There is a row for
    /// each shard, and then one for each range of buckets in the shared blocks.
    pub fn block_index(&self) -> i32 {
        self.blocks() + self.block_bytes as i32 + PAGE as i32
    }

    pub fn ring_count(&self) -> u32 {
        match self.ring_mode {
            RingMode::PerCpu => self.shards + 1,
            RingMode::PerThread(count) => count,
        }
    }

    /// The alarm ring. It has a second copy of each call that was over its limit, where other calls can't overwrite it.
    pub fn alarm_ring(&self) -> RingLayout {
        let index_bytes = 4 * u64::from(self.shards + block::BUCKET_RANGES) * u64::from(self.histogram_ids());
        RingLayout {
            offset: self.block_index() as u64 + index_bytes,
            records: self.alarm_records,
            is_contended: true,
            overwrites: true,
        }
    }

    /// The ring of wait records.
    pub fn wait_ring(&self) -> RingLayout {
        let offset = self.alarm_ring().offset + ring::RECORDS as u64 + self.alarm_records * record::SIZE;
        RingLayout { offset, records: 4 * self.alarm_records, is_contended: true, overwrites: false }
    }

    /// The distance from one call ring to the next.
    pub fn ring_stride(&self) -> u64 {
        ring::RECORDS as u64 + self.ring_records * record::SIZE
    }

    pub fn ring(&self, number: u32) -> RingLayout {
        let first = self.wait_ring().offset + ring::RECORDS as u64 + self.wait_ring().records * wait_record::SIZE;
        RingLayout {
            offset: first + u64::from(number) * self.ring_stride(),
            records: self.ring_records,
            is_contended: self.ring_mode != RingMode::PerCpu || number == self.shards,
            overwrites: self.is_flight,
        }
    }

    /// The offset of the eBPF maps.
    pub fn maps(&self) -> u64 {
        self.ring(self.ring_count()).offset
    }

    /// The offset of the capture slot for the frame at this offset in the stack pages.
    pub fn capture_slot(&self, frame: u32) -> u64 {
        self.maps() + self.map_bytes + u64::from(frame / frame::SIZE as u32) * u64::from(self.capture_size)
    }

    /// The offset of a shard's row of light counters, which has a `u64` for each probe.
    pub fn light_counters(&self, shard: u32) -> u64 {
        self.capture_slot(self.stack_bytes()) + 8 * u64::from(shard) * u64::from(self.probes)
    }

    pub fn shared_size(&self) -> u64 {
        self.light_counters(if self.has_light() { self.shards } else { 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fitted_layout_is_within_both_limits_and_keeps_its_parts_aligned() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (cpus, functions) = (random.u32(1..300), random.u32(0..5000));
            let (memory, space) = (random.u64(1 << 20..64 << 20), random.u64(2 << 20..256 << 20));
            let rings = if random.bool() { RingMode::PerCpu } else { RingMode::PerThread(64) };
            let layout =
                ShmLayout::new(cpus, functions, 4 << 20, rings, false).fitted(functions, memory, space).unwrap();
            assert!(layout.resident_bound() <= memory && layout.shared_size() <= space && layout.probes > functions);
            assert!([layout.stacks() as u64, layout.ring(0).offset].iter().all(|offset| offset.is_multiple_of(PAGE)));
        }
        assert!(ShmLayout::new(2, 100, 4 << 20, RingMode::PerCpu, false).fitted(100, 100 << 10, u64::MAX).is_none());
    }

    #[test]
    fn the_largest_layouts_keep_their_tables_within_a_signed_offset() {
        for cpus in [1, 2, 96, 4096] {
            for functions in [0, 100_000, u32::MAX] {
                let layout = ShmLayout::new(cpus, functions, u64::MAX, RingMode::PerCpu, true);
                let layout = ShmLayout { light_chunks: light::MAX_CHUNKS, ..layout };
                assert!(layout.ring(0).offset < i32::MAX as u64, "{layout:?}");
                assert!(layout.ring_stride() < i32::MAX as u64 && layout.ring(0).offset.is_multiple_of(PAGE));
            }
        }
    }
}
