//! Counts where each thread waits for events. A *site* is one path of calls to a function that waits for input, a timer or
//! a condition.

use std::hash::BuildHasher;
use std::ops::ControlFlow;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Call, ThreadId};

use super::call_index::{CallIndex, CallVisitor};
use super::functions::{FunctionKey, FunctionTable};
use super::intervals::HasInterval;
use super::limits::MIN_LONG_CALL;

/// The most sites that are told apart, and the most pairs of a thread and a site. Further ones count as rare.
const MAX_SITES: usize = 1 << 14;
const MAX_VISITS: usize = 1 << 19;
/// Of a site's callers, this many of the outermost are kept.
const MAX_CALLERS: usize = 256;

/// The hash of a path of calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SiteId(u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallRole {
    Work,
    /// The outermost call of a wait for an event.
    EventWait,
    /// A call that does the waiting for such a call.
    Helper,
}

/// Where a call lies among its thread's calls.
#[derive(Clone, Copy)]
pub struct Nesting {
    pub site: SiteId,
    pub role: CallRole,
}

fn fills(call: &Call, caller: &Call) -> bool {
    call.duration.0 >= caller.duration.0 / 10 * 9
}

/// Whether `call` only makes the system call for `outer`, which waits. A static C library has such functions, which may
/// call one another.
pub fn is_wait_helper(functions: &FunctionTable, call: &Call, outer: &Call) -> bool {
    functions.of(outer).wait.is_some() && functions.of(call).wait.is_none() && fills(call, outer)
}

impl Nesting {
    pub fn of(functions: &FunctionTable, call: &Call, caller: Option<(&Call, Self)>) -> Self {
        let (function, wait) = (functions.key(call.function), functions.of(call).wait);
        let role = match caller {
            Some((caller, outer)) if outer.role != CallRole::Work && (wait.is_some() || fills(call, caller)) => {
                CallRole::Helper
            }
            // A lock may do its waiting in the way that a condition does.
            Some((caller, _)) if functions.of(caller).wait == Some(WaitKind::Lock) => CallRole::Work,
            _ if wait.is_some_and(WaitKind::is_for_event) => CallRole::EventWait,
            _ => CallRole::Work,
        };
        let outer = caller.map(|(_, outer)| outer.site).unwrap_or_default();
        Self { site: SiteId(FixedState::default().hash_one((outer, function))), role }
    }
}

pub struct Site {
    /// The functions on the path, without the one that waits, the outermost first. None is there twice.
    pub callers: Vec<FunctionKey>,
    pub wait: FunctionKey,
}

/// One thread's long waits at one site.
#[derive(Clone, Copy)]
pub struct Visits {
    pub count: u64,
    pub total: Nanos,
    /// From the start of the first to the end of the last.
    pub time: Interval,
}

/// A function's long calls that have a wait for an event within them.
#[derive(Clone, Copy, Default)]
struct WorkAroundWaits {
    calls: u64,
    /// Their time outside of those waits.
    work: Nanos,
}

pub struct WaitSites {
    pub sites: HashMap<SiteId, Site>,
    pub visits: HashMap<(ThreadId, SiteId), Visits>,
    /// By `FunctionKey`: how many long calls a function that waits has had.
    long_waits: Vec<u64>,
    /// By `FunctionKey`.
    work: Vec<WorkAroundWaits>,
}

impl WaitSites {
    /// A wait for which `is_counted` is false is left out of the visits.
    pub fn count(functions: &FunctionTable, calls: &CallIndex<'_>, is_counted: impl Fn(&Call) -> bool) -> Self {
        let length = functions.iter().count();
        let sites = Self {
            sites: HashMap::default(),
            visits: HashMap::default(),
            long_waits: vec![0; length],
            work: vec![WorkAroundWaits::default(); length],
        };
        let mut counter = SiteCounter { functions, is_counted, sites };
        calls.walk_marked(|call| call.duration >= MIN_LONG_CALL, &mut counter);
        counter.sites
    }

    /// How many of a function's waits were too short to be seen, or are not in the recording. They may be of any site.
    pub fn unseen_waits(&self, functions: &FunctionTable, wait: FunctionKey) -> u64 {
        functions[wait].stats.calls().saturating_sub(self.long_waits[wait.0 as usize])
    }

    /// The mean time that a function's call spends on other things than the waits within it.
    pub fn work_of(&self, function: FunctionKey) -> Nanos {
        let WorkAroundWaits { calls, work } = self.work[function.0 as usize];
        Nanos(work.0 / calls.max(1))
    }
}

struct SiteCounter<'a, F> {
    functions: &'a FunctionTable,
    is_counted: F,
    sites: WaitSites,
}

impl<F: Fn(&Call) -> bool> CallVisitor for SiteCounter<'_, F> {
    /// With the time of the waits for events within the call.
    type State = (Nesting, Nanos);

    fn enter(&mut self, call: &Call, callers: &mut [(Call, Self::State)]) -> ControlFlow<(), Self::State> {
        let nesting = Nesting::of(self.functions, call, callers.last().map(|(caller, (outer, _))| (caller, *outer)));
        let (wait, WaitSites { sites, visits, long_waits, .. }) = (self.functions.key(call.function), &mut self.sites);
        long_waits[wait.0 as usize] += 1;
        let has_room = |site| (sites.len() < MAX_SITES || sites.contains_key(site)) && visits.len() < MAX_VISITS;
        if nesting.role == CallRole::EventWait && has_room(&nesting.site) && (self.is_counted)(call) {
            sites.entry(nesting.site).or_insert_with(|| {
                let mut seen = foldhash::HashSet::default();
                let path = callers.iter().map(|(caller, _)| self.functions.key(caller.function));
                Site { callers: path.filter(|&function| seen.insert(function)).take(MAX_CALLERS).collect(), wait }
            });
            let Visits { count, total, time } = visits.entry((call.thread, nesting.site)).or_insert(Visits {
                count: 0,
                total: Nanos(0),
                time: call.interval(),
            });
            (*count, *total, *time) = (*count + 1, *total + call.duration, time.hull(call.interval()));
        }
        ControlFlow::Continue((nesting, Nanos(0)))
    }

    fn leave(&mut self, call: &Call, (nesting, waited): Self::State, callers: &mut [(Call, Self::State)]) {
        if waited.0 > 0 {
            let around = &mut self.sites.work[self.functions.key(call.function).0 as usize];
            *around = WorkAroundWaits { calls: around.calls + 1, work: around.work + (call.duration - waited) };
        }
        if let Some((_, (_, of_caller))) = callers.last_mut() {
            *of_caller += if nesting.role == CallRole::EventWait { call.duration } else { waited };
        }
    }
}
