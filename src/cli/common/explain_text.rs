//! Writes an explanation as text for the terminal.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::{self, Write};

use slowcall_analysis::explain::names::{folded_path, short_name};
use slowcall_analysis::explain::{
    Cause, CausePart, Explanation, HostLoss, OtherThread, PlacedHop, Relation, SlowFunction, SourceFrame, Stall,
    StallOrigin, text,
};
use slowcall_analysis::thresholds::MIN_CALLS;
use slowcall_format::ThreadId;
use slowcall_format::base::text::{Escaped, counted, grouped, local_time};
use slowcall_format::base::units::Nanos;

/// The most lines of an explanation, so that it fits one screen.
const SCREEN: usize = 50;
/// At most this many stalls are told in full. Further ones get a line each, for which this many lines are kept free.
const STALLS_SHOWN: usize = 3;
const LINES_FOR_OTHERS: usize = 10;
const OTHER_STALLS_SHOWN: usize = 5;
/// The most parts of a stall that get lines of their own.
const PARTS_SHOWN: usize = 5;
/// About how many lines their details get.
const DETAIL_LINES: usize = 20;
/// A path with more functions loses its middle.
const MAX_PATH: usize = 12;
/// A longer first sentence is wrapped.
const HEADLINE_WIDTH: usize = 156;
/// The most threads of one chain, and the most lesser holders of one lock, that are told of.
const OTHERS_SHOWN: usize = 4;
const HOPS_SHOWN: usize = 6;
/// A longer path is wrapped.
const PATH_WIDTH: usize = 72;
/// Of the callers, of another thread's path and of the kernel's stack, only this many innermost functions are shown.
const INNERMOST: usize = 4;
/// As wide as the column of the parts' times.
const INDENT: &str = "           ";

pub const RETIRED: &str = "A function that was retired, to keep the cost of tracing down, was timed only until then; `record --only` or `--when` keeps one traced.";

pub fn write(out: &mut impl Write, explanation: &Explanation) -> io::Result<()> {
    let mut text = Vec::new();
    if explanation.stalls.is_empty() {
        write_no_stall(&mut text, explanation)
    } else {
        write_stalls(&mut text, explanation)
    }?;
    write_unlisted(&mut text, explanation)?;
    out.write_all(&text)
}

/// For a search by duration, thread or time that has found nothing.
pub fn write_none_chosen(out: &mut impl Write, explanation: &Explanation) -> io::Result<()> {
    writeln!(out, "No stall fits these options.")?;
    explanation.blind_spot_warning().iter().try_for_each(|warning| writeln!(out, "{warning}"))?;
    write_unlisted(out, explanation)
}

fn write_unlisted(out: &mut impl Write, explanation: &Explanation) -> io::Result<()> {
    match explanation.unlisted.len() {
        0 => Ok(()),
        more => writeln!(out, "--all adds {} of stall that delayed no request.", counted(more as u64, "kind")),
    }
}

fn write_no_stall(out: &mut impl Write, explanation: &Explanation) -> io::Result<()> {
    if let Some(requests) = explanation.healthy_requests() {
        writeln!(out, "{requests}")?;
        if explanation.requests.calls() >= MIN_CALLS {
            return explanation.blind_spot_warning().map_or(Ok(()), |warning| writeln!(out, "{warning}"));
        }
    }
    if let Some(blind_spot_warning) = explanation.blind_spot_warning() {
        writeln!(out, "{blind_spot_warning}")?;
    } else {
        writeln!(
            out,
            "No stall: no call took far longer than is usual for its function, other than by waiting for work."
        )?;
    }
    if explanation.has_retired {
        writeln!(out, "{RETIRED}")?;
    }
    if !explanation.slowest.is_empty() {
        writeln!(out, "\n{:>9} {:>9}  function", "slowest", "typical")?;
    }
    explanation.slowest.iter().try_for_each(|SlowFunction { name, max, median: typical }| {
        writeln!(out, "{max:>9} {typical:>9}  {}", Escaped(short_name(name)))
    })
}

fn line_count(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| byte == b'\n').count()
}

