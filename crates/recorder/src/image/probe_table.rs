//! Maps an image's probe ids to functions, and reads the histograms and shadow stacks that use those ids.

use std::collections::BTreeMap;

use foldhash::HashMap;
use slowcall_format::base::histogram::{Histogram, bucket_of};
use slowcall_format::base::units::{Nanos, Ticks};
use slowcall_format::base::wait::WaitKind;
use slowcall_format::{CallStats, FunctionId, LightCalls};
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::abi::light::MIN_CAUGHT;
use slowcall_instrument::plan::Role;

use super::light::LightEstimate;
use super::timebase::Timebase;
use crate::binaries::registry::Binary;
use crate::clock::Clock;
use crate::shm::stacks::{OpenCall, StackPage};
use crate::shm::{SharedMemory, histograms, light};
use crate::sys::priority::giving_way;

/// A function has no mean duration until it has had this many calls.
const MIN_CALLS_FOR_MEAN: u64 = 20;
/// The `retired_at` of a function whose exit probes are on.
const NEVER: Ticks = Ticks(u64::MAX);

pub type StatsByFunction = BTreeMap<FunctionId, CallStats>;

/// What the recorder knows of one probe id.
pub struct ProbeInfo {
    pub function: FunctionId,
    pub wait: Option<WaitKind>,
    /// When the function's exit probes were switched off, or `u64::MAX`. A call that was open then ends at a time that
    /// means nothing.
    pub retired_at: Ticks,
    /// How long after the recording's start the function got its stubs.
    from: Option<Nanos>,
    /// The longest call that was read from the rings, as the probes measured it and as the recording has it.
    longest_ticks: Ticks,
    longest_nanos: Nanos,
    /// The histogram's sums at the last [`ProbeTable::take_new_calls`].
    counted: CallSum,
}

/// A number of calls, and their total duration.
#[derive(Clone, Copy, Default)]
pub struct CallSum {
    pub calls: u64,
    pub total: Ticks,
}

/// The calls that a function has had since the last time.
#[derive(Clone, Copy, Default)]
pub struct NewCalls {
    pub exact: u64,
    pub light: u64,
    pub time: Nanos,
}

/// A call that is open on a shadow stack.
#[derive(Clone, Copy)]
pub struct RunningCall {
    pub function: FunctionId,
    pub start: Nanos,
    pub depth: u32,
}

impl ProbeInfo {
    /// The mean duration of the function's calls. None until it has had enough of them.
    pub fn mean(&self) -> Option<Ticks> {
        let CallSum { calls, total } = self.counted;
        (calls >= MIN_CALLS_FOR_MEAN).then(|| Ticks(total.0 / calls))
    }

    /// Takes the duration of a call that goes into the recording, in both units.
    #[inline]
    pub(super) fn update_longest(&mut self, ticks: Ticks, nanos: Nanos) {
        (self.longest_ticks, self.longest_nanos) = (self.longest_ticks.max(ticks), self.longest_nanos.max(nanos));
    }
}

pub struct ProbeTable {
    /// Indexed by probe id.
    probes: Vec<ProbeInfo>,
    /// How many probe ids the shared memory has room for.
    capacity: usize,
    /// Maps the first function of each binary to its probe id.
    first_probes: BTreeMap<FunctionId, ProbeId>,
    has_exit_probe: bool,
    /// For each histogram block, its sums at the last [`Self::take_new_calls`].
    block_sums: Vec<CallSum>,
    /// The functions that are or were light. Each has an estimate once it has had light calls.
    light: HashMap<ProbeId, Option<Box<LightEstimate>>>,
    tick_period: Nanos,
}

impl ProbeTable {
    pub(super) fn new(capacity: usize, tick_period: Nanos) -> Self {
        let (first_probes, block_sums, light) = Default::default();
        Self { probes: Vec::new(), capacity, first_probes, has_exit_probe: false, block_sums, light, tick_period }
    }

