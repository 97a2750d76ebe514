//! Writes wait records, which say what a function of the C library waited for or woke. A hook at the function's entry
//! saves the argument (a descriptor, a futex's address or a pid) in the call's frame. A hook at its exit appends the
//! record, if the call was long enough.

use iced_x86::code_asm::*;
use slowcall_format::base::units::Nanos;

use crate::abi::layout::{PAGE_OWNERS, PROBE_MASK, frame, record, ring, wait_record};
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};
use crate::arch::x86_64::probe::saved_registers::{EXIT_SAVES, probe_id};
use crate::arch::x86_64::probe::thread_table::ThreadTable;

/// A shorter call on a descriptor has not waited for it.
pub(super) const MIN_DESCRIPTOR_WAIT: Nanos = Nanos(50_000);

pub(super) struct WaitRecorder {
    /// Stores `rdi` as the argument of the hook's call, and returns to the stub.
    pub save_argument: CodeLabel,
    record: CodeLabel,
    threads: ThreadTable,
}

impl WaitRecorder {
    pub fn new(e: &mut Emitter<'_>, threads: ThreadTable) -> Self {
        let [save_argument, record] = e.labels();
        Self { save_argument, record, threads }
    }

    /// The body of the entry hook: `top.argument = rdi`.
    pub fn emit_save_argument(&self, e: &mut Emitter<'_>) -> Emitted {
        e.place(self.save_argument)?;
        self.threads.require_own_frame(e)?;
        e.asm.mov(qword_ptr(e.frame(rcx, frame::ARGUMENT)), rdi)
    }

    /// The entry hook for `syscall(number, address, operation)`.
    ///
    /// ```text
    /// top.argument = number == SYS_futex ? address | (operation is a wake ? WAKES : 0)
    ///              : number == SYS_close ? address | CLOSES : 0
    /// ```
    pub fn save_syscall_argument(&self, e: &mut Emitter<'_>) -> Emitted {
        let [is_no_close] = e.labels();
        e.asm.cmp(edi, libc::SYS_close as i32)?;
        e.asm.jne(is_no_close)?;
        e.asm.mov(edi, esi)?;
        e.asm.bts(rdi, wait_record::CLOSES.ilog2())?;
        e.asm.jmp(self.save_argument)?;
        e.place(is_no_close)?;
        e.asm.and(edx, 0xf)?;
        e.asm.mov(ecx, 1 << libc::FUTEX_WAKE | 1 << libc::FUTEX_WAKE_BITSET)?;
        e.asm.bt(ecx, edx)?;
        e.asm.adc(rsi, 0)?;
        e.asm.cmp(edi, libc::SYS_futex as i32)?;
        e.asm.mov(edi, 0)?;
        e.asm.cmove(rdi, rsi)?;
        e.asm.jmp(self.save_argument)
    }

    /// An exit hook: jumps to the code of [`Self::emit_record`] with `min_duration` in `rdi`.
    pub fn record_if_at_least(&self, e: &mut Emitter<'_>, min_duration: Nanos) -> Emitted {
        e.asm.mov(rdi, e.settings.clock.ticks(min_duration).0)?;
        e.asm.jmp(self.record)
    }

    /// An entry hook: `top.argument = rdi`, and a record.
    pub fn record_entry(&self, e: &mut Emitter<'_>) -> Emitted {
        self.threads.require_own_frame(e)?;
        e.asm.mov(qword_ptr(e.frame(rcx, frame::ARGUMENT)), rdi)?;
        self.record_always(e)
    }

    /// An exit hook: `top.argument |= HAS_RETURNED`, and a record.
    pub fn record_return(&self, e: &mut Emitter<'_>) -> Emitted {
        self.threads.require_own_frame(e)?;
        e.asm.or(qword_ptr(e.frame(rcx, frame::ARGUMENT)), wait_record::HAS_RETURNED as i32)?;
        self.record_always(e)
    }

