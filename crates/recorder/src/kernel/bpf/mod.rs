//! Loads `sched.bpf.c` into the kernel, attaches it to the scheduler's tracepoints, and gives access to its maps.

pub mod raw;
mod syscalls;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData, MapError, RingBuf};
use aya::programs::{BtfTracePoint, PerfEvent, ProgramError};
use aya::{Btf, Ebpf, EbpfError, EbpfLoader};
use nix::sys::resource::Resource;
use slowcall_format::CallStats;
use slowcall_format::base::latency::KernelLatency;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use tracing::debug;

use raw::{RawEvent, RawHistogram, RawPendingBio, RawThread};

use super::shortfall::BpfFailure;
use super::{KernelSettings, MIN_LISTED_WAIT, rlimits};
use crate::sys::procfs;

/// The inode of the initial PID namespace, which is the same on every kernel.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
/// Each program is named after its tracepoint.
const SCHED_TRACEPOINTS: [&str; 5] =
    ["sched_process_exit", "sched_process_exec", "sched_process_fork", "sched_waking", "sched_switch"];
/// A kernel that was built without the block layer lacks these.
const BLOCK_TRACEPOINTS: [&str; 3] = ["block_rq_complete", "block_bio_complete", "block_bio_queue"];
/// These only add detail to requests, so BPF is used without them too.
const TCP_TRACEPOINTS: [&str; 2] = ["tcp_rcv_space_adjust", "inet_sock_set_state"];
/// These run for every socket's reads, so they are attached only once a Unix socket is known to matter.
const UNIX_TRACEPOINTS: [&str; 2] = ["sock_recv_length", "sk_data_ready"];
const SAMPLE_FILTER: &str = "filter_sample";
/// One ring takes the events of all CPUs. Its size grows with their number, between these bounds. A still larger ring
/// would only put off a loss, since the recorder would read it no faster.
const RING_BYTES_PER_CPU: usize = 512 << 10;
const MIN_RING_BYTES: usize = 4 << 20;
const MAX_RING_BYTES: usize = 16 << 20;
/// How many lines from the end of the verifier's log are logged.
const VERIFIER_LOG_LINES: usize = 20;

/// The attached BPF programs and their maps.
pub struct SchedProgram {
    /// Dropping this detaches the programs.
    loaded: Ebpf,
    processes: HashMap<MapData, u32, u32>,
    threads: HashMap<MapData, u32, [u64; size_of::<RawThread>() / 8]>,
    bios: HashMap<MapData, u64, RawPendingBio>,
    histograms: syscalls::PerCpuArray,
    events: RingBuf<MapData>,
    ring_capacity: usize,
    /// Whether [`TCP_TRACEPOINTS`] are attached.
    pub watches_tcp: bool,
    /// Whether [`UNIX_TRACEPOINTS`] are attached. None until that has been tried.
    watches_unix: Option<bool>,
}

fn tracepoint<'a>(loaded: &'a mut Ebpf, name: &str) -> Result<&'a mut BtfTracePoint> {
    Ok(loaded.program_mut(name).context("no such program")?.try_into()?)
}

