//! A call of the C library that may be on a connection, as its wait record has it.

use std::net::{IpAddr, SocketAddr};

use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{TaskId, ThreadId, TraceParent};
use slowcall_instrument::abi::layout::wait_record::{NO_TRANSFER, PAYLOAD_SIZE, TRACEPARENT};
use slowcall_instrument::plan::SocketOp;

use super::pairing::ReadLabel;
use crate::image::ImageId;
use crate::kernel::StreamState;
use crate::shm::wait_records::WaitRecord;

/// A process that has called `exec` is in another image, and its descriptors may be others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DescriptorKey {
    pub image: ImageId,
    pub pid: u32,
    /// The process's id in its own namespace.
    pub inner_pid: u32,
    pub descriptor: u32,
}

pub struct SocketCall {
    pub key: DescriptorKey,
    pub thread: ThreadId,
    pub task: Option<TaskId>,
    pub time: Interval,
    pub action: SocketAction,
}

/// What is known of only some reads.
#[derive(Default)]
pub struct ReadDetails {
    /// The first bytes, with `--request-text`.
    pub text: Box<[u8]>,
    pub traceparent: Option<TraceParent>,
    /// What BPF saw of the socket. If the socket's next read began before the time here, it may be of that one instead.
    pub stream: Option<(StreamState, Nanos)>,
}

pub enum SocketAction {
    /// `read` is None for a write.
    Transfer {
        bytes: u32,
        read: Option<ReadLabel>,
        details: Option<Box<ReadDetails>>,
        /// For at least how long the bytes of a read had lain in the socket.
        queued: Nanos,
    },
    /// The read that began at the same time has brought this header.
    TraceParent(TraceParent),
    /// The key is that of the listener.
    Accept {
        descriptor: u32,
    },
    /// The address is not known if the call failed, as it does on a non-blocking socket.
    Connect {
        peer: Option<String>,
    },
    Close,
    /// A poll has found this many descriptors ready. The key is of no use.
    Poll {
        ready: u32,
    },
}

impl SocketAction {
    /// None for a read or a write that moved no bytes.
    #[inline]
    pub fn of(op: SocketOp, record: &WaitRecord<'_>) -> Option<Self> {
        let result = (record.argument >> 32) as i32;
        let bytes = u32::try_from(result).ok().filter(|&bytes| bytes > 0 && record.argument as u32 & NO_TRANSFER == 0);
        let [label, statement, ..] = record.payload;
        Some(match op {
            SocketOp::Accept => Self::Accept { descriptor: result.try_into().ok()? },
            SocketOp::Connect => Self::Connect { peer: address(bytemuck::cast(record.payload)) },
            SocketOp::Write => Self::Transfer { bytes: bytes?, read: None, details: None, queued: Nanos(0) },
            _ if result == TRACEPARENT => {
                let [a, b, c, d, e, f] = record.payload;
                Self::TraceParent(TraceParent {
                    trace_id: bytemuck::cast([a, b, c, d]),
                    parent_id: bytemuck::cast([e, f]),
                })
            }
            SocketOp::Read | SocketOp::Recv | SocketOp::Readv | SocketOp::Recvmsg => Self::Transfer {
                bytes: bytes?,
                read: Some(ReadLabel { label, statement }),
                details: (!record.text.is_empty())
                    .then(|| ReadDetails { text: record.text.into(), ..ReadDetails::default() }.into()),
                queued: Nanos(0),
            },
            SocketOp::Poll => Self::Poll { ready: result.try_into().ok()? },
        })
    }
}

impl SocketCall {
    /// The moment by which the calls on one descriptor are in order: what takes something from the kernel does so at
    /// its end, and what gives something at its start.
    pub fn moment(&self) -> Nanos {
        match self.action {
            SocketAction::Transfer { read: Some(_), .. } | SocketAction::Accept { .. } | SocketAction::Poll { .. } => {
                self.time.end
            }
            _ => self.time.start,
        }
    }
}

/// The address in the first bytes of a `sockaddr`.
fn address(bytes: [u8; PAYLOAD_SIZE]) -> Option<String> {
    let [family_low, family_high, port_high, port_low, a, b, c, d, ipv6 @ ..] = bytes;
    let with_port =
        |ip: IpAddr| SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([port_high, port_low])).to_string();
    match i32::from(u16::from_ne_bytes([family_low, family_high])) {
        libc::AF_INET => Some(with_port([a, b, c, d].into())),
        libc::AF_INET6 => Some(with_port(ipv6.into())),
        libc::AF_UNIX => {
            // An abstract name starts with a zero.
            let (prefix, path) = if bytes[2] == 0 { ("@", &bytes[3..]) } else { ("", &bytes[2..]) };
            let name = path.split(|&byte| byte == 0).next()?;
            Some(format!(
                "{prefix}{}{}",
                String::from_utf8_lossy(name),
                if name.len() == path.len() { "…" } else { "" }
            ))
        }
        _ => None,
    }
}
