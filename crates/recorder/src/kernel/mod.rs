//! Collects what the kernel knows of the traced threads: scheduler events, timer samples, block I/O and CPU throttling.
//!
//! [`KernelCollector`] is what the rest of the recorder sees. The `scheduler` module chooses the source of scheduler events, and
//! `bpf` and `perf` are thin layers over those two interfaces of the kernel.

mod bpf;
mod cpus;
mod perf;
mod quota;
mod rlimits;
mod scheduler;
mod shortfall;
pub(crate) mod sockets;
mod symbols;
mod tasks;
pub(crate) mod tcp_diag;
mod trial;
pub mod wait_objects;

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::path::Path;

use slowcall_format::base::latency::KernelLatency;
use slowcall_format::base::units::{Nanos, Share};
use slowcall_format::{CallStats, Event, EventKind, StackFrame, ThreadId};

use quota::Quotas;
use scheduler::fallback::EventSources;
use tasks::TracedTasks;

use crate::sys::procfs;

pub use perf::one_sample::OneSample;
pub use shortfall::Shortfall;
pub use symbols::KernelSymbols;
pub use trial::KernelTrial;

/// A wait that is shorter than this gets no event of its own. It only goes into histograms and sums.
pub const MIN_LISTED_WAIT: Nanos = Nanos(50_000);

#[derive(Clone, Copy, Debug)]
pub struct KernelSettings {
    /// The time between two timer samples, or None to take no samples.
    pub sample_period: Option<Nanos>,
    /// Whether the budget may not lengthen that time.
    pub is_sample_period_fixed: bool,
    /// Whether child processes are traced too.
    pub children: bool,
    /// The share of the traced processes' CPU time that perf events may cost, or None for no limit.
    pub budget: Option<Share>,
    /// Whether each slow block I/O is listed in [`EventBatch::block_io`]. Only a rule on block I/O needs that.
    pub lists_block_io: bool,
}

/// The output of one round of collecting.
#[derive(Default)]
pub struct EventBatch {
    pub events: Vec<Event>,
    /// For each slow block I/O: the thread that submitted it, when it did, and how long the I/O took.
    pub block_io: Vec<(ThreadId, Nanos, Nanos)>,
    pub socket_notes: Vec<SocketNote>,
}

/// What BPF saw within a thread's system call on a socket.
#[derive(Clone, Copy)]
pub struct SocketNote {
    pub thread: ThreadId,
    pub descriptor: u32,
    pub time: Nanos,
    pub fact: SocketFact,
}

#[derive(Clone, Copy)]
pub enum SocketFact {
    /// The bytes of a read had lain in the socket for at least this long.
    Queued(Nanos),
    /// A `connect` was to this address.
    Peer(SocketAddr),
    /// A read has left its TCP socket in this state.
    Stream(StreamState),
}

#[derive(Clone, Copy)]
pub struct StreamState {
    /// The socket's own address, and the peer's.
    pub ends: [SocketAddr; 2],
    /// The sequence numbers from which TCP counts the bytes in each direction. A client counts its own SYN as a byte.
    pub first_received: u32,
    pub first_acked: u32,
    /// None if some bytes were still unread, since the call may then have gone on to read more.
    pub bytes_read: Option<u64>,
    pub bytes_written: u64,
}

/// A copy of the top of a thread's user-space stack, with the registers from which to unwind it.
pub struct UserStack<'a> {
    pub thread: ThreadId,
    pub time: Nanos,
    /// The instruction pointer and the stack pointer.
    pub registers: [u64; 2],
    pub frame_pointer: Option<u64>,
    /// The stack's contents, from the stack pointer upwards.
    pub bytes: &'a [u8],
}

/// Converts the times in BPF's and perf's records to the recorder's clock, which differs in a time namespace.
#[derive(Clone, Copy)]
struct KernelClock {
    /// How many nanoseconds the recorder's `CLOCK_MONOTONIC` is ahead of the kernel's.
    offset: i64,
}

impl KernelClock {
    fn new() -> Self {
        Self { offset: procfs::monotonic_offset(Path::new("/proc/self")) }
    }

