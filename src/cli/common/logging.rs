//! Prints what the crates log with `tracing`, a line for each event, on standard error.

use std::fmt;
use std::time::Instant;

use slowcall_format::base::text::Escaped;
use slowcall_recorder::sys::terminal::stderr::Stderr;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// `verbosity` is how often `--verbose` was given. The events of other projects' crates are left out, since they may
/// hold secrets.
pub fn start(verbosity: u8) {
    let level = match verbosity {
        0 => Level::INFO,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    let lines =
        tracing_subscriber::fmt::layer().event_format(LineFormat { start: Instant::now() }).with_writer(|| Stderr);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("slowcall", level)).init();
}

/// A message for the user stands alone. A message that `--verbose` adds also has the seconds since the start, and its
/// level.
struct LineFormat {
    start: Instant,
}

impl<S, N> FormatEvent<S, N> for LineFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => text += &format!("{value:?}"),
            name => text += &format!(" {name}={value:?}"),
        });
        write!(out, "slowcall: ")?;
        let level = *event.metadata().level();
        if level > Level::INFO {
            write!(out, "[{:.6} {level}] ", self.start.elapsed().as_secs_f64())?;
        }
        // A name from the traced program must not move the cursor or forge a line.
        writeln!(out, "{}", Escaped(text))
    }
}
