//! The binaries that the traced processes have loaded. Each is planned once, however often it is
//! loaded, and its functions get their ids in the recording here.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use slowcall_format::base::address::{Bias, FileAddress, LiveAddress};
use slowcall_format::base::latency::KernelLatency;
use slowcall_format::base::log::LogError;
use slowcall_format::base::pattern::Pattern;
use slowcall_format::{FrameSymbol, FunctionId, MAX_FUNCTIONS, Module, ModuleId, Origin, StackFrame};
use slowcall_instrument::abi::go_runtime::GoLayout;
use slowcall_instrument::elf::debug::{DebugSearch, DwarfLocator};
use slowcall_instrument::elf::go::GoFunction;
use slowcall_instrument::elf::{ElfFile, Import, Segment, Unsupported, UnwindInfo, names};
use slowcall_instrument::plan::PlannedFunction;
use tracing::debug;

use super::plan_worker::{FileIdentity, PlanJob, PlanOutcome, PlannedBinary};
use super::planning::ModulePlan;
use super::probe_actions::{ModuleParts, ProbeActions};
use crate::arch::x86_64::code;
use crate::kernel::KernelSymbols;
use crate::options::selection::{Selection, TraceChoice};
use crate::probes::EventSchemas;
use crate::runtimes::frames::SourceFrames;
use crate::runtimes::{RuntimeProfile, go};

pub struct Binary {
    pub id: ModuleId,
    pub name: String,
    pub path: PathBuf,
    pub build_id: String,
    pub segments: Vec<Segment>,
    /// The addresses that all its segments span, and those that its code spans.
    pub extent: Range<FileAddress>,
    pub code: Range<FileAddress>,
    /// The functions' ids are consecutive, from `first` on.
    pub functions: Vec<PlannedFunction>,
    pub first: FunctionId,
    /// Whether the user wants each function traced.
    pub choices: Vec<TraceChoice>,
    pub actions: ProbeActions,
    /// What it has of the runtimes of other languages.
    pub runtimes: RuntimeProfile,
    pub imports: Vec<Import>,
    /// The functions of other modules that it calls where a thread can be cancelled asynchronously.
    pub cancellable_imports: Vec<Box<str>>,
    /// The names by which other modules can call its traced functions.
    pub exports: HashSet<Box<str>>,
    file: File,
    /// The separate file with its debug information.
    debug: Option<File>,
    /// Where its DWARF is. None if it has none.
    pub locator: Option<Arc<DwarfLocator>>,
    /// Whether source lines are looked up. Unless the user names one of its functions, they are not for the C runtime,
    /// whose line tables take longer to read than all the rest of a short recording.
    pub has_lines: bool,
    unwind_info: OnceLock<Option<UnwindInfo>>,
    /// Whether it can load a library or start another program.
    pub can_load_code: bool,
    /// Whether it may call `mlockall`.
    pub may_lock_memory: bool,
    /// Whether it is a part of the C or C++ runtime, of which only the functions that can block are traced.
    pub is_runtime: bool,
    /// Why it was planned only in part, as the rest of a sentence that starts with its name.
    pub shortfall: Option<String>,
    /// Whether it has Go's runtime in it, and that runtime's layout if the binary is patched.
    pub is_go: bool,
    pub go_layout: Option<GoLayout>,
}

impl Binary {
    pub fn function_id(&self, index: usize) -> FunctionId {
        FunctionId(self.first.0 + index as u32)
    }

    pub fn module(&self) -> Module {
        Module {
            id: self.id,
            name: self.name.clone(),
            path: self.path.to_string_lossy().into(),
            build_id: self.build_id.clone(),
            origin: if self.is_go { Origin::Managed } else { Origin::Native },
        }
    }

    pub fn code_size(&self) -> u64 {
        self.code.end - self.code.start
    }

    pub fn elf(&self) -> Option<ElfFile> {
        self.reopen(&self.file)
    }

    /// The separate file with the binary's debug information, if there is one.
    pub fn debug(&self) -> Option<ElfFile> {
        self.reopen(self.debug.as_ref()?)
    }

    fn reopen(&self, file: &File) -> Option<ElfFile> {
        let file = file.try_clone().or_log(format_args!("open a file of {} again", self.name))?;
        ElfFile::new(file).or_log(format_args!("read a file of {} again", self.name))
    }

