//! Estimates what kernel events cost the traced threads, and decides how much detail perf may record.
//!
//! Without BPF, a thread has perf events for each CPU. The kernel walks through all of them at each context switch, and
//! copies all of them for each thread or process that the thread starts. So both costs grow with the machine.
//!
//! The budget counts context switches and clones for a period, prices them at each level of detail, and picks the most
//! detailed level that fits. It steps down at once, and steps up only with room to spare and after a delay.
//!
//! ```text
//!             over budget               over budget
//!  Samples ---------------> Switches ---------------> Schedstat
//!          <---------------          <---------------
//!      the higher level would take at most 70% of the budget, and has fitted for a second
//! ```

use slowcall_format::base::units::{Nanos, Share};

// The costs are in nanoseconds, and are rough. `cargo bench -- sleeps` gives only a lower bound for the first three,
// since a switch between two processes costs more than one between two threads.

/// What the BPF program adds to a context switch.
const BPF_SWITCH_COST: u64 = 400;
/// What perf's context-switch records add to a context switch.
const PERF_SWITCH_COST: u64 = 2500;
/// What a thread's perf timer adds to a context switch, on top of that.
const TIMER_SWITCH_COST: u64 = 1900;
/// What each of a thread's perf events adds to a context switch.
const EVENT_WALK_COST: u64 = 20;
/// The cost of making, and later freeing, a clone's copy of one perf event.
const EVENT_COPY_COST: u64 = 2000;

/// How long activity is counted before a decision.
const DECISION_PERIOD: Nanos = Nanos(100_000_000);
/// The detail rises only after there has been room for that for this long.
const RAISE_DELAY: Nanos = Nanos(1_000_000_000);
/// There is room for more detail if it would cost at most this share of the budget.
const RAISE_MARGIN: f64 = 0.7;

/// How much perf records, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PerfDetail {
    /// Nothing. The `schedstat` files in `/proc` stand in.
    Schedstat,
    /// Context switches.
    Switches,
    /// Context switches and samples.
    Samples,
}

/// How many perf events each thread has when they are open.
#[derive(Clone, Copy)]
pub struct PerfLoad {
    pub switch_events: u64,
    /// Zero if no samples are taken.
    pub sample_events: u64,
    /// The most detail for which all the threads can have events.
    pub max_detail: PerfDetail,
}

impl PerfLoad {
    /// What so many context switches and clones cost at a level of detail, in nanoseconds.
    fn cost(&self, detail: PerfDetail, context_switches: u64, clones: u64) -> u64 {
        let (switch_cost, events) = match detail {
            PerfDetail::Schedstat => (0, 0),
            PerfDetail::Samples if self.sample_events > 0 => {
                (PERF_SWITCH_COST + TIMER_SWITCH_COST, self.switch_events + self.sample_events)
            }
            _ => (PERF_SWITCH_COST, self.switch_events),
        };
        context_switches * (switch_cost + events * EVENT_WALK_COST) + clones * events * EVENT_COPY_COST
    }
}

/// Counts of what the traced threads have done that kernel events make more costly.
#[derive(Default)]
pub struct Activity {
    /// A thread's leaving a CPU and getting one again counts once.
    pub context_switches: u64,
    /// How many threads and processes they have started.
    pub clones: u64,
    /// The time that the samples have held them up.
    pub sample_time: Nanos,
}

/// The activity since the last decision.
#[derive(Clone, Copy)]
struct DecisionPeriod {
    began: Nanos,
    /// The traced processes' CPU time when the period began.
    cpu_before: Nanos,
    context_switches: u64,
    clones: u64,
}

pub struct PerfBudget {
    /// The sources of events add to this, and `decide` resets it.
    pub activity: Activity,
    budget: Option<Share>,
    detail: PerfDetail,
    period: Option<DecisionPeriod>,
    /// When the detail last changed, or there was last no room for more.
    last_tight: Nanos,
    /// By how many nanoseconds clones have overrun the budget. Clones can't be seen while the events are closed, so
    /// this debt must be paid off before the events are tried again.
    clone_debt: u64,
    spent: Nanos,
}

impl PerfBudget {
    pub fn new(budget: Option<Share>) -> Self {
        Self {
            activity: Activity::default(),
            budget,
            detail: PerfDetail::Samples,
            period: None,
            last_tight: Nanos(0),
            clone_debt: 0,
            spent: Nanos(0),
        }
    }

    /// The estimated cost of the perf events up to the last `decide`.
    pub fn spent(&self) -> Nanos {
        self.spent
    }

    /// The estimated cost of BPF and the samples so far. With BPF `decide` is never called, so `activity` is a total.
    pub fn cost_with_bpf(&self, context_switches: u64) -> Nanos {
        Nanos(context_switches * BPF_SWITCH_COST) + self.activity.sample_time
    }

