//! `--cgroup` and `--unit` trace a service through its restarts, and nothing else.

use nix::sys::signal::Signal;

use crate::support::*;

/// Starts the service, has it work once it is patched, and stops it.
fn run_once(work: &Work, group: &ServiceGroup, command: &str) {
    let mut server = work.serve(&group.inside(command));
    await_patch(server.pid());
    std::thread::sleep(std::time::Duration::from_millis(100));
    server.ask();
    assert_eq!(server.finish(), (0, "wrong 0".into()));
    group.remove();
}

fn start_recorder(work: &Work, line: &str) -> Running {
    let mut recorder = work.start(&format!("{line} 2>&1"));
    let line = recorder.line();
    assert!(line.starts_with("slowcall: tracing") && line.contains("whatever starts there"), "{line}");
    recorder
}

#[test]
#[ignore = "needs root"]
fn each_start_of_a_unit_is_traced_and_so_is_a_new_build() {
    let (group, work) = (ServiceGroup::new("unit"), Work::new());
    let mut outsider = work.workload("server").serve("./server");
    let (unit, untouched) = (group.0.file_stem().unwrap().display().to_string(), code(outsider.pid()));
    let mut first = work.serve(&group.inside("./server"));
    let original = code(first.pid());
    // Where systemd runs, it would deny having such a unit.
    work.ok("ln -s /bin/false systemctl");
    let mut recorder = start_recorder(&work, &format!("slowcall record --budget off --min-duration 0 --unit {unit}"));
    first.ask();
    assert_ne!(code(first.pid()), original);
    first.finish();
    group.remove();
    run_once(&work, &group, "./server");
    work.ok("rm server");
    work.workload_with("server", "-Drequest=new_request");
    run_once(&work, &group, "./server");
    assert_eq!(code(outsider.pid()), untouched);
    outsider.ask();
    recorder.interrupt();
    let calls = work.calls();
    assert_eq!(["request", "new_request"].map(|name| calls.distinct(name, "pid").len()), [2, 1]);
}

#[test]
#[ignore = "needs root"]
fn restarts_leave_no_descriptor_behind_even_from_copies_of_the_program() {
    let (group, work) = (ServiceGroup::new("flat"), Work::new());
    work.workload("server");
    for prefix in ["", WITHOUT_BPF] {
        let options = format!("--cgroup {} --when 'main > 1h' -o flight", group.0.display());
        let mut recorder = start_recorder(&work, &format!("{prefix} slowcall record {options}"));
        // As in a container that is made anew, the program is the same, and its file is another.
        let restart = || {
            work.ok("cp -p server copy && mv copy server");
            run_once(&work, &group, "./server");
        };
        (0..2).for_each(|_| restart());
        let few = descriptor_count(recorder.pid());
        (0..8).for_each(|_| restart());
        eventually("the descriptors are as few as before", || descriptor_count(recorder.pid()) <= few);
        recorder.signal(Signal::SIGINT);
        assert_eq!(recorder.finish().0, 0);
    }
}

#[test]
#[ignore = "needs root"]
fn a_process_that_may_not_be_traced_until_its_exec_is_traced_from_then_on() {
    let (group, work) = (ServiceGroup::new("set-up"), Work::new());
    // As a container's runtime does, it begins with more rights than the recorder has.
    work.workload("server").write("start", format!("sleep 0.5; exec {AS_NOBODY} ./server"));
    let options = format!("--budget off --kernel off --cgroup {}", group.0.display());
    let mut recorder = start_recorder(&work, &format!("{AS_NOBODY} slowcall record {options}"));
    run_once(&work, &group, "sh start");
    recorder.signal(Signal::SIGINT);
    assert_eq!(recorder.finish().0, 0);
    assert!(work.report().count("request") > 0);
}

#[test]
fn a_wrong_name_is_refused() {
    let work = Work::new();
    work.refuses("slowcall record --duration 1s --cgroup /tmp", 1, &["/tmp is no cgroup"]);
    work.refuses("slowcall record --duration 1s --unit a/b", 1, &["--cgroup"]);
    work.refuses("slowcall record --duration 1s --unit a -p $$", 2, &["cannot be used with"]);
}
