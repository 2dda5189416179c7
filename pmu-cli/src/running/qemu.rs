//! `pmu qemu`.

use super::ending;
use crate::cpu;
use crate::messages::note;
use crate::output::{Output, Permissions};
use anyhow::{Context, Result};
use pmu_host::internal::{Guest, GuestError};
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
The guest's serial console is on standard input and output, and the exit status is QEMU's.
Instructions, branches, loads and stores are counted. Cycles are modelled: one for each instruction.
PMU_QEMU_SYSTEM names another QEMU than qemu-system-x86_64.

Examples:
  pmu qemu --cpu skylake --kernel vmlinuz --initrd initrd.img -- -m 2G
  pmu qemu --kernel vmlinuz --trace-msr boot.msr && pmu msr boot.msr")]
pub(crate) struct Arguments {
    #[command(flatten)]
    cpu: cpu::Choice,
    /// The kernel: a bzImage, a Multiboot kernel, or an ELF file with a PVH note
    #[arg(long, value_name = "IMAGE")]
    kernel: PathBuf,
    /// Its initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Its command line. A bzImage gets console=ttyS0 too, unless this names a console
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    append: Option<OsString>,
    /// Log the guest's accesses to the PMU, as a script for `pmu msr`
    #[arg(long, value_name = "FILE")]
    trace_msr: Option<PathBuf>,
    /// Further arguments for QEMU
    #[arg(last = true, value_name = "QEMU-ARGS")]
    qemu_arguments: Vec<OsString>,
}

impl Arguments {
    /// The files that the run may read. QEMU's arguments name them alone or as in `file=disk.img,`.
    fn inputs(&self) -> Vec<PathBuf> {
        let mut inputs = vec![self.kernel.clone(), "-".into()];
        inputs.extend(self.initrd.clone());
        inputs.extend(self.cpu.file().map(PathBuf::from));
        inputs.extend(Guest::qemu());
        for argument in &self.qemu_arguments {
            let parts = argument.as_bytes().split(|byte| matches!(byte, b',' | b'='));
            inputs.extend(parts.map(OsStr::from_bytes).chain([&**argument]).map(PathBuf::from));
        }
        inputs
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let cpu = arguments.cpu.resolve()?;
    let mut guest = Guest::new(&arguments.kernel);
    guest.initrd = arguments.initrd.clone();
    guest.command_line = arguments.append.clone().unwrap_or_default();
    guest.qemu_arguments = arguments.qemu_arguments.clone();

    let output = arguments.trace_msr.as_deref();
    let output = output.map(|path| Output::new(path, Permissions::USUAL)).transpose()?;
    output.iter().try_for_each(|output| output.protect(arguments.inputs()))?;
    let mut trace = output.as_ref().map(Output::draft);

    pmu_host::internal::outlive_programs();
    let script: &mut dyn Write = match &mut trace {
        Some(trace) => trace,
        None => &mut io::sink(),
    };
    let status = match guest.run(cpu.machine, script, &mut |text| note(text)) {
        Err(error @ GuestError::Pmu(_)) => {
            return Err(error).context(format!("cannot give a guest the PMU of {}", cpu.name));
        }
        // It names the file already.
        Err(GuestError::Script(error)) => return Err(error.into()),
        result => result?,
    };
    script.flush()?;
    // If QEMU refused its arguments, an earlier trace is worth more than none.
    if let Some(output) = &output
        && output.size()? != 0
    {
        ending::commit(output)?;
    }
    Ok(ending::passed_on(status).into())
}
