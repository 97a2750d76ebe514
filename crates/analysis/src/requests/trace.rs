//! Traces one request over all the recordings: its legs on one clock, its critical path, and the leg that made it slow.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;
use slowcall_format::ThreadId;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;

use super::clock_sync::{Alignment, NestedPair, RunLinks, Time};
use super::leg_store::{LegStore, MAX_LEGS, StoredLeg};
use super::leg_tree::{CriticalStep, LegTree, ParentCandidates};
use crate::explain::Stall;
use crate::marks::legs::LegKind;
use crate::thresholds::MIN_CALLS;

/// Other requests than the target are nested only until this many steps have been spent.
const MAX_NESTING_COST: usize = 20_000_000;

/// The trace of one request. Its times are on the clock of its first leg.
#[derive(Debug, Serialize)]
pub struct RequestTrace {
    pub id: String,
    pub unix_ns: Option<i64>,
    pub duration_ns: Nanos,
    /// In preorder. Other fields refer to a leg by its index here.
    pub legs: Vec<TracedLeg>,
    pub critical_path: Vec<CriticalSegment>,
    /// The leg whose part of the critical path is furthest over its typical time.
    pub blamed: usize,
    /// The explanation of `blamed_interval`.
    pub stall: Option<Stall>,
    /// The clock of each run that has a leg. That of the first leg is first.
    pub clocks: Vec<ClockOffset>,
    /// Whether every recording could be read whole.
    pub complete: bool,
    #[serde(skip)]
    pub blamed_interval: BlamedInterval,
}

#[derive(Debug, Serialize)]
pub struct TracedLeg {
    pub kind: LegKind,
    pub id: String,
    pub parent: Option<usize>,
    pub host: String,
    pub file: String,
    #[serde(flatten)]
    pub thread_id: ThreadId,
    pub thread: String,
    pub start_ns: Time,
    pub duration_ns: Nanos,
    /// How much of the critical path is in this leg itself.
    pub critical_ns: Nanos,
    /// The median self time of the legs with the same role, over the requests around this one.
    pub typical_ns: Option<Nanos>,
    pub open: bool,
    /// Whether it is a subrequest that no recording shows being served.
    pub gap: bool,
    /// Whether its parent is only inferred.
    pub inferred: bool,
    #[serde(skip)]
    pub depth: usize,
}

/// A time for which the request was waiting for one leg.
#[derive(Debug, Serialize)]
pub struct CriticalSegment {
    pub leg: usize,
    pub start_ns: Time,
    pub duration_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct ClockOffset {
    pub host: String,
    pub file: String,
    /// How far the run's monotonic clock is ahead of the first leg's.
    pub offset_ns: Time,
    /// How far its wall clock is ahead of the first leg's.
    pub wall_offset_ns: Option<Time>,
    pub uncertainty_ns: Option<Time>,
    /// How many pairs of legs agree on the offset. Zero if it comes from the wall clocks.
    pub pairs: usize,
}

/// The thread and the time to explain: the blamed leg's longest step on the critical path.
#[derive(Debug)]
pub struct BlamedInterval {
    /// The blamed leg, or the served leg that it waited to have taken up.
    pub leg: usize,
    /// An index into [`LegStore::files`].
    pub file: usize,
    pub thread: ThreadId,
    /// On the clock of that file.
    pub time: Interval,
}

/// A request on its way to another process, or its reply on the way back.
pub struct Hop {
    pub sent: HopEnd,
    pub received: HopEnd,
}

#[derive(Clone, Copy)]
pub struct HopEnd {
    pub run: usize,
    pub thread: ThreadId,
    /// On the clock of that run.
    pub time: Nanos,
}

fn nanos(time: Time) -> Nanos {
    Nanos(time.clamp(0, u64::MAX.into()) as u64)
}

/// Legs that have the same role do the same kind of work, so their self times are comparable.
#[derive(PartialEq, Eq, Hash)]
struct LegRole {
    run: usize,
    kind: LegKind,
    /// For a subrequest, the run that served it.
    server: Option<usize>,
    is_root: bool,
}

fn role(entries: &[StoredLeg], tree: &LegTree, index: usize) -> LegRole {
    let (entry, node) = (&entries[index], &tree.nodes[index]);
    let server =
        node.children.first().filter(|_| entry.leg.kind == LegKind::Subrequest).map(|&child| entries[child].run);
    LegRole { run: entry.run, kind: entry.leg.kind, server, is_root: node.parent.is_none() }
}

struct NestedRequest<'a> {
    id: &'a str,
    entries: &'a [StoredLeg],
    tree: LegTree,
}

