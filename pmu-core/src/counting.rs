//! The lowest level of the driver: count a few events, and nothing else.

use crate::bank::{Bank, Found, Shadow};
use crate::bits::ones;
use crate::count::Count;
use crate::counter::{Counter, CounterSet};
use crate::discovery::{Capabilities, NoPmu};
use crate::error::Error;
use crate::event::needs::{Needs, Source};
use crate::event::{Event, Flags, Sampling};
use crate::hardware::Hardware;
use crate::options::Options;
use crate::refusal::Refusal;
use crate::schedule::{Place, Plan};
use core::fmt;

/// A driver that only counts, for firmware and kernels where every kilobyte matters.
///
/// It uses no interrupt, runs one set of events at a time, and is a fraction of the size of
/// [`Pmu`](crate::Pmu), which does all the rest. A CPU can have one or the other.
///
/// ```
/// use pmu_core::{CountingPmu, Event, Options, Ring};
///
/// # let cpu = pmu_sim::Simulator::new(pmu_sim::Machine::preset("icelake").unwrap());
/// let mut pmu = CountingPmu::new(cpu.clone(), &Options::new())?;
/// let ((), [count]) = pmu.measure([Event::INSTRUCTIONS], || cpu.run(1000, Ring::Kernel))?;
/// assert_eq!(count.exact(), Some(1000));
/// # Ok::<(), pmu_core::Error>(())
/// ```
pub struct CountingPmu<H> {
    hardware: H,
    capabilities: Capabilities,
    shadow: Shadow,
    sibling_is_idle: bool,
    excludes_smm: bool,
    found: Found,
}

/// Events that [`CountingPmu::start`] has started. They stop when this is dropped.
pub struct Running<'a, H: Hardware, const N: usize> {
    bank: Bank<'a, H>,
    lanes: [Lane; N],
    started: u64,
    /// The time stamp at which the counters were last 0.
    zeroed: u64,
}

/// One event on one counter.
#[derive(Clone, Copy)]
struct Lane {
    needs: Option<Needs>,
    counter: Counter,
    /// The total when the counter was last 0.
    base: u64,
    is_approximate: bool,
}

impl<H: Hardware> CountingPmu<H> {
    /// Finds out what the processor offers, and takes over the counters that nobody else is using.
    /// Of the `options`, those about interrupts and multiplexing do not apply.
    pub fn new(hardware: H, options: &Options) -> Result<Self, NoPmu> {
        let capabilities = Capabilities::claim(&hardware, options)?;
        let sibling_is_idle = options.sibling_is_idle;
        let mut shadow = Shadow::new();
        let mut bank =
            Bank { hardware: &hardware, capabilities: &capabilities, shadow: &mut shadow };
        let mut found = Found::new();
        bank.note_counters(&mut found);
        bank.take_over(options.exclude_smm);
        let excludes_smm = bank.freezes_in_smm();
        Ok(Self { hardware, capabilities, shadow, sibling_is_idle, excludes_smm, found })
    }

    /// Leaves the PMU's registers as [`new`](Self::new) found them, and returns the processor.
    pub fn shut_down(mut self) -> H {
        let Self { hardware, capabilities, shadow, found, .. } = &mut self;
        Bank { hardware, capabilities, shadow }.restore(found);
        self.hardware
    }

    /// What the processor offers.
    pub const fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Whether the counters stand still in system-management mode. See [`Options::exclude_smm`].
    pub fn excludes_smm(&self) -> bool {
        self.excludes_smm
    }

    /// Counts `events` while `work` runs, and returns what `work` returned with their counts.
    ///
    /// A count is not exact if its counter of 40 or 48 bits wraps, which takes minutes or hours.
    pub fn measure<const N: usize, R>(
        &mut self,
        events: [Event; N],
        work: impl FnOnce() -> R,
    ) -> Result<(R, [Count; N]), Error> {
        let mut running = self.start(events)?;
        let result = work();
        running.bank.stop();
        Ok((result, running.read()))
    }

