//! Reads the stacks of a Python's threads, and who holds its GIL, in each round of the event loop.
//!
//! **Goal.** Give each timer sample its Python frames. They lie in the heap, so a sample has no copy of them, and by the time
//! it is drained they may be gone.
//!
//! **Method.** The threads that run are read from outside, while they go on. A sample gets the outer frames that the
//! readings before and after it agree on. So a function that takes a stall's time is named, a short one counts for its
//! caller, and a torn reading only shortens the stack.
//!
//! ```text
//! readings   app > price > round          app > price > add           app > render
//! samples                 *     *     *                  *     *
//! they get                app > price                    app
//! ```

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{
    Event, EventKind, Origin, RuntimeCause, SampleMode, StackFrame, ThreadId, WaitDetails, WaitObject,
};

use super::activities::{activity, collection};
use super::process_set::ProcessSet;
use crate::binaries::unwinder::LoadedInterpreter;
use crate::image::{Image, ImageId};
use crate::periodic::TimeAllowance;
use crate::runtimes::frames::SourceFrames;
use crate::runtimes::memory::MemoryView;
use crate::runtimes::python::{self, CodeObject, LiveInterpreter, RawFrame};
use crate::sys::priority::give_way;

/// Readings may take one part in this many of the time, after a first burst. A process with an overdue thread is read anyway.
const TIME_SHARE: u32 = 200;
const TIME_BURST: Duration = Duration::from_millis(20);
/// Readings that are further apart say nothing of the time between them.
const MAX_GAP: Nanos = Nanos(100_000_000);
/// What readings have shown is kept for this long, by when the samples and waits of that time have been drained.
const HISTORY: Nanos = Nanos(1_000_000_000);
/// The most threads of a process that one round reads, and the most frames of each that go into a stack.
const MAX_THREADS: usize = 8;
const MAX_FRAMES: usize = 128;
const MAX_REREADS: u32 = 3;
/// A shorter wait for the GIL gets no frames.
const MIN_WAIT_WITH_FRAMES: Nanos = Nanos(2_000_000);
/// An interpreter makes a thread give up its lock after about 5 ms, so no one wait for it is much longer.
const LONG_LOCK_WAIT: Nanos = Nanos(4_000_000);
/// A thread that isn't in the interpreter's list is looked for again after this long.
const RELIST_AFTER: Nanos = Nanos(100_000_000);

/// A frame of Python's, with its [`RawFrame::anchor`].
#[derive(Clone, Copy, PartialEq)]
pub struct AnchoredFrame {
    pub frame: StackFrame,
    pub anchor: u64,
}

/// A frame whose code has been read.
struct KnownFrame {
    raw: RawFrame,
    code: Arc<CodeObject>,
    frame: Option<StackFrame>,
}

#[derive(Default)]
struct ThreadReadings {
    /// The last reading, and those of its frames that the one before had too. The outermost is first.
    last: (Nanos, Vec<RawFrame>),
    known: Vec<KnownFrame>,
    /// The frames that the thread had in each time between two readings, the innermost first.
    agreed: VecDeque<(Interval, Arc<[AnchoredFrame]>)>,
}

struct ProcessReadings {
    image: ImageId,
    interpreter: LiveInterpreter,
    /// The address of each thread's state, and when that list was read.
    states: HashMap<ThreadId, u64>,
    listed_at: Nanos,
    threads: HashMap<ThreadId, ThreadReadings>,
    /// Who held the GIL at some moments, in order: by a reading, or by a sample in the interpreter's code.
    holders: VecDeque<(Nanos, ThreadId)>,
    /// The collection that the last readings have found running: its thread, its time so far, and what identifies it.
    collection: Option<(ThreadId, Interval, Vec<u8>)>,
}

pub struct InterpreterReader {
    processes: HashMap<u32, ProcessReadings>,
    /// The threads that have had a sample or have waited for the GIL lately, each with its time.
    sampled: HashMap<ThreadId, Nanos>,
    time: TimeAllowance,
}

