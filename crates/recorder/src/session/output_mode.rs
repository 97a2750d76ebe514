//! What becomes of the calls: one recording, a flight recorder's snapshots, or a snapshot of each function's slowest.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallStats, FunctionId, Start, Summary};
use tracing::{debug, warn};

use super::control::{LiveFunction, LiveStats};
use crate::flight::{FlightRecorder, SlowestCalls, SnapshotCounts};
use crate::image::StatsByFunction;
use crate::options::selection::TraceChoice;
use crate::options::{Keep, Options};
use crate::output::file::OutputFile;
use crate::output::limited_file::LimitedFile;
use crate::output::sink::RecordingSink;
use crate::output::writer::RecordingWriter;
use crate::periodic::Periodic;
use crate::sys::signals;
use crate::tracer::Tracer;

/// A killed recorder leaves histograms that are at most this old.
const MAX_SUMMARY_AGE: Duration = Duration::from_secs(60);
const LINES_EVERY: Duration = Duration::from_secs(1);
/// How long after the event loop's end source lines are still awaited, if the program has ended by itself.
const LINES_TIMEOUT: Duration = Duration::from_secs(10);
/// The same after Ctrl-C or `--duration`.
const SHORT_LINES_TIMEOUT: Duration = Duration::from_millis(600);
/// How long source lines are awaited even if restoring the processes has used up the timeout.
const MIN_LINES_WAIT: Duration = Duration::from_millis(150);

pub enum OutputMode {
    Recording { file: OutputFile, began: Instant, summary: Periodic, lines: Periodic },
    Flight(Box<FlightRecorder>),
    Slowest(SlowestCalls),
}

/// How a run has ended.
pub struct RecordOutcome {
    /// The launched command's exit status, or zero if there is none.
    pub status: u8,
    pub summary: Summary,
    /// How many calls, and how many hits of tracepoints, the recording has.
    pub kept_calls: u64,
    pub kept_hits: u64,
    /// How many snapshots were written. None unless the run was a flight recorder's.
    pub snapshots: Option<u64>,
    /// Whether the recording ends early, or a flight recorder's last summary is missing.
    pub has_write_failed: bool,
    /// Whether every process could be restored.
    pub is_restored: bool,
}

impl OutputMode {
    /// Creates the output file or folder. Also returns the sink that the tracer is to write to.
    pub fn begin(options: &Options, start: &Start) -> Result<(Self, RecordingSink)> {
        let output_mode = match options.keep {
            Keep::Everything => {
                let (file, handle) = OutputFile::create(&options.output)?;
                let writer = RecordingWriter::new(LimitedFile::new(handle, options.max_size), start)
                    .inspect_err(|_| file.roll_back())
                    .with_context(|| format!("can't write the recording to {}", options.output.display()))?;
                let (summary, lines) = (Periodic::after(Duration::from_secs(1)), Periodic::after(LINES_EVERY));
                return Ok((
                    Self::Recording { file, began: Instant::now(), summary, lines },
                    RecordingSink::Stream(writer.into()),
                ));
            }
            Keep::Outliers { count, before } => Self::Flight(FlightRecorder::new(options, count, before)?.into()),
            Keep::Slowest => Self::Slowest(SlowestCalls::new()),
        };
        Ok((output_mode, RecordingSink::Memory(Box::default())))
    }

    /// Puts back what was at the output's path, when tracing could not begin.
    pub fn roll_back(&self) {
        match self {
            Self::Recording { file, .. } => file.roll_back(),
            Self::Flight(flight) => flight.roll_back(),
            Self::Slowest(_) => {}
        }
    }

    /// To be called in every round of the event loop.
    pub fn poll(&mut self, tracer: &mut Tracer) {
        match self {
            Self::Recording { began, summary, .. } if summary.is_due() => {
                let so_far = tracer.summary();
                tracer.output.write_summary(&tracer.registry, &so_far);
                *summary = Periodic::after(began.elapsed().min(MAX_SUMMARY_AGE));
            }
            Self::Recording { lines, .. } => {
                if let Some(began) = lines.begin() {
                    tracer.output.add_source_lines(&tracer.registry);
                    lines.repeat(began, LINES_EVERY);
                }
            }
            Self::Flight(flight) => flight.poll(tracer),
            Self::Slowest(slowest_calls) => slowest_calls.poll(tracer),
        }
    }

    /// Writes the snapshot that the user has asked for, and returns its path or why there is none.
    pub fn snapshot(&mut self, tracer: &mut Tracer) -> Result<PathBuf, String> {
        match self {
            Self::Flight(flight) => flight.write_requested(tracer).map_err(|error| error.to_string()),
            _ => Err("it is not a flight recorder; start one with `slowcall record --when RULE`".into()),
        }
    }

