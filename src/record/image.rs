//! One patched program image: its shared memory, and what the numbers in there stand for.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::clock::Clock;
use super::custom::Collector;
use super::family::{Death, Family};
use super::library::{Binary, Library};
use super::sink::Sink;
use super::space::Space;
use crate::base::units::{Nanos, Ticks};
use crate::base::wait::Wait;
use crate::format::{Call, End, FunctionId, Tally, ThreadId};
use crate::patch::Role;
use crate::resident::Resident;
use crate::shm::layout::{ProbeId, record};
use crate::shm::stacks::{self, Owner, Page};
use crate::shm::{Shared, flight, gates, histograms, notes, rings};
use crate::x86_64::probe::Settings;

/// The most records to take before the recorder sees to its other duties.
const ROUND: u64 = 1 << 16;

const TYPICAL_CALLS: u64 = 20;

pub type Tallies = BTreeMap<FunctionId, Tally>;

/// What is known of one probe id.
pub(super) struct Slot {
    pub function: FunctionId,
    pub wait: Option<Wait>,
    /// A call that was open when its exits were restored ends at a time that means nothing.
    pub retired_at: Ticks,
    /// Of the calls that were drained, by the probes' clock and by the recording's.
    pub longest: (Ticks, Nanos),
    /// When the governor last looked.
    calls: u64,
    total: Ticks,
}

impl Slot {
    /// None until it has had enough calls.
    pub fn mean(&self) -> Option<Ticks> {
        (self.calls >= TYPICAL_CALLS).then(|| Ticks(self.total.0 / self.calls))
    }
}

pub struct Image {
    pub resident: Resident,
    pub shared: Shared,
    pub settings: Settings,
    pub family: Family,
    pub custom: Collector,
    reader: rings::Reader,
    pub(super) alarms: flight::Alarms,
    pub(super) notes: notes::Reader,
    /// The first page of each thread's stack, as of the last sweep.
    pub(super) first_pages: Vec<Page>,
    /// Of the first process, which stands for its forks, and of those that have loaded libraries since.
    pub(super) spaces: (Space, HashMap<u32, Space>),
    pub(super) began_at: Nanos,
    pub(super) slots: Vec<Slot>,
    /// For each binary, by its first function: its first probe.
    first_probes: BTreeMap<FunctionId, ProbeId>,
    /// Whether a process that ends as it should can be told from one that doesn't.
    sees_exits: bool,
    pub began: Ticks,
    /// How far the probes' clock is ahead of ours, in a time namespace.
    pub clock_offset: u64,
    /// Records that can't be true, because a process has written over the shared memory.
    spoilt: u64,
    /// Since when no process has been seen to have the memory.
    pub extinct_since: Option<Nanos>,
}

pub(super) fn end_of(record: &rings::Record) -> Option<End> {
    match record.end {
        record::RETURN => Some(End::Return),
        record::TAIL => Some(End::Tail),
        record::UNWOUND => Some(End::Unwound),
        _ => None,
    }
}

impl Image {
    pub fn new(
        resident: Resident,
        shared: Shared,
        settings: Settings,
        family: Family,
        clock: &Clock,
        clock_offset: i64,
    ) -> Self {
        let image = Self {
            resident,
            custom: Collector::default(),
            reader: rings::Reader::new(&shared),
            shared,
            settings,
            family,
            slots: Vec::new(),
            alarms: flight::Alarms::default(),
            notes: notes::Reader::default(),
            first_pages: Vec::new(),
            spaces: Default::default(),
            began_at: Nanos::now(),
            first_probes: BTreeMap::new(),
            sees_exits: false,
            began: clock.now(),
            clock_offset: clock_offset as u64,
            spoilt: 0,
            extinct_since: None,
        };
        image.beat(clock);
        image
    }

    pub fn beat(&self, clock: &Clock) {
        gates::beat(&self.shared, Ticks(clock.now().0.wrapping_add(self.clock_offset)));
    }

