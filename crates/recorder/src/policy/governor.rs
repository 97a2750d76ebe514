//! Decides which functions to retire, so that the probes stay within the budget.
//!
//! **Goal.** Keep the overhead below a share of the program's own CPU time, and lose as little of the trace as
//! possible. A few tiny functions make most calls, so retiring those keeps nearly all the others traced.
//!
//! **Method.** The probes' cost is not measured in the process. It is estimated for each function from its number of
//! calls, over a window of at least 50 ms of CPU time, or 3 ms in a burst. If the sum is more than is allowed, the functions that may be
//! retired are sorted by how often they are called, and are retired from the hottest on until the rest cost less than
//! the goal. A function is *tiny* if its probes cost more than the budget's share of its own time. Tiny functions go
//! first, since the others are what a stall is measured by.
//!
//! ```text
//! the window's budget  |<-------------- allowed -------------->|<- kernel events ->|
//! probes before        | must stay | rarely called |     hotter     |         hottest         |
//! probes after         | must stay | rarely called |   ^
//!                                                      the target: 80% of what is allowed
//! ```

use std::cmp::Reverse;
use std::collections::HashMap;

use slowcall_format::FunctionId;
use slowcall_format::base::units::{Nanos, Share};

/// The least CPU time that a decision rests on: usually, and in a burst of calls.
pub const MIN_WINDOW: Nanos = Nanos(50_000_000);
pub const BURST_WINDOW: Nanos = Nanos(3_000_000);
/// A decision aims at this share of the allowed cost, so that the next isn't due at once.
const TARGET: f64 = 0.8;
/// A decision must save at least this share of the allowed cost, or functions would be lost for nothing.
const MIN_SAVING: f64 = 0.15;
/// Tiny functions keep at least this share of the goal, which covers very many rarely called ones.
const TINY_SHARE: f64 = 0.25;
/// Fewer calls than this in a window may be a burst, such as clients connecting. Such a function is spared in
/// `MAX_DEFERRALS` decisions in a row before it is retired.
const FEW_CALLS: u64 = 500;
const MAX_DEFERRALS: u32 = 3;

/// A function whose calls take this long on average is never retired. It leads to a wait, or is what a stall is
/// measured by, and its probes can't take more than a few thousandths of a core for each thread.
const LONG_CALL: Nanos = Nanos(100_000);

/// The function with the most time is what stalls are found by. It stays while it costs this share of the budget or
/// less.
const TOP_FUNCTION_SHARE: f64 = 0.5;

/// Probes that haven't run for a while miss the caches, the TLB and the branch predictors, which adds up to
/// `COLD_FACTOR` times their warm cost. Half of that is reached when a function's calls are `HALF_COLD_GAP` nanoseconds
/// of CPU time apart. Both are fitted to profiles of PostgreSQL and Redis.
const COLD_FACTOR: f64 = 3.5;
const HALF_COLD_GAP: f64 = 30e3;

/// A number of calls, and their total duration.
#[derive(Clone, Copy, Default)]
struct CallTotals {
    calls: u64,
    time: Nanos,
}

/// One function's calls since the last decision.
#[derive(Clone, Copy, Debug)]
struct FunctionLoad {
    function: FunctionId,
    calls: u64,
    time: Nanos,
    /// The estimated time of its probes, in nanoseconds.
    cost: f64,
}

fn cost_of(loads: &[FunctionLoad]) -> f64 {
    loads.iter().map(|load| load.cost).sum()
}

/// Splits the functions into the first few, which are to be retired, and the rest, which cost no more than `goal`.
fn split(loads: &[FunctionLoad], goal: f64) -> (&[FunctionLoad], &[FunctionLoad]) {
    let mut cost = 0.0;
    let kept = loads.iter().rev().take_while(|load| {
        cost += load.cost;
        cost <= goal
    });
    loads.split_at(loads.len() - kept.count())
}

pub struct Governor {
    /// Without a budget, the governor only estimates.
    budget: Option<Share>,
    /// The time of one call's probes in a tight loop, in nanoseconds.
    warm_cost: f64,
    /// Each function's calls since the last decision.
    window: HashMap<FunctionId, CallTotals>,
    /// Each function's calls since the start.
    lifetime: HashMap<FunctionId, CallTotals>,
    /// The traced processes' CPU time up to the last decision, and the probes' part of it in nanoseconds.
    cpu_before: Nanos,
    probe_cost_before: f64,
    /// What the kernel's events had cost by the last decision, and what they have cost by now.
    event_cost_before: Nanos,
    event_cost: Nanos,
    /// The rarely called functions that the last decision spared, and how many decisions in a row have spared each.
    deferrals: HashMap<FunctionId, u32>,
    /// For each function that the last decision retired, the share of the program's own CPU time that its probes took.
    last_shares: HashMap<FunctionId, f64>,
    /// Whether the last decision found the probes within half of what they are allowed.
    has_slack: bool,
    /// The share of the program's own CPU time that the jumps of the retired functions still take.
    residual_share: f64,
}

