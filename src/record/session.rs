//! One run of the recorder, from the checks before tracing begins to the last chunk of the recording.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;

use super::clock::Clock;
use super::library::Library;
use super::output::Output;
use super::sink::Sink;
use super::tracer::Tracer;
use super::{Options, Target};
use crate::base::text::{counted, note};
use crate::base::units::Nanos;
use crate::binary::ElfFile;
use crate::format::{Start, Summary};
use crate::process::command::{self, Resolved};
use crate::process::launch::Child;
use crate::process::procfs::{self, Status};
use crate::process::signals::Signals;
use crate::process::{Control, Process, Tracee, on_tracer_thread, refusal, startup};
use crate::resident::{self, Cleared, Rings};

const MIN_SLEEP: Duration = Duration::from_micros(50);
const MAX_SLEEP: Duration = Duration::from_millis(10);
const SECOND: Duration = Duration::from_secs(1);
/// A killed recorder leaves histograms that are at most this old.
const MAX_SUMMARY_AGE: Duration = Duration::from_secs(60);
const CLOCK_POINT_EVERY: Duration = Duration::from_secs(10);

pub struct Outcome {
    /// The command's, or zero.
    pub status: u8,
    pub summary: Summary,
    pub kept_calls: u64,
    /// Why the recording ends early, if it does.
    pub write_error: Option<std::io::Error>,
    pub is_restored: bool,
}

/// Something to do now and then.
struct Chore(Instant);

impl Chore {
    fn after(delay: Duration) -> Self {
        Self(Instant::now() + delay)
    }

    fn is_due(&self) -> bool {
        Instant::now() >= self.0
    }
}

pub fn record(options: Options, target: &Target) -> Result<Outcome> {
    let signals = Signals::take_over()?;
    let mut library = Library::new(options.selection.clone(), options.debug.clone());
    let (clock, resolved) = Clock::calibrate(options.clock, || match target {
        Target::Command(command) => check_command(command, &mut library).map(Some),
        Target::Process(pid) => check_process(*pid).map(|_| None),
    })?;
    let resolved = resolved?;

    let (output, file) = Output::create(&options.output)?;
    let begun = Sink::new(file, &describe(&options, &clock))
        .with_context(|| format!("can't write the recording to {}", options.output.display()));
    let begun = begun.and_then(|sink| {
        let mut tracer = Tracer::new(options, library, clock, sink, resolved.is_some());
        let child = match (target, resolved) {
            (Target::Command(command), Some(resolved)) => Some(launch(&mut tracer, &resolved, command, &signals)?),
            (Target::Process(pid), _) => attach(&mut tracer, check_process(*pid)?).map(|()| None)?,
            _ => None,
        };
        Ok((tracer, child))
    });
    let (mut tracer, mut child) = begun.inspect_err(|_| output.take_back())?;
    tracer
        .library
        .unmatched()
        .into_iter()
        .for_each(|message| note(format!("{message} (so far; one that is loaded later still counts)")));

    run(&mut tracer, child.as_mut(), &signals);
    let is_restored = tracer.stop();
    let point = tracer.clock.adjust();
    tracer.sink.context.clock.push(point);
    let summary = tracer.write_summary();
    let Tracer { sink, library, options, .. } = tracer;
    let (kept_calls, write_error) = (sink.kept_calls, sink.finish(&library).err());
    drop(library);
    if let Some(error) = &write_error {
        note(format!(
            "can't write to {}: {error}; tracing has stopped, and what was written can be read",
            options.output.display()
        ));
    }
    let status = child.map_or(0, |child| await_exit(child, &signals));
    Ok(Outcome { status, summary, kept_calls, write_error, is_restored })
}

fn describe(options: &Options, clock: &Clock) -> Start {
    Start {
        slowcall: env!("CARGO_PKG_VERSION").into(),
        host: procfs::text("/proc/sys/kernel/hostname").unwrap_or_default().trim().into(),
        clock: if clock.tsc_scale().is_some() { "tsc" } else { "monotonic" }.into(),
        ticks_per_second: clock.ticks(SECOND.into()).0,
        min_duration_ns: options.min_duration,
        time_ns: Nanos::now(),
    }
}

/// Finds and plans the command's program.
fn check_command(command: &[OsString], library: &mut Library) -> Result<Resolved> {
    let resolved = command::resolve(command.first().context("there is no command to run")?)?;
    let (shown, real) = (resolved.binary.display(), resolved.binary.canonicalize()?);
    let file = File::open(&real).with_context(|| format!("can't read {shown}"))?;
    library.load(file, Path::new("/"), &real).map_err(|why| match *why {
        crate::binary::Unsupported::NotElf => {
            anyhow!("{shown} is neither an ELF program nor a script that starts with #!")
        }
        _ => anyhow!("{shown} {why}"),
    })?;
    if let Some(loader) = ElfFile::open(&real)?.interpreter() {
        command::check_runnable(&loader).with_context(|| format!("{shown} can't start its dynamic loader"))?;
    }
    Ok(resolved)
}

/// The id of the process that `pid` is, or is a thread of.
fn check_process(pid: u32) -> Result<u32> {
    let pid = Status::read(&procfs::process_dir(pid)).map_err(|_| anyhow!("there is no process {pid}"))?.number("Tgid");
    if pid == std::process::id() {
        bail!("slowcall can't trace itself");
    }
    Process::open(pid).map_err(|error| refusal(pid, &error)).with_context(|| format!("can't trace process {pid}"))?;
    Ok(pid)
}

/// Each traced process takes a descriptor. A launched command keeps the limit that we were given.
fn raise_limits() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

