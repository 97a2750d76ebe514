//! What the kernel's events have that is particular to x86-64: the registers in a perf sample, the entry points of
//! a page fault, and the system calls that newer architectures lack.

pub mod tsc;

/// The mask for `sample_regs_user`: `PERF_REG_X86_BP`, `PERF_REG_X86_SP` and `PERF_REG_X86_IP`, which are bits 6 to 8.
pub const SAMPLED_REGISTERS: u64 = 0b111 << 6;

/// The kernel's entry points for a page fault, as they are named since Linux 5.8. With FRED, a fault doesn't pass
/// through the first.
pub const PAGE_FAULT_ENTRIES: [&str; 2] = ["asm_exc_page_fault", "exc_page_fault"];

/// Takes the registers of a sample, which are in the order of their bits in [`SAMPLED_REGISTERS`]. Returns them as the
/// unwinder wants them: the instruction pointer, the stack pointer and the frame pointer.
pub fn unwind_registers([rbp, rsp, rip]: [u64; 3]) -> [u64; 3] {
    [rip, rsp, rbp]
}

/// The system call that every architecture has in place of a legacy one, such as `ppoll` for `poll`. Only the legacy
/// calls that wait are mapped, and any other number is returned as it is.
pub fn portable_syscall(number: i64) -> i64 {
    match number {
        libc::SYS_poll => libc::SYS_ppoll,
        libc::SYS_epoll_wait => libc::SYS_epoll_pwait,
        libc::SYS_select => libc::SYS_pselect6,
        libc::SYS_rename | libc::SYS_renameat => libc::SYS_renameat2,
        libc::SYS_unlink => libc::SYS_unlinkat,
        libc::SYS_mkdir => libc::SYS_mkdirat,
        other => other,
    }
}
