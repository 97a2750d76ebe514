//! Everything in an ELF file that the patch planner needs, gathered in one place.

use std::ops::Range;

use object::read::elf::{Dyn, ProgramHeader, SectionHeader};
use object::{LittleEndian, Object, ObjectKind, ObjectSection, elf};

use super::elf::{Elf, ElfFile, Unsupported};
use super::{Frame, Import, Sled, Symbol, pointers, sleds, symbols, unwind};
use crate::base::address::FileAddress;

const MAX_CODE: u64 = 1 << 30;
const MAX_ADDRESS: u64 = 1 << 47;
const GO_SECTIONS: [&str; 4] = [".gopclntab", ".data.rel.ro.gopclntab", ".go.buildinfo", ".note.go.buildid"];

/// A part of the file that the loader maps.
#[derive(Clone, Debug)]
pub struct Segment {
    /// The addresses that the file has bytes for.
    pub range: Range<FileAddress>,
    pub offset: u64,
    pub executable: bool,
    pub readable: bool,
    pub writable: bool,
}

pub struct Contents<'data> {
    file: &'data [u8],
    pub segments: Vec<Segment>,
    /// From the lowest address of the loaded binary to the highest, zero-filled data included.
    pub extent: Range<FileAddress>,
    /// The executable sections in ascending order, less the procedure linkage tables.
    pub code: Vec<Range<FileAddress>>,
    pub linkage_tables: Vec<Range<FileAddress>>,
    /// Whether the binary runs only at its stated addresses, so that a plain number can be one.
    pub fixed_address: bool,
    /// The symbols in code, by address, the best name for an address first.
    pub symbols: Vec<Symbol>,
    /// By address.
    pub frames: Vec<Frame>,
    /// Every address in code that the data holds.
    pub pointers: Vec<FileAddress>,
    pub imports: Vec<Import>,
    /// By address.
    pub sleds: Vec<Sled>,
    /// The binary's own restartable sequences, whose instructions must stay where they are.
    pub restartable: Vec<Range<FileAddress>>,
}

impl<'data> Contents<'data> {
    /// `debug` is the separate debug file, which adds its symbols.
    pub fn read(file: &'data ElfFile, debug: Option<&ElfFile>) -> Result<Self, Unsupported> {
        let elf = file.parse()?;
        refuse_untraceable(&elf)?;
        let mut contents = Self { sleds: sleds::read(&elf)?, ..Self::outline(file)? };
        contents.find_code(&elf)?;
        contents.symbols = symbols::read(file, debug)?;
        contents.frames = unwind::read(&elf, &contents)?;
        let found = pointers::read(&elf, &contents)?;
        (contents.pointers, contents.imports, contents.restartable) = (found.code, found.imports, found.restartable);
        Ok(contents)
    }

    /// Only where the file is loaded, as if it had no code.
    pub fn outline(file: &'data ElfFile) -> Result<Self, Unsupported> {
        let elf = file.parse()?;
        let (segments, extent) = segments(&elf)?;
        Ok(Self {
            file: file.bytes(),
            segments,
            extent,
            code: Vec::new(),
            linkage_tables: Vec::new(),
            fixed_address: elf.kind() == ObjectKind::Executable,
            symbols: Vec::new(),
            frames: Vec::new(),
            pointers: Vec::new(),
            imports: Vec::new(),
            sleds: Vec::new(),
            restartable: Vec::new(),
        })
    }

