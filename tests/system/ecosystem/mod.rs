//! Other projects' software: the servers and interpreters that slowcall traces, and the tools that read its exports.

mod custom_values;
mod debuginfod;
mod exports;
mod fleet;
mod go;
mod hops;
mod live;
mod manual;
mod otlp;
mod package;
mod python;
mod real_programs;
mod requests;
mod runtimes;
mod servers;
mod view;
