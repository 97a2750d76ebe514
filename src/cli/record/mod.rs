//! `slowcall record`: parses the recorder's options, runs it, and reports how it went.

mod commentary;

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use slowcall_format::base::pattern::Pattern;
use slowcall_format::base::text::{counted, grouped};
use slowcall_format::base::units::{Bytes, Nanos, Share};
use slowcall_instrument::abi::geometry::{MAX_RING_BYTES, MIN_RING_BYTES};
use slowcall_instrument::ebpf;
use slowcall_instrument::elf::debug::DebugSearch;
use slowcall_recorder::options::{Buffers, Keep, Options, Timing, TraceTarget};
use slowcall_recorder::sys::terminal::status;
use slowcall_recorder::{Capture, ClockChoice, Limit, ProbeSpecs, RecordOutcome, Rule, Selection, Usdt, Workload};
use tracing::{info, warn};
use wildmatch::WildMatch;

use super::DEFAULT_RECORDING;

const MIN_MEMORY: Bytes = Bytes(1 << 20);
const MAX_OBJECT: Bytes = Bytes(64 << 20);

/// Trace a command, or a running process, into a recording
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("triggers").args(["rules", "bpf"]).multiple(true),
    override_usage = "slowcall record [OPTIONS] -- COMMAND...\n       slowcall record [OPTIONS] -p PID\n       slowcall record [OPTIONS] --unit NAME",
    after_help = "Examples:\n  slowcall record -- redis-server --port 7000\n  slowcall record -p 4127 --duration 30s\n  slowcall record -p 4127 --when 'processCommand > 20ms' -o snapshots"
)]
pub struct Arguments {
    /// Where to write the recording; one that is there is moved to PATH.old. With --when, a folder
    #[arg(short, long, value_name = "PATH", default_value = DEFAULT_RECORDING, display_order = 1)]
    output: PathBuf,
    /// Stop tracing when the recording is this large; with --when, keep the folder within it. By default, half the free
    /// disk
    #[arg(long, value_name = "SIZE", value_parser = max_size, display_order = 1)]
    max_size: Option<Bytes>,
    /// Be a flight recorder: write only when 'FUNC > 40ms' or 'FUNC > p99.9'; FUNC may be a glob; repeatable
    #[arg(long = "when", value_name = "RULE")]
    rules: Vec<Rule>,
    /// Keep the snapshots of the N slowest outliers, and of the N latest crashes
    #[arg(long, value_name = "N", default_value = "10", requires = "triggers", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    keep: u32,
    /// How much history a snapshot has ahead of the slow call's start
    #[arg(long, value_name = "TIME", default_value = "100ms", requires = "triggers")]
    before: Nanos,
    /// Serve Prometheus metrics, with a histogram for each function in --when or --only; a bare port binds to loopback
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    metrics: Option<SocketAddr>,
    /// Keep these values with the function's kept calls, as in 'FUNC(arg0, arg1:str) -> ret'; repeatable
    #[arg(long = "capture", value_name = "CALL")]
    captures: Vec<Capture>,
    /// Record the hits of the USDT probes PROVIDER:NAME that match; 'GLOB(arg0:str)' reads a string; repeatable
    #[arg(long, value_name = "GLOB")]
    usdt: Vec<Usdt>,
    /// Run this eBPF object's uprobe, uretprobe and usdt programs inside the traced process
    #[arg(long, value_name = "FILE")]
    bpf: Option<PathBuf>,
    #[command(flatten)]
    tracing: TracingArguments,
    /// Trace this running process until Ctrl-C, --duration or its end, and then restore it
    #[arg(short, long, conflicts_with = "command", value_parser = clap::value_parser!(u32).range(1..), display_order = 0)]
    pid: Option<u32>,
    /// Trace what is in this cgroup, now and after each restart, until Ctrl-C or --duration; .. is the rest of a pod
    #[arg(long, value_name = "PATH", conflicts_with_all = ["command", "pid", "unit", "no_children"], display_order = 0)]
    cgroup: Option<PathBuf>,
    /// The same for this unit of systemd
    #[arg(long, value_name = "NAME", conflicts_with_all = ["command", "pid", "no_children"], display_order = 0)]
    unit: Option<String>,
    /// The command to run; slowcall exits with its status
    #[arg(required_unless_present_any = ["pid", "cgroup", "unit"], trailing_var_arg = true)]
    command: Vec<OsString>,
}

