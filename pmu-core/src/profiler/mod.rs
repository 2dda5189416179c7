//! A whole kernel's profiler and flight recorder, on top of one driver for each CPU.

mod config;
pub(crate) mod log;
mod output;
mod start;

pub use config::ProfilerConfig;
pub use start::Started;

use crate::cpu::enumeration::Enumeration;
use crate::driver::{Handled, Pmu};
use crate::error::Error;
use crate::event::Event;
use crate::hw::hardware::{Hardware, Interrupted};
use crate::hw::memory::PinnedMemory;
use crate::sample::count::Totals;
use crate::sample::event_id::EventId;
use crate::util::maybe::Maybe;
use crate::util::set_once::SetOnce;
use config::MOST_EVENTS;
use core::fmt;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use heapless::Vec;
use spin::mutex::SpinMutex;

/// Samples a kernel on up to `CPUS` CPUs, by PMI or else by its own timer, and writes a log that
/// `pmu convert` and `pmu report` read.
///
/// Each CPU has a ring of `SAMPLES` cells of 64 bytes. A sample takes one, and one more for every
/// eight frames. It has room for `EVENTS` open events: the profiler's, and the kernel's own. It is
/// made for a `static`, where it takes no room in the kernel's image.
///
/// A method that takes a `cpu` must be called on that CPU. The numbers are the kernel's, from 0.
///
/// ```
/// use pmu_core::{Profiler, ProfilerConfig, Ring};
/// use pmu_sim::Simulator;
///
/// static PROFILER: Profiler<Simulator> = Profiler::new();
///
/// # let cpu = pmu_sim::Simulator::new(pmu_sim::Machine::preset("icelake").unwrap());
/// cpu.on_interrupt(|interrupt| _ = PROFILER.handle_pmi(0, interrupt.state));
/// let started = PROFILER.start(0, cpu.clone(), &ProfilerConfig::new(), None)?;
/// assert_eq!(started.to_string(), "sampling by PMI");
/// cpu.run(10_000_000, Ring::Kernel);
/// PROFILER.stop(0)?;
///
/// let mut log = Vec::new();
/// PROFILER.finish(|record| log.extend_from_slice(record));
/// assert!(log.is_ascii() && !log.is_empty());
/// # Ok::<(), pmu_core::Error>(())
/// ```
pub struct Profiler<H, const CPUS: usize = 1, const SAMPLES: usize = 4096, const EVENTS: usize = 8>
{
    cpus: [Cpu<H, EVENTS, SAMPLES>; CPUS],
    /// The number of the next record, and that from which the descriptions are due again.
    sequence: AtomicU64,
    describe_at: AtomicU64,
    /// What tells this boot's records from another's, with bit 16 set once it is chosen.
    tag: AtomicU64,
}

struct Cpu<H, const EVENTS: usize, const SAMPLES: usize> {
    pmu: Pmu<H, EVENTS, SAMPLES>,
    running: SetOnce<Running<H>>,
    /// The memory that it was given and does not use.
    spare: SpinMutex<Maybe<PinnedMemory>>,
    ticks: AtomicU64,
    lost_ticks: AtomicU64,
    /// The time at which it stopped, and each event's totals then.
    stopped: SetOnce<(u64, Vec<Totals, MOST_EVENTS>)>,
    /// Whether the log has said why it samples by timer, and what its totals were.
    has_told_why: AtomicBool,
    has_told_totals: AtomicBool,
}

struct Running<H> {
    config: ProfilerConfig,
    cpuid: Enumeration,
    started_at: u64,
    /// The processor, for its time stamps, if the driver has not taken it.
    clock: Option<H>,
    why_timer: Option<Error>,
    events: Vec<(EventId, Event), MOST_EVENTS>,
    /// With stacks from the LBR, how many of their calls are the handler's.
    handler_calls: Option<usize>,
    /// Why the flight recorder has no branches, and why no trace.
    missing: [Option<Error>; 2],
}

