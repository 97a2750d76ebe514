//! The flight recorder: writes the recent past to a snapshot for an outlier, a hang, a crash or a request.
//!
//! **Goal.** Stay attached for days at next to no cost, and still have every call that led up to the one that was slow.
//!
//! **Method.** Nobody drains the rings, so they overwrite their oldest records. A probe compares each call with its
//! function's limit, and raises an *alarm* if it is over; `quiet_gaps` drops those that only waited for work. Hangs and crashes are found on the shadow stacks. A snapshot
//! then reads the rings backwards while the program runs on. Only the slowest outliers' snapshots are kept, and the
//! quickest of those sets a *floor* under all limits, so that alarms become ever rarer.
//!
//! ```text
//! alarms --------------+                    rings, shadow stacks, history
//! hangs and crashes ---+--> pending --+                  |
//! eBPF programs -------+  (rate limit)|                  v
//! `slowcall snapshot` ----------------+-----------> snapshot --> store --> a file in the folder
//!                                                                  |
//! the probes' limits <------------------ the floor ----------------+
//! ```

mod folder;
mod quiet_gaps;
mod retention;
pub mod slowest;
mod snapshot;
mod store;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use slowcall_format::base::log::LogError;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, FunctionId, SnapshotReason, ThreadId};
use tracing::{debug, warn};

use quiet_gaps::QuietGapFilter;
use retention::RateLimiter;
use snapshot::SnapshotRequest;
use store::SnapshotStore;

use crate::image::fork_group::Crash;
use crate::options::Options;
use crate::periodic::Periodic;
use crate::sys::procfs;
use crate::tracer::Tracer;

pub use slowest::{SlowestCall, SlowestCalls};
pub use snapshot::shortfall;
pub use store::SnapshotCounts;

/// A call that is still running counts as a hang once it is this far over its limit.
const HANG_MARGIN: Nanos = Nanos(250_000_000);
/// Events are kept this long, and for as long as a call that could fire a rule has been running.
const EVENT_HISTORY: Nanos = Nanos(2_000_000_000);
/// How long an eBPF program's request for a snapshot may go unseen.
const REQUEST_LAG: Nanos = Nanos(100_000_000);
const HANGS_EVERY: Duration = Duration::from_millis(100);
const LINES_EVERY: Duration = Duration::from_secs(1);
const SUMMARY_EVERY: Duration = Duration::from_secs(15 * 60);
/// A rule whose functions have had no call after this long gets a warning.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many outliers, and how many crashes, can wait for one snapshot.
const MAX_PENDING: usize = 64;

/// The value of [`Call::key`], which is the same for a call while it is open and when it has ended.
type CallIdentity = (ThreadId, Nanos, u32);

/// The reasons for a snapshot that have not had one yet.
#[derive(Default)]
struct PendingSnapshots {
    /// The outliers and hangs, the slowest first.
    outliers: Vec<Call>,
    crashes: Vec<Crash>,
    /// When an eBPF program was first seen to ask for a snapshot.
    requested_at: Option<Nanos>,
}

impl PendingSnapshots {
    fn is_empty(&self) -> bool {
        self.outliers.is_empty() && self.crashes.is_empty() && self.requested_at.is_none()
    }

    /// Takes new outliers and the tracer's requests and crashes, and drops the outliers that are not over the floor.
    fn update(&mut self, tracer: &mut Tracer, outliers: Vec<Call>) {
        self.outliers.extend(outliers);
        let triggers = &tracer.triggers;
        self.outliers.retain(|call| triggers.limit(call.function).is_some() && call.duration > triggers.floor());
        self.outliers.sort_by_key(|call| Reverse(call.duration));
        self.outliers.truncate(MAX_PENDING);
        if tracer.targets.take_snapshot_request() {
            self.requested_at.get_or_insert(Nanos::now());
        }
        self.crashes.extend(tracer.crashes.take());
        self.crashes.drain(..self.crashes.len().saturating_sub(MAX_PENDING));
    }
}

pub struct FlightRecorder {
    store: SnapshotStore,
    /// How much of the time before its reason a snapshot is to have.
    before: Nanos,
    pending: PendingSnapshots,
    quiet_gaps: QuietGapFilter,
    limiter: RateLimiter,
    /// The calls that have fired as hangs, and are still running.
    known_hangs: HashSet<CallIdentity>,
    hang_scan: Periodic,
    line_prefetch: Periodic,
    summary: Periodic,
    /// None once the check has been made.
    silence_check: Option<Periodic>,
}

