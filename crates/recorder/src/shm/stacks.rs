//! Reads the calls that are still open from the shadow stacks, and frees the pages of ended threads.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use slowcall_format::base::address::PAGE;
use slowcall_format::base::units::Ticks;
use slowcall_instrument::abi::layout::{
    PAGE_OWNERS, PROBE_MASK, ProbeId, TID_MASK, capture, frame, header, record, stack_page,
};

use super::SharedMemory;

/// A probe gives a page back if its thread finds no slot, which can leave a few free pages below a taken one.
const SEARCHED_BEYOND: u32 = 64;

/// A thread as the probes identify it: its process id in the upper half, and its thread id in the lower. Both ids are
/// those of the thread's own PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamespacedThread(pub u64);

impl NamespacedThread {
    pub fn new(pid: u32, tid: u32) -> Self {
        Self(u64::from(pid) << 32 | u64::from(tid))
    }

    pub fn tid(self) -> u32 {
        self.0 as u32 & TID_MASK
    }

    pub fn pid(self) -> u32 {
        (self.0 >> 32) as u32 & TID_MASK
    }

    /// Whether both ids are within the kernel's limit.
    pub(super) fn is_possible(self) -> bool {
        self == Self::new(self.pid(), self.tid())
    }
}

/// A page of a thread's shadow stack.
#[derive(Clone, Copy, Debug)]
pub struct StackPage {
    pub owner: NamespacedThread,
    number: u32,
}

/// A call that has begun and not ended.
#[derive(Clone, Copy, Debug)]
pub struct OpenCall {
    pub probe: ProbeId,
    pub start: Ticks,
    pub depth: u32,
    /// The offset of the call's frame from the start of the shadow stacks.
    pub(super) frame: u32,
}

impl OpenCall {
    /// The channel and the words of the arguments that were captured at the call's entry. None if the capture slot
    /// belongs to another call.
    pub fn captured(&self, shared: &SharedMemory) -> Option<(u32, Vec<u64>)> {
        let room = shared.layout.capture_size.checked_sub(capture::WORDS as u32)? / 8;
        let slot = shared.layout.capture_slot(self.frame);
        let is_current = || shared.word(slot + capture::START as u64).load(Acquire) == self.start.0;
        let field = |offset: i32| shared.half_word(slot + offset as u64).load(Acquire);
        let (channel, count) =
            is_current().then(|| (field(capture::CHANNEL) & PROBE_MASK, field(capture::COUNT).min(room)))?;
        let words =
            shared.words(slot + capture::WORDS as u64, count as usize).iter().map(|word| word.load(Acquire)).collect();
        is_current().then_some((channel, words))
    }
}

/// Probes take the lowest free page, so the search ends a little way beyond the highest that was ever taken.
pub fn taken_pages(shared: &SharedMemory) -> Vec<StackPage> {
    let (owners, mut pages) = (shared.words(PAGE_OWNERS as u64, shared.layout.stack_pages as usize), Vec::new());
    let mut highest = shared.highest_stack_page.load(Relaxed);
    for (owner, number) in owners.iter().zip(0..).skip(1) {
        match owner.load(Acquire) {
            0 if number > highest + SEARCHED_BEYOND => break,
            0 => {}
            owner => {
                highest = highest.max(number);
                pages.push(StackPage { owner: NamespacedThread(owner), number });
            }
        }
    }
    shared.highest_stack_page.fetch_max(highest, Relaxed);
    pages
}

/// Whether a probe has found no free page of shadow stack since a page was last freed.
pub fn are_full(shared: &SharedMemory) -> bool {
    shared.half_word(header::STACKS_FULL as u64).load(Relaxed) != 0
}

/// Why some threads' calls are counted and not timed, although the shadow stacks have room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UntimedReason {
    /// A thread has entered strict seccomp or set `PR_SET_TSC`, so reading the clock would kill it.
    Clockless,
    /// Threads share a thread control block, and a seccomp filter might forbid the `gettid` that tells them apart.
    Indistinct,
}

pub fn untimed_threads(shared: &SharedMemory) -> impl Iterator<Item = UntimedReason> {
    let flags = shared.half_word(header::CLOCKLESS as u64).load(Relaxed).to_le_bytes();
    let reasons = [(header::CLOCKLESS, UntimedReason::Clockless), (header::AMBIGUOUS_TID, UntimedReason::Indistinct)];
    reasons.into_iter().filter(move |(at, _)| flags[(at - header::CLOCKLESS) as usize] != 0).map(|(_, reason)| reason)
}

