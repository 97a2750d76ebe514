//! The table `slow_requests`. Hosts export by themselves, so a row has the ids by which a query joins it to the row of the request
//! that it waited for.

use std::fs::File;
use std::io;

use parquet::file::metadata::KeyValue;
use slowcall_analysis::explain::slow_requests::{self, SlowRequest};
use slowcall_analysis::index::recording::RecordingIndex;
use slowcall_analysis::units::Search;
use slowcall_format::base::units::Nanos;

use super::table::ColumnKind::{Number, NumberOrNull, Text, TextOrNull};
use super::table::{TableWriter, number};
use super::{HOST, SOURCE, unix};

pub fn write(
    index: &RecordingIndex<'_>,
    run: &str,
    is_exported: &dyn Fn(Nanos) -> bool,
    file: &File,
    footer: KeyValue,
) -> io::Result<()> {
    let columns = [
        ("host", Text),
        ("run", Text),
        ("service", Text),
        ("listener", Text),
        ("label", TextOrNull),
        ("tid", Number),
        ("start_ns", Number),
        ("unix_ns", NumberOrNull),
        ("duration_ns", Number),
        ("lost_ns", Number),
        ("trace_id", TextOrNull),
        ("root_cause", Text),
        ("root_path", Text),
        ("peer", TextOrNull),
        ("sequence_id", TextOrNull),
        ("address_id", TextOrNull),
        ("awaited_sequence_id", TextOrNull),
        ("awaited_address_id", TextOrNull),
    ];
    let mut table = TableWriter::new(file, columns, [&index.recording.start.host, run])?;
    let mut push = |SlowRequest { request, lost, root_cause, root_path, dependency }| {
        let (timed, exchange) = (&request.timed, &request.timed.exchange);
        let [sequence_id, address_id] = request.stream_ids(true).map(|id| table.text_or_null(id.as_deref()));
        let awaited = dependency.as_ref().map(|dependency| dependency.stream_ids(false)).unwrap_or_default();
        let [awaited_sequence_id, awaited_address_id] = awaited.map(|id| table.text_or_null(id.as_deref()));
        let row = [
            HOST,
            SOURCE,
            table.text(index.process_name(timed.thread)),
            table.text(&exchange.server),
            table.text_or_null(exchange.label.as_deref()),
            timed.thread.tid.into(),
            number(timed.time.start.0),
            unix(index, timed.time.start),
            number(timed.time.duration().0),
            number(lost.0),
            table.text_or_null(exchange.traceparent.map(|ids| hex::encode(ids.trace_id)).as_deref()),
            table.text(&root_cause.name()),
            table.text(&root_path.join(" > ")),
            table.text_or_null(dependency.as_ref().map(|dependency| &*dependency.timed.exchange.server)),
            sequence_id,
            address_id,
            awaited_sequence_id,
            awaited_address_id,
        ];
        table.push(row)
    };
    let (search, mut result) = (Search { is_repeat: &|time| is_exported(time.end), ..Search::DEFAULT }, Ok(()));
    slow_requests::for_each(index, search, |slow| {
        result = std::mem::replace(&mut result, Ok(())).and_then(|()| push(slow))
    });
    result.and_then(|()| table.finish(footer))
}