    /// Whether another file of the same size has the same bytes.
    pub fn has_bytes_of(&self, other: &File) -> std::io::Result<bool> {
        const BLOCK: u64 = 1 << 18;
        let (size, mut blocks) = (self.file.metadata()?.len(), [Vec::new(), Vec::new()]);
        for offset in (0..size).step_by(BLOCK as usize) {
            for (file, block) in [&self.file, other].into_iter().zip(&mut blocks) {
                block.resize(BLOCK.min(size - offset) as usize, 0);
                file.read_exact_at(block, offset)?;
            }
            if blocks[0] != blocks[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The tables are read at the first call, which can be slow.
    pub fn unwind_info(&self) -> Option<&UnwindInfo> {
        self.unwind_info.get_or_init(|| Some(UnwindInfo::read(self.elf()?, self.debug().as_ref()))).as_ref()
    }

    pub fn go_function_at(&self, address: FileAddress) -> Option<GoFunction<'_>> {
        self.is_go.then(|| self.unwind_info()?.go_function_at(address))?
    }

    /// The `N` bytes of the file's code from this address on.
    pub fn code_at<const N: usize>(&self, address: FileAddress) -> Option<[u8; N]> {
        let segment = self.segments.iter().find(|segment| segment.executable && segment.range.contains(&address))?;
        let mut bytes = [0; N];
        let read = self.file.read_exact_at(&mut bytes, segment.offset + (address - segment.range.start));
        read.or_trace(format_args!("read the code of {}", self.name)).map(|()| bytes)
    }

    pub fn is_span(&self, index: usize) -> bool {
        index >= self.actions.first_span
    }

    pub fn is_timed(&self, index: usize) -> bool {
        self.choices[index] != TraceChoice::No && self.functions[index].plan.is_ok()
    }
}

/// A binary as one process has loaded it.
pub struct ProcessModule {
    pub binary: Arc<Binary>,
    pub bias: Bias,
}

impl ProcessModule {
    /// The addresses that the module spans in the process.
    pub fn extent(&self) -> Range<LiveAddress> {
        self.bias.live(self.binary.extent.start)..self.bias.live(self.binary.extent.end)
    }
}

pub struct NamedFunction<'a> {
    pub name: String,
    pub binary: &'a Binary,
    /// The function's index in `binary`.
    pub index: usize,
}

/// A probe spec or a rule that no binary so far can meet.
pub struct UnmetSpec {
    /// The message for the user.
    pub why: String,
    /// Whether a binary that is loaded later might meet it.
    pub may_be_met_later: bool,
}

pub enum Lookup {
    Known(LoadResult),
    /// The file is yet to be planned, and the job's outcome to be given to [`BinaryRegistry::add`].
    New(Box<PlanJob>),
}

/// A planned binary, or why a file can't be traced.
pub type LoadResult = Result<Arc<Binary>, Arc<Unsupported>>;

pub struct BinaryRegistry {
    selection: Selection,
    search: DebugSearch,
    known: HashMap<FileIdentity, LoadResult>,
    /// The latest copy of each binary's file. It is held open, so that no other file can get its identity.
    copies: HashMap<ModuleId, (FileIdentity, File)>,
    /// Indexed by module id.
    pub binaries: Vec<Arc<Binary>>,
    /// How many function ids have been given out.
    function_count: u32,
    kernel_symbols: Option<KernelSymbols>,
    schemas: EventSchemas,
    pub source_frames: SourceFrames,
}

impl BinaryRegistry {
    pub fn new(selection: Selection, search: DebugSearch) -> Self {
        Self {
            schemas: EventSchemas::new(selection.probe_specs.bpf.clone()),
            selection,
            search,
            known: HashMap::new(),
            copies: HashMap::new(),
            binaries: Vec::new(),
            function_count: 0,
            kernel_symbols: None,
            source_frames: SourceFrames::default(),
        }
    }

    pub fn set_kernel_symbols(&mut self, symbols: Option<KernelSymbols>) {
        self.kernel_symbols = symbols;
    }

    /// How to decode the messages of the binaries' custom probes.
    pub fn schemas(&self) -> &EventSchemas {
        &self.schemas
    }

    /// Whether the file has been planned, or has been found unsupported.
    pub fn knows(&self, file: &File) -> bool {
        FileIdentity::of(file)
            .or_log("identify a module's file")
            .is_some_and(|identity| self.known.contains_key(&identity))
    }

