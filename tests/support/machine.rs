//! What the tests need of the machine: facts about a process, ports and cgroups.

use std::fs::File;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::{AS_NOBODY, is_root};

/// Each of a process's executable or shared mappings, with a checksum of the former.
pub fn code(pid: u32) -> Vec<(String, u32)> {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let found = maps.lines().filter(|line| !line.ends_with("[vsyscall]")).filter_map(|line| {
        let (range, permissions) = line.split_once(' ').map(|(range, rest)| (range, &rest[..4]))?;
        let [start, end] = <[&str; 2]>::from(range.split_once('-')?).map(|edge| u64::from_str_radix(edge, 16).unwrap());
        let mut bytes = vec![0; if permissions.contains('x') { (end - start) as usize } else { 0 }];
        memory.read_exact_at(&mut bytes, start).ok()?;
        permissions
            .contains(['x', 's'])
            .then(|| (format!("{range} {}", line.split_whitespace().nth(5).unwrap_or("")), crc32fast::hash(&bytes)))
    });
    found.collect()
}

/// A figure in kilobytes from `/proc/PID/status`.
pub fn kilobytes(pid: u32, key: &str) -> u64 {
    slowcall_recorder::sys::procfs::TaskStatus::read(format!("/proc/{pid}").as_ref()).unwrap().number(key).into()
}

/// The folder of PostgreSQL's programs, and what goes before a command so that it doesn't run as root.
pub fn postgresql() -> (String, &'static str) {
    let versions = std::fs::read_dir("/usr/lib/postgresql").unwrap().map(|entry| entry.unwrap().path().join("bin"));
    let bin = versions.filter(|bin| bin.join("postgres").exists()).max().unwrap().display().to_string();
    (bin, if is_root() { AS_NOBODY } else { "" })
}

/// A port on loopback that was free a moment ago.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A cgroup with a quota of a fifth of a CPU. Its processes move out when it is dropped.
pub struct Quota(pub PathBuf);

impl Quota {
    pub fn new() -> Self {
        let is_v1 = Path::new("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").exists();
        let (root, limit) =
            if is_v1 { ("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us") } else { ("/sys/fs/cgroup", "cpu.max") };
        let quota = Self(Path::new(root).join(format!("slowcall-test-{}", std::process::id())));
        std::fs::create_dir(&quota.0).unwrap();
        std::fs::write(quota.0.join(limit), "20000").unwrap();
        std::fs::set_permissions(quota.0.join("cgroup.procs"), std::fs::Permissions::from_mode(0o666)).unwrap();
        quota
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        for pid in std::fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default().lines() {
            let _ = std::fs::write(self.0.with_file_name("cgroup.procs"), pid);
        }
        let _ = std::fs::remove_dir(&self.0);
    }
}

/// A cgroup with a limit of memory. Whatever is still in it is killed when it is dropped.
pub struct MemoryLimit(PathBuf);

impl MemoryLimit {
    pub fn new(name: &str, mebibytes: u64) -> Self {
        let is_v1 = Path::new("/sys/fs/cgroup/memory/memory.limit_in_bytes").exists();
        let (root, limit) =
            if is_v1 { ("/sys/fs/cgroup/memory", "memory.limit_in_bytes") } else { ("/sys/fs/cgroup", "memory.max") };
        let group = Self(Path::new(root).join(format!("slowcall-test-{name}-{}", std::process::id())));
        std::fs::create_dir(&group.0).unwrap();
        std::fs::write(group.0.join(limit), (mebibytes << 20).to_string()).unwrap();
        group
    }

    /// A line of shell that runs the command in it.
    pub fn inside(&self, command: &str) -> String {
        format!("sh -c 'echo $$ >{}/cgroup.procs && exec \"$@\"' sh {command}", self.0.display())
    }

    /// In bytes.
    pub fn charged(&self) -> u64 {
        let read = |name: &str| std::fs::read_to_string(self.0.join(name));
        read("memory.usage_in_bytes").or_else(|_| read("memory.current")).unwrap().trim().parse().unwrap()
    }

    pub fn kills(&self) -> u64 {
        let read = |name: &str| std::fs::read_to_string(self.0.join(name));
        let events = read("memory.oom_control").or_else(|_| read("memory.events")).unwrap();
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")).unwrap().parse().unwrap()
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        for _ in 0..500 {
            for pid in std::fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default().lines() {
                let _ =
                    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.parse().unwrap()), nix::sys::signal::SIGKILL);
            }
            if std::fs::remove_dir(&self.0).is_ok() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
}

/// The kilobytes of code pages that a process has private copies of.
pub fn copied_code(pid: u32) -> u64 {
    let (smaps, mut is_code) = (std::fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap(), false);
    let copies = smaps.lines().filter_map(|line| {
        let words: Vec<&str> = line.split_whitespace().collect();
        if !words[0].ends_with(':') {
            is_code = words[1].contains('x') && !line.ends_with("[vdso]");
        }
        (is_code && words[0] == "Anonymous:").then(|| words[1].parse::<u64>().unwrap())
    });
    copies.sum()
}

/// A cgroup in the hierarchy that systemd uses, below a slice of the test's own. It is there only while a service runs in it.
pub struct ServiceGroup(pub PathBuf);

impl ServiceGroup {
    pub fn new(name: &str) -> Self {
        let name = format!("slowcall-test-{name}-{}", std::process::id());
        let slice = slowcall_recorder::sys::cgroup::service_roots()[0].join(format!("{name}.slice"));
        std::fs::create_dir(&slice).unwrap();
        Self(slice.join(format!("{name}.service")))
    }

    /// Makes the cgroup, and returns a line of shell that runs the command in it.
    pub fn inside(&self, command: &str) -> String {
        std::fs::create_dir_all(&self.0).unwrap();
        format!("sh -c 'echo $$ >{}/cgroup.procs && exec \"$@\"' sh {command}", self.0.display())
    }

    pub fn remove(&self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}

impl Drop for ServiceGroup {
    fn drop(&mut self) {
        self.remove();
        let _ = std::fs::remove_dir(self.0.parent().unwrap());
    }
}

/// Waits until a recorder has patched the process.
pub fn await_patch(pid: u32) {
    let maps = || std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    // The pause in which the stubs are mapped also writes the jumps.
    super::eventually("the process is patched", || maps().contains("slowcall-stubs"));
}

pub fn descriptor_count(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}
