//! Takes the transfers of connections, and turns their exchanges into counts, events and alarms.

use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashSet;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{
    Call, CallEnd, CallStats, Event, EventKind, Exchange, FunctionId, Socket, ThreadId, TraceParent,
};

use super::pairing::{PairedExchange, Pairing, Progress, Side, Transfer};
use super::socket_call::ReadDetails;
use super::stream_origin::StreamOrigin;
use super::text::RequestText;
use super::totals::ExchangeTotals;
use crate::kernel::StreamState;

/// A shorter exchange is only counted.
const MIN_LISTED: Nanos = Nanos(200_000);
/// A shorter one gets no text.
const MIN_WITH_TEXT: Nanos = Nanos(1_000_000);
/// An exchange is slow once it has taken this long. Only then is more found out about its connection.
pub const SLOW_EXCHANGE: Nanos = Nanos(20_000_000);

pub struct DetailedTransfer {
    pub transfer: Transfer,
    pub details: Option<Box<ReadDetails>>,
}

pub struct Connection {
    pub socket: Socket,
    /// The listener or the peer.
    pub server: Arc<str>,
    /// Whether the socket's addresses have been asked for.
    pub has_sought_ends: bool,
    /// When TCP was last asked about the connection.
    pub inspected_at: Nanos,
    pub pairing: Pairing,
    /// When the connection was opened, or last had a transfer. Zero if neither was seen.
    pub last_activity: Nanos,
    /// The thread that had it then, and whether any other has had it.
    last_thread: Option<ThreadId>,
    pub is_shared: bool,
    /// The turn of that thread in which it was last read from.
    pub last_turn: Option<u32>,
    origin: StreamOrigin,
    /// These two are of the current request.
    text: Option<Box<RequestText>>,
    traceparent: Option<TraceParent>,
    /// The row of the totals that its last exchange went to.
    last_row: Option<usize>,
}

impl Connection {
    /// Whether the program has accepted it, and has neither read nor written on it.
    pub fn is_unused(&self) -> bool {
        self.pairing.side() == Side::Server && self.pairing.is_unused()
    }

    pub fn set_ends(&mut self, ends: Option<[SocketAddr; 2]>) {
        if let Some([local, remote]) = ends {
            (self.socket.local, self.socket.remote) = (Some(local), Some(remote));
        }
        self.has_sought_ends = true;
    }

    /// Takes what BPF saw in a read, which brought `asked` bytes of a request that the pairing has yet to count.
    fn learn(&mut self, stream: StreamState, void_before: Nanos, asked: u32) {
        self.set_ends(Some(stream.ends));
        let (firsts, sent) = match self.pairing.side() {
            Side::Server => ([stream.first_received, stream.first_acked], stream.bytes_read),
            Side::Client => {
                ([stream.first_acked.wrapping_add(1), stream.first_received], stream.bytes_written.checked_sub(1))
            }
        };
        self.socket.first_sequences = Some(firsts);
        let uncounted = sent.and_then(|sent| sent.checked_sub(self.pairing.asked() + u64::from(asked)));
        if let Some(bytes) = uncounted.filter(|_| !self.pairing.is_whole()) {
            self.origin.propose(bytes, void_before);
        }
    }

    fn has_request_details(&self) -> bool {
        self.text.is_some() || self.traceparent.is_some()
    }

    /// Takes what a server's read tells of the current request.
    fn add_to_request(&mut self, details: Option<&ReadDetails>) {
        let is_first = self.pairing.current().is_none_or(PairedExchange::has_just_begun);
        self.traceparent = self.traceparent.filter(|_| !is_first).or(details.and_then(|it| it.traceparent));
        let (text, is_whole) = (details.map_or(&[][..], |details| &details.text), self.pairing.is_whole());
        if !text.is_empty() || self.text.is_some() {
            self.text.get_or_insert_with(|| RequestText::new(is_whole).into()).add(text, is_first);
        }
    }