fn write_stalls(out: &mut Vec<u8>, explanation: &Explanation) -> io::Result<()> {
    write_outlier_hosts(out, &explanation.hosts)?;
    let mut in_full = 0;
    for stall in explanation.stalls.iter().take(STALLS_SHOWN) {
        let mut text = if in_full == 0 { Vec::new() } else { b"\n".into() };
        writeln!(
            text,
            "{}",
            textwrap::fill(
                &Escaped(stall.headline()).to_string(),
                textwrap::Options::new(HEADLINE_WIDTH).word_splitter(textwrap::WordSplitter::NoHyphenation)
            )
        )?;
        write_context(&mut text, stall, explanation.stalls.len() > 1)?;
        write_causes(&mut text, stall)?;
        write_hops(&mut text, stall, SCREEN - LINES_FOR_OTHERS - line_count(out).min(SCREEN - LINES_FOR_OTHERS))?;
        if in_full == 0 {
            write_missing_hop(&mut text, stall)?;
        }
        if in_full > 0 && line_count(out) + line_count(&text) > SCREEN - LINES_FOR_OTHERS {
            break;
        }
        out.extend(text);
        in_full += 1;
    }
    let others = &explanation.stalls[in_full..];
    if !others.is_empty() || !explanation.unlisted.is_empty() {
        writeln!(out)?;
    }
    let (listed, rest) = others.split_at(others.len().min(OTHER_STALLS_SHOWN));
    for stall in listed {
        let times = stall
            .period
            .as_ref()
            .map(|period| format!(", {} times over {}", grouped(period.count), period.duration_ns))
            .unwrap_or_default();
        writeln!(out, "Also {} in {}{times}: {}", stall.duration_ns, Escaped(stall.subject()), stall.cause.label())?;
    }
    if !rest.is_empty() {
        writeln!(out, "--json also lists {} of stall.", counted(rest.len() as u64, "lesser kind"))?;
    }
    Ok(())
}

/// Writes each hop's request, with its chief part while the text has fewer than `room` lines. Those of the chief hops come first.
fn write_hops(out: &mut Vec<u8>, stall: &Stall, room: usize) -> io::Result<()> {
    for PlacedHop { hop, .. } in stall.hops().into_iter().take(HOPS_SHOWN) {
        let mut text = Vec::new();
        hop.stall.circumstances().iter().try_for_each(|line| writeln!(text, "    {line}"))?;
        if let Some(chief) = folded_parts(&hop.stall).iter().find(|folded| folded.part.cause == hop.stall.cause) {
            write_part(&mut text, chief, 0, &[])?;
            write_details(&mut text, &hop.stall, chief.part)?;
        }
        writeln!(out, "  {}", textwrap::fill(&Escaped(hop.heading()).to_string(), HEADLINE_WIDTH))?;
        out.extend(if line_count(out) + line_count(&text) < room { text } else { Vec::new() });
    }
    Ok(())
}

/// Says how to go on, if the stall ends at a peer whose side is in no recording.
fn write_missing_hop(out: &mut impl Write, stall: &Stall) -> io::Result<()> {
    let parts = std::iter::successors(stall.dominant_part(), |part| part.hops.first()?.stall.dominant_part());
    let Some(dependency) = parts.last().and_then(|part| part.dependencies.first()) else { return Ok(()) };
    let peer = Escaped(&dependency.timed.exchange.server);
    writeln!(
        out,
        "  To see what {peer} did, run `slowcall record -p PID` on it at the same time, and give `explain` both recordings."
    )
}

fn write_outlier_hosts(out: &mut impl Write, hosts: &[HostLoss]) -> io::Result<()> {
    for odd in hosts.iter().filter(|host| host.odd).take(STALLS_SHOWN) {
        let (host, stalls, median) = (Escaped(&odd.host), counted(odd.count, "stall"), hosts[hosts.len() / 2].lost_ns);
        writeln!(
            out,
            "{host} stands out: it lost {} in {stalls}, and the median of {} hosts {median}.",
            odd.lost_ns,
            hosts.len()
        )?;
    }
    if hosts.iter().any(|host| host.odd) { writeln!(out) } else { Ok(()) }
}

/// Writes a line for each part that has 1% of the stall, with details for those that have 5%, and one line for the
/// rest.
pub fn write_causes(out: &mut impl Write, stall: &Stall) -> io::Result<()> {
    let parts = folded_parts(stall);
    let count = parts.partition_point(|part| part.time.0 >= stall.duration_ns.0 / 100).min(PARTS_SHOWN);
    let (shown, rest) = parts.split_at(count);
    let causes = shown.iter().map(|folded| folded.part.cause);
    let width = causes.filter(|&cause| cause != Cause::Tracer).map(|cause| cause.label().len()).max().unwrap_or(0);
    let mut lines_left = DETAIL_LINES;
    for (index, folded) in shown.iter().enumerate() {
        write_part(out, folded, width, &shown[..index])?;
        if folded.time.0 >= stall.duration_ns.0 / 20 {
            let mut details = Vec::new();
            write_details(&mut details, stall, folded.part)?;
            // Only the first part always gets its details, so that a stall with many long chains still fits the screen.
            lines_left = lines_left.saturating_sub(line_count(&details));
            out.write_all(if index == 0 || lines_left > 0 { &details } else { &[] })?;
        }
    }
    if !rest.is_empty() {
        let mut seen = HashSet::new();
        let labels =
            Vec::from_iter(rest.iter().map(|folded| folded.part.cause.label()).filter(|&label| seen.insert(label)));
        writeln!(out, "{:>9}  {}", rest.iter().map(|folded| folded.time).sum::<Nanos>(), labels.join(", "))?;
    }
    Ok(())
}

