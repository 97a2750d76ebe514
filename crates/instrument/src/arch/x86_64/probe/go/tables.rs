//! Finds a goroutine's slot, and gives it chunks for its frames. See [`crate::abi::goroutines`].

use iced_x86::code_asm::*;

use crate::abi::goroutines::{MAX_DEPTH, chunk, frame, header, slot};
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};

/// No two `g` lie within this many bits of address, so those that are near one another have different entries of the index.
const G_SHIFT: u32 = 8;
/// How many entries of the index are searched, and the distance from one to the next.
const MAX_SEARCHED: u32 = 16;
const STRIDE: i32 = 40_503;
/// How often to try a compare-and-swap.
const MAX_TRIES: u32 = 8;

#[derive(Clone, Copy)]
pub(super) struct Tables {
    /// A subroutine: `ecx` = the offset of the slot of the `g` in `rax`, which is taken if there is none. Sets the zero flag if
    /// none is left. Clobbers `rdx`.
    pub find_slot: CodeLabel,
    /// A subroutine for a slot in `ecx` that has no chunk, or whose top frame is the last of one: `esi` = the offset of the next frame.
    /// Sets the zero flag if there is none. Clobbers `rax` and `rdx`.
    pub grow: CodeLabel,
    /// A subroutine for a slot in `r13d` that has no open call: gives its chunks back if they are getting scarce. Clobbers
    /// `rax`, `rcx`, `rdx` and `rsi`.
    pub release_chunks: CodeLabel,
}

pub(super) fn header_field(e: &Emitter<'_>, field: i32) -> AsmMemoryOperand {
    rbx + (e.layout.goroutines() + field)
}

/// A field of the slot whose offset is in `register`.
pub(super) fn slot_field(e: &Emitter<'_>, register: AsmRegister64, field: i32) -> AsmMemoryOperand {
    rbx + register + (e.layout.first_goroutine_slot() + field)
}

fn slot_mask(e: &Emitter<'_>) -> u32 {
    (e.layout.goroutine_slots - 1) * slot::SIZE
}

fn chunk_mask(e: &Emitter<'_>) -> u32 {
    e.layout.goroutine_chunk_bytes() - chunk::SIZE
}

/// `top` = the offset of the top frame of the slot in `register`. Sets the zero flag if the slot has no chunk.
pub(super) fn load_top(e: &mut Emitter<'_>, top: AsmRegister32, register: AsmRegister64) -> Emitted {
    e.asm.mov(top, dword_ptr(slot_field(e, register, slot::TOP)))?;
    e.asm.and(top, e.layout.goroutine_chunk_bytes() - frame::SIZE)
}

/// `ecx` = the offset of the current goroutine's slot, if that is where it is looked for first. If not, jumps to `elsewhere`.
pub(super) fn find_own_slot(e: &mut Emitter<'_>, elsewhere: CodeLabel) -> Emitted {
    e.asm.mov(rcx, r14)?;
    e.asm.shr(rcx, G_SHIFT)?;
    e.asm.and(ecx, 2 * e.layout.goroutine_slots - 1)?;
    e.asm.mov(ecx, dword_ptr(rbx + rcx * 4 + e.layout.goroutine_index()))?;
    e.asm.and(ecx, slot_mask(e))?;
    e.asm.cmp(qword_ptr(slot_field(e, rcx, slot::G)), r14)?;
    e.asm.jne(elsewhere)
}

/// `number` = the next of the `count` things whose counter is this field of the header. Jumps to `none` if none is left.
fn take_next(e: &mut Emitter<'_>, number: AsmRegister32, field: i32, count: u32, none: CodeLabel) -> Emitted {
    let taken = dword_ptr(header_field(e, field));
    e.asm.cmp(taken, count - 1)?;
    e.asm.jae(none)?;
    e.asm.mov(number, 1)?;
    e.asm.lock().xadd(taken, number)?;
    e.asm.cmp(number, count - 1)?;
    e.asm.jae(none)?;
    e.asm.inc(number)
}

