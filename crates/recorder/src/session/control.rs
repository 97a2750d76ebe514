//! How other threads ask a running recorder for its statistics, for a snapshot, or to stop.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use slowcall_format::base::log::LogError;
use slowcall_format::{CallStats, Summary};

use crate::flight::SlowestCall;

pub(super) enum ControlRequest {
    /// The statistics of every function that was called, or else only of those that the user named.
    Stats {
        of_all: bool,
        answer: Sender<LiveStats>,
    },
    Snapshot(Sender<Result<PathBuf, String>>),
    Stop,
}

/// A running recorder's statistics since tracing began.
pub struct LiveStats {
    /// Sorted by module and name.
    pub functions: Vec<LiveFunction>,
    /// The summary's own list of functions is empty.
    pub summary: Summary,
    /// How many calls there have been of all functions.
    pub calls: u64,
    /// How many functions are retired.
    pub retired: u64,
    pub snapshots: u64,
    pub failed_snapshots: u64,
    /// How long it took the recorder to gather all this.
    pub took: Duration,
}

/// The statistics of all the functions that have one name in one module.
pub struct LiveFunction {
    pub name: String,
    pub module: String,
    pub stats: CallStats,
    /// Whether it is one of the C library's waits for an event.
    pub waits_for_event: bool,
    pub slowest: Option<SlowestCall>,
}

/// Sends requests to the event loop, and waits for their answers. Each answer is None once the recorder has stopped.
#[derive(Clone)]
pub struct RecorderHandle(Sender<ControlRequest>);

impl RecorderHandle {
    pub(super) fn new() -> (Self, Receiver<ControlRequest>) {
        let (sender, receiver) = channel();
        (Self(sender), receiver)
    }

    fn request<T>(&self, request: impl FnOnce(Sender<T>) -> ControlRequest) -> Option<T> {
        let (answer, answered) = channel();
        self.0.send(request(answer)).or_log("send a request to the recorder, which has stopped")?;
        answered.recv().or_log("get an answer from the recorder, which has stopped")
    }

    pub fn stats(&self, of_all: bool) -> Option<LiveStats> {
        self.request(|answer| ControlRequest::Stats { of_all, answer })
    }

    pub fn snapshot(&self) -> Option<Result<PathBuf, String>> {
        self.request(ControlRequest::Snapshot)
    }

    pub fn stop(&self) {
        self.0.send(ControlRequest::Stop).or_trace("stop the recorder, which has stopped already");
    }
}
