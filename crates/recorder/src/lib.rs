//! The recorder: patches processes, drains their rings into a recording, and keeps the overhead within its budget.
//!
//! [`record`] is one run, and `session` is the place to start reading. Its event loop and the `patcher` are two threads
//! that share the `tracer`, which has an `image` for each traced program.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("slowcall runs on Linux on x86-64 only");

mod arch;
pub mod binaries;
mod clock;
mod collect;
mod flight;
mod image;
pub mod install;
pub mod kernel;
pub mod launch;
pub mod options;
mod output;
mod patcher;
mod periodic;
mod policy;
mod probes;
pub mod process;
pub mod runtimes;
mod session;
pub mod shm;
mod survey;
pub mod sys;
mod tracer;
mod workload;

pub use clock::{CLOCKSOURCE, ClockChoice, why_tsc_is_unreliable};
pub use collect::requests::text::RequestText;
pub use flight::shortfall;
pub use flight::slowest::SlowestCall;
pub use options::rule::{Limit, Rule};
pub use options::selection::Selection;
pub use output::size_limit::MIN_SIZE;
pub use probes::ProbeSpecs;
pub use probes::spec::{Capture, Usdt};
pub use session::control::{LiveFunction, LiveStats, RecorderHandle};
pub use session::control_socket::snapshot;
pub use session::detach::detach;
pub use session::output_mode::RecordOutcome;
pub use session::run::record;
pub use survey::survey;
pub use workload::Workload;
