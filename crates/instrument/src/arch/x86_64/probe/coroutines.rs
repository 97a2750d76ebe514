//! Keeps track of the calls that a thread leaves open on one stack when it switches to another, as coroutines do.
//!
//! No probe sees a switch. A probe sees only that a call returns or begins while frames of another stack lie on top of
//! the shadow stack. The calls of those frames end at that point, so that a thread's calls always nest and each is
//! counted once. But their frames are *parked* in a hash table of the process, keyed by stack pointer. When a parked
//! call returns, or a call begins just below it, its frame is pushed again as `RESUMED`. A resumed frame is not counted
//! as a call. When it ends it sends a message, from which a reader finds the true parent of the calls within it.
//!
//! ```text
//! main    |------------------------------------------------|
//! resume     |-------------|          |-------------|
//! task          |----------|parked       |RESUMED-|
//! step             |--|                     |--|              parent: task
//! ```
//!
//! Frames are resumed one at a time, as each becomes the innermost. A frame that finds no room in the table is
//! forgotten, and its later callees appear under the function that resumed the coroutine. The registers are as in the
//! slow paths.

use iced_x86::code_asm::*;

use super::emitter::{Emitted, Emitter};
use super::message::{MESSAGE_END, Messages};
use super::shadow_stack::{ShadowStack, walk};
use crate::abi::layout::{HAS_PARKED, HAS_SWITCHED, PARKED, PROBE_MASK, channel, frame, parked, record};

/// A frame further than this below its caller's may lie on another stack.
const MAYBE_ANOTHER_STACK: i32 = 15 << 10;
/// A frame further than this below its caller's, or above its caller's, does lie on another stack.
pub(super) const ANOTHER_STACK: i32 = 8 << 20;
/// How far above a call's stack pointer to look for a parked caller.
const PARKED_CALLER_DISTANCE: i32 = 4 << 10;
/// The key of an entry that is being filled.
const BUSY: u32 = 1;
/// The multiplier for Fibonacci hashing: 2^32 divided by the golden ratio.
const HASH: i32 = 0x9e37_79b1_u32 as i32;

/// The subroutines. They clobber `rax`, `rcx`, `rdx`, `rsi`, `rdi`, `rbp` and `r14`, unless they say otherwise.
#[derive(Clone, Copy)]
pub(super) struct Coroutines {
    /// Parks the frames above depth `r11d` that lie on another stack. Also clobbers `r13`.
    pub park: CodeLabel,
    /// Takes the frame whose stack pointer is in `rax` out of the table, or clears the zero flag. Preserves `rax`, and
    /// returns the call's start in `rdi` and its tag in `esi`.
    pub unpark: CodeLabel,
    /// Pushes the frame that `unpark` has returned, or sets the zero flag if there is no room.
    pub resume: CodeLabel,
    /// Resumes the nearest parked frame above the stack pointer, unless the top frame is near enough to be the caller.
    /// Also clobbers `r10`.
    pub resume_caller: CodeLabel,
    /// `rdx` = the address of the entry whose key is `rax`. If there is none, the zero flag is clear and `rdx` is the
    /// entry to put that key in. Changes no other register.
    find_entry: CodeLabel,
    stack: ShadowStack,
    messages: Messages,
}

impl Coroutines {
    pub fn new(e: &mut Emitter<'_>, stack: ShadowStack, messages: Messages) -> Self {
        let [park, unpark, resume, resume_caller, find_entry] = e.labels();
        Self { park, unpark, resume, resume_caller, find_entry, stack, messages }
    }

    pub fn emit(&self, e: &mut Emitter<'_>) -> Emitted {
        e.place(self.park)?;
        self.emit_park(e)?;
        e.place(self.unpark)?;
        self.emit_unpark(e)?;
        e.place(self.resume)?;
        self.emit_resume(e)?;
        e.place(self.resume_caller)?;
        self.emit_resume_caller(e)?;
        e.place(self.find_entry)?;
        emit_find_entry(e)
    }

