//! The `pmu` command. It holds the arguments and the printing; the work is in the libraries.

mod convert;
mod cpu;
mod encode;
mod engine;
mod events;
mod files;
mod info;
mod list;
mod msr;
mod program;
mod pt;
mod qemu;
mod record;
mod recording;
mod report;
mod stat;

use clap::Parser;
use pmu_trace::internal::printable;
use std::io::{self, Write};
use std::process::ExitCode;

/// Intel's performance-monitoring unit, without the hardware.
///
/// Programs run under the real driver on a simulated processor, so this works on any x86-64 Linux
/// machine. Flags and output follow perf wherever perf has them.
#[derive(Parser)]
#[command(name = "pmu", version)]
enum Command {
    /// Show what a processor's PMU offers, or why it has none
    Info(info::Arguments),
    /// Count the events of a program
    Stat(stat::Arguments),
    /// Sample a program into a perf.data
    Record(record::Arguments),
    /// Show the hottest functions, branches or memory accesses of a recording
    Report(report::Arguments),
    /// Turn a recording into a flame graph, or a file for another tool
    Convert(convert::Arguments),
    /// Decode an Intel PT trace
    Pt(pt::Arguments),
    /// List a processor's events
    List(list::Arguments),
    /// Show the register values that select events
    Encode(encode::Arguments),
    /// Replay a script of register accesses, and explain each fault
    Msr(msr::Arguments),
    /// Boot a kernel in QEMU, and give it a processor's PMU
    Qemu(qemu::Arguments),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Info(arguments) => info::run(&arguments),
        Command::Stat(arguments) => stat::run(&arguments),
        Command::Record(arguments) => record::run(&arguments),
        Command::Report(arguments) => report::run(&arguments),
        Command::Convert(arguments) => convert::run(&arguments),
        Command::Pt(arguments) => pt::run(&arguments),
        Command::List(arguments) => list::run(&arguments),
        Command::Encode(arguments) => encode::run(&arguments),
        Command::Msr(arguments) => msr::run(&arguments),
        Command::Qemu(arguments) => qemu::run(&arguments),
    };
    result.unwrap_or_else(|error| {
        // The reader has all that it wants, as `head` does.
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        note(format_args!("{error:#}"));
        program::status_of_failure(&error)
    })
}

/// Tells the user something. Unlike `eprintln!`, it does not panic if nobody is listening.
fn note(message: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "pmu: {message}");
}
