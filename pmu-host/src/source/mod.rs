//! The sources of instructions: the ways of finding out what real code runs.
//!
//! Each feeds a [`Cpu`](crate::cpu::Cpu), and declares what it [`Supplies`].
//!
//! | Source | Runs | Finds its instructions by |
//! |---|---|---|
//! | [`ptrace`] | a program | single-stepping it from another process |
//! | [`qemu_user`] | a program | a plugin in `qemu-x86_64` |
//! | [`trap_flag`] | a closure in this process | a SIGTRAP after each instruction |
//! | [`qemu_system`] | a whole kernel | a plugin in `qemu-system-x86_64` |

pub(crate) mod ptrace;
pub(crate) mod qemu_system;
pub(crate) mod qemu_user;
pub(crate) mod trap_flag;

use crate::cpu::Supplies;
use crate::job::{Error, Outcome};
use crate::os::linux::System;
use std::ffi::{OsStr, OsString};

/// A source that runs Linux programs, and so can be an [`Engine`](crate::Engine).
pub(crate) trait ProgramSource: Send + Sync {
    fn supplies(&self) -> Supplies;

    /// Runs a program until its first process ends. Its instructions go to the CPU of `system`, and
    /// its forks, execs and mappings to the kernel.
    fn run(
        &self,
        program: &OsStr,
        arguments: &[OsString],
        system: &mut System<'_>,
    ) -> Result<Outcome, Error>;
}
