//! `slowcall explain`: finds and explains the stalls in some recordings.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use slowcall_analysis::explain::grouping::Grouping;
use slowcall_analysis::explain::{self, Explanation, Stall};
use slowcall_analysis::index::functions::{FunctionInfo, FunctionKey, FunctionTable};
use slowcall_analysis::index::recording::RecordingIndex;
use slowcall_analysis::units::{Focus, Search};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::log::LogError;
use slowcall_format::base::pattern::Pattern;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, Recording, ThreadId};
use slowcall_instrument::elf::debug::DebugSearch;
use slowcall_recorder::shortfall;

use super::common::moment::Moment;
use super::common::{explain_text, recordings, symbolize};
use super::{DEFAULT_RECORDING, print, print_json};

/// Find the requests and calls that ran far longer than usual, and say why
#[derive(Default, clap::Args)]
#[command(after_help = "Example:\n  slowcall explain --function 'handle_*'")]
pub struct Arguments {
    /// Recordings, or flight recorders' folders; a request is followed from one into another
    #[arg(value_name = "FILE", default_value = DEFAULT_RECORDING)]
    pub files: Vec<PathBuf>,
    /// Look for stalls only among the calls of functions that match GLOB or GLOB@MODULE
    #[arg(long, value_name = "GLOB")]
    pub function: Option<Pattern>,
    /// List the stalls of at least this long, in place of those that are long beside their like
    #[arg(long, value_name = "TIME")]
    pub over: Option<Nanos>,
    /// List the stalls of this thread
    #[arg(long, value_name = "ID")]
    pub thread: Option<u32>,
    /// List the stalls at this time: 16:04:12, a date and a time, or 90s after the start
    #[arg(long, value_name = "TIME")]
    pub at: Option<Moment>,
    /// In a server, also list the stalls that delayed no request
    #[arg(long)]
    pub all: bool,
    /// Print JSON, with every kind of stall
    #[arg(long)]
    pub json: bool,
}

pub fn run(arguments: &Arguments, debug: &DebugSearch) -> Result<()> {
    let (mut grouping, mut called) = (Grouping::default(), BTreeSet::new());
    let mut is_any_selected = arguments.function.is_none();
    let (mut has_thread, mut has_moment, mut modules) = (false, false, BTreeMap::new());
    let hosts = recordings::Hosts::among(recordings::files(&arguments.files).iter().flatten());
    let complete = recordings::each(&arguments.files, debug, |file, recording, previous| {
        let functions = FunctionTable::new(recording);
        modules.extend(recording.modules.values().map(|module| (module.name.clone(), module.clone())));
        let is_selected = |info: &FunctionInfo| {
            info.stats.calls() > 0
                && arguments.function.as_ref().is_none_or(|pattern| pattern.matches(&info.name, &info.module))
        };
        is_any_selected |= functions.iter().any(is_selected);
        called.extend(
            functions.iter().filter(|info| !is_any_selected && info.stats.calls() > 0).map(|info| info.name.clone()),
        );
        let selects: &dyn Fn(FunctionKey) -> bool = &|id| is_selected(&functions[id]);
        let is_selected = arguments.function.as_ref().map(|_| selects);
        let timeline = recording.timeline();
        let index = RecordingIndex::new(recording, &functions, &timeline);
        let has_id = |thread: ThreadId| arguments.thread.is_none_or(|id| thread.tid == id);
        let is_at = |time| arguments.at.as_ref().is_none_or(|at| at.is_during(time, &recording.start, &timeline));
        has_thread |= index.lifetimes.keys().any(|&thread| has_id(thread));
        has_moment |= is_at(index.recorded_time());
        let is_chosen = &|thread, time: Interval| has_id(thread) && is_at(time);
        let search = Search {
            is_selected,
            is_repeat: &|time| previous.covers(time),
            is_chosen,
            over: arguments.over,
            lists_all: arguments.all,
        };
        let (host, explanation) =
            (hosts.name(file, &recording.start), explain::explain_indexed(&index, Focus::Search(search)));
        grouping.add(&host, &file.display().to_string(), previous.exists(), explanation);
        Ok(())
    })?;
    if let Some(id) = arguments.thread.filter(|_| !has_thread) {
        bail!("no thread with the id {id} was recorded");
    }
    if let Some(at) = arguments.at.as_ref().filter(|_| !has_moment) {
        bail!("nothing was recorded at {at}; without a zone, a time is in this machine's");
    }
    if let Some(pattern) = arguments.function.as_ref().filter(|_| !is_any_selected) {
        bail!("of those that were called, {}", pattern.no_match(called.iter()));
    }
    let mut explanation = Explanation { complete, ..grouping.finish() };
    if let Some(follower) = recordings::hop_follower(&arguments.files, debug) {
        explanation.follow_hops(&follower);
    }
    if !complete && explanation.blind_spots.is_empty() {
        explanation.blind_spots.push("a recording can't be read".into());
    }
    let is_narrowed = arguments.over.is_some() || arguments.thread.is_some() || arguments.at.is_some();
    match arguments.json {
        true => print_json(&explanation),
        false if is_narrowed && explanation.stalls.is_empty() => {
            print(|out| explain_text::write_none_chosen(out, &explanation))
        }
        false => {
            let stalls = explanation.stalls.iter().take(1).flat_map(|first| {
                std::iter::once(first).chain(first.hops().into_iter().map(|placed| &*placed.hop.stall))
            });
            let parts = stalls.filter_map(Stall::dominant_part);
            let shown = parts.flat_map(|part| part.wait_chain().flat_map(|other| &other.path).chain(&part.path));
            let retired = (arguments.function.is_some() && explanation.has_retired && !explanation.stalls.is_empty())
                .then(|| explain_text::RETIRED.into());
            let notes = retired.into_iter().chain(symbolize::advice_on_names(shown, modules.values()));
            let notes = Vec::from_iter(notes);
            print(|out| {
                explain_text::write(out, &explanation)?;
                notes.iter().try_for_each(|note| writeln!(out, "{note}"))
            })
        }
    }
}

/// The text that explains one call, whether or not it is a stall.
pub fn one_call(file: &Path, call: &Call, debug: &DebugSearch) -> Result<String> {
    let recording = recordings::open(file, debug)?;
    let mut text = Vec::new();
    explain_text::write(&mut text, &explain::explain(&recording, &FunctionTable::new(&recording), Focus::Call(*call)))?;
    if let Some(flight) = recording.start.flight.as_ref().filter(|flight| flight.complete_from_ns > call.start) {
        write!(text, "\nCalls are missing: {}.", shortfall(flight).unwrap_or_default())?;
    }
    Ok(String::from_utf8_lossy(&text).into())
}

/// The first sentence of the answer for a recording, or for a flight recorder's worst snapshot. It warns of nothing, and asks no
/// server for names.
pub fn first_sentence(path: &Path) -> Option<String> {
    let outlier = |file: &PathBuf| Some(Recording::read_start(file)?.flight?.outlier?.duration_ns);
    let file = recordings::files(&[path.into()]).into_iter().flatten().max_by_key(outlier)?;
    let recording = Recording::open(&file).or_log("open the new recording")?;
    let explanation = explain::explain(&recording, &FunctionTable::new(&recording), Focus::EVERYWHERE);
    let without_stall =
        || explanation.healthy_requests().or_else(|| explanation.blind_spots.is_empty().then(|| "No stall.".into()));
    explanation.stalls.first().map(Stall::headline).or_else(without_stall)
}
