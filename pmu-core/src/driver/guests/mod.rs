//! Lending the PMU to a guest, from one VM entry to the next exit.
//!
//! The driver's counters stand still from [`lend`](Pmu::lend) to [`reclaim`](Pmu::reclaim), except
//! for those that the VM entry itself starts. Events that do not count in guests keep their counters
//! meanwhile, unless the guest needs one of them.
//!
//! The driver keeps no pointer to a guest. All that a guest has counted goes back to it at each
//! exit, and the driver only remembers what the counters hold, so that an entry can skip the load.

mod loan;
mod placing;

pub(crate) use loan::{Loan, Lodger};

use super::admission::counters_in_use;
use super::claim::Claim;
use super::program::Idle;
use super::slot::{Slot, control_bits, those};
use super::{Driver, Pmu};
use crate::bits::{ones, when};
use crate::counter::{Counter, CounterSet, PerCounter};
use crate::error::Error;
use crate::event::Flags;
use crate::hardware::{Hardware, Interrupted, Ring};
use crate::model::Quirks;
use crate::msr::global;
use crate::options::Options;
use crate::policy::{Policy, VpmuError};

pub(super) struct Lending {
    pub(super) is_in_guest: bool,
    /// What the guest has now.
    pub(super) counters: CounterSet,
    pub(super) extra_registers: u8,
    /// The status bits that the handler has cleared since the entry.
    cleared: u64,
    /// Whether the host's events have to be placed anew at the exit.
    has_displaced: bool,
    /// Whether an event that takes turns has gone without a counter in a guest, since the last tick.
    pub(super) has_waiters: bool,
    /// The host's claim to the LBR, while the guest has that.
    lbr_claim: Claim,
    /// The counters that are as a guest left them, and what they and PERF_METRICS hold.
    known: CounterSet,
    values: PerCounter,
    metrics: Option<u64>,
}

impl Lending {
    pub(super) const fn new() -> Self {
        Self {
            is_in_guest: false,
            counters: CounterSet::EMPTY,
            extra_registers: 0,
            cleared: 0,
            has_displaced: false,
            has_waiters: false,
            lbr_claim: Claim::Free,
            known: CounterSet::EMPTY,
            values: PerCounter::ZEROS,
            metrics: None,
        }
    }

    /// Notes that the host has put something else into `counters`.
    pub(super) const fn note_use(&mut self, counters: CounterSet) {
        self.known = self.known.without(counters);
    }

