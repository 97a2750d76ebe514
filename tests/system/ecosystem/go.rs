//! Go programs behave as they do untraced, their calls are counted exactly, and their stalls are explained by their goroutines.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;

use nix::sys::signal::Signal;
use slowcall_instrument::arch::x86_64::planner;
use slowcall_instrument::elf::ElfFile;
use slowcall_instrument::elf::go::GoTable;

use crate::support::go::{self, Go};
use crate::support::services::{Framework, Service, chain};
use crate::support::*;

/// A habit, its variables, and how often it calls some functions.
type Habit = (&'static str, &'static str, &'static [(&'static str, u64)]);

const HABITS: [Habit; 9] = [
    ("collect", "GOGC=1", &[("allocate", 10_000), ("outer", 10_000), ("inner", 20_000)]),
    ("recurse", "", &[("sumTo", 20_000)]),
    ("dive", "", &[("sumTo", 100_000)]),
    ("panic", "", &[("survive", 1000), ("passOn", 1000), ("dereference", 1000), ("inner", 1000)]),
    ("exit", "", &[("quit", 100)]),
    ("nap", "", &[("nap", 100), ("inner", 500)]),
    ("registers", "", &[("large", 1000), ("inner", 1000)]),
    ("profile", "", &[("outer", 2_000_000), ("inner", 4_000_000)]),
    ("spawn", "", &[]),
];

#[track_caller]
fn behaves(work: &Work, options: &str, (habit, variables, counts): Habit) {
    let plain = work.ok(&format!("{variables} ./habits {habit}"));
    assert_eq!(
        work.ok(&format!("{variables} slowcall record {options} -- ./habits {habit}")),
        plain,
        "{habit} {options}"
    );
    let report = work.report();
    for (name, count) in counts {
        assert_eq!(report.count(&format!("main.{name}")), *count, "{name} in {habit} with {options}");
    }
}

/// Recorders come and go, half of them killed, while goroutines are preempted all over the patched code.
fn survives_recorders(work: &Work, rounds: usize) {
    let mut program = work.serve("env GOGC=1 ./habits churn");
    let (original, mut random) = (code(program.pid()), fastrand::Rng::with_seed(1));
    for options in ["--budget off", "", "--timing light", "--clock monotonic --budget off"].iter().cycle().take(rounds)
    {
        let mut recorder = work.attach(program.pid(), &format!("--kernel off {options}"));
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..60)));
        recorder.signal(if random.bool() { Signal::SIGKILL } else { Signal::SIGINT });
        drop(recorder.finish());
        program.ask();
    }
    eventually("all is taken out", || {
        work.ok(&format!("slowcall detach {}", program.pid()));
        code(program.pid()) == original
    });
    assert_eq!(program.finish(), (0, "0".into()));
}

#[test]
fn the_oldest_and_the_newest_go_behave_and_are_counted_exactly_by_each_probe() {
    for go in [Some(Go::INSTALLED), Go::version(go::NEWEST)].into_iter().flatten() {
        let work = Work::new();
        go.build(&work, "habits", "", "-ldflags='-s -w'");
        for options in
            ["--budget off", "--budget off --kernel off --timing light", "--budget off --kernel off --clock monotonic"]
        {
            HABITS.into_iter().for_each(|habit| behaves(&work, options, habit));
        }
        survives_recorders(&work, 24);
    }
}

#[test]
fn each_layout_of_the_runtime_gives_a_goroutine_its_name_and_its_wait() {
    // The other versions have the layouts of these, or are in the test above.
    for go in ["1.22", "1.24", "1.25"].into_iter().filter_map(Go::version) {
        let work = Work::new();
        go.build(&work, "habits", "", "");
        behaves(&work, "--budget off", HABITS[0]);
        behaves(&work, "--budget off", HABITS[5]);
        let stalls = work.json("explain --function main.nap --over 10ms")["stalls"].take();
        let (stall, part) = (&stalls[0], chief_part(&stalls[0]));
        assert!(part["cause"] == "sleep" && path_of(part).ends_with(&["main.nap", "time.Sleep"]), "{stall}");
        assert!(stall["task"]["name"].as_str().unwrap().starts_with("main.together.func1"), "{stall}");
    }
}

