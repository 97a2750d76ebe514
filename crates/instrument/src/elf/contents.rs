//! Everything in an ELF file that the patch planner needs, gathered in one place.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::log::LogError;

use super::file::ElfFile;
use super::file::LoadedPart;
use super::{AccessibleData, Sled, Symbol};

/// A `PT_LOAD` segment: a part of the file that the loader maps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    /// The addresses that the file has bytes for.
    pub range: Range<FileAddress>,
    /// The offset of `range.start` in the file.
    pub offset: u64,
    pub executable: bool,
    pub readable: bool,
    pub writable: bool,
}

/// The addresses that a binary takes when it is loaded.
#[derive(Clone, Serialize, Deserialize)]
pub struct LoadLayout {
    pub segments: Vec<Segment>,
    /// From the lowest address of the loaded binary to the highest, zero-filled data included.
    pub extent: Range<FileAddress>,
}

/// The size of a binary as its headers tell it, from which the memory that planning takes can be estimated.
pub struct Sizes {
    /// The memory that [`Contents::read`] takes, in bytes.
    pub contents: u64,
    /// The bytes from the start of the first code section to the end of the last.
    pub code: u64,
    /// An estimate of the number of functions.
    pub functions: u64,
}

/// A binary's loaded bytes, and the tables that describe its code.
pub struct Contents {
    pub(super) file: LoadedPart,
    pub segments: Vec<Segment>,
    /// From the lowest address of the loaded binary to the highest, zero-filled data included.
    pub extent: Range<FileAddress>,
    /// The executable sections in ascending order, without `plt_sections`.
    pub code: Vec<Range<FileAddress>>,
    /// The sections with procedure linkage tables.
    pub plt_sections: Vec<Range<FileAddress>>,
    /// Whether the binary is not position-independent, so that an immediate or a word of data can be an address.
    pub fixed_address: bool,
    /// False for a library.
    pub is_program: bool,
    /// The symbols in code, sorted by address, with the preferred name for an address first.
    pub symbols: Vec<Symbol>,
    /// Sorted by address.
    pub unwind_entries: Vec<UnwindEntry>,
    /// Every address in code that the data holds, in ascending order.
    pub code_pointers: Vec<FileAddress>,
    pub imports: Vec<Import>,
    /// Sorted by slot.
    pub bindings: Vec<GotBinding>,
    pub accessible: Vec<AccessibleData>,
    /// Sorted by address.
    pub sleds: Vec<Sled>,
    /// The critical sections of the binary's own restartable sequences, whose instructions must stay where they are.
    pub rseq_sections: Vec<Range<FileAddress>>,
}

impl Contents {
    /// Whether `size` bytes at `address` can always be read, and with `is_write` also written.
    pub fn is_accessible(&self, address: FileAddress, size: u64, is_write: bool) -> bool {
        let holds = |data: &AccessibleData| data.range.contains(&address) && size <= data.range.end - address;
        self.accessible.iter().any(|data| holds(data) && (data.writable || !is_write))
    }

    /// The bytes from `address` to the end of its segment. Empty if the file has none there.
    pub fn bytes_from(&self, address: FileAddress) -> &[u8] {
        let bytes = self.segments.iter().find(|segment| segment.range.contains(&address)).and_then(|segment| {
            let start = segment.offset + (address - segment.range.start);
            self.file.bytes().get(start as usize..(start + (segment.range.end - address)) as usize)
        });
        bytes.unwrap_or_default()
    }

    /// As many of the bytes in `range` as the file has.
    pub fn bytes(&self, range: Range<FileAddress>) -> &[u8] {
        let bytes = self.bytes_from(range.start);
        bytes.get(..(range.end - range.start) as usize).unwrap_or(bytes)
    }

    /// The eight bytes at `address`, as the file has them.
    pub fn word(&self, address: FileAddress) -> Option<u64> {
        self.bytes_from(address).first_chunk().copied().map(u64::from_le_bytes)
    }

