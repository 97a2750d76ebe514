//! Brings processes under the tracer: a program that is starting, one that runs, and the libraries
//! that either loads later.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::Buffers;
use super::family::Family;
use super::image::Image;
use super::installing::Placed;
use super::sink::Sink;
use super::tracer::Tracer;
use crate::base::units::{Nanos, Ticks};
use crate::process::threading::Threading;
use crate::process::{Control, Mapping, Process, Tracee, modules, on_tracer_thread, procfs, refusal, startup};
use crate::resident::{self, Resident};
use crate::shm::gates::{self, Gate};
use crate::shm::layout::{Layout, Rings};
use crate::x86_64::probe::{self, Settings, Surroundings};

/// How long a thread waits at a gate for a recorder that is busy, stopped or dead.
const GATE_PATIENCE: Nanos = Nanos(1_000_000_000);
const THREAD_RINGS: u32 = 64;
const LATE_TRIES: u32 = 3;
const LATE_RETRY: Duration = Duration::from_millis(5);

/// The files of a process's modules, opened and not yet planned.
struct Mapped {
    maps: Vec<Mapping>,
    files: Vec<(Mapping, std::io::Result<File>)>,
}

impl Mapped {
    fn read(process: &Process) -> Result<Self> {
        let maps = process.maps()?;
        let files = modules::code_mappings(&maps)
            .into_iter()
            .map(|mapping| (mapping.clone(), modules::open(process, mapping)))
            .collect();
        Ok(Self { maps, files })
    }
}

impl Tracer {
    /// Plans the program that a process runs, or says why it can't be traced.
    fn check_program(&mut self, dir: &Path) -> Result<()> {
        let path = dir.join("exe").read_link().context("can't tell which program it runs")?;
        let path =
            Path::new(path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or(path.as_path(), Path::new));
        let file = File::open(dir.join("exe")).with_context(|| format!("can't read {}", path.display()))?;
        self.library.load(file, &dir.join("root"), path).map(drop).map_err(|why| anyhow!("{} {why}", path.display()))
    }

    fn place(&mut self, process: &Process, mapped: Mapped) -> Vec<Placed> {
        let mut placed = Vec::new();
        for (mapping, file) in mapped.files {
            let loaded = file.map_err(|error| format!("can't be read: {error}"));
            match loaded.and_then(|file| {
                self.library.load(file, &process.dir().join("root"), &mapping.path).map_err(|why| why.to_string())
            }) {
                Ok(binary) => {
                    placed.extend(modules::bias(&mapped.maps, &mapping, &binary.segments).map(|bias| (binary, bias)))
                }
                Err(_) if !process.is_intact() => {}
                Err(why) => self.note_once(format!("not tracing {}, which {why}", mapping.path.display())),
            }
        }
        placed
    }

    /// Before the first process is touched: refuses a rule or a wish that can never be met, and warns of one that may not.
    fn check_rules(&mut self, process: &Process) -> Result<()> {
        if !std::mem::take(&mut self.has_unchecked_rules) {
            return Ok(());
        }
        let placed = self.place(process, Mapped::read(process)?);
        self.triggers.learn(&self.library);
        let has_children = self.options.children && !procfs::children(process.pid).is_empty();
        let may_grow = has_children || placed.iter().any(|(binary, _)| binary.can_load_code);
        self.triggers.asynchronous(&self.library).into_iter().for_each(|warning| self.note_once(warning));
        let unmatched = self.triggers.unmatched(&self.library).into_iter().map(|why| (why, true));
        for (why, may_be_loaded) in unmatched.chain(self.library.unmet()) {
            if !(may_grow && may_be_loaded) {
                bail!(why);
            }
            self.note_once(format!("{why} (so far; one that is loaded later still counts)"));
        }
        Ok(())
    }

    /// Patches a thread that is stopped at its `exec`, and lets it go. If that fails when the program
    /// has not yet run, `on_failure` comes first.
    pub fn start(&mut self, mut tracee: Tracee, rings: resident::Rings, on_failure: impl FnOnce()) -> Result<()> {
        self.check_program(&procfs::process_dir(tracee.tid))?;
        let threading = startup::await_thread_pointer(&mut tracee)?;
        let process = Arc::new(Process::open(tracee.tid).map_err(|error| refusal(tracee.tid, &error))?);
        let mut control = Control::starting(&process, tracee)?;
        let result = self.check_rules(&process).and_then(|()| self.adopt(&mut control, &process, threading, rings));
        if result.is_err() {
            on_failure();
        }
        result
    }

