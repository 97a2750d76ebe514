//! The Parquet tables `calls`, `histograms`, `requests`, `slow_requests` and `stalls`. Their columns are described in `docs/fleet.md`.

mod dataset_dir;
mod slow_requests;
mod table;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use parquet::file::metadata::KeyValue;
use slowcall_analysis::explain::{self, Stall};
use slowcall_analysis::index::call_index::CallVisitor;
use slowcall_analysis::index::probe_events::CaptureReader;
use slowcall_analysis::index::recording::RecordingIndex;
use slowcall_analysis::units::{Focus, Search};
use slowcall_format::base::histogram::{bounds, middle};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, CallStats, ExchangeStats, SnapshotReason};

use dataset_dir::DatasetDir;
use table::ColumnKind::{Number, NumberOrNull, Text, TextOrNull};
use table::{Cell, NULL, TableWriter, number};

use super::{ExportSource, Exporter};

/// The cells of the texts that every table's list of names begins with: the host, and the run or the recording.
const HOST: Cell = 0;
const SOURCE: Cell = 1;
/// The cell of the first name after those.
const FIRST_NAME: Cell = 2;

pub struct Parquet<'a> {
    folder: &'a Path,
    /// The folder is not created until there is a recording that can be read.
    dataset: Option<DatasetDir>,
}

impl<'a> Parquet<'a> {
    pub fn new(folder: &'a Path) -> Self {
        Self { folder, dataset: None }
    }
}

impl Exporter for Parquet<'_> {
    fn add(&mut self, ExportSource { index, .. }: &ExportSource<'_>) -> io::Result<()> {
        let dataset = self.dataset.take().map_or_else(|| DatasetDir::open(self.folder), Ok)?;
        let (dataset, run, until) =
            (self.dataset.insert(dataset), dataset_dir::run_name(index.recording), index.recording.summary.time_ns);
        dataset.put(dataset_dir::HISTOGRAMS, &run, until, |file, footer| histograms(index, &run, file, footer))?;
        dataset.put(dataset_dir::REQUESTS, &run, until, |file, footer| requests(index, &run, file, footer))?;

        // Snapshots overlap. A call belongs to the first snapshot that was exported with it, so that none is written
        // twice.
        let range = index.recording.start.flight.as_ref().map(|flight| match flight.reason {
            SnapshotReason::Summary => Interval::default(),
            _ => Interval::new(flight.wanted_from_ns, flight.taken_ns),
        });
        let mut others = range.map(|_| dataset.snapshots_of(&run).clone()).unwrap_or_default();
        if range.is_some_and(|range| others.contains(&range)) {
            return Ok(());
        }
        others.retain(|other| range.is_some_and(|range| other.end > range.start));
        let is_exported = |end: Nanos| others.iter().any(|other| (other.start..other.end).contains(&end));
        let name = range.map_or(run.clone(), |range| dataset_dir::snapshot_name(&run, range));
        dataset
            .put(dataset_dir::STALLS, &name, until, |file, footer| stalls(index, &run, &is_exported, file, footer))?;
        dataset.put(dataset_dir::SLOW_REQUESTS, &name, until, |file, footer| {
            slow_requests::write(index, &run, &is_exported, file, footer)
        })?;
        dataset
            .put(dataset_dir::CALLS, &name, until, |file, footer| calls(index, &name, &is_exported, file, footer))?;
        dataset.snapshots_of(&run).extend(range);
        Ok(())
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        Ok(())
    }
}

fn unix(index: &RecordingIndex<'_>, time: Nanos) -> Cell {
    index.timeline.unix_ns(time).unwrap_or(NULL)
}

/// The length of a tick, if the function was light.
fn tick(stats: &CallStats) -> Cell {
    stats.light.map_or(NULL, |light| number(light.tick_ns.0))
}

/// The least, the greatest and the middle duration of a histogram's bucket.
fn bucket_times(bucket: u16) -> [Cell; 3] {
    [bounds(bucket).0, bounds(bucket).1, middle(bucket)].map(|time| number(time.0))
}

