//! The long requests and dependencies of a recording, and what is usual for each.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallStats, Event, Exchange, ExchangeStats, Summary, ThreadId};

use super::intervals::{HasInterval, IntervalIndex};
use super::limits::{MAX_LISTED, MAX_USUAL_EXCHANGES, MIN_DECODED_EVENT};
use crate::thresholds::{LONG_DELAY, Usual};

/// An event that is about an exchange.
#[derive(Clone, Debug)]
pub struct TimedExchange {
    /// The thread that read the request, or sent it.
    pub thread: ThreadId,
    pub time: Interval,
    pub exchange: Arc<Exchange>,
}

impl TimedExchange {
    pub fn new(event: &Event, exchange: &Exchange) -> Self {
        Self { thread: event.thread, time: event.interval(), exchange: exchange.clone().into() }
    }

    /// The time of a request from when it was read.
    pub fn served(&self) -> Interval {
        Interval::new((self.time.start + self.exchange.queued).min(self.time.end), self.time.end)
    }

    /// The thread that has ended the exchange, or else the one that began it.
    pub fn last_thread(&self) -> ThreadId {
        self.exchange.ended_by.unwrap_or(self.thread)
    }
}

/// What is usual for the exchanges with one listener or peer, and how many they are.
#[derive(Clone, Copy)]
pub struct Population {
    pub usual: Usual,
    pub count: u64,
}

/// Gathers the long exchanges. A busy server has millions that are long and yet usual, and only the longest of those stay.
#[derive(Default)]
pub(super) struct LongExchanges {
    pub list: Vec<TimedExchange>,
    /// A shorter one would not stay.
    pub floor: Nanos,
    /// No shorter one is late.
    least_limit: Nanos,
    /// The list's length after it was last cut.
    kept: usize,
}

impl LongExchanges {
    pub fn new(all: &[ExchangeStats]) -> Self {
        let mut by_server = BTreeMap::new();
        ExchangeStats::add_by_server(all, &mut by_server);
        let populations = all.iter().map(|one| &one.stats).chain(by_server.values());
        let limits =
            populations.filter_map(|stats| Some(Usual::of(stats)?.limit).filter(|&limit| stats.max() >= Some(limit)));
        Self { list: Vec::new(), floor: MIN_DECODED_EVENT, least_limit: limits.fold(LONG_DELAY, Nanos::min), kept: 0 }
    }

    pub fn push(&mut self, exchange: TimedExchange) {
        self.list.push(exchange);
        if self.list.len() > 2 * self.kept.max(MAX_USUAL_EXCHANGES) {
            self.list.sort_by_key(|one| Reverse(one.time.duration()));
            let maybe_late = self.list.partition_point(|one| one.time.duration() >= self.least_limit);
            self.kept = maybe_late.clamp(MAX_USUAL_EXCHANGES, MAX_LISTED);
            self.floor = self.list.drain(self.kept..).next().map_or(self.floor, |dropped| dropped.time.duration());
        }
    }
}

/// The exchanges of one direction.
pub struct ExchangeIndex {
    /// What [`LongExchanges`] has gathered.
    pub long: IntervalIndex<TimedExchange>,
    /// The threads that have read such a request, or sent one, of any length.
    pub threads: BTreeSet<ThreadId>,
    /// By server, and then by label.
    by_label: HashMap<String, HashMap<String, Population>>,
    by_server: BTreeMap<String, Population>,
}

impl ExchangeIndex {
    pub fn new(mut long: Vec<TimedExchange>, threads: BTreeSet<ThreadId>, all: &[ExchangeStats]) -> Self {
        // A snapshot can have an exchange twice, unfinished and then whole. The longer one stays.
        long.sort_by_key(|one| (one.thread, one.time.start, one.exchange.socket.connection, Reverse(one.time.end)));
        long.dedup_by_key(|one| (one.thread, one.time.start, one.exchange.socket.connection));
        let population = |stats: &CallStats| Some(Population { usual: Usual::of(stats)?, count: stats.calls() });
        let (mut by_label, mut sums) = (HashMap::<_, HashMap<_, _>>::new(), BTreeMap::new());
        for ExchangeStats { server, label, stats } in all {
            let entry = population(stats).map(|population| (label.clone().unwrap_or_default(), population));
            by_label.entry(server.clone()).or_default().extend(entry);
        }
        ExchangeStats::add_by_server(all, &mut sums);
        let by_server = sums.into_iter().filter_map(|(server, stats)| Some((server, population(&stats)?))).collect();
        Self { long: IntervalIndex::new(long.into_iter().map(|one| (one.time, one))), threads, by_label, by_server }
    }

    pub fn touching(&self, time: Interval) -> impl Iterator<Item = &TimedExchange> {
        self.long.touching(time).map(|(_, exchange)| exchange)
    }

    /// The exchanges that have this one's server and label or, if those are few, all that have its server.
    pub fn population(&self, exchange: &Exchange) -> Option<Population> {
        self.with_label_of(exchange).or_else(|| self.by_server.get(&*exchange.server)).copied()
    }

    /// Whether too few have the exchange's label for it to be compared with those alone.
    pub fn is_rare(&self, exchange: &Exchange) -> bool {
        self.with_label_of(exchange).is_none()
    }

    fn with_label_of(&self, exchange: &Exchange) -> Option<&Population> {
        self.by_label.get(&*exchange.server)?.get(exchange.label.as_deref().unwrap_or(""))
    }

    /// Whether the exchange took far longer than is usual for it.
    pub fn is_late(&self, one: &TimedExchange) -> bool {
        self.population(&one.exchange).is_some_and(|population| one.time.duration() >= population.usual.limit)
    }

    pub fn has_thread_in(&self, pid: u32) -> bool {
        self.threads.range(ThreadId { pid, tid: 0 }..=ThreadId { pid, tid: u32::MAX }).next().is_some()
    }
}

/// All the requests that the program served, in one histogram.
pub fn all_requests(summary: &Summary) -> CallStats {
    let mut all = CallStats::default();
    summary.requests.iter().for_each(|requests| all.merge(&requests.stats));
    all
}
