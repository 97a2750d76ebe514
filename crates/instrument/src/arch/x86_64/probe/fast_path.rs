//! The probes' fast paths, for when the top frame of the thread's shadow stack is the one that they expect. Anything
//! else goes to the slow paths.
//!
//! A frame is valid only while its `SP` field is set. That field is written last in a push and cleared first in a pop,
//! so a signal handler that runs in between sees an empty frame, and steps over it.

use iced_x86::code_asm::*;

use super::emitter::{Emitted, Emitter};
use super::record_call::CallRecorder;
use super::saved_registers::{ENTRY_SAVES, ENTRY_STEP, EXIT_SAVES, EXIT_STEP, SavedRegisters, probe_id};
use super::thread_table::{load_top, slot_top};
use crate::abi::layout::{MAX_CHAIN_DEPTH, MODULE_TABLE, PROBE_MASK, frame, module_entry, record};
use crate::probe::ModuleCode;

/// A frame at most this far above the stack pointer is taken for the caller's.
pub(super) const MAX_CALLER_DISTANCE: i32 = 64 << 10;
/// Passed to the slow exit in place of an end: the call has jumped to traced code, and goes on.
pub(super) const EXTEND: u32 = 3;

/// Where the slow entry and the light one come to the entry probe.
#[derive(Clone, Copy)]
pub(super) struct FastEntryLabels {
    /// Just after the registers are saved and the base is loaded.
    pub saved: CodeLabel,
    /// Pushes the frame at `ecx` with the tag in `edx`, for the thread slot whose offset is in `rax`.
    pub push_frame: CodeLabel,
    /// Returns to the stub.
    pub leave: CodeLabel,
}

pub(super) struct FastPaths {
    module: ModuleCode,
    recorder: CallRecorder,
    slow_entry: CodeLabel,
    slow_exit: CodeLabel,
    rejoin: FastEntryLabels,
    /// Where the exit and the tail probe have saved their registers.
    pub exit_saved: CodeLabel,
    pub tail_saved: CodeLabel,
}

impl FastPaths {
    pub fn new(
        e: &mut Emitter<'_>,
        module: ModuleCode,
        slow_entry: CodeLabel,
        slow_exit: CodeLabel,
        recorder: CallRecorder,
    ) -> Self {
        let [saved, push_frame, leave, exit_saved, tail_saved] = e.labels();
        Self {
            module,
            recorder,
            slow_entry,
            slow_exit,
            rejoin: FastEntryLabels { saved, push_frame, leave },
            exit_saved,
            tail_saved,
        }
    }

    /// Where the slow entry and the light one come to the entry probe.
    pub fn rejoin(&self) -> FastEntryLabels {
        self.rejoin
    }

    /// The entry probe.
    ///
    /// ```text
    /// slot = thread_table[tid]; top = slot.top
    /// if slot.key != tid or top.tid != tid or top is the last of its page: slow
    /// if top.sp == sp and top is EXTENDED: id |= CHAINED
    /// else if top.sp is not a little above sp: slow
    /// slot.top = ++top
    /// *top = { id, now, sp }
    /// ```
    pub fn emit_entry(&self, e: &mut Emitter<'_>) -> Emitted {
        let [grow, not_below] = e.labels();
        let slow = self.slow_entry;
        e.save(ENTRY_SAVES)?;
        e.load_base()?;
        e.place(self.rejoin.saved)?;
        load_top(e, (rax, eax), slow)?;
        e.asm.cmp(dword_ptr(e.frame(rcx, frame::TID)), edx)?;
        e.asm.jne(slow)?;
        e.asm.mov(rdx, qword_ptr(e.frame(rcx, frame::SP)))?;
        e.asm.sub(rdx, rsp)?;
        e.asm.dec(rdx)?;
        e.asm.cmp(rdx, MAX_CALLER_DISTANCE)?;
        e.asm.jae(not_below)?;
        e.asm.mov(edx, dword_ptr(probe_id(ENTRY_SAVES)))?;
        e.place(grow)?;
        e.asm.add(ecx, frame::SIZE)?;
        e.asm.test(ecx, 0xfff)?;
        e.asm.jz(slow)?;

        e.place(self.rejoin.push_frame)?;
        e.asm.mov(slot_top(rax), ecx)?;
        e.asm.mov(dword_ptr(e.frame(rcx, frame::TAG)), edx)?;
        e.read_clock()?;
        e.asm.mov(qword_ptr(e.frame(rcx, frame::START)), rax)?;
        e.asm.mov(qword_ptr(e.frame(rcx, frame::SP)), rsp)?;
        e.place(self.rejoin.leave)?;
        e.leave(ENTRY_SAVES, ENTRY_STEP)?;

        e.place(not_below)?;
        e.asm.inc(rdx)?;
        e.asm.jnz(slow)?;
        e.asm.test(dword_ptr(e.frame(rcx, frame::TAG)), frame::EXTENDED)?;
        e.asm.jz(slow)?;
        e.asm.mov(edx, dword_ptr(probe_id(ENTRY_SAVES)))?;
        e.asm.or(edx, frame::CHAINED)?;
        e.asm.jmp(grow)
    }

    /// The exit probe: pops the call's frame and records the call.
    pub fn emit_exit(&self, e: &mut Emitter<'_>) -> Emitted {
        let [slow] = e.labels();
        e.save(EXIT_SAVES)?;
        e.place(self.exit_saved)?;
        pop_frame(e, slow)?;
        let result = rsp + SavedRegisters::FOR_RING.offset(rax).unwrap_or_default();
        self.recorder.record_call(e, result, |e| e.leave(EXIT_SAVES, EXIT_STEP))?;
        e.place(slow)?;
        self.jump_to_slow_exit(e, record::RETURN)
    }

