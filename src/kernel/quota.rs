//! Watches the cgroups that put a CPU quota on the traced processes, of either version.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use crate::base::units::Nanos;
use crate::format::{Event, ThreadId, What};
use crate::process::cgroup::Controller;
use crate::process::procfs;

struct Group {
    name: String,
    pids: Vec<u32>,
    /// When its counter was last read, and what that was.
    last: (Nanos, Nanos),
}

pub struct Quotas {
    controller: Controller,
    /// By folder.
    groups: BTreeMap<PathBuf, Group>,
}

fn has_quota(folder: &Path) -> bool {
    let limit = procfs::text(folder.join("cpu.max")).or_else(|_| procfs::text(folder.join("cpu.cfs_quota_us")));
    limit.is_ok_and(|limit| limit.starts_with(|first: char| first.is_ascii_digit()))
}

fn time_throttled(folder: &Path) -> Option<Nanos> {
    procfs::text(folder.join("cpu.stat")).ok()?.lines().find_map(|line| match line.split_once(' ')? {
        ("throttled_time", nanos) => nanos.parse().ok().map(Nanos),
        ("throttled_usec", micros) => micros.parse().ok().map(|micros: u64| Nanos(micros.saturating_mul(1000))),
        _ => None,
    })
}

impl Quotas {
    pub fn new(mountinfo: &str) -> Self {
        Self { controller: Controller::new("cpu", mountinfo), groups: BTreeMap::new() }
    }

    /// The folder and the name of each cgroup with a quota, given a process's `cgroup` file.
    fn limiting(&self, membership: &str) -> Vec<(PathBuf, String)> {
        self.controller.groups(membership).into_iter().filter(|(folder, _)| has_quota(folder)).collect()
    }

    /// Sees which cgroups the processes are in now. Each comes with its `cgroup` file.
    pub fn follow(&mut self, processes: impl Iterator<Item = (u32, String)>) {
        let (mut before, mut known) = (std::mem::take(&mut self.groups), HashMap::new());
        for (pid, membership) in processes {
            for (folder, name) in known.entry(membership).or_insert_with_key(|membership| self.limiting(membership)) {
                let fresh = || Group {
                    name: name.clone(),
                    pids: Vec::new(),
                    last: (Nanos::now(), time_throttled(folder).unwrap_or_default()),
                };
                let old = before.remove(folder).map(|old| Group { pids: Vec::new(), ..old });
                self.groups.entry(folder.clone()).or_insert_with(|| old.unwrap_or_else(fresh)).pids.push(pid);
            }
        }
    }

    pub fn poll(&mut self, events: &mut Vec<Event>) {
        for (folder, group) in &mut self.groups {
            let Some(total) = time_throttled(folder) else { continue };
            let now = Nanos::now();
            let (start, before) = std::mem::replace(&mut group.last, (now, total));
            events.extend(group.pids.iter().filter(|_| total > before).map(|&pid| Event {
                thread: ThreadId { pid, tid: 0 },
                start,
                duration: now - start,
                what: What::Throttle { lost: total - before, group: group.name.clone() },
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As a container sees version 2: the mount starts at its own cgroup, whose parent has the quota.
    #[test]
    fn a_quota_is_found_on_an_ancestor_and_its_losses_are_told_once() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(root.path().join(name), text).unwrap();
        std::fs::create_dir_all(root.path().join("shop.slice/web")).unwrap();
        write("shop.slice/web/cpu.max", "max 100000\n");
        write("shop.slice/cpu.max", "20000 100000\n");
        write("shop.slice/cpu.stat", "usage_usec 9\nthrottled_usec 1000\n");
        let mut quotas =
            Quotas::new(&format!("30 23 0:26 /pod {} rw shared:4 - cgroup2 cgroup2 rw\n", root.path().display()));
        quotas.follow([(7, "1:cpuset:/\n0::/pod/shop.slice/web\n".into()), (8, "0::/pod\n".into())].into_iter());

        write("shop.slice/cpu.stat", "usage_usec 9\nthrottled_usec 81000\n");
        let mut events = Vec::new();
        (0..2).for_each(|_| quotas.poll(&mut events));
        let told: Vec<_> = events.into_iter().map(|event| (event.thread.pid, event.what)).collect();
        assert_eq!(told, [(7, What::Throttle { lost: Nanos(80_000_000), group: "/pod/shop.slice".into() })]);
    }
}
