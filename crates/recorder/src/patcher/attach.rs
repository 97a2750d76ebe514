//! Brings processes under the tracer: a program that is starting, and processes that run. Those that were forked from
//! one another share an image, as they would if they had been forked after it was patched.

use std::collections::HashSet;
use std::io::PipeWriter;
use std::sync::Arc;

use anyhow::{Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slowcall_format::base::log::LogError;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::Nanos;
use tracing::{debug, trace};

use super::Untraced;
use super::context::PatcherContext;
use super::failures::AttachFailures;
use super::group::PatchGroup;
use super::instrument::Instrumenter;
use super::lineage::ExecLineage;
use super::memory_budget::{self, MEMORY_LIMIT, NoRoom};
use super::modules::{ModuleFiles, load_program};
use super::new_process::{Arrival, NewProcess};
use super::update;
use crate::binaries::registry::{Binary, ProcessModule, UnmetSpec};
use crate::image::{Image, ImageId};
use crate::install::{self, ProbeMemory, Uninstalled};
use crate::launch::startup;
use crate::process::{PauseInterval, Process, ProcessControl, explain_denial, modules};
use crate::sys::procfs;
use crate::sys::ptrace::{Tracee, on_tracer_thread};
use crate::tracer::backlog::SHORT_LIFE;
use crate::workload::Workload;

/// A Go program's stubs have only one possible address, so those of an earlier recorder must be unmapped first. On a busy
/// machine, a thread that was preempted in one can take a while to leave it.
const GO_UNINSTALL_ATTEMPTS: usize = 16;

/// Running processes that can share an image, the parents first.
struct LineageGroup {
    /// Without a lineage there is only one process.
    lineage: Option<ExecLineage>,
    processes: Vec<Arc<Process>>,
}

fn group_by_lineage(processes: Vec<Arc<Process>>) -> Vec<LineageGroup> {
    let mut groups: Vec<LineageGroup> = Vec::new();
    for process in processes {
        let lineage = ExecLineage::of(&process);
        match groups.iter_mut().find(|group| lineage.is_some() && group.lineage == lineage) {
            Some(group) => group.processes.push(process),
            None => groups.push(LineageGroup { lineage, processes: vec![process] }),
        }
    }
    groups
}

pub struct Attacher<'a> {
    context: PatcherContext<'a>,
    first_pid: Option<u32>,
    /// If there is one, no process outside it is attached to.
    workload: Option<&'a Workload>,
    /// Whether there are rules or probe specs, and no process has been checked against them yet.
    has_unchecked_rules: bool,
    failures: AttachFailures<'a>,
}

impl<'a> Attacher<'a> {
    pub fn new(context: PatcherContext<'a>, first_pid: Option<u32>, workload: Option<&'a Workload>) -> Self {
        let selection = &context.options().selection;
        let has_unchecked_rules = !selection.rules.is_empty() || selection.probe_specs.all().next().is_some();
        Self { context, first_pid, workload, has_unchecked_rules, failures: AttachFailures::new(context) }
    }

    /// Lets the launched command go on to its `exec`, and patches it there.
    pub fn launch(&mut self, instrumenter: &mut Instrumenter<'_>, pid: u32, barrier: Option<PipeWriter>) -> Result<()> {
        // Until the command's status is collected, its id can't be another process's.
        let abort = || {
            kill(Pid::from_raw(pid as i32), Signal::SIGKILL).or_log("kill the command");
        };
        on_tracer_thread(|| {
            let mut tracee =
                Tracee::seize(pid).map_err(|error| explain_denial(pid, &error)).inspect_err(|_| abort())?;
            drop(barrier);
            startup::await_exec(&mut tracee).map_err(Untraced)?;
            self.patch_at_exec(instrumenter, tracee, Arrival::Launch, Nanos::now(), abort)
        })
    }

