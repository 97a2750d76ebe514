//! Calls are counted exactly, and nothing crashes, on threads and stacks of unusual kinds.
