//! Runs an eBPF program in slowcall's own process, with the compiler that probes use. Such a *bare* program has no maps
//! and no probe.
#![allow(unsafe_code)]

use anyhow::{Result, bail, ensure};
use iced_x86::code_asm::*;
use slowcall_format::base::address::{Bias, LiveAddress};
use slowcall_format::base::units::Ticks;

use super::memory::MemoryRegion;
use super::{CALLEE_SAVED, R32, compile, run_area};
use crate::abi::geometry::{RingMode, ShmLayout};
use crate::arch::x86_64::probe::emitter::Emitter;
use crate::arch::x86_64::probe::message::Messages;
use crate::ebpf::flow::ProgramCode;
use crate::ebpf::{Helper, pointer};
use crate::probe::{BpfEnv, ProbeClock, ProbeSettings};

/// The instruction limit of a bare program: 100 times a probe's, since no traced thread is held up.
const FUEL: i32 = 100_000_000;

/// Runs the program with r1 pointing to `memory` and its length in r2. Returns r0.
pub fn run_bare(code: &ProgramCode, memory: &mut [u8]) -> Result<u64> {
    if code.helpers().any(|helper| !matches!(helper, Helper::Time(_) | Helper::Random)) {
        bail!(
            "the program calls a helper that needs a traced process; a bare one has only the time and random numbers"
        );
    }
    ensure!(u32::try_from(memory.len()).is_ok(), "the memory is larger than 4 GiB");
    let env = &BpfEnv { clock_gettime: LiveAddress(libc::clock_gettime as *const () as u64), ..BpfEnv::default() };
    let settings = ProbeSettings {
        base: LiveAddress(0),
        layout: ShmLayout::new(1, 0, 0, RingMode::PerCpu, false),
        tid_offset: 0,
        rseq: None,
        go: None,
        clock: ProbeClock::Tsc { scale: 1 },
        min_duration: Ticks(0),
        tick_period: Ticks(0),
        traces_children: false,
        copies_text: false,
        gate_timeout: Ticks(0),
        waits_at_exec: false,
        waits_at_load: false,
    };
    let mut e = Emitter::new(&settings)?;
    let messages = Messages::new(&mut e, Bias::default());
    let [start] = e.labels();
    e.asm.jmp(start)?;
    let context = MemoryRegion::at(memory.as_mut_ptr() as u64, memory.len() as u32);
    let program = compile(&mut e, messages, env, code, &[], context, None)?;

    // The entry point, a C function. It returns r0, and the remaining fuel after a fault or else `i64::MAX`.
    let saves = [&CALLEE_SAVED[..], &[rbp]].concat();
    e.place(start)?;
    e.push_all(&saves)?;
    e.asm.sub(rsp, program.area_size)?;
    e.asm.mov(rbp, rsp)?;
    (0..program.area_size).step_by(8).try_for_each(|offset| e.asm.mov(qword_ptr(rbp + offset), 0))?;
    e.asm.mov(qword_ptr(rbp + run_area::FUEL), FUEL)?;
    R32.into_iter().try_for_each(|register| e.asm.xor(register, register))?;
    e.asm.mov(rdi, pointer::to(pointer::CONTEXT, 0))?;
    e.asm.mov(esi, memory.len() as u32)?;
    e.asm.call(program.main)?;
    e.asm.mov(rax, r11)?;
    e.asm.mov(rdx, i64::MAX)?;
    e.asm.cmovc(rdx, qword_ptr(rbp + run_area::FUEL))?;
    e.asm.add(rsp, program.area_size)?;
    e.pop_all(&saves)?;
    e.asm.ret()?;

    let bytes = e.asm.assemble(0)?;
    let mut pages = memmap2::MmapMut::map_anon(bytes.len())?;
    pages.copy_from_slice(&bytes);
    let pages = pages.make_exec()?;
    #[repr(C)]
    struct Outcome(u64, i64);
    // SAFETY: the code refers to itself only by relative addresses, keeps the registers that the C convention
    // wants kept, and touches nothing but its stack and `memory`, which is borrowed.
    match unsafe { std::mem::transmute::<*const u8, extern "C" fn() -> Outcome>(pages.as_ptr())() } {
        Outcome(result, i64::MAX) => Ok(result),
        Outcome(_, ..0) => bail!("the program was stopped after {FUEL} instructions"),
        Outcome(..) => bail!(
            "the program was stopped at a load or a store that was out of bounds, or an atomic one that was not aligned"
        ),
    }
}
