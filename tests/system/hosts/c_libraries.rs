//! What differs between C libraries: where a thread's id is, and how a function comes to its system call.

use std::collections::BTreeMap;

use crate::support::echo::{Echo, ask, hang_up};
use crate::support::{EVERYTHING, Libc, Work, int, list, source};

const RECORD: &str = "slowcall record --kernel off";

fn build(work: &Work, libc: Libc, workload: &str, flags: &str) {
    let source = source(&format!("tests/workloads/{workload}.c"));
    work.ok(&format!("{} -O2 '{}' {flags} -o {workload}", libc.gcc(), source.display()));
}

/// Each library in each way that it can be linked.
fn builds() -> impl Iterator<Item = (Libc, &'static str)> {
    let glibcs = Libc::ALL.into_iter().filter(|libc| libc.0.starts_with("glibc"));
    Libc::ALL.map(|libc| (libc, "")).into_iter().chain(glibcs.map(|libc| (libc, "-static")))
}

#[test]
fn every_thread_and_fork_has_its_own_ids() {
    assert_own_ids("", &["", "filtered"]);
}

/// The ids are so small there that other fields of the thread's control block equal them.
#[test]
#[ignore = "needs root"]
fn every_thread_and_fork_has_its_own_ids_in_a_container() {
    assert_own_ids("unshare --pid --fork --mount-proc", &[""]);
}

fn assert_own_ids(prefix: &str, arguments: &[&str]) {
    let work = Work::new();
    for (libc, flags) in builds() {
        let threads = if libc == Libc::GLIBC_2_31 { "-DNO_THREADS" } else { "-pthread" };
        build(&work, libc, "family", &format!("{flags} {threads}"));
        for argument in arguments {
            let said = work.ok(&format!("{prefix} {RECORD} {EVERYTHING} -- ./family {argument}"));
            let mut seen = BTreeMap::new();
            for call in work.calls().of("step") {
                *seen.entry(format!("{} {}", call["pid"], call["tid"])).or_insert(0) += 1;
            }
            assert_eq!(
                seen,
                said.lines().map(|ids| (ids.into(), 50)).collect(),
                "{libc:?} {flags} {prefix} {argument}"
            );
        }
    }
}

#[test]
fn a_running_program_without_libpthread_is_traced() {
    let work = Work::new();
    for flags in ["", "-static"] {
        build(&work, Libc::GLIBC_2_31, "remapped", flags);
        let mut program = work.serve("./remapped");
        let mut recorder = work.attach(program.pid(), &format!("--kernel off {EVERYTHING}"));
        program.ask();
        recorder.interrupt();
        assert_eq!(work.report().count("request"), 1000);
        assert_eq!(work.calls().distinct("request", "tid"), [program.pid().to_string()]);
        assert_eq!(program.finish(), (0, "wrong 0".into()));
    }
}

#[test]
fn the_same_blocking_calls_are_timed_with_each() {
    let work = Work::new();
    let everywhere = "accept4 clock_nanosleep connect fallocate fcntl fdatasync flock fsync ftruncate mq_timedreceive msgrcv \
                      poll pread read recvmsg sendfile splice sync_file_range writev";
    for libc in Libc::ALL.into_iter().filter(|libc| !libc.0.ends_with("static")) {
        build(&work, libc, "blocking", "-lrt");
        work.ok(&format!("{RECORD} -- ./blocking"));
        let report = work.report();
        let timed = report.rows().iter().filter(|row| int(&row["timed_calls"]) > 0);
        // A function goes by one of its aliases.
        let timed = Vec::from_iter(timed.map(|row| row["name"].as_str().unwrap().replace("64", "")));
        let own = if libc.0.starts_with("glibc") { "epoll_wait preadv2 pwritev2" } else { "epoll_pwait" };
        for name in everywhere.split(' ').chain(own.split(' ')) {
            assert!(timed.iter().any(|timed| timed == name), "{libc:?} lacks {name}: {timed:?}");
        }
    }
}

#[test]
fn a_stripped_static_program_has_its_waits_found_and_its_cancellation_bridge_left_alone() {
    use slowcall_instrument::arch::x86_64::planner;
    use slowcall_instrument::elf::{Contents, ElfFile};
    use slowcall_instrument::plan::PlanScope;
    use slowcall_instrument::plan::Skip;
    let work = Work::new();
    for libc in [Libc::GLIBC_2_41, Libc::GLIBC_NEWEST] {
        build(&work, libc, "blocking", "-static");
        let symbols = work.ok("nm blocking && strip blocking");
        let contents = Contents::read(&ElfFile::open(&work.path("blocking")).unwrap(), None).unwrap();
        let functions = planner::plan(&contents, PlanScope::All, &[], u64::MAX).functions;
        let function = |name: &str| {
            let line = symbols.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
            functions.iter().find(|function| line.starts_with(&format!("{:016x}", function.address.0))).unwrap()
        };
        assert_eq!(function("__syscall_cancel_arch").plan.as_ref().err(), Some(&Skip::AddressSensitive));
        for name in ["read", "poll", "splice", "fsync"] {
            assert!(function(name).wait.is_some(), "{libc:?}: {name}");
        }
        for name in ["main", "__syscall_cancel", "_IO_file_read"] {
            assert!(function(name).wait.is_none(), "{libc:?}: {name}");
        }
    }
}

#[test]
fn joining_a_thread_is_no_wait_for_a_lock() {
    let work = Work::alone();
    work.write(
        "join.c",
        "#include <pthread.h>\n#include <unistd.h>\n\
         static void *work(void *none) { for (int i = 0; i < 100; i++) usleep(2000); return none; }\n\
         int main(void) { pthread_t thread; pthread_create(&thread, 0, work, 0); return pthread_join(thread, 0); }",
    );
    for libc in
        [Libc::GLIBC_2_31_PTHREAD, Libc::GLIBC_2_41, Libc::GLIBC_NEWEST, Libc::MUSL_1_2_5, Libc::MUSL_1_2_5_STATIC]
    {
        work.ok(&format!("{} -O2 -pthread join.c -o join && slowcall record -- ./join", libc.gcc()));
        let explained = work.json("explain");
        let causes = list(&explained["stalls"]).iter().flat_map(|stall| list(&stall["causes"]));
        assert!(causes.into_iter().all(|part| part["cause"] != "lock"), "{libc:?}: {explained}");
    }
}

#[test]
fn trying_a_lock_is_no_wait() {
    let work = Work::new();
    work.write(
        "try.c",
        "#include <pthread.h>\nstatic pthread_mutex_t lock;\nint main(void) { return pthread_mutex_trylock(&lock); }",
    );
    work.ok("gcc -O2 -pthread try.c -o try && slowcall record --budget off -- ./try");
    let functions = work.json("report")["functions"].take().to_string();
    assert!(functions.contains("main") && !functions.contains("trylock"), "{functions}");
}

#[test]
fn requests_are_followed_with_each() {
    let work = Work::new();
    for (libc, flags) in builds() {
        build(&work, libc, "echo", &format!("{flags} -pthread"));
        for how in ["read", "recv", "readv", "recvmsg", "odd"] {
            let mut echo = Echo::start(&work, &format!("slowcall record -- ./echo {how} 2>log"));
            let mut connection = echo.connect();
            ["GET /", "GET /", "PUT /"].into_iter().for_each(|request| ask(&mut connection, request));
            hang_up(connection);
            assert_eq!(echo.running.finish().0, 0);
            assert_eq!(work.labels(), "GET=2 PUT=1", "{libc:?} {flags} {how}");
        }
    }
}
