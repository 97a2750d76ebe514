//! The figures in `docs/performance.md`, each beside a baseline from the same run. They need the
//! packages that `scripts/test` installs, and an idle machine. Words choose: `cargo bench -- probe`.

mod attaching;
mod custom;
mod fleet;
mod flight;
mod footprint;
mod go;
mod hops;
mod peers;
mod probes;
mod reading;
mod runtimes;
mod score;
mod servers;
mod showing;
mod soak;
#[path = "../../tests/support/mod.rs"]
mod support;
mod tail;

use std::time::{Duration, Instant};

const BENCHMARKS: [(&str, fn()); 42] = [
    ("probe", probes::cycles),
    ("peers", peers::run),
    ("bpf", custom::bpf),
    ("tracepoint", custom::tracepoint),
    ("perl", probes::perl),
    ("cold", probes::cold),
    ("burst", probes::burst),
    ("start", attaching::start),
    ("plan", attaching::plan),
    ("pause", attaching::pause),
    ("threads", attaching::memory_for_threads),
    ("recorder", attaching::recorder_memory),
    ("workers", footprint::workers),
    ("one", footprint::one_process),
    ("crowd", footprint::crowd),
    ("loop", footprint::shell_loop),
    ("chromium", footprint::chromium),
    ("reading", reading::gigabyte),
    ("quiet", flight::quiet),
    ("delay", flight::delay),
    ("storm", flight::storm),
    ("sleeps", probes::sleeps),
    ("explain", reading::explain),
    ("score", score::run),
    ("view", showing::view),
    ("export", showing::exports),
    ("merge", fleet::merge),
    ("parquet", fleet::parquet),
    ("queries", fleet::queries),
    ("redis", servers::redis),
    ("requests", servers::requests),
    ("unprivileged", servers::redis_without_root),
    ("tail", tail::redis),
    ("rate", tail::postgresql),
    ("runtimes", runtimes::run),
    ("go", go::cost),
    ("frameworks", score::frameworks),
    ("joins", hops::joins),
    ("hops", hops::score),
    ("restarts", hops::restarts),
    ("stated", tail::stated),
    ("postgresql", servers::postgresql),
];

/// These run only when they are named by themselves.
const LONG_CHECKS: [(&str, fn()); 3] = [("soak", soak::run), ("go-soak", go::soak), ("go-library", go::library)];

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let processor =
        support::Work::new().ok("grep -m3 -E '^(cpu family|model)' /proc/cpuinfo | cut -d: -f2 | tr -d '\\n'");
    println!("processor family, model and name:{processor}");
    if let Some((_, run)) = LONG_CHECKS.iter().find(|(name, _)| words == [*name]) {
        return run();
    }
    for (name, run) in BENCHMARKS {
        if words.is_empty() || words.iter().any(|word| word == name) {
            println!("\n{name}");
            run();
        }
    }
}

fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of five runs, in milliseconds.
fn milliseconds(mut work: impl FnMut()) -> f64 {
    median((0..5).map(|_| timed(&mut work).as_secs_f64() * 1e3))
}