    /// ```text
    /// find the lowest gap between two frames, or between the lowest and the stack pointer
    /// for each frame above it, except those that made a tail call: parked[sp] = { start, tag, sp - callee.sp }
    /// ```
    fn emit_park(&self, e: &mut Emitter<'_>) -> Emitted {
        e.asm.or(r13d, -1)?;
        e.asm.xor(esi, esi)?;
        for_each_frame_above(e, r11d, |e, _| {
            check_for_gap(e, edi)?;
            e.asm.mov(r14, rax)?;
            e.asm.mov(esi, edi)
        })?;
        e.asm.xor(eax, eax)?;
        check_for_gap(e, r11d)?;

        e.asm.xor(r14d, r14d)?;
        for_each_frame_above(e, r13d, |e, next| {
            e.asm.add(rax, r9)?;
            e.asm.mov(rsi, rax)?;
            e.asm.sub(rsi, r14)?;
            e.asm.jz(next)?;
            e.asm.mov(r14, rax)?;
            e.asm.xor(edx, edx)?;
            e.asm.cmp(rsi, MAYBE_ANOTHER_STACK)?;
            e.asm.cmova(rsi, rdx)?;
            e.asm.shl(rsi, 32)?;
            self.park_frame(e, next)
        })?;
        e.asm.ret()
    }

    /// Parks the frame at `ecx`. Takes its stack pointer in `r14`, and the distance to its callee's in the upper half
    /// of `rsi`.
    fn park_frame(&self, e: &mut Emitter<'_>, done: CodeLabel) -> Emitted {
        let [is_resumed, has_start] = e.labels();
        e.set_once(HAS_PARKED)?;
        e.asm.mov(eax, dword_ptr(e.frame(rcx, frame::TAG)))?;
        e.asm.test(eax, frame::RESUMED)?;
        e.asm.jnz(is_resumed)?;
        e.asm.and(eax, PROBE_MASK)?;
        e.asm.mov(rdi, qword_ptr(e.frame(rcx, frame::START)))?;
        e.asm.mov(rdx, e.settings.min_duration.0)?;
        e.asm.add(rdx, rdi)?;
        e.asm.cmp(r10, rdx)?;
        e.asm.jb(has_start)?;
        e.asm.or(eax, frame::KEPT)?;
        e.asm.jmp(has_start)?;
        e.place(is_resumed)?;
        e.asm.and(eax, PROBE_MASK | frame::KEPT)?;
        e.asm.mov(rdi, qword_ptr(e.frame(rcx, frame::ARGUMENT)))?;

        e.place(has_start)?;
        e.asm.or(rsi, rax)?;
        e.asm.mov(rax, r14)?;
        e.asm.call(self.find_entry)?;
        e.asm.push(rcx)?;
        e.asm.mov(rax, qword_ptr(rdx))?;
        e.asm.mov(ecx, BUSY)?;
        e.asm.lock().cmpxchg(qword_ptr(rdx), rcx)?;
        e.asm.pop(rcx)?;
        e.asm.jne(done)?;
        e.asm.mov(qword_ptr(rdx + parked::START), rdi)?;
        e.asm.mov(qword_ptr(rdx + parked::TAG), rsi)?;
        e.asm.mov(qword_ptr(rdx), r14)
    }

    /// It also removes the frame's callees that are still parked. They are dead: an exception or `longjmp` has left
    /// them since the switch.
    fn emit_unpark(&self, e: &mut Emitter<'_>) -> Emitted {
        let [callee, taken, done] = e.labels();
        e.asm.call(self.find_entry)?;
        e.asm.jne(done)?;
        e.asm.mov(rdi, qword_ptr(rdx + parked::START))?;
        e.asm.mov(rsi, qword_ptr(rdx + parked::TAG))?;
        e.asm.xor(ecx, ecx)?;
        e.asm.lock().cmpxchg(qword_ptr(rdx), rcx)?;
        e.asm.jne(done)?;
        e.push_all(&[rax, rsi])?;
        e.place(callee)?;
        e.asm.shr(rsi, 32)?;
        e.asm.jz(taken)?;
        e.asm.sub(rax, rsi)?;
        e.asm.call(self.find_entry)?;
        e.asm.jne(taken)?;
        e.asm.mov(rsi, qword_ptr(rdx + parked::TAG))?;
        e.asm.mov(qword_ptr(rdx), rcx)?;
        e.asm.jmp(callee)?;
        e.place(taken)?;
        e.pop_all(&[rax, rsi])?;
        e.asm.cmp(eax, eax)?;
        e.place(done)?;
        e.asm.ret()
    }

