//! `pmu convert`.

use crate::files::{self, Output};
use crate::recording::{Input, Options};
use crate::{note, printable};
use anyhow::{Context, Result, bail, ensure};
use pmu_trace::export::{Detail, Stacks, Timeline};
use pmu_trace::internal::TIMER_REMARK;
use pmu_trace::internal::Totals;
use pmu_trace::{Record, Symbolizer, What, perf_data};
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pmu convert perf.data -o flames.svg\n  \
    perf record -g -o - ls | pmu convert - --format folded")]
pub(crate) struct Arguments {
    /// A perf.data or a kernel's log, or - for standard input
    file: PathBuf,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "OUT", default_value = "-")]
    output: PathBuf,
    /// [default: as the name of OUT suggests]
    #[arg(short, long, ignore_case = true)]
    format: Option<Format>,
    /// Take only this event. Folded stacks and a flame graph otherwise take the first with samples
    #[arg(short, long)]
    event: Option<String>,
    /// Give each frame its source line. For pprof they always have it
    #[arg(long, conflicts_with = "no_inline")]
    lines: bool,
    /// Leave out inlined functions and source lines, and read no debugging information
    #[arg(long)]
    no_inline: bool,
    #[command(flatten)]
    reading: Options,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// A plain perf.data (*.data, *.perf)
    Perf,
    /// A line for each stack (*.folded, *.collapsed, *.txt)
    Folded,
    /// A flame graph (*.svg)
    Flamegraph,
    /// A profile for pprof (*.pprof, *.prof, *.pb, each perhaps with .gz)
    Pprof,
    /// Stacks along time, for Perfetto (*.json, *.perfetto, *.pftrace, *.perfetto-trace, *.trace)
    Perfetto,
}

