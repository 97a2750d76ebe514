//! Looks up functions, frame sizes and source lines in Go's pclntab. The file is not trusted, so whatever lies outside the
//! table is missing.
//!
//! A value that changes along a function's code, such as the line, is stored as pairs of variable-length numbers: how much
//! the value changes, and for how many bytes of code it then holds.

use std::ffi::CStr;
use std::ops::Range;

use slowcall_format::base::address::FileAddress;
use slowcall_format::base::source::SourceLine;

use super::module_data::{ModuleData, NAMES_OFFSET, OLD_FORMAT};
use crate::elf::contents::{LoadLayout, Segment};
use crate::elf::file::ElfFile;

// The offsets of the `u32` fields of a function's entry.
const NAME: usize = 4;
const FRAME_SIZES: usize = 16;
const FILES: usize = 20;
const LINES: usize = 24;
const TABLE_COUNT: usize = 28;
const UNIT: usize = 32;

// A function's further tables, by their numbers.
const UNSAFE_POINTS: usize = 0;
const INLINE_INDEXES: usize = 2;
/// In the table of unsafe points: the runtime never preempts a goroutine at this instruction.
const UNSAFE: i32 = -2;
// A function's further data, by their numbers.
const INLINE_TREE: usize = 3;
const WRAPPED_FUNCTION: usize = 7;

// A function's flags.
const IS_OUTERMOST: u8 = 1;
const SWITCHES_STACKS: u8 = 2;
const IS_ASSEMBLY: u8 = 4;

const MAX_INLINE_DEPTH: usize = 64;

pub struct GoTable {
    module: ModuleData,
    file: ElfFile,
    segments: Vec<Segment>,
    count: usize,
    /// Where the table's parts begin: the names, the units' lists of files, the files, the values, and the functions.
    parts: [usize; 5],
}

#[derive(Clone)]
pub struct GoFunction<'a> {
    table: &'a GoTable,
    /// The offset of its entry in the table.
    entry: usize,
    /// Its code, with the padding behind that.
    pub range: Range<FileAddress>,
}

impl GoTable {
    /// None if the binary has no table, or one from before Go 1.18.
    pub fn read(file: ElfFile) -> Option<Self> {
        let (module, segments) = (ModuleData::find(&file)?, LoadLayout::read(&file).ok()?.segments);
        let word = |at: usize| Some(u64::from_le_bytes(*module.table.get(at..)?.first_chunk()?) as usize);
        let parts = [0, 1, 2, 3, 4].map(|index| word(NAMES_OFFSET + 8 * index).unwrap_or(usize::MAX));
        let count = word(8).filter(|&count| count <= module.table.len() / 8)?;
        parts.iter().all(|&part| part <= module.table.len()).then_some(Self { module, file, segments, count, parts })
    }

    fn number(&self, at: usize) -> Option<u32> {
        self.module.table.get(at..)?.first_chunk().copied().map(u32::from_le_bytes)
    }

    fn text(&self, at: usize) -> Option<&str> {
        CStr::from_bytes_until_nul(self.module.table.get(at..)?).ok()?.to_str().ok()
    }

    /// The `u32` at this address of the binary.
    fn number_at(&self, address: FileAddress) -> Option<u32> {
        self.file.bytes_at(&self.segments, address, 4)?.try_into().ok().map(u32::from_le_bytes)
    }

    fn is_old(&self) -> bool {
        self.module.table[0] == OLD_FORMAT
    }

    fn start_of(&self, index: usize) -> Option<FileAddress> {
        Some(self.module.text + self.number(self.parts[4] + 8 * index)?.into())
    }

    pub fn function_count(&self) -> usize {
        self.count
    }

    /// The functions are in the order of their addresses.
    pub fn function(&self, index: usize) -> Option<GoFunction<'_>> {
        let range = self.start_of(index)?..self.start_of(index + 1)?;
        let entry = self.parts[4] + self.number(self.parts[4] + 8 * index + 4)? as usize;
        (index < self.count && range.start < range.end).then_some(GoFunction { table: self, entry, range })
    }

    pub fn function_at(&self, address: FileAddress) -> Option<GoFunction<'_>> {
        let offset = u32::try_from(address.0.checked_sub(self.module.text.0)?).ok()?;
        let starts = self.module.table.get(self.parts[4]..)?.as_chunks::<8>().0.get(..self.count)?;
        let next = starts.partition_point(|&pair| u64::from_le_bytes(pair) as u32 <= offset);
        // The C code of a program that uses cgo can lie between two of Go's functions.
        self.function(next.checked_sub(1)?).filter(|it| it.range.contains(&address) && it.frame_size(address).is_some())
    }
}

/// Takes a variable-length number from the start of `bytes`.
fn take_number(bytes: &mut &[u8]) -> Option<u32> {
    let length = 1 + bytes.iter().take(5).position(|&byte| byte < 0x80)?;
    Some(bytes.split_off(..length)?.iter().rfold(0u32, |number, &byte| number << 7 | u32::from(byte & 0x7f)))
}

