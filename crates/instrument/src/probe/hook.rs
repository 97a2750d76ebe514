//! Hooks: the routines that the stubs of a few functions of the C library, the loader and a language's runtime call beside the probes.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// Stops recording for the thread. A `vfork` child has its parent's tid and no rseq, so it must record nothing.
    Mute,
    /// Undoes `Mute`.
    Unmute,
    /// Undoes `Mute` unless the function returns zero, as `vfork` does in the child.
    UnmuteInParent,
    /// Takes a gate before an `exec`.
    ExecGate,
    /// Takes a gate when the loader has changed the set of libraries.
    LoadGate,
    /// Moves the call's frame down by a word. It runs before a `call` that is probed as a tail call, whose callee
    /// starts with the stack pointer a word lower.
    LowerFrame,
    /// Clears what a new thread may have inherited from an ended one: the flags of its tid, and on a reused stack the
    /// CPU number in an rseq area that is not registered yet.
    ResetThread,
    /// Saves the function's first argument in its frame, for a wait record.
    SaveArgument,
    /// Guards `syscall`, and saves a futex's address like `SaveArgument`.
    Syscall,
    /// Guards `prctl`, by its arguments.
    Prctl,
    /// Guards `seccomp`, by its arguments.
    Seccomp,
    /// Guards `clone`, by its arguments.
    Clone,
    /// Guards `clone3`, by its arguments.
    Clone3,
    /// Guards a function that installs a seccomp filter.
    Filter,
    /// Guards a function that enters seccomp's strict mode.
    Strict,
    /// Guards a function that sets `PR_SET_TSC`.
    ForbidTsc,
    /// Guards a function that may clone a thread without TLS of its own.
    ShareTls,
    /// Guards a function that forks without the C library.
    RawFork,
    /// Writes a wait record for every call.
    RecordEveryCall,
    /// Writes a wait record if the call was long enough to have woken a thread.
    RecordWake,
    /// Writes a wait record if the call was long enough to have waited for a futex.
    RecordFutexWait,
    /// Writes a wait record if the call was long enough to have waited for a descriptor.
    RecordDescriptorWait,
    /// Saves the descriptor of `read` or `readv`, and the pointer that follows it.
    SaveBuffer,
    /// Like `SaveBuffer`, for `recv` and its flags.
    SaveRecvBuffer,
    /// Like `SaveBuffer`, for `recvmsg` and its flags.
    SaveMessage,
    /// Like `SaveBuffer`, for `connect` and the length of its address.
    SaveAddress,
    /// Writes a record of a read, with the label of the bytes in its buffer.
    RecordRead,
    /// Like `RecordRead`, for the first buffer of an array of `iovec`.
    RecordVectorRead,
    /// Like `RecordRead`, for the first buffer of a `msghdr`.
    RecordMessageRead,
    /// Writes a record of a write.
    RecordWrite,
    /// Writes a record of an `accept`.
    RecordAccept,
    /// Writes a record of a `connect`, with its address if it succeeded.
    RecordConnect,
    /// Writes a record of a poll that found a descriptor ready.
    RecordPoll,
    /// Like `SaveArgument`, and writes a wait record at once.
    RecordEntry,
    /// Writes a second wait record for such a call, which says that it has returned.
    RecordReturn,
}

impl Hook {
    /// In the order of the variants, so that a hook's discriminant is its index.
    pub(crate) const ALL: [Self; 35] = [
        Self::Mute,
        Self::Unmute,
        Self::UnmuteInParent,
        Self::ExecGate,
        Self::LoadGate,
        Self::LowerFrame,
        Self::ResetThread,
        Self::SaveArgument,
        Self::Syscall,
        Self::Prctl,
        Self::Seccomp,
        Self::Clone,
        Self::Clone3,
        Self::Filter,
        Self::Strict,
        Self::ForbidTsc,
        Self::ShareTls,
        Self::RawFork,
        Self::RecordEveryCall,
        Self::RecordWake,
        Self::RecordFutexWait,
        Self::RecordDescriptorWait,
        Self::SaveBuffer,
        Self::SaveRecvBuffer,
        Self::SaveMessage,
        Self::SaveAddress,
        Self::RecordRead,
        Self::RecordVectorRead,
        Self::RecordMessageRead,
        Self::RecordWrite,
        Self::RecordAccept,
        Self::RecordConnect,
        Self::RecordPoll,
        Self::RecordEntry,
        Self::RecordReturn,
    ];
}
