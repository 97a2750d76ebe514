//! What several commands share: finding and opening recordings, writing output files, logging, and the text of an
//! explanation.

pub mod explain_text;
pub mod logging;
pub mod moment;
pub mod output;
pub mod recordings;
pub mod symbolize;
