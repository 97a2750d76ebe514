//! Reads values out of the traced program, and sends them to the recorder as messages: one ring record for each word.
//!
//! While a message is being sent, `rdi` holds its time, `ecx` a frame of the thread, and `rsi` the last word of the
//! next record, with the channel and the word's index. If `rsi` is negative, the words are stored in a capture slot at
//! `rdi` instead, where a call's arguments wait until the call proves long enough to keep.

use iced_x86::code_asm::*;
use slowcall_format::base::address::Bias;

use super::emitter::{Emitted, Emitter};
use super::ring_writer::{append, emit_abort_handler};
use super::saved_registers::{RING_SAVES, SavedRegisters, asm_register};
use crate::abi::layout::{MAY_READ_MEMORY, PAGE_OWNERS, PROBE_MASK, capture, frame, message, record, ring};
use crate::operand::{FieldEnding, FieldPath, Operand, OperandSource, OperandType};

/// The bits that mark a ring record as a word of a message.
pub(super) const MESSAGE_END: u32 = message::END << record::END_SHIFT;
/// The number of the bit that marks a message's last word.
const LAST_BIT: u32 = record::DEPTH_SHIFT + message::LAST.ilog2();
/// The offset of the length in `put_text`'s buffer. Before it lie the text's bytes, and one more that shows whether the
/// text was cut.
const TEXT_LENGTH: i32 = message::MAX_TEXT as i32 + 8;

/// The subroutines. They clobber `rdx` and `r8` to `r10`, unless they say otherwise.
#[derive(Clone, Copy)]
pub(super) struct Messages {
    /// Adds the word in `rax` to the message.
    pub put: CodeLabel,
    /// Copies `r10` bytes from `r9` to `r8` as far as they can be read, and returns their number in `rax`. Changes no
    /// other register.
    pub read: CodeLabel,
    /// Adds the text at `r9` to the message. `r10` is its length, or negative if it is NUL-terminated.
    put_text: CodeLabel,
    /// `rax` = the value of the `r10` bytes at `r9`, and `edx` = whether they could be read. Takes the program's stack
    /// pointer in `r8`.
    read_word: CodeLabel,
    /// Sends the capture slot in `rdx`, and the return value in `r8`.
    send_captured: CodeLabel,
    /// The load bias of the module, for operands that are its static variables.
    bias: Bias,
}

impl Messages {
    pub fn new(e: &mut Emitter<'_>, bias: Bias) -> Self {
        let [put, read, put_text, read_word, send_captured] = e.labels();
        Self { put, read, put_text, read_word, send_captured, bias }
    }

    /// Emits only the subroutines that can be needed. `has_actions` is whether the module has custom actions.
    pub fn emit(&self, e: &mut Emitter<'_>, has_actions: bool) -> Emitted {
        e.place(self.put)?;
        emit_put(e)?;
        if e.layout.capture_size == 0 && !has_actions {
            return Ok(());
        }
        e.place(self.put_text)?;
        self.emit_put_text(e, self.read)?;
        e.place(self.read)?;
        emit_read(e)?;
        e.place(self.read_word)?;
        self.emit_read_word(e)?;
        if e.layout.capture_size > 0 {
            e.place(self.send_captured)?;
            self.emit_send_captured(e)?;
        }
        Ok(())
    }

    /// Starts a message on `channel` with the current time. Clobbers `rax` and `rdx`.
    pub fn begin(&self, e: &mut Emitter<'_>, channel: u32) -> Emitted {
        e.read_clock()?;
        e.asm.mov(rdi, rax)?;
        e.asm.mov(esi, channel | MESSAGE_END)
    }

    /// Adds the word in `rax` as the message's last.
    pub fn finish(&self, e: &mut Emitter<'_>) -> Emitted {
        e.asm.bts(rsi, LAST_BIT)?;
        e.asm.call(self.put)
    }

    /// Sends a tracepoint's arguments as one message.
    pub fn send_hit(&self, e: &mut Emitter<'_>, channel: u32, arguments: &[Operand]) -> Emitted {
        e.push_all(RING_SAVES)?;
        self.begin(e, channel)?;
        match arguments.split_last().filter(|(last, _)| !last.kind.is_text() && !last.source.is_fallible()) {
            Some((last, rest)) => {
                self.put_operands(e, rest)?;
                self.load_operand(e, *last, SavedRegisters::FOR_RING)?;
            }
            None => self.put_operands(e, arguments)?,
        }
        self.finish(e)?;
        e.pop_all(RING_SAVES)
    }

