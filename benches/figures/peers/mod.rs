//! slowcall beside XRay, uftrace, LTTng, bpftrace and perf, on the same work. It needs root. Each tracer takes turns with an
//! untraced run of the same length.

mod plot;
mod tools;

use serde_json::{Map, Value};
use slowcall_format::base::text::grouped;

use tools::{Program, Tool};

use crate::reading::peak;
use crate::support::{Work, free_port, source};
use crate::{milliseconds, timed};

/// Of `Perl_pp_sprintf` in a round of words.pl.
const PERL_CALLS: u64 = 20_000;
const COLUMNS: [&str; 17] = [
    "cycles a call",
    "over two TSC reads",
    "ns a call, 1 thread",
    "2 threads",
    "200 threads",
    "SQLite, times untraced",
    "perl",
    "Redis",
    "a client's p50",
    "p99",
    "p99.9",
    "start and stop, ms",
    "SQLite's calls, millions",
    "bytes a call",
    "reading, million calls a second",
    "MiB",
    "a table of the functions, ms",
];

/// The best of each figure, untraced and traced, and how many calls the last recording has.
struct Outcome {
    best: [Map<String, Value>; 2],
    calls: Option<u64>,
}

impl Outcome {
    fn of(work: &Work, tool: Tool, program: &Program, calls: Option<u64>) -> Option<Self> {
        let mut best = [Map::new(), Map::new()];
        // A small difference takes more turns to tell from a machine's drift.
        let turns = if tool.is_cheap() { 8 } else { 3 };
        for side in (0..2 * turns).map(|turn| turn % 2) {
            let printed = [Tool::Untraced, tool][side].run(work, program)?;
            for (key, value) in
                printed.lines().filter_map(|line| serde_json::from_str::<Map<_, _>>(line).ok()).flatten()
            {
                if best[side].get(&key).is_none_or(|known| value.as_f64() < known.as_f64()) {
                    best[side].insert(key, value);
                }
            }
        }
        assert_eq!(best[0].get("total"), best[1].get("total"), "{} changed the result", tool.name());
        let calls = tool.check(work, program, calls.unwrap_or_else(|| best[1]["calls"].as_u64().unwrap()));
        Some(Self { best, calls })
    }

    fn figures(&self, key: &str) -> [f64; 2] {
        self.best.each_ref().map(|side| side[key].as_f64().unwrap())
    }

    fn added(&self, key: &str) -> f64 {
        self.figures(key)[1] - self.figures(key)[0]
    }

    fn ratio(&self, key: &str) -> f64 {
        self.figures(key)[1] / self.figures(key)[0]
    }
}

/// In the order of [`COLUMNS`].
fn measure(work: &Work, tool: Tool) -> Vec<Option<f64>> {
    let program = |name, arguments: String, function| Program { name, arguments, function, driver: "true".into() };
    let (mut row, is_cheap) = (Vec::new(), tool.is_cheap());
    // The budget would retire the tiny function, and samples don't time it.
    let tiny = |name, arguments| {
        (!is_cheap).then(|| Outcome::of(work, tool, &program(name, arguments, "leaf"), None)).flatten()
    };
    let calls = if tool == Tool::Bpftrace { 50_000 } else { 2_000_000 };
    let cycles = tiny("calls", (calls / 10_000).to_string());
    row.push(cycles.as_ref().map(|it| it.added("call_cycles")));
    row.push(cycles.map(|it| it.added("call_cycles") - it.figures("floor_cycles")[1]));
    row.extend([1, 2, 200].map(|threads| tiny("threads", format!("{threads} {calls}")).map(|it| it.added("call_ns"))));

    let rounds = if is_cheap { 300 } else { 10 };
    let sqlite = program("sqlite", rounds.to_string(), "run");
    let whole = Outcome::of(work, tool, &sqlite, None).unwrap();
    let reading = whole.calls.zip(tool.reader(work, &sqlite)).map(|(calls, reader)| {
        let (bytes, mut memory): (f64, _) = (work.ok("du -sb trace | cut -f1").trim().parse().unwrap(), 0.0);
        let time = (0..2).map(|_| timed(|| memory = peak(work, &reader))).min().unwrap().as_secs_f64();
        let table =
            if tool == Tool::EveryCall { milliseconds(|| drop(work.ok("slowcall report trace"))) } else { 1e3 * time };
        let figures = [calls as f64 / 1e6, bytes / calls as f64, calls as f64 / 1e6 / time, memory].map(Some);
        [&figures[..], &[(tool != Tool::Lttng).then_some(table)]].concat()
    });
    row.push(Some(whole.ratio("round_ms")));

    let perl = program("perl", format!("words.pl {rounds}"), "Perl_pp_sprintf");
    row.push(Outcome::of(work, tool, &perl, Some(rounds * PERL_CALLS)).map(|it| it.ratio("round_ms")));
    let port = free_port();
    let redis = Program {
        driver: format!("'{}' {port}", source("benches/peers/load-redis").display()),
        ..program(
            "redis-server",
            format!("--bind 127.0.0.1 --port {port} --server_cpulist 0 --logfile log"),
            // uftrace can't patch `processCommand`.
            "processInputBuffer",
        )
    };
    let redis = (!matches!(tool, Tool::XRay | Tool::Lttng)).then(|| Outcome::of(work, tool, &redis, None)).flatten();
    row.extend(["request_us", "p50_us", "p99_us", "p999_us"].map(|key| redis.as_ref().map(|it| it.ratio(key))));
    row.push(Outcome::of(work, tool, &program("sqlite", "0".into(), "main"), None).map(|it| it.added("wall_ms")));
    row.extend(reading.unwrap_or(vec![None; 5]));
    row
}

fn shown(number: f64) -> String {
    match number {
        0.0..3.0 => format!("{number:.2}"),
        ..20.0 => format!("{number:.1}"),
        _ => grouped(number.round() as u64),
    }
}

pub fn run() {
    let work = Work::alone();
    let (root, built) = (source(""), source("target/peers"));
    // The kernel's probes go on copies, which nobody else runs.
    work.ok(&format!(
        "'{0}/benches/peers/build' && cp '{1}'/*-{{plain,xray,lttng}} /usr/bin/{{perl,redis-server}} '{0}/tests/workloads/words.pl' .",
        root.display(),
        built.display()
    ));
    work.ok(&format!("gcc -O2 '{}' -o client", source("benches/peers/client.c").display()));
    println!("| | {} |\n|{}", COLUMNS.join(" | "), "---|".repeat(1 + COLUMNS.len()));
    let rows = Tool::TRACERS.map(|tool| {
        let row = measure(&work, tool);
        println!(
            "| {} | {} |",
            tool.name(),
            Vec::from_iter(row.iter().map(|cell| cell.map(shown).unwrap_or_default())).join(" | ")
        );
        (tool.name(), Vec::from([0, 5, 13].map(|column| row[column].map(|number| (number, shown(number))))))
    });
    let plot = built.join("peers.svg");
    std::fs::write(&plot, plot::bars(&[0, 5, 13].map(|column| COLUMNS[column]), &rows)).unwrap();
    println!("The plot is {}", plot.display());
}
