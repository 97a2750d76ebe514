//! The recording: one file of checksummed, compressed chunks, written as a stream.
//! `docs/format.md` is its specification.

mod calls;
mod chunk;
pub mod folder;
mod model;
mod reader;
mod writer;

pub use model::*;
pub use reader::{Error, Recording, Timeline};
pub use writer::Writer;
