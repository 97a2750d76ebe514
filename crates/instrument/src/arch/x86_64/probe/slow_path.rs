//! The probes' slow paths, for when the top frame is not the one that they expect: at a thread's first call, at the
//! edge of a stack page, above frames that an exception or `longjmp` left behind, and on another stack.
//!
//! No probe sees an exception or a switch of stacks, so these paths compare each frame's stack pointer with the
//! probe's. At an entry, where the stack grows downwards:
//!
//! ```text
//!                             a frame here is
//!                             on a higher stack: stepped over
//! sp + MAX_CALLER_DISTANCE -
//!                             the caller
//! sp                       -
//!                             dead, and ended as unwound: the new call is about to use this memory
//! sp - DEAD_BELOW          -
//!                             perhaps alive on another stack: kept, unless there is more evidence
//! ```
//!
//! | Register | Holds, throughout these paths |
//! |---|---|
//! | `r8` | the address of the thread's slot in the thread table |
//! | `r9` | the probe's stack pointer |
//! | `r10` | the time |
//! | `r11d` | the depth to pop to |
//! | `r12` | the thread's pid/tid word |
//! | `r13d` | how the popped calls have ended, as a ring record has it |
//! | `ebp` | a bound on each loop, because the links between pages can't be trusted |

use iced_x86::code_asm::*;

use super::actions::ActionRoutines;
use super::coroutines::{ANOTHER_STACK, Coroutines};
use super::emitter::{Emitted, Emitter};
use super::fast_path::{EXTEND, FastEntryLabels, MAX_CALLER_DISTANCE};
use super::histogram::count_untimed;
use super::light::LightRoutines;
use super::record_call::CallRecorder;
use super::saved_registers::{ENTRY_SAVES, ENTRY_STEP, EXIT_SAVES, probe_id};
use super::shadow_stack::{MAX_STEPS, ShadowStack, load_previous, walk};
use super::thread_table::{load_slot_offset, thread_state};
use crate::abi::layout::{HAS_PARKED, HAS_SWITCHED, MAX_CHAIN_DEPTH, PROBE_MASK, frame, record};
use crate::probe::ModuleCode;

/// A frame at most this far below the stack pointer is dead: the new call is about to use that memory. A frame further
/// off may be alive on another stack, such as the one that a signal handler interrupted.
const DEAD_BELOW: i32 = 4 << 10;
/// A caller less than this far above the stack pointer leaves no room for a signal frame in between.
const CLOSE_CALLER: i32 = 1 << 10;
/// Replaces [`DEAD_BELOW`] if the caller is that close. It reaches far enough to find the frames of a signal handler
/// that left by `siglongjmp`.
const DEAD_BELOW_CLOSE_CALLER: i32 = 15 << 10;
/// The opcode and the length of `call rel32`.
const DIRECT_CALL: (u32, i32) = (0xe8, 5);

/// In place of a depth to pop to: no frame is dead.
const NO_DEPTH: u32 = u32::MAX;

const SAVES: &[AsmRegister64] = &[rbp, r8, r9, r10, r11, r12, r13, r14];

pub(super) struct SlowPaths<'a> {
    /// The entry probe jumps here with its registers saved.
    pub entry: CodeLabel,
    /// The exit and tail probes jump here with their registers saved, and the call's end in `esi`.
    pub exit: CodeLabel,
    pop_to: CodeLabel,
    abandon_stack: CodeLabel,
    module: ModuleCode,
    stack: ShadowStack,
    coroutines: Coroutines,
    light: LightRoutines,
    actions: &'a ActionRoutines<'a>,
    recorder: CallRecorder,
}

impl<'a> SlowPaths<'a> {
    pub fn new(
        e: &mut Emitter<'_>,
        module: ModuleCode,
        stack: ShadowStack,
        coroutines: Coroutines,
        recorder: CallRecorder,
        light: LightRoutines,
        actions: &'a ActionRoutines<'a>,
    ) -> Self {
        let [entry, exit, pop_to, abandon_stack] = e.labels();
        Self { entry, exit, pop_to, abandon_stack, module, stack, coroutines, light, actions, recorder }
    }

