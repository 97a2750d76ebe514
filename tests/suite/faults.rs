//! A fault or a cancellation in traced code looks as it does untraced, and code that must not be patched is not.
