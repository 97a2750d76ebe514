//! Follows a connection from the process that accepts it into the child that is forked to serve it. The child may be gone
//! before its descriptor can be looked up.
//!
//! ```text
//! parent   accept = 7   fork   close(7)                  it never read or wrote 7
//! child                  `---------- read(7) write(7)    a new process uses 7, which it did not open
//! ```
//!
//! The child may even be done before its parent has closed the descriptor. Its transfers are then kept until that.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use slowcall_format::base::units::Nanos;

use super::exchanges::DetailedTransfer;
use super::socket_call::DescriptorKey;
use crate::image::ImageId;

/// A child first uses a descriptor, of any kind, within this time of the `accept`. A later one is looked up instead.
const MAX_CHILD_START: Nanos = Nanos(1_000_000_000);
/// The most connections that wait for their children.
const MAX_UNCLAIMED: usize = 4096;
/// The most closed descriptors that wait for their parents.
const MAX_CLOSED_EARLY: usize = 64;

/// A connection that its process has closed without using it.
struct Unclaimed {
    key: DescriptorKey,
    accepted: Nanos,
    listener: Arc<str>,
}

/// A descriptor that a new process has closed before anything was known of it.
pub struct ClosedEarly {
    pub key: DescriptorKey,
    pub first_seen: Nanos,
    pub transfers: Vec<DetailedTransfer>,
}

#[derive(Default)]
pub struct ForkedConnections {
    /// The oldest is first.
    unclaimed: VecDeque<Unclaimed>,
    closed_early: VecDeque<ClosedEarly>,
    /// When each process first used a descriptor. None once it has claimed a connection.
    newcomers: HashMap<(ImageId, u32), Option<Nanos>>,
}

impl ForkedConnections {
    pub fn see_process(&mut self, key: DescriptorKey, moment: Nanos) {
        self.newcomers.entry((key.image, key.pid)).or_insert(Some(moment));
    }

    pub fn closed_unused(&mut self, key: DescriptorKey, accepted: Nanos, listener: Arc<str>) {
        if self.unclaimed.len() >= MAX_UNCLAIMED {
            self.unclaimed.pop_front();
        }
        self.unclaimed.push_back(Unclaimed { key, accepted, listener });
    }

    pub fn closed_unknown(&mut self, closed: ClosedEarly) {
        let began = self.newcomers.get(&(closed.key.image, closed.key.pid)).copied().flatten();
        if began.is_some_and(|began| closed.first_seen - began < MAX_CHILD_START) {
            if self.closed_early.len() >= MAX_CLOSED_EARLY {
                self.closed_early.pop_front();
            }
            self.closed_early.push_back(closed);
        }
    }

    /// A closed descriptor that has turned out to be a connection, and its listener.
    pub fn claim_closed(&mut self) -> Option<(ClosedEarly, Arc<str>)> {
        let (position, listener) =
            (0..self.closed_early.len()).find_map(|at| Some((at, self.claim(self.closed_early[at].key)?)))?;
        Some((self.closed_early.remove(position)?, listener))
    }

    /// The listener of the connection that the descriptor's process was forked for. None unless that is beyond doubt.
    pub fn claim(&mut self, key: DescriptorKey) -> Option<Arc<str>> {
        let newcomer = self.newcomers.get_mut(&(key.image, key.pid)).filter(|_| !self.unclaimed.is_empty())?;
        let began = (*newcomer)?;
        let mut fitting = self.unclaimed.iter().enumerate().filter(|(_, one)| {
            (one.key.image, one.key.descriptor) == (key.image, key.descriptor)
                && one.key.pid != key.pid
                && (began - MAX_CHILD_START..began).contains(&one.accepted)
        });
        let (position, oldest) = fitting.next()?;
        fitting.all(|(_, one)| one.listener == oldest.listener).then_some(())?;
        *newcomer = None;
        self.unclaimed.remove(position).map(|one| one.listener)
    }

    pub fn sweep(&mut self, now: Nanos, is_alive: impl Fn(ImageId, u32) -> bool) {
        self.closed_early.retain(|one| now - one.first_seen < MAX_CHILD_START + MAX_CHILD_START);
        let is_awaited = |pid| self.closed_early.iter().any(|one| one.key.pid == pid);
        self.newcomers.retain(|&(image, pid), _| is_alive(image, pid) || is_awaited(pid));
        self.unclaimed.retain(|one| now - one.accepted < MAX_CHILD_START + MAX_CHILD_START);
    }
}
