//! Reads names, source lines and parameters, from wherever a distribution or a build system has put them.
//!
//! ```text
//! binary -- build id, .gnu_debuglink --> debug file: symbols and DWARF, unless the binary has kept them
//!                                          |-- .gnu_debugaltlink, .debug_sup --> supplementary file, which dwz makes
//!                                          `-- a skeleton unit's dwo id -------> split unit, in a .dwo or a .dwp
//! ```
//!
//! Each arrow carries an id or a checksum, and a file that doesn't match it is never used.

mod dies;
mod entry_location;
mod fields;
mod lines;
pub mod parameters;
mod rooted_path;
mod search;
mod sections;
mod split;
mod supplement;
pub mod types;

pub use lines::{LineTables, TooLarge};
use object::Object;
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::log::LogError;

use super::{ElfFile, Symbol, mini_debug_info, symbols};

pub use search::{DebugSearch, DwarfLocator};
pub use sections::DwarfSize;

/// The richest description of its functions that a file has, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DebugDetail {
    Exports,
    MiniDebugInfo,
    Symbols,
    Dwarf,
}

impl DebugDetail {
    fn of(file: &ElfFile) -> Self {
        match file.parse_or_log() {
            Some(elf) if elf.has_debug_symbols() => Self::Dwarf,
            Some(elf) if elf.symbols().next().is_some() => Self::Symbols,
            _ if mini_debug_info::size(file).is_some() => Self::MiniDebugInfo,
            _ => Self::Exports,
        }
    }
}

pub fn has_dwarf(file: &ElfFile) -> bool {
    DebugDetail::of(file) == DebugDetail::Dwarf
}

/// False for a stripped file, which names only what it exports.
pub fn has_names(file: &ElfFile) -> bool {
    match DebugDetail::of(file) {
        DebugDetail::Exports => false,
        DebugDetail::MiniDebugInfo => !symbols::of_mini_debug_info(file).is_empty(),
        DebugDetail::Symbols | DebugDetail::Dwarf => true,
    }
}

/// The function symbols of one file.
pub struct FunctionSymbols(Vec<Symbol>);

impl FunctionSymbols {
    pub fn read(file: &ElfFile) -> Self {
        Self(symbols::read(file, None).or_log("read a symbol table").unwrap_or_default())
    }

    /// In the order of their addresses.
    pub fn into_functions(self) -> impl Iterator<Item = Symbol> {
        self.0.into_iter().filter(|symbol| symbol.is_function)
    }

    fn function_at(&self, address: FileAddress) -> Option<&Symbol> {
        let first = self.0.get(self.0.partition_point(|symbol| symbol.address < address))?;
        (first.address == address && first.is_function).then_some(first)
    }

    /// The mangled name of the function that starts at `address`.
    pub fn symbol_at(&self, address: FileAddress) -> Option<&str> {
        self.function_at(address).map(|symbol| &*symbol.name)
    }
}
