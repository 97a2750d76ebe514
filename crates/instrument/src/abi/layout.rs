//! The memory that the probes use in a traced process: the offset of each part, and the fields of each structure. The
//! probe generator and the recorder both take their offsets from here. The parts whose size is chosen for each image
//! get their offsets in [`super::geometry`].
//!
//! ```text
//!           private to one process
//!           +------------------+
//!           | recorder's claim |  which recorder traces the process, and flags that a fork inherits
//!           | module table     |  the code of each traced module, for tail calls
//!           +------------------+  (a fork wipes the next four)
//!           | thread table     |  tid -> the top of its shadow stack
//!           | buffer table     |  thread slot -> the buffer of its `read` in progress
//!           | parked frames    |  the open calls of suspended coroutines
//!           | own pid, flags   |
//!  base ->  +==================+  shared with the process's forks and the recorder
//!           | header           |  allocation counters, heartbeat, gates, eBPF counters
//!           | bucket table     |  a short duration in ticks -> its histogram bucket
//!           | page owners      |  stack page -> pid/tid word
//!           | longest          |  probe id -> its longest call
//!           | limits           |  probe id -> the duration that raises an alarm
//!           | untimed          |  probe id -> its calls that were only counted
//!           | light state      |  the ticks, and a few words for each probe id
//!           | light slots      |  private, though they lie here: see `light`
//!           | goroutines       |  only in a Go program: see `goroutines`
//!           | stack pages      |  the shadow stacks: a frame for each open call
//!           | histogram blocks |  128 buckets each
//!           | block index      |  (row, probe id) -> block
//!           | alarm ring       |  the calls that were over their limit
//!           | wait ring        |  what calls of the C library waited for, read or wrote
//!           | call rings       |  kept calls and messages, one ring for each CPU
//!           | eBPF maps        |
//!           | capture slots    |  frame -> its call's captured arguments
//!           | light counters   |  (CPU, probe id) -> its light calls
//!           +------------------+
//! ```
//!
//! Offsets count from the base, so the private ones are negative. A *pid/tid word* is a `u64` with a thread's tid in
//! its lower half and its pid in the upper. The *top* of a shadow stack is the offset of its top frame in the stack
//! pages.
//!
//! This layout may change in any release: it is not the recording format.

use slowcall_format::base::address::PAGE;

/// The number of a traced function among those of one image. Its stubs pass it to the probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProbeId(pub u32);

pub const PROBE_BITS: u32 = 22;
pub const PROBE_MASK: u32 = (1 << PROBE_BITS) - 1;

/// The mask for a tid: the kernel's limit on tids, less one.
pub const TID_MASK: u32 = (1 << 22) - 1;

/// A `u32`: the process's pid in its own namespace. It is zero in a child that has just been forked.
pub const OWN_PID: i32 = -(PAGE as i32);
/// A `u32` of [`light::gate`](super::light::gate) bits. It forms one `u64` with the next.
pub const LIGHT_GATE: i32 = OWN_PID + 8;
/// A `u32`: how many thread slots are [`thread_slot::SHARED`] or [`thread_slot::LENT`]. While there are any, only the exit probe's
/// fast path uses rseq.
pub const TCB_SHARERS: i32 = LIGHT_GATE + 4;
/// A `u32`: whether any frame has been parked.
pub const HAS_PARKED: i32 = OWN_PID + 16;
/// A `u32`: whether a thread is known to have switched stacks.
pub const HAS_SWITCHED: i32 = OWN_PID + 24;
/// A `u32`: how many of the light probes' chunks are taken.
pub const TAKEN_CHUNKS: i32 = OWN_PID + 32;
/// A hash table of [`parked`] frames.
pub const PARKED: i32 = OWN_PID - parked::BUCKETS as i32 * parked::BUCKET_SIZE;
/// For each [`thread_slot`], a `u64`: the pointer that its thread has passed to the read or `connect` in progress, or
/// zero. A hook follows that pointer, so it must not lie in the shared memory, where any fork could change it.
pub const BUFFER_TABLE: i32 = PARKED - thread_slot::COUNT as i32 * thread_slot::SIZE;
/// The thread table: a hash table of [`thread_slot`]s, in which a thread finds its shadow stack.
pub const THREAD_TABLE: i32 = BUFFER_TABLE - thread_slot::COUNT as i32 * thread_slot::SIZE;
/// The module table: a [`module_entry`] entry for each traced module, and then one whose code starts at 0.
pub const MODULE_TABLE: i32 = THREAD_TABLE - (module_entry::CAPACITY as i32) * module_entry::SIZE;
/// The page that says which recorder is tracing the process.
pub const CLAIM: i32 = MODULE_TABLE - PAGE as i32;
/// A `u32`: whether probes may call `process_vm_readv`, to read through the program's pointers.
pub const MAY_READ_MEMORY: i32 = CLAIM + 2048;
/// A `u32`: whether probes may call `gettid` and `getpid`.
pub const MAY_CALL_GETTID: i32 = MAY_READ_MEMORY + 8;
/// A `u32`: whether the process or an ancestor has used a raw `clone`, so that the C library's ids may be stale.
pub const HAS_CLONED: i32 = MAY_CALL_GETTID + 8;
/// A `u32`: whether any thread may have inherited `PR_SET_TSC`, so that reading the clock would kill it.
pub const NO_TSC: i32 = HAS_CLONED + 8;
/// A `u64` by which the recorder knows the processes that have this very memory.
pub const TOKEN: i32 = NO_TSC + 8;
/// The bytes below the base.
pub const PRIVATE_SIZE: u64 = -CLAIM as u64;