#[test]
fn a_wait_that_ends_just_before_the_program_does_is_recorded() {
    let work = Work::new();
    Go::INSTALLED.build(&work, "habits", "", "");
    // The recorder may learn of the end before it has read the wait, or after.
    for _ in 0..10 {
        work.ok("slowcall record --budget off -- ./habits nap");
        let stall = work.json("explain --function main.nap --over 10ms")["stalls"][0].take();
        assert!(list(&stall["causes"]).iter().any(|part| part["cause"] == "sleep"), "{stall}");
    }
}

#[test]
fn a_call_has_its_parent_through_panics_growing_stacks_and_other_threads() {
    let work = Work::new();
    Go::INSTALLED.build(&work, "habits", "", "");
    let options = format!("{EVERYTHING} --kernel off --only 'main.*'");
    behaves(&work, &options, HABITS[0]);
    let calls = work.calls();
    assert_eq!((calls.parents("main.inner"), calls.parents("main.outer")), (vec!["main.outer"], vec!["main.allocate"]));
    behaves(&work, &options, HABITS[3]);
    let calls = work.calls();
    assert_eq!(
        (calls.parents("main.dereference"), calls.parents("main.passOn")),
        (vec!["main.passOn"], vec!["main.survive"])
    );
    let ends = |name| calls.distinct(name, "end").concat();
    assert!(
        ends("main.passOn").contains("unwound")
            && !ends("main.passOn").contains("return")
            && !ends("main.survive").contains("unwound")
    );
    behaves(&work, &options, HABITS[1]);
    // In each of the four goroutines, every call but the outermost is the only child of another.
    let calls = work.calls();
    let ids = |field: &str| BTreeSet::from_iter(calls.of("main.sumTo").iter().filter_map(|call| call[field].as_u64()));
    assert_eq!(ids("parent").intersection(&ids("id")).count(), 4 * 4999);
}

#[test]
fn programs_with_cgo_and_position_independent_ones_are_traced() {
    let work = Work::new();
    // lld leaves the pointers in the data to the loader.
    let with_lld = r#"-buildmode=pie -ldflags='-extldflags "-fuse-ld=lld -B/usr/lib/llvm-19/bin"'"#;
    for flags in ["", "-buildmode=pie -ldflags='-s -w'", with_lld] {
        Go::INSTALLED.build(&work, "callbacks", "CGO_ENABLED=1", flags);
        assert_eq!(work.ok("GOGC=1 slowcall record --budget off -- ./callbacks"), "1980000\n");
        assert_eq!(work.report().count("main.sumTo"), 40_000, "{flags}");
    }
    Go::INSTALLED.build(&work, "habits", "", "-buildmode=pie");
    behaves(&work, "--budget off", HABITS[0]);
    survives_recorders(&work, 4);
}

#[test]
fn a_hundred_thousand_goroutines_are_counted_in_bounded_memory() {
    let work = Work::new();
    Go::INSTALLED.build(&work, "habits", "", "");
    behaves(&work, "--only main.await", ("crowd", "", &[("await", 100_000)]));
    assert!(int(&work.report().row("main.await")["timed_calls"]) > 50_000);
}

#[test]
fn a_program_in_fips_mode_passes_its_own_check() {
    let (work, Some(go)) = (Work::new(), Go::version(go::NEWEST)) else { return };
    go.build(&work, "shop", "", "");
    // Without a port, the service panics in `main`.
    let said = text(&work.run("GODEBUG=fips140=on slowcall record --budget off -- ./shop").stderr);
    assert!(said.contains("index out of range") && work.report().count("main.main") == 1, "{said}");
}

