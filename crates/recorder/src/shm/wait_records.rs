//! Drains the ring of wait records, which the probes on the C library's blocking and waking functions write.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use slowcall_format::base::units::Ticks;
use slowcall_instrument::abi::goroutines::report;
use slowcall_instrument::abi::layout::{
    PROBE_BITS, PROBE_MASK, ProbeId, frame, header, quiet, record, ring, wait_record,
};

use super::SharedMemory;
use super::rings::{ABANDONED_SLOT_TIMEOUT, counter};
use super::stacks::NamespacedThread;
use crate::sys::priority::giving_way;

/// A call that waited for something, woke someone, or used a descriptor.
pub struct WaitRecord<'a> {
    pub start: Ticks,
    pub duration: Ticks,
    pub owner: NamespacedThread,
    pub probe: ProbeId,
    /// In a Go program, one of the kinds of [`report`]. Otherwise zero.
    pub kind: u32,
    /// A descriptor, a futex's address or a process id, depending on the function.
    pub argument: u64,
    /// See [`wait_record::PAYLOAD`].
    pub payload: [u32; wait_record::PAYLOAD_SIZE / 4],
    /// The first bytes of a read, if the probes copy them.
    pub text: &'a [u8],
}

impl WaitRecord<'_> {
    /// The `u32` at this offset of the record, which lies in the payload.
    pub fn half_word(&self, offset: i32) -> u32 {
        self.payload[(offset - wait_record::PAYLOAD) as usize / 4]
    }

    pub fn word(&self, offset: i32) -> u64 {
        u64::from(self.half_word(offset + 4)) << 32 | u64::from(self.half_word(offset))
    }

    /// The nearest traced callers, the innermost first. Callers on an earlier page of the shadow stack are missing.
    pub fn callers(&self) -> impl Iterator<Item = ProbeId> + use<> {
        let tags =
            self.payload.into_iter().take(wait_record::CALLER_COUNT as usize).filter(|tag| tag & frame::SAMPLED == 0);
        tags.map(|tag| ProbeId(tag & PROBE_MASK)).take_while(|probe| probe.0 != PROBE_MASK)
    }
}

#[derive(Default)]
pub struct WaitRecordReader {
    tail: u64,
    /// Since when the slot at `tail` has been claimed and not filled.
    empty_since: Option<Instant>,
    /// What the text slots just before `tail` held.
    text: Vec<u8>,
}

impl WaitRecordReader {
    /// Passes the new records to `take`, and returns how many slots it has consumed.
    pub fn drain(&mut self, shared: &SharedMemory, mut take: impl FnMut(WaitRecord<'_>)) -> u64 {
        const WORDS: usize = wait_record::SIZE as usize / 8;
        let (ring, first) = (shared.layout.wait_ring(), self.tail);
        let count = counter(shared, ring, ring::HEAD).load(Acquire).saturating_sub(first).min(ring.records);
        let (slots, _) =
            shared.words(ring.offset + ring::RECORDS as u64, WORDS * ring.records as usize).as_chunks::<WORDS>();
        for position in giving_way(first..first + count, 128) {
            let slot = &slots[(position & (ring.records - 1)) as usize];
            let field = |offset: i32| slot[offset as usize / 8].load(Acquire);
            let call = field(wait_record::CALL);
            // The lap is written last, so the slot is filled if it has the number of this lap.
            let is_filled =
                call >> record::LAP_SHIFT == ((position >> ring.records.ilog2()) + 1) & (u64::MAX >> record::LAP_SHIFT);
            if !is_filled && self.empty_since.get_or_insert_with(Instant::now).elapsed() < ABANDONED_SLOT_TIMEOUT {
                break;
            }
            self.empty_since.take_if(|_| is_filled);
            let probe = ProbeId(call as u32 & PROBE_MASK);
            if !is_filled {
                self.text.clear();
            } else if probe.0 != PROBE_MASK {
                take(WaitRecord {
                    start: Ticks(field(wait_record::START)),
                    duration: Ticks(field(wait_record::DURATION)),
                    owner: NamespacedThread(field(wait_record::THREAD)),
                    probe,
                    kind: (call >> PROBE_BITS) as u32 & report::KIND_MASK,
                    argument: field(wait_record::ARGUMENT),
                    payload: bytemuck::cast([0, 8, 16].map(|offset| field(wait_record::PAYLOAD + offset))),
                    text: self.text(field(wait_record::TEXT_LENGTH) as u32 as usize),
                });
                self.text.clear();
            } else if self.text.len() < wait_record::MAX_TEXT as usize {
                self.text.extend((0..wait_record::CALL).step_by(8).flat_map(|offset| field(offset).to_ne_bytes()));
            }
            self.tail = position + 1;
        }
        if count > 0 {
            counter(shared, ring, ring::TAIL).store(self.tail, Release);
        }
        self.tail - first
    }

    /// The text of the record at `tail`, which says that it has `length` bytes. It is empty if a slot of it is missing.
    fn text(&self, length: usize) -> &[u8] {
        let is_whole = length.next_multiple_of(wait_record::TEXT_PER_SLOT as usize) == self.text.len();
        &self.text[..if is_whole { length } else { 0 }]
    }

    /// How many wait records found the ring full.
    pub fn lost(&self, shared: &SharedMemory) -> u64 {
        counter(shared, shared.layout.wait_ring(), ring::LOST).load(Relaxed)
    }
}

/// Has the probes record only the long reads and writes of a descriptor, or all of them again. `pid` is the process's id
/// in its own namespace.
pub fn set_quiet(shared: &SharedMemory, pid: u32, descriptor: u32, is_quiet: bool) {
    let key = quiet::key(pid, descriptor);
    quiet_entry(shared, key % quiet::COUNT).store(if is_quiet { key } else { 0 }, Relaxed);
}

/// Makes no descriptor quiet.
pub fn clear_quiet(shared: &SharedMemory) {
    (0..quiet::COUNT).for_each(|index| quiet_entry(shared, index).store(0, Relaxed));
}

fn quiet_entry(shared: &SharedMemory, index: u32) -> &AtomicU32 {
    shared.half_word(header::QUIET as u64 + 4 * u64::from(index))
}
