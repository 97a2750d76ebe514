//! One binary in one image: which of its functions are patched there, and what the stubs of each are to do.

use std::collections::HashSet;
use std::sync::Arc;

use slowcall_format::FunctionId;
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::plan::{GoHook, Plan, PlannedFunction, Role, SocketOp, WaitArgument};
use slowcall_instrument::probe::StubSpec;

use super::coverage::PageCoverage;
use crate::binaries::registry::Binary;
use crate::install::StubCapacity;
use crate::options::selection::TraceChoice;
use crate::runtimes::RuntimeHook;

/// Which arguments of the functions that can block go into wait records.
#[derive(Clone, Copy)]
pub enum RecordedArguments {
    /// With `--kernel off`.
    None,
    /// With BPF the kernel reports the waits, and only the lock table needs the futexes' addresses. Requests need the
    /// descriptors that are closed.
    Futexes,
    All,
}

/// What decides what the stubs are to do, beside the functions themselves.
#[derive(Clone, Copy)]
pub struct StubPolicy {
    pub is_flight: bool,
    pub follows_children: bool,
    pub recorded_arguments: RecordedArguments,
}

/// Functions are given by their indexes in the binary.
pub struct ImageModule {
    binary: Arc<Binary>,
    first_probe: ProbeId,
    /// Whether another module calls this one where a thread can be cancelled at any instruction. Only hooks are safe
    /// then, and no function is timed.
    is_cancellable: bool,
    policy: StubPolicy,
    coverage: PageCoverage,
}

impl ImageModule {
    /// No function is chosen yet, and the `excluded` ones never will be.
    pub fn new(
        binary: Arc<Binary>,
        first_probe: ProbeId,
        is_cancellable: bool,
        policy: StubPolicy,
        excluded: &HashSet<FunctionId>,
    ) -> Self {
        let mut module = Self { binary, first_probe, is_cancellable, policy, coverage: PageCoverage::default() };
        let functions = 0..module.binary.actions.first_span as u32;
        let candidates = functions.filter(|&index| module.stub_spec(index, excluded).is_some()).collect();
        module.coverage = PageCoverage::new(candidates);
        module
    }

    pub fn binary(&self) -> &Arc<Binary> {
        &self.binary
    }

    pub(super) fn first_probe(&self) -> ProbeId {
        self.first_probe
    }

    /// The functions that get patched, in the order in which they were chosen.
    pub(super) fn chosen(&self) -> &[u32] {
        self.coverage.chosen()
    }

    /// The functions that would be patched if there were room, in the order of their addresses.
    pub fn unpatched(&self) -> &[u32] {
        self.coverage.rest()
    }

    /// The pages of code that are reserved, of which each process gets a copy.
    pub(super) fn pages(&self) -> u64 {
        self.coverage.pages()
    }

    /// How many more pages it would take to patch the whole module.
    pub(super) fn missing_pages(&self) -> u64 {
        self.coverage.cost(&self.binary.functions, self.unpatched())
    }

    /// See [`PageCoverage::reserve`].
    pub(super) fn reserve(&mut self, index: u32, left: &mut u64) {
        self.coverage.reserve(&self.binary.functions, index, left);
    }

    /// Reserves each wanted function that fits, from the lowest address up.
    pub(super) fn reserve_all(&mut self, is_wanted: impl Fn(&PlannedFunction) -> bool, left: &mut u64) {
        for index in self.unpatched().to_vec() {
            if is_wanted(&self.binary.functions[index as usize]) {
                self.reserve(index, left);
            }
        }
    }

    pub(super) fn choose_reserved(&mut self) {
        self.coverage.choose_reserved(&self.binary.functions);
    }

    /// The function's plan, and what its stubs are to do. None if it gets no stubs.
    pub(super) fn stub_spec(&self, index: u32, excluded: &HashSet<FunctionId>) -> Option<(&Plan, StubSpec)> {
        if excluded.contains(&self.binary.function_id(index as usize)) {
            return None;
        }
        let (function, policy) = (&self.binary.functions[index as usize], self.policy);
        // A flight recorder takes a process to have crashed if it ends with no call of `_exit` or `execve` open.
        let is_wanted = self.binary.choices[index as usize] != TraceChoice::No
            || (policy.is_flight && function.role.is_some_and(Role::ends_program));
        let timed = is_wanted && function.plan.is_ok() && !self.is_cancellable;
        let role = function.role.filter(|&role| match role {
            Role::Exit => false,
            Role::Exec => policy.follows_children,
            // The end of a goroutine ends its open calls, whatever else is recorded.
            Role::Go(hook) => {
                hook == GoHook::ChangesState || !matches!(policy.recorded_arguments, RecordedArguments::None)
            }
            _ => true,
        });
        let argument = function.argument.filter(|argument| match policy.recorded_arguments {
            RecordedArguments::None => false,
            RecordedArguments::Futexes => {
                timed && matches!(argument, WaitArgument::Futex | WaitArgument::Syscall | WaitArgument::Closed)
            }
            RecordedArguments::All => timed,
        });
        let socket_op = function.socket_op.filter(|&op| match policy.recorded_arguments {
            RecordedArguments::None => false,
            // The polls only bound when a request arrived, which BPF measures.
            RecordedArguments::Futexes => timed && op != SocketOp::Poll,
            RecordedArguments::All => timed,
        });
        let hook = self.binary.runtimes.hook(index as usize);
        let records = hook
            .filter(|_| timed && !matches!(policy.recorded_arguments, RecordedArguments::None))
            .and_then(RuntimeHook::records);
        let id = ProbeId(self.first_probe.0 + index);
        let spec = StubSpec { id, timed, role, wait_argument: argument, socket_op, records };
        let needs_stubs = timed || role.is_some() || self.binary.actions.has_any_for(index as usize);
        Some((function.plan_or_guard()?, spec)).filter(|_| needs_stubs)
    }

    /// The room that the stubs of these functions take.
    pub(super) fn capacity(&self, indexes: &[u32]) -> StubCapacity {
        let mut capacity = StubCapacity::default();
        for &index in indexes {
            if let Some(plan) = self.binary.functions[index as usize].plan_or_guard() {
                capacity.add(plan, self.binary.actions.count_for(index as usize));
            }
        }
        capacity
    }
}
