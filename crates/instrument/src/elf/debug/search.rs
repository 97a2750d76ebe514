//! Searches for a binary's separate debug file, and lists the paths at which the files that its DWARF refers to may
//! lie.

use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use slowcall_format::base::log::LogError;
use tracing::{debug, warn};

use super::DebugDetail;
use super::rooted_path::RootedPath;
use crate::elf::{ElfFile, FilePart, mini_debug_info};

const SYSTEM_FOLDER: &str = "/usr/lib/debug";
/// How many of a path's last components are tried below another folder.
const MAX_TAIL: usize = 32;

/// Where to look for debug files.
#[derive(Clone, Debug, Default)]
pub struct DebugSearch {
    /// The folders that the user named. The system's own is always searched after them.
    pub folders: Vec<PathBuf>,
}

/// Where one binary and its debug file were found. The search for the supplementary file and the split units starts
/// from there.
#[derive(Debug)]
pub struct DwarfLocator {
    binary: RootedPath,
    pub(super) build_id: String,
    /// The file that has the DWARF: the debug file, or the binary itself.
    dwarf_file: RootedPath,
    /// The folders that the user named.
    folders: Vec<RootedPath>,
    has_warned: AtomicBool,
}

impl DebugSearch {
    /// The debug file of `binary`, which lies at `path` below `root`. A process in a container has a root of its own.
    pub fn find(&self, binary: &ElfFile, root: &Path, path: &Path) -> Option<ElfFile> {
        self.find_with_locator(binary, root, path).0
    }

    /// The debug file, as from [`Self::find`], and a [`DwarfLocator`] if that file or the binary has DWARF.
    pub fn find_with_locator(
        &self,
        binary: &ElfFile,
        root: &Path,
        path: &Path,
    ) -> (Option<ElfFile>, Option<DwarfLocator>) {
        let (locator, link) = (self.locator_for(RootedPath::below(root, path), binary.build_id()), binary.debug_link());
        let mut candidates = locator.in_folders();
        candidates.extend(
            locator.system_folders().iter().filter_map(|folder| by_build_id(folder, &locator.build_id, "debug")),
        );
        if let Some(name) = link.as_ref().and_then(|(name, _)| Path::new(name).file_name()) {
            let home = locator.binary.folder();
            let usual = [home.join(".debug"), home.join(SYSTEM_FOLDER).join(relative(&home.path)), home];
            candidates.extend(locator.folders.iter().chain(&usual).map(|folder| folder.join(name)));
        }
        // A debug file with less detail than the binary would hide the binary's own DWARF.
        let found = best_match(candidates, DebugDetail::of(binary).max(DebugDetail::Symbols), |found| match &link {
            _ if !locator.build_id.is_empty() => found.build_id() == locator.build_id,
            Some((_, checksum)) => {
                let mut sum = crc32fast::Hasher::new();
                let read = found
                    .stream(FilePart::Whole, |bytes| sum.update(bytes))
                    .or_log("take the checksum of a debug file");
                read.is_some() && sum.finalize() == *checksum
            }
            None => false,
        });
        match found {
            Some((file, dwarf_file)) => {
                debug!("the debug file of {} is {}", path.display(), dwarf_file.path.display());
                let locator = super::has_dwarf(&file).then(|| DwarfLocator { dwarf_file, ..locator });
                (Some(file), locator)
            }
            None => {
                if let Some(excess) = mini_debug_info::describe_excess(binary) {
                    locator.warn_once(format_args!("lacks the names in its MiniDebugInfo, {excess}"));
                }
                (None, super::has_dwarf(binary).then_some(locator))
            }
        }
    }

    /// Searches the user's folders for the debug file, or a copy with symbols, of a binary that is known only from a
    /// recording.
    pub fn find_recorded(&self, build_id: &str, path: &Path) -> Option<(ElfFile, DwarfLocator)> {
        let locator = self.locator_for(RootedPath::own(path), build_id.into());
        let candidates = locator.in_folders();
        locator.find_by_build_id(candidates, DebugDetail::MiniDebugInfo)
    }

    /// The same in the system's folder of debug files.
    pub fn find_installed(&self, build_id: &str, path: &Path) -> Option<(ElfFile, DwarfLocator)> {
        let candidates = Vec::from_iter(by_build_id(&RootedPath::own(SYSTEM_FOLDER), build_id, "debug"));
        self.locator_for(RootedPath::own(path), build_id.into()).find_by_build_id(candidates, DebugDetail::Symbols)
    }

    /// Opens `file` if it is the debug file of a binary that is known only from a recording.
    pub fn check_fetched(&self, build_id: &str, path: &Path, file: &Path) -> Option<(ElfFile, DwarfLocator)> {
        let locator = self.locator_for(RootedPath::own(path), build_id.into());
        locator.find_by_build_id(vec![RootedPath::own(file)], DebugDetail::MiniDebugInfo)
    }

    /// Opens a recorded binary itself, if it is still at `path` and has DWARF. That is of use only if the user has
    /// named folders, which may have the files that the DWARF refers to.
    pub fn find_in_place(&self, build_id: &str, path: &Path) -> Option<(ElfFile, DwarfLocator)> {
        let candidates = Vec::from_iter((!self.folders.is_empty()).then(|| RootedPath::own(path)));
        self.locator_for(RootedPath::own(path), build_id.into()).find_by_build_id(candidates, DebugDetail::Dwarf)
    }