impl StackPage {
    fn offset(self, shared: &SharedMemory) -> u64 {
        shared.layout.stacks() as u64 + u64::from(self.number) * PAGE
    }

    /// The open calls on this page, the outermost first. If the thread is running, a call that begins or ends meanwhile
    /// may be left out.
    pub fn open_calls(self, shared: &SharedMemory) -> impl Iterator<Item = OpenCall> {
        self.frames(shared).flatten()
    }

    /// The open calls below this page's first empty frame. Those are all its calls, unless a probe was interrupted.
    pub fn lowest_calls(self, shared: &SharedMemory) -> impl Iterator<Item = OpenCall> {
        self.frames(shared).map_while(|call| call)
    }

    /// Given a thread's first page, returns its calls, and then those of the thread's two innermost pages that are in
    /// use. The pages in between, of which a deep recursion has thousands, are left out.
    pub fn outer_and_inner_calls(self, shared: &SharedMemory) -> impl Iterator<Item = OpenCall> {
        let later = std::iter::successors(self.next_in_use(shared), |page| page.next_in_use(shared));
        let innermost =
            later.take(shared.layout.stack_pages as usize).fold([None; 2], |[_, last], page| [last, Some(page)]);
        std::iter::once(self).chain(innermost.into_iter().flatten()).flat_map(|page| page.lowest_calls(shared))
    }

    /// The thread's next page, if it has one with an open call on it.
    fn next_in_use(self, shared: &SharedMemory) -> Option<Self> {
        let link = shared.half_word(self.offset(shared) + stack_page::NEXT as u64).load(Acquire);
        let number = Some(link / PAGE as u32).filter(|number| (1..shared.layout.stack_pages).contains(number))?;
        let next = Self {
            owner: NamespacedThread(shared.word(PAGE_OWNERS as u64 + 8 * u64::from(number)).load(Acquire)),
            number,
        };
        (next.owner == self.owner && next.lowest_calls(shared).next().is_some()).then_some(next)
    }

    /// Whether this page is the bottom of its thread's shadow stack.
    pub fn is_first(self, shared: &SharedMemory) -> bool {
        shared.half_word(self.offset(shared) + stack_page::DEPTH as u64).load(Relaxed) == 0
    }

    /// The call in each frame of this page, or None for a frame that is empty or is changing.
    fn frames(self, shared: &SharedMemory) -> impl Iterator<Item = Option<OpenCall>> {
        let page = self.offset(shared);
        let below = shared.half_word(page + stack_page::DEPTH as u64).load(Relaxed);
        // A resumed frame's call has been recorded already, and a sampled one has been counted.
        let tag = move |slot: u32| shared.half_word(page + u64::from(slot) * frame::SIZE as u64 + frame::TAG as u64);
        (1..=stack_page::FRAMES)
            .filter(move |&slot| tag(slot).load(Relaxed) & (frame::RESUMED | frame::SAMPLED) == 0)
            .map(move |slot| {
                let at = page + u64::from(slot) * frame::SIZE as u64;
                let field = |offset: i32| shared.word(at + offset as u64).load(Acquire);
                // The thread may pop and push this frame meanwhile, so it counts only if it reads the same twice.
                let start = (field(frame::SP) != 0).then(|| field(frame::START))?;
                let (sp, tag) = (field(frame::SP), field(frame::TAG));
                let (sp_after, start_after) = (field(frame::SP), field(frame::START));
                (sp != 0 && (sp, start) == (sp_after, start_after)).then_some(OpenCall {
                    probe: ProbeId(tag as u32 & PROBE_MASK),
                    start: Ticks(start),
                    depth: below.wrapping_add(slot) & record::DEPTH_MASK,
                    frame: self.number * PAGE as u32 + slot * frame::SIZE as u32,
                })
            })
    }

    /// Clears the page and makes it available again. Its thread must have ended.
    pub fn free(self, shared: &SharedMemory) {
        shared.words(self.offset(shared), PAGE as usize / 8).iter().for_each(|word| word.store(0, Relaxed));
        shared.word(PAGE_OWNERS as u64 + 8 * u64::from(self.number)).store(0, Release);
        shared.half_word(header::STACKS_FULL as u64).store(0, Release);
    }
}
