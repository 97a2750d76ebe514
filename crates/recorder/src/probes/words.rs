//! Reads the values of a probe's message from its words.

use slowcall_format::Value;
use slowcall_instrument::abi::layout::message;
use slowcall_instrument::operand::{Operand, OperandType};

/// The words of a message that are still to be read. Each method returns None if too few are left.
pub struct Words<'a>(pub &'a [u64]);

impl Words<'_> {
    pub fn word(&mut self) -> Option<u64> {
        self.0.split_off_first().copied()
    }

    pub fn bytes(&mut self, length: usize) -> Option<Vec<u8>> {
        let words = self.0.split_off(..length.div_ceil(8))?;
        Some(words.iter().flat_map(|word| word.to_le_bytes()).take(length).collect())
    }

    /// Reads a length and then a string. A string that the probe has cut short gets an ellipsis.
    pub fn text(&mut self) -> Option<Value> {
        let (length, max_length) = (self.word()?, u64::from(message::MAX_TEXT));
        if length == u64::MAX {
            return Some(Value::Missing);
        }
        let text = String::from_utf8_lossy(&self.bytes(length.min(max_length) as usize)?).into_owned();
        Some(Value::Text(if length > max_length { text + "…" } else { text }))
    }

    pub fn value(&mut self, kind: OperandType) -> Option<Value> {
        let unused_bits = 64 - 8 * u32::from(kind.size());
        Some(match kind {
            OperandType::Signed(_) => Value::Signed(((self.word()? << unused_bits) as i64) >> unused_bits),
            OperandType::Unsigned(_) => Value::Unsigned(self.word()? << unused_bits >> unused_bits),
            OperandType::Untyped { is_read_as_int } => {
                let (word, least_negative) =
                    (self.word()?, if is_read_as_int { 1 << 31 } else { (1 << 32) - (1 << 24) });
                Value::Signed(if (least_negative..1 << 32).contains(&word) {
                    (word as i32).into()
                } else {
                    word as i64
                })
            }
            OperandType::Pointer => Value::Pointer(self.word()?),
            OperandType::Text { .. } => self.text()?,
        })
    }

    /// Reads an operand's value. If reading that could fail in the probe, a number is followed by a word that is zero
    /// if it did.
    pub fn operand(&mut self, Operand { source, kind }: Operand) -> Option<Value> {
        let value = self.value(kind)?;
        Some(if source.is_fallible() && !kind.is_text() && self.word()? == 0 { Value::Missing } else { value })
    }
}
