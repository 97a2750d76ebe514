//! Collects legs from recordings, one recording at a time, and keeps only those that are needed to trace one request or
//! to list the slowest.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};

use serde::Serialize;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{EventHeader, EventTag, Recording, ThreadId, Timeline};

use crate::index::functions::FunctionTable;
use crate::index::intervals::{HasInterval, IntervalIndex};
use crate::joins::ExchangeEnd;
use crate::marks::legs::{self, Leg, LegKind};

/// The most legs that one request can have. An id with more is being used for many requests.
pub const MAX_LEGS: usize = 10_000;
/// This many requests before the target, and as many after it, are kept to align the clocks with and to tell what is
/// typical.
const NEIGHBOURS: usize = 500;
/// Fewer are kept if they have more legs than this.
const MAX_NEIGHBOUR_LEGS: usize = 100_000;
/// An exchange is compared with this many legs of its time, and a leg keeps this many dependencies.
const MAX_CONCURRENT: usize = 64;

/// One run of the recorder. All its files have the same clock.
pub struct RecorderRun {
    pub host: String,
    /// The index in [`LegStore::files`] of this run's first file.
    pub first_file: usize,
    /// How far the run's wall clock was ahead of its monotonic clock.
    pub epoch: Option<i64>,
    thread_names: HashMap<ThreadId, String>,
}

impl RecorderRun {
    pub fn thread_name(&self, thread: ThreadId) -> &str {
        self.thread_names.get(&thread).map_or("", String::as_str)
    }
}

/// A leg, with the indices of its run and its file in the [`LegStore`].
pub struct StoredLeg {
    pub leg: Leg,
    pub run: usize,
    pub file: usize,
    /// The request that its thread had read when a served leg began.
    pub request: Option<ExchangeEnd>,
    /// The dependencies that its process sent within its time.
    pub dependencies: Vec<ExchangeEnd>,
}

impl StoredLeg {
    fn new(leg: Leg, run: usize, file: usize) -> Self {
        Self { leg, run, file, request: None, dependencies: Vec::new() }
    }

    /// The run and the pid, which together identify the leg's process.
    pub fn process(&self) -> (usize, u32) {
        (self.run, self.leg.first_thread.pid)
    }
}

#[derive(Default)]
pub struct LegStore {
    pub runs: Vec<RecorderRun>,
    /// The path of each file, and the index of its run.
    pub files: Vec<(PathBuf, usize)>,
    /// The legs of each request, by its id. At most one more than [`MAX_LEGS`] is kept.
    pub requests: HashMap<String, Vec<StoredLeg>>,
    /// The index in `runs` of each run, by its host and start.
    known_runs: HashMap<(String, Nanos), usize>,
}

impl LegStore {
    /// Keeps the legs of the request `target`, of its neighbours in time, and of the requests `others`.
    pub fn add(&mut self, path: &Path, recording: &Recording, target: &str, others: &HashSet<String>) {
        let (timeline, start) = (recording.timeline(), &recording.start);
        let epoch_at = |time: Nanos| Some(timeline.unix_ns(time)?.wrapping_sub(time.0 as i64));
        let run = *self.known_runs.entry((start.host.clone(), start.time_ns)).or_insert(self.runs.len());
        if run == self.runs.len() {
            let (host, epoch) = (start.host.clone(), epoch_at(start.time_ns));
            self.runs.push(RecorderRun { host, first_file: self.files.len(), epoch, thread_names: HashMap::new() });
        }
        let file = self.files.len();
        self.files.push((path.into(), run));

        // Neighbours are limited by weight, so that both limits hold: a served leg weighs a neighbour's whole share of
        // the legs, and a subrequest weighs one.
        let weight = |leg: &Leg| if leg.kind == LegKind::Request { MAX_NEIGHBOUR_LEGS / NEIGHBOURS } else { 1 };
        let (mut before, mut weight_before, mut room_after) = (VecDeque::new(), 0, 0_usize);
        legs::visit(recording, &timeline, &FunctionTable::new(recording), |leg| {
            if leg.id.request() == target {
                let RecorderRun { epoch, thread_names, .. } = &mut self.runs[run];
                *epoch = epoch_at(leg.time.start).or(*epoch);
                thread_names
                    .extend(timeline.threads.get(&leg.first_thread).map(|name| (leg.first_thread, name.clone())));
                before.drain(..).for_each(|leg| self.keep(StoredLeg::new(leg, run, file)));
                (weight_before, room_after) = (0, MAX_NEIGHBOUR_LEGS);
            } else if room_after > 0 {
                room_after = room_after.saturating_sub(weight(&leg));
            } else if !others.contains(leg.id.request()) {
                weight_before += weight(&leg);
                before.push_back(leg);
                while weight_before > MAX_NEIGHBOUR_LEGS {
                    weight_before -= before.pop_front().as_ref().map_or(weight_before, weight);
                }
                return;
            }
            self.keep(StoredLeg::new(leg, run, file));
        });
        self.add_exchanges(file, recording, &timeline);
    }