#[test]
fn an_unknown_version_is_only_sampled_and_a_custom_probe_is_refused() {
    let work = Work::alone();
    Go::INSTALLED.build(&work, "habits", "", "-ldflags='-s -w'");
    work.refuses("slowcall record --capture 'main.outer(arg0)' -- ./habits nap", 1, &["written in Go"]);
    work.ok(r"perl -0777 -pi -e 's/(Go buildinf:.{19}go1\.)\d\d/${1}99/s' habits");
    let mut program = work.serve("./habits churn");
    let original = code(program.pid());
    let said = work.ok(&format!("slowcall record -p {} --duration 1s 2>&1", program.pid()));
    assert!(said.contains("a version of Go outside") && said.contains("only sampled"), "{said}");
    assert!(work.ok("slowcall report --samples").contains("main.churn"));
    assert_eq!((code(program.pid()), program.finish()), (original, (0, "0".into())));
}

#[test]
#[ignore = "needs root"]
fn a_service_is_explained_by_its_goroutines_in_a_flight_recorder_too() {
    let work = Work::alone();
    let service = Framework::NetHttp.start(&work);
    let faults = Framework::NetHttp.incidents().iter().filter_map(|&incident| service.grade(&work, "", incident).err());
    assert_eq!(Vec::from_iter(faults).join("\n"), "");
    service.grade(&work, "--when 'request > 200ms'", Framework::NetHttp.incidents()[1]).unwrap();
}

#[test]
fn every_request_is_counted_once_with_its_verb_and_its_traceparent() {
    let work = Work::new();
    Go::INSTALLED.build(&work, "shop", "", "");
    let service = Service::start(&work, "./shop PORT");
    let mut recorder = work.attach(service.pid(), "--skip 'net/http.*'");
    let mut client = service.connect();
    (0..2000).for_each(|_| _ = client.get(""));
    let ids = format!("{}-{}", chain::TRACE_ID, chain::PARENT_ID);
    work.ok(&format!("curl -sf --noproxy '*' -H 'traceparent: 00-{ids}-01' http://127.0.0.1:{}/timer", service.port));
    // A reply can reach the client before its own record is written.
    std::thread::sleep(std::time::Duration::from_millis(200));
    recorder.interrupt();
    assert_eq!(work.labels(), "GET=2001");
    assert_eq!(Vec::from_iter(work.traceparents().into_iter().flatten()), [ids]);
}

#[test]
fn a_damaged_table_gives_fewer_names_or_a_refusal() {
    let (work, mut random) = (Work::new(), fastrand::Rng::with_seed(1));
    Go::INSTALLED.build(&work, "habits", "", "-ldflags='-s -w'");
    let (path, whole) = (work.path("habits"), std::fs::read(work.path("habits")).unwrap());
    let (_, table) = ElfFile::open(&path).unwrap().read_section(".gopclntab").unwrap();
    let start = whole.windows(64).position(|bytes| bytes == &table[..64]).unwrap();
    let named = (0..40).map(|round| {
        work.write("habits", &whole);
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        // The first is whole. Of the others, some have a damaged header.
        for _ in 0..round * round {
            let within = if round % 8 == 1 { 72 } else { table.len() };
            file.write_all_at(&[random.choice([0, 0xff, 0x80, 1]).unwrap()], (start + random.usize(8..within)) as u64)
                .unwrap();
        }
        drop(planner::go::plan(&ElfFile::open(&path).unwrap(), u64::MAX));
        let Some(table) = GoTable::read(ElfFile::open(&path).unwrap()) else { return 0 };
        let functions = (0..table.function_count()).filter_map(|index| table.function(index));
        let lines = functions.map(|it| (it.wrapped().is_some(), it.lines_at(it.range.start + 20)).1);
        lines.filter(|lines| lines.last().is_some_and(|line| line.file.is_some())).count()
    });
    assert!(Vec::from_iter(named)[0] > 1500);
}
