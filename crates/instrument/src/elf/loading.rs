//! Reads the contents of an ELF file, and refuses the kinds that can't be traced.

use std::ops::Range;
use std::time::Instant;

use object::read::elf::{Dyn, ProgramHeader, SectionHeader};
use object::{LittleEndian, Object, ObjectKind, ObjectSection, elf};
use slowcall_format::base::address::FileAddress;
use tracing::debug;

use super::contents::{Contents, LoadLayout, Segment, Sizes};
use super::file::{Elf, ElfFile, FilePart, Unsupported};
use super::{accessible, eh_frame, mini_debug_info, pointers, symbols, xray};
use crate::x86_64::elf_machine::{MAX_ADDRESS, MAX_CODE};

/// The bytes that an `UnwindEntry` takes, with its lists.
const UNWIND_ENTRY_BYTES: u64 = 200;

/// The bytes that a symbol takes in MiniDebugInfo, if its name is short.
const MINI_SYMBOL_BYTES: u64 = 48;

const MAX_SEGMENTS: usize = 256;

impl LoadLayout {
    pub fn read(file: &ElfFile) -> Result<Self, Unsupported> {
        loadable_segments(&file.parse()?)
    }
}

impl ElfFile {
    /// Whether the binary is a program, and not a library.
    pub fn is_program(&self) -> Result<bool, Unsupported> {
        let elf = self.parse()?;
        // Only programs have `DT_DEBUG`, through which the loader tells a debugger of the libraries.
        let has_debug = dynamic_entries(&elf)?.iter().any(|entry| entry.d_tag(LittleEndian) == elf::DT_DEBUG);
        Ok(elf.kind() == ObjectKind::Executable || has_debug)
    }
}

impl Sizes {
    /// Reads only the headers, but refuses the same kinds of file as [`Contents::read`] does.
    pub fn read(file: &ElfFile, debug: Option<&ElfFile>) -> Result<Self, Unsupported> {
        let elf = file.parse()?;
        check_traceable(&elf)?;
        let code = code_sections(&elf, &LoadLayout::read(file)?.segments)?;
        let size_of = |file: &ElfFile, name: &str| {
            file.parse_or_log().and_then(|elf| Some(elf.section_by_name(name)?.data().ok()?.len() as u64)).unwrap_or(0)
        };
        // The search table has eight bytes for each unwind entry, and a symbol takes 24.
        let unwind_entries = (size_of(file, ".eh_frame_hdr") / 8).max(size_of(file, ".eh_frame") / 64);
        let files = || std::iter::once(file).chain(debug);
        let symbols = files().flat_map(|file| [".symtab", ".dynsym"].map(|name| size_of(file, name) / 24));
        let unpacked = mini_debug_info::size(file).unwrap_or(0);
        let tables = files().map(|file| file.size_of(FilePart::Symbols)).sum::<u64>() + unpacked;
        let code_pointers = size_of(file, ".rela.dyn") / 2 + size_of(file, ".relr.dyn") * 64;
        Ok(Self {
            // The symbol tables are read and dropped before the segments are.
            contents: file.size_of(FilePart::Segments).max(tables)
                + tables * 3 / 2
                + unwind_entries * UNWIND_ENTRY_BYTES
                + code_pointers,
            code: span_of(&code),
            functions: symbols.fold(unwind_entries, u64::max).max(unpacked / MINI_SYMBOL_BYTES),
        })
    }
}

