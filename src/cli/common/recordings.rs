//! Turns the paths on a command line into recordings: it lists the snapshots in folders, drops copies, and opens each
//! file.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use slowcall_analysis::explain::hops::HopFollower;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{OpenError, Recording, SnapshotReason, Start, folder};
use slowcall_instrument::elf::debug::DebugSearch;
use slowcall_recorder::shortfall;
use slowcall_recorder::sys::terminal::status;
use tracing::{debug, warn};

use super::symbolize;

/// A file whose start is damaged is identified by a hash of this many of its first bytes.
const HASHED_BYTES: u64 = 1 << 20;

fn snapshots(folder: &Path) -> Result<Vec<PathBuf>> {
    let found = folder::snapshots(folder).with_context(|| format!("can't read the folder {}", folder.display()))?;
    if found.is_empty() && !folder.join(folder::SUMMARY).exists() {
        let advice = "if a flight recorder is writing there, `slowcall snapshot PID` has it write one now";
        bail!("{} is a folder with no snapshot and no summary; {advice}", folder.display());
    }
    Ok(found)
}

/// Identifies a run of the recorder. A recording has the same key as its copies, and as the other files of its flight
/// recorder.
#[derive(PartialEq, Eq, Hash)]
enum RunKey {
    /// The parts of [`Start::run_id`].
    Started { host: String, time: Nanos, pid: u32 },
    /// A file whose start is damaged.
    Unknown { length: u64, hash: u128 },
}

/// Orders a flight recorder's files: its snapshots by their time, and then its summaries.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FlightOrder {
    is_summary: bool,
    taken: Nanos,
}

/// One file of a run.
struct RunFile {
    path: PathBuf,
    /// None unless a flight recorder wrote it.
    order: Option<FlightOrder>,
    length: u64,
}

/// None if the file can't be read. Opening it then gives the user the error.
fn identify(path: &Path) -> Option<(RunKey, RunFile)> {
    let metadata = path.metadata().or_log(format_args!("identify {}", path.display()));
    let length = metadata.filter(|metadata| metadata.is_file())?.len();
    let start = Recording::read_start(path).filter(|start| start.time_ns.0 != 0);
    let flight = start.as_ref().and_then(|start| start.flight.as_ref());
    let order = flight
        .map(|flight| FlightOrder { is_summary: flight.reason == SnapshotReason::Summary, taken: flight.taken_ns });
    let run = match start.as_ref().map(Start::run_id) {
        Some((host, time, pid)) => RunKey::Started { host: host.into(), time, pid },
        None => {
            let mut head = Vec::new();
            let read = File::open(path).and_then(|file| file.take(HASHED_BYTES).read_to_end(&mut head));
            read.or_log(format_args!("identify {}", path.display()))?;
            RunKey::Unknown { length, hash: twox_hash::XxHash3_128::oneshot(&head) }
        }
    };
    Some((run, RunFile { path: path.into(), order, length }))
}

/// Keeps one of the files that hold the same recording: the longest, as a copy may have been made before the end.
/// A run's snapshots come together, the oldest first, and then its summaries. `choose` may remove some of them.
fn distinct(files: impl Iterator<Item = Result<PathBuf>>, choose: impl Fn(&mut Vec<RunFile>)) -> Vec<Result<PathBuf>> {
    // Each item is either the files of one run, or one path that can't be identified. That keeps its position, and gets
    // its error when it is opened.
    let mut runs: Vec<(Vec<RunFile>, Option<Result<PathBuf>>)> = Vec::new();
    let mut positions = HashMap::new();
    for file in files {
        match file.as_deref().ok().and_then(identify) {
            Some((run, run_file)) => {
                let position = *positions.entry(run).or_insert(runs.len());
                runs.resize_with(runs.len().max(position + 1), Default::default);
                runs[position].0.push(run_file);
            }
            None => runs.push((Vec::new(), Some(file))),
        }
    }
    let files = runs.into_iter().flat_map(|(mut run_files, unidentified)| {
        run_files.sort_by_key(|run_file| (run_file.order, Reverse(run_file.length)));
        run_files.dedup_by_key(|run_file| run_file.order);
        choose(&mut run_files);
        run_files.into_iter().map(|run_file| Ok(run_file.path)).chain(unidentified)
    });
    files.collect()
}

/// The files whose histograms add up to those of these recordings and folders. Each file of a flight
/// recorder counts its whole run so far, so only the latest of a run is among them.
pub fn summaries(paths: &[PathBuf]) -> Vec<Result<PathBuf>> {
    let files = paths.iter().map(|path| if path.is_dir() { latest_in(path) } else { Ok(path.clone()) });
    distinct(files, |run_files| {
        *run_files = Vec::from_iter(run_files.drain(..).max_by_key(|run_file| run_file.order.map(|order| order.taken)));
    })
}

/// The folder's summary, unless the same run wrote a snapshot after it.
fn latest_in(folder: &Path) -> Result<PathBuf> {
    let summary = folder.join(folder::SUMMARY);
    let Some(snapshot) = snapshots(folder)?.pop() else { return Ok(summary) };
    let run = |path: &Path| Recording::read_start(path).and_then(|start| Some((start.time_ns, start.flight?.taken_ns)));
    let is_later = match (run(&snapshot), run(&summary)) {
        (Some((snapshot_run, snapshot_taken)), Some((summary_run, summary_taken))) => {
            snapshot_run == summary_run && snapshot_taken > summary_taken
        }
        _ => !summary.exists(),
    };
    Ok(if is_later { snapshot } else { summary })
}

/// The time that the previous snapshot of the same run had, if there is one. Snapshots overlap, and a command shows
/// what lies in that time only once.
pub struct PreviousSnapshot(Option<Interval>);