/// A thread's entry in the thread table: a `u32` with the top of its shadow stack, and a key.
pub mod thread_slot {
    pub const COUNT: u32 = 1 << 15;
    pub const SIZE: i32 = 8;
    /// A `u32`: the thread's tid and the flags below. It is zero in a slot that was never used.
    pub const KEY: i32 = 4;

    /// A `vfork` child is running with this thread's memory and tid, and must record nothing.
    pub const MUTED: u32 = 1 << 24;
    /// Other threads run with this one's thread control block, and so with its tid and its rseq area.
    pub const SHARED: u32 = 1 << 25;
    /// Like `SHARED`, but only until this thread runs again: it is suspended by `CLONE_VFORK`.
    pub const LENT: u32 = 1 << 26;
    /// Reading the clock would kill the thread.
    pub const CLOCKLESS: u32 = 1 << 27;

    /// How many slots are searched for a tid.
    pub const MAX_SEARCHED: u32 = 32;
    pub const OFFSET_MASK: u32 = (COUNT - 1) * SIZE as u32;
    /// The distance between the first slots of consecutive tids, so that they share no cache line.
    pub const SPREAD: i32 = 9 * SIZE;
    /// The distance from one searched slot to the next.
    pub const STRIDE: i32 = 4099 * SIZE;
    /// Added to the stride `tid / COUNT` times, so that tids with the same first slot go on to different ones.
    pub const STRIDE_STEP: i32 = 2 * 1237 * SIZE;

    /// The offsets in the table where a tid's slot may be, in the order in which they are searched.
    pub fn candidate_offsets(tid: u32) -> impl Iterator<Item = u32> {
        let stride = STRIDE as u32 + tid / COUNT * STRIDE_STEP as u32;
        (0..MAX_SEARCHED)
            .map(move |step| tid.wrapping_mul(SPREAD as u32).wrapping_add(step.wrapping_mul(stride)) & OFFSET_MASK)
    }
}

/// The hash table of the frames of suspended coroutines, keyed by stack pointer. A bucket has `WAYS` entries, stored
/// field by field: first a `u64` for each with its stack pointer, or zero, and then the other fields. The offsets here
/// count from an entry's stack pointer.
pub mod parked {
    pub const BUCKETS: u32 = 512;
    pub const WAYS: i32 = 8;
    pub const BUCKET_SIZE: i32 = 3 * 8 * WAYS;
    /// The frames within this many bytes of stack share a bucket.
    pub const GRANULE: u32 = 64;
    /// A `u64`, in ticks.
    pub const START: i32 = 8 * WAYS;
    /// A `u32` with the frame's tag, and then a `u32`: how far its callee's stack pointer was below its own, or zero.
    pub const TAG: i32 = 2 * 8 * WAYS;
}

/// The name of the memfd, by which a later slowcall finds what an earlier one left in a process. The number changes
/// with the private part of the layout.
pub const MEMFD_NAME: &str = "slowcall-4";

/// An entry of the module table. All its fields are `u64`.
pub mod module_entry {
    pub const CAPACITY: usize = 2048;
    pub const SIZE: i32 = 32;
    /// Where the module's code starts.
    pub const START: i32 = 0;
    pub const LENGTH: i32 = 8;
    /// The address of a bitmap with a bit for each byte of that code. A bit is set where a jump continues a traced
    /// call.
    pub const BITMAP: i32 = 16;
}

