//! Works out the [`label`] of the bytes that a read has brought, in the traced thread.

use iced_x86::code_asm::*;

use super::wait_records::field;
use crate::abi::label::{self, framing};
use crate::abi::layout::wait_record;
use crate::arch::x86_64::probe::emitter::{Emitted, Emitter};

/// The bytes before the text in a message of PostgreSQL (its type and length) or MySQL (its length, number and command).
const SQL_HEADER: u32 = 5;
const COM_QUERY: i32 = 0x03;
const COM_STMT_PREPARE: i32 = 0x16;
const COM_STMT_EXECUTE: i32 = 0x17;

/// The bytes of an HTTP/2 frame's header: 3 of length, the type, the flags, and 4 of the stream's id, all big-endian.
const FRAME_HEADER: i32 = 9;
/// The length and the type of the two frames that have a fixed length and come often.
const WINDOW_UPDATE: i32 = 0x04_08;
const PING: i32 = 0x08_06;
/// The type of a stream's first frame. That of `DATA` is zero.
const HEADERS: i32 = 0x01;
/// Flags. The lowest bit is also that of a `PING`'s answer.
const END_STREAM: i32 = 0x01;
const END_HEADERS: i32 = 0x04;
const PRIORITY: i32 = 0x20;

/// `eax` = the byte at `r8`, which moves on. Jumps to `at_end` instead if `r8` has reached `r9`.
fn next_byte(e: &mut Emitter<'_>, at_end: CodeLabel) -> Emitted {
    e.asm.cmp(r8, r9)?;
    e.asm.jae(at_end)?;
    e.asm.movzx(eax, byte_ptr(r8))?;
    e.asm.inc(r8)
}

/// Puts the byte in `eax` in lower case. Jumps to `otherwise` if it is no letter.
fn require_letter(e: &mut Emitter<'_>, otherwise: CodeLabel) -> Emitted {
    e.asm.or(eax, 0x20)?;
    e.asm.cmp(eax, i32::from(b'a'))?;
    e.asm.jb(otherwise)?;
    e.asm.cmp(eax, i32::from(b'z'))?;
    e.asm.ja(otherwise)
}

fn add_to_hash(e: &mut Emitter<'_>) -> Emitted {
    e.asm.xor(edx, eax)?;
    e.asm.imul_3(edx, edx, label::HASH_PRIME as i32)
}

/// Sets the framing in `ecx`, and jumps to `target` if `byte` has this value. Otherwise the framing is to be set anew.
fn framed_if(e: &mut Emitter<'_>, byte: AsmMemoryOperand, value: i32, framing: u32, target: CodeLabel) -> Emitted {
    e.asm.mov(ecx, framing)?;
    e.asm.cmp(byte_ptr(byte), value)?;
    e.asm.je(target)
}

/// Jumps to `target` if the bytes at `r8`, of which there are `edx` + 4, begin with one of [`framing::HTTP2`]'s frames.
/// The stream's id must be below 2²⁴. Clobbers `rax`.
fn jump_if_http2(e: &mut Emitter<'_>, target: CodeLabel) -> Emitted {
    let [fixed_length, other] = e.labels();
    e.asm.cmp(edx, FRAME_HEADER)?;
    e.asm.jl(other)?;
    e.asm.mov(eax, dword_ptr(r8))?;
    e.asm.bswap(eax)?;
    // Many protocols start with 4 bytes of length. If so many bytes are there, it is one of those.
    e.asm.sub(eax, 4)?;
    e.asm.cmp(eax, edx)?;
    e.asm.jle(other)?;
    e.asm.add(eax, 4)?;
    for start in [WINDOW_UPDATE, PING] {
        e.asm.cmp(eax, start)?;
        e.asm.je(fixed_length)?;
    }
    e.asm.cmp(al, HEADERS)?;
    e.asm.ja(other)?;
    e.asm.shr(eax, 8)?;
    e.asm.add(eax, FRAME_HEADER - 4)?;
    e.asm.cmp(eax, edx)?;
    e.asm.ja(other)?;
    // `HEADERS` must have the flag `END_HEADERS`, and `DATA` must not.
    e.asm.movzx(eax, byte_ptr(r8 + 3))?;
    e.asm.imul_3(eax, eax, END_HEADERS)?;
    e.asm.xor(ax, word_ptr(r8 + 4))?;
    e.asm.test(eax, !(END_STREAM | PRIORITY))?;
    e.asm.jnz(other)?;
    // A client's streams have odd ids.
    e.asm.test(byte_ptr(r8 + (FRAME_HEADER - 1)), 1)?;
    e.asm.jnz(target)?;
    e.asm.jmp(other)?;
    e.place(fixed_length)?;
    e.asm.test(word_ptr(r8 + 4), !END_STREAM & 0xffff)?;
    e.asm.jz(target)?;
    e.place(other).map(drop)
}

