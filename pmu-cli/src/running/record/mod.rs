//! `pmu record`.

mod sampling;
mod summary;
mod trace;

use super::ending;
use super::engine::{self, Kind};
use super::program::{self, Program};
use crate::cpu::{self, Cpu};
use crate::events::{self, Chosen};
use crate::location;
use crate::messages::{note, say};
use crate::output::{Output, Permissions};
use anyhow::{Result, ensure};
use pmu_host::Session;
use pmu_sim::Fidelity;
use pmu_trace::perf_data::Writer;
use pmu_trace::{Description, EventInfo, Fields};
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use summary::Summary;

const USUAL_EVENT: &str = "instructions:u";
const USUAL_MEMORY_EVENT: &str = "mem-loads:uP";

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  pmu record -g -- ./program && pmu report
  pmu record -e branches:u -c 101 -o branches.data -- ./program
  pmu record -b -- ./program && pmu report -b
  pmu record -d -W -c 1009 -- ./program && pmu report --mem-mode
  pmu record -e intel_pt//u -- ./program && pmu pt calls")]
pub(crate) struct Arguments {
    #[command(flatten)]
    cpu: cpu::Choice,
    #[command(flatten)]
    engine: engine::Choice,
    #[command(flatten)]
    source: events::Source,
    #[arg(short = 'e', long = "event", value_name = "EVENTS", help = format!(
        "Events in perf's syntax (see `pmu list`), or intel_pt//u for a trace [default: \
         {USUAL_EVENT}, and with -d, -W or --data-page-size {USUAL_MEMORY_EVENT}]"
    ))]
    lists: Vec<String>,
    #[command(flatten)]
    sampling: sampling::Flags,
    /// Trace only some addresses, as `filter START/SIZE`, or end the trace in them, as
    /// `tracestop START/SIZE`
    #[arg(long = "filter", value_name = "RANGE")]
    filters: Vec<String>,
    /// The file to write. An earlier one is kept as FILE.old
    #[arg(short, long, value_name = "FILE", default_value = location::USUAL)]
    output: PathBuf,
    #[command(flatten)]
    program: Program,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    ensure!(arguments.output != *"-", "a recording cannot go to standard output; name a file");
    arguments.sampling.check()?;
    let (traced, lists) = trace::take_from(&arguments.lists(), &arguments.filters)?;
    ensure!(
        !(lists.is_empty() && arguments.sampling.any()),
        "a trace has no samples for flags such as -c, -g and -b to act on; add an event with -e"
    );
    let cpu = arguments.cpu.resolve()?;
    let session = program::session(&cpu)?;
    let catalogue = arguments.source.catalogue(&cpu)?;
    let mut groups = events::parse_all(&lists, &catalogue)?;
    let found = arguments.engine.resolve()?;
    found.fallback.iter().for_each(note);
    ensure!(
        !(found.kind == Kind::Qemu && arguments.sampling.wants_registers()),
        "-I (--intr-regs) needs the program's registers, which QEMU does not show; use --engine step"
    );
    for chosen in groups.iter_mut().flatten() {
        chosen.event = arguments.sampling.apply(chosen.event, found.kind)?;
    }
    let mut job = program::job(&groups);
    job.trace = traced.as_ref().map(|traced| traced.config);
    session.check(&job).map_err(program::explain)?;
    let chosen: Vec<&Chosen> = groups.iter().flatten().collect();
    let description = describe(&cpu, &session, &chosen, &arguments.sampling, traced)?;
    let modelled = modelled_parts(&description);
    let output = Output::new(&arguments.output, Permissions::PRIVATE)?;
    output.protect(arguments.program.inputs(&found.engine))?;
    output.protect(catalogue.inputs().chain(arguments.cpu.file()))?;
    output.check_keeping()?;
    let mut writer = Writer::new(output.draft(), description)?;

    let mut summary = Summary::new(chosen.len(), arguments.sampling.fields());
    let (outcome, mapped) = arguments.program.run(&session, &found.engine, &job, |record| {
        summary.add(&record);
        writer.write(&record)
    })?;

    writer.finish()?.flush()?;
    let megabytes = output.size()? as f64 / f64::from(1 << 20);
    output.protect(mapped)?;
    output.check_keeping()?;
    output.commit_and_keep()?;

    summary.tell(&chosen, &outcome.totals);
    let samples: u64 = outcome.totals.iter().map(|total| total.samples.kept).sum();
    let contents = [
        (!chosen.is_empty()).then(|| format!("{samples} samples")),
        job.trace.map(|_| format!("{} bytes of trace", summary.trace_bytes)),
    ];
    let contents = contents.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let (path, engine) = (&output.name, found.engine.name());
    say(format_args!(
        "[ pmu record: Captured and wrote {megabytes:.3} MB {path} ({contents}), on a simulated \
         {}{modelled}; engine: {engine} ]",
        cpu.name
    ));
    Ok(ending::passed_on(outcome.status).into())
}

impl Arguments {
    fn lists(&self) -> Vec<String> {
        match self.lists[..] {
            [] if self.sampling.wants_memory() => vec![USUAL_MEMORY_EVENT.into()],
            [] => vec![USUAL_EVENT.into()],
            _ => self.lists.clone(),
        }
    }
}

/// The trace comes after the sampled events, which so keep the numbers that the job gives them.
fn describe(
    cpu: &Cpu,
    session: &Session,
    events: &[&Chosen],
    flags: &sampling::Flags,
    traced: Option<trace::Chosen>,
) -> Result<Description> {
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
        let mut info =
            EventInfo::from_driver(name, event, &event.encoding(session.capabilities())?);
        info.is_modelled = fidelity != Fidelity::Exact;
        flags.describe(&mut info);
        description.events.push(info);
    }
    if let Some(trace::Chosen { name, config }) = traced {
        let (mut info, mut trace) = session.describe_trace(config)?;
        (info.name, trace.event) = (name, description.events.len());
        description.events.push(info);
        description.trace = Some(trace);
    }
    Ok(description)
}

/// The end of a sentence about the processor, which names what does not follow from the program.
fn modelled_parts(description: &Description) -> String {
    let events = || description.events.iter();
    let any = |holds: fn(&EventInfo) -> bool| events().any(holds);
    let details = [
        (any(|it| it.fields.contains(Fields::DATA_SOURCE)), "data sources"),
        (any(|it| it.fields.contains(Fields::WEIGHT)), "latencies"),
        (
            any(|it| it.branches.is_some() && !it.has_branch_call_stack()),
            "branches' mispredictions and cycles",
        ),
        (description.trace.is_some(), "the trace's times"),
    ];
    let details: Vec<_> = details.into_iter().filter(|it| it.0).map(|it| it.1).collect();
    let counts =
        events().filter(|it| it.is_modelled).map(|it| format!(", where {} is modelled", it.name));
    let details = (!details.is_empty()).then(|| format!(" (modelled: {})", details.join(", ")));
    counts.chain(details).collect()
}
