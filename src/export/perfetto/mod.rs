//! Perfetto's own format. Each thread has a track of calls, and beside it one of states, one of the
//! wake-ups that it made, and one of its worst stalls. A flow leads from a wake-up to the woken thread,
//! and from where a request or a reply was sent to where it arrived.

mod messages;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Write};
use std::sync::Arc;

use prost::Message;
use slowcall_analysis::explain::{self, Cause};
use slowcall_analysis::index::probe_events::CapturedValues;
use slowcall_analysis::marks::legs;
use slowcall_analysis::units::Focus;
use slowcall_analysis::views::state_track::{self, StateInterval, StateKind};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallEnd, ThreadId, Value};

use messages::*;

use super::track_ids::{ExportedThread, TrackIds};
use super::{CallEdge, ExportSource, Exporter, walk};

/// The recorder lists no shorter wait by itself, so no shorter call is needed to tell a wait's cause.
const STATE_RESOLUTION: Nanos = Nanos(50_000);
/// The flows of requests and replies have their ids from here on, clear of the other ids.
const FIRST_HOP_FLOW: u64 = 1 << 48;

/// The tracks that a thread can have.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TrackKind {
    Calls,
    State,
    WakeUps,
    Stalls,
    Events,
    Spans,
    Requests,
    Subrequests,
}

impl TrackKind {
    fn name(self) -> &'static str {
        ["", "state", "wake-ups", "stalls", "events", "spans", "requests", "subrequests"][self as usize]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SpanTrack {
    thread: ThreadId,
    kind: TrackKind,
    /// The end of the last span on the track.
    free_from: Nanos,
    id: u64,
}

pub struct Perfetto<W> {
    out: W,
    track_ids: TrackIds,
    /// The packet sequence of the current recording. Each recording has its own, with its own interned names.
    sequence: u32,
    shift: Nanos,
    /// The last number that a track or a flow was given.
    last_id: u64,
    /// The ids of the current recording's tracks.
    tracks: BTreeMap<(ThreadId, TrackKind), u64>,
    /// The current recording's tracks for spans and legs, of which a thread can have several of one kind.
    span_tracks: BTreeSet<SpanTrack>,
    buffer: Vec<u8>,
}

fn annotation(name: &str, value: impl ToString) -> Annotation {
    Annotation { name: name.into(), string_value: Some(value.to_string()), ..Annotation::default() }
}

/// Turns captured values into annotations, and leaves out the values that are missing.
fn annotations(values: CapturedValues) -> Vec<Annotation> {
    let annotation = |(name, value): (Arc<str>, Value)| {
        let blank = Annotation { name: name.to_string(), ..Annotation::default() };
        Some(match value {
            Value::Missing => return None,
            Value::Signed(number) => Annotation { int_value: Some(number), ..blank },
            Value::Unsigned(number) => Annotation { uint_value: Some(number), ..blank },
            Value::Pointer(address) => Annotation { pointer_value: Some(address), ..blank },
            Value::Text(text) => Annotation { string_value: Some(text), ..blank },
        })
    };
    values.0.into_iter().filter_map(annotation).collect()
}

impl<W: Write> Perfetto<W> {
    pub fn new(out: W) -> Self {
        Self {
            out,
            track_ids: TrackIds::default(),
            sequence: 0,
            shift: Nanos(0),
            last_id: 0,
            tracks: BTreeMap::new(),
            span_tracks: BTreeSet::new(),
            buffer: Vec::new(),
        }
    }

    fn packet(&mut self, packet: Packet) -> io::Result<()> {
        self.buffer.clear();
        Trace { packet: Packet { trusted_packet_sequence_id: self.sequence, ..packet } }.encode(&mut self.buffer)?;
        self.out.write_all(&self.buffer)
    }

    fn event(&mut self, time: Nanos, track_uuid: u64, kind: i32, event: TrackEvent) -> io::Result<()> {
        self.packet(Packet {
            timestamp: Some((time + self.shift).0),
            sequence_flags: if event.name_iid == 0 { 0 } else { NEEDS_STATE },
            track_event: Some(TrackEvent { track_uuid, kind, ..event }),
            ..Packet::default()
        })
    }

    /// Begins a slice that has only this interned name, or with a `name_iid` of zero ends a slice.
    fn bare_event(&mut self, time: Nanos, track: u64, name_iid: u64) -> io::Result<()> {
        self.out.write_all(BareEvent::new((time + self.shift).0, self.sequence, track, name_iid).bytes())
    }

