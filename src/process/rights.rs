//! What the kernel lets the recorder do, found by trying where that is harmless.
#![allow(unsafe_code)]

use std::io;
use std::path::Path;

use super::procfs::{self, Status};

const CAP_SYS_PTRACE: u32 = 19;

pub fn may_ptrace_any() -> bool {
    Status::read(Path::new("/proc/self")).is_ok_and(|own| own.has_capability(CAP_SYS_PTRACE))
}

/// Yama's setting, or zero without Yama.
pub fn ptrace_scope() -> u32 {
    procfs::text("/proc/sys/kernel/yama/ptrace_scope").ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

/// Opens and closes a software clock event on the recorder's own user code.
pub fn try_perf() -> io::Result<()> {
    const SOFTWARE: u64 = 1;
    const DISABLED_AND_USER_ONLY: u64 = 1 | 1 << 5 | 1 << 6;
    let attributes: [u64; 8] = [SOFTWARE | 64 << 32, 0, 0, 0, 0, DISABLED_AND_USER_ONLY, 0, 0];
    // SAFETY: the kernel reads the 64 bytes that the attributes say they have.
    close(unsafe { libc::syscall(libc::SYS_perf_event_open, &attributes, 0, -1, -1, 0) })
}

/// Loads and drops a tracing program that does nothing, and is attached to nothing.
pub fn try_bpf() -> io::Result<()> {
    const LOAD: i32 = 5;
    const TRACEPOINT: u64 = 5;
    let program: [u64; 2] = [0xb7, 0x95];
    let attributes: [u64; 8] = [TRACEPOINT | 2 << 32, program.as_ptr() as u64, c"MIT".as_ptr() as u64, 0, 0, 0, 0, 0];
    // SAFETY: the kernel reads the attributes, the two instructions and the licence, which all live.
    close(unsafe { libc::syscall(libc::SYS_bpf, LOAD, &attributes, size_of_val(&attributes)) })
}

fn close(descriptor: i64) -> io::Result<()> {
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(nix::unistd::close(descriptor as i32)?)
}
