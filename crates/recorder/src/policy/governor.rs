//! Decides which functions are exact, which are light and which are off, so that the probes stay within the budget.
//!
//! **Goal.** Keep the overhead below a share of the program's own CPU time, and lose as little of the trace as possible.
//!
//! **Method.** Each function's cost is estimated from its number of calls, over a window of at least 50 ms of CPU time, or
//! 3 ms in a burst. Its *worth* is the time that its calls took, since that is what a stall is made of. If the sum of the
//! costs is more than is allowed, functions step down, first those that save the most for their worth. So tiny hot
//! functions go first, and the path of a request goes last. With room to spare, they step up in the reverse order.
//!
//! ```text
//! the window's budget  |<----------------- allowed ----------------->|<- the other costs ->|
//! step down                                                           ^ above this,
//!                                                         ^ to 80% of it
//! step up                                     ^ below half, to 60%
//! ```

use std::collections::HashMap;

use slowcall_format::FunctionId;
use slowcall_format::base::units::{Nanos, Share};

use super::costs::{OtherCosts, ProbeCosts, SampledTime};
use crate::image::NewCalls;

/// The least CPU time that a decision rests on: usually, and in a burst of calls.
pub const MIN_WINDOW: Nanos = Nanos(50_000_000);
pub const BURST_WINDOW: Nanos = Nanos(3_000_000);
/// The shares of the allowed cost that steps down and steps up aim at, so that the next decision isn't due at once.
const TARGET_DOWN: f64 = 0.8;
const TARGET_UP: f64 = 0.6;
/// A decision must save at least this share of the allowed cost, or functions would be lost for nothing.
const MIN_SAVING: f64 = 0.15;
/// Every function is worth this share of the window on top of its time, so that very many rarely called ones stay.
const BASE_WORTH: f64 = 0.01;
/// The step from light to off loses this many times as much as the one from exact to light.
const WORTH_OF_LIGHT: f64 = 2.0;
/// Fewer calls than this in a window may be a burst, such as clients connecting. Such a function is spared in
/// `MAX_DEFERRALS` decisions in a row before it steps down.
const FEW_CALLS: u64 = 500;
const MAX_DEFERRALS: u32 = 3;
/// A function whose calls take this long on average stays exact. It leads to a wait, or is what a stall is measured by, and
/// its probes can't take more than a few thousandths of a core for each thread.
const LONG_CALL: Nanos = Nanos(100_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Off,
    Light,
    Exact,
}

/// Where a function stands, and where it may go.
#[derive(Clone, Copy)]
pub struct Standing {
    pub step: Step,
    pub may_be_light: bool,
    pub may_be_off: bool,
}

/// One function's calls since the last decision. The costs are in nanoseconds.
#[derive(Clone, Copy, Debug)]
struct FunctionLoad {
    function: FunctionId,
    calls: u64,
    worth: f64,
    cost: f64,
    cost_if_exact: f64,
    cost_if_light: f64,
    cost_if_off: f64,
}

/// A step down that a function could take.
struct Move {
    load: FunctionLoad,
    to: Step,
    saving: f64,
    /// The saving for each nanosecond of worth that is lost.
    merit: f64,
}

impl FunctionLoad {
    /// The function's possible steps down, in order. The second never has more merit than the first.
    fn moves(self, standing: Standing) -> Vec<Move> {
        let step = |to, saving, loss: f64| Move { load: self, to, saving, merit: saving / (loss * self.worth) };
        let straight_off = step(Step::Off, self.cost, 1.0 + WORTH_OF_LIGHT);
        let mut moves = match standing.step {
            Step::Off => Vec::new(),
            Step::Light => vec![step(Step::Off, self.cost, WORTH_OF_LIGHT)],
            Step::Exact if !standing.may_be_light => vec![straight_off],
            Step::Exact => {
                let light = step(Step::Light, self.cost - self.cost_if_light, 1.0);
                let off = step(Step::Off, self.cost_if_light, WORTH_OF_LIGHT);
                if off.merit < light.merit { vec![light, off] } else { vec![straight_off] }
            }
        };
        moves.retain(|step| step.to != Step::Off || standing.may_be_off);
        moves
    }
}

