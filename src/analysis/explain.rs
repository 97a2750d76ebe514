//! Explains each stall by its causes, follows those to other threads, and groups stalls of one shape.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

pub use super::causes::Cause;
use super::causes::{Involved, Judge, Share};
use super::custom::{self, Captured, Hit, Values};
use super::parts::{self, Gathered};
use super::places::Step;
pub use super::rows::MIN_CALLS;
use super::rows::{RowId, Rows};
pub use super::stalls::{FACTOR, Focus, MIN_EXCESS};
use super::survey::Survey;
use super::{scene, stalls};
use crate::base::units::Nanos;
use crate::format::{Call, End, ModuleId, Recording, ThreadId, Timeline, What};

const SLOWEST_SHOWN: usize = 5;
const MAX_CAPTURED: usize = 8;
const MAX_CALLERS: usize = 64;
/// How many threads a chain of holders is followed through.
const MAX_CHAIN: usize = 16;

#[derive(Debug, Default, Serialize)]
pub struct Explanation {
    /// The worst first.
    pub stalls: Vec<Stall>,
    /// The slowest functions, for when there is no stall: name, slowest call and median.
    #[serde(skip)]
    pub slowest: Vec<(String, Nanos, Nanos)>,
}

/// The chief cause, and the calls in which it struck unless it can strike anywhere.
type Shape = (Cause, Vec<String>);

/// The worst of `count` stalls of one shape.
#[derive(Debug, Serialize)]
pub struct Stall {
    /// None for a stall between calls.
    pub function: Option<String>,
    #[serde(flatten)]
    pub id: ThreadId,
    pub thread: String,
    pub count: u64,
    /// What these stalls have of the time that was lost to all stalls.
    pub share: f64,
    pub start_ns: Nanos,
    pub unix_ns: Option<i64>,
    pub duration_ns: Nanos,
    pub typical_ns: Nanos,
    /// Whose typical time that is. It differs where `function` is called too rarely to have one.
    pub typical_of: String,
    pub end: End,
    /// What the function was called from, as far as that is known, the outermost first.
    pub callers: Vec<Frame>,
    /// The longest first. They add up to the duration.
    pub causes: Vec<Part>,
    /// What was captured for its call,
    #[serde(skip_serializing_if = "Values::is_empty")]
    pub values: Values,
    /// and for the other calls that share most of its time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub captured: Vec<Captured>,
    /// Of each kind of hit on its thread: the last before it, and the first within it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Hit>,
    #[serde(skip)]
    pub call: Option<Call>,
    #[serde(skip)]
    shape: Shape,
    /// Its own, and that of all of its shape.
    #[serde(skip)]
    excess: (Nanos, Nanos),
}

#[derive(Debug, Serialize)]
pub struct Part {
    pub cause: Cause,
    pub ns: Nanos,
    pub resource: Option<String>,
    pub inferred: bool,
    pub path: Vec<Frame>,
    /// The outermost first.
    pub kernel_path: Vec<String>,
    pub other: Option<Box<Other>>,
}

/// The thread that held the lock, ended the wait or took the CPU, and what it mostly did meanwhile.
#[derive(Debug, Serialize)]
pub struct Other {
    #[serde(flatten)]
    pub id: ThreadId,
    pub thread: String,
    pub cause: Cause,
    pub resource: Option<String>,
    pub path: Vec<Frame>,
    pub other: Option<Box<Other>>,
}