    /// The code section that holds `address`.
    pub fn section_of(&self, address: FileAddress) -> Option<&Range<FileAddress>> {
        let after = self.code.partition_point(|section| section.end <= address);
        self.code.get(after).filter(|section| section.start <= address)
    }

    pub fn is_code(&self, address: FileAddress) -> bool {
        self.section_of(address).is_some()
    }

    /// From the first byte of code to the last, procedure linkage tables included.
    pub fn code_span(&self) -> Range<FileAddress> {
        let sections = || self.code.iter().chain(&self.plt_sections);
        let start = sections().map(|section| section.start).min().unwrap_or_default();
        start..sections().map(|section| section.end).max().unwrap_or_default()
    }
}

/// What an unwind entry says about how its code is entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnwindKind {
    /// The code starts with only a return address on the stack, as a function does.
    Callable,
    /// The code starts in the middle of some function's stack frame, as a cold part does.
    Fragment,
    /// A process or thread starts in the code, or a signal handler returns to it. Nothing calls it.
    Outermost,
    /// The entry's rows or landing pads can't be read.
    Unreadable,
}

/// What one frame description entry (FDE) of `.eh_frame` says about a range of code.
#[derive(Clone, Debug)]
pub struct UnwindEntry {
    pub range: Range<FileAddress>,
    pub kind: UnwindKind,
    /// The ranges in which the return address is on top of the stack, so that a jump can be a tail call.
    pub frameless: Vec<Range<FileAddress>>,
    /// The addresses at which the unwinder resumes the code after an exception.
    pub landing_pads: Vec<FileAddress>,
}

/// A function that is called through the PLT, and that the loader may bind only at its first call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Import {
    pub name: Box<str>,
    /// The address that the function's slot holds until it is bound.
    pub unbound: FileAddress,
}

/// A slot of the global offset table, which the loader fills with the address of a symbol.
pub struct GotBinding {
    pub slot: FileAddress,
    pub name: Box<str>,
    /// Where the binary itself defines the symbol, if it does.
    pub definition: Option<FileAddress>,
}

impl ElfFile {
    /// At most `length` bytes that the file has at this address, up to the end of their segment.
    pub fn bytes_at(&self, segments: &[Segment], address: FileAddress, length: u64) -> Option<Vec<u8>> {
        let segment = segments.iter().find(|segment| segment.range.contains(&address))?;
        let mut bytes = vec![0; length.min(segment.range.end - address) as usize];
        let read = self.file().read_exact_at(&mut bytes, segment.offset + (address - segment.range.start));
        read.or_trace("read from a segment of a binary").map(|()| bytes)
    }
}
#[cfg(test)]
impl Contents {
    /// A position-independent library that has only this code at `start`, and a symbol for each of the `functions`.
    pub(crate) fn synthetic(start: FileAddress, code: &[u8], functions: &[(&str, Range<FileAddress>)]) -> Self {
        let range = start..start + code.len() as u64;
        let symbol = |(name, range): &(&str, Range<FileAddress>)| Symbol {
            address: range.start,
            size: range.end - range.start,
            name: (*name).into(),
            is_function: true,
            exported: false,
            local: true,
        };
        Self {
            file: LoadedPart(super::sparse::SparseCopy::of(code)),
            segments: vec![Segment {
                range: range.clone(),
                offset: 0,
                executable: true,
                readable: true,
                writable: false,
            }],
            extent: range.clone(),
            code: vec![range],
            plt_sections: Vec::new(),
            fixed_address: false,
            is_program: false,
            symbols: functions.iter().map(symbol).collect(),
            unwind_entries: Vec::new(),
            code_pointers: Vec::new(),
            imports: Vec::new(),
            bindings: Vec::new(),
            accessible: Vec::new(),
            sleds: Vec::new(),
            rseq_sections: Vec::new(),
        }
    }
}
