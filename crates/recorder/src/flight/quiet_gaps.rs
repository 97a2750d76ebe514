//! Drops the outliers that were long only because their thread was waiting for work.
//!
//! A probe knows nothing but a call's duration, so an event loop's own functions raise an alarm in every quiet gap. This
//! module reads the thread's recent waits from the rings, and takes those for work off the duration. A wait for an event
//! is for work unless one of these holds:
//!
//! - A request of the thread, or a dependency, was waiting for it.
//! - The function seldom makes that wait.
//! - The thread serves no requests, and also waits outside of the function, so that the function is the work.
//!
//! ```text
//! poll_once    [ epoll_wait.............. ][ handle ]      for work: the rule doesn't fire
//! usleep...    [ handle [ recv........... ]         ]      a part of the work: it does
//! ```

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Call, CallEnd, Event, EventKind, FunctionId, Interleaving, ThreadId, WaitObject};

use crate::image::StatsByFunction;
use crate::periodic::TimeAllowance;
use crate::tracer::Tracer;

/// The rings are read from this long before an outlier, to find the waits outside of it.
const LOOK_BACK: Nanos = Nanos(10_000_000);
/// On a thread that serves requests, a wait that has been made this often is a usual one.
const MIN_USUAL_WAITS: u64 = 20;
/// The most outliers that wait for their turn. The longest stay.
const MAX_DEFERRED: usize = 4096;

pub struct QuietGapFilter {
    /// The functions that have had a wait for work within them. Their outliers are mostly quiet gaps, and can wait.
    loops: HashSet<FunctionId>,
    /// The functions outside of which their threads have been seen to wait.
    handlers: HashSet<FunctionId>,
    deferred: Vec<Call>,
    time: TimeAllowance,
}

/// What the outliers' threads have done lately.
struct Surroundings {
    /// For each thread, its calls of the outliers' functions and its outermost waits for events, in order.
    calls: HashMap<ThreadId, Vec<Call>>,
    /// For each thread, its exchanges and its waits for files.
    work: HashMap<ThreadId, Vec<Interval>>,
    stats: StatsByFunction,
}

fn interval(call: &Call) -> Interval {
    Interval::starting_at(call.start, call.duration)
}

fn wait_kind(tracer: &Tracer, function: FunctionId) -> Option<WaitKind> {
    tracer.registry.locate(function).and_then(|(binary, index)| binary.functions[index].wait)
}

/// Whether the event shows that its thread had work in hand, which could have been waiting.
fn is_work(event: &Event) -> bool {
    match &event.kind {
        EventKind::Request(exchange) | EventKind::Dependency(exchange) => exchange.interleaving == Interleaving::Alone,
        EventKind::Wait(wait) => matches!(wait.object, WaitObject::File(_)),
        _ => false,
    }
}

impl Surroundings {
    fn read(tracer: &mut Tracer, outliers: &[Call]) -> Self {
        tracer.collect_events();
        let (threads, functions): (HashSet<_>, HashSet<_>) =
            outliers.iter().map(|call| (call.thread, call.function)).unzip();
        let since = outliers.iter().map(|call| call.start).min().unwrap_or_default() - LOOK_BACK;
        let (clock, mut recent) = (&tracer.clock, Vec::new());
        for image in tracer.targets.images_mut() {
            recent.extend(image.decoder(clock).running_calls(clock.time(clock.now()), |_| true));
            image.decoder(clock).add_recent_calls(since, &mut recent);
        }
        recent.retain(|call| {
            threads.contains(&call.thread)
                && (functions.contains(&call.function) || wait_kind(tracer, call.function).is_some())
        });
        recent.sort_by_key(|call| (call.start, call.depth, call.end == CallEnd::Open));
        recent.dedup_by_key(|call| call.key());
        let called: HashSet<FunctionId> = recent.iter().map(|call| call.function).chain(functions).collect();
        let mut surroundings = Self {
            calls: HashMap::new(),
            work: HashMap::new(),
            stats: tracer.call_stats(|function| called.contains(&function)),
        };
        recent.into_iter().for_each(|call| surroundings.calls.entry(call.thread).or_default().push(call));
        let unfinished = Vec::from_iter(tracer.collectors.unfinished_exchanges());
        let finished = tracer.output.history().into_iter().flat_map(|history| history.events_since(since));
        for event in finished.chain(&unfinished).filter(|event| threads.contains(&event.thread) && is_work(event)) {
            surroundings.work.entry(event.thread).or_default().push(Interval::starting_at(event.start, event.duration));
        }
        surroundings
    }

