//! The inside of the `slowcall` command. It is a library only for the sake of tests and benchmarks:
//! nothing here is a public API, and any of it may change in any release.
#![doc(hidden)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("slowcall runs on Linux on x86-64 only");

pub mod analysis;
pub mod base;
pub mod binary;
pub mod bpf;
pub mod cli;
mod demo;
mod doctor;
pub mod export;
pub mod format;
mod http;
pub mod kernel;
mod metrics;
pub mod patch;
pub mod process;
pub mod record;
pub mod resident;
pub mod shm;
pub mod view;
pub mod x86_64;
