//! Steps a thread through `exec` and the start of its C library, to the moment at which it can be patched: its
//! libraries are mapped, it has a thread pointer, and none of the program's own code has run.
//!
//! The thread stops at each system call, and the calls show how far the C library has got:
//!
//! ```text
//! execve ---- the loader maps libraries ---- arch_prctl, set_tid_address, ... ---- constructors, main
//!       ^ await_exec and follow_exec return                                   ^ await_thread_pointer returns
//! ```

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;

use super::command;
use crate::arch::x86_64::{Registers, syscalls};
use crate::process::Process;
use crate::process::thread_layout::{self, ThreadLayout, ThreadObservation};
use crate::sys::procfs;
use crate::sys::ptrace::{Tracee, TraceeStop};

/// How long an `exec` may take, and how long the start of the C library may.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a thread may take from a gate to the `exec` after it, which is only a few instructions away.
const GATE_TIMEOUT: Duration = Duration::from_millis(500);

/// The most system calls that a static program's C library makes before it sets up the main thread.
const MAX_EARLY_CALLS: u32 = 32;
/// The most CPU time that such a program takes until then, mainly for relocations.
const MAX_EARLY_CPU_TIME: Nanos = Nanos(250_000_000);
/// How often the CPU time is compared with [`MAX_EARLY_CPU_TIME`].
const CPU_TIME_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A system call within this distance of the entry point counts as the dynamic loader's. Every loader is far smaller.
const MAX_LOADER_SIZE: u64 = 1 << 20;
const NO_THREAD: &str = "it does not set up a thread as glibc and musl do";

/// Lets a running thread go on until it has become another program.
pub fn await_exec(tracee: &mut Tracee) -> Result<()> {
    let deadline = Instant::now() + STARTUP_TIMEOUT;
    while tracee.wait(deadline)? != TraceeStop::Exec {
        tracee.resume(false)?;
    }
    Ok(())
}

/// Lets a thread that is stopped just before an `exec` make that call. Returns whether it has become another program. A
/// program that would gain privileges is not followed, because it would lose them under ptrace.
pub fn follow_exec(tracee: &mut Tracee) -> Result<bool> {
    let entry = next_syscall_stop(tracee, Instant::now() + GATE_TIMEOUT)?;
    let dir = procfs::process_dir(tracee.tid);
    let [first, second, ..] = entry.syscall_arguments();
    let (folder, name) = match entry.syscall_number() {
        libc::SYS_execve => (dir.join("cwd"), first),
        libc::SYS_execveat if first as i32 == libc::AT_FDCWD => (dir.join("cwd"), second),
        libc::SYS_execveat => (dir.join("fd").join((first as i32).to_string()), second),
        _ => return Ok(false),
    };
    let name = Process::read_stack(tracee.tid, name, libc::PATH_MAX as usize);
    let name = Path::new(OsStr::from_bytes(name.split(|&byte| byte == 0).next().unwrap_or_default()));
    if command::gains_privileges(&path_through_procfs(&dir, folder, name), &dir.join("root")) {
        tracing::debug!("not following the exec of thread {}: the program gains privileges", tracee.tid);
        return Ok(false);
    }
    let deadline = Instant::now() + STARTUP_TIMEOUT;
    loop {
        tracee.resume(true)?;
        match tracee.wait(deadline)? {
            TraceeStop::Exec => return Ok(true),
            TraceeStop::Syscall => return Ok(false),
            _ => {}
        }
    }
}

/// A path by which the recorder reaches the file that a thread calls `name`. `dir` is the thread's folder in `/proc`,
/// and `folder` is where a relative name starts.
fn path_through_procfs(dir: &Path, folder: PathBuf, name: &Path) -> PathBuf {
    match (name.strip_prefix("/proc/self"), name.strip_prefix("/")) {
        (Ok(own), _) => dir.join(own),
        (_, Ok(absolute)) => dir.join("root").join(absolute),
        _ if name.as_os_str().is_empty() => folder,
        _ => folder.join(name),
    }
}