/// Reads the code of the frames beyond those that are `known` already. It stops at the first that can't be read.
fn identify(
    known: &mut Vec<KnownFrame>,
    raw: &[RawFrame],
    interpreter: &LiveInterpreter,
    memory: &mut MemoryView<'_>,
    source_frames: &SourceFrames,
) -> Arc<[AnchoredFrame]> {
    let frame = |code: &CodeObject, raw: &RawFrame| {
        source_frames.frame(python::LANGUAGE, Origin::Interpreted, code.at(raw.instruction)?)
    };
    known.truncate(known.iter().zip(raw).take_while(|(known, raw)| known.raw.is_same_call(raw)).count());
    for (known, &raw) in known.iter_mut().zip(raw).filter(|(known, raw)| known.raw != **raw) {
        (known.raw, known.frame) = (raw, frame(&known.code, &raw));
    }
    for &raw in &raw[known.len()..] {
        // A recursion has the same code again and again.
        let recent =
            known.iter().rev().take(8).find(|known| known.raw.code == raw.code).map(|known| Arc::clone(&known.code));
        let Some(code) = recent.or_else(|| interpreter.code(memory, &raw).map(Arc::new)) else { break };
        known.push(KnownFrame { raw, frame: frame(&code, &raw), code });
    }
    let anchored =
        known.iter().rev().filter_map(|known| Some(AnchoredFrame { frame: known.frame?, anchor: known.raw.anchor }));
    anchored.take(MAX_FRAMES).collect()
}

impl ProcessReadings {
    fn find(image: ImageId, loaded: LoadedInterpreter, memory: &mut MemoryView<'_>) -> Option<Self> {
        let interpreter =
            LiveInterpreter::find(loaded.interpreter.minor, loaded.bias.live(loaded.interpreter.runtime).0, memory)?;
        let (states, listed_at, threads, holders, collection) = Default::default();
        Some(Self { image, interpreter, states, listed_at, threads, holders, collection })
    }

    /// A thread's frames, the outermost first.
    fn frames(
        &mut self,
        group: &dyn ProcessSet,
        thread: ThreadId,
        memory: &mut MemoryView<'_>,
    ) -> Option<Vec<RawFrame>> {
        let (interpreter, now) = (self.interpreter, Nanos::now());
        let outer = |tid| group.outer_thread(thread.pid, tid);
        let mut state = self
            .states
            .get(&thread)
            .copied()
            .filter(|&state| interpreter.tid(memory, state).and_then(outer) == Some(thread));
        if state.is_none() && now - self.listed_at >= RELIST_AFTER {
            self.states =
                interpreter.threads(memory).into_iter().filter_map(|(tid, state)| Some((outer(tid)?, state))).collect();
            (self.listed_at, state) = (now, self.states.get(&thread).copied());
        }
        interpreter.frames(memory, state?)
    }

    /// Reads the GIL's holder, and the `wanted` threads. Returns the event of a collection that has ended, if no hook does.
    fn read(
        &mut self,
        group: &dyn ProcessSet,
        pid: u32,
        loaded: LoadedInterpreter,
        wanted: impl Iterator<Item = ThreadId>,
        source_frames: &SourceFrames,
    ) -> Option<Event> {
        let (memory, now) = (&mut MemoryView::new(group.process(pid)?), Nanos::now());
        let holder = self.interpreter.gil(memory).and_then(|gil| Some((group.outer_thread(pid, gil.tid)?, gil.holder)));
        self.states.extend(holder);
        let holder = holder.map(|(thread, _)| thread);
        self.holders.extend(holder.map(|thread| (now, thread)));
        self.holders.drain(..self.holders.partition_point(|&(time, _)| now - time > HISTORY));
        let mut seen = HashSet::default();
        for thread in holder.into_iter().chain(wanted).filter(|&thread| seen.insert(thread)).take(MAX_THREADS) {
            let outermost = self.threads.get(&thread).and_then(|readings| readings.last.1.first().copied());
            let mut frames = self.frames(group, thread, memory);
            // A thread's outermost frame seldom changes, so a reading with another is probably torn.
            let is_torn = |frames: &Option<Vec<RawFrame>>| {
                outermost.is_some_and(|outermost| {
                    !frames.iter().flatten().take(1).any(|first| first.is_same_call(&outermost))
                })
            };
            for _ in 0..MAX_REREADS {
                if is_torn(&frames) {
                    memory.forget();
                    frames = self.frames(group, thread, memory);
                }
            }
            let Some(frames) = frames else { continue };
            let readings = self.threads.entry(thread).or_default();
            let (before, earlier) = std::mem::take(&mut readings.last);
            let same =
                earlier.iter().zip(&frames).take_while(|(a, b)| now - before <= MAX_GAP && a.is_same_call(b)).count();
            let agreed = identify(&mut readings.known, &frames[..same], &self.interpreter, memory, source_frames);
            readings.agreed.push_back((Interval::new(before, now), agreed));
            readings.agreed.drain(..readings.agreed.partition_point(|(time, _)| now - time.end > HISTORY));
            readings.last = (now, frames);
        }
        self.threads.retain(|_, readings| now - readings.last.0 <= HISTORY);

        let running = holder
            .filter(|_| !loaded.interpreter.has_collector_hook)
            .and_then(|thread| Some((thread, self.interpreter.collection(memory)?)));
        match (&mut self.collection, running) {
            (Some((thread, time, identity)), Some(running)) if (&*thread, &*identity) == (&running.0, &running.1) => {
                time.end = now
            }
            (last, running) => {
                let running = running.map(|(thread, identity)| (thread, Interval::new(now, now), identity));
                return std::mem::replace(last, running).and_then(|(thread, time, _)| collection(thread, time, ""));
            }
        }
        None
    }
}

