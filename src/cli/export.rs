//! `slowcall export`: hands each recording to the exporter of a format, with what it takes to put them all on one
//! clock.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Result, bail};
use slowcall_analysis::index::functions::FunctionTable;
use slowcall_analysis::index::recording::RecordingIndex;
use slowcall_analysis::requests::{AlignedRequests, Hop, LegStore, SlowestRequests};
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Recording, folder};
use slowcall_instrument::elf::debug::DebugSearch;
use tracing::warn;

use super::DEFAULT_RECORDING;
use super::common::{output, recordings};
use crate::export::{
    self, Chrome, Ctf, ExportSource, Exporter, Flows, Otlp, Parquet, Perfetto, Sender, dot, folded, pprof,
};

/// This many of the slowest requests have their hops drawn as flows.
const MAX_LINKED_REQUESTS: usize = 10_000;

/// Write the kept calls or the stalls in a format that another tool opens
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  slowcall export --format perfetto -o trace.pftrace\n  slowcall export --format otlp snapshots -o http://localhost:4318"
)]
pub struct Arguments {
    /// Recordings, or flight recorders' folders
    #[arg(value_name = "FILE", default_value = DEFAULT_RECORDING)]
    files: Vec<PathBuf>,
    #[arg(long, ignore_case = true)]
    format: Format,
    /// The file or folder to write; - is standard output. For otlp also a URL, by default OTEL_EXPORTER_OTLP_ENDPOINT
    #[arg(short, long, value_name = "OUT", required_if_eq_any = NEED_OUTPUT.map(|format| ("format", format)))]
    output: Option<PathBuf>,
}

const NEED_OUTPUT: [&str; 7] = ["perfetto", "chrome", "folded", "pprof", "dot", "ctf", "parquet"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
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
    /// Each stall as OpenTelemetry spans, in JSON Lines or sent by HTTP
    Otlp,
    /// Tables of calls, histograms and stalls, added to a folder, for DuckDB and Spark
    Parquet,
}

pub fn run(Arguments { files, format, output }: &Arguments, debug: &DebugSearch) -> Result<()> {
    let export_all = |exporter: Box<dyn Exporter + '_>| export_all(exporter, *format, files, debug);
    let url = output.as_ref().and_then(|path| path.to_str()).filter(|text| export::is_url(text));
    let Some(path) = output.as_ref().filter(|_| url.is_none()) else {
        if *format != Format::Otlp {
            bail!("only otlp can be sent to a URL; name a file or a folder");
        }
        return export_all(Box::new(Otlp::to_endpoint(Sender::new(url)?, recordings::hop_follower(files, debug))?));
    };
    match format {
        Format::Perfetto => output::file(path, |out| export_all(Box::new(Perfetto::new(out)))),
        Format::Chrome => output::file(path, |out| export_all(Box::new(Chrome::new(out)?))),
        Format::Folded => output::file(path, |out| export_all(folded(out))),
        Format::Pprof => output::file(path, |out| export_all(pprof(out))),
        Format::Dot => output::file(path, |out| export_all(dot(out))),
        Format::Ctf => output::folder(path, Ctf::is_own_file, |folder| export_all(Box::new(Ctf::new(folder)))),
        Format::Otlp => {
            output::file(path, |out| export_all(Box::new(Otlp::to_file(out, recordings::hop_follower(files, debug))?)))
        }
        Format::Parquet if path.as_os_str() == "-" => bail!("the tables are several files; name a folder"),
        Format::Parquet => output::with_path(path, export_all(Box::new(Parquet::new(path)))),
    }
}

fn export_all(
    mut exporter: Box<dyn Exporter + '_>,
    format: Format,
    paths: &[PathBuf],
    debug: &DebugSearch,
) -> Result<()> {
    let mut paths = paths.to_vec();
    if format == Format::Parquet {
        let summaries = Vec::from_iter(paths.iter().map(|path| path.join(folder::SUMMARY)).filter(|it| it.exists()));
        paths.extend(summaries);
    }
    let files: Vec<PathBuf> = recordings::files(&paths).into_iter().flatten().collect();
    let needs_alignment =
        format == Format::Perfetto || (matches!(format, Format::Chrome | Format::Ctf) && files.len() > 1);
    let (placements, unaligned) =
        (if needs_alignment { place_on_one_clock(&files) } else { HashMap::new() }, Placement::default());
    let mut has_calls = matches!(format, Format::Otlp | Format::Parquet);
    recordings::each(&paths, debug, |file, recording, previous| {
        let (functions, timeline) = (FunctionTable::new(recording), recording.timeline());
        let index = RecordingIndex::new(recording, &functions, &timeline);
        let label =
            if files.len() > 1 { format!("{}:{}", recording.start.host, file.display()) } else { String::new() };
        let since =
            recording.start.flight.as_ref().map_or(Nanos(0), |flight| flight.complete_from_ns).max(previous.end());
        has_calls |= timeline.call_chunks() > 0;
        let Placement { shift, flows } = placements.get(file).unwrap_or(&unaligned);
        Ok(exporter.add(&ExportSource {
            index: &index,
            label: &label,
            shift: *shift,
            since,
            was_in_previous: &|time| previous.covers(time),
            flows,
        })?)
    })?;
    if !has_calls {
        warn!("the export is empty: no call was kept one by one; `slowcall report` has the histograms");
    }
    Ok(exporter.finish()?)
}

/// Where a recording goes on a timeline that it shares with others.
#[derive(Default)]
struct Placement {
    /// Added to the recording's times, this puts them on the clock that is furthest ahead.
    shift: Nanos,
    flows: Rc<Flows>,
}

/// Aligns the files' clocks for the time of the slowest request, or without requests by the wall clocks.
fn place_on_one_clock(files: &[PathBuf]) -> HashMap<PathBuf, Placement> {
    // The export itself warns of a file that can't be read.
    let open = |file: &PathBuf| Recording::open(file).or_log(format_args!("align the clock of {}", file.display()));
    let recordings = || files.iter().filter_map(|file| Some((file, open(file)?)));
    let (mut slowest, mut store) = (SlowestRequests::new(MAX_LINKED_REQUESTS), LegStore::default());
    recordings().for_each(|(_, recording)| slowest.add(&recording));
    let ids = Vec::from_iter(slowest.take().into_iter().map(|listed| listed.id));
    let (target, others) = (ids.first().cloned().unwrap_or_default(), HashSet::from_iter(ids));
    recordings().for_each(|(file, recording)| store.add(file, &recording, &target, &others));

    let aligned = AlignedRequests::new(&store, &target);
    let mut flows = vec![Flows::new(); store.runs.len()];
    for (Hop { sent, received }, number) in aligned.hops().into_iter().zip(0..) {
        flows[sent.run].entry((sent.thread, sent.time)).or_default().sent.push(number);
        flows[received.run].entry((received.thread, received.time)).or_default().received.push(number);
    }
    let flows = Vec::from_iter(flows.into_iter().map(Rc::new));
    let ahead = aligned.clocks.iter().map(|clock| clock.offset).max().unwrap_or(0);
    let placement = |run: usize| Placement {
        shift: Nanos((ahead - aligned.clocks[run].offset).try_into().unwrap_or(u64::MAX)),
        flows: flows[run].clone(),
    };
    store.files.iter().map(|(file, run)| (file.clone(), placement(*run))).collect()
}
