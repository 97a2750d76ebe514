//! Finds where a function has the values that a `--capture` names, and their types.

use std::sync::Arc;

use slowcall_instrument::elf::debug::parameters::{Signature, SignatureResult};
use slowcall_instrument::elf::debug::types::ArgumentClass;
use slowcall_instrument::operand::{FieldEnding, FieldPath, Operand, OperandSource, OperandType};
use slowcall_instrument::x86_64::calling_convention::reads_lower_half;

use crate::probes::spec::{Capture, MAX_STRINGS, ValueSpec};

/// The values that one `--capture` takes from one function.
pub struct CaptureOperands {
    /// Each argument with its name.
    pub arguments: Vec<(Arc<str>, Operand)>,
    /// None unless the result is captured.
    pub result: Option<OperandType>,
}

/// The type of a value if neither the user nor debug information gives it one.
const UNTYPED: OperandType = OperandType::Untyped { is_read_as_int: false };

/// A function whose values are to be captured.
pub struct Callee<'a> {
    pub name: &'a str,
    /// The function's signature, or why that can't be read. None if it has no debug information.
    pub signature: Option<&'a SignatureResult>,
    /// Whether the function returns its result even if the optimiser has changed it.
    pub keeps_result: bool,
    /// Its first instructions.
    pub code: &'a [u8],
}

impl Callee<'_> {
    /// The error is a message for the user.
    pub fn resolve(&self, capture: &Capture) -> Result<CaptureOperands, String> {
        let arguments = capture.arguments.iter().map(|item| Ok((item.name.as_str().into(), self.argument(item)?)));
        let arguments: Vec<(_, Operand)> = arguments.collect::<Result<_, String>>()?;
        if arguments.iter().filter(|(_, operand)| operand.kind.is_text()).count() > MAX_STRINGS {
            return Err(format!("at most {MAX_STRINGS} of the values can be strings"));
        }
        Ok(CaptureOperands { arguments, result: capture.result.as_ref().map(|item| self.result(item)).transpose()? })
    }

    /// `instead` is what the user can write that needs no debug information.
    fn signature(&self, instead: &str) -> Result<Option<&Signature>, String> {
        self.signature.map(Result::as_ref).transpose().map_err(|why| {
            let function = self.name;
            format!("the debug information of {function} can't be read: {why}; give --debug-dir, or write {instead}")
        })
    }

    fn field(&self, item: &ValueSpec, root: &str) -> Result<Operand, String> {
        let (path, function) = (&item.name, self.name);
        let signature = self.signature("argN, without a field")?;
        let signature = signature
            .ok_or_else(|| format!("{function} has no debug information to find {path} by; give --debug-dir"))?;
        let Some(found) = signature.fields.get(path) else {
            self.argument(&ValueSpec { name: root.into(), kind: None })?;
            return Err(format!("the debug information of {function} gives {root} no type"));
        };
        let Operand { source, kind } =
            found.clone().map_err(|why| format!("{path} of {function} can't be read: {why}"))?;
        let is_word = matches!(source, OperandSource::Field(FieldPath { ending: FieldEnding::Value, .. }));
        Ok(Operand { source, kind: item.kind.filter(|_| is_word).unwrap_or(kind) })
    }

    fn untyped(&self, source: OperandSource) -> OperandType {
        let OperandSource::Register(register) = source else { return UNTYPED };
        match reads_lower_half(self.code, register) {
            Some(true) => OperandType::Untyped { is_read_as_int: true },
            Some(false) => OperandType::Signed(8),
            None => UNTYPED,
        }
    }

    fn argument(&self, item: &ValueSpec) -> Result<Operand, String> {
        if let Some(root) = item.root() {
            return self.field(item, root);
        }
        let (name, function) = (&item.name, self.name);
        let signature = match self.signature("argN with a type, such as arg0:i32") {
            Err(_) if item.number().is_some() && item.kind.is_some() => None,
            signature => signature?,
        };
        let parameters = signature.map_or(&[][..], |signature| &signature.parameters);
        let (source, declared) = match (parameters.iter().find(|parameter| parameter.name == *name), item.number()) {
            (Some(parameter), _) => {
                let kind = parameter.kind;
                let kind = kind.ok_or_else(|| format!("{name} of {function} is neither an integer nor a pointer"))?;
                let lost = || {
                    format!(
                        "the debug information doesn't tell where {name} is when {function} begins; \
                         write argN, unless the optimiser has taken it away"
                    )
                };
                (parameter.source.ok_or_else(lost)?, Some(kind))
            }
            (None, Some(number)) => {
                let source = OperandSource::argument(number);
                let mut there = parameters.iter().filter(|parameter| parameter.source == Some(source));
                (source, there.find_map(|parameter| parameter.kind))
            }
            (None, None) if signature.is_none() => {
                return Err(format!(
                    "{function} has no debug information to find {name} by; \
                     write arg0, arg1 and so on, or give --debug-dir"
                ));
            }
            (None, None) => {
                let known = Vec::from_iter(parameters.iter().map(|parameter| parameter.name.as_str())).join(", ");
                return Err(format!("{function} has no parameter {name}; it has ({known})"));
            }
        };
        Ok(Operand { source, kind: item.kind.or(declared).unwrap_or_else(|| self.untyped(source)) })
    }

    fn result(&self, item: &ValueSpec) -> Result<OperandType, String> {
        if let Some(kind) = item.kind {
            return Ok(kind);
        }
        let (function, Some(signature)) = (self.name, self.signature("a type, such as ret:i32")?) else {
            return Ok(UNTYPED);
        };
        match signature.result {
            ArgumentClass::Word(_) if signature.is_changed && !self.keeps_result => Err(format!(
                "the optimiser has changed {function} and may have taken its result away, \
                 since no caller is seen to use it"
            )),
            ArgumentClass::Word(kind) => Ok(kind),
            _ => Err(format!("{function} returns neither an integer nor a pointer")),
        }
    }
}
