//! The words of an explanation, which the terminal, the view and the exports share.

use std::path::Path;

use slowcall_format::base::text::{Escaped, counted, grouped, percent};
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallEnd, Summary, ThreadId};

use super::names::{short_name, without_import_path};
use super::{Cause, CausePart, Explanation, Hop, OtherThread, Relation, RequestIdentity, SourceFrame, Stall, context};
use crate::index::probe_events::Hit;
use crate::thresholds::Usual;
use crate::timeline::name_hints::has_word;

/// Where the sources of the languages' own libraries, and of Rust's crates, lie.
const LIBRARY_ROOTS: [&str; 6] =
    ["/usr/include/", "/usr/lib/gcc/", "/rustc/", "library/std/", "library/core/", "library/alloc/"];
const LIBRARY_FOLDERS: [&str; 3] = ["/.cargo/registry/", "/.cargo/git/", "/lib/rustlib/"];
const MAX_HITS_SHOWN: usize = 4;
/// A longer request loses its end.
const MAX_REQUEST_TEXT: usize = 120;

impl Cause {
    /// The cause's name in JSON.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Cpu => "running",
            Self::Kernel => "in the kernel",
            Self::PageFaults => "in page faults",
            Self::Preempted => "waiting for a CPU",
            Self::Throttled => "out of CPU quota",
            Self::Lock => "waiting for a lock",
            Self::Disk => "waiting for the disk",
            Self::Network => "waiting for the network",
            Self::Sleep => "sleeping",
            Self::Reclaim => "reclaiming memory",
            Self::Frozen => "frozen",
            Self::Queued => "queued",
            Self::Gc => "collecting garbage",
            Self::Blocked => "blocked",
            Self::Unknown => "cause unknown",
            Self::Tracer => "paused by slowcall",
        }
    }
}

impl Relation {
    /// What stands before the name of the other thread.
    pub fn words(self) -> &'static str {
        match self {
            Self::Held => "held by",
            Self::Woke => "woken by",
            Self::Preempted => "taken by",
            Self::Ahead => "behind other work of",
            Self::Served => "served by",
        }
    }
}

/// A sentence on what tracing cost. `is_partial` says that the figures end before the recording does.
pub fn overhead(summary: &Summary, is_partial: bool) -> String {
    let Some(all) = summary.known_overhead().map(percent) else {
        return "What tracing cost is unknown: no CPU time was recorded.".into();
    };
    let extent = if is_partial { ", as far as the figures go" } else { "" };
    let Summary { paused_ns, traced_ns, .. } = *summary;
    if paused_ns.0 == 0 {
        return format!("Tracing took an estimated {all} of the CPU time{extent}.");
    }
    let paused = percent(Summary { paused_ns, traced_ns, ..Summary::default() }.overhead());
    format!("Tracing took an estimated {all} of the time{extent}; pauses alone took {paused} ({paused_ns}).")
}

impl Explanation {
    /// A sentence on the requests of a run without stalls. None if it served none.
    pub fn healthy_requests(&self) -> Option<String> {
        let (requests, slowest) = (&self.requests, self.requests.max()?);
        let is_plain =
            requests.open == 0 && !requests.has_gaps && Usual::of(requests).is_some() && self.blind_spots.is_empty();
        let verdict = if is_plain { " Nothing stood out." } else { "" };
        Some(format!("{}, the slowest {slowest}.{verdict}", counted(requests.calls(), "request")))
    }

    /// A sentence on why there may have been a stall although none was found. None if nothing could hide one.
    pub fn blind_spot_warning(&self) -> Option<String> {
        let spots = self.blind_spots.join("; ");
        (!spots.is_empty()).then(|| format!("Can't tell whether there was a stall: {spots}."))
    }
}

impl RequestIdentity {
    /// Such as "a GET".
    fn name(&self) -> String {
        let name = self.label.as_deref().unwrap_or("request");
        let article = if name.starts_with(['A', 'E', 'I', 'O', 'U']) && name != "USE" { "an" } else { "a" };
        format!("{article} {name}")
    }

    /// Such as "a GET from 10.0.0.7:51234".
    pub fn phrase(&self) -> String {
        let place = self.peer.as_ref().map_or_else(|| format!("to {}", self.listener), |peer| format!("from {peer}"));
        format!("{} {place}", self.name())
    }

    /// The start of the text, which is safe to print to a terminal.
    pub fn short_text(&self) -> Option<String> {
        let text = Escaped(self.text.as_ref()?).to_string();
        let start = String::from_iter(text.chars().take(MAX_REQUEST_TEXT));
        Some(format!("{start}{}", if start.len() < text.len() { "…" } else { "" }))
    }
}