    fn to_local(self, kernel_time: u64) -> Nanos {
        Nanos(kernel_time.wrapping_add_signed(self.offset))
    }
}

/// Drains the kernel's events, and marks with a `Covered` event each interval in which none was lost.
pub struct KernelCollector {
    tasks: TracedTasks,
    sources: EventSources,
    quotas: Quotas,
    /// Where the next `Covered` interval starts.
    drained_at: Nanos,
    /// Whether samples were lost since `drained_at`.
    has_lost_samples: bool,
    /// How many events had been lost when tracing began. Those aren't reported.
    lost_before_begin: u64,
    /// The shortfalls that `new_shortfalls` has returned already.
    reported: Vec<Shortfall>,
}

impl KernelCollector {
    /// Takes some tenths of a second if BPF is allowed.
    pub fn open(settings: KernelSettings) -> Self {
        Self {
            tasks: TracedTasks::new(settings.children),
            sources: EventSources::open(settings),
            quotas: Quotas::default(),
            drained_at: Nanos::now(),
            has_lost_samples: false,
            lost_before_begin: 0,
            reported: Vec::new(),
        }
    }

    pub fn has_bpf(&self) -> bool {
        self.sources.has_bpf()
    }

    /// Whether the kernel tells when bytes arrive: on TCP sockets, and with `on_unix` from now on on Unix sockets too.
    pub fn watch_arrivals(&mut self, on_unix: bool) -> bool {
        self.sources.watch_arrivals(on_unix)
    }

    pub fn has_samples(&self) -> bool {
        self.sources.has_samples()
    }

    /// The names of the kernel's functions. None without BPF, since no stack has kernel frames then.
    pub fn symbols(&self) -> Option<KernelSymbols> {
        self.sources.symbolizer().map(|symbolizer| symbolizer.symbols())
    }

    /// Why BPF isn't in use, if it isn't.
    pub fn bpf_shortfall(&self) -> Option<&Shortfall> {
        self.sources.shortfalls().no_bpf.as_ref()
    }

    /// The shortfalls other than the lack of BPF and of perf events.
    fn minor_shortfalls(&self) -> impl Iterator<Item = Shortfall> {
        let shortfalls = self.sources.shortfalls();
        // BPF sees throttling in the scheduler, so it doesn't matter then that a cgroup is hidden.
        let hidden_quota = self.quotas.shortfall().filter(|_| !self.has_bpf());
        shortfalls.short_stacks.iter().chain(&shortfalls.no_kernel_names).chain(hidden_quota).cloned()
    }

    /// The shortfalls that no earlier call has returned. There are none before `begin`.
    pub fn new_shortfalls(&mut self) -> Vec<Shortfall> {
        let shortfalls = self.sources.shortfalls();
        let all = shortfalls.no_bpf.iter().chain(&shortfalls.no_perf).cloned().chain(self.minor_shortfalls());
        let new: Vec<Shortfall> =
            all.filter(|shortfall| self.sources.has_begun() && !self.reported.contains(shortfall)).collect();
        self.reported.extend_from_slice(&new);
        new
    }

    /// Starts to collect the events of a process, and of the threads and traced children that it starts from now on.
    pub fn watch(&mut self, pid: u32) {
        self.tasks.add_process(pid);
        if self.sources.watch(pid, &self.tasks) {
            self.restart_coverage();
        }
    }

    /// Collects the events of these processes in place of those so far, so that nothing stays open for one that has ended.
    pub fn watch_only(&mut self, pids: &[u32]) {
        self.tasks.forget_processes();
        self.sources.close_thread_events();
        pids.iter().for_each(|&pid| self.watch(pid));
    }

    /// Leaves the time up to now uncovered, after perf events were opened. A thread that was off-CPU at that moment
    /// has no record of it, and would pass for running.
    fn restart_coverage(&mut self) {
        self.drained_at = Nanos::now();
    }

    /// To be called when tracing is on. Events that were lost before then don't count as lost.
    pub fn begin(&mut self) {
        self.sources.symbolizer_mut().into_iter().for_each(|symbolizer| symbolizer.start_loading());
        self.sources.begin();
        self.lost_before_begin = self.lost();
    }

