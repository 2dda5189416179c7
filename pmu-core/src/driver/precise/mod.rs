//! Running events with PEBS.
//!
//! The processor reloads a precise event's counter by itself, so its total is kept by the records:
//! each adds the run that it ended. The counter is read only when the event leaves it, in this
//! order: stop the counters, clear its enable bit, take the records, and read.

mod records;

use super::program::start_value;
use super::slot::{Slot, those};
use super::units::PebsUnit;
use super::{Driver, Pmu, Setup};
use crate::bits::ones;
use crate::error::{Error, Returned};
use crate::event::Sampling;
use crate::hardware::{Hardware, Interrupted};
use crate::msr;
use crate::pebs::{DebugStore, Groups, NoPebs, Pebs, PebsMemory, Precise};
use crate::refusal::Refusal;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The most events that any core wants between the loading of a counter and its overflow.
const LONGEST_DELAY: u64 = 128;

pub(super) struct PebsSetup {
    pebs: Pebs,
    /// Whether it has a debug store now.
    is_on: AtomicBool,
    /// Makes a slot precise, or says why not and leaves it as it is.
    pub(super) resolve: fn(&mut Slot, &Setup) -> Result<(), Refusal>,
}

/// What PEBS can do here, and where it writes.
#[derive(Clone, Copy)]
struct Target {
    pebs: Pebs,
    store: DebugStore,
}

pub(super) struct PebsState {
    store: Option<DebugStore>,
    /// The same memory as the kernel gave it. Unlike an `Option`, it is all zeros while it is empty.
    memory: heapless::Vec<PebsMemory, 1>,
    /// Copies of IA32_PEBS_ENABLE and MSR_PEBS_DATA_CFG.
    enabled: u64,
    configuration: u64,
    /// Whether the second copy is true, and IA32_DS_AREA is set.
    is_loaded: bool,
    /// The counters that the records in the buffer can be for, by their status bits.
    counters: u64,
    is_batching: bool,
    /// Whether some record was never written or cannot be read, so that counters must start afresh.
    has_lost_records: bool,
}

impl PebsState {
    pub(super) const fn new() -> Self {
        Self {
            store: None,
            memory: heapless::Vec::new(),
            enabled: 0,
            configuration: 0,
            is_loaded: false,
            counters: 0,
            is_batching: false,
            has_lost_records: false,
        }
    }

    pub(super) const fn forget_registers(&mut self) {
        self.is_loaded = false;
    }

    pub(super) fn has_records(&self) -> bool {
        self.store.is_some_and(DebugStore::has_records)
    }

    pub(super) const fn counters(&self) -> u64 {
        self.counters
    }

