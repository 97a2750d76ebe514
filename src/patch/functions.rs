//! Joins regions into functions, and marks every place that is entered from somewhere unseen.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::references::{self, Kind, References};
use super::regions::{Region, Regions};
use crate::base::address::FileAddress;
use crate::binary::{Contents, FrameKind, Symbol, names};

/// A function's regions and what the rest of the binary says of it.
pub struct Shape<'a> {
    /// By address.
    pub parts: Vec<Region<'a>>,
    main: usize,
    pub has_syscall: bool,
    pub has_table: bool,
    /// Whether some code reads the function's bytes.
    pub is_read: bool,
    /// Whether its own code takes an address in its middle.
    pub has_label: bool,
}

impl<'a> Shape<'a> {
    /// The part that is called.
    pub fn main(&self) -> &Region<'a> {
        &self.parts[self.main]
    }

    pub fn part_holding(&self, address: FileAddress) -> Option<&Region<'a>> {
        self.parts.iter().find(|part| part.range.contains(&address))
    }
}

/// A set of addresses in code.
pub struct Marks {
    base: FileAddress,
    bits: FixedBitSet,
}

impl Marks {
    pub fn new(contents: &Contents<'_>) -> Self {
        let span = contents.code_span();
        Self { base: span.start, bits: FixedBitSet::with_capacity((span.end - span.start) as usize) }
    }

    fn insert(&mut self, address: FileAddress) {
        let index = (address - self.base) as usize;
        if index < self.bits.len() {
            self.bits.insert(index);
        }
    }

    pub fn set(&mut self, range: Range<FileAddress>, is_marked: bool) {
        self.bits.set_range(self.indices(range), is_marked);
    }

    pub fn any(&self, range: Range<FileAddress>) -> bool {
        self.bits.contains_any_in_range(self.indices(range))
    }

    fn indices(&self, range: Range<FileAddress>) -> Range<usize> {
        let [start, end] =
            [range.start, range.end].map(|address| ((address - self.base) as usize).min(self.bits.len()));
        start.min(end)..end
    }

    pub fn contains(&self, address: FileAddress) -> bool {
        self.bits.contains((address - self.base) as usize)
    }
}

pub struct Survey<'a> {
    /// By address.
    pub functions: Vec<Shape<'a>>,
    pub second_entries: Vec<&'a Symbol>,
    /// Where control or a read can arrive other than by a direct jump of the same function. These
    /// can't be redirected, so no window may have one in its middle.
    pub fixed: Marks,
    /// Every byte of a region but the start of a function.
    pub middles: Marks,
}

/// How a region is reached.
#[derive(Clone, Copy, Default)]
struct Uses {
    /// Its start is called, exported or taken as a pointer.
    called: bool,
    /// A region that jumps into it, and whether there are others.
    from: Option<usize>,
    shared: bool,
    entered_in_middle: bool,
    /// A region into whose middle it jumps.
    rejoins: Option<usize>,
    is_read: bool,
    has_label: bool,
}

