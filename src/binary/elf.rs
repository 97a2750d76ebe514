//! Opens an ELF file, and refuses the kinds that can't be traced.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::{Architecture, FileKind, LittleEndian, Object, ObjectKind, elf};

pub(super) type Elf<'data> = ElfFile64<'data, LittleEndian>;

/// Why a file can't be traced. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Unsupported {
    #[error("can't be read: {0}")]
    Unreadable(io::Error),
    #[error("is not an ELF program or library")]
    NotElf,
    #[error("is a 32-bit binary; slowcall traces 64-bit x86-64 code only")]
    Narrow,
    #[error("is built for another processor ({0}); slowcall traces x86-64 code only")]
    Foreign(String),
    #[error("is a Go program; Go's runtime moves and walks stacks in ways that patching would break")]
    Go,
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

/// An x86-64 ELF file, held open so that it can be read after it was replaced or deleted.
pub struct ElfFile {
    file: File,
    bytes: Mmap,
}

impl ElfFile {
    pub fn open(path: &Path) -> Result<Self, Unsupported> {
        // Without O_NONBLOCK, opening a FIFO would hang.
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        Self::new(file.map_err(Unsupported::Unreadable)?)
    }

    pub fn new(file: File) -> Result<Self, Unsupported> {
        if !file.metadata().map_err(Unsupported::Unreadable)?.is_file() {
            return Err(Unsupported::NotElf);
        }
        // SAFETY: the bytes are only parsed, with every index checked, so a change to the file
        // under the mapping can give a wrong plan but no wild access. A plan is compared with the
        // live code before it is used.
        #[allow(unsafe_code)]
        let bytes = unsafe { Mmap::map(&file) }.map_err(Unsupported::Unreadable)?;
        match FileKind::parse(&*bytes) {
            Ok(FileKind::Elf64) => {}
            Ok(FileKind::Elf32) => return Err(Unsupported::Narrow),
            _ if bytes.starts_with(&elf::ELFMAG) => return Err(Unsupported::Damaged("its header is wrong".into())),
            _ => return Err(Unsupported::NotElf),
        }
        let header = elf::FileHeader64::<object::Endianness>::parse(&*bytes)?;
        let machine = header.e_machine(header.endian()?);
        if machine != elf::EM_X86_64 {
            let name = match machine {
                elf::EM_AARCH64 | elf::EM_ARM => "Arm".into(),
                other => format!("ELF machine {}", other.0),
            };
            return Err(Unsupported::Foreign(name));
        }
        let opened = Self { file, bytes };
        let parsed = opened.parse()?;
        if parsed.architecture() != Architecture::X86_64
            || !matches!(parsed.kind(), ObjectKind::Executable | ObjectKind::Dynamic)
        {
            return Err(Unsupported::NotLinked);
        }
        Ok(opened)
    }

    pub(super) fn parse(&self) -> Result<Elf<'_>, Unsupported> {
        Ok(Elf::parse(&*self.bytes)?)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Keeps the file open, and lets go of its pages.
    pub fn into_file(self) -> File {
        self.file
    }

    /// A path that leads to this very file, whatever has happened to its name.
    pub(super) fn stable_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// In hexadecimal, or empty if the file has none.
    pub fn build_id(&self) -> String {
        let id = self.parse().ok().and_then(|elf| elf.build_id().ok().flatten());
        hex::encode(id.unwrap_or_default())
    }

    /// The name and checksum of the separate debug file.
    pub(super) fn debug_link(&self) -> Option<(String, u32)> {
        let (name, checksum) = self.parse().ok()?.gnu_debuglink().ok()??;
        Some((String::from_utf8_lossy(name).into_owned(), checksum))
    }

    /// Whether it can load a library or start another program.
    pub fn can_load_code(&self) -> bool {
        use object::ObjectSymbol;
        let loads = |name: &str| {
            ["dlopen", "dlmopen", "system", "popen", "fexecve"].contains(&name)
                || ["execv", "execl", "posix_spawn", "pidfd_spawn"].iter().any(|stem| name.starts_with(stem))
        };
        self.parse().is_ok_and(|elf| {
            let imported = elf.dynamic_symbols().filter(|symbol| symbol.is_undefined());
            imported.chain(elf.symbols()).any(|symbol| symbol.name().is_ok_and(loads))
        })
    }

    /// The dynamic loader that this program asks for.
    pub fn interpreter(&self) -> Option<PathBuf> {
        use std::os::unix::ffi::OsStrExt;
        let headers = self.parse().ok()?.elf_program_headers();
        let name = headers.iter().find_map(|header| header.interpreter(LittleEndian, self.bytes()).ok()?)?;
        Some(std::ffi::OsStr::from_bytes(name).into())
    }
}
