//! Decides where each function of a binary can be patched, or why it is skipped. Planning is a
//! pure function of the file: nothing here touches a process.

mod body;
mod flow;
mod functions;
mod guards;
mod plan;
mod references;
mod regions;
mod roles;
mod sleds;
mod waits;
mod windows;

use std::ops::Range;

use rayon::prelude::*;

pub use plan::{Hole, JUMP, MAX_PATCH, Method, Plan, Probe, SHORT_JUMP, Site, Skip, Way, Window};
pub use roles::Role;
pub use waits::Argument;

use crate::base::address::FileAddress;
use crate::base::text::unnamed;
use crate::base::wait::Wait;
use crate::binary::{Contents, FrameKind, names};
use body::Body;
use functions::{Marks, Shape, Survey};

/// How far a short jump reaches.
const SHORT_REACH: u64 = 128;

/// In these a thread can be cancelled, or is expected to fault, at any instruction, and what
/// handles that looks at the instruction's address.
const ADDRESS_SENSITIVE: [&str; 6] = [
    "__pthread_enable_asynccancel",
    "__pthread_disable_asynccancel",
    "__syscall_cancel_arch",
    "__syscall_cp_asm",
    "SafeFetch32_impl",
    "SafeFetchN_impl",
];

#[derive(Debug)]
pub struct Function {
    pub address: FileAddress,
    /// Mangled. None in a stripped binary.
    pub symbol: Option<Box<str>>,
    pub instructions: u32,
    pub wait: Option<Wait>,
    pub argument: Option<Argument>,
    pub role: Option<Role>,
    pub plan: Result<Plan, Skip>,
    /// For a function that is skipped although its role needs a hook: a window over its entry alone.
    pub guard: Option<Box<Plan>>,
}

impl Function {
    pub fn name(&self, module: &str) -> String {
        self.symbol.as_deref().map_or_else(|| unnamed(module, self.address.0), names::readable)
    }
}

/// Which functions of a binary to plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    All,
    /// Only those that can block or that have a role, as in the C library.
    Waits,
}

/// The binary's functions, by address, with windows over these tracepoints too.
pub fn plan(contents: &Contents<'_>, scope: Scope, tracepoints: &[FileAddress]) -> Vec<Function> {
    let survey = Survey::new(contents);
    let planned =
        survey.functions.par_iter().filter_map(|shape| plan_function(contents, &survey, shape, scope, tracepoints));
    let mut functions = share_padding(contents, &survey, planned.collect(), tracepoints);
    if scope == Scope::All {
        functions.extend(survey.second_entries.iter().map(|symbol| Function {
            address: symbol.address,
            symbol: Some(symbol.name.clone()),
            instructions: 0,
            wait: None,
            argument: None,
            role: None,
            plan: Err(Skip::SecondEntry),
            guard: None,
        }));
        functions.sort_by_key(|function| function.address);
    }
    functions
}

/// The index of the function that has a window over this tracepoint, or why none has.
pub fn host_of(functions: &[Function], tracepoint: FileAddress) -> Result<usize, Skip> {
    let has_it =
        |function: &Function| function.plan.as_ref().is_ok_and(|plan| plan.tracepoints().any(|at| at == tracepoint));
    let nearest = functions.partition_point(|function| function.address <= tracepoint).checked_sub(1);
    // It may lie in a cold part, away from its function.
    let found = nearest.filter(|&index| has_it(&functions[index])).or_else(|| functions.iter().position(has_it));
    found.ok_or_else(|| {
        nearest.and_then(|index| functions[index].plan.as_ref().err().copied()).unwrap_or(Skip::NoRoomAtTracepoint)
    })
}

/// A function as it was planned by itself.
struct Draft<'a> {
    function: Function,
    shape: &'a Shape<'a>,
    padding: Vec<Range<FileAddress>>,
}

