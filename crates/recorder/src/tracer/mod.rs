//! The state of a running recorder, which the event loop and the patcher share under one lock.
//!
//! Each part of the [`Tracer`] has one job and keeps its state private. The tracer's own methods are the steps that
//! take several parts.
//!
//! | Part | Job |
//! |---|---|
//! | [`Targets`] | the traced images and their processes |
//! | [`Collectors`] | the kernel's events, and what else explains the calls |
//! | [`Triggers`], [`OverheadControl`] | the policy: which calls fire a rule, and which functions are light or retired |
//! | [`BinaryRegistry`] | the binaries, and the ids of their functions |
//! | [`TraceOutput`] | the recording, or a flight recorder's history |
//! | [`Backlog`], [`GateReader`] | the work for the patcher |
//! | [`RunTotals`], [`Crashes`], [`Warnings`] | what has happened so far |

pub mod backlog;
mod collectors;
mod crashes;
mod gates;
mod output;
mod restore;
mod targets;
mod totals;
mod warnings;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slowcall_format::base::log::LogError;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, Event, FunctionId, Start, Summary};
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::plan::Skip;
use tracing::debug;

use backlog::Backlog;
use collectors::Collectors;
use crashes::Crashes;
use gates::GateReader;
use output::TraceOutput;
use targets::Targets;
use totals::RunTotals;
use warnings::Warnings;

use crate::binaries::registry::BinaryRegistry;
use crate::clock::Clock;
use crate::image::fork_group::Crash;
use crate::image::light::Ticker;
use crate::image::{Image, ImageId, StatsByFunction};
use crate::install::{StubSwitches, SwitchPosition};
use crate::kernel::KernelCollector;
use crate::launch::child::ChildExit;
use crate::options::{Options, Timing};
use crate::output::sink::RecordingSink;
use crate::policy::costs::{OtherCosts, ProbeCosts};
use crate::policy::overhead::OverheadControl;
use crate::policy::task_hooks::TaskHookBudget;
use crate::policy::triggers::Triggers;
use crate::process::{PauseInterval, Process};
use crate::shm::stacks::UntimedReason;
use crate::sys::priority::{give_way, giving_way};
use crate::sys::procfs;

const REQUEST_MARKS: [&str; 2] = ["slowcall:request__begin", "slowcall:subrequest__begin"];
/// A binary with more code than this has its unwind tables read in advance.
const LARGE_CODE: u64 = 16 << 20;
/// A running recorder warns of its overhead only after this long, when its start no longer weighs.
const WARM_UP: Nanos = Nanos(10_000_000_000);

pub struct Tracer {
    pub targets: Targets,
    pub collectors: Collectors,
    pub triggers: Triggers,
    pub registry: BinaryRegistry,
    pub output: TraceOutput,
    pub backlog: Backlog,
    pub crashes: Crashes,
    pub warnings: Warnings,
    pub clock: Clock,
    options: Options,
    overhead: OverheadControl,
    task_hooks: TaskHookBudget,
    /// None if the event loop gives the light probes their ticks.
    ticker: Option<Ticker>,
    gate_reader: GateReader,
    totals: RunTotals,
    /// How many of the registry's binaries [`Self::learn_binaries`] has seen.
    known_binaries: usize,
}

