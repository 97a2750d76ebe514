//! Grades the first answer of `explain`, with default options and as root: on the incidents in `benches/incidents`, and on
//! healthy runs of real servers.
//!
//! An incident is a program that prints its own slowest latency. Lines in its header say what the answer must hold:
//!
//! | Line | Means |
//! |---|---|
//! | `says`, `shows` | a regular expression that must match the first stall's JSON, or its text, in any case |
//! | `spread` | no one call has the delay. Otherwise the stall must have a third of the slowest latency |
//! | `neighbour` | `PROGRAM neighbour` runs beside it, untraced |
//! | `cgroup` | it is given a new cgroup with this controller |

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::services::Framework;
use crate::support::{self, Work, eventually, free_port, int, list, source};

/// A new cgroup below this process's own, so that its limits still hold.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new(controller: &str) -> Self {
        let own = std::fs::read_to_string("/proc/self/cgroup").unwrap();
        let path_for =
            |name: &str| own.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(name)?.strip_prefix(':'));
        let in_version_1 = path_for(controller).map(|path| format!("{controller}{path}"));
        let parent = in_version_1.or_else(|| path_for("").map(Into::into)).unwrap();
        let group = PathBuf::from(format!("/sys/fs/cgroup/{parent}/slowcall-score-{}", std::process::id()));
        std::fs::create_dir(&group).unwrap();
        Self(group)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        eventually("the cgroup is empty", || std::fs::remove_dir(&self.0).is_ok());
    }
}

/// The verdict on an incident: None if it didn't happen on this machine, and otherwise what the answer lacks, if anything.
fn grade(program: &Path) -> Option<Result<(), String>> {
    let (work, code) = (Work::alone(), std::fs::read_to_string(program).unwrap());
    let header = |key: &str| Vec::from_iter(code.lines().filter_map(|line| line.strip_prefix(&format!("// {key}: "))));
    // An answer has the names of the program and of its source, so those must not give it away.
    let (compiler, copy) =
        if program.extension() == Some("c".as_ref()) { ("gcc", "service.c") } else { ("g++", "service.cc") };
    work.write(copy, &code);
    work.ok(&format!(
        "{compiler} -O2 -g -pthread -I '{}' {copy} -o service {}",
        source("benches/incidents").display(),
        header("flags").join(" ")
    ));
    let cgroup = header("cgroup").first().map(|controller| Cgroup::new(controller));
    let argument = cgroup.as_ref().map(|cgroup| cgroup.0.display().to_string()).unwrap_or_default();
    let neighbour = header("neighbour").first().map(|_| work.start(&format!("./service neighbour {argument}")));
    let own: Value = serde_json::from_str(&work.ok(&format!("slowcall record -- ./service {argument}"))).unwrap();
    drop(neighbour);
    let slowest =
        Some(int(&own["slowest_ns"])).filter(|&slowest| slowest > (20 * int(&own["typical_ns"])).max(5_000_000))?;

    let (mut stall, text) = (work.json("explain")["stalls"][0].clone(), work.ok("slowcall explain"));
    let Some(duration) = stall["duration_ns"].as_i64() else { return Some(Err("no stall".into())) };
    stall["causes"] = list(&stall["causes"]).iter().filter(|part| int(&part["ns"]) >= duration / 50).cloned().collect();
    work.write("says", stall.to_string());
    work.write("shows", &text);
    let lacks = |file: &'static str| {
        header(file).into_iter().find(|pattern| {
            work.write("pattern", pattern);
            !work.run(&format!("grep -Piqf pattern {file}")).status.success()
        })
    };
    let answer = text.lines().next().unwrap_or_default();
    Some(match lacks("says").or_else(|| lacks("shows")) {
        _ if duration < slowest / 3 && header("spread").is_empty() => Err(format!("is not the slow request: {answer}")),
        Some(pattern) => Err(format!("lacks {pattern}: {answer}")),
        None => Ok(()),
    })
}

/// Records a server under `load`, which prints each latency that its client saw, in seconds.
fn is_quiet(work: &Work, server: &str, load: &str) -> bool {
    let server = work.start(&format!("{server} >log 2>&1"));
    eventually("the server answers", || work.run(load).status.success());
    let mut recorder = work.attach(server.pid(), "");
    let slowest = work.ok(load).lines().map(|seconds| seconds.parse::<f64>().unwrap()).fold(0.0, f64::max);
    recorder.signal(nix::sys::signal::SIGINT);
    assert!(recorder.finish().0 == 0 && int(&work.json("report")["requests"][0]["calls"]) >= 500);
    !has_false_alarm(work, slowest)
}

