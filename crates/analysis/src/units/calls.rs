//! Walks the long calls, and finds the slow calls and the slow turns.
//!
//! A call is judged as it ends, so callees come before their caller. A slow call takes the place of those within it. A
//! call of the thread's loop, which has the waits for work within it, gives way to them instead.
//!
//! ```text
//! poll_once   [ epoll_wait ....... ][ handle [ lookup [ resize ..... ] ] ]     the unit is `handle`
//! poll_once   [ epoll_wait ....... ][ on_timer ......................... ]     rare: compared with the thread's turns
//! ```

use std::ops::ControlFlow;

use foldhash::HashMap;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Call, CallEnd, Outlier, ThreadId};

use super::turns::Turns;
use super::{Search, Unit, prune};
use crate::index::call_index::CallVisitor;
use crate::index::functions::FunctionKey;
use crate::index::idle::IdleWaits;
use crate::index::intervals::HasInterval;
use crate::index::limits::MIN_LONG_CALL;
use crate::index::recording::RecordingIndex;
use crate::index::wait_sites::{CallRole, Nesting};
use crate::thresholds::{FACTOR, LONG_DELAY, LONG_REQUEST, MIN_EXCESS, Usual};

/// A callee is one of its caller's kinds of work if it has at least one call for this many of the caller's.
const COMMON_CALLEE_DIVISOR: u64 = 20;

/// A call that took its function's usual time, and did not mostly wait.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct UsualCall {
    duration: Nanos,
    /// How many calls its function has.
    calls: u64,
}

/// What is known of a call that has begun, and of its callees that have ended.
struct OpenCall {
    nesting: Nesting,
    is_idle: bool,
    /// How many waits for work lie within the call.
    idle_waits: u32,
    /// When the last of those ended, or else the call began. Before that lies the longest stretch without one so far.
    stretch_began: Nanos,
    longest_stretch: Interval,
    /// The time of the other waits within the call.
    waited: Nanos,
    longest_usual_callee: UsualCall,
    /// The outermost slow calls within the call.
    units: Vec<Unit>,
}

impl OpenCall {
    fn end_stretch(&mut self, end: Nanos) {
        let stretch = Interval::new(self.stretch_began, end);
        self.longest_stretch = std::cmp::max_by_key(self.longest_stretch, stretch, |time| time.duration());
    }
}

struct Walk<'a> {
    index: &'a RecordingIndex<'a>,
    idle: &'a IdleWaits,
    search: Search<'a>,
    /// By `FunctionKey`. None if the function is rare.
    usual: Vec<Option<Usual>>,
    outlier: Option<&'a Outlier>,
    turns: HashMap<ThreadId, Turns>,
    units: Vec<Unit>,
}

pub(super) fn find(index: &RecordingIndex<'_>, search: Search<'_>, outlier: Option<&Outlier>) -> Vec<Unit> {
    let usual = index.functions.iter().map(|info| Some(Usual::of(&info.stats)?.with_limit(search.over))).collect();
    let mut walk =
        Walk { index, idle: index.idle_waits(), search, usual, outlier, turns: HashMap::default(), units: Vec::new() };
    let is_outlier = |call: &Call| outlier.is_some_and(|outlier| outlier.start_ns == call.start);
    index.call_index.walk_marked(|call| call.duration >= MIN_LONG_CALL || is_outlier(call), &mut walk);
    let is_wanted = |unit: &Unit| {
        unit.call().map_or(search.is_selected.is_none(), |call| search.selects(index.functions.key(call.function)))
    };
    walk.units.extend(walk.turns.into_values().flat_map(|turns| turns.slow_ones(search.over)).filter(is_wanted));
    walk.units
}

impl Walk<'_> {
    /// None for a thread that has no loop.
    fn turns_of(&mut self, thread: ThreadId) -> Option<&mut Turns> {
        let home = self.idle.loop_of(thread)?;
        Some(self.turns.entry(thread).or_insert_with(|| Turns::new(thread, home)))
    }

    /// What is usual for the function's calls. A wait for an event has no such time, since its other calls may be idle.
    fn usual_for(&self, function: FunctionKey) -> Option<Usual> {
        self.usual[function.0 as usize]
            .filter(|_| self.index.functions[function].wait.is_none_or(|wait| !wait.is_for_event()))
    }

    /// The call as a unit, if it is slow.
    fn judge(&self, call: &Call, function: FunctionKey, open: &OpenCall) -> Option<Unit> {
        let (functions, time) = (self.index.functions, open.longest_stretch);
        let is_picked = self.search.is_selected.is_some();
        if !self.search.selects(function) || (open.idle_waits > 1 && !is_picked) {
            return None;
        }
        let unit = Unit { time, ..Unit::of_call(call, functions) };
        let Some(usual) = self.usual_for(function) else {
            let is_long_lock_wait = functions[function].wait == Some(WaitKind::Lock) && time.duration() >= LONG_DELAY;
            return (is_long_lock_wait && open.units.is_empty()).then_some(unit);
        };
        // A dispatcher's long command is not slow, if that is a common command and takes its own usual time.
        let callee = open.longest_usual_callee;
        let of_common_callee =
            if callee.calls >= unit.population / COMMON_CALLEE_DIVISOR { callee.duration } else { Nanos(0) };
        let within =
            open.units.iter().filter(|inner| inner.call().is_some_and(|inner| functions.of(inner).wait.is_none()));
        let gives_way = (open.idle_waits > 0 || self.idle.is_loop(function))
            && within.map(Unit::excess).sum::<Nanos>().0 >= unit.excess().0 / 2;
        (time.duration() - of_common_callee >= usual.limit && !gives_way).then_some(unit)
    }

    /// The unit, unless it is a system call with which its thread was starting or ending. The median of such a function is
    /// that of all its callers, so a large job looks slow.
    fn placed(&self, unit: Unit) -> Option<Unit> {
        let wait = unit.call().and_then(|call| self.index.functions.of(call).wait);
        if unit.is_requested || self.search.is_selected.is_some() {
            return Some(unit);
        }
        match (self.idle.loop_of(unit.thread).map(|home| home.time), wait) {
            (Some(working), _) if working.touches(unit.time) => Some(unit),
            (Some(_), Some(WaitKind::Io)) => None,
            (Some(working), None) => Some(Unit { is_minor: unit.time.end < working.start, ..unit }),
            // A thread without a loop may have run out of work for the first time.
            (None, None) => Some(Unit { is_minor: unit.call().is_some_and(|call| call.end == CallEnd::Open), ..unit }),
            (_, Some(_)) => Some(Unit { is_minor: true, ..unit }),
        }
    }

    /// Tells the thread's turn of a call that its loop has made.
    fn add_to_turn(&mut self, call: &Call, function: FunctionKey, units: &[Unit]) {
        let (functions, is_repeated) = (self.index.functions, self.usual_for(function).is_some());
        let Some(turns) = self.turns_of(call.thread) else { return };
        let of_units: Nanos = units.iter().map(|unit| unit.time.duration()).sum();
        // A call that has not ended is either stuck, or ending the program.
        let is_stuck =
            call.end == CallEnd::Open && call.start >= turns.home.time.start && call.duration >= LONG_REQUEST;
        let is_in_loop = turns.home.time.covers(call.interval()) || is_stuck;
        let is_candidate =
            !is_repeated && is_in_loop && call.duration >= LONG_DELAY && of_units.0 < call.duration.0 / 2;
        if is_candidate {
            turns.add_candidate(Unit::of_call(call, functions));
        }
        turns.account_for(if is_repeated || is_candidate { call.duration } else { of_units });
    }
}