    fn slice(&mut self, Interval { start, end }: Interval, track: u64, event: TrackEvent) -> io::Result<()> {
        self.event(start, track, BEGIN, event)?;
        self.bare_event(end, track, 0)
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn describe(&mut self, track: TrackDescriptor) -> io::Result<u64> {
        let uuid = self.new_id();
        self.packet(Packet { track_descriptor: Some(TrackDescriptor { uuid, ..track }.into()), ..Packet::default() })?;
        Ok(uuid)
    }

    fn describe_child_track(&mut self, thread: ThreadId, kind: TrackKind) -> io::Result<u64> {
        let parent_uuid = self.tracks.get(&(thread, TrackKind::Calls)).copied().unwrap_or_default();
        self.describe(TrackDescriptor { name: kind.name().into(), parent_uuid, ..TrackDescriptor::default() })
    }

    fn track(&mut self, thread: ThreadId, name: TrackKind) -> io::Result<u64> {
        if let Some(&track) = self.tracks.get(&(thread, name)) {
            return Ok(track);
        }
        let track = self.describe_child_track(thread, name)?;
        self.tracks.insert((thread, name), track);
        Ok(track)
    }

    fn begin(&mut self, source: &ExportSource<'_>) -> io::Result<()> {
        (self.sequence, self.shift) = (self.sequence + 1, source.shift);
        self.tracks.clear();
        self.span_tracks.clear();
        self.packet(Packet { sequence_flags: STATE_CLEARED, ..Packet::default() })?;
        let exported = self.track_ids.assign(source)?;
        for (pid, process_name) in exported.processes {
            self.describe(TrackDescriptor {
                process: Some(ProcessDescriptor { pid, process_name }),
                ..TrackDescriptor::default()
            })?;
        }
        for (id, ExportedThread { id: ThreadId { pid, tid }, name: thread_name }) in exported.threads {
            let thread = Some(ThreadDescriptor { pid, tid, thread_name });
            let track = self.describe(TrackDescriptor { thread, ..TrackDescriptor::default() })?;
            self.tracks.insert((id, TrackKind::Calls), track);
        }
        Ok(())
    }

    fn calls(&mut self, source: &ExportSource<'_>) -> io::Result<()> {
        let functions = source.index.functions;
        let mut is_interned = vec![false; functions.iter().count()];
        walk(source, |edge| match edge {
            CallEdge::Begin { call, values, .. } => {
                let (function, track) = (functions.key(call.function), self.track(call.thread, TrackKind::Calls)?);
                let name_iid = u64::from(function.0) + 1;
                if !std::mem::replace(&mut is_interned[function.0 as usize], true) {
                    let name = InternedData {
                        event_name: EventName { iid: name_iid, name: functions[function].name.clone() },
                    };
                    self.packet(Packet {
                        interned_data: Some(name.into()),
                        sequence_flags: NEEDS_STATE,
                        ..Packet::default()
                    })?;
                }
                if values.is_empty() && call.end == CallEnd::Return {
                    return self.bare_event(call.start, track, name_iid);
                }
                let mut debug_annotations = annotations(values);
                debug_annotations.extend((call.end != CallEnd::Return).then(|| annotation("end", call.end.name())));
                self.event(
                    call.start,
                    track,
                    BEGIN,
                    TrackEvent { name_iid, debug_annotations, ..TrackEvent::default() },
                )
            }
            CallEdge::End(call) => {
                let track = self.track(call.thread, TrackKind::Calls)?;
                self.bare_event(call.ended(), track, 0)
            }
        })
    }

    /// Spans overlap, so each goes on a track that is free by then. Perfetto shows tracks of one name as one.
    fn span(&mut self, thread: ThreadId, kind: TrackKind, time: Interval, event: TrackEvent) -> io::Result<()> {
        let track = |free_from, id| SpanTrack { thread, kind, free_from, id };
        let id = match self.span_tracks.range(track(Nanos(0), 0)..track(time.start, 0)).next().copied() {
            Some(free) => {
                self.span_tracks.remove(&free);
                free.id
            }
            None => self.describe_child_track(thread, kind)?,
        };
        self.span_tracks.insert(track(time.end, id));
        self.slice(time, id, event)
    }

    fn hits(&mut self, source: &ExportSource<'_>) -> io::Result<()> {
        for hit in source.hits() {
            let is_repeat = || source.is_repeat(Interval::new(hit.time_ns, hit.time_ns));
            let hops =
                source.flows.get(&(hit.thread, hit.time_ns)).filter(|_| !is_repeat()).cloned().unwrap_or_default();
            let [flow_ids, terminating_flow_ids] =
                [hops.sent, hops.received].map(|hops| hops.into_iter().map(|hop| FIRST_HOP_FLOW + hop).collect());
            let event = TrackEvent {
                name: hit.event.to_string(),
                debug_annotations: annotations(hit.numbered()),
                flow_ids,
                terminating_flow_ids,
                ..TrackEvent::default()
            };
            match hit.duration_ns {
                Some(_) => self.span(hit.thread, TrackKind::Spans, hit.interval(), event)?,
                None => {
                    let track = self.track(hit.thread, TrackKind::Events)?;
                    self.event(hit.time_ns, track, INSTANT, event)?;
                }
            }
        }
        Ok(())
    }

    fn legs(&mut self, source: &ExportSource<'_>) -> io::Result<()> {
        let (index, mut result) = (source.index, Ok(()));
        legs::visit(index.recording, index.timeline, index.functions, |leg| {
            if result.is_ok() && !source.is_repeat(leg.time) {
                let (name, track) = match leg.kind {
                    legs::LegKind::Request => ("request", TrackKind::Requests),
                    legs::LegKind::Subrequest => ("subrequest", TrackKind::Subrequests),
                };
                let mut debug_annotations = vec![annotation("id", leg.id.text())];
                debug_annotations.extend(leg.is_open.then(|| annotation("end", CallEnd::Open.name())));
                let event = TrackEvent { name: name.into(), debug_annotations, ..TrackEvent::default() };
                result = self.span(leg.first_thread, track, leg.time, event);
            }
        });
        result
    }

    fn states(&mut self, source: &ExportSource<'_>) -> io::Result<()> {
        // Each thread's latest state, which may go on in the next window, and the flow that ends in it.
        let mut latest: HashMap<ThreadId, (StateInterval, Option<u64>)> = HashMap::new();
        for window in state_track::windows(source.index, STATE_RESOLUTION) {
            for &thread in source.index.lifetimes.keys() {
                for state in window.states(thread) {
                    if latest.get_mut(&thread).is_some_and(|(last, _)| last.try_extend(&state)) {
                        continue;
                    }
                    let mut flow = None;
                    if let Some((last, ending)) = latest.remove(&thread) {
                        flow = self.wake(source, thread, &last)?;
                        self.state(thread, last, ending)?;
                    }
                    latest.insert(thread, (state, flow));
                }
            }
        }
        BTreeMap::from_iter(latest).into_iter().try_for_each(|(thread, (last, flow))| self.state(thread, last, flow))
    }

    /// Marks the end of a wait on the traced thread that ended it, and returns the flow that begins there.
    fn wake(&mut self, source: &ExportSource<'_>, thread: ThreadId, wait: &StateInterval) -> io::Result<Option<u64>> {
        let is_waker = |other: &&state_track::RelatedThread| {
            other.time == wait.time.end
                && wait.kind != StateKind::Known(Cause::Preempted)
                && source.index.lifetimes.contains_key(&other.thread)
        };
        let Some(waker) = wait.other.as_ref().filter(is_waker) else { return Ok(None) };
        let (flow, track) = (self.new_id(), self.track(waker.thread, TrackKind::WakeUps)?);
        let event = TrackEvent { name: format!("wakes {}", thread.tid), flow_ids: vec![flow], ..TrackEvent::default() };
        self.event(wait.time.end, track, INSTANT, event).map(|()| Some(flow))
    }

    fn state(&mut self, thread: ThreadId, state: StateInterval, flow: Option<u64>) -> io::Result<()> {
        let annotations = [
            state.resource.map(|resource| annotation("resource", resource)),
            state.other.map(|other| annotation("other", format!("{} ({})", other.thread.tid, other.name))),
            state.is_approximate.then(|| annotation("rough", "inferred, or only most of the time")),
        ];
        let event = TrackEvent {
            name: state.kind.label().into(),
            debug_annotations: annotations.into_iter().flatten().collect(),
            terminating_flow_ids: flow.into_iter().collect(),
            ..TrackEvent::default()
        };
        let track = self.track(thread, TrackKind::State)?;
        self.slice(state.time, track, event)
    }

    fn stalls(&mut self, source: &ExportSource<'_>) -> io::Result<()> {
        let mut stalls = explain::explain_indexed(source.index, Focus::EVERYWHERE).stalls;
        stalls.sort_by_key(|stall| stall.start_ns);
        for stall in stalls {
            let causes =
                stall.causes.iter().zip(1..).map(|(part, rank)| annotation(&format!("cause {rank}"), part.summary()));
            let event =
                TrackEvent { name: stall.headline(), debug_annotations: causes.collect(), ..TrackEvent::default() };
            let track = self.track(stall.thread_id, TrackKind::Stalls)?;
            self.slice(stall.interval(), track, event)?;
        }
        Ok(())
    }
}

impl<W: Write> Exporter for Perfetto<W> {
    fn add(&mut self, source: &ExportSource<'_>) -> io::Result<()> {
        self.begin(source)?;
        self.calls(source)?;
        self.hits(source)?;
        self.legs(source)?;
        self.states(source)?;
        self.stalls(source)
    }

    fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.out.flush()
    }
}