    pub fn emit(&self, e: &mut Emitter<'_>, fast: FastEntryLabels) -> Emitted {
        e.place(self.entry)?;
        self.emit_entry(e, fast)?;
        self.stack.emit(e)?;
        e.place(self.exit)?;
        self.emit_exit(e)?;
        e.place(self.pop_to)?;
        self.emit_pop_to(e)?;
        e.place(self.abandon_stack)?;
        emit_abandon_stack(e)
    }

    /// ```text
    /// if the thread's calls can't be timed: count this one
    /// if the thread has no shadow stack: claim a page
    /// if the top frame has the same sp and is EXTENDED: id |= CHAINED
    /// else: find the caller, and end the dead frames above it as unwound
    /// if the caller is parked: resume it
    /// push, on another page if need be
    /// ```
    fn emit_entry(&self, e: &mut Emitter<'_>, fast: FastEntryLabels) -> Emitted {
        let [has_stack, chained, push, header_is_set, cannot_time, untimed, ignored] = e.labels();
        let saves = [&[rsi, rdi], SAVES].concat();
        let id = dword_ptr(probe_id(ENTRY_SAVES) + 8 * saves.len() as i32);
        e.skip_untraced_child(fast.leave)?;
        e.push_all(&saves)?;
        e.asm.lea(r9, ptr(rsp + 8 * saves.len() as i32))?;
        e.asm.call(self.stack.threads.find_thread)?;
        e.asm.cmp(eax, thread_state::NEW)?;
        e.asm.jb(has_stack)?;
        e.asm.ja(cannot_time)?;
        e.asm.call(self.stack.threads.create_stack)?;
        e.asm.jz(untimed)?;

        e.place(has_stack)?;
        self.end_dead_frames(e, chained)?;
        e.asm.call(self.coroutines.resume_caller)?;
        e.asm.jmp(push)?;
        e.place(chained)?;
        e.asm.or(id, frame::CHAINED)?;

        e.place(push)?;
        e.asm.call(self.stack.next_frame)?;
        e.asm.jz(untimed)?;

        // For the first frame of a page, make the page's header look like this call's caller, so that the call's
        // siblings take the fast path.
        e.asm.test(edx, 0xfff & !frame::SIZE)?;
        e.asm.jnz(header_is_set)?;
        e.asm.lea(rax, ptr(r9 + 8))?;
        e.asm.mov(qword_ptr(e.frame(rdx, frame::SP - frame::SIZE)), rax)?;
        e.place(header_is_set)?;
        e.asm.mov(ecx, edx)?;
        e.asm.mov(edx, id)?;
        load_slot_offset(e, rax)?;
        e.pop_all(&saves)?;
        e.asm.jmp(fast.push_frame)?;

        e.place(cannot_time)?;
        e.asm.cmp(eax, thread_state::IGNORED)?;
        e.asm.je(ignored)?;
        e.asm.call(self.abandon_stack)?;
        e.place(untimed)?;
        e.asm.mov(esi, id)?;
        e.asm.test(esi, frame::SAMPLED)?;
        e.asm.jnz(ignored)?;
        e.asm.and(esi, e.layout.probes - 1)?;
        count_untimed(e)?;
        e.place(ignored)?;
        e.pop_all(&saves)?;
        e.asm.jmp(fast.leave)
    }

