//! Finds the pclntab, and the runtime's description of the binary that points to it.

use memchr::memmem;
use object::elf::R_X86_64_RELATIVE;
use slowcall_format::base::address::FileAddress;

use crate::abi::go_runtime::GoLayout;
use crate::elf::file::ElfFile;

/// The sections that can hold each. A position-independent program that a C linker has made has no section of the table's own.
const TABLE_SECTIONS: [&str; 3] = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"];
const MODULE_SECTIONS: [&str; 2] = [".go.module", ".noptrdata"];
const RELOCATION_SECTIONS: [&str; 2] = [".rela.dyn", ".rela"];

/// What follows the first byte of the table's magic number: the rest of that, and the sizes of an instruction and a pointer.
const HEADER: [u8; 7] = [0xff, 0xff, 0xff, 0, 0, 1, 8];
/// The first byte of the magic number in Go 1.18 and 1.19, and from 1.20 on.
pub(super) const OLD_FORMAT: u8 = 0xf0;
const NEW_FORMAT: u8 = 0xf1;
/// The offset in the table's header of the offset of the functions' names.
pub(super) const NAMES_OFFSET: usize = 32;

// The indexes of some words of the module data.
const NAMES: usize = 1;
const FUNCTIONS: usize = 13;
const FUNCTIONS_LENGTH: usize = 14;
const TEXT: usize = 22;
const OLD_FUNCTION_DATA: usize = 38;
const NEW_FUNCTION_DATA: usize = 40;

pub(super) struct ModuleData {
    /// The pclntab, from its header on.
    pub table: Vec<u8>,
    /// What the offsets of code count from, and those of inline trees. The second is known only for a known version.
    pub text: FileAddress,
    pub function_data: Option<FileAddress>,
}

/// The section's words, with the pointers that the loader would put there if the binary were at address zero.
fn relocated_words(file: &ElfFile, name: &str) -> Option<Vec<u64>> {
    let (range, bytes) = file.read_section(name)?;
    let mut words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    for (_, relocations) in RELOCATION_SECTIONS.iter().filter_map(|name| file.read_section(name)) {
        for &[at, kind, addend] in relocations.as_chunks::<8>().0.as_chunks().0 {
            let index = u64::from_le_bytes(at).wrapping_sub(range.start) / 8;
            if let Some(word) =
                words.get_mut(index as usize).filter(|_| u64::from_le_bytes(kind) == u64::from(R_X86_64_RELATIVE.0))
            {
                *word = u64::from_le_bytes(addend);
            }
        }
    }
    Some(words)
}

impl ModuleData {
    pub fn find(file: &ElfFile) -> Option<Self> {
        let words = MODULE_SECTIONS.iter().find_map(|name| relocated_words(file, name))?;
        let is_known = file.go_version().is_some_and(|minor| minor <= *GoLayout::VERSIONS.end());
        TABLE_SECTIONS.iter().filter_map(|name| file.read_section(name)).find_map(|(range, bytes)| {
            let starts = memmem::find_iter(&bytes, &HEADER).filter_map(|at| at.checked_sub(1));
            // Few places look like a header, unless the file is made to.
            starts.filter(|&at| [OLD_FORMAT, NEW_FORMAT].contains(&bytes[at])).take(16).find_map(|at| {
                let (table, address) = (&bytes[at..], range.start + at as u64);
                let names = address.checked_add(u64::from_le_bytes(*table.get(NAMES_OFFSET..)?.first_chunk()?))?;
                let module = words.windows(NEW_FUNCTION_DATA + 1).find(|it| (it[0], it[NAMES]) == (address, names))?;
                let end = module[FUNCTIONS].checked_add(module[FUNCTIONS_LENGTH])?.checked_sub(address)?;
                let function_data = module[if table[0] == OLD_FORMAT { OLD_FUNCTION_DATA } else { NEW_FUNCTION_DATA }];
                Some(Self {
                    table: table.get(..end as usize)?.into(),
                    text: FileAddress(module[TEXT]),
                    function_data: is_known.then_some(FileAddress(function_data)),
                })
            })
        })
    }
}
