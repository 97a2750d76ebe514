//! Finds the folders of the cgroups that a process is in, of either version.

use std::path::{Path, PathBuf};

/// A hierarchy that can have the controller.
struct Mount {
    is_v1: bool,
    /// The cgroup that is at `point`.
    root: PathBuf,
    point: PathBuf,
}

/// Where one controller's files are.
pub struct Controller {
    name: &'static str,
    mounts: Vec<Mount>,
}

impl Controller {
    pub fn new(name: &'static str, mountinfo: &str) -> Self {
        let parse = |line: &str| {
            let (place, filesystem) = line.split_once(" - ")?;
            let (mut place, mut filesystem) = (place.split(' '), filesystem.split(' '));
            let is_v1 = match (filesystem.next()?, filesystem.nth(1)?) {
                ("cgroup2", _) => false,
                ("cgroup", options) if options.split(',').any(|option| option == name) => true,
                _ => return None,
            };
            Some(Mount { is_v1, root: place.nth(3)?.into(), point: place.next()?.into() })
        };
        Self { name, mounts: mountinfo.lines().filter_map(parse).collect() }
    }

    /// The folder and the name of a process's cgroup and of each above it, given its `cgroup` file.
    pub fn groups(&self, membership: &str) -> Vec<(PathBuf, String)> {
        let mut found = Vec::new();
        for (controllers, name) in membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
            let is_v1 = controllers.split(',').any(|controller| controller == self.name);
            let Some(mount) =
                self.mounts.iter().find(|mount| mount.is_v1 == is_v1 && (is_v1 || controllers.is_empty()))
            else {
                continue;
            };
            // A cgroup outside the recorder's cgroup namespace can't be read.
            for group in Path::new(name).ancestors().filter(|_| !name.contains("/..")) {
                let folder = group.strip_prefix(&mount.root).map(|below| mount.point.join(below));
                found.extend(folder.ok().map(|folder| (folder, group.to_string_lossy().into())));
            }
        }
        found
    }
}