/// Starting, and what the patcher reports.
impl Tracer {
    pub fn new(
        options: Options,
        registry: BinaryRegistry,
        clock: Clock,
        start: Start,
        sink: RecordingSink,
    ) -> std::io::Result<Self> {
        Ok(Self {
            output: TraceOutput::new(start, sink)?,
            triggers: Triggers::new(options.selection.rules.clone()),
            collectors: Collectors::default(),
            backlog: Backlog::default(),
            crashes: Crashes::default(),
            warnings: Warnings::default(),
            gate_reader: GateReader::new(&clock, options.is_exact()),
            targets: Targets::new(),
            overhead: OverheadControl::new(&options, ProbeCosts::measure(&clock)),
            ticker: options
                .tick_period()
                .filter(|_| options.timing == Timing::Light)
                .map(|period| Ticker::start(period.into(), clock.clone()))
                .transpose()?,
            task_hooks: TaskHookBudget::default(),
            totals: RunTotals::default(),
            known_binaries: 0,
            options,
            registry,
            clock,
        })
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Adds the kernel as a source of events and symbols.
    pub fn use_kernel(&mut self, kernel: KernelCollector) {
        self.registry.set_kernel_symbols(kernel.symbols());
        self.triggers.watch_requests();
        self.collectors = Collectors::new(kernel, self.options.children);
    }

    /// To be called once the first processes are patched.
    pub fn begin(&mut self) {
        self.totals.begin();
        let inherited = self.collectors.begin(&mut self.targets, &self.registry);
        inherited.into_iter().for_each(|event| self.output.sink().push_event(&self.registry, event));
    }

    /// Takes in the binaries that have been added to the registry since the last time.
    pub fn learn_binaries(&mut self) {
        let known = std::mem::replace(&mut self.known_binaries, self.registry.binaries.len());
        let fresh = &self.registry.binaries[known..];
        fresh.iter().for_each(|binary| self.triggers.watch_functions_of(binary));
        if fresh.iter().flat_map(|binary| &binary.actions.tracepoints).any(|name| REQUEST_MARKS.contains(&&**name)) {
            self.collectors.list_all_exchanges();
        }
        // Reading a large binary's unwind tables at its first sample would keep the event loop from the rings.
        for binary in fresh.iter().filter(|binary| self.collectors.is_enabled() && binary.code_size() > LARGE_CODE) {
            let binary = Arc::clone(binary);
            let read = move || binary.unwind_info().is_some();
            std::thread::Builder::new().spawn(read).or_log("start a thread to read unwind tables");
        }
        for binary in fresh {
            for shortfall in binary.shortfall.iter().chain(&binary.runtimes.notes) {
                self.warnings.report_shortfall(format!("{} {shortfall}", binary.name));
            }
        }
    }

    pub fn add_image(&mut self, image: Image) {
        self.ticker.iter().for_each(|ticker| image.take_ticks_from(ticker));
        self.targets.add(image);
    }

    /// Takes the switches of a function's new stubs, and puts them in the position that the function has.
    pub fn connect_switches(&mut self, image: ImageId, probe: ProbeId, switches: StubSwitches) {
        let Some(image) = self.targets.image(image) else { return };
        let Some(function) = image.function(probe) else { return };
        let position = self.overhead.position(&self.registry, function, self.triggers.watches(function));
        // Whole milliseconds take less room in a summary.
        let from = Nanos((Nanos::now() - self.output.start().time_ns).0.next_multiple_of(1_000_000));
        image.connect(probe, switches, position, from, &self.clock);
    }

    /// Records that a function could not be patched in some process.
    pub fn record_skip(&mut self, image: ImageId, probe: ProbeId, skip: Skip) {
        let Some(image) = self.targets.image(image) else { return };
        image.switchboard.never_announce(probe);
        if let Some(function) = image.function(probe) {
            debug!("skipping {} in {}: {skip}", self.registry.name(function), image.id);
            self.output.sink().skip(&self.registry, function, skip);
        }
    }

    /// Records the pauses that the process has had since the last time, and returns how long they were.
    pub fn record_pauses_of(&mut self, process: &Process) -> Nanos {
        self.record_pauses(process.pid, process.take_pauses())
    }

    /// Returns how long the pauses were. A time that lies in several counts once.
    pub fn record_pauses(&mut self, pid: u32, mut pauses: Vec<PauseInterval>) -> Nanos {
        pauses.sort_by_key(|pause| pause.start);
        self.output.add_pauses(pid, &pauses);
        self.totals.add_pauses(&pauses)
    }

    /// Records the pause at a program's start. The process was in no image then, so that time is added as traced time.
    pub fn record_startup_pause(&mut self, pid: u32, pause: PauseInterval) {
        let paused = self.record_pauses(pid, vec![pause]);
        self.totals.add_traced_time(paused);
    }
}

/// The steps of the event loop.
impl Tracer {
    /// Hands the patcher what threads have left at the gates. Returns whether any thread is waiting at one.
    pub fn read_gates(&mut self) -> bool {
        self.gate_reader.read(self.targets.images_mut(), &self.clock, &mut self.backlog)
    }