    /// Notes which thread has the connection.
    pub fn pass_to(&mut self, thread: ThreadId) {
        self.is_shared |= self.last_thread.replace(thread).is_some_and(|last| last != thread);
    }

    /// `time` is that of the exchange's event.
    fn exchange(&self, paired: &PairedExchange, time: Interval, progress: Option<Progress>) -> Box<Exchange> {
        let text = self.text.as_ref().filter(|_| time.duration() >= MIN_WITH_TEXT).and_then(|text| text.decode());
        Box::new(Exchange {
            socket: self.socket,
            offset: self.origin.bytes().map(|uncounted| uncounted + paired.asked_by_end),
            server: Arc::clone(&self.server),
            label: paired.verb.map(Into::into),
            text: text.map(Into::into),
            ordinal: 0,
            queued: paired.queued(),
            ended_by: paired.ended_by(),
            task: paired.task(),
            interleaving: paired.interleaving(progress),
            traceparent: self.traceparent,
        })
    }

    /// The event for a request whose reply was the thread's last transfer, at the moment `latest`, if there is one.
    pub fn last_served(&self, thread: ThreadId, latest: Nanos, now: Nanos) -> Option<Event> {
        let is_last = |paired: &&PairedExchange| paired.ended_by() == Some(thread) && paired.last_moment() == latest;
        let paired = self.pairing.current().filter(|_| self.pairing.side() == Side::Server).filter(is_last)?;
        let time = Interval::new(paired.time().start + paired.queued(), now);
        let kind = EventKind::LastServed(Exchange { queued: Nanos(0), ..*self.exchange(paired, time, None) }.into());
        Some(Event { thread, start: time.start, duration: time.duration(), kind })
    }
}

/// Where finished exchanges go.
#[derive(Default)]
pub struct ExchangeOutput {
    pub totals: ExchangeTotals,
    pub events: Vec<Event>,
    /// The threads that have had an event since the last sweep. A thread's first exchange gets one however short it is,
    /// so that a reader knows which threads serve requests.
    pub listed_threads: HashSet<(ThreadId, Side)>,
    /// Whether even the shortest exchange gets an event.
    pub lists_all: bool,
    /// The limit of the rules on requests, and the requests that have gone over it.
    pub limit: Option<Nanos>,
    pub alarms: Vec<Call>,
    connections: u64,
}

/// A request in the form in which the rules take it.
pub fn as_call(exchange: &PairedExchange, duration: Nanos, end: CallEnd) -> Call {
    Call {
        thread: exchange.thread(),
        function: FunctionId::REQUEST,
        start: exchange.time().start,
        duration,
        depth: 0,
        end,
    }
}

impl ExchangeOutput {
    /// `opened` is when the connection was accepted or opened, if that was seen.
    pub fn connection(&mut self, side: Side, server: &str, opened: Option<Nanos>) -> Box<Connection> {
        self.connections += 1;
        Box::new(Connection {
            socket: Socket { connection: self.connections, ..Socket::default() },
            server: self.totals.server(server),
            has_sought_ends: false,
            inspected_at: Nanos(0),
            pairing: Pairing::new(side, opened.is_some()),
            last_activity: opened.unwrap_or_default(),
            last_thread: None,
            is_shared: false,
            last_turn: None,
            origin: if opened.is_some() { StreamOrigin::WHOLE } else { StreamOrigin::default() },
            text: None,
            traceparent: None,
            last_row: None,
        })
    }

    /// The event for a connection's latest exchange. One without a reply lasts until `now`, and `progress` is then that
    /// of its thread.
    pub fn event(
        &self,
        connection: &Connection,
        paired: &PairedExchange,
        now: Nanos,
        progress: Option<Progress>,
    ) -> Event {
        let (time, side) = (paired.time_by(now), connection.pairing.side());
        let mut exchange = connection.exchange(paired, time, progress);
        exchange.ordinal = self.totals.like(side, &connection.server, paired).map_or(0, CallStats::calls);
        let kind = if side == Side::Server { EventKind::Request(exchange) } else { EventKind::Dependency(exchange) };
        Event { thread: paired.thread(), start: time.start, duration: time.duration(), kind }
    }

