//! Follows tasks from the records of their runs and wake-ups, and makes an event of each long run and each long wait.
//!
//! ```text
//! records   enter   leave              wake          enter   leave
//! events    |TaskRan|------- TaskWait --|-- ready ---|TaskRan|
//! ```
//!
//! The record of a `leave` is written last, so by then the task may have been woken, and may even run on another thread.

use foldhash::{HashMap, HashSet};
use slowcall_format::base::units::Nanos;
use slowcall_format::{
    Event, EventKind, FunctionId, RuntimeActivity, RuntimeCause, StackFrame, TaskId, TaskWait, TaskWaker, ThreadId,
};

/// A shorter run or wait gets no event.
const MIN_LISTED_RUN: Nanos = Nanos(200_000);
const MIN_LISTED_WAIT: Nanos = Nanos(1_000_000);
/// With more tasks than this, or more runs within one another, all are forgotten and followed anew.
const MAX_TASKS: usize = 1 << 18;
const MAX_NESTING: usize = 1024;

/// A task's own function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct TaskBody {
    pub function: FunctionId,
    pub frame: StackFrame,
}

#[derive(Clone, Copy)]
struct Wake {
    time: Nanos,
    cause: RuntimeCause,
    detail: &'static str,
    waker: Option<TaskWaker>,
}

struct Task {
    id: TaskId,
    body: Option<TaskBody>,
    /// When its first run began that was seen, and its latest.
    first_run: Nanos,
    last_run: Nanos,
    /// When and where it last left a thread. None while it runs.
    left: Option<(Nanos, ThreadId)>,
    /// What has woken it since its latest run began, and what had before that.
    wake: Option<Wake>,
    last_wake: Option<Wake>,
    /// When it handed work to a pool in its latest run, and the words for a wait in that pool's queue.
    handed_over: Option<(Nanos, &'static str)>,
}

struct Run {
    address: u64,
    id: TaskId,
    start: Nanos,
    /// How many further calls of the same task are open within this one.
    depth: u32,
    /// Whether the task has turned out to be the executor's own.
    is_executor: bool,
}

#[derive(Default)]
pub(super) struct TaskTracker {
    /// By process and address.
    tasks: HashMap<(u32, u64), Task>,
    /// The open runs of each thread, the outermost first.
    runs: HashMap<ThreadId, Vec<Run>>,
    /// The bodies of the tasks whose names the recording lacks. Those of `freed` go after this round.
    unnamed: HashMap<(u32, TaskId), FunctionId>,
    freed: Vec<(u32, TaskId)>,
    count: u64,
}

impl Task {
    /// The event for a wait from `start` until `end`, when the task got this thread.
    fn wait(&self, thread: ThreadId, start: Nanos, end: Nanos, wake: Wake) -> Option<Event> {
        (end - start >= MIN_LISTED_WAIT).then(|| {
            let activity = RuntimeActivity { cause: wake.cause, detail: wake.detail.into(), holder: None };
            let (ready, stack) = (end - wake.time.max(start), Vec::from_iter(self.body.map(|body| body.frame)));
            let wait = TaskWait { task: self.id, lane: None, ready, activity, waker: wake.waker, stack };
            Event { thread, start, duration: end - start, kind: EventKind::TaskWait(wait.into()) }
        })
    }
}

impl Wake {
    /// One of which only the time is known.
    fn at(time: Nanos) -> Self {
        Self { time, cause: RuntimeCause::Other, detail: "", waker: None }
    }
}

impl Run {
    fn event(&self, thread: ThreadId, end: Nanos) -> Option<Event> {
        let kind = EventKind::TaskRan { task: self.id, lane: None };
        Some(Event { thread, start: self.start, duration: end - self.start, kind })
            .filter(|run| run.duration >= MIN_LISTED_RUN && !self.is_executor)
    }
}

impl TaskTracker {
    fn current_run(&self, thread: ThreadId) -> Option<&Run> {
        self.runs.get(&thread)?.last().filter(|run| !run.is_executor)
    }

    #[inline]
    pub fn current(&self, thread: ThreadId) -> Option<TaskId> {
        self.current_run(thread).map(|run| run.id)
    }

