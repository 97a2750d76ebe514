//! The calls, names and summaries that a recording holds. The serialized field names are part of the format, and a
//! field that a later release adds must have a default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::BpfMaps;
use crate::base::histogram::{Histogram, bucket_of};
use crate::base::latency::KernelLatency;
use crate::base::source::SourceLine;
use crate::base::units::Nanos;
use crate::base::wait::WaitKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FunctionId(pub u32);

/// Function ids are below this.
pub const MAX_FUNCTIONS: u32 = 1 << 24;

/// While recording, a rule treats a kernel latency, and the requests, as functions with ids from [`MAX_FUNCTIONS`] up.
/// No recording has these ids.
impl FunctionId {
    pub const REQUEST: Self = Self(u32::MAX);

    /// Whether the id is that of a function or a span, and so may be in a recording.
    pub fn is_real(self) -> bool {
        self.0 < MAX_FUNCTIONS
    }

    pub fn of(latency: KernelLatency) -> Self {
        Self(MAX_FUNCTIONS + latency as u32)
    }

    pub fn latency(self) -> Option<KernelLatency> {
        KernelLatency::ALL.get(self.0.checked_sub(MAX_FUNCTIONS)? as usize).copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ModuleId(pub u32);

/// A thread's ids in the recorder's PID namespace. An id is zero if the thread ended before it could be looked up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ThreadId {
    pub pid: u32,
    pub tid: u32,
}

impl ThreadId {
    /// The kernel gives no thread an id as high.
    const FIRST_LANE: u32 = 1_000_000_000;

    /// A *lane* stands in for the thread in the calls of tasks that have stacks of their own, and move from thread to thread. It
    /// has one such task after another.
    pub fn lane(pid: u32, number: u32) -> Self {
        Self { pid, tid: Self::FIRST_LANE.saturating_add(number) }
    }

    pub fn is_lane(self) -> bool {
        self.tid >= Self::FIRST_LANE
    }
}

/// The number that a runtime has for a task: a goroutine, a future or a coroutine. It is unique within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId(pub u64);

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CallEnd {
    Return,
    /// The function made a tail call to untraced code, whose time is not included.
    Tail,
    /// An exception or `longjmp` left the function. The call ends when the thread's next probe noticed that.
    Unwound,
    /// The call had not ended when its thread was last seen. Its duration is how long it is known to have run.
    Open,
}

impl CallEnd {
    /// The name that JSON output uses.
    pub fn name(self) -> &'static str {
        ["return", "tail", "unwound", "open"][self as usize]
    }
}

/// A kept call: one that was recorded individually, and not only counted in a histogram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub thread: ThreadId,
    pub function: FunctionId,
    pub start: Nanos,
    pub duration: Nanos,
    /// The call's depth on the thread's shadow stack, from 1. Calls nest by their times, and the depth breaks ties.
    pub depth: u32,
    pub end: CallEnd,
}

impl Call {
    pub fn ended(&self) -> Nanos {
        self.start + self.duration
    }

    /// Identifies the call by its thread, start and depth, which are the same while it is open and once it has ended.
    pub fn key(&self) -> (ThreadId, Nanos, u32) {
        (self.thread, self.start, self.depth)
    }
}

/// The first chunk: how the recording was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    /// The recorder's version.
    pub slowcall: String,
    pub host: String,
    /// The recorder's pid, or zero.
    pub pid: u32,
    /// `tsc` or `monotonic`.
    pub clock: String,
    pub ticks_per_second: u64,
    /// Calls at least this long were kept.
    pub min_duration_ns: Nanos,
    pub time_ns: Nanos,
    /// Present in a flight recorder's files. Those of one run have the same `host` and `time_ns`, and each counts every
    /// call from that time until the file was taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flight: Option<SnapshotInfo>,
}

impl Start {
    /// Identifies a run of the recorder. It is the same for all the run's files, and for their copies.
    pub fn run_id(&self) -> (&str, Nanos, u32) {
        (&self.host, self.time_ns, self.pid)
    }

    /// Whether the file is a flight recorder's summary, which has no calls.
    pub fn is_summary(&self) -> bool {
        self.flight.as_ref().is_some_and(|flight| flight.reason == SnapshotReason::Summary)
    }
}

