//! Asks the kernel for the state of TCP's sockets, through `sock_diag` as `ss` does, and tells from that why a connection
//! makes no progress. It needs no privilege, except to look into another network namespace.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytemuck::{Pod, Zeroable};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use slowcall_format::TransportState;
use slowcall_format::base::log::LogError;

use crate::periodic::TimeAllowance;
use crate::sys::procfs;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const TCP_ESTABLISHED: u8 = 1;
const TCP_SYN_SENT: u8 = 2;
const TCP_CLOSE_WAIT: u8 = 8;
const TCP_LISTEN: u8 = 10;
/// A list of more sockets is cut short.
const MAX_SOCKETS: usize = 1 << 16;
/// Bytes that have had no ACK for this many milliseconds beyond the round trip are overdue. A delayed ACK takes 40.
const OVERDUE_ACK_MS: u32 = 100;

/// `struct nlmsghdr`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MessageHeader {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// A header, and `struct inet_diag_req_v2`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DumpRequest {
    header: MessageHeader,
    family: u8,
    protocol: u8,
    extensions: u8,
    padding: u8,
    states: u32,
    socket_id: [u32; 12],
}

/// `struct inet_diag_msg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SocketMessage {
    family: u8,
    state: u8,
    timer_and_retransmits: [u8; 2],
    /// The local one, and then the remote one.
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface_cookie_and_expiry: [u32; 4],
    receive_queue: u32,
    send_queue: u32,
    uid: u32,
    inode: u32,
}

/// The start of `struct tcp_info`, with its fields' names. The ages are in milliseconds, and `rtt` in microseconds.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TcpInfo {
    states: [u8; 2],
    retransmits: u8,
    flags: [u8; 5],
    timeouts: [u32; 2],
    snd_mss: u32,
    rcv_mss: u32,
    unacked: u32,
    sacked_and_lost: [u32; 2],
    retrans: u32,
    fackets: u32,
    pub last_data_sent: u32,
    last_ack_sent: u32,
    pub last_data_recv: u32,
    pub last_ack_recv: u32,
    pmtu_and_rcv_ssthresh: [u32; 2],
    rtt: u32,
    rttvar_to_pacing_rates: [u32; 12],
    pub bytes_acked: [u32; 2],
    pub bytes_received: [u32; 2],
    segments: [u32; 2],
    notsent_bytes: u32,
}

/// A TCP or UDP socket.
pub struct InternetSocket {
    pub inode: u64,
    pub local: SocketAddr,
    /// None unless it is connected.
    pub peer: Option<SocketAddr>,
    pub listens: bool,
}

pub struct TcpSocket {
    /// Zero for a connection that has not been accepted yet.
    pub inode: u64,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    state: u8,
    /// The bytes that have not been read. For a listener, the connections that have not been accepted.
    unread: u32,
    /// For a listener, how many such connections it takes.
    backlog: u32,
    pub info: TcpInfo,
}

/// The listeners, and the connections that are open or opening, of one network namespace.
pub struct TcpSockets(Vec<TcpSocket>);

/// A netlink socket stays in the namespace in which it was made, so a thread goes there just for that.
fn open_netlink(pid: u32) -> Result<OwnedFd> {
    let open = || {
        Ok(socket::socket(
            AddressFamily::Netlink,
            SockType::Datagram,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::NetlinkSockDiag,
        )?)
    };
    let process = procfs::process_dir(pid);
    if procfs::namespace(&process, "net") == procfs::namespace(Path::new("/proc/self"), "net") {
        return open();
    }
    let namespace = File::open(process.join("ns/net"))?;
    let visitor =
        std::thread::Builder::new().spawn(move || setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| open())?)?;
    visitor.join().map_err(|_| anyhow!("the thread panicked"))?
}

fn split_first<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    bytes.split_at_checked(size_of::<T>()).map(|(first, rest)| (bytemuck::pod_read_unaligned(first), rest))
}

