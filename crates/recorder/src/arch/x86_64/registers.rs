//! The general-purpose registers of a stopped thread, by the roles that the ABI and the kernel give them.

use libc::user_regs_struct;
use slowcall_instrument::arch::x86_64::RED_ZONE;

use super::syscalls::{ERESTART_RESTARTBLOCK, ERESTARTNOHAND, ERESTARTNOINTR, ERESTARTSYS, INSTRUCTION_SIZE};

/// A copy of a thread's registers. Changing the copy doesn't change the thread.
#[derive(Clone, Copy)]
pub struct Registers(pub(super) user_regs_struct);

impl Registers {
    pub fn from_raw(raw: user_regs_struct) -> Self {
        Self(raw)
    }

    /// The structure that ptrace and the code generators take.
    pub fn as_raw(&self) -> &user_regs_struct {
        &self.0
    }

    pub fn ip(&self) -> u64 {
        self.0.rip
    }

    pub fn sp(&self) -> u64 {
        self.0.rsp
    }

    /// The address of the thread control block, or zero if the thread has none yet.
    pub fn goroutine(&self) -> u64 {
        self.as_raw().r14
    }

    pub fn thread_pointer(&self) -> u64 {
        self.0.fs_base
    }

    /// The lowest address of the red zone, the part of the stack below the stack pointer that signal frames skip.
    pub fn red_zone_start(&self) -> u64 {
        self.sp().wrapping_sub(RED_ZONE as u64)
    }

    /// The values of the registers that a function must preserve, except for the stack pointer.
    pub fn callee_saved(&self) -> [u64; 6] {
        let user_regs_struct { rbx, rbp, r12, r13, r14, r15, .. } = self.0;
        [rbx, rbp, r12, r13, r14, r15]
    }

    /// The system call by which the thread entered the kernel. Negative if it entered by an interrupt or a fault.
    pub fn syscall_number(&self) -> i64 {
        self.0.orig_rax as i64
    }

    pub fn syscall_arguments(&self) -> [u64; 6] {
        let user_regs_struct { rdi, rsi, rdx, r10, r8, r9, .. } = self.0;
        [rdi, rsi, rdx, r10, r8, r9]
    }

    /// What the system call has returned. A failure is a negated error number.
    pub fn syscall_result(&self) -> i64 {
        self.0.rax as i64
    }

    /// The error number of a failed system call. Zero or negative if the call succeeded.
    pub fn syscall_error(&self) -> i64 {
        self.syscall_result().wrapping_neg()
    }

    /// Whether the thread is returning from a `syscall` instruction, which leaves the return address in `rcx`.
    pub fn is_after_syscall_instruction(&self) -> bool {
        self.syscall_number() >= 0 && self.0.rcx == self.0.rip
    }

    pub fn with_ip(self, ip: u64) -> Self {
        Self(user_regs_struct { rip: ip, ..self.0 })
    }

    pub fn with_syscall_arguments(self, [rdi, rsi, rdx, r10, r8, r9]: [u64; 6]) -> Self {
        Self(user_regs_struct { rdi, rsi, rdx, r10, r8, r9, ..self.0 })
    }

    /// Sets the result to `ERESTARTNOHAND`, so that the kernel makes the system call again unless a handler runs first.
    pub fn with_restart_requested(self) -> Self {
        Self(user_regs_struct { rax: -ERESTARTNOHAND as u64, ..self.0 })
    }

    /// Sends the thread to `ip` with the stack pointer `sp`. Its system call is forgotten, so that the kernel doesn't
    /// try to restart that call at the new address.
    pub fn diverted_to(self, ip: u64, sp: u64) -> Self {
        Self(user_regs_struct { rip: ip, rsp: sp, orig_rax: u64::MAX, ..self.0 })
    }

    /// Does what the kernel does to an interrupted system call when no signal handler runs: moves the thread back to
    /// the `syscall` instruction, with the number of the call to make. Any other thread is left as it is.
    pub fn with_restart_applied(self) -> Self {
        let number = match self.syscall_error() {
            _ if self.syscall_number() < 0 => return self,
            ERESTARTSYS | ERESTARTNOINTR | ERESTARTNOHAND => self.syscall_number(),
            ERESTART_RESTARTBLOCK => libc::SYS_restart_syscall,
            _ => return self,
        };
        Self(user_regs_struct { rax: number as u64, rip: self.ip() - INSTRUCTION_SIZE, ..self.0 })
    }
}
