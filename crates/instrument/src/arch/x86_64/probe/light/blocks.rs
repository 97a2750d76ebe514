//! The light probes' fast paths. A call and its return alone would take most of the time that these do, so each site of
//! a light function gets a *block*: a copy of a template, with the function's id and the site's addresses filled in.
//!
//! ```text
//! stub                                              block
//!   switch: jmp ----------------------------------> the fast path --+--+
//!           push id; call the exact probe   <-- not a light call ---+  |
//!   after:  the moved instructions          <-- done ------------------+
//! ```
//!
//! The fast paths use only instructions that change no flag, which saves keeping the flags. Their only branch is `jrcxz`.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use slowcall_format::base::address::LiveAddress;

use super::super::emitter::{Assembled, DESCRIPTOR_SIZE, Emitted, Emitter, RSEQ_CS};
use super::super::saved_registers::{ENTRY_STEP, EXIT_STEP, TAIL_STEP};
use super::{LightEntryPoints, find_slot, jecxz, load_row_index, private_base};
use crate::abi::layout::{ProbeId, TCB_SHARERS, header};
use crate::abi::light::{CHUNKS, KEY_BIAS, ROWS, counter};
use crate::arch::x86_64::probe::TimingProbe;
use crate::probe::ProbeSettings;

/// The most bytes that a block takes. Each is a multiple of [`DESCRIPTOR_SIZE`], which is how blocks are aligned.
pub const MAX_ENTRY_BLOCK: u64 = 288;
pub const MAX_EXIT_BLOCK: u64 = 160;

const SAVES: &[AsmRegister64] = &[rax, rcx, rdx];
/// Stands for a [`Field::Id`], and is large enough to be given four bytes.
const PLACEHOLDER: i32 = i32::MAX;
const JMP_REL32: [u8; 5] = [0xe9, 0, 0, 0, 0];
const CALL_REL32: [u8; 5] = [0xe8, 0, 0, 0, 0];
const LEA_RAX_RELATIVE: [u8; 7] = [0x48, 0x8d, 0x05, 0, 0, 0, 0];
/// The length of the instruction that a switch replaces, which steps over the red zone.
const STEP_LENGTH: u64 = 8;

/// What the last four bytes of an instruction are to hold.
#[derive(Clone, Copy)]
enum Field {
    /// The probe id, times the first number and plus the second.
    Id(u32, u32),
    /// The distance to the end of the exact probe's call.
    ToAfter,
    /// The distance to that call's second instruction.
    ToExact,
    /// The distance to the restartable sequence's descriptor, which ends the block.
    ToDescriptor,
    To(LiveAddress),
}

struct Template {
    code: Vec<u8>,
    /// Each field, with the offset just after it.
    fields: Vec<(usize, Field)>,
    /// The offsets of the restartable sequence's start, end and abort handler.
    sequence: Option<[u64; 3]>,
}

/// The templates of one module's blocks.
pub struct LightTemplates {
    entry: Template,
    exit: Template,
    tail: Template,
}

impl LightTemplates {
    pub(in super::super) fn new(
        settings: &ProbeSettings,
        routines: &LightEntryPoints,
        probes: &Assembled,
    ) -> Result<Self, IcedError> {
        Ok(Self {
            entry: TemplateBuilder::new(settings)?.entry(probes.address_of(routines.entry)?)?,
            exit: TemplateBuilder::new(settings)?.exit(EXIT_STEP, probes.address_of(routines.exit)?)?,
            tail: TemplateBuilder::new(settings)?.exit(TAIL_STEP, probes.address_of(routines.tail)?)?,
        })
    }

    fn template(&self, probe: TimingProbe) -> &Template {
        match probe {
            TimingProbe::Entry => &self.entry,
            TimingProbe::Exit => &self.exit,
            TimingProbe::Tail => &self.tail,
        }
    }

    pub fn size(&self, probe: TimingProbe) -> u64 {
        self.template(probe).code.len() as u64
    }

