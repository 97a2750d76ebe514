//! Reads a few facts from a function's machine code, for the stacks that lead through it and for the names of tasks.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, Register};

/// The bytes of `pause`.
const PAUSE: [u8; 2] = [0xf3, 0x90];
/// How many bytes before a sampled address [`is_at_pause`] needs. It needs as many from there on.
pub const PAUSE_CONTEXT: u64 = 2;
/// How many bytes of a function [`frame_size`] looks at.
pub const MAX_PROLOGUE: usize = 96;

/// Whether a `pause` comes just before the middle of these bytes, or just after. That instruction is so slow that nearly
/// all samples of a spinning loop fall on it.
pub fn is_at_pause(code: [u8; 2 * PAUSE_CONTEXT as usize]) -> bool {
    code.starts_with(&PAUSE) || code.ends_with(&PAUSE)
}

/// How far the stack pointer lies below the frame pointer once this prologue has run. None unless the function sets up
/// a frame pointer, and its frame has a fixed size.
pub fn frame_size(code: &[u8]) -> Option<u64> {
    let mut size = None;
    let decoder = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    for instruction in decoder.take_while(|instruction| instruction.flow_control() == FlowControl::Next) {
        match (instruction.mnemonic(), instruction.op0_register(), &mut size) {
            (Mnemonic::Mov, Register::RBP, None) if instruction.op1_register() == Register::RSP => size = Some(0),
            (Mnemonic::Push, _, Some(size)) => *size += 8,
            (Mnemonic::Sub, Register::RSP, Some(size)) => {
                *size += u64::from(u32::try_from(instruction.try_immediate(1).ok()?).ok()?)
            }
            (_, Register::RSP, Some(_)) => return None,
            _ => {}
        }
    }
    size
}

/// The addresses that this code calls or jumps to directly, in the order of the instructions. It begins at `address`.
pub fn branch_targets(code: &[u8], address: u64) -> Vec<u64> {
    let instructions = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    instructions.map(|instruction| instruction.near_branch_target()).filter(|&target| target != 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frames_size_is_known_only_if_it_is_fixed_and_has_a_frame_pointer() {
        // push rbp; mov rbp, rsp; push rbx; and then one of these, and ret.
        let size = |middle: &[u8]| frame_size(&[&[0x55, 0x48, 0x89, 0xe5, 0x53], middle, &[0xc3]].concat());
        let (sub_40, and_minus_32, sub_rax) = ([0x48, 0x83, 0xec, 40], [0x48, 0x83, 0xe4, 0xe0], [0x48, 0x29, 0xc4]);
        assert_eq!([size(&[]), size(&sub_40), size(&and_minus_32), size(&sub_rax)], [Some(8), Some(48), None, None]);
        assert_eq!(frame_size(&[&[0x55, 0x53][..], &sub_40].concat()), None);
    }
}
