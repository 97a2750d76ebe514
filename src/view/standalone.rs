//! The view as one HTML file. It embeds the answers that the page is most likely to ask for, as many as fit.

use std::collections::HashSet;
use std::io;

use serde_json::json;
use slowcall_analysis::explain::Stall;
use slowcall_analysis::views::heatmap;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::Bytes;

use super::query::{CallKey, TimelineQuery};
use super::{IndexedFile, View, functions, page, stalls, timeline};

/// Mail and bug trackers take an attachment of this size.
const MAX_SIZE: Bytes = Bytes(16 << 20);
/// This much is kept free for the script, the style and the list of snapshots.
const RESERVED_BYTES: usize = 1 << 19;
/// How many of a recording's functions are listed.
const MAX_FUNCTIONS: usize = 5000;
/// How many of them have a heat map.
const MAX_HEATMAPS: usize = 100;
/// How many of them have their slowest call explained.
const MAX_SLOWEST_CALLS: usize = 20;
const MAX_THREADS: usize = 24;
/// A timeline gets the first of these widths at which it fits [`MAX_TIMELINE_BYTES`]. The first width shows every call.
const COLUMNS: [u64; 4] = [u64::MAX, 1 << 14, 1 << 12, 1 << 10];
const MAX_TIMELINE_BYTES: usize = MAX_SIZE.0 as usize / 8;
/// The calls of more chunks than this can't fit one by one, so the first width is not tried.
const MAX_EXACT_CHUNKS: usize = 2;

#[derive(Default)]
struct Answers {
    /// The members of a JSON object.
    members: Vec<String>,
    paths: HashSet<String>,
    size: usize,
    /// The indices of the files whose whole timeline has every call.
    is_exact: HashSet<usize>,
}

impl Answers {
    /// Adds an answer if it fits. Returns whether the file now has it.
    fn add(&mut self, path: String, answer: &str) -> bool {
        let member = format!("{}:{}", json!(path), page::escape_for_script(answer));
        if !self.paths.contains(&path) && self.size + member.len() + RESERVED_BYTES < MAX_SIZE.0 as usize {
            self.size += member.len() + 1;
            self.members.push(member);
            self.paths.insert(path.clone());
        }
        self.paths.contains(&path)
    }

    /// Returns the width of the picture that was added, or None if it didn't fit.
    fn add_timeline(
        &mut self,
        file: usize,
        indexed: &IndexedFile<'_>,
        time: Interval,
        stall: Option<&Stall>,
    ) -> Option<u64> {
        let is_few = indexed.index.call_chunks_in(time) <= MAX_EXACT_CHUNKS;
        let (from, to, first) = (
            indexed.relative(time.start),
            indexed.relative(time.end),
            stall.map(stalls::involved_threads).unwrap_or_default(),
        );
        let widths = COLUMNS.into_iter().skip(usize::from(!is_few));
        let mut pictures = widths.map(|columns| {
            (
                columns,
                timeline::picture_json(
                    indexed,
                    &TimelineQuery { from, to, columns, threads: MAX_THREADS, first: first.clone() },
                ),
            )
        });
        let (columns, picture) = pictures
            .find(|(columns, picture)| picture.len() <= MAX_TIMELINE_BYTES || Some(columns) == COLUMNS.last())?;
        self.add(format!("{file}/timeline/{from}/{to}"), &picture).then_some(columns)
    }

    fn add_stall(&mut self, file: usize, indexed: &IndexedFile<'_>, stall: &Stall) -> bool {
        let around =
            Interval::new(stall.start_ns - stall.duration_ns, stall.start_ns + stall.duration_ns + stall.duration_ns);
        let is_there = self.is_exact.contains(&file) || self.add_timeline(file, indexed, around, Some(stall)).is_some();
        is_there
            && stall.call.is_none_or(|call| {
                self.add(format!("{file}/call/{}", CallKey::of(&call)), &stalls::stall_json(indexed, stall).to_string())
                    && self.add(
                        format!("{file}/contrast/{}", CallKey::of(&call)),
                        &stalls::diff_json(indexed, &call).to_string(),
                    )
            })
    }

