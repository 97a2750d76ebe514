//! What a call's probes cost on this host.
//!
//! A model gives each function its part: the cost in a tight loop, which is measured at the start, and more for a function
//! that is seldom called. The timer samples that land in the probes then say how much all of them really take, and the
//! model is scaled to that.

use std::hint::black_box;

use memmap2::MmapMut;
use slowcall_format::base::address::PAGE;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_instrument::abi::light::counter::CALLS_PER_SAMPLE;

use crate::clock::Clock;

/// In a tight loop, the exact probes cost this many times their two reads of the clock, and the light ones this many
/// cycles, by `cargo bench -- probe`. A sampled call costs as much as this many exact ones.
const EXACT_FACTOR: f64 = 1.15;
const LIGHT_CYCLES: f64 = 12.0;
const SAMPLED_FACTOR: f64 = 3.0;
/// The cost of a call whose probes are off, as a share of an exact one's. It is that of two jumps there and back.
const COST_WHEN_OFF: f64 = 1.0 / 12.0;

/// Probes that haven't run for a while miss the caches, the TLB and the branch predictors. That adds up to this many times
/// the warm cost of the exact probes. Half of it is reached when a function's calls are `HALF_COLD_GAP` nanoseconds of CPU
/// time apart.
const EXACT_COLD_FACTOR: f64 = 3.5;
const LIGHT_COLD_FACTOR: f64 = 2.0;
const OFF_COLD_FACTOR: f64 = 1.5;
const HALF_COLD_GAP: f64 = 30e3;

/// The hooks of a read or a write cost about as much as this many exact calls.
const SOCKET_HOOK_CALLS: f64 = 1.5;
/// A fork copies the page tables of the patched code and of the probes' memory, and the child faults in what it uses of
/// those and frees it all again. That costs about as much as touching and freeing this many fresh pages, by
/// `cargo bench -- stated`.
const PAGES_PER_FORK: f64 = 60.0;

/// The model counts for as much as this many nanoseconds of samples in the probes, and older samples fade beyond `MEMORY`.
const TRUST_IN_MODEL: f64 = 10e6;
const MEMORY: f64 = 200e6;
const SCALES: std::ops::RangeInclusive<f64> = 0.5..=4.0;

/// The CPU time that the timer samples stand for.
#[derive(Clone, Copy, Default)]
pub struct SampledTime {
    pub all: Nanos,
    pub in_probes: Nanos,
}

impl SampledTime {
    /// The least CPU time that can plausibly have given these samples: two standard deviations less.
    pub fn at_least(self) -> Nanos {
        const LONGEST_USUAL_PERIOD: f64 = 4e6;
        self.all - Nanos((2.0 * (self.all.0 as f64 * LONGEST_USUAL_PERIOD).sqrt()) as u64)
    }
}

/// What the governor can't lower by any switch, and what it corrects its model by. All are totals since the start.
#[derive(Clone, Copy, Default)]
pub struct OtherCosts {
    /// What the kernel's events, and the hooks that follow requests, have cost the traced threads.
    pub events: Nanos,
    pub hooks: Nanos,
    /// What the probes have added to forks.
    pub forks: Nanos,
    pub recorder: Nanos,
    pub paused: Nanos,
    pub sampled: SampledTime,
}

impl OtherCosts {
    pub fn total(&self) -> Nanos {
        self.events + self.hooks + self.forks + self.recorder + self.paused
    }
}

#[derive(Clone, Copy)]
pub struct ProbeCosts {
    /// The nanoseconds for one call in a tight loop.
    pub exact: f64,
    pub light: f64,
    /// The nanoseconds for touching a fresh page and freeing it.
    page: f64,
    /// The probes' time in the sampled windows, by the samples and by the model.
    measured: f64,
    modelled: f64,
}

/// The nanoseconds that `step` takes at best.
fn time_of(mut step: impl FnMut()) -> f64 {
    const STEPS: u32 = 400;
    let rounds = (0..10).map(|_| {
        let start = Nanos::now();
        (0..STEPS).for_each(|_| step());
        Nanos::now() - start
    });
    rounds.min().unwrap_or_default().0 as f64 / f64::from(STEPS)
}

