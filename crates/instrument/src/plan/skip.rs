//! The reasons for which a function is skipped.

use serde::{Deserialize, Serialize};

/// Why a function is not patched. The messages are shown to the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error, Serialize, Deserialize)]
pub enum Skip {
    #[error("no room for a jump at its entry")]
    NoRoomAtEntry,
    #[error("no room for a jump at one of its exits")]
    NoRoomAtExit,
    #[error("no room for a jump at it")]
    NoRoomAtTracepoint,
    #[error("it holds data among its instructions")]
    Data,
    #[error("its bytes don't decode as instructions")]
    Undecodable,
    #[error("it holds code that nothing is seen to jump to")]
    Unreached,
    #[error("it computes a jump whose targets can't be listed")]
    ComputedJump,
    #[error("it jumps into the middle of an instruction")]
    Overlapping,
    #[error("it runs on into the next function")]
    RunsOn,
    #[error("it calls into its own middle")]
    InnerCall,
    #[error("it ends in another function's code")]
    SharedCode,
    #[error("it is a second entry into another function")]
    SecondEntry,
    #[error("it starts a thread or ends a signal handler, and is never called")]
    NeverCalled,
    #[error("its unwind tables can't be read")]
    UnwindTables,
    #[error("other code depends on the addresses of its instructions")]
    AddressSensitive,
    #[error("the program adds an offset to its address, and may run a copy of it")]
    Copied,
    #[error("it gives its thread an id, without which a call can't be timed")]
    NoThreadId,
    #[error("it is part of a FIPS module, which checks that its code is unchanged")]
    SelfChecked,
    #[error("a thread can be cancelled asynchronously while it runs")]
    Cancellable,
    #[error("its code is writable or can't be read")]
    Protection,
    #[error("it refers to an address that a stub can't reach")]
    OutOfReach,
    #[error("its code in memory differs from the file; is a debugger or a uprobe on it?")]
    Changed,
    #[error("a thread was in the middle of the bytes to patch, and could not be moved")]
    Interrupted,
    #[error("its process has no address space to spare for its stubs")]
    NoMemory,
    #[error("its runtime is patched only in a few functions that are known to be safe")]
    Unlisted,
    #[error("it is written in assembly, which need not keep Go's conventions")]
    GoAssembly,
    #[error("it doesn't check the size of its stack, which may have no room for a probe")]
    NoStackCheck,
    #[error("it ends with a jump to another function")]
    TailCall,
}
