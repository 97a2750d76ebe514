//! Appends a record to a ring. A full ring drops the record or, in a flight recorder, overwrites its oldest.
//!
//! A CPU's own ring is written in a restartable sequence, and publishes a record by advancing its head. A ring with
//! several writers is written with atomic instructions, and publishes a record by the lap number in its last word. Both
//! rely on x86-64 keeping stores in order.
//!
//! Throughout, the record's four words are in `rdi`, `rax`, `rcx` and `r8`, the ring's address is in `r9`, and the
//! position in the ring is in `r10`.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::emitter::{Emitted, Emitter, Sequence, rseq_cpu_id};
use crate::abi::geometry::{RingLayout, RingMode};
use crate::abi::layout::{record, ring, stack_page};
use crate::probe::Rseq;

/// Appends the record to the CPU's ring or, without per-CPU rings, to the ring of the thread whose stack page is in
/// `rdx`, or of the lane that is. Jumps to `full` with the ring in `r9` if there is no room. Clobbers `rdx`, `r9` and `r10`.
///
/// The result must be passed to [`emit_abort_handler`].
pub(super) fn append(e: &mut Emitter<'_>, full: CodeLabel) -> Result<Option<Sequence>, IcedError> {
    Ok(match (e.layout.ring_mode, e.settings.rseq) {
        (RingMode::PerCpu, Some(rseq)) => Some(append_on_cpu(e, rseq, full)?),
        _ => {
            if e.settings.go.is_none() {
                e.asm.mov(edx, dword_ptr(e.frame(rdx, stack_page::FIRST_PAGE)))?;
            }
            e.asm.and(edx, (1 << e.layout.ring_count().ilog2()) - 1)?;
            find_ring(e)?;
            append_contended(e, e.layout.ring(0), full)?;
            None
        }
    })
}

/// The abort handler of [`append`], if that used a restartable sequence. It appends the record to the last ring, which
/// all CPUs share, and jumps to `done`.
pub(super) fn emit_abort_handler(
    e: &mut Emitter<'_>,
    sequence: Option<Sequence>,
    full: CodeLabel,
    done: CodeLabel,
) -> Emitted {
    let Some(sequence) = sequence else { return Ok(()) };
    e.begin_abort(sequence)?;
    e.asm.mov(edx, e.layout.shards)?;
    find_ring(e)?;
    append_contended(e, e.layout.ring(e.layout.shards), full)?;
    e.asm.jmp(done)
}

/// ```text
/// restartable {
///     ring = rings[cpu]
///     if ring.head - ring.tail >= capacity: full
///     ring[ring.head] = record; ring.head += 1
/// }
/// ```
fn append_on_cpu(e: &mut Emitter<'_>, rseq: Rseq, full: CodeLabel) -> Result<Sequence, IcedError> {
    let mut sequence = e.new_sequence(rseq);
    e.avoid_shared_rseq(sequence.abort)?;
    e.begin_sequence(&mut sequence, rdx)?;
    e.asm.mov(edx, rseq_cpu_id(rseq))?;
    e.asm.cmp(edx, e.layout.shards)?;
    e.asm.jae(sequence.abort)?;
    find_ring(e)?;
    e.asm.mov(r10, qword_ptr(r9 + ring::HEAD))?;
    let ring = e.layout.ring(0);
    check_room(e, ring, ring.records, full)?;
    fill_slot(e, ring)?;
    e.asm.inc(r10)?;
    e.asm.mov(qword_ptr(r9 + ring::HEAD), r10)?;
    e.end_sequence(&mut sequence)?;
    Ok(sequence)
}

/// Appends the record to a ring with several writers: claims a slot, then fills it and marks it with the lap. A
/// compare-and-swap could lose to a signal handler every time, so the claim is an atomic add, and an eighth of the ring
/// is reserved for the threads that are between the check for room and the add.
pub(super) fn append_contended(e: &mut Emitter<'_>, ring: RingLayout, full: CodeLabel) -> Emitted {
    if !ring.overwrites {
        e.asm.mov(r10, qword_ptr(r9 + ring::HEAD))?;
        check_room(e, ring, ring.records - ring.records / 8, full)?;
    }
    e.asm.mov(r10d, 1)?;
    e.asm.lock().xadd(qword_ptr(r9 + ring::HEAD), r10)?;
    // If even the reserve is used up, the slot stays empty, and the recorder counts it as lost.
    let [done] = e.labels();
    check_room(e, ring, ring.records, done)?;
    e.asm.mov(rdx, r10)?;
    e.asm.shr(rdx, ring.records.ilog2())?;
    e.asm.inc(rdx)?;
    e.asm.shl(rdx, record::LAP_SHIFT)?;
    e.asm.or(r8, rdx)?;
    if ring.overwrites {
        e.asm.imul_3(rdx, rdi, record::CHECKSUM_MULTIPLIER)?;
        for word in [rax, r8] {
            e.asm.xor(rdx, word)?;
            e.asm.imul_3(rdx, rdx, record::CHECKSUM_MULTIPLIER)?;
        }
        e.asm.xor(rcx, rdx)?;
    }
    fill_slot(e, ring)?;
    e.place(done).map(drop)
}

/// Jumps to `full` if the position is `limit` or more ahead of the ring's tail. The comparison is signed, because the
/// tail may have passed the position. Clobbers `rdx`.
fn check_room(e: &mut Emitter<'_>, ring: RingLayout, limit: u64, full: CodeLabel) -> Emitted {
    if ring.overwrites {
        return Ok(());
    }
    e.asm.mov(rdx, r10)?;
    e.asm.sub(rdx, qword_ptr(r9 + ring::TAIL))?;
    e.asm.cmp(rdx, limit as i32)?;
    e.asm.jge(full)
}

/// `r9` = the address of the ring whose number is in `edx`.
fn find_ring(e: &mut Emitter<'_>) -> Emitted {
    e.asm.imul_3(rdx, rdx, e.layout.ring_stride() as i32)?;
    e.asm.lea(r9, ptr(rbx + rdx + e.layout.ring(0).offset as i32))
}

/// Writes the record at the position. The word with the lap is written last.
fn fill_slot(e: &mut Emitter<'_>, ring: RingLayout) -> Emitted {
    e.asm.mov(edx, r10d)?;
    e.asm.and(edx, ring.records as u32 - 1)?;
    e.asm.shl(edx, record::SIZE.ilog2())?;
    for (field, value) in [(record::START, rdi), (record::DURATION, rax), (record::THREAD, rcx), (record::CALL, r8)] {
        e.asm.mov(qword_ptr(r9 + rdx + (ring::RECORDS + field)), value)?;
    }
    Ok(())
}
