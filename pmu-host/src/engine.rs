//! The choice of a source of instructions for a program.

use crate::source::ProgramSource;
use crate::source::ptrace::SingleSteps;
use crate::source::qemu_user::{NoQemu, Qemu};
use std::path::{Path, PathBuf};

/// A source of instructions.
pub struct Engine {
    name: &'static str,
    pub(crate) source: Box<dyn ProgramSource>,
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
    #[doc(alias = "ptrace")]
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
}
