//! Reads the tables of sockets in `/proc/PID/net`, which are those of the process's network namespace.
//!
//! That takes milliseconds. Borrowing the socket with `pidfd_getfd` would be quicker, but while the recorder had it, the
//! program's `close` would not take it out of an epoll set.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use slowcall_format::base::log::LogError;

use super::tcp_diag::{InternetSocket, TcpSockets};
use crate::sys::procfs;

/// `TCP_LISTEN`, as the tables show a state.
const TCP_LISTEN: &str = "0A";
/// `__SO_ACCEPTCON`, as the table of Unix sockets shows the flags.
const UNIX_LISTENS: &str = "00010000";
/// A server opens its listeners early, so they have lower numbers than this.
const MAX_LISTENER_DESCRIPTOR: u32 = 256;

/// What a socket is to the program that has it.
#[derive(Debug, PartialEq)]
pub enum SocketRole {
    Listener {
        address: String,
    },
    /// The server's end of a connection. `ends` are its own address and the client's, which a Unix socket lacks.
    Accepted {
        listener: String,
        ends: Option<[SocketAddr; 2]>,
    },
    /// The client's end of a connection.
    Opened {
        ends: [SocketAddr; 2],
    },
}

/// The inode in the target of a descriptor's link, if that is a socket.
pub fn inode_in_link(target: &str) -> Option<u64> {
    target.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

/// The inode of a descriptor's socket. None if it is no socket.
pub fn inode_of(pid: u32, descriptor: u32) -> Option<u64> {
    inode_in_link(&procfs::read_descriptor_link(pid, descriptor)?)
}

fn lines(pid: u32, table: &str) -> impl Iterator<Item = String> + use<> {
    let file = File::open(procfs::process_dir(pid).join("net").join(table));
    let file = file.or_trace(format_args!("open the {table} table of process {pid}"));
    let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
    lines.map_while(|line| Some(String::from_utf8_lossy(&line.or_trace("read a table of sockets")?).into()))
}

/// The tables of TCP and UDP sockets. A connection is in the same one as its listener.
const INTERNET_TABLES: [&str; 4] = ["tcp", "tcp6", "udp", "udp6"];

pub fn of_internet(pid: u32) -> impl Iterator<Item = InternetSocket> {
    INTERNET_TABLES.into_iter().flat_map(move |table| in_table(pid, table))
}

fn in_table(pid: u32, table: &str) -> impl Iterator<Item = InternetSocket> + use<> {
    lines(pid, table).filter_map(|line| {
        let mut words = line.split_ascii_whitespace().skip(1);
        let (local, peer) = (parse_address(words.next()?)?, parse_address(words.next()?)?);
        let listens = words.next()? == TCP_LISTEN;
        let inode = words.nth(5)?.parse().ok()?;
        Some(InternetSocket { inode, local, peer: Some(peer).filter(|peer| peer.port() != 0), listens })
    })
}

/// In the tables, an address is 32-bit words in the host's order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = hex::decode(address).ok()?;
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    let address =
        <[u8; 4]>::try_from(&*bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
    Some(SocketAddr::new(address.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// The roles of the sockets with these inodes, as far as the namespace has them. Some have no role, or no address to show it
/// by: a socket pair, or the client's end of a Unix socket.
pub fn roles(pid: u32, inodes: &HashSet<u64>) -> HashMap<u64, Option<SocketRole>> {
    // Reading a table of TCP sockets takes long even if it is empty, so no more are read than it takes.
    let mut found = unix_roles(pid, inodes);
    // Those tables also have each socket in TIME_WAIT, of which a busy host has thousands. `sock_diag` leaves them out.
    let listed = (found.len() < inodes.len()).then(|| TcpSockets::all_of(pid)).flatten();
    found.extend(listed.iter().flat_map(|sockets| internet_roles(sockets.ends(), inodes)));
    for table in INTERNET_TABLES.into_iter().filter(|table| listed.is_none() || !table.starts_with("tcp")) {
        if found.len() < inodes.len() {
            found.extend(internet_roles(in_table(pid, table), inodes));
        }
    }
    found
}

pub fn is_unix(pid: u32, descriptor: u32) -> bool {
    let (link, mut protocol) = (procfs::process_dir(pid).join(format!("fd/{descriptor}")), [0; 32]);
    rustix::fs::getxattr(link, "system.sockprotoname", &mut protocol).is_ok() && protocol.starts_with(b"UNIX")
}

/// The paths on which the process listens, going by its first descriptors.
pub fn unix_listeners(pid: u32) -> Vec<String> {
    let inodes = (0..MAX_LISTENER_DESCRIPTOR).filter_map(|descriptor| inode_of(pid, descriptor));
    let paths = unix_roles(pid, &inodes.collect()).into_values().filter_map(|role| match role {
        Some(SocketRole::Listener { address }) => Some(address),
        _ => None,
    });
    paths.collect()
}

fn internet_roles(
    all: impl Iterator<Item = InternetSocket>,
    inodes: &HashSet<u64>,
) -> HashMap<u64, Option<SocketRole>> {
    let sockets = Vec::from_iter(all.filter(|socket| socket.listens || inodes.contains(&socket.inode)));
    let mut listeners: HashMap<u16, Vec<SocketAddr>> = HashMap::new();
    for listener in sockets.iter().filter(|socket| socket.listens) {
        listeners.entry(listener.local.port()).or_default().push(listener.local);
    }
    let listener_of = |local: SocketAddr| {
        let candidates = listeners.get(&local.port())?.iter();
        let fitting = candidates.filter(|listener| **listener == local || listener.ip().is_unspecified());
        fitting.max_by_key(|listener| **listener == local)
    };
    let role = |socket: &InternetSocket| match (socket.peer, listener_of(socket.local)) {
        (None, _) => socket.listens.then(|| SocketRole::Listener { address: socket.local.to_string() }),
        (Some(peer), Some(listener)) => {
            Some(SocketRole::Accepted { listener: listener.to_string(), ends: Some([socket.local, peer]) })
        }
        (Some(peer), None) => Some(SocketRole::Opened { ends: [socket.local, peer] }),
    };
    let wanted = sockets.iter().filter(|socket| inodes.contains(&socket.inode));
    wanted.map(|socket| (socket.inode, role(socket))).collect()
}

/// An accepted Unix socket has its listener's path.
fn unix_roles(pid: u32, inodes: &HashSet<u64>) -> HashMap<u64, Option<SocketRole>> {
    let (mut listening, mut wanted) = (HashSet::new(), Vec::new());
    for line in lines(pid, "unix") {
        // The inode is padded to five columns, and the path may have spaces.
        let [_, _, _, flags, _, _, rest] = line.splitn(7, ' ').collect::<Vec<_>>()[..] else { continue };
        let (inode, path) = rest.trim_start().split_once(' ').unwrap_or((rest.trim_start(), ""));
        // An abstract name shows each zero as "@", and many programs pad theirs.
        let path = if path.starts_with('@') { path.trim_end_matches('@') } else { path };
        if flags == UNIX_LISTENS {
            listening.insert(path.to_owned());
        }
        let inode = inode.parse().ok().filter(|inode| inodes.contains(inode));
        wanted.extend(inode.map(|inode| (inode, flags == UNIX_LISTENS, path.to_owned())));
    }
    let role = |listens: bool, path: String| match listens {
        true => Some(SocketRole::Listener { address: path }),
        false => listening.contains(&path).then_some(SocketRole::Accepted { listener: path, ends: None }),
    };
    wanted.into_iter().map(|(inode, listens, path)| (inode, role(listens, path))).collect()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    fn role(socket: impl AsFd) -> Option<SocketRole> {
        let inode = rustix::fs::fstat(&socket).unwrap().st_ino;
        roles(std::process::id(), &[inode].into()).remove(&inode).flatten()
    }

    #[test]
    fn each_end_of_a_connection_has_its_role() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let address = server.to_string();
        let opened = TcpStream::connect(&address).unwrap();
        let (accepted, client) = listener.accept().unwrap();
        assert_eq!(role(&listener), Some(SocketRole::Listener { address: address.clone() }));
        assert_eq!(role(&opened), Some(SocketRole::Opened { ends: [client, server] }));
        assert_eq!(role(&accepted), Some(SocketRole::Accepted { listener: address, ends: Some([server, client]) }));

        let folder = tempfile::tempdir().unwrap();
        let path = format!("{}/two words", folder.path().display());
        let listener = UnixListener::bind(&path).unwrap();
        let opened = UnixStream::connect(&path).unwrap();
        assert_eq!(role(&listener), Some(SocketRole::Listener { address: path.clone() }));
        assert_eq!(role(listener.accept().unwrap().0), Some(SocketRole::Accepted { listener: path, ends: None }));
        assert_eq!((role(opened), role(UnixStream::pair().unwrap().0)), (None, None));
    }
}
