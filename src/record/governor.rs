//! Decides which functions to retire so that the probes stay within the budget. A few tiny functions
//! make most calls, so retiring those keeps nearly all the others traced.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::base::units::{Nanos, Share};
use crate::format::FunctionId;

/// The CPU time that a decision rests on, at the least.
const EVIDENCE: Nanos = Nanos(50_000_000);
/// Each batch is a pause, so it aims this far below the budget.
const MARGIN: f64 = 0.8;
/// Tiny functions keep at least this part of the budget, which covers very many rarely called ones.
const TINY_SHARE: f64 = 0.25;
/// Fewer calls than this may be a burst, such as clients connecting. Such functions are retired only
/// if together they keep costing much.
const RARE: u64 = 500;
const MAX_LENIENT_ROUNDS: u32 = 2;

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    calls: u64,
    time: Nanos,
}

type Used = (FunctionId, Usage);

pub struct Governor {
    budget: Share,
    /// Of one call's probes, in nanoseconds.
    cost: f64,
    /// The calls since the last decision, and the CPU time at that point.
    window: HashMap<FunctionId, Usage>,
    cpu_before: Nanos,
    /// How many decisions in a row have spared rarely called functions at a real cost.
    lenient_rounds: u32,
}

impl Governor {
    pub fn new(budget: Share, cost: f64) -> Self {
        Self { budget, cost, window: HashMap::new(), cpu_before: Nanos(0), lenient_rounds: 0 }
    }

    pub fn observe(&mut self, function: FunctionId, calls: u64, time: Nanos) {
        let usage = self.window.entry(function).or_default();
        usage.calls = usage.calls.saturating_add(calls);
        usage.time += time;
    }

    /// `cpu` is all the CPU time of the traced processes so far, probes included.
    pub fn decide(&mut self, cpu: Nanos, may_retire: impl Fn(FunctionId) -> bool) -> Vec<FunctionId> {
        let used = cpu - self.cpu_before;
        if used < EVIDENCE {
            return Vec::new();
        }
        self.cpu_before = cpu;
        let mut window: Vec<Used> = self.window.drain().filter(|(_, usage)| usage.calls > 0).collect();
        let probes = self.cost_of(&window);
        // Where the probes take nearly all the time, the estimate says little of the rest.
        let allowed = (used.0 as f64 - probes).max(used.0 as f64 / 4.0) * self.budget.0;
        if probes <= allowed {
            self.lenient_rounds = 0;
            return Vec::new();
        }

        // Of functions that are called about as often, the longer one tells more, and stays.
        window.retain(|&(function, _)| may_retire(function));
        window.sort_by_key(|&(function, usage)| (Reverse(usage.calls.ilog2()), usage.time.0 / usage.calls, function));
        // If the functions that must stay use up the budget, the rarely called ones are not to blame.
        let goal = (allowed * MARGIN - (probes - self.cost_of(&window))).max(allowed * (1.0 - MARGIN));
        // A function that is long enough to pay for its own probes is what a stall is measured by.
        let is_tiny = |(_, usage): &Used| (usage.time.0 as f64) * self.budget.0 < usage.calls as f64 * self.cost;
        let (tiny, long): (Vec<Used>, Vec<Used>) = window.into_iter().partition(is_tiny);
        let (tiny, kept) = self.split(&tiny, (goal - self.cost_of(&long)).max(goal * TINY_SHARE));
        let (long, _) = self.split(&long, goal - self.cost_of(kept));

        let (mut retired, rare): (Vec<Used>, Vec<Used>) =
            tiny.iter().chain(long).partition(|(_, usage)| usage.calls >= RARE);
        self.lenient_rounds = if self.cost_of(&rare) > allowed / 2.0 { self.lenient_rounds + 1 } else { 0 };
        if self.lenient_rounds > MAX_LENIENT_ROUNDS {
            retired.extend(rare);
        }
        retired.into_iter().map(|(function, _)| function).collect()
    }

    fn cost_of(&self, functions: &[Used]) -> f64 {
        functions.iter().map(|(_, usage)| usage.calls as f64 * self.cost).sum()
    }

    /// The first few to retire, and the rest, whose probes cost no more than `goal`.
    fn split<'a>(&self, functions: &'a [Used], goal: f64) -> (&'a [Used], &'a [Used]) {
        let mut cost = 0.0;
        let kept = functions.iter().rev().take_while(|(_, usage)| {
            cost += usage.calls as f64 * self.cost;
            cost <= goal
        });
        functions.split_at(functions.len() - kept.count())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Nanos = Nanos(1_000_000_000);

    /// At 40 ns a call, 2% of a second is about 490,000 calls.
    fn decide(load: &[(u64, u64)], cpu: Nanos, kept: &[u32]) -> Vec<u32> {
        let mut governor = Governor::new(Share(0.02), 40.0);
        for (id, &(calls, each)) in (0..).zip(load) {
            governor.observe(FunctionId(id), calls, Nanos(calls * each));
        }
        governor.decide(cpu, |function| !kept.contains(&function.0)).into_iter().map(|function| function.0).collect()
    }

    #[test]
    fn nothing_is_retired_within_the_budget_or_on_little_evidence() {
        assert_eq!(decide(&[(400_000, 10), (50_000, 900)], SECOND, &[]), [0; 0]);
        assert_eq!(decide(&[(400_000, 10)], Nanos(20_000_000), &[]), [0; 0]);
    }

    #[test]
    fn the_hottest_go_first_and_of_equals_the_shortest() {
        let load = [(200_000, 4000), (5_000_000, 10), (200_000, 30), (1000, 5)];
        assert_eq!(decide(&load, SECOND, &[]), [1, 2]);
    }

    #[test]
    fn a_long_function_outlasts_tiny_ones_that_are_called_less() {
        let load = [(250_000, 3000), (100_000, 20), (100_000, 30), (100_000, 40)];
        assert_eq!(decide(&load, SECOND, &[]), [1, 2]);
    }

    #[test]
    fn many_rare_functions_are_spared_for_a_burst_and_not_for_good() {
        let mut governor = Governor::new(Share(0.02), 40.0);
        let retired = [1, 2, 3].map(|second| {
            (0..5000).for_each(|id| governor.observe(FunctionId(id), 400, Nanos(4000)));
            governor.decide(Nanos(second * SECOND.0), |_| true).len()
        });
        assert_eq!(retired, [0, 0, 4080]);
    }

    #[test]
    fn named_functions_stay_and_rare_ones_do_not_pay_for_them() {
        let load = [(5_000_000, 10), (1_000_000, 10), (1000, 5)];
        assert_eq!(decide(&load, SECOND, &[0]), [1]);
    }
}
