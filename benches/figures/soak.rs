//! A thousand recorders come and go on a loaded Redis, half of them by SIGKILL at a random moment. Every reply is checked.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::support::{Work, code, free_port, kilobytes};

const ROUNDS: u32 = 1000;
const TIME: Duration = Duration::from_secs(30 * 60);
/// By then Redis has all its keys, and has had each page of its code copied.
const WARM_UP: u32 = 50;
/// Redis's allocator swings by about this much, in kilobytes. A page that each round left would be twice that.
const SLACK: i64 = 2048;
const OPTIONS: [&str; 6] = [
    "",
    "--kernel off",
    "--budget off --min-duration 0 --kernel off",
    "--when 'processCommand > p99.9' --keep 2",
    "--capture 'sdsnewlen(arg0:str, arg1) -> ret' --kernel off",
    "--buffers per-thread --clock monotonic --kernel off",
];

/// Sends commands whose replies it knows. Returns how many it checked, and how many were wrong.
fn client(port: u16, is_over: &AtomicBool) -> (u64, u64) {
    let mut stream = BufReader::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
    stream.get_ref().set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let (mut random, mut values, mut count, mut wrong) = (fastrand::Rng::with_seed(1), HashMap::new(), 0, 0);
    while !is_over.load(Relaxed) {
        count += 1;
        let (key, other, value) = (random.u32(..1000), random.u32(..1000), random.u64(..).to_string());
        let bulk = |text: &String| format!("${}\r\n{text}\r\n", text.len());
        let commands = format!(
            "SET k{key} {value}\r\nGET k{other}\r\nINCR count\r\nRPUSH list {key} {value}\r\nLINDEX list 1\r\nUNLINK list\r\n\
             EVAL \"return ARGV[1] + (pcall(error) and 0 or 1)\" 0 {key}\r\n"
        );
        values.insert(key, bulk(&value));
        let got = values.get(&other).map_or("$-1\r\n", String::as_str);
        let expected = format!("+OK\r\n{got}:{count}\r\n:2\r\n{}:1\r\n:{}\r\n", bulk(&value), key + 1);
        let mut replies = vec![0; expected.len()];
        stream
            .get_mut()
            .write_all(commands.as_bytes())
            .and_then(|()| stream.read_exact(&mut replies))
            .expect("Redis has stopped answering");
        wrong += u64::from(replies != expected.as_bytes());
    }
    (7 * count, wrong)
}

/// Resident and mapped kilobytes, mappings and descriptors.
fn sizes(pid: u32) -> [i64; 4] {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines().count();
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    [
        kilobytes(pid, "RssAnon") as i64 + kilobytes(pid, "RssShmem") as i64,
        kilobytes(pid, "VmSize") as i64,
        maps as i64,
        descriptors as i64,
    ]
}

pub fn run() {
    let (work, port, is_over) = (Work::new(), free_port(), AtomicBool::new(false));
    let (mut server, cli) = work.redis(port, "");
    let (pid, original, began) = (server.pid(), code(server.pid()), Instant::now());
    let (mut random, mut endings, mut before) = (fastrand::Rng::with_seed(1), BTreeMap::<_, u32>::new(), [0; 4]);
    let mut round = |round: u32| {
        let options = random.choice(OPTIONS).unwrap();
        let mut recorder = work.start(&format!("slowcall record -p {pid} -o out {options} 2>&1"));
        let ending = random
            .choice(["interrupted", "interrupted", "killed while tracing", "killed while attaching or detaching"])
            .unwrap();
        let is_early = ending.contains("attaching") && random.bool();
        while !is_early && !recorder.line().starts_with("slowcall: tracing") {
            assert!(
                began.elapsed() < 4 * TIME && recorder.is_running(),
                "round {round} could not attach with {options}"
            );
        }
        if round.is_multiple_of(10) {
            work.ok(&format!("{cli} bgsave"));
        }
        std::thread::sleep(Duration::from_millis(random.u64(..700)));
        if !is_early && ending != "killed while tracing" {
            recorder.signal(Signal::SIGINT);
            std::thread::sleep(Duration::from_micros(random.u64(..60_000)));
        }
        if ending != "interrupted" {
            recorder.signal(Signal::SIGKILL);
        }
        let status = recorder.finish().0;
        assert!(
            status == 0 || (status == 137 && ending != "interrupted"),
            "round {round}: status {status} with {options}"
        );
        *endings.entry(ending).or_default() += 1;
        // Otherwise the next recorder finds what was left.
        if ending != "interrupted" && random.bool() {
            work.ok(&format!("slowcall detach {pid}"));
        }
        work.ok("rm -rf out*");
    };
    let settled = || {
        work.ok(&format!("sleep 1; slowcall detach {pid}"));
        sizes(pid)
    };
    let ((replies, wrong), after) = std::thread::scope(|scope| {
        let client = scope.spawn(|| client(port, &is_over));
        let rounds = scope.spawn(|| {
            for number in
                (0..).take_while(|&number| (number < ROUNDS || began.elapsed() < TIME) && !client.is_finished())
            {
                before = if number == WARM_UP { settled() } else { before };
                round(number);
                if number % 100 == 99 {
                    println!("  {} rounds in {} s; {:?}", number + 1, began.elapsed().as_secs(), settled());
                }
            }
            (settled(), client)
        });
        while !rounds.is_finished() {
            std::thread::sleep(Duration::from_secs(1));
        }
        is_over.store(true, Relaxed);
        let (after, client) = rounds.join().unwrap();
        (client.join().unwrap(), after)
    });
    let crashes = work.read("redis.log").matches("crashed by signal").count()
        + work.read("redis.log").matches("terminated by signal").count();
    let [resident, mapped, mappings, descriptors] = std::array::from_fn(|index| after[index] - before[index]);
    println!("  {} minutes; recorders {endings:?}", began.elapsed().as_secs() / 60);
    println!("  {wrong} of {replies} replies wrong; {crashes} crashes");
    println!(
        "  growth after round {WARM_UP}: {resident} kB resident, {mapped} kB mapped, {mappings} mappings, {descriptors} descriptors"
    );
    assert!(
        server.is_running() && wrong == 0 && crashes == 0 && resident < SLACK && mapped < 4 * SLACK && descriptors <= 0
    );
    assert_eq!(code(pid), original, "the code is not what it was");
}
