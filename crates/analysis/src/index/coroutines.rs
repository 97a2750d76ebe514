//! Finds the true parents of a coroutine's calls.
//!
//! A call's record ends when its coroutine is first suspended, so by time its later callees lie within whatever
//! resumed the coroutine. A `Resumed` event records each later interval in which the call ran.

use foldhash::HashMap;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, Event, EventKind, EventTag, FunctionId, Recording, ThreadId, Timeline};

use super::ordered_events::OrderedEvents;

/// Identifies a call of a coroutine. It has no thread, since another thread may resume the coroutine.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SuspendedCall {
    pid: u32,
    start: Nanos,
    function: FunctionId,
}

/// One interval in which a suspended call ran again.
struct Resumption {
    call: SuspendedCall,
    end: Nanos,
    /// The call's depth on the stack of the thread that resumed it.
    depth: u32,
}

impl Resumption {
    fn of(event: &Event) -> Option<Self> {
        let EventKind::Resumed { function, began, depth } = event.kind else { return None };
        Some(Self { call: SuspendedCall { pid: event.thread.pid, start: began, function }, end: event.ended(), depth })
    }
}

/// Must be given the calls in the order in which they began, each with an id of the caller's choice.
pub struct Resumptions<'a> {
    events: OrderedEvents<'a>,
    /// The calls that were resumed. Each has its id once [`Self::was_suspended`] has seen it.
    ids: HashMap<SuspendedCall, Option<u64>>,
    /// For each thread, the resumptions that have begun and may not have ended.
    running: HashMap<ThreadId, Vec<Resumption>>,
}

impl<'a> Resumptions<'a> {
    pub fn new(recording: &'a Recording, timeline: &'a Timeline) -> Self {
        let events = (0..timeline.event_chunks())
            .flat_map(|chunk| recording.read_events(timeline, chunk, |event| event.tag == EventTag::Resumed));
        let ids = events.filter_map(|event| Some((Resumption::of(&event)?.call, None))).collect();
        Self {
            events: OrderedEvents::new(recording, timeline, |event| event.tag == EventTag::Resumed),
            ids,
            running: HashMap::default(),
        }
    }

    /// Whether the call only seemed to be unwound, and was resumed later. If so, its id is kept for [`Self::parent`].
    pub fn was_suspended(&mut self, call: &Call, id: u64) -> bool {
        let key = SuspendedCall { pid: call.thread.pid, start: call.start, function: call.function };
        call.end == CallEnd::Unwound && self.ids.get_mut(&key).map(|own| *own = Some(id)).is_some()
    }

    /// The id and the function of the resumed call that made `call`, if that lies deeper than `enclosing`.
    pub fn parent(&mut self, call: &Call, enclosing: Option<&Call>) -> Option<(u64, FunctionId)> {
        if self.ids.is_empty() {
            return None;
        }
        while let Some(event) = self.events.next_until(call.start) {
            let running = self.running.entry(event.thread).or_default();
            running.retain(|resumption| resumption.end >= event.start);
            running.extend(Resumption::of(&event));
        }
        let depths = enclosing.map_or(0, |caller| caller.depth).saturating_add(1)..call.depth;
        let around = self.running.get(&call.thread)?.iter();
        let around = around.filter(|resumption| resumption.end >= call.ended() && depths.contains(&resumption.depth));
        let parent = around.max_by_key(|resumption| resumption.depth)?.call;
        Some(((*self.ids.get(&parent)?)?, parent.function))
    }
}
