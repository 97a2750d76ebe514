//! The layout of the memory that the probes share with the recorder. `layout` has a map of it.

pub mod geometry;
pub mod go_runtime;
pub mod goroutines;
pub mod label;
pub mod layout;
pub mod light;
