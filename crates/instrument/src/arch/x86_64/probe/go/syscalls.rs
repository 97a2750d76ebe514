//! The two hooks around the instruction by which Go's library makes its system calls. They write the same wait records as the hooks
//! of the C library's reads, writes, `accept`, `connect` and `close`.
//!
//! The first leaves the kind of call in `r15` and the time in `r13`, which the kernel keeps. The second still finds the call's
//! arguments in their registers, so it follows no pointer that has been in the shared memory.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::{HOOK_SAVES, publish, require_room};
use crate::abi::go_runtime::{GoLayout, status};
use crate::abi::goroutines::report::{self, ACCEPT, CLOSE, CONNECT, READ, READ_VECTOR, WRITE};
use crate::abi::layout::{header, wait_record};
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};
use crate::arch::x86_64::probe::hooks::labels::emit_labelling;
use crate::arch::x86_64::probe::hooks::socket_calls::{PLAIN_FLAGS, end_quiet, load_quiet_key};
use crate::arch::x86_64::probe::hooks::traceparent::{self, SEARCH_SAVES};
use crate::arch::x86_64::probe::hooks::wait_records::{claim_record, claim_slot, claim_slot_after_text, field};
use crate::plan::GoHook;

/// The bytes of stack that a hook can take.
const ROOM: i32 = 224;
/// The upper half of `r15` once the first hook has run. A thread that was in its call before the patch has anything there.
const MARK: u32 = 0x736c_6f77;
/// The size and the alignment of the buffer that `net/http` reads requests into.
const HTTP_BUFFER: u32 = 4096;

/// Each call that is recorded, its kind, and the register in which Go passes its flags if it reads.
const CALLS: [(i64, u32, Option<AsmRegister32>); 13] = [
    (libc::SYS_read, READ, None),
    (libc::SYS_write, WRITE, None),
    (libc::SYS_close, CLOSE, None),
    (libc::SYS_writev, WRITE, None),
    (libc::SYS_accept4, ACCEPT, None),
    (libc::SYS_accept, ACCEPT, None),
    (libc::SYS_connect, CONNECT, None),
    (libc::SYS_sendfile, WRITE, None),
    (libc::SYS_sendto, WRITE, None),
    (libc::SYS_sendmsg, WRITE, None),
    (libc::SYS_readv, READ_VECTOR, None),
    (libc::SYS_recvfrom, READ, Some(esi)),
    (libc::SYS_recvmsg, READ_VECTOR, Some(edi)),
];

pub(super) fn emit(
    e: &mut Emitter<'_>,
    go: GoLayout,
    verbs: CodeLabel,
) -> Result<[(GoHook, bool, CodeLabel); 2], IcedError> {
    let before = e.label_here()?;
    emit_before(e, go)?;
    let after = e.label_here()?;
    emit_after(e, go, verbs)?;
    Ok([(GoHook::Syscall, true, before), (GoHook::Syscall, false, after)])
}

/// The call's number is in `rax`. `rdx` holds nothing yet.
fn emit_before(e: &mut Emitter<'_>, go: GoLayout) -> Emitted {
    let [is_listed, unrecorded] = e.labels();
    for (number, kind, flags) in CALLS {
        let [other] = e.labels();
        e.asm.cmp(rax, number as i32)?;
        e.asm.jne(other)?;
        if let Some(flags) = flags {
            e.asm.test(flags, !PLAIN_FLAGS)?;
            e.asm.jnz(unrecorded)?;
        }
        e.asm.mov(r15, u64::from(MARK) << 32 | u64::from(kind))?;
        e.asm.jmp(is_listed)?;
        e.place(other)?;
    }
    e.place(unrecorded)?;
    e.asm.xor(r15d, r15d)?;
    e.asm.ret()?;
    // A call that the scheduler is not told of may be that of a child between its `vfork` and its `exec`.
    e.place(is_listed)?;
    e.asm.cmp(byte_ptr(r14 + go.status), status::SYSCALL)?;
    e.asm.jne(unrecorded)?;
    require_room(e, ROOM, unrecorded)?;
    e.asm.push(rax)?;
    e.read_clock()?;
    e.asm.mov(r13, rax)?;
    e.asm.pop(rax)?;
    e.asm.ret()
}

