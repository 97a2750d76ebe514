//! Follows the requests that a program serves and sends, from its calls of the C library.
//!
//! **Goal.** Count and time every request of an unmodified server, on any protocol and without privileges.
//!
//! **Method.** The probes record each read, write, `accept`, `connect` and `close`. This module keeps a state for each
//! descriptor, and hands a connection's transfers to its [`Pairing`](pairing::Pairing). A descriptor whose `accept` or `connect` was not
//! seen is looked up in `/proc`, and its transfers wait meanwhile.
//!
//! ```text
//!  a transfer on a new descriptor, --> Unresolved --- /proc says ---> Connection --> histograms, and events
//!  or a non-blocking connect              |                              ^
//!                                         '--> Ignored (a file, a pipe)  '-- accept, connect
//! ```

mod descriptor;
mod exchanges;
mod forked;
mod kernel_notes;
mod lookup;
mod pairing;
pub mod socket_call;
mod statements;
mod stream_origin;
pub mod text;
mod threads;
mod totals;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, CallStats, Event, Summary, ThreadId, TraceParent};

use descriptor::{Descriptor, DescriptorState, live_image};
use exchanges::{Connection, DetailedTransfer, ExchangeOutput, as_call};
use forked::{ClosedEarly, ForkedConnections};
use kernel_notes::KernelNotes;
use pairing::{PairedExchange, Progress, Side, Transfer};
use socket_call::{DescriptorKey, SocketAction, SocketCall};
use threads::ServingThread;

use super::inherited::OwedRequest;
use crate::image::{Image, ImageId};
use crate::kernel::SocketNote;
use crate::kernel::tcp_diag::TransportInspector;
use crate::periodic::{Periodic, TimeAllowance};
use crate::shm::wait_records::{clear_quiet, set_quiet};
use crate::sys::priority::giving_way;
use crate::sys::procfs::{self, TaskStatus};

/// A thread's last request gets an event if the thread has then made no transfer for this long. It may be in a
/// transaction, and hold a lock.
const MIN_PAUSE_AFTER_REQUEST: Nanos = Nanos(20_000_000);
/// The most descriptors that are followed, and the most transfers that wait for theirs to be looked up.
const MAX_DESCRIPTORS: usize = 1 << 18;
const MAX_WAITING_TRANSFERS: usize = 1 << 18;
/// Reading the tables of sockets may take one part in this many of the time, after a first burst.
const TABLE_SHARE: u32 = 200;
const TABLE_BURST: Duration = Duration::from_millis(40);
const REVIEW_EVERY: Duration = Duration::from_millis(10);
/// A descriptor that is no connection is made quiet after this many transfers.
const QUIET_AFTER: u32 = 256;
/// A reply that has had no transfer for this long is over.
const MAX_REPLY_PAUSE: Nanos = Nanos(10_000_000_000);
const SWEEP_EVERY: Duration = Duration::from_secs(1);

pub struct RequestCollector {
    descriptors: HashMap<DescriptorKey, Descriptor>,
    /// The descriptors that are unresolved, or whose client is sought, the oldest first.
    to_look_up: Vec<DescriptorKey>,
    /// How many transfers wait in unresolved descriptors. Each sweep counts them anew.
    waiting_transfers: usize,
    threads: HashMap<ThreadId, ServingThread>,
    /// The threads that have an exchange which is taking far longer than usual, as of the last review.
    pub late_threads: Vec<ThreadId>,
    /// Those of them that have not gone on with other transfers either.
    pub silent_threads: Vec<ThreadId>,
    /// Whether the program serves on a Unix socket.
    pub has_unix_listener: bool,
    forked: ForkedConnections,
    notes: KernelNotes,
    /// The headers that wait for the records of their reads, by each read's thread and start.
    traceparents: HashMap<(ThreadId, Nanos), TraceParent>,
    transport: TransportInspector,
    /// How many records each image had lost in the last round.
    lost: HashMap<ImageId, u64>,
    /// The time for reading the tables of sockets.
    table_time: TimeAllowance,
    /// Whether the next round is to read the tables even if there is no time for that.
    is_hurried: bool,
    next_review: Periodic,
    next_sweep: Periodic,
    output: ExchangeOutput,
    calls_seen: u64,
}

