//! What the kernel knows of the traced threads, by the best means that it allows: BPF, or else perf
//! events, or else the counters in `/proc`.

mod bpf;
mod counters;
mod fallback;
pub mod objects;
mod perf;
mod quota;
mod samples;
mod schedstat;
mod switches;
mod symbols;
mod thinning;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

pub use symbols::Symbols;

use crate::base::latency::Latency;
use crate::base::units::{Nanos, Share};
use crate::format::{Cover, Event, Frame, Tally, ThreadId, What};
use crate::process::{procfs, rights};
use bpf::Bpf;
use counters::Counters;
use perf::Kind;
use quota::Quotas;
use schedstat::Schedstat;
use switches::Switches;
use thinning::{Detail, Thinning};

/// A shorter time off the CPU goes only into histograms and sums.
pub const SHORTEST_LISTED: Nanos = Nanos(50_000);
/// With more CPUs, each gets a smaller ring of samples.
const FEW_CPUS: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Between two timer samples.
    pub period: Option<Nanos>,
    pub children: bool,
    pub budget: Option<Share>,
    /// Whether a rule needs each slow block I/O.
    pub lists_io: bool,
}

#[derive(Default)]
pub struct Batch {
    pub events: Vec<Event>,
    /// Who submitted each, when, and how long it took.
    pub block_io: Vec<(ThreadId, Nanos, Nanos)>,
}

/// A thread's stack as the kernel copied it.
pub struct UserStack<'a> {
    pub pid: u32,
    pub time: Nanos,
    /// `rip`, `rsp` and `rbp`.
    pub registers: [u64; 3],
    /// From `rsp` on.
    pub bytes: &'a [u8],
}

pub struct Kernel {
    settings: Settings,
    bpf: Option<Bpf>,
    /// Perf's records of switches, which stand in for BPF.
    switch_records: Option<Counters>,
    samples: Option<Counters>,
    /// Samples, each with the addresses of its frames in the kernel.
    unnamed: Vec<(Event, Vec<u64>)>,
    has_lost_samples: bool,
    /// What the perf events are open for.
    detail: Detail,
    switches: Switches,
    schedstat: Schedstat,
    /// The living traced threads, and the next one whose counters are to be read.
    threads: (Vec<ThreadId>, usize),
    quotas: Quotas,
    thinning: Thinning,
    clock_offset: i64,
    /// Up to when the events have been taken.
    drained_at: Nanos,
    bpf_lost: u64,
    other_lost: u64,
    lost_before: u64,
    /// Whether BPF had lost events when it was last asked.
    is_losing: bool,
    /// Why BPF and perf events aren't used, where they aren't.
    refusals: (Option<String>, Option<String>),
}

fn load_bpf(settings: &Settings) -> Result<Bpf, String> {
    rights::try_bpf().map_err(|_| String::new())?;
    Bpf::load(settings).map_err(|error| format!("{error:#}").lines().next().unwrap_or_default().into())
}

impl Kernel {
    /// Takes some tenths of a second if BPF is allowed.
    pub fn open(settings: Settings) -> Self {
        let (bpf, bpf_refusal) = load_bpf(&settings).map_or_else(|why| (None, Some(why)), |bpf| (Some(bpf), None));
        let timer = settings.period.map(|period| Kind::Timer { period, sees_kernel: bpf.is_some() });
        let switch_records = bpf.is_none().then(|| Counters::new(vec![Kind::Switches], 256 << 10, 0)).transpose();
        let samples = timer.map(|timer| match bpf {
            Some(_) => {
                Counters::new(vec![timer], if procfs::cpu_count() > FEW_CPUS { 512 << 10 } else { 2 << 20 }, 16 << 10)
            }
            None => Counters::new(vec![timer, Kind::Faults], 512 << 10, 8 << 10),
        });
        let (switch_records, samples, perf_refusal) = match (switch_records, samples.transpose()) {
            (Ok(switch_records), Ok(samples)) => (switch_records, samples, None),
            (Err(error), _) | (_, Err(error)) => (None, None, Some(error.to_string())),
        };
        Self {
            settings,
            switch_records,
            samples,
            unnamed: Vec::new(),
            has_lost_samples: false,
            detail: Detail::Samples,
            switches: Switches::default(),
            schedstat: Schedstat::default(),
            threads: Default::default(),
            quotas: Quotas::new(&procfs::text("/proc/self/mountinfo").unwrap_or_default()),
            thinning: Thinning::new(settings.budget),
            bpf,
            clock_offset: procfs::monotonic_offset(Path::new("/proc/self")),
            drained_at: Nanos::now(),
            bpf_lost: 0,
            other_lost: 0,
            lost_before: 0,
            is_losing: false,
            refusals: (bpf_refusal, perf_refusal),
        }
    }

    pub fn has_bpf(&self) -> bool {
        self.bpf.is_some()
    }

    pub fn has_samples(&self) -> bool {
        self.samples.is_some()
    }

    pub fn symbols(&self) -> Option<Symbols> {
        self.bpf.as_ref().map(|bpf| bpf.resolver.symbols.clone())
    }

    /// What is missing, and how to get it.
    pub fn shortfall(&self) -> Option<String> {
        const ROOT: &str = "run slowcall with sudo, or in a container with --cap-add BPF --cap-add PERFMON";
        const WITH_BPF: &str = "time in the kernel, block I/O and other programs on the CPU";
        Some(match &self.refusals {
            (None, None) => return None,
            (None, Some(perf)) => {
                format!("no samples, because perf events are refused ({perf}); allow perf_event_open")
            }
            (Some(bpf), None) if bpf.is_empty() => {
                format!("BPF is not allowed, so {WITH_BPF} are not measured; to add them, {ROOT}")
            }
            (Some(bpf), None) => {
                format!("BPF can't be used ({bpf}), so {WITH_BPF} are not measured; it takes Linux 5.15 with BTF")
            }
            (Some(_), Some(perf)) => format!(
                "neither BPF nor perf events can be used ({perf}), so there are no samples and causes are inferred from /proc; {ROOT}, or set kernel.perf_event_paranoid=2"
            ),
        })
    }

