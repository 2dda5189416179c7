//! Putting the registers into a known state, whatever firmware or an earlier kernel left in them.

use super::Bank;
use super::Shadow;
use crate::counter::{Counter, CounterSet};
use crate::hardware::Hardware;
use crate::msr::{self, misc_enable};

impl<H: Hardware> Bank<'_, H> {
    /// Puts all that the driver owns into a known state, whatever ran before.
    pub(crate) fn take_over(&mut self, exclude_smm: bool) {
        let capabilities = self.capabilities;
        let ours = capabilities.usable_counters();
        *self.shadow = Shadow { dirty: ours, ..Shadow::new() };
        if self.has_global_registers() {
            // GLOBAL_CTRL comes out of reset with the general-purpose counters enabled.
            let held = capabilities.held_by_firmware.global_bits();
            self.shadow.firmware_running = self.read_msr(msr::GLOBAL_CTRL) & held;
            self.write_msr(msr::GLOBAL_CTRL, self.shadow.firmware_running);
        }
        if capabilities.counters.fixed() != 0 {
            self.shadow.fixed_control = self.read_msr(msr::FIXED_CTR_CTRL);
            self.shadow.next_fixed_control = self.shadow.fixed_control;
        }
        // No selector has this value, so the commit below writes them all.
        self.shadow.selects = [u64::MAX; 16];
        self.commit(CounterSet::EMPTY, false, true);
        self.stop_inherited_pebs();
        self.stop_inherited_trace();

        self.set_up_smm(exclude_smm);
        if capabilities.cpuid.tsx_takes_counter_3 && ours.contains(Counter::general(3)) {
            self.shadow.transactions_were_aborting = self.read_msr(msr::TSX_FORCE_ABORT) & 1 != 0;
        }
        self.acknowledge(self.status());
    }

    /// PEBS left on by an earlier kernel would write records to where its buffer once was.
    fn stop_inherited_pebs(&self) {
        let has_pebs = self.capabilities.cpuid.debug_store
            && self
                .try_read_msr(msr::MISC_ENABLE)
                .is_ok_and(|bits| bits & misc_enable::PEBS_UNAVAILABLE == 0);
        if let Some(Ok(enabled @ 1..)) = has_pebs.then(|| self.try_read_msr(msr::PEBS_ENABLE)) {
            self.write_msr(
                msr::PEBS_ENABLE,
                enabled & self.capabilities.held_by_firmware.global_bits(),
            );
        }
    }

    /// So would a trace.
    fn stop_inherited_trace(&self) {
        let has_trace = self.capabilities.cpuid.processor_trace;
        if let Some(Ok(control)) = has_trace.then(|| self.try_read_msr(msr::RTIT_CTL))
            && control & 1 != 0
        {
            self.write_msr(msr::RTIT_CTL, control & !1);
        }
    }
}
