//! The two things that the recorder does to a process with ptrace: have one thread make system
//! calls, and hold all threads still. A running process is seized for no longer than each takes.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::pause::{Paused, Threads};
use super::procfs::Status;
use super::ptrace::{Tracee, on_tracer_thread};
use super::remote::{self, Outcome};
use super::seccomp::{self, Filters, Verdict};
use super::target::Vetted;
use super::threading::Threading;
use super::vdso::Vdso;
use super::{Process, procfs, refusal};
use crate::base::units::Nanos;
use crate::x86_64::injector::{Argument, Syscall};

/// How long one thread gets to stop before another is tried.
const PATIENCE: Duration = Duration::from_millis(500);
const MAX_CANDIDATES: usize = 8;

pub struct Control<'a> {
    pub process: &'a Process,
    /// All its threads, if they are held for as long as this lives.
    held: Option<Threads>,
    pub vdso: Vdso,
}

impl<'a> Control<'a> {
    pub fn running(process: &'a Process) -> Result<Self> {
        Ok(Self { process, held: None, vdso: Vdso::find(process)? })
    }

    /// Must stay on the thread that seized `tracee`.
    pub fn starting(process: &'a Process, tracee: Tracee) -> Result<Self> {
        Ok(Self { held: Some(Threads::of_one(tracee)), ..Self::running(process)? })
    }

    pub fn is_starting(&self) -> bool {
        self.held.is_some()
    }

