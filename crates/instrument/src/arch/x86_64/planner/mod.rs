//! Decides where each function of a binary can be patched, or why it is skipped.
//!
//! The goal is to put a jump at each function's entry and exits without changing what the program does. A jump
//! overwrites several instructions, so nothing may branch into their middle, and they must behave the same when a stub
//! runs them. A function for which that can't be shown is skipped, whole.
//!
//! The planner first surveys the whole binary, since any code or data can refer to a function. It then plans the
//! functions independently, in parallel, and last shares out the padding between them:
//!
//! ```text
//! elf::Contents
//!   |  xrefs                  the functions, and every address that control can arrive at
//!   v
//! for each function
//!   |  c_runtime              whether it can block, and its role
//!   |  hazards                whether any patch would break it  ------------------------> Skip
//!   |  sleds                  whether XRay has left room in it  ------------------------> Plan
//!   |  body, faults           its exits, jump targets and movable instructions  --------> Skip
//!   |  windows                a window over its entry and each exit  -------------------> Plan
//!   v
//! for each function that had no room, in the order of their addresses
//!      windows, nearby_sites  again, with the neighbours' padding and moved probes  ----> Plan or Skip
//! ```
//!
//! Planning is a pure function of the file: nothing here touches a process. `tests.rs` has examples.

mod body;
mod c_runtime;
mod decode;
mod faults;
pub mod go;
mod guards;
mod hazards;
mod nearby_sites;
pub mod results;
mod sleds;
mod windows;
mod xrefs;

use std::ops::Range;
use std::time::Instant;

use fixedbitset::FixedBitSet;
use rayon::prelude::*;
use slowcall_format::base::address::FileAddress;
use tracing::debug;

use body::Body;
use c_runtime::cancellation_points::CancellationPoints;
use c_runtime::{roles, waits};
use hazards::cancellation::{self, CancellableCode};
use hazards::{copied, fips};
use xrefs::address_set::AddressSet;
use xrefs::functions::{FunctionLayout, ModuleXrefs};

use crate::elf::{Contents, Sizes, UnwindKind};
use crate::plan::{Plan, Skip};
use crate::plan::{PlanScope, PlannedFunction, Plans, Role, WaitArgument};
use crate::x86_64::SHORT_REACH;
use crate::x86_64::calling_convention::REGISTER_ARGUMENTS;

/// How many functions are planned between two checks of the memory budget.
const BATCH: usize = 2048;
/// The bytes that `ModuleXrefs` takes for each function.
const XREFS_BYTES_PER_FUNCTION: u64 = 360;
/// The bytes that planning a function takes for a moment, for each byte of its code.
const WORKING_BYTES_PER_CODE_BYTE: u64 = 32;

/// Functions in which a thread can be cancelled, or is expected to fault, at any instruction. The signal handler then
/// looks at the instruction's address, which a stub would change.
const ADDRESS_SENSITIVE: [&str; 4] =
    ["__pthread_enable_asynccancel", "__pthread_disable_asynccancel", "SafeFetch32_impl", "SafeFetchN_impl"];

/// The bytes of memory that [`plan`] needs for the cross-references, before it plans any function.
pub fn xrefs_size(sizes: &Sizes) -> u64 {
    // Three `AddressSet`s of a bit for each byte of code (two of `ModuleXrefs`, and one for the free padding), and the
    // addresses of the data that the code refers to.
    sizes.code * 3 / 8 + sizes.code / 16 + sizes.functions * XREFS_BYTES_PER_FUNCTION
}

