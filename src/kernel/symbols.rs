//! The kernel's functions. A recording has their numbers and names, and never their addresses.

use std::io::{BufRead, BufReader};
use std::ops::Range;

use crate::format::{Frame, ModuleId};

/// The entry for page faults, as kernels since 5.8 name it.
const FAULT_ENTRY: &str = "asm_exc_page_fault";
/// An address this far behind the last symbol is in something that has none.
const MAX_FUNCTION: u64 = 1 << 16;

#[derive(Default)]
pub struct Symbols {
    /// By address: where each starts, and where its name is.
    functions: Vec<(u64, Range<u32>)>,
    names: String,
}

impl Symbols {
    /// Empty if the kernel hides its addresses.
    pub fn read() -> Self {
        let mut symbols = Self::default();
        let lines = std::fs::File::open("/proc/kallsyms")
            .into_iter()
            .flat_map(|file| BufReader::with_capacity(1 << 16, file).lines());
        for line in lines.map_while(Result::ok) {
            let mut words = line.split_ascii_whitespace();
            let address = words.next().and_then(|word| u64::from_str_radix(word, 16).ok());
            if let (Some(address @ 1..), Some("t" | "T" | "w" | "W"), Some(name)) =
                (address, words.next(), words.next())
                && !name.starts_with("__pfx_")
            {
                let start = symbols.names.len() as u32;
                symbols.names += name.split('.').next().unwrap_or_default();
                symbols.functions.push((address, start..symbols.names.len() as u32));
            }
        }
        symbols.functions.sort_by_key(|(address, _)| *address);
        symbols
    }

    pub fn frames(&self, addresses: impl Iterator<Item = u64>) -> Vec<Frame> {
        let frame = |address: u64| {
            let number = self.functions.partition_point(|(start, _)| *start <= address).checked_sub(1)?;
            (address - self.functions[number].0 < MAX_FUNCTION)
                .then_some(Frame { module: ModuleId::KERNEL, address: number as u64 })
        };
        addresses.filter_map(frame).collect()
    }

    pub fn name(&self, frame: Frame) -> Option<&str> {
        let (_, name) = self.functions.get(frame.address as usize)?;
        Some(&self.names[name.start as usize..name.end as usize])
    }

    pub fn is_in_fault(&self, stack: &[Frame]) -> bool {
        stack.iter().any(|&frame| self.name(frame) == Some(FAULT_ENTRY))
    }
}
