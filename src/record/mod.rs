//! The recorder: patches processes, drains their rings into a recording, and keeps the overhead
//! within its budget.

mod backlog;
mod causes;
mod chore;
mod clock;
mod custom;
mod drafting;
mod family;
mod flight;
mod gates;
mod governing;
mod governor;
mod image;
mod keeping;
mod library;
mod limited_file;
mod live;
mod locks;
mod notes;
mod output;
mod overdue;
mod patcher;
pub mod planning;
mod recent;
mod requests;
mod retirements;
mod rounds;
mod rule;
mod scribe;
mod selection;
mod session;
mod sink;
mod size_limit;
mod sources;
mod space;
mod stopping;
mod tracer;
mod triggers;

use std::ffi::OsString;
use std::path::PathBuf;

pub use clock::{CLOCKSOURCE, Choice as ClockChoice, tsc_fault};
pub use custom::{Capture, Usdt, Wishes};
pub use flight::{Champion, shortfall};
pub use live::{Figure, Figures, Live};
pub use requests::snapshot;
pub use rule::{Limit, Rule};
pub use selection::Selection;
pub use session::{Outcome, detach, record};
pub use size_limit::MIN_SIZE;

use crate::base::units::{Bytes, Nanos, Share};
use crate::binary::debug::Search;

pub enum Target {
    Command(Vec<OsString>),
    Process(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Buffers {
    PerCpu,
    PerThread,
}

/// Which calls are written out.
#[derive(Clone, Copy, Debug)]
pub enum Keep {
    Everything,
    /// Those around the calls that fire a rule, for the slowest `count` of them.
    Outliers {
        count: usize,
        before: Nanos,
    },
    /// Those around each function's slowest call, until the recorder stops.
    Champions,
}

#[derive(Clone)]
pub struct Options {
    pub output: PathBuf,
    /// None leaves it to the room on the disk.
    pub max_size: Option<Bytes>,
    pub keep: Keep,
    pub duration: Option<Nanos>,
    pub min_duration: Nanos,
    pub budget: Option<Share>,
    pub selection: Selection,
    pub children: bool,
    /// These three are None unless the user has set them.
    pub memory: Option<Bytes>,
    pub buffer_size: Option<Bytes>,
    pub buffers: Option<Buffers>,
    pub clock: ClockChoice,
    /// Whether to record what the kernel knows, and the time between two samples.
    pub kernel: bool,
    pub sample_period: Option<Nanos>,
    pub debug: Search,
}

impl Options {
    /// Whether the user wants every call counted, even if a new program or library has to wait for that.
    fn is_exact(&self) -> bool {
        self.budget.is_none() || !self.selection.only.is_empty()
    }

    fn is_flight(&self) -> bool {
        !matches!(self.keep, Keep::Everything)
    }
}
