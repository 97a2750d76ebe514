//! Where a value that a probe captures is found, such as an argument, and how it is to be read.

use slowcall_format::base::address::FileAddress;

/// A general register, by the number that encodes it in instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperandSource {
    Register(Register),
    /// Bits 8 to 15 of a register, such as `ah`.
    SecondByte(Register),
    Constant(i64),
    /// The memory at `base + index * scale + offset`. `index` has the register and its scale.
    Memory {
        base: Option<Register>,
        index: Option<(Register, u8)>,
        offset: i64,
    },
    /// A global or static variable of the module.
    Static(FileAddress),
    Field(FieldPath),
    /// Somewhere that a probe can't read, such as a vector register.
    Unknown,
}

/// How to get from a register to a field: add an offset and read the pointer there, and so on. The last read gives the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FieldPath {
    pub base: Register,
    offsets: [i32; Self::MAX_READS],
    count: u8,
    pub ending: FieldEnding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldEnding {
    Value,
    /// An array of characters, whose address is the value.
    Array,
    /// A pointer to a text whose length lies this far from the pointer, and has this many bytes.
    Counted {
        distance: i32,
        size: u8,
    },
}

impl FieldPath {
    pub const MAX_READS: usize = 5;

    /// None if there are too many offsets.
    pub fn new(base: Register, all: &[i32], ending: FieldEnding) -> Option<Self> {
        let mut offsets = [0; Self::MAX_READS];
        offsets.get_mut(..all.len())?.copy_from_slice(all);
        Some(Self { base, offsets, count: all.len() as u8, ending })
    }

    pub fn offsets(&self) -> &[i32] {
        &self.offsets[..self.count.into()]
    }
}

impl OperandSource {
    /// Whether a probe can fail to read the value.
    pub fn is_fallible(self) -> bool {
        matches!(self, Self::Memory { .. } | Self::Static(_) | Self::Field(_) | Self::Unknown)
    }
}

/// How the word that a probe has read is interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperandType {
    /// A signed integer of this many bytes.
    Signed(u8),
    /// An unsigned integer of this many bytes.
    Unsigned(u8),
    /// An integer of unknown size. A negative `int` leaves the upper half of its register zero, and so looks like a number near
    /// 2^32. It is taken for negative if it is very near, or if the function is seen to read only the lower half.
    Untyped {
        is_read_as_int: bool,
    },
    Pointer,
    /// A pointer to a string, which ends at a NUL byte unless the register `length` has its length.
    Text {
        length: Option<Register>,
    },
}

impl OperandType {
    pub const TEXT: Self = Self::Text { length: None };

    /// The size of the word in bytes. For text, that is the size of the pointer.
    pub fn size(self) -> u8 {
        if let Self::Signed(size) | Self::Unsigned(size) = self { size } else { 8 }
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Text { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    pub source: OperandSource,
    pub kind: OperandType,
}
