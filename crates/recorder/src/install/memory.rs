//! Maps the memory that the probes write to, and finds it again in a process's memory map.
//!
//! ```text
//!                     base
//!                      v
//! | private part       | shared part                | name page, only under SELinux |
//!   anonymous            a memfd, or anonymous        a memfd
//!   one per process      one for all of an image
//! ```
//!
//! The light probes' slots are anonymous and private too, and are mapped over a piece of the shared part.
//!
//! The memfd's name marks the memory as slowcall's. None of slowcall's memory is ever both writable and executable, and
//! nothing becomes executable later, so this works under `MemoryDenyWriteExecute`.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail};
use libc::*;
use slowcall_format::base::address::{LiveAddress, PAGE};
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::{Bytes, Nanos, Ticks};
use slowcall_instrument::abi::geometry::ShmLayout;
use slowcall_instrument::abi::layout::{MEMFD_NAME, PRIVATE_SIZE, THREAD_TABLE, TOKEN};
use slowcall_instrument::abi::light;
use slowcall_instrument::syscall::Syscall;
use slowcall_instrument::syscall::SyscallArgument;

use super::claim::Claim;
use super::confinement::{self, Confinement};
use super::memfd::{self, SyscallResults};
use super::private_memory::PrivateMemory;
use super::syscalls::{self, advise, failure, locks_memory, make_writable, map_anonymous, map_private, map_shared};
use crate::process::{Process, ProcessControl};
use crate::shm::SharedMemory;
use crate::sys::maps::mapping_at;
use crate::sys::procfs::{self, TaskStatus};

/// Fails if seccomp or SELinux would keep the process from mapping the probes.
pub fn check_can_map(control: &mut ProcessControl<'_>) -> Result<()> {
    syscalls::check_required_calls(control)?;
    let Some(confinement) = Confinement::of(control.process) else { return Ok(()) };
    syscalls::check_anonymous_mapping(control)?;
    confinement.check()
}

/// The probes' memory in one process.
#[derive(Clone, Copy, Debug)]
pub struct ProbeMemory {
    /// Where the private part ends and the shared part begins.
    pub base: LiveAddress,
    end: LiveAddress,
    /// The inode of the memfd.
    inode: u64,
    /// Whether this recorder made the memfd, and so may give it to other processes.
    is_shareable: bool,
    /// A random number in the private part. None for memory that was found, and not made by this recorder.
    token: Option<u64>,
}

impl ProbeMemory {
    /// Finds the probes' memory in a process. There are several if that of an earlier recording could not be freed.
    pub fn find(process: &Process) -> Result<Vec<Self>> {
        let mut found: Vec<Self> = Vec::new();
        let maps = process.maps()?;
        for mapping in &maps {
            let Some(name) = mapping.memfd_name() else { continue };
            match found.last_mut() {
                _ if !name.starts_with("slowcall-") || !mapping.shared => {}
                _ if name != MEMFD_NAME => bail!("another version of slowcall has patched it; detach with that one"),
                // A further piece of the shared part.
                Some(last) if last.inode == mapping.inode && last.base + mapping.offset == mapping.range.start => {
                    last.end = mapping.range.end
                }
                _ if mapping.offset == 0 => {
                    let Range { start: base, end } = mapping.range;
                    found.push(Self { base, end, inode: mapping.inode, is_shareable: false, token: None })
                }
                // The name page after shared anonymous memory. Its offset in the memfd is the size of the two parts
                // before it.
                _ => {
                    let base = mapping.range.start + PRIVATE_SIZE.wrapping_sub(mapping.offset);
                    let shared = mapping_at(&maps, base).filter(|shared| shared.shared && shared.range.start == base);
                    if shared.is_some() && base < mapping.range.start {
                        found.push(Self {
                            base,
                            end: mapping.range.end,
                            inode: mapping.inode,
                            is_shareable: false,
                            token: None,
                        })
                    }
                }
            }
        }
        Ok(found)
    }

    /// Whether the process has this very memory, as a child does that was forked from the process that mapped it.
    ///
    /// It goes by the token, since reading a memory map takes a millisecond and holds up the process's own `mmap`s.
    pub fn is_in(&self, process: &Process) -> bool {
        let token = process.read_words(self.base + TOKEN as u64).or_trace(format_args!("read process {}", process.pid));
        token.is_some_and(|[token]| Some(token) == self.token)
    }

