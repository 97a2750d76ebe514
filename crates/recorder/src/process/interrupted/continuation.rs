//! The system calls that do the rest of an interrupted one, and the frame from which the finisher runs them.
//!
//! The frame is written below the thread's red zone. At a later stop it is read back, to recover the program's own
//! call:
//!
//! ```text
//! | one pushed word | Frame | Step, Step, ... | data | ... | red zone | the program's stack
//!                   ^ the finisher's stack pointer                    ^ the program's stack pointer
//! ```

use std::mem::offset_of;

use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::units::Nanos;
use slowcall_instrument::arch::x86_64::finisher::{FinisherFrame, FinisherStep, LAST_STEP, NO_EVENTS};
use slowcall_instrument::syscall::Syscall;
use slowcall_instrument::syscall::SyscallArgument;

use super::{EINTR, InterruptedCall, read, time};
use crate::arch::x86_64::signal_frame::STACK_ALIGNMENT;
use crate::arch::x86_64::syscalls::{ERESTART_RESTARTBLOCK, ERESTARTNOHAND, ERESTARTSYS};
use crate::arch::x86_64::{Registers, finisher};
use crate::process::Process;
use crate::process::vdso::Vdso;

/// The system calls that do the rest of an interrupted one.
#[derive(Clone, Default)]
pub(super) struct Continuation {
    pub calls: Vec<PlannedCall>,
    /// The words that [`SyscallArgument::Data`] points into.
    pub data: Vec<SyscallArgument>,
    pub poll: Option<ReadinessPoll>,
    /// When the interrupted call times out, by [`time::now`].
    pub deadline: Option<Nanos>,
}

/// One system call of a [`Continuation`].
#[derive(Clone, Copy)]
pub(super) struct PlannedCall {
    pub call: Syscall,
    /// A better call with the same effect, for a thread whose seccomp filters allow it.
    pub preferred: Option<Syscall>,
    /// The address of a `u32` in which the call leaves its result. Zero if it returns the result.
    pub result_at: SyscallArgument,
    /// The call's result if it does all that it is asked to. Only then is the next call made.
    pub full_result: u64,
    pub sum: Accumulator,
}

/// What a planned call's result is added to.
#[derive(Clone, Copy)]
pub(super) enum Accumulator {
    /// The total, which the finisher returns to the program.
    Total,
    /// The result replaces the total.
    ReplaceTotal,
    Discarded,
    /// The program's `u32` at `address`, whose value so far is `base`.
    At {
        address: u64,
        base: u32,
    },
}

/// A `ppoll` that comes before each planned call, and waits until the descriptor is ready.
///
/// A transfer that has moved nothing yet behaves differently from one that has: it is restarted after a handler with
/// `SA_RESTART`, it waits for the socket's whole timeout, and it consumes the socket's error. In each case the
/// interrupted call would have returned its count. None of that happens once the descriptor is ready.
#[derive(Clone, Copy)]
pub(super) struct ReadinessPoll {
    pub descriptor: i32,
    pub events: i16,
    /// The events that together mean that the connection has failed. That failure is for the program's next call to
    /// find.
    pub failed: Option<i16>,
    /// The call's error if it times out with nothing done.
    pub timed_out: i32,
}

impl PlannedCall {
    pub fn new(call: Syscall, full_result: u64, sum: Accumulator) -> Self {
        Self { call, preferred: None, result_at: SyscallArgument::Value(0), full_result, sum }
    }
}

impl Continuation {
    /// Appends these words to the data, and returns their address.
    pub fn add_data(&mut self, words: impl IntoIterator<Item = SyscallArgument>) -> SyscallArgument {
        let at = SyscallArgument::Data(8 * self.data.len() as u64);
        self.data.extend(words);
        at
    }

    /// Appends a `timespec` with the time that is left, and returns its address. Returns null if there is no deadline.
    pub fn add_time_left(&mut self) -> SyscallArgument {
        let left = self.deadline.map(|deadline| time::timespec(deadline - time::now()).map(SyscallArgument::Value));
        left.map_or(SyscallArgument::Value(0), |words| self.add_data(words))
    }

    /// The best form of this continuation that makes only allowed calls. None if there is no such form.
    pub fn allowed(&self, allows: impl Fn(&Syscall) -> bool) -> Option<Self> {
        let choose = |planned: &PlannedCall| {
            let call = planned.preferred.into_iter().chain([planned.call]).find(|call| allows(call))?;
            Some(PlannedCall { call, ..*planned })
        };
        let calls = self.calls.iter().map(choose).collect::<Option<_>>()?;
        let poll = self.poll.filter(|_| allows(&ppoll(SyscallArgument::Data(0), SyscallArgument::Data(0))));
        Some(Self { calls, poll, ..self.clone() })
    }
}

fn ppoll(descriptor: SyscallArgument, timeout: SyscallArgument) -> Syscall {
    Syscall::new(libc::SYS_ppoll, [0, 1, 0, 0, 8]).with(0, descriptor).with(2, timeout)
}