/// The first page of the shared part.
pub mod header {
    /// A `u32`: the offset of the last histogram block that was handed out.
    pub const LAST_BLOCK: i32 = 0;
    /// A `u32`, set by a probe that found no free stack page, so that others needn't search.
    pub const STACKS_FULL: i32 = 64;
    /// A `u64`: when the recorder last looked at the gates, in ticks.
    pub const HEARTBEAT: i32 = 128;
    /// A byte, set once some thread's calls are only counted because it must not read the clock.
    pub const CLOCKLESS: i32 = 192;
    /// A byte, set once some thread's calls are only counted because it shares a thread control block and may not call
    /// `gettid`.
    pub const AMBIGUOUS_TID: i32 = 193;
    /// The [`gate`](super::gate)s.
    pub const GATES: i32 = 256;
    /// For each gate, a `u64`: when a thread last began to wait there, in ticks.
    pub const GATE_TIMES: i32 = GATES + 8 * super::gate::COUNT as i32;
    /// A `u64`: how many runs of eBPF programs were stopped by a fault.
    pub const BPF_FAULTS: i32 = 2368;
    /// A `u64`: how often eBPF programs have asked for a snapshot.
    pub const BPF_TRIGGERS: i32 = 2432;
    /// A `u32`: the light probes' current tick.
    pub const TICK: i32 = 2496;
    /// For each eBPF program, a `u32`: how often it has run out of fuel.
    pub const BPF_EXHAUSTED: i32 = 2560;
    /// The [`quiet`](super::quiet) descriptors.
    pub const QUIET: i32 = super::PAGE as i32 - 4 * super::quiet::COUNT as i32;
}

/// A small table of `u32` keys, in which the recorder names busy descriptors that are no connections. Their reads and
/// writes get a record only if they take long. A key's lowest bits are its index.
pub mod quiet {
    pub const COUNT: u32 = 64;
    pub const PID_MULTIPLIER: u32 = 0x1e37_79b1;

    /// `pid` is the process's id in its own namespace.
    pub fn key(pid: u32, descriptor: u32) -> u32 {
        pid.wrapping_mul(PID_MULTIPLIER).wrapping_add(descriptor)
    }
}

/// A gate is a `u64` by which a thread asks for the recorder's attention. It holds the thread's pid/tid word and these
/// flags. The recorder clears it to let the thread go on.
pub mod gate {
    pub const COUNT: u32 = 128;
    /// The thread is about to `exec`. Without this flag, it has loaded or unloaded a library.
    pub const EXEC: u64 = 1 << 62;
    /// Set by the recorder, once at most, to restart the thread's timeout.
    pub const RENEWED: u64 = 1 << 63;
}

/// For each duration in ticks below [`SHORT_TICKS`], a byte: its histogram bucket.
pub const BUCKET_TABLE: i32 = PAGE as i32;
pub const SHORT_TICKS: u32 = 8192;
/// For each stack page, a `u64`: the pid/tid word of the thread that owns it, or zero if the page is free.
pub const PAGE_OWNERS: i32 = BUCKET_TABLE + SHORT_TICKS as i32;

/// A frame of a shadow stack: a call that has begun and not ended. A thread's shadow stack is a chain of pages of
/// frames.
pub mod frame {
    pub const SIZE: i32 = 32;
    /// A `u64`: the probe's stack pointer. It is zero in a frame that is unused, or is just being pushed or popped.
    pub const SP: i32 = 0;
    /// A `u64`, in ticks.
    pub const START: i32 = 8;
    /// A `u32`: the probe id and the flags below.
    pub const TAG: i32 = 16;
    /// A `u32`: the tid in the thread's slot. All frames of a page hold it from when the page is claimed until it is
    /// freed.
    pub const TID: i32 = 20;
    /// A `u64`. For a call that may write a wait record, what it waits for. In a resumed frame, when its call began.
    pub const ARGUMENT: i32 = 24;

    /// The function has made a tail call to traced code, and its call goes on until that returns.
    pub const EXTENDED: u32 = 1 << 30;
    /// The function was entered by such a tail call.
    pub const CHAINED: u32 = 1 << 29;
    /// The call was counted when its coroutine was suspended, and has run again since `START`.
    pub const RESUMED: u32 = 1 << 28;
    /// In a parked or resumed frame: the call was long enough to keep when it was suspended.
    pub const KEPT: u32 = 1 << 27;
    /// A light probe has counted the call, and has picked it as a sample.
    pub const SAMPLED: u32 = 1 << 26;
}

