//! Reads the latency histograms. The probes allocate blocks one after another as functions are first called, so reading
//! the blocks touches no memory that wasn't used.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use slowcall_format::base::units::Ticks;
use slowcall_instrument::abi::layout::{PROBE_BITS, PROBE_MASK, ProbeId, block, header};

use super::SharedMemory;
use crate::sys::priority::giving_way;

/// A part of one function's histogram.
pub struct HistogramBlock<'a> {
    pub probe: ProbeId,
    /// Whether the block has the samples of the function's light calls.
    pub is_sampled: bool,
    pub total: Ticks,
    first_bucket: u16,
    /// The block's `LATEST` word, which has a count that may not have been copied into `counts` yet. It is read before
    /// the counts, so that a call that was seen once is never missed later.
    latest: u64,
    counts: &'a [AtomicU64],
}

impl HistogramBlock<'_> {
    fn counts(&self) -> impl Iterator<Item = u64> {
        let latest = |index: usize| if index == usize::from(self.latest as u8) { self.latest } else { 0 };
        self.counts
            .iter()
            .enumerate()
            .map(move |(index, word)| word.load(Relaxed).max(latest(index)) / block::ONE_CALL as u64)
    }

    pub fn calls(&self) -> u64 {
        self.counts().fold(0, u64::wrapping_add)
    }

    /// The buckets that aren't empty, with their counts.
    pub fn buckets(&self) -> impl Iterator<Item = (u16, u64)> {
        (self.first_bucket..).zip(self.counts()).filter(|&(_, count)| count != 0)
    }
}

/// How many bytes of blocks the probes have allocated.
pub fn used_bytes(shared: &SharedMemory) -> u32 {
    shared.half_word(header::LAST_BLOCK as u64).load(Relaxed).min(shared.layout.block_bytes - 1)
}

pub fn blocks(shared: &SharedMemory) -> impl Iterator<Item = HistogramBlock<'_>> {
    giving_way((block::SIZE..=used_bytes(shared)).step_by(block::SIZE as usize), 16).map(|offset| {
        let at = shared.layout.blocks() as u64 + u64::from(offset);
        let owner = shared.half_word(at + block::PROBE_AND_RANGE as u64).load(Relaxed);
        HistogramBlock {
            probe: ProbeId(owner & PROBE_MASK & !shared.layout.probes),
            is_sampled: owner & shared.layout.probes != 0,
            total: Ticks(shared.word(at + block::MINUS_TOTAL as u64).load(Relaxed).wrapping_neg()),
            latest: shared.word(at + block::LATEST as u64).load(Acquire),
            first_bucket: ((owner >> PROBE_BITS) % block::BUCKET_RANGES * block::BUCKETS) as u16,
            counts: shared.words(at + block::COUNTS as u64, block::BUCKETS as usize),
        }
    })
}

/// The longest call among those that were long enough to keep, even if its record was lost.
pub fn longest(shared: &SharedMemory, probe: ProbeId) -> Ticks {
    Ticks(shared.probe_word(shared.layout.longest(), probe).load(Relaxed))
}

/// The calls that were counted and not timed.
pub fn untimed(shared: &SharedMemory, probe: ProbeId) -> u64 {
    shared.probe_word(shared.layout.untimed(), probe).load(Relaxed)
}
