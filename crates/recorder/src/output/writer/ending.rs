//! Ends a recording within its size limit, or on a disk that has filled up.
//!
//! The last summary's size is known only when tracing has stopped. Usually the room that was set aside holds it.
//! If not, the ending gives up the source lines, then takes the place of the last calls and events, and as a last
//! resort leaves out details and the functions with the least time. The summary counts what is missing.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::time::Instant;

use slowcall_format::{Catalog, Context, Summary, Unwritten};
use tracing::debug;

use super::RecordingWriter;
use crate::binaries::registry::BinaryRegistry;
use crate::binaries::symbolizer::{self, Symbolizer};
use crate::output::limited_file::{LimitedFile, is_out_of_room};

/// How the writing of a recording ended.
pub struct WriteOutcome {
    /// Why the recording stopped early, if it ran out of room.
    pub out_of_room: Option<io::Error>,
    pub unwritten: Unwritten,
    /// Whether source lines were still being read when the deadline passed.
    pub lacks_lines: bool,
}

/// The parts of a recording's ending, before they are written.
struct PendingEnding {
    names: Catalog,
    lines: Catalog,
    context: Context,
    summary: Summary,
}

impl PendingEnding {
    /// Leaves out the least important part that is left. False if there is none.
    fn shorten(&mut self) -> bool {
        let Self { names, context, summary, .. } = self;
        let counted: HashSet<_> = summary.functions.iter().map(|&(function, _)| function).collect();
        if !names.frame_symbols.is_empty() || names.functions.iter().any(|function| !counted.contains(&function.id)) {
            names.frame_symbols.clear();
            names.functions.retain(|function| counted.contains(&function.id));
        } else if *context != Context::default() {
            *context = Context::default();
        } else if !summary.locks.is_empty() || !summary.latencies.is_empty() || summary.bpf.is_some() {
            (summary.locks, summary.latencies, summary.bpf) = Default::default();
        } else if !summary.requests.is_empty() || !summary.dependencies.is_empty() {
            (summary.requests, summary.dependencies) = Default::default();
        } else if !summary.functions.is_empty() {
            summary.functions.sort_by_key(|(_, stats)| Reverse(stats.total_ns));
            summary.functions.truncate(summary.functions.len() * 3 / 4);
        } else if !names.modules.is_empty() {
            names.modules.clear();
        } else {
            return false;
        }
        true
    }
}

impl RecordingWriter<LimitedFile> {
    /// Writes the last summary and the index. It waits for source lines until `deadline`, which may move meanwhile.
    pub fn end(
        mut self,
        binaries: &BinaryRegistry,
        symbolizer: &mut Symbolizer,
        summary: &Summary,
        deadline: impl FnMut() -> Instant,
    ) -> io::Result<WriteOutcome> {
        self.name_all(binaries, summary);
        self.flush(binaries);
        let ended = match self.failure.take() {
            Some(error) if !is_out_of_room(&error) => Err(error),
            out_of_room => {
                let began = Instant::now();
                let lines = self.await_lines(binaries, symbolizer, deadline);
                debug!(
                    "waited {:.1?} for source lines; {} lookups are unfinished",
                    began.elapsed(),
                    self.awaiting_lines.len()
                );
                let (names, context) = (std::mem::take(&mut self.catalog), std::mem::take(&mut self.context));
                let mut summary = summary.clone();
                summary
                    .shortfalls
                    .extend(out_of_room.as_ref().map(|_| "tracing stopped early, for want of room".into()));
                let unwritten = self.write_ending(PendingEnding { names, lines, context, summary });
                unwritten.map(|unwritten| WriteOutcome {
                    out_of_room,
                    unwritten,
                    lacks_lines: self.lacks_lines(binaries),
                })
            }
        };
        let truncated = self.writer.out().truncate();
        ended.and_then(|ended| truncated.map(|()| ended))
    }

    /// Whether any entry that still awaits its source lines is in a binary that has some.
    fn lacks_lines(&self, binaries: &BinaryRegistry) -> bool {
        let located = self.awaiting_lines.iter().filter_map(|entry| entry.locate(binaries));
        let unfinished: HashMap<_, _> = located.map(|(binary, _)| (binary.id, binary)).collect();
        unfinished.into_values().any(|binary| symbolizer::has_line_tables(binary))
    }

    /// Shortens the ending until it fits, and writes it. Returns what the recording lacks as a result.
    fn write_ending(&mut self, mut ending: PendingEnding) -> io::Result<Unwritten> {
        let (mut limit, functions) = (self.writer.out().release_reserve(), ending.summary.functions.len());
        loop {
            let (calls, events) = self.writer.unwritten();
            let unwritten = Unwritten { calls, events, functions: (functions - ending.summary.functions.len()) as u64 };
            ending.summary.unwritten = Some(unwritten).filter(|&unwritten| unwritten != Unwritten::default());
            let bytes = self.writer.ending(&[&ending.names, &ending.lines], &ending.context, &ending.summary)?;
            let excess = (self.writer.length() + bytes.len() as u64).saturating_sub(limit);
            if excess == 0 {
                match self.writer.out().write_all(&bytes) {
                    Ok(()) => return Ok(unwritten),
                    // The disk is full, so only the blocks that the file already has can be counted on.
                    Err(error) if is_out_of_room(&error) && self.writer.out().length() < limit => {
                        limit = self.writer.out().length();
                    }
                    Err(error) => return Err(error),
                }
            } else if ending.lines != Catalog::default() {
                debug!("the recording's ending is {excess} bytes too large, so it loses its source lines");
                ending.lines = Catalog::default();
            } else {
                debug!("the recording's ending is {excess} bytes too large, so calls or details make way for it");
                let has_retracted = self.writer.out().is_seekable() && self.writer.retract(excess)?;
                if !has_retracted && !ending.shorten() {
                    return Err(io::Error::other("there is no room for its summary"));
                }
            }
        }
    }
}
