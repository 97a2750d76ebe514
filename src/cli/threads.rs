//! `slowcall threads`: shows what each thread of a process is doing now.

use std::collections::HashMap;
use std::io::{self, Write};

use anyhow::Result;
use slowcall_analysis::explain::names::short_name;
use slowcall_analysis::explain::{Cause, SourceFrame, text};
use slowcall_analysis::stuck::{ThreadNow, threads_now};
use slowcall_format::base::text::{Escaped, counted, grouped};
use slowcall_instrument::elf::debug::DebugSearch;
use tracing::warn;

use super::common::explain_text::{folded, source_location, tail, wrapped};
use super::common::symbolize::{self, NamedCode};
use super::{print, print_json};

/// How many kinds of stuck thread, and of idle thread, are shown without `--all`.
const KINDS_SHOWN: usize = 6;
/// How many of a path's innermost functions are shown.
const INNERMOST: usize = 10;

/// Show what each thread of a process is doing now, the stuck ones first; it changes nothing in the process
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slowcall threads -p 4127")]
pub struct Arguments {
    /// The process; its children are shown too
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..))]
    pid: u32,
    /// Show every kind of thread, with its whole path
    #[arg(long)]
    all: bool,
    /// Print JSON, with every thread
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, debug: &DebugSearch) -> Result<()> {
    let mut survey = slowcall_recorder::survey(arguments.pid, debug.clone())?;
    let (modules, frame_symbols) = (&survey.modules, &mut survey.frame_symbols);
    symbolize::add_fetched(NamedCode { modules, functions: &mut Default::default(), frame_symbols }, debug);
    survey.notes.iter().for_each(|note| warn!("{note}"));
    let threads = threads_now(&survey);
    if arguments.json {
        return print_json(&serde_json::json!({"threads": threads}));
    }
    let shown = threads.iter().filter(|thread| !thread.idle).take(KINDS_SHOWN).flat_map(|thread| &thread.path);
    let advice = symbolize::advice_on_names(shown, survey.modules.values());
    print(|out| {
        write(out, &threads, arguments.all).and_then(|()| advice.iter().try_for_each(|it| writeln!(out, "{it}")))
    })
}

/// Groups the threads that do the same thing in the same place. Each group keeps the position of its first.
fn kinds<'a>(threads: impl Iterator<Item = &'a ThreadNow>) -> Vec<Vec<&'a ThreadNow>> {
    let (mut kinds, mut positions) = (Vec::<Vec<_>>::new(), HashMap::new());
    for thread in threads {
        let key = (thread.cause, &thread.path, thread.other.as_ref().map(|holder| holder.thread_id));
        let position = *positions.entry(key).or_insert(kinds.len());
        kinds.resize_with(kinds.len().max(position + 1), Vec::new);
        kinds[position].push(thread);
    }
    kinds
}

fn who(thread: &ThreadNow) -> String {
    let (kind, id) = match (&thread.task, thread.thread_id) {
        (Some(task), _) => ("goroutine", task.id.0),
        (None, id) => (if thread.cause == Cause::Unknown { "process" } else { "thread" }, id.tid.into()),
    };
    let name = Escaped(short_name(&thread.thread));
    if thread.thread.is_empty() { format!("{kind} {id}") } else { format!("{kind} {id} ({name})") }
}

/// Such as "waiting for a lock (the GIL) in app".
fn activity(thread: &ThreadNow) -> String {
    let mut words = thread.cause.label().to_owned();
    words.extend(thread.resource.iter().map(|resource| format!(" {} {resource}", text::preposition(thread.cause))));
    words.extend(thread.detail.iter().map(|detail| format!(" ({detail})")));
    words.extend(text::place(&thread.path).map(|place| format!(" in {place}")));
    Escaped(words).to_string()
}

fn headline(first: &ThreadNow, waiting_too: usize) -> String {
    let holders = Vec::from_iter(first.wait_chain());
    let time = if first.for_ns.0 > 0 { format!(" for at least {}", first.for_ns) } else { String::new() };
    let mut text = match (first.deadlock, holders.last()) {
        (true, None) => format!("A deadlock: {} has waited{time} for a lock that it holds itself.", who(first)),
        (true, Some(_)) => {
            let others = Vec::from_iter(holders.iter().map(|holder| who(holder))).join(" and ");
            format!("A deadlock: {} and {others} wait for each other's locks.", who(first))
        }
        (false, None) => format!("{} has been {}{time}.", who(first), activity(first)),
        (false, Some(last)) => {
            let doing =
                if last.cause == Cause::Unknown { String::new() } else { format!(", which is {}", activity(last)) };
            let how = if holders.len() > 1 { "In the end it waits for" } else { "That is held by" };
            format!("{} has been {}{time}. {how} {}{doing}.", who(first), activity(first), who(last))
        }
    };
    text[..1].make_ascii_uppercase();
    text.extend((waiting_too > 0).then(|| format!(" So it is with {} more.", grouped(waiting_too as u64))));
    textwrap::fill(&text, 156)
}

fn write_path(out: &mut impl Write, path: &[SourceFrame], shows_all: bool) -> io::Result<()> {
    let names = folded(path);
    let first = if shows_all { 0 } else { names.len().saturating_sub(INNERMOST) };
    match names.is_empty() {
        true => Ok(()),
        false => writeln!(out, "{:11}in {}{}", "", wrapped(tail(names.iter(), first), 14), source_location(path)),
    }
}

fn write_kind(out: &mut impl Write, kind: &[&ThreadNow], shows_all: bool) -> io::Result<()> {
    let thread = kind[0];
    let time = if thread.for_ns.0 > 0 { thread.for_ns.to_string() } else { "-".into() };
    let more = if kind.len() > 1 { format!(" and {} more", grouped(kind.len() as u64 - 1)) } else { String::new() };
    let doubt = if thread.inferred { " (inferred)" } else { "" };
    writeln!(out, "{time:>9}  {}{more}: {}{doubt}", who(thread), activity(thread))?;
    if !thread.idle || shows_all {
        write_path(out, &thread.path, shows_all)?;
    }
    if let Some(client) = thread.request.as_ref().and_then(|request| request.peer.as_ref()) {
        writeln!(out, "{:11}it owes a reply to {client}", "")?;
    }
    thread.other.iter().try_for_each(|holder| writeln!(out, "{:11}held by {}", "", who(holder)))
}

fn write(out: &mut impl Write, threads: &[ThreadNow], shows_all: bool) -> io::Result<()> {
    let [busy, idle] = [false, true].map(|is_idle| kinds(threads.iter().filter(|thread| thread.idle == is_idle)));
    match busy.first() {
        Some(kind) => writeln!(out, "{}", headline(kind[0], kind.len() - 1))?,
        None => writeln!(out, "Nothing is seen to be stuck: each thread waits for input, a timer or a condition.")?,
    }
    let limit = if shows_all { usize::MAX } else { KINDS_SHOWN };
    for (title, kinds) in [("Not idle", busy), ("Idle", idle)].into_iter().filter(|(_, kinds)| !kinds.is_empty()) {
        writeln!(out, "\n{title}: {}", grouped(kinds.iter().map(|kind| kind.len() as u64).sum()))?;
        kinds.iter().take(limit).try_for_each(|kind| write_kind(out, kind, shows_all))?;
        if kinds.len() > limit {
            writeln!(out, "{:11}--all adds {}.", "", counted((kinds.len() - limit) as u64, "more kind"))?;
        }
    }
    Ok(())
}
