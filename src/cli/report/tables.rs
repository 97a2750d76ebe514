//! Writes a report's tables as text for the terminal.

use std::collections::HashSet;
use std::io::{self, Write};

use slowcall_analysis::explain::text;
use slowcall_analysis::stats::change::{Change, PERCENTILES};
use slowcall_analysis::stats::compare::FACTOR;
use slowcall_analysis::stats::cpu_profile::CpuProfile;
use slowcall_analysis::stats::host_outliers::HostOutlier;
use slowcall_analysis::stats::report::{FunctionReport, Report};
use slowcall_format::MapEntry;
use slowcall_format::base::json;
use slowcall_format::base::text::{Escaped, counted, grouped, with_module};
use slowcall_instrument::abi::light::MIN_CAUGHT;

const OUTLIERS_SHOWN: usize = 5;
const SERVERS_SHOWN: usize = 10;
const LOCKS_SHOWN: usize = 5;
const SHORTFALLS_SHOWN: usize = 10;
const ENTRIES_SHOWN: usize = 64;
/// How many of the functions that only one side of a comparison called are shown.
const ONE_SIDED_SHOWN: usize = 5;

pub fn samples(out: &mut impl Write, profile: CpuProfile) -> io::Result<()> {
    let (count, time) = (profile.samples, profile.time);
    if count == 0 {
        return writeln!(
            out,
            "No samples were recorded. The program may have hardly run, or they were off or not allowed."
        );
    }
    writeln!(out, "{:>7} {:>7}  function", "self", "total")?;
    for function in profile.functions() {
        let [own, total] = [function.self_ns, function.total_ns].map(|part| 100.0 * part.0 as f64 / time.0 as f64);
        writeln!(out, "{own:>6.2}% {total:>6.2}%  {}", with_module(&function.name, &function.module))?;
    }
    writeln!(out, "\n{} stand for {time} of CPU time.", counted(count, "sample"))
}

/// Writes a table of latencies. `count` and `what` are the headings of its first and its last column.
fn rows<'a>(
    out: &mut impl Write,
    [count, what]: [&str; 2],
    rows: impl IntoIterator<Item = &'a FunctionReport>,
    name: impl Fn(&FunctionReport) -> String,
) -> io::Result<()> {
    writeln!(out, "{count:>15} {:>9} {:>9} {:>9} {:>9} {:>9}  {what}", "total", "p50", "p99", "p99.9", "max")?;
    for row in rows {
        write!(out, "{:>15}", grouped(row.calls))?;
        for time in [row.total_ns, row.p50_ns, row.p99_ns, row.p999_ns, row.max_ns] {
            if row.timed_calls == 0 { write!(out, " {:>9}", "-") } else { write!(out, " {time:>9}") }?;
        }
        let marks = [(row.light.is_some(), " [light]"), (row.retired, " [retired]"), (row.has_gaps, " [gaps]")];
        let marks = String::from_iter(marks.into_iter().filter_map(|(holds, mark)| holds.then_some(mark)));
        writeln!(out, "  {}{marks}", name(row))?;
    }
    Ok(())
}

fn shown(value: &serde_json::Value) -> String {
    value.as_u64().map_or_else(|| Escaped(value.to_string()).to_string(), grouped)
}

/// Writes the entries of an eBPF map that aren't blank.
fn map(out: &mut impl Write, name: &str, entries: &[MapEntry]) -> io::Result<()> {
    writeln!(out, "\n{:>15}  {}", "key", Escaped(name))?;
    let mut filled = entries.iter().filter(|entry| entries.len() == 1 || !json::is_blank(&entry.value));
    filled
        .by_ref()
        .take(ENTRIES_SHOWN)
        .try_for_each(|entry| writeln!(out, "{:>15}  {}", Escaped(entry.key.to_string()), shown(&entry.value)))?;
    match filled.count() {
        0 => Ok(()),
        more => writeln!(out, "{:17}and {} more, which --json lists", "", grouped(more as u64)),
    }
}

