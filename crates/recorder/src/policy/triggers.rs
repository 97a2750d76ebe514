//! Decides, from the rules and the live histograms, how long each function's calls may take.

use std::collections::{BTreeMap, HashMap};

use slowcall_format::FunctionId;
use slowcall_format::base::histogram::Histogram;
use slowcall_format::base::latency::KernelLatency;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::Nanos;

use crate::binaries::registry::{Binary, BinaryRegistry, NamedFunction};
use crate::image::StatsByFunction;
use crate::options::rule::{Limit, Rule};
use crate::options::selection::TraceChoice;

/// An `async fn` itself only fills in its future, which takes no more instructions than this.
const MAX_ASYNC_SHELL: u32 = 16;
/// What rustc adds to a function's name for a closure in it, and for the body of an `async fn`.
const CLOSURE_SUFFIXES: [&str; 2] = ["::{{closure}}", "::{closure#0}"];

/// How many of the functions that a rule matches are named.
const MATCHES_SHOWN: usize = 4;

/// The duration above which a call fires a rule.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RuleLimit {
    duration: Nanos,
    /// The rule's index in `Triggers::rules`.
    rule: usize,
}

struct WatchedFunction {
    /// The indexes of the rules that name the function.
    rules: Vec<usize>,
    /// The lowest of those rules' limits. None while they are all percentiles that the histogram can't give yet.
    limit: Option<RuleLimit>,
}

#[derive(Default)]
pub struct Triggers {
    rules: Vec<Rule>,
    watched: BTreeMap<FunctionId, WatchedFunction>,
    /// A call must be slower than this to be worth a snapshot, whatever its rule says.
    floor: Nanos,
    /// The floors that some functions have in place of `floor`.
    function_floors: HashMap<FunctionId, Nanos>,
}

fn lowest_limit(all: &[Rule], rules: &[usize], calls: &Histogram) -> Option<RuleLimit> {
    rules.iter().filter_map(|&rule| Some(RuleLimit { duration: all[rule].limit.resolve(calls)?, rule })).min()
}

impl Triggers {
    pub fn new(rules: Vec<Rule>) -> Self {
        let mut triggers = Self { rules, ..Self::default() };
        KernelLatency::ALL
            .into_iter()
            .for_each(|latency| triggers.watch(FunctionId::of(latency), |rule| rule.latency() == Some(latency)));
        triggers
    }

    /// To be called if requests are followed. Until then, a rule on them can match only a function.
    pub fn watch_requests(&mut self) {
        self.watch(FunctionId::REQUEST, Rule::is_on_requests);
    }

    fn watch(&mut self, function: FunctionId, names_it: impl Fn(&Rule) -> bool) {
        let rules: Vec<usize> = (0..self.rules.len()).filter(|&rule| names_it(&self.rules[rule])).collect();
        if !rules.is_empty() {
            let limit = lowest_limit(&self.rules, &rules, &Histogram::default());
            self.watched.insert(function, WatchedFunction { rules, limit });
        }
    }

    /// Whether any rule is on a latency of the kernel, or on requests.
    pub fn has_latencies(&self) -> bool {
        self.rules.iter().any(|rule| rule.latency().is_some() || rule.is_on_requests())
    }

    /// Finds the functions that the rules name in a new binary.
    pub fn watch_functions_of(&mut self, binary: &Binary) {
        if self.rules.is_empty() {
            return;
        }
        for (index, function) in binary.functions.iter().enumerate().filter(|&(index, _)| binary.is_timed(index)) {
            let name = function.name(&binary.name);
            self.watch(binary.function_id(index), |rule| {
                rule.latency().is_none() && rule.pattern.matches(&name, &binary.name)
            });
        }
    }

    pub fn has_percentiles(&self) -> bool {
        self.rules.iter().any(|rule| matches!(rule.limit, Limit::Percentile(_)))
    }

    pub fn watches(&self, function: FunctionId) -> bool {
        self.watched.contains_key(&function)
    }

    /// Computes the limits anew from these histograms.
    pub fn update_limits(&mut self, all_stats: &StatsByFunction) {
        for (function, stats) in all_stats {
            if let Some(watch) = self.watched.get_mut(function) {
                watch.limit = lowest_limit(&self.rules, &watch.rules, &stats.histogram);
            }
        }
    }

    /// The duration that a call of the function must exceed to fire a rule.
    pub fn limit(&self, function: FunctionId) -> Option<Nanos> {
        let limit = self.watched.get(&function)?.limit?;
        Some(limit.duration.max(self.function_floors.get(&function).copied().unwrap_or(self.floor)))
    }

