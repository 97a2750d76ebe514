//! Watches a workload for processes that no traced one has started, as when its service is restarted.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::context::PatcherContext;
use crate::periodic::Periodic;
use crate::process::Process;
use crate::sys::procfs::{self, Stat};
use crate::tracer::backlog::SHORT_LIFE;
use crate::workload::Workload;

pub const POLL_PERIOD: Duration = Duration::from_millis(100);
/// A container's first process is its runtime's at first, which no one may trace. A refusal is reported only after this time.
const SET_UP_TIME: Duration = Duration::from_secs(10);

pub struct RestartWatcher<'a> {
    workload: &'a Workload,
    /// The members that have been seen to before.
    known: BTreeSet<u32>,
    /// The members that could not be opened, with their names. A new name shows an `exec`, after which they are tried again.
    refused: BTreeMap<u32, Option<String>>,
    next_poll: Periodic,
}

impl<'a> RestartWatcher<'a> {
    pub fn new(workload: &'a Workload) -> Self {
        Self { workload, known: BTreeSet::new(), refused: BTreeMap::new(), next_poll: Periodic::after(Duration::ZERO) }
    }

    /// Asks the kernel only once for each program, since a security module logs each refusal.
    fn is_refused(&mut self, pid: u32) -> bool {
        let Entry::Vacant(entry) = self.refused.entry(pid) else { return true };
        // The name is read first, so that an `exec` just after the refusal still shows as a new name.
        let name = procfs::thread_name(pid, pid);
        let is_refused = Process::open(pid).is_err();
        if is_refused {
            entry.insert(name);
        }
        is_refused
    }

    /// The new members that are not traced, the oldest first. The kernel reports their events from now on.
    pub fn poll(&mut self, context: PatcherContext<'_>) -> Vec<u32> {
        if !self.next_poll.is_due() {
            return Vec::new();
        }
        let (began, members) = (Instant::now(), self.workload.members());
        self.known.retain(|pid| members.contains(pid));
        self.refused.retain(|&pid, name| {
            let is_same = members.contains(&pid) && procfs::thread_name(pid, pid) == *name;
            if !is_same {
                self.known.remove(&pid);
            }
            is_same
        });
        let aged = members.difference(&self.known).filter_map(|&pid| Some((Reverse(procfs::age(pid)?), pid)));
        let aged = BTreeSet::from_iter(aged.filter(|&(Reverse(age), _)| age >= SHORT_LIFE));
        let mut fresh = Vec::new();
        for (Reverse(age), pid) in aged {
            let is_traced = context.is_tracing(pid);
            if is_traced || !self.is_refused(pid) || age >= SET_UP_TIME {
                self.known.insert(pid);
                fresh.extend((!is_traced).then_some(pid));
            }
        }
        self.next_poll.repeat_often(began, POLL_PERIOD);
        // The kernel follows the children of a process that it watches.
        let is_root =
            |&pid: &u32| Stat::read(&procfs::process_dir(pid)).is_some_and(|it| !members.contains(&it.parent));
        if fresh.iter().any(is_root) {
            context.lock().collectors.watch_only(&Vec::from_iter(members));
        }
        fresh
    }
}
