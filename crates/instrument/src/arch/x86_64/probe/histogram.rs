//! Adds a call to its function's histogram.
//!
//! A histogram is spread over blocks of 128 buckets, which an index finds by row and probe id. Short calls are counted
//! in the row of a shard, normally one for each CPU, in a restartable sequence and without a lock. Long calls, and
//! those whose sequence is aborted, are counted with atomic instructions in rows that all CPUs share.
//!
//! ```text
//! row    0 .. shards                shards + 0   + 1        + 2        + 3
//!        buckets 0..128 of a CPU    0..128       128..256   256..384   384..512
//! ```
//!
//! Throughout, `rax` is the duration, `edx` its bucket, `esi` the probe id and `ecx` the row.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::emitter::{Emitted, Emitter, rseq_cpu_id};
use crate::abi::layout::{PROBE_BITS, block, header};
use crate::probe::ProbeClock;

/// `edx` = the bucket of the duration in `rax`, as `histogram::bucket_of` computes it from nanoseconds. Clobbers `rcx`.
pub(super) fn find_bucket(e: &mut Emitter<'_>) -> Emitted {
    match e.settings.clock {
        ProbeClock::Tsc { scale } => {
            e.asm.mov(rcx, rax)?;
            e.asm.mov(rdx, scale)?;
            e.asm.mul(rdx)?;
            e.asm.mov(rax, rcx)?;
        }
        ProbeClock::Monotonic { .. } => e.asm.mov(rdx, rax)?,
    }
    e.asm.mov(rcx, rdx)?;
    e.asm.or(rcx, 8)?;
    e.asm.bsr(rcx, rcx)?;
    e.asm.sub(ecx, 3)?;
    e.asm.shr(rdx, cl)?;
    e.asm.lea(edx, ptr(rdx + rcx * 8))
}

