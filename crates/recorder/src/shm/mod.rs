//! The readers of the shared memory that the probes write. Any traced process, and any of its forks, can write
//! anything there, so the readers mask every index, bound every loop, and follow no address that they find there.

pub mod flight;
pub mod gates;
pub mod goroutines;
pub mod histograms;
pub mod light;
mod memory;
pub mod messages;
pub mod rings;
pub mod stacks;
pub mod wait_records;

pub use memory::{SharedMemory, resize};
