//! Bounds the CPU time that the event loop gives to a task. One that is slow is repeated less often.

use std::time::{Duration, Instant};

use nix::time::ClockId;
use slowcall_format::base::log::LogError;

/// After a run of a task, [`Periodic::repeat`] waits this many times as long as the run took.
const IDLE_FACTOR: u32 = 1000;
/// However slow a task is, its period grows by no more than this factor.
const MAX_BACKOFF: u32 = 20;

/// Measures the calling thread's CPU time. The time for which it yields to the program is no cost.
struct Stopwatch(Duration);

impl Stopwatch {
    fn start() -> Self {
        Self(
            ClockId::CLOCK_THREAD_CPUTIME_ID
                .now()
                .or_log("read the thread's CPU time")
                .map(Into::into)
                .unwrap_or_default(),
        )
    }

    fn elapsed(&self) -> Duration {
        Self::start().0.saturating_sub(self.0)
    }
}

pub struct Periodic {
    due: Instant,
    /// How long the last run took. A task counts as slow only if two runs in a row were, since one may have yielded to the
    /// program.
    last_run: Duration,
}

impl Periodic {
    pub fn after(delay: Duration) -> Self {
        Self { due: Instant::now() + delay, last_run: Duration::ZERO }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due
    }

    /// None unless the task is due. It is to be passed to [`Self::repeat`] when the task has run.
    pub fn begin(&self) -> Option<Instant> {
        crate::sys::priority::give_way();
        Some(Instant::now()).filter(|&now| now >= self.due)
    }

    /// Makes the task due again after `period`, or later if it would take more than 0.1% of the time.
    pub fn repeat(&mut self, began: Instant, period: Duration) {
        self.rest(began, period, IDLE_FACTOR);
    }

    /// Makes the task due again after `period`, or later if it would take more than 0.5% of the time.
    pub fn repeat_often(&mut self, began: Instant, period: Duration) {
        self.rest(began, period, IDLE_FACTOR / 5);
    }

    fn rest(&mut self, began: Instant, period: Duration, idle_factor: u32) {
        let now = Instant::now();
        let cost = std::mem::replace(&mut self.last_run, now - began).min(now - began);
        self.due = now + (cost * idle_factor).clamp(period, period * MAX_BACKOFF);
    }
}

/// Holds a task that runs on demand to one part in `divisor` of the time, after a first burst.
pub struct TimeAllowance {
    divisor: u32,
    burst: Duration,
    /// When the runs so far will have been paid for.
    paid_at: Instant,
}

impl TimeAllowance {
    pub fn new(divisor: u32, burst: Duration) -> Self {
        Self { divisor, burst, paid_at: Instant::now() }
    }

    pub fn has_time(&self) -> bool {
        self.has_time_within(1)
    }

    /// Whether there would be time if the first burst were this many times as long.
    pub fn has_time_within(&self, bursts: u32) -> bool {
        self.paid_at <= Instant::now() + self.burst * self.divisor * bursts
    }

    /// Runs the task, whether or not there is time for it.
    pub fn spend<T>(&mut self, task: impl FnOnce() -> T) -> T {
        let (began, stopwatch, result) = (Instant::now(), Stopwatch::start(), task());
        self.paid_at = self.paid_at.max(began) + stopwatch.elapsed() * self.divisor;
        result
    }
}
