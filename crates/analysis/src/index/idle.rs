//! Tells a thread's waits for work from the waits within its work. No name plays a part in that.
//!
//! **Goal.** However long a thread is idle, that is no stall. And a handler that always waits for its database has a stall
//! when the database is late.
//!
//! **Method.** A wait is idle only if no unit of work is open across it. Where there are requests, they tell. Elsewhere
//! the shape of the thread's loop does. The thread keeps coming back to the site at which it waits for work. If it keeps
//! coming back to two sites, and one of them lies in a function that does real work, then that function is the unit.
//!
//! ```text
//! worker --+-- next_job --- pthread_cond_wait       recurs, in a function that does nothing else: idle
//!          `-- run_job --+- query --- recv          recurs, but run_job does the work: not idle
//!                        `- back_off --- sleep      doesn't recur: not idle
//! ```
//!
//! A wait for the disk or for a lock is never idle.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{Call, Interleaving, ThreadId};

use super::call_index::CallIndex;
use super::event_index::EventIndex;
use super::exchanges::TimedExchange;
use super::functions::{FunctionKey, FunctionTable};
use super::intervals::{HasInterval, IntervalSet};
use super::wait_sites::{Site, SiteId, Visits, WaitSites};

/// A thread keeps coming back to a site if it has waited there this often.
const MIN_VISITS: u64 = 8;
/// A site is compared with this many of its thread's others, which are those with the most time.
const MAX_RIVALS: usize = 16;
/// A function that spends less than this outside of its waits only wraps them.
const MIN_WORK: Nanos = Nanos(3_000);
/// A read that finds its input there takes less than this.
const MIN_BLOCKING: Nanos = Nanos(200_000);
/// The thread can't be living at a site that has less than the other's time divided by this.
const RIVAL_TIME_DIVISOR: u64 = 20;
/// A loop that a timer paces sleeps in at least one of this many calls of its function.
const MAX_CALLS_PER_SLEEP: u64 = 8;

/// A thread that keeps coming back to a wait for work.
#[derive(Clone, Copy)]
pub struct ThreadLoop {
    /// From its first such wait to its last. Before and after that it is starting and ending.
    pub time: Interval,
    /// Whether it waits for a timer, and not for input.
    pub is_paced: bool,
    /// How many times it may have looked for work and found some at once.
    pub unseen_waits: u64,
}

/// For each thread, a set of its times.
#[derive(Default)]
struct ThreadTimes(HashMap<ThreadId, IntervalSet>);

impl ThreadTimes {
    fn of<'a>(exchanges: impl Iterator<Item = &'a TimedExchange>, time: impl Fn(&TimedExchange) -> Interval) -> Self {
        let mut times: HashMap<ThreadId, Vec<Interval>> = HashMap::default();
        exchanges.for_each(|one| times.entry(one.thread).or_default().push(time(one)));
        Self(times.into_iter().map(|(thread, times)| (thread, IntervalSet::of(times))).collect())
    }

    fn has_most_of(&self, call: &Call) -> bool {
        self.0.get(&call.thread).is_some_and(|times| times.time_within(call.interval()).0 > call.duration.0 / 2)
    }
}

#[derive(Default)]
pub struct IdleWaits {
    /// Whether each site that recurs on a thread is that thread's wait for work.
    verdicts: HashMap<(ThreadId, SiteId), bool>,
    /// The sites that are some thread's. Another thread that has waited there only a few times is idle too.
    idle_sites: HashSet<SiteId>,
    /// The functions that have such a site within them.
    loop_functions: HashSet<FunctionKey>,
    loops: HashMap<ThreadId, ThreadLoop>,
    /// When a thread had one long request to itself, when it had any, and when a reply to it was late.
    own_requests: ThreadTimes,
    requests: ThreadTimes,
    late_replies: ThreadTimes,
}

/// A site at which one thread has waited.
#[derive(Clone, Copy)]
struct VisitedSite<'a> {
    id: SiteId,
    site: &'a Site,
    visits: Visits,
}

struct SiteJudge<'a> {
    functions: &'a FunctionTable,
    sites: &'a WaitSites,
}

