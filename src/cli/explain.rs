//! `slowcall explain`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::{DEFAULT_RECORDING, print, print_json, reading};
use crate::analysis::explain::{self, Cause, Explanation, FACTOR, Focus, MIN_CALLS, MIN_EXCESS, Part, Stall};
use crate::analysis::rows::{Row, Rows};
use crate::base::pattern::Pattern;
use crate::base::text::{Plain, counted, grouped, local_time};
use crate::binary::debug::Search;
use crate::format::{Call, End};
use crate::record::shortfall;

const STALLS_SHOWN: usize = 3;
/// A longer path is wrapped.
const PATH_WIDTH: usize = 72;

/// Find the calls that ran far longer than usual, and show where their time went
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slowcall explain --function 'handle_*'")]
pub struct Arguments {
    /// A recording, or a flight recorder's folder
    #[arg(default_value = DEFAULT_RECORDING)]
    pub file: PathBuf,
    /// Look for stalls only among the calls of functions that match GLOB or GLOB@MODULE
    #[arg(long, value_name = "GLOB")]
    pub function: Option<Pattern>,
    /// Print JSON, with every kind of stall
    #[arg(long)]
    pub json: bool,
}

pub fn run(arguments: &Arguments, debug: &Search) -> Result<()> {
    let (mut explanation, mut called) = (Explanation::default(), BTreeSet::new());
    let mut is_any_chosen = arguments.function.is_none();
    reading::each(&arguments.file, debug, |recording, told| {
        let rows = Rows::new(recording);
        let is_chosen = |row: &Row| {
            row.tally.calls() > 0
                && arguments.function.as_ref().is_none_or(|pattern| pattern.matches(&row.name, &row.module))
        };
        is_any_chosen |= rows.iter().any(is_chosen);
        called.extend(rows.iter().filter(|row| !is_any_chosen && row.tally.calls() > 0).map(|row| row.name.clone()));
        let focus = Focus::Functions { is_chosen: &|id| is_chosen(&rows[id]), is_told: &|call| told.has(call) };
        explanation.merge(explain::explain(recording, &rows, focus));
        Ok(())
    })?;
    if let Some(pattern) = arguments.function.as_ref().filter(|_| !is_any_chosen) {
        bail!("of those that were called, {}", pattern.no_match(called.iter()));
    }
    if arguments.json { print_json(&explanation) } else { print(|out| tell(out, &explanation)) }
}

/// The explanation of one call, stall or not, for people.
pub fn one_call(file: &Path, call: &Call, debug: &Search) -> Result<String> {
    let recording = reading::open(file, debug)?;
    let mut text = Vec::new();
    tell(&mut text, &explain::explain(&recording, &Rows::new(&recording), Focus::Call(*call)))?;
    if let Some(flight) = recording.start.flight.as_ref().filter(|flight| flight.whole_ns > call.start) {
        write!(text, "\nCalls are missing: {}.", shortfall(flight).unwrap_or_default())?;
    }
    Ok(String::from_utf8_lossy(&text).into())
}

fn tell(out: &mut impl Write, explanation: &Explanation) -> io::Result<()> {
    if explanation.stalls.is_empty() {
        writeln!(
            out,
            "No stall: of the functions with {MIN_CALLS} calls or more, none had a call that took {FACTOR} times its"
        )?;
        writeln!(out, "median and {MIN_EXCESS} more, other than by waiting for work.")?;
        if !explanation.slowest.is_empty() {
            writeln!(out, "\n{:>9} {:>9}  function", "slowest", "typical")?;
        }
        return explanation
            .slowest
            .iter()
            .try_for_each(|(name, max, typical)| writeln!(out, "{max:>9} {typical:>9}  {}", Plain(name)));
    }
    for (index, stall) in explanation.stalls.iter().take(STALLS_SHOWN).enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        headline(out, stall)?;
        for (index, part) in stall.causes.iter().enumerate() {
            cause(out, part, &stall.causes[..index])?;
        }
    }
    if let more @ 1.. = explanation.stalls.len().saturating_sub(STALLS_SHOWN) {
        writeln!(out, "\n--json also lists {} of stall.", counted(more as u64, "lesser kind"))?;
    }
    Ok(())
}

fn headline(out: &mut impl Write, stall: &Stall) -> io::Result<()> {
    let took = match stall.end {
        End::Return | End::Tail => "took",
        End::Unwound => "was unwound within",
        End::Open => "had not ended after",
    };
    write!(out, "{} {took} {}, ", Plain(&stall.function), stall.duration_ns)?;
    if stall.typical_ns.0 == 0 {
        writeln!(out, "and has too few calls to have a typical time")?;
    } else if stall.duration_ns.0 < stall.typical_ns.0.saturating_mul(2) {
        writeln!(out, "and typically takes {}", stall.typical_ns)?;
    } else if stall.typical_of == stall.function {
        // The typical time is known to a few percent, so the ratio gets two digits.
        let ratio = stall.duration_ns.0 / stall.typical_ns.0.max(1);
        let unit = 10u64.pow(ratio.max(10).ilog10() - 1);
        writeln!(
            out,
            "{} times its typical {}",
            grouped(ratio.saturating_add(unit / 2) / unit * unit),
            stall.typical_ns
        )?;
    } else {
        writeln!(out, "nearly all in {}, which typically takes {}", Plain(&stall.typical_of), stall.typical_ns)?;
    }

    write!(out, "  thread {}", stall.id.tid)?;
    if !stall.thread.is_empty() {
        write!(out, " ({})", Plain(&stall.thread))?;
    }
    if let Some(time) = stall.unix_ns {
        write!(out, ", {}", local_time(time))?;
    }
    if stall.count > 1 {
        write!(out, ", the worst of {} alike", grouped(stall.count))?;
    }
    writeln!(out, "\n")
}

fn cause(out: &mut impl Write, part: &Part, earlier: &[Part]) -> io::Result<()> {
    let label = match part.cause {
        Cause::Unknown => "cause unknown",
        Cause::Tracer => return writeln!(out, "{:>9}  paused by slowcall", part.ns),
    };
    // A path is shown from where it leaves those above it.
    let shared = |other: &Part| part.path.iter().zip(&other.path).take_while(|(a, b)| a.function == b.function).count();
    let elided = earlier.iter().map(shared).max().filter(|&shared| shared > 2).map_or(0, |shared| shared - 1);
    let names = part.path[elided..].iter().map(|frame| Plain(&frame.function).to_string());
    let mut lines = vec![String::new()];
    for name in (elided > 0).then(|| "…".to_owned()).into_iter().chain(names) {
        match lines.last_mut() {
            Some(line) if line.is_empty() => *line = name,
            Some(line) if line.len() + name.len() <= PATH_WIDTH => *line += &format!(" > {name}"),
            _ => lines.push(format!("> {name}")),
        }
    }
    let lead = format!("{:>9}  {label}  ", part.ns);
    write!(out, "{lead}{}", lines.join(&format!("\n{:indent$}", "", indent = lead.chars().count() + 2)))?;

    // The user's own code is what they can look up.
    let own = part.path.iter().rfind(|frame| frame.module == part.path[0].module);
    if let Some((file, line)) = own.and_then(|frame| frame.file.as_ref().zip(frame.line)) {
        write!(out, "  ({}:{line})", Plain(Path::new(file).file_name().unwrap_or_default().to_string_lossy()))?;
    }
    writeln!(out)
}
