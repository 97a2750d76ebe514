//! Remembers something about each statement that a client of MySQL has prepared.
//!
//! An `EXECUTE` names its statement by an id that only the server's reply has told, and the probes don't look at replies.
//! But a connection's ids are consecutive. So each `EXECUTE` narrows down which id the first statement can have, and once
//! one is left, all are known.
//!
//! ```text
//! prepared    a  b  c       EXECUTE 9: a is 7, 8 or 9       EXECUTE 7: a is 7, so b is 8 and c is 9
//! ```

use std::collections::VecDeque;
use std::ops::RangeInclusive;

/// Of more statements than this, the oldest are forgotten.
const MAX_STATEMENTS: usize = 256;
/// MariaDB's id for the statement that was prepared last.
const LATEST: u32 = u32::MAX;

pub struct MysqlStatements<T> {
    /// The latest statements, in the order in which they were prepared.
    latest: VecDeque<T>,
    /// How many statements have been prepared.
    count: u32,
    /// The ids that the first of them can have. None until an `EXECUTE` has been seen.
    first_id: Option<RangeInclusive<u32>>,
    /// Whether the connection may have statements from before it was followed, whose ids would mislead.
    is_unsure: bool,
}

impl<T> MysqlStatements<T> {
    /// `is_whole` says that the connection is followed from its start.
    pub fn new(is_whole: bool) -> Self {
        Self { latest: VecDeque::new(), count: 0, first_id: None, is_unsure: !is_whole }
    }

    pub fn prepare(&mut self, statement: T) {
        self.latest.drain(..self.latest.len().saturating_sub(MAX_STATEMENTS - 1));
        self.latest.push_back(statement);
        self.count = self.count.saturating_add(1);
    }

    /// The statement that has this id, if that is certain.
    pub fn execute(&mut self, id: u32) -> Option<&T> {
        if id == LATEST || self.is_unsure {
            return self.latest.back().filter(|_| id == LATEST);
        }
        let known = self.first_id.take().unwrap_or(1..=id);
        let (least, most) = (id.saturating_sub(self.count).saturating_add(1).max(*known.start()), id.min(*known.end()));
        (self.first_id, self.is_unsure) = (Some(least..=most), least > most);
        let newer = (least == most).then(|| self.count - (id - least) - 1)?;
        self.latest.iter().rev().nth(newer as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_statement_is_named_rightly_or_not_at_all_and_always_once_the_first_and_the_last_have_run() {
        let random = &mut fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (first, is_whole) = (random.u32(1..50), random.bool());
            let (mut statements, mut next) = (MysqlStatements::new(is_whole), first);
            for _ in 0..30 {
                statements.prepare(next);
                next += 1;
                for id in
                    Vec::from_iter((0..random.u8(..3)).map(|_| random.u32(if is_whole { first } else { 1 }..next)))
                {
                    assert!(statements.execute(id).is_none_or(|&statement| statement == id));
                }
            }
            statements.execute(first);
            assert_eq!(statements.execute(next - 1), is_whole.then_some(&(next - 1)));
            assert_eq!(statements.execute(LATEST), Some(&(next - 1)));
        }
    }
}
