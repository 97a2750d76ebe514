//! The recorder's event loop.
//!
//! **Goal.** Empty the rings before they fill, and answer a thread at a gate soon, yet take next to no CPU time from a
//! quiet program.
//!
//! **Method.** Probes make no system call to wake the recorder, so it polls. Each round runs under the tracer's lock,
//! and leaves to the patcher all that pauses a process or plans a binary. The sleep between rounds follows the load: it
//! is halved or skipped when the rings fill, and grows by a quarter when they don't. While they have room to spare, the
//! loop [yields](crate::sys::priority) its CPU to the program.
//!
//! ```text
//!  +--> lock --> urgent:    read the gates, tick, watch for overdue calls; if due: drain the rings and events, govern
//!  |             periodic:  sweep for ended threads and processes, steer the clock, flush
//!  |             the rest:  reap the command, poll the output mode, answer one control request
//!  |                |
//!  |             unlock, and let the patcher in
//!  |                |
//!  +------------ sleep for 0 to 10 ms (30 ms in a flight recorder), or until a signal comes
//! ```

use std::fmt;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use slowcall_format::base::log::LogError;
use tracing::{debug, info};

use super::control::ControlRequest;
use super::output_mode::OutputMode;
use crate::launch::child::Child;
use crate::options::Options;
use crate::periodic::Periodic;
use crate::sys::priority::{self, Yielder};
use crate::sys::ptrace::while_nothing_is_paused;
use crate::sys::signals::Signals;
use crate::tracer::Tracer;

const MIN_SLEEP: Duration = Duration::from_micros(50);
const FIRST_SWEEP: Duration = Duration::from_millis(10);
/// With a budget, the rings are drained this seldom while they have room and nothing is overdue. Most of a small batch's
/// cost is that of filling the caches.
const DRAIN_EVERY: Duration = Duration::from_millis(25);
/// With a shorter sleep, the rings fill too fast for the loop to be late.
const MIN_SLEEP_TO_YIELD: Duration = Duration::from_millis(4);
/// After this many early decisions, a burst is taken to be of functions that can't be retired.
const MAX_EARLY_DECISIONS: u32 = 3;
const SECOND: Duration = Duration::from_secs(1);
const CLOCK_POINT_EVERY: Duration = Duration::from_secs(10);

/// Why the event loop has ended.
#[derive(Clone, Copy)]
pub enum StopReason {
    TimeIsUp,
    Requested,
    OutputFailed,
    CommandEnded,
    NothingLeft,
}

impl fmt::Display for StopReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::TimeIsUp => "the time is up",
            Self::Requested => "the user has asked for that",
            Self::OutputFailed => "the recording can take no more",
            Self::CommandEnded => "the command has ended",
            Self::NothingLeft => "no process is left to trace",
        })
    }
}

pub struct EventLoop {
    sweep: Periodic,
    govern: Periodic,
    flush: Periodic,
    clock_point: Periodic,
    /// How long to sleep after this round, and the most that this grows to.
    sleep: Duration,
    max_sleep: Duration,
    /// When the rings must be drained at the latest, and how many rounds have passed since they were.
    drain: Periodic,
    undrained_rounds: u32,
    /// When the governor last retired or revived a function. The longer ago that is, the less often it decides.
    last_switch: Instant,
    /// Whether the governor has just changed switches. The calls of retired functions get this one round to end.
    has_just_switched: bool,
    /// How many decisions in a row a burst has brought forward, to no effect.
    early_decisions: u32,
    /// Whether the loop goes on when no process is left.
    awaits_restarts: bool,
}

impl EventLoop {
    pub fn new(options: &Options, awaits_restarts: bool) -> Self {
        Self {
            awaits_restarts,
            sweep: Periodic::after(FIRST_SWEEP),
            govern: Periodic::after(SECOND / 20),
            flush: Periodic::after(Duration::ZERO),
            clock_point: Periodic::after(Duration::ZERO),
            sleep: MIN_SLEEP,
            max_sleep: options.round_period(),
            undrained_rounds: 0,
            drain: Periodic::after(Duration::ZERO),
            last_switch: Instant::now(),
            has_just_switched: false,
            early_decisions: 0,
        }
    }

