//! Finds the functions that can block, the kind of their wait, and what their first argument identifies.

use iced_x86::{Instruction, Mnemonic, OpKind};
use slowcall_format::base::wait::WaitKind;

use crate::arch::x86_64::planner::decode;
use crate::plan::{Plan, SocketOp, WaitArgument};

/// The functions in which Rust's locks wait, as parts of their symbols.
const RUST_LOCKS: [&str; 3] = ["14lock_contended", "14read_contended", "15write_contended"];

/// Before 2.34, glibc joins a thread in one of these, with a futex and an atomic instruction as if it took a lock.
const OLD_JOINS: [&str; 3] = ["pthread_join", "__pthread_timedjoin_ex", "__pthread_clockjoin_ex"];

/// The most instructions of a function that is taken to pass its first argument on to its system call.
const MAX_WRAPPER: usize = 128;

/// The wait of a function that may block in one of its callees, so that its own code need not show a system call.
pub fn by_name(symbol: &str) -> Option<WaitKind> {
    match symbol {
        "read"
        | "readv"
        | "recv"
        | "recvfrom"
        | "recvmsg"
        | "recvmmsg"
        | "accept"
        | "accept4"
        | "pause"
        | "sigsuspend"
        | "sigtimedwait"
        | "wait4"
        | "waitid"
        | "pthread_cond_wait"
        | "pthread_cond_timedwait"
        | "pthread_cond_clockwait"
        | "pthread_barrier_wait"
        | "sem_wait"
        | "sem_timedwait"
        | "sem_clockwait"
        | "syscall" => Some(WaitKind::Event),
        "poll" | "ppoll" | "select" | "pselect" | "epoll_wait" | "epoll_pwait" | "epoll_pwait2" => Some(WaitKind::Poll),
        "clock_nanosleep" => Some(WaitKind::Timer),
        "write" | "writev" | "send" | "sendto" | "sendmsg" | "sendmmsg" | "connect" | "pread64" | "pwrite64"
        | "preadv" | "pwritev" | "fsync" | "fdatasync" | "msync" | "open" | "openat" | "close" => Some(WaitKind::Io),
        _ if symbol.contains("3std3sys") && RUST_LOCKS.iter().any(|name| symbol.contains(name)) => Some(WaitKind::Lock),
        _ => None,
    }
}

pub fn argument_by_name(symbol: &str) -> Option<WaitArgument> {
    match symbol {
        "read" | "readv" | "recv" | "recvfrom" | "recvmsg" | "recvmmsg" | "write" | "writev" | "send" | "sendto"
        | "sendmsg" | "sendmmsg" | "connect" | "pread64" | "pwrite64" | "preadv" | "pwritev" | "fsync"
        | "fdatasync" => Some(WaitArgument::Descriptor),
        "close" => Some(WaitArgument::Closed),
        "syscall" => Some(WaitArgument::Syscall),
        _ => None,
    }
}

/// A hook follows the pointers among these functions' arguments, so the name is not enough: a program may have a `recv`
/// of its own. The function must also make the system call that goes with its name.
pub fn socket_op(symbol: &str, numbers: &[i64], code: &[Instruction]) -> Option<SocketOp> {
    let (op, number) = match symbol {
        "read" => (SocketOp::Read, libc::SYS_read),
        "recv" | "recvfrom" => (SocketOp::Recv, libc::SYS_recvfrom),
        "readv" => (SocketOp::Readv, libc::SYS_readv),
        "recvmsg" => (SocketOp::Recvmsg, libc::SYS_recvmsg),
        "write" => (SocketOp::Write, libc::SYS_write),
        "writev" => (SocketOp::Write, libc::SYS_writev),
        "send" | "sendto" => (SocketOp::Write, libc::SYS_sendto),
        "sendmsg" => (SocketOp::Write, libc::SYS_sendmsg),
        "sendfile" | "sendfile64" => (SocketOp::Write, libc::SYS_sendfile),
        "accept" => (SocketOp::Accept, libc::SYS_accept),
        "accept4" => (SocketOp::Accept, libc::SYS_accept4),
        "connect" => (SocketOp::Connect, libc::SYS_connect),
        "epoll_wait" => (SocketOp::Poll, libc::SYS_epoll_wait),
        "epoll_pwait" => (SocketOp::Poll, libc::SYS_epoll_pwait),
        "poll" => (SocketOp::Poll, libc::SYS_poll),
        "ppoll" => (SocketOp::Poll, libc::SYS_ppoll),
        _ => return None,
    };
    (numbers.contains(&number) && code.len() <= 2 * MAX_WRAPPER).then_some(op)
}