#[derive(Debug, Serialize)]
pub struct Frame {
    pub function: String,
    pub module: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Explanation {
    /// Adds the stalls of a later snapshot.
    pub fn merge(&mut self, later: Self) {
        let mut shapes: HashMap<Shape, Stall> = HashMap::new();
        // A call that was open in one snapshot is longer in the next.
        for stall in &mut self.stalls {
            if later.stalls.iter().any(|again| (again.id, again.start_ns) == (stall.id, stall.start_ns)) {
                (stall.count, stall.excess.1) = (stall.count - 1, stall.excess.1 - stall.excess.0);
            }
        }
        for mut stall in self.stalls.drain(..).chain(later.stalls).filter(|stall| stall.count > 0) {
            if let Some(other) = shapes.remove(&stall.shape) {
                let (count, total) = (other.count + stall.count, other.excess.1 + stall.excess.1);
                stall = std::cmp::max_by_key(other, stall, |stall| stall.excess.0);
                (stall.count, stall.excess.1) = (count, total);
            }
            shapes.insert(stall.shape.clone(), stall);
        }
        *self = Self::rank(shapes.into_values().collect(), later.slowest);
    }

    fn rank(mut stalls: Vec<Stall>, slowest: Vec<(String, Nanos, Nanos)>) -> Self {
        let lost: Nanos = stalls.iter().map(|stall| stall.excess.1).sum();
        stalls.iter_mut().for_each(|stall| stall.share = stall.excess.1.0 as f64 / lost.0.max(1) as f64);
        stalls.sort_by_key(|stall| (Reverse(stall.excess.0), stall.start_ns, stall.id));
        Self { stalls, slowest }
    }
}

pub fn explain(recording: &Recording, rows: &Rows, focus: Focus<'_>) -> Explanation {
    explain_surveyed(&Survey::new(recording, rows, &recording.timeline()), focus)
}

pub fn explain_surveyed(survey: &Survey<'_>, focus: Focus<'_>) -> Explanation {
    let mut shapes: HashMap<Shape, Stall> = HashMap::new();
    scene::visit(survey, stalls::find(survey, focus), |scene, stall| {
        let teller = Teller { judge: survey.judge(scene), timeline: survey.timeline };
        let (track, head) = (scene.track(stall.thread), stall.call.as_ref());
        let shares = teller.judge.shares(stall.thread, stall.start, stall.ended());
        // What slowcall itself did is told, and doesn't outrank what the program would have met anyway.
        let own: Nanos = shares.iter().filter(|share| share.cause == Cause::Tracer).map(|share| share.time).sum();
        let stall = &stalls::Stall { excess: stall.excess - own, ..*stall };
        let shape = teller.shape(&parts::gather(&teller.judge, track, head, &shares, false));
        if shape.0 == Cause::Kernel && teller.is_part_of_a_job(stall, &shares) {
            return;
        }
        let (count, total) =
            shapes.get(&shape).map_or((1, stall.excess), |known| (known.count + 1, known.excess.1 + stall.excess));
        if shapes.get(&shape).is_none_or(|known| stall.excess > known.excess.0) {
            let parts = parts::gather(&teller.judge, track, head, &shares, true);
            shapes.insert(shape.clone(), teller.stall(stall, &parts, shape.clone()));
        }
        shapes.entry(shape).and_modify(|known| (known.count, known.excess.1) = (count, total));
    });
    shapes.values_mut().for_each(|stall| add_context(stall, survey));
    Explanation::rank(without_holders(shapes.into_values().collect()), slowest(survey.rows, |id| focus.chooses(id)))
}

fn add_context(stall: &mut Stall, survey: &Survey<'_>) {
    let captured;
    (captured, stall.events) = survey.context(stall.id, stall.start_ns, stall.start_ns + stall.duration_ns);
    stall.values = stall.call.map(|call| custom::values_of(&call, &captured)).unwrap_or_default();
    let others = captured.chunk_by(|a, b| a.start == b.start).filter_map(|same| match &same[same.len() - 1].what {
        What::Captured { function, values }
            if stall.call.is_none_or(|call| (call.function, call.start) != (*function, same[0].start)) =>
        {
            Some(Captured {
                function: survey.rows[survey.rows.id(*function)].name.clone(),
                values: Values(values.clone()),
            })
        }
        _ => None,
    });
    stall.captured = others.take(MAX_CAPTURED).collect();
}

/// Leaves out a stall that has no typical time and is already told of as the holder of another's lock.
fn without_holders(mut stalls: Vec<Stall>) -> Vec<Stall> {
    let mut holding: HashMap<ThreadId, Vec<(Nanos, Nanos)>> = HashMap::new();
    for stall in stalls.iter().filter(|stall| stall.typical_ns.0 > 0) {
        let first =
            stall.causes.first().filter(|part| part.cause == Cause::Lock).and_then(|part| part.other.as_deref());
        for holder in std::iter::successors(first, |holder| holder.other.as_deref()) {
            holding.entry(holder.id).or_default().push((stall.start_ns, stall.start_ns + stall.duration_ns));
        }
    }
    stalls.retain(|stall| {
        let is_mostly = |&(start, end): &(Nanos, Nanos)| {
            (end.min(stall.start_ns + stall.duration_ns) - start.max(stall.start_ns)).0 > (end - start).0 / 2
        };
        stall.typical_ns.0 > 0
            || stall.count > 1
            || !holding.get(&stall.id).is_some_and(|times| times.iter().any(is_mostly))
    });
    stalls
}

fn slowest(rows: &Rows, is_chosen: impl Fn(RowId) -> bool) -> Vec<(String, Nanos, Nanos)> {
    let chosen = (0..).map(RowId).zip(rows.iter()).filter(|&(id, _)| is_chosen(id));
    let mut slowest: Vec<_> =
        chosen.filter_map(|(_, row)| Some((row.name.clone(), row.tally.max()?, row.tally.quantile(0.5)?))).collect();
    slowest.sort_by_key(|&(_, max, _)| Reverse(max));
    slowest.truncate(SLOWEST_SHOWN);
    slowest
}

/// The longest part of the cause that has the most time.
fn chief<'a, 'b>(parts: &'b [Gathered<'a>]) -> Option<&'b Gathered<'a>> {
    let mut totals: BTreeMap<Cause, Nanos> = BTreeMap::new();
    parts.iter().for_each(|part| *totals.entry(part.cause).or_default() += part.time);
    let (cause, _) = totals.into_iter().max_by_key(|&(_, time)| time)?;
    parts.iter().find(|part| part.cause == cause)
}