impl FlightRecorder {
    /// `keep` is how many snapshots stay of each kind: of outliers, of crashes, and of eBPF programs' requests.
    pub fn new(options: &Options, keep: usize, before: Nanos) -> Result<Self> {
        Ok(Self {
            store: SnapshotStore::create(options, keep)?,
            before,
            pending: PendingSnapshots::default(),
            quiet_gaps: QuietGapFilter::new(),
            limiter: RateLimiter::default(),
            known_hangs: HashSet::new(),
            hang_scan: Periodic::after(Duration::ZERO),
            line_prefetch: Periodic::after(HANGS_EVERY),
            summary: Periodic::after(SUMMARY_EVERY),
            silence_check: Some(Periodic::after(SILENCE_TIMEOUT)),
        })
    }

    /// Puts back what was at the folder's path, when tracing could not begin.
    pub fn roll_back(&self) {
        self.store.roll_back();
    }

    pub fn counts(&self) -> SnapshotCounts {
        self.store.counts()
    }

    /// To be called in every round of the event loop.
    pub fn poll(&mut self, tracer: &mut Tracer) {
        let mut hangs = Vec::new();
        if let Some(began) = self.hang_scan.begin() {
            hangs = self.find_hangs(tracer);
            tracer.update_percentile_limits();
            self.hang_scan.repeat(began, HANGS_EVERY);
        }
        self.take_outliers(tracer, hangs, false);
        if self.limiter.allows(Nanos::now()) {
            self.write_pending(tracer);
        }
        if let Some(began) = self.line_prefetch.begin() {
            let called = tracer.targets.images().iter().flat_map(|image| image.probes.called());
            tracer.output.prefetch_source_lines(&tracer.registry, called);
            self.line_prefetch.repeat(began, LINES_EVERY);
        }
        if self.silence_check.take_if(|check| check.is_due()).is_some() {
            for rule in tracer.triggers.silent_rules(&tracer.call_stats(|function| tracer.triggers.watches(function))) {
                let time = Nanos::from(SILENCE_TIMEOUT);
                warn!("--when '{rule}': no call in {time}; if that is odd, the function may have been inlined");
            }
        }
        if self.summary.is_due() {
            self.write_summary(tracer).or_log("write the summary");
        }
    }

    /// Writes the snapshots that are still due, whatever the rate limit says. To be called before the tracer stops.
    pub fn finish_pending(&mut self, tracer: &mut Tracer) {
        tracer.reap_threads();
        tracer.catch_up_events();
        self.take_outliers(tracer, Vec::new(), true);
        self.write_pending(tracer);
    }

    /// Makes the new hangs and alarms pending, unless they were quiet gaps. `is_last` says that none may be put off.
    fn take_outliers(&mut self, tracer: &mut Tracer, mut outliers: Vec<Call>, is_last: bool) {
        outliers.extend(tracer.take_alarms());
        let (firing, idle) = self.quiet_gaps.screen(tracer, outliers, is_last);
        // A call that has only waited for work so far may yet hang.
        idle.iter().for_each(|call| _ = self.known_hangs.remove(&call.key()));
        self.pending.update(tracer, firing);
    }

    /// Returns the new hangs, and tells the history how far back a snapshot may yet need events.
    fn find_hangs(&mut self, tracer: &mut Tracer) -> Vec<Call> {
        let Tracer { targets, triggers, clock, registry, output, collectors, .. } = tracer;
        let now = clock.time(clock.now());
        let (mut hangs, mut new, mut earliest) = (HashSet::new(), Vec::new(), now - EVENT_HISTORY);
        let mut check = |call: Call, is_alive: &mut dyn FnMut() -> bool| {
            earliest = earliest.min(call.start);
            let is_hang = || triggers.limit(call.function).is_some_and(|limit| call.duration > limit + HANG_MARGIN);
            if self.known_hangs.contains(&call.key()) {
                self.store.update_hang(&call);
            } else if is_hang() && is_alive() {
                debug!("{} hangs on thread {}", registry.name(call.function), call.thread.tid);
                new.push(call);
            } else {
                return;
            }
            hangs.insert(call.key());
        };
        for image in targets.images_mut() {
            for call in image.decoder(clock).running_calls(now, |function| triggers.watches(function)) {
                // A dead thread's frames stay until the next sweep, so a new hang's thread must be seen to live.
                check(call, &mut || image.fork_group.is_thread_alive(call.thread));
            }
        }
        if triggers.watches(FunctionId::REQUEST) {
            let is_alive = |call: &Call| procfs::live_state(&procfs::process_dir(call.thread.pid)).is_some();
            collectors.unanswered_requests(now).for_each(|call| check(call, &mut || is_alive(&call)));
        }
        self.known_hangs = hangs;
        let earliest = self.pending.outliers.iter().map(|call| call.start).fold(earliest, Nanos::min);
        output.keep_events_from(earliest - self.before);
        new
    }

