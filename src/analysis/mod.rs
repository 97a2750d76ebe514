//! What can be learnt from a recording. All of it is a pure function of the recording's bytes.

mod backdrop;
mod causes;
pub mod explain;
mod parts;
mod places;
pub mod profile;
pub mod report;
pub mod rows;
mod scene;
mod stalls;
mod states;
mod sweep;
pub mod tree;
mod waits;