fn add(sum: &mut NewCalls, new: NewCalls) {
    (sum.exact, sum.light) = (sum.exact.saturating_add(new.exact), sum.light.saturating_add(new.light));
    sum.time += new.time;
}

fn count(calls: &NewCalls) -> u64 {
    calls.exact.saturating_add(calls.light)
}

fn cost_of(loads: &[FunctionLoad]) -> f64 {
    loads.iter().map(|load| load.cost).sum()
}

/// The shares of the program's own CPU time that a function's probes take if they are exact, and its jumps if they are off.
#[derive(Clone, Copy, Default)]
pub struct Shares {
    pub exact: f64,
    pub off: f64,
}

#[derive(Default)]
pub struct Decision {
    pub steps: Vec<(FunctionId, Step, Shares)>,
    /// Whether the probes were within half of what they are allowed.
    pub has_slack: bool,
}

pub struct Governor {
    /// Without a budget, the governor only estimates.
    budget: Option<Share>,
    pub costs: ProbeCosts,
    /// Each function's calls since the last decision, and since the start.
    window: HashMap<FunctionId, NewCalls>,
    lifetime: HashMap<FunctionId, NewCalls>,
    /// The traced processes' CPU time up to the last decision, and the probes' part of it in nanoseconds.
    cpu_before: Nanos,
    probe_cost_before: f64,
    /// The other costs by the last decision, and by now.
    others_before: OtherCosts,
    pub others: OtherCosts,
    /// The rarely called functions that the last decision spared, and how many decisions in a row have spared each.
    deferrals: HashMap<FunctionId, u32>,
    /// The share of the program's own CPU time that the jumps of the retired functions still take.
    pub residual_share: f64,
}

impl Governor {
    pub fn new(budget: Option<Share>, costs: ProbeCosts) -> Self {
        Self {
            budget,
            costs,
            window: HashMap::new(),
            lifetime: HashMap::new(),
            cpu_before: Nanos(0),
            probe_cost_before: 0.0,
            others_before: OtherCosts::default(),
            others: OtherCosts::default(),
            deferrals: HashMap::new(),
            residual_share: 0.0,
        }
    }

    pub fn observe(&mut self, function: FunctionId, new: NewCalls) {
        [&mut self.window, &mut self.lifetime].into_iter().for_each(|sums| add(sums.entry(function).or_default(), new));
    }

    /// The function whose probes have cost the most.
    pub fn costliest(&self) -> Option<FunctionId> {
        let cost =
            |calls: &NewCalls| (calls.exact as f64 * self.costs.exact + calls.light as f64 * self.costs.light) as u64;
        self.lifetime.iter().max_by_key(|&(&function, calls)| (cost(calls), function)).map(|(&function, _)| function)
    }

    fn loads(&self, cpu: Nanos) -> Vec<FunctionLoad> {
        let window_cpu = (cpu - self.cpu_before).0 as f64;
        let called = self.window.iter().filter(|(_, calls)| count(calls) > 0);
        let loads = called.map(|(&function, new)| {
            let calls = count(new);
            let [exact, light, off] = self.costs.per_call(window_cpu / calls as f64);
            FunctionLoad {
                function,
                calls,
                worth: new.time.0 as f64 + BASE_WORTH * window_cpu,
                cost: new.exact as f64 * exact + new.light as f64 * light,
                cost_if_exact: calls as f64 * exact,
                cost_if_light: calls as f64 * light,
                cost_if_off: calls as f64 * off,
            }
        });
        loads.collect()
    }

    fn has_long_calls(&self, function: FunctionId) -> bool {
        self.lifetime.get(&function).is_some_and(|calls| calls.time.0 / count(calls).max(1) >= LONG_CALL.0)
    }

    /// The probes' and the events' part of `cpu`, which is all the CPU time of the traced processes so far. The samples
    /// also see what the model doesn't, such as custom probes.
    pub fn estimate(&self, cpu: Nanos) -> Nanos {
        let modelled = Nanos((self.probe_cost_before + cost_of(&self.loads(cpu))) as u64) + self.others.hooks;
        modelled.max(self.others.sampled.in_probes).min(cpu) + self.others.events + self.others.forks
    }

