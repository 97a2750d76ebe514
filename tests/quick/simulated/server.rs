//! Simulates a server under random load, with one incident, and keeps the truth beside the recording.
//!
//! Each request goes to the thread that has been free for longest, which runs
//!
//! ```text
//! handle -+- parse
//!         +- update --- futex     takes the table's lock, if it has to wait for it
//!         `- query ---- recv      asks the database
//! ```

use slowcall_format::*;

use crate::sketch::*;

pub const DATABASE: &str = "10.0.0.7:5432";
/// The background thread, and the thread of another program.
pub const COMPACTOR: ThreadId = ThreadId { tid: 99, ..MAIN };
pub const NEIGHBOUR: ThreadId = ThreadId { pid: 7, tid: 7 };
pub const DELAY: u64 = 200 * MS;
const LISTENER: &str = "0.0.0.0:80";
const REQUESTS: u64 = 3000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Incident {
    /// No request comes for a while, which is no stall.
    QuietGap,
    Computation,
    LatePeer,
    /// The compactor holds the table's lock while it syncs a file.
    BackgroundHolder,
    /// Four requests in a row each hold the lock for a quarter of the delay.
    Convoy,
    Preemption,
    /// For a fifth of the run, the database takes four times as long.
    SlowPeriod,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub seed: u64,
    /// One thread is an event loop, which polls. More are a pool.
    pub threads: u32,
    /// Without sockets, the recording has calls and no requests.
    pub has_sockets: bool,
    pub incident: Incident,
}

pub struct Simulation {
    pub sketch: Sketch,
    /// The time of each request: from its arrival if there are sockets, and otherwise that of its call.
    pub latencies: Vec<u64>,
    scenario: Scenario,
    random: fastrand::Rng,
    /// The thread that holds the table's lock last, and until when.
    lock: (ThreadId, u64),
    requests: CallStats,
    dependencies: CallStats,
}

impl Simulation {
    pub fn run(scenario: Scenario) -> Self {
        let mut this = Self {
            sketch: Sketch::new(Some(BPF)),
            latencies: Vec::new(),
            scenario,
            random: fastrand::Rng::with_seed(scenario.seed),
            lock: (COMPACTOR, 0),
            requests: CallStats::default(),
            dependencies: CallStats::default(),
        };
        let (mut free_at, mut arrival) = (vec![0; scenario.threads as usize], MS);
        let struck = this.random.u64(REQUESTS / 3..REQUESTS / 2);
        for number in 0..REQUESTS {
            let since = number.checked_sub(struck);
            arrival += this.random.u64(100..4 * MS) + if this.is(Incident::QuietGap, since) { 20 * DELAY } else { 0 };
            let index = (0..free_at.len()).min_by_key(|&index| free_at[index]).unwrap();
            free_at[index] = this.serve(worker(index as u32), free_at[index], arrival, since);
        }
        let stats = |server: &str, label: Option<&str>, stats: &CallStats| {
            let all = ExchangeStats { server: server.into(), label: label.map(Into::into), stats: stats.clone() };
            Vec::from_iter(scenario.has_sockets.then_some(all))
        };
        this.sketch.summary.requests = stats(LISTENER, Some("GET"), &this.requests);
        this.sketch.summary.dependencies = stats(DATABASE, None, &this.dependencies);
        this.sketch.summary.has_arrivals = true;
        this
    }

    /// `since` is how many requests have come since the one that the incident strikes.
    fn is(&self, incident: Incident, since: Option<u64>) -> bool {
        let length = match incident {
            Incident::Convoy => 4,
            Incident::SlowPeriod => REQUESTS / 5,
            _ => 1,
        };
        self.scenario.incident == incident && since.is_some_and(|since| since < length)
    }

