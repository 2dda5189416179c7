//! What a recording of a [`Session`] says about itself.

use crate::session::Session;
use pmu_core::{Enumeration, Event, Hardware, TraceConfig};
use pmu_sim::Fidelity;
use pmu_trace::{Description, EventInfo, Fields};

/// What is about to be recorded.
#[derive(Clone, Copy, Debug)]
pub struct Recorded<'a> {
    /// The name of the simulated processor.
    pub processor: &'a str,
    /// The sampled events with their names, in the order of the job.
    pub events: &'a [(&'a str, Event)],
    /// The optional parts that their samples keep.
    pub fields: Fields,
    /// Whether their samples keep the general registers.
    pub registers: bool,
    /// As in the [`Job`](crate::Job).
    pub user_registers: u64,
    /// Likewise.
    pub stack_copy: u16,
    /// The name and the configuration of the trace, if there is one.
    pub trace: Option<(&'a str, TraceConfig)>,
}

/// Why a recording cannot be made.
#[derive(Debug, thiserror::Error)]
pub enum DescribeError {
    /// The event with this name never counts for a real program.
    #[error(
        "{0} is not modelled, so it would give no samples; the simulator counts user code's \
         instructions, cycles, branches, loads, stores, and common cache and TLB events"
    )]
    NotModelled(String),
    /// The processor cannot count an event.
    #[error(transparent)]
    Refused(#[from] pmu_core::Refusal),
    /// The driver could not make the trace.
    #[error(transparent)]
    Driver(#[from] pmu_core::Error),
}

/// How far an event's count for a real program can be trusted. Linux's own code is not seen, so an
/// event that counts only there is not modelled.
pub fn fidelity(session: &Session, event: &Event) -> Fidelity {
    match event.encoding(session.capabilities()) {
        Ok(encoding) if event.counts_user() => {
            session.simulator().fidelity_of(encoding.config, encoding.config1)
        }
        _ => Fidelity::NotModelled,
    }
}

/// The description of a recording that this process makes. The trace comes after the sampled events,
/// so that those keep the numbers that the job gives them.
pub fn describe(session: &Session, recorded: Recorded<'_>) -> Result<Description, DescribeError> {
    let cpuid = Enumeration::read(&|leaf, subleaf| session.simulator().cpuid(leaf, subleaf));
    let vendor = String::from_utf8_lossy(&cpuid.vendor()).into_owned();
    let mut description = Description::default();
    description.processor = format!("simulated {}", recorded.processor);
    description.cpuid = format!("{vendor},{},{},{}", cpuid.family, cpuid.model, cpuid.stepping);
    description.command_line =
        std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    for (name, event) in recorded.events {
        let fidelity = fidelity(session, event);
        if fidelity == Fidelity::NotModelled {
            return Err(DescribeError::NotModelled(name.to_string()));
        }
        let mut info =
            EventInfo::from_driver(name, event, &event.encoding(session.capabilities())?);
        info.is_modelled = fidelity != Fidelity::Exact;
        info.fields = recorded.fields;
        info.registers = if recorded.registers { EventInfo::GENERAL_REGISTERS } else { 0 };
        (info.user_registers, info.stack_copy) =
            (recorded.user_registers, recorded.stack_copy.into());
        description.events.push(info);
    }
    if let Some((name, config)) = recorded.trace {
        let (mut info, mut trace) = session.describe_trace(config)?;
        (info.name, trace.event) = (name.into(), description.events.len());
        description.events.push(info);
        description.trace = Some(trace);
    }
    Ok(description)
}
