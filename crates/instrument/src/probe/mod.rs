//! What the probes are asked to do, in terms that are the same on any processor.

mod action;
mod hook;
mod settings;
mod stub_spec;

pub use action::{ActionKind, AttachPoint, BpfEnv, ModuleActions, ProbeAction};
pub use hook::Hook;
pub use settings::{ModuleCode, ProbeClock, ProbeSettings, Rseq};
pub use stub_spec::{CallRecords, StubSpec};
