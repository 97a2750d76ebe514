//! Reads one thread of a survey: its state and, if it is blocked, what it waits for, since when, and its stack.

use std::collections::HashMap;
use std::sync::Arc;

use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::survey::{SurveyedState, SurveyedThread};
use slowcall_format::{ThreadId, WaitDetails, WaitObject};

use super::named;
use super::processes::OpenProcesses;
use crate::arch::x86_64::perf::portable_syscall;
use crate::collect::blocked::{Inspector, awaited_descriptor};
use crate::collect::runtimes::stacks::StackBuilder;
use crate::kernel::sockets;
use crate::kernel::tcp_diag::{TcpSockets, TransportInspector};
use crate::kernel::wait_objects::DescriptorResolver;
use crate::process::{Process, asleep_since};
use crate::runtimes::frames::SourceFrames;
use crate::runtimes::python;
use crate::sys::procfs::{self, BlockedThread, Stat};

/// A thread that wakes while it is read is read this many times in all.
const MAX_ATTEMPTS: usize = 3;
const OUTPUT_CALLS: [i64; 8] = [
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_sendfile,
    libc::SYS_connect,
    libc::SYS_openat,
];

pub struct WaitReader<'a> {
    descriptors: DescriptorResolver,
    stacks: &'a mut StackBuilder,
    source_frames: &'a SourceFrames,
    /// By network namespace.
    sockets: HashMap<Option<u64>, TcpSockets>,
    /// The text of `/proc/locks`.
    file_locks: Option<String>,
}

/// The process that holds the file lock for which this one waits. A waiter's line has an arrow, and follows the holder's:
///
/// ```text
/// 1: FLOCK  ADVISORY  WRITE 4127 fe:00:93 0 EOF
/// 1: -> FLOCK  ADVISORY  WRITE 4131 fe:00:93 0 EOF
/// ```
fn file_lock_holder(locks: &str, waiter: u32) -> Option<u32> {
    let (mut holder, mut holders) = (None, Vec::new());
    for line in locks.lines() {
        let pid = line.split_whitespace().filter(|&word| word != "->").nth(4).and_then(|pid| pid.parse::<u32>().ok());
        match line.contains("->") {
            true => holders.extend((pid == Some(waiter)).then_some(holder)),
            false => holder = pid,
        }
    }
    holders.dedup();
    if let [only] = holders[..] { only.filter(|&pid| pid != 0) } else { None }
}

/// Only root may read the whole stack. Anyone may read its innermost function.
fn kernel_stack(ThreadId { pid, tid }: ThreadId) -> Vec<String> {
    let read = |file| procfs::try_text(procfs::task_dir(pid, tid).join(file));
    let stack = read("stack").or_else(|| read("wchan")).unwrap_or_default();
    let names = stack.lines().filter_map(|line| line.rsplit(' ').next()?.split(['+', '.']).next());
    names.filter(|&name| name != "0").map(Into::into).collect()
}

fn polls_for_output(process: &Process, blocked: &BlockedThread) -> bool {
    let events = || process.read_words::<1>(LiveAddress(blocked.arguments[0])).or_trace("read a pollfd");
    portable_syscall(blocked.syscall) == libc::SYS_ppoll
        && blocked.arguments[1] == 1
        && events().is_some_and(|[word]| (word >> 32) as i16 & libc::POLLOUT != 0)
}

impl<'a> WaitReader<'a> {
    pub fn new(stacks: &'a mut StackBuilder, source_frames: &'a SourceFrames) -> Self {
        let (descriptors, sockets, file_locks) = Default::default();
        Self { descriptors, stacks, source_frames, sockets, file_locks }
    }

    /// None if the thread has ended. One that is never found asleep is running.
    pub fn read(&mut self, processes: &mut OpenProcesses, id: ThreadId) -> Option<SurveyedThread> {
        Stat::read(&procfs::task_dir(id.pid, id.tid)).filter(Stat::runs_user_code)?;
        (0..MAX_ATTEMPTS).find_map(|_| self.read_blocked(processes, id)).or_else(|| named(id))
    }

