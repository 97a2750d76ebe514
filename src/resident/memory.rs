//! Maps the memory that the probes use. None of it is ever both writable and executable, and nothing
//! becomes executable later, so this works under `MemoryDenyWriteExecute`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, anyhow};
use libc::*;

use super::Resident;
use crate::base::address::{LiveAddress, PAGE};
use crate::base::units::{Bytes, Nanos, Ticks};
use crate::process::Control;
use crate::process::procfs::{self, Status};
use crate::shm::Shared;
use crate::shm::layout::{self, Layout, NAME, OWN_PID, PRIVATE_SIZE, TOPS};
use crate::x86_64::injector::{Argument, Syscall};

const NO_FILE: u64 = u64::MAX;
const UNMAPPED_AT_ONCE: usize = 12;

/// When the rings' pages are allocated. A first touch in a probe costs thousands of cycles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rings {
    /// The process maps them in before it starts.
    Populated,
    /// The recorder allocates them while the process runs.
    Allocated,
    /// As they are used, for a program that may not live long.
    Lazy,
}

fn reserve(size: u64) -> Syscall {
    Syscall::new(SYS_mmap, [0, size, PROT_NONE as u64, (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE) as u64, NO_FILE])
}

fn create_memfd() -> Syscall {
    Syscall::new(SYS_memfd_create, [0, (MFD_CLOEXEC | MFD_ALLOW_SEALING).into()]).with(0, Argument::Data(0))
}

/// Takes the descriptor from the table's first call.
fn map_memfd(at: u64, size: u64) -> Syscall {
    Syscall::new(SYS_mmap, [at, size, PROT_NONE as u64, (MAP_SHARED | MAP_FIXED) as u64]).with(4, Argument::ResultOf(0))
}

fn close_memfd() -> Syscall {
    Syscall::new(SYS_close, []).with(0, Argument::ResultOf(0))
}

fn open_up(at: u64, size: u64) -> Syscall {
    Syscall::new(SYS_mprotect, [at, size, (PROT_READ | PROT_WRITE) as u64])
}

pub(super) fn map_code(near: LiveAddress, size: u64) -> Syscall {
    Syscall::new(
        SYS_mmap,
        [near.0, size, (PROT_READ | PROT_EXEC) as u64, (MAP_PRIVATE | MAP_ANONYMOUS) as u64, NO_FILE],
    )
}

pub(super) fn advise(at: u64, size: u64, advice: i32) -> Syscall {
    Syscall::new(SYS_madvise, [at, size, advice as u64])
}

fn unmap(at: LiveAddress, size: u64) -> Syscall {
    Syscall::new(SYS_munmap, [at.0, size])
}

/// No thread may be able to reach these.
pub(super) fn unmap_all(control: &mut Control<'_>, ranges: &[Range<LiveAddress>]) -> Result<()> {
    ranges.chunks(UNMAPPED_AT_ONCE).try_for_each(|group| {
        let calls: Vec<_> = group.iter().map(|range| unmap(range.start, range.end - range.start)).collect();
        control.syscalls(&calls, &[], |_, _, _| {}).map(drop)
    })
}

fn locks_memory(control: &Control<'_>) -> bool {
    Status::read(&control.process.dir()).is_ok_and(|status| status.number("VmLck") > 0)
}

/// Makes sure that the process's seccomp filters allow every kind of call that we inject.
pub fn vet(control: &mut Control<'_>) -> Result<()> {
    let (at, size) = (0x7000_0000_0000, 64 << 20);
    let mut calls = vec![
        ("mmap", reserve(size)),
        ("memfd_create", create_memfd()),
        ("a shared mmap", map_memfd(at, size)),
        ("close", close_memfd()),
        ("mprotect", open_up(at, size)),
        ("an executable mmap", map_code(LiveAddress(at), size)),
        ("munmap", unmap(LiveAddress(at), size)),
        ("rt_sigprocmask", Syscall::new(SYS_rt_sigprocmask, [SIG_SETMASK as u64, at, 0, 8])),
    ];
    calls.extend(
        [MADV_WIPEONFORK, MADV_DONTDUMP, MADV_NOHUGEPAGE, MADV_POPULATE_WRITE]
            .map(|advice| ("madvise", advise(at, size, advice))),
    );
    calls.extend(locks_memory(control).then(|| ("munlock", Syscall::new(SYS_munlock, [at, size]))));
    control.vet(&calls)
}