/// Why a flight recorder's file was written, and what time it covers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SnapshotInfo {
    #[serde(rename = "occasion")]
    pub reason: SnapshotReason,
    /// The moment that the file shows.
    pub taken_ns: Nanos,
    /// The file should hold the calls that ended from this time on.
    #[serde(rename = "wanted_ns")]
    pub wanted_from_ns: Nanos,
    /// The file does hold all the kept calls that ended from this time on.
    #[serde(rename = "whole_ns")]
    pub complete_from_ns: Nanos,
    /// The ring size with which the file would have held all that it should. None if it does.
    pub needed_ring_bytes: Option<u64>,
    /// The slowest call that fired a rule.
    pub outlier: Option<Outlier>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotReason {
    /// The file is the periodic summary, with histograms and no calls.
    Summary,
    Outlier,
    Hang,
    Crash,
    Request,
    /// An eBPF program asked for the snapshot.
    Program,
    #[default]
    #[serde(other)]
    Other,
}

/// A call, a request or a wait in the kernel that fired a rule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outlier {
    pub rule: String,
    /// None if the rule is on a kernel latency, or on requests.
    pub function: Option<FunctionId>,
    #[serde(flatten)]
    pub thread: ThreadId,
    pub start_ns: Nanos,
    pub duration_ns: Nanos,
}

/// Names for the ids that later chunks use. An entry replaces an earlier one with the same id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Catalog {
    pub modules: Vec<Module>,
    pub functions: Vec<Function>,
    #[serde(rename = "places", skip_serializing_if = "Vec::is_empty")]
    pub frame_symbols: Vec<FrameSymbol>,
}

/// The function and the source lines at one frame of a sampled stack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FrameSymbol {
    #[serde(flatten)]
    pub frame: StackFrame,
    /// The address at which the frame's function starts.
    pub function: u64,
    /// That function's name, demangled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The line in the innermost inlined function, and then each of its callers' lines, out to the frame's own
    /// function.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<SourceLine>,
    /// Whether the frame is at the instruction by which a loop tells the processor that it is spinning.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spins: bool,
    /// Whether a function that is not [`Origin::Native`] is of the language's own library or of an installed package.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub library: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    pub id: ModuleId,
    pub name: String,
    pub path: String,
    pub build_id: String,
    /// What kind of code the module's functions and frames are.
    #[serde(default, skip_serializing_if = "Origin::is_native")]
    pub origin: Origin,
}

/// Where a module's code comes from. Unless it is native, an address in it is only a number for a function or a line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// An ELF file.
    #[default]
    Native,
    Interpreted,
    Jit,
    /// An ELF file that has its language's runtime and libraries in it, as one of Go's does.
    Managed,
    /// An origin that a later release added.
    #[serde(other)]
    Other,
}

impl Origin {
    pub fn is_native(&self) -> bool {
        *self == Self::Native
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    pub id: FunctionId,
    pub module: ModuleId,
    /// The function's address in the module's ELF file.
    pub address: u64,
    /// The function's name, demangled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    /// The kind of wait that the function makes, if it can block.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait: Option<WaitKind>,
    /// Why the function was not traced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skipped: Option<String>,
    /// Whether this is not a function but a span that the program has marked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub span: bool,
}

/// A chunk with the names of threads and tasks, readings of the clocks, and the recorder's pauses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    pub threads: Vec<ThreadName>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<TaskName>,
    pub clock: Vec<ClockPoint>,
    pub pauses: Vec<Pause>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThreadName {
    #[serde(flatten)]
    pub id: ThreadId,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskName {
    pub pid: u32,
    pub id: TaskId,
    pub name: String,
}

/// One moment on the probes' clock, on `CLOCK_MONOTONIC` and on the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClockPoint {
    pub ticks: u64,
    pub time_ns: Nanos,
    pub unix_ns: i64,
}

/// An interval for which the recorder had a process, or one of its threads, stopped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub pid: u32,
    /// None if all the process's threads were stopped.
    pub tid: Option<u32>,
    pub start_ns: Nanos,
    pub duration_ns: Nanos,
}

impl Pause {
    /// Whether the pause stopped this thread.
    pub fn applies_to(&self, thread: ThreadId) -> bool {
        self.pid == thread.pid && self.tid.is_none_or(|tid| tid == thread.tid)
    }
}

