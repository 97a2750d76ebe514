//! The CPU time that a loaded server spends on a request, traced with the defaults and untraced. The
//! two share one CPU at the same time, because a machine's speed drifts by more than the difference.

use nix::sys::signal::Signal;
use slowcall_format::Recording;
use slowcall_recorder::process::Process;
use slowcall_recorder::sys::procfs;

use crate::median;
use crate::support::{self, Running, Work, eventually, free_port};

const TURNS: usize = 11;
const WARM_UP: usize = 3;

struct Server {
    work: Work,
    port: u16,
    running: Running,
    is_traced: bool,
}

impl Server {
    /// `tracer` is the command that records the server, if it is traced.
    fn start(tracer: Option<&str>, prepare: impl Fn(&Work, u16) -> String, ping: impl Fn(u16) -> String) -> Self {
        let (work, port) = (Work::new(), free_port());
        let running = work.start(&format!(
            "{} {} >log 2>&1",
            tracer.map_or(String::new(), |record| format!("{record} --")),
            prepare(&work, port)
        ));
        eventually("the server answers", || work.run(&ping(port)).status.success());
        Self { work, port, running, is_traced: tracer.is_some() }
    }

    /// Of the server's living processes, in nanoseconds. The recorder's is left out.
    fn cpu_time(&self) -> f64 {
        let processes =
            procfs::descendants(self.running.pid()).into_iter().chain((!self.is_traced).then(|| self.running.pid()));
        processes.filter_map(|pid| Process::open(pid).ok()?.cpu_time()).map(|time| time.0 as f64).sum()
    }
}

/// `turn` loads a server, and returns its CPU time for one request.
fn compare(mut servers: [Server; 2], turn: impl Fn(&Server) -> f64 + Sync) {
    let pair = |_| {
        std::thread::scope(|scope| {
            servers.each_ref().map(|server| scope.spawn(|| turn(server))).map(|load| load.join().unwrap())
        })
    };
    let recorder_time = || Process::open(servers[1].running.pid()).unwrap().cpu_time().unwrap().0 as f64;
    let before = recorder_time();
    let mut all: Vec<[f64; 2]> = (0..WARM_UP + TURNS).map(pair).collect();
    let (recorder_time, [of_plain, of_traced]) =
        (recorder_time() - before, [0, 1].map(|side| all.iter().map(|pair| pair[side]).sum::<f64>()));
    let pairs = all.split_off(WARM_UP);
    let mut ratios: Vec<f64> = pairs.iter().map(|[plain, traced]| traced / plain).collect();
    ratios.sort_by(f64::total_cmp);
    let plain = median(pairs.iter().map(|[plain, _]| plain / 1e3));
    println!(
        "  {:.3} times the {plain:.1} µs of the baseline (quartiles {:.3} and {:.3})",
        ratios[TURNS / 2],
        ratios[TURNS / 4],
        ratios[3 * TURNS / 4]
    );
    for server in &mut servers {
        server.running.signal(Signal::SIGINT);
        server.running.finish();
    }
    let report = servers[1].work.report();
    assert!(report.rows().len() > 100, "the server was not traced");
    let live = report.rows().iter().filter(|row| row["retired"] == false).count();
    let summary = Recording::open(&servers[1].work.path("slowcall.data")).unwrap().summary;
    let measured = 1.0 - of_plain / of_traced + recorder_time / summary.cpu_ns.max(summary.elapsed_ns).0 as f64;
    println!(
        "  {live} of {} called functions still traced; with the recorder, {:.1}% stated and {:.1}% measured",
        report.rows().len(),
        100.0 * summary.overhead(),
        100.0 * measured
    );
}

pub fn redis() {
    redis_traced_by([None, Some("slowcall record")]);
}

pub fn redis_without_root() {
    redis_traced_by([None, Some(&format!("{} slowcall record", support::AS_NOBODY))]);
}

/// Without BPF and perf events, little but the following of requests is left for `--kernel off` to turn off.
pub fn requests() {
    let work = Work::new();
    let record = format!("{} slowcall record", work.workload("no_perf").path("no_perf").display());
    redis_traced_by([Some(&format!("{record} --kernel off")), Some(&record)]);
}

fn redis_traced_by(tracers: [Option<&str>; 2]) {
    for clients in [50, 1] {
        println!(" clients: {clients}");
        let requests = if clients == 1 { 10_000 } else { 40_000 };
        let command = |_: &Work, port| format!("taskset -c 0 redis-server --bind 127.0.0.1 --port {port} --save ''");
        let ping = |port| format!("redis-cli -h 127.0.0.1 -p {port} ping");
        compare(tracers.map(|tracer| Server::start(tracer, command, ping)), |server| {
            let (before, port) = (server.cpu_time(), server.port);
            server.work.ok(&format!(
                "taskset -c 1 redis-benchmark -h 127.0.0.1 -p {port} -q -c {clients} -n {requests} -t set,get"
            ));
            (server.cpu_time() - before) / f64::from(2 * requests)
        });
    }
}

pub fn postgresql() {
    const TRANSACTIONS: u32 = 4 * 1500;
    let (bin, user) = support::postgresql();
    let command = |work: &Work, port| {
        work.ok(&format!("{user} {bin}/initdb --no-sync -A trust -U test data"));
        format!(
            "taskset -c 0 {user} {bin}/postgres -D data -p {port} -h 127.0.0.1 -k '' -c fsync=off -c autovacuum=off"
        )
    };
    let pgbench = |port| format!("taskset -c 1 {bin}/pgbench -h 127.0.0.1 -p {port} -U test");
    let servers = [None, Some("slowcall record")]
        .map(|tracer| Server::start(tracer, command, |port| format!("{} -i -s 4 postgres", pgbench(port))));
    compare(servers, |server| {
        let before = server.cpu_time() + reaped_time(server);
        let processes = procfs::descendants(server.running.pid()).len();
        server.work.ok(&format!("{} -c 4 -t {} postgres", pgbench(server.port), TRANSACTIONS / 4));
        eventually("the backends have gone", || procfs::descendants(server.running.pid()).len() <= processes);
        (server.cpu_time() + reaped_time(server) - before) / f64::from(TRANSACTIONS)
    });
}

/// Of the backends that have ended, in nanoseconds.
fn reaped_time(server: &Server) -> f64 {
    let postmaster = server.work.read("data/postmaster.pid").lines().next().unwrap().to_owned();
    let stat = procfs::text(format!("/proc/{postmaster}/stat")).unwrap();
    stat.split(' ').skip(15).take(2).map(|ticks| ticks.parse::<f64>().unwrap() * 1e7).sum()
}