/// The parts of a stall that have one cause, and one path once its recursion is folded.
struct FoldedPart<'a> {
    /// The longest of them.
    part: &'a CausePart,
    time: Nanos,
    path: Vec<String>,
}

/// The longest is first.
fn folded_parts(stall: &Stall) -> Vec<FoldedPart<'_>> {
    let mut parts: Vec<FoldedPart<'_>> = Vec::new();
    for part in &stall.causes {
        let path = folded(&part.path);
        match parts.iter_mut().find(|known| known.part.cause == part.cause && known.path == path) {
            Some(known) => known.time += part.ns,
            None => parts.push(FoldedPart { part, time: part.ns, path }),
        }
    }
    parts.sort_by_key(|part| Reverse(part.time));
    parts
}

pub fn folded(path: &[SourceFrame]) -> Vec<String> {
    folded_path(path.iter().map(|frame| &frame.function))
}

/// Writes the lines between the headline and the causes: the thread, the time, the hosts, the callers and what probes
/// saw.
pub fn write_context(out: &mut impl Write, stall: &Stall, has_other_stalls: bool) -> io::Result<()> {
    write!(out, "  thread {}", stall.thread_id.tid)?;
    if !stall.thread.is_empty() {
        write!(out, " ({})", Escaped(&stall.thread))?;
    }
    if let Some(task) = &stall.task {
        write!(out, ", task {}", task.id.0)?;
        if !task.name.is_empty() {
            write!(out, " {}", Escaped(short_name(&task.name)))?;
        }
    }
    if let Some(time) = stall.unix_ns {
        write!(out, ", {}", local_time(time))?;
    }
    if stall.count > 1 {
        write!(out, ", the worst of {} alike", grouped(stall.count))?;
    }
    if has_other_stalls {
        let share = match stall.share {
            ..0.01 => "under 1".into(),
            0.99.. => "over 99".into(),
            share => format!("{:.0}", 100.0 * share),
        };
        write!(out, ", {share}% of the time that all stalls lost")?;
    }
    if let Some(StallOrigin { host, file, hosts }) = &stall.origin {
        write!(out, "\n  in {}", Escaped(file))?;
        if !file.starts_with(host) {
            write!(out, ", from {}", Escaped(host))?;
        }
        if let [most, _, ..] = &hosts[..] {
            let share = 100.0 * most.lost_ns.0 as f64 / stall.lost_ns.0.max(1) as f64;
            write!(
                out,
                "; such stalls are on {} hosts, with {share:.0}% of their time on {}",
                hosts.len(),
                Escaped(&most.host)
            )?;
        }
    }
    if !stall.callers.is_empty() {
        let callers = folded(&stall.callers);
        let names = tail(callers.iter(), callers.len().saturating_sub(INNERMOST));
        write!(out, "\n  under {}", wrapped(names, 4))?;
    }
    stall.circumstances().iter().try_for_each(|line| write!(out, "\n  {line}"))?;
    writeln!(out, "\n")
}

pub fn source_location(path: &[SourceFrame]) -> String {
    text::source_location(path).map(|source_location| format!("  ({})", Escaped(source_location))).unwrap_or_default()
}

/// Joins the names into a path, in lines of about [`PATH_WIDTH`].
pub fn wrapped<'a>(names: impl Iterator<Item = &'a str>, indent: usize) -> String {
    let mut lines = vec![String::new()];
    for name in names.map(|name| Escaped(name).to_string()) {
        match lines.last_mut() {
            Some(line) if line.is_empty() => *line = name,
            Some(line) if line.len() + name.len() <= PATH_WIDTH => *line += &format!(" > {name}"),
            _ => lines.push(format!("> {name}")),
        }
    }
    lines.join(&format!("\n{:indent$}", ""))
}

/// The names from the index `first` on, after an ellipsis if any are left out.
pub fn tail<'a>(names: impl Iterator<Item = &'a String>, first: usize) -> impl Iterator<Item = &'a str> {
    (first > 0).then_some("…").into_iter().chain(names.skip(first).map(String::as_str))
}