    /// Shows the probes that the recorder lives, gives the light ones a tick, and looks for overdue calls. Returns whether
    /// there are any.
    pub fn watch(&mut self) -> bool {
        for image in self.targets.images() {
            image.heartbeat(&self.clock);
            if self.ticker.is_none() {
                image.tick(&self.clock);
            }
        }
        let events = self.collectors.scan(&mut self.targets, &self.clock, &self.registry);
        events.into_iter().for_each(|event| self.output.sink().push_event(&self.registry, event));
        self.collectors.is_any_overdue()
    }

    /// Drains the rings, and collects events if that is due. Returns how full the fullest image's rings were, as a
    /// share of one ring.
    pub fn drain(&mut self) -> f64 {
        let fullest = self.targets.drain(&self.clock, &self.registry, self.output.sink());
        if self.collectors.is_due() {
            self.collect_events();
        }
        // A wait ring fills at an even pace, so it may get fuller than a call ring before the loop hurries.
        fullest.max(self.collectors.take_fullest() / 4.0)
    }

    pub fn collect_events(&mut self) {
        let Self { collectors, targets, clock, registry, backlog, triggers, totals, output, warnings, .. } = self;
        let cpu = totals.cpu_time(targets.images());
        let events = collectors.collect(targets, clock, registry, triggers, backlog, cpu);
        output.sink().context().tasks.extend(collectors.new_task_names(&events, registry));
        collectors.take_notes().into_iter().for_each(|note| warnings.report_shortfall(note));
        giving_way(events, 8).for_each(|event| output.sink().push_event(registry, event));
    }

    /// Brings the events up to now, and returns the waits and the requests that aren't over.
    pub fn catch_up_events(&mut self) -> Vec<Event> {
        self.collectors.catch_up();
        self.collect_events();
        let mut unfinished = self.collectors.unfinished_waits();
        // Once more, for a wait that has ended just now, and for the wait records that are held back for a round.
        self.collect_events();
        unfinished.extend(self.collectors.unfinished_exchanges());
        unfinished.extend(self.collectors.unfinished_tasks(&mut self.targets, &self.clock, &unfinished));
        self.output.sink().context().tasks.extend(self.collectors.new_task_names(&unfinished, &self.registry));
        unfinished
    }

    /// Finds the threads, processes and images that have ended. Returns how long until the next sweep is due.
    pub fn sweep(&mut self) -> Duration {
        self.reap_threads();
        self.report_untimed_threads();
        let departed = self.targets.take_departed();
        for mut image in self.targets.take_extinct() {
            debug!("{} has no process left", image.id);
            self.output.keep_in_history(&mut image, &self.clock, &self.registry);
            self.close(image);
        }
        for process in departed {
            self.record_pauses_of(&process);
            let has_execed = process.is_running();
            debug!("process {} has {}", process.pid, if has_execed { "become another program" } else { "ended" });
            if has_execed && self.options.children {
                self.backlog.follow(process.pid, Duration::ZERO);
            }
        }
        self.collectors.follow_threads(&self.targets);
        self.targets.prune_address_spaces();
        // Polling a thread takes some microseconds.
        (Duration::from_millis(2) * self.targets.thread_count() as u32)
            .clamp(Duration::from_millis(100), Duration::from_secs(2))
    }

    /// Records the open calls of the threads that have ended.
    pub fn reap_threads(&mut self) {
        (0..self.targets.images().len()).for_each(|index| self.reap_threads_of(index));
    }

    fn reap_threads_of(&mut self, index: usize) {
        let image = &mut self.targets.images_mut()[index];
        image.fork_group.update_times();
        let crashes =
            image.reap_threads(&self.clock, &self.registry, self.output.sink(), self.totals.finished_calls_mut());
        crashes.into_iter().for_each(|crash| self.crashes.report(crash));
    }

    fn report_untimed_threads(&mut self) {
        for reason in self.targets.untimed_threads() {
            let why = match reason {
                UntimedReason::Clockless => "strict seccomp or PR_SET_TSC forbids them to read the clock",
                UntimedReason::Indistinct => {
                    "they share their thread-local storage, and a seccomp filter may forbid gettid"
                }
            };
            self.warnings.report_shortfall(format!("some threads' calls are counted and not timed, because {why}"));
        }
    }

