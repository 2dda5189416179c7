//! The driver of one CPU.
//!
//! Each operation enters the `gate`, stops the counters, changes the table of `slot`s, and lets
//! `program` put on the counters what `admission` chooses. Only reads and drains bypass the gate,
//! through a `posting` and the ring. PEBS, LBR and Intel PT take part through `units`.

mod admission;
mod branches;
mod claim;
mod events;
mod freeze;
mod gate;
mod guests;
mod interrupt;
mod posting;
mod precise;
mod program;
mod report;
mod sampler;
mod slot;
mod snapshot;
mod task;
mod tracing;
mod units;

pub use admission::Group;
pub use freeze::Freeze;
pub(crate) use guests::{Loan, Lodger};
pub use interrupt::Handled;
pub use snapshot::BranchSnapshot;
pub use task::{Switched, Task};

use crate::bank::{Bank, Shadow};
use crate::counter::CounterSet;
use crate::discovery::Capabilities;
use crate::error::Error;
use crate::hardware::Hardware;
use crate::msr::lvt;
use crate::options::{Options, Pmi};
use crate::policy::Policy;
use crate::ring::{SampleRing, SizedRing};
use crate::sample::{Details, Sample};
use crate::set_once::SetOnce;
use branches::{LbrSetup, LbrState};
use core::fmt;
use gate::Gate;
use guests::Lending;
use heapless::{Vec, VecView};
use posting::Posting;
use precise::{PebsSetup, PebsState};
use program::Idle;
use slot::Slot;
use snapshot::Snapshots;
use spin::mutex::SpinMutex;
use task::Current;
use tracing::Tracer;
use units::Units;

/// The driver of one logical processor's PMU.
///
/// It has room for `EVENTS` open events (64 at most) and a ring of `SAMPLES` samples, and never
/// allocates. It is made for a `static`, where it takes no room in the kernel's image. In the ring,
/// every 64 bytes of a sample's [`Details`] take the room of one more.
///
/// Call it on its own processor only, with the exception of [`drain`](Self::drain) and
/// [`next_sample`](Self::next_sample). No method waits: one that has interrupted the driver
/// answers [`Error::Busy`].
///
/// ```
/// use pmu_core::{Event, Options, Pmi, Pmu, Ring};
/// use pmu_sim::{Machine, Simulator};
///
/// static PMU: Pmu<Simulator, 4, 64> = Pmu::new();
///
/// let cpu = Simulator::new(Machine::preset("skylake").unwrap());
/// cpu.on_interrupt(|interrupt| _ = PMU.handle_pmi(interrupt.state));
/// PMU.init(cpu.clone(), Options::new().pmi(Pmi::Nmi))?;
///
/// let event = PMU.open(Event::INSTRUCTIONS.period(1000))?;
/// cpu.run(5500, Ring::Kernel);
/// assert_eq!(PMU.close(event)?.count.exact(), Some(5500));
/// assert_eq!(PMU.drain().count(), 5);
/// # Ok::<(), pmu_core::Error>(())
/// ```
pub struct Pmu<H, const EVENTS: usize = 16, const SAMPLES: usize = 0> {
    installed: SetOnce<Installed<H>>,
    gate: Gate,
    snapshots: Snapshots,
    tracer: Tracer,
    guarded: SpinMutex<Guarded<EVENTS>>,
    postings: [Posting; EVENTS],
    ring: SizedRing<SAMPLES>,
}

/// What never changes after start-up.
struct Installed<H> {
    hardware: H,
    setup: Setup,
    units: Units<H>,
}

struct Setup {
    capabilities: Capabilities,
    options: Options,
    has_ring: bool,
    pebs: SetOnce<PebsSetup>,
    lbr: SetOnce<LbrSetup>,
    /// The most that a guest can have of this CPU.
    offer: SetOnce<Policy>,
}

/// What the gate protects.
struct Guarded<const EVENTS: usize> {
    shadow: Shadow,
    state: State,
    slots: Vec<Slot, EVENTS>,
}

