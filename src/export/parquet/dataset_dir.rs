//! The folder that many hosts export into. A file is named after its run, so that exporting again adds nothing twice,
//! and appears whole or not at all.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use parquet::file::metadata::{KeyValue, ParquetMetaDataReader};
use slowcall_format::Recording;
use slowcall_format::base::interval::Interval;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;

pub const CALLS: &str = "calls";
pub const HISTOGRAMS: &str = "histograms";
pub const REQUESTS: &str = "requests";
pub const SLOW_REQUESTS: &str = "slow_requests";
pub const STALLS: &str = "stalls";
/// The key, in a file's footer, of the time up to which its recording went.
const UNTIL_KEY: &str = "slowcall.until_ns";

pub struct DatasetDir {
    folder: PathBuf,
    /// By the name of the run: for each snapshot in the folder, the time in which its calls ended.
    snapshots: HashMap<String, Vec<Interval>>,
}

/// A name that all the files of one run of the recorder have, and no other run's.
pub fn run_name(recording: &Recording) -> String {
    let (host, began) = (&recording.start.host, recording.start.time_ns);
    let safe = host.chars().take(64).map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' });
    // A damaged recording may have lost its start.
    let time = if began.0 == 0 { recording.summary.time_ns } else { began };
    format!("{}-{:08x}-{}", String::from_iter(safe), crc32fast::hash(host.as_bytes()), time.0)
}

pub fn snapshot_name(run: &str, time: Interval) -> String {
    format!("{run}_{}_{}", time.start.0, time.end.0)
}

impl DatasetDir {
    pub fn open(folder: &Path) -> io::Result<Self> {
        for table in [CALLS, HISTOGRAMS, REQUESTS, SLOW_REQUESTS, STALLS] {
            DirBuilder::new().recursive(true).mode(0o700).create(folder.join(table))?;
        }
        let parse = |name: &str| {
            let mut parts = name.strip_suffix(".parquet")?.split('_');
            let run = parts.next()?.to_owned();
            let mut time = || parts.next()?.parse().ok().map(Nanos);
            Some((run, Interval::new(time()?, time()?)))
        };
        let mut dataset = Self { folder: folder.into(), snapshots: HashMap::new() };
        for entry in fs::read_dir(folder.join(CALLS))? {
            if let Some((run, range)) = entry?.file_name().to_str().and_then(parse) {
                dataset.snapshots_of(&run).push(range);
            }
        }
        Ok(dataset)
    }

    pub fn snapshots_of(&mut self, run: &str) -> &mut Vec<Interval> {
        self.snapshots.entry(run.into()).or_default()
    }

    /// Writes a file of a table, unless the folder has one of that name whose recording went on for longer. `write`
    /// must put the entry that it gets in the file's footer.
    pub fn put(
        &self,
        table: &str,
        name: &str,
        until: Nanos,
        write: impl FnOnce(&File, KeyValue) -> io::Result<()>,
    ) -> io::Result<()> {
        let path = self.folder.join(table).join(format!("{name}.parquet"));
        if until_of(&path) > Some(until) {
            return Ok(());
        }
        // Readers ignore a file whose name begins with a dot.
        let file = tempfile::NamedTempFile::with_prefix_in(".slowcall-", self.folder.join(table))?;
        write(file.as_file(), KeyValue::new(UNTIL_KEY.into(), until.0.to_string()))?;
        Ok(file.persist(path).map(drop)?)
    }
}

fn until_of(path: &Path) -> Option<Nanos> {
    let file = File::open(path).or_trace(format_args!("open an earlier {}", path.display()))?;
    let footer = ParquetMetaDataReader::new()
        .parse_and_finish(&file)
        .or_log(format_args!("read the footer of {}", path.display()))?;
    let entry = footer.file_metadata().key_value_metadata()?.iter().find(|entry| entry.key == UNTIL_KEY)?;
    entry.value.as_ref()?.parse().ok().map(Nanos)
}
