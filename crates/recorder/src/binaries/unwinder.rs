//! Knows which code lies where in a process, and unwinds copies of its stacks. No frame pointers are needed.

use std::ops::Range;
use std::sync::Arc;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{FrameAddress, Unwinder};
use slowcall_format::base::address::{Bias, FileAddress, LiveAddress};
use slowcall_format::{ModuleId, StackFrame};
use slowcall_instrument::elf::SharedSection;

use super::registry::{Binary, ProcessModule};
use crate::arch::x86_64::code;
use crate::kernel::UserStack;
use crate::runtimes::jit::JitCompiler;
use crate::runtimes::python::Interpreter;

const MAX_FRAMES: usize = 128;

pub type UnwindCache = CacheX86_64;

enum RegionKind {
    /// A module's unwind tables are added to the unwinder when a stack first leads through it.
    Binary { binary: Arc<Binary>, bias: Bias, has_tables: bool },
    /// Code that is in no file: stubs, or the vDSO.
    Other(ModuleId),
}

/// A frame as the unwinder has found it.
#[derive(Clone, Copy)]
pub struct NativeFrame {
    pub frame: StackFrame,
    pub address: LiveAddress,
    /// The frame's part of the stack lies from here up to its caller's.
    pub sp: u64,
}

/// A Python interpreter in a process.
#[derive(Clone, Copy)]
pub struct LoadedInterpreter {
    pub interpreter: Interpreter,
    pub module: ModuleId,
    pub bias: Bias,
}

#[derive(Default)]
pub struct AddressSpace {
    pub interpreter: Option<LoadedInterpreter>,
    /// With the bias of its binary.
    pub jit: Option<(JitCompiler, Bias)>,
    /// Sorted by address.
    regions: Vec<(Range<LiveAddress>, RegionKind)>,
    unwinder: UnwinderX86_64<SharedSection>,
}

impl AddressSpace {
    /// `others` are the regions of code that is in no file.
    pub fn new(modules: &[ProcessModule], others: impl Iterator<Item = (Range<LiveAddress>, ModuleId)>) -> Self {
        let interpreter = modules.iter().find_map(|ProcessModule { binary, bias }| {
            Some(LoadedInterpreter { interpreter: binary.runtimes.interpreter?, module: binary.id, bias: *bias })
        });
        let jit = modules.iter().find_map(|module| Some((module.binary.runtimes.jit?, module.bias)));
        let modules = modules.iter().map(|module| {
            (
                module.extent(),
                RegionKind::Binary { binary: module.binary.clone(), bias: module.bias, has_tables: false },
            )
        });
        let mut regions: Vec<_> =
            modules.chain(others.map(|(range, module)| (range, RegionKind::Other(module)))).collect();
        regions.sort_by_key(|(range, _)| range.start);
        Self { interpreter, jit, regions, unwinder: UnwinderX86_64::new() }
    }

    pub fn frame(&mut self, address: LiveAddress) -> StackFrame {
        let below = self.regions.partition_point(|(range, _)| range.start <= address);
        match self.regions[..below].last_mut().filter(|(range, _)| range.contains(&address)) {
            Some((range, RegionKind::Binary { binary, bias, has_tables })) => {
                if let Some(unwind_info) = binary.unwind_info().filter(|_| !std::mem::replace(has_tables, true)) {
                    self.unwinder.add_module(unwind_info.tables(range.start.0..range.end.0, *bias));
                }
                StackFrame { module: binary.id, address: bias.file(address).0 }
            }
            Some((_, RegionKind::Other(module))) => StackFrame { module: *module, address: 0 },
            None => StackFrame { module: ModuleId::UNKNOWN, address: 0 },
        }
    }

    /// The binary that has this address, and the address in its file.
    pub fn locate(&self, address: LiveAddress) -> Option<(&Binary, FileAddress)> {
        let below = self.regions.partition_point(|(range, _)| range.start <= address);
        let region = self.regions[..below].last().filter(|(range, _)| range.contains(&address))?;
        let RegionKind::Binary { binary, bias, .. } = &region.1 else { return None };
        Some((binary, bias.file(address)))
    }

    /// How far the frame pointer lies above the stack pointer in the function that has this address, if it keeps one.
    fn frame_size(&self, address: LiveAddress) -> Option<u64> {
        let (binary, address) = self.locate(address)?;
        let (start, _) = binary.unwind_info()?.function_at(address);
        code::frame_size(&binary.code_at::<{ code::MAX_PROLOGUE }>(start)?)
    }

    /// The frames, the innermost first, as far as the copy of the stack goes.
    pub fn unwind(&mut self, stack: &UserStack<'_>, cache: &mut UnwindCache) -> Vec<NativeFrame> {
        let ([ip, sp], bp) = (stack.registers, stack.frame_pointer);
        let mut read = |address: u64| {
            let bytes = stack.bytes.get(address.checked_sub(sp).ok_or(())? as usize..).and_then(<[u8]>::first_chunk);
            bytes.map(|&bytes| u64::from_le_bytes(bytes)).ok_or(())
        };
        let (mut registers, mut next, mut frames) = (
            UnwindRegsX86_64::new(ip, sp, bp.unwrap_or(0)),
            Some(FrameAddress::InstructionPointer(ip)),
            Vec::with_capacity(32),
        );
        while let Some(address) = next.filter(|_| frames.len() < MAX_FRAMES) {
            let frame = self.frame(LiveAddress(address.address_for_lookup()));
            frames.push(NativeFrame { frame, address: LiveAddress(address.address_for_lookup()), sp: registers.sp() });
            if let Some((binary, at)) = self.locate(LiveAddress(address.address_for_lookup()))
                && let Some(function) = binary.go_function_at(at)
            {
                frames.pop_if(|_| function.is_outermost() && !matches!(address, FrameAddress::InstructionPointer(_)));
                let size = function.frame_size(at).filter(|_| function.has_caller());
                let saved_at = size.map(|size| registers.sp().wrapping_add(size.into()));
                saved_at.inspect(|at| registers.set_sp(at.wrapping_add(8)));
                next = saved_at.and_then(|at| FrameAddress::from_return_address(read(at).ok()?));
                continue;
            }
            // `/proc` doesn't show a blocked thread's frame pointer. It is known once a frame that saved it has been left.
            if bp.is_none()
                && registers.bp() == 0
                && let Some(size) = self.frame_size(LiveAddress(address.address_for_lookup()))
            {
                registers.set_bp(registers.sp().wrapping_add(size));
            }
            // A stub has no unwind information, and no frame pointer of its own.
            let caller = (frame.module != ModuleId::PROBES)
                .then(|| self.unwinder.unwind_frame(address, &mut registers, cache, &mut read));
            next = caller.and_then(|caller| FrameAddress::from_return_address(caller.ok()??));
        }
        frames
    }
}
