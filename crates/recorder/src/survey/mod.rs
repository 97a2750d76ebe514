//! Finds what each thread of a process and its descendants is doing now.
//!
//! **Goal.** Explain a service that is stuck, within a second, and without patching, stopping or waking any of it.
//!
//! **Method.** `/proc` shows a blocked thread's system call and its stack pointer, and its stack is read from outside. A
//! running thread gets one sample of perf's timer. Go's goroutines are found in the runtime's own list.

mod goroutines;
mod processes;
mod running;
mod waiting;

use std::time::Duration;

use anyhow::{Context, Result};
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::Nanos;
use slowcall_format::survey::{OwedReply, Survey, SurveyedState, SurveyedThread};
use slowcall_format::{FrameSymbol, StackFrame, ThreadId};
use slowcall_instrument::elf::debug::DebugSearch;

use crate::binaries::registry::BinaryRegistry;
use crate::binaries::symbolizer::Symbolizer;
use crate::collect::inherited::SleepingThreads;
use crate::collect::runtimes::process_set::ProcessSet;
use crate::collect::runtimes::stacks::StackBuilder;
use crate::options::selection::Selection;
use crate::process::{Process, explain_denial};
use crate::runtimes::jvm;
use crate::sys::procfs;
use processes::OpenProcesses;
use waiting::WaitReader;

const MAX_THREADS: usize = 20_000;
/// Source lines that take longer to read are left out.
const LINES_TIMEOUT: Duration = Duration::from_millis(300);

pub fn survey(pid: u32, debug: DebugSearch) -> Result<Survey> {
    let denied = |error| explain_denial(pid, &error);
    let root = Process::open(pid).map_err(denied).with_context(|| format!("can't look at process {pid}"))?;
    let mut registry = BinaryRegistry::new(Selection { is_read_only: true, ..Selection::default() }, debug);
    let (mut survey, mut processes) = (Survey::default(), OpenProcesses::default());
    processes.add(root, &mut registry).with_context(|| format!("can't look at process {pid}"))?;
    for child in procfs::descendants(pid) {
        let added = Process::open(child).map_err(Into::into).and_then(|it| processes.add(it, &mut registry));
        if let Some(why) = added.err().filter(|_| procfs::has_memory(child)) {
            survey.notes.push(format!("process {child} is left out: {why:#}"));
        }
    }
    let mut threads = processes.threads();
    if let left_out @ 1.. = threads.drain(threads.len().min(MAX_THREADS)..).count() {
        survey.notes.push(format!("{} are left out", counted(left_out as u64, "thread")));
    }

    let (mut stacks, mut sleeping) = (StackBuilder::new(), SleepingThreads::default());
    processes.pids().for_each(|pid| sleeping.note(pid));
    let owed = sleeping.owed_requests(&|pid| processes.process(pid));
    let mut reader = WaitReader::new(&mut stacks, &registry.source_frames);
    let began = Nanos::now();
    survey.threads.extend(threads.into_iter().filter_map(|thread| reader.read(&mut processes, thread)));
    survey.took = Nanos::now() - began;
    for request in owed {
        let thread = survey.threads.iter_mut().find(|thread| thread.id == request.thread);
        let reply = OwedReply { listener: request.listener, client: request.ends[1] };
        thread.into_iter().for_each(|thread| thread.owed = Some(reply));
    }
    running::add_stacks(&mut survey, &mut processes, &mut stacks, &registry.source_frames);
    for pid in Vec::from_iter(processes.pids()) {
        goroutines::add(&mut survey, &mut processes, pid);
    }
    survey.notes.extend(stacks.take_notes());
    add_names(&mut survey, &registry)?;
    for thread in &mut survey.threads {
        let mut names = thread.stack.iter().filter_map(|frame| survey.frame_symbols.get(frame)?.name.as_deref());
        if let Some(lock) = names.find_map(jvm::lock_in).filter(|_| thread.state == SurveyedState::WaitingForEvent) {
            (thread.state, thread.detail) = (SurveyedState::WaitingForLock, Some(lock));
        }
    }
    Ok(survey)
}

/// A thread of which only the name is known so far. None if it has ended.
fn named(id: ThreadId) -> Option<SurveyedThread> {
    Some(SurveyedThread { id, name: procfs::thread_name(id.pid, id.tid)?, ..SurveyedThread::default() })
}

fn add_names(survey: &mut Survey, registry: &BinaryRegistry) -> Result<()> {
    let modules = registry.binaries.iter().map(|binary| binary.module()).chain(registry.source_frames.modules(0));
    survey.modules = modules.map(|module| (module.id, module)).collect();
    let binary_of = |frame: StackFrame| registry.binaries.get(frame.module.0 as usize);
    let mut symbolizer = Symbolizer::new().context("can't start a thread")?;
    for &frame in survey.threads.iter().flat_map(|thread| &thread.stack) {
        if !survey.frame_symbols.contains_key(&frame) {
            survey.frame_symbols.extend(registry.symbolize(frame).map(|symbol| (frame, symbol)));
            binary_of(frame).into_iter().for_each(|binary| symbolizer.request(binary, FileAddress(frame.address)));
        }
    }
    symbolizer.wait(LINES_TIMEOUT);
    for FrameSymbol { frame, lines, .. } in survey.frame_symbols.values_mut() {
        if let Some(found) = binary_of(*frame).and_then(|binary| symbolizer.get(binary, FileAddress(frame.address))) {
            *lines = found.into();
        }
    }
    Ok(())
}
