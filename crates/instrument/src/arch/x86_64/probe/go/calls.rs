//! The entry and exit probes of a Go function, which keep a frame for each open call of a goroutine.
//!
//! A frame is known by its *height*, the distance from the top of the stack, which stays the same when the runtime moves the
//! stack. A panic leaves frames behind. The next probe finds them by their heights, and records them as unwound.
//!
//! ```text
//! entry   while top.height >= height: end the top call, as unwound
//!         push { now, height, id }, or if there is no room: untimed[id] += 1
//! exit    while top.height > height: end the top call, as unwound
//!         if top is { height, id }: end it
//! ```
//!
//! A light entry counts the call for its `p`, and pushes the current tick in place of the time.

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::tables::{Tables, find_own_slot, load_top, slot_field};
use crate::abi::go_runtime::g;
use crate::abi::goroutines::{chunk, frame, slot};
use crate::abi::layout::{PROBE_MASK, header, record};
use crate::abi::light::{counter, state};
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};
use crate::arch::x86_64::probe::light::{count_caught, find_first_tick, min_caught};
use crate::arch::x86_64::probe::record_call::CallRecorder;

const ENTRY_SAVES: &[AsmRegister64] = &[rax, rbx, rcx, rdx, rsi];
/// `rdx` holds no result.
const EXIT_SAVES: &[AsmRegister64] = &[rax, rbx, rcx, rsi, rdi];

pub(super) struct CallProbes {
    /// A subroutine: ends as unwound each call of the slot in `ecx` whose height is `r13d` or more. Clobbers `rax`, `rdx` and `rsi`.
    pub unwind: CodeLabel,
    /// A subroutine: ends the call whose frame is in `ecx`, the top one of the slot in `r13d`, whatever its kind. `esi` says how it
    /// has ended. Clobbers those of `record_call`.
    end_call: CodeLabel,
    tables: Tables,
    recorder: CallRecorder,
}

/// `r13d` = the height of the probe's call. Then pushes the registers, and loads the base.
fn begin(e: &mut Emitter<'_>, saves: &[AsmRegister64]) -> Result<CodeLabel, IcedError> {
    let label = e.label_here()?;
    e.asm.mov(r13d, dword_ptr(r14 + g::STACK_HIGH))?;
    e.asm.sub(r13d, esp)?;
    e.push_all(saves)?;
    e.load_base().map(|()| label)
}

fn leave(e: &mut Emitter<'_>, saves: &[AsmRegister64]) -> Emitted {
    e.pop_all(saves)?;
    e.asm.ret()
}

/// Pops the frame in `ecx` from the slot in `r13d`. `rdi` = its start. Clobbers `rax` and `rdx`.
fn pop_frame(e: &mut Emitter<'_>) -> Emitted {
    let [done] = e.labels();
    e.asm.mov(rdi, qword_ptr(e.go_frame(rcx, frame::START)))?;
    e.asm.mov(dword_ptr(e.go_frame(rcx, frame::HEIGHT)), 0)?;
    e.asm.lea(edx, ptr(rcx - frame::SIZE))?;
    e.asm.test(dl, dl)?;
    e.asm.jnz(done)?;
    e.asm.mov(eax, dword_ptr(e.go_frame(rdx, chunk::PREVIOUS)))?;
    e.asm.test(eax, eax)?;
    e.asm.cmovnz(edx, eax)?;
    e.place(done)?;
    e.asm.mov(dword_ptr(slot_field(e, r13, slot::TOP)), edx)
}

impl CallProbes {
    pub fn new(e: &mut Emitter<'_>, tables: Tables, recorder: CallRecorder) -> Self {
        let [unwind, end_call] = e.labels();
        Self { unwind, end_call, tables, recorder }
    }

    /// Returns the entry probe, the exit probe and the light entry probe.
    pub fn emit(&self, e: &mut Emitter<'_>) -> Result<(CodeLabel, CodeLabel, Option<CodeLabel>), IcedError> {
        let entry = begin(e, ENTRY_SAVES)?;
        let exact = e.label_here()?;
        self.push_frame(e, Emitter::read_clock)?;
        let exit = begin(e, EXIT_SAVES)?;
        self.emit_exit(e)?;
        let light_entry = e.layout.has_light().then(|| self.emit_light_entry(e, exact)).transpose()?;
        self.emit_unwind(e)?;
        self.emit_end_call(e)?;
        Ok((entry, exit, light_entry))
    }

    /// The cold path of [`find_own_slot`], which goes on at `found` or at `none`.
    fn find_slot_elsewhere(&self, e: &mut Emitter<'_>, found: CodeLabel, none: CodeLabel) -> Emitted {
        e.asm.mov(rax, r14)?;
        e.asm.call(self.tables.find_slot)?;
        e.asm.jnz(found)?;
        e.asm.jmp(none)
    }