    /// The probe id of the binary's first function; the others follow. None if they don't fit.
    pub fn enrol(&mut self, binary: &Binary) -> Option<ProbeId> {
        if binary.functions.is_empty() {
            return Some(ProbeId(0));
        }
        if !self.first_probes.contains_key(&binary.first)
            && self.slots.len() + binary.functions.len() <= self.shared.layout.probes as usize
        {
            self.sees_exits |= binary.functions.iter().any(|one| one.role == Some(Role::Exit) && one.plan.is_ok());
            self.first_probes.insert(binary.first, ProbeId(self.slots.len() as u32));
            self.slots.extend((0..binary.functions.len()).map(|index| Slot {
                function: binary.function_id(index),
                wait: binary.functions[index].wait,
                retired_at: Ticks(u64::MAX),
                longest: Default::default(),
                calls: 0,
                total: Ticks(0),
            }));
        }
        self.first_probes.get(&binary.first).copied()
    }

    pub fn function(&self, probe: ProbeId) -> Option<FunctionId> {
        self.slots.get(probe.0 as usize).map(|slot| slot.function)
    }

    pub fn probe(&self, function: FunctionId) -> Option<ProbeId> {
        let (first, first_probe) = self.first_probes.range(..=function).next_back()?;
        Some(ProbeId(first_probe.0 + (function.0 - first.0))).filter(|&probe| self.function(probe) == Some(function))
    }

    pub fn space(&mut self, pid: u32) -> &mut Space {
        self.spaces.1.get_mut(&pid).unwrap_or(&mut self.spaces.0)
    }

    /// None unless the thread has, or had, a stack.
    pub fn thread_of(&mut self, owner: Owner) -> Option<ThreadId> {
        let has_stack = || stacks::taken_pages(&self.shared).iter().any(|page| page.owner == owner);
        self.family.known_id(owner).or_else(|| has_stack().then(|| self.family.thread(owner).id))
    }

    /// A little later than any call that is read now can have ended.
    pub fn latest(&self, clock: &Clock) -> u64 {
        clock.now().0.saturating_add(clock.ticks(Nanos(1_000_000_000)).0)
    }

    /// Returns whether the image has any of these functions.
    pub fn retire(&mut self, functions: &HashSet<FunctionId>, now: Ticks) -> bool {
        let slots = self.slots.iter_mut().filter(|slot| functions.contains(&slot.function));
        slots.map(|slot| slot.retired_at = slot.retired_at.min(now)).count() > 0
    }

    /// Moves ended calls from the rings to the recording, and returns how many.
    pub fn drain(&mut self, clock: &Clock, library: &Library, sink: &mut Sink, is_last: bool) -> u64 {
        if self.shared.layout.is_flight {
            return 0;
        }
        let latest = self.latest(clock);
        let mut owners: Option<HashSet<Owner>> = None;
        let (mut last, mut words) = (None, Vec::new());
        let Self { shared, family, slots, spoilt, .. } = self;
        let note_seen = |family: &mut Family, last: Option<(Owner, ThreadId, Nanos)>| {
            if let Some((thread, ended)) =
                last.and_then(|(owner, _, ended)| Some((family.threads.get_mut(&owner)?, ended)))
            {
                thread.seen = thread.seen.max(ended);
            }
        };
        let taken = self.reader.drain(shared, ROUND, is_last, |record| {
            if record.is_word() {
                return words.push(record);
            }
            let start = record.start.0.wrapping_sub(self.clock_offset);
            let ended = start.saturating_add(record.duration.0);
            let (Some(end), Some(slot), true) =
                (end_of(&record), slots.get_mut(record.probe.0 as usize), self.began.0 <= start && ended <= latest)
            else {
                return *spoilt += 1;
            };
            if ended > slot.retired_at.0 {
                return;
            }
            let thread = match last {
                Some((owner, thread, _)) if owner == record.owner => thread,
                _ => {
                    note_seen(family, last);
                    let with_stacks = || stacks::taken_pages(shared).into_iter().map(|page| page.owner).collect();
                    match family.known_id(record.owner) {
                        Some(thread) => thread,
                        None if owners.get_or_insert_with(with_stacks).contains(&record.owner) => {
                            family.thread(record.owner).id
                        }
                        None => return *spoilt += 1,
                    }
                }
            };
            let (start, ended) = (clock.time(Ticks(start)), clock.time(Ticks(ended)));
            last = Some((record.owner, thread, ended));
            slot.longest = (slot.longest.0.max(record.duration), slot.longest.1.max(ended - start));
            sink.push(
                library,
                &Call { thread, function: slot.function, start, duration: ended - start, depth: record.depth, end },
            );
        });
        note_seen(family, last);
        self.read_messages(clock, library, &words, |event| sink.tell(library, event));
        taken
    }

