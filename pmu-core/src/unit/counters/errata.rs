//! Errata AAK100, AAP53 and BD53: on Nehalem and Westmere, a counter that is given a new event may
//! miscount until all four have gone through a reset sequence.

use super::Counters;
use crate::cpu::model::Quirks;
use crate::hw::counter::Counter;
use crate::hw::hardware::Hardware;
use crate::hw::msr;

/// The selectors of counters 0 to 3 in Intel's workaround.
const RESET_SELECTORS: [u64; 4] = [0x43_00B5, 0x43_00D2, 0x43_00B1, 0x43_00B1];

impl<H: Hardware> Counters<'_, H> {
    /// Whether a new selector calls for the reset sequence, and the driver can run it. That takes all
    /// four counters, and IA32_PERF_GLOBAL_CTRL.
    pub(crate) fn has_reset_sequence(&self) -> bool {
        self.has_erratum()
            && self.has_global_registers()
            && self.capabilities.usable_counters().general() == 0xF
    }

    /// Whether a counter needs the reset sequence and cannot have it, because firmware holds another.
    pub(crate) fn may_miscount(&self, counter: Counter) -> bool {
        !counter.is_fixed() && self.has_erratum() && !self.has_reset_sequence()
    }

    /// Under a hypervisor, the workaround is the host's business.
    fn has_erratum(&self) -> bool {
        self.capabilities.has(Quirks::RESET_SEQUENCE) && !self.capabilities.cpuid.hypervisor
    }

    /// Counters 0 to 3 must be stopped, and hold nothing of value.
    pub(crate) fn run_reset_sequence(&mut self) {
        for (number, selector) in (0..4).zip(RESET_SELECTORS) {
            self.set_selector(Counter::general(number), selector);
            self.write(Counter::general(number), 0);
        }
        self.write_msr(msr::IA32_PERF_GLOBAL_CTRL, self.global_ctrl(0xF));
        self.write_msr(msr::IA32_PERF_GLOBAL_CTRL, self.global_ctrl(0));
        for number in 0..4 {
            self.set_selector(Counter::general(number), 0);
        }
    }
}
