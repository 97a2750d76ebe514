//! Reads a binary and plans its functions. This is the slow part of loading one, and needs nothing of the recorder.

use std::ops::Range;

use crate::base::address::FileAddress;
use crate::base::units::Bytes;
use crate::binary::{Contents, ElfFile, Import, Segment, Unsupported};
use crate::patch::{self, Function, Scope};

pub struct Request<'a> {
    pub elf: &'a ElfFile,
    pub debug: Option<&'a ElfFile>,
    /// None if no function is to be planned.
    pub scope: Option<Scope>,
    pub tracepoints: &'a [FileAddress],
    /// How much more memory the recorder may take for this.
    pub room: Bytes,
}

pub struct Planned {
    pub segments: Vec<Segment>,
    pub extent: Range<FileAddress>,
    pub code: Range<FileAddress>,
    pub functions: Vec<Function>,
    pub imports: Vec<Import>,
    pub exports: Vec<(FileAddress, Box<str>)>,
    /// What to tell the user if the binary was planned only in part, as the rest of a sentence that starts with its name.
    pub shortfall: Option<String>,
}

pub fn plan(Request { elf, debug, scope, tracepoints, room: _room }: Request<'_>) -> Result<Planned, Unsupported> {
    let contents = if scope.is_some() { Contents::read(elf, debug) } else { Contents::outline(elf) }?;
    let functions = scope.map(|scope| patch::plan(&contents, scope, tracepoints)).unwrap_or_default();
    let code = contents.code_span();
    let Contents { segments, extent, imports, symbols, .. } = contents;
    let exported = symbols.into_iter().filter(|symbol| symbol.exported);
    let exports = exported.map(|symbol| (symbol.address, symbol.name)).collect();
    Ok(Planned { segments, extent, code, functions, imports, exports, shortfall: None })
}
