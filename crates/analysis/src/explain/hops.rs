//! Carries stalls on from one recording into the next.
//!
//! **Goal.** End at the cause, however many services away that is, in a time that grows with the recordings and in the memory
//! of one.
//!
//! **Method.** Each round takes the dependencies that the stalls so far have waited for, reads the requests of all files to
//! [join](crate::joins) them, and explains the requests that it has found. Those are the next round's stalls.
//!
//! ```text
//! nginx      [ GET ................................ ]     the stall
//!              `- dependency ----------------------'
//! the app        [ GET ........................ ]         round 1
//!                   `- dependency ------------'
//! postgres            [ UPDATE: a row lock .. ]           round 2
//! ```

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use slowcall_format::base::log::LogError;
use slowcall_format::{EventHeader, EventTag, Recording};

use super::{Explanation, Hop, Stall, context, explain_requests};
use crate::index::functions::FunctionTable;
use crate::index::intervals::has_half_of;
use crate::index::recording::RecordingIndex;
use crate::joins::{DependencyIndex, ExchangeEnd, Fit, Run};

/// A request is followed through this many further services.
const MAX_HOPS: usize = 6;
/// Finding captured values and hits takes a pass over some chunks, so a round with more dependencies than this does without.
const MAX_WITH_CONTEXT: usize = 100;
/// Wall clocks that differ by fewer nanoseconds are taken to agree.
const MIN_SKEW: u64 = 1_000_000;

/// Opens a recording with all the names that can be had for it. None if it can't be read.
pub type Opener<'a> = Box<dyn Fn(&Path) -> Option<Recording> + Sync + 'a>;

pub struct HopFollower<'a> {
    pub files: Vec<PathBuf>,
    pub open: Opener<'a>,
}

/// The best request so far for a dependency.
struct Join {
    /// The lesser is the better. A snapshot that has all of the request comes before one that hasn't, and before a summary.
    rank: (Fit, bool, bool),
    file: usize,
    request: ExchangeEnd,
    /// Whether another request fits as surely.
    has_rival: bool,
}

impl HopFollower<'_> {
    /// Gives the stalls their hops.
    pub fn follow(&self, stalls: &mut [Stall]) {
        self.follow_for(stalls, MAX_HOPS);
    }

    fn follow_for(&self, stalls: &mut [Stall], hops_left: usize) {
        let wanted = stalls.iter().flat_map(|stall| &stall.causes).flat_map(|part| part.dependencies.iter().cloned());
        let wanted = Vec::from_iter(wanted.take_while(|_| hops_left > 0));
        if wanted.is_empty() {
            return;
        }
        let joins = self.join(&wanted);
        let mut by_file = BTreeMap::<_, HashMap<_, _>>::new();
        for Join { file, request, .. } in joins.iter().flatten() {
            by_file.entry(*file).or_default().insert(request.identity(), request.timed.clone());
        }
        let mut served = Vec::new();
        for (file, requests) in by_file {
            let Some(recording) = (self.open)(&self.files[file]) else { continue };
            let (functions, timeline) = (FunctionTable::new(&recording), recording.timeline());
            let index = RecordingIndex::new(&recording, &functions, &timeline);
            for mut stall in explain_requests(&index, requests.into_values().collect()) {
                if wanted.len() <= MAX_WITH_CONTEXT {
                    context::add(&mut stall, &index);
                }
                served.push(stall);
            }
        }
        self.follow_for(&mut served, hops_left - 1);
        let served =
            served.into_iter().filter_map(|stall| Some((stall.exchange.as_ref()?.identity(), Arc::new(stall))));
        let (served, mut joins) = (HashMap::<_, _>::from_iter(served), joins.into_iter());
        for part in stalls.iter_mut().flat_map(|stall| &mut stall.causes) {
            for (dependency, join) in std::mem::take(&mut part.dependencies).into_iter().zip(&mut joins) {
                let found = join.and_then(|join| Some((served.get(&join.request.identity())?, join)));
                let Some((stall, Join { rank: (fit, ..), file, has_rival, .. })) = found else {
                    part.dependencies.push(dependency);
                    continue;
                };
                part.hops.push(Hop {
                    peer: dependency.timed.exchange.server.to_string(),
                    start_ns: dependency.timed.time.start,
                    duration_ns: dependency.timed.time.duration(),
                    inferred: fit.is_inferred() || has_rival,
                    service: stall.service.clone(),
                    host: stall.run.host.to_string(),
                    file: self.files[file].display().to_string(),
                    stall: Arc::clone(stall),
                });
            }
        }
    }

    /// For each dependency, the request of another run that fits it best.
    fn join(&self, dependencies: &[ExchangeEnd]) -> Vec<Option<Join>> {
        let index = DependencyIndex::new(dependencies);
        let joins = self.join_with(dependencies, &index, &HashMap::new());
        let is_sure = |join: &&Join| !join.rank.0.is_inferred() && !join.has_rival;
        let mut skews = HashMap::<_, Vec<_>>::new();
        for (join, dependency) in joins.iter().zip(dependencies) {
            if let Some(Join { request, .. }) = join.as_ref().filter(is_sure) {
                skews.entry([dependency.run.clone(), request.run.clone()]).or_default().push(request.skew(dependency));
            }
        }
        let median = |(runs, mut all): (_, Vec<i64>)| {
            all.sort_unstable();
            (runs, all[all.len() / 2])
        };
        let skews =
            HashMap::from_iter(skews.into_iter().map(median).filter(|(_, skew)| skew.unsigned_abs() > MIN_SKEW));
        let are_all_sure = joins.iter().all(|join| join.as_ref().filter(is_sure).is_some());
        if are_all_sure || skews.is_empty() { joins } else { self.join_with(dependencies, &index, &skews) }
    }

    /// `skews` has, for a caller's run and a server's, by how much the server's wall clock is ahead.
    fn join_with(
        &self,
        dependencies: &[ExchangeEnd],
        index: &DependencyIndex<'_>,
        skews: &HashMap<[Run; 2], i64>,
    ) -> Vec<Option<Join>> {
        let mut joins = Vec::from_iter(dependencies.iter().map(|_| None));
        for (file, path) in self.files.iter().enumerate() {
            let Some(recording) = Recording::open(path).or_log(format_args!("search {}", path.display())) else {
                continue;
            };
            let (timeline, start, run) = (recording.timeline(), &recording.start, Run::of(&recording));
            let skew_from = |caller: &Run| skews.get(&[caller.clone(), run.clone()]).copied().unwrap_or(0);
            let own_skews = BTreeSet::from_iter(dependencies.iter().map(|dependency| skew_from(&dependency.run)));
            let is_request = |event: EventHeader<'_>| event.tag == EventTag::Request;
            for request in ExchangeEnd::all_in(&recording, &timeline, is_request) {
                let lacks_calls =
                    start.flight.as_ref().is_some_and(|it| it.complete_from_ns > request.timed.time.start);
                for &skew in &own_skews {
                    let shifted = ExchangeEnd { unix_ns: request.unix_ns.saturating_sub(skew), ..request.clone() };
                    let is_for_it = |caller: &Run| *caller != run && skew_from(caller) == skew;
                    for (wanted, fit) in index.fitting(&shifted).filter(|&(it, _)| is_for_it(&dependencies[it].run)) {
                        let rank = (fit, start.is_summary(), lacks_calls);
                        Join { rank, file, request: request.clone(), has_rival: false }.compete(&mut joins[wanted]);
                    }
                }
            }
        }
        joins
    }
}

