//! The ways of finding out what a program runs.

use crate::needs::Needs;
use crate::outcome::{Error, Outcome};
use crate::ptrace::SingleSteps;
use crate::qemu::{NoQemu, Qemu};
use crate::run_loop::{RunLoop, Source};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// A source of instructions.
pub struct Engine {
    name: &'static str,
    source: Box<dyn Source>,
    program: Option<PathBuf>,
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Engine {
    /// Single steps, with ptrace. It needs nothing installed and runs the program natively, at some
    /// tens of thousands of instructions a second.
    pub fn step() -> Self {
        Self { name: "step", source: Box::new(SingleSteps), program: None }
    }

    /// A plugin in `qemu-x86_64`, at hundreds of millions of instructions a second. The error says
    /// why that is not to be had, and what to install.
    pub fn qemu() -> Result<Self, NoQemu> {
        let qemu = Qemu::find()?;
        Ok(Self { name: "qemu", program: Some(qemu.path.clone()), source: Box::new(qemu) })
    }

    /// `step` or `qemu`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The outside program that it runs, if any.
    #[doc(hidden)]
    pub fn program(&self) -> Option<&Path> {
        self.program.as_deref()
    }

    pub(crate) fn check(&self, needs: Needs) -> Result<(), Error> {
        let lacking = if needs.xmm { Some("XMM registers") } else { self.source.lacks(needs) };
        lacking.map_or(Ok(()), |what| Err(Error::Unsupplied { engine: self.name, what }))
    }

    pub(crate) fn run(
        &self,
        program: &OsStr,
        arguments: &[OsString],
        into: &mut RunLoop<'_>,
    ) -> Result<Outcome, Error> {
        self.source.run(program, arguments, into)
    }
}