impl Format {
    fn suggested_by(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
        let (name, is_gzip) = name.strip_suffix(".gz").map_or((&*name, false), |it| (it, true));
        match name.rsplit('.').next()? {
            "pprof" | "prof" | "pb" => Some(Self::Pprof),
            _ if is_gzip => None,
            "data" | "perf" => Some(Self::Perf),
            "folded" | "collapsed" | "txt" => Some(Self::Folded),
            "svg" => Some(Self::Flamegraph),
            "json" | "perfetto" | "pftrace" | "perfetto-trace" | "trace" => Some(Self::Perfetto),
            _ => None,
        }
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (path, name) = (&arguments.output, arguments.output_name());
    let format = arguments.format.or_else(|| Format::suggested_by(path)).with_context(|| {
        format!("cannot tell a format from the name of {name}; add --format perf, folded, flamegraph, pprof or perfetto")
    })?;
    let output = if path == "-" { None } else { Some(Output::new(path)?) };
    let is_binary = matches!(format, Format::Perf | Format::Pprof);
    ensure!(
        output.is_some() || !is_binary || !io::stdout().is_terminal(),
        "that format is not for a terminal; name a file with -o"
    );
    let read = if arguments.file == *"-" { Path::new("/dev/stdin") } else { &arguments.file };
    let mut inputs = arguments.reading.elf_files.iter().map(PathBuf::as_path).chain([read]);
    ensure!(
        !path.is_file() || !inputs.any(|input| files::are_same(input, path)),
        "{name} is also an input; name another file"
    );
    ensure!(
        format != Format::Perf || arguments.event.is_none(),
        "a perf.data keeps every event; leave out --event"
    );

    let symbolizer = arguments.reading.symbolizer(!arguments.no_inline)?;
    let input = Input::open(&arguments.file, &arguments.reading)?;
    let input = if format == Format::Perf { input.into_copy() } else { input };
    let events = input.events(arguments.event.as_deref())?;
    let unwritable = format!("cannot write {name}");
    let scratch = output.as_ref().map_or_else(tempfile::tempfile, Output::scratch);
    let mut scratch = scratch.context(unwritable.clone())?;
    let detail = if arguments.lines { Detail::Lines } else { Detail::Functions };
    let conversion = Conversion { input, events, symbolizer, detail, unwritable };
    let out = BufWriter::with_capacity(256 << 10, &scratch);
    match format {
        Format::Perf => conversion.perf(out),
        Format::Perfetto => conversion.timeline(out),
        _ => conversion.stacks(format, out),
    }?;
    if let Some(output) = output {
        output.commit(scratch, false)?;
    } else {
        scratch.rewind()?;
        io::copy(&mut scratch, &mut io::stdout().lock())?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Arguments {
    fn output_name(&self) -> String {
        if self.output == *"-" { "standard output".into() } else { files::name_of(&self.output) }
    }
}

struct Conversion {
    input: Input,
    /// The events that were asked for.
    events: Vec<usize>,
    symbolizer: Symbolizer,
    detail: Detail,
    /// What to say if the output fails.
    unwritable: String,
}

fn is_of(events: &[usize], record: &Record) -> bool {
    matches!(&record.what, What::Sample(sample) if events.binary_search(&sample.event).is_ok())
}

/// A mapping with the path of the `--elf` that stands for its file, so that perf finds that too.
fn with_given_file(symbolizer: &Symbolizer, record: &Record) -> Option<Record> {
    let What::Map(mapping) = &record.what else { return None };
    let path = std::path::absolute(symbolizer.elf_for(&mapping.path)?).ok()?;
    let mut moved = mapping.clone();
    moved.path = path;
    Some(Record::new(record.time, record.thread, What::Map(moved)))
}

impl Conversion {
    fn perf(mut self, out: BufWriter<&File>) -> Result<()> {
        let unwritable = || self.unwritable.clone();
        let description = self.input.description().clone();
        let writer = perf_data::Writer::new(out, description).with_context(unwritable)?;
        let mut writer = writer.without_reading_files();
        let totals = self.input.read(&mut self.symbolizer, |symbolizer, _, record| {
            let moved = with_given_file(symbolizer, record);
            writer.write(moved.as_ref().unwrap_or(record)).with_context(unwritable)
        })?;
        self.input.note_gaps(&totals, true);
        writer.finish().map(drop).with_context(unwritable)
    }

    fn timeline(mut self, out: BufWriter<&File>) -> Result<()> {
        let unwritable = || self.unwritable.clone();
        let mut timeline = Timeline::new(out, self.detail).with_context(unwritable)?;
        let totals = self.input.read(&mut self.symbolizer, |symbolizer, description, record| {
            if is_of(&self.events, record) {
                timeline.add(symbolizer, description, record).with_context(unwritable)?;
            }
            Ok(())
        })?;
        self.sampled(&totals)?;
        timeline.finish().map(drop).context(self.unwritable)
    }

    fn stacks(mut self, format: Format, mut out: BufWriter<&File>) -> Result<()> {
        let mut stacks =
            Stacks::new(if format == Format::Pprof { Detail::Addresses } else { self.detail });
        let totals = self.input.read(&mut self.symbolizer, |symbolizer, description, record| {
            if is_of(&self.events, record) {
                stacks.add(symbolizer, description, record);
            }
            Ok(())
        })?;
        let (events, description) = (self.sampled(&totals)?, self.input.description());
        let (symbolizer, first) = (&self.symbolizer, &description.events[events[0]]);
        if format != Format::Pprof && events.len() > 1 {
            let name = printable(&first.name);
            note(format_args!("these are the stacks of {name}; choose another event with --event"));
        }
        // The format has no place to say so.
        if format == Format::Folded && first.is_modelled {
            note(format_args!("{} is modelled", printable(&first.name)));
        }
        if format == Format::Folded && first.is_timer() {
            note(format_args!("these are {}", TIMER_REMARK));
        }
        let written = match format {
            Format::Pprof => stacks.write_pprof(symbolizer, description, &events, &mut out),
            Format::Folded => stacks.write_folded(symbolizer, events[0], &mut out),
            _ => stacks.write_flame_graph(symbolizer, description, events[0], &mut out),
        };
        written.and_then(|()| out.flush()).context(self.unwritable)
    }

    /// Those of the events that have samples, of which there is at least one.
    fn sampled(&self, totals: &Totals) -> Result<Vec<usize>> {
        self.input.note_gaps(totals, true);
        let events: Vec<_> =
            self.events.iter().copied().filter(|&it| totals.count_of(it) > 0).collect();
        if events.is_empty() {
            bail!(self.input.no_samples(totals));
        }
        Ok(events)
    }
}
