//! The queries that the page can make about a recording, and how the path of a URL spells them.

use std::fmt;

use slowcall_analysis::index::functions::FunctionKey;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, ThreadId};

const MAX_COLUMNS: u64 = 1 << 13;

/// Identifies a call in a URL.
#[derive(Clone, Copy)]
pub struct CallKey {
    pub thread: ThreadId,
    pub start: Nanos,
    pub depth: u32,
}

impl CallKey {
    pub fn of(call: &Call) -> Self {
        Self { thread: call.thread, start: call.start, depth: call.depth }
    }
}

/// Asks for a picture of the timeline. Its times count from the start of the recording.
pub struct TimelineQuery {
    pub from: i64,
    pub to: i64,
    pub columns: u64,
    /// How many threads the picture has room for.
    pub threads: usize,
    /// The threads that are drawn first, whatever the room.
    pub first: Vec<ThreadId>,
}

pub enum Query {
    Summary,
    Heatmap(FunctionKey),
    RequestHeatmap,
    Request(CallKey),
    Call(CallKey),
    CallDiff(CallKey),
    Timeline(TimelineQuery),
}

impl fmt::Display for CallKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { thread: ThreadId { pid, tid }, start: Nanos(start), depth } = self;
        write!(f, "{pid}.{tid}/{start}/{depth}")
    }
}

fn thread(text: &str) -> Option<ThreadId> {
    let (pid, tid) = text.split_once('.')?;
    Some(ThreadId { pid: pid.parse().ok()?, tid: tid.parse().ok()? })
}

/// Returns the index of the file, and the query about it.
pub fn parse(path: &str) -> Option<(usize, Query)> {
    let parts: Vec<&str> = path.split('/').collect();
    let key = |id, start: &str, depth: &str| {
        Some(CallKey { thread: thread(id)?, start: Nanos(start.parse().ok()?), depth: depth.parse().ok()? })
    };
    let query = match parts[1..] {
        ["summary"] => Query::Summary,
        ["heat", row] => Query::Heatmap(FunctionKey(row.parse().ok()?)),
        ["requests"] => Query::RequestHeatmap,
        ["request", id, start, depth] => Query::Request(key(id, start, depth)?),
        ["call", id, start, depth] => Query::Call(key(id, start, depth)?),
        ["contrast", id, start, depth] => Query::CallDiff(key(id, start, depth)?),
        ["timeline", from, to, columns, threads, ref first @ ..] => Query::Timeline(TimelineQuery {
            from: from.parse().ok()?,
            to: to.parse().ok()?,
            columns: columns.parse::<u64>().ok()?.min(MAX_COLUMNS),
            threads: threads.parse().ok()?,
            first: first.iter().map(|id| thread(id)).collect::<Option<_>>()?,
        }),
        _ => return None,
    };
    Some((parts[0].parse().ok()?, query))
}