    /// Stores a call's arguments in the capture slot of its frame, which is in `ecx`.
    ///
    /// ```text
    /// slot = capture_slots[top]
    /// slot.start = 0; slot.words = the arguments; slot.start = top.start
    /// ```
    pub fn capture_arguments(&self, e: &mut Emitter<'_>, channel: u32, arguments: &[Operand]) -> Emitted {
        e.push_all(RING_SAVES)?;
        e.asm.mov(edx, ecx)?;
        find_capture_slot(e)?;
        e.asm.mov(qword_ptr(rdx + capture::START), 0)?;
        e.asm.lea(rdi, ptr(rdx + capture::WORDS))?;
        e.asm.or(rsi, -1)?;
        self.put_operands(e, arguments)?;
        e.asm.mov(edx, ecx)?;
        find_capture_slot(e)?;
        e.asm.sub(rdi, rdx)?;
        e.asm.sub(edi, capture::WORDS)?;
        e.asm.shr(edi, 3)?;
        e.asm.mov(dword_ptr(rdx + capture::COUNT), edi)?;
        e.asm.mov(dword_ptr(rdx + capture::CHANNEL), channel)?;
        e.asm.mov(rax, qword_ptr(e.frame(rcx, frame::START)))?;
        e.asm.mov(qword_ptr(rdx + capture::START), rax)?;
        e.pop_all(RING_SAVES)
    }

    /// For `keep_call`: sends the values that were captured for the call, if there are any. `result` is where the
    /// call's `rax` was saved, if it has returned.
    pub fn send_captured_values(&self, e: &mut Emitter<'_>, result: AsmMemoryOperand) -> Emitted {
        let [has_no_result, none] = e.labels();
        e.asm.lea(edx, ptr(rcx + frame::SIZE))?;
        find_capture_slot(e)?;
        e.asm.cmp(qword_ptr(rdx + capture::START), rdi)?;
        e.asm.jne(none)?;
        e.asm.xor(r8d, r8d)?;
        e.asm.test(esi, 3 << record::END_SHIFT)?;
        e.asm.jnz(has_no_result)?;
        e.asm.mov(r8, qword_ptr(result))?;
        e.place(has_no_result)?;
        e.asm.call(self.send_captured)?;
        e.place(none).map(drop)
    }

    /// The call's frame has been popped, so a signal handler may reuse the slot meanwhile. The message is then left
    /// unfinished.
    ///
    /// ```text
    /// send, with the time of the call's end: duration, depth << 32 | end, slot.words, result
    /// ```
    fn emit_send_captured(&self, e: &mut Emitter<'_>) -> Emitted {
        let [next, sent, is_word, done] = e.labels();
        let (saves, put) = ([rax, rsi, rdi, r11, r12, r13], self.put);
        let (start, end) = (qword_ptr(rsp + 24), dword_ptr(rsp + 32));
        e.push_all(&saves)?;
        e.asm.mov(r11, rdx)?;
        e.asm.mov(r13, r8)?;
        e.asm.add(rdi, rax)?;
        e.asm.mov(esi, dword_ptr(r11 + capture::CHANNEL))?;
        e.asm.and(esi, PROBE_MASK)?;
        e.asm.or(esi, MESSAGE_END)?;
        e.asm.call(put)?;
        e.load_depth(eax)?;
        e.asm.inc(eax)?;
        e.asm.shl(rax, 32)?;
        e.asm.mov(edx, end)?;
        e.asm.shr(edx, record::END_SHIFT)?;
        e.asm.or(rax, rdx)?;
        e.asm.call(put)?;
        e.asm.xor(r12d, r12d)?;
        e.place(next)?;
        e.asm.cmp(r12d, (e.layout.capture_size - capture::WORDS as u32) / 8)?;
        e.asm.jae(sent)?;
        e.asm.cmp(r12d, dword_ptr(r11 + capture::COUNT))?;
        e.asm.jae(sent)?;
        e.asm.mov(rax, qword_ptr(r11 + r12 * 8 + capture::WORDS))?;
        e.asm.call(put)?;
        e.asm.inc(r12d)?;
        e.asm.jmp(next)?;
        e.place(sent)?;
        e.asm.mov(edx, dword_ptr(r11 + capture::CHANNEL))?;
        e.asm.mov(rax, start)?;
        e.asm.cmp(qword_ptr(r11 + capture::START), rax)?;
        e.asm.jne(done)?;
        e.asm.test(edx, capture::RETURNS_TEXT)?;
        e.asm.jz(is_word)?;
        e.asm.mov(r9, r13)?;
        e.asm.or(r10, -1)?;
        e.asm.call(self.put_text)?;
        e.place(is_word)?;
        e.asm.mov(rax, r13)?;
        self.finish(e)?;
        e.place(done)?;
        e.pop_all(&saves)?;
        e.asm.ret()
    }

