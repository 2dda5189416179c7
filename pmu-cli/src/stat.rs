//! `pmu stat`.

use crate::cpu;
use crate::events::{self, Chosen};
use crate::files::Output;
use crate::program::{self, Program};
use anyhow::Result;
use pmu_core::{Count, Error, Refusal};
use pmu_host::Session;
use pmu_sim::Fidelity;
use std::io::{self, Cursor, Write};
use std::path::PathBuf;
use std::process::ExitCode;

/// Those that the processor lacks are left out.
const USUAL_EVENTS: &str =
    "instructions:u,cycles:u,branches:u,L1-dcache-loads:u,L1-dcache-stores:u";

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pmu stat -e instructions:u,branches:u -- ls -l")]
pub(crate) struct Arguments {
    #[command(flatten)]
    cpu: cpu::Choice,
    #[command(flatten)]
    source: events::Source,
    #[arg(short = 'e', long = "event", value_name = "EVENTS", help = format!("Events in perf's syntax; see `pmu list` [default: {USUAL_EVENTS}]"))]
    lists: Vec<String>,
    /// Print one line of fields for each event, with SEP between them
    #[arg(short = 'x', long = "field-separator", value_name = "SEP", allow_hyphen_values = true)]
    separator: Option<String>,
    /// Write the counts to FILE, and not to standard error
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    program: Program,
}

/// One event's result.
struct Row {
    name: String,
    /// `None` if the processor lacks the event.
    count: Option<Count>,
    fidelity: Fidelity,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let cpu = arguments.cpu.resolve(cpu::USUAL)?;
    let session = program::session(&cpu)?;
    let catalogue = arguments.source.catalogue(&cpu)?;
    let mut groups = events::parse_all(&arguments.lists, &catalogue)?;
    if groups.is_empty() {
        groups = events::parse(USUAL_EVENTS, &catalogue)?;
        groups.retain(|group| {
            group.iter().all(|chosen| chosen.event.encoding(session.capabilities()).is_ok())
        });
    }
    let open = |group: &Vec<Chosen>| match program::open(&session, group) {
        Err(Error::Refused { reason: Refusal::NotOnThisCore | Refusal::NoCounter, .. })
            if group.len() == 1 =>
        {
            Ok(None)
        }
        opened => opened.map(Some).map_err(program::explain),
    };
    let opened = groups.iter().map(open).collect::<Result<Vec<_>>>()?;
    let output =
        arguments.output.as_deref().filter(|path| *path != "-").map(Output::new).transpose()?;

    let status = arguments.program.run(&session, &[], |_| Ok(()))?;

    let mut rows = Vec::new();
    for (group, opened) in groups.into_iter().zip(opened) {
        for (index, Chosen { name, event }) in group.into_iter().enumerate() {
            let count = opened
                .and_then(|group| group.get(index))
                .map(|id| session.driver().read(id))
                .transpose()?;
            rows.push(Row { name, count, fidelity: program::fidelity(&session, &event) });
        }
    }
    let simulated = format!("The processor ({}) is simulated, and sees user code only.", cpu.name);
    let report = match &arguments.separator {
        Some(separator) => fields(&rows, separator, &session) + &format!("# {simulated}\n"),
        None => format!(
            "\n Performance counter stats for '{}':\n\n{}\n {simulated}\n\n",
            arguments.program.command_line(),
            table(&rows)
        ),
    };
    match output {
        Some(output) => output.commit(Cursor::new(report), false)?,
        // With nobody to tell, the program's status is all that is left to pass on.
        None => _ = io::stderr().write_all(report.as_bytes()),
    }
    Ok(status)
}

impl Row {
    /// The count, scaled if the event was multiplexed, or why there is none.
    fn value(&self) -> Result<u64, &'static str> {
        let count = self.count.ok_or("<not supported>")?;
        if self.fidelity == Fidelity::NotModelled {
            return Err("<not modelled>");
        }
        count.estimate().ok_or("<not counted>")
    }

    fn is_modelled(&self) -> bool {
        self.value().is_ok() && self.fidelity != Fidelity::Exact
    }

    /// The share of the time for which it had a counter, if that was not all of it.
    fn percent_running(&self) -> Option<f64> {
        let count = self.count.filter(|count| count.time_running() != count.time_enabled())?;
        Some(100.0 * count.time_running() as f64 / count.time_enabled() as f64)
    }
}

fn table(rows: &[Row]) -> String {
    let width = rows.iter().map(|row| row.name.chars().count()).max().unwrap_or(0).max(25);
    let line = |row: &Row| {
        let value = row.value().map_or_else(String::from, with_commas);
        let remark = if row.is_modelled() { "# modelled" } else { "" };
        let running =
            row.percent_running().map_or(String::new(), |percent| format!("({percent:.2}%)"));
        format!("{value:>18}      {:width$} {remark:12} {running}", row.name).trim_end().to_owned()
            + "\n"
    };
    rows.iter().map(line).collect()
}

/// perf's fields: count, unit, event, nanoseconds running, percentage running, and a derived value
/// with its unit. The last of these says `modelled` where the count is.
fn fields(rows: &[Row], separator: &str, session: &Session) -> String {
    let separator = if separator == "\\t" { "\t" } else { separator };
    let line = |row: &Row| {
        let needs_quotes =
            row.name.contains('"') || !separator.is_empty() && row.name.contains(separator);
        let fields = [
            row.value().map_or_else(String::from, |value| value.to_string()),
            String::new(),
            if needs_quotes {
                format!("\"{}\"", row.name.replace('"', "\"\""))
            } else {
                row.name.clone()
            },
            session.nanoseconds(row.count.map_or(0, |count| count.time_running())).to_string(),
            format!("{:.2}", row.percent_running().unwrap_or(100.0)),
            String::new(),
            if row.is_modelled() { "modelled" } else { "" }.into(),
        ];
        fields.join(separator) + "\n"
    };
    rows.iter().map(line).collect()
}

fn with_commas(value: u64) -> String {
    match value / 1000 {
        0 => value.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), value % 1000),
    }
}
