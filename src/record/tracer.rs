//! All the images that are being traced, and the recording that they feed.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Options;
use super::causes::Causes;
use super::clock::Clock;
use super::family::Death;
use super::governor::Governor;
use super::image::{Image, Tallies};
use super::library::Library;
use super::selection::Choice;
use super::sink::Sink;
use super::sources::Sources;
use super::triggers::Triggers;
use crate::base::text::note;
use crate::base::units::Nanos;
use crate::format::{self, Call, FunctionId, Start, Summary, Tally};
use crate::process::launch::Ending;
use crate::process::{Control, Process};
use crate::resident::{self, Cleared};
use crate::shm::stacks;

/// How long an image is kept after its last known process, for an orphan that has yet to run a probe.
const GRACE: Nanos = Nanos(300_000_000);
/// A process that does strange things must not flood the terminal.
const MAX_NOTES: usize = 100;
const MAX_MOURNED: usize = 256;

pub struct Tracer {
    pub options: Options,
    pub library: Library,
    pub clock: Clock,
    pub start: Start,
    pub sink: Sink,
    pub sources: Sources,
    pub triggers: Triggers,
    /// None with `--kernel off`.
    pub causes: Option<Causes>,
    /// For a flight recorder to take.
    pub deaths: Vec<Death>,
    /// The processes that died last, so that none is told of twice.
    mourned: VecDeque<u32>,
    pub images: Vec<Image>,
    /// Whether the recorder started the command, so that a new library may be held until it is patched.
    pub is_launch: bool,
    pub has_unchecked_rules: bool,
    /// How many binaries had been planned when memory was last given back.
    pub trimmed_at: usize,
    governor: Governor,
    /// Each with its calls up to then.
    pub retired: HashMap<FunctionId, Tally>,
    /// The calls of the threads and images that have ended.
    finished: Tallies,
    /// The running totals of the summary. Lost calls and CPU time are those of ended images.
    pub totals: Summary,
    notes: HashSet<String>,
}

impl Tracer {
    pub fn new(
        options: Options,
        library: Library,
        clock: Clock,
        start: Start,
        sink: Sink,
        is_launch: bool,
    ) -> std::io::Result<Self> {
        Ok(Self {
            sources: Sources::new()?,
            triggers: Triggers::new(options.selection.rules.clone()),
            causes: None,
            deaths: Vec::new(),
            mourned: VecDeque::new(),
            has_unchecked_rules: !options.selection.rules.is_empty() || options.selection.wishes.all().next().is_some(),
            trimmed_at: 0,
            start,
            governor: Governor::new(options.budget, clock.probe_cost()),
            options,
            library,
            clock,
            sink,
            images: Vec::new(),
            is_launch,
            retired: HashMap::new(),
            finished: Tallies::new(),
            totals: Summary::default(),
            notes: HashSet::new(),
        })
    }

    pub fn note_once(&mut self, message: String) {
        if self.notes.len() < MAX_NOTES && self.notes.insert(message.clone()) {
            note(message);
        }
    }

    /// Reports a failure, unless the process has simply ended.
    pub fn note_failure(&mut self, process: &Process, what: &str, result: anyhow::Result<()>) {
        self.record_holds(process);
        if let Some(error) = result.err().filter(|_| process.is_intact()) {
            self.note_once(format!("can't {what} process {}: {error:#}", process.pid));
        }
    }

    pub fn record_holds(&mut self, process: &Process) {
        for hold in process.take_holds() {
            self.totals.pauses += 1;
            self.totals.longest_pause_ns = self.totals.longest_pause_ns.max(hold.duration);
            self.sink.context().pauses.push(format::Pause {
                pid: process.pid,
                tid: hold.tid,
                start_ns: hold.start,
                duration_ns: hold.duration,
            });
        }
    }

    /// Returns how full the fullest image's rings were, as a part of one ring.
    pub fn drain(&mut self) -> f64 {
        let mut fullest = 0.0f64;
        for image in &mut self.images {
            image.beat(&self.clock);
            let taken = image.drain(&self.clock, &self.library, &mut self.sink, false);
            fullest = fullest.max(taken as f64 / image.shared.layout.ring_records.min(1 << 17) as f64);
        }
        if let Some(image) = self.images.first_mut() {
            image.family.glance();
        }
        self.gather_causes();
        fullest
    }

    pub fn is_short_of_stacks(&self) -> bool {
        self.images.iter().any(|image| stacks::are_full(&image.shared))
    }