impl Join {
    /// Takes the place of the best so far if it is better.
    fn compete(self, best: &mut Option<Self>) {
        let Some(known) = best.take() else { return *best = Some(self) };
        let ((fit, is_summary, _), (known_fit, was_summary, _)) = (self.rank, known.rank);
        let is_same = self.request.identity() == known.request.identity();
        let has_rival = known.has_rival || (!is_same && fit.is_as_sure_as(known_fit));
        // A snapshot of a request that had not ended tells more than a summary with all of it.
        let is_better = if is_same && is_summary != was_summary { was_summary } else { self.rank < known.rank };
        let is_surer = is_better && !fit.is_as_sure_as(known_fit);
        *best = Some(Self { has_rival: has_rival && !is_surer, ..if is_better { self } else { known } });
    }
}

/// Whether one event delayed both.
fn is_same_event(one: &Stall, other: &Stall) -> bool {
    let (times, identity) =
        ([one.interval(), other.interval()], |stall: &Stall| Some(stall.exchange.as_ref()?.identity()));
    let overlap = has_half_of(times[0], times[1]) || has_half_of(times[1], times[0]);
    let has_same_root = one.source.is_some() && one.source == other.source || one.signature == other.signature;
    one.run == other.run && ((overlap && has_same_root) || identity(one).is_some_and(|it| Some(it) == identity(other)))
}

impl Explanation {
    /// Follows the stalls, and drops each that a hop of another tells of.
    pub fn follow_hops(&mut self, follower: &HopFollower<'_>) {
        let mut stalls = std::mem::take(&mut self.stalls);
        follower.follow(&mut stalls);
        stalls.sort_by_key(|stall| Reverse((stall.hops().len(), stall.duration_ns)));
        let mut told = Vec::<Arc<Stall>>::new();
        stalls.retain(|stall| {
            let is_new = !told.iter().any(|other| is_same_event(stall, other));
            told.extend(stall.hops().iter().filter(|_| is_new).map(|placed| Arc::clone(&placed.hop.stall)));
            is_new
        });
        self.stalls = Self::rank(stalls, Vec::new()).stalls;
    }
}
