//! One run of the recorder, from the checks before tracing begins to the last chunk of the recording.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread::{JoinHandle, Thread};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use slowcall_format::Start;
use slowcall_format::base::latency::KernelLatency;
use slowcall_format::base::log::LogError;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::Nanos;
use slowcall_instrument::elf::{ElfFile, Unsupported};
use tracing::{debug, info, warn};

use super::control::RecorderHandle;
use super::control_socket;
use super::event_loop::EventLoop;
use super::output_mode::{OutputMode, RecordOutcome};
use crate::binaries::plan_worker::Abandoned;
use crate::binaries::registry::{BinaryRegistry, LoadResult, Lookup};
use crate::clock::Clock;
use crate::kernel::{KernelCollector, KernelSettings};
use crate::launch::child::Child;
use crate::launch::command::{self, ResolvedCommand};
use crate::options::{Options, TraceTarget};
use crate::patcher::{FirstProcess, Patcher, Untraced};
use crate::process::lookup::check_process;
use crate::process::{Process, host, modules};
use crate::sys::procfs;
use crate::sys::signals::Signals;
use crate::sys::terminal::status;
use crate::tracer::Tracer;
use crate::workload::Workload;

/// How often the event loop does its urgent work while the first processes are being patched.
const STARTUP_ROUND: Duration = Duration::from_millis(5);
const SECOND: Duration = Duration::from_secs(1);

/// Traces the target until it ends, the time is up or the user stops it. `on_start` is called once tracing is on, and
/// may start threads that send requests to the recorder.
pub fn record(options: Options, target: &TraceTarget, on_start: impl FnOnce(RecorderHandle)) -> Result<RecordOutcome> {
    let began = Nanos::now();
    let signals = Signals::take_over()?;
    host::check()?;
    let starting = status::show(if matches!(target, TraceTarget::Command(_)) { "preparing" } else { "attaching" });
    // These three are slow, and overlap: loading BPF, calibrating the clock, and planning the first binaries.
    let opening_kernel = open_kernel(&options)?;
    let mut registry = BinaryRegistry::new(options.selection.clone(), options.debug.clone());
    let (clock, resolved) = Clock::calibrate(options.clock, || match target {
        TraceTarget::Command(command) => check_command(command, &mut registry, &signals).map(Some),
        TraceTarget::Process(pid) => {
            check_process(*pid).and_then(|pid| plan_ahead(pid, &mut registry, &signals)).map(|()| None)
        }
        TraceTarget::Workload(_) => Ok(None),
    })?;
    let resolved = resolved?;
    // From now on, a command may write to the terminal.
    let starting = resolved.is_none().then_some(starting);

    let (live, requests) = RecorderHandle::new();
    if let Err(error) = control_socket::serve(live.clone()) {
        warn!("`slowcall snapshot` won't reach this recorder: {error}");
    }
    let start = recording_header(&options, &clock);
    let (mut output_mode, sink) = OutputMode::begin(&options, &start)?;
    let tracer = Tracer::new(options.clone(), registry, clock, start, sink).context("can't start a thread");
    let prepared = tracer.and_then(|mut tracer| {
        add_kernel(&mut tracer, opening_kernel)?;
        tracer.learn_binaries();
        let (first, child) = first_process(target, resolved.as_ref(), &signals)?;
        set_own_limits();
        first.pid().into_iter().for_each(|pid| watch_in_kernel(&mut tracer, pid, child.is_none()));
        Ok((Mutex::new(tracer), first, child))
    });
    let (tracer, first, mut child) = prepared.inspect_err(|_| output_mode.roll_back())?;

    let workload = if let TraceTarget::Workload(workload) = target { Some(workload) } else { None };
    let subject = match (&resolved, first.pid()) {
        (Some(resolved), _) => resolved.path.display().to_string(),
        (None, Some(pid)) => format!("process {pid}"),
        (None, None) => "the service".into(),
    };
    let (is_stopping, (send_first_result, first_result)) = (AtomicBool::new(false), channel());
    let result = std::thread::scope(|scope| {
        let mut patcher = Patcher::new(&tracer, &options, &is_stopping, &first, workload);
        let work = move || {
            send_first_result.send(patcher.begin(first)).or_log("report that the first process is patched");
            patcher.run();
        };
        let thread = std::thread::Builder::new().name("patcher".into()).spawn_scoped(scope, work)?;
        let _guard = PatcherGuard { is_stopping: &is_stopping, thread: thread.thread().clone() };
        let mut event_loop = EventLoop::new(&options, workload.is_some());
        let result = await_startup(&tracer, &mut event_loop, &first_result, &signals, child.as_ref(), &is_stopping);
        drop(starting);
        check_startup(result, child.as_mut(), &subject)?;
        if !is_stopping.load(Relaxed) {
            debug!("the first process is patched, {} after the recorder's start", Nanos::now() - began);
            announce_start(&mut tracer.lock(), child.is_none(), workload);
            on_start(live);
            let reason = event_loop.run(&tracer, &mut output_mode, requests, child.as_mut(), &signals);
            debug!("stopping, because {reason}");
        }
        anyhow::Ok(())
    });
    debug!("stopping: the patcher has ended");
    let mut tracer = tracer.into_inner();
    if let Err(error) = result {
        tracer.stop();
        output_mode.roll_back();
        return Err(error);
    }
    let mut outcome = output_mode.finish(tracer);
    outcome.status = child.map_or(0, |child| await_exit(child, &signals));
    Ok(outcome)
}

