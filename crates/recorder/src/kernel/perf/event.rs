//! Opens and controls one perf event.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use perf_event_open_sys::bindings::*;
use perf_event_open_sys::{ioctls, perf_event_open};
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;

use super::ring::PerfRing;
use crate::arch::x86_64::perf::SAMPLED_REGISTERS;

const MAX_KERNEL_FRAMES: u16 = 32;
/// One page fault in this many is sampled.
const PAGE_FAULT_PERIOD: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PerfEventKind {
    /// Records nothing. Such an event serves to own a ring.
    Dummy,
    /// Records each context switch, and each new thread or process.
    ContextSwitches,
    /// Takes a sample after each `period` of running, and with `sees_kernel` also while the thread is in the kernel.
    Timer { period: Nanos, sees_kernel: bool },
    /// Takes a sample at some of the page faults.
    PageFaults,
}

/// The threads that an event observes.
#[derive(Clone, Copy)]
pub enum PerfScope {
    /// A thread and the threads that it starts, and with `children` also its child processes. Before Linux 5.13, child
    /// processes are always included.
    Thread { tid: u32, children: bool },
    /// One thread alone, on whichever CPU it runs.
    OnlyThread(u32),
    /// Every thread but the idle task.
    Machine,
    /// The recorder's main thread.
    Recorder,
}

pub struct PerfEvent(OwnedFd);

/// Opens and closes one event. The first perf event on a machine takes tens of milliseconds to open, and this spends
/// that time before any process is watched.
pub fn warm_up() {
    PerfEvent::open(PerfEventKind::Dummy, PerfScope::Recorder, 0, 0).or_log("open a first perf event");
}

impl PerfEvent {
    /// Opens a disabled event on one CPU. Each of its samples copies `stack_bytes` of the user-space stack. None if the
    /// thread has ended, or the CPU is offline.
    pub fn open(kind: PerfEventKind, scope: PerfScope, cpu: u32, stack_bytes: u32) -> io::Result<Option<Self>> {
        let mut attributes =
            perf_event_attr { type_: PERF_TYPE_SOFTWARE, size: PERF_ATTR_SIZE_VER5, ..Default::default() };
        attributes.sample_type = (PERF_SAMPLE_TID | PERF_SAMPLE_TIME).into();
        attributes.clockid = libc::CLOCK_MONOTONIC;
        attributes.set_use_clockid(1);
        attributes.set_disabled(1);
        attributes.set_sample_id_all(1);
        attributes.set_exclude_kernel((!matches!(kind, PerfEventKind::Timer { sees_kernel: true, .. })).into());
        let (config, period) = match kind {
            PerfEventKind::Dummy | PerfEventKind::ContextSwitches => (PERF_COUNT_SW_DUMMY, 0),
            PerfEventKind::Timer { period, .. } => (PERF_COUNT_SW_CPU_CLOCK, period.0),
            PerfEventKind::PageFaults => (PERF_COUNT_SW_PAGE_FAULTS, PAGE_FAULT_PERIOD),
        };
        (attributes.config, attributes.sample_period) = (config.into(), period);
        attributes.set_context_switch((kind == PerfEventKind::ContextSwitches).into());
        attributes.set_task((kind == PerfEventKind::ContextSwitches).into());
        if period > 0 {
            attributes.sample_type |=
                u64::from(PERF_SAMPLE_ADDR | PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER);
            (attributes.sample_regs_user, attributes.sample_stack_user) = (SAMPLED_REGISTERS, stack_bytes);
            attributes.sample_max_stack = MAX_KERNEL_FRAMES;
            attributes.set_exclude_callchain_user(1);
            attributes.set_exclude_callchain_kernel(attributes.exclude_kernel());
        }
        let pid = match scope {
            PerfScope::Thread { tid, children } => {
                attributes.set_inherit(1);
                attributes.set_inherit_thread((!children).into());
                tid as i32
            }
            PerfScope::OnlyThread(tid) => tid as i32,
            PerfScope::Recorder => std::process::id() as i32,
            PerfScope::Machine => {
                attributes.set_exclude_idle(1);
                -1
            }
        };
        let on_cpu = if matches!(scope, PerfScope::OnlyThread(_)) { -1 } else { cpu as i32 };
        // SAFETY: the attributes are at least as large as they say, and a descriptor that comes back is new.
        unsafe {
            match Errno::result(perf_event_open(&mut attributes, pid, on_cpu, -1, PERF_FLAG_FD_CLOEXEC.into())) {
                Err(Errno::ESRCH | Errno::ENODEV) => Ok(None),
                // A kernel before 5.13 doesn't know `inherit_thread`.
                Err(Errno::EINVAL) if attributes.inherit_thread() != 0 => {
                    Self::open(kind, PerfScope::Thread { tid: pid as u32, children: true }, cpu, stack_bytes)
                }
                descriptor => Ok(Some(Self(OwnedFd::from_raw_fd(descriptor?)))),
            }
        }
    }

    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: the request takes no pointer.
        Ok(Errno::result(unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) }).map(drop)?)
    }

    /// Changes the period of a timer.
    pub fn set_period(&self, period: Nanos) -> io::Result<()> {
        // SAFETY: the request reads one `u64`.
        Ok(Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), PERIOD as _, &period.0) }).map(drop)?)
    }

    /// Drops the samples for which the BPF program returns zero.
    pub fn set_filter(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: the request takes a descriptor.
        Ok(Errno::result(unsafe { ioctls::SET_BPF(self.0.as_raw_fd(), program.as_raw_fd() as u32) }).map(drop)?)
    }

    /// Sends this event's records to the ring of another event on the same CPU.
    pub fn share_ring(&self, other: &Self) -> io::Result<()> {
        // SAFETY: the request takes a descriptor.
        Ok(Errno::result(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), other.0.as_raw_fd()) }).map(drop)?)
    }

    /// Maps this event's ring. `bytes` must be a power of two.
    pub fn map_ring(&self, bytes: usize) -> io::Result<PerfRing> {
        PerfRing::map(self.0.as_fd(), bytes)
    }
}
