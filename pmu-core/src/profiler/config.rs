//! What a profiler records.

use crate::event::Event;
use crate::options::{Options, Pmi, Unwind};
use crate::profiler::log::{Image, LogFormat};

/// The most events in a [`ProfilerConfig`].
pub(super) const MOST_EVENTS: usize = 6;

static USUAL_EVENTS: [Event; 2] = [Event::CYCLES.period(1_000_003), Event::INSTRUCTIONS];

/// The settings of a [`Profiler`](super::Profiler). Give each CPU the same.
///
/// By default it samples every 1,000,003 cycles by NMI, counts instructions, and writes text.
#[derive(Clone, Debug)]
#[must_use]
pub struct ProfilerConfig {
    pub(super) options: Options,
    events: &'static [Event],
    pub(super) stacks_by_lbr: bool,
    pub(super) has_flight_recorder: bool,
    pub(super) format: LogFormat,
    pub(super) image: Image,
    pub(super) is_simulated: bool,
}

impl ProfilerConfig {
    /// The defaults.
    pub const fn new() -> Self {
        Self {
            options: Options::new().pmi(Pmi::Nmi),
            events: &USUAL_EVENTS,
            stacks_by_lbr: false,
            has_flight_recorder: false,
            format: LogFormat::Text,
            image: Image::at_offset(0),
            is_simulated: false,
        }
    }

    /// Up to six events. Those with a period or a frequency are sampled, and all are counted.
    pub const fn events(self, events: &'static [Event]) -> Self {
        Self { events, ..self }
    }

    /// Changes the driver's options, as to take the PMI on an ordinary vector.
    pub fn options(self, change: impl FnOnce(Options) -> Options) -> Self {
        Self { options: change(self.options), ..self }
    }

    /// Gives every sample its call stack, from this [`unwinder`](Options::unwinder). `pmu-bare` has
    /// one for frame pointers.
    pub fn stacks(self, unwinder: &'static Unwind) -> Self {
        self.options(|options| options.unwinder(unwinder))
    }

    /// Takes call stacks from the LBR where that can keep them, which needs no frame pointers. They
    /// have the innermost 16 or 32 calls, less the handler's own. Elsewhere [`stacks`](Self::stacks)
    /// still holds.
    pub const fn stacks_by_lbr(self, stacks_by_lbr: bool) -> Self {
        Self { stacks_by_lbr, ..self }
    }

    /// Keeps the last branches, and a ring of Intel PT in the memory given at the start, for
    /// [`dump`](super::Profiler::dump). A CPU has whichever of them it can.
    pub const fn flight_recorder(self, has_flight_recorder: bool) -> Self {
        Self { has_flight_recorder, ..self }
    }

    /// Chooses the form of the log.
    pub const fn format(self, format: LogFormat) -> Self {
        Self { format, ..self }
    }

    /// Says which kernel this is, so that a wrong ELF file is noticed, and where it was loaded.
    pub const fn image(self, image: Image) -> Self {
        Self { image, ..self }
    }

    /// Says that the processor is a simulator, so that reports mark what comes from its model. Under
    /// `pmu qemu` there is no need, since the profiler asks [`is_simulated`](crate::Hardware::is_simulated).
    pub const fn simulated(self, is_simulated: bool) -> Self {
        Self { is_simulated, ..self }
    }

    pub(super) const fn given_events(&self) -> &'static [Event] {
        self.events
    }
}

impl Default for ProfilerConfig {
    fn default() -> Self {
        Self::new()
    }
}