    /// Runs `work` while no thread does.
    pub fn pause<T: Send>(&mut self, work: impl FnOnce(&Paused<'_>) -> Result<T> + Send) -> Result<T> {
        self.hold(|control| {
            let threads = control.held.as_ref().context("it is not held")?;
            work(&Paused::new(control.process, threads))
        })
    }

    /// Runs `work` in one pause, with a control whose own pauses and system calls stop nothing further.
    pub fn hold<T: Send>(&mut self, work: impl FnOnce(&mut Control<'_>) -> Result<T> + Send) -> Result<T> {
        if self.held.is_some() {
            return work(self);
        }
        let (process, vdso) = (self.process, self.vdso.clone());
        on_tracer_thread(|| {
            let mut threads = Threads::seize(process)?;
            let began = Nanos::now();
            let result = threads.stop(process).and_then(|()| work(&mut Control { process, held: Some(threads), vdso }));
            process.note_hold(None, began);
            result
        })
    }

    /// Runs `work` on one stopped thread after another, until it returns something.
    fn on_a_thread<T: Send>(
        &mut self,
        mut work: impl FnMut(&mut Tracee) -> Result<Option<T>> + Send,
    ) -> Result<Option<T>> {
        let process = self.process;
        if let Some(threads) = &mut self.held {
            let mut stopped = threads.stopped().take(MAX_CANDIDATES);
            return stopped.find_map(|tracee| work(tracee).transpose()).transpose();
        }
        let is_awake =
            |&tid: &u32| procfs::live_state(&procfs::task_dir(process.pid, tid)).is_some_and(|state| state != 'D');
        let (deadline, mut tried) = (Instant::now() + 2 * PATIENCE, Vec::new());
        while tried.len() < MAX_CANDIDATES {
            let untried: Vec<u32> =
                procfs::threads(process.pid).into_iter().filter(|tid| !tried.contains(tid)).collect();
            let Some(tid) = untried.iter().copied().find(is_awake) else {
                match () {
                    () if !process.is_intact() => bail!("it has exited"),
                    () if !tried.is_empty() => break,
                    () if Instant::now() > deadline => {
                        bail!("all its threads are in uninterruptible sleep; try again when one wakes")
                    }
                    () => std::thread::sleep(Duration::from_millis(1)),
                }
                continue;
            };
            tried.push(tid);
            let done = on_tracer_thread(|| {
                let mut tracee = match Tracee::seize(tid) {
                    Err(_) if !is_awake(&tid) => return Ok(None),
                    seized => seized.map_err(|error| refusal(process.pid, &error))?,
                };
                let began = Nanos::now();
                let result = match tracee.halt(Instant::now() + PATIENCE) {
                    Ok(()) if process.is_intact() => work(&mut tracee),
                    _ => Ok(None),
                };
                drop(tracee);
                process.note_hold(Some(tid), began);
                result
            })?;
            if done.is_some() {
                return Ok(done);
            }
        }
        if process.is_intact() { Ok(None) } else { bail!("it has exited") }
    }

    /// Looks at a running thread to see how the C library keeps its id and its rseq area.
    pub fn threading(&mut self) -> Result<Threading> {
        let process = self.process;
        let mut found = None;
        // A program that has only just started has yet to set its thread up.
        for wait in [0, 10, 100].map(Duration::from_millis) {
            std::thread::sleep(wait);
            found = self.on_a_thread(|tracee| Ok(Threading::discover(process, tracee)))?;
            if found.is_some() {
                break;
            }
        }
        found.ok_or_else(|| {
            anyhow!("none of its threads could be stopped with a thread control block as glibc and musl keep it")
        })
    }

    /// Each set of seccomp filters that some thread has. Pauses the process only to read new ones.
    fn filters(&mut self) -> Result<Vec<Filters>> {
        let (process, pid) = (self.process, self.process.pid);
        let statuses =
            procfs::threads(pid).into_iter().filter_map(|tid| Status::read(&procfs::task_dir(pid, tid)).ok());
        let (counts, mut filters) =
            statuses.map(|status| (seccomp::count(&status), Filters::of(pid, &status))).collect::<(_, Vec<_>)>();
        let known = process.vetted();
        if known.counts == counts {
            return Ok(known.filters);
        }
        if filters.contains(&Filters::Unread) && seccomp::may_read() {
            filters = self.hold(|control| {
                let threads = control.held.as_mut().context("it is not held")?;
                Ok(threads.stopped().map(|tracee| Filters::read(pid, tracee)).collect())
            })?;
        }
        let mut distinct = Vec::new();
        for filters in filters {
            if !distinct.contains(&filters) {
                distinct.push(filters);
            }
        }
        ensure!(!distinct.is_empty(), "none of its threads could be stopped");
        process.set_vetted(Vetted { counts, filters: distinct.clone() });
        Ok(distinct)
    }

    /// Makes sure that some thread's seccomp filters don't kill the process for calls like these.
    /// This must come before `syscalls` with such calls.
    pub fn vet(&mut self, calls: &[(&str, Syscall)]) -> Result<()> {
        let ip = self.vdso.spare().start.0;
        let verdicts = self.filters()?.into_iter().map(|filters| filters.vet(calls, ip));
        verdicts.reduce(Result::or).context("it has exited")?
    }

    /// Whether every thread's seccomp filters allow calls like these, which the caller can do
    /// without. They may still fail, as any call may.
    pub fn vet_optional(&mut self, calls: &[Syscall]) -> bool {
        let ip = self.vdso.spare().start.0;
        self.filters().is_ok_and(|all| all.iter().all(|filters| filters.verdict(calls, ip) == Verdict::Allowed))
    }

    /// Whether the filters that `vet` has seen let every thread read its own memory by a system call.
    pub fn allows_reading(&self) -> bool {
        let ip = self.vdso.spare().start.0;
        self.process.vetted().filters.iter().all(|filters| filters.allows_reading(self.process.pid, ip))
    }

    /// Has one of the process's threads make these calls. See [`remote::run`].
    pub fn syscalls(
        &mut self,
        calls: &[Syscall],
        data: &[Argument],
        mut observe: impl FnMut(u32, usize, &Outcome) + Send,
    ) -> Result<Vec<io::Result<u64>>> {
        let (process, vdso) = (self.process, self.vdso.clone());
        let outcomes = self.on_a_thread(|tracee| {
            let tid = tracee.tid;
            // The table's own addresses differ from process to process, and trying them would take a fork each time.
            let filters = Filters::read(process.pid, tracee);
            if filters != Filters::Inherited && filters.verdict(calls, vdso.spare().start.0) == Verdict::Fatal {
                return Ok(None);
            }
            remote::run(process, tracee, &vdso, (calls, data), &mut |index, outcome| observe(tid, index, outcome))
        })?;
        outcomes.ok_or_else(|| {
            anyhow!(
                "none of its threads could be stopped with room on its stack and a seccomp filter that allows the calls"
            )
        })
    }
}
