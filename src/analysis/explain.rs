//! Splits each stall's time among the call paths where it went, and groups stalls of one shape.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::ControlFlow;

use serde::Serialize;

use super::rows::{RowId, Rows};
use super::stalls;
pub use super::stalls::{FACTOR, Focus, MIN_CALLS, MIN_EXCESS};
use super::tree::{Tree, Visitor};
use crate::base::units::Nanos;
use crate::format::{Call, End, Pause, Recording, ThreadId, Timeline};

/// A path with less than this part of a stall's time is counted with its caller.
const SMALLEST_PART: u64 = 20;
/// Deeper calls are counted with their caller too.
const MAX_PATH: usize = 256;
const SLOWEST_SHOWN: usize = 5;

#[derive(Debug, Default, Serialize)]
pub struct Explanation {
    /// The worst first.
    pub stalls: Vec<Stall>,
    /// The slowest functions, for when there is no stall: name, slowest call and median.
    #[serde(skip)]
    pub slowest: Vec<(String, Nanos, Nanos)>,
}

impl Explanation {
    /// Adds the stalls of a later snapshot.
    pub fn merge(&mut self, later: Self) {
        for mut stall in later.stalls {
            let is_same_call = |other: &Stall| (other.id, other.start_ns) == (stall.id, stall.start_ns);
            if let Some(index) =
                self.stalls.iter().position(|other| is_same_call(other) || other.shape() == stall.shape())
            {
                let other = self.stalls.swap_remove(index);
                let count = other.count + stall.count - u64::from(is_same_call(&other));
                stall = Stall { count, ..std::cmp::max_by_key(other, stall, |stall| stall.excess) };
            }
            self.stalls.push(stall);
        }
        self.stalls.sort_by_key(|stall| (Reverse(stall.excess), stall.start_ns, stall.id));
        self.slowest = later.slowest;
    }
}

impl Stall {
    fn shape(&self) -> Option<(Cause, Vec<&str>)> {
        self.causes.first().map(|part| (part.cause, part.path.iter().map(|frame| frame.function.as_str()).collect()))
    }
}

/// The worst of `count` stalls of one shape.
#[derive(Debug, Serialize)]
pub struct Stall {
    pub function: String,
    #[serde(flatten)]
    pub id: ThreadId,
    pub thread: String,
    pub count: u64,
    pub start_ns: Nanos,
    pub unix_ns: Option<i64>,
    pub duration_ns: Nanos,
    pub typical_ns: Nanos,
    /// Whose typical time that is. It differs where `function` is called too rarely to have one.
    pub typical_of: String,
    pub end: End,
    /// The longest first. They add up to the duration.
    pub causes: Vec<Part>,
    #[serde(skip)]
    excess: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Unknown,
    Tracer,
}

#[derive(Debug, Serialize)]
pub struct Part {
    pub cause: Cause,
    pub ns: Nanos,
    pub resource: Option<String>,
    pub inferred: bool,
    pub path: Vec<Frame>,
    /// The thread that was waited for. Only the kernel could tell.
    pub other: Option<()>,
}

