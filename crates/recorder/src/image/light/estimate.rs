//! Estimates the durations of one function's light calls from their samples.
//!
//! Every call is as likely to be sampled, so all the calls should be spread over the buckets as all the samples are. But
//! the buckets may only grow, as the metrics' counters must. So the calls since the last time go to the buckets that are
//! short of their share.

use slowcall_format::base::histogram::{Histogram, middle};
use slowcall_format::base::units::Nanos;

/// This many of a function's first calls, which are exact, stand in until it has samples. They are seldom typical, so
/// their number falls with the square of the samples'.
const STAND_INS: u64 = 64;
/// 2^32 divided by the golden ratio, whose multiples fill the range of a `u32` evenly.
const GOLDEN_STEP: u32 = 0x9e37_79b9;

#[derive(Default)]
pub struct LightEstimate {
    pub histogram: Histogram,
    pub total: Nanos,
    /// All the light calls. Those beyond the histogram's have had no duration to go by.
    pub calls: u64,
    /// All the samples.
    pub samples: Histogram,
    /// Decides which way the next shares are rounded, so that a rare bucket gets its due over time.
    phase: u32,
}

impl LightEstimate {
    /// Takes the totals so far. `exact` gives the function's short exact calls, which stand in until there are samples.
    pub fn update(&mut self, calls: u64, samples: Histogram, exact: impl FnOnce() -> Histogram) {
        (self.calls, self.samples) = (calls, samples);
        match calls.checked_sub(self.histogram.count()) {
            Some(new) => {
                let mut shape = self.samples.clone();
                if let Some(stand_ins @ 1..) = STAND_INS.checked_sub(shape.count().saturating_pow(2)) {
                    shape.merge(&self.spread(&exact(), stand_ins));
                }
                let has = |estimate: &Self, bucket| {
                    estimate.histogram.buckets().iter().find(|it| it.0 == bucket).map_or(0, |it| it.1)
                };
                let due = self.spread(&shape, calls);
                let missing =
                    due.buckets().iter().map(|&(bucket, count)| (bucket, count.saturating_sub(has(self, bucket))));
                let new = self.spread(&Vec::from_iter(missing).into(), new);
                self.histogram.merge(&new);
            }
            // A call was taken for a short one while it was open, and has been caught since.
            None => self.histogram = self.spread(&self.histogram.clone(), calls),
        }
        let times =
            self.histogram.buckets().iter().map(|&(bucket, count)| Nanos(middle(bucket).0.saturating_mul(count)));
        self.total = times.sum();
    }

    /// A histogram of so many calls, with the proportions of `shape`. It is empty if that is.
    fn spread(&mut self, shape: &Histogram, calls: u64) -> Histogram {
        self.phase = self.phase.wrapping_add(GOLDEN_STEP);
        let whole = u128::from(shape.count());
        let (mut spread, mut seen, mut given) = (Histogram::default(), 0, 0);
        for &(bucket, count) in shape.buckets() {
            seen = (seen + u128::from(count)).min(whole);
            let due =
                ((seen * u128::from(calls)).saturating_add((whole * u128::from(self.phase)) >> 32) / whole) as u64;
            spread.add(bucket, due - std::mem::replace(&mut given, due));
        }
        spread
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_in(histogram: &Histogram, bucket: u16) -> u64 {
        histogram.buckets().iter().find(|entry| entry.0 == bucket).map_or(0, |entry| entry.1)
    }

    #[test]
    fn the_count_is_exact_no_bucket_shrinks_and_a_rare_duration_gets_its_share() {
        let mut random = fastrand::Rng::with_seed(1);
        for most_at_once in [10, 1000, 100_000] {
            let (mut estimate, mut samples, mut calls) = (LightEstimate::default(), Histogram::default(), 0u64);
            while calls < 2_000_000 {
                let more = calls + random.u64(..most_at_once);
                (calls / 256..more / 256).for_each(|_| samples.add(if random.u8(..50) == 0 { 90 } else { 30 }, 1));
                let before = estimate.histogram.clone();
                calls = more;
                estimate.update(calls, samples.clone(), || vec![(30, 200)].into());
                assert_eq!(estimate.histogram.count(), calls);
                assert!(before.buckets().iter().all(|&(bucket, count)| count_in(&estimate.histogram, bucket) >= count));
            }
            let share = count_in(&estimate.histogram, 90) as f64 / calls as f64;
            assert!((0.014..0.026).contains(&share), "{share}");
        }
    }

    #[test]
    fn one_sample_does_not_outweigh_the_exact_calls_and_a_caught_call_is_taken_out_again() {
        let mut estimate = LightEstimate::default();
        estimate.update(200, vec![(90, 1)].into(), || vec![(30, 200)].into());
        assert!(count_in(&estimate.histogram, 90) <= 4);
        estimate.update(199, vec![(90, 1)].into(), Histogram::default);
        assert_eq!(estimate.histogram.count(), 199);
    }

    #[test]
    fn slow_first_calls_do_not_outweigh_a_few_samples() {
        let mut estimate = LightEstimate::default();
        estimate.update(5000, vec![(40, 20)].into(), || vec![(120, 200)].into());
        assert_eq!(estimate.histogram.buckets(), [(40, 5000)]);
    }

    #[test]
    fn many_short_calls_after_a_few_long_ones_are_not_taken_for_long() {
        let mut estimate = LightEstimate::default();
        for round in 0..10 {
            estimate.update(256 * (70 + 10 * round), vec![(40, 10 * round), (120, 70)].into(), Histogram::default);
        }
        assert_eq!(estimate.histogram.buckets(), [(40, 256 * 90), (120, 256 * 70)]);
    }
}