    /// `cpu` is all the CPU time of the traced processes so far. `rested` are the light functions that may be exact again.
    pub fn decide(
        &mut self,
        cpu: Nanos,
        min_window: Nanos,
        standing: impl Fn(FunctionId) -> Standing,
        rested: &[FunctionId],
    ) -> Decision {
        if cpu - self.cpu_before < min_window {
            return Decision::default();
        }
        let (window_cpu, loads) = ((cpu - self.cpu_before).0 as f64, self.loads(cpu));
        let (probe_cost, now, before) = (cost_of(&loads), self.others, self.others_before);
        let residual_cost = window_cpu * self.residual_share / (1.0 + self.residual_share);
        let other_cost = (now.total() - before.total()).0 as f64;
        let sampled = SampledTime {
            all: now.sampled.all - before.sampled.all,
            in_probes: now.sampled.in_probes - before.sampled.in_probes,
        };
        let in_stubs = probe_cost + residual_cost + (now.hooks - before.hooks).0 as f64;
        self.costs.correct((in_stubs / window_cpu).min(1.0), sampled);
        self.probe_cost_before += (probe_cost + residual_cost).min(window_cpu);
        (self.cpu_before, self.others_before) = (cpu, now);
        self.window.clear();

        let deferrals = std::mem::take(&mut self.deferrals);
        let Some(Share(budget)) = self.budget else { return Decision::default() };
        // Where the probes take nearly all the time, the estimate says little of the program's own.
        let own_time = (window_cpu - probe_cost).max(window_cpu / 4.0);
        // No switch makes the other costs lower, so they leave the probes at least half.
        let allowed = own_time * budget - other_cost.min(own_time * budget / 2.0);
        let has_slack = probe_cost <= allowed / 2.0;
        let steps = match () {
            () if has_slack => step_up(&loads, rested, allowed * TARGET_UP - probe_cost),
            () if probe_cost > allowed => self.step_down(&loads, standing, allowed, &deferrals),
            () => Vec::new(),
        };
        let loads: HashMap<_, _> =
            loads.iter().filter(|_| !steps.is_empty()).map(|load| (load.function, load)).collect();
        let shares =
            |load: &&FunctionLoad| Shares { exact: load.cost_if_exact / own_time, off: load.cost_if_off / own_time };
        let steps = steps
            .into_iter()
            .map(|(function, step)| (function, step, loads.get(&function).map(shares).unwrap_or_default()));
        Decision { steps: steps.collect(), has_slack }
    }

    fn step_down(
        &mut self,
        loads: &[FunctionLoad],
        standing: impl Fn(FunctionId) -> Standing,
        allowed: f64,
        deferrals: &HashMap<FunctionId, u32>,
    ) -> Vec<(FunctionId, Step)> {
        let movable = loads.iter().filter(|load| !self.has_long_calls(load.function));
        let mut moves = Vec::from_iter(movable.flat_map(|load| load.moves(standing(load.function))));
        moves.sort_by(|a, b| b.merit.total_cmp(&a.merit).then(a.load.function.cmp(&b.load.function)));
        // Even if the functions that must stay use up the budget, the goal leaves something for the rarely called ones.
        let must_stay = cost_of(loads) - moves.iter().map(|step| step.saving).sum::<f64>();
        let goal = (allowed * TARGET_DOWN).max(must_stay + allowed * (1.0 - TARGET_DOWN));
        let (mut steps, mut left, mut saved) = (HashMap::new(), cost_of(loads), 0.0);
        for Move { load, to, saving, .. } in moves {
            if left <= goal {
                break;
            }
            left -= saving;
            let deferred = deferrals.get(&load.function).copied().unwrap_or(0);
            if load.calls < FEW_CALLS && deferred < MAX_DEFERRALS {
                self.deferrals.insert(load.function, deferred + 1);
            } else {
                steps.insert(load.function, to);
                saved += saving;
            }
        }
        if saved >= allowed * MIN_SAVING { steps.into_iter().collect() } else { Vec::new() }
    }
}

