//! Opens an ELF file, refuses the kinds that can't be traced, and reads parts of the file on demand.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use object::read::elf::{ElfFile64, FileHeader, ProgramHeader, SectionHeader};
use object::{FileKind, LittleEndian, Object, ObjectKind, ObjectSection, elf};
use slowcall_format::base::log::LogError;

use super::sparse::{SparseCopy, merged};
use crate::x86_64::elf_machine;

/// The section that holds MiniDebugInfo.
pub(super) const MINI_DEBUG_INFO: &str = ".gnu_debugdata";
/// The limit on the bytes of headers and notes, which no real file comes near.
const MAX_HEADERS: u64 = 64 << 20;
/// How many bytes [`ElfFile::stream`] reads at a time.
const BUFFER: usize = 128 << 10;

pub(super) type Elf<'data> = ElfFile64<'data, LittleEndian>;

/// Why a file can't be traced. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Unsupported {
    #[error("can't be read: {0}")]
    Unreadable(io::Error),
    #[error("is not an ELF program or library")]
    NotElf,
    #[error("is a 32-bit binary; slowcall traces 64-bit x86-64 code only")]
    Elf32,
    #[error("is built for another processor ({0}); slowcall traces x86-64 code only")]
    OtherMachine(String),
    #[error("is an object file or a core dump, not a program or library")]
    NotLinked,
    #[error("has no section headers, so its code can't be told from its data")]
    NoSections,
    #[error("has text relocations: the loader rewrites its code; rebuild it with -fPIC")]
    TextRelocations,
    #[error("has more than 1 GiB of code, which is more than slowcall can reach with a jump")]
    TooLarge,
    #[error("has more functions than a recording has room left for")]
    TooManyFunctions,
    #[error("is a damaged ELF file: {0}")]
    Damaged(String),
}

impl From<object::Error> for Unsupported {
    fn from(error: object::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<gimli::Error> for Unsupported {
    fn from(error: gimli::Error) -> Self {
        Self::Damaged(format!("in its unwind tables: {error}"))
    }
}

/// A part of an ELF file that is read on demand, unlike its headers and notes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FilePart {
    /// The segments that the loader maps.
    Segments,
    /// `.symtab` and `.dynsym` with their string tables, and MiniDebugInfo.
    Symbols,
    DynamicSymbols,
    Whole,
}

/// An x86-64 ELF file, held open so that it can be read after it was replaced or deleted.
pub struct ElfFile {
    file: File,
    /// A copy of the file's headers, section names and notes.
    headers: SparseCopy,
    /// The ranges of the file that `headers` has.
    header_ranges: Vec<Range<u64>>,
}

/// A copy of a file's headers and of one [`FilePart`].
pub(super) struct LoadedPart(pub(super) SparseCopy);

impl LoadedPart {
    pub fn parse(&self) -> Result<Elf<'_>, Unsupported> {
        Ok(Elf::parse(self.bytes())?)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

fn span((offset, size): (u64, u64)) -> Range<u64> {
    offset..offset.saturating_add(size)
}

impl ElfFile {
    pub fn open(path: &Path) -> Result<Self, Unsupported> {
        // Without O_NONBLOCK, opening a FIFO would hang.
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        Self::new(file.map_err(Unsupported::Unreadable)?)
    }

    pub fn new(file: File) -> Result<Self, Unsupported> {
        let opened = Self::of_any_kind(file)?;
        opened.parse()?;
        if opened.is_linked() { Ok(opened) } else { Err(Unsupported::NotLinked) }
    }

    /// Whether the file is a program or a library, or the debug file of one.
    pub(super) fn is_linked(&self) -> bool {
        self.parse_or_log().is_some_and(|elf| {
            elf.architecture() == elf_machine::ARCHITECTURE
                && matches!(elf.kind(), ObjectKind::Executable | ObjectKind::Dynamic)
        })
    }

    /// As [`Self::new`], but accepts an object file too, which a `.dwo` file is.
    pub(super) fn of_any_kind(file: File) -> Result<Self, Unsupported> {
        let metadata = file.metadata().map_err(Unsupported::Unreadable)?;
        if !metadata.is_file() {
            return Err(Unsupported::NotElf);
        }
        let headers = SparseCopy::new(metadata.len()).map_err(Unsupported::Unreadable)?;
        let mut opened = Self { file, headers, header_ranges: Vec::new() };
        opened.add_to_headers([span((0, size_of::<elf::FileHeader64<LittleEndian>>() as u64))])?;
        let bytes = &*opened.headers;
        match FileKind::parse(bytes) {
            Ok(FileKind::Elf64) => {}
            Ok(FileKind::Elf32) => return Err(Unsupported::Elf32),
            _ if bytes.starts_with(&elf::ELFMAG) => return Err(Unsupported::Damaged("its header is wrong".into())),
            _ => return Err(Unsupported::NotElf),
        }
        let header = elf::FileHeader64::<object::Endianness>::parse(bytes)?;
        let machine = header.e_machine(header.endian()?);
        if machine != elf_machine::MACHINE {
            let name = match machine {
                elf::EM_AARCH64 | elf::EM_ARM => "Arm".into(),
                other => format!("ELF machine {}", other.0),
            };
            return Err(Unsupported::OtherMachine(name));
        }
        opened.read_headers()?;
        Ok(opened)
    }