/// Hands a transfer to its thread and then to its connection.
#[inline]
fn transfer_on(
    connection: &mut Connection,
    serving: &mut ServingThread,
    mut transfer: DetailedTransfer,
    output: &mut ExchangeOutput,
) {
    let Transfer { thread, time, read, .. } = transfer.transfer;
    connection.pass_to(thread);
    if read.is_some() {
        let since_poll = serving.queued_since_poll(connection, time.start, time.end);
        transfer.transfer.queued = transfer.transfer.queued.max(since_poll);
    }
    if let Some(gap) = serving.transfer(thread, connection, transfer.transfer.moment(), read.is_some()) {
        output.events.push(gap);
    }
    transfer.transfer.progress = serving.progress;
    output.transfer(connection, transfer);
}

impl RequestCollector {
    pub fn new() -> Self {
        Self {
            descriptors: HashMap::default(),
            to_look_up: Vec::new(),
            waiting_transfers: 0,
            threads: HashMap::default(),
            late_threads: Vec::new(),
            silent_threads: Vec::new(),
            has_unix_listener: false,
            forked: ForkedConnections::default(),
            notes: KernelNotes::default(),
            traceparents: HashMap::default(),
            transport: TransportInspector::default(),
            lost: HashMap::default(),
            table_time: TimeAllowance::new(TABLE_SHARE, TABLE_BURST),
            is_hurried: false,
            next_review: Periodic::after(REVIEW_EVERY),
            next_sweep: Periodic::after(SWEEP_EVERY),
            output: ExchangeOutput::default(),
            calls_seen: 0,
        }
    }

    /// Gives every exchange an event from now on, however short it is, since the program marks its requests.
    pub fn list_all(&mut self) {
        self.output.lists_all = true;
    }

    /// Takes a round's calls, and appends the events of the exchanges that are over. `limit` is that of the rules on
    /// requests.
    pub fn add(
        &mut self,
        calls: &mut Vec<SocketCall>,
        notes: Vec<SocketNote>,
        images: &[Image],
        limit: Option<Nanos>,
        events: &mut Vec<Event>,
    ) {
        (self.output.limit, self.calls_seen) = (limit, self.calls_seen + calls.len() as u64);
        calls.sort_by_key(SocketCall::moment);
        self.notes.add_to(calls, notes);
        giving_way(calls.drain(..), 64).for_each(|call| self.add_call(call, images));
        for image in images {
            let lost = image.lost_wait_records();
            if self.lost.insert(image.id, lost).unwrap_or(0) != lost {
                // A reply or a `close` may be among the lost records.
                self.output.totals.has_gaps = true;
                self.forget(|key| key.image == image.id);
            }
        }
        if let Some(began) = self.next_review.begin() {
            self.review_slow_exchanges(images);
            self.next_review.repeat_often(began, REVIEW_EVERY);
        }
        self.look_up(images);
        if let Some(began) = self.next_sweep.begin() {
            self.sweep(images);
            self.next_sweep.repeat_often(began, SWEEP_EVERY);
        }
        events.append(&mut self.output.events);
    }

    fn add_call(&mut self, call: SocketCall, images: &[Image]) {
        let (moment, SocketCall { key, thread, task, time, action }) = (call.moment(), call);
        match action {
            SocketAction::TraceParent(ids) => drop(self.traceparents.insert((thread, time.start), ids)),
            SocketAction::Transfer { bytes, read, mut details, queued } => {
                if !self.traceparents.is_empty()
                    && let Some(ids) = self.traceparents.remove(&(thread, time.start))
                {
                    details.get_or_insert_default().traceparent = Some(ids);
                }
                let transfer = Transfer { thread, task, time, bytes, read, queued, progress: Progress::default() };
                self.add_transfer(key, DetailedTransfer { transfer, details }, images);
            }
            SocketAction::Accept { descriptor } => {
                let listener = self.listener(key, moment, images);
                let mut connection = self.output.connection(Side::Server, &listener, Some(moment));
                connection.pass_to(thread);
                self.threads.entry(thread).or_default().accept();
                self.open(DescriptorKey { descriptor, ..key }, moment, DescriptorState::Connection(connection));
            }
            SocketAction::Connect { peer } => {
                let connection = peer.map(|peer| self.output.connection(Side::Client, &peer, Some(moment)));
                let unresolved = DescriptorState::Unresolved { side: Some(Side::Client), transfers: Vec::new() };
                self.open(key, moment, connection.map_or(unresolved, DescriptorState::Connection));
            }
            SocketAction::Poll { ready } => self.threads.entry(thread).or_default().poll(moment, ready),
            // Another thread may have got the same number anew before this `close` had its record.
            SocketAction::Close if self.descriptors.get(&key).is_none_or(|known| known.first_seen > moment) => {}
            SocketAction::Close => self.close(key, thread, moment, images),
        }
    }