    /// Sees which threads, processes and images have ended. Returns how long until the next time.
    pub fn sweep(&mut self) -> Duration {
        let mut departed = Vec::new();
        self.collect_threads();
        for image in &mut self.images {
            departed.extend(image.family.take_departed());
            if image.family.is_extinct() && image.extinct_since.is_none() {
                image.family.find_forks();
            }
            image.extinct_since = image.family.is_extinct().then(|| image.extinct_since.unwrap_or_else(Nanos::now));
        }
        let is_over = |image: &mut Image| image.extinct_since.is_some_and(|since| Nanos::now() - since > GRACE);
        for mut image in self.images.extract_if(.., is_over).collect::<Vec<_>>() {
            self.remember_calls(&mut image);
            self.close(image);
        }
        for process in departed {
            self.record_holds(&process);
            if self.options.children && process.is_running() {
                self.follow_late(process.pid);
            }
        }
        if let Some(causes) = &mut self.causes {
            causes.kernel.follow(self.images.iter().flat_map(|image| image.family.members_threads()).collect());
        }
        for Image { spaces: (_, later), family, .. } in &mut self.images {
            later.retain(|&pid, _| family.has_had(pid));
        }
        // Looking at a thread takes some microseconds.
        let threads: usize = self.images.iter().map(|image| image.family.threads.len()).sum();
        Duration::from_millis(100).max(Duration::from_millis(2) * threads as u32).min(Duration::from_secs(2))
    }

    /// Sees which threads have ended.
    pub fn collect_threads(&mut self) {
        (0..self.images.len()).for_each(|image| self.collect_threads_of(image));
    }

    fn collect_threads_of(&mut self, image: usize) {
        let image = &mut self.images[image];
        image.family.count_cpu();
        let deaths = image.collect_threads(&self.clock, &self.library, &mut self.sink, &mut self.finished, false);
        deaths.into_iter().for_each(|death| self.mourn(death));
    }

    fn mourn(&mut self, death: Death) {
        if !self.mourned.contains(&death.pid) {
            self.mourned.truncate(MAX_MOURNED - 1);
            self.mourned.push_front(death.pid);
            self.deaths.push(death);
        }
    }

    /// Reads what `/proc` still has of a child that has ended.
    pub fn last_look(&mut self, pid: u32, ending: Ending) {
        for image in 0..self.images.len() {
            if self.images[image].family.processes().iter().any(|process| process.pid == pid) {
                self.collect_threads_of(image);
                if ending.signal.is_some() && self.images[image].shared.layout.is_flight {
                    self.mourn(Death { pid, last_seen: Nanos::now(), signal: ending.signal });
                }
            }
        }
        self.deaths.retain_mut(|death| {
            death.signal = death.signal.or(ending.signal.filter(|_| death.pid == pid));
            death.pid != pid || ending.status > 128
        });
    }

    /// Moves what the rings of an image hold to a flight recorder's memory, before they go.
    fn remember_calls(&mut self, image: &mut Image) {
        if let Sink::Memory(history) = &mut self.sink {
            let mut calls = Vec::new();
            let whole_from = image.add_recent_calls(&self.clock, Nanos(0), &mut calls);
            history.forgotten = history.forgotten.max(whole_from.unwrap_or_default());
            calls.sort_by_key(Call::ended);
            calls.into_iter().for_each(|call| history.push(call));
            image
                .recent_messages(&self.clock, &self.library, history.needed_from)
                .into_iter()
                .for_each(|event| history.tell(event));
        }
    }

    pub fn live_processes(&self) -> Vec<Arc<Process>> {
        self.images.iter().flat_map(|image| image.family.processes()).filter(|process| process.is_intact()).collect()
    }

    fn close(&mut self, mut image: Image) {
        image.drain_fully(&self.clock, &self.library, &mut self.sink, true);
        image.collect_threads(&self.clock, &self.library, &mut self.sink, &mut self.finished, true);
        image.add_histograms(&self.clock, &mut self.finished, |_| true);
        self.count_calls(&mut image);
        self.totals.lost_calls = self.totals.lost_calls.saturating_add(image.lost_calls());
        self.totals.lost_events = self.totals.lost_events.saturating_add(image.lost_notes());
        self.totals.cpu_ns += image.family.cpu;
        self.totals.lost_hits = self.totals.lost_hits.saturating_add(image.lost_hits());
        image.add_maps(&mut self.totals.bpf);
    }

    fn count_calls(&mut self, image: &mut Image) {
        image.new_calls(|function, calls, total| self.governor.observe(function, calls, self.clock.nanos(total)));
    }

    /// Brings the count of calls up to date, and returns the CPU time that goes with it.
    fn take_stock(&mut self) -> Nanos {
        let mut images = std::mem::take(&mut self.images);
        for image in &mut images {
            image.family.count_cpu();
            self.count_calls(image);
        }
        self.images = images;
        self.causes.iter_mut().for_each(|causes| self.governor.events_cost(causes.kernel.cost()));
        self.totals.cpu_ns + self.images.iter().map(|image| image.family.cpu).sum()
    }

