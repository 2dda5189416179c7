//! `pmu msr`.

use crate::messages::name_of;
use crate::{cpu, files, output};
use anyhow::{Context, Result};
use pmu_sim::Simulator;
use pmu_sim::internal::script;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
A script has one command on each line. Numbers are decimal or 0x, and # starts a comment.
  wrmsr ADDR VALUE
  rdmsr ADDR
  rdpmc INDEX
  run N [user|kernel]    N plain instructions

Examples:
  echo 'wrmsr 0x38f 0xff' | pmu msr --cpu skylake
  printf 'wrmsr 0x186 0x4100c0\\nrun 5\\nrdpmc 0\\n' | pmu msr --cpu skylake")]
pub(crate) struct Arguments {
    #[command(flatten)]
    cpu: cpu::Choice,
    /// The script. - is standard input
    #[arg(value_name = "FILE", default_value = "-")]
    script: PathBuf,
}

/// A fault is an answer, and so no failure.
pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let simulator = Simulator::new(arguments.cpu.resolve()?.machine);
    let commands = files::read_text(&arguments.script).and_then(|text| Ok(script::parse(&text)?));
    let mut out = BufWriter::new(output::stdout());
    for command in commands.with_context(|| name_of(&arguments.script))? {
        writeln!(out, "{}", command.run(&simulator))?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
