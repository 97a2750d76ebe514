//! Switches an image's probes between exact, light and off, function by function, while its processes run.
//!
//! A function is *announced* when its callers may rely on its being timed exactly. A tail call of an announced function extends
//! its caller's call, and a tail call of any other ends it.

use std::collections::HashMap;

use slowcall_instrument::abi::layout::ProbeId;

use crate::install::{StubSwitches, SwitchPosition};

struct SwitchState {
    /// One entry for each address at which the function's module has stubs.
    switches: Vec<StubSwitches>,
    position: SwitchPosition,
    /// Whether every process has the function's jumps. None until that is known.
    is_everywhere: Option<bool>,
}

impl SwitchState {
    fn apply(&self) {
        let is_exact = self.position == SwitchPosition::Exact;
        for switches in &self.switches {
            // A caller that jumps to the function must never wait for a frame that isn't pushed.
            if !is_exact {
                switches.mark_timed(false);
            }
            switches.set(self.position);
            switches.mark_timed(is_exact && self.is_everywhere == Some(true));
        }
    }
}

#[derive(Default)]
pub struct Switchboard(HashMap<ProbeId, SwitchState>);

impl Switchboard {
    /// Takes the switches of a function's new stubs, which are exact, and puts them in this position.
    pub fn connect(&mut self, probe: ProbeId, switches: StubSwitches, position: SwitchPosition) {
        let function =
            self.0.entry(probe).or_insert(SwitchState { switches: Vec::new(), position, is_everywhere: None });
        function.switches.push(switches);
        if position != SwitchPosition::Exact {
            function.apply();
        }
    }

    /// Lets tail calls of these functions extend their callers.
    pub fn announce(&mut self, probes: &[ProbeId]) {
        for probe in probes {
            let Some(function) = self.0.get_mut(probe) else { continue };
            let is_timed = *function.is_everywhere.get_or_insert(true) && function.position == SwitchPosition::Exact;
            function.switches.iter().for_each(|switches| switches.mark_timed(is_timed));
        }
    }

    /// Makes every tail call of the function end its caller, because some process could not be given its jumps.
    pub fn never_announce(&mut self, probe: ProbeId) {
        if let Some(function) = self.0.get_mut(&probe) {
            function.is_everywhere = Some(false);
            function.switches.iter().for_each(|switches| switches.mark_timed(false));
        }
    }

    /// None if the function has no stubs in this image.
    pub fn can_be_light(&self, probe: ProbeId) -> Option<bool> {
        self.0.get(&probe).map(|function| function.switches.iter().all(StubSwitches::can_be_light))
    }

    pub fn set(&mut self, probe: ProbeId, position: SwitchPosition) {
        if let Some(function) = self.0.get_mut(&probe) {
            function.position = position;
            function.apply();
        }
    }

    /// Ends all tracing, also in the processes that can't be paused.
    pub fn shut_down(&mut self) {
        for position in [SwitchPosition::Closing, SwitchPosition::Off] {
            self.0.values().flat_map(|function| &function.switches).for_each(|switches| switches.set(position));
        }
        self.0.clear();
    }

    /// Forgets the switches of the stubs that have been dropped.
    pub fn prune(&mut self) {
        self.0.values_mut().for_each(|function| function.switches.retain(StubSwitches::exist));
    }
}
