//! Finding counters for a guest's, and moving their values in and out.

use super::super::Driver;
use super::super::admission::counters_in_use;
use super::super::slot::Slot;
use super::{Loan, Lodger};
use crate::bits::{bit, when};
use crate::counter::{Counter, CounterSet};
use crate::discovery::{Capabilities, SLOTS_COUNTER};
use crate::event::Event;
use crate::event::needs::Needs;
use crate::hardware::Hardware;
use crate::msr::{global, select};
use crate::schedule::{Place, Plan};

/// The number in a plan of a guest's first counter. The host's events have those below.
const FIRST_LODGER: u8 = 128;

impl<H: Hardware> Driver<'_, H> {
    /// The host's pinned events that count in guests come first, then the guest's counters.
    pub(super) fn place_lodgers(&mut self, loan: &mut Loan) {
        if loan.lodgers.is_empty() {
            return;
        }
        loan.is_direct &= !self.slots.iter().any(Slot::is_timed);
        let busy = counters_in_use(self.slots);
        let mut plan = Plan::without(self.setup.failed_counters(), 0);
        for (number, slot) in (0..64).zip(self.slots.iter()) {
            if let Some(needs) = slot.needs.filter(|_| slot.is_timed() && slot.pinned) {
                try_add(&mut plan, number, &needs, slot.place, busy);
            }
        }
        for (number, lodger) in (FIRST_LODGER..u8::MAX).zip(&loan.lodgers) {
            let Some(mut needs) = lodger.needs else { continue };
            if loan.is_direct || loan.runs_metrics && lodger.name == SLOTS_COUNTER {
                needs.counters = lodger.name.only();
            }
            let own = Some(lodger.name).filter(|name| !busy.contains(*name));
            try_add(
                &mut plan,
                number,
                &needs,
                Some(Place { counter: own, extra_register: None }),
                busy,
            );
        }
        for (number, lodger) in (FIRST_LODGER..u8::MAX).zip(&mut loan.lodgers) {
            let planned = lodger.needs.map(|needs| plan.place_of(number, &needs));
            let idle = Place { counter: Some(lodger.name), extra_register: None };
            lodger.place =
                planned.filter(|place| place.counter.is_some()).or(loan.is_direct.then_some(idle));
            let Some(place) = lodger.place else { continue };
            if let Some(needs) = lodger.needs {
                let rings = select::USER | select::KERNEL;
                let event = place.selector(&Event::raw(0), &needs, &self.setup.capabilities, false);
                lodger.selector |= event & !rings;
            }
            let lending = &mut self.state.lending;
            lending.counters =
                lending.counters | place.counter.map_or(CounterSet::EMPTY, Counter::only);
            lending.extra_registers |= place.extra_register.map_or(0, |at| bit(at.into()) as u8);
        }
        if !loan.is_direct && !loan.runs_metrics {
            loan.metrics = None;
        }
    }

    /// Programs the guest's counters, and leaves every counter for the VM entry to start.
    pub(super) fn load_lodgers(&mut self, loan: &mut Loan) {
        let state = &self.state;
        // An overflow or a freeze that the host has left would be taken for the guest's.
        let stale = state.lending.counters.without(state.lending.known).global_bits()
            | when(
                state.freeze.is_on() && self.setup.capabilities.version() >= 4,
                global::COUNTERS_FROZEN,
            )
            | when(
                loan.takes_lbr && !loan.is_lbr_loaded && self.setup.capabilities.version() >= 4,
                global::LBRS_FROZEN,
            );
        self.bank.acknowledge(stale);
        for lodger in &mut loan.lodgers {
            let metrics = loan.metrics.filter(|_| lodger.name == SLOTS_COUNTER);
            self.load_lodger(lodger, metrics, loan.is_direct);
        }
        self.bank.commit(counters_in_use(self.slots) | self.state.lending.counters, false, false);
        self.bank.hold_back(u64::MAX);
    }

    fn load_lodger(&mut self, lodger: &mut Lodger, metrics: Option<u64>, is_direct: bool) {
        let Some(place @ Place { counter: Some(counter), .. }) = lodger.place else { return };
        if let Some(needs) = lodger.needs {
            self.bank.install(place, needs.config1, lodger.selector);
        } else if self.bank.freezes_in_smm() {
            // An SMI would start it with the selector of an earlier run.
            self.bank.install(place, 0, 0);
        }
        lodger.raw = start_value(lodger, counter, is_direct, &self.setup.capabilities);
        let lending = &mut self.state.lending;
        let holds_it = lending.known.contains(counter) && lending.values.get(counter) == lodger.raw;
        match metrics {
            Some(_) if holds_it && lending.metrics == metrics => {}
            Some(shares) => self.bank.load_metrics(lodger.raw, shares),
            None if holds_it => {}
            None => self.bank.load(counter, lodger.raw),
        }
    }

    /// Takes the values of the guest's counters, which the VM exit has stopped.
    pub(super) fn read_lodgers(&mut self, loan: &mut Loan) {
        let lending = &mut self.state.lending;
        loan.metrics = loan.has_metrics().then(|| self.bank.read_metrics());
        if lending.counters.contains(SLOTS_COUNTER) {
            lending.metrics = loan.metrics;
        }
        for lodger in &mut loan.lodgers {
            let Some(counter) = lodger.place.and_then(|place| place.counter) else { continue };
            let mask = self.setup.capabilities.value_mask(counter);
            let raw = self.bank.read(counter) & mask;
            lending.values.set(counter, raw);
            let new = lodger.value.wrapping_add(raw.wrapping_sub(lodger.raw)) & mask;
            lodger.has_overflowed = new < core::mem::replace(&mut lodger.value, new);
        }
        lending.known = lending.known | lending.counters;
    }
}

/// The guest's value, or the nearest that `counter` can be given. Only the difference is used.
fn start_value(lodger: &Lodger, counter: Counter, is_direct: bool, on: &Capabilities) -> u64 {
    let before_overflow = |events: u64| events.wrapping_neg() & on.value_mask(counter);
    let takes_any = counter.is_fixed() || on.full_width_writes;
    let lowest = when(!takes_any, before_overflow(on.longest_run(counter)));
    // Some cores interrupt without end after a short period. The longer one is like more skid.
    let highest = match lodger.needs.map(|needs| needs.shortest_period(on)) {
        Some(shortest @ 3..) if !is_direct => before_overflow(shortest),
        _ => u64::MAX,
    };
    lodger.value.max(lowest).min(highest)
}

/// Adds an event if it fits, and otherwise leaves the plan as it is.
fn try_add(plan: &mut Plan, number: u8, needs: &Needs, now: Option<Place>, busy: CounterSet) {
    let mut with_it = plan.clone();
    if with_it.add(number, needs, now, busy).is_ok() {
        *plan = with_it;
    }
}