/// Makes those of the `rested` functions exact that fit in `room`, first those that cost the least for their worth.
fn step_up(loads: &[FunctionLoad], rested: &[FunctionId], mut room: f64) -> Vec<(FunctionId, Step)> {
    let loads: HashMap<_, _> = loads.iter().map(|load| (load.function, load)).collect();
    let price = |function: &FunctionId| loads.get(function).map_or(0.0, |load| load.cost_if_exact - load.cost);
    let rank = |function: &FunctionId| loads.get(function).map_or(0.0, |load| price(function) / load.worth);
    let mut rested = rested.to_vec();
    rested.sort_by(|a, b| rank(a).total_cmp(&rank(b)).then(a.cmp(b)));
    rested.retain(|function| {
        let fits = price(function) <= room;
        room -= if fits { price(function) } else { 0.0 };
        fits
    });
    rested.into_iter().map(|function| (function, Step::Exact)).collect()
}

#[cfg(test)]
mod tests {
    use super::Step::*;
    use super::*;

    const SECOND: Nanos = Nanos(1_000_000_000);
    const FREE: Standing = Standing { step: Exact, may_be_light: true, may_be_off: true };

    /// 2% of a second is about 390,000 exact calls of one function, or 2.5 million light ones.
    fn governor(budget: Option<Share>) -> Governor {
        Governor::new(budget, ProbeCosts::new(40.0, 6.0))
    }

    fn exact(calls: u64, each: u64) -> NewCalls {
        NewCalls { exact: calls, light: 0, time: Nanos(calls * each) }
    }

    /// The steps that functions with so many calls of such a length are on after one decision.
    fn decide_with(load: &[(u64, u64)], cpu: Nanos, standing: impl Fn(u32) -> Standing) -> Vec<Step> {
        let mut governor = governor(Some(Share(0.02)));
        (0..).zip(load).for_each(|(id, &(calls, each))| governor.observe(FunctionId(id), exact(calls, each)));
        let mut steps = vec![Exact; load.len()];
        let decision = governor.decide(cpu, MIN_WINDOW, |function| standing(function.0), &[]);
        decision.steps.into_iter().for_each(|(function, step, _)| steps[function.0 as usize] = step);
        steps
    }

    fn decide(load: &[(u64, u64)]) -> Vec<Step> {
        decide_with(load, SECOND, |_| FREE)
    }

    /// The first function is one that the user has named.
    fn decide_beside_named(load: &[(u64, u64)]) -> Vec<Step> {
        decide_with(load, SECOND, |id| Standing { may_be_light: id > 0, may_be_off: id > 0, ..FREE })
    }

    #[test]
    fn nothing_steps_down_within_the_budget_or_on_little_evidence() {
        assert_eq!(decide(&[(300_000, 10), (20_000, 900)]), [Exact; 2]);
        assert_eq!(decide_with(&[(400_000, 10)], Nanos(20_000_000), |_| FREE), [Exact]);
    }

    #[test]
    fn a_burst_is_judged_by_a_few_milliseconds() {
        let (mut governor, cpu) = (governor(Some(Share(0.02))), Nanos(10_000_000));
        governor.observe(FunctionId(0), exact(200_000, 10));
        assert_eq!(
            [MIN_WINDOW, BURST_WINDOW].map(|window| governor.decide(cpu, window, |_| FREE, &[]).steps.len()),
            [0, 1]
        );
    }

    #[test]
    fn a_function_goes_light_if_that_fits_and_off_if_not() {
        assert_eq!(decide(&[(1_000_000, 10), (1000, 5)]), [Light, Exact]);
        assert_eq!(decide(&[(5_000_000, 10), (1000, 5)]), [Off, Exact]);
        assert_eq!(decide_with(&[(1_000_000, 10)], SECOND, |_| Standing { may_be_light: false, ..FREE }), [Off]);
        assert_eq!(decide_with(&[(5_000_000, 10)], SECOND, |_| Standing { may_be_off: false, ..FREE }), [Light]);
    }

