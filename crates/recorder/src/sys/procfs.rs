//! Reads what `/proc` says of a process or a thread. The names in there need not be UTF-8, and may hold spaces and
//! parentheses. A parameter `dir` is the folder of a process or a thread in `/proc`.
//!
//! Many of these files are read for each thread while a process is paused. So only the fields that are needed are
//! parsed, and a field that a kernel lacks or adds doesn't make the others unreadable.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::time::ClockId;
use nix::unistd::{Pid, getpgid};
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;

pub fn process_dir(pid: u32) -> PathBuf {
    format!("/proc/{pid}").into()
}

pub fn task_dir(pid: u32, tid: u32) -> PathBuf {
    format!("/proc/{pid}/task/{tid}").into()
}

pub fn descriptor_link(pid: u32, descriptor: u32) -> PathBuf {
    process_dir(pid).join(format!("fd/{descriptor}"))
}

/// What `/proc/PID/fd` shows for a descriptor.
pub fn read_descriptor_link(pid: u32, descriptor: u32) -> Option<String> {
    let target = descriptor_link(pid, descriptor).read_link();
    Some(target.or_trace(format_args!("look up descriptor {descriptor} of process {pid}"))?.to_string_lossy().into())
}

/// Whether no process or thread has this id. Asking the kernel takes a small part of the time of a failed lookup in `/proc`,
/// which matters for a program whose children are mostly gone before the recorder hears of them.
pub fn is_gone(id: u32) -> bool {
    getpgid(Some(Pid::from_raw(id as i32))) == Err(Errno::ESRCH)
}

/// The contents of a file. Bytes that are not UTF-8 are replaced.
pub fn text(path: impl AsRef<Path>) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

/// Like [`text`], for a file that may well be missing, as those of a thread that has ended are. A failure is logged.
pub fn try_text(path: impl AsRef<Path>) -> Option<String> {
    super::priority::give_way();
    text(&path).or_trace(format_args!("read {}", path.as_ref().display()))
}

/// The entries of a folder that may well be missing. A failure is logged.
pub fn entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> {
    let listing = fs::read_dir(dir).or_trace(format_args!("list {}", dir.display()));
    listing.into_iter().flatten().filter_map(|entry| entry.or_trace(format_args!("list all of {}", dir.display())))
}

/// The lines of a `status` file.
pub struct TaskStatus(String);

impl TaskStatus {
    pub fn read(dir: &Path) -> io::Result<Self> {
        text(dir.join("status")).map(Self)
    }

    /// Like [`TaskStatus::read`], for a task that may well have ended. A failure is logged.
    pub fn try_read(dir: &Path) -> Option<Self> {
        try_text(dir.join("status")).map(Self)
    }

    /// The status of each thread of a process.
    pub(crate) fn of_threads(pid: u32) -> impl Iterator<Item = Self> {
        threads(pid).into_iter().filter_map(move |tid| Self::try_read(&task_dir(pid, tid)))
    }

    /// The words of the line with this key. Empty if the kernel has no such line.
    pub fn words(&self, key: &str) -> impl DoubleEndedIterator<Item = &str> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        value.unwrap_or_default().split_whitespace()
    }

    /// The first number in the line with this key, or zero.
    pub fn number(&self, key: &str) -> u32 {
        self.words(key).next().and_then(|word| word.parse().ok()).unwrap_or(0)
    }

    /// A size such as `VmSize`, or zero.
    pub fn kilobytes(&self, key: &str) -> u64 {
        self.words(key).next().and_then(|word| word.parse().ok()).unwrap_or(0)
    }

    /// The thread's id in its own PID namespace.
    pub fn inner_id(&self) -> u32 {
        self.words("NSpid").next_back().and_then(|word| word.parse().ok()).unwrap_or(self.number("Pid"))
    }

    /// A set of signals or capabilities, such as `SigBlk` or `CapEff`, or zero.
    pub fn bits(&self, key: &str) -> u64 {
        self.words(key).next().and_then(|word| u64::from_str_radix(word, 16).ok()).unwrap_or(0)
    }

    pub fn has_capability(&self, bit: u32) -> bool {
        self.bits("CapEff") >> bit & 1 != 0
    }
}

