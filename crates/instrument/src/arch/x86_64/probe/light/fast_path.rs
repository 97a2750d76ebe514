//! The light probes' fast paths. They use only instructions that change no flag, which saves keeping the flags. So their
//! only branch is `jrcxz`, and each table that they look in has zero for "go the slow way".
//!
//! A copy in each stub would be faster in a tight loop, and slower in a real program, whose own code it would push out of
//! the processor's caches.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::{find_slot, jecxz, load_row_index};
use crate::abi::layout::{LIGHT_GATE, header};
use crate::abi::light::{ROWS, counter, slot};
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};
use crate::arch::x86_64::probe::saved_registers::{ENTRY_STEP, EXIT_STEP};

const SAVES: &[AsmRegister64] = &[rax, rcx, rdx];
const SAVED_BYTES: i32 = 8 * SAVES.len() as i32;

/// Saves the registers, and loads the base into `rdx`. Returns the placed label of that.
fn begin(e: &mut Emitter<'_>) -> Result<CodeLabel, IcedError> {
    let start = e.label_here()?;
    e.push_all(SAVES)?;
    e.asm.mov(rdx, e.settings.base.0)?;
    Ok(start)
}

/// ```text
/// if the gate is closed, or the thread has no tid: slow
/// slot[sp] = { tick, id }
/// restartable { if a sample is due: slow; counters[cpu][id] += STEP }
/// ```
pub(super) fn emit_entry(e: &mut Emitter<'_>, slow: CodeLabel) -> Result<CodeLabel, IcedError> {
    // A `jrcxz` reaches only 127 bytes, so there is a way out at each end.
    let [early, late] = e.labels();
    e.place(early)?;
    e.asm.jmp(late)?;
    let entry = begin(e)?;
    e.asm.movzx(ecx, byte_ptr(rdx + LIGHT_GATE))?;
    jecxz(&mut e.asm, early)?;
    // Without a tid, the thread's control block may not be the C library's, and so may have no rseq area.
    e.asm.mov(ecx, dword_ptr(e.settings.tid_offset).fs())?;
    jecxz(&mut e.asm, early)?;
    find_slot(e, rdx, ptr(rsp + (SAVED_BYTES + 16 + ENTRY_STEP)), early)?;
    e.asm.mov(eax, dword_ptr(rdx + header::TICK))?;
    e.asm.mov(dword_ptr(rcx + slot::TICK), eax)?;
    e.asm.mov(eax, dword_ptr(rsp + (SAVED_BYTES + 8)))?;
    e.asm.mov(dword_ptr(rcx + slot::PROBE), eax)?;

    let mut sequence = e.settings.rseq.map(|rseq| e.new_sequence(rseq));
    sequence.iter_mut().try_for_each(|sequence| e.begin_sequence(sequence, rcx))?;
    load_row_index(e)?;
    e.asm.mov(rcx, qword_ptr(rdx + rcx * 8 + (e.layout.light_slots() + ROWS)))?;
    e.asm.jrcxz(late)?;
    e.asm.lea(rdx, ptr(rcx + rax * 8))?;
    e.asm.movzx(ecx, byte_ptr(rdx + counter::SAMPLING_BYTE))?;
    jecxz(&mut e.asm, late)?;
    if let Some(sequence) = &mut sequence {
        e.asm.mov(rax, qword_ptr(rdx))?;
        e.asm.lea(rax, ptr(rax + counter::STEP))?;
        e.asm.mov(qword_ptr(rdx), rax)?;
        e.end_sequence(sequence)?;
    } else {
        add_atomically(e)?;
    }
    e.pop_all(SAVES)?;
    e.asm.ret_1(ENTRY_STEP + 8)?;

    sequence.into_iter().try_for_each(|sequence| e.begin_abort(sequence))?;
    e.place(late)?;
    e.pop_all(SAVES)?;
    e.asm.jmp(slow)?;
    Ok(entry)
}

/// Counts a call in the counter at `rdx`, and keeps the flags. Clobbers `rax`.
fn add_atomically(e: &mut Emitter<'_>) -> Emitted {
    e.asm.lahf()?;
    e.asm.seto(al)?;
    e.asm.lock().add(qword_ptr(rdx), counter::STEP)?;
    e.asm.add(al, 0x7f)?;
    e.asm.sahf()
}

/// `pushed` is how many bytes the stub has put below its step. Both ways out have the registers restored.
///
/// ```text
/// if slot[sp].tick is not the current one: slow
/// slot[sp].tick = 0
/// ```
fn emit_exit_with(
    e: &mut Emitter<'_>,
    pushed: i32,
    leave: impl FnOnce(&mut CodeAssembler) -> Emitted,
    slow: impl FnOnce(&mut CodeAssembler) -> Emitted,
) -> Result<CodeLabel, IcedError> {
    let [is_stale] = e.labels();
    let exit = begin(e)?;
    find_slot(e, rdx, ptr(rsp + (SAVED_BYTES + pushed + EXIT_STEP)), is_stale)?;
    e.asm.mov(rax, rcx)?;
    e.asm.movzx(ecx, word_ptr(rax + slot::TICK))?;
    e.asm.movzx(ecx, byte_ptr(rdx + rcx + e.layout.current_ticks()))?;
    jecxz(&mut e.asm, is_stale)?;
    e.asm.mov(dword_ptr(rax + slot::TICK), 0)?;
    e.pop_all(SAVES)?;
    leave(&mut e.asm)?;
    e.place(is_stale)?;
    e.pop_all(SAVES)?;
    slow(&mut e.asm)?;
    Ok(exit)
}

/// For an exit or a tail call, whose stubs leave the stack pointer in the same place.
pub(super) fn emit_exit(e: &mut Emitter<'_>, slow: CodeLabel) -> Result<CodeLabel, IcedError> {
    emit_exit_with(e, 16, |asm| asm.ret_1(EXIT_STEP + 8), |asm| asm.jmp(slow))
}

pub(super) fn emit_exit_and_return(e: &mut Emitter<'_>, slow: CodeLabel) -> Result<CodeLabel, IcedError> {
    let leave = |asm: &mut CodeAssembler| asm.lea(rsp, ptr(rsp + (EXIT_STEP + 8))).and_then(|()| asm.ret());
    emit_exit_with(e, 8, leave, |asm| asm.call(slow).and_then(|()| asm.ret()))
}