    pub(super) const fn is_batching(&self) -> bool {
        self.is_batching
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Lets events be [`precise`](crate::Event::precise), with their records written to `memory`, or
    /// says why they cannot and gives that back. A kernel that does not call it has none of the code.
    ///
    /// ```
    /// use pmu_core::{Event, Precision, Ring, SampleFlags};
    ///
    /// # let cpu = pmu_sim::Simulator::new(pmu_sim::Machine::preset("icelake").unwrap());
    /// # let pmu = std::sync::Arc::new(pmu_core::Pmu::<_, 4, 64>::new());
    /// # cpu.connect(&pmu, |pmu, interrupt| _ = pmu.handle_pmi(interrupt.state));
    /// # pmu.init(cpu.clone(), pmu_core::Options::new().pmi(pmu_core::Pmi::Nmi))?;
    /// pmu.enable_pebs(cpu.pin(64 << 10))?;
    /// pmu.open(Event::INSTRUCTIONS.period(1000).precise(Precision::ExactIp))?;
    /// cpu.run(1500, Ring::User);
    /// pmu.flush()?;
    /// assert!(pmu.drain().next().unwrap().flags.contains(SampleFlags::EXACT_IP));
    /// # Ok::<(), pmu_core::Error>(())
    /// ```
    #[allow(clippy::result_large_err, reason = "there is no heap to put it on")]
    pub fn enable_pebs(&self, memory: impl Into<PebsMemory>) -> Result<Pebs, Returned<PebsMemory>> {
        let value = memory.into();
        self.locked(|driver| driver.enable_pebs(&value)).map_err(|error| Returned { error, value })
    }

    /// Turns PEBS off and gives its memory back, once every precise event here is closed. Those of
    /// tasks that are switched out do not run until it is on again.
    pub fn disable_pebs(&self) -> Result<PebsMemory, Error> {
        self.locked(|driver| match driver.slots.iter().any(|slot| slot.precise.is_some()) {
            true => Err(Error::NoPebs(NoPebs::EventsAreOpen)),
            false => driver.disable_pebs().ok_or(Error::NoPebs(NoPebs::NotOn)),
        })
    }

    /// Moves the precise samples that are waiting in the debug store to the ring. A switch, a read
    /// and a close do so too. With none waiting, it touches no MSR.
    #[inline(never)]
    pub fn flush(&self) -> Result<(), Error> {
        self.locked(|driver| {
            if driver.state.pebs.has_records() {
                driver.pause();
                driver.commit_units();
                driver.bank.start();
            }
            Ok(())
        })
    }

    /// Lets records with page sizes wait. Call it before a mapping that this CPU may have used is removed
    /// or changed, with the `store` that [`enable_pebs`](Self::enable_pebs) got.
    ///
    /// A record has only an address, whose page is looked up when the record is taken out. This
    /// takes out those that are waiting. With none, it is [one load](DebugStore::has_records)
    /// and one store. Until its first call, the records of events with page sizes do not wait.
    #[inline(always)]
    pub fn before_unmap(&self, store: DebugStore) -> Result<(), Error> {
        self.hears_of_unmaps.store(true, Relaxed);
        if store.has_records() {
            core::hint::cold_path();
            return self.flush();
        }
        Ok(())
    }
}

fn resolve(slot: &mut Slot, setup: &Setup) -> Result<(), Refusal> {
    let pebs =
        &setup.pebs.get().filter(|it| it.is_on.load(Relaxed)).ok_or(Refusal::NeedsPebs)?.pebs;
    let mut needs = slot.needs.ok_or(Refusal::NotOnThisCore)?;
    slot.precise = Some(Precise::of(&slot.event, &mut needs, pebs, &setup.capabilities)?);
    slot.needs = Some(needs);
    // No overshoot can come off a period that the processor reloads, so it must be a legal one.
    if let Sampling::Period(period) = &mut slot.event.sampling
        && needs.has_coarse_periods(&setup.capabilities)
    {
        *period = period.saturating_add(63) & !63;
        slot.sampler.lengthen(*period);
    }
    Ok(())
}

impl Slot {
    /// What its counter must hold for a record to come after so many events.
    fn value_before(&self, events: u64, setup: &Setup) -> Option<u64> {
        let (counter, precise) = self.precise_counter()?;
        let run = events.saturating_sub(precise.lag(counter));
        Some(start_value(run, counter, self.needs.as_ref()?, &setup.capabilities))
    }

    /// What the processor should load into its counter after each record.
    fn wanted_reload(&self, setup: &Setup) -> Option<u64> {
        let (counter, precise) = self.precise_counter()?;
        self.value_before(self.sampler.stride().max(precise.shortest_stride(counter)), setup)
    }
}

impl<H: Hardware> Driver<'_, H> {
    fn enable_pebs(&mut self, memory: &PebsMemory) -> Result<Pebs, Error> {
        let store = memory.to_store();
        let pebs = self.claim_store(store)?;
        self.state.found.note(self.bank.hardware, msr::DS_AREA, u64::MAX);
        if pebs.is_adaptive {
            self.state.found.note(self.bank.hardware, msr::PEBS_DATA_CFG, u64::MAX);
        }
        self.units.pebs.set(PebsUnit {
            arm: |driver, index| driver.arm_precise(index),
            stop: |driver, index| driver.stop_precise(index),
            commit: |driver| driver.commit_pebs(),
            serve: |driver, interrupted| driver.serve_pebs(interrupted),
        });
        self.setup.pebs.set(PebsSetup { pebs, is_on: AtomicBool::new(true), resolve });
        self.setup.pebs.get().iter().for_each(|setup| setup.is_on.store(true, Relaxed));
        self.state.pebs.store = Some(store);
        _ = self.state.pebs.memory.push(memory.duplicate());
        Ok(pebs)
    }