    /// Patches a running process, unless it is ours already.
    pub fn attach(&mut self, pid: u32, rings: resident::Rings) -> Result<()> {
        let process = Arc::new(Process::open(pid).map_err(|error| refusal(pid, &error))?);
        if Resident::find(&process)?.iter().any(|resident| resident.is_ours(&process)) {
            return Ok(());
        }
        let result = self.check_program(&process.dir()).and_then(|()| {
            self.check_rules(&process)?;
            let mut control = Control::running(&process)?;
            resident::clear(&mut control)?;
            resident::vet(&mut control)?;
            let threading = control.threading()?;
            self.adopt(&mut control, &process, threading, rings)
        });
        self.record_holds(&process);
        result.map_err(|error| {
            if process.is_intact() { error } else { refusal(pid, &std::io::Error::other("it became another program")) }
        })
    }

    /// Takes in a process that no gate has told of, and its descendants. One that is between two
    /// programs can't be attached to, so a failure is reported only when it has come a few times.
    pub fn follow_late(&mut self, pid: u32) {
        let mut waiting = vec![pid];
        while let Some(pid) = waiting.pop() {
            let dir = procfs::process_dir(pid);
            let is_wanted = || {
                pid != std::process::id()
                    && procfs::has_memory(pid)
                    && procfs::auxiliary(&dir, libc::AT_SECURE) != Some(1)
            };
            for attempt in 1..=LATE_TRIES {
                match is_wanted().then(|| self.attach(pid, resident::Rings::Lazy)) {
                    Some(Err(_)) if attempt < LATE_TRIES => std::thread::sleep(LATE_RETRY * attempt),
                    Some(Err(error)) if is_wanted() => self.note_once(format!("not tracing a child: {error:#}")),
                    _ => break,
                }
            }
            waiting.extend(procfs::children(pid));
            self.drain();
        }
    }

    /// On failure the process is left as it was.
    fn adopt(
        &mut self,
        control: &mut Control<'_>,
        process: &Arc<Process>,
        threading: Threading,
        rings: resident::Rings,
    ) -> Result<()> {
        let placed = self.place(process, Mapped::read(process)?);
        let functions = placed.iter().map(|(binary, _)| binary.functions.len() as u32).sum();
        let cpus = procfs::cpu_count();
        let sharing = match (self.options.buffers, threading.rseq) {
            (Buffers::PerCpu, Some(_)) => Rings::PerCpu,
            (Buffers::PerCpu, None) => Rings::PerThread(cpus.next_power_of_two().min(THREAD_RINGS)),
            (Buffers::PerThread, _) => Rings::PerThread(THREAD_RINGS),
        };
        let layout = Layout::new(cpus, functions, self.options.buffer_size.0, sharing, self.is_flight());
        let wishes = &self.options.selection.wishes;
        let layout =
            layout.with_custom(wishes.captured_words(), wishes.bpf.as_ref().map_or(0, |object| object.maps_size()));
        let (clock, clock_offset) = match self.clock.tsc_scale() {
            Some(scale) => (probe::Clock::Tsc { scale }, 0),
            None => {
                let offset =
                    procfs::monotonic_offset(&process.dir()) - procfs::monotonic_offset(Path::new("/proc/self"));
                (probe::Clock::Monotonic { function: control.vdso.clock_gettime()? }, offset)
            }
        };
        let surroundings = self.surroundings(control)?;
        if !control.is_starting() {
            // Another recorder may have come while this one was planning.
            resident::clear(control)?;
        }
        let (resident, shared) = Resident::create(control, layout, rings, |ticks| self.clock.nanos(ticks))?;
        let settings = Settings {
            base: resident.base,
            layout,
            tid_offset: threading.tid_offset,
            rseq: threading.rseq,
            clock,
            min_duration: self.clock.ticks(self.options.min_duration),
            children: self.options.children,
            patience: self.clock.ticks(GATE_PATIENCE),
            hold_execs: true,
            hold_loads: self.is_launch,
        };
        let mut image =
            Image::new(resident, shared, settings, Family::new(resident, process.clone()), &self.clock, clock_offset);
        image.custom.surroundings =
            Surroundings { began: Ticks(image.began.0.wrapping_add(image.clock_offset)), ..surroundings };
        image.fill_maps();
        self.images.push(image);
        let result = self.install(self.images.len() - 1, control, &placed, &placed);
        if result.is_err() {
            self.images.pop();
            let _ = resident::clear(control);
        }
        result
    }

    fn surroundings(&self, control: &Control<'_>) -> Result<Surroundings> {
        let Some(object) = self.options.selection.wishes.bpf.clone() else { return Ok(Surroundings::default()) };
        let (dir, mut name) = (control.process.dir(), [0; 16]);
        let status = procfs::Status::read(&dir)?;
        name.iter_mut().zip(std::fs::read(dir.join("comm"))?.trim_ascii_end()).for_each(|(to, from)| *to = *from);
        let user = u64::from(status.number("Gid")) << 32 | u64::from(status.number("Uid"));
        Ok(Surroundings {
            bpf: Some(object),
            clock_gettime: control.vdso.clock_gettime()?,
            began: Ticks(0),
            user,
            name,
        })
    }

