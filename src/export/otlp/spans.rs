//! Turns a stall into the spans of one trace: its own, those of its long calls, and those of each hop.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue};
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use slowcall_analysis::explain::{PlacedHop, SourceFrame, Stall};
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallEnd, ThreadId};
use twox_hash::XxHash3_128;

/// What the spans of one resource have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpanProcess {
    pub host: String,
    pub pid: u32,
    pub name: String,
}

impl SpanProcess {
    fn of(stall: &Stall) -> Self {
        Self { host: stall.run.host.to_string(), pid: stall.thread_id.pid, name: stall.service.clone() }
    }
}

fn any(value: Value) -> AnyValue {
    AnyValue { value: Some(value) }
}

fn attribute(key: impl Into<String>, value: Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(any(value)), ..KeyValue::default() }
}

pub fn text(key: impl Into<String>, text: impl Into<String>) -> KeyValue {
    attribute(key, Value::StringValue(text.into()))
}

pub fn number(key: impl Into<String>, number: impl Into<u64>) -> KeyValue {
    attribute(key, Value::IntValue(number.into().try_into().unwrap_or(i64::MAX)))
}

/// The ids are hashes, and so the same in every export. A backend can then tell which spans were sent twice.
fn hash(stall: &Stall, depth: u32, from: Nanos, duration: Nanos) -> [u8; 16] {
    let (ThreadId { pid, tid }, [began, from, duration]) =
        (stall.thread_id, [stall.run.began, from, duration].map(|it| it.0));
    XxHash3_128::oneshot(format!("{} {began} {pid} {tid} {depth} {from} {duration}", stall.run.host).as_bytes())
        .to_be_bytes()
}

/// The trace that the stall's request is of, and the caller's span in it, by its mark or else by its header.
fn caller_of(stall: &Stall) -> Option<([u8; 16], Option<[u8; 8]>)> {
    let header = stall.exchange.as_ref().and_then(|it| it.timed.exchange.traceparent);
    let header = header.filter(|ids| ids.trace_id != [0; 16] && ids.parent_id != [0; 8]);
    let marked = stall.marked_request.as_ref().map(|id| (id.trace_id(), id.parent_id()));
    marked.or(header.map(|ids| (ids.trace_id, Some(ids.parent_id))))
}

/// Makes the spans of one stall, which began at `unix_ns` in the trace.
struct SpanMaker<'a> {
    stall: &'a Stall,
    trace_id: [u8; 16],
    unix_ns: i64,
}

impl SpanMaker<'_> {
    fn span(&self, name: &str, depth: u32, from: Nanos, duration: Nanos) -> Span {
        let start = self.unix_ns.saturating_add(from.0.wrapping_sub(self.stall.start_ns.0) as i64).max(0) as u64;
        Span {
            trace_id: self.trace_id.into(),
            span_id: hash(self.stall, depth, from, duration)[..8].into(),
            name: name.into(),
            kind: SpanKind::Internal.into(),
            start_time_unix_nano: start,
            end_time_unix_nano: start.saturating_add(duration.0),
            ..Span::default()
        }
    }

    /// The stall's own span, and then a span for each of its long calls.
    fn spans(&self, parent_span_id: Vec<u8>) -> Vec<Span> {
        let stall = self.stall;
        let name = stall.function.as_deref().or(stall.request.as_ref().map(|_| "request")).unwrap_or("between calls");
        let own = self.span(name, 0, stall.start_ns, stall.duration_ns);
        let mut spans = vec![Span { parent_span_id, attributes: attributes(stall), ..own }];
        for (position, (call, name)) in stall.long_calls.iter().enumerate() {
            let mut earlier = stall.long_calls[..position].iter();
            let caller = earlier.rposition(|(up, _)| up.ended() >= call.ended() && up.ended() > call.start);
            spans.push(Span {
                parent_span_id: spans[caller.map_or(0, |caller| caller + 1)].span_id.clone(),
                ..self.span(name, call.depth, call.start, call.duration)
            });
        }
        spans
    }
}

/// The spans of the stall and of its hops, by their processes. All are on the stall's own clock.
pub fn trace(stall: &Stall) -> Vec<(SpanProcess, Vec<Span>)> {
    let (hops, caller, unix_ns) = (stall.hops(), caller_of(stall), stall.unix_ns.unwrap_or(0));
    let known = caller.or_else(|| hops.iter().find_map(|placed| caller_of(&placed.hop.stall)));
    let trace_id = known.map_or_else(|| hash(stall, u32::MAX, stall.start_ns, stall.duration_ns), |(id, _)| id);
    let mut makers = vec![SpanMaker { stall, trace_id, unix_ns }];
    let parent = caller.and_then(|(_, parent)| parent).map(Into::into).unwrap_or_default();
    let mut all = vec![(SpanProcess::of(stall), makers[0].spans(parent))];
    for PlacedHop { hop, parent, arrived_after, .. } in hops {
        let caller = parent.map_or(0, |parent| parent + 1);
        let dependency = Span {
            parent_span_id: all[caller].1[0].span_id.clone(),
            kind: SpanKind::Client.into(),
            attributes: vec![
                text("slowcall.peer", &hop.peer),
                attribute("slowcall.inferred", Value::BoolValue(hop.inferred)),
            ],
            ..makers[caller].span(&hop.peer, u32::MAX - 1, hop.start_ns, hop.duration_ns)
        };
        let maker = SpanMaker { stall: &hop.stall, trace_id, unix_ns: unix_ns.saturating_add(arrived_after) };
        let mut spans = maker.spans(dependency.span_id.clone());
        spans[0].kind = SpanKind::Server.into();
        all[caller].1.push(dependency);
        all.push((SpanProcess::of(&hop.stall), spans));
        makers.push(maker);
    }
    all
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
