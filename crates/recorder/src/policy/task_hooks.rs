//! Decides when tasks switch too often to be followed. Their hooks make sense only all together, so the governor can't
//! retire them one by one.

use slowcall_format::FunctionId;
use slowcall_format::base::units::Nanos;

use crate::binaries::registry::BinaryRegistry;

/// A burst may be this far ahead of the CPU time that pays for it.
const MAX_DEBT: Nanos = Nanos(1_000_000_000);
/// Goroutines are followed while the program spends this much CPU time for each change of their state. Few changes get a record.
const TIME_PER_GOROUTINE_CHANGE: Nanos = Nanos(500);

#[derive(Default)]
pub struct TaskHookBudget {
    /// The CPU time that the program has yet to spend for the hooks' calls so far.
    debt: Nanos,
    cpu_before: Nanos,
    /// How often goroutines have changed their state since the start.
    pub goroutine_changes: u64,
}

impl TaskHookBudget {
    pub fn observe(&mut self, registry: &BinaryRegistry, function: FunctionId, calls: u64) {
        if let Some((binary, index)) = registry.locate(function)
            && binary.runtimes.hook(index).is_some_and(|hook| hook.is_for_tasks() && hook.records().is_some())
        {
            self.debt += Nanos(binary.runtimes.time_per_task_hook.0.saturating_mul(calls));
        }
    }

    pub fn observe_goroutines(&mut self, changes: u64) {
        self.goroutine_changes = self.goroutine_changes.saturating_add(changes);
        self.debt += Nanos(TIME_PER_GOROUTINE_CHANGE.0.saturating_mul(changes));
    }

    /// `cpu` is all the CPU time of the traced processes so far. After a true answer, the count begins anew.
    pub fn are_too_costly(&mut self, cpu: Nanos) -> bool {
        self.debt = self.debt - (cpu - std::mem::replace(&mut self.cpu_before, cpu));
        let are_too_costly = self.debt > MAX_DEBT;
        if are_too_costly {
            self.debt = Nanos(0);
        }
        are_too_costly
    }
}
