//! Finds out whether a process can take the probes, by making it map all that they need and unmap it again.

use anyhow::{Context, Result};
use slowcall_format::base::address::{Bias, LiveAddress, PAGE};
use slowcall_format::base::units::{Nanos, Ticks};
use slowcall_instrument::abi::geometry::{RingMode, ShmLayout};
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::arch::x86_64::probe;
use slowcall_instrument::probe::BpfEnv;
use slowcall_instrument::probe::ModuleActions;
use slowcall_instrument::probe::ProbeClock;
use slowcall_instrument::probe::ProbeSettings;

use super::jumps::map_stubs;
use super::memory::{ProbeMemory, check_can_map};
use super::stubs::{ModuleStubs, StubCapacity, StubsSpec};
use super::syscalls;
use crate::process::ProcessControl;
use crate::process::thread_layout::ThreadLayout;
use crate::sys::maps::place_below;

/// About the least shared memory that a recording can make do with.
const SHARED_SIZE: u64 = 2 << 20;

/// Maps and unmaps the probes' memory and some stubs, in one pause. No code is patched: writing the injector to the
/// vDSO already shows that code can be written.
pub fn try_mapping(control: &mut ProcessControl<'_>) -> Result<ThreadLayout> {
    check_can_map(control)?;
    let layout = ShmLayout::new(1, 0, PAGE, RingMode::PerCpu, false);
    let layout = layout.fitted(0, SHARED_SIZE, SHARED_SIZE).unwrap_or(layout);
    control.in_one_pause(|control| {
        let thread_layout = control.thread_layout()?;
        ProbeMemory::ensure_unclaimed(control.process)?;
        let (memory, _shared) = ProbeMemory::create(control, layout, LiveAddress(0), |ticks| Nanos(ticks.0))?;
        let settings = ProbeSettings {
            base: memory.base,
            layout,
            tid_offset: thread_layout.tid_offset,
            rseq: thread_layout.rseq,
            go: None,
            clock: ProbeClock::Tsc { scale: 1 << 63 },
            min_duration: Ticks(0),
            tick_period: Ticks(0),
            traces_children: false,
            copies_text: false,
            gate_timeout: Ticks(0),
            waits_at_exec: false,
            waits_at_load: false,
        };
        let result = try_stubs(control, &settings);
        syscalls::unmap_all(control, &[memory.range()])?;
        result.map(|()| thread_layout)
    })
}

/// Maps and unmaps the stubs of a module that has no functions.
fn try_stubs(control: &mut ProcessControl<'_>, settings: &ProbeSettings) -> Result<()> {
    let actions =
        ModuleActions { actions: &[], first_probe: ProbeId(0), bias: Bias::default(), bpf_env: &BpfEnv::default() };
    let module = StubsSpec {
        code: Default::default(),
        inode: 0,
        capacity: StubCapacity::default(),
        relays: Vec::new(),
        actions,
        probes_size: probe::size_bound(settings, actions)?,
        semaphores: &[],
        has_zones: false,
    };
    let taken = Vec::from_iter(control.process.maps()?.into_iter().map(|mapping| mapping.range));
    let place = place_below(&taken, settings.base, module.size(), 0).context("it has no address space to spare")?;
    for stubs in ModuleStubs::create(settings, &[(module, place)], true)? {
        map_stubs(control, &[&stubs])?;
        syscalls::unmap_all(control, &[stubs.range])?;
    }
    Ok(())
}
