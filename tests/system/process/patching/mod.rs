//! Getting into a process and out of it again, without harm.

mod attach;
mod children;
mod errors;
mod footprint;
mod interruptions;
mod options;
mod pauses;
mod restarts;
mod surroundings;