    /// The handler clears every bit that it sees, and some may be the guest's.
    pub(super) const fn keep_overflows(&mut self, status: u64) {
        self.cleared |= status;
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// The most that a guest can have of this CPU, which is found out once.
    pub(crate) fn offer(&self) -> Result<&Policy, VpmuError> {
        let installed = self.installed.get().ok_or(Error::NotInitialised)?;
        let setup = &installed.setup;
        if setup.offer.get().is_none() {
            if !self.has_pmi() {
                return Err(VpmuError::NeedsPmi);
            }
            let lbr = match self.enable_lbr() {
                Err(Error::NoLbr(_)) => None,
                other => Some(other?),
            };
            setup.offer.set(Policy::discover(&installed.hardware, &setup.capabilities, lbr)?);
        }
        Ok(setup.offer.get().ok_or(Error::Busy)?)
    }

    pub(crate) fn options(&self) -> Result<&Options, Error> {
        Ok(&self.installed.get().ok_or(Error::NotInitialised)?.setup.options)
    }

    /// Stops the host's events, and puts on the counters as much of `loan` as there is room for.
    pub(crate) fn lend(&self, loan: &mut Loan) -> Result<(), VpmuError> {
        let is_lent = self.locked(|driver| {
            let is_awake = !driver.state.suspended;
            if is_awake {
                driver.lend(loan);
            }
            Ok(is_awake)
        })?;
        if is_lent { Ok(()) } else { Err(VpmuError::Suspended) }
    }

    /// Reads the guest's counters into `loan`, and lets the host's events go on. `save_lbr` is called
    /// if the host is about to use the LBR that the guest had.
    pub(crate) fn reclaim(
        &self,
        loan: &mut Loan,
        save_lbr: &mut dyn FnMut(&H),
    ) -> Result<(), VpmuError> {
        let installed = self.installed()?;
        let mut result = Err(Error::Busy.into());
        self.enter(installed, &mut |driver| {
            result = driver
                .state
                .lending
                .is_in_guest
                .then(|| driver.reclaim(loan, save_lbr))
                .ok_or(VpmuError::NotEntered);
        });
        result
    }

    /// Calls `read` if the LBR still holds the entries of the guest with this `ticket`.
    pub(crate) fn with_guest_lbr(
        &self,
        ticket: u64,
        read: &mut dyn FnMut(&H),
    ) -> Result<(), Error> {
        self.locked(|driver| {
            if driver.holds_lbr_of(ticket) {
                read(driver.bank.hardware);
            }
            Ok(())
        })
    }

    /// Credits the events that count in guests with an instruction `at` which the processor did not
    /// retire. `count_on` says how much it adds to an event with a given config.
    pub(crate) fn count_for_guest(
        &self,
        at: Interrupted,
        count_on: &dyn Fn(u64) -> u64,
    ) -> Result<(), Error> {
        self.locked(|driver| {
            let ring = if at.ring == Ring::Kernel { Flags::KERNEL } else { Flags::USER };
            let counting = those(driver.slots, |slot| {
                // Where an SMI could start its counter, an event on hold has none.
                let waits = slot.active && slot.is_on_hold && (slot.pinned || slot.ran_in_guest);
                slot.event.has(Flags::IN_GUESTS | ring)
                    && (slot.place.is_some() || waits)
                    && slot.needs.is_some_and(|needs| count_on(needs.config) != 0)
            });
            if counting != 0 {
                driver.pause();
                ones(counting).for_each(|index| driver.add_events(index as usize, at, count_on));
                driver.bank.start();
            }
            Ok(())
        })
    }
}

impl<H: Hardware> Driver<'_, H> {
    fn lend(&mut self, loan: &mut Loan) {
        // With no selector anywhere, it does not matter what GLOBAL_CTRL holds.
        match self.slots.is_empty() && loan.lodgers.is_empty() {
            true => self.advance_clocks(),
            false => self.pause(),
        }
        self.bank.before_vm_entry();
        loan.freezes_in_smm = self.bank.freezes_in_smm();
        loan.is_lbr_loaded = self.holds_lbr_of(loan.lbr_ticket);
        self.change_sides(true);
        if loan.takes_lbr {
            self.state.lending.lbr_claim =
                core::mem::replace(&mut self.state.lbr.claim, Claim::Guest);
            self.commit_lbr_unit();
        }
        self.place_lodgers(loan);
        self.make_room(loan);
        self.load_lodgers(loan);
        if loan.takes_lbr {
            loan.lbr_ticket = if loan.is_lbr_loaded { loan.lbr_ticket } else { loan::new_ticket() };
            self.state.lbr.guest_ticket = loan.lbr_ticket;
        }

        let (hosts, capabilities) = (control_bits(self.slots, false), &self.setup.capabilities);
        // A freeze stops every counter, so the processor may do it only if all are the guest's.
        // A hypervisor under this one may refuse the bit, and then the VM entry would fail.
        loan.can_freeze = hosts == 0
            && !capabilities.cpuid.hypervisor
            && capabilities.held_by_firmware.is_empty()
            && capabilities.full_width_writes
            && !capabilities.has(Quirks::FREEZE_NEEDS_MICROCODE);
        loan.guest_control = self.bank.global_control(hosts | loan.running_bits());
        loan.host_control = self.bank.global_control(0);
        loan.entered_at = self.now;
        self.state.lending.cleared = 0;
    }

