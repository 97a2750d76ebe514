//! Finds the waits and the requests that began before the attach, of which no probe has seen the start.
//!
//! **Goal.** Explain a service that is stuck already, and take no idle thread or connection for a stuck one.
//!
//! **Method.** Attaching wakes every thread, so the sleeping ones are noted before that. Once the probes are on, two kinds
//! of those that still sleep in the same call are inspected: one that waits for a lock, and one that owes a reply.
//!
//! A reply is owed on an accepted TCP connection if data came after the last that was sent, and no thread is waiting to
//! read from it. The second condition rules out a message that needs no reply.
//!
//! ```text
//!  connection   -- reply -- request ------------------------------------------ nobody polls it
//!  thread       -- idle ----| runs |-- asleep ---------- noted -- attach -- still asleep: inspected
//! ```

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, EventKind, ThreadId};

use super::blocked::{self, Inspector};
use crate::arch::x86_64::perf::portable_syscall;
use crate::image::Image;
use crate::kernel::sockets;
use crate::kernel::tcp_diag::{TcpSocket, TcpSockets};
use crate::kernel::wait_objects::WaitTarget;
use crate::process::{Process, asleep_since};
use crate::sys::procfs::{self, BlockedThread};

/// The most threads that are noted, that are inspected, and descriptors that are looked at.
const MAX_NOTED: usize = 2048;
const MAX_INSPECTED: usize = 64;
const MAX_DESCRIPTORS: usize = 4096;
/// A thread that has slept for less than this is not noted.
const MIN_SLEEP: Nanos = Nanos(20_000_000);
/// The time of a request's arrival is known to this much, which is the longest tick of the kernel.
const ARRIVAL_ERROR: Nanos = Nanos(10_000_000);
/// In a process with several threads, the one that has a request must have gone to sleep this soon after it arrived.
const MAX_WORK_BEFORE_SLEEP: Nanos = Nanos(50_000_000);

struct SleepingThread {
    thread: ThreadId,
    since: Nanos,
    /// The first argument of its system call: a descriptor, or a futex.
    argument: u64,
}

/// The threads that were asleep before the attach.
#[derive(Default)]
pub struct SleepingThreads(Vec<SleepingThread>);

/// A request that had been read before the attach, and has had no reply.
pub struct OwedRequest {
    pub thread: ThreadId,
    pub descriptor: u32,
    pub listener: SocketAddr,
    /// The server's address, and the client's.
    pub ends: [SocketAddr; 2],
    /// When it had arrived at the latest.
    pub arrival: Nanos,
}

/// Whether the last data on the connection came from the client. The ages are in ticks, so they are often equal. A reply
/// in the same tick as its request would mostly have had its ACK in a later one.
fn has_last_word_from_client(socket: &TcpSocket) -> bool {
    let info = &socket.info;
    let is_tie = info.last_data_recv == info.last_data_sent && info.last_data_recv == info.last_ack_recv;
    info.bytes_received != [0; 2] && (is_surely_unanswered(socket) || is_tie)
}

/// Whether the ages leave no doubt of that, or the server has never said anything.
fn is_surely_unanswered(socket: &TcpSocket) -> bool {
    socket.info.last_data_recv < socket.info.last_data_sent || socket.info.bytes_acked == [0; 2]
}

/// Whether a thread that is blocked like this would be woken by data on the descriptor. If in doubt, it would.
fn would_read(process: &Process, blocked: &BlockedThread, descriptor: u32) -> bool {
    let [first, count, _] = blocked.arguments;
    match portable_syscall(blocked.syscall) {
        libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => {
            let watched = procfs::try_text(process.dir().join(format!("fdinfo/{}", first as u32)));
            watched.is_none_or(|text| {
                let mut targets = text.lines().filter_map(|line| line.strip_prefix("tfd:")?.split_whitespace().next());
                targets.any(|target| target == descriptor.to_string())
            })
        }
        libc::SYS_ppoll if count as usize <= MAX_DESCRIPTORS => {
            let entries = process.read(LiveAddress(first), count as usize * size_of::<libc::pollfd>());
            entries.or_trace("read a blocked thread's pollfds").is_none_or(|entries| {
                entries.chunks(size_of::<libc::pollfd>()).any(|entry| entry.starts_with(&descriptor.to_ne_bytes()))
            })
        }
        libc::SYS_pselect6 => first as u32 > descriptor,
        libc::SYS_ppoll | libc::SYS_io_uring_enter => true,
        libc::SYS_read | libc::SYS_readv | libc::SYS_recvfrom | libc::SYS_recvmsg => first as u32 == descriptor,
        _ => false,
    }
}

impl SleepingThreads {
    /// To be called before the process is paused.
    pub fn note(&mut self, pid: u32) {
        let (now, room) = (Nanos::now(), MAX_NOTED.saturating_sub(self.0.len()));
        self.0.extend(procfs::threads(pid).into_iter().take(room).filter_map(|tid| {
            let blocked = procfs::blocked_in(pid, tid).filter(|blocked| blocked.syscall >= 0)?;
            let since = asleep_since(tid).filter(|&since| now - since >= MIN_SLEEP)?;
            Some(SleepingThread { thread: ThreadId { pid, tid }, since, argument: blocked.arguments[0] })
        }));
    }

