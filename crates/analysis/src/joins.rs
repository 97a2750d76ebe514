//! Joins a dependency in one recording to the request that it was in another.
//!
//! **Goal.** Be right without changing what the programs send, through NAT, on pooled connections, and between clocks that
//! differ. A join that isn't sure says so.
//!
//! **Method.** Both ends of an exchange have the same connection, and have counted the same number of the client's bytes on it.
//!
//! | Both know | The join is |
//! |---|---|
//! | TCP's first sequence numbers, and the offset | sure, whatever the addresses and the clocks are |
//! | the addresses and the offset | sure, if the durations agree. A port is used again, so the clocks must be within a minute |
//! | only the connection | inferred, from the times or else the durations |
//! | only the port or the path | inferred, if the request lies within the dependency by the wall clocks |
//!
//! Whatever both ends know must agree. The sure joins also show how far the wall clocks differ, which the others then allow for.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{EventHeader, Recording, Socket, ThreadId, Timeline};

use crate::index::exchanges::TimedExchange;
use crate::index::recording::RecordingIndex;

/// The times of two recordings on one host agree to within this, and so do the lengths of short times anywhere.
const CLOCK_ERROR: u64 = 1_000_000;
/// Two clocks' rates differ by no more than one part in this many.
const RATE_DIVISOR: u64 = 1000;
/// Without sequence numbers, the wall clocks may differ by this much.
const MAX_WALL_OFFSET: u64 = 60_000_000_000;
/// By each key, a request is compared with this many of the dependencies that began nearest before it, and as many after.
const MAX_CANDIDATES: usize = 32;

/// One run of the recorder. Its files have the same threads and the same clock.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    pub host: Arc<str>,
    pub began: Nanos,
}

impl Run {
    pub fn of(recording: &Recording) -> Self {
        Self { host: recording.start.host.as_str().into(), began: recording.start.time_ns }
    }
}

/// A request or a dependency, with all that it takes to find its other end.
#[derive(Clone, Debug)]
pub struct ExchangeEnd {
    pub timed: TimedExchange,
    pub run: Run,
    /// Its start by the wall clock, or zero if the recording has lost that.
    pub unix_ns: i64,
}

/// How well a request fits a dependency. The better fit is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    evidence: Evidence,
    /// Whether the wall clocks put the request at another time.
    is_at_other_time: bool,
    /// How far apart the two starts and the two ends are. If it is at another time, how much the durations differ.
    misfit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    SequenceAndOffset,
    AddressesAndOffset,
    ConnectionAndTime,
    ConnectionAndDuration,
    PortAndTime,
}

impl Fit {
    pub fn is_inferred(self) -> bool {
        self.evidence > Evidence::AddressesAndOffset
    }

    pub fn is_as_sure_as(self, other: Self) -> bool {
        self.evidence == other.evidence
    }
}

/// What the two ends of a connection can have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
enum JoinKey {
    Sequences([u32; 2], Option<u64>),
    /// The client's address, and then the server's.
    Addresses([SocketAddr; 2], Option<u64>),
    Port(u16),
    Path(Arc<str>),
}

fn addresses(socket: &Socket, is_request: bool) -> Option<[SocketAddr; 2]> {
    let (local, remote) = (socket.local?, socket.remote?);
    Some(if is_request { [remote, local] } else { [local, remote] })
}

impl ExchangeEnd {
    pub fn in_index(timed: &TimedExchange, index: &RecordingIndex<'_>) -> Self {
        Self::new(timed.clone(), Run::of(index.recording), index.timeline)
    }

    fn new(timed: TimedExchange, run: Run, timeline: &Timeline) -> Self {
        Self { unix_ns: timeline.unix_ns(timed.time.start).unwrap_or(0), timed, run }
    }

