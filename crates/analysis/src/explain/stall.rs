//! A stall as the user gets it: in JSON, in words, in the view and in the exports.

use std::sync::Arc;

use serde::Serialize;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd, Exchange, Origin, TaskId, ThreadId};

use super::critical_path::Source;
use crate::index::frames::{FrameTable, PathFrame, QualifiedName};
use crate::index::probe_events::{CapturedValues, Hit};
use crate::joins::{ExchangeEnd, Run};
use crate::marks::request_id::RequestId;
use crate::timeline::slice::{Cause, Relation};

/// What the stalls of one group have in common: their root cause.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StallSignature {
    pub(super) cause: Cause,
    /// The innermost kept calls in which that cause has the most time, the outermost first. It is empty for a cause that can
    /// strike anywhere, such as preemption.
    pub(super) path: Vec<String>,
    /// The peer, or the name of a thread of which nothing more is known. It may be empty.
    pub(super) subject: String,
}

/// The worst of `count` stalls that have one signature.
#[derive(Debug, Serialize)]
pub struct Stall {
    /// The span, or the outermost named function that took the time.
    pub function: Option<String>,
    #[serde(flatten)]
    pub thread_id: ThreadId,
    /// The thread's name.
    pub thread: String,
    pub task: Option<Task>,
    pub count: u64,
    /// The share of the time lost to all stalls that the stalls of this signature lost.
    pub share: f64,
    pub start_ns: Nanos,
    pub unix_ns: Option<i64>,
    pub duration_ns: Nanos,
    pub typical_ns: Nanos,
    /// The function whose typical time `typical_ns` is. It is empty if that is of requests or of turns.
    pub typical_of: String,
    pub end: CallEnd,
    /// Present if `function` was light. Its call may then have begun about this much earlier than is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tick_ns: Option<Nanos>,
    /// The function's callers, as far as they are known, the outermost first.
    pub callers: Vec<SourceFrame>,
    /// The longest part is first. The parts add up to the duration.
    pub causes: Vec<CausePart>,
    /// The slow request that heads the stall.
    pub request: Option<StalledRequest>,
    /// How many further requests the same event delayed. Without requests, it is how many further threads.
    pub victims: u64,
    /// Present if the stall stands for a period in which many like it were slow. It is then a middling one of those.
    pub period: Option<Period>,
    /// The values that were captured for the stall's call.
    #[serde(skip_serializing_if = "CapturedValues::is_empty")]
    pub values: CapturedValues,
    /// The values of the thread's other calls that have at least half of the stall's time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub captured: Vec<CapturedCall>,
    /// For each name of a hit on the stall's thread, the last hit before the stall and the first within it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Hit>,
    /// None unless the recordings are from several hosts.
    #[serde(flatten)]
    pub origin: Option<StallOrigin>,
    /// The call of `function`.
    #[serde(skip)]
    pub call: Option<Call>,
    /// The median of that function's own calls, or zero.
    #[serde(skip)]
    pub call_typical: Nanos,
    /// The calls within the stall that have a good part of its time, with their names, in the order in which they began.
    #[serde(skip)]
    pub long_calls: Vec<(Call, String)>,
    #[serde(skip)]
    pub run: Run,
    /// The name of the thread's process.
    #[serde(skip)]
    pub service: String,
    /// All that is known of `request`.
    #[serde(skip)]
    pub exchange: Option<ExchangeEnd>,
    /// Where its critical path ends. None for a period.
    #[serde(skip)]
    pub(super) source: Option<Source>,
    /// The id with which the program has marked the request that the thread was serving. Only
    /// [`for_each_stall`](super::for_each_stall) fills it in.
    #[serde(skip)]
    pub marked_request: Option<RequestId>,
    /// The cause that has the most time.
    #[serde(skip)]
    pub cause: Cause,
    /// The kept calls in which that cause has the most time. It is empty for a cause that can strike anywhere.
    #[serde(skip)]
    pub cause_path: Vec<String>,
    #[serde(skip)]
    pub signature: StallSignature,
    /// The time that this stall lost.
    #[serde(skip)]
    pub excess_ns: Nanos,
    /// The same, as far as it counts in the order of the stalls.
    #[serde(skip)]
    pub rank: Nanos,
    /// The time that all `count` stalls lost.
    #[serde(skip)]
    pub lost_ns: Nanos,
}

impl Stall {
    pub fn interval(&self) -> Interval {
        Interval::starting_at(self.start_ns, self.duration_ns)
    }

