//! What the client of a web service on each runtime feels when slowcall attaches with its defaults.

use std::time::{Duration, Instant};

use crate::median;
use crate::support::Work;
use crate::support::services::{Framework, Service};
use crate::tail::turns;

/// One client's p50, p99 and p99.9 over a second, in microseconds.
fn percentiles(service: &Service) -> [f64; 3] {
    let (mut client, began) = (service.connect(), Instant::now());
    let mut times =
        Vec::from_iter(std::iter::from_fn(|| (began.elapsed() < Duration::from_secs(1)).then(|| client.get(""))));
    times.sort_unstable();
    [0.5, 0.99, 0.999].map(|share| times[(times.len() as f64 * share) as usize].as_secs_f64() * 1e6)
}

pub fn run() {
    for framework in Framework::ALL.into_iter().filter(|&framework| framework != Framework::Gunicorn) {
        let work = Work::alone();
        let service = framework.start(&work);
        let pairs = turns(&work, service.pid(), "", || percentiles(&service));
        let ratios = [0, 1, 2].map(|index| median(pairs.iter().map(|[plain, traced]| traced[index] / plain[index])));
        let usual = median(pairs.iter().map(|[plain, _]| plain[0]));
        // A longer recording, in which the recorder's start weighs less.
        let mut recorder = work.attach(service.pid(), "");
        (0..15).for_each(|_| _ = percentiles(&service));
        recorder.interrupt();
        let stated = work.report().0["overhead"].as_f64().unwrap();
        println!(
            "  {framework:?}: p50, p99 and p99.9 are {ratios:.2?} times the untraced; p50 {usual:.0} µs; {:.1}% stated",
            100.0 * stated
        );
    }
}
