//! The planner's result for each function of a binary.

use serde::{Deserialize, Serialize};
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::text::unnamed_function;
use slowcall_format::base::wait::WaitKind;

use super::{Plan, Role, Skip, SocketOp, WaitArgument};
use crate::elf::names;

/// The bytes that the allocator adds to each allocation, on average.
const ALLOCATION_OVERHEAD: usize = 16;

/// A function of a binary, with its plan or the reason for which it is skipped.
#[derive(Debug, Serialize, Deserialize)]
pub struct PlannedFunction {
    pub address: FileAddress,
    /// The mangled name. None in a stripped binary.
    pub symbol: Option<Box<str>>,
    /// The number of its instructions, not counting padding.
    pub instructions: u32,
    /// The kind of wait, if the function can block.
    pub wait: Option<WaitKind>,
    /// What the first argument of such a function identifies, if a probe can record it.
    pub argument: Option<WaitArgument>,
    /// Set if hooks can see the function's arguments and its result, and so follow the requests that pass through it.
    pub socket_op: Option<SocketOp>,
    pub role: Option<Role>,
    pub plan: Result<Plan, Skip>,
    /// A plan for the entry alone, for a function that is skipped although its role needs a hook there.
    pub guard: Option<Box<Plan>>,
}

impl PlannedFunction {
    pub fn unplanned(address: FileAddress, symbol: Box<str>) -> Self {
        let (instructions, wait, argument, socket_op, role, guard) = Default::default();
        let (symbol, plan) = (Some(symbol), Err(Skip::Unlisted));
        Self { address, symbol, instructions, wait, argument, socket_op, role, plan, guard }
    }

    /// The plan by which the function is patched: `plan`, or `guard` if it is skipped.
    pub fn plan_or_guard(&self) -> Option<&Plan> {
        self.plan.as_ref().ok().or(self.guard.as_deref())
    }

    /// The demangled name or, without a symbol, one that is made from the module's name and the address.
    pub fn name(&self, module: &str) -> String {
        self.symbol.as_deref().map_or_else(|| unnamed_function(module, self.address.0), names::demangle)
    }

    /// The bytes of the recorder's memory that the function and its plan take.
    pub fn footprint(&self) -> u64 {
        let name = self.symbol.as_ref().map_or(0, |symbol| symbol.len() + ALLOCATION_OVERHEAD);
        let plan = self.plan.as_ref().map_or(0, |plan| {
            let bytes: usize = plan.windows.iter().map(|window| window.original.len() + 2 * ALLOCATION_OVERHEAD).sum();
            bytes
                + size_of_val(&*plan.windows)
                + size_of_val(&*plan.sites)
                + size_of_val(&*plan.labels)
                + 2 * ALLOCATION_OVERHEAD
        });
        (size_of::<Self>() + name + plan) as u64
    }
}

/// Which functions of a binary to plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PlanScope {
    All,
    /// Only the functions that can block or that have a [`Role`], as for the C library.
    Waits,
}

/// The planner's result for one binary.
pub struct Plans {
    /// Sorted by address.
    pub functions: Vec<PlannedFunction>,
    /// How many more functions the binary has, which were not planned for lack of memory.
    pub unplanned: usize,
    /// The names of the imported functions that the binary calls while a thread can be cancelled asynchronously.
    pub cancellable_imports: Vec<Box<str>>,
}

/// The index of the function that has a window over this tracepoint, or why no function has.
pub fn tracepoint_host(functions: &[PlannedFunction], tracepoint: FileAddress) -> Result<usize, Skip> {
    let has_it = |function: &PlannedFunction| {
        function.plan.as_ref().is_ok_and(|plan| plan.tracepoints().any(|at| at == tracepoint))
    };
    let nearest = functions.partition_point(|function| function.address <= tracepoint).checked_sub(1);
    // The tracepoint may lie in a cold part, far from the start of its function.
    let found = nearest.filter(|&index| has_it(&functions[index])).or_else(|| functions.iter().position(has_it));
    found.ok_or_else(|| {
        nearest.and_then(|index| functions[index].plan.as_ref().err().copied()).unwrap_or(Skip::NoRoomAtTracepoint)
    })
}
