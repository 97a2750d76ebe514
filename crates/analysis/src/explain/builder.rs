//! Builds the explanation of one stall: its causes with their paths, and the other threads that they lead to.

use std::collections::BTreeMap;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, Interleaving, ModuleId};

use super::aggregate::{self, CausePath};
use super::critical_path::{self, Blame, WaitChain, chief_cause, longest_awaited};
use super::events::actor_of;
use super::{CausePart, OtherThread, RequestIdentity, SourceFrame, Stall, StallSignature, StalledRequest, Task};
use crate::index::call_index;
use crate::index::frames::PathFrame;
use crate::index::functions::FunctionKey;
use crate::index::intervals::{HasInterval, has_half_of};
use crate::index::probe_events::CapturedValues;
use crate::joins::{ExchangeEnd, Run};
use crate::timeline::Timelines;
use crate::timeline::slice::{Actor, Cause, Relation, TimeSlice, total_time};
use crate::timeline::window::overlapping;
use crate::units::{Unit, UnitKind};

const MAX_CALLERS: usize = 64;
/// A call is among a stall's long calls if it lasts at least the stall's duration divided by this.
const LONG_CALL_DIVISOR: u64 = 20;
const MAX_LONG_CALLS: usize = 64;
/// Besides the one that kept it waiting longest, a part names this many others that each have a twentieth of its time.
const MAX_OTHERS: usize = 7;
/// A part is followed into other recordings if it has at least the stall's time divided by this.
const MIN_FOLLOWED_DIVISOR: u64 = 5;

/// The longest part of the cause that has the most time.
fn dominant<'a, 'b>(parts: &'b [CausePath<'a>]) -> Option<&'b CausePath<'a>> {
    let cause = chief_cause(parts.iter().map(|part| (part.cause, part.time)))?;
    parts.iter().find(|part| part.cause == cause)
}

/// Scales the times by `to / from`, so that they add up to `to` exactly.
fn scale(parts: &mut [CausePart], from: Nanos, to: Nanos) {
    let scaled = |time: Nanos| Nanos((u128::from(time.0) * u128::from(to.0) / u128::from(from.0.max(1))) as u64);
    for part in parts.iter_mut() {
        part.ns = scaled(part.ns);
        for first in part.other.as_deref_mut().into_iter().chain(&mut part.others) {
            let mut next = Some(first);
            while let Some(other) = next {
                other.ns = scaled(other.ns);
                next = other.other.as_deref_mut();
            }
        }
    }
    let rounded_off = to - parts.iter().map(|part| part.ns).sum();
    parts.iter_mut().take(1).for_each(|longest| longest.ns += rounded_off);
}

#[derive(Clone, Copy)]
pub(super) struct StallBuilder<'a> {
    pub timelines: Timelines<'a>,
}