    /// Jumps to `otherwise` unless the new call was made by a direct call in this module, which rules out a signal
    /// handler and a coroutine's first function. Reads only the page that the call will return to. Clobbers `rax` and
    /// `rdx`.
    fn check_direct_call(&self, e: &mut Emitter<'_>, otherwise: CodeLabel) -> Emitted {
        let (opcode, length) = DIRECT_CALL;
        e.asm.mov(rax, qword_ptr(r9 + (8 * (ENTRY_SAVES.len() as i32 + 4) + ENTRY_STEP)))?;
        e.asm.mov(rdx, self.module.start.0.wrapping_neg())?;
        e.asm.add(rdx, rax)?;
        e.asm.cmp(rdx, self.module.length as i32)?;
        e.asm.jae(otherwise)?;
        e.asm.mov(edx, eax)?;
        e.asm.and(edx, 0xfff)?;
        e.asm.cmp(edx, length)?;
        e.asm.jb(otherwise)?;
        e.asm.cmp(byte_ptr(rax - length), opcode)?;
        e.asm.jne(otherwise)
    }

    /// Walks down to the caller's frame, and pops the frames that the new call shows to be dead. Jumps to `chained`
    /// instead if the top frame's function has just made a tail call to this one.
    fn end_dead_frames(&self, e: &mut Emitter<'_>, chained: CodeLabel) -> Emitted {
        let [not_tail, below, empty_frame, caller, all_above, searched, done] = e.labels();
        // r11d = the depth to pop to if the caller is far, and r13d = the depth if it is close. r14 = how far above the
        // stack pointer the previous frame was; an empty frame is treated like that frame.
        e.asm.mov(r11d, NO_DEPTH)?;
        e.asm.mov(r13d, NO_DEPTH)?;
        e.asm.mov(r14, i64::MIN)?;
        walk(e, searched, Some(empty_frame), |e, next| {
            e.asm.jnz(not_tail)?;
            e.asm.mov(rax, i64::MIN)?;
            e.asm.cmp(r14, rax)?;
            e.asm.jne(not_tail)?;
            e.asm.test(dword_ptr(e.frame(rcx, frame::TAG)), frame::EXTENDED)?;
            e.asm.jnz(chained)?;
            e.place(not_tail)?;
            e.asm.mov(rsi, r14)?;
            e.asm.mov(r14, rdx)?;
            e.asm.test(rdx, rdx)?;
            e.asm.jle(below)?;
            e.asm.cmp(rdx, MAX_CALLER_DISTANCE)?;
            e.asm.jle(caller)?;
            e.asm.dec(edi)?;
            e.asm.jnz(next)?;
            e.asm.jmp(searched)?;
            e.place(empty_frame)?;
            e.asm.test(r14, r14)?;
            e.asm.jg(next)?;
            e.place(below)?;
            e.asm.cmp(r14, -DEAD_BELOW_CLOSE_CALLER)?;
            e.asm.jl(next)?;
            e.load_depth(r13d)?;
            e.asm.dec(r13d)?;
            e.asm.cmp(r14, -DEAD_BELOW)?;
            e.asm.cmovge(r11d, r13d)?;
            e.asm.jmp(next)
        })?;
        e.place(caller)?;
        e.asm.cmp(rdx, CLOSE_CALLER)?;
        e.asm.cmovl(r11d, r13d)?;
        // Frames further below may be alive, if this call runs on a stack that lies within the caller's frame. They are
        // dead in two cases: the lowest of them in the shadow stack, whose distance is in `rsi`, is on another stack;
        // or this is a direct call, and no parked frame can have made it.
        e.asm.mov(rax, i64::MIN)?;
        e.asm.cmp(rsi, rax)?;
        e.asm.je(searched)?;
        e.asm.neg(rsi)?;
        e.asm.cmp(rsi, ANOTHER_STACK)?;
        e.asm.ja(all_above)?;
        e.asm.cmp(dword_ptr(rbx + HAS_SWITCHED), 0)?;
        e.asm.jne(searched)?;
        self.check_direct_call(e, searched)?;
        e.place(all_above)?;
        e.load_depth(r11d)?;
        e.place(searched)?;
        e.asm.cmp(r11d, NO_DEPTH)?;
        e.asm.je(done)?;
        e.read_clock()?;
        e.asm.mov(r10, rax)?;
        e.asm.call(self.coroutines.park)?;
        e.asm.mov(r13d, record::UNWOUND << record::END_SHIFT)?;
        e.asm.call(self.pop_to)?;
        e.place(done).map(drop)
    }

