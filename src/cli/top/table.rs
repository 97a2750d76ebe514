//! The rows of `top`: their rates, their order, the filter and the selection.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use slowcall_analysis::stats::report::{DEPENDENCIES_MODULE, REQUESTS_MODULE};
use slowcall_format::base::units::Nanos;
use slowcall_format::{ExchangeStats, Summary};
use slowcall_recorder::{LiveFunction, LiveStats};
use wildmatch::WildMatch;

/// A wait for an event is one for work if it has at least the elapsed time divided by this.
const IDLE_SHARE_DIVISOR: u64 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SortColumn {
    Rate,
    P50,
    P99,
    Max,
    Name,
}

impl SortColumn {
    pub const ALL: [Self; 5] = [Self::Rate, Self::P50, Self::P99, Self::Max, Self::Name];
}

pub struct LiveRow {
    pub figure: LiveFunction,
    /// The calls per second since the previous refresh.
    pub rate: u64,
    /// None until a call has ended.
    pub times: Option<RowTimes>,
    /// Whether its time is mostly a wait for work, as far as the figures show.
    pub is_idle: bool,
}

#[derive(Clone, Copy, Default)]
pub struct RowTimes {
    pub p50: Nanos,
    pub p99: Nanos,
    pub max: Nanos,
}

pub struct LiveTable {
    rows: Vec<LiveRow>,
    /// The indices of the rows that pass the filter, in the order in which they are shown.
    pub shown: Vec<usize>,
    pub order: SortColumn,
    pub filter: String,
    /// The name and the module of the selected function, so that the selection follows it when the rows move. None
    /// selects whichever row is first.
    selected_key: Option<(String, String)>,
    /// The time and the summary of the previous refresh.
    last: Option<(Instant, Summary)>,
    /// The overhead since the previous refresh. None while the process uses no CPU.
    pub overhead: Option<f64>,
    pub retired: u64,
}

fn key(figure: &LiveFunction) -> (String, String) {
    (figure.name.clone(), figure.module.clone())
}

/// A row for each listener or peer.
fn as_functions(module: &str, entries: &[ExchangeStats]) -> impl Iterator<Item = LiveFunction> {
    let mut sums = BTreeMap::new();
    ExchangeStats::add_by_server(entries, &mut sums);
    sums.into_iter().map(move |(name, stats)| LiveFunction {
        name,
        module: module.into(),
        stats,
        waits_for_event: false,
        slowest: None,
    })
}

/// A thread that has nothing to do spends its time in a wait for an event. The callers of that wait have the same slowest call.
fn mark_idle(rows: &mut [LiveRow], elapsed: Nanos) {
    let is_home = |row: &LiveRow| {
        let LiveFunction { waits_for_event, stats, .. } = &row.figure;
        *waits_for_event && (stats.open > 0 || stats.total_ns.0 >= elapsed.0 / IDLE_SHARE_DIVISOR)
    };
    let waits = Vec::from_iter(rows.iter().filter(|row| is_home(row)).filter_map(|row| Some(row.times?.max)));
    for row in rows.iter_mut().filter(|row| row.figure.module != REQUESTS_MODULE) {
        let is_around = |max: Nanos| waits.iter().any(|&wait| wait <= max && max <= wait + Nanos(wait.0 / 4));
        row.is_idle = is_home(row) || row.times.is_some_and(|times| is_around(times.max));
    }
}

impl LiveTable {
    pub fn new() -> Self {
        let (rows, shown, filter) = Default::default();
        Self { rows, shown, order: SortColumn::Max, filter, selected_key: None, last: None, overhead: None, retired: 0 }
    }

    pub fn update(&mut self, stats: LiveStats, now: Instant) {
        let before: HashMap<_, _> = self.rows.iter().map(|row| (key(&row.figure), row.figure.stats.calls())).collect();
        let seconds = self.last.as_ref().map_or(f64::INFINITY, |(then, _)| (now - *then).as_secs_f64());
        let row = |figure: LiveFunction| {
            let stats = &figure.stats;
            let calls = stats.calls().saturating_sub(before.get(&key(&figure)).copied().unwrap_or(0));
            let times = stats
                .max()
                .and_then(|max| Some(RowTimes { p50: stats.quantile(0.5)?, p99: stats.quantile(0.99)?, max }));
            LiveRow { rate: (calls as f64 / seconds).round() as u64, times, is_idle: false, figure }
        };
        let summary = stats.summary;
        let exchanges = [(REQUESTS_MODULE, &summary.requests), (DEPENDENCIES_MODULE, &summary.dependencies)];
        let exchanges = exchanges.into_iter().flat_map(|(module, entries)| as_functions(module, entries));
        self.rows = stats.functions.into_iter().chain(exchanges).map(row).collect();
        mark_idle(&mut self.rows, summary.traced_ns);
        let last = self.last.take().filter(|(_, last)| summary.cpu_ns > last.cpu_ns);
        self.overhead = last.map(|(_, last)| summary.combine_costs(&last, |now, before| now - before).overhead());
        (self.last, self.retired) = (Some((now, summary)), stats.retired);
        self.arrange();
    }

    pub fn row(&self, index: usize) -> &LiveRow {
        &self.rows[index]
    }

    pub fn count(&self) -> usize {
        self.rows.len()
    }

    fn arrange(&mut self) {
        let glob = WildMatch::new_case_insensitive(&format!("*{}*", self.filter.trim()));
        self.shown = (0..self.rows.len()).filter(|&index| glob.matches(&self.rows[index].figure.name)).collect();
        self.shown.sort_by_key(|&index| {
            let row = &self.rows[index];
            let times = row.times.unwrap_or_default();
            let value = match self.order {
                SortColumn::Rate => row.rate,
                SortColumn::P50 => times.p50.0,
                SortColumn::P99 => times.p99.0,
                SortColumn::Max => times.max.0,
                SortColumn::Name => 0,
            };
            (row.is_idle && self.order == SortColumn::Max, Reverse(value), &row.figure.name)
        });
    }

    pub fn set_filter(&mut self, change: impl FnOnce(&mut String)) {
        change(&mut self.filter);
        self.arrange();
    }

    pub fn sort_by_next(&mut self, step: isize) {
        self.order = SortColumn::ALL[(self.order as isize + step).rem_euclid(SortColumn::ALL.len() as isize) as usize];
        self.selected_key = None;
        self.arrange();
    }

    /// The selected row's position among the rows that are shown.
    pub fn position(&self) -> usize {
        let is_chosen = |&index: &usize| {
            let figure = &self.rows[index].figure;
            self.selected_key.as_ref().is_some_and(|(name, module)| (name, module) == (&figure.name, &figure.module))
        };
        self.shown.iter().position(is_chosen).unwrap_or(0)
    }

    pub fn selected(&self) -> Option<&LiveFunction> {
        self.shown.get(self.position()).map(|&index| &self.rows[index].figure)
    }

    pub fn step(&mut self, rows: isize) {
        let position = self.position().saturating_add_signed(rows).min(self.shown.len().saturating_sub(1));
        self.selected_key = self.shown.get(position).map(|&index| key(&self.rows[index].figure));
    }
}
