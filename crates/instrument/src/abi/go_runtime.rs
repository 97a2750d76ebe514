//! Where Go's runtime keeps what the probes read of it. A `g` is a goroutine, an `m` a thread, and a `p` one of the
//! `GOMAXPROCS` permits to run Go code. Compiled Go code has the current `g` in `r14`.

use serde::{Deserialize, Serialize};

/// The fields of a `g` that lie at the same offset in every version.
pub mod g {
    /// The bounds of its stack, which the runtime moves as it grows.
    pub const STACK_LOW: i32 = 0;
    pub const STACK_HIGH: i32 = 8;
    /// What a function's first instructions compare the stack pointer with.
    pub const STACK_GUARD: i32 = 16;
    pub const M: i32 = 48;
    /// Its stack pointer and its next instruction, while it isn't running.
    pub const SAVED_SP: i32 = 56;
    pub const SAVED_PC: i32 = 64;
}

/// In an `m`: the `g` that stands for the thread's own stack.
pub const M_G0: i32 = 0;
/// In a `p`: its number, a `u32`.
pub const P_ID: i32 = 0;

/// The states of a goroutine.
pub mod status {
    pub const RUNNABLE: i32 = 1;
    pub const RUNNING: i32 = 2;
    pub const SYSCALL: i32 = 3;
    pub const WAITING: i32 = 4;
    pub const DEAD: i32 = 6;
    pub const COPYSTACK: i32 = 8;
}

/// The offsets that change from one version of Go to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GoLayout {
    /// In a `g`: its frame pointer while it isn't running, its state, its id, and the function that it began with.
    pub saved_bp: i32,
    pub status: i32,
    pub goid: i32,
    pub start_pc: i32,
    /// In an `m`: the thread's id, the goroutine that it runs, and its `p`.
    pub tid: i32,
    pub current_g: i32,
    pub p: i32,
}

impl GoLayout {
    /// In a `g`: when a collection first found it waiting, by `CLOCK_MONOTONIC`. Zero until then.
    pub fn wait_since(self) -> i32 {
        self.goid + 16
    }

    /// The versions 1.N whose layout is known.
    pub const VERSIONS: std::ops::RangeInclusive<u32> = 19..=26;

    /// The layout of Go 1.`minor`, as the debug information of a program that it has built gives it.
    pub fn of(minor: u32) -> Option<Self> {
        let [saved_bp, status, goid, start_pc, tid, current_g, p] = match minor {
            19 | 20 => [104, 144, 152, 312, 72, 192, 208],
            21 | 22 => [104, 144, 152, 296, 72, 192, 208],
            23 | 24 => [104, 152, 160, 304, 72, 192, 208],
            25 => [96, 144, 152, 296, 64, 184, 200],
            26 => [96, 144, 152, 304, 64, 184, 208],
            _ => return None,
        };
        Some(Self { saved_bp, status, goid, start_pc, tid, current_g, p })
    }
}
