//! Freeze-on-PMI: the processor stops every counter when one overflows.
//!
//! The handler then sees the counters as they were at the overflow, and saves two MSR accesses. But
//! every counter loses the events from the overflow to the handler, and the bit serves the whole
//! CPU. So it is off unless asked for, and gives way to exact events.

use super::program::Idle;
use super::{Driver, Pmu};
use crate::error::{Error, NoFreeze};
use crate::event::Flags;
use crate::event_id::EventId;
use crate::hardware::Hardware;
use crate::model::{Quirks, first_microcode_with_freeze};
use crate::options::Pmi;

/// Whether freeze-on-PMI is in force on a CPU, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Freeze {
    /// Off, since nobody asked for it.
    NotRequested = 0,
    /// On, in the form of versions 2 and 3, where a PMI clears the global enables.
    Legacy,
    /// On, in the form of version 4 and later, where a PMI sets a status bit.
    Streamlined,
    /// Asked for, but off for as long as this exact event, or another, is active.
    HeldOffBy(EventId),
    /// Asked for, but not to be had.
    Unavailable(NoFreeze),
}

impl Freeze {
    /// Whether a PMI freezes the counters now.
    pub const fn is_on(self) -> bool {
        matches!(self, Self::Legacy | Self::Streamlined)
    }
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Asks for freeze-on-PMI on this CPU, or withdraws the request, and returns the state that
    /// results. Every event that runs while it is on [has gaps](crate::Count::has_gaps).
    pub fn request_freeze(&self, wanted: bool) -> Result<Freeze, Error> {
        self.locked(|driver| {
            driver.pause();
            driver.state.freeze = match (wanted, driver.state.freeze) {
                (true, Freeze::NotRequested | Freeze::Unavailable(_)) => driver.try_freeze(),
                (true, unchanged) => unchanged,
                (false, _) => {
                    driver.turn_freeze_off();
                    Freeze::NotRequested
                }
            };
            driver.carry_on(Idle::Leave);
            match driver.state.freeze {
                Freeze::Unavailable(why) => Err(Error::NoFreeze(why)),
                state => Ok(state),
            }
        })
    }

    /// Whether freeze-on-PMI is in force on this CPU, and why.
    pub fn freeze_state(&self) -> Result<Freeze, Error> {
        self.locked(|driver| Ok(driver.state.freeze))
    }
}

impl<H: Hardware> Driver<'_, H> {
    /// Turns the freeze off or on again, as exact events come and go. The counters are stopped.
    pub(super) fn update_freeze(&mut self) {
        let exact =
            self.slots.iter().find(|slot| slot.place.is_some() && slot.event.has(Flags::EXACT));
        match (self.state.freeze, exact) {
            (Freeze::NotRequested | Freeze::Unavailable(_), _) => {}
            (_, Some(exact)) => {
                self.turn_freeze_off();
                self.state.freeze = Freeze::HeldOffBy(exact.id);
            }
            (Freeze::HeldOffBy(_), None) => self.state.freeze = self.turn_freeze_on(),
            (Freeze::Legacy | Freeze::Streamlined, None) => {}
        }
        if self.state.freeze.is_on() {
            for slot in self.slots.iter_mut().filter(|slot| slot.place.is_some()) {
                slot.count.has_gaps = true;
            }
        }
    }

    /// The scheme follows from the version, never from the model.
    pub(super) fn turn_freeze_on(&self) -> Freeze {
        match (self.bank.set_freeze(true), self.setup.capabilities.version()) {
            (false, _) => Freeze::Unavailable(NoFreeze::Rejected),
            (true, ..4) => Freeze::Legacy,
            (true, 4..) => Freeze::Streamlined,
        }
    }

    pub(super) fn turn_freeze_off(&self) {
        if self.state.freeze.is_on() {
            self.bank.set_freeze(false);
        }
    }

    fn try_freeze(&self) -> Freeze {
        let capabilities = &self.setup.capabilities;
        let microcode_is_old = || {
            let cpuid = &capabilities.cpuid;
            let first_good = first_microcode_with_freeze(cpuid.model, cpuid.stepping);
            first_good.is_some_and(|first| self.bank.microcode_revision() < Some(first))
        };
        Freeze::Unavailable(if capabilities.version() < 2 {
            NoFreeze::TooOld
        } else if self.setup.options.pmi == Pmi::None {
            NoFreeze::NeedsPmi
        } else if !capabilities.held_by_firmware.is_empty() {
            NoFreeze::FirmwareCounters
        } else if capabilities.has(Quirks::FREEZE_NEEDS_MICROCODE) && microcode_is_old() {
            NoFreeze::OldMicrocode
        } else {
            return self.turn_freeze_on();
        })
    }
}
