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

mod code_cache;

use super::frames::SourceFunction;
use super::jit::{JitCompiler, NameCheckSource};
use super::{Candidate, RuntimeHook, RuntimeProfile};

/// Every JVM exports this, even a stripped one.
const ENTRY_POINT: &str = "JNI_CreateJavaVM";
/// It also exports these tables of its own structures: of their fields, and of their sizes.
const TABLES: [&str; 2] = ["gHotSpotVMStructs", "gHotSpotVMTypes"];
const HOOKS: [(&str, RuntimeHook); 4] = [
    ("_ZN20SafepointSynchronize5beginE", RuntimeHook::StopsThreads("waiting for all threads to reach a safepoint")),
    ("_ZN20SafepointSynchronize3endE", RuntimeHook::ResumesThreads("all Java threads were stopped at a safepoint")),
    ("_ZN13ObjectMonitor5enterE", RuntimeHook::WaitsForLock(MONITOR)),
    ("_ZN13ObjectMonitor4exitE", RuntimeHook::ReleasesLock),
];
/// A thread that has this function on its stack waits for a monitor.
const ENTERS_MONITOR: &str = "ObjectMonitor::enter(";
const MONITOR: &str = "a Java monitor";
/// The packages of the platform, and of the usual servers and frameworks.
const LIBRARIES: [&str; 12] = [
    "jakarta.",
    "org.apache.",
    "org.eclipse.",
    "org.springframework.",
    "io.netty.",
    "java.",
    "javax.",
    "jdk.",
    "sun.",
    "com.sun.",
    "kotlin.",
    "scala.",
];

/// The class and the method in a name such as `int shop.Prices.lookUp(java.lang.String)`. None for the JVM's own code.
fn method(name: &str) -> Option<&str> {
    let (_, method) = name.split_once('(')?.0.split_once(' ')?;
    method.contains('.').then_some(method)
}

fn function(name: &str) -> Option<SourceFunction<'_>> {
    let function = |name| SourceFunction {
        is_library: LIBRARIES.iter().any(|start| str::starts_with(name, start)),
        ..SourceFunction::named(name)
    };
    let interpreted = (name == "Interpreter").then(|| SourceFunction::placeholder("[interpreted Java]"));
    method(name).map(function).or(interpreted)
}

/// The words for the lock that a thread waits for within the function with this demangled name.
pub fn lock_in(function: &str) -> Option<&'static str> {
    function.starts_with(ENTERS_MONITOR).then_some(MONITOR)
}

pub(super) fn recognize(binary: &mut Candidate<'_>, profile: &mut RuntimeProfile) {
    let is_jvm = binary.symbols().any(|(_, symbol)| symbol == ENTRY_POINT);
    let [Some(fields), Some(types)] = TABLES.map(|name| is_jvm.then(|| binary.elf.exported_variable(name))?) else {
        return;
    };
    let hooks = binary.hooks_by_prefix(&HOOKS);
    let is_whole = HOOKS.iter().all(|(_, needed)| hooks.iter().any(|(_, hook)| hook == needed));
    if !(is_whole && profile.add_hooks(binary, &hooks)) && hooks.iter().all(|&(index, _)| !binary.is_left_out(index)) {
        profile.notes.push(
            "is stripped or of an unknown version, so its safepoints and monitors may show as plain waits".into(),
        );
    }
    binary.skip_unhooked(profile);
    let name_check = Some(NameCheckSource { tables: [fields, types], open: code_cache::open });
    let advice = |pid| format!("run `jcmd {pid} Compiler.perfmap`");
    profile.jit = Some(JitCompiler { language: "Java", function, advice, name_check });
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