    fn close(&mut self, key: DescriptorKey, thread: ThreadId, moment: Nanos, images: &[Image]) {
        self.resolve_if_forked(key);
        if self.threads.get(&thread).and_then(|serving| serving.latest).is_some_and(|(latest, _)| latest == key) {
            self.output.events.extend(self.last_served(thread, moment));
        }
        let Some(descriptor) = self.descriptors.remove(&key) else { return };
        if let (DescriptorState::Ignored { .. }, Some(image)) = (&descriptor.state, live_image(images, key)) {
            set_quiet(&image.shared, key.inner_pid, key.descriptor, false);
        }
        let first_seen = descriptor.first_seen;
        if let DescriptorState::Unresolved { side: None, transfers } = descriptor.state {
            return self.forked.closed_unknown(ClosedEarly { key, first_seen, transfers });
        }
        let Some(mut connection) = descriptor.into_connection(&mut self.output) else { return };
        if connection.is_unused() {
            self.pass_to_child(key, first_seen, connection.server.clone());
        }
        let progress = self.progress(thread).unwrap_or_default();
        self.output.close(&mut connection, thread, moment, progress);
    }

    /// The process that accepted a connection has closed it unused, so a child may be serving it, or have served it.
    fn pass_to_child(&mut self, key: DescriptorKey, accepted: Nanos, listener: Arc<str>) {
        self.forked.closed_unused(key, accepted, listener);
        if let Some((closed, listener)) = self.forked.claim_closed() {
            let mut served = self.output.connection(Side::Server, &listener, Some(closed.first_seen));
            closed.transfers.into_iter().for_each(|transfer| self.output.transfer(&mut served, transfer));
            self.output.finish(&mut served);
        }
    }

    fn progress(&self, thread: ThreadId) -> Option<Progress> {
        self.threads.get(&thread).map(|serving| serving.progress)
    }

    /// Whether the thread has read or written on a connection that the program accepted.
    pub fn has_served(&self, thread: ThreadId) -> bool {
        self.threads.get(&thread).is_some_and(ServingThread::has_served)
    }

    /// Follows a request that began before the attach, unless its connection has been used since.
    pub fn inherit(&mut self, request: &OwedRequest, images: &[Image]) -> Option<()> {
        let OwedRequest { thread: thread @ ThreadId { pid, .. }, descriptor, listener, ends, arrival } = *request;
        let image = images.iter().find(|image| image.fork_group.is_member(pid))?.id;
        let inner_pid = TaskStatus::try_read(&procfs::process_dir(pid))?.inner_id();
        let key = Some(DescriptorKey { image, pid, inner_pid, descriptor })
            .filter(|key| !self.descriptors.contains_key(key))?;
        let mut connection = self.output.connection(Side::Server, &listener.to_string(), None);
        connection.set_ends(Some(ends));
        connection.pairing.inherit(thread, arrival, self.progress(thread).unwrap_or_default());
        self.open(key, arrival, DescriptorState::Connection(connection));
        Some(())
    }

    /// The event for the request that a thread has answered last, if it has long made no transfer since.
    fn last_served(&self, thread: ThreadId, now: Nanos) -> Option<Event> {
        let (key, latest) =
            self.threads.get(&thread)?.latest.filter(|&(_, latest)| now - latest >= MIN_PAUSE_AFTER_REQUEST)?;
        let DescriptorState::Connection(connection) = &self.descriptors.get(&key)?.state else { return None };
        connection.last_served(thread, latest, now)
    }

