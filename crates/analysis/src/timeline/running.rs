//! Shares out the time for which a thread ran, by its timer samples.

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, Event, EventKind, ModuleId, SampleMode, StackFrame, ThreadId};

use super::Timelines;
use super::slice::{Cause, Edge, Relation, TimeSlice};
use super::thread_state::StateSegment;
use super::window::{ThreadTrack, overlapping};
use crate::index::intervals::{HasInterval, has_half_of};

/// A call can owe its length to the interrupt of a timer sample only if it is shorter than this.
const MAX_INTERRUPTED_CALL: Nanos = Nanos(200_000);
/// If the kernel is not sampled, time in it shows as missing samples. At least this many must be missing.
const MIN_MISSING_SAMPLES: u64 = 4;
/// Time in the kernel is attributed to page faults if there is a sampled fault for each this much of it.
const TIME_PER_FAULT_SAMPLE: Nanos = Nanos(5_000_000);
/// A spin has a holder inferred if it has this many samples.
const MIN_SPIN_SAMPLES: usize = 3;
const IN_PROBES: &str = "slowcall's own probes";
const SPINNING: &str = "spinning, with no sleep";

#[derive(Clone, Copy)]
struct TimerSample<'a> {
    time: Nanos,
    period: Nanos,
    mode: SampleMode,
    stack: &'a [StackFrame],
}

/// The time for which a thread ran with one call as its innermost, and the samples of that time.
#[derive(Default)]
pub(super) struct RunningTime<'a> {
    bounds: Option<Interval>,
    time: Nanos,
    /// How many timer samples to expect if the thread had run only its own code. It counts only the time in which the
    /// kernel was not sampled.
    expected_samples: f64,
    samples: Vec<TimerSample<'a>>,
    /// The stacks of the sampled page faults.
    faults: Vec<&'a [StackFrame]>,
}

/// Splits `time` evenly, to the nanosecond.
fn split_evenly<T>(time: Nanos, over: impl ExactSizeIterator<Item = T>) -> impl Iterator<Item = (T, Nanos)> {
    let count = over.len() as u64;
    over.zip(0..).map(move |(item, index)| (item, Nanos(time.0 / count + u64::from(index < time.0 % count))))
}

/// Splits `time` among the samples by their periods, to the nanosecond.
fn split_by_period<'a, 'b>(
    time: Nanos,
    samples: &'b [TimerSample<'a>],
) -> impl Iterator<Item = (&'b TimerSample<'a>, Nanos)> {
    let whole: u128 = samples.iter().map(|sample| u128::from(sample.period.0)).sum();
    samples.iter().scan((0, Nanos(0)), move |(periods, given), sample| {
        *periods += u128::from(sample.period.0);
        let due = Nanos((u128::from(time.0).saturating_mul(*periods) / whole) as u64);
        Some((sample, due - std::mem::replace(given, due.max(*given))))
    })
}

impl<'a> RunningTime<'a> {
    pub fn add(&mut self, track: &'a ThreadTrack, segment: &StateSegment<'_>) {
        self.time += segment.time;
        self.bounds = Some(self.bounds.map_or(segment.bounds, |bounds| bounds.hull(segment.bounds)));
        if let Some(coverage) = segment.coverage.filter(|coverage| coverage.period.0 > 0 && !coverage.sees_kernel) {
            self.expected_samples += segment.time.0 as f64 / coverage.period.0 as f64;
        }
        for event in track.events_in(segment.bounds).filter(|event| event.start < segment.bounds.end) {
            match event.kind {
                EventKind::Sample { mode: SampleMode::Fault, .. } => self.faults.push(event.stack()),
                EventKind::Sample { mode, weight: period @ Nanos(1..), .. } => {
                    self.samples.push(TimerSample { time: event.start, period, mode, stack: event.stack() });
                }
                _ => {}
            }
        }
    }
}

impl<'a> Timelines<'a> {
    /// The call to which the running time of `call` is attributed: the call itself, or a caller if it is long only
    /// because a sample interrupted it.
    ///
    /// A tiny call is kept just when a sample has interrupted it. If it got that sample, its caller and all the calls
    /// like it that were not kept would be left with none.
    pub(super) fn sampled_in(&self, track: &ThreadTrack, call: Option<usize>) -> Option<usize> {
        let was_interrupted = |call: &Call| {
            let median = || self.index.functions.of(call).stats.histogram.quantile(0.5).unwrap_or(call.duration);
            call.duration < MAX_INTERRUPTED_CALL
                && median().0 < call.duration.0 / 2
                && track.events_in(call.interval()).next().is_some()
        };
        track.call_stack(call).find(|(_, call)| !was_interrupted(call)).map(|(index, _)| index).or(call)
    }