impl<'a> Survey<'a> {
    pub fn new(contents: &'a Contents<'_>) -> Self {
        let regions = Regions::new(contents);
        let (inside, between) = references::sweep(contents, &regions);

        let mut fixed = Marks::new(contents);
        let mut called = Marks::new(contents);
        let exported = contents.symbols.iter().filter(|symbol| symbol.exported).map(|symbol| symbol.address);
        let from_gaps = between.iter().flat_map(|found| &found.code);
        let from_regions =
            inside.iter().flat_map(|found| &found.code).filter(|(kind, _)| !matches!(kind, Kind::Jump | Kind::Table));
        for address in
            exported.chain(contents.pointers.iter().copied()).chain(from_gaps.chain(from_regions).map(|&(_, to)| to))
        {
            called.insert(address);
            fixed.insert(address);
        }
        let landing_pads = contents.frames.iter().flat_map(|frame| &frame.landing_pads).copied();
        let frames = contents.frames.iter().map(|frame| frame.range.start);
        // The start of a cold part has both a symbol and an unwind entry, yet only jumps lead there.
        let named = contents.symbols.iter().map(|symbol| symbol.address).chain(frames);
        let inner = named
            .filter(|&address| regions.holding(address).is_none_or(|index| regions.all[index].range.start != address));
        inner.chain(landing_pads).for_each(|address| fixed.insert(address));

        let uses = uses(&regions, &inside, &between, &called);
        let owners: Vec<Option<usize>> = (0..regions.all.len()).map(|index| owner(&regions, &uses, index)).collect();
        for (from, found) in inside.iter().enumerate() {
            for &(kind, to) in &found.code {
                let is_own =
                    || owners[from].is_some() && regions.holding(to).is_some_and(|index| owners[index] == owners[from]);
                if kind == Kind::Table || (kind == Kind::Jump && !is_own()) {
                    fixed.insert(to);
                }
            }
        }

        let mut middles = Marks::new(contents);
        let mut shapes: Vec<Option<Shape<'a>>> = regions.all.iter().map(|_| None).collect();
        for (index, region) in regions.all.into_iter().enumerate() {
            let is_main = owners[index] == Some(index);
            middles.set(region.range.start + u64::from(is_main)..region.range.end, true);
            let Some(owner) = owners[index] else { continue };
            let shape = shapes[owner].get_or_insert_with(|| Shape {
                parts: Vec::with_capacity(1),
                main: 0,
                has_syscall: false,
                has_table: false,
                is_read: false,
                has_label: false,
            });
            if is_main {
                shape.main = shape.parts.len();
            }
            shape.parts.push(region);
            shape.has_syscall |= inside[index].has_syscall;
            shape.has_table |= inside[index].has_table;
            shape.is_read |= uses[index].is_read;
            shape.has_label |= uses[index].has_label;
        }
        Self {
            functions: shapes.into_iter().flatten().collect(),
            second_entries: regions.second_entries,
            fixed,
            middles,
        }
    }
}

fn uses(regions: &Regions<'_>, inside: &[References], between: &[References], called: &Marks) -> Vec<Uses> {
    let unused = |region: &Region<'_>| Uses { called: called.contains(region.range.start), ..Uses::default() };
    let mut uses: Vec<Uses> = regions.all.iter().map(unused).collect();
    for (from, found) in inside.iter().chain(between).enumerate() {
        for &(kind, address) in found.code.iter().filter(|(kind, _)| *kind != Kind::Call) {
            let Some(to) = regions.holding(address) else { continue };
            let in_middle = address != regions.all[to].range.start;
            match kind {
                Kind::Read => uses[to].is_read = true,
                Kind::Taken => uses[to].has_label |= in_middle && to == from,
                _ if to != from && from < inside.len() => {
                    uses[to].shared |= uses[to].from.is_some_and(|other| other != from);
                    uses[to].from = Some(from);
                    if in_middle && kind == Kind::Jump {
                        uses[to].entered_in_middle = true;
                        uses[from].rejoins = Some(to);
                    }
                }
                _ => {}
            }
        }
    }
    uses
}

/// The region that starts the function which this one belongs to: itself, if it is called. None
/// for a part whose function can't be told.
fn owner(regions: &Regions<'_>, uses: &[Uses], index: usize) -> Option<usize> {
    if !is_part(regions, uses, index) {
        return Some(index);
    }
    let used = &uses[index];
    let partners = [used.from.filter(|_| !used.shared), used.rejoins];
    partners.into_iter().flatten().find(|&partner| !is_part(regions, uses, partner))
}

fn is_part(regions: &Regions<'_>, uses: &[Uses], index: usize) -> bool {
    let (region, used) = (&regions.all[index], &uses[index]);
    if region.frame.is_some_and(|frame| frame.kind == FrameKind::Fragment) {
        return true;
    }
    let only_jumped_to_from = used.from.filter(|_| !used.called && !used.shared);
    match (region.name(), only_jumped_to_from) {
        (Some(name), _) if names::is_cold_part(name) => true,
        // gcc also splits off a `.part`, which has the function's name and would count twice.
        (Some(name), Some(from)) => {
            name.contains(".part.") && regions.all[from].name() == Some(names::without_suffix(name))
        }
        // Without a name or a frame, a cold part differs from a function that is only tail-called
        // by being entered in its middle or by jumping back.
        (None, Some(from)) => {
            // Where two such regions jump only to each other, the cold one comes first in memory.
            let has_other_way_in = uses[from].called || uses[from].shared || uses[from].from != Some(index);
            (has_other_way_in || index < from) && (used.entered_in_middle || used.rejoins == Some(from))
        }
        (_, None) => false,
    }
}