/// The indexes of some fields of a `stat` file, counted from the first field after the command's name.
mod stat_field {
    pub const STATE: usize = 0;
    pub const PARENT: usize = 1;
    pub const FLAGS: usize = 6;
    pub const NICE: usize = 16;
    pub const START_TIME: usize = 19;
    pub const PROCESSOR: usize = 36;
    pub const POLICY: usize = 38;
}

/// The fields of a `stat` file that follow the command's name, which may itself hold spaces and parentheses.
fn stat_fields(stat: &str) -> Option<std::str::SplitWhitespace<'_>> {
    Some(stat.rsplit_once(')')?.1.split_whitespace())
}

/// The fields of a task's `stat` file that a tracer needs.
pub struct Stat {
    pub state: char,
    pub parent: u32,
    /// When the task started, in clock ticks since the boot.
    pub started: u64,
    flags: u32,
    /// The CPU on which the task last ran.
    pub cpu: usize,
    /// Whether the task has a positive nice value or the policy `SCHED_IDLE`, so that ordinary threads get a CPU first.
    pub has_low_priority: bool,
}

impl Stat {
    pub fn read(dir: &Path) -> Option<Self> {
        let stat = try_text(dir.join("stat"))?;
        let fields: Vec<&str> = stat_fields(&stat)?.collect();
        Some(Self {
            state: fields.get(stat_field::STATE)?.chars().next()?,
            parent: fields.get(stat_field::PARENT)?.parse().ok()?,
            started: fields.get(stat_field::START_TIME)?.parse().ok()?,
            flags: fields.get(stat_field::FLAGS)?.parse().ok()?,
            cpu: fields.get(stat_field::PROCESSOR)?.parse().ok()?,
            has_low_priority: fields.get(stat_field::NICE)?.parse::<i32>().ok()? > 0
                || fields.get(stat_field::POLICY)?.parse() == Ok(libc::SCHED_IDLE),
        })
    }

    /// False for a zombie, and for the threads in which the kernel works for io_uring and vhost.
    pub fn runs_user_code(&self) -> bool {
        const PF_IO_WORKER: u32 = 0x10;
        const PF_USER_WORKER: u32 = 0x4000;
        !matches!(self.state, 'Z' | 'X') && self.flags & (PF_IO_WORKER | PF_USER_WORKER) == 0
    }
}

/// A task's state, as a letter, and its start time in clock ticks since the boot. The start time tells the task from a
/// later one with the same id.
pub fn state_and_start(dir: &Path) -> Option<(char, u64)> {
    let stat = try_text(dir.join("stat"))?;
    let field = |index| stat_fields(&stat)?.nth(index);
    Some((field(stat_field::STATE)?.chars().next()?, field(stat_field::START_TIME)?.parse().ok()?))
}

/// A task's state, as a letter. None if the task is gone or is a zombie.
pub fn live_state(dir: &Path) -> Option<char> {
    state_and_start(dir).map(|(state, _)| state).filter(|state| !matches!(state, 'Z' | 'X'))
}

/// Whether the process still has an address space. An exiting process loses that first, and then takes a while to free
/// a large memory.
pub fn has_memory(pid: u32) -> bool {
    TaskStatus::try_read(&process_dir(pid)).is_some_and(|status| status.words("VmSize").next().is_some())
}

/// None if the thread is gone.
pub fn thread_name(pid: u32, tid: u32) -> Option<String> {
    let name = (!is_gone(tid)).then(|| try_text(task_dir(pid, tid).join("comm")))??;
    Some(name.strip_suffix('\n').unwrap_or(&name).into())
}

/// The entries of a folder whose names are numbers.
fn numeric_entries(dir: &Path) -> Vec<u32> {
    entries(dir).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn processes() -> Vec<u32> {
    numeric_entries(Path::new("/proc"))
}

/// The CPU time that all of a process's threads have used since it began. Reading it needs no permission.
pub fn cpu_time(pid: u32) -> Option<Nanos> {
    let time = ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32)).and_then(ClockId::now);
    Some(Duration::from(time.or_trace(format_args!("read the CPU time of process {pid}"))?).into())
}

/// How long ago a process was forked, to a hundredth of a second.
pub fn age(pid: u32) -> Option<Duration> {
    let (_, started) = (!is_gone(pid)).then(|| state_and_start(&process_dir(pid)))??;
    let now = Duration::from(ClockId::CLOCK_BOOTTIME.now().or_log("read CLOCK_BOOTTIME")?);
    Some(now.saturating_sub(Duration::from_millis(10 * started)))
}

