//! Keeps the slowest requests and dependencies of a flight recorder's whole run, for its summary. The recorder at the other end of
//! one may have a snapshot of it, though this one's rule didn't fire or its own snapshot has been displaced.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, EventKind};

const MIN_DURATION: Nanos = Nanos(10_000_000);
/// Each kind has this many places of its own, so that long polls can't crowd out the rest.
const MAX_OF_A_KIND: usize = 256;
const MAX_IN_ALL: usize = 8192;

#[derive(PartialEq, Eq, Hash)]
struct ExchangeKind {
    is_request: bool,
    server: Arc<str>,
    label: Option<Arc<str>>,
}

#[derive(Default)]
pub struct SlowExchanges {
    /// Each kind's events, by their durations and starts.
    by_kind: HashMap<ExchangeKind, BTreeMap<(Nanos, Nanos), Event>>,
    count: usize,
}

pub fn is_slow_exchange(event: &Event) -> bool {
    matches!(event.kind, EventKind::Request(_) | EventKind::Dependency(_)) && event.duration >= MIN_DURATION
}

impl SlowExchanges {
    #[inline]
    pub fn add(&mut self, event: &Event) {
        let Some(exchange) = event.exchange().filter(|_| is_slow_exchange(event)) else { return };
        let is_request = matches!(event.kind, EventKind::Request(_));
        let kind = ExchangeKind { is_request, server: exchange.server.clone(), label: exchange.label.clone() };
        let kept = self.by_kind.entry(kind).or_default();
        let is_new = kept.insert((event.duration, event.start), event.clone()).is_none();
        if kept.len() > MAX_OF_A_KIND {
            kept.pop_first();
        } else if is_new && self.count == MAX_IN_ALL {
            self.by_kind.values_mut().max_by_key(|kept| kept.len()).and_then(BTreeMap::pop_first);
        } else {
            self.count += usize::from(is_new);
        }
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.by_kind.values().flat_map(BTreeMap::values)
    }
}

#[cfg(test)]
mod tests {
    use slowcall_format::{Exchange, ThreadId};

    use super::*;

    #[test]
    fn a_rare_kind_keeps_its_place_among_many_slower_ones() {
        let (mut slow, mut random) = (SlowExchanges::default(), fastrand::Rng::with_seed(1));
        let mut add = |server: u32, start, duration| {
            let exchange = Exchange { server: server.to_string().into(), ..Exchange::default() };
            let kind = EventKind::Request(exchange.into());
            slow.add(&Event { thread: ThreadId::default(), start: Nanos(start), duration, kind });
        };
        add(99, 0, MIN_DURATION);
        (1..50_000).for_each(|start| add(random.u32(..40), start, MIN_DURATION + Nanos(random.u64(1..1 << 30))));
        assert_eq!(slow.events().count(), MAX_IN_ALL);
        assert!(slow.events().any(|event| event.duration == MIN_DURATION));
    }
}
