//! Gathers what the kernel, the probes and the watchdog have recorded about one wait: its object, its stack, and the thread
//! that ended it.
//!
//! A pause by slowcall wakes a sleeping thread, which then sleeps on in the same call. So one wait can be several off-CPU
//! events, and its waker is never the recorder.
//!
//! ```text
//! off-CPU   [ asleep ........ ] [ stopped ] [ asleep ............ | ready ]
//! pauses                     [=============]                      ^ the waker
//! ```

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{
    CallEnd, Event, EventKind, SampleMode, StackFrame, ThreadId, TransportState, WaitDetails, WaitObject,
};

use super::Timelines;
use super::slice::{Edge, Relation};
use super::thread_state::{OffCpuEvent, StateSegment};
use super::window::MAX_SIGNAL_DELIVERY;

/// A signal that was sent within this time before the end of a sleep is taken to have ended it.
const SIGNAL_DELIVERY: Nanos = Nanos(5_000_000);
/// Between two sleeps of one wait, a thread runs for no longer than this.
const MAX_RUN_WITHIN_WAIT: Nanos = Nanos(1_000_000);
/// A wait is followed through at most this many off-CPU events, in either direction.
const MAX_SLEEPS: usize = 256;

#[derive(Default)]
pub(super) struct Wait<'a> {
    /// From when the thread first fell asleep until it was woken for good.
    pub time: Interval,
    pub details: Option<&'a WaitDetails>,
    pub stack: &'a [StackFrame],
    /// Each time that the lock was seen to have a holder, in order.
    pub holders: Vec<(Nanos, ThreadId)>,
    pub transport: Option<TransportState>,
    /// It is inferred if it sent a signal so early that something else may have ended the wait.
    pub waker: Option<Edge<'a>>,
}

pub fn resource_name(object: &WaitObject) -> Option<&str> {
    match object {
        WaitObject::File(name) | WaitObject::Socket(name) | WaitObject::Device(name) | WaitObject::FileLock(name) => {
            Some(name.as_str()).filter(|name| !name.is_empty())
        }
        WaitObject::Futex(_) | WaitObject::Timer => None,
    }
}

impl<'a> Wait<'a> {
    fn add_details(&mut self, moment: Nanos, found: &'a WaitDetails) {
        // An object with a real name is best, then one with only `socket:` and an inode, then one with no name.
        let specificity = |details: &&WaitDetails| {
            (resource_name(&details.object).map(|name| !name.starts_with("socket:")), !details.is_inferred)
        };
        self.details = self.details.into_iter().chain([found]).max_by_key(specificity);
        self.holders.extend(found.holder.map(|holder| (moment, holder)));
    }
}

impl<'a> Timelines<'a> {
    /// The wait that a segment of sleep is a part of.
    pub(super) fn wait_around(&self, thread: ThreadId, segment: &StateSegment<'a>) -> Wait<'a> {
        let (track, sleeps) = (self.window.track(thread), self.sleeps_around(thread, segment));
        let last = sleeps.last().and_then(OffCpuEvent::of);
        let time = sleeps
            .first()
            .zip(last)
            .map_or(segment.bounds, |(first, last)| Interval::new(first.start, last.woken()).hull(segment.bounds));
        let mut wait = Wait { time, ..Wait::default() };
        if let Some(Event { start, kind: EventKind::InheritedWait { wait: details, stack }, .. }) =
            track.inherited.as_ref().filter(|inherited| time.start < inherited.ended() && inherited.start < time.end)
        {
            details.iter().for_each(|details| wait.add_details(*start, details));
            wait.stack = stack;
        }
        // Without BPF the moment of the wake-up is inferred, so the search reaches to when the thread ran again.
        let searched = Interval::new(time.start, last.map_or(time.end, |last| last.event.ended()));
        let is_within =
            |event: &&Event| event.duration.0 == 0 || (event.start < time.end && event.ended() > time.start);
        for event in track.events_in(searched).filter(is_within) {
            match &event.kind {
                EventKind::Wait(details) => wait.add_details(event.start, details),
                EventKind::Sample { mode: SampleMode::Asleep, stack, .. } => wait.stack = stack,
                EventKind::Transport { connection: None, state } => wait.transport = wait.transport.max(Some(*state)),
                _ => {}
            }
        }
        let from_kernel = last.and_then(|last| last.details.waker.as_ref());
        let from_kernel =
            from_kernel.map(|task| Edge { name: &task.name, ..Edge::new(task.id, Relation::Woke, false) });
        let takes_signals = matches!(
            track.wait_kind(segment.call, self.index.functions),
            Some(WaitKind::Event | WaitKind::Poll | WaitKind::Timer)
        );
        let from_probes = self.probed_waker(thread, time, searched.end, takes_signals);
        // The end of a process wakes its threads, and their calls never return.
        let is_killed = self.index.recording.start.flight.is_none()
            && track.call_stack(segment.call).next().is_some_and(|(_, call)| call.end == CallEnd::Open)
            && track.wait_kind(segment.call, self.index.functions).is_some();
        wait.waker = from_probes.or(from_kernel).filter(|waker| !self.is_recorder(waker.actor.thread) && !is_killed);
        wait
    }

    /// The off-CPU events of the segment's wait. There are none if no switches were recorded.
    fn sleeps_around(&self, thread: ThreadId, segment: &StateSegment<'a>) -> &'a [Event] {
        let track = self.window.track(thread);
        let Some(own) = segment.off_cpu.map(|own| track.off_cpu.partition_point(|event| event.start < own.event.start))
        else {
            return &[];
        };
        let goes_on = |pair: &&[Event]| {
            let woken = pair[0].time_ready().map_or(pair[0].ended(), |(woken, _)| woken);
            self.window.pauses_of(thread, Interval::new(woken, pair[0].ended())).next().is_some()
                && pair[1].start - pair[0].ended() <= MAX_RUN_WITHIN_WAIT
                && track.innermost_at(pair[0].start + Nanos(pair[0].duration.0 / 2)).1
                    == track.innermost_at(pair[1].start + Nanos(pair[1].duration.0 / 2)).1
        };
        let before = track.off_cpu[..=own].windows(2).rev().take(MAX_SLEEPS).take_while(goes_on).count();
        let after = track.off_cpu[own..].windows(2).take(MAX_SLEEPS).take_while(goes_on).count();
        &track.off_cpu[own - before..=own + after]
    }

    /// The last thread that a probe saw wake this one during the wait, or signal its process near the end of that. Probes
    /// record wake-ups only where there is no BPF. `ran_again` is when the thread next had a CPU.
    fn probed_waker(
        &self,
        thread: ThreadId,
        wait: Interval,
        ran_again: Nanos,
        takes_signals: bool,
    ) -> Option<Edge<'a>> {
        let delivery = Nanos((ran_again - wait.start).0 / 10).clamp(SIGNAL_DELIVERY, MAX_SIGNAL_DELIVERY);
        let near_end = Interval::new(wait.start.max(wait.end - delivery), ran_again);
        let to_process = self.window.process(thread).events_in(near_end).filter(|_| takes_signals);
        let wakers = to_process.chain(self.window.track(thread).events_in(Interval::new(wait.start, ran_again)));
        let wakers = wakers.filter_map(|event| match event.kind {
            EventKind::Woken { by } if by != thread => {
                Some(Edge::new(by, Relation::Woke, event.thread != thread && event.start < wait.end - SIGNAL_DELIVERY))
            }
            _ => None,
        });
        wakers.last()
    }
}
