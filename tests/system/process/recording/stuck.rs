//! `slowcall threads`, on a C program. The runtimes' are in the `ecosystem` tier.

use crate::support::*;

fn start(kind: &str) -> (Work, Running) {
    let work = Work::new();
    let program = work.workload("stuck").serve(&format!("./stuck {kind}"));
    (work, program)
}

#[test]
fn a_deadlock_is_called_one_and_the_process_notices_nothing() {
    let (work, mut program) = start("deadlock");
    let (pid, before) = (program.pid(), code(program.pid()));
    let threads = work.threads_when(pid, |threads| threads[..2].iter().all(|thread| thread["deadlock"] == true));
    for (thread, other) in [(&threads[0], &threads[1]), (&threads[1], &threads[0])] {
        let function = if thread["thread"] == "teller" { "transfer" } else { "audit" };
        assert!(thread["cause"] == "lock" && path_of(thread).contains(&function), "{thread}");
        assert!(thread["other"]["tid"] == other["tid"] && int(&thread["for_ns"]) > 0, "{thread}");
    }
    assert!(threads.len() == 7 && threads[2..].iter().all(|thread| thread["idle"] == true), "{threads:?}");
    assert!(work.ok(&format!("slowcall threads -p {pid}")).starts_with("A deadlock: thread "));
    program.send_line("");
    assert_eq!((program.line(), code(pid)), ("0".into(), before));
}

#[test]
fn hundreds_of_waiters_are_one_row_that_leads_to_their_holder() {
    let (work, program) = start("crowd");
    work.threads_when(program.pid(), |threads| {
        let waits = |it: &serde_json::Value| it["other"]["thread"] == "archivist" && it["other"]["cause"] == "sleep";
        threads[..400].iter().all(waits) && path_of(&threads[400]).contains(&"back_up")
    });
    let shown = work.ok(&format!("slowcall threads -p {}", program.pid()));
    assert!(shown.contains("(teller) and 399 more: waiting for a lock in deposit"), "{shown}");
    assert!(shown.lines().count() < 20, "{shown}");
}

#[test]
fn a_file_lock_has_its_file_and_the_process_that_holds_it() {
    let (work, program) = start("flock");
    let waiter = &work.threads_when(program.pid(), |threads| threads[0]["cause"] == "lock")[0];
    assert_eq!(waiter["resource"], work.path("books.lock").to_str().unwrap());
    let child = work.read(&format!("/proc/{0}/task/{0}/children", program.pid()));
    assert!(
        path_of(waiter).contains(&"open_books") && child.trim().parse() == Ok(int(&waiter["other"]["pid"])),
        "{waiter}"
    );
}

#[test]
fn a_running_thread_has_its_stack_and_an_idle_process_is_not_stuck() {
    let (work, program) = start("spin");
    work.threads_when(program.pid(), |all| all[0]["cause"] == "cpu" && path_of(&all[0]).contains(&"add_interest"));
    let idle = work.serve("./stuck idle");
    work.threads_when(idle.pid(), |threads| threads.iter().all(|thread| thread["idle"] == true));
    assert!(work.ok(&format!("slowcall threads -p {}", idle.pid())).starts_with("Nothing is seen to be stuck"));
    work.refuses("slowcall threads -p 4194305", 1, &["4194305"]);
}