/// Names each outlier host once, with the function in which it has lost the most time.
pub fn outlier_hosts(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let mut seen = HashSet::new();
    let mut hosts = report.odd_hosts.iter().flatten().filter(|outlier| seen.insert(&outlier.host));
    for outlier in hosts.by_ref().take(OUTLIERS_SHOWN) {
        let (host, function) = (Escaped(&outlier.host), with_module(&outlier.function, &outlier.module));
        let HostOutlier { percentile, ns, median_ns, hosts, .. } = outlier;
        writeln!(
            out,
            "{host} stands out: {function} has a {percentile} of {ns}, and of {median_ns} on the median of {hosts} hosts."
        )?;
    }
    if let more @ 1.. = hosts.count() {
        writeln!(out, "--json lists {} too.", counted(more as u64, "lesser odd host"))?;
    }
    if seen.is_empty() { Ok(()) } else { writeln!(out) }
}

pub fn table(out: &mut impl Write, report: &Report) -> io::Result<()> {
    outlier_hosts(out, report)?;
    for (headings, exchanges) in
        [(["requests served", "listener"], &report.requests), (["requests sent", "peer"], &report.dependencies)]
    {
        if !exchanges.is_empty() {
            let shown = exchanges.iter().take(SERVERS_SHOWN).map(|exchanges| &exchanges.row);
            rows(out, headings, shown, |row| Escaped(&row.name).to_string())?;
            if let more @ 1.. = exchanges.len().saturating_sub(SERVERS_SHOWN) {
                writeln!(out, "{:17}and {} more, which --json lists", "", grouped(more as u64))?;
            }
            writeln!(out)?;
        }
    }
    if report.functions.is_empty() {
        writeln!(out, "No call of any function was recorded.")?;
    } else {
        rows(out, ["calls", "function"], &report.functions, |row| with_module(&row.name, &row.module))?;
    }
    if !report.latencies.is_empty() {
        writeln!(out)?;
        rows(out, ["waits", "in the kernel"], &report.latencies, |row| Escaped(&row.name).to_string())?;
    }
    if !report.locks.is_empty() {
        writeln!(out, "\n{:>15} {:>9} {:>9}  most contended locks", "waits", "total", "max")?;
    }
    for lock in report.locks.iter().take(LOCKS_SHOWN) {
        write!(
            out,
            "{:>15} {:>9} {:>9}  {} in process {}",
            grouped(lock.waits),
            lock.total_ns,
            lock.max_ns,
            lock.address,
            lock.pid
        )?;
        lock.function.iter().try_for_each(|function| write!(out, ", waited for longest in {}", Escaped(function)))?;
        writeln!(out)?;
    }

    let is_variable = |(_, entries): &(&String, &Vec<MapEntry>)| matches!(&entries[..], [only] if only.key == 0);
    let (variables, maps): (Vec<_>, Vec<_>) = report.maps.iter().flat_map(|maps| &maps.0).partition(is_variable);
    maps.into_iter().try_for_each(|(name, entries)| map(out, name, entries))?;
    if !variables.is_empty() {
        writeln!(out, "\n{:>15}  value", "variable")?;
    }
    variables
        .into_iter()
        .try_for_each(|(name, entries)| writeln!(out, "{:>15}  {}", Escaped(name), shown(&entries[0].value)))?;

    writeln!(out, "\n{}", text::overhead(&report.cost, report.partial_figures))?;
    if report.partial_figures && !report.functions.is_empty() {
        writeln!(out, "Where histograms are missing, only kept calls count: counts may be low, and percentiles high.")?;
    }
    if let Some(faults @ 1..) = report.bpf_faults {
        writeln!(
            out,
            "{} of eBPF programs went out of bounds or on for too long, and had to be stopped.",
            counted(faults, "run")
        )?;
    }
    if report.pauses > 0 {
        writeln!(
            out,
            "slowcall made {}, the longest of {}.",
            counted(report.pauses, "pause"),
            report.longest_pause_ns
        )?;
    }
    let ticks = || report.functions.iter().filter_map(|function| function.light).map(|light| light.tick_ns);
    if let Some(tick) = ticks().max() {
        let (functions, long) = (counted(ticks().count() as u64, "function"), tick + MIN_CAUGHT);
        writeln!(
            out,
            "{functions} timed lightly: the count is exact, and the times are estimated from one call in 256."
        )?;
        writeln!(out, "  Every call of {long} or more was kept, and may have been about {tick} longer than it says.")?;
    }
    if let retired @ 1.. = report.functions.iter().filter(|function| function.retired).count() as u64 {
        writeln!(out, "{} retired to hold the budget, and counted only until then.", counted(retired, "function"))?;
    }
    if let gaps @ 1.. = report.functions.iter().filter(|function| function.has_gaps).count() as u64 {
        writeln!(out, "{} switched off for a while, and not counted meanwhile.", counted(gaps, "function"))?;
    }
    if !report.shortfalls.is_empty() {
        writeln!(out, "Tracing fell short:")?;
    }
    report.shortfalls.iter().take(SHORTFALLS_SHOWN).try_for_each(|what| writeln!(out, "  {}", Escaped(what)))?;
    if let more @ 1.. = report.shortfalls.len().saturating_sub(SHORTFALLS_SHOWN) {
        writeln!(out, "  and {} more, which --json lists", grouped(more as u64))?;
    }
    if !report.skipped.is_empty() {
        writeln!(out, "{} skipped; --json says which and why.", counted(report.skipped.len() as u64, "function"))?;
    }
    Ok(())
}

