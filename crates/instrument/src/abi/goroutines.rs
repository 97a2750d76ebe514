//! The part of the shared memory that only a Go program has: what each goroutine is doing, and its open calls.
//!
//! ```text
//! | header | index: the address of a `g` -> its slot | slots | chunks of frames |
//! ```
//!
//! The runtime never frees a `g`, and uses it for one goroutine after another. So a slot is taken for good, and its number is
//! the *lane* on which those goroutines' calls are recorded. Slots and chunks are handed out in order, so only as many
//! pages are touched as are needed. The first of each is never used, so that offset zero can mean none.

use slowcall_format::base::units::Nanos;

/// A shorter run or wait of a goroutine gets no record.
pub const MIN_REPORTED_RUN: Nanos = Nanos(200_000);
pub const MIN_REPORTED_WAIT: Nanos = Nanos(1_000_000);
/// The most goroutines that are followed at once. There are half as many chunks.
pub const MAX_SLOTS: u32 = 1 << 17;
pub const MIN_SLOTS: u32 = 1 << 10;
/// Calls deeper than this are counted and not timed.
pub const MAX_DEPTH: u32 = 30_000;

/// The first page.
pub mod header {
    /// Two `u32`: how many slots and how many chunks have been handed out.
    pub const SLOTS_TAKEN: i32 = 0;
    pub const CHUNKS_TAKEN: i32 = 64;
    /// A `u64`: the offset of the first free chain of chunks, and above it a number that each change adds to.
    pub const FREE_CHAINS: i32 = 128;
    /// A `u32`, set by the recorder: the goroutines' runs and waits are not to be followed.
    pub const IS_UNFOLLOWED: i32 = 192;
    /// How often goroutines have changed their state. It is the sum of a `u64` in each of these cache lines.
    pub const CHANGES: i32 = 256;
    pub const CHANGES_LINES: u32 = 32;
}

/// What is known of one `g`.
pub mod slot {
    pub const SIZE: u32 = 64;
    /// A `u64`: the address of the `g`.
    pub const G: i32 = 0;
    /// A `u32`: the offset of the top frame, or of the first chunk if no call is open, or zero if there is no chunk.
    pub const TOP: i32 = 8;
    /// A byte: one of Go's own states, or zero if that is unknown.
    pub const STATE: i32 = 12;
    /// A byte: whether the goroutine left its thread in order to wait.
    pub const HAS_PARKED: i32 = 13;
    /// A `u64`: when it last got a thread, or left one, in ticks.
    pub const SINCE: i32 = 16;
    /// A `u64`: when it became runnable, or zero if it hasn't.
    pub const WOKEN: i32 = 24;
    /// A `u32`: the thread that woke it, or zero. If there is one, a `u64` has the id of the goroutine that ran there, or zero.
    pub const WAKER_TID: i32 = 40;
    pub const WAKER: i32 = 32;
    /// Until then that `u64` has the start of its last run, or the end if the run was long enough for a record.
    pub const UNREPORTED_SINCE: i32 = WAKER;
    /// As of when it last got a thread: a `u32` with that thread's id, and two `u64` with its own id and first function.
    pub const TID: i32 = 44;
    pub const GOID: i32 = 48;
    pub const START_PC: i32 = 56;
}

/// An open call.
pub mod frame {
    pub const SIZE: u32 = 16;
    /// A `u64`: the time in ticks or, for a [`LIGHT`] call, the number of the light probes' tick.
    pub const START: i32 = 0;
    /// A `u32`: how far the stack pointer is below the top of the stack, which stays so when the stack is moved. It is zero
    /// in an unused frame, and in a chunk's header.
    pub const HEIGHT: i32 = 8;
    /// A `u32`: the probe id and the flags below.
    pub const TAG: i32 = 12;

    /// A light probe has counted the call. It has either read no clock, or picked the call as a sample.
    pub const LIGHT: u32 = 1 << 27;
    pub const SAMPLED: u32 = 1 << 26;
}

/// A chunk of frames. Its header takes the place of the first.
pub mod chunk {
    pub const SIZE: u32 = 256;
    pub const FRAMES: u32 = SIZE / super::frame::SIZE - 1;
    /// A `u32`: the offset of the last frame in the chunk before, or zero. In a free chain, the offset of the next chain.
    pub const PREVIOUS: i32 = 0;
    /// A `u32`: the offset of the next chunk, if the goroutine has needed one.
    pub const NEXT: i32 = 4;
    /// A `u32`: how many frames lie in earlier chunks.
    pub const DEPTH: i32 = 12;
}

/// The kinds of [`wait_record`](super::layout::wait_record) that a Go program writes. The kind lies above the probe id.
pub mod report {
    use crate::abi::layout::wait_record::PAYLOAD;

    pub const KIND_MASK: u32 = 0xff;
    /// A goroutine has run for long, has been without a thread for long, or has long done the collector's work. The argument
    /// is its id. The last two have a text, which is a list of `u64`: [`WOKEN`](super::slot::WOKEN),
    /// [`WAKER`](super::slot::WAKER), and the return addresses on its stack, the innermost first.
    pub const RAN: u32 = 1;
    pub const WAITED: u32 = 2;
    pub const COLLECTED: u32 = 3;
    /// The payload of those three: a `u32` with the slot's number, one with the waker's thread, and a `u64` with the first function.
    pub const LANE: i32 = PAYLOAD;
    pub const WAKER_TID: i32 = PAYLOAD + 4;
    pub const START_PC: i32 = PAYLOAD + 16;

    /// The runtime begins to stop all goroutines, or lets them go on.
    pub const STOPS_WORLD: u32 = 4;
    pub const STARTS_WORLD: u32 = 5;

    /// A system call, with the argument and the payload that the C library's function of that name has.
    pub const READ: u32 = 6;
    pub const WRITE: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const CONNECT: u32 = 9;
    pub const CLOSE: u32 = 10;
    /// A read whose bytes are not looked at.
    pub const READ_VECTOR: u32 = 11;
    /// In the payload of a read or a write: a `u64` with the goroutine's id.
    pub const GOID: i32 = PAYLOAD + 16;
}
