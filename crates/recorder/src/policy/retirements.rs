//! Keeps track of the retired functions, and decides which lose their jumps and which get another try.
//!
//! ```text
//! timed --retired--> closing --calls ended-> off --still too costly--> jumps removed, for good
//!   ^                                         |
//!   +-------- after a rest, if there is room -+
//! ```
//!
//! Only the removal pauses a process, so it is rare, and takes many functions at once.

use std::collections::{HashMap, HashSet};

use slowcall_format::base::units::Nanos;
use slowcall_format::{CallStats, FunctionId};

use super::governor::Shares;
use super::light_functions::rest_after;

/// A removal is due once the jumps of all retired functions take this share of the budget.
const REMOVAL_THRESHOLD: f64 = 0.25;
/// A removal then includes every function whose jumps take this share of the budget.
const MIN_REMOVED_SHARE: f64 = 0.0005;
/// The time from the first removal to the second. Each later gap is four times the one before, up to `MAX_GAP`.
const FIRST_GAP: Nanos = Nanos(250_000_000);
const MAX_GAP: Nanos = Nanos(60_000_000_000);
/// A closing function's open calls are awaited this long, unless its probes took more than `TOO_HOT_TO_WAIT` of the
/// program's CPU time.
const CLOSING_TIMEOUT: Nanos = Nanos(300_000_000);
const TOO_HOT_TO_WAIT: f64 = 0.2;
/// The functions that are revived at one time may cost this many budgets until the governor's next decision, if they
/// are as hot as they were.
const MAX_REVIVAL_COST: f64 = 2.0;

struct Retirement {
    since: Nanos,
    shares: Shares,
    /// The function's statistics from when it went off. None while it is closing.
    frozen: Option<CallStats>,
    has_jumps: bool,
}

#[derive(Default)]
pub struct Retirements {
    retired: HashMap<FunctionId, Retirement>,
    /// The retired functions whose exit probes are still on.
    closing: HashSet<FunctionId>,
    /// How often each function has been switched on again.
    revivals: HashMap<FunctionId, u32>,
    /// The earliest time for the next removal of jumps, and how long that is after the last.
    next_removal: Nanos,
    gap: Nanos,
}

impl Retirements {
    pub fn contains(&self, function: FunctionId) -> bool {
        self.retired.contains_key(&function)
    }

    /// Whether the function has been revived, so that its statistics lack the time for which it was off.
    pub fn has_gaps(&self, function: FunctionId) -> bool {
        self.revivals.contains_key(&function)
    }

    pub fn frozen_stats(&self) -> impl Iterator<Item = (FunctionId, &CallStats)> {
        self.retired.iter().filter_map(|(&function, retired)| Some((function, retired.frozen.as_ref()?)))
    }

    pub fn add(&mut self, function: FunctionId, shares: Shares, now: Nanos) {
        self.retired.insert(function, Retirement { since: now, shares, frozen: None, has_jumps: true });
        self.closing.insert(function);
    }

    pub fn closing(&self) -> &HashSet<FunctionId> {
        &self.closing
    }

    /// Freezes the statistics of a function that is closing, unless it is worth waiting longer for an open call.
    /// Returns whether the function is to be switched off.
    pub fn close(&mut self, function: FunctionId, stats: CallStats, now: Nanos) -> bool {
        let Some(retired) = self.retired.get_mut(&function) else { return false };
        let is_closed =
            stats.open == 0 || now - retired.since > CLOSING_TIMEOUT || retired.shares.exact > TOO_HOT_TO_WAIT;
        if is_closed {
            retired.frozen = Some(stats);
            self.closing.remove(&function);
        }
        is_closed
    }

    /// The share of the program's CPU time that the retired functions' jumps take, if they are as hot as they were.
    pub fn residual_share(&self) -> f64 {
        self.retired.values().filter(|retired| retired.has_jumps).map(|retired| retired.shares.off).sum()
    }

