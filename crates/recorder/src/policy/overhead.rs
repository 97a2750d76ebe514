//! Holds the overhead to `--budget`: joins the governor's decisions with the records of the light and retired functions, and warns
//! when the budget can't be kept. The tracer carries the decisions out.

use std::collections::HashSet;

use slowcall_format::base::text::counted;
use slowcall_format::base::units::{Nanos, Share};
use slowcall_format::{CallStats, FunctionId, Summary};
use tracing::{debug, warn};

use super::costs::{OtherCosts, ProbeCosts};
use super::governor::{BURST_WINDOW, Governor, MIN_WINDOW, Standing, Step};
use super::light_functions::LightFunctions;
use super::retirements::Retirements;
use crate::binaries::registry::BinaryRegistry;
use crate::image::{NewCalls, StatsByFunction};
use crate::install::SwitchPosition;
use crate::options::selection::TraceChoice;
use crate::options::{Options, Timing};

/// An overhead of less time than this isn't worth a warning, however far it is over the budget.
const NEGLIGIBLE: Nanos = Nanos(50_000_000);

pub struct OverheadControl {
    /// Without a budget, the overhead is only estimated.
    budget: Option<Share>,
    timing: Timing,
    governor: Governor,
    light: LightFunctions,
    retirements: Retirements,
    has_warned: bool,
}

/// Why a function is never retired. None if it may be.
fn reason_to_stay(registry: &BinaryRegistry, function: FunctionId) -> Option<&'static str> {
    let Some((binary, index)) = registry.locate(function) else { return Some("it is unknown") };
    let function = &binary.functions[index];
    if binary.choices[index] == TraceChoice::Named || binary.actions.has_any_for(index) {
        Some("you asked for it")
    } else if function.wait.is_some() || function.role.is_some() {
        Some("it can block; --skip leaves it out")
    } else if binary.runtimes.hook(index).is_some() {
        Some("it shows what the language's runtime does; --skip leaves it out")
    } else {
        None
    }
}

/// Whether the function's frames are needed, to say what a thread waits for.
fn needs_frames(registry: &BinaryRegistry, function: FunctionId) -> bool {
    registry.locate(function).is_none_or(|(binary, index)| {
        let function = &binary.functions[index];
        function.wait.is_some() || function.role.is_some() || binary.runtimes.hook(index).is_some()
    })
}

impl OverheadControl {
    pub fn new(options: &Options, costs: ProbeCosts) -> Self {
        Self {
            budget: options.budget,
            timing: options.timing,
            governor: Governor::new(options.budget, costs),
            light: LightFunctions::default(),
            retirements: Retirements::default(),
            has_warned: false,
        }
    }

    pub fn observe(&mut self, function: FunctionId, new: NewCalls) {
        self.governor.observe(function, new);
    }

    pub fn costs(&self) -> &ProbeCosts {
        &self.governor.costs
    }

    pub fn set_other_costs(&mut self, so_far: OtherCosts) {
        self.governor.others = so_far;
    }

    /// The probes' and the events' part of `cpu`, which is all the CPU time of the traced processes so far.
    pub fn estimate(&self, cpu: Nanos) -> Nanos {
        self.governor.estimate(cpu)
    }

    /// The position for a function's new stubs. A function that a rule is on stays exact, since its limit may be shorter
    /// than a tick.
    pub fn position(&mut self, registry: &BinaryRegistry, function: FunctionId, has_rule: bool) -> SwitchPosition {
        if self.retirements.contains(function) {
            return SwitchPosition::Off;
        }
        if self.timing == Timing::Light && !has_rule && !needs_frames(registry, function) {
            self.light.add(function, Nanos(0));
        }
        if self.light.contains(function) { SwitchPosition::Light } else { SwitchPosition::Exact }
    }

