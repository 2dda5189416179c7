//! Whole kernels under QEMU's system emulator, with the simulated PMU.
//!
//! The plugin of `pmu-qemu` reports the guest's exits, and the blocks of code that it runs. The
//! [`server`] passes each exit to a [`Vcpu`], and each block to a [`flow`], which retires it on that
//! vCPU's simulated CPU. The guest runs ahead for as long as no PMI can be due, and then waits for the
//! server to catch up.

mod blocks;
mod control;
mod flow;
mod image;
mod launch;
mod server;

use crate::cpu::{Supplies, Supply};
use crate::os::vm::{AccessLog, GuestError, Vcpu};
use launch::Launcher;
use pmu_sim::Machine;
use server::{Progress, Server};
use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitStatus;

/// The plugin reports nothing but blocks.
const SUPPLIES: Supplies = Supplies {
    data_addresses: Supply::Missing("data addresses"),
    registers: Supply::Missing("registers"),
    xmm: Supply::Missing("XMM registers"),
    ptwrite: Supply::Missing("PTWRITE"),
};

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
        let vcpus = vec![Vcpu::new(0, machine, SUPPLIES)?];
        let launcher = Launcher::find()?;
        let mut qemu = launcher.start(&arguments)?;
        let progress = Server::new(vcpus, AccessLog::new(script, note)).serve(&mut qemu)?;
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
