//! Merges the slow units that one event has delayed, and chooses the unit that heads its stall.
//!
//! Two units have one event if their critical paths end at the same source, at mostly the same time.
//!
//! ```text
//! compactor     | rewrites the table ............ |       the root of all three
//! request A        | lock ....................... |       heads the stall
//! request B             | lock .................... |     a victim
//! request C                  | queued behind B ...... |   a victim
//! request D                                     | behind C |   came after the root had ended, and is a victim too
//! ```

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{ThreadId, WaitObject};

use super::critical_path::{self, Root, Source};
use super::{StallSignature, aggregate};
use crate::index::exchanges::TimedExchange;
use crate::index::intervals::has_half_of;
use crate::index::recording::RecordingIndex;
use crate::thresholds::{MIN_EXCESS, MINOR_RANK_DIVISOR, UNCOMPARED_RANK_DIVISOR};
use crate::timeline::Timelines;
use crate::timeline::slice::{Actor, Cause, Relation, TimeSlice, total_time};
use crate::units::{Unit, UnitKind};

/// A signature has this many of the innermost calls at its root.
const SIGNATURE_CALLS: usize = 4;
/// A unit is compared with this many events of its source, which are those that began nearest before and after it.
const NEIGHBOURS: usize = 4;
/// A convoy takes in the stalls of at most this many of its holders.
const MAX_HOLDERS: usize = 16;

/// How a unit came to be delayed by its root. The first tells the most, since it shows both the wait and the root.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    /// It waited for the root, through this many actors.
    Waited(usize),
    Own,
    /// It only could not run, or be served, meanwhile.
    Displaced,
}

/// A slow unit, with the end of its critical path.
#[derive(Clone)]
pub(super) struct TracedUnit {
    pub unit: Unit,
    /// The time that it lost, less what slowcall itself took. That is shown, but must not outrank the program's own stalls.
    pub excess: Nanos,
    pub signature: Arc<StallSignature>,
    pub source: Source,
    /// The dependency that its root waited for, if it mostly did that.
    pub dependency: Option<TimedExchange>,
    root_time: Interval,
    distance: Distance,
    /// The thread that it waited for directly.
    awaited: Option<ThreadId>,
    /// Further sources that are of its event: the lock that it waited for, and in a convoy the holders.
    on_the_way: Vec<(Source, Interval)>,
}

/// What the stalls with this root have in common. No name of a function decides whether two are equal.
pub(super) fn signature(timelines: Timelines<'_>, root: &Root<'_>) -> StallSignature {
    let index = timelines.index;
    let parts = if root.cause.strikes_anywhere() {
        Vec::new()
    } else {
        aggregate::by_cause_and_path(timelines, &[], &root.slices, false)
    };
    let path = parts.first().map_or(&[][..], |part| &part.path[part.path.len().saturating_sub(SIGNATURE_CALLS)..]);
    // The threads of a pool differ by their numbers, and a file or a pipe can be another each time.
    let subject = match (&root.source, root.edges.last()) {
        (Source::Actor(actor), Some(edge))
            if edge.actor == *actor && root.slices.iter().all(|slice| slice.thread != actor.thread) =>
        {
            edge.name_in(index).replace(|letter: char| letter.is_ascii_digit(), "")
        }
        (Source::Peer(peer), _) if root.cause == Cause::Network && path.is_empty() => peer.clone(),
        _ => String::new(),
    };
    StallSignature {
        cause: root.cause,
        path: path.iter().map(|frame| index.frame_table.name(frame.name).function.clone()).collect(),
        subject,
    }
}

pub(super) fn actor_of(unit: &Unit) -> Actor {
    Actor { thread: unit.thread, task: unit.request().and_then(|request| request.exchange.task) }
}

