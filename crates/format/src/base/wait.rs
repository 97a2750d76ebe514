//! The kinds of wait that a blocking function can make.

use serde::{Deserialize, Serialize};

/// A function that can make several kinds of wait is given the one that is listed last here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    /// The C library's futex helper for conditions, rwlocks and joins. It waits for whatever its caller does.
    Futex,
    /// A wait for a mutex or a file lock.
    Lock,
    /// A wait for the kernel to carry out a request: write, sync, open or map.
    Io,
    /// A sleep for a given time.
    Timer,
    /// A wait for any of several descriptors.
    Poll,
    /// A wait for something else to happen: input, a signal or a condition.
    Event,
    /// A kind that a later release added.
    #[serde(other)]
    Other,
}

impl WaitKind {
    /// The first release recorded the C library's sleeps and polls as `Event`. This gives a function's kind as of today.
    pub fn migrated(self, function: &str) -> Self {
        match (self, function) {
            (Self::Event, "clock_nanosleep" | "nanosleep") => Self::Timer,
            (Self::Event, "poll" | "ppoll" | "select" | "pselect" | "epoll_wait" | "epoll_pwait") => Self::Poll,
            _ => self,
        }
    }

    /// Whether a thread in this kind of wait may be idle, waiting for work.
    pub fn is_for_event(self) -> bool {
        matches!(self, Self::Event | Self::Poll | Self::Timer | Self::Futex)
    }
}