fn histograms(index: &RecordingIndex<'_>, run: &str, file: &File, footer: KeyValue) -> io::Result<()> {
    let columns = [
        ("host", Text),
        ("run", Text),
        ("unix_ns", NumberOrNull),
        ("until_unix_ns", NumberOrNull),
        ("function", Text),
        ("module", Text),
        ("build_id", Text),
        ("min_ns", Number),
        ("max_ns", Number),
        ("duration_ns", Number),
        ("calls", Number),
        ("slowest_ns", Number),
        ("tick_ns", NumberOrNull),
    ];
    let recording = index.recording;
    let builds: HashMap<&str, &str> = recording.modules.values().map(|it| (&*it.name, &*it.build_id)).collect();
    // Each function has three names in a row: its own, its module's, and the module's build id.
    let names = index
        .functions
        .iter()
        .flat_map(|info| [&info.name, &info.module, builds.get(&*info.module).copied().unwrap_or_default()]);
    let mut table = TableWriter::new(file, columns, [&recording.start.host, run].into_iter().chain(names))?;
    let [from, to] = [recording.start.time_ns, recording.summary.time_ns].map(|time| unix(index, time));
    for (info, name) in index.functions.iter().zip((FIRST_NAME..).step_by(3)) {
        let (slowest, tick) = (number(info.stats.max().unwrap_or_default().0), tick(&info.stats));
        for &(bucket, calls) in info.stats.histogram.buckets() {
            let [min, max, middle] = bucket_times(bucket);
            table.push([
                HOST,
                SOURCE,
                from,
                to,
                name,
                name + 1,
                name + 2,
                min,
                max,
                middle,
                number(calls),
                slowest,
                tick,
            ])?;
        }
    }
    table.finish(footer)
}

fn requests(index: &RecordingIndex<'_>, run: &str, file: &File, footer: KeyValue) -> io::Result<()> {
    let columns = [
        ("host", Text),
        ("run", Text),
        ("unix_ns", NumberOrNull),
        ("until_unix_ns", NumberOrNull),
        ("listener", TextOrNull),
        ("peer", TextOrNull),
        ("label", TextOrNull),
        ("min_ns", Number),
        ("max_ns", Number),
        ("duration_ns", Number),
        ("calls", Number),
        ("slowest_ns", Number),
    ];
    let (start, summary) = (&index.recording.start, &index.recording.summary);
    let mut table = TableWriter::new(file, columns, [&start.host, run])?;
    let [from, to] = [start.time_ns, summary.time_ns].map(|time| unix(index, time));
    for (list, is_served) in [(&summary.requests, true), (&summary.dependencies, false)] {
        for ExchangeStats { server, label, stats } in list {
            let (server, label) = (table.text(server), table.text_or_null(label.as_deref()));
            let (listener, peer) = if is_served { (server, NULL) } else { (NULL, server) };
            let slowest = number(stats.max().unwrap_or_default().0);
            for &(bucket, calls) in stats.histogram.buckets() {
                let [min, max, middle] = bucket_times(bucket);
                table.push([
                    HOST,
                    SOURCE,
                    from,
                    to,
                    listener,
                    peer,
                    label,
                    min,
                    max,
                    middle,
                    number(calls),
                    slowest,
                ])?;
            }
        }
    }
    table.finish(footer)
}

