//! The code by which a stopped thread makes system calls for the recorder.
//!
//! The recorder may be killed at any moment, so this code needs no help: it runs a table of calls
//! from the thread's stack, restores the thread's registers and returns to where the thread was.

use iced_x86::IcedError;
use iced_x86::code_asm::*;
use libc::user_regs_struct;

use super::RED_ZONE;

const ARGUMENTS: [AsmRegister64; 6] = [rdi, rsi, rdx, r10, r8, r9];
/// The number, the arguments, and two places for the result.
const ROW_WORDS: usize = 9;

/// One system call.
#[derive(Clone, Copy, Debug)]
pub struct Syscall {
    pub number: i64,
    pub arguments: [Argument; 6],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    Value(u64),
    /// What an earlier call in the table returned. Two arguments at most can take one result.
    ResultOf(usize),
    /// The address of the data that comes with the table, plus this.
    Data(u64),
}

impl Syscall {
    pub fn new<const N: usize>(number: i64, values: [u64; N]) -> Self {
        Self {
            number,
            arguments: std::array::from_fn(|index| Argument::Value(values.get(index).copied().unwrap_or(0))),
        }
    }

    pub fn with(mut self, index: usize, argument: Argument) -> Self {
        self.arguments[index] = argument;
        self
    }
}

/// ```text
/// while (number = pop) >= 0:
///     result = syscall(number, pop, pop, pop, pop, pop, pop)
///     twice: stack[pop] = result
/// pop the registers and the flags, and return over the red zone
/// ```
pub fn code() -> Result<Vec<u8>, IcedError> {
    let mut a = CodeAssembler::new(64)?;
    let (mut next, mut done) = (a.create_label(), a.create_label());
    a.set_label(&mut next)?;
    a.pop(rax)?;
    a.test(rax, rax)?;
    a.js(done)?;
    ARGUMENTS.into_iter().try_for_each(|register| a.pop(register))?;
    a.syscall()?;
    for _ in 0..2 {
        a.pop(rcx)?;
        a.mov(qword_ptr(rsp + rcx), rax)?;
    }
    a.jmp(next)?;
    a.set_label(&mut done)?;
    ARGUMENTS.into_iter().chain([rax, rcx, r11]).try_for_each(|register| a.pop(register))?;
    // The data lies between the registers and the flags, and its size before it.
    a.add(rsp, qword_ptr(rsp))?;
    a.popfq()?;
    a.ret_1(RED_ZONE)?;
    a.assemble(0)
}

/// What the code needs on the stack to make `calls` and then go on as `resume` says: the bytes, and
/// the stack pointer at which they start.
pub fn stack(calls: &[Syscall], data: &[u8], resume: &user_regs_struct) -> (Vec<u8>, u64) {
    let data_size = data.len().next_multiple_of(8) as u64;
    let data_at = resume.rsp.wrapping_sub(RED_ZONE as u64 + 16 + data_size);
    let mut words: Vec<u64> = Vec::new();
    for (row, call) in calls.iter().enumerate() {
        words.push(call.number as u64);
        words.extend(call.arguments.map(|argument| match argument {
            Argument::Value(value) => value,
            Argument::ResultOf(_) => 0,
            Argument::Data(offset) => data_at + offset,
        }));
        let all = calls.iter().enumerate().flat_map(|(later, call)| {
            (1..).zip(call.arguments).map(move |(index, argument)| (later * ROW_WORDS + index, argument))
        });
        let mut takers = all.filter(|&(_, argument)| argument == Argument::ResultOf(row)).map(|(word, _)| word);
        for _ in 0..2 {
            // A result that nothing takes goes to the word that was just popped.
            let (word, after_pop) = (takers.next().unwrap_or(words.len()), words.len() + 1);
            words.push((8 * (word as i64 - after_pop as i64)) as u64);
        }
    }
    let r = resume;
    words.extend([u64::MAX, r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9, r.rax, r.rcx, r.r11, 8 + data_size]);
    let mut bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
    bytes.extend(data);
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes.extend([r.eflags, r.rip].into_iter().flat_map(u64::to_le_bytes));
    let start = resume.rsp.wrapping_sub(RED_ZONE as u64 + bytes.len() as u64);
    (bytes, start)
}

#[cfg(test)]
mod tests {
    use crate::base::address::LiveAddress;

    #[test]
    fn the_code_is_as_reviewed() {
        insta::assert_snapshot!(crate::x86_64::disassemble(&super::code().unwrap(), LiveAddress(0)));
    }
}
