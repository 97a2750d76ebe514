//! The light probes. Their fast paths are [`blocks`] of code for each function. The routines here do the rest: they set up
//! slots and counters, hand the sampled calls to the exact probes, and record the calls that are caught.
//!
//! Whenever a light probe can't do its job, the exact one times the call. So a call is never counted twice or missed.

mod blocks;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::emitter::{Emitted, Emitter};
use super::record_call::CallRecorder;
use super::saved_registers::{ENTRY_SAVES, EXIT_SAVES, SavedRegisters, probe_id};
use super::slow_path::EXTEND;
use super::thread_table::ThreadTable;
use crate::abi::layout::{HAS_SWITCHED, PROBE_MASK, TAKEN_CHUNKS, TCB_SHARERS, frame, header, record};
use crate::abi::light::{CHUNKS, DIRECTORY, GRANULE, KEY_BIAS, ROWS, counter, state, tick_log};
use crate::probe::ProbeSettings;

pub use blocks::{LightTemplates, MAX_ENTRY_BLOCK, MAX_EXIT_BLOCK};

/// The placed labels of the routines that blocks call, in the same way as the exact probes.
pub(super) struct LightEntryPoints {
    entry: CodeLabel,
    exit: CodeLabel,
    tail: CodeLabel,
}

#[derive(Clone, Copy)]
pub(super) struct LightRoutines {
    /// A subroutine: ends the light call that has the probe's stack pointer in `r9`, and the id and the end in `esi`. It
    /// sets the zero flag if there is such a call, and may then have clobbered what `record_call` does. If not, it
    /// has clobbered only `rax`, `rcx`, `rdx` and `rdi`.
    end_call: CodeLabel,
    threads: ThreadTable,
    recorder: CallRecorder,
}

/// The address of the light probes' private memory.
fn private_base(settings: &ProbeSettings) -> u64 {
    settings.base.0 + settings.layout.shared_size()
}

/// Jumps if `ecx` is zero. The assembler has this instruction only for 32-bit code.
fn jecxz(asm: &mut CodeAssembler, to: CodeLabel) -> Emitted {
    const ADDRESS_SIZE_PREFIX: u8 = 0x67;
    asm.db(&[ADDRESS_SIZE_PREFIX])?;
    asm.jrcxz(to)
}

/// `rcx` = the index in the directory for the key in `rax`. Changes no flag.
fn directory_index(e: &mut Emitter<'_>) -> Emitted {
    e.asm.lea(ecx, ptr(rax * 8))?;
    e.asm.bswap(ecx)?;
    e.asm.movzx(ecx, cx)
}

/// Turns the key in `rax` into its slot, `[rdx + rax + CHUNKS]`, or jumps to `none`. Clobbers `rcx`, and changes no flag.
fn find_slot(e: &mut Emitter<'_>, none: CodeLabel) -> Emitted {
    let [found] = e.labels();
    e.asm.mov(rdx, private_base(e.settings))?;
    directory_index(e)?;
    e.asm.mov(rcx, qword_ptr(rdx + rcx * 8 + DIRECTORY))?;
    e.asm.lea(rax, ptr(rax + rcx))?;
    e.asm.lea(rcx, ptr(rax * 8))?;
    e.asm.bswap(rcx)?;
    jecxz(&mut e.asm, found)?;
    e.asm.jmp(none)?;
    e.place(found).map(drop)
}

/// `ecx` = the thread's index in the table of rows: its CPU or, without rseq, a part of its tid. Changes no flag.
fn load_row_index(e: &mut Emitter<'_>) -> Emitted {
    match e.settings.rseq {
        Some(rseq) => e.asm.movzx(ecx, word_ptr(rseq.offset + super::emitter::RSEQ_CPU_ID).fs()),
        None => e.asm.movzx(ecx, byte_ptr(e.settings.tid_offset).fs()),
    }
}

/// The key of the call whose probe has this stack pointer.
fn key(stack_pointer: AsmRegister64) -> AsmMemoryOperand {
    ptr(stack_pointer + (SavedRegisters::EXIT.depth() + KEY_BIAS))
}

