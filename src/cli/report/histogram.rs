//! Draws latency histograms in the terminal. Both axes are logarithmic, so that one call in a million shows.

use std::io::{self, Write};

use slowcall_analysis::stats::report::FunctionReport;
use slowcall_format::base::histogram::{bounds, bucket_of};
use slowcall_format::base::text::{counted, grouped, with_module};

/// Buckets are joined into rows until no more than this many rows have calls.
const MAX_ROWS: usize = 20;
/// The width of all the bars of a row together, in characters.
const WIDTH: usize = 40;
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

/// Draws one function, in one report or in several side by side. Each side comes with its title.
pub fn draw(out: &mut impl Write, sides: &[(&str, &FunctionReport)]) -> io::Result<()> {
    let Some((_, named)) = sides.last() else { return Ok(()) };
    writeln!(out, "{}", with_module(&named.name, &named.module))?;
    for (title, row) in sides {
        write!(out, "  {title}{}", counted(row.calls, "call"))?;
        if row.timed_calls > 0 {
            write!(out, ", p50 {}, p99 {}, p99.9 {}, max {}", row.p50_ns, row.p99_ns, row.p999_ns, row.max_ns)?;
        }
        row.light.iter().try_for_each(|light| write!(out, ", estimated from {}", counted(light.samples, "sample")))?;
        writeln!(out, "{}", if row.retired { ", until it was retired" } else { "" })?;
    }
    let filled = |step: u16| {
        let mut rows: Vec<u16> =
            sides.iter().flat_map(|(_, row)| row.buckets.buckets()).map(|(bucket, _)| bucket / step).collect();
        rows.sort_unstable();
        rows.dedup();
        (step, rows)
    };
    let (step, rows) =
        [1, 2, 4].map(filled).into_iter().find(|(_, rows)| rows.len() <= MAX_ROWS).unwrap_or_else(|| filled(8));
    let count = |side: &FunctionReport, row: u16| {
        side.buckets
            .buckets()
            .iter()
            .filter(|(bucket, _)| bucket / step == row)
            .map(|(_, count)| *count)
            .fold(0, u64::saturating_add)
    };
    let most = rows.iter().flat_map(|&row| sides.iter().map(move |(_, side)| count(side, row))).max().unwrap_or(0);
    let (digits, width) = (grouped(most).len(), WIDTH / sides.len());
    for (index, &row) in rows.iter().enumerate() {
        match index.checked_sub(1).map(|last| row - rows[last]) {
            None => writeln!(out)?,
            Some(2..) => writeln!(out, "{:>9}", "⋮")?,
            Some(_) => {}
        }
        let mut line = format!("{:>9}", bounds(row * step).0);
        for (_, side) in sides {
            let count = count(side, row);
            let eighths = ((count as f64).ln_1p() / (most as f64).ln_1p() * 8.0 * width as f64).round() as usize;
            let marks = [("p50", side.p50_ns), ("p99", side.p99_ns), ("p99.9", side.p999_ns), ("max", side.max_ns)];
            // The exact maximum can round into the bucket beside that of its call.
            let last = side.buckets.buckets().last().map(|&(last, _)| last);
            let is_here = |time| {
                last.is_some_and(|last| (if time == side.max_ns { last } else { bucket_of(time) }) / step == row)
            };
            let marks: Vec<&str> = marks.into_iter().filter(|&(_, time)| is_here(time)).map(|(name, _)| name).collect();
            let bar = format!("{}{} {}", "█".repeat(eighths / 8), EIGHTHS[eighths % 8], marks.join(" "));
            line +=
                &format!("  {:>digits$} {bar:1$}", if count > 0 { grouped(count) } else { String::new() }, width + 6);
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}
