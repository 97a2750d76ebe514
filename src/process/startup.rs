//! Leads a thread through `exec` and the loader's first steps, to the moment at which it can be
//! patched: its libraries are mapped, it has a thread pointer, and none of its own code has run.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use libc::user_regs_struct;
use nix::time::ClockId;
use nix::unistd::Pid;

use super::ptrace::{Stop, Tracee};
use super::threading::{CONTROL_BLOCK, MUSL_TID, Threading};
use super::{Process, command, procfs};
use crate::base::units::Nanos;

const PATIENCE: Duration = Duration::from_secs(10);
/// From a gate to the `exec` behind it there are only a few instructions.
const GATE_PATIENCE: Duration = Duration::from_millis(500);

/// Before it sets up its thread, a static program's C library makes no more system calls than this,
const MAX_EARLY_CALLS: u32 = 32;
/// and takes no more CPU time, most of it for relocations.
const MAX_EARLY_WORK: Nanos = Nanos(250_000_000);
/// How often that time is looked at.
const GLANCE: Duration = Duration::from_millis(10);
/// Far more than the code of any dynamic loader.
const LOADER_SIZE: u64 = 1 << 20;
const NO_THREAD: &str = "it does not set up a thread as glibc and musl do";

/// Lets a running thread go on until it has become another program.
pub fn await_exec(tracee: &mut Tracee) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while tracee.wait(deadline)? != Stop::Exec {
        tracee.resume(false)?;
    }
    Ok(())
}

/// Lets a thread that is stopped just before an `exec` make it. Returns whether it has become
/// another program. One that would gain privileges is not followed, since ptrace would drop them.
pub fn follow_exec(tracee: &mut Tracee) -> Result<bool> {
    let entry = next_syscall_stop(tracee, Instant::now() + GATE_PATIENCE)?;
    let dir = procfs::process_dir(tracee.tid);
    let (folder, name) = match entry.orig_rax as i64 {
        libc::SYS_execve => (dir.join("cwd"), entry.rdi),
        libc::SYS_execveat if entry.rdi as i32 == libc::AT_FDCWD => (dir.join("cwd"), entry.rsi),
        libc::SYS_execveat => (dir.join("fd").join((entry.rdi as i32).to_string()), entry.rsi),
        _ => return Ok(false),
    };
    let name = Process::read_stack(tracee.tid, name, libc::PATH_MAX as usize);
    let name = Path::new(OsStr::from_bytes(name.split(|&byte| byte == 0).next().unwrap_or_default()));
    if command::gains_privileges(&as_seen_by(&dir, folder, name), &dir.join("root")) {
        return Ok(false);
    }
    let deadline = Instant::now() + PATIENCE;
    loop {
        tracee.resume(true)?;
        match tracee.wait(deadline)? {
            Stop::Exec => return Ok(true),
            Stop::Syscall => return Ok(false),
            _ => {}
        }
    }
}

fn as_seen_by(dir: &Path, folder: PathBuf, name: &Path) -> PathBuf {
    match (name.strip_prefix("/proc/self"), name.strip_prefix("/")) {
        (Ok(own), _) => dir.join(own),
        (_, Ok(absolute)) => dir.join("root").join(absolute),
        _ if name.as_os_str().is_empty() => folder,
        _ => folder.join(name),
    }
}

/// Takes a thread that is stopped at its `exec`. The C library sets the thread pointer, tells the
/// kernel where the thread's id is, and in glibc goes on to register a robust list and rseq.
pub fn await_thread_pointer(tracee: &mut Tracee) -> Result<Threading> {
    let deadline = Instant::now() + PATIENCE;
    let mut tid_offset = None;
    // The exit of the `exec` itself.
    let start = next_syscall_stop(tracee, deadline)?.rip;
    let has_loader = has_loader(tracee.tid);
    let work_limit = cpu_time(tracee.tid).filter(|_| !has_loader).map(|time| time + MAX_EARLY_WORK);
    let mut early_calls = 0;
    loop {
        let entry = next_syscall_stop_within(tracee, deadline, work_limit).context(NO_THREAD)?;
        if tid_offset.is_none() && !(has_loader && entry.rip.abs_diff(start) < LOADER_SIZE) {
            early_calls += 1;
            ensure!(early_calls <= MAX_EARLY_CALLS && is_early_call(entry.orig_rax as i64), NO_THREAD);
        }
        let exit = next_syscall_stop(tracee, deadline)?;
        let offset = entry.rdi.wrapping_sub(exit.fs_base);
        match (entry.orig_rax as i64, tid_offset) {
            (libc::SYS_set_tid_address, _) if exit.fs_base == 0 => {}
            (libc::SYS_set_tid_address, _) if offset < CONTROL_BLOCK && is_glibc(tracee, exit.fs_base) => {
                tid_offset = Some(offset as i32)
            }
            (libc::SYS_set_tid_address, _) => return Ok(Threading::with_tid_at(MUSL_TID, tracee, exit.fs_base)),
            (libc::SYS_set_robust_list, _) | (_, None) => {}
            (_, Some(offset)) => return Ok(Threading::with_tid_at(offset, tracee, exit.fs_base)),
        }
    }
}

/// glibc's control block points to itself in its third word and not in its fourth. musl's has the
/// two links of a list there, and tells the kernel of a lock that may happen to lie nearby.
fn is_glibc(tracee: &Tracee, thread_pointer: u64) -> bool {
    let words = Process::read_stack(tracee.tid, thread_pointer + 16, 16);
    words.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word) == thread_pointer).eq([true, false])
}

/// Whether a dynamic loader runs first, as the program's interpreter or as the command itself.
fn has_loader(pid: u32) -> bool {
    let dir = procfs::process_dir(pid);
    let program = dir.join("exe").read_link().unwrap_or_default();
    procfs::auxiliary(&dir, libc::AT_BASE) != Some(0)
        || program.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"))
}

/// Whether a C library may make this call before it has set up its thread. None of them waits.
fn is_early_call(number: i64) -> bool {
    use libc::*;
    [
        SYS_brk,
        SYS_mmap,
        SYS_mprotect,
        SYS_madvise,
        SYS_arch_prctl,
        SYS_prctl,
        SYS_set_tid_address,
        SYS_uname,
        SYS_getrandom,
    ]
    .contains(&number)
        || [SYS_fcntl, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_access, SYS_prlimit64].contains(&number)
}

fn cpu_time(pid: u32) -> Option<Nanos> {
    let time = ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32)).ok()?.now().ok()?;
    Some(Duration::from(time).into())
}

fn next_syscall_stop(tracee: &mut Tracee, deadline: Instant) -> Result<user_regs_struct> {
    next_syscall_stop_within(tracee, deadline, None)
}

/// Also gives up when the process's CPU time passes `work_limit`.
fn next_syscall_stop_within(
    tracee: &mut Tracee,
    deadline: Instant,
    work_limit: Option<Nanos>,
) -> Result<user_regs_struct> {
    loop {
        tracee.resume(true)?;
        while work_limit.is_some() && Instant::now() < deadline && tracee.poll_until(Instant::now() + GLANCE)?.is_none()
        {
            ensure!(cpu_time(tracee.tid) <= work_limit, "it computes without one");
        }
        match tracee.wait(deadline)? {
            Stop::Syscall => return Ok(tracee.registers()?),
            Stop::Exec => bail!("it became another program"),
            _ => {}
        }
    }
}
