//! Adds a Go program's parked goroutines to a survey. Its threads say nothing of them.

use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::Nanos;
use slowcall_format::survey::{Survey, SurveyedState, SurveyedThread};
use slowcall_format::{RuntimeCause, TaskId, ThreadId, WaitObject};
use slowcall_instrument::abi::go_runtime::{GoLayout, g, status};
use slowcall_instrument::arch::x86_64::planner::go::goroutine_list;

use super::processes::OpenProcesses;
use crate::binaries::unwinder::{AddressSpace, UnwindCache};
use crate::collect::runtimes::process_set::ProcessSet;
use crate::kernel::UserStack;
use crate::process::Process;
use crate::runtimes::go;
use crate::runtimes::memory::MemoryView;

const MAX_GOROUTINES: u64 = 50_000;
const STACK_COPY_BYTES: u64 = 8 << 10;

/// The fields of a parked goroutine. They stay the same until it runs again.
#[derive(PartialEq)]
struct Parked {
    id: u64,
    sp: u64,
    pc: u64,
    stack_end: u64,
}

impl Parked {
    fn read(memory: &mut MemoryView<'_>, address: u64, layout: GoLayout) -> Option<Self> {
        memory.field::<i32>(address, layout.status as u64).filter(|&state| state == status::WAITING)?;
        let [id, sp, pc, stack_end] =
            [layout.goid, g::SAVED_SP, g::SAVED_PC, g::STACK_HIGH].map(|offset| memory.word(address, offset as u64));
        Some(Self { id: id?, sp: sp?, pc: pc?, stack_end: stack_end? })
    }
}

/// None unless the goroutine stays parked while it is read, and is one of the program's own.
fn read(
    process: &Process,
    space: &mut AddressSpace,
    cache: &mut UnwindCache,
    address: u64,
    layout: GoLayout,
) -> Option<SurveyedThread> {
    let (memory, id, time) =
        (&mut MemoryView::new(process), ThreadId { pid: process.pid, tid: process.pid }, Nanos::now());
    let parked = Parked::read(memory, address, layout)?;
    let bytes = &memory.bytes(parked.sp, 0, parked.stack_end.checked_sub(parked.sp)?.min(STACK_COPY_BYTES) as usize)?;
    memory.forget();
    Parked::read(memory, address, layout).filter(|again| *again == parked)?;
    let since = memory.word(address, layout.wait_since() as u64).filter(|&since| since != 0);

    // The saved address is one to return to, and the call is just before it.
    let registers = [parked.pc.wrapping_sub(1), parked.sp];
    let frames = space.unwind(&UserStack { thread: id, time, registers, frame_pointer: None, bytes }, cache);
    let name_at = |address: LiveAddress| {
        let (binary, at) = space.locate(address)?;
        Some(binary.go_function_at(at)?.name())
    };
    let names = Vec::from_iter(frames.iter().map_while(|frame| name_at(frame.address)));
    let (cause, words) = go::wait_of(names.iter().copied());
    let (first_told, name) =
        (names.iter().position(|name| !go::is_machinery(name))?, names.iter().rfind(|name| !go::is_machinery(name))?);
    Some(SurveyedThread {
        id,
        name: (*name).into(),
        task: Some(TaskId(parked.id)),
        state: match cause {
            RuntimeCause::Lock => SurveyedState::WaitingForLock,
            _ if go::is_sending(words) => SurveyedState::WaitingForOther,
            _ => SurveyedState::WaitingForEvent,
        },
        lasted: since.map(|since| time - Nanos(since)).unwrap_or_default(),
        object: match cause {
            RuntimeCause::Network => Some(WaitObject::Socket(String::new())),
            RuntimeCause::Timer => Some(WaitObject::Timer),
            _ => None,
        },
        detail: Some(words).filter(|words| !words.is_empty()),
        stack: frames[first_told..names.len()].iter().map(|native| native.frame).collect(),
        ..SurveyedThread::default()
    })
}

pub fn add(survey: &mut Survey, processes: &mut OpenProcesses, pid: u32) -> Option<()> {
    let open = processes.all.get(&pid)?;
    let (module, process) = (open.modules.iter().find(|module| module.binary.is_go)?, open.process.clone());
    let Some((list, layout)) = goroutine_list(&module.binary.elf()?) else {
        survey
            .notes
            .push(format!("{} is of an unknown version of Go, so its goroutines are left out", module.binary.name));
        return None;
    };
    let (list, memory, cache) = (module.bias.live(list).0, &mut MemoryView::new(&*process), &mut UnwindCache::new());
    let (all, count) = (memory.word(list, 0)?, memory.word(list, 8)?);
    if count > MAX_GOROUTINES {
        survey.notes.push(format!("{} are left out", counted(count - MAX_GOROUTINES, "goroutine")));
    }
    let addresses = (0..count.min(MAX_GOROUTINES)).map_while(|index| memory.word(all, 8 * index));
    let space = processes.address_space(pid);
    survey.threads.extend(addresses.filter_map(|address| read(&process, space, cache, address, layout)));
    Some(())
}