    /// ```text
    /// find the frame with this sp and id, or resume it; if there is none, the call is light or began before tracing did
    /// end the frames above it as unwound
    /// if the call goes on in traced code: mark it EXTENDED
    /// else: end it, and the calls that jumped to it, and resume its caller if that is parked
    /// ```
    fn emit_exit(&self, e: &mut Emitter<'_>) -> Emitted {
        let [is_ready, search, missing, is_top, ends_call, chain_found, too_deep, done] = e.labels();
        e.push_all(SAVES)?;
        e.asm.lea(r9, ptr(rsp + 8 * SAVES.len() as i32))?;
        e.asm.push(rsi)?;
        e.asm.call(self.stack.threads.find_thread)?;
        e.asm.cmp(eax, thread_state::READY)?;
        e.asm.je(is_ready)?;
        e.asm.call(self.abandon_stack)?;
        e.asm.jmp(done)?;
        e.place(is_ready)?;
        e.read_clock()?;
        e.asm.mov(r10, rax)?;
        let id = dword_ptr(probe_id(EXIT_SAVES) + 8 * (SAVES.len() as i32 + 1));
        let end = dword_ptr(rsp);
        e.place(search)?;
        walk(e, missing, None, |e, next| {
            let [same] = e.labels();
            e.asm.jz(same)?;
            e.asm.js(next)?;
            e.asm.dec(edi)?;
            e.asm.jnz(next)?;
            e.asm.jmp(missing)?;
            e.place(same)?;
            e.asm.mov(eax, dword_ptr(e.frame(rcx, frame::TAG)))?;
            e.asm.and(eax, PROBE_MASK)?;
            e.asm.cmp(eax, id)?;
            e.asm.jne(next)
        })?;

        e.load_depth(r11d)?;
        e.asm.cmp(dword_ptr(r8), ecx)?;
        e.asm.je(is_top)?;
        e.asm.push(rcx)?;
        e.asm.call(self.coroutines.park)?;
        e.asm.mov(r13d, record::UNWOUND << record::END_SHIFT)?;
        e.asm.call(self.pop_to)?;
        e.asm.pop(rcx)?;
        e.place(is_top)?;
        e.asm.mov(r13d, end)?;
        e.asm.cmp(r13d, EXTEND << record::END_SHIFT)?;
        e.asm.jne(ends_call)?;
        e.asm.cmp(r11d, MAX_CHAIN_DEPTH)?;
        e.asm.jae(too_deep)?;
        e.asm.or(dword_ptr(e.frame(rcx, frame::TAG)), frame::EXTENDED)?;
        e.asm.jmp(done)?;
        e.place(too_deep)?;
        e.asm.mov(r13d, record::TAIL << record::END_SHIFT)?;
        e.asm.dec(r11d)?;
        e.asm.jmp(chain_found)?;

        e.place(missing)?;
        self.light.end_call_without_frame(e, id, end, done)?;
        e.asm.cmp(dword_ptr(rbx + HAS_PARKED), 0)?;
        e.asm.je(done)?;
        e.asm.mov(rax, r9)?;
        e.asm.call(self.coroutines.unpark)?;
        e.asm.jne(done)?;
        e.asm.mov(edx, esi)?;
        e.asm.and(edx, PROBE_MASK)?;
        e.asm.cmp(id, edx)?;
        e.asm.jne(done)?;
        e.note_switch()?;
        e.asm.call(self.coroutines.resume)?;
        e.asm.jnz(search)?;
        e.asm.jmp(done)?;

        e.place(ends_call)?;
        walk(e, chain_found, None, |e, next| {
            e.asm.jnz(chain_found)?;
            e.asm.dec(r11d)?;
            e.asm.jmp(next)
        })?;
        e.place(chain_found)?;
        e.asm.call(self.pop_to)?;
        e.asm.call(self.coroutines.resume_caller)?;
        e.place(done)?;
        e.asm.pop(rsi)?;
        e.pop_all(SAVES)?;
        e.asm.jmp(e.leave_exit)
    }

