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
use crate::x86_64::injector::{self, Argument, Syscall};

const NO_FILE: u64 = u64::MAX;
const UNMAPPED_AT_ONCE: usize = 12;
/// The places of the calls whose results the others take, in the table that makes the memory.
const RESERVED: usize = 0;
const MEMFD: usize = 1;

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

fn map_memfd(at: u64, size: u64) -> Syscall {
    Syscall::new(SYS_mmap, [at, size, PROT_NONE as u64, (MAP_SHARED | MAP_FIXED) as u64])
        .with(4, Argument::ResultOf(MEMFD, 0))
}

fn close_memfd() -> Syscall {
    Syscall::new(SYS_close, []).with(0, Argument::ResultOf(MEMFD, 0))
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
        let (wiped, reserving) = (u64::from(TOPS.unsigned_abs()), format!("reserving {}", Bytes(size)));
        // One table does it all, so a killed recorder leaves nothing that lacks the memfd's name. If nothing could be
        // reserved, the addresses are no multiples of a page, and the kernel refuses them.
        let at = |offset, call: Syscall| call.with(0, Argument::ResultOf(RESERVED, offset));
        // The memory is opened up only after it is unlocked, or `mlockall` would make all of it resident.
        let mut calls = vec![
            (&*reserving, reserve(size)),
            ("memfd_create", create_memfd()),
            ("mmap", at(PRIVATE_SIZE, map_memfd(0, layout.shared_size()))),
            ("close", close_memfd()),
        ];
        calls.extend(locks_memory(control).then(|| ("munlock", at(0, Syscall::new(SYS_munlock, [0, size])))));
        calls.extend([
            ("mprotect", at(0, open_up(0, size))),
            ("madvise", at(PRIVATE_SIZE - wiped, advise(0, wiped, MADV_WIPEONFORK))),
        ]);
        let optional = [MADV_DONTDUMP, MADV_NOHUGEPAGE].map(|advice| at(0, advise(0, size, advice)));
        let table: Vec<Syscall> = calls.iter().map(|&(_, call)| call).chain(optional).collect();

        let (process, mut memfd) = (control.process, None);
        let outcomes = control.syscalls(&table, &injector::text(NAME), |tid, index, outcome| {
            if let (MEMFD, Ok(descriptor)) = (index, outcome) {
                let path = procfs::task_dir(process.pid, tid).join("fd").join(descriptor.to_string());
                memfd = Some(File::options().read(true).write(true).open(path));
            }
        })?;
        let start = LiveAddress(*outcomes[RESERVED].as_ref().map_err(|error| failure(&reserving, error))?);
        let mut named = calls.iter().zip(outcomes);
        let created = named
            .try_for_each(|((name, _), outcome)| outcome.map(drop).map_err(|error| failure(name, &error)))
            .and_then(|()| memfd.context("no memfd was made")?.context("can't open its memfd"))
            .and_then(|memfd| Self::fill(control, (start + PRIVATE_SIZE, memfd), layout, rings, to_nanos));
        if created.is_err() {
            let _ = unmap_all(control, std::slice::from_ref(&(start..start + size)));
        }
        created
    }

    fn fill(
        control: &mut Control<'_>,
        (base, memfd): (LiveAddress, File),
        layout: Layout,
        rings: Rings,
        to_nanos: impl Fn(Ticks) -> Nanos,
    ) -> Result<(Self, Shared)> {
        let process = control.process;
        let resident = Self { base, end: base + layout.shared_size(), inode: memfd.metadata()?.ino() };
        let shared =
            Shared::create(memfd, layout, to_nanos).map_err(|error| failure("sizing the shared memory", &error))?;
        resident.claim(process)?;
        resident.allow_asking(control)?;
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