    /// Takes all that the rings hold, unless the process fills them as fast.
    pub fn drain_fully(&mut self, clock: &Clock, library: &Library, sink: &mut Sink, is_last: bool) {
        let layout = self.shared.layout;
        for _ in 0..=layout.ring_records * u64::from(layout.ring_count()) / ROUND {
            if self.drain(clock, library, sink, is_last) < ROUND {
                break;
            }
        }
    }

    /// Finds the threads that have ended, or with `all` gives up on every thread. Their open calls
    /// are recorded and added to `finished`, and their stacks are freed. Returns the processes that
    /// a flight recorder has thereby seen to die.
    pub fn collect_threads(
        &mut self,
        clock: &Clock,
        library: &Library,
        sink: &mut Sink,
        finished: &mut Tallies,
        all: bool,
    ) -> Vec<Death> {
        let mut pages: BTreeMap<Owner, Vec<Page>> =
            self.family.threads.keys().map(|&owner| (owner, Vec::new())).collect();
        stacks::taken_pages(&self.shared).into_iter().for_each(|page| pages.entry(page.owner).or_default().push(page));
        self.first_pages = pages.values().flatten().copied().filter(|page| page.is_first(&self.shared)).collect();
        pages.retain(|&owner, _| {
            self.family.thread(owner);
            all || !self.family.look_at(owner)
        });
        if pages.is_empty() {
            sink.context().threads.append(&mut self.family.news);
            return Vec::new();
        }
        self.drain_fully(clock, library, sink, all);
        // A thread that has only just ended may have taken more pages since the first look.
        pages.values_mut().for_each(Vec::clear);
        for page in stacks::taken_pages(&self.shared) {
            pages.entry(page.owner).and_modify(|pages| pages.push(page));
        }
        let is_flight = self.shared.layout.is_flight;
        if is_flight {
            self.see_last_calls(clock, &pages);
        }
        let mut bereft: BTreeMap<u32, Nanos> = BTreeMap::new();
        for (owner, pages) in pages {
            let Some(thread) = self.family.bury(owner) else { continue };
            let open: Vec<_> = pages.iter().flat_map(|&page| self.open_calls(clock, page)).collect();
            let until = open.iter().map(|&(_, start, _)| start).fold(thread.seen, Nanos::max);
            bereft.entry(thread.id.pid).and_modify(|seen| *seen = until.max(*seen)).or_insert(until);
            for (function, start, depth) in open.into_iter().rev() {
                if library
                    .locate(function)
                    .is_some_and(|(binary, index)| binary.functions[index].role.is_some_and(Role::is_way_out))
                {
                    self.family.leaving.insert(thread.id.pid);
                }
                finished.entry(function).or_default().open += 1;
                if is_flight || until - start >= clock.nanos(self.settings.min_duration) {
                    sink.push(
                        library,
                        &Call { thread: thread.id, function, start, duration: until - start, depth, end: End::Open },
                    );
                }
            }
            let values = pages.iter().flat_map(|&page| self.open_values(clock, library, (thread.id, page), until));
            values.for_each(|event| sink.tell(library, event));
            if !all {
                pages.into_iter().for_each(|page| page.free(&self.shared));
            }
        }
        sink.context().threads.append(&mut self.family.news);
        let is_watched = is_flight && self.sees_exits && !all;
        bereft.retain(|&pid, _| is_watched && !self.family.leaving.contains(&pid) && self.family.has_ended(pid));
        let Family { leaving, threads, .. } = &mut self.family;
        leaving.retain(|&pid| threads.values().any(|thread| thread.id.pid == pid));
        bereft.into_iter().map(|(pid, last_seen)| Death { pid, last_seen, signal: None }).collect()
    }