    pub(super) fn is_flight(&self) -> bool {
        matches!(self.sink, Sink::Memory(_))
    }

    /// Sees to the threads that wait at gates, and returns whether there were any.
    pub fn serve_gates(&mut self) -> bool {
        let mut served = false;
        for image in 0..self.images.len() {
            let mut taken = gates::taken(&self.images[image].shared);
            // The parent of a `vfork` child can't be paused until the child's `exec`.
            taken.sort_by_key(|gate| !gate.is_exec());
            let mut updated = Vec::new();
            for mut gate in taken {
                served = true;
                match self.images[image].family.verify(gate.owner()) {
                    Some((process, tid)) if gate.is_exec() => self.follow_exec(image, &process, tid, &mut gate),
                    Some((process, tid)) if !updated.contains(&process.pid) => {
                        updated.push(process.pid);
                        let result = self.update_modules(image, &process, tid, &mut gate);
                        self.note_failure(&process, "trace the new libraries of", result);
                    }
                    _ => {}
                }
                gate.open(&self.images[image].shared);
            }
        }
        served
    }

    fn follow_exec(&mut self, image: usize, process: &Process, tid: u32, gate: &mut Gate) {
        // A `vfork` child takes the gate in its parent's name.
        let resident = self.images[image].resident;
        let borrows_memory = |&child: &u32| {
            Process::open(child)
                .is_ok_and(|child| resident.own_pid(&child).ok() == Some(gate.owner().pid()) && resident.is_in(&child))
        };
        let child = procfs::children_of_thread(process.pid, tid).into_iter().rev().take(1).find(borrows_memory);
        // An `exec` on another thread than the first changes that thread's id, and is followed late.
        let Some(pid) = child.or((tid == process.pid).then_some(tid)) else { return };
        self.images[image].family.count_cpu();
        let result = on_tracer_thread(|| {
            let Ok(mut tracee) = Tracee::seize(pid) else { return Ok(()) };
            let is_held = tracee.halt(Instant::now() + Duration::from(GATE_PATIENCE)).is_ok()
                && gate.open(&self.images[image].shared);
            match is_held && startup::follow_exec(&mut tracee).unwrap_or(false) {
                true => self.start(tracee, resident::Rings::Lazy, || {}),
                false => Ok(()),
            }
        });
        if let Some(error) = result.err().filter(|_| procfs::has_memory(pid)) {
            self.note_once(format!("not tracing a child: {error:#}"));
        }
    }

    /// Patches the libraries that a process has loaded, and frees the stubs of those it has unloaded.
    fn update_modules(&mut self, image: usize, process: &Process, tid: u32, gate: &mut Gate) -> Result<()> {
        let mapped = Mapped::read(process)?;
        let needs_planning =
            mapped.files.iter().any(|(_, file)| file.as_ref().is_ok_and(|file| !self.library.knows(file)));
        let placed = if self.is_launch && needs_planning && procfs::task_dir(process.pid, tid).exists() {
            // The thread would spin at the gate meanwhile, and might give up.
            on_tracer_thread(|| {
                let mut held = Tracee::seize(tid).ok();
                let _ = held.as_mut().map(|tracee| tracee.halt(Instant::now() + Duration::from(GATE_PATIENCE)));
                let placed = self.place(process, mapped);
                self.images[image].beat(&self.clock);
                gate.renew(&self.images[image].shared);
                placed
            })
        } else {
            self.place(process, mapped)
        };

        let (resident, mut control) = (self.images[image].resident, Control::running(process)?);
        let firsts: Vec<_> = placed.iter().map(|(binary, _)| self.images[image].enrol(binary)).collect();
        let is_of = |module: &resident::Module, index: usize| {
            let (binary, bias) = &placed[index];
            firsts[index] == Some(module.first) && module.code.start == bias.live(binary.code.start)
        };
        let is_retired =
            |probe| self.images[image].function(probe).is_some_and(|function| self.retired.contains_key(&function));
        // Only the code itself proves that a module is gone: its file may just have been deleted.
        let is_unlisted = |module: &resident::Module| !(0..placed.len()).any(|index| is_of(module, index));
        resident.forget(&mut control, |module| module.has_vanished(process, is_retired, is_unlisted(module)))?;
        let patched = resident.modules(process)?;
        let is_fresh = |&index: &usize| !patched.iter().any(|module| !module.code.is_empty() && is_of(module, index));
        let fresh: Vec<Placed> = (0..placed.len()).filter(is_fresh).map(|index| placed[index].clone()).collect();
        self.install(image, &mut control, &fresh, &placed)
    }
}
