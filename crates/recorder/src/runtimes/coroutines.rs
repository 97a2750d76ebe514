//! C++20 coroutines. The compiler makes one function of each, which takes the coroutine's frame and runs it until it next
//! suspends. The frame's address identifies the task. Each library wakes them in its own way, so no wake-up is seen.

use slowcall_format::base::units::Nanos;

use super::{Candidate, RuntimeHook, RuntimeProfile, TaskKind};

/// What GCC and Clang append to that function's symbol.
const SUFFIXES: [&str; 2] = ["actor", "resume"];
/// A generator is a coroutine too, and may run millions of times a second. That is not worth following.
const TIME_PER_HOOK: Nanos = Nanos(10_000);

pub(super) fn recognize(binary: &Candidate<'_>, profile: &mut RuntimeProfile) {
    let is_coroutine =
        |symbol: &str| symbol.starts_with("_Z") && symbol.split('.').any(|part| SUFFIXES.contains(&part));
    let coroutines = binary.symbols().filter(|(_, symbol)| is_coroutine(symbol));
    let hooks = Vec::from_iter(coroutines.map(|(index, _)| (index, RuntimeHook::RunsTask)));
    profile.add_hooks(binary, &hooks);
    profile
        .task_kinds
        .extend(hooks.iter().map(|&(index, _)| (index, TaskKind { body: Some(index), has_executor: false })));
    profile.time_per_task_hook = TIME_PER_HOOK;
}