    /// A call of a function that waits, and its sleep.
    fn sleep(
        &mut self,
        thread: ThreadId,
        wait: (u64, &'static str),
        time: [u64; 2],
        on: Option<WaitObject>,
        waker: Option<ThreadId>,
    ) {
        let [start, end] = time;
        self.sketch.call_at_depth(thread, wait.0, wait.1, start, end - start);
        if end - start >= 50 {
            let waker = waker.map(|id| NamedThread { id, name: String::new() });
            let details = on.map(|object| EventKind::Wait(WaitDetails { object, is_inferred: false, holder: None }));
            for kind in details.into_iter().chain([EventKind::OffCpu(OffCpu { waker, ..OffCpu::default() })]) {
                self.sketch.event(thread, start + 1, end - start - 2, kind);
            }
        }
    }

    /// Returns when the thread is free again.
    fn serve(&mut self, thread: ThreadId, free_at: u64, arrival: u64, since: Option<u64>) -> u64 {
        let start = arrival.max(free_at + 2);
        let wait = if self.scenario.threads == 1 { "epoll_wait" } else { "syscall" };
        self.sleep(thread, (1, wait), [free_at, start], None, None);
        let parsed = self.parse(thread, start, since);
        let updated = self.update(thread, parsed, since);
        let end = self.query(thread, updated, since) + 5;
        self.sketch.call_at_depth(thread, 1, "handle", start, end - start);
        self.latencies.push(end - if self.scenario.has_sockets { arrival } else { start });
        if self.scenario.has_sockets {
            let request =
                Exchange { label: Some("GET".into()), queued: micros(start - arrival), ..exchange(LISTENER, thread) };
            self.requests.add(micros(end - arrival));
            self.sketch.event(thread, arrival, end - arrival, EventKind::Request(request.into()));
        }
        end
    }

    fn parse(&mut self, thread: ThreadId, start: u64, since: Option<u64>) -> u64 {
        let is_late = self.is(Incident::Computation, since) || self.is(Incident::Preemption, since);
        let duration = self.random.u64(20..40) + if is_late { DELAY } else { 0 };
        self.sketch.call_at_depth(thread, 2, "parse", start, duration);
        if self.is(Incident::Computation, since) {
            self.sketch.call_at_depth(thread, 3, "inflate", start + 5, DELAY);
        } else if is_late {
            let preempted_by = Some(NamedThread { id: NEIGHBOUR, name: "encoder".into() });
            let off_cpu = OffCpu { ready: micros(DELAY), preempted_by, ..OffCpu::default() };
            self.sketch.event(thread, start + 5, DELAY, EventKind::OffCpu(off_cpu));
        }
        start + duration
    }

    fn update(&mut self, thread: ThreadId, start: u64, since: Option<u64>) -> u64 {
        if self.is(Incident::BackgroundHolder, since) {
            let began = self.lock.1.max(start - 10);
            self.sketch.call(COMPACTOR, &["compact"], began, DELAY);
            self.sleep(
                COMPACTOR,
                (2, "fsync"),
                [began + 5, began + DELAY - 5],
                Some(WaitObject::File("/db".into())),
                None,
            );
            self.lock = (COMPACTOR, began + DELAY);
        }
        // Requests are simulated one after the other, so only an incident that keeps their order can contend for the lock.
        let (holder, released) = self.lock;
        let is_shared = matches!(self.scenario.incident, Incident::BackgroundHolder | Incident::Convoy);
        let taken = if is_shared && released > start + 2 { released + 2 } else { start };
        if taken > start {
            self.sleep(thread, (3, "futex"), [start + 1, taken], Some(WaitObject::Futex(0x40)), Some(holder));
        }
        let held = if self.is(Incident::Convoy, since) { DELAY / 4 } else { 10 };
        self.sketch.call_at_depth(thread, 3, if held > 10 { "rehash" } else { "insert" }, taken, held);
        self.sketch.call_at_depth(thread, 2, "update", start, taken + held + 1 - start);
        self.lock = (thread, taken + held);
        taken + held + 1
    }

    fn query(&mut self, thread: ThreadId, start: u64, since: Option<u64>) -> u64 {
        let factor = if self.is(Incident::SlowPeriod, since) { 4 } else { 1 };
        let duration = factor * self.random.u64(200..300) + if self.is(Incident::LatePeer, since) { DELAY } else { 0 };
        let (end, peer) = (start + duration, WaitObject::Socket(DATABASE.into()));
        self.sketch.call_at_depth(thread, 2, "query", start, duration);
        self.sleep(thread, (3, "recv"), [start + 4, end - 1], Some(peer), None);
        if self.scenario.has_sockets {
            self.dependencies.add(micros(duration - 3));
            self.sketch.event(
                thread,
                start + 2,
                duration - 3,
                EventKind::Dependency(exchange(DATABASE, thread).into()),
            );
        }
        end
    }
}

fn exchange(server: &str, thread: ThreadId) -> Exchange {
    Exchange { server: server.into(), ended_by: Some(thread), interleaving: Interleaving::Alone, ..Exchange::default() }
}