    /// The addresses of the private and the shared part together.
    pub fn range(&self) -> Range<LiveAddress> {
        self.base + PRIVATE_SIZE.wrapping_neg()..self.end
    }

    /// Fails if another recorder is tracing the process.
    pub fn ensure_unclaimed(process: &Process) -> Result<()> {
        match Self::find(process)?.iter().find_map(|memory| Claim::new(process, memory.base).other_recorder()) {
            Some(recorder) => bail!("another slowcall (process {recorder}) is recording it; stop that one first"),
            None => Ok(()),
        }
    }

    /// Maps new memory, at `hint` if that address is free. On failure nothing is left mapped.
    pub fn create(
        control: &mut ProcessControl<'_>,
        layout: ShmLayout,
        hint: LiveAddress,
        to_nanos: impl Fn(Ticks) -> Nanos,
    ) -> Result<(Self, SharedMemory)> {
        let label = Confinement::of(control.process).map(|confinement| confinement.label);
        let (shared_size, is_anonymous) = (layout.shared_size(), label.is_some());
        let mapper = MemoryMapper { hint, layout, is_locked: locks_memory(control), is_anonymous };
        let uses = |file, row| mapper.calls(file, row);
        let own = memfd::create(MEMFD_NAME).map_err(|error| failure("memfd_create", &error))?;
        let sent = if is_anonymous { None } else { memfd::send_to(control, &own, &uses)? };
        let (file, results, is_shareable) = match sent {
            Some(results) if results[0].is_ok() => (Ok(own), results, true),
            _ => memfd::create_in(control, MEMFD_NAME, label.as_ref(), &uses)
                .map(|(file, results)| (file, results, false))?,
        };
        mapper.commit_or_unmap(control, results, |control, base| {
            let (file, end) = (file?, base + (mapper.size() - PRIVATE_SIZE));
            let memory = Self {
                base,
                end,
                inode: file.metadata()?.ino(),
                is_shareable,
                token: Some(RandomState::new().hash_one(0) | 1),
            };
            let shared = match is_anonymous {
                true => confinement::open_anonymous(control.process, base..base + shared_size)
                    .and_then(|file| SharedMemory::map(file, layout, to_nanos))
                    .map_err(|error| failure("opening the shared memory", &error))?,
                false => SharedMemory::create(file, layout, to_nanos)
                    .map_err(|error| failure("sizing the shared memory", &error))?,
            };
            memory.initialize(control).map(|()| (memory, shared))
        })
    }

    /// Maps the same shared memory at the same address in one more process, which is then as if it had been forked from
    /// the first. On failure nothing is left mapped.
    pub fn join(&self, control: &mut ProcessControl<'_>, shared: &SharedMemory) -> Result<()> {
        let (hint, is_locked) = (self.range().start, locks_memory(control));
        let mapper = MemoryMapper { hint, layout: shared.layout, is_locked, is_anonymous: false };
        let uses = |file, row| mapper.calls(file, row);
        let sent = if self.is_shareable { memfd::send_to(control, shared.file(), &uses)? } else { None };
        let Some(results) = sent else { bail!("it can't be sent a descriptor") };
        mapper.commit_or_unmap(control, results, |control, base| match base == self.base {
            true => self.initialize(control),
            false => bail!("it has something else at {:?}", self.base),
        })
    }

    /// Claims newly mapped memory for this recorder, and stores the process's id in it.
    fn initialize(&self, control: &ProcessControl<'_>) -> Result<()> {
        let process = control.process;
        Claim::new(process, self.base).acquire()?;
        process.write_words(self.base + TOKEN as u64, self.token.as_slice())?;
        let inner_pid = TaskStatus::read(&procfs::process_dir(process.pid))?.inner_id();
        PrivateMemory::new(process, self.base).set_own_pid(inner_pid)?;
        let Range { start, end } = self.range();
        tracing::debug!("mapped {} for the probes at {start:?} in process {}", Bytes(end - start), process.pid);
        Ok(())
    }

    /// Makes the process fault in these bytes of the shared part now. A page fault in a probe costs thousands of
    /// cycles.
    pub fn populate(&self, control: &mut ProcessControl<'_>, bytes: Range<u64>) -> Result<()> {
        syscalls::call_all(control, &[advise(self.base.0 + bytes.start, bytes.end - bytes.start, MADV_POPULATE_WRITE)])
    }
}

