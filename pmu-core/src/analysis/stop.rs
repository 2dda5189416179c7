//! Stopping on exactly the nth instruction or branch.
//!
//! An interrupt comes late by an unknown amount. So it is asked for a margin early, and the kernel
//! single-steps the rest of the way.

use crate::driver::{Driver, Storage};
use crate::error::Error;
use crate::event::{Event, Sampling};
use crate::hw::hardware::Hardware;
use crate::sample::event_id::EventId;

/// What to do with the code that is to be stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Let it run until the next PMI.
    Run,
    /// Run one instruction of it.
    Step,
    /// It has just retired the instruction that was asked for.
    Reached,
    /// The interrupt was later than the margin allows, and the code has passed that instruction.
    Overshot {
        /// The events counted since. It can be 0 when other instructions have run since the last.
        by: u64,
    },
}

/// A stop that [`Driver::stop_after`] has set up.
///
/// ```
/// use pmu_core::{Event, Progress, Ring};
///
/// # let cpu = pmu_sim::Simulator::new(pmu_sim::Machine::preset("icelake").unwrap());
/// # let pmu = std::sync::Arc::new(pmu_core::Pmu::<_>::new());
/// # cpu.connect(&pmu, |pmu, interrupt| _ = pmu.handle_pmi(interrupt.state));
/// # pmu.init(cpu.clone(), pmu_core::Options::new().pmi(pmu_core::Pmi::Nmi))?;
/// let mut stop = pmu.stop_after(Event::INSTRUCTIONS.user_only(), 5000)?;
/// loop {
///     match stop.poll(&pmu)? {
///         Progress::Run => {
///             while cpu.truth().pmis == 0 {
///                 cpu.run(100, Ring::User);
///             }
///         }
///         Progress::Step => cpu.run(1, Ring::User),
///         end => break assert_eq!(end, Progress::Reached),
///     }
/// }
/// assert_eq!(pmu.close(stop.event())?.count.exact(), Some(5000));
/// # Ok::<(), pmu_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Stop {
    event: EventId,
    target: u64,
    /// The count from which on the code must be stepped.
    step_from: u64,
    /// Whether no instruction can have run unseen: the last answer was a step, or nothing has run.
    watching: bool,
    /// Whether every instruction changes the count, so that the count alone says where the code is.
    counts_instructions: bool,
}

impl Stop {
    /// The margin of [`Driver::stop_after`], in events. No bound on skid is documented; replay
    /// debuggers allow 100 to 125 branches, and a branch comes every few instructions.
    const MARGIN: u64 = 1024;

    /// The event that counts towards the stop. Close it afterwards.
    pub const fn event(&self) -> EventId {
        self.event
    }

    /// Call this before the code first runs, after each PMI and each step, and whenever its task is
    /// switched in or its CPU resumes.
    pub fn poll<H: Hardware, S: Storage + ?Sized>(
        &mut self,
        pmu: &Driver<H, S>,
    ) -> Result<Progress, Error> {
        let count = pmu.read(self.event)?.exact().ok_or(Error::Inexact)?;
        let progress = match count.checked_sub(self.target) {
            None if count < self.step_from => Progress::Run,
            None => Progress::Step,
            Some(0) if self.watching || self.counts_instructions => Progress::Reached,
            Some(by) => Progress::Overshot { by },
        };
        self.watching = matches!(progress, Progress::Step | Progress::Reached);
        Ok(progress)
    }
}

impl<H: Hardware, S: Storage + ?Sized> Driver<H, S> {
    /// Opens `event` so that code can be stopped right after its `n`th occurrence. The event is
    /// [exact](Event::exact), so freeze-on-PMI is off while it is active.
    ///
    /// The interrupt is asked for about a thousand events early.
    ///
    /// The event should count only the code to be stopped, as a user-only or per-task one does, and
    /// be one that retires deterministically: instructions or branches.
    pub fn stop_after(&self, event: Event, n: u64) -> Result<Stop, Error> {
        self.stop_after_with_margin(event, n, Stop::MARGIN)
    }

    /// Like [`stop_after`](Self::stop_after), for skid of fewer than `margin` events. Each event of
    /// the margin that the skid leaves unused has to be single-stepped.
    pub fn stop_after_with_margin(&self, event: Event, n: u64, margin: u64) -> Result<Stop, Error> {
        /// Some cores cannot interrupt sooner, so a stop nearer than this is stepped all the way.
        const SHORTEST_RUN: u64 = 128;
        let step_from = n.checked_sub(margin).filter(|run| *run >= SHORTEST_RUN).unwrap_or(0);
        let mut event = event.exact();
        event.sampling = if step_from == 0 { Sampling::Off } else { Sampling::Once(step_from) };
        let id = self.open(event)?;
        let config = event.encoding(self.capabilities()?).map(|encoding| encoding.config);
        Ok(Stop {
            event: id,
            target: n,
            step_from,
            watching: true,
            counts_instructions: config == Ok(0x00C0),
        })
    }
}