impl Contents {
    /// `debug` is the separate debug file, which adds its symbols.
    pub fn read(file: &ElfFile, debug: Option<&ElfFile>) -> Result<Self, Unsupported> {
        let started = Instant::now();
        let headers = file.parse()?;
        check_traceable(&headers)?;
        let LoadLayout { segments, extent } = LoadLayout::read(file)?;
        let sections = code_sections(&headers, &segments)?;
        let of_kind = |wanted| sections.iter().filter(|it| it.kind == wanted).map(|it| it.range.clone()).collect();
        let dynamic = dynamic_entries(&headers)?;
        let has = |wanted| dynamic.iter().any(|entry| entry.d_tag(LittleEndian) == wanted);
        let fixed_address = headers.kind() == ObjectKind::Executable;
        let mut contents = Self {
            symbols: symbols::read(file, debug)?,
            file: file.load(FilePart::Segments)?,
            segments,
            extent,
            code: of_kind(CodeKind::Functions),
            plt_sections: of_kind(CodeKind::Plt),
            fixed_address,
            is_program: file.is_program()?,
            unwind_entries: Vec::new(),
            code_pointers: Vec::new(),
            imports: Vec::new(),
            bindings: Vec::new(),
            accessible: Vec::new(),
            sleds: Vec::new(),
            rseq_sections: Vec::new(),
        };
        let elf = contents.file.parse()?;
        let (unwind_entries, found) = (eh_frame::read(&elf, &contents)?, pointers::read(&elf, &contents)?);
        (contents.sleds, contents.accessible) =
            (xray::read(&elf)?, accessible::read(&elf, &contents.symbols, has(elf::DT_NEEDED)));
        (contents.unwind_entries, contents.code_pointers, contents.rseq_sections) =
            (unwind_entries, found.code, found.rseq_sections);
        (contents.imports, contents.bindings) = (found.imports, found.bindings);
        debug!(
            "read {} symbols and {} unwind entries in {:.1?}",
            contents.symbols.len(),
            contents.unwind_entries.len(),
            started.elapsed()
        );
        Ok(contents)
    }
}

fn check_traceable(elf: &Elf<'_>) -> Result<(), Unsupported> {
    if elf.sections().next().is_none() {
        return Err(Unsupported::NoSections);
    }
    for entry in dynamic_entries(elf)? {
        let (tag, value) = (entry.d_tag(LittleEndian), entry.d_val(LittleEndian));
        if tag == elf::DT_TEXTREL || (tag == elf::DT_FLAGS && value & elf::DF_TEXTREL.0 != 0) {
            return Err(Unsupported::TextRelocations);
        }
    }
    Ok(())
}

fn dynamic_entries<'data>(elf: &Elf<'data>) -> Result<&'data [elf::Dyn64<LittleEndian>], Unsupported> {
    let mut found = elf.elf_program_headers().iter().map(|header| header.dynamic(LittleEndian, elf.data()));
    Ok(found.find_map(Result::transpose).transpose()?.unwrap_or_default())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CodeKind {
    Functions,
    Plt,
}

struct CodeSection {
    range: Range<FileAddress>,
    kind: CodeKind,
}

/// The number of bytes from the start of the first section to the end of the last.
fn span_of(sections: &[CodeSection]) -> u64 {
    sections.first().zip(sections.last()).map_or(0, |(first, last)| last.range.end - first.range.start)
}

/// The executable sections, in ascending order.
fn code_sections(elf: &Elf<'_>, segments: &[Segment]) -> Result<Vec<CodeSection>, Unsupported> {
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
        let segment = segments.iter().find(|segment| segment.range.contains(&start));
        if segment.is_none_or(|segment| segment.range.end - start < section.size()) {
            return Err(Unsupported::Damaged("a code section lies outside the loaded segments".into()));
        }
        let name = section.name_bytes()?;
        let is_plt = name.starts_with(b".plt") || name == b".iplt";
        let kind = if is_plt { CodeKind::Plt } else { CodeKind::Functions };
        sections.push(CodeSection { range: start..start + section.size(), kind });
    }
    sections.sort_by_key(|section| section.range.start);
    if sections.windows(2).any(|pair| pair[0].range.end > pair[1].range.start) {
        return Err(Unsupported::Damaged("its code sections overlap".into()));
    }
    if span_of(&sections) > MAX_CODE {
        return Err(Unsupported::TooLarge);
    }
    Ok(sections)
}

fn loadable_segments(elf: &Elf<'_>) -> Result<LoadLayout, Unsupported> {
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
    if segments.is_empty() || segments.len() > MAX_SEGMENTS {
        return Err(Unsupported::Damaged(format!("it has {} loadable segments", segments.len())));
    }
    Ok(LoadLayout { segments, extent: FileAddress(lowest)..FileAddress(highest) })
}
