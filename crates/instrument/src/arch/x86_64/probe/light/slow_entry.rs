//! The light entry for a call that the fast path has not counted. It sets up what was missing, picks the samples, and
//! always goes on to the exact probe.

use iced_x86::code_asm::*;

use super::{find_granule, find_state, load_row_index, state_field};
use crate::abi::layout::{LIGHT_GATE, TAKEN_CHUNKS, frame};
use crate::abi::light::{CHUNKS, DIRECTORY, GRANULE, OWNERS, ROWS, counter, gate, state};
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};
use crate::arch::x86_64::probe::saved_registers::{ENTRY_SAVES, SavedRegisters, probe_id};

/// `exact` is where the exact entry has saved its registers.
///
/// ```text
/// if the stack has no chunk here: take one
/// else:
///     slot[sp] = 0
///     if another stack has the chunk: give it up
///     open the gate, unless something bars that
///     rows[cpu] = that CPU's counters
///     if the function has had its first calls, and a sample is due: count the call; id |= SAMPLED
/// ```
pub(super) fn emit(e: &mut Emitter<'_>, exact: CodeLabel) -> Emitted {
    let [no_chunk, is_own, is_open, is_warm] = e.labels();
    let stack_pointer = ptr(rsp + SavedRegisters::EXIT.depth());
    let entry = qword_ptr(rbx + rcx * 8 + (e.layout.light_slots() + DIRECTORY));
    let owner = dword_ptr(rbx + rcx * 4 + (e.layout.light_slots() + OWNERS));
    e.save(ENTRY_SAVES)?;
    e.load_base()?;
    e.skip_untraced_child(exact)?;
    e.asm.lea(rdx, stack_pointer)?;
    find_granule(e, ptr(rdx))?;
    e.asm.shr(rdx, 32)?;
    e.asm.inc(edx)?;
    // The entry is read only once, since another thread may clear it.
    e.asm.push(rsi)?;
    e.asm.mov(rsi, entry)?;
    e.asm.test(rsi, rsi)?;
    e.asm.lea(rax, ptr(rax + rsi))?;
    e.asm.pop(rsi)?;
    e.asm.jz(no_chunk)?;
    e.asm.mov(qword_ptr(rax), 0)?;
    e.asm.cmp(owner, edx)?;
    e.asm.je(is_own)?;
    e.asm.mov(entry, 0)?;
    e.asm.jmp(exact)?;

    e.place(is_own)?;
    e.asm.mov(rax, qword_ptr(rbx + LIGHT_GATE))?;
    e.asm.cmp(rax, gate::OPEN)?;
    e.asm.je(is_open)?;
    e.asm.ja(exact)?;
    e.asm.mov(edx, gate::OPEN)?;
    e.asm.lock().cmpxchg(qword_ptr(rbx + LIGHT_GATE), rdx)?;
    e.asm.jne(exact)?;
    e.place(is_open)?;
    e.load_tid(eax)?;
    e.asm.jz(exact)?;
    e.asm.mov(eax, dword_ptr(probe_id(ENTRY_SAVES)))?;
    find_state(e, eax)?;
    let warm_up = dword_ptr(state_field(e, state::WARM_UP));
    e.asm.cmp(warm_up, state::WARM_UP_CALLS)?;
    e.asm.jae(is_warm)?;
    e.asm.lock().inc(warm_up)?;
    e.asm.jmp(exact)?;
    e.place(is_warm)?;
    count_sample(e, exact)?;

    // Only the stack that becomes the entry's owner gets a chunk, and only once.
    let taken = dword_ptr(rbx + TAKEN_CHUNKS);
    e.place(no_chunk)?;
    e.asm.cmp(taken, e.layout.light_chunks)?;
    e.asm.jae(exact)?;
    e.asm.xor(eax, eax)?;
    e.asm.cmp(owner, eax)?;
    e.asm.jne(exact)?;
    e.asm.lock().cmpxchg(owner, edx)?;
    e.asm.jne(exact)?;
    e.asm.mov(edx, 1)?;
    e.asm.lock().xadd(taken, edx)?;
    e.asm.cmp(edx, e.layout.light_chunks)?;
    e.asm.jae(exact)?;
    e.asm.shl(edx, GRANULE.ilog2())?;
    e.asm.lea(rdx, ptr(rbx + rdx + (e.layout.light_slots() + CHUNKS)))?;
    e.asm.lea(eax, stack_pointer)?;
    e.asm.and(eax, -(GRANULE as i32))?;
    e.asm.sub(rdx, rax)?;
    e.asm.mov(entry, rdx)?;
    e.asm.jmp(exact)
}

/// Counts the call as a sample if one is due, and always jumps to `exact`.
fn count_sample(e: &mut Emitter<'_>, exact: CodeLabel) -> Emitted {
    let [has_row] = e.labels();
    let id = dword_ptr(probe_id(ENTRY_SAVES));
    let mut sequence = e.settings.rseq.map(|rseq| e.new_sequence(rseq));
    if let Some(sequence) = &mut sequence {
        e.begin_sequence(sequence, rax)?;
    }
    load_row_index(e)?;
    e.asm.lea(rdx, ptr(rbx + rcx * 8 + (e.layout.light_slots() + ROWS)))?;
    if sequence.is_some() {
        e.asm.cmp(ecx, e.layout.shards)?;
        e.asm.jae(exact)?;
    }
    e.asm.mov(rax, qword_ptr(rdx))?;
    e.asm.test(rax, rax)?;
    e.asm.jnz(has_row)?;
    e.asm.and(ecx, e.layout.shards - 1)?;
    e.asm.shl(rcx, (8 * e.layout.probes).ilog2())?;
    e.asm.mov(rax, e.settings.base.0 + e.layout.light_counters(0))?;
    e.asm.add(rax, rcx)?;
    e.asm.mov(qword_ptr(rdx), rax)?;
    e.place(has_row)?;
    e.asm.mov(ecx, id)?;
    e.asm.cmp(byte_ptr(rax + rcx * 8 + counter::SAMPLING_BYTE), 0)?;
    e.asm.jne(exact)?;
    if let Some(sequence) = &mut sequence {
        e.asm.add(qword_ptr(rax + rcx * 8), counter::STEP)?;
        e.end_sequence(sequence)?;
    } else {
        e.asm.lock().add(qword_ptr(rax + rcx * 8), counter::STEP)?;
    }
    e.asm.or(id, frame::SAMPLED)?;
    e.asm.jmp(exact)?;
    sequence.map_or(Ok(()), |sequence| e.begin_abort(sequence).and_then(|()| e.asm.jmp(exact)))
}
