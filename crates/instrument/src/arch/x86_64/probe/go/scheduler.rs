//! The hooks in Go's scheduler. They keep each goroutine's state in its slot, and write a wait record only for a run or a wait that
//! was long, so that the many short ones cost the recorder nothing.
//!
//! ```text
//! state    | running ....... | waiting ......... | runnable | running
//! slot                        since               woken, waker
//! records                   RAN                            WAITED, with the goroutine's stack
//! ```
//!
//! A system call is a part of a run. A goroutine that goes from waiting straight to running has done the collector's work on its
//! thread's own stack. If that was short, its run goes on.
//!
//! Throughout, `r15` is the goroutine, `r13d` its slot, `r9d` and `r10d` its old and new state, and `r11` the time.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use slowcall_format::base::units::Nanos;

use super::calls::CallProbes;
use super::tables::{Tables, header_field, slot_field};
use super::{HOOK_SAVES, load_tid, publish, require_room};
use crate::abi::go_runtime::status::{COPYSTACK, DEAD, RUNNABLE, RUNNING, SYSCALL, WAITING};
use crate::abi::go_runtime::{GoLayout, g};
use crate::abi::goroutines::{MIN_REPORTED_RUN, MIN_REPORTED_WAIT, header, report, slot};
use crate::abi::layout::wait_record::{self, MAX_TEXT};
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};
use crate::arch::x86_64::probe::hooks::wait_records::{claim_record, claim_slot, claim_slot_after_text, field};
use crate::plan::GoHook;

/// The bytes of stack that a hook can take, with the text of a record.
const ROOM: i32 = 640;
/// The bytes of a record's text before the return addresses.
const TEXT_HEADER: u32 = 16;
const UNKNOWN: i32 = 0;

struct Scheduler<'a> {
    go: GoLayout,
    tables: Tables,
    calls: &'a CallProbes,
    /// Two subroutines that write a record of the kind in `ecx`, for the time since the slot's last change. The second adds the text.
    report: CodeLabel,
    report_with_stack: CodeLabel,
    /// Restores the saved registers, and returns to the stub.
    leave: CodeLabel,
}

fn own(e: &Emitter<'_>, field: i32) -> AsmMemoryOperand {
    slot_field(e, r13, field)
}

/// Jumps to `short` unless the slot's last change is at least this long ago. Clobbers `rax`.
fn require_since(e: &mut Emitter<'_>, at_least: Nanos, short: CodeLabel) -> Emitted {
    e.asm.mov(rax, r11)?;
    e.asm.sub(rax, qword_ptr(own(e, slot::SINCE)))?;
    e.asm.cmp(rax, e.settings.clock.ticks(at_least).0 as i32)?;
    e.asm.jl(short)
}

pub(super) fn emit(
    e: &mut Emitter<'_>,
    go: GoLayout,
    tables: Tables,
    calls: &CallProbes,
) -> Result<Vec<(GoHook, bool, CodeLabel)>, IcedError> {
    let [report, report_with_stack, leave, change, ignored] = e.labels();
    let scheduler = Scheduler { go, tables, calls, report, report_with_stack, leave };
    let mut hooks = Vec::new();
    for (hook, state) in [(GoHook::Suspends, RUNNABLE), (GoHook::Switches, UNKNOWN)] {
        hooks.push((hook, true, e.label_here()?));
        require_room(e, ROOM, ignored)?;
        e.push_all(HOOK_SAVES)?;
        e.asm.mov(ebx, RUNNING)?;
        e.asm.mov(ecx, state)?;
        e.asm.jmp(change)?;
    }
    for (hook, kind) in [(GoHook::StopsWorld, report::STOPS_WORLD), (GoHook::StartsWorld, report::STARTS_WORLD)] {
        hooks.push((hook, true, e.label_here()?));
        require_room(e, ROOM, ignored)?;
        scheduler.report_moment(e, kind)?;
    }

    // The changes for a system call come where little stack is left, so they are told apart before any is used.
    let [matters] = e.labels();
    hooks.push((GoHook::ChangesState, true, e.label_here()?));
    for (register, state) in [(ecx, SYSCALL), (ecx, COPYSTACK), (ebx, COPYSTACK)] {
        e.asm.cmp(register, state)?;
        e.asm.je(ignored)?;
    }
    e.asm.cmp(ebx, SYSCALL)?;
    e.asm.jne(matters)?;
    e.asm.cmp(ecx, RUNNING)?;
    e.asm.je(ignored)?;
    e.place(matters)?;
    require_room(e, ROOM, ignored)?;
    e.push_all(HOOK_SAVES)?;
    e.place(change)?;
    scheduler.emit_change(e)?;
    e.place(leave)?;
    e.pop_all(HOOK_SAVES)?;
    e.place(ignored)?;
    e.asm.ret()?;
    scheduler.emit_reports(e)?;
    Ok(hooks)
}