    /// The wanted requests and dependencies of a recording, as its events have them.
    pub fn all_in<'a>(
        recording: &'a Recording,
        timeline: &'a Timeline,
        is_wanted: impl Fn(EventHeader<'_>) -> bool + Copy + 'a,
    ) -> impl Iterator<Item = Self> + 'a {
        let run = Run::of(recording);
        let events =
            (0..timeline.event_chunks()).flat_map(move |chunk| recording.read_events(timeline, chunk, is_wanted));
        events.filter_map(move |event| {
            Some(Self::new(TimedExchange::new(&event, event.exchange()?), run.clone(), timeline))
        })
    }

    /// Tells it from every other. It is the same in each snapshot that has the exchange.
    pub fn identity(&self) -> (Run, ThreadId, Nanos, u64) {
        (self.run.clone(), self.timed.thread, self.timed.time.start, self.timed.exchange.socket.connection)
    }

    /// Texts that the other end has too, if the join is sure: one by the sequence numbers, and one by the addresses.
    pub fn stream_ids(&self, is_request: bool) -> [Option<String>; 2] {
        let (socket, Some(offset)) = (&self.timed.exchange.socket, self.timed.exchange.offset) else {
            return [None, None];
        };
        let by_addresses = |[client, server]: [SocketAddr; 2]| {
            format!("{} {client} {server} {offset}", if server.ip().is_loopback() { &self.run.host } else { "" })
        };
        let by_sequences = socket.first_sequences.map(|[client, server]| format!("{client} {server} {offset}"));
        [by_sequences, addresses(socket, is_request).map(by_addresses)]
    }

    /// The listener's or the peer's port, or its path if it is a Unix socket.
    fn server_key(&self) -> JoinKey {
        let server = &self.timed.exchange.server;
        server.parse().map_or_else(|_| JoinKey::Path(Arc::clone(server)), |at: SocketAddr| JoinKey::Port(at.port()))
    }

    fn keys(&self, is_request: bool) -> impl Iterator<Item = JoinKey> {
        let (socket, offset) = (&self.timed.exchange.socket, self.timed.exchange.offset);
        let offsets = [offset.map(Some), Some(None)];
        let by_sequences = offsets.map(|it| Some(JoinKey::Sequences(socket.first_sequences?, it?)));
        let by_addresses = offsets.map(|it| Some(JoinKey::Addresses(addresses(socket, is_request)?, it?)));
        by_sequences.into_iter().chain(by_addresses).flatten().chain([self.server_key()])
    }

    /// By how much this request's wall clock is ahead of that of the dependency which it is the other end of.
    pub fn skew(&self, dependency: &Self) -> i64 {
        let on_the_way = dependency.timed.time.duration() - self.timed.time.duration();
        self.unix_ns.saturating_sub(dependency.unix_ns).saturating_sub_unsigned(on_the_way.0 / 2)
    }

    /// Whether this request lies within the dependency, by the wall clocks. One that had no reply yet need only begin there.
    fn lies_within(&self, dependency: &Self, is_open: bool) -> bool {
        let after_start = self.unix_ns.saturating_sub(dependency.unix_ns).saturating_add_unsigned(CLOCK_ERROR);
        let Ok(after_start) = u64::try_from(after_start) else { return false };
        let time =
            Interval::starting_at(Nanos(after_start), if is_open { Nanos(0) } else { self.timed.time.duration() });
        time.end <= dependency.timed.time.duration() + Nanos(2 * CLOCK_ERROR)
    }

    /// None unless this request can be the other end of the dependency.
    pub fn fit(&self, dependency: &Self) -> Option<Fit> {
        let (served, sent) = (&*self.timed.exchange, &*dependency.timed.exchange);
        let has_same_offset = served.offset.zip(sent.offset).map(|(a, b)| a == b);
        let has_same_sequences = served.socket.first_sequences.zip(sent.socket.first_sequences).map(|(a, b)| a == b);
        let ends = addresses(&served.socket, true).zip(addresses(&sent.socket, false));
        let has_same_addresses = ends.is_some_and(|(a, b)| a == b);
        let is_same_host = self.run.host == dependency.run.host;
        let is_local = sent.server.parse::<SocketAddr>().is_ok_and(|peer| peer.ip().is_loopback());

        let [took, awaited] = [self, dependency].map(|end| end.timed.time.duration().0);
        let is_open = served.ended_by.is_none() || sent.ended_by.is_none();
        let has_share = |tenths| {
            is_open
                || (awaited / 10 * tenths..=awaited.saturating_add(CLOCK_ERROR + awaited / RATE_DIVISOR))
                    .contains(&took)
        };
        let (is_within, is_near) =
            (self.lies_within(dependency, is_open), self.unix_ns.abs_diff(dependency.unix_ns) <= MAX_WALL_OFFSET);
        let is_same_connection =
            has_same_sequences == Some(true) || (has_same_addresses && (is_same_host || !is_local));
        let evidence = match (has_same_offset, has_same_sequences) {
            (Some(false), _) => return None,
            (Some(true), Some(true)) => Evidence::SequenceAndOffset,
            (Some(true), None) if is_same_connection && is_near && has_share(5) && (is_within || !is_open) => {
                Evidence::AddressesAndOffset
            }
            _ if is_same_connection && is_within && (has_share(5) || has_same_offset.is_some()) => {
                Evidence::ConnectionAndTime
            }
            // A firewall can change the sequence numbers, but then the times must fit.
            (_, Some(false)) => return None,
            _ if is_same_connection && is_near && !is_open && has_share(9) => Evidence::ConnectionAndDuration,
            // Between the same two addresses there is no NAT, so another port is another connection.
            _ if ends.is_some_and(|(a, b)| a[1] == b[1] && a[0].ip() == b[0].ip()) => return None,
            _ if self.server_key() == dependency.server_key()
                && (is_same_host || !is_local)
                && is_within
                && has_share(if is_same_host { 5 } else { 9 }) =>
            {
                Evidence::PortAndTime
            }
            _ => return None,
        };
        let misfit = if is_within {
            let [end, awaited_end] =
                [(self, took), (dependency, awaited)].map(|(it, length)| it.unix_ns.saturating_add_unsigned(length));
            self.unix_ns.abs_diff(dependency.unix_ns).saturating_add(end.abs_diff(awaited_end))
        } else {
            took.abs_diff(awaited)
        };
        Some(Fit { evidence, is_at_other_time: !is_within, misfit })
    }
}

