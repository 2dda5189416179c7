//! What a profiler records.

use crate::event::syntax::{self, SyntaxError};
use crate::event::{Event, Sampling, builtin};
use crate::options::{Options, Pmi, Unwind};
use crate::profiler::log::{Image, LogFormat};
use crate::sample::stack::StackMemory;
use crate::util::bits::{bit, flag, when};

/// The most events in a [`ProfilerConfig`].
pub(super) const MOST_EVENTS: usize = 6;

/// Primes do not fall into step with periodic work.
const USUAL_PERIOD: u64 = 1_000_003;
const USUAL_FREQUENCY: u32 = 997;

/// The settings of a [`Profiler`](super::Profiler). Give each CPU the same.
///
/// The events, `stacks_by_lbr` and `flight_recorder` can change at each start. The rest are those of the first.
///
/// By default it samples every 1,000,003 cycles by NMI, counts instructions, and writes text.
#[derive(Clone, Debug)]
#[must_use]
pub struct ProfilerConfig {
    pub(super) options: Options,
    events: [Event; MOST_EVENTS],
    /// How many were given, which may be too many.
    given: usize,
    /// A bit for each event that is in the group of the one before.
    pub(super) joins: u8,
    /// Whether those with neither a period nor a frequency are sampled too.
    samples_all: bool,
    pub(super) stack_memory: Option<StackMemory>,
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
            events: [Event::CYCLES; _],
            given: 0,
            joins: 0,
            samples_all: false,
            stack_memory: None,
            stacks_by_lbr: false,
            has_flight_recorder: false,
            format: LogFormat::Text,
            image: Image::at_offset(0),
            is_simulated: false,
        }
        .events(&[Event::CYCLES.period(USUAL_PERIOD), Event::INSTRUCTIONS])
    }

    /// Up to six events. Those with a period or a frequency are sampled, and all are counted.
    pub const fn events(mut self, mut events: &[Event]) -> Self {
        (self.given, self.joins, self.samples_all) = (events.len(), 0, false);
        let mut places = self.events.as_mut_slice();
        while let ([event, other_events @ ..], [place, other_places @ ..]) = (events, places) {
            *place = *event;
            (events, places) = (other_events, other_places);
        }
        self
    }

    /// Like [`events`](Self::events), as one group.
    pub const fn group(self, events: &[Event]) -> Self {
        Self { joins: !1, ..self.events(events) }
    }

    /// Samples up to six [built-in](builtin) events that are named in [perf's syntax](syntax), as on a
    /// command line. One with no `period` or `freq` is sampled 997 times a second, or if the rate of the
    /// time-stamp counter is not known, every 1,000,003 events. In a group with `S`, that holds only for the first.
    ///
    /// ```
    /// let config = pmu_core::ProfilerConfig::new().sample("cycles,branch-misses/period=1009/")?;
    /// # Ok::<(), pmu_core::syntax::SyntaxError>(())
    /// ```
    pub fn sample(mut self, events: &str) -> Result<Self, SyntaxError<'_>> {
        (self.given, self.joins, self.samples_all) = (0, 0, true);
        let mut last_group = None;
        for parsed in syntax::parse(events, &builtin::find) {
            let syntax::Parsed { event, group, .. } = parsed?;
            self.joins |=
                when(last_group.replace(group) == Some(group), bit(self.given as u32)) as u8;
            if let Some(place) = self.events.get_mut(self.given) {
                *place = event;
            }
            self.given = self.given.saturating_add(1);
        }
        Ok(self)
    }

    /// Changes the driver's options, as to take the PMI on an ordinary vector.
    pub fn options(self, change: impl FnOnce(Options) -> Options) -> Self {
        Self { options: change(self.options), ..self }
    }

    /// Gives every sample its call stack. The profiler follows the frame pointers in `memory`, and saves the
    /// few words with which `pmu` repairs the result from the kernel's unwind tables. The handlers must
    /// give the interrupted stack pointer and [RBP](crate::Interrupted::with_frame_pointer).
    pub fn walk_stacks(self, memory: StackMemory) -> Self {
        // The driver accepts events with stacks once it has any unwinder, and then prefers the walk.
        Self { stack_memory: Some(memory), ..self.stacks(&|_, _| ()) }
    }

    /// Gives every sample its call stack from the kernel's own [`unwinder`](Options::unwinder), in place
    /// of [`walk_stacks`](Self::walk_stacks). Those frames are taken as they are.
    pub fn stacks(self, unwinder: &'static Unwind) -> Self {
        Self { stack_memory: None, ..self.options(|options| options.unwinder(unwinder)) }
    }

    /// Takes call stacks from the LBR where that can keep them, which needs no frame pointers. They
    /// have the innermost 16 or 32 calls, less the handler's own. Elsewhere
    /// [`walk_stacks`](Self::walk_stacks) or [`stacks`](Self::stacks) still holds.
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

    /// The events to open, unless there are too many.
    pub(super) fn given_events(
        &self,
        knows_tsc_rate: bool,
    ) -> Option<impl Iterator<Item = Event> + Clone> {
        Some(self.events.get(..self.given)?.iter().zip(0..u32::MAX).map(
            move |(&event, position)| match event.sampling() {
                _ if event.has_group_counts() && flag(self.joins.into(), position) => event,
                Sampling::Off if self.samples_all && knows_tsc_rate => {
                    event.frequency(USUAL_FREQUENCY)
                }
                Sampling::Off if self.samples_all => event.period(USUAL_PERIOD),
                _ => event,
            },
        ))
    }
}

impl Default for ProfilerConfig {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn named_events_get_a_rate_unless_their_leader_reads_them_and_given_ones_do_not() {
        let rates = |config: &ProfilerConfig, knows_rate| {
            std::vec::Vec::from_iter(
                config.given_events(knows_rate).unwrap().map(|it| it.sampling()),
            )
        };
        let named = ProfilerConfig::new().sample("{r1,r2}:S,{r3/period=5/,r4}").unwrap();
        for (knows_rate, usual) in
            [(true, Sampling::Frequency(997)), (false, Sampling::Period(1_000_003))]
        {
            assert_eq!(
                rates(&named, knows_rate),
                [usual, Sampling::Off, Sampling::Period(5), usual]
            );
            assert_eq!(rates(&named.clone().events(&[Event::CYCLES]), knows_rate), [Sampling::Off]);
        }
    }
}
