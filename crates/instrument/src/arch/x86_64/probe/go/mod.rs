//! Generates the probes and the hooks for a Go program.
//!
//! They go by the goroutine in `r14`, since a thread of Go's has neither the C library's control block nor rseq. Their rules
//! differ from those of the other probes:
//!
//! - The runtime suspends a goroutine only at addresses that it knows, so it never moves or scans a stack while a probe uses it.
//!   A probe must not wait, or it would hold up every collection.
//! - A signal handler has a `g` of its own, so nothing interrupts a probe's work on a goroutine's slot.
//! - A stack has no guard page. A probe comes after the function's own check, which leaves 800 bytes. A hook checks for itself.
//! - They may change `r12`, `r13`, `r15` and the flags. `r12d` has the probe id.
//!
//! ```text
//! stub -> calls ------> tables, record_call
//! stub -> scheduler --> tables, the wait ring
//! stub -> syscalls ---> the wait ring
//! ```

mod calls;
mod scheduler;
mod syscalls;
mod tables;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::emitter::{Emitted, Emitter};
use super::hooks::emit_verb_table;
use super::hooks::wait_records::{field, position_to_lap};
use super::record_call::CallRecorder;
use crate::abi::go_runtime::{GoLayout, g};
use crate::abi::layout::{OWN_PID, PROBE_BITS, wait_record};
use crate::plan::GoHook;
use calls::CallProbes;
use tables::Tables;

/// What the hooks save: all the registers that can hold an argument, but `r11`, which would be the ninth.
const HOOK_SAVES: &[AsmRegister64] = &[rax, rbx, rcx, rdx, rsi, rdi, r8, r9, r10];

/// The placed labels that stubs call.
pub(super) struct GoLabels {
    pub entry: CodeLabel,
    pub exit: CodeLabel,
    /// None if the layout has no room for light probes.
    pub light_entry: Option<CodeLabel>,
    /// Each hook, whether it is the one at its function's entry, and its label.
    pub hooks: Vec<(GoHook, bool, CodeLabel)>,
}

pub(super) fn emit(e: &mut Emitter<'_>, go: GoLayout, recorder: CallRecorder) -> Result<GoLabels, IcedError> {
    let verbs = emit_verb_table(e)?;
    let tables = Tables::new(e);
    let calls = CallProbes::new(e, tables, recorder);
    let (entry, exit, light_entry) = calls.emit(e)?;
    recorder.emit(e)?;
    tables.emit(e)?;
    let mut hooks = scheduler::emit(e, go, tables, &calls)?;
    hooks.extend(syscalls::emit(e, go, verbs)?);
    Ok(GoLabels { entry, exit, light_entry, hooks })
}

/// Jumps to `no_room` unless the stack has this many bytes left. Clobbers `r11`.
fn require_room(e: &mut Emitter<'_>, bytes: i32, no_room: CodeLabel) -> Emitted {
    e.asm.lea(r11, ptr(rsp - bytes))?;
    e.asm.cmp(r11, qword_ptr(r14 + g::STACK_LOW))?;
    e.asm.jb(no_room)
}

/// `eax` = the id of the current thread.
fn load_tid(e: &mut Emitter<'_>, go: GoLayout) -> Emitted {
    e.asm.mov(rax, qword_ptr(r14 + g::M))?;
    e.asm.mov(eax, dword_ptr(rax + go.tid))
}

/// Gives the wait record at the position `rsi` and the offset `rdi` its thread, and hands it to the recorder. `kind` has one of
/// the kinds of [`report`](crate::abi::goroutines::report). Clobbers `rax` and `rsi`.
fn publish(e: &mut Emitter<'_>, go: GoLayout, kind: AsmRegister32) -> Emitted {
    load_tid(e, go)?;
    e.asm.mov(dword_ptr(field(e, wait_record::THREAD)), eax)?;
    e.asm.mov(eax, dword_ptr(rbx + OWN_PID))?;
    e.asm.mov(dword_ptr(field(e, wait_record::THREAD + 4)), eax)?;
    position_to_lap(e, rsi)?;
    e.asm.mov(eax, kind)?;
    e.asm.shl(eax, PROBE_BITS)?;
    e.asm.or(eax, r12d)?;
    e.asm.or(rax, rsi)?;
    e.asm.mov(qword_ptr(field(e, wait_record::CALL)), rax)
}
