//! Turns a function's plan into its stubs, and the jumps that lead to them.
//!
//! ```text
//! for each instruction of a window:
//!     if it has a probe: lea rsp, [rsp - step]; (push target;) push id; call probe
//!     the instruction, with its relative addresses adjusted
//! jmp to the end of the window
//! ```
//!
//! Where an entry or exit has no room for a window, its probe runs at a nearby instruction, before or after it. The
//! stub then moves the stack pointer to the return address while the probe runs.
//!
//! Each call of a probe has a [`ProbeSwitch`], which turns it off and on, or makes it light, while threads run through
//! it.

pub mod go;

use iced_x86::{Code, Decoder, DecoderOptions, Encoder, FlowControl, Instruction, Register};
use slowcall_format::base::address::{Bias, FileAddress, LiveAddress};

use super::probe::{ENTRY_STEP, EXIT_STEP, Probes, TAIL_STEP};
use crate::plan::{JumpKind, Plan, ProbeKind, Site, Skip, When, Window};
use crate::probe::StubSpec;
use crate::probe::{AttachPoint, Hook};
use crate::x86_64::JUMP;
use crate::x86_64::MAX_PATCH;
use crate::x86_64::SHORT_JUMP;

const JMP_REL32: u8 = 0xe9;
const JMP_REL8: u8 = 0xeb;
const CALL_REL32: u8 = 0xe8;
/// A segment override, which means nothing in 64-bit code.
const IGNORED_PREFIX: u8 = 0x2e;
/// The REX prefix. Its lowest bit is the fourth bit of a register's number.
const REX: u8 = 0x40;
const PUSH_REGISTER: u8 = 0x50;
const PUSH_IMM32: u8 = 0x68;
/// The most bytes that a probe's call takes, with the push of a tail call's target.
const MAX_PROBE_CALL: usize = 46;
/// The most bytes that a call of a hook or an action takes.
const HOOK_CALL: usize = 19;
/// The extra bytes for a site that is not at its entry or exit: two moves of the stack pointer, and a jump.
const DISPLACED_SITE: usize = 21;
/// An instruction that does nothing, of each length up to five.
const NOPS: [&[u8]; 6] =
    [&[], &[0x90], &[0x66, 0x90], &[0x0f, 0x1f, 0], &[0x0f, 0x1f, 0x40, 0], &[0x0f, 0x1f, 0x44, 0, 0]];
const RET: u8 = 0xc3;
const INT3: u8 = 0xcc;
/// The place in a word at which a stub can begin with a probe's call, and need no `nop`.
const ALIGNED_START: u64 = 3;
/// `lea rsp, [rsp + disp32]`, without the displacement.
const LEA_RSP: [u8; 4] = [0x48, 0x8d, 0xa4, 0x24];

/// A few bytes of a module's code that are replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Patch {
    pub at: LiveAddress,
    length: u8,
    original: [u8; MAX_PATCH],
    jump: [u8; MAX_PATCH],
    /// For the jump in a hole, the address of the short jump that leads to it. A thread that is stopped in the hole
    /// must be moved there when the patch is undone.
    pub reached_from: Option<LiveAddress>,
}

impl Patch {
    /// `jump` replaces the start of `original`.
    pub fn new(at: LiveAddress, original: &[u8], jump: &[u8], reached_from: Option<LiveAddress>) -> Self {
        let length = jump.len().min(original.len()).min(MAX_PATCH);
        let mut patch = Self { at, length: length as u8, original: [0; MAX_PATCH], jump: [0; MAX_PATCH], reached_from };
        patch.original[..length].copy_from_slice(&original[..length]);
        patch.jump[..length].copy_from_slice(&jump[..length]);
        patch
    }

    pub fn original(&self) -> &[u8] {
        &self.original[..self.length.into()]
    }

    pub fn jump(&self) -> &[u8] {
        &self.jump[..self.length.into()]
    }

    pub fn range(&self) -> std::ops::Range<LiveAddress> {
        self.at..self.at + self.length.into()
    }
}

