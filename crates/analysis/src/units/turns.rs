//! Measures one thread's turns, and finds the slow ones. A turn needs no call, so it covers code that is inlined, retired
//! or compiled at run time.
//!
//! A busy thread finds its next work without a wait that is long enough to see, so that many turns look like one. Such a
//! turn must not pass for a stall:
//!
//! ```text
//! idle | rebuild ............................. | idle      slow
//! idle | job | job | job | job | job | job     | idle      not slow: the calls are the units, and each is usual
//! idle |  ?  |  ?  |  ?  |  ?  |  ?  |  ?      | idle      not slow, if the unseen waits could account for it
//! ```

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallStats, ThreadId};

use super::{Unit, UnitKind, prune};
use crate::index::idle::ThreadLoop;
use crate::thresholds::{FACTOR, LONG_DELAY, Usual};

pub(super) struct Turns {
    thread: ThreadId,
    pub home: ThreadLoop,
    stats: CallStats,
    /// When the current turn began. None before the first wait for work.
    began: Option<Nanos>,
    /// The time of the current turn that other units account for, slow or not.
    accounted: Nanos,
    /// The long turns, and the long calls of rare functions that the loop made. What is usual is known only at the end.
    candidates: Vec<Unit>,
}

impl Turns {
    pub fn new(thread: ThreadId, home: ThreadLoop) -> Self {
        Self { thread, home, stats: CallStats::default(), began: None, accounted: Nanos(0), candidates: Vec::new() }
    }

    /// Ends the current turn with a wait for work.
    pub fn wait_for_work(&mut self, wait: Interval) {
        let (began, accounted) = (self.began.replace(wait.end), std::mem::take(&mut self.accounted));
        let Some(turn) =
            began.map(|began| Interval::new(began, wait.start)).filter(|&turn| self.home.time.covers(turn))
        else {
            return;
        };
        self.stats.add(turn.duration());
        if turn.duration() >= LONG_DELAY && accounted.0 < turn.duration().0 / 2 {
            self.add_candidate(Unit::new(UnitKind::Turn, self.thread, turn));
        }
    }

    pub fn account_for(&mut self, time: Nanos) {
        self.accounted += time;
    }

    pub fn add_candidate(&mut self, unit: Unit) {
        self.candidates.push(unit);
        prune(&mut self.candidates);
    }

    /// The candidates that are far longer than the thread's usual turn.
    pub fn slow_ones(self, over: Option<Nanos>) -> impl Iterator<Item = Unit> {
        let (seen, unseen) = (self.stats.histogram.count(), self.home.unseen_waits);
        let population = seen.saturating_add(unseen);
        let of_mean = Usual::of_mean(Nanos(self.stats.total_ns.0 / population.max(1)));
        let usual = Usual::however_few(&self.stats).filter(|_| unseen <= seen).unwrap_or(of_mean);
        // A loop that a timer paces has room for a turn of about its period.
        let period = Nanos(if self.home.is_paced { self.home.time.duration().0 / population.max(1) } else { 0 });
        let limit = usual.with_limit(over).limit.max(Nanos(period.0.saturating_mul(FACTOR)));
        let of_unseen_turns = usual.median.0.saturating_mul(unseen);
        let is_slow = move |unit: &Unit| {
            unit.time.duration() >= limit && (unit.call().is_some() || of_unseen_turns < unit.time.duration().0 / 2)
        };
        let with_usual = move |unit: Unit| Unit {
            typical: if unit.call().is_some() { Nanos(0) } else { usual.median },
            population,
            ..unit
        };
        self.candidates.into_iter().filter(is_slow).map(with_usual)
    }
}
