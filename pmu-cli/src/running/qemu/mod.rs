//! `pmu qemu`.

mod processors;

use super::ending;
use crate::messages::note;
use crate::output::{Output, Permissions};
use anyhow::Result;
use clap::ArgGroup;
use pmu_host::internal::{Guest, GuestError, Observer};
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("program").args(["kernel", "uefi"]).multiple(true))]
#[command(after_help = "\
The guest's serial console is on standard input and output, and the exit status is QEMU's.
Instructions, branches, loads and stores are exact. Cycles, misses and mispredictions are modelled.
PMU_QEMU_SYSTEM names another QEMU than qemu-system-x86_64, and PMU_OVMF another OVMF.fd.

Examples:
  pmu qemu --cpu skylake --kernel vmlinuz --initrd initrd.img -- -m 2G
  pmu qemu --cpu alderlake-p --smp 2 --add-cpus 4:alderlake-e --disk disk.img
  pmu qemu --kernel vmlinuz --trace-msr boot.msr && pmu msr boot.msr")]
pub(crate) struct Arguments {
    #[command(flatten)]
    processors: processors::Arguments,
    /// The kernel: a bzImage, a Multiboot kernel, an ELF file with a PVH note, or with --uefi an EFI
    /// program
    #[arg(long, value_name = "IMAGE")]
    kernel: Option<PathBuf>,
    /// Its initial RAM disk
    #[arg(long, value_name = "FILE", requires = "program")]
    initrd: Option<PathBuf>,
    /// Its command line. A bzImage gets console=ttyS0 too, unless this names a console
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "program")]
    append: Option<OsString>,
    /// The raw image of a disk or a CD, which is never written. Without --kernel, the first one boots
    #[arg(long, value_name = "IMAGE")]
    disk: Vec<PathBuf>,
    /// Boot by OVMF, and not by SeaBIOS. It runs the EFI program, if one is given
    #[arg(long, value_name = "PROGRAM")]
    uefi: Option<Option<PathBuf>>,
    /// Log the guest's accesses to the PMU, as a script for `pmu msr`
    #[arg(long, value_name = "FILE")]
    trace_msr: Option<PathBuf>,
    /// Further arguments for QEMU
    #[arg(last = true, value_name = "QEMU-ARGS")]
    qemu_arguments: Vec<OsString>,
}

impl Arguments {
    fn guest(&self) -> Result<Guest> {
        let program = self.uefi.clone().flatten();
        anyhow::ensure!(
            program.is_none() || self.kernel.is_none(),
            "--uefi and --kernel both name a program"
        );
        let mut guest = Guest::default();
        guest.kernel = program.or(self.kernel.clone());
        let has_extras = self.initrd.is_some() || self.append.is_some();
        anyhow::ensure!(
            guest.kernel.is_some() || !has_extras,
            "--initrd and --append need a kernel"
        );
        guest.initrd = self.initrd.clone();
        guest.command_line = self.append.clone().unwrap_or_default();
        guest.disks = self.disk.clone();
        guest.is_uefi = self.uefi.is_some();
        guest.qemu_arguments = self.qemu_arguments.clone();
        Ok(guest)
    }

    /// The files that the run may read. QEMU's arguments name them alone or as in `file=disk.img,`.
    fn inputs(&self, guest: &Guest) -> Vec<PathBuf> {
        let mut inputs = [guest.disks.clone(), vec!["-".into()]].concat();
        inputs.extend(
            [guest.kernel.clone(), guest.initrd.clone(), Guest::qemu(), Guest::ovmf()]
                .into_iter()
                .flatten(),
        );
        inputs.extend(self.processors.files());
        for argument in &self.qemu_arguments {
            let parts = argument.as_bytes().split(|byte| matches!(byte, b',' | b'='));
            inputs.extend(parts.map(OsStr::from_bytes).chain([&**argument]).map(PathBuf::from));
        }
        inputs
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (chosen, guest) = (arguments.processors.resolve()?, arguments.guest()?);
    let output = arguments.trace_msr.as_deref();
    let output = output.map(|path| Output::new(path, Permissions::USUAL)).transpose()?;
    output.iter().try_for_each(|output| output.protect(arguments.inputs(&guest)))?;
    let mut trace = output.as_ref().map(Output::draft);

    pmu_host::internal::outlive_programs();
    let observer = Observer {
        script: trace.as_mut().map(|trace| trace as &mut dyn Write),
        note: &mut |text| note(text),
        name_of_event: &|cpu, selector| chosen.name_of_event(cpu, selector),
    };
    let status = match guest.run(&chosen.processors, observer) {
        Err(GuestError::Pmu { cpu, source }) => {
            let context = format!("cannot give a guest the PMU of {}", chosen.name_of(cpu));
            return Err(anyhow::Error::from_boxed(source).context(context));
        }
        // It names the file already.
        Err(GuestError::Script(error)) => return Err(error.into()),
        result => result?,
    };
    ending::note_if_killed("QEMU", status);
    trace.iter_mut().try_for_each(Write::flush)?;
    // If QEMU refused its arguments, an earlier trace is worth more than none.
    if let Some(output) = &output
        && output.size()? != 0
    {
        ending::commit(output)?;
    }
    Ok(ending::passed_on(status).into())
}