    /// Patches a thread that is stopped at its `exec` and has been paused `since` then, and lets it go. If the program
    /// can run untraced after an error, that is an [`Untraced`]. For any other error, `abort` is called first.
    pub fn patch_at_exec(
        &mut self,
        instrumenter: &mut Instrumenter<'_>,
        mut tracee: Tracee,
        arrival: Arrival,
        since: Nanos,
        abort: impl FnOnce(),
    ) -> Result<()> {
        let pid = tracee.tid;
        let result = (|| {
            let program = load_program(self.context, &procfs::process_dir(pid)).map_err(Untraced)?;
            let await_start = if program.is_go { startup::await_libraries } else { startup::await_thread_pointer };
            let thread_layout = await_start(&mut tracee).map_err(Untraced)?;
            let process = Arc::new(Process::open(pid).map_err(|error| Untraced(explain_denial(pid, &error)))?);
            let mut control = ProcessControl::starting(&process, tracee).map_err(Untraced)?;
            let result = self.examine(&process, program).and_then(|new_process| {
                install::check_can_map(&mut control)?;
                new_process.create_image(
                    instrumenter,
                    &mut control,
                    &PatchGroup::of_one(),
                    arrival,
                    Some(thread_layout),
                )
            });
            match result {
                Err(error) if error.is::<NoRoom>() => Err(Untraced(error).into()),
                result => result.inspect_err(|_| abort()),
            }
        })();
        let (mut tracer, duration) = (self.context.lock(), Nanos::now() - since);
        tracer.record_startup_pause(pid, PauseInterval { tid: None, start: since, duration });
        debug!("process {pid} was paused for {duration} at its start");
        result
    }

    /// Attaches to the running process that the user named, and to its descendants. Fails only if the process itself
    /// can't be attached to.
    pub fn attach_first(&mut self, instrumenter: &mut Instrumenter<'_>, pid: u32) -> Result<()> {
        let follows_children = self.context.options().children;
        let descendants = if follows_children { procfs::descendants(pid) } else { Vec::new() };
        let first = Arc::new(Process::open(pid).map_err(|error| explain_denial(pid, &error))?);
        let others = descendants.into_iter().filter_map(|pid| self.open_untraced(pid));
        let all = std::iter::once(first).chain(others).collect();
        self.attach_all(instrumenter, all, Some(pid))?;
        if follows_children {
            // For the children that were forked meanwhile.
            self.follow(instrumenter, vec![pid]);
        }
        Ok(())
    }

    /// Attaches to those of these processes and their descendants that aren't traced, and aren't too young.
    pub fn follow(&mut self, instrumenter: &mut Instrumenter<'_>, mut pids: Vec<u32>) {
        self.failures.forget_ended();
        let (mut seen, mut untraced, mut visited) = (HashSet::new(), Vec::new(), 0);
        let (given, members) = (pids.len(), self.workload.map(Workload::members));
        while let Some(&pid) = pids.get(visited).filter(|_| !self.context.is_stopping()) {
            visited += 1;
            // A traced descendant may have many children, and they report their own `exec` at a gate.
            if !seen.insert(pid) || (visited > given && self.context.is_tracing(pid)) {
                continue;
            }
            if members.as_ref().is_some_and(|members| !members.contains(&pid)) {
                trace!("skipping process {pid}: it is not in the workload");
                continue;
            }
            let Some(age) = procfs::age(pid).filter(|_| pid != std::process::id()) else {
                trace!("skipping process {pid}: it has ended, or is the recorder");
                continue;
            };
            if age < SHORT_LIFE && Some(pid) != self.first_pid {
                trace!("putting off process {pid}: it has only just started");
                self.context.follow_later(pid, SHORT_LIFE);
                continue;
            }
            untraced.extend(self.open_untraced(pid));
            self.failures.keep_watching(pid);
            pids.extend(procfs::children(pid));
        }
        let attached: Vec<u32> = untraced.iter().map(|process| process.pid).collect();
        self.attach_all(instrumenter, untraced, None).or_log("attach to new processes");
        // No gate has reported the children that they started before they were patched.
        attached.into_iter().for_each(|pid| self.context.follow_later(pid, SHORT_LIFE));
    }

