//! Creates the recording's file, and keeps the one that was there.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub struct Output {
    path: PathBuf,
    /// Whether the path is a file of our making, rather than a device or a pipe.
    is_ours: bool,
    moved_to: Option<PathBuf>,
}

/// Returns where the file is now.
pub fn move_aside(path: &Path) -> std::io::Result<PathBuf> {
    let mut old = path.as_os_str().to_owned();
    old.push(".old");
    fs::rename(path, &old).map(|()| old.into())
}

impl Output {
    /// A recording can hold secrets, so only its owner may read it.
    pub fn create(path: &Path) -> Result<(Self, File)> {
        let cannot = || format!("can't write the recording to {}", path.display());
        let mut output = Self { path: path.into(), is_ours: true, moved_to: None };
        match path.metadata() {
            Ok(metadata) if metadata.is_dir() => bail!("{}: it is a folder; name a file in it", cannot()),
            Ok(metadata) if !metadata.is_file() => {
                output.is_ours = false;
                return Ok((output, File::options().write(true).open(path).with_context(cannot)?));
            }
            _ if path.symlink_metadata().is_ok() => output.moved_to = Some(move_aside(path).with_context(cannot)?),
            _ => {}
        }
        match File::options().write(true).create_new(true).mode(0o600).open(path) {
            Ok(file) => Ok((output, file)),
            Err(error) => {
                output.is_ours = false;
                output.take_back();
                Err(error).with_context(cannot)
            }
        }
    }

    /// For when tracing could not begin.
    pub fn take_back(&self) {
        if self.is_ours {
            let _ = fs::remove_file(&self.path);
        }
        if let Some(old) = &self.moved_to {
            let _ = fs::rename(old, &self.path);
        }
    }
}