    /// Pushes a frame with the tag in `r12d` and the start that `load_start` puts in `rax`, and returns to the stub. The
    /// recorder may be reading, so the start comes before the tag, and the frame is complete before it is the top.
    fn push_frame<'a>(&self, e: &mut Emitter<'a>, load_start: impl FnOnce(&mut Emitter<'a>) -> Emitted) -> Emitted {
        let [elsewhere, has_slot, is_stale, has_caller, grow, has_frame, untimed, done] = e.labels();
        find_own_slot(e, elsewhere)?;
        e.place(has_slot)?;
        load_top(e, esi, rcx)?;
        e.asm.cmp(dword_ptr(e.go_frame(rsi, frame::HEIGHT)), r13d)?;
        e.asm.jae(is_stale)?;
        e.place(has_caller)?;
        e.asm.test(esi, esi)?;
        e.asm.jz(grow)?;
        e.asm.add(esi, frame::SIZE)?;
        e.asm.test(sil, sil)?;
        e.asm.jz(grow)?;
        e.place(has_frame)?;
        load_start(e)?;
        e.asm.mov(qword_ptr(e.go_frame(rsi, frame::START)), rax)?;
        e.asm.mov(dword_ptr(e.go_frame(rsi, frame::HEIGHT)), r13d)?;
        e.asm.mov(dword_ptr(e.go_frame(rsi, frame::TAG)), r12d)?;
        e.asm.mov(dword_ptr(slot_field(e, rcx, slot::TOP)), esi)?;
        e.place(done)?;
        leave(e, ENTRY_SAVES)?;

        e.place(elsewhere)?;
        self.find_slot_elsewhere(e, has_slot, untimed)?;
        e.place(is_stale)?;
        e.asm.call(self.unwind)?;
        load_top(e, esi, rcx)?;
        e.asm.jmp(has_caller)?;
        e.place(grow)?;
        e.asm.call(self.tables.grow)?;
        e.asm.jnz(has_frame)?;
        e.place(untimed)?;
        e.asm.cmp(r12d, PROBE_MASK)?;
        e.asm.ja(done)?;
        e.asm.lock().inc(qword_ptr(rbx + r12 * 8 + e.layout.untimed()))?;
        e.asm.jmp(done)
    }

    fn emit_exit(&self, e: &mut Emitter<'_>) -> Emitted {
        let [elsewhere, has_slot, other_height, has_height, other_kind, slow, done] = e.labels();
        find_own_slot(e, elsewhere)?;
        e.place(has_slot)?;
        load_top(e, esi, rcx)?;
        e.asm.cmp(dword_ptr(e.go_frame(rsi, frame::HEIGHT)), r13d)?;
        e.asm.jne(other_height)?;
        e.place(has_height)?;
        e.asm.mov(r13d, ecx)?;
        e.asm.mov(ecx, esi)?;
        e.asm.mov(esi, dword_ptr(e.go_frame(rcx, frame::TAG)))?;
        e.asm.cmp(esi, r12d)?;
        e.asm.jne(other_kind)?;
        pop_frame(e)?;
        e.read_clock()?;
        e.asm.sub(rax, rdi)?;
        self.recorder.record_call(e, qword_ptr(rsp), |e| leave(e, EXIT_SAVES))?;

        // A light call is over if no tick has come meanwhile.
        e.place(other_kind)?;
        e.asm.xor(esi, r12d)?;
        e.asm.cmp(esi, frame::LIGHT)?;
        e.asm.jne(slow)?;
        e.asm.mov(eax, dword_ptr(rbx + header::TICK))?;
        e.asm.cmp(dword_ptr(e.go_frame(rcx, frame::START)), eax)?;
        e.asm.jne(slow)?;
        pop_frame(e)?;
        e.place(done)?;
        leave(e, EXIT_SAVES)?;

        // The frame of another function at this height was left by a panic.
        e.place(slow)?;
        e.asm.and(esi, PROBE_MASK)?;
        e.asm.mov(eax, record::UNWOUND << record::END_SHIFT)?;
        e.asm.cmovnz(esi, eax)?;
        e.asm.call(self.end_call)?;
        e.asm.jmp(done)?;

        e.place(elsewhere)?;
        self.find_slot_elsewhere(e, has_slot, done)?;
        e.place(other_height)?;
        e.asm.jb(done)?;
        e.asm.inc(r13d)?;
        e.asm.call(self.unwind)?;
        e.asm.dec(r13d)?;
        load_top(e, esi, rcx)?;
        e.asm.cmp(dword_ptr(e.go_frame(rsi, frame::HEIGHT)), r13d)?;
        e.asm.je(has_height)?;
        e.asm.jmp(done)
    }

