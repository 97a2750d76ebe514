//! Chooses the source of scheduler events, and falls back from one source to the next. The parent module has a diagram.
//!
//! Timer samples are decided here too. They are perf events like the context-switch records, and share their locked
//! memory and their budget. When either runs short, the samples go first.

use std::collections::BTreeSet;
use std::time::Instant;

use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Coverage, StackFrame, ThreadId};
use tracing::debug;

use super::bpf::BpfSource;
use super::perf::PerfSource;
use super::schedstat::SchedstatSource;
use super::{DrainContext, SchedSource};
use crate::kernel::cpus::Cpus;
use crate::kernel::perf::budget::{PerfBudget, PerfDetail, PerfLoad};
use crate::kernel::perf::event::{self, PerfEventKind};
use crate::kernel::perf::event_set::PerfEventSet;
use crate::kernel::perf::ring_sizes;
use crate::kernel::perf::sample_rate::{self, SampleRate};
use crate::kernel::perf::sampler::Sampler;
use crate::kernel::shortfall::{HostPolicy, LESS_PERF, NO_PERF, NO_SAMPLES, PerfFailure, Shortfall};
use crate::kernel::symbols::{self, KernelSymbolizer};
use crate::kernel::tasks::TracedTasks;
use crate::kernel::{EventBatch, KernelSettings, UserStack};
use crate::sys::procfs;

/// The sources of scheduler events that a run can use, the best first. Tests fill in the parameters with fakes.
enum SourceChain<B = BpfSource, P = PerfSource, S = SchedstatSource> {
    Bpf(B),
    WithoutBpf { perf: P, schedstat: S },
}

impl<B: SchedSource, P: SchedSource, S: SchedSource> SourceChain<B, P, S> {
    /// The best source, whether or not it is active.
    fn preferred(&self) -> &dyn SchedSource {
        match self {
            Self::Bpf(bpf) => bpf,
            Self::WithoutBpf { perf, .. } => perf,
        }
    }

    /// The best source that is active.
    fn current(&self) -> &dyn SchedSource {
        match self {
            Self::WithoutBpf { perf, schedstat } if !perf.is_active() => schedstat,
            _ => self.preferred(),
        }
    }

    /// All the sources, the best first.
    fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn SchedSource> {
        let (preferred, fallback): (&mut dyn SchedSource, Option<&mut dyn SchedSource>) = match self {
            Self::Bpf(bpf) => (bpf, None),
            Self::WithoutBpf { perf, schedstat } => (perf, Some(schedstat)),
        };
        std::iter::once(preferred).chain(fallback)
    }

    /// Has the current source watch a process.
    fn watch(&mut self, pid: u32) -> Result<(), PerfFailure> {
        self.iter_mut().find(|source| source.is_active()).map_or(Ok(()), |source| source.watch(pid))
    }

    fn forget_all(&mut self) {
        self.iter_mut().for_each(|source| source.forget_all());
    }

    /// Drains the sources down to the current one. A better source that is inactive may still hold its last records.
    /// Returns whether events may have been lost.
    fn drain(&mut self, context: &mut DrainContext<'_>) -> bool {
        let mut has_lost = false;
        for source in self.iter_mut() {
            if has_lost {
                source.forget_all();
            }
            has_lost |= source.drain(context);
            if source.is_active() {
                break;
            }
        }
        has_lost
    }

    fn bpf(&self) -> Option<&B> {
        if let Self::Bpf(bpf) = self { Some(bpf) } else { None }
    }

    fn bpf_mut(&mut self) -> Option<&mut B> {
        if let Self::Bpf(bpf) = self { Some(bpf) } else { None }
    }

    fn perf_mut(&mut self) -> Option<&mut P> {
        if let Self::WithoutBpf { perf, .. } = self { Some(perf) } else { None }
    }
}

/// What the recording lacks because a source is missing or reduced.
#[derive(Default)]
pub struct SourceShortfalls {
    pub no_bpf: Option<Shortfall>,
    /// Some or all of the perf events are missing.
    pub no_perf: Option<Shortfall>,
    pub no_kernel_names: Option<Shortfall>,
    /// Samples hold less of their stacks than usual.
    pub short_stacks: Option<Shortfall>,
}

/// The sources of scheduler events and the sampler, with all that decides which of them run.
pub struct EventSources {
    settings: KernelSettings,
    host: HostPolicy,
    chain: SourceChain,
    sampler: Sampler,
    /// None if the period is fixed, as it is for the timers of single threads.
    rate: Option<SampleRate>,
    cpus: Cpus,
    /// The CPUs for which perf's rings were last mapped. It is empty until a process is watched.
    mapped_cpus: BTreeSet<u32>,
    budget: PerfBudget,
    /// The level of detail for which perf events are open now.
    detail: PerfDetail,
    has_begun: bool,
    shortfalls: SourceShortfalls,
}

