//! Reads a function's signature from DWARF, and works out where each parameter is at the function's entry.
//!
//! The calling convention says where the parameters are, unless the optimiser has changed the function. It may do so
//! when it sees all the callers, and with LTO mostly does.
//!
//! | Compiler | A changed function | So a parameter's place comes from |
//! |---|---|---|
//! | gcc | gets a suffix, such as `.isra` | the convention or, with a suffix, its DWARF location |
//! | LLVM | keeps its name | the convention, if its DWARF location bears that out |
//!
//! LLVM marks a function that has lost a parameter or its result with `DW_CC_nocall`. It does not mark one whose
//! pointer it has replaced with the values behind it, nor one whose callers leave out an argument that it never reads.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use gimli::{AttributeValue, Result};
use slowcall_format::base::address::FileAddress;
use slowcall_format::base::log::LogError;

use super::dies::{Die, Unit, Units};
use super::entry_location::{self, EntryLocation};
use super::sections::{self, LazyReader};
use super::split::{self, SplitUnit, SplitUnits};
use super::types::{self, ArgumentClass};
use super::{DwarfLocator, FunctionSymbols, fields, supplement};
use crate::elf::ElfFile;
use crate::operand::{Operand, OperandSource, OperandType};
use crate::x86_64::calling_convention::{FLOAT_REGISTER_ARGUMENTS, REGISTER_ARGUMENTS};

/// The first version of clang that writes `DW_CC_nocall`.
const CLANG_WITH_NOCALL: u32 = 15;

pub struct Parameter {
    pub name: String,
    /// None unless the parameter is an integer or a pointer.
    pub kind: Option<OperandType>,
    /// Where an integer or a pointer is at the function's entry, if that can be told.
    pub source: Option<OperandSource>,
}

pub struct Signature {
    pub parameters: Vec<Parameter>,
    /// Each wanted field of a parameter whose place is known, by its path, or why it can't be read.
    pub fields: BTreeMap<String, std::result::Result<Operand, String>>,
    pub result: ArgumentClass,
    /// Whether the optimiser may have taken away parameters or the result.
    pub is_changed: bool,
}

/// A function's signature, or a message that says why its debug information can't be read.
pub type SignatureResult = std::result::Result<Signature, String>;

/// The signatures of the `wanted` functions that the file describes. `wanted` maps each function's address to whether
/// its symbol names a compiler's specialised copy. `fields` are paths such as `r->uri`.
pub fn read(
    file: &ElfFile,
    locator: &DwarfLocator,
    wanted: &BTreeMap<FileAddress, bool>,
    fields: &[&str],
) -> BTreeMap<FileAddress, SignatureResult> {
    let mut found = BTreeMap::new();
    if wanted.is_empty() {
        return found;
    }
    let supplement = supplement::find(file, locator).transpose();
    let Some(dwarf) = sections::load(file, supplement.as_ref().ok().and_then(Option::as_ref)) else { return found };
    let why = |error: gimli::Error| match &supplement {
        Err(missing) => missing.to_string(),
        Ok(_) => format!("it is damaged ({error})"),
    };
    let (units, split_units) = (Units::new(dwarf.into(), None), SplitUnits::new(u64::MAX));
    let names = LazyCell::new(|| FunctionSymbols::read(file));
    let is_local = |address| names.function_at(address).is_none_or(|symbol| symbol.local);

    for unit in split::headers(&units.dwarf).filter_map(|header| units.dwarf.unit(header).or_log("parse a DWARF unit"))
    {
        let within =
            |range: gimli::Range| wanted.range(FileAddress(range.begin)..FileAddress(range.end.max(range.begin)));
        let own = Vec::from_iter(ranges(units.dwarf.unit_ranges(&unit)).flat_map(within).map(|(&address, _)| address));
        if own.is_empty() {
            continue;
        }
        let outcome = full_unit(&units, unit, &split_units, locator).and_then(|(units, unit)| {
            let mut describe = |function: &Die, producer, address: FileAddress| {
                let signature = signature(function, producer, address, wanted[&address], || is_local(address), fields);
                found.insert(address, signature.map_err(why));
            };
            each_function(&units, &unit, wanted, &mut describe).map_err(why)
        });
        if let Err(why) = outcome {
            for address in own {
                found.entry(address).or_insert_with(|| Err(why.clone()));
            }
        }
    }
    found
}