    fn claim_store(&self, store: DebugStore) -> Result<Pebs, Error> {
        if self.state.pebs.store.is_some() {
            return Err(Error::AlreadyInitialised);
        }
        let found = Pebs::discover(self.bank.hardware, &self.setup.capabilities);
        let pebs = found.map_err(Error::NoPebs)?;
        if store.bytes() < DebugStore::SMALLEST {
            return Err(Error::NoPebs(NoPebs::StoreTooSmall(DebugStore::SMALLEST)));
        }
        store.claim().map(|()| pebs).map_err(Error::NoPebs)
    }

    /// No precise event may be open, so that IA32_PEBS_ENABLE is clear already.
    pub(super) fn disable_pebs(&mut self) -> Option<PebsMemory> {
        let store = self.state.pebs.store.take()?;
        self.setup.pebs.get()?.is_on.store(false, Relaxed);
        if core::mem::take(&mut self.state.pebs.is_loaded) {
            // SAFETY: the register has been written before, and nothing is on that would use it.
            unsafe { self.bank.hardware.wrmsr(msr::DS_AREA, 0) };
        }
        store.release();
        self.state.pebs.memory.pop()
    }

    fn pebs_target(&self) -> Option<Target> {
        Some(Target { pebs: self.setup.pebs.get()?.pebs, store: self.state.pebs.store? })
    }

    fn arm_precise(&mut self, index: usize) {
        let (Some(setup), Some(slot)) = (self.pebs_target(), self.slots.get_mut(index)) else {
            return;
        };
        let first = slot.value_before(slot.sampler.distance(&slot.count), self.setup);
        let later = slot.wanted_reload(self.setup);
        if let (Some(counter), Some(first), Some(later)) = (slot.counter(), first, later) {
            (slot.raw, slot.reload) = (first, later);
            setup.store.set_reload(counter, later, &setup.pebs);
            self.bank.load(counter, first);
        }
    }

    /// Ends an event's records, and brings its total up to date. Clearing its enable bit also
    /// disarms the counter, which would otherwise give its next owner a record at once.
    fn stop_precise(&mut self, index: usize) {
        let Some((counter, precise)) = self.slots.get(index).and_then(Slot::precise_counter) else {
            return;
        };
        self.set_pebs_enable(self.state.pebs.enabled & !precise.enable_bits(counter));
        self.take_records(None);
        self.state.pebs.counters &= !counter.only().global_bits();

        let Some(slot) = self.slots.get_mut(index) else { return };
        let mask = self.setup.capabilities.value_mask(counter);
        let raw = self.bank.read(counter) & mask;
        // After a reload that no record tells of, the counter can be behind.
        match raw.wrapping_sub(slot.raw) & mask {
            counted if counted <= mask >> 1 => {
                slot.count.value = slot.count.value.wrapping_add(counted)
            }
            _ => slot.count.is_approximate = true,
        }
        slot.raw = raw;
        if raw <= mask >> 1 {
            self.bank.acknowledge(counter.only().global_bits());
        }
        // A record is a little late if its counter was loaded close to it, and then stays due.
        let is_missed = slot.sampler.overdue_by(&slot.count) > LONGEST_DELAY;
        if is_missed || self.state.pebs.has_lost_records || slot.sampler.is_throttled() {
            slot.sampler.lose_overdue(slot.event.sampling, &slot.count, self.setup);
        }
    }

    /// The index decides, as totals do for the counters: the status bit may be stale.
    fn serve_pebs(&mut self, interrupted: Interrupted) -> bool {
        if !self.state.pebs.store.is_some_and(DebugStore::is_due) {
            return false;
        }
        for index in ones(self.take_records(Some(interrupted))) {
            if let Some(slot) = self.slots.get_mut(index as usize) {
                slot.sampler.note_interrupt(self.now, self.setup);
            }
        }
        self.commit_pebs();
        true
    }