/// A stack page's header, which takes the place of its first frame. Its `SP`, `TAG` and `TID` are set so that an entry
/// probe can take it for a caller's frame, and an exit probe never takes it for its own.
pub mod stack_page {
    /// How many frames follow the header.
    pub const FRAMES: u32 = 127;
    /// A `u32`: the offset of the thread's next page, if it has needed one.
    pub const NEXT: i32 = 8;
    /// A `u32`: the number of the thread's first page, which picks the thread's ring.
    pub const FIRST_PAGE: i32 = 12;
    /// A `u32`: how many frames lie in earlier pages.
    pub const DEPTH: i32 = 24;
    /// A `u32`: the offset of the page before.
    pub const PREVIOUS: i32 = 28;
}

/// Calls deeper than this are counted and not timed.
pub const MAX_DEPTH: u32 = 250_000;
/// From this depth on, a tail call ends the call that makes it, because an interpreter can chain them without end.
pub const MAX_CHAIN_DEPTH: u32 = 125_000;

/// A block of one function's histogram. Short calls are counted in a block for each CPU. Long calls, and those that
/// can't use rseq, are counted in blocks that all CPUs share.
pub mod block {
    pub const SIZE: u32 = 1088;
    /// A `u32`: the probe id, and above it the number of the block's range of 128 buckets. A function's sampled calls
    /// have a histogram of their own, whose id is greater by the number of probe ids.
    pub const PROBE_AND_RANGE: i32 = 0;
    /// A `u64`: the negated sum of the durations, in ticks.
    pub const MINUS_TOTAL: i32 = 8;
    /// A `u64`: the newest count, which the next call copies into `COUNTS`. Its lowest byte is its bucket.
    pub const LATEST: i32 = 16;
    /// A `u64` for each bucket, with the count above its lowest byte.
    pub const COUNTS: i32 = 64;
    /// What one call adds to a word of `COUNTS`.
    pub const ONE_CALL: i32 = 256;
    pub const BUCKETS: u32 = 128;
    /// How many ranges of buckets a histogram has.
    pub const BUCKET_RANGES: u32 = 4;
}

/// A ring is a page with these `u64` counters, each on a cache line of its own, and then its records.
pub mod ring {
    /// How many records probes have appended.
    pub const HEAD: i32 = 0;
    /// How many records the recorder has consumed.
    pub const TAIL: i32 = 128;
    /// How many records were dropped because the ring was full.
    pub const LOST: i32 = 256;
    /// How many messages had their last word dropped.
    pub const LOST_MESSAGES: i32 = 264;
    pub const RECORDS: i32 = super::PAGE as i32;
}

/// A ring's record of a call that has ended, as four `u64`.
pub mod record {
    pub const SIZE: u64 = 32;
    pub const START: i32 = 0;
    pub const DURATION: i32 = 8;
    /// The pid/tid word.
    pub const THREAD: i32 = 16;
    /// From the lowest bit: the probe id, how the call ended, the depth, and the lap.
    pub const CALL: i32 = 24;

    /// Added to the probe id of a call that a light probe has caught. No probe id is as large.
    pub const CAUGHT: u32 = 1 << (super::PROBE_BITS - 1);
    pub const END_SHIFT: u32 = super::PROBE_BITS;
    pub const RETURN: u32 = 0;
    pub const TAIL: u32 = 1;
    pub const UNWOUND: u32 = 2;
    pub const DEPTH_SHIFT: u32 = END_SHIFT + 2;
    pub const DEPTH_MASK: u32 = (1 << 20) - 1;
    /// In a ring with several writers a slot is claimed first and filled later. So the word that is written last holds
    /// the number of the lap around the ring, counted from one, which shows that the slot is complete.
    pub const LAP_SHIFT: u32 = DEPTH_SHIFT + 20;
    /// The multiplier of a record's checksum. If a ring with several writers overwrites, a writer that is a whole lap
    /// late mixes its words with those of a newer record. So the pid/tid word is stored xor a checksum of the other
    /// words, and a mixed record names no thread that exists.
    pub const CHECKSUM_MULTIPLIER: i32 = 0x6c8e_9cf5;

