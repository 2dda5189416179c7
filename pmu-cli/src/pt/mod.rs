//! `pmu pt`: the packets, instructions and calls of an Intel PT trace.

mod arguments;
mod calls;
mod dump;
mod flow;
mod input;
mod lines;

use anyhow::Result;
use std::process::ExitCode;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print each packet on a line
    Dump(dump::Arguments),
    /// Print the address of each executed instruction, with events and errors in brackets
    Flow(flow::Arguments),
    /// Print a tree of the calls, or a timeline of them for Perfetto
    Calls(calls::Arguments),
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    match &arguments.command {
        Command::Dump(arguments) => dump::run(arguments),
        Command::Flow(arguments) => flow::run(arguments),
        Command::Calls(arguments) => calls::run(arguments),
    }?;
    Ok(ExitCode::SUCCESS)
}
