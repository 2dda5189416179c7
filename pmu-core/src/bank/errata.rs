//! The writes that work around errata.

use super::Bank;
use crate::counter::Counter;
use crate::hardware::Hardware;
use crate::model::Quirks;
use crate::msr;

impl<H: Hardware> Bank<'_, H> {
    /// Skylake's microcode uses counter 3 during transactions, unless they all abort.
    pub(super) fn abort_transactions(&mut self, on: bool) {
        if self.shadow.aborting_transactions != on && !self.shadow.transactions_were_aborting {
            self.shadow.aborting_transactions = on;
            let others = self.read_msr(msr::TSX_FORCE_ABORT) & !1;
            self.write_msr(msr::TSX_FORCE_ABORT, others | u64::from(on));
        }
    }

    /// Whether a new selector calls for the reset sequence, and the driver has its four counters.
    pub(crate) fn has_reset_sequence(&self) -> bool {
        // It goes through the global control.
        self.needs_reset_sequence()
            && self.capabilities.version() >= 2
            && self.capabilities.usable_counters().general() == 0xF
    }

    /// Whether a counter needs the reset sequence, which would wreck one of firmware's.
    pub(crate) fn may_miscount(&self, counter: Counter) -> bool {
        !counter.is_fixed() && self.needs_reset_sequence() && !self.has_reset_sequence()
    }

    /// Under a hypervisor, that is the host's business.
    fn needs_reset_sequence(&self) -> bool {
        self.capabilities.has(Quirks::RESET_SEQUENCE) && !self.capabilities.cpuid.hypervisor
    }

    /// Intel's workaround for errata AAK100, AAP53 and BD53. It uses counters 0 to 3, which must be
    /// stopped and hold nothing of value.
    pub(crate) fn run_reset_sequence(&mut self) {
        for (number, selector) in (0..).zip([0x43_00B5, 0x43_00D2, 0x43_00B1, 0x43_00B1]) {
            self.configure(Counter::general(number), selector);
            self.load(Counter::general(number), 0);
        }
        self.write_msr(msr::GLOBAL_CTRL, self.shadow.firmware_running | 0xF);
        self.write_msr(msr::GLOBAL_CTRL, self.shadow.firmware_running);
        (0..4).for_each(|number| self.configure(Counter::general(number), 0));
    }

    pub(crate) fn microcode_revision(&self) -> Option<u32> {
        self.try_read_msr(msr::BIOS_SIGN_ID).ok().map(|signature| (signature >> 32) as u32)
    }
}
