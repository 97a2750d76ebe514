//! Puts the kept calls in the order in which they began, and nests them, in memory that doesn't grow with their number.
//!
//! Calls are written as they end, so a caller comes after its callees, perhaps hours after. A first pass collects the
//! few calls that come more than `MAX_LAG` chunks too late. With those *late* calls in hand, every later pass can sort
//! the rest within a window of a few chunks.
//!
//! ```text
//! chunk      0        1        2        3        4
//! calls    [a b c]  [e f]    [g d]    [h i]    [j main]      in the order in which they ended
//!                               |                 `- began before c, and chunk 0 was emitted by now: late
//!                               `- began before e, but chunk 1 is still held: sorted into place
//! ```

use std::ops::ControlFlow;

use foldhash::HashMap;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, Recording, ThreadId, Timeline};

use super::call_sort::{self, SortedRuns, order};
use super::intervals::{EMPTY_HULL, HasInterval, IntervalIndex, ThreadLifetimes};

/// How many chunks a call may be late by, and still be sorted into place.
const MAX_LAG: usize = 2;
/// How many chunks are decoded at once.
const PARALLEL_CHUNKS: usize = 4;
/// After this many calls, the stacks of the threads that have no open call are freed.
const PRUNE_EVERY: u64 = 1 << 20;

/// Visits each call once as it begins and once as it ends. A thread's calls nest properly.
pub trait CallVisitor {
    /// What the visitor keeps for a call while it is open.
    type State;

    /// `callers` are the thread's open calls, the outermost first.
    fn enter(&mut self, call: &Call, callers: &mut [(Call, Self::State)]) -> ControlFlow<(), Self::State>;

    fn leave(&mut self, _call: &Call, _open: Self::State, _callers: &mut [(Call, Self::State)]) {}
}

/// A chunk of calls.
#[derive(Clone, Copy)]
pub(crate) struct CallChunk {
    /// The chunk's number in the recording's [`Timeline`].
    pub number: usize,
    /// The time that its calls span, without the late ones.
    pub time: Interval,
    /// Whether the `inspect` function of [`CallIndex::build`] marked it.
    is_marked: bool,
}

pub struct CallIndex<'a> {
    recording: &'a Recording,
    timeline: &'a Timeline,
    /// For each chunk, the latest start of a call in that chunk or an earlier one.
    latest_starts: Vec<Option<Nanos>>,
    /// The calls that began no later than calls which a walk has emitted by the time it reads their chunk.
    late: Vec<Call>,
    chunks: Vec<CallChunk>,
    /// Indices into `chunks`.
    chunks_by_time: IntervalIndex<usize>,
    /// Indices into `late`.
    late_by_time: IntervalIndex<usize>,
}

/// Whether `call` lies within `caller`, given that it began no earlier and on the same thread. A thread reads the clock
/// itself, so its calls nest exactly, even around signals.
pub(crate) fn contains(caller: &Call, call: &Call) -> bool {
    call.ended() <= caller.ended()
        && (caller.depth < call.depth || (caller.start < call.start && call.ended() < caller.ended()))
}

impl<'a> CallIndex<'a> {
    pub fn new(recording: &'a Recording, timeline: &'a Timeline) -> Self {
        Self::build(recording, timeline, |_| true).0
    }

    /// Makes the first pass, which also finds the threads' lifetimes. `inspect` gets each chunk's calls as they were
    /// written, and returns whether to mark the chunk for [`Self::walk_marked`].
    pub(crate) fn build(
        recording: &'a Recording,
        timeline: &'a Timeline,
        mut inspect: impl FnMut(&[Call]) -> bool,
    ) -> (Self, ThreadLifetimes) {
        let mut index = Self {
            recording,
            timeline,
            latest_starts: Vec::new(),
            late: Vec::new(),
            chunks: Vec::new(),
            chunks_by_time: IntervalIndex::new([]),
            late_by_time: IntervalIndex::new([]),
        };
        let mut lifetimes = ThreadLifetimes::default();
        decode_all(
            0..timeline.call_chunks(),
            |chunk, calls| recording.read_calls(timeline, chunk, calls),
            |calls| {
                let (number, latest) = (index.chunks.len(), calls.iter().map(|call| call.start).max());
                let emitted = index.emitted_before(number);
                index.latest_starts.push(latest.max(index.latest_starts.last().copied().flatten()));
                let mut chunk = CallChunk { number, time: EMPTY_HULL, is_marked: inspect(calls) };
                for run in calls.chunk_by(|a, b| a.thread == b.thread) {
                    let mut time = EMPTY_HULL;
                    for call in run {
                        if Some(call.start) <= emitted {
                            index.late.push(*call);
                        } else {
                            time = time.hull(call.interval());
                        }
                    }
                    lifetimes.widen(run[0].thread, time);
                    chunk.time = chunk.time.hull(time);
                }
                index.chunks.push(chunk);
            },
        );
        index.late.sort_by_key(order);
        index.late.iter().for_each(|call| lifetimes.widen(call.thread, call.interval()));
        index.chunks_by_time = IntervalIndex::new(index.chunks.iter().map(|chunk| (chunk.time, chunk.number)));
        index.late_by_time = IntervalIndex::new(index.late.iter().map(Call::interval).zip(0..));
        (index, lifetimes)
    }

