//! Converts the probes' ticks into `CLOCK_MONOTONIC`.
//!
//! The probes read the TSC where it is reliable, since that is cheapest. The kernel's events are in `CLOCK_MONOTONIC`,
//! whose rate NTP steers, so no fixed factor converts one into the other. The conversion is a chain of straight
//! segments instead. Each new segment starts where the last has got to, and its slope leads back to the kernel's time.
//! A segment in use never changes and the chain never goes back, so a call stays within its caller however long that
//! runs.
//!
//! ```text
//!  time |                      ___.*     * a reading of both clocks
//!       |           *   __..--'          + the start of a segment
//!       |         __+--'
//!       |  +__--''
//!       +-------------------------- ticks
//! ```

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use slowcall_format::ClockPoint;
use slowcall_format::base::units::{Nanos, Ticks};
use tracing::debug;

use crate::arch::x86_64::perf::tsc::read_tsc;
use crate::sys::procfs;

pub const CLOCKSOURCE: &str = "/sys/devices/system/clocksource/clocksource0";
/// Calibrating for this long gives the TSC's rate to a few parts in a million.
const CALIBRATION_TIME: Duration = Duration::from_millis(10);
/// An error up to this size isn't corrected.
const TOLERANCE_NANOS: f64 = 300.0;
/// A larger error is corrected gradually, over this time.
const CORRECTION_NANOS: f64 = 1e9;
const MAX_SEGMENTS: usize = 1 << 16;
/// A scale is the nanoseconds in a tick, in fixed point: multiplied by this.
const SCALE_UNIT: f64 = (1u128 << 64) as f64;
/// With a slower TSC, a corrected tick could come to a whole nanosecond, which a scale can't express.
const MIN_TICKS_PER_NANO: f64 = 1.15;

/// The value of `--clock`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ClockChoice {
    Auto,
    Tsc,
    Monotonic,
}

/// A straight piece of the mapping. It applies from its start until the next segment's.
#[derive(Clone, Copy)]
struct ClockSegment {
    start: ClockReading,
    scale: u64,
}

impl ClockSegment {
    fn at(&self, ticks: Ticks) -> Nanos {
        self.start.time + scaled(Ticks(ticks.0.saturating_sub(self.start.ticks.0)), self.scale)
    }
}

fn scaled(ticks: Ticks, scale: u64) -> Nanos {
    Nanos(((u128::from(ticks.0) * u128::from(scale)) >> 64) as u64)
}

#[derive(Clone)]
pub struct Clock {
    /// None if the probes read `CLOCK_MONOTONIC`, so that their ticks are nanoseconds already.
    tsc: Option<TscMapping>,
}

#[derive(Clone)]
struct TscMapping {
    /// The scale from the calibration, by which the probes convert durations.
    scale: u64,
    /// The oldest comes first. There is always at least one.
    segments: Vec<ClockSegment>,
    last_reading: ClockReading,
    /// Whether the last segment's slope includes a correction.
    is_correcting: bool,
}

/// Why the TSC can't be relied on here, if it can't.
pub fn why_tsc_is_unreliable() -> Option<String> {
    match procfs::text(format!("{CLOCKSOURCE}/current_clocksource")) {
        Ok(source) if source.trim() == "tsc" => None,
        Ok(source) => Some(format!("the kernel's clocksource is {}, not tsc", source.trim())),
        Err(error) => {
            debug!("can't read {CLOCKSOURCE}/current_clocksource: {error}");
            Some("the kernel's clocksource can't be read from /sys".into())
        }
    }
}

/// Both clocks at one moment.
#[derive(Clone, Copy)]
struct ClockReading {
    ticks: Ticks,
    time: Nanos,
}

impl ClockReading {
    /// Reads the TSC before and after the kernel's clock a few times, and takes the try that was least disturbed.
    fn now() -> Self {
        let tries = (0..8).map(|_| (read_tsc(), Nanos::now(), read_tsc()));
        let (before, time, after) =
            tries.min_by_key(|(before, _, after)| after.0.wrapping_sub(before.0)).unwrap_or_default();
        Self { ticks: Ticks(before.0.midpoint(after.0)), time }
    }