    fn find_code(&mut self, elf: &Elf<'_>) -> Result<(), Unsupported> {
        let mut sections = Vec::new();
        for section in elf.sections() {
            let flags = section.elf_section_header().sh_flags(LittleEndian);
            if !flags.contains(elf::SHF_EXECINSTR | elf::SHF_ALLOC) || section.size() == 0 {
                continue;
            }
            let start = FileAddress(section.address());
            if section.data()?.is_empty() {
                return Err(Unsupported::Damaged("it holds no code, as a separate debug file doesn't".into()));
            }
            if (self.bytes_from(start).len() as u64) < section.size() {
                return Err(Unsupported::Damaged("a code section lies outside the loaded segments".into()));
            }
            let name = section.name_bytes()?;
            sections.push((start..start + section.size(), name.starts_with(b".plt") || name == b".iplt"));
        }
        sections.sort_by_key(|(range, _)| range.start);
        if sections.windows(2).any(|pair| pair[0].0.end > pair[1].0.start) {
            return Err(Unsupported::Damaged("its code sections overlap".into()));
        }
        if let [(first, _), .., (last, _)] | [(first @ last, _)] = sections.as_slice()
            && last.end - first.start > MAX_CODE
        {
            return Err(Unsupported::TooLarge);
        }
        for (range, is_linkage) in sections {
            if is_linkage { &mut self.linkage_tables } else { &mut self.code }.push(range);
        }
        Ok(())
    }

    /// The bytes from `address` to the end of its segment; none if the file has none there.
    pub fn bytes_from(&self, address: FileAddress) -> &'data [u8] {
        let bytes = self.segments.iter().find(|segment| segment.range.contains(&address)).and_then(|segment| {
            let start = segment.offset + (address - segment.range.start);
            self.file.get(start as usize..(start + (segment.range.end - address)) as usize)
        });
        bytes.unwrap_or_default()
    }

    /// As many of the bytes in `range` as the file has.
    pub fn bytes(&self, range: Range<FileAddress>) -> &'data [u8] {
        let bytes = self.bytes_from(range.start);
        bytes.get(..(range.end - range.start) as usize).unwrap_or(bytes)
    }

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

    /// From the first byte of code to the last, linkage tables included.
    pub fn code_span(&self) -> Range<FileAddress> {
        let sections = || self.code.iter().chain(&self.linkage_tables);
        let start = sections().map(|section| section.start).min().unwrap_or_default();
        start..sections().map(|section| section.end).max().unwrap_or_default()
    }
}

fn refuse_untraceable(elf: &Elf<'_>) -> Result<(), Unsupported> {
    if GO_SECTIONS.iter().any(|name| elf.section_by_name(name).is_some()) {
        return Err(Unsupported::Go);
    }
    if elf.sections().next().is_none() {
        return Err(Unsupported::NoSections);
    }
    for header in elf.elf_program_headers() {
        for entry in header.dynamic(LittleEndian, elf.data())?.unwrap_or_default() {
            let (tag, value) = (entry.d_tag(LittleEndian), entry.d_val(LittleEndian));
            if tag == elf::DT_TEXTREL || (tag == elf::DT_FLAGS && value & elf::DF_TEXTREL.0 != 0) {
                return Err(Unsupported::TextRelocations);
            }
        }
    }
    Ok(())
}

fn segments(elf: &Elf<'_>) -> Result<(Vec<Segment>, Range<FileAddress>), Unsupported> {
    let mut segments = Vec::new();
    let (mut lowest, mut highest) = (MAX_ADDRESS, 0);
    for header in elf.elf_program_headers() {
        if header.p_type(LittleEndian) != elf::PT_LOAD {
            continue;
        }
        let (start, size) = (header.p_vaddr(LittleEndian), header.p_filesz(LittleEndian));
        let end = start.saturating_add(header.p_memsz(LittleEndian).max(size));
        if end > MAX_ADDRESS || header.data(LittleEndian, elf.data()).is_err() {
            return Err(Unsupported::Damaged("a segment lies outside the file; is it cut short?".into()));
        }
        (lowest, highest) = (lowest.min(start), highest.max(end));
        let flags = header.p_flags(LittleEndian);
        segments.push(Segment {
            range: FileAddress(start)..FileAddress(start + size),
            offset: header.p_offset(LittleEndian),
            executable: flags.contains(elf::PF_X),
            readable: flags.contains(elf::PF_R),
            writable: flags.contains(elf::PF_W),
        });
    }
    if segments.is_empty() || segments.len() > 256 {
        return Err(Unsupported::Damaged(format!("it has {} loadable segments", segments.len())));
    }
    Ok((segments, FileAddress(lowest)..FileAddress(highest)))
}
