//! Reads a recording. A chunk that fails its checksum is never used: it is skipped, and the recording is marked as
//! damaged.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::de::DeserializeOwned;
use tracing::debug;

use crate::base::log::LogError;
use crate::base::text::counted;
use crate::base::units::Nanos;
use crate::chunk::{self, ChunkHeader, ChunkKind};
use crate::{
    Call, Catalog, ClockPoint, Context, Event, EventHeader, FrameSymbol, Function, FunctionId, Index, MAX_FUNCTIONS,
    Module, ModuleId, Pause, StackFrame, Start, Summary, TaskId, ThreadId, calls, events,
};

/// Why a file can't be opened as a recording. Each message is worded to follow the file's name.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("can't be read: {0}")]
    Unreadable(io::Error),
    #[error("is not a slowcall recording")]
    Foreign,
    #[error("is empty")]
    Empty,
    #[error("is a recording with a damaged header")]
    Header,
    #[error("is in format version {0}, and this slowcall reads up to {max}; upgrade slowcall to read it", max = chunk::VERSION)]
    Newer(u32),
}

#[derive(Clone, Copy, Debug)]
struct Chunk {
    offset: u64,
    header: ChunkHeader,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.offset + chunk::HEADER_SIZE as u64 + u64::from(self.header.stored_size)
    }
}

/// An open recording, with its names and its summary. Calls and events are read on demand, through a [`Timeline`].
pub struct Recording {
    file: File,
    length: u64,
    pub start: Start,
    pub modules: BTreeMap<ModuleId, Module>,
    pub functions: BTreeMap<FunctionId, Function>,
    pub frame_symbols: HashMap<StackFrame, FrameSymbol>,
    /// The last summary. In a recording that was cut short, the calls that were kept after it are added.
    pub summary: Summary,
    /// Whether a summary was found. If not, the counts of lost calls, CPU time and the like are unknown.
    pub has_summary: bool,
    /// Whether calls follow the last summary, so that the short calls of that time are not counted.
    has_later_calls: bool,
    cut_short: AtomicBool,
    damaged: AtomicBool,
}

/// A recording's thread names, pauses and clock readings, and the positions of its chunks of calls and events.
#[derive(Default)]
pub struct Timeline {
    pub threads: HashMap<ThreadId, String>,
    /// The tasks' names, by process and id.
    pub tasks: HashMap<(u32, TaskId), String>,
    /// In order of time.
    pub pauses: Vec<Pause>,
    clock: Vec<ClockPoint>,
    calls: Vec<Chunk>,
    events: Vec<Chunk>,
}

impl Timeline {
    pub fn call_chunks(&self) -> usize {
        self.calls.len()
    }

    pub fn event_chunks(&self) -> usize {
        self.events.len()
    }

    /// The wall-clock time of a moment. None if the clock data was lost.
    pub fn unix_ns(&self, time: Nanos) -> Option<i64> {
        let point = self.clock.get(self.clock.partition_point(|point| point.time_ns <= time).saturating_sub(1))?;
        Some(point.unix_ns.wrapping_add(time.0.wrapping_sub(point.time_ns.0) as i64))
    }
}