/// Plans the binary's functions, with windows over these tracepoints too. Once the plans take `memory_budget` bytes,
/// only the functions of [`PlanScope::Waits`] and those that have one of the tracepoints are planned.
pub fn plan(contents: &Contents, scope: PlanScope, tracepoints: &[FileAddress], memory_budget: u64) -> Plans {
    let started = Instant::now();
    let (messages, setters) = (fips::message_addresses(contents), cancellation::setter_addresses(contents));
    let xrefs = ModuleXrefs::new(contents, &[&messages[..], &setters].concat());
    debug!("found {} functions and their cross-references in {:.1?}", xrefs.functions.len(), started.elapsed());
    let planner = Planner {
        contents,
        xrefs: &xrefs,
        tracepoints,
        self_checked: fips::modules(contents, &xrefs, &messages),
        cancellable: cancellation::cancellable_code(contents, &xrefs, &setters),
        cancellation_points: CancellationPoints::find(contents),
        copied: copied::functions(contents, &xrefs),
    };
    let (mut drafts, mut budget_left) = (Vec::new(), memory_budget);
    for (batch, first) in xrefs.functions.chunks(BATCH).zip((0..).step_by(BATCH)) {
        let planned = batch.par_iter().enumerate().filter_map(|(index, layout)| {
            let fits = layout.size() * WORKING_BYTES_PER_CODE_BYTE < budget_left;
            planner.plan_function(first + index, if fits { scope } else { PlanScope::Waits })
        });
        let planned: Vec<FunctionDraft<'_>> = planned.collect();
        let taken = planned.iter().map(|draft| draft.function.footprint() + 2 * size_of::<FunctionDraft<'_>>() as u64);
        budget_left = budget_left.saturating_sub(taken.sum());
        drafts.extend(planned);
    }
    let left_out = if scope == PlanScope::All { xrefs.functions.len() - drafts.len() } else { 0 };
    let mut functions = planner.share_padding(drafts);
    if scope == PlanScope::All {
        functions.extend(xrefs.second_entries.iter().map(|symbol| PlannedFunction {
            address: symbol.address,
            symbol: Some(symbol.name.clone()),
            instructions: 0,
            wait: None,
            argument: None,
            socket_op: None,
            role: None,
            plan: Err(Skip::SecondEntry),
            guard: None,
        }));
        functions.sort_unstable_by_key(|function| function.address);
    }
    functions.shrink_to_fit();
    debug!(
        "planned {} functions in {:.1?}: {} are skipped, and {left_out} more did not fit in memory",
        functions.len(),
        started.elapsed(),
        functions.iter().filter(|function| function.plan.is_err()).count()
    );
    Plans { functions, unplanned: left_out, cancellable_imports: planner.cancellable.imports }
}

/// Checks that each hook still finds its registers, when its probe was moved away from the entry or the exit. If not,
/// the function's argument is not recorded or, if its role depends on the hook, the function is skipped.
fn check_changed_registers(function: &mut PlannedFunction) {
    let Ok(plan) = &function.plan else { return };
    let needed = if function.argument == Some(WaitArgument::Syscall) { 3 } else { 1 };
    function.argument = function.argument.filter(|_| !plan.changed_before_entry().has_argument(needed));
    if function.role == Some(Role::Vfork) && !plan.has_result_at_returns() {
        function.plan = Err(Skip::NoRoomAtExit);
    } else if function.role.is_some_and(Role::is_guard) && plan.changed_before_entry().has_argument(REGISTER_ARGUMENTS)
    {
        function.plan = Err(Skip::NoRoomAtEntry);
    }
}

/// A function after the first pass, in which it could use only its own padding.
struct FunctionDraft<'a> {
    function: PlannedFunction,
    layout: &'a FunctionLayout<'a>,
    /// The padding behind the function's parts.
    padding: Vec<Range<FileAddress>>,
}

struct Planner<'a> {
    contents: &'a Contents,
    xrefs: &'a ModuleXrefs<'a>,
    tracepoints: &'a [FileAddress],
    /// The code of FIPS modules.
    self_checked: Vec<Range<FileAddress>>,
    cancellable: CancellableCode,
    cancellation_points: Option<CancellationPoints>,
    /// The functions that may run from a copy, by their index in `ModuleXrefs::functions`.
    copied: FixedBitSet,
}

impl<'a> Planner<'a> {
    /// The second pass: plans each function that had no room again, with the nearby padding that no plan has taken.
    fn share_padding(&self, drafts: Vec<FunctionDraft<'_>>) -> Vec<PlannedFunction> {
        let Self { contents, xrefs, tracepoints, .. } = *self;
        let mut free = AddressSet::new(contents);
        let take = |free: &mut AddressSet, plan: &Result<Plan, Skip>| {
            plan.iter()
                .flat_map(Plan::originals)
                .for_each(|(start, bytes)| free.set(start..start + bytes.len() as u64, false));
        };
        for draft in &drafts {
            draft.padding.iter().for_each(|padding| free.set(padding.clone(), true));
            take(&mut free, &draft.function.plan);
        }
        let finished = drafts.into_iter().map(|FunctionDraft { mut function, layout, .. }| {
            if matches!(function.plan, Err(Skip::NoRoomAtEntry | Skip::NoRoomAtExit)) {
                let edges = layout
                    .parts
                    .iter()
                    .flat_map(|part| [part.range.start + SHORT_REACH.wrapping_neg(), part.range.end]);
                let near = edges
                    .flat_map(|edge| (0..SHORT_REACH).map(move |offset| edge + offset))
                    .filter(|&byte| free.contains(byte));
                let body = Body::new(contents, xrefs, layout, &layout.decode(contents), tracepoints);
                function.plan =
                    body.and_then(|body| windows::plan(contents, body.with_padding(near), tracepoints, true));
            }
            check_changed_registers(&mut function);
            function.guard.take_if(|_| function.plan.is_ok());
            take(&mut free, &function.plan);
            function
        });
        finished.collect()
    }