/// Sorts an error from loading or attaching by its cause, and logs the details that a `BpfFailure` leaves out.
fn classify_failure(error: anyhow::Error) -> BpfFailure {
    if let Some(ProgramError::LoadError { io_error, verifier_log }) = error.downcast_ref() {
        let log = verifier_log.to_string();
        debug!("the kernel refused a BPF program: {io_error}");
        let first_logged = log.lines().count().saturating_sub(VERIFIER_LOG_LINES);
        log.lines().skip(first_logged).for_each(|line| debug!("BPF verifier: {line}"));
        // The verifier's log ends with its verdict, and then some statistics.
        let is_verdict = |line: &&str| {
            !["processed ", "verification time", "stack depth"].iter().any(|start| line.starts_with(start))
        };
        return match log.lines().rfind(is_verdict) {
            Some(verdict) => BpfFailure::Rejected(verdict.trim().into()),
            None => match io_error.raw_os_error().unwrap_or(0) {
                code @ (libc::EPERM | libc::ENOMEM) => BpfFailure::NoRoom(io::Error::from_raw_os_error(code)),
                code => BpfFailure::Refused(io::Error::from_raw_os_error(code)),
            },
        };
    }
    debug!("can't load the BPF object: {error:#}");
    match error.downcast() {
        Ok(EbpfError::MapError(MapError::CreateError { io_error, .. })) => BpfFailure::NoRoom(io_error),
        other => {
            let error = other.map_or_else(|error| error, anyhow::Error::from);
            BpfFailure::Rejected(format!("{error:#}").lines().next().unwrap_or_default().into())
        }
    }
}

impl SchedProgram {
    pub fn load(settings: &KernelSettings, online_cpus: usize) -> Result<Self, BpfFailure> {
        // Before Linux 5.11, programs and maps count as locked memory.
        rlimits::with_raised(Resource::RLIMIT_MEMLOCK, || {
            syscalls::load_empty_program().map_err(BpfFailure::Refused)?;
            // The loader parses the kernel's BTF too, and doesn't share its copy. So the two are parsed side by side.
            let (btf, loader) = rayon::join(Btf::from_sys_fs, EbpfLoader::new);
            let btf = btf.map_err(|error| match error {
                aya::BtfError::FileError { error, .. } => BpfFailure::NoBtf(error),
                error => BpfFailure::Rejected(format!("its BTF can't be read: {error}")),
            })?;
            let ring_bytes =
                (online_cpus * RING_BYTES_PER_CPU).next_power_of_two().clamp(MIN_RING_BYTES, MAX_RING_BYTES);
            Self::attach(settings, &btf, loader, ring_bytes).map_err(classify_failure)
        })
    }

    fn attach(settings: &KernelSettings, btf: &Btf, loader: EbpfLoader<'_>, ring_bytes: usize) -> Result<Self> {
        let namespace = procfs::namespace(Path::new("/proc/self"), "pid");
        let namespace = namespace.filter(|&inode| inode != INITIAL_PID_NAMESPACE).unwrap_or(0) as u32;
        let follows_forks = u32::from(settings.children);
        let min_listed_io = if settings.lists_block_io { MIN_LISTED_WAIT.0 } else { u64::MAX };
        let (ring_size, mut loader) = (ring_bytes as u64, loader);
        let mut loaded = loader
            .map_max_entries("events", ring_bytes as u32)
            .override_global("ring_bytes", &ring_size, true)
            .override_global("pid_namespace", &namespace, true)
            .override_global("follows_forks", &follows_forks, true)
            .override_global("min_listed_wait", &MIN_LISTED_WAIT.0, true)
            .override_global("min_listed_io", &min_listed_io, true)
            .load(aya::include_bytes_aligned!("sched.bpf.o"))?;
        let mut attach = |name: &str| -> Result<()> {
            let program = tracepoint(&mut loaded, name)?;
            program.load(name, btf)?;
            Ok(program.attach().map(drop)?)
        };
        SCHED_TRACEPOINTS.into_iter().try_for_each(&mut attach)?;
        if Path::new("/sys/class/block").exists() {
            BLOCK_TRACEPOINTS.into_iter().try_for_each(&mut attach)?;
        }
        let watches_tcp =
            TCP_TRACEPOINTS.into_iter().try_for_each(attach).or_log("attach to TCP's tracepoints").is_some();
        let mut load = |name| anyhow::Ok(tracepoint(&mut loaded, name)?.load(name, btf)?);
        UNIX_TRACEPOINTS.into_iter().try_for_each(&mut load).or_log("load the programs for Unix sockets");
        <&mut PerfEvent>::try_from(loaded.program_mut(SAMPLE_FILTER).context("no such program")?)?.load()?;
        let mut take_map = |name: &str| loaded.take_map(name).context("no such map");
        let Map::PerCpuArray(histograms) = take_map("histograms")? else { anyhow::bail!("no such map") };
        Ok(Self {
            processes: take_map("processes")?.try_into()?,
            threads: take_map("threads")?.try_into()?,
            bios: take_map("bios")?.try_into()?,
            histograms: syscalls::PerCpuArray::new(histograms)?,
            events: take_map("events")?.try_into()?,
            ring_capacity: ring_bytes / size_of::<RawEvent>(),
            watches_tcp,
            watches_unix: None,
            loaded,
        })
    }