    /// A call that moves to another CPU can seem to take less than no time.
    fn record_always(&self, e: &mut Emitter<'_>) -> Emitted {
        e.asm.mov(rdi, i64::MIN)?;
        e.asm.jmp(self.record)
    }

    /// The code that the exit hooks share. It ends by returning to the stub.
    ///
    /// ```text
    /// if now - top.start >= min_duration: append { start, duration, thread, argument, callers, id }
    /// ```
    pub fn emit_record(&self, e: &mut Emitter<'_>) -> Emitted {
        e.place(self.record)?;
        self.threads.require_own_frame(e)?;
        begin_record(e, e.leave_exit, claim_slot)?;
        for caller in 0..wait_record::CALLER_COUNT {
            e.asm.sub(ecx, frame::SIZE)?;
            e.asm.and(ecx, e.layout.stack_bytes() - 1)?;
            e.asm.mov(eax, dword_ptr(e.frame(rcx, frame::TAG)))?;
            e.asm.mov(dword_ptr(field(e, wait_record::PAYLOAD + 4 * caller)), eax)?;
        }
        publish_record(e, EXIT_SAVES)?;
        e.asm.jmp(e.leave_exit)
    }
}

/// A field of the record that [`begin_record`] has begun.
pub fn field(e: &Emitter<'_>, field: i32) -> AsmMemoryOperand {
    rbx + rdi + (e.layout.wait_ring().offset as i32 + ring::RECORDS + field)
}

