//! Reads what the user's own probes have recorded: hits, spans and captured values.

use std::fmt;
use std::sync::Arc;

use serde::ser::{Serialize, Serializer};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::text::Escaped;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, Event, EventHeader, EventKind, EventTag, Recording, ThreadId, Timeline, Value};

use super::functions::FunctionTable;
use super::intervals::{self, HasInterval};
use super::limits::MAX_SHORT_EVENT;
use super::ordered_events::OrderedEvents;
use super::recording::RecordingIndex;

/// [`in_interval`] reads no more chunks than this.
const MAX_CHUNKS_READ: usize = 12;

/// The arguments and the result that were captured for a call, by name. JSON has them as an object, in this order.
#[derive(Clone, Debug, Default)]
pub struct CapturedValues(pub Vec<(Arc<str>, Value)>);

impl CapturedValues {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Serialize for CapturedValues {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value.json())))
    }
}

/// The text that follows the function's name, as in `(arg0=1) -> 2`. It is safe to print to a terminal.
impl fmt::Display for CapturedValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let result = self.0.last().filter(|(name, _)| &**name == "ret");
        let arguments = self.0[..self.0.len() - usize::from(result.is_some())]
            .iter()
            .map(|(name, value)| format!("{}={value}", Escaped(name)));
        if !self.is_empty() {
            write!(f, "({})", Vec::from_iter(arguments).join(", "))?;
        }
        result.map_or(Ok(()), |(_, value)| write!(f, " -> {value}"))
    }
}

/// A hit of a tracepoint, a mark or an eBPF program; or a span, which has a duration.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Hit {
    pub event: Arc<str>,
    #[serde(flatten)]
    pub thread: ThreadId,
    pub time_ns: Nanos,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ns: Option<Nanos>,
    #[serde(serialize_with = "as_json")]
    pub args: Vec<Value>,
}

fn as_json<S: Serializer>(values: &[Value], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(values.iter().map(Value::json))
}

impl Hit {
    /// None for an event that is neither a hit nor a span.
    pub fn of(Event { thread, start, duration, kind }: Event, functions: &FunctionTable) -> Option<Self> {
        let (event, duration_ns, args) = match kind {
            EventKind::Hit { name, arguments } => (name, None, arguments),
            EventKind::Span { function } => {
                (functions[functions.key(function)].name.as_str().into(), Some(duration), Vec::new())
            }
            _ => return None,
        };
        Some(Self { event, thread, time_ns: start, duration_ns, args })
    }

    /// The hit's arguments, named `arg0`, `arg1` and so on.
    pub fn numbered(&self) -> CapturedValues {
        CapturedValues(
            self.args.iter().zip(0..).map(|(value, number)| (format!("arg{number}").into(), value.clone())).collect(),
        )
    }

    /// The time of a span. A hit has no duration.
    pub fn interval(&self) -> Interval {
        Interval::starting_at(self.time_ns, self.duration_ns.unwrap_or_default())
    }

    pub fn has_text(&self) -> bool {
        self.args.iter().any(|value| matches!(value, Value::Text(_)))
    }
}

/// The text is safe to print to a terminal.
impl fmt::Display for Hit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.duration_ns {
            Some(duration) => write!(f, "{}, a span of {duration}", Escaped(&self.event)),
            None => write!(
                f,
                "{}({})",
                Escaped(&self.event),
                Vec::from_iter(self.args.iter().map(Value::to_string)).join(", ")
            ),
        }
    }
}

/// The hits and the spans, in order of time.
pub fn hits<'a>(
    recording: &'a Recording,
    timeline: &'a Timeline,
    functions: &'a FunctionTable,
) -> impl Iterator<Item = Hit> {
    let mut ordered =
        OrderedEvents::new(recording, timeline, |event| matches!(event.tag, EventTag::Hit | EventTag::Span));
    std::iter::from_fn(move || ordered.next_until(Nanos(u64::MAX))).filter_map(|event| Hit::of(event, functions))
}

/// Finds the captured values of calls, which must be asked for in the order in which they began.
pub struct CaptureReader<'a> {
    ordered: OrderedEvents<'a>,
    /// The `Captured` events that have the same start as the last call that was asked for.
    current: Vec<Event>,
}

impl<'a> CaptureReader<'a> {
    pub fn new(recording: &'a Recording, timeline: &'a Timeline) -> Self {
        Self {
            ordered: OrderedEvents::new(recording, timeline, |event| event.tag == EventTag::Captured),
            current: Vec::new(),
        }
    }

    pub fn of(&mut self, call: &Call) -> CapturedValues {
        if self.ordered.is_exhausted() && self.current.is_empty() {
            return CapturedValues::default();
        }
        self.current.retain(|event| event.start == call.start);
        self.current.extend(
            std::iter::from_fn(|| self.ordered.next_until(call.start)).filter(|event| event.start == call.start),
        );
        values_of(call, &self.current)
    }
}

/// Picks the call's values from these events. A snapshot can have them twice, from when the call was open and from its
/// end. The values whose last one is not missing are preferred.
pub fn values_of(call: &Call, events: &[Event]) -> CapturedValues {
    let values = events.iter().filter_map(|event| match &event.kind {
        EventKind::Captured { values, .. } if event.captured_call() == Some(call.key()) => Some(values),
        _ => None,
    });
    CapturedValues(
        values
            .max_by_key(|values| values.last().is_some_and(|(_, last)| *last != Value::Missing))
            .cloned()
            .unwrap_or_default(),
    )
}

/// The probe events of the wanted threads that touch `time`, in the order of their starts. If too many chunks touch
/// `time`, only those nearest to `focus` are read.
pub fn in_interval(
    index: &RecordingIndex<'_>,
    time: Interval,
    focus: Nanos,
    is_wanted: impl Fn(ThreadId) -> bool,
) -> Vec<Event> {
    let locator = &index.event_index.probe_events;
    let long = locator.long.touching(time).map(|(_, event)| event).filter(|event| is_wanted(event.thread));
    let mut chunks: Vec<_> = locator.chunks.touching(time).collect();
    chunks.sort_by_key(|&&(chunk_time, _)| intervals::distance(chunk_time, focus));
    let is_short_and_wanted = |event: EventHeader| {
        event.is_custom()
            && event.interval().touches(time)
            && event.interval().duration() <= MAX_SHORT_EVENT
            && is_wanted(event.thread)
    };
    let short = chunks
        .into_iter()
        .take(MAX_CHUNKS_READ)
        .flat_map(|&(_, chunk)| index.recording.read_events(index.timeline, chunk, is_short_and_wanted));
    let mut events: Vec<Event> = long.cloned().chain(short).collect();
    events.sort_by_key(|event| event.start);
    events
}

#[cfg(test)]
mod tests {
    use super::*;
    use slowcall_format::{CallEnd, FunctionId};

    /// Some processors' clocks advance only every 10 ns.
    #[test]
    fn recursive_calls_with_the_same_times_keep_their_own_values() {
        let (thread, function, start, duration) = (ThreadId::default(), FunctionId(0), Nanos(10), Nanos(10));
        let captured = |depth: u32| {
            let values = vec![("arg0".into(), Value::Unsigned(depth.into()))];
            Event { thread, start, duration, kind: EventKind::Captured { function, depth, values } }
        };
        let found = [1, 2, 3].map(|depth| {
            let call = Call { thread, function, start, duration, depth, end: CallEnd::Return };
            values_of(&call, &[captured(2), captured(1)]).to_string()
        });
        assert_eq!(found, ["(arg0=1)", "(arg0=2)", ""]);
    }
}
