//! Reads a runtime's structures from a process that runs on meanwhile. Any of them may be torn, freed or made up.

use foldhash::HashMap;
use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::log::LogError;

use crate::process::Process;

/// Structures that are read together mostly lie near one another, and a system call costs as much as copying this.
const BLOCK: u64 = 2048;

pub trait Memory {
    /// None unless all the bytes can be read.
    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>>;
}

impl Memory for Process {
    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.read(LiveAddress(address), length).or_trace("read a runtime's structure")
    }
}

/// A copy of the memory from address zero on.
impl Memory for Vec<u8> {
    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.get(address as usize..)?.get(..length).map(Into::into)
    }
}

/// One look at the memory, in which each block is read only once.
pub struct MemoryView<'a> {
    memory: &'a dyn Memory,
    blocks: HashMap<u64, Option<Vec<u8>>>,
}

impl<'a> MemoryView<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, blocks: HashMap::default() }
    }

    /// Has every block read anew.
    pub fn forget(&mut self) {
        self.blocks.clear();
    }

    /// The field at this offset of a structure. None if that is at null, or the field is not aligned to its size.
    pub fn field<T: bytemuck::Pod>(&mut self, structure: u64, offset: u64) -> Option<T> {
        let address =
            structure.checked_add(offset).filter(|&at| structure != 0 && at.is_multiple_of(size_of::<T>() as u64))?;
        let (start, within) = (address - address % BLOCK, (address % BLOCK) as usize);
        let block = self.blocks.entry(start).or_insert_with(|| self.memory.bytes(start, BLOCK as usize)).as_ref()?;
        block.get(within..within + size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub fn word(&mut self, structure: u64, offset: u64) -> Option<u64> {
        self.field(structure, offset)
    }

    /// Whether the bytes at this address are this text and a zero.
    pub fn has_string(&mut self, address: u64, text: &str) -> bool {
        text.bytes().chain([0]).zip(0..).all(|(letter, at)| self.field::<u8>(address, at) == Some(letter))
    }

    pub fn bytes(&mut self, structure: u64, offset: u64, length: usize) -> Option<Vec<u8>> {
        let address = structure.checked_add(offset)?;
        let within = (address % BLOCK) as usize;
        let known = self
            .blocks
            .get(&(address - address % BLOCK))
            .and_then(|block| block.as_ref()?.get(within..within + length));
        known.map(Into::into).or_else(|| self.memory.bytes(address, length))
    }
}
