//! Turns the probe specs into actions for one module's stubs.

use std::collections::{BTreeMap, BTreeSet};

use slowcall_format::FunctionId;
use slowcall_format::base::address::FileAddress;
use slowcall_instrument::arch::x86_64::planner::results;
use slowcall_instrument::ebpf::{Attachment, Helper};
use slowcall_instrument::elf::debug::{DwarfLocator, parameters};
use slowcall_instrument::elf::usdt::Tracepoint;
use slowcall_instrument::elf::{ElfFile, Segment, names};
use slowcall_instrument::operand::{Operand, OperandSource, OperandType};
use slowcall_instrument::plan::{PatchMethod, Plan, PlannedFunction, tracepoint_host};
use slowcall_instrument::probe::{ActionKind, AttachPoint, ProbeAction};
use tracing::warn;

use super::operands::{Callee, CaptureOperands};
use crate::options::selection::{Selection, TraceChoice};
use crate::probes::marks::{self, Mark};
use crate::probes::schema::{EventSchema, EventSchemas};
use crate::probes::spec::Capture;
use crate::probes::{ProbeSpecs, program_label};

/// This much of a function is searched for the first use of an argument.
const FIRST_CODE_BYTES: u64 = 128;

/// The parts of a planned module that actions are made from. Its spans get added to `functions` and `choices`.
pub struct ModuleParts<'a> {
    pub name: &'a str,
    pub first: FunctionId,
    pub functions: &'a mut Vec<PlannedFunction>,
    pub choices: &'a mut Vec<TraceChoice>,
    pub segments: &'a [Segment],
    pub elf: &'a ElfFile,
    pub is_go: bool,
    /// The file that has its DWARF, if any has.
    pub dwarf: Option<(&'a ElfFile, &'a DwarfLocator)>,
}

/// Whether a probe spec can be met for one function or tracepoint that it names.
pub struct SpecOutcome {
    /// The probe spec, as the user wrote it.
    pub spec: String,
    /// Why it can't be met. None if it can.
    pub failure: Option<String>,
}

#[derive(Default)]
pub struct ProbeActions {
    /// Sorted by the index of the function that each is in.
    pub all: Vec<ProbeAction>,
    /// The USDT semaphores to raise.
    pub semaphores: Vec<FileAddress>,
    /// The module's functions from this index on are spans.
    pub first_span: usize,
    /// Whether any action reads the process's memory through a pointer.
    pub reads_memory: bool,
    pub outcomes: Vec<SpecOutcome>,
    /// The names of all the module's tracepoints and marks.
    pub tracepoints: Vec<String>,
}

/// A function that some probe spec names.
struct MatchedFunction<'a> {
    index: usize,
    function: &'a PlannedFunction,
    name: String,
}

/// How a `--capture` has fared with the functions that have one name, of which the optimiser may have made copies.
#[derive(Default)]
struct CopyOutcomes {
    is_met_for_any: bool,
    first_failure: Option<String>,
}

impl ProbeActions {
    /// Whether a probe spec or the selection of marks asks for the tracepoint, which then needs a window.
    pub fn wants(selection: &Selection, module: &str, tracepoint: &Tracepoint) -> bool {
        is_selected_mark(selection, module, tracepoint)
            || selection
                .probe_specs
                .all()
                .any(|(_, pattern, is_tracepoint)| is_tracepoint && pattern.matches(&tracepoint.full_name(), module))
    }

    pub fn new(
        selection: &Selection,
        mut module: ModuleParts<'_>,
        tracepoints: &[Tracepoint],
        schemas: &mut EventSchemas,
    ) -> Self {
        let mut actions = Self { first_span: module.functions.len(), ..Self::default() };
        actions.tracepoints = tracepoints.iter().map(marks::name).collect();
        actions.add_for_functions(&selection.probe_specs, &module, schemas);
        for tracepoint in tracepoints.iter().filter(|tracepoint| Self::wants(selection, module.name, tracepoint)) {
            actions.add_for_tracepoint(selection, &mut module, tracepoint, schemas);
        }
        actions.all.sort_by_key(|action| action.function.0);
        actions.semaphores.sort_unstable();
        actions.semaphores.dedup();
        actions
    }

