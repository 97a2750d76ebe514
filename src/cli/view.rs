//! `slowcall view`: opens the recordings, and serves the view or writes it as one file.

use std::collections::HashSet;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, bail};
use slowcall_format::base::log::LogError;
use slowcall_format::folder;
use slowcall_instrument::elf::debug::DebugSearch;
use slowcall_recorder::shortfall;
use tracing::{info, warn};

use super::common::{output, recordings};
use super::{DEFAULT_RECORDING, print};
use crate::view::{self, LaterFiles, OpenedFile, View, standalone};

/// Of a folder's snapshots, the latest this many are shown, and as many that are written later.
const MAX_SNAPSHOTS: usize = 200;

/// Show the requests, the stalls, the functions and the timeline in a browser
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  slowcall view\n  slowcall view --html stall.html")]
pub struct Arguments {
    /// Recordings, or flight recorders' folders; a request is followed from one into another
    #[arg(value_name = "FILE", default_value = DEFAULT_RECORDING)]
    files: Vec<PathBuf>,
    /// The port on 127.0.0.1; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 0)]
    port: u16,
    /// Write the view as one file of at most 16 MiB, instead of serving it
    #[arg(long, value_name = "OUT", conflicts_with = "port")]
    html: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, debug: &DebugSearch) -> Result<()> {
    let (mut files, mut warnings) = (Vec::new(), Vec::new());
    for path in &arguments.files {
        let (opened, unshown) = open_all(path, arguments.files.len() == 1, debug)?;
        files.extend(opened);
        warnings.extend(unshown);
    }
    warnings.iter().for_each(|shortfall| warn!("{shortfall}"));
    let title = Vec::from_iter(arguments.files.iter().map(|path| path.display().to_string())).join(", ");
    let slots = Vec::from_iter((0..MAX_SNAPSHOTS).map(|_| OnceLock::new()));
    let known = Mutex::new(HashSet::from_iter(recordings::files(&arguments.files).into_iter().flatten()));
    let look = || open_new(&arguments.files, &known, &slots, debug);
    let view = View::new(&title, &files, warnings).following(recordings::hop_follower(&arguments.files, debug));
    if let Some(path) = &arguments.html {
        let (page, left_out) = standalone(&view)?;
        output::file(path, |mut out| Ok(out.write_all(page.as_bytes()).and_then(|()| out.flush())?))?;
        info!("{}: {left_out}", path.display());
        return Ok(());
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, arguments.port))
        .with_context(|| format!("can't listen on port {}; --port 0 takes a free one", arguments.port))?;
    let server = view::ViewServer::new(listener)?;
    print(|out| writeln!(out, "{}", server.url))?;
    info!("open that address in a browser; Ctrl-C ends the server");
    server.run(&view.watching(LaterFiles { slots: &slots, look: &look }));
    Ok(())
}

fn open(file: &Path, is_alone: bool, debug: &DebugSearch) -> Result<OpenedFile> {
    let recording = recordings::open(file, debug)?;
    let shortfall = recording.start.flight.as_ref().and_then(shortfall);
    let name = file.file_name().filter(|_| is_alone).unwrap_or(file.as_os_str());
    let opened = OpenedFile::new(&name.to_string_lossy(), recording, shortfall);
    recordings::warn_of_flaws(file, &opened.recording);
    Ok(opened)
}

/// Opens the snapshots that are not `known` yet, into the free slots.
fn open_new(paths: &[PathBuf], known: &Mutex<HashSet<PathBuf>>, slots: &[OnceLock<OpenedFile>], debug: &DebugSearch) {
    let mut known = known.lock().unwrap_or_else(PoisonError::into_inner);
    let new = recordings::files(paths).into_iter().flatten().filter(|file| known.insert(file.clone()));
    let opened = new.filter_map(|file| open(&file, paths.len() == 1, debug).or_log("open a new snapshot"));
    slots.iter().filter(|slot| slot.get().is_none()).zip(opened).for_each(|(slot, file)| _ = slot.get_or_init(|| file));
}

/// Opens a recording, or the files of a folder. Also returns a warning for each that is not shown. Unless the path `is_alone`,
/// its files are named with it.
fn open_all(path: &Path, is_alone: bool, debug: &DebugSearch) -> Result<(Vec<OpenedFile>, Vec<String>)> {
    let mut paths = recordings::files(&[path.into()]).into_iter().collect::<Result<Vec<_>>>()?;
    let (mut files, mut warnings) = (Vec::new(), Vec::new());
    if paths.len() > MAX_SNAPSHOTS {
        warnings.push(format!(
            "only the latest {MAX_SNAPSHOTS} of {} snapshots are shown; name an earlier one to see it",
            paths.len()
        ));
        paths.drain(..paths.len() - MAX_SNAPSHOTS);
    }
    let summary = path.join(folder::SUMMARY);
    if summary.exists() && !paths.contains(&summary) {
        paths.push(summary);
    }
    for file in &paths {
        match open(file, is_alone, debug) {
            Ok(opened) => files.push(opened),
            Err(error) if paths.len() == 1 => return Err(error),
            Err(error) => warnings.push(format!("{error:#}")),
        }
    }
    if files.is_empty() {
        bail!("none of the snapshots in {} can be read: {}", path.display(), warnings.join("; "));
    }
    Ok((files, warnings))
}