    /// To be called once the probes are on. Appends an event for each wait that matters, and returns the owed requests.
    pub fn inspect(
        mut self,
        images: &mut [Image],
        inspector: &mut Inspector<'_>,
        events: &mut Vec<Event>,
    ) -> Vec<OwedRequest> {
        let process_of = |pid| images.iter().find_map(|image| image.fork_group.process(pid));
        let mut wanted = HashSet::new();
        self.0.retain(|&SleepingThread { thread, argument, .. }| {
            let blocked = procfs::blocked_in(thread.pid, thread.tid).filter(|now| now.arguments[0] == argument);
            let Some((process, blocked)) = process_of(thread.pid).zip(blocked) else { return false };
            let holder = blocked::lock_holder(process, &blocked);
            if holder.is_some()
                || matches!(WaitTarget::of(blocked.syscall, blocked.arguments), Some(WaitTarget::FileLock(_)))
            {
                wanted.extend(holder.into_iter().chain([thread]));
            }
            true
        });
        let owed = self.owed_requests(&process_of);
        wanted.extend(owed.iter().map(|request| request.thread));
        for sleeping in self.0.iter().filter(|sleeping| wanted.contains(&sleeping.thread)).take(MAX_INSPECTED) {
            let SleepingThread { thread, since, .. } = *sleeping;
            let inspected = images.iter_mut().find_map(|image| {
                let process = image.fork_group.processes().into_iter().find(|process| process.pid == thread.pid)?;
                inspector.inspect(image, &process, thread.tid, false)
            });
            let kind = inspected.map(|wait| EventKind::InheritedWait { wait: wait.details, stack: wait.stack });
            events.extend(kind.map(|kind| Event { thread, start: since, duration: Nanos::now() - since, kind }));
        }
        owed
    }

    pub fn owed_requests<'a>(&self, process_of: &impl Fn(u32) -> Option<&'a Process>) -> Vec<OwedRequest> {
        let Some(first) = self.0.first() else { return Vec::new() };
        // The ages are as of some moment in this time, which can be long on a busy machine.
        let (began, sockets, now) = (Nanos::now(), TcpSockets::of(first.thread.pid), Nanos::now());
        let unanswered = sockets.accepted().filter(|(socket, _)| has_last_word_from_client(socket));
        let unanswered: HashMap<u64, _> = unanswered.map(|found| (found.0.inode, found)).collect();
        // Each such socket's descriptors. A fork may share it with the process that has accepted it.
        let mut holders: HashMap<u64, Vec<(&Process, u32)>> = HashMap::new();
        let processes =
            self.0.chunk_by(|a, b| a.thread.pid == b.thread.pid).filter_map(|run| process_of(run[0].thread.pid));
        let descriptors = processes
            .flat_map(|process| procfs::descriptors(process.pid).into_iter().map(move |number| (process, number)));
        for (process, descriptor) in descriptors.take(if unanswered.is_empty() { 0 } else { MAX_DESCRIPTORS }) {
            let inode = sockets::inode_of(process.pid, descriptor).filter(|inode| unanswered.contains_key(inode));
            inode.into_iter().for_each(|inode| holders.entry(inode).or_default().push((process, descriptor)));
        }

        // For each process, how each of its threads is blocked. None for one that runs.
        let mut threads: HashMap<u32, Vec<Option<BlockedThread>>> = HashMap::new();
        for pid in holders.values().flatten().map(|(process, _)| process.pid) {
            threads
                .entry(pid)
                .or_insert_with(|| procfs::threads(pid).into_iter().map(|tid| procfs::blocked_in(pid, tid)).collect());
        }
        let owed = holders.into_iter().filter_map(|(inode, holders)| {
            let (socket, listener) = unanswered[&inode];
            let arrival = now - Nanos(u64::from(socket.info.last_data_recv) * 1_000_000);
            let candidates = holders.iter().flat_map(|&(process, descriptor)| {
                let is_alone = threads[&process.pid].len() == 1;
                let fits = move |sleeping: &&SleepingThread| {
                    sleeping.thread.pid == process.pid
                        && sleeping.since + ARRIVAL_ERROR + (now - began) >= arrival
                        && (is_alone || sleeping.since <= arrival + MAX_WORK_BEFORE_SLEEP)
                };
                self.0.iter().filter(fits).map(move |sleeping| (sleeping, descriptor))
            });
            let (sleeping, descriptor) = candidates.max_by_key(|(sleeping, _)| sleeping.since)?;
            let is_watched = holders.iter().any(|&(process, descriptor)| {
                threads[&process.pid].iter().flatten().any(|blocked| would_read(process, blocked, descriptor))
            });
            let (thread, ends, arrival) = (sleeping.thread, [socket.local, socket.remote], arrival.min(sleeping.since));
            (!is_watched)
                .then_some((OwedRequest { thread, descriptor, listener, ends, arrival }, is_surely_unanswered(socket)))
        });
        // A thread that surely owes one reply has probably given the doubtful ones.
        let owed = Vec::from_iter(owed);
        let surely_owing: HashSet<ThreadId> =
            owed.iter().filter(|(_, is_sure)| *is_sure).map(|(it, _)| it.thread).collect();
        owed.into_iter()
            .filter(|(it, is_sure)| *is_sure || !surely_owing.contains(&it.thread))
            .map(|(it, _)| it)
            .collect()
    }
}
