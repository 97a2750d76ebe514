//! Generates the hooks: routines that the stubs of a few functions call beside the probes. Most belong to the functions
//! of the C library and the loader that start threads and programs, load libraries, wait, or use
//! connections.

mod gates;
mod guards;
pub(super) mod labels;
pub(super) mod socket_calls;
mod thread_flags;
pub(super) mod traceparent;
pub(super) mod wait_records;

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use slowcall_format::base::units::Nanos;

use gates::enter_gate;
use guards::Guards;
pub(super) use labels::emit_verb_table;
use socket_calls::{Buffer, SocketRecorder};
use thread_flags::{clear_thread_flags, learn_pid, mute};
use wait_records::{MIN_DESCRIPTOR_WAIT, WaitRecorder};

use super::emitter::{Emitted, Emitter, rseq_cpu_id};
use super::saved_registers::EXIT_SAVES;
use super::thread_table::ThreadTable;
use crate::abi::layout::{NO_TSC, TID_MASK, frame, gate, thread_slot};
use crate::probe::Hook;

/// The `cpu_id` of an rseq area that is not registered yet.
const RSEQ_CPU_ID_UNINITIALIZED: i32 = -1;

/// Emits all hooks, and returns their placed labels in the order of [`Hook::ALL`]. `verbs` is from [`emit_verb_table`].
pub(super) fn emit(e: &mut Emitter<'_>, threads: ThreadTable, verbs: CodeLabel) -> Result<Vec<CodeLabel>, IcedError> {
    let (guards, waits) = (Guards::new(e, threads), WaitRecorder::new(e, threads));
    let sockets = SocketRecorder::new(e, threads, waits.save_argument);
    let (mut labels, done) = (Vec::new(), e.leave_exit);
    for hook in Hook::ALL {
        labels.push(e.label_here()?);
        e.save(EXIT_SAVES)?;
        if hook == Hook::UnmuteInParent {
            let result = dword_ptr(rsp + 8 * (EXIT_SAVES.len() as i32 + 1));
            e.asm.cmp(result, 0)?;
            e.asm.je(done)?;
        }
        e.load_base()?;
        match hook {
            Hook::Mute => {
                learn_pid(e, threads)?;
                mute(e, threads)?;
            }
            Hook::Unmute | Hook::UnmuteInParent => clear_thread_flags(e, threads, thread_slot::MUTED)?,
            Hook::LowerFrame => lower_frames(e, threads)?,
            Hook::ResetThread => reset_thread(e, threads)?,
            Hook::ExecGate if !e.settings.traces_children => {}
            Hook::ExecGate => enter_gate(e, threads, gate::EXEC, e.settings.waits_at_exec)?,
            Hook::LoadGate => enter_gate(e, threads, 0, e.settings.waits_at_load)?,
            Hook::SaveArgument => waits.emit_save_argument(e)?,
            Hook::Syscall => {
                guards.dispatch_syscall(e)?;
                waits.save_syscall_argument(e)?;
            }
            Hook::Prctl => e.asm.jmp(guards.prctl)?,
            Hook::Seccomp => e.asm.jmp(guards.seccomp)?,
            Hook::Clone => e.asm.jmp(guards.clone)?,
            Hook::Clone3 => e.asm.jmp(guards.clone3)?,
            Hook::Filter => e.asm.jmp(guards.filter)?,
            Hook::Strict => e.asm.jmp(guards.strict)?,
            Hook::ForbidTsc => e.asm.jmp(guards.forbid_tsc)?,
            Hook::ShareTls => e.asm.jmp(guards.share_tls)?,
            Hook::RawFork => e.asm.jmp(guards.raw_fork)?,
            Hook::RecordEveryCall => waits.record_if_at_least(e, Nanos(0))?,
            Hook::RecordWake => waits.record_if_at_least(e, Nanos(300))?,
            Hook::RecordFutexWait => waits.record_if_at_least(e, Nanos(5_000))?,
            Hook::RecordDescriptorWait => waits.record_if_at_least(e, MIN_DESCRIPTOR_WAIT)?,
            Hook::SaveBuffer => sockets.save_buffer(e, None)?,
            Hook::SaveRecvBuffer => sockets.save_buffer(e, Some(ecx))?,
            Hook::SaveMessage => sockets.save_buffer(e, Some(edx))?,
            Hook::SaveAddress => sockets.save_address(e)?,
            Hook::RecordRead => sockets.record_read(e, Buffer::Bytes)?,
            Hook::RecordVectorRead => sockets.record_read(e, Buffer::Vector)?,
            Hook::RecordMessageRead => sockets.record_read(e, Buffer::Message)?,
            Hook::RecordWrite => sockets.record_write(e)?,
            Hook::RecordAccept => sockets.record_accept(e)?,
            Hook::RecordConnect => sockets.record_connect(e)?,
            Hook::RecordPoll => sockets.record_poll(e)?,
            Hook::RecordEntry => waits.record_entry(e)?,
            Hook::RecordReturn => waits.record_return(e)?,
        }
        e.asm.jmp(done)?;
    }
    waits.emit_record(e)?;
    sockets.emit(e, verbs)?;
    guards.emit(e)?;
    Ok(labels)
}

/// Clears the CPU number and the flags that a new thread may have inherited from an ended one. The flags stay in a
/// process that has used `PR_SET_TSC`.
fn reset_thread(e: &mut Emitter<'_>, threads: ThreadTable) -> Emitted {
    if let Some(rseq) = e.settings.rseq {
        e.asm.mov(rseq_cpu_id(rseq), RSEQ_CPU_ID_UNINITIALIZED)?;
    }
    e.asm.cmp(dword_ptr(rbx + NO_TSC), 0)?;
    e.asm.jne(e.leave_exit)?;
    clear_thread_flags(e, threads, !TID_MASK)
}

/// ```text
/// for each frame from the top whose sp is the probe's: frame.sp -= 8
/// ```
fn lower_frames(e: &mut Emitter<'_>, threads: ThreadTable) -> Emitted {
    let [next] = e.labels();
    threads.require_stack(e)?;
    e.place(next)?;
    e.asm.test(ecx, 0xfff & !(frame::SIZE - 1))?;
    e.asm.jz(e.leave_exit)?;
    e.asm.cmp(qword_ptr(e.frame(rcx, frame::SP)), rsp)?;
    e.asm.jne(e.leave_exit)?;
    e.asm.sub(qword_ptr(e.frame(rcx, frame::SP)), 8)?;
    e.asm.sub(ecx, frame::SIZE)?;
    e.asm.jmp(next)
}