/// Builds the calls that map the private and the shared part in one process, and checks their results.
struct MemoryMapper {
    hint: LiveAddress,
    layout: ShmLayout,
    /// Whether the process has locked memory, so that the new mappings may be locked too.
    is_locked: bool,
    /// Whether the shared part is anonymous. One more page then stays mapped from the memfd, so that the name can be
    /// found.
    is_anonymous: bool,
}

impl MemoryMapper {
    /// How many of the last calls may fail without harm.
    const OPTIONAL_CALLS: usize = 2;

    fn size(&self) -> u64 {
        PRIVATE_SIZE + self.layout.shared_size() + if self.is_anonymous { PAGE } else { 0 }
    }

    /// The first call reserves the whole range with the memfd, so that a killed recorder leaves no mapping that lacks
    /// slowcall's name. If that call fails, the others get addresses that are not page-aligned, and the kernel refuses
    /// them.
    fn calls(&self, file: SyscallArgument, first_row: usize) -> Vec<Syscall> {
        let (size, wiped) = (self.size(), u64::from(THREAD_TABLE.unsigned_abs()));
        let at = |offset, call: Syscall| call.with(0, SyscallArgument::ResultOf(first_row, offset));
        let shared = match self.is_anonymous {
            true => map_anonymous(0, self.layout.shared_size()),
            false => map_shared(0, self.layout.shared_size(), MAP_FIXED).with(4, file),
        };
        let mut calls = vec![
            map_shared(self.hint.0, size, 0).with(4, file),
            at(PRIVATE_SIZE, shared),
            at(0, map_private(0, PRIVATE_SIZE)),
        ];
        // The memory becomes accessible only after it is unlocked, or `mlockall` would make all of it resident.
        calls.extend(self.is_locked.then(|| at(0, Syscall::new(SYS_munlock, [0, size]))));
        calls.push(at(0, make_writable(0, PRIVATE_SIZE + self.layout.shared_size())));
        calls.push(at(PRIVATE_SIZE - wiped, advise(0, wiped, MADV_WIPEONFORK)));
        calls.extend([MADV_DONTDUMP, MADV_NOHUGEPAGE].map(|advice| at(0, advise(0, size, advice))));
        calls
    }

    fn map_light_slots(&self, control: &mut ProcessControl<'_>, base: LiveAddress) -> Result<()> {
        let (at, size) =
            (base.0 + self.layout.light_slots() as u64, light::private_size(self.layout.light_chunks).into());
        if !self.layout.has_light() {
            return Ok(());
        }
        let mut calls = vec![map_private(at, size)];
        calls.extend(self.is_locked.then(|| Syscall::new(SYS_munlock, [at, size])));
        calls.push(make_writable(at, size));
        calls.extend([MADV_WIPEONFORK, MADV_DONTDUMP, MADV_NOHUGEPAGE].map(|advice| advise(at, size, advice)));
        self.check(&control.syscalls(&calls, &[], |_, _, _| {})?)
    }

    fn failure(&self, error: &io::Error) -> anyhow::Error {
        failure(&format!("mapping {}", Bytes(self.size())), error)
    }

    fn check(&self, results: &SyscallResults) -> Result<()> {
        let error = results[..results.len() - Self::OPTIONAL_CALLS].iter().find_map(|result| result.as_ref().err());
        error.map_or(Ok(()), |error| Err(self.failure(error)))
    }

    /// Checks the results of the calls, and passes the base address to `finish`. If a required call or `finish` has
    /// failed, nothing is left mapped.
    fn commit_or_unmap<T>(
        &self,
        control: &mut ProcessControl<'_>,
        results: SyscallResults,
        finish: impl FnOnce(&ProcessControl<'_>, LiveAddress) -> Result<T>,
    ) -> Result<T> {
        let start = LiveAddress(*results[0].as_ref().map_err(|error| self.failure(error))?);
        let base = start + PRIVATE_SIZE;
        let finished = self.check(&results).and_then(|()| finish(control, base));
        // This splits the shared mapping, which `finish` may have to open as a whole.
        let result = finished.and_then(|finished| self.map_light_slots(control, base).map(|()| finished));
        if result.is_err() {
            syscalls::unmap_all(control, &[start..start + self.size()])
                .or_log("unmap the probes' memory after a failure");
        }
        result
    }
}
