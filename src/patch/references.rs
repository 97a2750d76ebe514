//! Sweeps a binary's code for everything that refers to other code: calls, jumps, addresses that
//! are taken, reads, and the entries of jump tables.

use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};
use rayon::prelude::*;

use super::flow;
use super::regions::Regions;
use crate::base::address::FileAddress;
use crate::binary::Contents;

/// How far to follow an address in a register to see whether it is read through.
const LOOK_AHEAD: usize = 32;
const MAX_TABLE_ENTRIES: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Call,
    /// A direct jump that leaves its region.
    Jump,
    Table,
    /// The address goes into a register, for a pointer to a function or a label.
    Taken,
    /// The bytes there are read as data.
    Read,
}

/// What one stretch of code refers to.
#[derive(Default)]
pub struct References {
    pub code: Vec<(Kind, FileAddress)>,
    /// The addresses in data that it takes or indexes from.
    data: Vec<FileAddress>,
    pub jumps_through_register: bool,
    pub has_syscall: bool,
    /// Whether one of its jump tables leads back into it.
    pub has_table: bool,
}

/// The references of each region, and those of the code between regions.
pub fn sweep(contents: &Contents<'_>, regions: &Regions<'_>) -> (Vec<References>, Vec<References>) {
    let mut inside: Vec<References> =
        regions.all.par_iter().map(|region| scan(contents, region.range.clone())).collect();
    let gaps = regions.gaps(contents);
    let mut between: Vec<References> = gaps.par_iter().map(|gap| scan(contents, gap.clone())).collect();

    // A table ends where the next thing that code refers to begins.
    let mut objects: Vec<FileAddress> = inside.iter().chain(&between).flat_map(|found| &found.data).copied().collect();
    objects.par_sort_unstable();
    objects.dedup();
    let ranges = regions.all.iter().map(|region| &region.range).chain(&gaps);
    for (found, range) in inside.iter_mut().chain(&mut between).zip(ranges) {
        let tables = std::mem::take(&mut found.data);
        if found.jumps_through_register {
            read_tables(contents, range, tables, &objects, found);
        }
    }
    (inside, between)
}

fn scan(contents: &Contents<'_>, range: Range<FileAddress>) -> References {
    let mut found = References::default();
    let mut decoder = flow::decoder(contents, range.clone());
    let mut instruction = Instruction::default();
    while decoder.can_decode() {
        decoder.decode_out(&mut instruction);
        if let Some(target) = flow::target(&instruction) {
            if instruction.is_call_near() {
                found.code.push((Kind::Call, target));
            } else if !range.contains(&target) {
                found.code.push((Kind::Jump, target));
            }
            continue;
        }
        found.has_syscall |= instruction.code() == Code::Syscall;
        found.jumps_through_register |=
            instruction.code() == Code::Jmp_rm64 && instruction.op0_kind() == OpKind::Register;

        let is_lea = instruction.mnemonic() == Mnemonic::Lea;
        if let Some(address) = memory_address(contents, &instruction) {
            if contents.is_code(address) {
                let is_read = !is_lea || is_read_through(contents, &instruction, range.end);
                found.code.push((if is_read { Kind::Read } else { Kind::Taken }, address));
            } else if is_lea || !instruction.is_ip_rel_memory_operand() {
                found.data.push(address);
            }
        }
        if let Some(number) = immediate(&instruction).filter(|_| contents.fixed_address) {
            if contents.is_code(number) {
                // The number may be no address at all, so only a function's own is taken for a read.
                let is_read = range.contains(&number) && is_read_through(contents, &instruction, range.end);
                found.code.push((if is_read { Kind::Read } else { Kind::Taken }, number));
            } else if contents.extent.contains(&number) {
                found.data.push(number);
            }
        }
    }
    found
}

/// The address in the binary that the instruction's memory operand starts from.
fn memory_address(contents: &Contents<'_>, instruction: &Instruction) -> Option<FileAddress> {
    if instruction.is_ip_rel_memory_operand() {
        return Some(FileAddress(instruction.ip_rel_memory_address()));
    }
    let displacement = FileAddress(instruction.memory_displacement64());
    let is_absolute =
        contents.fixed_address && instruction.memory_displ_size() >= 4 && instruction.memory_base() != Register::RSP;
    (is_absolute && contents.extent.contains(&displacement)).then_some(displacement)
}

fn immediate(instruction: &Instruction) -> Option<FileAddress> {
    let last = instruction.op_count().checked_sub(1)?;
    let is_wide =
        matches!(instruction.op_kind(last), OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64);
    let is_kept = matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Add | Mnemonic::Push);
    (is_wide && is_kept).then(|| FileAddress(instruction.immediate(last)))
}

/// Whether the register that `load` fills is next used to reach memory.
fn is_read_through(contents: &Contents<'_>, load: &Instruction, end: FileAddress) -> bool {
    if load.op0_kind() != OpKind::Register {
        return false;
    }
    let register = load.op0_register().full_register();
    for next in flow::decoder(contents, FileAddress(load.next_ip())..end).into_iter().take(LOOK_AHEAD) {
        let uses = [next.memory_base(), next.memory_index()].map(Register::full_register).contains(&register);
        if uses && !matches!(next.mnemonic(), Mnemonic::Lea | Mnemonic::Nop) {
            return true;
        }
        let is_replaced = flow::writes(&next, register) && next.mnemonic() != Mnemonic::Add;
        if is_replaced || !matches!(next.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch) {
            break;
        }
    }
    false
}

/// Tries each object that the code refers to as a table of 32-bit offsets: from the table itself,
/// as in a `switch`, or from a label, as in `goto *(&&base + offsets[i])`. Mistaking other data for
/// a table only adds places that no window may cover. Tables of whole addresses are found with the
/// other pointers in data.
fn read_tables(
    contents: &Contents<'_>,
    range: &Range<FileAddress>,
    mut tables: Vec<FileAddress>,
    objects: &[FileAddress],
    found: &mut References,
) {
    tables.sort_unstable();
    tables.dedup();
    let is_inner = |address: &FileAddress| range.start < *address && *address < range.end;
    let mut labels: Vec<FileAddress> =
        found.code.iter().filter(|(kind, _)| *kind == Kind::Taken).map(|&(_, to)| to).filter(is_inner).collect();
    labels.sort_unstable();
    labels.dedup();
    for table in tables {
        let end =
            objects.get(objects.partition_point(|&object| object <= table)).map_or(contents.extent.end, |&next| next);
        let (entries, _) = contents.bytes(table..end).as_chunks::<4>();
        for &base in std::iter::once(&table).chain(&labels) {
            let targets = entries.iter().take(MAX_TABLE_ENTRIES).map(|entry| base + i32::from_le_bytes(*entry) as u64);
            // The entry for a case that can't happen may point just past the function.
            let targets = targets.take_while(|&target| target == range.end || contents.is_code(target));
            let mut targets: Vec<FileAddress> = targets.collect();
            targets.sort_unstable();
            targets.dedup();
            if targets.iter().any(|target| range.contains(target) && *target != base) {
                found.has_table = true;
                found.code.extend(targets.into_iter().map(|target| (Kind::Table, target)));
            }
        }
    }
}
