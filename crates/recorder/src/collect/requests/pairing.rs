//! Pairs the reads and writes of one connection into exchanges: a request and its reply.
//!
//! **Goal.** Time each request of any protocol, encrypted or not, and never take idle time for a slow request.
//!
//! **Method.** One side *asks* and the other *replies*: a server's reads are asks, and so are a client's writes. An
//! exchange runs from its first ask to the last transfer of its reply. With pipelining it is the whole batch.
//!
//! ```text
//! a server's   read  read        write write           write        read
//!               |-----+------------+-----|               |           |----
//!               '------ exchange --------'             a push        the next
//! ```
//!
//! Where the transfers could mean two things, the shorter exchange is chosen:
//!
//! - A long gap between two asks is the asker's time, or the first ask needed no reply. The exchange starts anew.
//! - A later transfer is a part of the reply only if there is a sign that more was to come. Otherwise it is a push.
//! - On a connection that is mostly pushes or unanswered asks, only exchanges with a known verb count.

use foldhash::HashMap;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Interleaving, TaskId, ThreadId};
use slowcall_instrument::abi::label::{self, HTTP_METHODS, STREAM_VERBS, framing};

use super::statements::MysqlStatements;

/// After a longer gap between two asks, the exchange starts anew.
const MAX_ASK_GAP: Nanos = Nanos(50_000_000);
/// A transfer that comes this soon after the last one of a reply is a part of it.
const MAX_REPLY_GAP: Nanos = Nanos(1_000_000);
/// A transfer this large probably emptied a buffer, so the reply may go on after any gap.
const FULL_BUFFER: u32 = 4096;
/// The most bytes of the `ChangeCipherSpec` and the `Finished` with which a client ends a handshake of TLS 1.3.
const TLS_FINISH_BYTES: u32 = 80;
/// The bytes of the header of a packet of MySQL.
const MYSQL_HEADER: u32 = 4;
/// A connection is of HTTP/2 while over one in this many reads begin with a frame. Any data can look like one now and then.
const MAX_READS_PER_FRAME: u64 = 4;
/// The most prepared statements of a connection whose verbs are remembered.
const MAX_STATEMENTS: usize = 1024;

/// Which end of a connection the program has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    Server,
    Client,
}

/// A read or a write that moved at least one byte.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub thread: ThreadId,
    pub task: Option<TaskId>,
    /// The call's time.
    pub time: Interval,
    pub bytes: u32,
    /// What a read's bytes began with. None for a write.
    pub read: Option<ReadLabel>,
    /// For at least how long the bytes of a read had lain in the socket.
    pub queued: Nanos,
    /// That of its thread, with this transfer counted.
    pub progress: Progress,
}

/// How far a thread has got in serving its connections. Both counts wrap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Its reads and writes on accepted connections.
    pub transfers: u32,
    /// How often it has accepted a connection, or come back to one for the next request.
    pub turns: u32,
}

/// See [`label`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadLabel {
    pub label: u32,
    /// The hash of a prepared statement's name, or for MySQL its id.
    pub statement: u32,
}

