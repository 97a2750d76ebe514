//! Consumes an image's rings: calls and messages for a recording, and alarms for a flight recorder.

use std::collections::HashSet;

use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, ThreadId};

use super::decoder::{ImageDecoder, Rejection};
use super::fork_group::ForkGroup;
use super::light::CaughtNesting;
use super::messages::MessageReader;
use crate::binaries::registry::BinaryRegistry;
use crate::output::sink::RecordingSink;
use crate::shm::stacks::{self, NamespacedThread};
use crate::shm::{SharedMemory, flight, rings};

/// The most records to take before the event loop turns to its other work.
const MAX_BATCH: u64 = 1 << 16;

/// The call that was drained last. The next is usually of the same thread, which then needs no lookup.
#[derive(Clone, Copy)]
struct LastCall {
    owner: NamespacedThread,
    thread: ThreadId,
    ended: Nanos,
}

fn mark_alive(fork_group: &mut ForkGroup, last: Option<LastCall>) {
    if let Some(last) = last {
        fork_group.mark_alive(last.owner, last.ended);
    }
}

pub(super) struct RingConsumer {
    reader: rings::RingReader,
    alarms: flight::AlarmReader,
    messages: MessageReader,
    nesting: CaughtNesting,
    /// How many records were rejected as [`Rejection::Corrupt`].
    corrupt_records: u64,
}

impl RingConsumer {
    pub fn new(shared: &SharedMemory) -> Self {
        Self {
            reader: rings::RingReader::new(shared),
            alarms: flight::AlarmReader::default(),
            messages: MessageReader::default(),
            nesting: CaughtNesting::default(),
            corrupt_records: 0,
        }
    }

    /// Moves one batch of records from the rings to the recording, and returns how many there were. A flight recorder's
    /// rings are not drained.
    pub fn drain(
        &mut self,
        decoder: &mut ImageDecoder<'_>,
        registry: &BinaryRegistry,
        sink: &mut RecordingSink,
        is_last: bool,
    ) -> u64 {
        if decoder.shared.layout.is_flight {
            return 0;
        }
        let translator = decoder.translator();
        let (shared, probes, fork_group) = (decoder.shared, &mut *decoder.probes, &mut *decoder.fork_group);
        let lanes = &mut decoder.lanes;
        let mut stack_owners: Option<HashSet<NamespacedThread>> = None;
        let (mut last, mut words) = (None::<LastCall>, Vec::new());
        let taken = self.reader.drain(shared, MAX_BATCH, is_last, |record| {
            if record.is_message_word() {
                return words.push(record);
            }
            let thread = || match last {
                Some(last) if last.owner == record.owner => Some(last.thread),
                _ if lanes.is_some() => lanes.as_mut()?.id(shared, record.owner.tid()),
                _ => {
                    mark_alive(fork_group, last);
                    let read_owners = || stacks::taken_pages(shared).into_iter().map(|page| page.owner).collect();
                    fork_group.known_id(record.owner).or_else(|| {
                        let has_stack = stack_owners.get_or_insert_with(read_owners).contains(&record.owner);
                        has_stack.then(|| fork_group.identify(record.owner))
                    })
                }
            };
            match translator.call(&record, probes, &mut self.nesting, thread) {
                Ok(call) => {
                    last = Some(LastCall { owner: record.owner, thread: call.thread, ended: call.ended() });
                    sink.push(registry, &call);
                }
                Err(Rejection::Corrupt) => self.corrupt_records += 1,
                Err(Rejection::Retired) => {}
            }
        });
        mark_alive(fork_group, last);
        self.messages.read(decoder, registry, &words, |event| sink.push_event(registry, event));
        taken
    }

    /// Takes all that the rings hold, unless the processes fill them as fast.
    pub fn drain_fully(
        &mut self,
        decoder: &mut ImageDecoder<'_>,
        registry: &BinaryRegistry,
        sink: &mut RecordingSink,
        is_last: bool,
    ) {
        let layout = decoder.shared.layout;
        for _ in 0..=layout.ring_records * u64::from(layout.ring_count()) / MAX_BATCH {
            if self.drain(decoder, registry, sink, is_last) < MAX_BATCH {
                break;
            }
        }
    }

    pub fn take_alarms(&mut self, decoder: &mut ImageDecoder<'_>) -> Vec<Call> {
        decoder.translate(&self.alarms.take(decoder.shared))
    }

    pub fn messages(&mut self) -> &mut MessageReader {
        &mut self.messages
    }

    pub fn lost_calls(&self, shared: &SharedMemory) -> u64 {
        self.reader.lost(shared).saturating_add(self.corrupt_records)
    }

    pub fn lost_messages(&self, shared: &SharedMemory) -> u64 {
        self.messages.lost(shared)
    }
}
