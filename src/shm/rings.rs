//! Takes ended calls out of the rings.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::Shared;
use super::layout::{PROBE_MASK, ProbeId, record, ring};
use super::stacks::Owner;
use crate::base::units::Ticks;

/// A slot that stays claimed and empty for this long belongs to a thread that died or jumped away.
pub const ABANDONED: Duration = Duration::from_secs(2);
/// The most records to take from one ring before the probes are told of the room.
const BATCH: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub start: Ticks,
    pub duration: Ticks,
    pub owner: Owner,
    pub probe: ProbeId,
    /// One of the ends in [`record`], unless the memory was spoilt.
    pub end: u32,
    pub depth: u32,
}

impl Record {
    fn ended(&self) -> u64 {
        self.start.0.wrapping_add(self.duration.0)
    }
}

#[derive(Clone, Default)]
struct Cursor {
    tail: u64,
    /// The head as it was when this drain began.
    head: u64,
    empty_since: Option<Instant>,
}

pub struct Reader {
    cursors: Vec<Cursor>,
    abandoned: u64,
}

impl Reader {
    pub fn new(shared: &Shared) -> Self {
        Self { cursors: vec![Cursor::default(); shared.layout.ring_count() as usize], abandoned: 0 }
    }

    /// Hands over up to about `limit` records, in the order in which their calls ended, and returns
    /// how many. With `is_last`, no probe is waited for any longer.
    pub fn drain(&mut self, shared: &Shared, limit: u64, is_last: bool, mut take: impl FnMut(Record)) -> u64 {
        let mut earliest = BinaryHeap::new();
        for (ring, cursor) in (0..).zip(&mut self.cursors) {
            let head = counter(shared, ring, ring::HEAD).load(Acquire);
            cursor.head = cursor.tail + head.saturating_sub(cursor.tail).min(shared.layout.ring_records);
            if cursor.head != cursor.tail {
                earliest.push(Reverse((0, ring)));
            }
        }
        let mut taken = 0;
        while let Some(Reverse((_, ring))) = earliest.pop().filter(|_| taken < limit) {
            let until = earliest.peek().map_or(u64::MAX, |&Reverse((time, _))| time);
            let cursor = &mut self.cursors[ring as usize];
            let slots =
                shared.words(shared.layout.ring(ring) + ring::RECORDS as u64, 4 * shared.layout.ring_records as usize);
            let is_contended = shared.layout.is_contended(ring);
            let batch_end = cursor.tail + BATCH;
            while cursor.tail != cursor.head {
                match read(slots, cursor.tail, is_contended) {
                    Some(record) if record.ended() > until || cursor.tail == batch_end => {
                        earliest.push(Reverse((record.ended(), ring)));
                        break;
                    }
                    Some(record) => {
                        cursor.empty_since = None;
                        take(record);
                    }
                    None if is_last || cursor.empty_since.get_or_insert_with(Instant::now).elapsed() > ABANDONED => {
                        self.abandoned += 1;
                    }
                    None => break,
                }
                cursor.tail += 1;
                taken += 1;
                if cursor.tail.is_multiple_of(BATCH / 16) {
                    counter(shared, ring, ring::TAIL).store(cursor.tail, Release);
                }
            }
            if cursor.tail == cursor.head {
                counter(shared, ring, ring::TAIL).store(cursor.tail, Release);
            }
        }
        taken
    }

    /// How many calls should have been kept and were not.
    pub fn lost(&self, shared: &Shared) -> u64 {
        let dropped = (0..shared.layout.ring_count()).map(|ring| counter(shared, ring, ring::LOST).load(Relaxed));
        dropped.fold(self.abandoned, u64::saturating_add)
    }
}

fn counter(shared: &Shared, ring: u32, field: i32) -> &AtomicU64 {
    shared.word(shared.layout.ring(ring) + field as u64)
}

/// None if the slot is claimed and not yet filled.
fn read(slots: &[AtomicU64], position: u64, is_contended: bool) -> Option<Record> {
    let capacity = slots.len() as u64 / 4;
    let words = &slots[4 * (position & (capacity - 1)) as usize..][..4];
    let field = |offset: i32| words[offset as usize / 8].load(Acquire);
    let call = field(record::CALL);
    let lap = (position >> capacity.trailing_zeros()) + 1;
    if is_contended && call >> record::LAP_SHIFT != lap & (u64::MAX >> record::LAP_SHIFT) {
        return None;
    }
    Some(Record {
        start: Ticks(field(record::START)),
        duration: Ticks(field(record::DURATION)),
        owner: Owner(field(record::THREAD)),
        probe: ProbeId(call as u32 & PROBE_MASK),
        end: (call >> record::END_SHIFT) as u32 & 3,
        depth: (call >> record::DEPTH_SHIFT) as u32 & record::DEPTH_MASK,
    })
}
