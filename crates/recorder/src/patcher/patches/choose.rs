//! Decides which functions of an image's new modules are patched, within its budget of pages.
//!
//! A module is patched whole if it fits. Otherwise it begins with only the functions that can block, have a role or
//! were asked for, and is later *widened* a few times to the functions that samples have found on the stacks.

use slowcall_format::ModuleId;
use slowcall_instrument::plan::PlannedFunction;
use tracing::debug;

use super::account::PageBudget;
use super::module::ImageModule;
use crate::options::selection::TraceChoice;

/// Whether the function's name has "lock" in it, other than in "block" or "clock", and a word for waiting.
fn seems_to_wait_for_a_lock(function: &PlannedFunction) -> bool {
    let name = function.symbol.as_deref().unwrap_or_default().to_lowercase().replace("block", "").replace("clock", "");
    name.contains("lock") && ["wait", "acquire", "sleep"].iter().any(|word| name.contains(word))
}

pub struct Chooser {
    /// The budget at the start, and what is left of it.
    initial: PageBudget,
    budget: PageBudget,
    /// The pages that no whole module may take, so that widening can.
    kept_for_widening: u64,
    program: ModuleId,
    /// The larger budget that applies if it lets the program be patched whole. None unless there is just one process.
    whole_program_pages: Option<u64>,
    /// Without samples there is no widening, so a module that doesn't fit is patched from its lowest address up.
    has_samples: bool,
}

impl Chooser {
    pub fn new(budget: PageBudget, program: ModuleId, whole_program_pages: Option<u64>, has_samples: bool) -> Self {
        Self { initial: budget, budget, kept_for_widening: 0, program, whole_program_pages, has_samples }
    }

    /// Returns how many more pages the functions that are not chosen would take.
    pub fn choose(mut self, modules: &mut [ImageModule]) -> u64 {
        modules.iter_mut().for_each(|module| self.reserve_essentials(module));
        // The program comes first, and then the cheapest libraries, so that as many as possible are whole.
        modules.sort_by_cached_key(|module| (module.binary().id != self.program, module.missing_pages()));
        if modules.iter().map(ImageModule::missing_pages).sum::<u64>() > self.budget.left {
            self.kept_for_widening = self.initial.left / 8;
        }
        let mut missing_pages = 0;
        for module in modules {
            self.reserve_rest(module);
            module.choose_reserved();
            missing_pages += module.missing_pages();
            debug!(
                "{}: patching {} functions on {} pages; {} more don't fit the memory budget",
                module.binary().name,
                module.chosen().len(),
                module.pages(),
                module.unpatched().len()
            );
        }
        missing_pages
    }

    /// Reserves the functions that tracing can't do without, whatever they cost, and those that the user named if there
    /// is room. Both may exceed `--memory`.
    fn reserve_essentials(&mut self, module: &mut ImageModule) {
        let (binary, before, mut unlimited) = (module.binary().clone(), module.pages(), u64::MAX);
        for index in module.unpatched().to_vec() {
            let function = &binary.functions[index as usize];
            let is_main = function.symbol.as_deref() == Some("main");
            if function.role.is_some()
                || function.wait.is_some()
                || binary.actions.has_any_for(index as usize)
                || binary.runtimes.hook(index as usize).is_some()
                || is_main
            {
                module.reserve(index, &mut unlimited);
            } else if binary.choices[index as usize] == TraceChoice::Named {
                module.reserve(index, &mut self.budget.in_room);
            }
        }
        self.budget.left = self.budget.left.saturating_sub(module.pages() - before);
    }

    /// Reserves the rest of a module, unless that is better left to widening.
    fn reserve_rest(&mut self, module: &mut ImageModule) {
        let (cost, is_program) = (module.missing_pages(), module.binary().id == self.program);
        let gets_larger_budget = is_program && self.fits_larger_budget(cost);
        if gets_larger_budget {
            self.budget.left = self.budget.left.max(cost);
        }
        if gets_larger_budget || cost + self.kept_for_widening <= self.budget.left || !self.has_samples {
            module.reserve_all(|_| true, &mut self.budget.left);
        } else if is_program {
            // Widening is how the program itself gets traced, so it is left most of the pages.
            self.kept_for_widening = self.initial.left / 8 * 7;
            // The functions that wait for locks seldom run for long enough to be sampled, and they tell a wait for a
            // lock from one for work. They may take a third of what is left.
            let mut third = self.budget.left / 3;
            self.budget.left -= third;
            module.reserve_all(seems_to_wait_for_a_lock, &mut third);
            self.budget.left += third;
        }
    }

    fn fits_larger_budget(&self, cost: u64) -> bool {
        let Some(pages) = self.whole_program_pages.filter(|_| !self.initial.is_limited_by_room()) else { return false };
        cost <= pages.saturating_sub(self.initial.left - self.budget.left).min(self.budget.in_room)
    }
}
