//! The one policy on how long is too long. It follows each population's own spread: the calls of a function, the
//! requests with one label, or the turns of a thread.
//!
//! ```text
//! count  |    #
//!        |   ###
//!        |  ######  ##  #                      #
//!        +----|-------|----|---------|---------------|-------> duration, on a scale of doublings
//!           median  floor  the tail  limit           ceiling
//!                          ends      (twice that)
//! ```
//!
//! The limit lies beyond the tail that the population usually has, so a healthy server has no stall. It stays under a
//! ceiling, so that a tail which is long throughout does not hide itself.

use slowcall_format::CallStats;
use slowcall_format::base::histogram::middle;
use slowcall_format::base::units::Nanos;

/// A population has a typical time once this many of its members have ended.
pub const MIN_CALLS: u64 = 20;

/// A stall lasts at least this many times the median.
pub const FACTOR: u64 = 5;
/// It also exceeds the median by this much, which a timer interrupt or a page fault doesn't reach.
pub const MIN_EXCESS: Nanos = Nanos(250_000);
/// And it exceeds the upper quartile by this many times the distance from the median to that.
const SPREAD_FACTOR: u64 = 8;
/// The usual tail goes on through each doubling of the duration that has this many members.
const MIN_TAIL_MEMBERS: u64 = 10;
/// Whatever the tail, this many times the median is a stall, provided that it is [`LONG_DELAY`] or more.
const CEILING_FACTOR: u64 = 20;

/// A wait or a turn of this length is a stall without a typical time. A shorter one is common even on a quiet machine.
pub const LONG_DELAY: Nanos = Nanos(5_000_000);
/// A request of this length is a stall without a typical time.
pub const LONG_REQUEST: Nanos = Nanos(100_000_000);

/// In a slow period, most members take at least half of `FACTOR` times their usual time, and this much more.
const MIN_MODERATE_EXCESS: Nanos = Nanos(50_000);
/// Together they lose at least this much.
pub const MIN_PERIOD_LOSS: Nanos = Nanos(50_000_000);
/// A period ranks like one stall of its lost time divided by this, but of at most so many times what one member lost.
const PERIOD_RANK_DIVISOR: u64 = 20;
const MAX_PERIOD_RANK_FACTOR: u64 = 10;
/// A long call that has nothing to be compared with ranks like one that is this many times shorter.
pub const UNCOMPARED_RANK_DIVISOR: u64 = 2;
/// A stall for which no work is known to have waited ranks like one that is this many times shorter.
pub const MINOR_RANK_DIVISOR: u64 = 10;

/// A list of stalls that grows to twice this length is cut to this many of the worst.
pub const MAX_STALLS: usize = 200_000;

/// What is usual for a population.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usual {
    pub median: Nanos,
    /// The shortest duration that is a stall.
    pub limit: Nanos,
}

fn times(duration: Nanos, factor: u64) -> Nanos {
    Nanos(duration.0.saturating_mul(factor))
}

impl Usual {
    /// None for a population with fewer than [`MIN_CALLS`] members.
    pub fn of(stats: &CallStats) -> Option<Self> {
        (stats.histogram.count() >= MIN_CALLS).then(|| Self::however_few(stats))?
    }

    /// None only for an empty population.
    pub fn however_few(stats: &CallStats) -> Option<Self> {
        let (median, upper) = (stats.quantile(0.5)?, stats.quantile(0.75)?);
        let floor = times(median, FACTOR).max(median + MIN_EXCESS).max(upper + times(upper - median, SPREAD_FACTOR));
        let ceiling = floor.max(times(median, CEILING_FACTOR)).max(LONG_DELAY);
        let members_above = |duration: Nanos| {
            let buckets = stats
                .histogram
                .buckets()
                .iter()
                .filter(|&&(bucket, _)| (duration..times(duration, 2)).contains(&middle(bucket)));
            buckets.fold(0u64, |sum, &(_, count)| sum.saturating_add(count))
        };
        let mut tail_end = upper.max(Nanos(1));
        while tail_end < ceiling && members_above(tail_end) >= MIN_TAIL_MEMBERS {
            tail_end = times(tail_end, 2);
        }
        Some(Self { median, limit: times(tail_end, 2).clamp(floor, ceiling) })
    }

    /// For a population of which only the mean is known.
    pub fn of_mean(mean: Nanos) -> Self {
        Self { median: mean, limit: times(mean, CEILING_FACTOR).max(LONG_DELAY) }
    }

    /// With the user's own limit, if there is one. A member that is near the median is still no stall.
    pub fn with_limit(self, over: Option<Nanos>) -> Self {
        Self { limit: over.map_or(self.limit, |over| over.max(times(self.median, 2))), ..self }
    }
}

/// The shortest duration that is moderately slow beside this usual one.
pub fn moderately_slow(usual: Nanos) -> Nanos {
    Nanos(times(usual, FACTOR).0 / 2).max(usual + MIN_MODERATE_EXCESS)
}

/// The lost time of the one stall that ranks like a period, whose members lost `each` and together `all`.
pub fn period_rank(all: Nanos, each: Nanos) -> Nanos {
    Nanos(all.0 / PERIOD_RANK_DIVISOR).clamp(each, times(each, MAX_PERIOD_RANK_FACTOR))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit, in microseconds, for a population that has so many members of each duration.
    fn limit(members: &[(u64, u64)]) -> u64 {
        let mut stats = CallStats::default();
        members.iter().for_each(|&(count, micros)| (0..count).for_each(|_| stats.add(Nanos(micros * 1000))));
        Usual::of(&stats).unwrap().limit.0 / 1000
    }

    #[test]
    fn the_limit_follows_the_populations_own_spread() {
        assert!(limit(&[(1000, 5), (1, 400)]) < 400);
        assert!((300_000..900_000).contains(&limit(&[(500, 95_000), (500, 110_000), (1, 900_000)])));
        // Two kinds of work, of which neither is rare.
        assert!(limit(&[(600, 10), (400, 20_000)]) > 20_000);
        // A tail without a gap is usual, up to the ceiling.
        let tail = Vec::from_iter([(18_000, 400)].into_iter().chain((1..10).map(|power| (20, 400 << power))));
        assert!(limit(&tail[..4]) > 6100 && limit(&tail) < 10_000);
    }
}
