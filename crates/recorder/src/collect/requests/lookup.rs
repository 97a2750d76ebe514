//! Finds out what the probes can't tell about a descriptor: from `/proc` what it is and its addresses, and from TCP why a
//! slow exchange makes no progress. Both take milliseconds, so they get a bounded share of the time.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, EventKind, ThreadId};

use super::RequestCollector;
use super::descriptor::{Descriptor, DescriptorState, live_image};
use super::exchanges::{Connection, SLOW_EXCHANGE};
use super::pairing::Side;
use super::socket_call::DescriptorKey;
use super::totals::UNKNOWN;
use crate::image::Image;
use crate::kernel::sockets::{self, SocketRole};
use crate::periodic::Periodic;
use crate::sys::procfs;

/// A descriptor is looked up once it has been open this long. Most files are closed by then.
const LOOKUP_DELAY: Nanos = Nanos(4_000_000);
/// The most descriptors that are looked up in one round, and the most that TCP is asked about.
const MAX_LOOKUPS: usize = 1024;
const MAX_INSPECTED: usize = 16;
/// An exchange is late once it has taken this long, and `LATE_FACTOR` times the median of its like.
const MIN_LATE: Nanos = Nanos(5_000_000);
const LATE_FACTOR: u64 = 3;
/// A reply of this many bytes may have filled the socket's buffer, and be waiting for the client to read.
const LARGE_REPLY: u32 = 64 << 10;

fn socket_inode(images: &[Image], key: DescriptorKey) -> Option<u64> {
    live_image(images, key).and_then(|_| sockets::inode_of(key.pid, key.descriptor))
}

/// A connection that TCP is to be asked about.
struct LateConnection {
    key: DescriptorKey,
    thread: ThreadId,
    connection: u64,
}

impl RequestCollector {
    /// The address of a listener. It is looked up at once, since its first connection may be short.
    pub(super) fn listener(&mut self, key: DescriptorKey, now: Nanos, images: &[Image]) -> Arc<str> {
        if let Some(Descriptor { state: DescriptorState::Listener(address), .. }) = self.descriptors.get(&key) {
            return Arc::clone(address);
        }
        let inode = socket_inode(images, key);
        // The workers of a server share their listeners.
        let known = self.descriptors.values().find_map(|other| match &other.state {
            DescriptorState::Listener(address) if inode.is_some() && other.inode == inode => Some(Arc::clone(address)),
            _ => None,
        });
        let address = known.unwrap_or_else(|| {
            match inode.and_then(|inode| self.read_tables(key.pid, &[inode].into()).remove(&inode)?) {
                Some(SocketRole::Listener { address }) => address.into(),
                _ => UNKNOWN.into(),
            }
        });
        self.has_unix_listener |= &*address != UNKNOWN && address.parse::<std::net::SocketAddr>().is_err();
        self.open(key, now, DescriptorState::Listener(Arc::clone(&address)));
        self.descriptors.entry(key).and_modify(|listener| listener.inode = inode);
        address
    }

    fn read_tables(&mut self, pid: u32, inodes: &HashSet<u64>) -> std::collections::HashMap<u64, Option<SocketRole>> {
        self.table_time.spend(|| sockets::roles(pid, inodes))
    }

    /// Has the next round look up all that it can, as before a snapshot or the end.
    pub fn hurry(&mut self) {
        (self.is_hurried, self.next_sweep) = (true, Periodic::after(Duration::ZERO));
    }

    pub fn serves(&self, thread: ThreadId) -> bool {
        self.threads.get(&thread).is_some_and(|thread| thread.has_served())
    }

