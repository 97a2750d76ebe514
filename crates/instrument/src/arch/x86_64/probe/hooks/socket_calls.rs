//! Writes a wait record for each read, write, `accept` and `connect`, from which the recorder pairs requests and replies.
//!
//! A read's record says what kind of request its bytes begin, so the exit hook looks at the program's buffer. That
//! can't fault, because of three things:
//!
//! - The hook looks only at bytes that the kernel has just written there, going by the call's result and flags.
//! - The pointer waits in the buffer table, which no other process can write, in an entry that only this thread uses.
//! - The entry also has part of the stack pointer, so a signal handler's read can't pass for the one it interrupted.
//!
//! ```text
//! entry hook   buffers[thread] = sp << 47 | pointer;  top.argument = descriptor
//! exit hook    pointer = take(buffers[thread]), if it has this sp
//!              if the call transferred bytes and its descriptor isn't quiet, or it took long:
//!                  append { start, duration, thread, descriptor, result, label(pointer) }
//! ```

use iced_x86::code_asm::*;
use slowcall_format::base::address::PAGE;

use super::labels::emit_labelling;
use super::traceparent::{self, SEARCH_SAVES};
use super::wait_records::{
    Claim, MIN_DESCRIPTOR_WAIT, begin_record, claim_slot, claim_slot_after_text, field, publish_record,
};
use crate::abi::layout::{BUFFER_TABLE, OWN_PID, frame, header, quiet, wait_record};
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};
use crate::arch::x86_64::probe::saved_registers::{EXIT_SAVES, SavedRegisters};
use crate::arch::x86_64::probe::thread_table::ThreadTable;

/// The bits of a pointer in the buffer table. A higher address gets no entry.
const POINTER_BITS: u32 = 47;
/// With any other flag, a read's result may not be the number of bytes that it has taken and put in the buffer.
pub const PLAIN_FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_WAITALL | libc::MSG_NOSIGNAL | libc::MSG_CMSG_CLOEXEC;
/// The registers that hold the buffer and its length while a record is written.
const BUFFER_SAVES: &[AsmRegister64] = &[r8, r9];
const MSG_IOV: i32 = std::mem::offset_of!(libc::msghdr, msg_iov) as i32;
const IOV_LEN: i32 = std::mem::offset_of!(libc::iovec, iov_len) as i32;

/// What the pointer of a read leads to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Buffer {
    Bytes,
    Vector,
    Message,
}

pub(super) struct SocketRecorder {
    save_argument: CodeLabel,
    save_pointer: CodeLabel,
    record_read: CodeLabel,
    threads: ThreadTable,
}

/// The call's result, once the hook has pushed `extra` after its own saves.
fn result(extra: &[AsmRegister64]) -> AsmMemoryOperand {
    dword_ptr(rsp + SavedRegisters { extra, reserved: 0 }.offset(rax).expect("every hook saves rax"))
}

/// `eax` = the key of the descriptor in `eax`, and `edx` = its index among the quiet descriptors.
pub fn load_quiet_key(e: &mut Emitter<'_>) -> Emitted {
    e.asm.imul_3(edx, dword_ptr(rbx + OWN_PID), quiet::PID_MULTIPLIER as i32)?;
    e.asm.add(eax, edx)?;
    e.asm.mov(edx, eax)?;
    e.asm.and(edx, quiet::COUNT - 1)
}

/// The descriptor in `eax` is a connection now, whatever it was before.
pub fn end_quiet(e: &mut Emitter<'_>) -> Emitted {
    load_quiet_key(e)?;
    e.asm.mov(dword_ptr(rbx + rdx * 4 + header::QUIET), 0)
}

/// `rdi` = the ticks that a read or a write must have taken to get a record: none, unless it has failed, is no transfer,
/// or is on a quiet descriptor.
fn load_min_duration(e: &mut Emitter<'_>, extra: &[AsmRegister64]) -> Emitted {
    let [done] = e.labels();
    e.asm.mov(rdi, e.settings.clock.ticks(MIN_DESCRIPTOR_WAIT).0)?;
    e.asm.mov(eax, dword_ptr(e.frame(rcx, frame::ARGUMENT)))?;
    // `NO_TRANSFER` is the sign bit.
    e.asm.mov(edx, result(extra))?;
    e.asm.or(edx, eax)?;
    e.asm.js(done)?;
    load_quiet_key(e)?;
    e.asm.cmp(dword_ptr(rbx + rdx * 4 + header::QUIET), eax)?;
    e.asm.je(done)?;
    e.asm.xor(edi, edi)?;
    e.place(done).map(drop)
}

