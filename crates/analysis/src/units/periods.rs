//! Finds the periods in which most units of one population were moderately slow, though none need have been a stall.
//!
//! **Method.** The units are scored in the order in which they ended: one point for a slow one, and three off for any other.
//! A run lasts until its score is back at zero, and its period ends where the score was highest. That finds the times in
//! which three quarters were slow, in one pass and in bounded memory.
//!
//! ```text
//! units    . . S . . . S S S S . S S S S S . . . . . .
//! score    0 0 1 0 0 0 1 2 3 4 1 2 3 4 5 6 3 0
//! period               |-----------------|
//! ```
//!
//! A slowdown that has most of the recording moves the median. So each population is also scored against its quickest
//! tenth. A period counts only if, outside of the periods, few units are as slow.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallEnd, CallStats, EventTag};

use super::{Search, Unit, requests};
use crate::index::exchanges::TimedExchange;
use crate::index::functions::FunctionInfo;
use crate::index::intervals::{HasInterval, has_half_of};
use crate::index::recording::RecordingIndex;
use crate::thresholds::{MIN_CALLS, MIN_PERIOD_LOSS, moderately_slow, period_rank};

/// What a unit that isn't slow takes off the score.
const PENALTY: u64 = 3;
/// Between this many of a period's units and twice as many are kept, evenly spread, to explain it by.
const SAMPLED: usize = 64;
/// A period must last this many times as long as its slowest unit. A shorter one is a single stall and its victims.
const MIN_LENGTH_FACTOR: u64 = 4;
/// The most periods that are reported.
const MAX_PERIODS: usize = 32;
/// The recorder lists the requests from this duration on.
const MIN_LISTED_REQUEST: Nanos = Nanos(200_000);

#[derive(Clone, Default)]
pub(crate) struct SlowPeriod {
    pub time: Interval,
    /// How many of its units were slow.
    pub count: u64,
    /// The time that those lost together.
    pub lost: Nanos,
    slowest: Nanos,
    /// Some of those, in order. Their `typical` is the time that the period is slow beside.
    pub sampled: Vec<Unit>,
}

impl SlowPeriod {
    /// The lost time of a single stall that ranks the same, given what a middling member lost. Many threads can lose more
    /// time than the period has.
    pub fn rank(&self, each: Nanos) -> Nanos {
        period_rank(self.lost.min(self.time.duration()), each)
    }
}

/// Scores one population against one usual duration.
struct Scorer {
    usual: Nanos,
    slow_from: Nanos,
    score: u64,
    best_score: u64,
    /// The run so far, and what it was at its best score, but for the samples.
    run: SlowPeriod,
    best: SlowPeriod,
    /// One in this many of the run's slow units is sampled.
    stride: u64,
    /// How many units there have been, and how many were slow.
    all: u64,
    slow: u64,
    periods: Vec<SlowPeriod>,
}

impl Scorer {
    /// One for the median, and one for the quickest tenth if that is far quicker. Units under `min_seen` aren't listed.
    fn all_for(stats: &CallStats, min_seen: Nanos) -> Vec<Self> {
        let [low, median] =
            [0.1, 0.5].map(|share| stats.quantile(share).filter(|_| stats.histogram.count() >= 2 * MIN_CALLS));
        let low = low.filter(|&low| Some(moderately_slow(low)) <= median);
        let scorer = |usual| Self {
            usual,
            slow_from: moderately_slow(usual).max(min_seen),
            score: 0,
            best_score: 0,
            run: SlowPeriod::default(),
            best: SlowPeriod::default(),
            stride: 1,
            all: 0,
            slow: 0,
            periods: Vec::new(),
        };
        let has_enough_time = stats.total_ns >= MIN_PERIOD_LOSS;
        median.into_iter().chain(low).filter(|_| has_enough_time).map(scorer).collect()
    }

    fn add_quick(&mut self, count: u64) {
        self.all = self.all.saturating_add(count);
        if self.score > 0 {
            self.score = self.score.saturating_sub(PENALTY.saturating_mul(count));
            if self.score == 0 {
                self.end_run();
            }
        }
    }

    #[inline]
    fn add(&mut self, time: Interval, unit: impl FnOnce() -> Unit) {
        if time.duration() < self.slow_from {
            return self.add_quick(1);
        }
        let run = &mut self.run;
        if run.count.is_multiple_of(self.stride) {
            run.sampled.push(Unit { typical: self.usual, ..unit() });
        }
        if run.sampled.len() > 2 * SAMPLED {
            (run.sampled, self.stride) =
                (std::mem::take(&mut run.sampled).into_iter().step_by(2).collect(), 2 * self.stride);
        }
        run.time = if run.count == 0 { time } else { run.time.hull(time) };
        (run.count, run.lost, run.slowest) =
            (run.count + 1, run.lost + (time.duration() - self.usual), run.slowest.max(time.duration()));
        (self.all, self.slow, self.score) = (self.all + 1, self.slow + 1, self.score + 1);
        if self.score > self.best_score {
            (self.best_score, self.best) = (self.score, SlowPeriod { sampled: Vec::new(), ..*run });
        }
    }