    /// Adds each operand to the message. A number whose read can fail is followed by a word that says whether it was
    /// read. For a text, its length says so.
    fn put_operands(&self, e: &mut Emitter<'_>, operands: &[Operand]) -> Emitted {
        for &operand in operands {
            self.load_operand(e, operand, SavedRegisters::FOR_RING)?;
            if let OperandType::Text { length } = operand.kind {
                match (length, operand.source) {
                    (_, OperandSource::Field(FieldPath { ending: FieldEnding::Counted { distance, size }, .. })) => {
                        self.load_text_length(e, distance, size)?
                    }
                    (Some(length), _) => SavedRegisters::FOR_RING.load(e, r10, asm_register(length))?,
                    (None, _) => e.asm.or(r10, -1)?,
                }
                e.asm.mov(r9, rax)?;
                e.asm.call(self.put_text)?;
                continue;
            }
            if operand.source.is_fallible() {
                e.asm.push(rdx)?;
                e.asm.call(self.put)?;
                e.asm.pop(rax)?;
            }
            e.asm.call(self.put)?;
        }
        Ok(())
    }

    /// `rax` = the operand's value, or zero if it can't be read. If the read can fail, `rdx` = whether it succeeded.
    /// Clobbers `r8` to `r10`.
    pub fn load_operand(
        &self,
        e: &mut Emitter<'_>,
        Operand { source, kind }: Operand,
        saved: SavedRegisters<'_>,
    ) -> Emitted {
        match source {
            OperandSource::Register(from) => saved.load(e, rax, asm_register(from))?,
            OperandSource::SecondByte(from) => {
                saved.load(e, rax, asm_register(from))?;
                e.asm.shr(eax, 8)?;
            }
            OperandSource::Constant(value) => e.asm.mov(rax, value)?,
            OperandSource::Unknown => {
                e.asm.xor(eax, eax)?;
                e.asm.xor(edx, edx)?;
            }
            OperandSource::Field(path) => self.load_field(e, path, kind, saved)?,
            OperandSource::Static(address) => e.asm.mov(r9, self.bias.live(address).0)?,
            OperandSource::Memory { base, index, offset } => {
                e.asm.mov(r9, offset)?;
                for (part, scale) in base.map(|base| (base, 1)).into_iter().chain(index) {
                    saved.load(e, rax, asm_register(part))?;
                    e.asm.lea(r9, ptr(r9 + rax * u32::from(scale)))?;
                }
            }
        }
        if matches!(source, OperandSource::Static(_) | OperandSource::Memory { .. }) {
            saved.load(e, r8, rsp)?;
            e.asm.mov(r10d, u32::from(kind.size()))?;
            e.asm.call(self.read_word)?;
        }
        match kind {
            OperandType::Signed(1) => e.asm.movsx(rax, al),
            OperandType::Signed(2) => e.asm.movsx(rax, ax),
            OperandType::Signed(4) => e.asm.movsxd(rax, eax),
            OperandType::Unsigned(1) => e.asm.movzx(eax, al),
            OperandType::Unsigned(2) => e.asm.movzx(eax, ax),
            OperandType::Unsigned(4) => e.asm.mov(eax, eax),
            _ => Ok(()),
        }
    }