impl Scheduler<'_> {
    /// A hook's whole body, which writes a record that has only a time.
    fn report_moment(&self, e: &mut Emitter<'_>, kind: u32) -> Emitted {
        e.push_all(HOOK_SAVES)?;
        e.load_base()?;
        e.read_clock()?;
        claim_record(e, self.leave, claim_slot)?;
        e.asm.mov(qword_ptr(field(e, wait_record::START)), rax)?;
        e.asm.mov(qword_ptr(field(e, wait_record::DURATION)), 0)?;
        e.asm.mov(ecx, kind)?;
        publish(e, self.go, ecx)?;
        e.asm.jmp(self.leave)
    }

    /// Takes the goroutine in `rax`, its old state in `ebx` and its new one in `ecx`.
    fn emit_change(&self, e: &mut Emitter<'_>) -> Emitted {
        let [is_wanted, gets_thread, leaves_thread, dies] = e.labels();
        let is_unfollowed = dword_ptr(header_field(e, header::IS_UNFOLLOWED));
        e.asm.mov(r15, rax)?;
        e.asm.mov(r9d, ebx)?;
        e.asm.mov(r10d, ecx)?;
        e.load_base()?;
        e.asm.cmp(is_unfollowed, 0)?;
        e.asm.je(is_wanted)?;
        e.asm.cmp(r10d, DEAD)?;
        e.asm.jne(self.leave)?;
        e.place(is_wanted)?;
        e.asm.call(self.tables.find_slot)?;
        e.asm.jz(self.leave)?;
        e.asm.mov(r13d, ecx)?;
        e.asm.cmp(is_unfollowed, 0)?;
        e.asm.jne(dies)?;
        load_tid(e, self.go)?;
        e.asm.and(eax, header::CHANGES_LINES - 1)?;
        e.asm.shl(eax, 6)?;
        e.asm.inc(qword_ptr(rbx + rax + (e.layout.goroutines() + header::CHANGES)))?;
        e.read_clock()?;
        e.asm.mov(r11, rax)?;

        e.asm.cmp(r10d, RUNNING)?;
        e.asm.je(gets_thread)?;
        for state in [RUNNING, SYSCALL] {
            e.asm.cmp(r9d, state)?;
            e.asm.je(leaves_thread)?;
        }
        self.wake(e)?;
        e.place(gets_thread)?;
        self.get_thread(e)?;
        e.place(leaves_thread)?;
        self.leave_thread(e, dies)?;

        // `runtime.Goexit` leaves calls open.
        e.place(dies)?;
        e.asm.mov(byte_ptr(own(e, slot::STATE)), UNKNOWN)?;
        e.asm.mov(ecx, r13d)?;
        e.asm.mov(r13d, 1)?;
        e.asm.call(self.calls.unwind)?;
        e.asm.mov(r13d, ecx)?;
        e.asm.call(self.tables.release_chunks)
    }

    /// For a goroutine that had no thread and gets none: one that is woken, or is new.
    fn wake(&self, e: &mut Emitter<'_>) -> Emitted {
        let [is_woken, is_new, has_waited, no_waker] = e.labels();
        e.asm.cmp(r10d, RUNNABLE)?;
        e.asm.je(is_woken)?;
        e.asm.mov(byte_ptr(own(e, slot::STATE)), UNKNOWN)?;
        e.asm.jmp(self.leave)?;
        e.place(is_woken)?;
        e.asm.cmp(r9d, DEAD)?;
        e.asm.je(is_new)?;
        e.asm.cmp(byte_ptr(own(e, slot::STATE)), RUNNABLE)?;
        e.asm.je(self.leave)?;
        e.asm.cmp(byte_ptr(own(e, slot::STATE)), WAITING)?;
        e.asm.je(has_waited)?;
        // A wait whose start was not seen counts from here.
        e.place(is_new)?;
        e.asm.mov(qword_ptr(own(e, slot::SINCE)), r11)?;
        e.asm.mov(qword_ptr(own(e, slot::GOID)), 0)?;
        e.asm.mov(byte_ptr(own(e, slot::HAS_PARKED)), 0)?;
        e.place(has_waited)?;
        e.asm.mov(byte_ptr(own(e, slot::STATE)), RUNNABLE)?;
        e.asm.mov(qword_ptr(own(e, slot::WOKEN)), r11)?;
        load_tid(e, self.go)?;
        e.asm.mov(dword_ptr(own(e, slot::WAKER_TID)), eax)?;
        e.asm.mov(rax, qword_ptr(r14 + g::M))?;
        e.asm.mov(rax, qword_ptr(rax + self.go.current_g))?;
        e.asm.test(rax, rax)?;
        e.asm.jz(no_waker)?;
        e.asm.mov(rax, qword_ptr(rax + self.go.goid))?;
        e.place(no_waker)?;
        e.asm.mov(qword_ptr(own(e, slot::WAKER)), rax)?;
        e.asm.jmp(self.leave)
    }

    fn get_thread(&self, e: &mut Emitter<'_>) -> Emitted {
        let [has_waited, has_collected, report, goes_on, runs] = e.labels();
        e.asm.cmp(r9d, WAITING)?;
        e.asm.je(has_collected)?;
        e.asm.cmp(byte_ptr(own(e, slot::STATE)), RUNNABLE)?;
        e.asm.je(has_waited)?;
        e.asm.cmp(byte_ptr(own(e, slot::STATE)), WAITING)?;
        e.asm.jne(runs)?;
        e.place(has_waited)?;
        require_since(e, MIN_REPORTED_WAIT, runs)?;
        e.asm.mov(ecx, report::WAITED)?;
        e.asm.jmp(report)?;
        e.place(has_collected)?;
        e.asm.cmp(byte_ptr(own(e, slot::STATE)), WAITING)?;
        e.asm.jne(runs)?;
        require_since(e, MIN_REPORTED_RUN, goes_on)?;
        e.asm.mov(ecx, report::COLLECTED)?;
        e.place(report)?;
        e.asm.call(self.report_with_stack)?;
        e.asm.jmp(runs)?;
        e.place(goes_on)?;
        e.asm.mov(r11, qword_ptr(own(e, slot::UNREPORTED_SINCE)))?;
        e.place(runs)?;
        e.asm.mov(qword_ptr(own(e, slot::SINCE)), r11)?;
        load_tid(e, self.go)?;
        e.asm.mov(dword_ptr(own(e, slot::TID)), eax)?;
        for (to, from) in [(slot::GOID, self.go.goid), (slot::START_PC, self.go.start_pc)] {
            e.asm.mov(rax, qword_ptr(r15 + from))?;
            e.asm.mov(qword_ptr(own(e, to)), rax)?;
        }
        e.asm.mov(byte_ptr(own(e, slot::STATE)), RUNNING)?;
        e.asm.jmp(self.leave)
    }

    fn leave_thread(&self, e: &mut Emitter<'_>, dies: CodeLabel) -> Emitted {
        let [has_nothing_to_report, has_left] = e.labels();
        e.asm.cmp(byte_ptr(own(e, slot::STATE)), RUNNING)?;
        e.asm.jne(has_nothing_to_report)?;
        e.asm.mov(rdx, qword_ptr(own(e, slot::SINCE)))?;
        require_since(e, MIN_REPORTED_RUN, has_left)?;
        e.asm.mov(ecx, report::RAN)?;
        e.asm.xor(r9d, r9d)?;
        e.asm.call(self.report)?;
        e.place(has_nothing_to_report)?;
        e.asm.mov(rdx, r11)?;
        e.place(has_left)?;
        e.asm.cmp(r10d, DEAD)?;
        e.asm.je(dies)?;
        e.asm.mov(qword_ptr(own(e, slot::SINCE)), r11)?;
        e.asm.mov(byte_ptr(own(e, slot::STATE)), r10b)?;
        e.asm.mov(qword_ptr(own(e, slot::UNREPORTED_SINCE)), rdx)?;
        e.asm.xor(eax, eax)?;
        e.asm.mov(dword_ptr(own(e, slot::WAKER_TID)), eax)?;
        e.asm.cmp(r10d, WAITING)?;
        e.asm.sete(byte_ptr(own(e, slot::HAS_PARKED)))?;
        e.asm.cmovne(rax, r11)?;
        e.asm.mov(qword_ptr(own(e, slot::WOKEN)), rax)?;
        e.asm.jmp(self.leave)
    }

    fn emit_reports(&self, e: &mut Emitter<'_>) -> Emitted {
        let [done] = e.labels();
        e.place(self.report_with_stack)?;
        e.asm.sub(rsp, MAX_TEXT as i32)?;
        for (to, from) in [(0, slot::WOKEN), (8, slot::WAKER)] {
            e.asm.mov(rax, qword_ptr(own(e, from)))?;
            e.asm.mov(qword_ptr(rsp + to), rax)?;
        }
        self.copy_return_addresses(e)?;
        e.asm.mov(r8, rsp)?;
        e.asm.call(self.report)?;
        e.asm.add(rsp, MAX_TEXT as i32)?;
        e.asm.ret()?;

        // The text is the `r9` bytes at `r8`.
        e.place(self.report)?;
        claim_record(e, done, claim_slot_after_text)?;
        e.asm.mov(rax, qword_ptr(own(e, slot::SINCE)))?;
        e.asm.mov(qword_ptr(field(e, wait_record::START)), rax)?;
        e.asm.neg(rax)?;
        e.asm.add(rax, r11)?;
        e.asm.mov(qword_ptr(field(e, wait_record::DURATION)), rax)?;
        for (to, from) in [(wait_record::ARGUMENT, self.go.goid), (report::START_PC, self.go.start_pc)] {
            e.asm.mov(rax, qword_ptr(r15 + from))?;
            e.asm.mov(qword_ptr(field(e, to)), rax)?;
        }
        e.asm.mov(eax, r13d)?;
        e.asm.shr(eax, slot::SIZE.ilog2())?;
        e.asm.mov(dword_ptr(field(e, report::LANE)), eax)?;
        e.asm.mov(eax, dword_ptr(own(e, slot::WAKER_TID)))?;
        e.asm.mov(dword_ptr(field(e, report::WAKER_TID)), eax)?;
        e.asm.mov(dword_ptr(field(e, wait_record::TEXT_LENGTH)), r9d)?;
        publish(e, self.go, ecx)?;
        e.place(done)?;
        e.asm.ret()
    }

    /// Follows the frame pointers of a goroutine that has parked, and adds its return addresses to the text at `rsp`. `r9` = the
    /// length of the text. Clobbers `rax`, `rdx`, `rsi` and `rdi`.
    ///
    /// The collector may be moving the stack to a smaller one meanwhile. Go never unmaps the old one, and frees it only after it has
    /// changed the bounds. So if those are the same afterwards, all that was read is right.
    fn copy_return_addresses(&self, e: &mut Emitter<'_>) -> Emitted {
        let [next, end, done] = e.labels();
        e.asm.mov(r9d, TEXT_HEADER)?;
        e.asm.cmp(byte_ptr(own(e, slot::HAS_PARKED)), 0)?;
        e.asm.je(done)?;
        e.asm.mov(rsi, qword_ptr(r15 + g::STACK_LOW))?;
        e.asm.mov(rdi, qword_ptr(r15 + g::STACK_HIGH))?;
        // The two bounds are of one stack if its size is a power of two.
        e.asm.mov(rax, rdi)?;
        e.asm.sub(rax, rsi)?;
        e.asm.jbe(done)?;
        e.asm.lea(rdx, ptr(rax - 1))?;
        e.asm.test(rax, rdx)?;
        e.asm.jnz(done)?;
        e.asm.sub(rdi, 16)?;
        e.asm.mov(rax, qword_ptr(r15 + g::SAVED_PC))?;
        e.asm.mov(rdx, qword_ptr(r15 + self.go.saved_bp))?;
        e.place(next)?;
        e.asm.mov(qword_ptr(rsp + r9), rax)?;
        e.asm.add(r9d, 8)?;
        e.asm.cmp(r9d, MAX_TEXT)?;
        e.asm.jae(end)?;
        e.asm.cmp(rdx, rsi)?;
        e.asm.jb(end)?;
        e.asm.cmp(rdx, rdi)?;
        e.asm.ja(end)?;
        e.asm.mov(rax, qword_ptr(rdx + 8))?;
        e.asm.mov(rdx, qword_ptr(rdx))?;
        e.asm.jmp(next)?;
        e.place(end)?;
        e.asm.cmp(rsi, qword_ptr(r15 + g::STACK_LOW))?;
        e.asm.je(done)?;
        e.asm.mov(r9d, TEXT_HEADER)?;
        e.place(done).map(drop)
    }
}
