//! Reads an ELF file on disk: its code, symbols, unwind tables, sleds, tracepoints, names and source lines.

mod accessible;
mod contents;
pub mod debug;
mod eh_frame;
mod file;
pub mod go;
mod loading;
mod mini_debug_info;
pub mod names;
mod pointers;
mod sparse;
mod symbols;
mod unwind_info;
pub mod usdt;
mod xray;

pub use accessible::AccessibleData;
pub use contents::{Contents, GotBinding, Import, LoadLayout, Segment, Sizes, UnwindEntry, UnwindKind};
pub use file::{ElfFile, FilePart, Unsupported};
pub use symbols::Symbol;
pub use unwind_info::{SharedSection, UnwindInfo};
pub use xray::{Sled, SledKind};
