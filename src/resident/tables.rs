//! The records in a process's private memory of what was done to it: the directory of modules, and
//! at the start of each module's stubs a header and the bytes that were replaced.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Resident;
use crate::base::address::{LiveAddress, PAGE};
use crate::patch::MAX_PATCH;
use crate::process::Process;
use crate::shm::layout::{DIRECTORY, ProbeId, directory};
use crate::x86_64::stub::Patch;

const MAGIC: u64 = u64::from_le_bytes(*b"slowstub");
pub(super) const HEADER_SIZE: u64 = 64;
pub(super) const UNDO_SIZE: usize = 20 + 2 * MAX_PATCH;
const ENTRY_WORDS: usize = directory::SIZE as usize / 8;
/// No module has this much code or this many patches.
const MAX_SIZE: u64 = 1 << 31;

/// A patched module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    /// Empty once the module has been unloaded.
    pub code: Range<LiveAddress>,
    pub(super) bitmap: LiveAddress,
    /// The mapping that starts with the header.
    pub stubs: Range<LiveAddress>,
    pub(super) patches: u64,
    /// The id of its first function.
    pub first: ProbeId,
}

/// One patch, and the function that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Undo {
    pub probe: ProbeId,
    pub function: LiveAddress,
    pub patch: Patch,
}

impl Undo {
    pub fn encode(&self) -> Vec<u8> {
        let patch = &self.patch;
        let function = ((self.function - patch.at) as i32).to_le_bytes();
        let from = patch.reached_from.map_or(0, |from| (from - patch.at) as i16).to_le_bytes();
        let length = [patch.jump().len() as u8];
        let mut bytes = [
            &patch.at.0.to_le_bytes()[..],
            &function,
            &self.probe.0.to_le_bytes(),
            &from,
            &length,
            patch.original(),
            patch.jump(),
        ]
        .concat();
        bytes.resize(UNDO_SIZE, 0);
        bytes
    }

    fn decode(bytes: &[u8; UNDO_SIZE]) -> Option<Self> {
        let (&at, rest) = bytes.split_first_chunk()?;
        let (&function, rest) = rest.split_first_chunk()?;
        let (&probe, rest) = rest.split_first_chunk()?;
        let (&from, rest) = rest.split_first_chunk()?;
        let (&length, rest) = rest.split_first()?;
        let (original, jump) = rest.split_at_checked(length.into())?;
        let at = LiveAddress(u64::from_le_bytes(at));
        let reached_from = Some(i16::from_le_bytes(from)).filter(|&from| from != 0).map(|from| at + from as u64);
        let patch = Patch::new(at, original, jump, reached_from);
        Some(Self {
            probe: ProbeId(u32::from_le_bytes(probe)),
            function: at + i32::from_le_bytes(function) as u64,
            patch,
        })
    }
}

impl Module {
    pub(super) fn header(&self) -> [u64; 4] {
        [MAGIC, self.stubs.end - self.stubs.start, self.patches, self.first.0.into()]
    }

    /// In the order of their functions.
    pub(super) fn undo_table(&self, process: &Process) -> Result<Vec<Undo>> {
        let bytes = process.read(self.stubs.start + HEADER_SIZE, self.patches as usize * UNDO_SIZE)?;
        let table = bytes.as_chunks().0.iter().filter_map(Undo::decode);
        Ok(table.filter(|undo| self.code.contains(&undo.patch.at) && self.code.contains(&undo.function)).collect())
    }

    /// Makes a tail call of these functions end its caller, as one of untraced code does.
    pub(super) fn mark_untraced(&self, process: &Process, functions: &[LiveAddress]) -> Result<()> {
        let offsets = || functions.iter().map(|&function| function - self.code.start);
        let (Some(first), Some(last)) = (offsets().min(), offsets().max()) else { return Ok(()) };
        let mut bytes = process.read(self.bitmap + first / 8, (last / 8 - first / 8 + 1) as usize)?;
        offsets().for_each(|offset| bytes[(offset / 8 - first / 8) as usize] &= !(1 << (offset % 8)));
        process.write(self.bitmap + first / 8, &bytes)
    }
}

fn ensure_room(modules: usize) -> Result<()> {
    ensure!(modules < directory::CAPACITY, "it has more than {} modules", directory::CAPACITY - 1);
    Ok(())
}