/// The result is in `rax`, and the first arguments are in `rdi`, `rsi` and `rdx`.
fn emit_after(e: &mut Emitter<'_>, go: GoLayout, verbs: CodeLabel) -> Emitted {
    let [connects, is_opened, record, skip, done] = e.labels();
    e.asm.mov(rcx, r15)?;
    e.asm.shr(rcx, 32)?;
    e.asm.cmp(ecx, MARK)?;
    e.asm.jne(done)?;
    e.push_all(HOOK_SAVES)?;
    e.load_base()?;
    // r10 = the descriptor with the result above it, r8 = the call's pointer, r11 = the length of an address.
    e.asm.mov(r10, rax)?;
    e.asm.shl(r10, 32)?;
    e.asm.mov(edi, edi)?;
    e.asm.or(r10, rdi)?;
    e.asm.mov(r8, rsi)?;
    e.asm.mov(r11, rdx)?;
    e.asm.cmp(r15d, CLOSE)?;
    e.asm.je(record)?;
    e.asm.cmp(r15d, CONNECT)?;
    e.asm.je(connects)?;
    e.asm.test(rax, rax)?;
    e.asm.js(skip)?;
    e.asm.cmp(r15d, ACCEPT)?;
    e.asm.je(is_opened)?;
    e.asm.test(rax, rax)?;
    e.asm.jz(skip)?;
    e.asm.mov(r11, rax)?;
    e.asm.mov(eax, edi)?;
    load_quiet_key(e)?;
    e.asm.cmp(dword_ptr(rbx + rdx * 4 + header::QUIET), eax)?;
    e.asm.je(skip)?;
    e.asm.jmp(record)?;

    // With either result, the kernel has read the address.
    e.place(connects)?;
    e.asm.mov(rcx, rax)?;
    e.asm.mov(eax, edi)?;
    e.asm.test(rcx, rcx)?;
    e.asm.jz(is_opened)?;
    e.asm.cmp(rcx, -libc::EINPROGRESS)?;
    e.asm.jne(skip)?;
    e.place(is_opened)?;
    end_quiet(e)?;
    e.place(record)?;
    write_record(e, go, verbs, skip)?;
    e.place(skip)?;
    e.pop_all(HOOK_SAVES)?;
    e.place(done)?;
    e.asm.xor(r15d, r15d)?;
    e.asm.ret()
}

/// Takes the argument in `r10`, and the `r11` bytes of a read or of an address at `r8`.
fn write_record(e: &mut Emitter<'_>, go: GoLayout, verbs: CodeLabel, skip: CodeLabel) -> Emitted {
    let [has_text, is_whole, is_address, next_byte, publishing] = e.labels();
    e.asm.xor(r9d, r9d)?;
    e.asm.cmp(r15d, READ)?;
    e.asm.jne(has_text)?;
    // `net/http` may have read a request's first byte by itself, to see whether the client is still there.
    e.asm.lea(eax, ptr(r8 - 1))?;
    e.asm.test(eax, HTTP_BUFFER - 1)?;
    e.asm.jnz(is_whole)?;
    e.asm.dec(r8)?;
    e.asm.inc(r11)?;
    e.place(is_whole)?;
    record_traceparent(e, go)?;
    if e.settings.copies_text {
        e.asm.mov(r9d, wait_record::MAX_TEXT)?;
        e.asm.cmp(r11d, r9d)?;
        e.asm.cmovb(r9d, r11d)?;
    }
    e.place(has_text)?;
    e.read_clock()?;
    claim_record(e, skip, claim_slot_after_text)?;
    e.asm.sub(rax, r13)?;
    for (to, value) in [(wait_record::START, r13), (wait_record::DURATION, rax), (wait_record::ARGUMENT, r10)] {
        e.asm.mov(qword_ptr(field(e, to)), value)?;
    }
    for offset in (0..wait_record::PAYLOAD_SIZE as i32).step_by(8) {
        e.asm.mov(qword_ptr(field(e, wait_record::PAYLOAD + offset)), 0)?;
    }
    e.asm.cmp(r15d, CONNECT)?;
    e.asm.je(is_address)?;
    e.asm.mov(dword_ptr(field(e, wait_record::TEXT_LENGTH)), r9d)?;
    e.asm.mov(rax, qword_ptr(r14 + go.goid))?;
    e.asm.mov(qword_ptr(field(e, report::GOID)), rax)?;
    e.asm.cmp(r15d, READ)?;
    e.asm.jne(publishing)?;
    e.asm.mov(r9d, r11d)?;
    emit_labelling(e, verbs)?;
    e.asm.jmp(publishing)?;

    e.place(is_address)?;
    e.asm.lea(rdx, ptr(field(e, wait_record::PAYLOAD)))?;
    e.asm.xor(ecx, ecx)?;
    e.place(next_byte)?;
    e.asm.cmp(ecx, r11d)?;
    e.asm.jae(publishing)?;
    e.asm.mov(al, byte_ptr(r8 + rcx))?;
    e.asm.mov(byte_ptr(rdx + rcx), al)?;
    e.asm.inc(ecx)?;
    e.asm.cmp(ecx, wait_record::PAYLOAD_SIZE as u32)?;
    e.asm.jb(next_byte)?;
    e.place(publishing)?;
    publish(e, go, r15d)
}

/// Writes a record of the `traceparent` in the `r11` bytes at `r8`, if they have one. It leaves `r9` zero.
fn record_traceparent(e: &mut Emitter<'_>, go: GoLayout) -> Emitted {
    let [absent, done] = e.labels();
    e.asm.mov(r9d, r11d)?;
    traceparent::require_method(e, done)?;
    e.asm.mov(ecx, r10d)?;
    e.push_all(SEARCH_SAVES)?;
    traceparent::emit_search(e, absent)?;
    claim_record(e, absent, claim_slot)?;
    e.asm.mov(qword_ptr(field(e, wait_record::START)), r13)?;
    e.asm.mov(qword_ptr(field(e, wait_record::DURATION)), 0)?;
    e.asm.mov(dword_ptr(field(e, wait_record::ARGUMENT)), ecx)?;
    traceparent::store_ids(e)?;
    publish(e, go, r15d)?;
    e.place(absent)?;
    e.pop_all(SEARCH_SAVES)?;
    e.place(done)?;
    e.asm.xor(r9d, r9d)
}
