//! Writes one recording: names each function before its first use, and stops at the first failed
//! write, so that what is on disk stays readable.

mod ending;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fixedbitset::FixedBitSet;
use foldhash::{HashMap, HashSet};
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::source;
use slowcall_format::{
    Call, Catalog, Context, Event, EventKind, FrameSymbol, FunctionId, StackFrame, Start, Summary, Writer,
};
use slowcall_instrument::elf::names;
use slowcall_instrument::plan::Skip;
use tracing::debug;

use super::limited_file::RecordingStore;
use crate::binaries::registry::{Binary, BinaryRegistry};
use crate::binaries::symbolizer::Symbolizer;
use crate::options::selection::TraceChoice;

/// The most stack frames that are remembered as being in a catalog, and the most that can wait for their source lines.
const MAX_FRAMES: usize = 1 << 18;
/// The room that is set aside for the ending is this much, `RESERVE_PER_ENTRY` for each entry that waits for its source
/// lines, and twice the size of the last summary.
const MIN_RESERVE: u64 = 8 << 10;
const RESERVE_PER_ENTRY: u64 = 8;
/// Near the size limit, a batch of calls takes a quarter of the room that is left, but no fewer bytes than this.
const MIN_BATCH_BYTES: u64 = 512;
const LINES_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// An entry of the catalog that can have source lines.
#[derive(Clone, Copy)]
enum CatalogEntry {
    Function(FunctionId),
    Frame(StackFrame),
}

pub struct RecordingWriter<W> {
    writer: Writer<W>,
    /// The first write that failed.
    failure: Option<io::Error>,
    /// The catalog entries for the next flush.
    catalog: Catalog,
    /// The thread names, pauses and clock points for the next flush.
    pub context: Context,
    /// The functions that are in a catalog because they were called.
    named: FixedBitSet,
    /// The functions in `named` that are spans. Spans don't nest, so they are written as events and not as calls.
    spans: FixedBitSet,
    skipped: HashMap<FunctionId, Skip>,
    /// The stack frames that are in a catalog.
    cataloged_frames: HashSet<StackFrame>,
    /// The entries that are in a catalog without their source lines.
    awaiting_lines: Vec<CatalogEntry>,
    /// The pending `Covered` event. Adjacent intervals are merged into it until the next flush.
    covered: Option<Event>,
    /// How many of the registry's binaries are in a catalog.
    listed_binaries: usize,
    /// The same for the modules of other languages.
    listed_languages: usize,
    /// The bytes that the last summary took.
    summary_size: u64,
    pub kept_calls: u64,
    pub kept_hits: u64,
}

impl CatalogEntry {
    fn locate(self, binaries: &BinaryRegistry) -> Option<(&Arc<Binary>, FileAddress)> {
        match self {
            Self::Function(id) => binaries.locate(id).map(|(binary, index)| (binary, binary.functions[index].address)),
            Self::Frame(frame) => Some((binaries.binaries.get(frame.module.0 as usize)?, FileAddress(frame.address))),
        }
    }
}

fn log_failure(error: &io::Error) {
    debug!("a write to the recording has failed, so only its ending may follow: {error}");
}

/// The catalog's entry for a function, without its source line.
fn describe(binary: &Binary, index: usize, skip: Option<Skip>) -> slowcall_format::Function {
    let function = &binary.functions[index];
    slowcall_format::Function {
        id: binary.function_id(index),
        module: binary.id,
        address: function.address.0,
        name: function.symbol.as_deref().map(names::demangle),
        file: None,
        line: None,
        wait: function.wait,
        skipped: skip.map(|skip| skip.to_string()),
        span: binary.is_span(index),
    }
}

impl<W: RecordingStore> RecordingWriter<W> {
    pub fn new(out: W, start: &Start) -> io::Result<Self> {
        let mut writer = Self {
            writer: Writer::new(out, start)?,
            failure: None,
            catalog: Catalog::default(),
            context: Context::default(),
            named: FixedBitSet::new(),
            spans: FixedBitSet::new(),
            skipped: HashMap::default(),
            cataloged_frames: HashSet::default(),
            awaiting_lines: Vec::new(),
            covered: None,
            listed_binaries: 0,
            listed_languages: 0,
            summary_size: 0,
            kept_calls: 0,
            kept_hits: 0,
        };
        writer.reserve();
        Ok(writer)
    }

