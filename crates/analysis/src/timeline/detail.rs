//! Says in plain words what the kernel was doing for a thread, going by the functions on its stack or by TCP's state.

use slowcall_format::base::units::Nanos;
use slowcall_format::{ModuleId, TransportState};

use super::slice::{Cause, Edge, Relation, TimeSlice};
use crate::index::frames::FrameTable;

/// The kernel first resends a SYN after a second. A handshake that takes this long has lost one.
const FIRST_SYN_TIMEOUT: Nanos = Nanos(990_000_000);

/// The functions that take `mmap_lock`, and that show as the caller of its slow path.
const MMAP_LOCK_TAKERS: [&str; 9] = [
    "lock_mm_and_find_vma",
    "do_user_addr_fault",
    "vm_mmap_pgoff",
    "__vm_munmap",
    "do_mprotect_pkey",
    "do_madvise",
    "madvise_lock",
    "__do_sys_brk",
    "__do_sys_mremap",
];

/// The words for a kernel function, and the cause if that is another than the thread's state suggests.
fn meaning(function: &str) -> Option<(&'static str, Option<Cause>)> {
    Some(match function {
        "try_to_free_mem_cgroup_pages" | "mem_cgroup_handle_over_high" | "__mem_cgroup_handle_over_high" => {
            ("its cgroup was at its memory limit", Some(Cause::Reclaim))
        }
        "try_to_free_pages" => ("the machine was short of memory", Some(Cause::Reclaim)),
        "try_to_compact_pages" => ("compacting memory, to make room for a large page", Some(Cause::Reclaim)),
        "__refrigerator" | "do_freezer_trap" => ("its cgroup was frozen", Some(Cause::Frozen)),
        "do_signal_stop" => ("stopped by a signal", Some(Cause::Frozen)),
        "balance_dirty_pages" => ("held back for dirtying pages faster than the disk writes them", Some(Cause::Disk)),
        "do_wp_page" | "do_huge_pmd_wp_page" => {
            ("copy-on-write, after a fork or of memory that had only been read", None)
        }
        "do_swap_page" => ("its memory had been swapped out, or was being moved", None),
        "common_interrupt" => ("a device's interrupts", None),
        "run_ksoftirqd" | "irq_exit_rcu" | "__irq_exit_rcu" => ("the work that interrupts had left", None),
        _ => return None,
    })
}

/// The words for a kernel function that says less than those of [`meaning`].
fn lesser_meaning(function: &str) -> Option<&'static str> {
    Some(match function {
        "copy_page_range" => "copying its page tables for a fork",
        "unmap_vmas" | "zap_page_range_single" => "giving memory back to the kernel",
        "smp_call_function_many_cond" => "waiting for other CPUs, as after a change to the process's mappings",
        "do_huge_pmd_anonymous_page" => "filling new large pages with zeros",
        "filemap_fault" => "reading a mapped file's pages",
        "truncate_inode_pages_range" => "dropping a file's cached pages",
        "jbd2_log_wait_commit" | "wait_transaction_locked" => "the file system's journal",
        "folio_wait_writeback" | "wait_on_page_writeback" => "pages that were being written to the disk",
        "pipe_write" | "anon_pipe_write" => "the pipe was full",
        "sk_stream_wait_memory" | "sock_alloc_send_pskb" => "the socket's buffer was full: the peer was not reading",
        "n_tty_write" => "the terminal was not taking output",
        "expand_fdtable" | "expand_files" => "growing the table of descriptors",
        "do_sched_yield" => "yielding its CPU, as a spin lock does",
        _ => return None,
    })
}

/// The words for a state in which TCP was seen during a wait of this length.
pub fn transport_words(state: TransportState, wait: Nanos) -> &'static str {
    match (state, wait >= FIRST_SYN_TIMEOUT) {
        (TransportState::Connecting, false) => "the connection was still being opened",
        (TransportState::Connecting, true) | (TransportState::SynResent, _) => {
            "SYN resent: the peer's listen queue was full, or a packet was lost"
        }
        (TransportState::ListenQueueFull, true) => "SYN resent: the listen queue was full",
        (TransportState::ListenQueueFull, false) => "the peer's listen queue was full",
        (TransportState::PeerNotReading, _) => "the peer was not reading what it had been sent",
        (TransportState::Unacknowledged, _) => "sent data had no ACK, as when a segment is lost and has to be resent",
        (TransportState::SegmentResent, _) => "a segment was lost, and resent",
        (TransportState::DelayedAck, _) => "a delayed ACK, until which Nagle's algorithm held back a small write",
    }
}

/// Gives a slice its detail, and its cause if the kernel's stack shows a more specific one.
pub(super) fn refine(slice: &mut TimeSlice<'_>, frames: &FrameTable) {
    let stack = if slice.sleep_stack.is_empty() { slice.stack } else { slice.sleep_stack };
    let in_kernel = &stack[..stack.iter().take_while(|frame| frame.module == ModuleId::KERNEL).count()];
    if in_kernel.is_empty() {
        return;
    }
    // The innermost is first. A fault that has to reclaim memory is told as that.
    let names = Vec::from_iter(frames.names(in_kernel));
    let outside_rwsem = names.iter().skip_while(|name| !name.starts_with("rwsem_down_"));
    let waits_for_mmap_lock = outside_rwsem.take(3).any(|name| MMAP_LOCK_TAKERS.contains(name));
    if let Some((detail, cause)) = names.iter().find_map(|name| meaning(name)) {
        (slice.detail, slice.cause) = (Some(detail), cause.unwrap_or(slice.cause));
    } else if waits_for_mmap_lock {
        (slice.detail, slice.cause) =
            (Some("the kernel's mmap_lock, while the process's mappings changed"), Cause::Lock);
        slice.edge = slice.edge.map(|waker| Edge { relation: Relation::Held, is_inferred: true, ..waker });
    } else if slice.detail.is_none()
        && slice.time >= FIRST_SYN_TIMEOUT
        && names.iter().any(|name| name.ends_with("inet_stream_connect"))
    {
        (slice.detail, slice.is_inferred) = (Some(transport_words(TransportState::Connecting, slice.time)), true);
    } else {
        slice.detail = slice.detail.or_else(|| names.iter().find_map(|name| lesser_meaning(name)));
    }
}

/// The words for the kernel's functions on a stack, the innermost first, and the cause if they show one.
pub fn of_kernel_stack(names: &[String]) -> Option<(&'static str, Option<Cause>)> {
    names
        .iter()
        .find_map(|name| meaning(name))
        .or_else(|| Some((names.iter().find_map(|it| lesser_meaning(it))?, None)))
}