    /// `file` lies at `path` below `root`.
    pub fn look_up(&self, file: File, root: &Path, path: &Path) -> Lookup {
        let identity = match FileIdentity::of(&file) {
            Ok(identity) => identity,
            Err(error) => return Lookup::Known(Err(Unsupported::Unreadable(error).into())),
        };
        if let Some(known) = self.known.get(&identity) {
            return Lookup::Known(known.clone());
        }
        let (selection, search) = (self.selection.clone(), self.search.clone());
        Lookup::New(PlanJob { identity, file, root: root.into(), path: path.into(), selection, search }.into())
    }

    /// The binaries of which the job's file may be a copy.
    pub fn resembling(&self, job: &PlanJob) -> Vec<Arc<Binary>> {
        let at_path = self.binaries.iter().filter(|binary| binary.path == job.path);
        let identity = |binary: &Binary| FileIdentity::of(&binary.file).or_log("identify a module's file");
        // A file that has been rewritten since it was planned has an identity that is not known as its own.
        let is_as_planned =
            |binary: &Binary, identity| matches!(self.known.get(&identity), Some(Ok(it)) if it.id == binary.id);
        at_path
            .filter(|it| identity(it).is_some_and(|own| own.resembles(&job.identity) && is_as_planned(it, own)))
            .cloned()
            .collect()
    }

    /// Takes the job's file for this binary, whose bytes it has. So restarts add no binary, descriptor or function id.
    pub fn add_copy(&mut self, binary: &Arc<Binary>, job: PlanJob) {
        self.known.insert(job.identity, Ok(Arc::clone(binary)));
        if let Some((earlier, _)) = self.copies.insert(binary.id, (job.identity, job.file)) {
            self.known.remove(&earlier);
        }
    }

    /// Adds a binary that has been planned, and gives its functions their ids.
    pub fn add(&mut self, PlanOutcome { identity, result }: PlanOutcome) -> LoadResult {
        let loaded = result.and_then(|planned| self.assign_ids(planned)).map(Arc::new).map_err(Arc::new);
        if let Ok(binary) = &loaded {
            self.function_count += binary.functions.len() as u32;
            self.binaries.push(binary.clone());
            debug!(
                "{}: {} of {} functions are selected and can be timed",
                binary.name,
                (0..binary.functions.len()).filter(|&index| binary.is_timed(index)).count(),
                binary.functions.len()
            );
        }
        self.known.insert(identity, loaded.clone());
        loaded
    }

    fn assign_ids(&mut self, binary: PlannedBinary) -> Result<Binary, Unsupported> {
        let PlannedBinary {
            name,
            path,
            elf,
            debug,
            locator,
            planned,
            tracepoints,
            mut choices,
            runtimes,
            exports,
            can_load_code,
            may_lock_memory,
        } = binary;
        let ModulePlan { segments, extent, code, mut functions, imports, cancellable_imports, shortfall, go, .. } =
            planned;
        if self.function_count as usize + functions.len() + tracepoints.len() > MAX_FUNCTIONS as usize {
            return Err(Unsupported::TooManyFunctions);
        }
        let (is_runtime, is_go) = (self.selection.is_runtime(&name), elf.is_go());
        let has_lines = !is_runtime || choices.contains(&TraceChoice::Named);
        let (first, dwarf_file) = (FunctionId(self.function_count), debug.as_ref().unwrap_or(&elf));
        let module = ModuleParts {
            name: &name,
            first,
            functions: &mut functions,
            choices: &mut choices,
            segments: &segments,
            elf: &elf,
            is_go,
            dwarf: locator.as_ref().map(|locator| (dwarf_file, locator)),
        };
        Ok(Binary {
            actions: ProbeActions::new(&self.selection, module, &tracepoints, &mut self.schemas),
            id: ModuleId(self.binaries.len() as u32),
            name,
            path,
            build_id: elf.build_id(),
            segments,
            extent,
            code,
            functions,
            first,
            choices,
            runtimes,
            imports,
            cancellable_imports,
            exports,
            shortfall,
            is_runtime,
            is_go,
            go_layout: go,
            can_load_code,
            may_lock_memory,
            file: elf.into_file(),
            debug: debug.map(ElfFile::into_file),
            locator: locator.map(Arc::new),
            has_lines,
            unwind_info: OnceLock::new(),
        })
    }

