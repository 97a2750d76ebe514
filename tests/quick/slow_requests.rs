//! How `explain` tells of a slow request: on made-up recordings of an event loop.

use serde_json::Value;
use slowcall_format::Interleaving::{AcrossTurns, Alone, WithinTurn};
use slowcall_format::*;

use crate::sketch::*;
use crate::support::{chief_part, int, path_of};

const LISTENER: &str = "0.0.0.0:80";

fn exchange(server: &str, label: Option<&str>, interleaving: Interleaving) -> Box<Exchange> {
    let (label, ended_by) = (label.map(Into::into), Some(MAIN));
    Exchange { server: server.into(), label, ended_by, interleaving, ..Exchange::default() }.into()
}

/// A server whose GETs take 100 µs, and whose POSTs take 100 ms.
fn server() -> Sketch {
    let mut sketch = Sketch::new(Some(BPF));
    sketch.usual(MAIN, "handle");
    for (label, time) in [("GET", 100), ("POST", 100 * MS)] {
        let mut stats = CallStats::default();
        (0..50).for_each(|_| stats.add(micros(time)));
        sketch.summary.requests.push(ExchangeStats { server: LISTENER.into(), label: Some(label.into()), stats });
    }
    sketch
}

fn serve(sketch: &mut Sketch, label: &str, start: u64, duration: u64, interleaving: Interleaving) {
    sketch.event(MAIN, start, duration, EventKind::Request(exchange(LISTENER, Some(label), interleaving)));
}

fn depend(sketch: &mut Sketch, start: u64, duration: u64) {
    sketch.event(MAIN, start, duration, EventKind::Dependency(exchange("10.0.0.7:5432", None, Alone)));
}

#[track_caller]
fn only_stall(sketch: &mut Sketch) -> Value {
    let [stall] = sketch.stalls().try_into().unwrap();
    stall
}

#[test]
fn a_request_is_slow_beside_those_with_its_own_verb() {
    let mut sketch = server();
    serve(&mut sketch, "POST", 10 * MS, 150 * MS, Alone);
    assert!(sketch.stalls().is_empty());
    serve(&mut sketch, "GET", 200 * MS, 150 * MS, Alone);
    assert_eq!(only_stall(&mut sketch)["request"]["label"], "GET");
}

#[test]
fn a_rare_verb_has_no_usual_time_of_its_own() {
    for (label, is_rare, whose) in [("GET", false, "its"), ("DELETE", true, "the server's")] {
        let mut sketch = server();
        serve(&mut sketch, label, 10 * MS, 9000 * MS, Alone);
        assert_eq!(only_stall(&mut sketch)["request"]["rare"], is_rare);
        let shown = sketch.saved().ok("slowcall explain");
        assert!(shown.starts_with(&format!("A {label} to {LISTENER} took 9.00 s, not {whose} usual ")), "{shown}");
    }
}

#[test]
fn a_late_peer_is_the_cause_whether_the_loop_was_idle_or_served_others() {
    for (interleaving, awaited) in [(Alone, 296_000_000), (AcrossTurns, 298_000_000)] {
        let mut sketch = server();
        serve(&mut sketch, "GET", 10 * MS, 300 * MS, interleaving);
        depend(&mut sketch, 11 * MS, 298 * MS);
        if interleaving == Alone {
            sketch.event(MAIN, 12 * MS, 296 * MS, EventKind::OffCpu(OffCpu::default()));
        }
        let stall = only_stall(&mut sketch);
        let part = chief_part(&stall);
        assert!(
            part["cause"] == "network" && part["resource"] == "10.0.0.7:5432" && part["inferred"] == true,
            "{stall}"
        );
        assert_eq!(int(&part["ns"]), awaited);
    }
}

#[test]
fn what_a_loop_did_for_other_requests_is_not_given_as_the_cause() {
    let mut sketch = server();
    serve(&mut sketch, "GET", 10 * MS, 300 * MS, AcrossTurns);
    // This one was sent for another request, which began earlier.
    depend(&mut sketch, 5 * MS, 298 * MS);
    assert_eq!(chief_part(&only_stall(&mut sketch))["cause"], "unknown");
}