    /// Sets aside room for the ending, and fits the size of the next batches to the room that is left.
    fn reserve(&mut self) {
        let ending = MIN_RESERVE + RESERVE_PER_ENTRY * self.awaiting_lines.len() as u64 + 2 * self.summary_size;
        let room = self.writer.out().reserve(ending).saturating_sub(self.writer.length());
        self.writer.set_batch_size((room / 4).max(MIN_BATCH_BYTES) as usize);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    #[inline]
    pub fn push(&mut self, binaries: &BinaryRegistry, call: &Call) {
        self.name(binaries, call.function);
        if self.spans.contains(call.function.0 as usize) {
            let what = EventKind::Span { function: call.function };
            self.writer.push_event(&Event {
                thread: call.thread,
                start: call.start,
                duration: call.duration,
                kind: what,
            });
        } else {
            self.writer.push(call);
        }
        self.kept_calls += 1;
        if self.writer.is_full() {
            self.flush(binaries);
        }
    }

    /// Adds an event, and puts the new frames of its stack in the catalog.
    pub fn push_event(&mut self, binaries: &BinaryRegistry, event: &Event) {
        match (&event.kind, &mut self.covered) {
            (EventKind::Covered(_), Some(last)) if last.kind == event.kind && last.ended() == event.start => {
                return last.duration += event.duration;
            }
            (EventKind::Covered(_), last) => {
                return last.replace(event.clone()).iter().for_each(|last| self.writer.push_event(last));
            }
            _ => {}
        }
        self.kept_hits += u64::from(matches!(event.kind, EventKind::Hit { .. }));
        if self.cataloged_frames.len() >= MAX_FRAMES {
            self.cataloged_frames.clear();
        }
        for &frame in
            event.stack().iter().filter(|&&frame| self.failure.is_none() && self.cataloged_frames.insert(frame))
        {
            self.catalog.frame_symbols.extend(binaries.symbolize(frame));
            self.awaiting_lines.extend((self.awaiting_lines.len() < MAX_FRAMES).then_some(CatalogEntry::Frame(frame)));
        }
        self.writer.push_event(event);
        if self.writer.is_full() {
            self.flush(binaries);
        }
    }

    /// Puts a function in the catalog, unless it is there already.
    #[inline]
    fn name(&mut self, binaries: &BinaryRegistry, function: FunctionId) {
        if !self.named.contains(function.0 as usize) {
            self.named.grow_and_insert(function.0 as usize);
            let described = binaries.locate(function).map(|(binary, index)| describe(binary, index, None));
            if described.as_ref().is_some_and(|function| function.span) {
                self.spans.grow_and_insert(function.0 as usize);
            }
            self.catalog.functions.extend(described);
            self.awaiting_lines.push(CatalogEntry::Function(function));
        }
    }

    /// Records a function that could not be patched in some process.
    pub fn skip(&mut self, binaries: &BinaryRegistry, function: FunctionId, skip: Skip) {
        if self.skipped.insert(function, skip).is_none() {
            // The new entry replaces one that may have had source lines.
            self.awaiting_lines
                .extend(self.named.contains(function.0 as usize).then_some(CatalogEntry::Function(function)));
            self.catalog
                .functions
                .extend(binaries.locate(function).map(|(binary, index)| describe(binary, index, Some(skip))));
        }
    }

    /// Writes the new modules, names, calls and events. After a failed write, names and context are held for the
    /// ending, and calls and events are only counted.
    pub fn flush(&mut self, binaries: &BinaryRegistry) {
        for binary in &binaries.binaries[std::mem::replace(&mut self.listed_binaries, binaries.binaries.len())..] {
            self.catalog.modules.push(binary.module());
            let chosen =
                binary.functions.iter().enumerate().filter(|&(index, _)| binary.choices[index] != TraceChoice::No);
            self.catalog.functions.extend(
                chosen.filter_map(|(index, function)| {
                    Some(describe(binary, index, Some(*function.plan.as_ref().err()?)))
                }),
            );
        }
        let languages = binaries.source_frames.modules(self.listed_languages);
        self.listed_languages += languages.len();
        self.catalog.modules.extend(languages);
        self.covered.take().iter().for_each(|covered| self.writer.push_event(covered));
        if self.failure.is_none() {
            self.failure = self.write_batch().inspect_err(log_failure).err();
        }
        self.writer.discard();
    }

    fn write_batch(&mut self) -> io::Result<()> {
        self.writer.catalog(&self.catalog)?;
        self.catalog = Catalog::default();
        self.writer.context(&self.context)?;
        self.context = Context::default();
        self.writer.flush_calls()?;
        self.reserve();
        Ok(())
    }

    /// Puts each function that a summary mentions in the catalog.
    fn name_all(&mut self, binaries: &BinaryRegistry, summary: &Summary) {
        let waiters = summary.locks.iter().filter_map(|lock| lock.function);
        let functions = summary.functions.iter().map(|&(function, _)| function).chain(waiters);
        functions.for_each(|function| self.name(binaries, function));
    }

    /// Flushes, and writes an interim summary.
    pub fn summary(&mut self, binaries: &BinaryRegistry, summary: &Summary) {
        self.name_all(binaries, summary);
        self.flush(binaries);
        if self.failure.is_none() {
            let before = self.writer.length();
            self.failure = self.writer.summary(summary).inspect_err(log_failure).err();
            self.summary_size = self.writer.length() - before;
        }
    }

    /// Adds to `found` the source lines that become known within `timeout`. The lookups for the other entries go on in
    /// the background.
    fn find_lines(
        &mut self,
        binaries: &BinaryRegistry,
        symbolizer: &mut Symbolizer,
        timeout: Duration,
        found: &mut Catalog,
    ) {
        let located = self.awaiting_lines.iter().filter_map(|entry| entry.locate(binaries));
        located.for_each(|(binary, address)| symbolizer.request(binary, address));
        symbolizer.wait(timeout);
        self.awaiting_lines.retain(|&entry| {
            let Some((binary, address)) = entry.locate(binaries) else { return false };
            let Some(lines) = symbolizer.get(binary, address) else { return true };
            match entry {
                CatalogEntry::Function(id) => {
                    let located = binaries.locate(id).zip(source::start_of(lines));
                    found.functions.extend(located.map(|((binary, index), (file, line))| slowcall_format::Function {
                        file: Some(file),
                        line: Some(line),
                        ..describe(binary, index, self.skipped.get(&id).copied())
                    }));
                }
                CatalogEntry::Frame(_) if lines.is_empty() => {}
                CatalogEntry::Frame(frame) => {
                    found
                        .frame_symbols
                        .extend(binaries.symbolize(frame).map(|place| FrameSymbol { lines: lines.to_vec(), ..place }));
                }
            }
            false
        });
    }

    /// Adds the source lines that are known by now to the next flush, so that few are left for the end.
    pub fn add_lines(&mut self, binaries: &BinaryRegistry, symbolizer: &mut Symbolizer) {
        let mut catalog = std::mem::take(&mut self.catalog);
        self.find_lines(binaries, symbolizer, Duration::ZERO, &mut catalog);
        self.catalog = catalog;
    }

    /// Collects source lines until all are known or `deadline` has passed.
    fn await_lines(
        &mut self,
        binaries: &BinaryRegistry,
        symbolizer: &mut Symbolizer,
        mut deadline: impl FnMut() -> Instant,
    ) -> Catalog {
        let mut found = Catalog::default();
        loop {
            let left = deadline().saturating_duration_since(Instant::now());
            self.find_lines(binaries, symbolizer, left.min(LINES_POLL_INTERVAL), &mut found);
            if self.awaiting_lines.is_empty() || left.is_zero() {
                return found;
            }
        }
    }
}

impl RecordingWriter<Vec<u8>> {
    /// Ends a recording in memory and returns its bytes, with the source lines that are found within `timeout`.
    pub fn finish(
        mut self,
        binaries: &BinaryRegistry,
        symbolizer: &mut Symbolizer,
        timeout: Duration,
    ) -> io::Result<Vec<u8>> {
        self.flush(binaries);
        let deadline = Instant::now() + timeout;
        self.catalog = self.await_lines(binaries, symbolizer, || deadline);
        self.flush(binaries);
        self.failure.map_or_else(|| self.writer.finish(), Err)
    }
}
