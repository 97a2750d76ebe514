//! `slowcall export`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{DEFAULT_RECORDING, output, reading};
use crate::analysis::rows::Rows;
use crate::analysis::survey::Survey;
use crate::base::text::note;
use crate::base::units::Nanos;
use crate::binary::debug::Search;
use crate::export::{self, Chrome, Ctf, Exporter, Perfetto, Source};
use crate::format::Recording;

/// Two recordings whose clocks began closer than this have the same clock.
const SAME_CLOCK: u64 = 10_000;

/// Write the kept calls in a format that another tool opens
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slowcall export --format perfetto -o trace.pftrace")]
pub struct Arguments {
    /// Recordings, or flight recorders' folders
    #[arg(value_name = "FILE", default_value = DEFAULT_RECORDING)]
    files: Vec<PathBuf>,
    #[arg(long, ignore_case = true)]
    format: Format,
    /// The file or folder to write; - is standard output
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A timeline with thread states and wake-ups, for Perfetto
    Perfetto,
    /// A timeline in JSON, for speedscope and chrome://tracing
    Chrome,
    /// Stacks weighted by their own nanoseconds, for flame graphs
    Folded,
    /// A profile of calls and their time, for pprof
    Pprof,
    /// The call graph with latencies, for Graphviz
    Dot,
    /// A folder in the Common Trace Format, for babeltrace2
    Ctf,
}

pub fn run(arguments: &Arguments, debug: &Search) -> Result<()> {
    let (path, feed) = (&arguments.output, |exporter: Box<dyn Exporter + '_>| feed(exporter, &arguments.files, debug));
    match arguments.format {
        Format::Perfetto => output::file(path, |out| feed(Box::new(Perfetto::new(out)))),
        Format::Chrome => output::file(path, |out| feed(Box::new(Chrome::new(out)?))),
        Format::Folded => output::file(path, |out| feed(export::folded(out))),
        Format::Pprof => output::file(path, |out| feed(export::pprof(out))),
        Format::Dot => output::file(path, |out| feed(export::dot(out))),
        Format::Ctf => output::folder(path, Ctf::makes, |folder| feed(Box::new(Ctf::new(folder)))),
    }
}

fn feed(mut exporter: Box<dyn Exporter + '_>, paths: &[PathBuf], debug: &Search) -> Result<()> {
    let files: Vec<PathBuf> = reading::files(paths).into_iter().flatten().collect();
    let (shifts, mut has_calls) = (if files.len() > 1 { shifts(&files) } else { HashMap::new() }, false);
    reading::each(paths, debug, |file, recording, told| {
        let (rows, timeline) = (Rows::new(recording), recording.timeline());
        let survey = Survey::new(recording, &rows, &timeline);
        let label =
            if files.len() > 1 { format!("{}:{}", recording.start.host, file.display()) } else { String::new() };
        let since = recording.start.flight.as_ref().map_or(Nanos(0), |flight| flight.whole_ns).max(told.until());
        has_calls |= timeline.call_chunks() > 0;
        Ok(exporter.add(&Source {
            survey: &survey,
            label: &label,
            shift: shifts.get(file).copied().unwrap_or_default(),
            since,
        })?)
    })?;
    if !has_calls {
        note("the export is empty: no call was kept one by one; `slowcall report` has the histograms");
    }
    Ok(exporter.finish()?)
}

/// What puts each recording on the clock that began first, going by their wall clocks.
fn shifts(files: &[PathBuf]) -> HashMap<&Path, Nanos> {
    let epoch = |file: &Path| Recording::open(file).ok()?.timeline().unix_ns(Nanos(0));
    let mut epochs: Vec<(i64, &Path)> = files.iter().filter_map(|file| Some((epoch(file)?, file.as_path()))).collect();
    epochs.sort_unstable();
    let clocks = epochs.chunk_by(|a, b| a.0.abs_diff(b.0) < SAME_CLOCK);
    clocks.flat_map(|same| same.iter().map(|&(_, file)| (file, Nanos(same[0].0.abs_diff(epochs[0].0))))).collect()
}
