//! Reads what each goroutine of a Go program is doing, and its open calls.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use slowcall_format::base::units::Ticks;
use slowcall_instrument::abi::goroutines::{chunk, frame, header, slot};
use slowcall_instrument::abi::layout::{PROBE_MASK, ProbeId};

use super::SharedMemory;
use super::stacks::OpenCall;
use crate::sys::priority::giving_way;

/// A slot as it was at one moment. Nothing in it has been checked.
pub struct GoroutineState {
    pub lane: u32,
    pub address: u64,
    pub id: u64,
    pub start_pc: u64,
    /// One of Go's own states.
    pub state: i32,
    pub has_parked: bool,
    pub since: Ticks,
    pub woken: Ticks,
    /// The thread that it last ran on.
    pub tid: u32,
}

fn header_offset(shared: &SharedMemory, field: i32) -> u64 {
    (shared.layout.goroutines() + field) as u64
}

/// The numbers of the slots that are in use. There are none unless the program is written in Go.
fn lanes(shared: &SharedMemory) -> std::ops::Range<u32> {
    let taken = || shared.half_word(header_offset(shared, header::SLOTS_TAKEN)).load(Relaxed);
    1..if shared.layout.has_goroutines() { taken().min(shared.layout.goroutine_slots - 1) + 1 } else { 1 }
}

/// Whether a record can have this lane. Unlike [`lanes`], that holds for the records that are read after [`clear`].
pub fn is_lane(shared: &SharedMemory, number: u32) -> bool {
    shared.layout.has_goroutines() && (1..shared.layout.goroutine_slots).contains(&number)
}

/// Makes all slots seem unused, once the process has ended.
pub fn clear(shared: &SharedMemory) {
    shared.half_word(header_offset(shared, header::SLOTS_TAKEN)).store(0, Relaxed);
}

fn slot_offset(shared: &SharedMemory, lane: u32, field: i32) -> u64 {
    (shared.layout.first_goroutine_slot() + field) as u64 + u64::from(lane * slot::SIZE)
}

/// Leaves out a goroutine whose state changes meanwhile.
pub fn states(shared: &SharedMemory) -> impl Iterator<Item = GoroutineState> {
    giving_way(lanes(shared), 64).filter_map(|lane| {
        let word = |field| shared.word(slot_offset(shared, lane, field)).load(Acquire);
        let half_word = |field| shared.half_word(slot_offset(shared, lane, field)).load(Acquire);
        let (since, flags) = (word(slot::SINCE), half_word(slot::STATE));
        let [state, has_parked] =
            [slot::STATE, slot::HAS_PARKED].map(|at| flags.to_le_bytes()[(at - slot::STATE) as usize]);
        let read = GoroutineState {
            lane,
            address: word(slot::G),
            id: word(slot::GOID),
            start_pc: word(slot::START_PC),
            state: state.into(),
            has_parked: has_parked != 0,
            since: Ticks(since),
            woken: Ticks(word(slot::WOKEN)),
            tid: half_word(slot::TID),
        };
        ((since, flags) == (word(slot::SINCE), half_word(slot::STATE))).then_some(read)
    })
}

/// The open calls with their lanes, each lane's innermost first. A call that begins or ends meanwhile may be left out, and so are
/// those that a light probe has counted.
pub fn open_calls(shared: &SharedMemory) -> Vec<(u32, OpenCall)> {
    let (mut calls, size) = (Vec::new(), shared.layout.goroutine_chunk_bytes());
    let at = |offset: u32, field: i32| {
        (shared.layout.goroutine_chunks() + field) as u64 + u64::from(offset & (size - frame::SIZE))
    };
    // No frame is in two stacks, unless the memory was written over.
    let mut frames_left = size / frame::SIZE;
    for lane in giving_way(lanes(shared), 64) {
        let mut top = shared.half_word(slot_offset(shared, lane, slot::TOP)).load(Acquire);
        while top % chunk::SIZE >= frame::SIZE && frames_left > 0 {
            let (first, number) = (top - top % chunk::SIZE, top % chunk::SIZE / frame::SIZE);
            let half_word = |offset, field| shared.half_word(at(offset, field)).load(Acquire);
            let start = || shared.word(at(top, frame::START)).load(Acquire);
            let (began, tag, height) = (start(), half_word(top, frame::TAG), half_word(top, frame::HEIGHT));
            if tag <= PROBE_MASK && height != 0 && began == start() {
                let depth = half_word(first, chunk::DEPTH).wrapping_add(number);
                calls.push((lane, OpenCall { probe: ProbeId(tag), start: Ticks(began), depth, frame: 0 }));
            }
            top = if number > 1 { top - frame::SIZE } else { half_word(first, chunk::PREVIOUS) };
            frames_left -= 1;
        }
    }
    calls
}

/// How often goroutines have changed their state.
pub fn changes(shared: &SharedMemory) -> u64 {
    let lines = 0..if shared.layout.has_goroutines() { u64::from(header::CHANGES_LINES) } else { 0 };
    lines
        .map(|line| shared.word(header_offset(shared, header::CHANGES) + 64 * line).load(Relaxed))
        .fold(0, u64::wrapping_add)
}

/// Has the hooks in the scheduler do nothing from now on but end the calls of goroutines that end.
pub fn stop_following(shared: &SharedMemory) {
    shared.half_word(header_offset(shared, header::IS_UNFOLLOWED)).store(1, Relaxed);
}

pub fn are_followed(shared: &SharedMemory) -> bool {
    shared.layout.has_goroutines() && shared.half_word(header_offset(shared, header::IS_UNFOLLOWED)).load(Relaxed) == 0
}