    pub fn enter(
        &mut self,
        thread: ThreadId,
        address: u64,
        time: Nanos,
        body: Option<TaskBody>,
        has_executor: bool,
        events: &mut Vec<Event>,
    ) {
        if self.tasks.len() >= MAX_TASKS || self.runs.get(&thread).is_some_and(|runs| runs.len() >= MAX_NESTING) {
            self.forget();
        }
        let runs = self.runs.entry(thread).or_default();
        let mut resumer = None;
        match runs.last_mut() {
            Some(outer) if outer.address == address => return outer.depth += 1,
            Some(outer) if has_executor => outer.is_executor = true,
            Some(outer) => resumer = Some(TaskWaker { thread, task: Some(outer.id) }),
            None => {}
        }
        let mut new = || {
            self.count += 1;
            self.unnamed.extend(body.map(|body| ((thread.pid, TaskId(self.count)), body.function)));
            let (first_run, last_run) = (time, time);
            Task {
                id: TaskId(self.count),
                body,
                first_run,
                last_run,
                left: None,
                wake: None,
                last_wake: None,
                handed_over: None,
            }
        };
        let task = self.tasks.entry((thread.pid, address)).or_insert_with(&mut new);
        // Without an executor, nothing tells that a task has ended.
        if !has_executor && task.body != body {
            self.freed.push((thread.pid, std::mem::replace(task, new()).id));
        }
        if let Some((left, _)) = task.left.take() {
            let unseen = if has_executor { Wake::at(left) } else { Wake { waker: resumer, ..Wake::at(time) } };
            events.extend(task.wait(thread, left, time, task.wake.unwrap_or(unseen)));
        }
        (task.last_run, task.last_wake, task.handed_over) = (time, task.wake.take(), None);
        runs.push(Run { address, id: task.id, start: time, depth: 0, is_executor: false });
    }

    pub fn leave(&mut self, thread: ThreadId, address: u64, time: Nanos, events: &mut Vec<Event>) {
        let Some(runs) = self.runs.get_mut(&thread) else { return };
        let Some(position) = runs.iter().rposition(|run| run.address == address) else { return };
        // An exception may have left the runs within this one.
        runs.truncate(position + 1);
        let Some(run) = runs.pop_if(|run| run.depth == 0) else { return runs[position].depth -= 1 };
        events.extend(run.event(thread, time));
        if let Some(task) = self.tasks.get_mut(&(thread.pid, address)).filter(|task| task.last_run == run.start) {
            task.left = Some((time, thread));
        }
    }

