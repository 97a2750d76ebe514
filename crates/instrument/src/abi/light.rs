//! The memory of the light probes, which read no clock on most calls.
//!
//! The recorder advances a *tick* every few milliseconds. A light entry counts the call for its CPU, and leaves a *stamp*
//! with the tick in a *slot* that belongs to its stack pointer. The exit does nothing more unless the tick has changed.
//! Then the call is *caught*: it is known to have run since the first tick after its stamp.
//!
//! ```text
//! ticks     5         6         7         8
//!           |    [====|=========|=========|==]       a call with the stamp 5
//!                     [----------------------]       what is recorded of it
//! ```
//!
//! The slots are private to a process, and a fork wipes them. They lie in *chunks*, each of which mirrors one *granule*
//! of some stack. So no two calls share a slot, whatever their threads.
//!
//! ```text
//! | directory: granule -> chunk | owners | rows: CPU -> its counters in the shared memory | chunks | a spare page |
//! ```

use slowcall_format::base::address::PAGE;
use slowcall_format::base::units::Nanos;

/// A call is caught if it ends at least this long after its first tick.
pub const MIN_CAUGHT: Nanos = Nanos(1_000_000);
/// The bytes of stack that one chunk mirrors, and so the chunk's own size.
pub const GRANULE: u32 = 1 << 16;
/// For each granule in 4 GiB, a `u64`: zero, or what to add to a stack pointer's lower half to get its slot's address.
pub const DIRECTORY: i32 = 0;
/// For each entry of the directory, a `u32`: one more than the upper half of the stack pointer that took it. Stacks that
/// lie a multiple of 4 GiB apart would share slots, so the entry is cleared for good once a second one is seen.
pub const OWNERS: i32 = 8 << 16;
/// For each CPU number's lower 16 bits, a `u64`: the address of that CPU's counters, or zero until it is first needed.
pub const ROWS: i32 = OWNERS + (4 << 16);
pub const CHUNKS: i32 = ROWS + (8 << 16);
pub const MAX_CHUNKS: u32 = 1024;

/// The size of the private memory with so many chunks.
pub fn private_size(chunks: u32) -> u32 {
    CHUNKS as u32 + chunks * GRANULE + PAGE as u32
}

/// A slot, which is zero if it has no stamp.
pub mod slot {
    /// A `u32`, whose lower half is never zero.
    pub const TICK: i32 = 0;
    /// A `u32`.
    pub const PROBE: i32 = 4;
}

/// The size of a table in the shared memory with a byte for the lower half of each tick. Only the current tick's is set.
pub const CURRENT_SIZE: u32 = 1 << 16;

/// The bits of [`LIGHT_GATE`](super::layout::LIGHT_GATE).
pub mod gate {
    /// The lowest byte. Unless it is set, light entries leave every call to the exact probes. It is set only while the rest
    /// of the word is zero.
    pub const OPEN: i32 = 1;
    /// Added for each thread whose `vfork` child is running.
    pub const MUTED: i32 = 1 << 8;
    /// The process switches stacks, and a light probe can't tell when a call is suspended.
    pub const SWITCHES_STACKS: i32 = i32::MIN;
}

/// A counter is a `u64` to which each call adds [`counter::STEP`].
///
/// The step is 2^32 divided by the golden ratio squared, so the counter's fourth byte takes all values evenly, at any
/// stride. A call that finds zero there is *sampled*: it is timed exactly, to stand for those that aren't.
pub mod counter {
    pub const STEP: i32 = 0x61c8_8647;
    pub const SAMPLING_BYTE: i32 = 3;
    /// One call in this many is sampled.
    pub const CALLS_PER_SAMPLE: u64 = 256;
    /// The step's inverse modulo 2^64. Each round of Newton's method doubles the number of bits that are right.
    const INVERSE: u64 = {
        let (mut inverse, mut round) = (1u64, 0);
        while round < 6 {
            inverse = inverse.wrapping_mul(2u64.wrapping_sub(inverse.wrapping_mul(STEP as u64)));
            round += 1;
        }
        inverse
    };

    /// How many calls have brought a counter to this value.
    pub fn calls(value: u64) -> u64 {
        value.wrapping_mul(INVERSE)
    }
}

/// What the shared memory has for each function, beside its counters.
pub mod state {
    pub const SIZE: u32 = 16;
    /// A `u32`: how many calls were timed exactly before the first light one.
    pub const WARM_UP: i32 = 0;
    /// So many are. A function that is seldom called thereby has all its calls timed.
    pub const WARM_UP_CALLS: u32 = 200;
    /// A `u32`: the tick at which the function last became light. An older stamp is left over, and means nothing.
    pub const SINCE: i32 = 4;
    /// A `u64`: how many of the counted calls were long, and so are in the function's own histogram too.
    pub const CAUGHT: i32 = 8;
}

/// The times of past ticks, each a `u64` on the probes' clock. The first level has the latest ticks, the second every
/// 64th, and so on. So the start of a very long call is known to a 128th of its duration.
pub mod tick_log {
    pub const LEVELS: u32 = 4;
    pub const LENGTH: u32 = 8192;
    pub const LEVEL_SHIFT: u32 = 6;
    pub const SIZE: u32 = 8 * LEVELS * LENGTH;

    /// The offsets in the log at which the time of this tick belongs.
    pub fn offsets(tick: u32) -> impl Iterator<Item = u32> {
        let levels = (0..LEVELS).take_while(move |level| tick.trailing_zeros() >= level * LEVEL_SHIFT);
        levels.map(move |level| 8 * (level * LENGTH + (tick >> (level * LEVEL_SHIFT)) % LENGTH))
    }
}

#[cfg(test)]
mod tests {
    use super::counter::*;

    #[test]
    fn a_counter_gives_back_its_calls() {
        for count in [0, 1, 255, 1 << 40, u64::MAX] {
            assert_eq!(calls(count.wrapping_mul(STEP as u64)), count);
        }
    }

    #[test]
    fn calls_that_come_at_a_fixed_stride_get_their_share_of_the_samples() {
        for stride in (1..=300).chain([512, 1000, 1024, 4096, 10_000, 65_536]) {
            let is_sampled = |call: u64| call.wrapping_mul(STEP as u64).to_le_bytes()[SAMPLING_BYTE as usize] == 0;
            let samples = (0..400 * CALLS_PER_SAMPLE).filter(|nth| is_sampled(7 + nth * stride)).count();
            assert!((320..=480).contains(&samples), "{samples} samples at a stride of {stride}");
        }
    }
}
