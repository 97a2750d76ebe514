//! Reads an interpreter's threads, their frames and the GIL.

use std::ops::Range;

use super::code::CodeObject;
use super::layout::{Entries, GC_STATS_SIZE, GilPlace, Layout, gil};
use crate::runtimes::memory::MemoryView;

/// A longer list is taken to be torn, and may be a circle.
const MAX_INTERPRETERS: usize = 256;
const MAX_THREADS: usize = 4096;
const MAX_FRAMES: usize = 4096;
/// From 3.14, a frame's pointer to its code has tags in these bits.
const TAG_BITS: u64 = 3;

/// An interpreter that has started in some process.
#[derive(Clone, Copy)]
pub struct LiveInterpreter {
    layout: Layout,
    runtime: u64,
    main: u64,
    gil: u64,
}

/// A frame as it is in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawFrame {
    pub address: u64,
    pub code: u64,
    pub instruction: u64,
    /// An address within the native frame of the evaluator that runs it.
    pub anchor: u64,
}

impl RawFrame {
    /// Whether the two are of one call, or else of calls of one function from the same depth.
    pub fn is_same_call(&self, other: &Self) -> bool {
        (self.address, self.code, self.anchor) == (other.address, other.code, other.anchor)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GilState {
    /// The address of the holder's thread state, and that thread's id in its own PID namespace.
    pub holder: u64,
    pub tid: u32,
}

/// The addresses in a linked list, from its first item on.
fn list(memory: &mut MemoryView<'_>, first: Option<u64>, next: u64, limit: usize) -> Vec<u64> {
    std::iter::successors(first, |&item| memory.word(item, next)).take_while(|&item| item != 0).take(limit).collect()
}

impl LiveInterpreter {
    /// `runtime` is the address of `_PyRuntime`. None until the interpreter has started.
    pub fn find(minor: u8, runtime: u64, memory: &mut MemoryView<'_>) -> Option<Self> {
        let layout = Layout::of(minor, runtime, memory)?;
        let mut found = Self { layout, runtime, main: 0, gil: 0 };
        found.main = *found.interpreters(memory).last()?;
        found.gil = match layout.gil {
            GilPlace::InRuntime(offset) => runtime.checked_add(offset)?,
            GilPlace::OfInterpreter(offset) => memory.word(found.main, offset)?,
        };
        memory.field::<u32>(found.gil, gil::LOCKED).filter(|&locked| locked <= 1).map(|_| found)
    }

    /// The newest is first, so the main one is last.
    fn interpreters(&self, memory: &mut MemoryView<'_>) -> Vec<u64> {
        let first = memory.word(self.runtime, self.layout.first_interpreter);
        list(memory, first, self.layout.next_interpreter, MAX_INTERPRETERS)
    }

    /// A thread that sleeps on a futex at one of these addresses waits for the GIL.
    pub fn gil_addresses(&self) -> Range<u64> {
        self.gil..self.gil.saturating_add(gil::SIZE)
    }

    /// None if nobody holds the GIL.
    pub fn gil(&self, memory: &mut MemoryView<'_>) -> Option<GilState> {
        memory.field::<u32>(self.gil, gil::LOCKED).filter(|&locked| locked == 1)?;
        let holder = memory.word(self.gil, gil::LAST_HOLDER)?;
        Some(GilState { holder, tid: self.tid(memory, holder)? })
    }

    /// Some bytes that stay the same during one collection, and differ in the next. None if the collector isn't running.
    pub fn collection(&self, memory: &mut MemoryView<'_>) -> Option<Vec<u8>> {
        memory.field::<u32>(self.main, self.layout.gc_collecting).filter(|&is_collecting| is_collecting == 1)?;
        memory.bytes(self.main, self.layout.gc_collecting.checked_sub(GC_STATS_SIZE)?, GC_STATS_SIZE as usize)
    }

    /// The id that the thread with this state has in its own PID namespace.
    pub fn tid(&self, memory: &mut MemoryView<'_>, state: u64) -> Option<u32> {
        memory.word(state, self.layout.native_thread_id)?.try_into().ok()
    }

    /// Each thread's id, with the address of its state. Of a thread that has one in several interpreters, the newest is last.
    pub fn threads(&self, memory: &mut MemoryView<'_>) -> Vec<(u32, u64)> {
        let mut states = Vec::new();
        for interpreter in self.interpreters(memory).into_iter().rev() {
            let first = memory.word(interpreter, self.layout.first_thread);
            states.extend(list(memory, first, self.layout.next_thread, MAX_THREADS - states.len()));
        }
        states.into_iter().filter_map(|state| Some((self.tid(memory, state)?, state))).collect()
    }

    /// A thread's frames, the outermost first. None unless their list could be followed to its end.
    pub fn frames(&self, memory: &mut MemoryView<'_>, state: u64) -> Option<Vec<RawFrame>> {
        let (layout, mut frames, mut anchored) = (&self.layout, Vec::<RawFrame>::new(), 0);
        let mut cframe = layout.cframe.map_or(Some(state), |offset| memory.word(state, offset))?;
        let mut address = memory.word(cframe, layout.current_frame)?;
        for _ in 0..MAX_FRAMES {
            if address == 0 {
                frames.reverse();
                return (anchored == frames.len()).then_some(frames);
            }
            let (is_code, anchor) = match layout.entries {
                Entries::Flagged { is_entry, previous_cframe } if memory.field::<u8>(address, is_entry)? != 0 => {
                    let previous = memory.word(cframe, previous_cframe)?;
                    (true, Some(std::mem::replace(&mut cframe, previous)))
                }
                Entries::OnStack { owner, first_owner } if memory.field::<u8>(address, owner)? >= first_owner => {
                    (false, Some(address))
                }
                _ => (true, None),
            };
            if is_code {
                let (code, instruction) =
                    (memory.word(address, layout.code)? & !TAG_BITS, memory.word(address, layout.instruction)?);
                frames.push(RawFrame { address, code, instruction, anchor: 0 });
            }
            if let Some(anchor) = anchor {
                frames[anchored..].iter_mut().for_each(|frame| frame.anchor = anchor);
                anchored = frames.len();
            }
            address = memory.word(address, layout.previous_frame)?;
        }
        None
    }

    pub fn code(&self, memory: &mut MemoryView<'_>, frame: &RawFrame) -> Option<CodeObject> {
        CodeObject::read(memory, &self.layout, frame.code)
    }
}
