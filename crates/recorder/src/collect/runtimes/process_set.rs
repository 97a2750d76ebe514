//! What it takes to read a thread's stack, whether or not its process is patched.

use slowcall_format::ThreadId;

use crate::binaries::unwinder::AddressSpace;
use crate::image::{Image, ImageId};
use crate::process::Process;

pub trait ProcessSet {
    /// It changes when a process becomes another program.
    fn id(&self) -> ImageId;
    fn address_space(&mut self, pid: u32) -> &mut AddressSpace;
    fn process(&self, pid: u32) -> Option<&Process>;
    /// The thread that has this id in the process's own PID namespace.
    fn outer_thread(&self, pid: u32, inner_tid: u32) -> Option<ThreadId>;
}

impl ProcessSet for Image {
    fn id(&self) -> ImageId {
        self.id
    }

    fn address_space(&mut self, pid: u32) -> &mut AddressSpace {
        Image::address_space(self, pid)
    }

    fn process(&self, pid: u32) -> Option<&Process> {
        self.fork_group.process(pid)
    }

    fn outer_thread(&self, pid: u32, inner_tid: u32) -> Option<ThreadId> {
        self.fork_group.outer_thread(pid, inner_tid)
    }
}