    /// `exact` is the exact entry probe, after its [`begin`].
    fn emit_light_entry(&self, e: &mut Emitter<'_>, exact: CodeLabel) -> Result<CodeLabel, IcedError> {
        let ([warming_up, sampled], entry) = (e.labels(), begin(e, ENTRY_SAVES)?);
        let warm_up = dword_ptr(rbx + rax + (e.layout.light_states() + state::WARM_UP));
        e.asm.imul_3(eax, r12d, state::SIZE as i32)?;
        e.asm.cmp(warm_up, state::WARM_UP_CALLS)?;
        e.asm.jb(warming_up)?;
        e.load_p_id(exact)?;
        e.asm.imul_3(ecx, ecx, e.layout.probes as i32)?;
        e.asm.add(ecx, r12d)?;
        e.asm.mov(rdx, e.settings.base.0 + e.layout.light_counters(0))?;
        e.asm.mov(rax, qword_ptr(rdx + rcx * 8))?;
        e.asm.add(rax, counter::STEP)?;
        e.asm.mov(qword_ptr(rdx + rcx * 8), rax)?;
        e.asm.test(eax, 0xff_u32 << (8 * counter::SAMPLING_BYTE))?;
        e.asm.jz(sampled)?;
        e.asm.or(r12d, frame::LIGHT)?;
        self.push_frame(e, |e| e.asm.mov(eax, dword_ptr(rbx + header::TICK)))?;

        e.place(warming_up)?;
        e.asm.lock().inc(warm_up)?;
        e.asm.jmp(exact)?;
        e.place(sampled)?;
        e.asm.or(r12d, frame::SAMPLED)?;
        e.asm.jmp(exact).map(|()| entry)
    }

    /// Each turn clears a frame's height, so the loop ends whatever the chunks hold.
    fn emit_unwind(&self, e: &mut Emitter<'_>) -> Emitted {
        const SAVES: &[AsmRegister64] = &[rcx, rdi, r12, r13];
        let [next, done] = e.labels();
        e.place(self.unwind)?;
        e.push_all(SAVES)?;
        e.asm.mov(r12d, r13d)?;
        e.asm.mov(r13d, ecx)?;
        e.place(next)?;
        load_top(e, ecx, r13)?;
        e.asm.test(cl, cl)?;
        e.asm.jz(done)?;
        e.asm.cmp(dword_ptr(e.go_frame(rcx, frame::HEIGHT)), r12d)?;
        e.asm.jb(done)?;
        e.asm.mov(esi, record::UNWOUND << record::END_SHIFT)?;
        e.asm.call(self.end_call)?;
        e.asm.jmp(next)?;
        e.place(done)?;
        leave(e, SAVES)
    }

    /// A call that a light probe has counted is recorded only if it has returned, and was long.
    fn emit_end_call(&self, e: &mut Emitter<'_>) -> Emitted {
        let [was_counted, is_light, long, done] = e.labels();
        e.place(self.end_call)?;
        pop_frame(e)?;
        e.asm.mov(edx, dword_ptr(e.go_frame(rcx, frame::TAG)))?;
        e.asm.mov(eax, edx)?;
        e.asm.and(eax, e.layout.probes - 1)?;
        e.asm.or(esi, eax)?;
        e.asm.test(edx, frame::LIGHT | frame::SAMPLED)?;
        e.asm.jnz(was_counted)?;
        e.read_clock()?;
        e.asm.sub(rax, rdi)?;
        e.asm.jmp(self.recorder.subroutine)?;

        e.place(was_counted)?;
        if e.layout.has_light() {
            e.asm.cmp(esi, eax)?;
            e.asm.jne(done)?;
            e.asm.test(edx, frame::LIGHT)?;
            e.asm.jnz(is_light)?;
            e.read_clock()?;
            e.asm.sub(rax, rdi)?;
            e.asm.js(done)?;
            e.asm.cmp(rax, (min_caught(e) + e.settings.tick_period.0 / 2) as i32)?;
            e.asm.jb(self.recorder.count_sample)?;
            e.asm.jmp(long)?;

            e.place(is_light)?;
            e.asm.mov(eax, dword_ptr(rbx + header::TICK))?;
            e.asm.sub(eax, edi)?;
            e.asm.jz(done)?;
            find_first_tick(e, done)?;
            e.read_clock()?;
            e.asm.sub(rax, rdi)?;
            e.asm.cmp(rax, min_caught(e) as i32)?;
            e.asm.jl(done)?;
            e.asm.or(esi, record::CAUGHT)?;
            e.place(long)?;
            e.asm.push(rcx)?;
            count_caught(e)?;
            e.asm.pop(rcx)?;
            e.asm.jmp(self.recorder.subroutine)?;
        }
        e.place(done)?;
        e.asm.ret()
    }
}