// The options that `record` and `top` share. A doc comment here would replace their own description in the help.
#[derive(clap::Parser)]
pub struct TracingArguments {
    /// Stop tracing after this long; a command then runs on untraced
    #[arg(long, value_name = "TIME")]
    duration: Option<Nanos>,
    /// Keep calls this long one by one; shorter ones are only in the histograms
    #[arg(long, value_name = "TIME", default_value = "5us")]
    min_duration: Nanos,
    /// Make the hottest tiny functions light, or retire them, until tracing takes no more than this share of CPU time
    #[arg(long, value_name = "SHARE|off", default_value = "2%", value_parser = budget)]
    budget: BudgetArgument,
    /// Which probe times a function; with --budget off, auto is exact
    #[arg(long, value_name = "HOW", value_enum, ignore_case = true, default_value = "auto")]
    timing: Timing,
    /// Trace only the functions that match GLOB or GLOB@MODULE, and never retire them; repeatable
    #[arg(long, value_name = "GLOB")]
    only: Vec<Pattern>,
    /// Leave the functions that match alone; repeatable
    #[arg(long, value_name = "GLOB")]
    skip: Vec<Pattern>,
    /// Trace all of this C or C++ runtime library, not only the functions that can block; repeatable
    #[arg(long = "lib", value_name = "GLOB")]
    libraries: Vec<String>,
    /// Leave child processes, and what an exec starts, untraced
    #[arg(long)]
    no_children: bool,
    /// Keep the first 256 bytes of slow requests, and not just their verbs. They may hold secrets
    #[arg(long)]
    request_text: bool,
    /// The most memory to take from a process, and an eighth of it from each of its workers [default: 8MiB]
    #[arg(long, value_name = "SIZE", value_parser = memory_size)]
    memory: Option<Bytes>,
    /// The size of each ring, rounded up to a power of two [default: half of --memory for all rings]
    #[arg(long, value_name = "SIZE", value_parser = ring_size)]
    buffer_size: Option<Bytes>,
    /// Who shares a ring [default: per-cpu, or 4 rings for all threads if there are more CPUs]
    #[arg(long, ignore_case = true)]
    buffers: Option<Buffers>,
    /// How the probes tell the time; auto takes the TSC where the kernel does
    #[arg(long, default_value = "auto", ignore_case = true)]
    clock: ClockChoice,
    /// Record what the kernel knows of each thread, as far as privileges go
    #[arg(long, default_value = "auto", ignore_case = true)]
    kernel: KernelChoice,
    /// Sample the stack of a running thread this often a second [default: 1000, or down to 250 if the budget needs that]
    #[arg(long, value_name = "HZ|off", value_parser = sample_period)]
    sample_rate: Option<SamplePeriod>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum KernelChoice {
    Auto,
    Off,
}

const DEFAULT_SAMPLE_PERIOD: Nanos = Nanos(1_000_000);

/// None for `off`.
#[derive(Clone, Copy)]
struct SamplePeriod(Option<Nanos>);

fn sample_period(text: &str) -> Result<SamplePeriod, String> {
    let text = text.trim().to_lowercase();
    let (number, factor) = text.strip_suffix("khz").map_or((text.trim_end_matches("hz"), 1.0), |number| (number, 1e3));
    match number.trim().parse::<f64>().map(|rate| rate * factor) {
        _ if text == "off" => Ok(SamplePeriod(None)),
        Ok(0.0) => Ok(SamplePeriod(None)),
        Ok(rate @ 1.0..=10_000.0) => Ok(SamplePeriod(Some(Nanos((1e9 / rate) as u64)))),
        _ => Err("write a rate from 1 to 10000, or off".into()),
    }
}

/// None for `off`.
#[derive(Clone, Copy)]
struct BudgetArgument(Option<Share>);

fn budget(text: &str) -> Result<BudgetArgument, String> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(BudgetArgument(None));
    }
    match text.parse().map_err(|why| format!("{why}, or write off"))? {
        Share(0.0) => Err("that would retire every function; for no budget, write off".into()),
        share => Ok(BudgetArgument(Some(share))),
    }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    match text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text
            .to_socket_addrs()
            .ok()
            .and_then(|mut found| found.next())
            .ok_or_else(|| "write a port up to 65535, or an address and a port, as in 0.0.0.0:9464".into()),
    }
}

