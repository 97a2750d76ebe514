//! Holds every thread of a process still, and tells where each will go on.

use std::collections::HashSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use libc::user_regs_struct;

use super::ptrace::{Stop, Tracee};
use super::{Process, procfs, refusal, signal_frames};
use crate::base::address::LiveAddress;

/// After this, a thread that hasn't stopped is looked up in `/proc`.
const PROMPT: Duration = Duration::from_millis(1);
/// A thread may need this long to get a CPU, under a quota.
const PATIENCE: Duration = Duration::from_millis(500);
/// The offset in `struct rseq` of the pointer to the current sequence.
pub(super) const RSEQ_SEQUENCE: u64 = 8;

/// An address where a thread will go on.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub ip: LiveAddress,
    pub sp: Option<LiveAddress>,
    kept: Kept,
}

#[derive(Clone, Copy, Debug)]
enum Kept {
    /// In the registers of this thread.
    Registers(usize),
    SignalFrame(LiveAddress),
    /// By a thread in uninterruptible sleep. It will stop before it runs another instruction, but
    /// until then its registers can't be changed.
    Kernel,
}

impl Place {
    /// Whether this is certainly where a thread is now, and it can be moved from there.
    pub fn is_movable(&self) -> bool {
        matches!(self.kept, Kept::Registers(_))
    }
}

pub struct Paused<'a> {
    process: &'a Process,
    stopped: Vec<(&'a Tracee, user_regs_struct)>,
    /// By address.
    places: Vec<Place>,
}

/// The threads that were told to stop. They go on when this is dropped.
pub(super) struct Threads {
    tracees: Vec<Tracee>,
    /// The id, stack pointer and instruction pointer of those in uninterruptible sleep.
    asleep: Vec<(u32, u64, u64)>,
}

impl Threads {
    pub fn of_one(tracee: Tracee) -> Self {
        Self { tracees: vec![tracee], asleep: Vec::new() }
    }

    /// Those that can be made to run system calls.
    pub fn stopped(&mut self) -> impl Iterator<Item = &mut Tracee> {
        self.tracees.iter_mut().filter(|tracee| matches!(tracee.stop, Some(Stop::Interrupted | Stop::Syscall)))
    }

    /// Seizes them all, which doesn't stop them yet.
    pub fn seize(process: &Process) -> Result<Self> {
        let mut threads = Self { tracees: Vec::new(), asleep: Vec::new() };
        threads.seize_new(process)?;
        Ok(threads)
    }

    fn seize_new(&mut self, process: &Process) -> Result<()> {
        let known: HashSet<u32> = self.tracees.iter().map(|tracee| tracee.tid).collect();
        for tid in procfs::threads(process.pid).into_iter().filter(|tid| !known.contains(tid)) {
            match Tracee::seize(tid) {
                Ok(tracee) => self.tracees.push(tracee),
                Err(_) if procfs::live_state(&procfs::task_dir(process.pid, tid)).is_none() => {}
                Err(error) => return Err(refusal(process.pid, &error)),
            }
        }
        Ok(())
    }

    /// Goes on until no thread is left that one of the others has started meanwhile.
    pub fn stop(&mut self, process: &Process) -> Result<()> {
        let began = Instant::now();
        let mut done = 0;
        while done < self.tracees.len() {
            // One that has just ended refuses, and is found to be gone below.
            self.tracees[done..].iter().for_each(|tracee| drop(tracee.interrupt()));
            for index in done..self.tracees.len() {
                self.await_stop(process, index, began)?;
            }
            done = self.tracees.len();
            self.seize_new(process)?;
        }
        if !process.is_intact() {
            bail!("it has exited");
        }
        Ok(())
    }

