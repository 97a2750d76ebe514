//! Writes a command's output file or folder: whole or not at all, and readable by its owner only. It replaces only what
//! slowcall has exported before.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use slowcall_format::base::log::LogError;

use crate::export::recognition::{self, HEAD_BYTES};
use crate::view;

pub type FileWriter<'a> = BufWriter<&'a mut dyn Write>;

/// Returns the folder that is to hold the new file, and the file's own path. Symbolic links are followed, so that a
/// link to the file stays a link.
fn resolve(path: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    Ok((path.parent().unwrap_or(&path).into(), path))
}

fn head(path: &Path) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head).map(|_| head)
}

fn check_replaceable(path: &Path) -> Result<()> {
    if File::open(path).is_ok_and(|file| slowcall_format::has_magic(&file)) {
        bail!("it is a recording, and would be lost");
    }
    let head = head(path)?;
    if !recognition::is_export(&head) && !view::is_page(&head) {
        bail!("it is not a file that slowcall has exported, and would be lost; remove it, or give another name");
    }
    Ok(())
}

/// Has `write` write the file. The path `-` is standard output. A pipe or a device is written in place.
pub fn file(path: &Path, write: impl FnOnce(FileWriter<'_>) -> Result<()>) -> Result<()> {
    let write = |out: &mut dyn Write| match write(BufWriter::with_capacity(1 << 18, out)) {
        Err(error) => match error.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::BrokenPipe) => Ok(()),
            Some(_) => Err(error.context(cannot_write(path))),
            None => Err(error),
        },
        done => done,
    };
    match path.metadata() {
        _ if path == Path::new("-") => {
            slowcall_recorder::sys::terminal::status::clear();
            write(&mut io::stdout().lock())
        }
        Ok(found) if found.is_dir() => bail!("{}: it is a folder; name a file in it", cannot_write(path)),
        Ok(found) if !found.is_file() => {
            write(&mut File::options().write(true).open(path).with_context(|| cannot_write(path))?)
        }
        found => {
            if found.is_ok() {
                check_replaceable(path).with_context(|| cannot_write(path))?;
            }
            let (folder, target) = resolve(path).with_context(|| cannot_write(path))?;
            let mut file =
                tempfile::NamedTempFile::with_prefix_in(".slowcall-", folder).with_context(|| cannot_write(path))?;
            write(file.as_file_mut())?;
            file.persist(target).map(drop).with_context(|| cannot_write(path))
        }
    }
}

/// Has `write` fill a new folder, which then replaces the one at `path`. That must hold only files that `is_ours`
/// recognizes by their name and first bytes.
pub fn folder(
    path: &Path,
    is_ours: impl Fn(&str, &[u8]) -> bool,
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let (parent, target) = resolve(path).with_context(|| cannot_write(path))?;
    let old: Vec<fs::DirEntry> = match fs::read_dir(&target) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries
            .and_then(Iterator::collect)
            .with_context(|| format!("{}, which is to be a folder", cannot_write(path)))?,
    };
    let is_exported = |entry: &fs::DirEntry| {
        entry.file_type().is_ok_and(|kind| kind.is_file())
            && head(&entry.path())
                .or_log(format_args!("read {}", entry.path().display()))
                .is_some_and(|head| is_ours(&entry.file_name().to_string_lossy(), &head))
    };
    if let Some(foreign) = old.iter().find(|entry| !is_exported(entry)) {
        bail!(
            "{}: it has other files, such as {}; name a new folder",
            cannot_write(path),
            foreign.file_name().display()
        );
    }
    let private = fs::Permissions::from_mode(0o700);
    let new = tempfile::Builder::new()
        .prefix(".slowcall-")
        .permissions(private)
        .tempdir_in(parent)
        .with_context(|| cannot_write(path))?;
    with_path(path, write(new.path()))?;
    old.iter()
        .try_for_each(|entry| fs::remove_file(entry.path()))
        .and_then(|()| fs::rename(new.path(), target))
        .with_context(|| cannot_write(path))
}

/// Adds the path to an error, if it is an I/O error.
pub fn with_path(path: &Path, result: Result<()>) -> Result<()> {
    result.map_err(|error| if error.is::<io::Error>() { error.context(cannot_write(path)) } else { error })
}

fn cannot_write(path: &Path) -> String {
    format!("can't write {}", path.display())
}
