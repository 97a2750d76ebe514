//! `slowcall report`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::{DEFAULT_RECORDING, print, print_json, reading};
use crate::analysis::report::{Merger, Report};
use crate::base::text::{Plain, counted, grouped, note};
use crate::binary::debug::Search;

/// Show each function's calls and latencies, merged over the recordings
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slowcall report | head -20")]
pub struct Arguments {
    /// Recordings, or flight recorders' folders
    #[arg(value_name = "FILE", default_value = DEFAULT_RECORDING)]
    files: Vec<PathBuf>,
    /// Print JSON, which also lists the modules and the skipped functions
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, debug: &Search) -> Result<()> {
    let mut merger = Merger::default();
    let mut is_any_read = false;
    for path in reading::summaries(&arguments.files) {
        match path.and_then(|path| Ok((reading::open(&path, debug)?, path))) {
            Ok((recording, path)) => {
                merger.add(&recording);
                reading::warn(&path, &recording);
                is_any_read = true;
            }
            Err(error) if arguments.files.len() == 1 => return Err(error),
            Err(error) => {
                merger.miss();
                note(format!("{error:#}"));
            }
        }
    }
    if !is_any_read {
        bail!("none of the recordings can be read");
    }
    let report = merger.finish();
    if report.untimed_calls > 0 {
        note(format!(
            "{} were counted and not timed: the probes had no room for so many threads, frames or functions",
            counted(report.untimed_calls, "call")
        ));
    }
    if arguments.json { print_json(&report) } else { print(|out| table(out, &report)) }
}

fn table(out: &mut impl Write, report: &Report) -> io::Result<()> {
    writeln!(out, "{:>15} {:>9} {:>9} {:>9} {:>9} {:>9}  function", "calls", "total", "p50", "p99", "p99.9", "max")?;
    for function in &report.functions {
        write!(out, "{:>15}", grouped(function.calls))?;
        for time in [function.total_ns, function.p50_ns, function.p99_ns, function.p999_ns, function.max_ns] {
            if function.timed_calls == 0 { write!(out, " {:>9}", "-") } else { write!(out, " {time:>9}") }?;
        }
        write!(out, "  {}", Plain(&function.name))?;
        if !function.name.starts_with(&format!("{}+", function.module)) {
            write!(out, " ({})", Plain(&function.module))?;
        }
        writeln!(out, "{}", if function.retired { " [retired]" } else { "" })?;
    }

    writeln!(out, "\nThe probes took an estimated {:.1}% of the CPU time.", 100.0 * report.overhead)?;
    if report.pauses > 0 {
        writeln!(
            out,
            "slowcall made {}, the longest of {}.",
            counted(report.pauses, "pause"),
            report.longest_pause_ns
        )?;
    }
    if let retired @ 1.. = report.functions.iter().filter(|function| function.retired).count() as u64 {
        writeln!(out, "{} retired to hold the budget, and counted only until then.", counted(retired, "function"))?;
    }
    if !report.skipped.is_empty() {
        writeln!(out, "{} skipped; --json says which and why.", counted(report.skipped.len() as u64, "function"))?;
    }
    Ok(())
}
