//! The system calls that an installation injects into a process: how each is built, the check that the process's
//! seccomp filters allow them, and the message for one that fails.
//!
//! A call whose descriptor is left out here gets it from `Syscall::with`, as the result of an earlier call.

use std::io;
use std::ops::Range;

use anyhow::{Result, anyhow};
use libc::*;
use slowcall_format::base::address::LiveAddress;
use slowcall_instrument::syscall::Syscall;
use slowcall_instrument::syscall::SyscallArgument;

use crate::process::ProcessControl;
use crate::sys::procfs::TaskStatus;
use crate::sys::seccomp::PLACEHOLDER_ADDRESS;

/// The descriptor -1, for an anonymous mapping.
const NO_FILE: u64 = u64::MAX;
/// Stands for a mapping's size, in a call that is only shown to a seccomp filter.
const PLACEHOLDER_SIZE: u64 = 64 << 20;
/// The most calls that are injected at once. Their table lies on a thread's stack, so it must stay short.
pub(super) const MAX_CALLS_PER_TABLE: usize = 10;

/// Maps a file shared, and without access until [`make_writable`].
pub(super) fn map_shared(at: u64, size: u64, flags: i32) -> Syscall {
    Syscall::new(SYS_mmap, [at, size, PROT_NONE as u64, (MAP_SHARED | flags) as u64])
}

/// Replaces the mapping at `at` with shared anonymous memory.
pub(super) fn map_anonymous(at: u64, size: u64) -> Syscall {
    map_shared(at, size, MAP_FIXED | MAP_ANONYMOUS | MAP_NORESERVE).with(4, SyscallArgument::Value(NO_FILE))
}

/// Replaces the mapping at `at` with private memory, which has no access until [`make_writable`].
pub(super) fn map_private(at: u64, size: u64) -> Syscall {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    Syscall::new(SYS_mmap, [at, size, PROT_NONE as u64, flags as u64, NO_FILE])
}

pub(super) fn make_writable(at: u64, size: u64) -> Syscall {
    Syscall::new(SYS_mprotect, [at, size, (PROT_READ | PROT_WRITE) as u64])
}

/// Maps stubs as code. The address is only a hint, so no existing mapping is ever replaced. The process shares the
/// file's pages, and can't change them.
pub(super) fn map_code(range: &Range<LiveAddress>, offset: u64) -> Syscall {
    let protection = (PROT_READ | PROT_EXEC) as u64;
    Syscall::new(SYS_mmap, [range.start.0, range.end - range.start, protection, MAP_PRIVATE as u64, 0, offset])
}

pub(super) fn advise(at: u64, size: u64, advice: i32) -> Syscall {
    Syscall::new(SYS_madvise, [at, size, advice as u64])
}

fn unmap(range: &Range<LiveAddress>) -> Syscall {
    Syscall::new(SYS_munmap, [range.start.0, range.end - range.start])
}

/// Injects calls whose results don't matter.
pub(super) fn call_all(control: &mut ProcessControl<'_>, calls: &[Syscall]) -> Result<()> {
    calls.chunks(MAX_CALLS_PER_TABLE).try_for_each(|group| control.syscalls(group, &[], |_, _, _| {}).map(drop))
}

/// Unmaps these ranges. No thread may be able to reach them.
pub(super) fn unmap_all(control: &mut ProcessControl<'_>, ranges: &[Range<LiveAddress>]) -> Result<()> {
    call_all(control, &Vec::from_iter(ranges.iter().map(unmap)))
}

pub(super) fn locks_memory(control: &ProcessControl<'_>) -> bool {
    TaskStatus::try_read(&control.process.dir()).is_some_and(|status| status.number("VmLck") > 0)
}

/// Creates a memfd, whose name is at the start of the table's data.
pub(super) fn create_call() -> Syscall {
    Syscall::new(SYS_memfd_create, [0, (MFD_CLOEXEC | MFD_ALLOW_SEALING).into()]).with(0, SyscallArgument::Data(0))
}

/// Closes the descriptor that the call in this `row` of the table has returned.
pub(super) fn close_call(row: usize) -> Syscall {
    Syscall::new(SYS_close, []).with(0, SyscallArgument::ResultOf(row, 0))
}

/// Fails unless the process's seccomp filters let it survive every kind of call that an installation must inject.
pub(super) fn check_required_calls(control: &mut ProcessControl<'_>) -> Result<()> {
    let (at, size) = (PLACEHOLDER_ADDRESS, PLACEHOLDER_SIZE);
    let (range, file) = (LiveAddress(at)..LiveAddress(at + size), SyscallArgument::ResultOf(0, 0));
    let mut calls = vec![
        ("mmap", map_private(at, size)),
        ("memfd_create", create_call()),
        ("a shared mmap", map_shared(at, size, 0).with(4, file)),
        ("a shared mmap", map_shared(at, size, MAP_FIXED).with(4, file)),
        ("close", close_call(0)),
        ("mprotect", make_writable(at, size)),
        ("an executable mmap", map_code(&range, 0).with(4, file)),
        ("munmap", unmap(&range)),
        ("rt_sigprocmask", Syscall::new(SYS_rt_sigprocmask, [SIG_SETMASK as u64, at, 0, 8])),
    ];
    calls.extend(
        [MADV_WIPEONFORK, MADV_DONTDUMP, MADV_NOHUGEPAGE, MADV_POPULATE_WRITE, MADV_DONTNEED]
            .map(|advice| ("madvise", advise(at, size, advice))),
    );
    calls.extend(locks_memory(control).then(|| ("munlock", Syscall::new(SYS_munlock, [at, size]))));
    control.check_required(&calls)
}

/// Fails unless the process's seccomp filters also let it survive the call that maps shared anonymous memory.
pub(super) fn check_anonymous_mapping(control: &mut ProcessControl<'_>) -> Result<()> {
    control.check_required(&[("a shared mmap", map_anonymous(PLACEHOLDER_ADDRESS, PLACEHOLDER_SIZE))])
}

/// The error for a step that has failed, with the likely remedy.
pub(super) fn failure(what: &str, error: &io::Error) -> anyhow::Error {
    let hint = match error.raw_os_error().unwrap_or(0) {
        EPERM | EACCES | ENOSYS => "; its seccomp filter or a security module forbids that",
        EAGAIN => "; it locks all its memory, so raise its limit for that (ulimit -l)",
        ENOMEM => "; raise its limit of address space (ulimit -v), or lower --buffer-size",
        EMFILE => "; raise its limit of open files (ulimit -n)",
        EFBIG => "; raise slowcall's limit of file size (ulimit -f)",
        _ => "",
    };
    anyhow!("{what} failed: {error}{hint}")
}
