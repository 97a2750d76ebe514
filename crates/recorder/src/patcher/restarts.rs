//! Watches a workload for processes that no traced one has started, as when its service is restarted.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::context::PatcherContext;
use crate::periodic::Periodic;
use crate::sys::procfs::{self, Stat};
use crate::tracer::backlog::SHORT_LIFE;
use crate::workload::Workload;

pub const POLL_PERIOD: Duration = Duration::from_millis(100);

pub struct RestartWatcher<'a> {
    workload: &'a Workload,
    /// The members that have been seen to before.
    known: BTreeSet<u32>,
    next_poll: Periodic,
}

impl<'a> RestartWatcher<'a> {
    pub fn new(workload: &'a Workload) -> Self {
        Self { workload, known: BTreeSet::new(), next_poll: Periodic::after(Duration::ZERO) }
    }

    /// The new members that are not traced, the oldest first. The kernel reports their events from now on.
    pub fn poll(&mut self, context: PatcherContext<'_>) -> Vec<u32> {
        if !self.next_poll.is_due() {
            return Vec::new();
        }
        let (began, members) = (Instant::now(), self.workload.members());
        self.known.retain(|pid| members.contains(pid));
        let aged = members.difference(&self.known).filter_map(|&pid| Some((Reverse(procfs::age(pid)?), pid)));
        let aged = BTreeSet::from_iter(aged.filter(|&(Reverse(age), _)| age >= SHORT_LIFE));
        let mut fresh = Vec::from_iter(aged.into_iter().map(|(_, pid)| pid));
        self.known.extend(&fresh);
        fresh.retain(|&pid| !context.is_tracing(pid));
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
