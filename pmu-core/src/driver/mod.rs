//! The driver of one CPU.
//!
//! Each operation enters the `gate`, stops the counters, changes the table of `slot`s, and lets
//! `program` put on the counters what `admission` chooses. Only reads and drains bypass the gate,
//! through a `posting` and the ring. PEBS, LBR and Intel PT take part through `units`.

mod admission;
mod branches;
mod claim;
mod events;
mod exactness;
mod freeze;
mod gate;
mod guests;
mod interrupt;
mod lifecycle;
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
pub use lifecycle::Released;
pub use snapshot::BranchSnapshot;
pub use task::{Switched, Task};

use crate::bank::{Bank, Found, Shadow};
use crate::counter::CounterSet;
use crate::discovery::Capabilities;
use crate::error::Error;
use crate::hardware::Hardware;
use crate::options::{Options, Pmi};
use crate::policy::Policy;
use crate::ring::{SampleRing, SizedRing};
use crate::sample::{Details, Sample};
use crate::set_once::SetOnce;
use branches::{LbrSetup, LbrState};
use core::fmt;
use core::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use gate::Gate;
use guests::Lending;
use heapless::{Vec, VecView};
use interrupt::LastNmi;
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
/// answers [`Error::Busy`]. In a debug build, one that is called on another processor answers
/// [`Error::WrongCpu`].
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
    last_nmi: LastNmi,
    /// Whether the kernel has shown that it calls [`before_unmap`](Self::before_unmap).
    hears_of_unmaps: AtomicBool,
    snapshots: Snapshots,
    tracer: Tracer,
    guarded: SpinMutex<Guarded<EVENTS>>,
    postings: [Posting; EVENTS],
    ring: SizedRing<SAMPLES>,
}

/// What never changes after start-up.
struct Installed<H> {
    hardware: H,
    apic_id: u32,
    /// The LVT entry as it was found, if the driver has a PMI.
    found_lvt: Option<u32>,
    setup: Setup,
    units: Units<H>,
}

struct Setup {
    capabilities: Capabilities,
    options: Options,
    has_ring: bool,
    /// The counters that have failed the self-test.
    failed: AtomicU32,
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
    is_shut_down: bool,
    user_rdpmc: bool,
    /// With no PMI, the time stamp at which the counters were last zeroed.
    zeroed: u64,
    found: Found,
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
    hears_of_unmaps: &'a AtomicBool,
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
            is_shut_down: false,
            zeroed: 0,
            found: Found::new(),
            user_rdpmc: false,
            pebs: PebsState::new(),
            lbr: LbrState::new(),
            lending: Lending::new(),
        };
        Self {
            installed: SetOnce::new(),
            gate: Gate::new(),
            last_nmi: LastNmi::new(),
            hears_of_unmaps: AtomicBool::new(false),
            snapshots: Snapshots::new(),
            tracer: Tracer::new(),
            guarded: SpinMutex::new(Guarded { shadow: Shadow::new(), state, slots: Vec::new() }),
            postings: [const { Posting::new() }; EVENTS],
            ring: SizedRing::new(),
        }
    }

    /// Keeps events off these counters from now on. Those that are open may have been on one.
    pub(crate) fn set_failed_counters(&self, failed: CounterSet) -> Result<(), Error> {
        self.locked(|driver| {
            if driver.setup.failed.swap(failed.0, Relaxed) != failed.0 {
                driver.pause();
                for slot in driver.slots.iter_mut() {
                    slot.count.is_approximate |= slot.count.has_run && !failed.is_empty();
                }
                driver.carry_on(Idle::Clear);
            }
            Ok(())
        })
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
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Default for Pmu<H, EVENTS, SAMPLES> {
    fn default() -> Self {
        Self::new()
    }
}

impl Setup {
    fn failed_counters(&self) -> CounterSet {
        CounterSet(self.failed.load(Relaxed))
    }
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