    #[test]
    fn the_path_of_a_request_goes_last_and_is_light_before_it_is_off() {
        assert_eq!(decide(&[(100_000, 8000), (5_000_000, 10), (200_000, 30), (1000, 5)]), [Exact, Off, Light, Exact]);
        let steps = decide(&[(150_000, 5000), (60_000, 20), (60_000, 30), (60_000, 40)]);
        assert!(steps[0] == Exact && steps[1] < Exact, "{steps:?}");
        // A million requests, each through three functions and twenty tiny ones, whose probes take half of the time.
        let load = [&[(1_000_000, 900), (1_000_000, 700), (1_000_000, 400)][..], &[(1_000_000, 10); 20]].concat();
        let steps = decide_with(&load, SECOND + SECOND, |_| FREE);
        assert!(steps[0] == Light && steps[3..] == [Off; 20], "{steps:?}");
    }

    #[test]
    fn light_functions_step_up_as_far_as_there_is_room() {
        let mut governor = governor(Some(Share(0.02)));
        for (id, calls) in [(0, 600_000), (1, 50_000)] {
            governor.observe(FunctionId(id), NewCalls { exact: 0, light: calls, time: Nanos(100 * calls) });
        }
        let decision =
            governor.decide(SECOND, MIN_WINDOW, |_| Standing { step: Light, ..FREE }, &[0, 1, 2].map(FunctionId));
        assert_eq!(Vec::from_iter(decision.steps.iter().map(|step| (step.0.0, step.1))), [(2, Exact), (1, Exact)]);
    }

    #[test]
    fn the_recorders_own_time_and_the_events_take_up_to_half_of_the_budget() {
        let steps = |calls, recorder| {
            let mut governor = governor(Some(Share(0.02)));
            governor.observe(FunctionId(0), exact(calls, 10));
            governor.others =
                OtherCosts { recorder: Nanos(recorder), events: Nanos(recorder), ..OtherCosts::default() };
            governor.decide(SECOND, MIN_WINDOW, |_| FREE, &[]).steps.len()
        };
        assert_eq!([steps(300_000, 0), steps(300_000, 4_000_000), steps(100_000, 400_000_000)], [0, 1, 0]);
    }

    #[test]
    fn many_rare_functions_are_spared_for_a_burst_and_not_for_good() {
        let mut governor = governor(Some(Share(0.02)));
        let steps = [1, 2, 3, 4].map(|second| {
            (0..5000).for_each(|id| governor.observe(FunctionId(id), exact(400, 10)));
            governor.decide(Nanos(second * SECOND.0), MIN_WINDOW, |_| FREE, &[]).steps
        });
        let retired = steps[3].iter().filter(|step| step.1 == Off).count();
        assert!(steps[..3].iter().all(Vec::is_empty) && (4500..5000).contains(&retired), "{retired}");
    }

    #[test]
    fn calls_far_apart_are_estimated_to_cost_more() {
        let estimate = |functions: u32| {
            let mut governor = governor(None);
            (0..functions).for_each(|id| governor.observe(FunctionId(id), exact(1_000_000 / u64::from(functions), 0)));
            assert!(governor.decide(SECOND, MIN_WINDOW, |_| FREE, &[]).steps.is_empty());
            governor.estimate(SECOND).0 / 1_000_000
        };
        assert_eq!((estimate(1), estimate(100_000)), (44, 179));
    }

    #[test]
    fn nothing_steps_down_for_a_small_saving_and_what_leads_to_a_wait_stays() {
        let moved = |count| {
            let steps = decide_beside_named(&[&[(5_000_000, 10)][..], &vec![(1500, 10); count]].concat());
            steps.into_iter().filter(|&step| step != Exact).count()
        };
        assert!(moved(18) == 0 && moved(30) > 0);
        assert_eq!(
            decide_beside_named(&[(5_000_000, 10), (100_000, 100_000), (100_000, 90_000)]),
            [Exact, Exact, Light]
        );
    }

    #[test]
    fn named_functions_stay_and_rare_ones_do_not_pay_for_them() {
        assert_eq!(decide_beside_named(&[(5_000_000, 10), (1_000_000, 10), (1000, 5)]), [Exact, Off, Exact]);
    }
}