    /// The chunks that touch this time, in the order in which they were written.
    pub(crate) fn chunks_in(&self, time: Interval) -> Vec<CallChunk> {
        let mut chunks: Vec<_> = self.chunks_by_time.touching(time).map(|&(_, number)| self.chunks[number]).collect();
        chunks.sort_by_key(|chunk| chunk.number);
        chunks
    }

    /// The late calls that touch this time.
    pub(crate) fn late_in(&self, time: Interval) -> impl Iterator<Item = &Call> {
        self.late_by_time.touching(time).map(|&(_, index)| &self.late[index])
    }

    /// Visits a chunk's calls, without the late ones, in the order in which they were written.
    pub(crate) fn scan(&self, CallChunk { number: chunk, .. }: CallChunk, mut visit: impl FnMut(&Call)) {
        let emitted = self.emitted_before(chunk);
        let filter = |call: &Call| {
            if Some(call.start) > emitted {
                visit(call);
            }
            false
        };
        self.recording.read_wanted_calls(self.timeline, chunk, filter, &mut Vec::new());
    }

    /// Appends the calls of these chunks that aren't late and that pass a filter. `make_filter` is called for each
    /// chunk, so that a filter can have state.
    pub(crate) fn collect<F: FnMut(&Call) -> bool>(
        &self,
        chunks: impl IntoIterator<Item = CallChunk>,
        make_filter: impl Fn() -> F + Sync,
        into: &mut Vec<Call>,
    ) {
        let decode = |chunk, calls: &mut Vec<Call>| {
            self.recording.read_wanted_calls(self.timeline, chunk, self.without_late(chunk, make_filter()), calls);
        };
        decode_all(chunks.into_iter().map(|chunk| chunk.number), decode, |calls| into.append(calls));
    }

    /// Visits the wanted calls in the order in which they were written, which is roughly that of their ends.
    pub(crate) fn for_each_as_written(&self, is_wanted: impl Fn(&Call) -> bool + Sync, mut visit: impl FnMut(&Call)) {
        let decode =
            |chunk, calls: &mut Vec<Call>| self.recording.read_wanted_calls(self.timeline, chunk, &is_wanted, calls);
        decode_all(0..self.chunks.len(), decode, |calls| calls.iter().for_each(&mut visit));
    }

    /// The wanted calls among those that lie in the chunks around this time, and among the late ones that touch it.
    pub(crate) fn calls_near(&self, time: Interval, is_wanted: impl Fn(&Call) -> bool + Sync) -> Vec<Call> {
        let mut calls = self.late_in(time).copied().filter(&is_wanted).collect();
        self.collect(self.chunks_in(time), || &is_wanted, &mut calls);
        calls
    }

    /// Narrows a filter to the chunk's calls that aren't late.
    fn without_late<F: FnMut(&Call) -> bool>(&self, chunk: usize, mut filter: F) -> impl FnMut(&Call) -> bool + use<F> {
        let emitted = self.emitted_before(chunk);
        move |call| filter(call) && Some(call.start) > emitted
    }

    /// A walk has emitted the calls that began by this time before it reads `chunk`.
    fn emitted_before(&self, chunk: usize) -> Option<Nanos> {
        self.latest_starts[chunk.checked_sub(MAX_LAG + 1)?]
    }

    /// Visits the calls for which `wanted` holds, nested as if there were no others.
    pub fn walk(&self, wanted: impl Fn(&Call) -> bool + Sync, visitor: &mut impl CallVisitor) {
        self.walk_chunks(|_| true, wanted, visitor);
    }

    /// Like [`Self::walk`], but skips the chunks that were not marked. Late calls are visited all the same.
    pub(crate) fn walk_marked(&self, wanted: impl Fn(&Call) -> bool + Sync, visitor: &mut impl CallVisitor) {
        self.walk_chunks(|chunk| chunk.is_marked, wanted, visitor);
    }

    /// Visits this call and the calls within it.
    pub(crate) fn walk_under(&self, head: &Call, visitor: &mut impl CallVisitor) {
        let is_under = |call: &Call| call.thread == head.thread && call.start >= head.start && contains(head, call);
        let is_near = |chunk: &CallChunk| chunk.time.touches(head.interval());
        self.walk_chunks(is_near, |call| call == head || is_under(call), visitor);
    }

