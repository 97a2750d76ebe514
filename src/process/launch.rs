//! Starts a command as a child that waits to be seized before it runs, and collects its status.
#![allow(unsafe_code)]

use std::ffi::{CString, OsString};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{ForkResult, Pid, fork};

use super::signals::{Request, Signals};

pub struct Child {
    pub pid: u32,
    /// The child goes on to `exec` once this is closed.
    barrier: Option<PipeWriter>,
    /// Has the error number if the `exec` failed.
    failure: PipeReader,
    status: Option<u8>,
}

#[derive(Clone, Copy)]
pub struct Ending {
    /// As a shell gives it: the exit status, or 128 and the signal.
    pub status: u8,
    /// The one that killed it, if that has a name.
    pub signal: Option<Signal>,
}

impl Child {
    pub fn spawn(path: &Path, arguments: &[OsString], signals: &Signals) -> Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        let arguments =
            arguments.iter().map(|argument| CString::new(argument.as_bytes())).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).chain([std::ptr::null()]).collect();
        let ((waiting, barrier), (failure, failing)) = (io::pipe()?, io::pipe()?);
        // A daemon that the command starts then stays our descendant, which Yama requires of a tracee.
        nix::sys::prctl::set_child_subreaper(true)?;

        // SAFETY: the child makes only async-signal-safe calls, on memory that was set up before.
        unsafe {
            let ForkResult::Parent { child } = fork().context("can't start a process")? else {
                libc::close(barrier.as_raw_fd());
                libc::read(waiting.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1);
                signals.hand_back();
                libc::execv(path.as_ptr(), pointers.as_ptr());
                let error = nix::errno::Errno::last_raw().to_le_bytes();
                libc::write(failing.as_raw_fd(), error.as_ptr().cast(), error.len());
                libc::_exit(127)
            };
            Ok(Self { pid: child.as_raw() as u32, barrier: Some(barrier), failure, status: None })
        }
    }

    pub fn release(&mut self) {
        self.barrier = None;
    }

    /// Why the `exec` failed, if it did. Only once the child has made it or ended.
    pub fn exec_error(&mut self) -> Option<io::Error> {
        let mut number = [0; 4];
        self.failure.read_exact(&mut number).ok().map(|()| io::Error::from_raw_os_error(i32::from_le_bytes(number)))
    }

    /// Until the status has been collected, the id can't be another process's.
    pub fn signal(&self, signal: Signal) {
        if self.status.is_none() {
            let _ = kill(Pid::from_raw(self.pid as i32), signal);
        }
    }

    /// Hands on a request to stop, unless the terminal has sent it to the child as well.
    pub fn pass_on(&self, request: Request) {
        if !request.from_terminal {
            self.signal(request.signal);
        }
    }

    /// As a shell gives it: the exit status, or 128 and the signal.
    pub fn status(&self) -> Option<u8> {
        self.status
    }

    /// Collects the children that have ended, orphans too, and calls `last_look` while each is still
    /// in `/proc`. Returns whether any child is left.
    pub fn reap(&mut self, mut last_look: impl FnMut(u32, Ending)) -> bool {
        loop {
            let Ok(ended) = wait(libc::P_ALL, 0, libc::WNOWAIT) else { return false };
            let Some((pid, ending)) = ended else { return true };
            last_look(pid, ending);
            let _ = wait(libc::P_PID, pid, 0);
            if pid == self.pid {
                self.status = Some(ending.status);
            }
        }
    }
}

/// nix's `waitid` fails for a child that a real-time signal has killed.
fn wait(kind: libc::idtype_t, id: u32, flags: i32) -> nix::Result<Option<(u32, Ending)>> {
    // SAFETY: a zeroed `siginfo_t` is valid, and `waitid` fills in the fields that are read.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        nix::errno::Errno::result(libc::waitid(
            kind,
            id,
            &mut info,
            libc::WEXITED | libc::WNOHANG | libc::__WNOTHREAD | flags,
        ))?;
        let was_killed = info.si_code != libc::CLD_EXITED;
        let status = (info.si_status() + if was_killed { 128 } else { 0 }) as u8;
        let signal = Signal::try_from(info.si_status()).ok().filter(|_| was_killed);
        // The kernel also reports a child that another of our threads has stopped with ptrace.
        Ok((info.si_pid() != 0 && info.si_code != libc::CLD_TRAPPED)
            .then_some((info.si_pid() as u32, Ending { status, signal })))
    }
}
