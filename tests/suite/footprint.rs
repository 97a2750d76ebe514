//! The memory and the time that tracing takes from a program stay within their budgets, and are given back.
