//! Gives a sleep its cause, and its edges: to each holder of its lock, to the server of its request, or to its waker.
//!
//! The thread that ends a wait for a lock was only the last holder. If it had waited for that lock itself, it held it from
//! when it was woken, and its own waker held it before:
//!
//! ```text
//! waiter   |------------------ waits for the lock ------------------|
//! B           |------ waits for it too ------|======= holds it ======^
//! A        ============ holds it ============^
//! edges    |------------- to A --------------|--------- to B --------|
//! ```

use std::net::SocketAddr;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{EventKind, ThreadId, TransportState, WaitObject};

use super::slice::{Actor, Cause, Edge, Relation, TimeSlice};
use super::thread_state::{OffCpuEvent, StateSegment, ThreadState};
use super::waits::{Wait, resource_name};
use super::window::overlapping;
use super::{Timelines, detail, throttling};
use crate::index::exchanges::TimedExchange;
use crate::index::intervals::has_half_of;
use crate::index::limits::MIN_DECODED_EVENT;

/// A convoy is followed through at most this many holders, and among so many of each holder's last sleeps.
const MAX_HOLDERS: usize = 256;
const MAX_SLEEPS_SEARCHED: usize = 16;
/// A thread that a reply wakes has read it within this time.
const MAX_READ_DELAY: Nanos = Nanos(1_000_000);
/// Of the exchanges that are open during a wait, at most this many are considered.
const MAX_EXCHANGES: usize = 4096;
/// A thread that waits again after a timeout or a signal does so within this time.
const MAX_RETRY_DELAY: Nanos = Nanos(1_000_000);
const TIMED_OUT: &str = "no thread woke it, so it probably timed out";

/// Whether a connection to `peer` is one to this listener, on the same host.
fn leads_to(peer: &str, listener: &str) -> bool {
    let addresses = peer.parse::<SocketAddr>().and_then(|peer| Ok((peer, listener.parse::<SocketAddr>()?)));
    peer == listener
        || addresses.is_ok_and(|(peer, listener)| {
            peer.ip().is_loopback() && listener.ip().is_unspecified() && peer.port() == listener.port()
        })
}