/// Writes a record, whose payload `fill` writes, and returns to the stub. `ecx` is the call's frame, and `rdi` the
/// fewest ticks that get a record. The hook has pushed `extra` after its own saves.
fn record(
    e: &mut Emitter<'_>,
    extra: &[AsmRegister64],
    claim: Claim,
    fill: impl FnOnce(&mut Emitter<'_>) -> Emitted,
) -> Emitted {
    let [skip] = e.labels();
    begin_record(e, skip, claim)?;
    e.asm.mov(eax, result(extra))?;
    e.asm.mov(dword_ptr(field(e, wait_record::RESULT)), eax)?;
    fill(e)?;
    publish_record(e, &[EXIT_SAVES, extra].concat())?;
    e.place(skip)?;
    e.pop_all(extra)?;
    e.asm.jmp(e.leave_exit)
}

/// Writes a record of the `traceparent` in the `r9d` bytes at `r8`, if they have one. `ecx` is the call's frame.
fn record_traceparent(e: &mut Emitter<'_>) -> Emitted {
    let [absent, done] = e.labels();
    traceparent::require_method(e, done)?;
    e.push_all(SEARCH_SAVES)?;
    traceparent::emit_search(e, absent)?;
    e.asm.xor(edi, edi)?;
    begin_record(e, absent, claim_slot)?;
    traceparent::store_ids(e)?;
    publish_record(e, &[EXIT_SAVES, BUFFER_SAVES, SEARCH_SAVES].concat())?;
    e.place(absent)?;
    e.pop_all(SEARCH_SAVES)?;
    e.place(done).map(drop)
}

impl SocketRecorder {
    pub fn new(e: &mut Emitter<'_>, threads: ThreadTable, save_argument: CodeLabel) -> Self {
        let [save_pointer, record_read] = e.labels();
        Self { save_argument, save_pointer, record_read, threads }
    }

    /// The entry hook of a read. `flags` is the register with its flags, if it has any.
    pub fn save_buffer(&self, e: &mut Emitter<'_>, flags: Option<AsmRegister32>) -> Emitted {
        if let Some(flags) = flags {
            e.asm.test(flags, !PLAIN_FLAGS)?;
            e.asm.jz(self.save_pointer)?;
            e.asm.or(edi, wait_record::NO_TRANSFER)?;
            e.asm.xor(esi, esi)?;
        }
        e.asm.jmp(self.save_pointer)
    }

    /// The entry hook of `connect`. The address's length goes above the descriptor.
    pub fn save_address(&self, e: &mut Emitter<'_>) -> Emitted {
        e.asm.mov(edi, edi)?;
        e.asm.shl(rdx, 32)?;
        e.asm.or(rdi, rdx)?;
        e.asm.jmp(self.save_pointer)
    }

    /// `rsi` = the pointer that the entry hook of this call has saved, or zero. Clobbers `rax` and `rdx`.
    fn take_pointer(&self, e: &mut Emitter<'_>) -> Emitted {
        let [none, done] = e.labels();
        self.threads.find_plain_slot(e, none)?;
        e.asm.mov(rsi, qword_ptr(rbx + rax + BUFFER_TABLE))?;
        e.asm.mov(qword_ptr(rbx + rax + BUFFER_TABLE), 0)?;
        load_stack_tag(e)?;
        e.asm.xor(rsi, rdx)?;
        e.asm.mov(rdx, rsi)?;
        e.asm.shr(rdx, POINTER_BITS)?;
        e.asm.jz(done)?;
        e.place(none)?;
        e.asm.xor(esi, esi)?;
        e.place(done).map(drop)
    }

    /// The exit hook of a read: finds the bytes in `rsi`, and in `edi` how many of them the kernel has written.
    pub fn record_read(&self, e: &mut Emitter<'_>, buffer: Buffer) -> Emitted {
        self.take_pointer(e)?;
        e.asm.xor(edi, edi)?;
        e.asm.cmp(result(&[]), 0)?;
        e.asm.jle(self.record_read)?;
        e.asm.test(rsi, rsi)?;
        e.asm.jz(self.record_read)?;
        e.asm.mov(edi, result(&[]))?;
        if buffer == Buffer::Message {
            e.asm.mov(rsi, qword_ptr(rsi + MSG_IOV))?;
        }
        if buffer != Buffer::Bytes {
            e.asm.cmp(qword_ptr(rsi + IOV_LEN), rdi)?;
            e.asm.cmovb(rdi, qword_ptr(rsi + IOV_LEN))?;
            e.asm.mov(rsi, qword_ptr(rsi))?;
        }
        e.asm.jmp(self.record_read)
    }

    pub fn record_write(&self, e: &mut Emitter<'_>) -> Emitted {
        self.threads.require_own_frame(e)?;
        load_min_duration(e, &[])?;
        record(e, &[], claim_slot, |_| Ok(()))
    }

    pub fn record_accept(&self, e: &mut Emitter<'_>) -> Emitted {
        e.asm.cmp(result(&[]), 0)?;
        e.asm.jl(e.leave_exit)?;
        self.threads.require_own_frame(e)?;
        e.asm.mov(eax, result(&[]))?;
        end_quiet(e)?;
        e.asm.xor(edi, edi)?;
        record(e, &[], claim_slot, |_| Ok(()))
    }

    pub fn record_poll(&self, e: &mut Emitter<'_>) -> Emitted {
        e.asm.cmp(result(&[]), 0)?;
        e.asm.jle(e.leave_exit)?;
        self.threads.require_own_frame(e)?;
        e.asm.xor(edi, edi)?;
        record(e, &[], claim_slot, |_| Ok(()))
    }

    /// Only a `connect` that returns zero proves that its address can be read. The length has been through the shared
    /// memory, so the copy also stops at the end of the address's page.
    pub fn record_connect(&self, e: &mut Emitter<'_>) -> Emitted {
        self.take_pointer(e)?;
        self.threads.require_own_frame(e)?;
        e.push_all(BUFFER_SAVES)?;
        e.asm.mov(r8, rsi)?;
        e.asm.mov(r9d, dword_ptr(e.frame(rcx, frame::ARGUMENT + 4)))?;
        e.asm.mov(eax, dword_ptr(e.frame(rcx, frame::ARGUMENT)))?;
        end_quiet(e)?;
        e.asm.xor(edi, edi)?;
        record(e, BUFFER_SAVES, claim_slot, |e| {
            let [next, done] = e.labels();
            for offset in (0..wait_record::PAYLOAD_SIZE as i32).step_by(8) {
                e.asm.mov(qword_ptr(field(e, wait_record::PAYLOAD + offset)), 0)?;
            }
            e.asm.cmp(result(BUFFER_SAVES), 0)?;
            e.asm.jne(done)?;
            e.asm.test(r8, r8)?;
            e.asm.jz(done)?;
            e.asm.lea(rdx, ptr(field(e, wait_record::PAYLOAD)))?;
            e.asm.xor(ecx, ecx)?;
            e.place(next)?;
            e.asm.cmp(ecx, r9d)?;
            e.asm.jae(done)?;
            e.asm.mov(al, byte_ptr(r8))?;
            e.asm.mov(byte_ptr(rdx + rcx), al)?;
            e.asm.inc(r8)?;
            e.asm.test(r8d, PAGE as u32 - 1)?;
            e.asm.jz(done)?;
            e.asm.inc(ecx)?;
            e.asm.cmp(ecx, wait_record::PAYLOAD_SIZE as u32)?;
            e.asm.jb(next)?;
            e.place(done).map(drop)
        })
    }

    /// The code that the hooks of reads share.
    pub fn emit(&self, e: &mut Emitter<'_>, verbs: CodeLabel) -> Emitted {
        let [is_low] = e.labels();
        e.place(self.save_pointer)?;
        self.threads.find_plain_slot(e, self.save_argument)?;
        e.asm.mov(rdx, rsi)?;
        e.asm.shr(rdx, POINTER_BITS)?;
        e.asm.jz(is_low)?;
        e.asm.xor(esi, esi)?;
        e.place(is_low)?;
        load_stack_tag(e)?;
        e.asm.or(rsi, rdx)?;
        e.asm.mov(qword_ptr(rbx + rax + BUFFER_TABLE), rsi)?;
        e.asm.jmp(self.save_argument)?;

        e.place(self.record_read)?;
        self.threads.require_own_frame(e)?;
        e.push_all(BUFFER_SAVES)?;
        e.asm.mov(r8, rsi)?;
        e.asm.mov(r9d, edi)?;
        record_traceparent(e)?;
        load_min_duration(e, BUFFER_SAVES)?;
        if !e.settings.copies_text {
            return record(e, BUFFER_SAVES, claim_slot, |e| emit_labelling(e, verbs));
        }
        // The labelling needs the whole length, which waits in `r10`.
        e.push_all(&[r10])?;
        e.asm.mov(r10d, r9d)?;
        e.asm.mov(eax, wait_record::MAX_TEXT)?;
        e.asm.cmp(r9d, eax)?;
        e.asm.cmova(r9d, eax)?;
        record(e, &[r8, r9, r10], claim_slot_after_text, |e| {
            e.asm.mov(dword_ptr(field(e, wait_record::TEXT_LENGTH)), r9d)?;
            e.asm.mov(r9d, r10d)?;
            emit_labelling(e, verbs)
        })
    }
}

/// `rdx` = the part of the stack pointer that goes above a pointer in the buffer table.
fn load_stack_tag(e: &mut Emitter<'_>) -> Emitted {
    e.asm.mov(rdx, rsp)?;
    e.asm.shr(rdx, 4)?;
    e.asm.shl(rdx, POINTER_BITS)
}