fn max_size(text: &str) -> Result<Bytes, String> {
    match text.parse::<Bytes>()? {
        size if size.0 >= slowcall_recorder::MIN_SIZE.0 => Ok(size),
        _ => Err(format!("a recording takes at least {}", slowcall_recorder::MIN_SIZE.exact())),
    }
}

fn ring_size(text: &str) -> Result<Bytes, String> {
    match text.parse()? {
        size @ Bytes(MIN_RING_BYTES..=MAX_RING_BYTES) => Ok(size),
        _ => Err(format!("a ring takes from {} to {}", Bytes(MIN_RING_BYTES), Bytes(MAX_RING_BYTES))),
    }
}

fn memory_size(text: &str) -> Result<Bytes, String> {
    Some(text.parse()?)
        .filter(|size: &Bytes| size.0 >= MIN_MEMORY.0)
        .ok_or_else(|| format!("slowcall needs {MIN_MEMORY} at the least"))
}

impl TracingArguments {
    pub fn options(self, output: PathBuf, keep: Keep, rules: Vec<Rule>, debug: DebugSearch) -> Options {
        let libraries = self.libraries.iter().map(|glob| WildMatch::new(glob.trim())).collect();
        Options {
            output,
            max_size: None,
            keep,
            duration: self.duration,
            min_duration: self.min_duration,
            budget: self.budget.0,
            timing: self.timing,
            selection: Selection {
                only: self.only,
                skip: self.skip,
                rules,
                probe_specs: ProbeSpecs::default(),
                libraries,
                is_read_only: false,
            },
            children: !self.no_children,
            request_text: self.request_text,
            memory: self.memory,
            buffer_size: self.buffer_size,
            buffers: self.buffers,
            clock: self.clock,
            kernel: self.kernel == KernelChoice::Auto,
            sample_period: self.sample_rate.map_or(Some(DEFAULT_SAMPLE_PERIOD), |rate| rate.0),
            is_sample_period_fixed: self.sample_rate.is_some(),
            debug,
        }
    }
}

fn load_bpf(path: &Path) -> Result<Arc<ebpf::Object>> {
    let (shown, mut bytes) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(MAX_OBJECT.0 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("can't read {shown}"))?;
    ensure!(bytes.len() as u64 <= MAX_OBJECT.0, "{shown} is larger than an eBPF object may be, {}", MAX_OBJECT.exact());
    ebpf::Object::parse(&bytes).map(Arc::new).map_err(|why| anyhow!("{shown} {why}"))
}

