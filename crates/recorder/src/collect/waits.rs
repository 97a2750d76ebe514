//! Turns the probes' wait records into events that say what a thread waited for, and who woke it.
//!
//! The probes on the C library's blocking and waking functions record each call's descriptor or futex address. Without
//! BPF, nothing else shows those. A descriptor is looked up in `/proc` afterwards, and a futex wait is matched with the
//! last wake-up of that address while it lasted. Both kinds of event are held back for one round:
//!
//! ```text
//!               round N                          round N + 1
//!  read(5)      look up descriptor 5 and hold    emit, unless a close(5) has turned up
//!  futex wait   hold                             emit with its waker, whose record has arrived by now
//! ```

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::{Nanos, Ticks};
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Event, EventKind, FunctionId, TaskId, ThreadId, WaitDetails, WaitObject};
use slowcall_instrument::abi::goroutines::report;
use slowcall_instrument::abi::layout::wait_record::{CLOSES, NO_TRANSFER, WAKES};
use slowcall_instrument::plan::{SocketOp, WaitArgument};

use super::locks::LockTable;
use super::requests::socket_call::{DescriptorKey, SocketAction, SocketCall};
use super::runtimes::{HookCall, RuntimeCollector};
use crate::binaries::registry::BinaryRegistry;
use crate::clock::Clock;
use crate::image::{Image, ImageId};
use crate::kernel::MIN_LISTED_WAIT;
use crate::kernel::wait_objects::DescriptorResolver;
use crate::shm::stacks::NamespacedThread;
use crate::shm::wait_records::WaitRecord;
use crate::sys::priority::giving_way;

/// The size of the largest condition variable or rwlock. A waker's record has the address of the whole structure, and
/// its waiters sleep on some word within it.
const MAX_LOCK_SIZE: u64 = 56;
/// How many wake-ups are searched for a wait's waker. At least this many are kept from one round to the next.
const RECENT_WAKES: usize = 256;
/// `dup2` replaces a descriptor without leaving a record, so a descriptor's object is cached only for this long.
const FD_CACHE_TTL: Nanos = Nanos(200_000_000);

/// A wait record that has been checked, with the recorder's ids and times.
struct WaitCall {
    thread: ThreadId,
    start: Nanos,
    duration: Nanos,
    kind: WaitArgument,
    /// A descriptor, a futex's address or a process id, depending on `kind`.
    value: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FdKey {
    pid: u32,
    descriptor: u64,
}

#[derive(Default)]
pub struct WaitCollector {
    locks: LockTable,
    /// Takes the records of a runtime's hooks.
    pub runtimes: RuntimeCollector,
    /// How many records each image had lost by the last round.
    lost: HashMap<ImageId, u64>,
    pub descriptors: DescriptorResolver,
    /// The recent calls that woke a futex's waiters, the oldest first.
    wakes: VecDeque<WaitCall>,
    /// What each descriptor referred to when it was looked up. None if the lookup failed.
    fd_cache: HashMap<FdKey, Option<WaitObject>>,
    fd_cache_cleared_at: Nanos,
    /// The events whose descriptors were looked up in the last round. One is dropped if its descriptor turns out to
    /// have been closed, since the lookup may then have found another file.
    held_fd_waits: Vec<(FdKey, Event)>,
    /// The futex waits of the last round. A waker's record is written only when its call returns, which may be later.
    held_futex_waits: Vec<WaitCall>,
    /// The most that a wait ring has held since `take_fullest`, as a share of its size.
    fullest: f64,
}

impl WaitCall {
    fn event(&self, kind: EventKind) -> Event {
        Event { thread: self.thread, start: self.start, duration: self.duration, kind }
    }

    fn wait_event(&self, object: WaitObject, is_inferred: bool) -> Event {
        self.event(EventKind::Wait(WaitDetails { object, is_inferred, holder: None }))
    }

    /// The event that says that this call woke `thread`.
    fn wake_event(&self, thread: ThreadId) -> Event {
        Event { thread, start: self.start, duration: Nanos(0), kind: EventKind::Woken { by: self.thread } }
    }

    fn fd_key(&self) -> FdKey {
        FdKey { pid: self.thread.pid, descriptor: self.value }
    }
}

impl WaitCollector {
    pub fn locks(&self) -> &LockTable {
        &self.locks
    }

    pub fn take_fullest(&mut self) -> f64 {
        std::mem::take(&mut self.fullest)
    }

