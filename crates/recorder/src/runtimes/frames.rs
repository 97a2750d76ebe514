//! Numbers the frames of interpreted and JIT-compiled code, which are in no binary. In a stack such a frame has a module
//! for its language, and its number in place of an address.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use slowcall_format::base::source::SourceLine;
use slowcall_format::{FrameSymbol, Module, ModuleId, Origin, StackFrame};

/// A program that makes code without end gets no new names beyond this many frames, or bytes of names.
const MAX_FRAMES: usize = 1 << 18;
const MAX_BYTES: usize = 32 << 20;
/// The languages' modules have the ids from this one up, which no binary's reaches.
const FIRST_MODULE: u32 = 1 << 31;

/// A function of the program's own language, and a line in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceFunction<'a> {
    pub name: &'a str,
    pub file: Option<&'a str>,
    pub line: Option<u32>,
    /// Whether it is of the language's own library or of an installed package, and not the user's.
    pub is_library: bool,
}

impl<'a> SourceFunction<'a> {
    pub fn named(name: &'a str) -> Self {
        Self { name, file: None, line: None, is_library: false }
    }

    /// Stands for code whose own name isn't known.
    pub fn placeholder(name: &'a str) -> Self {
        Self { is_library: true, ..Self::named(name) }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct FrameKey {
    module: ModuleId,
    name: Box<str>,
    file: Option<Box<str>>,
    line: Option<u32>,
    is_library: bool,
}

#[derive(Default)]
struct Table {
    languages: Vec<(&'static str, Origin)>,
    frames: Vec<Arc<FrameKey>>,
    numbers: HashMap<Arc<FrameKey>, u64>,
    bytes: usize,
}

#[derive(Default)]
pub struct SourceFrames(Mutex<Table>);

impl SourceFrames {
    /// None if the frame is new, and there is no room for it.
    pub fn frame(&self, language: &'static str, origin: Origin, function: SourceFunction<'_>) -> Option<StackFrame> {
        let table = &mut *self.0.lock();
        let known = table.languages.iter().position(|&known| known == (language, origin));
        let module = ModuleId(FIRST_MODULE + known.unwrap_or(table.languages.len()) as u32);
        table.languages.extend(known.is_none().then_some((language, origin)));
        let SourceFunction { name, file, line, is_library } = function;
        let key = FrameKey { module, name: name.into(), file: file.map(Into::into), line, is_library };
        if let Some(&address) = table.numbers.get(&key) {
            return Some(StackFrame { module, address });
        }
        (table.frames.len() < MAX_FRAMES && table.bytes < MAX_BYTES).then(|| {
            let (key, address) = (Arc::new(key), table.frames.len() as u64);
            table.bytes += name.len() + file.map_or(0, str::len);
            table.frames.push(Arc::clone(&key));
            table.numbers.insert(key, address);
            StackFrame { module, address }
        })
    }

    /// The modules of the languages so far, from the one with this index on.
    pub fn modules(&self, first: usize) -> Vec<Module> {
        let module = |(id, &(name, origin)): (u32, &(&str, Origin))| Module {
            id: ModuleId(id),
            name: name.into(),
            path: String::new(),
            build_id: String::new(),
            origin,
        };
        (FIRST_MODULE..).zip(&self.0.lock().languages).skip(first).map(module).collect()
    }

    /// None for any other frame.
    pub fn symbolize(&self, frame: StackFrame) -> Option<FrameSymbol> {
        let key = self.0.lock().frames.get(frame.address as usize).filter(|key| key.module == frame.module).cloned()?;
        let line =
            key.file.as_deref().map(|file| SourceLine { function: None, file: Some(file.into()), line: key.line });
        let name = Some(key.name.to_string());
        Some(FrameSymbol {
            frame,
            function: frame.address,
            name,
            lines: Vec::from_iter(line),
            spins: false,
            library: key.is_library,
        })
    }
}