/// Finds the dependencies that a request fits, in a time that doesn't grow with their number.
pub struct DependencyIndex<'a> {
    all: &'a [ExchangeEnd],
    /// Indices into `all`, in the order of their starts by the wall clock.
    by_key: HashMap<JoinKey, Vec<usize>>,
}

impl<'a> DependencyIndex<'a> {
    pub fn new(all: &'a [ExchangeEnd]) -> Self {
        let (mut order, mut by_key) = (Vec::from_iter(0..all.len()), HashMap::<_, Vec<_>>::new());
        order.sort_by_key(|&index| all[index].unix_ns);
        for index in order {
            all[index].keys(false).for_each(|key| by_key.entry(key).or_default().push(index));
        }
        Self { all, by_key }
    }

    /// The index of each dependency that the request fits. One may come several times.
    pub fn fitting(&self, request: &ExchangeEnd) -> impl Iterator<Item = (usize, Fit)> {
        let near = request.keys(true).filter_map(|key| self.by_key.get(&key)).flat_map(|indices| {
            let middle = indices.partition_point(|&index| self.all[index].unix_ns <= request.unix_ns);
            &indices[middle.saturating_sub(MAX_CANDIDATES)..indices.len().min(middle + MAX_CANDIDATES)]
        });
        near.filter_map(|&index| Some((index, request.fit(&self.all[index])?)))
    }
}

#[cfg(test)]
mod tests {
    use slowcall_format::Exchange;

    use super::*;

    /// What the recorders know, and what lies between them.
    #[derive(Clone, Copy, Debug)]
    struct Setting {
        has_sequences: bool,
        has_offsets: bool,
        has_nat: bool,
        skew: i64,
    }

    /// Both ends of 2,000 exchanges of like size and length, on connections that use the same 20 ports again and again.
    fn simulate(Setting { has_sequences, has_offsets, has_nat, skew }: Setting) -> [Vec<ExchangeEnd>; 2] {
        let (mut random, mut ends) = (fastrand::Rng::with_seed(1), [Vec::new(), Vec::new()]);
        for (port, number) in (0..20).flat_map(|port| (0..100).map(move |number| (port, number))) {
            let (connection, server) = (u32::from(port) * 10 + number / 10, SocketAddr::from(([10, 0, 0, 2], 80)));
            let (sent, took) =
                (u64::from(number) * 100_000_000 + random.u64(..10_000_000), random.u64(20_000_000..80_000_000));
            for (is_request, all) in [false, true].into_iter().zip(&mut ends) {
                let client = SocketAddr::from(([10, 0, 0, if is_request && has_nat { 9 } else { 1 }], 3000 + port));
                let [local, remote] = if is_request { [server, client] } else { [client, server] }.map(Some);
                let exchange = Exchange {
                    socket: Socket {
                        connection: 0,
                        local,
                        remote,
                        first_sequences: has_sequences.then_some([connection, 7]),
                    },
                    offset: has_offsets.then_some(u64::from(number % 10) * 50),
                    server: server.to_string().into(),
                    ended_by: Some(ThreadId::default()),
                    ..Exchange::default()
                };
                let on_the_way = if is_request { random.u64(..300_000) } else { 0 };
                let time = Interval::starting_at(Nanos(sent + on_the_way), Nanos(took - 2 * on_the_way));
                all.push(ExchangeEnd {
                    timed: TimedExchange { thread: ThreadId::default(), time, exchange: exchange.into() },
                    run: Run { host: if is_request { "server" } else { "client" }.into(), began: Nanos(0) },
                    unix_ns: time.start.0 as i64 + if is_request { skew } else { 0 },
                });
            }
        }
        ends
    }

    /// For how many dependencies the best request is the right one, and for how many of those that is sure.
    fn score(setting: Setting) -> [usize; 2] {
        let [dependencies, requests] = simulate(setting);
        let (index, mut fits) = (DependencyIndex::new(&dependencies), vec![Vec::new(); dependencies.len()]);
        for (number, request) in requests.iter().enumerate() {
            index.fitting(request).for_each(|(dependency, fit)| fits[dependency].push((fit, number)));
        }
        let mut score = [0, 0];
        for (number, fits) in fits.iter().enumerate() {
            let Some(&(best, request)) = fits.iter().min() else { continue };
            let is_sure =
                !best.is_inferred() && fits.iter().all(|&(fit, other)| other == request || !fit.is_as_sure_as(best));
            assert!(request == number || !is_sure, "{setting:?}");
            score = [score[0] + usize::from(request == number), score[1] + usize::from(is_sure)];
        }
        score
    }

    #[test]
    fn a_sure_join_is_never_wrong_and_sequence_numbers_make_all_joins_sure() {
        for bits in 0..16 {
            let [has_sequences, has_offsets, has_nat, has_skew] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
            let setting =
                Setting { has_sequences, has_offsets, has_nat, skew: if has_skew { -2_050_000_000 } else { 0 } };
            let [right, sure] = score(setting);
            assert!(sure == 2000 || !(has_sequences && has_offsets), "{setting:?}: {sure}");
            assert!(right >= 1980 || has_skew, "{setting:?}: {right}");
        }
    }
}
