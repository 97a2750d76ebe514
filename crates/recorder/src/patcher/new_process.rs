//! Gives a process that is not traced yet the shared memory and the patches of an image: a new one, or an existing one.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use slowcall_format::base::address::PAGE;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::{Bytes, Ticks};
use slowcall_instrument::abi::geometry::RingMode;
use slowcall_instrument::abi::layout::PRIVATE_SIZE;
use slowcall_instrument::probe::{self, BpfEnv, ProbeSettings};
use tracing::debug;

use super::context::PatcherContext;
use super::group::PatchGroup;
use super::instrument::Instrumenter;
use super::lineage::ExecLineage;
use super::memory_budget::{Allowance, ProgramNeeds};
use super::modules::read_maps;
use super::patches::{ImageMemory, ImagePatches};
use crate::binaries::registry::{Binary, ProcessModule};
use crate::clock::Clock;
use crate::image::fork_group::ForkGroup;
use crate::image::{Image, ImageId};
use crate::install::{self, ProbeMemory};
use crate::options::{Options, Timing};
use crate::process::thread_layout::ThreadLayout;
use crate::process::{Process, ProcessControl, modules};
use crate::shm::SharedMemory;
use crate::sys::headroom::Headroom;
use crate::sys::procfs;

/// How long a thread waits at a gate for a recorder that is busy, stopped or dead.
pub const GATE_TIMEOUT: Duration = Duration::from_secs(1);

/// How a process comes under the tracer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// The process is the launched command, and is paused at its start.
    Launch,
    /// The process is paused at the start of a program that may not live long.
    Exec,
    /// The process is running.
    Attach,
}

/// The memory that has been mapped in a process for a new image.
struct NewMemory {
    thread_layout: ThreadLayout,
    allowance: Allowance,
    probe_memory: ProbeMemory,
    shared: Arc<SharedMemory>,
    /// Whether every page must be allocated in advance, because the kernel's commit limit is strict.
    is_commit_strict: bool,
}

/// A process whose program and modules are planned. If it can't be given an image, it is left as it was.
pub struct NewProcess<'p> {
    process: &'p Arc<Process>,
    program: Arc<Binary>,
    modules: Vec<ProcessModule>,
}

impl<'p> NewProcess<'p> {
    pub fn new(process: &'p Arc<Process>, program: Arc<Binary>, modules: Vec<ProcessModule>) -> Self {
        Self { process, program, modules }
    }