/// Makes the chain at `first` the first free one, if the list's word still is as in `rax`. Sets the zero flag if so. Clobbers `first`.
fn replace_free_chain(e: &mut Emitter<'_>, first: AsmRegister64, scratch: AsmRegister64) -> Emitted {
    e.asm.mov(scratch, rax)?;
    e.asm.shr(scratch, 32)?;
    e.asm.inc(scratch)?;
    e.asm.shl(scratch, 32)?;
    e.asm.or(first, scratch)?;
    let list = qword_ptr(header_field(e, header::FREE_CHAINS));
    e.asm.lock().cmpxchg(list, first)
}

impl Tables {
    pub fn new(e: &mut Emitter<'_>) -> Self {
        let [find_slot, grow, release_chunks] = e.labels();
        Self { find_slot, grow, release_chunks }
    }

    pub fn emit(&self, e: &mut Emitter<'_>) -> Emitted {
        self.emit_find_slot(e)?;
        self.emit_grow(e)?;
        self.emit_release_chunks(e)
    }

    /// ```text
    /// for each of the g's entries in the index:
    ///     if its slot has this g: return that
    ///     if it is empty: take a slot, and return that unless another thread has filled the entry meanwhile
    /// ```
    fn emit_find_slot(&self, e: &mut Emitter<'_>) -> Emitted {
        let [search, next, is_empty, has_slot, none, done] = e.labels();
        let entry = dword_ptr(rbx + rdx * 4 + e.layout.goroutine_index());
        e.place(self.find_slot)?;
        e.push_all(&[rsi, rdi])?;
        e.asm.mov(rdx, rax)?;
        e.asm.shr(rdx, G_SHIFT)?;
        e.asm.mov(esi, MAX_SEARCHED)?;
        e.asm.xor(edi, edi)?;
        e.place(search)?;
        e.asm.and(edx, 2 * e.layout.goroutine_slots - 1)?;
        e.asm.mov(ecx, entry)?;
        e.asm.and(ecx, slot_mask(e))?;
        e.asm.jz(is_empty)?;
        e.asm.cmp(qword_ptr(slot_field(e, rcx, slot::G)), rax)?;
        e.asm.je(done)?;
        e.place(next)?;
        e.asm.add(edx, STRIDE)?;
        e.asm.dec(esi)?;
        e.asm.jnz(search)?;
        e.place(none)?;
        e.asm.xor(ecx, ecx)?;
        e.place(done)?;
        e.pop_all(&[rsi, rdi])?;
        e.asm.test(ecx, ecx)?;
        e.asm.ret()?;

        e.place(is_empty)?;
        e.asm.test(edi, edi)?;
        e.asm.jnz(has_slot)?;
        take_next(e, edi, header::SLOTS_TAKEN, e.layout.goroutine_slots, none)?;
        e.asm.shl(edi, slot::SIZE.ilog2())?;
        e.asm.mov(qword_ptr(slot_field(e, rdi, slot::G)), rax)?;
        e.place(has_slot)?;
        e.asm.push(rax)?;
        e.asm.xor(eax, eax)?;
        e.asm.lock().cmpxchg(entry, edi)?;
        e.asm.pop(rax)?;
        e.asm.jne(next)?;
        e.asm.mov(ecx, edi)?;
        e.asm.jmp(done)
    }

