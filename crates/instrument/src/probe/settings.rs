//! The addresses, limits and options that are built into the probes' code.

use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::units::{Nanos, Ticks};

use crate::abi::geometry::ShmLayout;
use crate::abi::go_runtime::GoLayout;

/// The clock that the probes read.
#[derive(Clone, Copy, Debug)]
pub enum ProbeClock {
    /// `rdtsc`. A tick is `scale` / 2^64 nanoseconds.
    Tsc { scale: u64 },
    /// A tick is a nanosecond of `CLOCK_MONOTONIC`, from this `clock_gettime` in the vDSO.
    Monotonic { function: LiveAddress },
}

impl ProbeClock {
    pub(crate) fn ticks(self, time: Nanos) -> Ticks {
        match self {
            Self::Tsc { scale } => Ticks(((u128::from(time.0) << 64) / u128::from(scale.max(1))) as u64),
            Self::Monotonic { .. } => Ticks(time.0),
        }
    }
}

/// Where the C library has registered each thread's `struct rseq`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rseq {
    /// The area's offset from the thread pointer.
    pub offset: i32,
    /// The signature that the kernel requires before an abort handler.
    pub signature: u32,
}

/// The settings that the probes of all modules in a process have in common.
#[derive(Clone, Copy, Debug)]
pub struct ProbeSettings {
    /// The address of the shared memory in the process.
    pub base: LiveAddress,
    pub layout: ShmLayout,
    /// The offset from the thread pointer at which the C library keeps a thread's tid.
    pub tid_offset: i32,
    pub rseq: Option<Rseq>,
    /// Set for a Go program. Its probes go by the goroutine, and use neither of the two fields above.
    pub go: Option<GoLayout>,
    pub clock: ProbeClock,
    /// A call at least this long is kept.
    pub min_duration: Ticks,
    /// The time from one of the light probes' ticks to the next.
    pub tick_period: Ticks,
    /// Whether a forked child is traced.
    pub traces_children: bool,
    /// Whether the first bytes of each read are copied to the wait ring.
    pub copies_text: bool,
    /// How long a thread waits at a gate. It also stops waiting if the recorder's heartbeat is older than this.
    pub gate_timeout: Ticks,
    /// Whether a thread that is about to `exec` waits for the recorder, or only notifies it.
    pub waits_at_exec: bool,
    /// Whether a thread that has loaded a library waits for the recorder, or only notifies it.
    pub waits_at_load: bool,
}

/// The code of the module that the probes belong to, as its entry in the module table has it. Most tail calls stay
/// within their module, so the tail probe checks this range first.
#[derive(Clone, Copy, Debug)]
pub struct ModuleCode {
    pub start: LiveAddress,
    pub length: u64,
    /// A bit for each byte of the code, set where a jump continues a traced call.
    pub bitmap: LiveAddress,
}
