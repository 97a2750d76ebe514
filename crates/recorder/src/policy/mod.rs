//! Decisions that touch no process: which functions to retire, and which calls fire a rule.

pub mod costs;
mod governor;
mod light_functions;
pub mod overhead;
mod retirements;
pub mod task_hooks;
pub mod triggers;