    /// Whether the function with this index has an action, and so must keep its stubs.
    pub fn has_any_for(&self, index: usize) -> bool {
        self.count_for(index) > 0
    }

    /// How many actions the function with this index has.
    pub fn count_for(&self, index: usize) -> usize {
        let first = self.all.partition_point(|action| action.function.0 < index as u32);
        self.all[first..].iter().take_while(|action| action.function.0 == index as u32).count()
    }

    fn add_for_functions(&mut self, probe_specs: &ProbeSpecs, module: &ModuleParts<'_>, schemas: &mut EventSchemas) {
        let matched = module.matched_functions(probe_specs);
        let is_copy = |function: &PlannedFunction| function.symbol.as_deref().is_some_and(names::is_clone);
        let captured = matched.iter().filter(|_| !probe_specs.captures.is_empty());
        let captured = captured.map(|matched| (matched.function.address, is_copy(matched.function)));
        let items = probe_specs.captures.iter().flat_map(|capture| &capture.arguments);
        let fields = Vec::from_iter(items.filter(|item| item.root().is_some()).map(|item| item.name.as_str()));
        let signatures = module
            .dwarf
            .map(|(file, locator)| parameters::read(file, locator, &captured.collect(), &fields))
            .unwrap_or_default();
        let needs_results = probe_specs.captures.iter().any(|capture| capture.result.is_some());
        let changed = signatures.iter().filter(|(_, it)| needs_results && it.as_ref().is_ok_and(|it| it.is_changed));
        let changed = BTreeSet::from_iter(changed.map(|(&address, _)| address));
        let with_result = results::functions_keeping_result(module.elf, module.segments, &changed);

        // By probe spec and function name.
        let mut copies: BTreeMap<(String, String), CopyOutcomes> = BTreeMap::new();
        for matched in &matched {
            let (name, address) = (&matched.name, matched.function.address);
            let why_untraced = module.why_untraced(matched);
            // A wildcard doesn't reach the runtime's functions or the skipped ones, and needn't say so of each.
            if why_untraced.is_some()
                && !probe_specs.functions().any(|pattern| pattern.is_specific() && pattern.matches(name, module.name))
            {
                continue;
            }
            let code = &module.elf.bytes_at(module.segments, address, FIRST_CODE_BYTES).unwrap_or_default();
            let callee = Callee {
                name,
                signature: signatures.get(&address),
                keeps_result: with_result.contains(&address),
                code,
            };
            let captures = probe_specs.captures.iter().filter(|capture| capture.pattern.matches(name, module.name));
            for (rank, capture) in captures.enumerate() {
                // A call has one slot for values, so the first probe spec that names its function gets it.
                let taken =
                    (rank > 0).then(|| format!("an earlier --capture names {name} too; list all its values in one"));
                let operands = why_untraced.clone().or(taken).map_or_else(|| resolve(&callee, matched, capture), Err);
                let failure = operands.as_ref().err().cloned();
                self.outcomes.push(SpecOutcome { spec: capture.to_string(), failure: failure.clone() });
                if capture.pattern.is_specific() {
                    let outcomes = copies.entry((capture.to_string(), name.clone())).or_default();
                    outcomes.is_met_for_any |= failure.is_none();
                    outcomes.first_failure = outcomes.first_failure.take().or(failure);
                }
                if let Ok(operands) = operands {
                    self.add_capture(module, matched, operands, schemas);
                }
            }
            self.add_programs(probe_specs, module, matched);
        }
        for ((spec, name), outcomes) in copies {
            if let CopyOutcomes { is_met_for_any: true, first_failure: Some(why) } = outcomes {
                warn!("{spec}: one of the functions named {name} has no values: {why}");
            }
        }
    }

    fn add_capture(
        &mut self,
        module: &ModuleParts<'_>,
        matched: &MatchedFunction<'_>,
        CaptureOperands { arguments: named, result }: CaptureOperands,
        schemas: &mut EventSchemas,
    ) {
        let arguments = Vec::from_iter(named.iter().map(|&(_, operand)| operand));
        let returns_text = result.is_some_and(OperandType::is_text);
        self.reads_memory |= returns_text || arguments.iter().any(reads_memory);
        let function = FunctionId(module.first.0 + matched.index as u32);
        let channel = schemas.add(EventSchema::Capture { function, arguments: named, result });
        self.all.push(matched.action(AttachPoint::Entered, ActionKind::Capture { channel, arguments, returns_text }));
    }

