//! What the tests of every tier and the benchmarks share: above all `Work`, a scratch folder to run slowcall in.

#![allow(dead_code, unused_imports, reason = "each binary uses a part of this")]
#![allow(clippy::let_underscore_must_use, reason = "a clean-up can find its process gone, and must not panic")]

mod deadline;
pub mod echo;
pub mod go;
mod guest;
mod libc;
mod machine;
pub mod otlp;
mod readers;
mod recordings;
pub mod requests;
mod results;
mod running;
mod sched_source;
pub mod services;

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use nix::fcntl::{Flock, FlockArg};
use slowcall_format::base::address::LiveAddress;

use deadline::Deadline;
pub use guest::*;
pub use machine::*;
pub use readers::*;
pub use recordings::*;
pub use results::*;
pub use running::*;
pub use sched_source::*;

pub use self::libc::*;

pub const SLOWCALL: &str = env!("CARGO_BIN_EXE_slowcall");
pub const EVERYTHING: &str = "--min-duration 0 --budget off --buffer-size 64MiB";
pub const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";
/// Keeps root from using BPF.
pub const WITHOUT_BPF: &str = "setpriv --bounding-set -bpf,-sys_admin";

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Runs one of the scripts that fetch into the cache, and returns the folder that it prints.
fn fetch(script: &str, arguments: &[&str]) -> PathBuf {
    let output = Command::new(source("scripts").join(script)).args(arguments).stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{script} {arguments:?}: {}", text(&output.stderr));
    text(&output.stdout).trim_end().into()
}

/// The folder in which these packages of a Debian suite are unpacked, without their dependencies.
pub fn debian_packages(suite: &str, packages: &[&str]) -> PathBuf {
    fetch("fetch-packages", &[&[suite], packages].concat())
}

/// The folder of a package of conda-forge. None, and a word on that, if it can't be fetched here.
pub fn conda_package(package: &str) -> Option<PathBuf> {
    let can_fetch = std::env::var_os("CI").is_some() || Command::new("micromamba").arg("--version").output().is_ok();
    if !can_fetch {
        eprintln!("{package} is skipped, since micromamba is not installed");
    }
    can_fetch.then(|| fetch("fetch-conda", &[package]))
}

/// The interpreter of this version of Python.
pub fn python(version: &str) -> Option<PathBuf> {
    Some(conda_package(&format!("python={version}"))?.join(format!("bin/python{version}")))
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// As a shell gives it.
pub fn status(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + std::os::unix::process::ExitStatusExt::signal(&status).unwrap())
}

/// In a guest, the folder on its own disk where tests work. It has slowcall and some workloads, built beforehand.
fn guest_disk() -> Option<PathBuf> {
    std::env::var_os("SLOWCALL_TEST_DISK").map(Into::into)
}

pub struct Work(tempfile::TempDir, Flock<File>, Option<Deadline>);

impl Work {
    pub fn new() -> Self {
        Self::locked(FlockArg::LockShared, std::env::temp_dir())
    }

    /// Waits until no other test runs: beside one, the true cause of most stalls is that test. The folder is on a disk.
    pub fn alone() -> Self {
        Self::locked(FlockArg::LockExclusive, "/var/tmp".into())
    }

    fn locked(how: FlockArg, parent: PathBuf) -> Self {
        let lock = Flock::lock(File::open(source("Cargo.toml")).unwrap(), how).unwrap();
        let slowcall = guest_disk().map_or(SLOWCALL.into(), |disk| disk.join("slowcall").display().to_string());
        let parent = guest_disk().unwrap_or(parent);
        let mut folder = tempfile::Builder::new().prefix("slowcall-test-").tempdir_in(parent).unwrap();
        folder.disable_cleanup(std::env::var_os("SLOWCALL_TEST_KEEP").is_some());
        std::fs::set_permissions(folder.path(), std::fs::Permissions::from_mode(0o777)).unwrap();
        // A copy that another user can run. `cp` makes it, so that no fork of ours has it open for writing.
        let deadline = Deadline::for_this_test(folder.path().into());
        let work = Self(folder, lock, deadline);
        work.ok(&format!("ln '{slowcall}' slowcall 2>/dev/null || cp '{slowcall}' slowcall"));
        work
    }

