//! Choosing where a program's instructions come from.

use crate::messages::printable;
use anyhow::{Result, bail};
use pmu_host::Engine;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Kind {
    /// Run under qemu-user, which is fast enough for whole programs
    Qemu,
    /// Single-step with ptrace, which needs nothing installed
    Step,
}

#[derive(clap::Args)]
#[group(id = "engine-choice")]
pub(crate) struct Choice {
    /// How to run the program [default: qemu if it can be had, and otherwise step]
    #[arg(long)]
    engine: Option<Kind>,
}

pub(crate) struct Found {
    pub(crate) engine: Engine,
    pub(crate) kind: Kind,
    /// What to tell a user who gets single steps without having asked for them. It is one line.
    pub(crate) fallback: Option<String>,
}

impl Choice {
    pub(crate) fn resolve(&self) -> Result<Found> {
        let step = |fallback| Found { engine: Engine::step(), kind: Kind::Step, fallback };
        if self.engine == Some(Kind::Step) {
            return Ok(step(None));
        }
        match Engine::qemu() {
            Ok(engine) => Ok(Found { engine, kind: Kind::Qemu, fallback: None }),
            Err(why) if self.engine.is_some() => bail!("cannot use --engine qemu: {why}"),
            Err(why) => {
                let why = printable(&why.to_string().replace('\n', " "));
                Ok(step(Some(format!("single-stepping, which is slow: {why}"))))
            }
        }
    }
}