/// Two places in a probe's call that can be changed while threads run through it. Each is part of one instruction and lies
/// in one aligned word, so a thread runs either the old bytes or the new.
///
/// ```text
/// lea rsp, [rsp - step]    its first two bytes can be a short jump over the rest
/// push id
/// call probe               this can be a call of the light probe, or a jump to it
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ProbeSwitch {
    pub at: LiveAddress,
    /// Whether the probe is the one that begins to time a call.
    pub is_entry: bool,
    /// Its first two bytes while it is on.
    first_bytes: [u8; 2],
    /// The bytes of all three instructions.
    length: u8,
    /// The last instruction for the exact probe, and for the light one. None if the function can't be light.
    calls: Option<[[u8; JUMP as usize]; 2]>,
}

impl ProbeSwitch {
    pub fn bytes(self, is_on: bool) -> [u8; 2] {
        if is_on { self.first_bytes } else { [JMP_REL8, self.length - SHORT_JUMP as u8] }
    }

    /// The address of the call, and its bytes for this kind of probe. None if the function can't be light.
    pub fn call(self, is_light: bool) -> Option<(LiveAddress, [u8; JUMP as usize])> {
        Some((self.at + (u64::from(self.length) - JUMP), self.calls?[usize::from(is_light)]))
    }
}

/// One function's stubs, and the patches that lead to them.
#[derive(Default)]
pub struct FunctionStubs {
    pub code: Vec<u8>,
    pub switches: Vec<ProbeSwitch>,
    pub patches: Vec<Patch>,
    /// For each moved instruction: its original address, and the address in a stub where a thread that was about to run
    /// it must resume.
    pub moves: Vec<(LiveAddress, LiveAddress)>,
}

/// The most bytes that the stubs of a function with this many custom actions can take.
pub fn size_bound(plan: &Plan, actions: usize) -> u64 {
    // A two-byte branch grows to six, and a call by a step back and the push of its return address.
    let extra = |window: &Window| {
        if matches!(window.jump_kind, JumpKind::Call) { MAX_PROBE_CALL + HOOK_CALL } else { JUMP as usize }
    };
    let moved: usize =
        plan.windows.iter().map(|window| 3 * usize::from(window.instruction_bytes) + extra(window) + 7).sum();
    let displaced = plan.sites.iter().filter(|site| site.offset.depth > 0 || site.when == When::Taken).count();
    (moved + displaced * DISPLACED_SITE + plan.sites.len() * (MAX_PROBE_CALL + HOOK_CALL * (1 + actions))) as u64
}

struct StubBuilder<'a> {
    plan: &'a Plan,
    spec: StubSpec,
    bias: Bias,
    probes: &'a Probes,
    at: LiveAddress,
    stubs: FunctionStubs,
    /// For each moved instruction, where a jump to it must lead: after the entry probe, and before any other.
    jump_targets: Vec<(FileAddress, LiveAddress)>,
    /// For each jump within the function: the offset in the code just after its 32-bit displacement, and its target.
    inner_jumps: Vec<(usize, FileAddress)>,
    /// The probe that each switch calls.
    called: Vec<LiveAddress>,
    /// Whether a jump that is probed as a tail call may stay within the function, which only a frame can follow.
    may_jump_within: bool,
}

/// Builds the stubs that will lie at `at`.
pub fn build(plan: &Plan, spec: StubSpec, bias: Bias, probes: &Probes, at: LiveAddress) -> Result<FunctionStubs, Skip> {
    let mut builder = StubBuilder {
        plan,
        spec,
        bias,
        probes,
        at,
        stubs: FunctionStubs::default(),
        jump_targets: Vec::new(),
        inner_jumps: Vec::new(),
        called: Vec::new(),
        may_jump_within: false,
    };
    if probes.is_for_go() {
        return plan.windows.iter().try_for_each(|window| builder.add_go_window(window)).map(|()| builder.stubs);
    }
    for window in &plan.windows {
        builder.add_window(window)?;
    }
    builder.add_light_calls();
    builder.jump_targets.sort_unstable();
    for (end, target) in builder.inner_jumps {
        if let Ok(found) = builder.jump_targets.binary_search_by_key(&target, |&(moved, _)| moved) {
            let displacement = displacement(at + end as u64, builder.jump_targets[found].1)?;
            builder.stubs.code[end - 4..end].copy_from_slice(&displacement);
        }
    }
    Ok(builder.stubs)
}

