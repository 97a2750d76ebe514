//! An image: the processes that come from one `exec`, the memory that they share with the recorder, and the meaning of
//! what their probes write there.
//!
//! | Part | Job |
//! |---|---|
//! | [`ForkGroup`] | knows the processes and their threads |
//! | [`Lanes`] | in a Go program, knows the lanes that stand in for threads in its calls |
//! | [`ProbeTable`] | maps probe ids to functions, and reads their histograms |
//! | [`ImageDecoder`] | turns ring records and shadow stacks into calls, without consuming them |
//! | [`RingConsumer`] | moves the rings' records to the recording |
//! | [`Reaper`] | records the open calls of the threads that have ended |
//! | [`CustomProbes`] | reads the maps and snapshot requests of the user's eBPF programs |
//! | [`Switchboard`] | switches probes between exact, light and off |
//! | [`light`] | gives the light probes their ticks, and makes sense of what they count and catch |
//! | [`GateState`] | knows which gates make a thread wait, and which are being served |
//! | [`UnpatchedSamples`] | counts the samples in functions that are not patched yet |
//! | [`AddressSpaces`] | knows where the code lies, for unwinding |

mod address_spaces;
mod custom_probes;
mod decoder;
pub mod fork_group;
mod gates;
mod lanes;
pub mod light;
mod messages;
mod probe_table;
mod reaper;
mod ring_consumer;
mod switches;
mod timebase;
mod unpatched;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use slowcall_format::base::log::LogError;
use slowcall_format::base::units::{Nanos, Ticks};
use slowcall_format::{Call, Event, FunctionId, ThreadId};
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::probe::{BpfEnv, ProbeSettings};

use address_spaces::AddressSpaces;
use custom_probes::CustomProbes;
use decoder::ImageDecoder;
use fork_group::{Crash, ForkGroup};
use gates::GateState;
use lanes::Lanes;
use light::{ImageTicks, Ticker};
use probe_table::ProbeTable;
use reaper::Reaper;
use ring_consumer::RingConsumer;
use switches::Switchboard;
use timebase::Timebase;
use unpatched::UnpatchedSamples;

use crate::binaries::registry::BinaryRegistry;
use crate::binaries::unwinder::AddressSpace;
use crate::clock::Clock;
use crate::install::{StubSwitches, SwitchPosition};
use crate::output::sink::RecordingSink;
use crate::shm::stacks::{self, NamespacedThread, StackPage};
use crate::shm::{SharedMemory, goroutines, histograms, wait_records};

pub use probe_table::{NewCalls, StatsByFunction};
pub use unpatched::Widening;

/// How many bytes of histogram blocks the recorder allocates ahead of the probes.
const BLOCKS_AHEAD: u32 = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImageId(u64);

impl std::fmt::Display for ImageId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "image {}", self.0)
    }
}

/// Each public part keeps its own state private. The public numbers never change.
pub struct Image {
    pub id: ImageId,
    pub shared: Arc<SharedMemory>,
    pub fork_group: ForkGroup,
    /// None unless the program is written in Go.
    pub lanes: Option<Lanes>,
    pub probes: ProbeTable,
    pub switchboard: Switchboard,
    pub gates: GateState,
    pub unpatched: UnpatchedSamples,
    pub custom: CustomProbes,
    pub address_spaces: AddressSpaces,
    pub wait_records: wait_records::WaitRecordReader,
    /// The first page of each thread's shadow stack, as of the last [`Self::reap_threads`].
    pub first_pages: Vec<StackPage>,
    /// When the image was created, by the recorder's clock.
    pub began: Ticks,
    /// How far the probes' clock is ahead of the recorder's. It is zero except in a time namespace.
    pub clock_offset: u64,
    /// The same instant as `began`, in the recording's time.
    began_at: Nanos,
    rings: RingConsumer,
    ticks: Arc<ImageTicks>,
    /// The functions that are light now.
    light_probes: HashSet<ProbeId>,
    /// Shorter calls are only counted, and not recorded.
    min_duration: Ticks,
    /// How many bytes of histogram blocks [`Self::allocate_ahead`] has allocated.
    allocated_blocks: u32,
    /// Since when no process has been seen to have the shared memory.
    extinct_since: Option<Nanos>,
}

