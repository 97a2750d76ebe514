//! What the formats without a time axis share: the kept calls of all recordings, summed by path.

use std::collections::HashMap;
use std::io::{self, Write};

use slowcall_analysis::index::frames::QualifiedName;
use slowcall_analysis::index::functions::FunctionInfo;
use slowcall_analysis::stats::call_paths::{CallPaths, MAX_DEPTH, MAX_PATHS};
use slowcall_format::CallStats;
use slowcall_format::base::text::{counted, grouped};
use slowcall_format::base::units::Nanos;
use tracing::warn;

use super::{ExportSource, Exporter};

#[derive(Default)]
pub struct PathProfile {
    /// The functions of all the recordings, by the numbers that `paths` has for them. Their `stats` are empty.
    pub functions: Vec<FunctionInfo>,
    pub paths: CallPaths,
    /// By a run's host and start: each function's stats in the run's latest file, which counts all its calls so far.
    runs: HashMap<(String, Nanos), Vec<(u32, CallStats)>>,
    numbers: HashMap<QualifiedName, u32>,
}

/// Sums all the recordings, and has `write` write the sum at the end.
struct ProfileExporter<W> {
    profile: PathProfile,
    out: W,
    write: fn(&PathProfile, &mut W) -> io::Result<()>,
}

impl PathProfile {
    pub fn written_by<'a, W: Write + 'a>(out: W, write: fn(&Self, &mut W) -> io::Result<()>) -> Box<dyn Exporter + 'a> {
        Box::new(ProfileExporter { profile: Self::default(), out, write })
    }

    /// For each function, the stats of all its calls, kept or not.
    pub fn call_stats(&self) -> Vec<CallStats> {
        let mut sums = vec![CallStats::default(); self.functions.len()];
        self.runs.values().flatten().for_each(|(function, stats)| sums[*function as usize].merge(stats));
        sums
    }

    fn number(&mut self, info: &FunctionInfo) -> u32 {
        *self
            .numbers
            .entry(QualifiedName { function: info.name.clone(), module: info.module.clone(), origin: info.origin })
            .or_insert_with(|| {
                self.functions.push(FunctionInfo { stats: CallStats::default(), ..info.clone() });
                self.functions.len() as u32 - 1
            })
    }
}

impl<W: Write> Exporter for ProfileExporter<W> {
    fn add(&mut self, source: &ExportSource<'_>) -> io::Result<()> {
        let (profile, functions, start) = (&mut self.profile, source.index.functions, &source.index.recording.start);
        let numbers: Vec<u32> = functions.iter().map(|info| profile.number(info)).collect();
        let called = numbers.iter().zip(functions.iter()).filter(|(_, info)| info.stats.calls() > 0);
        profile.runs.insert(
            (start.host.clone(), start.time_ns),
            called.map(|(&number, info)| (number, info.stats.clone())).collect(),
        );
        let mut adder = profile.paths.adder(source.since, |call| numbers[functions.key(call.function).0 as usize]);
        source.index.call_index.walk(|call| call.ended() >= source.since, &mut adder);
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> io::Result<()> {
        if let truncated_calls @ 1.. = self.profile.paths.truncated_calls {
            let [depth, paths] = [MAX_DEPTH, MAX_PATHS].map(|limit| grouped(limit as u64));
            warn!(
                "the time of {} is put down to their callers: the limits are a depth of {depth} and {paths} paths",
                counted(truncated_calls, "call")
            );
        }
        (self.write)(&self.profile, &mut self.out)?;
        self.out.flush()
    }
}
