//! Turns an image's ring records and shadow stacks into calls, without consuming them. Any of the image's processes may
//! have written anything there, so every id and every time is checked.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use slowcall_format::base::units::{Nanos, Ticks};
use slowcall_format::{Call, CallEnd, Event, FunctionId, ThreadId};
use slowcall_instrument::abi::layout::{ProbeId, record};

use super::fork_group::ForkGroup;
use super::lanes::Lanes;
use super::light::CaughtNesting;
use super::probe_table::{ProbeTable, RunningCall};
use super::timebase::Timebase;
use crate::binaries::registry::BinaryRegistry;
use crate::clock::Clock;
use crate::shm::rings::RingRecord;
use crate::shm::stacks::{self, OpenCall, StackPage};
use crate::shm::{SharedMemory, flight, goroutines};

/// Why a record yields no call.
pub(super) enum Rejection {
    /// No probe can have written the record, so a process has written over the ring.
    Corrupt,
    /// The function's exit probes were switched off before the call ended.
    Retired,
}

/// Translates the records of one batch.
pub(super) struct RecordTranslator<'a> {
    clock: &'a Clock,
    timebase: Timebase,
    plausible: RangeInclusive<Ticks>,
}

impl RecordTranslator<'_> {
    /// Records must come in the order of their ends. `thread` finds the id of the record's owner, and is called only for a record that is otherwise valid.
    #[inline]
    pub fn call(
        &self,
        record: &RingRecord,
        probes: &mut ProbeTable,
        nesting: &mut CaughtNesting,
        thread: impl FnOnce() -> Option<ThreadId>,
    ) -> Result<Call, Rejection> {
        let end = match record.end {
            record::RETURN => CallEnd::Return,
            record::TAIL => CallEnd::Tail,
            record::UNWOUND => CallEnd::Unwound,
            _ => return Err(Rejection::Corrupt),
        };
        let start = self.timebase.to_recorder(record.start);
        let ended = Ticks(start.0.saturating_add(record.duration.0));
        let is_plausible = self.plausible.contains(&start) && self.plausible.contains(&ended);
        let has_light = probes.has_had_light();
        let info = probes
            .get_mut(ProbeId(record.probe.0 & !record::CAUGHT))
            .filter(|_| is_plausible)
            .ok_or(Rejection::Corrupt)?;
        if ended > info.retired_at {
            return Err(Rejection::Retired);
        }
        let thread = thread().ok_or(Rejection::Corrupt)?;
        let (start, ended) = (self.clock.time(start), self.clock.time(ended));
        let mut call =
            Call { thread, function: info.function, start, duration: ended - start, depth: record.depth, end };
        if has_light {
            nesting.fit(&mut call, record.is_caught());
        }
        info.update_longest(record.duration, call.duration);
        Ok(call)
    }
}

/// Borrows the parts of an image that give its shared memory a meaning.
pub struct ImageDecoder<'a> {
    pub(super) shared: &'a SharedMemory,
    pub(super) clock: &'a Clock,
    pub(super) timebase: Timebase,
    pub(super) probes: &'a mut ProbeTable,
    pub(super) fork_group: &'a mut ForkGroup,
    pub(super) lanes: Option<&'a mut Lanes>,
}