    /// All its hops, each followed by those of its own request.
    pub fn hops(&self) -> Vec<PlacedHop<'_>> {
        let mut all = Vec::new();
        self.add_hops(None, &mut all);
        all
    }

    fn add_hops<'a>(&'a self, parent: Option<usize>, all: &mut Vec<PlacedHop<'a>>) {
        let began = parent.map_or(0, |parent| all[parent].arrived_after);
        let placed = |time: Nanos| began.saturating_add(time.0.wrapping_sub(self.start_ns.0) as i64);
        for hop in self.causes.iter().flat_map(|part| &part.hops) {
            all.push(PlacedHop { hop, parent, sent_after: placed(hop.start_ns), arrived_after: placed(hop.arrival()) });
            hop.stall.add_hops(Some(all.len() - 1), all);
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Task {
    pub id: TaskId,
    /// Empty if the task has none.
    pub name: String,
}

#[derive(Debug, Serialize)]
pub struct Period {
    pub start_ns: Nanos,
    pub duration_ns: Nanos,
    /// How many were slow in it.
    pub count: u64,
}

/// Who asked for what.
#[derive(Clone, Debug, Serialize)]
pub struct RequestIdentity {
    pub listener: String,
    /// The client's address, if it is known.
    pub peer: Option<String>,
    pub label: Option<String>,
    pub text: Option<String>,
}

impl RequestIdentity {
    pub fn of(exchange: &Exchange) -> Self {
        Self {
            listener: exchange.server.to_string(),
            peer: exchange.socket.remote.map(|client| client.to_string()),
            label: exchange.label.as_deref().map(Into::into),
            text: exchange.text.as_deref().map(Into::into),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct StalledRequest {
    #[serde(flatten)]
    pub identity: RequestIdentity,
    /// For at least how long it waited to be read. That is the first part of the stall.
    pub queued_ns: Nanos,
    /// Whether so few requests have its label that the stall's typical time is that of all on its listener.
    pub rare: bool,
}

/// The host and the file of a signature's worst stall, and all the hosts that have stalls of that signature.
#[derive(Debug, Serialize)]
pub struct StallOrigin {
    pub host: String,
    pub file: String,
    /// The host that lost the most time is first.
    pub hosts: Vec<HostLoss>,
}

/// The number of one host's stalls, and the time that they lost.
#[derive(Debug, Serialize)]
pub struct HostLoss {
    pub host: String,
    pub count: u64,
    pub lost_ns: Nanos,
    /// Whether the host lost several times as much as the median host.
    pub odd: bool,
}

#[derive(Debug, Serialize)]
pub struct CapturedCall {
    pub function: String,
    pub values: CapturedValues,
}

/// The part of a stall's time that has one cause and one path of calls.
#[derive(Debug, Serialize)]
pub struct CausePart {
    pub cause: Cause,
    pub ns: Nanos,
    /// A few plain words on what lay behind the cause.
    pub detail: Option<String>,
    pub resource: Option<String>,
    /// Whether more than half of the part's time was inferred and not measured.
    pub inferred: bool,
    pub path: Vec<SourceFrame>,
    /// The kernel's functions in which the thread ran or slept, the outermost first.
    pub kernel_path: Vec<String>,
    /// Whoever kept the thread waiting for longest.
    pub other: Option<Box<OtherThread>>,
    /// Those who did for less long, as the other holders in a convoy do.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<OtherThread>,
    /// The requests in other recordings that it waited for, or that the last of its chain did. The longest wait is first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hops: Vec<Hop>,
    /// The dependencies that it waited for in that way, and that have not been joined.
    #[serde(skip)]
    pub dependencies: Vec<ExchangeEnd>,
}

/// A dependency, and the request that it was in another recording.
#[derive(Debug, Serialize)]
pub struct Hop {
    pub peer: String,
    /// The dependency's time, on the caller's clock.
    pub start_ns: Nanos,
    pub duration_ns: Nanos,
    /// Whether it is only concluded that the two are the same.
    pub inferred: bool,
    pub service: String,
    pub host: String,
    pub file: String,
    /// The request, on its own clock.
    pub stall: Arc<Stall>,
}

impl Hop {
    /// When the request began by the caller's clock, if it was as long on its way there as its reply on the way back.
    pub fn arrival(&self) -> Nanos {
        let on_the_way =
            if self.stall.end == CallEnd::Open { Nanos(0) } else { self.duration_ns - self.stall.duration_ns };
        self.start_ns + Nanos(on_the_way.0 / 2)
    }
}

/// A hop, and where it lies within the stall that leads to it.
pub struct PlacedHop<'a> {
    pub hop: &'a Hop,
    /// The position, in the same list, of the hop whose request made this one.
    pub parent: Option<usize>,
    /// How long after the stall's start the dependency began, and how long the request did. Both can be negative if another
    /// thread had made it.
    pub sent_after: i64,
    pub arrived_after: i64,
}

impl CausePart {
    /// The thread that this part waited for, the thread that that one waited for, and so on.
    pub fn wait_chain(&self) -> impl Iterator<Item = &OtherThread> {
        std::iter::successors(self.other.as_deref(), |waiter| waiter.other.as_deref())
    }
}

/// A thread or a task that kept another waiting, and what it mostly did meanwhile.
#[derive(Debug, Serialize)]
pub struct OtherThread {
    #[serde(flatten)]
    pub thread_id: ThreadId,
    pub thread: String,
    pub task: Option<Task>,
    pub relation: Relation,
    /// For how long it did.
    pub ns: Nanos,
    /// Whether it is only concluded that it was this one for all that time.
    pub inferred: bool,
    /// The request that it was serving, or had served last, when the wait began.
    pub request: Option<RequestIdentity>,
    /// Whether it was mostly waiting for work.
    pub idle: bool,
    pub cause: Cause,
    pub detail: Option<String>,
    pub resource: Option<String>,
    pub path: Vec<SourceFrame>,
    pub other: Option<Box<OtherThread>>,
    /// Those of the last of its chain, until the part that waited for it takes them.
    #[serde(skip)]
    pub(super) dependencies: Vec<ExchangeEnd>,
}

/// A function on a path of calls, and the source line in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct SourceFrame {
    pub function: String,
    pub module: String,
    #[serde(skip_serializing_if = "Origin::is_native")]
    pub origin: Origin,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Whether an interpreted or JIT-compiled function is of a library, and not the user's own.
    #[serde(skip)]
    pub is_library: bool,
}

impl SourceFrame {
    /// False if it is known only by its offset in its module.
    pub fn has_name(&self) -> bool {
        self.function.strip_prefix(&self.module).is_none_or(|rest| !rest.starts_with("+0x"))
    }

    pub fn of(frame: &PathFrame, table: &FrameTable) -> Self {
        let QualifiedName { function, module, origin } = table.name(frame.name).clone();
        let PathFrame { line, is_library, .. } = *frame;
        Self { function, module, origin, file: frame.file.as_deref().map(Into::into), line, is_library }
    }
}
