//! Writes one recording: names each function before its first use, and stops at the first failed
//! write, so that what is on disk stays readable.

use std::collections::HashSet;
use std::io::{self, Write};
use std::time::Duration;

use fixedbitset::FixedBitSet;

use super::library::{Binary, Library};
use super::selection::Choice;
use super::sources::Sources;
use crate::base::address::FileAddress;
use crate::base::source;
use crate::binary::names;
use crate::format::{self, Call, Catalog, Context, Event, Frame, FunctionId, Place, Start, Summary, What, Writer};
use crate::patch::Skip;

pub struct Scribe<W> {
    writer: Writer<W>,
    failure: Option<io::Error>,
    catalog: Catalog,
    pub context: Context,
    /// The functions that are in a catalog because they were called.
    named: FixedBitSet,
    /// Those of them that are spans, which don't nest and so are written as events.
    spans: FixedBitSet,
    skipped: HashSet<FunctionId>,
    places: HashSet<Frame>,
    /// Each time that was covered goes on the last, until that is written.
    covered: Option<Event>,
    listed_binaries: usize,
    pub kept_calls: u64,
    pub kept_hits: u64,
}

fn describe(binary: &Binary, index: usize, skip: Option<Skip>) -> format::Function {
    let function = &binary.functions[index];
    format::Function {
        id: binary.function_id(index),
        module: binary.id,
        address: function.address.0,
        name: function.symbol.as_deref().map(names::readable),
        file: None,
        line: None,
        wait: function.wait,
        skipped: skip.map(|skip| skip.to_string()),
        span: binary.is_span(index),
    }
}

impl<W: Write> Scribe<W> {
    pub fn new(out: W, start: &Start) -> io::Result<Self> {
        Ok(Self {
            writer: Writer::new(out, start)?,
            failure: None,
            catalog: Catalog::default(),
            context: Context::default(),
            named: FixedBitSet::new(),
            spans: FixedBitSet::new(),
            skipped: HashSet::new(),
            places: HashSet::new(),
            covered: None,
            listed_binaries: 0,
            kept_calls: 0,
            kept_hits: 0,
        })
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    fn write(&mut self, write: impl FnOnce(&mut Writer<W>) -> io::Result<()>) {
        if self.failure.is_none() {
            self.failure = write(&mut self.writer).err();
        }
    }

    #[inline]
    pub fn push(&mut self, library: &Library, call: &Call) {
        if self.failure.is_some() {
            return;
        }
        self.name(library, call.function);
        if self.spans.contains(call.function.0 as usize) {
            let what = What::Span { function: call.function };
            self.writer.push_event(&Event { thread: call.thread, start: call.start, duration: call.duration, what });
        } else {
            self.writer.push(call);
        }
        self.kept_calls += 1;
        if self.writer.is_full() {
            self.flush(library);
        }
    }

    pub fn tell(&mut self, library: &Library, event: &Event) {
        let stack = match (&event.what, &mut self.covered) {
            _ if self.failure.is_some() => return,
            (What::Covered(_), Some(last)) if last.what == event.what && last.ended() == event.start => {
                return last.duration += event.duration;
            }
            (What::Covered(_), last) => {
                return last.replace(event.clone()).iter().for_each(|last| self.writer.push_event(last));
            }
            (What::Sample { stack, .. }, _) => &stack[..],
            (What::Off(off), _) => &off.stack,
            _ => &[],
        };
        self.kept_hits += u64::from(matches!(event.what, What::Hit { .. }));
        let fresh = stack.iter().filter(|&&frame| self.places.insert(frame));
        self.catalog.places.extend(fresh.filter_map(|&frame| library.place(frame)));
        self.writer.push_event(event);
        if self.writer.is_full() {
            self.flush(library);
        }
    }

    #[inline]
    fn name(&mut self, library: &Library, function: FunctionId) {
        if !self.named.contains(function.0 as usize) {
            self.named.grow_and_insert(function.0 as usize);
            let described = library.locate(function).map(|(binary, index)| describe(binary, index, None));
            if described.as_ref().is_some_and(|function| function.span) {
                self.spans.grow_and_insert(function.0 as usize);
            }
            self.catalog.functions.extend(described);
        }
    }

    /// Notes a function that could not be patched in some process.
    pub fn skip(&mut self, library: &Library, function: FunctionId, skip: Skip) {
        if self.skipped.insert(function) {
            self.catalog
                .functions
                .extend(library.locate(function).map(|(binary, index)| describe(binary, index, Some(skip))));
        }
    }

    pub fn flush(&mut self, library: &Library) {
        for binary in &library.binaries[std::mem::replace(&mut self.listed_binaries, library.binaries.len())..] {
            let (name, build_id) = (binary.name.clone(), binary.build_id.clone());
            self.catalog.modules.push(format::Module {
                id: binary.id,
                name,
                path: binary.path.to_string_lossy().into(),
                build_id,
            });
            let chosen = binary.functions.iter().enumerate().filter(|&(index, _)| binary.choices[index] != Choice::No);
            self.catalog.functions.extend(
                chosen.filter_map(|(index, function)| {
                    Some(describe(binary, index, Some(*function.plan.as_ref().err()?)))
                }),
            );
        }
        self.covered.take().iter().for_each(|covered| self.writer.push_event(covered));
        let (catalog, context) = (std::mem::take(&mut self.catalog), std::mem::take(&mut self.context));
        self.write(|writer| {
            writer.catalog(&catalog).and_then(|()| writer.context(&context)).and_then(|()| writer.flush_calls())
        });
    }

    pub fn summary(&mut self, library: &Library, summary: &Summary) {
        let waiters = summary.locks.iter().filter_map(|lock| lock.function);
        summary
            .functions
            .iter()
            .map(|&(function, _)| function)
            .chain(waiters)
            .for_each(|function| self.name(library, function));
        self.flush(library);
        self.write(|writer| writer.summary(summary));
    }

    /// Adds the source lines that are found within `patience`.
    pub fn finish(mut self, library: &Library, sources: &mut Sources, patience: Duration) -> io::Result<W> {
        let named: Vec<_> = self.named.ones().filter_map(|id| library.locate(FunctionId(id as u32))).collect();
        let placed =
            self.places.iter().filter_map(|&frame| Some((library.binaries.get(frame.module.0 as usize)?, frame)));
        if self.failure.is_none() {
            placed.clone().for_each(|(binary, frame)| sources.ask(binary, FileAddress(frame.address)));
            named.iter().for_each(|&(binary, index)| sources.ask(binary, binary.functions[index].address));
            sources.wait(patience);
        }
        self.catalog.functions.extend(named.into_iter().filter_map(|(binary, index)| {
            let (file, line) = source::start_of(sources.get(binary.id, binary.functions[index].address))?;
            Some(format::Function { file: Some(file), line: Some(line), ..describe(binary, index, None) })
        }));
        self.catalog.places.extend(placed.filter_map(|(binary, frame)| {
            let lines = Some(sources.get(binary.id, FileAddress(frame.address))).filter(|lines| !lines.is_empty())?;
            Some(Place { lines: lines.to_vec(), ..library.place(frame)? })
        }));
        self.flush(library);
        self.failure.map_or_else(|| self.writer.finish(), Err)
    }
}
