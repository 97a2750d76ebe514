//! Chooses the probes and hooks for one function.

use super::Hook;
use crate::abi::layout::ProbeId;
use crate::plan::{Role, SocketOp, WaitArgument};

/// When a function of a language's runtime writes a wait record, which has its first argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallRecords {
    Entry,
    EntryAndReturn,
    Return,
    /// At the return of a call that took 50 µs or more.
    LongCall,
}

/// Which probes and hooks a function's stubs call.
#[derive(Clone, Copy, Debug)]
pub struct StubSpec {
    pub id: ProbeId,
    /// False for a function that is patched only for its role.
    pub timed: bool,
    pub role: Option<Role>,
    /// What the function's first argument means, if it writes wait records.
    pub wait_argument: Option<WaitArgument>,
    /// Set if the function writes a record for each transfer, and not only for long waits.
    pub socket_op: Option<SocketOp>,
    /// Set only for a function that has none of the three above.
    pub records: Option<CallRecords>,
}

impl StubSpec {
    /// The hook of the function's role, or else the one that saves the argument for its wait records.
    pub(crate) fn entry_hook(self) -> Option<Hook> {
        match self.records {
            Some(CallRecords::Entry | CallRecords::EntryAndReturn) => return Some(Hook::RecordEntry),
            Some(CallRecords::Return | CallRecords::LongCall) => return Some(Hook::SaveArgument),
            None => {}
        }
        if let Some(op) = self.socket_op {
            return Some(match op {
                SocketOp::Read | SocketOp::Readv => Hook::SaveBuffer,
                SocketOp::Recv => Hook::SaveRecvBuffer,
                SocketOp::Recvmsg => Hook::SaveMessage,
                SocketOp::Connect => Hook::SaveAddress,
                SocketOp::Write | SocketOp::Accept | SocketOp::Poll => Hook::SaveArgument,
            });
        }
        let Some(role) = self.role else {
            return self
                .wait_argument
                .map(|argument| if argument == WaitArgument::Syscall { Hook::Syscall } else { Hook::SaveArgument });
        };
        match role {
            Role::Exit | Role::Go(_) => None,
            Role::Exec => Some(Hook::ExecGate),
            Role::Loader => Some(Hook::LoadGate),
            Role::ThreadStart => Some(Hook::ResetThread),
            Role::Vfork | Role::Spawn => Some(Hook::Mute),
            Role::Syscall => Some(Hook::Syscall),
            Role::Prctl => Some(Hook::Prctl),
            Role::Seccomp => Some(Hook::Seccomp),
            Role::Clone => Some(Hook::Clone),
            Role::Clone3 => Some(Hook::Clone3),
            Role::Filter => Some(Hook::Filter),
            Role::Strict => Some(Hook::Strict),
            Role::ForbidTsc => Some(Hook::ForbidTsc),
            Role::ShareTls => Some(Hook::ShareTls),
            Role::RawFork => Some(Hook::RawFork),
        }
    }

    /// The hook of the function's role, or else the one that writes its wait records.
    pub(crate) fn exit_hook(self) -> Option<Hook> {
        match self.records {
            Some(CallRecords::EntryAndReturn) => return Some(Hook::RecordReturn),
            Some(CallRecords::Return) => return Some(Hook::RecordEveryCall),
            Some(CallRecords::LongCall) => return Some(Hook::RecordDescriptorWait),
            Some(CallRecords::Entry) | None => {}
        }
        if let Some(op) = self.socket_op {
            return Some(match op {
                SocketOp::Read | SocketOp::Recv => Hook::RecordRead,
                SocketOp::Readv => Hook::RecordVectorRead,
                SocketOp::Recvmsg => Hook::RecordMessageRead,
                SocketOp::Write => Hook::RecordWrite,
                SocketOp::Accept => Hook::RecordAccept,
                SocketOp::Connect => Hook::RecordConnect,
                SocketOp::Poll => Hook::RecordPoll,
            });
        }
        match self.role {
            Some(Role::Vfork) => Some(Hook::UnmuteInParent),
            Some(Role::Spawn) => Some(Hook::Unmute),
            _ => self.wait_argument.map(|argument| match argument {
                WaitArgument::Closed | WaitArgument::Signalled => Hook::RecordEveryCall,
                WaitArgument::Waking | WaitArgument::Syscall => Hook::RecordWake,
                WaitArgument::Futex => Hook::RecordFutexWait,
                WaitArgument::Descriptor => Hook::RecordDescriptorWait,
            }),
        }
    }
}
