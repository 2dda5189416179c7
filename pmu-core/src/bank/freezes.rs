//! The freeze bits of IA32_DEBUGCTL, a register that the driver shares with debuggers.

use super::Bank;
use crate::bits::when;
use crate::hardware::{Hardware, MsrFault};
use crate::msr::{self, debugctl, global};

impl<H: Hardware> Bank<'_, H> {
    /// Sets again the freezes on a PMI that a VM exit has cleared.
    pub(crate) fn restore_freezes(&self, counters: bool, lbr: bool) {
        let bits = when(counters, debugctl::FREEZE_ON_PMI) | when(lbr, debugctl::FREEZE_LBRS);
        if bits != 0 {
            _ = self.change_debugctl(0, bits);
        }
    }

    /// Sets or clears freeze-on-PMI, and says whether the processor went along.
    pub(crate) fn set_freeze(&self, on: bool) -> bool {
        let wanted = if on { debugctl::FREEZE_ON_PMI } else { 0 };
        let result = self.change_debugctl(debugctl::FREEZE_ON_PMI, wanted);
        if !on && self.capabilities.version() >= 4 {
            // A PMI may be on its way, and must not hold the counters meanwhile.
            self.acknowledge(global::COUNTERS_FROZEN);
        }
        result.is_ok_and(|value| value & debugctl::FREEZE_ON_PMI == wanted)
    }

    /// Sets or clears freeze-LBRs-on-PMI, which discovery has found to work.
    pub(crate) fn set_lbr_freeze(&self, on: bool) {
        _ = self.change_debugctl(debugctl::FREEZE_LBRS, if on { debugctl::FREEZE_LBRS } else { 0 });
    }

    /// Returns the register's new value. Debuggers and the processor itself change it too, so there
    /// is no copy. A hypervisor may fault on a bit, or drop it.
    pub(super) fn change_debugctl(&self, clear: u64, set: u64) -> Result<u64, MsrFault> {
        let old = self.try_read_msr(msr::DEBUGCTL)?;
        let new = old & !clear | set;
        if new == old {
            return Ok(old);
        }
        // SAFETY: only the bits change that start or stop counters and LBRs.
        unsafe { self.hardware.try_wrmsr(msr::DEBUGCTL, new) }?;
        if set == 0 { Ok(new) } else { self.try_read_msr(msr::DEBUGCTL) }
    }
}
