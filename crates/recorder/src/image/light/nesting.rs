//! Makes a caught call contain its callees.
//!
//! A caught call is known to have been open at a tick, and that is its start. A call of the same thread that was open at
//! that tick too, and has ended first, is one of its callees. So the caught call began before that one did.
//!
//! ```text
//!                       tick
//! caught       [.........|====================]
//! its callee     [=======|=============]
//! recorded      [=========================== ]
//! ```

use foldhash::HashMap;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, ThreadId};

/// A shorter call would move a start by next to nothing.
const MIN_DURATION: Nanos = Nanos(100_000);
/// How many calls are remembered for all threads together. Then the shorter half is forgotten.
const MAX_CALLS: usize = 1 << 14;

#[derive(Default)]
pub struct CaughtNesting {
    /// For each thread, the calls that no later one has contained so far, in order.
    outermost: HashMap<ThreadId, Vec<Interval>>,
    count: usize,
}

impl CaughtNesting {
    /// Takes each thread's calls in the order of their ends.
    #[inline]
    pub fn fit(&mut self, call: &mut Call, is_caught: bool) {
        if call.duration >= MIN_DURATION {
            self.fit_long(call, is_caught);
        }
    }

    fn fit_long(&mut self, call: &mut Call, is_caught: bool) {
        let (ended, earlier) = (call.ended(), self.outermost.entry(call.thread).or_default());
        let first_within = earlier.iter().rposition(|time| time.end <= call.start).map_or(0, |last| last + 1);
        if let Some(callee) = earlier.get(first_within).filter(|callee| is_caught && callee.start <= call.start) {
            call.start = callee.start - Nanos(1);
            call.duration = ended - call.start;
        }
        self.count = self.count + 1 - earlier.drain(first_within..).len();
        earlier.push(Interval::new(call.start, ended));
        if self.count > MAX_CALLS {
            self.forget_shorter_half();
        }
    }

    fn forget_shorter_half(&mut self) {
        let mut durations = Vec::from_iter(self.outermost.values().flatten().map(|time| time.duration()));
        let (_, &mut median, _) = durations.select_nth_unstable(self.count / 2);
        self.outermost.values_mut().for_each(|times| times.retain(|time| time.duration() > median));
        self.outermost.retain(|_, times| !times.is_empty());
        self.count = self.outermost.values().map(Vec::len).sum();
    }
}

#[cfg(test)]
mod tests {
    use slowcall_format::{CallEnd, FunctionId};

    use super::*;

    /// Takes and returns microseconds.
    fn fitted(nesting: &mut CaughtNesting, start: u64, end: u64, is_caught: bool) -> f64 {
        let (start, duration) = (Nanos(1000 * start), Nanos(1000 * (end - start)));
        let mut call = Call {
            thread: ThreadId::default(),
            function: FunctionId(0),
            start,
            duration,
            depth: 1,
            end: CallEnd::Return,
        };
        nesting.fit(&mut call, is_caught);
        assert_eq!(call.ended(), start + duration);
        call.start.0 as f64 / 1000.0
    }

    #[test]
    fn a_caught_call_begins_before_the_callee_that_was_open_at_its_tick_and_after_what_had_ended() {
        let nesting = &mut CaughtNesting::default();
        fitted(nesting, 100, 900, false);
        assert_eq!(fitted(nesting, 1000, 5000, true), 1000.0);
        fitted(nesting, 5500, 90_000, false);
        (0..3 * MAX_CALLS as u64).for_each(|nth| _ = fitted(nesting, 100_000 + 150 * nth, 100_130 + 150 * nth, false));
        assert_eq!(fitted(nesting, 6000, 9_000_000, true), 5499.999);
        assert_eq!(fitted(nesting, 6000, 9_000_001, true), 5499.998);
        assert!(nesting.count <= 3);
    }
}