/// A store's requests, with the clocks aligned for the time of one of them, the target.
pub struct AlignedRequests<'a> {
    store: &'a LegStore,
    /// The target first, and then the others in the order of their ids.
    requests: Vec<NestedRequest<'a>>,
    /// For each run of the store.
    pub clocks: Vec<Alignment>,
}

impl<'a> AlignedRequests<'a> {
    /// If the store lacks `target`, the clocks are aligned for its first request. Without any request they are aligned
    /// by the wall clocks.
    pub fn new(store: &'a LegStore, target: &str) -> Self {
        let all = store.requests.iter().filter(|(_, entries)| entries.len() <= MAX_LEGS);
        let (mut all, mut cost) = (Vec::from_iter(all), 0);
        all.sort_by_key(|&(id, _)| (id != target, id));
        all.retain(|(id, entries)| {
            cost += ParentCandidates::nesting_cost(entries);
            *id == target || cost <= MAX_NESTING_COST
        });
        let all = Vec::from_iter(
            all.into_iter().map(|(id, entries)| (id.as_str(), entries.as_slice(), ParentCandidates::new(entries))),
        );
        let pairs: Vec<NestedPair> = all.iter().flat_map(|(.., candidates)| candidates.pairs()).collect();
        let links = RunLinks::new(&pairs);
        let first = all.first().map(|(_, entries, candidates)| &entries[candidates.longest]);
        let (run, now) = first.map_or((0, 0), |entry| (entry.run, entry.leg.time.start.0.into()));
        let clocks = if store.runs.is_empty() { Vec::new() } else { links.align(&store.runs, run, now) };
        let requests = all
            .iter()
            .map(|(id, entries, candidates)| NestedRequest { id, entries, tree: candidates.nest(&links, &clocks) })
            .collect();
        Self { store, requests, clocks }
    }

    /// The hops of all the requests, except those that would arrive before they were sent, by these clocks.
    pub fn hops(&self) -> Vec<Hop> {
        let start = |StoredLeg { leg, run, .. }: &StoredLeg| HopEnd {
            run: *run,
            thread: leg.first_thread,
            time: leg.time.start,
        };
        let end =
            |StoredLeg { leg, run, .. }: &StoredLeg| HopEnd { run: *run, thread: leg.last_thread, time: leg.time.end };
        let mut hops = Vec::new();
        for NestedRequest { entries, tree, .. } in &self.requests {
            let served = entries.iter().zip(&tree.nodes).filter(|(entry, _)| entry.leg.kind == LegKind::Request);
            for (inner, outer) in served.filter_map(|(entry, node)| Some((entry, &entries[node.parent?]))) {
                hops.push(Hop { sent: start(outer), received: start(inner) });
                if !inner.leg.is_open && !outer.leg.is_open {
                    hops.push(Hop { sent: end(inner), received: end(outer) });
                }
            }
        }
        let aligned = |end: HopEnd| Time::from(end.time.0) - self.clocks[end.run].offset;
        hops.retain(|hop| aligned(hop.sent) <= aligned(hop.received));
        hops
    }

    /// The median self time of each role that has enough legs.
    fn typical(&self) -> HashMap<LegRole, Nanos> {
        let mut times: HashMap<_, Vec<Time>> = HashMap::new();
        for NestedRequest { entries, tree, .. } in &self.requests {
            (0..entries.len())
                .for_each(|leg| times.entry(role(entries, tree, leg)).or_default().push(tree.self_time(leg)));
        }
        times.retain(|_, times| times.len() as u64 >= MIN_CALLS);
        let median = |mut times: Vec<Time>| {
            times.sort_unstable();
            nanos(times[times.len() / 2])
        };
        times.into_iter().map(|(role, times)| (role, median(times))).collect()
    }