impl EventSources {
    /// Chooses BPF if it loads. Whether perf works is known only once a process is watched.
    pub fn open(settings: KernelSettings) -> Self {
        let (host, cpus, began) = (HostPolicy::read(), Cpus::new(), Instant::now());
        let mut shortfalls = SourceShortfalls::default();
        let chain = match BpfSource::load(&settings, cpus.current().len()) {
            Ok(bpf) => {
                debug!("scheduler events come from {}, which took {:.1?} to load", bpf.name(), began.elapsed());
                shortfalls.no_kernel_names = symbols::are_hidden().then(|| host.without_kernel_names());
                SourceChain::Bpf(bpf)
            }
            Err(failure) => {
                debug!("scheduler events can't come from BPF: {failure}; {host:?}");
                shortfalls.no_bpf = Some(host.without_bpf(&failure));
                let perf = PerfSource::new(settings.children);
                SourceChain::WithoutBpf { perf, schedstat: SchedstatSource::default() }
            }
        };
        event::warm_up();
        let has_bpf = chain.bpf().is_some();
        let cost = settings.sample_period.map(|_| sample_rate::measure_cost(has_bpf)).unwrap_or_default();
        debug!("a sample costs {cost}");
        let adjustable = settings.sample_period.filter(|_| has_bpf && !settings.is_sample_period_fixed);
        Self {
            settings,
            host,
            chain,
            sampler: Sampler::new(settings.sample_period, cost),
            rate: adjustable.zip(settings.budget).map(|(period, budget)| SampleRate::new(period, cost, budget)),
            cpus,
            mapped_cpus: BTreeSet::new(),
            budget: PerfBudget::new(settings.budget),
            detail: PerfDetail::Samples,
            has_begun: false,
            shortfalls,
        }
    }

    /// The best source of this run, which holds the histograms and the ongoing waits even while it is inactive.
    pub fn preferred(&self) -> &dyn SchedSource {
        self.chain.preferred()
    }

    pub fn has_bpf(&self) -> bool {
        self.chain.bpf().is_some()
    }

