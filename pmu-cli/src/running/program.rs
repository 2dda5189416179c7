//! What `stat` and `record` share: running a program on a simulated processor.

use crate::cpu::Cpu;
use crate::events::Chosen;
use crate::messages::{note, printable};
use anyhow::{Context, Result, bail};

use pmu_host::{Engine, Job, Outcome, Session};

use pmu_trace::{Record, What};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

#[derive(clap::Args)]
pub(crate) struct Program {
    /// The program and its arguments. It keeps its input, output and exit status
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    pub(super) words: Vec<OsString>,
}

impl Program {
    pub(crate) fn command_line(&self) -> String {
        printable(&self.words.join(" ".as_ref()).to_string_lossy())
    }

    /// The files that it is known to read before it runs: its own, those that its arguments name,
    /// and standard input.
    pub(crate) fn inputs(&self) -> Vec<PathBuf> {
        let mut inputs = vec!["-".into()];
        inputs.extend(self.words.first().and_then(|name| pmu_host::internal::search_path(name)));
        inputs.extend(self.words.iter().skip(1).map(PathBuf::from));
        inputs
    }

    /// Runs it, and tells the user what may be amiss. It also gives the files that the program and its
    /// children mapped.
    pub(crate) fn run(
        &self,
        session: &Session,
        engine: &Engine,
        job: &Job,
        mut on_record: impl FnMut(Record) -> io::Result<()> + Send,
    ) -> Result<(Outcome, BTreeSet<PathBuf>)> {
        let (name, arguments) = self.words.split_first().context("no program was given")?;
        pmu_host::internal::outlive_programs();
        let mut mapped = BTreeSet::new();
        let on_record = |record: Record| {
            if let What::Map(mapping) | What::MapData(mapping) = &record.what {
                mapped.insert(mapping.path.clone());
            }
            on_record(record)
        };
        let outcome = session.run(engine, name, arguments, job, on_record).map_err(explain)?;
        for warning in session.simulator().take_warnings() {
            note(format_args!("warning: {warning}"));
        }
        if outcome.randomised {
            note("address randomisation could not be turned off, so counts may vary between runs");
        }
        if outcome.lacks_features {
            note(
                "this machine lacks a feature of the fixed CPUID, so counts may differ from other machines'",
            );
        }
        for (program, why) in &outcome.stepped {
            note(format_args!(
                "{} was single-stepped, which is slow: {why}",
                printable(&program.to_string_lossy())
            ));
        }
        if !outcome.left_running.is_empty() {
            note(format_args!(
                "these processes outlive the program, and run on uncounted: {:?}",
                outcome.left_running
            ));
        }
        for program in &outcome.not_followed {
            let program = printable(&program.to_string_lossy());
            note(format_args!("warning: {program} could not be followed, and ran uncounted"));
        }
        super::ending::note_if_killed(name.display(), outcome.status);
        check_scope(job, &outcome)?;
        Ok((outcome, mapped))
    }
}

/// A count that lacks a function which was asked for would look like a good one.
fn check_scope(job: &Job, outcome: &Outcome) -> Result<()> {
    let ending = match outcome.status.success() {
        true => String::new(),
        false => format!(" (the program ended with {})", outcome.status),
    };
    if let Some(name) = outcome.unknown_functions.first() {
        bail!(
            "no file that the program has run has a function `{}` that can be counted{ending}; it may \
             be inlined, stripped, chosen at run time as strlen is, or Go's, whose stacks move",
            printable(name)
        );
    }
    match outcome.entries {
        0 if job.between_marks => bail!("the program has run no start mark{ending}"),
        0 if !job.functions.is_empty() => bail!(
            "the program has not entered `{}`{ending}; its calls may be inlined",
            printable(&job.functions.join("` or `"))
        ),
        _ => Ok(()),
    }
}

pub(crate) fn session(cpu: &Cpu) -> Result<Session> {
    Session::new(cpu.machine.clone()).with_context(|| format!("cannot count on {}", cpu.name))
}

pub(crate) fn job<'a>(groups: impl IntoIterator<Item = &'a Vec<Chosen>>) -> Job {
    let mut job = Job::default();
    let events = |group: &Vec<Chosen>| group.iter().map(|chosen| chosen.event).collect();
    job.groups = groups.into_iter().map(events).collect();
    job
}

/// Words a failure for someone who has flags, and not the driver's functions.
pub(crate) fn explain(error: pmu_host::Error) -> anyhow::Error {
    use pmu_core::{Error, Refusal};
    let error = match error {
        pmu_host::Error::Driver(error) => error,
        // The cause names the file already, so the outer message would add nothing.
        pmu_host::Error::Output(error) => return error.into(),
        other => return other.into(),
    };
    match error {
        Error::TooManyEvents { capacity } => {
            anyhow::anyhow!("at most {capacity} events can be counted in one run")
        }
        Error::Refused { event, reason: Refusal::FrequencyOutOfRange(_) } => {
            anyhow::anyhow!("cannot open {event}: its frequency must be at least 1 Hz")
        }
        Error::Refused { event, reason: Refusal::NotIntoTrace } => anyhow::anyhow!(
            "cannot open {event}: aux-output needs a processor that writes PEBS into Intel PT, such as \
             alderlake-n, and goes with neither -F, -g, :S nor the flags for pages"
        ),
        other => other.into(),
    }
}