    /// Adds the eBPF programs that attach to the function's entry or its returns.
    fn add_programs(&mut self, probe_specs: &ProbeSpecs, module: &ModuleParts<'_>, matched: &MatchedFunction<'_>) {
        let programs = probe_specs.programs().enumerate();
        for (number, program) in programs.filter(|(_, program)| program.pattern.matches(&matched.name, module.name)) {
            let point = match program.attachment {
                Attachment::Entry => AttachPoint::Entry,
                Attachment::Return => AttachPoint::Return,
                Attachment::Tracepoint => continue,
            };
            let arguments = (0..6).filter(|_| point == AttachPoint::Entry).map(OperandSource::argument);
            let failure = module
                .why_untraced(matched)
                .or_else(|| matched.why_unreadable(arguments, point == AttachPoint::Return));
            if failure.is_none() {
                self.reads_memory |= program.code.helpers().any(Helper::reads);
                self.all.push(matched.action(point, ActionKind::Bpf { program: number, arguments: Vec::new() }));
            }
            self.outcomes.push(SpecOutcome { spec: program_label(program), failure });
        }
    }

    fn add_for_tracepoint(
        &mut self,
        selection: &Selection,
        module: &mut ModuleParts<'_>,
        tracepoint: &Tracepoint,
        schemas: &mut EventSchemas,
    ) {
        let (probe_specs, full_name, name) = (&selection.probe_specs, tracepoint.full_name(), marks::name(tracepoint));
        let asked: Vec<_> =
            probe_specs.tracepoints.iter().filter(|usdt| usdt.pattern.matches(&full_name, module.name)).collect();
        let programs =
            probe_specs.programs().enumerate().filter(|(_, program)| program.attachment == Attachment::Tracepoint);
        let programs: Vec<_> =
            programs.filter(|(_, program)| program.pattern.matches(&full_name, module.name)).collect();
        let is_selected_mark = is_selected_mark(selection, module.name, tracepoint);
        let host = tracepoint_host(&module.functions[..self.first_span], tracepoint.address);
        let failure = host.err().map(|skip| {
            format!("{full_name} at {:#x} in {} can't be traced: {skip}", tracepoint.address.0, module.name)
        });
        let labels =
            asked.iter().map(ToString::to_string).chain(programs.iter().map(|(_, program)| program_label(program)));
        self.outcomes.extend(
            labels
                .chain(is_selected_mark.then(|| "a mark".into()))
                .map(|spec| SpecOutcome { spec, failure: failure.clone() }),
        );
        let Ok(host) = host else { return };

        let mut actions = Vec::new();
        match Mark::of(tracepoint) {
            _ if !is_selected_mark && asked.is_empty() => {}
            Some(Mark::Begin(_, start)) => actions.push(ActionKind::BeginSpan(start)),
            Some(Mark::End(_, start)) => {
                actions.push(ActionKind::EndSpan { start, span: module.add_span(&name, tracepoint.address) })
            }
            _ => {
                let mut arguments = marks::arguments(tracepoint);
                for (number, kind) in
                    asked.iter().flat_map(|usdt| &usdt.arguments).filter_map(|item| item.number().zip(item.kind))
                {
                    arguments.iter_mut().skip(number).take(1).for_each(|argument| argument.kind = kind);
                }
                self.reads_memory |= arguments.iter().any(reads_memory);
                actions.push(ActionKind::Hit {
                    channel: schemas.add(EventSchema::Hit { name: name.into(), arguments: arguments.clone() }),
                    arguments,
                });
            }
        }
        for (number, program) in programs {
            self.reads_memory |= program.code.helpers().any(Helper::reads);
            actions.push(ActionKind::Bpf { program: number, arguments: tracepoint.arguments.clone() });
        }
        let (function, point) =
            ((host as u32, module.functions[host].address), AttachPoint::Tracepoint(tracepoint.address));
        self.all.extend(actions.into_iter().map(|action| ProbeAction { function, point, action }));
        let is_data = |semaphore: &FileAddress| {
            module.segments.iter().any(|segment| segment.writable && segment.range.contains(&(*semaphore + 1)))
        };
        self.semaphores.extend(tracepoint.semaphore.filter(is_data));
    }
}