impl<'a> Timelines<'a> {
    /// The slices of a segment of sleep, in order.
    pub(super) fn asleep(&self, thread: ThreadId, segment: &StateSegment<'a>) -> Vec<TimeSlice<'a>> {
        let kind = self.window.track(thread).wait_kind(segment.call, self.index.functions);
        if let Some(group) = self.throttled_as_if_asleep(thread, segment, kind) {
            return vec![TimeSlice {
                resource: Some(group),
                ..TimeSlice::of_segment(Cause::Throttled, thread, segment).inferred()
            }];
        }
        let (wait, off) = (self.wait_around(thread, segment), segment.off_cpu.map(|off_cpu| off_cpu.details));
        let (object, is_io) = (wait.details.map(|details| &details.object), off.is_some_and(|off| off.is_io));
        let cause = match object {
            Some(WaitObject::Socket(_)) => Cause::Network,
            Some(WaitObject::File(_)) => Cause::Disk,
            Some(WaitObject::FileLock(_)) => Cause::Lock,
            _ if is_io => Cause::Disk,
            Some(WaitObject::Timer) => Cause::Sleep,
            Some(WaitObject::Device(_)) => Cause::Blocked,
            _ if kind == Some(WaitKind::Lock) || !wait.holders.is_empty() => Cause::Lock,
            None if kind == Some(WaitKind::Timer) => Cause::Sleep,
            Some(WaitObject::Futex(_)) | None => Cause::Blocked,
        };
        // The kernel counts a wait in io_uring as one for I/O, whatever its requests are.
        let is_doubtful = cause == Cause::Disk && object.is_none() && kind == Some(WaitKind::Event);
        let mut slice = TimeSlice {
            stack: wait.stack,
            sleep_stack: off.map_or(&[], |off| &off.stack),
            object,
            resource: object.and_then(resource_name),
            edge: wait.waker.filter(|_| matches!(cause, Cause::Blocked | Cause::Network)),
            is_inferred: segment.is_inferred || is_doubtful || wait.details.is_some_and(|details| details.is_inferred),
            is_idle: self.idle_call(thread, segment.call).is_some(),
            ..TimeSlice::of_segment(cause, thread, segment)
        };
        // Only BPF gives a sleep's kernel stack, and BPF sees each thread that wakes another.
        let is_unwoken = wait.waker.is_none() && wait.holders.is_empty() && !slice.sleep_stack.is_empty();
        if is_unwoken && matches!(object, Some(WaitObject::Futex(_))) {
            slice.detail = Some(TIMED_OUT);
        }
        if cause == Cause::Lock {
            return self.split_by_holder(slice, &wait);
        }
        if wait.time.duration() >= MIN_DECODED_EVENT
            && (cause == Cause::Network || (cause == Cause::Blocked && object.is_none()))
        {
            self.add_peer(&mut slice, &wait, kind);
        }
        vec![slice]
    }

    /// A wait that a timeout or a signal ends is often made again at once. It was for whoever ended the last attempt.
    ///
    /// ```text
    /// [ timed wait ][ timed wait ][ timed wait ..^ the waker of all three
    /// ```
    pub(super) fn join_retries(&self, thread: ThreadId, slices: &mut [TimeSlice<'a>]) {
        let track = self.window.track(thread);
        let site = |slice: &TimeSlice<'a>| {
            let mut calls = track.call_stack(slice.call);
            (calls.next().map(|(_, wait)| wait.function), calls.next().map(|(caller, _)| caller), slice.object)
        };
        slices.sort_by_key(|slice| slice.bounds);
        // The next attempt, and for how long the thread was kept from a CPU before that.
        let mut next: Option<(TimeSlice<'a>, Nanos)> = None;
        for slice in slices.iter_mut().rev() {
            if slice.cause.strikes_anywhere() {
                next.iter_mut().for_each(|(_, held_up)| *held_up += slice.time);
                continue;
            }
            let is_retry = |(next, held_up): &(TimeSlice<'a>, Nanos)| {
                next.bounds.start - slice.bounds.end <= MAX_RETRY_DELAY + *held_up
                    && (next.cause, next.is_idle, site(next)) == (slice.cause, slice.is_idle, site(slice))
                    && (next.stack == slice.stack || slice.object.is_some())
            };
            let edge = next.filter(is_retry).and_then(|(next, _)| next.edge);
            if let Some(edge) = edge.filter(|_| slice.edge.is_none() && !slice.is_idle) {
                slice.edge = Some(Edge { is_inferred: true, ..edge });
                slice.detail = slice.detail.filter(|&detail| detail != TIMED_OUT);
            }
            next = matches!(slice.cause, Cause::Blocked | Cause::Lock).then_some((*slice, Nanos(0)));
        }
    }

    /// Newer kernels take a throttled thread off the run queue, so that without BPF it seems to sleep. Returns its cgroup.
    fn throttled_as_if_asleep(
        &self,
        thread: ThreadId,
        segment: &StateSegment<'a>,
        kind: Option<WaitKind>,
    ) -> Option<&'a str> {
        segment.coverage.filter(|coverage| !coverage.sees_kernel)?;
        let throttle = throttling::find(self.window, thread, segment)?;
        let length = segment.off_cpu.map_or(segment.time, |off_cpu| off_cpu.event.duration).0.max(1) as f64;
        let [mean, longest] = [throttle.mean, throttle.longest].map(|time| time.0 as f64 / length);
        // A call that can sleep of its own accord must match the throttled time closely.
        let is_throttled = if kind.is_some() { longest >= 0.9 && mean < 1.1 } else { longest >= 0.5 };
        is_throttled.then_some(throttle.group)
    }

    /// Adds the peer whose reply ended a wait on a socket or a poll, and what is known of that connection.
    fn add_peer(&self, slice: &mut TimeSlice<'a>, wait: &Wait<'a>, kind: Option<WaitKind>) {
        let has_ended_it = |one: &&TimedExchange| {
            let read = one.time.end + one.exchange.queued;
            one.thread == slice.thread
                && one.time.start < wait.time.start + MAX_READ_DELAY
                && has_half_of(one.time, wait.time)
                && read <= wait.time.end + MAX_READ_DELAY + self.ready_after(slice.thread, wait.time.end)
        };
        let open = self.index.event_index.dependencies.touching(wait.time).take(MAX_EXCHANGES);
        let may_read = slice.cause == Cause::Network || matches!(kind, None | Some(WaitKind::Poll | WaitKind::Event));
        let dependency = open.filter(has_ended_it).min_by_key(|one| one.time.end).filter(|_| may_read);
        if let Some(dependency) = dependency.filter(|_| slice.resource.is_none_or(|name| name.starts_with("socket:"))) {
            slice.is_inferred |= slice.cause != Cause::Network;
            (slice.cause, slice.resource) = (Cause::Network, Some(&*dependency.exchange.server));
        }
        slice.dependency = dependency.filter(|_| slice.cause == Cause::Network);
        let state = wait.transport.max(dependency.and_then(|dependency| self.transport_state(dependency)));
        slice.detail = state.map(|state| detail::transport_words(state, wait.time.duration()));
        slice.edge = slice.edge.or_else(|| self.server_of(slice.thread, slice.dependency, slice.resource?, wait.time));
    }

    /// For how long the thread waited for a CPU after it was woken at this moment.
    fn ready_after(&self, thread: ThreadId, woken: Nanos) -> Nanos {
        let off_cpu = overlapping(&self.window.track(thread).off_cpu, Interval::starting_at(woken, Nanos(1)));
        off_cpu.first().map_or(Nanos(0), |off| off.ended() - woken)
    }

    /// The most telling state in which TCP was seen on the exchange's connection, while the exchange lasted.
    pub fn transport_state(&self, one: &TimedExchange) -> Option<TransportState> {
        let states = self.window.track(one.thread).events_in(one.time).filter_map(|event| match event.kind {
            EventKind::Transport { connection, state } => {
                (connection == Some(one.exchange.socket.connection)).then_some(state)
            }
            _ => None,
        });
        states.max()
    }

    /// The traced thread or task that served a request at this peer during most of the client's wait, and answered by its end.
    /// If the `dependency` is known, the request must have come on its connection: a server may send to its own listener.
    pub fn server_of(
        &self,
        client: ThreadId,
        dependency: Option<&TimedExchange>,
        peer: &str,
        wait: Interval,
    ) -> Option<Edge<'a>> {
        let client_address = dependency.and_then(|dependency| dependency.exchange.socket.local);
        let fits = |request: &&TimedExchange| {
            let is_clients = match client_address.zip(request.exchange.socket.remote) {
                Some((sent_from, came_from)) => {
                    sent_from.port() == came_from.port()
                        && (request.last_thread() != client || request.exchange.task.is_some())
                }
                None => request.last_thread() != client,
            };
            is_clients
                && has_half_of(request.time, wait)
                && request.time.end <= wait.end + MAX_READ_DELAY
                && leads_to(peer, &request.exchange.server)
        };
        let requests = self.index.event_index.requests.touching(wait).take(MAX_EXCHANGES).filter(fits);
        let request = requests.min_by_key(|request| request.time.end.0.abs_diff(wait.end.0))?;
        Some(Edge::new(Actor { thread: request.last_thread(), task: request.exchange.task }, Relation::Served, true))
    }

