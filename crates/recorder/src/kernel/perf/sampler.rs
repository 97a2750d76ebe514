//! Turns perf's timer and page-fault samples into events with stacks.
//!
//! It takes two steps. `drain` unwinds each user-space stack while its copy is in the ring. `flush` adds the kernel's
//! frames, which may have to wait until the kernel's symbols are loaded.

use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, EventKind, SampleMode, StackFrame};

use super::budget::Activity;
use super::event_set::PerfEventSet;
use super::ring::{PerfRecord, UserState};
use crate::kernel::symbols::KernelSymbolizer;
use crate::kernel::tasks::TracedTasks;
use crate::kernel::{KernelClock, UserStack};
use crate::sys::priority::give_way;

/// A new stack has room for this many user-space frames.
const USUAL_USER_FRAMES: usize = 24;

/// A sample whose stack has only its user-space frames so far.
struct PendingSample {
    event: Event,
    kernel_addresses: Vec<u64>,
}

pub struct Sampler {
    /// The time between two timer samples.
    period: Option<Nanos>,
    /// The time for which a sample holds up its thread.
    cost: Nanos,
    /// None if no samples were asked for, until the rings are mapped, and once samples have been given up.
    events: Option<PerfEventSet>,
    pending: Vec<PendingSample>,
    clock: KernelClock,
    lost: u64,
}

impl Sampler {
    pub fn new(period: Option<Nanos>, cost: Nanos) -> Self {
        Self { period, cost, events: None, pending: Vec::new(), clock: KernelClock::new(), lost: 0 }
    }

    pub fn period(&self) -> Option<Nanos> {
        self.period
    }

    /// Must directly follow a drain, since the samples in the rings are taken to have the current period.
    pub fn set_period(&mut self, period: Nanos) {
        if self.period != Some(period) && self.events.as_mut().is_none_or(|events| events.set_period(period).is_some())
        {
            self.period = Some(period);
        }
    }

    pub fn events(&self) -> Option<&PerfEventSet> {
        self.events.as_ref()
    }

    pub fn events_mut(&mut self) -> Option<&mut PerfEventSet> {
        self.events.as_mut()
    }

    pub fn set_events(&mut self, events: Option<PerfEventSet>) {
        self.events = events;
    }

    /// How many samples the kernel has reported as lost.
    pub fn lost(&self) -> u64 {
        self.lost
    }

    /// Empties the rings, and holds the samples for `flush`. Returns whether any may have been lost.
    pub fn drain(
        &mut self,
        tasks: &TracedTasks,
        activity: &mut Activity,
        mut unwind: impl FnMut(UserStack<'_>, &mut Vec<StackFrame>),
    ) -> bool {
        let (Some(events), Some(period)) = (&mut self.events, self.period) else { return false };
        events.drain(|_, record| match record {
            PerfRecord::Sample(sample) if !tasks.includes(sample.thread) => {}
            PerfRecord::Sample(sample) => {
                give_way();
                let mut stack = Vec::with_capacity(sample.callchain.len() + USUAL_USER_FRAMES);
                let (mode, weight) = match sample.is_in_kernel {
                    _ if sample.is_fault => (SampleMode::Fault, Nanos(0)),
                    true => (SampleMode::Kernel, period),
                    false => (SampleMode::User, period),
                };
                let (thread, time) = (sample.thread, self.clock.to_local(sample.time));
                if let Some(UserState { registers: [ip, sp, bp], stack: bytes }) = sample.user {
                    unwind(UserStack { thread, time, registers: [ip, sp], frame_pointer: Some(bp), bytes }, &mut stack);
                }
                activity.sample_time += self.cost;
                let event =
                    Event { thread, start: time, duration: Nanos(0), kind: EventKind::Sample { mode, weight, stack } };
                self.pending.push(PendingSample { event, kernel_addresses: sample.kernel_addresses().collect() });
            }
            PerfRecord::Lost(count) => self.lost += count,
            PerfRecord::ContextSwitch { .. } | PerfRecord::Clone => {}
        })
    }

    /// Moves the drained samples to `events`. With a symbolizer, each stack gets its kernel frames, innermost first.
    pub fn flush(&mut self, mut symbolizer: Option<&mut KernelSymbolizer>, events: &mut Vec<Event>) {
        for PendingSample { mut event, kernel_addresses } in self.pending.drain(..) {
            if let (Some(symbolizer), EventKind::Sample { mode, stack, .. }) = (&mut symbolizer, &mut event.kind) {
                let user_frames = stack.len();
                let is_in_fault = symbolizer.add_frames(kernel_addresses.into_iter(), stack);
                if is_in_fault && *mode == SampleMode::Kernel {
                    *mode = SampleMode::Faulting;
                }
                stack.rotate_left(user_frames);
            }
            events.push(event);
            give_way();
        }
    }
}