impl SiteJudge<'_> {
    /// The site's callers that were timed throughout. A light or retired one is on the path at some times and not at others.
    fn steady_callers<'a>(&'a self, site: &'a Site) -> impl Iterator<Item = FunctionKey> + 'a {
        site.callers.iter().copied().filter(|&caller| !self.functions[caller].stats.has_unseen_calls())
    }

    /// Whether the thread may have come to the site often. A busy thread mostly finds work without waiting for long.
    fn recurs(&self, VisitedSite { site, visits, .. }: VisitedSite<'_>) -> bool {
        let calls = |function: FunctionKey| self.functions[function].stats.calls();
        // The outermost functions of a loop are called once. A rare one further in makes the wait rare.
        let mut repeated =
            self.steady_callers(site).skip_while(|&caller| calls(caller) < MIN_VISITS).map(calls).peekable();
        let of_outermost = repeated.peek().copied().unwrap_or(0);
        let most =
            repeated.fold(visits.count.saturating_add(self.sites.unseen_waits(self.functions, site.wait)), u64::min);
        let is_in_rare_call = of_outermost == 0 && !site.callers.is_empty() && visits.count < MIN_VISITS;
        let is_timer = self.functions[site.wait].wait == Some(WaitKind::Timer);
        most.max(visits.count) >= MIN_VISITS
            && !(is_timer && (is_in_rare_call || most < of_outermost / MAX_CALLS_PER_SLEEP))
    }

    /// The work of the outermost repeated function that lies on the path of `own` and not on that of `other`.
    fn work_apart(&self, own: &Site, other: &Site) -> Nanos {
        let mut apart = self.steady_callers(own).filter(|caller| !other.callers.contains(caller));
        apart.find(|&caller| !self.functions[caller].is_rare()).map_or(Nanos(0), |caller| self.sites.work_of(caller))
    }

    fn mostly_blocks(&self, VisitedSite { site, visits, .. }: VisitedSite<'_>) -> bool {
        self.sites.unseen_waits(self.functions, site.wait) <= visits.count
            && visits.total.0 / visits.count >= MIN_BLOCKING.0
    }

    /// Whether `own` lies within the work for which the thread waits at `rival`.
    fn is_within_work(&self, own: VisitedSite<'_>, rival: VisitedSite<'_>) -> bool {
        let kinds = [own, rival].map(|visited| self.functions[visited.site.wait].wait);
        let is_credible = rival.visits.count >= MIN_VISITS.min(own.visits.count)
            && rival.visits.total.0 >= own.visits.total.0 / RIVAL_TIME_DIVISOR.saturating_mul(1 + MIN_VISITS / own.visits.count)
            && rival.visits.time.touches(own.visits.time)
            // An event loop polls, and then reads.
            && (kinds != [Some(WaitKind::Poll), Some(WaitKind::Event)] || self.mostly_blocks(rival));
        let work = self.work_apart(own.site, rival.site);
        is_credible && work >= MIN_WORK && work.0 / 2 >= self.work_apart(rival.site, own.site).0
    }
}

impl IdleWaits {
    pub fn find(functions: &FunctionTable, calls: &CallIndex<'_>, events: &EventIndex) -> Self {
        let requests = || events.requests.touching(Interval::ALL);
        let alone = requests().filter(|request| request.exchange.interleaving == Interleaving::Alone);
        // On a thread that serves requests, a late reply shows in the request that it delays.
        let is_late =
            |one: &&TimedExchange| events.dependencies.is_late(one) && !events.requests.threads.contains(&one.thread);
        let mut idle = Self {
            own_requests: ThreadTimes::of(alone, TimedExchange::served),
            requests: ThreadTimes::of(requests(), TimedExchange::served),
            late_replies: ThreadTimes::of(events.dependencies.touching(Interval::ALL).filter(is_late), |one| one.time),
            ..Self::default()
        };
        let sites = WaitSites::count(functions, calls, |call| !idle.is_within_known_work(call, events));
        let (judge, mut by_thread) = (SiteJudge { functions, sites: &sites }, HashMap::<_, Vec<_>>::default());
        for (&(thread, id), &visits) in &sites.visits {
            let visited = VisitedSite { id, site: &sites.sites[&id], visits };
            by_thread.entry(thread).or_default().extend(judge.recurs(visited).then_some(visited));
        }
        for (thread, mut recurring) in by_thread {
            recurring.sort_by_key(|visited| (Reverse(visited.visits.total), visited.visits.time));
            for &own in &recurring {
                let is_idle = !recurring.iter().take(MAX_RIVALS).any(|&rival| judge.is_within_work(own, rival));
                idle.verdicts.insert((thread, own.id), is_idle);
                if is_idle && idle.idle_sites.insert(own.id) {
                    idle.loop_functions.extend(&own.site.callers);
                }
            }
            let waits_for_work =
                recurring.iter().filter(|own| idle.verdicts[&(thread, own.id)] && own.visits.count >= MIN_VISITS);
            let found = waits_for_work.max_by_key(|own| own.visits.count).map(|home| {
                // The same wait has another path before and after a caller is retired.
                let same = recurring.iter().filter(|own| {
                    own.site.wait == home.site.wait
                        && judge.steady_callers(own.site).eq(judge.steady_callers(home.site))
                });
                ThreadLoop {
                    time: same.fold(home.visits.time, |time, own| time.hull(own.visits.time)),
                    is_paced: functions[home.site.wait].wait == Some(WaitKind::Timer),
                    unseen_waits: sites.unseen_waits(functions, home.site.wait),
                }
            });
            idle.loops.extend(found.map(|found| (thread, found)));
        }
        idle
    }

    fn is_within_known_work(&self, wait: &Call, events: &EventIndex) -> bool {
        self.own_requests.has_most_of(wait)
            || self.late_replies.has_most_of(wait)
            || events.file_waits.get(&wait.thread).is_some_and(|waits| waits.touches(wait.interval()))
    }

    /// Whether a wait for an event, at this site, is a wait for work.
    pub fn is_idle(&self, wait: &Call, site: SiteId, functions: &FunctionTable, events: &EventIndex) -> bool {
        let by_site =
            || self.verdicts.get(&(wait.thread, site)).copied().unwrap_or_else(|| self.idle_sites.contains(&site));
        let is_between_requests = || {
            events.requests.threads.contains(&wait.thread)
                && functions.of(wait).wait != Some(WaitKind::Timer)
                && !self.requests.has_most_of(wait)
        };
        (by_site() || is_between_requests()) && !self.is_within_known_work(wait, events)
    }

    /// Whether some of the function's calls have a wait for work within them.
    pub fn is_loop(&self, function: FunctionKey) -> bool {
        self.loop_functions.contains(&function)
    }

    pub fn loop_of(&self, thread: ThreadId) -> Option<ThreadLoop> {
        self.loops.get(&thread).copied()
    }
}
