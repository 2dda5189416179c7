//! Taking the counters over from firmware or an earlier kernel, and giving them back.

use super::{CounterState, Counters};
use crate::hw::counter::{Counter, CounterSet};
use crate::hw::hardware::Hardware;
use crate::hw::msr::debugctl::{FREEZE_PERFMON_ON_PMI, FREEZE_WHILE_SMM};
use crate::hw::msr::{self, evtsel, fixed_ctrl};
use crate::hw::probe::SavedMsrs;
use crate::unit::debugctl::SavedBits;

/// The unit's registers as the driver found them.
pub(crate) struct SavedCounters {
    /// There is room for 16 general-purpose counters, 8 fixed ones, 8 extra and 3 global registers.
    msrs: SavedMsrs<51>,
    debugctl: SavedBits,
}

impl<H: Hardware> Counters<'_, H> {
    /// Puts every counter that is not firmware's into a known state, whatever ran before.
    pub(crate) fn take_over(&mut self, exclude_smm: bool) {
        let capabilities = self.capabilities;
        let ours = capabilities.usable_counters();
        *self.state = CounterState { dirty: ours, ..CounterState::new() };
        if self.has_global_registers() {
            // The register comes out of reset with the general-purpose counters enabled.
            let held = capabilities.held_by_firmware.global_bits();
            self.state.firmware_running = self.read_msr(msr::IA32_PERF_GLOBAL_CTRL) & held;
            self.write_msr(msr::IA32_PERF_GLOBAL_CTRL, self.state.firmware_running);
        }
        if capabilities.counters.fixed() != 0 {
            self.state.fixed_ctrl = self.read_msr(msr::IA32_FIXED_CTR_CTRL);
            self.state.next_fixed_ctrl = self.state.fixed_ctrl;
        }
        // No selector has this value, so the commit writes them all.
        self.state.selects = [u64::MAX; 16];
        self.commit(CounterSet::EMPTY, false, true);
        self.state.smm.take_over(self.hardware, capabilities, exclude_smm);
        if capabilities.cpuid.tsx_takes_counter_3 && ours.contains(Counter::general(3)) {
            self.state.force_abort.take_over(self.hardware);
        }
    }

    /// Saves what [`take_over`](Self::take_over) and the counting will change. Counters that were
    /// running will come back disabled, since nobody is there for their interrupts.
    pub(crate) fn save(&self) -> SavedCounters {
        let (hardware, on) = (self.hardware, self.capabilities);
        let debugctl = SavedBits::save(hardware, FREEZE_PERFMON_ON_PMI | FREEZE_WHILE_SMM);
        let mut saved = SavedCounters { msrs: SavedMsrs::new(), debugctl };
        let mut save = |address, mask| saved.msrs.save(hardware, address, mask);
        // This is saved first, so that it is restored last.
        if self.has_global_registers() {
            save(msr::IA32_PERF_GLOBAL_CTRL, u64::MAX);
        }
        if on.metrics != 0 {
            save(msr::IA32_PERF_METRICS, u64::MAX);
        }
        let mut fixed_enables = 0;
        for counter in on.usable_counters().iter() {
            // A legacy write cannot put back more than 31 bits.
            let takes_any = counter.is_fixed() || on.full_width_writes;
            save(on.value_msr(counter), if takes_any { u64::MAX } else { i32::MAX as u64 });
            if counter.is_fixed() {
                fixed_enables |= (fixed_ctrl::OS | fixed_ctrl::USR) << (counter.number() * 4);
            } else {
                save(on.select_msr(counter), !evtsel::EN);
            }
        }
        if fixed_enables != 0 {
            save(msr::IA32_FIXED_CTR_CTRL, !fixed_enables);
        }
        for (position, register) in (0..8).zip(on.model.extra_registers) {
            if on.extra_registers >> position & 1 != 0 {
                save(register.msr(), u64::MAX);
            }
        }
        saved
    }

    /// Puts the registers back. None of the driver's events may be on a counter.
    pub(crate) fn restore(&self, saved: &SavedCounters) {
        self.clear_status(self.status());
        saved.debugctl.restore(self.hardware);
        saved.msrs.restore(self.hardware);
    }
}