/// A field of the [`state`] whose offset in their table is in `rcx`.
fn state_field(e: &Emitter<'_>, field: i32) -> AsmMemoryOperand {
    rbx + rcx + (e.layout.light_states() + field)
}

/// `rcx` = the offset of the [`state`] of the probe in `id`.
fn find_state(e: &mut Emitter<'_>, id: AsmRegister32) -> Emitted {
    e.asm.mov(ecx, id)?;
    e.asm.and(ecx, e.layout.probes - 1)?;
    e.asm.shl(ecx, state::SIZE.ilog2())
}

/// Counts a long call of the probe in `esi`, which is about to go into that probe's own histogram. Clobbers `rcx`.
fn count_caught(e: &mut Emitter<'_>) -> Emitted {
    find_state(e, esi)?;
    let caught = qword_ptr(state_field(e, state::CAUGHT));
    e.asm.lock().inc(caught)
}

impl LightRoutines {
    pub fn new(e: &mut Emitter<'_>, threads: ThreadTable, recorder: CallRecorder) -> Self {
        Self { end_call: e.asm.create_label(), threads, recorder }
    }

    /// `exact_entry` and `slow_exit` are where the exact probes go on once they have saved their registers. None if the
    /// layout has no room for light probes.
    pub fn emit(
        &self,
        e: &mut Emitter<'_>,
        exact_entry: CodeLabel,
        slow_exit: CodeLabel,
    ) -> Result<Option<LightEntryPoints>, IcedError> {
        if !e.layout.has_light() {
            return Ok(None);
        }
        let entry = e.label_here()?;
        emit_entry(e, exact_entry)?;
        let exit = e.label_here()?;
        self.emit_exit(e, record::RETURN, slow_exit)?;
        let tail = e.label_here()?;
        self.emit_exit(e, record::TAIL, slow_exit)?;
        e.place(self.end_call)?;
        self.emit_end_call(e)?;
        Ok(Some(LightEntryPoints { entry, exit, tail }))
    }

    /// For a call whose slot has its id, and an older tick.
    fn emit_exit(&self, e: &mut Emitter<'_>, end: u32, slow_exit: CodeLabel) -> Emitted {
        e.save(EXIT_SAVES)?;
        e.load_base()?;
        e.asm.mov(esi, dword_ptr(probe_id(EXIT_SAVES)))?;
        e.asm.or(esi, end << record::END_SHIFT)?;
        e.asm.push(r9)?;
        e.asm.lea(r9, ptr(rsp + 8))?;
        e.asm.call(self.end_call)?;
        e.asm.pop(r9)?;
        e.asm.jz(e.leave_exit)?;
        e.asm.mov(esi, end << record::END_SHIFT)?;
        e.asm.jmp(slow_exit)
    }

    /// For the slow exit, which has found no frame: the function may have been light when the call began. Jumps to `done`
    /// if it was. A light call ends at any tail call.
    pub fn end_call_without_frame(
        &self,
        e: &mut Emitter<'_>,
        id: AsmMemoryOperand,
        end: AsmMemoryOperand,
        done: CodeLabel,
    ) -> Emitted {
        if !e.layout.has_light() {
            return Ok(());
        }
        e.asm.mov(esi, end)?;
        e.asm.mov(eax, record::TAIL << record::END_SHIFT)?;
        e.asm.cmp(esi, EXTEND << record::END_SHIFT)?;
        e.asm.cmove(esi, eax)?;
        e.asm.or(esi, id)?;
        e.asm.call(self.end_call)?;
        e.asm.jz(done)
    }