    /// Starts to follow a descriptor, in place of any that had its number.
    fn open(&mut self, key: DescriptorKey, first_seen: Nanos, state: DescriptorState) {
        if self.descriptors.len() >= MAX_DESCRIPTORS && !self.descriptors.contains_key(&key) {
            self.output.totals.has_gaps = true;
            return;
        }
        self.forked.see_process(key, first_seen);
        self.to_look_up.extend(matches!(state, DescriptorState::Unresolved { .. }).then_some(key));
        if let Some(old) = self.descriptors.insert(key, Descriptor { first_seen, inode: None, state }) {
            old.forget(&mut self.output);
        }
    }

    /// Takes a transfer as it comes from the probes. Nearly all are by a busy thread on a known connection, and those
    /// take one lookup of each.
    #[inline]
    fn add_transfer(&mut self, key: DescriptorKey, transfer: DetailedTransfer, images: &[Image]) {
        let (thread, moment) = (transfer.transfer.thread, transfer.transfer.moment());
        if let Some(serving) = self.threads.get_mut(&thread)
            && serving.latest.is_some_and(|(_, latest)| moment - latest < MIN_PAUSE_AFTER_REQUEST)
            && let Some(Descriptor { state: DescriptorState::Connection(connection), .. }) =
                self.descriptors.get_mut(&key)
        {
            serving.latest = Some((key, moment));
            return transfer_on(connection, serving, transfer, &mut self.output);
        }
        self.output.events.extend(self.last_served(thread, moment));
        if !self.descriptors.contains_key(&key) {
            self.open(key, moment, DescriptorState::Unresolved { side: None, transfers: Vec::new() });
        }
        self.transfer(key, transfer, images);
    }

    fn transfer(&mut self, key: DescriptorKey, mut transfer: DetailedTransfer, images: &[Image]) {
        let (serving, moment) = (self.threads.entry(transfer.transfer.thread).or_default(), transfer.transfer.moment());
        (serving.latest, transfer.transfer.progress) = (Some((key, moment)), serving.progress);
        match self.descriptors.get_mut(&key).map(|descriptor| &mut descriptor.state) {
            Some(DescriptorState::Connection(connection)) => {
                transfer_on(connection, serving, transfer, &mut self.output)
            }
            Some(DescriptorState::Unresolved { transfers, .. }) if self.waiting_transfers < MAX_WAITING_TRANSFERS => {
                self.waiting_transfers += 1;
                transfers.push(transfer);
            }
            Some(DescriptorState::Unresolved { transfers, .. }) => {
                self.waiting_transfers -= std::mem::take(transfers).len().min(self.waiting_transfers);
                self.output.totals.has_gaps = true;
            }
            Some(DescriptorState::Ignored { transfers }) => {
                *transfers += 1;
                if let Some(image) = (*transfers >= QUIET_AFTER).then(|| live_image(images, key)).flatten() {
                    set_quiet(&image.shared, key.inner_pid, key.descriptor, true);
                }
                *transfers %= QUIET_AFTER;
            }
            Some(DescriptorState::Listener(_)) | None => {}
        }
    }

    fn forget(&mut self, is_gone: impl Fn(&DescriptorKey) -> bool) {
        self.descriptors.extract_if(|key, _| is_gone(key)).for_each(|(_, gone)| gone.forget(&mut self.output));
    }

