//! What debug information tells of a function's parameters and its result.

use std::collections::BTreeMap;

use gimli::{AttributeValue, Operation, Reader, UnitOffset, UnitRef};
use object::Object;

use super::ElfFile;
use super::dwarf::{self, LazyReader};
use crate::base::address::FileAddress;
use crate::base::operand::{Register, Source, Type};

/// The registers in the order of DWARF's numbers.
const REGISTERS: [u8; 16] = [0, 2, 1, 3, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15];
/// How many references are followed. Damaged information can have a cycle.
const MAX_LINKS: usize = 16;

type Entry = gimli::DebuggingInformationEntry<LazyReader>;

pub struct Parameter {
    pub name: String,
    /// None unless it is an integer or a pointer.
    pub kind: Option<Type>,
    /// At the function's entry, if that can be told.
    pub source: Option<Source>,
}

pub struct Signature {
    pub parameters: Vec<Parameter>,
    pub result: Class,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Word(Type),
    Float,
    Void,
    /// Such as a structure, which may take any number of registers.
    Other,
}

/// Those of the wanted functions that the file describes. Each comes with whether it is a compiler's copy of a
/// function, which need not follow the calling convention.
pub fn read(file: &ElfFile, wanted: &BTreeMap<FileAddress, bool>) -> BTreeMap<FileAddress, Signature> {
    let mut found = BTreeMap::new();
    let is_described = !wanted.is_empty() && file.parse().is_ok_and(|elf| elf.has_debug_symbols());
    let Some(dwarf) = is_described.then(|| dwarf::load(file, |id| Some(id.name()))).flatten() else { return found };
    let mut headers = dwarf.units();
    for unit in std::iter::from_fn(|| headers.next().ok()?).filter_map(|header| dwarf.unit(header).ok()) {
        let unit = unit.unit_ref(&dwarf);
        let has_any = |range: gimli::Range| {
            wanted.range(FileAddress(range.begin)..).next().is_some_and(|(first, _)| first.0 < range.end)
        };
        if !ranges(unit.unit_ranges()).any(has_any) {
            continue;
        }
        let mut entries = unit.entries();
        while let Ok(Some(entry)) = entries.next_dfs() {
            let parts = (entry.tag() == gimli::DW_TAG_subprogram).then(|| ranges(unit.die_ranges(entry)));
            if let Some((&address, &is_copy)) =
                parts.into_iter().flatten().find_map(|part| wanted.get_key_value(&FileAddress(part.begin)))
            {
                found.extend(signature(unit, entry, address, is_copy).map(|signature| (address, signature)));
            }
        }
    }
    found
}

fn ranges(mut ranges: gimli::Result<gimli::RangeIter<LazyReader>>) -> impl Iterator<Item = gimli::Range> {
    std::iter::from_fn(move || ranges.as_mut().ok()?.next().ok()?)
}

fn signature(
    unit: UnitRef<'_, LazyReader>,
    function: &Entry,
    address: FileAddress,
    is_copy: bool,
) -> Option<Signature> {
    let result = class(unit, function);
    // Rust has no fixed convention, and a structure may be returned through a hidden first argument.
    let language = unit.entries().next_dfs().ok()??.attr_value(gimli::DW_AT_language);
    let is_rust = matches!(language, Some(AttributeValue::Language(gimli::DW_LANG_Rust)));
    let is_conventional = !is_copy && !is_rust && inherited(unit, function, gimli::DW_AT_calling_convention).is_none();
    let mut next = Some(0).filter(|_| is_conventional && result != Class::Other);
    let (mut tree, mut parameters) = (unit.entries_tree(Some(function.offset())).ok()?, Vec::new());
    let mut children = tree.root().ok()?.children();
    while let Some(child) = children.next().ok()? {
        let entry = child.entry();
        if entry.tag() != gimli::DW_TAG_formal_parameter {
            continue;
        }
        let class = class(unit, entry);
        let name = inherited(unit, entry, gimli::DW_AT_name).and_then(|name| unit.attr_string(name).ok());
        let by_convention = next.map(Source::argument);
        parameters.push(Parameter {
            name: name.and_then(|name| Some(name.to_string_lossy().ok()?.into())).unwrap_or_default(),
            kind: if let Class::Word(kind) = class { Some(kind) } else { None },
            source: by_convention.or_else(|| location(unit, entry, address)),
        });
        next = match class {
            Class::Word(_) => next.map(|next| next + 1),
            Class::Float => next,
            Class::Void | Class::Other => None,
        };
    }
    Some(Signature { parameters, result })
}

