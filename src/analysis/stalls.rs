//! Finds the stalls: the outermost calls that ran far longer than their function typically does,
//! for some other reason than waiting for work.

use std::ops::ControlFlow;

use super::rows::{RowId, Rows};
use super::tree::{Tree, Visitor};
use super::waits::Habits;
use crate::base::units::Nanos;
use crate::base::wait::Wait;
use crate::format::{Call, Outlier, Recording};

/// A function has a typical time once this many of its calls have ended.
pub const MIN_CALLS: u64 = 20;
/// A stall lasts at least this many times the median,
pub const FACTOR: u64 = 10;
/// and at least this much longer, which a timer interrupt or a page fault doesn't reach.
pub const MIN_EXCESS: Nanos = Nanos(500_000);

#[derive(Clone, Copy, Debug)]
pub struct Stall {
    pub call: Call,
    pub typical: Nanos,
    /// Whose typical time that is: the call's own function, or one that took nearly all its time.
    pub typical_of: RowId,
    /// Over the typical time, and without waiting for work.
    pub excess: Nanos,
}

/// Where to look for stalls.
#[derive(Clone, Copy)]
pub enum Focus<'a> {
    /// Among the calls of the chosen functions, less those that an earlier snapshot has told of.
    Functions { is_chosen: &'a dyn Fn(RowId) -> bool, is_told: &'a dyn Fn(&Call) -> bool },
    /// Nowhere: this call is taken for one.
    Call(Call),
}

impl Focus<'_> {
    pub(super) fn chooses(&self, function: RowId) -> bool {
        matches!(self, Self::Functions { is_chosen, .. } if is_chosen(function))
    }
}

/// Time that a call spent in one kind of wait for an event, by one path.
#[derive(Clone, Copy)]
struct Waited {
    wait: RowId,
    /// The number of calls of the least called function on that path.
    fewest_calls: u64,
    time: Nanos,
}

#[derive(Default)]
struct Open {
    /// Whether the call is a wait for an event, or a helper of one that does the waiting.
    is_waiting: bool,
    /// The time in callees that are not such helpers.
    working: Nanos,
    callees: u64,
    waited: Vec<Waited>,
    /// The outermost stalls within the call.
    stalls: Vec<Stall>,
}

struct Finder<'a> {
    rows: &'a Rows,
    habits: &'a Habits<'a>,
    /// For each row, its median, if it may head a stall.
    typical: Vec<Option<Nanos>>,
    is_chosen: Vec<bool>,
    /// The call that fired a rule is a stall, whatever its function's median.
    outlier: Option<&'a Outlier>,
    stalls: Vec<Stall>,
}

/// A call that the user has asked about.
fn asked_for(call: &Call, rows: &Rows) -> Stall {
    let function = rows.id(call.function);
    let tally = &rows[function].tally;
    let typical = tally.quantile(0.5).filter(|_| tally.histogram.count() >= MIN_CALLS).unwrap_or_default();
    Stall { call: *call, typical, typical_of: function, excess: call.duration - typical }
}

/// None lies within another.
pub fn find(recording: &Recording, tree: &Tree<'_>, rows: &Rows, focus: Focus<'_>) -> Vec<Stall> {
    let (is_chosen, is_told) = match focus {
        Focus::Functions { is_chosen, is_told } => (is_chosen, is_told),
        Focus::Call(call) => return vec![asked_for(&call, rows)],
    };
    let outlier = recording.start.flight.as_ref().and_then(|flight| flight.outlier.as_ref());
    let is_chosen: Vec<bool> = (0..).map(RowId).zip(rows.iter()).map(|(id, _)| is_chosen(id)).collect();
    let typical = rows.iter().zip(&is_chosen).map(|(row, &is_chosen)| {
        row.tally.quantile(0.5).filter(|_| is_chosen && row.tally.histogram.count() >= MIN_CALLS)
    });
    let habits = Habits::learn(tree, rows);
    let mut finder =
        Finder { rows, habits: &habits, typical: typical.collect(), is_chosen, outlier, stalls: Vec::new() };
    tree.walk(|_| true, &mut finder);
    finder.stalls.retain(|stall| !is_told(&stall.call));
    finder.stalls
}

impl Finder<'_> {
    /// The call as a stall, unless the stalls within it tell the story better.
    fn judge(&self, call: &Call, function: RowId, open: &Open) -> Option<Stall> {
        let typical = self.typical[function.0 as usize].filter(|_| call.duration >= MIN_EXCESS)?;
        let usual =
            open.waited.iter().filter(|waited| self.habits.is_usual(function, waited.wait, waited.fewest_calls));
        let for_work: Nanos = usual.map(|waited| waited.time).sum();
        let busy = call.duration - for_work;
        let excess = busy - typical;
        if excess < MIN_EXCESS || busy.0 < typical.0.saturating_mul(FACTOR) {
            return None;
        }
        // A stall reads best without a wait for work in it, and under a name.
        let inner = open.stalls.iter().filter(|stall| self.rows[self.rows.id(stall.call.function)].has_name);
        let inner_explain_it = inner.map(|stall| stall.excess).sum::<Nanos>().0 >= excess.0 / 2;
        let reads_well = for_work.0 < call.duration.0 / 10 && self.rows[function].has_name;
        (reads_well || !inner_explain_it).then_some(Stall { call: *call, typical, typical_of: function, excess })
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
        let inner = open.stalls.iter().max_by_key(|stall| stall.call.duration)?;
        let is_all = (call.duration - inner.call.duration).0 <= call.duration.0 / 100 && open.callees < MIN_CALLS / 2;
        let is_rare = row.tally.histogram.count() < MIN_CALLS && self.is_chosen[function.0 as usize];
        (is_all && is_rare && row.has_name).then_some(Stall { call: *call, ..*inner })
    }
}

impl Visitor for Finder<'_> {
    type Open = Open;

    fn enter(&mut self, call: &Call, callers: &mut [(Call, Open)]) -> ControlFlow<(), Open> {
        let function = self.rows.id(call.function);
        let caller = callers.last();
        let is_helper =
            || self.rows[function].wait == Some(Wait::Lock) && caller.is_some_and(|(_, open)| open.is_waiting);
        let is_waiting =
            self.habits.is_event(function, caller.map(|(call, _)| self.rows.id(call.function))) || is_helper();
        ControlFlow::Continue(Open { is_waiting, ..Open::default() })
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
            open.waited.push(Waited { wait: function, fewest_calls: u64::MAX, time: call.duration - open.working });
        }
        if let Some(stall) = self
            .judge(call, function, &open)
            .or_else(|| self.adopt(call, function, &open))
            .or_else(|| self.fired(call, function))
        {
            open.stalls = vec![stall];
        }
        let Some(caller) = caller else { return self.stalls.append(&mut open.stalls) };
        caller.working += call.duration;
        caller.callees += 1;
        if caller.stalls.is_empty() {
            caller.stalls = open.stalls;
        } else {
            caller.stalls.append(&mut open.stalls);
        }
        for mut waited in open.waited {
            waited.fewest_calls = waited.fewest_calls.min(self.rows[function].tally.calls());
            match caller
                .waited
                .iter_mut()
                .find(|other| (other.wait, other.fewest_calls) == (waited.wait, waited.fewest_calls))
            {
                Some(other) => other.time += waited.time,
                None => caller.waited.push(waited),
            }
        }
    }
}
