//! Finds the root cause of every slow request of a recording, for a table in which a query can follow them across a fleet.

use std::collections::HashMap;

use slowcall_format::base::units::Nanos;

use super::critical_path::{self, Root, chief_cause};
use super::events::{TracedUnit, actor_of, signature};
use super::{Cause, StallSignature, batches};
use crate::index::recording::RecordingIndex;
use crate::joins::ExchangeEnd;
use crate::timeline::Timelines;
use crate::units::{self, Search, Unit};

pub struct SlowRequest {
    pub request: ExchangeEnd,
    pub lost: Nanos,
    /// The cause at the end of its critical path, and the innermost kept calls there.
    pub root_cause: Cause,
    pub root_path: Vec<String>,
    /// The dependency that it waited for there, if it did.
    pub dependency: Option<ExchangeEnd>,
}

/// A critical path that ends at an idle thread, as at a session that holds a lock, has its cause in the wait for that thread.
fn root_cause(timelines: Timelines<'_>, unit: &Unit) -> StallSignature {
    let own = critical_path::slices_of(timelines, unit);
    let root = critical_path::root(timelines, actor_of(unit), own.clone());
    let is_idle = !root.edges.is_empty() && root.slices.iter().all(|slice| slice.is_idle);
    let last = if is_idle { &own } else { &root.slices };
    let mut slices = Vec::from_iter(last.iter().map(|&slice| timelines.labelled(slice)));
    let cause = chief_cause(slices.iter().map(|slice| (slice.cause, slice.time))).unwrap_or(root.cause);
    slices.retain(|slice| slice.cause == cause);
    signature(timelines, &Root { cause, slices, ..root })
}

pub fn for_each(index: &RecordingIndex<'_>, search: Search<'_>, mut visit: impl FnMut(SlowRequest)) {
    let outlier = index.recording.start.flight.as_ref().and_then(|flight| flight.outlier.as_ref());
    let (mut slow, mut signatures) = (units::requests::find(index, search, outlier), HashMap::new());
    slow.retain(|unit| !index.is_summary() && !(search.is_repeat)(unit.time));
    batches::for_each(
        index,
        slow,
        |unit| unit,
        |timelines, unit| {
            let Some(request) = unit.request() else { return };
            let TracedUnit { excess, dependency, .. } = TracedUnit::new(timelines, unit, &mut signatures);
            let StallSignature { cause, path, .. } = root_cause(timelines, unit);
            visit(SlowRequest {
                request: ExchangeEnd::in_index(request, index),
                lost: excess,
                root_cause: cause,
                root_path: path,
                dependency: dependency.map(|dependency| ExchangeEnd::in_index(&dependency, index)),
            });
        },
    );
}
