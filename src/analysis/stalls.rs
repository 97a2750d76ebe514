//! Finds the stalls: the outermost calls that ran far longer than their function typically does,
//! for some other reason than waiting for work, and the long waits for a CPU outside those.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::ControlFlow;

use super::intervals::Spans;
use super::rows::{MIN_CALLS, RowId, Rows};
use super::survey::Survey;
use super::tree::Visitor;
use super::waits::{Habits, is_about_a_lock};
use crate::base::units::Nanos;
use crate::base::wait::Wait;
use crate::format::{Call, Outlier, ThreadId, What};

/// A stall lasts at least this many times the median,
pub const FACTOR: u64 = 10;
/// and at least this much longer, which a timer interrupt or a page fault doesn't reach.
pub const MIN_EXCESS: Nanos = Nanos(500_000);
/// A thread that is ready for this long and doesn't get to run is stalled, wherever it is. A shorter
/// wait is common even on a quiet machine.
pub const MIN_READY: Nanos = Nanos(5_000_000);
/// So is a call that has no typical time and takes this long, if it waits for a lock or holds up a loop.
const MIN_RARE: Nanos = Nanos(10_000_000);
/// A call that is over sooner has hardly waited.
const MIN_WAIT: Nanos = Nanos(20_000);
/// When there are twice as many stalls, all but this many of the worst are forgotten.
pub const MAX_STALLS: usize = 200_000;

#[derive(Clone, Copy, Debug)]
pub struct Stall {
    pub thread: ThreadId,
    pub start: Nanos,
    pub duration: Nanos,
    /// None for a stall between calls.
    pub call: Option<Call>,
    /// Unless it is this span's.
    pub span: Option<RowId>,
    pub typical: Nanos,
    /// Whose typical time that is: the call's own function, or one that took nearly all its time.
    pub typical_of: Option<RowId>,
    /// Over the typical time, and without waiting for work.
    pub excess: Nanos,
    /// Whether it fired a rule, or the user picked it.
    pub is_asked_for: bool,
}

impl Stall {
    fn between(thread: ThreadId, start: Nanos, duration: Nanos) -> Self {
        Self {
            thread,
            start,
            duration,
            call: None,
            span: None,
            typical: Nanos(0),
            typical_of: None,
            excess: duration,
            is_asked_for: false,
        }
    }

    fn of(call: &Call, typical: Nanos, typical_of: RowId, excess: Nanos) -> Self {
        Self {
            call: Some(*call),
            typical,
            typical_of: Some(typical_of),
            excess,
            ..Self::between(call.thread, call.start, call.duration)
        }
    }

    pub fn ended(&self) -> Nanos {
        self.start + self.duration
    }
}

/// Where to look for stalls.
#[derive(Clone, Copy)]
pub enum Focus<'a> {
    /// Among the calls of the chosen functions, or if none is chosen, of all functions and between calls.
    /// An earlier snapshot may have told of what lies between two times.
    Functions { is_chosen: Option<&'a dyn Fn(RowId) -> bool>, is_told: &'a dyn Fn(Nanos, Nanos) -> bool },
    /// Nowhere: this call is taken for one.
    Call(Call),
    /// Nowhere: this thread's time from a start, for a duration, is taken for one.
    Time(ThreadId, Nanos, Nanos),
}

impl Focus<'_> {
    pub const EVERYWHERE: Self = Self::Functions { is_chosen: None, is_told: &|_, _| false };

    pub(super) fn chooses(&self, function: RowId) -> bool {
        matches!(self, Self::Functions { is_chosen, .. } if is_chosen.is_none_or(|is_chosen| is_chosen(function)))
    }
}

/// Time that a call spent in one kind of wait for an event, by one path.
#[derive(Clone, Copy)]
struct Waited {
    wait: RowId,
    /// The number of calls of the least called function on that path.
    fewest_calls: u64,
    /// Whether a function that reads has made it to await its input. That path is then counted from that function.
    is_for_input: bool,
    time: Nanos,
}

#[derive(Default)]
struct Open {
    /// Whether the call is a wait for an event, or a helper of one that does the waiting.
    is_waiting: bool,
    /// The time in callees that are not such helpers.
    working: Nanos,
    waited: Vec<Waited>,
    /// Whether it is rare, and far longer than its nearest caller typically is. Where no caller has a
    /// typical time, it is enough that its thread has often waited for events.
    is_out_of_step: bool,
    /// The outermost stalls within the call.
    stalls: Vec<Stall>,
}

