//! Sums time slices into a few parts, each with one cause and one path of calls.
//!
//! The slices of each cause form a tree of paths. A path with too little time is then folded into its caller's.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use slowcall_format::Call;
use slowcall_format::base::units::Nanos;

use crate::index::frames::{NameId, PathFrame};
use crate::index::functions::FunctionKey;
use crate::index::intervals::HasInterval;
use crate::timeline::Timelines;
use crate::timeline::slice::{Cause, TimeSlice};

/// A path with less than the whole time divided by this is counted with its caller.
const MIN_PART_DIVISOR: u64 = 20;
/// A function on the way to another part keeps its own time if that is as little as such a part divided by this.
const ON_THE_WAY_DIVISOR: u64 = 5;
/// Calls that lie deeper than this are counted with their caller too.
const MAX_PATH: usize = 256;

/// The time slices that have one cause and one path.
pub struct CausePath<'a> {
    pub cause: Cause,
    pub time: Nanos,
    pub path: Vec<PathFrame>,
    pub slices: Vec<TimeSlice<'a>>,
}

impl<'a> CausePath<'a> {
    /// Groups the slices by `key`, leaving out those that have none. Returns the group with the most time, its longest
    /// slice first.
    pub fn largest_group<K: Ord>(&self, key: impl Fn(&TimeSlice<'a>) -> Option<K>) -> Vec<&TimeSlice<'a>> {
        let mut groups: BTreeMap<K, Vec<&TimeSlice<'a>>> = BTreeMap::new();
        self.slices
            .iter()
            .filter_map(|slice| Some((key(slice)?, slice)))
            .for_each(|(key, slice)| groups.entry(key).or_default().push(slice));
        let mut most = groups
            .into_values()
            .max_by_key(|slices| slices.iter().map(|slice| slice.time).sum::<Nanos>())
            .unwrap_or_default();
        most.sort_by_key(|slice| Reverse(slice.time));
        most
    }
}

/// A function in the tree of one cause's paths.
struct PathNode<'a> {
    cause: Cause,
    caller: Option<usize>,
    /// Each source line of the function that a slice went through, with the time of those slices.
    lines: Vec<(PathFrame, Nanos)>,
    /// The slices whose path ends here.
    slices: Vec<TimeSlice<'a>>,
    time: Nanos,
}

/// Returns the parts, the longest first. A path begins at the first of `heads` that it leads through, or else at its
/// thread's outermost call.
/// `with_stacks` says whether to merge the sampled stacks into the paths of kept calls.
pub fn by_cause_and_path<'a>(
    Timelines { index, window }: Timelines<'_>,
    heads: &[Call],
    slices: &[TimeSlice<'a>],
    with_stacks: bool,
) -> Vec<CausePath<'a>> {
    let mut nodes: Vec<PathNode<'a>> = Vec::new();
    let mut callees: HashMap<(Cause, Option<usize>, Option<NameId>), usize> = HashMap::new();
    for slice in slices {
        let chain: Vec<&Call> = window.track(slice.thread).call_stack(slice.call).map(|(_, call)| call).collect();
        let head_position = heads.iter().find_map(|head| chain.iter().position(|call| call.key() == head.key()));
        let mut functions: Vec<FunctionKey> = chain.iter().map(|call| index.functions.key(call.function)).collect();
        // If the rings lost the head's record, the call is known only from its alarm, and is then the whole path.
        let lost = || {
            heads.iter().rfind(|head| {
                head.thread == slice.thread && head.interval().covers(slice.bounds) && slice.cause != Cause::Queued
            })
        };
        let head_position = head_position
            .or_else(|| lost().map(|head| functions = vec![index.functions.key(head.function)]).map(|()| 0));
        let source_path = index.frame_table.source_path(slice.stack);
        let has_source = source_path.is_some();
        let head_position = head_position.filter(|_| !has_source);
        let mut path = source_path.unwrap_or_else(|| {
            index.frame_table.merge_stack(&functions, head_position, if with_stacks { slice.stack } else { &[] })
        });
        // A runtime's own kept calls say nothing, so the functions of its language stand in for those.
        path.retain(|frame| with_stacks || !has_source || !index.frame_table.name(frame.name).origin.is_native());
        path.truncate(if slice.cause == Cause::Tracer { 1 } else { MAX_PATH });

        // Without a head, paths can begin with any function, so they hang from a root that has no frame.
        let mut node = None;
        for frame in head_position.is_none().then_some(None).into_iter().chain(path.into_iter().map(Some)) {
            let index =
                *callees.entry((slice.cause, node, frame.as_ref().map(|frame| frame.name))).or_insert(nodes.len());
            if index == nodes.len() {
                nodes.push(PathNode {
                    cause: slice.cause,
                    caller: node,
                    lines: Vec::new(),
                    slices: Vec::new(),
                    time: Nanos(0),
                });
            }
            let lines = &mut nodes[index].lines;
            match frame.map(|frame| (lines.iter().position(|(other, _)| other.line == frame.line), frame)) {
                Some((Some(known), _)) => lines[known].1 += slice.time,
                Some((None, frame)) => lines.push((frame, slice.time)),
                None => {}
            }
            node = Some(index);
        }
        if let Some(node) = node.map(|index| &mut nodes[index]) {
            node.time += slice.time;
            node.slices.push(*slice);
        }
    }

    // A callee's node comes after its caller's, so going backwards folds whole subtrees.
    let smallest = Nanos(slices.iter().map(|slice| slice.time).sum::<Nanos>().0 / MIN_PART_DIVISOR);
    let (mut parts, mut leads_to_part) = (Vec::new(), vec![false; nodes.len()]);
    for index in (0..nodes.len()).rev() {
        let (time, mut slices) = (nodes[index].time, std::mem::take(&mut nodes[index].slices));
        let is_small = time.0 < smallest.0 / if leads_to_part[index] { ON_THE_WAY_DIVISOR } else { 1 };
        nodes[index].caller.into_iter().for_each(|caller| leads_to_part[caller] |= leads_to_part[index] || !is_small);
        match nodes[index].caller {
            Some(caller) if is_small => {
                nodes[caller].time += time;
                nodes[caller].slices.append(&mut slices);
            }
            _ if time.0 > 0 => {
                let up = std::iter::successors(Some(&nodes[index]), |node| node.caller.map(|caller| &nodes[caller]));
                let mut path: Vec<PathFrame> = up
                    .filter_map(|node| node.lines.iter().max_by_key(|(_, time)| *time))
                    .map(|(frame, _)| frame.clone())
                    .collect();
                path.reverse();
                parts.push(CausePath { cause: nodes[index].cause, time, path, slices });
            }
            _ => {}
        }
    }
    parts.reverse();
    parts.sort_by_key(|part| Reverse(part.time));
    parts
}
