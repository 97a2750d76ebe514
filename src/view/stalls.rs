//! The answers about one slow call: its explanation, and how it differs from a typical one.

use serde_json::{Value, json};
use slowcall_analysis::explain::names::short_name;
use slowcall_analysis::explain::{self, CausePart, PlacedHop, SourceFrame, Stall, text};
use slowcall_analysis::units::Focus;
use slowcall_analysis::views::diff::{self, PathTimes};
use slowcall_format::base::text::local_time;
use slowcall_format::{Call, ThreadId};

use super::functions::call_json;
use super::query::CallKey;
use super::{IndexedFile, plain};

pub const MAX_SHOWN: usize = 100;

fn names(path: &[SourceFrame]) -> Vec<[String; 3]> {
    path.iter().map(|it| [&it.function, &it.module, &short_name(&it.function)].map(|text| plain(text))).collect()
}

/// The stall's own thread, and then the threads that its causes lead to.
pub fn involved_threads(stall: &Stall) -> Vec<ThreadId> {
    let others = stall.causes.iter().flat_map(CausePart::wait_chain);
    let mut threads = vec![stall.thread_id];
    for other in others {
        if !threads.contains(&other.thread_id) {
            threads.push(other.thread_id);
        }
    }
    threads
}

fn part_json(part: &CausePart, waiter: ThreadId) -> Value {
    let others = part.wait_chain().chain(&part.others).map(|other| {
        json!({
            "who": plain(&other.who(waiter)),
            "isTask": other.task.is_some(),
            "time": other.ns,
            "verb": other.relation.words(),
            "thread": {"pid": other.thread_id.pid, "tid": other.thread_id.tid, "name": plain(&other.thread)},
            "cause": other.cause,
            "label": if other.idle { "waiting for work" } else { other.cause.label() },
            "resource": other.resource.as_deref().map(plain),
            "path": names(&other.path),
            "place": text::source_location(&other.path).as_deref().map(plain),
        })
    });
    json!({
        "cause": part.cause,
        "label": part.cause.label(),
        "time": part.ns,
        "isInferred": part.inferred,
        "detail": part.detail,
        "resource": part.resource.as_ref().map(|resource| format!("{} {}", text::preposition(part.cause), plain(resource))),
        "path": names(&part.path),
        "place": text::source_location(&part.path).as_deref().map(plain),
        "kernel": Vec::from_iter(part.kernel_path.iter().map(|name| plain(name))),
        "others": Vec::from_iter(others),
    })
}

fn hop_json(&PlacedHop { hop, parent, sent_after, arrived_after }: &PlacedHop<'_>) -> Value {
    let stall = &*hop.stall;
    json!({
        "parent": parent,
        "service": plain(hop.service_name()),
        "file": plain(&hop.file),
        "heading": plain(&hop.heading()),
        "thread": {"pid": stall.thread_id.pid, "tid": stall.thread_id.tid, "name": plain(&stall.thread)},
        "sent": sent_after,
        "awaited": hop.duration_ns,
        "arrived": arrived_after,
        "duration": stall.duration_ns,
        "cause": stall.cause,
        "circumstances": stall.circumstances(),
        "parts": Vec::from_iter(stall.causes.iter().map(|part| part_json(part, stall.thread_id))),
    })
}

pub fn stall_json(indexed: &IndexedFile<'_>, stall: &Stall) -> Value {
    json!({
        "headline": plain(&stall.headline()),
        "function": stall.function.as_deref().map(plain),
        "subject": plain(&stall.subject()),
        "key": stall.call.map(|call| CallKey::of(&call).to_string()),
        "thread": indexed.thread_json(stall.thread_id),
        "involved": Vec::from_iter(involved_threads(stall).iter().map(|id| format!("{}.{}", id.pid, id.tid))),
        "when": stall.unix_ns.map(local_time),
        "start": indexed.relative(stall.start_ns),
        "duration": stall.duration_ns,
        "count": stall.count,
        "share": stall.share,
        "circumstances": stall.circumstances(),
        "callers": names(&stall.callers),
        "service": plain(&stall.service),
        "cause": stall.cause,
        "hops": Vec::from_iter(stall.hops().iter().map(hop_json)),
        "parts": Vec::from_iter(stall.causes.iter().map(|part| part_json(part, stall.thread_id))),
    })
}

/// Explains one call, whether or not it is a stall.
pub fn explain_call(indexed: &IndexedFile<'_>, call: &Call) -> Option<Stall> {
    let mut stall = explain::explain_indexed(&indexed.index, Focus::Call(*call)).stalls.pop()?;
    // A call by itself has no share of the time that was lost to stalls.
    stall.share = 0.0;
    Some(stall)
}

pub fn diff_json(indexed: &IndexedFile<'_>, call: &Call) -> Value {
    let (diff, functions) = (diff::compare_with_typical(&indexed.index, call), indexed.index.functions);
    let times = |times: PathTimes| json!({"calls": times.calls, "total": times.total, "own": times.self_time});
    let lines = diff.lines.iter().map(|line| {
        json!({
            "row": line.function.0,
            "name": plain(&functions[line.function].name),
            "short": plain(&short_name(&functions[line.function].name)),
            "depth": line.depth,
            "slow": times(line.slow),
            "typical": times(line.typical),
            "isMarked": line.is_marked,
        })
    });
    json!({
        "typical": diff.typical.map(|typical| call_json(indexed, &typical)),
        "median": functions.of(call).typical(),
        "lines": Vec::from_iter(lines),
        "paused": diff.paused,
        "leftOut": diff.left_out,
    })
}