    fn read_blocked(&mut self, processes: &mut OpenProcesses, id: ThreadId) -> Option<SurveyedThread> {
        let (ThreadId { pid, tid }, process) = (id, Arc::clone(&processes.all.get(&id.pid)?.process));
        let (blocked, letter) = (procfs::blocked_in(pid, tid)?, procfs::live_state(&procfs::task_dir(pid, tid))?);
        let (since, kernel_stack) = (asleep_since(tid), kernel_stack(id));
        let Self { descriptors, stacks, source_frames, .. } = self;
        let mut inspector =
            Inspector { descriptors, transport: &mut TransportInspector::default(), stacks, source_frames };
        let wait = inspector.inspect(processes, &process, tid, false)?;
        procfs::blocked_in(pid, tid).filter(|again| *again == blocked)?;

        let (object, holder) = wait.details.map(|WaitDetails { object, holder, .. }| (object, holder)).unzip();
        let lasted = since.map(|since| Nanos::now() - since).unwrap_or_default();
        let mut thread =
            SurveyedThread { object, holder: holder.flatten(), lasted, stack: wait.stack, kernel_stack, ..named(id)? };
        let awaits_reply = self.ask_tcp(&mut thread, &process, &blocked);
        match thread.object {
            Some(WaitObject::FileLock(_)) => {
                let locks = self.file_locks.get_or_insert_with(|| procfs::try_text("/proc/locks").unwrap_or_default());
                thread.holder = file_lock_holder(locks, pid).map(|pid| ThreadId { pid, tid: pid });
            }
            Some(WaitObject::Futex(address)) => {
                if let Some(holder) = self.stacks.interpreters.lock_at(processes, pid, address) {
                    (thread.holder, thread.detail) = (holder.filter(|&it| it != id), Some(python::LOCK_NAME));
                }
            }
            _ => {}
        }
        let is_file_lock = matches!(thread.object, Some(WaitObject::FileLock(_)));
        let is_output = OUTPUT_CALLS.contains(&blocked.syscall) || polls_for_output(&process, &blocked);
        thread.state = match letter {
            'T' | 't' => SurveyedState::Stopped,
            'D' => SurveyedState::Uninterruptible,
            _ if is_file_lock || thread.holder.is_some() || thread.detail.is_some() => SurveyedState::WaitingForLock,
            _ if is_output || awaits_reply => SurveyedState::WaitingForOther,
            _ => SurveyedState::WaitingForEvent,
        };
        Some(thread)
    }

    /// Adds the state of the connection that the thread waits for. Returns whether it awaits a reply there.
    fn ask_tcp(&mut self, thread: &mut SurveyedThread, process: &Process, blocked: &BlockedThread) -> bool {
        let inode = awaited_descriptor(process, blocked).and_then(|it| sockets::inode_of(process.pid, it));
        let Some(inode) = inode else { return false };
        let namespace = procfs::namespace(&process.dir(), "net");
        let sockets = self.sockets.entry(namespace).or_insert_with(|| TcpSockets::of(process.pid));
        thread.transport = sockets.state_of(inode);
        sockets.awaits_reply(inode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_lock_has_a_holder_only_if_that_is_certain() {
        let locks = "1: POSIX  ADVISORY  WRITE 7 fe:00:9 0 EOF\n1: -> POSIX  ADVISORY  WRITE 8 fe:00:9 0 EOF\n\
                     1:  -> POSIX  ADVISORY  WRITE 9 fe:00:9 0 EOF\n2: OFDLCK ADVISORY  READ -1 fe:00:5 0 EOF\n\
                     2: -> POSIX  ADVISORY  WRITE 9 fe:00:5 0 EOF\n2: -> POSIX  ADVISORY  WRITE 10 fe:00:5 0 EOF\n";
        assert_eq!([7, 8, 9, 10].map(|pid| file_lock_holder(locks, pid)), [None, Some(7), None, None]);
    }
}
