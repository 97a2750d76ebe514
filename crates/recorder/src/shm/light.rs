//! Reads the light probes' counters, and writes their ticks.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use slowcall_format::base::units::Ticks;
use slowcall_instrument::abi::layout::{ProbeId, header};
use slowcall_instrument::abi::light::{CURRENT_SIZE, counter, state, tick_log};

use super::SharedMemory;

/// A time that is this far ahead makes any call seem too short to catch.
const FAR_AHEAD: u64 = 1 << 60;

fn state_offset(shared: &SharedMemory, probe: ProbeId, field: i32) -> u64 {
    (shared.layout.light_states() + field) as u64 + u64::from(state::SIZE * (probe.0 & (shared.layout.probes - 1)))
}

fn half_word(shared: &SharedMemory, probe: ProbeId, field: i32) -> &AtomicU32 {
    shared.half_word(state_offset(shared, probe, field))
}

/// How many of a function's calls were counted by a light probe, and are not in its own histogram. None if it has not had
/// the exact calls that come first. Its counters are then not read, since that would allocate their pages.
pub fn counted_calls(shared: &SharedMemory, probe: ProbeId) -> Option<u64> {
    (half_word(shared, probe, state::WARM_UP).load(Relaxed) >= state::WARM_UP_CALLS).then(|| {
        let caught = shared.word(state_offset(shared, probe, state::CAUGHT)).load(Relaxed);
        let rows = (0..shared.layout.shards).map(|shard| shared.layout.light_counters(shard));
        let counts = rows.map(|row| counter::calls(shared.word(row + 8 * u64::from(probe.0)).load(Relaxed)));
        counts.fold(0, u64::saturating_add).saturating_sub(caught)
    })
}

/// Tells the probes that a function's stamps from before this tick are left over.
pub fn set_since(shared: &SharedMemory, probe: ProbeId, tick: u32) {
    half_word(shared, probe, state::SINCE).store(tick, Release);
}

/// Whether a stamp can have this tick. The others would look like an empty slot, and are skipped.
fn is_usable(tick: u32) -> bool {
    !tick.is_multiple_of(CURRENT_SIZE)
}

/// Goes on from the tick `last` to the next, logs its time, and returns it. Every call with an older stamp must have begun before that time, so
/// `now` is read afterwards. Until then the log has a time far ahead.
pub fn advance(shared: &SharedMemory, last: u32, now: impl Fn() -> Ticks) -> u32 {
    let tick = last.wrapping_add(if is_usable(last.wrapping_add(1)) { 1 } else { 2 });
    let log = |time: u64| {
        let skipped = Some(tick.wrapping_sub(1)).filter(|&before| !is_usable(before));
        for offset in skipped.into_iter().chain([tick]).flat_map(tick_log::offsets) {
            shared.word(shared.layout.tick_log() as u64 + u64::from(offset)).store(time, Release);
        }
    };
    log(now().0.wrapping_add(FAR_AHEAD));
    let mark = |tick: u32, is_current: bool| {
        let at = shared.layout.current_ticks() as u64 + u64::from(tick % CURRENT_SIZE);
        let (word, bit) = (shared.word(at), 1 << (8 * (at % 8)));
        if is_current {
            word.fetch_or(bit, SeqCst)
        } else {
            word.fetch_and(!bit, SeqCst)
        };
    };
    mark(tick, true);
    shared.half_word(header::TICK as u64).store(tick, SeqCst);
    [1, 2].into_iter().for_each(|back| mark(tick.wrapping_sub(back), false));
    log(now().0);
    tick
}