    /// Gives a binary's functions consecutive probe ids, unless they have some, and returns the first. None if they
    /// don't fit.
    pub fn register(&mut self, binary: &Binary) -> Option<ProbeId> {
        if binary.functions.is_empty() {
            return Some(ProbeId(0));
        }
        if !self.first_probes.contains_key(&binary.first) && self.probes.len() + binary.functions.len() <= self.capacity
        {
            self.has_exit_probe |= binary.functions.iter().any(|one| one.role == Some(Role::Exit) && one.plan.is_ok());
            self.first_probes.insert(binary.first, ProbeId(self.probes.len() as u32));
            self.probes.extend((0..binary.functions.len()).map(|index| ProbeInfo {
                function: binary.function_id(index),
                wait: binary.functions[index].wait,
                retired_at: NEVER,
                from: None,
                longest_ticks: Ticks(0),
                longest_nanos: Nanos(0),
                counted: CallSum::default(),
            }));
        }
        self.first_probes.get(&binary.first).copied()
    }

    /// `probe` is a probe id, which may come from shared memory.
    #[inline]
    pub fn get(&self, probe: usize) -> Option<&ProbeInfo> {
        self.probes.get(probe)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, probe: ProbeId) -> Option<&mut ProbeInfo> {
        self.probes.get_mut(probe.0 as usize)
    }

    pub fn function(&self, probe: ProbeId) -> Option<FunctionId> {
        self.get(probe.0 as usize).map(|info| info.function)
    }

    pub fn probe(&self, function: FunctionId) -> Option<ProbeId> {
        let (first, first_probe) = self.first_probes.range(..=function).next_back()?;
        Some(ProbeId(first_probe.0 + (function.0 - first.0))).filter(|&probe| self.function(probe) == Some(function))
    }

    /// Whether `_exit` can be traced, which is how a process that ends properly is told from one that crashes.
    pub fn has_exit_probe(&self) -> bool {
        self.has_exit_probe
    }

    /// `time` is when the function's exit probes went off, or None if they are on.
    pub fn set_retired_at(&mut self, probe: ProbeId, time: Option<Ticks>) {
        self.probes[probe.0 as usize].retired_at = time.unwrap_or(NEVER);
    }

    /// `from` is how long after the recording's start the function has got stubs.
    pub(super) fn set_from(&mut self, probe: ProbeId, from: Nanos) {
        self.probes[probe.0 as usize].from.get_or_insert(from);
    }

    /// Notes that the function is about to be light. Returns whether it has been before.
    pub(super) fn add_light(&mut self, probe: ProbeId) -> bool {
        let is_known = self.was_light(probe);
        self.light.entry(probe).or_default();
        is_known
    }

    pub(super) fn was_light(&self, probe: ProbeId) -> bool {
        self.light.contains_key(&probe)
    }

    #[inline]
    pub(super) fn has_had_light(&self) -> bool {
        !self.light.is_empty()
    }

    /// Adds the wanted functions' ended calls to `stats`. Light calls are as of the last [`Self::take_new_calls`].
    pub(super) fn add_histograms(
        &self,
        shared: &SharedMemory,
        clock: &Clock,
        stats: &mut StatsByFunction,
        is_wanted: impl Fn(FunctionId) -> bool,
    ) {
        for (probe, estimate) in self.light.iter().filter_map(|(probe, estimate)| Some((probe, estimate.as_ref()?))) {
            let (info, estimated) = (&self.probes[probe.0 as usize], estimate.histogram.count());
            if estimate.calls > 0 && is_wanted(info.function) {
                stats.entry(info.function).or_default().merge(&CallStats {
                    histogram: estimate.histogram.clone(),
                    total_ns: estimate.total,
                    untimed: estimate.calls.saturating_sub(estimated),
                    light: Some(LightCalls { estimated, samples: estimate.samples.count(), tick_ns: self.tick_period }),
                    ..CallStats::default()
                });
            }
        }
        for block in histograms::blocks(shared).filter(|block| !block.is_sampled) {
            if let Some(info) = self.get(block.probe.0 as usize).filter(|info| is_wanted(info.function)) {
                let stats = stats.entry(info.function).or_default();
                stats.from_ns = stats.from_ns.into_iter().chain(info.from).min();
                block.buckets().for_each(|(bucket, count)| stats.histogram.add(bucket, count));
                stats.total_ns += clock.nanos(block.total);
            }
        }
        for (info, probe) in
            giving_way(&self.probes, 256).zip((0..).map(ProbeId)).filter(|(info, _)| is_wanted(info.function))
        {
            let (longest, untimed) = (histograms::longest(shared, probe), histograms::untimed(shared, probe));
            if longest.0 > 0 || untimed > 0 {
                let stats = stats.entry(info.function).or_default();
                // If the longest call is in the recording, the maximum must equal its duration to the nanosecond.
                let longest = if longest > info.longest_ticks { clock.nanos(longest) } else { info.longest_nanos };
                stats.max_ns = stats.max_ns.max(longest);
                stats.untimed = stats.untimed.saturating_add(untimed);
            }
        }
    }

