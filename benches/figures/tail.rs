//! What the clients of a server feel when slowcall attaches with its defaults, and whether `report` says so.

use serde_json::Value;

use crate::median;
use crate::support::{self, Running, Work, eventually, free_port, source};

const TURNS: usize = 11;

/// Each turn runs `load` untraced, and then twice traced, of which the second counts. Returns the pairs.
fn turns<T>(work: &Work, server: &Running, options: &str, load: impl Fn() -> T) -> Vec<[T; 2]> {
    let turn = |_| {
        let plain = load();
        work.ok("rm -rf slowcall.data");
        let mut recorder = work.attach(server.pid(), options);
        let traced = [load(), load()];
        recorder.interrupt();
        let [_, traced] = traced;
        [plain, traced]
    };
    (0..TURNS).map(turn).collect()
}

pub fn redis() {
    let (work, port) = (Work::alone(), free_port());
    work.ok(&format!("gcc -O2 '{}' -o client", source("benches/peers/client.c").display()));
    let (server, _) = work.redis(port, "");
    let load = || serde_json::from_str::<Value>(&work.ok(&format!("./client {port} 20000"))).unwrap();
    for (name, options) in [("recording", ""), ("flight recorder", "--when 'request > 1s'")] {
        let pairs = turns(&work, &server, options, load);
        for key in ["p50_us", "p99_us", "p999_us"] {
            let figure = |side: &Value| side[key].as_f64().unwrap();
            let ratio = median(pairs.iter().map(|[plain, traced]| figure(traced) / figure(plain)));
            println!(
                "  {name}, {key}: {ratio:.2} times the {:.0} untraced",
                median(pairs.iter().map(|pair| figure(&pair[0])))
            );
        }
    }
}

pub fn postgresql() {
    let (work, port, (bin, user)) = (Work::alone(), free_port(), support::postgresql());
    work.ok(&format!("{user} {bin}/initdb --no-sync -A trust -U test data"));
    let server = work.start(&format!("{user} {bin}/postgres -D data -p {port} -h 127.0.0.1 -k '' -c fsync=off 2>log"));
    let pgbench = format!("{bin}/pgbench -h 127.0.0.1 -p {port} -U test");
    eventually("the server answers", || work.run(&format!("{pgbench} -i -s 4 postgres")).status.success());
    for (name, flag) in [("pooled connections", "-M prepared"), ("a connection for each transaction", "-C")] {
        let line = format!("{pgbench} -n -S -c 4 -T 2 {flag} postgres | sed -n 's/^tps = \\([0-9.]*\\).*/\\1/p'");
        // The last two leave out the functions' probes, and then the kernel's events and the requests too.
        for options in ["", "--only main --budget 2%", "--only main --budget 2% --kernel off"] {
            let pairs = turns(&work, &server, options, || work.ok(&line).trim().parse::<f64>().unwrap());
            let ratio = median(pairs.iter().map(|[plain, traced]| traced / plain));
            println!("  {name}, with '{options}': {ratio:.2} of the untraced rate");
        }
    }
}

/// Compares the stated overhead with the share of a job's time that tracing adds. The job's last line has the seconds that it took.
fn compare_stated(name: &str, job: &str) {
    let work = Work::alone();
    let seconds = |prefix: &str| work.ok(&format!("{prefix} {job} | tail -1")).trim().parse::<f64>().unwrap();
    let turn = |_| {
        let (plain, traced) = (seconds(""), seconds("slowcall record --"));
        [work.report().0["overhead"].as_f64().unwrap(), 1.0 - plain / traced]
    };
    let turns = Vec::from_iter((0..TURNS).map(turn));
    let [stated, measured] = [0, 1].map(|side| 100.0 * median(turns.iter().map(|turn| turn[side])));
    println!("  {name}: {stated:.1}% stated, and {measured:.1}% measured");
}

pub fn stated() {
    let perl = "$script = shift; $began = time; do $script; print time - $began";
    compare_stated(
        "perl",
        &format!("perl -MTime::HiRes=time -e '{perl}' '{}'", source("tests/workloads/words.pl").display()),
    );
    compare_stated(
        "a shell script",
        "bash -c 'TIMEFORMAT=%R; time for n in {1..2000}; do /bin/true; done' 2>&1 | grep -v slowcall",
    );
}
