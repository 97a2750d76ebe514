//! Guards: hooks that run before the system calls after which the probes' usual behaviour would be wrong or fatal.
//!
//! | The program | The hazard | From then on, the probes |
//! |---|---|---|
//! | enters strict seccomp, or sets `PR_SET_TSC` | reading the clock kills it | only count its calls |
//! | installs a seccomp filter | any system call may kill it | make none |
//! | clones a thread that shares its TLS | two threads have one tid and rseq area | call `gettid`, and use no rseq |
//! | forks without the C library | the child has its parent's tid | call `gettid` and `getpid` once |
//!
//! A guard can't know whether the system call will succeed, and assumes that it will.

use iced_x86::code_asm::*;

use super::thread_flags::{learn_pid, set_thread_flags};
use crate::abi::layout::{HAS_CLONED, MAY_CALL_GETTID, MAY_READ_MEMORY, NO_TSC, TCB_SHARERS, header, thread_slot};
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};
use crate::arch::x86_64::probe::thread_table::{ThreadTable, slot_key};

/// The size of the smallest `struct clone_args`.
const CLONE_ARGS_SIZE: i32 = 64;
/// A `struct clone_args` that lies less than this far above the stack pointer is taken to be readable.
const ON_STACK: i32 = 16 << 10;

/// The guards' entry points, which hooks jump to. Each ends by returning to the stub.
pub(super) struct Guards {
    // These inspect the arguments of the C library's function of the same name.
    pub prctl: CodeLabel,
    pub seccomp: CodeLabel,
    pub clone: CodeLabel,
    pub clone3: CodeLabel,

    // These are for a system call whose effect is known, as the `Hook` of the same name describes it.
    pub filter: CodeLabel,
    pub strict: CodeLabel,
    pub forbid_tsc: CodeLabel,
    pub share_tls: CodeLabel,
    pub raw_fork: CodeLabel,

    threads: ThreadTable,
}

impl Guards {
    pub fn new(e: &mut Emitter<'_>, threads: ThreadTable) -> Self {
        let [prctl, seccomp, clone, clone3, filter, strict, forbid_tsc, share_tls, raw_fork] = e.labels();
        Self { prctl, seccomp, clone, clone3, filter, strict, forbid_tsc, share_tls, raw_fork, threads }
    }

    /// For `syscall(number, ...)`: moves the arguments to where the number's guard expects them, and jumps to that
    /// guard. Falls through if the number needs none.
    pub fn dispatch_syscall(&self, e: &mut Emitter<'_>) -> Emitted {
        let guarded: [(i64, &[_], _); 5] = [
            (libc::SYS_prctl, &[(rdi, rsi), (rsi, rdx)], self.prctl),
            (libc::SYS_seccomp, &[(rdi, rsi), (rsi, rdx), (rdx, rcx)], self.seccomp),
            (libc::SYS_clone, &[(rdx, rsi)], self.clone),
            (libc::SYS_clone3, &[(rdi, rsi), (rsi, rdx)], self.clone3),
            (libc::SYS_fork, &[], self.raw_fork),
        ];
        for (number, moves, guard) in guarded {
            let [other] = e.labels();
            e.asm.cmp(edi, number as i32)?;
            e.asm.jne(other)?;
            moves.iter().try_for_each(|&(to, from)| e.asm.mov(to, from))?;
            e.asm.jmp(guard)?;
            e.place(other)?;
        }
        Ok(())
    }

    pub fn emit(&self, e: &mut Emitter<'_>) -> Emitted {
        self.emit_seccomp_and_tsc_guards(e)?;
        self.emit_clone_guards(e)
    }

    fn emit_seccomp_and_tsc_guards(&self, e: &mut Emitter<'_>) -> Emitted {
        let ([set_seccomp, next, skip], done) = (e.labels(), e.leave_exit);
        let forbid_syscalls = |e: &mut Emitter<'_>| {
            [MAY_CALL_GETTID, MAY_READ_MEMORY].into_iter().try_for_each(|flag| e.asm.mov(dword_ptr(rbx + flag), 0))
        };
        e.place(self.prctl)?;
        e.asm.cmp(edi, libc::PR_SET_SECCOMP)?;
        e.asm.je(set_seccomp)?;
        e.asm.cmp(edi, libc::PR_SET_TSC)?;
        e.asm.jne(done)?;
        e.asm.cmp(esi, libc::PR_TSC_SIGSEGV)?;
        e.asm.je(self.forbid_tsc)?;
        e.asm.jmp(done)?;
        e.place(set_seccomp)?;
        e.asm.cmp(esi, libc::SECCOMP_MODE_STRICT)?;
        e.asm.je(self.strict)?;
        e.asm.jmp(self.filter)?;