/// Stops the patcher when it is dropped.
struct PatcherGuard<'a> {
    is_stopping: &'a AtomicBool,
    thread: Thread,
}

impl Drop for PatcherGuard<'_> {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        self.thread.unpark();
    }
}

/// Opens the kernel's sources of events on another thread. None with `--kernel off`.
fn open_kernel(options: &Options) -> std::io::Result<Option<JoinHandle<KernelCollector>>> {
    let settings = KernelSettings {
        sample_period: options.sample_period,
        is_sample_period_fixed: options.is_sample_period_fixed,
        children: options.children,
        budget: options.budget,
        lists_block_io: options.selection.rules.iter().any(|rule| rule.latency() == Some(KernelLatency::BlockIo)),
    };
    options.kernel.then(|| std::thread::Builder::new().spawn(move || KernelCollector::open(settings))).transpose()
}

/// Waits for [`open_kernel`], and refuses the rules on latencies that the kernel won't report.
fn add_kernel(tracer: &mut Tracer, opening: Option<JoinHandle<KernelCollector>>) -> Result<()> {
    let kernel =
        opening.and_then(|thread| thread.join().map_err(|_| "its thread panicked").or_log("open the kernel's events"));
    for rule in &tracer.options().selection.rules {
        match (rule.latency(), &kernel) {
            (Some(_), None) => bail!("--when '{rule}' can't fire with --kernel off"),
            (Some(KernelLatency::BlockIo), Some(kernel)) => {
                if let Some(shortfall) = kernel.bpf_shortfall() {
                    bail!("--when '{rule}' can't fire: {shortfall}");
                }
            }
            _ => {}
        }
    }
    kernel.into_iter().for_each(|kernel| tracer.use_kernel(kernel));
    Ok(())
}

/// Forks the command, which then waits for the patcher, or checks the running process once more.
fn first_process(
    target: &TraceTarget,
    resolved: Option<&ResolvedCommand>,
    signals: &Signals,
) -> Result<(FirstProcess, Option<Child>)> {
    match (target, resolved) {
        (TraceTarget::Command(command), Some(resolved)) => {
            let mut child = Child::spawn(&resolved.path, command, signals)?;
            Ok((FirstProcess::Launched { pid: child.pid, barrier: child.take_barrier() }, Some(child)))
        }
        (TraceTarget::Process(pid), _) => Ok((FirstProcess::Running { pid: check_process(*pid)? }, None)),
        (TraceTarget::Workload(_), _) => Ok((FirstProcess::AnyMember, None)),
        (TraceTarget::Command(_), None) => bail!("there is no command to run"),
    }
}

/// Waits until the patcher is done with the first processes, and makes it stop if the user asks for that meanwhile.
fn await_startup(
    tracer: &Mutex<Tracer>,
    event_loop: &mut EventLoop,
    first_result: &Receiver<Result<()>>,
    signals: &Signals,
    child: Option<&Child>,
    is_stopping: &AtomicBool,
) -> Result<()> {
    loop {
        match first_result.recv_timeout(STARTUP_ROUND) {
            Ok(result) => return result,
            Err(RecvTimeoutError::Disconnected) => bail!("the patcher has failed"),
            Err(RecvTimeoutError::Timeout) => event_loop.run_urgent(&mut tracer.lock()),
        }
        if let Some(request) = signals.sleep(Duration::ZERO) {
            is_stopping.store(true, Relaxed);
            child.iter().for_each(|child| child.forward_stop_request(request));
        }
    }
}

/// Fails unless the first process is traced, or is a command that runs untraced.
fn check_startup(result: Result<()>, child: Option<&mut Child>, subject: &str) -> Result<()> {
    match (result, child.and_then(Child::exec_error)) {
        (_, Some(error)) => Err(anyhow!("can't start {subject}: {error}")),
        (Err(error), _) if error.is::<Untraced>() => {
            warn!("{subject} was not traced: {error:#}");
            Ok(())
        }
        (Err(error), _) if error.is::<Abandoned>() => Err(error),
        (result, _) => result.with_context(|| format!("can't trace {subject}")),
    }
}

