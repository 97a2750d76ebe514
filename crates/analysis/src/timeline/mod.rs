//! What each thread and each task was doing over a window of time, without a gap. The explainer and the view both read
//! these timelines, and neither asks how the recording was made.
//!
//! ```text
//! window         the calls and events of some intervals, in memory
//!    |
//! thread_state   segments: running, ready, asleep, paused or unknown, each within one call
//!    |
//! causes         slices, each with a cause, and an edge to whoever ended the wait or had the CPU
//!    |           (with `running`, `sleep`, `waits`, `throttling`, `runtime`, `tasks` and `detail`)
//!    |
//! name_hints     what the program's own names suggest. That changes only a slice's label
//! ```

pub mod causes;
pub mod detail;
pub mod name_hints;
mod running;
mod runtime;
mod sleep;
pub mod slice;
mod tasks;
pub mod thread_state;
mod throttling;
mod waits;
pub mod window;

pub use detail::transport_words;
pub use waits::resource_name;

use crate::index::recording::RecordingIndex;
use window::TraceWindow;

/// The timelines of all threads and tasks within a window.
#[derive(Clone, Copy)]
pub struct Timelines<'a> {
    pub index: &'a RecordingIndex<'a>,
    pub window: &'a TraceWindow<'a>,
}
