//! Parses `--capture 'FUNC(arg0, name:str) -> ret'` and `--usdt 'PROVIDER:NAME(arg0:str)'`.

use std::fmt;
use std::str::FromStr;

use slowcall_format::base::pattern::Pattern;
use slowcall_instrument::abi::layout::message;
use slowcall_instrument::operand::OperandType;

pub const MAX_ARGUMENTS: usize = 12;
pub const MAX_STRINGS: usize = 3;
const EXAMPLE: &str = "as in 'place_order(arg0, arg1:str) -> ret'";

/// One value to record, as in `arg0`, `name:str` or `r->uri`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueSpec {
    pub name: String,
    /// The type that the user gave. With None, the debug information or the tracepoint's note decides.
    pub kind: Option<OperandType>,
}

/// One `--capture` option.
#[derive(Clone, Debug)]
pub struct Capture {
    text: String,
    pub pattern: Pattern,
    pub arguments: Vec<ValueSpec>,
    pub result: Option<ValueSpec>,
}

/// One `--usdt` option.
#[derive(Clone, Debug)]
pub struct Usdt {
    text: String,
    pub pattern: Pattern,
    pub arguments: Vec<ValueSpec>,
}

impl ValueSpec {
    /// The parameter whose field this is. None if it is no field.
    pub fn root(&self) -> Option<&str> {
        self.name.split_once(['-', '.']).map(|(root, _)| root)
    }

    /// The N of a name of the form `argN`.
    pub fn number(&self) -> Option<usize> {
        self.name.strip_prefix("arg")?.parse().ok()
    }
}

impl FromStr for ValueSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, kind) =
            text.split_once(':').map_or((text.trim(), None), |(name, kind)| (name.trim(), Some(kind.trim())));
        let mut words = name.split("->").flat_map(|part| part.split('.')).map(str::trim);
        if words.any(|word| word.is_empty() || !word.chars().all(|c| c.is_alphanumeric() || c == '_')) {
            return Err(format!("'{}' is neither argN nor a parameter's name; write them {EXAMPLE}", text.trim()));
        }
        let kind = kind.map(|kind| {
            let lower = kind.to_lowercase();
            let size = lower
                .get(1..)
                .and_then(|bits| ["8", "16", "32", "64"].iter().position(|known| *known == bits))
                .map(|power| 1 << power);
            match (lower.as_str(), size) {
                ("str" | "string", _) => Ok(OperandType::TEXT),
                ("ptr" | "pointer", _) => Ok(OperandType::Pointer),
                ("int", _) => Ok(OperandType::Signed(4)),
                ("long", _) => Ok(OperandType::Signed(8)),
                (_, Some(size)) if lower.starts_with(['i', 's']) => Ok(OperandType::Signed(size)),
                (_, Some(size)) if lower.starts_with('u') => Ok(OperandType::Unsigned(size)),
                _ => Err(format!("there is no type '{kind}'; write str, ptr, i8 to i64, or u8 to u64")),
            }
        });
        let item = Self { name: name.split_whitespace().collect(), kind: kind.transpose()? };
        if item.number() >= Some(MAX_ARGUMENTS) {
            return Err(format!("{name} is beyond the last, arg{}", MAX_ARGUMENTS - 1));
        }
        Ok(item)
    }
}

/// Splits `NAME(ITEM, ...)` into the name and the items. The items are in the last pair of parentheses, since a C++
/// name may have parentheses of its own.
fn split_arguments(text: &str) -> Result<(&str, Vec<ValueSpec>), String> {
    let Some((name, list)) = text.strip_suffix(')').and_then(|text| text.rsplit_once('(')) else {
        return if text.matches('(').count() == text.matches(')').count() {
            Ok((text, Vec::new()))
        } else {
            Err("a parenthesis is not closed".into())
        };
    };
    let items: Vec<ValueSpec> =
        list.split(',').filter(|item| !item.trim().is_empty()).map(str::parse).collect::<Result<_, _>>()?;
    if items.len() > MAX_ARGUMENTS
        || items.iter().filter(|item| item.kind == Some(OperandType::TEXT)).count() > MAX_STRINGS
    {
        return Err(format!("the limits are {MAX_ARGUMENTS} arguments, of which {MAX_STRINGS} are strings"));
    }
    match items.iter().enumerate().find(|&(index, item)| items[..index].iter().any(|other| other.name == item.name)) {
        Some((_, twice)) => Err(format!("{} is there twice", twice.name)),
        None => Ok((name, items)),
    }
}

