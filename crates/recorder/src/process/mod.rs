//! Inspects other processes, pauses them briefly, and injects system calls into them. The recorder may be killed
//! between any two steps, so every step leaves the process in a state from which it can run on.
//!
//! [`Process`] reads and writes a process without stopping it. [`ProcessControl`] does all that needs ptrace.

mod control;
mod denial;
mod goroutine_stacks;
pub mod host;
mod interrupted;
pub mod lookup;
pub mod modules;
mod pause;
mod remote_call;
mod rseq;
mod seized_threads;
mod target;
pub mod thread_layout;
mod tls;
mod vdso;

pub use control::ProcessControl;
pub use denial::explain_denial;
pub(crate) use interrupted::asleep_since;
pub use pause::{PausedProcess, ResumePoint};
pub use target::{PauseInterval, Process};
