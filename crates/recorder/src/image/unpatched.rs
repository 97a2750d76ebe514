//! Counts the samples in the functions that an image has left unpatched to save memory, and says when to widen.

use std::cmp::Reverse;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use slowcall_format::{ModuleId, StackFrame};

use crate::binaries::registry::Binary;

/// How many samples with an unpatched function on their stack lead to each widening. Each widening pauses the
/// processes, so there are few: the first comes soon, and the last is kept for a load that begins much later.
const SAMPLES_PER_WIDENING: [u32; 4] = [30, 200, 1500, 10_000];

/// A module is widened only if its functions were on one in this many of those stacks. Each patched module makes every
/// `fork` of the program dearer, and a stray sample says little.
const MIN_SHARE_DIVISOR: u32 = 50;
const MIN_SIGHTINGS: u32 = 3;

/// A module that is traced in part.
struct PartialModule {
    binary: Arc<Binary>,
    /// The indexes of its unpatched functions.
    unpatched: FixedBitSet,
}

/// The functions that one widening should patch, as far as they fit.
pub struct Widening {
    /// Each function's module and its index there, the most often sampled first.
    pub functions: Vec<(ModuleId, u32)>,
    pub is_last: bool,
}

#[derive(Default)]
pub struct UnpatchedSamples {
    modules: HashMap<ModuleId, PartialModule>,
    /// How often each unpatched function, given by its module and its index, was on a stack since the last widening.
    counts: HashMap<(ModuleId, u32), u32>,
    /// How many samples since the last widening had any unpatched function on their stack.
    samples: u32,
    /// How many widenings there have been.
    widenings: usize,
}

impl UnpatchedSamples {
    /// Sets which of a binary's functions are unpatched.
    pub fn set(&mut self, binary: &Arc<Binary>, indexes: &[u32]) {
        let unpatched = indexes.iter().map(|&index| index as usize).collect();
        self.modules.insert(binary.id, PartialModule { binary: binary.clone(), unpatched });
        self.modules.retain(|_, module| !module.unpatched.is_clear());
    }

    /// Counts one sample, and returns whether the time has come to widen.
    pub fn observe(&mut self, stack: &[StackFrame]) -> bool {
        let needed = SAMPLES_PER_WIDENING.get(self.widenings).filter(|_| !self.modules.is_empty());
        let Some(&needed) = needed else { return false };
        let mut has_unpatched = false;
        for frame in stack {
            let Some(PartialModule { binary, unpatched }) = self.modules.get(&frame.module) else { continue };
            let functions = &binary.functions[..binary.actions.first_span];
            let index = functions.partition_point(|function| function.address.0 <= frame.address).checked_sub(1);
            if let Some(index) = index.filter(|&index| unpatched.contains(index)) {
                *self.counts.entry((frame.module, index as u32)).or_default() += 1;
                has_unpatched = true;
            }
        }
        self.samples += u32::from(has_unpatched);
        has_unpatched && self.samples == needed
    }

    /// Ends the counting for this widening, and begins it for the next.
    pub fn take_widening(&mut self) -> Widening {
        let mut counts: Vec<_> = self.counts.drain().collect();
        let mut sightings = HashMap::<ModuleId, u32>::default();
        counts.iter().for_each(|&((module, _), count)| *sightings.entry(module).or_default() += count);
        counts.retain(|((module, _), _)| sightings[module] >= MIN_SIGHTINGS.max(self.samples / MIN_SHARE_DIVISOR));
        counts.sort_unstable_by_key(|&(function, count)| (Reverse(count), function));
        (self.samples, self.widenings) = (0, self.widenings + 1);
        Widening {
            functions: counts.into_iter().map(|(function, _)| function).collect(),
            is_last: self.widenings >= SAMPLES_PER_WIDENING.len(),
        }
    }
}
