//! Finds the folders of a process's cgroups, of version 1 or 2, even if the recorder is in another container.
//!
//! The kernel names a cgroup by its path from the root of the reader's cgroup namespace, so a sidecar sees its
//! neighbour's cgroup as `/../app`. In any process's `mountinfo`, it names the cgroup at the root of a mount in the
//! same way. Matching the two paths gives the folder, either in the recorder's own mounts or in the process's, through
//! `/proc/PID/root`:
//!
//! ```text
//! /proc/PID/cgroup      0::/../app/worker
//! /proc/PID/mountinfo      /../app  is mounted at  /sys/fs/cgroup
//! the folder                       /proc/PID/root/sys/fs/cgroup/worker
//! ```

use std::path::{Path, PathBuf};

use ::procfs::process::MountInfo;
use ::procfs::{FromBufRead, ProcessCGroup, ProcessCGroups};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use slowcall_format::base::log::LogError;

use super::procfs::{self, Stat};

/// How many of a process's ancestors have their mounts searched too. A process in a `chroot` sees no cgroup mount, but
/// its parent or grandparent may.
const MAX_ANCESTORS: usize = 2;
/// The most cgroups on one level that [`search`] looks at.
const MAX_SEARCHED: usize = 10_000;
/// The inode of the host's cgroup namespace, which the kernel fixes as `PROC_CGROUP_INIT_INO`.
const INITIAL_CGROUP_NAMESPACE: u64 = 0xefff_fffb;

#[derive(Clone, Debug, PartialEq)]
pub struct Cgroup {
    /// A path by which the recorder can open the cgroup's files.
    pub folder: PathBuf,
    /// The cgroup's path in its hierarchy, such as `/system.slice/redis.service`.
    pub name: String,
}

/// A process's cgroup, followed by its ancestors as far up as some mount shows them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CgroupChain {
    pub groups: Vec<Cgroup>,
    /// Whether `groups` has every cgroup that could put a limit on the process.
    pub is_complete: bool,
}

/// A cgroup's path from the root of the recorder's cgroup namespace: `up` times `..`, and then the path `down`.
struct CgroupPath {
    up: usize,
    down: PathBuf,
}

struct CgroupMount {
    id: u64,
    /// The cgroup whose folder is the mount point.
    root: CgroupPath,
    point: PathBuf,
}

impl CgroupPath {
    fn parse(path: &str) -> Self {
        let names = || path.split('/').filter(|name| !name.is_empty());
        let up = names().take_while(|&name| name == "..").count();
        Self { up, down: names().skip(up).collect() }
    }
}

/// Undoes the octal escapes that `mountinfo` has for white space and backslashes.
fn unescape(path: &str) -> String {
    path.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n").replace(r"\134", r"\")
}

/// The cgroup mounts in `mountinfo`: those of version 1 that have `v1_controller`, or without one, those of version 2.
fn mounts(mountinfo: &str, v1_controller: Option<&str>) -> Vec<CgroupMount> {
    let is_wanted = |mount: &MountInfo| match v1_controller {
        Some(name) => mount.fs_type == "cgroup" && mount.super_options.contains_key(name),
        None => mount.fs_type == "cgroup2",
    };
    let convert = |mount: MountInfo| CgroupMount {
        id: mount.mnt_id as u64,
        root: CgroupPath::parse(&unescape(&mount.root)),
        point: unescape(&mount.mount_point.to_string_lossy()).into(),
    };
    // A host can have thousands of mounts, so only the likely lines are parsed.
    let lines = mountinfo.lines().filter(|line| line.contains(" - cgroup"));
    let parsed = lines.filter_map(|line| MountInfo::from_line(line).or_log("parse a line of mountinfo"));
    parsed.filter(is_wanted).map(convert).collect()
}

/// The cgroup that has `controller`, among those in the text of a process's `cgroup` file: the one of version 1 that
/// names the controller, or else the one of version 2, which names none.
fn cgroup_with(controller: &str, membership: &str) -> Option<ProcessCGroup> {
    let ProcessCGroups(all) = ProcessCGroups::from_buf_read(membership.as_bytes()).or_log("parse a list of cgroups")?;
    let v1 = all.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == controller));
    v1.or_else(|| all.iter().find(|cgroup| cgroup.controllers.is_empty())).cloned()
}

