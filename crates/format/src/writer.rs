//! Writes a recording. It only appends, so whatever has been written can be read. The one exception is
//! [`Writer::retract`], which takes chunks back to make room for the ending.

use std::collections::VecDeque;
use std::io::{self, Read, Seek, SeekFrom, Write};

use serde::Serialize;

use crate::calls::{CHUNK_CALLS, CallEncoder};
use crate::chunk::{self, ChunkHeader, ChunkKind};
use crate::events::encoding::{CHUNK_EVENTS, EventEncoder};
use crate::{Call, Catalog, Context, Event, Index, Start, Summary};

const ZSTD_LEVEL: i32 = 1;
/// About how many bytes a call takes before compression.
const CALL_SIZE: usize = 8;
/// How many of the last chunks [`Writer::retract`] can reach.
const MAX_RETRACTABLE_CHUNKS: usize = 4096;

/// A chunk that has been written.
#[derive(Clone, Copy)]
struct WrittenChunk {
    kind: ChunkKind,
    offset: u64,
    length: u64,
    /// How many calls or events the chunk holds.
    items: u64,
}

impl WrittenChunk {
    /// Whether the chunk may be taken back. Calls and events can be spared, and the ending has a new summary. Names
    /// must stay.
    fn is_dispensable(&self) -> bool {
        [ChunkKind::CALLS, ChunkKind::EVENTS, ChunkKind::SUMMARY].contains(&self.kind)
    }
}

