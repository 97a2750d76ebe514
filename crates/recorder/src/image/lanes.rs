//! Gives ids and names to the threads of a Go program, and to the lanes that its calls are recorded on. No probe of Go's takes a
//! page for its thread, by which the threads of other programs are found.

use fixedbitset::FixedBitSet;
use slowcall_format::{ThreadId, ThreadName};

use super::fork_group::ForkGroup;
use crate::runtimes::go::LANE_NAME;
use crate::shm::stacks::NamespacedThread;
use crate::shm::{SharedMemory, goroutines};
use crate::sys::procfs::{self, TaskStatus};

/// A Go program never forks without an `exec`, so its image has one process.
pub struct Lanes {
    pub pid: u32,
    /// The process's id in its own PID namespace.
    inner_pid: u32,
    named: FixedBitSet,
    new_names: Vec<ThreadName>,
    changes_seen: u64,
}

impl Lanes {
    pub(super) fn new(pid: u32) -> Self {
        let inner_pid = TaskStatus::try_read(&procfs::process_dir(pid)).map_or(pid, |status| status.inner_id());
        Self { pid, inner_pid, named: FixedBitSet::new(), new_names: Vec::new(), changes_seen: 0 }
    }

    /// None if there is no lane with this number.
    #[inline]
    pub(super) fn id(&mut self, shared: &SharedMemory, number: u32) -> Option<ThreadId> {
        let id = ThreadId::lane(self.pid, number);
        if !self.named.contains(number as usize) {
            goroutines::is_lane(shared, number).then_some(())?;
            self.named.grow_and_insert(number as usize);
            self.new_names.push(ThreadName { id, name: format!("{LANE_NAME} {number}") });
        }
        Some(id)
    }

    pub(super) fn take_new_names(&mut self) -> Vec<ThreadName> {
        std::mem::take(&mut self.new_names)
    }

    /// How often goroutines have changed their state since the last time.
    pub fn take_changes(&mut self, shared: &SharedMemory) -> u64 {
        let before = std::mem::replace(&mut self.changes_seen, goroutines::changes(shared));
        self.changes_seen.saturating_sub(before)
    }

    /// The thread that has this id in the process's own namespace.
    pub fn thread(&self, fork_group: &mut ForkGroup, inner_tid: u32) -> Option<ThreadId> {
        let owner = Some(NamespacedThread::new(self.inner_pid, inner_tid))
            .filter(|owner| owner.tid() == inner_tid && inner_tid != 0)?;
        fork_group
            .known_id(owner)
            .or_else(|| Some(fork_group.identify(owner)))
            .filter(|thread| thread.pid == self.pid && thread.tid != 0)
    }

    /// Tells the group of the threads that it doesn't know yet.
    pub(super) fn find_threads(&self, fork_group: &mut ForkGroup) {
        if fork_group.process(self.pid).is_some_and(|process| process.is_intact()) {
            let known = foldhash::HashSet::from_iter(fork_group.member_threads().map(|thread| thread.tid));
            for tid in procfs::threads(self.pid).into_iter().filter(|tid| !known.contains(tid)) {
                let status = TaskStatus::try_read(&procfs::task_dir(self.pid, tid));
                status.inspect(|status| {
                    _ = fork_group.identify(NamespacedThread::new(self.inner_pid, status.inner_id()))
                });
            }
        }
    }
}
