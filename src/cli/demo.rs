//! `slowcall demo`: records a small service that is built into slowcall, as `record` would any
//! other program, and explains its stall.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use slowcall_instrument::elf::debug::DebugSearch;
use slowcall_recorder::options::{Keep, TraceTarget};
use tracing::info;

use super::{explain, record};

/// Trace a small built-in service with a rare stall, and explain it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slowcall demo")]
pub struct Arguments {
    /// Be the service
    #[arg(long, hide = true)]
    serve: bool,
}

pub fn run(arguments: Arguments, debug: DebugSearch) -> Result<()> {
    if arguments.serve {
        crate::demo::serve();
        return Ok(());
    }
    let folder =
        tempfile::Builder::new().prefix("slowcall-demo-").tempdir().context("can't make a folder for the recording")?;
    let file = folder.path().join("demo.data");
    // The service is a small part of slowcall's own binary, which is too large to be patched whole by default.
    let options = record::TracingArguments::parse_from(["record", "--memory", "64MiB"]).options(
        file.clone(),
        Keep::Everything,
        Vec::new(),
        debug.clone(),
    );
    let command = vec![std::env::current_exe()?.into(), "demo".into(), "--serve".into()];

    info!(
        "tracing a small service while it answers {} requests, one of them slowly",
        slowcall_format::base::text::grouped(crate::demo::REQUESTS)
    );
    let outcome = slowcall_recorder::record(options, &TraceTarget::Command(command), drop)?;
    ensure!(outcome.status == 0, "the service ended with status {}", outcome.status);
    info!("{}", record::describe(&outcome));
    explain::run(&explain::Arguments { files: vec![file], ..Default::default() }, &debug)?;
    info!("for your own program: `slowcall record -- COMMAND`, then `slowcall explain`");
    Ok(())
}