struct Finder<'a> {
    rows: &'a Rows,
    habits: &'a Habits<'a>,
    on_files: &'a HashMap<ThreadId, Spans>,
    /// For each row, its median, if it may head a stall.
    typical: Vec<Option<Nanos>>,
    is_chosen: Vec<bool>,
    /// The call that fired a rule is a stall, whatever its function's median.
    outlier: Option<&'a Outlier>,
    /// How often each thread has waited for an event. Only counted if some function was retired.
    turns: Option<HashMap<ThreadId, u64>>,
    stalls: Vec<Stall>,
}

/// A call that the user has asked about.
fn asked_for(call: &Call, rows: &Rows) -> Stall {
    let function = rows.id(call.function);
    let typical = rows[function].typical().unwrap_or_default();
    Stall { is_asked_for: true, ..Stall::of(call, typical, function, call.duration - typical) }
}

/// Whether the search needs the call.
pub fn matters(call: &Call, habits: &Habits<'_>) -> bool {
    call.duration >= MIN_WAIT && (call.duration >= MIN_EXCESS || habits.may_wait(call))
}

fn prune(stalls: &mut Vec<Stall>) {
    if stalls.len() > 2 * MAX_STALLS {
        stalls.sort_by_key(|stall| Reverse(stall.excess));
        stalls.truncate(MAX_STALLS);
    }
}

/// None lies within another.
pub fn find(survey: &Survey<'_>, focus: Focus<'_>) -> Vec<Stall> {
    let Survey { recording, tree, rows, habits, backdrop, .. } = survey;
    let (is_narrowed, is_told) = match focus {
        Focus::Functions { is_chosen, is_told } => (is_chosen.is_some(), is_told),
        Focus::Call(call) => return vec![asked_for(&call, rows)],
        Focus::Time(thread, start, duration) => return vec![Stall::between(thread, start, duration)],
    };
    let outlier = recording.start.flight.as_ref().and_then(|flight| flight.outlier.as_ref());
    let is_chosen: Vec<bool> = (0..).map(RowId).zip(rows.iter()).map(|(id, _)| focus.chooses(id)).collect();
    let typical = rows.iter().zip(&is_chosen).map(|(row, &is_chosen)| row.typical().filter(|_| is_chosen));
    let turns = rows.iter().any(|row| row.tally.retired).then(HashMap::new);
    let (typical, on_files) = (typical.collect(), &backdrop.on_files);
    let mut finder = Finder { rows, habits, on_files, typical, is_chosen, outlier, turns, stalls: Vec::new() };
    let is_outlier = |call: &Call| outlier.is_some_and(|outlier| outlier.start_ns == call.start);
    tree.walk_notable(|call| matters(call, habits) || is_outlier(call), &mut finder);

    let mut stalls = finder.stalls;
    add_spans(&mut stalls, survey, &finder.is_chosen, outlier);
    if !is_narrowed {
        let fired =
            outlier.filter(|outlier| outlier.function.is_none()).map(|one| (one.thread, one.start_ns, one.duration_ns));
        add_between(&mut stalls, fired.into_iter());
        add_between(&mut stalls, backdrop.ready.iter().copied());
    }
    stalls.retain(|stall| !is_told(stall.start, stall.ended()));
    stalls
}

/// Adds the span that fired a rule, and the slow ones whose thread has no stall to tell of them.
fn add_spans(stalls: &mut Vec<Stall>, survey: &Survey<'_>, is_chosen: &[bool], outlier: Option<&Outlier>) {
    let stall = |function, thread, start, duration: Nanos, is_asked_for| {
        let span = survey.rows.id(function);
        let typical = survey.rows[span].typical().unwrap_or_default();
        let is_slow = typical.0 > 0 && duration - typical >= MIN_EXCESS && duration.0 / FACTOR >= typical.0;
        let named = Stall {
            span: Some(span),
            typical,
            typical_of: Some(span),
            excess: duration - typical,
            is_asked_for,
            ..Stall::between(thread, start, duration)
        };
        (survey.rows[span].is_span && is_chosen[span.0 as usize] && (is_slow || is_asked_for)).then_some(named)
    };
    if let Some(fired) = outlier.and_then(|one| stall(one.function?, one.thread, one.start_ns, one.duration_ns, true)) {
        let shared = |other: &Stall| other.ended().min(fired.ended()) - other.start.max(fired.start);
        stalls.retain(|other| other.thread != fired.thread || shared(other).0 < other.duration.0 / 2);
        stalls.push(fired);
    }
    let slow = survey.backdrop.spans.iter().filter_map(|event| match event.what {
        What::Span { function } => stall(function, event.thread, event.start, event.duration, false),
        _ => None,
    });
    add_untold(stalls, slow);
}