    /// Takes in a process, and those that it starts from now on.
    pub fn watch(&mut self, pid: u32) {
        if let Some(bpf) = &mut self.bpf {
            return self.other_lost += u64::from(bpf.watch(pid).is_err());
        }
        self.open_counters(&[pid]);
    }

    /// For when tracing is on. What was lost before that doesn't count.
    pub fn begin(&mut self) {
        self.bpf.iter_mut().for_each(|bpf| bpf.resolver.prepare());
        // A timer for each CPU costs a thread nothing when it sleeps, as a timer of its own would.
        if let Some((samples, filter)) = self.samples.as_mut().zip(self.bpf.as_ref().and_then(Bpf::sample_filter))
            && let Err(error) = samples.watch_machine(filter)
        {
            (self.samples, self.refusals.1) = (None, Some(error.to_string()));
        }
        (self.lost_before, self.thinning) = (self.lost(), Thinning::new(self.settings.budget));
    }

    /// Is told now and then which threads live.
    pub fn follow(&mut self, threads: Vec<ThreadId>) {
        let living: HashSet<ThreadId> = threads.iter().copied().collect();
        // A thread that has run no probe yet isn't among them.
        let lives = |thread: ThreadId| living.contains(&thread) || procfs::task_dir(thread.pid, thread.tid).exists();
        self.switches.retain(lives);
        self.schedstat.retain(lives);
        self.threads.0 = threads;
    }

    pub fn follow_cgroups(&mut self, pids: impl Iterator<Item = u32>) {
        self.quotas
            .follow(pids.filter_map(|pid| Some((pid, procfs::text(procfs::process_dir(pid).join("cgroup")).ok()?))));
    }

    fn cover(&self) -> Cover {
        Cover {
            switches: self.has_bpf() || (self.switch_records.is_some() && self.detail >= Detail::Switches),
            period: self
                .settings
                .period
                .filter(|_| self.samples.is_some() && self.detail == Detail::Samples)
                .unwrap_or_default(),
            sees_kernel: self.has_bpf(),
        }
    }

    /// Takes the events since the last time. `unwind` adds the frames of a user's stack.
    pub fn drain(&mut self, batch: &mut Batch, unwind: impl FnMut(UserStack<'_>, &mut Vec<Frame>)) {
        let (mut now, mut cover) = (Nanos::now(), self.cover());
        self.has_lost_samples |= self.drain_samples(unwind);
        // The ring of samples would overflow while the recorder waited for the kernel's symbols.
        if self.bpf.as_ref().is_some_and(|bpf| bpf.resolver.is_preparing()) {
            return;
        }
        self.name_samples(batch);
        let has_lost_samples = std::mem::take(&mut self.has_lost_samples);
        let has_lost = self.drain_switches(batch);
        // The recorder can be held up anywhere, so a loss may be later than `now`.
        if has_lost || has_lost_samples {
            (now, cover.period) = (Nanos::now(), Nanos(0));
        }
        let start = std::mem::replace(&mut self.drained_at, now);
        if !cover.switches {
            self.poll_counters(batch);
        }
        self.quotas.poll(&mut batch.events);
        let covered = Event { thread: ThreadId::default(), start, duration: now - start, what: What::Covered(cover) };
        batch.events.extend((!has_lost).then_some(covered));
    }

    /// Makes the next `drain` take all there is.
    pub fn catch_up(&mut self) {
        self.bpf.iter_mut().for_each(|bpf| bpf.resolver.finish_preparing());
    }

    /// Returns whether some were lost.
    fn drain_switches(&mut self, batch: &mut Batch) -> bool {
        if let Some(bpf) = &mut self.bpf {
            // A full table of threads loses events without filling the ring, and goes on doing so.
            let may_have_lost = bpf.drain(batch) || self.is_losing;
            let lost = if may_have_lost { bpf.lost() } else { self.bpf_lost };
            self.is_losing = lost > std::mem::replace(&mut self.bpf_lost, lost);
            return self.is_losing;
        }
        self.drain_switch_records(batch)
    }

    /// The waits that aren't over, as far as the last `drain`.
    pub fn still_off(&self) -> Vec<Event> {
        self.bpf.as_ref().map_or_else(|| self.switches.still_off(self.drained_at), |bpf| bpf.still_off(self.drained_at))
    }

    /// The estimated time that the events have taken from the traced threads.
    pub fn cost(&mut self) -> Nanos {
        let Some(bpf) = &self.bpf else { return self.thinning.spent() };
        self.is_losing |= bpf.lost() > self.bpf_lost;
        thinning::cost_with_bpf(bpf.tally(Latency::OffCpu).calls(), self.thinning.samples)
    }

    pub fn lost(&self) -> u64 {
        self.other_lost + self.bpf.as_ref().map_or(0, Bpf::lost) - self.lost_before
    }

    /// Those that are measured.
    pub fn latencies(&self) -> BTreeMap<Latency, Tally> {
        match &self.bpf {
            Some(bpf) => Latency::ALL.into_iter().map(|latency| (latency, bpf.tally(latency))).collect(),
            None if self.switch_records.is_none() => BTreeMap::new(),
            None => {
                [(Latency::RunQueue, self.switches.run_queue.clone()), (Latency::OffCpu, self.switches.off_cpu.clone())]
                    .into()
            }
        }
    }
}
