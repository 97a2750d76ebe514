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

use foldhash::HashMap;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallEnd, CallStats, EventHeader, EventTag, ThreadId};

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

/// While it is being found, a period has something cheaper in place of each unit.
pub(crate) struct SlowPeriod<Member = Unit> {
    pub time: Interval,
    /// How many of its units were slow.
    pub count: u64,
    /// The time that those lost together.
    pub lost: Nanos,
    slowest: Nanos,
    /// The time that the period is slow beside. It is also its units' `typical`.
    usual: Nanos,
    /// Some of the slow units, in order.
    pub sampled: Vec<Member>,
}

impl<Member> SlowPeriod<Member> {
    fn empty(usual: Nanos) -> Self {
        Self { time: Interval::default(), count: 0, lost: Nanos(0), slowest: Nanos(0), usual, sampled: Vec::new() }
    }

    fn with_sampled<Other>(&self, sampled: Vec<Other>) -> SlowPeriod<Other> {
        let Self { time, count, lost, slowest, usual, .. } = *self;
        SlowPeriod { time, count, lost, slowest, usual, sampled }
    }

    fn with_units(&self, units: impl Iterator<Item = Unit>) -> SlowPeriod {
        self.with_sampled(units.map(|unit| Unit { typical: self.usual, ..unit }).collect())
    }
}

/// Where a request's event lies in the recording.
#[derive(Clone, Copy, PartialEq)]
struct RequestPlace {
    chunk: usize,
    thread: ThreadId,
    time: Interval,
}

impl HasInterval for RequestPlace {
    fn interval(&self) -> Interval {
        self.time
    }
}

impl SlowPeriod {
    /// The lost time of a single stall that ranks the same, given what a middling member lost. Many threads can lose more
    /// time than the period has.
    pub fn rank(&self, each: Nanos) -> Nanos {
        period_rank(self.lost.min(self.time.duration()), each)
    }
}

/// Scores one population against one usual duration.
struct Scorer<Member> {
    usual: Nanos,
    slow_from: Nanos,
    score: u64,
    best_score: u64,
    /// The run so far, and what it was at its best score, but for the samples.
    run: SlowPeriod<Member>,
    best: SlowPeriod<Member>,
    /// One in this many of the run's slow units is sampled.
    stride: u64,
    /// How many units there have been, and how many were slow.
    all: u64,
    slow: u64,
    periods: Vec<SlowPeriod<Member>>,
}

impl<Member: HasInterval> Scorer<Member> {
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
            run: SlowPeriod::empty(usual),
            best: SlowPeriod::empty(usual),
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
    fn add(&mut self, member: Member) {
        let time = member.interval();
        if time.duration() < self.slow_from {
            return self.add_quick(1);
        }
        let run = &mut self.run;
        if run.count.is_multiple_of(self.stride) {
            run.sampled.push(member);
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
            (self.best_score, self.best) = (self.score, run.with_sampled(Vec::new()));
        }
    }

    fn end_run(&mut self) {
        let [run, best] =
            [&mut self.run, &mut self.best].map(|it| std::mem::replace(it, SlowPeriod::empty(self.usual)));
        (self.score, self.best_score, self.stride) = (0, 0, 1);
        if best.count >= MIN_CALLS
            && best.lost >= MIN_PERIOD_LOSS
            && best.time.duration().0 / MIN_LENGTH_FACTOR >= best.slowest.0
        {
            let sampled = run.sampled.into_iter().filter(|member| best.time.covers(member.interval())).collect();
            self.periods.push(SlowPeriod { sampled, ..best });
        }
        if self.periods.len() > 2 * MAX_PERIODS {
            self.periods.sort_by_key(|period| Reverse(period.lost));
            // The units of the periods that are dropped don't count as slow ones outside of a period.
            let dropped: u64 = self.periods.drain(MAX_PERIODS..).map(|period| period.count).sum();
            (self.all, self.slow) = (self.all - dropped, self.slow - dropped);
        }
    }