    /// Reads what `/proc` still has of the launched command, which has ended and has not been reaped yet.
    pub fn record_exit(&mut self, pid: u32, exit: ChildExit) {
        debug!("the command, process {pid}, has ended with status {}", exit.status);
        for index in 0..self.targets.images().len() {
            if self.targets.images()[index].fork_group.is_member(pid) {
                self.reap_threads_of(index);
                if exit.signal.is_some() && self.targets.images()[index].shared.layout.is_flight {
                    self.crashes.report(Crash { pid, last_seen: Nanos::now(), signal: exit.signal });
                }
            }
        }
        self.crashes.apply_exit_status(pid, exit);
    }

    /// Whether any process is traced, or is yet to be. Before it says no, it searches for more.
    pub fn is_any_left(&mut self) -> bool {
        let is_any_known = |tracer: &Self| {
            let is_alive = |pid| procfs::live_state(&procfs::process_dir(pid)).is_some();
            tracer.targets.is_any_alive() || tracer.backlog.followed().any(is_alive)
        };
        is_any_known(self) || {
            self.sweep();
            self.read_gates();
            self.collect_events();
            is_any_known(self)
        }
    }
}

/// Carrying out the policy.
impl Tracer {
    /// Makes functions light or retires them if the probes are over the budget, and does the reverse if they are well within
    /// it. Returns whether it did either. `is_burst` says that samples have found the probes far over the budget just now.
    pub fn govern(&mut self, is_burst: bool) -> bool {
        let (cpu, now) = (self.update_usage(), Nanos::now());
        if self.options.budget.is_some() && self.collectors.is_enabled() && self.task_hooks.are_too_costly(cpu) {
            self.registry.binaries.iter().for_each(|binary| binary.runtimes.give_up_tasks());
            self.targets.images().iter().for_each(Image::stop_following_goroutines);
            self.collectors.forget_tasks();
            self.warnings.report_shortfall(
                "tasks switch too often for the budget, so only threads are followed; --budget off follows them".into(),
            );
        }
        self.finish_retiring();
        let can_be_light = |function| {
            give_way();
            self.targets.can_be_light(function)
        };
        let Some(changes) = self.overhead.decide(&self.registry, cpu, now, is_burst, can_be_light) else {
            return false;
        };
        self.targets.switch(changes.iter().copied(), &self.clock);
        if now - self.output.start().time_ns > WARM_UP && !self.overhead.has_warned() {
            let totals = self.totals.so_far(self.targets.images(), cpu, self.overhead.estimate(cpu));
            self.overhead.warn_of_excess(&self.registry, &totals, "so far is");
        }
        !changes.is_empty()
    }

    /// Switches wholly off the retired functions whose last calls have had time to end.
    pub fn finish_retiring(&mut self) {
        if !self.overhead.closing().is_empty() {
            let stats = self.call_stats(|function| self.overhead.closing().contains(&function));
            let closed = self.overhead.finish_closing(stats, Nanos::now(), self.output.start().time_ns);
            self.targets.switch(closed.into_iter().map(|function| (function, SwitchPosition::Off)), &self.clock);
        }
    }

    /// Has the patcher remove the jumps of the functions that cost too much even though they are off.
    pub fn remove_hottest_jumps(&mut self) {
        let removals = self.overhead.take_removals(Nanos::now());
        if !removals.is_empty() {
            self.backlog.remove_jumps(removals);
        }
    }

    /// Warns if the overhead of the whole run was over the budget.
    pub fn warn_of_excess(&mut self, summary: &Summary) {
        self.overhead.warn_of_excess(&self.registry, summary, "was");
    }

    /// Gives the probes the limit of each function that a rule names.
    pub fn publish_limits(&self) {
        self.triggers.watched().for_each(|function| self.publish_limit(function));
    }

    pub fn publish_limit(&self, function: FunctionId) {
        self.targets.set_limit(function, self.triggers.limit(function).map(|limit| self.clock.ticks(limit)));
    }

    /// Moves the limits that rules give as percentiles to where the histograms now have them.
    pub fn update_percentile_limits(&mut self) {
        if self.triggers.has_percentiles() {
            let mut stats = self.call_stats(|function| self.triggers.watches(function));
            if self.triggers.has_latencies() {
                self.collectors.add_latencies(&mut stats);
            }
            self.triggers.update_limits(&stats);
            self.publish_limits();
        }
    }

