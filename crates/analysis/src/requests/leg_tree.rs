//! Finds which of a request's legs lies within which, and the critical path through them.
//!
//! A subrequest's parent is the leg that its process was serving at the time. A served leg's parent is the leg with the
//! same id that sent its request, which a [join](crate::joins) of their exchanges shows. Requests can also come by ways that have no
//! exchanges, such as a message queue. The parent is then a subrequest with the same id. Several can have one id, so
//! [`ParentCandidates`] narrows them down by their lengths, which is enough to align the clocks, and then picks one by
//! the aligned times.
//!
//! ```text
//! front   [ request .............................. ]
//!            [ subrequest ..... ] [ subrequest .. ]
//! leaf 1        [ request ... ]
//! leaf 2                             [ request ]
//! ```

use std::cmp::Reverse;
use std::collections::HashMap;

use super::clock_sync::{Alignment, LegTimes, NestedPair, RunLinks, Time};
use super::leg_store::StoredLeg;
use crate::joins::{DependencyIndex, Fit};
use crate::marks::legs::LegKind;

fn times_of(entry: &StoredLeg) -> LegTimes {
    let time = entry.leg.time;
    LegTimes { run: entry.run, start: time.start.0.into(), end: (!entry.leg.is_open).then_some(time.end.0.into()) }
}

/// For each served leg, the leg that sent its request, and how well their exchanges fit. Of the legs within which that was sent,
/// it is the subrequest that has most nearly the same time.
fn senders(entries: &[StoredLeg]) -> Vec<Option<(usize, Fit)>> {
    let all =
        entries.iter().zip(0..).flat_map(|(entry, index)| entry.dependencies.iter().map(move |it| (index, it.clone())));
    let (owners, dependencies): (Vec<usize>, Vec<_>) = all.unzip();
    let index = DependencyIndex::new(&dependencies);
    let sender = |served: &StoredLeg| {
        let fitting = index.fitting(served.request.as_ref().filter(|_| served.leg.kind == LegKind::Request)?);
        let ranked = fitting.filter_map(|(position, fit)| {
            let (owner, sent) = (&entries[owners[position]], dependencies[position].timed.time);
            let is_subrequest = owner.leg.kind == LegKind::Subrequest;
            let may_have_sent =
                owner.process() != served.process() && (!is_subrequest || owner.leg.id.hop() == served.leg.id.hop());
            let distance =
                (sent.start - owner.leg.time.start).0.saturating_add(sent.end.0.abs_diff(owner.leg.time.end.0));
            may_have_sent.then_some((fit, !is_subrequest, distance, owners[position]))
        });
        ranked.min().map(|(fit, .., owner)| (owner, fit))
    };
    entries.iter().map(sender).collect()
}

/// What is known of the parents of a request's legs before any clocks are aligned. Legs are indices into `entries`.
pub struct ParentCandidates<'a> {
    entries: &'a [StoredLeg],
    /// The subrequests, by the hop of their id.
    subrequests: HashMap<&'a str, Vec<usize>>,
    /// For each subrequest, the served leg of its own process that it was made for.
    owners: Vec<Option<usize>>,
    /// For each subrequest, the leg that must have served it, since that leg is too long for any other subrequest.
    servers: Vec<Option<usize>>,
    senders: Vec<Option<(usize, Fit)>>,
    has_joins: bool,
    /// The served legs, the longest first.
    served: Vec<usize>,
    /// The longest leg of either kind.
    pub longest: usize,
}

impl<'a> ParentCandidates<'a> {
    pub fn new(entries: &'a [StoredLeg]) -> Self {
        let (mut subrequests, mut served) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for (index, entry) in entries.iter().enumerate() {
            match entry.leg.kind {
                LegKind::Subrequest => subrequests.entry(entry.leg.id.hop()).or_default().push(index),
                LegKind::Request => served.entry(entry.process()).or_default().push(index),
            }
        }
        let owner = |entry: &StoredLeg| {
            let legs = served.get(&entry.process()).filter(|_| entry.leg.kind == LegKind::Subrequest)?.iter().copied();
            legs.filter(|&index| {
                (entries[index].leg.time.start..=entries[index].leg.time.end).contains(&entry.leg.time.start)
            })
            .max_by_key(|&index| {
                (entries[index].leg.first_thread == entry.leg.first_thread, entries[index].leg.time.start)
            })
        };
        let owners = entries.iter().map(owner).collect();
        let longest = (0..entries.len()).max_by_key(|&index| entries[index].leg.duration()).unwrap_or(0);
        let mut served = Vec::from_iter(served.into_values().flatten());
        served.sort_by_key(|&index| (Reverse(entries[index].leg.duration()), index));
        let (senders, mut servers) = (senders(entries), vec![None; entries.len()]);
        senders
            .iter()
            .zip(0..)
            .for_each(|(sender, index)| sender.iter().for_each(|&(it, _)| servers[it] = Some(index)));
        let has_joins = senders.iter().any(Option::is_some);
        let mut candidates = Self { entries, subrequests, owners, servers, senders, has_joins, served, longest };
        for &index in &candidates.served {
            if let [only] = candidates.callers(index)[..] {
                candidates.servers[only].get_or_insert(index);
            }
        }
        candidates
    }

