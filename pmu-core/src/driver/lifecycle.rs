//! Taking the PMU over and giving it up: at start-up, around a sleep, and at shutdown.

use super::claim::Claim;
use super::gate::apic_id;
use super::program::Idle;
use super::units::Units;
use super::{Driver, Freeze, Installed, Pmu, Setup};
use crate::counter::CounterSet;
use crate::discovery::Capabilities;
use crate::error::Error;
use crate::hardware::Hardware;
use crate::msr::lvt;
use crate::options::{Options, Pmi};
use crate::pebs::PebsMemory;
use crate::set_once::SetOnce;
use crate::trace::Trace;
use core::sync::atomic::AtomicU32;

/// What the driver still had when it [shut down](Pmu::shut_down). The processor no longer writes it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Released {
    /// What [`enable_pebs`](Pmu::enable_pebs) was given.
    pub pebs_memory: Option<PebsMemory>,
    /// The trace that was on the CPU.
    pub trace: Option<Trace>,
}

impl<H: Hardware, const EVENTS: usize, const SAMPLES: usize> Pmu<H, EVENTS, SAMPLES> {
    /// Finds out what the processor offers, and takes over the counters that nobody else is using.
    /// With no usable PMU it says why, and has changed nothing.
    pub fn init(&self, hardware: H, options: Options) -> Result<&Capabilities, Error> {
        self.init_or_give_back(hardware, options).map_err(|(why, _)| why)?;
        self.capabilities()
    }

    /// A processor that the driver has not taken comes back with the error.
    #[allow(clippy::result_large_err, reason = "it is called once")]
    pub(crate) fn init_or_give_back(
        &self,
        hardware: H,
        options: Options,
    ) -> Result<(), (Error, Option<H>)> {
        let check = || {
            if let Some(installed) = self.installed.get() {
                let owner = installed.apic_id;
                let is_here = apic_id(&hardware, &installed.setup.capabilities) == owner;
                return Err(if is_here {
                    Error::AlreadyInitialised
                } else {
                    Error::WrongCpu { owner }
                });
            } else if let Pmi::Vector(vector @ ..32) = options.pmi {
                return Err(Error::ReservedVector(vector));
            }
            let capabilities = Capabilities::claim(&hardware, &options)?;
            let found_lvt = options.pmi.lvt_entry().map(|_| hardware.read_lvt() & lvt::WRITABLE);
            check_apic(&hardware, options.pmi).map(|()| (capabilities, found_lvt))
        };
        let (capabilities, found_lvt) = match check() {
            Ok(found) => found,
            Err(why) => return Err((why, Some(hardware))),
        };
        let setup = Setup {
            capabilities,
            options,
            has_ring: SAMPLES > 0,
            failed: AtomicU32::new(0),
            pebs: SetOnce::new(),
            lbr: SetOnce::new(),
            offer: SetOnce::new(),
        };
        let apic_id = apic_id(&hardware, &capabilities);
        if !self.installed.set(Installed {
            hardware,
            apic_id,
            found_lvt,
            setup,
            units: Units::new(),
        }) {
            return Err((Error::AlreadyInitialised, None));
        }
        let taken = self.locked(|driver| {
            driver.bank.note_counters(&mut driver.state.found);
            driver.take_over();
            Ok(())
        });
        taken.map_err(|why| (why, None))
    }

    /// Saves every total and turns the PMU off, before the CPU sleeps or goes offline. Events stay
    /// open, and their time stands still.
    pub fn suspend(&self) -> Result<(), Error> {
        self.locked(|driver| {
            driver.suspend();
            Ok(())
        })
    }

    /// Programs the PMU afresh after a [`suspend`](Self::suspend), whatever has become of its
    /// registers, and lets the events go on from their totals. Firmware is taken to hold the same
    /// counters as at start-up.
    pub fn resume(&self) -> Result<(), Error> {
        self.locked(|driver| if driver.state.suspended { driver.resume() } else { Ok(()) })
    }

