//! `pmu completions`.

use crate::output;
use anyhow::Result;
use clap_complete::Shell;
use std::io::Write;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(pmu completions bash)
  pmu completions zsh > _pmu        # for a directory of $fpath
  pmu completions fish > pmu.fish   # for ~/.config/fish/completions")]
pub(crate) struct Arguments {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(crate) fn run(arguments: &Arguments, mut command: clap::Command) -> Result<ExitCode> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "pmu", &mut script);
    output::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