    /// Reads the new wait records, and appends their events. With BPF the kernel reports the waits and their wakers, so
    /// the records only feed the table of locks. The calls that may be on connections go to `socket_calls`.
    pub fn drain(
        &mut self,
        images: &mut [Image],
        clock: &Clock,
        binaries: &BinaryRegistry,
        has_bpf: bool,
        events: &mut Vec<Event>,
        socket_calls: &mut Vec<SocketCall>,
    ) {
        let mut calls: Vec<WaitCall> =
            images.iter_mut().flat_map(|image| self.read(image, clock, binaries, socket_calls)).collect();
        let lost = HashMap::from_iter(
            images.iter().map(|image| (image.id, image.lost_wait_records())).filter(|&(_, lost)| lost > 0),
        );
        if lost.iter().any(|(image, lost)| self.lost.get(image) != Some(lost)) {
            self.runtimes.forget();
        }
        self.lost = lost;
        events.append(&mut self.runtimes.take_events());
        if has_bpf {
            return;
        }
        let closes = calls.iter().filter(|call| call.kind == WaitArgument::Closed);
        let closed_at: HashMap<FdKey, Nanos> = closes.map(|call| (call.fd_key(), call.start)).collect();
        let held = std::mem::take(&mut self.held_fd_waits).into_iter();
        events.extend(held.filter(|(key, _)| !closed_at.contains_key(key)).map(|(_, event)| event));
        let now = Nanos::now();
        if now - self.fd_cache_cleared_at > FD_CACHE_TTL {
            (self.fd_cache, self.fd_cache_cleared_at) = (HashMap::new(), now);
        }

        calls.sort_by_key(|call| call.start);
        let earlier_waits = std::mem::take(&mut self.held_futex_waits);
        for call in giving_way(calls, 32) {
            let key = call.fd_key();
            match call.kind {
                WaitArgument::Closed => drop(self.fd_cache.remove(&key)),
                WaitArgument::Descriptor => match (self.fd_cache.get(&key), closed_at.get(&key)) {
                    (Some(cached), _) => events.extend(cached.clone().map(|object| call.wait_event(object, true))),
                    // It is too late to look up a descriptor that has been closed since the call.
                    (None, Some(&closed_at)) if closed_at > call.start => {}
                    (None, _) => {
                        let object = self.descriptors.look_up(key.pid, key.descriptor as u32);
                        self.held_fd_waits.extend(object.clone().map(|object| (key, call.wait_event(object, true))));
                        self.fd_cache.insert(key, object);
                    }
                },
                WaitArgument::Signalled => events.push(call.wake_event(ThreadId { pid: call.value as u32, tid: 0 })),
                WaitArgument::Waking => self.wakes.push_back(call),
                WaitArgument::Futex | WaitArgument::Syscall => {
                    self.held_futex_waits.extend((call.duration >= MIN_LISTED_WAIT).then_some(call))
                }
            }
        }
        earlier_waits.iter().for_each(|wait| self.report_futex_wait(wait, events));
        let earliest = self.held_futex_waits.iter().map(|wait| wait.start).min().unwrap_or(now);
        let stale =
            self.wakes.partition_point(|wake| wake.start < earliest).min(self.wakes.len().saturating_sub(RECENT_WAKES));
        self.wakes.drain(..stale);
    }

    /// Appends the wait's event, and one for the last call that woke its futex while it lasted, if there was one.
    fn report_futex_wait(&self, wait: &WaitCall, events: &mut Vec<Event>) {
        events.push(wait.wait_event(WaitObject::Futex(wait.value), false));
        let before_end = self.wakes.partition_point(|wake| wake.start < wait.start + wait.duration);
        let mut meanwhile =
            self.wakes.range(..before_end).rev().take(RECENT_WAKES).take_while(|wake| wake.start > wait.start);
        let waker = meanwhile
            .find(|wake| wake.thread.pid == wait.thread.pid && wait.value.wrapping_sub(wake.value) < MAX_LOCK_SIZE);
        events.extend(waker.map(|wake| wake.wake_event(wait.thread)));
    }

    /// Takes a record of a Go program, and returns it if it is of a system call.
    fn read_of_go(
        &mut self,
        image: &mut Image,
        clock: &Clock,
        record: &WaitRecord<'_>,
        time: Interval,
    ) -> Option<SocketCall> {
        let thread = image.lanes.as_ref()?.thread(&mut image.fork_group, record.owner.tid())?;
        let action = match record.kind {
            report::READ | report::READ_VECTOR => SocketAction::of(SocketOp::Read, record),
            report::WRITE => SocketAction::of(SocketOp::Write, record),
            report::ACCEPT => SocketAction::of(SocketOp::Accept, record),
            report::CONNECT => SocketAction::of(SocketOp::Connect, record),
            report::CLOSE => Some(SocketAction::Close),
            _ => {
                self.runtimes.add_of_go(image, clock, record, thread, time);
                None
            }
        }?;
        let key = DescriptorKey {
            image: image.id,
            pid: thread.pid,
            inner_pid: record.owner.pid(),
            descriptor: record.argument as u32,
        };
        let task = matches!(action, SocketAction::Transfer { .. }).then(|| TaskId(record.word(report::GOID)));
        Some(SocketCall { key, thread, task, time, action })
    }