    /// Splits the time among its samples, and appends the slices. If the kernel was not sampled, the share of
    /// the expected samples that is missing counts as time in the kernel.
    pub(super) fn add_running(
        &self,
        thread: ThreadId,
        call: Option<usize>,
        running: RunningTime<'a>,
        slices: &mut Vec<TimeSlice<'a>>,
    ) {
        let RunningTime { bounds, time, expected_samples, samples, faults } = running;
        let slice = |cause, time, stack| TimeSlice {
            time,
            call,
            stack,
            ..TimeSlice::new(cause, thread, bounds.unwrap_or_default()).inferred()
        };
        let missing = expected_samples - samples.len() as f64;
        let is_significant = missing >= (MIN_MISSING_SAMPLES as f64).max(expected_samples / 4.0);
        let in_kernel =
            Nanos(if is_significant { (time.0 as f64 * missing / expected_samples) as u64 } else { 0 }).min(time);
        let for_faults = TIME_PER_FAULT_SAMPLE.0.saturating_mul(faults.len() as u64);
        if in_kernel.0 <= for_faults {
            slices.extend(
                split_evenly(in_kernel, faults.iter()).map(|(&stack, time)| slice(Cause::PageFaults, time, stack)),
            );
        } else {
            slices.push(slice(Cause::Kernel, in_kernel, &[]));
        }

        let time = time - in_kernel;
        if samples.is_empty() {
            let is_system_call = self.window.track(thread).wait_kind(call, self.index.functions).is_some();
            slices.push(slice(if is_system_call { Cause::Kernel } else { Cause::Cpu }, time, &[]));
        }
        // If the kernel's functions have no names, the sampled faults tell whether its samples were in page faults.
        let kernel_samples = samples.iter().filter(|sample| sample.mode == SampleMode::Kernel).count() as u64;
        let is_faulting = !faults.is_empty() && time.0 / samples.len().max(1) as u64 * kernel_samples <= for_faults;
        let spinning = Vec::from_iter(samples.iter().filter(|sample| self.is_spinning(sample.stack)));
        let spin =
            spinning.iter().map(|sample| Interval::starting_at(sample.time, sample.period)).reduce(Interval::hull);
        let spin = spin
            .filter(|_| spinning.len() >= MIN_SPIN_SAMPLES)
            .map(|spin| (spin, self.spin_holder(thread, spin, spinning[0].period)));
        slices.extend(split_by_period(time, &samples).map(|(sample, time)| match (sample.mode, spin) {
            (_, Some((bounds, holder))) if self.is_spinning(sample.stack) => {
                let edge = holder.map(|holder| Edge::new(holder, Relation::Held, true));
                TimeSlice { bounds, edge, detail: Some(SPINNING), ..slice(Cause::Lock, time, sample.stack) }
            }
            (SampleMode::Kernel, _) if !is_faulting => slice(Cause::Kernel, time, sample.stack),
            (SampleMode::Kernel | SampleMode::Faulting, _) => slice(Cause::PageFaults, time, sample.stack),
            _ => {
                let is_in_probe = sample.stack.first().is_some_and(|frame| frame.module == ModuleId::PROBES);
                TimeSlice { detail: is_in_probe.then_some(IN_PROBES), ..slice(Cause::Cpu, time, sample.stack) }
            }
        }));
    }

    /// Whether a sample is at a `pause` instruction, or in the system call that yields the CPU.
    fn is_spinning(&self, stack: &[StackFrame]) -> bool {
        match stack.iter().take_while(|frame| frame.module == ModuleId::KERNEL).count() {
            0 => {
                stack.first().and_then(|frame| self.index.recording.frame_symbols.get(frame)).is_some_and(|it| it.spins)
            }
            depth => self.index.frame_table.names(&stack[..depth]).any(|name| name.ends_with("sys_sched_yield")),
        }
    }

    /// A spin lock doesn't name its holder. That is taken to be the thread of the process that was off its CPU, or in one
    /// call, for most of the spin, and came out of that just as the spin ended. `period` is how well that end is known.
    fn spin_holder(&self, thread: ThreadId, spin: Interval, period: Nanos) -> Option<ThreadId> {
        // The last samples of a spin can be missing, or lack their stacks.
        let slack = period + period + Nanos(spin.duration().0 / 16);
        let last_moments = Interval::new(spin.end - slack, spin.end + slack);
        let others = self.window.tracks().filter(|&(other, _)| other.pid == thread.pid && other != thread);
        let candidates = others.filter_map(|(other, track)| {
            let calls = track
                .innermost_in(last_moments)
                .flat_map(|call| track.call_stack(Some(call)))
                .map(|(_, call)| call.interval());
            let stretches = overlapping(&track.off_cpu, last_moments).iter().map(Event::interval).chain(calls);
            let fitting = stretches.filter(|stretch| has_half_of(*stretch, spin) && stretch.end <= last_moments.end);
            let distance = fitting.map(|stretch| stretch.end.0.abs_diff((spin.end - period).0)).min()?;
            let spins_too =
                track.events_in(spin).filter(|event| self.is_spinning(event.stack())).count() >= MIN_SPIN_SAMPLES;
            let is_idle = self.index.takes_work(other)
                && self.idle_times(other, spin).time_within(spin).0 >= spin.duration().0 / 2;
            (!spins_too && !is_idle).then_some((distance, other))
        });
        candidates.min().map(|(_, holder)| holder)
    }
}