    pub fn has_samples(&self) -> bool {
        self.sampler.events().is_some()
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub fn shortfalls(&self) -> &SourceShortfalls {
        &self.shortfalls
    }

    pub fn symbolizer(&self) -> Option<&KernelSymbolizer> {
        self.chain.bpf().map(BpfSource::symbolizer)
    }

    pub fn symbolizer_mut(&mut self) -> Option<&mut KernelSymbolizer> {
        self.chain.bpf_mut().map(BpfSource::symbolizer_mut)
    }

    pub fn watch_arrivals(&mut self, on_unix: bool) -> bool {
        self.chain.bpf_mut().is_some_and(|bpf| bpf.watch_arrivals(on_unix))
    }

    /// What the current source and the sampler can see.
    pub fn coverage(&self) -> Coverage {
        let visibility = self.chain.current().visibility();
        let is_sampling = self.has_samples() && self.detail == PerfDetail::Samples;
        Coverage {
            switches: visibility.context_switches,
            period: self.sampler.period().filter(|_| is_sampling).unwrap_or_default(),
            sees_kernel: visibility.kernel,
        }
    }

    pub fn lost(&self) -> u64 {
        self.preferred().lost() + self.sampler.lost()
    }

    pub fn cost(&mut self) -> Nanos {
        self.chain.iter_mut().next().map_or(Nanos(0), |preferred| preferred.cost(&self.budget))
    }

    /// Starts the samples that wait for tracing to be on, and starts the budget afresh.
    pub fn begin(&mut self) {
        self.sample_machine();
        (self.has_begun, self.budget) = (true, PerfBudget::new(self.settings.budget));
    }

    /// Starts to record a process. Returns whether the time up to now must be left uncovered, as it must without BPF.
    pub fn watch(&mut self, pid: u32, tasks: &TracedTasks) -> bool {
        self.cpus.add_affinities(procfs::threads(pid));
        self.remap_if_cpus_changed(tasks);
        self.watch_all(&[pid]);
        debug!("watching the scheduler events of process {pid} through {}", self.chain.current().name());
        !self.has_bpf()
    }

    /// Closes the perf events of single threads, with all that have been inherited from those. With BPF there are none.
    pub fn close_thread_events(&mut self) {
        if let Some(perf) = self.chain.perf_mut() {
            perf.close();
            self.sampler.events_mut().into_iter().for_each(PerfEventSet::close);
            self.chain.forget_all();
        }
    }

    /// To be called when the threads in `tasks` have changed.
    pub fn update_threads(&mut self, tasks: &TracedTasks, is_alive: &dyn Fn(ThreadId) -> bool) {
        self.chain.iter_mut().for_each(|source| source.forget_ended(is_alive));
        self.cpus.add_affinities(tasks.threads().iter().map(|thread| thread.tid));
    }

    /// Unwinds the new samples, and holds them for `flush_samples`. Returns whether any may have been lost.
    pub fn drain_samples(
        &mut self,
        tasks: &TracedTasks,
        unwind: impl FnMut(UserStack<'_>, &mut Vec<StackFrame>),
    ) -> bool {
        self.sampler.drain(tasks, &mut self.budget.activity, unwind)
    }

    /// Adds the drained samples to `batch`, with their kernel frames.
    pub fn flush_samples(&mut self, batch: &mut EventBatch) {
        self.sampler.flush(self.chain.bpf_mut().map(BpfSource::symbolizer_mut), &mut batch.events);
    }

    pub fn drain_socket_notes(&mut self, batch: &mut EventBatch) {
        self.chain.bpf_mut().into_iter().for_each(|bpf| bpf.drain_socket_notes(batch));
    }

    /// Adds the new scheduler events to `batch`. Returns whether any may have been lost.
    pub fn drain_scheduler(&mut self, tasks: &TracedTasks, batch: &mut EventBatch) -> bool {
        self.chain.drain(&mut DrainContext { tasks, activity: &mut self.budget.activity, batch })
    }

    /// Reopens all perf events if the set of CPUs has changed, and returns whether it had.
    pub fn follow_cpus(&mut self, tasks: &TracedTasks) -> bool {
        // A cpuset changes for all its threads at once, so one thread's affinity shows the change.
        self.cpus.add_affinities(tasks.first_pid());
        let has_changed = self.remap_if_cpus_changed(tasks);
        if has_changed {
            self.chain.forget_all();
        }
        has_changed
    }

    pub fn pace_samples(&mut self, now: Nanos, cpu: Nanos, is_overdue: bool) {
        if let Some(rate) = self.rate.as_mut().filter(|_| self.has_begun) {
            self.sampler.set_period(rate.period(now, cpu, is_overdue));
        }
    }

    /// Moves to the level of detail that the budget allows. `now` is the time of the last drain, and `cpu` is the CPU
    /// time of all the traced processes so far. Returns whether the time up to now must be left uncovered.
    pub fn enforce_budget(
        &mut self,
        tasks: &TracedTasks,
        now: Nanos,
        cpu: Nanos,
        overdue: &[ThreadId],
        batch: &mut EventBatch,
    ) -> bool {
        let Some(load) = self.perf_load(tasks.threads().len()) else { return false };
        if load.max_detail < PerfDetail::Samples {
            let too_many_threads = || self.host.without_perf(&PerfFailure::TooManyThreads, LESS_PERF);
            self.shortfalls.no_perf.get_or_insert_with(too_many_threads);
        }
        let detail = self.budget.decide(now, cpu, load);
        let before = std::mem::replace(&mut self.detail, detail);
        if detail != before {
            debug!("perf's detail goes from {before:?} to {detail:?}; the threads allow {:?}", load.max_detail);
        }
        if let Some(samples) = self.sampler.events_mut().filter(|_| detail.min(before) < PerfDetail::Samples) {
            if overdue.is_empty() || detail != before {
                samples.close();
            }
            for ThreadId { tid, .. } in overdue {
                samples.watch_thread(*tid, false).or_trace(format_args!("sample the overdue thread {tid}"));
            }
        }
        let is_suspended = detail == PerfDetail::Schedstat;
        if let Some(perf) = self.chain.perf_mut().filter(|_| is_suspended != (before == PerfDetail::Schedstat)) {
            perf.set_suspended(is_suspended);
            batch.events.extend(perf.ongoing_waits(now));
            self.chain.forget_all();
            debug!("scheduler events now come from {}", self.chain.current().name());
        }
        // Threads that have inherited the context-switch events must not get a second set.
        if detail > before && before == PerfDetail::Schedstat {
            self.watch_all(&tasks.live_pids());
        } else if detail > before {
            self.sample_threads(&tasks.live_pids());
        }
        detail > before
    }

    /// What the perf events of so many threads amount to. None with BPF, and once perf has been given up.
    fn perf_load(&mut self, threads: usize) -> Option<PerfLoad> {
        let (switches, samples) = (self.chain.perf_mut()?.events()?, self.sampler.events());
        let has_room = |events: &PerfEventSet, needed_for: PerfDetail| match self.detail >= needed_for {
            true => events.can_stay_open(threads),
            false => events.can_open(threads),
        };
        let max_detail = match samples {
            _ if !has_room(switches, PerfDetail::Switches) => PerfDetail::Schedstat,
            Some(samples) if !has_room(samples, PerfDetail::Samples) => PerfDetail::Switches,
            _ => PerfDetail::Samples,
        };
        let sample_events = samples.map_or(0, PerfEventSet::per_thread) as u64;
        Some(PerfLoad { switch_events: switches.per_thread() as u64, sample_events, max_detail })
    }

    /// Has the current source watch the processes, and samples them if the detail calls for that. Whichever of the two
    /// fails on any process is given up for all.
    fn watch_all(&mut self, pids: &[u32]) {
        match pids.iter().try_for_each(|&pid| self.chain.watch(pid)) {
            Ok(()) => self.sample_threads(pids),
            Err(failure) => self.give_up_perf(&failure),
        }
    }

    /// Opens the sampling events of the processes' threads, if the detail calls for them.
    fn sample_threads(&mut self, pids: &[u32]) {
        // With BPF, the samples are of the whole machine instead.
        let is_wanted = !self.has_bpf() && self.detail == PerfDetail::Samples;
        if let Some(samples) = self.sampler.events_mut().filter(|_| is_wanted)
            && let Err(failure) = pids.iter().try_for_each(|&pid| samples.watch_process(pid, self.settings.children))
        {
            self.give_up_samples(&failure);
        }
    }

    /// With BPF, samples come from one timer on each CPU, and a BPF program drops those of other processes. Unlike a
    /// timer for each thread, that adds nothing to a context switch.
    fn sample_machine(&mut self) {
        let filter = self.chain.bpf().and_then(BpfSource::sample_filter);
        let Some((samples, filter)) = self.sampler.events_mut().zip(filter) else { return };
        match samples.watch_machine(filter) {
            Ok(offline) => {
                for cpu in offline {
                    self.cpus.remove_offline(cpu);
                    self.mapped_cpus.remove(&cpu);
                }
            }
            Err(failure) => self.give_up_samples(&failure),
        }
    }

    /// Maps perf's rings and opens its events afresh if the set of CPUs has changed, and returns whether it had. The
    /// first call always does. Once no perf event is in use, none is tried again.
    fn remap_if_cpus_changed(&mut self, tasks: &TracedTasks) -> bool {
        let uses_perf = self.has_samples() || self.chain.perf_mut().is_some_and(|perf| perf.events().is_some());
        if !uses_perf && !self.mapped_cpus.is_empty() {
            return false;
        }
        let cpus = self.cpus.current();
        if cpus == self.mapped_cpus {
            return false;
        }
        self.map_rings(&cpus);
        self.mapped_cpus = cpus;
        if !self.has_bpf() {
            self.watch_all(&tasks.live_pids());
        } else if self.has_begun {
            self.sample_machine();
        }
        true
    }

    fn map_rings(&mut self, cpus: &BTreeSet<u32>) {
        // The old rings must go first, since they count towards the limit on locked memory.
        self.set_events(None, None);
        (self.shortfalls.no_perf, self.shortfalls.short_stacks) = (None, None);
        let has_bpf = self.has_bpf();
        let mut sample_kinds = Vec::new();
        if let Some(period) = self.sampler.period() {
            sample_kinds.push(PerfEventKind::Timer { period, sees_kernel: has_bpf });
            // Without the names of kernel functions, a timer sample doesn't show that it is in a page fault.
            let needs_faults = !has_bpf || self.shortfalls.no_kernel_names.is_some();
            sample_kinds.extend(needs_faults.then_some(PerfEventKind::PageFaults));
        }
        match ring_sizes::map_largest(cpus, &sample_kinds, has_bpf) {
            Ok(rings) => {
                self.set_events(rings.switches, rings.samples);
                self.shortfalls.short_stacks = rings.short_stack.map(Shortfall::short_stacks);
                rings.sample_failure.iter().for_each(|failure| self.give_up_samples(failure));
            }
            Err(failure) => self.give_up_perf(&failure),
        }
    }

    fn set_events(&mut self, switches: Option<PerfEventSet>, samples: Option<PerfEventSet>) {
        if let Some(perf) = self.chain.perf_mut() {
            perf.set_events(switches);
        }
        self.sampler.set_events(samples);
    }

    fn give_up_samples(&mut self, failure: &PerfFailure) {
        debug!("giving up samples: {failure}");
        self.sampler.set_events(None);
        self.shortfalls.short_stacks = None;
        self.shortfalls.no_perf = Some(self.host.without_perf(failure, NO_SAMPLES));
    }

    /// Falls back from perf to schedstat for good, and gives up the samples too.
    fn give_up_perf(&mut self, failure: &PerfFailure) {
        self.set_events(None, None);
        if let SourceChain::WithoutBpf { perf, schedstat } = &mut self.chain {
            schedstat.continue_from(perf.take_schedstat());
        }
        debug!("giving up perf events, so scheduler events come from {}: {failure}", self.chain.current().name());
        self.shortfalls.short_stacks = None;
        self.shortfalls.no_perf = Some(self.host.without_perf(failure, NO_PERF));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::kernel::perf::budget::Activity;
    use crate::kernel::scheduler::Visibility;

    /// Writes each call that it gets to `calls`.
    struct FakeSource<'a> {
        name: &'static str,
        is_active: bool,
        loses_events: bool,
        calls: &'a RefCell<Vec<String>>,
    }

    type FakeChain<'a> = SourceChain<FakeSource<'a>, FakeSource<'a>, FakeSource<'a>>;

    impl<'a> FakeSource<'a> {
        fn new(name: &'static str, calls: &'a RefCell<Vec<String>>) -> Self {
            Self { name, is_active: true, loses_events: false, calls }
        }

        fn log(&self, call: &str) {
            self.calls.borrow_mut().push(format!("{} {call}", self.name));
        }
    }

    impl SchedSource for FakeSource<'_> {
        fn name(&self) -> &'static str {
            self.name
        }

        fn visibility(&self) -> Visibility {
            Visibility { context_switches: false, kernel: false }
        }

        fn is_active(&self) -> bool {
            self.is_active
        }

        fn watch(&mut self, _: u32) -> Result<(), PerfFailure> {
            self.log("watches");
            Ok(())
        }

        fn forget_ended(&mut self, _: &dyn Fn(ThreadId) -> bool) {}

        fn forget_all(&mut self) {
            self.log("forgets");
        }

        fn drain(&mut self, _: &mut DrainContext<'_>) -> bool {
            self.log("drains");
            self.loses_events
        }
    }

