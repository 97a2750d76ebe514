//! What tracing costs a Go program, beside Go's execution tracer and bpftrace, and two long checks that it does no harm. They need root.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::median;
use crate::support::go::{self, Go};
use crate::support::services::Service;
use crate::support::{Work, code, conda_package, debian_packages, eventually, free_port};

const LIBRARY: [&str; 8] = ["sync", "context", "reflect", "time", "os/signal", "encoding/json", "net/http", "runtime"];
const SOAK_ROUNDS: u32 = 1000;

fn newest() -> Go {
    Go::version(go::NEWEST).expect("this needs micromamba")
}

/// One client's requests in a second, and its p99.9 in microseconds.
fn load(service: &Service) -> [f64; 2] {
    let (mut client, began) = (service.connect(), Instant::now());
    let mut times =
        Vec::from_iter(std::iter::from_fn(|| (began.elapsed() < Duration::from_secs(1)).then(|| client.get(""))));
    times.sort_unstable();
    [times.len() as f64, times[times.len() * 999 / 1000].as_secs_f64() * 1e6]
}

pub fn cost() {
    let (work, go) = (Work::alone(), newest());
    ["habits", "shop"].into_iter().for_each(|name| go.build(&work, name, "", ""));
    let best = |prefix: &str| {
        let runs = (0..3).map(|_| {
            work.ok(&format!("{prefix} ./habits time")).lines().find_map(|line| line.parse::<f64>().ok()).unwrap()
        });
        runs.fold(f64::MAX, f64::min) / 1e4
    };
    let (plain, cycle) = (best(""), work.ok("./habits cycle").trim().parse::<f64>().unwrap() / 1e6);
    for timing in ["exact", "light"] {
        let added = best(&format!("slowcall record --budget off --timing {timing} --")) - plain;
        println!("  {timing}: {:.0} cycles a call", added / cycle);
    }
    // A uretprobe would crash the program, so bpftrace can only count.
    let counting =
        work.ok("bpftrace -e 'uprobe:./habits:main.inner /pid == cpid/ { @calls = count(); }' -c './habits few'");
    let counting = counting.lines().find_map(|line| line.parse::<f64>().ok()).unwrap() / 1e4;
    println!("  bpftrace, counting: {:.0} cycles a call", (counting - plain) / cycle);

    let [untraced, ours, with_tracer, with_bpftrace] =
        ["", "", "env TRACE=trace.out", ""].map(|prefix| Service::start(&work, &format!("{prefix} ./shop PORT")));
    let program = format!("uprobe:./shop:main.handle /pid == {}/ {{ @calls = count(); }}", with_bpftrace.pid());
    let mut turns: [Vec<[f64; 2]>; 3] = Default::default();
    for _ in 0..7 {
        let plain = load(&untraced);
        let ratios =
            |service| (load(service), load(service)).1.into_iter().zip(plain).map(|(traced, plain)| traced / plain);
        let mut add = |tool: usize, service| turns[tool].push(Vec::from_iter(ratios(service)).try_into().unwrap());
        let mut recorder = work.attach(ours.pid(), "");
        add(0, &ours);
        recorder.interrupt();
        add(1, &with_tracer);
        let mut bpftrace = work.start(&format!("bpftrace -p {} -e '{program}'", with_bpftrace.pid()));
        assert!(bpftrace.line().starts_with("Attach"));
        add(2, &with_bpftrace);
    }
    for (tool, turns) in ["slowcall", "Go's execution tracer", "bpftrace, on one function"].iter().zip(turns) {
        let [rate, tail] = [0, 1].map(|index| median(turns.iter().map(|turn| turn[index])));
        println!("  {tool}: {rate:.2} times the untraced rate, and {tail:.2} times the p99.9");
    }
}

/// The tests of Go's own library, with every function traced.
pub fn library() {
    let (work, go) = (Work::alone(), newest().command(""));
    for package in LIBRARY {
        let results = |exec: &str| {
            let output = work.run(&format!(
                "{go} test -short -count=1 -v {exec} {package} | grep -Eo -- '--- (PASS|FAIL): \\S+' | sort"
            ));
            Vec::from_iter(crate::support::text(&output.stdout).lines().map(String::from))
        };
        let recorder = format!(
            "{} record --budget off --no-children -o {} --",
            work.path("slowcall").display(),
            work.path("out").display()
        );
        let (plain, traced) = (results(""), results(&format!("-exec '{recorder}'")));
        let different = Vec::from_iter(plain.iter().filter(|result| traced.binary_search(result).is_err()));
        println!(
            "  {package}: {} of {} results are the same; not {different:?}",
            plain.len() - different.len(),
            plain.len()
        );
    }
}

