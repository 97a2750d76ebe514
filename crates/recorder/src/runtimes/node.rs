//! Node, and any other program that embeds V8 and keeps its symbols.
//!
//! V8 collects garbage on the thread that runs the JavaScript, within a few functions. Its compiled code keeps frame
//! pointers, so a stack unwinds through it, and a perf map or a jitdump has the names.

use super::frames::SourceFunction;
use super::jit::JitCompiler;
use super::{Candidate, RuntimeHook, RuntimeProfile};

const HOOKS: [(&str, RuntimeHook); 2] = [
    ("_ZN2v88internal4Heap14CollectGarbageE", RuntimeHook::Collects("")),
    ("_ZN2v88internal18IncrementalMarking4StepE", RuntimeHook::Collects("a step of incremental marking")),
];
/// What comes before the name of a JavaScript function, in one release of V8 or another.
const FUNCTION_TAGS: [&str; 6] = ["JS", "LazyCompile", "Function", "Script", "Eval", "InterpretedFunction"];
/// The marks of the tier that has compiled it.
const TIERS: [char; 5] = ['~', '^', '+', '*', '\''];

/// Reads a name such as `JS:*handle /srv/app.js:12:7`. None for V8's own code.
fn function(name: &str) -> Option<SourceFunction<'_>> {
    let (tag, rest) = name.split_once(':')?;
    if rest.starts_with("InterpreterEntryTrampoline") {
        return Some(SourceFunction::placeholder("[interpreted JavaScript]"));
    }
    if tag == "RegExp" {
        // The expression itself may have come from a request.
        return Some(SourceFunction::placeholder("[regular expression]"));
    }
    let rest = FUNCTION_TAGS.contains(&tag).then(|| rest.trim_start_matches(TIERS))?;
    // Both a function's name and a path can have spaces, but only the path begins in one of these ways.
    let place = [" /", " file:", " node:"].iter().find_map(|start| rest.find(start)).or_else(|| rest.rfind(' '));
    let (name, mut file) = place.map_or((rest, ""), |at| (&rest[..at], &rest[at + 1..]));
    let mut line = None;
    // The column, if there is one, follows the line.
    for _ in 0..2 {
        if let Some((before, Ok(number))) = file.rsplit_once(':').map(|(before, last)| (before, last.parse())) {
            (file, line) = (before, Some(number));
        }
    }
    let file = Some(file.strip_prefix("file://").unwrap_or(file)).filter(|file| !file.is_empty());
    let is_library = file.is_none_or(|file| file.starts_with("node:") || file.contains("/node_modules/"));
    Some(SourceFunction { is_library, name: if name.is_empty() { "(anonymous)" } else { name }, file, line })
}

pub(super) fn recognize(binary: &Candidate<'_>, profile: &mut RuntimeProfile) {
    let hooks = binary.hooks_by_prefix(&HOOKS);
    if !hooks.is_empty() {
        profile.add_hooks(binary, &hooks);
        let advice = |_| "start node with --perf-basic-prof --interpreted-frames-native-stack".into();
        profile.jit = Some(JitCompiler { language: "JavaScript", function, advice, name_check: None });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_as_v8_writes_them() {
        for (written, expected) in [
            ("JS:*handle /srv/app.js:12:7", Some(("handle", Some("/srv/app.js"), Some(12)))),
            ("LazyCompile:~get size /srv/my shop/a.js:3", Some(("get size", Some("/srv/my shop/a.js"), Some(3)))),
            ("JS:^ node:internal/timers:5:1", Some(("(anonymous)", Some("node:internal/timers"), Some(5)))),
            ("JS:*'f file:///a.mjs:1:2", Some(("f", Some("/a.mjs"), Some(1)))),
            ("RegExp:secret.*", Some(("[regular expression]", None, None))),
            ("Builtin:ArrayMap", None),
            ("", None),
        ] {
            assert_eq!(function(written).map(|found| (found.name, found.file, found.line)), expected, "{written}");
        }
    }
}