    fn nanos_per_tick_since(self, earlier: Self) -> f64 {
        (self.time - earlier.time).0 as f64 / self.ticks.0.saturating_sub(earlier.ticks.0) as f64
    }
}

impl Clock {
    /// Chooses the clock, and measures the TSC's rate. That takes some time, which `meanwhile` can use for other work.
    pub fn calibrate<T>(choice: ClockChoice, meanwhile: impl FnOnce() -> T) -> Result<(Self, T)> {
        let first = ClockReading::now();
        let result = meanwhile();
        let reason_against_tsc = match choice {
            ClockChoice::Monotonic => Some("--clock asks for it".into()),
            ClockChoice::Auto => why_tsc_is_unreliable(),
            ClockChoice::Tsc => None,
        };
        if let Some(reason) = reason_against_tsc {
            debug!("the probes' clock is CLOCK_MONOTONIC, since {reason}");
            return Ok((Self { tsc: None }, result));
        }
        std::thread::sleep(CALIBRATION_TIME.saturating_sub((Nanos::now() - first.time).into()));
        let tsc = TscMapping::new(first, ClockReading::now());
        match &tsc {
            Some(tsc) => debug!("the probes' clock is the TSC, at {:.6} GHz", SCALE_UNIT / tsc.scale as f64),
            None if choice == ClockChoice::Tsc => {
                bail!("this machine's TSC runs at less than {MIN_TICKS_PER_NANO} GHz; use --clock monotonic")
            }
            None => debug!("the probes' clock is CLOCK_MONOTONIC, since the TSC is below {MIN_TICKS_PER_NANO} GHz"),
        }
        Ok((Self { tsc }, result))
    }

    /// The nanoseconds in a tick, multiplied by 2^64. None unless the ticks are the TSC's.
    pub fn tsc_scale(&self) -> Option<u64> {
        self.tsc.as_ref().map(|tsc| tsc.scale)
    }

    pub fn now(&self) -> Ticks {
        if self.tsc.is_some() { read_tsc() } else { Ticks(Nanos::now().0) }
    }

    /// The time at which the clock read `ticks`.
    pub fn time(&self, ticks: Ticks) -> Nanos {
        self.tsc.as_ref().map_or(Nanos(ticks.0), |tsc| tsc.time(ticks))
    }

    /// Converts a duration by the probes' own fixed scale, so that it agrees with their histograms.
    pub fn nanos(&self, ticks: Ticks) -> Nanos {
        self.tsc_scale().map_or(Nanos(ticks.0), |scale| scaled(ticks, scale))
    }

    /// Converts a duration the other way, rounding up.
    pub fn ticks(&self, duration: Nanos) -> Ticks {
        Ticks(
            self.tsc_scale().map_or(duration.0, |scale| (duration.0 as f64 * SCALE_UNIT / scale as f64).ceil() as u64),
        )
    }

    /// Compares the TSC with the kernel's clock, and corrects the mapping. Call it about once a second. Returns the
    /// readings of all the clocks, for the recording.
    pub fn adjust(&mut self) -> ClockPoint {
        let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let reading @ ClockReading { ticks, time } = ClockReading::now();
        if let Some(tsc) = &mut self.tsc {
            tsc.adjust(reading);
        }
        ClockPoint {
            ticks: if self.tsc.is_some() { ticks.0 } else { time.0 },
            time_ns: time,
            unix_ns: unix.as_nanos() as i64,
        }
    }
}

impl TscMapping {
    /// None if the TSC is too slow.
    fn new(first: ClockReading, second: ClockReading) -> Option<Self> {
        let rate = Some(second.nanos_per_tick_since(first)).filter(|rate| rate * MIN_TICKS_PER_NANO < 1.0)?;
        let scale = (rate * SCALE_UNIT) as u64;
        let segments = vec![ClockSegment { start: first, scale }];
        Some(Self { scale, segments, last_reading: second, is_correcting: false })
    }

