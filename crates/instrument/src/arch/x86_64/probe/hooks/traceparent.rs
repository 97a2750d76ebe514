//! Finds the W3C `traceparent` header in the bytes that a read has brought, in the traced thread. Only its two ids reach the
//! shared memory, and only if they are hexadecimal and of the right length.
//!
//! ```text
//! if the bytes begin with three capitals, and their first line ends with HTTP/1.x:
//!     for each line, up to the first empty one:
//!         if it is "traceparent:" VV-TTTTTTTTTTTTTTTTTTTTTTTTTTTTTTTT-PPPPPPPPPPPPPPPP-: append { T, P }
//! ```

use iced_x86::code_asm::*;

use super::wait_records::field;
use crate::abi::layout::wait_record;
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};

/// The header is looked for in this many bytes.
const MAX_SCANNED: u32 = 8192;
const NAME: &[u8; 12] = b"traceparent:";
/// The bytes of the value up to the dash before its flags, and where the three words of its ids begin.
const VALUE_LENGTH: i32 = 53;
const WORDS_AT: [i32; 3] = [3, 19, 36];
const DASHES_AT: [i32; 3] = [2, 35, 52];
/// The bytes from the protocol's name to the end of a request's first line, `HTTP/1.1\r\n`.
const PROTOCOL_LENGTH: i32 = 10;

/// The registers that the search changes, besides `rax` and `rdx`. The first three get the ids.
pub const SEARCH_SAVES: &[AsmRegister64] = &[r10, r11, r9, r8];

/// Moves `r8` past the next line feed, or jumps to `at_end` if there is none before `r9`.
fn skip_line(e: &mut Emitter<'_>, at_end: CodeLabel) -> Emitted {
    let next = e.label_here()?;
    e.asm.cmp(r8, r9)?;
    e.asm.jae(at_end)?;
    e.asm.inc(r8)?;
    e.asm.cmp(byte_ptr(r8 - 1), i32::from(b'\n'))?;
    e.asm.jne(next)
}

/// Jumps to `otherwise` unless this many bytes lie between `r8` and `r9`.
fn require_bytes(e: &mut Emitter<'_>, count: i32, otherwise: CodeLabel) -> Emitted {
    e.asm.lea(rax, ptr(r8 + count))?;
    e.asm.cmp(rax, r9)?;
    e.asm.ja(otherwise)
}

/// `word` = the 16 hexadecimal digits at this offset from `r8`, with the first byte in the lowest bits.
fn parse_word(e: &mut Emitter<'_>, word: AsmRegister64, offset: i32, otherwise: CodeLabel) -> Emitted {
    let [next, is_digit] = e.labels();
    e.asm.xor(edx, edx)?;
    e.place(next)?;
    e.asm.movzx(eax, byte_ptr(r8 + rdx + offset))?;
    e.asm.sub(eax, i32::from(b'0'))?;
    e.asm.cmp(eax, 9)?;
    e.asm.jbe(is_digit)?;
    e.asm.sub(eax, i32::from(b'a' - b'0'))?;
    e.asm.cmp(eax, 5)?;
    e.asm.ja(otherwise)?;
    e.asm.add(eax, 10)?;
    e.place(is_digit)?;
    e.asm.shl(word, 4)?;
    e.asm.or(word, rax)?;
    e.asm.inc(edx)?;
    e.asm.cmp(edx, 16)?;
    e.asm.jb(next)?;
    e.asm.bswap(word)
}

/// Jumps to `otherwise` unless the `r9d` bytes at `r8` could be an HTTP request with the header. Clobbers `rax`.
pub fn require_method(e: &mut Emitter<'_>, otherwise: CodeLabel) -> Emitted {
    e.asm.cmp(r9d, VALUE_LENGTH)?;
    e.asm.jb(otherwise)?;
    e.asm.mov(eax, dword_ptr(r8))?;
    e.asm.and(eax, 0xe0_e0e0)?;
    e.asm.cmp(eax, 0x40_4040)?;
    e.asm.jne(otherwise)
}

/// Searches the `r9d` bytes at `r8`, and reads no other bytes of the program. Jumps to `absent` unless it has found the ids.
pub fn emit_search(e: &mut Emitter<'_>, absent: CodeLabel) -> Emitted {
    let [next_line, line, blanks] = e.labels();
    e.asm.mov(eax, MAX_SCANNED)?;
    e.asm.cmp(r9d, eax)?;
    e.asm.cmovb(eax, r9d)?;
    e.asm.lea(r9, ptr(r8 + rax))?;
    e.asm.lea(rdx, ptr(r8 + PROTOCOL_LENGTH))?;
    skip_line(e, absent)?;
    e.asm.cmp(r8, rdx)?;
    e.asm.jb(absent)?;
    e.asm.cmp(dword_ptr(r8 - PROTOCOL_LENGTH), u32::from_le_bytes(*b"HTTP"))?;
    e.asm.jne(absent)?;
    e.asm.jmp(line)?;

    e.place(next_line)?;
    skip_line(e, absent)?;
    e.place(line)?;
    require_bytes(e, NAME.len() as i32, absent)?;
    e.asm.cmp(byte_ptr(r8), i32::from(b'\r'))?;
    e.asm.jbe(absent)?;
    for (offset, part) in (0..).step_by(4).zip(NAME.as_chunks().0) {
        // The name may be in any case.
        let letters = part.map(|byte: u8| if byte.is_ascii_alphabetic() { 0x20 } else { 0 });
        e.asm.mov(eax, dword_ptr(r8 + offset))?;
        e.asm.or(eax, u32::from_le_bytes(letters))?;
        e.asm.cmp(eax, u32::from_le_bytes(*part))?;
        e.asm.jne(next_line)?;
    }
    e.asm.add(r8, NAME.len() as i32 - 1)?;
    e.place(blanks)?;
    e.asm.inc(r8)?;
    require_bytes(e, VALUE_LENGTH, absent)?;
    for blank in [b' ', b'\t'] {
        e.asm.cmp(byte_ptr(r8), i32::from(blank))?;
        e.asm.je(blanks)?;
    }
    for offset in DASHES_AT {
        e.asm.cmp(byte_ptr(r8 + offset), i32::from(b'-'))?;
        e.asm.jne(absent)?;
    }
    SEARCH_SAVES.iter().zip(WORDS_AT).try_for_each(|(&word, offset)| parse_word(e, word, offset, absent))
}

/// Writes the result and the payload of the record that has been begun.
pub fn store_ids(e: &mut Emitter<'_>) -> Emitted {
    e.asm.mov(dword_ptr(field(e, wait_record::RESULT)), wait_record::TRACEPARENT)?;
    for (&word, offset) in SEARCH_SAVES.iter().zip([0, 8, 16]) {
        e.asm.mov(qword_ptr(field(e, wait_record::PAYLOAD + offset)), word)?;
    }
    Ok(())
}
