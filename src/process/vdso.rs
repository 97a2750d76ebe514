//! The vDSO, the small library that the kernel maps into every process. It has the clock that the
//! probes fall back on, and its last bytes are never run or read, so the injector can stand there.

use std::ops::Range;

use anyhow::{Context, Result};
use object::{Object, ObjectSymbol};

use super::Process;
use crate::base::address::LiveAddress;

/// Either padding or the last section header.
pub(super) const SPARE: usize = 64;

#[derive(Clone, Debug)]
pub struct Vdso {
    pub range: Range<LiveAddress>,
}

impl Vdso {
    pub fn find(process: &Process) -> Result<Self> {
        let mapping = process.maps()?.into_iter().find(|mapping| mapping.path.as_os_str() == "[vdso]");
        Ok(Self { range: mapping.context("it has no vDSO")?.range })
    }

    /// Where the injector goes.
    pub fn spare(&self) -> Range<LiveAddress> {
        LiveAddress(self.range.end.0 - SPARE as u64)..self.range.end
    }

    /// The recorder runs on the same kernel, so its own vDSO shows what the process's should hold.
    fn pristine() -> Result<Vec<u8>> {
        let own = Process::open(std::process::id())?;
        let range = Self::find(&own)?.range;
        own.read(range.start, (range.end - range.start) as usize)
    }

    pub fn clock_gettime(&self) -> Result<LiveAddress> {
        let image = Self::pristine()?;
        let elf = object::File::parse(&*image)?;
        let symbol = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok("__vdso_clock_gettime"));
        Ok(self.range.start + symbol.context("the vDSO has no clock_gettime")?.address())
    }

    /// Takes out an injector that a killed recorder has left. No thread may be in it.
    pub fn clean(&self, process: &Process) -> Result<()> {
        let image = Self::pristine()?;
        process.write(self.spare().start, &image[image.len() - SPARE..])
    }

    pub fn holds_injector(&self, process: &Process) -> Result<bool> {
        let code = crate::x86_64::injector::code()?;
        Ok(process.read(self.spare().start, code.len())? == code)
    }
}
