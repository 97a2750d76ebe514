//! The recorder's side of the light probes: it gives them their ticks, estimates the durations of the calls that they only
//! count, and fits the calls that they catch among the exact ones.

mod estimate;
mod nesting;
mod ticker;

pub use estimate::LightEstimate;
pub use nesting::CaughtNesting;
pub use ticker::{ImageTicks, Ticker};