    /// Takes the current list of live traced threads, and forgets the threads that have ended.
    pub fn update_threads(&mut self, threads: Vec<ThreadId>) {
        let listed: HashSet<ThreadId> = threads.iter().copied().collect();
        // A thread that has run no probe yet is alive, and isn't in the list.
        let is_alive = |thread: ThreadId| listed.contains(&thread) || procfs::task_dir(thread.pid, thread.tid).exists();
        self.tasks.set_threads(threads);
        self.sources.update_threads(&self.tasks, &is_alive);
    }

    /// Looks up which cgroups the traced processes are in now, to watch the CPU quotas of those.
    pub fn update_cgroups(&mut self, pids: impl Iterator<Item = u32>) {
        self.quotas.update_cgroups(pids);
    }

    /// Adds the events since the last drain to `batch`. `unwind` appends the frames of a user-space stack.
    pub fn drain(&mut self, batch: &mut EventBatch, unwind: impl FnMut(UserStack<'_>, &mut Vec<StackFrame>)) {
        let (mut now, mut coverage) = (Nanos::now(), self.sources.coverage());
        self.has_lost_samples |= self.sources.drain_samples(&self.tasks, unwind);
        // The rest needs the kernel's symbols. Blocking until they are loaded would let the sample rings overflow.
        if self.sources.symbolizer().is_some_and(|symbolizer| symbolizer.is_loading()) {
            return self.sources.drain_socket_notes(batch);
        }
        self.sources.flush_samples(batch);
        let mut has_lost_samples = std::mem::take(&mut self.has_lost_samples);
        let mut has_lost_switches = self.sources.drain_scheduler(&self.tasks, batch);
        // Threads may already have run on a new CPU, where perf had no events.
        if self.sources.follow_cpus(&self.tasks) {
            has_lost_switches |= !self.has_bpf();
            has_lost_samples = true;
        }
        // The recorder can be preempted anywhere above, so a loss may have happened later than `now`.
        if has_lost_switches || has_lost_samples {
            (now, coverage.period) = (Nanos::now(), Nanos(0));
        }
        let start = std::mem::replace(&mut self.drained_at, now);
        self.quotas.poll(&mut batch.events);
        if !has_lost_switches {
            let kind = EventKind::Covered(coverage);
            batch.events.push(Event { thread: ThreadId::default(), start, duration: now - start, kind });
        }
    }

    /// Sets the rate of the samples by their cost. It is the full one if a call or a request `is_overdue`. Must directly follow
    /// a `drain`.
    pub fn pace_samples(&mut self, cpu: Nanos, is_overdue: bool) {
        self.sources.pace_samples(self.drained_at, cpu, is_overdue);
    }

    /// Closes or reopens perf events to keep their cost within the budget. The threads in `overdue` keep their samples
    /// regardless. `cpu` is the CPU time of all the traced processes so far. Must directly follow a `drain`.
    pub fn enforce_budget(&mut self, cpu: Nanos, overdue: &[ThreadId], batch: &mut EventBatch) {
        if self.sources.enforce_budget(&self.tasks, self.drained_at, cpu, overdue, batch) {
            self.restart_coverage();
        }
    }

    /// Waits until the kernel's symbols are loaded, so that the next `drain` holds nothing back.
    pub fn wait_for_symbols(&mut self) {
        self.sources.symbolizer_mut().into_iter().for_each(|symbolizer| symbolizer.wait_until_loaded());
    }

    /// An event for each thread that is off-CPU, which lasts until the last `drain`.
    pub fn ongoing_waits(&self) -> Vec<Event> {
        self.sources.preferred().ongoing_waits(self.drained_at)
    }

    /// The estimated CPU time that the kernel's events have cost the traced threads.
    pub fn cost(&mut self) -> Nanos {
        self.sources.cost()
    }

    /// How many events were lost since tracing began.
    pub fn lost(&self) -> u64 {
        self.sources.lost() - self.lost_before_begin
    }

    /// The histograms of the kernel latencies that can be measured here.
    pub fn latencies(&self) -> BTreeMap<KernelLatency, CallStats> {
        self.sources.preferred().latencies()
    }
}
