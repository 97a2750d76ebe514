//! Tells the functions by which a process starts threads and other programs, loads libraries, and ends.

/// A longer function that holds the system call may well be entered without making it.
const MAX_WRAPPER: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Exec,
    /// A process that ends without calling it has crashed or was killed.
    Exit,
    /// The loader calls it for a debugger's sake whenever the set of libraries changes.
    Loader,
    /// Returns first in a child that borrows the caller's memory, then in the caller.
    Vfork,
    /// Runs such a child, and returns in the caller alone.
    Spawn,
    /// Where a glibc thread begins. It registers rseq only after a few calls.
    ThreadStart,
}

impl Role {
    /// Whether the program ends in it, of its own accord.
    pub fn is_way_out(self) -> bool {
        matches!(self, Self::Exec | Self::Exit)
    }
}

pub fn by_name(symbol: &str) -> Option<Role> {
    match symbol {
        "_exit" | "_Exit" => Some(Role::Exit),
        "_dl_debug_state" => Some(Role::Loader),
        "posix_spawn" | "posix_spawnp" | "pidfd_spawn" | "pidfd_spawnp" => Some(Role::Spawn),
        _ => None,
    }
}

pub fn by_syscalls(numbers: &[i64], instructions: usize) -> Option<Role> {
    if [libc::SYS_rseq, libc::SYS_set_robust_list, libc::SYS_exit].iter().all(|number| numbers.contains(number)) {
        return Some(Role::ThreadStart);
    }
    let role = numbers.iter().find_map(|&number| match number {
        libc::SYS_execve | libc::SYS_execveat => Some(Role::Exec),
        libc::SYS_exit_group => Some(Role::Exit),
        libc::SYS_vfork => Some(Role::Vfork),
        _ => None,
    });
    role.filter(|_| instructions <= MAX_WRAPPER)
}
