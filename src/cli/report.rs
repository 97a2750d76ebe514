//! `slowcall report`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::{DEFAULT_RECORDING, print, print_json, reading};
use crate::analysis::profile::Profile;
use crate::analysis::report::{Function, Merger, Report};
use crate::base::text::{Plain, counted, grouped, note, with_module};
use crate::binary::debug::Search;

const LOCKS_SHOWN: usize = 5;

/// Show each function's calls and latencies, merged over the recordings
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slowcall report | head -20")]
pub struct Arguments {
    /// Recordings, or flight recorders' folders
    #[arg(value_name = "FILE", default_value = DEFAULT_RECORDING)]
    files: Vec<PathBuf>,
    /// Show the CPU profile that the timer samples make, instead of the calls
    #[arg(long)]
    samples: bool,
    /// Print JSON, which also lists the modules and the skipped functions
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, debug: &Search) -> Result<()> {
    let mut profile = Profile::default();
    for path in arguments.files.iter().filter(|_| arguments.samples) {
        reading::each(path, debug, |recording, told| {
            profile.add(recording, |time| told.has(time, time));
            Ok(())
        })?;
    }
    if arguments.samples && !arguments.json {
        return print(|out| samples(out, profile));
    }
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
    let report = Report { samples: arguments.samples.then(|| profile.functions()), ..merger.finish() };
    if report.untimed_calls > 0 {
        note(format!(
            "{} were counted and not timed: the probes had no room for so many threads, frames or functions",
            counted(report.untimed_calls, "call")
        ));
    }
    if arguments.json { print_json(&report) } else { print(|out| table(out, &report)) }
}

fn samples(out: &mut impl Write, profile: Profile) -> io::Result<()> {
    let (count, time) = (profile.samples, profile.time);
    if count == 0 {
        return writeln!(out, "No samples: the program hardly ran, or they were off or not allowed.");
    }
    writeln!(out, "{:>7} {:>7}  function", "self", "total")?;
    for function in profile.functions() {
        let [own, total] = [function.self_ns, function.total_ns].map(|part| 100.0 * part.0 as f64 / time.0 as f64);
        writeln!(out, "{own:>6.2}% {total:>6.2}%  {}", with_module(&function.name, &function.module))?;
    }
    writeln!(out, "\n{} stand for {time} of CPU time.", counted(count, "sample"))
}

fn rows(
    out: &mut impl Write,
    [count, what]: [&str; 2],
    rows: &[Function],
    name: impl Fn(&Function) -> String,
) -> io::Result<()> {
    writeln!(out, "{count:>15} {:>9} {:>9} {:>9} {:>9} {:>9}  {what}", "total", "p50", "p99", "p99.9", "max")?;
    for row in rows {
        write!(out, "{:>15}", grouped(row.calls))?;
        for time in [row.total_ns, row.p50_ns, row.p99_ns, row.p999_ns, row.max_ns] {
            if row.timed_calls == 0 { write!(out, " {:>9}", "-") } else { write!(out, " {time:>9}") }?;
        }
        writeln!(out, "  {}{}", name(row), if row.retired { " [retired]" } else { "" })?;
    }
    Ok(())
}

fn table(out: &mut impl Write, report: &Report) -> io::Result<()> {
    rows(out, ["calls", "function"], &report.functions, |row| with_module(&row.name, &row.module))?;
    if !report.latencies.is_empty() {
        writeln!(out)?;
        rows(out, ["waits", "in the kernel"], &report.latencies, |row| Plain(&row.name).to_string())?;
    }
    if !report.locks.is_empty() {
        writeln!(out, "\n{:>15} {:>9} {:>9}  most contended locks", "waits", "total", "max")?;
    }
    for lock in report.locks.iter().take(LOCKS_SHOWN) {
        write!(
            out,
            "{:>15} {:>9} {:>9}  {} in process {}",
            grouped(lock.waits),
            lock.total_ns,
            lock.max_ns,
            lock.address,
            lock.pid
        )?;
        lock.function.iter().try_for_each(|function| write!(out, ", waited for longest in {}", Plain(function)))?;
        writeln!(out)?;
    }

    writeln!(out, "\nTracing took an estimated {:.1}% of the CPU time.", 100.0 * report.overhead)?;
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
