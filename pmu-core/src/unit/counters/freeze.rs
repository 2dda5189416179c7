//! Turning freeze-on-PMI on and off. Volume 3B of Intel's SDM compares its two forms in the table
//! "Legacy and Streamlined Operation with Freeze_Perfmon_On_PMI".

use super::Counters;
use crate::hw::hardware::Hardware;
use crate::hw::msr::debugctl::FREEZE_PERFMON_ON_PMI;
use crate::hw::msr::global;
use crate::unit::debugctl;
use crate::util::bits::when;

impl<H: Hardware> Counters<'_, H> {
    /// Sets or clears the bit. Returns `false` if a hypervisor has faulted on it or dropped it.
    pub(crate) fn set_freeze_on_pmi(&self, on: bool) -> bool {
        let wanted = when(on, FREEZE_PERFMON_ON_PMI);
        let result = debugctl::update(self.hardware, FREEZE_PERFMON_ON_PMI, wanted);
        if !on && self.capabilities.version() >= 4 {
            // A PMI may be on its way, and must not keep the counters frozen meanwhile.
            self.clear_status(global::CTR_FRZ);
        }
        result.is_ok_and(|value| value & FREEZE_PERFMON_ON_PMI == wanted)
    }
}