impl<H: Hardware, const CPUS: usize, const SAMPLES: usize, const EVENTS: usize>
    Profiler<H, CPUS, SAMPLES, EVENTS>
{
    /// A profiler that waits for [`start`](Self::start).
    pub const fn new() -> Self {
        Self {
            cpus: [const {
                Cpu {
                    pmu: Pmu::new(),
                    running: SetOnce::new(),
                    spare: SpinMutex::new(Maybe::none()),
                    ticks: AtomicU64::new(0),
                    lost_ticks: AtomicU64::new(0),
                    stopped: SetOnce::new(),
                    has_told_why: AtomicBool::new(false),
                    has_told_totals: AtomicBool::new(false),
                }
            }; CPUS],
            sequence: AtomicU64::new(0),
            describe_at: AtomicU64::new(0),
            tag: AtomicU64::new(0),
        }
    }

    /// Starts sampling on this CPU, once the kernel's handlers call [`handle_pmi`](Self::handle_pmi) and
    /// [`tick`](Self::tick). With no PMU, or one that fails its
    /// [`self_test`](Pmu::self_test), it samples by timer.
    ///
    /// Precise events take the last 64 KiB of `memory`, and the flight recorder's trace the rest.
    /// The errors are the kernel's own mistakes, and events that this core does not have. After
    /// the latter it can be called again with other events; the first call's options then hold,
    /// and so does its memory if none is given.
    pub fn start(
        &self,
        cpu: usize,
        hardware: H,
        config: &ProfilerConfig,
        memory: Option<PinnedMemory>,
    ) -> Result<Started, Error> {
        self.cpus.get(cpu).ok_or(Error::NoSuchCpu { cpus: CPUS })?.start(hardware, config, memory)
    }

    /// Call it from the handler of the NMI, or of the vector that the options name.
    pub fn handle_pmi(&self, cpu: usize, interrupted: Interrupted) -> Handled {
        self.cpus.get(cpu).map_or(Handled::NotOurs, |cpu| cpu.pmu.handle_pmi(interrupted))
    }

    /// Call it from the handler of the kernel's timer. It takes a sample if the PMU cannot.
    pub fn tick(&self, cpu: usize, interrupted: Interrupted) {
        let Some(cpu) = self.cpus.get(cpu).filter(|cpu| cpu.stopped.get().is_none()) else {
            return;
        };
        match cpu.running.get() {
            Some(running) if running.why_timer.is_some() => {
                let count = cpu.ticks.fetch_add(1, Relaxed).wrapping_add(1);
                let options = &running.config.options;
                let is_kept = cpu.pmu.sample_tick(interrupted, cpu.now(), count, options);
                cpu.lost_ticks.fetch_add((!is_kept).into(), Relaxed);
            }
            Some(_) => _ = cpu.pmu.tick(),
            None => {}
        }
    }

    /// Ends sampling on this CPU. The next [`write`](Self::write) has its counts, and says how many
    /// samples it lost.
    pub fn stop(&self, cpu: usize) -> Result<(), Error> {
        let cpu = self.cpus.get(cpu).ok_or(Error::NoSuchCpu { cpus: CPUS })?;
        let running = cpu.running.get().ok_or(Error::NotInitialised)?;
        if cpu.stopped.get().is_some() {
            return Ok(());
        }
        let mut totals = Vec::new();
        for (id, _) in &running.events {
            _ = totals.push(cpu.pmu.close(*id)?);
        }
        cpu.stopped.set((cpu.now(), totals));
        Ok(())
    }

    /// Stops this CPU for good, leaves its PMU as it was found, and returns the memory that
    /// [`start`](Self::start) was given, even if that failed. Its samples can still be written.
    pub fn shut_down(&self, cpu: usize) -> Result<Option<PinnedMemory>, Error> {
        let own = self.cpus.get(cpu).ok_or(Error::NoSuchCpu { cpus: CPUS })?;
        if own.running.get().is_some() {
            self.stop(cpu)?;
        }
        let mut spare = own.spare.try_lock().ok_or(Error::Busy)?;
        match own.pmu.shut_down() {
            Ok(released) => {
                let traced = released.trace.and_then(|trace| trace.into_memory(None));
                Ok(start::rejoin(spare.take().or(traced), released.pebs_memory))
            }
            // It has sampled by timer.
            Err(Error::NotInitialised) => Ok(spare.take()),
            Err(why) => Err(why),
        }
    }

    /// The driver of a CPU, for its tasks, the hooks for pages and code, and events of the kernel's
    /// own that only count. On a CPU with no PMU, its methods answer that it is not running.
    pub fn driver(&self, cpu: usize) -> Option<&Pmu<H, EVENTS, SAMPLES>> {
        Some(&self.cpus.get(cpu)?.pmu)
    }
}

impl<H: Hardware, const CPUS: usize, const SAMPLES: usize, const EVENTS: usize> Default
    for Profiler<H, CPUS, SAMPLES, EVENTS>
{
    fn default() -> Self {
        Self::new()
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Cpu<H, EVENTS, SAMPLES> {
    fn now(&self) -> u64 {
        let clock = self.running.get().and_then(|running| running.clock.as_ref());
        clock.or(self.pmu.hardware().ok()).map_or(0, H::timestamp)
    }
}

impl<H, const CPUS: usize, const SAMPLES: usize, const EVENTS: usize> fmt::Debug
    for Profiler<H, CPUS, SAMPLES, EVENTS>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiler").finish_non_exhaustive()
    }
}