    /// The rule that a call of the function fires when it exceeds its limit.
    pub fn rule(&self, function: FunctionId) -> Option<&Rule> {
        Some(&self.rules[self.watched.get(&function)?.limit?.rule])
    }

    pub fn floor(&self) -> Nanos {
        self.floor
    }

    /// From now on, only a call that is slower than `floor` fires a rule.
    pub fn set_floor(&mut self, floor: Nanos) {
        self.floor = floor;
    }

    /// Raises one function's floor to `duration`. Returns false if it was as high already.
    pub fn raise_floor(&mut self, function: FunctionId, duration: Nanos) -> bool {
        let floor = self.function_floors.entry(function).or_default();
        let is_higher = duration > *floor;
        *floor = duration.max(*floor);
        is_higher
    }

    pub fn watched(&self) -> impl Iterator<Item = FunctionId> {
        self.watched.keys().copied()
    }

    /// The rules that name some functions, none of which has been called.
    pub fn silent_rules(&self, all_stats: &StatsByFunction) -> Vec<&Rule> {
        let mut is_silent = vec![None; self.rules.len()];
        for (function, watch) in &self.watched {
            let is_called = !function.is_real() || all_stats.get(function).is_some_and(|stats| stats.calls() > 0);
            watch.rules.iter().for_each(|&rule| *is_silent[rule].get_or_insert(true) &= !is_called);
        }
        self.rules
            .iter()
            .zip(is_silent)
            .filter(|&(_, is_silent)| is_silent == Some(true))
            .map(|(rule, _)| rule)
            .collect()
    }

    /// A message for each rule on functions, which says which it has matched.
    pub fn matches(&self, registry: &BinaryRegistry) -> Vec<String> {
        let describe = |(number, rule): (usize, &Rule)| {
            let own = self.watched.iter().filter(|(id, watch)| id.is_real() && watch.rules.contains(&number));
            let all = Vec::from_iter(own.map(|(&function, _)| function));
            let names = Vec::from_iter(all.iter().take(MATCHES_SHOWN).map(|&function| registry.name(function)));
            let (count, more) =
                (counted(all.len() as u64, "function"), if all.len() > names.len() { ", …" } else { "" });
            let is_telling = !all.is_empty() && !rule.pattern.matches_all();
            is_telling.then(|| format!("--when '{rule}' matches {count}: {}{more}", names.join(", ")))
        };
        self.rules.iter().enumerate().filter_map(describe).collect()
    }

    /// A message for each rule that names no traced function, which says why.
    pub fn unmatched_rules(&self, registry: &BinaryRegistry) -> Vec<String> {
        let has_function = |rule| self.watched.values().any(|watch| watch.rules.contains(&rule));
        let unmatched = self.rules.iter().enumerate().filter(|&(number, _)| !has_function(number));
        let why = |rule: &Rule| {
            let mut named = registry.functions().filter(|one| rule.pattern.matches(&one.name, &one.binary.name));
            match named.next() {
                Some(NamedFunction { name, binary, index }) => format!("{name} {}", why_untimed(binary, index)),
                None => rule.pattern.no_match(registry.functions().map(|function| function.name)),
            }
        };
        unmatched.map(|(_, rule)| format!("--when '{rule}': {}", why(rule))).collect()
    }

    /// A warning for each rule that seems to name an `async fn`. By its symbol, the body of one looks like a closure.
    pub fn async_fn_warnings(&self, registry: &BinaryRegistry) -> Vec<String> {
        let rules = || self.rules.iter().filter(|rule| rule.pattern.is_specific() && !rule.pattern.matches_all());
        let mut warnings = Vec::new();
        for NamedFunction { name, binary, .. } in registry.functions().take_while(|_| rules().next().is_some()) {
            let Some(outer) = CLOSURE_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)) else { continue };
            let names_it = |rule: &&Rule| [&*name, outer].iter().any(|name| rule.pattern.matches(name, &binary.name));
            let Some(rule) = rules().find(names_it) else { continue };
            let mut large = binary.functions.iter().filter(|function| function.instructions > MAX_ASYNC_SHELL);
            if !large.any(|function| function.name(&binary.name) == outer) {
                warnings.push(format!(
                    "--when '{rule}': {outer} looks like an async fn, whose body is {name}; \
                     that is timed one poll at a time, so time across an .await is not seen"
                ));
            }
        }
        warnings.dedup();
        warnings
    }
}

fn why_untimed(binary: &Binary, index: usize) -> String {
    match (&binary.functions[index].plan, binary.choices[index]) {
        (Err(skip), TraceChoice::Yes | TraceChoice::Named) => format!("can't be traced: {skip}"),
        _ => format!("in {} is not traced; see --only, --skip and --lib", binary.name),
    }
}
