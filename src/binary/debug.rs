//! Finds a binary's separate debug file, and reads names and source lines.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::{Context, LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{Dwarf, Reader, SectionId};
use object::{CompressionFormat, Object, ObjectSection};

use super::dwarf::{self, LazyReader};
use super::{ElfFile, Part, Symbol, names, symbols};
use crate::base::address::FileAddress;
use crate::base::source::SourceLine;

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// Where to look for debug files.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// The folders that the user named. The system's own is always searched after them.
    pub folders: Vec<PathBuf>,
}

impl Search {
    /// The debug file of `binary`, which lies at `path` below `root`: a process in a container has
    /// a root of its own.
    pub fn beside(&self, binary: &ElfFile, root: &Path, path: &Path) -> Option<ElfFile> {
        let (build_id, link) = (binary.build_id(), binary.debug_link());
        let home = path.parent()?.strip_prefix("/").ok()?;
        let system = root.join(SYSTEM_FOLDER.trim_start_matches('/'));
        let mut candidates = self.candidates(&build_id, path);
        candidates.extend(
            [Path::new(SYSTEM_FOLDER), &system].into_iter().filter_map(|folder| by_build_id(folder, &build_id)),
        );
        if let Some(name) = link.as_ref().and_then(|(name, _)| Path::new(name).file_name()) {
            let usual = [root.join(home), root.join(home).join(".debug"), system.join(home)];
            candidates.extend(self.folders.iter().chain(&usual).map(|folder| folder.join(name)));
        }
        first_match(candidates, |found| match &link {
            _ if !build_id.is_empty() => found.build_id() == build_id,
            Some((_, checksum)) => {
                let mut sum = crc32fast::Hasher::new();
                found.stream(Part::Whole, |bytes| sum.update(bytes)).is_ok() && sum.finalize() == *checksum
            }
            None => false,
        })
    }

    /// The debug file, or an unstripped copy, of a binary that is known only from a recording.
    pub fn recorded(&self, build_id: &str, path: &Path) -> Option<ElfFile> {
        first_match(self.candidates(build_id, path), |found| !build_id.is_empty() && found.build_id() == build_id)
    }

    /// In the user's folders: by build id, under the binary's own path, or any file at the top.
    fn candidates(&self, build_id: &str, path: &Path) -> Vec<PathBuf> {
        let mut candidates = Vec::new();
        for folder in &self.folders {
            candidates.extend(by_build_id(folder, build_id));
            let mirrored = folder.join(path.strip_prefix("/").unwrap_or(path));
            candidates.push(format!("{}.debug", mirrored.display()).into());
            candidates.push(mirrored);
            candidates.extend(std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
        candidates
    }
}

fn by_build_id(folder: &Path, build_id: &str) -> Option<PathBuf> {
    let (first, rest) =
        build_id.split_at_checked(2).filter(|_| build_id.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    Some(folder.join(".build-id").join(first).join(format!("{rest}.debug")))
}

fn first_match(candidates: Vec<PathBuf>, belongs: impl Fn(&ElfFile) -> bool) -> Option<ElfFile> {
    // The stripped binary itself may lie among the candidates.
    let files = candidates.iter().filter(|path| path.is_file()).filter_map(|path| ElfFile::open(path).ok());
    files.filter(belongs).find(has_names)
}

/// False for a stripped file, which names only what it exports.
pub fn has_names(file: &ElfFile) -> bool {
    file.parse().is_ok_and(|elf| elf.symbols().next().is_some() || elf.has_debug_symbols())
}

/// The function symbols of one file.
pub struct Names(Vec<Symbol>);

impl Names {
    pub fn read(file: &ElfFile) -> Self {
        Self(symbols::read(file, None).unwrap_or_default())
    }

    pub fn symbol_at(&self, address: FileAddress) -> Option<&str> {
        let first = self.0.get(self.0.partition_point(|symbol| symbol.address < address))?;
        (first.address == address && first.is_function).then_some(&first.name)
    }
}

/// The DWARF line tables of one file.
pub struct Lines(Context<LazyReader>);

impl Lines {
    /// None if the file has no debug information.
    pub fn read(file: &ElfFile) -> Option<Self> {
        let has_lines = file.parse().ok()?.has_debug_symbols();
        has_lines.then(|| Context::from_dwarf(dwarf::load(file, |id| Some(id.name()))?).ok().map(Self))?
    }

    /// The bytes of DWARF in a file, and how many of them [`Self::read`] would decompress into memory.
    pub fn size(file: &ElfFile) -> (u64, u64) {
        let Ok(elf) = file.parse() else { return (0, 0) };
        let dwarf = elf.sections().filter(|section| section.name().is_ok_and(|name| name.contains("debug_")));
        dwarf.filter_map(|section| section.compressed_file_range().ok()).fold((0, 0), |(total, unpacked), range| {
            let more = if range.format == CompressionFormat::None { 0 } else { range.uncompressed_size };
            (total.saturating_add(range.uncompressed_size), unpacked.saturating_add(more))
        })
    }

    /// The functions that the instruction at `address` belongs to: the one that was inlined last, and
    /// on out to the one that has the code.
    pub fn at(&self, address: FileAddress) -> Vec<SourceLine> {
        let mut found = Vec::new();
        let mut lookup = self.0.find_frames(address.0);
        let mut frames = loop {
            match lookup {
                LookupResult::Load { load, continuation } => lookup = continuation.resume(split_unit(&load)),
                LookupResult::Output(Ok(frames)) => break frames,
                LookupResult::Output(Err(_)) => return found,
            }
        };
        while let Ok(Some(frame)) = frames.next() {
            let (file, line) =
                frame.location.and_then(|location| Some((location.file?.into(), location.line?))).unzip();
            let function = frame.function.and_then(|name| Some(names::readable(&name.raw_name().ok()?)));
            found.push(SourceLine { function, file, line });
        }
        found
    }
}

/// The `.dwo` file in which `-gsplit-dwarf` has left a unit's functions.
fn split_unit(load: &SplitDwarfLoad<LazyReader>) -> Option<Arc<Dwarf<LazyReader>>> {
    let mut path = PathBuf::new();
    for part in load.comp_dir.iter().chain([load.path.as_ref()?]) {
        path.push(OsStr::from_bytes(&part.to_slice().ok()?));
    }
    let file = ElfFile::of_any_kind(path.is_file().then(|| File::open(&path).ok())??).ok()?;
    let mut dwarf = dwarf::load(&file, SectionId::dwo_name)?;
    // A later build may have replaced the file.
    let unit = dwarf.unit(dwarf.units().next().ok()??).ok()?;
    dwarf.make_dwo(&load.parent);
    (unit.dwo_id == Some(load.dwo_id)).then(|| dwarf.into())
}