#[derive(Debug, Serialize)]
pub struct Frame {
    pub function: String,
    pub module: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

pub fn explain(recording: &Recording, rows: &Rows, focus: Focus<'_>) -> Explanation {
    let timeline = recording.timeline();
    let tree = Tree::new(recording, &timeline);
    let mut splitter =
        Splitter { rows, timeline: &timeline, pending: HashMap::new(), paths: HashMap::new(), shapes: HashMap::new() };
    let mut spans: HashMap<ThreadId, Vec<(Nanos, Nanos)>> = HashMap::new();
    for stall in stalls::find(recording, &tree, rows, focus) {
        spans.entry(stall.call.thread).or_default().push((stall.call.start, stall.call.ended()));
        splitter.pending.insert((stall.call.thread, stall.call.start, stall.call.depth), stall);
    }
    spans.values_mut().for_each(|spans| spans.sort_unstable());
    let is_within_a_stall = |call: &Call| {
        let spans = spans.get(&call.thread).map_or(&[][..], Vec::as_slice);
        spans[..spans.partition_point(|&(start, _)| start <= call.start)]
            .last()
            .is_some_and(|&(_, end)| call.ended() <= end)
    };
    if !spans.is_empty() {
        tree.walk(is_within_a_stall, &mut splitter);
    }

    let mut shapes: Vec<Shape> = splitter.shapes.into_values().collect();
    shapes.sort_by_key(|shape| (Reverse(shape.worst.excess), shape.worst.call.start, shape.worst.call.thread));
    let stalls = shapes.into_iter().map(|shape| shape.describe(rows, &timeline)).collect();
    Explanation { stalls, slowest: slowest(rows, |id| focus.chooses(id)) }
}

fn slowest(rows: &Rows, is_chosen: impl Fn(RowId) -> bool) -> Vec<(String, Nanos, Nanos)> {
    let chosen = (0..).map(RowId).zip(rows.iter()).filter(|&(id, _)| is_chosen(id));
    let mut slowest: Vec<_> =
        chosen.filter_map(|(_, row)| Some((row.name.clone(), row.tally.max()?, row.tally.quantile(0.5)?))).collect();
    slowest.sort_by_key(|&(_, max, _)| Reverse(max));
    slowest.truncate(SLOWEST_SHOWN);
    slowest
}

/// A stall's time by cause and path, the longest first.
type Parts = Vec<(Cause, Vec<RowId>, Nanos)>;

struct Shape {
    worst: stalls::Stall,
    parts: Parts,
    count: u64,
}

impl Shape {
    fn describe(self, rows: &Rows, timeline: &Timeline) -> Stall {
        let frame = |id: RowId| {
            let row = &rows[id];
            Frame { function: row.name.clone(), module: row.module.clone(), file: row.file.clone(), line: row.line }
        };
        let part = |(cause, path, ns): (Cause, Vec<RowId>, Nanos)| Part {
            cause,
            ns,
            resource: None,
            inferred: false,
            path: path.into_iter().map(frame).collect(),
            other: None,
        };
        let call = self.worst.call;
        Stall {
            function: rows[rows.id(call.function)].name.clone(),
            id: call.thread,
            thread: timeline.threads.get(&call.thread).cloned().unwrap_or_default(),
            count: self.count,
            start_ns: call.start,
            unix_ns: timeline.unix_ns(call.start),
            duration_ns: call.duration,
            typical_ns: self.worst.typical,
            typical_of: rows[self.worst.typical_of].name.clone(),
            end: call.end,
            excess: self.worst.excess,
            causes: self.parts.into_iter().map(part).collect(),
        }
    }
}

/// All the calls within a stall that were made by one path.
struct Node {
    function: RowId,
    caller: usize,
    depth: usize,
    /// Without the time that the recorder held the thread still.
    time: Nanos,
}

/// The paths within one stall. A caller comes before its callees.
struct Paths {
    stall: stalls::Stall,
    nodes: Vec<Node>,
    callees: HashMap<(usize, RowId), usize>,
    /// The times within the stall for which the recorder held the thread.
    pauses: Vec<(Nanos, Nanos)>,
}

impl Paths {
    fn new(stall: stalls::Stall, function: RowId, pauses: &[Pause]) -> Self {
        let call = stall.call;
        let before_end = &pauses[..pauses.partition_point(|pause| pause.start_ns < call.ended())];
        let own = before_end
            .iter()
            .filter(|pause| pause.pid == call.thread.pid && pause.tid.is_none_or(|tid| tid == call.thread.tid));
        let pauses =
            own.map(|pause| (pause.start_ns, pause.start_ns + pause.duration_ns)).filter(|&(_, end)| end > call.start);
        let mut paths = Self { stall, nodes: Vec::new(), callees: HashMap::new(), pauses: pauses.collect() };
        paths.nodes.push(Node { function, caller: 0, depth: 1, time: paths.unpaused(&call) });
        paths
    }

