//! What can be learnt from a recording. All of it is a pure function of the recording's bytes.

pub mod explain;
pub mod report;
pub mod rows;
mod stalls;
pub mod tree;
mod waits;
