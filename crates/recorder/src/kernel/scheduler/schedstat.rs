//! Scheduler events from each thread's `schedstat` file in `/proc`. Anyone may read it, and it costs the thread
//! nothing, but it has only totals: no single context switch shows.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, EventKind, ThreadId};

use super::{DrainContext, SchedSource, Visibility};
use crate::kernel::shortfall::PerfFailure;
use crate::sys::procfs;

/// The most threads for which a file is kept open. Further threads aren't polled.
const MAX_THREADS: usize = 4096;
/// How many threads are polled in one drain. With more threads than this, they take turns.
const THREADS_PER_DRAIN: usize = 32;
/// A running thread's total lags by up to a tick, so only a longer gap in it is stolen time.
const MIN_STOLEN: Nanos = Nanos(10_000_000);

/// The three numbers in a `schedstat` file.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Totals {
    running: Nanos,
    ready: Nanos,
    timeslices: u64,
}

/// How much a thread's totals have grown since they last changed.
pub struct SchedstatDelta {
    interval: Interval,
    running: Nanos,
    /// The time in the run queue. The kernel adds a wait there only once it is over.
    pub ready: Nanos,
    /// How often the thread was given a CPU.
    timeslices: u64,
}

struct PolledThread {
    file: File,
    totals: Totals,
    /// When `totals` was read.
    read_at: Nanos,
    /// The time before `read_at` that is missing from the totals, if the thread had its CPU at the reading before.
    gap: Nanos,
}

impl PolledThread {
    /// A virtual machine's totals leave out the time that its host took. That is no sleep, and counts as running, as it
    /// does with context switches. It shows only in the next reading, if the thread has still not left its CPU.
    fn advance(&mut self, totals: Totals, now: Nanos) -> SchedstatDelta {
        let before = std::mem::replace(&mut self.totals, totals);
        let interval = Interval::new(std::mem::replace(&mut self.read_at, now), now);
        let (running, timeslices) =
            (totals.running - before.running, totals.timeslices.saturating_sub(before.timeslices));
        let gap = if timeslices == 0 { interval.duration() - running } else { Nanos(0) };
        let stolen = Some(std::mem::replace(&mut self.gap, gap)).filter(|&gap| timeslices == 0 && gap > MIN_STOLEN);
        SchedstatDelta {
            interval,
            running: running + stolen.unwrap_or_default(),
            ready: totals.ready - before.ready,
            timeslices,
        }
    }
}

/// Keeps the threads' files open, so that a poll is a single `pread` and allocates nothing.
#[derive(Default)]
pub struct SchedstatReader {
    threads: HashMap<ThreadId, PolledThread>,
}

fn read_totals(file: &File) -> Option<Totals> {
    let mut bytes = [0; 64];
    let length = file.read_at(&mut bytes, 0).or_trace("read a thread's schedstat")?;
    let mut numbers =
        std::str::from_utf8(&bytes[..length]).ok()?.split_ascii_whitespace().map(|word| word.parse().ok());
    Some(Totals { running: Nanos(numbers.next()??), ready: Nanos(numbers.next()??), timeslices: numbers.next()?? })
}

impl SchedstatReader {
    /// None at a thread's first poll, and if its totals haven't changed.
    pub fn poll(&mut self, thread: ThreadId) -> Option<SchedstatDelta> {
        let Some(polled) = self.threads.get_mut(&thread) else {
            let opened = self.open(thread)?;
            self.threads.insert(thread, opened);
            return None;
        };
        let totals = read_totals(&polled.file).filter(|&totals| totals != polled.totals)?;
        Some(polled.advance(totals, Nanos::now()))
    }

    fn open(&self, thread: ThreadId) -> Option<PolledThread> {
        if self.threads.len() >= MAX_THREADS {
            return None;
        }
        let path = procfs::task_dir(thread.pid, thread.tid).join("schedstat");
        let file = File::open(&path).or_trace(format_args!("open {}", path.display()))?;
        Some(PolledThread { totals: read_totals(&file)?, file, read_at: Nanos::now(), gap: Nanos(0) })
    }

    pub fn retain(&mut self, is_kept: impl Fn(ThreadId) -> bool) {
        self.threads.retain(|&thread, _| is_kept(thread));
    }

    pub fn clear(&mut self) {
        self.threads.clear();
    }
}

#[derive(Default)]
pub struct SchedstatSource {
    reader: SchedstatReader,
    /// The index, among the traced threads, of the one that was polled last.
    last_polled: usize,
}

impl SchedstatSource {
    /// Goes on from another reader's last readings, so that no time is missed in between.
    pub fn continue_from(&mut self, reader: SchedstatReader) {
        self.reader.threads.extend(reader.threads);
    }
}

impl SchedSource for SchedstatSource {
    fn name(&self) -> &'static str {
        "schedstat in /proc"
    }

    fn visibility(&self) -> Visibility {
        Visibility { context_switches: false, kernel: false }
    }

    /// There is nothing to set up: `drain` polls whichever threads are traced at the time.
    fn watch(&mut self, _pid: u32) -> Result<(), PerfFailure> {
        Ok(())
    }

    fn forget_ended(&mut self, is_alive: &dyn Fn(ThreadId) -> bool) {
        self.reader.retain(is_alive);
    }

    fn forget_all(&mut self) {
        self.reader.clear();
    }

    fn drain(&mut self, context: &mut DrainContext<'_>) -> bool {
        let threads = context.tasks.threads();
        for _ in 0..threads.len().min(THREADS_PER_DRAIN) {
            self.last_polled = (self.last_polled + 1) % threads.len();
            let thread = threads[self.last_polled];
            if let Some(SchedstatDelta { interval, running, ready, timeslices }) = self.reader.poll(thread) {
                context.activity.context_switches += timeslices;
                let kind = EventKind::SchedStat { running, ready };
                context.batch.events.push(Event { thread, start: interval.start, duration: interval.duration(), kind });
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_is_missing_within_one_timeslice_is_running_and_not_a_sleep() {
        let totals =
            |running: u64, timeslices| Totals { running: Nanos(running * 1_000_000), ready: Nanos(0), timeslices };
        let file = File::open("/dev/null").unwrap();
        let mut thread = PolledThread { file, totals: totals(0, 1), read_at: Nanos(0), gap: Nanos(0) };
        let mut running = |totals, now: u64| thread.advance(totals, Nanos(now * 1_000_000)).running.0 / 1_000_000;
        assert_eq!([running(totals(5, 1), 35), running(totals(15, 1), 45)], [5, 40]);
        // Here it goes to sleep, and gets a new timeslice.
        assert_eq!([running(totals(20, 1), 80), running(totals(30, 2), 90)], [5, 10]);
    }
}