    /// Follows the pointers, and stops at one that can't be read. If all can, `r9` is left at the field.
    fn load_field(
        &self,
        e: &mut Emitter<'_>,
        path: FieldPath,
        kind: OperandType,
        saved: SavedRegisters<'_>,
    ) -> Emitted {
        let [done] = e.labels();
        saved.load(e, rax, asm_register(path.base))?;
        for (step, &offset) in (1..).zip(path.offsets()) {
            let is_last = step == path.offsets().len();
            if is_last && path.ending == FieldEnding::Array {
                e.asm.add(rax, offset)?;
                break;
            }
            e.asm.lea(r9, ptr(rax + offset))?;
            saved.load(e, r8, rsp)?;
            e.asm.mov(r10d, if is_last { u32::from(kind.size()) } else { 8 })?;
            e.asm.call(self.read_word)?;
            e.asm.test(edx, edx)?;
            e.asm.jz(done)?;
        }
        e.place(done).map(drop)
    }

    /// Follows [`Self::load_field`] of a text's pointer: `r10` = the length that lies `distance` from that. If either can't be
    /// read, the text becomes a null pointer without a length.
    fn load_text_length(&self, e: &mut Emitter<'_>, distance: i32, size: u8) -> Emitted {
        let [missing, done] = e.labels();
        e.asm.test(edx, edx)?;
        e.asm.jz(missing)?;
        e.asm.push(rax)?;
        e.asm.add(r9, distance)?;
        e.asm.mov(r8, rsp)?;
        e.asm.mov(r10d, u32::from(size))?;
        e.asm.call(self.read_word)?;
        if size == 8 { e.asm.mov(r10, rax) } else { e.asm.mov(r10d, eax) }?;
        e.asm.pop(rax)?;
        e.asm.test(edx, edx)?;
        e.asm.jnz(done)?;
        e.place(missing)?;
        e.asm.xor(eax, eax)?;
        e.asm.or(r10, -1)?;
        e.place(done).map(drop)
    }

    /// The stack is known to be mapped from the probe's stack pointer to the end of the page that the program's is in,
    /// so that range is read directly. Any other address takes a system call.
    fn emit_read_word(&self, e: &mut Emitter<'_>) -> Emitted {
        let [off_stack] = e.labels();
        e.asm.or(r8, 0xfff)?;
        e.asm.sub(r8, 7)?;
        e.asm.cmp(r9, r8)?;
        e.asm.ja(off_stack)?;
        e.asm.cmp(r9, rsp)?;
        e.asm.jb(off_stack)?;
        e.asm.mov(rax, qword_ptr(r9))?;
        e.asm.mov(edx, 1)?;
        e.asm.ret()?;
        e.place(off_stack)?;
        e.asm.push(0)?;
        e.asm.mov(r8, rsp)?;
        e.asm.call(self.read)?;
        e.asm.xor(edx, edx)?;
        e.asm.cmp(rax, r10)?;
        e.asm.sete(dl)?;
        e.asm.pop(rax)?;
        e.asm.cmovne(rax, rdx)?;
        e.asm.ret()
    }

    /// The body of a subroutine like `put_text`. It reads with `read`, a subroutine like [`Self::read`].
    pub fn emit_put_text(&self, e: &mut Emitter<'_>, read: CodeLabel) -> Emitted {
        let [search, searched, missing, has_length, next, done] = e.labels();
        let (max_read, length) = (message::MAX_TEXT as i32 + 1, qword_ptr(rsp + TEXT_LENGTH));
        e.asm.push(r11)?;
        e.asm.sub(rsp, TEXT_LENGTH + 8)?;
        e.asm.mov(r11, r10)?;
        e.asm.mov(eax, max_read)?;
        e.asm.cmp(r10, rax)?;
        e.asm.cmova(r10, rax)?;
        e.asm.mov(r8, rsp)?;
        e.asm.call(read)?;
        e.asm.test(r11, r11)?;
        e.asm.jns(searched)?;
        e.asm.mov(rdx, rax)?;
        e.asm.or(rax, -1)?;
        e.place(search)?;
        e.asm.inc(rax)?;
        e.asm.cmp(rax, rdx)?;
        e.asm.jae(searched)?;
        e.asm.cmp(byte_ptr(rsp + rax), 0)?;
        e.asm.jne(search)?;
        e.asm.jmp(has_length)?;
        e.place(searched)?;
        e.asm.cmp(rax, r10)?;
        e.asm.jne(missing)?;

        e.place(has_length)?;
        e.asm.mov(length, rax)?;
        e.asm.call(self.put)?;
        e.asm.xor(r11d, r11d)?;
        e.place(next)?;
        e.asm.cmp(r11, length)?;
        e.asm.jae(done)?;
        e.asm.cmp(r11d, message::MAX_TEXT)?;
        e.asm.jae(done)?;
        e.asm.mov(rax, qword_ptr(rsp + r11))?;
        e.asm.call(self.put)?;
        e.asm.add(r11d, 8)?;
        e.asm.jmp(next)?;
        e.place(missing)?;
        e.asm.or(rax, -1)?;
        e.asm.call(self.put)?;
        e.place(done)?;
        e.asm.add(rsp, TEXT_LENGTH + 8)?;
        e.asm.pop(r11)?;
        e.asm.ret()
    }
}

