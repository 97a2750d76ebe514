//! The requests of a server that has no marks: their counts, their labels, and what a slow one fires and shows.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use slowcall_format::{Recording, folder};

use crate::support::echo::{Echo, ask, hang_up};
use crate::support::*;

fn record(work: &Work, options: &str, how: &str) -> Echo {
    Echo::start(work.workload("echo"), &format!("slowcall record {options} -- ./echo {how} 2>log"))
}

#[test]
fn every_request_is_counted_however_it_is_read() {
    let work = Work::new();
    for how in ["read", "recv", "readv", "recvmsg", "odd"] {
        let mut echo = record(&work, "", how);
        let mut kept = echo.connect();
        for _ in 0..30 {
            ask(&mut kept, "GET /");
            let mut short = echo.connect();
            ask(&mut short, "put");
            hang_up(short);
        }
        ask(&mut kept, "HEAD !");
        hang_up(kept);
        assert_eq!(echo.running.finish().0, 0, "{how}: {}", work.read("log"));
        assert_eq!(work.labels(), "GET=30 HEAD=1 PUT=30", "{how}");
        let report = work.json("report");
        let [row] = list(&report["requests"]) else { panic!("{how}: {}", report["requests"]) };
        assert!(row["listener"] == *echo.address && row["calls"] == 61 && int(&row["max_ns"]) >= 300_000_000, "{row}");
    }
}

#[test]
fn a_connection_is_followed_into_its_child_however_soon_that_ends() {
    // In the second, the parent closes its copy only after the child has ended.
    for how in ["fork", "fork-and-wait"] {
        let work = Work::new();
        let mut echo = record(&work, "", how);
        for _ in 0..50 {
            let mut connection = echo.connect();
            ask(&mut connection, "GET /");
            hang_up(connection);
        }
        assert_eq!((echo.running.finish().0, work.labels().as_str()), (0, "GET=50"), "{how}");
        assert_eq!(work.json("report")["requests"][0]["listener"], *echo.address);
    }
}

test_sources!(connections_from_before_the_attach_and_those_of_forks_are_followed: Bpf, Perf, Proc);
fn connections_from_before_the_attach_and_those_of_forks_are_followed(sched: SchedSource) {
    let (work, prefix) = (Work::new(), sched.prefix());
    let user = if sched == SchedSource::Perf { prefix } else { "" };
    let echo = Echo::start(work.workload("no_perf").workload("echo"), &format!("{user} ./echo fork"));
    let mut old = echo.connect();
    ask(&mut old, "GET /");
    let mut recorder = work.start(&format!("{prefix} slowcall record -p {} 2>log", echo.running.pid()));
    eventually("it is traced", || work.read("log").contains("tracing"));
    // The read that the attach found waiting gets no record.
    ask(&mut old, "?");
    let mut new = echo.connect();
    for _ in 0..20 {
        ask(&mut old, "GET /");
        ask(&mut new, "PUT /");
    }
    eventually("the recording has them", || {
        let has_summary = Recording::open(&work.path("slowcall.data")).is_ok();
        has_summary && work.labels().ends_with("GET=20 PUT=20")
    });
    recorder.signal(nix::sys::signal::SIGINT);
    assert_eq!(recorder.finish().0, 0);
    assert_eq!(work.json("report")["requests"][0]["listener"], *echo.address);
}

#[test]
fn a_unix_socket_is_named_by_its_path_and_its_client_has_a_dependency() {
    let work = Work::new();
    let mut echo = record(&work, "", "read $PWD/socket");
    let mut connection = UnixStream::connect(work.path("socket")).unwrap();
    (0..5).for_each(|_| ask(&mut connection, "stats\r\n"));
    let client = "import socket; c = socket.socket(socket.AF_UNIX); c.connect('socket'); \
                  [(c.send(word), c.recv(2)) for word in (b'a', b'!', b'b')]; c.close()";
    work.ok(&format!("slowcall record -o client -- /usr/bin/python3 -c \"{client}\" 2>&1"));
    assert_eq!(echo.running.finish().0, 0);
    assert_eq!(
        (work.labels().as_str(), work.json("report")["requests"][0]["listener"].as_str()),
        ("-=3 STATS=5", work.path("socket").to_str())
    );
    let row = &work.json("report client")["dependencies"][0];
    assert!(row["peer"] == "socket" && row["calls"] == 3 && int(&row["max_ns"]) >= 300_000_000, "{row}");
}

