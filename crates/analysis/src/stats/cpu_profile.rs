//! Sums the timer samples into a flat CPU profile.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use slowcall_format::base::units::Nanos;
use slowcall_format::{EventKind, EventTag, Recording};

use crate::index::frames::{FrameTable, NameId, QualifiedName};
use crate::index::functions::FunctionTable;

#[derive(Default)]
pub struct CpuProfile {
    pub samples: u64,
    /// The CPU time that the samples stand for.
    pub time: Nanos,
    functions: BTreeMap<QualifiedName, SampledTime>,
}

#[derive(Default)]
struct SampledTime {
    /// In the function itself.
    self_ns: Nanos,
    /// In the function and its callees.
    total_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct SampledFunction {
    pub name: String,
    pub module: String,
    pub self_ns: Nanos,
    pub total_ns: Nanos,
}

impl CpuProfile {
    /// Adds a recording's samples, except at the times for which `is_repeat` holds, which an earlier snapshot had.
    pub fn add(&mut self, recording: &Recording, is_repeat: impl Fn(Nanos) -> bool) {
        let (timeline, frame_table) =
            (recording.timeline(), FrameTable::new(recording, &FunctionTable::new(recording)));
        let (mut times, mut names): (HashMap<NameId, SampledTime>, _) = (HashMap::new(), Vec::new());
        for event in (0..timeline.event_chunks())
            .flat_map(|chunk| recording.read_events(&timeline, chunk, |event| event.tag == EventTag::Sample))
        {
            let (EventKind::Sample { weight: weight @ Nanos(1..), stack, .. }, false) =
                (event.kind, is_repeat(event.start))
            else {
                continue;
            };
            (self.samples, self.time) = (self.samples + 1, self.time + weight);
            names.extend(
                stack.iter().flat_map(|&frame| frame_table.symbolize(frame).iter().rev()).map(|frame| frame.name),
            );
            names.first().into_iter().for_each(|&name| times.entry(name).or_default().self_ns += weight);
            names.sort_unstable();
            names.dedup();
            names.drain(..).for_each(|name| times.entry(name).or_default().total_ns += weight);
        }
        for (name, time) in times {
            let sums = self.functions.entry(frame_table.name(name).clone()).or_default();
            sums.self_ns += time.self_ns;
            sums.total_ns += time.total_ns;
        }
    }

    /// The sampled functions, the one with the most self time first.
    pub fn functions(self) -> Vec<SampledFunction> {
        let all = self.functions.into_iter().map(
            |(QualifiedName { function: name, module, .. }, SampledTime { self_ns, total_ns })| SampledFunction {
                name,
                module,
                self_ns,
                total_ns,
            },
        );
        let mut all: Vec<SampledFunction> = all.collect();
        all.sort_by_key(|function| Reverse((function.self_ns, function.total_ns)));
        all
    }
}
