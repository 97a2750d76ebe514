//! The command line: a file for each command, with arguments in and text or JSON out.

mod bpf;
mod calls;
mod common;
mod demo;
mod detach;
mod doctor;
mod explain;
mod export;
mod functions;
mod generate;
mod record;
mod report;
mod request;
mod snapshot;
mod threads;
mod top;
mod view;

use std::io::{self, BufWriter, StdoutLock, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use slowcall_instrument::elf::debug::DebugSearch;
use slowcall_recorder::sys::terminal::status;

const DEFAULT_RECORDING: &str = "slowcall.data";

/// Times every function of an unmodified program, and tells why one call was slow.
#[derive(Parser)]
#[command(version, after_help = "To see it work: slowcall demo")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Also look in this folder for debug files, to get names and source lines; repeatable
    #[arg(long, global = true, value_name = "DIR", value_parser = parse_folder, display_order = 100)]
    debug_dir: Vec<PathBuf>,
    /// Also log the steps of the work, and the errors that it survives; twice for more
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 101)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    Record(Box<record::Arguments>),
    Explain(explain::Arguments),
    Threads(threads::Arguments),
    Report(report::Arguments),
    Calls(calls::Arguments),
    Request(request::Arguments),
    View(view::Arguments),
    Export(export::Arguments),
    Top(top::Arguments),
    Snapshot(snapshot::Arguments),
    Functions(functions::Arguments),
    Bpf(bpf::Arguments),
    Detach(detach::Arguments),
    Doctor(doctor::Arguments),
    Demo(demo::Arguments),
    Generate(generate::Arguments),
}

impl Command {
    /// What a terminal shows until the command has its result.
    fn activity(&self) -> Option<&'static str> {
        match self {
            Self::Explain(_) | Self::Report(_) | Self::Calls(_) | Self::Request(_) | Self::View(_) => Some("reading"),
            Self::Export(_) => Some("exporting"),
            Self::Functions(_) => Some("reading the functions"),
            Self::Threads(_) => Some("looking at the threads"),
            _ => None,
        }
    }
}

fn parse_folder(text: &str) -> Result<PathBuf, String> {
    std::fs::read_dir(text).map(|_| text.into()).map_err(|error| error.to_string())
}

type Out = BufWriter<StdoutLock<'static>>;

/// Runs `print` on standard output. A reader that closes the pipe early, as `head` does, is no error.
fn print(print: impl FnOnce(&mut Out) -> io::Result<()>) -> Result<()> {
    status::clear();
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match print(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("can't write the output"))
        }
        _ => Ok(()),
    }
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(|out| serde_json::to_writer(&mut *out, value).map_err(io::Error::from).and_then(|()| writeln!(out)))
}

pub fn main() -> ExitCode {
    let Arguments { command, debug_dir, verbose } = Arguments::parse();
    common::logging::start(verbose);
    let debug = DebugSearch { folders: debug_dir };
    let _status = command.activity().map(status::show);
    let result = match command {
        Command::Record(arguments) => record::run(*arguments, debug),
        Command::Explain(arguments) => explain::run(&arguments, &debug).map(|()| 0),
        Command::Threads(arguments) => threads::run(&arguments, &debug).map(|()| 0),
        Command::Report(arguments) => report::run(&arguments, &debug).map(|()| 0),
        Command::Calls(arguments) => calls::run(&arguments, &debug).map(|()| 0),
        Command::Request(arguments) => request::run(&arguments, &debug).map(|()| 0),
        Command::View(arguments) => view::run(&arguments, &debug).map(|()| 0),
        Command::Export(arguments) => export::run(&arguments, &debug).map(|()| 0),
        Command::Functions(arguments) => functions::run(&arguments, &debug).map(|()| 0),
        Command::Bpf(arguments) => bpf::run(&arguments).map(|()| 0),
        Command::Top(arguments) => top::run(arguments, debug),
        Command::Snapshot(arguments) => snapshot::run(&arguments).map(|()| 0),
        Command::Detach(arguments) => detach::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments, &debug),
        Command::Generate(arguments) => generate::run(&arguments).map(|()| 0),
        Command::Demo(arguments) => demo::run(arguments, debug).map(|()| 0),
    };
    status::clear();
    ExitCode::from(result.unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        1
    }))
}