    /// About how many steps it takes to nest these legs.
    pub fn nesting_cost(entries: &[StoredLeg]) -> usize {
        let mut hops: HashMap<&str, usize> = HashMap::new();
        entries.iter().for_each(|entry| *hops.entry(entry.leg.id.hop()).or_default() += 1);
        hops.values().map(|legs| legs * legs).sum()
    }

    /// The subrequests that a leg may have served. A leg that passes its id on can't have served a subrequest that is
    /// shorter than itself, since that one lies further down the chain.
    fn callers(&self, index: usize) -> Vec<usize> {
        let leg = &self.entries[index].leg;
        let all =
            self.subrequests.get(leg.id.hop()).filter(|_| leg.kind == LegKind::Request).map_or(&[][..], Vec::as_slice);
        // A subrequest that is marked says more than a join that is inferred and finds none.
        let is_telling = |&(sender, fit): &(usize, Fit)| !fit.is_inferred() || all.is_empty() || all.contains(&sender);
        if let Some((sender, _)) = self.senders[index].filter(is_telling) {
            return vec![sender];
        }
        let passes_on = all.iter().any(|&other| self.owners[other] == Some(index));
        let others = || all.iter().copied().filter(|&other| self.owners[other] != Some(index));
        let fits = |&other: &usize| self.entries[other].leg.duration() >= leg.duration();
        let free =
            Vec::from_iter(others().filter(fits).filter(|&other| self.servers[other].is_none_or(|it| it == index)));
        if free.is_empty() { others().filter(|other| !passes_on || fits(other)).collect() } else { free }
    }

    /// The parent of a served leg if no subrequest is marked and the request has no join: the longest leg, if another process served that.
    fn presumed_caller(&self, index: usize) -> Option<usize> {
        let (entry, longest) = (&self.entries[index], &self.entries[self.longest]);
        let are_served = entry.leg.kind == LegKind::Request && longest.leg.kind == LegKind::Request;
        (are_served && !self.has_joins && entry.process() != longest.process()).then_some(self.longest)
    }

    /// The pairs of legs that the clocks are aligned by. If a leg may have served several subrequests, it is paired
    /// with the time that they span together.
    pub fn pairs(&self) -> impl Iterator<Item = NestedPair> {
        (0..self.entries.len()).filter_map(|index| {
            let (callers, inner) = (self.callers(index), times_of(&self.entries[index]));
            let callers = || callers.iter().map(|&caller| &self.entries[caller]);
            let Some(top) = callers().max_by_key(|caller| caller.leg.duration()) else {
                return Some(NestedPair {
                    outer: times_of(&self.entries[self.presumed_caller(index)?]),
                    inner,
                    is_inferred: true,
                });
            };
            let times = callers().filter(|caller| caller.run == top.run).map(times_of);
            let outer = times.reduce(|a, b| LegTimes {
                run: a.run,
                start: a.start.min(b.start),
                end: a.end.zip(b.end).map(|(a, b)| a.max(b)),
            })?;
            Some(NestedPair { outer, inner, is_inferred: false })
        })
    }

    /// Puts the legs on the reference clock, and gives each served leg a parent, the longest leg first. It prefers a
    /// subrequest that is not yet served, then the one that the leg sticks out of least, and then the shortest.
    pub fn nest(&self, links: &RunLinks<'_>, clocks: &[Alignment]) -> LegTree {
        let node = |(entry, &parent): (&StoredLeg, _)| {
            let [start, end] =
                [entry.leg.time.start, entry.leg.time.end].map(|time| Time::from(time.0) - clocks[entry.run].offset);
            LegNode { start, end, parent, children: Vec::new(), is_inferred: false }
        };
        let mut nodes: Vec<LegNode> = self.entries.iter().zip(&self.owners).map(node).collect();
        let mut is_served = vec![false; nodes.len()];
        for &index in &self.served {
            let uncertainty = |other: usize| match [index, other].map(|index| self.entries[index].run) {
                [own, other] if own == other => 0,
                runs => runs.iter().filter_map(|&run| clocks[run].uncertainty).sum(),
            };
            let misfit = |other: usize| {
                ((nodes[other].start - nodes[index].start).max(nodes[index].end - nodes[other].end)
                    - uncertainty(other))
                .max(0)
            };
            let makes_no_cycle =
                |&other: &usize| std::iter::successors(Some(other), |&up| nodes[up].parent).all(|up| up != index);
            let mut callers = self.callers(index);
            callers
                .sort_by_cached_key(|&other| (is_served[other], misfit(other), nodes[other].end - nodes[other].start));
            let presumed = self.presumed_caller(index).filter(|&other| {
                callers.is_empty()
                    && links.may_infer(self.entries[other].run, self.entries[index].run)
                    && misfit(other) == 0
            });
            if let Some(parent) = callers.into_iter().chain(presumed).find(makes_no_cycle) {
                let is_unmarked = self.entries[parent].leg.kind == LegKind::Request;
                let is_inferred = is_unmarked && self.senders[index].is_none_or(|(_, fit)| fit.is_inferred());
                (is_served[parent], nodes[index].parent, nodes[index].is_inferred) = (true, Some(parent), is_inferred);
            }
        }

        let mut by_start = Vec::from_iter(0..nodes.len());
        by_start.sort_by_key(|&index| nodes[index].start);
        let mut roots = Vec::new();
        for index in by_start {
            nodes[index].parent.map_or(&mut roots, |parent| &mut nodes[parent].children).push(index);
        }
        roots.sort_by_key(|&root| nodes[root].start - nodes[root].end);
        let mut tree = LegTree { nodes, order: Vec::new() };
        let mut stack = Vec::from_iter(roots.into_iter().rev().map(|root| (root, 0, 0)));
        while let Some((index, depth, inherited)) = stack.pop() {
            let shift = tree.fit_into_parent(index, inherited, self.entries, clocks);
            tree.order.push((index, depth));
            stack.extend(tree.nodes[index].children.iter().rev().map(|&child| (child, depth + 1, shift)));
        }
        tree
    }
}

