//! Nothing keeps the recorder from answering or from ending, and it looks at a wait however deep that is.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;
use slowcall_format::{EventKind, Recording};

use crate::support::{EVERYTHING, Work, events, eventually, source};

#[test]
fn a_mutexs_holder_is_read_under_a_deep_recursion() {
    let work = Work::new();
    let mut recorder = work.workload("deep_wait").serve("slowcall record --budget off -- deep_wait");
    eventually("the holder is recorded", || {
        let recording = Recording::open(&work.path("slowcall.data")).unwrap();
        events(&recording)
            .into_iter()
            .any(|event| matches!(event.kind, EventKind::Wait(wait) if wait.holder.is_some_and(|id| id.tid == id.pid)))
    });
    assert_eq!(recorder.finish().0, 0);
}

#[test]
fn idle_clients_lose_their_connections_to_one_that_asks() {
    let work = Work::new();
    let mut server = work.start(&format!("slowcall view '{}'", source("tests/recordings/version-1.data").display()));
    let url = server.line();
    let (address, path) = url.trim_start_matches("http://").split_once('/').unwrap();
    let idle = Vec::from_iter((0..100).map(|_| TcpStream::connect(address).unwrap()));
    let (mut client, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    client.write_all(format!("GET /{path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).unwrap();
    client.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    // The answer didn't wait for the idle clients to time out.
    idle[63].set_nonblocking(true).unwrap();
    assert_eq!((&idle[63]).read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn source_lines_are_written_while_the_recording_goes_on() {
    let work = Work::new();
    work.ok(&format!("gcc -O2 -g -pthread '{}' -o outliers", source("tests/workloads/outliers.c").display()));
    let mut recorder = work.serve("slowcall record -- outliers");
    recorder.order("slow 1");
    eventually("a line is in the recording", || {
        let functions = Recording::open(&work.path("slowcall.data")).unwrap().functions;
        functions.values().any(|function| function.name.as_deref() == Some("doze") && function.line.is_some())
    });
}

#[test]
fn ctrl_c_ends_a_recorder_whose_pipe_nobody_reads() {
    let work = Work::new();
    let mut server = work.workload("outliers").serve("outliers 1");
    work.ok("mkfifo pipe");
    let _reader = work.start("sleep 1000 <pipe");
    let mut recorder = work.attach(server.pid(), &format!("{EVERYTHING} -o pipe"));
    let waits_in = || slowcall_recorder::sys::procfs::text(format!("/proc/{}/wchan", recorder.pid())).unwrap();
    eventually("the pipe is full", || waits_in().contains("poll"));
    recorder.signal(Signal::SIGINT);
    let (status, line) = recorder.finish();
    assert!(status == 1 && line.contains("doesn't keep up"), "{line}");
    server.order("slow 1");
}
