//! The processes and threads that share one image's memory: the process that was patched, and its forks.
//!
//! A thread names itself in shared memory by an [`NamespacedThread`]: its *inner* ids, which are those of its own PID namespace.
//! The recorder needs the *outer* ids, of its namespace. Shared memory is not trusted, so a process counts as a
//! *member* only once it is seen to have that memory.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use slowcall_format::ThreadId;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use tracing::debug;

use crate::install::ProbeMemory;
use crate::output::sink::MAX_THREAD_NAMES;
use crate::process::Process;
use crate::shm::stacks::NamespacedThread;
use crate::sys::procfs::{self, TaskStatus};

/// An entry of `ForkGroup::non_members` that is no process. It says that forks were searched for since the last sweep.
const SEARCHED_FOR_FORKS: u32 = 0;

struct MemberProcess {
    process: Arc<Process>,
    /// Maps inner thread ids to outer ones. None if the process is in the recorder's PID namespace.
    tids: Option<HashMap<u32, u32>>,
    inner_pid: u32,
    /// The process's CPU time at `counted_at`, when it was last added to the group's.
    cpu: Nanos,
    counted_at: Nanos,
}

#[derive(Default)]
struct TracedThread {
    id: ThreadId,
    name: Option<String>,
    /// The last time at which the thread is known to have lived.
    last_seen: Nanos,
    /// Whether the thread runs probes though its process is no member, because that has made itself non-dumpable or
    /// only borrows a member's memory.
    is_opaque: bool,
}

#[derive(Clone, Copy)]
pub struct EndedThread {
    pub id: ThreadId,
    /// The last time at which the thread is known to have lived.
    pub last_seen: Nanos,
}

/// A thread that has ended, and whose calls may still be in the rings.
struct ReapedThread {
    id: ThreadId,
    reaped_at: Nanos,
}

/// A process that ended without a call of `_exit` or `execve`, or a launched command that a signal killed.
#[derive(Clone, Copy)]
pub struct Crash {
    pub pid: u32,
    pub last_seen: Nanos,
    /// Known only if the recorder is the process's parent.
    pub signal: Option<Signal>,
}

pub struct ForkGroup {
    probe_memory: ProbeMemory,
    /// Whether the first member was in the recorder's PID namespace.
    is_local: bool,
    /// The user of the first member, and when the group was created.
    first_uid: u32,
    created_at: Instant,
    members: Vec<MemberProcess>,
    threads: foldhash::HashMap<NamespacedThread, TracedThread>,
    reaped: HashMap<NamespacedThread, ReapedThread>,
    /// The processes of which one thread has ended in `_exit` or `execve`, and others have yet to end.
    exiting: HashSet<u32>,
    /// The processes that were checked since the last sweep, and need no second check.
    non_members: HashSet<u32>,
    /// The thread names that have yet to be recorded.
    new_names: Vec<slowcall_format::ThreadName>,
    /// Summed over the processes: their CPU time, and the time for which they have been members.
    cpu_time: Nanos,
    traced_time: Nanos,
    /// By process id, the CPU time so far of the processes with opaque threads.
    opaque_cpu: HashMap<u32, Nanos>,
    /// How many main threads have run a probe, and how many processes got their probes by a patch and not by a fork.
    main_threads: u64,
    patched: u64,
}

fn read_status(dir: &Path) -> Option<TaskStatus> {
    TaskStatus::read(dir).or_trace(format_args!("read the status in {}", dir.display()))
}

fn user_of(dir: &Path) -> Option<u32> {
    read_status(dir).map(|status| status.number("Uid"))
}

impl MemberProcess {
    fn new(process: Arc<Process>, cpu: Nanos) -> Self {
        let dir = procfs::process_dir(process.pid);
        static OWN: LazyLock<Option<u64>> = LazyLock::new(|| procfs::namespace(Path::new("/proc/self"), "pid"));
        // A process's own folder has no namespaces once its main thread has ended.
        let is_local = procfs::namespace(&dir, "pid").or_else(|| procfs::namespace(&process.dir(), "pid")) == *OWN;
        let inner_pid =
            (!is_local).then(|| read_status(&dir)).flatten().map_or(process.pid, |status| status.inner_id());
        Self { process, tids: (!is_local).then(HashMap::new), inner_pid, cpu, counted_at: Nanos::now() }
    }