    /// For a frame that has been popped, with the registers of the slow paths, its tag in `esi` and its start in `rdi`.
    /// Jumps to `done` if it was a sample, unless that is long enough to be recorded as any exact call is.
    ///
    /// A sample that was unwound is dropped, since the next probe to see its frame may have come long after. A call of
    /// one and a half ticks is caught half of the time, so that is where the samples stop standing for others.
    pub fn end_sample(&self, e: &mut Emitter<'_>, done: CodeLabel) -> Emitted {
        if !e.layout.has_light() {
            return Ok(());
        }
        let [long, is_exact] = e.labels();
        e.asm.test(esi, frame::SAMPLED)?;
        e.asm.jz(is_exact)?;
        e.asm.cmp(r13d, record::UNWOUND << record::END_SHIFT)?;
        e.asm.je(done)?;
        e.asm.mov(rax, r10)?;
        e.asm.sub(rax, rdi)?;
        e.asm.cmp(rax, (e.settings.tick_period.0 * 3 / 2) as i32)?;
        e.asm.jae(long)?;
        e.asm.and(esi, e.layout.probes - 1)?;
        e.asm.call(self.recorder.count_sample)?;
        e.asm.jmp(done)?;
        e.place(long)?;
        e.asm.push(rcx)?;
        count_caught(e)?;
        e.asm.pop(rcx)?;
        e.place(is_exact).map(drop)
    }

    /// ```text
    /// stamp = slot[sp]; if stamp.id != id: no such call
    /// slot[sp] = 0
    /// if stamp.tick is from before the function became light: no such call
    /// start = the time of the first tick after stamp.tick that the log has
    /// if now - start >= the period: record the call
    /// ```
    fn emit_end_call(&self, e: &mut Emitter<'_>) -> Emitted {
        let [none, next_level, has_level, ended, done] = e.labels();
        let reach = tick_log::LENGTH - 2;
        e.asm.lea(rax, key(r9))?;
        find_slot(e, none)?;
        e.asm.mov(rdi, qword_ptr(rdx + rax + CHUNKS))?;
        e.asm.not(rdi)?;
        e.asm.mov(ecx, esi)?;
        e.asm.and(ecx, PROBE_MASK)?;
        e.asm.cmp(edi, ecx)?;
        e.asm.jne(done)?;
        e.asm.mov(qword_ptr(rdx + rax + CHUNKS), 0)?;
        // edi = the stamp's tick, and eax = how many have passed since.
        e.asm.shr(rdi, 32)?;
        find_state(e, esi)?;
        e.asm.mov(eax, dword_ptr(rbx + header::TICK + 4))?;
        e.asm.mov(edx, eax)?;
        e.asm.sub(edx, dword_ptr(state_field(e, state::SINCE)))?;
        e.asm.sub(eax, edi)?;
        e.asm.jz(done)?;
        e.asm.cmp(eax, edx)?;
        e.asm.ja(done)?;
        e.asm.cmp(dword_ptr(rbx + HAS_SWITCHED), 0)?;
        e.asm.jne(ended)?;
        e.asm.cmp(eax, reach << ((tick_log::LEVELS - 1) * tick_log::LEVEL_SHIFT))?;
        e.asm.jae(ended)?;

        e.asm.inc(edi)?;
        e.asm.xor(edx, edx)?;
        e.place(next_level)?;
        e.asm.cmp(eax, reach)?;
        e.asm.jb(has_level)?;
        e.asm.add(edi, (1 << tick_log::LEVEL_SHIFT) - 1)?;
        e.asm.shr(edi, tick_log::LEVEL_SHIFT)?;
        e.asm.shr(eax, tick_log::LEVEL_SHIFT)?;
        e.asm.add(edx, tick_log::LENGTH)?;
        e.asm.jmp(next_level)?;
        e.place(has_level)?;
        e.asm.and(edi, tick_log::LENGTH - 1)?;
        e.asm.add(edi, edx)?;
        e.asm.mov(rdi, qword_ptr(rbx + rdi * 8 + e.layout.tick_log()))?;

        // Only a thread that may read the clock has a top.
        e.asm.call(self.threads.find_or_create_top)?;
        e.asm.jc(ended)?;
        e.read_clock()?;
        e.asm.sub(rax, rdi)?;
        e.asm.cmp(rax, e.settings.tick_period.0 as i32)?;
        e.asm.jl(ended)?;
        e.asm.push(rcx)?;
        count_caught(e)?;
        e.asm.pop(rcx)?;
        e.asm.or(esi, record::CAUGHT)?;
        e.asm.call(self.recorder.subroutine)?;
        e.place(ended)?;
        e.asm.cmp(eax, eax)?;
        e.place(done)?;
        e.asm.ret()?;
        e.place(none)?;
        e.asm.test(rsp, rsp)?;
        e.asm.ret()
    }
}

