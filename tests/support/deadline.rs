//! Ends a test that hangs, so that it fails with a message and the other tests still run.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use slowcall_recorder::sys::procfs;

const LIMIT: Duration = Duration::from_secs(600);

/// Until it is dropped, kills the processes that this one has started in a folder, each time that the limit passes.
pub struct Deadline(Sender<()>);

impl Deadline {
    /// None for a benchmark and for the `long` tests, which take hours.
    pub fn for_this_test(folder: PathBuf) -> Option<Self> {
        let test =
            std::thread::current().name().filter(|name| name.contains("::") && !name.contains("::long::"))?.to_owned();
        let (sender, dropped) = mpsc::channel();
        std::thread::spawn(move || {
            let is_in_folder =
                |&pid: &u32| procfs::process_dir(pid).join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(&folder));
            while dropped.recv_timeout(LIMIT) == Err(RecvTimeoutError::Timeout) {
                for pid in procfs::descendants(std::process::id()).into_iter().filter(is_in_folder) {
                    eprintln!("{test} is not done after {LIMIT:?}; killing {:?}", procfs::thread_name(pid, pid));
                    let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
                }
            }
        });
        Some(Self(sender))
    }
}
