//! What counts as a stall and where its time went: on recordings that are written here, so that the
//! text is exact, and on real programs.

use std::collections::BTreeMap;

use slowcall::base::units::Nanos;
use slowcall::base::wait::Wait;
use slowcall::format::*;

use crate::support::{Work, path_of};

const THREAD: ThreadId = ThreadId { pid: 40, tid: 41 };
const MS: u64 = 1000;

/// Plays out one thread's calls. Times are in microseconds.
#[derive(Default)]
struct Script {
    names: Vec<&'static str>,
    calls: Vec<Call>,
    pauses: Vec<Pause>,
    now: u64,
    depth: u32,
}

impl Script {
    fn call(&mut self, name: &'static str, own: u64, callees: impl FnOnce(&mut Self)) {
        if !self.names.contains(&name) {
            self.names.push(name);
        }
        let function = FunctionId(self.names.iter().position(|other| *other == name).unwrap() as u32);
        let start = self.now;
        self.depth += 1;
        callees(self);
        self.now += own;
        self.calls.push(Call {
            thread: THREAD,
            function,
            start: Nanos(start * 1000),
            duration: Nanos((self.now - start) * 1000),
            depth: self.depth,
            end: End::Return,
        });
        self.depth -= 1;
    }

    fn leaf(&mut self, name: &'static str, time: u64) {
        self.call(name, time, |_| {});
    }

    fn pause(&mut self, time: u64) {
        self.pauses.push(Pause {
            pid: THREAD.pid,
            tid: None,
            start_ns: Nanos(self.now * 1000),
            duration_ns: Nanos(time * 1000),
        });
        self.now += time;
    }

    fn explain(self, options: &str) -> String {
        let functions = (0..).map(FunctionId).zip(&self.names).map(|(id, &name)| Function {
            id,
            module: ModuleId(0),
            address: 0x1000,
            name: Some(name.to_owned()).filter(|name| name != "?"),
            file: None,
            line: None,
            wait: match name {
                "epoll_wait" | "read" | "nanosleep" | "pthread_cond_wait" | "syscall" => Some(Wait::Event),
                "futex" => Some(Wait::Lock),
                "fsync" => Some(Wait::Io),
                _ => None,
            },
            skipped: None,
        });
        let module = Module { id: ModuleId(0), name: "server".into(), path: "/server".into(), build_id: String::new() };
        let mut writer = Writer::new(Vec::new(), &Start::default()).unwrap();
        writer.catalog(&Catalog { modules: vec![module], functions: functions.collect(), places: Vec::new() }).unwrap();
        let clock = vec![ClockPoint { ticks: 0, time_ns: Nanos(0), unix_ns: 1_800_000_000_000_000_000 }];
        writer
            .context(&Context {
                threads: vec![Thread { id: THREAD, name: "worker".into() }],
                clock,
                pauses: self.pauses,
            })
            .unwrap();
        let mut tallies: BTreeMap<FunctionId, Tally> = BTreeMap::new();
        for call in &self.calls {
            tallies.entry(call.function).or_default().add(call.duration);
            if call.duration >= Nanos(5000) {
                writer.push(call);
            }
        }
        writer.summary(&Summary { functions: tallies.into_iter().collect(), ..Summary::default() }).unwrap();
        let work = Work::new();
        work.write("slowcall.data", writer.finish().unwrap());
        work.ok(&format!("TZ=UTC slowcall explain {options} 2>&1 || true"))
    }
}

/// A hundred turns of an event loop, with the wait and the work that `turn` gives each.
fn event_loop(turn: impl Fn(&mut Script, u64) -> u64) -> Script {
    let mut script = Script::default();
    script.call("main", 10, |script| {
        for round in 0..100 {
            script.call("poll_once", 2, |script| {
                script.leaf("epoll_wait", if round % 10 == 3 { 900 * MS } else { 1 });
                script.call("handle", 0, |script| {
                    let own = turn(script, round);
                    script.now += own;
                });
            });
        }
    });
    script
}

