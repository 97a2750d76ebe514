//! What counts as a stall and where its time went: on recordings that are written here, so that the
//! text is exact.

use std::collections::BTreeMap;

use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::*;

use crate::support::Work;

const THREAD: ThreadId = ThreadId { pid: 40, tid: 41 };
const RECORDER: ThreadId = ThreadId { pid: 30, tid: 30 };
const MS: u64 = 1000;

/// Plays out one thread's calls. Times are in microseconds.
#[derive(Default)]
struct Script {
    names: Vec<&'static str>,
    retired: &'static str,
    calls: Vec<Call>,
    pauses: Vec<Pause>,
    events: Vec<Event>,
    now: u64,
    end: u64,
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
            end: CallEnd::Return,
        });
        (self.depth, self.end) = (self.depth - 1, self.now);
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

    /// Tells of the next `time`, without letting it pass.
    fn event(&mut self, thread: ThreadId, time: u64, kind: EventKind) {
        self.events.push(Event { thread, start: Nanos(self.now * 1000), duration: Nanos(time * 1000), kind });
    }

    fn off(&mut self, time: u64, off: OffCpu) {
        self.event(THREAD, time, EventKind::OffCpu(off));
        self.now += time;
    }

    fn wait(&mut self, name: &'static str, time: u64, object: WaitObject) {
        self.event(THREAD, time, EventKind::Wait(WaitDetails { object, is_inferred: false, holder: None }));
        self.call(name, 0, |script| script.off(time, OffCpu::default()));
    }

    /// Says that no event was lost, except between these times.
    fn covered(mut self, switches: bool, gap: (u64, u64)) -> Self {
        for (start, end) in [(0, gap.0), (gap.1, self.now)] {
            self.now = start;
            self.event(
                ThreadId::default(),
                end - start,
                EventKind::Covered(Coverage { switches, period: Nanos(0), sees_kernel: switches }),
            );
        }
        self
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
                "epoll_wait" | "read" | "nanosleep" | "pthread_cond_wait" | "syscall" => Some(WaitKind::Event),
                "futex" => Some(WaitKind::Lock),
                "fsync" => Some(WaitKind::Io),
                _ => None,
            },
            skipped: None,
            span: false,
        });
        let module = Module {
            id: ModuleId(0),
            name: "server".into(),
            path: "/server".into(),
            build_id: String::new(),
            origin: Origin::Native,
        };
        let mut writer = Writer::new(Vec::new(), &Start { pid: RECORDER.pid, ..Start::default() }).unwrap();
        writer
            .catalog(&Catalog { modules: vec![module], functions: functions.collect(), frame_symbols: Vec::new() })
            .unwrap();
        let clock = vec![ClockPoint { ticks: 0, time_ns: Nanos(0), unix_ns: 1_800_000_000_000_000_000 }];
        writer
            .context(&Context {
                threads: vec![ThreadName { id: THREAD, name: "worker".into() }],
                clock,
                pauses: self.pauses,
                ..Context::default()
            })
            .unwrap();
        let mut stats: BTreeMap<FunctionId, CallStats> = BTreeMap::new();
        for call in &self.calls {
            let retired = self.names[call.function.0 as usize] == self.retired;
            stats.entry(call.function).or_insert(CallStats { retired, ..CallStats::default() }).add(call.duration);
            if call.duration >= Nanos(5000) {
                writer.push(call);
            }
        }
        self.events.iter().for_each(|event| writer.push_event(event));
        writer
            .summary(&Summary {
                functions: stats.into_iter().collect(),
                time_ns: Nanos(self.end * 1000),
                ..Summary::default()
            })
            .unwrap();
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
fn a_wait_within_a_handler_is_a_stall_even_if_every_call_makes_it() {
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

/// In a static program, the C library's start-up is traced too.
#[test]
fn a_stall_in_a_loop_is_not_headed_by_the_loops_caller() {
    let mut script = Script::default();
    script.call("start_main", 1, |script| {
        script.call("main", 1, |script| {
            (0..50).for_each(|round| script.leaf("request", if round == 25 { 900 * MS } else { 20 }))
        })
    });
    let shown = script.explain("");
    assert!(shown.starts_with("request took 900 ms"), "{shown}");
}

#[test]
fn a_read_that_polls_only_when_it_finds_nothing_is_waiting_for_work() {
    let mut script = Script::default();
    for round in 0..300 {
        script.call("next_byte", 5, |script| {
            script.call("read_more", 5, |script| {
                if round % 10 == 0 {
                    script.call("await_socket", 5, |script| script.leaf("epoll_wait", 50 * MS));
                }
            })
        });
    }
    assert!(script.explain("").starts_with("No stall"));
}

#[test]
fn a_thread_that_does_little_but_sleep_has_no_stall_though_it_sleeps_only_every_few_turns() {
    let script = |turns_awake: u64| {
        let mut script = Script::default();
        for turn in 0..100 {
            script.call("tidy_up", 10, |script| {
                if turn % turns_awake == 0 {
                    script.leaf("pthread_cond_wait", 100 * MS)
                }
            });
        }
        script.explain("")
    };
    assert!(script(4).starts_with("No stall") && script(50).starts_with("tidy_up took"));
}

fn ready(time: u64) -> OffCpu {
    let instead = Some(NamedThread { id: ThreadId { pid: 7, tid: 7 }, name: "back\x1bup".into() });
    OffCpu { ready: Nanos(time * 1000), preempted_by: instead, ..OffCpu::default() }
}

#[test]
fn a_stall_is_split_by_what_the_kernel_saw_and_a_wait_for_a_cpu_is_one_even_between_calls() {
    let script = event_loop(|script, round| {
        // A read that every call makes is waiting for work only if it isn't on a file.
        script.wait("read", if round == 20 { 30 * MS } else { 60 }, WaitObject::File("/data/table".into()));
        if round == 40 {
            script.call("fetch", 4 * MS, |script| {
                script.wait("fsync", 10 * MS, WaitObject::Socket("10.0.0.7:5432".into()))
            });
            script.off(6 * MS, ready(6 * MS));
        }
        20
    });
    let mut script = script;
    script.call("epoll_wait", 0, |script| script.off(500 * MS, OffCpu { is_throttled: true, ..ready(25 * MS) }));
    insta::assert_snapshot!(script.covered(true, (0, 0)).explain(""));
}

#[test]
fn time_whose_events_were_lost_is_unknown_back_to_the_last_sign_of_life() {
    let gap = std::cell::Cell::new((0, 0));
    let script = event_loop(|script, round| {
        if round == 50 {
            script.leaf("compute", 10 * MS);
            gap.set((script.now + 29 * MS, script.now + 30 * MS));
            script.leaf("back_off", 30 * MS);
        }
        20
    });
    insta::assert_snapshot!(script.covered(true, gap.get()).explain(""));
}

#[test]
fn counters_alone_give_causes_that_are_marked_as_inferred() {
    let script = event_loop(|script, round| {
        if round == 50 {
            script.event(
                THREAD,
                100 * MS,
                EventKind::SchedStat { running: Nanos(20_000_000), ready: Nanos(30_000_000) },
            );
            script.leaf("compute", 50 * MS);
            script.call("back_off", 0, |script| script.leaf("nanosleep", 50 * MS));
        }
        20
    });
    insta::assert_snapshot!(script.covered(false, (0, 0)).explain(""));
}

#[test]
fn a_waker_is_named_though_the_wait_for_a_cpu_after_the_sleep_was_missed_or_overrated() {
    let (process, waker) = (ThreadId { tid: 0, ..THREAD }, ThreadId { pid: 50, tid: 50 });
    for (woken, before_end, ready, expected) in [
        (process, MS, 0, "50 false"),
        (process, MS, 4 * MS, "50 false"),
        (THREAD, MS, 4 * MS, "50 false"),
        (process, 20 * MS, 0, "50 true"),
        (process, 200 * MS, 0, "null false"),
    ] {
        let script = event_loop(|script, round| {
            if round == 50 {
                let start = Nanos((script.now + 700 * MS - before_end) * 1000);
                script.events.push(Event {
                    thread: woken,
                    start,
                    duration: Nanos(0),
                    kind: EventKind::Woken { by: waker },
                });
                let off = OffCpu { ready: Nanos(ready * 1000), is_inferred: true, ..OffCpu::default() };
                script.call("read", 0, |script| script.off(700 * MS, off));
            }
            20
        });
        let shown: serde_json::Value = serde_json::from_str(&script.covered(true, (0, 0)).explain("--json")).unwrap();
        let part = &shown["stalls"][0]["causes"][0];
        assert_eq!(format!("{} {}", part["other"]["pid"], part["inferred"]), expected, "{before_end} {ready}");
    }
}

#[test]
fn a_sleep_that_pauses_interrupt_has_the_waker_that_ended_it_at_last() {
    let holder = ThreadId { pid: 50, tid: 50 };
    for (has_bpf, last, expected) in [(true, Some(holder), "50"), (false, Some(holder), "50"), (true, None, "null")] {
        let woken_by = |waker: Option<ThreadId>| OffCpu {
            waker: waker.filter(|_| has_bpf).map(|id| NamedThread { id, name: "other".into() }),
            ..OffCpu::default()
        };
        let script = event_loop(|script, round| {
            if round == 50 {
                script.call("await_condition", 0, |script| {
                    script.call("read", 0, |script| {
                        for _ in 0..2 {
                            script.off(300 * MS, woken_by(Some(RECORDER)));
                            script.now -= 10;
                            script.pause(200);
                        }
                        script.off(100 * MS, woken_by(last));
                        if !has_bpf {
                            script.event(THREAD, 0, EventKind::Woken { by: holder });
                        }
                    });
                });
            }
            20
        });
        let shown: serde_json::Value = serde_json::from_str(&script.covered(true, (0, 0)).explain("--json")).unwrap();
        let part = &shown["stalls"][0]["causes"][0];
        assert_eq!(part["other"]["pid"].to_string(), expected, "{shown}");
        assert_eq!(part["ns"], 699_980_000, "{shown}");
    }
}

#[test]
fn no_stall_is_not_claimed_for_the_time_after_a_function_was_retired() {
    let shown = |retired| Script { retired, ..event_loop(|_, _| 20) }.explain("");
    assert!(shown("handle").starts_with("No stall") && shown("handle").contains("retired"));
    assert!(!shown("").contains("retired"));
}
