//! `pmu record`.

use crate::cpu::{self, Cpu};
use crate::engine::{self, Kind};
use crate::events::{self, Chosen};
use crate::files::Output;
use crate::note;
use crate::program::{self, Program};
use anyhow::{Context, Result, bail, ensure};
use pmu_core::{Event, Sampling};
use pmu_host::Session;
use pmu_sim::Fidelity;
use pmu_trace::perf_data::{Description, EventInfo, Writer};
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

const USUAL_EVENT: &str = "instructions:u";
/// The usual periods are prime, so that they do not keep time with a loop.
const QEMU_PERIOD: u64 = 100_003;
/// Short, since stepped programs are.
const STEP_PERIOD: u64 = 1009;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pmu record -e branches:u -c 101 -- ls -l\n  perf report")]
pub(crate) struct Arguments {
    #[command(flatten)]
    cpu: cpu::Choice,
    #[command(flatten)]
    engine: engine::Choice,
    #[command(flatten)]
    source: events::Source,
    /// Events in perf's syntax; see `pmu list`
    #[arg(short = 'e', long = "event", value_name = "EVENT", default_value = USUAL_EVENT)]
    lists: Vec<String>,
    #[arg(short = 'c', long = "count", value_name = "PERIOD", help = format!(
        "Take a sample after every PERIOD events [default: {QEMU_PERIOD} with qemu, and \
         {STEP_PERIOD} with step]"
    ))]
    period: Option<u64>,
    /// Take HZ samples in each simulated second, which is one to four billion cycles
    #[arg(short = 'F', long = "freq", value_name = "HZ", conflicts_with = "period")]
    frequency: Option<u32>,
    /// Record call stacks. The program needs no frame pointers
    #[arg(short = 'g')]
    stacks: bool,
    /// The same as -g. The only MODE is fp
    #[arg(long, value_name = "MODE")]
    call_graph: Option<String>,
    // perf's flags for registers are known only so that they can be refused by name.
    #[arg(short = 'I', long, hide = true, num_args = 0..=1, require_equals = true)]
    intr_regs: Option<Option<String>>,
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true)]
    user_regs: Option<Option<String>>,
    /// The file to write. An earlier one is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    output: PathBuf,
    #[command(flatten)]
    program: Program,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    ensure!(arguments.output != *"-", "a recording cannot go to standard output; name a file");
    arguments.refuse_what_no_engine_has()?;
    let cpu = arguments.cpu.resolve(cpu::USUAL)?;
    let session = program::session(&cpu)?;
    let mut groups = events::parse_all(&arguments.lists, &arguments.source.catalogue(&cpu)?)?;
    let found = arguments.engine.resolve()?;
    found.fallback.iter().for_each(note);
    for chosen in groups.iter_mut().flatten() {
        chosen.event = arguments.sampled(chosen.event, found.kind);
    }
    let job = program::job(&groups);
    session.check(&job).map_err(program::explain)?;
    let chosen: Vec<&Chosen> = groups.iter().flatten().collect();
    let description = describe(&cpu, &session, &chosen)?;
    let processor = description.processor.clone();
    let output = Output::new(&arguments.output)?;
    let unwritable = || format!("cannot write {}", arguments.output.display());
    let mut writer = output
        .scratch()
        .and_then(|file| Writer::new(BufWriter::new(file), description))
        .with_context(unwritable)?;

    let outcome =
        arguments.program.run(&session, &found.engine, &job, |record| writer.write(&record))?;

    let file =
        writer.finish().and_then(|buffered| Ok(buffered.into_inner()?)).with_context(unwritable)?;
    let megabytes = file.metadata()?.len() as f64 / f64::from(1 << 20);
    output.commit(file, true)?;

    for (chosen, total) in chosen.iter().zip(&outcome.totals) {
        if total.overflows == 0 {
            note(format_args!(
                "{} has no samples, since it occurred only {} times; lower -c, or raise -F",
                chosen.name, total.raw
            ));
        }
        if total.lost > 0 {
            note(format_args!(
                "{} lost {} samples; raise -c, or lower -F",
                chosen.name, total.lost
            ));
        }
        if total.time_running != total.time_enabled {
            note(format_args!(
                "{} took turns with other events, and was sampled for only part of the run",
                chosen.name
            ));
        }
    }
    let samples: u64 = outcome.totals.iter().map(|total| total.kept).sum();
    let (path, engine) = (arguments.output.display(), found.engine.name());
    _ = writeln!(
        std::io::stderr(),
        "[ pmu record: Captured and wrote {megabytes:.3} MB {path} ({samples} samples), on a \
         {processor}; engine: {engine} ]"
    );
    Ok(program::status(&outcome).into())
}

impl Arguments {
    fn refuse_what_no_engine_has(&self) -> Result<()> {
        const NO_REGISTERS: &str = "needs the program's registers, which no engine supplies";
        ensure!(self.intr_regs.is_none(), "-I (--intr-regs) {NO_REGISTERS}");
        ensure!(self.user_regs.is_none(), "--user-regs {NO_REGISTERS}");
        match self.call_graph.as_deref() {
            None | Some("fp") => Ok(()),
            Some(mode) if mode.split(',').next() == Some("dwarf") => {
                bail!("--call-graph dwarf {NO_REGISTERS}; use -g, which needs no frame pointers")
            }
            Some(mode) => {
                bail!("--call-graph {} is not available; use fp, or -g", crate::printable(mode))
            }
        }
    }

    /// An event's own `period=` or `freq=` holds over the flags.
    fn sampled(&self, event: Event, engine: Kind) -> Event {
        let has_stack = self.stacks || self.call_graph.is_some();
        let event = if has_stack { event.with_stack() } else { event };
        let usual_period = match engine {
            Kind::Qemu => QEMU_PERIOD,
            Kind::Step => STEP_PERIOD,
        };
        match (event.sampling(), self.frequency) {
            (Sampling::Off, Some(hz)) => event.frequency(hz),
            (Sampling::Off, None) => event.period(self.period.unwrap_or(usual_period)),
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
            "{name} is not modelled, so it would give no samples; the simulator counts user code's \
             instructions, cycles, branches, loads, stores, and common cache and TLB events"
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
        info.has_stack = event.has_stack();
        description.events.push(info);
    }
    Ok(description)
}