    /// The binary that holds a function, and the function's index in it.
    pub fn locate(&self, function: FunctionId) -> Option<(&Arc<Binary>, usize)> {
        let binary = &self.binaries[self.binaries.partition_point(|binary| binary.first <= function).checked_sub(1)?];
        let index = (function.0 - binary.first.0) as usize;
        (index < binary.functions.len()).then_some((binary, index))
    }

    pub fn name(&self, function: FunctionId) -> String {
        let name = self.locate(function).map(|(binary, index)| binary.functions[index].name(&binary.name));
        let stands_for = if function == FunctionId::REQUEST {
            Some("a request")
        } else {
            function.latency().map(KernelLatency::name)
        };
        name.or_else(|| stands_for.map(Into::into)).unwrap_or_default()
    }

    /// Symbolizes a stack frame. That of a binary has no source lines yet. None for code of which nothing is known.
    pub fn symbolize(&self, frame: StackFrame) -> Option<FrameSymbol> {
        if let Some(symbol) = self.source_frames.symbolize(frame) {
            return Some(symbol);
        }
        let (binary, address) = (self.binaries.get(frame.module.0 as usize), FileAddress(frame.address));
        if let Some(function) = binary.and_then(|binary| binary.go_function_at(address)) {
            let (name, library) = (Some(function.name().into()), go::is_library(&function));
            return Some(FrameSymbol {
                frame,
                function: function.range.start.0,
                name,
                lines: Vec::new(),
                spins: false,
                library,
            });
        }
        let (function, name) = match frame.module {
            ModuleId::KERNEL => (frame.address, Some(self.kernel_symbols.as_ref()?.name(frame)?.into())),
            _ => {
                let (start, symbol) = binary?.unwind_info()?.function_at(address);
                (start.0, symbol.map(names::demangle))
            }
        };
        let around = FileAddress(frame.address.saturating_sub(code::PAUSE_CONTEXT));
        let spins = binary.and_then(|binary| binary.code_at(around));
        Some(FrameSymbol {
            frame,
            function,
            name,
            lines: Vec::new(),
            spins: spins.is_some_and(code::is_at_pause),
            library: false,
        })
    }

    /// Every function of every binary. Each name is demangled anew, so this is slow.
    pub fn functions(&self) -> impl Iterator<Item = NamedFunction<'_>> {
        self.binaries.iter().flat_map(|binary| {
            let functions = binary.functions.iter().enumerate();
            functions.map(move |(index, function)| NamedFunction { name: function.name(&binary.name), binary, index })
        })
    }

    /// The probe specs that no binary so far can meet.
    pub fn unmet_specs(&self) -> Vec<UnmetSpec> {
        let outcomes = || self.binaries.iter().flat_map(|binary| &binary.actions.outcomes);
        let is_met = |spec: &str| outcomes().any(|outcome| outcome.spec == spec && outcome.failure.is_none());
        let explain = |(spec, pattern, is_tracepoint): (String, &Pattern, bool)| {
            let failure = outcomes().find(|outcome| outcome.spec == spec).and_then(|outcome| outcome.failure.clone());
            let no_match = || match is_tracepoint {
                true => pattern
                    .no_match_among("tracepoint", self.binaries.iter().flat_map(|binary| &binary.actions.tracepoints)),
                false => pattern.no_match(self.functions().map(|function| function.name)),
            };
            UnmetSpec {
                may_be_met_later: failure.is_none(),
                why: format!("{spec}: {}", failure.unwrap_or_else(no_match)),
            }
        };
        self.selection.probe_specs.all().filter(|(spec, ..)| !is_met(spec)).map(explain).collect()
    }

    /// A message for each pattern of `--only` and `--skip` that matches no function and no mark in the binaries so far.
    pub fn unmatched_patterns(&self) -> Vec<String> {
        let patterns = self.selection.only.iter().chain(&self.selection.skip);
        let marks = || {
            self.binaries
                .iter()
                .flat_map(|binary| binary.actions.tracepoints.iter().map(|name| (name.clone(), &binary.name)))
        };
        let names = || self.functions().map(|function| (function.name, &function.binary.name)).chain(marks());
        let unmatched = patterns.filter(|pattern| !names().any(|(name, module)| pattern.matches(&name, module)));
        unmatched.map(|pattern| pattern.no_match(self.functions().map(|function| function.name))).collect()
    }
}