/// Whether the folder is that of the host's root cgroup. Only that has `release_agent` in version 1, and only that lacks
/// `cgroup.events` in version 2.
pub fn is_root(folder: &Path) -> bool {
    let has = |file: &str| folder.join(file).exists();
    has("release_agent") || (has("cgroup.controllers") && !has("cgroup.events"))
}

/// Whether the recorder is in a cgroup namespace other than the host's.
pub fn has_own_namespace() -> bool {
    procfs::namespace(Path::new("/proc/self"), "cgroup").is_some_and(|id| id != INITIAL_CGROUP_NAMESPACE)
}

/// Where the recorder has the hierarchies mounted in which systemd and the container runtimes keep services apart.
pub fn service_roots() -> Vec<PathBuf> {
    let mountinfo = procfs::try_text("/proc/self/mountinfo").unwrap_or_default();
    let mut named = mounts(&mountinfo, Some("name"));
    named.retain(|mount| mount.point.ends_with("systemd"));
    mounts(&mountinfo, None).into_iter().chain(named).map(|mount| mount.point).collect()
}

/// The cgroup, in such a hierarchy, of the process whose folder in `/proc` is `dir`.
pub fn service_path(dir: &Path) -> Option<PathBuf> {
    Some(cgroup_with("name=systemd", &procfs::try_text(dir.join("cgroup"))?)?.pathname.into())
}

/// Finds the cgroup that holds `pid`, when only the end of its path is known. From `top`, the path goes through
/// `unknown` levels of any name and then through `down`. Returns that path, relative to `top`.
fn search(top: &Path, unknown: usize, down: &Path, pid: u32) -> Option<PathBuf> {
    let mut level = vec![top.to_owned()];
    for _ in 0..unknown {
        let entries = level.iter().flat_map(|folder| procfs::entries(folder));
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        level = folders.map(|entry| entry.path()).take(MAX_SEARCHED).collect();
    }
    let has_process = |folder: &PathBuf| {
        procfs::try_text(folder.join("cgroup.procs"))
            .is_some_and(|pids| pids.lines().any(|line| line.parse() == Ok(pid)))
    };
    let found = level.into_iter().map(|folder| folder.join(down)).find(has_process)?;
    Some(found.strip_prefix(top).ok()?.into())
}

impl CgroupMount {
    /// The cgroup at `path` and its ancestors, as far as this mount shows them. `root` is a path to the root folder of
    /// the process in whose `mountinfo` the mount is listed.
    fn lineage(&self, root: &Path, path: &str, pid: u32) -> Option<CgroupChain> {
        let (top, cgroup) = (root.join(self.point.strip_prefix("/").ok()?), CgroupPath::parse(path));
        // A later mount may hide this one.
        let status = statx(CWD, &top, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID)
            .or_trace(format_args!("stat {}", top.display()))?;
        if status.stx_mask & StatxFlags::MNT_ID.bits() != 0 && status.stx_mnt_id != self.id {
            return None;
        }
        let (below, name) = match self.root.up.checked_sub(cgroup.up)? {
            0 => (cgroup.down.strip_prefix(&self.root.down).ok()?.to_owned(), PathBuf::from(path)),
            // The mount starts above the recorder's namespace, and the kernel doesn't tell the names in between.
            unknown if self.root.down == Path::new("") => {
                let below = search(&top, unknown, &cgroup.down, pid)?;
                (below.clone(), Path::new("/").join(below))
            }
            _ => return None,
        };
        let group =
            |(below, name): (&Path, &Path)| Cgroup { folder: top.join(below), name: name.to_string_lossy().into() };
        let groups: Vec<Cgroup> = below.ancestors().zip(name.ancestors()).map(group).collect();
        groups.first()?.folder.exists().then_some(CgroupChain { groups, is_complete: is_root(&top) })
    }
}