impl Recording {
    /// Reads the names and the summary. A complete recording has an index, so nothing else of it is read.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let began = Instant::now();
        let mut recording = Self::open_file(path)?;
        if !recording.indexed_chunks().is_some_and(|chunks| recording.load(&chunks)) {
            debug!("{} has no usable index, so its chunks are scanned", path.display());
            recording.load(&recording.all_chunks());
        }
        debug!(
            "opened {} in {:.1?}: {} bytes, {}",
            path.display(),
            began.elapsed(),
            recording.length,
            counted(recording.functions.len() as u64, "function")
        );
        Ok(recording)
    }

    /// Reads only the first chunk, which says how the recording was made.
    pub fn read_start(path: &Path) -> Option<Start> {
        let recording = Self::open_file(path).or_trace(format_args!("open {}", path.display()))?;
        let first = recording.chunk_at(chunk::FILE_HEADER_SIZE as u64)?;
        recording.json(Some(first).filter(|chunk| chunk.end() <= recording.length)?)
    }

    /// Checks the file's header, and reads no chunk.
    fn open_file(path: &Path) -> Result<Self, OpenError> {
        // Without O_NONBLOCK, opening a FIFO would hang.
        let file =
            OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(OpenError::Unreadable)?;
        let metadata = file.metadata().map_err(OpenError::Unreadable)?;
        if !metadata.is_file() {
            return Err(OpenError::Foreign);
        }
        check_header(&file, metadata.len())?;
        Ok(Self {
            file,
            length: metadata.len(),
            start: Start::default(),
            modules: BTreeMap::new(),
            functions: BTreeMap::new(),
            frame_symbols: HashMap::new(),
            summary: Summary::default(),
            has_summary: false,
            has_later_calls: false,
            cut_short: AtomicBool::new(false),
            damaged: AtomicBool::new(false),
        })
    }

    /// Why the recording is incomplete, judging by the parts that have been read so far. It is worded to follow the
    /// file's name.
    pub fn why_incomplete(&self) -> Option<&'static str> {
        match (self.damaged.load(Relaxed), self.cut_short.load(Relaxed)) {
            (true, _) => Some("is incomplete: a part of it is damaged and was left out"),
            (_, true) => Some("is incomplete: it was cut short, or is still being written"),
            _ => None,
        }
    }

    /// The warnings for the user: whether the recording is incomplete, and what the recorder could not keep. Each is
    /// worded to follow the file's name.
    pub fn warnings(&self) -> Vec<String> {
        let warn_of =
            |lost: u64, noun, sentence: fn(String) -> String| (lost > 0).then(|| sentence(counted(lost, noun)));
        let events = warn_of(self.summary.lost_events, "kernel event", |events| {
            format!("lacks at least {events} that came too fast; what they would have told is unknown")
        });
        let calls = warn_of(self.summary.lost_calls, "call", |calls| {
            format!("lacks {calls} that found no room in the rings; the histograms still count them")
        });
        let hits = warn_of(self.summary.lost_hits, "hit", |hits| {
            format!("lacks {hits} or sets of captured values that found no room in the rings")
        });
        let unwritten = self.summary.unwritten.unwrap_or_default();
        let last = match unwritten.calls {
            0 => warn_of(unwritten.events, "event", |events| format!("had no room for its last {events}")),
            lost => warn_of(lost, "call", |calls| {
                format!("had no room for its last {calls} and their events; the histograms still count the calls")
            }),
        };
        let functions = warn_of(unwritten.functions, "function", |functions| {
            format!("had no room for the histograms of the {functions} with the least time")
        });
        let all = [
            self.why_incomplete().map(Into::into),
            self.partial_figures_warning(),
            events,
            calls,
            hits,
            last,
            functions,
        ];
        all.into_iter().flatten().collect()
    }

    /// Whether the summary was written before the recording's last calls, or never.
    pub fn has_partial_figures(&self) -> bool {
        !self.has_summary || self.has_later_calls
    }

    fn partial_figures_warning(&self) -> Option<String> {
        let kept = format!("only the kept calls, of {} or more, are counted", self.start.min_duration_ns);
        self.has_later_calls.then(|| match self.summary.time_ns - self.start.time_ns {
            _ if !self.has_summary => format!("has no histograms: {kept}, so counts may be low and percentiles high"),
            time => format!("has histograms of its first {time}; after that {kept}"),
        })
    }

    pub fn timeline(&self) -> Timeline {
        let mut timeline = Timeline::default();
        for chunk in self.all_chunks() {
            match chunk.header.kind {
                ChunkKind::CALLS => timeline.calls.push(chunk),
                ChunkKind::EVENTS => timeline.events.push(chunk),
                ChunkKind::CONTEXT => {
                    let context: Context = self.json(chunk).unwrap_or_default();
                    timeline.threads.extend(context.threads.into_iter().map(|thread| (thread.id, thread.name)));
                    timeline.tasks.extend(context.tasks.into_iter().map(|task| ((task.pid, task.id), task.name)));
                    timeline.clock.extend(context.clock);
                    timeline.pauses.extend(context.pauses);
                }
                _ => {}
            }
        }
        timeline.clock.sort_by_key(|point| point.time_ns);
        timeline.pauses.sort_by_key(|pause| pause.start_ns);
        timeline
    }

    /// Appends the calls of one of the timeline's chunks, in the order in which they were written.
    pub fn read_calls(&self, timeline: &Timeline, chunk: usize, calls: &mut Vec<Call>) {
        self.read_wanted_calls(timeline, chunk, |_| true, calls);
    }

    pub fn read_wanted_calls(
        &self,
        timeline: &Timeline,
        chunk: usize,
        is_wanted: impl FnMut(&Call) -> bool,
        calls: &mut Vec<Call>,
    ) {
        self.append_calls(timeline.calls[chunk], is_wanted, calls);
    }

    /// The wanted events of one of the timeline's chunks. It is empty if the chunk is damaged.
    pub fn read_events(
        &self,
        timeline: &Timeline,
        chunk: usize,
        is_wanted: impl FnMut(EventHeader) -> bool,
    ) -> Vec<Event> {
        let mut events = Vec::new();
        let read = self
            .payload(timeline.events[chunk])
            .and_then(|bytes| events::encoding::decode(&bytes, is_wanted, &mut events));
        self.or_mark_damaged(read).map(|()| events).unwrap_or_default()
    }

    fn append_calls(&self, chunk: Chunk, is_wanted: impl FnMut(&Call) -> bool, calls: &mut Vec<Call>) {
        let before = calls.len();
        if self.payload(chunk).and_then(|bytes| calls::decode(&bytes, is_wanted, calls)).is_none() {
            debug!("left out the damaged calls of the chunk at {}", chunk.offset);
            calls.truncate(before);
            self.damaged.store(true, Relaxed);
        }
    }

    /// Reads the start, the catalogs and the last summary among `chunks`. Returns false if any damage has been found.
    fn load(&mut self, chunks: &[Chunk]) -> bool {
        let of_kind = |kind| chunks.iter().copied().filter(move |chunk| chunk.header.kind == kind);
        self.start = of_kind(ChunkKind::START).find_map(|chunk| self.json(chunk)).unwrap_or_default();
        for chunk in of_kind(ChunkKind::CATALOG) {
            let catalog: Catalog = self.json(chunk).unwrap_or_default();
            self.modules.extend(catalog.modules.into_iter().map(|module| (module.id, module)));
            self.frame_symbols.extend(catalog.frame_symbols.into_iter().map(|place| (place.frame, place)));
            let functions = catalog.functions.into_iter().filter(|function| function.id.0 < MAX_FUNCTIONS);
            self.functions.extend(functions.map(|function| (function.id, function)));
        }
        let last =
            of_kind(ChunkKind::SUMMARY).rev().find_map(|chunk| Some((chunk.offset, self.json::<Summary>(chunk)?)));
        self.has_summary = last.is_some();
        let (summary_offset, mut summary) = last.unwrap_or_default();
        self.has_later_calls = of_kind(ChunkKind::CALLS).any(|chunk| chunk.offset > summary_offset);
        let later_contexts = of_kind(ChunkKind::CONTEXT).filter(|chunk| chunk.offset > summary_offset);
        for pause in later_contexts.filter_map(|chunk| self.json::<Context>(chunk)).flat_map(|context| context.pauses) {
            summary.pauses = summary.pauses.saturating_add(1);
            summary.longest_pause_ns = summary.longest_pause_ns.max(pause.duration_ns);
        }

        let later_calls = of_kind(ChunkKind::CALLS).filter(|chunk| chunk.offset > summary_offset);
        self.add_calls_to(&mut summary, later_calls);
        self.summary = summary;
        !self.damaged.load(Relaxed)
    }

    /// Counts the kept calls that were written after the last summary, in a recording that was cut short.
    fn add_calls_to(&self, summary: &mut Summary, chunks: impl Iterator<Item = Chunk>) {
        let mut stats_by_function: BTreeMap<_, _> =
            summary.functions.drain(..).filter(|(id, _)| id.0 < MAX_FUNCTIONS).collect();
        let mut calls = Vec::new();
        for chunk in chunks {
            self.append_calls(chunk, |_| true, &mut calls);
            for call in calls.drain(..) {
                let stats = stats_by_function.entry(call.function).or_default();
                let was_open = call.start <= summary.time_ns;
                match call.end {
                    crate::CallEnd::Open => stats.open += u64::from(!was_open),
                    _ if call.ended() <= summary.time_ns => {}
                    _ => {
                        stats.open = stats.open.saturating_sub(was_open.into());
                        stats.add(call.duration);
                    }
                }
            }
        }
        summary.functions = stats_by_function.into_iter().filter(|(_, stats)| stats.calls() > 0).collect();
    }

    /// The chunks that the index lists. None if the recording has no end chunk or no valid index.
    fn indexed_chunks(&self) -> Option<Vec<Chunk>> {
        let end = self
            .chunk_at(self.length.checked_sub(chunk::END_SIZE)?)
            .filter(|chunk| chunk.header.kind == ChunkKind::END)?;
        let offset = u64::from_le_bytes(*self.payload(end)?.first_chunk()?);
        let index: Index = self.json(self.chunk_at(offset)?)?;
        let chunks = index.chunks.is_sorted_by(|a, b| a < b).then_some(index.chunks)?;
        chunks.into_iter().map(|offset| self.chunk_at(offset)).collect()
    }

    /// Follows the chunks' headers from the start of the file, and finds out whether it was cut short.
    fn all_chunks(&self) -> Vec<Chunk> {
        let mut chunks: Vec<Chunk> = Vec::new();
        let mut offset = chunk::FILE_HEADER_SIZE as u64;
        while offset + chunk::HEADER_SIZE as u64 <= self.length {
            let found = self.chunk_at(offset).or_else(|| {
                debug!("the chunk at {offset} has a damaged header");
                self.damaged.store(true, Relaxed);
                self.resynchronize(offset + 1)
            });
            let Some(chunk) = found.filter(|chunk| chunk.end() <= self.length) else { break };
            offset = chunk.end();
            chunks.push(chunk);
        }
        self.cut_short.store(
            offset != self.length || chunks.last().is_none_or(|chunk| chunk.header.kind != ChunkKind::END),
            Relaxed,
        );
        chunks
    }

    fn chunk_at(&self, offset: u64) -> Option<Chunk> {
        let mut bytes = [0; chunk::HEADER_SIZE];
        self.file.read_exact_at(&mut bytes, offset).or_log(format_args!("read a chunk's header at {offset}"))?;
        Some(Chunk { offset, header: ChunkHeader::decode(&bytes)? })
    }

    /// Searches for the next valid header after a damaged one. It is no further off than the size of the largest chunk.
    fn resynchronize(&self, start: u64) -> Option<Chunk> {
        let end = self.length.min(start + u64::from(chunk::MAX_SIZE) + 2 * chunk::HEADER_SIZE as u64);
        let mut buffer = vec![0; (1 << 16) + chunk::HEADER_SIZE];
        (start..end).step_by(1 << 16).find_map(|offset| {
            let length = self.file.read_at(&mut buffer, offset).or_log(format_args!("read a recording at {offset}"))?;
            let mut candidates = (offset..).zip(buffer[..length].windows(chunk::HEADER_SIZE));
            candidates.find_map(|(offset, bytes)| {
                let header = bytes.starts_with(&chunk::SYNC).then(|| ChunkHeader::decode(bytes.first_chunk()?))??;
                Some(Chunk { offset, header })
            })
        })
    }

    /// The chunk's bytes, checked and decompressed.
    fn payload(&self, chunk: Chunk) -> Option<Vec<u8>> {
        self.or_mark_damaged(self.read_payload(chunk).or_log(format_args!("read the chunk at {}", chunk.offset)))
    }

    fn read_payload(&self, chunk: Chunk) -> io::Result<Vec<u8>> {
        let ChunkHeader { compressed, stored_size, size, checksum, .. } = chunk.header;
        let mut stored = vec![0; stored_size as usize];
        self.file.read_exact_at(&mut stored, chunk.offset + chunk::HEADER_SIZE as u64)?;
        if crc32fast::hash(&stored) != checksum {
            return Err(io::Error::other("its checksum is wrong"));
        }
        if compressed { zstd::bulk::decompress(&stored, size as usize) } else { Ok(stored) }
    }

    fn json<T: DeserializeOwned>(&self, chunk: Chunk) -> Option<T> {
        // serde's message may quote a value, which can come from the traced program, so only the position is logged.
        let parsed = serde_json::from_slice(&self.payload(chunk)?)
            .map_err(|error| format!("an error at column {}", error.column()));
        self.or_mark_damaged(parsed.or_log(format_args!("parse the JSON of the chunk at {}", chunk.offset)))
    }

    fn or_mark_damaged<T>(&self, read: Option<T>) -> Option<T> {
        self.damaged.fetch_or(read.is_none(), Relaxed);
        read
    }
}

/// Whether a file begins as a recording does, however damaged or new the rest of it is.
pub fn has_magic(file: &File) -> bool {
    let mut bytes = [0; chunk::MAGIC.len()];
    file.read_exact_at(&mut bytes, 0).or_trace("read a file's magic number").is_some() && bytes == chunk::MAGIC
}

fn check_header(file: &File, length: u64) -> Result<(), OpenError> {
    let mut bytes = [0; chunk::FILE_HEADER_SIZE];
    let read = file.read_at(&mut bytes, 0).map_err(OpenError::Unreadable)?;
    let [.., a, b, c, d, _, _, _, _] = bytes;
    match u32::from_le_bytes([a, b, c, d]) {
        _ if length == 0 => Err(OpenError::Empty),
        _ if !bytes.starts_with(&chunk::MAGIC) => Err(OpenError::Foreign),
        version if read < bytes.len() || bytes != chunk::file_header(version) => Err(OpenError::Header),
        version if version > chunk::VERSION => Err(OpenError::Newer(version)),
        _ => Ok(()),
    }
}
