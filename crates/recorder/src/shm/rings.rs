//! Drains the records of ended calls from the rings, and merges them in the order in which the calls ended.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use slowcall_format::base::units::Ticks;
use slowcall_instrument::abi::geometry::RingLayout;
use slowcall_instrument::abi::layout::{PROBE_MASK, ProbeId, message, record, ring};

use super::SharedMemory;
use super::stacks::NamespacedThread;
use crate::sys::priority::give_way;

/// A slot that stays claimed and empty for this long is skipped. Its thread has died, or has left the probe by a
/// `longjmp` from a signal handler.
pub const ABANDONED_SLOT_TIMEOUT: Duration = Duration::from_secs(2);
/// The most records that are taken from one ring in a row, before the merge picks a ring again.
const MAX_RUN_LENGTH: u64 = 4096;
/// A ring's tail is published after this many records, so that the probes can reuse their slots during a long drain.
const TAIL_UPDATE_INTERVAL: u64 = 256;

/// An ended call, or one word of a message, as a probe wrote it. Nothing in it has been checked.
#[derive(Clone, Copy, Debug)]
pub struct RingRecord {
    pub start: Ticks,
    pub duration: Ticks,
    pub owner: NamespacedThread,
    pub probe: ProbeId,
    /// How the call ended, as one of the constants in [`record`]. It is [`message::END`] for a word of a message.
    pub end: u32,
    pub depth: u32,
}

impl RingRecord {
    /// When the call ended or the message was sent, in ticks.
    pub fn ended(&self) -> u64 {
        self.start.0.wrapping_add(if self.is_message_word() { 0 } else { self.duration.0 })
    }

    /// Whether the record is of a call that a light probe has caught.
    pub fn is_caught(&self) -> bool {
        self.probe.0 & record::CAUGHT != 0
    }

    /// Whether the record is one word of a message, and not a call.
    pub fn is_message_word(&self) -> bool {
        self.end == message::END
    }
}

#[derive(Clone, Default)]
struct RingCursor {
    tail: u64,
    /// The head as it was when this drain began.
    head: u64,
    /// Since when the slot at `tail` has been claimed and not filled.
    empty_since: Option<Instant>,
}

pub struct RingReader {
    cursors: Vec<RingCursor>,
    /// How many slots were skipped because they were never filled.
    abandoned: u64,
}

impl RingReader {
    pub fn new(shared: &SharedMemory) -> Self {
        Self { cursors: vec![RingCursor::default(); shared.layout.ring_count() as usize], abandoned: 0 }
    }

    /// Passes up to about `limit` records to `take`, in the order in which their calls ended. Returns how many slots it
    /// has consumed. With `is_last`, a slot that is claimed and still empty is skipped at once.
    pub fn drain(&mut self, shared: &SharedMemory, limit: u64, is_last: bool, mut take: impl FnMut(RingRecord)) -> u64 {
        // The rings that have records, by the end time of their next record. That is zero until it has been read.
        let mut earliest = BinaryHeap::new();
        for (ring, cursor) in (0..).zip(&mut self.cursors) {
            let head = counter(shared, shared.layout.ring(ring), ring::HEAD).load(Acquire);
            cursor.head = cursor.tail + head.saturating_sub(cursor.tail).min(shared.layout.ring_records);
            if cursor.head != cursor.tail {
                earliest.push(Reverse((0, ring)));
            }
        }
        let mut taken = 0;
        while let Some(Reverse((_, ring))) = earliest.pop().filter(|_| taken < limit) {
            let until = earliest.peek().map_or(u64::MAX, |&Reverse((time, _))| time);
            let cursor = &mut self.cursors[ring as usize];
            let geometry = shared.layout.ring(ring);
            let slots = slots(shared, geometry);
            let run_end = cursor.tail + MAX_RUN_LENGTH;
            while cursor.tail != cursor.head {
                match read(slots, geometry, cursor.tail) {
                    Some(record) if record.ended() > until || cursor.tail == run_end => {
                        earliest.push(Reverse((record.ended(), ring)));
                        break;
                    }
                    Some(record) => {
                        cursor.empty_since = None;
                        take(record);
                    }
                    None if is_last
                        || cursor.empty_since.get_or_insert_with(Instant::now).elapsed() > ABANDONED_SLOT_TIMEOUT =>
                    {
                        self.abandoned += 1;
                    }
                    None => break,
                }
                cursor.tail += 1;
                taken += 1;
                if cursor.tail.is_multiple_of(TAIL_UPDATE_INTERVAL) {
                    counter(shared, geometry, ring::TAIL).store(cursor.tail, Release);
                }
                if taken.is_multiple_of(64) {
                    give_way();
                }
            }
            if cursor.tail == cursor.head {
                counter(shared, geometry, ring::TAIL).store(cursor.tail, Release);
            }
        }
        taken
    }

    /// How many records were lost, because a ring was full or a slot was never filled.
    pub fn lost(&self, shared: &SharedMemory) -> u64 {
        let dropped = (0..shared.layout.ring_count())
            .map(|ring| counter(shared, shared.layout.ring(ring), ring::LOST).load(Relaxed));
        dropped.fold(self.abandoned, u64::saturating_add)
    }
}

/// One of the counters at the start of a ring, such as `ring::HEAD`.
pub(super) fn counter(shared: &SharedMemory, ring: RingLayout, field: i32) -> &AtomicU64 {
    shared.word(ring.offset + field as u64)
}

/// A ring's records, as four words each.
pub(super) fn slots(shared: &SharedMemory, ring: RingLayout) -> &[AtomicU64] {
    shared.words(ring.offset + ring::RECORDS as u64, 4 * ring.records as usize)
}

/// The record at a position in a ring. None if the slot is claimed and not yet filled, or holds parts of two records.
pub(super) fn read(slots: &[AtomicU64], ring: RingLayout, position: u64) -> Option<RingRecord> {
    let words = &slots[4 * (position & (ring.records - 1)) as usize..][..4];
    let [call, start, duration, mut thread] = [record::CALL, record::START, record::DURATION, record::THREAD]
        .map(|offset| words[offset as usize / 8].load(Acquire));
    let lap = (position >> ring.records.trailing_zeros()) + 1;
    if ring.is_contended && call >> record::LAP_SHIFT != lap & (u64::MAX >> record::LAP_SHIFT) {
        return None;
    }
    if ring.is_contended && ring.overwrites {
        thread = Some(thread ^ record::checksum(start, duration, call))
            .filter(|&thread| NamespacedThread(thread).is_possible())?;
    }
    Some(RingRecord {
        start: Ticks(start),
        duration: Ticks(duration),
        owner: NamespacedThread(thread),
        probe: ProbeId(call as u32 & PROBE_MASK),
        end: (call >> record::END_SHIFT) as u32 & 3,
        depth: (call >> record::DEPTH_SHIFT) as u32 & record::DEPTH_MASK,
    })
}
