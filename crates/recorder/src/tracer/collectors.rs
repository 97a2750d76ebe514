//! Runs the collectors of what explains the calls: the kernel's events, the probes' wait records and the watchdog.
//! Their events go to the recording, and their stacks show the patcher what it has yet to patch.

use std::time::Duration;

use slowcall_format::base::latency::KernelLatency;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, Event, EventKind, FunctionId, ModuleId, StackFrame, Summary, TaskName, ThreadId};
use tracing::warn;

use super::backlog::{Backlog, SHORT_LIFE};
use super::targets::Targets;
use crate::binaries::registry::BinaryRegistry;
use crate::clock::Clock;
use crate::collect::blocked::Inspector;
use crate::collect::runtimes::interpreters::lock_holders;
use crate::collect::sched::SchedCollector;
use crate::collect::watchdog::ScanContext;
use crate::image::{ImageId, StatsByFunction};
use crate::kernel::{EventBatch, KernelCollector, UserStack};
use crate::periodic::Periodic;
use crate::policy::costs::SampledTime;
use crate::policy::triggers::Triggers;

const COLLECT_EVERY: Duration = Duration::from_millis(5);
const CGROUPS_EVERY: Duration = Duration::from_millis(100);
/// A stall's own samples can call for a widening, whose pause would lengthen it. So that waits while anything is overdue,
/// for this long at most.
const MAX_WIDENING_DELAY: Nanos = Nanos(1_000_000_000);
/// A round has a burst of calls if this many of its samples are in the probes, and they are a quarter of all.
const MIN_BURST_SAMPLES: usize = 2;

/// The default has no collector, as with `--kernel off`, and its methods do nothing.
#[derive(Default)]
pub struct Collectors {
    sched: Option<SchedCollector>,
    follows_children: bool,
    /// The images that samples have found due for widening, and since when.
    widenings: Vec<(ImageId, Nanos)>,
    has_seen_burst: bool,
    sampled: SampledTime,
}

/// The kernel's latencies in a batch, each as if it were a call of a function that stands for its kind.
fn latencies_as_calls(batch: &EventBatch) -> impl Iterator<Item = Call> {
    let call = |latency, thread, start, duration| Call {
        thread,
        function: FunctionId::of(latency),
        start,
        duration,
        depth: 0,
        end: CallEnd::Return,
    };
    let waits = batch.events.iter().flat_map(move |event| {
        let run_queue =
            event.time_ready().map(|(start, duration)| call(KernelLatency::RunQueue, event.thread, start, duration));
        let is_off = matches!(event.kind, EventKind::OffCpu(_));
        run_queue
            .into_iter()
            .chain(is_off.then(|| call(KernelLatency::OffCpu, event.thread, event.start, event.duration)))
    });
    waits.chain(
        batch
            .block_io
            .iter()
            .map(move |&(thread, start, duration)| call(KernelLatency::BlockIo, thread, start, duration)),
    )
}

/// Adds a round's samples to `sampled`, and returns whether they show a burst of calls.
fn count_samples(events: &[Event], sampled: &mut SampledTime) -> bool {
    let (mut all, mut in_probes) = (0, 0);
    for event in events {
        let EventKind::Sample { weight: weight @ Nanos(1..), stack, .. } = &event.kind else { continue };
        (all, sampled.all) = (all + 1, sampled.all + *weight);
        // A page fault in a probe is a part of its cost.
        if stack
            .iter()
            .find(|frame| frame.module != ModuleId::KERNEL)
            .is_some_and(|frame| frame.module == ModuleId::PROBES)
        {
            (in_probes, sampled.in_probes) = (in_probes + 1, sampled.in_probes + *weight);
        }
    }
    in_probes >= MIN_BURST_SAMPLES.max(all / 4)
}

impl Collectors {
    pub(super) fn new(kernel: KernelCollector, follows_children: bool) -> Self {
        Self { sched: Some(SchedCollector::new(kernel)), follows_children, ..Self::default() }
    }

    pub fn is_enabled(&self) -> bool {
        self.sched.is_some()
    }

