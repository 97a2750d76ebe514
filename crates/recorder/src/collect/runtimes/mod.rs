//! Turns the records of a runtime's hooks into events, and puts a language's own frames into stacks. What is particular to
//! any one runtime is in [`crate::runtimes`].

mod activities;
mod goroutines;
pub mod interpreters;
pub mod process_set;
pub mod stacks;
mod tasks;

use foldhash::HashSet;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, FunctionId, StackFrame, TaskId, TaskName, ThreadId};
use slowcall_instrument::abi::goroutines::report;
use slowcall_instrument::abi::layout::wait_record::HAS_RETURNED;

use activities::Activities;
use goroutines::GoroutineCollector;
use tasks::{TaskBody, TaskTracker};

use crate::binaries::registry::{Binary, BinaryRegistry};
use crate::clock::Clock;
use crate::image::Image;
use crate::runtimes::{RuntimeHook, go};
use crate::shm::wait_records::WaitRecord;

/// A record of a hook, which has been checked.
pub struct HookCall<'a> {
    pub hook: RuntimeHook,
    pub binary: &'a Binary,
    /// The function's index in `binary`.
    pub index: usize,
    pub thread: ThreadId,
    pub time: Interval,
    pub argument: u64,
}

#[derive(Default)]
pub struct RuntimeCollector {
    tasks: TaskTracker,
    goroutines: GoroutineCollector,
    activities: Activities,
    events: Vec<Event>,
}

impl RuntimeCollector {
    /// Takes the records in the order in which they were written. `callers` gives the hooks of a call's nearest callers, the
    /// innermost first.
    pub fn add(&mut self, call: HookCall<'_>, mut callers: impl Iterator<Item = RuntimeHook>) {
        let HookCall { hook, binary, index, thread, time, argument } = call;
        let (tasks, events) = (&mut self.tasks, &mut self.events);
        match hook {
            RuntimeHook::Collects(detail) => events.extend(activities::collection(thread, time, detail)),
            RuntimeHook::StopsThreads(detail) => self.activities.stop_threads(thread.pid, time, detail, events),
            RuntimeHook::ResumesThreads(detail) => self.activities.resume_threads(thread.pid, time.end, detail, events),
            RuntimeHook::WaitsForLock(detail) => self.activities.wait_for_lock(thread, argument, time, detail, events),
            RuntimeHook::ReleasesLock => self.activities.release_lock(thread, argument, time.start),
            RuntimeHook::RunsTask if argument & HAS_RETURNED != 0 => {
                tasks.leave(thread, argument - HAS_RETURNED, time.end, events)
            }
            RuntimeHook::RunsTask => {
                let Some(kind) = binary.runtimes.task_kinds.get(&(index as u32)) else { return };
                let body = kind.body.map(|body| TaskBody {
                    function: binary.function_id(body as usize),
                    frame: StackFrame { module: binary.id, address: binary.functions[body as usize].address.0 },
                });
                tasks.enter(thread, argument, time.start, body, kind.has_executor, events);
            }
            RuntimeHook::WakesTask => {
                let nearest =
                    callers.find(|caller| matches!(caller, RuntimeHook::WakesFor(..) | RuntimeHook::RunsTask));
                let reason =
                    if let Some(RuntimeHook::WakesFor(cause, detail)) = nearest { Some((cause, detail)) } else { None };
                tasks.wake(thread, argument, time.start, reason, events);
            }
            RuntimeHook::HandsToPool(detail) => tasks.hand_to_pool(thread, time.start, detail),
            RuntimeHook::FreesTask => tasks.free(thread.pid, argument),
            RuntimeHook::WakesFor(..) => {}
        }
    }

    /// Takes a record of one of the hooks in Go's scheduler.
    pub fn add_of_go(
        &mut self,
        image: &mut Image,
        clock: &Clock,
        record: &WaitRecord<'_>,
        thread: ThreadId,
        time: Interval,
    ) {
        let (activities, events) = (&mut self.activities, &mut self.events);
        match record.kind {
            report::STOPS_WORLD => activities.stop_threads(thread.pid, time, go::STOP_OF_THE_WORLD, events),
            report::STARTS_WORLD => activities.resume_threads(thread.pid, time.end, go::STOP_OF_THE_WORLD, events),
            report::RAN | report::WAITED | report::COLLECTED => self.goroutines.add(image, clock, record, thread, time),
            _ => {}
        }
    }

    /// The task that the thread was running at its latest record.
    #[inline]
    pub fn task_on(&self, thread: ThreadId) -> Option<TaskId> {
        self.tasks.current(thread)
    }

    /// To be called when records were lost, after which nothing that is half known can be trusted. Nor can the events
    /// since the last time, which may span the gap.
    pub fn forget(&mut self) {
        self.tasks.forget();
        self.activities = Activities::default();
        self.events.clear();
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        self.events.append(&mut self.goroutines.events);
        std::mem::take(&mut self.events)
    }

    /// An event for each task that is running, and for each of the `wanted` ones that waits.
    pub fn unfinished(&mut self, images: &mut [Image], clock: &Clock, wanted: &HashSet<(u32, TaskId)>) -> Vec<Event> {
        let of_goroutines = images.iter_mut().flat_map(|image| self.goroutines.unfinished(image, clock, wanted));
        of_goroutines.chain(self.tasks.unfinished(wanted, Nanos::now())).collect()
    }

    /// The names of the tasks that these events are the first to mention.
    pub fn new_names(&mut self, events: &[Event], registry: &BinaryRegistry) -> Vec<TaskName> {
        let name = |function: FunctionId| {
            let name = registry.name(function);
            name.split("::{").next().unwrap_or_default().into()
        };
        self.tasks
            .take_unnamed(events)
            .into_iter()
            .map(|(pid, id, function)| TaskName { pid, id, name: name(function) })
            .chain(self.goroutines.new_names.drain(..))
            .collect()
    }

    /// Drops what is known of the threads and processes that have ended.
    pub fn retain(&mut self, threads: &HashSet<ThreadId>) {
        let pids = HashSet::from_iter(threads.iter().map(|thread| thread.pid));
        self.tasks.retain(threads, &pids);
        self.goroutines.retain(&pids);
        self.activities.retain(&pids, Nanos::now());
    }
}
