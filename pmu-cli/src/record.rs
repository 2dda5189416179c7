//! `pmu record`.

use crate::cpu::{self, Cpu};
use crate::events::{self, Chosen};
use crate::files::Output;
use crate::note;
use crate::program::{self, Program};
use anyhow::{Context, Result, ensure};
use pmu_core::{Event, Sampling};
use pmu_host::Session;
use pmu_sim::Fidelity;
use pmu_trace::perf_data::{Description, EventInfo, Writer};
use pmu_trace::{Thread, What};
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

const USUAL_EVENT: &str = "instructions:u";
/// Short, since stepped programs are, and prime, so that it does not keep time with a loop.
const USUAL_PERIOD: u64 = 1009;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pmu record -e branches:u -c 101 -- ls -l\n  perf report")]
pub(crate) struct Arguments {
    #[command(flatten)]
    cpu: cpu::Choice,
    #[command(flatten)]
    source: events::Source,
    /// Events in perf's syntax; see `pmu list`
    #[arg(short = 'e', long = "event", value_name = "EVENT", default_value = USUAL_EVENT)]
    lists: Vec<String>,
    /// Take a sample after every PERIOD events
    #[arg(short = 'c', long = "count", value_name = "PERIOD", default_value_t = USUAL_PERIOD)]
    period: u64,
    /// Take HZ samples in each simulated second, which is one to four billion instructions
    #[arg(short = 'F', long = "freq", value_name = "HZ", conflicts_with = "period")]
    frequency: Option<u32>,
    /// The file to write. An earlier one is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    output: PathBuf,
    #[command(flatten)]
    program: Program,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    ensure!(arguments.output != *"-", "a recording cannot go to standard output; name a file");
    let cpu = arguments.cpu.resolve(cpu::USUAL)?;
    let session = program::session(&cpu)?;
    let mut groups = events::parse_all(&arguments.lists, &arguments.source.catalogue(&cpu)?)?;
    let mut ids = Vec::new();
    for group in &mut groups {
        group.iter_mut().for_each(|chosen| chosen.event = arguments.sampled(chosen.event));
        ids.extend(program::open(&session, group).map_err(program::explain)?.ids());
    }
    let chosen: Vec<&Chosen> = groups.iter().flatten().collect();
    let description = describe(&cpu, &session, &chosen)?;
    let processor = description.processor.clone();
    let output = Output::new(&arguments.output)?;
    let unwritable = || format!("cannot write {}", arguments.output.display());
    let mut writer = output
        .scratch()
        .and_then(|file| Writer::new(BufWriter::new(file), description))
        .with_context(unwritable)?;

    let mut last_thread = Thread::default();
    let status = arguments.program.run(&session, &ids, |record| {
        last_thread = record.thread;
        writer.write(&record)
    })?;

    let totals = ids.iter().map(|id| session.driver().close(*id)).collect::<Result<Vec<_>, _>>()?;
    let lost = (0..).zip(&totals).filter(|(_, totals)| totals.samples.lost > 0);
    let lost = lost.map(|(event, totals)| {
        session.record(last_thread, What::Lost { event, samples: totals.samples.lost })
    });
    session
        .drain(last_thread, &ids)
        .chain(lost)
        .try_for_each(|record| writer.write(&record))
        .with_context(unwritable)?;
    let file =
        writer.finish().and_then(|buffered| Ok(buffered.into_inner()?)).with_context(unwritable)?;
    let megabytes = file.metadata()?.len() as f64 / f64::from(1 << 20);
    output.commit(file, true)?;

    for (chosen, totals) in chosen.iter().zip(&totals) {
        if totals.samples.overflows == 0 {
            note(format_args!(
                "{} has no samples, since it occurred only {} times; lower -c, or raise -F",
                chosen.name,
                totals.count.raw()
            ));
        }
        if totals.count.exact().is_none() {
            note(format_args!(
                "{} took turns with other events, and was sampled for only part of the run",
                chosen.name
            ));
        }
    }
    let (samples, path) =
        (totals.iter().map(|totals| totals.samples.kept).sum::<u64>(), arguments.output.display());
    _ = writeln!(
        std::io::stderr(),
        "[ pmu record: Captured and wrote {megabytes:.3} MB {path} ({samples} samples), on a {processor} ]"
    );
    Ok(status)
}

impl Arguments {
    /// An event's own `period=` or `freq=` holds over the flags.
    fn sampled(&self, event: Event) -> Event {
        match (event.sampling(), self.frequency) {
            (Sampling::Off, Some(hz)) => event.frequency(hz),
            (Sampling::Off, None) => event.period(self.period),
            _ => event,
        }
    }
}

fn describe(cpu: &Cpu, session: &Session, events: &[&Chosen]) -> Result<Description> {
    let cpuid = cpu.cpuid();
    let mut description = Description::default();
    description.processor = format!("simulated {}", cpu.name);
    description.cpuid =
        format!("{},{},{},{}", cpu.vendor(), cpuid.family, cpuid.model, cpuid.stepping);
    description.command_line =
        std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    for Chosen { name, event } in events {
        let fidelity = program::fidelity(session, event);
        ensure!(
            fidelity != Fidelity::NotModelled,
            "{name} is not modelled, so it would give no samples; the simulator counts the \
             instructions, cycles, branches, loads and stores of user code"
        );
        if fidelity != Fidelity::Exact {
            description.processor += &format!(", where {name} is modelled");
        }
        let encoding = event.encoding(session.capabilities())?;
        let mut info = EventInfo::default();
        (info.name, info.config, info.config1) = (name.clone(), encoding.config, encoding.config1);
        (info.rate, info.by_frequency) = match event.sampling() {
            Sampling::Frequency(hz) => (hz.into(), true),
            Sampling::Period(period) => (period, false),
            _ => (0, false),
        };
        info.excludes_kernel = !event.counts_kernel();
        description.events.push(info);
    }
    Ok(description)
}
