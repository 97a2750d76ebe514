//! Follows a connection from the process that accepts it into the child that is forked to serve it. The child may be gone
//! before its descriptor can be looked up.
//!
//! ```text
//! parent   accept = 7   fork   close(7)                  it never read or wrote 7
//! child                  `---------- read(7) write(7)    a new process uses 7, which it did not open
//! ```

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use slowcall_format::base::units::Nanos;

use super::socket_call::DescriptorKey;
use crate::image::ImageId;

/// A child first uses a descriptor, of any kind, within this time of the `accept`. A later one is looked up instead.
const MAX_CHILD_START: Nanos = Nanos(1_000_000_000);
/// The most connections that wait for their children.
const MAX_UNCLAIMED: usize = 4096;

/// A connection that its process has closed without using it.
struct Unclaimed {
    key: DescriptorKey,
    accepted: Nanos,
    listener: Arc<str>,
}

#[derive(Default)]
pub struct ForkedConnections {
    /// The oldest is first.
    unclaimed: VecDeque<Unclaimed>,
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
        self.newcomers.retain(|&(image, pid), _| is_alive(image, pid));
        self.unclaimed.retain(|one| now - one.accepted < MAX_CHILD_START + MAX_CHILD_START);
    }
}
