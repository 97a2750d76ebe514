//! CPython 3.11 to 3.14, stripped or not.
//!
//! **Goal.** Show Python's own frames, who holds the GIL, and when the collector runs, without slowing the interpreter.
//!
//! **Method.** A call from Python to Python passes no native function, so there is nothing to patch. The recorder reads the
//! interpreter's structures from outside instead, starting from the exported `_PyRuntime`.
//!
//! ```text
//! _PyRuntime -> interpreter -> thread state -> frame -> frame -> ...
//!                    |              ^            '-> code object: name, file, table of lines
//!                    '-> the GIL ---' its holder
//! ```

mod code;
mod layout;
mod threads;

use slowcall_format::base::address::FileAddress;
use slowcall_instrument::elf::names::without_suffix;
use slowcall_instrument::elf::usdt::Tracepoint;
use slowcall_instrument::plan::tracepoint_host;

pub use code::CodeObject;
use layout::Layout;
pub use threads::{GilState, LiveInterpreter, RawFrame};

use super::memory::MemoryView;
use super::{Candidate, RuntimeHook, RuntimeProfile};

pub const LANGUAGE: &str = "Python";
pub const LOCK_NAME: &str = "the GIL";
const EVALUATOR: &str = "_PyEval_EvalFrameDefault";
/// The functions that do a whole collection, in one version or another.
const COLLECTORS: [&str; 2] = ["gc_collect_main", "_PyGC_Collect"];
/// Debian's build has no symbol for those, but has this tracepoint in the first.
const COLLECTION_BEGINS: &str = "python:gc__start";
/// The table of offsets at the start of `_PyRuntime` is shorter than this.
const MAX_TABLE: u64 = 4096;

/// An interpreter in a binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interpreter {
    /// The address of `_PyRuntime`.
    pub runtime: FileAddress,
    /// As in 3.`minor`.
    pub minor: u8,
    /// Whether a hook reports its collections.
    pub has_collector_hook: bool,
}

/// Whether the planner is to find the function that has this tracepoint, which may lie far from its start.
pub fn needs_window(tracepoint: &Tracepoint) -> bool {
    tracepoint.full_name() == COLLECTION_BEGINS
}

pub(super) fn recognize(binary: &Candidate<'_>, profile: &mut RuntimeProfile) {
    if binary.symbols().all(|(_, symbol)| symbol != EVALUATOR) {
        return;
    }
    let variable = |name| binary.elf.exported_variable(name);
    let version = variable("Py_Version").and_then(|address| binary.elf.bytes_at(binary.segments, address, 4));
    let (Some(&[_, _, minor, 3]), Some(runtime)) = (version.as_deref(), variable("_PyRuntime")) else {
        return give_up(profile);
    };
    // The table of offsets is in the file too. A view can't read at address zero, so it gets one word before it.
    let table = [vec![0; 8], binary.elf.bytes_at(binary.segments, runtime, MAX_TABLE).unwrap_or_default()].concat();
    if Layout::of(minor, 8, &mut MemoryView::new(&table)).is_none() {
        return give_up(profile);
    }
    let is_collector = |symbol| COLLECTORS.contains(&without_suffix(symbol));
    let mut collectors =
        Vec::from_iter(binary.symbols().filter(|&(_, symbol)| is_collector(symbol)).map(|(index, _)| index));
    if collectors.is_empty() {
        let tracepoints = binary.tracepoints.iter().filter(|tracepoint| needs_window(tracepoint));
        // With several, the collector has been inlined into functions that do other things too.
        if let [only] = Vec::from_iter(tracepoints)[..] {
            collectors.extend(tracepoint_host(binary.functions, only.address).map(|index| index as u32));
        }
    }
    let hooks = Vec::from_iter(collectors.into_iter().map(|index| (index, RuntimeHook::Collects(""))));
    let has_collector_hook = profile.add_hooks(binary, &hooks) && !hooks.is_empty();
    profile.interpreter = Some(Interpreter { runtime, minor, has_collector_hook });
}

fn give_up(profile: &mut RuntimeProfile) {
    profile
        .notes
        .push("shows only its native frames: Python's own are read in releases of 3.11 to 3.14 that have a GIL".into());
}
