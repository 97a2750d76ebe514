//! The light probes. A stub calls them in place of the exact ones, with the same arguments.
//!
//! Whenever a light probe can't do its job, it goes on to the exact one. So a call is never counted twice or missed.
//!
//! ```text
//! entry:  fast path --a sample is due, or something is not set up--> slow entry --> the exact entry
//! exit:   fast path --the tick has changed, or there is no stamp---> end_call --no stamp--> the exact exit or tail probe
//! ```

mod fast_path;
mod slow_entry;

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::emitter::{Emitted, Emitter, RSEQ_CPU_ID};
use super::fast_path::{EXTEND, FastPaths};
use super::record_call::CallRecorder;
use super::saved_registers::{EXIT_SAVES, SavedRegisters, probe_id};
use super::thread_table::ThreadTable;
use crate::abi::layout::{HAS_SWITCHED, PROBE_MASK, frame, header, record};
use crate::abi::light::{DIRECTORY, MIN_CAUGHT, slot, state, tick_log};

/// The light probes' labels, or their addresses.
#[derive(Clone, Copy)]
pub struct LightProbes<T> {
    pub entry: T,
    pub exit: T,
    pub tail: T,
    /// The exit probe for a site that a `ret` follows. A stub jumps to it, and it returns to the function's caller.
    pub exit_and_return: T,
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

pub(super) fn min_caught(e: &Emitter<'_>) -> u64 {
    e.settings.clock.ticks(MIN_CAUGHT).0
}

/// Jumps if `ecx` is zero. The assembler has this instruction only for 32-bit code.
fn jecxz(asm: &mut CodeAssembler, to: CodeLabel) -> Emitted {
    const ADDRESS_SIZE_PREFIX: u8 = 0x67;
    asm.db(&[ADDRESS_SIZE_PREFIX])?;
    asm.jrcxz(to)
}

/// `eax` = the lower half of the program's stack pointer, which is at `address`, and `ecx` = its index in the directory.
/// Changes no flag.
fn find_granule(e: &mut Emitter<'_>, address: AsmMemoryOperand) -> Emitted {
    e.asm.lea(eax, address)?;
    e.asm.mov(ecx, eax)?;
    e.asm.bswap(ecx)?;
    e.asm.movzx(ecx, cx)
}

/// `rcx` = the address of the slot for the program's stack pointer, which is at `address`. Jumps to `none` if there is no
/// such slot. Clobbers `rax`, and changes no flag.
fn find_slot(e: &mut Emitter<'_>, base: AsmRegister64, address: AsmMemoryOperand, none: CodeLabel) -> Emitted {
    find_granule(e, address)?;
    e.asm.mov(rcx, qword_ptr(base + rcx * 8 + (e.layout.light_slots() + DIRECTORY)))?;
    e.asm.jrcxz(none)?;
    e.asm.lea(rcx, ptr(rcx + rax))
}

/// `ecx` = the thread's index in the table of rows: its CPU or, without rseq, a part of its tid. Changes no flag.
fn load_row_index(e: &mut Emitter<'_>) -> Emitted {
    match e.settings.rseq {
        Some(rseq) => e.asm.movzx(ecx, word_ptr(rseq.offset + RSEQ_CPU_ID).fs()),
        None => e.asm.movzx(ecx, byte_ptr(e.settings.tid_offset).fs()),
    }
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
pub(super) fn count_caught(e: &mut Emitter<'_>) -> Emitted {
    find_state(e, esi)?;
    let caught = qword_ptr(state_field(e, state::CAUGHT));
    e.asm.lock().inc(caught)
}

/// Takes a tick in `edi`, and in `eax` how many have passed since. `rdi` = the time of the first later tick that the log has. Jumps to
/// `too_old` if it has none. Clobbers `rax` and `rdx`.
pub(super) fn find_first_tick(e: &mut Emitter<'_>, too_old: CodeLabel) -> Emitted {
    let ([next_level, has_level], reach) = (e.labels(), tick_log::LENGTH - 2);
    e.asm.cmp(eax, reach << ((tick_log::LEVELS - 1) * tick_log::LEVEL_SHIFT))?;
    e.asm.jae(too_old)?;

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
    e.asm.mov(rdi, qword_ptr(rbx + rdi * 8 + e.layout.tick_log()))
}

impl LightRoutines {
    pub fn new(e: &mut Emitter<'_>, threads: ThreadTable, recorder: CallRecorder) -> Self {
        Self { end_call: e.asm.create_label(), threads, recorder }
    }

    /// Returns the placed labels. None if the layout has no room for light probes.
    pub fn emit(&self, e: &mut Emitter<'_>, exact: &FastPaths) -> Result<Option<LightProbes<CodeLabel>>, IcedError> {
        if !e.layout.has_light() {
            return Ok(None);
        }
        let [slow_entry, slow_exit, slow_tail] = e.labels();
        let probes = LightProbes {
            entry: fast_path::emit_entry(e, slow_entry)?,
            exit_and_return: fast_path::emit_exit_and_return(e, slow_exit)?,
            tail: fast_path::emit_exit(e, slow_tail)?,
            exit: fast_path::emit_exit(e, slow_exit)?,
        };
        e.place(slow_entry)?;
        slow_entry::emit(e, exact.rejoin().saved)?;
        e.place(slow_exit)?;
        self.emit_slow_exit(e, record::RETURN, exact.exit_saved)?;
        e.place(slow_tail)?;
        self.emit_slow_exit(e, record::TAIL, exact.tail_saved)?;
        e.place(self.end_call)?;
        self.emit_end_call(e)?;
        Ok(Some(probes))
    }

    fn emit_slow_exit(&self, e: &mut Emitter<'_>, end: u32, exact: CodeLabel) -> Emitted {
        e.save(EXIT_SAVES)?;
        e.load_base()?;
        e.asm.mov(esi, dword_ptr(probe_id(EXIT_SAVES)))?;
        e.asm.or(esi, end << record::END_SHIFT)?;
        e.asm.push(r9)?;
        e.asm.lea(r9, ptr(rsp + 8))?;
        e.asm.call(self.end_call)?;
        e.asm.pop(r9)?;
        e.asm.jz(e.leave_exit)?;
        e.asm.jmp(exact)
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
    /// A sample that was unwound is dropped, since the next probe to see its frame may have come long after. A call that is
    /// half a tick over [`MIN_CAUGHT`] is caught half of the time, so that is where the samples stop standing for others.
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
        e.asm.cmp(rax, (min_caught(e) + e.settings.tick_period.0 / 2) as i32)?;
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
    /// if now - start >= MIN_CAUGHT: record the call
    /// ```
    fn emit_end_call(&self, e: &mut Emitter<'_>) -> Emitted {
        let [none, has_stamp, ended, done] = e.labels();
        find_slot(e, rbx, ptr(r9 + SavedRegisters::EXIT.depth()), none)?;
        e.asm.mov(edi, dword_ptr(rcx + slot::TICK))?;
        e.asm.mov(eax, esi)?;
        e.asm.and(eax, PROBE_MASK)?;
        e.asm.cmp(eax, dword_ptr(rcx + slot::PROBE))?;
        e.asm.jne(none)?;
        e.asm.mov(qword_ptr(rcx), 0)?;
        e.asm.test(edi, edi)?;
        e.asm.jnz(has_stamp)?;
        e.place(none)?;
        e.asm.test(rsp, rsp)?;
        e.asm.ret()?;

        // edi = the stamp's tick, and eax = how many have passed since.
        e.place(has_stamp)?;
        find_state(e, esi)?;
        e.asm.mov(eax, dword_ptr(rbx + header::TICK))?;
        e.asm.mov(edx, eax)?;
        e.asm.sub(edx, dword_ptr(state_field(e, state::SINCE)))?;
        e.asm.sub(eax, edi)?;
        e.asm.jz(done)?;
        e.asm.cmp(eax, edx)?;
        e.asm.ja(done)?;
        e.asm.cmp(dword_ptr(rbx + HAS_SWITCHED), 0)?;
        e.asm.jne(ended)?;
        find_first_tick(e, ended)?;

        // Only a thread that may read the clock has a top.
        e.asm.call(self.threads.find_or_create_top)?;
        e.asm.jc(ended)?;
        e.read_clock()?;
        e.asm.sub(rax, rdi)?;
        e.asm.cmp(rax, min_caught(e) as i32)?;
        e.asm.jl(ended)?;
        e.asm.push(rcx)?;
        count_caught(e)?;
        e.asm.pop(rcx)?;
        e.asm.or(esi, record::CAUGHT)?;
        e.asm.call(self.recorder.subroutine)?;
        e.place(ended)?;
        e.asm.cmp(eax, eax)?;
        e.place(done)?;
        e.asm.ret()
    }
}
