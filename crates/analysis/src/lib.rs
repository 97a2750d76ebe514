//! Turns a recording into reports, call trees, stalls and request traces. Every result is a pure function of the
//! recording's bytes.
#![forbid(unsafe_code)]

pub mod explain;
pub mod index;
pub mod joins;
pub mod marks;
pub mod requests;
pub mod stats;
pub mod stuck;
pub mod thresholds;
mod timeline;
pub mod units;
pub mod views;