fn displacement(after: LiveAddress, to: LiveAddress) -> Result<[u8; 4], Skip> {
    i32::try_from((to - after) as i64).map(i32::to_le_bytes).map_err(|_| Skip::OutOfReach)
}

fn long_jump(from: LiveAddress, to: LiveAddress) -> Result<[u8; JUMP as usize], Skip> {
    let [a, b, c, d] = displacement(from + JUMP, to)?;
    Ok([JMP_REL32, a, b, c, d])
}

impl StubBuilder<'_> {
    fn here(&self) -> LiveAddress {
        self.at + self.stubs.code.len() as u64
    }

    /// Gives the switches their calls of the light probes, unless the function's hooks, actions or jumps need its frame.
    fn add_light_calls(&mut self) -> Option<()> {
        let (probes, light) = (self.probes, self.probes.light.filter(|_| !self.may_jump_within)?);
        let both_calls = |(switch, &probe): (&ProbeSwitch, &LiveAddress)| {
            let end = switch.at + switch.length.into();
            let (opcode, target) = match self.stubs.code.get((end - self.at) as usize) {
                _ if probe == probes.entry => (CALL_REL32, light.entry),
                _ if probe == probes.tail => (CALL_REL32, light.tail),
                Some(&RET) if probe == probes.exit => (JMP_REL32, light.exit_and_return),
                _ => (probe == probes.exit).then_some((CALL_REL32, light.exit))?,
            };
            let branch = |opcode, to| displacement(end, to).ok().map(|[a, b, c, d]| [opcode, a, b, c, d]);
            Some([branch(CALL_REL32, probe)?, branch(opcode, target)?])
        };
        let calls = self.stubs.switches.iter().zip(&self.called).map(both_calls).collect::<Option<Vec<_>>>()?;
        self.stubs.switches.iter_mut().zip(calls).for_each(|(switch, calls)| switch.calls = Some(calls));
        Some(())
    }

    fn add_window(&mut self, window: &Window) -> Result<(), Skip> {
        let padding = ALIGNED_START.wrapping_sub(self.here().0) % 8;
        self.stubs.code.extend(std::iter::repeat_n(INT3, padding as usize));
        let (start, stub) = (self.bias.live(window.start), self.here());
        let (moves, jump_targets) = (self.stubs.moves.len(), self.jump_targets.len());
        let jump = match window.jump_kind {
            JumpKind::Jump => long_jump(start, stub)?.to_vec(),
            JumpKind::ViaHole(hole) => {
                let at = self.bias.live(hole.start);
                self.stubs.patches.push(Patch::new(at, &hole.original, &long_jump(at, stub)?, Some(start)));
                vec![JMP_REL8, (at - (start + SHORT_JUMP)) as u8]
            }
            JumpKind::Call => {
                // The moved instructions expect the stack as it was.
                self.step_over(-8);
                let mut call = vec![IGNORED_PREFIX; window.original.len() - JUMP as usize];
                call.push(CALL_REL32);
                call.extend(displacement(start + window.original.len() as u64, stub)?);
                call
            }
        };
        self.stubs.patches.push(Patch::new(start, &window.original, &jump, None));

        let code = &window.original[..usize::from(window.instruction_bytes)];
        let mut decoder = Decoder::with_ip(64, code, start.0, DecoderOptions::NONE);
        let mut falls_through = false;
        while decoder.can_decode() {
            let offset = decoder.position();
            let instruction = decoder.decode();
            let displacement_at = decoder.get_constant_offsets(&instruction).displacement_offset();
            self.add_instruction(&instruction, &code[offset..decoder.position()], displacement_at)?;
            falls_through = matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch);
        }
        if matches!(window.jump_kind, JumpKind::Call) {
            // Only the window's `call` may enter this stub. A thread that came another way would lack the return
            // address on its hardware shadow stack.
            self.stubs.moves.truncate(moves);
            self.jump_targets.truncate(jump_targets);
        }
        if falls_through {
            self.relative(&[JMP_REL32], start + code.len() as u64)?;
        }
        Ok(())
    }

    /// `displacement_at` is the offset in `bytes` of the memory operand's displacement.
    fn add_instruction(&mut self, instruction: &Instruction, bytes: &[u8], displacement_at: usize) -> Result<(), Skip> {
        let live = LiveAddress(instruction.ip());
        let address = self.bias.file(live);
        let sites = &self.plan.sites[self.plan.sites.partition_point(|site| site.at < address)..];
        let sites = &sites[..sites.iter().take_while(|site| site.at == address).count()];
        self.stubs.moves.push((live, self.here()));
        if let Some(entry) = sites.iter().find(|site| site.probe == ProbeKind::Entry) {
            self.add_probe(entry)?;
            self.jump_targets.push((self.plan.start, self.here()));
        }
        self.jump_targets.push((address, self.here()));
        let sites_that_run =
            |when: When| sites.iter().filter(move |site| site.when == when && site.probe != ProbeKind::Entry);
        sites_that_run(When::Before).try_for_each(|site| self.add_probe(site))?;
        let tail = sites.iter().map(|site| site.probe).find(|probe| matches!(probe, ProbeKind::Tail { .. }));
        self.move_instruction(instruction, bytes, displacement_at, tail, sites_that_run(When::Taken).next())?;
        sites_that_run(When::After).try_for_each(|site| self.add_probe(site))
    }

    /// Adds the calls for one site. [`ProbeKind::Tail`] is left to `move_instruction`, which combines it with its jump.
    fn add_probe(&mut self, site: &Site) -> Result<(), Skip> {
        let depth = i32::from(site.offset.depth);
        self.may_jump_within |= matches!(site.probe, ProbeKind::PinnedTail { .. }) && !self.plan.labels.is_empty();
        if depth > 0 {
            self.step_over(-depth);
        }
        match site.probe {
            ProbeKind::Entry => {
                self.call_actions(AttachPoint::Entry)?;
                self.call_timing_probe(ENTRY_STEP, self.probes.entry)?;
                self.call_hook(self.spec.entry_hook())?;
                self.call_actions(AttachPoint::Entered)?;
            }
            ProbeKind::Tracepoint => self.call_actions(AttachPoint::Tracepoint(site.at))?,
            ProbeKind::Return => {
                self.call_hook(self.spec.exit_hook())?;
                self.call_timing_probe(EXIT_STEP, self.probes.exit)?;
                self.call_actions(AttachPoint::Return)?;
            }
            ProbeKind::PinnedTail { register: Some(number), .. } => self.call_tail_with(|this| {
                this.stubs.code.extend([REX | ((number >> 3) & 1), PUSH_REGISTER | (number & 7)]);
                Ok(())
            })?,
            // The target is unknown, so an address in the middle of the jump is passed instead: no traced code begins
            // there.
            ProbeKind::PinnedTail { jump, .. } => {
                self.call_tail_with(|this| this.push_address(this.bias.live(jump + 1)))?
            }
            ProbeKind::Tail { .. } => {}
        }
        if depth > 0 {
            self.step_over(depth);
        }
        Ok(())
    }

    /// `taken` is the probe to run if the instruction jumps within the function.
    fn move_instruction(
        &mut self,
        instruction: &Instruction,
        bytes: &[u8],
        displacement_at: usize,
        tail: Option<ProbeKind>,
        taken: Option<&Site>,
    ) -> Result<(), Skip> {
        let target = LiveAddress(instruction.near_branch_target());
        // iced numbers the conditions from one, in the processor's order.
        let condition = (instruction.condition_code() as u8).wrapping_sub(1);
        match (tail, instruction.flow_control()) {
            (probe, FlowControl::Call | FlowControl::IndirectCall) => return self.add_call(instruction, probe),
            (Some(ProbeKind::Tail { slot }), FlowControl::ConditionalBranch) => {
                self.stubs.code.extend([0x70 | (condition ^ 1), 0]);
                let after_branch = self.stubs.code.len();
                self.call_tail_probe(instruction, slot)?;
                self.relative(&[JMP_REL32], target)?;
                self.stubs.code[after_branch - 1] = (self.stubs.code.len() - after_branch) as u8;
                return Ok(());
            }
            (Some(ProbeKind::Tail { slot }), flow) => {
                self.call_tail_probe(instruction, slot)?;
                if flow == FlowControl::UnconditionalBranch {
                    return self.relative(&[JMP_REL32], target);
                }
            }
            (_, FlowControl::ConditionalBranch) => {
                let Some(site) = taken else { return self.inner_jump(&[0x0f, 0x80 | condition], target) };
                self.stubs.code.extend([0x0f, 0x80 | (condition ^ 1), 0, 0, 0, 0]);
                let after_branch = self.stubs.code.len();
                self.add_probe(site)?;
                self.inner_jump(&[JMP_REL32], target)?;
                let distance = (self.stubs.code.len() - after_branch) as u32;
                self.stubs.code[after_branch - 4..after_branch].copy_from_slice(&distance.to_le_bytes());
                return Ok(());
            }
            (_, FlowControl::UnconditionalBranch) => {
                taken.map_or(Ok(()), |site| self.add_probe(site))?;
                return self.inner_jump(&[JMP_REL32], target);
            }
            _ => {}
        }

        let start = self.stubs.code.len();
        self.stubs.code.extend(bytes);
        if instruction.is_ip_rel_memory_operand() {
            let displacement = displacement(self.here(), LiveAddress(instruction.ip_rel_memory_address()))?;
            self.stubs.code[start + displacement_at..][..4].copy_from_slice(&displacement);
        }
        Ok(())
    }

    /// Emits a moved `call` as a push of its original return address and a jump.
    fn add_call(&mut self, call: &Instruction, probe: Option<ProbeKind>) -> Result<(), Skip> {
        if probe.is_some() {
            self.call_hook(Some(Hook::LowerFrame))?;
        }
        self.push_address(LiveAddress(call.next_ip()))?;
        if let Some(ProbeKind::Tail { slot }) = probe {
            self.call_tail_probe(call, slot)?;
        }
        match call.code() {
            Code::Call_rm64 => self.with_operand_of(call, Code::Jmp_rm64, 8),
            _ => self.relative(&[JMP_REL32], LiveAddress(call.near_branch_target())),
        }
    }

    /// A jump within the function, which goes straight to its target's stub if that has moved.
    fn inner_jump(&mut self, opcode: &[u8], target: LiveAddress) -> Result<(), Skip> {
        self.relative(opcode, target)?;
        self.inner_jumps.push((self.stubs.code.len(), self.bias.file(target)));
        Ok(())
    }

    /// An instruction that ends with a 32-bit displacement.
    fn relative(&mut self, opcode: &[u8], target: LiveAddress) -> Result<(), Skip> {
        self.stubs.code.extend(opcode);
        let displacement = displacement(self.here() + 4, target)?;
        self.stubs.code.extend(displacement);
        Ok(())
    }

    /// `lea rsp, [rsp - step]`, which leaves the flags alone.
    fn step_over(&mut self, step: i32) {
        self.stubs.code.extend(LEA_RSP);
        self.stubs.code.extend((-step).to_le_bytes());
    }

    /// Steps over the red zone, emits `push_more`, pushes the probe id and calls `probe`. One [`ProbeSwitch`] can skip all
    /// of that.
    fn call_probe(
        &mut self,
        step: i32,
        probe: LiveAddress,
        push_more: impl Fn(&mut Self) -> Result<(), Skip>,
    ) -> Result<(), Skip> {
        let is_timing = [self.probes.entry, self.probes.exit, self.probes.tail].contains(&probe);
        let (start, mut at) = (self.stubs.code.len(), self.here());
        // One of these puts each of the switch's places within an aligned word.
        for nop in NOPS {
            self.stubs.code.truncate(start);
            self.stubs.code.extend(nop);
            at = self.here();
            self.step_over(step);
            push_more(self)?;
            self.stubs.code.push(PUSH_IMM32);
            self.stubs.code.extend(self.spec.id.0.to_le_bytes());
            if at.0 % 8 + SHORT_JUMP <= 8 && (!is_timing || self.here().0 % 8 + JUMP <= 8) {
                break;
            }
        }
        self.relative(&[CALL_REL32], probe)?;
        let (is_entry, length) = (probe == self.probes.entry, (self.here() - at) as u8);
        self.stubs.switches.push(ProbeSwitch {
            at,
            is_entry,
            first_bytes: [LEA_RSP[0], LEA_RSP[1]],
            length,
            calls: None,
        });
        self.called.push(probe);
        Ok(())
    }

    fn call_timing_probe(&mut self, step: i32, probe: LiveAddress) -> Result<(), Skip> {
        if self.spec.timed { self.call_probe(step, probe, |_| Ok(())) } else { Ok(()) }
    }

    fn call_hook(&mut self, hook: Option<Hook>) -> Result<(), Skip> {
        hook.map_or(Ok(()), |hook| self.call_probe(EXIT_STEP, self.probes.hook(hook), |_| Ok(())))
    }

    fn call_actions(&mut self, point: AttachPoint) -> Result<(), Skip> {
        let mut routines = self.probes.routines(self.spec.id, point);
        routines.try_for_each(|routine| self.call_probe(EXIT_STEP, routine, |_| Ok(())))
    }

    fn call_tail_with(&mut self, push_target: impl Fn(&mut Self) -> Result<(), Skip>) -> Result<(), Skip> {
        self.call_hook(self.spec.exit_hook())?;
        if self.spec.timed { self.call_probe(TAIL_STEP, self.probes.tail, push_target) } else { Ok(()) }
    }

    fn call_tail_probe(&mut self, jump: &Instruction, slot: Option<FileAddress>) -> Result<(), Skip> {
        self.may_jump_within |= jump.code() == Code::Jmp_rm64 && !self.plan.labels.is_empty();
        self.call_tail_with(|builder| match (slot, jump.code()) {
            // push [rip + slot]
            (Some(slot), _) => builder.relative(&[0xff, 0x35], builder.bias.live(slot)),
            (None, Code::Jmp_rm64) => builder.with_operand_of(jump, Code::Push_rm64, TAIL_STEP),
            (None, Code::Call_rm64) => builder.with_operand_of(jump, Code::Push_rm64, TAIL_STEP + 8),
            (None, _) => builder.push_address(LiveAddress(jump.near_branch_target())),
        })
    }

    /// Emits the instruction `code` with the operand of an indirect jump or call. `pushed` is how far the stack pointer
    /// has moved down since that instruction's original place.
    fn with_operand_of(&mut self, instruction: &Instruction, code: Code, pushed: i32) -> Result<(), Skip> {
        let mut other = *instruction;
        other.set_code(code);
        other.set_has_repne_prefix(false);
        if other.memory_base() == Register::RSP {
            other.set_memory_displacement64(other.memory_displacement64().wrapping_add(pushed as u64));
            other.set_memory_displ_size(8);
        }
        let mut encoder = Encoder::new(64);
        encoder.encode(&other, self.here().0).map_err(|_| Skip::OutOfReach)?;
        self.stubs.code.extend(encoder.take_buffer());
        Ok(())
    }

    /// `push rax; push rax; lea rax, [rip + address]; mov [rsp + 8], rax; pop rax`
    fn push_address(&mut self, address: LiveAddress) -> Result<(), Skip> {
        self.stubs.code.extend([0x50, 0x50]);
        self.relative(&[0x48, 0x8d, 0x05], address)?;
        self.stubs.code.extend([0x48, 0x89, 0x44, 0x24, 0x08, 0x58]);
        Ok(())
    }
}
