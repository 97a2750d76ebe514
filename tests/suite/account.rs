//! A recording says only what was measured, and nothing of the user's is lost for it.