impl Resident {
    pub fn modules(&self, process: &Process) -> Result<Vec<Module>> {
        let mut modules = Vec::new();
        for index in 0..directory::CAPACITY {
            let entry: [u64; ENTRY_WORDS] = process.read_words(self.entry(index))?;
            let [start, length, bitmap, stubs] =
                [directory::START, directory::LENGTH, directory::BITMAP, directory::STUBS]
                    .map(|field| entry[field as usize / 8]);
            if start == 0 {
                break;
            }
            // A recorder that was killed while it freed them leaves entries without stubs.
            let Ok([MAGIC, size @ ..MAX_SIZE, patches, first]) = process.read_words(LiveAddress(stubs)) else {
                continue;
            };
            ensure!(
                patches < size / UNDO_SIZE as u64 && length < MAX_SIZE,
                "slowcall's tables in it have been overwritten"
            );
            let (start, stubs) = (LiveAddress(start), LiveAddress(stubs));
            modules.push(Module {
                code: start..start + length,
                bitmap: LiveAddress(bitmap),
                stubs: stubs..stubs + size,
                patches,
                first: ProbeId(first as u32),
            });
        }
        Ok(modules)
    }

    /// Probes read the directory, so this is for when no thread runs.
    pub(super) fn write_directory(&self, process: &Process, modules: &[Module]) -> Result<()> {
        ensure_room(modules.len())?;
        let mut words = vec![[0; ENTRY_WORDS]; modules.len() + 1];
        for (entry, module) in words.iter_mut().zip(modules) {
            let length = module.code.end - module.code.start;
            let fields = [
                (directory::START, module.code.start.0),
                (directory::LENGTH, length),
                (directory::BITMAP, module.bitmap.0),
                (directory::STUBS, module.stubs.start.0),
            ];
            fields.into_iter().for_each(|(field, value)| entry[field as usize / 8] = value);
        }
        process.write_words(self.entry(0), words.as_flattened())
    }

    /// Notes after the `known` modules that stubs of these sizes are about to be mapped, and returns where the process
    /// is to put their addresses. Probes take such entries for the end, and the next `write_directory` replaces them.
    pub(super) fn expect_stubs(&self, process: &Process, known: usize, sizes: &[u64]) -> Result<Vec<LiveAddress>> {
        ensure_room(known + sizes.len())?;
        let mut words = vec![[0; ENTRY_WORDS]; sizes.len() + 1];
        words.iter_mut().zip(sizes).for_each(|(entry, &size)| entry[directory::EXPECTED as usize / 8] = size);
        process.write_words(self.entry(known), words.as_flattened())?;
        Ok((known..known + sizes.len()).map(|index| self.entry(index) + directory::STUBS as u64).collect())
    }

    /// The stubs that have been mapped and not yet listed, as modules that have been unloaded.
    pub(super) fn strays(&self, process: &Process) -> Result<Vec<Module>> {
        let mut strays = Vec::new();
        for index in 0..directory::CAPACITY {
            let entry: [u64; ENTRY_WORDS] = process.read_words(self.entry(index))?;
            match [directory::START, directory::EXPECTED, directory::STUBS].map(|field| entry[field as usize / 8]) {
                [0, 0, _] => break,
                // An error's number is no multiple of a page.
                [0, size @ ..MAX_SIZE, stubs @ (1..)] if stubs.is_multiple_of(PAGE) => {
                    let start = LiveAddress(stubs);
                    let (code, stubs) = (start..start, start..start + size);
                    strays.push(Module { code, bitmap: start, stubs, patches: 0, first: ProbeId(0) });
                }
                _ => {}
            }
        }
        Ok(strays)
    }

    fn entry(&self, index: usize) -> LiveAddress {
        self.at(DIRECTORY + index as i32 * directory::SIZE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_undo_record_comes_back_for_every_reach_of_a_short_jump() {
        let at = LiveAddress(0x5555_0000_1000);
        let holes = (-126i64..=129).filter(|&distance| distance != 0).map(|distance| Some(at + (-distance) as u64));
        for (reached_from, length) in holes.map(|from| (from, 5)).chain([(None, 2), (None, MAX_PATCH)]) {
            let patch = Patch::new(at, &[1; 20], &vec![2; length], reached_from);
            let undo = Undo { probe: ProbeId(77), function: LiveAddress(0x5554_f000_0000), patch };
            assert_eq!(Undo::decode(&undo.encode().try_into().unwrap()), Some(undo));
        }
    }
}
