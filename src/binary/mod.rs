//! Reads an ELF file on disk: its code, symbols, unwind tables, sleds, tracepoints, names and source lines.

mod atlas;
mod contents;
pub mod debug;
mod elf;
pub mod names;
pub mod parameters;
mod pointers;
mod sleds;
mod symbols;
pub mod tracepoints;
mod unwind;

pub use atlas::{Atlas, Section};
pub use contents::{Contents, Segment};
pub use elf::{ElfFile, Unsupported};
pub use pointers::Import;
pub use sleds::{Sled, SledKind};
pub use symbols::Symbol;
pub use unwind::{Frame, FrameKind};
