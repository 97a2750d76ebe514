//! Observes a sleeping thread without waking it, to learn when its system call began to wait. The time that is left of
//! the call's timeout follows from that.
//!
//! `se.exec_start` in a thread's `sched` file is when the thread last ran, by its CPU's task clock. The recorder reads
//! the same clock by running on that CPU, and subtracts:
//!
//! ```text
//! task clock        exec_start ------------- ago -------------> the recorder's reading
//! CLOCK_MONOTONIC   began = time - ago                          time
//! ```
//!
//! The task clock leaves out steal and interrupt time, so it differs from CPU to CPU and is never fast. An estimate
//! from it can be late, but never early.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;

use super::time::now;
use super::{transfer, wait};
use crate::arch::x86_64::Registers;
use crate::sys::procfs::{self, BlockedThread, Stat, TaskStatus};
use crate::sys::ptrace::Tracee;
use crate::sys::seccomp;

/// NTP may slow `CLOCK_MONOTONIC` by one part in this many, and leaves the task clock alone.
const MAX_SLEW_DIVISOR: u64 = 2000;

/// The latest reading for each CPU.
static CLOCK_READINGS: Mutex<BTreeMap<usize, TaskClockReading>> = Mutex::new(BTreeMap::new());

/// Relates one CPU's task clock to `CLOCK_MONOTONIC`.
#[derive(Clone, Copy)]
struct TaskClockReading {
    task_clock: Nanos,
    /// `CLOCK_MONOTONIC` just after `task_clock` was read.
    time: Nanos,
}

/// A thread's sleep in a call that a stop would disturb.
#[derive(Clone, Copy, Debug)]
pub struct ObservedSleep {
    blocked: BlockedThread,
    last_run: Option<LastRun>,
    /// The latest time at which the sleep can have begun.
    pub(super) began: Nanos,
}

/// When and where a thread last ran, from its `sched` and `stat` files.
#[derive(Clone, Copy, Debug)]
struct LastRun {
    cpu: usize,
    task_clock: Nanos,
    /// How often the thread has gone to sleep.
    sleeps: u64,
}

impl ObservedSleep {
    /// Whether a stop would disturb the call that a thread is blocked in. False if the kernel itself would continue it
    /// properly.
    pub fn is_disturbed(tid: u32, blocked: &BlockedThread) -> bool {
        let dir = procfs::task_dir(tid, tid);
        let has_filter = || TaskStatus::try_read(&dir).is_some_and(|status| seccomp::count(&status) > 0);
        wait::is_disturbed(blocked, has_filter) || transfer::is_disturbed(&dir, blocked)
    }

    /// Observes a blocked thread. None if a stop would not disturb its call.
    pub fn of(tid: u32, blocked: BlockedThread) -> Option<Self> {
        let last_run = Self::is_disturbed(tid, &blocked).then(|| LastRun::read(&procfs::task_dir(tid, tid)))?;
        if let Some(last_run) = last_run.filter(|last_run| last_run.time().is_none()) {
            read_clock_of(last_run.cpu);
        }
        Some(Self { blocked, last_run, began: now() })
    }

    /// This sleep with a better estimate of its beginning. None unless the thread slept on in the same call until it
    /// was stopped.
    pub(super) fn until_stop(self, tracee: &Tracee, stopped: &Registers) -> Option<Self> {
        let BlockedThread { syscall, sp, ip, all_arguments, .. } = self.blocked;
        let is_same_call = syscall == stopped.syscall_number() && all_arguments == stopped.syscall_arguments();
        if !is_same_call || (sp, ip) != (stopped.sp(), stopped.ip()) {
            return None;
        }
        let Some(before) = self.last_run else { return Some(self) };
        let after = LastRun::read(&procfs::task_dir(tracee.tid, tracee.tid))?;
        // The recorder may not be allowed on the thread's CPU, but the thread has probably just run there.
        if before.time().is_none() {
            after.record_clock();
        }
        let began = before.time().map_or(self.began, |began| began.min(self.began));
        (after.sleeps == before.sleeps + tracee.stops).then_some(Self { began, ..self })
    }
}

/// When a sleeping thread last ran. The answer can be late, but never early.
pub fn asleep_since(tid: u32) -> Option<Nanos> {
    let last_run = LastRun::read(&procfs::task_dir(tid, tid))?;
    last_run.time().or_else(|| read_clock_of(last_run.cpu).and_then(|()| last_run.time()))
}

impl LastRun {
    fn read(dir: &Path) -> Option<Self> {
        let text = procfs::try_text(dir.join("sched"))?;
        let field = |key: &str| Some(text.lines().find_map(|line| line.strip_prefix(key))?.split_once(':')?.1.trim());
        // The field is in milliseconds with six decimals, so without its point it is in nanoseconds.
        let task_clock = Nanos(field("se.exec_start")?.replace('.', "").parse().ok()?);
        Some(Self { task_clock, sleeps: field("nr_voluntary_switches")?.parse().ok()?, cpu: Stat::read(dir)?.cpu })
    }

    /// Takes this as a reading of the CPU's task clock. The thread must have run just now.
    fn record_clock(self) {
        CLOCK_READINGS
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(self.cpu, TaskClockReading { task_clock: self.task_clock, time: now() });
    }

    /// When the thread last ran, by `CLOCK_MONOTONIC`. None unless its CPU's task clock has been read since then. Also
    /// None for a thread that has migrated, whose `se.exec_start` the kernel sets to zero.
    fn time(self) -> Option<Nanos> {
        let TaskClockReading { task_clock, time } =
            *CLOCK_READINGS.lock().unwrap_or_else(PoisonError::into_inner).get(&self.cpu)?;
        let ago = task_clock.0.checked_sub(self.task_clock.0).filter(|_| self.task_clock.0 != 0)?;
        Some(time - Nanos(ago - ago / MAX_SLEW_DIVISOR))
    }
}

/// Reads a CPU's task clock, by moving the calling thread to that CPU for a moment. None if it may not run there.
fn read_clock_of(cpu: usize) -> Option<()> {
    let (this, mut only) = (Pid::from_raw(0), CpuSet::new());
    let usual = sched_getaffinity(this).or_log("read the tracer thread's CPU affinity")?;
    only.set(cpu).and_then(|()| sched_setaffinity(this, &only)).or_trace(format_args!("move to CPU {cpu}"))?;
    // Reading the thread's CPU time brings its `se.exec_start` up to date.
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().or_log("read the tracer thread's CPU time");
    LastRun::read(Path::new("/proc/thread-self")).into_iter().for_each(LastRun::record_clock);
    sched_setaffinity(this, &usual).or_log("restore the tracer thread's CPU affinity")
}