impl CgroupChain {
    /// Finds the cgroups of one controller for the process whose folder in `/proc` is `dir`. A folder that is found
    /// through some process's `/proc/PID/root` can be opened only as long as that process lives.
    pub fn of(controller: &str, dir: &Path) -> Self {
        let (own, membership) = (Path::new("/proc/self"), procfs::try_text(dir.join("cgroup")).unwrap_or_default());
        let Some(cgroup) = cgroup_with(controller, &membership) else {
            return Self { groups: Vec::new(), is_complete: true };
        };
        let (path, is_v1) = (&*cgroup.pathname, !cgroup.controllers.is_empty());
        let pid = procfs::TaskStatus::try_read(dir).map_or(0, |status| status.number("Tgid"));
        let parent = |dir: &PathBuf| Some(procfs::process_dir(Stat::read(dir)?.parent));
        let ancestors = std::iter::successors(Some(dir.to_owned()), parent).take(1 + MAX_ANCESTORS);
        let mut best = Self::default();
        for viewer in std::iter::once(own.to_owned()).chain(ancestors) {
            let mountinfo = procfs::try_text(viewer.join("mountinfo")).unwrap_or_default();
            for mount in mounts(&mountinfo, is_v1.then_some(controller)) {
                match mount.lineage(&viewer.join("root"), path, pid) {
                    Some(lineage) if lineage.is_complete => return lineage,
                    Some(lineage) if lineage.groups.len() > best.groups.len() => best = lineage,
                    _ => {}
                }
            }
        }
        best.is_complete = path == "/" && !has_own_namespace();
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of the cgroups that a mount of the cgroup `root` shows for `path`. Process 7 is in `pods/one/app`.
    fn names(root: &str, point: &str, path: &str) -> Option<Vec<String>> {
        let files = tempfile::tempdir().unwrap();
        for (group, pids) in [("pods/one/app", "6\n7\n"), ("pods/two/app", "0\n77\n"), ("pods/a b", "")] {
            std::fs::create_dir_all(files.path().join(group)).unwrap();
            std::fs::write(files.path().join(group).join("cgroup.procs"), pids).unwrap();
        }
        let id = statx(CWD, files.path(), AtFlags::empty(), StatxFlags::MNT_ID).unwrap().stx_mnt_id;
        let mount = mounts(&format!("{id} 23 0:26 {root} {point} rw shared:4 - cgroup2 none rw\n"), None).remove(0);
        Some(mount.lineage(files.path(), path, 7)?.groups.into_iter().map(|group| group.name).collect())
    }

    #[test]
    fn a_mount_shows_a_cgroup_and_those_above_it_as_far_as_its_own_root() {
        assert_eq!(names("/", "/", "/pods/one/app").unwrap(), ["/pods/one/app", "/pods/one", "/pods", "/"]);
        assert_eq!(names("/pods/one", "/pods/one", "/pods/one/app").unwrap(), ["/pods/one/app", "/pods/one"]);
        assert_eq!(names("/../app", "/pods/one/app", "/../app").unwrap(), ["/../app"]);
        assert_eq!(names(r"/a\134x2d", r"/pods/a\040b", r"/a\x2d").unwrap(), [r"/a\x2d"]);
        assert_eq!(names("/../../..", "/", "/../app").unwrap(), ["/pods/one/app", "/pods/one", "/pods", "/"]);
        assert_eq!(names("/", "/pods/one", "/../app"), None);
        assert_eq!(names("/../other", "/pods/one", "/../app"), None);
    }

    #[test]
    fn a_controller_of_version_1_comes_before_version_2() {
        let membership = "3:cpuset:/a\n2:cpu,cpuacct:/b\n0::/c\n";
        let path = |controller| cgroup_with(controller, membership).unwrap().pathname;
        assert_eq!(["cpu", "memory"].map(path), ["/b", "/c"]);
    }

    #[test]
    fn a_mount_of_version_1_is_found_by_its_controller() {
        let mountinfo = "30 23 0:26 / /a rw shared:4 new:1 - cgroup cgroup rw,cpuset\n\
                         31 23 0:27 / /b\\040(c) rw - cgroup  rw,cpu,cpuacct\n\
                         32 23 0:28 - cgroup\n\
                         33 23 0:29 / /d rw - cgroup2 none rw\n";
        let points = |controller| Vec::from_iter(mounts(mountinfo, controller).into_iter().map(|mount| mount.point));
        assert_eq!([Some("cpu"), None].map(points), [[Path::new("/b (c)")], [Path::new("/d")]]);
    }
}
