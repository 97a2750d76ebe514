//! The flight recorder's folder, in which every file appears whole or not at all.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::format::folder::{SUMMARY, snapshot_name};
use crate::record::output::move_aside;

pub struct Folder {
    pub path: PathBuf,
    is_new: bool,
    /// Where the file went that had the folder's name.
    moved_to: Option<PathBuf>,
    has_summary: bool,
}

impl Folder {
    /// Snapshots can hold secrets, so only their owner may read them.
    pub fn create(path: &Path) -> Result<Self> {
        let cannot = || format!("can't write snapshots to the folder {}", path.display());
        let moved_to = path.is_file().then(|| move_aside(path)).transpose().with_context(cannot)?;
        let folder = Self { path: path.into(), is_new: !path.exists(), moved_to, has_summary: false };
        match DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| folder.draft(&[])) {
            Ok(_) => Ok(folder),
            Err(error) => {
                folder.take_back();
                Err(error).with_context(cannot)
            }
        }
    }

    /// For when tracing could not begin.
    pub fn take_back(&self) {
        if self.is_new {
            let _ = fs::remove_dir(&self.path);
        }
        if let Some(old) = &self.moved_to {
            let _ = fs::rename(old, &self.path);
        }
    }

    fn draft(&self, bytes: &[u8]) -> io::Result<NamedTempFile> {
        let mut file = tempfile::Builder::new().prefix(".draft-").tempfile_in(&self.path)?;
        file.as_file_mut().write_all(bytes)?;
        Ok(file)
    }

    pub fn add_snapshot(&self, unix_ns: i64, bytes: &[u8]) -> io::Result<PathBuf> {
        let mut draft = self.draft(bytes)?;
        for attempt in 1.. {
            let path = self.path.join(snapshot_name(unix_ns, attempt));
            match draft.persist_noclobber(&path) {
                Ok(_) => return Ok(path),
                Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => draft = failure.file,
                Err(failure) => return Err(failure.error),
            }
        }
        Err(io::ErrorKind::AlreadyExists.into())
    }

    pub fn replace(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        Ok(self.draft(bytes)?.persist(path).map(drop)?)
    }

    /// The summary of an earlier run is moved aside, once there is one to put in its place.
    pub fn put_summary(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (draft, path) = (self.draft(bytes)?, self.path.join(SUMMARY));
        if !self.has_summary && path.exists() {
            move_aside(&path)?;
        }
        draft.persist(path)?;
        self.has_summary = true;
        Ok(())
    }
}
