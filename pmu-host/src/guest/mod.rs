//! Whole kernels under QEMU's system emulator, with the simulated PMU.
//!
//! The monitor of `pmu-qemu` reports the guest's exits, and the blocks of code that it runs. The [`hypervisor`]
//! answers the former through `Vpmu`, and the [`flow`] retires the latter on the simulator. The guest
//! runs ahead for as long as no PMI can be due, and then waits for the [`server`] to catch up.

mod code;
mod control;
mod error;
mod flow;
mod hypervisor;
mod identity;
mod image;
mod journal;
mod launch;
mod retiring;
mod server;

pub use error::GuestError;

use hypervisor::Hypervisor;
use journal::Journal;
use launch::Launcher;
use pmu_sim::Machine;
use server::{Progress, Server};
use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitStatus;

const NO_MONITOR: &str = "QEMU ended before its firmware had started the monitor, so nothing had a PMU; it needs SeaBIOS";

/// A kernel to boot in QEMU, on one CPU that has a simulated PMU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Guest {
    /// A bzImage, a Multiboot kernel, or an ELF file with a PVH note.
    pub kernel: PathBuf,
    /// Its initial RAM disk.
    pub initrd: Option<PathBuf>,
    /// Its command line. A bzImage gets `console=ttyS0` too, unless this names a console.
    pub command_line: OsString,
    /// Further arguments for QEMU.
    pub qemu_arguments: Vec<OsString>,
}

impl Guest {
    /// With no RAM disk, and no arguments.
    pub fn new(kernel: impl Into<PathBuf>) -> Self {
        let (command_line, qemu_arguments) = Default::default();
        Self { kernel: kernel.into(), initrd: None, command_line, qemu_arguments }
    }

    /// Runs it until QEMU ends, with its serial console on standard input and output.
    ///
    /// Its accesses to the PMU go to `script`, in the form that [`pmu_sim::internal::script`] reads. That
    /// stays empty only if QEMU ends before the boot. Each fault and each warning is explained to
    /// `note`, once.
    pub fn run(
        &self,
        machine: Machine,
        script: &mut dyn Write,
        note: &mut dyn FnMut(&str),
    ) -> Result<ExitStatus, GuestError> {
        let arguments = launch::arguments_for(self, &machine)?;
        let hypervisor = Hypervisor::new(machine)?;
        let launcher = Launcher::find()?;
        let mut qemu = launcher.start(&arguments)?;
        let progress = Server::new(hypervisor, Journal::new(script, note)).serve(&mut qemu)?;
        let status = qemu.wait()?;
        match progress {
            Progress::Nothing => launcher.check_plugin()?,
            // With 1, QEMU has said itself why it could not start.
            Progress::Loaded if status.code() != Some(1) => note(NO_MONITOR),
            _ => {}
        }
        Ok(status)
    }
}
