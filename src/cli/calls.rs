//! `slowcall calls`: lists the kept calls as a tree, or the hits and spans.

use std::fmt;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use slowcall_analysis::index::call_index::{CallIndex, CallVisitor};
use slowcall_analysis::index::coroutines::Resumptions;
use slowcall_analysis::index::functions::FunctionTable;
use slowcall_analysis::index::intervals::HasInterval;
use slowcall_analysis::index::probe_events::{self, CaptureReader, CapturedValues};
use slowcall_format::base::text::Escaped;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd};
use slowcall_instrument::elf::debug::DebugSearch;
use tracing::warn;

use super::common::recordings;
use super::{DEFAULT_RECORDING, Out, print};

/// A call that lies deeper is not indented further, and has its depth shown as a number.
const MAX_INDENT: usize = 40;

/// List the calls that were kept one by one, as a tree, in the order in which they began
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slowcall calls | less")]
pub struct Arguments {
    /// A recording, or a flight recorder's folder
    #[arg(default_value = DEFAULT_RECORDING)]
    file: PathBuf,
    /// List the hits of tracepoints and marks, the spans, and what eBPF programs sent, instead
    #[arg(long)]
    events: bool,
    /// Print a line of JSON for each
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct JsonCall<'a> {
    id: u64,
    parent: Option<u64>,
    function: &'a str,
    pid: u32,
    tid: u32,
    start_ns: Nanos,
    duration_ns: Nanos,
    end: &'static str,
    /// Present if the function was light, so that the call may have begun about this much earlier.
    #[serde(skip_serializing_if = "Option::is_none")]
    tick_ns: Option<Nanos>,
    #[serde(skip_serializing_if = "CapturedValues::is_empty")]
    values: CapturedValues,
}

struct CallPrinter<'a> {
    out: &'a mut Out,
    functions: &'a FunctionTable,
    captures: CaptureReader<'a>,
    resumptions: Resumptions<'a>,
    json: bool,
    /// The start of the first call that was printed, from which the times count.
    first_start: Option<Nanos>,
    /// How many calls have been printed, which is the next call's id.
    printed: u64,
    result: io::Result<()>,
}

pub fn run(arguments: &Arguments, debug: &DebugSearch) -> Result<()> {
    if arguments.events {
        return events(arguments, debug);
    }
    let (mut first_start, mut printed, mut needs_heading) = (None, 0, !arguments.json);
    recordings::each(std::slice::from_ref(&arguments.file), debug, |_, recording, previous| {
        let (functions, timeline) = (FunctionTable::new(recording), recording.timeline());
        let call_index = CallIndex::new(recording, &timeline);
        print(|out| {
            if std::mem::take(&mut needs_heading) {
                writeln!(out, "{:>14} {:>8} {:>9}  function", "start (s)", "thread", "duration")?;
            }
            let mut printer = CallPrinter {
                out,
                functions: &functions,
                captures: CaptureReader::new(recording, &timeline),
                resumptions: Resumptions::new(recording, &timeline),
                json: arguments.json,
                first_start,
                printed,
                result: Ok(()),
            };
            call_index.walk(|call| !previous.covers(call.interval()), &mut printer);
            (first_start, printed) = (printer.first_start, printer.printed);
            printer.result
        })
    })
    .map(drop)
}

fn events(arguments: &Arguments, debug: &DebugSearch) -> Result<()> {
    let mut first_time = None;
    recordings::each(std::slice::from_ref(&arguments.file), debug, |_, recording, previous| {
        let (functions, timeline) = (FunctionTable::new(recording), recording.timeline());
        let hits = probe_events::hits(recording, &timeline, &functions);
        let mut hits = hits.filter(|hit| !previous.covers(hit.interval()));
        print(|out| {
            hits.try_for_each(|hit| {
                if first_time.is_none() && !arguments.json {
                    writeln!(out, "{:>14} {:>8}  event", "time (s)", "thread")?;
                }
                let time = hit.time_ns - *first_time.get_or_insert(hit.time_ns);
                if !arguments.json {
                    return writeln!(out, "{} {:>8}  {hit}", Seconds(time), hit.thread.tid);
                }
                serde_json::to_writer(&mut *out, &hit)?;
                writeln!(out)
            })
        })
    })?;
    if first_time.is_none() {
        warn!("there are no events; they come from --usdt, from marks and from eBPF programs");
    }
    Ok(())
}

/// Shows a time in seconds, to the microsecond, in a column of a fixed width.
struct Seconds(Nanos);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(Nanos(time)) = self;
        write!(f, "{:>7}.{:06}", time / 1_000_000_000, time / 1000 % 1_000_000)
    }
}

impl CallPrinter<'_> {
    fn print(&mut self, call: &Call, callers: &[(Call, u64)]) -> io::Result<()> {
        let function = &self.functions.of(call).name;
        let values = self.captures.of(call);
        let was_suspended = self.resumptions.was_suspended(call, self.printed);
        let resumed = self.resumptions.parent(call, callers.last().map(|(caller, _)| caller));
        if self.json {
            let parent = resumed.map(|(id, _)| id).or(callers.last().map(|&(_, id)| id));
            let (pid, tid) = (call.thread.pid, call.thread.tid);
            let line = JsonCall {
                id: self.printed,
                parent,
                function,
                pid,
                tid,
                start_ns: call.start,
                duration_ns: call.duration,
                end: if was_suspended { "suspended" } else { call.end.name() },
                tick_ns: self.functions.of(call).stats.light.map(|light| light.tick_ns),
                values,
            };
            serde_json::to_writer(&mut *self.out, &line)?;
            return writeln!(self.out);
        }
        let start = Seconds(call.start - *self.first_start.get_or_insert(call.start));
        let indent = 2 * callers.len().min(MAX_INDENT);
        write!(self.out, "{start} {:>8} {:>9}  {:indent$}", call.thread.tid, call.duration, "")?;
        if callers.len() > MAX_INDENT {
            write!(self.out, "[{}] ", callers.len() + 1)?;
        }
        let end = match call.end {
            CallEnd::Return => "",
            CallEnd::Tail => "  (then jumped to untraced code)",
            CallEnd::Unwound if was_suspended => "  (suspended, and resumed later)",
            CallEnd::Unwound => "  (unwound)",
            CallEnd::Open => "  (still open)",
        };
        write!(self.out, "{}{values}{end}", Escaped(function))?;
        match resumed {
            Some((_, caller)) => {
                writeln!(self.out, "  (called by {})", Escaped(&self.functions[self.functions.key(caller)].name))
            }
            None => writeln!(self.out),
        }
    }
}

impl CallVisitor for CallPrinter<'_> {
    /// The call's id.
    type State = u64;

    fn enter(&mut self, call: &Call, callers: &mut [(Call, u64)]) -> ControlFlow<(), u64> {
        self.result = self.print(call, callers);
        self.printed += 1;
        if self.result.is_ok() { ControlFlow::Continue(self.printed - 1) } else { ControlFlow::Break(()) }
    }
}