impl Stall {
    /// Lines with a request's text, on the slow call under it, and with the captured values and the hits that tell which
    /// work the stall was a part of. They are safe to print to a terminal.
    pub fn circumstances(&self) -> Vec<String> {
        let own =
            self.function.iter().map(|function| (function, &self.values)).filter(|(_, values)| !values.is_empty());
        let calls = own.chain(self.captured.iter().map(|call| (&call.function, &call.values)));
        let mut hits = self.events.clone();
        context::keep_most_relevant(&mut hits, self.start_ns, MAX_HITS_SHOWN);
        let describe = |hit: &Hit| match hit.time_ns < self.start_ns {
            true => format!("{} before it: {hit}", self.start_ns - hit.time_ns),
            false => format!("{} into it: {hit}", hit.time_ns - self.start_ns),
        };
        let call = self.call_under_head().map(|line| Escaped(line).to_string());
        let text = self.request.as_ref().and_then(|request| request.identity.short_text());
        text.into_iter()
            .chain(call)
            .chain(self.tick_ns.map(|tick| {
                format!("{} was timed lightly, so it may have begun {tick} earlier", Escaped(self.subject()))
            }))
            .chain(calls.map(|(function, values)| format!("in {}{values}", Escaped(function))))
            .chain(hits.iter().map(describe))
            .collect()
    }

    /// The longest part of the cause that has the most time.
    pub fn dominant_part(&self) -> Option<&CausePart> {
        self.causes.iter().find(|part| part.cause == self.cause)
    }

    /// The answer: a sentence on what was slow, by how much and why, and one on who else suffered.
    pub fn headline(&self) -> String {
        let mut text = self.what_was_slow();
        if let Some(why) = self.why() {
            text += &format!(": {why}");
        }
        let noun = if self.request.is_some() { "more request" } else { "more thread" };
        match (self.victims, &self.period) {
            (0, _) | (_, Some(_)) => text + ".",
            (victims, None) => format!("{text}. {} waited too.", counted(victims, noun)),
        }
    }

    /// What the stall is of, in a word or two.
    pub fn subject(&self) -> String {
        let request =
            self.request.as_ref().map(|request| request.identity.label.as_deref().unwrap_or("a request").into());
        self.function.as_deref().map(short_name).or(request).unwrap_or_else(|| "a thread".into())
    }

    /// Such as ", not its usual 412 µs". Empty if there is no typical time.
    fn not_usual(&self) -> String {
        let whose = match (&self.period, &self.request) {
            (Some(_), _) => "their",
            (None, Some(request)) if request.rare => "the server's",
            _ => "its",
        };
        if self.typical_ns.0 > 0 { format!(", not {whose} usual {}", self.typical_ns) } else { String::new() }
    }

    /// Such as "took 803 ms, not its usual 412 µs", for the stall of a request.
    fn request_took(&self) -> String {
        let took = if self.end == CallEnd::Open { "had no reply after" } else { "took" };
        format!("{took} {}{}", self.duration_ns, self.not_usual())
    }

    fn what_was_slow(&self) -> String {
        let (duration, usual) = (self.duration_ns, self.not_usual());
        match (&self.period, &self.request, &self.function) {
            (Some(period), request, _) => {
                let label = request.as_ref().map(|request| {
                    request.identity.label.as_ref().map_or("requests".into(), |label| format!("{label} requests"))
                });
                let units = label.unwrap_or_else(|| format!("calls of {}", self.subject()));
                format!("For {}, {} {units} took about {duration}{usual}", period.duration_ns, grouped(period.count))
            }
            (None, Some(request), _) => {
                let mut text = format!("{} {}", request.identity.phrase(), self.request_took());
                text[..1].make_ascii_uppercase();
                text
            }
            (None, None, Some(function)) if !self.typical_of.is_empty() => self.slow_call(function),
            (None, None, _) if self.typical_ns.0 > 0 => format!("A turn of a thread's loop took {duration}{usual}"),
            (None, None, _) => format!("A thread was held up for {duration}"),
        }
    }

    /// What a stall of a call or a span took.
    fn slow_call(&self, function: &str) -> String {
        let (duration, typical) = (self.duration_ns, self.typical_ns);
        let (name, own) = (short_name(function), self.call.map_or(duration, |call| call.duration));
        match function == self.typical_of {
            true if own > duration => {
                format!("{} without its waits for work", took(&name, self.end, duration, typical))
            }
            true => took(&name, self.end, duration, typical),
            false if typical.0 == 0 => took(&name, self.end, own, self.call_typical),
            false => {
                let place = if own >= duration { "nearly all in" } else { "within" };
                format!(
                    "{name} {} {own}, {place} {}, which typically takes {typical}",
                    verb(self.end),
                    short_name(&self.typical_of)
                )
            }
        }
    }