/// Counts the call in the shard of this CPU, of Go's `p` or, without either, in the shard that the tid picks. Then it places `done`,
/// followed by the code from `leave`. It jumps to `again` once it has added a missing block, and to `shared` if it
/// can't use a shard.
pub(super) fn count_in_shard(
    e: &mut Emitter<'_>,
    again: CodeLabel,
    shared: CodeLabel,
    done: CodeLabel,
    leave: impl FnOnce(&mut Emitter<'_>) -> Emitted,
) -> Emitted {
    let [no_block] = e.labels();
    if let Some(rseq) = e.settings.rseq {
        let cpu = rseq_cpu_id(rseq);
        e.avoid_shared_rseq(shared)?;
        e.asm.mov(ecx, cpu)?;
        e.asm.cmp(ecx, e.layout.shards)?;
        e.asm.jae(shared)?;
        find_block(e, no_block)?;
        e.asm.lea(rdi, ptr(rbx + rdi + e.layout.blocks()))?;
        // The sequence commits twice: the total, and then the count. Only the first commit sets the sign flag, from
        // which the abort handler knows whether the duration has been added already.
        let mut sequence = e.new_sequence(rseq);
        e.begin_sequence(&mut sequence, rbx)?;
        e.asm.xor(ecx, cpu)?;
        e.asm.jnz(sequence.abort)?;
        e.asm.sub(qword_ptr(rdi + block::MINUS_TOTAL), rax)?;
        count_lazily(e)?;
        e.end_sequence(&mut sequence)?;
        e.place(done)?;
        leave(e)?;

        // The abort handler doesn't retry, because under a debugger's single steps that could go on for ever.
        e.begin_abort(sequence)?;
        e.load_base()?;
        e.asm.jns(shared)?;
        e.asm.xor(eax, eax)?;
        e.asm.jmp(shared)?;
    } else if e.settings.go.is_some() {
        e.load_p_id(shared)?;
        find_block(e, no_block)?;
        e.asm.lea(rdi, ptr(rbx + rdi + e.layout.blocks()))?;
        e.asm.sub(qword_ptr(rdi + block::MINUS_TOTAL), rax)?;
        count_lazily(e)?;
        e.place(done)?;
        leave(e)?;
    } else {
        e.load_tid(ecx)?;
        e.asm.and(ecx, e.layout.shards - 1)?;
        find_block(e, no_block)?;
        count_atomically(e)?;
        e.place(done)?;
        leave(e)?;
    }
    // Half the blocks are reserved for the shared rows, which any call can fall back on.
    e.place(no_block)?;
    add_block(e, e.layout.block_bytes / 2, shared)?;
    e.asm.jmp(again)
}

/// Counts the bucket in `edx` in the block at `rdi`. Only the last instruction commits, and none sets a flag. Clobbers
/// `rbx` and `rcx`.
///
/// A store whose address depends on the clock holds up every later load until the clock has been read, which costs 20
/// cycles where the processor doesn't speculate past stores. So the new count goes to a fixed address, and the next
/// call copies it to its bucket.
///
/// ```text
/// block.counts[block.latest.bucket] = block.latest
/// block.latest = { block.counts[bucket] + 1, bucket }
/// ```
fn count_lazily(e: &mut Emitter<'_>) -> Emitted {
    e.asm.mov(rcx, qword_ptr(rdi + block::LATEST))?;
    e.asm.movzx(ebx, cl)?;
    e.asm.mov(qword_ptr(rdi + rbx * 8 + block::COUNTS), rcx)?;
    e.asm.mov(rcx, qword_ptr(rdi + rdx * 8 + block::COUNTS))?;
    e.asm.mov(cl, dl)?;
    e.asm.lea(rcx, ptr(rcx + block::ONE_CALL))?;
    e.asm.mov(qword_ptr(rdi + block::LATEST), rcx)
}

/// Counts the call in the shared block for its range of buckets, and jumps to `done`. If no block is left, the call is
/// counted as untimed.
pub(super) fn count_in_shared_block(e: &mut Emitter<'_>, done: CodeLabel) -> Emitted {
    let [again, no_block, untimed] = e.labels();
    e.asm.mov(ecx, edx)?;
    e.asm.shr(ecx, block::BUCKETS.ilog2())?;
    e.asm.add(ecx, e.layout.shards)?;
    e.asm.and(edx, block::BUCKETS - 1)?;
    e.place(again)?;
    find_block(e, no_block)?;
    count_atomically(e)?;
    e.asm.jmp(done)?;
    e.place(no_block)?;
    add_block(e, e.layout.block_bytes, untimed)?;
    e.asm.jmp(again)?;
    e.place(untimed)?;
    count_untimed(e)?;
    e.asm.jmp(done)
}

/// Counts a call of the probe in `rsi` without a duration.
pub(super) fn count_untimed(e: &mut Emitter<'_>) -> Emitted {
    e.asm.lock().inc(qword_ptr(rbx + rsi * 8 + e.layout.untimed()))
}

/// Counts the call in the block whose offset is in `rdi`.
fn count_atomically(e: &mut Emitter<'_>) -> Emitted {
    e.asm.add(rdi, rbx)?;
    e.asm.lock().add(qword_ptr(rdi + rdx * 8 + (e.layout.blocks() + block::COUNTS)), block::ONE_CALL)?;
    e.asm.lock().sub(qword_ptr(rdi + (e.layout.blocks() + block::MINUS_TOTAL)), rax)
}

/// The index's entry for the row in `ecx` and the probe in `esi`. The operand depends on `rdi`, which this sets.
fn index_entry(e: &mut Emitter<'_>) -> Result<AsmMemoryOperand, IcedError> {
    e.asm.imul_3(edi, ecx, e.layout.histogram_ids() as i32)?;
    e.asm.add(edi, esi)?;
    Ok(dword_ptr(rbx + rdi * 4 + e.layout.block_index()))
}

/// `edi` = the offset of the block for this row and probe, with the sign flag clear. Jumps to `none` if there is no
/// block.
fn find_block(e: &mut Emitter<'_>, none: CodeLabel) -> Emitted {
    let entry = index_entry(e)?;
    e.asm.mov(edi, entry)?;
    e.asm.and(edi, (e.layout.block_bytes - 1) & !63)?;
    e.asm.jz(none)
}

/// Allocates a block below the offset `limit` for this row and probe, or jumps to `none`. If two threads do so at once,
/// the function has two blocks, and the recorder adds them up.
fn add_block(e: &mut Emitter<'_>, limit: u32, none: CodeLabel) -> Emitted {
    let [has_range] = e.labels();
    let last = dword_ptr(rbx + header::LAST_BLOCK);
    e.asm.cmp(last, limit - block::SIZE)?;
    e.asm.jae(none)?;
    e.asm.mov(edi, block::SIZE)?;
    e.asm.lock().xadd(last, edi)?;
    e.asm.cmp(edi, limit - block::SIZE)?;
    e.asm.jae(none)?;
    e.asm.push(rax)?;
    e.asm.lea(eax, ptr(rdi + block::SIZE))?;
    e.asm.mov(edi, ecx)?;
    e.asm.sub(edi, e.layout.shards)?;
    e.asm.jae(has_range)?;
    e.asm.xor(edi, edi)?;
    e.place(has_range)?;
    e.asm.shl(edi, PROBE_BITS)?;
    e.asm.or(edi, esi)?;
    e.asm.mov(dword_ptr(rbx + rax + (e.layout.blocks() + block::PROBE_AND_RANGE)), edi)?;
    let entry = index_entry(e)?;
    e.asm.mov(entry, eax)?;
    e.asm.pop(rax)
}