    /// Returns the level of detail from now on. `cpu` is the traced processes' CPU time so far. The events may cost
    /// the budget's share of that time, or of half a core if that is more.
    pub fn decide(&mut self, now: Nanos, cpu: Nanos, load: PerfLoad) -> PerfDetail {
        let Activity { context_switches, clones, sample_time } = std::mem::take(&mut self.activity);
        self.spent += Nanos(load.cost(self.detail, context_switches, clones)) + sample_time;
        // Most context switches before the first decision come from the pauses for patching.
        let context_switches = if self.period.is_some() { context_switches } else { 0 };
        let new_period = DecisionPeriod { began: now, cpu_before: cpu, context_switches: 0, clones: 0 };
        let period = self.period.get_or_insert(new_period);
        period.context_switches += context_switches;
        period.clones += clones;
        let DecisionPeriod { began, cpu_before, context_switches, clones } = *period;

        let time = ((now - began).max(DECISION_PERIOD).0 / 2).max((cpu - cpu_before).0) as f64;
        let allowed = self.budget.map_or(f64::INFINITY, |Share(budget)| time * budget);
        // A few clones can use up a whole period's allowance, and there is then no need to wait for its end.
        let clone_cost = load.cost(self.detail, 0, clones);
        if now - began < DECISION_PERIOD && clone_cost as f64 <= allowed {
            return self.detail;
        }
        self.clone_debt = (self.clone_debt + clone_cost).saturating_sub(allowed as u64);
        let fits = |&detail: &PerfDetail| {
            let cost = load.cost(detail, context_switches, clones) as f64;
            let is_affordable = match detail > self.detail {
                true => self.clone_debt == 0 && cost <= allowed * RAISE_MARGIN,
                false => cost <= allowed,
            };
            detail <= load.max_detail && is_affordable
        };
        let fitting =
            [PerfDetail::Samples, PerfDetail::Switches].into_iter().find(fits).unwrap_or(PerfDetail::Schedstat);
        if fitting <= self.detail || now - self.last_tight >= RAISE_DELAY {
            (self.detail, self.last_tight) = (fitting, now);
        }
        self.period = Some(new_period);
        self.detail
    }
}

#[cfg(test)]
mod tests {
    use super::PerfDetail::*;
    use super::*;

    fn on_cpus(cpus: u64) -> PerfLoad {
        PerfLoad { switch_events: cpus, sample_events: 2 * cpus, max_detail: Samples }
    }

    #[test]
    fn samples_go_first_then_switches_and_they_come_back_with_room_to_spare() {
        let (mut perf_budget, mut now, load) = (PerfBudget::new(Some(Share(0.02))), Nanos(0), on_cpus(2));
        perf_budget.decide(now, now, load);
        let [samples, switches] = [Samples, Switches].map(|detail| DECISION_PERIOD.0 / 100 / load.cost(detail, 1, 0));
        let details = [samples - 1, samples + 1, switches + 1, switches - 1, switches / 2, 1].map(|context_switches| {
            let periods = (0..RAISE_DELAY.0 / DECISION_PERIOD.0).map(|_| {
                (perf_budget.activity.context_switches, now) = (context_switches, now + DECISION_PERIOD);
                perf_budget.decide(now, Nanos(0), load)
            });
            periods.collect::<Vec<_>>()
        });
        assert_eq!((details[2][0], details[4][0]), (Schedstat, Schedstat));
        assert_eq!(details.map(|periods| periods[9]), [Samples, Switches, Schedstat, Schedstat, Switches, Samples]);
    }

    /// A program that is otherwise idle forks 500 times a second for ten minutes.
    #[test]
    fn clones_stay_within_the_budget_however_many_cpus_there_are() {
        const ROUND: u64 = 10_000_000;
        let [few, many] = [1, 192].map(|cpus| {
            let (mut perf_budget, mut detail) = (PerfBudget::new(Some(Share(0.02))), Samples);
            for round in 0..60_000 {
                perf_budget.activity.clones = if detail == Schedstat { 0 } else { 5 };
                detail = perf_budget.decide(Nanos(round * ROUND), Nanos(0), on_cpus(cpus));
            }
            perf_budget.spent().0 as f64 / (60_000 * ROUND / 2) as f64
        });
        assert!(few == 0.006 && many > 0.0 && many <= 0.02, "{few} {many}");
    }

    #[test]
    fn too_many_threads_close_the_events_even_without_a_budget() {
        let (mut perf_budget, crowded) = (PerfBudget::new(None), PerfLoad { max_detail: Switches, ..on_cpus(192) });
        let details = [(0, crowded), (1, crowded), (20, on_cpus(192))];
        assert_eq!(
            details.map(|(periods, load)| perf_budget.decide(Nanos(periods * DECISION_PERIOD.0), Nanos(0), load)),
            [Samples, Switches, Samples]
        );
    }
}