/// Starts the collectors, and tells the user what is traced and what isn't.
fn announce_start(tracer: &mut Tracer, is_attach: bool, workload: Option<&Workload>) {
    tracer.begin();
    if is_attach {
        let until = if tracer.options().duration.is_some() { "" } else { "; Ctrl-C stops" };
        let later = workload.map(|workload| format!(" in {workload}, and whatever starts there")).unwrap_or_default();
        info!("tracing {}{later}{until}", counted(tracer.targets.live_processes().len() as u64, "process"));
    }
    tracer.triggers.matches(&tracer.registry).iter().for_each(|message| info!("{message}"));
    tracer.collectors.warn_of_shortfalls();
    for message in tracer.registry.unmatched_patterns().into_iter().filter(|_| !tracer.registry.binaries.is_empty()) {
        warn!("{message} (so far; one that is loaded later still counts)");
    }
}

fn recording_header(options: &Options, clock: &Clock) -> Start {
    Start {
        slowcall: env!("CARGO_PKG_VERSION").into(),
        host: procfs::text("/proc/sys/kernel/hostname")
            .or_log("read the host's name")
            .unwrap_or_default()
            .trim()
            .into(),
        pid: std::process::id(),
        clock: if clock.tsc_scale().is_some() { "tsc" } else { "monotonic" }.into(),
        ticks_per_second: clock.ticks(SECOND.into()).0,
        min_duration_ns: options.min_duration,
        time_ns: Nanos::now(),
        flight: None,
    }
}

/// Plans the binary in `file`, which lies at `path` below `root`. Fails if the user asks to stop meanwhile.
fn plan(registry: &mut BinaryRegistry, file: File, root: &Path, path: &Path, signals: &Signals) -> Result<LoadResult> {
    match registry.look_up(file, root, path) {
        Lookup::Known(result) => Ok(result),
        Lookup::New(job) => {
            let _status = status::show(format!("reading the functions of {}", path.display()));
            Ok(registry.add(job.plan(|| signals.sleep(Duration::ZERO).is_some())?))
        }
    }
}

/// Plans a running process's modules in advance. The patcher later tells the user of those that can't be traced.
fn plan_ahead(pid: u32, registry: &mut BinaryRegistry, signals: &Signals) -> Result<()> {
    let Some(process) = Process::open(pid).or_log(format_args!("open process {pid}")) else { return Ok(()) };
    let maps = process.maps().or_log(format_args!("read the mappings of process {pid}")).unwrap_or_default();
    for mapping in modules::first_mappings(&maps) {
        let path = mapping.path.display();
        if let Some(file) = modules::open(&process, mapping).or_log(format_args!("open {path}")) {
            plan(registry, file, &process.dir().join("root"), &mapping.path, signals)?
                .or_log(format_args!("plan {path}"));
        }
    }
    Ok(())
}

/// Finds and plans the command's program.
fn check_command(command: &[OsString], registry: &mut BinaryRegistry, signals: &Signals) -> Result<ResolvedCommand> {
    let resolved = command::resolve(command.first().context("there is no command to run")?)?;
    let (shown, real) = (resolved.binary.display(), resolved.binary.canonicalize()?);
    let file = File::open(&real).with_context(|| format!("can't read {shown}"))?;
    plan(registry, file, Path::new("/"), &real, signals)?.map_err(|why| match *why {
        Unsupported::NotElf => anyhow!("{shown} is neither an ELF program nor a script that starts with #!"),
        _ => anyhow!("{shown} {why}"),
    })?;
    if let Some(loader) = ElfFile::open(&real)?.interpreter() {
        command::check_runnable(&loader).with_context(|| format!("{shown} can't start its dynamic loader"))?;
    }
    Ok(resolved)
}

/// Raises the limit of descriptors, since each traced process takes one, and has the kernel kill the recorder rather
/// than the program if memory runs out. A launched command has been forked by now, and keeps the settings that slowcall
/// had.
fn set_own_limits() {
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
        .or_log("raise the limit of open files");
    std::fs::write("/proc/self/oom_score_adj", "1000").or_log("raise the recorder's OOM score");
}

/// Has the kernel report the events of the first process and its descendants.
fn watch_in_kernel(tracer: &mut Tracer, pid: u32, is_attach: bool) {
    if !tracer.collectors.is_enabled() {
        return;
    }
    let descendants = if tracer.options().children { procfs::descendants(pid) } else { Vec::new() };
    let can_open = |other: u32| Process::open(other).or_log(format_args!("open process {other}")).is_some();
    let others = descendants.into_iter().filter(|&other| other != std::process::id() && can_open(other));
    for pid in std::iter::once(pid).chain(others) {
        tracer.collectors.watch(pid);
        if is_attach {
            tracer.collectors.note_sleeping_threads(pid);
        }
    }
}

/// Waits for the launched command, which may outlive the tracing, and passes requests to stop on to it.
fn await_exit(mut child: Child, signals: &Signals) -> u8 {
    loop {
        child.reap(|_| {});
        match child.status() {
            Some(status) => return status,
            None => signals.sleep(SECOND).into_iter().for_each(|request| child.forward_stop_request(request)),
        }
    }
}