    fn outer_tid(&mut self, inner: u32) -> Option<u32> {
        let Some(tids) = &mut self.tids else { return Some(inner) };
        let pid = self.process.pid;
        if tids.get(&inner).is_none_or(|&outer| !procfs::task_dir(pid, outer).exists()) {
            let known: HashMap<u32, u32> = tids.drain().map(|(inner, outer)| (outer, inner)).collect();
            let inner_id =
                |tid| known.get(&tid).copied().or_else(|| Some(read_status(&procfs::task_dir(pid, tid))?.inner_id()));
            tids.extend(procfs::threads(pid).into_iter().filter_map(|tid| Some((inner_id(tid)?, tid))));
        }
        tids.get(&inner).copied()
    }
}

impl ForkGroup {
    pub fn new(probe_memory: ProbeMemory, first: Arc<Process>) -> Self {
        let cpu = first.cpu_time().unwrap_or_default();
        let first = MemberProcess::new(first, cpu);
        Self {
            probe_memory,
            first_uid: user_of(&first.process.dir()).unwrap_or(u32::MAX),
            created_at: Instant::now(),
            is_local: first.tids.is_none(),
            members: vec![first],
            threads: Default::default(),
            reaped: HashMap::new(),
            exiting: HashSet::new(),
            non_members: HashSet::new(),
            new_names: Vec::new(),
            cpu_time: Nanos(0),
            traced_time: Nanos(0),
            opaque_cpu: HashMap::new(),
            main_threads: 0,
            patched: 1,
        }
    }

    pub fn processes(&self) -> Vec<Arc<Process>> {
        self.members.iter().map(|member| member.process.clone()).collect()
    }

    /// The CPU time of all the group's processes, as of the last [`Self::update_times`].
    pub fn cpu_time(&self) -> Nanos {
        self.cpu_time
    }

    /// The sum of the times for which each process has been a member, as of the last [`Self::update_times`].
    pub fn traced_time(&self) -> Nanos {
        self.traced_time
    }

    /// How many processes have been forked with the probes in them.
    pub fn forks(&self) -> u64 {
        self.main_threads.saturating_sub(self.patched)
    }

