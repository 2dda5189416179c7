//! What `stat` and `record` share: running a program on a simulated processor.

use crate::cpu::Cpu;
use crate::events::Chosen;
use crate::note;
use anyhow::{Context, Result};
use pmu_core::Event;
use pmu_host::{Engine, Job, Outcome, Session};
use pmu_sim::Fidelity;
use pmu_trace::Record;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

#[derive(clap::Args)]
pub(crate) struct Program {
    /// The program and its arguments. It keeps its input, output and exit status
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    words: Vec<OsString>,
}

impl Program {
    pub(crate) fn command_line(&self) -> String {
        crate::printable(&self.words.join(" ".as_ref()).to_string_lossy())
    }

    /// Runs it, and tells the user what may be amiss.
    pub(crate) fn run(
        &self,
        session: &Session,
        engine: &Engine,
        job: &Job,
        on_record: impl FnMut(Record) -> io::Result<()> + Send,
    ) -> Result<Outcome> {
        let (name, arguments) = self.words.split_first().context("no program was given")?;
        pmu_host::internal::outlive_programs();
        let outcome = session.run(engine, name, arguments, job, on_record)?;
        for warning in session.simulator().take_warnings() {
            note(format_args!("warning: {warning}"));
        }
        if outcome.randomised {
            note("address randomisation could not be turned off, so counts may vary between runs");
        }
        if !outcome.left_running.is_empty() {
            note(format_args!(
                "these processes outlive the program, and run on uncounted: {:?}",
                outcome.left_running
            ));
        }
        for program in &outcome.not_followed {
            let program = crate::printable(&program.to_string_lossy());
            note(format_args!("warning: {program} could not be followed, and ran uncounted"));
        }
        if let Some(signal) = outcome.status.signal() {
            note(format_args!("{} was killed by signal {signal}", name.display()));
        }
        Ok(outcome)
    }
}

/// The program's status, as a shell would give it.
pub(crate) fn status(outcome: &Outcome) -> u8 {
    let killed = outcome.status.signal().map(|signal| 128 + signal);
    killed.or(outcome.status.code()).unwrap_or(1) as u8
}

/// A shell's statuses for a program that it cannot start, and 1 for all else.
pub(crate) fn status_of_failure(error: &anyhow::Error) -> ExitCode {
    match error.downcast_ref() {
        Some(pmu_host::Error::Start { source, .. }) if source.kind() == io::ErrorKind::NotFound => {
            127.into()
        }
        Some(pmu_host::Error::Start { .. }) => 126.into(),
        _ => ExitCode::FAILURE,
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

/// Words the driver's refusal for someone who has flags, and not its functions.
pub(crate) fn explain(error: pmu_host::Error) -> anyhow::Error {
    use pmu_core::{Error, Refusal};
    let pmu_host::Error::Driver(error) = error else { return error.into() };
    match error {
        Error::TooManyEvents { capacity } => {
            anyhow::anyhow!("at most {capacity} events can be counted in one run")
        }
        Error::Refused { event, reason: Refusal::FrequencyOutOfRange(_) } => {
            anyhow::anyhow!("cannot open {event}: its frequency must be at least 1 Hz")
        }
        other => other.into(),
    }
}

/// How far an event's count for a real program can be trusted. Linux's own code is not seen.
pub(crate) fn fidelity(session: &Session, event: &Event) -> Fidelity {
    match event.encoding(session.capabilities()) {
        Ok(encoding) if event.counts_user() => {
            session.simulator().fidelity_of(encoding.config, encoding.config1)
        }
        _ => Fidelity::NotModelled,
    }
}