    fn locator_for(&self, binary: RootedPath, build_id: String) -> DwarfLocator {
        let folders = self.folders.iter().map(RootedPath::own).collect();
        DwarfLocator { dwarf_file: binary.clone(), binary, build_id, folders, has_warned: AtomicBool::new(false) }
    }
}

impl DwarfLocator {
    fn find_by_build_id(self, candidates: Vec<RootedPath>, min_detail: DebugDetail) -> Option<(ElfFile, Self)> {
        let belongs = |found: &ElfFile| !self.build_id.is_empty() && found.build_id() == self.build_id;
        best_match(candidates, min_detail, belongs).map(|(file, dwarf_file)| (file, Self { dwarf_file, ..self }))
    }

    /// `/usr/lib/debug`, below slowcall's root and below the process's.
    fn system_folders(&self) -> [RootedPath; 2] {
        [RootedPath::own(SYSTEM_FOLDER), self.binary.join(SYSTEM_FOLDER)]
    }

    /// Each of the user's folders, and `usr/lib/debug` within it, in case it is an unpacked package.
    fn trees(&self) -> impl Iterator<Item = RootedPath> {
        self.folders.iter().flat_map(|folder| [folder.clone(), folder.join(relative(Path::new(SYSTEM_FOLDER)))])
    }

    /// The candidates for the debug file in the user's folders: by build id, under the binary's own path, and every
    /// file at the top.
    fn in_folders(&self) -> Vec<RootedPath> {
        let mut candidates = Vec::new();
        for tree in self.trees() {
            let mirrored = tree.join(relative(&self.binary.path));
            candidates.extend(by_build_id(&tree, &self.build_id, "debug"));
            candidates.extend([mirrored.with_suffix(".debug"), mirrored]);
        }
        candidates.extend(self.top_level_files());
        candidates
    }

    /// The files at the top of the user's folders.
    pub(super) fn top_level_files(&self) -> impl Iterator<Item = RootedPath> {
        self.folders.iter().flat_map(RootedPath::list)
    }

    /// The candidates in all `.build-id` folders.
    pub(super) fn with_build_id(&self, build_id: &str, extension: &str) -> impl Iterator<Item = RootedPath> {
        self.trees().chain(self.system_folders()).filter_map(move |tree| by_build_id(&tree, build_id, extension))
    }

    /// The candidates for a file that the DWARF names by `path`. A build's files are mostly moved, so besides `path`
    /// itself each tail of it is tried near the binary and in each folder of debug files.
    pub(super) fn candidates_for(&self, path: &Path) -> Vec<RootedPath> {
        let homes = [self.dwarf_file.resolve_symlinks().folder(), self.dwarf_file.folder(), self.binary.folder()];
        let mut candidates = Vec::from_iter(homes.iter().map(|home| home.join(path)).chain([RootedPath::own(path)]));
        let names = path.components().rev().take_while(|part| matches!(part, Component::Normal(_))).take(MAX_TAIL);
        let names = Vec::from_iter(names);
        for base in homes.into_iter().chain(self.trees()).chain(self.system_folders()) {
            candidates
                .extend((1..=names.len()).map(|count| base.join(PathBuf::from_iter(names[..count].iter().rev()))));
        }
        candidates
    }

    /// The candidates for a `.dwp` file, which nothing in the binary names.
    pub(super) fn package_candidates(&self) -> impl Iterator<Item = RootedPath> {
        let neighbours = [&self.dwarf_file, &self.binary].into_iter().flat_map(|file| file.folder().list());
        let neighbours = neighbours.filter(|file| file.path.extension().is_some_and(|extension| extension == "dwp"));
        let named = self.candidates_for(&self.binary.with_suffix(".dwp").path);
        named
            .into_iter()
            .chain(self.with_build_id(&self.build_id, "dwp"))
            .chain(neighbours)
            .chain(self.top_level_files())
    }

    /// Warns that the binary lacks some debug information. Only the first warning for a binary is shown.
    pub(super) fn warn_once(&self, lack: std::fmt::Arguments<'_>) {
        if !self.has_warned.swap(true, Ordering::Relaxed) {
            warn!("{} {lack}", self.binary.path.file_name().unwrap_or_default().display());
        }
    }
}

/// A file that DWARF refers to, and that was not found.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{} is missing or from another build", .0.display())]
pub struct Missing(pub(super) PathBuf);

fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

fn by_build_id(folder: &RootedPath, build_id: &str, extension: &str) -> Option<RootedPath> {
    let (first, rest) =
        build_id.split_at_checked(2).filter(|_| build_id.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    Some(folder.join(format!(".build-id/{first}/{rest}.{extension}")))
}

/// The first of the candidates with the most detail, among those that have at least `min_detail` and that `belongs`
/// accepts. The stripped binary itself may be among the candidates.
fn best_match(
    candidates: Vec<RootedPath>,
    min_detail: DebugDetail,
    belongs: impl Fn(&ElfFile) -> bool,
) -> Option<(ElfFile, RootedPath)> {
    let mut best: Option<(DebugDetail, ElfFile, RootedPath)> = None;
    for location in candidates {
        let Some(file) = location.open().filter(ElfFile::is_linked) else { continue };
        let detail = DebugDetail::of(&file);
        if detail >= min_detail && best.as_ref().is_none_or(|(so_far, ..)| detail > *so_far) && belongs(&file) {
            best = Some((detail, file, location));
            if detail == DebugDetail::Dwarf {
                break;
            }
        }
    }
    best.map(|(_, file, location)| (file, location))
}