fn ranges(ranges: Result<gimli::RangeIter<LazyReader>>) -> impl Iterator<Item = gimli::Range> {
    let mut ranges = ranges.or_trace("find a DWARF range list");
    std::iter::from_fn(move || ranges.as_mut()?.next().or_trace("read a DWARF range list")?)
}

/// The unit itself or, if it is a skeleton, its split unit.
fn full_unit(
    units: &Rc<Units>,
    unit: Unit,
    split_units: &SplitUnits,
    locator: &DwarfLocator,
) -> std::result::Result<(Rc<Units>, Rc<Unit>), String> {
    let Some(id) = unit.dwo_id else { return Ok((units.clone(), unit.into())) };
    let name = unit.dwo_name().and_then(|name| name.map(|name| units.dwarf.attr_string(&unit, name)).transpose());
    let name = name.or_log("read the name of a .dwo file").flatten();
    let found = split_units.find(locator, &units.dwarf, id, [unit.comp_dir.as_ref(), name.as_ref()]);
    let SplitUnit { dwarf, header, package } = found.map_err(|why| why.to_string())?;
    let mut split = dwarf.unit(header).map_err(|error| format!("its split unit is damaged ({error})"))?;
    split.copy_relocated_attributes(&unit);
    Ok((Units::new(dwarf.into(), package), split.into()))
}

fn each_function(
    units: &Rc<Units>,
    unit: &Rc<Unit>,
    wanted: &BTreeMap<FileAddress, bool>,
    visit: &mut impl FnMut(&Die, Producer, FileAddress),
) -> Result<()> {
    let root = units.entry(unit, unit.header.root_offset())?;
    let Some(producer) = Producer::of(&root)? else { return Ok(()) };
    let mut entries = unit.entries();
    while let Some(entry) = entries.next_dfs()? {
        let parts = (entry.tag() == gimli::DW_TAG_subprogram).then(|| ranges(units.dwarf.die_ranges(unit, entry)));
        let mut starts = parts.into_iter().flatten().map(|part| FileAddress(part.begin));
        if let Some(address) = starts.find(|start| wanted.contains_key(start)) {
            visit(&units.entry(unit, entry.offset())?, producer, address);
        }
    }
    Ok(())
}

/// The compiler that produced a unit, as far as it matters for the calling convention.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Producer {
    Gcc,
    /// LLVM, or any unknown compiler, which is trusted no further than LLVM is.
    Llvm,
    /// A clang from before `DW_CC_nocall`, which changes a function and leaves no mark.
    OldClang,
    /// rustc, which has no fixed calling convention.
    Rust,
}

impl Producer {
    /// None for an assembler, which knows no types.
    fn of(unit: &Die) -> Result<Option<Self>> {
        let producer = unit.text(gimli::DW_AT_producer)?.unwrap_or_default();
        let clang = producer.split_once("clang version ").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
        Ok(Some(match unit.get(gimli::DW_AT_language) {
            Some(AttributeValue::Language(gimli::DW_LANG_Mips_Assembler)) => return Ok(None),
            Some(AttributeValue::Language(gimli::DW_LANG_Rust)) => Self::Rust,
            _ if producer.starts_with("GNU ") => Self::Gcc,
            _ if clang.is_some_and(|version: u32| version < CLANG_WITH_NOCALL) => Self::OldClang,
            _ => Self::Llvm,
        }))
    }
}

fn name_of(parameter: &Die) -> Result<String> {
    let named = parameter.inherited(gimli::DW_AT_name)?;
    Ok(named.map(|named| named.text(gimli::DW_AT_name)).transpose()?.flatten().unwrap_or_default())
}