/// Writes the frame to the thread's stack, and returns the registers that send the thread to `ip` in the finisher. None
/// if the stack has no room above `floor`.
pub(super) fn write_frame(
    call: &InterruptedCall,
    continuation: &Continuation,
    ip: LiveAddress,
    floor: u64,
) -> Option<Registers> {
    let mut continuation = continuation.clone();
    let poll = continuation.poll.map(|poll| (poll, continuation.add_time_left()));
    let data_offset = size_of::<FinisherFrame>()
        + size_of::<FinisherStep>() * continuation.calls.len() * if poll.is_some() { 2 } else { 1 };
    let size = (data_offset + 8 * continuation.data.len()) as u64;

    // The frame of an earlier stop is not overwritten, in case the recorder is killed before the registers change.
    let top = call.registers.red_zone_start() & !(STACK_ALIGNMENT - 1);
    let earlier = call.frame.as_ref().filter(|earlier| top.wrapping_sub(earlier.end) < size + 2 * STACK_ALIGNMENT);
    let start = earlier.map_or(top, |earlier| earlier.start).wrapping_sub(size) & !(STACK_ALIGNMENT - 1);

    let field = |offset: usize| start.wrapping_add(offset as u64);
    let value = |argument| match argument {
        SyscallArgument::Data(offset) => field(data_offset).wrapping_add(offset),
        SyscallArgument::Value(value) | SyscallArgument::ResultOf(_, value) => value,
    };
    let step = |call: Syscall, expected, (sum_at, base), if_zero| FinisherStep {
        number: call.number as u64,
        arguments: call.arguments.map(value),
        result_at: 0,
        expected,
        sum_at,
        base,
        if_zero,
    };
    let discarded = (field(offset_of!(FinisherFrame, discarded)), 0);
    let (mut steps, mut total) = (Vec::new(), call.done as u32);
    for planned in &continuation.calls {
        if let Some((poll, timeout)) = poll {
            let descriptor = SyscallArgument::Value(field(offset_of!(FinisherFrame, descriptor)));
            steps.push(step(ppoll(descriptor, timeout), 1, discarded, -poll.timed_out));
        }
        let sum = match planned.sum {
            Accumulator::Total => (field(offset_of!(FinisherFrame, total)), total),
            Accumulator::ReplaceTotal => (field(offset_of!(FinisherFrame, total)), 0),
            Accumulator::Discarded => discarded,
            Accumulator::At { address, base } => (address, base),
        };
        total =
            total.wrapping_add(if matches!(planned.sum, Accumulator::Total) { planned.full_result as u32 } else { 0 });
        steps.push(FinisherStep {
            result_at: value(planned.result_at),
            ..step(planned.call, planned.full_result, sum, 0)
        });
    }
    steps.last_mut()?.expected = LAST_STEP;

    let frame = FinisherFrame {
        total: call.done as u32,
        discarded: 0,
        descriptor: continuation.poll.map_or(-1, |poll| poll.descriptor),
        events: continuation.poll.map_or(0, |poll| poll.events as u16),
        revents: 0,
        final_events: continuation.poll.and_then(|poll| poll.failed).map_or(NO_EVENTS, |events| events as u32),
        first_total: call.done as u32,
        end: field(size as usize),
        deadline: continuation.deadline.unwrap_or_default().0,
        ..finisher::frame_saving(&call.registers)
    };
    let data: Vec<u64> = continuation.data.iter().copied().map(value).collect();
    let bytes = [bytemuck::bytes_of(&frame), bytemuck::cast_slice(&steps), bytemuck::cast_slice(&data)].concat();
    // The finisher pushes one word.
    let is_written = start.wrapping_sub(8) >= floor
        && Process::write_stack(call.tid, start.wrapping_sub(8), &[&[0; 8], &bytes[..]].concat());
    is_written.then(|| finisher::entry_registers(&call.registers, ip.0, start, &steps[0]))
}

/// Recovers the program's own call from the frame, for a thread that has stopped after the finisher's `syscall`
/// instruction. None if the current step has ended by itself, so that the finisher can go on from there.
pub(super) fn read_frame(tid: u32, stopped: &Registers) -> Option<InterruptedCall> {
    let (frame, step): (FinisherFrame, FinisherStep) =
        (read(tid, stopped.sp())?, read(tid, finisher::step_address(stopped))?);
    let result = match stopped.syscall_result() {
        0.. if step.result_at != 0 => read::<u32>(tid, step.result_at)?.into(),
        result => result,
    };
    let is_interrupted = matches!(result.wrapping_neg(), EINTR | ERESTARTSYS | ERESTARTNOHAND | ERESTART_RESTARTBLOCK);
    let may_go_on = result > 0 || (result == 0 && step.number == libc::SYS_io_uring_enter as u64);
    if !is_interrupted && (!may_go_on || result as u64 == step.expected) {
        return None;
    }
    // This adds the step's partial result, as the finisher would have.
    if !is_interrupted && !Process::write_stack(tid, step.sum_at, &step.base.wrapping_add(result as u32).to_le_bytes())
    {
        return None;
    }
    let total = read::<FinisherFrame>(tid, stopped.sp())?.total;
    let registers = finisher::program_registers(stopped, &frame);
    Some(InterruptedCall {
        deadline: (frame.deadline != 0).then_some(Nanos(frame.deadline)),
        has_advanced: total != frame.first_total,
        frame: Some(stopped.sp()..frame.end),
        ..InterruptedCall::new(tid, registers, total.into(), is_interrupted)
    })
}

/// The point in the program to which the finisher returns.
pub struct FinisherReturn {
    pub ip: u64,
    pub sp: u64,
    /// The address in the finisher's frame at which `ip` is stored.
    pub saved_at: LiveAddress,
}

/// Where a thread that is at `ip` and `sp` will return to the program. None unless it waits in the finisher.
pub fn finisher_return(vdso: &Vdso, tid: u32, ip: u64, sp: u64) -> Option<FinisherReturn> {
    let frame: FinisherFrame = vdso.after_finisher_call().filter(|after| after.0 == ip).and_then(|_| read(tid, sp))?;
    Some(FinisherReturn {
        ip: frame.ip,
        sp: frame.sp,
        saved_at: LiveAddress(sp) + offset_of!(FinisherFrame, ip) as u64,
    })
}
