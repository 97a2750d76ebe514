//! Generates the three probes (entry, exit and tail call) and the hooks and custom actions that go with them. Each
//! module gets a copy, within reach of its stubs, with every address and limit built in.
//!
//! The probes run in the traced program's threads, so all code here keeps these rules:
//!
//! - It makes no system call, unless it is asked to read through a pointer or the program has used a raw `clone`.
//! - It touches no vector register, and leaves the registers, the flags and the red zone as they were.
//! - A signal handler may run traced functions between any two of its instructions.
//! - Any fork can write the shared memory, so a value read from there is only ever used as a masked offset.
//!
//! ```text
//! stub -> fast_path --------> record_call -> histogram
//!          |                   ^    |
//!          v                   |    +------> kept_call -> ring_writer
//!         slow_path -----------+                           ^
//!          |       |                                       |
//!          |       +--------> coroutines ---> message -----+
//!          v                                   ^
//!         shadow_stack -> thread_table         |
//! stub -> actions -> ebpf_jit -----------------+
//! stub -> hooks
//! stub -> light -> any of the first row
//! ```
//!
//! A Go program gets those of [`go`] in their place, which share `record_call` and what comes after that.
//!
//! Each module appends its code to one [`Emitter`]. A module with subroutines has a struct that owns their labels: its
//! `emit` places the subroutines, and other modules call them by those labels. A function that takes an emitter and has
//! no `emit` in its name generates code inline. "Clobbers" lists the registers that such code overwrites.

mod actions;
mod coroutines;
mod ebpf_jit;
mod emitter;
mod fast_path;
mod go;
mod histogram;
mod hooks;
mod kept_call;
mod light;
mod message;
mod record_call;
mod ring_writer;
mod saved_registers;
mod shadow_stack;
mod slow_path;
mod thread_table;

use iced_x86::IcedError;
use slowcall_format::base::address::LiveAddress;

use actions::ActionRoutines;
use coroutines::Coroutines;
use emitter::Emitter;
use fast_path::FastPaths;
use light::LightRoutines;
use message::Messages;
use record_call::CallRecorder;
use shadow_stack::ShadowStack;
use slow_path::SlowPaths;
use thread_table::ThreadTable;

use crate::abi::go_runtime::GoLayout;
use crate::abi::layout::ProbeId;
use crate::plan::GoHook;
use crate::probe::{AttachPoint, Hook, ModuleActions, ModuleCode, ProbeSettings};
pub use ebpf_jit::run_bare;
pub use light::LightProbes;
pub use saved_registers::{ENTRY_STEP, EXIT_STEP, TAIL_STEP};

/// The most bytes that the probes of a module without custom actions take. [`generate`] asserts it.
const MAX_SIZE: u64 = 24 << 10;

/// One module's generated code, and the addresses in it that stubs call.
pub struct Probes {
    pub code: Vec<u8>,
    pub entry: LiveAddress,
    pub exit: LiveAddress,
    pub tail: LiveAddress,
    /// None if the layout has no room for light probes.
    pub light: Option<LightProbes<LiveAddress>>,
    /// In the order of [`Hook::ALL`].
    hooks: Vec<LiveAddress>,
    /// For a Go program, its hooks in place of those. Each comes with whether it is the one at its function's entry.
    go_hooks: Vec<(GoHook, bool, LiveAddress)>,
    /// Sorted by function.
    actions: Vec<ActionRoutine>,
}

/// The code of one [`ProbeAction`].
struct ActionRoutine {
    function: ProbeId,
    point: AttachPoint,
    address: LiveAddress,
}

impl Probes {
    /// The address of a hook. A stub calls it in the same way as the exit probe.
    pub fn hook(&self, hook: Hook) -> LiveAddress {
        self.hooks[hook as usize]
    }

    pub fn is_for_go(&self) -> bool {
        !self.go_hooks.is_empty()
    }

    pub fn go_hook(&self, hook: GoHook, is_entry: bool) -> LiveAddress {
        let found = self.go_hooks.iter().find(|it| (it.0, it.1) == (hook, is_entry));
        found.expect("a plan has a site only where its hook has a routine").2
    }

    /// The addresses of a function's custom actions at one point. A stub calls each in the same way as the exit probe.
    pub fn routines(&self, function: ProbeId, point: AttachPoint) -> impl Iterator<Item = LiveAddress> {
        self.actions[self.actions.partition_point(|action| action.function < function)..]
            .iter()
            .take_while(move |action| action.function == function)
            .filter(move |action| action.point == point)
            .map(|action| action.address)
    }
}

