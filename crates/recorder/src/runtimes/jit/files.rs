//! Finds a process's perf map or jitdump, and reads what is added to it.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;

use super::{CodeMap, Format, NameCheck};
use crate::process::Process;
use crate::runtimes::memory::Memory;
use crate::sys::priority::give_way;
use crate::sys::procfs::{self, TaskStatus};

/// The file is read in pieces of this size, and of more only for one large record. No line or record is larger than the last.
const PIECE: usize = 64 << 10;
const MAX_PIECE: usize = 16 << 20;
/// One refresh reads no more than this, so that a large file can't keep the event loop from the rings.
const MAX_AT_ONCE: u64 = 4 << 20;
/// A file that has been written anew is known by this many of the bytes that were read last.
const TAIL: usize = 256;
/// A file's time, and a process's start, are known only to a few ticks of the kernel's clock.
const CLOCK_TICKS: Duration = Duration::from_millis(20);

pub struct SymbolFile {
    file: File,
    first_format: Format,
    format: Format,
    offset: u64,
    tail: Vec<u8>,
    code: CodeMap,
    pub check: Option<Box<dyn NameCheck>>,
    /// The time up to which `code` has all that was written.
    complete_at: Nanos,
}

/// Anyone can put a file in `/tmp`, and an earlier process may have had the same id. So the file must be a plain one, of the
/// process's user or of root, and younger than the process.
fn open_own(path: &Path, pid: u32, user: u32) -> Option<File> {
    let opened =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let file = opened.or_trace(format_args!("open {}", path.display()))?;
    let metadata = file.metadata().or_log("stat a file of JIT symbols")?;
    let is_current = age(&metadata) <= procfs::age(pid)? + CLOCK_TICKS;
    (metadata.is_file() && [0, user].contains(&metadata.uid()) && is_current).then_some(file)
}

/// How long ago the file was last written.
fn age(metadata: &std::fs::Metadata) -> Duration {
    metadata.modified().ok().and_then(|time| SystemTime::now().duration_since(time).ok()).unwrap_or_default()
}

pub fn is_jitdump(path: &Path) -> bool {
    path.file_name()
        .and_then(|name| name.to_str())
        .is_some_and(|name| name.starts_with("jit-") && name.ends_with(".dump"))
}

impl SymbolFile {
    /// Looking for a jitdump takes the process's whole memory map, since it is known by being mapped.
    pub fn find(process: &Process, seeks_jitdump: bool) -> Option<Self> {
        let status = TaskStatus::try_read(&procfs::process_dir(process.pid))?;
        let (root, inner_pid, user) =
            (process.dir().join("root"), status.inner_id(), status.words("Uid").nth(1)?.parse().ok()?);
        let open = |path: PathBuf, format| Some(Self::new(open_own(&root.join(path), process.pid, user)?, format));
        open(format!("tmp/perf-{inner_pid}.map").into(), Format::PerfMap).or_else(|| {
            let maps = seeks_jitdump.then(|| process.maps().or_trace("look for a jitdump"))??;
            let mapped = maps
                .iter()
                .map(|mapping| Path::new(&mapping.path))
                .find(|path| path.ends_with(format!("jit-{inner_pid}.dump")))?;
            open(mapped.strip_prefix("/").ok()?.into(), Format::JitDump)
        })
    }

    fn new(file: File, format: Format) -> Self {
        Self {
            file,
            first_format: format,
            format,
            offset: 0,
            tail: Vec::new(),
            code: CodeMap::default(),
            check: None,
            complete_at: Nanos(0),
        }
    }

    /// The name of the code that was at this address at this time. The outer None says that the file is of no more use: it
    /// is damaged, too large or gone.
    pub fn name(&mut self, memory: &dyn Memory, address: u64, time: Nanos) -> Option<Option<&str>> {
        if self.complete_at < time {
            self.refresh()?;
        }
        Some(self.code.name(memory, self.check.as_deref(), address, time).filter(|_| time <= self.complete_at))
    }

    fn refresh(&mut self) -> Option<()> {
        let (now, mut tail) = (Nanos::now(), vec![0; self.tail.len()]);
        if self.file.read_exact_at(&mut tail, self.offset - self.tail.len() as u64).is_err() || tail != self.tail {
            (self.format, self.offset, self.tail, self.code) = (self.first_format, 0, Vec::new(), CodeMap::default());
        }
        let metadata = self.file.metadata().or_log("stat a file of JIT symbols")?;
        let written_by = Nanos::now() - Nanos::from(age(&metadata).saturating_sub(CLOCK_TICKS));
        let (limit, mut piece) = (self.offset + MAX_AT_ONCE, PIECE);
        while self.offset < metadata.len() {
            give_way();
            let mut bytes = vec![0; piece.min((metadata.len() - self.offset) as usize)];
            self.file.read_exact_at(&mut bytes, self.offset).or_trace("read a file of JIT symbols")?;
            let parsed = self
                .format
                .parse(&bytes, |load| self.code.add(load, written_by))
                .filter(|_| !self.code.is_too_large())?;
            self.offset += parsed as u64;
            match parsed {
                // The rest is still being written.
                0 if bytes.len() < piece => break,
                0 => piece = Some(2 * piece).filter(|&piece| piece <= MAX_PIECE)?,
                _ => self.tail = bytes[parsed.saturating_sub(TAIL)..parsed].into(),
            }
            if self.offset > limit {
                return Some(());
            }
        }
        self.complete_at = now;
        Some(())
    }
}
