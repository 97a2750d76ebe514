//! Repairs a system call that a stop has interrupted, so that it ends as it would have without the stop.
//!
//! To stop a thread, the kernel wakes it as it does for a signal. Most calls are then restarted, but some fail with
//! EINTR, and a transfer returns what it has done so far. A wait is restarted in place with the time that is left,
//! where that is safe. Otherwise the thread is sent to the *finisher*, a routine in the vDSO that does the rest:
//!
//! ```text
//! write(4 MiB)      |-- 64 KiB --|stop|------- the rest, in the finisher -------| returns 4 MiB
//! epoll_wait(1 s)   |--- 0.4 s --|stop|---- again, until the same deadline ----|  returns 0
//! ```
//!
//! A repaired thread is always left as if its call had returned ERESTARTNOHAND. The kernel then makes that call, unless
//! a signal handler runs first, which interrupts it as it would have interrupted the original. One `PTRACE_SETREGS`
//! commits the change, and the thread needs no recorder after that.

mod continuation;
mod descriptor;
mod sleep;
mod time;
mod transfer;
mod wait;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::time::Instant;

use bytemuck::Pod;
use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;

use continuation::Continuation;
use wait::TimeoutArgument;

use super::Process;
use super::vdso::Vdso;
use crate::arch::x86_64::syscalls::{ERESTART_RESTARTBLOCK, ERESTARTNOHAND};
use crate::arch::x86_64::{Registers, liveness};
use crate::sys::ptrace::{Tracee, TraceeStop};
use crate::sys::seccomp::SeccompFilters;

pub(crate) use continuation::finisher_return;
pub(crate) use sleep::{ObservedSleep, asleep_since};

const EINTR: i64 = libc::EINTR as i64;

/// A system call as the program made it, and how far it has got.
struct InterruptedCall {
    tid: u32,
    /// The registers with the program's own instruction pointer, stack pointer and arguments, even if the thread is in
    /// the finisher.
    registers: Registers,
    /// How many bytes, messages or events the call has counted so far.
    done: u64,
    /// Whether the kernel says that the call was interrupted. Otherwise it has returned `done`, which may be its true
    /// result.
    is_interrupted: bool,
    /// The sleep in this very call that was observed just before the stop.
    sleep: Option<ObservedSleep>,
    /// The deadline that an earlier stop has stored in the finisher's frame.
    deadline: Option<Nanos>,
    /// Whether `done` has grown since that earlier stop.
    has_advanced: bool,
    /// The addresses of the finisher's frame, if the thread is in the finisher.
    frame: Option<Range<u64>>,
}

/// The part of a repair that is left until just before the thread is released, so that the pause counts towards the
/// call's timeout.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum PendingRepair {
    #[default]
    Nothing,
    /// The repair is made again, with the time that is left by then.
    Repair,
    /// The timeout in the program's memory is counted down.
    Countdown(wait::Countdown),
}

/// Repairs the calls of one process's threads.
pub(super) struct SyscallRepairer<'a> {
    process: &'a Process,
    vdso: Vdso,
    libc: Range<LiveAddress>,
    /// The results of the liveness analysis, by the address after a `syscall` instruction and the index of an argument.
    dead_arguments: HashMap<(u64, usize), bool>,
}

impl<'a> SyscallRepairer<'a> {
    /// `libc` is the code of the shared C library, or empty.
    pub fn new(process: &'a Process, vdso: Vdso, libc: Range<LiveAddress>) -> Self {
        Self { process, vdso, libc, dead_arguments: HashMap::new() }
    }

    /// Repairs the call of a thread that `PTRACE_INTERRUPT` has stopped. Doing this twice does no harm.
    pub fn repair(&mut self, tracee: &Tracee, sleep: Option<ObservedSleep>) -> io::Result<PendingRepair> {
        let stopped = tracee.registers()?;
        if !stopped.is_after_syscall_instruction() {
            return restart_from_beginning(tracee, stopped);
        }
        let sleep = sleep.and_then(|sleep| sleep.until_stop(tracee, &stopped));
        let call = match stopped.syscall_error() {
            _ if Some(LiveAddress(stopped.ip())) == self.vdso.after_finisher_call() => {
                continuation::read_frame(tracee.tid, &stopped)
            }
            ERESTART_RESTARTBLOCK if self.may_restart(tracee, &stopped) => return Ok(PendingRepair::Nothing),
            EINTR | ERESTARTNOHAND | ERESTART_RESTARTBLOCK => Some(InterruptedCall::new(tracee.tid, stopped, 0, true)),
            ..=0 => Some(InterruptedCall::new(tracee.tid, stopped, stopped.syscall_result() as u64, false)),
            _ => return Ok(PendingRepair::Nothing),
        };
        let Some(mut call) = call.map(|call| InterruptedCall { sleep, ..call }) else {
            return Ok(PendingRepair::Nothing);
        };

        if let Some(countdown) = wait::countdown(&call) {
            return restart_from_beginning(tracee, stopped).map(|_| PendingRepair::Countdown(countdown));
        }
        let continuation = match TimeoutArgument::of(&call) {
            Some(timeout) if self.restart_in_place(tracee, &mut call, timeout)? => return Ok(PendingRepair::Repair),
            timeout => wait::continuation(&call, timeout).or_else(|| transfer::continuation(self.process.pid, &call)),
        };
        match continuation {
            Some(continuation) if self.send_to_finisher(tracee, &call, &continuation)? => {
                Ok(if continuation.deadline.is_some() { PendingRepair::Repair } else { PendingRepair::Nothing })
            }
            _ => restart_from_beginning(tracee, stopped),
        }
    }

