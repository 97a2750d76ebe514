//! What a slow request of a real event loop waited for: other requests, a lock's holder, or something from before the attach.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use slowcall_format::{Recording, folder};

use crate::support::echo::{Echo, ask, hang_up};
use crate::support::*;

fn record(work: &Work, prefix: &str, options: &str, arguments: &str) -> Echo {
    let line = format!("{prefix} slowcall record {options} -- ./one_loop {arguments} 2>log");
    Echo::start(work.workload("no_perf").workload("one_loop"), &line)
}

/// Sends a request at which the server says "began", and returns once it has.
fn begin(server: &mut Echo, connection: &mut impl Write, request: &str) {
    connection.write_all(request.as_bytes()).unwrap();
    assert_eq!(server.running.line(), "began");
}

/// The stall whose request has this label.
fn stall_of(work: &Work, options: &str, label: &str) -> Value {
    let explained = work.json(&format!("explain {options}"));
    let mut stalls = list(&explained["stalls"]).iter();
    stalls.find(|stall| stall["request"]["label"] == label).unwrap_or_else(|| panic!("{explained}")).clone()
}

fn assert_queue_time_counts<Connection: Read + Write>(
    work: &Work,
    mut server: Echo,
    connect: impl Fn(&Echo) -> Connection,
) {
    let (mut slow, mut queued) = (connect(&server), connect(&server));
    eventually("the recorder knows the listener", || {
        (0..30).for_each(|_| ask(&mut slow, "GET /"));
        Recording::open(&work.path("slowcall.data")).is_ok_and(|recording| !recording.summary.requests.is_empty())
    });
    ask(&mut queued, "GET /");
    begin(&mut server, &mut slow, "GET /!");
    let sent = Instant::now();
    ask(&mut queued, "PUT /");
    let waited = sent.elapsed().as_nanos() as i64;
    ask(&mut queued, "GET /");
    assert_eq!(server.running.finish().0, 0);

    let requests = Recording::open(&work.path("slowcall.data")).unwrap().summary.requests;
    let recorded =
        requests.iter().find(|row| row.label.as_deref() == Some("PUT")).unwrap().stats.max().unwrap().0 as i64;
    assert!((waited / 2..=waited).contains(&recorded), "{recorded} of {waited}");
    let stall = stall_of(work, "", "GET");
    assert!(stall["victims"] == 1 && path_of(chief_part(&stall)).contains(&"back_off"), "{stall}");
}

#[test]
#[ignore = "needs root"]
fn a_request_is_timed_from_its_arrival_and_is_a_victim_of_the_one_ahead() {
    let work = Work::alone();
    assert_queue_time_counts(&work, record(&work, "", "", ""), Echo::connect);
}

#[test]
#[ignore = "needs root"]
fn so_is_one_on_a_unix_socket_if_the_kernel_tells() {
    let work = Work::alone();
    let server = record(&work, "", "", "$PWD/socket");
    if work.run("grep -qa btf_trace_sock_recv_length /sys/kernel/btf/vmlinux").status.success() {
        assert_queue_time_counts(&work, server, |_| UnixStream::connect(work.path("socket")).unwrap());
    }
}

test_sources!(a_lock_names_its_holder: Bpf, Perf);
fn a_lock_names_its_holder(sched: SchedSource) {
    let work = Work::alone();
    for (lock, is_inferred) in [('m', false), ('r', false), ('s', true)] {
        let mut server = record(&work, sched.prefix(), "", "");
        let mut connection = server.connect();
        (0..30).for_each(|_| ask(&mut connection, "GET /"));
        server.running.ask();
        begin(&mut server, &mut connection, &format!("PUT /{lock}"));
        sleep(Duration::from_millis(400));
        server.running.ask();
        connection.read_exact(&mut [0; 2]).unwrap();
        ask(&mut connection, "GET /");
        assert_eq!(server.running.finish().0, 0);

        let stall = stall_of(&work, "", "PUT");
        let (part, holder) = (chief_part(&stall), &chief_part(&stall)["other"]);
        assert!(
            part["cause"] == "lock" && holder["tid"] == holder["pid"] && holder["relation"] == "held",
            "{lock}: {stall}"
        );
        assert!(holder["inferred"] == is_inferred && path_of(holder).contains(&"hold_locks"), "{lock}: {stall}");
    }
}