/// The statistics of every call from the start of the recording up to `time_ns`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub time_ns: Nanos,
    pub functions: Vec<(FunctionId, CallStats)>,
    /// How many calls were long enough to keep, and found no room in the rings.
    pub lost_calls: u64,
    /// The CPU time of the traced processes while they were traced.
    pub cpu_ns: Nanos,
    /// The part of `cpu_ns` that the probes and the kernel's events are estimated to have taken.
    pub probes_ns: Nanos,
    /// The recorder's own CPU time since the first process was patched, and how long ago that was.
    pub recorder_ns: Nanos,
    pub elapsed_ns: Nanos,
    pub pauses: u64,
    pub longest_pause_ns: Nanos,
    /// How long the processes were paused, summed over them.
    pub paused_ns: Nanos,
    /// How long the processes were traced, summed over them.
    pub traced_ns: Nanos,
    /// What was not traced, or only in part, and why. Each is a sentence.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shortfalls: Vec<String>,
    /// The kernel's latencies, by [`KernelLatency::name`].
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub latencies: BTreeMap<String, CallStats>,
    /// The requests that the program served, by listener and label.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<ExchangeStats>,
    /// Whether the kernel told when the requests arrived, so that every long wait to be read is in their times.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_arrivals: bool,
    /// The requests that the program sent, by peer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dependencies: Vec<ExchangeStats>,
    /// The contended locks, the most contended first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub locks: Vec<LockStats>,
    pub lost_events: u64,
    /// How many hits and sets of captured values found no room in the rings.
    pub lost_hits: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bpf: Option<BpfSummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unwritten: Option<Unwritten>,
}

/// The statistics of the exchanges that have one [`server`](crate::Exchange::server) and one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExchangeStats {
    pub server: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    pub stats: CallStats,
}

impl ExchangeStats {
    /// Adds each entry to the sum for its server, whatever its label.
    pub fn add_by_server(entries: &[Self], sums: &mut BTreeMap<String, CallStats>) {
        entries.iter().for_each(|entry| sums.entry(entry.server.clone()).or_default().merge(&entry.stats));
    }
}

/// How much was left out of the file because the size limit, or the disk, had no room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unwritten {
    /// How many of the last kept calls were left out. The histograms still count them.
    pub calls: u64,
    pub events: u64,
    /// How many functions were left out of the summary. They are those with the least time.
    pub functions: u64,
}

/// The results of the user's eBPF programs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BpfSummary {
    pub maps: BpfMaps,
    /// The names of the ring buffers, whose records are hits.
    pub rings: Vec<String>,
    /// How many runs were stopped by a fault.
    pub faults: u64,
}

/// The waits for one lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LockStats {
    pub pid: u32,
    /// The address of the lock's futex.
    pub address: u64,
    pub waits: u64,
    pub total_ns: Nanos,
    pub max_ns: Nanos,
    /// The traced function that waited longest.
    pub function: Option<FunctionId>,
}

impl Summary {
    /// A summary that has only the times that the overhead is made of, each combined from the two summaries' own.
    pub fn combine_costs(&self, other: &Self, combine: impl Fn(Nanos, Nanos) -> Nanos) -> Self {
        Self {
            cpu_ns: combine(self.cpu_ns, other.cpu_ns),
            probes_ns: combine(self.probes_ns, other.probes_ns),
            recorder_ns: combine(self.recorder_ns, other.recorder_ns),
            elapsed_ns: combine(self.elapsed_ns, other.elapsed_ns),
            paused_ns: combine(self.paused_ns, other.paused_ns),
            traced_ns: combine(self.traced_ns, other.traced_ns),
            ..Self::default()
        }
    }

    /// The three parts of the overhead: the share of the processes' CPU time that went to probes and kernel events; the
    /// recorder's CPU time outside the pauses, as a share of theirs, or of one core if they used less; and the share of their time in pauses.
    pub fn overhead_parts(&self) -> [f64; 3] {
        let share = |part: Nanos, whole: Nanos| if whole.0 == 0 { 0.0 } else { part.0 as f64 / whole.0 as f64 };
        [
            share(self.probes_ns, self.cpu_ns),
            share(self.recorder_ns - self.paused_ns, self.cpu_ns.max(self.elapsed_ns)),
            share(self.paused_ns, self.traced_ns),
        ]
    }

    pub fn overhead(&self) -> f64 {
        self.overhead_parts().into_iter().sum::<f64>().min(1.0)
    }