    /// The block that will lie at `at`, for the exact probe's call that takes up `call`.
    pub fn block(
        &self,
        probe: TimingProbe,
        id: ProbeId,
        call: std::ops::Range<LiveAddress>,
        at: LiveAddress,
    ) -> Vec<u8> {
        let template = self.template(probe);
        let (mut code, descriptor) = (template.code.clone(), template.code.len() - DESCRIPTOR_SIZE);
        for &(end, field) in &template.fields {
            let distance = |to: LiveAddress| (to - (at + end as u64)) as u32;
            let value = match field {
                Field::Id(factor, addend) => id.0 * factor + addend,
                Field::ToAfter => distance(call.end),
                Field::ToExact => distance(call.start + STEP_LENGTH),
                Field::ToDescriptor => distance(at + descriptor as u64),
                Field::To(routine) => distance(routine),
            };
            code[end - 4..end].copy_from_slice(&value.to_le_bytes());
        }
        if let Some([start, end, abort]) = template.sequence {
            let words = [0, at.0 + start, end - start, at.0 + abort].map(u64::to_le_bytes);
            code[descriptor..].copy_from_slice(words.as_flattened());
        }
        code
    }
}

struct TemplateBuilder<'a> {
    e: Emitter<'a>,
    fields: Vec<(CodeLabel, Field)>,
}

impl<'a> TemplateBuilder<'a> {
    fn new(settings: &'a ProbeSettings) -> Result<Self, IcedError> {
        Ok(Self { e: Emitter::new(settings)?, fields: Vec::new() })
    }

    /// Marks the end of the last instruction as a field.
    fn field(&mut self, field: Field) -> Emitted {
        self.fields.push((self.e.label_here()?, field));
        Ok(())
    }

    fn branch(&mut self, instruction: [u8; 5], to: Field) -> Emitted {
        self.e.asm.db(&instruction)?;
        self.field(to)
    }

    /// Steps over the red zone, saves the registers, and finds the call's slot as [`find_slot`] does.
    fn begin(&mut self, step: i32, no_slot: CodeLabel) -> Emitted {
        self.e.asm.lea(rsp, ptr(rsp - step))?;
        self.e.push_all(SAVES)?;
        self.e.asm.lea(rax, ptr(rsp + (8 * SAVES.len() as i32 + step + KEY_BIAS)))?;
        find_slot(&mut self.e, no_slot)
    }

    fn leave(&mut self, step: i32) -> Emitted {
        self.e.pop_all(SAVES)?;
        self.e.asm.lea(rsp, ptr(rsp + step))?;
        self.branch(JMP_REL32, Field::ToAfter)
    }

    fn call_and_leave(&mut self, routine: LiveAddress) -> Emitted {
        self.e.pop_all(SAVES)?;
        self.e.asm.push(PLACEHOLDER)?;
        self.field(Field::Id(1, 0))?;
        self.branch(CALL_REL32, Field::To(routine))?;
        self.branch(JMP_REL32, Field::ToAfter)
    }

    /// `rax` = the word at this offset from the base.
    fn load_word(&mut self, offset: i32) -> Emitted {
        self.e.asm.mov(rax, qword_ptr(self.e.settings.base.0.wrapping_add(offset as u64)))
    }

    /// ```text
    /// slot[sp] = stamp(tick, id)
    /// if anything bars it, or the thread has no tid: slow
    /// restartable { if a sample is due: slow; counters[cpu][id] += STEP }
    /// ```
    fn entry(mut self, routine: LiveAddress) -> Result<Template, IcedError> {
        let [slow, not_barred] = self.e.labels();
        let (settings, base) = (self.e.settings, private_base(self.e.settings));
        self.begin(ENTRY_STEP, slow)?;
        self.e.asm.lea(rcx, ptr(rdx + rax + CHUNKS))?;
        self.load_word(header::TICK)?;
        self.e.asm.lea(rax, ptr(rax + PLACEHOLDER))?;
        self.field(Field::Id(1, 0))?;
        self.e.asm.not(rax)?;
        self.e.asm.mov(qword_ptr(rcx), rax)?;
        match i32::try_from(settings.base.0.wrapping_add(TCB_SHARERS as u64).wrapping_sub(base) as i64) {
            Ok(offset) => self.e.asm.mov(rcx, qword_ptr(rdx + offset))?,
            Err(_) => self.load_word(TCB_SHARERS).and_then(|()| self.e.asm.mov(rcx, rax))?,
        }
        self.e.asm.jrcxz(not_barred)?;
        self.e.asm.jmp(slow)?;
        self.e.place(not_barred)?;
        // Without a tid, the thread's control block may not be the C library's, and so may have no rseq area.
        self.e.asm.mov(ecx, dword_ptr(settings.tid_offset).fs())?;
        jecxz(&mut self.e.asm, slow)?;
        if let Some(rseq) = settings.rseq {
            self.e.asm.db(&LEA_RAX_RELATIVE)?;
            self.field(Field::ToDescriptor)?;
            self.e.asm.mov(qword_ptr(rseq.offset + RSEQ_CS).fs(), rax)?;
        }
        let start = self.e.label_here()?;
        self.count(slow)?;
        let end = self.e.label_here()?;
        self.leave(ENTRY_STEP)?;

        settings.rseq.map_or(Ok(()), |rseq| self.e.sign(rseq))?;
        let abort = self.e.place(slow)?;
        self.call_and_leave(routine)?;
        self.finish(settings.rseq.map(|_| [start, end, abort]))
    }

