//! Starting and stopping the driver, and its interrupt.

use super::Driver;
use crate::cpu::discovery::Capabilities;
use crate::driver::operations::lifecycle::{self, Released};
use crate::driver::operations::pmi::Handled;
use crate::driver::storage::Storage;
use crate::error::Error;
use crate::hw::hardware::{Hardware, Interrupted};
use crate::options::Options;

impl<H: Hardware, S: Storage + ?Sized> Driver<H, S> {
    /// Finds out what the processor offers, and takes over the counters that nobody else is using.
    /// With no usable PMU it says why, and has changed nothing.
    pub fn init(&self, hardware: H, options: Options) -> Result<&Capabilities, Error> {
        self.init_or_give_back(hardware, options).map_err(|(why, _)| why)?;
        self.capabilities()
    }

    /// Hardware that the driver has not taken comes back with the error.
    #[allow(clippy::result_large_err, reason = "it is called once")]
    pub(crate) fn init_or_give_back(
        &self,
        hardware: H,
        options: Options,
    ) -> Result<(), (Error, Option<H>)> {
        self.inner().init(hardware, options)
    }

    /// What [`init`](Self::init) found.
    pub fn capabilities(&self) -> Result<&Capabilities, Error> {
        Ok(&self.cpu.installed.get().ok_or(Error::NotInitialised)?.config.capabilities)
    }

    pub(crate) fn options(&self) -> Result<&Options, Error> {
        Ok(&self.cpu.installed.get().ok_or(Error::NotInitialised)?.config.options)
    }

    pub(crate) fn hardware(&self) -> Result<&H, Error> {
        Ok(&self.cpu.installed.get().ok_or(Error::NotInitialised)?.hardware)
    }

    pub(crate) fn has_pmi(&self) -> bool {
        self.cpu.installed.get().is_some_and(|installed| installed.config.has_pmi())
    }

    /// Serves the PMI. Call it from the handler of the NMI, or of the vector that
    /// [`Options::pmi`](crate::Options::pmi) named. It may interrupt any code, the driver's too.
    ///
    /// NMIs that come close together are merged, so ask the NMI's other users whatever this says.
    #[doc(alias = "intel_pmu_handle_irq", alias = "NMI")]
    pub fn handle_pmi(&self, interrupted: Interrupted) -> Handled {
        self.inner().handle_pmi(interrupted)
    }

    /// Saves every total and turns the PMU off, before the CPU sleeps or goes offline. Events stay
    /// open, and their time stands still.
    pub fn suspend(&self) -> Result<(), Error> {
        self.inner().with(|cx| {
            lifecycle::suspend(cx, &self.cpu.is_listening);
            Ok(())
        })
    }

    /// Programs the PMU afresh after a [`suspend`](Self::suspend), whatever has become of its
    /// registers, and lets the events go on from their totals. Firmware is taken to hold the same
    /// counters as at start-up.
    pub fn resume(&self) -> Result<(), Error> {
        self.inner().with(|cx| {
            if cx.cpu.is_suspended { lifecycle::resume(cx, &self.cpu.is_listening) } else { Ok(()) }
        })
    }

    /// Closes every event, turns PEBS, the LBR and Intel PT off, and puts the registers and the LVT
    /// entry back as they were found. Samples stay in the ring.
    ///
    /// What [`init`](Self::init) stopped stays stopped: reclaimed counters, and PEBS or a trace that
    /// an earlier kernel had left on.
    pub fn shut_down(&self) -> Result<Released, Error> {
        self.inner().shut_down()
    }

    /// Takes the PMU over again after a [`shut_down`](Self::shut_down), with the options of
    /// [`init`](Self::init). Firmware is taken to hold the same counters as then.
    pub fn restart(&self) -> Result<(), Error> {
        self.inner().with_any_state(|cx| {
            if !cx.cpu.is_shut_down {
                return Err(Error::AlreadyInitialised);
            }
            lifecycle::resume(cx, &self.cpu.is_listening)?;
            cx.cpu.is_shut_down = false;
            Ok(())
        })
    }
}
