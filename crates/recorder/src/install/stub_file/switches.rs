//! Sets the switches in a function's stubs.

use std::sync::{Arc, Weak};

use slowcall_format::base::address::LiveAddress;
use slowcall_instrument::arch::x86_64::stub::ProbeSwitch;

use super::StubFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SwitchPosition {
    Exact,
    Light,
    /// The entry probes are off and the exit probes are on, so only the calls that have already begun are timed.
    Closing,
    Off,
}

/// Chooses one function's probes, in every process at once.
pub struct StubSwitches {
    file: Weak<StubFile>,
    /// The address of the module's stubs, and their offset in the file.
    start: (LiveAddress, u64),
    switches: Box<[ProbeSwitch]>,
    /// The index in the file of the function's bit in the bitmap. None if the function is not timed.
    bit: Option<u64>,
}

impl StubSwitches {
    pub fn new(file: &Arc<StubFile>, start: (LiveAddress, u64), switches: Vec<ProbeSwitch>, bit: Option<u64>) -> Self {
        Self { file: Arc::downgrade(file), start, switches: switches.into(), bit }
    }

    pub fn can_be_light(&self) -> bool {
        self.switches.first().is_some_and(|switch| switch.call(true).is_some())
    }

    /// A function that can't be light stays exact. The entry probe is the last to go on and the first to go off. An exit
    /// of either kind can end a call that the other kind has begun.
    pub fn set(&self, position: SwitchPosition) {
        let Some(file) = self.file.upgrade() else { return };
        let write = |at: LiveAddress, bytes: &[u8]| file.write(self.start.1 + (at - self.start.0), bytes);
        let is_entry_on = matches!(position, SwitchPosition::Exact | SwitchPosition::Light);
        for is_entry in [!is_entry_on, is_entry_on] {
            for switch in self.switches.iter().filter(|switch| switch.is_entry == is_entry) {
                let call = switch.call(position == SwitchPosition::Light).filter(|_| is_entry_on);
                call.into_iter().for_each(|(at, bytes)| write(at, &bytes));
                write(switch.at, &switch.bytes(if is_entry { is_entry_on } else { position != SwitchPosition::Off }));
            }
        }
    }

    /// Sets the function's bit in the bitmap. A tail call of an exactly timed function extends its caller's call. Any other
    /// tail call ends the caller's call, as one of untraced code does.
    pub fn mark_timed(&self, is_timed: bool) {
        self.file.upgrade().zip(self.bit).into_iter().for_each(|(file, bit)| file.set_bit(bit, is_timed));
    }

    /// Whether the recorder still has the stubs that these switches belong to.
    pub fn exist(&self) -> bool {
        self.file.strong_count() > 0
    }
}