    /// The functions whose jumps are to be removed now.
    pub fn take_removals(&mut self, budget: f64, now: Nanos) -> Vec<FunctionId> {
        if now < self.next_removal || self.residual_share() < budget * REMOVAL_THRESHOLD {
            return Vec::new();
        }
        self.gap = Nanos(4 * self.gap.0).clamp(FIRST_GAP, MAX_GAP);
        self.next_removal = now + self.gap;
        let costly = self
            .retired
            .iter_mut()
            .filter(|(_, retired)| retired.frozen.is_some() && retired.shares.off >= budget * MIN_REMOVED_SHARE);
        costly.filter_map(|(&function, retired)| std::mem::take(&mut retired.has_jumps).then_some(function)).collect()
    }

    /// The functions to switch on again, since the burst that retired them may be over. A function that had a call
    /// open when it went off is left out: that call's frame could still end, at a time that means nothing.
    pub fn take_revivals(&mut self, budget: f64, now: Nanos) -> Vec<FunctionId> {
        let has_rested = |function, retired: &Retirement| {
            let tries = self.revivals.get(function).copied().unwrap_or(0);
            now - retired.since >= rest_after(tries)
        };
        let rested = self.retired.iter().filter(|(function, retired)| {
            retired.has_jumps
                && retired.frozen.as_ref().is_some_and(|stats| stats.open == 0)
                && has_rested(function, retired)
        });
        let mut rested: Vec<_> = rested.map(|(&function, retired)| (retired.shares.exact, function)).collect();
        rested
            .sort_by(|(share, function), (other_share, other)| share.total_cmp(other_share).then(function.cmp(other)));
        // The first always fits, since a function that is too hot to be revived alone has lost its jumps by now.
        let mut cost = 0.0;
        let tried = rested.into_iter().take_while(|&(share, _)| {
            let fits = cost == 0.0 || cost + share <= budget * MAX_REVIVAL_COST;
            cost += share;
            fits
        });
        let tried: Vec<FunctionId> = tried.map(|(_, function)| function).collect();
        for function in &tried {
            self.retired.remove(function);
            *self.revivals.entry(*function).or_default() += 1;
        }
        tried
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: f64 = 0.02;

    fn seconds(count: u64) -> Nanos {
        Nanos(count * 1_000_000_000)
    }

    fn retire(all: &mut Retirements, id: u32, share: f64, open: u64, now: Nanos) {
        all.add(FunctionId(id), Shares { exact: share, off: share / 12.0 }, now);
        let stats = || CallStats { open, ..CallStats::default() };
        assert_eq!(all.close(FunctionId(id), stats(), now), open == 0);
        assert!(all.close(FunctionId(id), stats(), now + seconds(1)));
    }

    fn ids(mut functions: Vec<FunctionId>) -> Vec<u32> {
        functions.sort();
        functions.into_iter().map(|function| function.0).collect()
    }

    #[test]
    fn jumps_are_removed_only_when_they_cost_much_and_ever_more_seldom() {
        let mut all = Retirements::default();
        retire(&mut all, 0, 0.03, 0, seconds(0));
        retire(&mut all, 1, 0.0001, 0, seconds(0));
        assert_eq!(all.take_removals(BUDGET, seconds(0)), []);
        retire(&mut all, 2, 1.0, 0, seconds(0));
        assert_eq!(ids(all.take_removals(BUDGET, seconds(0))), [0, 2]);
        let pauses = (1..600).filter(|&second| {
            retire(&mut all, 10 + second, 1.0, 0, seconds(second.into()));
            !all.take_removals(BUDGET, seconds(second.into())).is_empty()
        });
        assert_eq!(pauses.count(), 13);
    }

    #[test]
    fn a_function_is_tried_again_after_ever_longer_rests_unless_a_call_was_open() {
        let mut all = Retirements::default();
        [(0, 0), (1, 1)].into_iter().for_each(|(id, open)| retire(&mut all, id, 0.01, open, seconds(0)));
        let tries = (0..200).filter(|&second| {
            let tried = ids(all.take_revivals(BUDGET, seconds(second)));
            tried.iter().for_each(|&id| retire(&mut all, id, 0.01, 0, seconds(second)));
            assert!(!tried.contains(&1));
            !tried.is_empty()
        });
        assert_eq!(tries.collect::<Vec<_>>(), [5, 25, 105]);
    }
}
