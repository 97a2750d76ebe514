//! Installs the probes in a process, and removes them again.
//!
//! An installation has three parts, which go in in this order and come out in the reverse:
//!
//! ```text
//! 1. the probes' memory   | private part | shared part |             memory, private_memory, claim
//!                                 ^ read and written by
//! 2. each module's stubs  | header | undo table | probes | stubs |   stubs, stub_file, tables
//!                                                           ^ jumped to from
//! 3. the jumps            the module's own code                      jumps, restore
//! ```
//!
//! The process itself holds everything that is needed to undo an installation. So a removal works the same for a
//! forked child, and after the recorder has been killed.

mod claim;
mod confinement;
mod copies;
mod jumps;
mod memfd;
mod memory;
mod pages;
mod private_memory;
mod restore;
mod stub_file;
mod stubs;
mod syscalls;
mod tables;
mod trial;

use anyhow::Result;
use slowcall_instrument::abi::layout::ProbeId;
use slowcall_instrument::plan::Skip;
use slowcall_instrument::probe::ProbeSettings;

use claim::{Claim, RecorderIdentity};
use jumps::Installer;
use private_memory::PrivateMemory;

use crate::process::{Process, ProcessControl};

pub use claim::recorder_identity;
pub use jumps::{MapProbeMemory, ModuleToPatch, StubAddressTaken};
pub use memory::{ProbeMemory, check_can_map};
pub use restore::{Uninstalled, uninstall};
pub use stub_file::switches::{StubSwitches, SwitchPosition};
pub use stubs::{ModuleStubs, StubCapacity, StubsSpec};
pub use trial::try_mapping;

/// The rest of the recorder reaches an installation through the probes' memory. These methods only forward.
impl ProbeMemory {
    /// Brings the process's code in line with `loaded`, which are all its modules that have stubs. If the process lacks
    /// this memory, `map_memory` maps it, as the first step of the first pause. Returns the skipped functions.
    pub fn install(
        &self,
        control: &mut ProcessControl<'_>,
        settings: &ProbeSettings,
        loaded: &mut [ModuleToPatch<'_>],
        map_memory: Option<MapProbeMemory<'_>>,
    ) -> Result<Vec<(ProbeId, Skip)>> {
        Installer::new(self.base, loaded).run(control, settings, map_memory)
    }

    /// Restores the code of the chosen functions. Pauses the process only if it has the jumps of any of them.
    pub fn remove_jumps(
        &self,
        control: &mut ProcessControl<'_>,
        is_chosen: &(dyn Fn(ProbeId) -> bool + Sync),
    ) -> Result<()> {
        restore::remove_jumps(control, self.base, is_chosen)
    }

    /// The process's id as its probes know it. A `vfork` child shows its parent's id.
    pub fn own_pid(&self, process: &Process) -> Result<u32> {
        PrivateMemory::new(process, self.base).own_pid()
    }

    /// The [`recorder_identity`] of the recorder that last claimed the process. That recorder may be gone.
    pub fn claim_holder(&self, process: &Process) -> Option<[u64; 3]> {
        Claim::new(process, self.base).holder().map(RecorderIdentity::to_words)
    }

    /// Whether this recorder has claimed the process.
    pub fn is_ours(&self, process: &Process) -> bool {
        Claim::new(process, self.base).is_ours()
    }

    /// The pid of another recorder that is tracing the process, in that recorder's own PID namespace.
    pub fn other_recorder(&self, process: &Process) -> Option<u32> {
        Claim::new(process, self.base).other_recorder()
    }
}
