//! The real driver on one simulated processor.

use crate::outcome::Job;
use crate::stack;
use pmu_core::{Capabilities, Event, EventId, Hardware, Options, Pmi, Pmu, Ring};
use pmu_sim::{Machine, Modelling, Simulator};
use pmu_trace::{Record, Thread, What};
use std::sync::Arc;

/// For processors whose CPUID does not give their rate.
const USUAL_TSC_HZ: u64 = 3_000_000_000;

/// The driver of a [`Session`](crate::Session).
pub type Driver = Pmu<Simulator, 64, 4096>;

pub(crate) struct Processor {
    pub(crate) simulator: Simulator,
    pub(crate) driver: Arc<Driver>,
    pub(crate) capabilities: Capabilities,
    tsc_hz: u64,
}

impl Processor {
    pub(crate) fn new(machine: Machine) -> Result<Self, pmu_core::Error> {
        let cpuid = pmu_core::Enumeration::read(&|leaf, subleaf| machine.cpuid(leaf, subleaf));
        let tsc_hz = cpuid.tsc_hz.unwrap_or(USUAL_TSC_HZ);
        let (simulator, driver) = (Simulator::new(machine), Arc::new(Driver::new()));
        simulator.connect(&driver, |driver, interrupt| _ = driver.handle_pmi(interrupt.state));
        let options = Options::new()
            .pmi(Pmi::Nmi)
            .multiplex(true)
            .sibling_is_idle(true)
            .throttle(u32::MAX, 1)
            .tsc_hz(tsc_hz)
            .unwinder(&stack::unwind);
        let capabilities = *driver.init(simulator.clone(), options)?;
        Ok(Self { simulator, driver, capabilities, tsc_hz })
    }

    /// No more of the model runs than the job needs.
    pub(crate) fn modelling_for(&self, job: &Job) -> Modelling {
        let needs_model = |event: &Event| {
            let encoding = event.encoding(&self.capabilities);
            event.counts_user()
                && encoding.is_ok_and(|it| self.simulator.needs_model_for(it.config, it.config1))
        };
        if job.top_down || job.groups.iter().flatten().any(needs_model) {
            Modelling::Everything
        } else {
            Modelling::Nothing
        }
    }

    pub(crate) fn nanoseconds(&self, ticks: u64) -> u64 {
        (u128::from(ticks) * 1_000_000_000 / u128::from(self.tsc_hz)).try_into().unwrap_or(u64::MAX)
    }

    pub(crate) fn drain(
        &self,
        thread: Thread,
        sampled: &[EventId],
    ) -> impl Iterator<Item = Record> {
        let mut frames = [0; pmu_core::Sample::MAX_FRAMES];
        let next = move || {
            self.driver.next_sample(&mut frames).map(|(sample, stack)| (sample, stack.to_vec()))
        };
        std::iter::from_fn(next).filter_map(move |(sample, stack)| {
            let event = sampled.iter().position(|id| *id == sample.event)?;
            let mut taken = pmu_trace::Sample::new(
                event,
                sample.period,
                sample.interrupted.map(|state| state.ip),
            );
            taken.in_kernel = sample.interrupted.is_some_and(|state| state.ring == Ring::Kernel);
            taken.stack = stack;
            Some(self.record_at(sample.time, thread, What::Sample(taken)))
        })
    }

    pub(crate) fn record(&self, thread: Thread, what: What) -> Record {
        self.record_at(self.simulator.timestamp(), thread, what)
    }

    fn record_at(&self, ticks: u64, thread: Thread, what: What) -> Record {
        // perf takes a time of 0 to mean none.
        Record { time: self.nanoseconds(ticks).saturating_add(1), thread, what }
    }
}
