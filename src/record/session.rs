//! One run of the recorder, from the checks before tracing begins to the last chunk of the recording.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;

use super::causes::Causes;
use super::clock::Clock;
use super::keeping::Keeping;
use super::library::Library;
use super::live::Live;
use super::tracer::Tracer;
use super::{Options, Target, requests, rounds};
use crate::base::latency::Latency;
use crate::base::text::{counted, note};
use crate::base::units::Nanos;
use crate::binary::ElfFile;
use crate::format::{Start, Summary};
use crate::kernel::{Kernel, Settings};
use crate::process::command::{self, Resolved};
use crate::process::launch::Child;
use crate::process::procfs::{self, Status};
use crate::process::signals::Signals;
use crate::process::{Control, Process, Tracee, on_tracer_thread, refusal, startup};
use crate::resident::{self, Cleared, Rings};

const SECOND: Duration = Duration::from_secs(1);

pub struct Outcome {
    /// The command's, or zero.
    pub status: u8,
    pub summary: Summary,
    pub kept_calls: u64,
    pub kept_hits: u64,
    /// How many a flight recorder wrote.
    pub snapshots: Option<u64>,
    /// Whether the recording ends early, or a flight recorder's last summary is missing.
    pub has_write_failed: bool,
    pub is_restored: bool,
}

/// `on_start` is called once tracing is on, and may start threads that ask the recorder things.
pub fn record(options: Options, target: &Target, on_start: impl FnOnce(Live)) -> Result<Outcome> {
    let signals = Signals::take_over()?;
    let settings = Settings {
        period: options.sample_period,
        children: options.children,
        budget: options.budget,
        lists_io: options.selection.rules.iter().any(|rule| rule.latency() == Some(Latency::BlockIo)),
    };
    let opening =
        options.kernel.then(|| std::thread::Builder::new().spawn(move || Kernel::open(settings))).transpose()?;
    let mut library = Library::new(options.selection.clone(), options.debug.clone());
    let (clock, resolved) = Clock::calibrate(options.clock, || match target {
        Target::Command(command) => check_command(command, &mut library).map(Some),
        Target::Process(pid) => check_process(*pid).map(|_| None),
    })?;
    let resolved = resolved?;

    let (live, questions) = Live::new();
    if let Err(error) = requests::serve(live.clone()) {
        note(format!("`slowcall snapshot` won't reach this recorder: {error}"));
    }
    let start = describe(&options, &clock);
    let (mut keeping, sink) = Keeping::begin(&options, &start)?;
    let begun = Tracer::new(options, library, clock, start, sink, resolved.is_some()).context("can't start a thread");
    let begun = begun.and_then(|mut tracer| {
        let kernel = opening.and_then(|opening| opening.join().ok());
        check_latency_rules(&tracer.options, kernel.as_ref())?;
        tracer.library.kernel = kernel.as_ref().and_then(Kernel::symbols);
        tracer.causes = kernel.map(Causes::new);
        let child = match (target, resolved) {
            (Target::Command(command), Some(resolved)) => Some(launch(&mut tracer, &resolved, command, &signals)?),
            (Target::Process(pid), _) => attach(&mut tracer, check_process(*pid)?).map(|()| None)?,
            _ => None,
        };
        Ok((tracer, child))
    });
    let (mut tracer, mut child) = begun.inspect_err(|_| keeping.take_back())?;
    if let Some(causes) = &mut tracer.causes {
        causes.kernel.begin();
        causes.kernel.shortfall().into_iter().for_each(note);
    }
    for message in tracer.library.unmatched() {
        note(format!("{message} (so far; one that is loaded later still counts)"));
    }
    on_start(live);

    rounds::run(&mut tracer, &mut keeping, questions, child.as_mut(), &signals);
    let mut outcome = keeping.finish(tracer);
    outcome.status = child.map_or(0, |child| await_exit(child, &signals));
    Ok(outcome)
}

fn check_latency_rules(options: &Options, kernel: Option<&Kernel>) -> Result<()> {
    for rule in &options.selection.rules {
        match (rule.latency(), kernel) {
            (Some(_), None) => bail!("--when '{rule}' can't fire with --kernel off"),
            (Some(Latency::BlockIo), Some(kernel)) if !kernel.has_bpf() => {
                bail!("--when '{rule}' can't fire: {}", kernel.shortfall().unwrap_or_default())
            }
            _ => {}
        }
    }
    Ok(())
}

fn describe(options: &Options, clock: &Clock) -> Start {
    Start {
        slowcall: env!("CARGO_PKG_VERSION").into(),
        host: procfs::text("/proc/sys/kernel/hostname").unwrap_or_default().trim().into(),
        pid: std::process::id(),
        clock: if clock.tsc_scale().is_some() { "tsc" } else { "monotonic" }.into(),
        ticks_per_second: clock.ticks(SECOND.into()).0,
        min_duration_ns: options.min_duration,
        time_ns: Nanos::now(),
        flight: None,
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
pub(super) fn check_process(pid: u32) -> Result<u32> {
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
    tracer.causes.iter_mut().for_each(|causes| causes.kernel.watch(child.pid));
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
    if let Some(causes) = &mut tracer.causes {
        let descendants = if tracer.options.children { procfs::descendants(pid) } else { Vec::new() };
        let processes = std::iter::once(pid).chain(descendants).filter(|&other| other != std::process::id());
        processes.filter(|&pid| Process::open(pid).is_ok()).for_each(|pid| causes.kernel.watch(pid));
    }
    tracer.attach(pid, Rings::Allocated).with_context(|| format!("can't trace process {pid}"))?;
    if tracer.options.children {
        procfs::children(pid).into_iter().for_each(|child| tracer.follow_late(child));
    }
    let until = if tracer.options.duration.is_some() { "" } else { "; Ctrl-C stops" };
    note(format!("tracing {}{until}", counted(tracer.live_processes().len() as u64, "process")));
    Ok(())
}

fn await_exit(mut child: Child, signals: &Signals) -> u8 {
    loop {
        let has_children = child.reap(|_, _| {});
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
            .filter(|(other, result)| result.is_ok() || procfs::has_memory(*other)),
    );
    Ok(results)
}
