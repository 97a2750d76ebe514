//! What the commands that read recordings share.

use std::path::Path;

use anyhow::{Result, anyhow};

use crate::base::address::FileAddress;
use crate::base::text::{counted, note};
use crate::binary::debug::{Lines, Names, Search};
use crate::binary::names;
use crate::format::{Error, Recording};

/// Opens a recording, and adds the names and lines that the debug folders have for it.
pub fn open(path: &Path, debug: &Search) -> Result<Recording> {
    let mut recording = Recording::open(path).map_err(|why| match why {
        Error::Unreadable(error) if error.kind() == std::io::ErrorKind::NotFound => {
            anyhow!("there is no {}; make a recording with `slowcall record -- COMMAND`", path.display())
        }
        why => anyhow!("{} {why}", path.display()),
    })?;
    let mut is_any_found = debug.folders.is_empty();
    for module in recording.modules.values() {
        let Some(file) = debug.recorded(&module.build_id, Path::new(&module.path)) else { continue };
        is_any_found = true;
        let (symbols, lines) = (Names::read(&file), Lines::read(&file));
        for function in recording.functions.values_mut().filter(|function| function.module == module.id) {
            let address = FileAddress(function.address);
            function.name = function.name.take().or_else(|| symbols.symbol_at(address).map(names::readable));
            if let Some((file, line)) =
                lines.as_ref().filter(|_| function.file.is_none()).and_then(|lines| lines.start_of(address))
            {
                (function.file, function.line) = (Some(file), Some(line));
            }
        }
    }
    if !is_any_found {
        note(format!("no file under --debug-dir has the build id of a module in {}", path.display()));
    }
    Ok(recording)
}

/// Says what is missing from the parts that were read.
pub fn warn(path: &Path, recording: &Recording) {
    if let Some(flaw) = recording.flaw() {
        note(format!("{} {flaw}", path.display()));
    }
    if let lost @ 1.. = recording.summary.lost_calls {
        note(format!(
            "{} lacks {} that found no room in the rings; the histograms still count them",
            path.display(),
            counted(lost, "call")
        ));
    }
}