struct State {
    freeze: Freeze,
    current: Current,
    suspended: bool,
    user_rdpmc: bool,
    pebs: PebsState,
    lbr: LbrState,
    lending: Lending,
}

/// The driver, inside the gate.
struct Driver<'a, H> {
    bank: Bank<'a, H>,
    setup: &'a Setup,
    state: &'a mut State,
    slots: &'a mut VecView<Slot>,
    postings: &'a [Posting],
    ring: &'a SampleRing,
    gate: &'a Gate,
    units: &'a Units<H>,
    snapshots: &'a Snapshots,
    tracer: &'a Tracer,
    /// The time stamp of this operation, once the clocks have been advanced.
    now: u64,
    /// Whether the interrupted code is still waiting, with its stack as it was.
    can_unwind: bool,
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// A driver that waits for [`init`](Self::init).
    pub const fn new() -> Self {
        const { assert!(EVENTS <= 64, "sets of events are 64-bit masks") };
        let state = State {
            freeze: Freeze::NotRequested,
            current: Current::None,
            suspended: false,
            user_rdpmc: false,
            pebs: PebsState::new(),
            lbr: LbrState::new(),
            lending: Lending::new(),
        };
        Self {
            installed: SetOnce::new(),
            gate: Gate::new(),
            snapshots: Snapshots::new(),
            tracer: Tracer::new(),
            guarded: SpinMutex::new(Guarded { shadow: Shadow::new(), state, slots: Vec::new() }),
            postings: [const { Posting::new() }; EVENTS],
            ring: SizedRing::new(),
        }
    }

    /// Finds out what the processor offers, and takes over the counters that nobody else is using.
    /// With no usable PMU it says why, and has changed nothing.
    pub fn init(&self, hardware: H, options: Options) -> Result<&Capabilities, Error> {
        self.init_or_give_back(hardware, options).map_err(|(why, _)| why)?;
        self.capabilities()
    }

    /// A processor that the driver has not taken comes back with the error.
    #[allow(clippy::result_large_err, reason = "it is called once")]
    pub(crate) fn init_or_give_back(
        &self,
        hardware: H,
        options: Options,
    ) -> Result<(), (Error, Option<H>)> {
        let check = || {
            if self.installed.get().is_some() {
                return Err(Error::AlreadyInitialised);
            } else if let Pmi::Vector(vector @ ..32) = options.pmi {
                return Err(Error::ReservedVector(vector));
            }
            let capabilities = Capabilities::claim(&hardware, &options)?;
            check_apic(&hardware, options.pmi).map(|()| capabilities)
        };
        let capabilities = match check() {
            Ok(capabilities) => capabilities,
            Err(why) => return Err((why, Some(hardware))),
        };
        let setup = Setup {
            capabilities,
            options,
            has_ring: SAMPLES > 0,
            pebs: SetOnce::new(),
            lbr: SetOnce::new(),
            offer: SetOnce::new(),
        };
        if !self.installed.set(Installed { hardware, setup, units: Units::new() }) {
            return Err((Error::AlreadyInitialised, None));
        }
        let taken = self.locked(|driver| {
            driver.take_over();
            Ok(())
        });
        taken.map_err(|why| (why, None))
    }

    pub(crate) fn hardware(&self) -> Result<&H, Error> {
        Ok(&self.installed.get().ok_or(Error::NotInitialised)?.hardware)
    }

    pub(crate) fn has_pmi(&self) -> bool {
        self.installed.get().is_some_and(|installed| installed.setup.options.pmi != Pmi::None)
    }

    /// What [`init`](Self::init) found.
    pub fn capabilities(&self) -> Result<&Capabilities, Error> {
        Ok(&self.installed.get().ok_or(Error::NotInitialised)?.setup.capabilities)
    }

    /// Takes the samples out of the ring, oldest first. Any CPU may do so, at any time. Their
    /// [`Details`] are skipped.
    pub fn drain(&self) -> impl Iterator<Item = Sample> {
        let ring: &SampleRing = &self.ring;
        core::iter::from_fn(|| ring.pop(None))
    }

    /// Takes the oldest sample out of the ring, with its call stack, branches and registers. Any
    /// CPU may do so, at any time.
    pub fn next_sample(&self, details: &mut Details) -> Option<Sample> {
        let ring: &SampleRing = &self.ring;
        ring.pop(Some(details))
    }

    /// Saves every total and turns the PMU off, before the CPU sleeps or goes offline. Events stay
    /// open, and their time stands still.
    pub fn suspend(&self) -> Result<(), Error> {
        self.locked(|driver| {
            driver.pause();
            driver.state.suspended = true;
            driver.carry_on(Idle::Clear);
            driver.turn_freeze_off();
            driver.route_pmi(false);
            Ok(())
        })
    }

    /// Programs the PMU afresh after a [`suspend`](Self::suspend), whatever has become of its
    /// registers, and lets the events go on from their totals. Firmware is taken to hold the same
    /// counters as at start-up.
    pub fn resume(&self) -> Result<(), Error> {
        self.locked(|driver| {
            if driver.state.suspended {
                let pmi = driver.setup.options.pmi;
                driver.gate.listen(pmi != Pmi::None);
                check_apic(driver.bank.hardware, pmi).inspect_err(|_| driver.gate.listen(false))?;
                driver.state.suspended = false;
                driver.take_over();
                if driver.state.freeze.is_on() {
                    driver.state.freeze = driver.turn_freeze_on();
                }
                driver.pause();
                driver.carry_on(Idle::Leave);
                driver.bank.hardware.allow_user_rdpmc(driver.state.user_rdpmc);
            }
            Ok(())
        })
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Default for Pmu<H, EVENTS, SAMPLES> {
    fn default() -> Self {
        Self::new()
    }
}

impl<H: Hardware> Driver<'_, H> {
    fn take_over(&mut self) {
        self.bank.take_over(self.setup.options.exclude_smm);
        self.state.pebs.forget_registers();
        self.state.lbr.forget_registers();
        self.state.lending.note_use(CounterSet::ALL);
        self.route_pmi(true);
    }

    fn route_pmi(&self, on: bool) {
        let Some(entry) = self.setup.options.pmi.lvt_entry() else { return };
        // A PMI that nobody listens for would leave the entry masked for good.
        if on {
            self.gate.listen(true);
        }
        self.bank.set_lvt(entry, !on);
        self.gate.listen(on);
    }
}

