//! The quick tier, which a plain `cargo test` runs beside the unit tests. It traces nothing, and needs no package and no
//! root: its recordings are made up, or are those in `tests/recordings`.

mod attribution;
mod bpf_instructions;
mod explain;
mod export_files;
mod figures;
mod fuzzed;
mod layers;
mod otlp;
mod recordings;
mod report;
mod requests;
mod simulated;
mod sketch;
mod slow_requests;

#[path = "../fuzzing/mod.rs"]
mod fuzzing;
#[path = "../support/mod.rs"]
mod support;
