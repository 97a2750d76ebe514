//! Sets and clears the flags in a thread's slot of the thread table. The slot is that of the tid in the thread control
//! block.

use iced_x86::code_asm::*;

use crate::abi::layout::{LIGHT_GATE, thread_slot};
use crate::abi::light::gate;
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};
use crate::arch::x86_64::probe::thread_table::{ThreadTable, found_key};

/// Adds `flags`, and returns the slot's old key in `edx`. Sets the zero flag if the table has no room, and returns to
/// the stub if the thread has no tid yet. Clobbers `rax` and `rsi`.
pub(super) fn set_thread_flags(e: &mut Emitter<'_>, threads: ThreadTable, flags: u32) -> Emitted {
    e.asm.mov(rsi, u64::from(flags) << 32)?;
    e.load_tid(eax)?;
    e.asm.jz(e.leave_exit)?;
    e.push_all(&[r8, r12])?;
    e.asm.mov(r12d, eax)?;
    e.asm.call(threads.set_slot)?;
    e.asm.test(r8, r8)?;
    e.pop_all(&[r8, r12])
}

/// Makes the thread [`thread_slot::MUTED`]. Light probes don't look at a thread's slot, so they are barred meanwhile.
pub(super) fn mute(e: &mut Emitter<'_>, threads: ThreadTable) -> Emitted {
    set_thread_flags(e, threads, thread_slot::MUTED)?;
    e.asm.jz(e.leave_exit)?;
    e.asm.test(edx, thread_slot::MUTED)?;
    e.asm.jnz(e.leave_exit)?;
    e.asm.lock().add(dword_ptr(rbx + LIGHT_GATE), gate::MUTED)?;
    e.close_light_gate()
}

/// Removes `flags`, and returns the slot's old key in `edx`. Clobbers `rax`.
pub(super) fn clear_thread_flags(e: &mut Emitter<'_>, threads: ThreadTable, flags: u32) -> Emitted {
    let [done] = e.labels();
    e.push_all(&[r8, r12])?;
    e.load_tid(r12d)?;
    e.asm.call(threads.find_slot)?;
    e.asm.test(edx, flags)?;
    e.asm.jz(done)?;
    e.asm.lock().and(found_key(), !flags)?;
    if flags & thread_slot::MUTED != 0 {
        e.asm.test(edx, thread_slot::MUTED)?;
        e.asm.jz(done)?;
        e.asm.lock().sub(dword_ptr(rbx + LIGHT_GATE), gate::MUTED)?;
    }
    e.place(done)?;
    e.pop_all(&[r8, r12])
}

/// `rsi` = the thread's pid/tid word. A forked child thereby stores its pid, which it must do before a child of its own
/// comes to share its memory. Returns to the stub in a child that is not traced. Clobbers `rax` and `rdx`.
pub(super) fn learn_pid(e: &mut Emitter<'_>, threads: ThreadTable) -> Emitted {
    e.skip_untraced_child(e.leave_exit)?;
    e.asm.push(r12)?;
    e.load_tid(r12d)?;
    e.asm.call(threads.load_pid_tid)?;
    e.asm.mov(rsi, r12)?;
    e.asm.pop(r12)
}