#[test]
fn one_slow_call_is_one_stall_with_its_victims_and_no_peer_is_blamed_for_it() {
    let mut sketch = server();
    sketch.call(MAIN, &["handle", "rebuild"], 10 * MS, 300 * MS);
    for client in 0..4 {
        serve(&mut sketch, "GET", 9 * MS + client, 302 * MS - 2 * client, WithinTurn);
    }
    sketch.event(MAIN, 9 * MS + 3, 302 * MS - 6, EventKind::ServiceGap { follows_read: true });
    depend(&mut sketch, 9 * MS + 500, 301 * MS);
    let stall = only_stall(&mut sketch);
    assert_eq!((int(&stall["victims"]), int(&stall["duration_ns"])), (3, 301_994_000));
    assert!(chief_part(&stall)["cause"] == "cpu" && path_of(chief_part(&stall)) == ["handle", "rebuild"], "{stall}");
    let shown = sketch.saved().ok("slowcall explain");
    assert!(
        shown.starts_with(
            "A GET to 0.0.0.0:80 took 302 ms, not its usual 100 µs: mostly running in rebuild. 3 more requests waited too.\n"
        ),
        "{shown}"
    );
}

#[test]
fn a_server_lists_only_what_may_have_delayed_a_request() {
    let mut sketch = server();
    serve(&mut sketch, "GET", MS, 100, Alone);
    sketch.usual(worker(1), "compile");
    sketch.call(worker(1), &["compile"], 10 * MS, 900 * MS);
    // The thread that serves waits for its next request, in a function that seldom has to.
    sketch.call(MAIN, &["handle", "recv"], 10 * MS, 500 * MS);
    sketch.event(MAIN, 10 * MS + 1, 500 * MS - 2, EventKind::OffCpu(OffCpu::default()));
    let work = sketch.saved();
    let shown = work.ok("slowcall explain");
    assert!(shown.starts_with("100 requests, the slowest 100 ms.") && shown.contains("--all adds 1 kind"), "{shown}");
    assert_eq!(work.json("explain --all")["stalls"].as_array().unwrap().len(), 1);

    // No request that was read is slow, but some may have waited unread meanwhile.
    sketch.call(MAIN, &["handle", "rebuild"], 2000 * MS, 50 * MS);
    assert_eq!(path_of(chief_part(&only_stall(&mut sketch))), ["handle", "rebuild"]);
}

#[test]
fn a_late_reply_is_a_stall_although_every_call_waits_for_one() {
    let (mut sketch, mut stats) = (Sketch::new(Some(BPF)), CallStats::default());
    for turn in 0..100 {
        let (start, duration) = (turn * 1000 * MS, if turn == 60 { 200 * MS } else { 300 });
        sketch.call(MAIN, &["handle", "recv"], start, duration);
        depend(&mut sketch, start, duration);
        stats.add(micros(duration));
    }
    assert!(sketch.stalls().is_empty());
    sketch.summary.dependencies.push(ExchangeStats { server: "10.0.0.7:5432".into(), label: None, stats });
    assert_eq!(only_stall(&mut sketch)["function"], "handle");
}

#[test]
fn a_holder_is_told_by_the_request_that_it_had_served_when_the_wait_began() {
    let mut sketch = server();
    serve(&mut sketch, "GET", 100 * MS, 300 * MS, Alone);
    sketch.call(MAIN, &["handle", "pthread_mutex_lock"], 100 * MS + 10, 300 * MS - 20);
    let off_cpu = OffCpu { waker: Some(NamedThread { id: worker(1), name: String::new() }), ..OffCpu::default() };
    sketch.event(MAIN, 100 * MS + 20, 300 * MS - 40, EventKind::OffCpu(off_cpu));
    for (start, duration, text) in [(10, 40, "BEGIN"), (60, 330, "LOCK \x1b[2J"), (395, 100, "COMMIT")] {
        let request = Exchange { text: Some(text.into()), ..*exchange(LISTENER, None, Alone) };
        sketch.event(worker(1), start * MS, duration * MS, EventKind::LastServed(request.into()));
    }
    assert_eq!(chief_part(&only_stall(&mut sketch))["other"]["request"]["text"], "LOCK \x1b[2J");
    let shown = sketch.saved().ok("slowcall explain");
    assert!(shown.contains("its latest request was a request to 0.0.0.0:80\n") && shown.contains(" LOCK "), "{shown}");
    assert!(!shown.contains('\x1b'));
}