    /// Gives the process the memory and the patches of an image that others of its lineage have.
    pub fn join_image(
        &self,
        instrumenter: &mut Instrumenter<'_>,
        control: &mut ProcessControl<'_>,
        group: &PatchGroup,
        image: ImageId,
    ) -> Result<()> {
        let (context, pid) = (instrumenter.context(), self.process.pid);
        let ImageMemory { probe_memory, shared, settings } = instrumenter.add_process(image, self.process)?;
        context
            .with_image(image, |image| image.fork_group.join(self.process.clone()))
            .context("its image has ended")?;
        let map_probe_memory = |control: &mut ProcessControl<'_>| {
            let ThreadLayout { tid_offset, rseq } = self.thread_layout(control)?;
            ensure!((tid_offset, rseq) == (settings.tid_offset, settings.rseq), "its threads are set up differently");
            ProbeMemory::ensure_unclaimed(control.process)?;
            probe_memory.join(control, &shared)
        };
        instrumenter.instrument(image, control, &self.modules, group, Some(&map_probe_memory)).inspect_err(|_| {
            roll_back(control);
            context.with_image(image, |image| image.fork_group.leave(pid));
        })?;
        debug!("process {pid} is traced, and has joined {image}");
        self.check_for_new_libraries(context, image);
        Ok(())
    }

    /// Gives the process an image of its own, which the rest of its group can join. `thread_layout` is given if it is
    /// known.
    pub fn create_image(
        &self,
        instrumenter: &mut Instrumenter<'_>,
        control: &mut ProcessControl<'_>,
        group: &PatchGroup,
        arrival: Arrival,
        thread_layout: Option<ThreadLayout>,
    ) -> Result<()> {
        let context = instrumenter.context();
        let headroom = Headroom::of(&self.process.dir());
        let clock = context.lock().clock.clone();
        let memory = self.map_memory(instrumenter, control, group, thread_layout, &headroom, &clock)?;
        let (image, patches) = allocate_pages(control, &memory, arrival)
            .and_then(|()| self.build_image(context, control, group, &memory, &clock))
            .inspect_err(|_| roll_back(control))?;
        let id = image.id;
        instrumenter.add_image(image, patches);
        instrumenter.instrument(id, control, &self.modules, group, None).inspect_err(|_| {
            instrumenter.discard_image(id);
            roll_back(control);
        })?;

        let (name, layout) = (&self.program.name, memory.allowance.layout);
        let (ring, rings) = (Bytes(layout.ring_stride() - PAGE), layout.ring_count());
        debug!("process {} ({name}) is traced, in {id}, with {rings} rings of {ring}", self.process.pid);
        if let Some(limit) = memory.allowance.cut_by {
            let message = format!("{name} has smaller histograms, and rings of {ring}, to stay within {limit}");
            context.lock().warnings.warn_once(message);
        }
        if arrival == Arrival::Attach {
            self.check_for_new_libraries(context, id);
        }
        Ok(())
    }

    fn thread_layout(&self, control: &mut ProcessControl<'_>) -> Result<ThreadLayout> {
        if self.program.is_go { Ok(ThreadLayout::UNUSED) } else { control.thread_layout() }
    }

    /// Sizes the shared memory to the budget, and maps it in one pause.
    fn map_memory(
        &self,
        instrumenter: &Instrumenter<'_>,
        control: &mut ProcessControl<'_>,
        group: &PatchGroup,
        thread_layout: Option<ThreadLayout>,
        headroom: &Headroom,
        clock: &Clock,
    ) -> Result<NewMemory> {
        let options = instrumenter.context().options();
        let binaries = || self.modules.iter().map(|module| &module.binary);
        let needs = ProgramNeeds {
            cpus: procfs::cpu_count(),
            functions: binaries().map(|binary| binary.functions.len() as u32).sum(),
            has_rseq: true,
            is_go: self.program.is_go,
            is_flight: options.is_flight(),
            may_lock: binaries().any(|binary| binary.may_lock_memory),
        };
        let spare = instrumenter.spare_memory(headroom);
        let allow = |has_rseq| Allowance::new(options, ProgramNeeds { has_rseq, ..needs }, headroom, spare);
        // Whether the threads have rseq may be known only in the pause, so the place must do for either layout.
        let largest = allow(true)?.layout.shared_size().max(allow(false)?.layout.shared_size());
        let hint = group.place_for_memory(&self.modules, PRIVATE_SIZE + largest);
        control.in_one_pause(|control| {
            let thread_layout = thread_layout.map_or_else(|| self.thread_layout(control), Ok)?;
            let allowance = allow(thread_layout.rseq.is_some())?;
            // Another recorder may have come while this one was planning.
            ProbeMemory::ensure_unclaimed(control.process)?;
            let (probe_memory, shared) =
                ProbeMemory::create(control, allowance.layout, hint, |ticks| clock.nanos(ticks))?;
            let is_commit_strict = headroom.is_commit_strict;
            Ok(NewMemory { thread_layout, allowance, probe_memory, shared: Arc::new(shared), is_commit_strict })
        })
    }

    /// Makes the tracer's side of the new image, and the patcher's.
    fn build_image(
        &self,
        context: PatcherContext<'_>,
        control: &ProcessControl<'_>,
        group: &PatchGroup,
        memory: &NewMemory,
        clock: &Clock,
    ) -> Result<(Image, ImagePatches)> {
        let (options, probe_memory) = (context.options(), memory.probe_memory);
        let (probe_clock, clock_offset) = match clock.tsc_scale() {
            Some(scale) => (probe::ProbeClock::Tsc { scale }, 0),
            None => {
                let [its, own] = [&self.process.dir(), Path::new("/proc/self")].map(procfs::monotonic_offset);
                (probe::ProbeClock::Monotonic { function: control.vdso.clock_gettime()? }, its - own)
            }
        };
        let settings = ProbeSettings {
            base: probe_memory.base,
            layout: memory.allowance.layout,
            tid_offset: memory.thread_layout.tid_offset,
            rseq: memory.thread_layout.rseq,
            go: self.program.go_layout,
            clock: probe_clock,
            min_duration: clock.ticks(options.min_duration),
            tick_period: clock.ticks(options.tick_period().unwrap_or_default()),
            traces_children: options.children,
            copies_text: options.request_text,
            gate_timeout: clock.ticks(GATE_TIMEOUT.into()),
            waits_at_exec: options.is_exact(),
            waits_at_load: options.is_exact() && context.is_launch(),
        };
        let fork_group = ForkGroup::new(probe_memory, self.process.clone());
        let mut image = Image::new(memory.shared.clone(), &settings, fork_group, clock, clock_offset);
        if !context.lock().collectors.is_enabled() {
            image.stop_following_goroutines();
        }
        let bpf_env = image.prepare_bpf(bpf_environment(options, control)?);
        let patches = ImagePatches::new(
            ImageMemory { probe_memory, shared: memory.shared.clone(), settings },
            ExecLineage::of(self.process),
            self.program.id,
            group,
            bpf_env,
            memory.allowance.address_space,
            memory.is_commit_strict,
        );
        if options.timing == Timing::Light && !settings.layout.has_light() {
            let why = "its limits leave no room for the light probes";
            context.report_shortfall(format!("{} is timed exactly: {why}", self.program.name));
        }
        Ok((image, patches))
    }

    /// No gate reports a library that was loaded after the modules were listed and before the loader was patched.
    fn check_for_new_libraries(&self, context: PatcherContext<'_>, image: ImageId) {
        if read_maps(self.process).is_some_and(|maps| modules::first_mappings(&maps).len() != self.modules.len()) {
            context.lock().backlog.update_libraries(image, self.process.clone(), Duration::ZERO);
        }
    }
}

