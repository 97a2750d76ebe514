//! One pass over a recording, which finds where its calls and events lie and what its functions and frames are named.
//! `limits` states how much detail it holds. On demand, a second pass finds the waits for work.

pub mod call_index;
pub mod call_sort;
pub mod coroutines;
pub mod event_index;
pub mod exchanges;
pub mod frames;
pub mod functions;
pub mod idle;
pub mod intervals;
pub mod limits;
mod ordered_events;
pub mod probe_events;
pub mod recording;
pub mod wait_sites;
