//! Turns the reports of the hooks in Go's scheduler into the events of tasks. A goroutine's id is Go's own.

use foldhash::{HashMap, HashSet};
use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::{Nanos, Ticks};
use slowcall_format::{
    Event, EventKind, RuntimeActivity, RuntimeCause, StackFrame, TaskId, TaskName, TaskWait, TaskWaker, ThreadId,
};
use slowcall_instrument::abi::go_runtime::{GoLayout, g, status};
use slowcall_instrument::abi::goroutines::{MIN_REPORTED_RUN, MIN_REPORTED_WAIT, report};

use super::activities::collection;
use crate::binaries::unwinder::AddressSpace;
use crate::clock::Clock;
use crate::image::Image;
use crate::process::Process;
use crate::runtimes::go;
use crate::shm::goroutines::{self, GoroutineState};
use crate::shm::wait_records::WaitRecord;

/// The most waits for a lock that are remembered, for the goroutines that were next in the queue.
const MAX_HANDOVERS: usize = 1 << 14;
/// Beside the waits that hold up a request, this many that are not over get an event. The latest come first.
const MAX_UNFINISHED: usize = 256;
const MAX_FRAMES: usize = 64;

/// Some time of one goroutine.
struct Period {
    task: TaskId,
    lane: u32,
    start_pc: u64,
    /// The thread that it ran on, or got at the end.
    thread: ThreadId,
    time: Interval,
}

/// When a goroutine was woken to take a lock, and who had held that until then.
#[derive(Clone, Copy)]
struct Handover {
    time: Nanos,
    holder: TaskWaker,
}

#[derive(Default)]
pub(super) struct GoroutineCollector {
    /// By process and lane: the goroutine whose name was recorded last.
    named: HashMap<u32, HashMap<u32, TaskId>>,
    handovers: HashMap<(u32, TaskId), Handover>,
    pub new_names: Vec<TaskName>,
    pub events: Vec<Event>,
}

/// The frames of these return addresses, and the names of their functions. It ends at the first that is not in Go's code.
fn frames(space: &AddressSpace, addresses: impl Iterator<Item = u64>) -> Vec<(StackFrame, &str)> {
    let frame = |address: u64| {
        let (binary, at) = space.locate(LiveAddress(address.checked_sub(1)?))?;
        let function = binary.go_function_at(at).filter(|function| !function.is_outermost())?;
        Some((StackFrame { module: binary.id, address: at.0 }, function.name()))
    };
    addresses.map_while(frame).collect()
}

/// The return addresses of a goroutine that has parked, read from outside. None if it has run meanwhile.
fn read_stack(process: &Process, layout: GoLayout, goroutine: &GoroutineState) -> Option<Vec<u64>> {
    let read = |address: u64| process.read_words::<2>(LiveAddress(address)).or_trace("read a goroutine");
    let field = |offset: i32| Some(read(goroutine.address.wrapping_add(offset as u64))?[0]);
    let saved = || Some((field(g::SAVED_PC)?, field(layout.saved_bp)?, field(layout.status)? as u8));
    let (before @ (pc, mut bp, state), stack) = (saved()?, field(g::STACK_LOW)?..field(g::STACK_HIGH)?);
    let mut addresses = vec![pc];
    while stack.contains(&bp) && addresses.len() < MAX_FRAMES {
        let [caller_bp, address] = read(bp)?;
        bp = caller_bp;
        addresses.push(address);
    }
    (saved()? == before && [status::WAITING, status::RUNNABLE].contains(&state.into())).then_some(addresses)
}

impl Period {
    fn event(&self, kind: EventKind) -> Event {
        Event { thread: self.thread, start: self.time.start, duration: self.time.duration(), kind }
    }

    fn run(&self) -> Event {
        self.event(EventKind::TaskRan { task: self.task, lane: Some(self.lane) })
    }

    /// `frames` are empty unless the goroutine has parked. `woken` is None if it still waits.
    fn wait(&self, frames: &[(StackFrame, &str)], woken: Option<Nanos>) -> TaskWait {
        let woken = woken.unwrap_or(self.time.end).clamp(self.time.start, self.time.end);
        let names = frames.iter().map(|&(_, name)| name);
        let (cause, detail) = if woken == self.time.start {
            (RuntimeCause::Other, go::FOR_A_PROCESSOR)
        } else {
            go::wait_of(names.clone())
        };
        let first_told = names.clone().position(|name| !go::is_machinery(name)).unwrap_or(0);
        TaskWait {
            task: self.task,
            lane: Some(self.lane),
            ready: self.time.end - woken,
            activity: RuntimeActivity { cause, detail: detail.into(), holder: None },
            waker: None,
            stack: frames[first_told..].iter().map(|&(frame, _)| frame).collect(),
        }
    }
}

