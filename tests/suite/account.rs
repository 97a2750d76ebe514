//! A recording says only what was measured, and nothing of the user's is lost for it.

mod causes;
mod figures;
mod files;
mod recorder;
mod size;
mod sketch;
