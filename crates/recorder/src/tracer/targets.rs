//! The traced images, and the search for the processes that belong to them.

use std::collections::HashSet;
use std::sync::Arc;

use slowcall_format::FunctionId;
use slowcall_format::base::units::{Nanos, Ticks};

use crate::binaries::registry::BinaryRegistry;
use crate::clock::Clock;
use crate::image::{Image, ImageId};
use crate::install::SwitchPosition;
use crate::output::sink::RecordingSink;
use crate::process::Process;
use crate::shm::flight;
use crate::shm::stacks::{self, UntimedReason};
use crate::sys::procfs;

/// How long an image is kept after its last known process, for an orphan that has yet to run a probe.
const GRACE_PERIOD: Nanos = Nanos(300_000_000);
/// A larger ring counts as full at this many records, so that the event loop doesn't let a large backlog build up.
const MAX_FULL_RING: u64 = 1 << 17;

pub struct Targets {
    /// The oldest first.
    images: Vec<Image>,
    /// Whether the first process has ended or become another program since the last sweep.
    has_departures: bool,
    /// The processes that were there before any was patched, and so can't have been forked from a patched one.
    preexisting: HashSet<u32>,
}

impl Targets {
    pub(super) fn new() -> Self {
        Self { images: Vec::new(), has_departures: false, preexisting: procfs::processes().into_iter().collect() }
    }

    pub fn images(&self) -> &[Image] {
        &self.images
    }

    pub fn images_mut(&mut self) -> &mut [Image] {
        &mut self.images
    }

    /// None if the image has ended.
    pub fn image(&mut self, id: ImageId) -> Option<&mut Image> {
        self.images.iter_mut().find(|image| image.id == id)
    }

    pub(super) fn add(&mut self, image: Image) {
        self.images.push(image);
    }

    /// Drops an image whose first process could not be patched.
    pub fn discard(&mut self, id: ImageId) {
        self.images.retain(|image| image.id != id);
    }

    /// The image that a process had at `time`. The process may be a fork that no sweep has found yet.
    pub(super) fn image_at(&mut self, pid: u32, time: Nanos) -> Option<&mut Image> {
        let known = self.images.iter().rposition(|image| image.had_process(pid, time));
        let index = known.or_else(|| self.images.iter_mut().rposition(|image| image.fork_group.try_admitting(pid)))?;
        Some(&mut self.images[index])
    }

    /// The live processes of an image, after a search for new forks.
    pub fn members(&mut self, id: ImageId) -> Vec<Arc<Process>> {
        let Some(image) = self.image(id) else { return Vec::new() };
        image.fork_group.find_forks();
        image.fork_group.processes().into_iter().filter(|process| process.is_intact()).collect()
    }

    /// The members of all images, also those that have departed since the last sweep.
    pub(super) fn processes(&self) -> impl Iterator<Item = Arc<Process>> {
        self.images.iter().flat_map(|image| image.fork_group.processes())
    }

    pub fn live_processes(&self) -> Vec<Arc<Process>> {
        self.processes().filter(|process| process.is_intact()).collect()
    }

    pub fn is_tracing(&self, pid: u32) -> bool {
        self.images.iter().any(|image| image.fork_group.process(pid).is_some_and(|process| process.is_intact()))
    }

    pub(super) fn is_any_alive(&self) -> bool {
        self.images.iter().any(|image| image.fork_group.is_any_alive())
    }

    pub(super) fn thread_count(&self) -> usize {
        self.images.iter().map(|image| image.fork_group.thread_count()).sum()
    }

    /// The reasons for which the probes can't time some threads' calls.
    pub(super) fn untimed_threads(&self) -> impl Iterator<Item = UntimedReason> {
        self.images.iter().flat_map(|image| stacks::untimed_threads(&image.shared))
    }

    /// Whether an eBPF program in any image has asked for a snapshot since the last time.
    pub fn take_snapshot_request(&mut self) -> bool {
        self.images.iter_mut().fold(false, |is_asked, image| is_asked | image.custom.take_snapshot_request())
    }

