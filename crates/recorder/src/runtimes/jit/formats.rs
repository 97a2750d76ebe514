//! Parses perf maps and jitdumps, as `tools/perf/Documentation` in Linux describes them. Both only grow, so each is parsed
//! in pieces as it does.

use slowcall_format::base::units::Nanos;

/// A longer name is cut.
const MAX_NAME: usize = 1024;
const MAX_EXCERPT: usize = 128;
const JITDUMP_MAGIC: u32 = 0x4a69_5444;
/// With this flag, the records' times are of the processor's clock and not of `CLOCK_MONOTONIC`.
const ARCH_TIMESTAMP: u64 = 1;
const RECORD_HEADER: usize = 16;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;

/// Some code has been put at an address.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CodeLoad {
    pub start: u64,
    pub size: u64,
    pub name: Box<str>,
    pub time: Option<Nanos>,
    /// Set if the code keeps the name that it had at this address.
    pub moved_from: Option<u64>,
    /// Some bytes of the code from its middle on, if the file has them.
    pub excerpt: Box<[u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    PerfMap,
    /// A jitdump whose header has yet to be read.
    JitDump,
    JitDumpRecords {
        has_times: bool,
    },
}

fn number<T: bytemuck::Pod>(bytes: &[u8], at: usize) -> Option<T> {
    bytes.get(at..at + size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

fn name(bytes: &[u8]) -> Box<str> {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAME)]).trim_end().into()
}

/// Reads a line such as `7f3c10 2a0 name`.
fn perf_map_line(line: &[u8]) -> Option<CodeLoad> {
    let mut fields = line.splitn(3, |&byte| byte == b' ');
    let mut hex = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16).ok();
    Some(CodeLoad { start: hex()?, size: hex()?, name: name(fields.next()?), ..CodeLoad::default() })
}

fn jitdump_record(record: &[u8], has_times: bool) -> Option<CodeLoad> {
    let time = number(record, 8).map(Nanos).filter(|_| has_times);
    let word = |index: usize| number::<u64>(record, RECORD_HEADER + 8 * index);
    match number(record, 0)? {
        CODE_LOAD => {
            let mut parts = record.get(RECORD_HEADER + 40..)?.splitn(2, |&byte| byte == 0);
            let (name, code, size) = (name(parts.next()?), parts.next()?, word(3)?);
            let excerpt = code.iter().take(size as usize).skip(size as usize / 2).take(MAX_EXCERPT).copied().collect();
            Some(CodeLoad { start: word(2)?, size, name, time, moved_from: None, excerpt })
        }
        CODE_MOVE => {
            Some(CodeLoad { start: word(3)?, size: word(4)?, time, moved_from: Some(word(2)?), ..CodeLoad::default() })
        }
        _ => None,
    }
}

impl Format {
    /// Parses the whole lines or records at the start of `bytes`, and returns how many bytes they have. None if the file is
    /// damaged, so that nothing after this can be found.
    pub fn parse(&mut self, bytes: &[u8], mut take: impl FnMut(CodeLoad)) -> Option<usize> {
        let mut rest = bytes;
        loop {
            let length = match *self {
                Self::PerfMap => rest.iter().position(|&byte| byte == b'\n').map(|last| last + 1),
                Self::JitDump => number::<u32>(rest, 8).map(|length| length as usize),
                Self::JitDumpRecords { .. } => number::<u32>(rest, 4).map(|length| length as usize),
            };
            let Some((item, after)) = length.and_then(|length| rest.split_at_checked(length)) else {
                return Some(bytes.len() - rest.len());
            };
            match *self {
                Self::PerfMap => perf_map_line(item).into_iter().for_each(&mut take),
                Self::JitDump => {
                    number::<u32>(item, 0).filter(|&magic| magic == JITDUMP_MAGIC)?;
                    *self = Self::JitDumpRecords { has_times: number::<u64>(item, 32)? & ARCH_TIMESTAMP == 0 };
                }
                Self::JitDumpRecords { .. } if item.len() < RECORD_HEADER => return None,
                Self::JitDumpRecords { has_times } => jitdump_record(item, has_times).into_iter().for_each(&mut take),
            }
            rest = after;
        }
    }
}