impl<'a> GoFunction<'a> {
    fn field(&self, offset: usize) -> Option<usize> {
        self.table.number(self.entry + offset).map(|number| number as usize)
    }

    /// The offset in the entry of a word with the function's kind, its flags, a spare byte and the number of its further data.
    fn last_field(&self) -> usize {
        UNIT + if self.table.is_old() { 4 } else { 8 }
    }

    fn flags(&self) -> u8 {
        self.field(self.last_field()).map_or(u8::MAX, |word| (word >> 8) as u8)
    }

    pub fn name(&self) -> &'a str {
        self.field(NAME).and_then(|name| self.table.text(self.table.parts[0] + name)).unwrap_or_default()
    }

    pub fn is_assembly(&self) -> bool {
        self.flags() & (IS_ASSEMBLY | IS_OUTERMOST | SWITCHES_STACKS) != 0
    }

    /// Whether a goroutine or a thread begins in it.
    pub fn is_outermost(&self) -> bool {
        self.flags() & IS_OUTERMOST != 0
    }

    /// Whether the return address lies just above its frame, on the same stack.
    pub fn has_caller(&self) -> bool {
        self.flags() & (IS_OUTERMOST | SWITCHES_STACKS) == 0
    }

    /// The value at `address` in the list that begins at this offset among the values.
    fn value(&self, list: usize, address: FileAddress) -> Option<i32> {
        let mut bytes = self.table.module.table.get(self.table.parts[3] + list..).filter(|_| list != 0)?;
        let (mut value, mut end) = (-1i32, self.range.start);
        while end < self.range.end {
            let change = take_number(&mut bytes).filter(|&change| change != 0 || end == self.range.start)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            end = end + take_number(&mut bytes)?.into();
            if address < end {
                return Some(value);
            }
        }
        None
    }

    fn further_value(&self, table: usize, address: FileAddress) -> Option<i32> {
        (table < self.field(TABLE_COUNT)?).then_some(())?;
        self.value(self.field(self.last_field() + 4 + 4 * table)?, address)
    }

    fn further_data(&self, number: usize) -> Option<FileAddress> {
        (number < self.field(self.last_field())? >> 24).then_some(())?;
        let offset = self.field(self.last_field() + 4 + 4 * (self.field(TABLE_COUNT)? + number))?;
        Some(self.table.module.function_data? + offset as u64).filter(|_| offset != u32::MAX as usize)
    }

    /// How far the stack pointer is below the return address, before the instruction at `address`.
    pub fn frame_size(&self, address: FileAddress) -> Option<u32> {
        self.value(self.field(FRAME_SIZES)?, address)?.try_into().ok()
    }

    /// Whether the runtime may suspend a goroutine just before the instruction at `address`.
    pub fn may_be_preempted_at(&self, address: FileAddress) -> bool {
        self.further_value(UNSAFE_POINTS, address) != Some(UNSAFE)
    }

    /// The function that this one only passes the arguments of a `go` statement on to.
    pub fn wrapped(&self) -> Option<Self> {
        let offset = self.table.number_at(self.further_data(WRAPPED_FUNCTION)?)?;
        self.table.function_at(self.table.module.text + offset.into())
    }

    pub fn file_at(&self, address: FileAddress) -> Option<&'a str> {
        let (table, index) = (self.table, usize::try_from(self.value(self.field(FILES)?, address)?).ok()?);
        table.text(table.parts[2] + table.number(table.parts[1] + 4 * (self.field(UNIT)? + index))? as usize)
    }

    /// The name of the innermost function that is inlined at `address`, and an address that stands for the call of it.
    fn inlined_at(&self, address: FileAddress) -> Option<(&'a str, FileAddress)> {
        let (table, index) = (self.table, u64::try_from(self.further_value(INLINE_INDEXES, address)?).ok()?);
        let (size, name) = if table.is_old() { (20, 12) } else { (16, 4) };
        let at = self.further_data(INLINE_TREE)? + (index * size + name);
        let name = table.text(table.parts[0] + table.number_at(at)? as usize)?;
        Some((name, self.range.start + table.number_at(at + 4)?.into()))
    }

    /// The line in the innermost inlined function, and then each of its callers' lines, out to this function.
    pub fn lines_at(&self, mut address: FileAddress) -> Vec<SourceLine> {
        let mut lines = Vec::new();
        // Without the inline tree, the line of inlined code would be taken for one of this function's.
        while lines.len() < MAX_INLINE_DEPTH {
            let is_inlined = self.further_value(INLINE_INDEXES, address).is_some_and(|index| index >= 0);
            let Some((name, call)) = (if is_inlined { self.inlined_at(address) } else { Some((self.name(), address)) })
            else {
                break;
            };
            let line = self.field(LINES).and_then(|list| self.value(list, address)?.try_into().ok());
            lines.push(SourceLine { function: Some(name.into()), file: self.file_at(address).map(Into::into), line });
            if !is_inlined {
                return lines;
            }
            address = call;
        }
        Vec::new()
    }
}