    fn write_pending(&mut self, tracer: &mut Tracer) {
        if self.pending.is_empty() {
            return;
        }
        let began = Nanos::now();
        let PendingSnapshots { outliers, crashes, requested_at } = std::mem::take(&mut self.pending);
        self.write_outliers(tracer, outliers).or_log("write the snapshot of an outlier");
        self.write_crashes(tracer, &crashes).or_log("write the snapshot of a crash");
        if let Some(seen) = requested_at {
            self.write_for_program(tracer, seen).or_log("write the snapshot that an eBPF program asked for");
        }
        self.limiter.charge(began, Nanos::now());
    }

    /// The outliers, which come with the slowest first, share one snapshot.
    fn write_outliers(&mut self, tracer: &mut Tracer, outliers: Vec<Call>) -> io::Result<()> {
        let Some(&slowest) = outliers.first() else { return Ok(()) };
        let rule = tracer.triggers.rule(slowest.function).map(ToString::to_string).unwrap_or_default();
        let (reason, verb) = match slowest.end {
            CallEnd::Open => (SnapshotReason::Hang, "is still running after"),
            _ => (SnapshotReason::Outlier, "took"),
        };
        let since = outliers.iter().map(|call| call.start).min().unwrap_or_default() - self.before;
        let name = tracer.registry.name(slowest.function);
        let what = format!("{name} {verb} {} on thread {}", slowest.duration, slowest.thread.tid);
        debug!("--when '{rule}' has fired: {what}; {} in all", counted(outliers.len() as u64, "outlier"));
        let snapshot = snapshot::take(tracer, &SnapshotRequest { reason, since, outliers, rule })?;
        self.store.add_outlier(&snapshot, slowest, &what)?;
        tracer.triggers.set_floor(self.store.floor());
        tracer.publish_limits();
        debug!("a call must now take more than {} to be worth a snapshot", self.store.floor());
        Ok(())
    }

    /// The crashes share one snapshot.
    fn write_crashes(&mut self, tracer: &mut Tracer, crashes: &[Crash]) -> io::Result<()> {
        let Some((first, others)) = crashes.split_first() else { return Ok(()) };
        let mut what = match first.signal {
            Some(signal) => format!("process {} was killed by {signal}", first.pid),
            None => format!("process {} crashed or was killed", first.pid),
        };
        if !others.is_empty() {
            what += &format!(", as did {}", counted(others.len() as u64, "other"));
        }
        let since = crashes.iter().map(|crash| crash.last_seen).min().unwrap_or_default() - self.before;
        let snapshot = snapshot::take(tracer, &SnapshotRequest::plain(SnapshotReason::Crash, since))?;
        self.store.add_crash(&snapshot, first.last_seen, &what)
    }

    fn write_for_program(&mut self, tracer: &mut Tracer, seen: Nanos) -> io::Result<()> {
        let request = SnapshotRequest::plain(SnapshotReason::Program, seen - REQUEST_LAG - self.before);
        self.store.add_for_program(&snapshot::take(tracer, &request)?, seen)
    }

    /// Writes the snapshot that the user has asked for, and a new summary. Returns the snapshot's absolute path.
    pub fn write_requested(&mut self, tracer: &mut Tracer) -> io::Result<PathBuf> {
        let now = Nanos::now();
        let snapshot = snapshot::take(tracer, &SnapshotRequest::plain(SnapshotReason::Request, now - self.before))?;
        let path = self.store.add_requested(&snapshot, now)?;
        self.write_summary(tracer)?;
        std::path::absolute(path)
    }

    /// Replaces the file that has this run's histograms.
    pub fn write_summary(&mut self, tracer: &mut Tracer) -> io::Result<()> {
        self.summary = Periodic::after(SUMMARY_EVERY);
        let snapshot = snapshot::take(tracer, &SnapshotRequest::plain(SnapshotReason::Summary, Nanos::now()))?;
        self.store.replace_summary(&snapshot, tracer.output.start())
    }
}