    fn walk_chunks(
        &self,
        is_needed: impl Fn(&CallChunk) -> bool,
        wanted: impl Fn(&Call) -> bool + Sync,
        visitor: &mut impl CallVisitor,
    ) {
        let mut stacks = OpenCalls::new();
        let late = Vec::from_iter(self.late.iter().copied().filter(&wanted));
        let (mut runs, mut chunk) = (SortedRuns::new(late), 0);
        let needed = self.chunks.iter().map(|chunk| is_needed(chunk).then_some(chunk.number));
        let decode = |chunk, calls: &mut Vec<Call>| {
            self.recording.read_wanted_calls(self.timeline, chunk, self.without_late(chunk, &wanted), calls);
            call_sort::sort(calls);
        };
        let walked = decode_ahead(needed, decode, |calls| {
            runs.add(calls);
            chunk += 1;
            let until = if chunk == self.chunks.len() { Some(Nanos(u64::MAX)) } else { self.emitted_before(chunk) };
            until.map_or(ControlFlow::Continue(()), |until| runs.merge(until, |call| stacks.enter(*call, visitor)))
        });
        if walked.is_continue() {
            stacks.close_before(None, visitor);
        }
    }
}

/// Visits each chunk's calls in turn, while other threads decode the next few chunks. A chunk that is None is not
/// decoded, and is visited as if it had no calls.
fn decode_ahead(
    chunks: impl Iterator<Item = Option<usize>>,
    decode: impl Fn(usize, &mut Vec<Call>) + Sync,
    mut visit: impl FnMut(&mut Vec<Call>) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let [mut decoded, mut buffers]: [[Vec<Call>; PARALLEL_CHUNKS]; 2] = Default::default();
    let mut count = 0;
    Vec::from_iter(chunks).chunks(PARALLEL_CHUNKS).chain([&[][..]]).try_for_each(|group| {
        let flow = rayon::in_place_scope(|scope| {
            for (buffer, &chunk) in buffers.iter_mut().zip(group) {
                let decode = &decode;
                buffer.clear();
                if let Some(chunk) = chunk {
                    scope.spawn(move |_| decode(chunk, buffer));
                }
            }
            decoded[..count].iter_mut().try_for_each(&mut visit)
        });
        std::mem::swap(&mut decoded, &mut buffers);
        count = group.len();
        flow
    })
}

/// [`decode_ahead`] for a visitor that takes every chunk and never stops early.
fn decode_all(
    chunks: impl Iterator<Item = usize>,
    decode: impl Fn(usize, &mut Vec<Call>) + Sync,
    mut visit: impl FnMut(&mut Vec<Call>),
) {
    let flow = decode_ahead(chunks.map(Some), decode, |calls| {
        visit(calls);
        ControlFlow::Continue(())
    });
    debug_assert!(flow.is_continue());
}

/// Each thread's stack of open calls, with the visitor's state for each call.
struct OpenCalls<State> {
    by_thread: HashMap<ThreadId, Vec<(Call, State)>>,
    /// The thread of the last call, which is mostly that of the next one too. Its stack is taken out of `by_thread`.
    current_thread: ThreadId,
    current_stack: Vec<(Call, State)>,
    /// How many calls have been entered.
    entered: u64,
}

impl<State> OpenCalls<State> {
    fn new() -> Self {
        Self {
            by_thread: HashMap::default(),
            current_thread: ThreadId::default(),
            current_stack: Vec::new(),
            entered: 0,
        }
    }
    fn enter(&mut self, call: Call, visitor: &mut impl CallVisitor<State = State>) -> ControlFlow<()> {
        self.entered += 1;
        if self.entered.is_multiple_of(PRUNE_EVERY) {
            self.close_before(Some(call.start), visitor);
        }
        if self.current_thread != call.thread {
            self.switch_to(call.thread);
        }
        let stack = &mut self.current_stack;
        close_while(stack, |caller| !contains(caller, &call), visitor);
        let state = visitor.enter(&call, stack)?;
        stack.push((call, state));
        ControlFlow::Continue(())
    }

    fn switch_to(&mut self, thread: ThreadId) {
        let next = std::mem::take(self.by_thread.entry(thread).or_default());
        let last = std::mem::replace(&mut self.current_thread, thread);
        let stack = std::mem::replace(&mut self.current_stack, next);
        if last != thread {
            self.by_thread.insert(last, stack);
        }
    }

    /// Leaves the calls that ended before `time`, or all calls if it is None.
    fn close_before(&mut self, time: Option<Nanos>, visitor: &mut impl CallVisitor<State = State>) {
        let mut stacks: Vec<_> =
            self.by_thread.iter_mut().chain([(&self.current_thread, &mut self.current_stack)]).collect();
        stacks.sort_by_key(|(thread, _)| **thread);
        for (_, stack) in stacks {
            close_while(stack, |call| time.is_none_or(|time| call.ended() < time), visitor);
        }
        self.by_thread.retain(|_, stack| !stack.is_empty());
    }
}

fn close_while<V: CallVisitor>(stack: &mut Vec<(Call, V::State)>, has_ended: impl Fn(&Call) -> bool, visitor: &mut V) {
    while let Some((call, state)) = stack.pop_if(|(call, _)| has_ended(call)) {
        visitor.leave(&call, state, stack);
    }
}
