//! Scheduler events from the BPF program in `bpf/sched.bpf.c`, which sees each context switch, wake-up and block I/O.
//! The program measures the off-CPU intervals itself, and this module turns its records into events.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::time::ClockId;
use slowcall_format::base::latency::KernelLatency;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallStats, Event, EventKind, NamedThread, OffCpu, ThreadId, WaitDetails, WaitObject};

use super::{DrainContext, SchedSource, Visibility};
use crate::kernel::bpf::SchedProgram;
use crate::kernel::bpf::raw::{self, RawEvent, RawStream, RawTask, RawThread};
use crate::kernel::perf::budget::PerfBudget;
use crate::kernel::shortfall::{BpfFailure, PerfFailure};
use crate::kernel::symbols::KernelSymbolizer;
use crate::kernel::wait_objects::{self, WaitTarget};
use crate::kernel::{EventBatch, KernelClock, KernelSettings, SocketFact, SocketNote, StreamState};
use crate::sys::priority::give_way;

/// When the map of bios has overflowed, the bios that are older than this are evicted. Some stay there otherwise, since
/// Linux 5.10 doesn't trace the end of every bio. The map is checked at the same interval.
const STALE_BIO_AGE: Nanos = Nanos(60_000_000_000);

pub struct BpfSource {
    program: SchedProgram,
    symbolizer: KernelSymbolizer,
    clock: KernelClock,
    /// The time between two of the kernel's ticks.
    jiffy: Nanos,
    /// How many processes could not be put in the program's map.
    failed_watches: u64,
    loaded_at: Nanos,
    /// The records that were read while the kernel's symbols were still being loaded.
    postponed: Vec<RawEvent>,
    /// The program's count of lost waits when `drain` last read it.
    lost_waits: u64,
    /// Whether that count was rising when it was last read.
    is_losing: bool,
    /// When the map of bios was last checked, and the program's count of lost bios at that time.
    bios_checked_at: Nanos,
    lost_bios: u64,
}

fn c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// None for an empty name, by which the program says that there is no such task.
fn task(raw: &RawTask) -> Option<NamedThread> {
    (raw.name[0] != 0).then(|| NamedThread { id: ThreadId { pid: raw.pid, tid: raw.tid }, name: c_string(&raw.name) })
}

/// The address that the event's socket is connected to, if it is an internet socket.
fn peer(raw: &RawEvent) -> Option<SocketAddr> {
    socket_address(raw.address_family, raw.peer_address, u16::from_be_bytes(raw.peer_port))
}

fn socket_address(family: u16, bytes @ [a, b, c, d, ..]: [u8; 16], port: u16) -> Option<SocketAddr> {
    let address: IpAddr = match i32::from(family) {
        libc::AF_INET => [a, b, c, d].into(),
        libc::AF_INET6 => bytes.into(),
        _ => return None,
    };
    (port != 0).then(|| SocketAddr::new(address.to_canonical(), port))
}

fn stream(raw: &RawEvent) -> Option<StreamState> {
    let stream: &RawStream = bytemuck::from_bytes(&bytemuck::bytes_of(&raw.kernel_stack)[..size_of::<RawStream>()]);
    Some(StreamState {
        ends: [socket_address(raw.address_family, stream.local_address, stream.local_port)?, peer(raw)?],
        first_received: stream.first_received,
        first_acked: stream.first_acked,
        bytes_read: Some(stream.bytes_received).filter(|_| stream.has_unread == 0),
        bytes_written: stream.bytes_written,
    })
}

/// What a sleeping thread's system call was waiting for.
fn wait_object(raw: &RawEvent) -> Option<WaitObject> {
    // The program reports only the last part of a path.
    let name = || {
        let path = wait_objects::path_of(raw.thread.pid, raw.arguments[0] as u32, raw.inode);
        path.unwrap_or_else(|| c_string(&raw.file_name))
    };
    Some(match WaitTarget::of(raw.syscall as i64, raw.arguments)? {
        WaitTarget::Known(object) => object,
        WaitTarget::FileLock(_) => WaitObject::FileLock(name()),
        WaitTarget::Descriptor(_) => match i32::from(raw.address_family) {
            _ if raw.inode_mode == 0 => return None,
            0 => wait_objects::file_or_device(raw.inode_mode, name()),
            libc::AF_INET | libc::AF_INET6 => {
                WaitObject::Socket(peer(raw).map(|peer| peer.to_string()).unwrap_or_default())
            }
            _ => WaitObject::Socket(format!("socket:[{}]", raw.inode)),
        },
        WaitTarget::Poll(_) => return None,
    })
}

