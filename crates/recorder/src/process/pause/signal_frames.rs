//! Finds the frames that the kernel has pushed for a thread's running signal handlers. Each frame holds an address at
//! which the thread will resume.

use crate::arch::x86_64::signal_frame::{self, STACK_ALIGNMENT, SignalFrame};
use crate::process::Process;

/// How far above the stack pointer frames are searched for. The frame of a handler that uses more stack is missed.
const MAX_HANDLER_STACK: u64 = 128 << 10;
/// How many stretches of stack are searched, each starting at the stack pointer that the last frame has saved.
const MAX_NESTING: usize = 16;

/// The signal frames of a thread whose stack pointer is `sp`. `top` is an address above the stack if one is known, such
/// as that of the thread's control block. The frame of a handler that has returned may be found too, if it lingers in a
/// variable that has not been written.
pub fn find(tid: u32, mut sp: u64, top: u64) -> Vec<SignalFrame> {
    let mut frames = Vec::new();
    for _ in 0..MAX_NESTING {
        let start = sp & !(STACK_ALIGNMENT - 1);
        let length = top.checked_sub(start).map_or(MAX_HANDLER_STACK, |length| length.min(MAX_HANDLER_STACK));
        let stack = Process::read_stack(tid, start, length as usize);
        let known = frames.len();
        frames.extend(signal_frame::scan(&stack, start));
        // The handler may run on another stack than the code that it interrupted.
        match frames[known..].last() {
            Some(outermost) if outermost.sp.wrapping_sub(start) > MAX_HANDLER_STACK / 2 => sp = outermost.sp,
            _ => break,
        }
    }
    frames
}
