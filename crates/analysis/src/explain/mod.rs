//! The explainer: finds why each slow unit of work was slow, and makes one stall of each event.
//!
//! **Goal.** The first stall is what a client suffered most, and its causes end at what an engineer can change. One code
//! does that for requests, spans, calls and turns, whatever the recording's tier, and whatever the functions are named.
//!
//! ```text
//! units           the requests, spans, calls and turns that took far too long, and the slow periods
//!      |
//! batches         loads the timelines around a few units at a time
//!      |
//! critical_path   cuts a unit's time into slices, and follows the edges     [ cpu | lock              | cpu ]
//!      |          (`request` does the first for an event loop or a pool)           '-> 17: disk in save
//!      |
//! events          merges the units that have one root, and picks the head   the UPDATE, and 3 victims
//!      |
//! this module     keeps the worst event of each signature, and counts the rest
//!      |
//! builder         sums the slices by cause and path, with `aggregate`       40 ms lock  handle > lock_table
//!      |                                                                     2 ms cpu   handle
//! context         adds the captured values and the hits around it
//! ```
//!
//! `grouping` then merges the explanations of several recordings, `hops` follows a stall from one into another, and `text`
//! puts them in words.

mod aggregate;
mod batches;
mod builder;
mod context;
mod critical_path;
mod events;
pub mod grouping;
pub mod hops;
pub mod names;
mod request;
pub mod slow_requests;
mod stall;
pub mod text;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Instant;

use serde::Serialize;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallStats, Recording};
use tracing::debug;

use builder::StallBuilder;
use events::TracedUnit;

use crate::index::exchanges::{TimedExchange, all_requests};
use crate::index::functions::{FunctionInfo, FunctionTable};
use crate::index::intervals::IntervalSet;
use crate::index::recording::RecordingIndex;
use crate::marks::legs::ServedRequests;
use crate::thresholds::{FACTOR, MIN_CALLS};
use crate::timeline::Timelines;
use crate::units::periods::{self, SlowPeriod};
use crate::units::{self, Focus, Search, blind_spots};

pub use crate::timeline::slice::{Cause, Relation};
pub use stall::{
    CapturedCall, CausePart, Hop, HostLoss, OtherThread, Period, PlacedHop, RequestIdentity, SourceFrame, Stall,
    StallOrigin, StallSignature, StalledRequest, Task,
};

/// How many functions [`Explanation::slowest`] lists.
const SLOWEST_SHOWN: usize = 5;

#[derive(Debug, Default, Serialize)]
pub struct Explanation {
    /// The worst stall of each signature. The worst of all is first.
    pub stalls: Vec<Stall>,
    /// Empty unless the recordings are from several hosts. The host that lost the most time is first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<HostLoss>,
    /// Whether every recording could be read whole.
    pub complete: bool,
    /// Why there may be stalls that are not listed. Each is a clause.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blind_spots: Vec<String>,
    /// The signatures of the stalls that are not listed, because they delayed no request.
    #[serde(skip)]
    pub unlisted: HashSet<StallSignature>,
    /// All the requests that the program served.
    #[serde(skip)]
    pub requests: CallStats,
    /// The functions with the slowest calls, to show if there is no stall.
    #[serde(skip)]
    pub slowest: Vec<SlowFunction>,
    /// Whether one of the functions was retired, so that a stall in it may have gone unseen.
    #[serde(skip)]
    pub has_retired: bool,
}

#[derive(Debug)]
pub struct SlowFunction {
    pub name: String,
    pub max: Nanos,
    pub median: Nanos,
}

impl Explanation {
    /// Sorts the stalls, and gives each its share of the lost time.
    fn rank(mut stalls: Vec<Stall>, slowest: Vec<SlowFunction>) -> Self {
        let lost: Nanos = stalls.iter().map(|stall| stall.lost_ns).sum();
        stalls.iter_mut().for_each(|stall| stall.share = stall.lost_ns.0 as f64 / lost.0.max(1) as f64);
        stalls.sort_by_key(|stall| (Reverse(stall.rank), stall.start_ns, stall.thread_id));
        Self { stalls, complete: true, slowest, ..Self::default() }
    }
}

pub fn explain(recording: &Recording, functions: &FunctionTable, focus: Focus<'_>) -> Explanation {
    explain_indexed(&RecordingIndex::new(recording, functions, &recording.timeline()), focus)
}