    pub fn checksum(start: u64, duration: u64, call: u64) -> u64 {
        [start, duration, call].into_iter().fold(0, |hash, word| (hash ^ word).wrapping_mul(CHECKSUM_MULTIPLIER as u64))
    }
}

/// A message: captured values, a tracepoint's hit or an eBPF program's output. Each of its words travels as one
/// [`record`], whose fields are reused: the start is the message's time, the duration is the word, the probe id is the
/// [`channel`], and the depth is the word's index.
pub mod message {
    /// In place of how a call ended: the record is a word of a message.
    pub const END: u32 = 3;
    /// Added to the index of the last word.
    pub const LAST: u32 = 1 << 19;

    /// The most bytes of a text. A text is sent as a word with its length, and then its bytes. The length is one more
    /// than this if the text was cut, and all ones if it could not be read.
    pub const MAX_TEXT: u32 = 256;
    pub const TEXT_WORDS: u32 = 1 + MAX_TEXT / 8;
}

/// A channel says what a message is about. These are the fixed ones, which exist before any module is planned.
pub mod channel {
    /// What `bpf_printk` prints: the format, and then each argument as a word or a text.
    pub const PRINT: u32 = 0;
    /// An eBPF program asks for a snapshot.
    pub const SNAPSHOT: u32 = 1;
    /// A resumed frame has ended: its duration, its depth above its probe id, and when its call began.
    pub const RESUMED: u32 = 2;
    /// The first of one channel for each eBPF map. Only ring buffers use theirs.
    pub const FIRST_MAP: u32 = 3;
}

/// A capture slot, where a call's captured arguments wait until the call ends. Each frame has one.
pub mod capture {
    /// A `u64`: the start of the call that the arguments belong to. It is written last.
    pub const START: i32 = 0;
    /// A `u32`: the channel to send them on, with `RETURNS_TEXT` if the function returns a text.
    pub const CHANNEL: i32 = 8;
    pub const RETURNS_TEXT: u32 = 1 << 31;
    /// A `u32`: how many words follow.
    pub const COUNT: i32 = 12;
    pub const WORDS: i32 = 16;
}

/// A wait record: what a call of the C library waited for, woke, read or wrote. The wait ring has several writers, and
/// drops records when it is full.
pub mod wait_record {
    pub const SIZE: u64 = 64;
    pub const START: i32 = 0;
    pub const DURATION: i32 = 8;
    pub const THREAD: i32 = 16;
    pub const ARGUMENT: i32 = 24;
    /// For a [`SocketOp`](crate::plan::SocketOp), the argument is only a `u32`, and the `i32` result follows it.
    pub const RESULT: i32 = 28;
    /// What these bytes hold depends on the function:
    ///
    /// | Function | Payload |
    /// |---|---|
    /// | a read | a `u32` with its [`label`](crate::abi::label), a `u32` with the hash of a prepared statement's name, and a `u32` with the length of its text |
    /// | a read, if the result is [`TRACEPARENT`] | the header's trace id and parent id |
    /// | `connect` | the start of its `sockaddr`, or zeros |
    /// | any that is no `SocketOp` | the tags of the callers' frames, each a `u32`, the innermost first |
    pub const PAYLOAD: i32 = 32;
    pub const PAYLOAD_SIZE: usize = 24;
    pub const CALLER_COUNT: i32 = 4;
    /// The probe id and the lap, as in a record.
    pub const CALL: i32 = 56;

    /// With `--request-text`, the slots before a read's record hold its first bytes, this many each. Such a slot has
    /// [`PROBE_MASK`](super::PROBE_MASK) as its probe id.
    pub const TEXT_PER_SLOT: u32 = CALL as u32;
    pub const MAX_TEXT: u32 = 5 * TEXT_PER_SLOT;
    pub const TEXT_LENGTH: i32 = PAYLOAD + 8;

    /// Added to a futex's address if the call wakes its waiters.
    pub const WAKES: u64 = 1;
    /// Added to a task's address in the second record of a call that has two.
    pub const HAS_RETURNED: u64 = 1;
    /// Added to a descriptor that is closed by way of `syscall`.
    pub const CLOSES: u64 = 1 << 63;
    /// Added to the descriptor of a read that takes no bytes from the stream, as with `MSG_PEEK`.
    pub const NO_TRANSFER: u32 = 1 << 31;
    /// The result in a further record of a read, which comes first, and has the ids of a `traceparent` header in its bytes.
    pub const TRACEPARENT: i32 = i32::MIN;
}
