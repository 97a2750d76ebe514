//! Builds the stubs of a Go function. Go has no red zone, and keeps nothing in `r12` or the flags at an entry or a return.
//!
//! ```text
//! for each instruction of a window:
//!     the instruction, and before or after it: mov r12d, id; call probe
//! jmp to the end of the window
//! ```
//!
//! The jump over a short epilogue must end with the byte of `pop rbp`, which is the highest of its displacement. So the stubs lie
//! about 1.5 GiB above the code. Each *zone* of the code has a zone of the same size there, for its own stubs.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};
use slowcall_format::base::address::{LiveAddress, PAGE};

use super::{CALL_REL32, JMP_REL32, NOPS, Patch, ProbeSwitch, StubBuilder, displacement, long_jump};
use crate::plan::{ProbeKind, Role, Site, Skip, When, Window};
use crate::x86_64::{JUMP, SHORT_JUMP};

const POP_RBP: u8 = 0x5d;
/// `mov r12d, imm32`, without the number.
const MOV_R12D: [u8; 2] = [0x41, 0xbc];

pub const ZONE: u64 = 4 << 20;

/// Where the first zone of stubs must lie, for code that begins at this address. The displacements that end with the right
/// byte span four zones, and those from a zone's code to its stubs span the middle two.
pub fn first_zone(code: LiveAddress) -> LiveAddress {
    LiveAddress((code.0 + (u64::from(POP_RBP) << 24) + 2 * ZONE).next_multiple_of(PAGE))
}

impl StubBuilder<'_> {
    pub(super) fn add_go_window(&mut self, window: &Window) -> Result<(), Skip> {
        let start = self.bias.live(window.start);
        let jump = long_jump(start, self.here())?;
        self.stubs.patches.push(Patch::new(start, &window.original, &jump, None));
        let instructions = Vec::from_iter(Decoder::with_ip(64, &window.original, start.0, DecoderOptions::NONE));
        let is_epilogue = instructions.last().is_some_and(|last| last.flow_control() == FlowControl::Return);
        if is_epilogue && instructions[0].len() < jump.len() && jump[4] != window.original[4] {
            return Err(Skip::OutOfReach);
        }
        for instruction in &instructions {
            self.add_go_instruction(
                instruction,
                &window.original[(instruction.ip() - start.0) as usize..][..instruction.len()],
            )?;
        }
        if is_epilogue { Ok(()) } else { self.relative(&[JMP_REL32], start + window.original.len() as u64) }
    }

    fn add_go_instruction(&mut self, instruction: &Instruction, bytes: &[u8]) -> Result<(), Skip> {
        let (live, sites) = (LiveAddress(instruction.ip()), &self.plan.sites);
        let site = sites.binary_search_by_key(&self.bias.file(live), |site| site.at).ok().map(|index| sites[index]);
        self.stubs.moves.push((live, self.here()));
        site.filter(|site| site.when == When::Before).map_or(Ok(()), |site| self.call_go_probe(site))?;
        self.move_instruction(instruction, bytes, 0, None, None)?;
        site.filter(|site| site.when == When::After).map_or(Ok(()), |site| self.call_go_probe(site))
    }

    fn call_go_probe(&mut self, site: Site) -> Result<(), Skip> {
        let (probes, is_entry) = (self.probes, site.probe == ProbeKind::Entry);
        // One exit probe ends the calls of both kinds.
        let (exact, light) = match self.spec.role {
            Some(Role::Go(hook)) => (probes.go_hook(hook, is_entry), None),
            _ if is_entry => (probes.entry, probes.light.map(|light| light.entry)),
            _ => (probes.exit, probes.light.map(|light| light.exit)),
        };
        let length = MOV_R12D.len() as u64 + 4 + JUMP;
        let is_aligned = |at: LiveAddress| at.0 % 8 + SHORT_JUMP <= 8 && (at.0 + length - JUMP) % 8 + JUMP <= 8;
        let nop = NOPS.into_iter().find(|nop| is_aligned(self.here() + nop.len() as u64)).unwrap_or_default();
        self.stubs.code.extend(nop);
        let at = self.here();
        self.stubs.code.extend(MOV_R12D.into_iter().chain(self.spec.id.0.to_le_bytes()));
        self.relative(&[CALL_REL32], exact)?;
        let call = |to| displacement(at + length, to).map(|[a, b, c, d]| [CALL_REL32, a, b, c, d]);
        let calls = light.map(|light| Ok([call(exact)?, call(light)?])).transpose()?;
        self.stubs.switches.push(ProbeSwitch { at, is_entry, first_bytes: MOV_R12D, length: length as u8, calls });
        Ok(())
    }
}
