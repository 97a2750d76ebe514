//! Following `fork`, `exec` and `dlopen`, and what a launched command inherits.

use nix::sys::signal::Signal;

use crate::support::{AS_NOBODY, EVERYTHING, Work, code, eventually, source};

fn program(name: &str) -> Work {
    let work = Work::new();
    work.ok(&format!("gcc -O2 -pthread '{}' -o program", source(&format!("tests/programs/{name}.c")).display()));
    work
}

#[test]
fn forked_children_are_traced_under_their_own_ids() {
    let work = program("fork");
    work.ok(&format!("slowcall record {EVERYTHING} -- ./program"));
    assert_eq!(work.report().count("work"), 1000 + 5 * 777);
    assert_eq!(work.calls().distinct("work", "pid").len(), 6);
}

#[test]
fn a_vfork_child_records_nothing_until_its_exec() {
    let work = program("vfork_spawn");
    work.ok(&format!("slowcall record {EVERYTHING} -- ./program"));
    let report = work.report();
    assert_eq!((report.count("become_child"), report.count("command"), report.count("by_vfork")), (0, 5, 5));
    let pids: std::collections::HashSet<_> = work.calls().0.iter().map(|call| call["pid"].as_u64()).collect();
    assert_eq!(pids.len(), 11);
}

#[test]
fn a_wrapper_script_leads_to_its_programs_and_each_is_listed_once() {
    let work = Work::new();
    work.write("wrapper", "#!/bin/sh\nfor i in 1 2 3; do env ./stalls none 10; done\nexec ./stalls none 7\n");
    work.workload("stalls").ok("chmod +x wrapper && slowcall record --budget off -- ./wrapper");
    let report = work.report();
    assert_eq!((report.count("handle_request"), report.row("handle_request")["module"].as_str()), (37, Some("stalls")));
    let recording = slowcall_format::Recording::open(&work.path("slowcall.data")).unwrap();
    assert_eq!(recording.modules.values().filter(|module| module.name == "stalls").count(), 1);

    work.ok("slowcall record --no-children -- ./wrapper");
    assert_eq!(work.report().count("handle_request"), 0);
}

/// On one CPU, the thread is back at the gate before the recorder has finished with the last try.
#[test]
fn every_try_of_a_search_along_the_path_is_followed() {
    let work = Work::new();
    let path = "/no/such/folder:".repeat(30);
    let first_cpu = "$(taskset -cp $$ | grep -o '[0-9]*$')";
    work.workload("stalls").ok(&format!("taskset -c {first_cpu} slowcall record --budget off -- sh -c 'for i in 1 2 3 4 5; do env PATH={path}. stalls none 2; done'"));
    assert_eq!(work.report().count("handle_request"), 10);
}

#[test]
fn an_exec_that_no_gate_sees_is_followed_late() {
    let work = Work::new();
    let script = format!("my $path = q(./server); syscall({}, $path, pack(q(pQ), $path, 0), 0)", libc::SYS_execve);
    let mut recorder = work.workload("server").serve(&format!("slowcall record -- perl -e '{script}' 2>/dev/null"));
    eventually("it is traced", || work.report().count("work") > 0);
    assert_eq!(recorder.finish(), (0, "wrong 0".into()));
}

#[test]
fn a_daemon_is_traced_after_its_parent_has_gone() {
    let work = Work::new();
    let output = work
        .workload("stalls")
        .run("slowcall record --budget off -- sh -c '(sleep 0.5; ./stalls none 30 >/dev/null) & exit 3'");
    assert_eq!((output.status.code(), work.report().count("handle_request")), (Some(3), 30));
}

#[test]
fn a_running_process_has_its_new_libraries_and_programs_traced() {
    let work = Work::new();
    let script = "print('ready', flush=True); input(); import _decimal, os, time\n\
                  while not os.path.exists('enough'): _decimal.Decimal(2).sqrt(); time.sleep(0.01)\n\
                  os.system('./stalls none 20 >/dev/null'); print('done', flush=True); input()";
    work.workload("stalls")
        .write("script.py", format!("import ctypes; ctypes.CDLL(None).prctl(0x59616d61, ctypes.c_long(-1))\n{script}"));
    let mut python = work.serve("/usr/bin/python3 script.py 2>/dev/null");
    let mut recorder = work.attach(python.pid(), "--budget off");
    std::thread::scope(|scope| {
        scope.spawn(|| python.ask());
        let has_library =
            || work.run("slowcall report --json").stdout.windows(19).any(|bytes| bytes == b"\"module\":\"_decimal.");
        eventually("the library is traced", has_library);
        work.write("enough", "");
    });
    recorder.interrupt();
    assert_eq!(work.report().count("handle_request"), 20);
}