impl BpfSource {
    pub fn load(settings: &KernelSettings, online_cpus: usize) -> Result<Self, BpfFailure> {
        Ok(Self {
            program: SchedProgram::load(settings, online_cpus)?,
            symbolizer: KernelSymbolizer::new(),
            clock: KernelClock::new(),
            jiffy: ClockId::CLOCK_MONOTONIC_COARSE
                .res()
                .or_log("get the kernel's tick")
                .map(Duration::from)
                .unwrap_or_default()
                .into(),
            loaded_at: Nanos::now(),
            failed_watches: 0,
            postponed: Vec::new(),
            lost_waits: 0,
            is_losing: false,
            bios_checked_at: Nanos(0),
            lost_bios: 0,
        })
    }

    pub fn symbolizer(&self) -> &KernelSymbolizer {
        &self.symbolizer
    }

    pub fn symbolizer_mut(&mut self) -> &mut KernelSymbolizer {
        &mut self.symbolizer
    }

    pub fn sample_filter(&self) -> Option<BorrowedFd<'_>> {
        self.program.sample_filter()
    }

    /// Whether the kernel tells when bytes arrive: on TCP sockets, and with `on_unix` from now on on Unix sockets too.
    pub fn watch_arrivals(&mut self, on_unix: bool) -> bool {
        self.program.watches_tcp && (!on_unix || self.program.watch_unix_sockets())
    }

    /// Takes only the notes on sockets, which must not come later than the probes' records of their calls. The other
    /// records are put off until the next drain.
    pub fn drain_socket_notes(&mut self, batch: &mut EventBatch) {
        for _ in self.postponed.len()..self.program.ring_capacity() {
            match self.program.next_event() {
                Some(raw) if raw.kind >= raw::EVENT_TCP_READ => self.add_event(&raw, batch),
                Some(raw) => self.postponed.push(raw),
                None => break,
            }
        }
    }

    /// Reads at most one ring's worth of records. Returns whether the ring may have been full since the last call.
    fn drain_ring(&mut self, batch: &mut EventBatch) -> bool {
        let (mut count, capacity) = (0, self.program.ring_capacity());
        let postponed = std::mem::take(&mut self.postponed);
        postponed.iter().for_each(|raw| self.add_event(raw, batch));
        while count < capacity
            && let Some(raw) = self.program.next_event()
        {
            self.add_event(&raw, batch);
            count += 1;
            give_way();
        }
        count + postponed.len() >= capacity / 4
    }

    fn add_event(&mut self, raw: &RawEvent, batch: &mut EventBatch) {
        let (thread, end) = (&raw.thread, self.clock.to_local(raw.time));
        match raw.kind {
            raw::EVENT_OFF_CPU => {
                let mut event = self.off_cpu_event(thread, end);
                if let EventKind::OffCpu(off) = &mut event.kind {
                    let addresses = raw.kernel_stack.into_iter().take_while(|&address| address != 0);
                    self.symbolizer.add_frames(addresses, &mut off.stack);
                }
                let object = (thread.flags & raw::PREEMPTED == 0).then(|| wait_object(raw)).flatten();
                let wait = |object| EventKind::Wait(WaitDetails { object, is_inferred: false, holder: None });
                batch.events.extend(object.map(|object| Event { kind: wait(object), ..event }));
                batch.events.push(event);
            }
            raw::EVENT_SHORT_WAITS => {
                let start = self.clock.to_local(thread.short_since);
                let (asleep, ready) = (Nanos(thread.short_asleep.into()), Nanos(thread.short_ready.into()));
                let kind = EventKind::ShortWaits { asleep, ready };
                batch.events.push(Event { thread: thread.id(), start, duration: end - start, kind });
            }
            // A block I/O, whose record has the time of its submission in `off_at`.
            raw::EVENT_BLOCK_IO => {
                let start = self.clock.to_local(thread.off_at);
                batch.block_io.push((thread.id(), start, end - start));
            }
            kind => {
                let [descriptor, age, has_hung_up] = raw.arguments;
                let fact = match kind {
                    // The first and the last of those jiffies may hardly have been a part of the time.
                    raw::EVENT_TCP_READ => Some(Nanos(age.saturating_sub(1) * self.jiffy.0))
                        // A client that is gone may have left before the recording began.
                        .filter(|&queued| has_hung_up == 0 || end - queued >= self.loaded_at)
                        .map(SocketFact::Queued),
                    raw::EVENT_UNIX_READ => Some(SocketFact::Queued(Nanos(age))),
                    raw::EVENT_CONNECT => peer(raw).map(SocketFact::Peer),
                    raw::EVENT_STREAM => stream(raw).map(SocketFact::Stream),
                    _ => None,
                };
                let note = |fact| SocketNote { thread: thread.id(), descriptor: descriptor as u32, time: end, fact };
                batch.socket_notes.extend(fact.map(note));
            }
        }
    }

    fn off_cpu_event(&self, thread: &RawThread, end: Nanos) -> Event {
        let is_preempted = thread.flags & raw::PREEMPTED != 0;
        let ready_at = if is_preempted { thread.off_at } else { thread.woken_at };
        let off = OffCpu {
            ready: if ready_at >= thread.off_at { end - self.clock.to_local(ready_at) } else { Nanos(0) },
            is_io: thread.flags & raw::IN_IOWAIT != 0,
            is_throttled: thread.flags & raw::THROTTLED != 0,
            waker: task(&thread.waker).filter(|_| !is_preempted),
            preempted_by: task(&thread.ran_instead),
            ..OffCpu::default()
        };
        let start = self.clock.to_local(thread.off_at);
        Event { thread: thread.id(), start, duration: end - start, kind: EventKind::OffCpu(off) }
    }

    /// Makes room in the map of bios if it has overflowed since the last check.
    fn evict_stale_bios(&mut self) {
        let now = Nanos::now();
        if now - self.bios_checked_at < STALE_BIO_AGE {
            return;
        }
        let lost = self.program.lost(KernelLatency::BlockIo);
        self.bios_checked_at = now;
        if lost > std::mem::replace(&mut self.lost_bios, lost) {
            self.program.remove_bios(|submitted_at| now - self.clock.to_local(submitted_at) > STALE_BIO_AGE);
        }
    }
}

