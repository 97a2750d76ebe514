//! Copies the stack of a running thread without stopping it, by one sample of perf's timer.

use std::io;

use slowcall_format::ThreadId;
use slowcall_format::base::units::Nanos;

use super::event::{PerfEvent, PerfEventKind, PerfScope};
use super::ring::{PerfRecord, PerfRing, UserState};
use crate::kernel::UserStack;

const PERIOD: Nanos = Nanos(2_000_000);
const STACK_BYTES: u32 = 24 << 10;
const RING_BYTES: usize = 32 << 10;

pub struct OneSample {
    pub thread: ThreadId,
    ring: PerfRing,
    _event: PerfEvent,
}

impl OneSample {
    pub fn request(thread: ThreadId) -> io::Result<Self> {
        let open = |sees_kernel| {
            let kind = PerfEventKind::Timer { period: PERIOD, sees_kernel };
            PerfEvent::open(kind, PerfScope::OnlyThread(thread.tid), 0, STACK_BYTES)
        };
        let event = open(true).or_else(|_| open(false))?.ok_or(io::ErrorKind::NotFound)?;
        let ring = event.map_ring(RING_BYTES)?;
        event.enable().map(|()| Self { thread, ring, _event: event })
    }

    /// What `unwind` makes of the sample. None until the thread has run for long enough.
    pub fn take<T>(&mut self, mut unwind: impl FnMut(&UserStack<'_>) -> T) -> Option<T> {
        let (thread, mut result) = (self.thread, None);
        self.ring.drain(|record| {
            if let PerfRecord::Sample(sample) = record
                && let Some(UserState { registers: [ip, sp, bp], stack: bytes }) = sample.user
            {
                let time = Nanos::now();
                result = Some(unwind(&UserStack { thread, time, registers: [ip, sp], frame_pointer: Some(bp), bytes }));
            }
        });
        result
    }
}