#[test]
#[ignore = "needs root"]
fn a_library_whose_file_is_deleted_stays_traced_while_others_come_and_go() {
    let work = Work::new();
    work.write(
        "script.py",
        "import ctypes, _ctypes, os\nkept = ctypes.CDLL('./kept.so')\nos.remove('kept.so')\n\
        for _ in range(5): _ctypes.dlclose(ctypes.CDLL('./other.so')._handle); print(kept.twice(4))\n",
    );
    work.write("plugin.c", "int twice(int n) { return 2 * n; }");
    work.ok("gcc -O2 -shared -fPIC plugin.c -o kept.so && cp kept.so other.so");
    assert_eq!(
        work.ok(&format!("{AS_NOBODY} slowcall record --budget off -- /usr/bin/python3 script.py")),
        "8\n".repeat(5)
    );
    assert_eq!(work.report().count("twice"), 5);
}

#[test]
#[ignore = "needs root"]
fn a_set_uid_program_keeps_its_privileges() {
    let work = Work::new();
    let untraced = work.ok(&format!("cp /usr/bin/id . && chmod u+s id && {AS_NOBODY} ./id -u"));
    assert_eq!(work.ok(&format!("{AS_NOBODY} slowcall record -- sh -c './id -u; true'")), untraced);
    work.refuses(&format!("{AS_NOBODY} slowcall record -- ./id -u"), 1, &["set-uid"]);
}

#[test]
fn the_command_inherits_nothing_from_the_recorder() {
    let work = Work::new();
    let show = "perl -e 'open F, q(/proc/self/status); print grep /^(Sig[BIC]|Tracer|Threads|NoNew)/, <F>; opendir D, q(/proc/self/fd); \
                print readdir D; print sort grep !/^_$/, keys %ENV; open L, q(/proc/self/limits); print <L>'";
    for setting in ["ulimit -Sn 500", "trap '' PIPE CHLD INT XFSZ"] {
        assert_eq!(
            work.ok(&format!("{setting}; exec slowcall record -- {show}")),
            work.ok(&format!("{setting}; exec {show}"))
        );
    }
}

#[test]
fn a_signal_for_the_recorder_goes_to_the_command_whose_status_is_returned() {
    let work = Work::new();
    let mut recorder = work.workload("server").serve("slowcall record -- ./server 2>/dev/null");
    recorder.signal(Signal::SIGTERM);
    eventually("the recorder has ended", || {
        slowcall_recorder::sys::procfs::live_state(format!("/proc/{}", recorder.pid()).as_ref()).is_none()
    });
    assert_eq!((recorder.finish().0, &work.report().0["complete"]), (128 + 15, &true.into()));
}

#[test]
fn after_the_duration_the_command_runs_on_untraced() {
    let work = Work::new();
    let mut recorder = work.workload("server").serve("slowcall record --duration 100ms -- ./server 2>/dev/null");
    eventually("the recording is complete", || work.report().0["complete"] == true);
    let pid = slowcall_recorder::sys::procfs::descendants(recorder.pid())[0];
    assert!(code(pid).iter().all(|(name, _)| !name.ends_with(' ') && !name.contains("memfd")));
    recorder.ask();
    assert_eq!((recorder.finish(), work.report().count("request")), ((0, "wrong 0".into()), 0));
}

#[test]
fn a_command_outlives_its_killed_recorder_and_can_still_exec() {
    let work = Work::new();
    let mut recorder =
        work.serve("slowcall record -- sh -c 'echo ready; read line; /bin/echo done; read line; /bin/echo last'");
    recorder.signal(Signal::SIGKILL);
    recorder.ask();
    assert_eq!(recorder.finish().1, "last");
    assert_eq!(work.report().0["complete"], false);
}

#[test]
fn the_stated_overhead_has_what_the_probes_add_to_each_fork() {
    let work = Work::new();
    let stated = |forks: u64| {
        work.ok(&format!(
            "slowcall record --kernel off --only Perl_pp_getppid -- perl -e '(fork or exit getppid), wait for 1 .. {forks}'"
        ));
        slowcall_format::Recording::open(&work.path("slowcall.data")).unwrap().summary.probes_ns.0
    };
    // No kernel takes less than a tenth of a microsecond to clear a page, and the few calls come to far less.
    assert!(stated(200) >= 200 * 60 * 100 && stated(0) < 200 * 60 * 10);
}
