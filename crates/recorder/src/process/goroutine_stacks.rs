//! Finds the bounds of a stack that Go's runtime has made. Such a stack may be as small as 2 KiB, and has no guard page: just
//! below it lies another goroutine's. So the recorder must know the room there before it writes below a stack pointer.

use std::ops::Range;

use slowcall_format::base::address::LiveAddress;
use slowcall_instrument::abi::go_runtime::g;

use super::Process;
use crate::arch::x86_64::Registers;
use crate::sys::maps::mapping_at;

/// The first words of a `g`, up to its pointer to its thread.
const G_WORDS: usize = g::M as usize / 8 + 1;
/// The stack guard lies this little above the stack's low end, or has a value near 2^64 that asks the goroutine to yield.
const MAX_GUARD: u64 = 4096;

fn words<const N: usize>(tid: u32, address: u64) -> Option<[u64; N]> {
    let bytes = Process::read_stack(tid, address, 8 * N);
    let words = bytes.as_chunks().0.first_chunk::<N>()?;
    Some(words.map(u64::from_le_bytes))
}

/// The stack that the thread is on, if its current `g` says so. That is in a register, or else just below the thread pointer.
pub(super) fn bounds(tid: u32, registers: &Registers) -> Option<Range<u64>> {
    let stack_of = |address: u64| {
        let fields = words::<G_WORDS>(tid, address)?;
        let [low, high, guard, m] =
            [g::STACK_LOW, g::STACK_HIGH, g::STACK_GUARD, g::M].map(|at| fields[at as usize / 8]);
        let is_guard = guard.wrapping_sub(low) < MAX_GUARD || guard.wrapping_neg() < MAX_GUARD;
        Some(low..high).filter(|stack| stack.contains(&registers.sp()) && is_guard && m != 0)
    };
    stack_of(registers.goroutine())
        .or_else(|| stack_of(words::<1>(tid, registers.thread_pointer().wrapping_sub(8))?[0]))
}

/// The lowest address below the thread's stack pointer that may be written to. Any other stack has a guard page, where a write fails.
pub(super) fn floor(process: &Process, tid: u32, registers: &Registers) -> u64 {
    let is_on_first_stack = || {
        let maps = process.maps().unwrap_or_default();
        mapping_at(&maps, LiveAddress(registers.sp())).is_some_and(|mapping| mapping.path.as_os_str() == "[stack]")
    };
    match bounds(tid, registers) {
        Some(stack) => stack.start,
        None if process.is_go() && !is_on_first_stack() => u64::MAX,
        None => 0,
    }
}
