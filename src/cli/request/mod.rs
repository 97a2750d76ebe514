//! `slowcall request`: traces one request through several recordings, or lists the slowest requests.

mod drawing;

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, bail};
use slowcall_analysis::explain;
use slowcall_analysis::index::functions::FunctionTable;
use slowcall_analysis::marks::legs::LegMark;
use slowcall_analysis::marks::request_id::RequestId;
use slowcall_analysis::requests::{AlignedRequests, LegStore, MAX_LEGS, RequestTrace, SlowestRequests};
use slowcall_analysis::units::Focus;
use slowcall_format::base::text::grouped;
use slowcall_instrument::elf::debug::DebugSearch;

use super::common::recordings;
use super::{DEFAULT_RECORDING, print, print_json};

const MAX_LISTED: usize = 100;

/// Follow one request through the recordings of several processes or hosts, or list the slowest
#[derive(clap::Args)]
#[command(
    override_usage = "slowcall request [OPTIONS] [ID] [FILE]...",
    after_help = "Examples:\n  slowcall request front.data leaf-*.data\n  slowcall request order-4127 front.data leaf-*.data"
)]
pub struct Arguments {
    /// The request's id or traceparent, unless a file has that name; then recordings, or flight recorders' folders
    #[arg(value_name = "ID|FILE")]
    words: Vec<PathBuf>,
    /// The request's id, also if a file has that name
    #[arg(long, allow_hyphen_values = true)]
    id: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { words, id, json }: &Arguments, debug: &DebugSearch) -> Result<()> {
    let (id, files) = match (id, words.split_first()) {
        (None, Some((first, rest))) if !first.exists() => (Some(first.to_string_lossy().into_owned()), rest),
        _ => (id.clone(), words.as_slice()),
    };
    let default = [PathBuf::from(DEFAULT_RECORDING)];
    if let Some(word) = id
        .as_ref()
        .filter(|word| files.is_empty() && !default[0].exists() && !words.is_empty() && word.contains(['.', '/']))
    {
        bail!("there is no file {word}, and no {DEFAULT_RECORDING} to look for such a request in");
    }
    let files = if files.is_empty() { &default } else { files };
    let Some(id) = id else { return list(files, *json, debug) };
    let trace = follow(RequestId::new(&id).request(), files, debug)?;
    if *json { print_json(&trace) } else { print(|out| drawing::trace(out, &trace)) }
}

fn list(files: &[PathBuf], json: bool, debug: &DebugSearch) -> Result<()> {
    let mut slowest = SlowestRequests::new(MAX_LISTED);
    let complete = recordings::each(files, debug, |_, recording, _| {
        slowest.add(recording);
        Ok(())
    })?;
    let requests = slowest.take();
    if json {
        print_json(&serde_json::json!({"requests": requests, "complete": complete}))
    } else {
        print(|out| drawing::list(out, &requests))
    }
}

fn follow(id: &str, files: &[PathBuf], debug: &DebugSearch) -> Result<RequestTrace> {
    let mut store = LegStore::default();
    let complete = recordings::each(files, debug, |file, recording, _| {
        store.add(file, recording, id, &HashSet::new());
        Ok(())
    })?;
    let Some(mut trace) = AlignedRequests::new(&store, id).trace(id) else {
        if store.requests.contains_key(id) {
            bail!("more than {} legs have the id {id}; give each request an id of its own", grouped(MAX_LEGS as u64));
        }
        bail!("no request has the id {id}, and no file that name; without an id, `slowcall request` lists the slowest");
    };
    let blamed_interval = &trace.blamed_interval;
    let recording = recordings::open(&store.files[blamed_interval.file].0, debug)?;
    let focus = Focus::Time(blamed_interval.thread, blamed_interval.time);
    trace.stall = explain::explain(&recording, &FunctionTable::new(&recording), focus).stalls.pop();
    // The blamed leg's marks would only repeat the drawing. They stay for a thread that had yet to take the request up,
    // where they show which other request kept it busy.
    if let Some(stall) = trace.stall.as_mut().filter(|_| blamed_interval.leg == trace.blamed) {
        stall.events.retain(|hit| LegMark::parse(&hit.event).is_none());
    }
    Ok(RequestTrace { complete, ..trace })
}