    /// Fills `headers` in several steps, each of which reads the offsets that the next one needs.
    fn read_headers(&mut self) -> Result<(), Unsupported> {
        let header = *elf::FileHeader64::<LittleEndian>::parse(&*self.headers)?;
        let (segments_at, sections_at) = (header.e_phoff(LittleEndian), header.e_shoff(LittleEndian));
        // The first section header holds the counts that are too large for the file's header.
        self.add_to_headers([span((sections_at, size_of::<elf::SectionHeader64<LittleEndian>>() as u64))])?;
        let tables = [
            span((segments_at, size_of_val(header.program_headers(LittleEndian, &*self.headers)?) as u64)),
            span((sections_at, size_of_val(header.section_headers(LittleEndian, &*self.headers)?) as u64)),
        ];
        self.add_to_headers(tables)?;

        let bytes = &*self.headers;
        let names = header.shstrndx(LittleEndian, bytes).ok();
        let sections = header.section_headers(LittleEndian, bytes)?.iter().zip(0..);
        let sections = sections
            .filter(|&(section, index)| Some(index) == names || section.sh_type(LittleEndian) == elf::SHT_NOTE)
            .filter_map(|(section, _)| section.file_range(LittleEndian));
        let segments = header.program_headers(LittleEndian, bytes)?.iter();
        let segments = segments
            .filter(|segment| [elf::PT_NOTE, elf::PT_INTERP, elf::PT_DYNAMIC].contains(&segment.p_type(LittleEndian)))
            .map(|segment| segment.file_range(LittleEndian));
        self.add_to_headers(Vec::from_iter(sections.chain(segments).map(span)))?;
        let elf = self.parse()?;
        let named = elf.sections().filter_map(|section| {
            let (name, (offset, size)) = (section.name().ok()?, section.file_range()?);
            // A compressed debug section starts with a header that has its uncompressed size.
            let header = size.min(size_of::<elf::CompressionHeader64<LittleEndian>>() as u64);
            let wanted = if name == ".gnu_debuglink" { size } else { name.contains("debug_").then_some(header)? };
            Some(span((offset, wanted)))
        });
        self.add_to_headers(Vec::from_iter(named))
    }

    fn add_to_headers(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<(), Unsupported> {
        let added = merged(ranges.into_iter(), self.length());
        self.header_ranges = merged(self.header_ranges.iter().chain(&added).cloned(), self.length());
        if self.header_ranges.iter().map(|range| range.end - range.start).sum::<u64>() > MAX_HEADERS {
            return Err(Unsupported::Damaged("its headers and notes are too large".into()));
        }
        added.into_iter().try_for_each(|range| self.headers.fill(&self.file, range)).map_err(Unsupported::Unreadable)
    }

    pub(super) fn length(&self) -> u64 {
        self.headers.len() as u64
    }

    /// Parses the headers and notes. The contents of the other sections read as zeros.
    pub(super) fn parse(&self) -> Result<Elf<'_>, Unsupported> {
        Ok(Elf::parse(&*self.headers)?)
    }

    /// As [`Self::parse`], for callers that can do without the headers.
    pub(super) fn parse_or_log(&self) -> Option<Elf<'_>> {
        self.parse().or_log("parse the headers of an ELF file")
    }

