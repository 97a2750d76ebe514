//! The browser view. The page sends queries, and each answer has only what can be seen on the screen. `page/types.d.ts`
//! declares the answers.

mod functions;
mod page;
mod query;
mod server;
mod stalls;
pub mod standalone;
mod timeline;

use std::collections::HashMap;
use std::sync::OnceLock;

use serde_json::{Value, json};
use slowcall_analysis::explain::hops::HopFollower;
use slowcall_analysis::explain::{self, Stall, text};
use slowcall_analysis::index::functions::FunctionTable;
use slowcall_analysis::index::recording::RecordingIndex;
use slowcall_analysis::units::Focus;
use slowcall_analysis::views::heatmap;
use slowcall_analysis::views::level_of_detail::Overview;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::text::{Escaped, local_time};
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, Recording, SnapshotReason, ThreadId, Timeline};

use query::{CallKey, Query};

pub use page::is_page;
pub use server::ViewServer;
pub use standalone::standalone;

/// A recording that has been opened, and is indexed only once the page asks about it.
pub struct OpenedFile {
    name: String,
    pub recording: Recording,
    functions: FunctionTable,
    timeline: Timeline,
    /// How far a snapshot's rings fell short of the history that was wanted.
    shortfall: Option<String>,
}

impl OpenedFile {
    pub fn new(name: &str, recording: Recording, shortfall: Option<String>) -> Self {
        Self {
            name: name.into(),
            functions: FunctionTable::new(&recording),
            timeline: recording.timeline(),
            recording,
            shortfall,
        }
    }

    /// The file's line in the list of snapshots.
    fn listing(&self) -> Value {
        let flight = self.recording.start.flight.as_ref();
        let outlier = flight.and_then(|flight| flight.outlier.as_ref());
        let reason = match flight.map(|flight| flight.reason) {
            Some(SnapshotReason::Summary) => "the whole run's histograms",
            Some(SnapshotReason::Outlier) => "a slow call",
            Some(SnapshotReason::Hang) => "a call that hung",
            Some(SnapshotReason::Crash) => "a crash or a kill",
            Some(SnapshotReason::Request) => "a request",
            Some(SnapshotReason::Program) => "an eBPF program",
            Some(SnapshotReason::Other) | None => "",
        };
        json!({
            "name": plain(&self.name),
            "when": self.timeline.unix_ns(flight.map_or(self.recording.start.time_ns, |flight| flight.taken_ns)).map(local_time),
            "occasion": reason,
            "rule": outlier.map(|outlier| plain(&outlier.rule)),
            "function": outlier.and_then(|outlier| outlier.function).map(|id| plain(&self.functions[self.functions.key(id)].name)),
            "duration": outlier.map(|outlier| outlier.duration_ns),
        })
    }
}

/// A recording that has been indexed and explained.
struct IndexedFile<'a> {
    opened: &'a OpenedFile,
    index: RecordingIndex<'a>,
    overview: Overview,
    stalls: Vec<Stall>,
    /// Why there may have been a stall, to show if none is listed.
    blind_spot_warning: Option<String>,
    /// The page's times count from this moment, since JavaScript's numbers have only 53 bits.
    origin: Nanos,
}

impl<'a> IndexedFile<'a> {
    fn new(opened: &'a OpenedFile, follower: Option<&HopFollower<'_>>) -> Self {
        let index = RecordingIndex::new(&opened.recording, &opened.functions, &opened.timeline);
        let explanation = explain::explain_indexed(&index, Focus::EVERYWHERE);
        let (blind_spot_warning, stalls) = (explanation.blind_spot_warning(), explanation.stalls);
        let (overview, origin) = (Overview::new(&index), index.recorded_time().start);
        let mut indexed = Self { opened, index, overview, stalls, blind_spot_warning, origin };
        indexed.put_outlier_first();
        follower.iter().for_each(|follower| follower.follow(&mut indexed.stalls));
        indexed
    }

