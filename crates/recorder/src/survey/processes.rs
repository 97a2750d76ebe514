//! The processes of a survey, each with the code that it has loaded.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use slowcall_format::base::log::LogError;
use slowcall_format::{ModuleId, ThreadId};

use crate::binaries::registry::{Binary, BinaryRegistry, Lookup, ProcessModule};
use crate::binaries::unwinder::AddressSpace;
use crate::collect::runtimes::process_set::ProcessSet;
use crate::image::ImageId;
use crate::process::{Process, modules};
use crate::sys::maps::Mapping;
use crate::sys::procfs::{self, TaskStatus};

pub struct OpenProcess {
    pub process: Arc<Process>,
    pub modules: Vec<ProcessModule>,
    /// Each thread's id, by the one that it has in its own PID namespace.
    tids: BTreeMap<u32, u32>,
}

#[derive(Default)]
pub struct OpenProcesses {
    pub all: BTreeMap<u32, OpenProcess>,
    spaces: HashMap<u32, AddressSpace>,
    /// By each file's inode and path, so that the workers of a server don't open theirs again.
    binaries: HashMap<(u64, PathBuf), Option<Arc<Binary>>>,
}

fn load(process: &Process, mapping: &Mapping, registry: &mut BinaryRegistry) -> Option<Arc<Binary>> {
    let shown = mapping.path.display();
    let file = modules::open(process, mapping).or_log(format_args!("open {shown}"))?;
    let loaded = match registry.look_up(file, &process.dir().join("root"), &mapping.path) {
        Lookup::Known(loaded) => loaded,
        Lookup::New(job) => registry.add(job.plan(|| false).or_log(format_args!("read {shown}"))?),
    };
    loaded.or_log(format_args!("read {shown}"))
}

impl OpenProcesses {
    pub fn add(&mut self, process: Process, registry: &mut BinaryRegistry) -> Result<()> {
        let (pid, maps) = (process.pid, process.maps()?);
        let module = |mapping: &Mapping| {
            let known = self.binaries.entry((mapping.inode, mapping.path.clone()));
            let binary = known.or_insert_with(|| load(&process, mapping, registry)).clone()?;
            Some(ProcessModule { bias: modules::bias(&maps, mapping, &binary.segments)?, binary })
        };
        let modules = Vec::from_iter(modules::first_mappings(&maps).into_iter().filter_map(module));
        let vdso =
            maps.iter().filter(|it| it.path.as_os_str() == "[vdso]").map(|it| (it.range.clone(), ModuleId::VDSO));
        self.spaces.insert(pid, AddressSpace::new(&modules, vdso));
        let ids = |tid| Some((TaskStatus::try_read(&procfs::task_dir(pid, tid))?.inner_id(), tid));
        let tids = procfs::threads(pid).into_iter().filter_map(ids).collect();
        self.all.insert(pid, OpenProcess { process: process.into(), modules, tids });
        Ok(())
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.all.keys().copied()
    }

    pub fn threads(&self) -> Vec<ThreadId> {
        self.all.iter().flat_map(|(&pid, open)| open.tids.values().map(move |&tid| ThreadId { pid, tid })).collect()
    }
}

impl ProcessSet for OpenProcesses {
    fn id(&self) -> ImageId {
        ImageId::default()
    }

    fn address_space(&mut self, pid: u32) -> &mut AddressSpace {
        self.spaces.entry(pid).or_default()
    }

    fn process(&self, pid: u32) -> Option<&Process> {
        self.all.get(&pid).map(|open| &*open.process)
    }

    fn outer_thread(&self, pid: u32, inner_tid: u32) -> Option<ThreadId> {
        Some(ThreadId { pid, tid: *self.all.get(&pid)?.tids.get(&inner_tid)? })
    }
}