impl ModuleParts<'_> {
    fn matched_functions(&self, probe_specs: &ProbeSpecs) -> Vec<MatchedFunction<'_>> {
        if probe_specs.functions().next().is_none() {
            return Vec::new();
        }
        let all = self.functions.iter().enumerate();
        let all = all.map(|(index, function)| MatchedFunction { index, function, name: function.name(self.name) });
        all.filter(|one| probe_specs.functions().any(|pattern| pattern.matches(&one.name, self.name))).collect()
    }

    /// None if the function is traced.
    fn why_untraced(&self, MatchedFunction { index, function, name }: &MatchedFunction<'_>) -> Option<String> {
        match (&function.plan, self.choices[*index]) {
            (Err(skip), _) => Some(format!("{name} can't be traced: {skip}")),
            _ if self.is_go => Some(format!("{name} is written in Go, whose functions get no custom probes")),
            (_, TraceChoice::No) => Some(format!("{name} in {} is not traced; see --skip and --lib", self.name)),
            _ => None,
        }
    }

    /// Adds a function that stands for one end mark of a span, and returns its index. All the end marks of a span have
    /// its name, and so are reported together.
    fn add_span(&mut self, name: &str, address: FileAddress) -> u32 {
        let plan = Plan {
            method: PatchMethod::Patch,
            start: address,
            windows: [].into(),
            sites: [].into(),
            labels: [].into(),
        };
        self.functions.push(PlannedFunction {
            address,
            symbol: Some(name.into()),
            instructions: 0,
            wait: None,
            argument: None,
            socket_op: None,
            role: None,
            plan: Ok(plan),
            guard: None,
        });
        self.choices.push(TraceChoice::Named);
        self.functions.len() as u32 - 1
    }
}

impl MatchedFunction<'_> {
    fn action(&self, point: AttachPoint, action: ActionKind) -> ProbeAction {
        ProbeAction { function: (self.index as u32, self.function.address), point, action }
    }

    /// Why the function's probes can't read these arguments, or its result. None if they can.
    fn why_unreadable(&self, mut arguments: impl Iterator<Item = OperandSource>, needs_result: bool) -> Option<String> {
        let (name, plan) = (&self.name, self.function.plan.as_ref().ok()?);
        if arguments.any(|source| plan.changed_before_entry().contains_source(source)) {
            return Some(format!("{name} overwrites an argument before the first instruction that can be probed"));
        }
        (needs_result && !plan.has_result_at_returns())
            .then(|| format!("{name} sets its result after the last instruction that can be probed"))
    }
}

/// Finds the values that a `--capture` names, and checks that the function's probes can read them.
fn resolve(callee: &Callee<'_>, matched: &MatchedFunction<'_>, capture: &Capture) -> Result<CaptureOperands, String> {
    let operands = callee.resolve(capture)?;
    let sources = operands.arguments.iter().map(|(_, operand)| operand.source);
    matched.why_unreadable(sources, operands.result.is_some()).map_or(Ok(operands), Err)
}

/// Whether the tracepoint is a mark that is to be traced. Marks are selected as functions are, except that `--only`
/// doesn't leave out the marks that set a request's id.
fn is_selected_mark(selection: &Selection, module: &str, tracepoint: &Tracepoint) -> bool {
    match (Mark::of(tracepoint), marks::name(tracepoint)) {
        (None, _) => false,
        (Some(Mark::Request(_)), name) => !selection.skip.iter().any(|pattern| pattern.matches(&name, module)),
        (Some(_), name) => selection.choose_named(module, &name, true) != TraceChoice::No,
    }
}

fn reads_memory(operand: &Operand) -> bool {
    operand.kind.is_text() || operand.source.is_fallible()
}
