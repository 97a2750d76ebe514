//! The assembler that all parts of the probes append to, with the operands and the short inline sequences that they
//! share, and the bookkeeping for restartable sequences (rseq).
//!
//! Throughout the probes, `rbx` holds the base address of the shared memory, and `ecx` mostly holds the offset of a
//! shadow stack frame.

use iced_x86::code_asm::*;
use iced_x86::{BlockEncoderOptions, IcedError};
use slowcall_format::base::address::LiveAddress;

use crate::abi::geometry::ShmLayout;
use crate::abi::go_runtime::{M_G0, P_ID, g};
use crate::abi::layout::{HAS_SWITCHED, LIGHT_GATE, OWN_PID, TCB_SHARERS, TID_MASK, stack_page};
use crate::abi::light::gate;
use crate::probe::{ProbeClock, ProbeSettings, Rseq};

/// The offset of `cpu_id` in `struct rseq`.
pub(super) const RSEQ_CPU_ID: i32 = 4;
/// The offset of `rseq_cs` in `struct rseq`: the pointer to the current sequence's descriptor.
const RSEQ_CS: i32 = 8;
/// The size of a descriptor, `struct rseq_cs`.
const DESCRIPTOR_SIZE: usize = 32;
/// Each of the two copies of `record_call` has one sequence for the histogram and one for the ring. Messages have the
/// fifth, and the light probes three more.
const MAX_SEQUENCES: usize = 8;

pub(super) type Emitted = Result<(), IcedError>;

/// The thread's CPU number, which the kernel keeps up to date in its rseq area.
pub(super) fn rseq_cpu_id(rseq: Rseq) -> AsmMemoryOperand {
    dword_ptr(rseq.offset + RSEQ_CPU_ID).fs()
}

/// The labels of a restartable sequence. The kernel sends a thread to `abort` if it is preempted, migrated or signalled
/// between `start` and `end`.
pub(super) struct Sequence {
    rseq: Rseq,
    descriptor: CodeLabel,
    start: CodeLabel,
    end: CodeLabel,
    pub abort: CodeLabel,
}

pub(super) struct Emitter<'a> {
    pub asm: CodeAssembler,
    pub settings: &'a ProbeSettings,
    pub layout: &'a ShmLayout,
    /// The epilogue that restores the exit probe's saved registers and returns to the stub. Hooks and custom actions
    /// leave through it too. The tail probe places it.
    pub leave_exit: CodeLabel,
    /// The descriptors that no sequence has taken yet, the next one last.
    free_descriptors: Vec<CodeLabel>,
    /// The sequences whose labels have all been placed.
    sequences: Vec<Sequence>,
    /// Whether the code that is being generated may be run by threads that share an rseq area.
    may_share_rseq: bool,
}

/// Machine code for a fixed address.
pub(super) struct Assembled {
    pub code: Vec<u8>,
    labels: CodeAssemblerResult,
}

impl Assembled {
    /// `label` must be one that [`Emitter::place`] has returned.
    pub fn address_of(&self, label: CodeLabel) -> Result<LiveAddress, IcedError> {
        self.labels.label_ip(&label).map(LiveAddress)
    }
}

impl<'a> Emitter<'a> {
    pub fn new(settings: &'a ProbeSettings) -> Result<Self, IcedError> {
        let mut asm = CodeAssembler::new(64)?;
        Ok(Self {
            leave_exit: asm.create_label(),
            asm,
            settings,
            layout: &settings.layout,
            free_descriptors: Vec::new(),
            sequences: Vec::new(),
            may_share_rseq: false,
        })
    }