    /// The overhead, unless no time was measured to relate it to.
    pub fn known_overhead(&self) -> Option<f64> {
        (self.cpu_ns.0 > 0 || self.paused_ns.min(self.traced_ns).0 > 0).then(|| self.overhead())
    }
}

/// The statistics of one function's calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallStats {
    /// The durations of the calls that ended.
    pub histogram: Histogram,
    pub total_ns: Nanos,
    /// The longest of the calls that were long enough to keep, or zero.
    pub max_ns: Nanos,
    /// How many calls had not ended.
    pub open: u64,
    /// How many calls were counted and not timed, as when the probes had run out of room.
    pub untimed: u64,
    /// Whether the governor has switched the function's probes off, so that its later calls are missing.
    pub retired: bool,
    /// Whether the function was retired for a while, so that the calls of that time are missing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_gaps: bool,
    /// Present if some of the calls were counted by a light probe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub light: Option<LightCalls>,
    /// How long after the recording's start a function got its probes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_ns: Option<Nanos>,
    /// How long after the recording's start a function was retired.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until_ns: Option<Nanos>,
}

/// The calls that a light probe has counted. Most of them were not timed. They are in the histogram and the total all the
/// same, with the durations that the samples had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LightCalls {
    /// How many calls have an estimated duration, and from how many samples.
    pub estimated: u64,
    pub samples: u64,
    /// The time between two ticks. A call that was a millisecond longer than that was kept, and may have begun a tick earlier than it says.
    pub tick_ns: Nanos,
}

impl LightCalls {
    fn merged(self, other: Self) -> Self {
        Self {
            estimated: self.estimated.saturating_add(other.estimated),
            samples: self.samples.saturating_add(other.samples),
            tick_ns: self.tick_ns.max(other.tick_ns),
        }
    }
}

impl CallStats {
    /// Whether the function's kept calls are missing at some times, when it was retired or light.
    pub fn has_unseen_calls(&self) -> bool {
        self.retired || self.has_gaps || self.light.is_some()
    }

    /// The word for the probe that gave the figures.
    pub fn timing(&self) -> &'static str {
        if self.light.is_some() { "light" } else { "exact" }
    }

    /// How often the function was entered.
    pub fn calls(&self) -> u64 {
        self.histogram.count().saturating_add(self.open).saturating_add(self.untimed)
    }

    pub fn add(&mut self, duration: Nanos) {
        self.histogram.add(bucket_of(duration), 1);
        self.total_ns += duration;
        self.max_ns = self.max_ns.max(duration);
    }

    pub fn merge(&mut self, other: &Self) {
        self.histogram.merge(&other.histogram);
        self.total_ns += other.total_ns;
        self.max_ns = self.max_ns.max(other.max_ns);
        self.open = self.open.saturating_add(other.open);
        self.untimed = self.untimed.saturating_add(other.untimed);
        self.retired |= other.retired;
        self.has_gaps |= other.has_gaps;
        self.light = self.light.into_iter().chain(other.light).reduce(LightCalls::merged);
        self.from_ns = self.from_ns.into_iter().chain(other.from_ns).min();
        self.until_ns = self.until_ns.max(other.until_ns);
    }

    /// The duration that `share` of the calls did not exceed. None if no call has ended.
    pub fn quantile(&self, share: f64) -> Option<Nanos> {
        let max = self.max()?;
        if self.histogram.count() == 1 { Some(max) } else { Some(self.histogram.quantile(share)?.min(max)) }
    }

    /// The longest duration. It is exact if that call was long enough to keep or is the only one, and otherwise comes
    /// from the histogram.
    pub fn max(&self) -> Option<Nanos> {
        let estimate = self.histogram.quantile(1.0)?;
        // The exact duration can round into the bucket below the one that the probe chose.
        Some(match self.max_ns {
            exact @ Nanos(1..) if bucket_of(exact) + 1 >= bucket_of(estimate) => exact,
            _ if self.histogram.count() == 1 => self.total_ns,
            _ => estimate.min(self.total_ns),
        })
    }
}

/// The offsets of the chunks that a report needs, so that it can skip the calls.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Index {
    pub chunks: Vec<u64>,
}

/// One frame of a sampled stack: an instruction's address. For a caller it is the last byte of the call instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StackFrame {
    pub module: ModuleId,
    /// The address in the module's ELF file. For the kernel, it is only a number that stands for the function.
    pub address: u64,
}