#[test]
fn a_label_is_a_verb_of_the_list_and_nothing_else_of_a_request_leaves_the_process() {
    let work = Work::new();
    let mut echo = record(&work, "", "odd");
    let mut connection = echo.connect();
    let requests: [&[u8]; 12] = [
        b"*3\r\n$4\r\nhset\r\n$7\r\nhunter2\r\n",
        b"Q\0\0\0\x20\n  select hunter2",
        b"P\0\0\0\x30__asyncpg_stmt_1__\0UPDATE hunter2 !",
        b"P\0\0\0\x30other\0DELETE FROM hunter2",
        b"B\0\0\0\x30portal\0__asyncpg_stmt_1__\0hunter2",
        b"\x0f\0\0\0\x03insert hunter2",
        b"\x08\0\0\0\x17hunter2",
        b"Q\0\0\0\x20/* drop */ select hunter2",
        b"hunter2",
        b"getter",
        b"Q\0",
        b"B\0\0\0\x30hunter2",
    ];
    requests.iter().for_each(|request| ask(&mut connection, request));
    let memory = work.ok(&format!(
        "find /proc/{}/fd -lname '/memfd:*' | xargs grep -l -a -i hunter2 | wc -l || true",
        echo.running.pid()
    ));
    hang_up(connection);
    assert_eq!((echo.running.finish().0, memory.as_str()), (0, "0\n"));
    assert_eq!(work.labels(), "-=5 DELETE=1 EXECUTE=1 HSET=1 INSERT=1 SELECT=1 UPDATE=2");
}

#[test]
fn http2_is_known_by_a_frame_and_a_message_that_starts_with_its_length_is_no_frame() {
    let (ping, window_update) = (b"\0\0\x08\x06\x01\0\0\0\0datadata", b"\0\0\x04\x08\0\0\0\0\0\0\0\0\x05");
    let (headers, even_stream) = (b"\0\0\x04\x01\x05\0\0\x01\x03head", b"\0\0\x04\x01\x05\0\0\x01\x02head");
    let padded = |start: &[u8], length: usize| Vec::from_iter(start.iter().copied().chain([0; 4096]).take(length));
    let work = Work::new();
    for (first, expected) in [
        (ping.to_vec(), "PUT=1"),
        (window_update.to_vec(), "PUT=1"),
        (padded(headers, 200), "PUT=1"),
        (b"\0\0\x04\0\0\0\0\0\x01data".to_vec(), "PUT=1"),
        (b"\0\0\x04\0\x04\0\0\0\x01data".to_vec(), "-=2 PUT=1"),
        (vec![0; 20], "-=2 PUT=1"),
        (even_stream.to_vec(), "-=2 PUT=1"),
        (headers[..12].to_vec(), "-=2 PUT=1"),
        (padded(window_update, 0x408), "-=2 PUT=1"),
        (padded(headers, 4 + 0x401), "-=2 PUT=1"),
    ] {
        let mut echo = record(&work, "", "odd");
        for requests in [&[&first[..], b"more"][..], &[b"PUT /"]] {
            let mut connection = echo.connect();
            requests.iter().for_each(|request| ask(&mut connection, request));
            hang_up(connection);
        }
        assert_eq!((echo.running.finish().0, work.labels().as_str()), (0, expected), "{first:?}");
    }
}

#[test]
fn any_bytes_are_harmless() {
    let (work, random) = (Work::new(), &mut fastrand::Rng::with_seed(1));
    for options in ["", "--request-text"] {
        let mut echo = record(&work, options, "odd");
        let mut connection = echo.connect();
        for _ in 0..3000 {
            let length = if random.bool() { random.usize(1..8) } else { random.usize(1..300) };
            let start = random.choice([&b""[..], b"P\0", b"B\0", b"Q\0", b"*"]).unwrap().iter().copied();
            let rest = std::iter::repeat_with(|| random.choice(*b"\0\x03\x17 az\xff").unwrap());
            ask(&mut connection, Vec::from_iter(start.chain(rest).take(length)));
        }
        assert_eq!(echo.running.finish().0, 0, "{}", work.read("log"));
    }
}