impl<'a> ImageDecoder<'a> {
    pub(super) fn translator(&self) -> RecordTranslator<'a> {
        RecordTranslator { clock: self.clock, timebase: self.timebase, plausible: self.timebase.plausible(self.clock) }
    }

    /// Looks up every thread that has a shadow stack, if one of these records has an unknown owner.
    pub(super) fn identify_owners(&mut self, records: &[RingRecord]) {
        if records.chunk_by(|a, b| a.owner == b.owner).any(|run| self.fork_group.known_id(run[0].owner).is_none()) {
            for page in stacks::taken_pages(self.shared) {
                self.fork_group.identify(page.owner);
            }
        }
    }

    /// The calls among these records, which are in the order of their ends. Words of messages and rejected records are left out.
    pub(super) fn translate(&mut self, records: &[RingRecord]) -> Vec<Call> {
        self.identify_owners(records);
        let (translator, mut threads, mut nesting) = (self.translator(), HashMap::new(), CaughtNesting::default());
        let call = |record: &RingRecord| {
            let thread = || {
                *threads.entry(record.owner).or_insert_with(|| match &mut self.lanes {
                    Some(lanes) => lanes.id(self.shared, record.owner.tid()),
                    None => self.fork_group.known_id(record.owner),
                })
            };
            translator.call(record, self.probes, &mut nesting, thread).ok()
        };
        records.iter().filter(|record| !record.is_message_word()).filter_map(call).collect()
    }

    /// For a flight recorder: the records of each ring from a little before `since` on.
    pub(super) fn recent_records(&self, since: Nanos) -> Vec<flight::RecentRecords> {
        let (now, layout) = (self.clock.now(), &self.shared.layout);
        // The clock's rate is steered, but by far less than this margin of 1/64.
        let ago = self.clock.ticks(self.clock.time(now) - since).0;
        let earliest = self.timebase.to_probes(Ticks(now.0.saturating_sub(ago + ago / 64)).max(self.timebase.began()));
        (0..layout.ring_count()).map(|ring| flight::recent(self.shared, layout.ring(ring), earliest)).collect()
    }

    /// For a flight recorder: adds the calls that ended at `since` or later. If some of them have been overwritten,
    /// returns the time from which the rings have every call.
    pub fn add_recent_calls(&mut self, since: Nanos, calls: &mut Vec<Call>) -> Option<Nanos> {
        let (now, mut complete_from, mut records) = (self.clock.now(), None, Vec::new());
        for recent in self.recent_records(since) {
            if recent.is_incomplete {
                let oldest = recent.records.iter().rev().find_map(|record| self.translate(&[*record]).pop());
                complete_from = complete_from.max(Some(oldest.map_or(self.clock.time(now), |call| call.ended())));
            }
            records.extend(recent.records.into_iter().rev());
        }
        records.sort_by_key(RingRecord::ended);
        calls.extend(self.translate(&records).into_iter().filter(|call| call.ended() >= since));
        complete_from.filter(|&time| time > since)
    }

    pub(super) fn open_calls(&self, page: StackPage) -> impl Iterator<Item = RunningCall> {
        self.probes.open_calls(self.shared, self.clock, self.timebase, page)
    }

    /// The open calls of a Go program, each with its lane.
    pub(super) fn open_calls_of_goroutines(&mut self) -> Vec<(ThreadId, RunningCall)> {
        let running = |(lane, call)| {
            Some((
                self.lanes.as_mut()?.id(self.shared, lane)?,
                self.probes.running_call(self.clock, self.timebase, call)?,
            ))
        };
        goroutines::open_calls(self.shared).into_iter().filter_map(running).collect()
    }

    /// The open calls of the wanted functions on all threads, as they were at `now`.
    pub fn running_calls(&mut self, now: Nanos, is_wanted: impl Fn(FunctionId) -> bool) -> Vec<Call> {
        let mut open = self.open_calls_of_goroutines();
        for page in stacks::taken_pages(self.shared) {
            let thread = self.fork_group.identify(page.owner);
            open.extend(self.open_calls(page).map(|call| (thread, call)));
        }
        open.retain(|(_, call)| call.start <= now && is_wanted(call.function));
        Vec::from_iter(open.into_iter().map(|(thread, RunningCall { function, start, depth })| Call {
            thread,
            function,
            start,
            duration: now - start,
            depth,
            end: CallEnd::Open,
        }))
    }

    /// The arguments that were captured for the open calls on one page, which are known to have run until `until`.
    pub(super) fn open_captures(
        &self,
        registry: &BinaryRegistry,
        thread: ThreadId,
        page: StackPage,
        until: Nanos,
    ) -> Vec<Event> {
        let event = |call: OpenCall| {
            let (channel, words) = call.captured(self.shared)?;
            let start = self.clock.time(self.timebase.to_recorder(call.start));
            let kind = registry.schemas().decode_captured(channel, &words, call.depth, false)?;
            Some(Event { thread, start, duration: until - start, kind })
        };
        page.open_calls(self.shared).filter_map(event).collect()
    }

    /// The arguments that were captured for the open calls of all threads.
    pub fn running_captures(&mut self, registry: &BinaryRegistry, now: Nanos) -> Vec<Event> {
        let pages = stacks::taken_pages(self.shared);
        let pages: Vec<_> = pages.into_iter().map(|page| (self.fork_group.identify(page.owner), page)).collect();
        pages.into_iter().flat_map(|(thread, page)| self.open_captures(registry, thread, page, now)).collect()
    }
}
