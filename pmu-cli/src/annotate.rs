//! `pmu annotate`.

use crate::columns::{self, Printed, modelled, percent};
use crate::location::Location;
use crate::messages::{note, printable};
use crate::recording::{Input, Options};
use crate::{files, names, output, report};
use anyhow::{Result, bail};
use pmu_trace::Symbolizer;
use pmu_trace::function_pattern::FunctionPattern;
use pmu_trace::internal::{Annotated, Annotation, Cost};
use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  pmu annotate follow
  pmu annotate -i serial.log --elf kernel --top 1
  pmu record -e branch-misses:u -c 11 -- ./program && pmu annotate")]
pub(crate) struct Arguments {
    /// The function. The end of its path will do, as `parse` for `json::parse` [default: the hottest]
    function: Option<String>,
    /// perf's other way to name the function
    #[arg(short, long, value_name = "FUNCTION", conflicts_with = "function")]
    symbol: Option<String>,
    /// The recording: a perf.data or a kernel's log. - is standard input [default: perf.data]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Show this event [default: the first with samples]
    #[arg(short, long)]
    event: Option<String>,
    /// Show N functions, or with 0 all
    #[arg(long, value_name = "N", default_value_t = 3)]
    top: usize,
    /// Show only the instructions, and read no debugging information
    #[arg(long)]
    no_source: bool,
    #[command(flatten)]
    reading: Options,
    // These flags are accepted for perf's sake. What they ask for is always the case here.
    #[arg(long, hide = true)]
    stdio: bool,
    #[arg(short = 'n', long, hide = true)]
    show_nr_samples: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let location = Location::of(arguments.input.clone());
    let mut input = Input::open(location.path()?, &arguments.reading)?;
    let events = input.events(arguments.event.as_deref())?;
    let mut symbolizer = arguments.reading.symbolizer(!arguments.no_source)?;
    let mut annotation = Annotation::default();
    let totals = input.read(&mut symbolizer, |symbolizer, description, record| {
        annotation.add(symbolizer, description, record);
        Ok(())
    })?;
    input.note_gaps(&totals, false);
    names::note_problems(symbolizer.problems());
    let event = input.first_sampled(&events, &totals)?;
    let mut functions = annotation.functions(&symbolizer, event);
    if let Some(name) = arguments.function.as_ref().or(arguments.symbol.as_ref()) {
        keep_named(&mut functions, name)?;
    }

    let (description, mut out) = (input.description(), BufWriter::new(output::stdout()));
    report::print_event(&mut out, &description.events[event], &totals, event)?;
    if totals.exact_samples == 0 {
        writeln!(out, "# The samples are not precise, so each is some way past its instruction")?;
    }
    let top = if arguments.top == 0 { usize::MAX } else { arguments.top };
    let (shown, hidden) = functions.split_at(top.min(functions.len()));
    let mut listing = Listing {
        symbolizer: &symbolizer,
        all_events: totals.count_of(event).max(1) as f64,
        is_simulated: description.is_simulated(),
        sources: HashMap::new(),
    };
    shown.iter().try_for_each(|function| listing.print(&mut out, function))?;
    if !hidden.is_empty() {
        writeln!(out, "\n# {} more functions; name one, or --top 0 shows all", hidden.len())?;
    }
    out.flush()?;
    location.note_unread_pipe();
    Ok(ExitCode::SUCCESS)
}

/// Keeps those of that name, or failing that those that it stands for.
fn keep_named(functions: &mut Vec<Annotated>, name: &str) -> Result<()> {
    let (has_name, pattern) =
        (functions.iter().any(|it| *it.name == *name), FunctionPattern::new(name));
    let hottest = Vec::from_iter(functions.iter().take(5).map(|it| &*it.name)).join(", ");
    functions.retain(|it| if has_name { *it.name == *name } else { pattern.matches(&it.name) });
    if functions.is_empty() {
        let hint = if Path::new(name).exists() { ". To name a recording, use -i" } else { "" };
        bail!(printable(&format!(
            "{name} has no samples; the hottest functions are {hottest}{hint}"
        )));
    }
    Ok(())
}