    /// The subroutine that ends calls until the depth is `r11d`. A signal handler may be doing the same, so each frame
    /// is claimed by a compare-and-swap. If the handler has popped further, the top that this sets lies above empty
    /// frames, which is harmless.
    fn emit_pop_to(&self, e: &mut Emitter<'_>) -> Emitted {
        let [again, is_frame, is_call, done] = e.labels();
        e.asm.mov(ebp, MAX_STEPS)?;
        e.asm.mov(r14d, dword_ptr(r8))?;
        e.place(again)?;
        e.asm.dec(ebp)?;
        e.asm.jz(done)?;
        e.asm.mov(ecx, r14d)?;
        e.load_depth(esi)?;
        e.asm.cmp(esi, r11d)?;
        e.asm.jbe(done)?;
        e.asm.test(ecx, 0xfff)?;
        e.asm.jnz(is_frame)?;
        load_previous(e)?;

        e.place(is_frame)?;
        e.asm.mov(rax, qword_ptr(e.frame(rcx, frame::SP)))?;
        e.asm.mov(rdi, qword_ptr(e.frame(rcx, frame::START)))?;
        e.asm.mov(esi, dword_ptr(e.frame(rcx, frame::TAG)))?;
        e.asm.mov(r14, qword_ptr(e.frame(rcx, frame::ARGUMENT)))?;
        e.asm.xor(edx, edx)?;
        e.asm.cmpxchg(qword_ptr(e.frame(rcx, frame::SP)), rdx)?;
        e.asm.cmovne(rax, rdx)?;
        e.asm.sub(ecx, frame::SIZE)?;
        e.asm.mov(dword_ptr(r8), ecx)?;
        e.asm.mov(rdx, r14)?;
        e.asm.mov(r14d, ecx)?;
        e.asm.test(rax, rax)?;
        e.asm.jz(again)?;
        e.asm.test(esi, frame::RESUMED)?;
        e.asm.jz(is_call)?;
        self.coroutines.end_resumed(e, again)?;
        e.place(is_call)?;
        self.light.end_sample(e, again)?;
        e.asm.and(esi, PROBE_MASK)?;
        e.asm.or(esi, r13d)?;
        self.actions.run_for_chained_return(e)?;
        e.asm.mov(rax, r10)?;
        e.asm.sub(rax, rdi)?;
        e.asm.call(self.recorder.subroutine)?;
        e.asm.jmp(again)?;
        e.place(done)?;
        e.asm.ret()
    }
}

/// The subroutine for a thread that can no longer time its calls. It counts the thread's open calls as untimed, and
/// detaches the shadow stack from the slot in `r8`, unless `r8` is zero. Threads that share a tid may run it at the
/// same time.
fn emit_abandon_stack(e: &mut Emitter<'_>) -> Emitted {
    let [bottom, done] = e.labels();
    e.asm.test(r8, r8)?;
    e.asm.jz(done)?;
    walk(e, bottom, None, |e, next| {
        e.asm.xor(eax, eax)?;
        e.asm.xchg(qword_ptr(e.frame(rcx, frame::SP)), rax)?;
        e.asm.test(rax, rax)?;
        e.asm.jz(next)?;
        e.asm.mov(esi, dword_ptr(e.frame(rcx, frame::TAG)))?;
        e.asm.test(esi, frame::RESUMED | frame::SAMPLED)?;
        e.asm.jnz(next)?;
        e.asm.and(esi, e.layout.probes - 1)?;
        count_untimed(e)?;
        e.asm.jmp(next)
    })?;
    e.place(bottom)?;
    e.asm.mov(dword_ptr(r8), 0)?;
    e.place(done)?;
    e.asm.ret()
}