#[test]
fn a_request_that_was_stuck_before_the_attach_is_timed_from_its_arrival() {
    let work = Work::alone();
    let mut server = Echo::start(work.workload("one_loop"), "./one_loop");
    let (mut idle, mut stuck) = (server.connect(), server.connect());
    ask(&mut idle, "GET /");
    server.running.ask();
    begin(&mut server, &mut stuck, "PUT /m");
    let began = Instant::now();
    sleep(Duration::from_secs(1));
    let mut recorder = work.attach(server.running.pid(), "");
    sleep(Duration::from_millis(100));
    let waited = began.elapsed().as_nanos() as i64;
    recorder.interrupt();

    let explained = work.json("explain");
    let [stall] = list(&explained["stalls"]) else { panic!("{explained}") };
    assert!(stall["end"] == "open" && stall["request"]["peer"] == *stuck.local_addr().unwrap().to_string(), "{stall}");
    assert_eq!(stall["victims"], 0, "{stall}");
    assert!(int(&stall["duration_ns"]) > waited / 10 * 9, "{stall}");
    let part = chief_part(stall);
    assert!(part["cause"] == "lock" && part["other"]["tid"] == server.running.pid(), "{stall}");
    assert!(part["inferred"] == true && path_of(part).contains(&"answer"), "{stall}");
}

#[test]
#[ignore = "needs root"]
fn a_request_that_was_unread_at_the_attach_counts_its_queue_time_unless_its_client_has_gone() {
    let work = Work::alone();
    let mut server = Echo::start(work.workload("one_loop"), "./one_loop");
    let mut stuck = server.connect();
    server.running.ask();
    begin(&mut server, &mut stuck, "GET /m");
    let (mut patient, mut gone) = (server.connect(), server.connect());
    patient.write_all(b"PUT /").unwrap();
    gone.write_all(b"POST /").unwrap();
    gone.shutdown(std::net::Shutdown::Write).unwrap();
    sleep(Duration::from_secs(2));
    let mut recorder = work.attach(server.running.pid(), "");
    server.running.ask();
    gone.read_to_end(&mut Vec::new()).unwrap();
    hang_up(patient);
    recorder.interrupt();

    let requests = Recording::open(&work.path("slowcall.data")).unwrap().summary.requests;
    let seconds =
        |label| requests.iter().find(|row| row.label.as_deref() == Some(label)).unwrap().stats.total_ns.0 as f64 / 1e9;
    assert!(seconds("PUT") > 1.9 && seconds("POST") < 1.9, "{requests:?}");
}

#[test]
fn a_quiet_gap_fires_no_rule_on_the_loops_own_function() {
    let work = Work::alone();
    let mut server = record(&work, "", "--when 'poll_once > 280ms'", "");
    let mut connection = server.connect();
    for _ in 0..2 {
        (0..30).for_each(|_| ask(&mut connection, "GET /"));
        sleep(Duration::from_millis(700));
    }
    ask(&mut connection, "GET /");
    begin(&mut server, &mut connection, "GET /!");
    eventually("the rule fires", || work.read("log").contains("poll_once took"));
    assert_eq!((server.running.finish().0, folder::snapshots(&work.path("slowcall.data")).unwrap().len()), (0, 1));
    assert!(path_of(&work.planted(|part| part["cause"] == "sleep")).contains(&"back_off"));
}

#[test]
fn a_small_write_that_waits_for_a_delayed_ack_says_so() {
    let (work, incidents) = (Work::alone(), source("benches/incidents"));
    work.ok(&format!(
        "gcc -O2 -I '{0}' '{0}/retold/nagle.c' -o service && slowcall record -- ./service",
        incidents.display()
    ));
    let part = work.planted(|part| part["cause"] == "network");
    assert!(part["detail"].as_str().is_some_and(|detail| detail.contains("delayed ACK")), "{part}");
}
