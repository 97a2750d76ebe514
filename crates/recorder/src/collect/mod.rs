//! Collects the events that explain why a call was slow: off-CPU times, waits, locks and stacks. Also follows requests.

pub mod blocked;
pub mod inherited;
mod locks;
pub mod requests;
pub mod runtimes;
pub mod sched;
pub mod waits;
pub mod watchdog;
