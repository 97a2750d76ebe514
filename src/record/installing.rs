//! Decides what the stubs of a process's modules do, and has them installed.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;

use super::library::Binary;
use super::selection::Choice;
use super::space::Space;
use super::tracer::Tracer;
use crate::base::address::Bias;
use crate::format::ModuleId;
use crate::patch::{Argument, Role};
use crate::process::Control;
use crate::resident::Load;
use crate::shm::layout::ProbeId;
use crate::x86_64::probe::{self, Action, Custom, Order, Settings};
use crate::x86_64::stub::Purpose;

pub type Placed = (Arc<Binary>, Bias);

/// Planning and building stubs take several times the memory that their results keep, and glibc would
/// hold on to it.
fn release_memory() {
    // SAFETY: this only gives free pages back to the kernel.
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    unsafe {
        libc::malloc_trim(0);
    }
}

impl Tracer {
    /// Patches `fresh`, which are among `all` the process's modules.
    pub(super) fn install(
        &mut self,
        image: usize,
        control: &mut Control<'_>,
        fresh: &[Placed],
        all: &[Placed],
    ) -> Result<()> {
        // The guards go in with the C library, so what reads must be expected by then.
        let wishes = &self.options.selection.wishes;
        let is_guarded = wishes.all().next().is_some() || all.iter().any(|(binary, _)| binary.orders.reads);
        let mut enrolled: Vec<(&Binary, Bias, ProbeId, Cow<'_, [Order]>)> = Vec::new();
        for (binary, bias) in fresh {
            let orders = if is_guarded {
                binary.orders.with_guards(&binary.functions).into()
            } else {
                Cow::from(&binary.orders.all)
            };
            match self.images[image].enrol(binary) {
                Some(first) => enrolled.push((binary, *bias, first, orders)),
                None => self.note_once(format!(
                    "not tracing {}: its process has loaded more functions than there is room for",
                    binary.path.display()
                )),
            }
            let refusals = binary
                .orders
                .outcomes
                .iter()
                .filter_map(|(wish, refusal)| Some(format!("{wish}: {}", refusal.as_ref()?)));
            refusals.for_each(|refusal| self.note_once(refusal));
        }
        let (settings, surroundings) = (self.images[image].settings, &self.images[image].custom.surroundings.clone());
        let mut loads = Vec::new();
        for (binary, bias, first, orders) in &enrolled {
            loads.push(self.load(
                binary,
                Custom { orders, first: *first, bias: *bias, surroundings },
                &settings,
                all,
            )?);
        }
        loads.retain(|load| !load.functions.is_empty());
        if loads.is_empty() {
            self.map_space(image, control, all);
            return Ok(());
        }
        self.triggers.learn(&self.library);
        self.set_limits();
        self.prepare_custom(image, control, fresh, is_guarded)?;
        let skips = self.images[image].resident.install(control, &settings, &loads)?;
        self.map_space(image, control, all);
        let image = &self.images[image];
        for (probe, skip) in skips {
            image.function(probe).into_iter().for_each(|function| self.sink.skip(&self.library, function, skip));
        }
        image.beat(&self.clock);
        if std::mem::replace(&mut self.trimmed_at, self.library.binaries.len()) < self.library.binaries.len() {
            release_memory();
        }
        Ok(())
    }

    /// Reading through pointers is allowed with a process's first modules or never, and only a guard ends it.
    fn prepare_custom(
        &mut self,
        image: usize,
        control: &Control<'_>,
        fresh: &[Placed],
        is_guarded: bool,
    ) -> Result<()> {
        let (image, orders) = (&mut self.images[image], || fresh.iter().flat_map(|(binary, _)| &binary.orders.all));
        image.custom.has_orders |= orders().next().is_some();
        image.custom.has_programs |= orders().any(|order| matches!(order.action, Action::Bpf { .. }));
        if image.custom.may_read.is_none() && *image.custom.may_read.insert(is_guarded && control.allows_reading()) {
            image.resident.allow_reading(control.process)?;
        }
        if image.custom.may_read == Some(false) && fresh.iter().any(|(binary, _)| binary.orders.reads) {
            let why = match control.allows_reading() {
                true => "nothing read any when tracing began; add --usdt 'slowcall:*'",
                false => "its seccomp filter forbids process_vm_readv",
            };
            self.note_once(format!("strings in process {} will be missing: {why}", control.process.pid));
        }
        Ok(())
    }

    /// BPF tells all but which futexes are locks.
    fn needs_notes(&self, argument: Argument) -> bool {
        self.causes
            .as_ref()
            .is_some_and(|causes| !causes.kernel.has_bpf() || matches!(argument, Argument::Futex | Argument::Syscall))
    }

    /// Notes where the code lies in a process, for the sake of its stacks.
    fn map_space(&mut self, image: usize, control: &Control<'_>, all: &[Placed]) {
        let Some(causes) = &mut self.causes else { return };
        causes.expect_changes();
        let (image, pid) = (&mut self.images[image], control.process.pid);
        let stubs = image
            .resident
            .modules(control.process)
            .unwrap_or_default()
            .into_iter()
            .map(|module| (module.stubs, ModuleId::PROBES));
        let space = Space::new(all, stubs.chain([(control.vdso.range.clone(), ModuleId::VDSO)]));
        match image.family.processes().first() {
            Some(first) if first.pid != pid => drop(image.spaces.1.insert(pid, space)),
            _ => image.spaces.0 = space,
        }
    }

    fn load<'a>(
        &self,
        binary: &'a Binary,
        custom: Custom<'a>,
        settings: &Settings,
        all: &[Placed],
    ) -> Result<Load<'a>> {
        let functions =
            binary.functions[..binary.orders.first_span].iter().enumerate().filter_map(|(index, function)| {
                let timed =
                    binary.choices[index] != Choice::No && !self.retired.contains_key(&binary.function_id(index));
                // A flight recorder tells a crash by there being no such call open.
                let timed = timed || (self.is_flight() && function.role.is_some_and(Role::is_way_out));
                let timed = timed && function.plan.is_ok();
                let role =
                    function.role.filter(|&role| role != Role::Exit && (role != Role::Exec || self.options.children));
                let argument = function.argument.filter(|&argument| timed && self.needs_notes(argument));
                let purpose = Purpose { id: ProbeId(custom.first.0 + index as u32), timed, role, argument };
                Some((function.plan.as_ref().ok().or(function.guard.as_deref())?, purpose))
                    .filter(|_| timed || role.is_some() || !custom.orders_of(index as u32).is_empty())
            });
        // The first call of a lazily bound function goes through the loader.
        let traced =
            binary.imports.iter().filter(|import| all.iter().any(|(other, _)| other.exports.contains(&import.name)));
        Ok(Load {
            extent: binary.extent.clone(),
            code: binary.code.clone(),
            functions: functions.collect(),
            relays: traced.map(|import| import.unbound).collect(),
            custom,
            probes_size: probe::size_bound(settings, custom)?,
            semaphores: &binary.orders.semaphores,
        })
    }
}
