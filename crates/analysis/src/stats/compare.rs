//! Finds the functions whose median or tail differs between two reports by more than chance explains.

use std::collections::HashMap;

use slowcall_format::base::histogram::bounds;
use slowcall_format::base::text::unnamed_function;
use slowcall_format::base::units::Nanos;

use super::change::{Change, Latencies, PERCENTILES};
use super::report::{FunctionReport, Report};

/// How many standard deviations a percentile's rank may be off by. It is large because thousands of percentiles are
/// compared at once.
const DEVIATIONS: f64 = 4.0;
/// A percentile must change by at least this factor, since two runs of one program differ by that much anyway.
pub const FACTOR: f64 = 1.25;
/// It must also change by at least this much, since less is within the probes' own time.
const MIN_DIFFERENCE: Nanos = Nanos(20);

fn latencies_of(function: &FunctionReport) -> Latencies {
    Latencies {
        calls: function.calls,
        total_ns: function.total_ns,
        p50_ns: function.p50_ns,
        p99_ns: function.p99_ns,
        p999_ns: function.p999_ns,
    }
}

/// The lowest and the highest time that the true percentile can have, given this sample of calls. If the calls are too
/// few to give one of the bounds, that side is unbounded.
fn confidence_interval(function: &FunctionReport, share: f64) -> (Nanos, Nanos) {
    let (histogram, count) = (&function.buckets, function.effective_calls());
    // The extra calls make up for the skew of a count that is expected to be small.
    let slack = (DEVIATIONS * (count * share * (1.0 - share)).sqrt() + 2.0) / count;
    let at = |share: f64| (0.0..=1.0).contains(&share).then(|| histogram.bucket_at(share)).flatten().map(bounds);
    (
        at(share - slack).map_or(Nanos(0), |bounds| bounds.0),
        at(share + slack).map_or(Nanos(u64::MAX), |bounds| bounds.1),
    )
}

/// The names of the percentiles that have changed.
fn changed(old: &FunctionReport, new: &FunctionReport) -> Vec<&'static str> {
    let pairs = latencies_of(old).percentiles().into_iter().zip(latencies_of(new).percentiles());
    let is_changed = |&((before, after), (_, share)): &((Nanos, Nanos), (&str, f64))| {
        let (low, high) = (before.min(after), before.max(after));
        let ((old_min, old_max), (new_min, new_max)) =
            (confidence_interval(old, share), confidence_interval(new, share));
        high - low >= MIN_DIFFERENCE
            && high.0 as f64 >= FACTOR * low.0 as f64
            && (old_max < new_min || new_max < old_min)
    };
    pairs.zip(PERCENTILES).filter(is_changed).map(|(_, (name, _))| name).collect()
}

/// Matches the functions of two reports by name, as `(old, new)`. The new report's functions come first, and then those
/// that only the old one has.
///
/// The module counts only if both reports have a module of that name, since it may have been renamed. A function that
/// is named by its address is left out unless both reports have the same build of its module.
pub fn pairs<'a>(old: &'a Report, new: &'a Report) -> Vec<(Option<&'a FunctionReport>, Option<&'a FunctionReport>)> {
    let builds = |report: &'a Report, name: &'a str| {
        report.modules.iter().filter(move |module| module.name == name).map(|module| &module.build_id)
    };
    let is_comparable = |function: &&'a FunctionReport| {
        !function.name.starts_with(unnamed_function(&function.module, 0).trim_end_matches('0'))
            || builds(old, &function.module).eq(builds(new, &function.module))
    };
    let all = |report: &'a Report| report.functions.iter().chain(&report.latencies).filter(is_comparable);
    let is_in_both =
        |module: &str| [old, new].iter().all(|report| report.modules.iter().any(|known| known.name == module));
    let key = |function: &'a FunctionReport| {
        (function.name.as_str(), is_in_both(&function.module).then_some(function.module.as_str()))
    };
    let mut unmatched_old: HashMap<_, Vec<&FunctionReport>> = HashMap::new();
    all(old).rev().for_each(|function| unmatched_old.entry(key(function)).or_default().push(function));
    let mut pairs: Vec<_> =
        all(new).map(|function| (unmatched_old.get_mut(&key(function)).and_then(Vec::pop), Some(function))).collect();
    pairs.extend(
        all(old)
            .filter_map(|function| unmatched_old.get_mut(&key(function))?.pop())
            .map(|function| (Some(function), None)),
    );
    pairs
}

/// The functions that have changed, the greatest change first, and then the functions that only one side called.
pub fn changes(old: &Report, new: &Report) -> Vec<Change> {
    let change = |(old, new): (Option<&FunctionReport>, Option<&FunctionReport>)| {
        let (function, changed) = (new.or(old)?, old.zip(new).map(|(old, new)| changed(old, new)));
        changed.as_ref().is_none_or(|changed| !changed.is_empty()).then(|| Change {
            name: function.name.clone(),
            module: function.module.clone(),
            old: old.map(latencies_of),
            new: new.map(latencies_of),
            changed: changed.unwrap_or_default(),
        })
    };
    let mut changes: Vec<Change> = pairs(old, new).into_iter().filter_map(change).collect();
    changes.sort_by_key(|change| std::cmp::Reverse(change.weight()));
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use slowcall_format::CallStats;

    /// Calls of about 10 µs, with a long tail.
    fn sample(random: &mut fastrand::Rng, calls: u64, stretch: impl Fn(f64) -> f64) -> FunctionReport {
        let mut stats = CallStats::default();
        (0..calls).for_each(|_| stats.add(Nanos(stretch(1e4 / random.f64().max(1e-9).sqrt()) as u64)));
        FunctionReport::new(String::new(), String::new(), stats)
    }

    #[test]
    fn chance_is_no_change_and_a_longer_tail_is() {
        let random = &mut fastrand::Rng::with_seed(1);
        for calls in [1, 5, 30, 300, 3000].repeat(100) {
            assert_eq!(changed(&sample(random, calls, |time| time), &sample(random, calls, |time| time)), [""; 0]);
        }
        let before = sample(random, 50_000, |time| time);
        assert_eq!(
            changed(&before, &sample(random, 50_000, |time| if time > 5e4 { 4.0 * time } else { time })),
            ["p99", "p999"]
        );
        assert_eq!(changed(&before, &sample(random, 200, |time| 2.0 * time)), ["p50"]);
    }
}