/// Adds those of these times that no stall has a part of.
fn add_between(stalls: &mut Vec<Stall>, times: impl Iterator<Item = (ThreadId, Nanos, Nanos)>) {
    add_untold(stalls, times.map(|(thread, start, duration)| Stall::between(thread, start, duration)));
}

fn add_untold(stalls: &mut Vec<Stall>, between: impl Iterator<Item = Stall>) {
    let mut taken: HashMap<ThreadId, Spans> = HashMap::new();
    stalls.sort_by_key(|stall| stall.start);
    stalls.iter().for_each(|stall| taken.entry(stall.thread).or_default().push(stall.start, stall.ended()));
    stalls.extend(
        between
            .filter(|stall| taken.get(&stall.thread).is_none_or(|spans| !spans.overlaps(stall.start, stall.ended()))),
    );
}

impl Finder<'_> {
    /// The call as a stall, unless the stalls within it tell the story better.
    fn judge(&self, call: &Call, function: RowId, open: &Open) -> Option<Stall> {
        let typical = self.typical[function.0 as usize].filter(|_| call.duration >= MIN_EXCESS)?;
        let usual = open.waited.iter().filter(|waited| {
            self.habits.is_usual(function, Some(waited.wait).filter(|_| !waited.is_for_input), waited.fewest_calls)
        });
        let for_work: Nanos = usual.map(|waited| waited.time).sum();
        let busy = call.duration - for_work;
        let excess = busy - typical;
        if excess < MIN_EXCESS || busy.0 < typical.0.saturating_mul(FACTOR) {
            return None;
        }
        // A stall reads best without a wait for work in it, and under a name.
        let inner = open
            .stalls
            .iter()
            .filter(|stall| stall.call.is_some_and(|call| self.rows[self.rows.id(call.function)].has_name));
        let inner_explain_it = inner.map(|stall| stall.excess).sum::<Nanos>().0 >= excess.0 / 2;
        let reads_well = for_work.0 < call.duration.0 / 10 && self.rows[function].has_name;
        (reads_well || !inner_explain_it).then(|| Stall::of(call, typical, function, excess))
    }

    fn fired(&self, call: &Call, function: RowId) -> Option<Stall> {
        let outlier = self.outlier.filter(|_| self.is_chosen[function.0 as usize])?;
        let is_it =
            (outlier.function, outlier.thread, outlier.start_ns) == (Some(call.function), call.thread, call.start);
        is_it.then(|| asked_for(call, self.rows))
    }

    /// A rarely called function has no typical time, but where a stall is all that its call did, it
    /// says what the stall was for.
    fn adopt(&self, call: &Call, function: RowId, open: &Open) -> Option<Stall> {
        let row = &self.rows[function];
        let inner = open.stalls.iter().max_by_key(|stall| stall.duration)?;
        let is_all = (call.duration - inner.duration).0 <= call.duration.0 / 100;
        let is_rare = row.is_rare() && self.is_chosen[function.0 as usize];
        (is_all && is_rare && row.has_name && !self.habits.is_busy(call)).then_some(Stall {
            start: call.start,
            duration: call.duration,
            call: Some(*call),
            ..*inner
        })
    }

    /// The callers of a rare call in an event loop may be retired, or have no name to head a stall with.
    fn holds_up_loop(&self, call: &Call, function: RowId, open: &Open) -> Option<Stall> {
        let for_work = || {
            open.waited
                .iter()
                .filter(|waited| waited.fewest_calls >= MIN_CALLS)
                .map(|waited| waited.time)
                .sum::<Nanos>()
        };
        let inner = || open.stalls.iter().map(|stall| stall.duration).sum::<Nanos>();
        let is_stall = open.is_out_of_step
            && !open.is_waiting
            && for_work().0 < call.duration.0 / 10
            && inner().0 < call.duration.0 / 2;
        (is_stall && self.is_chosen[function.0 as usize]).then(|| Stall::of(call, Nanos(0), function, call.duration))
    }

    /// A wait for a lock is never waiting for work, so a long one needs no typical time to be a stall.
    fn rare_lock_wait(&self, call: &Call, function: RowId, open: &Open) -> Option<Stall> {
        let row = &self.rows[function];
        let is_candidate = call.duration >= MIN_RARE && row.is_rare() && open.stalls.is_empty();
        // A program's own kind of lock waits in one of these. A sleep or a condition could be for anything.
        let is_own_wait = |waited: &&Waited| {
            ["epoll_", "poll", "ppoll", "syscall"].iter().any(|stem| self.rows[waited.wait].name.starts_with(stem))
        };
        let is_all_waiting = || {
            open.waited.iter().filter(is_own_wait).map(|waited| waited.time).sum::<Nanos>().0
                >= call.duration.0 / 10 * 9
        };
        let is_lock =
            || !open.is_waiting && (row.wait == Some(Wait::Lock) || (is_about_a_lock(&row.name) && is_all_waiting()));
        (is_candidate && self.is_chosen[function.0 as usize] && is_lock())
            .then(|| Stall::of(call, Nanos(0), function, call.duration))
    }
}

