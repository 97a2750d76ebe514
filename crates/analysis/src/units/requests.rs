//! Finds the slow requests.

use slowcall_format::Outlier;
use slowcall_format::base::interval::Interval;

use super::{Search, Unit, UnitKind};
use crate::index::exchanges::TimedExchange;
use crate::index::recording::RecordingIndex;
use crate::thresholds::LONG_REQUEST;

/// The request as a unit, whether or not it is slow.
pub(crate) fn unit(index: &RecordingIndex<'_>, request: TimedExchange) -> Unit {
    let population = index.event_index.requests.population(&request.exchange);
    let (typical, population) = population.map(|like| (like.usual.median, like.count)).unwrap_or_default();
    Unit { typical, population, ..Unit::new(UnitKind::Request(request.clone()), request.last_thread(), request.time) }
}

/// The slow requests, and the one that fired a rule.
pub(crate) fn find(index: &RecordingIndex<'_>, search: Search<'_>, outlier: Option<&Outlier>) -> Vec<Unit> {
    let requests = &index.event_index.requests;
    let slow = requests.touching(Interval::ALL).filter_map(|request| {
        let is_requested = outlier.is_some_and(|one| {
            one.function.is_none() && (one.thread, one.start_ns) == (request.thread, request.time.start)
        });
        let limit = requests.population(&request.exchange).map(|like| like.usual.with_limit(search.over).limit);
        let is_slow = request.time.duration() >= limit.or(search.over).unwrap_or(LONG_REQUEST);
        (is_slow || is_requested).then(|| Unit { is_requested, ..unit(index, request.clone()) })
    });
    slow.collect()
}
