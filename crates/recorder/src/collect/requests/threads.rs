//! Follows how one thread moves among the connections that it serves. That tells whether a request had the thread to
//! itself, when an event loop served nobody, and, without BPF, how long a request waited to be read.
//!
//! ```text
//! poll  read A  read B ................ write A  write B  poll  read A
//!   |--queued B-->|<---- service gap ---->|                       `- A has been read in this turn: a new turn begins
//! ```

use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, EventKind, ThreadId};

use super::exchanges::Connection;
use super::pairing::{Progress, Side};
use super::socket_call::DescriptorKey;

/// A shorter service gap gets no event, and a shorter wait since a poll is not counted.
const MIN_DELAY: Nanos = Nanos(1_000_000);
/// A read that took longer may have had to wait for its bytes.
const MAX_READY_READ: Nanos = Nanos(200_000);

#[derive(Clone, Copy)]
struct ServedTransfer {
    connection: u64,
    moment: Nanos,
    is_read: bool,
}

#[derive(Default)]
pub struct ServingThread {
    /// The thread's latest transfer on any descriptor, and its moment.
    pub latest: Option<(DescriptorKey, Nanos)>,
    /// Its latest transfer on an accepted connection.
    served: Option<ServedTransfer>,
    pub progress: Progress,
    has_several_connections: bool,
    /// Whether it has accepted a connection since its latest transfer.
    has_accepted: bool,
    /// When its last poll returned, and how many of the ready descriptors it has yet to read from.
    poll: (Nanos, u32),
}

impl ServingThread {
    pub fn has_served(&self) -> bool {
        self.served.is_some()
    }

    pub fn poll(&mut self, returned: Nanos, ready: u32) {
        self.poll = (returned, ready);
    }

    pub fn accept(&mut self) {
        self.has_accepted = true;
    }

    /// For at least how long the bytes of a read were there, going by the last poll. That must have reported them if the
    /// connection has been idle since before it, and no other thread ever had the connection.
    pub fn queued_since_poll(&mut self, connection: &Connection, read_began: Nanos, read_ended: Nanos) -> Nanos {
        let (returned, unread) = self.poll;
        if unread == 0 || connection.last_activity >= returned {
            return Nanos(0);
        }
        self.poll.1 -= 1;
        let is_sure = !connection.is_shared && read_ended - read_began <= MAX_READY_READ;
        Some(read_ended - returned).filter(|&queued| is_sure && queued >= MIN_DELAY).unwrap_or_default()
    }

    /// Counts a transfer on a connection, and returns the service gap that it ends.
    #[inline]
    pub fn transfer(
        &mut self,
        thread: ThreadId,
        connection: &mut Connection,
        moment: Nanos,
        is_read: bool,
    ) -> Option<Event> {
        if connection.pairing.side() == Side::Client {
            return None;
        }
        let Progress { transfers, turns } = &mut self.progress;
        let is_next_request = is_read && connection.pairing.current().is_none_or(|last| last.ended_by().is_some());
        if std::mem::take(&mut self.has_accepted) || (is_next_request && connection.last_turn == Some(*turns)) {
            *turns = turns.wrapping_add(1);
        }
        connection.last_turn = if is_read { Some(*turns) } else { connection.last_turn };
        *transfers = transfers.wrapping_add(1);
        let connection = connection.socket.connection;
        self.has_several_connections |= self.served.is_some_and(|last| last.connection != connection);
        let gap = self.service_gap(thread, moment);
        self.served = Some(ServedTransfer { connection, moment, is_read });
        gap
    }

    /// The event for the time from the thread's latest transfer on an accepted connection until `now`, if that is long.
    pub fn service_gap(&self, thread: ThreadId, now: Nanos) -> Option<Event> {
        let last = self.served.filter(|last| self.has_several_connections && now - last.moment >= MIN_DELAY)?;
        let kind = EventKind::ServiceGap { follows_read: last.is_read };
        Some(Event { thread, start: last.moment, duration: now - last.moment, kind })
    }
}