    pub fn kernel(&self) -> Option<&KernelCollector> {
        self.sched.as_ref().map(|sched| &sched.kernel)
    }

    fn kernel_mut(&mut self) -> Option<&mut KernelCollector> {
        self.sched.as_mut().map(|sched| &mut sched.kernel)
    }

    /// Has the kernel report the events of this process.
    pub fn watch(&mut self, pid: u32) {
        self.kernel_mut().into_iter().for_each(|kernel| kernel.watch(pid));
    }

    /// Has the kernel report the events of these processes, in place of those so far.
    pub fn watch_only(&mut self, pids: &[u32]) {
        self.kernel_mut().into_iter().for_each(|kernel| kernel.watch_only(pids));
    }

    /// Has every exchange recorded, so that the marks of requests can be joined by their connections.
    pub(super) fn list_all_exchanges(&mut self) {
        self.sched.iter_mut().for_each(|sched| sched.requests.list_all());
    }

    /// Notes which threads of a running process are asleep, before the attach wakes them.
    pub fn note_sleeping_threads(&mut self, pid: u32) {
        self.sched.iter_mut().for_each(|sched| sched.sleeping.get_or_insert_default().note(pid));
    }

    /// To be called once the first processes are patched. Returns the events of the waits that began before that.
    pub(super) fn begin(&mut self, targets: &mut Targets, registry: &BinaryRegistry) -> Vec<Event> {
        let mut events = Vec::new();
        let Some(sched) = &mut self.sched else { return events };
        sched.kernel.begin();
        let mut inspector = Inspector {
            descriptors: &mut sched.waits.descriptors,
            transport: &mut sched.transport,
            stacks: &mut sched.stacks,
            source_frames: &registry.source_frames,
        };
        let owed =
            sched.sleeping.take().map(|sleeping| sleeping.inspect(targets.images_mut(), &mut inspector, &mut events));
        for request in owed.iter().flatten() {
            sched.requests.inherit(request, targets.images());
        }
        events
    }

    /// Warns of what the kernel has newly turned out not to provide.
    pub fn warn_of_shortfalls(&mut self) {
        self.kernel_mut()
            .into_iter()
            .flat_map(KernelCollector::new_shortfalls)
            .for_each(|shortfall| warn!("{shortfall}"));
    }

    /// Has the processes' cgroups looked up again in the next round, since a new program may be in another.
    pub fn expect_new_cgroups(&mut self) {
        self.sched.iter_mut().for_each(SchedCollector::refresh_cgroups_soon);
    }

    pub(super) fn follow_threads(&mut self, targets: &Targets) {
        if let Some(sched) = &mut self.sched {
            let threads = Vec::from_iter(targets.images().iter().flat_map(|image| image.fork_group.member_threads()));
            sched.waits.runtimes.retain(&threads.iter().copied().collect());
            sched.stacks.retain(|pid| targets.images().iter().any(|image| image.fork_group.is_member(pid)));
            sched.kernel.update_threads(threads);
        }
    }

    /// The names of the tasks that these events are the first to mention.
    pub(super) fn new_task_names(&mut self, events: &[Event], registry: &BinaryRegistry) -> Vec<TaskName> {
        self.sched.as_mut().map(|sched| sched.waits.runtimes.new_names(events, registry)).unwrap_or_default()
    }

    pub(super) fn forget_tasks(&mut self) {
        self.sched.iter_mut().for_each(|sched| sched.waits.runtimes.forget());
    }

    /// What the user is to be told of the languages' frames.
    pub(super) fn take_notes(&mut self) -> Vec<String> {
        self.sched.as_mut().map(|sched| sched.stacks.take_notes()).unwrap_or_default()
    }

    /// An event for each task that is running, and for each that waits and has one of these exchanges.
    pub(super) fn unfinished_tasks(&mut self, targets: &mut Targets, clock: &Clock, exchanges: &[Event]) -> Vec<Event> {
        let wanted = exchanges.iter().filter_map(Event::task).collect();
        self.sched
            .as_mut()
            .map(|sched| sched.waits.runtimes.unfinished(targets.images_mut(), clock, &wanted))
            .unwrap_or_default()
    }

