//! What is needed to unwind through a binary's code, and to tell which function an address is in.

use std::ops::{Deref, Range};
use std::sync::Arc;

use framehop::{ExplicitModuleSectionInfo, Module};
use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use object::{Object, ObjectSection};

use super::{ElfFile, Symbol, symbols};
use crate::base::address::{Bias, FileAddress};

pub struct Atlas {
    file: Arc<ElfFile>,
    /// What each unwind entry covers, in order.
    entries: Vec<Range<FileAddress>>,
    functions: Vec<Symbol>,
}

/// A part of a file that stays mapped.
#[derive(Clone, Default)]
pub struct Section(Option<Arc<ElfFile>>, Range<usize>);

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_ref().and_then(|file| file.bytes().get(self.1.clone())).unwrap_or_default()
    }
}

fn section(file: &Arc<ElfFile>, name: &str) -> Option<(Range<u64>, Section)> {
    let elf = file.parse().ok()?;
    let found = elf.section_by_name(name)?;
    let (offset, size) = found.file_range()?;
    Some((
        found.address()..found.address().checked_add(size)?,
        Section(Some(file.clone()), offset as usize..offset.checked_add(size)? as usize),
    ))
}

impl Atlas {
    pub fn read(file: ElfFile, debug: Option<&ElfFile>) -> Self {
        let mut functions = symbols::read(&file, debug).unwrap_or_default();
        functions.retain(|symbol| symbol.is_function);
        functions.dedup_by_key(|symbol| symbol.address);
        let (file, mut entries) = (Arc::new(file), Vec::new());
        if let Some((range, bytes)) = section(&file, ".eh_frame") {
            let (table, bases) =
                (EhFrame::new(&bytes, LittleEndian), BaseAddresses::default().set_eh_frame(range.start));
            let mut all = table.entries(&bases);
            while let Ok(Some(entry)) = all.next() {
                let CieOrFde::Fde(entry) = entry else { continue };
                let entry = entry.parse(EhFrame::cie_from_offset);
                entries
                    .extend(entry.map(|entry| FileAddress(entry.initial_address())..FileAddress(entry.end_address())));
            }
        }
        entries.sort_by_key(|range| range.start);
        Self { file, entries, functions }
    }

    /// Where the function starts that has this address, and its symbol.
    pub fn function_at(&self, address: FileAddress) -> (FileAddress, Option<&str>) {
        let entry = self.entries[..self.entries.partition_point(|range| range.start <= address)].last();
        let start = entry.filter(|range| range.contains(&address)).map(|range| range.start);
        let symbol = self.functions[..self.functions.partition_point(|symbol| symbol.address <= address)].last();
        match symbol.filter(|symbol| address - symbol.address < symbol.size || Some(symbol.address) == start) {
            Some(symbol) => (symbol.address, Some(&symbol.name)),
            None => (start.unwrap_or(address), None),
        }
    }

    /// The unwind tables, for the code at `range` in a process.
    pub fn tables(&self, range: Range<u64>, bias: Bias) -> Module<Section> {
        let (eh_frame_svma, eh_frame) = section(&self.file, ".eh_frame").unzip();
        let (eh_frame_hdr_svma, eh_frame_hdr) = section(&self.file, ".eh_frame_hdr").unzip();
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
