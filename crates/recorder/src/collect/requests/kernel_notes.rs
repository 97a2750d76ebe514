//! Adds what BPF saw within a system call to the probes' record of that call.

use std::collections::VecDeque;

use foldhash::HashMap;
use slowcall_format::ThreadId;
use slowcall_format::base::units::Nanos;

use super::socket_call::{SocketAction, SocketCall};
use crate::kernel::{SocketFact, SocketNote};

/// The probes' times, once converted, are within this much of the kernel's.
const CLOCK_ERROR: Nanos = Nanos(20_000);
/// A note is dropped if its call has had no record for this long. Most such calls are not on a followed descriptor.
const MAX_AGE: Nanos = Nanos(250_000_000);

/// The notes that wait for their calls' records, by thread and descriptor, the oldest first. A note is made before its
/// call returns, and so before its record.
#[derive(Default)]
pub struct KernelNotes(HashMap<(ThreadId, u32), VecDeque<SocketNote>>);

impl KernelNotes {
    /// `calls` must be in order of time.
    pub fn add_to(&mut self, calls: &mut [SocketCall], notes: Vec<SocketNote>) {
        notes.into_iter().for_each(|note| self.0.entry((note.thread, note.descriptor)).or_default().push_back(note));
        if self.0.is_empty() {
            return;
        }
        for SocketCall { key, thread, time, action, .. } in calls {
            let is_concerned =
                matches!(action, SocketAction::Transfer { read: Some(_), .. } | SocketAction::Connect { .. });
            let Some(notes) = is_concerned.then(|| self.0.get_mut(&(*thread, key.descriptor))).flatten() else {
                continue;
            };
            let is_for_read = |note: &SocketNote| !matches!(note.fact, SocketFact::Peer(_));
            let is_read = matches!(action, SocketAction::Transfer { .. });
            let is_due = |note: &SocketNote| {
                note.time <= time.end + if is_for_read(note) == is_read { CLOCK_ERROR } else { Nanos(0) }
            };
            while let Some(note) = notes.front().copied().filter(is_due) {
                notes.pop_front();
                match (&mut *action, note.fact) {
                    _ if note.time + CLOCK_ERROR < time.start => {}
                    (SocketAction::Transfer { queued, .. }, SocketFact::Queued(age)) => *queued = age,
                    (SocketAction::Transfer { details, .. }, SocketFact::Stream(stream)) => {
                        details.get_or_insert_default().stream = Some((stream, note.time + CLOCK_ERROR));
                    }
                    (SocketAction::Connect { peer }, SocketFact::Peer(address)) => *peer = Some(address.to_string()),
                    _ => {}
                }
            }
        }
        let oldest = Nanos::now() - MAX_AGE;
        self.0.retain(|_, notes| {
            notes.retain(|note| note.time >= oldest);
            !notes.is_empty()
        });
    }
}
