//! The view and the exports on a long recording of loaded Redis.

use crate::reading::{peak, repeat, sample_of_redis};
use crate::support::{SLOWCALL, source};
use crate::{milliseconds, timed};

pub fn view() {
    let work = sample_of_redis();
    let count = repeat(&work, |count| count < 10_000_000);
    let explain = milliseconds(|| drop(work.ok("slowcall explain")));
    println!("  {} million calls, which `explain` reads in {explain:.0} ms", count / 1_000_000);
    print!("{}", work.ok(&format!("node '{}' '{SLOWCALL}' {explain}", source("benches/view.js").display())));
    let time = timed(|| drop(work.ok("slowcall view --html page.html")));
    println!("  --html: {:.1} s for {:.1} MiB", time.as_secs_f64(), work.read("page.html").len() as f64 / 1048576.0);
}

/// Files go to a disk, as a user's would.
pub fn exports() {
    const FORMATS: [&str; 6] = ["perfetto", "chrome", "folded", "pprof", "dot", "ctf"];
    let work = sample_of_redis();
    let [small, large] = [2_000_000, 20_000_000].map(|least| {
        let count = repeat(&work, |count| count < least) as f64;
        let listing = timed(|| drop(work.ok("slowcall calls --json >out; rm out"))).as_secs_f64();
        FORMATS.map(|format| {
            let mut memory = 0.0;
            let time =
                timed(|| memory = peak(&work, &format!("slowcall export --format {format} -o out"))).as_secs_f64();
            let bytes: f64 = work.ok("du -sb out | cut -f1; rm -r out").trim().parse().unwrap();
            (count / time / 1e6, time / listing, bytes / count, memory)
        })
    });
    for ((format, (.., less)), (rate, ratio, bytes, memory)) in FORMATS.into_iter().zip(small).zip(large) {
        println!(
            "  {format:8} {rate:4.1} million calls a second, {ratio:.2} times as long as `calls --json`; {bytes:.0} bytes a call; \
             {memory:.0} MiB for 20 million calls and {less:.0} MiB for 2"
        );
    }
}