        // libseccomp tests for the system call by asking for strict mode with a flag, which fails.
        e.place(self.seccomp)?;
        e.asm.cmp(edi, libc::SECCOMP_SET_MODE_FILTER)?;
        e.asm.ja(done)?;
        e.asm.je(self.filter)?;
        e.asm.test(esi, esi)?;
        e.asm.jnz(done)?;
        e.asm.test(rdx, rdx)?;
        e.asm.jz(self.strict)?;
        e.asm.jmp(done)?;

        e.place(self.filter)?;
        forbid_syscalls(e)?;
        e.asm.jmp(done)?;

        // A thread in strict mode can create no thread and no process, so only its own slot is flagged. If the table
        // has no room, this falls through to the guard for the whole process.
        e.place(self.strict)?;
        forbid_syscalls(e)?;
        e.skip_untraced_child(done)?;
        e.asm.mov(byte_ptr(rbx + header::CLOCKLESS), 1)?;
        set_thread_flags(e, self.threads, thread_slot::CLOCKLESS)?;
        e.asm.jnz(done)?;

        // New threads and forks inherit `PR_SET_TSC`, and one of them may get the tid and the slot of an ended thread.
        // So every slot that is in use is flagged.
        e.place(self.forbid_tsc)?;
        e.skip_untraced_child(done)?;
        e.asm.mov(byte_ptr(rbx + header::CLOCKLESS), 1)?;
        e.asm.mov(dword_ptr(rbx + NO_TSC), 1)?;
        e.asm.mov(eax, thread_slot::OFFSET_MASK)?;
        e.place(next)?;
        e.asm.cmp(slot_key(rax), 0)?;
        e.asm.je(skip)?;
        e.asm.lock().or(slot_key(rax), thread_slot::CLOCKLESS)?;
        e.place(skip)?;
        e.asm.sub(eax, thread_slot::SIZE)?;
        e.asm.jns(next)?;
        e.asm.jmp(done)
    }

    fn emit_clone_guards(&self, e: &mut Emitter<'_>) -> Emitted {
        let ([lend, count], done) = (e.labels(), e.leave_exit);
        // The kernel answers a bad pointer with an error, but reading it here would fault. So for arguments that are
        // not on the stack, the guard assumes the worst.
        e.place(self.clone3)?;
        e.asm.cmp(rsi, CLONE_ARGS_SIZE)?;
        e.asm.jb(done)?;
        e.asm.test(rdi, rdi)?;
        e.asm.jz(done)?;
        e.asm.mov(rax, rdi)?;
        e.asm.sub(rax, rsp)?;
        e.asm.cmp(rax, ON_STACK)?;
        e.asm.jae(self.share_tls)?;
        e.asm.mov(rdx, qword_ptr(rdi))?;

        e.place(self.clone)?;
        e.asm.test(edx, libc::CLONE_VM)?;
        e.asm.jz(self.raw_fork)?;
        e.asm.test(edx, libc::CLONE_SETTLS)?;
        e.asm.jnz(done)?;
        e.asm.test(edx, libc::CLONE_VFORK)?;
        e.asm.jnz(lend)?;
        e.place(self.share_tls)?;
        e.asm.mov(dword_ptr(rbx + HAS_CLONED), 1)?;
        learn_pid(e, self.threads)?;
        set_thread_flags(e, self.threads, thread_slot::SHARED)?;
        e.asm.jz(done)?;
        e.asm.test(edx, thread_slot::SHARED)?;
        e.asm.jmp(count)?;

        // The child of `posix_spawn` is muted, and stays so.
        e.place(lend)?;
        learn_pid(e, self.threads)?;
        set_thread_flags(e, self.threads, 0)?;
        e.asm.jz(done)?;
        e.asm.test(edx, thread_slot::MUTED)?;
        e.asm.jnz(done)?;
        e.asm.mov(dword_ptr(rbx + HAS_CLONED), 1)?;
        set_thread_flags(e, self.threads, thread_slot::LENT)?;
        e.asm.jz(done)?;
        e.asm.test(edx, thread_slot::LENT)?;
        e.place(count)?;
        e.asm.jnz(done)?;
        e.asm.lock().inc(dword_ptr(rbx + TCB_SHARERS))?;
        e.close_light_gate()?;
        e.asm.jmp(done)?;

        e.place(self.raw_fork)?;
        e.asm.mov(dword_ptr(rbx + HAS_CLONED), 1)?;
        e.asm.jmp(done)
    }
}
