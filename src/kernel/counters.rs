//! Some kinds of perf event on every CPU, for the whole machine or for some threads.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;

use super::perf::{Counter, Kind, Record, Ring, Scope};
use crate::process::procfs;

/// Each thread that exists when its counters are opened takes a descriptor for each CPU and kind.
const MAX_COUNTERS: usize = 1 << 14;

pub struct Counters {
    kinds: Vec<Kind>,
    stack_bytes: u32,
    /// Each CPU's ring belongs to an idle counter of the recorder's, so that it outlasts the others.
    rings: Vec<(u32, Counter, Ring)>,
    /// By thread; zero for the machine. Even a disabled counter costs its thread, so off means closed.
    open: HashMap<u32, Vec<Counter>>,
}

impl Counters {
    pub fn new(kinds: Vec<Kind>, ring_bytes: usize, stack_bytes: u32) -> io::Result<Self> {
        let mut rings = Vec::new();
        for cpu in 0..procfs::cpu_count() {
            if let Some(owner) = Counter::open(Kind::Idle, Scope::Recorder, cpu, 0)? {
                let ring = owner.ring(ring_bytes)?;
                rings.push((cpu, owner, ring));
            }
        }
        Ok(Self { kinds, stack_bytes, rings, open: HashMap::new() })
    }

    pub fn watch_machine(&mut self, filter: BorrowedFd<'_>) -> io::Result<()> {
        self.open(0, Scope::Machine, Some(filter))
    }

    /// Threads that start later inherit the counters.
    pub fn watch(&mut self, pid: u32, children: bool) -> io::Result<()> {
        // The second time finds those that started meanwhile.
        std::iter::repeat_with(|| procfs::threads(pid))
            .take(2)
            .flatten()
            .try_for_each(|tid| self.watch_thread(tid, children))
    }

    pub fn watch_thread(&mut self, tid: u32, children: bool) -> io::Result<()> {
        match self.open.contains_key(&tid) {
            true => Ok(()),
            false if self.open.len() * self.rings.len() * self.kinds.len() < MAX_COUNTERS => {
                self.open(tid, Scope::Thread { tid, children }, None)
            }
            false => Err(io::Error::other("there are too many threads and CPUs")),
        }
    }

    fn open(&mut self, key: u32, scope: Scope, filter: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let mut counters = Vec::new();
        for (cpu, owner, _) in &self.rings {
            for &kind in &self.kinds {
                let Some(counter) = Counter::open(kind, scope, *cpu, self.stack_bytes)? else { continue };
                filter.map_or(Ok(()), |filter| counter.filter(filter))?;
                counter.share_ring(owner)?;
                counter.enable()?;
                counters.push(counter);
            }
        }
        self.open.insert(key, counters);
        Ok(())
    }

    pub fn close(&mut self) {
        self.open.clear();
    }

    /// Each record comes with its CPU. Returns whether some may have been lost.
    pub fn drain(&mut self, mut take: impl FnMut(u32, Record<'_>)) -> bool {
        let drained = self.rings.iter_mut().map(|(cpu, _, ring)| ring.drain(|record| take(*cpu, record)));
        drained.fold(false, |any, was_full| any | was_full)
    }
}
