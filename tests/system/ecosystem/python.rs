//! Python's frames in each version, against what py-spy reads, and its collections.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;
use slowcall_format::{Event, EventKind, FrameSymbol, Origin, Recording, RuntimeCause, StackFrame};

use crate::support::services::Service;
use crate::support::*;

/// A function's qualified name, its file and its line.
type Frame = (String, String, u64);

/// Debian's own interpreter, which is stripped, and conda-forge's of the later versions.
fn interpreters() -> impl Iterator<Item = PathBuf> {
    [PathBuf::from("/usr/bin/python3")].into_iter().chain(["3.12", "3.13", "3.14"].into_iter().filter_map(python))
}

fn start(work: &Work, interpreter: &str, arguments: &str) -> Running {
    work.serve(&format!("{interpreter} '{}' {arguments}", source("tests/services/stacks.py").display()))
}

/// Each thread's last stack that has frames of Python's, the innermost frame first.
fn recorded_stacks(work: &Work) -> BTreeMap<u32, Vec<Frame>> {
    let (recording, mut stacks) = (Recording::open(&work.path("slowcall.data")).unwrap(), BTreeMap::new());
    for event in events(&recording) {
        let is_python = |frame: &&StackFrame| {
            recording.modules.get(&frame.module).is_some_and(|module| module.origin == Origin::Interpreted)
        };
        let frames = event.stack().iter().filter(is_python).map(|frame| {
            let symbol = &recording.frame_symbols[frame];
            let (name, line) = (symbol.name.as_deref().unwrap(), &symbol.lines[0]);
            (name.into(), line.file.clone().unwrap(), line.line.unwrap_or(0).into())
        });
        stacks.extend(Some((event.thread.tid, Vec::from_iter(frames))).filter(|(_, stack)| !stack.is_empty()));
    }
    stacks
}

fn stacks_by_py_spy(work: &Work, pid: u32) -> BTreeMap<u32, Vec<Frame>> {
    let dump = work
        .ok(&format!("'{}' dump --json --full-filenames --pid {pid}", source("target/python/bin/py-spy").display()));
    let frame = |frame: &Value| {
        (frame["name"].as_str().unwrap().into(), frame["filename"].as_str().unwrap().into(), int(&frame["line"]) as u64)
    };
    let threads: Value = serde_json::from_str(&dump).unwrap();
    list(&threads)
        .iter()
        .map(|thread| (int(&thread["os_thread_id"]) as u32, list(&thread["frames"]).iter().map(frame).collect()))
        .collect()
}

#[test]
#[ignore = "needs root"]
fn sleeping_and_running_threads_have_the_frames_that_py_spy_finds() {
    let work = Work::alone();
    for interpreter in interpreters() {
        let mut program = start(&work, interpreter.to_str().unwrap(), "");
        let mut recorder = work.attach(program.pid(), "");
        program.order("threads");
        std::thread::sleep(Duration::from_millis(1500));
        recorder.interrupt();
        let expected = stacks_by_py_spy(&work, program.pid());
        assert_eq!((recorded_stacks(&work), 4), (expected.clone(), expected.len()), "{}", interpreter.display());
    }
}

#[test]
fn a_collection_is_timed_with_symbols_and_without() {
    let work = Work::alone();
    let stripped = python("3.13").map(|path| {
        work.ok(&format!("strip -o stripped '{}'", path.display()));
        format!(
            "env PYTHONHOME='{0}' LD_LIBRARY_PATH='{0}/lib' ./stripped",
            path.parent().unwrap().parent().unwrap().display()
        )
    });
    for interpreter in interpreters().map(|path| path.display().to_string()).chain(stripped) {
        let mut program = start(&work, &interpreter, "large");
        let mut recorder = work.attach(program.pid(), "");
        let began = std::time::Instant::now();
        (0..3).for_each(|_| program.ask());
        let took = began.elapsed().as_nanos() as u64;
        // Without a hook, a collection's end shows at the next reading.
        std::thread::sleep(Duration::from_millis(300));
        recorder.interrupt();
        let is_collection =
            |event: &Event| matches!(&event.kind, EventKind::Runtime(activity) if activity.cause == RuntimeCause::Gc);
        let events = events(&Recording::open(&work.path("slowcall.data")).unwrap());
        let collecting: u64 = events.into_iter().filter(is_collection).map(|event| event.duration.0).sum();
        assert!((took / 4..=took).contains(&collecting), "{interpreter}: {collecting} of {took} ns");
    }
}

#[test]
fn an_older_version_gets_a_note_and_no_frames() {
    let (work, Some(interpreter)) = (Work::new(), python("3.10")) else { return };
    work.ok(&format!("slowcall record -- '{}' -c 'sum(range(30_000_000))'", interpreter.display()));
    assert!(work.json("report")["shortfalls"].to_string().contains("only its native frames"));
    assert!(recorded_stacks(&work).is_empty());
}

#[test]
fn what_holds_up_a_busy_server_has_frames_without_root_too() {
    let (work, user) = (Work::alone(), SchedSource::Perf.prefix());
    work.ok(&format!("cp '{}' .", source("tests/services/threaded.py").display()));
    let service = Service::start(&work, &format!("{user} /usr/bin/python3 threaded.py PORT"));
    for path in ["slow", "hog"] {
        let mut recorder = work.start(&format!("{user} slowcall record -p {} 2>&1", service.pid()));
        assert!(recorder.line().starts_with("slowcall: tracing"));
        let mut client = service.connect();
        // The first load costs perf events more than the budget, so the samples are closed.
        for path in ["", path] {
            let began = std::time::Instant::now();
            client.get(path);
            while began.elapsed() < Duration::from_secs(1) {
                client.get("");
            }
        }
        recorder.signal(nix::sys::signal::SIGINT);
        assert_eq!(recorder.finish().0, 0);
        let (recording, text) = (Recording::open(&work.path("slowcall.data")).unwrap(), work.ok("slowcall explain"));
        let is_named = |symbol: &FrameSymbol| symbol.name.as_deref() == Some("price_every_basket");
        assert!(recording.frame_symbols.values().any(is_named), "/{path}: {text}");
        // With one client, the hog may take the GIL only between requests.
        assert!(path == "hog" || text.lines().next().unwrap().contains("running in price_every_basket"), "{text}");
    }
}