    fn time(&self, ticks: Ticks) -> Nanos {
        match self.segments.last() {
            Some(last) if last.start.ticks <= ticks => last.at(ticks),
            _ => {
                let begun = self.segments.partition_point(|segment| segment.start.ticks <= ticks);
                self.segments[begun.saturating_sub(1)].at(ticks)
            }
        }
    }

    /// Starts a new segment if the chain is too far from the kernel's time, or has just got back to it.
    fn adjust(&mut self, reading: ClockReading) {
        let ClockReading { ticks, time } = reading;
        if (time - self.last_reading.time).0 < CORRECTION_NANOS as u64 / 2 || ticks <= self.last_reading.ticks {
            return;
        }
        let rate = reading.nanos_per_tick_since(std::mem::replace(&mut self.last_reading, reading));
        let predicted = self.time(ticks);
        let error = time.0.wrapping_sub(predicted.0) as i64 as f64;
        let needs_correction = error.abs() > TOLERANCE_NANOS;
        if !std::mem::replace(&mut self.is_correcting, needs_correction) && !needs_correction {
            return;
        }
        let slew = if needs_correction { 1.0 + error / CORRECTION_NANOS } else { 1.0 };
        let scale = (rate * slew * SCALE_UNIT).clamp(0.9 * self.scale as f64, 1.1 * self.scale as f64) as u64;
        self.segments.push(ClockSegment { start: ClockReading { ticks, time: predicted }, scale });
        if self.segments.len() > MAX_SEGMENTS {
            self.straighten_past();
        }
    }

    /// Replaces the older half of the segments with a single one, which runs below them all. So a call that has been
    /// open for all that time can only seem to begin a little earlier, and still contains its callees.
    fn straighten_past(&mut self) {
        let (first, last) = (self.segments[0].start, self.segments[MAX_SEGMENTS / 2].start);
        let mut chord = ClockSegment { start: first, scale: (last.nanos_per_tick_since(first) * SCALE_UNIT) as u64 };
        let starts = self.segments[..=MAX_SEGMENTS / 2].iter().map(|segment| segment.start);
        let overshoot = starts.map(|start| chord.at(start.ticks) - start.time).max();
        chord.start.time = chord.start.time - overshoot.unwrap_or_default() - Nanos(1);
        self.segments.splice(..MAX_SEGMENTS / 2, [chord]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A 2.5 GHz TSC, and a kernel clock that is steered by up to 100 parts in a million.
    #[test]
    fn the_mapping_follows_a_steered_clock_and_never_goes_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ticks, mut time, mut steer) = (5_000_000_000u64, 9e9, 0.0);
        let reading = |ticks: u64, time: u64| ClockReading { ticks: Ticks(ticks), time: Nanos(time) };
        let mut tsc =
            TscMapping::new(reading(ticks - 25_000_000, time as u64 - 10_000_000), reading(ticks, time as u64))
                .unwrap();
        let early = ClockReading { ticks: Ticks(ticks + 7), time: tsc.time(Ticks(ticks + 7)) };
        for second in 0..6 * MAX_SEGMENTS {
            let is_steady = second % 8 >= 4;
            if second % 8 == 0 {
                steer = (random.f64() - 0.5) * 2e-4;
            }
            (ticks, time) = (ticks + 2_500_000_000, time + 1e9 * (1.0 + steer));
            let before = tsc.time(Ticks(ticks));
            tsc.adjust(reading(ticks, time as u64));
            assert_eq!(tsc.time(Ticks(ticks)), before);
            assert!(tsc.time(Ticks(ticks - 1)) <= before && tsc.time(early.ticks) <= early.time);
            assert!((before.0 as f64 - time).abs() < if is_steady { 1e3 } else { 2.1e5 }, "second {second}");
        }
        assert!(
            tsc.segments.len() <= MAX_SEGMENTS && tsc.segments[1].start.ticks.0 > early.ticks.0 + 2_500_000_000 * 1000,
            "the past was not straightened"
        );
    }
}