    /// Encodes the code for the address `at`, and fills in the rseq descriptors.
    pub fn assemble(mut self, at: LiveAddress) -> Result<Assembled, IcedError> {
        let labels = self.asm.assemble_options(at.0, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
        let mut code = labels.inner.code_buffer.clone();
        for sequence in self.sequences {
            let [descriptor, start, end, abort] = [sequence.descriptor, sequence.start, sequence.end, sequence.abort]
                .map(|label| labels.label_ip(&label));
            let start = start?;
            let fields = [0, start, end? - start, abort?].map(u64::to_le_bytes);
            code[(descriptor? - at.0) as usize..][..DESCRIPTOR_SIZE].copy_from_slice(fields.as_flattened());
        }
        Ok(Assembled { code, labels })
    }

    pub fn labels<const N: usize>(&mut self) -> [CodeLabel; N] {
        [(); N].map(|()| self.asm.create_label())
    }

    /// Binds a label to the next instruction. Only the returned copy can be passed to [`Assembled::address_of`].
    pub fn place(&mut self, mut label: CodeLabel) -> Result<CodeLabel, IcedError> {
        self.asm.set_label(&mut label)?;
        self.asm.zero_bytes()?;
        Ok(label)
    }

    /// Creates a label and places it.
    pub fn label_here(&mut self) -> Result<CodeLabel, IcedError> {
        let label = self.asm.create_label();
        self.place(label)
    }

    /// A field of the shadow stack frame, or of the stack page's header, whose offset is in `register`.
    pub fn frame(&self, register: AsmRegister64, field: i32) -> AsmMemoryOperand {
        rbx + register + (self.layout.stacks() + field)
    }

    /// The same for a goroutine's frame, or for the header of its chunk.
    pub fn go_frame(&self, register: AsmRegister64, field: i32) -> AsmMemoryOperand {
        rbx + register + (self.layout.goroutine_chunks() + field)
    }

    /// In a Go program: `ecx` = the number of the thread's `p`, which no other thread has meanwhile. Jumps to `none` if it has
    /// none, or the number is that of no shard.
    pub fn load_p_id(&mut self, none: CodeLabel) -> Emitted {
        let Some(go) = self.settings.go else { return self.asm.jmp(none) };
        self.asm.mov(rcx, qword_ptr(r14 + g::M))?;
        self.asm.mov(rcx, qword_ptr(rcx + go.p))?;
        self.asm.test(rcx, rcx)?;
        self.asm.jz(none)?;
        self.asm.mov(ecx, dword_ptr(rcx + P_ID))?;
        self.asm.cmp(ecx, self.layout.shards)?;
        self.asm.jae(none)
    }

    /// The mask that rounds an offset down to its stack page and keeps it within the stacks.
    pub fn page_mask(&self) -> u32 {
        (self.layout.stack_bytes() - 1) & !0xfff
    }

    /// A probe's prologue: pushes `rax`, the flags and `registers`. It uses `lahf` and `seto`, because `pushf` and
    /// `popf` would take twenty cycles.
    pub fn save(&mut self, registers: &[AsmRegister64]) -> Emitted {
        self.asm.push(rax)?;
        self.asm.lahf()?;
        self.asm.seto(al)?;
        self.asm.push(rax)?;
        self.push_all(registers)
    }

    /// A probe's epilogue: undoes [`Self::save`], and returns to the stub with the stack pointer as it was before the
    /// stub subtracted `step`.
    pub fn leave(&mut self, registers: &[AsmRegister64], step: i32) -> Emitted {
        self.pop_all(registers)?;
        self.asm.pop(rax)?;
        self.asm.add(al, 0x7f)?;
        self.asm.sahf()?;
        self.asm.pop(rax)?;
        self.asm.ret_1(step + 8)
    }

    pub fn push_all(&mut self, registers: &[AsmRegister64]) -> Emitted {
        registers.iter().try_for_each(|&register| self.asm.push(register))
    }

    /// Undoes [`Self::push_all`] of the same list.
    pub fn pop_all(&mut self, registers: &[AsmRegister64]) -> Emitted {
        registers.iter().rev().try_for_each(|&register| self.asm.pop(register))
    }

    /// `rbx` = the base address of the shared memory.
    pub fn load_base(&mut self) -> Emitted {
        self.asm.mov(rbx, self.settings.base.0)
    }

    /// `register` = the tid that the C library keeps in the thread control block. Sets the zero flag if it is zero.
    pub fn load_tid(&mut self, register: AsmRegister32) -> Emitted {
        self.asm.mov(register, dword_ptr(self.settings.tid_offset).fs())?;
        self.asm.and(register, TID_MASK)
    }

    /// `depth` = how many frames the thread has, up to and including the one at `ecx`. `edx` = that frame's page.
    pub fn load_depth(&mut self, depth: AsmRegister32) -> Emitted {
        self.asm.mov(edx, ecx)?;
        self.asm.and(edx, self.page_mask())?;
        self.asm.mov(depth, ecx)?;
        self.asm.and(depth, 0xfff)?;
        self.asm.shr(depth, 5)?;
        self.asm.add(depth, dword_ptr(self.frame(rdx, stack_page::DEPTH)))
    }

    /// `rax` = the time, in ticks. Clobbers `rdx` and the flags.
    pub fn read_clock(&mut self) -> Emitted {
        let ProbeClock::Monotonic { function } = self.settings.clock else {
            self.asm.rdtsc()?;
            self.asm.shl(rdx, 32)?;
            return self.asm.or(rax, rdx);
        };
        self.call_clock_gettime(function, libc::CLOCK_MONOTONIC)
    }

    /// `rax` = the time on `clock`, in nanoseconds. Clobbers `rdx` and the flags.
    pub fn call_clock_gettime(&mut self, clock_gettime: LiveAddress, clock: i32) -> Emitted {
        // The vDSO is built like the kernel, without vector registers, so those need no saving.
        let saved = [rcx, rsi, rdi, r8, r9, r10, r11, rbp];
        self.push_all(&saved)?;
        self.asm.mov(rbp, rsp)?;
        // A goroutine's stack may be too small for the vDSO, so this moves to its thread's own, as Go's runtime does.
        if let Some(go) = self.settings.go {
            let [has_room] = self.labels();
            self.asm.mov(rax, qword_ptr(r14 + g::M))?;
            self.asm.cmp(qword_ptr(rax + go.current_g), r14)?;
            self.asm.jne(has_room)?;
            self.asm.mov(rax, qword_ptr(rax + M_G0))?;
            self.asm.mov(rsp, qword_ptr(rax + g::SAVED_SP))?;
            self.place(has_room)?;
        }
        self.asm.sub(rsp, 16)?;
        self.asm.and(rsp, -16)?;
        self.asm.mov(edi, clock)?;
        self.asm.mov(rsi, rsp)?;
        self.asm.mov(rax, clock_gettime.0)?;
        self.asm.call(rax)?;
        self.asm.imul_3(rax, qword_ptr(rsp), 1_000_000_000)?;
        self.asm.add(rax, qword_ptr(rsp + 8))?;
        self.asm.mov(rsp, rbp)?;
        self.pop_all(&saved)
    }

    /// Sets one of the process's private flags. It writes only if the flag is clear, so that it doesn't take the cache
    /// line from other threads each time.
    pub fn set_once(&mut self, flag: i32) -> Emitted {
        let [done] = self.labels();
        self.asm.cmp(dword_ptr(rbx + flag), 0)?;
        self.asm.jne(done)?;
        self.asm.mov(dword_ptr(rbx + flag), 1)?;
        self.place(done).map(drop)
    }

    /// Notes that the process switches stacks. That bars the light probes.
    pub fn note_switch(&mut self) -> Emitted {
        let [done] = self.labels();
        self.asm.cmp(dword_ptr(rbx + HAS_SWITCHED), 0)?;
        self.asm.jne(done)?;
        self.asm.mov(dword_ptr(rbx + HAS_SWITCHED), 1)?;
        self.asm.lock().or(dword_ptr(rbx + LIGHT_GATE), gate::SWITCHES_STACKS)?;
        self.close_light_gate()?;
        self.place(done).map(drop)
    }

    /// To follow each change that bars the light probes. Changes no flag.
    pub fn close_light_gate(&mut self) -> Emitted {
        self.asm.mov(byte_ptr(rbx + LIGHT_GATE), 0)
    }

    /// Jumps to `untraced` in a forked child, if children are not traced.
    pub fn skip_untraced_child(&mut self, untraced: CodeLabel) -> Emitted {
        if self.settings.traces_children {
            return Ok(());
        }
        self.asm.cmp(dword_ptr(rbx + OWN_PID), 0)?;
        self.asm.je(untraced)
    }

    /// Leaves room for the sequences' descriptors. It must come first in the code, where they are aligned.
    pub fn reserve_rseq_descriptors(&mut self) -> Emitted {
        for _ in 0..MAX_SEQUENCES {
            let descriptor = self.label_here()?;
            self.asm.db(&[0; DESCRIPTOR_SIZE])?;
            self.free_descriptors.insert(0, descriptor);
        }
        Ok(())
    }

    /// Turns [`Self::avoid_shared_rseq`] on for the code that follows.
    pub fn check_for_shared_rseq_from_here(&mut self) {
        self.may_share_rseq = true;
    }

    /// Jumps to `without_rseq` if the thread's rseq area may be another thread's too.
    pub fn avoid_shared_rseq(&mut self, without_rseq: CodeLabel) -> Emitted {
        if !self.may_share_rseq {
            return Ok(());
        }
        self.asm.cmp(dword_ptr(rbx + TCB_SHARERS), 0)?;
        self.asm.jne(without_rseq)
    }

    /// Takes a descriptor and creates the labels for a restartable sequence. It emits nothing.
    pub fn new_sequence(&mut self, rseq: Rseq) -> Sequence {
        let descriptor = self.free_descriptors.pop().expect("the probes have more sequences than descriptors");
        let [start, end, abort] = self.labels();
        Sequence { rseq, descriptor, start, end, abort }
    }

    /// Registers the sequence with the kernel. It starts with the next instruction. Clobbers `scratch`.
    pub fn begin_sequence(&mut self, sequence: &mut Sequence, scratch: AsmRegister64) -> Emitted {
        self.asm.lea(scratch, ptr(sequence.descriptor))?;
        self.asm.mov(qword_ptr(sequence.rseq.offset + RSEQ_CS).fs(), scratch)?;
        sequence.start = self.place(sequence.start)?;
        Ok(())
    }

    /// Ends the sequence. The last instruction was its commit.
    pub fn end_sequence(&mut self, sequence: &mut Sequence) -> Emitted {
        sequence.end = self.place(sequence.end)?;
        Ok(())
    }

    /// Starts the abort handler of a sequence that has ended. The signature that the kernel requires before a handler
    /// is the operand of a `ud1`, which keeps a disassembler in step.
    pub fn begin_abort(&mut self, mut sequence: Sequence) -> Emitted {
        self.asm.db(&[0x0f, 0xb9, 0x3d])?;
        self.asm.db(&sequence.rseq.signature.to_le_bytes())?;
        sequence.abort = self.place(sequence.abort)?;
        self.sequences.push(sequence);
        Ok(())
    }
}
