//! The probes count exactly, and the program behaves as it does untraced.

mod behaviour;
mod bpf;
pub mod captures;
mod differential;
mod faults;
mod light;
mod limits;
mod threads;
pub mod tracepoints;
