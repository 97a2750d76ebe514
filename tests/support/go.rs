//! Go's toolchains, and the programs in `tests/go`.

use std::path::PathBuf;

use super::{Work, conda_package, source};

pub const NEWEST: &str = "1.26";

pub struct Go {
    /// None for the machine's own.
    root: Option<PathBuf>,
}

impl Go {
    pub const INSTALLED: Self = Self { root: None };

    /// None if it can't be fetched here.
    pub fn version(version: &str) -> Option<Self> {
        Some(Self { root: Some(conda_package(&format!("go-nocgo={version}"))?.join("go")) })
    }

    /// The start of a line of shell that runs it, with these variables.
    pub fn command(&self, variables: &str) -> String {
        let cache = source("target/go-cache");
        let go = self.root.as_ref().map_or("go".into(), |root| format!("GOROOT='{0}' '{0}/bin/go'", root.display()));
        format!(
            "env GOCACHE='{}' GOTOOLCHAIN=local GOFLAGS=-buildvcs=false CC=gcc CGO_ENABLED=0 {variables} {go}",
            cache.display()
        )
    }

    /// Builds one of the programs in the work's folder, under its own name.
    pub fn build(&self, work: &Work, name: &str, variables: &str, flags: &str) {
        let (folder, output) = (source("tests/go"), work.path(name));
        work.ok(&format!(
            "cd '{}' && {} build {flags} -o '{}' ./{name}",
            folder.display(),
            self.command(variables),
            output.display()
        ));
    }
}