impl Transfer {
    /// When the bytes passed. A read may have blocked long before they came, and after a write the thread may lose its CPU
    /// to the peer that it has woken.
    pub fn moment(&self) -> Nanos {
        if self.read.is_some() { self.time.end } else { self.time.start }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PairedExchange {
    first_ask: Transfer,
    last: Transfer,
    /// How many transfers the exchange has had, and how many of them were of the reply.
    transfers: u32,
    replies: u32,
    asked_bytes: u32,
    pub replied_bytes: u32,
    /// [`Pairing::asked`] as of its last ask.
    pub asked_by_end: u64,
    /// Whether the request was read before the attach, and is known to be owed a reply.
    is_inherited: bool,
    framing: u32,
    pub verb: Option<&'static str>,
}

impl PairedExchange {
    pub fn thread(&self) -> ThreadId {
        self.first_ask.thread
    }

    /// The task that has made the last transfer so far. If another one began the exchange, this one has waited for that.
    pub fn task(&self) -> Option<TaskId> {
        self.last.task
    }

    /// From the first ask to the last transfer so far. Bytes that were read count from when they arrived.
    pub fn time(&self) -> Interval {
        let start = self.first_ask.moment() - self.first_ask.queued;
        Interval::new(start, (self.last.moment() - self.last.queued).max(start))
    }

    /// For how long the request, or on the client's side the end of the reply, lay in the socket.
    pub fn queued(&self) -> Nanos {
        if self.first_ask.read.is_some() { self.first_ask.queued } else { self.last.queued }
    }

    /// When the last transfer so far was made.
    pub fn last_moment(&self) -> Nanos {
        self.last.moment()
    }

    /// The same, but an exchange that has no reply yet lasts until `now`.
    pub fn time_by(&self, now: Nanos) -> Interval {
        if self.replies > 0 { self.time() } else { Interval::new(self.time().start, now) }
    }

    /// The thread that made the last transfer of the reply. None if there is no reply yet.
    pub fn ended_by(&self) -> Option<ThreadId> {
        (self.replies > 0).then_some(self.last.thread)
    }

    /// What else the thread that read the request has served. `progress` is the thread's by now, which matters only
    /// while there is no reply.
    pub fn interleaving(&self, progress: Option<Progress>) -> Interleaving {
        let (first, last) =
            (self.first_ask.progress, progress.filter(|_| self.replies == 0).unwrap_or(self.last.progress));
        match (last.transfers.wrapping_sub(first.transfers), last.turns.wrapping_sub(first.turns)) {
            _ if self.last.thread != self.thread() => Interleaving::HandedOver,
            (later, _) if later < self.transfers || self.first_ask.read.is_none() => Interleaving::Alone,
            (_, 0 | 1) => Interleaving::WithinTurn,
            _ => Interleaving::AcrossTurns,
        }
    }

    /// Whether the exchange has had only its first ask.
    pub fn has_just_begun(&self) -> bool {
        self.transfers == 1
    }

    fn is_http(&self) -> bool {
        self.framing == framing::UPPER_CASE && self.verb.is_some_and(|verb| HTTP_METHODS.contains(&verb))
    }

    /// Whether a reply is sure to be owed. memcached's commands can ask for none.
    pub fn awaits_reply(&self) -> bool {
        let is_owed = self.verb.is_some() && ![framing::OTHER, framing::UPPER_CASE].contains(&self.framing);
        self.replies == 0 && (is_owed || self.is_http() || self.is_inherited)
    }

    fn is_handshake(&self) -> bool {
        self.framing == framing::TLS_HANDSHAKE
            || (self.framing == framing::TLS_FINISH && self.asked_bytes <= TLS_FINISH_BYTES)
    }

    fn is_continued_by(&self, reply: &Transfer) -> bool {
        // An HTTP server may send the head before it has the body, and TLS sends session tickets before the reply.
        let more_was_due = match self.replies {
            0 => true,
            replies => (replies == 1 && self.is_http()) || (replies <= 2 && self.framing == framing::TLS_FINISH),
        };
        more_was_due || self.last.bytes >= FULL_BUFFER || reply.moment() - self.last.time.end <= MAX_REPLY_GAP
    }

    fn add(&mut self, transfer: Transfer) {
        (self.last, self.transfers) = (transfer, self.transfers.saturating_add(1));
    }
}

pub struct Pairing {
    side: Side,
    current: Option<PairedExchange>,
    /// How many exchanges have had a reply, and how many pushes and unanswered asks there have been.
    regular: u32,
    irregular: u32,
    has_unanswered: bool,
    /// After an HTTP request, an ask without a verb is of another protocol, such as WebSocket.
    has_been_http: bool,
    /// Whether a verb has turned the connection into a stream.
    is_stream: bool,
    /// How many reads there have been, and how many of them began like a frame of HTTP/2.
    reads: u64,
    frames: u64,
    /// The verb of each prepared statement, by the hash of its name.
    statements: HashMap<u32, Option<&'static str>>,
    mysql_statements: MysqlStatements<Option<&'static str>>,
    is_whole: bool,
    asked: u64,
}

impl Pairing {
    /// `is_whole` says that the connection is followed from its start.
    pub fn new(side: Side, is_whole: bool) -> Self {
        Self {
            side,
            current: None,
            regular: 0,
            irregular: 0,
            has_unanswered: false,
            has_been_http: false,
            is_stream: false,
            reads: 0,
            frames: 0,
            statements: HashMap::default(),
            mysql_statements: MysqlStatements::new(is_whole),
            is_whole,
            asked: 0,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// How many bytes have been asked since the connection was first followed.
    pub fn asked(&self) -> u64 {
        self.asked
    }

    /// Whether each earlier ask has had a reply.
    pub fn is_always_answered(&self) -> bool {
        !self.has_unanswered
    }

    /// Whether the connection is followed from its start, and nothing has passed on it.
    pub fn is_unused(&self) -> bool {
        self.is_whole && self.asked == 0 && self.irregular == 0
    }

    /// Begins with a request that the thread has read before the attach.
    pub fn inherit(&mut self, thread: ThreadId, arrival: Nanos, progress: Progress) {
        let (time, read) = (Interval::new(arrival, arrival), Some(ReadLabel::default()));
        self.ask(Transfer { thread, task: None, time, bytes: 0, read, queued: Nanos(0), progress });
        self.current.iter_mut().for_each(|exchange| exchange.is_inherited = true);
    }

    pub fn side(&self) -> Side {
        self.side
    }

    /// The exchange that is not over yet, unless it is one that won't count.
    pub fn current(&self) -> Option<&PairedExchange> {
        let is_pairable = !self.has_been_http && self.irregular <= self.regular.saturating_add(2);
        self.current.as_ref().filter(|exchange| !exchange.is_handshake() && (exchange.verb.is_some() || is_pairable))
    }

    /// Takes the connection's next transfer. Returns the exchange that this shows to be over.
    #[inline]
    pub fn add(&mut self, transfer: Transfer) -> Option<PairedExchange> {
        if let Some(read) = transfer.read {
            self.reads += 1;
            self.frames += u64::from(read.label == framing::HTTP2);
        }
        if self.is_stream || self.frames * MAX_READS_PER_FRAME > self.reads {
            self.current = None;
            None
        } else if transfer.read.is_some() == (self.side == Side::Server) {
            self.ask(transfer)
        } else if let Some(exchange) = self.current.as_mut().filter(|exchange| exchange.is_continued_by(&transfer)) {
            exchange.add(transfer);
            exchange.replies = exchange.replies.saturating_add(1);
            exchange.replied_bytes = exchange.replied_bytes.saturating_add(transfer.bytes);
            None
        } else {
            self.irregular = self.irregular.saturating_add(1);
            self.finish()
        }
    }

    #[inline]
    fn ask(&mut self, ask: Transfer) -> Option<PairedExchange> {
        let ReadLabel { label, statement } = ask.read.unwrap_or_default();
        let follows_header = self.current.is_some_and(|it| it.has_just_begun() && it.asked_bytes == MYSQL_HEADER);
        let is_headless = label & framing::HEADLESS != 0;
        let label = if is_headless && !follows_header { framing::OTHER } else { label & !framing::HEADLESS };
        let (mut framing, mut verb) = (label & 0xff, self.verb(label, statement));
        self.asked += u64::from(ask.bytes);
        if let Some(unanswered) = self.current.as_mut().filter(|exchange| exchange.replies == 0) {
            if ask.moment() - unanswered.last.time.end <= MAX_ASK_GAP {
                unanswered.add(ask);
                unanswered.asked_by_end = self.asked;
                // The label of a read can take in a single byte that was read before it.
                if (is_headless && follows_header) || (unanswered.asked_bytes == 1 && verb.is_some()) {
                    (unanswered.framing, unanswered.verb) = (framing, verb);
                }
                unanswered.asked_bytes = unanswered.asked_bytes.saturating_add(ask.bytes);
                return None;
            }
            // The body of a request can come late.
            if verb.is_none() && unanswered.verb.is_some() {
                (framing, verb) = (unanswered.framing, unanswered.verb);
            }
            (self.irregular, self.has_unanswered) = (self.irregular.saturating_add(1), true);
        }
        let over = self.finish();
        self.is_stream = framing != framing::OTHER && verb.is_some_and(|verb| STREAM_VERBS.contains(&verb));
        let exchange = PairedExchange {
            first_ask: ask,
            last: ask,
            transfers: 1,
            replies: 0,
            asked_bytes: ask.bytes,
            replied_bytes: 0,
            asked_by_end: self.asked,
            is_inherited: false,
            framing,
            verb,
        };
        self.has_been_http |= exchange.is_http();
        self.current = (!self.is_stream).then_some(exchange);
        over
    }

    fn verb(&mut self, label: u32, statement: u32) -> Option<&'static str> {
        let verb = label::verb(label);
        match label & 0xff {
            framing::BIND => *self.statements.get(&statement)?,
            framing::EXECUTE => self.mysql_statements.execute(statement).copied().flatten().or(Some("EXECUTE")),
            framing::PREPARE => {
                self.mysql_statements.prepare(verb);
                Some("PREPARE")
            }
            framing::PARSE if self.statements.len() < MAX_STATEMENTS || self.statements.contains_key(&statement) => {
                self.statements.insert(statement, verb);
                verb
            }
            _ => verb,
        }
    }

    /// Ends the current exchange, and returns it if it has had a reply and counts.
    #[inline]
    pub fn finish(&mut self) -> Option<PairedExchange> {
        let over = self.current().filter(|exchange| exchange.replies > 0).copied();
        let had_reply = self.current.take().is_some_and(|exchange| exchange.replies > 0);
        self.regular = self.regular.saturating_add(had_reply.into());
        over
    }

    /// The connection was closed. An HTTP request that has had no reply by then, as when its client gave up, ends there.
    pub fn close(&mut self, thread: ThreadId, time: Nanos, progress: Progress) -> Option<PairedExchange> {
        if let Some(exchange) = self.current.as_mut().filter(|exchange| exchange.is_http() && exchange.replies == 0) {
            let progress = Progress { transfers: progress.transfers.wrapping_add(1), ..progress };
            exchange.add(Transfer {
                thread,
                task: exchange.task(),
                time: Interval::new(time, time),
                bytes: 0,
                read: None,
                queued: Nanos(0),
                progress,
            });
            exchange.replies = 1;
        }
        self.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays transfers such as `r0:GET w5`: a read or a write, its time in milliseconds, and then a verb, a framing or a
    /// size. Returns each exchange as its verb, start and end.
    fn exchanges(side: Side, script: &str) -> String {
        let (mut pairing, mut over) = (Pairing::new(side, true), Vec::new());
        for step in script.split(' ') {
            let (time, word) = step[1..].split_once(':').unwrap_or((&step[1..], ""));
            let moment = Nanos(time.parse::<u64>().unwrap() * 1_000_000);
            let (framing, verb) = match word.split_once('=') {
                Some(("parse", verb)) => (framing::PARSE, verb),
                Some(("headless", verb)) => (framing::SQL | framing::HEADLESS, verb),
                Some(("resp", verb)) => (framing::RESP, verb),
                _ if word == "bind" => (framing::BIND, ""),
                _ if word == "hello" => (framing::TLS_HANDSHAKE, ""),
                _ if word == "finished" => (framing::TLS_FINISH, ""),
                _ if word == "frame" => (framing::HTTP2, ""),
                _ if word == "set" => (framing::OTHER, "SET"),
                _ => (framing::UPPER_CASE, word),
            };
            let place = label::TABLE.iter().position(|&known| known == Some(verb)).map_or(0, |index| index as u32 + 1);
            let read = step.starts_with('r').then_some(ReadLabel { label: framing | place << 8, statement: 7 });
            let (time, bytes) = (Interval::new(moment, moment), word.parse().unwrap_or(64));
            let (thread, queued, progress) = Default::default();
            over.extend(pairing.add(Transfer { thread, task: None, time, bytes, read, queued, progress }));
        }
        over.extend(pairing.close(ThreadId::default(), Nanos(9_000_000_000), Progress::default()));
        let shown = over.iter().map(|exchange| {
            let Interval { start, end } = exchange.time();
            format!("{}{}-{}", exchange.verb.unwrap_or(""), start.0 / 1_000_000, end.0 / 1_000_000)
        });
        Vec::from_iter(shown).join(" ")
    }

    #[test]
    fn these_transfers_give_these_exchanges() {
        for (name, script, expected) in [
            ("a quiet gap", "r0 w2 r900 w903", "0-2 900-903"),
            ("a request and a reply in pieces", "r0 r1 r30 w40 w41", "0-41"),
            ("a greeting", "w0 r500 w501", "500-501"),
            ("a push", "r0 w1 w700 r800 w801", "0-1 800-801"),
            ("a large reply", "r0 w1:8192 w300:8192 w600 w900", "0-600"),
            ("an HTTP head, its body, and events", "r0:GET w1 w200 w900", "GET0-200"),
            ("a late body", "r0:POST r800 w802", "POST800-802"),
            ("a client that gave up", "r0:GET", "GET0-9000"),
            ("a command that needs no reply", "r0:set r700 w701 r800:set", "SET700-701"),
            ("one-way traffic", "r0 r100 r200 r300 r400 w900", ""),
            ("mostly pushes", "w0 w100 w200 w300 r400 w900 r1000:resp=GET w1001", "GET1000-1001"),
            ("a subscription", "r0:resp=GET w1 r5:resp=SUBSCRIBE w6 r10 w900", "GET0-1"),
            ("HTTP/2", "r0:PRI w1 r2 w900", ""),
            ("HTTP/2 from before the attach", "w0 r1:frame w2 r3 w900", ""),
            ("data that looks like a frame", "r0 w1 r2 w3 r4 r5:frame w6 r7 w900", "0-1 2-3 4-6 7-900"),
            ("the same in a first read", "r0:frame w1 r2 w3 r4 w5 r6 w900", "6-900"),
            ("WebSocket", "r0:GET w1 r100 w900", "GET0-1"),
            ("a prepared statement", "r0:bind w1 r2:parse=UPDATE w3 r4:bind w9", "0-1 UPDATE2-3 UPDATE4-9"),
            ("a header, and then its packet", "r0:4 r1:headless=UPDATE w2 r5:headless=UPDATE w6", "UPDATE0-2 5-6"),
            ("TLS", "r0:hello w2 r3:finished w4 r500 w510", "500-510"),
            ("TLS with a request behind its handshake", "r0:hello w2 r3:finished r4 w5 w6 w90", "3-90"),
        ] {
            assert_eq!(exchanges(Side::Server, script), expected, "{name}");
        }
        assert_eq!(exchanges(Side::Client, "r0 w5 w6 r300 r301 w900 r902"), "5-301 900-902");
        assert_eq!(exchanges(Side::Client, "w0 r900:frame w901 r1900"), "");
    }

    #[test]
    fn requests_with_any_pauses_between_them_come_back_exactly() {
        let random = &mut fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut now, mut script, mut expected) = (0, Vec::new(), Vec::new());
            for _ in 0..random.usize(1..10) {
                let mut step = |kind: char, gap: u64| {
                    now += gap;
                    script.push(format!("{kind}{now}"));
                    now
                };
                let start = step('r', random.u64(..400));
                (0..random.u8(..3)).for_each(|_| _ = step('r', random.u64(..50)));
                let first = step('w', random.u64(..400));
                let end = (0..random.u8(..3)).fold(first, |_, _| step('w', random.u64(..2)));
                expected.push(format!("{start}-{end}"));
            }
            assert_eq!(exchanges(Side::Server, &script.join(" ")), expected.join(" "));
        }
    }
}