    fn emit_resume(&self, e: &mut Emitter<'_>) -> Emitted {
        let [push, done] = e.labels();
        e.push_all(&[rax, rdi])?;
        e.asm.call(self.stack.next_frame)?;
        e.pop_all(&[rax, rdi])?;
        e.asm.jz(done)?;
        // The page's header must not look like a caller on this stack once the frame is gone.
        e.asm.test(edx, 0xfff & !frame::SIZE)?;
        e.asm.jnz(push)?;
        e.asm.mov(qword_ptr(e.frame(rdx, frame::SP - frame::SIZE)), 0)?;
        e.place(push)?;
        e.asm.mov(dword_ptr(r8), edx)?;
        e.asm.or(esi, frame::RESUMED)?;
        e.asm.mov(dword_ptr(e.frame(rdx, frame::TAG)), esi)?;
        e.asm.mov(qword_ptr(e.frame(rdx, frame::ARGUMENT)), rdi)?;
        e.asm.mov(qword_ptr(e.frame(rdx, frame::START)), r10)?;
        e.asm.mov(qword_ptr(e.frame(rdx, frame::SP)), rax)?;
        e.asm.test(edx, edx)?;
        e.place(done)?;
        e.asm.ret()
    }

    /// Parked frames are taken for callers only in a process that is known to switch stacks, because a frame that an
    /// exception left below a large untraced frame gets parked too. A parked frame with exactly the probe's stack
    /// pointer is dead, and is dropped.
    fn emit_resume_caller(&self, e: &mut Emitter<'_>) -> Emitted {
        let [top_is_valid, again, next_bucket, next_entry, done] = e.labels();
        e.asm.cmp(dword_ptr(rbx + HAS_SWITCHED), 0)?;
        e.asm.je(done)?;
        e.asm.mov(ecx, dword_ptr(r8))?;
        e.asm.mov(rax, qword_ptr(e.frame(rcx, frame::SP)))?;
        e.asm.test(ecx, 0xfff)?;
        e.asm.jz(top_is_valid)?;
        // A signal has interrupted a push or a pop.
        e.asm.test(rax, rax)?;
        e.asm.jz(done)?;
        e.place(top_is_valid)?;
        e.asm.sub(rax, r9)?;
        e.asm.cmp(rax, PARKED_CALLER_DISTANCE)?;
        e.asm.jbe(done)?;

        // rsi = the granule to search, r14 = the distance of the nearest frame so far.
        e.place(again)?;
        e.asm.mov(rsi, r9)?;
        e.asm.mov(r14d, PARKED_CALLER_DISTANCE)?;
        e.place(next_bucket)?;
        find_bucket(e, rsi)?;
        e.asm.mov(ecx, 8 * (parked::WAYS - 1))?;
        e.place(next_entry)?;
        e.asm.mov(rax, qword_ptr(rdx + rcx))?;
        e.asm.sub(rax, r9)?;
        e.asm.cmp(rax, r14)?;
        e.asm.cmovb(r14, rax)?;
        e.asm.sub(ecx, 8)?;
        e.asm.jns(next_entry)?;
        e.asm.or(rsi, parked::GRANULE as i32 - 1)?;
        e.asm.inc(rsi)?;
        e.asm.lea(rax, ptr(r9 + r14))?;
        e.asm.cmp(rsi, rax)?;
        e.asm.jbe(next_bucket)?;
        e.asm.cmp(r14d, PARKED_CALLER_DISTANCE)?;
        e.asm.jae(done)?;

        e.asm.call(self.unpark)?;
        e.asm.jne(done)?;
        e.asm.test(r14d, r14d)?;
        e.asm.jz(again)?;
        e.asm.push(rax)?;
        e.read_clock()?;
        e.asm.mov(r10, rax)?;
        e.asm.pop(rax)?;
        e.asm.jmp(self.resume)?;
        e.place(done)?;
        e.asm.ret()
    }