/// Takes out of the process what a failed attempt has put there.
fn roll_back(control: &mut ProcessControl<'_>) {
    let pid = control.process.pid;
    install::uninstall(control).or_log(format_args!("restore process {pid} after a failure"));
}

/// Allocates the pages of the shared memory that are sure to be used, or every page under a strict commit limit.
fn allocate_pages(control: &mut ProcessControl<'_>, memory: &NewMemory, arrival: Arrival) -> Result<()> {
    let layout = memory.shared.layout;
    // Of per-CPU rings the last is seldom used, and so are most of many per-thread rings.
    let busy_rings = match layout.ring_mode {
        RingMode::PerCpu => layout.shards,
        RingMode::PerThread(count) => count.min(procfs::cpu_count()),
    };
    let busy = layout.ring(0).offset..layout.ring(busy_rings).offset;
    if memory.is_commit_strict || arrival != Arrival::Exec {
        let bytes = if memory.is_commit_strict { 0..layout.shared_size() } else { busy.clone() };
        memory.shared.allocate(bytes).context("can't allocate the rings")?;
    }
    if arrival == Arrival::Launch { memory.probe_memory.populate(control, busy) } else { Ok(()) }
}

/// What the helpers of the user's eBPF programs report about the process. The image fills in `began`.
fn bpf_environment(options: &Options, control: &ProcessControl<'_>) -> Result<BpfEnv> {
    let Some(object) = options.selection.probe_specs.bpf.clone() else { return Ok(BpfEnv::default()) };
    let (dir, mut name) = (control.process.dir(), [0; 16]);
    let status = procfs::TaskStatus::read(&dir)?;
    name.iter_mut().zip(std::fs::read(dir.join("comm"))?.trim_ascii_end()).for_each(|(to, from)| *to = *from);
    let user = u64::from(status.number("Gid")) << 32 | u64::from(status.number("Uid"));
    Ok(BpfEnv {
        bpf: Some(object),
        clock_gettime: control.vdso.clock_gettime()?,
        began: Ticks(0),
        uid_gid: user,
        comm: name,
    })
}