    fn unpaused(&self, call: &Call) -> Nanos {
        call.duration - self.pauses.iter().map(|&(start, end)| end.min(call.ended()) - start.max(call.start)).sum()
    }

    /// Returns the node for the call's own callees.
    fn add(&mut self, caller: usize, function: RowId, call: &Call) -> Option<usize> {
        let depth = Some(self.nodes[caller].depth + 1).filter(|&depth| depth <= MAX_PATH)?;
        let node = *self.callees.entry((caller, function)).or_insert(self.nodes.len());
        if node == self.nodes.len() {
            self.nodes.push(Node { function, caller, depth, time: Nanos(0) });
        }
        let time = self.unpaused(call);
        self.nodes[node].time += time;
        Some(node)
    }

    fn parts(&self) -> Parts {
        let duration = self.stall.call.duration;
        let smallest = Nanos(duration.0 / SMALLEST_PART);
        // Each node keeps what its callees don't, and passes that up if it is too little to show.
        let mut own: Vec<Nanos> = self.nodes.iter().map(|node| node.time).collect();
        let mut shown_below = vec![Nanos(0); self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate().rev() {
            own[index] = node.time - shown_below[index];
            if index > 0 {
                if own[index] < smallest {
                    own[index] = Nanos(0);
                }
                let shown = shown_below[index] + own[index];
                shown_below[node.caller] += shown;
            }
        }
        let path = |mut index: usize| {
            let mut path = vec![self.nodes[index].function];
            while index > 0 {
                index = self.nodes[index].caller;
                path.push(self.nodes[index].function);
            }
            path.reverse();
            path
        };
        let unknown = own.iter().enumerate().map(|(index, &time)| (Cause::Unknown, index, time));
        let parts = unknown.chain([(Cause::Tracer, 0, duration - self.nodes[0].time)]).filter(|&(.., time)| time.0 > 0);
        let mut parts: Parts = parts.map(|(cause, index, time)| (cause, path(index), time)).collect();
        parts.sort_by_key(|&(.., time)| Reverse(time));
        parts
    }
}

struct Splitter<'a> {
    rows: &'a Rows,
    timeline: &'a Timeline,
    /// The stalls that are still to come, by thread, start and depth.
    pending: HashMap<(ThreadId, Nanos, u32), stalls::Stall>,
    /// The stall that each thread is in.
    paths: HashMap<ThreadId, Paths>,
    /// By the cause and path of their longest part.
    shapes: HashMap<(Cause, Vec<RowId>), Shape>,
}

impl Visitor for Splitter<'_> {
    /// The call's node, if it has one.
    type Open = Option<usize>;

    fn enter(&mut self, call: &Call, callers: &mut [(Call, Self::Open)]) -> ControlFlow<(), Self::Open> {
        let function = self.rows.id(call.function);
        ControlFlow::Continue(match (callers.last(), self.paths.get_mut(&call.thread)) {
            (Some(&(_, caller)), Some(paths)) => caller.and_then(|caller| paths.add(caller, function, call)),
            _ => self.pending.remove(&(call.thread, call.start, call.depth)).map(|stall| {
                self.paths.insert(call.thread, Paths::new(stall, function, &self.timeline.pauses));
                0
            }),
        })
    }

    fn leave(&mut self, call: &Call, node: Self::Open, _: &mut [(Call, Self::Open)]) {
        let Some(paths) = (node == Some(0)).then(|| self.paths.remove(&call.thread)).flatten() else { return };
        let parts = paths.parts();
        let Some((cause, path, _)) = parts.first().cloned() else { return };
        let shape =
            self.shapes.entry((cause, path)).or_insert(Shape { worst: paths.stall, parts: Vec::new(), count: 0 });
        if shape.count == 0 || paths.stall.excess > shape.worst.excess {
            (shape.worst, shape.parts) = (paths.stall, parts);
        }
        shape.count += 1;
    }
}
