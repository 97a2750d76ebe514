//! One kind of perf event on every CPU, for the whole machine or for the traced threads.

use std::collections::HashSet;
use std::io;
use std::os::fd::BorrowedFd;

use super::perf::{Counter, Kind, Record, Ring, Scope};
use crate::process::procfs;

/// Each thread that exists when tracing starts takes a descriptor for each CPU and kind.
const MAX_COUNTERS: usize = 1 << 14;

pub struct Counters {
    kinds: Vec<Kind>,
    ring_bytes: usize,
    stack_bytes: u32,
    /// For each CPU, its ring, and the counters that write to that.
    cpus: Vec<(Option<Ring>, Vec<Counter>)>,
    threads: HashSet<u32>,
    is_enabled: bool,
}

impl Counters {
    pub fn new(kinds: Vec<Kind>, ring_bytes: usize, stack_bytes: u32) -> Self {
        let cpus = (0..procfs::cpu_count()).map(|_| Default::default()).collect();
        Self { kinds, ring_bytes, stack_bytes, cpus, threads: HashSet::new(), is_enabled: true }
    }

    pub fn watch_machine(&mut self, filter: BorrowedFd<'_>) -> io::Result<()> {
        self.open(Scope::Machine, Some(filter))
    }

    /// Threads that start later inherit the counters.
    pub fn watch(&mut self, pid: u32, children: bool) -> io::Result<()> {
        // The second time finds those that started meanwhile.
        for tid in std::iter::repeat_with(|| procfs::threads(pid)).take(2).flatten() {
            if self.threads.len() * self.cpus.len() * self.kinds.len() >= MAX_COUNTERS {
                return Err(io::Error::other("there are too many threads and CPUs"));
            }
            if self.threads.insert(tid) {
                self.open(Scope::Thread { tid, children }, None)?;
            }
        }
        Ok(())
    }

    fn open(&mut self, scope: Scope, filter: Option<BorrowedFd<'_>>) -> io::Result<()> {
        for (cpu, (ring, counters)) in (0..).zip(&mut self.cpus) {
            for &kind in &self.kinds {
                let counter = match Counter::open(kind, scope, cpu, self.stack_bytes) {
                    // The thread has ended, or the CPU is offline.
                    Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENODEV)) => continue,
                    opened => opened?,
                };
                filter.map_or(Ok(()), |filter| counter.filter(filter))?;
                match counters.first() {
                    Some(first) => counter.share_ring(first)?,
                    None => *ring = Some(counter.ring(self.ring_bytes)?),
                }
                counter.set_enabled(self.is_enabled);
                counters.push(counter);
            }
        }
        Ok(())
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    pub fn set_enabled(&mut self, is_enabled: bool) {
        if std::mem::replace(&mut self.is_enabled, is_enabled) != is_enabled {
            self.cpus.iter().flat_map(|(_, counters)| counters).for_each(|counter| counter.set_enabled(is_enabled));
        }
    }

    /// Each record comes with its CPU. Returns whether some may have been lost.
    pub fn drain(&mut self, mut take: impl FnMut(usize, Record<'_>)) -> bool {
        let rings = self.cpus.iter_mut().enumerate().filter_map(|(cpu, (ring, _))| Some((cpu, ring.as_mut()?)));
        rings.map(|(cpu, ring)| ring.drain(|record| take(cpu, record))).fold(false, |any, was_full| any | was_full)
    }
}
