//! tokio 1.x, in any build that keeps its symbols.
//!
//! **Goal.** Follow each task across its `await`s and the workers, without `tokio_unstable`.
//!
//! **Method.** tokio reaches a task only through a table of functions, so no optimiser can remove those. Each takes the
//! task's header, whose address identifies it. What the task waited for shows in who calls `schedule`. No structure of
//! tokio's is read, so the version matters only for the names.
//!
//! ```text
//! task     |  poll  |.... waits for a mutex ....|.. runnable ..|  poll  |
//! another                                       ^ add_permits_locked > schedule
//! ```

use std::collections::VecDeque;

use slowcall_format::RuntimeCause;
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::units::Nanos;
use slowcall_instrument::elf::names::demangle;
use slowcall_instrument::plan::ProbeKind;

use super::{Candidate, RuntimeHook, RuntimeProfile, TaskKind};
use crate::arch::x86_64::code;

const POLL: &str = "tokio::runtime::task::raw::poll";
const TIMER: RuntimeHook = RuntimeHook::WakesFor(RuntimeCause::Timer, "a timer");
const SOCKET: RuntimeHook = RuntimeHook::WakesFor(RuntimeCause::Network, "");
const SEMAPHORE: RuntimeHook = RuntimeHook::WakesFor(RuntimeCause::Lock, "an async mutex or semaphore");
/// The module of each function, and its name. `poll` may only jump to the harness's, and that to `complete`, which wakes
/// whoever awaits the task.
const HOOKS: [(&str, &str, RuntimeHook); 12] = [
    ("runtime::task::raw", "poll", RuntimeHook::RunsTask),
    ("runtime::task::harness::Harness", "poll", RuntimeHook::RunsTask),
    ("runtime::task::harness::Harness", "complete", RuntimeHook::RunsTask),
    ("runtime::task::raw", "schedule", RuntimeHook::WakesTask),
    ("runtime::task::raw", "dealloc", RuntimeHook::FreesTask),
    (
        "runtime::blocking::pool::Spawner",
        "spawn_task",
        RuntimeHook::HandsToPool("the blocking pool had no free thread"),
    ),
    ("runtime::time", "process_at_time", TIMER),
    ("runtime::time", "process_at_sharded_time", TIMER),
    ("runtime::time::handle::Handle", "process_at_time", TIMER),
    ("runtime::io::scheduled_io::ScheduledIo", "wake", SOCKET),
    ("runtime::io::driver::Driver", "turn", SOCKET),
    ("sync::batch_semaphore::Semaphore", "add_permits_locked", SEMAPHORE),
];
/// The hooks then take about a twentieth of the time.
const TIME_PER_HOOK: Nanos = Nanos(2000);
/// The crates whose functions lie between `poll` and the task's own code, and the names that those have.
const LIBRARIES: [&str; 5] = ["tokio::", "core::", "std::", "alloc::", "tracing::"];
const WRAPPERS: [&str; 7] = ["poll", "poll_inner", "poll_future", "with_mut", "call_once", "try", "do_call"];
/// The search for a task's own code reads this many functions, and so many bytes of each.
const MAX_SEARCHED: usize = 16;
const MAX_CODE: u64 = 16 << 10;

/// A function's path without the `<` that may open it, and its last part. Rust's newer mangling adds the type arguments.
fn path_and_name(demangled: &str) -> (&str, &str) {
    let (path, mut depth) = (demangled.trim_start_matches('<'), 0);
    let opens_last = |&(_, letter): &(usize, char)| {
        depth += i32::from(letter == '>') - i32::from(letter == '<');
        depth == 0
    };
    let arguments =
        path.ends_with('>').then(|| path.replace("->", "--").char_indices().rev().find(opens_last)).flatten();
    let path = arguments.and_then(|(at, _)| path[..at].strip_suffix("::")).unwrap_or(path);
    (path, path.rsplit("::").next().unwrap_or_default())
}

fn hook_of(demangled: &str) -> Option<RuntimeHook> {
    let (path, name) = path_and_name(demangled);
    let path = path.strip_prefix("tokio::")?;
    // A method's type may have arguments, and its path an `impl`.
    let is_in = |module| {
        path.strip_prefix(module).is_some_and(|rest| {
            rest.starts_with(['<', '>']) || rest.starts_with("::<impl") || rest.strip_prefix("::") == Some(name)
        })
    };
    HOOKS.iter().find(|&&(module, function, _)| function == name && is_in(module)).map(|&(.., hook)| hook)
}

/// The functions that this one calls or jumps to directly.
fn callees(binary: &Candidate<'_>, index: u32) -> impl Iterator<Item = u32> {
    let (functions, start) = (&*binary.functions, binary.functions[index as usize].address);
    let length = functions.get(index as usize + 1).map_or(MAX_CODE, |next| (next.address - start).min(MAX_CODE));
    let code = binary.elf.bytes_at(binary.segments, start, length).unwrap_or_default();
    let find = |target| functions.binary_search_by_key(&FileAddress(target), |function| function.address).ok();
    code::branch_targets(&code, start.0).into_iter().filter_map(find).map(|index| index as u32)
}