/// The lock that the unit spent most of its time waiting for, and when.
fn awaited_lock(slices: &[TimeSlice<'_>], unit: &Unit) -> Option<(Source, Interval)> {
    let waits = || slices.iter().filter(|slice| slice.cause == Cause::Lock);
    let longest = waits().max_by_key(|slice| slice.time)?;
    let &WaitObject::Futex(address) = longest.object? else { return None };
    let for_it = || waits().filter(|slice| slice.object == longest.object);
    let time = for_it().map(|slice| slice.bounds).reduce(Interval::hull)?;
    (total_time(for_it()).0 >= unit.time.duration().0 / 2).then_some((Source::Lock(longest.thread.pid, address), time))
}

impl TracedUnit {
    /// `signatures` has those that are known, so that equal ones share their memory.
    pub fn new(
        timelines: Timelines<'_>,
        unit: &Unit,
        signatures: &mut HashMap<StallSignature, Arc<StallSignature>>,
    ) -> Self {
        let slices = critical_path::slices_of(timelines, unit);
        let excess = unit.excess() - total_time(slices.iter().filter(|slice| slice.cause == Cause::Tracer));
        let lock = awaited_lock(&slices, unit);
        let root = critical_path::root(timelines, actor_of(unit), slices);
        let distance = match root.edges.first().map(|edge| edge.relation) {
            Some(Relation::Ahead | Relation::Preempted) => Distance::Displaced,
            Some(_) => Distance::Waited(root.edges.len()),
            None if matches!(root.source, Source::Lock(..)) => Distance::Waited(1),
            None if root.cause == Cause::Queued => Distance::Displaced,
            None => Distance::Own,
        };
        let signature =
            Arc::clone(signatures.entry(signature(timelines, &root)).or_insert_with_key(|new| new.clone().into()));
        let in_convoy = if matches!(root.source, Source::Lock(..)) { &root.slices[..] } else { &[] };
        let holds = in_convoy.iter().filter(|slice| slice.time >= MIN_EXCESS);
        let holders =
            holds.filter_map(|slice| Some((Source::Actor(slice.edge?.actor), slice.bounds))).take(MAX_HOLDERS);
        Self {
            unit: unit.clone(),
            excess,
            signature,
            root_time: root.time(),
            dependency: critical_path::longest_awaited(&root.slices).next().cloned(),
            distance,
            awaited: root.edges.first().map(|edge| edge.actor.thread),
            on_the_way: holders.chain(lock).collect(),
            source: root.source,
        }
    }

    pub fn rank(&self) -> Nanos {
        let divisor = match self.unit {
            Unit { is_minor: true, .. } => MINOR_RANK_DIVISOR,
            Unit { kind: UnitKind::Call(_), typical: Nanos(0), is_requested: false, .. } => UNCOMPARED_RANK_DIVISOR,
            _ => 1,
        };
        Nanos(self.excess.0 / divisor)
    }
}

/// The units that one event delayed.
pub(super) struct DelayEvent(Vec<TracedUnit>);

/// Merges the units. The longest root of an event decides which others belong to it, so that no chain of overlaps grows.
pub(super) fn merge(mut units: Vec<TracedUnit>) -> Vec<DelayEvent> {
    units.sort_by_key(|traced| (Reverse(traced.root_time.duration()), traced.unit.time, traced.unit.thread));
    let (mut events, mut by_source) = (Vec::<DelayEvent>::new(), HashMap::<Source, BTreeMap<Interval, usize>>::new());
    for mut traced in units {
        let (known, time) = (by_source.entry(traced.source.clone()).or_default(), traced.root_time);
        let near = known.range(..time).rev().take(NEIGHBOURS).chain(known.range(time..).take(NEIGHBOURS));
        let fitting = near.filter(|&(&root, _)| has_half_of(root, time) && root.touches(time));
        let event = fitting.max_by_key(|(root, _)| root.intersection(time).duration()).map(|(_, &event)| event);
        let event = event.unwrap_or_else(|| {
            known.insert(time, events.len());
            events.push(DelayEvent(Vec::new()));
            events.len() - 1
        });
        for (source, time) in std::mem::take(&mut traced.on_the_way) {
            by_source.entry(source).or_default().entry(time).or_insert(event);
        }
        events[event].0.push(traced);
    }
    absorb_aftermaths(&mut events);
    events
}

/// A queue outlasts the event that made it. So an event in which nothing was slow by itself joins the larger one whose
/// victim was being served as it began.
fn absorb_aftermaths(events: &mut Vec<DelayEvent>) {
    events.sort_by_cached_key(|event| event.0.iter().map(|traced| traced.unit.time.start).min());
    let worst = |event: &DelayEvent| event.0.iter().map(|traced| traced.excess).max();
    // The units so far, by their threads and their ends. Each has its start, its event, and that event's worst excess.
    let mut earlier = BTreeMap::<(ThreadId, Nanos), (Nanos, usize, Option<Nanos>)>::new();
    for own in 0..events.len() {
        let (units, own_worst) = (&events[own].0, worst(&events[own]));
        let first = units.iter().min_by_key(|traced| traced.unit.time.start);
        let first = first.filter(|_| units.iter().all(|traced| traced.distance != Distance::Own));
        let origin = first.and_then(|first| {
            let (thread, began) = (first.awaited?, first.unit.time.start);
            let (_, &(start, event, worst)) = earlier.range((thread, began)..=(thread, first.unit.time.end)).next()?;
            (start <= began && worst >= own_worst).then_some((event, worst))
        });
        let (event, worst) = origin.unwrap_or((own, own_worst));
        let mut units = std::mem::take(&mut events[own].0);
        let times = units.iter().map(|TracedUnit { unit, .. }| (unit.thread, unit.time));
        earlier.extend(times.map(|(thread, time)| ((thread, time.end), (time.start, event, worst))));
        events[event].0.append(&mut units);
    }
    events.retain(|event| !event.0.is_empty());
}

/// Keeps the candidates that pass a test, unless none does.
fn prefer(candidates: &mut Vec<&TracedUnit>, is_better: impl Fn(&TracedUnit) -> bool) {
    if candidates.iter().any(|traced| is_better(traced)) {
        candidates.retain(|traced| is_better(traced));
    }
}

/// Whether the unit is of a client that was recorded with its server, and so suffers stalls of its own.
fn is_clients(unit: &Unit, index: &RecordingIndex<'_>) -> bool {
    let (serving, calling) = (&index.event_index.requests, &index.event_index.dependencies);
    !serving.threads.contains(&unit.thread)
        && (calling.threads.contains(&unit.thread)
            || (calling.has_thread_in(unit.thread.pid) && !serving.has_thread_in(unit.thread.pid)))
}

/// Whether the unit is a request, or its delay may have been one's.
pub(super) fn concerns_requests(unit: &Unit, index: &RecordingIndex<'_>) -> bool {
    // Unless arrivals were measured, whatever holds up a thread that reads requests may have kept one waiting.
    let may_have_delayed_one =
        !index.recording.summary.has_arrivals && index.event_index.requests.threads.contains(&unit.thread);
    matches!(unit.kind, UnitKind::Request(_) | UnitKind::Span(_))
        || unit.is_requested
        || is_clients(unit, index)
        || may_have_delayed_one
}

impl DelayEvent {
    pub fn concerns_requests(&self, index: &RecordingIndex<'_>) -> bool {
        self.0.iter().any(|traced| concerns_requests(&traced.unit, index))
    }

    /// The unit that suffered most, among those that `is_chosen` allows. Of several that suffered about as much, it is the
    /// one that tells the most.
    pub fn head(&self, index: &RecordingIndex<'_>, is_chosen: impl Fn(&Unit) -> bool) -> Option<&TracedUnit> {
        let mut candidates = Vec::from_iter(self.0.iter().filter(|traced| is_chosen(&traced.unit)));
        prefer(&mut candidates, |traced| traced.unit.is_requested);
        prefer(&mut candidates, |traced| !traced.unit.is_minor);
        if candidates.iter().any(|traced| traced.unit.request().is_some()) {
            candidates.retain(|traced| {
                traced.unit.request().is_some() || (traced.unit.call().is_some() && is_clients(&traced.unit, index))
            });
        } else {
            // A program's service is what it does most often. A rarer unit is mostly the background work that delayed it.
            let most = candidates.iter().map(|traced| traced.excess).max()?;
            candidates.retain(|traced| traced.excess.0 >= most.0 / 10);
            let commonest = candidates.iter().map(|traced| traced.unit.population).max()?;
            candidates.retain(|traced| traced.unit.population >= commonest / 4);
        }
        let most = candidates.iter().map(|traced| traced.excess).max()?;
        let kind_order = |unit: &Unit| match unit.kind {
            UnitKind::Request(_) => 0,
            UnitKind::Call(_) => 1,
            UnitKind::Span(_) => 2,
            UnitKind::Turn | UnitKind::Time => 3,
        };
        let near_most = candidates.into_iter().filter(|traced| traced.excess.0 >= most.0 / 4 * 3);
        near_most
            .min_by_key(|traced| (traced.distance, kind_order(&traced.unit), Reverse(traced.excess), traced.unit.time))
    }

    /// How many further requests the event delayed. Without requests, it is how many further threads waited for its root.
    pub fn victims(&self, head: &Unit) -> u64 {
        let requests = self.0.iter().filter(|traced| traced.unit.request().is_some()).count();
        if head.request().is_some() {
            return requests as u64 - 1;
        }
        let others = self.0.iter().filter(|traced| {
            traced.unit.thread != head.thread && traced.source != Source::Actor(actor_of(&traced.unit))
        });
        foldhash::HashSet::from_iter(others.map(|traced| traced.unit.thread)).len() as u64
    }
}
