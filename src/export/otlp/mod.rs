//! OpenTelemetry: each stall as a span, with its causes as attributes and its long calls and its hops as children.

mod response;
mod sender;
mod settings;
mod spans;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest as Batch;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span};
use slowcall_analysis::explain::hops::HopFollower;
use slowcall_analysis::explain::{self, Stall};
use slowcall_analysis::units::{Focus, Search};
use slowcall_format::base::units::Nanos;
use tracing::warn;

use spans::{SpanProcess, number, text};

use super::{ExportSource, Exporter};

pub use sender::Sender;
pub use settings::is_url;

/// A batch ends with the stall that brings it to this many spans.
const BATCH_SPANS: usize = 512;
/// This many stalls wait to be followed into other recordings, which takes a pass over all of those.
const MAX_HELD: usize = 50_000;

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
    /// None if the recordings are of one run. Otherwise the stalls are held for it.
    follower: Option<HopFollower<'a>>,
    held: Vec<Stall>,
    /// The spans of the next batch.
    pending: BTreeMap<SpanProcess, Vec<Span>>,
    /// How many stalls have been exported.
    stalls: u64,
}

impl<'a> Otlp<'a> {
    /// Writes OTLP/JSON Lines.
    pub fn to_file(out: impl Write + 'a, follower: Option<HopFollower<'a>>) -> anyhow::Result<Self> {
        Self::new(Destination::File(Box::new(out)), follower)
    }

    pub fn to_endpoint(sender: Sender, follower: Option<HopFollower<'a>>) -> anyhow::Result<Self> {
        Self::new(Destination::Endpoint(sender.into()), follower)
    }

    fn new(destination: Destination<'a>, follower: Option<HopFollower<'a>>) -> anyhow::Result<Self> {
        Ok(Self {
            destination,
            resource: settings::resource()?,
            follower,
            held: Vec::new(),
            pending: BTreeMap::new(),
            stalls: 0,
        })
    }

    fn add_stall(&mut self, stall: Stall) -> io::Result<()> {
        self.stalls += 1;
        if self.follower.is_none() {
            return self.push(&stall);
        }
        self.held.push(stall);
        if self.held.len() >= MAX_HELD { self.push_held() } else { Ok(()) }
    }

    /// A request that is in its caller's trace gets none of its own.
    fn push_held(&mut self) -> io::Result<()> {
        let (mut held, mut in_traces) = (std::mem::take(&mut self.held), HashSet::new());
        self.follower.iter().for_each(|follower| follower.follow(&mut held));
        held.sort_by_cached_key(|stall| Reverse(stall.hops().len()));
        let identity = |stall: &Stall| Some(stall.exchange.as_ref()?.identity());
        for stall in held {
            if identity(&stall).is_none_or(|request| !in_traces.contains(&request)) {
                in_traces.extend(stall.hops().iter().filter_map(|placed| identity(&placed.hop.stall)));
                self.push(&stall)?;
            }
        }
        self.flush()
    }

    fn push(&mut self, stall: &Stall) -> io::Result<()> {
        spans::trace(stall)
            .into_iter()
            .for_each(|(process, spans)| self.pending.entry(process).or_default().extend(spans));
        if self.pending.values().map(Vec::len).sum::<usize>() >= BATCH_SPANS { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        let of_process = |(SpanProcess { host, pid, name }, spans)| {
            let own = [
                text("service.name", if name.is_empty() { "unknown_service" } else { &name }),
                text("host.name", host),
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
            result = std::mem::replace(&mut result, Ok(())).and_then(|()| self.add_stall(stall));
        });
        result.and_then(|()| self.flush())
    }

    fn finish(mut self: Box<Self>) -> io::Result<()> {
        if self.stalls == 0 {
            warn!("the export is empty: there is no stall");
        }
        self.push_held()?;
        self.destination.finish()
    }
}