    #[inline]
    pub fn transfer(
        &mut self,
        connection: &mut Connection,
        DetailedTransfer { mut transfer, details }: DetailedTransfer,
    ) {
        // Bytes that came while the connection's last exchange went on, as with pipelining, count from the end of that.
        if connection.pairing.current().is_some() {
            transfer.queued = transfer.queued.min(transfer.moment() - connection.last_activity);
        }
        connection.last_activity = transfer.moment();
        let answered = |pairing: &Pairing| pairing.current().filter(|exchange| exchange.ended_by().is_some()).copied();
        let is_server = connection.pairing.side() == Side::Server;
        let limit = self.limit.filter(|_| is_server);
        let before = limit.and_then(|_| answered(&connection.pairing)).map(|exchange| exchange.time().duration());
        if transfer.read.is_some() {
            connection.origin.see_read(transfer.time.start);
        }
        if let Some((stream, void_before)) = details.as_ref().and_then(|details| details.stream) {
            connection.learn(stream, void_before, if is_server { transfer.bytes } else { 0 });
        }
        let over = connection.pairing.add(transfer);
        self.add(connection, over);
        if is_server && transfer.read.is_some() && (details.is_some() || connection.has_request_details()) {
            connection.add_to_request(details.as_deref());
        }
        // A long reply raises a further alarm each time that it has grown by a power of two.
        if let Some((limit, exchange)) = limit.and_then(|limit| Some((limit, answered(&connection.pairing)?))) {
            let (duration, magnitude) = (exchange.time().duration(), |time: Nanos| (time.0 | 1).ilog2());
            if duration > limit
                && before.is_none_or(|before| before <= limit || magnitude(before) < magnitude(duration))
            {
                self.alarms.push(as_call(&exchange, duration, CallEnd::Return));
            }
        }
    }

    /// The event for a dependency that has long had no reply, from a peer that has answered before and on a connection where
    /// every ask has had one. It is not counted, since nothing proves that a reply is owed.
    pub fn unanswered_dependency(&self, connection: &Connection, now: Nanos) -> Option<Event> {
        let pairing = &connection.pairing;
        let exchange = pairing.current().filter(|_| pairing.side() == Side::Client && pairing.is_always_answered())?;
        let is_awaited = exchange.ended_by().is_none()
            && now - exchange.last_moment() >= SLOW_EXCHANGE
            && self.totals.like(Side::Client, &connection.server, exchange).is_some();
        is_awaited.then(|| self.event(connection, exchange, now, None))
    }

    /// Ends the connection's current exchange.
    pub fn finish(&mut self, connection: &mut Connection) {
        let over = connection.pairing.finish();
        self.add(connection, over);
    }

    /// The thread has closed the connection.
    pub fn close(&mut self, connection: &mut Connection, thread: ThreadId, time: Nanos, progress: Progress) {
        self.events.extend(self.unanswered_dependency(connection, time));
        let was_unanswered = connection.pairing.current().is_some_and(PairedExchange::awaits_reply);
        let last = connection.pairing.close(thread, time, progress);
        let is_over_limit = |last: &PairedExchange| self.limit.is_some_and(|limit| last.time().duration() > limit);
        if let Some(last) = last.filter(|last| was_unanswered && is_over_limit(last)) {
            self.alarms.push(as_call(&last, last.time().duration(), CallEnd::Return));
        }
        self.add(connection, last);
    }

    #[inline]
    fn add(&mut self, connection: &mut Connection, over: Option<PairedExchange>) {
        let Some(exchange) = &over else { return };
        let side = connection.pairing.side();
        let is_threads_first = self.listed_threads.insert((exchange.thread(), side));
        if is_threads_first || self.lists_all || exchange.time().duration() >= MIN_LISTED {
            self.events.push(self.event(connection, exchange, exchange.time().end, None));
        }
        connection.last_row = Some(self.totals.count(side, &connection.server, exchange, connection.last_row));
    }
}