fn parse_socket(payload: &[u8]) -> Option<TcpSocket> {
    let (message, mut attributes): (SocketMessage, _) = split_first(payload)?;
    let info = loop {
        let ([length, kind], rest): ([u16; 2], _) = split_first(attributes)?;
        if kind == INET_DIAG_INFO {
            break split_first(rest)?.0;
        }
        attributes = attributes.get(usize::from(length.max(4)).next_multiple_of(4)..)?;
    };
    let [local, remote] = [0, 1].map(|end| {
        let bytes @ [a, b, c, d, ..] = message.addresses[end];
        let address: IpAddr =
            if i32::from(message.family) == libc::AF_INET { [a, b, c, d].into() } else { bytes.into() };
        SocketAddr::new(address.to_canonical(), u16::from_be_bytes(message.ports[end]))
    });
    let SocketMessage { state, receive_queue: unread, send_queue: backlog, inode, .. } = message;
    Some(TcpSocket { inode: inode.into(), local, remote, state, unread, backlog, info })
}

fn dump(netlink: &OwnedFd, family: i32, sockets: &mut Vec<TcpSocket>) -> Result<()> {
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    let length = size_of::<DumpRequest>() as u32;
    let request = DumpRequest {
        header: MessageHeader { length, kind: SOCK_DIAG_BY_FAMILY, flags, sequence_and_port: [0; 2] },
        family: family as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: 1 << (INET_DIAG_INFO - 1),
        states: 1 << TCP_ESTABLISHED | 1 << TCP_SYN_SENT | 1 << TCP_CLOSE_WAIT | 1 << TCP_LISTEN,
        ..DumpRequest::zeroed()
    };
    socket::send(netlink.as_raw_fd(), bytemuck::bytes_of(&request), MsgFlags::empty())?;
    let mut buffer = vec![0; 32 << 10];
    while sockets.len() < MAX_SOCKETS {
        // The kernel makes the next part of a dump as this one is read, so there is never a need to wait.
        let length = socket::recv(netlink.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT)?;
        let mut rest = &buffer[..length];
        while let Some((header, _)) = split_first::<MessageHeader>(rest) {
            let payload = rest.get(size_of::<MessageHeader>()..header.length as usize).context("a message is cut")?;
            match i32::from(header.kind) {
                libc::NLMSG_DONE => return Ok(()),
                libc::NLMSG_ERROR => bail!("the kernel refused"),
                _ => sockets.extend(parse_socket(payload)),
            }
            rest = rest.get((header.length as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
    bail!("there are too many")
}

impl TcpSockets {
    /// Those in the process's namespace, as far as they can be listed.
    pub fn of(pid: u32) -> Self {
        Self::list(pid).0
    }

    /// None unless they can all be listed.
    pub fn all_of(pid: u32) -> Option<Self> {
        let (sockets, is_whole) = Self::list(pid);
        is_whole.then_some(sockets)
    }

    fn list(pid: u32) -> (Self, bool) {
        let mut sockets = Vec::new();
        let listed = open_netlink(pid).and_then(|netlink| {
            [libc::AF_INET, libc::AF_INET6].into_iter().try_for_each(|family| dump(&netlink, family, &mut sockets))
        });
        (Self(sockets), listed.or_trace(format_args!("list all TCP sockets of process {pid}")).is_some())
    }

    pub fn ends(&self) -> impl Iterator<Item = InternetSocket> {
        self.0.iter().map(|&TcpSocket { inode, local, remote, state, .. }| {
            let listens = state == TCP_LISTEN;
            InternetSocket { inode, local, peer: (!listens).then_some(remote), listens }
        })
    }

    fn listener_at(&self, address: SocketAddr) -> Option<&TcpSocket> {
        self.0.iter().filter(|socket| socket.state == TCP_LISTEN).find(|listener| {
            listener.local == address
                || (listener.local.ip().is_unspecified() && listener.local.port() == address.port())
        })
    }

    /// The servers' ends of the connections, each with the address of its listener.
    pub fn accepted(&self) -> impl Iterator<Item = (&TcpSocket, SocketAddr)> {
        let ports =
            foldhash::HashSet::from_iter(self.0.iter().filter(|it| it.state == TCP_LISTEN).map(|it| it.local.port()));
        let open = self.0.iter().filter(move |it| it.state == TCP_ESTABLISHED && ports.contains(&it.local.port()));
        open.filter_map(|socket| Some((socket, self.listener_at(socket.local)?.local)))
    }

    /// Whether this is the client's end of a connection, on which the last data went to the server.
    pub fn awaits_reply(&self, inode: u64) -> bool {
        self.0.iter().find(|socket| socket.inode == inode).is_some_and(|TcpSocket { local, info, .. }| {
            // The SYN counts as one byte.
            let has_asked = info.bytes_acked[0] > 1 || info.bytes_acked[1] > 0;
            has_asked && info.last_data_sent <= info.last_data_recv && self.listener_at(*local).is_none()
        })
    }

    /// What the connection with this inode is waiting for. None if it is only for the other program to write.
    pub fn state_of(&self, inode: u64) -> Option<TransportState> {
        let own = self.0.iter().find(|socket| socket.inode == inode && socket.state != TCP_LISTEN)?;
        let other = self.0.iter().find(|socket| (socket.local, socket.remote) == (own.remote, own.local));
        let is_on_this_host = own.remote.ip().is_loopback() || own.remote.ip() == own.local.ip();
        let listener = self.listener_at(own.remote).filter(|_| is_on_this_host && other.is_none());
        if listener.is_some_and(|listener| listener.unread > listener.backlog) {
            return Some(TransportState::ListenQueueFull);
        }
        if own.state == TCP_SYN_SENT {
            return Some(if own.info.retransmits > 0 { TransportState::SynResent } else { TransportState::Connecting });
        }
        let is_unread = other.is_some_and(|other| other.unread > 0);
        let is_window_closed = own.info.notsent_bytes > 0 && own.info.unacked == 0;
        let senders = [Some(own), other].into_iter().flatten().filter_map(|sender| sender.info.sending_state());
        senders.chain((is_unread || is_window_closed).then_some(TransportState::PeerNotReading)).max()
    }
}

impl TcpInfo {
    /// What holds up the bytes that this end has been given to send.
    fn sending_state(&self) -> Option<TransportState> {
        match self.unacked {
            0 => None,
            _ if self.retransmits > 0 || self.retrans > 0 => Some(TransportState::SegmentResent),
            _ if self.last_data_sent >= OVERDUE_ACK_MS + self.rtt / 500 => Some(TransportState::Unacknowledged),
            // Within a round trip, any ACK is simply on its way.
            _ if self.last_data_sent <= self.rtt / 500 => None,
            _ => (1..self.snd_mss).contains(&self.notsent_bytes).then_some(TransportState::DelayedAck),
        }
    }
}

/// Looks at connections, in a bounded share of the time.
pub struct TransportInspector(TimeAllowance);

impl Default for TransportInspector {
    fn default() -> Self {
        Self(TimeAllowance::new(200, Duration::from_millis(40)))
    }
}

impl TransportInspector {
    pub fn has_time(&self) -> bool {
        self.0.has_time()
    }

    /// What each of these sockets of the process is waiting for. It is empty if there is no time to look.
    pub fn states(&mut self, pid: u32, inodes: &[u64]) -> Vec<Option<TransportState>> {
        if !self.has_time() {
            return Vec::new();
        }
        self.0.spend(|| {
            let sockets = TcpSockets::of(pid);
            inodes.iter().map(|&inode| sockets.state_of(inode)).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use nix::sys::socket::{Backlog, SockaddrIn};

    use super::*;

    fn state(socket: impl AsFd) -> Option<TransportState> {
        TcpSockets::of(std::process::id()).state_of(rustix::fs::fstat(socket).unwrap().st_ino)
    }

    #[test]
    fn a_peer_that_does_not_read_is_told_from_one_that_does_not_answer() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, _) = listener.accept().unwrap();
        assert_eq!(state(&client), None);
        client.write_all(b"hello").unwrap();
        server.peek(&mut [0]).unwrap();
        assert_eq!((state(&client), state(&server)), (Some(TransportState::PeerNotReading), None));

        let sockets = TcpSockets::of(std::process::id());
        let (accepted, _) = sockets.accepted().find(|(_, address)| *address == listener.local_addr().unwrap()).unwrap();
        assert_eq!((accepted.remote, accepted.info.bytes_received), (client.local_addr().unwrap(), [5, 0]));
        assert_eq!(accepted.info.bytes_acked, [0, 0]);
    }

    #[test]
    fn a_full_listen_queue_is_seen_from_the_connection_that_it_keeps_out() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        socket::listen(&listener, Backlog::new(0).unwrap()).unwrap();
        let _first = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let second = socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_NONBLOCK, None).unwrap();
        let address = SockaddrIn::new(127, 0, 0, 1, listener.local_addr().unwrap().port());
        assert_eq!(socket::connect(second.as_raw_fd(), &address), Err(nix::errno::Errno::EINPROGRESS));
        assert_eq!(state(&second), Some(TransportState::ListenQueueFull));
    }
}
