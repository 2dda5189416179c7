//! From the names that the user typed to events.

use crate::cpu::Cpu;
use crate::messages::{note, printable};
use anyhow::{Result, anyhow};
use pmu_core::Event;
use pmu_core::syntax::{self, Cause};
use pmu_events::{Catalogue, DIRECTORY_VARIABLE};
use std::ffi::OsString;
use std::path::Path;

#[derive(clap::Args)]
pub(crate) struct EventFiles {
    /// A copy of Intel's perfmon repository, for the events that are not built in
    #[arg(long = "events", value_name = "DIR", env = DIRECTORY_VARIABLE, hide_env_values = true)]
    #[arg(value_hint = clap::ValueHint::DirPath)]
    directory: Option<OsString>,
}

impl EventFiles {
    pub(crate) fn directory(&self) -> Option<&Path> {
        self.directory.as_deref().filter(|directory| !directory.is_empty()).map(Path::new)
    }

    pub(crate) fn catalogue(&self, cpu: &Cpu) -> Result<Catalogue> {
        let catalogue = Catalogue::new(&cpu.cpuid(), self.directory())?;
        if let (Some(directory), None) = (self.directory(), catalogue.file()) {
            note(format_args!(
                "{} has no file for {}; only built-in events are known",
                directory.display(),
                cpu.name
            ));
        }
        Ok(catalogue)
    }
}

/// An event, and what the user calls it.
pub(crate) struct Chosen {
    pub(crate) name: String,
    pub(crate) event: Event,
}

/// The groups of one list. An event outside braces is a group of its own.
pub(crate) fn parse(list: &str, catalogue: &Catalogue) -> Result<Vec<Vec<Chosen>>> {
    let mut groups: Vec<Vec<Chosen>> = Vec::new();
    for parsed in syntax::parse(list, &|name| catalogue.find(name)) {
        let parsed = parsed.map_err(|error| match error.cause {
            Cause::UnknownEvent => catalogue.unknown(error.text).into(),
            _ => anyhow!("in `{}`: {error}", printable(list)),
        })?;
        groups.resize_with(parsed.group + 1, Vec::new);
        groups[parsed.group].push(Chosen { name: printable(parsed.text), event: parsed.event });
    }
    Ok(groups)
}

/// The groups of all the `-e` flags.
pub(crate) fn parse_all(lists: &[String], catalogue: &Catalogue) -> Result<Vec<Vec<Chosen>>> {
    let mut groups = Vec::new();
    for list in lists {
        groups.extend(parse(list, catalogue)?);
    }
    Ok(groups)
}
