//! Injects system calls into a stopped thread, and leaves the thread exactly as it was.
//!
//! The recorder may be killed at any moment, so the thread must be able to finish alone. The whole table of calls goes
//! on its stack, with its saved registers, and the *injector*, a loop in the vDSO's spare bytes, runs that table. The
//! recorder only watches each call, and restores the thread before the injector would:
//!
//! ```text
//! recorder   write table, injector, registers |  read result  |  read result  | restore mask, registers, vDSO
//! thread                                      '--- call 0 ----'--- call 1 ----'
//! left alone                                   --- call 0 -------- call 1 ------ unblock signals, restore, resume
//! ```

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::log::LogError;
use slowcall_instrument::arch::x86_64::injector;
use slowcall_instrument::syscall::Syscall;
use slowcall_instrument::syscall::SyscallArgument;

use super::vdso::{self, Vdso};
use super::{Process, goroutine_stacks, rseq};
use crate::sys::ptrace::{Tracee, TraceeStop};

/// How long a whole table of calls may take. Populating large rings takes a while.
const TABLE_TIMEOUT: Duration = Duration::from_secs(60);
/// A thread that doesn't get to its first call in this time is frozen or starved.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_millis(500);

/// The kernel's `MAX_ERRNO`. A result from its negation up to -1 is an error.
const MAX_ERRNO: i64 = 4095;

/// A system call's result.
pub type SyscallResult = io::Result<u64>;

/// Makes the thread run `calls`, and shows each result to `observe` before the next call is made. `data` is what
/// [`SyscallArgument::Data`] points into. Returns None, with nothing done, if the thread's stack has no room for the table.
pub(crate) fn run(
    process: &Process,
    tracee: &mut Tracee,
    vdso: &Vdso,
    calls: &[Syscall],
    data: &[SyscallArgument],
    observe: &mut dyn FnMut(usize, &SyscallResult),
) -> Result<Option<Vec<SyscallResult>>> {
    let stopped = tracee.registers()?;
    let original = rseq::abort_address(process, tracee, &stopped)?.map_or(stopped, |abort| stopped.with_ip(abort));
    // If the recorder is killed, the thread leaves the injector by itself, and the kernel then restarts nothing.
    let resume = original.with_restart_applied();

    // Signals are blocked until the end. If the recorder is gone by then, the table's last call restores the mask.
    let mask = tracee.signal_mask()?;
    let unblock = Syscall::new(libc::SYS_rt_sigprocmask, [libc::SIG_SETMASK as u64, 0, 0, 8])
        .with(1, SyscallArgument::Data(8 * data.len() as u64));
    let (stack, sp) = injector::stack(
        &[calls, &[unblock]].concat(),
        &[data, &[SyscallArgument::Value(mask)]].concat(),
        resume.as_raw(),
    );
    if sp < goroutine_stacks::floor(process, tracee.tid, &stopped) || !Process::write_stack(tracee.tid, sp, &stack) {
        tracing::debug!("thread {} is passed over: its stack has no room for the injected calls", tracee.tid);
        return Ok(None);
    }

    let (code, at) = (injector::code_to(resume.ip())?, vdso.injector_range().start);
    ensure!(code.len() <= vdso::INJECTOR_ROOM, "the injector has outgrown its room");
    let covered = process.read(at, code.len())?;
    ensure!(
        !covered.starts_with(&injector::code()?),
        "one of its threads has yet to finish earlier system calls for slowcall"
    );
    process.write(at, &code)?;
    tracee.set_registers(original.diverted_to(at.0, sp))?;
    tracee.set_signal_mask(u64::MAX)?;

    let deadline = Instant::now() + TABLE_TIMEOUT;
    let restore = |tracee: &mut Tracee, deadline| {
        // The thread is stopped where signals are delivered. From there the kernel itself decides whether the thread's
        // own call is restarted, or is interrupted by a signal that came meanwhile.
        tracee.halt(deadline)?;
        tracee.set_signal_mask(mask)?;
        tracee.set_registers(original)?;
        process.write(at, &covered)
    };
    let mut results = Vec::new();
    for (index, call) in calls.iter().enumerate() {
        if let Some(offset) = call.loaded_offset() {
            let address = LiveAddress(injector::data_address(data.len() + 1, original.sp()) + offset);
            let result = Ok(process.read_words::<1>(address)?[0] as u32 as u64);
            observe(index, &result);
            results.push(result);
            continue;
        }
        if index > 0 {
            next_syscall_stop(tracee, deadline)?;
        } else if let Err(error) = next_syscall_stop(tracee, Instant::now() + FIRST_CALL_TIMEOUT) {
            // If the thread does reach the first call now, it is left to run the whole table by itself.
            let stop = tracee.interrupt().and_then(|()| tracee.wait(Instant::now() + FIRST_CALL_TIMEOUT / 5));
            if stop
                .or_log(format_args!("stop thread {} again", tracee.tid))
                .is_some_and(|stop| stop != TraceeStop::Syscall)
            {
                restore(tracee, Instant::now() + FIRST_CALL_TIMEOUT / 5)?;
            }
            return Err(error.context(format!("its thread {} does not run; is it frozen?", tracee.tid)));
        }
        next_syscall_stop(tracee, deadline)?;
        let returned = tracee.registers()?.syscall_result();
        let result = if (-MAX_ERRNO..0).contains(&returned) {
            let error = io::Error::from_raw_os_error(-returned as i32);
            tracing::debug!("the injected {} failed in thread {}: {error}", describe(call), tracee.tid);
            Err(error)
        } else {
            Ok(returned as u64)
        };
        observe(index, &result);
        results.push(result);
    }

    restore(tracee, deadline)?;
    Ok(Some(results))
}

fn next_syscall_stop(tracee: &mut Tracee, deadline: Instant) -> Result<()> {
    loop {
        tracee.resume(true)?;
        match tracee.wait(deadline)? {
            TraceeStop::Syscall => return Ok(()),
            TraceeStop::Interrupted | TraceeStop::JobControl | TraceeStop::Signal(libc::SIGSTOP) => {}
            other => bail!("it was stopped in an unexpected way ({other:?})"),
        }
    }
}

/// The name of an injected call, for the log.
fn describe(call: &Syscall) -> String {
    let name = match call.number {
        libc::SYS_close => "close",
        libc::SYS_madvise => "madvise",
        libc::SYS_memfd_create => "memfd_create",
        libc::SYS_mmap => "mmap",
        libc::SYS_mprotect => "mprotect",
        libc::SYS_munlock => "munlock",
        libc::SYS_munmap => "munmap",
        libc::SYS_prctl => "prctl",
        libc::SYS_recvmsg => "recvmsg",
        libc::SYS_socketpair => "socketpair",
        number => return format!("system call {number}"),
    };
    name.into()
}
