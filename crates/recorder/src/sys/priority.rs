//! Lets the event loop yield its CPU to the traced program, without ever starving.
//!
//! A thread that wakes up is put on a CPU where only threads of the policy `SCHED_IDLE` run, and takes it at once. But
//! on a saturated machine such a thread hardly runs. So the loop sets a deadline for each round, and a guard thread of
//! the usual priority ends the yielding if one passes. While the loop is on time, the guard never wakes.
//!
//! ```text
//! loop    round  round  round  ........ starved ........  round  round  round  round
//! policy  [ yielding                           ][ usual, for a rest that doubles ][ yielding
//! guard                                        ^ the deadline has passed
//! ```
//!
//! Leaving `SCHED_IDLE` takes a privilege. Without it the policy is `SCHED_BATCH`, which only keeps the loop's own
//! wake-ups from preempting anyone.
//!
//! Neither policy is enough by itself. Since Linux 6.6, a thread that has lately had more than its share wakes up without
//! preempting, and then waits until the next tick. So the loop also offers its CPU every few microseconds as it works.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use libc::{SCHED_BATCH, SCHED_IDLE, SCHED_OTHER, c_int};
use nix::errno::Errno;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use slowcall_format::base::log::LogError;
use tracing::debug;

/// A round may end this much later than its sleep.
const MAX_LATENESS: Duration = Duration::from_millis(10);
/// After a missed deadline the loop doesn't yield for a rest. That doubles if it misses the next one as soon.
const FIRST_REST: Duration = Duration::from_millis(100);
const MAX_REST: Duration = Duration::from_secs(30);

/// A thread of the program waits about this long for the loop at most.
const OFFER_EVERY: Duration = Duration::from_micros(20);

thread_local! {
    /// When the event loop last offered its CPU. None on other threads.
    static LAST_OFFER: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Whether a thread of this process may be yielding.
static IS_YIELDING: AtomicBool = AtomicBool::new(false);

/// A `tid` of zero stands for the calling thread. musl refuses this call and the next, which POSIX defines for processes.
fn policy(tid: u32) -> c_int {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_sched_getscheduler, tid) as c_int }
}

fn set_policy(tid: u32, policy: c_int) -> nix::Result<()> {
    let priority: c_int = 0;
    // SAFETY: the kernel's `struct sched_param` is that one number, which is only read.
    Errno::result(unsafe { libc::syscall(libc::SYS_sched_setscheduler, tid, policy, &priority) }).map(drop)
}

/// While the event loop is yielding, lets any thread run that is waiting for its CPU. It is cheap enough for each step of
/// the loop's longer tasks.
#[inline]
pub fn give_way() {
    if IS_YIELDING.load(Relaxed) && LAST_OFFER.get().is_some_and(|last| last.elapsed() >= OFFER_EVERY) {
        std::thread::yield_now();
        LAST_OFFER.set(Some(Instant::now()));
    }
}

/// The items, with a [`give_way`] before each `stride` of them.
pub fn giving_way<T>(items: impl IntoIterator<Item = T>, stride: usize) -> impl Iterator<Item = T> {
    let mut left = 0;
    items.into_iter().inspect(move |_| {
        if left == 0 {
            give_way();
            left = stride;
        }
        left -= 1;
    })
}

/// Gives the usual policy to the loop, and to any thread that has inherited the loop's.
pub fn stop_yielding() {
    if IS_YIELDING.swap(false, SeqCst) {
        let tasks = std::fs::read_dir("/proc/self/task").or_log("list the recorder's threads").into_iter().flatten();
        let tids = tasks.filter_map(|task| task.ok()?.file_name().to_str()?.parse::<u32>().ok());
        for tid in tids.filter(|&tid| policy(tid) != SCHED_OTHER) {
            set_policy(tid, SCHED_OTHER).or_trace(format_args!("give thread {tid} its usual policy"));
        }
    }
}

struct Guard {
    deadline: TimerFd,
    has_fired: AtomicBool,
    is_ending: AtomicBool,
}

impl Guard {
    fn set_deadline(&self, after: Duration) -> Option<()> {
        self.deadline.set(Expiration::OneShot(after.into()), TimerSetTimeFlags::empty()).or_log("set a deadline")
    }

    fn watch(&self) {
        while self.deadline.wait().or_log("wait for the loop's deadline").is_some() && !self.is_ending.load(SeqCst) {
            self.has_fired.fetch_or(IS_YIELDING.load(SeqCst), SeqCst);
            stop_yielding();
        }
    }
}

/// The yielding of the thread that owns this. Dropping it ends that for good.
pub struct Yielder {
    policy: c_int,
    guard: Arc<Guard>,
    thread: Option<JoinHandle<()>>,
    rest: Duration,
    rests_until: Instant,
}

impl Yielder {
    /// None if the user has given the recorder a policy of their own, or there can be no guard.
    pub fn new() -> Option<Self> {
        (policy(0) == SCHED_OTHER).then_some(())?;
        // Going below one's nice value takes the same privilege, and leaves no thread stuck if it fails.
        let trial = std::thread::Builder::new().spawn(|| rustix::process::nice(-1).is_ok());
        let may_return = trial.or_log("start a thread")?.join().unwrap_or(false);
        let deadline = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC).or_log("create a timer")?;
        let guard = Arc::new(Guard { deadline, has_fired: false.into(), is_ending: false.into() });
        let watching = Arc::clone(&guard);
        let thread = std::thread::Builder::new().name("guard".into()).spawn(move || watching.watch());
        Some(Self {
            policy: if may_return { SCHED_IDLE } else { SCHED_BATCH },
            guard,
            thread: Some(thread.or_log("start a thread")?),
            rest: FIRST_REST,
            rests_until: Instant::now(),
        })
    }

    /// Yields through a sleep of this length and the round after it, unless the loop has lately starved.
    pub fn yield_for(&mut self, sleep: Duration) {
        let now = Instant::now();
        LAST_OFFER.set(Some(now + sleep));
        if self.guard.has_fired.swap(false, SeqCst) {
            self.rest = if now < self.rests_until + self.rest { (self.rest * 2).min(MAX_REST) } else { FIRST_REST };
            self.rests_until = now + self.rest;
            debug!("the event loop was late, so it won't yield for {:?}", self.rest);
        }
        let is_guarded = now >= self.rests_until && self.guard.set_deadline(sleep + MAX_LATENESS).is_some();
        if is_guarded && !IS_YIELDING.swap(true, SeqCst) {
            set_policy(0, self.policy).or_trace("have the event loop yield");
            // The guard may have come just before that.
            if !IS_YIELDING.load(SeqCst) {
                set_policy(0, SCHED_OTHER).or_trace("give the event loop its usual policy");
            }
        }
    }
}

impl Drop for Yielder {
    fn drop(&mut self) {
        stop_yielding();
        self.guard.is_ending.store(true, SeqCst);
        let thread = self.guard.set_deadline(Duration::from_nanos(1)).and(self.thread.take());
        thread.map(JoinHandle::join);
    }
}
