//! Finds the units of work that took far longer than their like. A *unit* is what somebody may have been waiting for:
//!
//! | Unit | Compared with | Found in |
//! |---|---|---|
//! | a request | the requests with its listener and label | `requests` |
//! | a marked span | the spans of its name | here |
//! | a call | the calls of its function | `calls` |
//! | a turn: what a thread does between two waits for work | the thread's other turns | `calls`, `turns` |
//! | a wait for a lock, for a CPU or for slowcall, outside of those | nothing | `calls`, and here |
//!
//! Units may overlap. The explainer finds which of them one event has delayed. `periods` finds the times in which many
//! units were only moderately slow.

pub mod blind_spots;
mod calls;
pub(crate) mod periods;
pub(crate) mod requests;
mod turns;

use std::cmp::Reverse;
use std::collections::HashMap;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, EventKind, Outlier, ThreadId};

use crate::index::event_index::ReadyWait;
use crate::index::exchanges::TimedExchange;
use crate::index::functions::{FunctionKey, FunctionTable};
use crate::index::intervals::{HasInterval, IntervalSet};
use crate::index::recording::RecordingIndex;
use crate::thresholds::{LONG_DELAY, MAX_STALLS, MIN_CALLS, Usual};

/// It is usual for a thread to wait for a CPU if its long waits take one part in this many of its life.
const STARVED_DIVISOR: u64 = 10;

#[derive(Clone, Debug)]
pub(crate) enum UnitKind {
    Request(TimedExchange),
    /// With its name and its histogram.
    Span(FunctionKey),
    /// The unit is all of the call, or the longest part of it that lies between waits for work.
    Call(Call),
    Turn,
    /// Some time of a thread that is no unit of its work.
    Time,
}

#[derive(Clone, Debug)]
pub(crate) struct Unit {
    pub kind: UnitKind,
    /// The thread that ended it.
    pub thread: ThreadId,
    pub time: Interval,
    /// The median that the unit was compared with, or zero if there is none.
    pub typical: Nanos,
    /// How many units that median is of.
    pub population: u64,
    /// Whether it fired a rule, or the user picked it.
    pub is_requested: bool,
    /// Whether nothing shows that any work was waiting for it.
    pub is_minor: bool,
}

impl Unit {
    fn new(kind: UnitKind, thread: ThreadId, time: Interval) -> Self {
        Self { kind, thread, time, typical: Nanos(0), population: 0, is_requested: false, is_minor: false }
    }

    /// A unit that is compared with the calls, or the spans, of this function.
    fn like(self, function: FunctionKey, functions: &FunctionTable) -> Self {
        let info = &functions[function];
        Self { typical: info.typical().unwrap_or_default(), population: info.stats.calls(), ..self }
    }

    fn of_call(call: &Call, functions: &FunctionTable) -> Self {
        Self::new(UnitKind::Call(*call), call.thread, call.interval()).like(functions.key(call.function), functions)
    }

    /// The time that was lost.
    pub fn excess(&self) -> Nanos {
        self.time.duration() - self.typical
    }

    pub fn call(&self) -> Option<&Call> {
        if let UnitKind::Call(call) = &self.kind { Some(call) } else { None }
    }

    pub fn request(&self) -> Option<&TimedExchange> {
        if let UnitKind::Request(request) = &self.kind { Some(request) } else { None }
    }
}

/// How to search a recording for stalls.
#[derive(Clone, Copy)]
pub struct Search<'a> {
    /// Search only the calls and spans of these functions. With None, search all kinds of unit.
    pub is_selected: Option<&'a dyn Fn(FunctionKey) -> bool>,
    /// Whether an earlier snapshot already had this time. The units in such a time are left out.
    pub is_repeat: &'a dyn Fn(Interval) -> bool,
    /// Whether a unit of this thread and this time may head a stall.
    pub is_chosen: &'a dyn Fn(ThreadId, Interval) -> bool,
    /// The shortest stall, in place of each population's own limit.
    pub over: Option<Nanos>,
    /// Whether a server's stalls that delayed no request are listed too.
    pub lists_all: bool,
}

impl Search<'_> {
    pub const DEFAULT: Self =
        Self { is_selected: None, is_repeat: &|_| false, is_chosen: &|_, _| true, over: None, lists_all: false };

    pub(crate) fn selects(&self, function: FunctionKey) -> bool {
        self.is_selected.is_none_or(|is_selected| is_selected(function))
    }
}

/// Where to look for stalls.
#[derive(Clone, Copy)]
pub enum Focus<'a> {
    Search(Search<'a>),
    /// Don't search: take this call for a stall.
    Call(Call),
    /// Don't search: take this time of this thread for a stall.
    Time(ThreadId, Interval),
}

impl Focus<'_> {
    pub const EVERYWHERE: Self = Self::Search(Search::DEFAULT);
}

/// Bounds the length of the list, by [`MAX_STALLS`].
fn prune(units: &mut Vec<Unit>) {
    if units.len() > 2 * MAX_STALLS {
        units.sort_by_key(|unit| Reverse(unit.excess()));
        units.truncate(MAX_STALLS);
    }
}