/// An upper bound on the bytes that [`generate`] gives for a module.
pub fn size_bound(settings: &ProbeSettings, actions: ModuleActions<'_>) -> Result<u64, IcedError> {
    if actions.actions.is_empty() {
        return Ok(MAX_SIZE);
    }
    let module = ModuleCode { start: LiveAddress(0), length: 0, bitmap: LiveAddress(0) };
    Ok(generate(settings, module, actions, LiveAddress(0))?.code.len() as u64 + MAX_SIZE)
}

/// Generates a module's probes for the address `at`, which must be aligned to 64 bytes.
pub fn generate(
    settings: &ProbeSettings,
    module: ModuleCode,
    actions: ModuleActions<'_>,
    at: LiveAddress,
) -> Result<Probes, IcedError> {
    let mut e = Emitter::new(settings)?;
    if let Some(layout) = settings.go {
        return generate_for_go(e, layout, at);
    }
    let threads = ThreadTable::new(&mut e);
    let stack = ShadowStack::new(&mut e, threads);
    let messages = Messages::new(&mut e, actions.bias);
    let recorder = CallRecorder::new(&mut e, messages);
    let coroutines = Coroutines::new(&mut e, stack, messages);
    let routines = ActionRoutines::new(&mut e, actions, threads, messages, recorder);
    let light = LightRoutines::new(&mut e, threads, recorder);
    let slow = SlowPaths::new(&mut e, module, stack, coroutines, recorder, light, &routines);
    let fast = FastPaths::new(&mut e, module, slow.entry, slow.exit, recorder);

    e.reserve_rseq_descriptors()?;
    let verbs = hooks::emit_verb_table(&mut e)?;
    let entry = e.label_here()?;
    fast.emit_entry(&mut e)?;
    let exit = e.label_here()?;
    fast.emit_exit(&mut e)?;
    // Threads that share an rseq area have flags in the thread table, so they never finish the fast exit above.
    e.check_for_shared_rseq_from_here();
    let tail = e.label_here()?;
    fast.emit_tail(&mut e)?;
    recorder.emit(&mut e)?;
    slow.emit(&mut e, fast.rejoin())?;
    let light = light.emit(&mut e, &fast)?;
    coroutines.emit(&mut e)?;
    threads.emit(&mut e)?;
    let hook_labels = hooks::emit(&mut e, threads, verbs)?;
    messages.emit(&mut e, !actions.actions.is_empty())?;
    let action_labels = routines.emit(&mut e)?;

    let assembled = e.assemble(at)?;
    assert!(
        assembled.code.len() as u64 <= MAX_SIZE || !actions.actions.is_empty(),
        "the probes have outgrown their room"
    );
    let actions = actions.actions.iter().zip(action_labels).map(|(action, label)| {
        Ok(ActionRoutine {
            function: actions.probe_of(action),
            point: action.point,
            address: assembled.address_of(label)?,
        })
    });
    let light = light.map(|LightProbes { entry, exit, tail, exit_and_return }| {
        let [entry, exit, tail, exit_and_return] =
            [entry, exit, tail, exit_and_return].map(|it| assembled.address_of(it));
        Ok::<_, IcedError>(LightProbes { entry: entry?, exit: exit?, tail: tail?, exit_and_return: exit_and_return? })
    });
    Ok(Probes {
        entry: assembled.address_of(entry)?,
        exit: assembled.address_of(exit)?,
        tail: assembled.address_of(tail)?,
        light: light.transpose()?,
        hooks: hook_labels.into_iter().map(|label| assembled.address_of(label)).collect::<Result<_, _>>()?,
        go_hooks: Vec::new(),
        actions: actions.collect::<Result<_, IcedError>>()?,
        code: assembled.code,
    })
}

