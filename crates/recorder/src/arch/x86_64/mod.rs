//! The registers and conventions of x86-64, as ptrace, signal frames and perf events show them.

pub mod address_space;
pub mod code;
pub mod finisher;
pub mod liveness;
pub mod perf;
mod registers;
pub mod signal_frame;
pub mod syscalls;
pub mod tls;

pub use registers::Registers;
