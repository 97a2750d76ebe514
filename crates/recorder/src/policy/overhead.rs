//! Holds the overhead to `--budget`: joins the governor's decisions with the record of the retired functions, and warns
//! when the budget can't be kept. The tracer carries the decisions out.

use std::collections::HashSet;

use slowcall_format::base::text::counted;
use slowcall_format::base::units::{Nanos, Share};
use slowcall_format::{FunctionId, Summary};
use tracing::{debug, warn};

use super::governor::{BURST_WINDOW, Governor, MIN_WINDOW};
use super::retirements::Retirements;
use crate::binaries::registry::BinaryRegistry;
use crate::image::StatsByFunction;
use crate::options::selection::TraceChoice;

/// An overhead of less time than this isn't worth a warning, however far it is over the budget.
const NEGLIGIBLE: Nanos = Nanos(50_000_000);

/// The functions whose switches are to change.
pub struct SwitchChanges {
    pub retired: Vec<FunctionId>,
    /// The retired functions that are to be timed again.
    pub revived: Vec<FunctionId>,
}

pub struct OverheadControl {
    /// Without a budget, the overhead is only estimated.
    budget: Option<Share>,
    governor: Governor,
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
    } else {
        None
    }
}

impl OverheadControl {
    /// `probe_cost` is the time of one call's probes in a tight loop, in nanoseconds.
    pub fn new(budget: Option<Share>, probe_cost: f64) -> Self {
        Self {
            budget,
            governor: Governor::new(budget, probe_cost),
            retirements: Retirements::default(),
            has_warned: false,
        }
    }

    /// Counts a function's new calls, which took `time` in all.
    pub fn observe(&mut self, function: FunctionId, calls: u64, time: Nanos) {
        self.governor.observe(function, calls, time);
    }

    /// Takes the CPU time that the kernel's events have cost since the start.
    pub fn set_event_cost(&mut self, so_far: Nanos) {
        self.governor.set_event_cost(so_far);
    }

    /// The probes' and the events' part of `cpu`, which is all the CPU time of the traced processes so far.
    pub fn estimate(&self, cpu: Nanos) -> Nanos {
        self.governor.estimate(cpu)
    }

    pub fn is_retired(&self, function: FunctionId) -> bool {
        self.retirements.contains(function)
    }

    /// Retires functions if the probes are over the budget, and revives some if they are well within it. None if there
    /// is no budget.
    pub fn decide(
        &mut self,
        registry: &BinaryRegistry,
        cpu: Nanos,
        now: Nanos,
        is_burst: bool,
    ) -> Option<SwitchChanges> {
        let may_retire =
            |function| !self.retirements.contains(function) && reason_to_stay(registry, function).is_none();
        self.governor.set_residual_share(self.retirements.residual_share());
        let retired = self.governor.decide(cpu, if is_burst { BURST_WINDOW } else { MIN_WINDOW }, may_retire);
        let Share(budget) = self.budget?;
        for &function in &retired {
            let share = self.governor.last_share(function);
            debug!("retiring {}: its probes took about {:.3}% of the CPU time", registry.name(function), 100.0 * share);
            self.retirements.add(function, share, now);
        }
        let revived = if self.governor.take_slack() { self.retirements.take_revivals(budget, now) } else { Vec::new() };
        for &function in &revived {
            debug!("timing {} again, since the budget has room", registry.name(function));
        }
        Some(SwitchChanges { retired, revived })
    }

    /// The retired functions whose exit probes are still on, so that their open calls can end.
    pub fn closing(&self) -> &HashSet<FunctionId> {
        self.retirements.closing()
    }

    /// Returns the closing functions that are to be switched wholly off now. Their `stats` are frozen as they are.
    pub fn finish_closing(&mut self, mut stats: StatsByFunction, now: Nanos) -> HashSet<FunctionId> {
        let mut closed = self.closing().clone();
        closed.retain(|&function| self.retirements.close(function, stats.remove(&function).unwrap_or_default(), now));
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
        if totals.probes_ns + totals.paused_ns < NEGLIGIBLE {
            return;
        }
        let (overhead, budget, why) = (100.0 * totals.overhead(), 100.0 * budget, self.largest_part(registry, totals));
        warn!("the overhead {verb} about {overhead:.1}%, over the budget of {budget}%; most comes from {why}");
        self.has_warned = true;
    }

    fn largest_part(&self, registry: &BinaryRegistry, totals: &Summary) -> String {
        let share = |time: Nanos, whole: Nanos| time.0 as f64 / whole.0.max(1) as f64;
        let event_cost = self.governor.event_cost();
        let pauses = share(totals.paused_ns, totals.traced_ns);
        let (probes, events) = (share(totals.probes_ns - event_cost, totals.cpu_ns), share(event_cost, totals.cpu_ns));
        match self.governor.most_called() {
            _ if pauses >= probes.max(events) => {
                format!("{} for patching, of {} in all", counted(totals.pauses, "pause"), totals.paused_ns)
            }
            Some(function) if probes >= events => {
                let name = registry.name(function);
                match reason_to_stay(registry, function) {
                    Some(reason) => format!("the probes of {name}, which is never retired because {reason}"),
                    None if self.is_retired(function) => {
                        format!("the probes of {name} and others, before they were retired")
                    }
                    None => format!("the probes of {name} and others, too briefly to be retired"),
                }
            }
            _ => "the kernel's events; --kernel off does without them".into(),
        }
    }
}
