//! Counts the exchanges in histograms.

use std::collections::HashSet;
use std::sync::Arc;

use foldhash::HashMap;
use slowcall_format::{CallStats, ExchangeStats, Summary};

use super::pairing::{PairedExchange, Side};

/// The most listeners and peers that are told apart. The rest share the name [`OTHER`].
const MAX_SERVERS: usize = 256;
const OTHER: &str = "other";
/// The name of a listener or a peer whose socket was closed before it could be looked up.
pub const UNKNOWN: &str = "unknown";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct StatsKey {
    side: Side,
    server: Arc<str>,
    verb: Option<&'static str>,
}

#[derive(Clone, Default)]
pub struct ExchangeTotals {
    /// In the order in which they were first counted.
    rows: Vec<(StatsKey, CallStats)>,
    row_by_key: HashMap<StatsKey, usize>,
    servers: HashSet<Arc<str>>,
    /// Whether records were lost, so that some exchanges are not counted.
    pub has_gaps: bool,
}

impl ExchangeTotals {
    /// The name under which this listener or peer is counted.
    pub fn server(&mut self, address: &str) -> Arc<str> {
        let name = if self.servers.len() < MAX_SERVERS || self.servers.contains(address) { address } else { OTHER };
        self.servers.get(name).cloned().unwrap_or_else(|| {
            let name: Arc<str> = name.into();
            self.servers.insert(Arc::clone(&name));
            name
        })
    }

    /// Counts an exchange, and returns the row that it went to. `last_row` is that of the connection's exchange before,
    /// which is likely to be the same.
    #[inline]
    pub fn count(
        &mut self,
        side: Side,
        server: &Arc<str>,
        exchange: &PairedExchange,
        last_row: Option<usize>,
    ) -> usize {
        let is_same =
            |key: &StatsKey| key.side == side && Arc::ptr_eq(&key.server, server) && key.verb == exchange.verb;
        let row = last_row.filter(|&row| is_same(&self.rows[row].0)).unwrap_or_else(|| {
            let key = StatsKey { side, server: Arc::clone(server), verb: exchange.verb };
            *self.row_by_key.entry(key).or_insert_with_key(|key| {
                self.rows.push((key.clone(), CallStats::default()));
                self.rows.len() - 1
            })
        });
        let (_, stats) = &mut self.rows[row];
        match exchange.ended_by() {
            Some(_) => stats.add(exchange.time().duration()),
            None => stats.open += 1,
        }
        row
    }

    /// The statistics so far of the exchanges that are like this one.
    pub fn like(&self, side: Side, server: &Arc<str>, exchange: &PairedExchange) -> Option<&CallStats> {
        let row = self.row_by_key.get(&StatsKey { side, server: Arc::clone(server), verb: exchange.verb })?;
        Some(&self.rows[*row].1)
    }

    /// All the requests that the program has served, in one histogram.
    pub fn all_requests(&self) -> CallStats {
        let mut all = CallStats::default();
        self.rows.iter().filter(|(key, _)| key.side == Side::Server).for_each(|(_, stats)| all.merge(stats));
        all
    }

    pub fn add_to(self, summary: &mut Summary) {
        let mut all = self.rows;
        all.sort_by(|(one, _), (other, _)| one.cmp(other));
        for (StatsKey { side, server, verb }, stats) in all {
            let list = if side == Side::Server { &mut summary.requests } else { &mut summary.dependencies };
            let stats = CallStats { has_gaps: self.has_gaps, ..stats };
            list.push(ExchangeStats { server: server.to_string(), label: verb.map(Into::into), stats });
        }
    }
}