    /// Takes the private base in `rdx`. With rseq, only the last instruction commits.
    fn count(&mut self, slow: CodeLabel) -> Emitted {
        load_row_index(&mut self.e)?;
        self.e.asm.mov(rcx, qword_ptr(rdx + rcx * 8 + ROWS))?;
        self.e.asm.jrcxz(slow)?;
        self.e.asm.lea(rdx, ptr(rcx + PLACEHOLDER))?;
        self.field(Field::Id(8, 0))?;
        let asm = &mut self.e.asm;
        asm.mov(rax, qword_ptr(rdx))?;
        asm.mov(ecx, eax)?;
        asm.bswap(ecx)?;
        asm.movzx(ecx, cl)?;
        jecxz(asm, slow)?;
        if self.e.settings.rseq.is_some() {
            asm.lea(rax, ptr(rax + counter::STEP))?;
            return asm.mov(qword_ptr(rdx), rax);
        }
        asm.lahf()?;
        asm.seto(al)?;
        asm.lock().add(qword_ptr(rdx), counter::STEP)?;
        asm.add(al, 0x7f)?;
        asm.sahf()
    }

    /// For an exit or a tail call, whose exact probe's call steps so far.
    ///
    /// ```text
    /// if slot[sp] == stamp(tick, id): slot[sp] = 0
    /// else if it has the id: the routine, which may catch the call
    /// else: the exact probe
    /// ```
    fn exit(mut self, exact_step: i32, routine: LiveAddress) -> Result<Template, IcedError> {
        let [same_tick, differs, is_light, exact] = self.e.labels();
        self.begin(EXIT_STEP, exact)?;
        self.e.asm.lea(rdx, ptr(rdx + rax + CHUNKS))?;
        self.load_word(header::TICK)?;
        self.e.asm.mov(rcx, qword_ptr(rdx))?;
        self.e.asm.lea(rcx, ptr(rcx + rax + PLACEHOLDER))?;
        self.field(Field::Id(1, 1))?;
        self.e.asm.jrcxz(same_tick)?;
        self.e.asm.jmp(differs)?;
        self.e.place(same_tick)?;
        self.e.asm.mov(qword_ptr(rdx), rcx)?;
        self.leave(EXIT_STEP)?;

        self.e.place(differs)?;
        jecxz(&mut self.e.asm, is_light)?;
        self.e.place(exact)?;
        self.e.pop_all(SAVES)?;
        if exact_step != EXIT_STEP {
            self.e.asm.lea(rsp, ptr(rsp + (EXIT_STEP - exact_step)))?;
        }
        self.branch(JMP_REL32, Field::ToExact)?;
        self.e.place(is_light)?;
        self.call_and_leave(routine)?;
        self.finish(None)
    }

    fn finish(mut self, sequence: Option<[CodeLabel; 3]>) -> Result<Template, IcedError> {
        self.e.asm.int3()?;
        let assembled = self.e.assemble(LiveAddress(0))?;
        let offset = |label| assembled.address_of(label).map(|address| address.0);
        let fields = self.fields.into_iter().map(|(label, field)| Ok((offset(label)? as usize, field)));
        let fields = fields.collect::<Result<_, IcedError>>()?;
        let sequence =
            sequence.map(|[start, end, abort]| Ok::<_, IcedError>([offset(start)?, offset(end)?, offset(abort)?]));
        let (sequence, mut code) = (sequence.transpose()?, assembled.code);
        code.resize(code.len().next_multiple_of(DESCRIPTOR_SIZE) + sequence.map_or(0, |_| DESCRIPTOR_SIZE), 0);
        Ok(Template { code, fields, sequence })
    }
}