    /// Gives the legs of the latest file their exchanges.
    fn add_exchanges(&mut self, file: usize, recording: &Recording, timeline: &Timeline) {
        let mut legs = Vec::from_iter(self.requests.values_mut().flatten().filter(|entry| entry.file == file));
        let times = IntervalIndex::new(legs.iter().map(|entry| entry.leg.time).zip(0..));
        for tag in [EventTag::Request, EventTag::Dependency]
            .into_iter()
            .filter(|_| times.touching(Interval::ALL).next().is_some())
        {
            let is_wanted =
                |event: EventHeader<'_>| event.tag == tag && times.touching(event.interval()).next().is_some();
            for end in ExchangeEnd::all_in(recording, timeline, is_wanted) {
                let (thread, time) = (end.timed.thread, end.timed.served());
                for &(_, position) in times.touching(end.timed.time).take(MAX_CONCURRENT) {
                    let StoredLeg { leg, request, dependencies, .. }: &mut StoredLeg = legs[position];
                    let has = |outer: Interval, moment| {
                        thread.pid == leg.first_thread.pid && (outer.start..=outer.end).contains(&moment)
                    };
                    // An event loop can have several requests. It marks the one that it has read last, or its thread is another.
                    let merit = |end: &ExchangeEnd| (end.timed.thread == leg.first_thread, end.timed.served().start);
                    if tag == EventTag::Dependency {
                        let is_kept = has(leg.time, end.timed.time.start) && dependencies.len() < MAX_CONCURRENT;
                        dependencies.extend(is_kept.then(|| end.clone()));
                    } else if has(time, leg.time.start) && request.as_ref().is_none_or(|it| merit(it) < merit(&end)) {
                        *request = Some(end.clone());
                    }
                }
            }
        }
    }

    fn keep(&mut self, new: StoredLeg) {
        let entries = self.requests.entry(new.leg.id.request().into()).or_default();
        // Snapshots overlap, and a leg that was open in one is longer in the next.
        let key = |entry: &StoredLeg| (entry.run, entry.leg.first_thread, entry.leg.time.start, entry.leg.kind);
        let is_repeat = self.runs[new.run].first_file != new.file;
        match is_repeat.then(|| entries.iter().position(|known| key(known) == key(&new))).flatten() {
            Some(known) if entries[known].leg.is_open => entries[known] = new,
            None if entries.len() <= MAX_LEGS => entries.push(new),
            _ => {}
        }
    }
}

/// A request in the list of the slowest, as its longest leg shows it.
#[derive(Debug, Serialize)]
pub struct ListedRequest {
    pub id: String,
    pub host: String,
    pub pid: u32,
    pub start_ns: Nanos,
    pub unix_ns: Option<i64>,
    pub duration_ns: Nanos,
    pub open: bool,
}

/// The slowest requests so far.
pub struct SlowestRequests {
    count: usize,
    requests: HashMap<String, ListedRequest>,
    /// A shorter request can no longer be among the slowest.
    min_duration: Nanos,
}

impl SlowestRequests {
    pub fn new(count: usize) -> Self {
        Self { count, requests: HashMap::new(), min_duration: Nanos(0) }
    }

    pub fn add(&mut self, recording: &Recording) {
        let timeline = recording.timeline();
        legs::visit(recording, &timeline, &FunctionTable::new(recording), |leg| {
            let (id, duration_ns) = (leg.id.request(), leg.duration());
            if duration_ns < self.min_duration
                || self.requests.get(id).is_some_and(|known| known.duration_ns >= duration_ns)
            {
                return;
            }
            let listed = ListedRequest {
                id: id.into(),
                host: recording.start.host.clone(),
                pid: leg.first_thread.pid,
                start_ns: leg.time.start,
                unix_ns: timeline.unix_ns(leg.time.start),
                duration_ns,
                open: leg.is_open,
            };
            self.requests.insert(id.into(), listed);
            if self.requests.len() > 2 * self.count {
                let kept = self.take();
                self.min_duration = kept.last().map_or(self.min_duration, |last| last.duration_ns);
                self.requests.extend(kept.into_iter().map(|listed| (listed.id.clone(), listed)));
            }
        });
    }

    /// Removes the requests and returns them, the slowest first.
    pub fn take(&mut self) -> Vec<ListedRequest> {
        let mut all = Vec::from_iter(self.requests.drain().map(|(_, listed)| listed));
        all.sort_by_key(|listed| (Reverse(listed.duration_ns), listed.start_ns));
        all.truncate(self.count);
        all
    }
}