    /// Moves the host's events out of the guest's way, if any is in it.
    fn make_room(&mut self, loan: &Loan) {
        let Lending { counters, extra_registers, .. } = self.state.lending;
        let has_extra = |position: u8| extra_registers.wrapping_shr(position.into()) & 1 != 0;
        let can_restart = self.bank.freezes_in_smm();
        let is_in_the_way = those(self.slots, |slot| {
            slot.counter().is_some_and(|counter| counters.contains(counter))
                || slot.place.and_then(|place| place.extra_register).is_some_and(has_extra)
                || slot.needs.is_some_and(|it| u32::from(it.idle_counters) & counters.general() != 0)
                // A late record would be written through the guest's page tables.
                || slot.precise_counter().is_some()
                // It may get a counter that an event on hold has.
                || slot.is_timed() && slot.place.is_none()
                // An SMI would start it in the guest.
                || can_restart && slot.is_on_hold && slot.place.is_some()
        });
        // Where an SMI can restart them, the selectors that the host gives up are cleared.
        let is_new = |(lodger, counter): (&Lodger, Counter)| {
            self.bank.is_new_selector(counter, lodger.selector)
                || can_restart && !counter.is_fixed()
        };
        let needs_reset = self.bank.has_reset_sequence() && loan.placed().any(is_new);
        if needs_reset {
            (0..self.slots.len()).for_each(|index| self.evict(index));
            self.bank.run_reset_sequence();
            self.state.lending.note_use(CounterSet::ALL);
        }
        self.state.lending.has_displaced = is_in_the_way != 0 || needs_reset;
        if self.state.lending.has_displaced {
            self.carry_on(Idle::Leave);
            let waits = |slot: &Slot| slot.takes_turns() && slot.is_timed() && slot.place.is_none();
            self.state.lending.has_waiters |= self.slots.iter().any(waits);
        }
    }

    fn reclaim(&mut self, loan: &mut Loan, save_lbr: &mut dyn FnMut(&H)) {
        self.advance_clocks();
        self.bank.after_vm_exit(loan.guest_control != loan.host_control);
        loan.exited_at = self.now;
        loan.has_smi = (loan.has_anything() || !self.slots.is_empty()) && self.check_for_smi();
        self.read_lodgers(loan);
        if loan.has_anything() {
            // The interrupt may still be on its way, and will then find nothing to do.
            let guests = self.state.lending.counters.global_bits()
                | when(loan.has_metrics(), global::METRICS)
                | global::COUNTERS_FROZEN
                | when(loan.takes_lbr, global::LBRS_FROZEN);
            let status = self.bank.status() & guests;
            self.bank.acknowledge(status);
            loan.status = status | self.state.lending.cleared & guests;
        }
        let lending = &mut self.state.lending;
        loan.has_pmi = lending.cleared | loan.status != 0;
        let had_counters = !core::mem::take(&mut lending.counters).is_empty();
        lending.extra_registers = 0;
        if loan.takes_lbr {
            self.state.lbr.claim = lending.lbr_claim;
            if self.lbr_claim() != Claim::Free {
                save_lbr(self.bank.hardware);
                self.state.lbr.guest_ticket = 0;
            }
        }
        self.slots.iter_mut().for_each(|slot| slot.ran_in_guest = slot.place.is_some());
        self.restore_debug_controls();
        self.change_sides(false);
        // User code must not come upon what the guest has left.
        let must_tidy = had_counters && self.state.user_rdpmc;
        if self.state.lending.has_displaced || must_tidy {
            return self.carry_on(Idle::Leave);
        } else if loan.takes_lbr {
            self.commit_lbr_unit();
        }
        let has_metrics = control_bits(self.slots, false) & global::METRICS != 0;
        self.bank.commit(counters_in_use(self.slots), has_metrics, false);
        self.bank.hold_back(control_bits(self.slots, true));
        self.bank.start();
    }

    /// Runs the clocks of the events that count on the new side, and the trace in the host alone.
    fn change_sides(&mut self, to_guest: bool) {
        self.state.lending.is_in_guest = to_guest;
        for slot in self.slots.iter_mut() {
            slot.is_on_hold = !slot.event.counts_on_side(to_guest);
        }
        (0..self.slots.len()).for_each(|index| self.post(index));
        self.commit_trace_unit();
    }

    fn holds_lbr_of(&self, ticket: u64) -> bool {
        ticket != 0 && self.state.lbr.guest_ticket == ticket && self.lbr_claim() == Claim::Free
    }

    fn add_events(&mut self, index: usize, at: Interrupted, count_on: &dyn Fn(u64) -> u64) {
        if self.collect(index) {
            let counter = self.slots.get(index).and_then(|slot| slot.counter());
            self.bank.acknowledge(counter.map_or(0, |counter| counter.global_bit()));
        }
        if let Some(slot) = self.slots.get_mut(index) {
            let events = slot.needs.map_or(0, |needs| count_on(needs.config));
            slot.count.value = slot.count.value.wrapping_add(events);
        }
        self.settle(index, Some(at.in_guest()));
        self.arm(index);
        self.post(index);
    }
}