/// Go has no tail calls to probe, and one exit probe for both kinds of call.
fn generate_for_go(mut e: Emitter<'_>, layout: GoLayout, at: LiveAddress) -> Result<Probes, IcedError> {
    let messages = Messages::new(&mut e, Default::default());
    let recorder = CallRecorder::new(&mut e, messages);
    let labels = go::emit(&mut e, layout, recorder)?;
    let assembled = e.assemble(at)?;
    let (entry, exit) = (assembled.address_of(labels.entry)?, assembled.address_of(labels.exit)?);
    let light_entry = labels.light_entry.map(|label| assembled.address_of(label)).transpose()?;
    let hooks =
        labels.hooks.into_iter().map(|(hook, is_entry, label)| Ok((hook, is_entry, assembled.address_of(label)?)));
    Ok(Probes {
        entry,
        exit,
        tail: exit,
        light: light_entry.map(|entry| LightProbes { entry, exit, tail: exit, exit_and_return: exit }),
        hooks: Vec::new(),
        go_hooks: hooks.collect::<Result<_, IcedError>>()?,
        actions: Vec::new(),
        code: assembled.code,
    })
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, Mnemonic};

    use slowcall_format::base::units::Ticks;

    use super::super::disassemble;
    use super::*;
    use crate::abi::geometry::{RingMode, ShmLayout};
    use crate::probe::{BpfEnv, ProbeClock, Rseq};

    const AT: LiveAddress = LiveAddress(0x10000);

    fn probes(rseq: bool, clock: ProbeClock, rings: RingMode, is_flight: bool) -> Probes {
        let mut layout = ShmLayout::new(2, 1000, 4 << 20, rings, is_flight);
        layout.light_chunks = 512;
        let settings = ProbeSettings {
            base: LiveAddress(0x7f00_0000_0000),
            layout,
            tid_offset: 0x2d0,
            rseq: rseq.then_some(Rseq { offset: 0x920, signature: 0x5305_3053 }),
            go: None,
            clock,
            min_duration: Ticks(13_000),
            tick_period: Ticks(2_600_000),
            traces_children: true,
            copies_text: is_flight,
            gate_timeout: Ticks(2_600_000_000),
            waits_at_exec: true,
            waits_at_load: true,
        };
        let module_code = ModuleCode { start: LiveAddress(0x40_0000), length: 0x1000, bitmap: LiveAddress(0x20000) };
        let bpf_env = &BpfEnv::default();
        generate(
            &settings,
            module_code,
            ModuleActions { actions: &[], first_probe: ProbeId(0), bias: Default::default(), bpf_env },
            AT,
        )
        .unwrap()
    }

    #[test]
    fn the_usual_probes_are_as_reviewed() {
        let probes = probes(true, ProbeClock::Tsc { scale: 1 << 63 }, RingMode::PerCpu, false);
        insta::assert_snapshot!(disassemble(&probes.code[(probes.entry - AT) as usize..], probes.entry));
    }

    #[test]
    fn with_rseq_the_light_fast_paths_change_no_flag_and_never_jump() {
        let probes = probes(true, ProbeClock::Tsc { scale: 1 << 63 }, RingMode::PerCpu, false);
        let LightProbes { entry, exit, tail, exit_and_return } = probes.light.unwrap();
        for start in [entry, exit, tail, exit_and_return] {
            let code = Decoder::new(64, &probes.code[(start - AT) as usize..], DecoderOptions::NONE).into_iter();
            let path = Vec::from_iter(code.take_while(|instruction| instruction.mnemonic() != Mnemonic::Ret));
            assert!((15..40).contains(&path.len()));
            assert!(
                path.iter()
                    .all(|instruction| instruction.rflags_modified() == 0 && instruction.mnemonic() != Mnemonic::Jmp)
            );
        }
    }

    #[test]
    fn no_variant_uses_a_vector_register_or_asks_the_kernel_for_more_than_ids() {
        let clocks = [ProbeClock::Tsc { scale: 1 << 63 }, ProbeClock::Monotonic { function: LiveAddress(0x7000) }];
        let modes = [(true, RingMode::PerCpu), (true, RingMode::PerThread(64)), (false, RingMode::PerThread(2))];
        let variants = clocks.into_iter().flat_map(|clock| modes.map(|mode| (clock, mode)));
        for probes in
            variants.flat_map(|(clock, (rseq, rings))| [false, true].map(|flight| probes(rseq, clock, rings, flight)))
        {
            let code = &probes.code[(probes.entry - AT) as usize..];
            let mut number = None;
            for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
                let asks_for_id = matches!(number, Some(libc::SYS_gettid | libc::SYS_getpid));
                assert!(!instruction.is_invalid() && (instruction.mnemonic() != Mnemonic::Syscall || asks_for_id));
                number = instruction.try_immediate(1).ok().map(|number| number as i64);
                for used in InstructionInfoFactory::new().info(&instruction).used_registers() {
                    assert!(used.register().is_gpr() || used.register().is_segment_register(), "{instruction}");
                }
            }
        }
    }
}