/// Runs a thread that is stopped at its `exec` past these system calls of the C library:
///
/// | | `arch_prctl` | `set_tid_address` | `set_robust_list` | stops after |
/// |---|---|---|---|---|
/// | glibc 2.34 and later | yes | yes | yes | the next call, which since 2.35 is `rseq` |
/// | older glibc | yes | only in libpthread | likewise | the next call |
/// | musl | yes | yes | no | `set_tid_address`, since the next call may be the program's own |
pub fn await_thread_pointer(tracee: &mut Tracee) -> Result<ThreadLayout> {
    let deadline = Instant::now() + STARTUP_TIMEOUT;
    // The first stop is the exit of the `exec` itself, at the entry point.
    let start = next_syscall_stop(tracee, deadline)?.ip();
    let has_loader = has_loader(tracee.tid);
    let cpu_time_limit = procfs::cpu_time(tracee.tid).filter(|_| !has_loader).map(|time| time + MAX_EARLY_CPU_TIME);
    let (mut early_calls, mut is_glibc) = (0, false);
    loop {
        let entry = next_syscall_stop_within(tracee, deadline, cpu_time_limit).context(NO_THREAD)?;
        let is_in_loader = has_loader && entry.ip().abs_diff(start) < MAX_LOADER_SIZE;
        if !is_glibc && !is_in_loader {
            early_calls += 1;
            ensure!(
                early_calls <= MAX_EARLY_CALLS && syscalls::may_precede_thread_setup(entry.syscall_number()),
                NO_THREAD
            );
        }
        let exit = next_syscall_stop(tracee, deadline)?;
        is_glibc = thread_layout::read_control_block(tracee.tid, exit.thread_pointer()).is_glibc();
        match entry.syscall_number() {
            libc::SYS_set_tid_address if !is_glibc && exit.thread_pointer() != 0 => {
                return ThreadLayout::from_pending_id_store(&Process::open(tracee.tid)?, tracee, &exit)
                    .context(NO_THREAD);
            }
            number if syscalls::is_thread_setup(number) => {}
            _ if is_glibc => {
                let process = Process::open(tracee.tid)?;
                let seen = Vec::from_iter(ThreadObservation::of(&process, tracee));
                return ThreadLayout::from_observations(&process, &seen)?.context(NO_THREAD);
            }
            _ => {}
        }
    }
}

/// The same for a Go program, whose runtime needs no C library. If it has no libraries, it stays at its first instruction.
pub fn await_libraries(tracee: &mut Tracee) -> Result<ThreadLayout> {
    if has_loader(tracee.tid) {
        await_thread_pointer(tracee)?;
    } else {
        next_syscall_stop(tracee, Instant::now() + STARTUP_TIMEOUT)?;
    }
    Ok(ThreadLayout::UNUSED)
}

/// Whether a dynamic loader runs first, as the program's interpreter or as the command itself.
fn has_loader(pid: u32) -> bool {
    let dir = procfs::process_dir(pid);
    let program =
        dir.join("exe").read_link().or_log(format_args!("find the program of process {pid}")).unwrap_or_default();
    procfs::auxiliary(&dir, libc::AT_BASE) != Some(0)
        || program.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"))
}

fn next_syscall_stop(tracee: &mut Tracee, deadline: Instant) -> Result<Registers> {
    next_syscall_stop_within(tracee, deadline, None)
}

/// Runs the thread to its next entry or exit of a system call. Fails if the process's CPU time passes `cpu_time_limit`.
fn next_syscall_stop_within(
    tracee: &mut Tracee,
    deadline: Instant,
    cpu_time_limit: Option<Nanos>,
) -> Result<Registers> {
    loop {
        tracee.resume(true)?;
        while cpu_time_limit.is_some()
            && Instant::now() < deadline
            && tracee.poll_until(Instant::now() + CPU_TIME_POLL_INTERVAL)?.is_none()
        {
            ensure!(procfs::cpu_time(tracee.tid) <= cpu_time_limit, "it computes without one");
        }
        match tracee.wait(deadline)? {
            TraceeStop::Syscall => return Ok(tracee.registers()?),
            TraceeStop::Exec => bail!("it became another program"),
            _ => {}
        }
    }
}
