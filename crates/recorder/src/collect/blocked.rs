//! Finds what a blocked thread waits for, who holds that, and the thread's stack. The thread is not stopped.

use slowcall_format::base::address::LiveAddress;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{ModuleId, StackFrame, ThreadId, TransportState, WaitDetails, WaitObject};
use slowcall_instrument::arch::x86_64::finisher::FinisherFrame;

use super::runtimes::process_set::ProcessSet;
use super::runtimes::stacks::StackBuilder;
use crate::kernel::UserStack;
use crate::kernel::sockets;
use crate::kernel::tcp_diag::TransportInspector;
use crate::kernel::wait_objects::{DescriptorResolver, WaitTarget};
use crate::process::Process;
use crate::runtimes::frames::SourceFrames;
use crate::sys::procfs::{self, BlockedThread, TaskStatus};

const STACK_COPY_BYTES: usize = 16 << 10;
/// The lock word of a glibc mutex that has waiters.
const MUTEX_CONTENDED: u32 = 2;
/// Memory passes for a `pthread_mutex_t` only if its `__nusers` and its `__kind` are below these.
const MAX_MUTEX_USERS: u32 = 1 << 16;
const MAX_MUTEX_KIND: u32 = 1 << 10;
/// In a glibc `pthread_rwlock_t` that a writer holds, these bits are set: in `__readers`, and in a futex with waiters.
const WRITE_LOCKED: u32 = 3;
/// The offsets of `__wrphase_futex`, on which readers wait for a writer, and of `__writers_futex`, on which writers do.
const RWLOCK_FUTEXES: [u64; 2] = [8, 12];

/// What inspections keep from one to the next.
pub struct Inspector<'a> {
    pub descriptors: &'a mut DescriptorResolver,
    pub transport: &'a mut TransportInspector,
    pub stacks: &'a mut StackBuilder,
    pub source_frames: &'a SourceFrames,
}

pub struct BlockedWait {
    pub details: Option<WaitDetails>,
    /// The innermost frame is first.
    pub stack: Vec<StackFrame>,
    pub transport: Option<TransportState>,
}

impl Inspector<'_> {
    /// None if the thread isn't blocked, or doesn't stay so. `asks_tcp` says whether to find the state of a socket.
    pub fn inspect(
        &mut self,
        image: &mut dyn ProcessSet,
        process: &Process,
        tid: u32,
        asks_tcp: bool,
    ) -> Option<BlockedWait> {
        let (pid, time) = (process.pid, Nanos::now());
        let blocked = procfs::blocked_in(pid, tid)?;
        let bytes = Process::read_stack(tid, blocked.sp, STACK_COPY_BYTES);
        let target = WaitTarget::of(blocked.syscall, blocked.arguments);
        let descriptor = awaited_descriptor(process, &blocked);
        let inode = descriptor.filter(|_| asks_tcp).and_then(|descriptor| sockets::inode_of(pid, descriptor));
        let transport = inode.and_then(|inode| self.transport.states(pid, &[inode]).pop()?);
        let object = match target {
            Some(WaitTarget::Known(object)) => Some(object),
            Some(WaitTarget::FileLock(descriptor)) => match self.descriptors.look_up(pid, descriptor) {
                Some(WaitObject::File(name)) => Some(WaitObject::FileLock(name)),
                _ => None,
            },
            _ => descriptor.and_then(|descriptor| self.descriptors.look_up(pid, descriptor)),
        };
        let (holder, thread) = (lock_holder(process, &blocked), ThreadId { pid, tid });
        let interpreted = self.stacks.interpreters.read_blocked(image, thread, self.source_frames);
        // The stack and the object are valid only if the thread is still in the same system call.
        procfs::blocked_in(pid, tid).filter(|again| *again == blocked)?;

        let mut stack = Vec::new();
        let mut copy =
            UserStack { thread, time, registers: [blocked.ip, blocked.sp], frame_pointer: None, bytes: &bytes };
        // No call blocks in the vDSO, unless a pause has left it to the finisher there.
        if image.address_space(pid).frame(LiveAddress(blocked.ip)).module == ModuleId::VDSO
            && let Some(frame) =
                bytes.get(..size_of::<FinisherFrame>()).map(bytemuck::pod_read_unaligned::<FinisherFrame>)
            && let Some(bytes) = bytes.get(frame.sp.wrapping_sub(blocked.sp) as usize..)
        {
            copy = UserStack { registers: [frame.ip, frame.sp], bytes, ..copy };
        }
        self.stacks.add_frames(image, &copy, &interpreted, self.source_frames, &mut stack);
        Some(BlockedWait {
            details: object.map(|object| WaitDetails { object, is_inferred: false, holder }),
            stack,
            transport,
        })
    }
}