    /// ```text
    /// chunk = the one after the top frame's, or a free chain, or a new one
    /// chunk.previous = top; chunk.depth = the number of frames so far
    /// ```
    fn emit_grow(&self, e: &mut Emitter<'_>) -> Emitted {
        const SAVES: &[AsmRegister64] = &[rdi, r8, r9, r10];
        let [allocate, again, take_new, link, has_chunk, none, done] = e.labels();
        e.place(self.grow)?;
        e.push_all(SAVES)?;
        e.asm.xor(edi, edi)?;
        load_top(e, esi, rcx)?;
        e.asm.jz(allocate)?;
        e.asm.mov(edx, esi)?;
        e.asm.and(edx, chunk_mask(e))?;
        e.asm.mov(edi, dword_ptr(e.go_frame(rdx, chunk::DEPTH)))?;
        e.asm.add(edi, chunk::FRAMES)?;
        e.asm.cmp(edi, MAX_DEPTH)?;
        e.asm.jae(none)?;
        e.asm.mov(edx, dword_ptr(e.go_frame(rdx, chunk::NEXT)))?;
        e.asm.and(edx, chunk_mask(e))?;
        e.asm.jnz(has_chunk)?;

        e.place(allocate)?;
        e.asm.mov(r10d, MAX_TRIES)?;
        e.asm.mov(rax, qword_ptr(header_field(e, header::FREE_CHAINS)))?;
        e.place(again)?;
        e.asm.mov(edx, eax)?;
        e.asm.and(edx, chunk_mask(e))?;
        e.asm.jz(take_new)?;
        e.asm.mov(r8d, dword_ptr(e.go_frame(rdx, chunk::PREVIOUS)))?;
        replace_free_chain(e, r8, r9)?;
        e.asm.je(link)?;
        e.asm.dec(r10d)?;
        e.asm.jnz(again)?;
        e.place(take_new)?;
        take_next(e, edx, header::CHUNKS_TAKEN, e.layout.goroutine_chunk_bytes() / chunk::SIZE, none)?;
        e.asm.shl(edx, chunk::SIZE.ilog2())?;
        e.place(link)?;
        e.asm.mov(eax, esi)?;
        e.asm.and(eax, chunk_mask(e))?;
        e.asm.jz(has_chunk)?;
        e.asm.mov(dword_ptr(e.go_frame(rax, chunk::NEXT)), edx)?;

        e.place(has_chunk)?;
        e.asm.mov(dword_ptr(e.go_frame(rdx, chunk::PREVIOUS)), esi)?;
        e.asm.mov(dword_ptr(e.go_frame(rdx, chunk::DEPTH)), edi)?;
        e.asm.lea(esi, ptr(rdx + frame::SIZE))?;
        e.asm.jmp(done)?;
        e.place(none)?;
        e.asm.xor(esi, esi)?;
        e.place(done)?;
        e.pop_all(SAVES)?;
        e.asm.test(esi, esi)?;
        e.asm.ret()
    }

    /// While most chunks are unused, a `g` keeps its own for its next goroutine, which spares both a cache line that all share.
    fn emit_release_chunks(&self, e: &mut Emitter<'_>) -> Emitted {
        let [again, released, done] = e.labels();
        e.place(self.release_chunks)?;
        e.asm.cmp(
            dword_ptr(header_field(e, header::CHUNKS_TAKEN)),
            e.layout.goroutine_chunk_bytes() / chunk::SIZE / 4,
        )?;
        e.asm.jb(done)?;
        load_top(e, edx, r13)?;
        e.asm.and(edx, chunk_mask(e))?;
        e.asm.jz(done)?;
        e.asm.push(rdi)?;
        e.asm.mov(edi, MAX_TRIES)?;
        e.asm.mov(rax, qword_ptr(header_field(e, header::FREE_CHAINS)))?;
        e.place(again)?;
        e.asm.mov(dword_ptr(e.go_frame(rdx, chunk::PREVIOUS)), eax)?;
        e.asm.mov(ecx, edx)?;
        replace_free_chain(e, rcx, rsi)?;
        e.asm.je(released)?;
        e.asm.dec(edi)?;
        e.asm.jnz(again)?;
        e.asm.mov(dword_ptr(e.go_frame(rdx, chunk::PREVIOUS)), edi)?;
        e.asm.pop(rdi)?;
        e.asm.ret()?;
        e.place(released)?;
        e.asm.mov(dword_ptr(slot_field(e, r13, slot::TOP)), 0)?;
        e.asm.pop(rdi)?;
        e.place(done)?;
        e.asm.ret()
    }
}
