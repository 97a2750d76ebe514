//! Finds the windows in the few shapes of prologue and epilogue that Go's assembler makes.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};
use slowcall_format::base::address::FileAddress;

use super::Decoded;
use crate::abi::go_runtime::g;
use crate::plan::{GoHook, JumpKind, PatchMethod, Plan, ProbeKind, Site, Skip, When, Window};
use crate::x86_64::JUMP;

/// The runtime's routine for system calls begins with four moves of three bytes, `syscall`, and a comparison of its result.
const SYSCALL_ROUTINE: [u8; 20] = [
    0x49, 0x89, 0xf2, 0x48, 0x89, 0xfa, 0x48, 0x89, 0xce, 0x48, 0x89, 0xdf, 0x0f, 0x05, 0x48, 0x3d, 0x01, 0xf0, 0xff,
    0xff,
];

/// Some consecutive instructions, and the probe that runs beside one of them.
type ProbedRun<'a> = (&'a [Instruction], Site);

fn address(instruction: &Instruction) -> FileAddress {
    FileAddress(instruction.ip())
}

fn sets(instruction: &Instruction, register: Register) -> bool {
    instruction.op0_kind() == OpKind::Register && instruction.op0_register() == register
}

/// The comparison with the stack's limit and its branch. For a larger frame, the compared value is worked out in `r12`.
fn stack_check<'a>(code: &'a Decoded<'_>) -> Option<ProbedRun<'a>> {
    let first = code.instructions.iter().take(4).position(|it| it.mnemonic() == Mnemonic::Cmp)?;
    let (before, check @ [compare, branch]) = (&code.instructions[..first], code.instructions.get(first..first + 2)?)
    else {
        return None;
    };
    let is_check = (compare.memory_base(), compare.memory_displacement64()) == (Register::R14, g::STACK_GUARD as u64)
        && sets(compare, if before.is_empty() { Register::RSP } else { Register::R12 })
        && branch.mnemonic() == Mnemonic::Jbe
        && before.iter().all(|it| sets(it, Register::R12) || it.mnemonic() == Mnemonic::Jb);
    is_check.then_some((check, Site { when: When::After, ..Site::before(address(branch), ProbeKind::Entry) }))
}

/// The epilogue that ends with the last of these instructions, which is a `ret`.
fn epilogue(code: &[Instruction]) -> Option<ProbedRun<'_>> {
    let mut before = code.iter().enumerate().rev().skip(1).skip_while(|(_, it)| it.mnemonic() == Mnemonic::Nop);
    let ((_, second), (start, first)) = (before.next()?, before.next()?);
    let frees_frame =
        |it: &Instruction| sets(it, Register::RSP) && [Mnemonic::Add, Mnemonic::Sub].contains(&it.mnemonic());
    let is_since_1_21 = frees_frame(first) && second.code() == Code::Pop_r64 && sets(second, Register::RBP);
    let is_older = first.code() == Code::Mov_r64_rm64
        && sets(first, Register::RBP)
        && first.memory_base() == Register::RSP
        && frees_frame(second);
    (is_since_1_21 || is_older).then_some((&code[start..], Site::before(address(code.last()?), ProbeKind::Return)))
}

/// The first instructions of a function that has no check, if they only make its frame.
fn prologue<'a>(code: &'a Decoded<'_>) -> Option<ProbedRun<'a>> {
    let start = code.function.range.start;
    let run = &code.instructions[..=code.instructions.iter().position(|it| it.next_ip() >= start.0 + JUMP)?];
    let makes_frame = |it: &Instruction| {
        [Mnemonic::Push, Mnemonic::Mov, Mnemonic::Sub].contains(&it.mnemonic())
            && [Register::None, Register::RSP].contains(&it.memory_base())
    };
    run.iter().all(makes_frame).then_some((run, Site::before(start, ProbeKind::Entry)))
}

fn plan_of(code: &Decoded<'_>, runs: &[ProbedRun<'_>]) -> Plan {
    let start = code.function.range.start;
    let window = |(run, _): &ProbedRun<'_>| {
        let original = &code.bytes[(address(&run[0]) - start) as usize..][..run.iter().map(Instruction::len).sum()];
        Window {
            start: address(&run[0]),
            original: original.into(),
            instruction_bytes: original.len() as u16,
            jump_kind: JumpKind::Jump,
        }
    };
    let (windows, sites) = (runs.iter().map(window).collect(), runs.iter().map(|&(_, site)| site).collect());
    Plan { method: PatchMethod::Patch, start, windows, sites, labels: [].into() }
}

pub(super) fn for_timing(code: &Decoded<'_>) -> Result<Plan, Skip> {
    let (function, entry) = (&code.function, stack_check(code).ok_or(Skip::NoStackCheck)?);
    if function.may_be_preempted_at(entry.1.at) {
        return Err(Skip::NoRoomAtEntry);
    }
    let mut runs = vec![entry];
    for (index, instruction) in code.instructions.iter().enumerate() {
        let leaves = match instruction.flow_control() {
            FlowControl::Return => {
                let exit = epilogue(&code.instructions[..=index]).filter(|(run, _)| run.len() <= 8);
                runs.push(exit.ok_or(Skip::NoRoomAtExit)?);
                false
            }
            FlowControl::IndirectBranch => function.frame_size(address(instruction)).is_none_or(|size| size == 0),
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                !function.range.contains(&FileAddress(instruction.near_branch_target()))
            }
            _ => false,
        };
        if leaves {
            return Err(Skip::TailCall);
        }
    }
    Ok(plan_of(code, &runs))
}

/// The runtime suspends no goroutine in its own functions, or in assembly, so any instructions will do for a window.
pub(super) fn for_hook(code: &Decoded<'_>, hook: GoHook) -> Option<Plan> {
    if hook != GoHook::Syscall {
        return Some(plan_of(code, &[stack_check(code).or_else(|| prologue(code))?]));
    }
    let all = code.instructions.get(..6).filter(|_| code.bytes.starts_with(&SYSCALL_ROUTINE))?;
    let runs = [(&all[..2], ProbeKind::Entry), (&all[5..], ProbeKind::Return)];
    Some(plan_of(code, &runs.map(|(run, probe)| (run, Site::before(address(&run[0]), probe)))))
}