    /// Returns how full the fullest image's rings were, as a share of one ring.
    pub(super) fn drain(&mut self, clock: &Clock, registry: &BinaryRegistry, sink: &mut RecordingSink) -> f64 {
        let mut fullest = 0.0f64;
        for image in &mut self.images {
            image.allocate_ahead();
            let taken = image.drain(clock, registry, sink);
            fullest = fullest.max(taken as f64 / image.shared.layout.ring_records.min(MAX_FULL_RING) as f64);
        }
        if let Some(image) = self.images.first_mut() {
            self.has_departures |= !image.fork_group.poll_liveness();
        }
        fullest
    }

    /// Sets the switches of these functions in every image.
    pub(super) fn switch(&mut self, changes: impl IntoIterator<Item = (FunctionId, SwitchPosition)>, clock: &Clock) {
        for (function, position) in changes {
            self.images.iter_mut().for_each(|image| image.switch(function, position, clock));
        }
    }

    /// Whether every image that has the function can make it light.
    pub(super) fn can_be_light(&self, function: FunctionId) -> bool {
        let can = |image: &Image| image.switchboard.can_be_light(image.probes.probe(function)?);
        self.images.iter().filter_map(can).all(|can| can)
    }

    /// Sets the duration above which a call of the function raises an alarm, in every image.
    pub(super) fn set_limit(&self, function: FunctionId, limit: Option<Ticks>) {
        for image in &self.images {
            if let Some(probe) = image.probes.probe(function) {
                flight::set_limit(&image.shared, probe, limit);
            }
        }
    }

    /// Whether a sweep should come before it is due: the first process has departed, or shadow stacks are running out.
    pub fn needs_sweep(&self) -> bool {
        self.has_departures || self.images.iter().any(|image| stacks::are_full(&image.shared))
    }

    /// Removes the members that have ended or become other programs.
    pub(super) fn take_departed(&mut self) -> Vec<Arc<Process>> {
        self.has_departures = false;
        self.images.iter_mut().flat_map(|image| image.fork_group.take_departed()).collect()
    }

    /// Removes the images that have had no process for the grace period.
    pub(super) fn take_extinct(&mut self) -> Vec<Image> {
        let is_newly_extinct = |image: &Image| image.fork_group.is_extinct() && image.extinct_since().is_none();
        if self.images.iter().any(is_newly_extinct) {
            self.find_orphans(is_newly_extinct);
        }
        self.images.iter_mut().for_each(Image::update_extinction);
        let is_over =
            |image: &mut Image| image.extinct_since().is_some_and(|since| Nanos::now() - since > GRACE_PERIOD);
        self.images.extract_if(.., is_over).collect()
    }

    pub(super) fn take_all(&mut self) -> Vec<Image> {
        std::mem::take(&mut self.images)
    }

    pub(super) fn prune_address_spaces(&mut self) {
        for Image { address_spaces, fork_group, .. } in &mut self.images {
            address_spaces.retain(|pid| fork_group.has_had(pid));
        }
    }

    /// Admits every process that has some image's memory.
    pub(super) fn find_all_forks(&mut self) {
        self.images.iter_mut().for_each(|image| image.fork_group.find_forks());
        self.find_orphans(|image| image.extinct_since().is_none());
    }

    /// Admits the forks of the chosen images that have run no probe yet, and whose parents have gone.
    fn find_orphans(&mut self, is_chosen: impl Fn(&Image) -> bool) {
        let mut seen = HashSet::new();
        // A daemon forks twice, and its second fork may come between the listing and the check of its first child.
        for _ in 0..2 {
            let all: HashSet<u32> = procfs::processes().into_iter().collect();
            self.preexisting.retain(|pid| all.contains(pid));
            let is_candidate = |pid: &u32| !self.preexisting.contains(pid) && seen.insert(*pid);
            let candidates: Vec<u32> = all.into_iter().filter(is_candidate).collect();
            for image in self.images.iter_mut().filter(|image| is_chosen(image)) {
                for &pid in &candidates {
                    image.fork_group.admit(pid);
                }
            }
        }
    }
}
