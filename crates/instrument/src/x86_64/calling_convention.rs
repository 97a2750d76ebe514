//! Where the System V calling convention puts a function's arguments and its result.

use iced_x86::{Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess};

use crate::operand::{OperandSource, Register};

/// How many integer arguments are passed in registers. The rest lie on the stack, above the return address.
pub const REGISTER_ARGUMENTS: usize = 6;
/// How many floating-point arguments are passed in registers. The rest lie on the stack, among the integers.
pub const FLOAT_REGISTER_ARGUMENTS: usize = 8;
/// The numbers of `rdi`, `rsi`, `rdx`, `rcx`, `r8` and `r9`.
const ARGUMENT_REGISTERS: [u8; REGISTER_ARGUMENTS] = [7, 6, 2, 1, 8, 9];

impl Register {
    /// `rax`, which holds an integer result.
    pub const RESULT: Self = Self(0);
    pub const RSP: Self = Self(4);

    /// Whether the register passes one of the integer arguments.
    pub fn is_argument(self) -> bool {
        ARGUMENT_REGISTERS.contains(&self.0)
    }
}

impl OperandSource {
    /// Where the integer argument with this number, counted from zero, is at a function's entry.
    pub fn argument(number: usize) -> Self {
        match ARGUMENT_REGISTERS.get(number) {
            Some(&register) => Self::Register(Register(register)),
            None => {
                let slot = (number - REGISTER_ARGUMENTS) as i64;
                Self::Memory { base: Some(Register::RSP), index: None, offset: 8 * (slot + 1) }
            }
        }
    }
}

/// Whether a function with this code first reads only the lower half of an argument's register, as it does for an `int`. None if
/// its first instructions don't read that at all.
pub fn reads_lower_half(code: &[u8], argument: Register) -> Option<bool> {
    let mut factory = InstructionInfoFactory::new();
    for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
        let is_argument = |register: iced_x86::Register| {
            register.is_gpr() && register.full_register().number() == usize::from(argument.0)
        };
        if let Some(used) = factory.info(&instruction).used_registers().iter().find(|used| is_argument(used.register()))
        {
            // `lea` takes whole registers even for a sum of 32 bits.
            let size =
                if instruction.mnemonic() == Mnemonic::Lea { instruction.op0_register() } else { used.register() }
                    .size();
            return (used.access() != OpAccess::Write).then_some(size <= 4);
        }
        if ![FlowControl::Next, FlowControl::ConditionalBranch].contains(&instruction.flow_control()) {
            break;
        }
    }
    None
}