    /// Passes `report` the calls that each function has had since the last time.
    pub fn take_new_calls(
        &mut self,
        shared: &SharedMemory,
        clock: &Clock,
        mut report: impl FnMut(FunctionId, NewCalls),
    ) {
        let mut blocks_of_light: HashMap<ProbeId, Vec<_>> = HashMap::default();
        for (index, block) in histograms::blocks(shared).enumerate() {
            self.block_sums.resize(self.block_sums.len().max(index + 1), CallSum::default());
            let seen = &mut self.block_sums[index];
            // A block's counts are read only if its total has changed.
            if let Some(info) =
                self.probes.get_mut(block.probe.0 as usize).filter(|_| !block.is_sampled && block.total != seen.total)
            {
                let before = std::mem::replace(seen, CallSum { calls: block.calls(), total: block.total });
                let (calls, time) =
                    (seen.calls.saturating_sub(before.calls), seen.total.0.saturating_sub(before.total.0));
                let total = Ticks(info.counted.total.0.saturating_add(time));
                info.counted = CallSum { calls: info.counted.calls.saturating_add(calls), total };
                report(info.function, NewCalls { exact: calls, light: 0, time: clock.nanos(Ticks(time)) });
            }
            if self.light.contains_key(&block.probe) {
                blocks_of_light.entry(block.probe).or_default().push(block);
            }
        }
        let first_long_bucket = bucket_of(MIN_CAUGHT);
        for (probe, estimate) in giving_way(&mut self.light, 4) {
            let Some(calls) = light::counted_calls(shared, *probe) else { continue };
            let estimate = estimate.get_or_insert_default();
            let (calls_before, total_before) = (estimate.calls, estimate.total);
            let buckets = |is_sampled| {
                let blocks = blocks_of_light.get(probe).into_iter().flatten();
                blocks.filter(move |block| block.is_sampled == is_sampled).flat_map(|block| block.buckets())
            };
            if calls != calls_before {
                let short = || Histogram::from(Vec::from_iter(buckets(false).filter(|it| it.0 < first_long_bucket)));
                estimate.update(calls, Vec::from_iter(buckets(true)).into(), short);
                let new = NewCalls {
                    exact: 0,
                    light: calls.saturating_sub(calls_before),
                    time: estimate.total - total_before,
                };
                report(self.probes[probe.0 as usize].function, new);
            }
        }
    }

    /// The functions that had been called by the last [`Self::take_new_calls`].
    pub fn called(&self) -> impl Iterator<Item = FunctionId> {
        self.probes.iter().filter(|info| info.counted.calls > 0).map(|info| info.function)
    }

    /// The calls on one page of a shadow stack that [`Self::running_call`] takes.
    pub(super) fn open_calls(
        &self,
        shared: &SharedMemory,
        clock: &Clock,
        timebase: Timebase,
        page: StackPage,
    ) -> impl Iterator<Item = RunningCall> {
        page.open_calls(shared).filter_map(move |call| self.running_call(clock, timebase, call))
    }

    /// None for a call of a retired function, and for one whose start is implausible.
    pub(super) fn running_call(&self, clock: &Clock, timebase: Timebase, call: OpenCall) -> Option<RunningCall> {
        let function = self.get(call.probe.0 as usize).filter(|info| info.retired_at == NEVER)?.function;
        let start = timebase.to_recorder(call.start);
        let is_plausible = (timebase.began()..=clock.now()).contains(&start);
        is_plausible.then(|| RunningCall { function, start: clock.time(start), depth: call.depth })
    }
}