impl Image {
    pub fn new(
        shared: Arc<SharedMemory>,
        settings: &ProbeSettings,
        mut fork_group: ForkGroup,
        clock: &Clock,
        clock_offset: i64,
    ) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let (began, clock_offset) = (clock.now(), clock_offset as u64);
        // The period is whole microseconds, which the conversions have rounded.
        let tick_period = Nanos((clock.nanos(settings.tick_period).0 + 500) / 1000 * 1000);
        let lanes = fork_group
            .processes()
            .first()
            .filter(|_| shared.layout.has_goroutines())
            .map(|first| Lanes::new(first.pid));
        lanes.iter().for_each(|lanes| lanes.find_threads(&mut fork_group));
        let image = Self {
            id: ImageId(COUNT.fetch_add(1, Relaxed)),
            fork_group,
            lanes,
            probes: ProbeTable::new(shared.layout.probes as usize, tick_period),
            switchboard: Switchboard::default(),
            gates: GateState::new(settings),
            unpatched: UnpatchedSamples::default(),
            custom: CustomProbes::new(shared.clone()),
            address_spaces: AddressSpaces::default(),
            wait_records: wait_records::WaitRecordReader::default(),
            first_pages: Vec::new(),
            rings: RingConsumer::new(&shared),
            ticks: Arc::new(ImageTicks::new(shared.clone(), Timebase::new(began, clock_offset))),
            light_probes: HashSet::new(),
            shared,
            began_at: Nanos::now(),
            began,
            clock_offset,
            min_duration: settings.min_duration,
            allocated_blocks: 0,
            extinct_since: None,
        };
        image.heartbeat(clock);
        image
    }

    pub fn timebase(&self) -> Timebase {
        Timebase::new(self.began, self.clock_offset)
    }

    /// The latest time, in ticks, at which a call that is read now can plausibly have ended.
    pub fn latest_plausible(&self, clock: &Clock) -> u64 {
        self.timebase().plausible(clock).end().0
    }

    /// Whether the process belonged to this image at `time`, as far as is known.
    pub fn had_process(&self, pid: u32, time: Nanos) -> bool {
        self.began_at <= time && self.fork_group.has_had(pid)
    }

    pub fn function(&self, probe: ProbeId) -> Option<FunctionId> {
        self.probes.function(probe)
    }

    pub fn address_space(&mut self, pid: u32) -> &mut AddressSpace {
        self.address_spaces.of(pid)
    }

    /// The id of the thread that names itself `owner`. None unless the thread has, or had, a shadow stack.
    pub fn thread_of(&mut self, owner: NamespacedThread) -> Option<ThreadId> {
        let has_stack = || stacks::taken_pages(&self.shared).iter().any(|page| page.owner == owner);
        self.fork_group.known_id(owner).or_else(|| has_stack().then(|| self.fork_group.identify(owner)))
    }

    pub fn stop_following_goroutines(&self) {
        if self.lanes.is_some() {
            goroutines::stop_following(&self.shared);
        }
    }

    /// Sets up the user's eBPF programs, before any of them can run. Returns the environment to compile them for.
    pub fn prepare_bpf(&mut self, environment: BpfEnv) -> BpfEnv {
        self.custom.initialize_maps(environment.bpf.clone());
        BpfEnv { began: self.timebase().to_probes(self.began), ..environment }
    }

    /// Shows the probes that the recorder is alive, so that a thread may wait for it at a gate.
    pub fn heartbeat(&self, clock: &Clock) {
        crate::shm::gates::write_heartbeat(&self.shared, self.timebase().to_probes(clock.now()));
    }

    /// Takes the switches of a function's new stubs. `from` is the time since the recording's start.
    pub fn connect(
        &mut self,
        probe: ProbeId,
        switches: StubSwitches,
        position: SwitchPosition,
        from: Nanos,
        clock: &Clock,
    ) {
        self.probes.set_from(probe, from);
        let position = self.prepare_switch(probe, position, switches.can_be_light(), clock);
        self.switchboard.connect(probe, switches, position);
    }

    pub fn switch(&mut self, function: FunctionId, position: SwitchPosition, clock: &Clock) {
        let Some(probe) = self.probes.probe(function) else { return };
        let position = self.prepare_switch(probe, position, self.switchboard.can_be_light(probe) == Some(true), clock);
        self.switchboard.set(probe, position);
        self.probes.set_retired_at(probe, (position == SwitchPosition::Off).then(|| clock.now()));
    }

    /// Returns the position that a function can have in place of the wanted one. Makes the stamps that it has left behind mean
    /// nothing, if it becomes light again or goes off.
    fn prepare_switch(
        &mut self,
        probe: ProbeId,
        wanted: SwitchPosition,
        can_be_light: bool,
        clock: &Clock,
    ) -> SwitchPosition {
        let position = if wanted == SwitchPosition::Light && !can_be_light { SwitchPosition::Exact } else { wanted };
        let has_old_stamps = match position {
            SwitchPosition::Light => self.light_probes.insert(probe) && self.probes.add_light(probe),
            _ => {
                self.light_probes.remove(&probe);
                position == SwitchPosition::Off && self.probes.was_light(probe)
            }
        };
        if has_old_stamps {
            crate::shm::light::set_since(&self.shared, probe, self.ticks.advance(clock));
        }
        position
    }

    pub fn take_ticks_from(&self, ticker: &Ticker) {
        if self.shared.layout.has_light() {
            ticker.add(&self.ticks);
        }
    }

    pub fn tick(&self, clock: &Clock) {
        if !self.light_probes.is_empty() {
            self.ticks.advance(clock);
        }
    }

    /// Switches every probe off for good, and lets no thread wait at a gate, where it would keep the stubs in use.
    pub fn shut_down(&mut self) {
        self.switchboard.shut_down();
        crate::shm::gates::write_heartbeat(&self.shared, Ticks::default());
    }

    /// Allocates the histogram blocks that the probes will take next. A page that the recorder has allocated is charged
    /// to the recorder, and is quicker for a probe to touch.
    pub fn allocate_ahead(&mut self) {
        let (used, layout) = (histograms::used_bytes(&self.shared), self.shared.layout);
        let end = (2 * used).min(used + 2 * BLOCKS_AHEAD).min(layout.block_bytes);
        if (used + used / 2).min(used + BLOCKS_AHEAD) > self.allocated_blocks && end > self.allocated_blocks {
            let (start, blocks) = (std::mem::replace(&mut self.allocated_blocks, end), layout.blocks() as u64);
            self.shared.allocate(blocks + u64::from(start)..blocks + u64::from(end)).or_log("allocate histograms");
        }
    }

    pub fn decoder<'a>(&'a mut self, clock: &'a Clock) -> ImageDecoder<'a> {
        self.readers(clock).0
    }

    fn readers<'a>(&'a mut self, clock: &'a Clock) -> (ImageDecoder<'a>, &'a mut RingConsumer) {
        let timebase = self.timebase();
        let Self { shared, probes: slots, fork_group, lanes, rings, .. } = self;
        (ImageDecoder { shared, clock, timebase, probes: slots, fork_group, lanes: lanes.as_mut() }, rings)
    }

    /// Moves one batch of records from the rings to the recording, and returns how many there were.
    pub fn drain(&mut self, clock: &Clock, registry: &BinaryRegistry, sink: &mut RecordingSink) -> u64 {
        let (mut decoder, rings) = self.readers(clock);
        rings.drain(&mut decoder, registry, sink, false)
    }

    /// The calls that went over their functions' limits since the last time.
    pub fn take_alarms(&mut self, clock: &Clock) -> Vec<Call> {
        let (mut decoder, rings) = self.readers(clock);
        rings.take_alarms(&mut decoder)
    }

    /// For a flight recorder: the events of custom probes that the rings hold from `since` on.
    pub fn recent_messages(&mut self, clock: &Clock, registry: &BinaryRegistry, since: Nanos) -> Vec<Event> {
        if !self.custom.has_actions() {
            return Vec::new();
        }
        let (mut decoder, rings) = self.readers(clock);
        rings.messages().recent(&mut decoder, registry, since)
    }

    /// Records the open calls of the threads that have ended, counts them in `finished`, and frees their shadow stacks.
    /// Returns the processes that a flight recorder has thereby seen to crash.
    pub fn reap_threads(
        &mut self,
        clock: &Clock,
        registry: &BinaryRegistry,
        sink: &mut RecordingSink,
        finished: &mut StatsByFunction,
    ) -> Vec<Crash> {
        self.lanes.iter().for_each(|lanes| lanes.find_threads(&mut self.fork_group));
        let stacks = reaper::stacks_by_owner(&self.shared, &self.fork_group);
        self.first_pages = stacks.values().flatten().copied().filter(|page| page.is_first(&self.shared)).collect();
        let min_duration = clock.nanos(self.min_duration);
        let (decoder, rings) = self.readers(clock);
        Reaper { decoder, rings, registry, sink, finished, min_duration, is_closing: false }.run(stacks)
    }

    /// Takes all that the rings and the shadow stacks still hold, and adds the image's histograms to `finished`. `report`
    /// gets the last new calls.
    pub fn close(
        &mut self,
        clock: &Clock,
        registry: &BinaryRegistry,
        sink: &mut RecordingSink,
        finished: &mut StatsByFunction,
        report: impl FnMut(FunctionId, NewCalls),
    ) {
        let min_duration = clock.nanos(self.min_duration);
        let (mut decoder, rings) = self.readers(clock);
        rings.drain_fully(&mut decoder, registry, sink, true);
        let stacks = reaper::stacks_by_owner(decoder.shared, decoder.fork_group);
        Reaper { decoder, rings, registry, sink, finished, min_duration, is_closing: true }.run(stacks);
        self.probes.take_new_calls(&self.shared, clock, report);
        self.probes.add_histograms(&self.shared, clock, finished, |_| true);
    }

    /// Adds the ended and the open calls of the wanted functions to `stats`.
    pub fn add_stats(&self, clock: &Clock, stats: &mut StatsByFunction, is_wanted: impl Fn(FunctionId) -> bool) {
        self.probes.add_histograms(&self.shared, clock, stats, &is_wanted);
        let open_calls = |page| self.probes.open_calls(&self.shared, clock, self.timebase(), page);
        let of_goroutines = goroutines::open_calls(&self.shared).into_iter();
        let of_goroutines =
            of_goroutines.filter_map(|(_, call)| self.probes.running_call(clock, self.timebase(), call));
        let open = stacks::taken_pages(&self.shared).into_iter().flat_map(open_calls).chain(of_goroutines);
        open.filter(|call| is_wanted(call.function)).for_each(|call| stats.entry(call.function).or_default().open += 1);
    }

    /// Since when no process has been seen to have the shared memory, as of the last [`Self::update_extinction`].
    pub fn extinct_since(&self) -> Option<Nanos> {
        self.extinct_since
    }

    pub fn update_extinction(&mut self) {
        self.extinct_since = self.fork_group.is_extinct().then(|| self.extinct_since.unwrap_or_else(Nanos::now));
    }

    pub fn lost_wait_records(&self) -> u64 {
        self.wait_records.lost(&self.shared)
    }

    pub fn lost_calls(&self) -> u64 {
        self.rings.lost_calls(&self.shared)
    }

    pub fn lost_hits(&self) -> u64 {
        self.rings.lost_messages(&self.shared)
    }
}