    pub fn thread_count(&self) -> usize {
        self.threads.len()
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = NamespacedThread> {
        self.threads.keys().copied()
    }

    pub(super) fn take_new_names(&mut self) -> Vec<slowcall_format::ThreadName> {
        std::mem::take(&mut self.new_names)
    }

    /// Adds a running process that is about to be given the image's memory.
    pub fn join(&mut self, process: Arc<Process>) {
        self.leave(process.pid);
        self.patched += 1;
        let cpu = process.cpu_time().unwrap_or_default();
        self.members.push(MemberProcess::new(process, cpu));
    }

    pub fn leave(&mut self, pid: u32) {
        self.members.retain(|member| member.process.pid != pid);
    }

    /// Whether a process that shared memory names may be believed to be a member, or to have been one until its `exec`. It
    /// must be younger than the group, and be a member's child or belong to a user who could have traced it anyway.
    pub fn may_have_forked(&self, pid: u32) -> bool {
        let is_young = |age| age <= self.created_at.elapsed() + Duration::from_millis(20);
        let is_known_user = |user| {
            // The least trusted member may have written the id.
            let users = self.members.iter().filter_map(|member| user_of(&member.process.dir())).chain([self.first_uid]);
            users.filter(|&other| other != 0).all(|other| other == user)
        };
        let is_child = |status: TaskStatus| self.is_member(status.number("PPid"));
        let dir = procfs::process_dir(pid);
        self.is_member(pid)
            || (procfs::age(pid).is_some_and(is_young)
                && (read_status(&dir).is_some_and(is_child) || user_of(&dir).is_some_and(is_known_user)))
    }

    /// The members in other PID namespaces, where the id that a new process gives itself means nothing to the recorder.
    pub fn foreign_pids(&self) -> Vec<u32> {
        self.members.iter().filter(|member| member.tids.is_some()).map(|member| member.process.pid).collect()
    }

    /// Makes the process a member if it has the image's memory, unless it only borrows that as a `vfork` child does.
    /// Returns false if the process can't be opened.
    pub fn admit(&mut self, pid: u32) -> bool {
        if self.is_member(pid) {
            return true;
        }
        let Some(process) = Process::open(pid).or_trace(format_args!("open process {pid}")) else { return false };
        if self.probe_memory.is_in(&process) {
            let member = MemberProcess::new(Arc::new(process), Nanos(0));
            let own_pid = self.probe_memory.own_pid(&member.process).or_trace(format_args!("read process {pid}"));
            if own_pid.is_some_and(|own| own == 0 || own == member.inner_pid) {
                debug!("process {pid} is traced, as a fork of a traced process");
                self.members.push(member);
            }
        }
        true
    }

    /// A thread's ids come from shared memory, so the recorder inspects its process only if that is a member.
    pub fn is_member(&self, pid: u32) -> bool {
        self.members.iter().any(|member| member.process.pid == pid)
    }

    pub fn process(&self, pid: u32) -> Option<&Process> {
        self.members.iter().map(|member| &*member.process).find(|process| process.pid == pid)
    }

    /// Whether any member lives, or any process with an opaque thread.
    pub fn is_any_alive(&self) -> bool {
        self.members.iter().any(|member| member.process.is_intact())
            || self.threads.values().any(|thread| thread.is_opaque)
    }

    /// Whether the process is a member, or was until lately.
    pub fn has_had(&self, pid: u32) -> bool {
        self.is_member(pid) || self.threads.values().any(|thread| thread.id.pid == pid)
    }

    pub fn member_threads(&self) -> impl Iterator<Item = ThreadId> {
        let pids: HashSet<u32> = self.members.iter().map(|member| member.process.pid).collect();
        self.threads.values().map(|thread| thread.id).filter(move |id| pids.contains(&id.pid))
    }

    /// Like [`Self::admit`], but tries each process only once between two sweeps. Returns whether it belongs to the
    /// group.
    pub fn try_admitting(&mut self, pid: u32) -> bool {
        self.non_members.insert(pid) && self.admit(pid) && self.has_had(pid)
    }

    /// The outer id of the owner's process. None if that is no member and the group is in another PID namespace.
    pub fn outer_pid(&self, owner: NamespacedThread) -> Option<u32> {
        let member = self.members.iter().find(|member| member.inner_pid == owner.pid());
        member.map(|member| member.process.pid).or(self.is_local.then(|| owner.pid()))
    }

    /// The outer ids of a member's thread that has this id in its own PID namespace. In another namespace than the
    /// recorder's, it is None unless the thread has run a probe.
    pub fn outer_thread(&self, pid: u32, inner_tid: u32) -> Option<ThreadId> {
        let member = self.members.iter().find(|member| member.process.pid == pid)?;
        match member.tids {
            None => Some(ThreadId { pid, tid: inner_tid }),
            Some(_) => self.known_id(NamespacedThread::new(member.inner_pid, inner_tid)),
        }
    }

    /// The process and the outer id of a known thread. None unless the process is a member.
    pub fn member_of(&self, owner: NamespacedThread) -> Option<(Arc<Process>, u32)> {
        let id = self.threads.get(&owner)?.id;
        Some((self.members.iter().find(|member| member.process.pid == id.pid)?.process.clone(), id.tid))
    }

    /// Admits the members' descendants that have not run a probe yet. Orphans are not found this way.
    pub fn find_forks(&mut self) {
        let is_root = |member: &&MemberProcess| {
            read_status(&procfs::process_dir(member.process.pid))
                .is_some_and(|status| !self.is_member(status.number("PPid")))
        };
        let roots = self.members.iter().filter(is_root).map(|member| member.process.pid);
        let candidates: Vec<u32> = roots.flat_map(procfs::descendants).collect();
        for pid in candidates {
            self.admit(pid);
        }
    }

    fn position(&self, inner_pid: u32) -> Option<usize> {
        self.members.iter().position(|member| member.inner_pid == inner_pid && member.process.is_intact())
    }

    /// The member that the owner claims to belong to, and the thread's outer id. `is_waiting` says that the thread is
    /// known to live, because it has taken a gate.
    pub fn verify(&mut self, owner: NamespacedThread, is_waiting: bool) -> Option<(Arc<Process>, u32)> {
        if self.position(owner.pid()).is_none() && self.is_local {
            self.admit(owner.pid());
        }
        // A fork may have a PID namespace of its own, so a miss calls for a search. Short-lived forks cause many
        // misses, so a local group searches only once between two sweeps.
        if self.position(owner.pid()).is_none()
            && (is_waiting || !self.is_local || self.non_members.insert(SEARCHED_FOR_FORKS))
        {
            self.find_forks();
        }
        let index = self.position(owner.pid())?;
        let member = &mut self.members[index];
        Some((member.process.clone(), member.outer_tid(owner.tid()).unwrap_or(0)))
    }

    /// Finds the owner among the processes that borrow a member's memory, which `clone` makes with `CLONE_VM`.
    fn borrower(&self, owner: NamespacedThread) -> Option<ThreadId> {
        let candidates = match self.is_local {
            true if procfs::is_gone(owner.pid()) => return None,
            true => vec![owner.pid()],
            false => self.members.iter().flat_map(|member| procfs::descendants(member.process.pid)).collect(),
        };
        let is_owner = |&pid: &u32| {
            read_status(&procfs::process_dir(pid)).is_some_and(|status| status.inner_id() == owner.tid())
                && Process::open(pid)
                    .or_trace(format_args!("open process {pid}"))
                    .is_some_and(|process| self.probe_memory.is_in(&process))
        };
        candidates.into_iter().find(is_owner).map(|pid| ThreadId { pid, tid: pid })
    }

    /// The thread's outer ids, which are looked up if the thread is new.
    pub fn identify(&mut self, owner: NamespacedThread) -> ThreadId {
        if let Some(thread) = self.threads.get(&owner) {
            return thread.id;
        }
        let verified = self.verify(owner, false).map(|(process, tid)| ThreadId { pid: process.pid, tid });
        let as_claimed =
            if self.is_local { ThreadId { pid: owner.pid(), tid: owner.tid() } } else { ThreadId::default() };
        // Junk can name any process that the recorder may not open, such as init, and that would never end.
        let is_hidden_fork = || {
            Process::open(owner.pid()).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
                && self.may_have_forked(owner.pid())
        };
        let borrower = verified.is_none().then(|| self.borrower(owner)).flatten();
        let is_opaque = verified.is_none() && (borrower.is_some() || (self.is_local && is_hidden_fork()));
        let id = verified.or(borrower).unwrap_or(as_claimed);
        self.threads.insert(owner, TracedThread { id, is_opaque, ..TracedThread::default() });
        self.main_threads += u64::from(owner.pid() == owner.tid());
        self.poll_thread(owner);
        id
    }

    /// The thread's outer ids if it is known, or has ended lately.
    pub fn known_id(&self, owner: NamespacedThread) -> Option<ThreadId> {
        self.threads.get(&owner).map(|thread| thread.id).or_else(|| self.reaped.get(&owner).map(|thread| thread.id))
    }

    /// The last time at which the thread is known to have lived.
    pub(super) fn last_seen(&self, owner: NamespacedThread) -> Option<Nanos> {
        self.threads.get(&owner).map(|thread| thread.last_seen)
    }

    /// Records that the thread lived at `time`.
    pub(super) fn mark_alive(&mut self, owner: NamespacedThread, time: Nanos) {
        if let Some(thread) = self.threads.get_mut(&owner) {
            thread.last_seen = thread.last_seen.max(time);
        }
    }

    /// Records that each of these threads lived at its time.
    pub(super) fn mark_all_alive(&mut self, times: &HashMap<ThreadId, Nanos>) {
        for thread in self.threads.values_mut() {
            thread.last_seen = thread.last_seen.max(times.get(&thread.id).copied().unwrap_or_default());
        }
    }

    /// Removes a thread that has ended. [`Self::known_id`] still knows it for a while.
    pub(super) fn reap(&mut self, owner: NamespacedThread) -> Option<EndedThread> {
        let TracedThread { id, last_seen, .. } = self.threads.remove(&owner)?;
        self.reaped.insert(owner, ReapedThread { id, reaped_at: Nanos::now() });
        Some(EndedThread { id, last_seen })
    }

    pub fn is_thread_alive(&mut self, id: ThreadId) -> bool {
        let owner = self.threads.iter().find(|(_, thread)| thread.id == id).map(|(&owner, _)| owner);
        owner.is_some_and(|owner| self.poll_thread(owner))
    }

    /// Records that a thread of the process has ended in `_exit` or `execve`.
    pub(super) fn mark_exiting(&mut self, pid: u32) {
        self.exiting.insert(pid);
    }

    /// Forgets the exiting processes that have no thread left.
    pub(super) fn forget_finished_exits(&mut self) {
        self.exiting.retain(|&pid| self.threads.values().any(|thread| thread.id.pid == pid));
    }

    /// Whether the process has ended without having been marked as exiting. One that has only lost a thread, or has
    /// become another program, has not ended.
    pub(super) fn has_crashed(&self, pid: u32) -> bool {
        let is_gone = || {
            Process::open(pid)
                .map_or_else(|error| error.kind() != std::io::ErrorKind::PermissionDenied, |now| !now.is_intact())
        };
        !self.exiting.contains(&pid)
            && pid != 0
            && self.threads.values().all(|thread| thread.id.pid != pid)
            && is_gone()
    }

    /// Reads the thread's name from `/proc`, and returns whether the thread lives.
    pub(super) fn poll_thread(&mut self, owner: NamespacedThread) -> bool {
        let Some(thread) = self.threads.get_mut(&owner) else { return false };
        let member = self.members.iter().find(|member| member.process.pid == thread.id.pid);
        let now = Nanos::now();
        // After an `exec`, the name would be the next program's.
        let is_gone =
            member.map_or(!thread.is_opaque, |member| !member.process.is_intact() && member.process.is_running());
        let Some(name) = procfs::thread_name(thread.id.pid, thread.id.tid).filter(|_| !is_gone) else { return false };
        if thread.name.as_ref() != Some(&name) {
            thread.name = Some(name.clone());
            self.new_names.push(slowcall_format::ThreadName { id: thread.id, name });
        }
        let is_alive = member.is_none_or(|member| member.process.is_intact());
        if is_alive {
            thread.last_seen = thread.last_seen.max(now);
        }
        is_alive
    }

    /// Marks the first member's main thread as alive, which is cheap enough for every round. A call that hangs until
    /// the process is killed is then known to have run until about then. Returns false if that member has departed.
    pub fn poll_liveness(&mut self) -> bool {
        let now = Nanos::now();
        let Some(first) = self.members.first().filter(|member| member.process.is_intact()) else {
            return self.members.is_empty();
        };
        let main_thread = NamespacedThread(u64::from(first.inner_pid) << 32 | u64::from(first.inner_pid));
        self.mark_alive(main_thread, now);
        true
    }

    /// Brings [`Self::cpu_time`] and [`Self::traced_time`] up to date. The CPU time of a process that has ended can be
    /// read until its parent reaps it.
    pub fn update_times(&mut self) {
        for member in
            self.members.iter_mut().filter(|member| member.process.is_intact() || !member.process.is_running())
        {
            let cpu = member.process.cpu_time().unwrap_or_default().max(member.cpu);
            self.cpu_time += cpu - std::mem::replace(&mut member.cpu, cpu);
            let now = Nanos::now();
            self.traced_time += now - std::mem::replace(&mut member.counted_at, now);
        }
        // The governor must see the CPU time of opaque processes too, or their probes would never be retired.
        let opaque = self.threads.values().filter(|thread| thread.is_opaque).map(|thread| thread.id.pid);
        let pids: HashSet<u32> = opaque.collect();
        let now: HashMap<u32, Nanos> = pids.into_iter().filter_map(|pid| Some((pid, procfs::cpu_time(pid)?))).collect();
        self.cpu_time +=
            now.iter().map(|(pid, &cpu)| cpu - self.opaque_cpu.get(pid).copied().unwrap_or_default()).sum();
        self.opaque_cpu = now;
    }

    /// Removes the members that have ended or become other programs. It is called once in each sweep, and also forgets
    /// the oldest reaped threads if there are many.
    pub fn take_departed(&mut self) -> Vec<Arc<Process>> {
        self.non_members.clear();
        if self.reaped.len() > MAX_THREAD_NAMES {
            let mut times: Vec<Nanos> = self.reaped.values().map(|thread| thread.reaped_at).collect();
            let (_, &mut oldest_kept, _) = times.select_nth_unstable(self.reaped.len() - MAX_THREAD_NAMES / 2);
            self.reaped.retain(|_, thread| thread.reaped_at >= oldest_kept);
        }
        self.members.extract_if(.., |member| !member.process.is_intact()).map(|member| member.process).collect()
    }

    pub fn is_extinct(&self) -> bool {
        self.members.is_empty() && self.threads.is_empty()
    }
}