/// The nanoseconds that the kernel takes at best to give this process a page and to take it back.
fn time_of_page() -> f64 {
    const PAGES: usize = 32;
    let rounds = (0..8).filter_map(|_| {
        let start = Nanos::now();
        let mut pages = MmapMut::map_anon(PAGES * PAGE as usize).or_log("map pages to time their faults")?;
        pages.iter_mut().step_by(PAGE as usize).for_each(|byte| *byte = 1);
        drop(black_box(pages));
        Some(Nanos::now() - start)
    });
    rounds.min().unwrap_or_default().0 as f64 / PAGES as f64
}

impl ProbeCosts {
    pub fn new(exact: f64, light: f64) -> Self {
        Self { exact, light, page: 0.0, measured: 0.0, modelled: 0.0 }
    }

    pub fn measure(clock: &Clock) -> Self {
        let exact = 2.0 * EXACT_FACTOR * time_of(|| _ = black_box(clock.now()));
        // Each squaring needs the last one's result, and takes three cycles.
        let mut number = black_box(3u64);
        let cycle = time_of(|| (0..16).for_each(|_| number = number.wrapping_mul(number))) / 48.0;
        black_box(number);
        let light = LIGHT_CYCLES * cycle + SAMPLED_FACTOR * exact / CALLS_PER_SAMPLE as f64;
        Self { page: time_of_page(), ..Self::new(exact, light) }
    }

    /// What the hooks that follow requests add to so many calls.
    pub fn of_socket_calls(&self, count: u64) -> Nanos {
        Nanos((count as f64 * SOCKET_HOOK_CALLS * self.exact) as u64)
    }

    /// What the hook in Go's scheduler takes. It reads the clock once, where an exact call reads it twice.
    pub fn of_state_changes(&self, changes: u64) -> Nanos {
        Nanos((changes as f64 * self.exact * 0.75) as u64)
    }

    /// What the probes add to so many forks.
    pub fn of_forks(&self, count: u64) -> Nanos {
        Nanos((count as f64 * PAGES_PER_FORK * self.page) as u64)
    }

    /// The factor by which the samples have corrected the model.
    fn scale(&self) -> f64 {
        ((self.measured + TRUST_IN_MODEL) / (self.modelled + TRUST_IN_MODEL)).clamp(*SCALES.start(), *SCALES.end())
    }

    /// The nanoseconds for an exact call, a light one and one whose probes are off, if a function's calls are `gap`
    /// nanoseconds of CPU time apart.
    pub fn per_call(&self, gap: f64) -> [f64; 3] {
        let cold = self.exact * gap / (gap + HALF_COLD_GAP);
        let steps = [
            (self.exact, EXACT_COLD_FACTOR),
            (self.light, LIGHT_COLD_FACTOR),
            (self.exact * COST_WHEN_OFF, OFF_COLD_FACTOR),
        ];
        steps.map(|(warm, factor)| (warm + factor * cold) * self.scale())
    }

    /// Takes the samples of a window, in which the probes are estimated to have taken this share of the CPU time.
    pub fn correct(&mut self, share: f64, sampled: SampledTime) {
        let modelled = share / self.scale() * sampled.all.0 as f64;
        let fading = MEMORY / (MEMORY + modelled);
        self.measured = self.measured * fading + (sampled.in_probes.0 as f64) * fading;
        self.modelled = self.modelled * fading + modelled * fading;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_samples_correct_the_model_and_without_any_it_stands() {
        let (mut costs, second) = (ProbeCosts::new(20.0, 4.0), Nanos(1_000_000_000));
        costs.correct(0.01, SampledTime::default());
        assert_eq!(costs.per_call(0.0)[..2], [20.0, 4.0]);
        for _ in 0..50 {
            let share = 500_000.0 * costs.per_call(0.0)[0] / second.0 as f64;
            costs.correct(share, SampledTime { all: second, in_probes: Nanos(20_000_000) });
        }
        assert!((38.0..=40.0).contains(&costs.per_call(0.0)[0]));
    }
}
