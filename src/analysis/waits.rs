//! Tells waiting for work from other waits. A wait is for work if it is for an event, such as input
//! or a timer, and the function in question usually makes it: an event loop's `epoll_wait`, or a
//! worker's `pthread_cond_wait`. A wait for the disk or a mutex never is.

use std::collections::HashMap;
use std::ops::ControlFlow;

use super::rows::{RowId, Rows};
use super::tree::{Tree, Visitor};
use crate::base::wait::Wait;
use crate::format::Call;

/// Rust's locks wait through the C library's `syscall`, just as its channels do.
const RUST_LOCKS: [&str; 3] = ["::lock_contended", "::read_contended", "::write_contended"];

/// Which functions usually make which waits.
pub struct Habits<'a> {
    rows: &'a Rows,
    /// For a function and a wait: how many of the function's kept calls have that wait within them.
    containing: HashMap<(RowId, RowId), u64>,
    /// For each wait, how many of its calls were kept.
    kept: HashMap<RowId, u64>,
}

impl<'a> Habits<'a> {
    pub fn learn(tree: &Tree<'_>, rows: &'a Rows) -> Self {
        let mut habits = Self { rows, containing: HashMap::new(), kept: HashMap::new() };
        tree.walk(|_| true, &mut habits);
        habits
    }

    /// Whether a call of this function, directly under `caller`, waits for an event.
    pub fn is_event(&self, function: RowId, caller: Option<RowId>) -> bool {
        let in_lock =
            || caller.is_some_and(|caller| RUST_LOCKS.iter().any(|name| self.rows[caller].name.ends_with(name)));
        self.rows[function].wait == Some(Wait::Event) && !in_lock()
    }

    /// Whether at least half of `function`'s calls can have made `wait`. The waits that were too
    /// short to keep are known only by their number, so all of them are assumed to be its own.
    /// `fewest_calls` is that of the least called function on the path between the two.
    pub fn is_usual(&self, function: RowId, wait: RowId, fewest_calls: u64) -> bool {
        let unkept = self.rows[wait].tally.calls().saturating_sub(self.kept.get(&wait).copied().unwrap_or(0));
        let containing = self.containing.get(&(function, wait)).copied().unwrap_or(0);
        function == wait
            || containing.saturating_add(unkept).min(fewest_calls) >= self.rows[function].tally.calls().div_ceil(2)
    }
}

impl Visitor for Habits<'_> {
    /// The waits within the call.
    type Open = Vec<RowId>;

    fn enter(&mut self, _: &Call, _: &mut [(Call, Self::Open)]) -> ControlFlow<(), Self::Open> {
        ControlFlow::Continue(Vec::new())
    }

    fn leave(&mut self, call: &Call, mut waits: Self::Open, callers: &mut [(Call, Self::Open)]) {
        let function = self.rows.id(call.function);
        for &wait in &waits {
            *self.containing.entry((function, wait)).or_default() += 1;
        }
        if self.rows[function].wait == Some(Wait::Event) {
            *self.kept.entry(function).or_default() += 1;
            waits.push(function);
        }
        if let Some((_, outer)) = callers.last_mut() {
            for wait in waits {
                if !outer.contains(&wait) {
                    outer.push(wait);
                }
            }
        }
    }
}