/// Recorders come and go on etcd, and on traefik in front of it. A client stores values through both, and checks each reply.
pub fn soak() {
    let programs = [
        debian_packages("bookworm", &["etcd-server"]).join("usr/bin/etcd"),
        conda_package("traefik").unwrap().join("bin/traefik"),
    ];
    let [etcd, traefik] = programs.map(|path| path.display().to_string());
    let (work, [back, peer, front], is_over) = (Work::new(), [(); 3].map(|()| free_port()), AtomicBool::new(false));
    let (url, peer) = (format!("http://127.0.0.1:{back}"), format!("http://127.0.0.1:{peer}"));
    let routes = format!(
        "http:\n routers: {{all: {{rule: 'PathPrefix(`/`)', service: etcd}}}}\n services: {{etcd: {{loadBalancer: {{servers: [url: '{url}']}}}}}}"
    );
    work.write("routes.yml", routes);
    let mut servers = [
        format!("{etcd} --unsafe-no-fsync --listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer}"),
        format!("{traefik} --global.checkNewVersion=false --entrypoints.web.address=127.0.0.1:{front} --providers.file.filename=routes.yml"),
    ]
    .map(|command| work.start(&format!("env GOGC=1 {command} >>log 2>&1")));
    let post = |path: &str, body: String| {
        crate::support::text(
            &work.run(&format!("curl -s --noproxy '*' -m 60 -d '{body}' http://127.0.0.1:{front}/v3/kv/{path}")).stdout,
        )
    };
    // Any eight digits are valid base64.
    let is_stored = |value: u32| {
        post("put", format!(r#"{{"key":"a2V5","value":"{value:08}"}}"#)).contains("revision")
            && post("range", r#"{"key":"a2V5"}"#.into()).contains(&format!(r#""value":"{value:08}""#))
    };
    eventually("both answer", || is_stored(0));
    let (pids, began) = (servers.each_ref().map(|server| server.pid()), Instant::now());
    // The finisher stays in the vDSO's spare bytes until its thread's wait ends, and etcd has waits of minutes.
    let own_code = |pid| Vec::from_iter(code(pid).into_iter().filter(|(mapping, _)| !mapping.ends_with("[vdso]")));
    let originals = pids.map(own_code);
    let rounds = |pid: u32| {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 1..=SOAK_ROUNDS {
            let options = random
                .choice(["", "--kernel off", "--kernel off --timing light", "--kernel off --when 'main.* > 1s'"])
                .unwrap();
            let mut recorder = work.start(&format!("slowcall record -p {pid} -o out-{pid} {options} 2>&1"));
            let is_early = random.u8(..4) == 0;
            while !is_early && !recorder.line().starts_with("slowcall: tracing") {
                assert!(recorder.is_running(), "round {round} could not attach with {options}");
            }
            std::thread::sleep(Duration::from_millis(random.u64(..200)));
            recorder.signal(if is_early || random.u8(..3) == 0 { Signal::SIGKILL } else { Signal::SIGINT });
            recorder.finish();
            work.ok(&format!("rm -rf out-{pid}*"));
            if round % 50 == 0 {
                println!("  process {pid}: {round} rounds in {} s", began.elapsed().as_secs());
            }
        }
    };
    let [replies, wrong] = std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            let results = (1..).take_while(|_| !is_over.load(Relaxed)).map(is_stored);
            results
                .inspect(|&is_right| {
                    if !is_right {
                        println!("  a wrong reply")
                    }
                })
                .fold([0, 0], |[all, wrong], is_right| [all + 2, wrong + u32::from(!is_right)])
        });
        let ended = pids.map(|pid| scope.spawn(move || rounds(pid))).map(|rounds| rounds.join());
        is_over.store(true, Relaxed);
        assert!(ended.iter().all(Result::is_ok), "{}", work.ok("tail -40 log"));
        client.join().unwrap()
    });
    println!("  {wrong} of {replies} replies wrong");
    pids.iter().for_each(|pid| _ = work.ok(&format!("slowcall detach {pid}")));
    assert!(wrong == 0 && servers.iter_mut().all(|server| server.is_running()));
    assert_eq!(pids.map(own_code), originals);
}
