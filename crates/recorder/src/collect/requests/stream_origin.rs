//! Finds how many bytes a client had sent on a connection before the recorder began to count them.
//!
//! BPF reports TCP's own count from within a read, and the probes' record of that read is found by its time. If the next read
//! comes very soon, the count may be of that one, and would be wrong by a whole request. So it holds only once that is ruled out.

use slowcall_format::base::units::Nanos;

#[derive(Clone, Copy, Default)]
pub struct StreamOrigin {
    certain: Option<u64>,
    /// A later figure, which is void if the next read has begun before this time.
    latest: Option<(u64, Nanos)>,
}

impl StreamOrigin {
    /// That of a connection which is followed from its start.
    pub const WHOLE: Self = Self { certain: Some(0), latest: None };

    pub fn bytes(&self) -> Option<u64> {
        self.latest.map(|(bytes, _)| bytes).or(self.certain)
    }

    /// To be called for each read, before [`Self::propose`].
    #[inline]
    pub fn see_read(&mut self, start: Nanos) {
        if let Some((bytes, _)) = self.latest.take().filter(|&(_, void_before)| start >= void_before) {
            self.certain = Some(bytes);
        }
    }

    pub fn propose(&mut self, bytes: u64, void_before: Nanos) {
        self.latest = Some((bytes, void_before));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_may_be_of_the_next_read_is_dropped() {
        let mut origin = StreamOrigin::default();
        for (bytes, next_read, expected) in [(7, 99, None), (8, 100, Some(8)), (9, 50, Some(8)), (10, 500, Some(10))] {
            origin.propose(bytes, Nanos(100));
            origin.see_read(Nanos(next_read));
            assert_eq!(origin.bytes(), expected);
        }
    }
}
