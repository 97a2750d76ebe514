//! The processes and threads whose kernel events are wanted.

use std::collections::BTreeSet;

use slowcall_format::ThreadId;

use crate::sys::procfs;

struct WatchedProcess {
    pid: u32,
    /// The start time in `/proc/PID/stat`, which tells the process from a later one with the same id.
    start_time: u64,
}

pub struct TracedTasks {
    includes_children: bool,
    /// The processes that were given to `add_process`, without the children that they have started since.
    watched: Vec<WatchedProcess>,
    /// The live threads that have run a probe.
    threads: Vec<ThreadId>,
}

fn start_time(pid: u32) -> Option<u64> {
    procfs::state_and_start(&procfs::process_dir(pid)).map(|(_, start_time)| start_time)
}

impl TracedTasks {
    pub fn new(includes_children: bool) -> Self {
        Self { includes_children, watched: Vec::new(), threads: Vec::new() }
    }

    pub fn add_process(&mut self, pid: u32) {
        self.watched.extend(start_time(pid).map(|start_time| WatchedProcess { pid, start_time }));
    }

    pub fn forget_processes(&mut self) {
        self.watched.clear();
    }

    pub fn set_threads(&mut self, threads: Vec<ThreadId>) {
        self.threads = threads;
    }

    pub fn threads(&self) -> &[ThreadId] {
        &self.threads
    }

    pub fn first_pid(&self) -> Option<u32> {
        self.watched.first().map(|process| process.pid)
    }

    /// Whether a thread's events are wanted. Before Linux 5.13, perf also reports child processes that aren't traced.
    pub fn includes(&self, thread: ThreadId) -> bool {
        self.includes_children || self.watched.iter().any(|process| process.pid == thread.pid)
    }

    /// The watched processes that still exist, and every process with a thread that has run a probe.
    pub fn live_pids(&self) -> Vec<u32> {
        let watched = self.watched.iter().filter(|process| start_time(process.pid) == Some(process.start_time));
        let pids = watched.map(|process| process.pid).chain(self.threads.iter().map(|thread| thread.pid));
        BTreeSet::from_iter(pids).into_iter().collect()
    }
}
