//! Finds the modules that a process has loaded, and has the new ones planned.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use slowcall_format::base::log::LogError;
use slowcall_instrument::elf::Unsupported;
use tracing::debug;

use super::context::PatcherContext;
use crate::binaries::registry::{Binary, LoadResult, Lookup, ProcessModule};
use crate::process::{Process, modules};
use crate::runtimes::jit::is_jitdump;
use crate::sys::maps::Mapping;

/// None if the process's mappings can't be read, usually because it has ended.
pub fn read_maps(process: &Process) -> Option<Vec<Mapping>> {
    process.maps().or_trace(format_args!("read the mappings of process {}", process.pid))
}

/// The binary in `file`, which lies at `path` below `root`. Plans it if it is new, and fails if the recorder stops
/// meanwhile.
fn load(context: PatcherContext<'_>, file: File, root: &Path, path: &Path) -> Result<LoadResult> {
    let lookup = context.lock().registry.look_up(file, root, path);
    let job = match lookup {
        Lookup::Known(result) => return Ok(result),
        Lookup::New(job) => job,
    };
    let resembling = context.lock().registry.resembling(&job);
    let is_original = |binary: &Arc<Binary>| binary.has_bytes_of(&job.file).or_log("compare two files") == Some(true);
    if let Some(original) = resembling.into_iter().find(is_original) {
        context.lock().registry.add_copy(&original, *job);
        return Ok(Ok(original));
    }
    let outcome = job.plan(|| context.is_stopping())?;
    let mut tracer = context.lock();
    let result = tracer.registry.add(outcome);
    tracer.learn_binaries();
    Ok(result)
}

/// Plans the program of the process whose folder in `/proc` is `dir`, or says why that can't be traced.
pub fn load_program(context: PatcherContext<'_>, dir: &Path) -> Result<Arc<Binary>> {
    let path = dir.join("exe").read_link().context("can't tell which program it runs")?;
    let path = path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or(path.as_path(), Path::new);
    let file = File::open(dir.join("exe")).with_context(|| format!("can't read {}", path.display()))?;
    load(context, file, &dir.join("root"), path)?.map_err(|why| anyhow!("{} {why}", path.display()))
}

/// The files of a process's modules, opened and not yet planned.
pub struct ModuleFiles {
    maps: Vec<Mapping>,
    /// Each module's first mapping, and its file.
    files: Vec<(Mapping, std::io::Result<File>)>,
}

impl ModuleFiles {
    pub fn open(process: &Process) -> Result<Self> {
        let maps = process.maps()?;
        let open = |mapping: &Mapping| (mapping.clone(), modules::open(process, mapping));
        let files = modules::first_mappings(&maps).into_iter().map(open).collect();
        Ok(Self { maps, files })
    }

    /// Whether [`Self::load`] will be slow, because some file is new.
    pub fn needs_planning(&self, context: PatcherContext<'_>) -> bool {
        let tracer = context.lock();
        self.files.iter().any(|(_, file)| file.as_ref().is_ok_and(|file| !tracer.registry.knows(file)))
    }

    /// Plans the files that are new, and reports those that can't be traced. Fails if the recorder stops meanwhile.
    pub fn load(self, context: PatcherContext<'_>, process: &Process) -> Result<Vec<ProcessModule>> {
        let mut loaded = Vec::new();
        for (mapping, file) in self.files {
            let result = match file {
                Ok(file) => load(context, file, &process.dir().join("root"), &mapping.path)?,
                Err(error) => Err(Arc::new(Unsupported::Unreadable(error))),
            };
            let (path, pid) = (mapping.path.display(), process.pid);
            match result {
                Ok(binary) => match modules::bias(&self.maps, &mapping, &binary.segments) {
                    Some(bias) => loaded.push(ProcessModule { binary, bias }),
                    None => debug!("skipping {path} in process {pid}: it isn't mapped as a loader would map it"),
                },
                Err(why) if !process.is_intact() => debug!("skipping {path} in process {pid}, which is gone: it {why}"),
                Err(_) if is_jitdump(&mapping.path) => debug!("{path} is mapped only so that profilers find it"),
                Err(why) => context.report_shortfall(format!("{path} is not traced: it {why}")),
            }
        }
        Ok(loaded)
    }
}
