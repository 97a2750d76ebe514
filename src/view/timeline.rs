//! The answer that a picture of the timeline is drawn from.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Value, json};
use slowcall_analysis::explain::names::short_name;
use slowcall_analysis::index::functions::FunctionKey;
use slowcall_analysis::index::probe_events::{self, CapturedValues, Hit};
use slowcall_analysis::views::level_of_detail::{Bar, Bars};
use slowcall_analysis::views::state_track::{StateInterval, StateKind, StateWindow};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallEnd, Event, EventKind, SampleMode, ThreadId};

use super::query::TimelineQuery;
use super::{IndexedFile, plain};

/// A picture that spans more chunks of events has no states and no samples.
const MAX_EVENT_CHUNKS: usize = 12;
/// Samples are drawn no closer than this many columns.
const SAMPLE_SPACING: u64 = 3;
/// How many of the innermost functions of a sample's stack are sent.
const INNERMOST: usize = 16;
const HIT_KIND: &str = "hit";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Picture {
    from: i64,
    to: i64,
    /// The resolution: calls that are shorter may share a bar.
    grain: Nanos,
    /// The time of the recording from which the page's times count. It is text, since the keys of calls need all its
    /// bits.
    origin: String,
    /// The name of each function that has a bar, by its `FunctionKey`.
    names: BTreeMap<u32, String>,
    tracks: Vec<DrawnTrack>,
    hidden_threads: usize,
    has_states: bool,
    has_deeper: bool,
}

/// A bar. There are many, so it is sent as an array.
struct DrawnBar {
    start: i64,
    duration: Nanos,
    function: FunctionKey,
    count: u64,
    ending: CallEnd,
    depth: u32,
}

impl Serialize for DrawnBar {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.start, self.duration, self.function.0, self.count, self.ending, self.depth).serialize(serializer)
    }
}

/// A sample of the stack, or a hit.
struct DrawnSample {
    time: i64,
    /// What the thread was doing, or [`HIT_KIND`].
    kind: &'static str,
    /// The innermost function first. For a hit, its text.
    stack: Vec<String>,
}

/// It is sent as an array too.
impl Serialize for DrawnSample {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.time, self.kind, &self.stack).serialize(serializer)
    }
}