    /// Leaves a process untraced for as long as it runs its present program.
    pub fn give_up(&mut self, pid: u32) {
        let process = Process::open(pid).or_trace(format_args!("open process {pid}"));
        self.failures.give_up(pid, process.and_then(|process| ExecLineage::of(&process)));
    }

    /// None if the process is gone, is traced already, can't be traced, or has been given up on.
    fn open_untraced(&self, pid: u32) -> Option<Arc<Process>> {
        if pid == std::process::id() || !procfs::has_memory(pid) {
            return None;
        }
        let process = match Process::open(pid) {
            Ok(process) => process,
            Err(error) if !procfs::has_memory(pid) || self.context.is_tracing(pid) => {
                trace!("can't open process {pid}, which has ended or is traced already: {error}");
                return None;
            }
            Err(error) => {
                self.context.report_shortfall(format!("a child is not traced: {:#}", explain_denial(pid, &error)));
                return None;
            }
        };
        let memories = ProbeMemory::find(&process).or_trace(format_args!("search process {pid} for slowcall's memory"));
        let is_traced = memories.is_some_and(|all| all.iter().any(|probe_memory| probe_memory.is_ours(&process)));
        (!is_traced && !self.failures.has_given_up_on(&process)).then(|| Arc::new(process))
    }

    /// Parents must come before their children. A failure of the `required` process is returned at once, and any other
    /// process that fails is tried again later.
    fn attach_all(
        &mut self,
        instrumenter: &mut Instrumenter<'_>,
        processes: Vec<Arc<Process>>,
        required: Option<u32>,
    ) -> Result<()> {
        for LineageGroup { lineage, mut processes } in group_by_lineage(processes) {
            let max_processes = memory_budget::max_processes(instrumenter.spare_memory_of(&processes[0])).max(1);
            if processes.len() > max_processes {
                let left_out = processes.split_off(max_processes);
                let count = counted(left_out.len() as u64, "process");
                self.context.report_shortfall(format!("{count} can't be traced: {}", NoRoom(MEMORY_LIMIT)));
                left_out.iter().for_each(|process| self.failures.give_up(process.pid, lineage.clone()));
            }
            let is_parent_apart = self.is_parent_better_apart(instrumenter, &processes);
            let (parent, workers) = processes.split_at(usize::from(is_parent_apart));
            self.attach_group(instrumenter, parent, None, &PatchGroup::of_one(), required)?;
            let group = PatchGroup { is_parent_apart, ..PatchGroup::of(workers) };
            self.attach_group(instrumenter, workers, lineage.as_ref(), &group, required)?;
        }
        Ok(())
    }

    /// Whether the program can be patched whole in one of these processes, and not in all. The first then gets an image
    /// of its own, since the workers that it forks later share its copies of the code.
    fn is_parent_better_apart(&self, instrumenter: &Instrumenter<'_>, processes: &[Arc<Process>]) -> bool {
        let ([parent, _, ..], options) = (processes, self.context.options()) else { return false };
        let each = memory_budget::code_ceiling(options, processes.len()) / processes.len() as u64;
        let whole = memory_budget::whole_program_ceiling(options);
        let program = load_program(self.context, &parent.dir()).or_log(format_args!("plan process {}", parent.pid));
        program.is_some_and(|program| (each..whole).contains(&program.code_size()))
            && instrumenter.spare_memory_of(parent) / 4 > whole
    }

    /// Without a lineage, no other process joins the group's image later.
    fn attach_group(
        &mut self,
        instrumenter: &mut Instrumenter<'_>,
        processes: &[Arc<Process>],
        lineage: Option<&ExecLineage>,
        group: &PatchGroup,
        required: Option<u32>,
    ) -> Result<()> {
        let context = self.context;
        for process in processes.iter().take_while(|_| !context.is_stopping()) {
            match self.attach(instrumenter, process, lineage, group) {
                Err(error) if required == Some(process.pid) => return Err(error),
                Err(error) => self.failures.retry_later(process.pid, ExecLineage::of(process), &error),
                Ok(()) => self.failures.forget(process.pid),
            }
        }
        let has_any = |image: &&Image| processes.iter().any(|process| image.fork_group.is_member(process.pid));
        let images: Vec<ImageId> =
            context.lock().targets.images().iter().filter(has_any).map(|image| image.id).collect();
        for image in images {
            if let Some(patches) = instrumenter.patches_mut(image) {
                patches.complete_group(lineage.is_some());
            }
            // A process that forked between two steps of its patching has a child with only the first step.
            update::all_members(instrumenter, image, processes.iter().map(|process| process.pid).collect());
        }
        Ok(())
    }

