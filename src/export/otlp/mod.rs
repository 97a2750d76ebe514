//! OpenTelemetry: each stall as a span, with its causes as attributes and its long calls as children.

mod response;
mod sender;
mod settings;

use std::collections::BTreeMap;
use std::io::{self, Write};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest as Batch;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use slowcall_analysis::explain::{self, SourceFrame, Stall};
use slowcall_analysis::index::recording::RecordingIndex;
use slowcall_analysis::units::{Focus, Search};
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallEnd, ThreadId};
use tracing::warn;
use twox_hash::XxHash3_128;

use super::{ExportSource, Exporter};

pub use sender::Sender;
pub use settings::is_url;

/// A batch ends with the stall that brings it to this many spans.
const BATCH_SPANS: usize = 512;

enum Destination<'a> {
    /// A file of OTLP/JSON Lines.
    File(Box<dyn Write + 'a>),
    Endpoint(Box<Sender>),
}

impl Destination<'_> {
    fn send(&mut self, batch: &Batch) -> io::Result<()> {
        match self {
            Self::File(out) => serde_json::to_writer(&mut *out, batch).map_err(Into::into).and_then(|()| writeln!(out)),
            Self::Endpoint(sender) => sender.send(batch),
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::File(out) => out.flush(),
            Self::Endpoint(sender) => sender.finish(),
        }
    }
}

pub struct Otlp<'a> {
    destination: Destination<'a>,
    /// The user's resource attributes, which override slowcall's own.
    resource: Vec<(String, String)>,
    /// The spans of the next batch, by pid.
    pending: BTreeMap<u32, Vec<Span>>,
    /// How many stalls have been exported.
    stalls: u64,
}

fn any(value: Value) -> AnyValue {
    AnyValue { value: Some(value) }
}

fn attribute(key: impl Into<String>, value: Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(any(value)), ..KeyValue::default() }
}

fn text(key: impl Into<String>, text: impl Into<String>) -> KeyValue {
    attribute(key, Value::StringValue(text.into()))
}

fn number(key: impl Into<String>, number: impl Into<u64>) -> KeyValue {
    attribute(key, Value::IntValue(number.into().try_into().unwrap_or(i64::MAX)))
}

impl<'a> Otlp<'a> {
    /// Writes OTLP/JSON Lines.
    pub fn to_file(out: impl Write + 'a) -> anyhow::Result<Self> {
        Self::new(Destination::File(Box::new(out)))
    }

    pub fn to_endpoint(sender: Sender) -> anyhow::Result<Self> {
        Self::new(Destination::Endpoint(sender.into()))
    }

    fn new(destination: Destination<'a>) -> anyhow::Result<Self> {
        Ok(Self { destination, resource: settings::resource()?, pending: BTreeMap::new(), stalls: 0 })
    }

    fn push(&mut self, index: &RecordingIndex<'_>, stall: &Stall) -> io::Result<()> {
        self.stalls += 1;
        self.pending.entry(stall.thread_id.pid).or_default().extend(spans(index, stall));
        if self.pending.values().map(Vec::len).sum::<usize>() >= BATCH_SPANS { self.flush(index) } else { Ok(()) }
    }

    fn flush(&mut self, index: &RecordingIndex<'_>) -> io::Result<()> {
        let of_process = |(pid, spans): (u32, Vec<Span>)| {
            let name = Some(index.thread_name(ThreadId { pid, tid: pid })).filter(|name| !name.is_empty());
            let own = [
                text("service.name", name.unwrap_or("unknown_service")),
                text("host.name", &index.recording.start.host),
                number("process.pid", pid),
            ];
            let all = own.into_iter().chain(self.resource.iter().map(|(key, value)| text(key, value)));
            let attributes = BTreeMap::from_iter(all.map(|it| (it.key.clone(), it))).into_values().collect();
            let (name, version) = ("slowcall".into(), env!("CARGO_PKG_VERSION").into());
            let scope = Some(InstrumentationScope { name, version, ..Default::default() });
            ResourceSpans {
                resource: Some(Resource { attributes, ..Default::default() }),
                scope_spans: vec![ScopeSpans { scope, spans, ..Default::default() }],
                ..Default::default()
            }
        };
        let resource_spans = Vec::from_iter(std::mem::take(&mut self.pending).into_iter().map(of_process));
        if resource_spans.is_empty() { Ok(()) } else { self.destination.send(&Batch { resource_spans }) }
    }
}

impl Exporter for Otlp<'_> {
    fn add(&mut self, source: &ExportSource<'_>) -> io::Result<()> {
        let (index, is_repeat) = (source.index, &|time| source.is_repeat(time));
        if index.timeline.unix_ns(Nanos(0)).is_none() {
            warn!("a recording has lost its wall-clock time, without which its stalls can't be spans");
            return Ok(());
        }
        let mut result = Ok(());
        explain::for_each_stall(index, Focus::Search(Search { is_repeat, ..Search::DEFAULT }), |stall| {
            result = std::mem::replace(&mut result, Ok(())).and_then(|()| self.push(index, &stall));
        });
        result.and_then(|()| self.flush(index))
    }

    fn finish(mut self: Box<Self>) -> io::Result<()> {
        if self.stalls == 0 {
            warn!("the export is empty: there is no stall");
        }
        self.destination.finish()
    }
}

