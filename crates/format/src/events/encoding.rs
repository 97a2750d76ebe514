//! Encodes a chunk of events. Each event is a thread, a time, the tag of its kind, and that kind's fields.

use serde::{Deserialize, Serialize};

use super::{BorrowedExchange, Event, EventKind};
use crate::ThreadId;
use crate::base::log::LogError;
use crate::base::units::Nanos;

/// How many events the writer puts in a chunk.
pub const CHUNK_EVENTS: usize = 1 << 14;
/// The most events in a chunk that a reader accepts.
const MAX_EVENTS: usize = 1 << 18;

/// Defines [`EventTag`], and encodes each kind as its tag and then its fields, in the order in which they are given.
macro_rules! event_tags {
    ($($tag:literal => $kind:ident $(($inner:ident))? $({ $($field:ident),* })?,)*) => {
        /// Tells the kind of an encoded event.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum EventTag {
            $($kind = $tag,)*
        }

        impl EventTag {
            /// None for a kind that a later release added.
            fn of(byte: u8) -> Option<Self> {
                match byte {
                    $($tag => Some(Self::$kind),)*
                    _ => None,
                }
            }

            fn decode(self, fields: &[u8]) -> postcard::Result<EventKind> {
                match self {
                    $(Self::$kind => postcard::from_bytes(fields).map(|($($inner,)? $($($field,)*)?)| {
                        EventKind::$kind $(($inner))? $({ $($field),* })?
                    }),)*
                }
            }
        }

        fn encode(kind: &EventKind, out: &mut Vec<u8>) -> postcard::Result<()> {
            match kind {
                $(EventKind::$kind $(($inner))? $({ $($field),* })? => {
                    postcard::to_io(&(EventTag::$kind as u8, $($inner,)? $($($field,)*)?), out).map(drop)
                })*
            }
        }
    };
}

// A tag is part of the format. It never changes, and is never given to another kind.
event_tags! {
    0 => Covered(coverage),
    1 => OffCpu(off),
    2 => ShortWaits { asleep, ready },
    3 => SchedStat { running, ready },
    4 => Wait(wait),
    5 => Woken { by },
    6 => Sample { mode, weight, stack },
    7 => Throttle { lost, group },
    8 => Hit { name, arguments },
    9 => Captured { function, depth, values },
    10 => Span { function },
    11 => Resumed { function, began, depth },
    12 => Request(exchange),
    13 => Dependency(exchange),
    14 => LastServed(exchange),
    15 => ServiceGap { follows_read },
    16 => Transport { connection, state },
    17 => InheritedWait { wait, stack },
    18 => TaskRan { task, lane },
    19 => TaskWait(wait),
    20 => Runtime(activity),
}

/// Builds one chunk of events.
#[derive(Default)]
pub struct EventEncoder {
    count: usize,
    bytes: Vec<u8>,
    /// The encoded [`EventKind`] of the event that is being pushed. It is a field so that its allocation is reused.
    payload: Vec<u8>,
    last_end: u64,
}

/// An event as a chunk stores it. The order of the fields is part of the format.
#[derive(Serialize, Deserialize)]
struct EncodedEvent<'a> {
    thread: ThreadId,
    /// The event's end, less that of the event before.
    end_delta: i64,
    duration: u64,
    /// The encoded [`EventKind`]. It has a length of its own, so that a reader can skip a kind that it doesn't know,
    /// and the fields that a later release has added to the end of one.
    payload: &'a [u8],
}

impl EventEncoder {
    pub fn push(&mut self, event: &Event) {
        let end = event.ended().0;
        let end_delta = end.wrapping_sub(std::mem::replace(&mut self.last_end, end)) as i64;
        self.payload.clear();
        encode(&event.kind, &mut self.payload).or_log("encode an event");
        let encoded =
            EncodedEvent { thread: event.thread, end_delta, duration: end - event.start.0, payload: &self.payload };
        postcard::to_io(&encoded, &mut self.bytes).or_log("encode an event");
        self.count += 1;
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the chunk's bytes, and resets the encoder.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(self).bytes
    }
}

/// The part of an event that a reader can filter on before the rest is decoded.
#[derive(Clone, Copy)]
pub struct EventHeader<'a> {
    pub thread: ThreadId,
    pub start: Nanos,
    pub end: Nanos,
    pub tag: EventTag,
    fields: &'a [u8],
}