/// A leg, with its times on the reference clock.
pub struct LegNode {
    pub start: Time,
    pub end: Time,
    pub parent: Option<usize>,
    /// In the order of their starts.
    pub children: Vec<usize>,
    /// Whether neither a marked subrequest nor a sure join shows the parent.
    pub is_inferred: bool,
}

/// A time, on the reference clock, for which a request was waiting for one leg and none of that leg's children.
#[derive(Clone, Copy)]
pub struct CriticalStep {
    pub leg: usize,
    pub start: Time,
    pub end: Time,
}

pub struct LegTree {
    /// In the order of the entries.
    pub nodes: Vec<LegNode>,
    /// The index and the depth of each node, in preorder. The longest root is first.
    pub order: Vec<(usize, usize)>,
}

impl LegTree {
    /// Shifts a leg into its parent's time, if the clocks' uncertainty has left it outside, and returns the shift. A
    /// leg on the same clock as its parent gets the parent's shift, `inherited`.
    fn fit_into_parent(&mut self, index: usize, inherited: Time, entries: &[StoredLeg], clocks: &[Alignment]) -> Time {
        let node = &self.nodes[index];
        let shift = match node.parent.filter(|&parent| entries[parent].run != entries[index].run) {
            Some(parent) => {
                let uncertainty: Time =
                    [index, parent].iter().filter_map(|&leg| clocks[entries[leg].run].uncertainty).sum();
                let parent = &self.nodes[parent];
                Some(parent.end - node.end)
                    .filter(|room| (-uncertainty..0).contains(room))
                    .unwrap_or(0)
                    .max(parent.start - node.start)
            }
            None => inherited,
        };
        self.nodes[index].start += shift;
        self.nodes[index].end += shift;
        shift
    }

    /// Cuts the time of `root` into steps, each with the leg that the request was waiting for. Going backwards from the
    /// end, that is always the child that ended last. A child that outlasts a served leg was not waited for, unless its
    /// reply came within that and only its mark was late.
    pub fn critical_path(&self, root: usize, entries: &[StoredLeg]) -> Vec<CriticalStep> {
        let by_end = |index: usize| {
            let mut children = self.nodes[index].children.clone();
            let is_awaited = |&child: &usize| {
                let StoredLeg { leg, request, .. } = &entries[child];
                let after_reply = request
                    .as_ref()
                    .filter(|_| leg.kind == LegKind::Request)
                    .map_or(0, |it| (leg.time.end - it.timed.time.end).0);
                entries[index].leg.kind == LegKind::Subrequest
                    || self.nodes[child].end - Time::from(after_reply) <= self.nodes[index].end
            };
            children.retain(is_awaited);
            children.sort_by_key(|&child| self.nodes[child].end);
            children
        };
        let (mut path, mut now) = (Vec::new(), self.nodes[root].end);
        let mut stack = vec![(root, self.nodes[root].start, by_end(root))];
        while let Some((index, start, children)) = stack.last_mut() {
            let (index, start) = (*index, *start);
            let next = std::iter::from_fn(|| children.pop()).find(|&child| self.nodes[child].start < now);
            let from = next.map_or(start, |child| self.nodes[child].end).max(start).min(now);
            path.extend((from < now).then_some(CriticalStep { leg: index, start: from, end: now }));
            now = from;
            match next {
                Some(child) => stack.push((child, self.nodes[child].start.max(start), by_end(child))),
                None => drop(stack.pop()),
            }
        }
        path.reverse();
        path
    }

    /// The time of a leg for which none of its children was under way.
    pub fn self_time(&self, index: usize) -> Time {
        let node = &self.nodes[index];
        let (mut own, mut now) = (0, node.start);
        for child in node.children.iter().map(|&child| &self.nodes[child]) {
            own += (child.start.min(node.end) - now).max(0);
            now = now.max(child.end);
        }
        own + (node.end - now).max(0)
    }
}