/// The DIEs of the function's parameters. gcc puts those of a variadic template below a DIE for their pack.
fn parameters_of(function: &Die) -> Result<Vec<Die>> {
    let mut found = Vec::new();
    for child in function.children()? {
        match child.tag() {
            gimli::DW_TAG_formal_parameter => found.push(child),
            gimli::DW_TAG_GNU_formal_parameter_pack => found.extend(child.children()?),
            _ => {}
        }
    }
    Ok(found)
}

/// Clears the source of parameters that have the same one. That happens after a first statement such as `a = b`, and
/// only one of them was really passed there.
fn forget_shared_sources(parameters: &mut [Parameter]) {
    let sources = Vec::from_iter(parameters.iter().filter_map(|parameter| parameter.source));
    for parameter in parameters {
        parameter.source.take_if(|source| sources.iter().filter(|&other| other == source).count() > 1);
    }
}

/// Reads the signature of the function at `address`. `is_local` says whether the compiler can have seen all of the
/// function's callers.
fn signature(
    function: &Die,
    producer: Producer,
    address: FileAddress,
    is_clone: bool,
    is_local: impl Fn() -> bool,
    paths: &[&str],
) -> Result<Signature> {
    let result = types::class(function)?;
    let convention = function.inherited(gimli::DW_AT_calling_convention)?;
    let convention = match convention.and_then(|entry| entry.get(gimli::DW_AT_calling_convention)) {
        Some(AttributeValue::CallingConvention(convention)) => convention,
        _ => gimli::DW_CC_normal,
    };
    // A structure may be returned through a hidden first argument.
    let is_conventional =
        !is_clone && convention == gimli::DW_CC_normal && producer != Producer::Rust && result != ArgumentClass::Other;
    // The number of the next integer argument, as long as that is known.
    let (mut next, mut floats) = (is_conventional.then_some(0), 0);
    let mut parameters = Vec::new();
    let entries = parameters_of(function)?;
    for entry in &entries {
        let (class, location) = (types::class(entry)?, entry_location::read(function, entry, address)?);
        let is_left_out = producer != Producer::Gcc
            && match location {
                EntryLocation::Absent => true,
                // An argument on the stack may have no location until it is loaded.
                EntryLocation::Later => next.is_none_or(|number| number < REGISTER_ARGUMENTS),
                _ => false,
            };
        let source = match (location, next.map(OperandSource::argument)) {
            _ if is_left_out => None,
            (EntryLocation::At(stated) | EntryLocation::AtAfterPrologue(stated), None) => Some(stated),
            (EntryLocation::At(stated), Some(usual)) => (stated == usual).then_some(usual),
            (EntryLocation::AtAfterPrologue(stated), Some(usual)) => {
                (stated == usual || producer == Producer::Gcc).then_some(usual)
            }
            (_, usual) => usual,
        };
        floats += usize::from(class == ArgumentClass::Float);
        next = match class {
            _ if is_left_out && is_local() => None,
            ArgumentClass::Word(_) => next.filter(|_| source.is_some() || is_left_out).map(|next| next + 1),
            ArgumentClass::Float => next.filter(|_| floats <= FLOAT_REGISTER_ARGUMENTS),
            ArgumentClass::Void | ArgumentClass::Other => None,
        };
        let kind = if let ArgumentClass::Word(kind) = class { Some(kind) } else { None };
        parameters.push(Parameter { name: name_of(entry)?, kind, source: kind.and(source) });
    }
    forget_shared_sources(&mut parameters);
    let is_changed = is_clone || convention == gimli::DW_CC_nocall || (producer == Producer::OldClang && is_local());
    let field = |&path: &&str| {
        let names = Vec::from_iter(path.split(['-', '>', '.']).filter(|name| !name.is_empty()));
        let number = names.first()?.strip_prefix("arg").and_then(|number| number.parse().ok());
        let is_root = |it: &Parameter| {
            it.name == names[0] || number.is_some_and(|n| it.source == Some(OperandSource::argument(n)))
        };
        let (root, entry) = parameters.iter().zip(&entries).find(|(parameter, _)| is_root(parameter))?;
        Some((path.into(), fields::resolve(entry, root.source?, &names).map_err(|why| why.to_string())))
    };
    Ok(Signature { fields: paths.iter().filter_map(field).collect(), parameters, result, is_changed })
}