    /// The function, the start and the depth of each.
    pub(super) fn open_calls(&self, clock: &Clock, page: Page) -> impl Iterator<Item = (FunctionId, Nanos, u32)> {
        page.open_calls(&self.shared).filter_map(move |call| {
            let slot = self.slots.get(call.probe.0 as usize).filter(|slot| slot.retired_at.0 == u64::MAX)?;
            let start = Ticks(call.start.0.wrapping_sub(self.clock_offset));
            (self.began..=clock.now()).contains(&start).then(|| (slot.function, clock.time(start), call.depth))
        })
    }

    /// Adds the calls that have ended.
    pub fn add_histograms(&self, clock: &Clock, tallies: &mut Tallies, is_wanted: impl Fn(FunctionId) -> bool) {
        for block in histograms::blocks(&self.shared) {
            if let Some(slot) = self.slots.get(block.probe.0 as usize).filter(|slot| is_wanted(slot.function)) {
                let tally = tallies.entry(slot.function).or_default();
                block.buckets().for_each(|(bucket, count)| tally.histogram.add(bucket, count));
                tally.total_ns += clock.nanos(block.total);
            }
        }
        for (slot, probe) in self.slots.iter().zip((0..).map(ProbeId)).filter(|(slot, _)| is_wanted(slot.function)) {
            let (longest, untimed) =
                (histograms::longest(&self.shared, probe), histograms::untimed(&self.shared, probe));
            if longest.0 > 0 || untimed > 0 {
                let tally = tallies.entry(slot.function).or_default();
                // Where the call itself is in the recording, the two must agree to the nanosecond.
                tally.max_ns =
                    tally.max_ns.max(if longest > slot.longest.0 { clock.nanos(longest) } else { slot.longest.1 });
                tally.untimed = tally.untimed.saturating_add(untimed);
            }
        }
    }

    pub fn add_open_calls(&self, clock: &Clock, tallies: &mut Tallies, is_wanted: impl Fn(FunctionId) -> bool) {
        let open = stacks::taken_pages(&self.shared).into_iter().flat_map(|page| self.open_calls(clock, page));
        for (function, ..) in open.filter(|&(function, ..)| is_wanted(function)) {
            tallies.entry(function).or_default().open += 1;
        }
    }

    /// Tells of each function's calls since the last time, and their total duration.
    pub fn new_calls(&mut self, mut tell: impl FnMut(FunctionId, u64, Ticks)) {
        let mut sums: HashMap<ProbeId, (u64, u64)> = HashMap::new();
        for block in histograms::blocks(&self.shared) {
            let sum = sums.entry(block.probe).or_default();
            *sum = (sum.0.wrapping_add(block.calls()), sum.1.wrapping_add(block.total.0));
        }
        for (probe, (calls, total)) in sums {
            let Some(slot) = self.slots.get_mut(probe.0 as usize).filter(|slot| calls > slot.calls) else { continue };
            tell(slot.function, calls - slot.calls, Ticks(total.saturating_sub(slot.total.0)));
            (slot.calls, slot.total) = (calls, Ticks(total));
        }
    }

    /// The functions that had been called when the governor last looked.
    pub fn called(&self) -> impl Iterator<Item = FunctionId> {
        self.slots.iter().filter(|slot| slot.calls > 0).map(|slot| slot.function)
    }

    pub fn lost_notes(&self) -> u64 {
        self.notes.lost(&self.shared)
    }

    pub fn lost_calls(&self) -> u64 {
        self.reader.lost(&self.shared).saturating_add(self.spoilt)
    }
}