/// `warning` says why the two sides can't be compared in full.
pub fn changes(out: &mut impl Write, changes: &[Change], warning: Option<&str>) -> io::Result<()> {
    let mut both = changes.iter().filter_map(|change| Some((change, change.old?, change.new?))).peekable();
    if let Some(warning) = warning {
        writeln!(out, "Can't tell what has changed: {warning}.")?;
    } else if both.peek().is_none() {
        writeln!(
            out,
            "No function's median or tail has changed by a factor of {FACTOR} and by more than chance explains."
        )?;
    }
    if both.peek().is_some() {
        writeln!(out, "{:>5} {:>9} {:>9} {:>15}  function", "", "before", "after", "change")?;
    }
    for (change, old, new) in both {
        let mut name = Some(with_module(&change.name, &change.module));
        for ((before, after), (key, share)) in old.percentiles().into_iter().zip(new.percentiles()).zip(PERCENTILES) {
            if change.changed.contains(&key) {
                let factor = before.max(after).0 as f64 / before.min(after).0.max(1) as f64;
                let how = format!(
                    "{factor:.*}× {}",
                    usize::from(factor < 100.0),
                    if after > before { "slower" } else { "faster" }
                );
                let line = format!(
                    "{:>5} {before:>9} {after:>9} {how:>15}  {}",
                    format!("p{}", 100.0 * share),
                    name.take().unwrap_or_default()
                );
                writeln!(out, "{}", line.trim_end())?;
            }
        }
    }
    for (when, is_new) in [("now", true), ("before", false)] {
        let only: Vec<&Change> =
            changes.iter().filter(|change| if is_new { change.old } else { change.new }.is_none()).collect();
        if !only.is_empty() {
            writeln!(out, "\n{:>15} {:>9}  called only {when}", "calls", "total")?;
        }
        for (change, figures) in
            only.iter().take(ONE_SIDED_SHOWN).filter_map(|change| Some((change, change.old.or(change.new)?)))
        {
            writeln!(
                out,
                "{:>15} {:>9}  {}",
                grouped(figures.calls),
                figures.total_ns,
                with_module(&change.name, &change.module)
            )?;
        }
        if let more @ 1.. = only.len().saturating_sub(ONE_SIDED_SHOWN) {
            writeln!(out, "{:27}and {} more, which --json lists", "", grouped(more as u64))?;
        }
    }
    Ok(())
}