struct Teller<'a, 'b> {
    judge: Judge<'a, 'b>,
    timeline: &'a Timeline,
}

impl<'a> Teller<'a, '_> {
    fn shape(&self, parts: &[Gathered<'a>]) -> Shape {
        match chief(parts) {
            Some(part) if matches!(part.cause, Cause::Preempted | Cause::Throttled | Cause::Tracer) => {
                (part.cause, Vec::new())
            }
            Some(part) => {
                (part.cause, part.path.iter().map(|step| self.judge.places.name(step.name).0.clone()).collect())
            }
            None => (Cause::Unknown, Vec::new()),
        }
    }

    /// A system call's median is that of all its callers. If it has much to do for a function that is
    /// rarely called and soon returns, that is the size of the job and no outlier.
    fn is_part_of_a_job(&self, stall: &stalls::Stall, shares: &[Share<'a>]) -> bool {
        let Judge { scene, rows, .. } = self.judge;
        let (Some(head), Some(share), Some(typical_of)) = (stall.call, shares.first(), stall.typical_of) else {
            return false;
        };
        let mut outwards = scene
            .track(stall.thread)
            .chain(share.call)
            .map(|(_, call)| call)
            .skip_while(|call| call.key() != head.key());
        let is_job = |caller: &Call| {
            rows.of(caller).is_rare() && caller.end != End::Open && caller.duration.0 / FACTOR < head.duration.0
        };
        let caller = if rows.id(head.function) == typical_of { outwards.nth(1) } else { outwards.next() };
        rows[typical_of].wait.is_some() && stall.typical.0 > 0 && !stall.is_asked_for && caller.is_some_and(is_job)
    }

    fn stall(&self, stall: &stalls::Stall, parts: &[Gathered<'a>], shape: Shape) -> Stall {
        let rows = self.judge.rows;
        Stall {
            function: stall.call.map(|call| rows.id(call.function)).or(stall.span).map(|row| rows[row].name.clone()),
            id: stall.thread,
            thread: self.timeline.threads.get(&stall.thread).cloned().unwrap_or_default(),
            count: 1,
            share: 0.0,
            start_ns: stall.start,
            unix_ns: self.timeline.unix_ns(stall.start),
            duration_ns: stall.duration,
            typical_ns: stall.typical,
            typical_of: stall.typical_of.map(|row| rows[row].name.clone()).unwrap_or_default(),
            end: stall.call.map_or(End::Return, |call| call.end),
            callers: self.callers(stall, parts).iter().map(|step| self.frame(step)).collect(),
            causes: parts.iter().map(|part| self.part(part, &mut vec![stall.thread])).collect(),
            values: Values::default(),
            captured: Vec::new(),
            events: Vec::new(),
            call: stall.call,
            shape,
            excess: (stall.excess, stall.excess),
        }
    }

    fn callers(&self, stall: &stalls::Stall, parts: &[Gathered<'a>]) -> Vec<Step> {
        let Judge { scene, rows, places, .. } = self.judge;
        let shares = parts.iter().flat_map(|part| &part.shares);
        let (Some(head), Some(share)) = (stall.call, shares.max_by_key(|share| (share.stack.len().min(4), share.time)))
        else {
            return Vec::new();
        };
        let chain: Vec<_> = scene.track(stall.thread).chain(share.call).map(|(_, call)| call).collect();
        let Some(top) = chain.iter().position(|call| call.key() == head.key()) else { return Vec::new() };
        let calls: Vec<RowId> = chain.iter().map(|call| rows.id(call.function)).collect();
        let within = places.weave(&calls, Some(top), share.stack);
        let mut all = places.weave(&calls, None, share.stack);
        // A head that made a tail call is woven in before the frames around it.
        let is_within = |step: &Step| within.iter().any(|inner| inner.name == step.name);
        all.retain(|step| !is_within(step));
        all.drain(..all.len().saturating_sub(MAX_CALLERS));
        all
    }

    /// `chain` has the threads that have led here.
    fn part(&self, part: &Gathered<'a>, chain: &mut Vec<ThreadId>) -> Part {
        // A name or a thread stands for the part only if it has a fair share of its time.
        let fair = |shares: Vec<&Share<'a>>| {
            shares
                .first()
                .map(|&&share| share)
                .filter(|_| shares.iter().map(|share| share.time).sum::<Nanos>().0 >= part.time.0 / 4)
        };
        let in_kernel = |share: &Share<'a>| {
            let stack = if share.sleep_stack.is_empty() { share.stack } else { share.sleep_stack };
            &stack[..stack.iter().take_while(|frame| frame.module == ModuleId::KERNEL).count()]
        };
        let kernel = part.commonest(|share| in_kernel(share).first().map(|frame| frame.address));
        let mut kernel_path: Vec<String> = kernel
            .first()
            .into_iter()
            .flat_map(|share| self.judge.places.names(in_kernel(share)))
            .map(Into::into)
            .collect();
        kernel_path.reverse();
        // The threads of a pool take turns, so they are counted by name.
        let other =
            fair(part.commonest(|share| share.other.map(|other| self.name_of(&other)))).and_then(|share| share.other);
        Part {
            cause: part.cause,
            ns: part.time,
            resource: fair(part.commonest(|share| share.resource)).and_then(|share| share.resource).map(Into::into),
            inferred: part.shares.iter().filter(|share| share.is_inferred).map(|share| share.time).sum::<Nanos>().0
                > part.time.0 / 2,
            path: part.path.iter().map(|step| self.frame(step)).collect(),
            kernel_path,
            other: other.map(|other| self.other(&other, part.cause, chain).into()),
        }
    }

    fn name_of(&self, other: &Involved<'a>) -> &'a str {
        Some(other.name)
            .filter(|name| !name.is_empty())
            .or_else(|| self.timeline.threads.get(&other.thread).map(String::as_str))
            .unwrap_or_default()
    }

    fn other(&self, other: &Involved<'a>, cause: Cause, chain: &mut Vec<ThreadId>) -> Other {
        let (id, thread) = (other.thread, self.name_of(other).into());
        let mut parts = Vec::new();
        if self.timeline.threads.contains_key(&id) && !chain.contains(&id) && chain.len() < MAX_CHAIN {
            let mut shares = self.judge.shares(id, other.from, other.to);
            // Of one that took the CPU, what it did with that is what matters.
            shares.retain(|share| {
                cause != Cause::Preempted || matches!(share.cause, Cause::Cpu | Cause::Kernel | Cause::PageFaults)
            });
            parts = parts::gather(&self.judge, self.judge.scene.track(id), None, &shares, true);
        }
        chain.push(id);
        match chief(&parts).map(|part| self.part(part, chain)) {
            Some(Part { cause, resource, path, other, .. }) => Other { id, thread, cause, resource, path, other },
            None => {
                let cause = if cause == Cause::Preempted { Cause::Cpu } else { Cause::Unknown };
                Other { id, thread, cause, resource: None, path: Vec::new(), other: None }
            }
        }
    }

    fn frame(&self, step: &Step) -> Frame {
        let (function, module) = self.judge.places.name(step.name).clone();
        Frame { function, module, file: step.file.as_deref().map(Into::into), line: step.line }
    }
}
