//! Lays out the time of a request, or of a span, along the threads that had it.
//!
//! A thread that has a request to itself works on nothing else, so its timeline is the request's. An event loop or a pool
//! also serves others. Then only the stretches next to the read and before the reply are known to have delayed the request.
//! In between it was waiting for something else: a peer, a timer, or another thread.
//!
//! ```text
//!             arrival     read                                                          reply
//! the thread  | other work | own | other requests, and waits for work ...... | other work | own |
//! dependency                    |-------------------------------------------|
//! the causes  | queued     | cpu |        network, with the peer             | queued     | cpu |
//! ```

use std::cmp::Reverse;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{EventKind, Interleaving, ThreadId};

use crate::index::exchanges::TimedExchange;
use crate::index::intervals::{HasInterval, IntervalSet, has_half_of};
use crate::timeline::slice::{Actor, Cause, Edge, Relation, TimeSlice, total_time};
use crate::timeline::window::overlapping;
use crate::timeline::{Timelines, transport_words};

/// A part of a request's time is small if it is less than the whole divided by this.
const SMALL_DIVISOR: u64 = 8;
/// Of the dependencies within a request, this many of the longest are considered.
const MAX_DEPENDENCIES: usize = 64;
const SERVED_OTHERS: &str = "its thread served others meanwhile";
const NO_SNAPSHOT: &str = "its flight recorder has kept no snapshot of it";
const BEFORE_RECORDING: &str = "before the recording began";

/// A time in which a thread neither waited for work nor turned to another connection.
struct Stretch {
    time: Interval,
    /// Whether the thread was working on the request, as far as can be told.
    is_own: bool,
}

/// Work that one thread began and the same or another one ended, among other work.
struct SharedWork<'a> {
    timelines: Timelines<'a>,
    reader: ThreadId,
    writer: ThreadId,
    /// From the read to the reply.
    time: Interval,
    request: Option<&'a TimedExchange>,
}

/// The slices of a request's time. They add up to its duration.
pub(super) fn request_slices<'a>(timelines: Timelines<'a>, request: &'a TimedExchange) -> Vec<TimeSlice<'a>> {
    let (reader, writer, time) = (request.thread, request.last_thread(), request.served());
    let work = SharedWork { timelines, reader, writer, time, request: Some(request) };
    let task = request.exchange.task.filter(|&task| timelines.knows_task(writer.pid, task, time));
    let mut slices = match (task, request.exchange.interleaving) {
        // It has the exchanges, and nothing on what the threads did.
        _ if timelines.index.is_summary() => return work.by_dependencies(request.time),
        (Some(_), _) | (None, Interleaving::Alone) => work.alone(Actor { thread: writer, task }),
        (None, _) => work.among_others(),
    };
    slices.extend(queued_behind(timelines, reader, Interval::new(request.time.start, time.start)));
    let began = timelines.index.recorded_time().start;
    for slice in slices.iter_mut().filter(|slice| slice.cause == Cause::Unknown && slice.bounds.start < began) {
        slice.detail = Some(BEFORE_RECORDING);
    }
    slices.retain(|slice| slice.time.0 > 0);
    slices
}

