//! The recorder's mapping of the shared memory, seen only as atomic words.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use slowcall_format::base::histogram::bucket_of;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::{Nanos, Ticks};
use slowcall_instrument::abi::geometry::ShmLayout;
use slowcall_instrument::abi::layout::{BUCKET_TABLE, ProbeId, SHORT_TICKS};

/// The shared memory of one image.
pub struct SharedMemory {
    file: File,
    map: MmapRaw,
    pub layout: ShmLayout,
    /// The highest page of shadow stack that has been seen to be taken.
    pub(super) highest_stack_page: AtomicU32,
}

/// Sets a memfd's size. `RLIMIT_FSIZE` applies to memfds too, but is meant for the recording, so it is raised for the
/// moment if that is allowed.
pub fn resize(file: &File, size: u64) -> io::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_FSIZE)?;
    if size <= soft {
        return file.set_len(size);
    }
    setrlimit(Resource::RLIMIT_FSIZE, hard.max(size), hard.max(size)).or_log("raise RLIMIT_FSIZE for a memfd");
    let sized = file.set_len(size);
    setrlimit(Resource::RLIMIT_FSIZE, soft, hard)?;
    sized
}

impl SharedMemory {
    /// Sizes, seals and maps a fresh memfd. The seals keep any process from truncating it under the others.
    pub fn create(file: File, layout: ShmLayout, to_nanos: impl Fn(Ticks) -> Nanos) -> io::Result<Self> {
        resize(&file, layout.shared_size())?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL))?;
        Self::map(file, layout, to_nanos)
    }

    /// Maps a fresh file, and fills in the table of buckets. The file must have the layout's size already, and no
    /// traced process may be able to truncate it.
    pub fn map(file: File, layout: ShmLayout, to_nanos: impl Fn(Ticks) -> Nanos) -> io::Result<Self> {
        let map = memmap2::MmapOptions::new().len(layout.shared_size() as usize).map_raw(&file)?;
        let shared = Self { file, map, layout, highest_stack_page: 0.into() };
        for first in (0..u64::from(SHORT_TICKS)).step_by(8) {
            let buckets = std::array::from_fn(|index| bucket_of(to_nanos(Ticks(first + index as u64))) as u8);
            shared.word(BUCKET_TABLE as u64 + first).store(u64::from_le_bytes(buckets), Relaxed);
        }
        Ok(shared)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// How many bytes of the shared memory have pages behind them.
    pub fn allocated(&self) -> u64 {
        self.file.metadata().or_log("stat the shared memory").map_or(0, |metadata| 512 * metadata.blocks())
    }

    /// Frees every page. This is for when a process has to keep the mapping, and will never use it again.
    pub fn release(&self) -> io::Result<()> {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(&self.file, flags, 0, self.layout.shared_size() as i64)?)
    }

    /// Allocates these pages now, so that a probe's first touch doesn't have to, and the recorder is charged for them.
    pub fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        Ok(fallocate(&self.file, FallocateFlags::empty(), range.start as i64, (range.end - range.start) as i64)?)
    }

    /// Reads through the file. Unlike a read through the mapping, that allocates no page that was never touched.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset)
    }

    /// Writes whole words, so the last word is padded with zeros.
    pub fn write(&self, offset: u64, bytes: &[u8]) {
        let words = self.words(offset, bytes.len().div_ceil(8)).iter().zip(bytes.chunks(8));
        words.for_each(|(word, bytes)| {
            word.store(bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)), Relaxed)
        });
    }

    /// `count` words, starting at a byte offset. It panics beyond the end, so an offset that comes from the shared
    /// memory must be masked first.
    pub fn words(&self, offset: u64, count: usize) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and can't shrink. Other
        // processes write to it, which atomics allow for.
        let all = unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast::<AtomicU64>(), self.map.len() / 8) };
        &all[offset as usize / 8..][..count]
    }

    pub fn word(&self, offset: u64) -> &AtomicU64 {
        &self.words(offset, 1)[0]
    }

    /// A probe's word in a table that has one word for each probe. `table` is that table's offset.
    pub fn probe_word(&self, table: i32, probe: ProbeId) -> &AtomicU64 {
        self.word(table as u64 + 8 * u64::from(probe.0 & (self.layout.probes - 1)))
    }

    pub fn half_word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: as for `words`.
        let all = unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast::<AtomicU32>(), self.map.len() / 4) };
        &all[offset as usize / 4]
    }
}
