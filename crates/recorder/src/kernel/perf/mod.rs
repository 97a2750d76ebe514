//! Perf events, which give timer and page-fault samples, and context-switch records where BPF isn't allowed.
//!
//! `event` and `ring` are thin layers over `perf_event_open` and its ring buffer. An `event_set` holds such events for
//! many threads and CPUs, and `budget` decides how many of them the traced program can afford.

pub mod budget;
pub mod event;
pub mod event_set;
pub mod one_sample;
pub mod ring;
pub mod ring_sizes;
pub mod sample_rate;
pub mod sampler;