/// The slices of a span, which this thread ended. It may have begun on another, or have been set aside for a while.
pub(super) fn span_slices(timelines: Timelines<'_>, thread: ThreadId, time: Interval) -> Vec<TimeSlice<'_>> {
    let work = SharedWork { timelines, reader: thread, writer: thread, time, request: None };
    let idle = timelines.idle_times(thread, time);
    let mut slices = if idle.iter().next().is_none() { timelines.slices(thread, time) } else { work.among_others() };
    slices.retain(|slice| slice.time.0 > 0);
    slices
}

/// The slices of a time in which work was waiting for this thread to turn to it.
fn queued_behind(timelines: Timelines<'_>, thread: ThreadId, time: Interval) -> impl Iterator<Item = TimeSlice<'_>> {
    let first_seen = timelines.window.track(thread).first_seen;
    timelines.slices(thread, time).into_iter().map(move |slice| {
        // Work that waits for an idle thread has to wait for any stop of all threads too.
        let stopped = slice.is_idle.then(|| timelines.with_runtime_cause(TimeSlice { is_idle: false, ..slice }));
        let slice = stopped.filter(|stopped| stopped.cause == Cause::Gc).unwrap_or(slice);
        let edge = match slice.cause {
            _ if slice.cause.strikes_anywhere() => return slice,
            _ if slice.bounds.start < first_seen => None,
            // The work had not been handed to the thread yet.
            _ if slice.is_idle => {
                let waker = slice.edge.filter(|waker| timelines.index.takes_work(waker.actor.thread));
                waker.map(|waker| Edge { relation: Relation::Ahead, is_inferred: true, ..waker })
            }
            _ => Some(Edge::new(thread, Relation::Ahead, false)),
        };
        TimeSlice { time: slice.time, edge, ..TimeSlice::new(Cause::Queued, thread, slice.bounds) }
    })
}

/// The parts of `time` that none of `taken` has.
fn without(time: Interval, taken: &IntervalSet) -> Vec<Interval> {
    let (mut parts, mut start) = (Vec::new(), time.start);
    for gap in taken.iter().filter(|gap| gap.touches(time)).chain([Interval::new(time.end, time.end)]) {
        parts.extend(Some(Interval::new(start, gap.start.min(time.end))).filter(|part| !part.is_empty()));
        start = start.max(gap.end);
    }
    parts
}

impl<'a> SharedWork<'a> {
    fn is_small(&self, time: Nanos) -> bool {
        time.0 < self.time.duration().0 / SMALL_DIVISOR
    }

    /// The thread, or the task, had nothing else. Where it polled during a dependency, it was waiting for that.
    fn alone(&self, actor: Actor) -> Vec<TimeSlice<'a>> {
        let (mut slices, dependencies) = (self.timelines.slices(actor, self.time), self.dependencies(self.time));
        for slice in slices.iter_mut().filter(|slice| {
            matches!(slice.cause, Cause::Blocked | Cause::Network)
                && slice.resource.is_none()
                && slice.object.is_none()
                && slice.edge.is_none()
        }) {
            let awaited = dependencies
                .iter()
                .find(|one| has_half_of(one.time, slice.bounds))
                .map(|one| self.awaiting(one, slice.bounds));
            if let Some(TimeSlice { cause, resource, detail, edge, dependency, .. }) =
                awaited.or_else(|| self.awaiting_client(slice.bounds))
            {
                *slice = TimeSlice { cause, resource, detail, edge, dependency, ..slice.inferred() };
            }
        }
        slices
    }

    /// The waits for dependencies, and the rest of `time` as unknown.
    fn by_dependencies(&self, time: Interval) -> Vec<TimeSlice<'a>> {
        let dependencies = self.dependencies(time);
        let unknown =
            |time| TimeSlice { detail: Some(NO_SNAPSHOT), ..TimeSlice::new(Cause::Unknown, self.writer, time) };
        let rest = without(time, &IntervalSet::of(dependencies.iter().map(|one| one.time))).into_iter().map(unknown);
        rest.chain(dependencies.iter().map(|one| self.awaiting(one, one.time.intersection(time)))).collect()
    }

    fn among_others(&self) -> Vec<TimeSlice<'a>> {
        let (timelines, mut slices, mut middle) = (self.timelines, Vec::new(), self.time);
        // Back from the reply, for as long as the thread was at work. Between its stretches it served others briefly.
        let (mut between, stretches) = (Nanos(0), self.stretches(self.writer));
        // A thread that was mostly free would have gone on as soon as the last dependency had ended.
        let was_free = stretches.iter().map(|stretch| stretch.time.duration().0).sum::<u64>() < middle.duration().0 / 2;
        let awaited_until = self.dependencies(middle).iter().map(|one| one.time.end).max().filter(|_| was_free);
        let since = awaited_until.unwrap_or_default().min(middle.end);
        for Stretch { time, is_own } in stretches.into_iter().rev() {
            let time = Interval::new(time.start.max(since), time.end.max(since));
            between += middle.end - time.end;
            if !self.is_small(between) {
                break;
            }
            slices.push(TimeSlice::new(Cause::Queued, self.writer, Interval::new(time.end, middle.end)).inferred());
            match is_own {
                true => slices.extend(timelines.slices(self.writer, time)),
                false => slices.extend(queued_behind(timelines, self.writer, time)),
            }
            middle.end = time.start;
        }
        let first = self
            .stretches(self.reader)
            .into_iter()
            .find(|first| first.time.start == middle.start && self.request.is_some());
        if let Some(time) = first.map(|first| first.time.intersection(middle)).filter(|time| !time.is_empty()) {
            slices.extend(timelines.slices(self.reader, time));
            middle.start = time.end;
        }
        let dependencies = self.dependencies(middle);
        slices.extend(dependencies.iter().map(|one| self.awaiting(one, one.time.intersection(middle))));
        let rest = without(middle, &IntervalSet::of(dependencies.iter().map(|one| one.time)));
        slices.extend(rest.into_iter().flat_map(|time| self.set_aside(time)));
        slices
    }

    /// The thread's stretches within the work's time, in order.
    fn stretches(&self, thread: ThreadId) -> Vec<Stretch> {
        let gaps = overlapping(&self.timelines.window.track(thread).service_gaps, self.time).iter();
        let mut gaps =
            Vec::from_iter(gaps.map(|gap| (gap.interval(), gap.kind == EventKind::ServiceGap { follows_read: true })));
        // A thread that has had only one connection has no service gaps, and a span's thread needs none.
        if self.request.is_none() || (gaps.is_empty() && self.reader != self.writer) {
            gaps = vec![(self.time, false)];
        }
        let of_gap = |(gap, follows_read): (Interval, bool)| {
            let within = gap.intersection(self.time);
            without(within, &self.timelines.idle_times(thread, within)).into_iter().map(move |time| {
                let is_after_read = thread == self.reader && time.start == gap.start && gap.start == self.time.start;
                let is_of_another = follows_read && time.start <= gap.start.max(self.time.start);
                Stretch { time, is_own: is_after_read || (time.end == self.time.end && !is_of_another) }
            })
        };
        gaps.into_iter().flat_map(of_gap).collect()
    }

    /// The process's dependencies that the work can have been waiting for during `time`. They lie within the work, and don't
    /// overlap. A busy server always has some that are open, so one must be late, or account for most of the time.
    fn dependencies(&self, time: Interval) -> Vec<&'a TimedExchange> {
        let all = &self.timelines.index.event_index.dependencies;
        let fits = |one: &&TimedExchange| {
            let is_within = one.thread.pid == self.reader.pid
                && (self.time.covers(one.time)
                    || (one.exchange.ended_by.is_none() && one.time.start >= self.time.start));
            is_within
                && !self.is_small(one.time.intersection(time).duration())
                && (has_half_of(one.time, time) || all.is_late(one))
        };
        let (mut fitting, mut chosen) = (Vec::from_iter(all.touching(time).filter(fits)), Vec::<&TimedExchange>::new());
        fitting.sort_by_key(|one| (Reverse(one.time.intersection(time).duration()), one.time));
        for one in fitting.into_iter().take(MAX_DEPENDENCIES) {
            if chosen.iter().all(|other| other.time.intersection(one.time).is_empty()) {
                chosen.push(one);
            }
        }
        chosen
    }

    fn awaiting(&self, dependency: &'a TimedExchange, time: Interval) -> TimeSlice<'a> {
        self.timelines.awaiting(dependency, TimeSlice::new(Cause::Network, self.writer, time).inferred())
    }

    /// A wait for the client, if TCP was seen to hold up the reply.
    fn awaiting_client(&self, time: Interval) -> Option<TimeSlice<'a>> {
        let state = self.timelines.transport_state(&TimedExchange { time, ..self.request?.clone() })?;
        Some(TimeSlice {
            detail: Some(transport_words(state, time.duration())),
            ..TimeSlice::new(Cause::Network, self.writer, time).inferred()
        })
    }

    /// The slices of a time in which no thread is known to have had the work, and no dependency accounts for that.
    fn set_aside(&self, time: Interval) -> Vec<TimeSlice<'a>> {
        if let Some(for_client) = self.awaiting_client(time) {
            return vec![for_client];
        }
        let own = self.timelines.slices(self.writer, time);
        let has_most = |part: Nanos| part.0 >= time.duration().0 / 2;
        // What ended one long sleep has also ended the work's wait.
        let has_waker = own.iter().any(|slice| slice.is_idle && slice.edge.is_some() && has_most(slice.time));
        if let Some(helper) = (!has_waker && !self.is_small(time.duration())).then(|| self.helper(time)).flatten() {
            return vec![TimeSlice {
                edge: Some(Edge::new(helper, Relation::Served, true)),
                ..TimeSlice::new(Cause::Blocked, self.writer, time).inferred()
            }];
        }
        let was_one_sleep = own.iter().any(|slice| slice.is_idle && has_most(slice.time));
        if was_one_sleep || has_most(total_time(own.iter().filter(|slice| slice.cause.strikes_anywhere()))) {
            return own;
        }
        let is_in_one_turn =
            self.request.is_some_and(|request| request.exchange.interleaving != Interleaving::AcrossTurns);
        if is_in_one_turn && !has_most(total_time(own.iter().filter(|slice| slice.is_idle))) {
            return queued_behind(self.timelines, self.writer, time).collect();
        }
        vec![TimeSlice { detail: Some(SERVED_OTHERS), ..TimeSlice::new(Cause::Unknown, self.writer, time) }]
    }

    /// Another thread of the process that woke up within the work's time, was busy for most of `time`, and was done soon
    /// before that ended. It was probably handed the work.
    fn helper(&self, time: Interval) -> Option<ThreadId> {
        let others = self.timelines.window.tracks().map(|(thread, _)| thread);
        let others =
            others.filter(|&thread| thread.pid == self.writer.pid && ![self.reader, self.writer].contains(&thread));
        let fitting = others.filter_map(|thread| {
            let turns = without(self.time, &self.timelines.idle_times(thread, self.time));
            let turn = turns.into_iter().find(|turn| turn.start > self.time.start && has_half_of(*turn, time))?;
            (turn.end < self.time.end && self.is_small(time.end - turn.end)).then_some((time.end - turn.end, thread))
        });
        fitting.min().map(|(_, thread)| thread)
    }
}
