//! Follows a unit's time through the timelines of whoever it waited for, to its root cause.
//!
//! A slice with an edge goes on in the other actor's timeline, for just that slice's time. The walk ends at an actor that
//! was running, or waiting for something outside the program. Coming back to an actor is a deadlock.
//!
//! ```text
//! request     | cpu | lock ................................ | cpu |
//!                      | held by
//! compactor         | cpu | preempted ..................... |
//!                            | taken by
//! encoder                 | cpu in encode_frame ........... |      <- the root
//! ```

use std::cmp::Reverse;
use std::collections::BTreeMap;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{ThreadId, WaitObject};

use super::request;
use crate::index::exchanges::TimedExchange;
use crate::index::intervals::IntervalSet;
use crate::timeline::Timelines;
use crate::timeline::slice::{Actor, Cause, Edge, Relation, TimeSlice, total_time};
use crate::units::{Unit, UnitKind};

/// A chain of actors that wait for one another is followed through at most this many.
pub(super) const MAX_CHAIN: usize = 16;
/// Of the separate times for which one actor kept another waiting, this many of the longest are followed.
const MAX_INTERVALS: usize = 64;

/// The slices of a unit's time. They add up to its duration.
pub(super) fn slices_of<'a>(timelines: Timelines<'a>, unit: &'a Unit) -> Vec<TimeSlice<'a>> {
    match &unit.kind {
        UnitKind::Request(request) => request::request_slices(timelines, request),
        UnitKind::Span(_) => request::span_slices(timelines, unit.thread, unit.time),
        UnitKind::Call(_) | UnitKind::Turn | UnitKind::Time => timelines.slices(unit.thread, unit.time),
    }
}

/// The cause that has the most time. Time of which nothing is known counts only if little else is.
pub(super) fn chief_cause(times: impl Iterator<Item = (Cause, Nanos)>) -> Option<Cause> {
    let mut totals: BTreeMap<Cause, Nanos> = BTreeMap::new();
    times.for_each(|(cause, time)| *totals.entry(cause).or_default() += time);
    let weight = |&(cause, time): &(Cause, Nanos)| if cause == Cause::Unknown { time.0 / 2 } else { time.0 };
    totals.into_iter().max_by_key(weight).map(|(cause, _)| cause)
}

/// The few dependencies for which the slices waited longest. Of many that are about as long, the longest stands for all.
pub(super) fn longest_awaited<'a>(slices: &[TimeSlice<'a>]) -> impl Iterator<Item = &'a TimedExchange> + use<'a> {
    let mut times = BTreeMap::new();
    for (one, time) in slices.iter().filter_map(|slice| Some((slice.dependency?, slice.time))) {
        times.entry((one.time, one.exchange.socket.connection)).or_insert((one, Nanos(0))).1 += time;
    }
    let (mut awaited, all) = (Vec::from_iter(times.into_values()), total_time(slices));
    awaited.sort_by_key(|&(_, time)| Reverse(time));
    let is_mostly_awaited = awaited.iter().map(|(_, time)| time.0).sum::<u64>() >= all.0 / 4;
    let count = awaited.iter().take_while(|(_, time)| time.0 > all.0 / 3).count().max(is_mostly_awaited.into());
    awaited.into_iter().take(count).map(|(one, _)| one)
}

/// The part of some slices' time for which one other actor kept theirs waiting.
pub(super) struct Blame<'a> {
    /// It is inferred if that of most of the time is.
    pub edge: Edge<'a>,
    pub time: Nanos,
    pub times: IntervalSet,
}