    /// The calls, and the kernel's latencies, that went over their limits since the last time.
    pub fn take_alarms(&mut self) -> Vec<Call> {
        let of_probes = self.targets.images_mut().iter_mut().flat_map(|image| image.take_alarms(&self.clock));
        of_probes.chain(self.collectors.take_alarms()).collect()
    }
}

/// Statistics, and stopping.
impl Tracer {
    /// Brings the counts of calls up to date, and returns the traced processes' CPU time that goes with them.
    fn update_usage(&mut self) -> Nanos {
        for image in self.targets.images_mut() {
            image.fork_group.update_times();
            self.task_hooks
                .observe_goroutines(image.lanes.as_mut().map_or(0, |lanes| lanes.take_changes(&image.shared)));
            image.probes.take_new_calls(&image.shared, &self.clock, |function, new| {
                self.overhead.observe(function, new);
                self.task_hooks.observe(&self.registry, function, new.exact);
            });
        }
        self.overhead.set_other_costs(OtherCosts {
            events: self.collectors.kernel_cost(),
            hooks: self.overhead.costs().of_socket_calls(self.collectors.socket_calls())
                + self.overhead.costs().of_state_changes(self.task_hooks.goroutine_changes),
            forks: self.overhead.costs().of_forks(self.totals.forks(self.targets.images())),
            paused: self.totals.paused_time(),
            recorder: self.totals.recorder_time(),
            sampled: self.collectors.sampled_time(),
        });
        // Only the samples see the processes that end before they are found.
        self.totals.cpu_time(self.targets.images()).max(self.collectors.sampled_time().at_least())
    }

    /// The wanted functions' statistics since tracing began.
    pub fn call_stats(&self, is_wanted: impl Fn(FunctionId) -> bool + Copy) -> StatsByFunction {
        let mut stats = self.totals.finished_calls(is_wanted);
        self.targets.images().iter().for_each(|image| image.add_stats(&self.clock, &mut stats, is_wanted));
        self.overhead.apply_retirements(&mut stats, is_wanted);
        stats
    }

    pub fn summary(&mut self) -> Summary {
        let cpu = self.update_usage();
        let mut summary = Summary {
            functions: self.call_stats(|_| true).into_iter().filter(|(_, stats)| stats.calls() > 0).collect(),
            time_ns: self.clock.time(self.clock.now()),
            shortfalls: self.warnings.shortfalls().to_vec(),
            ..self.totals.so_far(self.targets.images(), cpu, self.overhead.estimate(cpu))
        };
        self.targets.images().iter().for_each(|image| totals::add_losses_and_maps(&mut summary, image));
        self.collectors.add_to(&mut summary);
        summary
    }

    /// Takes the last of an image's calls, and adds it to the totals.
    fn close(&mut self, mut image: Image) {
        let observe = |function, new| self.overhead.observe(function, new);
        image.close(&self.clock, &self.registry, self.output.sink(), self.totals.finished_calls_mut(), observe);
        self.totals.add_closed(&image);
    }

    /// Ends the tracing at once by the probes' switches, then restores every process and takes the last of the calls.
    /// Returns whether all processes were restored.
    pub fn stop(&mut self) -> bool {
        let began = Instant::now();
        self.reap_threads();
        self.report_untimed_threads();
        self.targets.images_mut().iter_mut().for_each(Image::shut_down);
        debug!("stopping: all probes are off");
        let (mut is_all_restored, mut handled) = (true, HashSet::new());
        // Repeat until no process is left that was forked before its parent was restored.
        loop {
            self.targets.find_all_forks();
            let mut fresh = self.targets.live_processes();
            fresh.retain(|process| handled.insert(process.pid));
            if fresh.is_empty() {
                break;
            }
            debug!("stopping: restoring {}", counted(fresh.len() as u64, "process"));
            for (process, result) in restore::restore_all(&fresh) {
                self.record_pauses_of(process);
                is_all_restored &= restore::report(process, result, &mut self.warnings);
            }
        }
        self.catch_up_events().into_iter().for_each(|event| self.output.sink().push_event(&self.registry, event));
        for image in self.targets.take_all() {
            let shared = image.shared.clone();
            self.close(image);
            // No probe runs any more, so a process that has had to keep the memory needs none of its pages.
            shared.release().or_log("free the shared memory");
        }
        debug!("stopping: the last calls and events are read, after {}", Nanos::from(began.elapsed()));
        is_all_restored
    }
}
