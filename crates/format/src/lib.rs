//! The recording format: one file of checksummed, compressed chunks, written as a stream. `docs/format.md` is its
//! specification.
//!
//! `model`, `events` and `values` define what a recording holds, and [`Writer`] and [`Recording`] write and read it.
//! `base` has the small types that all of slowcall shares.
#![forbid(unsafe_code)]

pub mod base;
mod calls;
mod chunk;
mod events;
pub mod folder;
mod model;
mod reader;
pub mod survey;
mod values;
mod writer;

pub use events::{
    BorrowedExchange, Coverage, Event, EventHeader, EventKind, EventTag, Exchange, Interleaving, NamedThread, OffCpu,
    RuntimeActivity, RuntimeCause, SampleMode, Socket, TaskWait, TaskWaker, TraceParent, TransportState, WaitDetails,
    WaitObject,
};
pub use model::*;
pub use reader::{OpenError, Recording, Timeline, has_magic};
pub use values::{BpfMaps, MapEntry, Value};
pub use writer::Writer;