fn stalls(
    index: &RecordingIndex<'_>,
    run: &str,
    is_exported: &dyn Fn(Nanos) -> bool,
    file: &File,
    footer: KeyValue,
) -> io::Result<()> {
    let columns = [
        ("host", Text),
        ("run", Text),
        ("function", TextOrNull),
        ("pid", Number),
        ("tid", Number),
        ("thread", Text),
        ("start_ns", Number),
        ("unix_ns", NumberOrNull),
        ("duration_ns", Number),
        ("typical_ns", Number),
        ("lost_ns", Number),
        ("end", Text),
        ("cause", Text),
        ("path", Text),
        ("resource", TextOrNull),
        ("other", TextOrNull),
        ("request", TextOrNull),
        ("tick_ns", NumberOrNull),
    ];
    let mut table = TableWriter::new(file, columns, [&index.recording.start.host, run])?;
    let mut push = |stall: Stall| {
        let row = [
            HOST,
            SOURCE,
            table.text_or_null(stall.function.as_deref()),
            stall.thread_id.pid.into(),
            stall.thread_id.tid.into(),
            table.text(&stall.thread),
            number(stall.start_ns.0),
            stall.unix_ns.unwrap_or(NULL),
            number(stall.duration_ns.0),
            number(stall.typical_ns.0),
            number(stall.lost_ns.0),
            table.text(stall.end.name()),
            table.text(&stall.cause.name()),
            table.text(&stall.cause_path.join(" > ")),
            table.text_or_null(stall.dominant_part().and_then(|part| part.resource.as_deref())),
            table.text_or_null(stall.dominant_part().and_then(|part| Some(&*part.other.as_ref()?.thread))),
            table.text_or_null(stall.marked_request.as_ref().map(|id| id.request())),
            stall.tick_ns.map_or(NULL, |tick| number(tick.0)),
        ];
        table.push(row)
    };
    let (focus, mut result) =
        (Focus::Search(Search { is_repeat: &|time| is_exported(time.end), ..Search::DEFAULT }), Ok(()));
    explain::for_each_stall(index, focus, |stall| {
        result = std::mem::replace(&mut result, Ok(())).and_then(|()| push(stall))
    });
    result.and_then(|()| table.finish(footer))
}

const ENDS: [CallEnd; 4] = [CallEnd::Return, CallEnd::Tail, CallEnd::Unwound, CallEnd::Open];

struct CallsWriter<'a> {
    table: TableWriter<&'a File, 13>,
    index: &'a RecordingIndex<'a>,
    captures: CaptureReader<'a>,
    /// How many calls have been written, which is the next call's id.
    count: Cell,
    result: io::Result<()>,
}

fn calls(
    index: &RecordingIndex<'_>,
    name: &str,
    is_exported: &(dyn Fn(Nanos) -> bool + Sync),
    file: &File,
    footer: KeyValue,
) -> io::Result<()> {
    let columns = [
        ("host", Text),
        ("recording", Text),
        ("id", Number),
        ("parent", NumberOrNull),
        ("function", Text),
        ("pid", Number),
        ("tid", Number),
        ("start_ns", Number),
        ("unix_ns", NumberOrNull),
        ("duration_ns", Number),
        ("end", Text),
        ("values", TextOrNull),
        ("tick_ns", NumberOrNull),
    ];
    let names = index.functions.iter().map(|info| &*info.name);
    let names = [&index.recording.start.host, name].into_iter().chain(ENDS.map(CallEnd::name)).chain(names);
    let captures = CaptureReader::new(index.recording, index.timeline);
    let mut calls =
        CallsWriter { table: TableWriter::new(file, columns, names)?, index, captures, count: 0, result: Ok(()) };
    index.call_index.walk(|call| call.end == CallEnd::Open || !is_exported(call.ended()), &mut calls);
    calls.result.and_then(|()| calls.table.finish(footer))
}

impl CallVisitor for CallsWriter<'_> {
    /// The call's id.
    type State = Cell;

    fn enter(&mut self, call: &Call, callers: &mut [(Call, Cell)]) -> ControlFlow<(), Cell> {
        let (id, values) = (self.count, self.captures.of(call));
        let name = FIRST_NAME + ENDS.len() as Cell + Cell::from(self.index.functions.key(call.function).0);
        let values =
            if values.is_empty() { NULL } else { self.table.text(&serde_json::to_string(&values).unwrap_or_default()) };
        self.count += 1;
        self.result = self.table.push([
            HOST,
            SOURCE,
            id,
            callers.last().map_or(NULL, |&(_, parent)| parent),
            name,
            call.thread.pid.into(),
            call.thread.tid.into(),
            number(call.start.0),
            unix(self.index, call.start),
            number(call.duration.0),
            FIRST_NAME + call.end as Cell,
            values,
            tick(&self.index.functions.of(call).stats),
        ]);
        if self.result.is_ok() { ControlFlow::Continue(id) } else { ControlFlow::Break(()) }
    }
}