pub fn explain_indexed(index: &RecordingIndex<'_>, focus: Focus<'_>) -> Explanation {
    let Findings { heads, periods, unlisted } = Findings::of(index, focus);
    let mut groups: BTreeMap<&StallSignature, Vec<&Head>> = BTreeMap::new();
    heads.iter().for_each(|head| groups.entry(&head.traced.signature).or_default().push(head));
    let worst = groups.values().filter_map(|heads| {
        heads
            .iter()
            .copied()
            .max_by_key(|head| (head.traced.rank(), head.traced.unit.time.duration(), Reverse(head.traced.unit.time)))
    });
    let mut stalls = HashMap::new();
    build_each(index, worst.collect(), |stall| {
        let alike = &groups[&stall.signature];
        let (count, lost_ns) = (alike.len() as u64, alike.iter().map(|head| head.traced.excess).sum());
        stalls.insert(stall.signature.clone(), Stall { count, lost_ns, ..stall });
    });
    // The stalls within a period mostly have its signature, and its lost time has theirs.
    for period in periods {
        let stall = match stalls.remove(&period.signature) {
            Some(known) => {
                let (count, lost_ns) = (known.count + 1, known.lost_ns.max(period.lost_ns));
                Stall { count, lost_ns, ..if period.rank > known.rank { period } else { known } }
            }
            None => period,
        };
        stalls.insert(stall.signature.clone(), stall);
    }
    stalls.values_mut().for_each(|stall| context::add(stall, index));

    let is_searched = |key| matches!(focus, Focus::Search(search) if search.selects(key));
    let searched =
        Vec::from_iter(index.functions.iter_with_keys().filter(|&(key, _)| is_searched(key)).map(|(_, info)| info));
    Explanation {
        has_retired: searched.iter().any(|info| info.stats.retired || info.stats.has_gaps),
        blind_spots: blind_spots::find(index.recording, &searched),
        unlisted: unlisted.into_iter().filter(|signature| !stalls.contains_key(signature)).collect(),
        requests: all_requests(&index.recording.summary),
        ..Explanation::rank(stalls.into_values().collect(), slowest(&searched))
    }
}

/// Visits every stall that an explanation counts, each by itself.
pub fn for_each_stall(index: &RecordingIndex<'_>, focus: Focus<'_>, mut visit: impl FnMut(Stall)) {
    let Findings { heads, periods, .. } = Findings::of(index, focus);
    let times = heads.iter().map(|head| head.traced.unit.time).chain(periods.iter().map(Stall::interval));
    let served = ServedRequests::during(index, &IntervalSet::of(times));
    let mut visit =
        |stall: Stall| visit(Stall { marked_request: served.by(stall.thread_id, stall.interval()).cloned(), ..stall });
    build_each(index, heads.iter().collect(), &mut visit);
    periods.into_iter().for_each(visit);
}

/// The unit that heads an event's stall.
struct Head {
    traced: TracedUnit,
    victims: u64,
}

/// All that a search has found.
struct Findings {
    heads: Vec<Head>,
    periods: Vec<Stall>,
    /// The signatures of what is left out, because it delayed no request.
    unlisted: HashSet<StallSignature>,
}