#[test]
fn waiting_for_work_is_no_stall_however_long() {
    insta::assert_snapshot!(event_loop(|_, _| 20).explain(""));
}

#[test]
fn a_stall_is_split_by_path_grouped_by_shape_and_told_apart_from_the_wait_before_it() {
    let script = || {
        event_loop(|script, round| {
            match round {
                13 => script.call("lookup", 100, |script| {
                    script.call("resize", 9 * MS, |script| (0..100).for_each(|_| script.leaf("move_bucket", 400)));
                    script.pause(2 * MS);
                    script.leaf("log", 300);
                }),
                50 | 60 => script.call("back_off", 5, |script| script.leaf("nanosleep", round * 100)),
                _ => {}
            }
            20
        })
    };
    insta::assert_snapshot!(script().explain(""));
    insta::assert_snapshot!(script().explain("--function hand*"));
    assert!(script().explain("--function hadnle").contains("the nearest: handle"));
}

#[test]
fn a_wait_for_the_disk_or_a_mutex_is_a_stall_even_if_every_call_makes_it() {
    insta::assert_snapshot!(
        event_loop(|script, round| {
            script.call("pthread_cond_wait", 1, |script| script.leaf("futex", if round == 20 { 500 * MS } else { 6 }));
            script.call("commit", 1, |script| script.leaf("fsync", if round == 30 { 30 * MS } else { 50 }));
            script.call("lock", 1, |script| script.leaf("futex", if round == 40 { 20 * MS } else { 6 }));
            script.call("Mutex::lock_contended", 1, |script| {
                script.leaf("syscall", if round == 50 { 10 * MS } else { 6 })
            });
            5
        })
        .explain("")
    );
}

#[test]
fn a_stall_is_headed_by_a_name_and_by_the_rare_call_that_it_was_for() {
    let mut script = Script::default();
    for round in 0..50 {
        script.call("?", 10, |script| match round {
            25 => script.call("delete_key", 20, |script| script.leaf("release", 80 * MS)),
            _ => script.leaf("release", 1),
        });
    }
    insta::assert_snapshot!(script.explain(""));
}

#[test]
fn planted_stalls_are_found_with_their_paths() {
    let work = Work::new();
    work.workload("stalls");
    for (kind, function) in [
        ("cpu", "rebuild_index"),
        ("many-calls", "rehash_all"),
        ("sleep", "back_off"),
        ("lock", "lookup_entry"),
        ("network", "fetch_remote"),
    ] {
        work.ok(&format!("slowcall record -- ./stalls {kind} 400"));
        let explanation = work.json("explain");
        // On a busy machine, being preempted can make other stalls beside it.
        let stalls = explanation["stalls"].as_array().unwrap();
        let stall = stalls
            .iter()
            .find(|stall| path_of(&stall["causes"][0]).contains(&function))
            .unwrap_or_else(|| panic!("{explanation}"));
        let parts = stall["causes"].as_array().unwrap().iter().map(|part| part["ns"].as_u64().unwrap());
        assert_eq!((&stall["function"], stall["duration_ns"].as_u64()), (&"handle_request".into(), Some(parts.sum())));
        assert_eq!((&stall["thread"], &stall["causes"][0]["cause"]), (&"stalls".into(), &"unknown".into()));
        assert!(stalls.iter().all(|stall| !path_of(&stall["causes"][0]).contains(&"poll")), "{explanation}");
    }
}

#[test]
fn the_demo_explains_its_stall_and_leaves_nothing_behind() {
    let work = Work::new();
    let shown = work.ok("mkdir tmp && TMPDIR=$PWD/tmp slowcall demo && rmdir tmp");
    assert!(shown.contains("demo::handle_request took") && shown.contains("demo::rebuild_index  (demo.rs:"), "{shown}");
}
