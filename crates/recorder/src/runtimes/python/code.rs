//! Reads a code object: its function's name, its file, and the line of each instruction.

use super::layout::{Layout, object};
use crate::runtimes::frames::SourceFunction;
use crate::runtimes::memory::MemoryView;

/// The most characters of a name or a path, and the most bytes of a table of lines.
const MAX_TEXT: u64 = 4096;
const MAX_LINE_TABLE: u64 = 1 << 20;
const INSTRUCTION_SIZE: u64 = 2;
/// A file with one of these in its path is of the standard library or of an installed package, or is the script that starts one.
const LIBRARY_PATHS: [&str; 5] = ["/lib/python3", "/lib64/python3", "-packages/", "<frozen ", "/bin/"];

#[derive(Debug)]
pub struct CodeObject {
    name: String,
    file: String,
    first_line: u32,
    line_table: Vec<u8>,
    /// The address of its first instruction.
    instructions: u64,
}

/// Whether the object is alive, and its type has this name. A freed object has no references, or a pointer in their place.
fn is_of_type(memory: &mut MemoryView<'_>, address: u64, name: &str) -> Option<()> {
    let type_name = memory.word(address, object::TYPE).and_then(|kind| memory.word(kind, object::TYPE_NAME))?;
    let is_alive = memory.field::<u32>(address, 0)? != 0;
    (is_alive && memory.has_string(type_name, name)).then_some(())
}

/// Reads a `str` whose characters follow its header, as those of names do.
fn text(memory: &mut MemoryView<'_>, layout: &Layout, address: u64) -> Option<String> {
    is_of_type(memory, address, "str")?;
    let length = memory.word(address, object::LENGTH).filter(|&length| length <= MAX_TEXT)? as usize;
    let state: u8 = memory.field(address, object::STR_STATE)?;
    let (width, is_compact, is_ascii) = (usize::from(state >> 2 & 7), state >> 5 & 1 != 0, state >> 6 & 1 != 0);
    (is_compact && [1, 2, 4].contains(&width)).then_some(())?;
    let bytes = memory.bytes(address, layout.characters[usize::from(!is_ascii)], length * width)?;
    let code_point = |bytes: &[u8]| bytes.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
    Some(
        bytes
            .chunks(width)
            .map(|bytes| char::from_u32(code_point(bytes)).unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect(),
    )
}

/// A signed number in a table of lines: six bits to a byte, the lowest first, and the sign in the lowest bit.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let length = bytes.iter().take(6).position(|byte| byte & 0x40 == 0)? + 1;
    let value = bytes[..length].iter().rev().fold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
    Some(if value & 1 == 0 { value >> 1 } else { -(value >> 1) })
}

/// The line of the instruction with this index. Each entry of the table covers up to eight instructions, and only its first
/// byte has the highest bit set. `InternalDocs/code_objects.md` describes the kinds.
fn line_of(table: &[u8], first_line: u32, index: u64) -> Option<u32> {
    let (mut line, mut covered) = (i64::from(first_line), 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let kind = entry[0] >> 3 & 15;
        line += match kind {
            10..=12 => i64::from(kind - 10),
            13 | 14 => signed_varint(&entry[1..])?,
            _ => 0,
        };
        covered += u64::from(entry[0] & 7) + 1;
        if index < covered {
            return u32::try_from(line).ok().filter(|_| kind != 15);
        }
    }
    None
}

impl CodeObject {
    pub(super) fn read(memory: &mut MemoryView<'_>, layout: &Layout, address: u64) -> Option<Self> {
        is_of_type(memory, address, "code")?;
        let [name, file, table] =
            [layout.qualified_name, layout.file_name, layout.line_table].map(|field| memory.word(address, field));
        is_of_type(memory, table?, "bytes")?;
        let length = memory.word(table?, object::LENGTH).filter(|&length| length <= MAX_LINE_TABLE)?;
        Some(Self {
            name: text(memory, layout, name?)?,
            file: text(memory, layout, file?)?,
            first_line: memory.field(address, layout.first_line)?,
            line_table: memory.bytes(table?, object::BYTES, length as usize)?,
            instructions: address.checked_add(layout.instructions)?,
        })
    }

    /// The function, at the instruction with this address. None for code that the interpreter has made for itself.
    pub fn at(&self, instruction: u64) -> Option<SourceFunction<'_>> {
        let index = instruction.saturating_sub(self.instructions) / INSTRUCTION_SIZE;
        let line = line_of(&self.line_table, self.first_line, index).filter(|&line| line > 0);
        let is_library = LIBRARY_PATHS.iter().any(|part| self.file.contains(part));
        (self.first_line > 0).then_some(SourceFunction { name: &self.name, file: Some(&self.file), line, is_library })
    }
}
