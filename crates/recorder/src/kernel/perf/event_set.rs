//! A set of perf events that share one ring on each CPU. It observes either the whole machine or some threads.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::BorrowedFd;

use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;

use super::event::{PerfEvent, PerfEventKind, PerfScope};
use super::ring::{PerfRecord, PerfRing};
use crate::kernel::shortfall::PerfFailure;
use crate::sys::procfs;

/// A thread needs one event for each CPU and kind. Each event that the recorder opens takes a file descriptor.
const MAX_OPENED_EVENTS: usize = 1 << 14;
/// An event that a new thread inherits takes no descriptor, but it too takes over a KiB of the kernel's memory.
const MAX_INHERITED_EVENTS: usize = 1 << 16;
/// The key of the events that observe the whole machine. No traced thread has this id.
const MACHINE_KEY: u32 = 0;

struct CpuRing {
    cpu: u32,
    /// A dummy event on the recorder owns the ring, so that the ring outlasts the events that write to it.
    owner: PerfEvent,
    ring: PerfRing,
}

pub struct PerfEventSet {
    kinds: Vec<PerfEventKind>,
    /// How much of the user-space stack a sample copies.
    stack_bytes: u32,
    rings: Vec<CpuRing>,
    /// The open events, by thread id. Even a disabled event costs its thread time, so events are closed to turn them
    /// off.
    opened: HashMap<u32, Vec<(PerfEventKind, PerfEvent)>>,
}

impl PerfEventSet {
    /// Maps a ring on each of the CPUs that is online. No thread is observed yet.
    pub fn new(
        kinds: Vec<PerfEventKind>,
        cpus: &BTreeSet<u32>,
        ring_bytes: usize,
        stack_bytes: u32,
    ) -> Result<Self, PerfFailure> {
        let mut rings = Vec::new();
        for &cpu in cpus {
            let owner = PerfEvent::open(PerfEventKind::Dummy, PerfScope::Recorder, cpu, 0);
            if let Some(owner) = owner.map_err(PerfFailure::Refused)? {
                let ring = owner.map_ring(ring_bytes).map_err(PerfFailure::NoRoom)?;
                rings.push(CpuRing { cpu, owner, ring });
            }
        }
        Ok(Self { kinds, stack_bytes, rings, opened: HashMap::new() })
    }

    /// How many events each watched thread has.
    pub fn per_thread(&self) -> usize {
        self.rings.len() * self.kinds.len()
    }

    /// Whether the recorder can open the events of so many threads.
    pub fn can_open(&self, threads: usize) -> bool {
        threads * self.per_thread() <= MAX_OPENED_EVENTS
    }

    /// Whether the events may stay open when so many threads have inherited them.
    pub fn can_stay_open(&self, threads: usize) -> bool {
        threads * self.per_thread() <= MAX_INHERITED_EVENTS
    }

    /// Observes every thread that the BPF program `filter` accepts. Returns the CPUs that turned out to be offline.
    pub fn watch_machine(&mut self, filter: BorrowedFd<'_>) -> Result<Vec<u32>, PerfFailure> {
        self.open(MACHINE_KEY, PerfScope::Machine, Some(filter)).map_err(PerfFailure::Refused)
    }

    /// Observes each thread of a process. Threads that start later inherit the events.
    pub fn watch_process(&mut self, pid: u32, children: bool) -> Result<(), PerfFailure> {
        // The second pass finds the threads that started during the first.
        for _ in 0..2 {
            let mut threads = procfs::threads(pid);
            threads.retain(|tid| !self.opened.contains_key(tid));
            if !self.can_open(self.opened.len() + threads.len()) {
                return Err(PerfFailure::TooManyThreads);
            }
            threads.into_iter().try_for_each(|tid| self.watch_thread(tid, children))?;
        }
        Ok(())
    }

    pub fn watch_thread(&mut self, tid: u32, children: bool) -> Result<(), PerfFailure> {
        match self.opened.contains_key(&tid) {
            true => Ok(()),
            false if self.can_open(self.opened.len() + 1) => {
                self.open(tid, PerfScope::Thread { tid, children }, None).map(drop).map_err(PerfFailure::ThreadRefused)
            }
            false => Err(PerfFailure::TooManyThreads),
        }
    }

    /// Opens and enables an event for each CPU and kind. Returns the CPUs that were left out, because the CPU is
    /// offline or the thread has ended.
    fn open(&mut self, key: u32, scope: PerfScope, filter: Option<BorrowedFd<'_>>) -> io::Result<Vec<u32>> {
        let (mut events, mut left_out) = (Vec::new(), Vec::new());
        for CpuRing { cpu, owner, .. } in &self.rings {
            for &kind in &self.kinds {
                let Some(event) = PerfEvent::open(kind, scope, *cpu, self.stack_bytes)? else {
                    left_out.push(*cpu);
                    continue;
                };
                filter.map_or(Ok(()), |filter| event.set_filter(filter))?;
                event.share_ring(owner)?;
                event.enable()?;
                events.push((kind, event));
            }
        }
        self.opened.insert(key, events);
        Ok(left_out)
    }

    /// Changes the period of the open timers. Those that threads have inherited keep theirs.
    pub fn set_period(&mut self, period: Nanos) -> Option<()> {
        let mut timers = self.opened.values().flatten().filter(|(kind, _)| matches!(kind, PerfEventKind::Timer { .. }));
        timers.try_for_each(|(_, timer)| timer.set_period(period)).or_log("change the samples' period")
    }

    /// Stops observing all threads. The rings stay mapped, with the records that are in them.
    pub fn close(&mut self) {
        self.opened.clear();
    }

    /// Passes each new record to `take`, with its CPU. Returns whether any may have been lost.
    pub fn drain(&mut self, mut take: impl FnMut(u32, PerfRecord<'_>)) -> bool {
        let drained = self.rings.iter_mut().map(|CpuRing { cpu, ring, .. }| ring.drain(|record| take(*cpu, record)));
        drained.fold(false, |any, was_full| any | was_full)
    }
}
