//! Plans a Go program, by rules of its own.
//!
//! Go's runtime suspends a goroutine at almost any instruction, and keeps the address on that goroutine's stack, where no
//! pause can find it. It also moves stacks, and dies of any address on them that its tables lack. So a window is put only where
//! no goroutine can be suspended within the jump, nothing in it can fault, and no stub ever calls Go's code:
//!
//! ```text
//! cmp rsp, [r14 + 16]   the entry's window is the check of the stack's size. The runtime never suspends a goroutine between
//! jbe grow_stack        these two. The probe runs after them, so it has room, and a call that grows its stack counts once.
//! ...
//! add rsp, 0x30         an exit's window is the epilogue. The jump covers only its first instruction, or else ends with
//! pop rbp               the very byte of this `pop`, so that a goroutine which was suspended here goes on as before.
//! ret
//! ```
//!
//! Of the runtime itself, only the few functions in [`runtime`] are patched.

mod runtime;
mod windows;

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use rayon::prelude::*;
use slowcall_format::base::address::FileAddress;

use super::decode;
use crate::abi::go_runtime::GoLayout;
use crate::elf::go::{GoFunction, GoTable};
use crate::elf::{ElfFile, Unsupported, names};
use crate::plan::{Plan, PlannedFunction, Role, Skip};

/// The bytes that a function's plan takes, with a long name and several exits.
const BYTES_PER_PLAN: u64 = 600;

pub struct GoPlans {
    pub layout: GoLayout,
    pub code: Range<FileAddress>,
    /// Sorted by address.
    pub functions: Vec<PlannedFunction>,
}

/// Why none of a Go binary's functions is patched. Each message follows the binary's name.
#[derive(Debug, thiserror::Error)]
pub enum GoRefusal {
    #[error("is a library with Go's runtime in it")]
    Library,
    #[error("was built by a version of Go outside 1.{} to 1.{}", GoLayout::VERSIONS.start(), GoLayout::VERSIONS.end())]
    Version,
    #[error("lacks Go's table of functions, or has a runtime unlike that of its version of Go")]
    Unlike,
    #[error("would take too much memory to plan")]
    TooLarge,
    #[error(transparent)]
    Unreadable(#[from] Unsupported),
}

/// A function and its instructions.
struct Decoded<'a> {
    function: GoFunction<'a>,
    bytes: &'a [u8],
    instructions: Vec<Instruction>,
}

impl<'a> Decoded<'a> {
    /// `text` is the code section, which begins at `start`.
    fn new(function: GoFunction<'a>, start: FileAddress, text: &'a [u8]) -> Option<Self> {
        let [first, end] = [function.range.start, function.range.end].map(|at| at.0.wrapping_sub(start.0) as usize);
        let bytes = text.get(first..end)?;
        let instructions =
            Decoder::with_ip(64, bytes, function.range.start.0, DecoderOptions::NONE).into_iter().collect();
        Some(Self { function, bytes, instructions })
    }

    fn plan(&self, self_checked: &Range<FileAddress>) -> Result<Plan, Skip> {
        match () {
            () if runtime::has(self.function.name()) => Err(Skip::Unlisted),
            () if self.function.is_assembly() => Err(Skip::GoAssembly),
            () if self_checked.contains(&self.function.range.start)
                || self.function.name().contains(runtime::FIPS_PACKAGE) =>
            {
                Err(Skip::SelfChecked)
            }
            () if self.instructions.iter().any(Instruction::is_invalid) => Err(Skip::Undecodable),
            () => windows::for_timing(self),
        }
    }

    fn planned(&self, self_checked: &Range<FileAddress>) -> PlannedFunction {
        let hook = runtime::hook(self.function.name());
        let guard = hook.and_then(|hook| windows::for_hook(self, hook));
        PlannedFunction {
            address: self.function.range.start,
            symbol: Some(names::verbatim(self.function.name())),
            instructions: self.instructions.iter().filter(|it| !decode::is_padding(it)).count() as u32,
            wait: None,
            argument: None,
            socket_op: None,
            role: hook.filter(|_| guard.is_some()).map(Role::Go),
            plan: self.plan(self_checked),
            guard: guard.map(Box::new),
        }
    }
}

/// Plans all of the binary's Go functions, in about `memory_budget` bytes. Its C code is left alone.
pub fn plan(file: &ElfFile, memory_budget: u64) -> Result<GoPlans, GoRefusal> {
    file.is_program()?.then_some(()).ok_or(GoRefusal::Library)?;
    let layout = file.go_version().and_then(GoLayout::of).ok_or(GoRefusal::Version)?;
    let table = GoTable::read(file.try_clone()?).ok_or(GoRefusal::Unlike)?;
    let all = Vec::from_iter((0..table.function_count()).filter_map(|index| table.function(index)));
    let code = all.first().zip(all.last()).map(|(first, last)| first.range.start..last.range.end);
    let code = code.filter(|_| all.is_sorted_by(|a, b| a.range.end <= b.range.start)).ok_or(GoRefusal::Unlike)?;
    // The table is about as large as the code.
    if 2 * (code.end - code.start) + all.len() as u64 * BYTES_PER_PLAN > memory_budget {
        return Err(GoRefusal::TooLarge);
    }
    let (section, text) = file.read_section(".text").ok_or(GoRefusal::Unlike)?;
    let decoded = |function: &GoFunction<'_>| {
        Decoded::new(function.clone(), FileAddress(section.start), &text).map(|it| it.instructions)
    };
    let named = |name: &str| all.iter().find(|function| function.name() == name);
    if !runtime::fits(layout, |name| decoded(named(name)?)) {
        return Err(GoRefusal::Unlike);
    }
    let [first, last] = runtime::FIPS_BOUNDS.map(|name| named(name).map(|it| it.range.start).unwrap_or_default());
    let planned = all.par_iter().filter_map(|function| {
        Some(Decoded::new(function.clone(), FileAddress(section.start), &text)?.planned(&(first..last)))
    });
    Ok(GoPlans { layout, code, functions: planned.collect() })
}

/// Where the runtime keeps its slice of all goroutines, and how it lays out each.
pub fn goroutine_list(file: &ElfFile) -> Option<(FileAddress, GoLayout)> {
    let layout = file.go_version().and_then(GoLayout::of)?;
    let (table, (section, text)) = (GoTable::read(file.try_clone().ok()?)?, file.read_section(".text")?);
    let code_of = |name: &str| {
        let function =
            (0..table.function_count()).filter_map(|index| table.function(index)).find(|it| it.name() == name);
        Decoded::new(function?, FileAddress(section.start), &text).map(|it| it.instructions)
    };
    Some((runtime::all_goroutines(code_of)?, layout)).filter(|_| runtime::fits(layout, code_of))
}