    /// Goes through the exchanges that are taking long. It lists their threads for the watchdog, has their connections'
    /// addresses looked up while those are still open, and asks TCP about them each time that their age has doubled.
    pub(super) fn review_slow_exchanges(&mut self, images: &[Image]) {
        let (now, mut late) = (Nanos::now(), Vec::new());
        self.late_threads.clear();
        self.silent_threads.clear();
        for (&key, descriptor) in &mut self.descriptors {
            let DescriptorState::Connection(connection) = &mut descriptor.state else { continue };
            let Some(&exchange) = connection.pairing.current() else { continue };
            let (side, time) = (connection.pairing.side(), exchange.time_by(now));
            if !connection.has_sought_ends && (time.duration() >= SLOW_EXCHANGE || self.output.lists_all) {
                connection.has_sought_ends = true;
                self.to_look_up.push(key);
            }
            let median = || self.output.totals.like(side, &connection.server, &exchange)?.quantile(0.5);
            let is_late = exchange.ended_by().is_none()
                && time.duration() >= MIN_LATE
                && median().is_none_or(|median| time.duration().0 / LATE_FACTOR >= median.0);
            if is_late && self.late_threads.len() < MAX_LOOKUPS {
                self.late_threads.push(exchange.thread());
                let latest = self.threads.get(&exchange.thread()).and_then(|thread| thread.latest);
                if latest.is_none_or(|(_, moment)| now - moment >= MIN_LATE) {
                    self.silent_threads.push(exchange.thread());
                }
            }
            let silence = now - connection.last_activity;
            let is_due = match (side, connection.inspected_at.0.checked_sub(connection.last_activity.0)) {
                _ if silence < SLOW_EXCHANGE || late.len() >= MAX_INSPECTED || !self.transport.has_time() => false,
                (Side::Client, inspected_after) => {
                    is_late && inspected_after.is_none_or(|after| silence.0 / 2 >= after)
                }
                (Side::Server, inspected_after) => exchange.replied_bytes >= LARGE_REPLY && inspected_after.is_none(),
            };
            if is_due && late.first().is_none_or(|first: &LateConnection| first.key.pid == key.pid) {
                connection.inspected_at = now;
                late.push(LateConnection { key, thread: exchange.thread(), connection: connection.socket.connection });
            }
        }
        let (late, inodes): (Vec<_>, Vec<_>) =
            late.iter().filter_map(|late| Some((late, socket_inode(images, late.key)?))).unzip();
        let states = late.first().map(|first| self.transport.states(first.key.pid, &inodes)).unwrap_or_default();
        for (late, state) in late.into_iter().zip(states) {
            let kind = state.map(|state| EventKind::Transport { connection: Some(late.connection), state });
            self.output.events.extend(kind.map(|kind| Event {
                thread: late.thread,
                start: now,
                duration: Nanos(0),
                kind,
            }));
        }
    }

    /// Reads the links of the descriptors that have stayed open. If there is time for it, it then finds the sockets of
    /// one network namespace in the tables.
    pub(super) fn look_up(&mut self, images: &[Image]) {
        let (now, mut seen, mut links_read) = (Nanos::now(), HashSet::new(), 0);
        let is_hurried = std::mem::take(&mut self.is_hurried);
        let (mut sockets, mut is_urgent) = (Vec::new(), false);
        for key in std::mem::take(&mut self.to_look_up) {
            let Some(descriptor) = self.descriptors.get(&key).filter(|_| seen.insert(key)) else { continue };
            let is_due = is_hurried || now - descriptor.first_seen >= LOOKUP_DELAY;
            if descriptor.inode.is_none() && is_due && links_read < MAX_LOOKUPS {
                links_read += 1;
                if !self.read_link(key, images) {
                    continue;
                }
            }
            let descriptor = &self.descriptors[&key];
            sockets.extend(descriptor.inode.map(|inode| (key, inode)));
            is_urgent |= descriptor.is_urgent(now);
            self.to_look_up.push(key);
        }
        // A second burst is kept for the connections that have a slow exchange.
        let may_read_tables = is_hurried || self.table_time.has_time_within(if is_urgent { 2 } else { 1 });
        let Some(&(first, _)) = sockets.first().filter(|_| may_read_tables) else { return };
        let mut namespaces = HashMap::default();
        let mut namespace_of = |pid| {
            namespaces.entry(pid).or_insert_with(|| procfs::process_dir(pid).join("ns/net").read_link().ok()).clone()
        };
        sockets.retain(|(key, _)| key.pid == first.pid || namespace_of(key.pid) == namespace_of(first.pid));
        let mut roles = self.read_tables(first.pid, &sockets.iter().map(|&(_, inode)| inode).collect());
        let mut listeners = HashMap::default();
        for &(key, inode) in &sockets {
            let role = roles.entry(inode).or_insert_with(|| {
                // Both ends of a Unix socket are in the client's namespace, so one that the tables lack has been accepted.
                sockets::is_unix(key.pid, key.descriptor).then_some(())?;
                let find = || self.table_time.spend(|| sockets::unix_listeners(key.pid));
                let listener = match &listeners.entry(key.pid).or_insert_with(find)[..] {
                    [] => return None,
                    [only] => only.clone(),
                    _ => UNKNOWN.into(),
                };
                Some(SocketRole::Accepted { listener, ends: None })
            });
            self.resolve(key, role.as_ref());
        }
        let resolved: HashSet<DescriptorKey> = sockets.into_iter().map(|(key, _)| key).collect();
        self.to_look_up.retain(|key| !resolved.contains(key));
    }

