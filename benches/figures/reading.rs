//! Reading a recording of a gigabyte: the calls of a real run of perl, repeated.

use std::fs::File;

use slowcall::base::units::Nanos;
use slowcall::format::{Call, Catalog, Recording, Writer};

use crate::support::{Work, source};
use crate::{milliseconds, timed};

const SIZE: u64 = 1 << 30;

fn repeat(work: &Work) -> u64 {
    let sample = Recording::open(&work.path("sample.data")).unwrap();
    let (timeline, mut calls) = (sample.timeline(), Vec::new());
    (0..timeline.call_chunks()).for_each(|chunk| sample.read_calls(&timeline, chunk, &mut calls));
    let span = calls.iter().map(Call::ended).max().unwrap() - calls.iter().map(|call| call.start).min().unwrap();

    let mut writer = Writer::new(File::create(work.path("slowcall.data")).unwrap(), &sample.start).unwrap();
    writer
        .catalog(&Catalog {
            modules: sample.modules.into_values().collect(),
            functions: sample.functions.into_values().collect(), places: sample.places.into_values().collect(),
        })
        .unwrap();
    let mut rounds = 0;
    while work.path("slowcall.data").metadata().unwrap().len() < SIZE {
        for call in &calls {
            writer.push(&Call { start: call.start + Nanos(rounds * (span.0 + 1)), ..*call });
            if writer.is_full() {
                writer.flush_calls().unwrap();
            }
        }
        rounds += 1;
    }
    writer.summary(&sample.summary).unwrap();
    writer.finish().unwrap();
    rounds * calls.len() as u64
}

pub fn gigabyte() {
    let work = Work::new();
    let script = source("tests/workloads/words.pl");
    work.ok(&format!(
        "slowcall record --budget off --min-duration 0 --buffer-size 256MiB --duration 1s -o sample.data -- perl '{}'",
        script.display()
    ));
    let count = repeat(&work);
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

    let peak = |command: &str| {
        let measure = "import os, sys; print(os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss, file=sys.stderr)";
        work.ok(&format!("/usr/bin/python3 -S -c '{measure}' {command} 2>&1 >/dev/null | tail -1"))
            .trim()
            .parse::<f64>()
            .unwrap()
            / 1024.0
    };
    let (large, small) = (
        milliseconds(|| drop(work.ok("slowcall report"))),
        milliseconds(|| drop(work.ok("slowcall report sample.data"))),
    );
    println!(
        "  report: {large:.0} ms and {:.0} MiB; {:.2} times as long as for the one run",
        peak("slowcall report"),
        large / small
    );
}