    /// `reason` is what the task has waited for, if the waker's callers tell.
    pub fn wake(
        &mut self,
        thread: ThreadId,
        address: u64,
        time: Nanos,
        reason: Option<(RuntimeCause, &'static str)>,
        events: &mut Vec<Event>,
    ) {
        let Some(task) = self.tasks.get(&(thread.pid, address)) else { return };
        let waker = self.current_run(thread).and_then(|run| self.tasks.get(&(thread.pid, run.address)));
        let (cause, detail) = reason.unwrap_or((RuntimeCause::Other, ""));
        let mut wake =
            Wake { time, cause, detail, waker: Some(TaskWaker { thread, task: waker.map(|waker| waker.id) }) };
        // In a queue for a lock, most wakers have only just got it themselves. The holder is the one that had it for longest.
        if let (Some((since, _)), Some(passed)) = (task.left, waker.and_then(|waker| waker.last_wake))
            && [cause, passed.cause] == [RuntimeCause::Lock; 2]
            && passed.time - since > time - passed.time
        {
            wake.waker = passed.waker;
        }
        // A task that had never run when this one handed work to a pool, and ends its wait, is that work.
        if let (Some((since, detail)), Some(waker)) = (task.handed_over, waker.filter(|_| reason.is_none())) {
            events.extend(waker.wait(thread, since, waker.first_run, Wake { detail, ..Wake::at(since) }));
        }
        self.tasks.entry((thread.pid, address)).and_modify(|task| task.wake = Some(wake));
    }

    pub fn hand_to_pool(&mut self, thread: ThreadId, time: Nanos, detail: &'static str) {
        let address = self.current_run(thread).map(|run| run.address);
        if let Some(task) = address.and_then(|address| self.tasks.get_mut(&(thread.pid, address))) {
            task.handed_over = Some((time, detail));
        }
    }

    pub fn free(&mut self, pid: u32, address: u64) {
        self.freed.extend(self.tasks.remove(&(pid, address)).map(|task| (pid, task.id)));
    }

    pub fn forget(&mut self) {
        self.freed.extend(self.tasks.drain().map(|((pid, _), task)| (pid, task.id)));
        self.runs.clear();
    }

    pub fn unfinished(&self, wanted: &HashSet<(u32, TaskId)>, now: Nanos) -> Vec<Event> {
        let running = self.runs.keys().filter_map(|&thread| self.current_run(thread)?.event(thread, now));
        let waiting =
            self.tasks.iter().filter(|((pid, _), task)| wanted.contains(&(*pid, task.id))).filter_map(|(_, task)| {
                let (since, thread) = task.left?;
                task.wait(thread, since, now, task.wake.unwrap_or(Wake::at(now)))
            });
        running.chain(waiting).collect()
    }

    /// The tasks that a round's events are the first to mention, each with its process and its body.
    pub fn take_unnamed(&mut self, events: &[Event]) -> Vec<(u32, TaskId, FunctionId)> {
        let mentioned = events.iter().take_while(|_| self.count > 0).filter_map(Event::task);
        let found = mentioned.filter_map(|(pid, id)| Some((pid, id, self.unnamed.remove(&(pid, id))?))).collect();
        self.freed.drain(..).for_each(|task| _ = self.unnamed.remove(&task));
        found
    }

    pub fn retain(&mut self, threads: &HashSet<ThreadId>, pids: &HashSet<u32>) {
        // A thread that runs a task has a shadow stack, and so is among `threads`.
        self.runs.retain(|thread, _| threads.contains(thread));
        self.freed
            .extend(self.tasks.extract_if(|(pid, _), _| !pids.contains(pid)).map(|((pid, _), task)| (pid, task.id)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays records such as `1>a@5`: at 5 ms, thread 1 enters the task at `a`. `<` leaves it, `!` wakes it, `?` wakes it from
    /// a lock, and `x` frees it. Returns the waits, each as its task, its time, its time ready and its waker.
    fn waits(script: &str) -> String {
        let (mut tracker, mut events) = (TaskTracker::default(), Vec::new());
        for record in script.split(' ') {
            let (&[tid, action, address], time) = (record.as_bytes().first_chunk().unwrap(), &record[4..]);
            let (thread, address) = (ThreadId { pid: 1, tid: tid.into() }, address.into());
            let time = Nanos(time.parse::<u64>().unwrap() * 1_000_000);
            match action {
                b'>' => tracker.enter(thread, address, time, None, true, &mut events),
                b'<' => tracker.leave(thread, address, time, &mut events),
                b'x' => tracker.free(1, address),
                _ => tracker.wake(
                    thread,
                    address,
                    time,
                    (action == b'?').then_some((RuntimeCause::Lock, "")),
                    &mut events,
                ),
            }
        }
        let shown = events.iter().filter_map(|event| {
            let EventKind::TaskWait(wait) = &event.kind else { return None };
            let [start, end, ready] = [event.start, event.ended(), wait.ready].map(|time| time.0 / 1_000_000);
            let waker =
                wait.waker.and_then(|waker| waker.task).map(|task| format!(" by {}", task.0)).unwrap_or_default();
            Some(format!("{}: {start}-{end} +{ready}{waker}", wait.task.0))
        });
        Vec::from_iter(shown).join(", ")
    }

    #[test]
    fn these_records_give_these_waits() {
        for (name, script, expected) in [
            ("a wake-up", "1>a@0 1<a@1 2>b@5 2!a@6 1>a@9", "1: 1-9 +3 by 2"),
            ("a yield", "1>a@0 1<a@1 1>a@9", "1: 1-9 +8"),
            ("a wake-up before the leave", "1>a@0 2!a@1 1<a@2 2>a@9", "1: 2-9 +7"),
            ("a run elsewhere before the leave", "1>a@0 2>a@1 1<a@2 2<a@7 1>a@9", "1: 7-9 +2"),
            ("a reused address", "1>a@0 1<a@1 1xa@1 1>a@9", ""),
            ("a call of the same task within", "1>a@0 1>a@0 1<a@1 1<a@3 1>a@9", "1: 3-9 +6"),
            ("the executor's own task", "1>w@0 1>a@0 1<a@1 1!a@6 1>a@9", "2: 1-9 +3"),
            (
                "a queue for a lock",
                "1>a@0 2>b@0 2<b@1 2>c@1 2<c@2 1?b@90 2>b@90 2?c@91 3>c@91",
                "2: 1-90 +0 by 1, 3: 2-91 +0 by 1",
            ),
        ] {
            assert_eq!(waits(script), expected, "{name}");
        }
    }
}