#[test]
fn the_text_of_a_slow_request_is_kept_only_if_asked_for() {
    let (work, slow) = (Work::new(), format!("GET /!{}", "0123456789".repeat(40)));
    for (options, how) in [("", "read"), ("--request-text", "read"), ("--request-text", "recvmsg")] {
        let mut echo = record(&work, options, how);
        let mut connection = echo.connect();
        (0..300).for_each(|length| ask(&mut connection, format!("GET /{}", "x".repeat(length))));
        ask(&mut connection, &slow);
        hang_up(connection);
        assert_eq!((echo.running.finish().0, work.labels().as_str()), (0, "GET=301"));
        let request = &work.json("explain")["stalls"][0]["request"];
        assert_eq!(request["text"].as_str(), (!options.is_empty()).then(|| &slow[..256]), "{how}: {request}");
    }
}

#[test]
fn a_slow_request_fires_a_rule_and_heads_its_stall_and_a_quiet_gap_does_neither() {
    let work = Work::new();
    let mut echo = record(&work, "--when 'request > 280ms'", "read");
    let mut connection = echo.connect();
    (0..30).for_each(|_| ask(&mut connection, "GET /"));
    std::thread::sleep(Duration::from_millis(700));
    ask(&mut connection, "GET /!");
    eventually("the rule fires", || work.read("log").contains("a request took"));
    assert_eq!((echo.running.finish().0, folder::snapshots(&work.path("slowcall.data")).unwrap().len()), (0, 1));

    let (stall, shown) = (&work.json("explain")["stalls"][0], work.ok("slowcall explain"));
    let (request, client) = (&stall["request"], connection.local_addr().unwrap().to_string());
    assert!(request["listener"] == *echo.address && request["peer"] == *client && request["label"] == "GET", "{stall}");
    assert!(chief_part(stall)["cause"] == "sleep" && path_of(chief_part(stall)).contains(&"back_off"), "{shown}");
    assert!(shown.starts_with(&format!("A GET from {client} took ")), "{shown}");
}

#[test]
fn only_the_ids_of_a_well_formed_traceparent_are_kept() {
    const VALUE: &str = "00-0123456789abcdef0123456789abcdef-fedcba9876543210-01";
    let line = "GET / HTTP/1.1\r\n";
    let mut cases = vec![
        (format!("{line}traceparent: {VALUE}\r\n\r\n"), true),
        (format!("{line}Host: a\r\nTraceParent:\t {VALUE}\r\n\r\n"), true),
        (format!("{line}TRACEPARENT:{}", &VALUE[..53]), true),
        (format!("{line}traceparent: {}", &VALUE[..52]), false),
        (format!("{line}x-traceparent: {VALUE}\r\n\r\n"), false),
        (format!("{line}\r\ntraceparent: {VALUE}\r\n"), false),
        (format!("SET key\r\ntraceparent: {VALUE}\r\n\r\n"), false),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    cases.extend((0..40).map(|_| {
        let (at, wrong) = (random.usize(2..53), random.choice(['/', ':', '`', 'g', 'A', ' ']).unwrap());
        (format!("{line}traceparent: {}{wrong}{}\r\n\r\n", &VALUE[..at], &VALUE[at + 1..]), false)
    }));
    let work = Work::new();
    // Each thread's first request is listed, however short it is.
    let mut echo = record(&work, "", "fork");
    for (request, _) in &cases {
        let mut connection = echo.connect();
        ask(&mut connection, request);
        hang_up(connection);
    }
    assert_eq!(echo.running.finish().0, 0);
    let expected = cases.iter().map(|&(_, is_kept)| is_kept.then(|| VALUE[3..52].to_owned()));
    assert_eq!(work.traceparents(), Vec::from_iter(expected));
}