/// Encodes chunks and writes them to `out`. After a failed write the recording is as if that chunk had been left out,
/// provided that `out` took none of it.
pub struct Writer<W> {
    out: W,
    offset: u64,
    calls: CallEncoder,
    events: EventEncoder,
    /// About how many bytes of calls and events are buffered before [`Self::is_full`].
    batch_size: usize,
    compressor: zstd::bulk::Compressor<'static>,
    index: Index,
    /// The offset of the last summary.
    last_summary: Option<u64>,
    /// The last chunks, which [`Self::retract`] may take back.
    recent: VecDeque<WrittenChunk>,
    /// How many calls were pushed, and are not in `out`.
    unwritten_calls: u64,
    /// How many events were pushed, and are not in `out`.
    unwritten_events: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W, start: &Start) -> io::Result<Self> {
        out.write_all(&chunk::file_header(chunk::VERSION))?;
        let mut writer = Self::at(out, chunk::FILE_HEADER_SIZE as u64)?;
        let offset = writer.write_json(ChunkKind::START, start)?;
        writer.index.chunks.push(offset);
        Ok(writer)
    }

    /// A writer whose first chunk will lie at `offset` in the recording.
    fn at(out: W, offset: u64) -> io::Result<Self> {
        Ok(Self {
            out,
            offset,
            calls: CallEncoder::default(),
            events: EventEncoder::default(),
            batch_size: usize::MAX,
            compressor: zstd::bulk::Compressor::new(ZSTD_LEVEL)?,
            index: Index::default(),
            last_summary: None,
            recent: VecDeque::new(),
            unwritten_calls: 0,
            unwritten_events: 0,
        })
    }

    pub fn out(&mut self) -> &mut W {
        &mut self.out
    }

    /// How many bytes have been written.
    pub fn length(&self) -> u64 {
        self.offset
    }

    /// How many of the pushed calls, and of the pushed events, have not been written.
    pub fn unwritten(&self) -> (u64, u64) {
        (self.unwritten_calls, self.unwritten_events)
    }

    /// Buffers the call until the next [`Self::flush_calls`], which should come once [`Self::is_full`].
    pub fn push(&mut self, call: &Call) {
        self.calls.push(call);
        self.unwritten_calls += 1;
    }

    /// Buffers the event, as [`Self::push`] does a call.
    pub fn push_event(&mut self, event: &Event) {
        self.events.push(event);
        self.unwritten_events += 1;
    }

    /// Makes chunks smaller than usual, for when little room is left.
    pub fn set_batch_size(&mut self, bytes: usize) {
        self.batch_size = bytes;
    }

    pub fn is_full(&self) -> bool {
        self.calls.count() >= CHUNK_CALLS
            || self.events.count() >= CHUNK_EVENTS
            || self.calls.count() * CALL_SIZE + self.events.size() >= self.batch_size
    }

    /// Drops the buffered calls and events.
    pub fn discard(&mut self) {
        (self.calls, self.events) = Default::default();
    }

    /// Writes the buffered events and calls, each as one chunk.
    pub fn flush_calls(&mut self) -> io::Result<()> {
        if let items @ 1.. = self.events.count() as u64 {
            let bytes = self.events.take();
            self.write_compressed(ChunkKind::EVENTS, &[bytes], items)?;
            self.unwritten_events -= items;
        }
        if let items @ 1.. = self.calls.count() as u64 {
            // Each column is a zstd frame of its own, so that it gets its own entropy tables.
            let parts = self.calls.take();
            self.write_compressed(ChunkKind::CALLS, &parts, items)?;
            self.unwritten_calls -= items;
        }
        Ok(())
    }

    /// Writes names. They must come before the calls that use them, for the sake of a recording that is cut short.
    pub fn catalog(&mut self, catalog: &Catalog) -> io::Result<()> {
        if *catalog != Catalog::default() {
            let offset = self.write_json(ChunkKind::CATALOG, catalog)?;
            self.index.chunks.push(offset);
        }
        Ok(())
    }

    pub fn context(&mut self, context: &Context) -> io::Result<()> {
        if *context != Context::default() {
            self.write_json(ChunkKind::CONTEXT, context)?;
        }
        Ok(())
    }

    /// Flushes the calls, and writes a summary that supersedes any earlier one.
    pub fn summary(&mut self, summary: &Summary) -> io::Result<()> {
        self.flush_calls()?;
        self.last_summary = Some(self.write_json(ChunkKind::SUMMARY, summary)?);
        Ok(())
    }

    /// Writes the index and the end chunk, which mark the recording as complete.
    pub fn finish(mut self) -> io::Result<W> {
        self.flush_calls()?;
        let mut index = std::mem::take(&mut self.index);
        index.chunks.extend(self.last_summary);
        let offset = self.write_json(ChunkKind::INDEX, &index)?;
        self.write_chunk(ChunkKind::END, false, 8, &offset.to_le_bytes(), 0)?;
        self.out.flush()?;
        Ok(self.out)
    }

    /// The bytes that would make the recording complete, were they appended. Writes nothing.
    pub fn ending(&self, catalogs: &[&Catalog], context: &Context, summary: &Summary) -> io::Result<Vec<u8>> {
        let mut rest = Writer { index: self.index.clone(), ..Writer::at(Vec::new(), self.offset)? };
        catalogs.iter().try_for_each(|catalog| rest.catalog(catalog))?;
        rest.context(context)?;
        rest.summary(summary)?;
        rest.finish()
    }

    fn write_json(&mut self, kind: ChunkKind, value: &impl Serialize) -> io::Result<u64> {
        self.write_compressed(kind, &[serde_json::to_vec(value)?], 0)
    }

    fn write_compressed(&mut self, kind: ChunkKind, parts: &[Vec<u8>], items: u64) -> io::Result<u64> {
        let mut stored = Vec::new();
        for part in parts {
            stored.extend(self.compressor.compress(part)?);
        }
        self.write_chunk(kind, true, parts.iter().map(Vec::len).sum(), &stored, items)
    }

    /// Returns the chunk's offset.
    fn write_chunk(
        &mut self,
        kind: ChunkKind,
        compressed: bool,
        size: usize,
        stored: &[u8],
        items: u64,
    ) -> io::Result<u64> {
        if size.max(stored.len()) > chunk::MAX_SIZE as usize {
            return Err(io::Error::other("a part of the recording is larger than the format's limit of 256 MiB"));
        }
        let header = ChunkHeader {
            kind,
            compressed,
            stored_size: stored.len() as u32,
            size: size as u32,
            checksum: crc32fast::hash(stored),
        };
        self.append(kind, &[&header.encode(), stored].concat(), items)
    }

    fn append(&mut self, kind: ChunkKind, chunk: &[u8], items: u64) -> io::Result<u64> {
        self.out.write_all(chunk)?;
        let written = WrittenChunk { kind, offset: self.offset, length: chunk.len() as u64, items };
        self.recent.drain(..self.recent.len().saturating_sub(MAX_RETRACTABLE_CHUNKS - 1));
        self.recent.push_back(written);
        self.offset += written.length;
        Ok(written.offset)
    }
}

