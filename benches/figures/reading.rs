//! Reading a recording of a gigabyte: the calls of a real run of perl, repeated.

use std::fs::File;

use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, Catalog, Context, Event, Recording, ThreadName, Writer};

use crate::support::{Work, free_port, source};
use crate::{milliseconds, timed};

const SIZE: u64 = 1 << 30;

/// Plays `sample.data` again and again into `slowcall.data`, and returns the number of calls.
pub fn repeat(work: &Work, goes_on: impl Fn(u64) -> bool) -> u64 {
    let sample = Recording::open(&work.path("sample.data")).unwrap();
    let (timeline, mut calls) = (sample.timeline(), Vec::new());
    (0..timeline.call_chunks()).for_each(|chunk| sample.read_calls(&timeline, chunk, &mut calls));
    let events: Vec<Event> =
        (0..timeline.event_chunks()).flat_map(|chunk| sample.read_events(&timeline, chunk, |_| true)).collect();
    let span = sample.summary.time_ns - sample.start.time_ns;

    let mut writer = Writer::new(File::create(work.path("slowcall.data")).unwrap(), &sample.start).unwrap();
    let (modules, functions) = (sample.modules.into_values().collect(), sample.functions.into_values().collect());
    writer
        .catalog(&Catalog { modules, functions, frame_symbols: sample.frame_symbols.into_values().collect() })
        .unwrap();
    let threads = timeline.threads.iter().map(|(&id, name)| ThreadName { id, name: name.clone() }).collect();
    writer.context(&Context { threads, ..Context::default() }).unwrap();
    let (mut summary, mut rounds) = (sample.summary.clone(), 0);
    while goes_on(rounds * calls.len() as u64) {
        let (shift, mut events) = (Nanos(rounds * span.0), events.iter().peekable());
        for call in &calls {
            while let Some(event) = events.next_if(|event| event.ended() <= call.ended()) {
                writer.push_event(&Event { start: event.start + shift, ..event.clone() });
            }
            writer.push(&Call { start: call.start + shift, ..*call });
            if writer.is_full() {
                writer.flush_calls().unwrap();
            }
        }
        events.for_each(|event| writer.push_event(&Event { start: event.start + shift, ..event.clone() }));
        // A rare call stays rare, or its repetitions would make it typical.
        let tallies = summary
            .functions
            .iter_mut()
            .zip(&sample.summary.functions)
            .filter(|(_, (_, once))| rounds > 0 && once.histogram.count() != 1);
        tallies.for_each(|((_, sum), (_, once))| sum.merge(once));
        let requests = summary.requests.iter_mut().zip(&sample.summary.requests);
        requests
            .filter(|(_, once)| rounds > 0 && once.stats.calls() != 1)
            .for_each(|(sum, once)| sum.stats.merge(&once.stats));
        rounds += 1;
    }
    summary.time_ns = sample.start.time_ns + Nanos(rounds * span.0);
    writer.summary(&summary).unwrap();
    writer.finish().unwrap();
    rounds * calls.len() as u64
}

/// In MiB.
pub fn peak(work: &Work, command: &str) -> f64 {
    let measure = "import os, sys; print(os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss, file=sys.stderr)";
    let kilobytes = work.ok(&format!("/usr/bin/python3 -S -c '{measure}' {command} 2>&1 >/dev/null | tail -1"));
    kilobytes.trim().parse::<f64>().unwrap() / 1024.0
}

/// Makes `sample.data` of loaded Redis, with a stall beside those that the machine gives it.
pub fn sample_of_redis() -> Work {
    let (work, port) = (Work::new(), free_port());
    let (server, cli) = work.redis(port, "--enable-debug-command local");
    let mut recorder = work.attach(server.pid(), "-o sample.data");
    work.ok(&format!(
        "(sleep 1; {cli} debug sleep 0.05) & redis-benchmark -h 127.0.0.1 -p {port} -q -n 200000 -t set,get; wait"
    ));
    recorder.interrupt();
    work
}

pub fn explain() {
    let work = sample_of_redis();
    let [small, large] = [10_000_000, 100_000_000].map(|least| {
        let count = repeat(&work, |count| count < least);
        let time = milliseconds(|| {
            assert!(work.ok("slowcall explain --json").contains("debugCommand"), "{}", work.ok("slowcall explain"))
        });
        let stalls: u64 = work.json("explain")["stalls"]
            .as_array()
            .unwrap()
            .iter()
            .map(|stall| stall["count"].as_u64().unwrap())
            .sum();
        let (rate, memory) = (count as f64 / time / 1e3, peak(&work, "slowcall explain"));
        println!(
            "  {} million calls, {stalls} stalls: {rate:.1} million calls a second in {memory:.0} MiB",
            count / 1_000_000
        );
        time / count as f64
    });
    println!("  ten times the recording takes {:.1} times as long", 10.0 * large / small);
}

pub fn gigabyte() {
    let work = Work::new();
    let script = source("tests/workloads/words.pl");
    work.ok(&format!(
        "slowcall record --budget off --min-duration 0 --buffer-size 256MiB --duration 1s -o sample.data -- perl '{}'",
        script.display()
    ));
    let count = repeat(&work, |_| work.path("slowcall.data").metadata().unwrap().len() < SIZE);
    let size = work.path("slowcall.data").metadata().unwrap().len();
    println!("  {} million calls at {:.1} bytes each", count / 1_000_000, size as f64 / count as f64);

    let read = milliseconds(|| drop(work.ok("cksum slowcall.data")));
    let (recording, mut calls, mut decoded) = (Recording::open(&work.path("slowcall.data")).unwrap(), Vec::new(), 0);
    let decoding = timed(|| {
        let timeline = recording.timeline();
        for chunk in 0..timeline.call_chunks() {
            recording.read_calls(&timeline, chunk, &mut calls);
            decoded += calls.drain(..).len() as u64;
        }
    });
    assert_eq!(decoded, count);
    let rate = |count: u64, seconds: f64| count as f64 / seconds / 1e6;
    println!(
        "  decoding: {:.0} million calls a second, {:.0} times as long as cksum",
        rate(count, decoding.as_secs_f64()),
        decoding.as_secs_f64() * 1e3 / read
    );

    let (large, small) = (
        milliseconds(|| drop(work.ok("slowcall report"))),
        milliseconds(|| drop(work.ok("slowcall report sample.data"))),
    );
    println!(
        "  report: {large:.0} ms and {:.0} MiB; {:.2} times as long as for the one run",
        peak(&work, "slowcall report"),
        large / small
    );
}