impl<'a> Blame<'a> {
    /// One for each actor to which the slices have an edge. The one with the most time is first.
    pub fn all_of(slices: &[TimeSlice<'a>]) -> Vec<Self> {
        let mut by_actor: BTreeMap<Actor, Vec<(&TimeSlice<'a>, Edge<'a>)>> = BTreeMap::new();
        for (slice, edge) in slices.iter().filter_map(|slice| Some((slice, slice.edge?))) {
            by_actor.entry(edge.actor).or_default().push((slice, edge));
        }
        let mut blames = Vec::from_iter(by_actor.into_values().map(|mut slices| {
            let time = total_time(slices.iter().map(|&(slice, _)| slice));
            let inferred = total_time(slices.iter().filter(|(_, edge)| edge.is_inferred).map(|&(slice, _)| slice));
            slices.sort_by_key(|(slice, _)| (Reverse(slice.bounds.duration()), slice.bounds));
            let mut times = Vec::from_iter(slices.iter().map(|(slice, _)| slice.bounds));
            times.dedup();
            times.truncate(MAX_INTERVALS);
            Self {
                edge: Edge { is_inferred: inferred.0 > time.0 / 2, ..slices[0].1 },
                time,
                times: IntervalSet::of(times),
            }
        }));
        blames.sort_by_key(|blame| Reverse(blame.time));
        blames
    }

    /// Whether the walk has been at the actor before. Work that is queued leads back to its own thread, which is no circle.
    pub fn closes_circle(&self, chain: &[Actor]) -> bool {
        let is_own_queue = self.edge.relation == Relation::Ahead
            && chain.iter().filter(|&&actor| actor == self.edge.actor).count() == 1
            && chain.last() == Some(&self.edge.actor);
        chain.contains(&self.edge.actor) && !is_own_queue
    }

    /// What the actor did meanwhile. It is empty if the actor isn't traced, or the chain that led here is at its end.
    pub fn slices(&self, timelines: Timelines<'a>, chain: &[Actor]) -> Vec<TimeSlice<'a>> {
        let Edge { actor, relation, .. } = self.edge;
        if !timelines.index.timeline.threads.contains_key(&actor.thread)
            || self.closes_circle(chain)
            || chain.len() >= MAX_CHAIN
        {
            return Vec::new();
        }
        let mut slices = Vec::from_iter(self.times.iter().flat_map(|time| timelines.slices(actor, time)));
        // Of a thread that took the CPU, only its running matters. Of one that had other work, only that work does.
        slices.retain(|slice| match relation {
            Relation::Preempted => slice.cause.is_running() || slice.cause == Cause::Gc,
            Relation::Ahead => !slice.is_idle,
            Relation::Held | Relation::Woke | Relation::Served => true,
        });
        slices
    }
}

/// The actors that were followed to get to a wait, so that a circle of waits ends.
pub(super) struct WaitChain {
    pub actors: Vec<Actor>,
    pub has_measured_link: bool,
}

impl From<Actor> for WaitChain {
    fn from(actor: Actor) -> Self {
        Self { actors: vec![actor], has_measured_link: false }
    }
}

impl WaitChain {
    /// Whether the holder would make a deadlock in which no link was measured. Threads that take turns with one lock look
    /// like that, since each is seen with it at some moment of the other's wait.
    pub fn is_closed_by_inference(&self, blame: &Blame<'_>) -> bool {
        let Edge { relation, is_inferred, .. } = blame.edge;
        relation == Relation::Held && is_inferred && !self.has_measured_link && blame.closes_circle(&self.actors)
    }
}

/// What can delay many units at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Source {
    Actor(Actor),
    /// A lock that had many holders, by its process and its address.
    Lock(u32, u64),
    Peer(String),
    /// A cause that strikes all of a process, or with None all that is traced.
    Shared(Cause, Option<u32>),
}

/// Where the walk along the longest slices ends.
pub(super) struct Root<'a> {
    pub source: Source,
    pub cause: Cause,
    /// The last actor's slices of that cause.
    pub slices: Vec<TimeSlice<'a>>,
    /// The edges that were followed.
    pub edges: Vec<Edge<'a>>,
}

impl Root<'_> {
    pub fn time(&self) -> Interval {
        self.slices.iter().map(|slice| slice.bounds).reduce(Interval::hull).unwrap_or_default()
    }
}

pub(super) fn root<'a>(timelines: Timelines<'a>, start: Actor, mut slices: Vec<TimeSlice<'a>>) -> Root<'a> {
    let (mut chain, mut edges) = (vec![start], Vec::new());
    loop {
        let cause = chief_cause(slices.iter().map(|slice| (slice.cause, slice.time))).unwrap_or(Cause::Unknown);
        slices.retain(|slice| slice.cause == cause);
        let (actor, time) = (chain[chain.len() - 1], total_time(&slices));
        let blame = Blame::all_of(&slices)
            .into_iter()
            .next()
            .filter(|blame| blame.time.0 >= time.0 / 2 && cause != Cause::Tracer);
        let Some(blame) = blame else { return Root { source: source_at(actor, cause, &slices), cause, slices, edges } };
        let next = blame.slices(timelines, &chain);
        let is_unknown =
            chief_cause(next.iter().map(|slice| (slice.cause, slice.time))).is_none_or(|cause| cause == Cause::Unknown);
        edges.push(blame.edge);
        // A thread that took the CPU is the root, whatever it did.
        if is_unknown || blame.edge.relation == Relation::Preempted {
            let in_circle = chain.iter().copied().skip_while(|&actor| actor != blame.edge.actor).min();
            return Root { source: Source::Actor(in_circle.unwrap_or(blame.edge.actor)), cause, slices, edges };
        }
        chain.push(blame.edge.actor);
        slices = next;
    }
}

/// The source of an actor's slices that lead to no one other actor.
fn source_at(actor: Actor, cause: Cause, slices: &[TimeSlice<'_>]) -> Source {
    let (longest, ThreadId { pid, .. }) = (slices.iter().max_by_key(|slice| slice.time), actor.thread);
    match (cause, longest.and_then(|slice| slice.object), longest.and_then(|slice| slice.resource)) {
        (Cause::Lock, Some(&WaitObject::Futex(address)), _) => Source::Lock(pid, address),
        (Cause::Network | Cause::Lock | Cause::Blocked, _, Some(name)) => Source::Peer(name.into()),
        (Cause::Gc | Cause::Tracer, ..) => Source::Shared(cause, Some(pid)),
        (Cause::Queued, ..) if longest.is_some_and(|slice| slice.edge.is_none()) => Source::Shared(cause, Some(pid)),
        (Cause::Disk | Cause::Throttled | Cause::Frozen | Cause::Reclaim | Cause::Preempted, ..) => {
            Source::Shared(cause, None)
        }
        _ => Source::Actor(actor),
    }
}
