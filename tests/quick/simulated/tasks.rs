//! What a language's runtime reports: tasks that move between threads, and collections.

use slowcall_format::*;

use crate::sketch::*;
use crate::support::{chief_part, int, list, path_of};

const SERVER: &str = "0.0.0.0:80";

/// A server with one request of 300 ms, which the first worker reads and the second answers.
fn server(task: Option<TaskId>) -> Sketch {
    let (mut sketch, mut stats) = (Sketch::new(Some(BPF)), CallStats::default());
    (0..50).for_each(|_| stats.add(micros(100)));
    sketch.summary.requests.push(ExchangeStats { server: SERVER.into(), label: None, stats });
    (1..=3).for_each(|number| sketch.usual(worker(number), "poll_task"));
    let (ended_by, interleaving) =
        task.map_or((worker(1), Interleaving::Alone), |_| (worker(2), Interleaving::HandedOver));
    let request =
        Exchange { server: SERVER.into(), ended_by: Some(ended_by), task, interleaving, ..Exchange::default() };
    sketch.event(worker(1), 10 * MS, 300 * MS, EventKind::Request(request.into()));
    sketch
}

fn activity(cause: RuntimeCause) -> RuntimeActivity {
    RuntimeActivity { cause, detail: String::new(), holder: None }
}

#[test]
fn a_request_is_followed_across_threads_to_the_task_that_held_its_lock() {
    let (own, holder) = (TaskId(1), TaskId(2));
    let mut sketch = server(Some(own));
    sketch.event(worker(1), 10 * MS, MS, EventKind::TaskRan { task: own, lane: None });
    let waker = Some(TaskWaker { thread: worker(3), task: Some(holder) });
    let wait = TaskWait {
        lane: None,
        task: own,
        ready: micros(48 * MS),
        activity: activity(RuntimeCause::Lock),
        waker,
        stack: Vec::new(),
    };
    sketch.event(worker(2), 11 * MS, 298 * MS, EventKind::TaskWait(wait.into()));
    sketch.event(worker(2), 309 * MS, MS, EventKind::TaskRan { task: own, lane: None });
    sketch.event(worker(3), 5 * MS, 256 * MS, EventKind::TaskRan { task: holder, lane: None });
    sketch.call(worker(3), &["poll_task", "rebuild"], 5 * MS, 256 * MS);

    let [stall] = &sketch.stalls()[..] else { panic!("not one stall") };
    let parts =
        list(&stall["causes"]).iter().map(|part| (part["cause"].as_str().unwrap(), int(&part["ns"]) / 1_000_000));
    assert_eq!(Vec::from_iter(parts), [("lock", 250), ("queued", 48), ("cpu", 2)]);
    let other = &chief_part(stall)["other"];
    assert!(
        stall["task"]["id"] == 1 && other["task"]["id"] == 2 && path_of(other) == ["poll_task", "rebuild"],
        "{stall}"
    );
}

#[test]
fn a_collection_that_stops_a_process_is_the_cause_on_each_of_its_threads() {
    let mut sketch = server(None);
    sketch.event(worker(1), 12 * MS, 290 * MS, EventKind::OffCpu(OffCpu::default()));
    sketch.event(ThreadId { tid: 0, ..MAIN }, 12 * MS, 290 * MS, EventKind::Runtime(activity(RuntimeCause::Gc)));
    let stall = &sketch.stalls()[0];
    assert!(chief_part(stall)["cause"] == "gc" && chief_part(stall)["ns"] == 290_000_000, "{stall}");
}

#[test]
fn a_wait_for_a_runtimes_lock_leads_to_the_holder_that_it_names() {
    let mut sketch = server(None);
    sketch.event(worker(1), 12 * MS, 290 * MS, EventKind::OffCpu(OffCpu::default()));
    let wait = RuntimeActivity { cause: RuntimeCause::Lock, detail: "the GIL".into(), holder: Some(worker(3)) };
    sketch.event(worker(1), 12 * MS, 290 * MS, EventKind::Runtime(wait));
    sketch.event(worker(3), 11 * MS, 295 * MS, EventKind::Runtime(activity(RuntimeCause::Gc)));
    let part = chief_part(&sketch.stalls()[0]).clone();
    assert!(part["cause"] == "lock" && part["detail"] == "the GIL" && part["other"]["cause"] == "gc", "{part}");
}

#[test]
fn a_stop_of_all_threads_is_not_blamed_for_a_wait_for_a_peer() {
    let mut sketch = server(None);
    let object = WaitObject::Socket("10.0.0.1:5432".into());
    sketch.event(
        worker(1),
        12 * MS,
        290 * MS,
        EventKind::Wait(WaitDetails { object, is_inferred: false, holder: None }),
    );
    sketch.event(worker(1), 12 * MS, 290 * MS, EventKind::OffCpu(OffCpu::default()));
    sketch.event(ThreadId { tid: 0, ..MAIN }, 20 * MS, 250 * MS, EventKind::Runtime(activity(RuntimeCause::Gc)));
    assert_eq!(chief_part(&sketch.stalls()[0])["cause"], "network");
}