/// A way to claim a record's slot, which leaves the slot's position in `rsi`. It keeps `rax` and `rcx`.
pub type Claim = fn(&mut Emitter<'_>) -> Emitted;

/// Claims as many slots as `esi` says. `rsi` = the position of the first.
fn claim_slots(e: &mut Emitter<'_>) -> Emitted {
    e.asm.lock().xadd(qword_ptr(rbx + (e.layout.wait_ring().offset as i32 + ring::HEAD)), rsi)
}

pub fn claim_slot(e: &mut Emitter<'_>) -> Emitted {
    e.asm.mov(esi, 1)?;
    claim_slots(e)
}

/// Also claims the slots before the record's, and copies the `r9` bytes at `r8` to those. `r9` is at most
/// [`wait_record::MAX_TEXT`].
pub fn claim_slot_after_text(e: &mut Emitter<'_>) -> Emitted {
    const SAVES: &[AsmRegister64] = &[rax, r8, r9];
    let [next_slot, next_byte, publish, done] = e.labels();
    e.push_all(SAVES)?;
    e.asm.lea(eax, ptr(r9 + (2 * wait_record::TEXT_PER_SLOT - 1)))?;
    e.asm.xor(edx, edx)?;
    e.asm.mov(esi, wait_record::TEXT_PER_SLOT)?;
    e.asm.div(esi)?;
    e.asm.mov(esi, eax)?;
    claim_slots(e)?;
    e.place(next_slot)?;
    e.asm.test(r9d, r9d)?;
    e.asm.jz(done)?;
    load_slot_offset(e)?;
    e.asm.mov(edx, edi)?;
    e.place(next_byte)?;
    e.asm.mov(al, byte_ptr(r8))?;
    e.asm.mov(byte_ptr(rbx + rdx + (e.layout.wait_ring().offset as i32 + ring::RECORDS)), al)?;
    e.asm.inc(r8)?;
    e.asm.dec(r9d)?;
    e.asm.jz(publish)?;
    e.asm.inc(edx)?;
    e.asm.lea(eax, ptr(rdi + wait_record::TEXT_PER_SLOT))?;
    e.asm.cmp(edx, eax)?;
    e.asm.jb(next_byte)?;
    e.place(publish)?;
    e.asm.mov(rax, rsi)?;
    position_to_lap(e, rax)?;
    e.asm.or(rax, PROBE_MASK as i32)?;
    e.asm.mov(qword_ptr(field(e, wait_record::CALL)), rax)?;
    e.asm.inc(rsi)?;
    e.asm.jmp(next_slot)?;
    e.place(done)?;
    e.pop_all(SAVES)
}

/// `rdi` = the offset of the slot at the position `rsi`.
fn load_slot_offset(e: &mut Emitter<'_>) -> Emitted {
    e.asm.mov(edi, esi)?;
    e.asm.and(edi, e.layout.wait_ring().records as u32 - 1)?;
    e.asm.shl(edi, wait_record::SIZE.ilog2())
}

/// Turns a slot's position into the lap bits of its last word.
pub fn position_to_lap(e: &mut Emitter<'_>, position: AsmRegister64) -> Emitted {
    e.asm.shr(position, e.layout.wait_ring().records.ilog2())?;
    e.asm.inc(position)?;
    e.asm.shl(position, record::LAP_SHIFT)
}

/// Claims a slot in the wait ring, or jumps to `skip` if that is full. Afterwards `rsi` is the slot's position and `rdi` its offset.
/// Clobbers `rdx`.
pub fn claim_record(e: &mut Emitter<'_>, skip: CodeLabel, claim: Claim) -> Emitted {
    let ([has_room], wait_ring) = (e.labels(), e.layout.wait_ring());
    let counter = |field: i32| qword_ptr(rbx + (wait_ring.offset as i32 + field));
    // The slot is claimed as in `ring_writer::append_contended`.
    e.asm.mov(rdx, counter(ring::HEAD))?;
    e.asm.sub(rdx, counter(ring::TAIL))?;
    e.asm.cmp(rdx, (wait_ring.records - wait_ring.records / 8) as i32)?;
    e.asm.jl(has_room)?;
    e.asm.lock().inc(counter(ring::LOST))?;
    e.asm.jmp(skip)?;
    e.place(has_room)?;
    claim(e)?;
    load_slot_offset(e)
}

/// Claims a slot in the wait ring for the call whose frame is in `ecx`, and fills in its times, thread and argument.
/// Jumps to `skip` if the call has been shorter than `rdi` ticks, or the ring is full. Afterwards `rsi` is the slot's
/// position and `rdi` its offset. Clobbers `rax` and `rdx`.
pub(super) fn begin_record(e: &mut Emitter<'_>, skip: CodeLabel, claim: Claim) -> Emitted {
    e.read_clock()?;
    e.asm.sub(rax, qword_ptr(e.frame(rcx, frame::START)))?;
    e.asm.cmp(rax, rdi)?;
    e.asm.jl(skip)?;
    claim_record(e, skip, claim)?;
    e.asm.mov(qword_ptr(field(e, wait_record::DURATION)), rax)?;
    for (to, from) in [(wait_record::START, frame::START), (wait_record::ARGUMENT, frame::ARGUMENT)] {
        e.asm.mov(rax, qword_ptr(e.frame(rcx, from)))?;
        e.asm.mov(qword_ptr(field(e, to)), rax)?;
    }
    e.asm.mov(eax, ecx)?;
    e.asm.shr(eax, 12)?;
    e.asm.mov(rax, qword_ptr(rbx + rax * 8 + PAGE_OWNERS))?;
    e.asm.mov(qword_ptr(field(e, wait_record::THREAD)), rax)
}

/// Writes the record's last word, which hands it to the recorder. `saves` are all the registers that the hook has pushed.
pub(super) fn publish_record(e: &mut Emitter<'_>, saves: &[AsmRegister64]) -> Emitted {
    position_to_lap(e, rsi)?;
    e.asm.mov(eax, dword_ptr(probe_id(saves)))?;
    e.asm.and(eax, PROBE_MASK)?;
    e.asm.or(rax, rsi)?;
    e.asm.mov(qword_ptr(field(e, wait_record::CALL)), rax)
}
