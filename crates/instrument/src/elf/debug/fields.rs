//! Finds a field of a parameter, such as `r->headers.host`, in DWARF's types.

use gimli::{AttributeValue, DwTag};

use super::dies::{Die, MAX_LINKS};
use super::types::{self, ArgumentClass};
use crate::operand::{FieldEnding, FieldPath, Operand, OperandSource, OperandType};

const POINTERS: [DwTag; 3] =
    [gimli::DW_TAG_pointer_type, gimli::DW_TAG_reference_type, gimli::DW_TAG_rvalue_reference_type];
const ALIASES: [DwTag; 5] = [
    gimli::DW_TAG_typedef,
    gimli::DW_TAG_const_type,
    gimli::DW_TAG_volatile_type,
    gimli::DW_TAG_restrict_type,
    gimli::DW_TAG_atomic_type,
];
/// Base classes and members without a name are searched to this depth, and for at most this many members.
const MAX_NESTING: usize = 8;
const MAX_MEMBERS: usize = 4096;
/// An error lists this many of a structure's fields.
const FIELDS_SHOWN: usize = 30;

/// The error is a message for the user.
type Found<T> = Result<T, Box<dyn std::error::Error>>;

struct Member {
    name: String,
    offset: i32,
    entry: Die,
}

/// The type of a parameter, a member or a pointer's target, without its aliases. None for `void`.
fn type_of(typed: &Die) -> gimli::Result<Option<Die>> {
    let Some(mut entry) = typed.inherited(gimli::DW_AT_type)? else { return Ok(None) };
    let mut link = gimli::DW_AT_type;
    for _ in 0..MAX_LINKS {
        let Some(next) = entry.follow(link)? else { return Ok(None) };
        link = if next.get(gimli::DW_AT_signature).is_some() { gimli::DW_AT_signature } else { gimli::DW_AT_type };
        if link == gimli::DW_AT_type && !ALIASES.contains(&next.tag()) {
            return Ok(Some(next));
        }
        entry = next;
    }
    Err(gimli::Error::TooManyIterations)
}

/// Adds the members of a structure that lies at `offset`, and those of its bases and of the members that `is_opened` accepts.
fn add_members(
    structure: &Die,
    offset: i32,
    depth: usize,
    is_opened: fn(&str, &Die) -> bool,
    found: &mut Vec<Member>,
) -> gimli::Result<()> {
    for entry in structure.children()? {
        let is_member = [gimli::DW_TAG_member, gimli::DW_TAG_inheritance].contains(&entry.tag());
        // A virtual base has an expression for its place, and a static member has none.
        let place = entry.get(gimli::DW_AT_data_member_location).map_or(Some(0), |place| place.udata_value());
        let place = place.filter(|_| is_member && entry.get(gimli::DW_AT_declaration).is_none());
        let Some(offset) = place.and_then(|place| offset.checked_add(place.try_into().ok()?)) else { continue };
        let name = entry.text(gimli::DW_AT_name)?.unwrap_or_default();
        match type_of(&entry)?
            .filter(|inner| depth < MAX_NESTING && found.len() < MAX_MEMBERS && is_opened(&name, inner))
        {
            Some(inner) => add_members(&inner, offset, depth + 1, is_opened, found)?,
            None => found.push(Member { name, offset, entry }),
        }
    }
    Ok(())
}

/// Whether this is a pointer to characters, or an array of them.
fn is_of_characters(entry: &Die, tags: &[DwTag]) -> gimli::Result<bool> {
    let Some(outer) = type_of(entry)?.filter(|outer| tags.contains(&outer.tag())) else { return Ok(false) };
    Ok(type_of(&outer)?.is_some_and(|item| {
        item.get(gimli::DW_AT_byte_size).and_then(|size| size.u8_value()) == Some(1)
            && matches!(item.get(gimli::DW_AT_encoding), Some(AttributeValue::Encoding(it)) if it != gimli::DW_ATE_boolean)
    }))
}