    fn finish(mut self) -> Vec<SlowPeriod<Member>> {
        self.end_run();
        let within: u64 = self.periods.iter().map(|period| period.count).sum();
        let (outside, slow_outside) = (self.all - within, self.slow - within);
        if outside >= MIN_CALLS && slow_outside <= outside / 4 { self.periods } else { Vec::new() }
    }
}

fn of_calls(index: &RecordingIndex<'_>, search: Search<'_>) -> Vec<SlowPeriod> {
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
                scorers[functions.key(call.function).0 as usize].iter_mut().for_each(|scorer| scorer.add(*call));
            },
        );
    }
    let periods = scorers.into_iter().flatten().flat_map(Scorer::finish);
    periods.map(|period| period.with_units(period.sampled.iter().map(|call| Unit::of_call(call, functions)))).collect()
}

fn of_requests(index: &RecordingIndex<'_>) -> Vec<SlowPeriod> {
    let RecordingIndex { recording, timeline, .. } = index;
    // For each listener and label: the ordinal of the next request, and the scorers.
    let (mut populations, mut positions) = (Vec::new(), HashMap::default());
    for one in &recording.summary.requests {
        let scorers = Scorer::all_for(&one.stats, MIN_LISTED_REQUEST);
        if !scorers.is_empty() {
            positions.insert((one.server.as_str(), one.label.as_deref()), populations.len());
            populations.push((None::<u64>, scorers));
        }
    }
    for chunk in 0..if populations.is_empty() { 0 } else { timeline.event_chunks() } {
        let mut score = |event: EventHeader<'_>| {
            let exchange = event.exchange().filter(|exchange| exchange.ended_by.is_some())?;
            let (next, scorers) = &mut populations[*positions.get(&(exchange.server, exchange.label))?];
            let unlisted =
                exchange.ordinal.saturating_sub(next.replace(exchange.ordinal.saturating_add(1)).unwrap_or(0));
            for scorer in scorers {
                scorer.add_quick(unlisted);
                scorer.add(RequestPlace { chunk, thread: event.thread, time: event.interval() });
            }
            Some(())
        };
        recording.read_events(timeline, chunk, |event| {
            if event.tag == EventTag::Request {
                score(event);
            }
            false
        });
    }
    let read = |places: &[RequestPlace]| {
        let chunk = places[0].chunk;
        let events = recording.read_events(timeline, chunk, |event| {
            event.tag == EventTag::Request
                && places.contains(&RequestPlace { chunk, thread: event.thread, time: event.interval() })
        });
        events
            .into_iter()
            .filter_map(|event| Some(requests::unit(index, TimedExchange::new(&event, event.exchange()?))))
    };
    let periods = populations.into_iter().flat_map(|(_, scorers)| scorers).flat_map(Scorer::finish);
    periods.map(|period| period.with_units(period.sampled.chunk_by(|a, b| a.chunk == b.chunk).flat_map(read))).collect()
}

/// The periods, of which none has half of another's time. That of a request stands for those of the calls under it, and
/// that of a caller for its callees'.
pub(crate) fn find(index: &RecordingIndex<'_>, search: Search<'_>) -> Vec<SlowPeriod> {
    let mut all = Vec::new();
    let of_calls = rayon::in_place_scope(|scope| {
        if search.is_selected.is_none() {
            scope.spawn(|_| all = of_requests(index));
        }
        of_calls(index, search)
    });
    all.extend(of_calls);
    all.retain(|period| !period.sampled.is_empty() && !(search.is_repeat)(period.time));
    // Nested calls lose about the same time, so that is compared only roughly.
    let order = |period: &SlowPeriod| {
        (
            period.sampled[0].request().is_none(),
            Reverse(period.lost.0.ilog2() / 2),
            Reverse(period.usual),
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