    /// Takes an image's new wait records, drops those that can't be true, and adds the waits for locks to `locks`.
    fn read(
        &mut self,
        image: &mut Image,
        clock: &Clock,
        binaries: &BinaryRegistry,
        socket_calls: &mut Vec<SocketCall>,
    ) -> Vec<WaitCall> {
        let mut calls = Vec::new();
        let planned = |function: FunctionId| binaries.locate(function).map(|(binary, index)| &binary.functions[index]);
        let (mut reader, shared) = (std::mem::take(&mut image.wait_records), Arc::clone(&image.shared));
        let (latest, mut last_thread) = (image.latest_plausible(clock), None);
        let slots = reader.drain(&shared, |record| {
            let Some((binary, index)) = image.function(record.probe).and_then(|id| binaries.locate(id)) else { return };
            let function = &binary.functions[index];
            let start = record.start.0.wrapping_sub(image.clock_offset);
            if start < image.began.0 || start.saturating_add(record.duration.0) > latest {
                return;
            }
            if image.lanes.is_some() {
                let time = Interval::starting_at(clock.time(Ticks(start)), clock.nanos(record.duration));
                return socket_calls.extend(self.read_of_go(image, clock, &record, time));
            }
            // Most records are of the same thread as the one before.
            let known = last_thread.filter(|&(owner, _)| owner == record.owner);
            last_thread = known.or_else(|| Some((record.owner, image.thread_of(record.owner)?)));
            let Some((_, thread)) = last_thread else { return };
            let (start, duration) = (clock.time(Ticks(start)), clock.nanos(record.duration));
            let time = Interval::starting_at(start, duration);
            if let Some(hook) = binary.runtimes.hook(index) {
                let callers = record.callers().filter_map(|probe| binaries.locate(image.function(probe)?));
                let call = HookCall { hook, binary, index, thread, time, argument: record.argument };
                return self.runtimes.add(call, callers.filter_map(|(binary, index)| binary.runtimes.hook(index)));
            }
            let kind = match function.argument {
                Some(WaitArgument::Syscall) if record.argument & CLOSES != 0 => Some(WaitArgument::Closed),
                kind => kind,
            };
            let descriptor = record.argument as u32 & !NO_TRANSFER;
            let action = match function.socket_op {
                Some(op) => SocketAction::of(op, &record),
                None => (kind == Some(WaitArgument::Closed)).then_some(SocketAction::Close),
            };
            let kind = kind.filter(|_| !matches!(action, Some(SocketAction::TraceParent(_))));
            let key = DescriptorKey { image: image.id, pid: thread.pid, inner_pid: record.owner.pid(), descriptor };
            socket_calls.extend(action.map(|action| SocketCall {
                key,
                thread,
                task: self.runtimes.task_on(thread),
                time,
                action,
            }));
            let Some(kind) = kind.filter(|_| function.socket_op.is_none() || duration >= MIN_LISTED_WAIT) else {
                return;
            };
            let (kind, value) = match (kind, record.argument) {
                // A call of `syscall` that has no futex to show.
                (WaitArgument::Syscall, 0) => return,
                // The ids come from shared memory, so they may lead only to the descriptors of a traced process.
                (WaitArgument::Descriptor, _) if !image.fork_group.is_member(thread.pid) => return,
                (WaitArgument::Syscall, address) if address & WAKES != 0 => (WaitArgument::Waking, address - WAKES),
                (WaitArgument::Descriptor | WaitArgument::Closed, _) => (kind, descriptor.into()),
                (WaitArgument::Signalled, pid) => {
                    match image.fork_group.outer_pid(NamespacedThread::new(pid as u32, 0)) {
                        Some(pid) => (kind, pid.into()),
                        None => return,
                    }
                }
                other => other,
            };
            if matches!(kind, WaitArgument::Futex | WaitArgument::Syscall) {
                let callers = || record.callers().filter_map(|probe| image.function(probe));
                let wait_of = |function| planned(function).and_then(|function| function.wait);
                if function.wait == Some(WaitKind::Lock) || callers().next().and_then(wait_of) == Some(WaitKind::Lock) {
                    self.locks.add(thread.pid, value, duration, callers().find(|&caller| wait_of(caller).is_none()));
                }
            }
            calls.push(WaitCall { thread, start, duration, kind, value });
        });
        image.wait_records = reader;
        self.fullest = self.fullest.max(slots as f64 / shared.layout.wait_ring().records as f64);
        calls
    }
}
