//! The recorder: patches processes, drains their rings into a recording, and keeps the overhead
//! within its budget.

mod clock;
mod family;
mod follow;
mod governor;
mod image;
mod library;
mod output;
mod selection;
mod session;
mod sink;
mod tracer;

use std::ffi::OsString;
use std::path::PathBuf;

pub use clock::{CLOCKSOURCE, Choice as ClockChoice, tsc_fault};
pub use selection::Selection;
pub use session::{Outcome, detach, record};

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

#[derive(Clone)]
pub struct Options {
    pub output: PathBuf,
    pub duration: Option<Nanos>,
    pub min_duration: Nanos,
    pub budget: Option<Share>,
    pub selection: Selection,
    pub children: bool,
    pub buffer_size: Bytes,
    pub buffers: Buffers,
    pub clock: ClockChoice,
    pub debug: Search,
}