impl Visitor for Finder<'_> {
    type Open = Open;

    fn enter(&mut self, call: &Call, callers: &mut [(Call, Open)]) -> ControlFlow<(), Open> {
        let function = self.rows.id(call.function);
        let caller = callers.last().map(|(call, open)| (self.rows.id(call.function), open.is_waiting));
        let is_on_a_file =
            || self.on_files.get(&call.thread).is_some_and(|spans| spans.overlaps(call.start, call.ended()));
        let is_waiting = self.habits.is_event(function, caller) && !is_on_a_file();
        let median = |call: &Call| self.rows.of(call).typical();
        if let Some(turns) = self.turns.as_mut().filter(|_| is_waiting) {
            *turns.entry(call.thread).or_default() += 1;
        }
        let is_in_loop =
            || self.turns.as_ref().and_then(|turns| turns.get(&call.thread)).is_some_and(|&turns| turns >= MIN_CALLS);
        let is_out_of_step = call.duration >= MIN_RARE
            && median(call).is_none()
            && callers
                .iter()
                .rev()
                .find_map(|(caller, _)| median(caller))
                .map_or_else(is_in_loop, |typical| call.duration.0 / FACTOR >= typical.0);
        ControlFlow::Continue(Open { is_waiting, is_out_of_step, ..Open::default() })
    }

    fn leave(&mut self, call: &Call, mut open: Open, callers: &mut [(Call, Open)]) {
        let function = self.rows.id(call.function);
        let mut caller = callers.last_mut().map(|(_, open)| open);
        if open.is_waiting {
            // The outermost of several nested waits stands for them all.
            if let Some(caller) = caller.as_deref_mut().filter(|caller| caller.is_waiting) {
                caller.working += open.working;
                caller.stalls.append(&mut open.stalls);
                return;
            }
            open.waited.push(Waited {
                wait: function,
                fewest_calls: u64::MAX,
                is_for_input: false,
                time: call.duration - open.working,
            });
        }
        for waited in open.waited.iter_mut().filter(|waited| {
            !waited.is_for_input && waited.fewest_calls >= MIN_CALLS && self.habits.awaits_input(function, waited.wait)
        }) {
            (waited.fewest_calls, waited.is_for_input) = (u64::MAX, true);
        }
        let fired = self.fired(call, function);
        if let Some(stall) = self
            .judge(call, function, &open)
            .or_else(|| self.adopt(call, function, &open))
            .or(fired)
            .or_else(|| self.rare_lock_wait(call, function, &open))
            .or_else(|| self.holds_up_loop(call, function, &open))
        {
            open.stalls = vec![Stall { is_asked_for: stall.is_asked_for || fired.is_some(), ..stall }];
        }
        let Some(caller) = caller else {
            self.stalls.append(&mut open.stalls);
            return prune(&mut self.stalls);
        };
        caller.working += call.duration;
        if caller.stalls.is_empty() {
            caller.stalls = open.stalls;
        } else {
            caller.stalls.append(&mut open.stalls);
            prune(&mut caller.stalls);
        }
        for mut waited in open.waited {
            waited.fewest_calls = waited.fewest_calls.min(self.rows[function].tally.calls());
            match caller.waited.iter_mut().find(|other| {
                (other.wait, other.fewest_calls, other.is_for_input)
                    == (waited.wait, waited.fewest_calls, waited.is_for_input)
            }) {
                Some(other) => other.time += waited.time,
                None => caller.waited.push(waited),
            }
        }
    }
}
