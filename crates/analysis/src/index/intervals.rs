//! Collections of intervals, which find those that touch a given time without looking at all the others.

use std::collections::{BTreeMap, HashMap};

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, Event, EventHeader, Pause, ThreadId};

/// The hull of no intervals: its hull with any interval is that interval.
pub const EMPTY_HULL: Interval = Interval::new(Nanos(u64::MAX), Nanos(0));

/// A record of a recording that has a start and an end.
pub trait HasInterval {
    fn interval(&self) -> Interval;
}

impl HasInterval for Call {
    #[inline]
    fn interval(&self) -> Interval {
        Interval::starting_at(self.start, self.duration)
    }
}

impl HasInterval for Event {
    #[inline]
    fn interval(&self) -> Interval {
        Interval::starting_at(self.start, self.duration)
    }
}

impl HasInterval for EventHeader<'_> {
    #[inline]
    fn interval(&self) -> Interval {
        Interval::new(self.start, self.end)
    }
}

impl HasInterval for Pause {
    fn interval(&self) -> Interval {
        Interval::starting_at(self.start_ns, self.duration_ns)
    }
}

/// How far a moment lies before or after an interval. Zero for a moment within it.
pub fn distance(interval: Interval, moment: Nanos) -> Nanos {
    (interval.start - moment).max(moment - interval.end)
}

/// Whether `interval` has at least half of `whole`'s time.
pub fn has_half_of(interval: Interval, whole: Interval) -> bool {
    interval.intersection(whole).duration().0 >= whole.duration().0 / 2
}

/// Items whose intervals may overlap. They are classed by the binary logarithm of their duration, and each class is
/// sorted by start. A class's longest possible duration then bounds how far back a search must begin.
pub struct IntervalIndex<T>(BTreeMap<u32, Vec<(Interval, T)>>);

impl<T> IntervalIndex<T> {
    pub fn new(items: impl IntoIterator<Item = (Interval, T)>) -> Self {
        let mut classes: BTreeMap<u32, Vec<_>> = BTreeMap::new();
        for (interval, item) in items {
            classes.entry((interval.duration().0 | 1).ilog2()).or_default().push((interval, item));
        }
        classes.values_mut().for_each(|items| items.sort_by_key(|(interval, _)| interval.start));
        Self(classes)
    }

    pub fn touching(&self, time: Interval) -> impl Iterator<Item = &(Interval, T)> {
        self.0.iter().flat_map(move |(power, items)| {
            let earliest = time.start - Nanos(u64::MAX >> (63 - power));
            let near = items[items.partition_point(|(interval, _)| interval.start < earliest)..].iter();
            near.take_while(move |(interval, _)| interval.start <= time.end)
                .filter(move |(interval, _)| interval.end >= time.start)
        })
    }
}

/// For each thread, the time from its first call or event to its last.
#[derive(Default)]
pub struct ThreadLifetimes(HashMap<ThreadId, Interval>);

impl ThreadLifetimes {
    /// Widens the thread's lifetime to cover `time`.
    pub fn widen(&mut self, thread: ThreadId, time: Interval) {
        let lifetime = self.0.entry(thread).or_insert(time);
        *lifetime = lifetime.hull(time);
    }

    pub fn contains(&self, thread: ThreadId) -> bool {
        self.0.contains_key(&thread)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ThreadId, Interval)> {
        self.0.iter().map(|(&thread, &lifetime)| (thread, lifetime))
    }
}

/// A union of intervals, held as sorted intervals that don't touch one another.
#[derive(Default)]
pub struct IntervalSet(Vec<Interval>);

impl IntervalSet {
    /// The union of intervals that come in any order.
    pub fn of(intervals: impl IntoIterator<Item = Interval>) -> Self {
        let (mut intervals, mut set) = (Vec::from_iter(intervals), Self::default());
        intervals.sort_unstable();
        intervals.into_iter().for_each(|interval| set.push(interval));
        set
    }

    /// How much of `time` the set covers.
    pub fn time_within(&self, time: Interval) -> Nanos {
        let near = self.0[self.first_reaching(time.start)..].iter();
        near.take_while(|member| member.start < time.end).map(|member| member.intersection(time).duration()).sum()
    }

    /// Adds an interval, which must not start before the one that was added last.
    pub fn push(&mut self, interval: Interval) {
        match self.0.last_mut() {
            Some(last) if interval.start <= last.end => last.end = interval.end.max(last.end),
            _ => self.0.push(interval),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Interval> {
        self.0.iter().copied()
    }

    /// From the first start to the last end.
    pub fn bounds(&self) -> Interval {
        self.0.first().zip(self.0.last()).map(|(first, last)| Interval::new(first.start, last.end)).unwrap_or_default()
    }

    pub fn touches(&self, time: Interval) -> bool {
        self.0.get(self.first_reaching(time.start)).is_some_and(|member| member.start <= time.end)
    }

    pub fn cursor(&self) -> TouchCursor<'_> {
        TouchCursor { set: self, gap: Interval::default() }
    }

    /// The index of the first member that ends at `moment` or later.
    #[inline]
    fn first_reaching(&self, moment: Nanos) -> usize {
        self.0.partition_point(|member| member.end < moment)
    }
}

/// A faster [`IntervalSet::touches`] for a series of times that lie close to one another.
pub struct TouchCursor<'a> {
    set: &'a IntervalSet,
    /// The gap between two members at which the last search ended. A time within it needs no search.
    gap: Interval,
}

impl TouchCursor<'_> {
    #[inline]
    pub fn touches(&mut self, time: Interval) -> bool {
        if self.gap.start < time.start && time.end < self.gap.end {
            return false;
        }
        let (members, next) = (&self.set.0, self.set.first_reaching(time.start));
        self.gap = Interval::new(
            members[..next].last().map_or(Nanos(0), |member| member.end),
            members.get(next).map_or(Nanos(u64::MAX), |member| member.start),
        );
        next < members.len() && self.gap.end <= time.end
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_collections_agree_with_a_linear_search(
            items in prop::collection::vec((0..200u64, 0..70u64), 0..40),
            query in (0..200u64, 0..20u64),
        ) {
            let interval = |&(start, length): &(u64, u64)| Interval::starting_at(Nanos(start), Nanos(length));
            let (all, time) = (|| items.iter().map(interval).zip(0..), interval(&query));
            let mut found: Vec<_> = IntervalIndex::new(all()).touching(time).copied().collect();
            found.sort_by_key(|&(_, number)| number);
            let set = IntervalSet::of(items.iter().map(interval));
            prop_assert_eq!([set.touches(time), set.cursor().touches(time)], [!found.is_empty(); 2]);
            prop_assert_eq!(found, Vec::from_iter(all().filter(|(interval, _)| interval.touches(time))));
        }
    }
}
