//! Reads the light probes' counters, and writes their ticks.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use slowcall_format::base::units::Ticks;
use slowcall_instrument::abi::layout::{ProbeId, header};
use slowcall_instrument::abi::light::{counter, state, tick_log};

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

/// Makes `tick` the current one, and logs its time. Every call with an older stamp must have begun before that time, so
/// `now` is read afterwards. Until then the log has a time far ahead.
pub fn advance(shared: &SharedMemory, tick: u32, now: impl Fn() -> Ticks) {
    let log = |time: u64| {
        for offset in tick_log::offsets(tick) {
            shared.word(shared.layout.tick_log() as u64 + u64::from(offset)).store(time, Release);
        }
    };
    log(now().0.wrapping_add(FAR_AHEAD));
    shared.word(header::TICK as u64).store(u64::from(tick) << 32, SeqCst);
    log(now().0);
}
