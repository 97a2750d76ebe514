//! Reads DWARF sections from a file a block at a time, as they are needed. They can have gigabytes, of
//! which a few lookups touch little, and a mapping would raise SIGBUS if someone truncated the file.

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use gimli::{Dwarf, Error, LittleEndian, Reader, ReaderOffsetId, Result, SectionId};
use object::read::elf::SectionHeader;
use object::{CompressedData, CompressionFormat, Object, ObjectSection, elf};

use super::ElfFile;

const BLOCK: usize = 16 << 10;

/// Is read when it is first needed. None if that has failed.
type Block = OnceLock<Option<Box<[u8]>>>;

#[derive(Debug)]
enum Section {
    InFile {
        file: Arc<File>,
        offset: u64,
        size: usize,
        blocks: Box<[Block]>,
    },
    /// It is missing, or had to be decompressed.
    InMemory(Vec<u8>),
}

impl Section {
    /// At least one byte from `at` on. None past the end, or if the file has shrunk.
    fn bytes_from(&self, at: usize) -> Option<&[u8]> {
        let bytes = match self {
            Self::InMemory(bytes) => bytes.get(at..),
            Self::InFile { file, offset, size, blocks } => {
                let start = at - at % BLOCK;
                let block = blocks.get(at / BLOCK)?.get_or_init(|| {
                    let mut block = vec![0; BLOCK.min(size - start)];
                    file.read_exact_at(&mut block, offset + start as u64).ok().map(|()| block.into())
                });
                block.as_ref()?.get(at - start..)
            }
        };
        bytes.filter(|bytes| !bytes.is_empty())
    }
}

/// A range of a section.
#[derive(Clone, Debug)]
pub(super) struct LazyReader {
    section: Arc<Section>,
    start: usize,
    end: usize,
}

/// The file's debug information. `name_of` gives the sections' names, which differ in a `.dwo` file.
pub(super) fn load(file: &ElfFile, name_of: fn(SectionId) -> Option<&'static str>) -> Option<Dwarf<LazyReader>> {
    let (elf, shared) = (file.parse().ok()?, Arc::new(file.file().try_clone().ok()?));
    let find = |name: &str| {
        // This finds `.zdebug_info` for `.debug_info` too.
        let section = elf.section_by_name(name)?;
        if section.name().ok()?.starts_with(".zdebug") {
            return decompressed_gnu(&file.read_section(name)?.1);
        }
        if section.elf_section_header().sh_flags(object::LittleEndian).contains(elf::SHF_COMPRESSED) {
            return decompressed(&file.read_section(name)?.1);
        }
        let (offset, size) = (section.file_range()?.0, section.data().ok()?.len());
        let blocks = std::iter::repeat_with(OnceLock::new).take(size.div_ceil(BLOCK)).collect();
        Some(Section::InFile { file: shared.clone(), offset, size, blocks })
    };
    let reader = |id| {
        let section = name_of(id).and_then(find).unwrap_or(Section::InMemory(Vec::new()));
        let end = match &section {
            Section::InFile { size, .. } => *size,
            Section::InMemory(bytes) => bytes.len(),
        };
        Ok::<_, Error>(LazyReader { section: section.into(), start: 0, end })
    };
    Dwarf::load(reader).ok()
}

/// The section starts with an `Elf64_Chdr`.
fn decompressed(bytes: &[u8]) -> Option<Section> {
    let (header, data) = object::from_bytes::<elf::CompressionHeader64<object::LittleEndian>>(bytes).ok()?;
    let format = match header.ch_type.get(object::LittleEndian) {
        elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
        elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
        _ => return None,
    };
    decompress(CompressedData { format, data, uncompressed_size: header.ch_size.get(object::LittleEndian) })
}

/// A `.zdebug` section starts with `ZLIB` and its size, big-endian.
fn decompressed_gnu(bytes: &[u8]) -> Option<Section> {
    let (size, data) = bytes.strip_prefix(b"ZLIB")?.split_first_chunk()?;
    decompress(CompressedData { format: CompressionFormat::Zlib, data, uncompressed_size: u64::from_be_bytes(*size) })
}

fn decompress(data: CompressedData<'_>) -> Option<Section> {
    Some(Section::InMemory(data.decompress().ok()?.into_owned()))
}

impl LazyReader {
    fn ended(&self) -> Error {
        Error::UnexpectedEof(self.offset_id())
    }

    /// Where the next `length` bytes end, if there are that many.
    fn after(&self, length: usize) -> Result<usize> {
        if length <= self.len() { Ok(self.start + length) } else { Err(self.ended()) }
    }

    /// At least one of the bytes that lie `skipped` bytes on.
    fn piece(&self, skipped: usize) -> Result<&[u8]> {
        let bytes = self.section.bytes_from(self.start + skipped).filter(|_| skipped < self.len());
        bytes.map(|bytes| &bytes[..bytes.len().min(self.len() - skipped)]).ok_or_else(|| self.ended())
    }
}

impl Reader for LazyReader {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.end - self.start
    }

    fn empty(&mut self) {
        self.start = self.end;
    }

    fn truncate(&mut self, length: usize) -> Result<()> {
        self.after(length).map(|end| self.end = end)
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start - base.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.start as u64)
    }

    /// Only gimli's messages ask, and none is shown.
    fn lookup_offset_id(&self, _: ReaderOffsetId) -> Option<usize> {
        None
    }

    fn find(&self, byte: u8) -> Result<usize> {
        let mut skipped = 0;
        loop {
            let piece = self.piece(skipped)?;
            if let Some(index) = memchr::memchr(byte, piece) {
                return Ok(skipped + index);
            }
            skipped += piece.len();
        }
    }

    fn skip(&mut self, length: usize) -> Result<()> {
        self.after(length).map(|start| self.start = start)
    }

    fn split(&mut self, length: usize) -> Result<Self> {
        let head = Self { end: self.after(length)?, ..self.clone() };
        self.start = head.end;
        Ok(head)
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len()];
        self.clone().read_slice(&mut bytes).map(|()| bytes.into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        String::from_utf8(self.to_slice()?.into_owned()).map(Cow::Owned).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?).into_owned().into())
    }

    fn read_slice(&mut self, buffer: &mut [u8]) -> Result<()> {
        let mut done = 0;
        while done < buffer.len() {
            let piece = self.piece(done)?;
            let length = piece.len().min(buffer.len() - done);
            buffer[done..done + length].copy_from_slice(&piece[..length]);
            done += length;
        }
        self.skip(done)
    }
}
