//! Finds what a blocked system call is waiting for, from its number and arguments. A file descriptor is looked up in
//! `/proc`.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};
use slowcall_format::WaitObject;
use slowcall_format::base::log::LogError;

use super::sockets;
use crate::arch::x86_64::perf::portable_syscall;
use crate::sys::procfs::{descriptor_link, read_descriptor_link};

/// Reading the tables of sockets takes milliseconds. So the next read must wait this many times as long as the last
/// took, up to `MAX_SOCKET_TABLE_DELAY`.
const SOCKET_TABLE_BACKOFF: u32 = 200;
const MAX_SOCKET_TABLE_DELAY: Duration = Duration::from_secs(10);
const MAX_SOCKETS: usize = 1 << 16;

/// What a system call waits for, as far as its arguments say.
pub enum WaitTarget {
    /// The arguments say all that can be known.
    Known(WaitObject),
    Descriptor(u32),
    /// A lock on the file with this descriptor.
    FileLock(u32),
    /// A `poll` of a single descriptor, whose `pollfd` is at this address in the process.
    Poll(u64),
}

impl WaitTarget {
    /// None for a system call that isn't known to wait for one particular thing.
    #[allow(non_upper_case_globals)]
    pub fn of(number: i64, [first, second, _]: [u64; 3]) -> Option<Self> {
        use libc::*;
        Some(match portable_syscall(number) {
            SYS_futex => Self::Known(WaitObject::Futex(first)),
            SYS_nanosleep | SYS_clock_nanosleep => Self::Known(WaitObject::Timer),
            SYS_ppoll if second == 0 => Self::Known(WaitObject::Timer),
            SYS_pselect6 if first as i32 == 0 => Self::Known(WaitObject::Timer),
            SYS_ppoll if second == 1 => Self::Poll(first),
            SYS_flock => Self::FileLock(first as u32),
            SYS_fcntl if [F_SETLKW, F_OFD_SETLKW].contains(&(second as i32)) => Self::FileLock(first as u32),
            SYS_read | SYS_readv | SYS_pread64 | SYS_preadv | SYS_preadv2 | SYS_write | SYS_writev | SYS_pwrite64
            | SYS_pwritev | SYS_pwritev2 | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg | SYS_sendto | SYS_sendmsg
            | SYS_sendmmsg | SYS_accept | SYS_accept4 | SYS_connect | SYS_fsync | SYS_fdatasync
            | SYS_sync_file_range | SYS_syncfs | SYS_fallocate | SYS_ftruncate | SYS_getdents64 => {
                Self::Descriptor(first as u32)
            }
            SYS_sync | SYS_msync | SYS_renameat2 | SYS_unlinkat | SYS_mkdirat | SYS_truncate => {
                Self::Known(WaitObject::File(String::new()))
            }
            _ => return None,
        })
    }
}

/// The path of a descriptor's file. None if the descriptor no longer refers to this inode.
pub fn path_of(pid: u32, descriptor: u32, inode: u64) -> Option<String> {
    let path = read_descriptor_link(pid, descriptor)?;
    (cached_statx(pid, descriptor)?.stx_ino == inode).then_some(path)
}

/// The type and inode of a descriptor's file, from the kernel's cache. A plain `stat` could wait for a stalled file
/// server.
fn cached_statx(pid: u32, descriptor: u32) -> Option<Statx> {
    statx(CWD, descriptor_link(pid, descriptor), AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::INO)
        .or_trace(format_args!("stat descriptor {descriptor} of process {pid}"))
}

/// Classifies anything but a socket by its inode's mode.
pub fn file_or_device(mode: u32, name: String) -> WaitObject {
    match mode & libc::S_IFMT {
        libc::S_IFREG | libc::S_IFDIR | libc::S_IFBLK => WaitObject::File(name),
        _ => WaitObject::Device(name),
    }
}

/// Finds the file, socket or device that a process's descriptor refers to now.
#[derive(Default)]
pub struct DescriptorResolver {
    /// Each socket's peer, by the socket's inode. None for a socket that the tables list with no peer, or don't list.
    peers: HashMap<u64, Option<SocketAddr>>,
    /// The tables of sockets aren't read again before this.
    next_table_read: Option<Instant>,
}

impl DescriptorResolver {
    pub fn look_up(&mut self, pid: u32, descriptor: u32) -> Option<WaitObject> {
        let name = read_descriptor_link(pid, descriptor)?;
        if let Some(inode) = sockets::inode_in_link(&name) {
            return Some(WaitObject::Socket(self.peer(pid, inode).unwrap_or(name)));
        }
        Some(file_or_device(
            if name.starts_with('/') { cached_statx(pid, descriptor)?.stx_mode.into() } else { libc::S_IFIFO },
            name,
        ))
    }

    fn peer(&mut self, pid: u32, inode: u64) -> Option<String> {
        let began = Instant::now();
        if !self.peers.contains_key(&inode) && self.next_table_read.is_none_or(|next| began >= next) {
            let sockets = sockets::of_internet(pid).take(MAX_SOCKETS);
            self.peers = sockets.filter_map(|socket| Some((socket.inode, Some(socket.peer?)))).collect();
            self.peers.entry(inode).or_default();
            self.next_table_read = Some(began + (began.elapsed() * SOCKET_TABLE_BACKOFF).min(MAX_SOCKET_TABLE_DELAY));
        }
        self.peers.get(&inode)?.map(|peer| peer.to_string())
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_descriptor_is_a_file_a_peer_or_a_device() {
        let look_up = |file: &dyn AsRawFd| {
            DescriptorResolver::default().look_up(std::process::id(), file.as_raw_fd() as u32).unwrap()
        };
        for listener in ["127.0.0.1:0", "[::1]:0"].into_iter().filter_map(|address| TcpListener::bind(address).ok()) {
            let address = listener.local_addr().unwrap();
            assert_eq!(look_up(&TcpStream::connect(address).unwrap()), WaitObject::Socket(address.to_string()));
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(
            look_up(file.as_file()),
            WaitObject::File(file.path().canonicalize().unwrap().to_str().unwrap().into())
        );
        assert_eq!(look_up(&std::fs::File::open("/dev/null").unwrap()), WaitObject::Device("/dev/null".into()));
        assert!(matches!(look_up(&std::io::pipe().unwrap().0), WaitObject::Device(name) if name.starts_with("pipe:")));
    }
}
