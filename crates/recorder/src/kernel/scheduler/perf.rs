//! Scheduler events from perf's context-switch records, which need no privileges.

use std::collections::BTreeMap;

use slowcall_format::base::latency::KernelLatency;
use slowcall_format::base::units::Nanos;
use slowcall_format::{CallStats, Event, ThreadId};

use super::off_cpu::{ContextSwitch, OffCpuTracker};
use super::schedstat::SchedstatReader;
use super::{DrainContext, SchedSource, Visibility};
use crate::kernel::KernelClock;
use crate::kernel::perf::event_set::PerfEventSet;
use crate::kernel::perf::ring::PerfRecord;
use crate::kernel::shortfall::PerfFailure;

pub struct PerfSource {
    /// None until the rings are mapped, and again once perf has been given up.
    events: Option<PerfEventSet>,
    /// Whether the budget has closed the events. Their rings stay mapped meanwhile.
    is_suspended: bool,
    follows_children: bool,
    tracker: OffCpuTracker,
    /// Gives the time in the run queue after a wake-up, which perf's records don't show.
    schedstat: SchedstatReader,
    clock: KernelClock,
    lost: u64,
}

impl PerfSource {
    pub fn new(follows_children: bool) -> Self {
        Self {
            events: None,
            is_suspended: false,
            follows_children,
            tracker: OffCpuTracker::default(),
            schedstat: SchedstatReader::default(),
            clock: KernelClock::new(),
            lost: 0,
        }
    }

    pub fn close(&mut self) {
        self.events.iter_mut().for_each(PerfEventSet::close);
    }

    pub fn events(&self) -> Option<&PerfEventSet> {
        self.events.as_ref()
    }

    /// The old events won't tell when the waits that they have begun end, so those waits are forgotten.
    pub fn set_events(&mut self, events: Option<PerfEventSet>) {
        self.tracker.forget_threads();
        self.events = events;
    }

    /// Closes the events of all threads. When the suspension ends, each process must be watched again.
    pub fn set_suspended(&mut self, is_suspended: bool) {
        self.is_suspended = is_suspended;
        self.close();
    }

    fn add(&mut self, switches: Vec<ContextSwitch>, events: &mut Vec<Event>) {
        self.tracker.add(switches, events, |thread| self.schedstat.poll(thread).map(|delta| delta.ready));
        // The last records from before a suspension can begin a wait whose end will never be told.
        if self.is_suspended {
            self.tracker.forget_threads();
        }
    }

    /// Hands over the last readings of the threads' `schedstat` files.
    pub fn take_schedstat(&mut self) -> SchedstatReader {
        std::mem::take(&mut self.schedstat)
    }
}

impl SchedSource for PerfSource {
    fn name(&self) -> &'static str {
        "perf's context-switch records"
    }

    fn visibility(&self) -> Visibility {
        Visibility { context_switches: true, kernel: false }
    }

    fn is_active(&self) -> bool {
        self.events.is_some() && !self.is_suspended
    }

    fn watch(&mut self, pid: u32) -> Result<(), PerfFailure> {
        self.events.as_mut().map_or(Ok(()), |events| events.watch_process(pid, self.follows_children))
    }

    fn forget_ended(&mut self, is_alive: &dyn Fn(ThreadId) -> bool) {
        self.tracker.mark_ended(|thread| !is_alive(thread));
        self.schedstat.retain(is_alive);
    }

    fn forget_all(&mut self) {
        self.tracker.forget_threads();
        self.schedstat.clear();
    }

    fn drain(&mut self, context: &mut DrainContext<'_>) -> bool {
        let mut switches = Vec::new();
        let has_lost = self.events.as_mut().is_some_and(|events| {
            events.drain(|cpu, record| match record {
                PerfRecord::ContextSwitch { thread, time, is_out, is_preempted } => {
                    switches.push(ContextSwitch { time: self.clock.to_local(time), cpu, thread, is_out, is_preempted });
                }
                PerfRecord::Clone => context.activity.clones += 1,
                PerfRecord::Lost(count) => self.lost += count,
                PerfRecord::Sample(_) => {}
            })
        });
        context.activity.context_switches += switches.iter().filter(|switch| switch.is_out).count() as u64;
        switches.retain(|switch| context.tasks.includes(switch.thread));
        if has_lost {
            // The kernel reports the number of lost records only if it writes to that CPU's ring again.
            self.lost += 1;
            self.forget_all();
        } else {
            self.add(switches, &mut context.batch.events);
        }
        has_lost
    }

    fn ongoing_waits(&self, now: Nanos) -> Vec<Event> {
        self.tracker.ongoing_waits(now)
    }

    fn latencies(&self) -> BTreeMap<KernelLatency, CallStats> {
        if self.events.is_some() { self.tracker.latencies() } else { BTreeMap::new() }
    }

    fn lost(&self) -> u64 {
        self.lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_wait_is_reported_as_ongoing_once_perf_is_given_up_or_suspended() {
        let (mut source, thread, later) = (PerfSource::new(true), ThreadId { pid: 7, tid: 7 }, Nanos(1_000_000_000));
        let switch = ContextSwitch { time: Nanos(1000), cpu: 0, thread, is_out: true, is_preempted: false };
        source.add(vec![switch], &mut Vec::new());
        assert_eq!(source.ongoing_waits(later).len(), 1);
        source.set_events(None);
        assert_eq!(source.ongoing_waits(later), []);
        source.set_suspended(true);
        source.add(vec![switch], &mut Vec::new());
        assert_eq!(source.ongoing_waits(later), []);
    }
}