pub(super) fn failure(what: &str, error: &io::Error) -> anyhow::Error {
    let hint = match error.raw_os_error().unwrap_or(0) {
        EPERM | EACCES | ENOSYS => "; its seccomp filter or a security module forbids that",
        EAGAIN => "; it locks all its memory, so raise its limit for that (ulimit -l)",
        ENOMEM => "; raise its limit of address space (ulimit -v), or lower --buffer-size",
        EMFILE => "; raise its limit of open files (ulimit -n)",
        EFBIG => "; raise slowcall's limit of file size (ulimit -f)",
        _ => "",
    };
    anyhow!("{what} failed: {error}{hint}")
}

impl Resident {
    /// Maps the private and the shared memory. On failure nothing is left.
    pub fn create(
        control: &mut Control<'_>,
        layout: Layout,
        rings: Rings,
        to_nanos: impl Fn(Ticks) -> Nanos,
    ) -> Result<(Self, Shared)> {
        vet(control)?;
        let size = PRIVATE_SIZE + layout.shared_size();
        let reserved = control.syscalls(&[reserve(size)], &[], |_, _, _| {})?.remove(0);
        let start = LiveAddress(reserved.map_err(|error| failure(&format!("reserving {}", Bytes(size)), &error))?);
        let created = Self::fill(control, start + PRIVATE_SIZE, layout, rings, to_nanos);
        if created.is_err() {
            let _ = unmap_all(control, std::slice::from_ref(&(start..start + size)));
        }
        created
    }

    fn fill(
        control: &mut Control<'_>,
        base: LiveAddress,
        layout: Layout,
        rings: Rings,
        to_nanos: impl Fn(Ticks) -> Nanos,
    ) -> Result<(Self, Shared)> {
        let (start, size) = (base.0 - PRIVATE_SIZE, PRIVATE_SIZE + layout.shared_size());
        let wiped = TOPS.unsigned_abs().into();
        // The memory is opened up only after it is unlocked, or `mlockall` would make all of it resident.
        let mut calls = vec![
            ("memfd_create", create_memfd()),
            ("mmap", map_memfd(base.0, layout.shared_size())),
            ("close", close_memfd()),
        ];
        calls.extend(locks_memory(control).then(|| ("munlock", Syscall::new(SYS_munlock, [start, size]))));
        calls.extend([("mprotect", open_up(start, size)), ("madvise", advise(base.0 - wiped, wiped, MADV_WIPEONFORK))]);
        let optional = [advise(start, size, MADV_DONTDUMP), advise(start, size, MADV_NOHUGEPAGE)];
        let table: Vec<Syscall> = calls.iter().map(|&(_, call)| call).chain(optional).collect();

        let (process, mut memfd) = (control.process, None);
        let outcomes = control.syscalls(&table, format!("{NAME}\0").as_bytes(), |tid, index, outcome| {
            if let (0, Ok(descriptor)) = (index, outcome) {
                let path = procfs::task_dir(process.pid, tid).join("fd").join(descriptor.to_string());
                memfd = Some(File::options().read(true).write(true).open(path));
            }
        })?;
        for ((name, _), outcome) in calls.iter().zip(outcomes) {
            outcome.map_err(|error| failure(name, &error))?;
        }
        let memfd = memfd.context("no memfd was made")?.context("can't open its memfd")?;
        let resident = Self { base, end: base + layout.shared_size(), inode: memfd.metadata()?.ino() };
        let shared =
            Shared::create(memfd, layout, to_nanos).map_err(|error| failure("sizing the shared memory", &error))?;
        resident.claim(process)?;
        process
            .write_words(resident.at(OWN_PID), &[Status::read(&procfs::process_dir(process.pid))?.inner_id().into()])?;

        // Rings that threads share out are many, and most stay unused.
        let last = layout.ring(if layout.rings == layout::Rings::PerCpu { layout.lanes } else { 0 });
        let busy = layout.ring(0).offset..last.offset + PAGE;
        match rings {
            Rings::Populated => {
                control.syscalls(
                    &[advise(base.0 + busy.start, busy.end - busy.start, MADV_POPULATE_WRITE)],
                    &[],
                    |_, _, _| {},
                )?;
            }
            Rings::Allocated => shared.allocate(busy).context("can't allocate the rings")?,
            Rings::Lazy => {}
        }
        Ok((resident, shared))
    }
}
