//! Leads a thread through `exec` and the loader's first steps, to the moment at which it can be
//! patched: its libraries are mapped, it has a thread pointer, and none of its own code has run.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use libc::user_regs_struct;

use super::ptrace::{Stop, Tracee};
use super::threading::{CONTROL_BLOCK, MUSL_TID, Threading};
use super::{Process, command, procfs};

const PATIENCE: Duration = Duration::from_secs(10);
/// From a gate to the `exec` behind it there are only a few instructions.
const GATE_PATIENCE: Duration = Duration::from_millis(500);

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
    next_syscall_stop(tracee, deadline)?;
    loop {
        let entry = next_syscall_stop(tracee, deadline).context("it never set up a thread as glibc and musl do")?;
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

fn next_syscall_stop(tracee: &mut Tracee, deadline: Instant) -> Result<user_regs_struct> {
    loop {
        tracee.resume(true)?;
        match tracee.wait(deadline)? {
            Stop::Syscall => return Ok(tracee.registers()?),
            Stop::Exec => bail!("it became another program"),
            _ => {}
        }
    }
}
