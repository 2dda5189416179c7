//! Moving events onto counters and off them.

use super::admission::{auxiliary_counter, choose, counters_in_use};
use super::posting::{self, FREE, Validity};
use super::{Driver, slot};
use crate::counter::{Counter, CounterSet};
use crate::discovery::{Capabilities, SLOTS_COUNTER};
use crate::event::Sampling;
use crate::event::needs::{Needs, Source};
use crate::event_id::EventId;
use crate::hardware::Hardware;
use crate::msr::{global, select};
use crate::options::Pmi;
use crate::pebs::Precise;
use crate::schedule::{Place, Plan};

/// Whether counters that fall idle have their selectors cleared, at one write each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Idle {
    Clear,
    Leave,
}

impl<H: Hardware> Driver<'_, H> {
    /// Stops the counters and the clocks, so that the set of events can change.
    pub(super) fn pause(&mut self) {
        self.bank.stop();
        self.advance_clocks();
        self.check_for_smi();
        self.prevent_wraps();
    }

    /// Uses one time stamp for all, so that an event that always ran has missed no time at all.
    pub(super) fn advance_clocks(&mut self) {
        self.now = self.bank.hardware.timestamp();
        self.slots.iter_mut().for_each(|slot| slot.advance(self.now));
    }

    /// Ends a [`pause`](Self::pause): puts on the counters what should run now, and starts them.
    pub(super) fn carry_on(&mut self, idle: Idle) {
        for slot in self.slots.iter_mut() {
            (slot.active, slot.since) = (slot.enabled && !self.state.suspended, self.now);
            // So far it has missed nothing, with or without a counter.
            slot.count.has_run |= slot.active && slot.is_on_hold && slot.needs.is_some();
        }
        let lending = &self.state.lending;
        // An SMI would start a counter that waits, on the wrong side of a VM entry.
        let can_wait = !lending.is_in_guest && !self.bank.freezes_in_smm();
        let not_lent =
            Plan::without(lending.counters | self.setup.failed_counters(), lending.extra_registers);
        let (plan, chosen) = choose(self.slots, self.setup, self.lbr_claim(), not_lent, can_wait);
        let planned = |slots: &[slot::Slot], index: usize| {
            let needs =
                slots.get(index)?.needs.filter(|_| chosen.wrapping_shr(index as u32) & 1 != 0)?;
            Some(plan.place_of(index as u8, &needs))
        };
        let indices = 0..self.slots.len();
        let reset =
            indices.clone().any(|index| self.needs_reset(index, planned(self.slots, index)));
        for index in indices.clone() {
            let place = self.slots.get(index).and_then(|slot| slot.place);
            let is_fixed =
                place.and_then(|place| place.counter).is_some_and(|counter| counter.is_fixed());
            if place != planned(self.slots, index) || reset && !is_fixed {
                self.evict(index);
            }
        }
        if reset {
            self.bank.run_reset_sequence();
        }
        for index in indices.clone() {
            if let Some(place) = planned(self.slots, index) {
                self.install(index, place);
            }
        }
        let in_use = counters_in_use(self.slots) | self.install_auxiliary(auxiliary_counter(&plan));
        let metrics =
            self.slots.iter().any(|slot| slot.place.is_some() && slot.source() != Source::Counter);
        self.bank.commit(in_use, metrics, idle == Idle::Clear);
        if self.state.user_rdpmc {
            self.bank.wipe(in_use);
        }
        let overwritten = reset || self.state.user_rdpmc;
        self.state.lending.note_use(if overwritten { CounterSet::ALL } else { in_use });
        if self.state.lending.is_in_guest {
            // The VM entry itself starts them.
            self.bank.hold_back(u64::MAX);
        } else {
            self.bank.hold_back(slot::control_bits(self.slots, true));
            self.update_freeze();
        }
        self.commit_units();
        indices.for_each(|index| self.post(index));
        self.bank.start();
    }

    /// Whether putting an event at `place` calls for the reset sequence of Nehalem and Westmere.
    fn needs_reset(&self, index: usize, place: Option<Place>) -> bool {
        let changes = |slot: &slot::Slot| {
            let selector = slot.selector(&slot.needs?, place?, self.setup);
            Some(self.bank.is_new_selector(place?.counter?, selector))
        };
        self.bank.has_reset_sequence() && self.slots.get(index).and_then(changes) == Some(true)
    }

    fn install(&mut self, index: usize, place: Place) {
        let Some(slot) = self.slots.get_mut(index).filter(|slot| slot.place.is_none()) else {
            return;
        };
        let Some(needs) = slot.needs else { return };
        (slot.place, slot.count.has_run) = (Some(place), true);
        slot.count.is_approximate |=
            place.counter.is_none_or(|counter| self.bank.may_miscount(counter))
                || needs.miscounts(&slot.event, &self.setup.capabilities);
        slot.sampler.end_stale_throttle(self.now, self.setup);
        self.bank.install(place, needs.config1, slot.selector(&needs, place, self.setup));
        if needs.source == Source::SlotsWithMetrics {
            self.bank.zero_metrics();
        }
        self.arm(index);
    }

    /// Nobody reads the auxiliary event. It only has to run.
    fn install_auxiliary(&mut self, counter: Option<Counter>) -> CounterSet {
        let selector = Precise::AUXILIARY_EVENT | select::ENABLE | select::USER | select::KERNEL;
        self.bank.install(Place { counter, extra_register: None }, 0, selector);
        counter.map_or(CounterSet::EMPTY, Counter::only)
    }

    /// Takes an event off its stopped counter. An overflow whose interrupt is still on its way is
    /// settled here, so that the interrupt finds nothing, and the next owner is not credited.
    pub(super) fn evict(&mut self, index: usize) {
        if let Some(pebs) = self.pebs_of(index) {
            (pebs.stop)(self, index);
        } else if let Some(counter) = self.slots.get(index).and_then(slot::Slot::counter) {
            if self.collect(index) {
                self.bank.acknowledge(counter.only().global_bits());
            }
            // A stop is nothing but its interrupt, so it stays due until it can have one.
            if !self
                .slots
                .get(index)
                .is_some_and(|slot| matches!(slot.event.sampling, Sampling::Once(_)))
            {
                self.settle(index, self.gate.deferred());
            }
        }
        if let Some(slot) = self.slots.get_mut(index).filter(|slot| slot.place.is_some()) {
            slot.place = None;
            self.post(index);
        }
    }

    /// Adds what an event's counter has counted to its total, and says whether it has overflowed.
    pub(super) fn collect(&mut self, index: usize) -> bool {
        let Some(slot) = self.slots.get_mut(index) else { return false };
        if slot.place.is_some() && slot.source() != Source::Counter {
            let group = slot.group;
            return self.collect_metrics(group);
        }
        let Some(counter) = slot.counter() else { return false };
        let mask = self.setup.capabilities.value_mask(counter);
        let raw = self.bank.read(counter) & mask;
        slot.count.value = slot.count.value.wrapping_add(raw.wrapping_sub(slot.raw) & mask);
        slot.raw = raw;
        // `arm` leaves the top bit set, if there is a PMI.
        raw <= mask >> 1 && self.setup.options.pmi != Pmi::None
    }

    /// PERF_METRICS holds rounded shares of the slots counter, which cannot be subtracted from each
    /// other. So they are turned into slots, and both registers start again. The counters must be
    /// stopped.
    fn collect_metrics(&mut self, group: EventId) -> bool {
        let overflowed =
            self.bank.status() & (SLOTS_COUNTER.only().global_bits() | global::METRICS);
        let wrapped = overflowed & !global::METRICS != 0;
        let range = self.setup.capabilities.value_mask(SLOTS_COUNTER).wrapping_add(1);
        let slots = self.bank.read(SLOTS_COUNTER).wrapping_add(if wrapped { range } else { 0 });
        let shares = self.bank.read_metrics();
        self.bank.zero_metrics();
        self.bank.acknowledge(overflowed);
        for slot in self.slots.iter_mut().filter(|slot| slot.group == group) {
            slot.count.value = slot.count.value.wrapping_add(match slot.source() {
                Source::Counter => 0,
                Source::SlotsWithMetrics => slots,
                Source::Metric(byte) => {
                    slots.saturating_mul(shares >> (byte % 8 * 8) & 0xFF) / 0xFF
                }
            });
        }
        overflowed != 0
    }

    /// Loads an event's stopped counter, so that it overflows when the event is next due.
    pub(super) fn arm(&mut self, index: usize) {
        if let Some(pebs) = self.pebs_of(index) {
            return (pebs.arm)(self, index);
        }
        let Some(slot) = self.slots.get_mut(index) else { return };
        let (Some(counter), Some(needs)) = (slot.counter(), slot.needs) else { return };
        if needs.source != Source::Counter {
            return;
        }
        let wanted = slot.sampler.distance(&slot.count);
        slot.raw = match self.setup.options.pmi {
            Pmi::None => 0,
            _ => start_value(wanted, counter, &needs, &self.setup.capabilities),
        };
        if let Some(posting) = posting::find(self.postings, slot.id) {
            posting.invalidate();
        }
        self.bank.load(counter, slot.raw);
        self.post(index);
    }

    pub(super) fn post(&self, index: usize) {
        let Some(slot) = self.slots.get(index) else { return };
        // There are as many postings as slots.
        let own =
            posting::find(self.postings, slot.id).or_else(|| posting::find(self.postings, FREE));
        if let Some(posting) = own {
            let validity =
                Validity { until: self.wrap_deadline(), smi_count: self.bank.watched_smi_count() };
            posting.post(slot, &self.setup.capabilities, validity);
        }
    }

    /// Removes an event that has no counter from this CPU.
    pub(super) fn remove(&mut self, index: usize) -> Option<slot::Slot> {
        let slot = slot::remove(self.slots, index)?;
        if let Some(posting) = posting::find(self.postings, slot.id) {
            posting.withdraw();
        }
        Some(slot)
    }
}

/// What to load into `counter` so that it overflows after `events`, or as near to that as it can. A
/// longer wait than it allows is made of several runs.
pub(super) fn start_value(events: u64, counter: Counter, needs: &Needs, on: &Capabilities) -> u64 {
    let step = if needs.has_coarse_periods(on) { 63 } else { 0 };
    let wanted = events.max(needs.shortest_period(on));
    let longest = on.longest_run(counter);
    // Halving keeps the last of several runs from being too short to load.
    let part = if wanted > longest { wanted / 2 } else { wanted };
    let run = part.saturating_add(step).min(longest) & !step;
    run.wrapping_neg() & on.value_mask(counter)
}