/// An APIC that is not enabled keeps its entries masked, and then no PMI would ever come.
fn check_apic<H: Hardware>(hardware: &H, pmi: Pmi) -> Result<(), Error> {
    let Some(entry) = pmi.lvt_entry() else { return Ok(()) };
    // SAFETY: the entry has a vector of 32 or more, or the NMI mode, and at most the mask.
    let write = |entry| unsafe { hardware.write_lvt(entry) };
    let unmasks = |_| {
        write(entry);
        hardware.read_lvt() & lvt::MASKED == 0
    };
    // A stray PMI masks the entry too, but not every time.
    let is_enabled = hardware.without_interrupts(|| (0..8).any(unmasks));
    write(entry | lvt::MASKED);
    if is_enabled { Ok(()) } else { Err(Error::ApicDisabled) }
}

impl Setup {
    /// 0 if it is not known.
    fn tsc_hz(&self) -> u64 {
        self.options.tsc_hz.or(self.capabilities.cpuid.tsc_hz).unwrap_or(0)
    }

    fn ticks_per_sample(&self, hz: u32) -> u64 {
        self.tsc_hz().checked_div(hz.into()).unwrap_or(0)
    }

    /// The most samples a second that stay below the throttle.
    fn highest_frequency(&self) -> u64 {
        let allowed = self.tsc_hz().saturating_mul(self.options.throttle_interrupts.into());
        allowed.checked_div(self.options.throttle_ticks).unwrap_or(u64::MAX).min(u32::MAX.into())
    }
}

impl<H, const EVENTS: usize, const SAMPLES: usize> fmt::Debug for Pmu<H, EVENTS, SAMPLES> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pmu")
            .field("capabilities", &self.installed.get().map(|it| &it.setup.capabilities))
            .finish_non_exhaustive()
    }
}