    /// Adds a recording's summary and its whole timeline. Returns whether the summary fitted.
    fn add_overview(&mut self, file: usize, indexed: &IndexedFile<'_>) -> bool {
        let is_there = self.add(format!("{file}/summary"), &indexed.summary(MAX_FUNCTIONS).to_string());
        let has_all_threads = indexed.index.lifetimes.len() <= MAX_THREADS;
        if is_there
            && self.add_timeline(file, indexed, indexed.index.recorded_time(), None) == Some(COLUMNS[0])
            && has_all_threads
        {
            self.is_exact.insert(file);
        }
        is_there
    }

    /// Adds the heat map of the requests, and the slowest of them.
    fn add_requests(&mut self, view: &View<'_>, file: usize, indexed: &IndexedFile<'_>) {
        let heat = heatmap::of_requests(&indexed.index);
        self.add(format!("{file}/requests"), &functions::heatmap_json(indexed, &heat).to_string());
        for key in heat.slowest.iter().map(CallKey::of) {
            if let Some(stall) = view.explain_request(indexed, key).filter(|it| self.add_stall(file, indexed, it)) {
                self.add(format!("{file}/request/{key}"), &stalls::stall_json(indexed, &stall).to_string());
            }
        }
    }

    /// Adds heat maps and slowest calls, for the functions with stalls first. Returns how many heat maps fitted.
    fn add_functions(&mut self, file: usize, indexed: &IndexedFile<'_>) -> usize {
        let mut called = functions::called(indexed);
        let stalled: Vec<_> =
            indexed.stalls.iter().filter_map(|stall| Some(indexed.index.functions.key(stall.call?.function))).collect();
        called.sort_by_key(|function| !stalled.contains(function));
        called.truncate(MAX_HEATMAPS);
        let heatmaps = heatmap::build(&indexed.index, &called);
        let added = called
            .iter()
            .zip(&heatmaps)
            .take_while(|(function, heat)| {
                self.add(format!("{file}/heat/{}", function.0), &functions::heatmap_json(indexed, heat).to_string())
            })
            .count();
        let slowest = heatmaps
            .iter()
            .take(added.min(MAX_SLOWEST_CALLS))
            .filter_map(|heat| stalls::explain_call(indexed, heat.slowest.first()?));
        slowest.take_while(|stall| self.add_stall(file, indexed, stall)).for_each(drop);
        added
    }
}

/// Returns the page, and a clause on what it leaves out.
pub fn standalone(view: &View<'_>) -> io::Result<(String, String)> {
    let (mut answers, mut files) = (Answers::default(), Vec::new());
    let (mut stalls, mut functions) = (0, 0);
    for file in view.worst_first() {
        let indexed = view.indexed(file);
        if !answers.add_overview(file, indexed) {
            break;
        }
        let shown = indexed
            .stalls
            .iter()
            .take(stalls::MAX_SHOWN)
            .take_while(|stall| answers.add_stall(file, indexed, stall))
            .count();
        stalls += indexed.stalls.len() - shown;
        answers.add_requests(view, file, indexed);
        files.push((file, indexed));
    }
    files.iter().for_each(|&(file, indexed)| {
        functions += functions::called(indexed).len() - answers.add_functions(file, indexed)
    });

    let unlisted =
        files.iter().map(|(_, indexed)| functions::called(indexed).len().saturating_sub(MAX_FUNCTIONS)).sum();
    let lacks =
        |count: usize, before: &str, noun| (count > 0).then(|| format!("{before}{}", counted(count as u64, noun)));
    let left_out = [
        lacks(view.files().len() - files.len(), "", "snapshot"),
        lacks(stalls, "the timeline of ", "lesser stall"),
        lacks(unlisted, "", "lesser function"),
        lacks(functions, "the heat map of ", "function"),
        (answers.is_exact.len() < files.len()).then(|| "the finest detail of the timeline".into()),
        Some("the explanation of most calls and requests that are not stalls".into()),
    ];
    let left_out = Vec::from_iter(left_out.into_iter().flatten()).join("; ");
    let words = format!("such a file holds at most {}, and this one leaves out {left_out}", MAX_SIZE.exact());
    let mut index = view.file_list();
    index["leftOut"] = json!(words);
    Ok((page::assemble(&index.to_string(), &format!("{{{}}}", answers.members.join(",")), &page::secret()?), words))
}
