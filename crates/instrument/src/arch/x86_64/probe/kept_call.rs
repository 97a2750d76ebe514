//! Handles a call that is long enough to keep: appends it to a ring, updates its function's longest duration, sends its
//! captured values and, in a flight recorder, raises an alarm if it is over its limit.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::emitter::{Emitted, Emitter, Sequence};
use super::message::Messages;
use super::ring_writer::{append, append_contended, emit_abort_handler};
use super::saved_registers::RING_SAVES;
use crate::abi::goroutines;
use crate::abi::layout::{PAGE_OWNERS, record, ring};

/// How often to try a compare-and-swap. Another process could make it fail for ever.
const MAX_TRIES: u32 = 1000;

/// The rarely taken branches of one [`keep_call`], which its caller emits out of line.
#[must_use]
pub(super) struct ColdPaths {
    new_longest: CodeLabel,
    longest_is_set: CodeLabel,
    full: CodeLabel,
    done: CodeLabel,
    sequence: Option<Sequence>,
}

/// Takes the arguments of `record_call`, and preserves `rax` and `esi`. `result` is where the function's return value
/// lies once [`RING_SAVES`] are pushed.
///
/// ```text
/// send the captured values
/// longest[id] = max(longest[id], duration)
/// if duration > limits[id]: append the call to the alarms
/// append { start, duration, thread, id, end, depth } to the ring, or if that is full: ring.lost += 1
/// ```
pub(super) fn keep_call(
    e: &mut Emitter<'_>,
    messages: Messages,
    result: AsmMemoryOperand,
) -> Result<ColdPaths, IcedError> {
    let [new_longest, longest_is_set, full, done] = e.labels();
    e.push_all(RING_SAVES)?;
    if e.layout.capture_size > 0 {
        messages.send_captured_values(e, result)?;
    }
    e.asm.mov(r9d, esi)?;
    e.asm.and(r9d, e.layout.probes - 1)?;
    e.asm.cmp(rax, longest(e))?;
    e.asm.ja(new_longest)?;
    e.place(longest_is_set)?;

    if e.settings.go.is_some() {
        describe_goroutines_call(e)?
    } else {
        describe_threads_call(e)?
    }
    if e.layout.is_flight {
        raise_alarm(e, full)?;
    }
    let sequence = append(e, full)?;
    e.place(done)?;
    e.pop_all(RING_SAVES)?;
    Ok(ColdPaths { new_longest, longest_is_set, full, done, sequence })
}

/// `r8` = the record's last word, `rcx` = its pid/tid word, and `rdx` = the stack page.
fn describe_threads_call(e: &mut Emitter<'_>) -> Emitted {
    e.load_depth(r8d)?;
    e.asm.inc(r8d)?;
    add_depth(e)?;
    e.asm.shr(ecx, 12)?;
    e.asm.mov(rcx, qword_ptr(rbx + rcx * 8 + PAGE_OWNERS))
}

/// The same for a call in Go, whose own frame is in `ecx` and whose slot is in `r13d`. Both `rcx` and `rdx` = its lane.
fn describe_goroutines_call(e: &mut Emitter<'_>) -> Emitted {
    e.asm.movzx(r8d, cl)?;
    e.asm.sub(ecx, r8d)?;
    e.asm.shr(r8d, goroutines::frame::SIZE.ilog2())?;
    e.asm.add(r8d, dword_ptr(e.go_frame(rcx, goroutines::chunk::DEPTH)))?;
    add_depth(e)?;
    e.asm.mov(ecx, r13d)?;
    e.asm.shr(ecx, goroutines::slot::SIZE.ilog2())?;
    e.asm.mov(edx, ecx)
}

/// Takes the call's depth in `r8d`. `r8` = the record's last word.
fn add_depth(e: &mut Emitter<'_>) -> Emitted {
    e.asm.and(r8d, record::DEPTH_MASK)?;
    e.asm.shl(r8, record::DEPTH_SHIFT)?;
    e.asm.or(r8, rsi)
}

impl ColdPaths {
    pub fn emit(self, e: &mut Emitter<'_>) -> Emitted {
        let [again, raised] = e.labels();
        e.place(self.new_longest)?;
        e.asm.mov(r8, rax)?;
        e.asm.mov(r10d, MAX_TRIES)?;
        e.asm.mov(rax, longest(e))?;
        e.place(again)?;
        e.asm.cmp(rax, r8)?;
        e.asm.jae(raised)?;
        let longest = longest(e);
        e.asm.lock().cmpxchg(longest, r8)?;
        e.asm.je(raised)?;
        e.asm.dec(r10d)?;
        e.asm.jnz(again)?;
        e.place(raised)?;
        e.asm.mov(rax, r8)?;
        e.asm.jmp(self.longest_is_set)?;

        e.place(self.full)?;
        e.asm.lock().inc(qword_ptr(r9 + ring::LOST))?;
        e.asm.jmp(self.done)?;

        emit_abort_handler(e, self.sequence, self.full, self.done)
    }
}

/// The longest duration of the probe in `r9`.
fn longest(e: &Emitter<'_>) -> AsmMemoryOperand {
    qword_ptr(rbx + r9 * 8 + e.layout.longest())
}

/// Appends the call to the ring of alarms if it is over the limit of the probe in `r9`. Preserves the record's
/// registers and `rdx`.
fn raise_alarm(e: &mut Emitter<'_>, full: CodeLabel) -> Emitted {
    let [within_limit] = e.labels();
    e.asm.mov(r10, qword_ptr(rbx + r9 * 8 + e.layout.limits()))?;
    e.asm.add(r10, rax)?;
    e.asm.jnc(within_limit)?;
    e.push_all(&[rcx, rdx, r8])?;
    e.asm.lea(r9, ptr(rbx + e.layout.alarm_ring().offset as i32))?;
    append_contended(e, e.layout.alarm_ring(), full)?;
    e.pop_all(&[rcx, rdx, r8])?;
    e.place(within_limit).map(drop)
}
