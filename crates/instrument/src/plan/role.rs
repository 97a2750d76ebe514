//! Says why a function needs a hook besides its timing probes: it starts, confines or ends a process or a thread, or
//! its first argument identifies what a thread waits for.

use serde::{Deserialize, Serialize};

/// What a function does to its process that the recorder or the probes must know of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Calls `execve` or `execveat`.
    Exec,
    /// Ends the process. A process that ends without calling such a function has crashed or was killed.
    Exit,
    /// `_dl_debug_state`, which the dynamic loader calls for debuggers whenever the set of libraries changes.
    Loader,
    /// `vfork`, which returns first in a child that borrows the caller's memory, and then in the caller.
    Vfork,
    /// `posix_spawn` and its variants, which also run a child in the caller's memory, but return only in the caller.
    Spawn,
    /// The function in which a glibc thread begins. Since glibc 2.35 it registers rseq, but only after a few calls.
    ThreadStart,
    /// Takes the arguments of the C library's `syscall`, which a hook inspects.
    Syscall,
    /// Takes the arguments of `prctl`, which a hook inspects.
    Prctl,
    /// Takes the arguments of `seccomp`, which a hook inspects.
    Seccomp,
    /// Takes the arguments of the C library's `clone`, which a hook inspects.
    Clone,
    /// Takes the arguments of `clone3`, which a hook inspects.
    Clone3,
    /// Forks with a system call of its own. For this role and those below, the function works out the system call's
    /// arguments itself, so the hook at its entry assumes that the call will be made.
    RawFork,
    /// Installs a seccomp filter.
    Filter,
    /// Clones a thread that may have no TLS of its own.
    ShareTls,
    /// Enters seccomp's strict mode.
    Strict,
    /// Sets `PR_SET_TSC`, after which reading the clock is a fault.
    ForbidTsc,
    /// A function of Go's runtime.
    Go(GoHook),
}

/// What a function of Go's runtime tells of the goroutines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GoHook {
    /// Takes a goroutine, its old state and its new one.
    ChangesState,
    /// Takes a goroutine that leaves its thread without such a change: so that the collector can scan its stack, or for an
    /// iterator that runs in its place.
    Suspends,
    Switches,
    StopsWorld,
    StartsWorld,
    /// Makes a system call. It has a hook before that instruction, and one after it.
    Syscall,
}

impl Role {
    /// Whether the program ends deliberately in such a function.
    pub fn ends_program(self) -> bool {
        matches!(self, Self::Exec | Self::Exit)
    }

    /// Whether the role needs only a hook at the function's entry, and none at its exits.
    pub fn is_guard(self) -> bool {
        !matches!(
            self,
            Self::Exec | Self::Exit | Self::Loader | Self::Vfork | Self::Spawn | Self::ThreadStart | Self::Go(_)
        )
    }
}

/// What the first argument of a function that can block identifies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WaitArgument {
    /// The file descriptor that the function uses.
    Descriptor,
    /// The file descriptor that the function closes.
    Closed,
    /// The futex that the function waits on.
    Futex,
    /// The lock or condition variable whose waiters the function wakes.
    Waking,
    /// The process that the function sends a signal to.
    Signalled,
    /// The number of a system call. If that is `futex`, the futex call's arguments follow.
    Syscall,
}

/// What a function of the C library does to the descriptor in its first argument, which may be a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketOp {
    /// Takes the arguments of `read`.
    Read,
    /// Takes the arguments of `recv`, and so has flags.
    Recv,
    /// Takes the arguments of `readv`.
    Readv,
    /// Takes the arguments of `recvmsg`.
    Recvmsg,
    /// Sends bytes, and returns their number.
    Write,
    Accept,
    Connect,
    /// Waits for several descriptors, and returns how many of them are ready.
    Poll,
}
