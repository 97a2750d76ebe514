//! Holds the three collectors that explain a thread's off-CPU time: the kernel's scheduler events, the probes' wait
//! records, and the watchdog. The wait records also feed the collector of requests.

use std::collections::BTreeMap;
use std::time::Duration;

use slowcall_format::base::latency::KernelLatency;
use slowcall_format::{Call, CallStats, Summary, ThreadId};

use super::inherited::SleepingThreads;
use super::requests::RequestCollector;
use super::requests::socket_call::SocketCall;
use super::runtimes::stacks::StackBuilder;
use super::waits::WaitCollector;
use super::watchdog::Watchdog;
use crate::kernel::KernelCollector;
use crate::kernel::tcp_diag::TransportInspector;
use crate::periodic::Periodic;

pub struct SchedCollector {
    pub kernel: KernelCollector,
    pub waits: WaitCollector,
    pub requests: RequestCollector,
    /// The calls on their way from `waits` to `requests`. The list is kept, since a busy server's is large enough for the
    /// allocator to map it afresh in each round.
    pub socket_calls: Vec<SocketCall>,
    pub watchdog: Watchdog,
    /// The threads that slept before the attach. None once they have been inspected.
    pub sleeping: Option<SleepingThreads>,
    pub stacks: StackBuilder,
    pub transport: TransportInspector,
    /// Whether the kernel has told of the arrivals on every kind of socket that the program serves.
    pub has_arrivals: bool,
    /// When the collectors are next drained.
    pub next_drain: Periodic,
    /// When the watchdog next scans the shadow stacks.
    pub next_scan: Periodic,
    /// When the interpreters' stacks are next read.
    pub next_reading: Periodic,
    /// When the traced processes' cgroups are next looked up.
    pub next_cgroup_lookup: Periodic,
    /// The waits and block I/Os that exceeded the limit of a `--when` rule, each in the form of a call.
    pub alarms: Vec<Call>,
    /// The threads that kept a serving thread from an interpreter's lock for long in the last round.
    pub lock_holders: Vec<ThreadId>,
}

impl SchedCollector {
    pub fn new(kernel: KernelCollector) -> Self {
        let [next_drain, next_scan, next_reading, next_cgroup_lookup] = [Duration::ZERO; 4].map(Periodic::after);
        Self {
            kernel,
            waits: WaitCollector::default(),
            requests: RequestCollector::new(),
            socket_calls: Vec::new(),
            watchdog: Watchdog::default(),
            sleeping: None,
            stacks: StackBuilder::new(),
            transport: TransportInspector::default(),
            has_arrivals: false,
            next_drain,
            next_scan,
            next_reading,
            next_cgroup_lookup,
            alarms: Vec::new(),
            lock_holders: Vec::new(),
        }
    }

    /// Has the next round look up the cgroups again, since a new program may be in another cgroup.
    pub fn refresh_cgroups_soon(&mut self) {
        self.next_cgroup_lookup = Periodic::after(Duration::ZERO);
    }

    pub fn latencies(&self) -> BTreeMap<KernelLatency, CallStats> {
        self.kernel.latencies()
    }

    /// Adds the kernel's latencies, the number of lost events, the contended locks and the requests to a summary.
    pub fn add_to(&self, summary: &mut Summary) {
        summary.latencies =
            self.latencies().into_iter().map(|(latency, stats)| (latency.name().into(), stats)).collect();
        summary.lost_events = summary.lost_events.saturating_add(self.kernel.lost());
        summary.locks = self.waits.locks().listed();
        summary.has_arrivals = self.has_arrivals;
        self.requests.add_to(summary);
    }

    /// Whether a call or a request is taking far longer than usual.
    pub fn is_any_overdue(&self) -> bool {
        !self.watchdog.busy.is_empty() || !self.requests.late_threads.is_empty()
    }
}