impl Findings {
    fn of(index: &RecordingIndex<'_>, focus: Focus<'_>) -> Self {
        let (began, search) = (Instant::now(), if let Focus::Search(search) = focus { Some(search) } else { None });
        // A summary's exchanges are there only for other recordings to lead to.
        let search = search.filter(|_| !index.is_summary());
        let slow = if index.is_summary() { Vec::new() } else { units::find(index, focus) };
        let periods = search.map(|search| periods::find(index, search)).unwrap_or_default();
        debug!(
            "found {} slow units and {} slow periods in {}",
            slow.len(),
            periods.len(),
            Nanos::from(began.elapsed())
        );
        let (mut traced, mut signatures) = (Vec::new(), HashMap::new());
        batches::for_each(
            index,
            slow,
            |unit| unit,
            |timelines, unit| traced.push(TracedUnit::new(timelines, unit, &mut signatures)),
        );
        let events = events::merge(traced);
        debug!("they are of {} events, which were known after {}", events.len(), Nanos::from(began.elapsed()));

        let Search { is_chosen, is_selected, lists_all, over, .. } = search.unwrap_or(Search::DEFAULT);
        let is_server =
            is_selected.is_none() && !lists_all && all_requests(&index.recording.summary).calls() >= MIN_CALLS;
        let mut findings = Self { heads: Vec::new(), periods: Vec::new(), unlisted: HashSet::new() };
        for event in events {
            let Some(head) = event.head(index, |unit| is_chosen(unit.thread, unit.time)) else { continue };
            if is_server && !event.concerns_requests(index) {
                findings.unlisted.insert(StallSignature::clone(&head.signature));
            } else {
                findings.heads.push(Head { victims: event.victims(&head.unit), traced: head.clone() });
            }
        }
        for period in
            periods.iter().filter(|period| period.sampled.iter().any(|unit| is_chosen(unit.thread, period.time)))
        {
            let stall = explain_period(index, period);
            if is_server && !period.sampled.iter().any(|unit| events::concerns_requests(unit, index)) {
                findings.unlisted.insert(stall.signature);
            } else if over.is_none_or(|over| stall.duration_ns >= over) {
                findings.periods.push(stall);
            }
        }
        findings
    }
}

/// Builds the stall of each head, in the order of their starts.
fn build_each(index: &RecordingIndex<'_>, heads: Vec<&Head>, mut visit: impl FnMut(Stall)) {
    batches::for_each(
        index,
        heads,
        |head| &head.traced.unit,
        |timelines, Head { traced, victims }| visit(Stall { victims: *victims, ..stall_of(timelines, traced) }),
    );
}

fn stall_of(timelines: Timelines<'_>, traced: &TracedUnit) -> Stall {
    let signature = StallSignature::clone(&traced.signature);
    Stall {
        excess_ns: traced.excess,
        lost_ns: traced.excess,
        rank: traced.rank(),
        source: Some(traced.source.clone()),
        ..StallBuilder { timelines }.build(&traced.unit, &[&traced.unit], signature)
    }
}

/// Explains each of these requests by itself, whether or not it is slow. The stalls are in the same order.
pub fn explain_requests(index: &RecordingIndex<'_>, requests: Vec<TimedExchange>) -> Vec<Stall> {
    let units = Vec::from_iter(requests.into_iter().map(|request| units::requests::unit(index, request)).enumerate());
    let (mut stalls, mut signatures) = (BTreeMap::new(), HashMap::new());
    batches::for_each(
        index,
        units,
        |(_, unit)| unit,
        |timelines, (position, unit)| {
            stalls.insert(*position, stall_of(timelines, &TracedUnit::new(timelines, unit, &mut signatures)));
        },
    );
    stalls.into_values().collect()
}

/// A period's stall is its middling unit, with the mean causes of the sampled ones. Those that are stalls beside that one
/// are left out, since something else may have struck them.
fn explain_period(index: &RecordingIndex<'_>, period: &SlowPeriod) -> Stall {
    let mut units = Vec::from_iter(&period.sampled);
    units.sort_by_key(|unit| (unit.time.duration(), unit.time));
    let head = units[units.len() / 2];
    units.retain(|unit| unit.time.duration().0 / FACTOR <= head.time.duration().0);
    units.sort_by_key(|unit| unit.time);
    let window = batches::load(index, units.iter().copied());
    let timelines = Timelines { index, window: &window };
    let slices = units.iter().flat_map(|unit| critical_path::slices_of(timelines, unit)).collect();
    let signature = events::signature(timelines, &critical_path::root(timelines, events::actor_of(head), slices));
    Stall {
        victims: period.count - 1,
        period: Some(Period { start_ns: period.time.start, duration_ns: period.time.duration(), count: period.count }),
        excess_ns: period.lost,
        lost_ns: period.lost,
        rank: period.rank(head.excess()),
        ..StallBuilder { timelines }.build(head, &units, signature)
    }
}

fn slowest(functions: &[&FunctionInfo]) -> Vec<SlowFunction> {
    let mut slowest: Vec<_> = functions
        .iter()
        .filter_map(|info| {
            Some(SlowFunction { name: info.name.clone(), max: info.stats.max()?, median: info.stats.quantile(0.5)? })
        })
        .collect();
    slowest.sort_by_key(|function| Reverse(function.max));
    slowest.truncate(SLOWEST_SHOWN);
    slowest
}