/// The hashes of the verbs, in the order of [`label::TABLE`]. This is data, and goes before the first instruction.
pub(in crate::arch::x86_64::probe) fn emit_verb_table(e: &mut Emitter<'_>) -> Result<CodeLabel, iced_x86::IcedError> {
    let table = e.label_here()?;
    e.asm.dd(&label::TABLE.map(|verb| verb.map_or(0, label::hash)))?;
    Ok(table)
}

/// Writes the payload of a read's record, for the `r9` bytes at `r8`. It reads no other bytes of the program. Clobbers
/// `rax`, `rcx`, `rdx`, `r8` and `r9`.
///
/// ```text
/// 3 bytes of length, 0, COM_QUERY, text           MySQL, and the same with COM_STMT_PREPARE
/// 3 bytes of length, 0, COM_STMT_EXECUTE, id
/// 0x16 or 0x14, 3                                 TLS
/// COM_QUERY, text                                 MySQL's three, without the header. The id must be below 65,536
/// 'Q', 4 bytes of length, text                    PostgreSQL
/// 'P', 4 bytes of length, name, 0, text
/// 'B', 4 bytes of length, portal, 0, name, 0
/// '*', text                                       Redis
/// 3 bytes of length, type, flags, stream          HTTP/2
/// verb                                            HTTP, memcached
/// ```
///
/// The verb of a text is its first word, unless a comment comes before that.
pub fn emit_labelling(e: &mut Emitter<'_>, table: CodeLabel) -> Emitted {
    let [not_mysql, not_tls, not_headless, not_sql, execute, bind, portal, parse, name, name_loop, named] = e.labels();
    let [sql, text, word, word_loop, look_up, search, found, done] = e.labels();
    let (first, statement) = (r8 + 0, dword_ptr(field(e, wait_record::PAYLOAD + 4)));
    e.asm.mov(ecx, framing::NONE)?;
    e.asm.test(r9d, r9d)?;
    e.asm.jz(done)?;
    // A MySQL packet with the number zero starts with the length of the rest.
    e.asm.lea(edx, ptr(r9 - 4))?;
    e.asm.mov(eax, label::MAX_SCANNED)?;
    e.asm.cmp(r9d, eax)?;
    e.asm.cmova(r9d, eax)?;
    e.asm.cmp(r9d, SQL_HEADER)?;
    e.asm.lea(r9, ptr(r8 + r9))?;
    e.asm.jb(not_sql)?;
    e.asm.cmp(dword_ptr(first), edx)?;
    e.asm.jne(not_mysql)?;
    framed_if(e, r8 + 4, COM_QUERY, framing::SQL, sql)?;
    framed_if(e, r8 + 4, COM_STMT_PREPARE, framing::PREPARE, sql)?;
    e.asm.cmp(edx, 1 + size_of::<u32>() as i32)?;
    e.asm.jb(not_mysql)?;
    e.asm.mov(eax, dword_ptr(r8 + SQL_HEADER))?;
    framed_if(e, r8 + 4, COM_STMT_EXECUTE, framing::EXECUTE, execute)?;
    e.place(not_mysql)?;
    e.asm.cmp(byte_ptr(r8 + 1), 3)?;
    e.asm.jne(not_tls)?;
    framed_if(e, first, 0x16, framing::TLS_HANDSHAKE, done)?;
    framed_if(e, first, 0x14, framing::TLS_FINISH, done)?;
    e.place(not_tls)?;
    framed_if(e, first, COM_QUERY, framing::SQL | framing::HEADLESS, text)?;
    framed_if(e, first, COM_STMT_PREPARE, framing::PREPARE | framing::HEADLESS, text)?;
    e.asm.mov(eax, dword_ptr(r8 + 1))?;
    e.asm.cmp(eax, i32::from(u16::MAX))?;
    e.asm.ja(not_headless)?;
    framed_if(e, first, COM_STMT_EXECUTE, framing::EXECUTE | framing::HEADLESS, execute)?;
    e.place(not_headless)?;
    e.asm.cmp(byte_ptr(r8 + 1), 0)?;
    e.asm.jne(not_sql)?;
    framed_if(e, first, b'Q'.into(), framing::SQL, sql)?;
    framed_if(e, first, b'P'.into(), framing::PARSE, parse)?;
    framed_if(e, first, b'B'.into(), framing::BIND, bind)?;
    e.place(not_sql)?;
    framed_if(e, first, b'*'.into(), framing::RESP, text)?;
    e.asm.mov(ecx, framing::HTTP2)?;
    jump_if_http2(e, done)?;
    e.asm.mov(ecx, framing::OTHER)?;
    e.asm.test(byte_ptr(first), 0x20)?;
    e.asm.jnz(word)?;
    e.asm.mov(ecx, framing::UPPER_CASE)?;
    e.asm.jmp(word)?;

    e.place(execute)?;
    e.asm.mov(statement, eax)?;
    e.asm.jmp(done)?;
    e.place(bind)?;
    e.asm.add(r8, SQL_HEADER as i32)?;
    e.place(portal)?;
    next_byte(e, name)?;
    e.asm.test(eax, eax)?;
    e.asm.jnz(portal)?;
    e.asm.jmp(name)?;
    e.place(parse)?;
    e.asm.add(r8, SQL_HEADER as i32)?;
    e.place(name)?;
    e.asm.mov(edx, label::HASH_BASIS)?;
    e.place(name_loop)?;
    next_byte(e, named)?;
    e.asm.test(eax, eax)?;
    e.asm.jz(named)?;
    add_to_hash(e)?;
    e.asm.jmp(name_loop)?;
    e.place(named)?;
    e.asm.mov(statement, edx)?;
    e.asm.cmp(ecx, framing::BIND)?;
    e.asm.je(done)?;
    e.asm.jmp(text)?;

    e.place(sql)?;
    e.asm.add(r8, SQL_HEADER as i32)?;
    e.place(text)?;
    next_byte(e, done)?;
    for comment in [b'/', b'-', b'#'] {
        e.asm.cmp(eax, i32::from(comment))?;
        e.asm.je(done)?;
    }
    require_letter(e, text)?;
    e.asm.dec(r8)?;
    e.place(word)?;
    e.asm.mov(edx, label::HASH_BASIS)?;
    e.place(word_loop)?;
    next_byte(e, look_up)?;
    require_letter(e, look_up)?;
    add_to_hash(e)?;
    e.asm.jmp(word_loop)?;

    e.place(look_up)?;
    e.asm.lea(r8, ptr(table))?;
    e.asm.mov(eax, edx)?;
    e.asm.shr(eax, 24)?;
    e.place(search)?;
    e.asm.mov(r9d, dword_ptr(r8 + rax * 4))?;
    e.asm.test(r9d, r9d)?;
    e.asm.jz(done)?;
    e.asm.cmp(r9d, edx)?;
    e.asm.je(found)?;
    e.asm.inc(al)?;
    e.asm.jmp(search)?;
    e.place(found)?;
    e.asm.inc(eax)?;
    e.asm.shl(eax, 8)?;
    e.asm.or(ecx, eax)?;
    e.place(done)?;
    e.asm.mov(dword_ptr(field(e, wait_record::PAYLOAD)), ecx)
}