impl<'a> EventHeader<'a> {
    /// The start of the event's exchange, if it has one. That is far quicker to decode than all of it.
    pub fn exchange(self) -> Option<BorrowedExchange<'a>> {
        self.is_exchange().then(|| postcard::from_bytes(self.fields).or_log("decode an exchange"))?
    }

    pub fn is_exchange(self) -> bool {
        matches!(self.tag, EventTag::Request | EventTag::Dependency | EventTag::LastServed)
    }

    /// Whether the event comes from a custom probe or is about a coroutine, and so says nothing of the thread's state.
    pub fn is_custom(self) -> bool {
        matches!(self.tag, EventTag::Hit | EventTag::Captured | EventTag::Span | EventTag::Resumed)
    }
}

/// Appends the chunk's wanted events to `events`, except those of kinds that a later release added. Returns None if the
/// chunk is malformed.
pub fn decode(mut bytes: &[u8], mut is_wanted: impl FnMut(EventHeader) -> bool, events: &mut Vec<Event>) -> Option<()> {
    let (mut end, mut unknown) = (0u64, 0usize);
    for _ in 0..=MAX_EVENTS {
        if bytes.is_empty() {
            if unknown > 0 {
                tracing::debug!("skipped {unknown} events that this version can't decode");
            }
            return Some(());
        }
        let (EncodedEvent { thread, end_delta, duration, payload }, rest) =
            postcard::take_from_bytes(bytes).or_log("decode a chunk of events")?;
        (bytes, end) = (rest, end.wrapping_add_signed(end_delta));
        let (start, (&tag, fields)) = (Nanos(end.checked_sub(duration)?), payload.split_first()?);
        match EventTag::of(tag) {
            Some(tag) if !is_wanted(EventHeader { thread, start, end: Nanos(end), tag, fields }) => {}
            tag => match tag.map(|tag| tag.decode(fields)) {
                Some(Ok(kind)) => events.push(Event { thread, start, duration: Nanos(duration), kind }),
                _ => unknown += 1,
            },
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ModuleId, OffCpu, StackFrame};

    fn event(start: u64, kind: EventKind) -> Event {
        Event { thread: ThreadId { pid: 1, tid: 2 }, start: Nanos(start), duration: Nanos(5), kind }
    }

    #[test]
    fn events_come_back_and_a_kind_of_the_future_is_passed_over() {
        let stack = vec![StackFrame { module: ModuleId::KERNEL, address: 7 }];
        let events = [
            event(900, EventKind::OffCpu(OffCpu { stack, ..OffCpu::default() })),
            event(3, EventKind::Woken { by: ThreadId::default() }),
            event(4, EventKind::Dependency(Box::default())),
        ];
        let (mut encoder, mut read, mut tags) = (EventEncoder::default(), Vec::new(), Vec::new());
        events.iter().for_each(|event| encoder.push(event));
        let bytes = [&[1, 2, 0, 0, 3, 99, 1, 1][..], &encoder.take()].concat();
        let is_wanted = |header: EventHeader| {
            tags.push(header.tag);
            true
        };
        assert_eq!((decode(&bytes, is_wanted, &mut read), &read[..]), (Some(()), &events[..]));
        assert_eq!(tags, [EventTag::OffCpu, EventTag::Woken, EventTag::Dependency]);
        assert_eq!(decode(&bytes[..bytes.len() - 1], |_| true, &mut read), None);
    }

    #[test]
    fn an_exchange_can_be_borrowed() {
        let (server, label, ended_by) = ("[::]:80".into(), Some("GET".into()), Some(ThreadId::default()));
        let exchange = crate::Exchange { server, label, ordinal: 700, ended_by, ..Default::default() };
        let mut encoder = EventEncoder::default();
        encoder.push(&event(4, EventKind::Request(exchange.into())));
        let fits = |header: EventHeader| {
            let BorrowedExchange { server, label, ordinal, ended_by: ender, .. } = header.exchange().unwrap();
            (server, label, ordinal, ender) == ("[::]:80", Some("GET"), 700, ended_by)
        };
        let mut read = Vec::new();
        assert_eq!((decode(&encoder.take(), fits, &mut read), read.len()), (Some(()), 1));
    }

    #[test]
    fn a_field_of_the_future_is_passed_over() {
        let mut read = Vec::new();
        assert_eq!(decode(&[1, 2, 10, 5, 4, 5, 7, 8, 99], |_| true, &mut read), Some(()));
        assert_eq!(read, [event(0, EventKind::Woken { by: ThreadId { pid: 7, tid: 8 } })]);
    }
}
