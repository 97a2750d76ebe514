//! Finds an image's threads that have ended, records the calls that they left open, and detects crashes.
//!
//! A process that ends properly leaves a call of `_exit` or `execve` open on one of its threads. A flight recorder
//! takes a process that ends without one to have crashed.

use std::collections::{BTreeMap, HashMap};

use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallEnd};
use slowcall_instrument::plan::Role;

use super::decoder::ImageDecoder;
use super::fork_group::{Crash, EndedThread, ForkGroup};
use super::probe_table::{RunningCall, StatsByFunction};
use super::ring_consumer::RingConsumer;
use crate::binaries::registry::BinaryRegistry;
use crate::output::sink::RecordingSink;
use crate::shm::stacks::{self, NamespacedThread, StackPage};
use crate::shm::{SharedMemory, goroutines};

/// The pages of each thread's shadow stack.
type ShadowStacks = BTreeMap<NamespacedThread, Vec<StackPage>>;

/// Has an entry for each thread that is known or has a shadow stack.
pub(super) fn stacks_by_owner(shared: &SharedMemory, fork_group: &ForkGroup) -> ShadowStacks {
    let mut stacks: ShadowStacks = fork_group.owners().map(|owner| (owner, Vec::new())).collect();
    stacks::taken_pages(shared).into_iter().for_each(|page| stacks.entry(page.owner).or_default().push(page));
    stacks
}

/// One pass over an image's threads.
pub(super) struct Reaper<'a> {
    pub decoder: ImageDecoder<'a>,
    pub rings: &'a mut RingConsumer,
    pub registry: &'a BinaryRegistry,
    pub sink: &'a mut RecordingSink,
    /// Where the open calls are counted.
    pub finished: &'a mut StatsByFunction,
    pub min_duration: Nanos,
    /// Whether the image is being closed. Every thread then counts as ended, though it may still use its shadow stack.
    pub is_closing: bool,
}

impl Reaper<'_> {
    /// Returns the processes that have crashed.
    pub fn run(mut self, mut stacks: ShadowStacks) -> Vec<Crash> {
        stacks.retain(|&owner, _| {
            self.decoder.fork_group.identify(owner);
            self.is_closing || !self.decoder.fork_group.poll_thread(owner)
        });
        if stacks.is_empty() {
            self.record_thread_names();
            return Vec::new();
        }
        self.rings.drain_fully(&mut self.decoder, self.registry, self.sink, self.is_closing);
        // A thread that has only just ended may have taken more pages since `stacks` was read.
        stacks.values_mut().for_each(Vec::clear);
        for page in stacks::taken_pages(self.decoder.shared) {
            stacks.entry(page.owner).and_modify(|pages| pages.push(page));
        }
        let is_flight = self.decoder.shared.layout.is_flight;
        if is_flight {
            self.extend_lifetimes(&stacks);
        }
        let mut last_seen_by_pid: BTreeMap<u32, Nanos> = BTreeMap::new();
        for (owner, pages) in stacks {
            let Some(thread) = self.decoder.fork_group.reap(owner) else { continue };
            let until = self.record_open_calls(thread, &pages);
            last_seen_by_pid.entry(thread.id.pid).and_modify(|seen| *seen = until.max(*seen)).or_insert(until);
            if !self.is_closing {
                pages.into_iter().for_each(|page| page.free(self.decoder.shared));
            }
        }
        self.record_thread_names();
        let detects_crashes = is_flight && self.decoder.probes.has_exit_probe() && !self.is_closing;
        last_seen_by_pid.retain(|&pid, _| detects_crashes && self.decoder.fork_group.has_crashed(pid));
        self.decoder.fork_group.forget_finished_exits();
        last_seen_by_pid.into_iter().map(|(pid, last_seen)| Crash { pid, last_seen, signal: None }).collect()
    }

    fn record_thread_names(&mut self) {
        self.sink.context().threads.extend(self.decoder.fork_group.take_new_names());
        self.sink.context().threads.extend(self.decoder.lanes.iter_mut().flat_map(|lanes| lanes.take_new_names()));
    }

    /// A flight recorder doesn't drain the rings, so it looks there for the last calls of the ended threads. The calls
    /// that a thread left open ran at least until its last call ended.
    fn extend_lifetimes(&mut self, ended: &ShadowStacks) {
        let has_open_call =
            |pages: &[StackPage]| pages.iter().any(|&page| self.decoder.open_calls(page).next().is_some());
        let unfinished = ended.iter().filter(|(_, pages)| has_open_call(pages));
        let Some(since) = unfinished.filter_map(|(&owner, _)| self.decoder.fork_group.last_seen(owner)).min() else {
            return;
        };
        let mut calls = Vec::new();
        self.decoder.add_recent_calls(since, &mut calls);
        calls.sort_by_key(Call::ended);
        let last_ends: HashMap<_, _> = calls.iter().map(|call| (call.thread, call.ended())).collect();
        self.decoder.fork_group.mark_all_alive(&last_ends);
    }

    /// Returns the time until which the thread is known to have lived.
    fn record_open_calls(&mut self, thread: EndedThread, pages: &[StackPage]) -> Nanos {
        let of_pages = pages.iter().flat_map(|&page| self.decoder.open_calls(page));
        let mut open = Vec::from_iter(of_pages.map(|call| (thread.id, call)));
        open.reverse();
        // The main thread of a Go program lasts as long as its goroutines do.
        if self.decoder.lanes.is_some() && thread.id.pid == thread.id.tid {
            open = self.decoder.open_calls_of_goroutines();
            if !self.is_closing {
                goroutines::clear(self.decoder.shared);
            }
        }
        let until = open.iter().map(|(_, call)| call.start).fold(thread.last_seen, Nanos::max);
        for (owner, RunningCall { function, start, depth }) in open {
            let role = self.registry.locate(function).and_then(|(binary, index)| binary.functions[index].role);
            if role.is_some_and(Role::ends_program) {
                self.decoder.fork_group.mark_exiting(thread.id.pid);
            }
            self.finished.entry(function).or_default().open += 1;
            let duration = until - start;
            if self.decoder.shared.layout.is_flight || duration >= self.min_duration {
                self.sink
                    .push(self.registry, &Call { thread: owner, function, start, duration, depth, end: CallEnd::Open });
            }
        }
        let captures = pages.iter().flat_map(|&page| self.decoder.open_captures(self.registry, thread.id, page, until));
        captures.for_each(|event| self.sink.push_event(self.registry, event));
        until
    }
}
