//! Finds out whether a seccomp filter would kill a process for the system calls that we inject.
//!
//! The kernel is the judge: a child of ours takes on the filter and makes the calls. A filter of our
//! own turns each into an error first, which only a verdict of kill or trap overrides.
#![allow(unsafe_code)]

use std::path::Path;

use anyhow::{Result, bail};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use super::procfs::{self, Status};
use super::ptrace::Tracee;
use crate::x86_64::injector::{Argument, Syscall};

const STRICT: u32 = 1;
/// In place of an address or a descriptor that only the real call would have.
pub const SOME_ADDRESS: u64 = 0x7000_0000_0000;
const SOME_DESCRIPTOR: u64 = 3;

/// A thread's filters, beyond those that the recorder has itself.
pub struct Filters(Vec<Vec<u64>>);

/// How many filters a thread has.
pub fn count(pid: u32, tid: u32) -> Result<u32> {
    let status = Status::read(&procfs::task_dir(pid, tid))?;
    if status.number("Seccomp") == STRICT {
        bail!("it is in seccomp's strict mode, which forbids the system calls that map the probes");
    }
    Ok(status.number("Seccomp_filters").max(status.number("Seccomp").min(1)))
}

impl Filters {
    pub fn read(pid: u32, tracee: &Tracee, count: u32) -> Result<Self> {
        if let Ok(filters) = (0..count).map(|index| tracee.seccomp_filter(index)).collect() {
            return Ok(Self(filters));
        }
        // As many filters as we have, in the same container: they are the container's.
        let (own, other) = (Path::new("/proc/self"), procfs::process_dir(pid));
        let is_beside_us = procfs::namespace(own, "pid") == procfs::namespace(&other, "pid");
        if is_beside_us && Status::read(own)?.number("Seccomp_filters") == count {
            return Ok(Self(vec![guard()]));
        }
        bail!(
            "it has a seccomp filter that might kill it for mapping the probes, and only root outside any filter can read that; run slowcall with sudo"
        )
    }

    pub fn allow(&self, calls: &[(&str, Syscall)]) -> Result<()> {
        for filter in &self.0 {
            if survives(filter, calls)? {
                continue;
            }
            let fatal = calls.iter().find(|call| !survives(filter, &[**call]).unwrap_or(false));
            let name = fatal.map_or("a system call", |(name, _)| name);
            bail!(
                "its seccomp filter forbids {name}, which slowcall needs to map the probes; allow it, as SystemCallFilter=@system-service does"
            );
        }
        Ok(())
    }
}

/// Lets the child add a filter and exit, and fails every other call.
fn guard() -> Vec<u64> {
    let instruction =
        |code: u32, if_true: u64, operand: u32| u64::from(code) | if_true << 16 | u64::from(operand) << 32;
    let is_equal = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    vec![
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(is_equal, 2, libc::SYS_prctl as u32),
        instruction(is_equal, 1, libc::SYS_exit_group as u32),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ]
}

fn survives(filter: &[u64], calls: &[(&str, Syscall)]) -> Result<bool> {
    let guard = guard();
    // SAFETY: the child makes only plain system calls, and none takes effect but `prctl` and its exit.
    unsafe {
        let ForkResult::Parent { child } = fork()? else {
            let install = |filter: &[u64]| {
                let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
                libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) == 0
            };
            let is_set = libc::prctl(libc::PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
                && libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0;
            if !(is_set && install(&guard) && install(filter)) {
                libc::_exit(1);
            }
            for (_, call) in calls {
                let [a, b, c, d, e, f] = call.arguments.map(|argument| match argument {
                    Argument::Value(value) => value,
                    Argument::ResultOf(..) => SOME_DESCRIPTOR,
                    Argument::Data(_) => SOME_ADDRESS,
                });
                libc::syscall(call.number, a, b, c, d, e, f);
            }
            libc::_exit(0)
        };
        Ok(matches!(waitpid(child, None)?, WaitStatus::Exited(_, 0)))
    }
}