impl GoroutineCollector {
    /// Takes the record of a run, a wait or some work for the collector. Its thread and its time have been checked.
    pub fn add(&mut self, image: &mut Image, clock: &Clock, record: &WaitRecord<'_>, thread: ThreadId, time: Interval) {
        let (task, lane) = (TaskId(record.argument), record.half_word(report::LANE));
        if !goroutines::is_lane(&image.shared, lane) {
            return;
        }
        let period = Period { task, lane, start_pc: record.word(report::START_PC), thread, time };
        let mut words = record.text.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let woken = words.next().filter(|&ticks| ticks != 0).map(|ticks| time_of(image, clock, Ticks(ticks)));
        let waker_task = words.next().filter(|&id| id != 0).map(TaskId);
        let waker_tid = record.half_word(report::WAKER_TID);
        let waker_thread = image.lanes.as_ref().and_then(|lanes| lanes.thread(&mut image.fork_group, waker_tid));
        let space = &*image.address_space(thread.pid);
        let frames = frames(space, words);
        self.name(space, &period);
        if record.kind != report::WAITED {
            self.events.push(period.run());
            let (_, detail) = go::wait_of(frames.iter().map(|&(_, name)| name));
            return self.events.extend(collection(thread, time, detail).filter(|_| record.kind == report::COLLECTED));
        }
        let mut wait = period.wait(&frames, woken);
        match (waker_thread, waker_task) {
            (Some(thread), Some(_)) => wait.waker = Some(TaskWaker { thread, task: waker_task }),
            (Some(_), None) if go::is_on_channel(&wait.activity.detail) => {
                wait.activity = RuntimeActivity { cause: RuntimeCause::Timer, detail: go::A_TIMER.into(), holder: None }
            }
            _ => {}
        }
        if let (RuntimeCause::Lock, Some(waker)) = (wait.activity.cause, wait.waker) {
            wait.waker = Some(self.holder(&period, time.end - wait.ready, waker));
        }
        self.events.push(period.event(EventKind::TaskWait(wait.into())));
    }

    /// In a queue for a lock, most wakers have only just got it themselves. The holder is the one that had it for longest.
    fn holder(&mut self, waiter: &Period, woken: Nanos, waker: TaskWaker) -> TaskWaker {
        let earlier = waker.task.and_then(|task| self.handovers.get(&(waiter.thread.pid, task)));
        let earlier = earlier.filter(|earlier| earlier.time - waiter.time.start > woken - earlier.time);
        let handover = earlier.copied().unwrap_or(Handover { time: woken, holder: waker });
        if self.handovers.len() >= MAX_HANDOVERS {
            self.handovers.clear();
        }
        self.handovers.insert((waiter.thread.pid, waiter.task), handover);
        handover.holder
    }

    /// A goroutine is named after the function that its `go` statement calls.
    fn name(&mut self, space: &AddressSpace, period: &Period) {
        let Period { task: id, thread: ThreadId { pid, .. }, .. } = *period;
        if self.named.entry(pid).or_default().insert(period.lane, id) != Some(id) {
            let first = space.locate(LiveAddress(period.start_pc)).and_then(|(binary, at)| binary.go_function_at(at));
            let name = first.map(|first| first.wrapped().unwrap_or(first).name());
            self.new_names.extend(name.map(|name| TaskName { pid, id, name: name.into() }));
        }
    }

    /// An event for each goroutine that has long been running, and for the waits of the `wanted` ones and of some others.
    pub fn unfinished(&mut self, image: &mut Image, clock: &Clock, wanted: &HashSet<(u32, TaskId)>) -> Vec<Event> {
        let Some(pid) = image.lanes.as_ref().filter(|_| goroutines::are_followed(&image.shared)).map(|lanes| lanes.pid)
        else {
            return Vec::new();
        };
        let Some(process) = image.fork_group.processes().into_iter().find(|process| process.is_intact()) else {
            return Vec::new();
        };
        let (now, began) = (clock.time(clock.now()), clock.time(image.began));
        let mut all = Vec::from_iter(goroutines::states(&image.shared).filter(|goroutine| {
            let since = time_of(image, clock, goroutine.since);
            let least = if goroutine.state == status::RUNNING { MIN_REPORTED_RUN } else { MIN_REPORTED_WAIT };
            [status::RUNNING, status::RUNNABLE, status::WAITING].contains(&goroutine.state)
                && goroutine.id != 0
                && since >= began
                && now - since >= least
        }));
        let is_needed = |it: &GoroutineState| it.state == status::RUNNING || wanted.contains(&(pid, TaskId(it.id)));
        all.sort_by_key(|goroutine| (!is_needed(goroutine), std::cmp::Reverse(goroutine.since)));
        all.truncate(all.partition_point(is_needed) + MAX_UNFINISHED);
        let mut events = Vec::new();
        for goroutine in all {
            let GoroutineState { lane, start_pc, id, tid, .. } = goroutine;
            let Some(thread) = image.lanes.as_ref().and_then(|lanes| lanes.thread(&mut image.fork_group, tid)) else {
                continue;
            };
            let period = Period {
                task: TaskId(id),
                lane,
                start_pc,
                thread,
                time: Interval::new(time_of(image, clock, goroutine.since), now),
            };
            let woken = (goroutine.woken.0 != 0).then(|| time_of(image, clock, goroutine.woken));
            let space = &*image.address_space(pid);
            self.name(space, &period);
            if goroutine.state == status::RUNNING {
                events.push(period.run());
                continue;
            }
            let layout = space.locate(LiveAddress(start_pc)).and_then(|(binary, _)| binary.go_layout);
            let addresses =
                layout.filter(|_| goroutine.has_parked).and_then(|layout| read_stack(&process, layout, &goroutine));
            let wait = period.wait(&frames(space, addresses.into_iter().flatten()), woken);
            events.push(period.event(EventKind::TaskWait(wait.into())));
        }
        events
    }

    pub fn retain(&mut self, pids: &HashSet<u32>) {
        self.named.retain(|pid, _| pids.contains(pid));
    }
}

/// A time of the image's probes, which may be junk.
fn time_of(image: &Image, clock: &Clock, ticks: Ticks) -> Nanos {
    clock.time(Ticks(ticks.0.wrapping_sub(image.clock_offset).min(image.latest_plausible(clock))))
}
