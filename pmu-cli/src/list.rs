//! `pmu list`.

use crate::messages::printable;
use crate::{cpu, events, output};
use anyhow::{Result, bail};
use pmu_events::{Catalogue, Entry, Processor, Tables};
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  pmu list
  pmu list --cpu skylake 'mem_load*miss'
  pmu list --cpu skylake --also-for alderlake --emit-rust cycles BR_INST_RETIRED.NEAR_CALL")]
pub(crate) struct Arguments {
    #[command(flatten)]
    cpu: cpu::Choice,
    #[command(flatten)]
    event_files: events::EventFiles,
    /// Print the events as Rust constants, for a kernel to include
    #[arg(long)]
    emit_rust: bool,
    /// With --emit-rust, a further processor: a code name, or a key such as GenuineIntel-6-55-4
    #[arg(long, value_name = "PROCESSOR", requires = "emit_rust")]
    also_for: Vec<String>,
    /// Part of a name, or a whole one with * and ?. With --emit-rust, a whole name is that event
    /// alone
    #[arg(value_name = "PATTERN")]
    patterns: Vec<String>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let cpu = arguments.cpu.resolve()?;
    let catalogue = arguments.event_files.catalogue(&cpu)?;
    let everything = [String::new()];
    let patterns =
        if arguments.patterns.is_empty() { &everything[..] } else { &arguments.patterns };
    let mut out = BufWriter::new(output::stdout());
    if arguments.emit_rust {
        let tables = match arguments.event_files.directory() {
            Some(directory) => Tables::new().directory(directory),
            None => Tables::new().builtins_only(),
        };
        let tables = tables.processor(Processor::of(&cpu.cpuid())?).processors(&arguments.also_for);
        out.write_all(tables.events(names_to_emit(patterns, &catalogue)).generate()?.as_bytes())?;
    } else {
        for pattern in patterns {
            let entries = catalogue.list(pattern);
            match (entries.is_empty(), &catalogue.suggest(pattern)[..]) {
                (false, _) => entries.iter().try_for_each(|entry| show(&mut out, entry))?,
                (true, _) if pattern.is_empty() => {
                    bail!("{} has no events; see `pmu info`", cpu.name)
                }
                (true, []) => bail!("no event of {} fits `{}`", cpu.name, printable(pattern)),
                (true, near) => bail!(
                    "no event of {} fits `{}`; near it: {}",
                    cpu.name,
                    printable(pattern),
                    near.join(", ")
                ),
            }
        }
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// What fits nothing is passed on as a name, since a further processor may have it.
fn names_to_emit<'a>(patterns: &'a [String], catalogue: &'a Catalogue) -> Vec<&'a str> {
    let mut names = Vec::new();
    for pattern in patterns.iter().flat_map(|list| list.split(',')).map(str::trim) {
        let fitting = catalogue.list(pattern);
        if catalogue.find(pattern).is_some() || fitting.is_empty() {
            names.push(pattern);
        } else {
            names.extend(fitting.iter().map(|entry| entry.name));
        }
    }
    names
}

fn show(out: &mut impl Write, entry: &Entry<'_>) -> io::Result<()> {
    let names: Vec<&str> = [entry.name].into_iter().chain(entry.aliases.iter().copied()).collect();
    let deprecated = if entry.deprecated { " (deprecated)" } else { "" };
    writeln!(
        out,
        "  {}{deprecated}\n       [{}]",
        printable(&names.join(" OR ")),
        printable(entry.description)
    )
}
