//! Names JIT-compiled code, by the perf map or the jitdump that its compiler writes.
//!
//! A compiler frees code and uses its addresses again, so a name holds only from some time on. A jitdump gives that time. A
//! perf map doesn't, so a line holds from when it is known to have been there, and a sample from before then has no name.
//! A compiler may hold the end of a jitdump back in a buffer, so a name from there counts only while the code is what it says.
//!
//! ```text
//! the code at 0x1000      | parse                    | render
//! the map is read             ^            ^              ^            ^
//! a sample is named           parse ........ (none) ......  render ......
//! ```

mod files;
mod formats;

use std::collections::BTreeMap;

use slowcall_format::base::address::FileAddress;
use slowcall_format::base::units::Nanos;

pub use files::{SymbolFile, is_jitdump};
pub use formats::{CodeLoad, Format};

use super::frames::SourceFunction;
use super::memory::{Memory, MemoryView};

/// A process with more code than this, or more bytes of names, gets no names any more.
const MAX_ENTRIES: usize = 1 << 20;
const MAX_BYTES: usize = 64 << 20;
/// Code that has just run is not freed and replaced within this time.
const CHECK_AGAIN_AFTER: Nanos = Nanos(250_000_000);

/// What is particular to one compiler.
#[derive(Clone, Copy)]
pub struct JitCompiler {
    pub language: &'static str,
    /// Reads a name. None if it is of the runtime's own code, which says nothing to the user.
    pub function: fn(&str) -> Option<SourceFunction<'_>>,
    /// How to have the process with this id write its names.
    pub advice: fn(u32) -> String,
    /// Set if the compiler doesn't add to its file as it goes, so that no name in it counts unless it passes this check.
    pub name_check: Option<NameCheckSource>,
}

/// Tells whether the code at an address still has the name that a file gives it.
pub trait NameCheck: Send {
    fn holds(&self, memory: &mut MemoryView<'_>, address: u64, name: &str) -> bool;
}

/// How to make a [`NameCheck`] for a process, from where it has these two variables of the compiler's binary.
#[derive(Clone, Copy)]
pub struct NameCheckSource {
    pub tables: [FileAddress; 2],
    pub open: OpenNameCheck,
}

type OpenNameCheck = fn(&mut MemoryView<'_>, [u64; 2]) -> Option<Box<dyn NameCheck>>;

impl JitCompiler {
    /// For a process whose compiler isn't known.
    pub const ANY: Self = Self {
        language: "JIT",
        function: |name| Some(SourceFunction::named(name)),
        advice: |_| String::new(),
        name_check: None,
    };
}

struct Entry {
    end: u64,
    name: Box<str>,
    since: Nanos,
    /// See [`CodeLoad::excerpt`].
    excerpt: Box<[u8]>,
    /// When the process is next checked to have this code still.
    next_check: Nanos,
}

/// The code that one process has now, by the address at which each piece starts.
#[derive(Default)]
pub struct CodeMap {
    entries: BTreeMap<u64, Entry>,
    bytes: usize,
}

impl CodeMap {
    /// Adds code in place of all that it overlaps. `now` is a time by which it is known to have been there.
    pub fn add(&mut self, load: CodeLoad, now: Nanos) {
        let CodeLoad { start, size, name, time, moved_from, excerpt } = load;
        let name = moved_from.map_or(Some(name), |old| self.remove(old).map(|entry| entry.name));
        let end = start.saturating_add(size);
        while let Some((&old, _)) = self.entries.range(..end).next_back().filter(|(_, entry)| entry.end > start) {
            self.remove(old);
        }
        if let Some(name) = name.filter(|_| size > 0) {
            self.bytes += name.len() + excerpt.len();
            self.entries.insert(start, Entry { end, name, since: time.unwrap_or(now), excerpt, next_check: Nanos(0) });
        }
    }

    fn remove(&mut self, start: u64) -> Option<Entry> {
        self.entries.remove(&start).inspect(|entry| self.bytes -= entry.name.len() + entry.excerpt.len())
    }

    pub fn is_too_large(&self) -> bool {
        self.entries.len() > MAX_ENTRIES || self.bytes > MAX_BYTES
    }

    /// The name of the code that was at this address at this time.
    pub fn name(
        &mut self,
        memory: &dyn Memory,
        check: Option<&dyn NameCheck>,
        address: u64,
        time: Nanos,
    ) -> Option<&str> {
        let (&start, entry) = self
            .entries
            .range_mut(..=address)
            .next_back()
            .filter(|(_, entry)| address < entry.end && entry.since <= time)?;
        if entry.next_check <= time {
            entry.next_check = time + CHECK_AGAIN_AFTER;
            // A collector changes the pointers within code.
            let is_alike =
                |now: Vec<u8>| now.iter().zip(&entry.excerpt).filter(|(a, b)| a != b).count() <= now.len() / 4;
            let has_excerpt = entry.excerpt.is_empty()
                || memory.bytes(start + (entry.end - start) / 2, entry.excerpt.len()).is_some_and(is_alike);
            if !has_excerpt
                || check.is_some_and(|check| !check.holds(&mut MemoryView::new(memory), address, &entry.name))
            {
                self.remove(start);
            }
        }
        self.entries.get(&start).map(|entry| &*entry.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_the_name_that_it_had_at_the_time_or_none() {
        let random = &mut fastrand::Rng::with_seed(1);
        for has_times in [false, true] {
            // What is at each address at each time. The file is read at every fourth.
            let (mut map, mut history, mut unread) = (CodeMap::default(), vec![[None; 64]], Vec::new());
            let mut named = 0;
            for now in 1..2000 {
                let (mut code, start, size) = (history[now - 1], random.usize(..56), random.usize(1..8));
                let freed = Vec::from(&code[start..start + size]);
                code.iter_mut().filter(|owner| freed.contains(owner)).for_each(|owner| *owner = None);
                code[start..start + size].fill(Some(now));
                history.push(code);
                let (start, size, time) = (start as u64, size as u64, has_times.then_some(Nanos(now as u64)));
                unread.push(CodeLoad { start, size, name: now.to_string().into(), time, ..CodeLoad::default() });
                if now % 4 == 0 {
                    unread.drain(..).for_each(|load| map.add(load, Nanos(now as u64)));
                    for (time, address) in (now - 3..=now).flat_map(|time| (0..64).map(move |address| (time, address)))
                    {
                        if let (Some(name), Some(truth)) =
                            (map.name(&Vec::new(), None, address as u64, Nanos(time as u64)), history[time][address])
                        {
                            assert_eq!(name, truth.to_string());
                            named += 1;
                        }
                    }
                }
            }
            assert!(named > 30_000, "{named}");
        }
    }

    #[test]
    fn a_jitdumps_name_is_dropped_when_other_code_has_taken_its_place() {
        let (mut map, mut memory) = (CodeMap::default(), Vec::from_iter(0..=255));
        map.add(
            CodeLoad { start: 64, size: 64, name: "f".into(), excerpt: memory[96..128].into(), ..CodeLoad::default() },
            Nanos(0),
        );
        memory[100..108].fill(0);
        assert_eq!(map.name(&memory, None, 70, Nanos(1)), Some("f"));
        memory[64..128].reverse();
        assert_eq!(map.name(&memory, None, 70, Nanos(1) + CHECK_AGAIN_AFTER), None);
    }
}
