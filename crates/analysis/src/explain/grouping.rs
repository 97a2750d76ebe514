//! Groups the stalls of many recordings by their signature, and sums up the time that each host lost.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use slowcall_format::base::units::Nanos;
use slowcall_format::{CallStats, ThreadId};

use super::{Explanation, HostLoss, SLOWEST_SHOWN, SlowFunction, Stall, StallOrigin, StallSignature};
use crate::stats::host_outliers::{FACTOR, MIN_HOSTS};

/// A host that lost less than this is no outlier, however little the others lost.
const MIN_LOSS: Nanos = Nanos(10_000_000);

#[derive(Clone, Copy, Default)]
struct LostTime {
    count: u64,
    time: Nanos,
}

impl LostTime {
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.time += other.time;
    }
}

/// By the number of the host.
type Losses = BTreeMap<usize, LostTime>;

/// The worst stall of a signature so far, and where it is from.
struct WorstStall {
    stall: Stall,
    host: usize,
    file: String,
}

/// What a stall has added to the losses.
struct CountedStall {
    signature: StallSignature,
    excess: Nanos,
    host: usize,
}

#[derive(Default)]
pub struct Grouping {
    worst: HashMap<StallSignature, WorstStall>,
    losses: HashMap<StallSignature, Losses>,
    /// The number of each host, by its name.
    hosts: HashMap<String, usize>,
    slowest: Vec<SlowFunction>,
    has_retired: bool,
    unlisted: HashSet<StallSignature>,
    /// The requests of the runs before the last, and those of the last. Each snapshot of a run counts all of its requests.
    earlier_requests: CallStats,
    requests: CallStats,
    blind_spots: Vec<String>,
    /// The stalls that the last recording listed, by thread and start.
    previous: HashMap<(ThreadId, Nanos), CountedStall>,
}

impl Grouping {
    /// Adds one recording's explanation. `is_same_run` says that it is a later snapshot of the same run as the last
    /// one.
    pub fn add(&mut self, host: &str, file: &str, is_same_run: bool, explanation: Explanation) {
        let next = self.hosts.len();
        let (host, mut previous) = (*self.hosts.entry(host.into()).or_insert(next), std::mem::take(&mut self.previous));
        for stall in explanation.stalls {
            let key = (stall.thread_id, stall.start_ns);
            // A call that was open in one snapshot is longer in the next, so take back what was counted for it then.
            if let Some(counted) = previous.remove(&key).filter(|_| is_same_run) {
                let loss = self.losses.entry(counted.signature).or_default().entry(counted.host).or_default();
                *loss = LostTime { count: loss.count.saturating_sub(1), time: loss.time - counted.excess };
            }
            self.previous
                .insert(key, CountedStall { signature: stall.signature.clone(), excess: stall.excess_ns, host });
            let losses = self.losses.entry(stall.signature.clone()).or_default();
            losses.entry(host).or_default().add(LostTime { count: stall.count, time: stall.lost_ns });
            if self
                .worst
                .get(&stall.signature)
                .is_none_or(|worst| (stall.rank, stall.duration_ns) >= (worst.stall.rank, worst.stall.duration_ns))
            {
                self.worst.insert(stall.signature.clone(), WorstStall { stall, host, file: file.into() });
            }
        }
        if !is_same_run {
            self.earlier_requests.merge(&self.requests);
        }
        self.requests = explanation.requests;
        self.unlisted.extend(explanation.unlisted);
        self.has_retired |= explanation.has_retired;
        for spot in explanation.blind_spots {
            if !self.blind_spots.contains(&spot) {
                self.blind_spots.push(spot);
            }
        }
        self.slowest.extend(explanation.slowest);
        self.slowest.sort_by_key(|function| Reverse(function.max));
        let mut seen = HashSet::new();
        self.slowest.retain(|function| seen.insert(function.name.clone()));
        self.slowest.truncate(SLOWEST_SHOWN);
    }

    pub fn finish(mut self) -> Explanation {
        let mut names = Vec::from_iter(self.hosts);
        names.sort_by_key(|&(_, number)| number);
        let names = Vec::from_iter(names.into_iter().map(|(name, _)| name));
        let ranked = |losses: &Losses| {
            let mut times = Vec::from_iter(losses.values().map(|loss| loss.time));
            times.resize(names.len(), Nanos(0));
            let median = *times.select_nth_unstable((names.len() - 1) / 2).1;
            let mut ranked =
                Vec::from_iter(losses.iter().map(|(&host, &LostTime { count, time: lost_ns })| HostLoss {
                    host: names[host].clone(),
                    count,
                    lost_ns,
                    odd: names.len() >= MIN_HOSTS && lost_ns >= MIN_LOSS && lost_ns.0 / FACTOR >= median.0,
                }));
            ranked.sort_by_key(|loss| Reverse(loss.lost_ns));
            ranked
        };
        let mut totals: Losses = (0..names.len()).map(|host| (host, Default::default())).collect();
        let mut stalls = Vec::new();
        self.unlisted.retain(|signature| !self.worst.contains_key(signature));
        self.requests.merge(&self.earlier_requests);
        for (signature, WorstStall { stall, host, file }) in self.worst {
            let (losses, mut sum) = (self.losses.remove(&signature).unwrap_or_default(), LostTime::default());
            for (&host, &loss) in &losses {
                totals.entry(host).or_default().add(loss);
                sum.add(loss);
            }
            let LostTime { count, time: lost_ns } = sum;
            let origin =
                (names.len() > 1).then(|| StallOrigin { host: names[host].clone(), file, hosts: ranked(&losses) });
            stalls.extend((count > 0).then_some(Stall { count, lost_ns, origin, ..stall }));
        }
        let hosts = if names.len() > 1 { ranked(&totals) } else { Vec::new() };
        let (has_retired, blind_spots) = (self.has_retired, self.blind_spots);
        let (unlisted, requests) = (self.unlisted, self.requests);
        Explanation { hosts, has_retired, blind_spots, unlisted, requests, ..Explanation::rank(stalls, self.slowest) }
    }
}
