//! Finds the addresses at which the threads of a paused process will resume, and changes them. Code may be overwritten
//! or unmapped only if no thread will resume in the middle of it.

mod signal_frames;

use std::ops::Range;

use anyhow::{Result, bail};
use slowcall_format::base::address::LiveAddress;

use super::seized_threads::SeizedThreads;
use super::vdso::Vdso;
use super::{Process, goroutine_stacks, interrupted, rseq};
use crate::arch::x86_64::Registers;
use crate::sys::ptrace::Tracee;

/// An address at which a thread will resume: at once, or when a signal handler or the finisher returns.
#[derive(Clone, Copy, Debug)]
pub struct ResumePoint {
    pub ip: LiveAddress,
    /// The stack pointer that the thread will have there. None for a point in a signal frame.
    pub sp: Option<LiveAddress>,
    storage: IpStorage,
}

/// Where the address of a [`ResumePoint`] is stored.
#[derive(Clone, Copy, Debug)]
enum IpStorage {
    /// In the registers of the thread with this index in `PausedProcess::stopped`.
    Registers(usize),
    /// At this address, in a signal frame or in the finisher's frame.
    Frame(LiveAddress),
    /// In the registers of a thread in uninterruptible sleep. That thread will stop before it runs another instruction,
    /// but until then its registers can't be changed.
    Kernel,
}

impl ResumePoint {
    /// Whether a thread is certainly at this point now, and can be moved from it.
    pub fn is_movable(&self) -> bool {
        matches!(self.storage, IpStorage::Registers(_))
    }
}

/// The threads of a process, while none of them runs.
pub struct PausedProcess<'a> {
    process: &'a Process,
    stopped: Vec<(&'a Tracee, Registers)>,
    /// Sorted by address.
    resume_points: Vec<ResumePoint>,
    /// Whether a thread is in the finisher, or will return there from a signal handler.
    pub(super) uses_finisher: bool,
}

/// The registers of one paused thread from which its resume points are found.
struct ThreadPosition {
    tid: u32,
    ip: u64,
    sp: u64,
    /// Zero if it is unknown.
    thread_pointer: u64,
    may_be_in_handler: bool,
    storage: IpStorage,
}

impl ThreadPosition {
    /// The point at which the thread itself resumes. For a thread that waits in the finisher, that is the address in
    /// the program to which the finisher returns.
    fn resume_point(&self, vdso: &Vdso) -> ResumePoint {
        let (ip, sp, storage) = match (interrupted::finisher_return(vdso, self.tid, self.ip, self.sp), self.storage) {
            (Some(back), IpStorage::Registers(_)) => (back.ip, back.sp, IpStorage::Frame(back.saved_at)),
            _ => (self.ip, self.sp, self.storage),
        };
        ResumePoint { ip: LiveAddress(ip), sp: Some(LiveAddress(sp)), storage }
    }
}

/// Go's signal stacks lie among its other stacks, so a search for frames would find those of handlers that have long returned. Its own
/// handlers block every signal, and those of C code run on a stack that is not the current goroutine's.
fn may_be_in_handler_of_go(tracee: &Tracee, registers: &Registers) -> bool {
    let blocks_preemption = tracee.signal_mask().map_or(true, |mask| mask >> (libc::SIGURG - 1) & 1 != 0);
    blocks_preemption || goroutine_stacks::bounds(tracee.tid, registers).is_none()
}

impl<'a> PausedProcess<'a> {
    pub(super) fn new(process: &'a Process, vdso: &Vdso, threads: &'a SeizedThreads<'_>) -> Self {
        // Only a thread that was killed has no registers.
        let stopped: Vec<_> = threads.tracees().filter_map(|tracee| Some((tracee, tracee.try_registers()?))).collect();
        let movable = stopped.iter().enumerate().map(|(index, (tracee, registers))| ThreadPosition {
            tid: tracee.tid,
            ip: registers.ip(),
            sp: registers.sp(),
            thread_pointer: registers.thread_pointer(),
            may_be_in_handler: !process.is_go() || may_be_in_handler_of_go(tracee, registers),
            storage: IpStorage::Registers(index),
        });
        let uninterruptible = threads.uninterruptible().map(|(tid, blocked)| ThreadPosition {
            tid,
            ip: blocked.ip,
            sp: blocked.sp,
            thread_pointer: 0,
            may_be_in_handler: true,
            storage: IpStorage::Kernel,
        });
        let (mut resume_points, mut uses_finisher) = (Vec::new(), false);
        for thread in movable.chain(uninterruptible) {
            let frames = match thread.may_be_in_handler {
                true => signal_frames::find(thread.tid, thread.sp, thread.thread_pointer),
                false => Vec::new(),
            };
            let mut all = frames.iter().map(|frame| frame.ip).chain([LiveAddress(thread.ip)]);
            uses_finisher |= all.any(|ip| vdso.finisher().contains(&ip));
            resume_points.push(thread.resume_point(vdso));
            resume_points.extend(frames.iter().map(|frame| ResumePoint {
                ip: frame.ip,
                sp: None,
                storage: IpStorage::Frame(frame.saved_at),
            }));
        }
        resume_points.sort_by_key(|point| point.ip);
        Self { process, stopped, resume_points, uses_finisher }
    }

    /// The resume points whose addresses lie in `range`.
    pub fn within(&self, range: Range<LiveAddress>) -> &[ResumePoint] {
        let rest = &self.resume_points[self.resume_points.partition_point(|point| point.ip < range.start)..];
        &rest[..rest.partition_point(|point| point.ip < range.end)]
    }

    pub fn thread_pointers(&self) -> impl Iterator<Item = u64> {
        self.stopped.iter().map(|(_, registers)| registers.thread_pointer())
    }

    /// Makes the thread resume at `to` instead of at `point`.
    pub fn redirect(&self, point: &ResumePoint, to: LiveAddress) -> Result<()> {
        match point.storage {
            IpStorage::Registers(index) => {
                let (tracee, registers) = self.stopped[index];
                Ok(tracee.set_registers(registers.with_ip(to.0))?)
            }
            IpStorage::Frame(saved_at) => self.process.write_words(saved_at, &[to.0]),
            IpStorage::Kernel => bail!("one of its threads is in uninterruptible sleep at a patch"),
        }
    }

    /// Clears each thread's pointer to an rseq descriptor that lies in `ranges`. The kernel keeps reading a thread's
    /// last descriptor, and kills the thread if that has been unmapped. Returns false if some thread could not be
    /// checked, because it is in uninterruptible sleep.
    pub fn clear_rseq_descriptors(&self, ranges: &[Range<LiveAddress>]) -> Result<bool> {
        for area in self.stopped.iter().filter_map(|(tracee, _)| tracee.try_rseq()) {
            let pointer = rseq::descriptor_pointer(area.address);
            let [descriptor] = self.process.read_words(pointer)?;
            if ranges.iter().any(|range| range.contains(&LiveAddress(descriptor))) {
                self.process.write_words(pointer, &[0])?;
            }
        }
        Ok(!self.resume_points.iter().any(|point| matches!(point.storage, IpStorage::Kernel)))
    }
}