    /// Starts `events`, all at once.
    pub fn start<const N: usize>(
        &mut self,
        events: [Event; N],
    ) -> Result<Running<'_, H, N>, Error> {
        let lane =
            Lane { needs: None, counter: Counter::general(0), base: 0, is_approximate: false };
        let mut lanes = [lane; N];
        self.program(&events, &mut lanes)?;
        let (started, mut bank) = (self.hardware.timestamp(), self.bank());
        bank.has_new_smi();
        bank.start();
        Ok(Running { bank, lanes, started, zeroed: started })
    }

    fn program(&mut self, events: &[Event], lanes: &mut [Lane]) -> Result<(), Error> {
        let mut plan = Plan::default();
        for ((number, event), lane) in (0..64).zip(events).zip(&mut *lanes) {
            let refuse = |reason| Error::Refused { event: event.label(), reason };
            let needs = lane.needs.insert(
                Needs::permitted(event, &self.capabilities, self.sibling_is_idle)
                    .map_err(refuse)?,
            );
            if event.sampling != Sampling::Off
                || event.flags.intersects(Flags::PER_TASK.union(Flags::IN_GUESTS))
                || needs.source != Source::Counter
            {
                return Err(refuse(Refusal::NeedsFullDriver));
            }
            plan.add(number, needs, None, CounterSet::EMPTY).map_err(|blocked| {
                let rivals = ones(blocked.rivals).filter_map(|rival| events.get(rival as usize));
                blocked.refusal(event, rivals)
            })?;
        }
        let mut bank = self.bank();
        if bank.has_reset_sequence() {
            bank.run_reset_sequence();
        }
        let mut in_use = CounterSet::EMPTY;
        for ((number, event), lane) in (0..64).zip(events).zip(lanes) {
            let Some(needs) = &lane.needs else { continue };
            let place @ Place { counter: Some(counter), .. } = plan.place_of(number, needs) else {
                continue;
            };
            bank.install(
                place,
                needs.config1,
                place.selector(event, needs, bank.capabilities, false),
            );
            bank.load(counter, 0);
            lane.is_approximate =
                bank.may_miscount(counter) || needs.miscounts(event, bank.capabilities);
            (lane.counter, in_use) = (counter, in_use | counter.only());
        }
        bank.commit(in_use, false, false);
        Ok(())
    }

    fn bank(&mut self) -> Bank<'_, H> {
        Bank {
            hardware: &self.hardware,
            capabilities: &self.capabilities,
            shadow: &mut self.shadow,
        }
    }
}

impl<H: Hardware, const N: usize> Running<'_, H, N> {
    /// The totals so far. To keep them exact for good, read in each half of a counter's range.
    pub fn read(&mut self) -> [Count; N] {
        let now = self.bank.hardware.timestamp();
        let ticks = now.wrapping_sub(self.zeroed);
        let must_zero = ticks > self.bank.wrap_interval();
        if must_zero {
            self.bank.stop();
        }
        let wrapped = if must_zero { self.bank.take_wraps(ticks) } else { 0 };
        let totals =
            self.lanes.each_mut().map(|lane| lane.read(&mut self.bank, must_zero, wrapped));
        if must_zero {
            self.zeroed = now;
            self.bank.start();
        }
        let has_smi = self.bank.has_new_smi();
        let time_enabled = now.saturating_sub(self.started);
        let mut counts = [Count { time_enabled, has_run: true, ..Count::default() }; N];
        for ((count, lane), total) in counts.iter_mut().zip(&mut self.lanes).zip(totals) {
            lane.is_approximate |= has_smi;
            (count.value, count.is_approximate) = (total, lane.is_approximate);
        }
        counts
    }
}

impl Lane {
    /// Its total. `wrapped` has the status bits of the counters that have wrapped.
    fn read<H: Hardware>(&mut self, bank: &mut Bank<'_, H>, must_zero: bool, wrapped: u64) -> u64 {
        let mask = bank.capabilities.value_mask(self.counter);
        if wrapped & self.counter.global_bit() != 0 {
            (self.base, self.is_approximate) =
                (self.base.wrapping_add(bank.lost_at_wrap(mask)), true);
        }
        let total = self.base.wrapping_add(bank.read(self.counter) & mask);
        if must_zero {
            self.base = total;
            bank.load(self.counter, 0);
        }
        total
    }
}

impl<H: Hardware, const N: usize> Drop for Running<'_, H, N> {
    fn drop(&mut self) {
        self.bank.stop();
        self.bank.commit(CounterSet::EMPTY, false, true);
    }
}

impl<H> fmt::Debug for CountingPmu<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CountingPmu")
            .field("capabilities", &self.capabilities)
            .finish_non_exhaustive()
    }
}

impl<H: Hardware, const N: usize> fmt::Debug for Running<'_, H, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Running").finish_non_exhaustive()
    }
}