    /// Cuts a wait for a lock wherever the lock changed hands.
    fn split_by_holder(&self, slice: TimeSlice<'a>, wait: &Wait<'a>) -> Vec<TimeSlice<'a>> {
        let mut holds = Vec::new();
        for (time, waker) in self.convoy(wait).into_iter().rev() {
            // The lock's own word on its holder counts from halfway since it was last read.
            let mut seen = Vec::from_iter(
                wait.holders
                    .iter()
                    .filter(|(moment, _)| time.touches(Interval::new(*moment, *moment)) || (time == wait.time)),
            );
            seen.dedup_by_key(|(_, holder)| *holder);
            let changes =
                seen.windows(2).map(|pair| Nanos(pair[0].0.0.midpoint(pair[1].0.0)).clamp(time.start, time.end));
            let ends = Vec::from_iter(changes.chain([time.end]));
            let starts = [time.start].into_iter().chain(ends.iter().copied());
            let named = |holder| {
                waker.filter(|waker| waker.actor.thread == holder).unwrap_or(Edge::new(holder, Relation::Held, false))
            };
            let holders = seen.iter().map(|&&(_, holder)| Some(Edge { is_inferred: seen.len() > 1, ..named(holder) }));
            let holders = holders.chain([waker.map(|waker| Edge { is_inferred: true, ..waker })]);
            holds.extend(starts.zip(&ends).map(|(start, &end)| Interval::new(start, end)).zip(holders));
        }
        let held_by = |holder: Option<Edge<'a>>| TimeSlice {
            edge: holder.map(|holder| Edge { relation: Relation::Held, ..holder }),
            ..slice
        };
        let holds = holds
            .into_iter()
            .map(|(time, holder)| (time.intersection(slice.bounds), holder))
            .filter(|(time, _)| !time.is_empty());
        if slice.time < slice.bounds.duration() {
            return vec![held_by(holds.max_by_key(|(time, _)| time.duration()).and_then(|(_, holder)| holder))];
        }
        holds.map(|(bounds, holder)| TimeSlice { bounds, time: bounds.duration(), ..held_by(holder) }).collect()
    }

    /// The parts of a wait for a lock, the last first, each with the thread that passed the lock on at its end.
    fn convoy(&self, wait: &Wait<'a>) -> Vec<(Interval, Option<Edge<'a>>)> {
        let (mut parts, object) = (vec![(wait.time, wait.waker)], wait.details.map(|details| &details.object));
        while parts.len() < MAX_HOLDERS
            && let Some((time, Some(holder))) = parts.last_mut().filter(|_| object.is_some())
        {
            let (thread, track) = (holder.actor.thread, self.window.track(holder.actor.thread));
            let sleeps =
                overlapping(&track.off_cpu, *time).iter().rev().take(MAX_SLEEPS_SEARCHED).filter_map(OffCpuEvent::of);
            let mut waits = sleeps
                .filter(|off| {
                    off.details.ready < off.event.duration && time.start < off.woken() && off.woken() < time.end
                })
                .map(|off| {
                    let bounds = Interval::new(off.event.start, off.woken());
                    let call = track.innermost_at(bounds.start + Nanos(bounds.duration().0 / 2)).1;
                    let segment = StateSegment {
                        bounds,
                        time: bounds.duration(),
                        call,
                        state: ThreadState::Asleep,
                        off_cpu: Some(off),
                        is_inferred: false,
                        coverage: None,
                    };
                    self.wait_around(thread, &segment)
                });
            let is_for_it =
                |own: &Wait<'_>| own.details.map(|details| &details.object) == object && own.time.end < time.end;
            let Some(own) = waits.find(is_for_it) else { break };
            let before = Interval::new(time.start, own.time.end);
            time.start = before.end;
            parts.push((before, own.waker));
        }
        parts
    }
}