/// `rdx` = the address of the capture slot for the frame in `edx`. Clobbers `r8`.
fn find_capture_slot(e: &mut Emitter<'_>) -> Emitted {
    e.asm.and(edx, (e.layout.stack_bytes() - 1) & !(frame::SIZE as u32 - 1))?;
    e.asm.imul_3(rdx, rdx, e.layout.capture_size as i32 / frame::SIZE)?;
    e.asm.mov(r8, e.settings.base.0 + e.layout.capture_slot(0))?;
    e.asm.add(rdx, r8)
}

/// The kernel does the reading, so that a bad pointer is an error and not a fault. It stops at the first `iovec` that
/// it can't read whole, so the first one ends with its page.
///
/// ```text
/// if MAY_READ: process_vm_readv(tid, { r8, r10 }, [{ r9, first }, { r9 + first, r10 - first }])
/// ```
fn emit_read(e: &mut Emitter<'_>) -> Emitted {
    let [done] = e.labels();
    let saves = [rcx, rdx, rsi, rdi, r8, r9, r10, r11];
    e.asm.xor(eax, eax)?;
    e.asm.cmp(dword_ptr(rbx + MAY_READ_MEMORY), eax)?;
    e.asm.je(done)?;
    e.push_all(&saves)?;
    e.asm.mov(rax, r9)?;
    e.asm.or(rax, 0xfff)?;
    e.asm.inc(rax)?;
    e.asm.mov(rcx, rax)?;
    e.asm.sub(rcx, r9)?;
    e.asm.cmp(rcx, r10)?;
    e.asm.cmova(rcx, r10)?;
    e.asm.mov(rdx, r10)?;
    e.asm.sub(rdx, rcx)?;
    e.push_all(&[rdx, rax, rcx, r9, r10, r8])?;
    e.load_tid(edi)?;
    e.asm.mov(rsi, rsp)?;
    e.asm.mov(edx, 1)?;
    e.asm.lea(r10, ptr(rsp + 16))?;
    e.asm.mov(r8d, 2)?;
    e.asm.xor(r9d, r9d)?;
    e.asm.mov(eax, libc::SYS_process_vm_readv as u32)?;
    e.asm.syscall()?;
    e.asm.add(rsp, 48)?;
    e.asm.test(rax, rax)?;
    e.asm.cmovs(rax, r9)?;
    e.pop_all(&saves)?;
    e.place(done)?;
    e.asm.ret()
}

fn emit_put(e: &mut Emitter<'_>) -> Emitted {
    let [to_slot, full, done] = e.labels();
    e.asm.test(rsi, rsi)?;
    e.asm.js(to_slot)?;
    e.asm.push(rcx)?;
    e.asm.mov(r8, rsi)?;
    e.asm.mov(edx, ecx)?;
    e.asm.and(edx, e.page_mask())?;
    e.asm.shr(ecx, 12)?;
    e.asm.mov(rcx, qword_ptr(rbx + rcx * 8 + PAGE_OWNERS))?;
    let sequence = append(e, full)?;
    e.place(done)?;
    e.asm.pop(rcx)?;
    e.asm.add(rsi, 1 << record::DEPTH_SHIFT)?;
    e.asm.ret()?;

    e.place(to_slot)?;
    e.asm.mov(qword_ptr(rdi), rax)?;
    e.asm.add(rdi, 8)?;
    e.asm.ret()?;

    e.place(full)?;
    e.asm.bt(rsi, LAST_BIT)?;
    e.asm.jnc(done)?;
    e.asm.lock().inc(qword_ptr(r9 + ring::LOST_MESSAGES))?;
    e.asm.jmp(done)?;
    emit_abort_handler(e, sequence, full, done)
}
