//! What slowcall tells the user while it works.

pub mod status;
pub mod stderr;
