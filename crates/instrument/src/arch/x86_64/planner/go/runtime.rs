//! The names by which the planner knows Go's runtime.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use slowcall_format::base::address::FileAddress;

use crate::abi::go_runtime::GoLayout;
use crate::plan::GoHook;

/// The functions that begin with these may run within the scheduler, the collector or a signal handler.
const PACKAGES: [&str; 8] = [
    "runtime.",
    "runtime/internal/",
    "runtime/cgo.",
    "internal/runtime/",
    "internal/abi.",
    "internal/bytealg.",
    "internal/chacha8rand.",
    "internal/cpu.",
];

const HOOKS: [(&str, GoHook); 8] = [
    ("runtime.casgstatus", GoHook::ChangesState),
    ("runtime.preemptPark", GoHook::Suspends),
    ("runtime.coroswitch_m", GoHook::Switches),
    ("runtime.stopTheWorldWithSema", GoHook::StopsWorld),
    ("runtime.startTheWorldWithSema", GoHook::StartsWorld),
    ("runtime/internal/syscall.Syscall6", GoHook::Syscall),
    ("internal/runtime/syscall.Syscall6", GoHook::Syscall),
    ("internal/runtime/syscall/linux.Syscall6", GoHook::Syscall),
];

/// In FIPS mode a program checks the code between these two marks as it starts. That is the code of this package.
pub(super) const FIPS_BOUNDS: [&str; 2] = ["go:textfipsstart", "go:textfipsend"];
pub(super) const FIPS_PACKAGE: &str = "crypto/internal/fips140";

/// Whether the function is a part of the runtime.
pub(super) fn has(name: &str) -> bool {
    PACKAGES.iter().any(|package| name.starts_with(package))
}

pub(super) fn hook(name: &str) -> Option<GoHook> {
    HOOKS.iter().find(|&&(hooked, _)| hooked == name).map(|&(_, hook)| hook)
}

/// Whether the runtime's own code uses the fields where the layout has them. An experiment or a fork of Go may have moved
/// them. `code_of` gives a function's instructions.
pub(super) fn fits(layout: GoLayout, code_of: impl Fn(&str) -> Option<Vec<Instruction>>) -> bool {
    let stores = [
        ("runtime.newproc1", layout.goid),
        ("runtime.newproc1", layout.start_pc),
        ("runtime.minit", layout.tid),
        ("runtime.wirep", layout.p),
    ];
    let is_field = |instruction: &Instruction, offset: i32| {
        ![Register::None, Register::RSP, Register::RIP].contains(&instruction.memory_base())
            && instruction.memory_displacement64() == offset as u64
    };
    let is_stored = |&(name, offset): &(&str, i32)| {
        code_of(name).is_some_and(|code| code.iter().any(|it| it.op0_kind() == OpKind::Memory && is_field(it, offset)))
    };
    let is_used =
        |&(name, offset): &(&str, i32)| code_of(name).is_some_and(|code| code.iter().any(|it| is_field(it, offset)));
    let uses = [
        ("runtime.casgstatus", layout.status),
        ("runtime.execute", layout.current_g),
        ("runtime.mcall", layout.saved_bp),
    ];
    stores.iter().all(is_stored) && uses.iter().all(is_used)
}

/// The address of `allgs`, which a stripped binary doesn't name. `forEachG` loads that slice's pointer and its length.
pub(super) fn all_goroutines(code_of: impl Fn(&str) -> Option<Vec<Instruction>>) -> Option<FileAddress> {
    let code = code_of("runtime.forEachG")?;
    let loads = code.iter().filter(|it| it.mnemonic() == Mnemonic::Mov && it.is_ip_rel_memory_operand());
    let loads = Vec::from_iter(loads.map(Instruction::ip_rel_memory_address));
    loads.iter().find(|&&address| loads.contains(&address.wrapping_add(8))).map(|&address| FileAddress(address))
}