impl Governor {
    pub fn new(budget: Option<Share>, warm_cost: f64) -> Self {
        Self {
            budget,
            warm_cost,
            window: HashMap::new(),
            lifetime: HashMap::new(),
            cpu_before: Nanos(0),
            probe_cost_before: 0.0,
            event_cost_before: Nanos(0),
            event_cost: Nanos(0),
            deferrals: HashMap::new(),
            last_shares: HashMap::new(),
            has_slack: false,
            residual_share: 0.0,
        }
    }

    /// Counts a function's new calls, which took `time` in all.
    pub fn observe(&mut self, function: FunctionId, calls: u64, time: Nanos) {
        for totals in [&mut self.window, &mut self.lifetime].map(|sums| sums.entry(function).or_default()) {
            *totals = CallTotals { calls: totals.calls.saturating_add(calls), time: totals.time + time };
        }
    }

    pub fn set_event_cost(&mut self, so_far: Nanos) {
        self.event_cost = so_far;
    }

    pub fn event_cost(&self) -> Nanos {
        self.event_cost
    }

    pub fn set_residual_share(&mut self, share: f64) {
        self.residual_share = share;
    }

    pub fn most_called(&self) -> Option<FunctionId> {
        self.lifetime.iter().max_by_key(|&(&function, totals)| (totals.calls, function)).map(|(&function, _)| function)
    }

    /// The share of the program's own CPU time that the probes of a function took, if the last decision retired it.
    pub fn last_share(&self, function: FunctionId) -> f64 {
        self.last_shares.get(&function).copied().unwrap_or(0.0)
    }

    /// True once for each decision that found room to spare.
    pub fn take_slack(&mut self) -> bool {
        std::mem::take(&mut self.has_slack)
    }

    fn loads(&self, cpu: Nanos) -> Vec<FunctionLoad> {
        let called = self.window.iter().filter(|(_, totals)| totals.calls > 0);
        let loads = called.map(|(&function, &CallTotals { calls, time })| {
            let gap = (cpu - self.cpu_before).0 as f64 / calls as f64;
            let cost = calls as f64 * self.warm_cost * (1.0 + COLD_FACTOR * gap / (gap + HALF_COLD_GAP));
            FunctionLoad { function, calls, time, cost }
        });
        loads.collect()
    }

    fn has_long_calls(&self, function: FunctionId) -> bool {
        self.lifetime.get(&function).is_some_and(|totals| totals.time.0 / totals.calls.max(1) >= LONG_CALL.0)
    }

    /// The probes' and the events' part of `cpu`, which is all the CPU time of the traced processes so far.
    pub fn estimate(&self, cpu: Nanos) -> Nanos {
        Nanos((self.probe_cost_before + cost_of(&self.loads(cpu))) as u64) + self.event_cost
    }