/// The stall's own span, and then a span for each of its long calls.
fn spans(index: &RecordingIndex<'_>, stall: &Stall) -> Vec<Span> {
    // The ids are hashes, and so the same in every export. A backend can then tell which spans were sent twice.
    let start = &index.recording.start;
    let hash = |depth: u32, from: Nanos, duration: Nanos| {
        let (ThreadId { pid, tid }, [began, from, duration]) =
            (stall.thread_id, [start.time_ns, from, duration].map(|it| it.0));
        XxHash3_128::oneshot(format!("{} {began} {pid} {tid} {depth} {from} {duration}", start.host).as_bytes())
            .to_be_bytes()
    };
    let trace_id =
        stall.marked_request.as_ref().map_or(hash(u32::MAX, stall.start_ns, stall.duration_ns), |id| id.trace_id());
    let span = |name: &str, depth, from: Nanos, duration: Nanos| {
        let start_time_unix_nano = (stall.unix_ns.unwrap_or(0).max(0) as u64).saturating_add((from - stall.start_ns).0);
        Span {
            trace_id: trace_id.into(),
            span_id: hash(depth, from, duration)[..8].into(),
            name: name.into(),
            kind: SpanKind::Internal.into(),
            start_time_unix_nano,
            end_time_unix_nano: start_time_unix_nano.saturating_add(duration.0),
            ..Span::default()
        }
    };
    let mut spans = vec![Span {
        parent_span_id: stall.marked_request.as_ref().and_then(|id| id.parent_id()).map(Into::into).unwrap_or_default(),
        attributes: attributes(stall),
        ..span(
            stall.function.as_deref().or(stall.request.as_ref().map(|_| "request")).unwrap_or("between calls"),
            0,
            stall.start_ns,
            stall.duration_ns,
        )
    }];
    for (position, call) in stall.long_calls.iter().enumerate() {
        let caller =
            stall.long_calls[..position].iter().rposition(|up| up.ended() >= call.ended() && up.ended() > call.start);
        spans.push(Span {
            parent_span_id: spans[caller.map_or(0, |caller| caller + 1)].span_id.clone(),
            ..span(&index.functions.of(call).name, call.depth, call.start, call.duration)
        });
    }
    spans
}

fn attributes(stall: &Stall) -> Vec<KeyValue> {
    let path = |frames: &[SourceFrame]| Vec::from_iter(frames.iter().map(|frame| &*frame.function)).join(" > ");
    let values = stall.causes.iter().map(|part| any(Value::StringValue(part.summary()))).collect();
    let mut all = vec![
        number("thread.id", stall.thread_id.tid),
        text("thread.name", &stall.thread),
        text("slowcall.cause", stall.cause.name()),
        attribute("slowcall.causes", Value::ArrayValue(ArrayValue { values })),
    ];
    let mut times: BTreeMap<_, Nanos> = BTreeMap::new();
    stall.causes.iter().for_each(|part| *times.entry(part.cause).or_default() += part.ns);
    all.extend(times.into_iter().map(|(cause, time)| number(format!("slowcall.{}_ns", cause.name()), time.0)));
    all.extend((stall.typical_ns.0 > 0).then(|| number("slowcall.typical_ns", stall.typical_ns.0)));
    all.extend((stall.end != CallEnd::Return).then(|| text("slowcall.end", stall.end.name())));
    all.extend((stall.victims > 0).then(|| number("slowcall.victims", stall.victims)));
    all.extend(stall.request.iter().map(|request| number("slowcall.queued_ns", request.queued_ns.0)));
    all.extend(stall.marked_request.iter().map(|id| text("slowcall.request", id.request())));
    if let Some(request) = stall.request.as_ref().map(|request| &request.identity) {
        all.push(text("slowcall.listener", &request.listener));
        all.extend(request.peer.iter().map(|peer| text("slowcall.peer", peer)));
        all.extend(request.label.iter().map(|label| text("slowcall.label", label)));
        all.extend(request.text.iter().map(|decoded| text("slowcall.text", decoded)));
    }
    if let Some(part) = stall.dominant_part() {
        all.extend([
            text("slowcall.path", path(&part.path)),
            attribute("slowcall.inferred", Value::BoolValue(part.inferred)),
        ]);
        all.extend(part.resource.iter().map(|resource| text("slowcall.resource", resource)));
        if let Some(other) = &part.other {
            all.extend([
                number("slowcall.other.tid", other.thread_id.tid),
                text("slowcall.other.thread", &other.thread),
                text("slowcall.other.cause", other.cause.name()),
                text("slowcall.other.path", path(&other.path)),
            ]);
        }
    }
    all
}