pub fn run(arguments: Arguments, debug: DebugSearch) -> Result<u8> {
    let target = match (arguments.pid, &arguments.cgroup, &arguments.unit) {
        (Some(pid), ..) => TraceTarget::Process(pid),
        (_, Some(path), _) => TraceTarget::Workload(Workload::of_cgroup(path)?),
        (.., Some(name)) => TraceTarget::Workload(Workload::of_unit(name)?),
        _ => TraceTarget::Command(arguments.command),
    };
    let Arguments { output, max_size, rules, keep, before, metrics, tracing, captures, usdt, bpf, .. } = arguments;
    let probe_specs = ProbeSpecs { captures, tracepoints: usdt, bpf: bpf.as_deref().map(load_bpf).transpose()? };
    for rule in rules.iter().filter(|rule| {
        rule.latency().is_none() && matches!(rule.limit, Limit::Time(time) if time < tracing.min_duration)
    }) {
        warn!("--when '{rule}': only calls of {} or more can fire it; see --min-duration", tracing.min_duration);
    }
    let keep = if rules.is_empty() && !probe_specs.wants_snapshots() {
        Keep::Everything
    } else {
        Keep::Outliers { count: keep as usize, before }
    };
    let bind = |address| TcpListener::bind(address).with_context(|| format!("can't serve metrics on {address}"));
    let listener = metrics.map(bind).transpose()?;
    let mut options = tracing.options(output.clone(), keep, rules, debug);
    options.selection.probe_specs = probe_specs;
    options.max_size = max_size;
    let (budget, is_command) = (options.budget, matches!(target, TraceTarget::Command(_)));
    let outcome = slowcall_recorder::record(options, &target, |live| {
        commentary::start(live.clone(), budget, is_command, !matches!(keep, Keep::Everything));
        let Some(listener) = listener else { return };
        match listener.local_addr().and_then(|address| crate::metrics::serve(listener, live).map(|()| address)) {
            Ok(address) => info!("metrics are at http://{address}/metrics"),
            Err(error) => warn!("can't serve metrics: {error}"),
        }
    })?;
    status::clear();
    if !outcome.has_write_failed {
        info!("{} in {}", describe(&outcome), output.display());
    }
    if let lost @ 1.. = outcome.summary.lost_calls {
        warn!("{} found no room in the rings; raise --buffer-size or --min-duration", counted(lost, "call"));
    }
    if let lost @ 1.. = outcome.summary.lost_hits {
        warn!("{} or sets of captured values found no room in the rings; raise --buffer-size", counted(lost, "hit"));
    }
    if let Some(faults @ 1..) = outcome.summary.bpf.as_ref().map(|bpf| bpf.faults) {
        warn!(
            "{} of eBPF programs went out of bounds or on for too long, and had to be stopped",
            counted(faults, "run")
        );
    }
    if !outcome.has_write_failed {
        commentary::conclude(&output, outcome.snapshots);
    }
    Ok(match target {
        TraceTarget::Command(_) => outcome.status,
        TraceTarget::Process(_) | TraceTarget::Workload(_) => {
            u8::from(outcome.has_write_failed || !outcome.is_restored)
        }
    })
}

/// A clause on what was recorded, as in "timed 9 calls of 2 functions and kept 4".
pub fn describe(outcome: &RecordOutcome) -> String {
    let all_stats = || outcome.summary.functions.iter().map(|(_, stats)| stats);
    let calls = counted(all_stats().map(|stats| stats.calls()).fold(0, u64::saturating_add), "call");
    let light = all_stats().filter(|stats| stats.light.is_some() && !stats.retired).count();
    let steps = [(light, "light"), (all_stats().filter(|stats| stats.retired).count(), "retired")];
    let steps = steps.into_iter().filter(|&(count, _)| count > 0);
    let steps = Vec::from_iter(steps.map(|(count, step)| format!("{} {step}", grouped(count as u64))));
    let steps = if steps.is_empty() { String::new() } else { format!(" ({})", steps.join(", ")) };
    let kept = match outcome.snapshots {
        Some(count) => format!("wrote {} and a summary", counted(count, "snapshot")),
        None if outcome.kept_hits > 0 => {
            format!("kept {}, and {},", grouped(outcome.kept_calls), counted(outcome.kept_hits, "hit"))
        }
        None => format!("kept {}", grouped(outcome.kept_calls)),
    };
    format!("timed {calls} of {}{steps} and {kept}", counted(all_stats().count() as u64, "function"))
}