    /// Does what [`SyscallRepairer::repair`] has left until the thread's release.
    pub fn complete_repair(&mut self, tracee: &Tracee, pending: PendingRepair) -> io::Result<()> {
        match pending {
            PendingRepair::Nothing => {}
            PendingRepair::Repair => _ = self.repair(tracee, None)?,
            PendingRepair::Countdown(countdown) => countdown.update(tracee.tid),
        }
        Ok(())
    }

    /// Whether the thread's seccomp filters let the kernel continue its call through `restart_syscall`.
    fn may_restart(&self, tracee: &Tracee, stopped: &Registers) -> bool {
        stopped.syscall_number() == libc::SYS_restart_syscall
            || SeccompFilters::read(self.process.pid, tracee).allows_restart(stopped.syscall_arguments(), stopped.ip())
    }

    /// Restarts a wait at its own instruction with a shorter timeout, if the program can't notice that. Returns whether
    /// it did. This is better than the finisher, through which no backtrace or cancellation can unwind.
    fn restart_in_place(
        &mut self,
        tracee: &Tracee,
        call: &mut InterruptedCall,
        timeout: TimeoutArgument,
    ) -> io::Result<bool> {
        let (ip, index) = (call.registers.ip(), timeout.index);
        let is_possible = call.frame.is_none()
            && call.is_interrupted
            && timeout.fits_register()
            && self.libc.contains(&LiveAddress(ip))
            && self.is_argument_dead(&call.registers, index);
        let Some(value) = is_possible.then(|| timeout.store_in_red_zone(call)).flatten() else { return Ok(false) };
        let mut values = call.arguments();
        values[index] = value;
        tracee.set_registers(call.registers.with_syscall_arguments(values).with_restart_requested())?;
        tracing::trace!("thread {} restarts system call {} with the time that is left", call.tid, call.number());
        Ok(true)
    }

    fn is_argument_dead(&mut self, registers: &Registers, index: usize) -> bool {
        let (process, libc) = (self.process, self.libc.start.0..self.libc.end.0);
        let read = |address| process.read(LiveAddress(address), liveness::READ_AHEAD).or_trace("follow libc's code");
        let entry = self.dead_arguments.entry((registers.ip(), index));
        *entry.or_insert_with(|| liveness::is_argument_dead(read, libc, registers, index))
    }

    /// Sends the thread to the finisher. Returns false if its seccomp filters forbid a step, or there is no room.
    fn send_to_finisher(
        &self,
        tracee: &Tracee,
        call: &InterruptedCall,
        continuation: &Continuation,
    ) -> io::Result<bool> {
        let Some(ip) = self.vdso.after_finisher_call() else { return Ok(false) };
        let filters = SeccompFilters::read(self.process.pid, tracee);
        let Some(continuation) = continuation.allowed(|step| filters.allows_added(step, call.number(), ip.0)) else {
            tracing::debug!(
                "the seccomp filters of thread {} keep it from finishing system call {}",
                call.tid,
                call.number()
            );
            return Ok(false);
        };
        if self.vdso.place_finisher(self.process).or_log("place the finisher").is_none() {
            return Ok(false);
        }
        let floor = super::goroutine_stacks::floor(self.process, call.tid, &call.registers);
        let Some(registers) = continuation::write_frame(call, &continuation, ip, floor) else { return Ok(false) };
        tracee.set_registers(registers)?;
        tracing::trace!("thread {} does the rest of system call {} in the finisher", call.tid, call.number());
        Ok(true)
    }
}

impl Tracee {
    /// Stops the thread where signals are delivered, after letting through the signals that come first. A system call
    /// that this interrupts starts again from its beginning, so this is meant for a thread that is in none.
    pub fn halt(&mut self, deadline: Instant) -> io::Result<()> {
        loop {
            self.interrupt()?;
            if self.stop.is_some() {
                self.resume(false)?;
            }
            if matches!(self.wait(deadline)?, TraceeStop::Interrupted | TraceeStop::JobControl) {
                return restart_from_beginning(self, self.registers()?).map(drop);
            }
        }
    }
}

/// Restarts a call from its beginning if the stop would make it fail with EINTR, or would make it continue through a
/// `restart_syscall` that the thread's seccomp filters forbid.
fn restart_from_beginning(tracee: &Tracee, stopped: Registers) -> io::Result<PendingRepair> {
    let (number, error) = (stopped.syscall_number(), stopped.syscall_error());
    let would_fail = match error {
        // A `close` that fails has still closed the descriptor.
        EINTR => number != libc::SYS_close,
        ERESTART_RESTARTBLOCK => {
            number != libc::SYS_restart_syscall
                && !SeccompFilters::read(tracee.tid, tracee).allows_restart(stopped.syscall_arguments(), stopped.ip())
        }
        _ => false,
    };
    if number >= 0 && would_fail {
        tracee.set_registers(stopped.with_restart_requested())?;
    }
    Ok(PendingRepair::Nothing)
}

impl InterruptedCall {
    fn new(tid: u32, registers: Registers, done: u64, is_interrupted: bool) -> Self {
        Self { tid, registers, done, is_interrupted, sleep: None, deadline: None, has_advanced: false, frame: None }
    }

    fn number(&self) -> i64 {
        self.registers.syscall_number()
    }

    fn arguments(&self) -> [u64; 6] {
        self.registers.syscall_arguments()
    }

    /// Whether the call was waiting when the stop came, and did not just happen to return then.
    fn was_waiting(&self) -> bool {
        self.is_interrupted || self.sleep.is_some()
    }

    fn read<T: Pod>(&self, address: u64) -> Option<T> {
        read(self.tid, address)
    }
}

/// Reads a value from the memory of thread `tid`.
fn read<T: Pod>(tid: u32, address: u64) -> Option<T> {
    bytemuck::try_pod_read_unaligned(&Process::read_stack(tid, address, size_of::<T>())).ok()
}