fn launch(tracer: &mut Tracer, resolved: &Resolved, command: &[OsString], signals: &Signals) -> Result<Child> {
    let shown = resolved.path.display();
    let mut child = Child::spawn(&resolved.path, command, signals)?;
    raise_limits();
    let mut was_killed = false;
    let result = on_tracer_thread(|| {
        let seized = Tracee::seize(child.pid).map_err(|error| refusal(child.pid, &error));
        let mut tracee = seized.inspect_err(|_| {
            was_killed = true;
            child.signal(Signal::SIGKILL);
        })?;
        child.release();
        startup::await_exec(&mut tracee)?;
        tracer.start(tracee, Rings::Populated, || {
            was_killed = true;
            child.signal(Signal::SIGKILL);
        })
    });
    match (result, child.exec_error()) {
        (_, Some(error)) => Err(anyhow!("can't start {shown}: {error}")),
        (Err(error), _) if was_killed => Err(error.context(format!("can't trace {shown}"))),
        (Err(error), _) => {
            note(format!("{shown} was not traced: {error:#}"));
            Ok(child)
        }
        (Ok(()), _) => Ok(child),
    }
}

fn attach(tracer: &mut Tracer, pid: u32) -> Result<()> {
    raise_limits();
    tracer.attach(pid, Rings::Allocated).with_context(|| format!("can't trace process {pid}"))?;
    if tracer.options.children {
        procfs::children(pid).into_iter().for_each(|child| tracer.follow_late(child));
    }
    let until = if tracer.options.duration.is_some() { "" } else { "; Ctrl-C stops" };
    note(format!("tracing {}{until}", counted(tracer.live_processes().len() as u64, "process")));
    Ok(())
}

/// Until the time is up, the user has had enough, or nothing is left to trace.
fn run(tracer: &mut Tracer, mut child: Option<&mut Child>, signals: &Signals) {
    let began = Instant::now();
    let end = tracer.options.duration.and_then(|duration| began.checked_add(duration.into()));
    let (mut sweep, mut govern) = (Chore::after(MAX_SLEEP), Chore::after(SECOND / 10));
    let (mut flush, mut clock_point, mut summary) =
        (Chore::after(Duration::ZERO), Chore::after(Duration::ZERO), Chore::after(SECOND));
    let (mut sleep, mut last_retirement) = (MIN_SLEEP, began);
    let (mut was_asked, mut is_outliving) = (false, false);
    while !tracer.sink.has_failed() && end.is_none_or(|end| Instant::now() < end) {
        let served = tracer.serve_gates();
        sleep = match tracer.drain() {
            0.25.. => Duration::ZERO,
            _ if served => MIN_SLEEP,
            0.05.. => sleep / 2,
            _ => (sleep + sleep / 4 + MIN_SLEEP / 10).min(MAX_SLEEP),
        };
        if sweep.is_due() || tracer.is_short_of_stacks() {
            sweep = Chore::after(tracer.sweep());
        }
        if govern.is_due() {
            if tracer.govern() {
                last_retirement = Instant::now();
            }
            govern = Chore::after((last_retirement.elapsed() / 8).clamp(SECOND / 10, SECOND / 2));
        }
        if flush.is_due() {
            let point = tracer.clock.adjust();
            if clock_point.is_due() {
                tracer.sink.context.clock.push(point);
                clock_point = Chore::after(CLOCK_POINT_EVERY);
            }
            tracer.sink.flush(&tracer.library);
            flush = Chore::after(SECOND);
        }
        if summary.is_due() {
            tracer.write_summary();
            summary = Chore::after(began.elapsed().min(MAX_SUMMARY_AGE));
        }

        let has_children = child.as_mut().map(|child| child.reap(|pid| tracer.last_look(pid)));
        let is_running = child.as_ref().is_some_and(|child| child.status().is_none());
        match has_children {
            _ if is_running => {}
            _ if tracer.images.is_empty() => return,
            Some(has_children) if !has_children || was_asked || !tracer.options.children => return,
            Some(_) if !is_outliving && !tracer.live_processes().is_empty() => {
                is_outliving = true;
                note("the command has ended; still tracing the processes that it left, until they end or Ctrl-C");
            }
            _ => {}
        }
        let left = end.map_or(sleep, |end| end.saturating_duration_since(Instant::now()));
        match (signals.sleep(sleep.min(left)), child.as_ref().filter(|_| is_running)) {
            (None, _) => {}
            (Some(_), None) => return,
            (Some(request), Some(child)) => {
                was_asked = true;
                child.pass_on(request);
            }
        }
    }
}

fn await_exit(mut child: Child, signals: &Signals) -> u8 {
    loop {
        let has_children = child.reap(|_| {});
        match child.status() {
            Some(status) => return status,
            None if !has_children => return 1,
            None => signals.sleep(SECOND).into_iter().for_each(|request| child.pass_on(request)),
        }
    }
}

/// Restores a process and its descendants after their recorder was killed. Returns what was found in each.
pub fn detach(pid: u32) -> Result<Vec<(u32, Result<Cleared>)>> {
    Signals::take_over()?;
    let pid = check_process(pid)?;
    let clear = |pid| {
        let process = Process::open(pid).map_err(|error| refusal(pid, &error))?;
        let result = Control::running(&process).and_then(|mut control| resident::clear(&mut control));
        if process.is_intact() { result } else { Ok(Cleared::NothingFound) }
    };
    let mut results = vec![(pid, Ok(clear(pid).with_context(|| format!("can't restore process {pid}"))?))];
    let others = procfs::descendants(pid).into_iter().filter(|&other| other != std::process::id());
    results.extend(
        others
            .map(|other| (other, clear(other)))
            .filter(|(other, result)| result.is_ok() || procfs::live_state(&procfs::process_dir(*other)).is_some()),
    );
    Ok(results)
}
