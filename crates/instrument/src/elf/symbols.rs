//! Reads the symbols in a binary's code, from its symbol tables, its debug file and its MiniDebugInfo.

use object::read::elf::SectionHeader;
use object::{LittleEndian, Object, ObjectSymbol, elf};
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::log::LogError;

use super::file::{Elf, ElfFile, FilePart, Unsupported};
use super::mini_debug_info;

#[derive(Clone, Debug)]
pub struct Symbol {
    pub address: FileAddress,
    pub size: u64,
    /// The name as the symbol table has it: mangled, and with the compiler's suffix.
    pub name: Box<str>,
    /// False for a label or for data among the code.
    pub is_function: bool,
    /// Whether other modules can call it by name.
    pub exported: bool,
    /// Whether its binding is `STB_LOCAL`.
    pub(super) local: bool,
}

/// The symbols, sorted by address. Of several names for one address, the one that a programmer would use comes first:
/// `read` before `__read` and `__libc_read`.
pub(super) fn read(file: &ElfFile, debug: Option<&ElfFile>) -> Result<Vec<Symbol>, Unsupported> {
    let mut symbols = of_file(file)?;
    // A damaged debug file only takes names away.
    symbols
        .extend(debug.and_then(|debug| of_file(debug).or_log("read the symbols of a debug file")).unwrap_or_default());
    symbols.extend(of_mini_debug_info(file));
    symbols.sort_unstable_by(|a, b| rank(a).cmp(&rank(b)));
    symbols.dedup_by(|a, b| a.address == b.address && a.name == b.name);
    symbols.shrink_to_fit();
    Ok(symbols)
}

fn rank(symbol: &Symbol) -> impl Ord {
    let name = &*symbol.name;
    let underscores = name.len() - name.trim_start_matches('_').len();
    (symbol.address, !symbol.is_function, !symbol.exported, symbol.local, underscores, name.len(), name)
}

fn of_file(file: &ElfFile) -> Result<Vec<Symbol>, Unsupported> {
    of_tables(&file.load(FilePart::Symbols)?.parse()?)
}

impl ElfFile {
    /// The address of a variable that the binary exports.
    pub fn exported_variable(&self, name: &str) -> Option<FileAddress> {
        let loaded = self.load(FilePart::DynamicSymbols).or_log("read the dynamic symbols")?;
        let elf = loaded.parse().or_log("parse the dynamic symbols")?;
        let symbol = elf.dynamic_symbols().find(|symbol| symbol.is_definition() && symbol.name() == Ok(name))?;
        Some(FileAddress(symbol.address()))
    }

    /// Whether the binary imports a symbol whose name `is_wanted` accepts or, if it is linked statically, defines one.
    pub fn uses_symbol(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        // Gives None if the part has no named symbol, so that the next source is tried.
        let search = |part: FilePart| {
            let loaded = self.load(part).or_log("read a symbol table")?;
            let elf = loaded.parse().or_log("parse a symbol table")?;
            let imported = elf.dynamic_symbols().filter(|symbol| symbol.is_undefined());
            let symbols = imported.chain(elf.symbols().take_while(|_| part == FilePart::Symbols));
            symbols.filter_map(|symbol| symbol.name().ok().filter(|name| !name.is_empty())).map(&is_wanted).max()
        };
        let packed = || of_mini_debug_info(self).iter().any(|symbol| is_wanted(&symbol.name));
        search(FilePart::DynamicSymbols).or_else(|| search(FilePart::Symbols)).unwrap_or_else(packed)
    }
}

pub(super) fn of_mini_debug_info(file: &ElfFile) -> Vec<Symbol> {
    let Some(bytes) = mini_debug_info::unpack(file) else { return Vec::new() };
    let symbols = Elf::parse(&*bytes).map_err(Unsupported::from).and_then(|elf| of_tables(&elf));
    symbols.or_log("read the symbols in MiniDebugInfo").unwrap_or_default()
}

fn of_tables(elf: &Elf<'_>) -> Result<Vec<Symbol>, Unsupported> {
    let dynamic = elf.dynamic_symbols().map(|symbol| (symbol, true));
    let mut symbols = Vec::new();
    for (symbol, exported) in dynamic.chain(elf.symbols().map(|symbol| (symbol, false))) {
        let section = symbol.section_index().and_then(|index| elf.elf_section_table().section(index).ok());
        let in_code = section.is_some_and(|section| section.sh_flags(LittleEndian).contains(elf::SHF_EXECINSTR));
        let kind = symbol.elf_symbol().st_type();
        if !in_code || kind == elf::STT_SECTION {
            continue;
        }
        let name = String::from_utf8_lossy(symbol.name_bytes()?);
        // An ifunc's symbol has the name of what it resolves to and the address of the resolver.
        let name = match name.split('@').next().unwrap_or_default() {
            name if kind == elf::STT_GNU_IFUNC => format!("{name}_resolver").into(),
            name => name.into(),
        };
        symbols.push(Symbol {
            address: FileAddress(symbol.address()),
            size: symbol.size(),
            name,
            is_function: kind == elf::STT_FUNC || kind == elf::STT_GNU_IFUNC,
            exported,
            local: symbol.is_local(),
        });
    }
    Ok(symbols)
}