    /// Drops the descriptors of the processes that have ended, and ends the replies that have long paused. The ignored
    /// descriptors are looked at anew, since `dup2` can make one a connection unseen.
    fn sweep(&mut self, images: &[Image]) {
        let of_ended =
            Vec::from_iter(self.descriptors.keys().copied().filter(|&key| live_image(images, key).is_none()));
        // A process that has ended has closed its descriptors.
        for &key in &of_ended {
            if let Descriptor { state: DescriptorState::Connection(connection), first_seen, .. } =
                &self.descriptors[&key]
                && connection.is_unused()
            {
                self.pass_to_child(key, *first_seen, connection.server.clone());
            }
        }
        of_ended.into_iter().for_each(|key| _ = self.resolve_if_forked(key));
        self.forget(|&key| live_image(images, key).is_none());
        let (now, waiting) = (Nanos::now(), HashSet::<&DescriptorKey>::from_iter(&self.to_look_up));
        self.descriptors.retain(|key, descriptor| match descriptor.state {
            DescriptorState::Ignored { .. } => descriptor.inode.is_some(),
            // It was gone when it was looked up, and no `close` has been seen.
            DescriptorState::Unresolved { side: None, .. } => {
                waiting.contains(key) || now - descriptor.first_seen < Nanos::from(SWEEP_EVERY)
            }
            _ => true,
        });
        images.iter().for_each(|image| clear_quiet(&image.shared));
        self.lost.retain(|&id, _| images.iter().any(|image| image.id == id));
        let threads: HashSet<ThreadId> = images.iter().flat_map(|image| image.fork_group.member_threads()).collect();
        self.threads.retain(|thread, _| threads.contains(thread));
        self.forked.sweep(now, |id, pid| images.iter().any(|image| image.id == id && image.fork_group.is_member(pid)));
        self.waiting_transfers = 0;
        self.output.listed_threads.clear();
        self.traceparents.clear();
        for descriptor in self.descriptors.values_mut() {
            match &mut descriptor.state {
                DescriptorState::Connection(connection) => {
                    let is_over =
                        |last: &PairedExchange| last.ended_by().is_some() && now - last.time().end > MAX_REPLY_PAUSE;
                    if connection.pairing.current().is_some_and(is_over) {
                        self.output.finish(connection);
                    }
                }
                DescriptorState::Unresolved { transfers, .. } => self.waiting_transfers += transfers.len(),
                _ => {}
            }
        }
    }

    /// The exchanges that are not over: those whose reply may go on, and those that are owed one.
    fn ongoing(&self) -> impl Iterator<Item = (&Connection, &PairedExchange)> {
        self.descriptors.values().filter_map(|descriptor| {
            let DescriptorState::Connection(connection) = &descriptor.state else { return None };
            let exchange =
                connection.pairing.current().filter(|last| last.ended_by().is_some() || last.awaits_reply())?;
            Some((&**connection, exchange))
        })
    }

    /// An event for each exchange that is not over, as it stands now, and for each idle thread's last request and service gap.
    pub fn unfinished(&self) -> impl Iterator<Item = Event> {
        let now = Nanos::now();
        let ongoing = self.ongoing().map(move |(connection, exchange)| {
            self.output.event(connection, exchange, now, self.progress(exchange.thread()))
        });
        let awaited = self.descriptors.values().filter_map(move |descriptor| {
            let DescriptorState::Connection(connection) = &descriptor.state else { return None };
            self.output.unanswered_dependency(connection, now)
        });
        let of_threads = self
            .threads
            .iter()
            .map(move |(&thread, serving)| [self.last_served(thread, now), serving.service_gap(thread, now)]);
        ongoing.chain(awaited).chain(of_threads.flatten().flatten())
    }

    /// The requests that are still owed a reply, as open calls.
    pub fn unanswered(&self, now: Nanos) -> impl Iterator<Item = Call> {
        let owed = self.ongoing().filter(|(_, exchange)| exchange.awaits_reply());
        owed.map(move |(_, exchange)| as_call(exchange, now - exchange.time().start, CallEnd::Open))
    }

    /// The requests that went over the rules' limit since the last time.
    pub fn take_alarms(&mut self) -> Vec<Call> {
        std::mem::take(&mut self.output.alarms)
    }

    /// How many calls the hooks have recorded.
    pub fn calls_seen(&self) -> u64 {
        self.calls_seen
    }

    /// The requests that are over, in one histogram.
    pub fn all_requests(&self) -> CallStats {
        self.output.totals.all_requests()
    }

    pub fn add_to(&self, summary: &mut Summary) {
        let mut totals = self.output.totals.clone();
        self.ongoing().for_each(|(connection, exchange)| {
            _ = totals.count(connection.pairing.side(), &connection.server, exchange, None)
        });
        totals.add_to(summary);
    }
}