/// The argument's register that it is in at the function's entry, if it is in one.
fn location(unit: UnitRef<'_, LazyReader>, entry: &Entry, address: FileAddress) -> Option<Source> {
    let attribute = entry.attr_value(gimli::DW_AT_location)?;
    let expression = attribute.exprloc_value().or_else(|| {
        let mut list = unit.attr_locations(attribute).ok()??;
        std::iter::from_fn(|| list.next().ok()?).find(|one| one.range.begin == address.0).map(|one| one.data)
    })?;
    let mut operations = expression.operations(unit.encoding());
    match (operations.next(), operations.next()) {
        (Ok(Some(Operation::Register { register })), Ok(None)) => {
            let source = REGISTERS.get(usize::from(register.0)).map(|&number| Source::Register(Register(number)));
            source.filter(|source| (0..6).any(|number| Source::argument(number) == *source))
        }
        _ => None,
    }
}

fn reference(value: AttributeValue<LazyReader>) -> Option<UnitOffset> {
    if let AttributeValue::UnitRef(offset) = value { Some(offset) } else { None }
}

/// An entry's attribute, or that of the declaration that it comes from.
fn inherited(unit: UnitRef<'_, LazyReader>, entry: &Entry, name: gimli::DwAt) -> Option<AttributeValue<LazyReader>> {
    origins(unit, entry).find_map(|entry| entry.attr_value(name))
}

fn origin(entry: &Entry) -> Option<AttributeValue<LazyReader>> {
    entry.attr_value(gimli::DW_AT_abstract_origin).or(entry.attr_value(gimli::DW_AT_specification))
}

fn origins(unit: UnitRef<'_, LazyReader>, entry: &Entry) -> impl Iterator<Item = Entry> {
    std::iter::successors(Some(entry.clone()), move |entry| unit.entry(reference(origin(entry)?)?).ok()).take(MAX_LINKS)
}

fn class(unit: UnitRef<'_, LazyReader>, typed: &Entry) -> Class {
    // A declaration in another unit is not followed, and may have a type.
    let is_whole = origins(unit, typed).last().is_some_and(|last| origin(&last).is_none());
    let mut link = inherited(unit, typed, gimli::DW_AT_type);
    for _ in 0..MAX_LINKS {
        let Some(next) = link else { return if is_whole { Class::Void } else { Class::Other } };
        let Some(entry) = reference(next).and_then(|offset| unit.entry(offset).ok()) else { break };
        let size = entry
            .attr_value(gimli::DW_AT_byte_size)
            .and_then(|size| size.u8_value())
            .filter(|size| [1, 2, 4, 8].contains(size));
        link = entry.attr_value(gimli::DW_AT_type);
        return match (entry.tag(), entry.attr_value(gimli::DW_AT_encoding), size) {
            (gimli::DW_TAG_pointer_type | gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type, ..) => {
                Class::Word(Type::Pointer)
            }
            (gimli::DW_TAG_base_type, Some(AttributeValue::Encoding(encoding)), Some(size)) => match encoding {
                gimli::DW_ATE_signed | gimli::DW_ATE_signed_char => Class::Word(Type::Signed(size)),
                gimli::DW_ATE_float | gimli::DW_ATE_complex_float => Class::Float,
                _ => Class::Word(Type::Unsigned(size)),
            },
            (gimli::DW_TAG_enumeration_type, _, Some(size)) if link.is_none() => Class::Word(Type::Signed(size)),
            (
                gimli::DW_TAG_typedef
                | gimli::DW_TAG_const_type
                | gimli::DW_TAG_volatile_type
                | gimli::DW_TAG_restrict_type
                | gimli::DW_TAG_enumeration_type,
                ..,
            ) => continue,
            _ => break,
        };
    }
    Class::Other
}