impl PreviousSnapshot {
    pub fn exists(&self) -> bool {
        self.0.is_some()
    }

    /// When it was taken, or zero if there is none.
    pub fn end(&self) -> Nanos {
        self.0.map_or(Nanos(0), |previous| previous.end)
    }

    /// Whether it had all of `time`. A call that was still open then ends with it, and so is not covered.
    pub fn covers(&self, time: Interval) -> bool {
        self.0.is_some_and(|previous| previous.start <= time.start && time.end < previous.end)
    }
}

/// The recordings, and the snapshots in each folder from the oldest on. A recording that is named twice is listed once.
pub fn files(paths: &[PathBuf]) -> Vec<Result<PathBuf>> {
    let of_path = |path: &PathBuf| match path.is_dir().then(|| snapshots(path)) {
        None => vec![Ok(path.clone())],
        Some(Ok(found)) if found.is_empty() => vec![Ok(path.join(folder::SUMMARY))],
        Some(Ok(found)) => found.into_iter().map(Ok).collect(),
        Some(Err(error)) => vec![Err(error)],
    };
    distinct(paths.iter().flat_map(of_path), |_| {})
}

/// What follows stalls through these recordings and folders. None if they are all of one run.
pub fn hop_follower<'a>(paths: &[PathBuf], debug: &'a DebugSearch) -> Option<HopFollower<'a>> {
    let summaries = paths.iter().map(|path| path.join(folder::SUMMARY)).filter(|summary| summary.exists());
    let files = Vec::from_iter(files(&Vec::from_iter(paths.iter().cloned().chain(summaries))).into_iter().flatten());
    let mut starts = files.iter().filter_map(|file| Recording::read_start(file));
    let are_several = starts.next().is_some_and(|first| starts.any(|start| start.run_id() != first.run_id()));
    let open = |path: &Path| {
        let mut recording = Recording::open(path).or_log(format_args!("open {} again", path.display()))?;
        symbolize::add_debug_info(&mut recording, debug);
        Some(recording)
    };
    are_several.then(|| HopFollower { files, open: Box::new(open) })
}

/// Names the source of each recording, for comparisons: its host, or its path if all are from one host.
pub struct Hosts {
    are_several: bool,
}

impl Hosts {
    pub fn among<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        let mut hosts = files.into_iter().filter_map(|file| Recording::read_start(file)).map(|start| start.host);
        Self { are_several: hosts.next().is_some_and(|first| hosts.any(|host| host != first)) }
    }

    pub fn name(&self, file: &Path, start: &Start) -> String {
        let folder = file.parent().filter(|_| start.flight.is_some());
        if self.are_several { start.host.clone() } else { folder.unwrap_or(file).display().to_string() }
    }
}

/// Opens and visits each of the [`files`]. If there are several, one that can't be read is skipped with a warning.
/// Returns whether all could be read whole.
pub fn each(
    paths: &[PathBuf],
    debug: &DebugSearch,
    mut visit: impl FnMut(&Path, &Recording, &PreviousSnapshot) -> Result<()>,
) -> Result<bool> {
    let (files, mut are_whole) = (files(paths), true);
    let (mut last, is_alone): (Option<Start>, bool) = (None, files.len() == 1);
    let count = files.len();
    for (number, file) in (1..).zip(files) {
        let name = file.as_ref().map(|file| file.display().to_string()).unwrap_or_default();
        let of_all = if is_alone { String::new() } else { format!(", {number} of {count}") };
        let _status = status::is_shown().then(|| status::show(format!("going through {name}{of_all}")));
        let (recording, file) = match file.and_then(|file| Ok((open(&file, debug)?, file))) {
            Err(error) if !is_alone => {
                warn!("{error:#}");
                are_whole = false;
                continue;
            }
            opened => opened?,
        };
        let same_run = last.filter(|last| last.run_id() == recording.start.run_id());
        let began = Instant::now();
        let result = visit(
            &file,
            &recording,
            &PreviousSnapshot(
                same_run.and_then(|last| last.flight).map(|last| Interval::new(last.complete_from_ns, last.taken_ns)),
            ),
        );
        debug!("went through {} in {}", file.display(), Nanos::from(began.elapsed()));
        warn_of_flaws(&file, &recording);
        if let Some(shortfall) = recording.start.flight.as_ref().and_then(shortfall) {
            warn!("{}: {shortfall}", file.display());
        }
        result?;
        are_whole &= recording.why_incomplete().is_none();
        last = Some(recording.start);
    }
    match paths {
        _ if last.is_some() => {}
        [path] => bail!("none of the snapshots in {} can be read", path.display()),
        _ => bail!("none of the recordings can be read"),
    }
    Ok(are_whole)
}

/// Opens a recording, and adds the names and lines that the debug folders have for it.
pub fn open(path: &Path, debug: &DebugSearch) -> Result<Recording> {
    let began = Instant::now();
    let mut recording = Recording::open(path).map_err(|why| match why {
        OpenError::Unreadable(error) if error.kind() == std::io::ErrorKind::NotFound => {
            anyhow!("there is no {}; make a recording with `slowcall record -- COMMAND`", path.display())
        }
        why => anyhow!("{} {why}", path.display()),
    })?;
    if !symbolize::add_debug_info(&mut recording, debug) {
        warn!("no file under --debug-dir has the build id of a module in {}", path.display());
    }
    debug!(
        "opened {}, with {} functions, in {}",
        path.display(),
        recording.functions.len(),
        Nanos::from(began.elapsed())
    );
    Ok(recording)
}

/// Warns of what is missing from the recording, as far as it has been read.
pub fn warn_of_flaws(path: &Path, recording: &Recording) {
    recording.warnings().iter().for_each(|warning| warn!("{} {warning}", path.display()));
}
