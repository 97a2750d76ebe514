//! Reads a binary and plans its functions. This is the slow part of loading one, and needs nothing of the recorder.

mod cache;
mod cache_folder;

use std::ops::Range;

use serde::{Deserialize, Serialize};
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::text::grouped;
use slowcall_format::base::units::Bytes;
use slowcall_instrument::abi::go_runtime::GoLayout;
use slowcall_instrument::arch::x86_64::planner;
use slowcall_instrument::arch::x86_64::planner::go::{self, GoPlans, GoRefusal};
use slowcall_instrument::elf::debug::FunctionSymbols;
use slowcall_instrument::elf::{Contents, ElfFile, Import, LoadLayout, Segment, Sizes, Unsupported};
use slowcall_instrument::plan::{PlanScope, PlannedFunction, Plans};
use tracing::debug;

use cache::CacheEntry;

/// Planning stops short of taking slowcall past this, which leaves it room below 1 GiB for its other work.
pub const MAX_PLANNING_MEMORY: Bytes = Bytes(768 << 20);

#[derive(Clone, Copy)]
pub struct PlanRequest<'a> {
    pub elf: &'a ElfFile,
    /// The separate file with the binary's debug information.
    pub debug: Option<&'a ElfFile>,
    /// None if no function is to be planned.
    pub scope: Option<PlanScope>,
    /// The tracepoints that need windows.
    pub tracepoints: &'a [FileAddress],
    /// How much more memory the recorder may take for this.
    pub room: Bytes,
}

#[derive(Serialize, Deserialize)]
pub struct ModulePlan {
    pub segments: Vec<Segment>,
    pub extent: Range<FileAddress>,
    pub code: Range<FileAddress>,
    pub functions: Vec<PlannedFunction>,
    pub imports: Vec<Import>,
    /// The exported symbols that stand for planned functions.
    pub exports: Vec<(FileAddress, Box<str>)>,
    /// The functions of other binaries that it calls where a thread can be cancelled asynchronously.
    pub cancellable_imports: Vec<Box<str>>,
    /// Why the binary was planned only in part, as the rest of a sentence that starts with its name.
    pub shortfall: Option<String>,
    /// Set for a Go program that is patched.
    pub go: Option<GoLayout>,
}

impl ModulePlan {
    /// It has the binary's symbols, by which a runtime is known, and skips them all.
    pub fn names_only(elf: &ElfFile) -> Result<Self, Unsupported> {
        let symbols = FunctionSymbols::read(elf).into_functions();
        let functions = symbols.map(|symbol| PlannedFunction::unplanned(symbol.address, symbol.name)).collect();
        Ok(Self { functions, ..Self::without_functions(elf, None)? })
    }

    fn without_functions(elf: &ElfFile, shortfall: Option<String>) -> Result<Self, Unsupported> {
        let LoadLayout { segments, extent } = LoadLayout::read(elf)?;
        let (code, functions, imports, exports, cancellable_imports) = Default::default();
        Ok(Self { segments, extent, code, functions, imports, exports, cancellable_imports, shortfall, go: None })
    }
}

/// Takes the plan from the user's cache if that has it. Otherwise it plans the binary, and stores the plan there.
pub fn plan(request: PlanRequest<'_>) -> Result<ModulePlan, Unsupported> {
    let PlanRequest { elf, debug, scope, tracepoints, room } = request;
    let Some(scope) = scope else { return ModulePlan::without_functions(elf, None) };
    let sizes = Sizes::read(elf, debug)?;
    let entry = CacheEntry::of(request);
    if let Some(planned) = entry.as_ref().and_then(CacheEntry::read) {
        debug!("the cache has the plan");
        return Ok(planned);
    }
    debug!(
        "planning anew, since {}",
        if entry.is_some() { "the cache has no usable plan" } else { "there is no cache" }
    );

    if elf.is_go() {
        return plan_go(elf, room, entry);
    }
    let minimum = sizes.contents + planner::xrefs_size(&sizes);
    let Some(spare) = room.0.checked_sub(minimum) else {
        let [minimum, room] = [minimum.div_ceil(1 << 20), room.0 >> 20].map(grouped);
        let why =
            format!("is not traced: planning it takes {minimum} MiB of memory or more, and there is room for {room}");
        return ModulePlan::without_functions(elf, Some(why));
    };
    let planned = plan_within(Contents::read(elf, debug)?, scope, tracepoints, spare);
    if let Some(entry) = entry {
        entry.write(&planned);
    }
    Ok(planned)
}

fn plan_go(elf: &ElfFile, room: Bytes, entry: Option<CacheEntry<'_>>) -> Result<ModulePlan, Unsupported> {
    match go::plan(elf, room.0) {
        Ok(GoPlans { layout, code, functions }) => {
            let planned = ModulePlan { code, functions, go: Some(layout), ..ModulePlan::without_functions(elf, None)? };
            entry.inspect(|entry| entry.write(&planned));
            Ok(planned)
        }
        Err(GoRefusal::Unreadable(why)) => Err(why),
        Err(why) => ModulePlan::without_functions(elf, Some(format!("{why}, so it is only sampled, and not patched"))),
    }
}

fn plan_within(contents: Contents, scope: PlanScope, tracepoints: &[FileAddress], room: u64) -> ModulePlan {
    let Plans { functions, unplanned: left_out, cancellable_imports } =
        planner::plan(&contents, scope, tracepoints, room);
    let shortfall = (left_out > 0).then(|| {
        let [left_out, all] = [left_out, functions.len() + left_out].map(|count| grouped(count as u64));
        format!("is traced in part: there is too little memory to plan {left_out} of its {all} functions")
    });
    let code = contents.code_span();
    let Contents { segments, extent, imports, symbols, .. } = contents;
    let is_planned = |address| functions.binary_search_by_key(&address, |function| function.address).is_ok();
    let exported = symbols.into_iter().filter(|symbol| symbol.exported && is_planned(symbol.address));
    let mut exports = Vec::from_iter(exported.map(|symbol| (symbol.address, symbol.name)));
    exports.shrink_to_fit();
    ModulePlan { segments, extent, code, functions, imports, exports, cancellable_imports, shortfall, go: None }
}