pub(crate) fn find(index: &RecordingIndex<'_>, focus: Focus<'_>) -> Vec<Unit> {
    let search = match focus {
        Focus::Search(search) => search,
        Focus::Call(call) => return vec![Unit { is_requested: true, ..Unit::of_call(&call, index.functions) }],
        Focus::Time(thread, time) => {
            return vec![Unit { is_requested: true, ..Unit::new(UnitKind::Time, thread, time) }];
        }
    };
    let outlier = index.recording.start.flight.as_ref().and_then(|flight| flight.outlier.as_ref());
    let mut units = calls::find(index, search, outlier);
    units.extend(spans(index, search, outlier));
    if search.is_selected.is_none() {
        units.extend(requests::find(index, search, outlier));
        // An outlier without a function fired a rule on requests, or on one of the kernel's latencies.
        let in_kernel =
            outlier.filter(|outlier| outlier.function.is_none() && !units.iter().any(|unit| unit.is_requested));
        let time = |outlier: &Outlier| {
            Unit::new(UnitKind::Time, outlier.thread, Interval::starting_at(outlier.start_ns, outlier.duration_ns))
        };
        units.extend(in_kernel.map(|outlier| Unit { is_requested: true, ..time(outlier) }));
        add_other_waits(&mut units, index);
    }
    units.retain(|unit| !(search.is_repeat)(unit.time) && search.over.is_none_or(|over| unit.time.duration() >= over));
    units
}

/// The slow spans, and the one that fired a rule.
fn spans(index: &RecordingIndex<'_>, search: Search<'_>, outlier: Option<&Outlier>) -> Vec<Unit> {
    let (functions, mut usual) = (index.functions, HashMap::new());
    let unit = |span: FunctionKey, thread, time| {
        (functions[span].is_span && search.selects(span))
            .then(|| Unit::new(UnitKind::Span(span), thread, time).like(span, functions))
    };
    let fired = outlier.and_then(|one| {
        unit(functions.key(one.function?), one.thread, Interval::starting_at(one.start_ns, one.duration_ns))
    });
    let slow = index.event_index.long_spans.iter().filter_map(|event| {
        let EventKind::Span { function } = event.kind else { return None };
        let usual = (*usual.entry(function).or_insert_with(|| Usual::of(&functions[functions.key(function)].stats)))?;
        let has_fired =
            fired.as_ref().is_some_and(|fired| (fired.thread, fired.time.start) == (event.thread, event.start));
        unit(functions.key(function), event.thread, event.interval())
            .filter(|_| event.duration >= usual.with_limit(search.over).limit && !has_fired)
    });
    slow.chain(fired.clone().map(|fired| Unit { is_requested: true, ..fired })).collect()
}

/// Adds the long waits for a CPU, for slowcall, and for a lock since before the attach, that lie in no unit of their
/// thread.
fn add_other_waits(units: &mut Vec<Unit>, index: &RecordingIndex<'_>) {
    let mut taken: HashMap<ThreadId, IntervalSet> = HashMap::new();
    units.sort_by_key(|unit| unit.time.start);
    units.iter().for_each(|unit| taken.entry(unit.thread).or_default().push(unit.time));
    let locks =
        index.event_index.inherited_lock_waits.iter().map(|&(thread, time)| Unit::new(UnitKind::Time, thread, time));
    let for_cpu =
        index.event_index.ready.chunk_by(|a, b| a.thread == b.thread).flat_map(|waits| waits_for_cpu(index, waits));
    let is_free = |unit: &Unit| {
        taken.get(&unit.thread).is_none_or(|times| times.time_within(unit.time).0 < unit.time.duration().0 / 2)
    };
    units.extend(locks.chain(for_cpu).chain(pauses(index)).filter(is_free));
}

/// Those of one thread's long waits for a CPU that aren't usual for it, as they are for one of low priority.
fn waits_for_cpu<'a>(index: &RecordingIndex<'_>, waits: &'a [ReadyWait]) -> impl Iterator<Item = Unit> + use<'a> {
    let (thread, total) = (waits[0].thread, waits.iter().map(|wait| wait.time.duration()).sum::<Nanos>());
    let lifetime = index.lifetimes.get(&thread).copied().unwrap_or_default();
    let is_usual = waits.len() as u64 >= MIN_CALLS && total.0 >= lifetime.duration().0 / STARVED_DIVISOR;
    let working = index.idle_waits().loop_of(thread).filter(|_| (waits.len() as u64) < MIN_CALLS);
    waits.iter().filter(move |wait| wait.is_throttled || !is_usual).map(move |wait| Unit {
        is_minor: !wait.is_throttled && working.is_none_or(|working| !working.time.touches(wait.time)),
        ..Unit::new(UnitKind::Time, thread, wait.time)
    })
}

/// The long pauses of single threads, which are waits at a gate. A pause of a whole process counts only where it delayed
/// a unit, or else every attach would begin with a stall.
fn pauses(index: &RecordingIndex<'_>) -> impl Iterator<Item = Unit> {
    let mut last_ends: HashMap<ThreadId, Nanos> = HashMap::new();
    let long = index.timeline.pauses.iter().filter(|pause| pause.tid.is_some() && pause.duration_ns >= LONG_DELAY);
    long.filter_map(move |pause| {
        let Interval { start, end } = pause.interval();
        let (thread, _) = index
            .threads_of(pause.pid)
            .find(|&(thread, lifetime)| pause.applies_to(thread) && lifetime.start < start)?;
        // One pause of a thread can lie within another, so only the time after the earlier pauses counts.
        let last_end = last_ends.entry(thread).or_default();
        let time = Interval::new(start.max(std::mem::replace(last_end, end.max(*last_end))), end);
        (time.duration() >= LONG_DELAY).then(|| Unit::new(UnitKind::Time, thread, time))
    })
}