    /// A snapshot opens on the call that it was taken for, even if its history has a worse one.
    fn put_outlier_first(&mut self) -> Option<()> {
        let outlier = self.opened.recording.start.flight.as_ref()?.outlier.as_ref()?;
        let time = Interval::starting_at(outlier.start_ns, outlier.duration_ns);
        let has_outlier = |stall: &Stall| stall.thread_id == outlier.thread && stall.interval().touches(time);
        let is_its_function = |call: &Call| Some(call.function) == outlier.function;
        let stall = match self.stalls.iter().position(has_outlier) {
            Some(position) => self.stalls.remove(position),
            None => stalls::explain_call(self, &self.index.call(outlier.thread, outlier.start_ns, is_its_function)?)?,
        };
        self.stalls.insert(0, stall);
        Some(())
    }

    fn find(&self, CallKey { thread, start, depth }: CallKey) -> Option<Call> {
        self.index.call(thread, start, |call| call.depth == depth)
    }

    /// Turns a time of the recording into one of the page.
    fn relative(&self, time: Nanos) -> i64 {
        time.0.wrapping_sub(self.origin.0) as i64
    }

    /// Turns a time of the page into one of the recording.
    fn absolute(&self, time: i64) -> Nanos {
        Nanos(self.origin.0.saturating_add_signed(time))
    }

    fn thread_json(&self, id: ThreadId) -> Value {
        json!({"pid": id.pid, "tid": id.tid, "name": plain(self.index.thread_name(id))})
    }

    /// The answer to [`Query::Summary`].
    fn summary(&self, max_functions: usize) -> Value {
        let OpenedFile { name, recording, timeline, shortfall, .. } = self.opened;
        let warnings = recording.warnings().into_iter().map(|warning| format!("{name} {warning}"));
        let warnings = warnings.chain(shortfall.iter().map(|shortfall| format!("{name}: {shortfall}")));
        let warnings = warnings.chain(recording.summary.shortfalls.iter().cloned());
        let mut open = HashMap::new();
        for call in self.index.open_calls() {
            let longest: &mut Nanos = open.entry(self.index.functions.key(call.function)).or_default();
            *longest = call.duration.max(*longest);
        }
        let row = |key| functions::function_json(self, key, open.get(&key).copied());
        let flight = recording.start.flight.as_ref();
        json!({
            "run": flight.map(|flight| flight.taken_ns - recording.start.time_ns),
            "hasOutlier": flight.is_some_and(|flight| flight.outlier.is_some()),
            "skipped": functions::skipped_json(self),
            "host": plain(&recording.start.host),
            "when": timeline.unix_ns(self.origin).map(local_time),
            "length": self.relative(self.index.recorded_time().end),
            "minDuration": recording.start.min_duration_ns,
            "overhead": text::overhead(&recording.summary, recording.has_partial_figures()),
            "doubt": self.blind_spot_warning.as_deref().map(plain),
            "hasCalls": timeline.call_chunks() > 0,
            "warnings": Vec::from_iter(warnings.map(|warning| plain(&warning))),
            "functions": Vec::from_iter(functions::called(self).into_iter().take(max_functions).map(row)),
            "requests": functions::exchanges_json(&recording.summary.requests),
            "dependencies": functions::exchanges_json(&recording.summary.dependencies),
            "stalls": Vec::from_iter(self.stalls.iter().take(stalls::MAX_SHOWN).map(|stall| stalls::stall_json(self, stall))),
            "stallKinds": self.stalls.len(),
        })
    }
}

/// Room for the snapshots that a flight recorder writes while the view is served.
pub struct LaterFiles<'a> {
    pub slots: &'a [OnceLock<OpenedFile>],
    /// Fills further slots, in order.
    pub look: &'a (dyn Fn() + Sync),
}

pub struct View<'a> {
    title: String,
    first_files: &'a [OpenedFile],
    later_files: Option<LaterFiles<'a>>,
    indexed: Vec<OnceLock<IndexedFile<'a>>>,
    warnings: Vec<String>,
    follower: Option<HopFollower<'a>>,
}

