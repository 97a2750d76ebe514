//! Keeps track of the functions that the governor has made light, and of when each may be exact again.

use std::collections::HashMap;

use slowcall_format::FunctionId;
use slowcall_format::base::units::Nanos;

/// How long a function stays on a lower step the first time. Each later rest is four times the one before, so a function
/// that comes in bursts soon stays there.
const FIRST_REST: Nanos = Nanos(5_000_000_000);

/// The rest for a function that has been moved up so many times already.
pub fn rest_after(tries: u32) -> Nanos {
    Nanos(FIRST_REST.0.saturating_mul(4u64.saturating_pow(tries)))
}

#[derive(Default)]
pub struct LightFunctions {
    since: HashMap<FunctionId, Nanos>,
    /// How often each function has been made exact again.
    tries: HashMap<FunctionId, u32>,
}

impl LightFunctions {
    pub fn contains(&self, function: FunctionId) -> bool {
        self.since.contains_key(&function)
    }

    pub fn add(&mut self, function: FunctionId, now: Nanos) {
        self.since.insert(function, now);
    }

    pub fn remove(&mut self, function: FunctionId) {
        self.since.remove(&function);
    }

    pub fn make_exact(&mut self, function: FunctionId) {
        self.remove(function);
        *self.tries.entry(function).or_default() += 1;
    }

    pub fn rested(&self, now: Nanos) -> Vec<FunctionId> {
        let tries = |function| self.tries.get(function).copied().unwrap_or(0);
        let rested = self.since.iter().filter(|&(function, &since)| now - since >= rest_after(tries(function)));
        rested.map(|(&function, _)| function).collect()
    }
}