    /// Ends a resumed frame, and jumps to `done`. Takes its tag in `esi`, the time at which it was resumed in `rdi`,
    /// its call's start in `rdx`, and the frame below it in `ecx`.
    ///
    /// ```text
    /// if the call was kept, and it ends now or has run long enough: send { duration, depth << 32 | id, start }
    /// ```
    pub fn end_resumed(&self, e: &mut Emitter<'_>, done: CodeLabel) -> Emitted {
        let [send] = e.labels();
        e.asm.test(esi, frame::KEPT)?;
        e.asm.jz(done)?;
        e.asm.mov(rax, r10)?;
        e.asm.sub(rax, rdi)?;
        e.asm.mov(edi, 0)?;
        e.asm.cmovs(rax, rdi)?;
        e.asm.cmp(r13d, record::UNWOUND << record::END_SHIFT)?;
        e.asm.jne(send)?;
        e.asm.mov(rdi, e.settings.min_duration.0)?;
        e.asm.cmp(rax, rdi)?;
        e.asm.jb(done)?;

        e.place(send)?;
        e.push_all(&[r8, r9, r10, rdx])?;
        e.load_depth(edi)?;
        e.asm.inc(edi)?;
        e.asm.shl(rdi, 32)?;
        e.asm.and(esi, PROBE_MASK)?;
        e.asm.or(rsi, rdi)?;
        e.asm.push(rsi)?;
        e.asm.mov(rdi, r10)?;
        e.asm.mov(esi, channel::RESUMED | MESSAGE_END)?;
        for _ in 0..2 {
            e.asm.call(self.messages.put)?;
            e.asm.pop(rax)?;
        }
        self.messages.finish(e)?;
        e.pop_all(&[r8, r9, r10])?;
        e.asm.jmp(done)
    }
}

/// `rdx` = the address of the bucket for the stack pointer in `pointer`.
fn find_bucket(e: &mut Emitter<'_>, pointer: AsmRegister64) -> Emitted {
    e.asm.mov(rdx, pointer)?;
    e.asm.shr(rdx, parked::GRANULE.ilog2())?;
    e.asm.imul_3(edx, edx, HASH)?;
    e.asm.shr(edx, 32 - parked::BUCKETS.ilog2())?;
    e.asm.imul_3(edx, edx, parked::BUCKET_SIZE)?;
    e.asm.lea(rdx, ptr(rbx + rdx + PARKED))
}

fn emit_find_entry(e: &mut Emitter<'_>) -> Emitted {
    let [next, found] = e.labels();
    e.push_all(&[rcx, rsi])?;
    find_bucket(e, rax)?;
    // In a full bucket, the key and the time pick the entry to evict.
    e.asm.lea(esi, ptr(rax + r10))?;
    e.asm.and(esi, 8 * (parked::WAYS - 1))?;
    e.asm.mov(ecx, 8 * (parked::WAYS - 1))?;
    e.place(next)?;
    e.asm.cmp(qword_ptr(rdx + rcx), rax)?;
    e.asm.je(found)?;
    e.asm.cmp(qword_ptr(rdx + rcx), 0)?;
    e.asm.cmove(esi, ecx)?;
    e.asm.sub(ecx, 8)?;
    e.asm.jns(next)?;
    e.asm.mov(ecx, esi)?;
    e.place(found)?;
    e.asm.lea(rdx, ptr(rdx + rcx))?;
    e.pop_all(&[rcx, rsi])?;
    e.asm.ret()
}

/// Loops over the frames above the depth in `bottom`, from the top down. The code from `visit` runs with the frame's
/// depth in `edi`, and its distance above the probe's stack pointer in `rax`.
fn for_each_frame_above(
    e: &mut Emitter<'_>,
    bottom: AsmRegister32,
    visit: impl FnOnce(&mut Emitter<'_>, CodeLabel) -> Emitted,
) -> Emitted {
    let [done] = e.labels();
    walk(e, done, None, |e, next| {
        e.asm.mov(rax, rdx)?;
        e.load_depth(edi)?;
        e.asm.cmp(edi, bottom)?;
        e.asm.jbe(done)?;
        visit(e, next)?;
        e.asm.jmp(next)
    })?;
    e.place(done).map(drop)
}

/// `r13d` = `depth` if a frame and its callee's may lie on different stacks. Takes their distances above the probe's
/// stack pointer in `rax` and `r14`. `esi` is zero if there is no callee.
fn check_for_gap(e: &mut Emitter<'_>, depth: AsmRegister32) -> Emitted {
    let [done] = e.labels();
    e.asm.test(esi, esi)?;
    e.asm.jz(done)?;
    e.asm.mov(rdx, rax)?;
    e.asm.sub(rdx, r14)?;
    e.asm.cmp(rdx, MAYBE_ANOTHER_STACK)?;
    e.asm.jbe(done)?;
    e.asm.mov(r13d, depth)?;
    e.asm.cmp(rdx, ANOTHER_STACK)?;
    e.asm.jbe(done)?;
    e.note_switch()?;
    e.place(done).map(drop)
}