    pub(super) fn is_due(&self) -> bool {
        self.sched.as_ref().is_some_and(|sched| sched.next_drain.is_due())
    }

    /// Runs the watchdog and reads the interpreters, if that is due, and returns their events.
    pub(super) fn scan(&mut self, targets: &mut Targets, clock: &Clock, registry: &BinaryRegistry) -> Vec<Event> {
        let mut events = Vec::new();
        if let Some(sched) = &mut self.sched
            && let Some(began) = sched.next_scan.begin()
        {
            let inspector = Inspector {
                descriptors: &mut sched.waits.descriptors,
                transport: &mut sched.transport,
                stacks: &mut sched.stacks,
                source_frames: &registry.source_frames,
            };
            let late_threads = &sched.requests.late_threads;
            let suspects = sched.requests.silent_threads.iter().chain(&sched.lock_holders).copied().collect();
            let mut tools = ScanContext { clock, inspector, late_threads, suspects, events: &mut events };
            sched.watchdog.scan(targets.images_mut(), &mut tools);
            sched.next_scan.repeat_often(began, COLLECT_EVERY);
        }
        if let Some(sched) = &mut self.sched
            && let Some(began) = sched.next_reading.begin()
        {
            let overdue = [&sched.watchdog.busy[..], &sched.requests.late_threads].concat();
            sched.stacks.interpreters.read(targets.images_mut(), &overdue, &registry.source_frames, &mut events);
            sched.next_reading = Periodic::after(COLLECT_EVERY.saturating_sub(began.elapsed()));
        }
        events
    }

    pub(super) fn is_any_overdue(&self) -> bool {
        self.sched.as_ref().is_some_and(SchedCollector::is_any_overdue)
    }