#[derive(Serialize)]
struct DrawnTrack {
    thread: Value,
    /// The bars at each depth that has any.
    lanes: Vec<(usize, Vec<DrawnBar>)>,
    states: Vec<DrawnState>,
    samples: Vec<DrawnSample>,
    /// The captured values of the calls that have a bar of their own. The key is the bar's start, duration and
    /// function.
    values: BTreeMap<String, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DrawnState {
    start: i64,
    end: i64,
    kind: Value,
    label: &'static str,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_rough: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_mixed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    other: Option<Value>,
}

pub fn picture_json(indexed: &IndexedFile<'_>, query: &TimelineQuery) -> String {
    let (index, time) =
        (&indexed.index, Interval::new(indexed.absolute(query.from), indexed.absolute(query.to.max(query.from))));
    let bars = indexed.overview.bars(index, time, query.columns);
    let (threads, hidden_threads) = choose_threads(indexed, query, &bars, time);
    let calls = || bars.long_calls().filter(|call| threads.contains(&call.thread)).collect();
    let window = (StateWindow::event_chunks(index, time) <= MAX_EVENT_CHUNKS)
        .then(|| StateWindow::new(index, calls(), time, bars.resolution()));
    let mut tracks: Vec<DrawnTrack> =
        threads.par_iter().map(|&thread| track(indexed, thread, &bars, window.as_ref())).collect();
    if window.is_some() {
        for event in probe_events::in_interval(index, time, time.start, |thread| threads.contains(&thread)) {
            if let Some(position) = threads.iter().position(|&thread| thread == event.thread) {
                add_probe_event(indexed, &mut tracks[position], event, bars.resolution());
            }
        }
    }
    let mut names = BTreeMap::new();
    for bar in tracks.iter().flat_map(|track| &track.lanes).flat_map(|(_, lane)| lane) {
        names.entry(bar.function.0).or_insert_with(|| plain(&short_name(&index.functions[bar.function].name)));
    }
    let picture = Picture {
        from: query.from,
        to: query.to,
        grain: bars.resolution(),
        origin: indexed.origin.0.to_string(),
        names,
        tracks,
        hidden_threads,
        has_states: window.is_some(),
        has_deeper: bars.has_deeper,
    };
    serde_json::to_string(&picture).or_log("encode a picture of the timeline").unwrap_or_default()
}

/// Returns the query's first threads and the busiest others, and the number of the other threads that lived at the
/// time.
fn choose_threads(
    indexed: &IndexedFile<'_>,
    query: &TimelineQuery,
    bars: &Bars,
    time: Interval,
) -> (Vec<ThreadId>, usize) {
    let lifetimes = &indexed.index.lifetimes;
    let mut threads: Vec<ThreadId> =
        query.first.iter().copied().filter(|thread| lifetimes.contains_key(thread)).collect();
    let alive = lifetimes.iter().filter(|(thread, lifetime)| lifetime.touches(time) && !threads.contains(thread));
    let mut others: Vec<ThreadId> = alive.map(|(&thread, _)| thread).collect();
    let calls =
        |thread: &ThreadId| bars.lanes.get(thread).into_iter().flatten().flatten().map(|bar| bar.count).sum::<u64>();
    others.sort_by_cached_key(|thread| Reverse(calls(thread)));
    let hidden = others.split_off(query.threads.saturating_sub(threads.len()).min(others.len())).len();
    others.sort_unstable();
    threads.extend(others);
    (threads, hidden)
}

fn track(indexed: &IndexedFile<'_>, thread: ThreadId, bars: &Bars, window: Option<&StateWindow<'_>>) -> DrawnTrack {
    let drawn_bar = |bar: &Bar| DrawnBar {
        start: indexed.relative(bar.time.start),
        duration: bar.time.duration(),
        function: indexed.index.functions.key(bar.function),
        count: bar.count,
        ending: bar.ending,
        depth: bar.depth,
    };
    let lanes = bars.lanes.get(&thread).into_iter().flatten().enumerate().filter(|(_, lane)| !lane.is_empty());
    let spacing = Nanos(bars.resolution().0.saturating_mul(SAMPLE_SPACING));
    let samples = window.into_iter().flat_map(|window| window.samples(thread, spacing)).map(|sample| DrawnSample {
        time: indexed.relative(sample.time),
        kind: match sample.mode {
            SampleMode::User => "cpu",
            SampleMode::Kernel => "kernel",
            SampleMode::Faulting | SampleMode::Fault => "page_faults",
            SampleMode::Asleep => "asleep",
        },
        stack: sample.names.into_iter().take(INNERMOST).map(|name| plain(&short_name(name))).collect(),
    });
    let states = window.into_iter().flat_map(|window| window.states(thread));
    DrawnTrack {
        thread: indexed.thread_json(thread),
        lanes: lanes.map(|(depth, lane)| (depth, lane.iter().map(drawn_bar).collect())).collect(),
        states: states.map(|state| drawn_state(indexed, &state)).collect(),
        samples: samples.collect(),
        values: BTreeMap::new(),
    }
}

/// Adds captured values, or a hit among the samples if there is room for it. Events must come in order of time.
fn add_probe_event(indexed: &IndexedFile<'_>, track: &mut DrawnTrack, event: Event, resolution: Nanos) {
    let (functions, time) = (indexed.index.functions, indexed.relative(event.start));
    let is_crowded = track.samples.last().is_some_and(|last| {
        last.kind == HIT_KIND && last.time.abs_diff(time) < resolution.0.saturating_mul(SAMPLE_SPACING)
    });
    match event.kind {
        EventKind::Captured { function, values, .. } if event.duration >= resolution => {
            let key = format!("{time} {} {}", event.duration.0, functions.key(function).0);
            // The page can't tell two calls with one key apart, so neither shows values.
            track.values.entry(key).and_modify(String::clear).or_insert_with(|| CapturedValues(values).to_string());
        }
        _ if is_crowded => {}
        _ => {
            let hit = Hit::of(event, functions);
            track.samples.extend(hit.map(|hit| DrawnSample { time, kind: HIT_KIND, stack: vec![hit.to_string()] }));
        }
    }
}

fn drawn_state(indexed: &IndexedFile<'_>, state: &StateInterval) -> DrawnState {
    DrawnState {
        start: indexed.relative(state.time.start),
        end: indexed.relative(state.time.end),
        kind: match state.kind {
            StateKind::Known(cause) => json!(cause),
            StateKind::Idle => json!("idle"),
            StateKind::Ready => json!("ready"),
            StateKind::Asleep => json!("asleep"),
        },
        label: state.kind.label(),
        is_rough: state.is_approximate,
        is_mixed: state.is_mixed,
        resource: state.resource.as_deref().map(plain),
        other: state.other.as_ref().map(|other| {
            let ThreadId { pid, tid } = other.thread;
            json!({"pid": pid, "tid": tid, "name": plain(&other.name), "time": indexed.relative(other.time)})
        }),
    }
}
