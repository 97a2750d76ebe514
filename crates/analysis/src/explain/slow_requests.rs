//! Finds the root cause of every slow request of a recording, for a table in which a query can follow them across a fleet.

use std::collections::HashMap;

use slowcall_format::base::units::Nanos;

use super::events::TracedUnit;
use super::{Cause, batches};
use crate::index::recording::RecordingIndex;
use crate::joins::ExchangeEnd;
use crate::units::{self, Search};

pub struct SlowRequest {
    pub request: ExchangeEnd,
    pub lost: Nanos,
    /// The cause at the end of its critical path, and the innermost kept calls there.
    pub root_cause: Cause,
    pub root_path: Vec<String>,
    /// The dependency that it waited for there, if it did.
    pub dependency: Option<ExchangeEnd>,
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
            let TracedUnit { excess, signature, dependency, .. } = TracedUnit::new(timelines, unit, &mut signatures);
            visit(SlowRequest {
                request: ExchangeEnd::in_index(request, index),
                lost: excess,
                root_cause: signature.cause,
                root_path: signature.path.clone(),
                dependency: dependency.map(|dependency| ExchangeEnd::in_index(&dependency, index)),
            });
        },
    );
}