impl CallVisitor for Walk<'_> {
    type State = OpenCall;

    fn enter(&mut self, call: &Call, callers: &mut [(Call, OpenCall)]) -> ControlFlow<(), OpenCall> {
        let RecordingIndex { functions, event_index, .. } = self.index;
        let nesting = Nesting::of(functions, call, callers.last().map(|(caller, open)| (caller, open.nesting)));
        let is_idle =
            nesting.role == CallRole::EventWait && self.idle.is_idle(call, nesting.site, functions, event_index);
        if is_idle {
            self.turns_of(call.thread).into_iter().for_each(|turns| turns.wait_for_work(call.interval()));
            // A caller that has had two is known to be a loop, and so are its own callers.
            let is_picked = self.search.is_selected.is_some();
            for (_, open) in callers.iter_mut().rev().take_while(|(_, open)| is_picked || open.idle_waits <= 1) {
                open.end_stretch(call.start);
                (open.idle_waits, open.stretch_began) = (open.idle_waits.saturating_add(1), call.ended());
            }
        }
        ControlFlow::Continue(OpenCall {
            nesting,
            is_idle,
            idle_waits: 0,
            stretch_began: call.start,
            longest_stretch: Interval::default(),
            waited: Nanos(0),
            longest_usual_callee: UsualCall::default(),
            units: Vec::new(),
        })
    }

    fn leave(&mut self, call: &Call, mut open: OpenCall, callers: &mut [(Call, OpenCall)]) {
        let functions = self.index.functions;
        let (function, info) = (functions.key(call.function), functions.of(call));
        let is_work = !open.is_idle && open.nesting.role != CallRole::Helper;
        open.end_stretch(call.ended());
        let has_fired = self.outlier.is_some_and(|outlier| {
            (outlier.function, outlier.thread, outlier.start_ns) == (Some(call.function), call.thread, call.start)
                && self.search.selects(function)
        });
        let shortest = self.search.over.unwrap_or(MIN_EXCESS);
        let slow = (is_work && call.duration >= shortest).then(|| self.judge(call, function, &open)).flatten();
        let is_slow = slow.is_some();
        if let Some(unit) = slow.or_else(|| has_fired.then(|| Unit::of_call(call, functions))) {
            open.units =
                vec![Unit { is_requested: has_fired || open.units.iter().any(|inner| inner.is_requested), ..unit }];
        }

        let is_of_loop =
            |call: &Call, open: &OpenCall| open.idle_waits > 0 || self.idle.is_loop(functions.key(call.function));
        if is_work
            && (is_slow || !is_of_loop(call, &open))
            && callers.last().is_none_or(|(caller, open)| is_of_loop(caller, open))
        {
            let time = open.units.first().filter(|_| is_slow).map_or(call.interval(), |unit| unit.time);
            self.add_to_turn(&Call { start: time.start, duration: time.duration(), ..*call }, function, &open.units);
        }
        let Some((_, caller)) = callers.last_mut() else {
            let placed = Vec::from_iter(open.units.into_iter().filter_map(|unit| self.placed(unit)));
            self.units.extend(placed);
            return prune(&mut self.units);
        };
        let waited = if info.wait.is_some() && !open.is_idle { call.duration } else { open.waited };
        let is_usual = waited.0 < call.duration.0 / 2
            && open.idle_waits == 0
            && self.usual_for(function).is_some_and(|usual| call.duration.0 / FACTOR < usual.median.0);
        let own = is_usual.then(|| UsualCall { duration: call.duration, calls: info.stats.calls() });
        caller.longest_usual_callee = caller.longest_usual_callee.max(own.unwrap_or(open.longest_usual_callee));
        caller.waited += waited;
        if caller.units.is_empty() {
            caller.units = open.units;
        } else {
            caller.units.append(&mut open.units);
            prune(&mut caller.units);
        }
    }
}
