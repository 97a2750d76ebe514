//! Which modules and functions are traced.

use slowcall_format::base::pattern::{Pattern, matches_module};
use slowcall_instrument::plan::PlanScope;
use slowcall_instrument::plan::PlannedFunction;
use wildmatch::WildMatch;

use super::rule::Rule;
use crate::probes::ProbeSpecs;

/// The parts of the C runtime that make system calls for a program, or load its libraries.
const C_RUNTIME: [&str; 9] =
    ["libc", "libc-2", "libpthread", "libpthread-2", "librt", "librt-2", "ld-linux-x86-64", "ld-2", "ld-musl-x86_64"];
/// The other runtime libraries, of which nothing is traced by default.
const OTHER_RUNTIMES: [&str; 13] = [
    "libm",
    "libm-2",
    "libmvec",
    "libmvec-2",
    "libdl",
    "libdl-2",
    "libutil",
    "libutil-2",
    "libgcc_s",
    "libstdc++",
    "libc++",
    "libc++abi",
    "libunwind",
];

#[derive(Clone, Default)]
pub struct Selection {
    pub only: Vec<Pattern>,
    pub skip: Vec<Pattern>,
    pub rules: Vec<Rule>,
    pub probe_specs: ProbeSpecs,
    /// The runtime libraries to trace whole.
    pub libraries: Vec<WildMatch>,
    /// Whether nothing is to be patched, so that the binaries need their names and no plans.
    pub is_read_only: bool,
}

/// Whether a function is traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceChoice {
    No,
    Yes,
    /// The user named the function, so it is traced and never retired.
    Named,
}

impl Selection {
    /// Whether a module is a runtime library that the user hasn't asked to trace whole.
    pub fn is_runtime(&self, module: &str) -> bool {
        let stem = module.split('.').next().unwrap_or_default();
        let is_listed = C_RUNTIME.iter().chain(&OTHER_RUNTIMES).any(|name| *name == stem) && module.contains(".so");
        is_listed && !self.libraries.iter().any(|glob| matches_module(glob, module))
    }

    /// Which of a module's functions to plan. None if it needs no plan.
    pub fn scope(&self, module: &str) -> Option<PlanScope> {
        if !self.is_runtime(module) || self.named().any(Pattern::is_specific) {
            return Some(PlanScope::All);
        }
        C_RUNTIME.contains(&module.split('.').next()?).then_some(PlanScope::Waits)
    }

    /// The patterns by which the user has named functions. A rule on `*` doesn't count, since it would leave the
    /// governor nothing to retire.
    fn named(&self) -> impl Iterator<Item = &Pattern> {
        self.only.iter().chain(self.probe_specs.functions()).chain(
            self.rules
                .iter()
                .filter(|rule| rule.latency().is_none())
                .map(|rule| &rule.pattern)
                .filter(|pattern| !pattern.matches_all()),
        )
    }

    fn has_patterns(&self) -> bool {
        self.named().next().is_some() || !self.skip.is_empty()
    }

    pub fn choose(&self, module: &str, function: &PlannedFunction) -> TraceChoice {
        // The loader is patched only for the sake of its gate.
        let is_loader = ["ld-linux", "ld-2"].iter().any(|start| module.starts_with(start));
        let is_default = (function.wait.is_some() && !is_loader) || !self.is_runtime(module);
        let name = if self.has_patterns() { function.name(module) } else { String::new() };
        self.choose_named(module, &name, is_default)
    }

    /// Chooses by the function's name. `is_default` is whether the function is traced when no option mentions it.
    pub fn choose_named(&self, module: &str, name: &str, is_default: bool) -> TraceChoice {
        match () {
            () if self.skip.iter().any(|pattern| pattern.matches(name, module)) => TraceChoice::No,
            () if self
                .named()
                .any(|pattern| (is_default || pattern.is_specific()) && pattern.matches(name, module)) =>
            {
                TraceChoice::Named
            }
            () if is_default && self.only.is_empty() => TraceChoice::Yes,
            () => TraceChoice::No,
        }
    }
}
