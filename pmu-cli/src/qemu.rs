//! `pmu qemu`.

use crate::files::{self, Output};
use crate::{cpu, note};
use anyhow::{Context, Result, ensure};
use pmu_host::internal::{Guest, GuestError};
use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
The guest's serial console is on standard input and output, and the exit status is QEMU's.
Instructions, branches, loads and stores are counted. Cycles are modelled: one for each instruction.
PMU_QEMU_SYSTEM names another QEMU than qemu-system-x86_64.

Examples:
  pmu qemu --cpu skylake --kernel vmlinuz --initrd initrd.img -- -m 2G
  pmu qemu --kernel my-kernel.elf --trace-msr boot.msr -- -device isa-debug-exit,iobase=0xf4")]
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

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let cpu = arguments.cpu.resolve(cpu::USUAL)?;
    let mut guest = Guest::new(&arguments.kernel);
    guest.initrd = arguments.initrd.clone();
    guest.command_line = arguments.append.clone().unwrap_or_default();
    guest.qemu_arguments = arguments.qemu_arguments.clone();

    let output = arguments.trace_msr.as_deref().map(|path| {
        let mut inputs = arguments.initrd.iter().chain([&arguments.kernel]);
        let is_input = inputs.any(|input| files::are_same(input, path));
        ensure!(!is_input, "--trace-msr would overwrite {}", files::name_of(path));
        Output::new(path)
    });
    let output = output.transpose()?;
    let mut trace = output.as_ref().map(Output::scratch).transpose()?.map(BufWriter::new);

    pmu_host::internal::outlive_programs();
    let script: &mut dyn Write = match &mut trace {
        Some(trace) => trace,
        None => &mut io::sink(),
    };
    let status = match guest.run(cpu.machine, script, &mut |text| note(text)) {
        Err(error @ GuestError::Pmu(_)) => {
            return Err(error).context(format!("cannot give a guest the PMU of {}", cpu.name));
        }
        result => result?,
    };
    if let (Some(output), Some(trace)) = (output, trace) {
        let trace = trace.into_inner()?;
        // If QEMU refused its arguments, an earlier trace is worth more than none.
        if trace.metadata()?.len() != 0 {
            output.commit(trace, false)?;
        }
    }
    Ok((status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8).into())
}
