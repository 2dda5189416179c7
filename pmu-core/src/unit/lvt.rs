//! The performance entry of the local APIC's vector table (LVT), which routes the PMI.
//!
//! Delivering a PMI sets the entry's mask bit, and a PMI that meets the mask is dropped.

use crate::error::Error;
use crate::hw::hardware::Hardware;
use crate::hw::msr::lvt;
use crate::options::Pmi;

/// Routes the PMI as `pmi` says, masked or not. With [`Pmi::None`] the entry is left alone.
pub(crate) fn route<H: Hardware>(hardware: &H, pmi: Pmi, is_masked: bool) {
    if let Some(entry) = pmi.lvt_entry() {
        // SAFETY: the entry has the NMI mode or a vector of 32 or more, whose handler the kernel has
        // promised by its options.
        unsafe { hardware.write_lvt(entry | if is_masked { lvt::MASKED } else { 0 }) }
    }
}

/// An NMI does not name its sender, but only a PMI masks the entry.
pub(crate) fn is_masked<H: Hardware>(hardware: &H) -> bool {
    hardware.read_lvt() & lvt::MASKED != 0
}

/// Fails if the APIC is disabled, since it then keeps its entries masked and no PMI would ever come.
/// It leaves the entry masked.
pub(crate) fn check_apic<H: Hardware>(hardware: &H, pmi: Pmi) -> Result<(), Error> {
    if pmi == Pmi::None {
        return Ok(());
    }
    let can_unmask = || {
        route(hardware, pmi, false);
        !is_masked(hardware)
    };
    // A stray PMI masks the entry too, but not on every try.
    let is_enabled = hardware.without_interrupts(|| (0..8).any(|_| can_unmask()));
    route(hardware, pmi, true);
    if is_enabled { Ok(()) } else { Err(Error::ApicDisabled) }
}

/// The entry as the driver found it.
#[derive(Clone, Copy)]
pub(crate) struct SavedLvt(Option<u32>);

impl SavedLvt {
    /// A driver with no PMI never touches the APIC, so it saves nothing.
    pub(crate) fn save<H: Hardware>(hardware: &H, pmi: Pmi) -> Self {
        Self((pmi != Pmi::None).then(|| hardware.read_lvt() & lvt::WRITABLE))
    }

    pub(crate) fn restore<H: Hardware>(self, hardware: &H) {
        if let Some(entry) = self.0 {
            // SAFETY: the entry has had this value, so if it is not masked it has a handler.
            unsafe { hardware.write_lvt(entry) };
        }
    }
}
