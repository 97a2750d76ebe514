//! What the user has asked of the recorder.

pub mod rule;
pub mod selection;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use slowcall_format::base::units::{Bytes, Nanos, Share};
use slowcall_instrument::abi::light::MIN_CAUGHT;
use slowcall_instrument::elf::debug::DebugSearch;

use selection::Selection;

use crate::clock::ClockChoice;
use crate::workload::Workload;

pub enum TraceTarget {
    Command(Vec<OsString>),
    Process(u32),
    Workload(Workload),
}

/// Whether each CPU or each thread has a ring of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Buffers {
    PerCpu,
    PerThread,
}

/// Which probe times a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Timing {
    /// The exact probe, and the light one for the functions that the budget can't afford that for
    Auto,
    /// Read the clock at each entry and exit
    Exact,
    /// Count every call, catch the long ones, and time one in 256
    Light,
}

/// Which calls are written out.
#[derive(Clone, Copy, Debug)]
pub enum Keep {
    Everything,
    /// Snapshots around the calls that fire a rule. The slowest `count` of those are kept, each with the time `before`
    /// it.
    Outliers {
        count: usize,
        before: Nanos,
    },
    /// The calls around each function's slowest call so far, which are held until the recorder stops.
    Slowest,
}

#[derive(Clone)]
pub struct Options {
    pub output: PathBuf,
    /// With None, the free space on the disk sets the limit.
    pub max_size: Option<Bytes>,
    pub keep: Keep,
    pub duration: Option<Nanos>,
    /// A shorter call goes only into its function's histogram.
    pub min_duration: Nanos,
    /// The share of CPU time that tracing may cost, or None for no limit.
    pub budget: Option<Share>,
    pub timing: Timing,
    pub selection: Selection,
    pub children: bool,
    /// Whether the text of the requests that matter is kept.
    pub request_text: bool,
    /// `memory`, `buffer_size` and `buffers` are None unless the user has set them.
    pub memory: Option<Bytes>,
    pub buffer_size: Option<Bytes>,
    pub buffers: Option<Buffers>,
    pub clock: ClockChoice,
    /// Whether to record the kernel's events.
    pub kernel: bool,
    /// The time between two timer samples, or None to take no samples.
    pub sample_period: Option<Nanos>,
    /// Whether the user has chosen that time, so that the budget may not lengthen it.
    pub is_sample_period_fixed: bool,
    /// Where to look for debug information.
    pub debug: DebugSearch,
}

impl Options {
    /// Whether the user wants every call counted, even if a new program or library has to wait for that.
    pub(crate) fn is_exact(&self) -> bool {
        self.budget.is_none() || !self.selection.only.is_empty()
    }

    /// The longest time between two rounds of the event loop. A flight recorder has no rings to drain, and waking up is most
    /// of what it costs.
    pub(crate) fn round_period(&self) -> Duration {
        Duration::from_millis(if self.is_flight() { 30 } else { 10 })
    }

    /// The time from one of the light probes' ticks to the next. None if no function will be light. Finer ticks than the
    /// rounds need a thread that wakes for each, which only `--timing light` is worth.
    pub(crate) fn tick_period(&self) -> Option<Nanos> {
        match (self.timing, self.budget) {
            (Timing::Exact, _) | (Timing::Auto, None) => None,
            (Timing::Light, _) => Some(MIN_CAUGHT),
            (Timing::Auto, Some(_)) => Some(self.round_period().into()),
        }
    }

    pub(crate) fn is_flight(&self) -> bool {
        !matches!(self.keep, Keep::Everything)
    }
}