struct Listing<'a> {
    symbolizer: &'a Symbolizer,
    all_events: f64,
    is_simulated: bool,
    /// The lines of each source file that has been read.
    sources: HashMap<String, Vec<String>>,
}

impl Listing<'_> {
    fn print(&mut self, out: &mut impl Write, function: &Annotated) -> io::Result<()> {
        let Annotated { name, file, cost, .. } = function;
        let (name, file) = (printable(name), printable(file.as_deref().unwrap_or("[unknown]")));
        let share = percent(cost.count as f64 / self.all_events);
        writeln!(out, "\n# {name} in {file}: {share} of the event; samples: {}", cost.samples)?;
        let instructions = function.instructions(self.symbolizer);
        if instructions.iter().all(|(it, _)| it.text.is_empty()) {
            note(format_args!(
                "no x86 code was found for {name}, so only its sampled addresses are shown"
            ));
        }
        let lines = Annotated::lines(&instructions);
        if !lines.is_empty() {
            let mut table = self.shares(cost, lines.values());
            table.push(Printed::text("Line", lines.keys().map(|(file, line)| place(file, *line))));
            table.push(Printed::text(
                "Source",
                lines.keys().map(|(file, line)| self.text(file, *line)),
            ));
            columns::print(out, &table)?;
        }
        let mut table = self.shares(cost, instructions.iter().map(|(_, cost)| cost));
        let code = || instructions.iter().map(|(instruction, _)| instruction);
        table.push(Printed::numbers(
            "Address",
            code().map(|it| format!("{:x}", it.addresses.start)),
        ));
        if !lines.is_empty() {
            let places = code().map(|it| it.source.as_ref().map(|(file, line)| place(file, *line)));
            table.push(Printed::text("Line", places.map(Option::unwrap_or_default)));
        }
        table.push(Printed::text("Instruction", code().map(|it| printable(&it.text))));
        columns::print(out, &table)
    }

    /// The columns of numbers. As in perf, a share is one of the function's own events.
    fn shares<'a>(
        &self,
        all: &Cost,
        costs: impl Iterator<Item = &'a Cost> + Clone,
    ) -> Vec<Printed> {
        let column = |heading: &str, cell: &dyn Fn(&Cost) -> String| {
            let cells =
                costs.clone().map(|it| if it.samples > 0 { cell(it) } else { String::new() });
            Printed::numbers(heading, cells)
        };
        let mut columns = vec![
            column("Share", &|it| percent(it.count as f64 / all.count.max(1) as f64)),
            column("Samples", &|it| it.samples.to_string()),
        ];
        if all.retire_latency() > Some(0.0) {
            let heading = format!("Retire latency{}", modelled(self.is_simulated));
            columns
                .push(column(&heading, &|it| format!("{:.1}", it.retire_latency().unwrap_or(0.0))));
        }
        columns
    }

    /// A line of a source file, which is empty if the file is not there.
    fn text(&mut self, file: &str, line: u32) -> String {
        let lines = self.sources.entry(file.into()).or_insert_with(|| {
            // The debugging information may name anything, such as a pipe or `-`.
            let path = Some(Path::new(file)).filter(|path| path.is_file() && *path != "-");
            let text = path.and_then(|path| files::read_text(path).ok()).unwrap_or_default();
            text.lines().map(|line| printable(&line.replace('\t', "    "))).collect()
        });
        line.checked_sub(1).and_then(|at| lines.get(at as usize)).cloned().unwrap_or_default()
    }
}

fn place(file: &str, line: u32) -> String {
    printable(&format!("{}:{line}", file.rsplit(['/', '\\']).next().unwrap_or(file)))
}