fn write_part(
    out: &mut impl Write,
    folded: &FoldedPart<'_>,
    width: usize,
    earlier: &[FoldedPart<'_>],
) -> io::Result<()> {
    let FoldedPart { part, time, path } = folded;
    if part.cause == Cause::Tracer || path.is_empty() {
        return writeln!(out, "{time:>9}  {}", part.cause.label());
    }
    // Leave out the start of the path if an earlier part has already shown it.
    let shared = |other: &FoldedPart<'_>| path.iter().zip(&other.path).take_while(|(a, b)| a == b).count();
    let elided = earlier.iter().map(shared).max().filter(|&shared| shared > 2).map_or(0, |shared| shared - 1);
    let mut names = Vec::from_iter(tail(path.iter(), elided));
    if names.len() > MAX_PATH {
        names.splice(MAX_PATH / 3..=names.len() - MAX_PATH / 3 * 2, ["…"]);
    }
    let path = wrapped(names.into_iter(), INDENT.len() + width + 4);
    writeln!(out, "{time:>9}  {:width$}  {path}{}", part.cause.label(), source_location(&part.path))
}

fn write_details(out: &mut impl Write, stall: &Stall, part: &CausePart) -> io::Result<()> {
    if let Some(resource) = &part.resource {
        writeln!(out, "{INDENT}{} {}", text::preposition(part.cause), Escaped(resource))?;
    }
    if let Some(detail) = &part.detail {
        writeln!(out, "{INDENT}{}", Escaped(detail))?;
    }
    if matches!(part.cause, Cause::Kernel | Cause::Disk | Cause::Blocked) && !part.kernel_path.is_empty() {
        let names = tail(part.kernel_path.iter(), part.kernel_path.len().saturating_sub(INNERMOST));
        writeln!(out, "{INDENT}kernel: {}", wrapped(names, INDENT.len() + 2))?;
    }
    let (mut chain, all) = (vec![stall.thread_id], Vec::from_iter(part.wait_chain()));
    for (position, other) in all.iter().enumerate() {
        if position < OTHERS_SHOWN - 1 || position + 1 == all.len() {
            write_other_thread(out, other, &chain, (position == 0 && !part.others.is_empty()).then_some(other.ns))?;
        } else if position == OTHERS_SHOWN - 1 {
            writeln!(out, "{INDENT}and so on, through {}", counted((all.len() - OTHERS_SHOWN) as u64, "more thread"))?;
        }
        chain.extend(other.task.is_none().then_some(other.thread_id));
    }
    for other in part.others.iter().take(OTHERS_SHOWN) {
        let activity = other.activity().map(|activity| format!(", which was {activity}")).unwrap_or_default();
        writeln!(
            out,
            "{INDENT}for {} {} {}{}",
            other.ns,
            other.relation.words(),
            Escaped(other.who(stall.thread_id)),
            Escaped(activity)
        )?;
    }
    if part.inferred && !matches!(part.cause, Cause::Cpu | Cause::Kernel | Cause::PageFaults) {
        writeln!(out, "{INDENT}(inferred)")?;
    }
    Ok(())
}

/// `chain` has the threads that have been named so far, beginning with the stalled one. `time` is for how long this one
/// kept it waiting, if others did too.
fn write_other_thread(
    out: &mut impl Write,
    other: &OtherThread,
    chain: &[ThreadId],
    time: Option<Nanos>,
) -> io::Result<()> {
    let time = time.map(|time| format!("for {time} ")).unwrap_or_default();
    write!(out, "{INDENT}{time}{} {}", other.relation.words(), Escaped(other.who(chain[0])))?;
    if chain.contains(&other.thread_id) && other.task.is_none() && other.relation != Relation::Ahead {
        return writeln!(
            out,
            "{}",
            if other.relation == Relation::Held { ", so they wait for each other" } else { "" }
        );
    }
    other.activity().iter().try_for_each(|activity| write!(out, ", which was {}", Escaped(activity)))?;
    if !other.path.is_empty() && !other.idle {
        let own =
            other.path.iter().rposition(|frame| frame.module == other.path[other.path.len() / 2].module).unwrap_or(0);
        let first = (own + 1).saturating_sub(INNERMOST);
        let path = folded(&other.path[first..]);
        let names = (first > 0).then_some("…").into_iter().chain(path.iter().take(MAX_PATH).map(String::as_str));
        write!(out, "\n{INDENT}  in {}{}", wrapped(names, INDENT.len() + 5), source_location(&other.path))?;
    }
    if let Some(request) = &other.request {
        write!(out, "\n{INDENT}  its latest request was {}", Escaped(request.phrase()))?;
        request.short_text().iter().try_for_each(|text| write!(out, "\n{INDENT}    {text}"))?;
    }
    writeln!(out)
}