    /// Patches a running process.
    fn attach(
        &mut self,
        instrumenter: &mut Instrumenter<'_>,
        process: &Arc<Process>,
        lineage: Option<&ExecLineage>,
        group: &PatchGroup,
    ) -> Result<()> {
        let (pid, began) = (process.pid, Nanos::now());
        let result = load_program(self.context, &process.dir()).and_then(|program| {
            let attempts = if program.is_go { GO_UNINSTALL_ATTEMPTS } else { 1 };
            let new_process = self.examine(process, program)?;
            let mut control = ProcessControl::running(process)?;
            for _ in 0..attempts {
                if install::uninstall(&mut control)? != Uninstalled::Restored {
                    break;
                }
            }
            install::check_can_map(&mut control)?;
            let Some(image) = lineage.and_then(|lineage| instrumenter.image_with(lineage)) else {
                return new_process.create_image(instrumenter, &mut control, group, Arrival::Attach, None);
            };
            match new_process.join_image(instrumenter, &mut control, group, image) {
                Err(error) if !error.is::<NoRoom>() && process.is_intact() => {
                    debug!("process {pid} can't join {image}, so it gets one of its own: {error:#}");
                    new_process.create_image(instrumenter, &mut control, &PatchGroup::of_one(), Arrival::Attach, None)
                }
                result => result,
            }
        });
        let paused = self.context.lock().record_pauses_of(process);
        debug!("attaching to process {pid} took {}, and paused it for {paused}", Nanos::now() - began);
        result.map_err(|error| match process.is_intact() {
            true => error,
            false => explain_denial(pid, &std::io::Error::other("it became another program")),
        })
    }

    /// Plans the process's modules.
    fn examine<'p>(&mut self, process: &'p Arc<Process>, program: Arc<Binary>) -> Result<NewProcess<'p>> {
        let loaded = ModuleFiles::open(process)?.load(self.context, process)?;
        if std::mem::take(&mut self.has_unchecked_rules) {
            self.check_rules(process, &loaded)?;
        }
        if loaded.iter().all(|module| module.binary.id != program.id) && process.is_intact() {
            self.context.report_shortfall(format!("{} is not traced: it {}", program.path.display(), modules::MOVED));
        }
        Ok(NewProcess::new(process, program, loaded))
    }

    /// Before the first process is touched: refuses a rule or a probe spec that can never be met, and warns of one that
    /// only a later module can meet.
    fn check_rules(&self, process: &Process, loaded: &[ProcessModule]) -> Result<()> {
        let has_children = self.context.options().children && !procfs::children(process.pid).is_empty();
        let may_load_more =
            has_children || self.workload.is_some() || loaded.iter().any(|module| module.binary.can_load_code);
        let tracer = &mut *self.context.lock();
        for warning in tracer.triggers.async_fn_warnings(&tracer.registry) {
            tracer.warnings.warn_once(warning);
        }
        let rules = tracer.triggers.unmatched_rules(&tracer.registry).into_iter();
        let rules = rules.map(|why| UnmetSpec { why, may_be_met_later: true });
        for UnmetSpec { why, may_be_met_later } in rules.chain(tracer.registry.unmet_specs()) {
            if !(may_load_more && may_be_met_later) {
                bail!(why);
            }
            tracer.warnings.warn_once(format!("{why} (so far; one that is loaded later still counts)"));
        }
        Ok(())
    }
}