    /// The ranges of the file that hold the part and the headers.
    fn ranges(&self, part: FilePart) -> Vec<Range<u64>> {
        let Some(elf) = self.parse_or_log() else { return Vec::new() };
        let sections = elf.elf_section_table();
        let tables = |kinds: &[_]| {
            let tables = sections.iter().filter(|section| kinds.contains(&section.sh_type(LittleEndian)));
            let with_names = tables.flat_map(|table| [Some(table), sections.section(table.link(LittleEndian)).ok()]);
            with_names.filter_map(|section| section?.file_range(LittleEndian)).collect()
        };
        let file_ranges: Vec<(u64, u64)> = match part {
            FilePart::Segments => {
                let loaded = elf.elf_program_headers().iter().filter(|one| one.p_type(LittleEndian) == elf::PT_LOAD);
                loaded.map(|segment| segment.file_range(LittleEndian)).collect()
            }
            FilePart::Symbols => {
                let mut file_ranges: Vec<_> = tables(&[elf::SHT_DYNSYM, elf::SHT_SYMTAB, elf::SHT_SYMTAB_SHNDX]);
                file_ranges.extend(elf.section_by_name(MINI_DEBUG_INFO).and_then(|section| section.file_range()));
                file_ranges
            }
            FilePart::DynamicSymbols => tables(&[elf::SHT_DYNSYM]),
            FilePart::Whole => vec![(0, self.length())],
        };
        merged(file_ranges.into_iter().map(span).chain(self.header_ranges.iter().cloned()), self.length())
    }

    /// How much memory a copy of the part takes.
    pub(super) fn size_of(&self, part: FilePart) -> u64 {
        self.ranges(part).iter().map(|range| range.end - range.start).sum()
    }

    pub(super) fn load(&self, part: FilePart) -> Result<LoadedPart, Unsupported> {
        let mut copy = SparseCopy::new(self.length()).map_err(Unsupported::Unreadable)?;
        let mut ranges = self.ranges(part).into_iter();
        ranges.try_for_each(|range| copy.fill(&self.file, range)).map_err(Unsupported::Unreadable)?;
        Ok(LoadedPart(copy))
    }

    /// Passes the bytes of the part and of the headers to `consume`, in chunks, without keeping them in memory.
    pub fn stream(&self, part: FilePart, mut consume: impl FnMut(&[u8])) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER];
        for range in self.ranges(part) {
            for offset in range.clone().step_by(BUFFER) {
                let chunk = &mut buffer[..BUFFER.min((range.end - offset) as usize)];
                self.file.read_exact_at(chunk, offset)?;
                consume(chunk);
            }
        }
        Ok(())
    }

    /// The addresses of a section, and its bytes as the file has them.
    pub fn read_section(&self, name: &str) -> Option<(Range<u64>, Vec<u8>)> {
        let elf = self.parse_or_log()?;
        let section = elf.section_by_name(name)?;
        let (offset, size) = section.file_range().filter(|&range| span(range).end <= self.length())?;
        let mut bytes = vec![0; size as usize];
        self.file.read_exact_at(&mut bytes, offset).or_log(format_args!("read the section {name}"))?;
        Some((section.address()..section.address().checked_add(size)?, bytes))
    }

    /// Whether the section has this text in it.
    pub fn mentions(&self, section: &str, text: &str) -> bool {
        self.read_section(section).is_some_and(|(_, bytes)| memchr::memmem::find(&bytes, text.as_bytes()).is_some())
    }

    /// A second handle on the same file.
    pub fn try_clone(&self) -> Result<Self, Unsupported> {
        Self::new(self.file.try_clone().map_err(Unsupported::Unreadable)?)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Frees the copy of the headers, and keeps the file open.
    pub fn into_file(self) -> File {
        self.file
    }

    /// The GNU build id in hexadecimal. Empty if the file has none.
    pub fn build_id(&self) -> String {
        let id = self.parse_or_log().and_then(|elf| elf.build_id().or_log("read a build id").flatten());
        hex::encode(id.unwrap_or_default())
    }

    /// The name and the CRC-32 of the separate debug file, from `.gnu_debuglink`.
    pub(super) fn debug_link(&self) -> Option<(String, u32)> {
        let (name, checksum) = self.parse_or_log()?.gnu_debuglink().or_log("read .gnu_debuglink")??;
        Some((String::from_utf8_lossy(name).into_owned(), checksum))
    }

    /// Whether the binary uses a function that loads a library or starts another program.
    pub fn can_load_code(&self) -> bool {
        self.uses_symbol(|name| {
            ["dlopen", "dlmopen", "system", "popen", "fexecve"].contains(&name)
                || ["execv", "execl", "posix_spawn", "pidfd_spawn"].iter().any(|stem| name.starts_with(stem))
        })
    }

    /// The dynamic loader that this program asks for.
    pub fn interpreter(&self) -> Option<PathBuf> {
        use std::os::unix::ffi::OsStrExt;
        let headers = self.parse_or_log()?.elf_program_headers();
        let name = headers
            .iter()
            .find_map(|header| header.interpreter(LittleEndian, &*self.headers).or_log("read PT_INTERP")?)?;
        Some(std::ffi::OsStr::from_bytes(name).into())
    }
}
