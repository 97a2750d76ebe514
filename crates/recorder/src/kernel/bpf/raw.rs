//! The structures and constants of `sched.bpf.c`, which describes their fields. The two files must agree byte for byte.

use bytemuck::{Pod, Zeroable};
use slowcall_format::ThreadId;
use slowcall_format::base::histogram::BUCKETS;

/// `struct task`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RawTask {
    pub pid: u32,
    pub tid: u32,
    pub name: [u8; 16],
}

// The bits of `RawThread::flags`.
pub const PREEMPTED: u32 = 1;
pub const IN_IOWAIT: u32 = 2;
pub const THROTTLED: u32 = 4;

/// `struct thread`. Its times are on the kernel's clock.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RawThread {
    pub off_at: u64,
    pub woken_at: u64,
    pub short_since: u64,
    pub short_asleep: u32,
    pub short_ready: u32,
    pub pid: u32,
    pub tid: u32,
    pub flags: u32,
    padding: u32,
    pub waker: RawTask,
    pub ran_instead: RawTask,
    preempter: u64,
    preempter_runtime: u64,
}

impl RawThread {
    pub fn id(&self) -> ThreadId {
        ThreadId { pid: self.pid, tid: self.tid }
    }
}

// The values of `RawEvent::kind`.
pub const EVENT_OFF_CPU: u32 = 0;
pub const EVENT_SHORT_WAITS: u32 = 1;
pub const EVENT_BLOCK_IO: u32 = 2;
pub const EVENT_TCP_READ: u32 = 3;
pub const EVENT_UNIX_READ: u32 = 4;
pub const EVENT_CONNECT: u32 = 5;
pub const EVENT_STREAM: u32 = 6;

/// `struct stream`, which takes the place of an event's `kernel_stack`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RawStream {
    pub bytes_received: u64,
    pub bytes_written: u64,
    pub first_received: u32,
    pub first_acked: u32,
    pub local_address: [u8; 16],
    pub local_port: u16,
    pub has_unread: u16,
    padding: u32,
}

/// `struct event`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RawEvent {
    pub kind: u32,
    pub inode_mode: u32,
    pub time: u64,
    pub thread: RawThread,
    pub syscall: u64,
    pub arguments: [u64; 3],
    pub inode: u64,
    pub address_family: u16,
    pub peer_port: [u8; 2],
    pub peer_address: [u8; 16],
    pub file_name: [u8; 44],
    pub kernel_stack: [u64; 16],
}

/// `struct histogram`, as words: the total time, the longest time, the number lost, and then the buckets' counts.
pub type RawHistogram = [u64; 3 + BUCKETS as usize];

/// `struct pending_bio`, as words. The first is the time of its submission.
pub type RawPendingBio = [u64; 3];