    /// A sentence on the call that took the time of a request or a turn.
    fn call_under_head(&self) -> Option<String> {
        let (function, call) =
            self.function.as_ref().zip(self.call).filter(|_| self.typical_of.is_empty() && self.period.is_none())?;
        Some(took(&short_name(function), call.end, call.duration, self.call_typical))
    }

    /// The chief cause, followed through other threads and other services to its end. None if little is known.
    fn why(&self) -> Option<String> {
        let why = self.why_here()?;
        let Some(mut hop) = self.dominant_part().and_then(|part| part.hops.first()) else { return Some(why) };
        let mut text = format!("{why}, served by {}", hop.service_name());
        while let Some(next) = hop.next() {
            hop = next;
            text += &format!(", which waited for {}", hop.service_name());
        }
        Some(match (hop.has_most(), hop.stall.why()) {
            (true, Some(why)) => format!("{text}, where {} was {why}", hop.request_name()),
            (true, None) => text,
            (false, _) => format!("{text}, which had it for only {}", hop.stall.duration_ns),
        })
    }

    /// The chief cause and where it struck, and then what lay at the end of its chain in this recording.
    fn why_here(&self) -> Option<String> {
        let part = self.dominant_part().filter(|part| part.cause != Cause::Unknown)?;
        let time: Nanos = self.causes.iter().filter(|other| other.cause == part.cause).map(|other| other.ns).sum();
        let share = if time.0 > self.duration_ns.0 / 2 { "mostly" } else { "for the longest part" };
        let mut text = format!("{share} {}", part.cause.label());
        text.extend(part.resource.iter().map(|resource| format!(" {} {resource}", preposition(part.cause))));
        // Parts of one cause differ in their innermost calls, so the place is what they have in common.
        let alike = self.causes.iter().filter(|other| other.cause == part.cause && other.ns.0 >= time.0 / 5);
        let shared = alike
            .map(|other| other.path.iter().zip(&part.path).take_while(|(a, b)| a.function == b.function).count())
            .min();
        let place =
            place(&part.path[..shared.unwrap_or(0)]).filter(|place| *place != self.subject() || self.request.is_some());
        text.extend(place.filter(|_| !part.cause.strikes_anywhere()).map(|place| format!(" in {place}")));
        text.extend(
            part.detail
                .iter()
                .filter(|_| part.other.is_none() || part.cause == Cause::Lock)
                .map(|detail| format!(" ({detail})")),
        );
        let mut chain = Vec::from_iter(part.wait_chain());
        // The thread that the kernel has named is the one that the hop tells of.
        chain.pop_if(|last| last.cause == Cause::Unknown && !part.hops.is_empty());
        let (Some(first), Some(last)) = (chain.first(), chain.last()) else { return Some(text) };
        let separator = if first.relation == Relation::Ahead { "" } else { "," };
        text += &format!("{separator} {} {}", first.relation.words(), first.who(self.thread_id));
        if chain.len() > 1 && last.thread_id == self.thread_id && last.relation == Relation::Held {
            return Some(text + ", in a deadlock");
        }
        if chain.len() > 1 {
            text += &format!(", which waited in the end for {}", last.who(self.thread_id));
        }
        text.extend(last.activity().map(|activity| format!(", which was {activity}")));
        text.extend(
            last.activity()
                .and_then(|_| self::place(&last.path).filter(|_| !last.idle))
                .map(|place| format!(" in {place}")),
        );
        Some(text)
    }
}

impl Hop {
    pub fn service_name(&self) -> &str {
        if self.service.is_empty() { &self.peer } else { &self.service }
    }

    /// Such as "an UPDATE".
    pub fn request_name(&self) -> String {
        self.stall.request.as_ref().map(|request| request.identity.name()).unwrap_or_default()
    }

    /// Whether the request has most of the dependency's time. The rest was on the way, or before it was seen to arrive.
    fn has_most(&self) -> bool {
        self.stall.duration_ns.0 >= self.duration_ns.0 / 2 || self.stall.end == CallEnd::Open
    }

    /// The hop that its request mostly waited for by itself.
    fn next(&self) -> Option<&Self> {
        self.stall.dominant_part().filter(|part| part.cause == Cause::Network && self.has_most())?.hops.first()
    }

    /// Such as "in postgres (db.data), an UPDATE took 803 ms, not its usual 412 µs".
    pub fn heading(&self) -> String {
        let took = self.stall.request_took();
        let doubt = if self.inferred { "; that it is the same request is inferred" } else { "" };
        format!("in {} ({}), {} {took}{doubt}", self.service_name(), self.file, self.request_name())
    }
}