impl<W: Read + Write + Seek> Writer<W> {
    /// Shortens the recording by `bytes` or more, if it can, by taking back the last chunks of calls, events and
    /// summaries. The other chunks among them move towards the start. `out` is not truncated. Returns whether anything
    /// was taken back.
    pub fn retract(&mut self, bytes: u64) -> io::Result<bool> {
        let (mut first, mut freed) = (self.recent.len(), 0);
        while freed < bytes
            && let Some(earlier) = self.recent.range(..first).rposition(WrittenChunk::is_dispensable)
        {
            (first, freed) = (earlier, freed + self.recent[earlier].length);
        }
        let tail = self.recent.split_off(first);
        let Some(from) = tail.front().map(|chunk| chunk.offset) else { return Ok(false) };
        self.index.chunks.retain(|&offset| offset < from);
        (self.offset, self.last_summary) = (from, None);
        for chunk in tail {
            match chunk.kind {
                ChunkKind::CALLS => self.unwritten_calls += chunk.items,
                ChunkKind::EVENTS => self.unwritten_events += chunk.items,
                ChunkKind::SUMMARY => {}
                kind => {
                    let mut moved = vec![0; chunk.length as usize];
                    self.out.seek(SeekFrom::Start(chunk.offset))?;
                    self.out.read_exact(&mut moved)?;
                    self.out.seek(SeekFrom::Start(self.offset))?;
                    let offset = self.append(kind, &moved, 0)?;
                    self.index.chunks.extend((kind == ChunkKind::CATALOG).then_some(offset));
                }
            }
        }
        self.out.seek(SeekFrom::Start(self.offset))?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;
    use crate::base::units::Nanos;
    use crate::{CallEnd, FunctionId, Module, ModuleId, Recording, ThreadId};

    #[test]
    fn a_retraction_loses_only_the_last_calls_and_counts_them() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let (mut writer, mut pushed) = (Writer::new(Cursor::new(Vec::new()), &Start::default()).unwrap(), 0);
            for id in (0..20).map(ModuleId) {
                let module = Module {
                    id,
                    name: String::new(),
                    path: String::new(),
                    build_id: String::new(),
                    origin: Default::default(),
                };
                writer.catalog(&Catalog { modules: vec![module], ..Catalog::default() }).unwrap();
                for _ in 0..random.u32(..100) {
                    let (thread, start, duration) = (ThreadId::default(), Nanos(pushed), Nanos(random.u64(..9999)));
                    writer.push(&Call {
                        thread,
                        function: FunctionId(0),
                        start,
                        duration,
                        depth: 1,
                        end: CallEnd::Return,
                    });
                    pushed += 1;
                }
                if random.bool() { writer.flush_calls() } else { writer.summary(&Summary::default()) }.unwrap();
            }
            let (before, wanted) = (writer.length(), random.u64(1..8000));
            assert!(writer.retract(wanted).unwrap());
            let (length, (unwritten, _)) = (writer.length(), writer.unwritten());
            assert!(before - length >= wanted || unwritten == pushed);

            let ending = writer.ending(&[], &Context::default(), &Summary::default()).unwrap();
            let mut file = tempfile::NamedTempFile::new().unwrap();
            file.write_all(&[&writer.out().get_ref()[..length as usize], &ending].concat()).unwrap();
            let (recording, mut calls) = (Recording::open(file.path()).unwrap(), Vec::new());
            let timeline = recording.timeline();
            (0..timeline.call_chunks()).for_each(|chunk| recording.read_calls(&timeline, chunk, &mut calls));
            assert!(calls.iter().map(|call| call.start.0).eq(0..pushed - unwritten));
            assert_eq!((recording.modules.len(), recording.why_incomplete()), (20, None));
        }
    }
}
