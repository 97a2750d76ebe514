//! What the names of Go's functions mean. The hooks in its runtime are in the planner, since Go needs probes of its own.
//!
//! The runtime numbers the reasons for a wait differently in each version, so a wait is told by the function that parked the
//! goroutine instead.

use slowcall_format::RuntimeCause::{self, Gc, Lock, Network, Other, Timer};
use slowcall_instrument::elf::go::GoFunction;
use slowcall_instrument::plan::Skip;

use super::Candidate;
use crate::options::selection::TraceChoice;

pub const LANE_NAME: &str = "goroutines";
pub const FOR_A_PROCESSOR: &str = "for one of the GOMAXPROCS processors";
pub const STOP_OF_THE_WORLD: &str = "a stop of the world";
pub const A_TIMER: &str = "a timer's channel";

/// The end of a function's name, and what a goroutine does that has that function on its stack.
const WAITS: [(&str, RuntimeCause, &str); 21] = [
    ("runtime.netpollblock", Network, ""),
    ("time.Sleep", Timer, ""),
    ("runtime.chanrecv", Other, "receiving from a channel"),
    ("runtime.chansend", Other, "sending to a channel"),
    ("runtime.selectgo", Other, "a select"),
    (".runtime_SemacquireMutex", Lock, "a mutex"),
    (".runtime_SemacquireRWMutex", Lock, "an RWMutex"),
    (".runtime_SemacquireRWMutexR", Lock, "an RWMutex, for reading"),
    ("internal/poll.runtime_Semacquire", Lock, "a file or a connection that another goroutine uses"),
    ("sync.(*WaitGroup).Wait", Other, "a WaitGroup"),
    ("sync.(*Cond).Wait", Other, "a condition variable"),
    (".runtime_notifyListWait", Other, "a condition variable"),
    ("runtime.gcAssistAlloc", Gc, "a GC assist"),
    ("runtime.gcWaitOnMark", Gc, "waiting for a collection to end"),
    ("runtime.gcStart", Gc, "starting a collection"),
    ("runtime.gcMarkDone", Gc, "ending a collection"),
    ("runtime.gcMarkTermination", Gc, "ending a collection"),
    ("runtime.stopTheWorld", Gc, STOP_OF_THE_WORLD),
    ("runtime.stopTheWorldGC", Gc, STOP_OF_THE_WORLD),
    ("runtime.GC", Gc, "runtime.GC"),
    ("runtime.gcBgMarkWorker", Other, "the collector's worker"),
];

/// The first parts of the import paths of the standard library.
const STANDARD_LIBRARY: &str = "archive bufio bytes cmp compress container context crypto database debug embed encoding errors \
    expvar flag fmt go hash html image index internal io iter log maps math mime net os path plugin reflect regexp runtime slices \
    sort strconv strings structs sync syscall testing text time type unicode unique vendor weak";

/// What a goroutine waits for, by the innermost of its stack's functions that tells.
pub fn wait_of<'a>(mut names: impl Iterator<Item = &'a str>) -> (RuntimeCause, &'static str) {
    let tells =
        |name: &str| WAITS.iter().find(|(end, ..)| name == *end || (end.starts_with('.') && name.ends_with(end)));
    names.find_map(tells).map_or((Other, ""), |&(_, cause, words)| (cause, words))
}

/// Whether a wait with these words that no goroutine has ended was ended by a timer.
pub fn is_on_channel(words: &str) -> bool {
    words.ends_with("channel") || words.ends_with("select")
}

/// Whether a goroutine that waits with these words has something to hand over, and so is not idle.
pub fn is_sending(words: &str) -> bool {
    words.starts_with("sending")
}

/// Whether the function is one of those by which the runtime parks a goroutine, which tell the user nothing.
pub fn is_machinery(name: &str) -> bool {
    (name.starts_with("runtime.") && name != "runtime.GC") || name.contains(".runtime_")
}

/// Whether the function is of the standard library, or of a module that the program depends on.
pub fn is_library(function: &GoFunction<'_>) -> bool {
    let path = function.name().split(['(', '[', ':']).next().unwrap_or_default();
    // The first part of a module's path is a host, whose name has a dot in it.
    let first = path.split_once('/').or_else(|| path.split_once('.')).map_or(path, |(first, _)| first);
    let is_dependency = |file: &str| file.contains("@v") || file.contains("/vendor/");
    STANDARD_LIBRARY.split(' ').any(|standard| standard == first)
        || (first != "main" && function.file_at(function.range.start).is_some_and(is_dependency))
}

/// The user hears that a function of the runtime is skipped only if they have named it.
pub(super) fn recognize(binary: &mut Candidate<'_>) {
    if binary.elf.is_go() {
        let skipped = binary
            .functions
            .iter()
            .zip(&mut *binary.choices)
            .filter(|(function, _)| matches!(function.plan, Err(Skip::Unlisted)));
        skipped.filter(|(_, choice)| **choice == TraceChoice::Yes).for_each(|(_, choice)| *choice = TraceChoice::No);
    }
}
