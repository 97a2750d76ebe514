//! The thin layer over ptrace: one seized thread.
#![allow(unsafe_code)]

use std::io;
use std::time::Instant;

use libc::{c_long, c_uint};
use nix::errno::Errno;
use nix::sys::wait::{WaitPidFlag, waitpid};
use parking_lot::RwLock;
use slowcall_format::base::log::LogError;

use super::{alarm, priority};
use crate::arch::x86_64::Registers;

/// The nice value of a tracer thread.
const TRACER_NICENESS: i32 = -10;
const PTRACE_SECCOMP_GET_FILTER: c_uint = 0x420c;

/// Why a tracee has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceeStop {
    /// The tracer has asked for the stop with `PTRACE_INTERRUPT`.
    Interrupted,
    /// A signal such as SIGSTOP has stopped the thread's whole process.
    JobControl,
    /// The thread has just become another program.
    Exec,
    /// The thread is at the entry or the exit of a system call.
    Syscall,
    /// The thread is about to get this signal.
    Signal(i32),
    /// The thread has ended, or is no longer traced.
    Gone,
}

/// The `struct rseq` that a thread has registered with the kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RseqRegistration {
    pub address: u64,
    /// The four bytes that the kernel expects just before each abort handler.
    pub signature: u32,
}

/// A seized thread. Dropping it detaches from the thread, which then gets the signal that it was about to get.
pub struct Tracee {
    pub tid: u32,
    /// The stop that the thread is in. None while it runs.
    pub(crate) stop: Option<TraceeStop>,
    /// How often the thread has stopped since it was seized.
    pub(crate) stops: u64,
}

/// Locked for reading while a tracer thread runs.
static TRACING: RwLock<()> = RwLock::new(());

/// Runs `work` if no tracer thread is running, and lets none start meanwhile. Returns whether it ran.
pub(crate) fn while_nothing_is_paused(work: impl FnOnce()) -> bool {
    TRACING.try_write().map(|_locked| work()).is_some()
}

/// Runs `work` on a thread of its own. `PTRACE_DETACH` works only on a stopped tracee, but when a tracer thread ends,
/// the kernel detaches its tracees in any state. Nothing is written to standard error until then.
pub fn on_tracer_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let work = || {
        // A paused process has to wait whenever this thread waits for a CPU. Only a privileged recorder may raise the
        // priority.
        // SAFETY: the call takes no pointer. On Linux it concerns the calling thread alone.
        let result = unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, TRACER_NICENESS) };
        Errno::result(result).or_trace("raise the tracer thread's priority");
        work()
    };
    let run = || {
        let _tracing = TRACING.read_recursive();
        // The event loop may have a lock that the work needs.
        priority::stop_yielding();
        std::thread::scope(|scope| scope.spawn(work).join())
    };
    super::terminal::stderr::deferring(run).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Whether two tasks share one address space. False if the kernel won't say.
pub(crate) fn share_memory(one: u32, other: u32) -> bool {
    const KCMP_VM: c_long = 1;
    // SAFETY: this comparison takes no pointer.
    let order = unsafe { libc::syscall(libc::SYS_kcmp, c_long::from(one), c_long::from(other), KCMP_VM, 0, 0) };
    Errno::result(order).or_trace(format_args!("compare the memory of tasks {one} and {other}")) == Some(0)
}

impl Tracee {
    /// Becomes the thread's tracer, without stopping it.
    pub fn seize(tid: u32) -> io::Result<Self> {
        let mut tracee = Self { tid, stop: Some(TraceeStop::Gone), stops: 0 };
        tracee.command(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXEC)?;
        tracee.stop = None;
        Ok(tracee)
    }

    /// Makes a ptrace request that takes no pointer.
    fn command(&self, request: c_uint, data: i32) -> io::Result<()> {
        // SAFETY: the kernel touches none of our memory for these requests.
        unsafe { self.request(request, 0, data as usize as *mut ()) }.map(drop)
    }

