//! A memfd that holds the stubs of a few modules. Processes map it as code, and so share its pages. Only the recorder
//! can write to it, and needs to stop no thread for that.
#![allow(unsafe_code)]

pub mod switches;

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use parking_lot::Mutex;
use slowcall_format::base::address::PAGE;

use super::memfd;
use crate::shm;

/// The name by which a later slowcall finds the stubs in a process's memory map.
pub(super) const NAME: &str = "slowcall-stubs";

/// One memfd with the stubs, and the recorder's mapping of it.
struct Replica {
    file: File,
    inode: u64,
    /// This mapping was made before the file was sealed, so it is the only one that can write.
    map: MmapRaw,
}

pub struct StubFile {
    size: u64,
    /// Whether every page is allocated at once, because a first touch could fail.
    is_allocated: bool,
    /// The recorder's own memfd, followed by those of the processes that had to make their own. Each gets every write.
    replicas: Mutex<Vec<Replica>>,
}

impl Replica {
    fn new(file: File, size: u64, is_allocated: bool) -> io::Result<Self> {
        shm::resize(&file, size)?;
        if is_allocated {
            fallocate(&file, FallocateFlags::empty(), 0, size as i64)?;
        }
        let map = MmapOptions::new().len(size as usize).map_raw(&file)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_FUTURE_WRITE;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals | SealFlag::F_SEAL_SEAL))?;
        Ok(Self { inode: file.metadata()?.ino(), file, map })
    }

    /// Changes the `length` bytes at `offset`, with one atomic store for each aligned word. `change` gets a byte's
    /// index in that range and its old value, and returns the new value.
    fn change(&self, offset: u64, length: usize, change: impl Fn(usize, u8) -> u8) {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and can't shrink.
        let words = unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast::<AtomicU64>(), self.map.len() / 8) };
        let range = offset as usize..offset as usize + length;
        for (word, start) in words[range.start / 8..range.end.div_ceil(8)].iter().zip((range.start & !7..).step_by(8)) {
            let mut bytes = word.load(Relaxed).to_le_bytes();
            let inside = bytes.iter_mut().zip(start..).filter(|(_, at)| range.contains(at));
            inside.for_each(|(byte, at)| *byte = change(at - range.start, *byte));
            word.store(u64::from_le_bytes(bytes), Relaxed);
        }
    }
}

impl StubFile {
    pub(super) fn new(size: u64, is_allocated: bool) -> io::Result<Self> {
        let own = Replica::new(memfd::create(NAME)?, size, is_allocated)?;
        Ok(Self { size, is_allocated, replicas: Mutex::new(vec![own]) })
    }

    /// The file to send to a process.
    pub(super) fn descriptor(&self) -> io::Result<File> {
        self.replicas.lock()[0].file.try_clone()
    }

    pub(super) fn has_inode(&self, inode: u64) -> bool {
        self.replicas.lock().iter().any(|replica| replica.inode == inode)
    }

    /// Copies the contents to a memfd that a process has made, and applies every later write to that file too.
    pub(super) fn replicate(&self, file: File) -> io::Result<()> {
        let replica = Replica::new(file, self.size, self.is_allocated)?;
        let (mut replicas, mut page) = (self.replicas.lock(), [0; PAGE as usize]);
        for offset in (0..self.size).step_by(page.len()) {
            // Unlike reading through the mapping, `pread` allocates no page that was never written.
            replicas[0].file.read_exact_at(&mut page, offset)?;
            if page.iter().any(|&byte| byte != 0) {
                replica.change(offset, page.len(), |index, _| page[index]);
            }
        }
        replicas.push(replica);
        Ok(())
    }

    /// Writes to every replica. A thread sees the bytes within one aligned word change together.
    pub(super) fn write(&self, offset: u64, bytes: &[u8]) {
        self.replicas.lock().iter().for_each(|replica| replica.change(offset, bytes.len(), |index, _| bytes[index]));
    }

    pub(super) fn set_bit(&self, bit: u64, is_set: bool) {
        let change = |_, byte: u8| byte & !(1 << (bit % 8)) | u8::from(is_set) << (bit % 8);
        self.replicas.lock().iter().for_each(|replica| replica.change(bit / 8, 1, change));
    }
}