    /// Finds out whether a descriptor is a socket. Returns whether the tables are to tell more about it.
    fn read_link(&mut self, key: DescriptorKey, images: &[Image]) -> bool {
        let link = live_image(images, key).and_then(|_| procfs::read_descriptor_link(key.pid, key.descriptor));
        let inode = link.as_deref().and_then(sockets::inode_in_link);
        self.descriptors.entry(key).and_modify(|descriptor| descriptor.inode = inode);
        if (link.is_none() || inode.is_some()) && self.resolve_if_forked(key) {
            return false;
        }
        // Without a link it has been closed, and that record is on its way.
        if link.is_some() && inode.is_none() && self.has_unknown_side(key) {
            self.resolve(key, None);
        }
        inode.is_some()
    }

    fn has_unknown_side(&self, key: DescriptorKey) -> bool {
        let state = self.descriptors.get(&key).map(|descriptor| &descriptor.state);
        matches!(state, Some(DescriptorState::Unresolved { side: None, .. }))
    }

    /// Takes a descriptor for the connection that its process was forked to serve, if it is that.
    pub(super) fn resolve_if_forked(&mut self, key: DescriptorKey) -> bool {
        let Some(listener) = self.has_unknown_side(key).then(|| self.forked.claim(key)).flatten() else { return false };
        let connection = self.output.connection(Side::Server, &listener, Some(self.descriptors[&key].first_seen));
        self.follow(key, connection);
        true
    }

    fn resolve(&mut self, key: DescriptorKey, role: Option<&SocketRole>) {
        let Some(Descriptor { state, first_seen, .. }) = self.descriptors.get_mut(&key) else { return };
        match (&mut *state, role) {
            (DescriptorState::Connection(connection), Some(SocketRole::Accepted { ends, .. })) => {
                connection.set_ends(*ends)
            }
            (DescriptorState::Connection(connection), Some(&SocketRole::Opened { ends })) => {
                connection.set_ends(Some(ends))
            }
            (DescriptorState::Unresolved { side, transfers }, role) => {
                let opened = side.map(|_| *first_seen);
                let (side, server, ends) = match (role, *side) {
                    (Some(SocketRole::Accepted { listener, ends }), None) => (Side::Server, listener.clone(), *ends),
                    (Some(&SocketRole::Opened { ends }), _) => (Side::Client, ends[1].to_string(), Some(ends)),
                    (_, Some(side)) => (side, UNKNOWN.into(), None),
                    (_, None) => {
                        self.waiting_transfers -= transfers.len().min(self.waiting_transfers);
                        return *state = DescriptorState::Ignored { transfers: 0 };
                    }
                };
                self.has_unix_listener |= side == Side::Server && ends.is_none();
                let mut connection = self.output.connection(side, &server, opened);
                connection.set_ends(ends);
                self.follow(key, connection);
            }
            _ => {}
        }
    }

    /// Makes an unresolved descriptor this connection, and hands that the transfers which have waited.
    fn follow(&mut self, key: DescriptorKey, mut connection: Box<Connection>) {
        let Some(Descriptor { state, .. }) = self.descriptors.get_mut(&key) else { return };
        if let DescriptorState::Unresolved { transfers, .. } = state {
            self.waiting_transfers -= transfers.len().min(self.waiting_transfers);
            transfers.drain(..).for_each(|transfer| self.output.transfer(&mut connection, transfer));
        }
        *state = DescriptorState::Connection(connection);
    }
}