    fn await_stop(&mut self, process: &Process, index: usize, began: Instant) -> Result<()> {
        let tracee = &mut self.tracees[index];
        while tracee.poll().is_none() {
            if began.elapsed() > PROMPT {
                let tid = tracee.tid;
                match procfs::live_state(&procfs::task_dir(process.pid, tid)) {
                    None => return Ok(()),
                    Some('D') => match procfs::blocked_in(process.pid, tid).map(|at| (at.syscall, at.sp, at.ip)) {
                        // A child that shares the memory may be running.
                        Some((libc::SYS_vfork | libc::SYS_clone | libc::SYS_clone3, ..)) | None => {}
                        Some((_, sp, ip)) => {
                            self.asleep.push((tid, sp, ip));
                            return Ok(());
                        }
                    },
                    _ => {}
                }
                if began.elapsed() > PATIENCE {
                    bail!(
                        "its thread {tid} did not stop within {PATIENCE:?}; is it frozen, or waiting for a vfork child?"
                    );
                }
            }
            tracee.poll_until(Instant::now() + PROMPT / 4)?;
        }
        if tracee.stop != Some(Stop::Gone) {
            let _ = tracee.hide_interruption();
        }
        Ok(())
    }
}

impl<'a> Paused<'a> {
    pub(super) fn new(process: &'a Process, threads: &'a Threads) -> Self {
        let stopped = threads.tracees.iter().filter(|tracee| tracee.stop.is_some());
        // Only a thread that was killed has no registers.
        let stopped: Vec<_> = stopped.filter_map(|tracee| Some((tracee, tracee.registers().ok()?))).collect();
        let movable = stopped
            .iter()
            .enumerate()
            .map(|(index, (tracee, r))| (tracee.tid, r.rsp, r.rip, r.fs_base, Kept::Registers(index)));
        let asleep = threads.asleep.iter().map(|&(tid, sp, ip)| (tid, sp, ip, 0, Kept::Kernel));
        let mut places = Vec::new();
        for (tid, sp, ip, top, kept) in movable.chain(asleep) {
            places.push(Place { ip: LiveAddress(ip), sp: Some(LiveAddress(sp)), kept });
            let frames = signal_frames::find(tid, sp, top).into_iter();
            places.extend(frames.map(|frame| Place {
                ip: frame.ip,
                sp: None,
                kept: Kept::SignalFrame(frame.saved_at),
            }));
        }
        places.sort_by_key(|place| place.ip);
        Self { process, stopped, places }
    }

    pub fn within(&self, range: Range<LiveAddress>) -> &[Place] {
        let rest = &self.places[self.places.partition_point(|place| place.ip < range.start)..];
        &rest[..rest.partition_point(|place| place.ip < range.end)]
    }

    pub fn thread_pointers(&self) -> impl Iterator<Item = u64> {
        self.stopped.iter().map(|(_, registers)| registers.fs_base)
    }

    /// Has the thread go on at `to` instead.
    pub fn redirect(&self, place: &Place, to: LiveAddress) -> Result<()> {
        match place.kept {
            Kept::Registers(index) => {
                let (tracee, registers) = self.stopped[index];
                Ok(tracee.set_registers(user_regs_struct { rip: to.0, ..registers })?)
            }
            Kept::SignalFrame(saved_at) => self.process.write_words(saved_at, &[to.0]),
            Kept::Kernel => bail!("one of its threads is in uninterruptible sleep at a patch"),
        }
    }

    /// The kernel goes on reading a thread's last rseq descriptor, and kills the thread if that has
    /// been unmapped. Clears the pointers into `ranges`, and returns whether that was all of them.
    pub fn forget_sequences(&self, ranges: &[Range<LiveAddress>]) -> Result<bool> {
        for (area, _) in self.stopped.iter().filter_map(|(tracee, _)| tracee.rseq()) {
            let pointer = LiveAddress(area + RSEQ_SEQUENCE);
            let [descriptor] = self.process.read_words(pointer)?;
            if ranges.iter().any(|range| range.contains(&LiveAddress(descriptor))) {
                self.process.write_words(pointer, &[0])?;
            }
        }
        Ok(!self.places.iter().any(|place| matches!(place.kept, Kept::Kernel)))
    }
}