    /// Watches a process and drains once. Returns the current source's name, and whether events were lost.
    fn run_round(chain: &mut FakeChain<'_>) -> (&'static str, bool) {
        let (tasks, mut activity, mut batch) = (TracedTasks::new(true), Activity::default(), EventBatch::default());
        chain.watch(1).unwrap();
        let has_lost = chain.drain(&mut DrainContext { tasks: &tasks, activity: &mut activity, batch: &mut batch });
        (chain.current().name(), has_lost)
    }

    #[test]
    fn bpf_needs_no_other_source() {
        let calls = RefCell::default();
        assert_eq!(run_round(&mut FakeChain::Bpf(FakeSource::new("bpf", &calls))), ("bpf", false));
        assert_eq!(calls.take(), ["bpf watches", "bpf drains"]);
    }

    #[test]
    fn schedstat_stands_in_only_while_perf_is_inactive() {
        let calls = RefCell::default();
        let [perf, schedstat] = ["perf", "schedstat"].map(|name| FakeSource::new(name, &calls));
        let mut chain = FakeChain::WithoutBpf { perf, schedstat };
        assert_eq!(run_round(&mut chain), ("perf", false));
        assert_eq!(calls.take(), ["perf watches", "perf drains"]);

        chain.perf_mut().unwrap().is_active = false;
        assert_eq!(run_round(&mut chain), ("schedstat", false));
        assert_eq!(calls.take(), ["schedstat watches", "perf drains", "schedstat drains"]);
        assert_eq!(chain.preferred().name(), "perf");

        chain.perf_mut().unwrap().loses_events = true;
        assert_eq!(run_round(&mut chain), ("schedstat", true));
        assert_eq!(calls.take(), ["schedstat watches", "perf drains", "schedstat forgets", "schedstat drains"]);

        chain.perf_mut().unwrap().is_active = true;
        assert_eq!(run_round(&mut chain), ("perf", true));
        assert_eq!(calls.take(), ["perf watches", "perf drains"]);
    }
}