    /// The functions to retire now. `cpu` is all the CPU time of the traced processes so far.
    pub fn decide(
        &mut self,
        cpu: Nanos,
        min_window: Nanos,
        may_retire: impl Fn(FunctionId) -> bool,
    ) -> Vec<FunctionId> {
        if cpu - self.cpu_before < min_window {
            return Vec::new();
        }
        let (window_cpu, mut loads) = ((cpu - self.cpu_before).0 as f64, self.loads(cpu));
        let probe_cost = cost_of(&loads);
        let residual_cost = window_cpu * self.residual_share / (1.0 + self.residual_share);
        let event_cost = (self.event_cost - self.event_cost_before).0 as f64;
        let deferrals = std::mem::take(&mut self.deferrals);
        self.window.clear();
        self.probe_cost_before = self.probe_cost_before + probe_cost + residual_cost;
        (self.cpu_before, self.event_cost_before) = (cpu, self.event_cost);

        let Some(Share(budget)) = self.budget else { return Vec::new() };
        // Where the probes take nearly all the time, the estimate says little of the program's own.
        let window_budget = (window_cpu - probe_cost).max(window_cpu / 4.0) * budget;
        // Retiring functions makes no event cheaper, so the events leave the probes at least half.
        let allowed = window_budget - event_cost.min(window_budget / 2.0);
        self.has_slack = probe_cost <= allowed / 2.0;
        if probe_cost <= allowed {
            return Vec::new();
        }

        let is_tiny = |load: &FunctionLoad| load.time.0 as f64 * budget < load.cost;
        loads.retain(|load| may_retire(load.function) && !self.has_long_calls(load.function));
        let affordable = loads.iter().filter(|load| !is_tiny(load) && load.cost <= window_budget * TOP_FUNCTION_SHARE);
        let top_function = affordable.max_by_key(|load| (load.time, load.function)).map(|load| load.function);
        loads.retain(|load| Some(load.function) != top_function);
        // Of functions that are called about as often, the longer one says more about a stall, and stays.
        loads.sort_by_key(|load| (Reverse(load.calls.ilog2()), load.time.0 / load.calls, load.function));
        // Even if the functions that must stay use up the budget, the goal leaves something for the rarely called ones.
        let goal = (allowed * TARGET - (probe_cost - cost_of(&loads))).max(allowed * (1.0 - TARGET));
        let (tiny, longer): (Vec<FunctionLoad>, Vec<FunctionLoad>) = loads.into_iter().partition(is_tiny);
        let (tiny, kept_tiny) = split(&tiny, (goal - cost_of(&longer)).max(goal * TINY_SHARE));
        let (longer, _) = split(&longer, goal - cost_of(kept_tiny));

        let (mut retired, mut saved) = (Vec::new(), 0.0);
        self.last_shares.clear();
        for load in tiny.iter().chain(longer) {
            let deferred = deferrals.get(&load.function).copied().unwrap_or(0);
            if load.calls < FEW_CALLS && deferred < MAX_DEFERRALS {
                self.deferrals.insert(load.function, deferred + 1);
            } else {
                retired.push(load.function);
                saved += load.cost;
                self.last_shares.insert(load.function, load.cost * budget / window_budget);
            }
        }
        if saved >= allowed * MIN_SAVING { retired } else { Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Nanos = Nanos(1_000_000_000);

    /// At 40 ns a call, 2% of a second is about 390,000 calls of one function.
    fn decide(load: &[(u64, u64)], cpu: Nanos, kept: &[u32]) -> Vec<u32> {
        let mut governor = Governor::new(Some(Share(0.02)), 40.0);
        for (id, &(calls, each)) in (0..).zip(load) {
            governor.observe(FunctionId(id), calls, Nanos(calls * each));
        }
        governor
            .decide(cpu, MIN_WINDOW, |function| !kept.contains(&function.0))
            .into_iter()
            .map(|function| function.0)
            .collect()
    }

    #[test]
    fn nothing_is_retired_within_the_budget_or_on_little_evidence() {
        assert_eq!(decide(&[(300_000, 10), (20_000, 900)], SECOND, &[]), [0; 0]);
        assert_eq!(decide(&[(400_000, 10)], Nanos(20_000_000), &[]), [0; 0]);
    }

    #[test]
    fn a_burst_is_judged_by_a_few_milliseconds() {
        let (mut governor, cpu) = (Governor::new(Some(Share(0.02)), 40.0), Nanos(10_000_000));
        governor.observe(FunctionId(0), 200_000, Nanos(2_000_000));
        assert_eq!([MIN_WINDOW, BURST_WINDOW].map(|window| governor.decide(cpu, window, |_| true).len()), [0, 1]);
    }

    #[test]
    fn the_hottest_go_first_and_of_equals_the_shortest() {
        let load = [(200_000, 4000), (5_000_000, 10), (200_000, 30), (1000, 5)];
        assert_eq!(decide(&load, SECOND, &[]), [1, 2]);
    }

    #[test]
    fn a_long_function_outlasts_tiny_ones_that_are_called_less() {
        let load = [(150_000, 5000), (60_000, 20), (60_000, 30), (60_000, 40)];
        assert_eq!(decide(&load, SECOND, &[]), [1, 2]);
    }

    #[test]
    fn the_function_with_the_most_time_stays_even_if_named_functions_use_up_the_budget() {
        let load = [(5_000_000, 10), (60_000, 15_000), (60_000, 7000), (60_000, 7500)];
        assert_eq!(decide(&load, SECOND, &[0]), [2, 3]);
    }

    #[test]
    fn many_rare_functions_are_spared_for_a_burst_and_not_for_good() {
        let mut governor = Governor::new(Some(Share(0.02)), 40.0);
        let retired = [1, 2, 3, 4].map(|second| {
            (0..5000).for_each(|id| governor.observe(FunctionId(id), 400, Nanos(4000)));
            governor.decide(Nanos(second * SECOND.0), MIN_WINDOW, |_| true).len()
        });
        assert!(retired[..3] == [0, 0, 0] && (4500..5000).contains(&retired[3]), "{retired:?}");
    }

    #[test]
    fn calls_far_apart_are_estimated_to_cost_more() {
        let estimate = |functions: u32| {
            let mut governor = Governor::new(None, 40.0);
            (0..functions).for_each(|id| governor.observe(FunctionId(id), 10_000_000 / u64::from(functions), Nanos(0)));
            assert!(governor.decide(SECOND, MIN_WINDOW, |_| true).is_empty());
            governor.estimate(SECOND).0 / 10_000_000
        };
        assert_eq!((estimate(1), estimate(100_000)), (40, 179));
    }

    #[test]
    fn nothing_is_retired_for_a_small_saving_and_what_leads_to_a_wait_stays() {
        let with_small =
            |count| decide(&[&[(5_000_000, 10)][..], &vec![(1500, 10); count]].concat(), SECOND, &[0]).len();
        assert_eq!((with_small(18), with_small(30)), (0, 18));
        assert_eq!(decide(&[(5_000_000, 10), (200_000, 100_000), (200_000, 90_000)], SECOND, &[0]), [2]);
    }

    #[test]
    fn named_functions_stay_and_rare_ones_do_not_pay_for_them() {
        let load = [(5_000_000, 10), (1_000_000, 10), (1000, 5)];
        assert_eq!(decide(&load, SECOND, &[0]), [1]);
    }
}