    /// A folder whose `slowcall.data` is a recording with a stall, in version 1 of the format.
    pub fn with_sample() -> Self {
        let work = Self::new();
        work.ok(&format!("cp '{}' slowcall.data", source("tests/recordings/version-1.data").display()));
        work
    }

    /// Each file's name, kind, target and checksum.
    pub fn listing(&self) -> String {
        self.ok(
            "rm -rf .cache; find . -printf '%p %y %l\\n' | sort; find . -type f ! -name slowcall | sort | xargs cksum",
        )
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        text(&std::fs::read(self.path(name)).unwrap_or_default())
    }

    fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("bash");
        let path = format!("{}:{}:/usr/sbin", self.0.path().display(), std::env::var("PATH").unwrap());
        command.args(["-o", "pipefail", "-c", line]).current_dir(self.0.path()).env("PATH", path).stdin(Stdio::null());
        // The first user to plan a binary makes this folder. Any other then works without a cache.
        command.env("XDG_CACHE_HOME", self.path(".cache")).env_remove("DEBUGINFOD_URLS");
        command
    }

    /// Runs a line of shell, in which `slowcall` is the one under test.
    pub fn run(&self, line: &str) -> Output {
        self.shell(line).output().unwrap()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "{line}: {}\n{}{}", output.status, text(&output.stdout), text(&output.stderr));
        text(&output.stdout)
    }

    /// Checks that the line fails with this status, prints no result, and says all of `words`.
    #[track_caller]
    pub fn refuses(&self, line: &str, expected: i32, words: &[&str]) {
        let output = self.run(line);
        let said = text(&output.stderr);
        assert_eq!((status(output.status), text(&output.stdout).as_str()), (expected, ""), "{line}: {said}");
        assert!(words.iter().all(|word| said.contains(word)), "{line}: {said}");
    }

    /// Builds `tests/workloads/NAME.c` as `NAME`.
    pub fn workload(&self, name: &str) -> &Self {
        self.workload_with(name, "")
    }

    pub fn workload_with(&self, name: &str, flags: &str) -> &Self {
        let built = guest_disk().map(|disk| disk.join(format!("{name}{flags}"))).filter(|built| built.exists());
        let code = source(&format!("tests/workloads/{name}.c"));
        self.ok(&match built {
            Some(built) => format!("cp --remove-destination '{}' {name}", built.display()),
            None => format!("gcc -O2 -pthread {flags} '{}' -o {name}", code.display()),
        });
        self
    }

    /// Where a function of one of the folder's programs is in a process that runs it.
    pub fn function_in(&self, pid: u32, program: &str, function: &str) -> LiveAddress {
        let value = u64::from_str_radix(&self.ok(&format!("nm {program} | grep ' {function}$'"))[..16], 16).unwrap();
        let maps = slowcall_recorder::process::Process::open(pid).unwrap().maps().unwrap();
        let start = maps.iter().find(|mapping| mapping.path.ends_with(program)).unwrap().range.start;
        // The symbols of a program that was built for a fixed address have that in them.
        if value >= start.0 { LiveAddress(value) } else { start + value }
    }

    /// Builds one of the objects in `tests/bpf/programs.bpf.c`, or an example. Returns its file.
    pub fn bpf(&self, name: &str) -> String {
        let example = source(&format!("examples/{name}.bpf.c"));
        let file = if example.exists() { example } else { source("tests/bpf/programs.bpf.c") };
        self.ok(&format!(
            "clang-19 -O2 -g -target bpf -Wall -Werror -I/usr/include/x86_64-linux-gnu -D{} -c '{}' -o {name}.o",
            name.to_uppercase(),
            file.display()
        ));
        format!("{name}.o")
    }
}
