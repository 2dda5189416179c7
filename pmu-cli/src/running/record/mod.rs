//! `pmu record`.

mod sampling;
mod summary;
mod user_state;

use super::ending;
use super::engine;
use super::program::{self, Program};
use crate::cpu;
use crate::events::{self, Chosen};
use crate::location;
use crate::messages::{printable, say};
use crate::output::{Output, Permissions};
use anyhow::{Result, anyhow, ensure};
use pmu_events::internal::take_trace_event;
use pmu_host::internal::{Recorded, describe};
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
    event_files: events::EventFiles,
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
    let (traced, lists) = take_trace_event(&arguments.lists(), &arguments.filters)
        .map_err(|error| anyhow!(printable(&error.to_string())))?;
    ensure!(
        !(lists.is_empty() && arguments.sampling.any()),
        "a trace has no samples for flags such as -c, -g and -b to act on; add an event with -e"
    );
    let cpu = arguments.cpu.resolve()?;
    let session = program::session(&cpu)?;
    let catalogue = arguments.event_files.catalogue(&cpu)?;
    let mut groups = events::parse_all(&lists, &catalogue)?;
    let engine = arguments.engine.engine();
    for chosen in groups.iter_mut().flatten() {
        chosen.event = arguments.sampling.apply(chosen.event, engine)?;
    }
    let mut job = program::job(&groups);
    job.trace = traced.as_ref().map(|traced| traced.config);
    (job.user_registers, job.stack_copy) = arguments.sampling.user_state()?;
    arguments.engine.apply(&mut job);
    session.check(&job).map_err(program::explain)?;
    let chosen: Vec<&Chosen> = groups.iter().flatten().collect();
    let named: Vec<_> = chosen.iter().map(|chosen| (&*chosen.name, chosen.event)).collect();
    let trace_name = traced.map(|traced| printable(&traced.name));
    let recorded = Recorded {
        processor: &cpu.name,
        events: &named,
        fields: arguments.sampling.fields(),
        registers: arguments.sampling.wants_registers(),
        user_registers: job.user_registers,
        stack_copy: job.stack_copy,
        trace: trace_name.as_deref().zip(job.trace),
    };
    let description = describe(&session, recorded)?;
    let modelled = modelled_parts(&description);
    let output = Output::new(&arguments.output, Permissions::PRIVATE)?;
    output.protect(arguments.program.inputs())?;
    output.protect(catalogue.inputs().chain(arguments.cpu.file()))?;
    output.check_keeping()?;
    let mut writer = Writer::new(output.draft(), description)?;

    let mut summary = Summary::new(chosen.len(), arguments.sampling.fields());
    let (outcome, mapped) = arguments.program.run(&session, &engine, &job, |record| {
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
    let (path, engine) = (&output.name, engine.name());
    let partial = if outcome.is_partial() { ", partial" } else { "" };
    say(format_args!(
        "[ pmu record: Captured and wrote {megabytes:.3} MB {path} ({contents}{partial}), on a simulated \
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