pub fn threads(pid: u32) -> Vec<u32> {
    numeric_entries(&process_dir(pid).join("task"))
}

pub fn descriptors(pid: u32) -> Vec<u32> {
    numeric_entries(&process_dir(pid).join("fd"))
}

/// Whether `tid` is one of the recorder's own threads.
pub(crate) fn is_own_thread(tid: u32) -> bool {
    task_dir(std::process::id(), tid).exists()
}

pub fn children_of_thread(pid: u32, tid: u32) -> Vec<u32> {
    let list = try_text(task_dir(pid, tid).join("children")).unwrap_or_default();
    list.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

pub fn children(pid: u32) -> Vec<u32> {
    threads(pid).into_iter().flat_map(|tid| children_of_thread(pid, tid)).collect()
}

/// The children of a process, their children, and so on. A parent comes before its children.
pub fn descendants(pid: u32) -> Vec<u32> {
    let mut found = vec![pid];
    let mut visited = 0;
    while let Some(&parent) = found.get(visited) {
        found.extend(children(parent));
        visited += 1;
    }
    found.split_off(1)
}

/// The inode of a process's namespace of this kind, such as `pid`. It is equal for two processes in the same namespace.
pub fn namespace(dir: &Path, kind: &str) -> Option<u64> {
    use std::os::unix::fs::MetadataExt;
    let link = dir.join("ns").join(kind);
    fs::metadata(&link).or_trace(format_args!("stat {}", link.display())).map(|metadata| metadata.ino())
}

/// What `/proc/PID/syscall` shows of a thread that isn't running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockedThread {
    /// The number of the system call that the thread is in, or -1 if it is in none.
    pub syscall: i64,
    /// The first three of `all_arguments`.
    pub arguments: [u64; 3],
    pub all_arguments: [u64; 6],
    pub sp: u64,
    pub ip: u64,
}

/// None if the thread is running or is gone.
pub fn blocked_in(pid: u32, tid: u32) -> Option<BlockedThread> {
    let line = try_text(task_dir(pid, tid).join("syscall"))?;
    let (syscall, rest) = line.split_once(' ')?;
    let numbers: Vec<u64> =
        rest.split_whitespace().filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let (arguments, &[sp, ip]) = numbers.split_last_chunk()?;
    Some(BlockedThread {
        syscall: syscall.parse().ok()?,
        arguments: arguments.first_chunk().copied().unwrap_or_default(),
        all_arguments: arguments.first_chunk().copied().unwrap_or_default(),
        sp,
        ip,
    })
}

/// An entry of the auxiliary vector that the kernel gave the program.
pub fn auxiliary(dir: &Path, key: u64) -> Option<u64> {
    let bytes = fs::read(dir.join("auxv")).or_trace(format_args!("read {}/auxv", dir.display()))?;
    let (words, _) = bytes.as_chunks::<8>();
    let entry = words.chunks_exact(2).find(|entry| u64::from_le_bytes(entry[0]) == key)?;
    Some(u64::from_le_bytes(entry[1]))
}

/// How far ahead of the machine's `CLOCK_MONOTONIC` the process's is, in nanoseconds.
pub fn monotonic_offset(dir: &Path) -> i64 {
    let offsets = try_text(dir.join("timens_offsets")).unwrap_or_default();
    let fields = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let mut numbers = fields.split_whitespace().map(|word| word.parse::<i64>().unwrap_or(0));
    numbers.next().unwrap_or(0).wrapping_mul(1_000_000_000).wrapping_add(numbers.next().unwrap_or(0))
}

/// One more than the highest number of a CPU that is online. In a container, the list of online CPUs can be missing, or
/// be made up by lxcfs, which numbers the container's CPUs from zero. So the recorder's own affinity mask, which has
/// the kernel's numbers, counts too.
pub fn cpu_count() -> u32 {
    let online = try_text("/sys/devices/system/cpu/online").unwrap_or_default();
    let listed = online.trim().rsplit([',', '-']).next().and_then(|word| word.parse::<u32>().ok());
    let mask = sched_getaffinity(Pid::from_raw(0)).or_log("read slowcall's CPU affinity").unwrap_or_default();
    let allowed = (0..CpuSet::count() as u32).rfind(|&cpu| mask.is_set(cpu as usize) == Ok(true));
    listed.max(allowed).unwrap_or(0) + 1
}
