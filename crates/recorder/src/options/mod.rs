//! What the user has asked of the recorder.

pub mod rule;
pub mod selection;

use std::ffi::OsString;
use std::path::PathBuf;

use slowcall_format::base::units::{Bytes, Nanos, Share};
use slowcall_instrument::elf::debug::DebugSearch;

use selection::Selection;

use crate::clock::ClockChoice;

pub enum TraceTarget {
    Command(Vec<OsString>),
    Process(u32),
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
    /// Where to look for debug information.
    pub debug: DebugSearch,
}

impl Options {
    /// Whether the user wants every call counted, even if a new program or library has to wait for that.
    pub(crate) fn is_exact(&self) -> bool {
        self.budget.is_none() || !self.selection.only.is_empty()
    }

    /// The time from one of the light probes' ticks to the next. None if no function will be light. Each tick wakes a
    /// thread of the recorder, so they are fewer with a budget, and fewest for a flight recorder, which stays on.
    pub(crate) fn tick_period(&self) -> Option<Nanos> {
        let millis = match (self.timing, self.budget) {
            (Timing::Exact, _) | (Timing::Auto, None) => return None,
            (Timing::Light, _) => 1,
            (Timing::Auto, Some(_)) if self.is_flight() => 8,
            (Timing::Auto, Some(_)) => 4,
        };
        Some(Nanos(millis * 1_000_000))
    }

    pub(crate) fn is_flight(&self) -> bool {
        !matches!(self.keep, Keep::Everything)
    }
}
