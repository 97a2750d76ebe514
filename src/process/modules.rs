//! The ELF files that a process has loaded, found from its memory map.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use super::{Mapping, Process};
use crate::base::address::{Bias, LiveAddress, PAGE};
use crate::binary::Segment;

/// The first executable mapping of each file, once for each time that it is loaded.
pub fn code_mappings(maps: &[Mapping]) -> Vec<&Mapping> {
    let is_code =
        |mapping: &&Mapping| mapping.executable && !mapping.shared && mapping.inode != 0 && mapping.path.is_absolute();
    let mut found: Vec<&Mapping> = maps.iter().filter(is_code).collect();
    found.dedup_by(|later, first| later.inode == first.inode && later.offset > first.offset);
    found
}

/// Opens the very file that is mapped, even from outside its container, or if its name is gone.
pub fn open(process: &Process, mapping: &Mapping) -> io::Result<File> {
    let dir = process.dir();
    let range = format!("{:x}-{:x}", mapping.range.start.0, mapping.range.end.0);
    // The first takes privileges.
    File::open(dir.join("map_files").join(range)).or_else(|_| {
        let program = dir.join("exe");
        if program.metadata().is_ok_and(|metadata| metadata.ino() == mapping.inode) {
            return File::open(program);
        }
        if mapping.deleted {
            return Err(io::Error::other("it was deleted or replaced, and only root can open the mapped copy"));
        }
        File::open(dir.join("root").join(mapping.path.strip_prefix("/").unwrap_or(&mapping.path)))
    })
}

/// None unless all of the file's code is mapped as a loader would map it.
pub fn bias(maps: &[Mapping], first: &Mapping, segments: &[Segment]) -> Option<Bias> {
    let mut code = segments.iter().filter(|segment| segment.executable && !segment.range.is_empty());
    let segment = code.clone().find(|segment| segment.offset & !(PAGE - 1) == first.offset)?;
    let bias = Bias(first.range.start.0.wrapping_sub(segment.range.start.page().0));
    let is_mapped = |address: LiveAddress| {
        let mapping = maps.get(maps.partition_point(|mapping| mapping.range.end <= address));
        mapping.is_some_and(|mapping| mapping.range.start <= address && mapping.executable && !mapping.shared)
    };
    code.all(|segment| is_mapped(bias.live(segment.range.start)) && is_mapped(bias.live(segment.range.end + u64::MAX)))
        .then_some(bias)
}