impl<'a> StallBuilder<'a> {
    /// The stall of `head`, as the only one of its signature, and without what the user's own probes add. Its causes are
    /// the mean of those of `units`, which is just the head unless the stall stands for a period.
    pub fn build(self, head: &'a Unit, units: &[&'a Unit], signature: StallSignature) -> Stall {
        let (index, functions) = (self.timelines.index, self.timelines.index.functions);
        let (mut slices, mut heads, mut call) = (Vec::new(), Vec::new(), None);
        for &unit in units {
            let own = Vec::from_iter(
                critical_path::slices_of(self.timelines, unit).into_iter().map(|slice| self.timelines.labelled(slice)),
            );
            let named = self.named_call(unit, &own);
            call = if std::ptr::eq(unit, head) { named } else { call };
            heads.extend(named.iter().chain(unit.call()));
            slices.extend(own);
        }
        let parts = aggregate::by_cause_and_path(self.timelines, &heads, &slices, true);
        let kept_parts = aggregate::by_cause_and_path(self.timelines, &heads, &slices, false);
        let chief = dominant(&kept_parts);
        let cause_path = chief.filter(|part| !part.cause.strikes_anywhere()).into_iter().flat_map(|part| &part.path);
        let mut causes =
            Vec::from_iter(parts.iter().map(|part| self.cause_part(part, &mut WaitChain::from(actor_of(head)), true)));
        let is_minor = |part: &&mut CausePart| part.ns.0 < total_time(&slices).0 / MIN_FOLLOWED_DIVISOR;
        causes.iter_mut().filter(is_minor).for_each(|part| part.dependencies.clear());
        scale(&mut causes, total_time(&slices), head.time.duration());

        let name = |function: FunctionKey| functions[function].name.clone();
        let (span, own_function) = match head.kind {
            UnitKind::Span(span) => (Some(span), Some(span)),
            _ => (None, head.call().map(|call| functions.key(call.function))),
        };
        // A runtime's native function tells the user nothing, where a function of their own language took the time.
        let outermost = dominant(&parts).and_then(|part| part.path.first());
        let in_source =
            outermost.filter(|frame| own_function.is_none() && !index.frame_table.name(frame.name).origin.is_native());
        let call = call.filter(|_| in_source.is_none());
        let in_source = in_source
            .filter(|frame| !frame.is_library)
            .map(|frame| index.frame_table.name(frame.name).function.clone());
        let is_unanswered = head.request().is_some_and(|request| request.exchange.ended_by.is_none());
        let task = actor_of(head).task.or_else(|| self.timelines.task_on(head.thread, head.time));
        Stall {
            function: span.or(call.map(|call| functions.key(call.function))).map(name).or(in_source),
            thread_id: head.thread,
            thread: index.thread_name(head.thread).into(),
            task: self.task(Actor { thread: head.thread, task }),
            count: 1,
            share: 0.0,
            start_ns: head.time.start,
            unix_ns: index.timeline.unix_ns(head.time.start),
            duration_ns: head.time.duration(),
            typical_ns: head.typical,
            typical_of: own_function.map(name).unwrap_or_default(),
            end: if is_unanswered { CallEnd::Open } else { head.call().map_or(CallEnd::Return, |call| call.end) },
            callers: call
                .map(|call| self.callers(&call, &slices))
                .unwrap_or_default()
                .iter()
                .map(|frame| SourceFrame::of(frame, &self.timelines.index.frame_table))
                .collect(),
            causes,
            request: head.request().map(|request| StalledRequest {
                identity: RequestIdentity::of(&request.exchange),
                queued_ns: request.served().start - request.time.start,
                rare: index.event_index.requests.is_rare(&request.exchange),
            }),
            victims: 0,
            period: None,
            values: CapturedValues::default(),
            captured: Vec::new(),
            events: Vec::new(),
            origin: None,
            tick_ns: call.and_then(|call| functions.of(&call).stats.light).map(|light| light.tick_ns),
            call,
            call_typical: call.and_then(|call| functions.of(&call).typical()).unwrap_or_default(),
            long_calls: self
                .long_calls(head, call)
                .into_iter()
                .map(|it| (it, functions.of(&it).name.clone()))
                .collect(),
            run: Run::of(index.recording),
            service: index.process_name(head.thread).into(),
            exchange: head.request().map(|request| ExchangeEnd::in_index(request, index)),
            source: None,
            marked_request: None,
            cause: chief.map_or(Cause::Unknown, |part| part.cause),
            cause_path: cause_path.map(|frame| index.frame_table.name(frame.name).function.clone()).collect(),
            signature,
            excess_ns: Nanos(0),
            rank: Nanos(0),
            lost_ns: Nanos(0),
        }
    }

    /// The outermost call with a name that took most of the unit's time. It only labels the stall.
    fn named_call(self, unit: &Unit, slices: &[TimeSlice<'a>]) -> Option<Call> {
        let (index, functions) = (self.timelines.index, self.timelines.index.functions);
        let in_calls = slices.iter().filter(|slice| slice.call.is_some() && !matches!(unit.kind, UnitKind::Span(_)));
        let mut times = BTreeMap::<_, Nanos>::new();
        in_calls.for_each(|slice| *times.entry((slice.thread, slice.call)).or_default() += slice.time);
        let longest = times.into_iter().max_by_key(|&(_, time)| time);
        let chain =
            longest.into_iter().flat_map(|((thread, call), _)| self.timelines.window.track(thread).call_stack(call));
        let chain = Vec::from_iter(chain.map(|(_, call)| *call));
        let fits = |call: &&Call| match unit.call() {
            Some(own) if call.key() == own.key() => true,
            // A rare caller that did nothing else says what the call was for. One that made the function's other calls too
            // would have taken longer.
            Some(own) if call.depth < own.depth => {
                let (slack, others) = (call.duration - own.duration, unit.typical.0.saturating_mul(unit.population));
                let did_nothing_else = slack.0 <= own.duration.0 / 100 && (others == 0 || slack.0 <= others / 2);
                !unit.is_requested && functions.of(call).is_rare() && did_nothing_else
            }
            _ => {
                has_half_of(call.interval(), unit.time)
                    && has_half_of(unit.time, call.interval())
                    && !index.idle_waits().is_loop(functions.key(call.function))
            }
        };
        let fitting = || chain.iter().rev().filter(|call| functions.of(call).wait.is_none()).filter(fits);
        let named = fitting().find(|call| functions.of(call).has_name);
        named.or(unit.call()).or_else(|| fitting().next()).copied()
    }

    fn long_calls(self, unit: &Unit, head: Option<Call>) -> Vec<Call> {
        let (time, calls) = (unit.time, &self.timelines.window.track(unit.thread).calls);
        let later =
            calls[calls.partition_point(|nested| nested.call.start < time.start)..].iter().map(|nested| nested.call);
        let is_long = |call: &Call| {
            call.duration.0 >= time.duration().0 / LONG_CALL_DIVISOR
                && head.is_none_or(|head| call.key() != head.key())
                && head
                    .filter(|_| unit.call().is_some())
                    .map_or(call.ended() <= time.end, |head| call_index::contains(&head, call))
        };
        later.take_while(|call| call.start < time.end).filter(is_long).take(MAX_LONG_CALLS).collect()
    }

    /// The callers of a call, the outermost first. They come from the longest slice within it that has a usable stack.
    fn callers(self, head: &Call, slices: &[TimeSlice<'a>]) -> Vec<PathFrame> {
        let (functions, frame_table) = (self.timelines.index.functions, &self.timelines.index.frame_table);
        let within = slices.iter().filter(|slice| {
            slice.thread == head.thread && slice.call.is_some() && head.interval().covers(slice.bounds)
        });
        let Some(slice) = within.max_by_key(|slice| (slice.stack.len().min(4), slice.time)) else { return Vec::new() };
        if frame_table.source_path(slice.stack).is_some() {
            return Vec::new();
        }
        let chain: Vec<_> =
            self.timelines.window.track(head.thread).call_stack(slice.call).map(|(_, call)| call).collect();
        let Some(head_position) = chain.iter().position(|call| call.key() == head.key()) else { return Vec::new() };
        let calls: Vec<FunctionKey> = chain.iter().map(|call| functions.key(call.function)).collect();
        let within = frame_table.merge_stack(&calls, Some(head_position), slice.stack);
        let mut all = frame_table.merge_stack(&calls, None, slice.stack);
        // Remove by name and not by position: a head that made a tail call can come before the frames of its callers.
        all.retain(|frame| !within.iter().any(|inner| inner.name == frame.name));
        all.drain(..all.len().saturating_sub(MAX_CALLERS));
        all
    }

    /// `names_all` says whether to name more of those that it waited for than the one with the most time.
    fn cause_part(self, part: &CausePath<'a>, chain: &mut WaitChain, names_all: bool) -> CausePart {
        // A resource or a detail stands for the part only if it has a quarter of the part's time.
        let representative = |slices: Vec<&TimeSlice<'a>>| {
            slices.first().map(|&&slice| slice).filter(|_| total_time(slices.iter().copied()).0 >= part.time.0 / 4)
        };
        let in_kernel = |slice: &TimeSlice<'a>| {
            let stack = if slice.sleep_stack.is_empty() { slice.stack } else { slice.sleep_stack };
            &stack[..stack.iter().take_while(|frame| frame.module == ModuleId::KERNEL).count()]
        };
        let kernel = part.largest_group(|slice| in_kernel(slice).first().map(|frame| frame.address));
        let kernel_names =
            kernel.first().into_iter().flat_map(|slice| self.timelines.index.frame_table.names(in_kernel(slice)));
        let mut kernel_path: Vec<String> = kernel_names.map(Into::into).collect();
        kernel_path.reverse();

        let mut blames = Blame::all_of(&part.slices);
        blames.retain(|blame| !chain.is_closed_by_inference(blame));
        let is_blamed = blames.iter().map(|blame| blame.time).sum::<Nanos>().0 >= part.time.0 / 4;
        let lesser = blames
            .iter()
            .skip(1)
            .take_while(|blame| names_all && blame.time.0 >= part.time.0 / 20)
            .take(MAX_OTHERS)
            .count();
        blames.truncate(if is_blamed { 1 + lesser } else { 0 });
        let mut others = blames.iter().map(|blame| self.other_thread(blame, chain)).collect::<Vec<_>>().into_iter();
        let mut other = others.next().map(Box::new);
        let dependencies = match other.as_mut().filter(|other| other.cause != Cause::Unknown) {
            Some(other) => std::mem::take(&mut other.dependencies),
            None => {
                Vec::from_iter(longest_awaited(&part.slices).map(|it| ExchangeEnd::in_index(it, self.timelines.index)))
            }
        };
        let inferred = total_time(part.slices.iter().filter(|slice| slice.is_inferred));
        CausePart {
            cause: part.cause,
            ns: part.time,
            detail: representative(part.largest_group(|slice| slice.detail))
                .and_then(|slice| slice.detail)
                .map(Into::into),
            resource: representative(part.largest_group(|slice| slice.resource))
                .and_then(|slice| slice.resource)
                .map(Into::into),
            inferred: inferred.0 > part.time.0 / 2 || other.as_ref().is_some_and(|other| other.inferred),
            path: part.path.iter().map(|frame| SourceFrame::of(frame, &self.timelines.index.frame_table)).collect(),
            kernel_path,
            other,
            others: others.collect(),
            hops: Vec::new(),
            dependencies,
        }
    }

    /// What another actor mostly did while it kept the last of `chain` waiting.
    fn other_thread(self, blame: &Blame<'a>, chain: &mut WaitChain) -> OtherThread {
        let (edge, time) = (blame.edge, blame.times.iter().max_by_key(|time| time.duration()).unwrap_or_default());
        let slices = Vec::from_iter(
            blame.slices(self.timelines, &chain.actors).into_iter().map(|slice| self.timelines.labelled(slice)),
        );
        let parts = aggregate::by_cause_and_path(self.timelines, &[], &slices, true);
        let was_measured = chain.has_measured_link;
        chain.actors.push(edge.actor);
        chain.has_measured_link |= !edge.is_inferred;
        let part = dominant(&parts).map(|part| self.cause_part(part, chain, false));
        chain.actors.pop();
        chain.has_measured_link = was_measured;
        let task = edge.actor.task.or_else(|| self.timelines.task_on(edge.actor.thread, time));
        let unknown = OtherThread {
            thread_id: edge.actor.thread,
            thread: edge.name_in(self.timelines.index).into(),
            task: self.task(Actor { task, ..edge.actor }),
            relation: edge.relation,
            ns: blame.time,
            inferred: edge.is_inferred,
            request: self.request_of(edge.actor, edge.relation, time),
            idle: self.timelines.index.takes_work(edge.actor.thread)
                && total_time(slices.iter().filter(|slice| slice.is_idle)).0 > total_time(&slices).0 / 2,
            cause: if edge.relation == Relation::Preempted { Cause::Cpu } else { Cause::Unknown },
            detail: None,
            resource: None,
            path: Vec::new(),
            other: None,
            dependencies: Vec::new(),
        };
        match part {
            Some(CausePart { cause, detail, resource, path, other, dependencies, .. }) => {
                OtherThread { cause, detail, resource, path, other, dependencies, ..unknown }
            }
            None => unknown,
        }
    }

    /// The request that an actor was serving, or had served last, when it began to keep another waiting. None if it had
    /// several at once.
    fn request_of(self, actor: Actor, relation: Relation, time: Interval) -> Option<RequestIdentity> {
        // Work that was ahead, or was asked for, can have begun after the wait did.
        let moment = time.start
            + if matches!(relation, Relation::Ahead | Relation::Served) {
                Nanos(time.duration().0 / 2)
            } else {
                Nanos(0)
            };
        let (events, now) = (&self.timelines.index.event_index, Interval::new(moment, moment));
        let gaps = overlapping(
            &self.timelines.window.track(actor.thread).service_gaps,
            Interval::starting_at(moment, Nanos(1)),
        );
        let serving = events.requests.touching(now).filter(|request| request.served().touches(now));
        let mut all = serving.chain(events.last_served.touching(now).map(|(_, last)| last));
        let own = all.find(|request| match actor.task {
            Some(_) => request.thread.pid == actor.thread.pid && request.exchange.task == actor.task,
            None => {
                let was_last_read = gaps.iter().any(|gap| gap.start == request.served().start);
                request.thread == actor.thread
                    && (request.exchange.interleaving == Interleaving::Alone || was_last_read)
            }
        });
        own.map(|request| RequestIdentity::of(&request.exchange))
    }

    fn task(self, Actor { thread, task }: Actor) -> Option<Task> {
        task.map(|id| Task {
            id,
            name: self.timelines.index.timeline.tasks.get(&(thread.pid, id)).cloned().unwrap_or_default(),
        })
    }
}
