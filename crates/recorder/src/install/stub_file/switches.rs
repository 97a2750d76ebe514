//! Sets the switches in a function's stubs, and writes the blocks of its light probes when they are first needed.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use slowcall_format::base::address::LiveAddress;
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::arch::x86_64::probe::{LightTemplates, TimingProbe};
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

/// Where one module's stubs lie, and the room at their end for blocks.
pub struct BlockRoom {
    file: Weak<StubFile>,
    file_offset: u64,
    stubs: Range<LiveAddress>,
    /// The offset in the stubs of the next block.
    next: AtomicU64,
    templates: Option<Arc<LightTemplates>>,
}

impl BlockRoom {
    /// The room begins `start` bytes into the stubs.
    pub fn new(
        file: &Arc<StubFile>,
        file_offset: u64,
        stubs: &Range<LiveAddress>,
        start: u64,
        templates: Option<Arc<LightTemplates>>,
    ) -> Self {
        Self { file: Arc::downgrade(file), file_offset, stubs: stubs.clone(), next: start.into(), templates }
    }

    fn in_file(&self, address: LiveAddress) -> u64 {
        self.file_offset + (address - self.stubs.start)
    }

    fn left(&self) -> u64 {
        (self.stubs.end - self.stubs.start).saturating_sub(self.next.load(Relaxed))
    }
}

/// Chooses one function's probes, in every process at once.
pub struct StubSwitches {
    room: Arc<BlockRoom>,
    id: ProbeId,
    switches: Box<[ProbeSwitch]>,
    /// The index in the file of the function's bit in the bitmap. None if the function is not timed.
    bit: Option<u64>,
    /// Whether the function's stubs would work with light probes.
    allows_light: bool,
    /// The address of the block for each switch. It is empty until the function first becomes light.
    blocks: Box<[LiveAddress]>,
}

impl StubSwitches {
    pub fn new(
        room: Arc<BlockRoom>,
        id: ProbeId,
        switches: Vec<ProbeSwitch>,
        bit: Option<u64>,
        allows_light: bool,
    ) -> Self {
        Self { room, id, switches: switches.into(), bit, allows_light, blocks: Box::default() }
    }

    pub fn can_be_light(&self) -> bool {
        let Some(templates) = self.room.templates.as_ref().filter(|_| self.allows_light) else { return false };
        let sizes = self.switches.iter().filter_map(|switch| switch.probe).map(|probe| templates.size(probe));
        !self.blocks.is_empty() || sizes.sum::<u64>() <= self.room.left()
    }

    fn write_blocks(&mut self, file: &StubFile) {
        let room = &self.room;
        let Some(templates) = room.templates.as_ref().filter(|_| self.blocks.is_empty() && self.can_be_light()) else {
            return;
        };
        let write = |switch: &ProbeSwitch| {
            let probe = switch.probe?;
            let at = room.stubs.start + room.next.fetch_add(templates.size(probe), Relaxed);
            file.write(room.in_file(at), &templates.block(probe, self.id, switch.call(), at));
            Some(at)
        };
        self.blocks = self.switches.iter().map(write).collect::<Option<_>>().unwrap_or_default();
    }

    /// A function that can't be light stays exact. The entry probe is the last to go on and the first to go off. An exit
    /// of either kind can end a call that the other kind has begun.
    pub fn set(&mut self, position: SwitchPosition) {
        let Some(file) = self.room.file.upgrade() else { return };
        if position == SwitchPosition::Light {
            self.write_blocks(&file);
        }
        let is_entry_on = matches!(position, SwitchPosition::Exact | SwitchPosition::Light);
        for is_entry in [!is_entry_on, is_entry_on] {
            let switches = self.switches.iter().enumerate();
            for (index, switch) in switches.filter(|(_, switch)| (switch.probe == Some(TimingProbe::Entry)) == is_entry)
            {
                let bytes = match self.blocks.get(index).filter(|_| position == SwitchPosition::Light) {
                    Some(&block) => switch.bytes_for_block(block),
                    None => switch.bytes(if is_entry { is_entry_on } else { position != SwitchPosition::Off }),
                };
                file.write(self.room.in_file(switch.at), &bytes);
            }
        }
    }

    /// Sets the function's bit in the bitmap. A tail call of an exactly timed function extends its caller's call. Any other
    /// tail call ends the caller's call, as one of untraced code does.
    pub fn mark_timed(&self, is_timed: bool) {
        self.room.file.upgrade().zip(self.bit).into_iter().for_each(|(file, bit)| file.set_bit(bit, is_timed));
    }

    /// Whether the recorder still has the stubs that these switches belong to.
    pub fn exist(&self) -> bool {
        self.room.file.strong_count() > 0
    }
}