    /// The tail probe, which runs before a jump out of the function. The target's module has a bitmap that says whether
    /// the target is traced.
    ///
    /// ```text
    /// if the jump's target is not traced: end the call
    /// else if top.sp == sp and top.id == id and the stack is not too deep: top.tag |= EXTENDED
    /// else: slow
    /// ```
    pub fn emit_tail(&self, e: &mut Emitter<'_>) -> Emitted {
        let [look_up, other_module, next_module, in_module, untraced, slow_end, slow_extend] = e.labels();
        e.save(EXIT_SAVES)?;
        e.load_base()?;
        e.place(self.tail_saved)?;
        e.asm.mov(rax, qword_ptr(probe_id(EXIT_SAVES) + 8))?;
        e.asm.mov(rcx, self.module.start.0.wrapping_neg())?;
        e.asm.add(rcx, rax)?;
        e.asm.cmp(rcx, self.module.length as i32)?;
        e.asm.jae(other_module)?;
        e.asm.mov(rdx, self.module.bitmap.0)?;

        e.place(look_up)?;
        e.asm.mov(esi, ecx)?;
        e.asm.shr(esi, 5)?;
        e.asm.mov(esi, dword_ptr(rdx + rsi * 4))?;
        e.asm.bt(esi, ecx)?;
        e.asm.jnc(untraced)?;
        load_top(e, (rdi, edi), slow_extend)?;
        e.asm.cmp(qword_ptr(e.frame(rcx, frame::SP)), rsp)?;
        e.asm.jne(slow_extend)?;
        e.asm.mov(esi, dword_ptr(e.frame(rcx, frame::TAG)))?;
        e.asm.and(esi, PROBE_MASK)?;
        e.asm.cmp(esi, dword_ptr(probe_id(EXIT_SAVES)))?;
        e.asm.jne(slow_extend)?;
        e.load_depth(esi)?;
        e.asm.cmp(esi, MAX_CHAIN_DEPTH)?;
        e.asm.jae(slow_extend)?;
        e.asm.or(dword_ptr(e.frame(rcx, frame::TAG)), frame::EXTENDED)?;
        e.place(e.leave_exit)?;
        e.leave(EXIT_SAVES, EXIT_STEP)?;

        // The table of modules is private to the process, so its addresses can be trusted.
        e.place(other_module)?;
        e.asm.lea(rdx, ptr(rbx + (MODULE_TABLE - module_entry::SIZE)))?;
        e.place(next_module)?;
        e.asm.add(rdx, module_entry::SIZE)?;
        e.asm.mov(rcx, rax)?;
        e.asm.sub(rcx, qword_ptr(rdx + module_entry::START))?;
        e.asm.cmp(rcx, qword_ptr(rdx + module_entry::LENGTH))?;
        e.asm.jb(in_module)?;
        e.asm.cmp(qword_ptr(rdx + module_entry::START), 0)?;
        e.asm.jne(next_module)?;

        e.place(untraced)?;
        pop_frame(e, slow_end)?;
        e.asm.or(esi, record::TAIL << record::END_SHIFT)?;
        e.asm.call(self.recorder.subroutine)?;
        e.asm.jmp(e.leave_exit)?;

        e.place(in_module)?;
        e.asm.mov(rdx, qword_ptr(rdx + module_entry::BITMAP))?;
        e.asm.jmp(look_up)?;

        e.place(slow_end)?;
        self.jump_to_slow_exit(e, record::TAIL)?;
        e.place(slow_extend)?;
        self.jump_to_slow_exit(e, EXTEND)
    }

    /// `end` is how the call ends, as a ring record has it, or [`EXTEND`].
    fn jump_to_slow_exit(&self, e: &mut Emitter<'_>, end: u32) -> Emitted {
        e.asm.mov(esi, end << record::END_SHIFT)?;
        e.asm.jmp(self.slow_exit)
    }
}

/// Pops the top frame, and sets up the arguments of [`CallRecorder::record_call`]. It reads the clock only after the
/// check of the slot's key, because reading it may kill a thread whose key has flags.
///
/// ```text
/// slot = thread_table[tid]; top = slot.top
/// if slot.key != tid or top.sp != sp or top.tag != id: slow
/// top.sp = 0
/// slot.top = top - 1
/// ```
fn pop_frame(e: &mut Emitter<'_>, slow: CodeLabel) -> Emitted {
    e.load_base()?;
    load_top(e, (rdi, edi), slow)?;
    e.asm.cmp(qword_ptr(e.frame(rcx, frame::SP)), rsp)?;
    e.asm.jne(slow)?;
    e.asm.mov(esi, dword_ptr(probe_id(EXIT_SAVES)))?;
    e.asm.cmp(dword_ptr(e.frame(rcx, frame::TAG)), esi)?;
    e.asm.jne(slow)?;
    e.read_clock()?;
    e.asm.mov(rdx, rdi)?;
    e.asm.mov(rdi, qword_ptr(e.frame(rcx, frame::START)))?;
    e.asm.mov(qword_ptr(e.frame(rcx, frame::SP)), 0)?;
    e.asm.sub(ecx, frame::SIZE)?;
    e.asm.and(ecx, e.layout.stack_bytes() - 1)?;
    e.asm.mov(slot_top(rdx), ecx)?;
    e.asm.sub(rax, rdi)
}
