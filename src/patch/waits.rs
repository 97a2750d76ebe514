//! Tells which functions can block, and for what.

use crate::base::wait::Wait;

/// Functions of the C library that block in a helper, so that they hold no `syscall` themselves.
/// Since glibc 2.41, and in musl, that goes for every cancellation point.
pub fn by_name(symbol: &str) -> Option<Wait> {
    match symbol {
        "read"
        | "readv"
        | "recv"
        | "recvfrom"
        | "recvmsg"
        | "recvmmsg"
        | "accept"
        | "accept4"
        | "poll"
        | "ppoll"
        | "select"
        | "pselect"
        | "epoll_wait"
        | "epoll_pwait"
        | "epoll_pwait2"
        | "clock_nanosleep"
        | "pause"
        | "sigsuspend"
        | "sigtimedwait"
        | "wait4"
        | "waitid"
        | "pthread_cond_wait"
        | "pthread_cond_timedwait"
        | "pthread_cond_clockwait"
        | "sem_wait"
        | "sem_timedwait"
        | "sem_clockwait"
        | "syscall" => Some(Wait::Event),
        "write" | "writev" | "send" | "sendto" | "sendmsg" | "sendmmsg" | "connect" | "pread64" | "pwrite64"
        | "preadv" | "pwritev" | "fsync" | "fdatasync" | "msync" | "open" | "openat" | "close" => Some(Wait::Io),
        _ => None,
    }
}

/// The wait among the system calls that a function makes itself. A function that ends its thread
/// has none: it would stay open as long as the thread lives.
pub fn by_syscalls(numbers: &[i64]) -> Option<Wait> {
    numbers.iter().copied().filter_map(by_number).max().filter(|_| !numbers.contains(&libc::SYS_exit))
}

#[allow(non_upper_case_globals)]
fn by_number(number: i64) -> Option<Wait> {
    use libc::*;
    match number {
        SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg | SYS_accept | SYS_accept4 | SYS_poll
        | SYS_ppoll | SYS_select | SYS_pselect6 | SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2
        | SYS_nanosleep | SYS_clock_nanosleep | SYS_pause | SYS_rt_sigsuspend | SYS_rt_sigtimedwait | SYS_wait4
        | SYS_waitid | SYS_msgrcv | SYS_mq_timedreceive | SYS_io_getevents | SYS_io_uring_enter => Some(Wait::Event),
        SYS_futex | SYS_flock | SYS_fcntl | SYS_semop | SYS_semtimedop => Some(Wait::Lock),
        SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_sendfile | SYS_splice | SYS_connect
        | SYS_pread64 | SYS_pwrite64 | SYS_preadv | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 | SYS_fsync
        | SYS_fdatasync | SYS_sync_file_range | SYS_msync | SYS_open | SYS_openat | SYS_close | SYS_fallocate
        | SYS_ftruncate | SYS_rename | SYS_unlink | SYS_mmap | SYS_munmap | SYS_madvise => Some(Wait::Io),
        _ => None,
    }
}
