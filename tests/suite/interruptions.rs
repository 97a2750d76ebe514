//! A system call that a pause interrupts ends as it would have.
