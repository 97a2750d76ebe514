//! What the clients of a server feel when slowcall attaches with its defaults, and whether `report` says so.

use serde_json::Value;
use slowcall_format::Recording;
use slowcall_recorder::process::Process;

use crate::median;
use crate::support::{self, Running, Work, eventually, free_port, source};

const TURNS: usize = 11;

/// Each turn runs `load` untraced, and then twice traced, of which the second counts. Returns the pairs.
pub fn turns<T>(work: &Work, pid: u32, options: &str, load: impl Fn() -> T) -> Vec<[T; 2]> {
    let turn = |_| {
        let plain = load();
        work.ok("rm -rf slowcall.data");
        let mut recorder = work.attach(pid, options);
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
        let pairs = turns(&work, server.pid(), options, load);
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
            let pairs = turns(&work, server.pid(), options, || work.ok(&line).trim().parse::<f64>().unwrap());
            let ratio = median(pairs.iter().map(|[plain, traced]| traced / plain));
            println!("  {name}, with '{options}': {ratio:.2} of the untraced rate");
        }
    }
}

/// Compares the stated overhead with the CPU time that a fixed job takes, the recorder's included. The program says "ready",
/// does the job for each line of input, and then says "done". It is on one CPU with an untraced twin that works at the same
/// time, since a machine's speed drifts.
fn compare_stated(name: &str, command: &str) {
    let work = Work::alone();
    let mut twins = [(); 2].map(|()| work.serve(&format!("taskset -c 0 {command}")));
    let mut recorder = work.attach(twins[1].pid(), "");
    let cpu = |running: &Running| {
        let reaped = work.ok(&format!("awk '{{ print $16 + $17 }}' /proc/{}/stat", running.pid()));
        Process::open(running.pid()).unwrap().cpu_time().unwrap().0 as f64 + 1e7 * reaped.trim().parse::<f64>().unwrap()
    };
    let before = [&twins[0], &twins[1], &recorder].map(cpu);
    twins.iter_mut().for_each(|twin| twin.send_line(""));
    twins.iter_mut().for_each(|twin| assert_eq!(twin.line(), "done"));
    let after = [&twins[0], &twins[1], &recorder].map(cpu);
    let [plain, traced, own] = [0, 1, 2].map(|index| after[index] - before[index]);
    recorder.interrupt();
    let summary = Recording::open(&work.path("slowcall.data")).unwrap().summary;
    let measured = 1.0 - plain / traced + own / summary.cpu_ns.max(summary.elapsed_ns).0 as f64;
    println!("  {name}: {:.1}% stated, and {:.1}% measured", 100.0 * summary.overhead(), 100.0 * measured);
}

pub fn stated() {
    let words = source("tests/workloads/words.pl");
    let perl = r#"$script = shift; $| = 1; print "ready\n"; while (<STDIN>) { select(STDERR); do $script for 1 .. 12; select(STDOUT); print "done\n" }"#;
    compare_stated("perl", &format!("perl -e '{perl}' '{}' 2>/dev/null", words.display()));
    let script = "echo ready; while read -r _; do for n in $(seq 12000); do /bin/true; done; echo done; done";
    compare_stated("a shell script", &format!("bash -c '{script}'"));
}
