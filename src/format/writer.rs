//! Writes a recording. It only ever appends, so whatever has been written can be read.

use std::io::{self, Write};

use serde::Serialize;

use super::calls::{CHUNK_CALLS, Encoder};
use super::chunk::{self, Header, Kind};
use super::events::{self, CHUNK_EVENTS};
use super::{Call, Catalog, Context, Event, Index, Start, Summary};

const LEVEL: i32 = 1;

pub struct Writer<W> {
    out: W,
    offset: u64,
    calls: Encoder,
    events: events::Encoder,
    compressor: zstd::bulk::Compressor<'static>,
    index: Index,
    last_summary: Option<u64>,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W, start: &Start) -> io::Result<Self> {
        out.write_all(&chunk::file_header(chunk::VERSION))?;
        let mut writer = Self {
            out,
            offset: chunk::FILE_HEADER as u64,
            calls: Encoder::default(),
            events: events::Encoder::default(),
            compressor: zstd::bulk::Compressor::new(LEVEL)?,
            index: Index::default(),
            last_summary: None,
        };
        let offset = writer.json(Kind::START, start)?;
        writer.index.chunks.push(offset);
        Ok(writer)
    }

    /// Holds the call until the next `flush_calls`, which should come once `is_full`.
    pub fn push(&mut self, call: &Call) {
        self.calls.push(call);
    }

    /// Likewise an event.
    pub fn push_event(&mut self, event: &Event) {
        self.events.push(event);
    }

    pub fn is_full(&self) -> bool {
        self.calls.count() >= CHUNK_CALLS || self.events.count >= CHUNK_EVENTS
    }

    pub fn flush_calls(&mut self) -> io::Result<()> {
        if self.events.count > 0 {
            let bytes = self.events.take();
            self.compressed(Kind::EVENTS, &[bytes])?;
        }
        if self.calls.count() == 0 {
            return Ok(());
        }
        // A frame for each column gives each its own entropy tables.
        let parts = self.calls.take();
        self.compressed(Kind::CALLS, &parts).map(drop)
    }

    /// Must come before the calls that use these names, for the sake of a recording that is cut short.
    pub fn catalog(&mut self, catalog: &Catalog) -> io::Result<()> {
        if *catalog != Catalog::default() {
            let offset = self.json(Kind::CATALOG, catalog)?;
            self.index.chunks.push(offset);
        }
        Ok(())
    }

    pub fn context(&mut self, context: &Context) -> io::Result<()> {
        if *context != Context::default() {
            self.json(Kind::CONTEXT, context)?;
        }
        Ok(())
    }

    /// Takes the place of any earlier summary.
    pub fn summary(&mut self, summary: &Summary) -> io::Result<()> {
        self.flush_calls()?;
        self.last_summary = Some(self.json(Kind::SUMMARY, summary)?);
        Ok(())
    }

    /// Marks the recording as complete.
    pub fn finish(mut self) -> io::Result<W> {
        self.flush_calls()?;
        let mut index = std::mem::take(&mut self.index);
        index.chunks.extend(self.last_summary);
        let offset = self.json(Kind::INDEX, &index)?;
        self.chunk(Kind::END, false, 8, &offset.to_le_bytes())?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn json(&mut self, kind: Kind, value: &impl Serialize) -> io::Result<u64> {
        self.compressed(kind, &[serde_json::to_vec(value)?])
    }

    fn compressed(&mut self, kind: Kind, parts: &[Vec<u8>]) -> io::Result<u64> {
        let mut stored = Vec::new();
        for part in parts {
            stored.extend(self.compressor.compress(part)?);
        }
        self.chunk(kind, true, parts.iter().map(Vec::len).sum(), &stored)
    }

    /// Returns the chunk's offset.
    fn chunk(&mut self, kind: Kind, compressed: bool, size: usize, stored: &[u8]) -> io::Result<u64> {
        if size.max(stored.len()) > chunk::MAX_SIZE as usize {
            return Err(io::Error::other("a part of the recording is larger than the format's limit of 256 MiB"));
        }
        let header = Header {
            kind,
            compressed,
            stored_size: stored.len() as u32,
            size: size as u32,
            checksum: crc32fast::hash(stored),
        };
        self.out.write_all(&[&header.encode(), stored].concat())?;
        let offset = self.offset;
        self.offset += (chunk::HEADER + stored.len()) as u64;
        Ok(offset)
    }
}
