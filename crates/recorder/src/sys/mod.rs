//! Thin layers over the kernel's interfaces: ptrace, `/proc`, signals, scheduling, seccomp, SELinux and cgroups.

pub mod alarm;
pub mod cgroup;
mod classic_bpf;
pub mod headroom;
pub mod maps;
pub(crate) mod pidfd;
pub mod priority;
pub mod procfs;
pub mod ptrace;
pub mod rights;
pub mod seccomp;
pub mod selinux;
pub mod signals;
pub mod terminal;