    /// The first pass over one function. None if the function is outside the scope.
    fn plan_function(&self, index: usize, scope: PlanScope) -> Option<FunctionDraft<'a>> {
        let Self { contents, xrefs, tracepoints, .. } = *self;
        let layout = &xrefs.functions[index];
        let has_tracepoint = layout.contains_any(tracepoints);
        let scope = if has_tracepoint { PlanScope::All } else { scope };
        let main = layout.main();
        let wait_by_name = main.symbols.iter().find_map(|symbol| waits::by_name(&symbol.name));
        let role_by_name = main.symbols.iter().find_map(roles::by_name);
        let has_syscall = layout.has_syscall || roles::runs_into_syscall(contents, main.range.end);
        let may_make_syscall = has_syscall || self.cancellation_points.is_some();
        if scope == PlanScope::Waits && wait_by_name.is_none() && role_by_name.is_none() && !may_make_syscall {
            return None;
        }
        let code = layout.decode(contents);
        let mut syscalls = if layout.has_syscall { decode::syscalls(&code) } else { Vec::new() };
        syscalls.extend(self.cancellation_points.iter().flat_map(|points| points.syscalls(contents, &code)));
        let wait = wait_by_name.or_else(|| waits::by_syscalls(main.name(), &syscalls, &code));
        let argument = main.symbols.iter().find_map(|symbol| waits::argument_by_name(&symbol.name));
        let argument = argument.or_else(|| waits::argument_by_syscalls(&syscalls, &code));
        let role = role_by_name.or_else(|| has_syscall.then(|| roles::by_syscalls(contents, &syscalls, &code))?);
        if scope == PlanScope::Waits && wait.is_none() && role.is_none() {
            return None;
        }
        let mut padding = Vec::new();
        let hazards = self.check_hazards(index, &syscalls);
        let plan = hazards.and_then(|()| {
            if self.cancellable.functions.contains(index) {
                return Err(Skip::Cancellable);
            }
            if let Some(plan) = sleds::plan(contents, layout, &code).filter(|_| !has_tracepoint) {
                return Ok(plan);
            }
            let body = Body::new(contents, xrefs, layout, &code, tracepoints)?;
            padding.clone_from(&body.padding);
            windows::plan(contents, body, tracepoints, false)
        });
        let function = PlannedFunction {
            address: main.range.start,
            symbol: main.name().map(Into::into),
            instructions: code.iter().filter(|instruction| !decode::is_padding(instruction)).count() as u32,
            wait,
            argument: argument.filter(|_| wait.is_some() && role.is_none_or(|role| role == Role::Syscall)),
            socket_op: main
                .symbols
                .iter()
                .find_map(|symbol| waits::socket_op(&symbol.name, &syscalls, &code))
                .filter(|_| role.is_none() && plan.as_ref().is_ok_and(waits::shows_arguments_and_result)),
            role,
            guard: role
                .filter(|role| role.is_guard() && hazards.is_ok())
                .and_then(|_| guards::plan(contents, xrefs, layout, &code)),
            plan,
        };
        Some(FunctionDraft { function, layout, padding })
    }

    /// Fails if the function must be skipped wherever its windows would be. Not even a guard is planned then.
    fn check_hazards(&self, index: usize, syscalls: &[i64]) -> Result<(), Skip> {
        let (contents, layout) = (self.contents, &self.xrefs.functions[index]);
        let main = layout.main();
        if self.copied.contains(index) {
            return Err(Skip::Copied);
        }
        if roles::runs_before_thread_id(syscalls) {
            return Err(Skip::NoThreadId);
        }
        if main.symbols.iter().any(|symbol| ADDRESS_SENSITIVE.iter().any(|name| symbol.name.ends_with(name))) {
            return Err(Skip::AddressSensitive);
        }
        // V8 copies its built-in code to other addresses, and walks it by tables of its own.
        if main.unwind_entry.is_none() && main.name().is_some_and(|name| name.starts_with("Builtins_")) {
            return Err(Skip::AddressSensitive);
        }
        for part in &layout.parts {
            let range = &part.range;
            let overlaps = |other: &Range<FileAddress>| other.start < range.end && range.start < other.end;
            if self.self_checked.iter().any(overlaps) {
                return Err(Skip::SelfChecked);
            }
            let bridge = self.cancellation_points.as_ref().map(|points| &points.bridge);
            if contents.rseq_sections.iter().chain(bridge).any(overlaps) {
                return Err(Skip::AddressSensitive);
            }
            if contents
                .segments
                .iter()
                .any(|s| s.range.contains(&range.start) && (s.writable || !s.readable || !s.executable))
            {
                return Err(Skip::Protection);
            }
            match part.unwind_entry.map(|entry| entry.kind) {
                Some(UnwindKind::Outermost) => return Err(Skip::NeverCalled),
                Some(UnwindKind::Unreadable) => return Err(Skip::UnwindTables),
                _ => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