    /// # Safety
    /// `data` must be valid for whatever the request reads or writes through it.
    unsafe fn request<T>(&self, request: c_uint, address: usize, data: *mut T) -> io::Result<c_long> {
        // SAFETY: the caller vouches for the pointer.
        let result = unsafe { libc::syscall(libc::SYS_ptrace, request as c_long, self.tid as c_long, address, data) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
    }

    pub(crate) fn interrupt(&self) -> io::Result<()> {
        self.command(libc::PTRACE_INTERRUPT, 0)
    }

    /// Lets the thread run to its next stop. With `syscalls`, the entry and the exit of a system call are stops too.
    pub(crate) fn resume(&mut self, syscalls: bool) -> io::Result<()> {
        let signal = self.pending_signal();
        self.stop = None;
        self.command(if syscalls { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT }, signal)
    }

    fn pending_signal(&self) -> i32 {
        if let Some(TraceeStop::Signal(signal)) = self.stop { signal } else { 0 }
    }

    /// The thread's stop, if it has come to one. The stop is not consumed, because a consumed stop would lose its
    /// signal if the recorder were killed now.
    pub(crate) fn poll(&mut self) -> Option<TraceeStop> {
        self.peek_stop(libc::WNOHANG)
    }

    /// Like [`Tracee::poll`], but sleeps until there is a stop or `deadline` has passed.
    pub(crate) fn poll_until(&mut self, deadline: Instant) -> io::Result<Option<TraceeStop>> {
        while self.poll().is_none() && Instant::now() < deadline {
            alarm::until(deadline, || self.peek_stop(0))?;
        }
        Ok(self.stop)
    }

    fn peek_stop(&mut self, flags: i32) -> Option<TraceeStop> {
        if self.stop.is_none() {
            let flags = flags | libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT | libc::__WALL;
            // SAFETY: a zeroed `siginfo_t` is valid, and `waitid` fills in the fields that are read.
            let (result, code, status) = unsafe {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                (libc::waitid(libc::P_PID, self.tid, &mut info, flags), info.si_code, info.si_status())
            };
            self.stop = match (code, status >> 8, status & 0xff) {
                (0, ..) if result == 0 || Errno::last() == Errno::EINTR => None,
                (libc::CLD_TRAPPED, libc::PTRACE_EVENT_EXEC, _) => Some(TraceeStop::Exec),
                (libc::CLD_TRAPPED, 1.., libc::SIGTRAP) => Some(TraceeStop::Interrupted),
                (libc::CLD_TRAPPED, 1.., _) => Some(TraceeStop::JobControl),
                (libc::CLD_TRAPPED, _, signal) if signal == libc::SIGTRAP | 0x80 => Some(TraceeStop::Syscall),
                (libc::CLD_TRAPPED, _, signal) => Some(TraceeStop::Signal(signal)),
                _ => Some(TraceeStop::Gone),
            };
            self.stops += u64::from(self.stop.is_some());
        }
        self.stop
    }

    /// Waits for the thread's next stop. Fails if the thread ends, or if `deadline` passes.
    pub(crate) fn wait(&mut self, deadline: Instant) -> io::Result<TraceeStop> {
        match self.poll_until(deadline)? {
            Some(TraceeStop::Gone) => Err(io::Error::other("it has exited")),
            Some(stop) => Ok(stop),
            None => Err(io::Error::new(io::ErrorKind::TimedOut, "a thread did not stop in time")),
        }
    }

    /// Detaches from the thread if it is stopped. Returns false if it is running, or was killed and has yet to end.
    pub(crate) fn detach(&mut self) -> bool {
        if self.poll().is_some_and(|stop| stop != TraceeStop::Gone) {
            let detached = self.command(libc::PTRACE_DETACH, self.pending_signal());
            self.stop = detached.or_trace(format_args!("detach from thread {}", self.tid)).map(|()| TraceeStop::Gone);
        }
        self.stop.is_some()
    }

    /// Collects the status of a thread that has ended. Until then, an `exec` by another thread of its process waits.
    pub(crate) fn reap(&self) {
        let flags = WaitPidFlag::WNOHANG | WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD;
        waitpid(self.pid(), Some(flags)).or_trace(format_args!("reap thread {}", self.tid));
    }

    pub(crate) fn registers(&self) -> io::Result<Registers> {
        Ok(Registers::from_raw(nix::sys::ptrace::getregs(self.pid())?))
    }

    /// Like [`Tracee::registers`], where the thread may have been killed since it stopped. A failure is logged.
    pub(crate) fn try_registers(&self) -> Option<Registers> {
        self.registers().or_trace(format_args!("read the registers of thread {}", self.tid))
    }

    pub(crate) fn set_registers(&self, registers: Registers) -> io::Result<()> {
        Ok(nix::sys::ptrace::setregs(self.pid(), *registers.as_raw())?)
    }

    fn pid(&self) -> nix::unistd::Pid {
        nix::unistd::Pid::from_raw(self.tid as i32)
    }

    pub(crate) fn signal_mask(&self) -> io::Result<u64> {
        let mut mask = 0u64;
        // SAFETY: the kernel writes the eight bytes that it is told of.
        unsafe { self.request(libc::PTRACE_GETSIGMASK, 8, &mut mask) }.map(|_| mask)
    }

    pub(crate) fn set_signal_mask(&self, mut mask: u64) -> io::Result<()> {
        // SAFETY: the kernel reads the eight bytes that it is told of.
        unsafe { self.request(libc::PTRACE_SETSIGMASK, 8, &mut mask) }.map(drop)
    }

    /// The thread's rseq area, if it has registered one. Fails before Linux 5.13.
    pub(crate) fn rseq(&self) -> io::Result<Option<RseqRegistration>> {
        // The words of a `struct ptrace_rseq_configuration`.
        let mut answer = [0u64; 3];
        // SAFETY: the kernel writes no more than the size that it is told of.
        unsafe { self.request(libc::PTRACE_GET_RSEQ_CONFIGURATION as c_uint, size_of_val(&answer), &mut answer) }?;
        let [address, size_and_signature, _flags] = answer;
        Ok((address != 0).then_some(RseqRegistration { address, signature: (size_and_signature >> 32) as u32 }))
    }

    /// Like [`Tracee::rseq`], where a failure counts as no registration. It is logged.
    pub(crate) fn try_rseq(&self) -> Option<RseqRegistration> {
        self.rseq().or_trace(format_args!("look up the rseq area of thread {}", self.tid))?
    }

    /// The instructions of one of the thread's seccomp filters. This needs `CAP_SYS_ADMIN`.
    pub(super) fn seccomp_filter(&self, index: usize) -> io::Result<Vec<u64>> {
        let mut program = Vec::<u64>::with_capacity(libc::BPF_MAXINSNS as usize);
        // SAFETY: no filter has more instructions than that, at eight bytes each, and the kernel has
        // written as many as it says.
        unsafe {
            let length = self.request(PTRACE_SECCOMP_GET_FILTER, index, program.as_mut_ptr())?;
            program.set_len(length as usize);
        }
        program.shrink_to_fit();
        Ok(program)
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        self.detach();
    }
}
