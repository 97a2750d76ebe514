//! A request and its reply, and the connection that carried them.

use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::base::units::Nanos;
use crate::{TaskId, ThreadId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    pub socket: Socket,
    /// How many bytes the client had sent on the connection by the end of this request, if that is known. With the
    /// socket, it identifies the request in a recording of the other end.
    pub offset: Option<u64>,
    /// The address of the server's side: the program's listener for a request, and the peer for a dependency.
    pub server: Arc<str>,
    /// A verb from a fixed list, such as `GET`.
    pub label: Option<Arc<str>>,
    /// What the request began with, decoded. Only `--request-text` keeps it.
    pub text: Option<Arc<str>>,
    /// How many exchanges with this server and label had been counted before. It tells how many were too short to list.
    pub ordinal: u64,
    /// For at least how long the bytes lay in the socket unread. For a request that is the first part of its event. For
    /// a dependency it is the time after its event.
    pub queued: Nanos,
    /// The thread that wrote, or read, the last of the reply. None if there is no reply yet.
    pub ended_by: Option<ThreadId>,
    /// The task that served or sent the request, if the program's runtime has tasks.
    pub task: Option<TaskId>,
    pub interleaving: Interleaving,
    pub traceparent: Option<TraceParent>,
}

/// The ids in the W3C `traceparent` header of an HTTP request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceParent {
    pub trace_id: [u8; 16],
    /// The caller's span.
    pub parent_id: [u8; 8],
}

/// The first fields of an [`Exchange`], in its order.
#[derive(Clone, Copy, Deserialize)]
pub struct BorrowedExchange<'a> {
    pub socket: Socket,
    pub offset: Option<u64>,
    pub server: &'a str,
    pub label: Option<&'a str>,
    pub text: Option<&'a str>,
    pub ordinal: u64,
    pub queued: Nanos,
    pub ended_by: Option<ThreadId>,
}

/// The program's end of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Socket {
    /// The recorder's number for the connection. No other connection of the run has it.
    pub connection: u64,
    /// The addresses of this end and of the other, if they were looked up. A Unix socket has none.
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
    /// TCP's sequence numbers of the client's first byte and of the server's, if BPF saw them. Both ends have the same
    /// two, whatever NAT does to the addresses.
    pub first_sequences: Option<[u32; 2]>,
}

/// Whether the thread that read a request served other connections before the reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interleaving {
    #[default]
    Alone,
    /// It served each of the others about once, as an event loop does within one turn.
    WithinTurn,
    /// It came back to the others again and again, so the request must have been waiting for something else.
    AcrossTurns,
    /// Another thread wrote the reply.
    HandedOver,
}

/// Why a TCP connection made no progress. Of several that were seen in one wait, the last in this list says the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TransportState {
    /// The SYN had no answer yet.
    Connecting,
    /// The other end had bytes that it had not read, or had closed its window.
    PeerNotReading,
    /// Bytes that were sent long ago had not been acknowledged.
    Unacknowledged,
    /// One end held back a small write by Nagle's algorithm, until the other would send its delayed ACK.
    DelayedAck,
    SegmentResent,
    SynResent,
    /// The SYN had no answer, and the queue of the listener, which is on this host, was full.
    ListenQueueFull,
}
