//! What the names of a native program's functions suggest about a wait of which the kernel says little. A hint only
//! labels a slice, and marks it as inferred. It changes no time, no edge and no stall.

use slowcall_format::WaitObject;
use slowcall_format::base::wait::WaitKind;

use super::Timelines;
use super::slice::{Cause, Edge, Relation, TimeSlice};

/// How many of the innermost functions around a wait are searched for a hint.
const NAMED_CALLERS: usize = 6;
const WRITE_LOCK: &str = "a write lock: many readers may have held it in turn, and only the last holder is known";

/// Words in the name of any function around the wait, and what the waker then did.
const LOCK_WORDS: [(&[&str], Relation); 2] = [
    (&["cond", "condvar", "condition", "sem"], Relation::Woke),
    (&["lock", "mutex", "rwlock", "rdlock", "wrlock"], Relation::Held),
];
/// The starts of the names of the C library's functions that wait for one kind of thing.
const WAIT_NAMES: [(&[&str], Cause); 2] = [
    (&["fsync", "fdatasync", "sync_file_range", "msync", "pread", "pwrite"], Cause::Disk),
    (&["recv", "send", "connect", "accept"], Cause::Network),
];
/// The ends of the names of the functions that take a read-write lock for writing.
const WRITE_LOCK_NAMES: [&str; 2] = ["wrlock", "write_contended"];

/// Whether a function's name has one of these words, as `LockAcquire` has "lock" and `clock` hasn't. Template
/// arguments and parameters don't count.
pub(crate) fn has_word(name: &str, words: &[&str]) -> bool {
    let name = name.split(['<', '(']).next().filter(|stem| !stem.is_empty()).unwrap_or(name).as_bytes();
    let is_same_word = |a: &u8, b: &u8| a.is_ascii_alphabetic() && b.is_ascii_lowercase();
    name.chunk_by(is_same_word).any(|part| words.iter().any(|word| part.eq_ignore_ascii_case(word.as_bytes())))
}

/// Whether the innermost functions around a wait, which come in that order, suggest a lock and no condition.
pub fn suggests_lock<'a>(names: impl Iterator<Item = &'a str>) -> bool {
    let fitting = |name| LOCK_WORDS.iter().find(|(words, _)| has_word(name, words));
    names.take(NAMED_CALLERS).find_map(fitting).is_some_and(|&(_, relation)| relation == Relation::Held)
}

impl<'a> Timelines<'a> {
    /// The slice with the cause and the detail that the names around it suggest.
    pub fn labelled(&self, slice: TimeSlice<'a>) -> TimeSlice<'a> {
        let is_open_to_hints =
            matches!(slice.object, None | Some(WaitObject::Futex(_))) && slice.detail.is_none() && !slice.is_idle;
        if !is_open_to_hints || !matches!(slice.cause, Cause::Blocked | Cause::Lock) {
            return slice;
        }
        let (track, functions) = (self.window.track(slice.thread), self.index.functions);
        let kept = track.call_stack(slice.call).take(NAMED_CALLERS).map(|(_, call)| functions.of(call).name.as_str());
        let names = Vec::from_iter(kept.chain(self.index.frame_table.names(slice.stack).take(NAMED_CALLERS)));
        let is_holder_known = slice.edge.is_some_and(|edge| edge.relation == Relation::Held && !edge.is_inferred);
        let is_write_lock = names.iter().any(|name| WRITE_LOCK_NAMES.iter().any(|end| name.ends_with(end)));
        let detail = (is_write_lock && !is_holder_known).then_some(WRITE_LOCK);
        if slice.cause == Cause::Lock {
            return TimeSlice { detail, ..slice };
        }
        let kind = track.wait_kind(slice.call, functions);
        let call = names.first().filter(|_| kind.is_some() && slice.object.is_none()).unwrap_or(&"");
        if let Some(&(_, cause)) =
            WAIT_NAMES.iter().find(|(starts, _)| starts.iter().any(|start| call.starts_with(start)))
        {
            return TimeSlice { cause, edge: slice.edge.filter(|_| cause == Cause::Network), ..slice.inferred() };
        }
        let fitting = |name: &&str| {
            LOCK_WORDS.iter().find(|(words, relation)| {
                has_word(name, words) && (*relation == Relation::Held || slice.edge.is_some())
            })
        };
        match names.iter().find_map(fitting).filter(|_| kind.is_none_or(|kind| kind.is_for_event())) {
            Some(&(_, relation)) => {
                let edge = slice.edge.map(|edge| Edge {
                    relation,
                    is_inferred: edge.is_inferred || relation == Relation::Held,
                    ..edge
                });
                TimeSlice { cause: Cause::Lock, detail, edge, ..slice.inferred() }
            }
            None if slice.edge.is_none()
                && names.iter().any(|name| has_word(name, &["sleep"]))
                && kind == Some(WaitKind::Poll) =>
            {
                TimeSlice { cause: Cause::Sleep, ..slice.inferred() }
            }
            None => slice,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_is_known_by_a_whole_word_of_a_name() {
        let suggests_lock = |name| has_word(name, LOCK_WORDS[1].0);
        for name in [
            "XactLockTableWait",
            "LWLockAcquire",
            "__lll_lock_wait",
            "absl::Mutex::Block(int)",
            "pthread_rwlock_wrlock",
        ] {
            assert!(suggests_lock(name), "{name}");
        }
        for name in ["clock_nanosleep", "ReadBlock", "unlocked_write", "wait<MutexGuard>", "f(Lock&)"] {
            assert!(!suggests_lock(name), "{name}");
        }
    }
}