/// Whether the probes run where the four arguments of a [`SocketOp`], and its result, are in their registers.
pub fn shows_arguments_and_result(plan: &Plan) -> bool {
    !plan.changed_before_entry().has_argument(4) && plan.has_result_at_returns()
}

/// What the first argument identifies, for a function that makes just one kind of system call and passes its first
/// argument on to that call.
#[allow(non_upper_case_globals)]
pub fn argument_by_syscalls(numbers: &[i64], code: &[Instruction]) -> Option<WaitArgument> {
    use libc::*;
    let is_wrapper = code.len() <= MAX_WRAPPER;
    match *numbers.first().filter(|&first| numbers.iter().all(|number| number == first))? {
        SYS_futex if decode::wakes_futex(code) => Some(WaitArgument::Waking),
        SYS_futex if is_wrapper => Some(WaitArgument::Futex),
        SYS_read | SYS_write | SYS_preadv2 | SYS_pwritev2 | SYS_sync_file_range | SYS_fallocate | SYS_ftruncate
            if is_wrapper =>
        {
            Some(WaitArgument::Descriptor)
        }
        SYS_close if code.len() <= MAX_WRAPPER / 4 => Some(WaitArgument::Closed),
        SYS_kill if code.len() <= MAX_WRAPPER / 4 => Some(WaitArgument::Signalled),
        _ => None,
    }
}

/// The wait of a function, by the system calls that it makes itself. A function that ends its thread has none, since
/// its call would stay open as long as the thread lives.
pub fn by_syscalls(symbol: Option<&str>, numbers: &[i64], code: &[Instruction]) -> Option<WaitKind> {
    let wait = numbers.iter().copied().filter_map(by_number).max().filter(|_| !numbers.contains(&libc::SYS_exit))?;
    // glibc's `pthread_mutex_trylock` has a futex call for mutexes that inherit priorities, but never sleeps in it.
    if wait == WaitKind::Lock && symbol.is_some_and(|symbol| symbol.ends_with("_trylock")) {
        return None;
    }
    if wait == WaitKind::Lock && symbol.is_some_and(|symbol| OLD_JOINS.contains(&symbol)) {
        return Some(WaitKind::Event);
    }
    // A function that takes a lock has an atomic instruction. One that has none sleeps on behalf of its caller.
    let is_atomic = |instruction: &Instruction| {
        instruction.has_lock_prefix()
            || (instruction.mnemonic() == Mnemonic::Xchg && instruction.op0_kind() == OpKind::Memory)
    };
    let is_helper = argument_by_syscalls(numbers, code) == Some(WaitArgument::Futex) && !code.iter().any(is_atomic);
    Some(if is_helper { WaitKind::Futex } else { wait })
}

#[allow(non_upper_case_globals)]
fn by_number(number: i64) -> Option<WaitKind> {
    use libc::*;
    match number {
        SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg | SYS_accept | SYS_accept4 | SYS_pause
        | SYS_rt_sigsuspend | SYS_rt_sigtimedwait | SYS_wait4 | SYS_waitid | SYS_msgrcv | SYS_mq_timedreceive
        | SYS_io_getevents | SYS_io_uring_enter => Some(WaitKind::Event),
        SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6 | SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2 => {
            Some(WaitKind::Poll)
        }
        SYS_nanosleep | SYS_clock_nanosleep => Some(WaitKind::Timer),
        SYS_futex | SYS_flock | SYS_fcntl | SYS_semop | SYS_semtimedop => Some(WaitKind::Lock),
        SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_sendfile | SYS_splice | SYS_connect
        | SYS_pread64 | SYS_pwrite64 | SYS_preadv | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 | SYS_fsync
        | SYS_fdatasync | SYS_sync_file_range | SYS_msync | SYS_open | SYS_openat | SYS_close | SYS_fallocate
        | SYS_ftruncate | SYS_rename | SYS_unlink | SYS_mmap | SYS_munmap | SYS_madvise | SYS_kill => {
            Some(WaitKind::Io)
        }
        _ => None,
    }
}