impl InterpreterReader {
    pub fn new() -> Self {
        Self {
            processes: HashMap::default(),
            sampled: HashMap::default(),
            time: TimeAllowance::new(TIME_SHARE, TIME_BURST),
        }
    }

    fn readings<'a>(
        processes: &'a mut HashMap<u32, ProcessReadings>,
        image: &mut dyn ProcessSet,
        pid: u32,
    ) -> Option<(&'a mut ProcessReadings, LoadedInterpreter)> {
        let loaded = image.address_space(pid).interpreter?;
        if processes.get(&pid).is_none_or(|known| known.image != image.id()) {
            processes
                .insert(pid, ProcessReadings::find(image.id(), loaded, &mut MemoryView::new(image.process(pid)?))?);
        }
        Some((processes.get_mut(&pid)?, loaded))
    }

    /// Reads the processes that have run lately, or have an `overdue` thread.
    pub fn read(
        &mut self,
        images: &mut [Image],
        overdue: &[ThreadId],
        source_frames: &SourceFrames,
        events: &mut Vec<Event>,
    ) {
        let now = Nanos::now();
        self.sampled.retain(|_, time| now - *time <= HISTORY);
        let mut threads = Vec::from_iter(self.sampled.iter().map(|(&thread, &time)| (thread, time)));
        threads.extend(overdue.iter().map(|&thread| (thread, now)));
        threads.sort_unstable_by_key(|&(thread, time)| (thread.pid, now - time));
        let mut processes = Vec::from_iter(threads.chunk_by(|a, b| a.0.pid == b.0.pid));
        processes.sort_by_key(|threads| now - threads[0].1);
        for threads in processes {
            let (pid, is_overdue) = (threads[0].0.pid, threads[0].1 == now);
            let image = images
                .iter_mut()
                .rfind(|image| image.fork_group.is_member(pid))
                .filter(|_| is_overdue || self.time.has_time());
            let Some(image) = image else { continue };
            let Some((readings, loaded)) = Self::readings(&mut self.processes, image, pid) else { continue };
            let wanted = threads.iter().filter(|&&(_, time)| now - time <= MAX_GAP).map(|&(thread, _)| thread);
            give_way();
            let read = || readings.read(image, pid, loaded, wanted, source_frames);
            events.extend(if is_overdue { read() } else { self.time.spend(read) });
        }
    }

    /// The frames of a thread that is asleep, the innermost first.
    pub fn read_blocked(
        &mut self,
        image: &mut dyn ProcessSet,
        thread: ThreadId,
        source_frames: &SourceFrames,
    ) -> Arc<[AnchoredFrame]> {
        let mut read = || {
            let (readings, _) = Self::readings(&mut self.processes, image, thread.pid)?;
            let memory = &mut MemoryView::new(image.process(thread.pid)?);
            let frames = readings.frames(image, thread, memory)?;
            Some(identify(&mut Vec::new(), &frames, &readings.interpreter, memory, source_frames))
        };
        read().unwrap_or_default()
    }

    /// Some if the futex is a part of the GIL, and then the thread that holds that.
    pub fn lock_at(&mut self, image: &mut dyn ProcessSet, pid: u32, futex: u64) -> Option<Option<ThreadId>> {
        let interpreter = Self::readings(&mut self.processes, image, pid)?.0.interpreter;
        let holder = || image.outer_thread(pid, interpreter.gil(&mut MemoryView::new(image.process(pid)?))?.tid);
        interpreter.gil_addresses().contains(&futex).then(holder)
    }

    /// The frames for a sample, the innermost first. Its thread is read from now on.
    pub fn frames_at(&mut self, thread: ThreadId, time: Nanos) -> Arc<[AnchoredFrame]> {
        self.sampled.insert(thread, time);
        let agreed = self
            .processes
            .get(&thread.pid)
            .and_then(|process| process.threads.get(&thread))
            .map(|readings| &readings.agreed);
        let around = agreed.and_then(|all| all.get(all.partition_point(|(between, _)| between.end < time)));
        around.filter(|(between, _)| between.start <= time).map(|(_, frames)| Arc::clone(frames)).unwrap_or_default()
    }

    /// Takes a sample that has found the thread in the interpreter's own code, nearly all of which needs the GIL.
    pub fn add_holder(&mut self, thread: ThreadId, time: Nanos) {
        if let Some(ProcessReadings { holders, .. }) = self.processes.get_mut(&thread.pid) {
            holders.insert(holders.partition_point(|&(seen_at, _)| seen_at < time), (time, thread));
            holders.drain(..holders.partition_point(|&(seen_at, _)| time - seen_at > HISTORY));
        }
    }

    /// An event for each of these waits that was for a GIL. Its holder is the thread that was seen with it most of the times.
    /// Such a wait is made anew every few milliseconds, and so is never old enough to be inspected. It gets its frames here.
    pub fn lock_waits(&mut self, events: &[Event]) -> Vec<Event> {
        let as_lock_wait = |event: &Event| {
            let EventKind::Wait(WaitDetails { object: WaitObject::Futex(address), .. }) = event.kind else {
                return None;
            };
            let process = self
                .processes
                .get(&event.thread.pid)
                .filter(|process| process.interpreter.gil_addresses().contains(&address))?;
            let time = Interval::starting_at(event.start, event.duration);
            let later = process.holders.range(process.holders.partition_point(|&(seen_at, _)| seen_at < time.start)..);
            let seen = later.take_while(|&&(seen_at, _)| seen_at <= time.end).map(|&(_, holder)| holder);
            let mut seen = Vec::from_iter(seen.filter(|&holder| holder != event.thread));
            seen.sort_unstable();
            let holder = seen.chunk_by(|a, b| a == b).find(|same| 2 * same.len() > seen.len()).map(|same| same[0]);
            activity(event.thread, time, RuntimeCause::Lock, python::LOCK_NAME, holder)
        };
        let waits = Vec::from_iter(events.iter().take_while(|_| !self.processes.is_empty()).filter_map(as_lock_wait));
        let sample = |wait: &Event| {
            let (thread, start) = (wait.thread, wait.start + Nanos(wait.duration.0 / 2));
            let stack = Vec::from_iter(self.frames_at(thread, start).iter().map(|anchored| anchored.frame));
            let kind = (!stack.is_empty()).then_some(EventKind::Sample {
                mode: SampleMode::Asleep,
                weight: Nanos(0),
                stack,
            })?;
            Some(Event { thread, start, duration: Nanos(0), kind })
        };
        let samples =
            Vec::from_iter(waits.iter().filter(|wait| wait.duration >= MIN_WAIT_WITH_FRAMES).filter_map(sample));
        [waits, samples].concat()
    }

    pub fn retain(&mut self, is_live: impl Fn(u32) -> bool) {
        self.processes.retain(|&pid, _| is_live(pid));
    }
}

/// The threads that have held an interpreter's lock through the long ones of these waits.
pub fn lock_holders<'a>(waits: impl Iterator<Item = &'a Event>) -> Vec<ThreadId> {
    let holder = |wait: &Event| match &wait.kind {
        EventKind::Runtime(activity) if wait.duration >= LONG_LOCK_WAIT => activity.holder,
        _ => None,
    };
    waits.filter_map(holder).collect()
}