/// The offset of the pointer in a structure that is one text and its length, as nginx's `ngx_str_t` and `std::string` are.
fn counted_text(structure: &Die) -> gimli::Result<Option<(i32, FieldEnding)>> {
    let (mut members, mut pointers, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
    let is_structure =
        |_: &str, inner: &Die| [gimli::DW_TAG_structure_type, gimli::DW_TAG_class_type].contains(&inner.tag());
    add_members(structure, 0, 0, is_structure, &mut members)?;
    for Member { name, offset, entry } in members {
        let is_length = ["len", "size"].iter().any(|word| name.to_lowercase().contains(word));
        match types::class(&entry)? {
            _ if is_of_characters(&entry, &POINTERS)? => pointers.push(offset),
            ArgumentClass::Word(OperandType::Signed(size @ 4..) | OperandType::Unsigned(size @ 4..)) if is_length => {
                lengths.push((offset, size))
            }
            _ => {}
        }
    }
    let (&[pointer], &[(length, size)]) = (&pointers[..], &lengths[..]) else { return Ok(None) };
    Ok(Some((pointer, FieldEnding::Counted { distance: length.wrapping_sub(pointer), size })))
}

/// `source` is where the parameter is, and `names` are its name and then those of the fields.
pub(super) fn resolve(parameter: &Die, source: OperandSource, names: &[&str]) -> Found<Operand> {
    let (base, mut offsets): (_, Vec<i32>) = match source {
        OperandSource::Register(base) => (base, Vec::new()),
        OperandSource::Memory { base: Some(base), index: None, offset } => (base, vec![offset.try_into()?]),
        _ => return Err(format!("{} is neither in a register nor on the stack", names[0]).into()),
    };
    let mut entry = parameter.clone();
    for (outer, name) in names.iter().zip(&names[1..]) {
        let mut structure = type_of(&entry)?;
        if let Some(pointer) = structure.take_if(|it| POINTERS.contains(&it.tag())) {
            structure = type_of(&pointer)?;
            offsets.push(0);
        }
        let mut members = Vec::new();
        structure.iter().try_for_each(|it| add_members(it, 0, 0, |name, _| name.is_empty(), &mut members))?;
        let known = Vec::from_iter(members.iter().take(FIELDS_SHOWN).map(|member| &*member.name)).join(", ");
        let member = members.into_iter().find(|member| member.name == *name).ok_or_else(|| match known.is_empty() {
            true => format!("the debug information gives {outer} no fields"),
            false => format!("{outer} has no field {name}; it has ({known})"),
        })?;
        let last = offsets.last_mut().ok_or_else(|| format!("{outer} is no pointer"))?;
        (*last, entry) = (last.saturating_add(member.offset), member.entry);
    }
    let name = names[names.len() - 1];
    let (kind, within, ending) = match types::class(&entry)? {
        _ if entry.get(gimli::DW_AT_bit_size).is_some() => return Err(format!("{name} is a bit field").into()),
        _ if is_of_characters(&entry, &POINTERS)? => (OperandType::TEXT, 0, FieldEnding::Value),
        _ if is_of_characters(&entry, &[gimli::DW_TAG_array_type])? => (OperandType::TEXT, 0, FieldEnding::Array),
        ArgumentClass::Word(kind) => (kind, 0, FieldEnding::Value),
        _ => {
            let text = type_of(&entry)?.as_ref().map(counted_text).transpose()?.flatten();
            let (pointer, ending) = text.ok_or_else(|| format!("{name} is no integer, pointer or string"))?;
            (OperandType::TEXT, pointer, ending)
        }
    };
    offsets.last_mut().into_iter().for_each(|last| *last = last.saturating_add(within));
    let too_deep = || format!("it leads through more than {} pointers", FieldPath::MAX_READS);
    Ok(Operand { source: OperandSource::Field(FieldPath::new(base, &offsets, ending).ok_or_else(too_deep)?), kind })
}