    /// Retires functions if the probes are over the budget, and returns whether it did. A function
    /// that is retired already comes up again while some forked child still has it patched.
    pub fn govern(&mut self) -> bool {
        let cpu = self.take_stock();
        let may_retire = |function| {
            self.library.locate(function).is_some_and(|(binary, index)| {
                let function = &binary.functions[index];
                let is_asked_for = binary.choices[index] == Choice::Named || binary.orders.needs(index, function);
                !is_asked_for && function.wait.is_none() && function.role.is_none()
            })
        };
        let chosen: HashSet<FunctionId> = self.governor.decide(cpu, may_retire).into_iter().collect();
        if chosen.is_empty() {
            return false;
        }
        let (now, mut tallies) = (self.clock.now(), self.tallies(|function| chosen.contains(&function)));
        for &function in &chosen {
            self.retired
                .entry(function)
                .or_insert_with(|| Tally { retired: true, ..tallies.remove(&function).unwrap_or_default() });
        }
        for index in 0..self.images.len() {
            if !self.images[index].retire(&chosen, now) {
                continue;
            }
            self.images[index].family.find_forks();
            for process in self.images[index].family.processes() {
                let image = &self.images[index];
                let is_chosen = |probe| image.function(probe).is_some_and(|function| chosen.contains(&function));
                let result =
                    Control::running(&process).and_then(|mut control| image.resident.undo(&mut control, is_chosen));
                self.note_failure(&process, "retire functions in", result);
                self.drain();
            }
        }
        true
    }

    pub fn tallies(&self, is_wanted: impl Fn(FunctionId) -> bool + Copy) -> Tallies {
        let wanted = |(&function, tally): (&FunctionId, &Tally)| is_wanted(function).then(|| (function, tally.clone()));
        let mut tallies: Tallies = self.finished.iter().filter_map(wanted).collect();
        for image in &self.images {
            image.add_histograms(&self.clock, &mut tallies, is_wanted);
            image.add_open_calls(&self.clock, &mut tallies, is_wanted);
        }
        tallies.extend(self.retired.iter().filter_map(wanted));
        tallies
    }

    pub fn summary(&mut self) -> Summary {
        let cpu_ns = self.take_stock();
        let mut summary = Summary {
            lost_events: self.images.iter().map(Image::lost_notes).fold(self.totals.lost_events, u64::saturating_add),
            functions: self.tallies(|_| true).into_iter().filter(|(_, tally)| tally.calls() > 0).collect(),
            time_ns: self.clock.time(self.clock.now()),
            lost_calls: self.images.iter().map(Image::lost_calls).fold(self.totals.lost_calls, u64::saturating_add),
            lost_hits: self.images.iter().map(Image::lost_hits).fold(self.totals.lost_hits, u64::saturating_add),
            cpu_ns,
            probes_ns: self.governor.estimate(cpu_ns),
            ..self.totals.clone()
        };
        self.causes.iter().for_each(|causes| causes.add_to(&mut summary));
        self.images.iter().for_each(|image| image.add_maps(&mut summary.bpf));
        summary
    }

    /// Restores every process, and takes the last of their calls. Returns whether all were restored.
    pub fn stop(&mut self) -> bool {
        let mut is_clean = true;
        self.collect_threads();
        let mut images = std::mem::take(&mut self.images);
        for image in &mut images {
            // Until no process is left that was forked before its parent was restored.
            let mut restored = HashSet::new();
            loop {
                image.family.find_forks();
                let fresh: Vec<_> =
                    image.family.processes().into_iter().filter(|process| restored.insert(process.pid)).collect();
                if fresh.is_empty() {
                    break;
                }
                for process in fresh {
                    // A thread that waits at a gate would keep the stubs in use.
                    crate::shm::gates::beat(&image.shared, Default::default());
                    is_clean &= self.restore(&process);
                }
            }
        }
        self.images = images;
        self.settle_causes().into_iter().for_each(|event| self.sink.tell(&self.library, event));
        std::mem::take(&mut self.images).into_iter().for_each(|image| self.close(image));
        is_clean
    }

    fn restore(&mut self, process: &Process) -> bool {
        let result = Control::running(process).and_then(|mut control| resident::clear(&mut control));
        self.record_holds(process);
        let pid = process.pid;
        match result {
            _ if !process.is_intact() => {}
            Ok(Cleared::NothingFound | Cleared::Freed) => {}
            Ok(Cleared::Restored) => self.note_once(format!("process {pid} has its code back; slowcall's memory could not be unmapped yet, which `slowcall detach {pid}` tries again")),
            Err(error) => {
                note(format!("process {pid} is still patched, and runs on: {error:#}; `slowcall detach {pid}` restores it"));
                return false;
            }
        }
        true
    }
}