    /// Empties the buffer, and sets it up for the precise events that have counters.
    fn commit_pebs(&mut self) {
        let Some(setup) = &self.pebs_target() else { return };
        self.take_records(None);
        let is_stale = |slot: &Slot| {
            let reload = slot.wanted_reload(self.setup);
            reload.is_some_and(|it| it != slot.reload || self.state.pebs.has_lost_records)
        };
        for index in ones(those(self.slots, is_stale)).map(|index| index as usize) {
            self.stop_precise(index);
            self.arm_precise(index);
        }
        self.state.pebs.has_lost_records = false;

        let (mut enabled, mut counters, mut may_wait) = (0, 0, true);
        let (mut of_any, mut is_mixed) = (Groups::empty(), false);
        for slot in self.slots.iter() {
            let Some((counter, precise)) = slot.precise_counter() else { continue };
            enabled |= precise.enable_bits(counter);
            counters |= counter.only().global_bits();
            // The page of a record that waits could be mapped anew before it is looked up.
            let has_sizes = slot.event.has_data_page_size() || slot.event.has_code_page_size();
            may_wait &= precise.may_wait
                && !slot.sampler.is_throttled()
                && (!has_sizes || self.hears_of_unmaps.load(Relaxed));
            of_any |= precise.groups;
            is_mixed |= precise.groups.is_empty();
        }
        if enabled != 0 {
            let branches = self.setup.lbr.get().map_or(0, |setup| setup.lbr.depth);
            self.load_pebs(setup, of_any.configuration(branches));
            // Half of the ring is left for what has not been drained yet.
            let wanted = if may_wait { self.ring.capacity(of_any.words(branches)) / 2 } else { 1 };
            self.state.pebs.is_batching = self.set_threshold(setup, wanted, is_mixed);
        }
        self.state.pebs.counters = counters;
        self.set_pebs_enable(enabled);
    }

    /// Asks for an interrupt after up to `wanted` records. Returns whether that is more than a few.
    fn set_threshold(&self, setup: &Target, wanted: usize, has_basic_records: bool) -> bool {
        let Target { pebs, store } = setup;
        let largest = pebs.record_words(self.state.pebs.configuration);
        let smallest = if has_basic_records { pebs.record_words(0) } else { largest };
        let capacity = store.capacity(largest, pebs);
        // Records go on coming while the interrupt is on its way.
        let spare = (pebs.counters.0.count_ones() as usize).max(capacity / 8);
        let threshold = capacity.saturating_sub(spare).saturating_mul(largest);
        let threshold = threshold.min(wanted.saturating_mul(smallest)).max(smallest);
        store.set_limits(capacity.saturating_mul(largest), threshold);
        threshold >= largest.saturating_mul(16)
    }

    fn load_pebs(&mut self, setup: &Target, configuration: u64) {
        let state = &mut self.state.pebs;
        let was_loaded = core::mem::replace(&mut state.is_loaded, true);
        let is_new = core::mem::replace(&mut state.configuration, configuration) != configuration;
        if !was_loaded {
            // SAFETY: discovery found the debug store. The table was reset when it was given, and
            // from then on its limits stay within memory that its maker pinned for this.
            unsafe { self.bank.hardware.wrmsr(msr::DS_AREA, setup.store.address()) };
        }
        if setup.pebs.is_adaptive && (is_new || !was_loaded) {
            // SAFETY: adaptive PEBS has the register and its four groups, and entries are asked for
            // only up to the depth of an LBR that exists.
            unsafe { self.bank.hardware.wrmsr(msr::PEBS_DATA_CFG, configuration) };
        }
    }

    fn set_pebs_enable(&mut self, enabled: u64) {
        if core::mem::replace(&mut self.state.pebs.enabled, enabled) != enabled {
            // SAFETY: the bits are those of counters that can write records, and any is set only
            // after `load_pebs` has said where to.
            unsafe { self.bank.hardware.wrmsr(msr::PEBS_ENABLE, enabled) };
        }
    }
}