impl FromStr for Capture {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.trim().replace('→', "->");
        let (call, result) = match plain.rsplit_once("->").filter(|(_, result)| !result.contains(['(', ')'])) {
            Some((call, result)) => (call.trim(), Some(result.parse::<ValueSpec>()?)),
            None => (plain.as_str(), None),
        };
        if result.as_ref().is_some_and(|result| !["ret", "retval", "return"].contains(&result.name.as_str())) {
            return Err(format!("the result is called ret, {EXAMPLE}"));
        }
        let (name, arguments) = split_arguments(call)?;
        if arguments.is_empty() && result.is_none() {
            return Err(format!("say what to capture, {EXAMPLE}"));
        }
        Ok(Self { text: text.trim().into(), pattern: name.parse()?, arguments, result })
    }
}

impl Capture {
    /// The most words that the captured arguments of one call take.
    pub fn max_words(&self) -> u32 {
        let may_be_text = |item: &&ValueSpec| item.kind == Some(OperandType::TEXT) || item.root().is_some();
        let texts = self.arguments.iter().filter(may_be_text).take(MAX_STRINGS).count() as u32;
        texts * message::TEXT_WORDS + 2 * (self.arguments.len() as u32 - texts)
    }
}

impl FromStr for Usdt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, arguments) = split_arguments(text.trim())?;
        if let Some(item) = arguments.iter().find(|item| item.number().is_none()) {
            return Err(format!("a tracepoint's arguments have no names; write arg0 or the like for {}", item.name));
        }
        // DTrace shows a double underscore as a dash.
        let (name, module) = name
            .trim()
            .rsplit_once('@')
            .map_or((name.trim(), String::new()), |(name, module)| (name, format!("@{module}")));
        let (provider, name) = name.split_once(':').unwrap_or(("*", name));
        if name.trim().is_empty() {
            return Err("write PROVIDER:NAME, where * and ? are wildcards".into());
        }
        let pattern = format!("{}:{}{module}", provider.trim(), name.trim().replace('-', "__")).parse()?;
        Ok(Self { text: text.trim().into(), pattern, arguments })
    }
}

impl fmt::Display for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--capture '{}'", self.text)
    }
}

impl fmt::Display for Usdt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--usdt '{}'", self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_may_be_typed_loosely_and_may_name_cxx() {
        for text in ["f(arg0,key:str)->ret", " f ( arg0 , key : STRING, ) → ret ", "f(arg0, key:str) -> retval"] {
            let capture: Capture = text.parse().unwrap();
            assert!(capture.pattern.matches("f", "") && capture.result.is_some(), "{text}");
            assert_eq!(
                Vec::from_iter(capture.arguments.iter().map(|item| (item.number(), item.kind))),
                [(Some(0), None), (None, Some(OperandType::TEXT))]
            );
        }
        assert!("A::operator->(arg0)".parse::<Capture>().unwrap().pattern.matches("A::operator->()", ""));
        assert!("A::f(int)(arg1:u8)".parse::<Capture>().unwrap().pattern.matches("A::f(int)", ""));
        for (text, why) in [
            ("f", "say what"),
            ("f(arg0", "not closed"),
            ("f(a:float)", "no type"),
            ("f(arg12)", "beyond"),
            ("f(a, a)", "twice"),
            ("f() -> x", "called ret"),
        ] {
            assert!(text.parse::<Capture>().unwrap_err().contains(why), "{text}");
        }
    }
}