/// The one descriptor that a blocked thread reads, writes or polls.
pub fn awaited_descriptor(process: &Process, blocked: &BlockedThread) -> Option<u32> {
    match WaitTarget::of(blocked.syscall, blocked.arguments)? {
        WaitTarget::Descriptor(descriptor) => Some(descriptor),
        WaitTarget::Poll(pollfd) => {
            let words = process.read_words::<1>(LiveAddress(pollfd)).or_trace("read a blocked thread's pollfd");
            words.map(|[word]| word as u32)
        }
        WaitTarget::Known(_) | WaitTarget::FileLock(_) => None,
    }
}

/// The thread that holds the mutex, or the read-write lock as a writer, on which a thread is blocked.
pub fn lock_holder(process: &Process, blocked: &BlockedThread) -> Option<ThreadId> {
    let [address, operation, value] = Some(blocked.arguments).filter(|_| blocked.syscall == libc::SYS_futex)?;
    let owner = match (operation as i32 & libc::FUTEX_CMD_MASK, value as u32) {
        (libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET, MUTEX_CONTENDED) => mutex_owner(process, address)?,
        (libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET, WRITE_LOCKED) => {
            RWLOCK_FUTEXES.iter().find_map(|offset| rwlock_writer(process, address.wrapping_sub(*offset)))?
        }
        (libc::FUTEX_LOCK_PI | libc::FUTEX_LOCK_PI2, _) => read_lock::<1>(process, address)?[0] & libc::FUTEX_TID_MASK,
        _ => return None,
    };
    // The lock has the id that the thread has in its own PID namespace.
    let is_owner = |&tid: &u32| {
        TaskStatus::try_read(&procfs::task_dir(process.pid, tid)).is_some_and(|status| status.inner_id() == owner)
    };
    let tid = Some(owner).filter(is_owner).or_else(|| procfs::threads(process.pid).into_iter().find(is_owner))?;
    Some(ThreadId { pid: process.pid, tid })
}

fn read_lock<const N: usize>(process: &Process, address: u64) -> Option<[u32; N]> {
    let bytes = process.read(LiveAddress(address), size_of::<[u32; N]>()).or_trace("read a contended lock")?;
    Some(std::array::from_fn(|index| bytemuck::pod_read_unaligned(&bytes[4 * index..][..4])))
}

/// None if the futex is no `pthread_mutex_t`, as the C library's internal locks aren't.
fn mutex_owner(process: &Process, address: u64) -> Option<u32> {
    let [lock, _, owner, users, kind] = read_lock(process, address)?;
    (lock == MUTEX_CONTENDED && owner != 0 && (1..MAX_MUTEX_USERS).contains(&users) && kind < MAX_MUTEX_KIND)
        .then_some(owner)
}

/// None if the memory is no `pthread_rwlock_t` that a writer holds. The lock doesn't name its readers.
fn rwlock_writer(process: &Process, address: u64) -> Option<u32> {
    let [readers, _, write_phase, writers, 0, 0, writer] = read_lock(process, address)? else { return None };
    (writer != 0
        && readers & WRITE_LOCKED == WRITE_LOCKED
        && [write_phase, writers].iter().all(|word| [1, WRITE_LOCKED].contains(word)))
    .then_some(writer)
}
