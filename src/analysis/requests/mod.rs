//! Follows a request through the recordings of several processes or hosts, by the ids that their marks carry.

mod clocks;
mod id;
mod journey;
mod ledger;
pub mod legs;
mod nesting;

pub use clocks::Time;
pub use id::Id;
pub use journey::{Aligned, Clock, Hop, Journey, Stop};
pub use ledger::{Ledger, Listed, MAX_LEGS, Slowest};