/// Tries the functions that lacked room again, with the padding that their neighbours have left.
fn share_padding(
    contents: &Contents<'_>,
    survey: &Survey<'_>,
    drafts: Vec<Draft<'_>>,
    tracepoints: &[FileAddress],
) -> Vec<Function> {
    let mut free = Marks::new(contents);
    let take = |free: &mut Marks, plan: &Result<Plan, Skip>| {
        plan.iter()
            .flat_map(Plan::originals)
            .for_each(|(start, bytes)| free.set(start..start + bytes.len() as u64, false));
    };
    for draft in &drafts {
        draft.padding.iter().for_each(|padding| free.set(padding.clone(), true));
        take(&mut free, &draft.function.plan);
    }
    let finished = drafts.into_iter().map(|Draft { mut function, shape, .. }| {
        if matches!(function.plan, Err(Skip::NoRoomAtEntry | Skip::NoRoomAtExit)) {
            let edges =
                shape.parts.iter().flat_map(|part| [part.range.start + SHORT_REACH.wrapping_neg(), part.range.end]);
            let near = edges
                .flat_map(|edge| (0..SHORT_REACH).map(move |offset| edge + offset))
                .filter(|&byte| free.contains(byte));
            let body = Body::new(contents, survey, shape, &flow::decode(contents, shape));
            function.plan = body.and_then(|body| windows::plan(contents, body.with_padding(near), tracepoints, true));
            take(&mut free, &function.plan);
            function.guard.take_if(|_| function.plan.is_ok());
        }
        function
    });
    finished.collect()
}

fn plan_function<'a>(
    contents: &Contents<'_>,
    survey: &Survey<'_>,
    shape: &'a Shape<'a>,
    scope: Scope,
    tracepoints: &[FileAddress],
) -> Option<Draft<'a>> {
    let main = shape.main();
    let wait_by_name = main.symbols.iter().find_map(|symbol| waits::by_name(&symbol.name));
    let role_by_name = main.symbols.iter().find_map(roles::by_name);
    let has_syscall = shape.has_syscall || roles::runs_into_syscall(contents, main.range.end);
    if scope == Scope::Waits && wait_by_name.is_none() && role_by_name.is_none() && !has_syscall {
        return None;
    }
    let code = flow::decode(contents, shape);
    let syscalls = if shape.has_syscall { flow::syscalls(&code) } else { Vec::new() };
    let wait = wait_by_name.or_else(|| waits::by_syscalls(&syscalls, &code));
    let argument = main.symbols.iter().find_map(|symbol| waits::argument_by_name(&symbol.name));
    let argument = argument.or_else(|| waits::argument_by_syscalls(&syscalls, &code));
    let role = role_by_name.or_else(|| has_syscall.then(|| roles::by_syscalls(contents, &syscalls, &code))?);
    if scope == Scope::Waits && wait.is_none() && role.is_none() {
        return None;
    }
    let has_tracepoint = tracepoints.iter().any(|&at| shape.part_holding(at).is_some());
    let mut padding = Vec::new();
    let plan =
        refuse(contents, shape).and_then(|()| match sleds::plan(contents, shape, &code).filter(|_| !has_tracepoint) {
            Some(plan) => Ok(plan),
            None => {
                let body = Body::new(contents, survey, shape, &code)?;
                padding.clone_from(&body.padding);
                windows::plan(contents, body, tracepoints, false)
            }
        });
    let function = Function {
        address: main.range.start,
        symbol: main.name().map(Into::into),
        instructions: code.iter().filter(|instruction| !flow::is_padding(instruction)).count() as u32,
        wait,
        argument: argument.filter(|_| wait.is_some() && role.is_none_or(|role| role == Role::Syscall)),
        role,
        guard: role
            .filter(|role| role.is_guard() && plan.is_err())
            .and_then(|_| guards::plan(contents, survey, shape, &code)),
        plan,
    };
    Some(Draft { function, shape, padding })
}

/// The reasons that hold however the function would be patched.
fn refuse(contents: &Contents<'_>, shape: &Shape<'_>) -> Result<(), Skip> {
    let main = shape.main();
    if main.symbols.iter().any(|symbol| ADDRESS_SENSITIVE.iter().any(|name| symbol.name.ends_with(name))) {
        return Err(Skip::AddressSensitive);
    }
    // V8 copies its built-in code to other addresses, and walks it by tables of its own.
    if main.frame.is_none() && main.name().is_some_and(|name| name.starts_with("Builtins_")) {
        return Err(Skip::AddressSensitive);
    }
    for part in &shape.parts {
        let range = &part.range;
        if contents.restartable.iter().any(|other| other.start < range.end && range.start < other.end) {
            return Err(Skip::AddressSensitive);
        }
        if contents
            .segments
            .iter()
            .any(|s| s.range.contains(&range.start) && (s.writable || !s.readable || !s.executable))
        {
            return Err(Skip::Protection);
        }
        match part.frame.map(|frame| frame.kind) {
            Some(FrameKind::Outermost) => return Err(Skip::NeverCalled),
            Some(FrameKind::Unreadable) => return Err(Skip::UnwindTables),
            _ => {}
        }
    }
    Ok(())
}