/// Whether a stall is far longer than the slowest request that a client saw, which took so many seconds.
fn has_false_alarm(work: &Work, slowest: f64) -> bool {
    list(&work.json("explain")["stalls"])
        .iter()
        .any(|stall| int(&stall["duration_ns"]) as f64 / 1e9 > 1.5 * slowest + 0.002)
}

fn healthy(name: &str) -> bool {
    let (work, port) = (Work::alone(), free_port());
    let curl = format!(
        "curl -sf --noproxy '*' --rate 1000/s -w '%{{stderr}}%{{time_total}}\\n' 'http://127.0.0.1:{port}/[1-2000]' 2>&1 >/dev/null"
    );
    let (server, load) = match name {
        "redis" => (
            format!("redis-server --bind 127.0.0.1 --port {port} --save ''"),
            format!(
                "redis-cli -p {port} ping >&2 && redis-benchmark -h 127.0.0.1 -p {port} --csv -n 100000 -t set,get | awk -F'\"' 'NR > 1 {{ print $16 / 1000 }}' | grep ."
            ),
        ),
        "nginx" => {
            let folders = String::from_iter(
                ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path .;")),
            );
            let site = format!("server {{ listen 127.0.0.1:{port}; return 200 ok; }}");
            work.write(
                "nginx.conf",
                format!("daemon off; pid pid; events {{}} http {{ access_log access; {folders} {site} }}"),
            );
            ("nginx -p $PWD -e errors -c nginx.conf".into(), curl)
        }
        "node" => (
            format!(
                "node -e \"require('http').createServer((_, reply) => reply.end('ok')).listen({port}, '127.0.0.1')\""
            ),
            curl,
        ),
        _ => {
            let (bin, user) = support::postgresql();
            work.ok(&format!("{user} {bin}/initdb --no-sync -A trust -U test data"));
            let pgbench = format!("{bin}/pgbench -h 127.0.0.1 -p {port} -U test");
            (
                format!("{user} {bin}/postgres -D data -p {port} -h 127.0.0.1 -k '' -c fsync=off"),
                format!(
                    "if [ ! -e filled ]; then {pgbench} -i postgres && touch filled; else {pgbench} -n -c 4 -R 300 -T 3 -l postgres >&2 && awk '{{ print $3 / 1e6 }}' pgbench_log.*; fi"
                ),
            )
        }
    };
    is_quiet(&work, &server, &load)
}

pub fn run() {
    assert!(support::is_root(), "the incidents need root");
    for set in ["tuned", "retold"] {
        let mut programs = Vec::from_iter(
            source("benches/incidents").join(set).read_dir().unwrap().map(|entry| entry.unwrap().path()),
        );
        programs.sort();
        let verdicts = Vec::from_iter(programs.iter().filter_map(|program| {
            let (name, verdict) = (program.file_stem().unwrap().display(), grade(program));
            match &verdict {
                None => println!("  {name} did not happen on this machine"),
                Some(Err(fault)) => println!("  {name} {fault}"),
                Some(Ok(())) => {}
            }
            verdict
        }));
        println!("  {set}: {} of {} first answers are right", verdicts.iter().flatten().count(), verdicts.len());
    }
    let servers = ["redis", "nginx", "node", "postgresql"];
    let alarms = Vec::from_iter(servers.into_iter().filter(|name| !healthy(name)));
    println!("  healthy: {} false alarms on {} servers {}", alarms.len(), servers.len(), alarms.join(" "));
}

/// Each framework's incidents, and a healthy run of it.
pub fn frameworks() {
    assert!(support::is_root(), "the incidents need root");
    for framework in Framework::ALL {
        let work = Work::alone();
        let (service, incidents) = (framework.start(&work), framework.incidents());
        let slowest = service.record(&work, "", "").as_secs_f64();
        let verdict = if has_false_alarm(&work, slowest) { "a false alarm" } else { "no false alarm" };
        let faults = Vec::from_iter(incidents.iter().filter_map(|&incident| service.grade(&work, "", incident).err()));
        faults.iter().for_each(|fault| println!("  {fault}"));
        println!(
            "  {framework:?}: {} of {} first answers are right, and {verdict}",
            incidents.len() - faults.len(),
            incidents.len()
        );
    }
}
