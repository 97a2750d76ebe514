//! Finds what overlaps each of a series of times, in time that doesn't grow with all there is.

use crate::base::units::Nanos;

pub struct Sweep<T> {
    /// The latest start first.
    waiting: Vec<(Nanos, Nanos, T)>,
    begun: Vec<(Nanos, Nanos, T)>,
}

impl<T> Sweep<T> {
    /// Each item comes with its start and its end.
    pub fn new(items: impl IntoIterator<Item = (Nanos, Nanos, T)>) -> Self {
        let mut waiting: Vec<_> = items.into_iter().collect();
        waiting.sort_by_key(|&(start, ..)| std::cmp::Reverse(start));
        Self { waiting, begun: Vec::new() }
    }

    /// `from` must not go back from one time to the next.
    pub fn overlapping(&mut self, from: Nanos, to: Nanos) -> impl Iterator<Item = &T> {
        self.begun.extend(std::iter::from_fn(|| self.waiting.pop_if(|(start, ..)| *start <= to)));
        self.begun.retain(|&(_, end, _)| end >= from);
        self.begun.iter().filter(move |&&(start, ..)| start <= to).map(|(.., item)| item)
    }
}

/// Times that don't touch one another, in order.
#[derive(Default)]
pub struct Spans(Vec<(Nanos, Nanos)>);

impl Spans {
    /// Starts must not go back.
    pub fn push(&mut self, start: Nanos, end: Nanos) {
        match self.0.last_mut() {
            Some((_, last)) if start <= *last => *last = end.max(*last),
            _ => self.0.push((start, end)),
        }
    }

    pub fn overlaps(&self, start: Nanos, end: Nanos) -> bool {
        self.0.get(self.0.partition_point(|&(_, last)| last < start)).is_some_and(|&(first, _)| first <= end)
    }
}

/// Answers quickly for times that lie close to one another.
pub struct Finger<'a> {
    spans: &'a Spans,
    /// The last time between spans that was come upon.
    gap: (Nanos, Nanos),
}

impl Spans {
    pub fn finger(&self) -> Finger<'_> {
        Finger { spans: self, gap: Default::default() }
    }
}

impl Finger<'_> {
    #[inline]
    pub fn overlaps(&mut self, start: Nanos, end: Nanos) -> bool {
        if self.gap.0 < start && end < self.gap.1 {
            return false;
        }
        let spans = &self.spans.0;
        let next = spans.partition_point(|&(_, last)| last < start);
        self.gap = (
            spans[..next].last().map_or(Nanos(0), |span| span.1),
            spans.get(next).map_or(Nanos(u64::MAX), |span| span.0),
        );
        next < spans.len() && self.gap.1 <= end
    }
}
