//! What `record` tells the user while it runs, and at its end.

use std::io;
use std::path::Path;
use std::sync::mpsc::channel;
use std::time::Duration;

use nix::sys::termios::{LocalFlags, tcgetattr};
use slowcall_analysis::index::exchanges::all_requests;
use slowcall_format::base::log::LogError;
use slowcall_format::base::text::{counted, percent};
use slowcall_format::base::units::Share;
use slowcall_recorder::sys::terminal::status;
use slowcall_recorder::{LiveStats, RecorderHandle};
use tracing::info;

use crate::cli::{DEFAULT_RECORDING, explain};

const REFRESH: Duration = Duration::from_secs(1);
/// The figures are got anew no sooner than after this many times as long as that took.
const REFRESH_FACTOR: u32 = 300;
/// A command has the terminal, so it gets whole lines: the first after this long, and each next after twice as long.
const FIRST_LINE: Duration = Duration::from_secs(2);
const MAX_LINE_PERIOD: Duration = Duration::from_secs(60);
/// The overhead is said to be over the budget once it is this many times that.
const EXCESS_FACTOR: f64 = 1.5;
/// The answer is left to `explain` if the recording is larger, or if it takes longer than this on a terminal, or elsewhere.
const MAX_EXPLAINED_BYTES: u64 = 64 << 20;
const PATIENCE: [Duration; 2] = [Duration::from_secs(3), Duration::from_millis(300)];

/// Such as "18,204 requests, the slowest 6.10 ms; overhead 1.2%; 2 snapshots".
fn describe(stats: &LiveStats, budget: Option<Share>, is_flight: bool) -> String {
    let requests = all_requests(&stats.summary);
    let mut text = match requests.max() {
        Some(slowest) => format!("{}, the slowest {slowest}", counted(requests.calls(), "request")),
        None => counted(stats.calls, "call"),
    };
    text.extend((requests.open > 0).then(|| format!(", {} unanswered", requests.open)));
    if let Some(overhead) = stats.summary.known_overhead() {
        let is_over = budget.is_some_and(|Share(budget)| overhead > budget * EXCESS_FACTOR);
        text += &format!("; overhead {}{}", percent(overhead), if is_over { ", over the budget" } else { "" });
    }
    text.extend(is_flight.then(|| format!("; {}", counted(stats.snapshots, "snapshot"))));
    text
}

/// On a terminal, shows the figures so far until the recorder stops.
pub fn start(live: RecorderHandle, budget: Option<Share>, is_command: bool, is_flight: bool) {
    let comment = move || {
        let line = (!is_command).then(|| status::show("recording"));
        let mut period = if is_command { FIRST_LINE } else { REFRESH / 2 };
        loop {
            std::thread::sleep(period);
            let Some(stats) = live.stats(false) else { break };
            let text = describe(&stats, budget, is_flight);
            // An editor, or any program that draws the whole screen, has turned this off.
            let takes_lines = || tcgetattr(io::stderr()).is_ok_and(|it| it.local_flags.contains(LocalFlags::ICANON));
            match &line {
                Some(line) => line.set(text),
                None if status::is_watched() && takes_lines() => info!("so far {text}"),
                None => {}
            }
            period =
                if is_command { MAX_LINE_PERIOD.min(2 * period) } else { REFRESH.max(stats.took * REFRESH_FACTOR) };
        }
    };
    if status::is_watched() {
        std::thread::Builder::new().name("commentary".into()).spawn(comment).or_log("start a thread");
    }
}

/// Gives the answer's first sentence, if that is quickly had, and the next command.
pub fn conclude(output: &Path, snapshots: Option<u64>) {
    let Some(found) = output.metadata().ok().filter(|found| found.is_file() || found.is_dir()) else { return };
    if found.len() <= MAX_EXPLAINED_BYTES && snapshots != Some(0) {
        let (_status, (sender, receiver), path) = (status::show("looking for stalls"), channel(), output.to_owned());
        std::thread::Builder::new().spawn(move || sender.send(explain::first_sentence(&path))).or_log("start a thread");
        let sentence = receiver.recv_timeout(PATIENCE[usize::from(!status::is_watched())]).or_log("explain in time");
        sentence.flatten().iter().for_each(|sentence| info!("{sentence}"));
    }
    let path = output.to_string_lossy();
    let path = shlex::try_quote(&path).unwrap_or_default();
    let file = if output == Path::new(DEFAULT_RECORDING) { String::new() } else { format!(" {path}") };
    match snapshots {
        Some(0) => info!("no rule fired; for the latencies of the whole run: slowcall report{file}"),
        _ => info!("next: slowcall explain{file}"),
    }
}
