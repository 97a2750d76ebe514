//! Finds the calls that are running far longer than usual, and inspects their threads while they are still blocked.
//!
//! No sample is taken of a sleeping thread, so without this a long wait would have no stack. The watchdog scans the
//! shadow stacks. If the innermost call of a thread is a wait that has lasted long enough, it inspects the thread. A wait
//! that makes something overdue is inspected again each time that its age has doubled, since a lock can change hands.
//!
//! ```text
//!  shadow stack    handle_request     open for 10 times its mean: overdue
//!                    mutex wait       open for 5 ms (or 100 ms, if no call and no request is overdue)
//!                        |
//!                        v            /proc/PID/task/TID/syscall, and a copy of the stack
//!                  a `Wait` event with the object and its holder, and an `Asleep` sample
//! ```

use std::collections::{HashMap, HashSet};

use slowcall_format::base::units::{Nanos, Ticks};
use slowcall_format::{Event, EventKind, SampleMode, ThreadId};

use super::blocked::{BlockedWait, Inspector};
use crate::clock::Clock;
use crate::image::Image;
use crate::shm::stacks::{NamespacedThread, OpenCall};

/// A call is overdue once it has lasted both this long and `OVERDUE_FACTOR` times its function's mean.
const MIN_OVERDUE: Nanos = Nanos(5_000_000);
const OVERDUE_FACTOR: u64 = 10;
/// A wait that has lasted this long is inspected even if nothing is overdue.
const LONG_WAIT: Nanos = Nanos(100_000_000);
/// How many threads one scan inspects, and how many it lists as busy. An inspection takes tens of microseconds.
const MAX_THREADS_PER_SCAN: usize = 4;

/// The last inspection of a thread's current wait.
#[derive(Clone, Copy)]
struct Inspection {
    wait_began: Ticks,
    /// How old the wait was then.
    age: u64,
}

#[derive(Default)]
pub struct Watchdog {
    inspected: HashMap<NamespacedThread, Inspection>,
    /// The threads that have an overdue call and aren't waiting for an event, and the suspects that run, as of the last scan.
    pub busy: Vec<ThreadId>,
}

/// What a scan needs besides the images, and the list that it appends its events to.
pub struct ScanContext<'a> {
    pub clock: &'a Clock,
    pub inspector: Inspector<'a>,
    /// The threads that have a request which is taking far longer than usual.
    pub late_threads: &'a [ThreadId],
    /// The threads that may be holding up a request. No traced call need be overdue, as none is in an interpreter.
    pub suspects: HashSet<ThreadId>,
    pub events: &'a mut Vec<Event>,
}

impl Watchdog {
    pub fn scan(&mut self, images: &mut [Image], context: &mut ScanContext<'_>) {
        let (clock, mut inspected, mut inspections) = (context.clock, HashMap::new(), 0);
        let [min_overdue, long_wait] = [MIN_OVERDUE, LONG_WAIT].map(|time| clock.ticks(time).0);
        self.busy.clear();
        for image in images {
            let now = clock.now().0.wrapping_add(image.clock_offset);
            let age = |call: &OpenCall| now.saturating_sub(call.start.0);
            for index in 0..image.first_pages.len() {
                let page = image.first_pages[index];
                let (mut is_overdue, mut innermost) = (false, None);
                for call in page.outer_and_inner_calls(&image.shared) {
                    let Some(probe) =
                        image.probes.get(call.probe.0 as usize).filter(|probe| probe.retired_at.0 == u64::MAX)
                    else {
                        continue;
                    };
                    is_overdue |= probe.wait.is_none_or(|wait| !wait.is_for_event())
                        && probe
                            .mean()
                            .is_some_and(|mean| age(&call) > min_overdue.max(mean.0.saturating_mul(OVERDUE_FACTOR)));
                    innermost = Some((call, probe.wait));
                }
                let Some((innermost, wait)) = innermost else { continue };
                let thread = || image.fork_group.known_id(page.owner);
                if is_overdue && wait.is_none_or(|wait| !wait.is_for_event()) {
                    self.busy.extend(thread().filter(|_| self.busy.len() < MAX_THREADS_PER_SCAN));
                }
                if wait.is_some()
                    && !context.suspects.is_empty()
                    && let Some(waiting) = thread()
                {
                    context.suspects.remove(&waiting);
                }
                let (wait_began, age) = (innermost.start, age(&innermost));
                if wait.is_none() || age < min_overdue {
                    continue;
                }
                is_overdue |= thread().is_some_and(|thread| context.late_threads.contains(&thread));
                let mut last = self.inspected.get(&page.owner).copied().filter(|last| last.wait_began == wait_began);
                if last.map_or(is_overdue || age >= long_wait, |last| is_overdue && age / 2 >= last.age) {
                    inspections += 1;
                    if inspections <= MAX_THREADS_PER_SCAN && inspect(image, page.owner, is_overdue, context).is_some()
                    {
                        last = Some(Inspection { wait_began, age });
                    }
                }
                inspected.extend(last.map(|last| (page.owner, last)));
            }
        }
        context.suspects.retain(|thread| !self.busy.contains(thread));
        self.busy.extend(context.suspects.iter().take(MAX_THREADS_PER_SCAN - self.busy.len()));
        self.inspected = inspected;
    }
}

/// Appends the events for what a thread waits for, and for its stack. None if it isn't blocked, or doesn't stay so.
fn inspect(image: &mut Image, owner: NamespacedThread, is_overdue: bool, context: &mut ScanContext<'_>) -> Option<()> {
    let (process, tid) = image.fork_group.member_of(owner)?;
    let (thread, time) = (ThreadId { pid: process.pid, tid }, Nanos::now());
    let BlockedWait { details, stack, transport } = context.inspector.inspect(image, &process, tid, is_overdue)?;
    let kinds = [
        details.map(EventKind::Wait),
        transport.map(|state| EventKind::Transport { connection: None, state }),
        Some(EventKind::Sample { mode: SampleMode::Asleep, weight: Nanos(0), stack }),
    ];
    context.events.extend(kinds.into_iter().flatten().map(|kind| Event {
        thread,
        start: time,
        duration: Nanos(0),
        kind,
    }));
    Some(())
}