fn verb(end: CallEnd) -> &'static str {
    match end {
        CallEnd::Return | CallEnd::Tail => "took",
        CallEnd::Unwound => "was unwound within",
        CallEnd::Open => "had not ended after",
    }
}

/// How long a call took, beside its function's typical time, which is zero if there is none.
fn took(name: &str, end: CallEnd, duration: Nanos, typical: Nanos) -> String {
    let measure = match duration.0.checked_div(typical.0) {
        None => String::new(),
        Some(0 | 1) => format!(", and typically takes {typical}"),
        // The typical time is known to a few percent, so the ratio gets two digits.
        Some(ratio) => {
            let unit = 10u64.pow(ratio.max(10).ilog10() - 1);
            format!(", {} times its typical {typical}", grouped(ratio.saturating_add(unit / 2) / unit * unit))
        }
    };
    format!("{name} {} {duration}{measure}", verb(end))
}

impl OtherThread {
    /// Such as "thread 17 (compactor)", as seen from the thread that waited.
    pub fn who(&self, waiter: ThreadId) -> String {
        let (kind, id, name) = match &self.task {
            Some(task) => ("task", task.id.0, without_import_path(&task.name)),
            None if self.thread_id == waiter => return "its own thread".into(),
            None if self.thread_id.pid == waiter.pid => ("thread", self.thread_id.tid.into(), &*self.thread),
            None => ("process", self.thread_id.pid.into(), &*self.thread),
        };
        if name.is_empty() { format!("{kind} {id}") } else { format!("{kind} {id} ({name})") }
    }

    /// What it mostly did, to follow "which was". None if that isn't known.
    pub fn activity(&self) -> Option<String> {
        match (&self.request, self.resource.as_ref().or(self.detail.as_ref())) {
            (Some(request), _) if self.idle => Some(
                request
                    .peer
                    .as_ref()
                    .map_or("waiting for its client".into(), |client| format!("waiting for its client, {client}")),
            ),
            _ if self.idle => Some("waiting for work".into()),
            _ if self.cause == Cause::Unknown || (self.path.is_empty() && self.relation == Relation::Preempted) => None,
            (_, Some(what)) => Some(format!("{} ({what})", self.cause.label())),
            (_, None) => Some(self.cause.label().into()),
        }
    }
}

impl CausePart {
    /// The part in one line.
    pub fn summary(&self) -> String {
        let mut text = format!("{} {}", self.ns, self.cause.label());
        if let Some(resource) = &self.resource {
            text += &format!(" {} {resource}", preposition(self.cause));
        }
        if let Some(detail) = &self.detail {
            text += &format!(" ({detail})");
        }
        if !self.path.is_empty() {
            text +=
                &format!(" in {}", Vec::from_iter(self.path.iter().map(|frame| frame.function.as_str())).join(" > "));
        }
        if let Some(other) = &self.other {
            text += &format!(", {} {} ({})", other.relation.words(), other.thread_id.tid, other.thread);
        }
        text + if self.inferred { " (inferred)" } else { "" }
    }
}

/// The path's innermost frame in the user's own code, which is what they can look up. That is in the module where the
/// path begins, and in no file of a compiler's or a package manager's. Of a language's own frames,
/// a library's will do if there is no other.
fn own_frame(path: &[SourceFrame]) -> Option<&SourceFrame> {
    let is_library = |file: &String| {
        LIBRARY_ROOTS.iter().any(|root| file.starts_with(root))
            || LIBRARY_FOLDERS.iter().any(|folder| file.contains(folder))
    };
    let own =
        || path.iter().filter(|frame| frame.module == path[0].module && !frame.file.as_ref().is_some_and(is_library));
    own().rfind(|frame| !frame.is_library).or_else(|| own().next_back())
}

/// The short name of that frame's function, or of its caller if the name only says that it waits.
pub fn place(path: &[SourceFrame]) -> Option<String> {
    let own = own_frame(path)?;
    let mut outwards = path.iter().rev().skip_while(|&frame| !std::ptr::eq(frame, own));
    let caller = outwards.find(|frame| !has_word(&frame.function, &["wait"]));
    let is_telling = |caller: &&SourceFrame| own.origin.is_native() && caller.has_name();
    Some(short_name(&caller.filter(is_telling).unwrap_or(own).function))
}

/// The `file:line` of that frame.
pub fn source_location(path: &[SourceFrame]) -> Option<String> {
    let frame = own_frame(path)?;
    Some(format!("{}:{}", Path::new(frame.file.as_ref()?).file_name()?.display(), frame.line?))
}

/// The words between a cause's label and its resource.
pub fn preposition(cause: Cause) -> &'static str {
    match cause {
        Cause::Throttled => "of the cgroup",
        Cause::Network => "with",
        _ => "on",
    }
}