/// For a call that the entry's block has not counted. It always goes on to the exact probe.
///
/// ```text
/// if the stack has no chunk here: take one
/// else:
///     slot[sp] = 0
///     rows[cpu] = that CPU's counters
///     if nothing bars it, the function has had its first calls, and a sample is due: count the call; id |= SAMPLED
/// ```
fn emit_entry(e: &mut Emitter<'_>, exact: CodeLabel) -> Emitted {
    let [no_chunk, is_warm] = e.labels();
    let id = dword_ptr(probe_id(ENTRY_SAVES));
    e.save(ENTRY_SAVES)?;
    e.load_base()?;
    e.skip_untraced_child(exact)?;
    e.asm.lea(rax, key(rsp))?;
    find_slot(e, no_chunk)?;
    e.asm.mov(qword_ptr(rdx + rax + CHUNKS), 0)?;
    e.asm.cmp(qword_ptr(rbx + TCB_SHARERS), 0)?;
    e.asm.jne(exact)?;
    e.load_tid(eax)?;
    e.asm.jz(exact)?;
    e.asm.mov(eax, id)?;
    find_state(e, eax)?;
    let warm_up = dword_ptr(state_field(e, state::WARM_UP));
    e.asm.cmp(warm_up, state::WARM_UP_CALLS)?;
    e.asm.jae(is_warm)?;
    e.asm.lock().inc(warm_up)?;
    e.asm.jmp(exact)?;
    e.place(is_warm)?;
    count_sample(e, exact)?;
    e.place(no_chunk)?;
    take_chunk(e, exact)
}

/// Takes the private base in `rdx`, and always jumps to `exact`.
fn count_sample(e: &mut Emitter<'_>, exact: CodeLabel) -> Emitted {
    let [has_row] = e.labels();
    let id = dword_ptr(probe_id(ENTRY_SAVES));
    let mut sequence = e.settings.rseq.map(|rseq| e.new_sequence(rseq));
    if let Some(sequence) = &mut sequence {
        e.begin_sequence(sequence, rax)?;
    }
    load_row_index(e)?;
    e.asm.lea(rdx, ptr(rdx + rcx * 8 + ROWS))?;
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

/// Gives the probe's granule a chunk, unless none is left or another granule has its entry in the directory. Takes the
/// private base in `rdx`, and always jumps to `exact`.
fn take_chunk(e: &mut Emitter<'_>, exact: CodeLabel) -> Emitted {
    let taken = dword_ptr(rbx + TAKEN_CHUNKS);
    e.asm.lea(rax, key(rsp))?;
    directory_index(e)?;
    e.asm.lea(rdx, ptr(rdx + rcx * 8 + DIRECTORY))?;
    e.asm.cmp(qword_ptr(rdx), 0)?;
    e.asm.jne(exact)?;
    e.asm.cmp(taken, e.layout.light_chunks)?;
    e.asm.jae(exact)?;
    e.asm.mov(ecx, 1)?;
    e.asm.lock().xadd(taken, ecx)?;
    e.asm.cmp(ecx, e.layout.light_chunks)?;
    e.asm.jae(exact)?;
    e.asm.shl(ecx, GRANULE.ilog2())?;
    e.asm.and(rax, -(GRANULE as i32))?;
    e.asm.sub(rcx, rax)?;
    e.asm.xor(eax, eax)?;
    e.asm.lock().cmpxchg(qword_ptr(rdx), rcx)?;
    e.asm.jmp(exact)
}
