//! Keeps the tables of a binary that are needed to unwind a stack through its code, and to symbolize an address.

use std::ops::{Deref, Range};
use std::sync::Arc;

use framehop::{ExplicitModuleSectionInfo, Module};
use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use slowcall_format::base::address::{Bias, FileAddress};
use slowcall_format::base::log::LogError;

use super::go::{GoFunction, GoTable};
use super::{ElfFile, Symbol, symbols};

pub struct UnwindInfo {
    /// The section's addresses and its bytes.
    eh_frame: Option<(Range<u64>, SharedSection)>,
    eh_frame_hdr: Option<(Range<u64>, SharedSection)>,
    /// The range of code that each unwind entry covers, sorted by address.
    entries: Vec<Range<FileAddress>>,
    functions: Vec<Symbol>,
    go: Option<GoTable>,
}

/// A copy of a section, which all processes that have loaded the binary share.
#[derive(Clone, Default)]
pub struct SharedSection(Arc<Vec<u8>>);

impl Deref for SharedSection {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl UnwindInfo {
    pub fn read(file: ElfFile, debug: Option<&ElfFile>) -> Self {
        let mut functions =
            symbols::read(&file, debug).or_log("read the symbols that name stack frames").unwrap_or_default();
        functions.retain(|symbol| symbol.is_function);
        functions.dedup_by_key(|symbol| symbol.address);
        functions.shrink_to_fit();
        let [eh_frame, eh_frame_hdr] = [".eh_frame", ".eh_frame_hdr"]
            .map(|name| file.read_section(name).map(|(range, bytes)| (range, SharedSection(bytes.into()))));
        let mut entries = Vec::new();
        if let Some((range, bytes)) = &eh_frame {
            let (table, bases) =
                (EhFrame::new(bytes, LittleEndian), BaseAddresses::default().set_eh_frame(range.start));
            let mut all = table.entries(&bases);
            while let Some(entry) = all.next().or_log("read all of .eh_frame").flatten() {
                let CieOrFde::Fde(entry) = entry else { continue };
                let entry = entry.parse(EhFrame::cie_from_offset).or_trace("parse an unwind entry");
                entries
                    .extend(entry.map(|entry| FileAddress(entry.initial_address())..FileAddress(entry.end_address())));
            }
        }
        entries.sort_by_key(|range| range.start);
        entries.shrink_to_fit();
        let go = if file.is_go() { GoTable::read(file) } else { None };
        Self { eh_frame, eh_frame_hdr, entries, functions, go }
    }

    /// The function that contains `address`, if that is in Go's code. Go has tables of its own for all of this.
    pub fn go_function_at(&self, address: FileAddress) -> Option<GoFunction<'_>> {
        self.go.as_ref()?.function_at(address)
    }

    /// The start and the symbol of the function that contains `address`. The start is `address` itself if neither a
    /// symbol nor an unwind entry covers it.
    pub fn function_at(&self, address: FileAddress) -> (FileAddress, Option<&str>) {
        let entry = self.entries[..self.entries.partition_point(|range| range.start <= address)].last();
        let start = entry.filter(|range| range.contains(&address)).map(|range| range.start);
        let symbol = self.functions[..self.functions.partition_point(|symbol| symbol.address <= address)].last();
        match symbol.filter(|symbol| address - symbol.address < symbol.size || Some(symbol.address) == start) {
            Some(symbol) => (symbol.address, Some(&symbol.name)),
            None => (start.unwrap_or(address), None),
        }
    }

    /// The unwind tables in framehop's form, for a process that has the binary's code at `range`.
    pub fn tables(&self, range: Range<u64>, bias: Bias) -> Module<SharedSection> {
        let (eh_frame_svma, eh_frame) = self.eh_frame.clone().unzip();
        let (eh_frame_hdr_svma, eh_frame_hdr) = self.eh_frame_hdr.clone().unzip();
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            ..Default::default()
        };
        Module::new(String::new(), range, bias.0, sections)
    }
}
