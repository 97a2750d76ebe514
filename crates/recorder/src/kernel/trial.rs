//! Tries the kernel's events on a process just as a recording would, so that `slowcall doctor` can say what a
//! recording would lack.

use nix::sys::resource::Resource;
use slowcall_format::base::units::Nanos;

use super::{KernelCollector, KernelSettings, Shortfall, rlimits};

const SAMPLE_PERIOD: Nanos = Nanos(1_000_000);

pub struct KernelTrial {
    /// Whether the BPF program was loaded and attached.
    pub bpf: Result<(), Shortfall>,
    /// Whether the perf events for samples, and without BPF for context switches, were opened and mapped on every CPU.
    pub perf: Result<(), Shortfall>,
    /// The minor things that a recording would lack, such as the names of kernel functions.
    pub minor: Vec<Shortfall>,
}

impl KernelTrial {
    /// Takes some tenths of a second. The process isn't stopped, and nothing stays attached to it.
    pub fn run(pid: u32) -> Self {
        rlimits::with_raised(Resource::RLIMIT_NOFILE, || {
            let settings = KernelSettings {
                sample_period: Some(SAMPLE_PERIOD),
                is_sample_period_fixed: true,
                children: true,
                budget: None,
                lists_block_io: false,
            };
            let mut kernel = KernelCollector::open(settings);
            kernel.watch(pid);
            kernel.update_cgroups([pid].into_iter());
            kernel.sources.begin();
            let shortfalls = kernel.sources.shortfalls();
            Self {
                minor: kernel.minor_shortfalls().collect(),
                bpf: shortfalls.no_bpf.clone().map_or(Ok(()), Err),
                perf: shortfalls.no_perf.clone().map_or(Ok(()), Err),
            }
        })
    }
}