    /// Moves functions down a step or two if the probes are over the budget, and up if they are well within it. None if
    /// there is no budget.
    pub fn decide(
        &mut self,
        registry: &BinaryRegistry,
        cpu: Nanos,
        now: Nanos,
        is_burst: bool,
        can_be_light: impl Fn(FunctionId) -> bool,
    ) -> Option<Vec<(FunctionId, SwitchPosition)>> {
        let may_be_light = |function| self.timing != Timing::Exact && can_be_light(function);
        let standing = |function| {
            let may_be_off = reason_to_stay(registry, function).is_none();
            let step = match () {
                () if self.retirements.contains(function) => Step::Off,
                () if self.light.contains(function) => Step::Light,
                () => Step::Exact,
            };
            Standing { step, may_be_light: may_be_off && may_be_light(function), may_be_off }
        };
        let rested = if self.timing == Timing::Auto { self.light.rested(now) } else { Vec::new() };
        self.governor.residual_share = self.retirements.residual_share();
        let decision = self.governor.decide(cpu, if is_burst { BURST_WINDOW } else { MIN_WINDOW }, standing, &rested);
        let (Share(budget), mut changes) = (self.budget?, Vec::new());
        for (function, step, shares) in decision.steps {
            let (name, percent) = (registry.name(function), 100.0 * shares.exact);
            let position = match step {
                Step::Off => {
                    debug!("retiring {name}: its exact probes take about {percent:.3}% of the CPU time");
                    self.light.remove(function);
                    self.retirements.add(function, shares, now);
                    SwitchPosition::Closing
                }
                Step::Light => {
                    debug!("making {name} light: its exact probes take about {percent:.3}% of the CPU time");
                    self.light.add(function, now);
                    SwitchPosition::Light
                }
                Step::Exact => {
                    debug!("making {name} exact again, since the budget has room");
                    self.light.make_exact(function);
                    SwitchPosition::Exact
                }
            };
            changes.push((function, position));
        }
        for function in decision.has_slack.then(|| self.retirements.take_revivals(budget, now)).into_iter().flatten() {
            debug!("timing {} again, since the budget has room", registry.name(function));
            let is_light = may_be_light(function);
            if is_light {
                self.light.add(function, now);
            }
            changes.push((function, if is_light { SwitchPosition::Light } else { SwitchPosition::Exact }));
        }
        Some(changes)
    }

    /// The retired functions whose exit probes are still on, so that their open calls can end.
    pub fn closing(&self) -> &HashSet<FunctionId> {
        self.retirements.closing()
    }

    /// Returns the closing functions that are to be switched wholly off now. Their `stats` are frozen as they are.
    /// `began` is the recording's start.
    pub fn finish_closing(&mut self, mut stats: StatsByFunction, now: Nanos, began: Nanos) -> HashSet<FunctionId> {
        let mut closed = self.closing().clone();
        closed.retain(|&function| {
            let stats = CallStats { until_ns: Some(now - began), ..stats.remove(&function).unwrap_or_default() };
            self.retirements.close(function, stats, now)
        });
        closed
    }

    /// The retired functions whose jumps are to be removed now.
    pub fn take_removals(&mut self, now: Nanos) -> Vec<FunctionId> {
        self.budget.map(|Share(budget)| self.retirements.take_removals(budget, now)).unwrap_or_default()
    }

    /// Gives the wanted functions that are off their frozen statistics, and flags those that are or were retired.
    pub fn apply_retirements(&self, stats: &mut StatsByFunction, is_wanted: impl Fn(FunctionId) -> bool) {
        let frozen = self.retirements.frozen_stats().filter(|&(function, _)| is_wanted(function));
        stats.extend(frozen.map(|(function, stats)| (function, stats.clone())));
        for (&function, stats) in stats {
            stats.retired = self.retirements.contains(function);
            stats.has_gaps = self.retirements.has_gaps(function);
        }
    }

    pub fn has_warned(&self) -> bool {
        self.has_warned
    }

    /// Warns if the overhead is over the budget, and names its largest part. `verb` follows "the overhead".
    pub fn warn_of_excess(&mut self, registry: &BinaryRegistry, totals: &Summary, verb: &str) {
        let Some(Share(budget)) = self.budget.filter(|budget| totals.overhead() > budget.0) else { return };
        if totals.probes_ns + totals.recorder_ns + totals.paused_ns < NEGLIGIBLE {
            return;
        }
        let (overhead, budget, why) = (100.0 * totals.overhead(), 100.0 * budget, self.largest_part(registry, totals));
        warn!("the overhead {verb} about {overhead:.1}%, over the budget of {budget}%; most comes from {why}");
        self.has_warned = true;
    }

    fn largest_part(&self, registry: &BinaryRegistry, totals: &Summary) -> String {
        let [in_threads, recorder, pauses] = totals.overhead_parts();
        let part = |time: Nanos| in_threads * time.0 as f64 / totals.probes_ns.0.max(1) as f64;
        let others = self.governor.others;
        let (events, forks) = (part(others.events + others.hooks), part(others.forks));
        let probes = in_threads - events - forks;
        match self.governor.costliest() {
            _ if pauses >= probes.max(events).max(forks).max(recorder) => {
                format!("{} for patching, of {} in all", counted(totals.pauses, "pause"), totals.paused_ns)
            }
            _ if recorder >= probes.max(events).max(forks) => {
                format!("the recorder's own {} of CPU time", totals.recorder_ns)
            }
            _ if forks >= probes.max(events) => {
                "the program's forks, each of which copies the probes' page tables".into()
            }
            Some(function) if probes >= events => {
                let name = registry.name(function);
                match reason_to_stay(registry, function) {
                    Some(reason) => format!("the probes of {name}, which is never retired because {reason}"),
                    None if self.retirements.contains(function) => {
                        format!("the probes of {name} and others, before they were retired")
                    }
                    None => format!("the probes of {name} and others, too briefly to be retired"),
                }
            }
            _ => "the kernel's events; --kernel off does without them".into(),
        }
    }
}
