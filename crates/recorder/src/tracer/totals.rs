//! The parts of the summary that no live image has: the pauses, and all that threads and images left when they ended.

use std::time::Duration;

use nix::time::ClockId;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{FunctionId, Summary};

use crate::image::{Image, StatsByFunction};
use crate::process::PauseInterval;

#[derive(Default)]
pub(super) struct RunTotals {
    /// Has the pauses, and the times, losses and eBPF maps of the closed images.
    summary: Summary,
    /// The histograms of the closed images, and the calls that ended threads left open.
    finished_calls: StatsByFunction,
    /// The time at which the first processes were patched, and the recorder's CPU time until then.
    began: Option<(Nanos, Nanos)>,
    /// The forks within the closed images.
    forks: u64,
}

fn own_cpu_time() -> Nanos {
    let time = ClockId::CLOCK_PROCESS_CPUTIME_ID.now().or_log("read the recorder's CPU time");
    time.map(|time| Duration::from(time).into()).unwrap_or_default()
}

pub(super) fn add_losses_and_maps(summary: &mut Summary, image: &Image) {
    summary.lost_calls = summary.lost_calls.saturating_add(image.lost_calls());
    summary.lost_events = summary.lost_events.saturating_add(image.lost_wait_records());
    summary.lost_hits = summary.lost_hits.saturating_add(image.lost_hits());
    image.custom.add_maps(&mut summary.bpf);
}

impl RunTotals {
    pub fn begin(&mut self) {
        self.began = Some((Nanos::now(), own_cpu_time()));
    }

    /// The recorder's CPU time since [`Self::begin`].
    pub fn recorder_time(&self) -> Nanos {
        self.began.map(|(_, before)| own_cpu_time() - before).unwrap_or_default()
    }

    /// Takes one process's pauses in the order of their starts, and returns how long they were. A time that lies in
    /// several counts once.
    pub fn add_pauses(&mut self, pauses: &[PauseInterval]) -> Nanos {
        let (mut paused, mut counted_until) = (Nanos(0), Nanos(0));
        for &PauseInterval { start, duration, .. } in pauses {
            self.summary.pauses += 1;
            self.summary.longest_pause_ns = self.summary.longest_pause_ns.max(duration);
            paused += (start + duration) - start.max(counted_until);
            counted_until = counted_until.max(start + duration);
        }
        self.summary.paused_ns += paused;
        paused
    }

    pub fn paused_time(&self) -> Nanos {
        self.summary.paused_ns
    }

    pub fn add_traced_time(&mut self, time: Nanos) {
        self.summary.traced_ns += time;
    }

    pub fn add_closed(&mut self, image: &Image) {
        self.forks += image.fork_group.forks();
        self.summary.cpu_ns += image.fork_group.cpu_time();
        self.summary.traced_ns += image.fork_group.traced_time();
        add_losses_and_maps(&mut self.summary, image);
    }

    pub fn finished_calls(&self, is_wanted: impl Fn(FunctionId) -> bool) -> StatsByFunction {
        let wanted = self.finished_calls.iter().filter(|&(&function, _)| is_wanted(function));
        wanted.map(|(&function, stats)| (function, stats.clone())).collect()
    }

    pub fn finished_calls_mut(&mut self) -> &mut StatsByFunction {
        &mut self.finished_calls
    }

    /// The CPU time of the closed images and of these live ones.
    pub fn cpu_time(&self, live: &[Image]) -> Nanos {
        self.summary.cpu_ns + live.iter().map(|image| image.fork_group.cpu_time()).sum()
    }

    /// The forks within the closed images and these live ones.
    pub fn forks(&self, live: &[Image]) -> u64 {
        self.forks + live.iter().map(|image| image.fork_group.forks()).sum::<u64>()
    }

    /// A summary that has all that the overhead is computed from, and no functions.
    pub fn so_far(&self, live: &[Image], cpu_ns: Nanos, probes_ns: Nanos) -> Summary {
        let traced_ns = self.summary.traced_ns + live.iter().map(|image| image.fork_group.traced_time()).sum();
        let (recorder_ns, elapsed_ns) =
            (self.recorder_time(), self.began.map(|(time, _)| Nanos::now() - time).unwrap_or_default());
        Summary { cpu_ns, probes_ns, traced_ns, recorder_ns, elapsed_ns, ..self.summary.clone() }
    }
}