    /// The trace of the target, whose `stall` is left for the caller to fill in.
    pub fn trace(&self, target: &str) -> Option<RequestTrace> {
        let NestedRequest { id, entries, tree } = self.requests.first().filter(|request| request.id == target)?;
        let (root, typical) = (tree.order.first()?.0, self.typical());
        // Each entry's index in the trace's list of legs.
        let mut positions = vec![0; entries.len()];
        tree.order.iter().zip(0..).for_each(|(&(index, _), position)| positions[index] = position);
        // The reference clock is that of the longest leg, which is not the root if it outlasted its caller.
        let base = self.clocks[entries[root].run].offset;
        let traced_leg = |&(index, depth): &(usize, usize)| {
            let (StoredLeg { leg, run, file, .. }, node) = (&entries[index], &tree.nodes[index]);
            TracedLeg {
                kind: leg.kind,
                id: leg.id.text().into(),
                parent: node.parent.map(|parent| positions[parent]),
                host: self.store.runs[*run].host.clone(),
                file: self.store.files[*file].0.display().to_string(),
                thread_id: leg.first_thread,
                thread: self.store.runs[*run].thread_name(leg.first_thread).into(),
                start_ns: node.start + base,
                duration_ns: leg.duration(),
                critical_ns: Nanos(0),
                typical_ns: typical.get(&role(entries, tree, index)).copied(),
                open: leg.is_open,
                gap: leg.kind == LegKind::Subrequest && node.children.is_empty(),
                inferred: node.is_inferred,
                depth,
            }
        };
        let (mut legs, path) = (Vec::from_iter(tree.order.iter().map(traced_leg)), tree.critical_path(root, entries));
        path.iter().for_each(|step| legs[positions[step.leg]].critical_ns += nanos(step.end - step.start));
        let excess = |leg: &TracedLeg| (leg.critical_ns - leg.typical_ns.unwrap_or_default(), leg.critical_ns);
        let blamed = (0..legs.len()).rev().max_by_key(|&position| excess(&legs[position]))?;
        let own = path.iter().filter(|step| positions[step.leg] == blamed);
        let worst = own.max_by_key(|step| step.end - step.start).copied();
        let worst = worst.unwrap_or(CriticalStep { leg: root, start: 0, end: 0 });

        let segment = |step: &CriticalStep| CriticalSegment {
            leg: positions[step.leg],
            start_ns: step.start + base,
            duration_ns: nanos(step.end - step.start),
        };
        let StoredLeg { leg, run, .. } = &entries[root];
        Some(RequestTrace {
            id: (*id).into(),
            unix_ns: self.store.runs[*run].epoch.map(|epoch| epoch.wrapping_add(leg.time.start.0 as i64)),
            duration_ns: leg.duration(),
            critical_path: path.iter().map(segment).collect(),
            legs,
            blamed,
            stall: None,
            clocks: self.clocks_of(Vec::from_iter(tree.order.iter().map(|&(index, _)| entries[index].run))),
            complete: true,
            blamed_interval: blamed_interval(entries, tree, worst, &positions),
        })
    }

    fn clocks_of(&self, mut runs: Vec<usize>) -> Vec<ClockOffset> {
        let (mut seen, first) = (BTreeSet::new(), runs[0]);
        runs.retain(|&run| seen.insert(run));
        let clock = |index: usize| {
            let (run, [own, base]) = (&self.store.runs[index], [index, first].map(|run| self.clocks[run]));
            let (offset_ns, epochs) = (own.offset - base.offset, run.epoch.zip(self.store.runs[first].epoch));
            ClockOffset {
                host: run.host.clone(),
                file: self.store.files[run.first_file].0.display().to_string(),
                offset_ns,
                wall_offset_ns: epochs.map(|(own, first)| offset_ns + Time::from(own) - Time::from(first)),
                uncertainty_ns: if index == first {
                    Some(0)
                } else {
                    own.uncertainty.zip(base.uncertainty).map(|(a, b)| a + b)
                },
                pairs: if index == first { 0 } else { own.pairs.max(base.pairs) },
            }
        };
        runs.into_iter().map(clock).collect()
    }
}

/// The thread to explain a step by. A subrequest that was sent and not yet taken up was waiting for the thread that
/// served it in the end.
fn blamed_interval(entries: &[StoredLeg], tree: &LegTree, step: CriticalStep, positions: &[usize]) -> BlamedInterval {
    let next = tree.nodes[step.leg].children.iter().copied().find(|&child| tree.nodes[child].start == step.end);
    let server = next.filter(|_| entries[step.leg].leg.kind == LegKind::Subrequest);
    let leg = server.unwrap_or(step.leg);
    let entry = &entries[leg];
    let start = nanos(step.start - tree.nodes[leg].start + Time::from(entry.leg.time.start.0));
    BlamedInterval {
        leg: positions[leg],
        file: entry.file,
        thread: if server.is_some() { entry.leg.first_thread } else { entry.leg.last_thread },
        time: Interval::starting_at(start, nanos(step.end - step.start)),
    }
}
