//! Adds names and source lines to a recording, from debug files that the recorder didn't have.

mod advice;
mod fetching;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use slowcall_format::base::address::FileAddress;
use slowcall_format::base::source;
use slowcall_format::{FrameSymbol, Function, FunctionId, Module, ModuleId, Recording, StackFrame};
use slowcall_instrument::elf::debug::{self, DebugSearch, DwarfLocator, DwarfSize, FunctionSymbols, LineTables};
use slowcall_instrument::elf::{ElfFile, names};

pub use advice::advice_on_names;

/// The functions and the frames that can be given names.
pub struct NamedCode<'a> {
    pub modules: &'a BTreeMap<ModuleId, Module>,
    pub functions: &'a mut BTreeMap<FunctionId, Function>,
    pub frame_symbols: &'a mut HashMap<StackFrame, FrameSymbol>,
}

impl NamedCode<'_> {
    fn lacks_names(&self, module: ModuleId) -> bool {
        self.functions.values().any(|it| it.module == module && it.name.is_none() && it.skipped.is_none())
            || self.frame_symbols.values().any(|it| it.frame.module == module && it.name.is_none())
    }

    /// Returns whether the debug file has led to further files.
    fn add(&mut self, module: ModuleId, (file, locator): (ElfFile, DwarfLocator)) -> bool {
        let symbols = FunctionSymbols::read(&file);
        // `LineTables::read` fails only if the DWARF is over the size limit, and there is none here.
        let lines =
            debug::has_dwarf(&file).then(|| LineTables::read(&file, locator.into(), DwarfSize::ANY).ok()?).flatten();
        // The recorded lines may lack the inlined functions, if a file that the DWARF refers to was missing then.
        let better_lines = |address, has_lines: bool| {
            let found = lines.as_ref()?.at(FileAddress(address));
            let is_whole = !found.is_empty() && found.iter().all(|line| line.function.is_some());
            (is_whole || !has_lines).then_some(found)
        };
        for function in self.functions.values_mut().filter(|function| function.module == module) {
            let address = FileAddress(function.address);
            function.name = function.name.take().or_else(|| symbols.symbol_at(address).map(names::demangle));
            if let Some((file, line)) =
                better_lines(address.0, function.file.is_some()).as_deref().and_then(source::start_of)
            {
                (function.file, function.line) = (Some(file), Some(line));
            }
        }
        for place in self.frame_symbols.values_mut().filter(|place| place.frame.module == module) {
            place.name =
                place.name.take().or_else(|| symbols.symbol_at(FileAddress(place.function)).map(names::demangle));
            if let Some(lines) = better_lines(place.frame.address, !place.lines.is_empty()) {
                place.lines = lines;
            }
        }
        lines.is_some_and(|lines| lines.has_used_other_files())
    }
}

/// Adds what the servers in `DEBUGINFOD_URLS` have for the modules that lack names.
pub fn add_fetched(mut code: NamedCode<'_>, debug: &DebugSearch) {
    for module in code.modules.values().filter(|_| fetching::has_servers()) {
        if let Some(found) = code.lacks_names(module.id).then(|| fetching::fetch(module, debug)).flatten() {
            code.add(module.id, found);
        }
    }
}

/// Returns whether the folders of `--debug-dir` were of any use, or true if none was given.
pub fn add_debug_info(recording: &mut Recording, debug: &DebugSearch) -> bool {
    let Recording { modules, functions, frame_symbols, .. } = recording;
    let (mut code, mut is_any_found) = (NamedCode { modules, functions, frame_symbols }, debug.folders.is_empty());
    for module in code.modules.values() {
        let (build_id, path) = (&module.build_id, Path::new(&module.path));
        let in_folders = debug.find_recorded(build_id, path);
        is_any_found |= in_folders.is_some();
        // A package of debug files may have been installed since the recording.
        let installed = || code.lacks_names(module.id).then(|| debug.find_installed(build_id, path))?;
        if let Some(found) = in_folders.or_else(|| debug.find_in_place(build_id, path)).or_else(installed) {
            is_any_found |= code.add(module.id, found);
        }
    }
    add_fetched(code, debug);
    is_any_found
}
