//! Runs the real `slowcall` on real programs. One binary, because each would link the crate anew.

mod attach;
mod behaviour;
mod bpf;
mod bpf_instructions;
mod captures;
mod causes;
mod children;
mod differential;
mod errors;
mod explain;
mod exports;
mod flight;
mod layers;
mod live;
mod names;
mod options;
mod probes;
mod real_programs;
mod recordings;
mod redis_stalls;
mod report;
mod servers;
mod support;
mod tracepoints;
mod view;
