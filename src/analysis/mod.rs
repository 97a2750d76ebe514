//! What can be learnt from a recording. All of it is a pure function of the recording's bytes.

mod backdrop;
pub mod bars;
mod causes;
pub mod changes;
pub mod contrast;
pub mod custom;
pub mod explain;
pub mod grouping;
pub mod heat;
mod intervals;
pub mod odd;
mod parts;
pub mod paths;
mod places;
pub mod profile;
pub mod report;
pub mod requests;
pub mod rows;
mod scene;
mod stalls;
mod states;
pub mod stretches;
pub mod survey;
mod teller;
pub mod tree;
mod waits;
pub mod wording;
