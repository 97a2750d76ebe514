//! Finds source lines on a thread of its own, because reading them can take seconds.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use slowcall_format::ModuleId;
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::log::LogError;
use slowcall_format::base::source::SourceLine;
use slowcall_format::base::units::Nanos;
use slowcall_instrument::elf::debug::{DwarfSize, LineTables, TooLarge};
use tracing::{debug, warn};

use super::registry::Binary;
use crate::sys::procfs::TaskStatus;

/// How many addresses are remembered, with or without an answer. A forgotten one is looked up again.
const MAX_KNOWN: usize = 1 << 17;
/// `addr2line` keeps all that it has parsed. When lookups have added this much memory, its tables are dropped.
const MAX_GROWTH: u64 = 128 << 20;
/// Larger DWARF isn't read: opening it decompresses it whole, and parses the header of every unit.
const MAX_DWARF: DwarfSize = DwarfSize { total: 1 << 30, unpacked: 256 << 20 };

type CodeAddress = (ModuleId, FileAddress);

pub struct Symbolizer {
    requests: Sender<(Arc<Binary>, FileAddress)>,
    answers: Receiver<(CodeAddress, Vec<SourceLine>)>,
    /// The lines at each address that was requested. None until the answer has come.
    known: HashMap<CodeAddress, Option<Vec<SourceLine>>>,
    /// How many requests have no answer yet.
    pending: usize,
}

/// The line tables that the thread has open.
#[derive(Default)]
struct OpenTables {
    /// None for a module that has no lines, or too many.
    open: HashMap<ModuleId, Option<LineTables>>,
    /// The bytes that lookups have added since the tables were last dropped.
    growth: u64,
}

fn resident_bytes() -> u64 {
    let status = TaskStatus::read(Path::new("/proc/self")).or_trace("read the recorder's own status");
    status.map_or(0, |status| status.kilobytes("VmRSS") << 10)
}

pub fn has_line_tables(binary: &Binary) -> bool {
    binary.locator.is_some() || binary.is_go
}

fn read_lines(binary: &Binary) -> Option<LineTables> {
    let (locator, file) = (binary.locator.clone()?, binary.debug().or_else(|| binary.elf())?);
    let began = Nanos::now();
    let lines = LineTables::read(&file, locator, MAX_DWARF);
    debug!("opening the line tables of {} took {}", binary.name, Nanos::now() - began);
    lines.unwrap_or_else(|TooLarge| {
        warn!("{} has too much debug information to read while recording; --debug-dir adds it later", binary.name);
        None
    })
}

impl OpenTables {
    fn look_up(&mut self, binary: &Binary, address: FileAddress) -> Vec<SourceLine> {
        if let Some(function) = binary.go_function_at(address) {
            return function.lines_at(address);
        }
        if self.growth > MAX_GROWTH {
            self.open.retain(|_, lines| lines.is_none());
            self.growth = 0;
        }
        // The memory that it takes to open the first table doesn't count, or a large one would be opened for every
        // address.
        let before_opening = self.open.values().any(Option::is_some).then(resident_bytes);
        let Some(lines) = self.open.entry(binary.id).or_insert_with(|| read_lines(binary)) else { return Vec::new() };
        let before = before_opening.unwrap_or_else(resident_bytes);
        let found = lines.at(address);
        self.growth += resident_bytes().saturating_sub(before);
        found
    }
}

impl Symbolizer {
    pub fn new() -> std::io::Result<Self> {
        let ((requests, received), (answer, answers)) = (channel::<(Arc<Binary>, FileAddress)>(), channel());
        std::thread::Builder::new().name("sources".into()).spawn(move || {
            let mut tables = OpenTables::default();
            received.iter().try_for_each(|(binary, address)| {
                answer.send(((binary.id, address), tables.look_up(&binary, address))).or_trace("deliver source lines")
            })
        })?;
        Ok(Self { requests, answers, known: HashMap::new(), pending: 0 })
    }

    /// Has the lines at this address looked up, unless they are known or too many requests are pending.
    pub fn request(&mut self, binary: &Arc<Binary>, address: FileAddress) {
        if !binary.has_lines || self.known.contains_key(&(binary.id, address)) || self.pending >= MAX_KNOWN / 2 {
            return;
        }
        if self.known.len() >= MAX_KNOWN {
            self.known.retain(|_, answer| answer.is_none());
        }
        let is_sent = self.requests.send((binary.clone(), address)).or_log("request source lines").is_some();
        self.known.insert((binary.id, address), (!is_sent).then(Vec::new));
        self.pending += usize::from(is_sent);
    }

    /// Takes the answers that come within `timeout`.
    pub fn wait(&mut self, timeout: Duration) {
        let began = Instant::now();
        while self.pending > 0
            && let Ok((address, lines)) = self.answers.recv_timeout(timeout.saturating_sub(began.elapsed()))
        {
            self.known.insert(address, Some(lines));
            self.pending -= 1;
        }
    }

    /// The lines at an address. None until [`Self::wait`] has taken the answer.
    pub fn get(&self, binary: &Binary, address: FileAddress) -> Option<&[SourceLine]> {
        if binary.has_lines { self.known.get(&(binary.id, address))?.as_deref() } else { Some(&[]) }
    }
}