impl SchedSource for BpfSource {
    fn name(&self) -> &'static str {
        "BPF"
    }

    fn visibility(&self) -> Visibility {
        Visibility { context_switches: true, kernel: true }
    }

    /// A process that finds no room in the program's map counts as one lost event, and BPF stays in use for the rest.
    fn watch(&mut self, pid: u32) -> Result<(), PerfFailure> {
        let added = self.program.add_process(pid).or_log(format_args!("have BPF watch process {pid}"));
        self.failed_watches += u64::from(added.is_none());
        Ok(())
    }

    /// The program removes ended threads from its maps itself.
    fn forget_ended(&mut self, _is_alive: &dyn Fn(ThreadId) -> bool) {}

    /// The threads' states are in the program's maps, where no gap in the records affects them.
    fn forget_all(&mut self) {}

    fn drain(&mut self, context: &mut DrainContext<'_>) -> bool {
        // A full map of threads loses events without filling the ring, and goes on doing so.
        let may_have_lost = self.drain_ring(context.batch) || self.is_losing;
        self.evict_stale_bios();
        let lost = if may_have_lost { self.program.lost(KernelLatency::OffCpu) } else { self.lost_waits };
        self.is_losing = lost > std::mem::replace(&mut self.lost_waits, lost);
        self.is_losing
    }

    fn ongoing_waits(&self, now: Nanos) -> Vec<Event> {
        let is_waiting = |thread: &RawThread| thread.off_at != 0 && self.clock.to_local(thread.off_at) < now;
        self.program.threads().filter(is_waiting).map(|thread| self.off_cpu_event(&thread, now)).collect()
    }

    fn latencies(&self) -> BTreeMap<KernelLatency, CallStats> {
        KernelLatency::ALL.into_iter().map(|latency| (latency, self.program.stats(latency))).collect()
    }

    fn lost(&self) -> u64 {
        self.failed_watches + self.program.lost(KernelLatency::OffCpu) + self.program.lost(KernelLatency::BlockIo)
    }

    /// Also checks for losses that left the ring empty, which `drain` doesn't look for.
    fn cost(&mut self, budget: &PerfBudget) -> Nanos {
        self.is_losing |= self.program.lost(KernelLatency::OffCpu) > self.lost_waits;
        budget.cost_with_bpf(self.program.stats(KernelLatency::OffCpu).calls())
    }
}