    /// Returns the new events. `cpu` is the traced processes' CPU time so far, which the events' cost is held against.
    pub(super) fn collect(
        &mut self,
        targets: &mut Targets,
        clock: &Clock,
        registry: &BinaryRegistry,
        triggers: &Triggers,
        backlog: &mut Backlog,
        cpu: Nanos,
    ) -> Vec<Event> {
        let Some(sched) = &mut self.sched else { return Vec::new() };
        let mut batch = EventBatch::default();
        sched.next_drain = Periodic::after(COLLECT_EVERY);
        if let Some(began) = sched.next_cgroup_lookup.begin() {
            sched.kernel.update_cgroups(targets.processes().map(|process| process.pid));
            sched.next_cgroup_lookup.repeat(began, CGROUPS_EVERY);
        }
        let (has_bpf, socket_calls) = (sched.kernel.has_bpf(), &mut sched.socket_calls);
        sched.waits.drain(targets.images_mut(), clock, registry, has_bpf, &mut batch.events, socket_calls);
        sched.kernel.drain(&mut batch, |stack: UserStack<'_>, frames| {
            match targets.image_at(stack.thread.pid, stack.time) {
                Some(image) => {
                    sched.stacks.add_sampled(image, &stack, &registry.source_frames, frames);
                    if image.unpatched.observe(frames) {
                        self.widenings.push((image.id, Nanos::now()));
                    }
                }
                None => {
                    frames.push(StackFrame { module: ModuleId::UNKNOWN, address: 0 });
                    // The kernel follows every descendant, also an orphan whose parents were never patched.
                    if self.follows_children && stack.thread.pid != 0 {
                        backlog.follow(stack.thread.pid, SHORT_LIFE);
                    }
                }
            }
        });
        let is_due = |&mut (_, since): &mut (ImageId, Nanos)| {
            !sched.is_any_overdue() || Nanos::now() - since >= MAX_WIDENING_DELAY
        };
        self.widenings.extract_if(.., is_due).for_each(|(image, _)| backlog.widen(image));
        self.has_seen_burst |= count_samples(&batch.events, &mut self.sampled);
        sched.kernel.pace_samples(cpu, sched.is_any_overdue());
        sched.kernel.enforce_budget(cpu, &sched.watchdog.busy, &mut batch);
        // The kernel's notes are made within the calls, so they have all come for the records that were read before.
        let (notes, limit) = (std::mem::take(&mut batch.socket_notes), triggers.limit(FunctionId::REQUEST));
        let mut exchanges = Vec::new();
        sched.requests.add(&mut sched.socket_calls, notes, targets.images(), limit, &mut exchanges);
        let mut lock_waits = sched.stacks.interpreters.lock_waits(&batch.events);
        sched.lock_holders = lock_holders(lock_waits.iter().filter(|wait| sched.requests.serves(wait.thread)));
        // A round's events end with their `Covered` event, by which a flight recorder evicts them.
        exchanges.append(&mut lock_waits);
        batch.events.splice(..0, exchanges);
        sched.alarms.append(&mut sched.requests.take_alarms());
        sched.has_arrivals = sched.kernel.watch_arrivals(sched.requests.has_unix_listener);
        let is_over_limit = |call: &Call| triggers.limit(call.function).is_some_and(|limit| call.duration > limit);
        sched.alarms.extend(latencies_as_calls(&batch).filter(is_over_limit));
        self.warn_of_shortfalls();
        batch.events
    }

    /// Makes the next [`Self::collect`] return the events up to now.
    pub(super) fn catch_up(&mut self) {
        self.kernel_mut().into_iter().for_each(KernelCollector::wait_for_symbols);
        self.sched.iter_mut().for_each(|sched| sched.requests.hurry());
    }

    /// An event for each thread that is off its CPU just now.
    pub(super) fn unfinished_waits(&self) -> Vec<Event> {
        self.kernel().map(KernelCollector::ongoing_waits).unwrap_or_default()
    }

    /// An event for each request and dependency that is not over.
    pub fn unfinished_exchanges(&self) -> impl Iterator<Item = Event> {
        self.sched.iter().flat_map(|sched| sched.requests.unfinished())
    }

    pub fn has_served(&self, thread: ThreadId) -> bool {
        self.sched.as_ref().is_some_and(|sched| sched.requests.has_served(thread))
    }

    /// The requests that are still owed a reply, as if they were open calls.
    pub fn unanswered_requests(&self, now: Nanos) -> impl Iterator<Item = Call> {
        self.sched.iter().flat_map(move |sched| sched.requests.unanswered(now))
    }

    /// Whether the samples have shown a burst of calls since the last time.
    pub fn take_burst(&mut self) -> bool {
        std::mem::take(&mut self.has_seen_burst)
    }

    pub(super) fn sampled_time(&self) -> SampledTime {
        self.sampled
    }

    /// How full the fullest wait ring has been since the last time, as a share of its size.
    pub(super) fn take_fullest(&mut self) -> f64 {
        self.sched.as_mut().map_or(0.0, |sched| sched.waits.take_fullest())
    }

    /// The kernel's latencies and the requests that went over their limits since the last time, as if they were calls.
    pub(super) fn take_alarms(&mut self) -> impl Iterator<Item = Call> {
        self.sched.iter_mut().flat_map(|sched| sched.alarms.drain(..))
    }

    /// The CPU time that the kernel's events have cost the traced threads since the start.
    pub(super) fn kernel_cost(&mut self) -> Nanos {
        self.kernel_mut().map(KernelCollector::cost).unwrap_or_default()
    }

    /// How many calls the hooks that follow requests have recorded.
    pub(super) fn socket_calls(&self) -> u64 {
        self.sched.as_ref().map_or(0, |sched| sched.requests.calls_seen())
    }

    /// Adds the histograms of the kernel's latencies and of the requests, each under the function id that stands for it.
    pub(super) fn add_latencies(&self, stats: &mut StatsByFunction) {
        let latencies = self.sched.iter().flat_map(SchedCollector::latencies);
        stats.extend(latencies.map(|(latency, stats)| (FunctionId::of(latency), stats)));
        stats.extend(self.sched.iter().map(|sched| (FunctionId::REQUEST, sched.requests.all_requests())));
    }

    pub(super) fn add_to(&self, summary: &mut Summary) {
        self.sched.iter().for_each(|sched| sched.add_to(summary));
    }
}
