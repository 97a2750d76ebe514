//! Writes recordings, within their size limit.

pub mod file;
pub mod limited_file;
pub mod sink;
pub mod size_limit;
pub mod slow_exchanges;
pub mod writer;
