//! Records a call that has ended: adds it to its function's histogram and, if it is long enough to keep, appends it to
//! a ring. The exit probe has this code inline, and all other callers share a subroutine.

use iced_x86::code_asm::*;

use super::emitter::{Emitted, Emitter};
use super::histogram::{count_in_shard, count_in_shared_block, find_bucket};
use super::kept_call::keep_call;
use super::message::Messages;
use super::saved_registers::SavedRegisters;
use crate::abi::layout::{BUCKET_TABLE, SHORT_TICKS, block};

#[derive(Clone, Copy)]
pub(super) struct CallRecorder {
    /// [`Self::record_call`] as a subroutine, which preserves `rbx`. For a call that has returned, `r9` must hold the
    /// probe's stack pointer, as it does in the slow exit.
    pub subroutine: CodeLabel,
    /// A subroutine: counts the duration in `rax` in the histogram of the samples of the probe in `esi`. Clobbers the
    /// same registers as `subroutine`.
    pub count_sample: CodeLabel,
    messages: Messages,
}

impl CallRecorder {
    pub fn new(e: &mut Emitter<'_>, messages: Messages) -> Self {
        let [subroutine, count_sample] = e.labels();
        Self { subroutine, count_sample, messages }
    }

    pub fn emit(&self, e: &mut Emitter<'_>) -> Emitted {
        let leave = |e: &mut Emitter<'_>| {
            e.load_base()?;
            e.asm.ret()
        };
        e.place(self.subroutine)?;
        self.record_call(e, r9 + SavedRegisters::EXIT.offset(rax).unwrap_or_default(), leave)?;
        if !e.layout.has_light() {
            return Ok(());
        }
        let [in_shard, shared, done] = e.labels();
        e.place(self.count_sample)?;
        e.asm.add(esi, e.layout.probes)?;
        find_bucket(e)?;
        e.asm.cmp(edx, block::BUCKETS)?;
        e.asm.jae(shared)?;
        e.place(in_shard)?;
        count_in_shard(e, in_shard, shared, done, leave)?;
        e.place(shared)?;
        count_in_shared_block(e, done)
    }

    /// Takes the duration in `rax`, the start in `rdi`, the probe id and the end in `esi`, and the frame below the
    /// call's own in `ecx`. Clobbers those, `rdx` and `rbx`, and ends with the code from `leave`. `result` is where
    /// [`keep_call`] finds the function's return value.
    ///
    /// ```text
    /// if duration >= min_duration: keep the call
    /// block = index[cpu][id], or a new one
    /// restartable { block.total += duration; block.counts[bucket(duration)] += 1 }
    /// ```
    pub fn record_call(
        &self,
        e: &mut Emitter<'_>,
        result: AsmMemoryOperand,
        leave: impl FnOnce(&mut Emitter<'_>) -> Emitted,
    ) -> Emitted {
        let [long, short, count, in_shard, shared, done] = e.labels();
        let min_duration = e.settings.min_duration.0;
        e.asm.cmp(rax, min_duration.min(SHORT_TICKS.into()) as i32)?;
        e.asm.jae(long)?;
        e.place(short)?;
        e.asm.and(esi, e.layout.probes - 1)?;
        e.asm.movzx(edx, byte_ptr(rbx + rax + BUCKET_TABLE))?;
        e.place(in_shard)?;
        count_in_shard(e, in_shard, shared, done, leave)?;

        // The TSC can run backwards by a few ticks between two CPUs, so a negative duration counts as zero.
        e.place(long)?;
        e.asm.xor(edx, edx)?;
        e.asm.test(rax, rax)?;
        e.asm.cmovs(rax, rdx)?;
        e.asm.mov(rdx, min_duration)?;
        e.asm.cmp(rax, rdx)?;
        e.asm.jb(count)?;
        let cold_paths = keep_call(e, self.messages, result)?;
        e.place(count)?;
        e.asm.cmp(rax, SHORT_TICKS as i32)?;
        e.asm.jb(short)?;
        e.asm.and(esi, e.layout.probes - 1)?;
        find_bucket(e)?;
        e.asm.cmp(edx, block::BUCKETS)?;
        e.asm.jb(in_shard)?;
        e.place(shared)?;
        count_in_shared_block(e, done)?;
        cold_paths.emit(e)
    }
}