/// The first future or closure of the program's own that a `poll` leads to.
fn body_of(binary: &Candidate<'_>, poll: u32) -> Option<u32> {
    let mut wrappers = VecDeque::from([poll]);
    for _ in 0..MAX_SEARCHED {
        for callee in callees(binary, wrappers.pop_front()?) {
            let demangled = binary.functions[callee as usize].symbol.as_deref().map(demangle).unwrap_or_default();
            let (path, name) = path_and_name(&demangled);
            match LIBRARIES.iter().any(|library| path.starts_with(library)) {
                true if WRAPPERS.contains(&name) => wrappers.push_back(callee),
                false if name == "poll" || name.starts_with('{') => return Some(callee),
                _ => {}
            }
        }
    }
    None
}

pub(super) fn recognize(binary: &Candidate<'_>, profile: &mut RuntimeProfile) {
    let may_be_hook =
        |symbol: &str| symbol.contains("5tokio") && HOOKS.iter().any(|(_, name, _)| symbol.contains(name));
    let named = binary.symbols().filter(|(_, symbol)| may_be_hook(symbol));
    let (mut hooks, mut has_tasks) = (Vec::new(), false);
    for (index, demangled) in named.map(|(index, symbol)| (index, demangle(symbol))) {
        has_tasks |= path_and_name(&demangled).0 == POLL;
        hooks.extend(hook_of(&demangled).map(|hook| (index, hook)));
    }
    // A function that does nothing but jump to another with the same hook needs none.
    let runners =
        Vec::from_iter(hooks.iter().filter(|(_, hook)| *hook == RuntimeHook::RunsTask).map(|&(index, _)| index));
    let only_jumps = |index: u32| {
        let function = &binary.functions[index as usize];
        let returns = function.plan.iter().flat_map(|plan| &plan.sites).any(|site| site.probe == ProbeKind::Return);
        function.instructions <= 2
            && !returns
            && callees(binary, index).any(|callee| runners.binary_search(&callee).is_ok())
    };
    hooks.retain(|&(index, hook)| hook != RuntimeHook::RunsTask || !only_jumps(index));

    let is_needed = |hook| matches!(hook, RuntimeHook::RunsTask | RuntimeHook::WakesTask | RuntimeHook::FreesTask);
    let lacking =
        Vec::from_iter(hooks.iter().filter(|&&(index, hook)| is_needed(hook) && !binary.can_have(index, hook)));
    // The paths in panic messages name the crate and its version.
    let is_stripped = || {
        binary.symbols().all(|(_, symbol)| !symbol.contains("5tokio"))
            && binary.elf.mentions(".comment", "rustc")
            && binary.elf.mentions(".rodata", "/tokio-1.")
    };
    if !has_tasks && is_stripped() {
        return profile
            .notes
            .push("is stripped, so tokio's tasks can't be followed; keep its symbols, or give --debug-dir".into());
    }
    if !has_tasks || lacking.iter().any(|(index, _)| binary.is_left_out(*index)) {
        return;
    }
    if !lacking.is_empty() || hooks.iter().all(|(_, hook)| *hook != RuntimeHook::WakesTask) {
        return profile
            .notes
            .push("has a build of tokio whose tasks can't be followed, so only its threads are".into());
    }
    profile.add_hooks(binary, &hooks);
    let kind = |index| TaskKind { body: body_of(binary, index), has_executor: true };
    profile.task_kinds.extend(runners.into_iter().map(|index| (index, kind(index))));
    profile.time_per_task_hook = TIME_PER_HOOK;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hook_is_found_in_either_mangling_and_in_nothing_like_it() {
        for (name, hook) in [
            (POLL, Some(RuntimeHook::RunsTask)),
            (
                "tokio::runtime::task::raw::poll::<shop::serve::{closure#0}, alloc::sync::Arc<fn() -> u8>>",
                Some(RuntimeHook::RunsTask),
            ),
            ("tokio::runtime::task::harness::Harness<T,S>::poll", Some(RuntimeHook::RunsTask)),
            (
                "<tokio::runtime::task::harness::Harness<shop::a::{closure#0}, b::C>>::complete",
                Some(RuntimeHook::RunsTask),
            ),
            ("tokio::runtime::time::<impl tokio::runtime::time::handle::Handle>::process_at_time", Some(TIMER)),
            ("tokio::runtime::task::raw::RawTask::dealloc", None),
            ("tokio::runtime::task::core::Core<T,S>::poll", None),
            ("shop::tokio::runtime::task::raw::poll", None),
        ] {
            assert_eq!(hook_of(name), hook, "{name}");
        }
    }
}