    /// Closes every event, turns PEBS, the LBR and Intel PT off, and puts the registers and the LVT
    /// entry back as they were found. Samples stay in the ring.
    ///
    /// What [`init`](Self::init) stopped stays stopped: reclaimed counters, and PEBS or a trace that
    /// an earlier kernel had left on.
    pub fn shut_down(&self) -> Result<Released, Error> {
        let found_lvt = self.installed()?.found_lvt;
        self.locked(|driver| {
            let trace = driver.take_trace()?;
            while let Some(id) = driver.slots.last().map(|slot| slot.id)
                && driver.close(id).is_ok()
            {}
            driver.state.lbr.claim = Claim::Free;
            driver.suspend();
            let pebs_memory = driver.disable_pebs();
            driver.state.freeze = Freeze::NotRequested;
            if core::mem::take(&mut driver.state.user_rdpmc) {
                driver.bank.hardware.allow_user_rdpmc(false);
            }
            driver.bank.restore(&driver.state.found);
            if let Some(entry) = found_lvt {
                // SAFETY: the entry had this value, so if it is not masked it has a handler.
                unsafe { driver.bank.hardware.write_lvt(entry) };
            }
            driver.state.is_shut_down = true;
            Ok(Released { pebs_memory, trace })
        })
    }

    /// Takes the PMU over again after a [`shut_down`](Self::shut_down), with the options of
    /// [`init`](Self::init). Firmware is taken to hold the same counters as then.
    pub fn restart(&self) -> Result<(), Error> {
        let mut result = Err(Error::Busy);
        self.enter(self.installed()?, &mut |driver| {
            result = match driver.state.is_shut_down {
                true => driver.resume().map(|()| driver.state.is_shut_down = false),
                false => Err(Error::AlreadyInitialised),
            };
        });
        result
    }
}

impl<H: Hardware> Driver<'_, H> {
    fn suspend(&mut self) {
        self.pause();
        self.state.suspended = true;
        self.carry_on(Idle::Clear);
        self.turn_freeze_off();
        self.route_pmi(false);
    }

    fn resume(&mut self) -> Result<(), Error> {
        let pmi = self.setup.options.pmi;
        self.gate.listen(pmi != Pmi::None);
        check_apic(self.bank.hardware, pmi).inspect_err(|_| self.gate.listen(false))?;
        self.state.suspended = false;
        self.take_over();
        if self.state.freeze.is_on() {
            self.state.freeze = self.turn_freeze_on();
        }
        self.pause();
        self.carry_on(Idle::Leave);
        self.bank.hardware.allow_user_rdpmc(self.state.user_rdpmc);
        Ok(())
    }

    fn take_over(&mut self) {
        self.bank.take_over(self.setup.options.exclude_smm);
        self.state.pebs.forget_registers();
        self.state.lbr.forget_registers();
        self.state.lending.note_use(CounterSet::ALL);
        self.route_pmi(true);
    }

    fn route_pmi(&self, on: bool) {
        let Some(entry) = self.setup.options.pmi.lvt_entry() else { return };
        // A PMI that nobody listens for would leave the entry masked for good.
        if on {
            self.gate.listen(true);
        }
        self.bank.set_lvt(entry, !on);
        self.gate.listen(on);
    }
}

/// An APIC that is not enabled keeps its entries masked, and then no PMI would ever come.
fn check_apic<H: Hardware>(hardware: &H, pmi: Pmi) -> Result<(), Error> {
    let Some(entry) = pmi.lvt_entry() else { return Ok(()) };
    // SAFETY: the entry has a vector of 32 or more, or the NMI mode, and at most the mask.
    let write = |entry| unsafe { hardware.write_lvt(entry) };
    let unmasks = |_| {
        write(entry);
        hardware.read_lvt() & lvt::MASKED == 0
    };
    // A stray PMI masks the entry too, but not every time.
    let is_enabled = hardware.without_interrupts(|| (0..8).any(unmasks));
    write(entry | lvt::MASKED);
    if is_enabled { Ok(()) } else { Err(Error::ApicDisabled) }
}
