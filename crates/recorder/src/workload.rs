//! The processes of a service, which `--cgroup` or `--unit` names. The service may be down, and its cgroup gone, at any time.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};
use slowcall_format::base::log::LogError;

use crate::sys::{cgroup, procfs};

/// The most cgroups that are looked at in one search.
const MAX_CGROUPS: usize = 10_000;
const MEMBERS: &str = "cgroup.procs";
/// The kinds of unit that have a cgroup.
const UNIT_SUFFIXES: [&str; 3] = [".service", ".scope", ".slice"];

#[derive(Clone)]
pub enum Workload {
    /// A cgroup's folder, and all below it.
    Folder(PathBuf),
    /// A unit of systemd, by its full name. Its folder is in some slice below one of the `roots`.
    Unit { name: String, roots: Vec<PathBuf> },
    /// The cgroups beside the recorder's own. In a pod, those are the other containers, whose folders it can't see.
    Neighbours,
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(formatter),
            Self::Unit { name, .. } => name.fmt(formatter),
            Self::Neighbours => "the cgroups beside slowcall's".fmt(formatter),
        }
    }
}

/// `top` and the folders below it, the shallowest first. It looks only into those that `is_searched` allows.
fn folders(top: &Path, is_searched: impl Fn(&Path) -> bool) -> impl Iterator<Item = PathBuf> {
    let (mut queue, top) = (VecDeque::from([top.to_owned()]), top.to_owned());
    let next = move || {
        let folder = queue.pop_front()?;
        if folder == top || is_searched(&folder) {
            let entries = procfs::entries(&folder).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            queue.extend(entries.map(|entry| entry.path()));
        }
        Some(folder)
    };
    std::iter::from_fn(next).take(MAX_CGROUPS)
}

fn members_below(top: &Path) -> BTreeSet<u32> {
    let lists = folders(top, |_| true).filter_map(|folder| procfs::try_text(folder.join(MEMBERS)));
    lists.flat_map(|list| Vec::from_iter(list.lines().filter_map(|line| line.parse().ok()))).collect()
}

/// Whether a cgroup lies below the parent of the recorder's `own`, and not within that. Both are paths as in `/proc/PID/cgroup`.
fn is_neighbour(own: &Path, other: &Path) -> bool {
    // In a cgroup namespace of its own, the recorder's path is "/".
    let parent = own.parent().unwrap_or(Path::new("/.."));
    let is_below_parent = other.strip_prefix(parent).is_ok_and(|rest| !rest.starts_with(".."));
    is_below_parent && (own.parent().is_none() || !other.starts_with(own))
}

impl Workload {
    /// `path` is a cgroup's folder, or its name as in `/proc/PID/cgroup`. Its parent must exist.
    pub fn of_cgroup(path: &Path) -> Result<Self> {
        let is_cgroup = |folder: &&Path| folder.join(MEMBERS).exists();
        if path == Path::new("..") && !is_cgroup(&path) {
            let own = cgroup::service_path(Path::new("/proc/self")).unwrap_or_default();
            ensure!(
                own.parent().is_some_and(|parent| parent.parent().is_some()) || cgroup::has_own_namespace(),
                "--cgroup .. is for a container in a pod; here it would be everything on the host"
            );
            return Ok(Self::Neighbours);
        }
        let name = path.strip_prefix("/").unwrap_or(path);
        let named = cgroup::service_roots().into_iter().map(|root| root.join(name));
        let all = Vec::from_iter([std::path::absolute(path)?].into_iter().chain(named));
        let all = || all.iter().map(PathBuf::as_path);
        let may_be_made = |folder: &&Path| !folder.exists() && folder.parent().filter(is_cgroup).is_some();
        // A bare word, or the path of something else, is more likely a mistake than a cgroup that is to come.
        let may_come = path.iter().count() > 1 && !path.exists();
        let Some(folder) = all().find(is_cgroup).or_else(|| all().find(may_be_made).filter(|_| may_come)) else {
            bail!("{} is no cgroup; `cat /proc/PID/cgroup` names that of a process", path.display());
        };
        ensure!(
            !cgroup::is_root(folder),
            "{} has every process of the host; name one service's cgroup",
            path.display()
        );
        Ok(Self::Folder(folder.into()))
    }