    /// The part of a round that can't wait, even while the first processes are still being patched.
    pub fn run_urgent(&mut self, tracer: &mut Tracer) {
        let (is_any_waiting, is_any_overdue) = (tracer.read_gates(), tracer.watch());
        let is_calm = self.sleep == self.max_sleep && !is_any_waiting && !is_any_overdue && !self.has_just_switched;
        self.undrained_rounds += 1;
        if is_calm && tracer.options().budget.is_some() && !self.drain.is_due() {
            return;
        }
        self.drain = Periodic::after(DRAIN_EVERY);
        self.sleep = match tracer.drain() / f64::from(std::mem::take(&mut self.undrained_rounds)) {
            0.25.. => Duration::ZERO,
            _ if is_any_waiting => MIN_SLEEP * 4,
            0.05.. => self.sleep / 2,
            _ => (self.sleep + self.sleep / 4 + MIN_SLEEP / 10).min(self.max_sleep),
        };
        if std::mem::take(&mut self.has_just_switched) {
            tracer.finish_retiring();
            tracer.remove_hottest_jumps();
        }
        let is_burst = tracer.collectors.take_burst()
            && tracer.options().budget.is_some()
            && self.early_decisions < MAX_EARLY_DECISIONS;
        if self.govern.is_due() || is_burst {
            tracer.remove_hottest_jumps();
            self.has_just_switched = tracer.govern(is_burst);
            self.early_decisions = if is_burst && !self.has_just_switched { self.early_decisions + 1 } else { 0 };
            if self.has_just_switched {
                self.last_switch = Instant::now();
            }
            self.govern = Periodic::after((self.last_switch.elapsed() / 8).clamp(SECOND / 10, SECOND / 2));
        }
    }

    fn run_periodic(&mut self, tracer: &mut Tracer) {
        if self.sweep.is_due() || tracer.targets.needs_sweep() {
            self.sweep = Periodic::after(tracer.sweep());
        }
        if self.flush.is_due() {
            let point = tracer.clock.adjust();
            if self.clock_point.is_due() {
                tracer.output.add_clock_point(point);
                self.clock_point = Periodic::after(CLOCK_POINT_EVERY);
            }
            tracer.output.flush(&tracer.registry);
            self.flush = Periodic::after(SECOND);
        }
    }

    /// `child` is the launched command, if there is one. While that runs, a signal to stop is passed on to it, and the
    /// loop goes on until it has ended.
    pub fn run(
        mut self,
        tracer: &Mutex<Tracer>,
        output_mode: &mut OutputMode,
        requests: Receiver<ControlRequest>,
        mut child: Option<&mut Child>,
        signals: &Signals,
    ) -> StopReason {
        let began = Instant::now();
        (self.sleep, self.last_switch, self.sweep) = (MIN_SLEEP, began, Periodic::after(FIRST_SWEEP));
        let end = tracer.lock().options().duration.and_then(|duration| began.checked_add(duration.into()));
        // Without a budget, the user wants every call, whatever that costs.
        let mut yielder = tracer.lock().options().budget.and_then(|_| Yielder::new());
        let (mut is_stop_requested, mut has_outlived_command) = (false, false);
        while end.is_none_or(|end| Instant::now() < end) {
            let mut guard = tracer.lock();
            let tracer = &mut *guard;
            self.run_urgent(tracer);
            priority::give_way();
            self.run_periodic(tracer);
            if let Some(child) = &mut child {
                let pid = child.pid;
                child.reap(|exit| tracer.record_exit(pid, exit));
            }
            if is_stop_requested {
                // A command that the user has stopped didn't crash.
                tracer.crashes.discard();
            }
            output_mode.poll(tracer);
            if tracer.output.has_failed() {
                return StopReason::OutputFailed;
            }
            if let Ok(request) = requests.try_recv()
                && !answer(tracer, output_mode, request)
            {
                return StopReason::Requested;
            }

            let running = child.as_ref().filter(|child| child.status().is_none());
            if running.is_none() {
                if is_stop_requested || (child.is_some() && !tracer.options().children) {
                    return StopReason::CommandEnded;
                }
                if !self.awaits_restarts && self.undrained_rounds == 0 && !tracer.is_any_left() {
                    return StopReason::NothingLeft;
                }
                if child.is_some() && !has_outlived_command && !tracer.targets.live_processes().is_empty() {
                    has_outlived_command = true;
                    info!("the command has ended; still tracing the processes that it left, until they end or Ctrl-C");
                }
            }
            // The patcher may have a process paused, so it must get the lock even if this loop doesn't sleep.
            MutexGuard::unlock_fair(guard);
            match &mut yielder {
                Some(yielder) if self.sleep >= MIN_SLEEP_TO_YIELD => {
                    _ = while_nothing_is_paused(|| yielder.yield_for(self.sleep))
                }
                _ => priority::stop_yielding(),
            }
            let left = end.map_or(self.sleep, |end| end.saturating_duration_since(Instant::now()));
            match (signals.sleep(self.sleep.min(left)), running) {
                (None, _) => {}
                (Some(_), None) => return StopReason::Requested,
                (Some(request), Some(child)) => {
                    debug!("a signal asks to stop; the recorder goes on until the command has ended");
                    is_stop_requested = true;
                    child.forward_stop_request(request);
                }
            }
        }
        StopReason::TimeIsUp
    }
}

/// Returns whether the event loop is to go on.
fn answer(tracer: &mut Tracer, output_mode: &mut OutputMode, request: ControlRequest) -> bool {
    match request {
        ControlRequest::Stop => return false,
        ControlRequest::Stats { of_all, answer } => {
            answer.send(output_mode.stats(tracer, of_all)).or_log("answer a request for statistics")
        }
        ControlRequest::Snapshot(answer) => {
            answer.send(output_mode.snapshot(tracer)).or_log("answer a request for a snapshot")
        }
    };
    true
}
