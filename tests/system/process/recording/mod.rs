//! What gets into a recording, and what becomes of its file.

mod causes;
mod critical_path;
mod demo;
mod files;
pub mod flight;
pub mod kernel_events;
mod liveness;
mod requests;
mod size;
mod stuck;
mod verbose;
mod yielding;