    /// systemd is asked for the unit's real name, since `name` may be an alias. If it can't be reached, the name is taken as it is.
    pub fn of_unit(name: &str) -> Result<Self> {
        let name = name.trim();
        ensure!(
            !name.is_empty() && !name.contains('/'),
            "a unit's name is like redis-server.service; for a path, use --cgroup"
        );
        let has_suffix = UNIT_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        let name = if has_suffix { name.into() } else { format!("{name}.service") };
        let shown = Command::new("systemctl").args(["show", "--property=Id,LoadState", "--", &name]).output();
        let shown = shown.or_log("run systemctl").map(|shown| String::from_utf8_lossy(&shown.stdout).into_owned());
        let property = |key| shown.iter().flat_map(|shown| shown.lines()).find_map(|line| line.strip_prefix(key));
        ensure!(property("LoadState=") != Some("not-found"), "systemd has no unit {name}");
        let roots = cgroup::service_roots();
        ensure!(!roots.is_empty(), "systemd's cgroups are not mounted here, so {name} can't be found");
        Ok(Self::Unit { name: property("Id=").map_or_else(|| name.clone(), Into::into), roots })
    }

    /// Its processes now, but for the recorder and those outside the recorder's PID namespace.
    pub fn members(&self) -> BTreeSet<u32> {
        let mut members = match self {
            Self::Folder(folder) => members_below(folder),
            Self::Unit { name, roots } => {
                // What lies below a service is that one's own business, and may have any name.
                let is_slice = |folder: &Path| folder.extension() == Some("slice".as_ref());
                // systemd puts an underscore before a name that looks like that of a controller's file.
                let is_unit = |folder: &PathBuf| folder.ends_with(name) || folder.ends_with(format!("_{name}"));
                let found = roots.iter().find_map(|root| folders(root, is_slice).find(is_unit));
                found.as_deref().map(members_below).unwrap_or_default()
            }
            Self::Neighbours => {
                let own = cgroup::service_path(Path::new("/proc/self")).unwrap_or_default();
                let path_of = |pid| cgroup::service_path(&procfs::process_dir(pid));
                let all = procfs::processes().into_iter();
                all.filter(|&pid| path_of(pid).is_some_and(|path| is_neighbour(&own, &path))).collect()
            }
        };
        members.retain(|&pid| pid != 0 && pid != std::process::id());
        members
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_neighbour_is_in_the_same_pod_and_in_another_container() {
        let among = |own: &str, all: [&'static str; 4]| all.map(|other| is_neighbour(own.as_ref(), other.as_ref()));
        let expected = [true, false, false, false];
        assert_eq!(among("/", ["/../app/a", "/", "/inner", "/../../pod/app"]), expected);
        assert_eq!(among("/pods/a/own", ["/pods/a/app", "/pods/a/own", "/pods/a/own/b", "/pods/b/app"]), expected);
    }

    #[test]
    fn what_is_no_service_is_refused() {
        let refusal = |path: &Path| Workload::of_cgroup(path).err().unwrap().to_string();
        for path in ["/tmp", "/etc/passwd", "no-such-group", "/no/such/group"] {
            assert!(refusal(path.as_ref()).contains("is no cgroup"), "{path}");
        }
        for root in cgroup::service_roots().into_iter().filter(|root| cgroup::is_root(root)) {
            assert!(refusal(&root).contains("every process of the host"));
        }
    }

    #[test]
    fn a_unit_is_found_in_any_slice_and_never_below_another_service() {
        let root = tempfile::tempdir().unwrap();
        let groups = [("a.slice/b.slice/web.service/main", "7\n0\n8\n"), ("user@1.service/web.service", "9\n")];
        for (group, pids) in groups {
            std::fs::create_dir_all(root.path().join(group)).unwrap();
            std::fs::write(root.path().join(group).join(MEMBERS), pids).unwrap();
        }
        let unit = Workload::Unit { name: "web.service".into(), roots: vec![root.path().into()] };
        assert_eq!(unit.members(), [7, 8].into());
        std::fs::remove_dir_all(root.path().join("a.slice")).unwrap();
        assert_eq!(unit.members(), [].into());
    }
}
