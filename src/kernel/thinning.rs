//! Estimates what kernel events cost the traced threads, and decides how much detail perf may record.

use crate::base::units::{Nanos, Share};
use crate::format::Cover;

/// In nanoseconds, for each time that a thread sleeps: BPF, perf's switch records, and what a perf timer
/// adds to those. Then for each sample. They are rough: `cargo bench -- sleeps` gives a lower bound for the
/// first three, since a switch between two processes costs more than one between two threads.
const BPF_COST: u64 = 400;
const RECORDS_COST: u64 = 2500;
const TIMER_COST: u64 = 1900;
const SAMPLE_COST: u64 = 5000;

const WINDOW: Nanos = Nanos(100_000_000);
/// More detail comes back only with room to spare, and after a calm of this long.
const CALM: Nanos = Nanos(1_000_000_000);
const MARGIN: f64 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Counters,
    Switches,
    Samples,
}

pub struct Thinning {
    budget: Option<Share>,
    detail: Detail,
    /// How often threads have been given a CPU, and the samples taken. `decide` takes them.
    pub turns: u64,
    pub samples: u64,
    /// The time and the CPU time at the start of the window, and the turns since.
    window: Option<(Nanos, Nanos, u64)>,
    /// When there was last no room for more detail.
    last_tight: Nanos,
    spent: u64,
}

pub fn cost_with_bpf(turns: u64, samples: u64) -> Nanos {
    Nanos(turns * BPF_COST + samples * SAMPLE_COST)
}

impl Thinning {
    pub fn new(budget: Option<Share>) -> Self {
        Self { budget, detail: Detail::Samples, turns: 0, samples: 0, window: None, last_tight: Nanos(0), spent: 0 }
    }

    pub fn spent(&self) -> Nanos {
        Nanos(self.spent)
    }

    /// The events get the budget's share of the processes' CPU time, or of half a core if that is more.
    /// `cover` is what has been on since the last time.
    pub fn decide(&mut self, now: Nanos, cpu: Nanos, cover: Cover) -> Detail {
        let (turns, samples) = (std::mem::take(&mut self.turns), std::mem::take(&mut self.samples));
        let each = u64::from(cover.switches) * RECORDS_COST + u64::from(cover.period.0 > 0) * TIMER_COST;
        self.spent += turns * each + samples * SAMPLE_COST;
        // The first turns are mostly those of being patched.
        let turns = if self.window.is_some() { turns } else { 0 };
        let (began, cpu_before, all_turns) = self.window.get_or_insert((now, cpu, 0));
        *all_turns += turns;
        let Some(Share(budget)) = self.budget.filter(|_| now - *began >= WINDOW) else { return self.detail };

        let allowed = ((now - *began).0 / 2).max((cpu - *cpu_before).0) as f64 * budget;
        let fits = |detail: Detail, each: u64| {
            (*all_turns * each) as f64 <= allowed * if detail > self.detail { MARGIN } else { 1.0 }
        };
        let costs = [(Detail::Samples, RECORDS_COST + TIMER_COST), (Detail::Switches, RECORDS_COST)];
        let fitting =
            costs.into_iter().find(|&(detail, each)| fits(detail, each)).map_or(Detail::Counters, |(detail, _)| detail);
        if fitting <= self.detail || now - self.last_tight >= CALM {
            (self.detail, self.last_tight) = (fitting, now);
        }
        self.window = Some((now, cpu, 0));
        self.detail
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_go_first_then_switches_and_they_come_back_with_room_to_spare() {
        let (mut thinning, mut now) = (Thinning::new(Some(Share(0.02))), Nanos(0));
        let cover = Cover { switches: true, period: Nanos(0), sees_kernel: false };
        thinning.decide(now, now, cover);
        let [samples, switches] = [RECORDS_COST + TIMER_COST, RECORDS_COST].map(|each| WINDOW.0 / 100 / each);
        let details = [samples - 1, samples + 1, switches + 1, switches - 1, switches / 2, 1].map(|turns| {
            let windows = (0..CALM.0 / WINDOW.0).map(|_| {
                (thinning.turns, now) = (turns, now + WINDOW);
                thinning.decide(now, Nanos(0), cover)
            });
            windows.collect::<Vec<_>>()
        });
        use Detail::*;
        assert_eq!((details[2][0], details[4][0]), (Counters, Counters));
        assert_eq!(details.map(|windows| windows[9]), [Samples, Switches, Counters, Counters, Switches, Samples]);
    }
}
