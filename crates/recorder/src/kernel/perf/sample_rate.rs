//! Measures what a timer sample costs on this host, and chooses how often to take one.
//!
//! An interrupt can cost ten times as much in a virtual machine as on bare metal. So the samples get a share of the budget,
//! and come less often if they must. While a call or a request is overdue they have their full rate, since those are the
//! samples that explain a stall.

use slowcall_format::base::log::LogError;
use slowcall_format::base::units::{Nanos, Share};

use super::event::PerfEventKind;
use super::event_set::PerfEventSet;

/// The cost that is assumed if none can be measured.
const USUAL_COST: Nanos = Nanos(5000);
/// The trial takes samples this far apart, for this long. A gap between two readings of the clock is taken for one of them
/// if it is over `MIN_GAP`.
const TRIAL_PERIOD: Nanos = Nanos(100_000);
const TRIAL_TIME: Nanos = Nanos(1_500_000);
const MIN_GAP: Nanos = Nanos(400);
const MIN_GAPS: usize = 8;
const TRIAL_RING: usize = 256 << 10;
const TRIAL_STACK: u32 = 8 << 10;

const SHARE_OF_BUDGET: f64 = 0.25;
/// Unwinding and writing a sample costs the recorder about as much as taking it costs the program.
const RECORDER_FACTOR: f64 = 2.0;
/// The period grows to at most this many times the one that was asked for.
const MAX_FACTOR: u64 = 4;
const WINDOW: Nanos = Nanos(200_000_000);

/// The time for which a sample holds up its thread. It samples the calling thread for a moment.
pub fn measure_cost(sees_kernel: bool) -> Nanos {
    let trial = || {
        let cpu = nix::sched::sched_getcpu().or_log("find the recorder's CPU")? as u32;
        let kinds = vec![PerfEventKind::Timer { period: TRIAL_PERIOD, sees_kernel }];
        let mut events =
            PerfEventSet::new(kinds, &[cpu].into(), TRIAL_RING, TRIAL_STACK).or_log("map a ring for a trial")?;
        events.watch_thread(nix::unistd::gettid().as_raw() as u32, false).or_log("sample the recorder")?;
        let (mut last, mut gaps) = (Nanos::now(), Vec::with_capacity(64));
        let end = last + TRIAL_TIME;
        while last < end {
            let now = Nanos::now();
            gaps.extend(Some(now - std::mem::replace(&mut last, now)).filter(|&gap| gap > MIN_GAP));
        }
        // A host may add short gaps of its own, and a few long ones.
        gaps.sort_unstable();
        gaps.iter().rev().nth(MIN_GAPS - 1).copied().filter(|&gap| gap < TRIAL_PERIOD)
    };
    trial().unwrap_or(USUAL_COST)
}

pub struct SampleRate {
    shortest: Nanos,
    /// The period at which the samples of a busy program take their whole share.
    affordable: f64,
    /// The period while nothing is overdue.
    usual: Nanos,
    /// When the window began, and the traced processes' CPU time until then.
    window: Option<(Nanos, Nanos)>,
}

impl SampleRate {
    pub fn new(shortest: Nanos, cost: Nanos, Share(budget): Share) -> Self {
        let affordable = RECORDER_FACTOR * cost.0 as f64 / (SHARE_OF_BUDGET * budget);
        Self { shortest, affordable, usual: shortest, window: None }
    }

    /// The period from now on. `cpu` is the traced processes' CPU time so far. The samples may cost their share of that
    /// time, or of half a core if that is more.
    pub fn period(&mut self, now: Nanos, cpu: Nanos, is_overdue: bool) -> Nanos {
        let (began, cpu_before) = *self.window.get_or_insert((now, cpu));
        if now - began >= WINDOW {
            let cores = (cpu - cpu_before).0 as f64 / (now - began).0 as f64;
            let factor = self.affordable * (2.0 * cores).min(1.0) / self.shortest.0 as f64;
            self.usual = Nanos(self.shortest.0 * (factor.round() as u64).clamp(1, MAX_FACTOR));
            self.window = Some((now, cpu));
        }
        if is_overdue { self.shortest } else { self.usual }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dear_samples_of_a_busy_program_come_less_often_unless_something_is_overdue() {
        let period = |cost, cores: f64, is_overdue| {
            let mut rate = SampleRate::new(Nanos(1_000_000), Nanos(cost), Share(0.02));
            rate.period(Nanos(0), Nanos(0), false);
            rate.period(Nanos(1_000_000_000), Nanos((cores * 1e9) as u64), is_overdue).0 / 1_000_000
        };
        assert_eq!([period(2000, 8.0, false), period(8000, 0.05, false), period(8000, 1.0, true)], [1; 3]);
        assert_eq!([period(8000, 1.0, false), period(8000, 8.0, false), period(90_000, 1.0, false)], [3, 3, 4]);
    }
}