    /// Starts to note when bytes arrive on Unix sockets. Returns whether this kernel can do that.
    pub fn watch_unix_sockets(&mut self) -> bool {
        let mut attach = |name| anyhow::Ok(tracepoint(&mut self.loaded, name)?.attach().map(drop)?);
        *self.watches_unix.get_or_insert_with(|| {
            UNIX_TRACEPOINTS.into_iter().try_for_each(&mut attach).or_log("watch Unix sockets").is_some()
        })
    }

    /// The program for a perf event that lets only the traced processes' samples through.
    pub fn sample_filter(&self) -> Option<BorrowedFd<'_>> {
        Some(self.loaded.program(SAMPLE_FILTER)?.fd().or_log("get the BPF filter for samples")?.as_fd())
    }

    pub fn add_process(&mut self, pid: u32) -> Result<()> {
        Ok(self.processes.insert(pid, pid, 0)?)
    }

    /// How many events the ring has room for.
    pub fn ring_capacity(&self) -> usize {
        self.ring_capacity
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<RawEvent> {
        bytemuck::try_pod_read_unaligned(&self.events.next()?).or_log("read an event from BPF")
    }

    /// The state of each live traced thread that has left a CPU at least once.
    pub fn threads(&self) -> impl Iterator<Item = RawThread> {
        let entries = self.threads.iter().filter_map(|entry| entry.or_trace("read BPF's map of threads"));
        entries.map(|(_, words)| bytemuck::cast(words))
    }

    fn histogram_of_each_cpu(&self, latency: KernelLatency) -> Vec<RawHistogram> {
        self.histograms.get(latency as u32).or_log("read a histogram from BPF").unwrap_or_default()
    }

    /// The histogram of a latency, summed over all CPUs.
    pub fn stats(&self, latency: KernelLatency) -> CallStats {
        let mut stats = CallStats::default();
        for [total, longest, _, counts @ ..] in self.histogram_of_each_cpu(latency) {
            (0..).zip(counts).for_each(|(bucket, count)| stats.histogram.add(bucket, count));
            (stats.total_ns, stats.max_ns) = (stats.total_ns + Nanos(total), stats.max_ns.max(Nanos(longest)));
        }
        stats
    }

    /// How many waits (for `OffCpu`) or block I/Os (for `BlockIo`) found no room in the ring or in a map.
    pub fn lost(&self, latency: KernelLatency) -> u64 {
        self.histogram_of_each_cpu(latency).iter().map(|[_, _, lost, ..]| lost).sum()
    }

    /// Stops timing the bios for which `is_stale` is true. It gets the time of a bio's submission on the kernel's
    /// clock.
    pub fn remove_bios(&mut self, is_stale: impl Fn(u64) -> bool) {
        let entries = self.bios.iter().filter_map(|entry| entry.or_trace("read BPF's map of bios"));
        let stale: Vec<u64> =
            entries.filter(|&(_, [submitted_at, ..])| is_stale(submitted_at)).map(|(bio, _)| bio).collect();
        debug!("BPF has lost block I/O; evicting {} stale bios from its map", stale.len());
        for bio in stale {
            self.bios.remove(&bio).or_trace("evict a stale bio");
        }
    }
}
