//! The run loop: a program's instructions go to the simulator, and samples come from the driver.

use crate::engine::{Error, Outcome, Seen};
use crate::ptrace;
use pmu_core::{Capabilities, EventId, Hardware, Options, Pmi, Pmu, Ring};
use pmu_sim::{Machine, Simulator};
use pmu_trace::{Record, Thread, What};
use std::io;
use std::process::Command;
use std::sync::Arc;

/// The instructions from one turn of multiplexed events to the next. It is short, since stepped
/// programs are, and prime, so that it does not keep time with a loop.
const TICK: u64 = 251;
/// For processors whose CPUID does not give their rate.
const USUAL_TSC_HZ: u64 = 3_000_000_000;

/// The driver of a [`Session`].
pub type Driver = Pmu<Simulator, 64, 4096>;

/// The real driver on one simulated processor, ready for real programs.
///
/// ```no_run
/// use pmu_core::Event;
/// use pmu_host::Session;
/// use pmu_sim::Machine;
/// use std::process::Command;
///
/// let session = Session::new(Machine::preset("icelake").unwrap())?;
/// let branches = session.driver().open(Event::BRANCHES.user_only())?;
/// session.run(&mut Command::new("true"), &[], |_| Ok(()))?;
/// println!("{} branches", session.driver().read(branches)?);
/// # Ok::<(), pmu_host::Error>(())
/// ```
pub struct Session {
    simulator: Simulator,
    driver: Arc<Driver>,
    capabilities: Capabilities,
    tsc_hz: u64,
}

impl Session {
    /// Starts the driver on a simulator of `machine`, with the PMI and with multiplexing. The
    /// handler takes no simulated time, so nothing is throttled.
    pub fn new(machine: Machine) -> Result<Self, pmu_core::Error> {
        let cpuid = pmu_core::Enumeration::read(&|leaf, subleaf| machine.cpuid(leaf, subleaf));
        let tsc_hz = cpuid.tsc_hz.unwrap_or(USUAL_TSC_HZ);
        let (simulator, driver) = (Simulator::new(machine), Arc::new(Driver::new()));
        simulator.connect(&driver, |driver, interrupt| _ = driver.handle_pmi(interrupt.state));
        let options = Options::new()
            .pmi(Pmi::Nmi)
            .multiplex(true)
            .sibling_is_idle(true)
            .throttle(u32::MAX, 1)
            .tsc_hz(tsc_hz);
        let capabilities = *driver.init(simulator.clone(), options)?;
        Ok(Self { simulator, driver, capabilities, tsc_hz })
    }

    /// The driver, to open and read events.
    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// The processor.
    pub fn simulator(&self) -> &Simulator {
        &self.simulator
    }

    /// What the driver found.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// The simulated time of so many time-stamp ticks.
    pub fn nanoseconds(&self, ticks: u64) -> u64 {
        (u128::from(ticks) * 1_000_000_000 / u128::from(self.tsc_hz)).try_into().unwrap_or(u64::MAX)
    }

    /// Single-steps a program until its first process ends. Its threads and children all run on the
    /// one simulated processor, and on one real one, with address randomisation off.
    ///
    /// `on_record` gets what the program maps and starts, and the samples of the `sampled` events,
    /// numbered by their position there.
    pub fn run(
        &self,
        command: &mut Command,
        sampled: &[EventId],
        mut on_record: impl FnMut(Record) -> io::Result<()> + Send,
    ) -> Result<Outcome, Error> {
        let mut instructions = 0u64;
        ptrace::run(command, &mut |thread, seen| match seen {
            Seen::Change(what) => on_record(self.record(thread, what)).map_err(Error::Output),
            Seen::Retired(instruction) => {
                self.simulator.execute(instruction);
                instructions += 1;
                if instructions.is_multiple_of(TICK) {
                    self.driver.tick()?;
                }
                self.drain(thread, sampled).try_for_each(&mut on_record).map_err(Error::Output)
            }
        })
    }

    /// The driver's samples of the `sampled` events, as records of `thread`.
    pub fn drain(&self, thread: Thread, sampled: &[EventId]) -> impl Iterator<Item = Record> {
        self.driver.drain().filter_map(move |sample| {
            let event = sampled.iter().position(|id| *id == sample.event)?;
            let mut taken = pmu_trace::Sample::new(
                event,
                sample.period,
                sample.interrupted.map(|state| state.ip),
            );
            taken.in_kernel = sample.interrupted.is_some_and(|state| state.ring == Ring::Kernel);
            Some(self.record_at(sample.time, thread, What::Sample(taken)))
        })
    }

    /// A record with the present simulated time.
    pub fn record(&self, thread: Thread, what: What) -> Record {
        self.record_at(self.simulator.timestamp(), thread, what)
    }

    fn record_at(&self, ticks: u64, thread: Thread, what: What) -> Record {
        // perf takes a time of 0 to mean none.
        Record { time: self.nanoseconds(ticks).saturating_add(1), thread, what }
    }
}
