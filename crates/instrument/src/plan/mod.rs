//! The planner's result: for each function, the bytes to patch and the probes to run there, or why it is skipped.
//!
//! A [`Window`] is a run of instructions that moves to a stub. A [`Site`] is one of those instructions, beside which
//! the stub calls a probe.

mod function;
mod role;
mod skip;

use serde::{Deserialize, Serialize};
use slowcall_format::base::address::FileAddress;

use crate::operand::{OperandSource, Register};

use crate::x86_64::JUMP;
pub use function::{PlanScope, PlannedFunction, Plans, tracepoint_host};
pub use role::{GoHook, Role, SocketOp, WaitArgument};
pub use skip::Skip;

/// How a function's windows were found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PatchMethod {
    /// They are the XRay sleds that the compiler left.
    Sled,
    /// They were fitted over ordinary instructions.
    Patch,
}

/// How one function is patched.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub method: PatchMethod,
    /// Where the function starts. Its entry probe may come after an `endbr64`, and after instructions that can fault.
    pub start: FileAddress,
    /// Sorted by address.
    pub windows: Box<[Window]>,
    /// Sorted by address. Each site lies in a window.
    pub sites: Box<[Site]>,
    /// The addresses within the function that an indirect jump may lead to. A jump that is probed as a tail call does
    /// not end the call if it lands on one of these.
    pub labels: Box<[FileAddress]>,
}

/// Whole instructions that move to a stub, and whose first bytes become a jump to it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Window {
    pub start: FileAddress,
    /// The window's bytes in the file.
    pub original: Box<[u8]>,
    /// How many bytes of `original` are instructions. The rest is padding that never runs.
    pub instruction_bytes: u16,
    pub jump_kind: JumpKind,
}

/// How a window leads to its stub.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum JumpKind {
    /// By a `jmp rel32` at the window's start.
    Jump,
    /// By a `jmp rel8` to a nearby hole, which holds the `jmp rel32`.
    ViaHole(Hole),
    /// The window ends with a call, and all of it becomes one call of the stub, padded with prefixes. That call pushes
    /// the same return address as the original did, also on a hardware shadow stack.
    Call,
}

impl Window {
    pub fn hole(&self) -> Option<&Hole> {
        if let JumpKind::ViaHole(hole) = &self.jump_kind { Some(hole) } else { None }
    }
}

impl Plan {
    /// The addresses of the USDT probes that have a window.
    pub fn tracepoints(&self) -> impl Iterator<Item = FileAddress> {
        self.sites.iter().filter(|site| site.probe == ProbeKind::Tracepoint).map(|site| site.at)
    }

    /// The registers that the function has changed by the time its entry probe runs.
    pub fn changed_before_entry(&self) -> RegisterSet {
        self.sites
            .iter()
            .find(|site| site.probe == ProbeKind::Entry)
            .map(|site| site.offset.changed)
            .unwrap_or_default()
    }

    /// Whether the result is already in its register at each of the function's `Return` probes.
    pub fn has_result_at_returns(&self) -> bool {
        !self.sites.iter().any(|site| site.probe == ProbeKind::Return && site.offset.changed.contains(Register::RESULT))
    }

    /// The address and the original bytes of each window and hole. The process must have these bytes to be patched.
    pub fn originals(&self) -> impl Iterator<Item = (FileAddress, &[u8])> {
        let holes = self.windows.iter().filter_map(Window::hole).map(|hole| (hole.start, &hole.original[..]));
        self.windows.iter().map(|window| (window.start, &*window.original)).chain(holes)
    }
}

/// Five bytes that never run once the function is patched, and so can hold the jump of a nearby window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hole {
    pub start: FileAddress,
    pub original: [u8; JUMP as usize],
}

/// A probe, and the instruction that it runs beside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    pub at: FileAddress,
    pub probe: ProbeKind,
    pub when: When,
    pub offset: SiteOffset,
}

impl Site {
    pub fn before(at: FileAddress, probe: ProbeKind) -> Self {
        Self { at, probe, when: When::Before, offset: SiteOffset::default() }
    }
}

/// When a probe runs, relative to the instruction of its site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum When {
    Before,
    /// When the instruction falls through to the next one.
    After,
    /// When the instruction jumps.
    Taken,
}

/// The effect of the instructions between a probe and the entry or exit that it stands for. It is zero for a probe at
/// the entry or exit itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteOffset {
    /// How many bytes the stack pointer is below the return address when the probe runs.
    pub depth: u8,
    /// The registers that those instructions write.
    pub changed: RegisterSet,
}

/// A set of general registers, with a bit for each number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegisterSet(pub u16);

impl RegisterSet {
    pub fn contains(self, register: Register) -> bool {
        (self.0 >> register.0) & 1 != 0
    }

    /// Whether `source` is one of these registers.
    pub fn contains_source(self, source: OperandSource) -> bool {
        matches!(source, OperandSource::Register(register) if self.contains(register))
    }

    /// Whether the set has the register of any of a function's first `count` arguments.
    pub fn has_argument(self, count: usize) -> bool {
        (0..count).any(|number| self.contains_source(OperandSource::argument(number)))
    }
}

/// The event that a site's probe reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeKind {
    Entry,
    /// A USDT probe's `nop`.
    Tracepoint,
    Return,
    /// A tail call: a jump that leaves the function, or a call that stands in for the `ret` behind it. If it leads to a
    /// PLT entry, `slot` is the slot of the global offset table that the entry jumps through.
    Tail {
        slot: Option<FileAddress>,
    },
    /// An indirect tail call, at `jump`, that can fault and so stays in place. The probe runs earlier, and sees the
    /// target only if that is in a register by then. Otherwise the call ends at the probe, as it does at a jump to
    /// untraced code.
    PinnedTail {
        jump: FileAddress,
        /// The number of the register that holds the target when the probe runs.
        register: Option<u8>,
    },
}