impl<'a> View<'a> {
    /// `files` must not be empty. The page shows the `warnings` above every file.
    pub fn new(title: &str, files: &'a [OpenedFile], warnings: Vec<String>) -> Self {
        Self {
            title: title.into(),
            first_files: files,
            later_files: None,
            indexed: files.iter().map(|_| OnceLock::new()).collect(),
            warnings,
            follower: None,
        }
    }

    /// Has the stalls followed from one file into another.
    pub fn following(self, follower: Option<HopFollower<'a>>) -> Self {
        Self { follower, ..self }
    }

    /// Has each load of the page look for new files.
    pub fn watching(mut self, later: LaterFiles<'a>) -> Self {
        self.indexed.extend(later.slots.iter().map(|_| OnceLock::new()));
        Self { later_files: Some(later), ..self }
    }

    fn files(&self) -> Vec<&'a OpenedFile> {
        let later = self.later_files.iter().flat_map(|later| later.slots).map_while(OnceLock::get);
        self.first_files.iter().chain(later).collect()
    }

    /// The indices of the files: those with the slowest outlier first, and among the rest the latest snapshot first. Of whole
    /// recordings, the one whose worst stall leads through the most others is first.
    fn worst_first(&self) -> Vec<usize> {
        let files = self.files();
        let mut order: Vec<usize> = (0..files.len()).rev().collect();
        order.sort_by_key(|&index| {
            let flight = files[index].recording.start.flight.as_ref();
            let worst =
                (flight.is_none() && self.follower.is_some()).then(|| self.indexed(index).stalls.first()).flatten();
            let of_snapshot = flight.map(|flight| {
                (flight.outlier.as_ref().map(|outlier| outlier.duration_ns), flight.reason != SnapshotReason::Summary)
            });
            std::cmp::Reverse((of_snapshot, worst.map(|stall| (stall.hops().len(), stall.duration_ns))))
        });
        order
    }

    /// The list of files, which the page has from the start.
    fn file_list(&self) -> Value {
        self.later_files.iter().for_each(|later| (later.look)());
        json!({
            "title": plain(&self.title),
            "files": Vec::from_iter(self.files().into_iter().map(OpenedFile::listing)),
            "first": self.worst_first()[0],
            "notes": Vec::from_iter(self.warnings.iter().map(|warning| plain(warning))),
        })
    }

    fn indexed(&self, file: usize) -> &IndexedFile<'a> {
        self.indexed[file].get_or_init(|| IndexedFile::new(self.files()[file], self.follower.as_ref()))
    }

    /// Explains one request, whether or not it is slow, and follows it into the other files.
    fn explain_request(&self, indexed: &IndexedFile<'_>, key: CallKey) -> Option<Stall> {
        let mut stalls = explain::explain_requests(&indexed.index, vec![indexed.index.request(key.thread, key.start)?]);
        self.follower.iter().for_each(|follower| follower.follow(&mut stalls));
        stalls.pop()
    }

    /// Answers a query in JSON. None if there is no such file, function or call.
    fn answer(&self, file: usize, query: &Query) -> Option<String> {
        let indexed = (file < self.files().len()).then(|| self.indexed(file))?;
        Some(match *query {
            Query::Summary => indexed.summary(usize::MAX).to_string(),
            Query::Heatmap(function) => {
                indexed.index.functions.get(function)?;
                functions::heatmap_json(indexed, heatmap::build(&indexed.index, &[function]).first()?).to_string()
            }
            Query::RequestHeatmap => {
                functions::heatmap_json(indexed, &heatmap::of_requests(&indexed.index)).to_string()
            }
            Query::Request(key) => stalls::stall_json(indexed, &self.explain_request(indexed, key)?).to_string(),
            Query::Call(key) => {
                stalls::stall_json(indexed, &stalls::explain_call(indexed, &indexed.find(key)?)?).to_string()
            }
            Query::CallDiff(key) => stalls::diff_json(indexed, &indexed.find(key)?).to_string(),
            Query::Timeline(ref query) => timeline::picture_json(indexed, query),
        })
    }
}

/// Escapes a name as for the terminal, so that the page shows it the same way.
fn plain(text: &str) -> String {
    Escaped(text).to_string()
}