    /// The thread's waits for events that lie in no other wait, each with its kind.
    fn event_waits(&self, tracer: &Tracer, thread: ThreadId) -> Vec<(&Call, WaitKind)> {
        let calls = self.calls.get(&thread).into_iter().flatten();
        let mut waits = Vec::from_iter(calls.filter_map(|call| Some((call, wait_kind(tracer, call.function)?))));
        waits.dedup_by(|(inner, _), (outer, _)| inner.start < outer.ended());
        waits.retain(|(_, kind)| kind.is_for_event());
        waits
    }
}

impl QuietGapFilter {
    pub fn new() -> Self {
        let time = TimeAllowance::new(1000, Duration::from_millis(10));
        Self { loops: HashSet::new(), handlers: HashSet::new(), deferred: Vec::new(), time }
    }

    /// Takes new outliers, and returns those of them and of the earlier ones that fire their rules, and then the open calls
    /// that don't. `is_last` says that none may be put off.
    pub fn screen(&mut self, tracer: &mut Tracer, mut outliers: Vec<Call>, is_last: bool) -> (Vec<Call>, Vec<Call>) {
        // A rule that names a wait itself is meant for that wait.
        let is_exempt = |call: &mut Call| {
            let is_named = || tracer.triggers.rule(call.function).is_some_and(|rule| rule.pattern.is_specific());
            !call.function.is_real()
                || wait_kind(tracer, call.function).is_some_and(|kind| !kind.is_for_event() || is_named())
        };
        let mut firing = Vec::from_iter(outliers.extract_if(.., is_exempt));
        self.deferred.extend(outliers.extract_if(.., |call| self.loops.contains(&call.function)));
        if self.deferred.len() > 2 * MAX_DEFERRED {
            self.deferred.sort_by_key(|call| std::cmp::Reverse(call.duration));
            self.deferred.truncate(MAX_DEFERRED);
        }
        if is_last || self.time.has_time() {
            outliers.append(&mut self.deferred);
        }
        if outliers.is_empty() {
            return (firing, Vec::new());
        }
        let surroundings = self.time.spend(|| Surroundings::read(tracer, &outliers));
        let threads: HashSet<ThreadId> = outliers.iter().map(|call| call.thread).collect();
        let waits: HashMap<_, _> =
            threads.into_iter().map(|thread| (thread, surroundings.event_waits(tracer, thread))).collect();
        firing.extend(outliers.extract_if(.., |call| {
            let idle =
                self.idle_time(call, &waits[&call.thread], &surroundings, tracer.collectors.has_served(call.thread));
            self.loops.extend((idle.0 > 0).then_some(call.function));
            tracer.triggers.limit(call.function).is_some_and(|limit| call.duration - idle > limit)
        }));
        outliers.retain(|call| call.end == CallEnd::Open);
        (firing, outliers)
    }

    /// How much of the call was spent in `waits` for work. `is_serving` says that its thread serves requests.
    fn idle_time(
        &mut self,
        call: &Call,
        waits: &[(&Call, WaitKind)],
        around: &Surroundings,
        is_serving: bool,
    ) -> Nanos {
        let (first, beyond) = (
            waits.partition_point(|(wait, _)| wait.start < call.start),
            waits.partition_point(|(wait, _)| wait.start < call.ended()),
        );
        let own_calls =
            || around.calls.get(&call.thread).into_iter().flatten().filter(|other| other.function == call.function);
        let is_outside = |(wait, _): &(&Call, WaitKind)| !own_calls().any(|own| interval(own).covers(interval(wait)));
        if !is_serving && !self.loops.contains(&call.function) && waits[..first].last().is_some_and(is_outside) {
            self.handlers.insert(call.function);
        }
        let calls_of = |function| around.stats.get(&function).map_or(0, |stats| stats.calls());
        let is_for_work = |&&(wait, kind): &&(&Call, WaitKind)| {
            let mut work = around.work.get(&call.thread).into_iter().flatten();
            let was_awaited = work
                .any(|work| work.intersection(interval(wait)).duration().0 > work.duration().max(wait.duration).0 / 2);
            let (waits, calls) = (calls_of(wait.function), calls_of(call.function));
            // A function's first call may be one that hangs, so nothing but a poll is usual for it.
            let is_usual = (waits >= calls / 2 && (calls > 1 || kind == WaitKind::Poll))
                || (is_serving && kind != WaitKind::Timer && waits >= MIN_USUAL_WAITS);
            is_usual && !was_awaited && (is_serving || !self.handlers.contains(&call.function))
        };
        waits[first..beyond.max(first)]
            .iter()
            .filter(is_for_work)
            .map(|(wait, _)| interval(wait).intersection(interval(call)).duration())
            .sum()
    }
}