    fn end_run(&mut self) {
        let (run, best) = (std::mem::take(&mut self.run), std::mem::take(&mut self.best));
        (self.score, self.best_score, self.stride) = (0, 0, 1);
        if best.count >= MIN_CALLS
            && best.lost >= MIN_PERIOD_LOSS
            && best.time.duration().0 / MIN_LENGTH_FACTOR >= best.slowest.0
        {
            let sampled = run.sampled.into_iter().filter(|unit| best.time.covers(unit.time)).collect();
            self.periods.push(SlowPeriod { sampled, ..best });
        }
        if self.periods.len() > 2 * MAX_PERIODS {
            self.periods.sort_by_key(|period| Reverse(period.lost));
            // The units of the periods that are dropped don't count as slow ones outside of a period.
            let dropped: u64 = self.periods.drain(MAX_PERIODS..).map(|period| period.count).sum();
            (self.all, self.slow) = (self.all - dropped, self.slow - dropped);
        }
    }

    fn finish(mut self) -> Vec<SlowPeriod> {
        self.end_run();
        let within: u64 = self.periods.iter().map(|period| period.count).sum();
        let (outside, slow_outside) = (self.all - within, self.slow - within);
        if outside >= MIN_CALLS && slow_outside <= outside / 4 { self.periods } else { Vec::new() }
    }
}

fn of_calls(index: &RecordingIndex<'_>, search: Search<'_>) -> Vec<Scorer> {
    let (functions, min_kept) = (index.functions, index.recording.start.min_duration_ns);
    let scorers_of = |(key, info): (_, &FunctionInfo)| {
        let is_unit = search.selects(key)
            && info.wait.is_none_or(|wait| !wait.is_for_event())
            && !index.idle_waits().is_loop(key);
        // The calls that aren't slow must be kept too, or there is no telling how many they were.
        let scorers = is_unit.then(|| Scorer::all_for(&info.stats, Nanos(0))).into_iter().flatten();
        Vec::from_iter(scorers.filter(|scorer| scorer.usual >= min_kept))
    };
    let mut scorers = Vec::from_iter(functions.iter_with_keys().map(scorers_of));
    let is_scored = Vec::from_iter(scorers.iter().map(|scorers| !scorers.is_empty()));
    if is_scored.contains(&true) {
        index.call_index.for_each_as_written(
            |call| is_scored[functions.key(call.function).0 as usize] && call.end != CallEnd::Open,
            |call| {
                scorers[functions.key(call.function).0 as usize]
                    .iter_mut()
                    .for_each(|scorer| scorer.add(call.interval(), || Unit::of_call(call, functions)));
            },
        );
    }
    scorers.into_iter().flatten().collect()
}

fn of_requests(index: &RecordingIndex<'_>) -> Vec<Scorer> {
    // By listener and label: the ordinal of the next request, and the scorers.
    let mut populations: HashMap<(Arc<str>, Option<Arc<str>>), _> = HashMap::new();
    for one in &index.recording.summary.requests {
        let key = (one.server.as_str().into(), one.label.as_deref().map(Into::into));
        populations.insert(key, (None::<u64>, Scorer::all_for(&one.stats, MIN_LISTED_REQUEST)));
    }
    populations.retain(|_, (_, scorers)| !scorers.is_empty());
    let chunks = 0..if populations.is_empty() { 0 } else { index.timeline.event_chunks() };
    for event in chunks
        .flat_map(|chunk| index.recording.read_events(index.timeline, chunk, |event| event.tag == EventTag::Request))
    {
        let Some(exchange) = event.exchange().filter(|exchange| exchange.ended_by.is_some()) else { continue };
        let Some((next, scorers)) = populations.get_mut(&(exchange.server.clone(), exchange.label.clone())) else {
            continue;
        };
        let unlisted = exchange.ordinal.saturating_sub(next.replace(exchange.ordinal.saturating_add(1)).unwrap_or(0));
        for scorer in scorers {
            scorer.add_quick(unlisted);
            scorer.add(event.interval(), || requests::unit(index, TimedExchange::new(&event, exchange)));
        }
    }
    populations.into_values().flat_map(|(_, scorers)| scorers).collect()
}

/// The periods, of which none has half of another's time. That of a request stands for those of the calls under it, and
/// that of a caller for its callees'.
pub(crate) fn find(index: &RecordingIndex<'_>, search: Search<'_>) -> Vec<SlowPeriod> {
    let of_requests = if search.is_selected.is_none() { of_requests(index) } else { Vec::new() };
    let mut all = Vec::from_iter(of_requests.into_iter().chain(of_calls(index, search)).flat_map(Scorer::finish));
    all.retain(|period| !period.sampled.is_empty() && !(search.is_repeat)(period.time));
    // Nested calls lose about the same time, so that is compared only roughly.
    let order = |period: &SlowPeriod| {
        (
            period.sampled[0].request().is_none(),
            Reverse(period.lost.0.ilog2() / 2),
            Reverse(period.sampled[0].typical),
            Reverse(period.lost),
            period.time,
        )
    };
    all.sort_by_key(order);
    let mut periods: Vec<SlowPeriod> = Vec::new();
    for period in all {
        if periods.len() < MAX_PERIODS && !periods.iter().any(|known| has_half_of(known.time, period.time)) {
            periods.push(period);
        }
    }
    periods
}