    /// The statistics of all the functions that were called, or else of those that the user named, called or not.
    pub fn stats(&self, tracer: &mut Tracer, of_all: bool) -> LiveStats {
        let (began, mut summary) = (Instant::now(), tracer.summary());
        let mut stats: StatsByFunction = std::mem::take(&mut summary.functions).into_iter().collect();
        let retired = stats.values().filter(|stats| stats.retired).count() as u64;
        let calls = stats.values().map(CallStats::calls).fold(0, u64::saturating_add);
        if !of_all {
            stats = named_functions(tracer).map(|id| (id, stats.get(&id).cloned().unwrap_or_default())).collect();
        }
        let mut by_name: BTreeMap<(String, String), LiveFunction> = BTreeMap::new();
        for (function, stats) in stats {
            let Some((binary, index)) = tracer.registry.locate(function) else { continue };
            let waits_for_event = binary.functions[index].wait.is_some_and(|wait| wait.is_for_event());
            let (module, name) = (binary.name.clone(), tracer.registry.name(function));
            let blank = LiveFunction {
                name: name.clone(),
                module: module.clone(),
                stats: CallStats::default(),
                waits_for_event,
                slowest: None,
            };
            let figure = by_name.entry((module, name)).or_insert(blank);
            figure.stats.merge(&stats);
            if let Self::Slowest(slowest_calls) = self {
                let candidates = figure.slowest.take().into_iter().chain(slowest_calls.get(function).cloned());
                figure.slowest = candidates.max_by_key(|slowest| slowest.call.duration);
            }
        }
        let counts = if let Self::Flight(flight) = self { flight.counts() } else { SnapshotCounts::default() };
        let functions = by_name.into_values().collect();
        LiveStats {
            functions,
            summary,
            calls,
            retired,
            snapshots: counts.written,
            failed_snapshots: counts.failed,
            took: began.elapsed(),
        }
    }

    /// Restores the processes, and writes what is left to write.
    pub fn finish(mut self, mut tracer: Tracer) -> RecordOutcome {
        let deadline = lines_deadline(&tracer);
        if let Self::Flight(flight) = &mut self {
            flight.finish_pending(&mut tracer);
        }
        let is_restored = tracer.stop();
        let summary = tracer.summary();
        tracer.warn_of_excess(&summary);
        let mut outcome = RecordOutcome {
            status: 0,
            summary,
            kept_calls: 0,
            kept_hits: 0,
            snapshots: None,
            has_write_failed: false,
            is_restored,
        };
        if let Self::Flight(flight) = &mut self {
            outcome.snapshots = Some(flight.counts().written);
            outcome.has_write_failed = flight.write_summary(&mut tracer).or_log("write the last summary").is_none();
        }
        end_recording(tracer, &mut outcome, deadline);
        outcome
    }
}

/// The timed functions that the user named, in an option or in a rule.
fn named_functions(tracer: &Tracer) -> impl Iterator<Item = FunctionId> {
    let in_options = tracer.registry.binaries.iter().flat_map(|binary| {
        let is_named = |&index: &usize| binary.choices[index] == TraceChoice::Named && binary.is_timed(index);
        (0..binary.functions.len()).filter(is_named).map(|index| binary.function_id(index))
    });
    in_options.chain(tracer.triggers.watched())
}

/// Writes the recording's last summary and its index, if there is a recording, and adds to `outcome` how that went.
fn end_recording(mut tracer: Tracer, outcome: &mut RecordOutcome, lines_deadline: impl FnMut() -> Instant) {
    let (began, path) = (Nanos::now(), tracer.options().output.display().to_string());
    let Some((mut writer, mut symbolizer)) = tracer.output.into_writer() else { return };
    writer.context.clock.push(tracer.clock.adjust());
    (outcome.kept_calls, outcome.kept_hits) = (writer.kept_calls, writer.kept_hits);
    match writer.end(&tracer.registry, &mut symbolizer, &outcome.summary, lines_deadline) {
        Ok(ended) => {
            debug!("stopping: finding the last source lines and ending {path} took {}", Nanos::now() - began);
            outcome.kept_calls -= ended.unwritten.calls;
            if let Some(why) = ended.out_of_room {
                warn!("tracing has stopped, and {path} ends here: {why}");
            }
            if ended.lacks_lines {
                warn!("some source lines could not be read in time; --debug-dir adds them later");
            }
        }
        Err(error) => {
            warn!("can't write to {path}: {error}; tracing has stopped, and what was written can be read");
            outcome.has_write_failed = true;
        }
    }
}

/// A function that says until when to wait for source lines. Ctrl-C during the wait brings that time forward.
fn lines_deadline(tracer: &Tracer) -> impl FnMut() -> Instant + use<> {
    let elapsed = Nanos::now() - tracer.output.start().time_ns;
    let is_time_up = tracer.options().duration.is_some_and(|duration| elapsed >= duration);
    let (began, mut earliest) = (Instant::now(), None);
    move || {
        let timeout = if is_time_up || signals::is_stop_requested() { SHORT_LINES_TIMEOUT } else { LINES_TIMEOUT };
        (began + timeout).max(*earliest.get_or_insert_with(|| Instant::now() + MIN_LINES_WAIT))
    }
}
