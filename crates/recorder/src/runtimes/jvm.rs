//! The JVM, HotSpot.
//!
//! HotSpot faults on purpose, and knows some faults by their address. So nothing in it is patched but the functions here,
//! which are ordinary C++. They tell when all Java threads are stopped, and who keeps whom from a monitor.
//!
//! ```text
//! VM thread     | begin: the threads get there | the collection, or whatever else | end |
//! a waiter         | enter ........................... |
//! the holder    ======================================^ exit
//! ```

use super::frames::SourceFunction;
use super::jit::JitCompiler;
use super::{Candidate, RuntimeHook, RuntimeProfile};

/// Every JVM exports this, even a stripped one.
const ENTRY_POINT: &str = "JNI_CreateJavaVM";
const TABLE_OF_OFFSETS: &str = "gHotSpotVMStructs";
const HOOKS: [(&str, RuntimeHook); 4] = [
    ("_ZN20SafepointSynchronize5beginE", RuntimeHook::StopsThreads("waiting for all threads to reach a safepoint")),
    ("_ZN20SafepointSynchronize3endE", RuntimeHook::ResumesThreads("all Java threads were stopped at a safepoint")),
    ("_ZN13ObjectMonitor5enterE", RuntimeHook::WaitsForLock("a Java monitor")),
    ("_ZN13ObjectMonitor4exitE", RuntimeHook::ReleasesLock),
];
const LIBRARIES: [&str; 7] = ["java.", "javax.", "jdk.", "sun.", "com.sun.", "kotlin.", "scala."];

/// Reads a name such as `int shop.Prices.lookUp(java.lang.String)`. The JVM's own code has no parameters in its name.
fn function(name: &str) -> Option<SourceFunction<'_>> {
    let method = name.split_once('(').and_then(|(start, _)| start.split_once(' ')).map(|(_, method)| method);
    let function = |name| SourceFunction {
        is_library: LIBRARIES.iter().any(|start| str::starts_with(name, start)),
        ..SourceFunction::named(name)
    };
    let interpreted = (name == "Interpreter").then(|| SourceFunction::placeholder("[interpreted Java]"));
    method.filter(|method| method.contains('.')).map(function).or(interpreted)
}

pub(super) fn recognize(binary: &mut Candidate<'_>, profile: &mut RuntimeProfile) {
    if binary.symbols().all(|(_, symbol)| symbol != ENTRY_POINT)
        || binary.elf.exported_variable(TABLE_OF_OFFSETS).is_none()
    {
        return;
    }
    let hooks = binary.hooks_by_prefix(&HOOKS);
    let is_whole = HOOKS.iter().all(|(_, needed)| hooks.iter().any(|(_, hook)| hook == needed));
    if !(is_whole && profile.add_hooks(binary, &hooks)) && hooks.iter().all(|&(index, _)| !binary.is_left_out(index)) {
        profile.notes.push(
            "is stripped or of an unknown version, so its safepoints and monitors may show as plain waits".into(),
        );
    }
    binary.skip_unhooked(profile);
    let advice = |pid| format!("run `jcmd {pid} Compiler.perfmap`");
    profile.jit = Some(JitCompiler { language: "Java", function, advice });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_as_hotspot_writes_them() {
        let names = [
            "int[] shop.Prices$1.lookUp(int, java.lang.String)",
            "Interpreter",
            "StubRoutines (2)",
            "I2C/C2I adapters(0xb)",
        ];
        let expected = [Some("shop.Prices$1.lookUp"), Some("[interpreted Java]"), None, None];
        assert_eq!(names.map(|name| function(name).map(|found| found.name)), expected);
    }
}
